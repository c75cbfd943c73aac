"""How text is kept in a cell of CSV or xlsx, so that no spreadsheet runs it and reading gives it back.

Each function that `data/writing.py` calls stands beside the one that undoes it.
"""

import re

WRITTEN_CSV = re.compile(rb'\xef\xbb\xbf(?:"[^"]*+")++(?:,(?:"[^"]*+")++)*+\n')
"""The start of our CSV files: a byte order mark, every name in quotes, and a bare line feed.

Other programs can write that too, so a reader also asks `is_result`.
"""

REVIEW_COLUMNS = ("review_doubt", "review_hint", "review_row")
_ADDED_COLUMNS = (
    ("reward", "truncated"),
    ("model_prefers",),
    ("judge_label", "judge_confidence"),
    ("reward", "kind", "label", "prediction"),
    REVIEW_COLUMNS[:1],
)
_FORMULA = re.compile(r"'*+(?:[\t\r]|\s*+[-+=@])")
_NUMBER = re.compile(r"[-+]?[0-9]++(?:[.,][0-9]++)?(?:[eE][-+]?[0-9]++)?%?")
_NOT_XML = re.compile(r"[\x00-\x08\x0b-\x1f\ud800-\udfff\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4})")
_XML_ESCAPE = re.compile(r"_x([0-9A-Fa-f]{4})_")


def looks_like_formula(text: str) -> bool:
    return bool(_FORMULA.match(text)) and not _NUMBER.fullmatch(text)


def guard(text: str) -> str:
    """For CSV: put an apostrophe before a formula, and one more before what would pass for a guarded one."""
    return f"'{text}" if looks_like_formula(text) else text


def unguard(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell) else cell


def is_result(header: str) -> bool:
    """Whether a header has the columns that a command adds, and so holds its texts in the forms above."""
    return any(all(word in header for word in words) for words in _ADDED_COLUMNS)


def escape_xml(text: str) -> str:
    """For xlsx: Excel's own spelling of the characters that XML cannot hold."""
    return _NOT_XML.sub(lambda match: f"_x{ord(match[0]):04X}_", text)


def unescape_xml(cell: str) -> str:
    return _XML_ESCAPE.sub(lambda match: chr(int(match[1], 16)), cell) if "_x" in cell else cell
