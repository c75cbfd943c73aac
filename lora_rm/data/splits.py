"""Which judgments train, and which are held out."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from lora_rm.config.data import DataSettings
from lora_rm.data.examples import Examples, Kind, Mask
from lora_rm.data.groups import Keys, among
from lora_rm.errors import DataError
from lora_rm.records import digest

logger = logging.getLogger(__name__)

SHARED = "shared with the held-out data"
BESIDE = "model-labelled, in a hold-out of people's labels"
UNKNOWN = "new to the resumed run"
_FEW_GROUPS = 10
_USUAL_FRACTION = 0.1
FEW_EXAMPLES = 500
"""Below this, adapters gain next to nothing over a fitted head, and a hold-out is too small to show it."""


@dataclass(frozen=True)
class EarlierSplit:
    """The groups that a run held out, and the ties of what its model was trained on."""

    held: Keys
    trained: Keys
    is_own: bool
    """Whether that run is being resumed, and is not one to start from."""


@dataclass(frozen=True)
class Split:
    is_trained: Mask
    is_held: Mask
    left_out: dict[str, dict[str, int]]
    """By source and reason: how many examples are on neither side."""


def fraction_of(settings: DataSettings) -> float:
    return _USUAL_FRACTION if settings.eval_fraction is None else settings.eval_fraction


def suits_cross_validation(data: Examples, settings: DataSettings) -> bool:
    is_few = data.is_example.sum() < FEW_EXAMPLES and len(np.unique(data.group)) > 1
    return bool(is_few and not (settings.eval or settings.eval_fraction))


def all_on_both_sides(data: Examples) -> Split:
    """For cross-validation."""
    return Split(~data.is_implied, is_yardstick(data), {name: {} for name in data.source_names})


def divide(data: Examples, settings: DataSettings, seed: int, earlier: EarlierSplit | None = None) -> Split:
    """`data` has the sources of `data.train`, and then those of `data.eval`."""
    is_held, is_unknown = data.source >= len(settings.train), np.zeros(len(data), bool)
    fraction = fraction_of(settings)
    if fraction and not settings.eval:
        if earlier is None:
            is_held = held_out(data, fraction, seed)
        elif earlier.is_own:
            is_held = _held_before(data, earlier)
            # A prompt that the run does not know may belong to a row that it held out.
            is_unknown = ~among(data.prompt, earlier.trained)
        else:
            is_held = _continued(data, earlier, fraction, seed)
        _warn_of_few_groups(data, is_held, earlier)

    is_beside = is_held & ~is_yardstick(data, is_held if settings.eval else None)
    is_held = is_held & ~is_beside
    is_trained = ~is_held & ~data.is_implied
    held_records = data.record[is_held]
    is_shared = data.groups.beside(held_records)[data.record] | _opens(data, held_records)
    left_out: dict[str, dict[str, int]] = {name: {} for name in data.source_names}
    for reason, is_left in ((BESIDE, is_beside), (SHARED, is_shared), (UNKNOWN, is_unknown)):
        for name, part in data.select(is_trained & is_left).examples().by_source().items():
            left_out[name][reason] = len(part)
            logger.info("%s: not training on %s examples, which are %s.", name, f"{len(part):,}", reason)
        is_trained &= ~is_left
    if not is_trained.any():
        raise DataError(_why_nothing_is_left(settings, earlier))
    return Split(is_trained, is_held, left_out)


def is_yardstick(data: Examples, within: Mask | None = None) -> Mask:
    """The judgments that a run is judged on: people's, unless only a judge's are enough to measure with."""
    by_people = ~data.is_model_labelled
    groups = data.group[by_people if within is None else by_people & within]
    return by_people if len(np.unique(groups)) >= _FEW_GROUPS else np.ones(len(data), bool)


def held_out(data: Examples, fraction: float, seed: int) -> Mask:
    """The judgments that a new run holds out."""
    is_free = _may_be_held(data)
    if data.judged and is_free.any():
        # People's labels make up for the judge's share, with up to half of theirs.
        fraction = min(fraction * data.is_example.sum() / is_free.sum(), max(fraction, 0.5))
    is_thumb = is_free & (data.kind == Kind.GOOD_BAD) & (data.judgments["column"] == 0)
    sides = is_thumb & ~data.is_good, is_thumb & data.is_good
    classes = [keys for side in sides for keys in _groups_by_source(data, side)]
    return among(data.group, hold_out(_groups_by_source(data, is_free), fraction, seed, classes))


def hold_out(sources: Sequence[Keys], fraction: float, seed: int, classes: Sequence[Keys] = ()) -> Keys:
    """Choose groups that hold about `fraction` of each source's examples.

    `sources` has the group of every example, by source. A group is on one side in all of them.
    A source with two groups or more gives up at least one and keeps at least one, unless sources with
    fewer groups, which choose first, have assigned all of its own. The order of the rows does not matter.

    `classes` has the groups of each class of labels. One that the hold-out would lack gets its own share.
    """
    held = assigned = np.empty(0, np.int64)
    if fraction == 0:
        return held
    counted = [np.unique(keys, return_counts=True) for keys in sources]
    for groups, counts in sorted(counted, key=lambda pair: len(pair[0])):
        is_held, is_free = np.isin(groups, held), ~np.isin(groups, assigned)
        free = np.flatnonzero(is_free)
        free = free[np.argsort(_scramble(groups[free], seed))]
        chosen = _choose(
            counts[free],
            target=fraction * counts.sum() - counts[is_held].sum(),
            least=0 if is_held.any() else 1,
            most=len(groups) - int(is_held.sum()) - 1,
        )
        held = np.concatenate([held, groups[free[chosen]]])
        assigned = np.concatenate([assigned, groups[is_free]])
    if lacking := [keys for keys in classes if len(keys) and not np.isin(keys, held).any()]:
        return hold_out([*lacking, *sources], fraction, seed)
    return np.sort(held)


def _opens(data: Examples, records: Keys) -> Mask:
    """The judgments of a reply that one of these records goes on from, though it is in another group."""
    openings = data.groups.openings
    keys = openings["key"][among(openings["record"], records)]
    return np.asarray(among(data.responses["exchange"], keys)[data.sides].any(axis=0))


def _may_be_held(data: Examples) -> Mask:
    """The examples, but for a common opening's: the conversations that go on from it would give it away."""
    is_opening = _opens(data, data.groups.openings["record"])
    return data.is_example & is_yardstick(data) & ~among(data.group, data.group[is_opening])


