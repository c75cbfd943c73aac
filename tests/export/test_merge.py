import itertools
import json
import os
import re
import shutil
import signal
from types import SimpleNamespace

import huggingface_hub
import numpy as np
import pytest
import torch
import yaml
from safetensors.torch import load_file, save_file

import lora_rm
from lora_rm.artifacts.card import write_card
from lora_rm.artifacts.manifest import read_manifest, write_manifest
from lora_rm.export import sample, verify, writing
from tests import tiny
from tests.export.hub import install_hub
from tests.export.plain import assert_same, contents, merged_scores, our_scores
from tests.training.helpers import run

pytestmark = pytest.mark.slow


@pytest.fixture
def copy(adapter, tmp_path):
    return shutil.copytree(adapter, tmp_path / "adapter")


def edit_weights(folder, edit):
    tensors = {key: value.clone() for key, value in load_file(folder / "adapter_model.safetensors").items()}
    edit(tensors)
    save_file(tensors, folder / "adapter_model.safetensors")


def test_the_default_is_bfloat16_with_an_fp32_head(cli, adapter, backbone, pairs_file, tmp_path):
    before = contents(adapter) | contents(backbone)
    result = cli("merge-adapters", adapter, "--output", tmp_path / "out", "--data", pairs_file)
    assert result.code == 0, result.err
    assert re.search(r"on 48 responses.*Flipped pairs: \d+ of 24.*Memory", result.out, re.DOTALL)
    tensors = load_file(tmp_path / "out" / "model.safetensors")
    assert tensors.pop("score.weight").dtype == torch.float32
    assert {tensor.dtype for tensor in tensors.values()} == {torch.bfloat16}
    config = json.loads((tmp_path / "out" / "config.json").read_bytes())
    assert (config["problem_type"], config["dtype"]) == ("regression", "bfloat16")
    assert config["architectures"] == ["LlamaForSequenceClassification"]
    assert config["vocab_size"] == tiny.VOCABULARY
    manifest = read_manifest(tmp_path / "out")
    assert (manifest.kind, manifest.reward_mean, manifest.reward_std) == ("merged", 0.25, 0.5)
    assert all(path.is_file() for path in (tmp_path / "out").iterdir())
    assert contents(adapter) | contents(backbone) == before


def test_the_report_is_what_an_independent_comparison_finds(adapter, tmp_path, monkeypatch):
    monkeypatch.setitem(verify.DRIFT_LIMITS, "bfloat16", 100)
    pairs = [{**one, "rejected": other["chosen"]} for one, other in itertools.combinations(tiny.PAIRS[:8], 2)]
    merged = lora_rm.merge_adapters(adapter, tmp_path / "out", onto="original", data=pairs)
    before, after = (
        np.array([scorer.score(pair["prompt"], [pair["chosen"], pair["rejected"]]) for pair in pairs])
        for scorer in (lora_rm.load(adapter), lora_rm.load(tmp_path / "out"))
    )
    assert merged.drift.largest == pytest.approx(np.abs(after - before).max(), abs=1e-5)
    assert merged.drift.flipped == ((np.diff(before) > 0) != (np.diff(after) > 0)).sum() > 0
    stored = load_file(tmp_path / "out" / "model.safetensors")
    assert merged.merged_bytes == sum(tensor.nbytes for tensor in stored.values())
    assert read_manifest(tmp_path / "out").reward_mean == pytest.approx(after.mean(), abs=1e-5)


def test_onto_original_is_the_usual_merge_and_its_drift_must_be_accepted(cli, adapter, tmp_path, monkeypatch):
    hub = install_hub(monkeypatch, tmp_path / "hub")
    command = [
        "merge-adapters",
        adapter,
        "--output",
        tmp_path / "out",
        "--onto",
        "original",
        "--dtype",
        "fp32",
    ]
    result = cli(*command, "--push-to-hub", "team/rm")
    assert (result.code, "--no-verify" in result.err) == (1, True)
    assert not (tmp_path / "out").exists()
    assert not hub.exists()
    assert cli(*command, "--no-verify").code == 0
    assert_same(merged_scores(tmp_path / "out"), our_scores(adapter, **{"model.quantization": "none"}))


