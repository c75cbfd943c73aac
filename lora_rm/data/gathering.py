"""Rows that judge one response each. Once the source ends, they make a record for each prompt."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from itertools import chain
from statistics import fmean
from typing import Literal

from lora_rm.config.data import DataSettings, Source
from lora_rm.data.filtering import Filter, context_identity, identity
from lora_rm.data.formats.items import Item, by_scores, weighted_by
from lora_rm.data.formats.marks import Mark
from lora_rm.data.formats.values import MAX_RESPONSES, Fields, OddValue, canonical
from lora_rm.data.report import ReadReport
from lora_rm.data.scales import in_another_notation, kind_of, off_the_scale
from lora_rm.data.sources.rows import Row
from lora_rm.errors import DataError
from lora_rm.records import JUDGE, Label, Record, text_of, transcript

ALONE = "no other response to compare with"


@dataclass(slots=True)
class _Rated:
    item: Item
    row: int
    where: str
    row_index: int
    """Among all the source's rows. One row can hold several ratings, and counts once."""
    labels: dict[str, list[float]] = field(default_factory=dict)
    """By attribute: the mean rating, or each rater's thumb."""

    def origin(self) -> tuple[float, int, Fields]:
        return self.item.weight, self.row, self.item.columns


def _by_attribute(rows: list[_Rated]) -> dict[str, list[Mark]]:
    found: dict[str, list[Mark]] = defaultdict(list)
    for rated in rows:
        for name, marks in rated.item.marks.items():
            found[name] += marks
    return dict(found)


