"""The unit of data: a prompt, its responses, and what is said about them."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntFlag, auto
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from lora_rm.errors import DataError

Message = dict[str, Any]
Text = str | Sequence[Mapping[str, Any]]
"""A prompt or a response as users give it: a string or a list of chat messages."""
ROLE_KEYS = ("role", "from", "speaker")
JUDGE = "model_labelled_by"
"""The column of a record that names the model whose labels it holds."""
CALL_TEXT = "call_text"
"""The key of a ShareGPT call as it was written, for chat templates that have no tool calls."""
_canonical_json = json.JSONEncoder(sort_keys=True, default=str).encode


@dataclass(frozen=True, slots=True)
class Comparison:
    """Response `chosen` is preferred to response `rejected` with this probability; 0.5 is a tie."""

    chosen: int
    rejected: int
    probability: float = 1.0
    margin: float = 0.0
    weight: float = 1.0
    attribute: str = ""
    """What the responses were compared on. Empty for the reward itself."""

    @property
    def is_tie(self) -> bool:
        return self.probability == 0.5


@dataclass(frozen=True, slots=True)
class Label:
    """A judgment of one response alone: the chance that it is good, or a rating in the user's own units."""

    response: int
    kind: Literal["good_bad", "rating"]
    value: float
    attribute: str = ""
    """Empty for the reward itself."""
    weight: float = 1.0
    row: int = 0
    columns: Mapping[str, Any] = field(default_factory=dict)
    """As a record's `row` and `columns`, of the row that held this label."""
    is_negated: bool = False
    """Of a rating in which lower is better. In `value`, higher always is."""


@dataclass(frozen=True, slots=True)
class Conversation:
    """What gets one reward. `template_kwargs` go to the chat template and include `tools`."""

    prompt: list[Message]
    response: list[Message]
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Record:
    """A pair, a ranking, a set of ratings or a tie. Comparisons index into `responses`."""

    prompt: list[Message]
    responses: list[list[Message]]
    comparisons: list[Comparison]
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    source: str = ""
    row: int = 0
    """The line or row of `source`, counted from 1 as an editor shows it."""
    columns: Mapping[str, Any] = field(default_factory=dict)
    """The row's other short scalar fields, for slicing an evaluation."""
    labels: Sequence[Label] = ()
    """Where there are any, `comparisons` are only those that the labels imply."""
    stands_alone: bool = False
    """Its prompt has too many responses to be held out whole, so the response decides its side."""
    group: int | None = None
    """The key of what it is held out with, if that is given: by `data.hold_out_by`, or in a hold-out file."""
    scores: Sequence[Label] = field(default=(), compare=False)
    """Those of a scored list. Only its `comparisons` train."""
    response_columns: Sequence[Mapping[str, Any]] = field(default=(), compare=False)
    """Of a list: each response's own short fields, for `--gold`. They are neither cached nor stored."""

    @property
    def judge(self) -> str:
        """Empty for people's labels."""
        return str(self.columns.get(JUDGE) or "")

    def conversations(self) -> list[Conversation]:
        return [Conversation(self.prompt, response, self.template_kwargs) for response in self.responses]


class Note(IntFlag):
    """What encoding changed in a conversation, or could not keep. `NOTICES` says what each means."""

    LOST_RESPONSE = auto()
    LOST_PART = auto()
    LOST_NAME = auto()
    LOST_TOOLS = auto()
    TURN_MARKERS = auto()
    END_DROPPED = auto()
    DEVELOPER_AS_SYSTEM = auto()
    SYSTEM_MOVED = auto()
    CALL_REWRITTEN = auto()
    CALL_AS_TEXT = auto()
    NO_PROMPT = auto()
    FOREIGN_TEMPLATE = auto()


