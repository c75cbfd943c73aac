"""What a mapping makes of a row, and the comparisons that scores and votes imply."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import combinations
from typing import Any

from lora_rm.data.formats.marks import Mark
from lora_rm.data.formats.values import Fields
from lora_rm.records import Comparison, Label, Message, Record


@dataclass(slots=True)
class Item:
    """What a row holds, before empty, identical and repeated responses are left out."""

    prompt: list[Message]
    responses: list[list[Message]]
    template_kwargs: dict[str, Any]
    comparisons: list[Comparison] = field(default_factory=list)
    is_scored: bool = False
    """Each response has a score or a rank of its own, from which the comparisons follow."""
    marks: dict[str, list[Mark]] = field(default_factory=dict)
    """What each rater says of a lone response, by attribute. The reward's name is empty."""
    chances: dict[str, float] = field(default_factory=dict)
    """A judge's probability that a lone response is good, by attribute."""
    rank: float | None = None
    """A lone response's place among the other rows of its prompt."""
    weight: float = 1.0
    """Of the marks."""
    group: str = ""
    """The rater or the round. Ratings and ranks are compared only within one group."""
    columns: Fields = field(default_factory=dict)
    """The row's other short values."""
    scores: Sequence[Label] = ()
    response_columns: Sequence[Fields] = ()
    held_with: int | None = None
    """The key of the row's value in `data.hold_out_by`."""
    stored: Record | None = None
    """The whole record, from a hold-out file with labels."""

    def record(
        self, source: str, row: int, labels: Sequence[Label] = (), *, stands_alone: bool = False
    ) -> Record:
        texts = self.prompt, self.responses, self.comparisons, self.template_kwargs
        of_list = self.scores, self.response_columns
        return Record(*texts, source, row, self.columns, labels, stands_alone, self.held_with, *of_list)


def by_scores(scores: Sequence[float | None]) -> list[Comparison]:
    """Every two scored responses, the higher first. Equal scores are a tie."""
    scored = [(index, score) for index, score in enumerate(scores) if score is not None]
    return [
        Comparison(j, i) if other > one else Comparison(i, j, 1.0 if one > other else 0.5)
        for (i, one), (j, other) in combinations(scored, 2)
    ]


def by_votes(wins: Sequence[float], ties: float = 0) -> list[Comparison]:
    """Every two responses that were voted on, the winner first. A tie is half a vote for each."""
    comparisons = []
    for i, j in combinations(range(len(wins)), 2):
        if total := wins[i] + wins[j] + ties:
            winner, loser = (i, j) if wins[i] >= wins[j] else (j, i)
            comparisons.append(Comparison(winner, loser, (wins[winner] + ties / 2) / total))
    return comparisons


def by_share(share: float) -> list[Comparison]:
    """`share` is the probability that the first of two wins."""
    return [Comparison(0, 1, share) if share >= 0.5 else Comparison(1, 0, round(1 - share, 12))]


def weighted_by(labels: Sequence[Label], implied: list[Comparison]) -> list[Comparison]:
    """A comparison that two labels imply weighs as much as the lighter of them."""
    if all(label.weight == 1 for label in labels):
        return implied
    weights = {label.response: label.weight for label in labels}
    return [replace(c, weight=min(weights.get(c.chosen, 1), weights.get(c.rejected, 1))) for c in implied]
