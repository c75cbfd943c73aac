"""The planner's estimates for recurrent and convolution layers, against real steps."""

import pytest
import torch

from lora_rm.config.loading import load_config
from lora_rm.diagnostics.memory_check import compare_with_plan, peak_growth, random_sequences
from lora_rm.diagnostics.shapes import write_shape
from lora_rm.model.reward_model import build_model
from lora_rm.planning.memory import scoring_bytes

pytestmark = pytest.mark.slow
QWEN3_5 = {"model_type": "qwen3_5_text", "num_hidden_layers": 4}
LFM2 = {
    "model_type": "lfm2",
    "num_hidden_layers": 4,
    "full_attn_idxs": [2],
    "block_auto_adjust_ff_dim": False,
}
SMALL = {
    "qwen3_5": QWEN3_5
    | {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
    | {"linear_key_head_dim": 32, "linear_value_head_dim": 32},
    "lfm2": LFM2,
}
# Four blocks as wide as those of Qwen3.5-9B and LFM2-1.2B, with a table small enough not to hide them.
WIDE = {
    "qwen3_5": ("8b", QWEN3_5 | {"num_attention_heads": 16, "num_key_value_heads": 4, "head_dim": 256}),
    "lfm2": ("1b", LFM2),
}


def build(folder, shape, changes, settings=None):
    name = write_shape(shape, folder, weights=False, vocab_size=512, **changes) / "config.json"
    return build_model(load_config(None, {"model.name": name}, settings))


def assert_within_the_plan(model, length):
    for checkpointed in (0, 4):
        plan, measured = compare_with_plan(model, length, checkpointed)
        assert plan.peak_bytes == pytest.approx(measured, rel=0.15), checkpointed
    batch = model.collator(random_sequences(model, [length, length], shared=1))
    measured = peak_growth(torch.no_grad()(lambda: model.rewards(batch)), model.device)
    assert scoring_bytes(plan.footprint, 2 * length, length) == pytest.approx(measured, rel=0.25)


@pytest.mark.parametrize("architecture", SMALL)
def test_memory_on_a_cpu(architecture, tmp_path):
    assert_within_the_plan(build(tmp_path, "tiny", SMALL[architecture]), 256)


def test_memory_of_the_stock_layers(tmp_path):
    model = build(tmp_path, "tiny", SMALL["qwen3_5"], {"model.fused": False, "train.packing": "padded"})
    plan, measured = compare_with_plan(model, 256, 0)
    assert plan.peak_bytes == pytest.approx(measured, rel=0.15)


@pytest.mark.gpu(capability="8.6", values=False)
@pytest.mark.parametrize("architecture", WIDE)
def test_memory_on_a_card(architecture, tmp_path):
    assert_within_the_plan(build(tmp_path, *WIDE[architecture]), 2048)
