"""Labelled data as two tables, responses and judgments, which training, evaluation and `inspect` all read."""

import copy
import struct
from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from itertools import starmap
from typing import Any, Generic, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from lora_rm.data.groups import TIE, Groups, components, find_groups, links_of
from lora_rm.records import Conversation, Label, Message, Record, text_of

Indices = NDArray[np.int64]
Mask = NDArray[np.bool_]
Floats = NDArray[np.float64]


class Kind(IntEnum):
    """What a judgment's `value` means."""

    GOOD_BAD = 0
    """The chance that the response is good. People's labels are 1 or 0."""
    RATING = 1
    """A number in the source's own units, and negated if lower is better there."""
    COMPARISON = 2
    """The probability that `response` is better than `other`."""

    @property
    def key(self) -> str:
        """Its name in JSON."""
        return self.name.lower()


JUDGMENT = np.dtype(
    [
        ("kind", "u1"),
        ("column", "<i2"),  # What is judged: 0 is the reward, and the attributes follow.
        ("value", "<f8"),
        ("response", "<i8"),
        ("other", "<i8"),  # NO_RESPONSE, unless this is a comparison.
        ("margin", "<f8"),
        ("weight", "<f8"),
        ("is_implied", "?"),  # A comparison that follows from two labels, and is in no row.
        ("starts_example", "?"),  # False for a response's labels on further attributes.
        ("prompt", "<i8"),  # Its key.
        ("record", "<i8"),  # The same throughout one ranking, or one rater's labels of one prompt.
        ("position", "<i4"),  # Among the record's comparisons, or among its labels.
        ("source", "<i2"),
        ("row", "<i8"),
        ("is_negated", "?"),  # A rating in which the user's lower is better.
    ]
)
_pack_judgment = struct.Struct("<Bhdqqdd??qqihq?").pack
NO_RESPONSE = -1
_TEXT = np.dtype(
    [(name, "i8") for name in ("hash", "exchange", "chars", "prompt", "prompt_chars", "record", "position")]
)


def judgments_of(
    record: Record,
    number: int,
    prompt: int,
    ids: Sequence[int],
    attributes: Sequence[str] = (),
    source: int = 0,
) -> bytes:
    """Entries of `JUDGMENT`, for the record of this number and prompt key, with these response ids."""
    columns = ["", *attributes]
    found = []
    for position, pair in enumerate(record.comparisons):
        if pair.attribute in columns:
            said = Kind.COMPARISON, columns.index(pair.attribute), pair.probability
            terms = ids[pair.chosen], ids[pair.rejected], pair.margin, pair.weight, bool(record.labels), True
            found.append((*said, *terms, prompt, number, position, source, record.row, False))
    in_example: list[Label] = []
    for position, label in sorted(enumerate(record.labels), key=lambda each: each[1].response):
        if label.attribute in columns:
            # Another response starts an example, and so does another rater of the same one.
            if any(e.response != label.response or e.attribute == label.attribute for e in in_example):
                in_example = []
            said = Kind[label.kind.upper()], columns.index(label.attribute), label.value
            terms = ids[label.response], NO_RESPONSE, 0.0, label.weight, False, not in_example
            found.append((*said, *terms, prompt, number, position, source, label.row, label.is_negated))
            in_example.append(label)
    return b"".join(starmap(_pack_judgment, found))


def _identity(messages: list[Message]) -> int:
    """Of all that a chat template sees. It holds within one process only."""
    return hash(tuple([repr(each) if len(each) > 2 else (*each.values(),) for each in messages]))


def renumber(judgments: NDArray[np.void], new_ids: Indices) -> None:
    """Give the responses other ids, in place. `new_ids` has one for each present id."""
    judgments["response"] = new_ids[judgments["response"]]
    other = judgments["other"]
    judgments["other"] = np.where(other == NO_RESPONSE, NO_RESPONSE, new_ids[other])


