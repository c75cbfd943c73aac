"""A figure, and how well a model agrees with some judgments. Evaluations, runs and cards all tell of these.

A number with nothing to measure is NaN here, `null` in JSON and "n/a" in print.
"""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

from lora_rm.display import counted

Json = dict[str, Any]
Level = Literal["good", "note", "warning", "bad"]
Show = Callable[[float], str]

_ADVICE = {
    "do not use": "Do not use this model.",
    "use with care": "Use this model with care.",
    "use": "This model is fit to use.",
    "untested": "Evaluate this model before you use it.",
}


@dataclass(frozen=True)
class Finding:
    level: Level
    text: str


def decide(levels: Collection[str]) -> str:
    """Whether to use a model, given the levels of its findings. The worst one decides."""
    if "bad" in levels:
        return "do not use"
    if "warning" in levels:
        return "use with care"
    return "use" if "good" in levels else "untested"


def first_line(verdict: Sequence[Mapping[str, str]]) -> str:
    """What the console, the report and the card begin with. The gravest finding comes first in `verdict`."""
    advice = _ADVICE[decide([each["level"] for each in verdict])]
    return f"{advice} {verdict[0]['text']}" if verdict else advice


def number(value: float, spec: str = ".3f") -> str:
    return "n/a" if math.isnan(value) else format(value, spec)


def percent(value: float) -> str:
    return number(value, ".1%")


def in_units(value: float) -> str:
    """Ratings may run to 1, to 100 or to 100,000."""
    return number(value, ",.0f" if abs(value) >= 99.95 else "#.3g")


@dataclass(frozen=True)
class Figure:
    value: float = math.nan
    interval: tuple[float, float] = (math.nan, math.nan)
    """95%, by resampling prompts."""
    baseline: float = math.nan
    """What going by the responses' length alone gets."""

    @property
    def is_measured(self) -> bool:
        return not math.isnan(self.value)

    @property
    def low(self) -> float:
        return self.interval[0]

    @property
    def high(self) -> float:
        return self.interval[1]

    def widened(self, factor: float, bounds: tuple[float, float]) -> Self:
        low, high = (self.value + factor * (end - self.value) for end in self.interval)
        return replace(self, interval=(max(low, bounds[0]), min(high, bounds[1])))

    def span(self, show: Show) -> str:
        return "" if math.isnan(self.low) else f"{show(self.low)} to {show(self.high)}"

    def to_json(self, key: str) -> Json:
        return {key: self.value, f"{key}_interval": self.interval}

    def as_difference(self) -> Json:
        return {"difference": self.value, "interval": self.interval}


@dataclass(frozen=True)
class Metric:
    """The main figure of one kind of judgment. It goes by order alone, so it needs no scale."""

    key: str
    name: str
    chance: float
    spec: str
    judgments: str
    """What such judgments are called."""
    unit: str
    """What they are counted in."""

    @property
    def title(self) -> str:
        return self.name[0].upper() + self.name[1:]

    def show(self, value: float) -> str:
        return number(value, self.spec)

    def show_lead(self, value: float) -> str:
        return number(value, f"+z{self.spec}")


METRICS = {
    "comparison": Metric("accuracy", "accuracy", 0.5, ".1%", "comparisons", "comparison"),
    "good_bad": Metric("auc", "AUC", 0.5, ".3f", "good/bad labels", "label"),
    "rating": Metric("spearman", "Spearman", 0.0, ".3f", "ratings", "label"),
}


@dataclass(frozen=True)
class Subject:
    """Judgments that are measured together: one source's of one kind, on the reward or on an attribute."""

    kind: str
    attribute: str = ""
    source: str = ""

    @property
    def metric(self) -> Metric:
        return METRICS[self.kind]

    def name_among(self, subjects: Sequence[Self], source_name: Callable[[str], str] = str) -> str:
        """Such as `helpfulness`, with its kind and its source where the others make them necessary."""
        name = self.metric.judgments
        if self.attribute:
            kinds = {each.kind for each in subjects if each.attribute == self.attribute}
            name = f"{self.attribute} {name}" if len(kinds) > 1 else self.attribute
        if self.source and len({each.source for each in subjects if each.source}) > 1:
            name += f" in {source_name(self.source)}"
        return name

    def to_json(self) -> Json:
        names = {"source": self.source, "attribute": self.attribute or None}
        return names | {"kind": self.kind, "metric": self.metric.key}


PAIRS = Subject("comparison")
"""Comparisons of the reward. They have no scale of their own, so all sources' are measured together."""


@dataclass(frozen=True)
class Agreement:
    """How well a model orders some judgments. Each counts once, whatever its weight in training."""

    subject: Subject
    count: int
    prompts: int
    figure: Figure
    lead: Figure = Figure()
    """The figure minus its baseline, with a paired interval."""
    loss: float = math.nan

    def describe(self) -> str:
        """Such as `0.912 (95% interval 0.850 to 0.951) on 130 labels; length alone gets 0.512`."""
        metric, figure = self.subject.metric, self.figure
        text = metric.show(figure.value)
        if span := figure.span(metric.show):
            text += f" (95% interval {span})"
        text += f" on {counted(self.count, metric.unit)}"
        if not math.isnan(figure.baseline):
            text += f"; length alone gets {metric.show(figure.baseline)}"
        return text

    def to_json(self, *, intervals: bool = True) -> Json:
        metric = self.subject.metric
        stored: Json = {
            f"{metric.unit}s": self.count,
            "prompts": self.prompts,
            "loss": self.loss,
            metric.key: self.figure.value,
            "length_baseline": self.figure.baseline,
        }
        if intervals:
            stored |= self.figure.to_json(metric.key) | {"over_length_baseline": self.lead.as_difference()}
        return stored

    @classmethod
    def from_json(cls, subject: Subject, stored: Mapping[str, Any]) -> Self:
        """Without the lead and the loss, which only the verdict and the choice of weights need."""
        metric = subject.metric
        interval = stored.get(f"{metric.key}_interval") or (None, None)
        numbers = (stored[metric.key], *interval, stored.get("length_baseline"))
        value, low, high, baseline = (math.nan if each is None else each for each in numbers)
        figure = Figure(value, (low, high), baseline)
        return cls(subject, stored[f"{metric.unit}s"], stored.get("prompts", 0), figure)


def read_agreements(stored: Mapping[str, Any]) -> list[Agreement]:
    """Those in a run's log, summary or manifest. Comparisons that labels imply are left out."""
    found = []
    if stored.get("comparisons", 0) > stored.get("implied_comparisons", 0):
        found.append(Agreement.from_json(PAIRS, stored.get("direct") or stored))
    for entry in stored.get("labels", ()):
        subject = Subject(entry["kind"], entry["attribute"] or "", entry["source"])
        found.append(Agreement.from_json(subject, entry))
    return found
