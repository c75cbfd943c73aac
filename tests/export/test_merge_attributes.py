"""Merging models that have attributes or scales."""

import json
import re
from contextlib import chdir

import numpy as np
import pytest
import torch
from scipy.special import expit
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import lora_rm
from lora_rm.artifacts.card import write_card
from lora_rm.artifacts.manifest import read_manifest
from lora_rm.artifacts.readout import Readout
from lora_rm.config.loading import load_config
from lora_rm.export import writing
from lora_rm.model.reward_model import build_model
from tests.attributes import (
    NAMES,
    OFFSETS,
    OTHER_MIX,
    OTHER_WEIGHTS,
    READOUT,
    SLOPES,
    WEIGHTS,
    column,
    make_adapter,
    peft_outputs,
)
from tests.export.plain import PROMPT, RESPONSES, assert_same, merged_scores, plain_outputs
from tests.training.helpers import write_rows

pytestmark = pytest.mark.slow
AUC = {"source": "/private/thumbs.jsonl", "attribute": None, "kind": "good_bad", "labels": 40}
AUC |= {"metric": "auc", "auc": 0.875, "auc_interval": [0.75, 0.95]}
SPEARMAN = {"source": "/private/rubric.csv", "attribute": "helpful", "kind": "rating", "labels": 30}
SPEARMAN |= {"metric": "spearman", "spearman": 0.625}
METRICS = {"comparisons": 0, "accuracy": None, "labels": [AUC, SPEARMAN]}


def merge(model, output, **options):
    return lora_rm.merge_adapters(model, output, dtype="float32", **options)


def merged_outputs(folder):
    model = AutoModelForSequenceClassification.from_pretrained(folder)
    return plain_outputs(model, AutoTokenizer.from_pretrained(folder))


@pytest.fixture(scope="module")
def folder(tmp_path_factory, backbone):
    return make_adapter(tmp_path_factory.mktemp("attributes"), backbone, info={"metrics": METRICS})


@pytest.fixture(scope="module")
def raw(folder, backbone):
    return peft_outputs(folder, backbone)


@pytest.fixture(scope="module")
def kept(tmp_path_factory, folder):
    return merge(folder, tmp_path_factory.mktemp("kept") / "merged", keep_attributes=True).folder


@pytest.fixture(scope="module")
def folded(tmp_path_factory, folder):
    return merge(folder, tmp_path_factory.mktemp("folded") / "merged").folder


def test_the_mix_is_folded_into_one_label(folded, raw):
    rewards = (SLOPES * raw) @ WEIGHTS
    assert_same(merged_outputs(folded), rewards[:, None])
    rows = lora_rm.load(folded).details(PROMPT, RESPONSES, normalize=True)
    assert_same(column(rows, "reward"), (rewards - 0.25) / 0.5)
    assert_same(column(rows, "probability"), expit(0.4 + 1.3 * rewards))
    assert "attributes" not in rows[0]
    with pytest.raises(lora_rm.ConfigError, match=r"model\.mix.*--keep-attributes"):
        lora_rm.load(folded, settings=OTHER_MIX)


def test_attributes_are_kept_as_named_labels(kept, raw):
    assert list(json.loads((kept / "config.json").read_bytes())["id2label"].values()) == NAMES
    assert_same(merged_outputs(kept), raw)
    for settings, weights in (({}, WEIGHTS), (OTHER_MIX, OTHER_WEIGHTS)):
        rows = lora_rm.load(kept, settings=settings).details(PROMPT, RESPONSES)
        assert_same(column(rows, "attributes"), OFFSETS + SLOPES * raw)
        assert_same(column(rows, "reward"), (SLOPES * raw) @ weights)


@pytest.mark.parametrize("verify", [True, False])
def test_another_mix_is_folded_and_measured_anew(folder, raw, tmp_path, verify):
    thumbs = [{"prompt": f"{PROMPT} {i}", "completion": r, "label": i < 1} for i, r in enumerate(RESPONSES)]
    data = write_rows(tmp_path / "thumbs.jsonl", thumbs) if verify else None
    merged = merge(folder, tmp_path / "merged", settings=OTHER_MIX, verify=verify, data=data).folder
    assert_same(merged_scores(merged), (SLOPES * raw) @ OTHER_WEIGHTS)
    scorer = lora_rm.load(merged)
    assert (scorer.manifest.readout.attributes, scorer.manifest.temperature) == ([], None)
    assert scorer.manifest.probes is not None
    assert "AUC" not in (merged / "README.md").read_text("utf-8")
    mean = np.mean([scorer.score(row["prompt"], [row["completion"]]) for row in thumbs])
    assert scorer.manifest.reward_mean == (pytest.approx(mean, abs=1e-4) if verify else None)


@pytest.mark.parametrize(("architecture", "count"), [("bert", 3), ("roberta", 3), ("llama", 1)])
def test_a_head_with_a_bias_or_one_attribute(backbone_of, tmp_path, architecture, count):
    readout = READOUT
    if count == 1:
        readout = Readout(attributes=NAMES[:1], mix={"helpful": 0.7}, scales=READOUT.scales[:1])
    base = backbone_of(architecture)
    raw = peft_outputs(make_adapter(tmp_path / "adapter", base, readout=readout), base, count)
    rewards = raw @ (SLOPES * WEIGHTS)[:count]
    for keep in (False, True):
        merged = merge(tmp_path / "adapter", tmp_path / str(keep), keep_attributes=keep).folder
        np.testing.assert_allclose(merged_outputs(merged), raw if keep else rewards[:, None], atol=1e-5)
        np.testing.assert_allclose(lora_rm.load(merged).score(PROMPT, RESPONSES), rewards, atol=1e-5)


