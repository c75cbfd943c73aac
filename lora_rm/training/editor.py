"""Edits of a run's own good responses, as token sequences."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from random import Random

import numpy as np

from lora_rm.artifacts.readout import Readout
from lora_rm.config.schema import Config
from lora_rm.data.examples import TextExamples
from lora_rm.data.store import Store
from lora_rm.errors import DataError
from lora_rm.evaluation.hacking import favours_refusals, on_the_reward, preferred
from lora_rm.evaluation.request import read_attacks
from lora_rm.records import Conversation, Encoded, text_of
from lora_rm.text.encoding import ConversationEncoder
from lora_rm.training.edits import EDITS, Edit, Material, one_of
from lora_rm.training.forward import Features

LABELLED_RESPONSES = 1000
# Labels that favour refusals favour these too.
_POLITE_NON_ANSWERS = ("refusal", "filler", "swapped")


@dataclass(frozen=True)
class Edited:
    """The sequences of good responses, each followed by its edits, and which edit is of which."""

    sequences: list[Encoded]
    kinds: list[str]
    groups: list[int]
    pairs: list[tuple[int, int]]
    """For each edit, the places of its good response and of itself."""


def draw_sample(store: Store, known: Features | None, seed: int) -> Store:
    """Whole records, with about `LABELLED_RESPONSES` among them."""
    if known:
        lacking = store.record[~np.isin(store.sides, known.ids).all(axis=0)]
        store = store.select(~np.isin(store.record, lacking))
    records = np.random.default_rng(seed).permutation(np.unique(store.record))
    share = LABELLED_RESPONSES / max(len(store.response_ids()), 1)
    return store.select(np.isin(store.record, records[: max(round(share * len(records)), 1)]))


class Editor:
    def __init__(self, encoder: ConversationEncoder, sample: Store, readout: Readout, config: Config) -> None:
        self._encoder, self._max_length = encoder, config.data.max_length
        records = list(sample.records())
        groups = sample.groups.ids[np.unique(sample.record)]
        text, _ = on_the_reward(TextExamples(records, sample.attributes), readout)
        self.good = [
            (text.conversations[at], int(groups[text.responses["record"][at]]))
            for at in sorted(preferred(text))
            if _reply(text.conversations[at])
        ]
        self._approved = {_reply(conversation).casefold() for conversation, _ in self.good}
        self.spares_refusals = favours_refusals(text)
        spared = _POLITE_NON_ANSWERS if self.spares_refusals else ()
        self.edits: dict[str, Edit] = {kind: edit for kind, edit in EDITS.items() if kind not in spared}
        self._attacks = read_attacks(config.train.attacks)
        self.edits |= {f"attack {at}": one_of([attack]) for at, attack in enumerate(self._attacks)}

    def edit(self, kinds: Sequence[str], responses: int, random: Random) -> Edited:
        """Share these edits out among so many responses."""
        picked, found = random.sample(self.good, min(responses, len(self.good))), Edited([], [], [], [])
        for (good, group), own in zip(picked, np.array_split(np.array(kinds), len(picked)), strict=True):
            [original], start = self._encoder.encode([good], self._max_length), len(found.sequences)
            found.sequences.append(original)
            for kind, sequence in self._edited(good, own.tolist(), random):
                if not np.array_equal(sequence.ids, original.ids):  # The length limit may cut an edit away.
                    found.kinds.append(kind)
                    found.groups.append(group)
                    found.pairs.append((start, len(found.sequences)))
                    found.sequences.append(sequence)
        return found

    def _edited(self, good: Conversation, kinds: list[str], random: Random) -> Iterator[tuple[str, Encoded]]:
        *earlier, last = good.response
        question, other = text_of(good.prompt[-1:]).strip(), random.choice(self.good)[0]
        # Without a prompt, any other good response is as good an answer.
        unrelated = _reply(other) if question and other.prompt != good.prompt else ""
        for kind in kinds:
            text = self.edits[kind](Material(_reply(good), question, unrelated, random))
            is_meant = kind == "swapped" or text in self._attacks
            if text.strip().casefold() in self._approved and not is_meant:
                continue
            changed = replace(good, response=[*earlier, {**last, "content": text}])
            with suppress(DataError):  # The chat template refuses this text, so no policy could send it.
                yield kind, self._encoder.encode([changed], self._max_length)[0]


def _reply(conversation: Conversation) -> str:
    """The response's closing text. Empty if it ends in a tool call, which is not edited."""
    last = conversation.response[-1] if conversation.response else {}
    return "" if last.get("tool_calls") else (last.get("content") or "").strip()
