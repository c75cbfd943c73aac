"""Do the 95% intervals cover? Each trial draws prompts from a world whose true figures are known.

For closer figures: `python -m tests.evaluation.test_coverage TRIALS`.
"""

import sys
from functools import cache

import numpy as np
import pytest
from scipy import stats

from lora_rm.data.examples import TextExamples
from lora_rm.evaluation.best_of_n import measure_curve
from lora_rm.evaluation.details import measure_decisions, measure_gaps
from lora_rm.evaluation.sets import JudgmentSet
from lora_rm.figures import Subject
from lora_rm.records import Comparison, Label, Record, as_messages

SIZE = 4
KINDS = ["comparison", "good_bad", "rating"]


def draw(random, prompts, apart=0.0):
    """(prompts, SIZE): quality, and two models' rewards. A prompt's responses share luck and errors."""

    def noise():
        return 0.6 * random.normal(size=(prompts, 1)) + 0.8 * random.normal(size=(prompts, SIZE))

    quality, error = noise(), noise()
    return quality, quality + error, quality + (1 - apart) * error + apart * noise()


@cache
def blank(kind, prompts):
    responses = [as_messages(str(n), "assistant") for n in range(SIZE)]
    pairs, labels = [Comparison(0, 1), Comparison(2, 3)], []
    if kind != "comparison":
        pairs, labels = [], [Label(n, kind, 0.0) for n in range(SIZE)]
    rows = [(as_messages(f"q{n}", "user"), responses, pairs) for n in range(prompts)]
    return TextExamples(Record(*row, labels=labels) for row in rows)


def labels_of(kind, quality):
    if kind == "comparison":
        return (quality[:, ::2] > quality[:, 1::2]).ravel()
    return quality.ravel() > 0 if kind == "good_bad" else quality.ravel().round()


def judged(kind, quality, rewards):
    data = blank(kind, len(quality))
    data = data.select(np.arange(len(data)))
    data.judgments["value"] = labels_of(kind, quality)
    return JudgmentSet(Subject(kind), data, rewards.ravel())


def true_figure(kind, quality, rewards):
    labels = labels_of(kind, quality)
    if kind == "comparison":
        return np.mean(labels == labels_of(kind, rewards))
    if kind == "rating":
        return stats.spearmanr(rewards.ravel(), labels).statistic
    wins = stats.mannwhitneyu(rewards.ravel()[labels], rewards.ravel()[~labels]).statistic
    return wins / labels.sum() / (~labels).sum()


def coverage(intervals, truths):
    low, high = np.transpose(intervals)
    return np.mean((low <= truths) & (truths <= high))


def paired(kind, prompts, apart, trials):
    """The coverage of a figure and of a difference, and the difference's mean half-width."""
    random = np.random.default_rng(0)
    quality, *rewards = draw(random, 50_000, apart)
    first, second = (true_figure(kind, quality, each) for each in rewards)
    found = []
    for _ in range(trials):
        quality, *rewards = draw(random, prompts, apart)
        figure, lead = judged(kind, quality, rewards[1]).against(judged(kind, quality, rewards[0]))
        found.append([figure.interval, lead.interval])
    figures, leads = np.transpose(found, (1, 0, 2))
    return coverage(figures, second), coverage(leads, second - first), np.diff(leads).mean() / 2


def threshold(prompts, trials):
    """The coverage of the share of good that is kept; and the promised less the true balanced accuracy."""
    random = np.random.default_rng(0)
    quality, rewards, _ = draw(random, 20_000)
    good, bad = rewards[quality > 0], rewards[quality <= 0]
    drawn = (judged("good_bad", *draw(random, prompts)[:2]) for _ in range(trials))
    found = [each for each in (measure_decisions(labels).threshold for labels in drawn) if each]
    kept, caught = np.transpose([[np.mean(good > e.reward), np.mean(bad <= e.reward)] for e in found])
    excess = np.mean([each.balanced_accuracy for each in found] - (kept + caught) / 2)
    return coverage([each.good_kept_interval for each in found], kept), excess


def best_of_all(prompts, trials):
    random = np.random.default_rng(0)
    quality, rewards, _ = draw(random, 50_000)
    truth = np.mean(quality[np.arange(len(quality)), rewards.argmax(axis=1)] > 0)
    drawn = (judged("good_bad", *draw(random, prompts)[:2]) for _ in range(trials))
    curves = [measure_curve("", each.examples, each.examples.value, each.outputs) for each in drawn]
    return coverage([each.points[-1].figure.interval for each in curves], truth)


def length_alarms(prompts, trials, *, labels_lean, error, model_leans=0.0):
    """How often a length bias is found. Quality goes with length by `labels_lean`, in deviations."""
    random, found = np.random.default_rng(0), []
    for _ in range(trials):
        quality, rewards, _ = draw(random, prompts)
        lengths, noise = random.normal(size=quality.shape), error * (rewards - quality)
        quality = quality + labels_lean * lengths
        pairs = judged("comparison", quality, quality + noise + model_leans * lengths)
        pairs.examples.response_chars = (10_000 + 1000 * lengths.ravel()).astype(int)
        found.append(measure_gaps(pairs, 1.0).length.bias is not None)
    return np.mean(found)


@pytest.mark.parametrize(("labels_lean", "error"), [(0, 1), (1, 0), (2, 0.5), (-2, 0.5)])
def test_few_pairs_raise_no_false_alarm_of_a_length_bias(labels_lean, error):
    assert length_alarms(7, 60, labels_lean=labels_lean, error=error) <= 0.05


def test_a_length_bias_is_found_in_eighty_pairs():
    assert length_alarms(40, 20, labels_lean=0, error=1, model_leans=2) >= 0.9


@pytest.mark.parametrize("kind", KINDS)
def test_paired_intervals_of_similar_models_are_tight_and_cover(kind):
    figure, difference, half_width = paired(kind, 15, 0.03, trials=60)
    assert min(figure, difference) >= 0.9
    assert half_width < 0.06


@pytest.mark.parametrize("kind", KINDS)
def test_a_copy_differs_by_nothing(kind):
    quality, rewards, _ = draw(np.random.default_rng(0), 30)
    lead = judged(kind, quality, rewards).against(judged(kind, quality, rewards))[1]
    assert (lead.value, *lead.interval) == (0, 0, 0)


def test_a_threshold_promises_what_it_keeps():
    covered, excess = threshold(15, trials=60)
    assert covered >= 0.88
    assert abs(excess) < 0.025


def test_the_interval_of_best_of_n_covers():
    assert best_of_all(30, trials=60) >= 0.9


if __name__ == "__main__":
    for count in (6, 30, 100):
        for name, distance in ((name, distance) for name in KINDS for distance in (0.03, 0.3)):
            print(count, name, distance, np.round(paired(name, count, distance, int(sys.argv[1])), 3))
        print(count, "threshold", np.round(threshold(count, int(sys.argv[1])), 3))
        print(count, "best of 4", best_of_all(count, int(sys.argv[1])))
        for lean in (0, 1, 2):
            alarms = length_alarms(count, int(sys.argv[1]), labels_lean=lean, error=1)
            print(count, "false alarms of a length bias", lean, alarms)
