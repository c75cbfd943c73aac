"""Mixtures of experts from training to plain transformers, and those that an earlier release stored."""

import json
import shutil
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

import lora_rm
from lora_rm.model.experts import has_quantized_experts
from tests import mixtures, tiny
from tests.export.plain import (
    PROMPT,
    RESPONSES,
    assert_same,
    merged_scores,
    our_scores,
    scores_without_a_classifier,
)
from tests.export.test_chain import train
from tests.fixtures import make

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_report")]


# test_chain.py takes each architecture in NF4, as transformers saves it.
@pytest.mark.parametrize(("name", "kind"), [("mixtral", "int8"), ("qwen3_5_moe_text", "fp4")])
def test_a_published_layout_trains_merges_and_opens_in_plain_transformers(tmp_path, monkeypatch, name, kind):
    monkeypatch.setattr("lora_rm.artifacts.weights._PIECE_VALUES", 7000)
    base = mixtures.publish(tmp_path / "base", name)
    model = train(tmp_path / "run", base, {"model.quantization": kind})
    assert has_quantized_experts(model)
    expected = lora_rm.Scorer.of(model).score(PROMPT, RESPONSES)

    merged = lora_rm.merge_adapters(tmp_path / "run", tmp_path / "merged", dtype="float32")
    assert merged.drift.largest < 1e-4
    plain = merged_scores if model.architecture.has_stock_classifier else scores_without_a_classifier
    assert_same(plain(merged.folder), expected)
    assert_same(our_scores(merged.folder), expected)


def test_a_merge_onto_the_original_keeps_the_experts_as_they_were(backbone_of, tmp_path):
    base = backbone_of("qwen3_moe")
    adapter = tiny.make_adapter(tmp_path / "adapter", base)
    lora_rm.merge_adapters(adapter, tmp_path / "merged", onto="original", dtype="float32", verify=False)
    merged, published = (load_file(path / "model.safetensors") for path in (tmp_path / "merged", base))
    keys = [key for key in published if ".experts." in key]
    assert len(keys) == 48
    assert all(torch.equal(merged[key], published[key]) for key in keys)


def test_a_merge_is_refused_if_its_experts_fit_neither_memory_nor_disk(backbone_of, tmp_path, monkeypatch):
    adapter = tiny.make_adapter(tmp_path / "adapter", backbone_of("qwen3_moe"))
    free = iter([10**9, 1000])  # Before the weights are written, and after.
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=next(free)))
    monkeypatch.setattr("lora_rm.export.verify.free_memory", lambda _: 200_000)
    with pytest.raises(lora_rm.VerificationError, match=r"disk.*--no-verify"):
        lora_rm.merge_adapters(adapter, tmp_path / "merged", dtype="float32")
    assert not (tmp_path / "merged").exists()


@pytest.fixture
def old(tmp_path):
    """A run in NF4 from before experts were quantized, with the rewards that it gave."""
    return make.unpack("v1_mixture", tmp_path)


def assert_as_stored(old, folder):
    stored = json.loads((old / "expected.json").read_bytes())["run"]["rewards"]
    assert_same(lora_rm.load(folder).score(make.PROMPT, make.RESPONSES), stored, 1e-3)


def test_an_earlier_adapter_scores_and_merges_with_its_plain_experts(old, caplog):
    assert_as_stored(old, old / "run")
    assert_as_stored(old, lora_rm.merge_adapters(old / "run", old / "merged", dtype="float32"))
    assert [record for record in caplog.records if record.levelname == "WARNING"] == []


@pytest.mark.parametrize("lost", [["adapter", "summary.json"], ["checkpoints"]], ids=["stopped", "finished"])
def test_an_earlier_run_resumes_with_its_plain_experts(old, lost):
    for path in (old / "run" / name for name in lost):
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    with pytest.raises(lora_rm.ConfigError, match="quantize_experts was false"):
        lora_rm.train(output=old / "run", resume=True, settings={"model.quantize_experts": True})
    lora_rm.train(output=old / "run", resume=True)
    assert_as_stored(old, old / "run")


def test_a_run_that_starts_from_an_earlier_adapter_keeps_its_plain_experts(old):
    adapter, events = (old / "run/adapter").rename(old / "alone"), []
    settings = {"train.start_from": adapter, "train.max_steps": 1}
    lora_rm.train(data=tiny.PAIRS, output=old / "next", settings=settings, callbacks=[events.append])
    assert not has_quantized_experts(events[-1].model)