class Gathering:
    """Marks give labels, and comparisons within a prompt. Ranks give only comparisons."""

    def __init__(
        self, source: Source, name: str, settings: DataSettings, report: ReadReport, kept: Filter
    ) -> None:
        self._source, self._name, self._settings, self._report = source, name, settings, report
        self._filter = kept
        self._rows: list[_Rated] = []
        self._columns: dict[str, list[Mark]] = {}
        self.kinds: dict[str, Literal["good_bad", "rating"]] = {}
        self._negated: set[str] = set()
        self._outcomes: dict[int, str | None] = {}
        """Why each row is skipped, or None if it is used."""

    def add(self, item: Item, row: Row) -> None:
        self._rows.append(_Rated(item, row.number, row.where, self._report.rows))

    def finish(self, refuse: Callable[[str, OddValue], None]) -> Iterator[Record]:
        """`refuse` is told the place and the problem of each row that does not fit its column."""
        rows = self._usable(self._labelled(self._fitting(self._rows, refuse)))
        if self._settings.labels == "all":
            self._check_variety(rows)
        for group, stands_alone in self._grouped(rows):
            record = self._record(group, stands_alone=stands_alone)
            if record.labels or record.comparisons:
                yield record
        self._report.used += sum(reason is None for reason in self._outcomes.values())
        self._report.skipped.update(reason for reason in self._outcomes.values() if reason)

    def _fitting(self, rows: list[_Rated], refuse: Callable[[str, OddValue], None]) -> list[_Rated]:
        """The rows whose marks are all in their column's notation and on its scale."""
        for misfits in (in_another_notation, off_the_scale):
            columns, wrong = _by_attribute(rows).values(), set()
            problems = {id(mark): why for marks in columns for mark, why in misfits(marks, self._source)}
            for rated in rows if problems else ():
                for mark in chain(*rated.item.marks.values()):
                    if id(mark) in problems and rated.row_index not in wrong:
                        wrong.add(rated.row_index)
                        refuse(rated.where, OddValue(mark.column, mark.written, problems[id(mark)]))
            rows = [rated for rated in rows if rated.row_index not in wrong]
        return rows

    def _labelled(self, rows: list[_Rated]) -> list[_Rated]:
        """Whether a column holds thumbs or ratings is known only now."""
        self._columns = _by_attribute(rows)
        for name, marks in self._columns.items():
            self.kinds[name] = kind_of(marks, self._source)
            if self.kinds[name] == "rating" and marks[0].lower_is_better:
                self._negated.add(name)
            if self.kinds[name] == "rating" and {mark.value for mark in marks} == {-1, 0, 1}:
                self._report.warnings.append(
                    f"{marks[0].column!r} holds -1, 0 and 1, and is read as a rating. "
                    'If 0 means that no feedback was given, set data.verdicts="{0: skip}".'
                )
        for rated in rows:
            for name, marks in rated.item.marks.items():
                if self.kinds[name] == "rating":
                    mean = fmean(mark.value for mark in marks)
                    rated.labels[name] = [-mean if name in self._negated else mean]
                    continue
                rated.labels[name] = [float((mark.value > 0) != mark.lower_is_better) for mark in marks]
                for mark, is_good in zip(marks, rated.labels[name], strict=True) if not name else ():
                    self._report.count_verdict(canonical(mark.written), "good" if is_good else "bad")
        self._add_chances(rows)
        if self.kinds == {"": "good_bad"}:
            self._report.format = self._report.format.replace("ratings", "thumbs")
        return rows

    def _add_chances(self, rows: list[_Rated]) -> None:
        """Beside people's ratings, a judge's bad is their lowest and its good is their highest."""
        for name in dict.fromkeys(name for rated in rows for name in rated.item.chances):
            low, high = 0.0, 1.0
            if self.kinds.setdefault(name, "good_bad") == "rating":
                ratings = [value for rated in rows for value in rated.labels.get(name, ())]
                low, high = min(ratings), max(ratings)
            for rated in rows:
                if name in rated.item.chances:
                    rated.labels[name] = [low + (high - low) * rated.item.chances[name]]

    def _usable(self, rows: list[_Rated]) -> list[_Rated]:
        kept, seen = [], set()
        for rated in rows:
            item = rated.item
            key = hash((context_identity(item), identity(item.responses[0]), repr(rated.labels)))
            is_repeat = bool(rated.labels) and key in seen
            if unusable := self._filter.why_unusable(item.responses[0], is_evidence=True):
                self._settle(rated, unusable)
            elif not item.weight:
                self._settle(rated, "zero weight")
            elif is_repeat and self._settings.duplicates == "skip":
                self._settle(rated, "duplicate")
            else:
                self._report.repeated_labels += is_repeat and self._settings.labels == "all"
                seen.add(key)
                kept.append(rated)
        return kept

    def _settle(self, rated: _Rated, reason: str | None) -> None:
        if reason is None or rated.row_index not in self._outcomes:
            self._outcomes[rated.row_index] = reason

    def _check_variety(self, rows: list[_Rated]) -> None:
        if len(rows) > 1 and not any(transcript(rated.item.responses[0]).strip() for rated in rows):
            raise DataError(
                f"{self._name}: every response is blank. Check data.columns.response and its cells."
            )
        for name, marks in self._columns.items():
            values = [value for rated in rows for value in rated.labels.get(name, ())]
            if len(set(values)) != 1:
                continue
            cause = f"one rating: all {len(values):,} are {marks[0].value:g}"
            if self.kinds[name] == "good_bad":
                cause = f"one class: all {len(values):,} labels are {'good' if values[0] else 'bad'}"
            raise DataError(
                f"{self._name}: {marks[0].column!r} has only {cause}, so it cannot tell better responses "
                "from worse. Read rows that differ, or name other labels in data.columns."
            )

    def _grouped(self, rows: list[_Rated]) -> Iterator[tuple[list[_Rated], bool]]:
        """The rows of each record, and whether it is held out apart from the others of its prompt."""
        # One rater's 4 may be another's 2, but good and bad mean the same from all.
        by_rater = {*self.kinds.values()} != {"good_bad"} or "group" in self._source.columns
        if rows and not by_rater:
            self._report.columns.pop("group", None)
        prompts: dict[tuple[int, bool], dict[object, list[_Rated]]] = {}
        for rated in rows:
            item, is_ranked = rated.item, rated.item.rank is not None
            groups = prompts.setdefault((context_identity(item), is_ranked), {})
            rater = item.group if by_rater or is_ranked else ""
            groups.setdefault((rater, item.columns.get(JUDGE), item.held_with), []).append(rated)
        for (_, is_ranked), groups in prompts.items():
            own, largest = (
                [rated for group in groups.values() for rated in group],
                max(groups.values(), key=len),
            )
            if is_ranked and len(largest) > MAX_RESPONSES:
                raise DataError(
                    f"{largest[MAX_RESPONSES].where}: one prompt has over {MAX_RESPONSES} ranked responses, "
                    "the limit. Keep fewer, or check that data.columns.prompt names the right column."
                )
            has_prompt = bool(text_of(own[0].item.prompt).strip())
            responses = len({identity(rated.item.responses[0]) for rated in own})
            if is_ranked or (has_prompt and max(responses, len(largest)) <= MAX_RESPONSES):
                yield from ((group, False) for group in groups.values())
                continue
            if has_prompt:
                note = f"rows of a prompt with over {MAX_RESPONSES} labels, each learned from on its own"
                self._report.notes[note] += len(own)
            # Many votes on a few responses are still one prompt, which is held out whole.
            yield from (([rated], has_prompt and responses > MAX_RESPONSES) for rated in own)

    def _record(self, group: list[_Rated], *, stands_alone: bool) -> Record:
        labels = [
            Label(index, self.kinds[name], value, name, *rated.origin(), name in self._negated)
            for index, rated in enumerate(group)
            for name, values in rated.labels.items()
            for value in values
        ]
        item, dropped = self._compared(group)
        item.comparisons = weighted_by(labels, item.comparisons)
        if self._settings.labels == "comparisons":
            labels = []
        labelled = {label.response for label in labels}
        used = labelled.union(*((each.chosen, each.rejected) for each in item.comparisons))
        for index, rated in enumerate(group):
            self._settle(rated, None if index in used else next(iter(dropped), ALONE))
        self._report.labels += len(labelled)
        return item.record(self._name, group[0].row, labels or (), stands_alone=stands_alone)

    def _compared(self, group: list[_Rated]) -> tuple[Item, list[str]]:
        """One item with the comparisons that the rows imply, and the reasons why others were left out."""
        first = group[0].item
        dropped: list[str] = []
        if len(group) == 1:
            return first, dropped
        responses, scores = [rated.item.responses[0] for rated in group], [*map(_score, group)]
        is_thumb = self.kinds.get("") == "good_bad" and first.rank is None
        shared = {
            k: v for k, v in first.columns.items() if all(each.item.columns.get(k) == v for each in group)
        }
        # Two thumbs up say that both will do, and not that they are equally good.
        implied = [each for each in by_scores(scores) if not (is_thumb and each.is_tie)]
        item = replace(first, responses=responses, comparisons=implied, is_scored=True, columns=shared)
        item.response_columns = [rated.item.columns for rated in group]
        item.comparisons = self._filter.apply(item, dropped)
        if item.comparisons:
            self._filter.note(dropped)
        return item, dropped


def _score(rated: _Rated) -> float | None:
    if rated.item.rank is not None:
        return -rated.item.rank
    if "" in rated.item.chances:  # A chance of 0.99 does not beat one of 0.98.
        return float(rated.item.chances[""] > 0.5)
    values = rated.labels.get("")
    return sum(values) / len(values) if values else None
