"""The stage before the loop: choose a depth and a token, and fit the head to the frozen backbone there."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lora_rm.config.schema import Config
from lora_rm.data.examples import Indices
from lora_rm.data.store import PreparedData, Store
from lora_rm.errors import DataError
from lora_rm.metrics import mean
from lora_rm.model.reward_model import RewardModel
from lora_rm.text.encoding import ConversationEncoder
from lora_rm.text.next_turn import NO_OPENING, Opening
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
# In the same units, against the next turn. It has beaten an end token, but not a newline after one.
_NEXT_TURN_PRIOR = 8
# The head's gain in loss, summed over the examples. With this much, adapters can repurpose the higher blocks.
_EVIDENCE_FOR_ALL_BLOCKS = 500
_SHARE_OF_DEADLINE = 1 / 3
_FEWEST_EXAMPLES = 256
_EXAMPLES_PER_SEQUENCE = 16
MORE_WITHOUT_STEPS = 8
"""Where the fit is the whole run, it reads this many times `train.warm_start_sequences`."""


class Place(NamedTuple):
    """Where a head reads, as the two settings of `model`."""

    layers: int
    pooling: str


@dataclass(frozen=True)
class Chooser:
    examples: int
    blocks: int
    ends_in_special_token: bool
    """Of the backbone's template. The next turn then needs no lead."""

    def best(self, losses: Mapping[Place, float]) -> Place:
        def cost(place: Place) -> float:
            prior = _DEPTH_PRIOR * abs(place.layers / self.blocks - USUAL_DEPTH)
            if place.pooling == "next_turn" and not self.ends_in_special_token:
                prior += _NEXT_TURN_PRIOR
            return self.examples * losses[place] + prior

        return min(losses, key=cost)


@dataclass(frozen=True)
class WarmStart:
    """What the stage found. The head itself is in the model, and its scales are in the objective."""

    fit: dict[str, Any] | None = None
    """`warm_start` in the summary. None if no head was fitted."""
    choices: dict[str, Any] = field(default_factory=dict)
    """The settings that were the stage's to choose."""
    opening: Opening = NO_OPENING
    """What the model now reads after each response, and the data still lacks."""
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

    def read(source: Store, ids: Indices, depths: list[int], backs: list[int]) -> Tensor:
        return forward.features_by_depth(source, ids, depths, backs, lambda: seconds() > end)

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
    # One pass reads both tokens, since the last one's state does not depend on what follows it. The opening
    # follows also where `last` is given, which then rounds as if chosen, so config.yaml repeats the run.
    next_turn = _next_turn(model.encoder, data, request) if model.head.pooling == "last" else NO_OPENING
    backs = {model.head.pooling: len(next_turn.ids)}
    if chooses and next_turn.text and not request.model.pooling:
        backs["next_turn"] = 0
    places = [Place(depth, pooling) for depth in [*depths, count] for pooling in backs]
    by_place = read(store.followed_by(next_turn), ids, depths, list(backs.values()))
    found = {place: Features(ids[: len(by_place)], by_place[:, at]) for at, place in enumerate(places)}

    fitter = Fitter(objective, request.loss, nested=data.is_cross_validated)
    kept, curve = Place(count, model.head.pooling), []
    first = _covered(first, found[kept])
    chooser = Chooser(len(first.examples()), count, model.encoder.ends_in_special_token)
    tried: dict[Place, Fits] = {}
    if len(places) > 1:
        tried = forward.processes.from_main(lambda: _try_places(found, first, fitter))
        figures = {place: _means(fits, "loss", "accuracy", "gain") for place, fits in tried.items()}
        curve = [place._asdict() | each for place, each in figures.items()]
        trained = min(schedule.total_steps * schedule.batch_size, len(store.examples()))
        kept = _choose(figures, chooser, trained) or kept
    opening = NO_OPENING if kept.pooling == model.head.pooling else next_turn
    _move_head(model, kept.layers, opening)
    sample, features = sample.followed_by(opening), found[kept]

    wanted = sample.by_prompt().response_ids()
    rest = wanted[~np.isin(wanted, features.ids)]
    if len(rest) and seconds() <= end:
        more = read(sample, rest, [], [0])[:, 0]
        features = Features(np.append(features.ids, rest[: len(more)]), torch.cat([features.values, more]))

    used = {"model.layers": model.config.model.layers or 1.0, "model.pooling": kept.pooling}
    choices = {key: value for key, value in used.items() if chooses and request.get(key) is None}
    start = WarmStart(choices=choices, opening=opening)
    if features.values.isfinite().all():
        sample, values = _covered(sample, features), features.values.double().numpy()
        fits = forward.processes.from_main(lambda: fitter.fit(values, sample, features.ids))
        if fitter.nested and tried:
            fits = _at_each_folds_place(fits, tried | {kept: fits}, chooser)
        if fitted := _set_head(forward, features, sample, objective, fits):
            return replace(
                start, fit=fitted[0] | {"depths": curve}, features=features, unseen_outputs=fitted[1]
            )
    else:
        logger.warning("No warm start: features are not finite.")
    if not schedule.total_steps:
        raise DataError(
            "The head could not be fitted, and there are no steps to train it. Set train.epochs=1."
        )
    return start


def _next_turn(encoder: ConversationEncoder, data: PreparedData, request: Config) -> Opening:
    """If the template has one, and making room for it in the backbone's context would cut nothing anew."""
    opening = encoder.next_turn() or NO_OPENING
    room, stores = encoder.context_length - len(opening.ids), [data.train, data.eval or data.train]
    is_whole = all(each.lengths.max() <= room and not each.responses["truncated"].any() for each in stores)
    return opening if is_whole or request.data.max_length <= room else NO_OPENING


def _move_head(model: RewardModel, layers: int, opening: Opening) -> None:
    if layers < len(model.blocks):
        logger.info(
            "Keeping the lowest %d of %d blocks, where the head reads best.", layers, len(model.blocks)
        )
        model.keep_blocks(layers)
    if opening.text:
        logger.info("Reading the reward where the user's next turn opens, which tells your labels better.")
        model.read_after(opening)


def _choose(figures: dict[Place, dict[str, Any]], chooser: Chooser, trained: int) -> Place | None:
    blocks = chooser.blocks
    losses = {place: each["loss"] for place, each in figures.items()}
    if trained * max((each["gain"] for each in figures.values()), default=0) > _EVIDENCE_FOR_ALL_BLOCKS:
        logger.info("Keeping all %d blocks: there are enough clear labels to train the higher ones.", blocks)
        losses = {place: loss for place, loss in losses.items() if place.layers == blocks}
    return chooser.best(losses) if losses else None


def _try_places(found: dict[Place, Features], sample: Store, fitter: Fitter) -> dict[Place, Fits]:
    finite = {place: each for place, each in found.items() if each.values.isfinite().all()}
    fits = {
        place: fitter.fit(narrowed(each.values.numpy()), sample, each.ids) for place, each in finite.items()
    }
    return {place: each for place, each in fits.items() if any(each)}


def _at_each_folds_place(fits: Fits, tried: dict[Place, Fits], chooser: Chooser) -> Fits:
    """Give each fold the outputs from the place that the others would have kept, on the kept scale."""

    def mixed(kept: Fitted, column: int) -> Fitted:
        rivals = {place: rival for place, each in tried.items() if (rival := each[column])}
        outputs = kept.unseen.copy()
        for fold in range(len(kept.head.inner_losses)):
            losses = {place: each.head.inner_losses[fold] for place, each in rivals.items()}
            theirs = rivals[chooser.best(losses)].unseen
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
