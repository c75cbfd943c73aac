"""Judgments of one kind beside a model's outputs, and how well the two agree.

`values` is (response ids, `examples.columns`): the reward, then each attribute's raw output.
"""

import math
from dataclasses import dataclass, replace
from typing import Any, Generic, Self

import numpy as np

from lora_rm import metrics
from lora_rm.artifacts.readout import Readout
from lora_rm.data.examples import AnyExamples, Floats, Mask
from lora_rm.evaluation import estimates
from lora_rm.figures import PAIRS, Agreement, Figure, Subject

# Each label both tests one head and teaches the others, so the folds' errors agree. Found by simulation.
_CROSS_VALIDATED_WIDTH = 1.3


@dataclass(frozen=True)
class Line:
    """`offset + slope * output` is a rating, or the log-odds of good."""

    offset: float = 0.0
    slope: float = 1.0
    fitted: bool = False
    """The model has no scale for such labels, so this is the one that fits them best."""
    source: str | None = None
    """The source on which the model learned it."""


@dataclass(frozen=True)
class JudgmentSet(Generic[AnyExamples]):
    subject: Subject
    examples: AnyExamples
    outputs: Floats
    """The reward, or the attribute's raw output, of each response id."""
    line: Line = Line()
    is_cross_validated: bool = False

    def select(self, which: Any) -> Self:
        return replace(self, examples=self.examples.select(which))

    @property
    def raw(self) -> Floats:
        """For each judgment: its response's output, less that of any response that it is compared with."""
        return self.examples.gaps(self.outputs)

    @property
    def predicted(self) -> Floats:
        """For each judgment: a rating, or the log-odds of good, or of the first response's winning."""
        return self.line.offset + self.line.slope * self.raw

    @property
    def lengths(self) -> Floats:
        return self.examples.gaps(self.examples.response_chars)

    @property
    def good(self) -> Mask:
        return self.examples.is_good

    def agreement(self, *, intervals: bool = True) -> Agreement:
        """The baseline is the better of "longer is better" and "shorter is better". Intervals are costly."""
        lengths = self.examples.response_chars.astype(np.float64)
        rules = replace(self, outputs=lengths), replace(self, outputs=-lengths)
        longer, shorter = (rule._value() for rule in rules)
        if intervals:
            figure, lead = self.against(rules[1] if shorter > longer else rules[0])
            if self.is_cross_validated:
                low, high = self._bounds
                figure = figure.widened(_CROSS_VALIDATED_WIDTH, (low, high))
                lead = lead.widened(_CROSS_VALIDATED_WIDTH, (low - high, high - low))
        else:
            figure, lead = Figure(self._value(), baseline=max(longer, shorter)), Figure()
        prompts = len(np.unique(self.examples.group))
        return Agreement(self.subject, len(self.examples), prompts, figure, lead, self._loss())

    def against(self, rival: Self) -> tuple[Figure, Figure]:
        """The main figure, with a rival's on the same judgments as its baseline; and the lead over that."""
        if self.subject.kind != "comparison":
            reach = metrics.distance(self.raw, rival.raw)
            return self.resampled(self._statistic()).against(self.resampled(rival._statistic()), reach)
        own, theirs, prompts = self.credits(), rival.credits(), self.examples.group[self.examples.decided]
        figure = Figure(metrics.mean(own), metrics.mean_interval(own, prompts), metrics.mean(theirs))
        lead, interval = metrics.mean(own - theirs), metrics.mean_interval(own - theirs, prompts, (-1, 1))
        # Right and wrong alone cannot tell a copy from a model that happened to agree here. The gaps can.
        reach = max(metrics.distance(np.r_[self.raw, -self.raw], np.r_[rival.raw, -rival.raw]), abs(lead))
        low, high = np.clip(interval, -reach, reach).tolist()
        return figure, Figure(lead, (low, high))

    def credits(self) -> Floats:
        """For each comparison that is not a tie: 1 if the model agrees, 0 if not, 0.5 for equal outputs."""
        return np.asarray(metrics.credit(self.raw, self.examples.value)[self.examples.decided])

    def resampled(self, statistic: estimates.Statistic) -> estimates.Estimate:
        good = None if self.subject.kind == "rating" else self.good
        return estimates.estimate(statistic, self.examples.group, self._bounds, good)

    @property
    def _bounds(self) -> tuple[float, float]:
        """Of the main figure."""
        return (-1, 1) if self.subject.kind == "rating" else (0, 1)

    def _statistic(self) -> estimates.Statistic:
        if self.subject.kind == "rating":
            return estimates.spearman(self.raw, self.examples.value)
        return estimates.auc(self.raw, self.good)

    def _value(self) -> float:
        if self.subject.kind == "comparison":
            return metrics.mean(self.credits())
        return estimates.value_of(self._statistic(), len(self.examples))

    def _loss(self) -> float:
        wanted = self.examples.value
        if not len(wanted):
            return math.nan
        if self.subject.kind == "rating":
            return metrics.mean((self.predicted - wanted) ** 2) / (2 * float(wanted.var()) or 2.0)
        return metrics.bradley_terry_loss(self.predicted, wanted)


def all_pairs(examples: AnyExamples, values: Floats) -> JudgmentSet[AnyExamples]:
    """The reward's comparisons, with those that labels imply. There may be none."""
    return JudgmentSet(PAIRS, examples.pairs(), values[:, 0])


def judgment_sets(examples: AnyExamples, values: Floats, readout: Readout) -> list[JudgmentSet[AnyExamples]]:
    """What the data itself says, the reward's comparisons first, but for attributes that the model lacks."""
    sets = []
    if len(compared := examples.pairs().given()):
        sets.append(JudgmentSet(PAIRS, compared, values[:, 0]))
    for source, part in examples.by_source().items():
        for question in part.questions():
            subject = Subject(question.kind.key, question.attribute, source)
            if subject.attribute not in ("", *readout.attributes):
                continue
            judged = JudgmentSet(subject, question.judgments, values[:, question.column])
            if subject.kind != "comparison":
                sets.append(replace(judged, line=_line(judged, readout)))
            elif subject.attribute:
                sets.append(judged)
    return sets


def _line(labels: JudgmentSet[Any], readout: Readout) -> Line:
    subject = labels.subject
    if scale := readout.scale_of(subject.attribute, subject.kind, subject.source):
        sign = labels.examples.sign  # A scale is in the user's units, where lower may be better.
        return Line(sign * scale.offset, sign * scale.slope, source=scale.source)
    fit = metrics.fit_line if subject.kind == "rating" else metrics.fit_logistic
    return Line(*fit(labels.raw, labels.examples.value), fitted=True)
