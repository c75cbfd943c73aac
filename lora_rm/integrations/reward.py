"""A reward model as the plain function that RL trainers call."""

import json
import logging
import math
import threading
from collections import Counter
from collections.abc import Mapping, Sequence
from numbers import Real
from os import PathLike
from typing import TYPE_CHECKING, Any, Literal, get_args

from lora_rm.data.formats.prompts import CHAT_TEMPLATE_MARKER
from lora_rm.errors import ConfigError, DataError
from lora_rm.files import Name
from lora_rm.integrations.client import Client
from lora_rm.records import Conversation, Text, as_messages
from lora_rm.scoring.results import FLAGS, Score, check_worst_case, count_flags, logged_values, to_rows
from lora_rm.text.rendering import with_prompts

if TYPE_CHECKING:
    from lora_rm.integrations.local import Local
    from lora_rm.scoring.scorer import Scorer

logger = logging.getLogger(__name__)

Overlong = Literal["cut", "lowest", "error"]
_NOTICES = {
    "truncated": "A completion and its prompt are longer than the reward model's limit.",
    "refused": "A completion gets the lowest reward, since the reward model's chat template refuses it or "
    "it has half a character.",
    "hidden_text": "The reward model's chat template drops part of a completion or its prompt, such as a "
    "<think> block or a tool call, so that part does not affect the reward.",
    "turn_markers": "A completion or its prompt spells a turn marker of the reward model's chat template, "
    "which is read as text. The policy may be trying to forge a turn.",
    "templated_prompts": "A string prompt already has a chat template, and the reward model adds its own. "
    "Pass prompts as plain text or as messages.",
}
_COUNTING = threading.Lock()


class RewardFunction:
    """What `reward_function` returns. It is not an `nn.Module`, since TRL would then do the tokenizing.

    `counts` has the `completions` scored so far, and how many were `truncated` or `refused`, or had their
    `response_cut`, `hidden_text` or `turn_markers`.
    """

    def __init__(
        self,
        backend: "Local | Client",
        clip: tuple[float, float] | None,
        overlong: Overlong,
        worst_case: bool,
    ) -> None:
        self.__name__ = "lora_rm"  # TRL's logs go by it.
        self.counts: Counter[str] = Counter()
        self._backend = backend
        self._clip = clip
        self._overlong = overlong
        self._worst_case = worst_case

    def __call__(self, prompts: Sequence[Text], completions: Sequence[Text], **kwargs: Any) -> list[float]:
        """One reward for each completion. The columns `tools` and `chat_template_kwargs` are used too."""
        return self._finish(self._score(prompts, completions, kwargs))

    def details(
        self, prompts: Sequence[Text], completions: Sequence[Text], **kwargs: Any
    ) -> list[dict[str, Any]]:
        """For each completion, what `Scorer.details` gives. Its `reward` is the one that a call returns."""
        scores = self._score(prompts, completions, kwargs)
        rows = zip(to_rows(scores), self._finish(scores), strict=True)
        return [row | {"reward": reward} for row, reward in rows]

    def _score(
        self, prompts: Sequence[Text], completions: Sequence[Text], kwargs: Mapping[str, Any]
    ) -> list[Score]:
        if isinstance(prompts, str) or isinstance(completions, str) or len(prompts) != len(completions):
            raise DataError(
                f"Expected two lists with one prompt for each completion, got {prompts!r:.60} and "
                f"{completions!r:.60}. Repeat a prompt for each of its completions."
            )
        if not len(prompts):
            return []
        conversations = [
            Conversation(as_messages(prompt, "user"), as_messages(text, "assistant"), _options(kwargs, index))
            for index, (prompt, text) in enumerate(zip(prompts, completions, strict=True))
        ]
        strings = Counter(text for text in prompts if isinstance(text, str))
        templated = sum(count for text, count in strings.items() if CHAT_TEMPLATE_MARKER.search(text))
        self._count("templated_prompts", templated)
        scores = self._backend.score(conversations)
        predicted = logged_values(scores)
        if callable(log_metric := kwargs.get("log_metric")):
            # Every process must log the same names, so shares of zero are logged too.
            names = (*FLAGS, "deviation") if self._backend.members > 1 else FLAGS
            columns = {name: [getattr(score, name) for score in scores] for name in names}
            for name, values in (columns | predicted).items():
                log_metric(f"rewards/{self.__name__}/{name}", sum(values) / len(values))
        if callable(log_extra := kwargs.get("log_extra")):
            for name, values in predicted.items():
                log_extra(f"{self.__name__}/{name}", values)
        return scores

    def rendered(self, texts: Sequence[str], prompts: Sequence[str] | None = None) -> list[float]:
        """One reward for each conversation that is already in the reward model's chat template.

        `prompts` are what the policy was given. With them, its response cannot forge a turn.
        """
        return self.rendered_with_logs(texts, prompts)[0]

    def rendered_with_logs(
        self, texts: Sequence[str], prompts: Sequence[str] | None
    ) -> tuple[list[float], dict[str, list[float]]]:
        """As `rendered`, with the columns that a trainer should log."""
        if not len(texts):
            return [], {}
        scores = self._backend.score_rendered(with_prompts(texts, prompts))
        return self._finish(scores), logged_values(scores)

    def _finish(self, scores: Sequence[Score]) -> list[float]:
        if not scores:
            return []
        cut = [index for index, score in enumerate(scores) if score.truncated]
        if cut and self._overlong == "error":
            raise DataError(
                f"Completion {cut[0]} and its prompt are longer than the reward model's limit "
                f"({len(cut)} of {len(scores)} are). Generate less, or set overlong to 'cut' or 'lowest'."
            )
        self._count("completions", len(scores))
        for name, count in count_flags(scores).items():
            self._count(name, count)
        low, high = self._clip or (self._backend.lowest, math.inf)
        return [min(score.for_policy(self._worst_case, low, self._overlong), high) for score in scores]

    def _count(self, name: str, count: int) -> None:
        with _COUNTING:
            if count and not self.counts[name] and name in _NOTICES:
                logger.warning("%s Further cases are only counted, in counts[%r].", _NOTICES[name], name)
            self.counts[name] += count


