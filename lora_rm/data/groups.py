"""Which records are so alike that a model which trained on one cannot be tested on another.

Each record has *ties*: hashes of what it may share with others. Records that a chain of ties links are a
*group*. Hold-outs, folds and intervals take a group whole, and a run stores the ties that it trained on.
"""

import json
import re
import struct
from dataclasses import dataclass
from hashlib import blake2b
from itertools import cycle
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lora_rm.records import Message, Record, digest, message_text, prompt_key, text_of

Keys = NDArray[np.int64]
Mask = NDArray[np.bool_]

TIE = np.dtype([("record", "<i8"), ("level", "<i4"), ("key", "<i8"), ("in_prompt", "?")])
_pack_tie = struct.Struct("<qiq?").pack
_State = tuple[bytes, bool, bytes, bytes, bytes, int, bytes]
_NOTHING_YET: _State = (b"", False, b"", b"", b"", 0, b"")

# The levels of ties, which are joined from the highest to the lowest.
_GIVEN = 2**30 + 3
"""The value of `data.hold_out_by`, or the group that a hold-out file names."""
_PROMPT = 2**30 + 2
_RETIMED = 2**30 + 1
"""All user turns, the response, and a system message without the dates and times that it has."""
_COPY = 2**30
"""All user turns, and the response. Levels from 1 up to here are the conversation before its n-th reply."""
_EXCHANGE = 0
"""A reply, and the user turn before it."""

# Past these limits, what is shared is a commonplace such as "Hi" or "Yes.", and joins nothing.
_MOST_CONVERSATIONS = 20
_LARGEST_SHARE = 0.2
_FEW_PROMPTS = 10
_SPEAKER = re.compile(r"^(\w[\w ]{0,19}):", re.MULTILINE)
_TIME = re.compile(r"\d+(?:[:/-]\d+)+(?:\.\d+)?")


def record_key(record: Record) -> int:
    """The prompt's key. Rows without a prompt have nothing in common, so each goes by its responses."""
    if text_of(record.prompt).strip() and not record.stands_alone:
        return prompt_key(record.prompt)
    return digest(sorted(text_of(response) for response in record.responses))


def stored_group(record: Record) -> int:
    """The group of a record from a run's hold-out file."""
    return record_key(record) if record.group is None else record.group


class Links(NamedTuple):
    """What one record may share with others."""

    prompt: int
    """Its `record_key`."""
    exchanges: list[int]
    """For each response: the tie that any conversation has which goes on from it."""
    found: set[tuple[int, int, bool]]

    def ties(self, number: int) -> bytes:
        """Entries of `TIE`."""
        return b"".join([_pack_tie(number, *tie) for tie in sorted(self.found)])


def links_of(record: Record) -> Links:
    """Runs store these keys, so how they are computed must not change."""
    prompt = record_key(record)
    found = {(_PROMPT, prompt, False)}
    if record.group is not None:
        found.add((_GIVEN, record.group, False))
    start, earlier = _walk(_NOTHING_YET, record.prompt, found)
    for key in earlier:
        found.add((_EXCHANGE, key, True))
    exchanges = []
    for response in record.responses:
        (system, had_time, _, asked, _, _, reply), own = _walk(start, response, found)
        for key in own:
            found.add((_EXCHANGE, key, key in earlier))
        exchanges.append(own[-1] if own else 0)
        if reply:
            found.add((_COPY, _key(_COPY, asked + reply), False))
        if reply and had_time:
            found.add((_RETIMED, _key(_RETIMED, system + asked + reply), False))
    return Links(prompt, exchanges, found)


def _walk(
    before: _State, messages: list[Message], found: set[tuple[int, int, bool]]
) -> tuple[_State, list[int]]:
    """Go on through a conversation. Add the tie of what precedes each reply, and return the exchanges."""
    system, had_time, so_far, asked, question, replies, reply = before
    exchanges = []
    for message in messages:
        text = message_text(message)
        for call in message.get("tool_calls") or ():
            text += json.dumps(call.get("function", call), sort_keys=True, default=str)
        text, role = text.strip().casefold(), message["role"]
        if role in ("system", "developer"):
            text, times = _TIME.subn("0", text)
            system, had_time = system + _said(text), had_time or times > 0
            continue
        for speaker, words in (role == "user" and _transcript(text)) or [(role, text)]:
            said = _said(words)
            if speaker == "user":
                asked, question = asked + said, said
            elif speaker == "assistant" and asked:
                replies, reply = replies + 1, said
                # A question alone may be about a document in the system message.
                found.add((replies, _key(replies, system + so_far if replies == 1 else so_far), False))
                if question and said:
                    exchanges.append(_key(_EXCHANGE, question + said))
            so_far = blake2b(so_far + said, digest_size=8).digest()
    return (system, had_time, so_far, asked, question, replies, reply), exchanges


def _key(level: int, shared: bytes) -> int:
    return int.from_bytes(blake2b(b"%d:%b" % (level, shared), digest_size=8).digest()) >> 1


def _said(text: str) -> bytes:
    """A hash that ignores closing punctuation. Empty for a blank turn."""
    words = (text.rstrip(" .?!") or text).encode(errors="replace")
    return words and blake2b(words, digest_size=8).digest()


