"""What happened to every row of a source."""

import logging
from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any, Self

logger = logging.getLogger(__name__)


@dataclass
class ReadReport:
    """`used` plus the sum of `skipped` is always `rows`. It is complete once the source is read."""

    format: str = ""
    columns: dict[str, str] = field(default_factory=dict)
    """Role -> the column that played it."""
    mappings: list[dict[str, Any]] = field(default_factory=list)
    """The settings that read the source as it was read. A folder's files may need different ones."""
    headers: list[list[str]] = field(default_factory=list)
    """For each mapping, all the columns of the file that it was found for."""
    rows: int = 0
    used: int = 0
    comparisons: int = 0
    """Ties included."""
    ties: int = 0
    labels: int = 0
    """Responses that are labelled on their own, with a thumb, a rating or attributes."""
    repeated_labels: int = 0
    """Those that repeat an earlier one, and were kept."""
    unused_ratings: list[str] = field(default_factory=list)
    """Columns that look like judgments, and are not read."""
    unused_texts: list[str] = field(default_factory=list)
    """Columns of sentences that are not read."""
    mixed_labels: list[str] = field(default_factory=list)
    """In a hold-out of several sources: the attributes whose labels are not on one scale."""
    skipped: Counter[str] = field(default_factory=Counter)
    """Reason -> rows."""
    duplicates: int = 0
    """Comparisons that repeat an earlier one, and were kept."""
    contradictions: int = 0
    """Pairs of responses in which each side wins at least once."""
    verdicts: dict[str, dict[str, Any]] = field(default_factory=dict)
    """Each verdict value met -> its `meaning` and its `count`."""
    notes: Counter[str] = field(default_factory=Counter)
    """Anything else worth knowing -> how often it happened."""
    errors: list[str] = field(default_factory=list)
    """The first few malformed rows that were skipped."""
    warnings: list[str] = field(default_factory=list)
    """Signs that the source is not read as its owner meant, each with its fix."""

    def add_format(self, name: str) -> None:
        self.format = ", ".join(dict.fromkeys(filter(None, [*self.format.split(", "), name])))

    def count_verdict(self, value: str, meaning: str) -> None:
        self.verdicts.setdefault(value, {"meaning": meaning, "count": 0})["count"] += 1

    def to_json(self) -> dict[str, Any]:
        return vars(self) | {"skipped": dict(self.skipped), "notes": dict(self.notes)}

    @classmethod
    def from_json(cls, value: dict[str, Any]) -> Self:
        return replace(cls(**value), skipped=Counter(value["skipped"]), notes=Counter(value["notes"]))

    def log(self, name: str) -> None:
        for line in self.lines():
            logger.info("%s: %s", name, line)
        self.warn(name)

    def warn(self, name: str) -> None:
        for warning in self.warnings:
            logger.warning("%s: %s", name, warning)

    def lines(self) -> list[str]:
        """The report as short notices."""
        found = [f"{self.labels:,} labelled responses"] * bool(self.labels)
        if self.comparisons or not self.labels:
            found.append(f"{self.comparisons:,} comparisons, {self.ties:,} of them ties")
        lines = [f"{self.used:,} of {self.rows:,} rows used, read as {self.format}: {', '.join(found)}"]
        if any(role != column for role, column in self.columns.items()):
            lines.append("columns: " + "; ".join(f"{role} = {name}" for role, name in self.columns.items()))
        if down := [column for each in self.mappings for column in each.get("data.lower_is_better", ())]:
            lines.append(f"lower is better in: {', '.join(dict.fromkeys(down))}")
        if self.unused_texts:
            texts = ", ".join(self.unused_texts)
            lines.append(f"texts that are not read: {texts}. data.columns.input adds any to the prompt")
        lines += [
            f"verdict {value!r} means {seen['meaning']}: {seen['count']:,}"
            for value, seen in self.verdicts.items()
        ]
        lines += [f"skipped, {reason}: {count:,}" for reason, count in self.skipped.items()]
        lines += self.errors
        if self.duplicates:
            lines.append(
                f"duplicate comparisons, kept (data.duplicates=skip drops them): {self.duplicates:,}"
            )
        if self.repeated_labels:
            lines.append(
                f"duplicate labels, kept (data.duplicates=skip drops them): {self.repeated_labels:,}"
            )
        if self.contradictions:
            lines.append(f"pairs labelled both ways, kept as opposite votes: {self.contradictions:,}")
        return lines + [f"{note}: {count:,}" for note, count in self.notes.items()]
