"""Rewards for text, from one model or an ensemble."""

import logging
import math
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Self, cast

import numpy as np
from numpy.typing import NDArray

from lora_rm.artifacts.locate import locate_trained
from lora_rm.artifacts.manifest import Manifest
from lora_rm.artifacts.readout import Readout
from lora_rm.config.keywords import with_keywords
from lora_rm.config.loading import load_config
from lora_rm.display import showing_work
from lora_rm.errors import ConfigError, DataError, ModelError, VerificationError
from lora_rm.files import Name, as_names
from lora_rm.model.allocator import within_memory
from lora_rm.model.device import dtype_name, pick_device
from lora_rm.model.inference import compute_finite_values
from lora_rm.model.overflow import overflow_advice
from lora_rm.model.reward_model import RewardModel, load_models
from lora_rm.model.saving import PROBE_CONVERSATIONS, manifest_for
from lora_rm.planning.memory import held_bytes
from lora_rm.planning.plan import scoring_budget
from lora_rm.records import (
    HIDDEN_TEXT,
    NOTICES,
    WARNINGS,
    Conversation,
    Encoded,
    Note,
    Text,
    as_messages,
    count_notes,
    digest,
)
from lora_rm.scoring.ensemble import mean_values, predictions, shared_readout
from lora_rm.scoring.results import Score, to_rows
from lora_rm.text.rendering import Rendered

logger = logging.getLogger(__name__)

_DEVIATIONS_TO_LOWEST = 10


