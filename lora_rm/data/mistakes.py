"""A file that `evaluate --mistakes` wrote, read again after its labels were corrected.

Each row is one comparison, which it holds twice: as `chosen` and `rejected`, and in the user's own columns.
A correction in either counts.
"""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from lora_rm.config.data import DataSettings, Source
from lora_rm.data.detection.sample import Sample
from lora_rm.data.formats.items import Item
from lora_rm.data.formats.mapping import ask
from lora_rm.data.formats.messages import is_conversation
from lora_rm.data.formats.values import Ambiguous, Fields, Skip
from lora_rm.data.judged import reader_class
from lora_rm.data.names import SCORE, THUMB, plain
from lora_rm.data.readers import FileReader
from lora_rm.data.report import ReadReport
from lora_rm.errors import DataError
from lora_rm.records import Message, text_of, transcript
from lora_rm.text.values import Malformed, decode

ORIGIN = ("model", "source", "row")
OF_COMPARISONS = ("reward_gap", "chosen_reward", "rejected_reward", "prompt", "chosen", "rejected")
OF_LABELS = ("kind", "label", "prediction", "reward", "prompt", "response")
SIDES = ("label_prefers", "model_prefers")
"""The user's columns that hold the chosen and the rejected response."""
RENAMED = " column"
"""Follows the name of a user's column that one of the others has too."""

# `prompt` already holds the system message and the history, and `chosen` is the more probable winner.
_ADDED_ROLES: dict[str, Any] = {name: name for name in ("prompt", "chosen", "rejected")} | dict.fromkeys(
    ("system", "history", "input", "turn", "probability", "scores")
)


def has_own_sides(fields: Fields) -> bool:
    """Whether the user's columns say who won otherwise than `chosen` and `rejected` do."""
    return all(fields.get(side) for side in SIDES) and plain(str(fields[SIDES[0]])) != "chosen"


def texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, str | int | float):
        yield str(value).strip()
    if isinstance(value := decode(value), Mapping | list):
        for inner in value.values() if isinstance(value, Mapping) else value:
            yield from texts_in(inner)


def place_of(response: list[Message], fields: Fields) -> str | None:
    """The column that holds this response, such as `Answer B` or `responses[2]`."""
    text = text_of(response[-1:]).strip()
    for name, value in fields.items() if text else ():
        if isinstance(items := decode(value), list) and not is_conversation(items):
            for index, item in enumerate(items):
                if text in texts_in(item):
                    return f"{name}[{index}]"
        if text in texts_in(value):
            return name
    return None


def mistakes_reader(
    sample: Sample, source: Source, settings: DataSettings, report: ReadReport
) -> FileReader | None:
    """None if the rows that begin like this are to be read as any others."""
    rows = sample.rows
    if not rows[0].keys() >= {*ORIGIN} or source.format not in (None, "auto", "pairs"):
        return None
    if rows[0].keys() >= {*OF_LABELS} and not source.columns.get("score"):
        labels = [
            name
            for name in rows[0]
            if plain(name.removesuffix(RENAMED)) in (*SCORE, *THUMB) and name != "reward"
        ]
        offers = [{"data.columns.score": name} for name in labels]
        raise ask("this lists a model's mistakes. Which column holds your corrected labels?", offers)
    if not rows[0].keys() >= {*OF_COMPARISONS, *SIDES} or source.columns.get("chosen"):
        return None
    own = None
    if source.format != "pairs" and all(row.get("source") == rows[0]["source"] for row in rows):
        own = _own_reader(replace(sample, rows=list(map(_own_fields, rows))), source, settings)
    if own is None and set(source.named_columns()) - set(source.named_columns("attributes")):
        return None
    if own is None and source.format != "pairs" and any(map(has_own_sides, rows)):
        raise ask(
            "this lists a model's mistakes, and your own columns in it need their data.columns and "
            "data.verdicts. Without those, only corrections in 'chosen' and 'rejected' can be read.",
            [{"data.format": "pairs"}],
        )
    columns = _ADDED_ROLES | {role: None for role, name in source.columns.items() if not name}
    reader = _MistakesReader(sample, source.changed(format="pairs", columns=columns), settings, report)
    reader.own = own
    return reader


