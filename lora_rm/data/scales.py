"""What a whole column of marks is: good and bad, or ratings on one scale; and which cells do not belong."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Literal

from lora_rm.config.data import Source
from lora_rm.data.formats.marks import Mark
from lora_rm.data.names import plain

Bounds = tuple[float, float]
Misfits = Iterator[tuple[Mark, str]]
"""Marks, each with what is wrong with it, in words that follow its value."""

_USUAL = ((0, 1), (1, 5), (0, 4), (0, 5), (1, 7), (1, 10), (0, 10))
_RANGE = re.compile(
    r"(?<![\d.])(?<!\w-)(-\d{1,2}|[01]) ?(?:-|\N{EN DASH}|to|\.\.) ?\+?(\d{1,3})(?![\d.-])"
    r"|(?:out of |\( ?/ ?)(\d{1,3})(?![\d.])"
)
_FEWEST_MARKS = 10
_RARE = 0.05


def kind_of(marks: Sequence[Mark], source: Source) -> Literal["good_bad", "rating"]:
    notations, values = {mark.notation for mark in marks}, {mark.value for mark in marks}
    if "thumb" in notations or source.format == "thumbs":
        return "good_bad"
    is_binary = (values <= {0, 1} or values <= {-1, 1}) and (_header_scale(marks[0].column) or (0, 1))[1] == 1
    return "good_bad" if is_binary and notations == {"number"} and source.format != "ratings" else "rating"


def in_another_notation(marks: Sequence[Mark], source: Source) -> Misfits:
    """The notation of most marks is the column's."""
    thumbs = sum(mark.notation == "thumb" for mark in marks)
    takes_thumbs = thumbs >= max(1, sum(mark.value not in (-1, 0, 1) for mark in marks))
    has_fractions = any(mark.notation == "fraction" for mark in marks)

    def family(mark: Mark) -> object:
        if mark.notation == "thumb" or (
            takes_thumbs and mark.notation == "number" and mark.value in (-1, 0, 1)
        ):
            return "thumb"
        top = ((mark.top or 5) if has_fractions else None) if mark.notation == "stars" else mark.top
        # 4 beside 4/5 might be 4 of 10, unless the scale is stated.
        stated = top and (source.scale or _header_scale(mark.column))
        return "number" if stated and stated[1] == top else top or "number"

    # A bare 0 is on any scale.
    found = [
        (family(mark), mark) for mark in marks if takes_thumbs or mark.value or mark.notation != "number"
    ]
    for usual, _ in Counter(own for own, _ in found).most_common(1):
        example = next(mark.written for own, mark in found if own == usual)
        problem = f"while other rows have values such as {example!r:.40}. Write all in one notation"
        yield from ((mark, problem) for own, mark in found if own != usual)


def off_the_scale(marks: Sequence[Mark], source: Source) -> Misfits:
    if kind_of(marks, source) == "good_bad":
        return
    if source.scale:
        scale, origin = source.scale, "that data.scale gives"
    elif in_header := _header_scale(marks[0].column):
        scale, origin = in_header, "in its header"
    elif top := max(mark.top or 0 for mark in marks):
        scale, origin = (0, top), "of its notation"
    elif usual := _usual_scale(marks, source):
        scale, origin = usual, "of the other ratings"
    else:
        return
    low, high = scale
    problem = (
        f'outside the scale from {low:g} to {high:g} {origin}. Correct it, or set data.scale="[LOW, HIGH]"'
    )
    yield from ((mark, problem) for mark in marks if not low <= mark.value <= min(high, mark.top or high))


def _usual_scale(marks: Sequence[Mark], source: Source) -> Bounds | None:
    """The scale of all but a few slips, or of all but one value that is a code, such as -1 for no answer."""
    counts = Counter(mark.value for mark in marks)
    is_count = re.search("votes|likes|pmscore", plain(marks[0].column))
    if len(marks) < _FEWEST_MARKS or is_count or min(counts) in source.verdicts.values():
        return None
    rated = [value for value in counts if value >= 0]
    if counts.keys() - rated == {-1} and 1 < max(rated, default=0) <= 10:
        return min(rated), max(rated)
    if not all((2 * value).is_integer() for value in counts):  # Continuous scores have no scale.
        return None

    def share_used(scale: tuple[int, int]) -> float:
        return len(counts.keys() & range(scale[0], scale[1] + 1)) / (scale[1] - scale[0] + 1)

    low, high = max(_USUAL, key=lambda scale: (share_used(scale), scale[1] - scale[0]))
    strays = [value for value in counts if not low <= value <= high]
    is_apart = all(value <= low - 2 or value >= high + 2 for value in strays)
    count = sum(map(counts.__getitem__, strays))
    # Marks that thin out towards the end may well go on past it.
    are_slips = count <= max(1, _RARE * len(marks)) and (is_apart or counts[high] >= 3 * count)
    is_code = len(strays) == 1 and is_apart
    is_binary = counts.keys() <= {-1, 0, 1}
    return (
        (low, high) if share_used((low, high)) >= 0.8 and (are_slips or is_code) and not is_binary else None
    )


@lru_cache(maxsize=256)
def _header_scale(column: str) -> Bounds | None:
    """From `Rating (1-5)`, `Score 0 to 10` or `Stars (out of 5)`."""
    if (match := _RANGE.search(unicodedata.normalize("NFKC", column).casefold())) is None:
        return None
    low, high = float(match[1] or 0), float(match[2] or match[3])
    return (low, high) if low < high <= 100 else None
