"""The figures that only one kind of judgment has. Their fields are named as their keys in JSON."""

import math
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from lora_rm import metrics
from lora_rm.data.examples import Examples, Floats, Indices, Mask, positions_by_key
from lora_rm.evaluation import estimates
from lora_rm.evaluation.sets import JudgmentSet
from lora_rm.figures import Agreement, Figure, Json

_FOLDS = 10
_LENGTH_EXCESS = 0.1


@dataclass(frozen=True)
class Threshold:
    """Where "good above this" has the best balanced accuracy. The figures are cross-fitted."""

    probability: float
    reward: float | None
    """None for an attribute."""
    balanced_accuracy: float
    good_kept: float
    good_kept_interval: tuple[float, float]
    bad_caught: float
    bad_caught_interval: tuple[float, float]


@dataclass(frozen=True)
class Decisions:
    """Of good and bad labels."""

    share_good: float
    balanced_accuracy: Figure
    """At a probability of 0.5. Its baseline is that of the best threshold on length."""
    calibration: metrics.LabelCalibration
    threshold: Threshold | None

    def to_json(self) -> Json:
        stored = asdict(self) | self.balanced_accuracy.to_json("balanced_accuracy")
        return stored | {"length_balanced_accuracy": self.balanced_accuracy.baseline}


def measure_decisions(labels: JudgmentSet[Any]) -> Decisions:
    good, log_odds, prompts = labels.good, labels.predicted, labels.examples.group
    balanced = labels.resampled(estimates.balanced_accuracy(log_odds > 0, good))
    by_length = [0.5 if balanced.prompts else math.nan]
    for lengths in (labels.lengths, -labels.lengths):
        if estimates.best_threshold(lengths, good) is not None:
            is_right = _cross_fitted(lengths, good, prompts) == good
            by_length.append(float(is_right[good].mean() + is_right[~good].mean()) / 2)
    threshold = None
    if (cut := estimates.best_threshold(labels.raw, good)) is not None:
        # The folds' thresholds differ from this one, so each interval also spans this one's own.
        is_right = np.stack([_cross_fitted(labels.raw, good, prompts), labels.raw > cut]) == good
        kept, caught = (metrics.mean(is_right[0, side]) for side in (good, ~good))
        ends = [
            [metrics.mean_interval(row[side], prompts[side]) for row in is_right] for side in (good, ~good)
        ]
        spans = [(float(np.min(each)), float(np.max(each))) for each in ends]
        probability = float(metrics.sigmoid(np.array(labels.line.offset + labels.line.slope * cut)))
        reward = None if labels.subject.attribute else cut
        threshold = Threshold(probability, reward, (kept + caught) / 2, kept, spans[0], caught, spans[1])
    figure = Figure(balanced.value, balanced.interval, max(by_length))
    return Decisions(metrics.mean(good), figure, metrics.label_calibration(log_odds, good), threshold)


def _cross_fitted(values: Floats, good: Mask, prompts: Indices) -> Mask:
    """Which values are above the best threshold of the other folds' prompts."""
    fold, said_good = np.unique(prompts, return_inverse=True)[1] % _FOLDS, np.zeros(len(good), bool)
    for own in (fold == number for number in range(_FOLDS)):
        cut = estimates.best_threshold(values[~own], good[~own])
        said_good[own] = values[own] > (np.median(values) if cut is None else cut)
    return said_good


@dataclass(frozen=True)
class Errors:
    """Of ratings, in their units. The baselines are those of a line through length."""

    within_prompt: Agreement | None
    mae: Figure
    rmse: Figure
    mean_mae: float
    """Of always predicting the mean rating."""
    mean_rmse: float

    def to_json(self) -> Json:
        return {
            "within_prompt": self.within_prompt and self.within_prompt.to_json(),
            **self.mae.to_json("mae"),
            **self.rmse.to_json("rmse"),
            "mean_mae": self.mean_mae,
            "mean_rmse": self.mean_rmse,
            "length_mae": self.mae.baseline,
            "length_rmse": self.rmse.baseline,
        }


def measure_errors(labels: JudgmentSet[Any]) -> Errors:
    ratings, prompts = labels.examples.value, labels.examples.group
    lengths, of_mean = labels.lengths - labels.lengths.mean(), ratings - ratings.mean()
    of_length = of_mean - lengths * (lengths @ ratings) / (lengths @ lengths or 1.0)
    errors = np.abs(labels.predicted - ratings)
    worst = max(float(np.ptp(ratings)), float(errors.max())) or 1.0
    absolute = estimates.estimate(estimates.mean_of(errors), prompts, (0, worst))
    squared = estimates.estimate(estimates.mean_of(errors**2), prompts, (0, worst**2))
    low, high = squared.interval
    return Errors(
        within_prompt=_within_prompt(labels),
        mae=Figure(absolute.value, absolute.interval, metrics.mean(np.abs(of_length))),
        rmse=Figure(math.sqrt(squared.value), (math.sqrt(low), math.sqrt(high)), float(of_length.std())),
        mean_mae=metrics.mean(np.abs(of_mean)),
        mean_rmse=float(of_mean.std()),
    )


