"""Blocks in host memory: the same results as a resident model's, in less of the card."""

import gc
import logging
import re

import pytest
import torch
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

import lora_rm
from lora_rm.artifacts.manifest import read_manifest
from lora_rm.config.loading import load_config
from lora_rm.diagnostics.shapes import write_shape
from lora_rm.errors import ConfigError, ModelError
from lora_rm.model.allocator import available_memory
from lora_rm.model.backbone import load_backbone
from lora_rm.model.overflow import widen
from lora_rm.model.reward_model import build_model
from lora_rm.model.streaming import SLAB_WASTE, tensors_of
from lora_rm.planning.memory import held_bytes
from lora_rm.planning.plan import make_plan, with_margin
from tests.gpu.helpers import distance, flat, host_waits, rewards_of
from tests.gpu.test_memory import peak_of_a_step
from tests.tiny import PAIRS, make_model, make_tokenizer
from tests.training.helpers import SAVING, crash, final_tensors, run
from tests.training.test_step import prepare, take

pytestmark = [pytest.mark.gpu(capability="8.6"), pytest.mark.usefixtures("no_report"), pytest.mark.slow]
FEW = {"data.train": PAIRS[:3]}


def waiting(model):
    """The blocks whose frozen weights are in host memory, all of them page-locked."""
    found = []
    for index, block in enumerate(model.blocks):
        if on_host := [tensor for tensor in tensors_of(block) if tensor.is_cpu]:
            assert all(tensor.is_pinned() for tensor in on_host)
            assert {p.is_cuda for n, p in block.named_parameters() if "lora_" in n} <= {True}
            assert not any(p.is_cuda for p in block.parameters() if not p.is_floating_point())
            found.append(index)
    return found


def limit(card, tolerance):
    """The simulated kernels add in a fixed order, so there the results are the same to the bit."""
    return 0 if card else tolerance


