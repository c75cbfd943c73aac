"""Training on thumbs, ratings and attributes."""

import math
import re

import numpy as np
import pytest
import torch
from sklearn.linear_model import LinearRegression, LogisticRegression

import lora_rm
from lora_rm import metrics
from lora_rm.artifacts.manifest import read_manifest
from lora_rm.batching.microbatches import split_step
from lora_rm.batching.schedule import iterate_steps
from lora_rm.errors import ConfigError, DataError
from lora_rm.losses import bradley_terry
from tests.tiny import PAIRS
from tests.training.helpers import (
    ATTRIBUTES,
    HARDENED,
    SAVING,
    THUMBS,
    assert_identical,
    crash,
    final_tensors,
    rated,
    run,
)
from tests.training.test_step import assert_near, prepare, take

pytestmark = [pytest.mark.usefixtures("no_report"), pytest.mark.slow]
BOTH = {"data.columns.attributes": ["right", "long"]}
EVERY_KIND = [ATTRIBUTES, PAIRS[:6], THUMBS, rated(5, 1)]


def softplus(value):
    return math.log1p(math.exp(value))


def loss_of(backbone, rows, outputs, **settings):
    stepper, _ = prepare(backbone, **{"data.train": rows, "loss.centering": 0, **settings})
    return stepper.objective.loss(torch.tensor(outputs), stepper.store, np.arange(len(outputs)))[0].item()


def one_prompt(column, values):
    return [{"prompt": "p", "response": f"r{n}", column: value} for n, value in enumerate(values)]


def test_thumbs_cost_the_logistic_loss_and_their_comparisons(backbone):
    prior = math.log(3 / 2)
    labels = softplus(-prior - 0.5) + softplus(-prior + 1) + softplus(prior + 0.2)
    compared = (softplus(-0.3) + softplus(1.2)) / 2
    rows, outputs = one_prompt("label", [True, True, False]), [[0.5], [-1.0], [0.2]]
    assert loss_of(backbone, rows, outputs) == pytest.approx(labels + compared)
    assert loss_of(backbone, rows, outputs, **{"loss.kind": bradley_terry}) == pytest.approx(
        labels + compared
    )


def test_ratings_cost_the_squared_error_once_standardized(backbone):
    rows, outputs = one_prompt("rating", [40, 20]), [[0.5], [0.25]]
    assert loss_of(backbone, rows, outputs) == pytest.approx((0.5**2 + 1.25**2) / 2 + softplus(-0.25))
    ties = sum(softplus(gap) + softplus(-gap) for gap in (0.5, 1.25)) / 2
    found = loss_of(backbone, rows, outputs, **{"loss.kind": bradley_terry})
    assert found == pytest.approx(ties + softplus(-0.25))


def test_an_empty_cell_costs_nothing(backbone):
    cells = [{"right": 2, "long": 7}, {"right": 4, "long": None}, {"right": None, "long": 9}]
    rows = [{"prompt": f"p{n}", "response": "r", **each} for n, each in enumerate(cells)]
    found = loss_of(backbone, rows, [[0.0, -1.0], [1.0, 99.0], [99.0, 3.0]], **BOTH)
    assert found == pytest.approx((1 + 0 + 0 + 4) / 2 / 2)


def test_any_split_gives_the_same_gradient_and_computes_each_response_once(backbone):
    settings = {"data.train": EVERY_KIND, "loss.length_penalty": 0.1, **BOTH}
    results = []
    for budget in (4096, 60, 1):
        stepper, _ = prepare(backbone, budget, **settings)
        step = next(iterate_steps(stepper.store, batch_size=500))
        batches = split_step(stepper.store, step.indices, budget, stepper.model.collator)
        assert sum(len(batch.ids) for batch in batches) == len(stepper.store.lengths)
        results.append(take(stepper, step))
    (whole, expected), *split = results
    for result, gradient in split:
        assert result.micro_batches > whole.micro_batches
        assert (result.loss, result.decided) == pytest.approx((whole.loss, whole.decided), rel=1e-5)
        assert_near(gradient, expected, 1e-3)


def test_the_labels_of_one_prompt_stay_in_one_process(backbone):
    store = prepare(backbone, **{"data.train": rated(5, 1)})[0].store
    for world_size in (2, 3, 5):
        ranks = [
            next(iterate_steps(store, batch_size=14, rank=n, world_size=world_size))
            for n in range(world_size)
        ]
        assert sum(len(store.select(step.indices).implied_comparisons()) for step in ranks) == 7


def test_a_resumed_run_is_the_unbroken_one(backbone, tmp_path):
    settings = SAVING | BOTH | HARDENED
    whole = run(backbone, EVERY_KIND, tmp_path / "whole", settings)
    crash(backbone, EVERY_KIND, tmp_path / "broken", settings, step=3)
    broken = run(backbone, EVERY_KIND, tmp_path / "broken", settings, resume=True)
    assert_identical(broken.folder, whole.folder)
    assert read_manifest(broken.adapter).readout == read_manifest(whole.adapter).readout


def test_units_change_the_reported_ratings_and_not_the_model(backbone, tmp_path):
    stars, points = (run(backbone, rated(*ends), tmp_path / str(ends[0])) for ends in [(5, 1), (90, 10)])
    torch.testing.assert_close(
        final_tensors(stars.folder), final_tensors(points.folder), atol=1e-4, rtol=1e-3
    )
    for result, expected in [(stars, [5, 1]), (points, [90, 10])]:
        scale = read_manifest(result.adapter).readout.scale_of("")
        scorer = lora_rm.load(result)
        rewards = np.mean(
            [scorer.score(p["prompt"], [p["chosen"], p["rejected"]]) for p in PAIRS[::3]], axis=0
        )
        assert scale.offset + scale.slope * rewards == pytest.approx(expected, abs=0.25 * np.ptp(expected))


