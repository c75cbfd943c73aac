"""`model.pooling=next_turn`: the reward is read after the opening of the user's next turn.

A template may end in a token whose state says little, as an end token's often does. The opening is added to
the saved template, so that any program's last token is the right one. Like the preamble, the addition is
removed on loading and made anew.
"""

import json
import re
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

_MARK = "{# lora_rm: the reward is read here. #}"
_ADDITION = "{{ %s if not add_generation_prompt }}" + _MARK
_ANY_ADDITION = re.compile(re.escape(_ADDITION) % r'"(?:[^"\\]|\\.)*"')


@dataclass(frozen=True)
class Opening:
    """What follows a whole conversation, such as `<|im_start|>user` and a newline."""

    text: str
    ids: NDArray[np.int32]

    def removed_from(self, ids: NDArray[np.int32]) -> NDArray[np.int32]:
        return ids[: len(ids) - len(self.ids)]


NO_OPENING = Opening("", np.empty(0, np.int32))


def with_opening(source: str, opening: Opening) -> str:
    body = source.removesuffix("\n")  # Jinja drops it, but only at a template's very end.
    return body + _ADDITION % json.dumps(opening.text, ensure_ascii=False) + source[len(body) :]


def without_opening(source: str) -> str:
    return _ANY_ADDITION.sub("", source)


def as_plain_text(source: str) -> str:
    """The template writes the same, and loading no longer takes its opening for ours."""
    return source.replace(_MARK, "{##}")
