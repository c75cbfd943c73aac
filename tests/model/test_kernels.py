"""The products, the calls that variable-length attention makes, and the probe on loading."""

import re
from collections import Counter

import numpy as np
import pytest
import torch

from lora_rm.batching.tree import build_tree
from lora_rm.model.kernels import fused, int8, projections
from lora_rm.model.kernels.projections import Projections
from lora_rm.model.kernels.varlen_attention import EFFICIENT, FLASH, KEYS_PER_TOKEN, plan_calls
from lora_rm.model.reward_model import unwrap
from lora_rm.records import Encoded
from tests.model.test_parity import assert_same, ours, sequences_for, stock
from tests.tiny import make_model

pytestmark = pytest.mark.slow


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


def test_a_cpu_keeps_exact_products(backbone):
    asked, exact = (ours(make_model(backbone, **each).train()) for each in ({"train.products": "int8"}, {}))
    assert_same(asked, exact, tolerance=0)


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
    assert re.search("fused layers.*stock", caplog.text)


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