def test_a_lenient_source_and_a_harsh_one_agree_on_one_reward(backbone, tmp_path):
    result = run(backbone, [rated(5, 4)[:24], rated(2, 1)[24:], THUMBS], tmp_path)
    lenient, harsh, _ = read_manifest(result.adapter).readout.scales
    assert (lenient.offset, harsh.offset) == pytest.approx((4.5, 1.5), abs=0.3)
    assert result.summary["eval"]["accuracy"] == 1


def test_labels_that_say_nothing_give_the_share_of_good_ones(backbone, tmp_path):
    good = np.random.default_rng(0).random(400) < 0.95
    rows = [
        {"prompt": f"Q{n}", "completion": f"A{n % 7}", "label": bool(each)} for n, each in enumerate(good)
    ]
    result = run(backbone, rows, tmp_path, {"train.head_learning_rate": 1e-3, "train.max_steps": 2})
    scale = read_manifest(result.adapter).readout.scale_of("")
    rewards = np.array(lora_rm.load(result).score("Q1000", [f"A{n}" for n in range(7)]))
    assert metrics.sigmoid(scale.offset + scale.slope * rewards) == pytest.approx(0.95, abs=0.04)


def test_the_mix_is_equal_without_pairs_and_else_fitted_on_them(backbone, tmp_path):
    def mix(name, data, settings=None):
        result = run(backbone, data, tmp_path / name, BOTH | {"train.max_steps": 2} | (settings or {}))
        return read_manifest(result.adapter).readout.mix

    assert mix("alone", ATTRIBUTES) == {"right": 0.5, "long": 0.5}
    fitted = mix("pairs", [ATTRIBUTES, PAIRS])
    assert fitted["right"] > 0.5 > 5 * abs(fitted["long"])
    assert mix("given", [ATTRIBUTES, PAIRS], {"model.mix": {"long": -1}}) == {"right": 0, "long": -1}


def test_calibration_finds_the_labels_scale_for_outputs_far_from_zero(backbone):
    stepper, _ = prepare(backbone, **{"data.train": rated(5, 1), "loss.centering": 0})
    store, objective = stepper.store, stepper.objective
    raw = 10 + (store.value - 3) / 4
    objective.calibrate(torch.tensor(raw[:, None]).float(), store, store.response_ids())
    scale = objective.readout(objective.parameters).scale_of("")
    assert scale.offset + scale.slope * raw == pytest.approx(store.value, abs=0.4)


def test_a_mix_given_in_training_is_part_of_the_run_and_says_what_it_costs(backbone, tmp_path, caplog):
    settings = SAVING | BOTH | {"model.mix": {"right": 1}}
    crash(backbone, [ATTRIBUTES, THUMBS], tmp_path, settings, step=3)
    assert re.search(r"model\.mix.*probability", caplog.text)
    with pytest.raises(ConfigError, match=r"model\.mix was"):
        run(backbone, [ATTRIBUTES, THUMBS], tmp_path, settings | {"model.mix": {"long": 1}}, resume=True)


def test_a_trained_head_is_calibrated_to_new_thumbs_before_the_first_step(backbone, tmp_path):
    first = run(backbone, PAIRS, tmp_path / "first", {"train.max_steps": 1})
    second = run(backbone, THUMBS, tmp_path / "second", {"train.start_from": first, "train.max_steps": 1})
    assert abs(float(final_tensors(second.folder)["weights/objective.log_slopes"][0, 0])) > 0.1


def test_an_encoder_learns_attributes(backbone_of, tmp_path):
    summary = run(backbone_of("bert"), ATTRIBUTES, tmp_path, BOTH | {"train.max_steps": 2}).summary
    assert summary["eval"]["loss"] < 0.1  # Always giving the mean rating costs 0.5.


def test_names_that_are_not_there_are_refused_before_training(backbone, tmp_path):
    with pytest.raises(ConfigError, match=r"'right'\?"):
        run(backbone, ATTRIBUTES, tmp_path, BOTH | {"model.mix": {"rihgt": 1}})
    with pytest.raises(DataError, match="'tone'"):
        run(backbone, ATTRIBUTES, tmp_path, {"data.columns.attributes": ["right", "tone"]})


def test_a_loop_of_ones_own_still_gets_only_comparisons(backbone):
    rows = lora_rm.load_data(backbone, rated(5, 1), settings={"data.eval_fraction": 0}).train.comparisons
    assert len(rows) == len(PAIRS)
    assert (rows["chosen"] != rows["rejected"]).all()


def test_the_calibration_fits_agree_with_scikit_learn():
    random = np.random.default_rng(0)
    values = random.normal(3, 2, 5000)
    labels = (values + random.logistic(size=5000) > 1).astype(float)
    for fit, reference in [
        (metrics.fit_logistic, LogisticRegression(C=1e9)),
        (metrics.fit_line, LinearRegression()),
    ]:
        reference.fit(values[:, None], labels)
        expected = np.ravel(reference.intercept_)[0], reference.coef_.ravel()[0]
        assert fit(values, labels) == pytest.approx(expected, abs=0.02)
