"""How a run read its sources before format 5, when runs stored no mapping. Its rewards depend on that."""

from collections.abc import Callable, Iterable
from typing import Any

Called = Callable[[Iterable[str]], list[str]]
"""Gives a file's columns that have these names, in lower case and without punctuation, in the same order."""

_CONVERSATION = "messages conversations conversation dialogue dialog chat"
_PROMPT = (
    "prompt promptmessages prompttext userprompt instruction question query userquery userquestion "
    f"questiontext userrequest customermessage customerquestion {_CONVERSATION} input inputs inputtext "
    "userinput usermessage problem request context history post conversationinput inputmessages "
    "inputconversation"
)
_INPUTS = {"instruction": "input context question query", "question": "input context"}


def migrate_columns(given: dict[str, Any], called: Called, passages: list[str]) -> dict[str, Any]:
    """It took the first column named like a prompt, and few of the `passages` that join a prompt today."""
    named = given.get("prompt")
    prompts = [named] if isinstance(named, str) else named or called(_PROMPT.split())
    if not prompts or len({*prompts, *passages}) == 1:
        return given
    prompt = prompts[0]
    inputs = next((called(own.split()) for name, own in _INPUTS.items() if prompt in called([name])), [])
    columns = {} if prompt in called(_CONVERSATION.split()) else {"prompt": prompt}
    return columns | {"input": inputs[:1] or None} | given
