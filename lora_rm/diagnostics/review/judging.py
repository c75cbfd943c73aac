"""Judge each label by heads that were fitted on other prompts, and see how they gain from more labels."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.special import expit, ndtr, stdtrit

from lora_rm.config.train import LossSettings
from lora_rm.data.examples import Examples, Floats, Indices, Kind, Mask, Question, TextExamples
from lora_rm.losses import Targets
from lora_rm.training.head_fit import fit_head

logger = logging.getLogger(__name__)

FEWEST_LABELS = 20
_FEWEST_PROMPTS = 5
_CURVE_SHARES = (0.25, 0.5)
# With fewer, a share of the prompts is too coarse a sample, so the curve takes a share of the records.
_PROMPTS_TO_SAMPLE = 50
_SMALLEST_GAIN = 0.005


@dataclass(frozen=True)
class Finding:
    question: Question[TextExamples]
    predicted: Floats
    """For each judgment: the probability that `response` wins, or that it is good, or a rating."""
    doubt: Floats
    """From 0 to 1, and NaN for a tie. Above 0.5, the heads disagree with the label."""
    figures: dict[str, Any]


def questions_in(data: TextExamples) -> Iterator[Question[TextExamples]]:
    """The judgments that share their heads, comparisons first. Each source's ratings have their own scale."""
    questions = data.select(data.weight > 0).questions()
    for question in sorted(questions, key=lambda each: (each.column, each.kind != Kind.COMPARISON)):
        if question.kind == Kind.RATING:
            yield from (replace(question, judgments=own) for own in question.judgments.by_source().values())
        else:
            yield question


def can_judge(question: Question[TextExamples]) -> bool:
    examples = question.judgments
    varies = examples.decided.any() if question.kind == Kind.COMPARISON else np.ptp(examples.value) > 0
    return bool(len(examples) >= FEWEST_LABELS and varies and len(np.unique(_groups(examples))) > 1)


def judge(question: Question[TextExamples], features: NDArray[np.float32]) -> Finding:
    """`features` is (responses, poolings, width). Each pooling has its own heads, and they are averaged."""
    examples, fit = question.judgments, _Fit(question, features)
    if len(np.unique(examples.group)) < _FEWEST_PROMPTS:
        logger.info("With under %d prompts, the heads that judge a label saw its prompt.", _FEWEST_PROMPTS)
    units = fit.groups if len(np.unique(fit.groups)) >= _PROMPTS_TO_SAMPLE else examples.record
    _, unit = np.unique(units, return_inverse=True)
    place = np.random.default_rng(0).permutation(unit.max() + 1)[unit] / (unit.max() + 1)
    subsets = [place < share for share in (*_CURVE_SHARES, 1)]
    outputs = [fit.outputs(taught) for taught in subsets]
    losses = [fit.losses(each) for each in outputs]
    curve = [
        {"labels": int(taught.sum()), "loss": fit.mean(loss), "agreement": fit.agreement(own)}
        for taught, own, loss in zip(subsets, outputs, losses, strict=True)
    ]
    chance = fit.losses(np.zeros(len(examples)))
    figures = {
        "kind": question.kind.key,
        "attribute": question.attribute or None,
        "source": examples.source_names[examples.source[0]] if fit.is_rating else None,
        **curve[-1],
        "chance_loss": fit.mean(chance),
        "beats_chance": fit.is_clear_gain(chance - losses[-1]),
        "curve": curve,
        "more_labels_help": fit.is_clear_gain(losses[-2] - losses[-1]),
    }
    last, value = outputs[-1], examples.value
    predicted = value.mean() + value.std() * last if fit.is_rating else expit(last)
    return Finding(question, predicted, fit.doubt(last), figures)


def _groups(examples: Examples) -> Indices:
    """What no fold may split. With hardly any prompts, it is the labels that share a response."""
    if len(np.unique(examples.group)) >= _FEWEST_PROMPTS:
        return examples.group
    return examples.response if examples.is_label.all() else examples.linked_sets()


class _Fit:
    """A label on one response is fitted as a comparison with the mean response, as in the warm start."""

    def __init__(self, question: Question[TextExamples], features: NDArray[np.float32]) -> None:
        examples, value = question.judgments, question.judgments.value
        self.is_rating, self.groups = question.kind == Kind.RATING, _groups(examples)
        self._target = (value - value.mean()) / value.std() if self.is_rating else value
        weight = examples.weight.copy()
        if question.kind == Kind.GOOD_BAD:  # Or every label of the rarer class would be doubted.
            weight /= np.bincount(examples.is_good, weight)[examples.is_good.astype(int)]
        self._weight = weight / weight.sum()
        ids = examples.response_ids()
        self._features = features[ids]
        self._targets = Targets.of(examples, ids, examples.response_chars)
        self._targets.weight.copy_(torch.from_numpy(self._weight))
        self._targets.margin.copy_(torch.from_numpy(self._target * self.is_rating))
        if question.kind != Kind.COMPARISON:
            centre = np.tensordot(np.bincount(self._targets.chosen, self._weight), self._features, 1)
            self._features = np.concatenate([self._features, centre[None].astype(np.float32)])
            self._targets.rejected.fill_(len(ids))

    def outputs(self, taught: Mask) -> Floats:
        """Out of fold: log-odds, or standardized ratings."""
        squared, settings = np.full(len(taught), self.is_rating), LossSettings(centering=0)
        fits = [
            fit_head(pooled.astype(np.float64), self._targets, self.groups, settings, squared, taught)
            for pooled in self._features.swapaxes(0, 1)
        ]
        return np.asarray(np.mean([fit.gaps for fit in fits], axis=0))

    def losses(self, outputs: Floats) -> Floats:
        if self.is_rating:
            return np.asarray((outputs - self._target) ** 2 / 2)
        return np.asarray(np.logaddexp(0, outputs) - self._target * outputs)

    def doubt(self, outputs: Floats) -> Floats:
        """The probability of the opposite label, or of a rating that is a standard deviation away."""
        if self.is_rating:
            errors = np.abs(outputs - self._target)
            return np.asarray(ndtr((errors - 1) / max(self.mean(errors**2) ** 0.5, 1e-6)))
        return np.where(self._target == 0.5, np.nan, expit(outputs * np.sign(0.5 - self._target)))

    def agreement(self, outputs: Floats) -> float:
        doubt = self.doubt(outputs)
        return float(self._weight @ (doubt < 0.5) / (self._weight @ np.isfinite(doubt)))

    def mean(self, values: Floats) -> float:
        return float(self._weight @ values)

    def is_clear_gain(self, gains: Floats) -> bool:
        """Whether the mean is of some size and its 95% interval, with groups as units, is above zero."""
        gain, group = self.mean(gains), np.unique(self.groups, return_inverse=True)[1]
        totals = np.bincount(group, self._weight * (gains - gain))
        error = np.sqrt(totals @ totals * len(totals) / (len(totals) - 1))
        return bool(gain > max(_SMALLEST_GAIN, stdtrit(len(totals) - 1, 0.975) * error))