def positions_in(ids: Indices, wanted: Indices) -> Indices:
    order = np.argsort(ids)
    return order[np.searchsorted(ids, wanted, sorter=order)]


def positions_by_key(keys: Indices) -> dict[int, Indices]:
    """Where each distinct key stands, from the lowest key to the highest."""
    order = np.argsort(keys, kind="stable")
    values, starts = np.unique(keys[order], return_index=True)
    return dict(zip(values.tolist(), np.split(order, starts[1:]), strict=False))


AnyExamples = TypeVar("AnyExamples", bound="Examples")


@dataclass(frozen=True)
class Question(Generic[AnyExamples]):
    """The judgments of one kind on the reward, whose `attribute` is empty, or on one attribute."""

    column: int
    attribute: str
    kind: Kind
    judgments: AnyExamples


class Examples:
    """`responses` has an entry for each response id, and `judgments` one for each thing said about them.

    A judgment is a comparison of two responses or a label on one, with the fields of `JUDGMENT`, in the
    order of the data. Lengths, masks and indices all go by judgments. An *example* is what a step counts:
    a comparison, or a response with all its labels.
    """

    groups: Groups
    """By record."""
    judged: dict[str, list[int]]
    """The numbers of the model-labelled records, by judge."""

    def __init__(
        self,
        judgments: NDArray[np.void],
        responses: NDArray[np.void],
        sources: Mapping[str, float],
        attributes: Sequence[str] = (),
    ) -> None:
        """`sources` has their weights. Responses of equal `hash` become one, and those not judged go."""
        self.judgments, self.attributes = judgments, list(attributes)
        self.source_names, self.source_weights = list(sources), list(sources.values())
        _, first, inverse = np.unique(responses["hash"], return_index=True, return_inverse=True)
        renumber(judgments, first[inverse])
        self._keep_judged(responses)

    def _keep_judged(self, responses: NDArray[np.void]) -> None:
        is_judged = np.zeros(len(responses), bool)
        is_judged[self.sides] = True
        renumber(self.judgments, np.cumsum(is_judged) - 1)
        self.responses = responses[is_judged]
        self.response_chars: Indices = self.responses["chars"].astype(np.int64)

    def __len__(self) -> int:
        return len(self.judgments)

    @property
    def columns(self) -> int:
        """Column 0 is the reward, and the attributes follow."""
        return 1 + len(self.attributes)

    @property
    def kind(self) -> NDArray[np.uint8]:
        return self.judgments["kind"]

    @property
    def value(self) -> Floats:
        return self.judgments["value"]

    @property
    def sign(self) -> int:
        """Of one source's ratings on one column: `sign * value` is what the user wrote."""
        return -1 if self.judgments["is_negated"].any() else 1

    @property
    def response(self) -> Indices:
        return self.judgments["response"]

    @property
    def weight(self) -> Floats:
        return self.judgments["weight"]

    @property
    def prompt(self) -> Indices:
        return self.judgments["prompt"]

    @property
    def record(self) -> Indices:
        return self.judgments["record"]

    @property
    def source(self) -> Indices:
        """An index into `source_names`."""
        return self.judgments["source"]

    @property
    def group(self) -> Indices:
        """What hold-outs, folds and intervals take whole. With no copies or dialogues, it is the prompt."""
        return self.groups.ids[self.record]

    @property
    def is_implied(self) -> Mask:
        return self.judgments["is_implied"]

    @property
    def is_example(self) -> Mask:
        """One judgment for each given example, by which shares of the data are counted."""
        return np.asarray(self.judgments["starts_example"] & ~self.is_implied)

    @property
    def is_label(self) -> Mask:
        return np.not_equal(self.kind, Kind.COMPARISON)

    @property
    def is_good(self) -> Mask:
        """Of good/bad labels, which may be soft."""
        return np.greater(self.value, 0.5)

    @property
    def is_model_labelled(self) -> Mask:
        return np.isin(self.record, [number for own in self.judged.values() for number in own])

    def judges(self) -> dict[str, int]:
        """How many of the examples each judge labelled."""
        records = self.record[self.is_example]
        counts = {name: int(np.isin(records, own).sum()) for name, own in self.judged.items()}
        return {name: count for name, count in counts.items() if count}

    @property
    def decided(self) -> Mask:
        """Of comparisons: those that are not ties."""
        return np.not_equal(self.value, 0.5)

    @property
    def sides(self) -> Indices:
        """(2, judgments): the ids of the responses that each needs a reward for. A label names one twice."""
        return np.stack([self.response, np.where(self.is_label, self.response, self.judgments["other"])])

    def gaps(self, values: NDArray[Any]) -> Floats:
        """Given a value for each response id: that of `response`, less that of `other` if there is one."""
        first, second = np.asarray(values)[self.sides].astype(np.float64)
        return np.asarray(np.where(self.is_label, first, first - second))

    def totals(self, values: NDArray[Any]) -> NDArray[Any]:
        """Given a value for each response id: the sum over each judgment's one or two responses."""
        first, second = values[self.sides]
        return np.asarray(np.where(self.is_label, first, first + second))

    def winners_and_losers(self) -> Indices:
        """(2, comparisons that are not ties): the response that is preferred, and the other one."""
        return np.where(self.value < 0.5, self.sides[::-1], self.sides)[:, self.decided]

    def response_ids(self) -> Indices:
        """The distinct responses that are judged, in order of first use."""
        used = self.sides.T.reshape(-1)
        return used[np.sort(np.unique(used, return_index=True)[1])]

    def select(self, which: Any) -> Self:
        """The judgments at these indices, or under this mask. Responses keep their ids."""
        part = copy.copy(self)
        part.judgments = self.judgments[which]
        return part

    def part(self, mask: Mask) -> Self:
        """These judgments with their own responses alone, which get new ids."""
        part = self.select(mask)
        part._keep_judged(self.responses)
        return part

    def joined(self, other: Self) -> Self:
        part = copy.copy(self)
        part.judgments = np.concatenate([self.judgments, other.judgments])
        return part

    def on(self, column: int) -> Self:
        return self.select(self.judgments["column"] == column)

    def pairs(self, column: int = 0) -> Self:
        """The comparisons of the reward, or of an attribute, with those that are implied."""
        return self.select((self.judgments["column"] == column) & ~self.is_label)

    def labels(self, column: int = 0) -> Self:
        """The labels on the reward, or on an attribute."""
        return self.select((self.judgments["column"] == column) & self.is_label)

    def given(self) -> Self:
        """Without the implied comparisons."""
        return self.select(~self.is_implied)

    def examples(self) -> Self:
        """The first judgment of each example."""
        starts = self.judgments["starts_example"]
        return self if starts.all() else self.select(starts)

    def by_prompt(self) -> Self:
        """The judgments of one prompt side by side, so that a forward pass can share it."""
        return self.select(np.argsort(self.prompt, kind="stable"))

    def by_source(self) -> dict[str, Self]:
        """The judgments of each source that has any."""
        found = positions_by_key(self.source)
        return {self.source_names[source]: self.select(rows) for source, rows in found.items()}

    def questions(self) -> Iterator[Question[Self]]:
        """The given judgments, by attribute and kind."""
        for column, attribute in enumerate(["", *self.attributes]):
            said = self.on(column).given()
            for kind, rows in positions_by_key(said.kind.astype(np.int64)).items():
                yield Question(column, attribute, Kind(kind), said.select(rows))

    def implied_comparisons(self) -> Self:
        """From one column's labels: every two of a record that differ. k labels' weigh at most k / 2."""
        found, is_thumb = [np.empty((3, 0), np.int64)], self.kind == Kind.GOOD_BAD
        levels = np.where(is_thumb, self.is_good, self.value)
        for own in positions_by_key(self.record).values():
            if len(own) > 1:
                value, ids = levels[own], self.response[own]
                better, worse = np.nonzero((value[:, None] > value) & (ids[:, None] != ids))
                found.append(np.stack([own[better], own[worse], np.full(len(better), len(own) - 1)]))
        better, worse, others = np.concatenate(found, axis=1)
        pairs = self.select(better)
        table = pairs.judgments
        # Soft labels give a soft comparison: the chance that the first is the good one, if only one is.
        good, bad = (np.where(is_thumb, self.value, hard)[at] for hard, at in ((1, better), (0, worse)))
        table["value"] = good * (1 - bad) / (good * (1 - bad) + bad * (1 - good))
        table["kind"], table["is_implied"] = Kind.COMPARISON, True
        table["other"] = self.response[worse]
        table["weight"] = np.minimum(pairs.weight, self.weight[worse]) / others
        return pairs

    def linked_sets(self) -> Indices:
        """Number the judgments from 0, alike for those that a chain of shared responses links."""
        # The labels of one record are compared with each other, so each is linked to a node for the record.
        ends = np.where(self.is_label, -1 - self.record, self.judgments["other"])
        ids, nodes = np.unique(np.stack([self.response, ends]), return_inverse=True)
        first, second = nodes.reshape(2, -1)
        return np.unique(components(first, second, len(ids))[first], return_inverse=True)[1]

    def ties(self) -> Indices:
        """What a run that trains on these judgments stores, for `seen_in`."""
        return self.groups.keys_of(self.record)

    def seen_in(self, trained: Indices) -> Mask:
        """The judgments that belong in one group with any of a model's training data, given its `ties`."""
        return self.groups.seen(self.record, trained)


