"""Training and evaluation data as tokens, ready to be batched."""

import copy
import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.lib.recfunctions import rename_fields
from numpy.typing import NDArray

from lora_rm.config.data import DataSettings, Source
from lora_rm.data.cache import IDENTICAL, Entry, load_entry
from lora_rm.data.examples import Examples, Indices, renumber
from lora_rm.data.groups import find_groups
from lora_rm.data.report import ReadReport
from lora_rm.data.splits import EarlierSplit, all_on_both_sides, divide, suits_cross_validation
from lora_rm.display import counted
from lora_rm.errors import ConfigError, DataError
from lora_rm.records import (
    HIDDEN_TEXT,
    NOTICES,
    WARNINGS,
    Encoded,
    Note,
    Record,
    count_notes,
    digest,
    text_of,
)
from lora_rm.text.encoding import ConversationEncoder
from lora_rm.text.next_turn import NO_OPENING, Opening

logger = logging.getLogger(__name__)


class Store(Examples):
    """The tables over token sequences that stay on disk. `lora_rm.load_data` gives them.

    `comparisons` is a structured array with the fields `chosen` and `rejected` (ids for `sequence`),
    `probability`, `margin` and `weight`. Equal token sequences share one id.
    """

    def __init__(self, entries: Mapping[str, Entry], attributes: Sequence[str] = ()) -> None:
        """`entries` has the sources by name."""
        self._entries, self._opening = list(entries.values()), NO_OPENING
        self._first_records = [0, *accumulate(entry.record_count for entry in self._entries)]
        judgments, responses, ties, first_id = [], [], [], 0
        self.judged = {}
        for source, entry in enumerate(self._entries):
            for judge, numbers in entry.judged.items():
                self.judged.setdefault(judge, []).extend(self._first_records[source] + n for n in numbers)
            judgments.append(entry.judgments.copy())
            responses.append(entry.sequences.copy())
            ties.append(entry.ties.copy())
            renumber(judgments[-1], first_id + np.arange(len(entry.sequences)))
            judgments[-1]["source"] = responses[-1]["source"] = source
            judgments[-1]["record"] += self._first_records[source]
            ties[-1]["record"] += self._first_records[source]
            first_id += len(entry.sequences)
        self.groups = find_groups(_joined(ties))
        super().__init__(_joined(judgments), _joined(responses), dict.fromkeys(entries, 1.0), attributes)

    def _keep_judged(self, responses: NDArray[np.void]) -> None:
        super()._keep_judged(responses)
        self.lengths: Indices = self.responses["length"].astype(np.int64) + len(self._opening.ids)
        self.response_lengths: Indices = self.lengths - self.responses["response_start"]

    def followed_by(self, opening: Opening) -> "Store":
        """As if its encoder had had this opening."""
        store, more = copy.copy(self), len(opening.ids) - len(self._opening.ids)
        store._opening = opening
        store.lengths, store.response_lengths = self.lengths + more, self.response_lengths + more
        return store

    @property
    def comparisons(self) -> NDArray[np.void]:
        """The judgments of a store that has no labels, which a step's `indices` select from."""
        names = {"response": "chosen", "other": "rejected", "value": "probability"}
        return np.asarray(rename_fields(self.judgments, names))

    @property
    def noun(self) -> str:
        """What to call its examples in messages."""
        return "examples" if self.is_label.any() else "comparisons"

    def sequence(self, index: int) -> Encoded:
        """The tokens of a prompt and a response: `ids`, `response_start` and `truncated`."""
        _, offset, length, response_start, _, source, truncated, notes, _ = self.responses[index].item()
        ids = np.append(self._entries[source].tokens[offset : offset + length], self._opening.ids)
        return Encoded(ids, response_start, truncated, Note(notes))

    def records(self) -> Iterator[Record]:
        """The records whose judgments, one after another, are `judgments`."""
        first = np.unique(self.record, return_index=True)[1]
        return map(self._record, first.tolist())

    def _record(self, index: int) -> Record:
        number, source = int(self.record[index]), int(self.source[index])
        record = self._entries[source].record(number - self._first_records[source], self.source_names[source])
        # Without a prompt it goes by its responses, and a hold-out file may not have them all.
        if self.groups.are_prompts and text_of(record.prompt).strip():
            return record
        return replace(record, group=int(self.groups.ids[number]))

    def counts(self) -> dict[str, int]:
        """Sizes, and how many examples have a response that was cut or that the template partly hides."""
        examples = self.examples()
        labels = int(examples.is_label.sum())
        return {
            "comparisons": len(examples) - labels,
            **({"labels": labels} if labels else {}),
            "ties": int((~self.pairs().decided).sum()),
            "prompts": len(np.unique(self.prompt)),
            "sequences": len(self.lengths),
            "pair_tokens": int(examples.totals(self.lengths).sum()),
            "truncated": int(self._of_either_side("truncated").sum()),
            "hidden_text": int(np.count_nonzero(self._of_either_side("notes") & HIDDEN_TEXT)),
        }

    def notes(self) -> dict[Note, int]:
        """In how many examples encoding changed or lost something, by kind."""
        return count_notes(self._of_either_side("notes").tolist())

    def _of_either_side(self, field: str) -> NDArray[Any]:
        return np.asarray(np.bitwise_or.reduce(self.responses[field][self.examples().sides]))