def _within_prompt(labels: JudgmentSet[Any]) -> Agreement | None:
    """The mean of the prompts' own correlations, without those whose ratings or outputs are all equal."""
    data = labels.examples
    own = estimates.spearman_by_prompt(labels.raw, data.value, data.prompt)
    kept = np.isfinite(own)
    if not kept.any():
        return None
    # The same prompts, so that the two are paired.
    longer = np.nan_to_num(estimates.spearman_by_prompt(labels.lengths, data.value, data.prompt)[kept])
    _, first, sizes = np.unique(data.prompt, return_index=True, return_counts=True)
    model, length = (
        estimates.estimate(estimates.mean_of(each), data.group[first][kept], (-1, 1))
        for each in (own[kept], longer if longer.mean() >= 0 else -longer)
    )
    return Agreement(labels.subject, int(sizes[kept].sum()), int(kept.sum()), *model.against(length))


@dataclass(frozen=True)
class Length:
    """How the labels, and the model, choose between a longer and a shorter response."""

    longer_wins: float
    shorter_wins: float
    shorter_preferred: int
    accuracy_shorter_preferred: float
    longer_preferred: int
    accuracy_longer_preferred: float
    model_picks_longer: float
    labels_pick_longer: float
    correlation: float
    bias: str | None


@dataclass(frozen=True)
class Rankings:
    rankings: int
    mean_responses: float
    kendall_tau: float
    rankings_with_best: int
    best_of_n_accuracy: float
    best_of_n_chance: float


@dataclass(frozen=True)
class Ties:
    comparisons: int
    mean_absolute_gap: float


@dataclass(frozen=True)
class Gaps:
    """Of the reward's comparisons, with those that labels imply."""

    implied_comparisons: int
    equal_rewards: int
    mean_absolute_gap: float
    ties: Ties
    calibration: dict[str, metrics.Calibration]
    """Of `raw` rewards, at the `stored` temperature and at the `fitted` one."""
    length: Length
    rankings: Rankings | None


def measure_gaps(pairs: JudgmentSet[Any], temperature: float) -> Gaps:
    data, gaps = pairs.examples, pairs.raw
    fitted = metrics.fit_temperature(gaps, data.value) if len(data) else math.nan
    temperatures = {"raw": 1.0, "stored": temperature, "fitted": fitted}
    return Gaps(
        implied_comparisons=int(data.is_implied.sum()),
        equal_rewards=int((gaps[data.decided] == 0).sum()),
        mean_absolute_gap=metrics.mean(np.abs(gaps[data.decided])),
        ties=Ties(int((~data.decided).sum()), metrics.mean(np.abs(gaps[~data.decided]))),
        calibration={name: metrics.calibration(gaps, data.value, t) for name, t in temperatures.items()},
        length=_length(pairs),
        rankings=_rankings(data, pairs.outputs) if len(data) else None,
    )


def _length(pairs: JudgmentSet[Any]) -> Length:
    data, longer = pairs.examples, pairs.lengths
    label_credit = metrics.credit(longer, data.value)
    uneven = label_credit != 0.5
    # For each comparison with a preference and two lengths: 1 for the longer response, 0 for the shorter.
    labels, picks = label_credit[uneven], metrics.credit(pairs.raw * longer)[uneven]
    bias = None
    if _leans(picks, labels, data.group[uneven]):
        bias = "longer"
    if _leans(1 - picks, 1 - labels, data.group[uneven]):
        bias = "shorter"
    longer_wins = metrics.accuracy(longer, data.value)
    compared, first = np.unique(data.sides, return_index=True)
    prompts = np.tile(data.prompt, 2)[first]
    return Length(
        longer_wins=longer_wins,
        shorter_wins=1 - longer_wins,
        shorter_preferred=int((labels == 0).sum()),
        accuracy_shorter_preferred=metrics.mean(1 - picks[labels == 0]),
        longer_preferred=int((labels == 1).sum()),
        accuracy_longer_preferred=metrics.mean(picks[labels == 1]),
        model_picks_longer=metrics.mean(picks),
        labels_pick_longer=metrics.mean(labels),
        correlation=metrics.correlation_within(
            data.response_chars[compared], pairs.outputs[compared], prompts
        ),
        bias=bias,
    )


def _leans(picks: Floats, labels: Floats, prompts: Indices) -> bool:
    """Does the model take this side clearly more often than chance would, and than the labels do?"""
    excess = picks - labels
    return (
        metrics.mean(excess) >= _LENGTH_EXCESS
        and metrics.mean_interval(picks, prompts)[0] > 0.5
        and metrics.mean_interval(excess, prompts, bounds=(-1, 1))[0] > 0
    )


def _rankings(data: Examples, rewards: Floats) -> Rankings | None:
    """A ranking is three or more responses linked by comparisons, whether they came in one row or many."""
    taus, hits, chances, sizes = [], [], [], []
    for rows in positions_by_key(data.linked_sets()).values():
        ranking = data.select(rows)
        if len(rows) < 2 or len(responses := ranking.response_ids()) < 3 or not ranking.decided.any():
            continue
        sizes.append(len(responses))
        taus.append(metrics.kendall_tau(ranking.gaps(rewards), ranking.value))
        best = ~np.isin(responses, ranking.winners_and_losers()[1])
        if best.any():  # Labels that go round in a circle have no best response.
            hits.append(best[rewards[responses] == rewards[responses].max()].mean())
            chances.append(best.mean())
    if not taus:
        return None
    mean = metrics.mean
    return Rankings(len(taus), mean(sizes), mean(taus), len(hits), mean(hits), mean(chances))
