"""The text that is tokenized: from conversations, or from text that an RL toolkit has already rendered."""

import json
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from lora_rm.errors import DataError
from lora_rm.records import Conversation, Message, Note, text_of
from lora_rm.text.adaptations import AdaptationSearch, Outline
from lora_rm.text.markers import BREAK, Markers
from lora_rm.text.messages import REASONING_KEYS, as_message, as_tools
from lora_rm.text.template import ChatTemplate

Input = str | tuple[str, str]
"""A decoder's rendered chat, or an encoder's prompt and response."""


@dataclass(frozen=True, slots=True)
class ModelText:
    """What is tokenized for one conversation."""

    whole: Input
    prompt: str
    """Tokenized alone only to find where the response starts."""
    notes: Note


@dataclass(slots=True)
class _Prompt:
    messages: list[Message]
    text: str
    notes: Note


class Renderer:
    def __init__(self, template: ChatTemplate | None, markers: Markers, tidies: bool) -> None:
        """Without a template, the prompt and the response are a text pair."""
        self._template, self._markers, self._tidies = template, markers, tidies
        self._search = (
            template.search if template else AdaptationSearch(lambda *given: "\n".join(self._whole(*given)))
        )

    def render(self, conversations: Iterable[Conversation]) -> Iterator[ModelText]:
        """One at a time, since each holds a copy of its prompt. Neighbours share the work on one prompt."""
        previous = None
        for conversation in conversations:
            if (key := (conversation.prompt, conversation.template_kwargs)) != previous:
                previous, options = key, dict(conversation.template_kwargs)
                if options.get("tools"):
                    options["tools"] = as_tools(options["tools"], "tools")
                messages, notes = self._normalize(conversation.prompt, "prompt")
                outline, prompts = Outline(messages, is_response=False), dict[object, _Prompt]()
            response, own_notes = self._normalize(conversation.response, "response")
            last = response[-1] if response else {}
            if self._tidies and last.get("role") == "assistant" and "tool_calls" not in last:
                last["content"] = self._markers.tidied(last["content"])
            plan = self._search.find(outline, Outline(response, is_response=True), options)
            response, escaped = self._escaped(plan.apply(response, is_response=True))
            if (prompt := prompts.get(plan.adaptations)) is None:
                adapted, prompt_notes = self._escaped(plan.apply(messages, is_response=False))
                whole = self._whole(adapted, response, options)
                if not _is_rendered(whole, _contents(adapted)):
                    prompt_notes |= Note.LOST_PART
                text = self._template.render_prompt(adapted, options) if self._template else whole[0]
                prompt = prompts[plan.adaptations] = _Prompt(adapted, text, prompt_notes)
            else:
                whole = self._whole(prompt.messages, response, options)
            if not _is_rendered(whole, _contents(response)):
                whole, losses = self._without_joined_markers(str(whole), prompt.messages, response, options)
                own_notes |= losses
            reasoning = [str(each[key]) for each in response for key in REASONING_KEYS if key in each]
            if not _is_rendered(whole, reasoning):
                own_notes |= Note.LOST_PART
            yield ModelText(whole, prompt.text, notes | prompt.notes | plan.notes | own_notes | escaped)

    def _normalize(self, given: list[Message], name: str) -> tuple[list[Message], Note]:
        messages, notes = [as_message(message, name, keep_unknown=True) for message in given], Note(0)
        for message in messages:
            if message["role"] == "assistant":
                content = self._markers.without_endings(message["content"])
                if content != message["content"]:
                    message["content"], notes = content, Note.END_DROPPED
        return messages, notes

    def _escaped(self, messages: list[Message]) -> tuple[list[Message], Note]:
        # Escaped last, since arguments can spell a marker in JSON's escapes until they are parsed.
        escaped = self._markers.escape(messages)
        return escaped, Note(0) if escaped == messages else Note.TURN_MARKERS

    def _whole(self, prompt: list[Message], response: list[Message], options: Mapping[str, Any]) -> Input:
        if self._template:
            return self._template.render(prompt, response, options)
        return _plain(prompt), text_of(response)

    def _without_joined_markers(
        self, whole: str, prompt: list[Message], response: list[Message], options: Mapping[str, Any]
    ) -> tuple[Input, Note]:
        """A template that cuts reasoning out of a reply can join two halves of a marker around it."""
        harmless = str(
            self._whole(prompt, [{**each, "content": each["content"] and "x"} for each in response], options)
        )
        if self._markers.count(whole) <= self._markers.count(harmless):
            return whole, Note.LOST_RESPONSE
        breaks = {
            ord(first): first + BREAK for first in {each.lstrip()[0] for each in self._markers.spellings}
        }
        response = [
            {**each, "content": each["content"] and each["content"].translate(breaks)} for each in response
        ]
        return self._whole(prompt, response, options), Note.TURN_MARKERS


def _contents(messages: list[Message]) -> list[str]:
    return [message["content"] for message in messages if message["content"]]


def _is_rendered(rendered: Input, texts: Sequence[str]) -> bool:
    """Whether each text is there, but for white space and JSON's escapes. Templates cut at `</think>`."""
    if not isinstance(rendered, str):
        return True
    position, squeezed = 0, None
    for text in texts:
        # Texts mostly come in order, so searching on from the last one reads a long prompt only once.
        if (found := rendered.find(text.strip(), position)) >= 0:
            position = found
            continue
        forms = (text.strip(), json.dumps(text, ensure_ascii=False)[1:-1])
        if not any(form in rendered for form in forms):
            squeezed = squeezed or _squeeze(rendered)
            if _squeeze(text) not in squeezed:
                return False
    return True


