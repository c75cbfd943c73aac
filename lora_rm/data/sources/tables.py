"""Rows from CSV and TSV, and what they share with workbooks: finding the header under any title rows."""

import csv
import io
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice
from typing import Any, TextIO

from lora_rm.config.data import Source
from lora_rm.data import names
from lora_rm.data.sources.cells import is_result, unguard
from lora_rm.data.sources.decoding import undecoded
from lora_rm.data.sources.rows import MAX_ROW_CHARACTERS, TOO_LONG, Row
from lora_rm.errors import DataError
from lora_rm.text.values import BadCell

HEADER_SEARCH = 50
_ERRORS = frozenset(
    ("#N/A", "#NAME?", "#REF!", "#VALUE!", "#DIV/0!", "#NUM!", "#NULL!", "#SPILL!", "#ERROR!")
)
_TOTALS = re.compile(r"\|*((grand |sub)?totals?|sum|average|mean):?\|+[-\d][-\d.,%|]*", re.IGNORECASE)
_QUOTE_IT = "Put double quotes around text that holds the separator."
_Lines = Iterator[tuple[int, list[str]]]


def find_header(rows: Iterable[list[str]], source: Source) -> tuple[int, int, int]:
    """Return the header's count of known names (0 below two), its width, and its index."""
    known = names.HEADINGS | set(map(names.plain, source.named_columns()))
    best = (0, 0, 0)
    for index, cells in enumerate(islice(rows, HEADER_SEARCH)):
        filled = {cell for cell in cells if cell.strip()}
        hits = sum(
            len(cell) < 80 and not known.isdisjoint((names.plain(cell), names.without_remark(cell)))
            for cell in filled
        )
        # A title merged across the table is one value, and a row of data may hold a known word or two.
        if hits >= 2 and (not best[0] or (hits > best[0] and len(filled) > best[1])):
            best = (hits, len(filled), index)
        elif not best[0] and len(filled) > best[1] and best[1] < 3:
            best = (0, len(filled), index)
    return best


def table_rows(
    lines: _Lines, name: str, unit: str, source: Source, text_of: Callable[[str], str]
) -> Iterator[Row]:
    """Name the cells of numbered lines by their header. `text_of` gives the text that a cell stands for."""
    head = list(islice(lines, HEADER_SEARCH))
    _, width, start = find_header((cells for _, cells in head), source)
    if not width:
        return
    header = [cell.strip() for cell in head[start][1]]
    if problem := undecoded(",".join(header)):
        raise DataError(f"{name}, {unit} {head[start][0]}: {problem}")
    keys: list[str] = []
    for index, title in enumerate(header, 1):
        key = text_of(title) or f"column {index}"
        while key in keys:
            key += "_"  # Detection ignores the underscore, and so reports the repeated name.
        keys.append(key)
    body = [cells for _, cells in head[start + 1 :] if any(cells)]
    is_shifted = _shift_detector(header, body) if unit == "line" else lambda _: False
    for number, cells in chain(head[start + 1 :], lines):
        stripped = [cell.strip() for cell in cells]
        if not any(stripped) or stripped == header:
            continue
        fields = {
            key: text_of(cell) for key, cell, title in zip(keys, cells, header, strict=False) if title or cell
        }
        if problem := undecoded(",".join(cells)):
            fields = {}
        elif any(stripped[len(keys) :]):
            problem = f"the row has {len(cells)} cells and the header {len(keys)}. {_QUOTE_IT}"
        elif is_shifted(cells):
            problem = (
                f"the row has more cells than the others, so a text seems to be split: {cells!r:.200}. "
                f"{_QUOTE_IT}"
            )
        elif _TOTALS.fullmatch("|".join(stripped)) and not all(stripped):
            problem = "the row holds a sheet's totals, which would be read as a rating. Remove it."
        elif sum(map(len, cells)) > MAX_ROW_CHARACTERS:
            problem = TOO_LONG
        yield Row(number, fields, name, unit, tabular=True, problem=problem)


def _shift_detector(header: list[str], body: list[list[str]]) -> Callable[[list[str]], bool]:
    """An unquoted separator moves the cells after it right, which empty cells at a row's end can hide.

    A stray separator at the end, or a note beside the table, moves nothing and is no error.
    """
    last = max(index for index, title in enumerate(header) if title)
    widths = Counter(map(len, [header, *body]))
    usual = max(sorted(widths), key=lambda width: widths[width])
    last_is_optional = any(len(cells) == usual and not "".join(cells[last:]).strip() for cells in body)
    spaces_are_usual = 2 * sum(map(_has_broken_sentence, body)) > len(body) + 1

    def is_shifted(cells: list[str]) -> bool:
        is_broken = _has_broken_sentence(cells) and not spaces_are_usual
        if "".join(cells[last + 1 :]).strip():
            return is_broken or len(cells) > len(header)
        if len(cells) <= usual or not "".join(cells[min(usual - 1, last) :]).strip():
            return False
        is_longer = len(cells) > len(header)
        return (is_broken and (is_longer or bool(cells[-1].strip()))) or (is_longer and last_is_optional)

    return is_shifted


