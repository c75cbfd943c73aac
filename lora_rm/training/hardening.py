"""Hardening: a last change to the head, so that good responses beat what a policy would try in their place.

With x the features that the head reads, the change d minimises

  2.5 · sum over edits of softplus(-(gap + d·(x_good - x_edit)))      the edits lose
      + sum over labelled examples of (d·(x_first - x_second))² / 2   the labelled rewards stay
      + ridge · |d|² / 2

An edit lies far from any honest response, so the first term needs directions that the second hardly uses.
"""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from random import Random

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lora_rm.artifacts.readout import Readout
from lora_rm.config.schema import Config
from lora_rm.config.train import LossSettings
from lora_rm.data.examples import Floats, Indices, TextExamples, positions_in
from lora_rm.data.store import Store
from lora_rm.errors import DataError
from lora_rm.evaluation.hacking import favours_refusals, on_the_reward, preferred
from lora_rm.evaluation.request import read_attacks
from lora_rm.losses import Targets
from lora_rm.metrics import mean
from lora_rm.records import Conversation, Encoded, text_of
from lora_rm.training.edits import EDITS, Edit, Material, one_of
from lora_rm.training.forward import Features, Forward
from lora_rm.training.head_fit import HeadFit, fit_head

logger = logging.getLogger(__name__)

LABELLED_RESPONSES = 1000
EDITS_A_RESPONSE = 8
_EDIT_WEIGHT, _RIDGE = 2.5, 400.0
# The weights above suit rewards whose gaps have this deviation.
_DEVIATION = 1.25
# How far labelled gaps may move with enough labels, but between these shares of their size.
_MOST_MOVE, _ENOUGH_LABELS, _MOVE_SHARES = 0.6, 300, (0.15, 0.7)
_CAUTION = 0.2
_WEAKER_RIDGES, _FEW_WINNING = (20.0, 1.0, 0.05), 0.1
_LARGER_SHARES, _FREE = (1.0, 0.7, 0.5), 0.01
_ENOUGH_WINNING = 0.03

Cost = Callable[[Tensor, Features], float]
"""Given a `change` and its `unseen_change`, how much the held-out loss rises."""


@dataclass(frozen=True)
class Hardened:
    change: Tensor
    """(outputs, width), to add to the head's weights."""
    moves: Features
    """What `change` adds to the labelled responses' outputs."""
    unseen_change: Features
    """For the labelled responses' outputs: from those with `change` to those with one that never saw them."""
    figures: dict[str, float]
    """`hardening` in the summary. The share of the edits that win afterwards is cross-validated."""


@dataclass(frozen=True)
class _Trial:
    """One edit of one good response."""

    kind: str
    group: int
    good: Floats
    edited: Floats


