"""One model's outputs on some examples, and how two models differ on them."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from lora_rm.artifacts.readout import Readout
from lora_rm.artifacts.run_folder import run_name
from lora_rm.data.examples import Floats, Indices, TextExamples
from lora_rm.evaluation.sets import JudgmentSet, all_pairs, judgment_sets
from lora_rm.figures import PAIRS, Figure, Json, Subject
from lora_rm.records import Record
from lora_rm.scoring.explanation import Explanation


@dataclass(frozen=True)
class Assessment:
    name: str
    data: TextExamples
    values: Floats
    """(response ids, `data.columns`): the reward, then each attribute's raw output."""
    readout: Readout
    trained_prompts: Indices | None = None
    """The `ties` of what the model was trained on; None where they are not known."""
    run_folder: Path | None = None
    explanations: list[list[Explanation]] = field(default_factory=list)
    """For the report, if the model was at hand: of each response of each of the worst mistakes."""

    @classmethod
    def of_run(
        cls, folder: Path, records: Iterable[Record], side_values: ArrayLike, readout: Readout
    ) -> Self:
        """From a run's held-out records, and the (2, judgments, columns) values of their `sides`."""
        data = TextExamples(records, readout.attributes)
        values = np.zeros((len(data.conversations), data.columns))
        values[data.sides] = np.reshape(side_values, (2, len(data), data.columns))
        return cls(run_name(folder), data, values, readout, run_folder=folder)

    @property
    def rewards(self) -> Floats:
        return self.values[:, 0]

    def sets(self) -> list[JudgmentSet[TextExamples]]:
        return judgment_sets(self.data, self.values, self.readout)


@dataclass(frozen=True)
class Lead:
    """One model's main figure minus another's, on one set of judgments."""

    figure: Figure
    counts: dict[str, int]
    """Of comparisons: the `disagreements` of the two models, and this one's `wins` among those."""
    unseen: "Lead | None" = None
    """Without the prompts that either model was trained on, if there are any."""

    def to_json(self) -> Json:
        return self.figure.as_difference() | self.counts | {"unseen": self.unseen and self.unseen.to_json()}


@dataclass(frozen=True)
class Difference:
    model: str
    baseline: str
    sets: dict[Subject, Lead]
    """Those that both models have an output for."""
    pairs: Lead
    """With the comparisons that labels imply."""

    @property
    def is_worse(self) -> bool:
        """Clearly, on any set."""
        return any((lead.unseen or lead).figure.high < 0 for lead in self.sets.values())

    def to_json(self) -> Json:
        labels = [each.to_json() | lead.to_json() for each, lead in self.sets.items() if each != PAIRS]
        names = {"model": self.model, "baseline": self.baseline}
        return {**names, "is_worse": self.is_worse, **self.pairs.to_json(), "labels": labels}


def difference(model: Assessment, baseline: Assessment) -> Difference:
    trained = [each.trained_prompts for each in (model, baseline) if each.trained_prompts is not None]

    def lead(own: JudgmentSet[Any], rival: JudgmentSet[Any]) -> Lead:
        seen = np.any([own.examples.seen_in(each) for each in trained], axis=0)
        unseen = _lead(own.select(~seen), rival.select(~seen)) if seen.any() else None
        return replace(_lead(own, rival), unseen=unseen)

    rivals = {each.subject: each for each in baseline.sets()}
    sets = {own.subject: lead(own, rivals[own.subject]) for own in model.sets() if own.subject in rivals}
    pairs = lead(all_pairs(model.data, model.values), all_pairs(baseline.data, baseline.values))
    return Difference(model.name, baseline.name, sets, pairs)


def _lead(own: JudgmentSet[Any], rival: JudgmentSet[Any]) -> Lead:
    counts = {}
    if own.subject.kind == "comparison":
        ahead = own.credits() - rival.credits()
        counts = {"disagreements": int((ahead != 0).sum()), "wins": int((ahead > 0).sum())}
    return Lead(own.against(rival)[1], counts)