@pytest.mark.parametrize("flags", [(), ("--dtype", "float32")])
def test_a_wrong_merge_fails_and_leaves_nothing(cli, adapter, tmp_path, monkeypatch, flags):
    monkeypatch.setattr("lora_rm.export.base.quantized_weights", lambda *_: set())
    result = cli("merge-adapters", adapter, "--output", tmp_path / "out", *flags)
    assert result.code == 1
    assert re.search("moved.*limit", result.err)
    assert not list(tmp_path.iterdir())


def test_the_default_widens_the_type_and_a_chosen_one_is_held_to_the_limit(
    cli, adapter, tmp_path, monkeypatch
):
    monkeypatch.setitem(verify.DRIFT_LIMITS, "bfloat16", 1e-6)
    merged = lora_rm.merge_adapters(adapter, tmp_path / "wide")
    stored = load_file(merged.folder / "model.safetensors").values()
    assert (merged.dtype, merged.merged_bytes) == ("float32", 4 * sum(tensor.numel() for tensor in stored))
    assert_same(merged_scores(merged.folder), our_scores(adapter))
    result = cli("merge-adapters", adapter, "--output", tmp_path / "out", "--dtype", "bfloat16")
    assert (result.code, "--dtype float32" in result.err, (tmp_path / "out").exists()) == (1, True, False)


def test_the_limit_is_a_share_of_the_deviation_however_large_the_terms(adapter, pairs_file, tmp_path):
    merged = lora_rm.merge_adapters(adapter, tmp_path / "out", dtype="bfloat16", data=pairs_file)
    scorer = lora_rm.load(adapter)
    deviation = np.std([scorer.score(p["prompt"], [p["chosen"], p["rejected"]]) for p in tiny.PAIRS])
    assert scorer.manifest.probes.scale > 1.5 * deviation
    assert merged.drift.limit == pytest.approx(0.1 * deviation, rel=1e-3)


def test_rewards_that_are_all_alike_still_verify(copy, tmp_path):
    write_manifest(copy, read_manifest(copy).model_copy(update={"reward_std": None}))
    data = [{"prompt": "Hello", "completion": "Hi", "label": label} for label in (True, False)]
    merged = lora_rm.merge_adapters(copy, tmp_path / "out", data=data)
    assert (merged.dtype, merged.drift.deviation) == ("float32", pytest.approx(0, abs=1e-6))


def test_a_run_is_verified_on_its_hold_out(backbone, tmp_path, monkeypatch):
    trained = run(backbone, tiny.PAIRS, tmp_path / "run", {"train.max_steps": 2, "data.max_length": 24})
    figures, drift = trained.summary["eval"], lora_rm.merge_adapters(trained, tmp_path / "out").drift
    assert (drift.pairs, drift.responses) == (figures["comparisons"], 2 * figures["comparisons"]) != (2, 4)
    assert drift.deviation == pytest.approx(figures["reward_std"], rel=1e-3)
    assert lora_rm.load(tmp_path / "out").manifest.probes is not None
    monkeypatch.setattr(sample, "_HOLDOUT_CHARACTERS", 1)
    assert lora_rm.merge_adapters(trained, tmp_path / "few").drift.pairs == 1


def test_an_edited_card_survives_a_new_run(backbone, tmp_path):
    adapter = run(backbone, tiny.PAIRS, tmp_path, {"train.max_steps": 1}).adapter
    (adapter / "README.md").write_text("Mine", encoding="utf-8")
    run(backbone, tiny.PAIRS, tmp_path, {"train.max_steps": 1}, overwrite=True)
    assert (adapter / "README.md").read_text("utf-8") == "Mine"
    assert "Held-out accuracy" in (adapter / "README.new.md").read_text("utf-8")