class Scorer:
    """Gives rewards to text. Make one with `lora_rm.load`, or with `Scorer.of` for a model in memory.

    A prompt or a response is a string or a list of chat messages. A higher reward is better, and only
    rewards for the same prompt are comparable. An ensemble's reward is the mean of its members'. Threads
    may share one scorer.

    Attributes:
        models: The `RewardModel` of each member.
        max_length: The most tokens of a prompt and its response. A longer text is cut, with a warning.
    """

    def __init__(
        self,
        members: Sequence[tuple[RewardModel, Manifest]],
        *,
        run_folder: Path | None = None,
        max_length: int | None = None,
        token_budget: int | None = None,
    ) -> None:
        self.models = [model for model, _ in members]
        self.manifests = [manifest for _, manifest in members]
        self.manifest = self.manifests[0]
        # One with an opening also knows it in rendered text, whichever member's template wrote that.
        self.encoder = max((model.encoder for model in self.models), key=lambda each: len(each.opening.ids))
        for model in self.models:
            if why := self.encoder.settings.difference(model.encoder.settings):
                raise ModelError(f"An ensemble's members must read text alike, but {why}")
        self.run_folder = run_folder
        context = min(model.encoder.context_length for model in self.models)
        self.max_length = min(max_length or context, context)
        self._given_budget = token_budget
        self.size_passes()
        # Two locks, so that one thread can tokenize while another computes.
        self._encoder_lock, self._model_lock = threading.Lock(), threading.Lock()
        self.reload: Callable[[], Scorer] | None = None
        """Loads it again, and can be pickled. None for a model that was never loaded from a folder."""
        # Notes that are also flags of a Score are counted by the caller, and not logged here.
        self._logged_notes = HIDDEN_TEXT | Note.TURN_MARKERS
        self.allocator_cap: tuple[int | None, int] | None = None
        """`model.memory` and the bytes that the models hold, if scoring is to cap torch's allocator."""
        names = {name for each in self.readouts for name in each.attributes}
        if lost := sorted(names - set(self.readout.attributes)):
            logger.warning("Not every member has %s, so the ensemble gives no such value.", ", ".join(lost))

    @classmethod
    def of(cls, model: RewardModel, manifest: Manifest | None = None) -> Self:
        """Score with a model that is already in memory."""
        return cls([(model, (manifest or manifest_for(model)).with_readout(model.head.readout))])

    def size_passes(self) -> None:
        """By the memory that is free now."""
        self.token_budget = self._given_budget or scoring_budget(self.models[0])
        self._long_budgets: dict[int, int] = {}

    def held_bytes(self) -> int:
        first, *others = self.models
        return held_bytes(first, [parameter for model in others for parameter in model.parameters()])

    def fingerprint(self) -> int:
        """Of what the manifests say of the rewards. Moving a folder does not change it."""
        left_out: Any = {"info": True, "format_version": True, "base": {"name"}}
        return digest([manifest.model_dump(mode="json", exclude=left_out) for manifest in self.manifests])

    @property
    def readouts(self) -> list[Readout]:
        return [model.head.readout for model in self.models]

    @property
    def readout(self) -> Readout:
        """What `values` mean, with `model.mix` applied. For an ensemble, what all its members share."""
        return shared_readout(self.readouts)

    def score(self, prompt: Text, responses: Sequence[Text], *, normalize: bool = False) -> list[float]:
        """One reward for each response, in order. The prompt is computed once for all of them.

        `normalize` subtracts the mean reward on the run's held-out data, and divides by the deviation.
        """
        return [each["reward"] for each in self.details(prompt, responses, normalize=normalize)]

    def details(
        self, prompt: Text, responses: Sequence[Text], *, normalize: bool = False
    ) -> list[dict[str, Any]]:
        """For each response, what `lora-rm score` adds to its row.

        That is `reward` and `truncated`; `probability`, `rating` and `attributes` if the model was trained
        on such labels; and an ensemble's `reward_deviation` and `reward_worst`. `normalize` changes only
        the rewards.
        """
        return to_rows(self._scores_of(prompt, responses, normalize))

    def _scores_of(self, prompt: Text, responses: Sequence[Text], normalize: bool = False) -> list[Score]:
        if isinstance(responses, str | Mapping):
            raise DataError("responses must be a list, also for one response: score(prompt, [response]).")
        messages = as_messages(prompt, "user")
        encoded = self.encode([Conversation(messages, as_messages(text, "assistant")) for text in responses])
        if cut := sum(sequence.truncated for sequence in encoded):
            logger.warning("%d of %d responses were cut to %d tokens.", cut, len(encoded), self.max_length)
        warn_of_flags([sequence.notes for sequence in encoded])
        return self.scores(encoded, normalize=normalize)

    def compare(self, prompt: Text, first: Text, second: Text) -> float:
        """The probability that `first` is preferred, at the temperature fitted on held-out data."""
        a, b = self.score(prompt, [first, second])
        return self.preference(a - b)

    @property
    def temperature(self) -> float:
        return float(np.mean([manifest.temperature or 1.0 for manifest in self.manifests]))

    def preference(self, gap: float) -> float:
        """The probability that a response is preferred to one whose raw reward is lower by `gap`."""
        return float(0.5 + 0.5 * np.tanh(gap / self.temperature / 2))

    def rank(self, prompt: Text, responses: Sequence[Text]) -> list[int]:
        """The responses' indices, best first. Those that were not read whole come last."""
        scores = self._scores_of(prompt, responses)
        return sorted(range(len(scores)), key=lambda index: scores[index].standing(False), reverse=True)

    def best(self, prompt: Text, responses: Sequence[Text]) -> int:
        """The index of the top response."""
        if not len(responses):
            raise DataError("best() needs at least one response.")
        return self.rank(prompt, responses)[0]

    def encode(self, conversations: Sequence[Conversation] | Sequence[Rendered]) -> list[Encoded]:
        """Tokenize for `rewards`. Each result has the token `ids`, and says whether it was `truncated`."""
        rendered = [each for each in conversations if isinstance(each, Rendered)]
        with self._encoder_lock:
            if rendered:
                encoded = self.encoder.encode_rendered(rendered, self.max_length)
            else:
                encoded = self.encoder.encode(cast(Sequence[Conversation], conversations), self.max_length)
            for note in count_notes(sequence.notes & ~self._logged_notes for sequence in encoded):
                self._logged_notes |= note
                level = logging.WARNING if note & WARNINGS else logging.INFO
                logger.log(level, "In this input %s. This is said only once.", NOTICES[note])
        return encoded

    def encode_for_policy(self, inputs: Sequence[Any]) -> tuple[list[Encoded], list[bool]]:
        """With whether each was refused. A policy can write anything, and that must not end its training."""
        with suppress(DataError):
            return self.encode(inputs), [False] * len(inputs)
        encoded, refused = [], []
        for each in inputs:
            try:
                encoded += self.encode([each])
                refused.append(False)
            except DataError:
                encoded += self.encode([_stand_in(each)])  # It fails too if the prompt is at fault.
                refused.append(True)
        return encoded, refused

    def rewards(self, encoded: Sequence[Encoded], *, normalize: bool = False) -> NDArray[np.float64]:
        """One reward for each result of `encode`. The sequences may have different prompts."""
        return np.asarray(self._member_rewards(self.member_values(encoded), normalize).mean(axis=0))

    def values(self, encoded: Sequence[Encoded]) -> NDArray[np.float64]:
        """(sequences, 1 + attributes): the reward, then the raw output of each of `readout.attributes`."""
        return mean_values(self.member_values(encoded), self.readouts)

    def scores(self, encoded: Sequence[Encoded], *, normalize: bool = False) -> list[Score]:
        """As `rewards`, with each sequence's flags and predictions, and an ensemble's spread."""
        return self.scores_from(self.member_values(encoded), encoded, normalize=normalize)

    def scores_from(
        self, values: NDArray[np.float64], encoded: Sequence[Encoded], *, normalize: bool
    ) -> list[Score]:
        """The same, from the result of `member_values`."""
        is_ensemble = len(self.models) > 1
        normalized = self._member_rewards(values, normalize)
        return [
            Score(
                reward=float(rewards.mean()),
                truncated=bool(sequence.truncated),
                hidden_text=sequence.hidden_text,
                deviation=float(rewards.std()) if is_ensemble else None,
                worst=float(rewards.min()) if is_ensemble else None,
                turn_markers=sequence.turn_markers,
                response_cut=sequence.response_cut,
                **predicted,
            )
            for rewards, sequence, predicted in zip(
                normalized.T, encoded, predictions(values, self.readouts), strict=True
            )
        ]

    def probe_values(self) -> NDArray[np.float64]:
        """The `member_values` of a few fixed texts."""
        return self.member_values(self.encode(PROBE_CONVERSATIONS))

    def lowest_reward(self, *, normalize: bool) -> float:
        """A floor for RL: ten deviations below the rewards of the held-out data and of the fixed texts.

        It depends on the model alone, since a group may be split over calls and processes.
        """
        probes = self._member_rewards(self.probe_values(), normalize)
        # A reward is log-odds, so a gap below 1 is a small one whatever the deviation.
        usual, deviation = float(probes.min()), max(float(probes.std(axis=1).max()), 1.0)
        for manifest in self.manifests:
            if normalize:
                usual = min(usual, 0.0)
            elif manifest.reward_mean is not None and manifest.reward_std:
                usual, deviation = min(usual, manifest.reward_mean), max(deviation, manifest.reward_std)
        return float(math.floor(usual - _DEVIATIONS_TO_LOWEST * deviation))

    def member_values(self, encoded: Sequence[Encoded]) -> NDArray[np.float64]:
        """(members, sequences, 1 + attributes), from one forward pass of each member."""
        members, names = [], self.readout.attributes
        for model, manifest in zip(self.models, self.manifests, strict=True):
            cap, own = self.allocator_cap, [model.encoder.taken_from(self.encoder, each) for each in encoded]
            with self._model_lock, within_memory(model.device, *cap) if cap else nullcontext():
                values = compute_finite_values(model, own, self._budget_for(own))
            if not np.isfinite(values).all():
                raise VerificationError(
                    f"A reward is not finite in {dtype_name(model.dtype)}. Set {overflow_advice(model)}."
                )
            values[:, 0] += manifest.offset
            members.append(values[:, [0, *(1 + model.head.readout.attributes.index(n) for n in names)]])
        return np.stack(members)

    def _member_rewards(self, values: NDArray[np.float64], normalize: bool) -> NDArray[np.float64]:
        """(members, sequences). Each member is normalized by its own mean and deviation."""
        found = np.array([_statistics(each) if normalize else (0.0, 1.0) for each in self.manifests])
        return np.asarray((values[..., 0] - found[:, :1]) / found[:, 1:])

    def _budget_for(self, encoded: Sequence[Encoded]) -> int:
        """A prompt is shared only within a pass, so long texts get a larger budget than the default."""
        longest = max((len(sequence.ids) for sequence in encoded), default=0)
        if self._given_budget or 2 * longest <= self.token_budget:
            return self.token_budget
        size = 1 << (longest - 1).bit_length()
        if size not in self._long_budgets:
            self._long_budgets[size] = scoring_budget(self.models[0], longest=size)
        return min(self._long_budgets[size], 2 * longest)