def _own_reader(sample: Sample, source: Source, settings: DataSettings) -> FileReader | None:
    """None if the user's columns, or their verdicts, cannot be read without further settings."""
    with suppress(DataError):
        reader = reader_class(sample)(sample, source, settings, ReadReport())
        for fields in sample.rows:
            with suppress(Ambiguous):
                with suppress(Skip, Malformed):  # Each is reported when its turn comes.
                    reader.read([fields])
                return reader
    return None


class _MistakesReader(FileReader):
    """Reads `chosen` and `rejected`, and looks the two up in the user's columns for a corrected verdict."""

    own: FileReader | None = None

    def describe(self) -> None:
        super().describe()
        self.report.unused_texts = []  # They are the user's own columns.
        # Pasting the added columns' names would hide the user's corrections.
        self.report.mappings[-1] = self.own.mapping.settings() if self.own else {"data.format": "pairs"}

    def read(self, rows: list[Fields]) -> list[Item]:
        [fields], [listed] = rows, super().read(rows)
        own_fields = _own_fields(fields)
        place = str(fields.get(SIDES[0]))
        is_there = place in own_fields or place.rpartition("[")[0] in own_fields
        if self.own and is_there and fields.get("source") == self.sample.rows[0]["source"]:
            for whole in self.own.read([own_fields]):
                if item := _same_pair(listed, whole, fields.get("attribute") or ""):
                    return [self._corrected(listed, item, fields)]
        if self.own and has_own_sides(fields):
            self.report.notes["rewritten rows, read by 'chosen' and 'rejected' alone"] += 1
        return [listed]

    def _corrected(self, listed: Item, own: Item, fields: Fields) -> Item:
        [verdict] = own.comparisons
        if verdict.probability > 0.5:
            return own
        if place_of(listed.responses[0], _own_fields(fields)) != fields.get(SIDES[1]):
            self.report.notes["verdicts from your own columns that overrule 'chosen'"] += 1
            return own
        self.report.notes["swapped rows, in which the response in 'chosen' wins"] += 1
        return replace(own, comparisons=[replace(verdict, probability=1.0)])


def _same_pair(listed: Item, whole: Item, attribute: str) -> Item | None:
    """The listed responses with the user's verdict. A sheet lists transcripts, and `whole` has the turns."""
    texts, wanted = ([transcript(each).strip() for each in item.responses] for item in (whole, listed))
    found = []
    for each in whole.comparisons:
        if each.attribute == attribute and {texts[each.chosen], texts[each.rejected]} == {*wanted}:
            chance = each.probability if texts[each.chosen] == wanted[0] else 1 - each.probability
            found.append(replace(each, chosen=0, rejected=1, probability=chance))
    if not found:
        return None
    is_unchanged = transcript(whole.prompt).strip() == transcript(listed.prompt).strip()
    responses = [whole.responses[texts.index(text)] for text in wanted]
    verdict = max(found, key=lambda each: each.probability)  # A ranking may hold one text twice.
    prompt = whole.prompt if is_unchanged else listed.prompt
    return Item(prompt, responses, whole.template_kwargs, [verdict], columns=whole.columns)


def _own_fields(fields: Fields) -> Fields:
    """The row as it was in the user's file."""
    of_labels = OF_LABELS if fields.keys() >= {*OF_LABELS} else ()
    added = {*ORIGIN, *OF_COMPARISONS, *SIDES, *of_labels, "attribute"}
    taken, own = set(map(plain, added)), {}
    for name, value in fields.items():
        if name not in added:
            original = name.removesuffix(RENAMED)
            own[original if plain(original) in taken else name] = value
    return own
