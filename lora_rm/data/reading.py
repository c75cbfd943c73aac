"""From a source to records, with every row either used or counted under a reason."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain, groupby, islice
from typing import Literal

from lora_rm.config.data import DataSettings, Source
from lora_rm.data.detection.proposal import format_name
from lora_rm.data.detection.sample import Sample
from lora_rm.data.filtering import Filter
from lora_rm.data.formats.items import Item
from lora_rm.data.formats.mapping import as_arguments
from lora_rm.data.formats.values import (
    NO_RATING,
    NO_VERDICT,
    Ambiguous,
    Fields,
    NoLabels,
    OddValue,
    Skip,
    canonical,
    lookup,
)
from lora_rm.data.gathering import ALONE, Gathering
from lora_rm.data.judged import attributes_of, reader_class
from lora_rm.data.mistakes import mistakes_reader
from lora_rm.data.names import is_called
from lora_rm.data.readers import LEFT_OUT, FileReader, apply_function
from lora_rm.data.report import ReadReport
from lora_rm.data.sources.locate import is_dataset
from lora_rm.data.sources.rows import Row, rows_for
from lora_rm.data.sources.stream import scan_rows
from lora_rm.errors import DataError, suggest
from lora_rm.records import Record, digest
from lora_rm.text.values import Malformed, is_blank

SAMPLE_ROWS = 100
_SHOWN_ERRORS = 3

Purpose = Literal["training", "evaluation"]


class OnlyTestRows(DataError):
    """A `split` column keeps every row from training."""


def read_records(
    source: Source, settings: DataSettings, report: ReadReport, purpose: Purpose | None = None
) -> Iterator[Record]:
    """Stream the records in input order. Ratings that come one to a row are gathered, and come last.

    With a `purpose`, the rows that a `split` column marks for the other one are left out, unless asked for.
    """
    resolved = settings.resolve(source)
    format_name(resolved)
    if source.rows is None and not resolved.split and is_dataset(source) and settings.is_eval(source):
        raise DataError(
            f"data.eval needs a split of {source.path}. Write {{path: {source.path}, split: test}}."
        )
    if "attributes" not in resolved.columns and (attributes := settings.attributes()):
        resolved = resolved.changed(columns={**resolved.columns, "attributes": attributes})
    reading = _Reading(resolved, source.name, settings, report)
    for _, rows in groupby(reading.rows_for(purpose), key=lambda row: row.file):
        yield from reading.read_file(rows)
    yield from reading.finish()
    if purpose == "training" and (name := resolved.hold_out_by) and not reading.has_groups:
        raise DataError(
            f"data.hold_out_by is {name!r}, and no row of {source.name} has a value there."
            f"{suggest(name, reading.columns)} If only some sources have that column, give it to those: "
            "{path: FILE, hold_out_by: COLUMN}."
        )
    for problem in reading.unused_settings():
        if len(settings.train) == 1 and settings.train[0] is source:
            raise DataError(f"{source.name}: {problem}")
        report.warnings.append(problem)


def _counted(reasons: Counter[str]) -> str:
    return ", ".join(f"{reason}: {count:,}" for reason, count in reasons.items())


class _Reading:
    def __init__(self, source: Source, name: str, settings: DataSettings, report: ReadReport) -> None:
        self.source, self.name, self.settings, self.report = source, name, settings, report
        self.filter = Filter(settings, report)
        self.gathering = Gathering(source, name, settings, report, self.filter)
        self.other_splits: Counter[str] = Counter()
        self.has_groups = False
        self.columns: dict[str, None] = {}
        self.wants_attributes = bool(source.columns.get("attributes"))
        self.attributes: set[str] = set()
        """Those that some row has a value for."""
        self.stored_scales: dict[str, set[tuple[str, str]]] = {}
        self.label_columns: list[str] = []
        self.odd_values: Counter[str] = Counter()

    def rows_for(self, purpose: Purpose | None) -> Iterator[Row]:
        """Count as skipped those that a split column marks for another purpose."""
        left_out: Counter[str] = Counter()
        has_rows = False
        for row in rows_for(purpose, scan_rows(self.source), self.source, left_out):
            has_rows = True
            yield row
        if has_rows or not left_out:
            self.other_splits = left_out
        elif purpose == "evaluation":  # A file of training rows alone was given on purpose.
            yield from scan_rows(self.source)
        else:
            raise OnlyTestRows(
                f"{self.name} has nothing to train on, as its split column keeps every row for testing "
                f"({_counted(left_out)}). To train on them all the same, set data.split=all."
            )

    def read_file(self, rows: Iterator[Row]) -> Iterator[Record]:
        reader, problem = None, None
        while reader is None and (head := list(islice(rows, SAMPLE_ROWS))):
            try:
                reader = self._open(head)
            except NoLabels as error:  # In a log, the first label may be yet to come.
                problem = problem or DataError(f"{head[0].where}: {error}")
            except Ambiguous as error:
                raise DataError(f"{head[0].where}: {error}") from None
            for row in chain(head, rows if reader else ()):
                yield from self._read_row(row, reader, head)
        if problem and not reader:
            raise problem

    def _open(self, head: list[Row]) -> FileReader | None:
        made = []
        for row in head:
            with suppress(Skip, Malformed):  # Each is reported when its turn comes.
                made += [] if row.problem else apply_function(row.fields, self.source)
        if not made:
            return None
        given = Sample(made, head[0].tabular), self.source, self.settings, self.report
        reader = mistakes_reader(*given) or reader_class(given[0])(*given)
        reader.describe()
        self.columns |= dict.fromkeys(reader.sample.paths(reader.mapping))
        for role in ("score", "scores", "rank", "ranks", "winner", "attributes"):
            self.label_columns += reader.mapping[role]
        return reader

    def _read_row(self, row: Row, reader: FileReader | None, head: list[Row]) -> Iterator[Record]:
        self.report.rows += 1
        if row.problem:
            self._malformed(row.where, row.problem)
            return
        try:
            made = apply_function(row.fields, self.source)
            if reader is None:
                raise Skip(NO_RATING)
            items = reader.read(made)
        except Skip as skip:
            self.report.skipped[str(skip)] += 1
        except OddValue as error:
            stops = self.settings.on_error == "stop"
            self._odd_value(row.where, error, self._odd_values_in(head, reader) if stops and reader else [])
        except Malformed as error:
            self._malformed(row.where, str(error), error.__cause__)
        except Ambiguous as error:
            raise DataError(f"{row.where}: {error}") from None
        else:
            yield from self._keep(row, items, self._group_of([row.fields, *made]))

    def _odd_values_in(self, head: list[Row], reader: FileReader) -> list[str]:
        """So that one error names all the words that need a meaning."""
        found = []
        for row in head:
            with suppress(Skip, DataError):
                try:
                    reader.read(apply_function(row.fields, self.source))
                except OddValue as error:
                    found.append(str(error.value))
        return found

    def _odd_value(self, where: str, error: OddValue, others: Sequence[str] = ()) -> None:
        if self.settings.on_error == "stop":
            values = [value for value in dict.fromkeys([str(error.value), *others]) if len(value) <= 60][:12]
            setting = as_arguments(
                {"data.verdicts": self.source.verdicts | dict.fromkeys(values or ["VALUE"], "MEANING")}
            )
            raise DataError(f"{where}: {error} To say what values mean: {setting}")
        self.odd_values[f"{error.value!r:.40}"] += 1
        self._malformed(where, str(error))

    def _malformed(self, where: str, problem: str, cause: BaseException | None = None) -> None:
        if self.settings.on_error == "stop":
            raise DataError(f"{where}: {problem} data.on_error=skip skips such rows.") from cause
        self.report.skipped["malformed"] += 1
        if len(self.report.errors) < _SHOWN_ERRORS:
            self.report.errors.append(f"{where}: {problem}")

    def _group_of(self, rows: list[Fields]) -> int | None:
        """The key of the value in `hold_out_by`: in the user's row, or in what their function made of it."""
        for fields in rows if self.source.hold_out_by else ():
            if not is_blank(value := lookup(fields, str(self.source.hold_out_by))):
                self.has_groups = True
                return digest(["hold_out_by", canonical(value)])
        return None

    def _keep(self, row: Row, items: list[Item], held_with: int | None) -> Iterator[Record]:
        dropped: list[str] = []
        records, is_gathered = [], False
        for item in items:
            item.held_with = held_with
            if self.wants_attributes:
                self.attributes |= attributes_of(item)
            if item.rank is not None or item.marks or item.chances:
                self.gathering.add(item, row)
                is_gathered = True
            elif item.stored:
                records += self._stored(item, item.stored, dropped)
            else:
                item.comparisons = self.filter.apply(item, dropped)
                records += [item.record(self.name, row.number)] if item.comparisons else []
        if records:
            self.report.used += 1
            self.filter.note(dropped)
        elif not is_gathered:
            self.report.skipped[
                next(iter(dropped), ALONE if items[0].stored else "fewer than two responses")
            ] += 1
        yield from records

    def _stored(self, item: Item, record: Record, dropped: list[str]) -> list[Record]:
        """From a hold-out with labels. It keeps the name of the source whose scale its labels are on."""
        if self.settings.labels == "comparisons":
            item.comparisons = [each for each in item.comparisons if not each.attribute]
            record = replace(record, labels=())
        comparisons = self.filter.apply(item, dropped)
        record = replace(record, comparisons=comparisons, group=item.held_with or record.group)
        self.report.labels += len({label.response for label in record.labels})
        for label in record.labels:
            scale = label.kind, record.source if label.kind == "rating" else ""
            self.stored_scales.setdefault(label.attribute, set()).add(scale)
            self.attributes.add(label.attribute)
        return [record] if record.comparisons or record.labels else []

    def finish(self) -> Iterator[Record]:
        yield from self.gathering.finish(self._odd_value)
        self.report.rows += self.other_splits.total()
        self.report.skipped += self.other_splits
        self.filter.finish()
        for name, kind in self.gathering.kinds.items():
            self.stored_scales.setdefault(name, set()).add((kind, ""))
        self.report.mixed_labels = [name for name, scales in self.stored_scales.items() if len(scales) > 1]
        if not (self.report.comparisons or self.report.labels):
            raise DataError(self._explain_nothing_read())
        self.report.warnings += self._warnings()

    def unused_settings(self) -> Iterator[str]:
        """Names that matched nothing here. Other sources may have them."""
        others = [column for column in self.columns if column not in self.attributes]
        for name in self.source.named_columns("attributes"):
            is_there = any(is_called(column, name) for column in self.columns)
            if name in self.attributes or (is_there and "attributes" in self.report.columns):
                continue
            if is_there:
                yield f"{name!r} is not read: an attribute labels one response, or picks among several."
            elif near := suggest(name, others):
                yield f"data.columns.attributes names {name!r}, and there is no such column.{near}"
        for name in self.source.lower_is_better or ():
            if not any(is_called(column, name) or is_called(name, column) for column in self.label_columns):
                problem = f"data.lower_is_better names {name!r}, and no labels are read from such a column."
                if near := suggest(name, self.label_columns):
                    raise DataError(f"{self.name}: {problem}{near}")
                yield problem

    def _warnings(self) -> Iterator[str]:
        # In a product's log, most rows never get feedback.
        expected = (LEFT_OUT, NO_RATING, NO_VERDICT)
        skipped = self.report.skipped - self.other_splits
        lost = Counter({reason: count for reason, count in skipped.items() if reason not in expected})
        if lost.total() > self.report.used:
            yield (
                f"most rows are NOT used: {lost.total():,} of {self.report.rows:,} ({_counted(lost)}). "
                "Check how they are read with `lora-rm inspect FILE --show 3`."
            )
        if repeated := Counter({value: count for value, count in self.odd_values.items() if count > 1}):
            yield (
                f"every row with one of these labels is skipped ({_counted(repeated):.300}). "
                "If they are grades, give their meanings in data.verdicts."
            )

    def _explain_nothing_read(self) -> str:
        report = self.report
        if not report.rows:
            return f"{self.name} has no rows, so it holds no comparisons. Check that it is the right file."
        errors = "".join(f"{error} " for error in report.errors[:1])
        needs = (
            "two responses to one prompt and which is better, or with data.labels=all labels on single ones"
        )
        return (
            f"{self.name} holds no comparisons{' and no labels' if self.settings.labels == 'all' else ''}. "
            f"All {report.rows:,} rows were skipped ({_counted(report.skipped)}). {errors}"
            f"Their data.columns: {report.columns}. A reward model needs {needs}."
        )
