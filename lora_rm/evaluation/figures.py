"""All the figures of one model on some data, and their keys in JSON."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from lora_rm.artifacts.readout import Readout
from lora_rm.data.examples import Examples, Floats, Indices, Mask
from lora_rm.evaluation.best_of_n import CommonWinner, Curve, curves_as_json
from lora_rm.evaluation.details import (
    Decisions,
    Errors,
    Gaps,
    measure_decisions,
    measure_errors,
    measure_gaps,
)
from lora_rm.evaluation.hacking import Probe
from lora_rm.evaluation.sets import JudgmentSet, Line, all_pairs, judgment_sets
from lora_rm.evaluation.slices import slices_of
from lora_rm.evaluation.words import Words
from lora_rm.figures import PAIRS, Agreement, Json, Subject


@dataclass(frozen=True)
class SetFigures:
    """Of one set of judgments, as a whole and in parts."""

    overall: Agreement
    line: Line
    details: Decisions | Errors | None
    trained_prompts: dict[str, Agreement] = field(default_factory=dict)
    """On `seen` and on `unseen` prompts, if it is known what the model was trained on."""
    slices: dict[str, dict[str, Agreement]] = field(default_factory=dict)
    """By column, and then by value."""

    @property
    def subject(self) -> Subject:
        return self.overall.subject

    @property
    def fresh(self) -> Agreement:
        """Only prompts that the model was not trained on say how good it is."""
        return self.trained_prompts.get("unseen", self.overall)

    def whole_json(self) -> Json:
        stored = self.overall.to_json()
        if self.details:
            stored |= {"scale": asdict(self.line), **self.details.to_json()}
        return stored

    def to_json(self) -> Json:
        trained = {key: part.to_json() for key, part in self.trained_prompts.items()}
        slices = {
            column: [{"value": value, **part.to_json()} for value, part in parts.items()]
            for column, parts in self.slices.items()
        }
        return self.whole_json() | {"trained_prompts": trained or None, "slices": slices}


@dataclass(frozen=True)
class ModelFigures:
    sets: list[SetFigures]
    """Of what the data itself says. The verdict rests on these."""
    pairs: SetFigures
    """Of the reward's comparisons, with those that labels imply."""
    gaps: Gaps
    truncated: int = 0
    probes: dict[str, Probe] = field(default_factory=dict)
    benchmark: Json | None = None
    judges: dict[str, int] = field(default_factory=dict)
    """How many of the examples are model-labelled, by judge."""
    words: dict[Subject, Words] = field(default_factory=dict)
    curves: list[Curve] = field(default_factory=list)
    """Of best-of-N: by the label, and then by the gold one."""
    winner: CommonWinner | None = None

    @property
    def subjects(self) -> list[Subject]:
        return [each.subject for each in self.sets]

    def set_of(self, subject: Subject) -> SetFigures:
        return self.sets[self.subjects.index(subject)]

    def words_of(self, subject: Subject) -> Words:
        return self.words.get(subject, Words())

    def to_json(self) -> Json:
        is_mixed = self.gaps.implied_comparisons and PAIRS in self.subjects
        return {
            **self.pairs.to_json(),
            **asdict(self.words_of(PAIRS)),
            **asdict(self.gaps),
            "direct": self.set_of(PAIRS).to_json() if is_mixed else None,
            "labels": [
                each.subject.to_json() | each.to_json() | asdict(self.words_of(each.subject))
                for each in self.sets
                if each.subject != PAIRS
            ],
            "best_of_n": curves_as_json(self.curves),
            "common_winner": self.winner and asdict(self.winner),
            "truncated": self.truncated,
            "probes": {name: probe.to_json() for name, probe in self.probes.items()},
            "benchmark": self.benchmark,
        }


def measure_model(
    examples: Examples,
    values: Floats,
    readout: Readout,
    *,
    trained: Indices | None = None,
    temperature: float = 1.0,
    by: Sequence[str] = (),
    is_cross_validated: bool = False,
) -> ModelFigures:
    """`trained` is the `ties` of what the model was trained on, and `by` names columns to slice by."""
    pairs, *given = (
        replace(each, is_cross_validated=is_cross_validated)
        for each in (all_pairs(examples, values), *judgment_sets(examples, values, readout))
    )
    of_pairs, sets = _in_parts(pairs, trained, by), []
    for judged in given:
        is_all_pairs = judged.subject == PAIRS and len(judged.examples) == len(pairs.examples)
        sets.append(of_pairs if is_all_pairs else _in_parts(judged, trained, by))
    return ModelFigures(sets, of_pairs, measure_gaps(pairs, temperature), judges=examples.judges())


def measure_set(judged: JudgmentSet[Any]) -> SetFigures:
    details: Decisions | Errors | None = None
    if judged.subject.kind == "good_bad":
        details = measure_decisions(judged)
    elif judged.subject.kind == "rating":
        details = measure_errors(judged)
    return SetFigures(judged.agreement(), judged.line, details)


def _in_parts(judged: JudgmentSet[Any], trained: Indices | None, by: Sequence[str]) -> SetFigures:
    whole = measure_set(judged)

    def of(which: Mask | Indices) -> Agreement:
        part = judged.select(which)
        return whole.overall if len(part.examples) == len(judged.examples) else part.agreement()

    trained_prompts = {}
    if trained is not None:
        seen = judged.examples.seen_in(trained)
        trained_prompts = {"seen": of(seen), "unseen": of(~seen)}
    slices = {
        column: {value: of(rows) for value, rows in groups.items()}
        for column, groups in slices_of(judged.examples, by).items()
        if column != "source" or judged.subject == PAIRS
    }
    return replace(whole, trained_prompts=trained_prompts, slices=slices)