def _joined(tables: list[NDArray[np.void]]) -> NDArray[np.void]:
    """Most runs have one source, which needs no second copy."""
    return tables[0] if len(tables) == 1 else np.concatenate(tables)


@dataclass(frozen=True, slots=True, eq=False)
class PreparedData:
    """What `lora_rm.load_data` returns: the stores `train` and `eval`, and what became of the rows."""

    train: Store
    eval: Store | None
    """`data.eval`, or else the hold-out; None when there is neither."""
    fingerprint: str
    """Of the tokens, labels, source weights and split. Moving a file does not change it."""
    reports: dict[str, ReadReport]
    dropped: dict[str, dict[str, int]]
    """By source: comparisons that were read and could not be kept, by reason."""
    train_prompt_keys: NDArray[np.int64]
    """The `ties` of the training data, as a run stores them."""
    is_cross_validated: bool = False
    """Nothing is held out, and `eval` has the training data."""

    def followed_by(self, opening: Opening) -> "PreparedData":
        held_out = self.eval.followed_by(opening) if self.eval else None
        return replace(self, train=self.train.followed_by(opening), eval=held_out)

    def eval_records(self) -> Iterator[Record]:
        return self.eval.records() if self.eval else iter(())

    def counts(self) -> dict[str, Any]:
        """What became of the data, as JSON. `leaked` is the evaluation comparisons on trained prompts."""
        sources: dict[str, dict[str, Any]] = {
            name: {**report.to_json(), "dropped": self.dropped[name], "train": 0, "eval": 0}
            for name, report in self.reports.items()
        }
        for split, store in (("train", self.train), ("eval", self.eval)):
            for name, part in store.by_source().items() if store else ():
                sources[name][split] = len(part.examples())
        return {
            "train": self.train.counts(),
            "eval": self.eval.counts() if self.eval else None,
            "leaked": self.leaked(),
            "cross_validated": self.is_cross_validated,
            **({"judges": self.train.judges()} if self.train.judged else {}),
            "sources": sources,
        }

    def leaked(self) -> int:
        if self.is_cross_validated or not self.eval:
            return 0
        return int(self.eval.examples().seen_in(self.train_prompt_keys).sum())