def _has_broken_sentence(cells: list[str]) -> bool:
    """In a sentence, a space follows the comma."""
    return any(cell.startswith(" ") and cell.strip() for cell in cells[1:])


def trim(cell: str) -> str:
    """Drop the stray spaces that a spreadsheet does not show. Indentation stays."""
    if cell.endswith(" "):
        cell = cell.rstrip(" ")
    return cell[1:] if cell.startswith(" ") and not cell.startswith("  ") else cell


def read_csv_rows(file: TextIO, name: str, source: Source) -> Iterator[Row]:
    lines: Iterator[str] = (line.lstrip("\ufeff\x1a") for line in _bounded_lines(file, name))
    head = list(islice(lines, 4 * HEADER_SEARCH))
    if head and (declared := re.fullmatch(r'"?sep=(.)"?\W*', head[0], re.IGNORECASE)):
        delimiter, head[0] = declared[1], "\n"
    else:
        delimiter = max(",;\t|", key=lambda mark: find_header(_try_parse(head, mark), source)[:2])
    rows = _try_parse(head, delimiter)
    header = rows[find_header(rows, source)[2]] if rows else []
    # A space after each separator is layout only if the header has it too.
    spaced = len(header) > 1 and all(cell.startswith(" ") for cell in header[1:])
    lines = chain(head, lines)
    if delimiter == "\t" and not spaced:
        parsed = _parse_tabs(lines, len("\t".join(header).rstrip().split("\t")), name)
    else:
        parsed = _parse(lines, name, delimiter=delimiter, skipinitialspace=spaced)
    # A result keeps its guards when a spreadsheet program saves it.
    text_of = (lambda cell: unguard(trim(cell))) if is_result(",".join(header)) else trim
    yield from table_rows(parsed, name, "line", source, text_of)


def read_written_csv_rows(file: TextIO, name: str, source: Source) -> Iterator[Row]:
    """For a file in the form that `data/writing.py` gives it, where no space is a stray one."""
    return table_rows(_parse(_bounded_lines(file, name), name), name, "line", source, unguard)


def _bounded_lines(file: TextIO, name: str) -> Iterator[str]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
        if len(line) > MAX_ROW_CHARACTERS:
            raise DataError(f"{name}, line {number}: {TOO_LONG}")
        yield line


def _try_parse(head: list[str], delimiter: str) -> list[list[str]]:
    rows: list[list[str]] = []
    with suppress(csv.Error):
        rows.extend(csv.reader(io.StringIO("".join(head)), delimiter=delimiter))
    return rows


def _parse_tabs(lines: Iterator[str], width: int, name: str) -> _Lines:
    """Some programs quote TSV as they do CSV, and others never do. It shows once a cell opens with `"`."""
    for number, line in enumerate(lines, 1):
        if line.startswith('"') or '\t"' in line:
            ahead = [line, *islice(lines, 4 * HEADER_SEARCH)]
            quoting = csv.QUOTE_NONE if _quotes_are_text(ahead, width) else csv.QUOTE_MINIMAL
            yield from _parse(chain(ahead, lines), name, number, delimiter="\t", quoting=quoting)
            return
        yield from _parse([line], name, number, delimiter="\t")


def _quotes_are_text(lines: list[str], width: int) -> bool:
    """Each line is a whole row, some cell cannot be a quoted one, and none doubles a quote as CSV does."""
    rows = [line.rstrip("\r\n").split("\t") for line in lines if line.strip()]
    opened = [cell for row in rows for cell in row if cell.startswith('"')]
    quoted = [cell for cell in opened if re.fullmatch(r'"(?:[^"]|"")*+"', cell)]
    is_whole = all(len(row) >= width for row in rows)
    return is_whole and len(quoted) < len(opened) and not any('""' in cell[1:-1] for cell in quoted)


def _parse(lines: Iterable[str], name: str, first: int = 1, **dialect: Any) -> _Lines:
    reader = csv.reader(lines, strict=True, **dialect)
    start = first
    try:
        for cells in reader:
            yield start, [BadCell(cell) if cell in _ERRORS else cell for cell in cells]
            start = reader.line_num + first
    except csv.Error as error:
        # Where the next row starts is unknown, so this cannot be skipped.
        raise DataError(
            f"{name}, line {start}: a quoted cell is not closed where it should be ({error}). "
            'Put the whole cell in double quotes, and write each quote inside it twice ("").'
        ) from None
