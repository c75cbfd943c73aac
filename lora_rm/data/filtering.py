"""The settings for empty responses, ties and duplicates, and the counts of what repeats."""

from array import array

import numpy as np

from lora_rm.config.data import DataSettings
from lora_rm.data.formats.items import Item
from lora_rm.data.formats.values import MISSING
from lora_rm.data.report import ReadReport
from lora_rm.records import Comparison, Message

_TIE, _FORWARD, _BACKWARD = 0, 1, 2


def identity(messages: list[Message]) -> int:
    """A hash that ignores space around each message. It holds within one process only."""
    parts = [(each["role"], each["content"].strip(), len(each) > 2 and repr(each)) for each in messages]
    return hash(tuple(parts))


def context_identity(item: Item) -> int:
    return hash((identity(item.prompt), repr(item.template_kwargs) if item.template_kwargs else ""))


def _is_empty(response: list[Message]) -> bool:
    for each in response:
        if each["role"] == "assistant" and (each["content"].strip() or "tool_calls" in each):
            return False
    return True


class Filter:
    """Applies the settings for empty responses, ties and duplicates, in 8 bytes a comparison."""

    def __init__(self, settings: DataSettings, report: ReadReport) -> None:
        self._settings, self._report = settings, report
        self._keys = array("q")
        self._seen: set[int] | None = set() if settings.duplicates == "skip" else None

    def why_unusable(self, response: list[Message], *, is_evidence: bool) -> str | None:
        """A blank reply is evidence if it has a label or lost. One that won is more likely lost text."""
        if not _is_empty(response):
            return None
        if any(each["content"] is MISSING for each in response):
            return "missing response"
        setting = self._settings.empty_responses
        return None if setting == "keep" or (setting == "auto" and is_evidence) else "empty response"

    def _why_not_compared(self, item: Item, comparison: Comparison) -> str | None:
        chances = {comparison.chosen: comparison.probability, comparison.rejected: 1 - comparison.probability}
        for side, chance in chances.items():
            if reason := self.why_unusable(item.responses[side], is_evidence=chance < 0.5 or item.is_scored):
                return reason
        return None

    def note(self, dropped: list[str]) -> None:
        for reason in dropped:
            self._report.notes[f"comparisons left out of rows that were used, {reason}"] += 1

    def apply(self, item: Item, dropped: list[str]) -> list[Comparison]:
        """Return the comparisons to keep, and add to `dropped` why each other one is not."""
        context = context_identity(item)
        identities = [identity(response) for response in item.responses]
        has_empty = any(map(_is_empty, item.responses))
        kept = []
        for comparison in item.comparisons:
            one, other = identities[comparison.chosen], identities[comparison.rejected]
            tie = comparison.is_tie
            direction = (
                _TIE if tie else _FORWARD if (one < other) == (comparison.probability > 0.5) else _BACKWARD
            )
            key = hash((context, comparison.attribute, min(one, other), max(one, other))) & ~3 | direction
            if has_empty and (reason := self._why_not_compared(item, comparison)):
                dropped.append(reason)
            elif one == other:
                dropped.append("identical responses")
            elif not comparison.weight:
                dropped.append("zero weight")
            elif tie and self._settings.ties == "skip":
                dropped.append("tie")
            elif self._seen is not None and key in self._seen:
                dropped.append("duplicate")
            else:
                kept.append(comparison)
                self._keys.append(key)
                self._report.ties += tie
                if self._seen is not None:
                    self._seen.add(key)
        self._report.comparisons += len(kept)
        return kept

    def finish(self) -> None:
        """Count the duplicates and contradictions among all that was kept."""
        keys = np.sort(np.frombuffer(self._keys, dtype=np.int64))
        before, after = keys[:-1], keys[1:]
        self._report.duplicates += int((before == after).sum())
        self._report.contradictions += int(((before & 3 == _FORWARD) & (after == before + 1)).sum())
