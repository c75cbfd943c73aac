import json
import shutil

import numpy as np
import pytest
import torch
import yaml
from safetensors.torch import load_file, save_file

import lora_rm
from lora_rm import ModelError, train
from lora_rm.artifacts.manifest import read_manifest
from tests.tiny import PAIRS
from tests.training.helpers import ATTRIBUTES, THUMBS, rated, run, write_rows

pytestmark = [pytest.mark.usefixtures("no_report"), pytest.mark.slow]
OWN_NAMES = [{"Q": pair["prompt"], "Yes": pair["chosen"], "Nope": pair["rejected"]} for pair in PAIRS]
COLUMNS = {"data.columns": {"prompt": "Q", "chosen": "Yes", "rejected": "Nope"}}
SOURER = [row | {"label": row["label"] and n % 3 > 0} for n, row in enumerate(THUMBS)]
RUBRIC = {"data.columns.attributes": ["right", "long"]}


@pytest.fixture(scope="module")
def first(backbone, tmp_path_factory):
    folder = tmp_path_factory.mktemp("first")
    data = write_rows(folder / "sheet.jsonl", OWN_NAMES[:16])
    return run(backbone, data, folder / "run", COLUMNS | {"model.pooling": "mean", "train.max_steps": 2})


def go_on(earlier, folder, data=None, settings=None, **options):
    settings = {"train.start_from": earlier, "train.max_steps": 1, "train.hardening": False} | (
        settings or {}
    )
    return train(data=data, output=folder, settings=settings, **options)


def held_out(result):
    return {json.loads(line)["prompt"][0]["content"] for line in (result.folder / "holdout.jsonl").open("rb")}


def predicted(scorer, key):
    """The mean for the chosen responses, and for the rejected ones."""
    details = [scorer.details(pair["prompt"], [pair["chosen"], pair["rejected"]]) for pair in PAIRS[::2]]
    return np.mean([[side[key] for side in sides] for sides in details], axis=0)


def settings_of(result):
    return yaml.safe_load((result.folder / "config.yaml").read_bytes())


def test_the_backbone_the_settings_and_the_data_are_inherited_but_not_the_length(first, tmp_path):
    second = train(output=tmp_path, settings={"train.start_from": first, "train.batch_size": 3})
    assert second.summary["initial_eval"]["loss"] == pytest.approx(first.summary["eval"]["loss"], abs=1e-5)
    assert settings_of(second)["train"]["head_learning_rate"] == 0.02
    assert settings_of(second)["train"]["learning_rate"] == 2e-4
    assert second.summary["steps"] == 4
    assert lora_rm.plan(settings={"train.start_from": first, "train.batch_size": 3})["steps"] == 4


def test_new_data_keeps_the_mapping_and_the_hold_out_and_resumes_without_the_earlier_run(first, tmp_path):
    earlier = shutil.copytree(first.folder, tmp_path / "earlier")
    arguments = earlier, tmp_path / "second", OWN_NAMES, {"train.seed": 5}
    second = go_on(*arguments)
    assert held_out(first) < held_out(second)
    assert held_out(second) - held_out(first) < {pair["prompt"] for pair in PAIRS[16:]}
    assert "unseen" not in second.summary["eval"]
    planned = lora_rm.plan(data=OWN_NAMES, card="T4", settings={"train.start_from": earlier, "train.seed": 5})
    assert planned["held_out"] == second.summary["eval"]["comparisons"]
    shutil.rmtree(earlier)
    assert go_on(*arguments, resume=True).summary["eval"]["loss"] == second.summary["eval"]["loss"]


def test_data_that_was_all_held_out_is_still_trained_on(first, tmp_path, caplog):
    rows = [pair for pair in PAIRS if pair["prompt"] in held_out(first)]
    assert go_on(first, tmp_path, rows).summary["data"]["train"]["comparisons"] == 3
    assert any(each.levelname == "WARNING" and "train.start_from" in each.message for each in caplog.records)


def test_a_head_only_baseline_grows_adapters_from_its_own_rewards(backbone, pairs_file, tmp_path):
    head = run(backbone, pairs_file, tmp_path / "head", {"freeze.policy": "backbone"})
    grown = {"freeze.policy": "none", "freeze.train_norms": True, "lora.rank": 2, "train.best_by": "last"}
    second = go_on(head, tmp_path / "second", settings=grown | {"train.max_steps": 2})
    assert second.summary["initial_eval"]["loss"] == pytest.approx(head.summary["eval"]["loss"], abs=1e-5)
    tensors = load_file(second.adapter / "adapter_model.safetensors")
    assert any(value.any() for key, value in tensors.items() if "lora_B" in key)
    assert settings_of(second)["train"]["learning_rate"] != 3e-3


def test_an_adapter_outside_its_run_hands_on_its_layout_and_attributes(backbone, tmp_path):
    settings = {
        "data.columns.attributes": ["right", "long"],
        "lora.targets": ["q_proj"],
        "train.max_steps": 1,
    }
    alone = run(backbone, ATTRIBUTES, tmp_path / "first", settings).adapter.rename(tmp_path / "alone")
    second = go_on(alone, tmp_path / "second", ATTRIBUTES)
    assert lora_rm.load(second).readout.attributes == ["right", "long"]
    assert settings_of(second)["lora"]["targets"] == ["q_proj"]


