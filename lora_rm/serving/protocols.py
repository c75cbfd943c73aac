"""The request bodies of each toolkit, and what each asks to have scored."""

from typing import Any, Literal, Self

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, field_validator, model_validator

from lora_rm.errors import DataError
from lora_rm.records import Conversation, Message, as_messages
from lora_rm.text.messages import as_message
from lora_rm.text.rendering import Rendered, with_prompts

Inputs = list[Conversation] | list[Rendered]


class _Templated(BaseModel):
    tools: list[dict[str, Any]] | None = None
    chat_template_kwargs: dict[str, Any] | None = None

    def conversation(self, prompt: list[Message], response: list[Message]) -> Conversation:
        tools = {"tools": self.tools} if self.tools else {}
        return Conversation(prompt, response, {**(self.chat_template_kwargs or {}), **tools})


class ScoreRequest(_Templated):
    """A prompt and its responses, each a string or a list of chat messages."""

    model_config = ConfigDict(extra="forbid")

    prompt: str | list[Message]
    responses: list[str | list[Message]]
    normalize: bool = False
    for_policy: bool = Field(False, description="Flag a response that cannot be encoded as `refused`.")

    def inputs(self) -> Inputs:
        prompt = as_messages(self.prompt, "user")
        if [] in self.responses:
            raise DataError('A response is an empty list of messages. Send "" for an empty response.')
        return [self.conversation(prompt, as_messages(text, "assistant")) for text in self.responses]


class OpenRLHFRequest(BaseModel):
    """Rendered conversations, and the prompts that they begin with. OpenRLHF's `labels` are not needed."""

    query: list[str]
    prompts: Any = None
    normalize: bool = False
    overlong: Literal["lowest", "cut"] | None = None

    def inputs(self) -> Inputs:
        return with_prompts(self.query, self.prompts)


class LlamaFactoryRequest(BaseModel):
    """Rendered conversations. The length limit is the server's."""

    messages: list[str]
    max_length: None = None

    def inputs(self) -> Inputs:
        return with_prompts(self.messages, None)


class VllmRequest(_Templated):
    """Rendered texts as `input`, or one conversation as `messages`."""

    input: str | list[str] | None = None
    messages: list[Message] | None = None
    use_activation: bool | None = Field(None, validation_alias=AliasChoices("use_activation", "activation"))
    # vLLM's other options that change the result are refused, not ignored.
    add_generation_prompt: Literal[False] = False
    continue_final_message: Literal[False] = False
    chat_template: None = None
    truncate_prompt_tokens: Literal[-1] | None = None
    encoding_format: Literal["float"] = "float"
    task: Literal["classify"] | None = None

    @field_validator("messages")
    @classmethod
    def _join_text_parts(cls, messages: list[Message] | None) -> list[Message] | None:
        """vLLM puts a line break between parts, where other routes put nothing."""
        for message in messages or []:
            parts = message.get("content")
            if isinstance(parts, list):
                if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in parts):
                    raise ValueError("only text parts can be scored")
                message["content"] = "\n".join(part["text"] for part in parts)
        return messages

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.input is None) == (self.messages is None):
            raise ValueError("give either input or messages")
        return self

    def inputs(self) -> Inputs:
        if self.input is not None:
            return with_prompts([self.input] if isinstance(self.input, str) else self.input, None)
        messages = [as_message(message, "messages", keep_unknown=True) for message in self.messages or []]
        if not messages or messages[-1]["role"] != "assistant":
            raise DataError("messages must end with the assistant's response, which is what gets the reward.")
        return [self.conversation(messages[:-1], messages[-1:])]
