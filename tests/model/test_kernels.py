"""The products, the calls that variable-length attention makes, and the probe on loading."""

from collections import Counter

import numpy as np
import pytest
import torch

from lora_rm.batching.tree import build_tree
from lora_rm.model.inference import compute_rewards
from lora_rm.model.kernels import fused, int8, projections
from lora_rm.model.kernels.projections import Projections
from lora_rm.model.kernels.varlen_attention import EFFICIENT, FLASH, KEYS_PER_TOKEN, plan_calls
from lora_rm.model.reward_model import unwrap
from lora_rm.records import Encoded
from tests.model.test_parity import assert_same, ours, sequences_for, stock
from tests.tiny import PAIRS, make_model
from tests.training.helpers import assert_identical, final_tensors, run
from tests.training.test_resume import SAVING, crash

pytestmark = pytest.mark.slow
INT8 = {"train.products": "int8"}


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")
@pytest.mark.parametrize("architecture", ["qwen2", "gpt2"])
def test_onednn_gives_stock_pefts_results(architecture, backbone_of, tmp_path, monkeypatch):
    monkeypatch.setattr(projections, "prefers_onednn", lambda: True)
    monkeypatch.setattr(projections, "_SMALLEST_FOR_ONEDNN", 0)
    model = make_model(backbone_of(architecture), **{"model.quantization": "none"})
    with torch.profiler.profile() as profile:
        found = ours(model)
    assert any("_linear_pointwise" in event.name for event in profile.events())
    assert_same(found, stock(model, tmp_path))


def test_rotating_rescues_a_row_with_a_large_channel(monkeypatch):
    x, weight = torch.randn(2, 64, 256, generator=torch.Generator().manual_seed(0))
    x[:, 7], weight[:, 7] = 200, 0

    def error():
        found = int8.multiply(int8.round_rows(x), int8.round_rows(weight), torch.float32)
        return (found - x @ weight.T).norm() / (x @ weight.T).norm()

    rotated = error()
    monkeypatch.setattr(int8, "ROTATION", 1)
    assert rotated < error() / 3


@pytest.mark.parametrize("settings", [{}, {"model.quantization": "none", "model.fused": False}], ids=str)
def test_int8_products_are_for_training_mode_alone(backbone, settings, vnni):
    model, exact = make_model(backbone, **settings, **INT8), ours(make_model(backbone, **settings))
    assert_same(ours(model), exact)
    rewards, gradients = ours(model.train())
    assert 1e-4 < (rewards - exact[0]).abs().max() < 0.2 * exact[0].std()
    flat = [torch.cat([value.flatten() for value in each.values()]) for each in (gradients, exact[1])]
    assert torch.cosine_similarity(*flat, dim=0) > 0.99
    assert compute_rewards(model, sequences_for(model), 1000) == pytest.approx(exact[0], abs=1e-5)


def test_a_tokens_int8_product_does_not_depend_on_its_batch(backbone, vnni):
    layer = make_model(backbone, **INT8).train().blocks[0].mlp.up_proj.base_layer
    x = torch.randn(8, 32, generator=torch.Generator().manual_seed(0)) * 10.0 ** torch.arange(8)[:, None]
    torch.testing.assert_close(layer(x)[:1], layer(x[:1]))


def test_an_int8_run_resumes_exactly_and_differs_from_an_exact_one(backbone, tmp_path, monkeypatch, vnni):
    monkeypatch.setattr("lora_rm.training.outputs.write_training_report", lambda *_: None)
    whole = run(backbone, PAIRS, tmp_path / "whole", SAVING | INT8).folder
    crash(backbone, PAIRS, tmp_path / "broken", SAVING | INT8, step=3)
    assert_identical(run(backbone, PAIRS, tmp_path / "broken", SAVING | INT8, resume=True).folder, whole)
    exact, rounded = (
        final_tensors(run(backbone, PAIRS, tmp_path / "exact", SAVING).folder),
        final_tensors(whole),
    )
    assert not all(torch.equal(value, rounded[name]) for name, value in exact.items())


def test_wrong_int8_operators_leave_the_products_exact(backbone, monkeypatch, caplog, vnni):
    multiply = int8.multiply
    monkeypatch.setattr(int8, "multiply", lambda *arguments: 1.1 * multiply(*arguments))
    monkeypatch.setattr(int8, "fault", int8.fault.__wrapped__)
    assert_same(ours(make_model(backbone, **INT8).train()), ours(make_model(backbone)))
    assert "Using exact products and not int8 ones: their results are wrong" in caplog.text