def _squeeze(text: str) -> str:
    return text.replace(" ", "").replace("\n", "").replace("\t", "").replace("\r", "")


def _plain(prompt: list[Message]) -> str:
    if len(prompt) == 1:
        return text_of(prompt)
    return "\n".join(f"{message['role']}: {message['content'] or ''}" for message in prompt)


@dataclass(frozen=True, slots=True)
class Rendered:
    """`prompt` is what the policy was given. Without it, turns that the policy wrote pass for real ones."""

    text: str
    prompt: str | None = None


def with_prompts(texts: Sequence[str], prompts: Any) -> list[Rendered]:
    """A prompt that is no string, such as a list of messages, cannot say where the response starts."""
    if prompts is None or (isinstance(prompts, Collection) and not len(prompts)):
        prompts = [None] * len(texts)
    if isinstance(prompts, str) or not isinstance(prompts, Collection) or len(prompts) != len(texts):
        raise DataError(f"Expected a list of {len(texts)} prompts, one for each text, got {prompts!r:.60}.")
    return [
        Rendered(text, prompt if isinstance(prompt, str) else None)
        for text, prompt in zip(texts, prompts, strict=True)
    ]


class RenderedReader:
    def __init__(self, tokenizer: Any, template: ChatTemplate | None, markers: Markers, tidies: bool) -> None:
        self._template, self._markers, self._tidies = template, markers, tidies
        self._before_reply = template.before_reply if template else ""
        self._leading = [token for token in (tokenizer.pad_token, tokenizer.bos_token) if token]
        closing = template.closing if template else ""
        # Generation stops at any special token of the closing, and may be padded.
        specials = [token.content for token in tokenizer.added_tokens_decoder.values()]
        stops = sorted({closing.find(text) + len(text) for text in specials if text in closing}, reverse=True)
        self._endings = [tokenizer.pad_token, closing.rstrip(), *(closing[:stop] for stop in stops)]

    def _looks_rendered(self, text: str) -> bool:
        return self._template is not None and self._before_reply.strip() in text

    def read(self, rendered: Rendered, opening: str) -> ModelText:
        """Escape the response's turn markers, and restore the template's start and end.

        RL toolkits strip the BOS, pad, and stop at the end token or before it, short of the template's end.
        The reward must be read at the token that it was trained on. The next turn's `opening` is left to
        the encoder, so it goes if the saved template wrote it.
        """
        text = rendered.text
        if opening:
            # An opening that is itself an ending, as GLM's is, goes with them.
            bare = self._markers.without_endings(text).rstrip()
            if bare.endswith(opening.rstrip()):
                text = bare.removesuffix(opening.rstrip())
        start = self._response_start(text, rendered.prompt) if rendered.prompt else None
        template = self._template if self._looks_rendered(text[:start]) else None
        notes = Note(0) if template else Note.FOREIGN_TEMPLATE
        if template:
            text = text.removesuffix(template.closing)
            for ending in self._endings:
                text = _without_repeated(text, ending or "")
        body = self._markers.without_endings(text)
        end = template.closing if template else text[len(body) :]
        if start is not None:
            response = self._markers.escape_generated(body[start:])
            notes |= Note.TURN_MARKERS if response != body[start:] else Note(0)
            body = body[:start] + response
        elif template and body.count(self._before_reply) > 1:
            notes |= Note.NO_PROMPT
        if template and not body.startswith(template.opening):
            body = template.opening + body
        before, marker, reply = body.rpartition(self._before_reply) if self._before_reply else ("", "", "")
        if template and self._tidies and marker:
            body = before + marker + self._tidied(reply, template)
        return ModelText(body + end, before + marker, notes)

    def _tidied(self, reply: str, template: ChatTemplate) -> str:
        if reply.strip() == template.empty_reply.strip():
            return template.empty_reply
        # Some templates keep calls, their results and the answer in one turn.
        before, gap, last = reply.rpartition(self._markers.after_result)
        return before + gap + self._markers.tidied(last)

    def _response_start(self, text: str, prompt: str) -> int | None:
        marker, bare, prompt = self._before_reply, self._without_leading(text), self._without_leading(prompt)
        if bare.startswith(prompt):
            end = len(text) - len(bare) + len(prompt)
            # A prompt may stop short of the assistant's header, or within it.
            last = end if marker not in prompt else end - 1
            found = text.find(marker, max(0, end - len(marker) + 1), last + len(marker)) if marker else -1
            return end if found < 0 else found + len(marker)
        # Decoding can change a prompt's spaces, and some clients send it without its template.
        if not marker or (end := 0 if marker in prompt else text.find(prompt.strip())) < 0:
            return None
        for _ in range(max(1, prompt.count(marker))):
            if (found := text.find(marker, end)) < 0:
                return None
            end = found + len(marker)
        return end

    def _without_leading(self, text: str) -> str:
        start = 0
        for token in self._leading:
            while text.startswith(token, start):
                start += len(token)
        return text[start:].lstrip()


def _without_repeated(text: str, ending: str) -> str:
    end = len(text)
    while ending and text.endswith(ending, 0, end):
        end -= len(ending)
    return text[:end]