def test_verification_covers_an_output_that_the_reward_leaves_out(folder, tmp_path, monkeypatch):
    original = writing.merged_tensor

    def damaged(base, adapters, name, rows):
        tensor = original(base, adapters, name, rows)
        return tensor * torch.tensor([[1], [1], [2]]) if name == "score.weight" else tensor

    monkeypatch.setattr(writing, "merged_tensor", damaged)
    with pytest.raises(lora_rm.VerificationError, match="outputs for `wordy` moved"):
        merge(folder, tmp_path / "merged", keep_attributes=True)


def test_the_command(cli, backbone, adapter, tmp_path):
    folder = make_adapter(tmp_path / "adapter", backbone, **{"model.pooling": "mean"})
    result = cli("merge-adapters", folder, "--output", tmp_path / "a", "--keep-attributes", "--json")
    assert list(json.loads(result.out)["attribute_drift"]) == NAMES
    result = cli("merge-adapters", adapter, "--output", tmp_path / "b", "--keep-attributes")
    assert (result.code, "--keep-attributes" in result.err) == (2, True)


def test_a_mean_of_adapters_has_the_mean_of_their_scales(folder, backbone, tmp_path, caplog):
    scales = [each.model_copy(update={"source": "b.csv", "offset": 7.0}) for each in READOUT.scales[:3]]
    readout = Readout(attributes=NAMES, mix={"helpful": 0.3, "safe": 0.2, "wordy": 0.4}, scales=scales)
    both = [folder, make_adapter(tmp_path / "other", backbone, 1, readout)]
    kept = merge(both, tmp_path / "kept", weights=[3, 1], keep_attributes=True).folder
    raw, rows = merged_outputs(kept), lora_rm.load(kept).details(PROMPT, RESPONSES)
    assert_same(column(rows, "attributes"), [4, 1, 0] + SLOPES * raw)
    assert_same(
        merged_scores(merge(both, tmp_path / "one", weights=[3, 1]).folder), (SLOPES * raw) @ [0.6, 0.2, 0.1]
    )
    assert "rating" not in rows[0]
    assert re.search("WARNING.*(probability|rating)", caplog.text)
    assert "not measured" in (kept / "README.md").read_text("utf-8")

    swapped = READOUT.model_copy(update={"attributes": NAMES[::-1]})
    with pytest.raises(lora_rm.ModelError, match=r"data\.columns\.attributes"):
        merge([folder, make_adapter(tmp_path / "swapped", backbone, 1, swapped)], tmp_path / "no")


@pytest.mark.parametrize("name", ["kept", "folded"])
def test_the_cards_code_gives_what_lora_rm_gives(name, request):
    folder = request.getfixturevalue(name)
    card, plain, ours = (folder / "README.md").read_text("utf-8"), {}, {}
    with chdir(folder):
        snippets = re.findall("```python\n(.*?)```", card.partition("## In other")[0], re.S)
        for code, scope in zip(snippets, (plain, ours), strict=True):
            exec(code, scope)
    names = {"rewards": "reward", "probabilities": "probability", "ratings": "rating"}
    for variable, key in (names | ({"attributes": "attributes"} if name == "kept" else {})).items():
        np.testing.assert_allclose(plain[variable], column(ours["details"], key), atol=1e-4)
    assert "AUC on source 1 | 0.875 (95% interval 0.750 to 0.950) on 40 labels" in card
    assert ("Spearman of `helpful` on source 2 | 0.625" in card) == (name == "kept")
    assert "private" not in card + (folder / "lora_rm.json").read_text("utf-8")


def test_names_stay_text_in_a_card(folder, tmp_path):
    name = "a`|\n```\n<img src=x>"
    metrics = {"labels": [AUC, SPEARMAN | {"attribute": name, "source": name}]}
    changes = {"readout": Readout.equal([name]), "info": {"metrics": metrics}}
    write_card(tmp_path, read_manifest(folder).model_copy(update=changes))
    card = (tmp_path / "README.md").read_text("utf-8")
    assert card.count("<img") == card.count("`a_______<img src=x>`") == 2


@pytest.mark.parametrize("names", [["wordy", "helpful", "safe"], ["safe"], [], ["x", "y", "z"], ["x"]])
def test_a_merged_head_is_carried_into_a_new_run_by_name(kept, raw, tmp_path, names, caplog):
    columns = {"data.columns.attributes": names} if names else {}
    model = build_model(load_config(None, {"model.name": str(kept), "model.quantization": "none"}, columns))
    rows = lora_rm.Scorer.of(model).details(PROMPT, RESPONSES)
    assert model.has_stored_head == ("x" not in names) == ("data.columns.attributes" not in caplog.text)
    if not names:
        assert_same(column(rows, "reward"), (SLOPES * raw) @ WEIGHTS)
    elif model.has_stored_head:
        assert_same(column(rows, "attributes"), raw[:, [NAMES.index(name) for name in names]])
    model.save_pretrained(tmp_path / "adapter")
    merged = merge(tmp_path / "adapter", tmp_path / "merged").folder
    np.testing.assert_allclose(merged_scores(merged), column(rows, "reward"), atol=1e-5)