def _groups_by_source(data: Examples, mask: Mask) -> list[Keys]:
    groups, sources = data.group[mask], data.source[mask]
    return [groups[sources == source] for source in range(len(data.source_names))]


def _held_before(data: Examples, own: EarlierSplit) -> Mask:
    """A hold-out file knows a row by its prompt, unless it names a group."""
    has_given_group = data.group != data.groups.linked[data.record]
    in_held_group = among(data.group, own.held)
    # What the run trained on cannot measure it, whichever group it is in.
    by_prompt = among(data.prompt, own.held) | (in_held_group & ~among(data.prompt, own.trained))
    return np.asarray(np.where(has_given_group, in_held_group, by_prompt))


def _continued(data: Examples, earlier: EarlierSplit, fraction: float, seed: int) -> Mask:
    """Keep each known group on its side, so that the two runs' figures compare. Split the new ones."""
    was_trained = among(data.group, data.groups.ids_seen(earlier.trained))
    was_held = among(data.group, data.groups.ids_seen(earlier.held)) & ~was_trained
    if was_held.all():
        logger.warning(
            "The run in train.start_from held out all of these prompts. This one trains on most of "
            "them, so compare the two on other data."
        )
        return held_out(data, fraction, seed)
    is_known = was_held | was_trained
    if is_known.any():
        counts = (len(np.unique(data.group[mask])) for mask in (was_held, was_trained))
        logger.info("As in the earlier run, %d of these prompts are held out and %d are trained on.", *counts)
    new = hold_out(_groups_by_source(data, _may_be_held(data) & ~is_known), fraction, seed)
    return was_held | among(data.group, new)


def _warn_of_few_groups(data: Examples, is_held: Mask, earlier: EarlierSplit | None) -> None:
    unit = "prompts" if np.array_equal(data.group, data.prompt) else "groups of prompts"
    sides = _groups_by_source(data, is_held), _groups_by_source(data, ~is_held)
    measured = _groups_by_source(data, is_yardstick(data))
    for name, own, held, rest in zip(data.source_names, measured, *sides, strict=True):
        if not len(own):
            continue
        count = len(np.unique(held))
        if not count or not len(rest):
            logger.warning(
                "%s has too few %s %s to split, so %s of it is held out. Set data.eval.",
                name,
                unit,
                "that are new to train.start_from" if earlier and not earlier.is_own else "of its own",
                "all" if count else "none",
            )
        elif count < _FEW_GROUPS:
            logger.info(
                "%s: only %d of its %s are held out, so its held-out accuracy is a rough guide.",
                *(name, count, unit),
            )


def _why_nothing_is_left(settings: DataSettings, earlier: EarlierSplit | None) -> str:
    if earlier and earlier.is_own:
        return (
            "Cannot resume: the data changed, and has none of the prompts that the run trained on. "
            "Restore it, or build on the run's adapter with train.start_from."
        )
    fix = "Set data.hold_out_by to a column whose values have prompts of their own."
    if settings.eval:
        fix = (
            "Leave out data.eval, and a share is held out. To measure on prompts that were trained on, "
            "use `lora-rm evaluate RUN --data FILE` afterwards."
        )
    return f"Nothing is left to train on, as every training prompt is held out too. {fix}"


def _choose(sizes: Keys, target: float, least: int, most: int) -> Keys:
    """Positions of the first groups whose sizes add up nearest to the target."""
    if most <= 0 or not len(sizes):
        return np.empty(0, np.int64)
    # One group with much of the data must not become the hold-out just by coming first.
    usable = np.flatnonzero(sizes <= max(2 * target, sizes.min()))
    totals = np.concatenate([[0], np.cumsum(sizes[usable])])
    count = int(np.abs(totals - target).argmin())
    return usable[: min(max(count, least), most)]


def _scramble(keys: Keys, seed: int) -> NDArray[np.uint64]:
    """SplitMix64's finalizer: a seeded order in which adding groups does not move the others."""
    bits: NDArray[np.uint64] = keys.astype(np.uint64) ^ np.uint64(digest(seed))
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    bits ^= bits >> np.uint64(31)
    return bits
