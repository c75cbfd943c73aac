"""Recurrent and convolution layers on a card, with a stand-in for flash-linear-attention."""

import re
import sys
from importlib.machinery import ModuleSpec
from itertools import pairwise
from types import ModuleType

import pytest
import torch
from transformers.models.qwen3_5 import modeling_qwen3_5

from lora_rm.batching.collators import TreeCollator
from lora_rm.model.kernels import delta_rule
from tests.gpu.helpers import distance, flat, host_waits, only_on
from tests.model.test_hybrid import FORKS
from tests.tiny import make_model

pytestmark = [pytest.mark.gpu, pytest.mark.slow]
STOCK_RULE = modeling_qwen3_5.torch_chunk_gated_delta_rule
ON_CARD = {"model.quantization": "none", "model.dtype": "float16"}
PLAIN = {"model.device": "cpu", "model.dtype": "float32", "model.fused": False, "train.packing": "padded"}


def gradient_of(model):
    rewards = model.rewards(model.collator(FORKS))
    (rewards * (16 * torch.arange(len(rewards), device=model.device) - 64)).sum().backward()
    return {name: value.grad for name, value in model.trained_parameters().items()}


@pytest.fixture(scope="module")
def plain_gradients():
    return {}


@pytest.fixture
def error_of(backbone_of, plain_gradients):
    def error(architecture, gradient):
        if architecture not in plain_gradients:
            plain = make_model(backbone_of(architecture), **ON_CARD | PLAIN)
            plain_gradients[architecture] = flat(gradient_of(plain))
        return distance(flat(gradient), plain_gradients[architecture])

    return error


@pytest.mark.parametrize(
    "architecture", [only_on("8.6", "qwen3_5_text", name="qwen3_5"), only_on("7.5", "lfm2", name="lfm2")]
)
def test_a_pass_is_right_and_never_waits_for_the_card(architecture, backbone_of, card, error_of):
    model = make_model(backbone_of(architecture), **ON_CARD)
    assert isinstance(model.collator, TreeCollator) and model.is_fused
    model.checkpoint_blocks(1)
    with host_waits(card) as so_far:
        gradient = gradient_of(model)
        # On a real card, release 0.5.2 of flash-linear-attention waits as it uploads its own indices.
        assert not [site for site in so_far() if "fla" not in site.split("/")]
    assert error_of(architecture, gradient) < 0.02


def chunk_gated_delta_rule(
    q, k, v, g, beta, scale=None, initial_state=None, output_final_state=False, use_qk_l2norm_in_kernel=False,
    use_beta_sigmoid_in_kernel=False, allow_neg_eigval=False, state_v_first=False, cu_seqlens=None,
    cu_seqlens_cpu=None, chunk_indices=None, cp_context=None,
):  # fmt: skip
    """The arguments and shapes of fla/ops/gated_delta_rule/chunk.py, over transformers' own torch code."""
    starts = cu_seqlens_cpu.tolist()
    spans = list(pairwise(starts))
    assert (scale, output_final_state, use_qk_l2norm_in_kernel) == (None, True, True)
    assert q.is_cuda and cu_seqlens.is_cuda and chunk_indices.is_cuda and not cu_seqlens_cpu.is_cuda
    assert q.dtype == k.dtype == v.dtype != torch.float32 == initial_state.dtype
    assert q.shape == k.shape and v.shape[:3] == g.shape == beta.shape == (1, starts[-1], q.shape[2])
    assert initial_state.shape == (len(spans), *q.shape[2:], v.shape[3])
    assert cu_seqlens.tolist() == starts
    chunks = [[run, i] for run, (start, end) in enumerate(spans) for i in range((end - start + 63) // 64)]
    assert chunk_indices.tolist() == chunks
    results = [
        STOCK_RULE(
            *(each[:, start:end].cpu() for each in (q, k, v, g, beta)),
            initial_state=state[None].cpu(),
            output_final_state=True,
            use_qk_l2norm_in_kernel=True,
        )
        for (start, end), state in zip(spans, initial_state, strict=True)
    ]
    outputs, states = zip(*results, strict=True)
    return torch.cat(outputs, 1).to(q.device), torch.cat(states).to(q.device)


def install(monkeypatch, function):
    for name in ("fla", "fla.ops", "fla.ops.gated_delta_rule"):
        module = ModuleType(name)
        module.__spec__, module.chunk_gated_delta_rule = ModuleSpec(name, None), function
        monkeypatch.setitem(sys.modules, name, module)


@pytest.mark.gpu(capability="8.6")
def test_flash_linear_attention_takes_the_runs_of_one_depth_in_one_call(backbone_of, monkeypatch, error_of):
    calls = []

    def counted(*args, **kwargs):
        calls.append(len(kwargs["initial_state"]))
        return chunk_gated_delta_rule(*args, **kwargs)

    install(monkeypatch, counted)
    model = make_model(backbone_of("qwen3_5_text"), **ON_CARD)
    assert isinstance(model.collator, TreeCollator)
    calls.clear()
    assert error_of("qwen3_5_text", gradient_of(model)) < 0.02
    assert max(calls) > 2


class OutOfResources(Exception):
    """As Triton's, which is not a RuntimeError."""


def does_not_compile(*_, **__):
    raise OutOfResources("out of resource: shared memory")


def forgets_the_state(*args, initial_state, **kwargs):
    return chunk_gated_delta_rule(*args, initial_state=0 * initial_state, **kwargs)


def cuts_the_gradient(*args, initial_state, **kwargs):
    return chunk_gated_delta_rule(*args, initial_state=initial_state.detach() + 0 * initial_state, **kwargs)


@pytest.mark.gpu(capability="8.6")
@pytest.mark.parametrize("faulty", [forgets_the_state, cuts_the_gradient])
def test_the_probe_refuses_a_wrong_kernel(faulty, monkeypatch, caplog):
    install(monkeypatch, faulty)
    heads = delta_rule.Heads(1, 16, 2, 16)
    assert delta_rule.choose_kernel(torch.device("cuda", 0), torch.float16, heads) is delta_rule.plain
    assert re.search("gradients.*wrong", caplog.text)


@pytest.mark.gpu(capability="7.5")
def test_a_refused_kernel_is_kept_from_the_stock_layers_too(backbone_of, monkeypatch, caplog):
    install(monkeypatch, does_not_compile)
    monkeypatch.setattr(modeling_qwen3_5, "torch_chunk_gated_delta_rule", does_not_compile)
    model = make_model(backbone_of("qwen3_5_text"), **ON_CARD)
    assert isinstance(model.collator, TreeCollator)
    assert caplog.text.count("Not using flash-linear-attention") == 1
