"""A backbone whose activations pass float16's range, always or on one token."""

import gc
import re
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

import lora_rm
from lora_rm.model import overflow
from tests.gpu.helpers import rewards_of
from tests.tiny import PAIRS, make_adapter, make_model
from tests.training.helpers import SAVING, assert_identical, crash, run

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("no_report"), pytest.mark.slow]
RARE = "~"


def changed(backbone, folder, change):
    shutil.copytree(backbone, folder)
    tensors = load_file(folder / "model.safetensors")
    change(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.fixture(scope="module")
def always(backbone, tmp_path_factory):
    def change(tensors):
        for name in ("up_proj", "down_proj"):
            tensors[f"model.layers.1.mlp.{name}.weight"] *= 2000

    return changed(backbone, tmp_path_factory.mktemp("always") / "model", change)


@pytest.fixture(scope="module")
def sometimes(backbone, tmp_path_factory):
    """One channel is set by one token alone, and a neuron of the first block squares it."""
    token = AutoTokenizer.from_pretrained(backbone).convert_tokens_to_ids(RARE)

    def change(tensors):
        table = tensors["model.embed_tokens.weight"]
        table[:, 0], table[token, 0] = 0, 5
        tensors["model.layers.0.self_attn.o_proj.weight"][0] = 0
        for name in ("gate_proj", "up_proj"):
            tensors[f"model.layers.0.mlp.{name}.weight"][0, 0] = 60

    return changed(backbone, tmp_path_factory.mktemp("sometimes") / "model", change)


def training_type():
    return "bfloat16" if torch.cuda.get_device_capability() >= (8, 0) else "float32"


def test_scoring_goes_on_in_float32_or_without_room_in_the_training_type(
    always, tmp_path, caplog, monkeypatch
):
    adapter = make_adapter(tmp_path, always, **{"model.device": "cpu"})
    expected = rewards_of(lora_rm.load(adapter, device="cpu"))
    assert rewards_of(lora_rm.load(adapter)) == pytest.approx(expected, abs=0.02 * expected.std())
    assert re.search("float16.*float32", caplog.text)
    monkeypatch.setattr(overflow, "free_memory", lambda _: 0)
    assert lora_rm.load(adapter).models[0].dtype == getattr(torch, training_type())


def test_a_type_that_was_asked_for_is_kept_and_the_advice_suits_the_card(always, tmp_path):
    with pytest.raises(lora_rm.ModelError, match=f"Set model.dtype={training_type()}"):
        run(always, PAIRS, tmp_path, {"model.dtype": "float16"})


@pytest.mark.gpu(capability="8.6")
def test_an_ensemble_survives_one_text_that_overflows(sometimes, tmp_path):
    settings = {"model.device": "cpu", "model.quantization": "none", "lora.targets": ["q_proj"]}
    adapters = [make_adapter(tmp_path / str(seed), sometimes, seed, **settings) for seed in (1, 2)]
    scorer, texts = lora_rm.load(adapters), ["Fine.", f"Fine {RARE}."]
    scorer.score("How are you?", texts[:1])
    assert {model.dtype for model in scorer.models} == {torch.float16}
    expected = lora_rm.load(adapters, device="cpu").score("How are you?", texts)
    assert scorer.score("How are you?", texts) == pytest.approx(expected, abs=2e-3)


def test_training_loses_no_step_and_resumes_in_the_wider_type(card, sometimes, tmp_path):
    rows = [pair | {"rejected": pair["rejected"] + RARE} for pair in PAIRS]
    settings = SAVING | {"train.max_steps": 4, "data.eval_fraction": 0}
    whole = run(sometimes, rows, tmp_path / "whole", settings)
    crash(sometimes, rows, tmp_path / "broken", settings, step=3)
    resumed = run(sometimes, rows, tmp_path / "broken", settings, resume=True)
    for summary in (whole.summary, resumed.summary):
        assert (summary["dtype"], summary["skipped_steps"]) == (training_type(), 0)
    if card:
        assert_identical(resumed.folder, whole.folder)


@pytest.mark.gpu(capability="8.6")
def test_held_out_text_that_overflows_is_still_evaluated(sometimes, tmp_path):
    held_out = [{"prompt": f"Well {n}?", "chosen": "Yes.", "rejected": RARE} for n in range(4)]
    result = run(sometimes, PAIRS, tmp_path, {"train.max_steps": 1}, eval_data=held_out)
    assert np.isfinite(result.summary["initial_eval"]["loss"])


def test_a_loop_of_ones_own_gets_a_type_that_needs_no_loss_scaling_where_the_card_has_one(backbone):
    expected = torch.bfloat16 if training_type() == "bfloat16" else torch.float16
    assert lora_rm.RewardModel.from_pretrained(backbone).dtype == expected


@pytest.mark.gpu(capability="7.5", simulated=True)
def test_a_scorer_with_no_room_to_widen_still_scores_other_texts(sometimes, tmp_path):
    settings = {"model.device": "cpu", "model.quantization": "none", "lora.targets": ["q_proj"]}
    scorer = lora_rm.load(make_adapter(tmp_path, sometimes, **settings))
    expected, model = scorer.score("How are you?", ["Fine."]), scorer.models[0]
    gc.collect()
    room = sum(each.nbytes for each in model.parameters()) // 2
    total = torch.cuda.mem_get_info()[1]
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_allocated() + room) / total)
    with pytest.raises(lora_rm.ModelError, match="does not fit"):
        overflow.widen(model, for_scoring=True)
    torch.cuda.set_per_process_memory_fraction(1.0)
    assert scorer.score("How are you?", ["Fine."]) == expected


@pytest.mark.gpu(capability="8.6")
def test_a_model_widened_in_inference_mode_still_trains(backbone):
    model = make_model(backbone)
    with torch.inference_mode():
        assert overflow.widen(model)
    model(torch.arange(5, 25)[None]).sum().backward()
