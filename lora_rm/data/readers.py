"""Read a file's rows through the user's function, a preset and a mapping: to train on, or to score."""

from collections.abc import Callable, Iterator, Sequence
from collections.abc import Mapping as AnyDict
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from lora_rm.config.data import DataSettings, Source
from lora_rm.data.detection.labels import unused_ratings
from lora_rm.data.detection.proposal import detect
from lora_rm.data.detection.sample import Sample
from lora_rm.data.detection.texts import unused_texts
from lora_rm.data.formats.applying import RowReader
from lora_rm.data.formats.items import Item
from lora_rm.data.formats.mapping import Mapping, ask, column_settings
from lora_rm.data.formats.marks import is_mark
from lora_rm.data.formats.messages import is_conversation
from lora_rm.data.formats.values import Fields, Skip, canonical, lookup
from lora_rm.data.presets import PRESETS
from lora_rm.data.report import ReadReport
from lora_rm.data.sources.rows import Row
from lora_rm.errors import DataError
from lora_rm.records import Conversation
from lora_rm.text.values import Malformed, is_blank

LEFT_OUT = "left out by the format function"
_MAX_LAYOUTS = 256


def apply_function(fields: Fields, source: Source) -> list[Fields]:
    """The rows that the user's function makes of one of theirs."""
    if not callable(source.format):
        return [fields]
    try:
        result = source.format(dict(fields))
        rows = [result] if isinstance(result, AnyDict) else list(result or [])
    except Exception as error:
        raise Malformed(
            "data.format", f"raised {error!r:.200} on this row. Return None to skip it"
        ) from error
    if not rows:
        raise Skip(LEFT_OUT)
    if not all(isinstance(row, AnyDict) for row in rows):
        raise Malformed("data.format", f"returned {result!r:.80}. Return a dict, a list of dicts or None")
    return [dict(row) for row in rows]


class FileReader:
    """The mapping is detected once. A row that lacks a column is then an error, and never another shape."""

    def __init__(self, sample: Sample, source: Source, settings: DataSettings, report: ReadReport) -> None:
        self.mapping, self.sample = detect(sample, source)
        self.report, self.header = report, sample.columns
        self._filled = {key for row in self.sample.rows for key, cell in row.items() if not is_blank(cell)}
        self._memory: dict[str, Any] = {"scoring": sample.scoring, "notes": report.notes}

        @lru_cache(maxsize=_MAX_LAYOUTS)
        def reader_for(keys: tuple[str, ...]) -> RowReader:
            ties_equal = settings.equal_scores == "tie"
            return RowReader(self.mapping, keys, report, tabular=sample.tabular, ties_equal=ties_equal)

        self._reader_for: Callable[[tuple[str, ...]], RowReader] = reader_for

    def describe(self) -> None:
        """Put the mapping in the report."""
        mapping, report, sample = self.mapping, self.report, self.sample
        report.add_format(mapping.name)
        report.columns |= {role: ", ".join(columns) for role, columns in mapping.columns.items() if columns}
        if mapping.settings() not in report.mappings:
            report.mappings.append(mapping.settings())
            report.headers.append(self.header)
        report.unused_ratings = list(dict.fromkeys(report.unused_ratings + unused_ratings(sample, mapping)))
        if "input" not in mapping.named:
            report.unused_texts = list(dict.fromkeys(report.unused_texts + unused_texts(sample, mapping)))

    def plain_rows(self, rows: list[Fields]) -> Iterator[tuple[RowReader, Fields]]:
        convert = PRESETS[self.mapping.preset].convert if self.mapping.preset else None
        for row in rows:
            for fields in convert(row, self._memory) if convert else [row]:
                yield self._reader_for(tuple(fields)), fields

    def read(self, rows: list[Fields]) -> list[Item]:
        """The items in what `apply_function` made of one row."""
        items, skip = [], Skip("fewer than two responses")
        for reader, fields in self.plain_rows(rows):
            self._refuse_late_labels(fields, reader)
            try:
                items += reader.read(fields)
            except Skip as reason:
                skip = reason
        if not items:
            raise skip
        return items

    def _refuse_late_labels(self, fields: Fields, reader: RowReader) -> None:
        """In a log, a rival of the detected label may be empty throughout the first rows."""
        for column in reader.other_labels:
            if column not in self._filled and is_mark(fields[column]):
                offers = [column_settings({"score": own}) for own in (self.mapping["score"], [column])]
                raise ask("the label may be in several places.", offers)


@dataclass(frozen=True, slots=True)
class Candidates:
    conversations: list[Conversation]
    """In the row's order; a chosen response comes before a rejected one."""
    single: bool
    """The row has one response, and not a list that happens to hold one."""
    columns: Fields
    """The row's other short values."""


class CandidateReader:
    """Reads rows to score. They may come one by one, so each new set of columns gets its own mapping."""

    def __init__(self, source: Source, settings: DataSettings, head: Sequence[Row] = ()) -> None:
        """`head` is the first rows, which show how the source numbers its turns."""
        self.source, self.settings, self.report = settings.resolve(source), settings, ReadReport()
        self._head = head
        self._readers: dict[object, FileReader] = {}

    def read(self, row: Row) -> Candidates:
        try:
            return self.of(row.fields, row.tabular)
        except (DataError, Skip) as error:
            raise DataError(f"{row.where}: {error}") from error.__cause__

    def of(self, row: Fields, tabular: bool) -> Candidates:
        items, mapping, columns = [], Mapping(), {}
        for made in apply_function(row, self.source):
            for reader, fields in self._reader_for(made, tabular).plain_rows([made]):
                flat, mapping, columns = reader.flat(fields), reader.mapping, reader.short_columns(fields)
                items.append(reader.texts(flat, reader.entries(flat)))
        if not items:
            raise Skip("there is nothing to score in this row.")
        found = [
            Conversation(item.prompt, side, item.template_kwargs) for item in items for side in item.responses
        ]
        return Candidates(found, mapping.shape == "labelled" and len(items) == 1, columns)

    def _reader_for(self, fields: Fields, tabular: bool) -> FileReader:
        key = (tuple((name, _kind(value)) for name, value in fields.items()), tabular)
        if key not in self._readers:
            if len(self._readers) >= _MAX_LAYOUTS:
                self._readers.clear()
            reader = FileReader(
                Sample([fields], tabular, scoring=True), self.source, self.settings, self.report
            )
            turns = [lookup(row.fields, column) for column in reader.mapping["turn"] for row in self._head]
            if "0" in map(canonical, turns):
                reader.mapping = replace(reader.mapping, first_turn=0)
            self._readers[key] = reader
        return self._readers[key]


def _kind(value: object) -> object:
    """What may give a row of the same columns another shape."""
    if isinstance(value, str):
        return value[:1] if value[:1] in ("[", "{", "") else "text"
    return type(value), is_conversation(value), bool(value)
