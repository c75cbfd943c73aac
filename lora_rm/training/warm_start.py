"""The stage before the loop: choose a depth, and fit the head to the frozen backbone there."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lora_rm.config.schema import Config
from lora_rm.data.examples import Indices
from lora_rm.data.store import PreparedData, Store
from lora_rm.errors import DataError
from lora_rm.metrics import mean
from lora_rm.training.forward import Features, Forward
from lora_rm.training.head_fit import narrowed
from lora_rm.training.label_fit import Fits, Fitted, Fitter
from lora_rm.training.objective import Objective
from lora_rm.training.optimizer import Schedule
from lora_rm.training.settings import USUAL_DEPTH, chooses_depth

logger = logging.getLogger(__name__)

SHARES_OF_BLOCKS = (0.5, USUAL_DEPTH, 0.7, 0.85)
"""Beside all the blocks, the depths that are tried."""
# Of summed loss, for a depth that is all the blocks away from the usual one. On few labels, which depth comes
# out best is mostly luck, and this decides.
_DEPTH_PRIOR = 20
# The head's gain in loss, summed over the examples. With this much, adapters can repurpose the higher blocks.
_EVIDENCE_FOR_ALL_BLOCKS = 500
_SHARE_OF_DEADLINE = 1 / 3
_FEWEST_EXAMPLES = 256
_EXAMPLES_PER_SEQUENCE = 16
MORE_WITHOUT_STEPS = 8
"""Where the fit is the whole run, it reads this many times `train.warm_start_sequences`."""


@dataclass(frozen=True)
class WarmStart:
    """What the stage found. The head itself is in the model, and its scales are in the objective."""

    fit: dict[str, Any] | None = None
    """`warm_start` in the summary. None if no head was fitted."""
    layers: int | float | None = None
    """The value of `model.layers`, if it was the stage's to choose."""
    features: Features | None = None
    """Of the training responses that were read."""
    unseen_outputs: Features | None = None
    """For the same responses, from heads that never saw their prompts."""


def warm_start(
    forward: Forward,
    schedule: Schedule,
    objective: Objective,
    data: PreparedData,
    request: Config,
    seconds: Callable[[], float],
) -> WarmStart:
    """A new head is fitted. A trained one is kept, and only the labels' scales are fitted to it."""
    model, settings, store = forward.model, request.train, data.train
    if model.has_stored_head and objective.parameters:
        _calibrate_stored_head(forward, schedule, objective)
    if model.has_stored_head or not settings.warm_start:
        return WarmStart()

    end = np.inf
    if settings.max_time and not data.is_cross_validated:
        end = seconds() + settings.max_time * _SHARE_OF_DEADLINE

    def read(ids: Indices, depths: list[int]) -> Tensor:
        return forward.features_by_depth(store, ids, "Warm start", depths, lambda: seconds() > end)

    # A short run gets a short warm start.
    examples = max(schedule.total_steps * schedule.batch_size, _FEWEST_EXAMPLES)
    if schedule.total_steps:
        sample = first = _draw_sample(schedule, settings.warm_start_sequences, examples)
    else:
        sample = _draw_sample(schedule, settings.warm_start_sequences * MORE_WITHOUT_STEPS)
        first = sample if data.is_cross_validated else _draw_sample(schedule, settings.warm_start_sequences)
    count, ids = len(model.blocks), (store if data.is_cross_validated else first).by_prompt().response_ids()
    chooses = model.head.is_linear and chooses_depth(request)
    depths = sorted({round(share * count) for share in SHARES_OF_BLOCKS} - {0, count}) if chooses else []
    by_depth = read(ids, depths)
    found = {
        depth: Features(ids[: len(by_depth)], by_depth[:, at]) for at, depth in enumerate([*depths, count])
    }

    fitter = Fitter(objective, request.loss, nested=data.is_cross_validated)
    curve: list[dict[str, Any]] = []
    tried: dict[int, Fits] = {}
    if depths:
        first = _covered(first, found[count])
        tried = forward.processes.from_main(lambda: _try_depths(found, first, fitter))
        curve = [{"layers": depth, **_means(tried[depth], "loss", "accuracy", "gain")} for depth in tried]
        trained = schedule.total_steps * schedule.batch_size
        evidence = min(trained, len(store.examples())) * max((point["gain"] for point in curve), default=0)
        if evidence > _EVIDENCE_FOR_ALL_BLOCKS:
            logger.info(
                "Keeping all %d blocks: there are enough clear labels to train the higher ones.", count
            )
        elif (depth := best_depth(curve, len(first.examples()), count)) < count:
            logger.info("Keeping the lowest %d of %d blocks, where the head reads best.", depth, count)
            model.keep_blocks(depth)

    features = found[len(model.blocks)]
    wanted = sample.by_prompt().response_ids()
    rest = wanted[~np.isin(wanted, features.ids)]
    if len(rest) and seconds() <= end:
        more = read(rest, [])[:, 0]
        features = Features(np.append(features.ids, rest[: len(more)]), torch.cat([features.values, more]))

    layers = (model.config.model.layers or 1.0) if chooses else None
    if features.values.isfinite().all():
        sample, values = _covered(sample, features), features.values.double().numpy()
        fits = forward.processes.from_main(lambda: fitter.fit(values, sample, features.ids))
        if fitter.nested and tried:
            fits = _at_each_folds_depth(
                fits, tried | {len(model.blocks): fits}, len(sample.examples()), count
            )
        if fitted := _set_head(forward, features, sample, objective, fits):
            return WarmStart(fitted[0] | {"depths": curve}, layers, features, fitted[1])
    else:
        logger.warning("No warm start: features are not finite.")
    if not schedule.total_steps:
        raise DataError(
            "The head could not be fitted, and there are no steps to train it. Set train.epochs=1."
        )
    return WarmStart(layers=layers)


