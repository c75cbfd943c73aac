"""How well reward gaps agree with labels.

`gaps` is chosen reward minus rejected reward, one per comparison. `probability` is the label: 1 for a
plain preference, 0.5 for a tie. Every comparison counts once, whatever its training weight. A figure
with nothing to measure, such as the accuracy of a set of ties, is NaN.
"""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from lora_rm.data.examples import Floats

_MOST_RESAMPLES = 20_000
_MOST_DRAWS = 2_000_000
_MOST_BINS = 10
_EXAMPLES_PER_BIN = 30


def _columns(*values: ArrayLike) -> tuple[Floats, ...]:
    return tuple(np.broadcast_arrays(*(np.asarray(value, dtype=np.float64) for value in values)))


def mean(values: ArrayLike) -> float:
    array = np.asarray(values, dtype=np.float64)
    return float(array.mean()) if array.size else math.nan


def sigmoid(values: Floats) -> Floats:
    return 0.5 + 0.5 * np.tanh(values / 2)


def credit(gaps: ArrayLike, probability: ArrayLike = 1.0) -> Floats:
    """1 where the gap agrees with the label, 0 where it does not, 0.5 for equal rewards or a tie."""
    gap, label = _columns(gaps, probability)
    return 0.5 + 0.5 * np.sign(gap) * np.sign(label - 0.5)


def accuracy(gaps: ArrayLike, probability: ArrayLike = 1.0) -> float:
    """The mean `credit` of the comparisons that are not labelled as ties."""
    gap, label = _columns(gaps, probability)
    return mean(credit(gap, label)[label != 0.5])