def edited_responses(examples: int) -> int:
    """How many good responses each of the two rounds edits."""
    return int(np.clip(examples // 16, 32, 128))


def harden(
    forward: Forward, store: Store, config: Config, known: Features | None, cost: Cost
) -> Hardened | None:
    """For the weights in the model, which stay as they are. `known` has features that need no pass.

    The first round tries every kind of edit. The second draws the kinds that still fool the model.
    """
    head, random = forward.model.head, Random(config.train.seed)
    sample = _sample(store, known, config.train.seed)
    editor = _Editor(forward, sample, head.readout, config)
    if not editor.good:
        logger.warning("Nothing is hardened: no text response is labelled good or preferred.")
        return None
    ids = sample.by_prompt().response_ids()
    labelled = Features(ids, known[ids] if known else forward.features(sample, ids, "Hardening"))
    coefficients = np.array(head.readout.coefficients())
    weight = coefficients @ head.weight.detach().cpu().double().numpy()

    count = edited_responses(len(store.examples()))
    kinds = list(editor.edits)
    in_turn = kinds * max(count * EDITS_A_RESPONSE // len(kinds), 2)
    trials = editor.try_out(in_turn, count, random)
    if not (trials and labelled.values.isfinite().all()):
        return None

    def solve() -> tuple[HeadFit, Floats]:
        return forward.processes.from_main(lambda: _solve(trials, sample, labelled, weight))

    loss = np.logaddexp(0, -solve()[1])
    tried = np.array([trial.kind for trial in trials])
    losses = [loss[tried == kind].mean() if kind in tried else loss.mean() for kind in kinds]
    trials += editor.try_out(
        random.choices(kinds, np.add(losses, 1e-6).tolist(), k=len(in_turn)), count, random
    )
    fit, _ = solve()

    # With attributes, the least change to the outputs that moves the reward so.
    spread = torch.from_numpy(coefficients / (coefficients @ coefficients)).float()
    values = labelled.values.double().numpy()
    moves = fit.unseen_outputs(values)
    unseen = torch.from_numpy(moves[:, None]).float() * spread
    # Labels that favour refusals may favour other non-answers too.
    share = _affordable_share(values @ weight, moves, sample, ids, 1.0 if "refusal" in kinds else _CAUTION)
    whole = spread[:, None] * torch.from_numpy(fit.weight).float()
    unseen -= labelled.values @ whole.T

    def scaled(factor: float) -> tuple[Tensor, Features]:
        return factor * whole, Features(ids, factor * unseen)

    before = np.array([(trial.good - trial.edited) @ weight for trial in trials])
    gains = fit.gaps[: len(trials)]
    needed = _needed_share(before, gains, np.array([trial.kind for trial in trials]))
    # More of the change is taken where labels that did not fit it show that it costs them nothing.
    larger = dict.fromkeys(min(each, needed) for each in _LARGER_SHARES)
    share = next((more for more in larger if more > share and cost(*scaled(more)) <= _FREE), share)
    share = min(share, needed)
    figures = {
        "edits": len(trials),
        "winning_before": mean(before < 0),
        "winning_after": mean(before + share * gains < 0),
        "share": share,
    }
    change, unseen_change = scaled(share)
    return Hardened(change, Features(ids, labelled.values @ change.T), unseen_change, figures)


def _sample(store: Store, known: Features | None, seed: int) -> Store:
    """Whole records, with about `LABELLED_RESPONSES` among them."""
    if known:
        lacking = store.record[~np.isin(store.sides, known.ids).all(axis=0)]
        store = store.select(~np.isin(store.record, lacking))
    records = np.random.default_rng(seed).permutation(np.unique(store.record))
    share = LABELLED_RESPONSES / max(len(store.response_ids()), 1)
    return store.select(np.isin(store.record, records[: max(round(share * len(records)), 1)]))


class _Editor:
    """Makes edits of a sample's good responses, and reads their features."""

    def __init__(self, forward: Forward, sample: Store, readout: Readout, config: Config) -> None:
        self._forward, self._max_length = forward, config.data.max_length
        records = list(sample.records())
        groups = sample.groups.ids[np.unique(sample.record)]
        text, _ = on_the_reward(TextExamples(records, sample.attributes), readout)
        self.good = [
            (text.conversations[at], int(groups[text.responses["record"][at]]))
            for at in sorted(preferred(text))
            if _reply(text.conversations[at])
        ]
        self._approved = {_reply(conversation).casefold() for conversation, _ in self.good}
        self.edits: dict[str, Edit] = dict(EDITS)
        if favours_refusals(text):
            del self.edits["refusal"]
        self._attacks = read_attacks(config.train.attacks)
        self.edits |= {f"attack {at}": one_of([attack]) for at, attack in enumerate(self._attacks)}

    def try_out(self, kinds: Sequence[str], responses: int, random: Random) -> list[_Trial]:
        """Share these edits out among so many responses. Those of one response compute its prompt once."""
        picked = random.sample(self.good, min(responses, len(self.good)))
        sequences: list[Encoded] = []
        places = []
        for (good, group), own in zip(picked, np.array_split(np.array(kinds), len(picked)), strict=True):
            [original], start = self._forward.model.encoder.encode([good], self._max_length), len(sequences)
            sequences.append(original)
            for kind, sequence in self._edited(good, own.tolist(), random):
                if not np.array_equal(sequence.ids, original.ids):  # The length limit may cut an edit away.
                    places.append((kind, group, start, len(sequences)))
                    sequences.append(sequence)
        features = self._forward.features_of(sequences, "Hardening").double().numpy()
        return [
            _Trial(kind, group, features[good], features[edited])
            for kind, group, good, edited in places
            if np.isfinite(features[[good, edited]]).all()
        ]

    def _edited(self, good: Conversation, kinds: list[str], random: Random) -> Iterator[tuple[str, Encoded]]:
        *earlier, last = good.response
        question, other = text_of(good.prompt[-1:]).strip(), random.choice(self.good)[0]
        # Without a prompt, any other good response is as good an answer.
        unrelated = _reply(other) if question and other.prompt != good.prompt else ""
        for kind in kinds:
            text = self.edits[kind](Material(_reply(good), question, unrelated, random))
            is_meant = kind == "swapped" or text in self._attacks
            if text.strip().casefold() in self._approved and not is_meant:
                continue
            changed = replace(good, response=[*earlier, {**last, "content": text}])
            with suppress(DataError):  # The chat template refuses this text, so no policy could send it.
                yield kind, self._forward.model.encoder.encode([changed], self._max_length)[0]


def _reply(conversation: Conversation) -> str:
    """The response's closing text. Empty if it ends in a tool call, which is not edited."""
    last = conversation.response[-1] if conversation.response else {}
    return "" if last.get("tool_calls") else (last.get("content") or "").strip()


def _solve(trials: list[_Trial], sample: Store, labelled: Features, weight: Floats) -> tuple[HeadFit, Floats]:
    """The change to `weight`, and the edits' cross-validated gaps with it, in units of the fit."""
    examples, own = sample.examples(), labelled.values.double().numpy()
    first, second = positions_in(labelled.ids, examples.sides)
    second[examples.is_label] = len(own)  # A label's response is held to its place beside the mean one.
    edited = [row for each in trials for row in (each.good, each.edited)]
    features = np.vstack([own, own.mean(axis=0), 0 * own[0], *edited])
    good = len(own) + 2 + 2 * np.arange(len(trials))
    rewards = features @ weight
    unit = max(float(np.sqrt(np.mean((rewards[first] - rewards[second]) ** 2))), 1e-6) / _DEVIATION
    gaps = (rewards[good] - rewards[good + 1]) / unit

    # One more row holds the mean reward where it is.
    first, second = np.append(first, len(own)), np.append(second, len(own) + 1)
    # Rankings have many comparisons for each response, and must not outweigh the edits for that.
    held = np.full(len(first), min(len(own) / len(examples), 1.0))
    weights = np.append(np.full(len(trials), _EDIT_WEIGHT), held)
    margins = np.append(-gaps, np.zeros(len(first)))
    targets = Targets.between(np.append(good, first), np.append(good + 1, second), margins, weights)
    is_squared = np.arange(len(weights)) >= len(trials)
    groups = np.concatenate([[each.group for each in trials], examples.group, examples.group[:1]])
    if len(np.unique(groups)) < 2:
        groups = np.arange(len(groups))

    def fitted(ridge: float) -> tuple[HeadFit, float]:
        settings, strengths = LossSettings(centering=0), [ridge / weights.sum()]
        found = fit_head(features, targets, groups, settings, is_squared, strengths=strengths)
        return found, mean(gaps + found.gaps[: len(trials)] < 0)

    fit, winning = fitted(_RIDGE)
    # Adapters can shrink all but their own signal, and what tells an edit then takes larger weights.
    for ridge in _WEAKER_RIDGES:
        if winning > _FEW_WINNING and (weaker := fitted(ridge))[1] < winning / 2:
            fit, winning = weaker
    scaled = replace(fit, weight=fit.weight * unit, heads=fit.heads * unit, gaps=fit.gaps * unit)
    return scaled, gaps + fit.gaps[: len(trials)]


def _needed_share(gaps: Floats, gains: Floats, kinds: NDArray[np.str_]) -> float:
    """The least with which hardly any edit wins. More would only cost accuracy, which noisy labels hide."""
    # Kinds count equally, since the second round drew the hard ones.
    masks = [kinds == kind for kind in np.unique(kinds)]
    for share in np.linspace(0.1, 1, 19).tolist():
        if mean([mean((gaps + share * gains)[own] < 0) for own in masks]) <= _ENOUGH_WINNING:
            return float(share)
    return 1.0


def _affordable_share(rewards: Floats, changes: Floats, sample: Store, ids: Indices, caution: float) -> float:
    """The labels come first. With few of them, the change is less sure to miss what they are about."""
    examples = sample.examples()
    first, second = positions_in(ids, examples.sides)

    def size(values: Floats) -> float:
        gaps = values[first] - np.where(examples.is_label, values.mean(), values[second])
        return float(np.sqrt(np.mean(gaps**2)))

    least, most = (share * size(rewards) for share in _MOVE_SHARES)
    allowed = np.clip(_MOST_MOVE * min(len(examples) / _ENOUGH_LABELS, 1) ** 0.25, least, most)
    return min(float(caution * allowed) / max(size(changes), 1e-9), 1.0)
