"""Published figures are not those that picked the weights."""

import numpy as np
import pytest
import torch
from scipy.stats import norm

import lora_rm
from lora_rm.data.examples import TextExamples
from lora_rm.records import Comparison, Record, as_messages
from lora_rm.training.cross_fitting import CrossFitting
from tests.training.helpers import COLD, coin_flips, lines, run

PROMPTS = 50


def accuracy(store, outputs):
    return float((store.gaps(outputs[:, 0].numpy()) > 0).mean())


def simulated(strengths, runs=300):
    """The mean accuracy of the kept weights: true, on the hold-out that picked them, and as published.

    At each evaluation a gap is normal around its strength, so the true accuracy is known.
    """
    records = []
    for n in range(PROMPTS):
        responses = [as_messages(f"{side} {n}", "assistant") for side in ("Yes", "No")]
        records.append(Record(as_messages(f"Question {n}", "user"), responses, [Comparison(0, 1)]))
    store, random, found = TextExamples(records), np.random.default_rng(0), []
    for _ in range(runs):
        fitting, evaluations = CrossFitting(store, None), []
        for strength in strengths:
            outputs = torch.from_numpy(random.normal(0, 0.5**0.5, (2 * PROMPTS, 1)))
            outputs[store.response.tolist()] += strength
            fitting.offer(outputs, lambda half, outputs=outputs: (-accuracy(half, outputs), 0.0))
            evaluations.append(outputs)
        kept = np.argmax([accuracy(store, each) for each in evaluations])
        best = evaluations[kept]
        final = 3 * best + 7  # As an update rescales it.
        published = final + fitting.correction(best, final)
        found.append((norm.cdf(strengths[kept]), accuracy(store, best), accuracy(store, published)))
    return np.mean(found, axis=0)


def test_picking_among_equal_evaluations_flatters_only_the_picked_figure():
    true, picked, published = simulated([0.5] * 10)
    assert picked > true + 0.07
    assert published == pytest.approx(true, abs=0.012)


def test_a_real_gain_is_still_published():
    true, _, published = simulated([0, 0, 1.5, 0], runs=50)
    assert published == pytest.approx(true, abs=0.015)


@pytest.mark.usefixtures("no_report")
def test_a_run_and_evaluate_publish_the_same_and_the_file_gives_the_kept_weights_own(backbone, tmp_path):
    settings = COLD | {"train.eval_every": 1, "train.max_steps": 8, "train.best_by": "accuracy"}
    settings |= {"train.learning_rate": 0.2, "train.head_learning_rate": 0.2}  # Every step is a new draw.
    result = run(backbone, coin_flips("pairs", 0), tmp_path, settings, eval_data=coin_flips("pairs", 1))
    picked, published = max(line["accuracy"] for line in lines(tmp_path, "eval")), result.summary["eval"]
    assert published["accuracy"] < picked
    assert lora_rm.evaluate(result, probes=0)["loss"] == pytest.approx(published["loss"], abs=1e-4)
    own = lora_rm.evaluate(result, tmp_path / "holdout.jsonl", probes=0)
    assert own["accuracy"] == pytest.approx(picked)
