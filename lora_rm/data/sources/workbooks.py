"""Rows from xlsx workbooks, with every cell as the text that it shows."""

import datetime
import logging
import re
import warnings
import zipfile
from collections.abc import Iterator
from itertools import islice
from typing import IO, Any

from lora_rm.config.data import Source
from lora_rm.data import names
from lora_rm.data.sources.cells import is_result, unescape_xml
from lora_rm.data.sources.rows import Row
from lora_rm.data.sources.tables import HEADER_SEARCH, find_header, table_rows, trim
from lora_rm.errors import DataError, suggest
from lora_rm.text.values import BadCell, TypedCell

logger = logging.getLogger(__name__)

MAX_UNPACKED_BYTES = 256 * 2**20


def read_workbook_rows(stream: IO[bytes], name: str, source: Source) -> Iterator[Row]:
    with zipfile.ZipFile(stream) as archive:
        if "xl/workbook.xml" not in archive.namelist():
            raise DataError(f"{name} is an archive and not an xlsx workbook. Unpack it, or save it as xlsx.")
        if sum(member.file_size for member in archive.infolist()) > MAX_UNPACKED_BYTES:
            raise DataError(f"{name} unpacks to more than the limit of 256 MB. Save it as CSV.")
    sheet = _pick_sheet(_load(stream, name, results=False), name, source)
    results = None
    if any(cell.data_type == "f" for cell in _cells(sheet)):
        results = _load(stream, name, results=True)[sheet.title]
    # A result holds each text exactly, also once a spreadsheet program has saved it again.
    _, header = next(_lines(sheet), (0, []))
    text_of = unescape_xml if is_result(",".join(header)) else _as_typed
    yield from table_rows(_lines(sheet, results), f"{name}, sheet {sheet.title!r}", "row", source, text_of)


def _as_typed(cell: str) -> str:
    return cell if isinstance(cell, TypedCell) else trim(re.sub(r"(_x000D_|\r)\n?", "\n", cell))


def _load(stream: IO[bytes], name: str, *, results: bool) -> Any:
    import openpyxl

    try:
        with warnings.catch_warnings(action="ignore"):  # They concern styles and extensions.
            return openpyxl.load_workbook(stream, data_only=results)
    except Exception as error:  # A damaged workbook can raise nearly anything.
        raise DataError(f"Cannot open the workbook {name}: {error}. Save it again, or as CSV.") from error


def _pick_sheet(book: Any, name: str, source: Source) -> Any:
    titles = [sheet.title for sheet in book.worksheets]
    if source.sheet is not None:
        for title in sorted(titles, key=lambda title: title != source.sheet):
            if names.plain(title) == names.plain(source.sheet):
                return book[title]
        raise DataError(
            f"{name} has no sheet {source.sheet!r}.{suggest(source.sheet, titles)} Its sheets: {titles}."
        )
    headers = {
        sheet.title: find_header((cells for _, cells in islice(_lines(sheet), HEADER_SEARCH)), source)
        for sheet in book.worksheets
        if sheet.sheet_state == "visible"
    }
    filled = [title for title, (_, width, _) in headers.items() if width]
    tables = [title for title in filled if headers[title][0]] or filled or titles[:1]
    if len(tables) != 1:
        raise DataError(
            f"{name} has several sheets with data: {tables}. Pick one with data.sheet=NAME, "
            "or list each as a source: {path: FILE, sheet: NAME}."
        )
    if len(titles) > 1:
        logger.info("%s: reading sheet %r of %s. data.sheet picks another.", name, tables[0], titles)
    return book[tables[0]]


def _cells(sheet: Any) -> Iterator[Any]:
    # iter_rows would create every cell up to a stray one at the sheet's far corner.
    return (cell for cell in sheet._cells.values() if cell.value is not None)


def _lines(sheet: Any, results: Any = None) -> Iterator[tuple[int, list[str]]]:
    rows: dict[int, dict[int, str]] = {}
    for cell in _cells(sheet):
        shown = cell
        if cell.data_type == "f" and results is not None:
            result = results.cell(cell.row, cell.column)
            shown = result if result.value is not None or result.data_type == "str" else cell
        rows.setdefault(cell.row, {})[cell.column] = _text(shown)
    width = max((max(cells) for cells in rows.values()), default=0)
    for area in sheet.merged_cells.ranges:
        text = rows.get(area.min_row, {}).get(area.min_col, "")
        for number in range(area.min_row + 1, area.max_row + 1):
            if number in rows:
                rows[number][area.min_col] = text
    for number in sorted(rows):
        yield number, [rows[number].get(column, "") for column in range(1, width + 1)]


def _bad(text: object, problem: str) -> BadCell:
    cell = BadCell(text)
    cell.problem = problem
    return cell


def _text(cell: Any) -> str:
    value = cell.value
    if cell.data_type == "e":
        return BadCell(value)
    if cell.data_type == "f":
        return _bad(value, "is a formula with no stored result. Save it in a spreadsheet program, or as text")
    text: TypedCell
    if isinstance(value, datetime.date | datetime.time | datetime.timedelta):
        text = _bad(value, "was turned into a date. Format the column as text and type the value again")
    elif isinstance(value, bool):
        text = TypedCell(str(value).upper())
    elif isinstance(value, int | float):
        text = TypedCell(_number(value, cell.number_format))
    else:
        return str(value or "")
    text.value, text.number_format = value, cell.number_format
    return text


def _number(value: float, style: str) -> str:
    if re.fullmatch(r"00+", style) and value == int(value):
        return f"{int(value):0{len(style)}d}"
    # Typing $5.00 or 3.50 stores a number, and the rest of the text in its style.
    shown = re.match(r'(?:"|\[\$)?([$£€¥])?(?:"|-\w+\]|\])?(#,##)?0(?:\.(0+))?(?=$|_|;)', style)
    if shown and value >= 0 and round(value, places := len(shown[3] or "")) == value:
        return f"{shown[1] or ''}{value:{',' if shown[1] and shown[2] else ''}.{places}f}"
    if style.endswith("%"):
        return f"{value * 100:.15g}%"
    return str(value) if isinstance(value, int) else f"{value:.15g}"