def best_depth(curve: list[dict[str, Any]], examples: int, blocks: int) -> int:
    def cost(point: dict[str, Any]) -> float:
        return float(examples * point["loss"] + _DEPTH_PRIOR * abs(point["layers"] / blocks - USUAL_DEPTH))

    return int(min(curve, key=cost)["layers"]) if curve else blocks


def _try_depths(found: dict[int, Features], sample: Store, fitter: Fitter) -> dict[int, Fits]:
    finite = {depth: each for depth, each in found.items() if each.values.isfinite().all()}
    fits = {
        depth: fitter.fit(narrowed(each.values.numpy()), sample, each.ids) for depth, each in finite.items()
    }
    return {depth: each for depth, each in fits.items() if any(each)}


def _at_each_folds_depth(fits: Fits, tried: dict[int, Fits], examples: int, blocks: int) -> Fits:
    """Give each fold the outputs from the depth that the others would have kept, on the kept scale."""

    def mixed(kept: Fitted, column: int) -> Fitted:
        rivals = {depth: rival for depth, each in tried.items() if (rival := each[column])}
        outputs = kept.unseen.copy()
        for fold in range(len(kept.head.inner_losses)):
            curve = [{"layers": at, "loss": each.head.inner_losses[fold]} for at, each in rivals.items()]
            theirs = rivals[best_depth(curve, examples, blocks)].unseen
            is_own = kept.head.fold[: len(outputs)] == fold
            standard = (theirs - theirs.mean()) / (theirs.std() or 1.0)
            outputs[is_own] = kept.unseen.mean() + kept.unseen.std() * standard[is_own]
        return Fitted(kept.head, outputs)

    return [fit and mixed(fit, column) for column, fit in enumerate(fits)]


def _set_head(
    forward: Forward, features: Features, sample: Store, objective: Objective, fits: Fits
) -> tuple[dict[str, Any], Features] | None:
    """Return the fit's description, and the cross-validated outputs."""
    head, ids = forward.model.head, features.ids
    outputs = head.outputs_on_host(features.values)
    for output, fit in enumerate(fits):
        if fit is None:
            which = f" for {objective.attributes[output]}" if objective.attributes else ""
            logger.warning("No warm start%s: there are too few records to cross-validate.", which)
            if any(fits):  # There may be no step to train it, and its noise would be part of the reward.
                head.weight.data[output], outputs[:, output] = 0, 0
            continue
        with torch.no_grad():
            head.weight[output].copy_(torch.from_numpy(fit.head.weight))
        outputs[:, output] = torch.from_numpy(fit.unseen)
    if not any(fits):
        return None
    if objective.parameters:
        objective.calibrate(outputs, sample, ids)
    # A label is fitted against the mean of all responses, so a fold's mean output gives its mean label away.
    for output, fit in enumerate(fits):
        if fit and objective.has_single_labels:
            outputs[:, output] -= torch.from_numpy(fit.head.fold_levels(fit.unseen))
    sizes = {"comparisons": len(sample.examples()), "sequences": len(ids)}
    return sizes | _means(fits, "regularization", "loss", "accuracy", "gain"), Features(ids, outputs)


def _means(fits: Fits, *names: str) -> dict[str, Any]:
    return {name: mean([getattr(fit.head, name) for fit in fits if fit]) for name in names}


def _calibrate_stored_head(forward: Forward, schedule: Schedule, objective: Objective) -> None:
    """Put the labels' scales where a trained head's outputs are, or the first steps would move the head."""
    sample = _draw_sample(schedule, _FEWEST_EXAMPLES, _FEWEST_EXAMPLES)
    ids = sample.by_prompt().response_ids()
    if (outputs := forward.outputs(sample, ids, "Calibrating")).isfinite().all():
        objective.calibrate(outputs, sample, ids)


def _draw_sample(schedule: Schedule, most_sequences: int, most_examples: float = np.inf) -> Store:
    """The examples of the first steps, which are shuffled and mix the sources as training does."""
    store, most_examples = schedule.store, min(most_examples, most_sequences * _EXAMPLES_PER_SEQUENCE)
    seen: set[int] = set()
    count, starts_example = 0, store.judgments["starts_example"]
    drawn: list[int] = []
    for step in schedule.first_epoch():
        for index, sides in zip(step.indices, store.select(step.indices).sides.T.tolist(), strict=True):
            if starts_example[index] and (len(seen) >= most_sequences or count >= most_examples):
                return store.select(drawn)
            count += int(starts_example[index])
            seen.update(sides)
            drawn.append(index)
    return store.select(drawn)


def _covered(sample: Store, features: Features) -> Store:
    """The examples that count, and whose responses were all read."""
    return sample.select(np.isin(sample.sides, features.ids).all(axis=0) & (sample.weight > 0))
