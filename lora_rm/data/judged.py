"""A file that `lora-rm label` wrote: the user's columns, and a judge's labels beside them.

A label is `good` or `bad`, or such as `A>B; B=C`, where the letters count a row's responses. Its confidence
is the chance that it is right as written, so a corrected label needs no other change.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from string import ascii_uppercase

from lora_rm.config.data import DataSettings, Source
from lora_rm.data.detection.sample import Sample
from lora_rm.data.formats.items import Item
from lora_rm.data.formats.values import NO_VERDICT, Fields, NoLabels, Skip, as_number, votes_in
from lora_rm.data.readers import CandidateReader, Candidates, FileReader
from lora_rm.data.report import ReadReport
from lora_rm.data.sources.rows import Row
from lora_rm.records import JUDGE, Comparison, digest
from lora_rm.text.values import Malformed, decode, is_blank

LABEL, CONFIDENCE, REASON = "judge_label", "judge_confidence", "judge_reason"
"""A criterion has these three too, with a dot and its name."""
MODEL, SETTINGS = "judge_model", "judge_settings"
STORED_SETTINGS = ("format", "columns", "verdicts", "lower_is_better")
"""What `label` had to be told about the user's columns, so that nobody has to say it again."""

LETTERS = [*ascii_uppercase, *map("".join, product(ascii_uppercase, repeat=2))]
_ALONE, _PAIR = re.compile(r"(?:([A-Z]+):)?(GOOD|BAD)"), re.compile(r"([A-Z]+)([>=])([A-Z]+)")


@dataclass(frozen=True)
class Statement:
    """The chance that response `first` is good, or that it is better than response `second`."""

    first: int
    second: int | None
    chance: float

    def label(self) -> str:
        one = LETTERS[self.first]
        if self.second is None:
            word = "good" if self.chance >= 0.5 else "bad"
            return f"{one}: {word}" if self.first else word
        other = LETTERS[self.second]
        if self.chance == 0.5:
            return f"{one}={other}"
        return f"{one}>{other}" if self.chance > 0.5 else f"{other}>{one}"


def column(name: str, criterion: str) -> str:
    return f"{name}.{criterion}" if criterion else name


def as_cells(statements: Sequence[Statement], criterion: str) -> Fields:
    confidences = [round(max(each.chance, 1 - each.chance), 4) for each in statements]
    return {
        column(LABEL, criterion): "; ".join(each.label() for each in statements) or None,
        column(CONFIDENCE, criterion): confidences if len(confidences) > 1 else next(iter(confidences), None),
    }


def _statements(fields: Fields, criterion: str, found: Candidates) -> Iterator[Statement]:
    """Undoes `as_cells`."""
    name, beside = column(LABEL, criterion), column(CONFIDENCE, criterion)
    labels = "".join(str(fields[name]).upper().split()).split(";")
    confidences = [as_number(each, beside) for each in votes_in(fields.get(beside))]
    if confidences in ([], [None]):
        confidences = [1.0] * len(labels)
    if len(confidences) != len(labels):
        raise Malformed(beside, f"should have one number for each label in {name!r}. Correct or empty it")
    rivals = {LETTERS[at]: [LETTERS[each] for each in places] for places in by_prompt(found) for at in places}
    for label, confidence in zip(labels, confidences, strict=True):
        if confidence is None or not 0.5 <= confidence <= 1:
            raise Malformed(beside, f"is {confidence}, and should be from 0.5 to 1. Correct or empty it")
        alone, pair = _ALONE.fullmatch(label), _PAIR.fullmatch(label)
        if alone and len(rivals.get(alone[1] or "A", ())) == 1:
            chance = confidence if alone[2] == "GOOD" else 1 - confidence
            yield Statement(LETTERS.index(alone[1] or "A"), None, chance)
        elif pair and pair[3] in rivals.get(pair[1], ()):
            # A tie that someone has since decided still has a confidence of 0.5.
            chance = 0.5 if pair[2] == "=" else 1.0 if confidence == 0.5 else confidence
            yield Statement(LETTERS.index(pair[1]), LETTERS.index(pair[3]), chance)
        else:
            fix = "Write good or bad for one response, and A>B, B>A or A=B for two"
            raise Malformed(name, f"is {fields[name]!r:.60}. {fix}")


def is_judged(fields: Fields) -> bool:
    return fields.keys() >= {LABEL, CONFIDENCE, MODEL}