@pytest.fixture(scope="module")
def mixed(backbone, tmp_path_factory):
    """A model with a learned mix, units for its attributes, a probability and a rating."""
    sources = [ATTRIBUTES, PAIRS, THUMBS, rated(5, 1)]
    return run(backbone, sources, tmp_path_factory.mktemp("mixed"), RUBRIC)


@pytest.fixture(scope="module")
def labelled(backbone, tmp_path_factory):
    return run(backbone, [PAIRS, THUMBS, rated(5, 1)], tmp_path_factory.mktemp("labelled"))


def test_ratings_of_attributes_keep_the_mix_and_the_scales_that_they_cannot_refit(mixed, tmp_path):
    before = lora_rm.load(mixed).readout
    assert before.mix != {"right": 0.5, "long": 0.5}
    rows = [row | {"long": row["long"] if n < 9 else None} for n, row in enumerate(ATTRIBUTES)]
    earlier = shutil.copytree(mixed.folder, tmp_path / "earlier")
    arguments = earlier, tmp_path / "second", rows, {"train.max_steps": 2, "train.save_every": 1}
    after = lora_rm.load(go_on(*arguments)).readout
    assert after.coefficients() == pytest.approx(before.coefficients())
    assert after.scale_of("long").source == before.scale_of("long").source
    assert after.scale_of("", "good_bad") and after.scale_of("", "rating")
    assert after.line_of("right") != before.line_of("right")

    for folder in (earlier, tmp_path / "second/adapter", tmp_path / "second/checkpoints/step-000002"):
        shutil.rmtree(folder)
    (tmp_path / "second/summary.json").unlink()
    assert lora_rm.load(go_on(*arguments, resume=True)).readout == after


def test_an_attribute_in_new_units_keeps_its_weight_in_the_reward(mixed, tmp_path):
    rows = [row | {"right": 20 * row["right"]} for row in ATTRIBUTES]
    before, after = (lora_rm.load(each).readout for each in (mixed, go_on(mixed, tmp_path, rows)))
    assert after.mix["right"] == pytest.approx(before.mix["right"] / 20, rel=0.3)
    assert after.mix["long"] == pytest.approx(before.mix["long"], rel=0.3)


def test_pairs_refit_the_mix_from_where_it_was(backbone, tmp_path):
    mix = {"right": 2.0, "long": -3.0}
    first = run(backbone, ATTRIBUTES, tmp_path / "first", RUBRIC | {"model.mix": mix, "train.max_steps": 1})
    ties = [PAIRS[0] | {"probability": 0.5, "weight": 1e-6}]  # They say next to nothing.
    second = go_on(first, tmp_path / "second", [ATTRIBUTES, ties], {"model.mix": {}})
    before, after = (lora_rm.load(each).readout.coefficients() for each in (first, second))
    assert after == pytest.approx(before, rel=0.05)
    assert lora_rm.load(second).readout.mix == pytest.approx(mix, rel=0.25)


@pytest.mark.parametrize("data", [PAIRS, THUMBS[:12], SOURER], ids=["pairs", "few thumbs", "dozens"])
def test_the_probability_stays_where_new_data_cannot_give_one(labelled, tmp_path, data):
    second = go_on(labelled, tmp_path, data, {"train.head_learning_rate": None})
    before, after = lora_rm.load(labelled), lora_rm.load(second)
    assert predicted(after, "probability") == pytest.approx(predicted(before, "probability"), abs=0.02)


@pytest.mark.parametrize("is_merged", [False, True])
def test_a_run_without_a_hold_out_keeps_what_was_measured_on_one(labelled, tmp_path, is_merged):
    settings = {"data.eval_fraction": 0, "train.max_steps": 1}
    if is_merged:
        earlier = tmp_path / "merged"
        lora_rm.merge_adapters(labelled, earlier)
        second = run(earlier, PAIRS, tmp_path / "second", settings)
    else:
        earlier, second = labelled.adapter, go_on(labelled, tmp_path / "second", PAIRS, settings)
    before, after = read_manifest(earlier), read_manifest(second.adapter)
    for name in ("temperature", "reward_mean", "reward_std"):
        assert getattr(after, name) == getattr(before, name) is not None
    assert after.readout.scale_of("", "rating").source == before.readout.scale_of("", "rating").source


def test_what_was_fitted_to_one_mix_is_not_kept_for_another(mixed, tmp_path):
    second = go_on(mixed, tmp_path, ATTRIBUTES, {"data.eval_fraction": 0, "model.mix": {"long": 1}})
    manifest = read_manifest(second.adapter)
    assert (manifest.temperature, manifest.reward_mean, manifest.readout.scale_of("")) == (None, None, None)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"lora.rank": 8}, "lora.rank=4.*8"),
        ({"lora.targets": ["q_proj"]}, "lora.targets"),
        ({"freeze.policy": "backbone"}, "freeze.policy"),
        ({"model.pooling": "last"}, "model.pooling=mean"),
    ],
)
def test_a_mismatch_names_the_setting(first, tmp_path, settings, message):
    with pytest.raises(ModelError, match=message):
        go_on(first, tmp_path, settings=settings)


def test_missing_weights_are_not_taken_for_new_layers(first, tmp_path):
    file = shutil.copytree(first.folder, tmp_path / "damaged") / "adapter/adapter_model.safetensors"
    kept = {key: torch.clone(value) for key, value in load_file(file).items() if "layers.1." not in key}
    save_file(kept, file)
    with pytest.raises(ModelError, match="14 adapter"):
        go_on(tmp_path / "damaged", tmp_path / "second")