@pytest.mark.parametrize(
    ("architecture", "settings"),
    [
        ("qwen3", {"model.host_embeddings": True, "train.offload_activations": True}),
        ("qwen2", {"model.quantization": "int8", "lora.targets": ["q_proj"], "model.fused": False}),
        ("gpt2", {"model.quantization": "none", "freeze.policy": "bottom", "freeze.layers": 1}),
        ("llama", {"lora.dropout": 0.1, "freeze.train_norms": True, "model.new_tokens": ["<tool>"]}),
        ("qwen3_moe", {}),
        ("qwen3_5_text", {}),
        ("lfm2", {"model.quantization": "fp4"}),
        ("gemma4", {}),
        ("bert", {}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_step_gives_a_resident_models_gradient(card, backbone_of, architecture, settings):
    def step(count):
        stepper, step = prepare(backbone_of(architecture), **FEW | settings | {"model.host_blocks": count})
        result, gradient = take(stepper, step)
        assert waiting(stepper.model) == list(range(count))
        return result.loss, flat(gradient)

    (loss, gradient), (expected_loss, expected) = step(3), step(0)
    assert abs(loss - expected_loss) <= limit(card, 1e-3)
    assert distance(gradient, expected) <= limit(card, 5e-3)


def test_dora_reads_the_weights_of_a_visiting_block(backbone):
    """peft replaces an int8 weight that it finds on the CPU, and keeps its scales."""
    settings = FEW | {"lora.dora": True, "model.quantization": "int8", "model.dtype": "float32"}
    found, expected = (
        flat(take(*prepare(backbone, **settings, **{"model.host_blocks": n}))[1]) for n in (4, 0)
    )
    assert distance(found, expected) < 1e-3


@pytest.mark.parametrize("kind", ["load_in_4bit", "load_in_8bit"])
def test_a_checkpoint_that_comes_quantized_waits_in_host_memory_too(card, backbone, tmp_path, kind):
    options = {"quantization_config": BitsAndBytesConfig(**{kind: True}), "device_map": {"": "cpu"}}
    AutoModelForCausalLM.from_pretrained(backbone, **options).save_pretrained(tmp_path)
    make_tokenizer().save_pretrained(tmp_path)
    streamed, resident = (make_model(tmp_path, **{"model.host_blocks": count}) for count in (2, 0))
    ids = torch.arange(5, 25).view(2, 10)
    assert distance(streamed(ids), resident(ids)) <= limit(card, 5e-3)
    assert waiting(streamed) == [0, 1]


def test_two_passes_share_one_backward_pass_after_scoring_and_widening(card, backbone):
    def gradient(count):
        model = make_model(backbone, **{"model.host_blocks": count, "model.quantization": "none"})
        ids = torch.arange(5, 25).view(2, 10)
        with torch.inference_mode():
            model(ids)
            assert widen(model)
        parameters = model.trained_parameters()
        found = torch.autograd.grad((model(ids[:1]) - model(ids[1:])).sum(), list(parameters.values()))
        assert waiting(model) == list(range(count))
        return flat(dict(zip(parameters, found, strict=True)))

    assert distance(gradient(4), gradient(0)) <= limit(card, 0.05)


def test_the_copies_never_make_the_host_wait(card, backbone):
    stepper, step = prepare(backbone, **FEW, **{"model.host_blocks": 4, "train.offload_activations": True})
    stepper.run(step)
    with host_waits(card) as so_far:
        stepper.run(step)
        assert so_far().total() == 1, so_far()


def test_the_card_never_holds_the_whole_model_while_it_loads(tmp_path):
    shape = write_shape("tiny", tmp_path, num_hidden_layers=12, hidden_size=128, intermediate_size=512)
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    backbone = load_backbone(
        load_config(None, {"model.name": shape, "model.host_blocks": 12, "model.quantization": "int8"}).model
    )
    blocks = sum(tensor.nbytes for tensor in tensors_of(backbone.classifier.model.layers))
    assert torch.cuda.max_memory_allocated() - before < blocks / 2


@pytest.mark.gpu(simulated=True, values=False)
def test_page_locked_memory_is_not_rounded_up_for_each_weight(card, tmp_path):
    shape = write_shape("14b", tmp_path, weights=False, num_hidden_layers=8, vocab_size=512)
    model = build_model(load_config(None, {"model.name": shape / "config.json", "model.host_blocks": 8}))
    weights = sum(tensor.nbytes for tensor in tensors_of(model) if tensor.is_cpu)
    assert weights < card.pinned.held < (1 + SLAB_WASTE) * weights


@pytest.mark.gpu(values=False)
@pytest.mark.parametrize(("gib", "length"), [(1.25, 2048), (4.5, 16384)], ids=["blocks", "long inputs"])
def test_blocks_of_full_width_take_what_the_plan_says(tmp_path, gib, length):
    shape = write_shape("8b", tmp_path, weights=False, num_hidden_layers=5, vocab_size=512) / "config.json"
    config = load_config(None, {"model.name": shape, "data.max_length": length, "data.eval_fraction": 0})
    plan = make_plan(config, memory=int(gib * 2**30))
    assert plan.fits
    assert plan.host_blocks if length == 2048 else plan.offload_activations
    assert 0.75 * plan.peak_bytes < peak_of_a_step(config, plan) < with_margin(plan.parts)


@pytest.mark.gpu(simulated=True)
def test_past_the_limit_of_page_locked_memory_the_copies_are_only_slower(card, backbone, caplog):
    card.pinned.limit = 0
    expected = flat(take(*prepare(backbone, **FEW))[1])
    found = take(*prepare(backbone, **FEW, **{"model.host_blocks": 2, "train.offload_activations": True}))
    assert distance(flat(found[1]), expected) == 0
    assert caplog.text.count("no more page-locked memory") == 1


@pytest.mark.gpu(simulated=True)
def test_a_finished_run_leaves_its_memory_to_the_next_model(card, backbone, tmp_path, monkeypatch):
    monkeypatch.setattr("lora_rm.model.allocator._LEFT_BEHIND", 0)
    gc.disable()
    try:
        run(backbone, PAIRS[:8], tmp_path, {"model.host_blocks": 4, "train.max_steps": 1})
        on_card, locked = torch.cuda.memory_allocated(), card.pinned.held
        available_memory(torch.device("cpu"))
    finally:
        gc.enable()
    assert torch.cuda.memory_allocated() < on_card / 10
    assert card.pinned.held < locked / 10


def leave_free(monkeypatch, *, card=None, host=None):
    """A real allocator's pieces of 20 MiB would hold a tiny model many times over, so the figure is faked."""

    def available(device, _limit=None):
        return (host if device.type == "cpu" else card) or 2**34

    for module in ("model.placement", "planning.plan"):
        monkeypatch.setattr(f"lora_rm.{module}.available_memory", available)


def test_a_run_that_does_not_fit_trains_evaluates_and_resumes_by_itself(
    card, backbone, tmp_path, monkeypatch
):
    settings = SAVING | {"model.quantization": "nf4", "train.max_steps": 3, "train.token_budget": 128}
    resident = run(backbone, PAIRS[:8], tmp_path / "resident", settings)
    leave_free(monkeypatch, card=1)
    crash(backbone, PAIRS[:8], tmp_path / "streamed", settings, step=3)
    seen = []
    options = {"resume": True, "callbacks": [lambda event: seen.append(waiting(event.model))]}
    resumed = run(backbone, PAIRS[:8], tmp_path / "streamed", settings, **options)
    assert seen[0] == seen[-1] == list(range(read_manifest(resident.adapter).layers or 4))
    found, expected = (
        torch.cat([t.flatten().float() for t in final_tensors(each.folder).values()])
        for each in (resumed, resident)
    )
    assert distance(found, expected) <= limit(card, 5e-3)

    leave_free(monkeypatch, card=1, host=1)
    with pytest.raises(ConfigError, match="host memory"):
        run(backbone, PAIRS[:8], tmp_path / "streamed", settings, resume=True)


def test_training_refuses_before_loading_when_the_host_lacks_the_memory(tmp_path, monkeypatch):
    leave_free(monkeypatch, card=7 * 2**30, host=8 * 2**30)
    shape = write_shape("32b", tmp_path / "shape", weights=False)
    with pytest.raises(ConfigError, match=r"1\d\.\d+ GiB.*host memory.* 8.00 GiB"):
        run(shape, PAIRS, tmp_path / "run", {"model.quantization": "nf4"})


def test_scoring_and_merging_keep_what_does_not_fit_in_host_memory(adapter, tmp_path, monkeypatch, caplog):
    resident = lora_rm.load(adapter)
    expected = rewards_of(resident)
    leave_free(monkeypatch, card=1)
    ensemble = lora_rm.load([adapter, adapter])
    first, second = ensemble.models
    assert waiting(first) == waiting(second) == [0, 1, 2, 3]
    assert first.blocks[0].mlp.up_proj.weight is second.blocks[0].mlp.up_proj.weight
    assert held_bytes(first) < held_bytes(resident.models[0])
    assert rewards_of(ensemble) == pytest.approx(expected, abs=1e-3)

    monkeypatch.setattr(
        "lora_rm.export.verify.free_memory", lambda place: 2**30 if place.type == "cpu" else 1
    )
    with caplog.at_level(logging.INFO, "lora_rm"):
        merged = lora_rm.merge_adapters(adapter, tmp_path / "merged", dtype="float32")
    assert re.search("blocks.*host memory", caplog.text)
    assert merged.drift.largest <= merged.drift.limit
    assert rewards_of(lora_rm.load(merged)) == pytest.approx(expected, abs=0.02 * expected.std())

    leave_free(monkeypatch, card=1, host=1)
    with pytest.raises(ModelError, match="host memory"):
        lora_rm.load(adapter)
    with pytest.raises(lora_rm.VerificationError, match="--no-verify"):
        lora_rm.merge_adapters(adapter, tmp_path / "unverified")