def mean_interval(
    values: ArrayLike, prompts: ArrayLike, bounds: tuple[float, float] = (0.0, 1.0)
) -> tuple[float, float]:
    """A 95% interval for the mean of values within `bounds`, by a seeded Bayesian bootstrap of prompts.

    Each end is found with one more prompt, of average size, at that end's bound. Without it, ten right
    answers out of ten would give an interval of no width. With it, the result for one comparison a
    prompt is the exact Clopper-Pearson interval.
    """
    _, cluster = np.unique(np.asarray(prompts), return_inverse=True)
    if not cluster.size:
        return math.nan, math.nan
    sizes = np.bincount(cluster)
    totals = np.bincount(cluster, weights=np.asarray(values, dtype=np.float64))
    # Alike prompts share one draw, since a sum of exponentials is a gamma: the cost is not in the data.
    kinds, counts = np.unique(np.stack([totals, sizes], axis=1), axis=0, return_counts=True)
    resamples = int(np.clip(_MOST_DRAWS // len(counts), _MOST_RESAMPLES // 10, _MOST_RESAMPLES))
    total, size = (np.random.default_rng(0).gamma(counts, size=(resamples, len(counts))) @ kinds).T
    # The extra prompt's weights are the exponential's quantiles, which are less noisy than draws.
    extra = -sizes.mean() * np.log((np.arange(resamples) + 0.5) / resamples)
    low, high = ((total + bound * extra) / (size + extra) for bound in bounds)
    return float(np.quantile(low, 0.025)), float(np.quantile(high, 0.975))


def distance(first: Floats, second: Floats) -> float:
    """How far apart two models' outputs are, from 0 for a copy to 1. Their figures differ by no more.

    It is the larger of the furthest move in rank, as a share, and the deviation between standardised outputs.
    Ranks miss differences that a small sample happens to hide, and deviations those of saturated outputs.
    """
    from scipy.stats import rankdata

    if not len(first):
        return 1.0
    moved = np.abs(rankdata(first) - rankdata(second)).max() / len(first)
    apart = np.std(first / (first.std() or 1.0) - second / (second.std() or 1.0))
    return float(min(max(moved, apart), 1.0))


def bradley_terry_loss(gaps: ArrayLike, probability: ArrayLike = 1.0) -> float:
    """The mean of -p log sigmoid(gap) - (1 - p) log sigmoid(-gap), ties included, without margins."""
    gap, label = _columns(gaps, probability)
    return mean(label * np.logaddexp(0, -gap) + (1 - label) * np.logaddexp(0, gap))


def fit_temperature(gaps: ArrayLike, probability: ArrayLike = 1.0) -> float:
    """The T > 0 for which sigmoid(gap / T) predicts the labels best.

    Labels are smoothed as in Platt scaling, so a set without mistakes does not drive T to zero. A
    model no better than chance gets a T so large that every probability is close to 0.5.
    """
    from scipy.optimize import brentq

    gap, label = _columns(gaps, probability)
    scale = mean(np.abs(gap))
    if not 0 < scale < math.inf:
        return 1.0
    target = (label * gap.size + 1) / (gap.size + 2)

    def slope(log_temperature: float) -> float:
        return float(np.sum((target - sigmoid(gap / math.exp(log_temperature))) * gap))

    coldest, hottest = math.log(scale / 1e6), math.log(scale * 1e3)
    if slope(hottest) <= 0:
        return math.exp(hottest)
    return math.exp(brentq(slope, coldest, hottest))


def fit_logistic(values: ArrayLike, labels: ArrayLike) -> tuple[float, float]:
    """Platt scaling: the offset and positive slope at which a sigmoid predicts labels of 0 and 1 best."""
    from scipy.optimize import minimize

    value, label = _columns(values, labels)
    centre, spread, good = value.mean(), value.std() or 1.0, label.sum()
    design = np.stack([np.ones(len(value)), (value - centre) / spread])
    target = label * (good + 1) / (good + 2) + (1 - label) / (len(label) - good + 2)

    def loss(line: Floats) -> tuple[float, Floats]:
        log_odds = line @ design
        return bradley_terry_loss(log_odds, target), design @ (sigmoid(log_odds) - target) / len(value)

    bounds = [(None, None), (1e-3, None)]
    offset, slope = minimize(loss, [0.0, 1.0], jac=True, bounds=bounds, tol=1e-12).x
    return float(offset - slope * centre / spread), float(slope / spread)


def fit_line(values: ArrayLike, ratings: ArrayLike) -> tuple[float, float]:
    """The offset, and the slope of 0 or more, with the least squared error."""
    value, rating = _columns(values, ratings)
    slope = max(mean((value - value.mean()) * rating) / (float(value.var()) or 1.0), 0.0)
    return float(rating.mean() - slope * value.mean()), slope


@dataclass(frozen=True)
class Calibration:
    """The reliability curve has one point for each bin of confidence that holds a comparison."""

    temperature: float
    ece: float
    brier: float
    confidence: list[float]
    observed: list[float]
    comparisons: list[int]


def calibration(gaps: ArrayLike, probability: ArrayLike = 1.0, temperature: float = 1.0) -> Calibration:
    """Compare the model's confidence in its own pick with how often the label agrees with that pick.

    Binning by the probability of `chosen` would say nothing, since `chosen` wins in every bin.
    """
    gap, label = _columns(np.divide(gaps, temperature), probability)
    agreed = 0.5 + np.sign(gap) * (label - 0.5)
    ece, confidence, observed, counts = _reliability(sigmoid(np.abs(gap)), agreed, lowest=0.5)
    return Calibration(temperature, ece, mean((sigmoid(gap) - label) ** 2), confidence, observed, counts)


@dataclass(frozen=True)
class LabelCalibration:
    """The reliability curve has one point for each bin of probability that holds a label."""

    ece: float
    brier: float
    probability: list[float]
    observed: list[float]
    labels: list[int]


def label_calibration(log_odds: ArrayLike, good: ArrayLike) -> LabelCalibration:
    """Compare the probability of good with how often the label is good."""
    value, label = _columns(log_odds, good)
    ece, probability, observed, counts = _reliability(sigmoid(value), label, lowest=0.0)
    return LabelCalibration(ece, mean((sigmoid(value) - label) ** 2), probability, observed, counts)


def _reliability(
    said: Floats, true: Floats, lowest: float
) -> tuple[float, list[float], list[float], list[int]]:
    """The calibration error; and for each bin of `said`, its mean, that of `true`, and its size."""
    # In a bin of a handful, noise would pass for an error of calibration.
    count = min(max(said.size // _EXAMPLES_PER_BIN, 3), _MOST_BINS)
    bins = np.digitize(said, np.linspace(lowest, 1, count + 1)[1:-1])
    members = [bins == number for number in np.unique(bins)]
    ece = sum(abs(float((true - said)[rows].sum())) for rows in members) / (said.size or math.nan)
    sizes = [int(rows.sum()) for rows in members]
    return ece, [mean(said[rows]) for rows in members], [mean(true[rows]) for rows in members], sizes


def centre_within(values: ArrayLike, groups: ArrayLike) -> Floats:
    """Subtract from each value the mean of its group."""
    array = np.asarray(values, dtype=np.float64)
    _, first, group = np.unique(np.asarray(groups), return_index=True, return_inverse=True)
    # Shifting first makes a constant group exactly zero; its rounded mean would leave noise.
    shifted = array - array[first][group]
    means = np.bincount(group, weights=shifted) / np.bincount(group)
    return np.asarray(shifted - means[group], dtype=np.float64)


def correlation_within(first: ArrayLike, second: ArrayLike, groups: ArrayLike) -> float:
    """Pearson's correlation once each group's means are taken out."""
    x, y = centre_within(first, groups), centre_within(second, groups)
    norm = math.sqrt((x @ x) * (y @ y))
    return float(np.clip(x @ y / norm, -1, 1)) if norm else math.nan


def kendall_tau(gaps: ArrayLike, probability: ArrayLike = 1.0) -> float:
    """Kendall's tau-b over the comparisons of one ranking; 0 where all the rewards are equal."""
    gap, label = _columns(gaps, probability)
    predicted, wanted = np.sign(gap), np.sign(label - 0.5)
    if not wanted.any():
        return math.nan
    return float(predicted @ wanted) / math.sqrt(max(np.abs(predicted).sum(), 1) * np.abs(wanted).sum())
