"""AUC, Spearman's correlation and means, each with an interval that resamples prompts.

A statistic takes weights of shape (rows, resamples) and gives one value a resample. The weights are a seeded
Bayesian bootstrap of prompts, so two statistics of the same rows are paired, and no resample lacks a class.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array
from scipy.stats import rankdata

from lora_rm.data.examples import Floats, Indices, Mask
from lora_rm.figures import Figure

Statistic = Callable[[Floats], Floats]

_FEWEST_RESAMPLES, _MOST_RESAMPLES = 200, 2000
_MOST_WEIGHTS = 2_000_000
_WEIGHTS_AT_ONCE = 400_000


@dataclass(frozen=True)
class Estimate:
    value: float
    draws: Floats
    """Its value in each resample."""
    prompts: int
    """How many prompts it rests on."""
    bounds: tuple[float, float]

    @property
    def interval(self) -> tuple[float, float]:
        """95%. As in `metrics.mean_interval`, each end is found with one more prompt, at that end's bound."""
        if not (self.draws.size and self.prompts and math.isfinite(self.value)):
            return math.nan, math.nan
        # The extra prompt's share of the weight is Beta(1, prompts). These are its quantiles.
        share = 1 - ((np.arange(self.draws.size) + 0.5) / self.draws.size) ** (1 / self.prompts)
        low = self.draws - share * np.maximum(self.draws - self.bounds[0], 0)
        high = self.draws + share * np.maximum(self.bounds[1] - self.draws, 0)
        return float(np.quantile(low, 0.025)), float(np.quantile(high, 0.975))

    def against(self, rival: "Estimate", reach: float = 1.0) -> tuple[Figure, Figure]:
        """Its figure, with an estimate on the same rows as the baseline; and the paired lead over that.

        `reach` is the most by which the two can differ on a prompt that is not in the data.
        """
        lead = Estimate(self.value - rival.value, self.draws - rival.draws, self.prompts, (-reach, reach))
        return Figure(self.value, self.interval, rival.value), Figure(lead.value, lead.interval)


def value_of(statistic: Statistic, rows: int) -> float:
    with np.errstate(divide="ignore", invalid="ignore"):
        return float(statistic(np.ones((rows, 1)))[0]) if rows else math.nan


def estimate(
    statistic: Statistic, prompts: Indices, bounds: tuple[float, float], good: Mask | None = None
) -> Estimate:
    """A figure that sets `good` rows against the others rests only on the prompts of the rarer class."""
    keys, cluster = np.unique(prompts, return_inverse=True)
    count = len(keys) if good is None else min(len(np.unique(cluster[side])) for side in (good, ~good))
    if not len(prompts):
        return Estimate(math.nan, np.empty(0), 0, bounds)
    resamples = int(np.clip(_MOST_WEIGHTS // len(prompts), _FEWEST_RESAMPLES, _MOST_RESAMPLES))
    at_once, random, draws = max(_WEIGHTS_AT_ONCE // len(prompts), 1), np.random.default_rng(0), []
    with np.errstate(divide="ignore", invalid="ignore"):
        for start in range(0, resamples, at_once):
            weights = random.standard_exponential((len(keys), min(at_once, resamples - start)))
            draws.append(statistic(weights[cluster]))
    return Estimate(value_of(statistic, len(prompts)), np.concatenate(draws), count, bounds)


def _undefined(weights: Floats) -> Floats:
    return np.full(weights.shape[1], math.nan)


def _ranker(values: NDArray[Any]) -> Callable[[Floats], Floats]:
    """From weights to each row's rank: the weight of the lower rows, and half that of the equal ones."""
    levels, level = np.unique(values, return_inverse=True)
    members = csr_array((np.ones(len(level)), (level, np.arange(len(level)))), (len(levels), len(level)))

    def ranks(weights: Floats) -> Floats:
        totals = members @ weights
        return np.asarray((totals.cumsum(axis=0) - totals / 2)[level])

    return ranks


def mean_of(values: NDArray[Any]) -> Statistic:
    return lambda weights: np.asarray(values @ weights / weights.sum(axis=0))


def balanced_accuracy(said_good: Mask, good: Mask) -> Statistic:
    """The mean of the two classes' accuracies."""
    sides = np.stack([good & said_good, good, ~good & ~said_good, ~good]).astype(np.float64)

    def statistic(weights: Floats) -> Floats:
        kept, all_good, caught, all_bad = sides @ weights
        return np.asarray((kept / all_good + caught / all_bad) / 2)

    return statistic


def auc(values: NDArray[Any], good: Mask) -> Statistic:
    """How often a good response has a higher value than a bad one. Equal values count as half."""
    if good.all() or not good.any() or not np.isfinite(values).all():
        return _undefined
    ranks = _ranker(values)

    def statistic(weights: Floats) -> Floats:
        bad = weights * ~good[:, None]
        wins = np.einsum("ij,ij->j", weights[good], ranks(bad)[good])
        return np.asarray(np.minimum(wins / (weights[good].sum(axis=0) * bad.sum(axis=0)), 1))

    return statistic


def spearman(values: NDArray[Any], ratings: Floats) -> Statistic:
    """Equal `values` say nothing about the ratings, so they get 0."""
    if not len(ratings) or not np.ptp(ratings) or not np.isfinite(values).all():
        return _undefined
    if not np.ptp(values):
        return lambda weights: np.zeros(weights.shape[1])
    rankers = _ranker(values), _ranker(ratings)

    def statistic(weights: Floats) -> Floats:
        x, y = (ranks(weights) - weights.sum(axis=0) / 2 for ranks in rankers)
        xy, xx, yy = (np.einsum("ij,ij,ij->j", weights, a, b) for a, b in ((x, y), (x, x), (y, y)))
        return np.asarray(np.clip(xy / np.sqrt(xx * yy), -1, 1))

    return statistic


def spearman_by_prompt(values: NDArray[Any], ratings: Floats, prompts: Indices) -> Floats:
    """One correlation for each distinct prompt; NaN where its values or its ratings are all equal."""
    _, group, sizes = np.unique(prompts, return_inverse=True, return_counts=True)
    middle = (sizes.cumsum() - (sizes - 1) / 2)[group]
    # Ranked by prompt first and then by value, each prompt's rows get consecutive ranks.
    x, y = (
        rankdata(group * len(group) + np.unique(each, return_inverse=True)[1]) - middle
        for each in (values, ratings)
    )
    xy, xx, yy = (np.bincount(group, a * b) for a, b in ((x, y), (x, x), (y, y)))
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.asarray(xy / np.sqrt(xx * yy))


def best_threshold(values: NDArray[Any], good: Mask) -> float | None:
    """Where "good above this" has the highest balanced accuracy: midway between two values.

    None if no threshold beats chance.
    """
    if good.all() or not good.any():
        return None
    levels, level = np.unique(values, return_inverse=True)
    good_below, bad_below = (np.bincount(level, side).cumsum() for side in (good, ~good))
    gain = bad_below * good_below[-1] - good_below * bad_below[-1]
    best = int(gain.argmax())
    return float(levels[best : best + 2].mean()) if gain[best] > 0 else None
