"""`model.layers`, against stock transformers models whose top blocks are deleted after loading."""

import json
import re
from contextlib import chdir

import numpy as np
import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

import lora_rm
from lora_rm.artifacts.card import write_card
from lora_rm.artifacts.manifest import read_manifest
from lora_rm.errors import ConfigError, ModelError
from lora_rm.model.inference import compute_features, compute_features_by_depth
from lora_rm.model.saving import PROBE_CONVERSATIONS
from tests.export.plain import assert_same, merged_scores, our_scores, plain_scores
from tests.tiny import make_adapter, make_backbone, make_model

EXACT = {"model.quantization": "none"}


def stock_scores(base, adapter, count):
    tokenizer = AutoTokenizer.from_pretrained(adapter)
    model = AutoModelForSequenceClassification.from_pretrained(
        base, num_labels=1, pad_token_id=tokenizer.pad_token_id, attn_implementation="eager"
    )
    blocks = next(
        each for each in model.modules() if isinstance(each, torch.nn.ModuleList) and len(each) == 4
    )
    del blocks[count:]
    return plain_scores(PeftModel.from_pretrained(model, adapter), tokenizer)


@pytest.mark.parametrize("name", ["smollm3", "gemma3_text", "qwen3_5_text", "qwen3_moe", "modernbert"])
def test_the_adapter_and_its_merge_are_the_stock_model_with_fewer_blocks(backbone_of, tmp_path, name):
    base = backbone_of(name)
    adapter = make_adapter(tmp_path / "adapter", base, **EXACT, **{"model.layers": 0.75})
    expected = stock_scores(base, adapter, 3)
    assert_same(our_scores(adapter), expected)
    merged = lora_rm.merge_adapters(adapter, tmp_path / "merged", dtype="float32")
    assert merged.drift.largest < 1e-4
    assert_same(merged_scores(merged.folder), expected)
    written = " ".join(load_file(merged.folder / "model.safetensors"))
    assert set(re.findall(r"\.(?:layers|h)\.(\d+)\.", written)) == {"0", "1", "2"}
    assert [read_manifest(each).layers for each in (adapter, merged.folder)] == [3, None]


def test_the_code_on_the_card_gives_the_rewards_of_a_quantized_adapter(tmp_path, monkeypatch):
    monkeypatch.setattr("bitsandbytes.nn.modules.has_avx512bf16", lambda: False)  # Or it rounds to bfloat16.
    base = make_backbone(tmp_path / "base", "qwen3_5_text", hidden_size=64)  # bitsandbytes needs rows of 64.
    adapter = make_adapter(tmp_path / "adapter", base, **{"model.layers": 3})
    write_card(adapter, read_manifest(adapter))
    blocks = re.findall(r"```python\n(.*?)```", (adapter / "README.md").read_text("utf-8"), re.DOTALL)
    names = {}
    with chdir(adapter):
        exec(next(code for code in blocks if "PeftModel" in code), names)
    expected = lora_rm.load(adapter).score(names["prompt"], names["responses"])
    assert_same(names["rewards"].numpy(), np.array(expected))


@pytest.mark.parametrize(("name", "pooling"), [("lfm2", "last"), ("opt", "mean"), ("bloom", "last")])
def test_one_pass_gives_the_features_of_each_depth(backbone_of, name, pooling):
    settings = {"freeze.policy": "backbone", "model.pooling": pooling}
    model = make_model(backbone_of(name), **settings)
    sequences = model.encoder.encode(PROBE_CONVERSATIONS)
    found = compute_features_by_depth(model, sequences, 64, [1, 3])
    for index, layers in enumerate([1, 3, None]):
        cut = make_model(backbone_of(name), **settings, **{"model.layers": layers})
        assert torch.equal(found[:, index], compute_features_by_depth(cut, sequences, 64, [])[:, 0])
        torch.testing.assert_close(found[:, index], compute_features(cut, sequences, 64))


@pytest.mark.gpu(capability="8.6")
def test_blocks_are_dropped_while_some_wait_in_host_memory(backbone):
    settings = {"freeze.policy": "backbone", "model.dtype": "float32"}
    model = make_model(backbone, **settings, **{"model.host_blocks": 3})
    sequences = model.encoder.encode(PROBE_CONVERSATIONS)
    expected = compute_features(make_model(backbone, **settings, **{"model.layers": 2}), sequences, 64)
    torch.testing.assert_close(compute_features_by_depth(model, sequences, 64, [2])[:, 0], expected)
    model.keep_blocks(2)
    torch.testing.assert_close(compute_features(model, sequences, 64), expected)


def test_the_plan_is_that_of_a_backbone_with_so_few_blocks(backbone, tmp_path):
    def plan(model, layers=None):
        found = lora_rm.plan(model=model, memory="8GB", settings={"model.layers": layers})
        return json.dumps(found).replace(str(model), "")

    assert plan(backbone, 2) == plan(make_backbone(tmp_path, num_hidden_layers=2)) != plan(backbone)


def test_the_depth_is_fixed_once_trained(backbone, adapter, tmp_path):
    two = make_adapter(tmp_path / "two", backbone, **{"model.layers": 2})
    assert_same(our_scores(two, **{"model.layers": 0.5}), our_scores(two))
    for folder, layers in ((two, 3), (two, 1.0), (adapter, 2)):
        with pytest.raises(ConfigError, match=r"model\.layers.*fixed"):
            our_scores(folder, **{"model.layers": layers})
    with pytest.raises(ModelError, match=r"differ in model\.layers"):
        lora_rm.merge_adapters([two, adapter], tmp_path / "mean")


def test_a_reward_model_that_loses_blocks_loses_its_head(adapter, tmp_path):
    merged = lora_rm.merge_adapters(adapter, tmp_path / "merged", verify=False).folder
    assert make_model(merged, **{"model.layers": 1.0}).has_stored_head
    assert not make_model(merged, **{"model.layers": 3}).has_stored_head


def test_a_language_models_adapter_is_cut_too(backbone, tmp_path):
    lora = LoraConfig(task_type="CAUSAL_LM", r=2, init_lora_weights=False)
    stock = get_peft_model(AutoModelForCausalLM.from_pretrained(backbone), lora)
    stock.save_pretrained(tmp_path)
    model = lora_rm.RewardModel.from_pretrained(tmp_path, EXACT | {"model.layers": 2})
    del stock.get_base_model().model.layers[2:]
    sequence = model.encoder.encode(PROBE_CONVERSATIONS)[0]
    expected = stock.get_base_model().model(torch.tensor([sequence.ids.tolist()]))[0][:, -1]
    torch.testing.assert_close(compute_features(model, [sequence], 64), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("name", "layers", "message"),
    [
        ("llama", 5, "has 4 blocks"),
        ("llama", 0, "greater than 0"),
        ("llama", 2.5, "fraction"),
        ("llama", True, "model.layers"),
        ("gemma4", 2, "gemma4"),
    ],
)
def test_a_depth_that_cannot_be_had_is_refused(backbone_of, name, layers, message):
    with pytest.raises(ConfigError, match=message):
        make_model(backbone_of(name), **{"model.layers": layers})
