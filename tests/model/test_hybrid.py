"""Recurrent and convolution layers over a tree, against one sequence at a time."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import lora_rm
from lora_rm.batching.collators import PaddedCollator, TreeCollator
from lora_rm.batching.tree import build_tree
from lora_rm.errors import ModelError
from lora_rm.model import device
from lora_rm.model.kernels import delta_rule as rule
from lora_rm.model.kernels.chains import CHUNK, Chains, Step
from lora_rm.model.kernels.convolution import convolve
from lora_rm.records import Encoded
from tests.gpu.helpers import Operators, distance
from tests.model import test_parity
from tests.model.test_parity import assert_same, ours, stock
from tests.tiny import ARCHITECTURES, make_backbone, make_model

pytestmark = pytest.mark.slow

CPU = torch.device("cpu")
UNQUANTIZED = {"model.quantization": "none"}
HEADS = rule.Heads(keys=2, key_width=4, values=4, value_width=6)


def branching(*branches):
    """For each (shared, length), a sequence that has its first `shared` tokens from the one before."""
    generator, sequences = np.random.default_rng(0), [Encoded(np.empty(0, np.int32))]
    for number, (shared, length) in enumerate(branches):
        own = generator.integers(100, 400, length - shared)
        own[:1] = 10 + number
        sequences.append(Encoded(np.concatenate([sequences[-1].ids[:shared], own]).astype(np.int32), 1))
    return sequences[1:]


# Forks inside a chunk, between two, one token apart and at the root; a duplicate, a prefix, a single token.
FORKS = branching(
    (0, 140),
    (130, 135),
    (128, 150),
    (64, 66),
    (65, 67),
    (63, 64),
    (64, 64),
    (40, 40),
    (1, 3),
    (0, 70),
    (0, 1),
)


def token_by_token(mixed, gates):
    query, key, value = F.silu(mixed).split(HEADS.widths, 1)
    query, key = (x.unflatten(1, (HEADS.keys, 1, -1)).repeat_interleave(2, 1) for x in (query, key))
    query, key = (x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt() for x in (query, key))
    state, outputs = mixed.new_zeros(HEADS.values, HEADS.key_width, HEADS.value_width), []
    for q, k, v, g, beta in zip(
        query,
        key,
        value.unflatten(1, (HEADS.values, 1, -1)),
        *gates[..., None, None].chunk(2, 1),
        strict=True,
    ):
        state = state * g.exp()
        state = state + k.mT @ (beta * (v - k @ state))
        outputs.append(q @ state)
    return torch.stack(outputs)[:, :, 0] / HEADS.key_width**0.5


def assert_follows_each_path(tree, over_tree, over_sequence, inputs, weights=()):
    """In outputs and gradients. The reference is computed in fp64."""
    output = over_tree(*inputs)
    found = torch.cat([output[path] for path in tree.paths])
    expected = torch.cat([over_sequence(*(x[path].double() for x in inputs)) for path in tree.paths])
    dy = torch.randn_like(found)
    results = ([y, *torch.autograd.grad(y, [*inputs, *weights], dy.to(y.dtype))] for y in (found, expected))
    assert max(map(distance, *results)) < 2e-5


@pytest.mark.parametrize(("chunks", "decay"), [(1, 0.02), (3, 0.02), (100, 0.02), (4, 20.0)])
def test_the_delta_rule_follows_the_recurrence(chunks, decay, monkeypatch):
    monkeypatch.setattr(rule, "group_chunks", lambda *_: chunks)
    torch.manual_seed(0)
    tree = build_tree(FORKS)
    mixed, (g, beta) = (
        torch.randn(len(tree.ids), sum(HEADS.widths)),
        torch.rand(2, len(tree.ids), HEADS.values),
    )
    inputs = [mixed.requires_grad_(), torch.cat([-decay * g**4, beta], 1).requires_grad_()]
    chains = Chains(tree.depth, CPU)
    assert_follows_each_path(tree, lambda *x: rule.delta_rule(*x, HEADS, chains), token_by_token, inputs)


@pytest.mark.parametrize("window", [1, 3, 4])
@pytest.mark.parametrize("sequences", [FORKS, FORKS[-1:]], ids=["forks", "one token"])
def test_the_convolution_reads_ancestors(window, sequences):
    torch.manual_seed(0)
    tree, layer = build_tree(sequences), torch.nn.Conv1d(5, 5, window, groups=5)

    def alone(x):
        return F.conv1d(F.pad(x.T, (window - 1, 0)), layer.weight.double(), layer.bias.double(), groups=5).T

    inputs = [torch.randn(len(tree.ids), 5, requires_grad=True)]
    chains = Chains(tree.depth, CPU)
    assert_follows_each_path(tree, lambda x: convolve(layer, x, chains), alone, inputs, [*layer.parameters()])


def test_the_gradients_of_many_branches_are_summed_in_fp32():
    """In bfloat16, a running sum of equal terms stops growing at 256 of them."""
    depth = np.array([*range(CHUNK + 2), *[CHUNK + 1] * 599])
    heads, layer = rule.Heads(1, 4, 1, 4), torch.nn.Conv1d(12, 12, 3, groups=12, bias=False)
    torch.manual_seed(0)
    x, gradients = torch.randn(CHUNK + 2, 12).bfloat16()[depth], []
    for dtype in (torch.bfloat16, torch.float32):
        chains, leaf = Chains(depth, CPU), x.to(dtype).detach().requires_grad_()
        gates = torch.tensor([-0.01, 0.1]).expand(len(x), 2)
        rule.delta_rule(convolve(layer, leaf, chains), gates, heads, chains)[CHUNK + 1 :].sum().backward()
        gradients.append(leaf.grad[: CHUNK + 1])
    assert distance(*gradients) < 0.03


@pytest.fixture
def forks(monkeypatch):
    monkeypatch.setattr(test_parity, "sequences_for", lambda _: FORKS)


def read_the_tree_as_one_sequence(patch):
    patch.setattr(
        "lora_rm.model.kernels.attention.Chains", lambda d, device: Chains(np.arange(len(d)), device)
    )


def give_a_branch_the_wrong_state(patch):
    right = Step.initial_states
    patch.setattr(Step, "initial_states", lambda step, final: right(step, final.roll(1, 0)))


def cut_the_gradient_of_the_state(patch):
    right = Step.initial_states
    patch.setattr(Step, "initial_states", lambda step, final: right(step, final.detach() + 0 * final))


DELTA_FAULTS = [read_the_tree_as_one_sequence, give_a_branch_the_wrong_state, cut_the_gradient_of_the_state]


@pytest.mark.usefixtures("forks")
@pytest.mark.parametrize(
    ("architecture", "faults"),
    [("qwen3_5_text", DELTA_FAULTS), ("qwen3_5_moe", DELTA_FAULTS[:1]), ("lfm2", DELTA_FAULTS[:1])],
)
def test_a_forked_tree_equals_stock_peft_and_a_leak_would_show(architecture, faults, backbone_of, tmp_path):
    model = make_model(backbone_of(architecture), **UNQUANTIZED)
    assert isinstance(model.collator, TreeCollator) and model.is_fused
    expected = stock(model, tmp_path)
    assert_same(ours(model), expected)
    for fault in faults:
        with pytest.MonkeyPatch.context() as patch:
            fault(patch)
            found = ours(model)
        with pytest.raises(AssertionError):
            assert_same(found, expected, tolerance=1e-2)
    model.checkpoint_blocks(4)
    assert_same(ours(model), expected)


@pytest.mark.parametrize("architecture", ["qwen3_5_text", "lfm2"])
@pytest.mark.parametrize(
    "settings", [{"model.fused": False}, {"lora.dora": True, "freeze.train_norms": True}], ids=str
)
def test_the_tree_needs_no_fused_layer(architecture, settings, backbone_of, tmp_path):
    model = make_model(backbone_of(architecture), **UNQUANTIZED, **settings)
    assert isinstance(model.collator, TreeCollator)
    assert_same(ours(model), stock(model, tmp_path))


@pytest.mark.parametrize("architecture", ["qwen3_5_moe", "lfm2"])
def test_the_probe_on_loading_catches_a_leak(architecture, backbone_of, monkeypatch):
    """At a card's length, over which a leak fades, and in bfloat16, which has the widest tolerance."""
    monkeypatch.setattr(device, "CPU", replace(device.CPU, probe_tokens=device.PLANNED_GPU.probe_tokens))
    base, settings = backbone_of(architecture), {"model.dtype": "bfloat16"}
    assert isinstance(make_model(base, **settings).collator, TreeCollator)
    read_the_tree_as_one_sequence(monkeypatch)
    assert isinstance(make_model(base, **settings).collator, PaddedCollator)


