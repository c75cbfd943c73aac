"""The one way from conversations to tokens, shared by training, scoring, evaluation and serving."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict

from lora_rm.config.model import Pooling
from lora_rm.errors import DataError
from lora_rm.records import Conversation, Encoded, digest
from lora_rm.text.markers import Markers, find_markers
from lora_rm.text.next_turn import NO_OPENING, Opening, with_opening
from lora_rm.text.rendering import Input, ModelText, Rendered, RenderedReader, Renderer
from lora_rm.text.template import QUESTION, ChatTemplate

Ids = NDArray[np.int32]

WINDOW = 16_384
_OVERLAP = 1024
# In a run of one character, only a start on a token's boundary gives the same tokens again.
_SHIFTS = 128
_FEWEST_AGREEING = 4
# The prompt is cut in steps of this share of the limit, so that siblings mostly lose the same tokens.
_CUT_STEPS = 8
_CHUNK = 256
_SURROGATE = re.compile(r"[\ud800-\udfff]")


def common_prefix(first: Ids, second: Ids) -> int:
    length = min(len(first), len(second))
    differs = first[:length] != second[:length]
    return int(differs.argmax()) if differs.any() else length


@dataclass(frozen=True, slots=True)
class _Window:
    ids: Ids
    """Up to the seam, a token boundary far from the ends of both this window and the next."""
    next_start: int
    repeated: Ids
    """The next window's tokens before the seam."""


