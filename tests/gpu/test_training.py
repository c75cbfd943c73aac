"""Whole runs on the card."""

import numpy as np
import pytest
import torch

import lora_rm
from tests.gpu.helpers import host_waits, only_on, rewards_of
from tests.tiny import PAIRS
from tests.training.helpers import COLD, SAVING, assert_identical, crash, final_tensors, lines, run

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("no_report"), pytest.mark.slow]
LEARNING = COLD | {"train.max_steps": 8, "data.eval_fraction": 0, "model.layers": 2}


def assert_learned(folder):
    losses = [line["loss"] for line in lines(folder, "train")]
    assert np.mean(losses[-3:]) < 0.7 * losses[0]


@pytest.mark.parametrize(
    "settings",
    [
        pytest.param({}, id="defaults"),
        only_on("8.6", {"model.dtype": "bfloat16", "lora.dropout": 0.1}, name="bfloat16"),
        # Smaller tensors would keep their state in fp32.
        only_on("7.5", {"train.optimizer": "adamw_8bit", "lora.rank": 128}, name="8-bit optimizer"),
        only_on("8.6", {"train.products": "int8"}, name="int8"),
    ],
)
def test_a_run_learns_and_scores_the_same_on_the_cpu(backbone, tmp_path, settings):
    folder = run(backbone, PAIRS, tmp_path, LEARNING | settings).folder
    assert_learned(folder)
    on_card, on_cpu = (rewards_of(lora_rm.load(folder, device=device)) for device in ("cuda", "cpu"))
    assert np.abs(on_card - on_cpu).mean() < 0.02 * on_cpu.std()


@pytest.mark.parametrize(
    "settings", [only_on("8.6", [], name="a head"), only_on("7.5", ["data.eval_fraction=0.25"], name="steps")]
)
def test_the_command_trains_with_every_default(backbone, pairs_file, tmp_path, cli, settings):
    result = cli("train", "--model", backbone, "--data", pairs_file, "--output", tmp_path, *settings)
    assert result.code == 0, result.err
    rewards = rewards_of(lora_rm.load(tmp_path))
    assert (rewards[:, 0] > rewards[:, 1]).all()


@pytest.mark.gpu(capability="8.6")
def test_a_run_learns_with_its_activations_in_host_memory(backbone, tmp_path):
    settings = {
        "model.host_embeddings": True,
        "train.offload_activations": True,
        "train.checkpoint_blocks": 2,
    }
    assert_learned(run(backbone, PAIRS, tmp_path, LEARNING | settings).folder)


def test_a_resumed_run_is_the_unbroken_one(card, backbone, tmp_path):
    settings = SAVING | {"train.max_steps": 4, "lora.dropout": 0.1}
    whole = run(backbone, PAIRS, tmp_path / "whole", settings).folder
    crash(backbone, PAIRS, tmp_path / "broken", settings, step=3)
    resumed = run(backbone, PAIRS, tmp_path / "broken", settings, resume=True).folder
    if card:
        assert_identical(resumed, whole)
    else:
        # Real kernels add in no fixed order.
        found, expected = (
            torch.cat([t.flatten().float() for t in final_tensors(f).values()]) for f in (resumed, whole)
        )
        assert (found - expected).norm() < 0.005 * expected.norm()
        losses = [[line["loss"] for line in lines(folder)] for folder in (resumed, whole)]
        assert losses[0] == pytest.approx(losses[1], abs=0.01)


@pytest.mark.parametrize(
    "settings",
    [
        pytest.param({}, id="defaults"),
        only_on(
            "7.5", {"model.host_embeddings": True, "train.checkpoint_blocks": "all"}, name="little memory"
        ),
        only_on("8.6", {"train.products": "int8", "model.quantization": "nf4"}, name="int8"),
    ],
)
def test_the_host_waits_once_a_step(card, backbone, tmp_path, settings):
    after = []
    settings = settings | {"train.max_steps": 3, "train.token_budget": 64, "data.eval_fraction": 0}
    with host_waits(card) as so_far:
        run(
            backbone,
            PAIRS,
            tmp_path,
            settings,
            callbacks=[lambda e: e.kind == "step" and after.append(so_far())],
        )
    assert lines(tmp_path, "train")[1]["micro_batches"] > 1
    waits = after[1] - after[0]
    assert waits.total() == 1, waits


@pytest.mark.gpu(capability="8.6", count=2)
def test_a_run_on_the_second_card_leaves_the_first_alone(backbone, tmp_path):
    torch.cuda.reset_peak_memory_stats(0)
    before, current = torch.cuda.max_memory_allocated(0), []
    settings = {"model.device": "cuda:1", "model.quantization": "nf4", "train.max_steps": 2}
    run(
        backbone, PAIRS, tmp_path, settings, callbacks=[lambda _: current.append(torch.cuda.current_device())]
    )
    assert set(current) == {1}
    assert torch.cuda.max_memory_allocated(0) == before
