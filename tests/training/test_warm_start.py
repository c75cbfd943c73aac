"""The head that is fitted before the steps, and the depth that is chosen with it."""

import numpy as np
import pytest
from peft import PeftModel
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import lora_rm
from lora_rm.config.loading import load_config
from lora_rm.errors import ConfigError, ModelError
from lora_rm.training.settings import USUAL_DEPTH
from lora_rm.training.warm_start import Chooser, Place
from tests.export.plain import assert_same, merged_scores, our_scores, plain_scores
from tests.tiny import PAIRS
from tests.training.helpers import (
    ATTRIBUTES,
    HARDENED,
    RUBRIC,
    SAVING,
    assert_identical,
    crash,
    final_tensors,
    fit,
    make_spoiled,
    rewards_of,
    reworded,
    run,
)

pytestmark = pytest.mark.usefixtures("no_report")
WITH_ADAPTERS = SAVING | HARDENED | {"model.quantization": "none", "train.best_by": "last"}


@pytest.fixture(scope="module")
def spoiled(tmp_path_factory):
    return make_spoiled(tmp_path_factory.mktemp("spoiled"))


@pytest.fixture(scope="module")
def cut(spoiled, pairs_file, tmp_path_factory):
    return run(spoiled, pairs_file, tmp_path_factory.mktemp("cut"), WITH_ADAPTERS)


def depth_of(result):
    return lora_rm.load(result).manifest.layers, load_config(result.folder).model.layers


def test_plenty_of_clear_labels_keep_every_block_but_only_for_adapters(spoiled, tmp_path, monkeypatch):
    monkeypatch.setattr("lora_rm.training.warm_start._EVIDENCE_FOR_ALL_BLOCKS", 0)
    assert depth_of(run(spoiled, PAIRS, tmp_path / "adapters", {"train.max_steps": 1})) == (None, 1.0)
    assert depth_of(fit(spoiled, PAIRS, tmp_path / "head")) == (2, 2)


@pytest.mark.parametrize("other", [Place(100, "last"), Place(round(100 * USUAL_DEPTH), "next_turn")])
def test_on_few_labels_a_small_lead_does_not_move_the_place(other):
    usual = Place(round(100 * USUAL_DEPTH), "last")
    losses = {usual: 0.60, other: 0.58}
    assert [Chooser(examples, 100, False).best(losses) for examples in (30, 5000)] == [usual, other]


@pytest.mark.parametrize(("loss", "pooling"), [(0.59, "next_turn"), (0.61, "last")])
def test_against_an_end_token_the_better_one_wins(loss, pooling):
    losses = {Place(60, "last"): 0.60, Place(60, "next_turn"): loss}
    assert Chooser(30, 100, True).best(losses).pooling == pooling


@pytest.mark.slow
def test_blocks_that_spoil_the_features_are_dropped_with_their_adapters(cut):
    assert depth_of(cut) == (2, 2)
    curve = {point["layers"]: point["loss"] for point in cut.summary["warm_start"]["depths"]}
    assert curve[2] < 0.4
    assert curve[4] == pytest.approx(np.log(2), abs=0.01)
    adapters = {
        key: value for key, value in final_tensors(cut.folder).items() if key.startswith("base_model")
    }
    assert {key.split(".")[4] for key, value in adapters.items() if "lora_B" in key and value.any()} == {
        "0",
        "1",
    }


@pytest.mark.slow
def test_a_cut_model_is_one_that_was_built_at_that_depth_and_resumes(cut, spoiled, pairs_file, tmp_path):
    built = run(spoiled, pairs_file, tmp_path / "built", WITH_ADAPTERS | {"model.layers": 2})
    assert built.summary["warm_start"]["depths"] == []
    assert_identical(built.folder, cut.folder)
    crash(spoiled, pairs_file, tmp_path / "broken", WITH_ADAPTERS, step=3)
    assert_identical(
        run(spoiled, pairs_file, tmp_path / "broken", WITH_ADAPTERS, resume=True).folder, cut.folder
    )


@pytest.mark.slow
def test_a_cut_model_loads_in_plain_peft_and_merges(cut, spoiled, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(cut.adapter)
    base = AutoModelForSequenceClassification.from_pretrained(
        spoiled, num_labels=1, num_hidden_layers=2, pad_token_id=tokenizer.pad_token_id
    )
    expected = plain_scores(PeftModel.from_pretrained(base, cut.adapter), tokenizer)
    assert_same(our_scores(cut), expected)
    lora_rm.merge_adapters(cut, tmp_path / "merged", dtype="float32")
    assert_same(merged_scores(tmp_path / "merged"), expected)


@pytest.mark.slow
def test_later_runs_keep_the_chosen_depth(cut, spoiled, pairs_file, tmp_path):
    with pytest.raises(ConfigError, match=r"model\.layers"):
        run(spoiled, pairs_file, cut.folder, WITH_ADAPTERS | {"model.layers": 3}, resume=True)
    settings = {"train.start_from": cut, "train.max_steps": 1}
    with pytest.raises(ModelError, match=r"model\.layers=2"):
        run(spoiled, pairs_file, tmp_path, settings | {"model.layers": 1.0})
    later = run(spoiled, pairs_file, tmp_path, settings)
    assert depth_of(later) == (2, 2)
    assert later.summary["initial_eval"]["loss"] == pytest.approx(cut.summary["eval"]["loss"], abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("given", [{"model.layers": 1.0}, {"freeze.policy": "gradual"}], ids=str)
def test_a_given_depth_or_a_policy_that_counts_blocks_keeps_them(spoiled, tmp_path, given):
    assert depth_of(run(spoiled, PAIRS, tmp_path, given | {"train.max_steps": 1}))[0] is None


def test_an_attribute_that_cannot_be_fitted_adds_no_noise_to_the_reward(backbone, tmp_path):
    rows = [row | {"long": n if n < 2 else None} for n, row in enumerate(ATTRIBUTES[:16])]
    result = fit(backbone, rows, tmp_path, RUBRIC | {"train.hardening": False})
    right, long = final_tensors(result.folder)["base_model.model.score.weight"]
    assert right.any() and not long.any()


@pytest.mark.parametrize("architecture", ["bert", "roberta"])
def test_an_encoders_head_is_fitted_too(backbone_of, tmp_path, architecture):
    backbone = backbone_of(architecture)
    settings = {"model.quantization": "none", "train.hardening": False, "train.epochs": 0}
    result = fit(backbone, PAIRS, tmp_path, settings)
    assert (result.summary["steps"], lora_rm.load(result).manifest.layers) == (0, None)
    assert result.summary["eval"]["accuracy"] > 0.8
    assert np.logaddexp(0, np.diff(rewards_of(result, reworded(PAIRS)))).mean() < 0.55

    # The layers before the last are random, so the adapter must hold them.
    base = AutoModelForSequenceClassification.from_pretrained(backbone, num_labels=1)
    plain = PeftModel.from_pretrained(base, result.adapter)
    assert_same(our_scores(result), plain_scores(plain, AutoTokenizer.from_pretrained(result.adapter)), 1e-3)