@pytest.mark.parametrize(
    ("architecture", "mixer", "adapted"),
    [
        ("qwen3_5_text", "linear_attn", {"in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b", "out_proj"}),
        ("lfm2", "conv", {"in_proj", "out_proj"}),
    ],
)
def test_a_hybrid_layer_adapts_its_projections_and_computes_each_node_once(
    architecture, mixer, adapted, backbone_of
):
    model, seen = make_model(backbone_of(architecture)), []
    trained = [name.split(f".0.{mixer}.")[1] for name in model.trained_parameters() if f".0.{mixer}." in name]
    assert {name.partition(".")[0] for name in trained} == adapted

    batch = model.collator(FORKS)
    expected, twin = model.rewards(batch), copy.deepcopy(model)
    for name in adapted:
        layer = model.blocks[0].get_submodule(f"{mixer}.{name}")
        layer.register_forward_hook(lambda _layer, _inputs, output: seen.append(output.shape[:2]))
    torch.testing.assert_close(model.rewards(batch), expected, atol=1e-5, rtol=0)
    assert seen == [(1, TreeCollator().cost(FORKS))] * len(adapted)

    for parameter in model.parameters():
        parameter.data.zero_()
    torch.testing.assert_close(twin.rewards(batch), expected)


@pytest.mark.parametrize("architecture", ["qwen3_5_text", "lfm2"])
def test_the_unwrapped_classifier_takes_left_padding_and_a_cache(architecture, backbone_of):
    model = make_model(backbone_of(architecture))
    classifier, ids = lora_rm.unwrap(model), torch.tensor(FORKS[0].ids[:20])[None].long()
    expected = model(ids)
    padded = classifier(F.pad(ids, (3, 0), value=7), attention_mask=F.pad(torch.ones_like(ids), (3, 0)))
    torch.testing.assert_close(padded.logits[:, 0], expected, atol=1e-5, rtol=0)
    with torch.no_grad():
        cache = classifier(ids[:, :9], use_cache=True).cache
        torch.testing.assert_close(
            classifier(ids[:, 9:], cache=cache).logits[:, 0], expected, atol=1e-5, rtol=0
        )


