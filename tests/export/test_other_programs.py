"""The code on the cards and in the manual, run as it stands in the programs that it is for."""

import re
from contextlib import chdir
from pathlib import Path

import numpy as np
import pytest
import torch
from tokenizers import processors

import lora_rm
from lora_rm.artifacts.card import write_card
from lora_rm.artifacts.manifest import read_manifest, write_manifest
from lora_rm.artifacts.readout import Readout
from lora_rm.model.saving import save_adapter
from tests import tiny

pytestmark = pytest.mark.slow
PROMPT, RESPONSES = "What is 2 + 2?", ["4", "5"]
PAGE = Path(__file__).parents[2] / "docs/other-programs.md"


def examples(file):
    """By the program that each is for."""
    text = file.read_text("utf-8").split("## In other programs")[-1]
    blocks = re.findall(r"```python\n(.*?)```", text, re.DOTALL)
    return {re.search("pipeline|CrossEncoder|vllm|peft", block)[0]: block for block in blocks}


def run(code, folder):
    with chdir(folder):
        exec(code, names := {})
    return names


def rewards_of(code, folder):
    return np.array([float(each) for each in run(code, folder)["rewards"]])


def ours(folder):
    return np.array(lora_rm.load(folder).score(PROMPT, RESPONSES))


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    """As wide as a block of 4-bit weights, with a tokenizer that adds a start token, as Llama's does."""
    root, sizes = tmp_path_factory.mktemp("bases"), {"hidden_size": 64, "num_hidden_layers": 2}
    found = {name: tiny.make_backbone(root / name, name, **sizes) for name in ("llama", "bert")}
    tokenizer = tiny.make_tokenizer()
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A", pair="<s> $A <s> $B", special_tokens=[("<s>", 0)]
    )
    tokenizer.save_pretrained(found["llama"])
    return found


def adapter_with_card(folder, base, offset=0.0, **settings):
    tiny.make_adapter(folder, base, **settings)
    write_manifest(folder, manifest := read_manifest(folder).model_copy(update={"offset": offset}))
    write_card(folder, manifest)
    return folder


@pytest.mark.parametrize(("name", "offset"), [("llama", 0.0), ("bert", -1.5)])
def test_a_merged_folder(bases, tmp_path, name, offset):
    adapter = adapter_with_card(tmp_path / "adapter", bases[name], offset)
    merged = lora_rm.merge_adapters(adapter, tmp_path / "merged", dtype="float32").folder
    expected, code = ours(adapter), examples(merged / "README.md")
    assert np.ptp(expected) > 1e-3
    for program in ("pipeline", "CrossEncoder"):
        assert rewards_of(code[program], merged) == pytest.approx(expected, abs=2e-5)
    for folder, count in ((adapter, 1), (merged, 2)):
        use = (folder / "README.md").read_text("utf-8").split("## In other programs")[0]
        found = [rewards_of(each, folder) for each in re.findall(r"```python\n(.*?)```", use, re.DOTALL)]
        assert np.array(found) == pytest.approx(np.tile(expected, (count, 1)), abs=2e-5)
    check = re.search(
        r"prompt `(.*)`, the response `(.*)` gets about (\S+)\.", (merged / "README.md").read_text("utf-8")
    )
    assert lora_rm.load(merged).score(check[1], [check[2]]) == pytest.approx([float(check[3])], abs=1e-3)
    if name == "bert":
        return
    on_page = examples(PAGE)
    assert all(on_page[program] == text.replace('"."', '"merged"') for program, text in code.items())
    # What the card warns of.
    pairs = [{"text": PROMPT, "text_pair": each} for each in RESPONSES]
    wrong = [each["score"] for each in run(code["pipeline"], merged)["classify"](pairs)]
    assert np.abs(wrong - expected).max() > 0.01
    wrong = run(code["CrossEncoder"], merged)["model"].predict([(PROMPT, each) for each in RESPONSES])
    assert np.abs(wrong - expected).max() > 0.01


@pytest.mark.parametrize(
    ("name", "quantization", "tolerance"),
    [("llama", "nf4", 1e-4), ("llama", "none", 1e-4), ("llama", "int8", 0.02), ("bert", "fp4", 1e-4)],
)
def test_an_adapter_in_peft(bases, tmp_path, monkeypatch, name, quantization, tolerance):
    # On a CPU that has them, bitsandbytes would compute in bfloat16.
    monkeypatch.setattr("bitsandbytes.nn.modules.has_avx512bf16", lambda: False)
    adapter = adapter_with_card(tmp_path / "adapter", bases[name], **{"model.quantization": quantization})
    expected, code = ours(adapter), examples(adapter / "README.md")["peft"]
    assert rewards_of(code, adapter) == pytest.approx(expected, abs=tolerance)
    if quantization == "nf4":
        unquantized = re.sub(r"quantization_config=.*?\),", "", code, flags=re.DOTALL)
        assert np.abs(rewards_of(unquantized, adapter) - expected).max() > 0.01


@pytest.mark.parametrize(("name", "layers"), [("gemma3", None), ("qwen3_5", None), ("gemma3", 2)])
def test_a_multimodal_base_in_peft(backbone_of, tmp_path, name, layers):
    settings = {"model.quantization": "none", "model.layers": layers}
    adapter = adapter_with_card(tmp_path / "adapter", backbone_of(name), **settings)
    assert rewards_of(examples(adapter / "README.md")["peft"], adapter) == pytest.approx(
        ours(adapter), abs=1e-4
    )


def test_no_code_is_given_for_a_base_that_has_no_classifier(backbone_of, tmp_path):
    assert examples(adapter_with_card(tmp_path / "adapter", backbone_of("gemma4")) / "README.md") == {}


def test_attributes_in_peft(bases, tmp_path):
    settings = {"data.columns.attributes": ["a", "b"], "model.quantization": "none"}
    model = tiny.make_model(bases["llama"], **settings)
    model.head.readout = Readout(attributes=["a", "b"], mix={"a": 1, "b": -0.5})
    write_card(tmp_path, save_adapter(model, tmp_path))
    with torch.no_grad():
        found = rewards_of(examples(tmp_path / "README.md")["peft"], tmp_path)
    assert found == pytest.approx(ours(tmp_path), abs=1e-4)


def test_no_code_is_given_where_it_would_be_wrong(adapter, tmp_path):
    write_card(tmp_path, read_manifest(adapter).model_copy(update={"pooling": "mean"}))
    assert examples(tmp_path / "README.md") == {}
    assert "peft alone" in (tmp_path / "README.md").read_text("utf-8")