def _transcript(text: str) -> list[tuple[str, str]]:
    """The turns of two speakers, as in "Customer: ...", up to the first one's last. Else nothing."""
    if not _SPEAKER.match(text):
        return []
    parts = _SPEAKER.split(text)
    speakers, texts = parts[1::2], [part.strip() for part in parts[2::2]]
    if not texts[-1]:  # The name of who is to reply.
        texts.pop()
    take_turns = len(set(speakers[::2])) == 1 and len(set(speakers[1::2])) <= 1
    return list(zip(cycle(("user", "assistant")), texts)) if take_turns and len(texts) % 2 else []


@dataclass(frozen=True, eq=False)
class Groups:
    """Arrays and masks have an entry for each record number."""

    ids: Keys
    """The given group if there is one, and otherwise `linked`."""
    linked: Keys
    """The group that the texts alone make. Its id is the lowest key among its prompts."""
    ties: NDArray[np.void]
    """All but the commonplaces."""
    openings: NDArray[np.void]
    """The ties of prompts that go on from a reply in another group, as many do from the replies to "Hi"."""
    are_prompts: bool
    """Nothing is given, and no two prompts share anything."""

    def keys_of(self, records: Keys) -> Keys:
        """The ties of these records, for `seen` to look up."""
        return np.sort(self.ties["key"][np.isin(self.ties["record"], records)])

    def seen(self, records: Keys, keys: Keys) -> Mask:
        """For each of these records: whether it belongs with any of those whose ties the keys are."""
        is_near = among(self.linked, self.linked[records])
        near = self.ties[is_near[self.ties["record"]]]
        found = near[among(near["key"], keys)]
        by_text = found["record"][found["level"] != _GIVEN]
        return np.isin(records, found["record"]) | among(self.linked[records], self.linked[by_text])

    def beside(self, records: Keys) -> Mask:
        """The records that share a group or a text with these."""
        return among(self.ids, self.ids[records]) | among(self.linked, self.linked[records])

    def ids_seen(self, keys: Keys) -> Keys:
        """The groups that have a record which is `seen`."""
        return self.ids[self.seen(np.arange(len(self.ids)), keys)]


def among(keys: Keys, others: Keys) -> Mask:
    """`np.isin`, which takes several times as long on millions of hashes."""
    others = np.sort(others)
    return np.asarray(np.searchsorted(others, keys, "left") < np.searchsorted(others, keys, "right"))


def components(first: Keys, second: Keys, count: int) -> Keys:
    """For each node, the lowest that these edges lead to. scipy's takes longer to import than to run."""
    lowest = np.arange(count)
    while not np.array_equal(one := lowest[first], other := lowest[second]):
        np.minimum.at(lowest, np.maximum(one, other), np.minimum(one, other))
        while not np.array_equal(lowest[lowest], lowest):
            lowest = lowest[lowest]
    return lowest


def find_groups(ties: NDArray[np.void]) -> Groups:
    """The result does not depend on the order of the records."""
    own, given = ties[ties["level"] == _PROMPT], ties[ties["level"] == _GIVEN]
    prompt_of = np.zeros(ties["record"].max(initial=-1) + 1, np.int64)
    prompts, prompt_of[own["record"]] = np.unique(own["key"], return_inverse=True)
    leaders = np.arange(len(prompts))
    commonplaces = loose = np.empty(0, np.int64)
    for level in np.unique(ties["level"][ties["level"] <= _RETIMED])[::-1]:
        these = ties[ties["level"] == level]
        leaders, common, refused = _join(leaders, prompt_of[these["record"]], these["key"], level)
        commonplaces, loose = (
            np.concatenate([commonplaces, common, refused]),
            np.concatenate([loose, refused]),
        )
    linked = prompts[leaders][prompt_of]
    ids = linked.copy()
    ids[given["record"]] = given["key"]
    are_prompts = (
        not len(given) and not len(commonplaces) and np.array_equal(leaders, np.arange(len(prompts)))
    )
    openings = ties[ties["in_prompt"] & among(ties["key"], loose)]
    return Groups(ids, linked, ties[~among(ties["key"], commonplaces)], openings, are_prompts)


def _join(leaders: Keys, prompts: Keys, keys: Keys, level: int) -> tuple[Keys, Keys, Keys]:
    """Join the groups that share a key of this level.

    `leaders` has the first prompt of each prompt's group. `prompts` and `keys` have an entry for each tie.
    Returns the new `leaders`, the keys that too many groups have, and those that would chain too many.
    """
    count, groups = len(leaders), leaders[prompts]
    most_parts = count if level >= _COPY else _MOST_CONVERSATIONS
    most_added = count if level == _RETIMED else max(_FEW_PROMPTS, _LARGEST_SHARE * count)
    distinct, first, key_numbers = np.unique(keys, return_index=True, return_inverse=True)
    partners = groups[first][key_numbers]
    is_link = groups != partners
    if not is_link.any():
        return leaders, keys[:0], keys[:0]
    links = np.unique(key_numbers[is_link] * count + groups[is_link])
    is_common = 1 + np.bincount(links // count, minlength=len(distinct)) > most_parts
    is_link &= ~is_common[key_numbers]
    joined = components(groups[is_link], partners[is_link], count)[leaders]

    sizes = np.bincount(leaders, minlength=count)
    largest_part = np.zeros(joined.max() + 1, np.int64)
    np.maximum.at(largest_part, joined, sizes)
    # A long dialogue grows by one turn at a time, so only what is added to the largest part counts.
    added = np.bincount(joined) - largest_part
    is_refused = (np.bincount(joined, sizes > 0) > most_parts) | (added > most_added)

    new_leaders = np.where(is_refused[joined], leaders, joined)
    return new_leaders, distinct[is_common], keys[is_link & is_refused[joined[prompts]]]