HIDDEN_TEXT = Note.LOST_RESPONSE | Note.LOST_PART
WARNINGS = (
    HIDDEN_TEXT
    | Note.LOST_NAME
    | Note.LOST_TOOLS
    | Note.TURN_MARKERS
    | Note.NO_PROMPT
    | Note.FOREIGN_TEMPLATE
)
NOTICES = {
    Note.LOST_RESPONSE: "the chat template leaves out part of a response, such as a <think> block. "
    "Set model.chat_template to score that text",
    Note.LOST_PART: "the chat template leaves out a reasoning field or part of the prompt. "
    "Set model.chat_template to score that text",
    Note.LOST_NAME: "the chat template leaves out a speaker's name",
    Note.LOST_TOOLS: "the data lists tools, but the chat template does not show them to the model",
    Note.TURN_MARKERS: "a message spells one of the chat template's turn markers, which is read as text",
    Note.END_DROPPED: "a reply ends in an end or pad token, which is dropped",
    Note.DEVELOPER_AS_SYSTEM: "a developer message is read as a system message, as the chat template lacks "
    "that role",
    Note.SYSTEM_MOVED: "the chat template has no place for a system message, so its text opens the next "
    "user turn or joins the first system message",
    Note.CALL_REWRITTEN: "a tool call is given the form that the chat template reads",
    Note.CALL_AS_TEXT: "a tool call or its result is read as text, as the chat template cannot write it",
    Note.NO_PROMPT: "a rendered text has several replies and came without its prompt, so turns that a "
    "policy forged would pass for real ones. Send the prompt too",
    Note.FOREIGN_TEMPLATE: "a rendered text does not look like the reward model's chat template, so its "
    "reward may mean little. Have the policy use that template, or send the prompt and the response apart",
}


def count_notes(notes: Iterable[int]) -> dict[Note, int]:
    """How many of these sets of notes hold each note."""
    kinds = Counter(notes)
    counts = {note: sum(count for kind, count in kinds.items() if kind & note) for note in Note}
    return {note: count for note, count in counts.items() if count}


@dataclass(frozen=True, slots=True, eq=False)
class Encoded:
    """One conversation as tokens. The reward is read at the last one."""

    ids: NDArray[np.int32]
    response_start: int = 0
    truncated: bool = False
    notes: Note = Note(0)  # noqa: RUF009 (a flag is immutable)
    response_cut: bool = False
    """The cut took some of the response, and not only the start of the prompt. A store does not keep it."""

    @property
    def hidden_text(self) -> bool:
        """The chat template left out part of a message, such as a `<think>` block."""
        return bool(self.notes & HIDDEN_TEXT)

    @property
    def turn_markers(self) -> bool:
        """A message spelt one of the template's turn markers, which was read as text."""
        return Note.TURN_MARKERS in self.notes


def as_messages(text: Text, role: str) -> list[Message]:
    """Turn a string into one message of this role. The encoder checks and normalises each message."""
    if isinstance(text, str):
        return [{"role": role, "content": text}]
    if isinstance(text, Sequence) and all(map(is_message, text)):
        return [dict(message) for message in text if isinstance(message, Mapping)]
    raise DataError(
        f"Expected a string or a list of messages for the {role} turn, got {text!r:.80}. "
        'A message looks like {"role": "user", "content": "some text"}.'
    )


def is_message(value: object) -> bool:
    return isinstance(value, Mapping) and any(key in value for key in ROLE_KEYS)


def text_of(messages: Sequence[Message]) -> str:
    """The messages' contents, one after another."""
    return message_text(messages[0]) if len(messages) == 1 else "\n\n".join(map(message_text, messages))


def transcript(messages: list[Message]) -> str:
    """Messages for a person to read: roles appear where there is more than one turn."""
    turns = [
        text_of([message]) + (json.dumps(calls, default=str) if (calls := message.get("tool_calls")) else "")
        for message in messages
    ]
    if len(turns) == 1:
        return turns[0]
    return "\n\n".join(f"{message['role']}: {turn}" for message, turn in zip(messages, turns, strict=True))


def message_text(message: Message) -> str:
    return message.get("content") or message.get(CALL_TEXT) or ""


def digest(value: object) -> int:
    """A 63-bit hash of JSON-like data that is the same in every process and release."""
    return (
        int.from_bytes(hashlib.blake2b(_canonical_json(value).encode(), digest_size=8).digest(), "big") >> 1
    )


def prompt_key(prompt: Sequence[Message]) -> int:
    """What identifies a prompt in hold-out splits, in steps and in checks for leaks."""
    return digest([[message["role"], message_text(message).strip()] for message in prompt])