class LongTexts:
    """Tokenizes a long text window by window, into the tokens that one call would give.

    One call needs hundreds of bytes for each character. The last text's windows are remembered, so that the
    responses to one prompt share the work.
    """

    def __init__(self, tokenize: Callable[[str], Ids]) -> None:
        self._tokenize = tokenize
        self._known: dict[str, _Window | None] = {}

    def __call__(self, text: str) -> Ids:
        windows: dict[str, _Window | None] = {}
        parts, start, repeated = [], 0, np.empty(0, np.int32)
        while start < len(text):
            piece = text[start : start + WINDOW]
            if start + WINDOW >= len(text):
                window: _Window | None = _Window(self._tokenize(piece), WINDOW, repeated[:0])
            else:
                if piece not in windows:
                    windows[piece] = self._known[piece] if piece in self._known else self._read(piece)
                window = windows[piece]
            if window is None or common_prefix(window.ids, repeated) < len(repeated):
                return self._tokenize(text)  # Tokens here depend on text far away.
            parts.append(window.ids[len(repeated) :])
            start, repeated = start + window.next_start, window.repeated
        self._known = windows
        return np.concatenate(parts)

    def _read(self, piece: str) -> _Window | None:
        """Find a start for the next window from which its tokens agree with this one's."""
        ids = self._tokenize(piece)
        for start in range(WINDOW - _OVERLAP, WINDOW - _OVERLAP - _SHIFTS, -1):
            overlap = self._tokenize(piece[start:])
            agreeing = common_prefix(ids[::-1], overlap[::-1])
            if agreeing >= max(_FEWEST_AGREEING, len(overlap) // 2):
                return _Window(ids[: -(agreeing // 2)], start, overlap[: -(agreeing // 2)])
        return None


class EncodingSettings(BaseModel):
    """Stored with a model. Two models with equal settings turn text into the same tokens."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    style: Literal["chat", "pair"]
    new_tokens: list[str] = []
    digest: str
    """Of the vocabulary and the chat template."""
    tidies: bool = False
    """A response loses its trailing white space, and gets straight quotation marks."""

    def difference(self, other: "EncodingSettings") -> str | None:
        """Why two models cannot be combined, and what to do about it."""
        if self == other:
            return None
        if self.digest != other.digest or self.tidies == other.tidies:
            return "they differ in the tokenizer or chat template. Train them with the same ones."
        return (
            "one ignores trailing space and curly quotes, as hardened models now do, and one reads them. "
            "Harden the one that reads them: lora-rm train train.start_from=RUN train.epochs=0"
        )


def cut(ids: Ids, response_start: int, limit: int, *, keep_first: int, keep_last: int) -> tuple[Ids, int]:
    """Shorten one sequence to `limit`, and return it with its new response start.

    The prompt loses its oldest tokens, in coarse steps, down to half of the limit. Then the response loses
    its tail. The first `keep_first` and last `keep_last` tokens stay.
    """
    if len(ids) <= limit:
        return ids, response_start
    step = max(1, limit // _CUT_STEPS)
    wanted = -((limit - len(ids)) // step) * step
    dropped = min(wanted, max(0, response_start - limit // 2))
    ids = np.concatenate([ids[:keep_first], ids[keep_first + dropped :]])
    if len(ids) > limit:
        keep_last = min(keep_last, limit // 4)
        ids = np.concatenate([ids[: limit - keep_last], ids[len(ids) - keep_last :]])
    return ids, response_start - dropped


class ConversationEncoder:
    """Decoders read the whole rendered chat. Encoders read the prompt and the response as a text pair."""

    def __init__(self, tokenizer: Any, settings: EncodingSettings, context_length: int) -> None:
        """No sequence gets more than `context_length` tokens."""
        self.tokenizer = tokenizer
        self.settings = settings
        self.context_length = context_length
        self.template = ChatTemplate(tokenizer) if settings.style == "chat" else None
        self._special_ids = frozenset(tokenizer.added_tokens_decoder)
        self._long_texts = LongTexts(self._tokenize_bare)
        self.opening = NO_OPENING
        """Follows every sequence, on top of `max_length`. `context_length` leaves room for it."""
        first, second = self._tokenize([self._sample("x"), self._sample("y")])
        self.last_id = int(first[-1])
        self.ends_in_special_token = self.last_id in self._special_ids
        self._closing_length = max(1, common_prefix(first[::-1], second[::-1]))
        self.uses_token_types = settings.style == "pair" and 1 in tokenizer("Q", "x").get(
            "token_type_ids", []
        )

    def _sample(self, answer: str) -> Input:
        if self.template is None:
            return "Q", answer
        return self.template.render(QUESTION, [{"role": "assistant", "content": answer}], {})

    def next_turn(self) -> Opening | None:
        """None unless a special token at the seam keeps the response from changing the opening's tokens."""
        if self.template is None:
            return None
        text = self.markers.between[0].removeprefix(self.template.closing).rstrip(" ")
        whole, longer = self._tokenize([self._sample("x"), f"{self._sample('x')}{text}"])
        ids = longer[len(whole) :]
        if not len(ids) or common_prefix(whole, longer) < len(whole):
            return None
        is_fixed = self.ends_in_special_token or int(ids[0]) in self._special_ids
        # Stock classifiers skip padding as they pool.
        return Opening(text, ids) if is_fixed and ids[-1] != self.tokenizer.pad_token_id else None

    def follow_with(self, opening: Opening) -> None:
        """From now on, and in the template that is saved."""
        self.opening = opening
        self.context_length -= len(opening.ids)
        self.tokenizer.chat_template = with_opening(self.tokenizer.chat_template, opening)

    def pooling(self, given: Pooling | None) -> Pooling:
        return given or ("next_turn" if self.opening.text else "last")

    def taken_from(self, other: "ConversationEncoder", sequence: Encoded) -> Encoded:
        """Give a sequence of an encoder with equal settings this one's opening in place of its own."""
        if other is self:
            return sequence
        return replace(sequence, ids=np.append(other.opening.removed_from(sequence.ids), self.opening.ids))

    @cached_property
    def markers(self) -> Markers:
        """Found on first use, because the pad token is chosen from `last_id`."""
        return find_markers(self.tokenizer, self.template, self.settings.new_tokens)

    @cached_property
    def _renderer(self) -> Renderer:
        return Renderer(self.template, self.markers, self.settings.tidies)

    @cached_property
    def _rendered(self) -> RenderedReader:
        return RenderedReader(self.tokenizer, self.template, self.markers, self.settings.tidies)

    def fingerprint(self) -> str:
        """Changes whenever the same text could give other tokens."""
        backend = getattr(self.tokenizer, "backend_tokenizer", None)
        rules = backend.to_str() if backend is not None else type(self.tokenizer).__name__
        parts = [self.settings.model_dump(), self.context_length, self.tokenizer.special_tokens_map, rules]
        return f"{digest([*parts, self.opening.text]):016x}"

    def encode(self, conversations: Sequence[Conversation], max_length: int | None = None) -> list[Encoded]:
        """Tokenize, and cut to `max_length` or to the backbone's context, whichever is lower."""
        return self._encode(self._renderer.render(conversations), max_length)

    def encode_rendered(self, texts: Sequence[Rendered], max_length: int | None = None) -> list[Encoded]:
        """Tokenize text that already went through the chat template: no second template, no second BOS."""
        return self._encode((self._rendered.read(text, self.opening.text) for text in texts), max_length)

    def render(self, conversation: Conversation) -> str:
        """The text that `encode` tokenizes, before any cut."""
        whole = next(self._renderer.render([conversation])).whole
        return whole + self.opening.text if isinstance(whole, str) else "\n\n".join(whole)

    def _encode(self, texts: Iterable[ModelText], max_length: int | None) -> list[Encoded]:
        """Short texts are tokenized together. A long one is cut before the next is written."""
        encoded: list[Encoded] = []
        waiting: list[ModelText] = []
        prompts: dict[str, Ids] = {}

        def finish_waiting() -> None:
            nonlocal prompts
            wanted = dict.fromkeys(text.prompt for text in waiting)
            new = [prompt for prompt in wanted if prompt not in prompts]
            prompts.update(zip(new, self._tokenize(new), strict=True))
            prompts = {prompt: prompts[prompt] for prompt in wanted}
            for text, ids in zip(waiting, self._tokenize([text.whole for text in waiting]), strict=True):
                encoded.append(self._finish(ids, common_prefix(ids, prompts[text.prompt]), max_length, text))
            waiting.clear()

        for text in texts:
            waiting.append(text)
            if len(waiting) == _CHUNK or _is_long(text.whole):
                finish_waiting()
        finish_waiting()
        return encoded

    def _finish(self, ids: Ids, response_start: int, max_length: int | None, text: ModelText) -> Encoded:
        if not len(ids):
            raise DataError("The text to score is empty, so it has no token to read a reward from.")
        limit = min(max_length or self.context_length, self.context_length)
        response_start = min(response_start, len(ids) - 1)
        short, start = cut(
            ids,
            response_start,
            limit,
            keep_first=int(int(ids[0]) in self._special_ids),
            keep_last=self._closing_length,
        )
        response_cut = len(short) - start < len(ids) - response_start
        is_cut = len(short) < len(ids)
        return Encoded(np.append(short, self.opening.ids), start, is_cut, text.notes, response_cut)

    def _tokenize(self, inputs: Sequence[Input]) -> list[Ids]:
        short = iter(self._call_tokenizer([each for each in inputs if not _is_long(each)], not self.template))
        return [self._tokenize_long(each) if _is_long(each) else next(short) for each in inputs]

    def _tokenize_long(self, text: Input) -> Ids:
        ids = self._long_texts(text if isinstance(text, str) else text[0])
        if self.template:
            return ids
        # An encoder's own tokens go around the long text as they do around a short one.
        sample = "Q" if isinstance(text, str) else ("Q", text[1])
        [frame], stand_in = self._call_tokenizer([sample], True), self._tokenize_bare("Q")
        start = frame.tolist().index(stand_in[0])
        return np.concatenate([frame[:start], ids, frame[start + len(stand_in) :]])

    def _tokenize_bare(self, text: str) -> Ids:
        return self._call_tokenizer([text], False)[0]

    def _call_tokenizer(self, inputs: list[Input], add_special_tokens: bool) -> list[Ids]:
        if not inputs:
            return []
        try:
            output = self.tokenizer(
                inputs,
                add_special_tokens=add_special_tokens,
                return_attention_mask=False,
                return_token_type_ids=False,
                verbose=False,
            )
        except (TypeError, UnicodeError):
            for text in map("".join, inputs):
                if match := _SURROGATE.search(text):
                    near = text[max(0, match.start() - 30) : match.end()]
                    raise DataError(f"The text {near!a} ends in half a character. Remove that.") from None
            raise
        return [np.asarray(ids, dtype=np.int32) for ids in output["input_ids"]]


def _is_long(text: Input) -> bool:
    return len(text if isinstance(text, str) else text[0]) > WINDOW
