"""Which encoding a text file has. Without a setting it is Unicode or Windows-1252, or else it is refused."""

import io
import json
import logging
from collections.abc import Iterable
from functools import partial

from lora_rm.data.sources.rows import MAX_ROW_CHARACTERS
from lora_rm.errors import ConfigError, DataError

logger = logging.getLogger(__name__)

# What Excel writes. Given all that it knows, chardet takes English with a few accents for rarer encodings.
_CANDIDATES = [f"cp{page}" for page in (*range(1250, 1258), 874, 932, 949)] + ["gb18030", "big5", "mac-roman"]
# Rare in Western text, and what Windows-1252 makes of common Turkish, Baltic, Slavic and DOS letters.
_DOUBTFUL = frozenset("ðþŠ³¹¤\N{SINGLE LOW-9 QUOTATION MARK}")
# Curly quotes and dashes, which every Windows code page has at these bytes.
_PUNCTUATION = bytes([0x85, *range(0x91, 0x98)])
_SAMPLE_BYTES = 200_000
_FIX = "Save the file as UTF-8, or set data.encoding to the one that it has, such as cp1252, cp1251 or gbk."


def find_encoding(stream: io.BufferedReader, name: str, given: str | None, *, can_rewind: bool) -> str:
    """A pipe is judged by its start. The stream is left where it was."""
    head = stream.peek()
    found = json.detect_encoding(head)
    if given and found not in ("utf-8-sig", "utf-16", "utf-32"):  # A byte order mark wins.
        try:
            "".encode(given)
        except LookupError:
            raise ConfigError(f"data.encoding={given} is not an encoding. Try cp1252 or gbk.") from None
        return given
    if found != "utf-8":
        return found
    if head[:512].count(0) > 16:
        raise DataError(f"{name} is not text. Save it as JSON Lines, JSON, CSV, Parquet or xlsx.")
    if not can_rewind:  # Its start may stop in the middle of a character.
        return _utf8_or_western(head.rstrip(bytes(range(0x80, 0x100))).splitlines(keepends=True), name)
    start = stream.tell()
    encoding = _utf8_or_western(iter(partial(stream.readline, 4 * MAX_ROW_CHARACTERS), b""), name)
    stream.seek(start)
    return encoding


def _utf8_or_western(lines: Iterable[bytes], name: str) -> str:
    """One line that is half UTF-8 settles it, and each row with a bad byte is then refused."""
    sample, first = bytearray(), 0
    for number, line in enumerate(lines, 1):
        if line.isascii():  # Plain English would outvote the rest.
            continue
        # In Windows-1252, a ß and the punctuation after it pass for UTF-8.
        text = line.replace(b"\xdf", b"\xff").decode("utf-8", "replace")
        if len(text) - len(text.encode("ascii", "ignore")) >= 2 * text.count("\N{REPLACEMENT CHARACTER}"):
            return "utf-8"
        if len(sample) < _SAMPLE_BYTES:
            sample += line
        first = first or number
    if not undecoded(sample.decode("utf-8", "surrogateescape")):
        return "utf-8"
    if not _is_western(bytes(sample)):
        raise DataError(f"{name}, line {first}: the text is not UTF-8, nor clearly Windows-1252. {_FIX}")
    logger.warning("%s is not UTF-8, so it is read as Windows-1252. data.encoding sets another.", name)
    return "cp1252"


def _is_western(sample: bytes) -> bool:
    import chardet

    if sample.translate(None, _PUNCTUATION).isascii():
        return True
    guess = chardet.detect(sample, include_encodings=_CANDIDATES, compat_names=False, no_match_encoding=None)
    # Several code pages have the common accents at the same bytes, so texts are compared and not names.
    western = sample.decode("cp1252", "ignore")
    return sample.decode(guess["encoding"] or "ascii", "replace") == western and _DOUBTFUL.isdisjoint(western)


def undecoded(text: str) -> str | None:
    """What is wrong with a row that holds a byte which `surrogateescape` let through, in any column."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        before = text[max(0, error.start - 20) : error.start]
        return f"the byte 0x{ord(text[error.start]) & 0xFF:02X} after {before!r} cannot be decoded. {_FIX}"
    return None
