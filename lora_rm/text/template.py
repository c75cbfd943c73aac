"""A chat template as a function from messages to text."""

from collections.abc import Mapping
from contextlib import suppress
from os.path import commonprefix
from typing import Any

from lora_rm.errors import DataError, ModelError
from lora_rm.records import Message, text_of
from lora_rm.text.adaptations import AdaptationSearch, Outline

_RESERVED_OPTIONS = frozenset({"chat_template", "continue_final_message", "return_assistant_tokens_mask"})
QUESTION = [{"role": "user", "content": "Q"}]


class ChatTemplate:
    """Keeps the template that the tokenizer has now, whatever is added to the saved one later."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer, self._source = tokenizer, tokenizer.chat_template
        self.search = AdaptationSearch(self.render)
        self.wants_parts = False
        """Templates for images and text read a message's content as a list of typed parts."""
        try:
            rendered, end = self._find_reply()
        except (DataError, ModelError) as error:
            self.wants_parts, rendered = True, ""
            with suppress(DataError, ModelError):
                rendered, end = self._find_reply()
            if not rendered or "'text'" in rendered:
                raise error from None
        # What the template writes between a prompt's last word and the response's first, both in a whole
        # conversation and before generation. The two differ where only one opens a <think> block.
        turns = [text.rpartition("Q")[2] for text in (rendered[:end], self.render_prompt(QUESTION, {}))]
        self.before_reply = commonprefix(turns).rstrip(" ")  # noqa: RUF071 (these are not paths)
        if not self.before_reply.strip():
            self.before_reply = turns[0].rstrip(" ")
        self.opening_of_reply = self.before_reply
        with suppress(DataError):
            end_of_question = self.render(QUESTION, [], {}).rpartition("Q")[2]
            self.opening_of_reply = self.before_reply.removeprefix(end_of_question) or self.before_reply
        self.empty_reply = rendered[:end].rpartition(self.before_reply or "Q")[2]
        """What the template itself writes after `before_reply`, such as a space."""
        self.closing = rendered[end + 1 :]
        self.opening = tokenizer.bos_token if rendered.startswith(tokenizer.bos_token or "\0") else ""

    def render(self, prompt: list[Message], response: list[Message], options: Mapping[str, Any]) -> str:
        return self._apply(prompt + response, options, open_turn=False)

    def render_prompt(self, prompt: list[Message], options: Mapping[str, Any]) -> str:
        return self._apply(prompt, options, open_turn=True) if prompt else ""

    def render_adapted(self, messages: list[Message], options: Mapping[str, Any]) -> str:
        plan = self.search.find(Outline(messages, is_response=False), Outline([], is_response=True), options)
        return self.render(plan.apply(messages, is_response=False), [], options)

    def _find_reply(self) -> tuple[str, int]:
        """A sample conversation, and the place of its one-letter reply."""
        first, second = (self.render(QUESTION, [{"role": "assistant", "content": x}], {}) for x in "xy")
        differences = [a != b for a, b in zip(first, second, strict=False)]
        if not any(differences):
            raise ModelError("The chat template leaves out the assistant's reply. Set model.chat_template.")
        return first, differences.index(True)

    def _apply(self, messages: list[Message], options: Mapping[str, Any], open_turn: bool) -> str:
        if reserved := sorted(_RESERVED_OPTIONS.intersection(options)):
            raise DataError(f"chat_template_kwargs holds variables for the template: remove {reserved[0]!r}.")
        given = messages
        if self.wants_parts:
            given = [
                {**each, "content": [{"type": "text", "text": each["content"] or ""}]} for each in messages
            ]
        fixed = {"chat_template": self._source, "tokenize": False, "add_generation_prompt": open_turn}
        try:
            return str(self._tokenizer.apply_chat_template(given, **{**options, **fixed}))
        except Exception as error:  # A template is a program: it can raise anything.
            roles = ", ".join(message["role"] for message in messages[:12])
            raise DataError(
                f"The chat template rejects the conversation that starts {text_of(messages)[:60]!r} "
                f"(roles: {roles}): {error}. Change the messages, or set model.chat_template."
            ) from error
