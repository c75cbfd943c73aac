"""Step-level labels, for a process reward model, look like rival responses. They are refused."""

from itertools import pairwise

from lora_rm.data.detection.sample import Sample
from lora_rm.data.formats.mapping import Mapping
from lora_rm.data.formats.values import Ambiguous, canonical, lookup
from lora_rm.text.values import decode

_LABELS = {"true", "false", "0", "1", "-1", "+", "-", "good", "bad", "correct", "incorrect"}


def _refusal(column: str, otherwise: str) -> Ambiguous:
    return Ambiguous(
        f"the file, going by {column!r}, holds step-level labels, for a process reward model. The steps "
        "of one solution are not rival responses, and lora_rm compares whole responses. Join each solution's "
        "steps into one `response`, and give it one true or false `label`. "
        f"If they are whole answers already, set {otherwise}."
    )


def refuse_labelled_completions(sample: Sample) -> None:
    """TRL's stepwise shape: `completions`, and a mark for each in `labels`."""
    rows = [[decode(lookup(row, column)) for column in ("completions", "labels")] for row in sample.rows]
    lists = [(steps, marks) for steps, marks in rows if isinstance(steps, list) and isinstance(marks, list)]
    if 2 * sum(
        len(steps) == len(marks) and {*map(canonical, marks)} <= _LABELS for steps, marks in lists
    ) > len(rows):
        raise _refusal("labels", "data.columns.responses=completions data.columns.scores=labels")


def refuse_numbered_rows(sample: Sample, mapping: Mapping) -> None:
    """One rated step a row. A rollout log has a `step` too, but it does not count up within each prompt."""
    for column in sample.matching("step(index|idx|id|number|num|no)?"):
        rows = [(row.get(mapping.column("prompt") or ""), canonical(row.get(column))) for row in sample.rows]
        follows = [(a, b) for (asked, a), (again, b) in pairwise(rows) if asked == again]
        counting = sum(a.isdecimal() and b == str(int(a[:9]) + 1) for a, b in follows)
        if rows[0][1] in ("0", "1") and 2 * counting > len(follows):
            raise _refusal(column, f"data.columns.response={mapping.column('response')!r}")
