"""A mixture of experts on a card: its values, the host's waits, and its memory at full size."""

import pytest

import lora_rm
from tests import mixtures, tiny
from tests.export.plain import PROMPT, RESPONSES, assert_same, merged_scores
from tests.gpu.helpers import distance, flat, host_waits

pytestmark = [pytest.mark.gpu(capability="8.6"), pytest.mark.slow]


def rewards_and_gradients(model):
    rewards = model.rewards(model.collator(model.encoder.encode(mixtures.CONVERSATIONS)))
    (rewards[::2] - rewards[1::2]).sum().backward()
    return rewards, flat({name: value.grad for name, value in model.trained_parameters().items()})


@pytest.mark.parametrize(("kind", "dtype", "tolerance"), [("nf4", "float32", 1e-3), ("int8", "float16", 0.1)])
def test_the_card_gives_what_the_cpu_does(tmp_path, caplog, kind, dtype, tolerance):
    base = mixtures.publish(tmp_path / "base", "qwen3_moe")
    adapter = tiny.make_adapter(
        tmp_path / "adapter", base, **{"model.quantization": kind, "model.device": "cpu"}
    )
    expected = rewards_and_gradients(lora_rm.RewardModel.from_pretrained(adapter, {"model.device": "cpu"}))
    model = lora_rm.RewardModel.from_pretrained(adapter, {"model.device": "cuda", "model.dtype": dtype})
    model.checkpoint_blocks(2)
    for found, reference in zip(rewards_and_gradients(model), expected, strict=True):
        assert distance(found, reference) < tolerance
    assert "one by one" not in caplog.text


def test_a_merge_on_the_card_keeps_the_rewards(backbone_of, tmp_path):
    adapter = tiny.make_adapter(tmp_path / "adapter", backbone_of("qwen3_moe"), **{"model.dtype": "float32"})
    lora_rm.merge_adapters(adapter, tmp_path / "merged", dtype="float32", verify=False)
    scorer = lora_rm.load(adapter, settings={"model.dtype": "float32"})
    assert scorer.models[0].device.type == "cuda"
    assert_same(merged_scores(tmp_path / "merged"), scorer.score(PROMPT, RESPONSES), 1e-3)


def test_the_host_waits_once_a_layer_and_never_in_the_backward_pass(card, backbone_of):
    model = tiny.make_model(backbone_of("qwen3_moe"))
    batch = model.collator(model.encoder.encode(mixtures.CONVERSATIONS))
    model.rewards(batch).sum().backward()
    with host_waits(card) as waits:
        rewards = model.rewards(batch)
        assert waits().total() == len(model.blocks)
        rewards.sum().backward()
        assert waits().total() == len(model.blocks)
