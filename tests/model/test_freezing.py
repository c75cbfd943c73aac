import re

import pytest
import torch

from lora_rm.errors import ConfigError
from tests.model.test_parity import sequences_for
from tests.tiny import make_model


def with_gradients(model):
    model.zero_grad()
    model.rewards(model.collator(sequences_for(model))).sum().backward()
    return {name for name, value in model.transformer.named_parameters() if value.grad is not None}


def adapters(blocks, parts=("self_attn", "mlp")):
    layers = {"self_attn": ["q", "k", "v", "o"], "mlp": ["gate", "up", "down"]}
    return {
        f"model.layers.{block}.{part}.{layer}_proj.lora_{factor}.default.weight"
        for block in blocks
        for part in parts
        for layer in layers[part]
        for factor in "AB"
    }


NORMS = {f"model.layers.3.{name}_layernorm.weight" for name in ("input", "post_attention")}


@pytest.mark.parametrize(
    ("freeze", "expected"),
    [
        ({"policy": "none"}, adapters(range(4))),
        ({"policy": "bottom", "layers": 1}, adapters([1, 2, 3])),
        ({"policy": "bottom", "layers": 0.5}, adapters([2, 3])),
        ({"policy": "all_but_top", "layers": 1}, adapters([3])),
        ({"policy": "pattern", "patterns": ["*.mlp.*", "*.0.*"]}, adapters([1, 2, 3], ["self_attn"])),
        ({"policy": "backbone"}, set()),
        ({"policy": lambda name, block: block != 2}, adapters([2])),
        (
            {"policy": "bottom", "layers": 3, "train_norms": True},
            adapters([3]) | NORMS | {"model.norm.weight"},
        ),
    ],
)
def test_each_policy_trains_exactly_what_it_says(freeze, expected, backbone):
    model = make_model(backbone, freeze=freeze)
    assert with_gradients(model) == set(model.trained_parameters()) == expected | {"score.weight"}
    assert {name for name, _ in model.transformer.named_parameters() if "lora_" in name} <= expected


def test_gradual_thaws_from_the_top(backbone):
    model = make_model(backbone, freeze={"policy": "gradual", "layers": 3})
    for progress, blocks in [(0, [3]), (0.2, [2, 3]), (0.5, [1, 2, 3]), (1, [1, 2, 3])]:
        model.thaw(progress)
        assert with_gradients(model) == adapters(blocks) | {"score.weight"}


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "bert"])
def test_frozen_blocks_keep_no_graph_and_run_once(architecture, backbone_of):
    model = make_model(backbone_of(architecture), freeze={"policy": "bottom", "layers": 2})
    model.checkpoint_blocks(1)
    calls = []
    for index, block in enumerate(model.blocks):
        first_norm = next(module for module in block.modules() if "Norm" in type(module).__name__)
        first_norm.register_forward_hook(
            lambda _m, _i, out, index=index: calls.append((index, out.requires_grad))
        )
    with_gradients(model)
    assert [index for index, _ in calls] == [0, 1, 2, 3, 2]
    assert calls[:2] == [(0, False), (1, False)]
    assert re.search("2 of 4 blocks.* 0-1", model.describe()[1])


def test_no_dequantized_weight_is_kept_for_the_backward_pass(backbone):
    model = make_model(backbone)
    shapes = set()
    with torch.autograd.graph.saved_tensors_hooks(lambda t: shapes.add(tuple(t.shape)) or t, lambda t: t):
        model.rewards(model.collator(sequences_for(model)))
    assert shapes
    assert not shapes & {(64, 32), (32, 64), (32, 32)}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"freeze": {"policy": "bottom", "layers": 9}}, "has 4 blocks"),
        ({"freeze": {"policy": "pattern", "patterns": ["*.ffn.*"]}}, r"freeze\.patterns.*ffn"),
        ({"lora.targets": ["q_prj"]}, r"'q_proj'\?"),
        ({"lora.targets": ["score"]}, r"lora\.targets.*'score'"),
    ],
)
def test_mistakes_are_named(settings, message, backbone):
    with pytest.raises(ConfigError, match=message):
        make_model(backbone, **settings)