def test_an_unknown_hybrid_is_padded_and_right(tmp_path, monkeypatch):
    """Its layers are of the same kind as Qwen3.5's, in a class that we do not know."""
    monkeypatch.setitem(ARCHITECTURES, "qwen3_next", ARCHITECTURES["qwen3_5_moe"]["text_config"])
    model = make_model(make_backbone(tmp_path / "base", "qwen3_next"), **UNQUANTIZED)
    assert isinstance(model.collator, PaddedCollator)
    assert "linear_attention" in model.architecture.tree_obstacle
    assert_same(ours(model), stock(model, tmp_path / "adapter"))


def test_new_tokens_are_refused_where_a_second_table_would_lack_them(backbone_of):
    with pytest.raises(ModelError, match=r"Leave out model\.new_tokens"):
        make_model(backbone_of("gemma4"), **{"model.new_tokens": ["<verdict>"]})


def test_a_tree_is_never_handed_to_the_stock_layer(backbone_of):
    layer = make_model(backbone_of("lfm2")).blocks[0].conv
    with pytest.raises(ModelError, match="seq_idx"):
        layer(hidden_states=torch.zeros(1, 3, 32), tree_layout=object(), seq_idx=torch.zeros(1, 3))


def test_launches_do_not_grow_with_the_number_of_responses(monkeypatch):
    monkeypatch.setitem(rule._GROUP_SIZE, "cpu", rule._GROUP_SIZE["cuda"])

    def launches(responses):
        # Each leaves the one before at another token.
        tree = build_tree(branching((0, 250), *((70 + i, 250) for i in range(responses - 1))))
        mixed = torch.ones(len(tree.ids), sum(HEADS.widths), requires_grad=True)
        gates = torch.zeros(len(tree.ids), 2 * HEADS.values)
        with Operators() as seen:
            rule.delta_rule(mixed, gates, HEADS, Chains(tree.depth, CPU)).sum().backward()
        return seen.counts.total()

    assert launches(40) <= 1.1 * launches(20)
