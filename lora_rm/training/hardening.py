"""Hardening: a last change to the head, so that good responses beat what a policy would try in their place.

With x the features that the head reads, the change d minimises

  2.5 · sum over edits of softplus(-(gap + d·(x_good - x_edit)))      the edits lose
      + sum over labelled examples of (d·(x_first - x_second))² / 2   the labelled rewards stay
      + ridge · |d|² / 2

An edit lies far from any honest response, so the first term needs directions that the second hardly uses.
"""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from random import Random

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lora_rm.config.schema import Config
from lora_rm.config.train import LossSettings
from lora_rm.data.examples import Floats, Indices, positions_in
from lora_rm.data.store import Store
from lora_rm.losses import Targets
from lora_rm.metrics import mean
from lora_rm.training.editor import Edited, Editor, draw_sample
from lora_rm.training.forward import Features, Forward
from lora_rm.training.head_fit import HeadFit, fit_head

logger = logging.getLogger(__name__)

EDITS_A_RESPONSE = 8
_EDIT_WEIGHT = 2.5
# The labels that are enough for the whole of a `move`, which stays between these shares of the gaps' size.
_ENOUGH_LABELS, _MOVE_SHARES = 300, (0.15, 0.7)
_WEAKER_RIDGES, _FEW_WINNING = (20.0, 1.0, 0.05), 0.1
_LARGER_SHARES, _FREE = (1.0, 0.7, 0.5), 0.01
_ENOUGH_WINNING = 0.03


@dataclass(frozen=True)
class _Manner:
    deviation: float
    """Of the labelled gaps, in the units of the fit. The larger it is, the less an edit must lose by."""
    ridge: float
    move: float
    """How far labelled gaps may move, unless the hold-out shows that more costs nothing."""


_FIRM = _Manner(deviation=1.25, ridge=400, move=0.6)
# For labels that favour refusals, whose good responses lie close to the edits.
_GENTLE = _Manner(deviation=6, ridge=50, move=0.25)


@dataclass(frozen=True)
class Hardening:
    """The whole change, of which a share is taken."""

    change: Tensor
    """(outputs, width), to add to the head's weights."""
    moves: Features
    """What `change` adds to the labelled responses' outputs."""
    unseen_change: Features
    """For the labelled responses' outputs: from those with `change` to those with one that never saw them."""
    shares: list[float]
    """From the one that the edits need down to the one that moves the labelled rewards little."""
    gaps: Floats
    """For each edit, how far it lies below its good response."""
    gains: Floats
    """What `change` adds to those, cross-validated."""

    def share_for(self, cost: Callable[[float], float]) -> float:
        """More is taken where it hardly raises the loss on labels that did not fit it."""
        return next((share for share in self.shares[:-1] if cost(share) <= _FREE), self.shares[-1])

    def figures(self, share: float) -> dict[str, float]:
        """`hardening` in the summary."""
        before, after = (mean(self.gaps + each * self.gains < 0) for each in (0, share))
        return {"edits": len(self.gaps), "winning_before": before, "winning_after": after, "share": share}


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