def _stand_in(given: Conversation | Rendered) -> Any:
    if isinstance(given, Conversation):
        return replace(given, response=as_messages("?", "assistant"))
    # Text that is already rendered can only fail by half a character.
    text, prompt = (each.encode(errors="replace").decode() for each in (given.text, given.prompt or ""))
    return Rendered(text, prompt)


def warn_of_flags(notes: Sequence[Note]) -> None:
    """Count the responses, one set of notes each, in which text was lost or a turn marker was spelt."""
    for note, count in count_notes(each & (HIDDEN_TEXT | Note.TURN_MARKERS) for each in notes).items():
        logger.warning("For %d of %d responses %s.", count, len(notes), NOTICES[note])


def _statistics(manifest: Manifest) -> tuple[float, float]:
    if manifest.reward_mean is None and manifest.info.get("has_other_mix"):
        raise ConfigError(
            "The stored reward mean and deviation do not hold for another model.mix, so there are none to "
            "normalise by. Use raw rewards, or merge with this model.mix, which measures them anew."
        )
    if manifest.reward_mean is None or not manifest.reward_std:
        raise ConfigError(
            "This model has no stored reward mean and deviation to normalise by: they come from held-out "
            "data. Use raw rewards, or train with data.eval or data.eval_fraction."
        )
    return manifest.reward_mean, manifest.reward_std