@pytest.mark.parametrize("has_vnni", [False, True])
def test_a_cpu_uses_int8_products_only_with_vnni(backbone, monkeypatch, caplog, has_vnni):
    capabilities = {**torch.cpu.get_capabilities(), "avx512_vnni": has_vnni}
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: capabilities)
    assert bool(make_model(backbone, **INT8).int8_layers) == has_vnni
    assert ("this CPU lacks AVX-512 VNNI" in caplog.text) != has_vnni


@pytest.mark.parametrize("kernel", [FLASH, EFFICIENT], ids=lambda kernel: kernel.name)
def test_many_responses_to_a_long_prompt_gather_a_bounded_number_of_keys(kernel):
    prompt = np.zeros(3000, np.int32)
    tree = build_tree([Encoded(np.append(prompt, np.full(20, n + 1, np.int32))) for n in range(50)])
    calls = plan_calls(tree, kernel, torch.device("cpu"))
    assert max(len(call.keys) for call in calls) <= KEYS_PER_TOKEN * len(tree.ids)
    assert [node for call in calls for node in range(4000)[call.queries]] == list(range(4000))
    assert torch.cat([call.keys for call in calls]).tolist() == np.concatenate(tree.paths).tolist()


@pytest.mark.parametrize("architecture", ["llama", "mistral", "qwen2", "qwen3", "smollm3"])
def test_every_block_but_the_narrowed_last_one_takes_the_fused_layers(architecture, backbone_of):
    model = make_model(backbone_of(architecture))
    with torch.profiler.profile() as profile:
        ours(model)
    calls = Counter(event.name for event in profile.events())
    # Queries and keys are each turned once.
    assert (calls["_Rotary"], calls["_GatedMLP"]) == (2 * 3, 4)


def _without_the_sine(monkeypatch):
    monkeypatch.setattr(fused, "_turn", lambda x, cos, *_: x * cos)


def _without_the_adapters_scale(monkeypatch):
    monkeypatch.setattr(Projections, "_folds", lambda *_: False)
    monkeypatch.setattr(Projections, "_scaled", lambda _, low: low)


@pytest.mark.parametrize("fault", [_without_the_sine, _without_the_adapters_scale])
def test_fused_layers_that_differ_from_the_stock_ones_are_not_used(backbone, monkeypatch, caplog, fault):
    expected = ours(make_model(backbone))
    fault(monkeypatch)
    assert_same(ours(make_model(backbone)), expected)
    assert "Not using the fused layers" in caplog.text


def _wrap(attention):
    attention.v_proj = torch.nn.Sequential(attention.v_proj, torch.nn.Tanh())


def _patch(attention):
    forward = attention.v_proj.forward
    attention.v_proj.forward = lambda x: 2 * forward(x)


def _hook_the_gradient(attention):
    attention.v_proj.register_full_backward_pre_hook(lambda _, dys: (2 * dys[0],))


def _train_the_bias(attention):
    attention.v_proj.bias.requires_grad_()


@pytest.mark.parametrize("change", [_wrap, _patch, _hook_the_gradient, _train_the_bias])
def test_a_change_to_a_layer_of_a_fused_parent_takes_effect(backbone_of, change):
    def gradients(is_fused):
        settings = {"model.quantization": "none", "model.fused": is_fused, "lora.targets": ["o_proj"]}
        model = make_model(backbone_of("qwen2"), **settings)
        change(model.blocks[1].self_attn)
        model.rewards(model.collator(sequences_for(model))).sum().backward()
        return {name: value.grad for name, value in model.named_parameters() if value.requires_grad}

    torch.testing.assert_close(gradients(True), gradients(False), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("backward_too", [False, True])
@pytest.mark.parametrize("unwrapped", [False, True])
def test_the_fused_layers_train_under_a_callers_autocast(backbone, unwrapped, backward_too):
    model, ids = make_model(backbone), torch.arange(5, 45).view(2, 20)

    def gradient(enabled):
        model.zero_grad()
        with torch.autocast("cpu", enabled=enabled):
            total = (unwrap(model)(ids).logits if unwrapped else model(ids)).sum()
        with torch.autocast("cpu", enabled=enabled and backward_too):
            total.backward()
        return torch.cat([value.grad.flatten() for value in model.trained_parameters().values()])

    assert torch.cosine_similarity(gradient(True), gradient(False), dim=0) > 0.999
