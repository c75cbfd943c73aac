"""A response's score, as `score`, the server and the reward function report it. It imports no torch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

from lora_rm.errors import ConfigError

API_KEY_VARIABLE = "LORA_RM_API_KEY"


@dataclass(frozen=True, slots=True)
class Score:
    """The only list of a score's fields: JSON replies, output rows and counters all follow it.

    A field that is None is left out of JSON, and a bool is a flag, which is counted.
    """

    reward: float
    """For an ensemble, the mean of its members'."""
    truncated: bool
    """The response and its prompt were cut to the length limit."""
    response_cut: bool = False
    """Some of the response itself was not read. `truncated` also counts a prompt that lost its start."""
    hidden_text: bool = False
    """The chat template dropped part of the text."""
    turn_markers: bool = False
    """The text spelled a turn marker of the chat template."""
    refused: bool = False
    """In RL: the response could not be encoded, and these are the values of a stand-in."""
    deviation: float | None = None
    """Among an ensemble's members."""
    worst: float | None = None
    """The lowest reward of an ensemble's members."""
    probability: float | None = None
    """That the response is good, from a model trained on good/bad labels."""
    rating: float | None = None
    """In the units of the ratings that the model was trained on."""
    attributes: dict[str, float] | None = None
    """Each attribute's value: a rating in its own units, or else log-odds."""

    def value(self, worst_case: bool) -> float:
        return self.worst if worst_case and self.worst is not None else self.reward

    def standing(self, worst_case: bool) -> tuple[bool, float]:
        """To rank by. What was cut off may be anything, so a response that was read whole comes first."""
        return not self.response_cut, self.value(worst_case)

    def for_policy(self, worst_case: bool, lowest: float, overlong: str) -> float:
        """The reward in RL, where text that was not read must not pay."""
        if self.refused or (self.response_cut and overlong == "lowest"):
            return lowest
        return max(self.value(worst_case), lowest)


FLAGS = tuple(field.name for field in fields(Score) if field.type is bool)
PREDICTIONS = ("probability", "rating", "attributes")
"""The fields that are in the units of the user's labels, whatever is done to the reward."""
_RENAMED_IN_JSON = {"reward": "rewards", "deviation": "reward_deviation", "worst": "reward_worst"}
_JSON_KEYS = {field.name: _RENAMED_IN_JSON.get(field.name, field.name) for field in fields(Score)}


def count_flags(scores: Sequence[Score]) -> dict[str, int]:
    return {flag: sum(getattr(score, flag) for score in scores) for flag in FLAGS}


def to_columns(scores: Sequence[Score], worst_case: bool) -> dict[str, list[Any]]:
    """The JSON form: one list for each field, with an entry for each response."""
    columns = {key: [getattr(score, name) for score in scores] for name, key in _JSON_KEYS.items()}
    columns = {key: values for key, values in columns.items() if any(each is not None for each in values)}
    return columns | {"rewards": [score.value(worst_case) for score in scores]}


def to_rows(scores: Sequence[Score], worst_case: bool = False) -> list[dict[str, Any]]:
    """For each response, what `score` adds to a row that has only that one."""
    columns = {
        "reward" if key == "rewards" else key: values
        for key, values in to_columns(scores, worst_case).items()
        if key == "truncated" or key not in FLAGS
    }
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def logged_values(scores: Sequence[Score]) -> dict[str, list[float]]:
    """The predictions as flat columns, for a trainer's logs. The prefix keeps users' names from ours."""
    columns: dict[str, list[float]] = {}
    for score in scores:
        named = {f"attributes/{name}": value for name, value in (score.attributes or {}).items()}
        for key, value in {"probability": score.probability, "rating": score.rating, **named}.items():
            if value is not None:
                columns.setdefault(key, []).append(value)
    return columns


def from_columns(columns: Mapping[str, Any]) -> list[Score]:
    given = {name: columns[key] for name, key in _JSON_KEYS.items() if key in columns}
    return [Score(**dict(zip(given, values, strict=True))) for values in zip(*given.values(), strict=True)]


def check_worst_case(worst_case: bool, members: int) -> None:
    if worst_case and members < 2:
        raise ConfigError("The worst case needs an ensemble, and there is one model. Give two or more.")