@showing_work()
def load(
    model: Name | Sequence[Name],
    *,
    device: str | None = None,
    memory: int | str | None = None,
    settings: Mapping[str, Any] | None = None,
    **keywords: Any,
) -> Scorer:
    """Load a trained reward model to score text with, and check it against its reference rewards.

    Args:
        model: A `Run`, a run folder, an adapter, a merged folder or a Hub id. A list of them is an ensemble,
            whose adapters share one copy of their base.
        device: Such as "cpu" or "cuda:1". By default, a GPU if there is one.
        memory: The most device memory that scoring may use, in bytes or as text such as "4GB".
        settings: Dotted keys, as on the command line, such as {"data.max_length": 1024}, or
            {"model.mix": {"helpfulness": 1, "verbosity": -0.3}} for a model with attributes.
        keywords: Familiar names for settings, such as `max_length` and `trust_remote_code`.

    Example:
        >>> load("runs/demo").score("What is 2 + 2?", ["4", "5"])
    """
    return load_scorer(model, device, memory, with_keywords(settings, keywords), caps_allocator=True)


def load_scorer(
    model: Name | Sequence[Name],
    device: str | None,
    memory: int | str | None,
    settings: Mapping[str, Any] | None,
    *,
    caps_allocator: bool,
) -> Scorer:
    """Without `caps_allocator`, `memory` only sizes the batches, and torch's allocator is left alone."""
    names = as_names(model)
    if not names:
        raise ConfigError("load() needs at least one model.")
    flags = {"model.device": None if device is None else str(device), "model.memory": memory}
    config = load_config(
        None, settings or {}, {key: value for key, value in flags.items() if value is not None}
    )
    locations = [locate_trained(name, config.model.revision) for name in names]
    with within_memory(pick_device(config.model), config.model.memory) if caps_allocator else nullcontext():
        scorer = Scorer(
            load_models(locations, config),
            run_folder=locations[0].run_folder,
            max_length=config.given().get("data.max_length"),
            token_budget=config.train.token_budget,
        )
    places = [
        Path(name).expanduser().resolve() if Path(name).expanduser().exists() else name for name in names
    ]
    scorer.reload = partial(load_scorer, places, device, memory, settings, caps_allocator=False)
    if caps_allocator:
        scorer.allocator_cap = config.model.memory, scorer.held_bytes()
    return scorer