def test_an_edited_card_survives_a_new_merge(adapter, tmp_path):
    def merge(dtype):
        lora_rm.merge_adapters(adapter, tmp_path / "out", dtype=dtype, verify=False, overwrite=True)
        return {file.name: file.read_text("utf-8") for file in (tmp_path / "out").glob("*.md")}

    merge("float16")
    cards = merge("float32")
    assert list(cards) == ["README.md"] and "stored as float32" in cards["README.md"]
    edited = cards["README.md"].replace("# Reward model", "# Our model")
    (tmp_path / "out/README.md").write_text(edited, encoding="utf-8")
    for dtype in ("float16", "bfloat16"):
        cards = merge(dtype)
        assert cards["README.md"] == edited
        assert f"stored as {dtype}" in cards["README.new.md"]
    (tmp_path / "out/README.md").unlink()
    assert list(merge("float16")) == ["README.md"]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_merge_keeps_the_earlier_output(cli, adapter, tmp_path, monkeypatch, number):
    lora_rm.merge_adapters(adapter, tmp_path / "out", verify=False)
    before, merged = contents(tmp_path), writing.merged_tensor

    def interrupt(base, adapters, name, rows):
        if ".2." in name:
            signal.raise_signal(number)
        return merged(base, adapters, name, rows)

    monkeypatch.setattr(writing, "merged_tensor", interrupt)
    assert cli("merge-adapters", adapter, "--output", tmp_path / "out", "--overwrite").code == 1
    assert contents(tmp_path) == before
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


def test_only_an_earlier_export_is_replaced_and_only_when_asked(cli, copy, backbone, tmp_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine" / "notes.txt").write_text("keep", encoding="utf-8")
    lora_rm.merge_adapters(copy, tmp_path / "out", verify=False)
    before = contents(tmp_path) | contents(backbone)
    for output in (copy, copy / "inside", tmp_path, backbone, tmp_path / "mine", tmp_path / "mine/notes.txt"):
        assert cli("merge-adapters", copy, "--output", output, "--overwrite").code == 2
    assert "--overwrite" in cli("merge-adapters", copy, "--output", tmp_path / "out").err
    assert "whole model" in cli("merge-adapters", tmp_path / "out", "--output", tmp_path / "new").err
    assert contents(tmp_path) | contents(backbone) == before
    assert cli("merge-adapters", copy, "--output", tmp_path / "out", "--overwrite", "--no-verify").code == 0


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--dtype", "bflaot16"), "'bfloat16'"),
        (("--onto", "base"), "quantized"),
        (("--weights", "a,b"), "numbers"),
        (("--weights", "1,1"), "2 weights for 1"),
        (("--weights", "nan"), "finite"),
        (("--weights", "0"), "not all"),
        (("--weights=-1",), "from 0 up"),
        (("--data", "missing.jsonl"), "missing.jsonl"),
        (("--push-to-hub", "no spaces/here"), "OWNER/NAME"),
        (("model.name=./gone",), "model.name"),
    ],
)
def test_bad_arguments(cli, adapter, tmp_path, flags, message):
    result = cli("merge-adapters", adapter, "--output", tmp_path / "out", *flags)
    assert result.code == 2
    assert message in result.err
    assert not list(tmp_path.iterdir())


LAYER = "base_model.model.model.layers.0.mlp.up_proj"


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda tensors: tensors.pop("base_model.model.score.weight"), "value head"),
        (lambda tensors: tensors.pop(f"{LAYER}.lora_B.weight"), "LoRA factors"),
        (lambda tensors: [tensors.pop(f"{LAYER}.lora_{part}.weight") for part in "AB"], "lacks"),
        (lambda tensors: tensors.update(extra=torch.ones(1)), "unknown weights"),
        (
            lambda tensors: tensors.update({"base_model.model.score.weight": torch.ones(2, 32)}),
            r"needs \(1, 32\)",
        ),
        (lambda tensors: tensors[f"{LAYER}.lora_B.weight"].fill_(torch.nan), "not finite"),
        (lambda tensors: tensors[f"{LAYER}.lora_B.weight"].mul_(9), "reference rewards"),
    ],
)
def test_a_damaged_adapter_is_refused(copy, tmp_path, edit, message):
    edit_weights(copy, edit)
    with pytest.raises(lora_rm.ModelError, match=message):
        lora_rm.merge_adapters(copy, tmp_path / "out")
    assert list(tmp_path.iterdir()) == [copy]


