"""Whether a run takes steps, and when it ends by itself."""

import math

import pytest

import lora_rm
from lora_rm.config.loading import load_config
from lora_rm.errors import TrainingError
from lora_rm.training.validation import TRIAL_SHARE
from tests.tiny import PAIRS
from tests.training.helpers import FLIPPED, LAST_TOKEN, assert_identical, fit, reworded, terminate_at

pytestmark = pytest.mark.usefixtures("no_report")
PLAIN = {"train.hardening": False}
OPEN = PLAIN | {"train.batch_size": 2, "train.learning_rate": 3e-3, "train.rescale_head": False}
STEPS = len(PAIRS) // 2


@pytest.mark.parametrize(
    "given",
    [
        {"train.epochs": 1},
        {"train.epochs": 0, "train.max_steps": 3},
        {"train.learning_rate": 1e-4},
        {"train.batch_size": 4},
        {"train.early_stopping": 2},
        {"train.warmup": 0},
        {"train.schedule": "cosine"},
        {"train.weight_decay": 0.1},
        {"train.best_by": "last"},
        {"lora.rank": 4},
        {"loss.kind": "hinge"},
        {"freeze.policy": "gradual"},
    ],
    ids=str,
)
def test_a_setting_about_steps_asks_for_them(given):
    other = {"train.seed": 3, "model.layers": 2, "train.max_time": 60, "loss.margin": 1}
    assert load_config(None, other).leaves_steps_open()
    assert not load_config(None, other, given).leaves_steps_open()


@pytest.mark.parametrize(
    ("given", "has_steps", "is_cross_validated"),
    [
        ({"lora.rank": 4}, True, False),
        ({"data.eval_fraction": 0.25}, True, False),
        ({"data.eval_fraction": 0}, False, True),
        ({"freeze.policy": "backbone", "data.eval_fraction": 0.25}, False, False),
    ],
    ids=str,
)
def test_few_labels_get_what_was_asked_for_and_planned(
    backbone, tmp_path, given, has_steps, is_cross_validated
):
    summary = fit(backbone, PAIRS, tmp_path, PLAIN | given).summary
    assert (summary["steps"] > 0, summary["data"]["cross_validated"]) == (has_steps, is_cross_validated)
    assert summary["eval"]["accuracy"] > 0.8
    assert bool(lora_rm.plan(model=backbone, data=PAIRS, settings=given)["steps"]) == has_steps


def contradicted(backbone, folder, settings=None, **options):
    """The better the steps fit the training data, the worse they do on the held-out data."""
    settings = OPEN | LAST_TOKEN | (settings or {})
    return fit(backbone, PAIRS, folder, settings, eval_data=reworded(FLIPPED), **options)


@pytest.fixture
def all_noisy(monkeypatch):
    monkeypatch.setattr("lora_rm.training.trainer._GAIN_OF_CLEAR_LABELS", math.inf)


def test_on_clear_labels_the_adapters_get_a_whole_pass(backbone, tmp_path):
    summary = contradicted(backbone, tmp_path).summary
    assert (summary["ended_by"], summary["steps"], summary["best_step"]) == ("schedule", STEPS, 0)


@pytest.mark.usefixtures("all_noisy")
def test_a_run_whose_steps_do_not_pay_ends_early_also_after_a_resume(backbone, tmp_path):
    whole = contradicted(backbone, tmp_path / "whole")
    summary, last = whole.summary, whole.summary["steps"]
    assert (summary["ended_by"], summary["best_step"]) == ("no_gain", 0)
    assert math.ceil(STEPS * TRIAL_SHARE - 1e-9) <= last < STEPS
    kept = lora_rm.evaluate(whole, reworded(FLIPPED), probes=0)
    assert kept["loss"] == pytest.approx(summary["initial_eval"]["loss"], abs=1e-3)

    # Before the end is decided, and right after it.
    with pytest.raises(TrainingError, match=r"saved.* step 1 "):
        contradicted(backbone, tmp_path / "cut", callbacks=[terminate_at("step", 1)])
    with pytest.raises(TrainingError, match=rf"saved.* step {last} "):
        contradicted(backbone, tmp_path / "cut", resume=True, callbacks=[terminate_at("eval", last)])
    assert contradicted(backbone, tmp_path / "cut", resume=True).summary["ended_by"] == "no_gain"
    assert_identical(tmp_path / "cut", whole.folder)


@pytest.mark.usefixtures("all_noisy")
def test_a_run_goes_on_if_its_length_was_given_or_its_steps_pay(backbone, adapter, tmp_path):
    given = contradicted(backbone, tmp_path / "given", {"train.epochs": 1}).summary
    assert (given["ended_by"], given["steps"], given["best_step"]) == ("schedule", STEPS, 0)
    untrained = OPEN | {"train.start_from": adapter}
    paying = fit(backbone, PAIRS, tmp_path / "paying", untrained, eval_data=reworded(PAIRS)).summary
    assert (paying["ended_by"], paying["steps"]) == ("schedule", STEPS)
    assert paying["eval"]["loss"] < paying["initial_eval"]["loss"]