class TextExamples(Examples):
    """The tables of some records, with no tokenizer. A response is known by its text and its prompt's."""

    def __init__(
        self, records: Iterable[Record], attributes: Sequence[str] = (), *, keep_text: bool = True
    ) -> None:
        """Without `keep_text`, memory holds numbers alone, and there are no `records` or `conversations`."""
        self.records: list[Record] = []
        self.judged = {}
        sources: dict[str, int] = {}
        judgments, ties, responses, count = bytearray(), bytearray(), array("q"), 0
        for number, record in enumerate(records):
            links, prompt_chars = links_of(record), len(text_of(record.prompt))
            context = _identity(record.prompt), repr(record.template_kwargs)
            for position, response in enumerate(record.responses):
                key, chars = hash((context, _identity(response))), len(text_of(response))
                exchange = links.exchanges[position]
                responses.extend((key, exchange, chars, links.prompt, prompt_chars, number, position))
            ids = range(count, count + len(record.responses))
            source = sources.setdefault(record.source, len(sources))
            judgments += judgments_of(record, number, links.prompt, ids, attributes, source)
            ties += links.ties(number)
            count += len(record.responses)
            if record.judge:
                self.judged.setdefault(record.judge, []).append(number)
            if keep_text:
                self.records.append(record)
        self.groups = find_groups(np.frombuffer(ties, TIE))
        tables = np.frombuffer(judgments, JUDGMENT), np.frombuffer(responses, _TEXT)
        super().__init__(*tables, dict.fromkeys(sources, 1.0), attributes)

    @cached_property
    def conversations(self) -> list[Conversation]:
        """One for each response id."""
        places = self.responses[["record", "position"]].tolist()
        found = ((self.records[number], position) for number, position in places)
        return [Conversation(each.prompt, each.responses[at], each.template_kwargs) for each, at in found]

    def row_columns(self) -> list[Mapping[str, Any]]:
        """The user's short columns in each judgment's row. A record of labels gathers many rows."""
        found: list[Mapping[str, Any]] = []
        for kind, number, position in self.judgments[["kind", "record", "position"]].tolist():
            record = self.records[number]
            own = {} if kind == Kind.COMPARISON else record.labels[position].columns
            found.append({**record.columns, **own})
        return found
