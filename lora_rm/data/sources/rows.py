"""A raw row, the limits on one, and the `split` column by which one file holds training and test rows."""

import logging
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from lora_rm.config.data import Source
from lora_rm.data import names
from lora_rm.data.sources.locate import has_named_split
from lora_rm.data.sources.split_names import (
    ALL_SPLITS,
    is_for_testing,
    is_for_training,
    split_name,
    starts_with_split,
)
from lora_rm.errors import DataError
from lora_rm.files import Spool
from lora_rm.text.values import MAX_DEPTH

logger = logging.getLogger(__name__)

MAX_ROW_CHARACTERS = 16 * 2**20
MAX_DOCUMENT_BYTES = 2**30
"""For what is held in memory whole: a JSON document, or Parquet on a pipe."""

TOO_LONG = f"the row is longer than the limit of {MAX_ROW_CHARACTERS:,} characters. Shorten or remove it."
TOO_DEEP = f"the row is nested deeper than the limit of {MAX_DEPTH} levels. Flatten or remove it."

_SPLIT_COLUMNS = ("split", "datasplit", "datasetsplit", "splitname")
_CATEGORY_COLUMNS = ("set", "subset", "partition")
"""These more often hold categories or dates, so only the usual names of splits count in them."""


@dataclass(slots=True)
class Row:
    number: int
    """The line or row, counted from 1 as an editor shows it."""
    fields: dict[str, Any]
    file: str = ""
    unit: str = "line"
    tabular: bool = False
    """It comes from CSV or a workbook, where every value is text."""
    problem: str | None = None
    """Why the row could not be parsed."""

    @property
    def where(self) -> str:
        return f"{self.file}, {self.unit} {self.number}"


@lru_cache(maxsize=256)
def _marking(columns: tuple[str, ...]) -> list[str]:
    """The columns that may name a split."""
    known = (*_SPLIT_COLUMNS, *_CATEGORY_COLUMNS, "meta", "metadata")
    return [column for column in columns if names.plain(str(column)) in known]


def split_of(fields: dict[str, Any]) -> str:
    """The split that a row names, or an empty string. If its columns disagree, testing comes first."""
    found = ""
    for column in _marking(tuple(fields)):
        name, value, split = names.plain(column), fields[column], ""
        if name.startswith("meta"):
            split = split_of(value) if isinstance(value, dict) else ""
        elif isinstance(value, str | int) and (
            name in _SPLIT_COLUMNS or starts_with_split(str(value).strip())
        ):
            split = split_name(str(value))
        found = max(found or split, split, key=is_for_testing)
    return found


def rows_for(
    purpose: str | None, rows: Iterable[Row], source: Source, left_out: Counter[str]
) -> Iterator[Row]:
    """Without those that are marked for another purpose, which are counted in `left_out`."""
    wanted = wanted_split(source)
    if purpose == "training" and wanted in ("", "train"):
        yield from _training_rows(rows, left_out)
        return
    # A pipe cannot be read again if it turns out to hold only training rows.
    skips_training = purpose == "evaluation" and not wanted and source.path != "-"
    for row in rows:
        if skips_training and is_for_training(split_of(row.fields)):
            left_out[_marked_as(row)] += 1
        else:
            yield row


def _training_rows(rows: Iterable[Row], left_out: Counter[str]) -> Iterator[Row]:
    """If any row is marked `train`, every other mark is a test split, whatever its name.

    If none is, marks such as `easy` and `hard` are categories. Their rows wait on disk until that is known.
    """
    has_training = False
    with tempfile.TemporaryFile() as file:
        waiting: Spool[Row] = Spool(file)
        for row in rows:
            split = split_of(row.fields)
            if not split or is_for_training(split):
                has_training = has_training or bool(split)
                yield row
            elif has_training or is_for_testing(split):
                left_out[_marked_as(row)] += 1
            else:
                waiting.append(row)
        if has_training:
            left_out.update(map(_marked_as, waiting))
        else:
            yield from waiting


def _marked_as(row: Row) -> str:
    return f"marked as {split_of(row.fields)!r:.40}"


def wanted_split(source: Source) -> str:
    """An empty string if none is asked for."""
    return split_name(source.split or ("train" if source.data_dir else ""))


def rows_of_split(read: Callable[[Source], Iterator[Row]], source: Source) -> Iterator[Row]:
    """The rows of the split that is asked for. Those that name none are training rows."""
    wanted = wanted_split(source)
    if wanted in ("", ALL_SPLITS):
        yield from read(source)
        return
    takes_unnamed = wanted == "train" or has_named_split(source)
    others: Counter[str] = Counter()
    found = False
    for row in read(source):
        split = split_of(row.fields)
        if split == wanted or (takes_unnamed and not split):
            found = True
            yield row
        elif row.problem:
            yield row
        else:
            others[split or "unmarked"] += 1
    if not others:
        return
    if found:
        logger.info("%s: reading the split %r, and not %s.", source.name, wanted, listed(others))
        return
    # The column holds categories, and the Hub or a folder has picked the split already.
    is_about_else = has_named_split(source) or not (source.split or any(map(is_for_testing, others)))
    if source.path == "-" or not is_about_else:
        raise DataError(
            f"{source.name} has no rows of the split {wanted!r}, only {listed(others)}. Correct data.split, "
            "or give it to the sources that have it: {path: NAME, split: SPLIT}."
        )
    yield from read(source)


def listed(splits: Counter[str]) -> str:
    counts = [f"{count:,} {split:.40} row{'s' * (count != 1)}" for split, count in splits.most_common(5)]
    return " and ".join(counts) + " and others" * (len(splits) > 5)