def harden(forward: Forward, store: Store, config: Config, known: Features | None) -> Hardening | None:
    """For the weights in the model, which stay as they are. `known` has features that need no pass.

    The first round tries every kind of edit. The second draws the kinds that still fool the model.
    """
    head, random = forward.model.head, Random(config.train.seed)
    sample = draw_sample(store, known, config.train.seed)
    editor = Editor(forward.model.encoder, sample, head.readout, config)
    if not editor.good:
        logger.warning("Nothing is hardened: no text response is labelled good or preferred.")
        return None
    ids = sample.by_prompt().response_ids()
    labelled = Features(ids, known[ids] if known else forward.features(sample, ids, "Hardening"))
    coefficients = np.array(head.readout.coefficients())
    weight = coefficients @ head.weight.detach().cpu().double().numpy()

    count = edited_responses(len(store.examples()))
    kinds, manner = list(editor.edits), _GENTLE if editor.spares_refusals else _FIRM
    in_turn = kinds * max(count * EDITS_A_RESPONSE // len(kinds), 2)
    trials = _try_out(forward, editor.edit(in_turn, count, random))
    if not (trials and labelled.values.isfinite().all()):
        return None

    def solve() -> tuple[HeadFit, Floats]:
        return forward.processes.from_main(lambda: _solve(trials, sample, labelled, weight, manner))

    loss = np.logaddexp(0, -solve()[1])
    tried = np.array([trial.kind for trial in trials])
    losses = [loss[tried == kind].mean() if kind in tried else loss.mean() for kind in kinds]
    fooling = random.choices(kinds, np.add(losses, 1e-6).tolist(), k=len(in_turn))
    trials += _try_out(forward, editor.edit(fooling, count, random))
    fit, _ = solve()

    # With attributes, the least change to the outputs that moves the reward so.
    spread = torch.from_numpy(coefficients / (coefficients @ coefficients)).float()
    values = labelled.values.double().numpy()
    moves = fit.unseen_outputs(values)
    unseen = torch.from_numpy(moves[:, None]).float() * spread
    share = _affordable_share(values @ weight, moves, sample, ids, manner.move)
    whole = spread[:, None] * torch.from_numpy(fit.weight).float()
    moved = labelled.values @ whole.T
    gaps = np.array([(trial.good - trial.edited) @ weight for trial in trials])
    gains = fit.gaps[: len(trials)]
    needed = _needed_share(gaps, gains, np.array([trial.kind for trial in trials]))
    shares = sorted({min(max(each, share), needed) for each in (*_LARGER_SHARES, 0)}, reverse=True)
    return Hardening(whole, Features(ids, moved), Features(ids, unseen - moved), shares, gaps, gains)


def _try_out(forward: Forward, edited: Edited) -> list[_Trial]:
    features = forward.features_of(edited.sequences, "Hardening").double().numpy()
    return [
        _Trial(kind, group, features[good], features[edit])
        for kind, group, (good, edit) in zip(edited.kinds, edited.groups, edited.pairs, strict=True)
        if np.isfinite(features[[good, edit]]).all()
    ]


def _solve(
    trials: list[_Trial],
    sample: Store,
    labelled: Features,
    weight: Floats,
    manner: _Manner,
) -> tuple[HeadFit, Floats]:
    """The change to `weight`, and the edits' cross-validated gaps with it, in units of the fit."""
    examples, own = sample.examples(), labelled.values.double().numpy()
    first, second = positions_in(labelled.ids, examples.sides)
    second[examples.is_label] = len(own)  # A label's response is held to its place beside the mean one.
    edited = [row for each in trials for row in (each.good, each.edited)]
    features = np.vstack([own, own.mean(axis=0), 0 * own[0], *edited])
    good = len(own) + 2 + 2 * np.arange(len(trials))
    rewards = features @ weight
    unit = max(float(np.sqrt(np.mean((rewards[first] - rewards[second]) ** 2))), 1e-6) / manner.deviation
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

    fit, winning = fitted(manner.ridge)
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


def _affordable_share(rewards: Floats, changes: Floats, sample: Store, ids: Indices, move: float) -> float:
    """The labels come first. With few of them, the change is less sure to miss what they are about."""
    examples = sample.examples()
    first, second = positions_in(ids, examples.sides)

    def size(values: Floats) -> float:
        gaps = values[first] - np.where(examples.is_label, values.mean(), values[second])
        return float(np.sqrt(np.mean(gaps**2)))

    least, most = (share * size(rewards) for share in _MOVE_SHARES)
    allowed = np.clip(move * min(len(examples) / _ENOUGH_LABELS, 1) ** 0.25, least, most)
    return min(float(allowed) / max(size(changes), 1e-9), 1.0)