def prepare_data(
    settings: DataSettings,
    encoder: ConversationEncoder,
    seed: int = 0,
    earlier: EarlierSplit | None = None,
    *,
    may_cross_validate: bool = False,
) -> PreparedData:
    """Read, encode and split the data, or take it from the cache, and log what became of it."""
    if not settings.train:
        raise ConfigError("There is no training data. Give --data FILE, or set data.train.")
    sources = [*settings.train, *settings.eval]
    entries = {}
    for name, source in zip(_distinct_names(sources), sources, strict=True):
        entries[name] = load_entry(source, settings, encoder)
        _check_entry(name, entries[name], settings, encoder.settings.tidies)
    whole = Store(entries, settings.attributes())
    is_cross_validated = may_cross_validate and suits_cross_validation(whole, settings)
    split = all_on_both_sides(whole) if is_cross_validated else divide(whole, settings, seed, earlier)

    train = whole.part(split.is_trained)
    train.source_names = whole.source_names[: len(settings.train)]
    train.source_weights = [source.weight for source in settings.train]
    _check_attributes(train)
    masks = [np.packbits(mask).tobytes().hex() for mask in (split.is_trained, split.is_held)]
    contents = [entry.content for entry in entries.values()]
    data = PreparedData(
        train=train,
        eval=whole.part(split.is_held) if split.is_held.any() else None,
        fingerprint=f"{digest([contents, list(map(float, train.source_weights)), masks]):016x}",
        reports={name: entry.report for name, entry in entries.items()},
        dropped={name: entry.dropped | split.left_out[name] for name, entry in entries.items()},
        train_prompt_keys=train.ties(),
        is_cross_validated=is_cross_validated,
    )
    _announce(data, settings)
    return data


def _distinct_names(sources: list[Source]) -> list[str]:
    names: list[str] = []
    for source in sources:
        name, count = source.name, 1
        while name in names:
            count += 1
            name = f"{source.name} ({count})"
        names.append(name)
    return names


def _check_entry(name: str, entry: Entry, settings: DataSettings, tidies: bool) -> None:
    entry.report.log(name)
    if entry.report.mixed_labels:
        raise DataError(
            f"{name} is a hold-out of several sources, whose labels are on different scales. It can be "
            "evaluated on; to train, give those sources one by one."
        )
    advice = (
        f" Their responses may differ only past data.max_length={settings.max_length}, or only in text that "
        "the chat template leaves out."
    )
    if tidies:
        advice += " Trailing space and the kind of quotation mark count only with train.hardening=false."
    advice += " See the tokens with `lora-rm inspect FILE --model NAME --show 3`."
    noun = "label" if entry.report.labels else "comparison"
    if not len(entry.judgments):
        reasons = ", ".join(f"{count:,} {reason}" for reason, count in entry.dropped.items()) or "none read"
        raise DataError(f"{name} has no {noun} left ({reasons}).{advice * (IDENTICAL in entry.dropped)}")
    for reason, count in entry.dropped.items():
        why = advice if reason == IDENTICAL else ""
        logger.warning("%s: dropped %s %ss: %s.%s", name, f"{count:,}", noun, reason, why)
    if entry.opposed:
        pairs = counted(entry.opposed, "pair")
        logger.warning("%s: %s with different labels cannot be told apart.%s", name, pairs, advice)


def _check_attributes(store: Store) -> None:
    for column, name in enumerate(store.attributes, 1):
        if not len(store.on(column)):
            raise DataError(
                f"data.columns.attributes names {name!r}, and no row that trains has a value for it. "
                "Check the name with `lora-rm inspect FILE`, or leave it out. An attribute that "
                "train.start_from hands on cannot be left out: add some rows that have it."
            )


def _announce(data: PreparedData, settings: DataSettings) -> None:
    for label, store in (
        ("Training", data.train),
        ("Evaluation", None if data.is_cross_validated else data.eval),
    ):
        if not store:
            continue
        counts = {name: f"{count:,}" for name, count in store.counts().items() if count}
        cut = (
            f"; {counts['truncated']} cut to data.max_length={settings.max_length}"
            if "truncated" in counts
            else ""
        )
        nouns = {"labels": "labelled responses", "comparisons": "comparisons"}
        sizes = " and ".join(f"{counts[key]} {noun}" for key, noun in nouns.items() if key in counts)
        logger.info("%s data: %s on %s prompts%s.", label, sizes, counts["prompts"], cut)
        for note, count in store.notes().items():
            level = logging.WARNING if note & WARNINGS else logging.INFO
            logger.log(level, "%s data: in %s %s %s.", label, f"{count:,}", store.noun, NOTICES[note])