def own_fields(fields: Fields) -> Fields:
    added = (LABEL, CONFIDENCE, REASON, MODEL, SETTINGS)
    return {name: value for name, value in fields.items() if name.partition(".")[0] not in added}


def criteria_in(fields: Fields) -> list[str]:
    return [name.partition(".")[2] for name in fields if name.startswith(f"{LABEL}.")]


def with_stored_settings(source: Source, fields: Fields) -> Source:
    """What the user gives now wins."""
    stored = decode(fields.get(SETTINGS))
    if not isinstance(stored, dict):
        return source
    unset = {key: stored[key] for key in STORED_SETTINGS if key in stored and not getattr(source, key)}
    return source.changed(unset | {"columns": stored.get("columns", {}) | source.columns})


class JudgedReader(FileReader):
    """Reads people's labels where a row has them, and the judge's on whatever they leave open."""

    def __init__(self, sample: Sample, source: Source, settings: DataSettings, report: ReadReport) -> None:
        source = with_stored_settings(source, sample.rows[0])
        self._head = replace(sample, rows=list(map(own_fields, sample.rows)))
        self._given, self._attributes = (source, settings, report), source.named_columns("attributes")
        self._texts = CandidateReader(source, settings, [Row(0, each) for each in self._head.rows])
        self._people: dict[frozenset[str], FileReader | None] = {}
        labelled = next(filter(self._people_reader, self._head.rows), None)
        described = self._like(labelled or self._head.rows[0])
        super().__init__(replace(described, scoring=labelled is None), *self._given)

    def _like(self, own: Fields) -> Sample:
        rows = [each for each in self._head.rows if _filled(each) == _filled(own)]
        return replace(self._head, rows=rows or [own])

    def _people_reader(self, own: Fields) -> FileReader | None:
        """Labels may be rare, or come late, so a mapping is detected for each set of filled columns."""
        filled = _filled(own)
        if filled not in self._people:
            try:
                self._people[filled] = FileReader(self._like(own), *self._given)
            except NoLabels:
                self._people[filled] = None
        return self._people[filled]

    def by_people(self, own: Fields) -> list[Item]:
        reader = self._people_reader(own)
        try:
            return reader.read([own]) if reader else []
        except Skip:
            return []

    def candidates(self, own: Fields) -> Candidates:
        return self._texts.of(own, self._head.tabular)

    def read(self, rows: list[Fields]) -> list[Item]:
        items = []
        for fields in rows:
            by_people = self.by_people(own_fields(fields))
            answered = {name for item in by_people for name in attributes_of(item)}
            left = [
                name
                for name in ("", *self._attributes)
                if name not in answered and not is_blank(fields.get(column(LABEL, name)))
            ]
            items += by_people + (self._by_judge(fields, left) if left else [])
        if not items:
            raise Skip(NO_VERDICT)
        return items

    def _by_judge(self, fields: Fields, criteria: list[str]) -> list[Item]:
        """An item for each prompt of the row, which mostly has one."""
        found, judge, items = self.candidates(own_fields(fields)), fields.get(MODEL) or "a judge", []
        said = [(name, each) for name in criteria for each in _statements(fields, name, found)]
        self.report.notes[f"rows model-labelled by {judge}"] += 1
        for places in by_prompt(found):
            own = [found.conversations[at] for at in places]
            item = Item(own[0].prompt, [each.response for each in own], dict(own[0].template_kwargs))
            item.columns = found.columns | {JUDGE: str(judge)}
            for name, each in said:
                if each.first in places and each.second is None:
                    item.chances[name] = each.chance
                elif each.first in places and each.second is not None:
                    sides = places.index(each.first), places.index(each.second)
                    item.comparisons.append(Comparison(*sides, each.chance, attribute=name))
            if attributes_of(item):
                items.append(item)
        return items


def reader_class(sample: Sample) -> type[FileReader]:
    return JudgedReader if is_judged(sample.rows[0]) else FileReader


def by_prompt(found: Candidates) -> list[list[int]]:
    """The places of the responses that can be compared with each other."""
    places: dict[int, list[int]] = {}
    for place, each in enumerate(found.conversations):
        places.setdefault(digest(each.prompt), []).append(place)
    return list(places.values())


def attributes_of(item: Item) -> set[str]:
    """What an item judges. The reward's name is empty."""
    ranked = [] if item.rank is None else [""]
    return {*item.marks, *item.chances, *ranked, *(each.attribute for each in item.comparisons)}


def _filled(fields: Fields) -> frozenset[str]:
    return frozenset(name for name, value in fields.items() if not is_blank(value))