def test_a_moved_base_is_followed_and_another_one_refused(adapter, backbone, tmp_path):
    other = tiny.make_backbone(tmp_path / "other", seed=1)
    with pytest.raises(lora_rm.ModelError, match="other weights"):
        lora_rm.merge_adapters(adapter, tmp_path / "out", verify=False, settings={"model.name": other})
    moved = shutil.copytree(backbone, tmp_path / "moved")
    lora_rm.merge_adapters(adapter, tmp_path / "out", dtype=torch.float32, settings={"model.name": moved})
    assert_same(merged_scores(tmp_path / "out"), our_scores(adapter))


def test_a_full_disk_is_found_before_writing(adapter, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    with pytest.raises(lora_rm.LoraRMError, match="on disk"):
        lora_rm.merge_adapters(adapter, tmp_path / "out")


@pytest.mark.parametrize("architecture", ["llama", "qwen3_moe"])
def test_a_model_too_large_for_memory_is_verified_from_disk(
    backbone_of, tmp_path, monkeypatch, cli, architecture
):
    adapter = tiny.make_adapter(tmp_path / "adapter", backbone_of(architecture))
    expected = lora_rm.merge_adapters(adapter, tmp_path / "resident").drift.largest
    monkeypatch.setattr(verify.MergeInputs, "adapter_bytes", lambda *_: 0)
    monkeypatch.setattr(verify, "free_memory", lambda _: 200_000)
    result = cli("merge-adapters", adapter, "--output", tmp_path / "out", "--json")
    assert "offloaded" in result.err
    assert json.loads(result.out)["drift"]["largest"] == pytest.approx(expected, abs=1e-6)
    assert sorted(os.listdir(tmp_path / "out")) == sorted(os.listdir(tmp_path / "resident"))  # noqa: PTH208


def test_a_merge_that_cannot_be_verified_needs_a_flag_and_is_checked_on_loading(
    cli, adapter, tmp_path, monkeypatch
):
    monkeypatch.setattr(verify, "free_memory", lambda _: 1000)
    command = ["merge-adapters", adapter, "--output", tmp_path / "out", "--dtype", "float32"]
    result = cli(*command)
    assert (result.code, "--no-verify" in result.err, (tmp_path / "out").exists()) == (1, True, False)
    result = cli(*command, "--no-verify")
    assert "not verified" in result.out
    assert "not measured" in (tmp_path / "out" / "README.md").read_text("utf-8")
    assert read_manifest(tmp_path / "out").probes == read_manifest(adapter).probes


@pytest.mark.parametrize("architecture", ["llama", "bert"])
def test_the_snippets_of_the_cards_run(backbone_of, tmp_path, monkeypatch, architecture):
    adapter = tiny.make_adapter(tmp_path / "adapter", backbone_of(architecture))
    info = {
        "data": {"train": {"comparisons": 1234, "prompts": 600}, "sources": {"secret.jsonl": {}}},
        "metrics": {
            "comparisons": 99,
            "accuracy": 0.75,
            "accuracy_interval": [0.7, 0.8],
            "length_baseline": 0.5,
        },
    }
    manifest = read_manifest(adapter).model_copy(update={"offset": -1.5, "info": info})
    write_manifest(adapter, manifest)
    write_card(adapter, manifest)
    lora_rm.merge_adapters(adapter, tmp_path / "out", dtype="float32")
    expected = lora_rm.load(adapter).score("What is 2 + 2?", ["4", "5"])
    for folder, count in ((adapter, 1), (tmp_path / "out", 2)):
        card = (folder / "README.md").read_text("utf-8")
        assert all(text in card for text in ("1,234 comparisons", "75.0%", "on a local model"))
        assert "base_model" not in yaml.safe_load(card.split("---")[1])
        snippets = re.findall(r"```python\n(.*?)```", card.partition("## In other")[0], re.DOTALL)
        assert len(snippets) == count
        monkeypatch.chdir(folder)
        for snippet in snippets:
            exec(snippet, names := {})
            assert [float(reward) for reward in names["rewards"]] == pytest.approx(expected, abs=1e-5)
    assert "0 of 2 pairs flipped" in card
    assert not any(b"secret" in content for content in contents(tmp_path / "out").values())


def test_push_to_hub(cli, adapter, tmp_path, monkeypatch):
    def push(output, repository, *flags):
        options = ("--output", tmp_path / output, "--push-to-hub", repository, "--no-verify")
        return cli("merge-adapters", adapter, *options, *flags)

    hub = install_hub(monkeypatch, tmp_path / "hub")
    assert push("out", "team/rm").code == 0
    before = contents(hub)
    assert sorted(file.name for file in before) == sorted(file.name for file in (tmp_path / "out").iterdir())
    assert 'name = "team/rm"' in (hub / "team/rm/README.md").read_text("utf-8")

    result = push("again", "team/rm", "--dtype", "float16")
    assert (result.code, "--overwrite" in result.err, contents(hub)) == (2, True, before)
    (tmp_path / "out/notes.txt").write_text("Mine", encoding="utf-8")
    (hub / "team/rm/README.md").write_text("Edited on the Hub", encoding="utf-8")
    assert push("out", "team/rm", "--dtype", "float16", "--overwrite").code == 0
    assert (hub / "team/rm/README.md").read_text("utf-8") == "Edited on the Hub"
    assert "stored as float16" in (hub / "team/rm/README.new.md").read_text("utf-8")
    assert not (hub / "team/rm/notes.txt").exists()

    (hub / "team/weights").mkdir()
    (hub / "team/weights/model.safetensors").write_text("Mine", encoding="utf-8")
    assert (push("early", "team/weights").code, (tmp_path / "early").exists()) == (2, False)
    assert (hub / "team/weights/model.safetensors").read_text("utf-8") == "Mine"

    shutil.copytree(adapter, hub / "team/adapter")
    result = push("other", "team/adapter", "--overwrite")
    assert (result.code, "an adapter" in result.err) == (2, True)

    def refuse(*_, **__):
        raise OSError("401 Unauthorized")

    monkeypatch.setattr(huggingface_hub.HfApi, "upload_folder", refuse)
    result = push("kept", "team/new")
    assert result.code == 1
    assert "hf upload" in result.err
    assert (tmp_path / "kept" / "model.safetensors").exists()


def test_data_is_read_with_the_column_mapping_of_the_run(adapter, tmp_path):
    run = shutil.copytree(adapter, tmp_path / "run" / "adapter").parent
    columns = {"prompt": "x", "chosen": "y", "rejected": "z"}
    settings = {"data": {"train": {"path": "train.jsonl", "columns": columns}}}
    (run / "config.yaml").write_text(yaml.safe_dump(settings), encoding="utf-8")
    rows = [{columns[key]: text for key, text in pair.items()} for pair in tiny.PAIRS[:3]]
    assert lora_rm.merge_adapters(run, run / "merged", data=rows).drift.pairs == 3


def test_long_work_is_not_silent(cli, adapter, pairs_file, tmp_path, monkeypatch):
    monkeypatch.setattr("lora_rm.display.SECONDS_BETWEEN_LINES", 0)
    result = cli("merge-adapters", adapter, "--output", tmp_path / "out", "--data", pairs_file)
    for notice in ("Written: 100%", "Scored with the adapter: 67%", "Scored with the merged model: 100%"):
        assert notice in result.err


def test_an_earlier_export_is_not_replaced_from_inside(adapter, tmp_path, monkeypatch):
    monkeypatch.chdir(lora_rm.merge_adapters(adapter, tmp_path / "out", verify=False).folder)
    with pytest.raises(lora_rm.ConfigError, match="current folder"):
        lora_rm.merge_adapters(adapter, ".", overwrite=True)
