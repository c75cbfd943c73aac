"""The planner's estimates, the cap on the allocator, and running out of memory."""

import platform
from unittest import mock

import pytest
import torch

import lora_rm
from lora_rm.batching.schedule import iterate_steps
from lora_rm.config.loading import load_config
from lora_rm.data.store import prepare_data
from lora_rm.diagnostics.memory_check import compare_with_plan, peak_growth
from lora_rm.diagnostics.shapes import write_shape
from lora_rm.model.allocator import within_memory
from lora_rm.model.reward_model import build_model
from lora_rm.text.tokenizer import load_encoder
from lora_rm.training.step import Stepper
from tests.gpu.helpers import distance, flat
from tests.tiny import PAIRS
from tests.training.helpers import run
from tests.training.test_step import prepare, take

GIB = 2**30
pytestmark = [pytest.mark.gpu, pytest.mark.slow]


def fullest_micro_batch(plan):
    """The longest pairs, sharing almost nothing. A letter is a token, and the template adds a few."""
    pairs, rest = divmod(plan.token_budget, 2 * plan.longest)
    lengths = [plan.longest] * pairs + [rest // 2] * (rest > 0)
    return [
        {"prompt": str(index), "chosen": "a" * (length - 8), "rejected": "b" * (length - 8)}
        for index, length in enumerate(lengths)
    ]


def peak_of_a_step(config, plan, after_loading=lambda model, peak: None):
    """Of loading the model and running the plan's fullest micro-batch."""
    config = load_config(None, dict(config), plan.settings, {"data.train": fullest_micro_batch(plan)})
    encoder = load_encoder(config.model)
    store = prepare_data(config.data, encoder, 0).train

    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    model = build_model(config, encoder)
    after_loading(model, torch.cuda.max_memory_allocated() - before)
    stepper = Stepper(
        model, store, config, token_budget=plan.token_budget, checkpoint_blocks=plan.checkpoint_blocks
    )
    # The peak is in a later micro-batch of a later step, with gradients and the optimizer's state in place.
    for parameter in stepper.parameters.values():
        parameter.grad = torch.zeros_like(parameter)
    stepper.optimizer.step()
    stepper.optimizer.zero_grad = lambda: None
    stepper.run(next(iterate_steps(store, batch_size=32)))
    peak = torch.cuda.max_memory_allocated() - before

    assert (stepper.token_budget, stepper.checkpoint_blocks) == (plan.token_budget, plan.checkpoint_blocks)
    return peak


@pytest.mark.gpu(values=False)
@pytest.mark.parametrize("checkpointed", [0, 10])
def test_the_estimate_for_a_small_model_is_within_15_percent(tmp_path, checkpointed):
    shape = write_shape("40m", tmp_path, weights=False) / "config.json"
    model = build_model(load_config(None, {"model.name": shape, "model.host_embeddings": True}))
    plan, found = compare_with_plan(model, 2048, checkpointed)
    assert plan.peak_bytes == pytest.approx(found, rel=0.15)


@pytest.mark.gpu(capability="8.6", values=False)
def test_offloading_takes_most_activations_off_the_card(tmp_path):
    shape = write_shape("40m", tmp_path, weights=False) / "config.json"
    rows = [{"prompt": "x", "chosen": "a" * 900, "rejected": "b" * 900}]

    def growth(offloads):
        stepper, step = prepare(shape, **{"data.train": rows, "train.offload_activations": offloads})
        return peak_growth(lambda: stepper.run(step), stepper.model.device)

    assert growth(True) < 0.5 * growth(False)


def test_running_out_of_memory_shrinks_the_budget_and_keeps_the_result(card, backbone, tmp_path):
    # A real allocator takes memory in pieces of 20 MiB, beside which a tiny model's tensors vanish.
    name, words = (backbone, 4) if card else (write_shape("40m", tmp_path), 50)
    rows = [
        {"prompt": f"{n} " * words, "chosen": "yes " * words, "rejected": "no " * words} for n in range(16)
    ]

    def step(room=None):
        stepper, step = prepare(name, 2**14, **{"data.train": rows, "model.dtype": "float32"})
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_reserved()
        if room:
            torch.cuda.set_per_process_memory_fraction((before + room) / torch.cuda.mem_get_info()[1])
        result, gradient = take(stepper, step)
        return result, flat(gradient), torch.cuda.max_memory_reserved() - before

    free, expected, growth = step()
    capped, gradient, _ = step(room=0.6 * growth)
    assert capped.micro_batches > free.micro_batches
    assert capped.loss == pytest.approx(free.loss, rel=1e-3)
    assert distance(gradient, expected) < 1e-3


def allowed_bytes():
    return torch.cuda.get_per_process_memory_fraction() * torch.cuda.mem_get_info()[1]


@pytest.mark.gpu(capability="8.6")
@pytest.mark.usefixtures("no_report")
def test_a_run_is_held_to_model_memory(backbone, tmp_path):
    seen = []
    settings = {"model.memory": "2GB", "train.max_steps": 1}
    run(backbone, PAIRS, tmp_path, settings, callbacks=[lambda _: seen.append(allowed_bytes())])
    assert GIB <= min(seen) <= max(seen) <= 2 * GIB


@pytest.mark.gpu(capability="8.6")
@pytest.mark.usefixtures("no_report")
@pytest.mark.parametrize(
    ("release", "is_capped"), [("6.6.87.2-microsoft-standard-WSL2", True), ("6.8.0", False)]
)
def test_a_run_is_held_to_the_free_memory_where_the_driver_would_spill(
    backbone, tmp_path, monkeypatch, release, is_capped
):
    monkeypatch.setattr(platform, "system", lambda: "Linux")
    monkeypatch.setattr(platform, "release", lambda: release)
    seen, room = [], torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved()
    run(backbone, PAIRS, tmp_path, {"train.max_steps": 1}, callbacks=[lambda _: seen.append(allowed_bytes())])
    assert {allowed < room for allowed in seen} == {is_capped}
    assert torch.cuda.get_per_process_memory_fraction() == pytest.approx(1)


@pytest.mark.gpu(capability="8.6")
def test_scoring_is_capped_but_a_reward_function_leaves_its_hosts_allocator_alone(adapter):
    with mock.patch.object(torch.cuda, "set_per_process_memory_fraction") as cap:
        lora_rm.reward_function(adapter, memory="2GB")(["Why?"], ["Because."])
        assert not cap.called
        scorer = lora_rm.load(adapter, memory="2GB")
        cap.reset_mock()
        lora_rm.reward_function(scorer)(["Why?"], ["Because."])
        assert not cap.called
        scorer.score("Why?", ["Because."])
        assert cap.called


def test_caps_that_overlap_as_in_two_threads_leave_none_behind():
    device = torch.device("cuda", 0)
    first, second = within_memory(device, GIB), within_memory(device, 2 * GIB)
    first.__enter__()
    second.__enter__()
    first.__exit__(None, None, None)
    between = torch.cuda.get_per_process_memory_fraction() * torch.cuda.mem_get_info()[1]
    second.__exit__(None, None, None)
    assert torch.cuda.get_per_process_memory_fraction() == pytest.approx(1)
    assert GIB < between - torch.cuda.memory_allocated() < 2 * GIB