def reward_function(
    model: "Name | Sequence[Name] | Scorer",
    *,
    normalize: bool = False,
    clip: float | Sequence[float] | None = None,
    overlong: Overlong = "lowest",
    worst_case: bool = False,
    device: str | None = None,
    memory: int | str | None = None,
    settings: Mapping[str, Any] | None = None,
) -> RewardFunction:
    """Return `f(prompts, completions, **kwargs) -> list[float]`, as TRL's GRPO and RLOO want it.

    Args:
        model: Whatever `load` takes or returns, or the URL of a `lora-rm serve`.
        normalize: Subtract the stored mean and divide by the stored deviation.
        clip: Keep rewards within ±clip, or within (low, high). Applied after `normalize`.
        overlong: What a completion gets whose own text passes the length limit: the `lowest` reward, the
            reward of its `cut` text, or an `error`. The lowest is the lower bound of `clip`, or else a
            floor far below the model's usual rewards.
        worst_case: Give an ensemble's lowest reward instead of its mean.
        device, memory, settings: As for `load`.

    Returns:
        The function. Prompts and completions are strings or lists of chat messages. Its `rendered` method
        takes text that is already in the chat template, `details` adds any probability, rating and
        attributes, and its `counts` say how much was cut or refused. It can be pickled.
    """
    bounds = _bounds(clip)
    if overlong not in get_args(Overlong):
        raise ConfigError(f"overlong={overlong!r} is not one of 'cut', 'lowest' and 'error'.")
    is_url = isinstance(model, str) and model.startswith(("http://", "https://"))
    is_name = isinstance(model, PathLike | Sequence)
    if (is_url or not is_name) and (device or memory or settings):
        raise ConfigError("device, memory and settings apply where the model is loaded. Give them there.")

    backend: Local | Client
    if is_url:
        backend = Client(str(model), normalize=normalize)
    else:
        from lora_rm.integrations import local
        from lora_rm.scoring.scorer import load_scorer

        if isinstance(model, PathLike | Sequence):
            model = load_scorer(model, device, memory, settings, caps_allocator=False)
        backend = local.Local(model, normalize=normalize)
    check_worst_case(worst_case, backend.members)
    return RewardFunction(backend, bounds, overlong, worst_case)


def _bounds(clip: Any) -> tuple[float, float] | None:
    if clip is None:
        return None
    try:
        low, high = (-float(clip), float(clip)) if isinstance(clip, Real) else map(float, clip)
    except (TypeError, ValueError):
        low = high = math.nan
    if isinstance(clip, str | bool) or not -math.inf < low < high < math.inf:
        raise ConfigError(f"clip={clip!r} should be a positive number, or (low, high) with low below high.")
    return low, high


def _options(columns: Mapping[str, Any], index: int) -> dict[str, Any]:
    """One row's arguments for the chat template. Data sets fill the gaps in such columns with None."""
    given, tools = (_cell(columns, name, index) for name in ("chat_template_kwargs", "tools"))
    options = {key: value for key, value in dict(given or {}).items() if value is not None}
    return {**options, "tools": tools} if tools else options


def _cell(columns: Mapping[str, Any], name: str, index: int) -> Any:
    if (column := columns.get(name)) is None:
        return None
    try:
        return json.loads(column[index]) if isinstance(column[index], str) else column[index]
    except (LookupError, TypeError, ValueError):
        raise DataError(
            f"{name} should be a list with an entry for each prompt, got {column!r:.80}."
        ) from None
