"""Which examples form each optimizer step. The data, the seed and the epoch alone decide it."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from lora_rm.batching.pieces import dense_order
from lora_rm.config.schema import Config
from lora_rm.data.examples import Examples, Indices
from lora_rm.errors import ConfigError

# A size, and the examples in a run below which it is taken. Under 16, a step shares much less text.
_BATCH_SIZE = 32
_SMALLER_STEPS = ((8, 400), (16, 2000))


@dataclass(frozen=True, slots=True, eq=False)
class Step:
    """The examples of one optimizer step, as `iterate_steps` yields them."""

    number: int
    """Counted from 1 over the whole run: pass it as `start` to go on after this step."""
    epoch: float
    """The epochs done once this step is; a whole number at an epoch's last step."""
    indices: Indices
    """This rank's share, as indices into `store.comparisons`. It may be empty."""
    total_weight: float
    """Over all ranks: what the sum of the losses is divided by."""
    total_comparisons: int
    """Over all ranks: the number of examples."""


def batch_size_for(config: Config, store: Examples) -> int:
    """Unless it is given, a short run takes smaller steps, to have enough of them to learn in."""
    settings = config.train
    if settings.batch_size or settings.max_steps:
        return settings.batch_size or _BATCH_SIZE
    examples = sum(_quotas(store)) * settings.passes
    return next((size for size, most in _SMALLER_STEPS if examples < most), _BATCH_SIZE)


def order_options(config: Config, store: Examples) -> dict[str, Any]:
    """The arguments with which the functions below give the steps of a run with these settings."""
    return {
        "batch_size": batch_size_for(config, store),
        "group_size": config.train.group_size,
        "seed": config.train.seed,
        "whole_records": config.loss.kind == "plackett_luce",
    }


def plan_epoch(
    store: Examples,
    *,
    batch_size: int,
    group_size: int | None = None,
    seed: int,
    epoch: int,
    whole_records: bool = False,
) -> list[Indices]:
    """The steps of one epoch, as indices into `store.judgments`. All but the last hold `batch_size` examples.

    Examples with the same prompt stay together in pieces of up to `group_size`: by default half a
    step, and at least 16 where a step holds as many. A source of weight w gives w times its examples.
    With `whole_records`, which a loss over rankings needs, no record is cut and the steps' sizes vary.
    """
    bounds = _example_bounds(store)
    plan = _plan(store.examples(), batch_size, group_size, seed, epoch, whole_records)
    return [_judgments_in(bounds, step) for step in plan]


def _example_bounds(store: Examples) -> Indices:
    """Example i has the judgments from bounds[i] up to bounds[i + 1]."""
    return np.append(np.flatnonzero(store.judgments["starts_example"]), len(store))


def _judgments_in(bounds: Indices, examples: Indices) -> Indices:
    if len(bounds) == bounds[-1] + 1:  # Each example is one judgment.
        return examples
    sizes = bounds[examples + 1] - bounds[examples]
    within = np.arange(sizes.sum()) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    return np.asarray(np.repeat(bounds[examples], sizes) + within)


def _plan(
    store: Examples, batch_size: int, group_size: int | None, seed: int, epoch: int, whole_records: bool
) -> list[Indices]:
    """As `plan_epoch`, for a store with one judgment for each example."""
    _check_positive(batch_size=batch_size, group_size=1 if group_size is None else group_size)
    cap = min(group_size or max(batch_size // 2, 16), batch_size)
    random = np.random.default_rng([seed % 2**64, epoch])
    order, groups = _draw(store, random, whole_records)
    if not len(order):
        return []
    if whole_records:
        return _steps_of_records(store, order, groups, batch_size, cap, random)

    starts, sizes = _runs(groups)
    for start, size in zip(starts[sizes > cap].tolist(), sizes[sizes > cap].tolist(), strict=True):
        group = order[start : start + size]
        group[:] = group[dense_order(store.select(group).sides, cap, random)]
    within = np.arange(len(order)) - np.repeat(starts, sizes)
    pieces = np.cumsum(within % cap == 0) - 1
    order = order[_pack(pieces, batch_size, random)]
    steps = [order[start : start + batch_size] for start in range(0, len(order), batch_size)]
    full = len(order) // batch_size
    return [steps[index] for index in random.permutation(full)] + steps[full:]


def iterate_steps(
    store: Examples,
    *,
    batch_size: int,
    group_size: int | None = None,
    seed: int = 0,
    epochs: float | None = 1,
    rank: int = 0,
    world_size: int = 1,
    start: int = 0,
    whole_records: bool = False,
) -> Iterator[Step]:
    """Yield the steps after the first `start`, for `epochs` epochs or, with None, without end.

    Every rank gets every step, and their shares together are the step of a single process.
    """
    _check_positive(batch_size=batch_size, world_size=world_size)
    if not 0 <= rank < world_size:
        raise ConfigError(f"rank={rank} is not one of {world_size} processes. Ranks count from 0.")
    number, bounds, examples = 0, _example_bounds(store), store.examples()
    for epoch in itertools.count() if epochs is None else range(math.ceil(epochs)):
        if not whole_records and number + (length := _epoch_length(store, batch_size)) <= start and length:
            number += length
            continue
        plan = _plan(examples, batch_size, group_size, seed, epoch, whole_records)
        if not plan:
            return
        for done, indices in enumerate(plan[: _steps_taken(len(plan), epoch, epochs)], 1):
            number += 1
            if number > start:
                weight = float(examples.weight[indices].sum())
                share = _judgments_in(bounds, _share(examples, indices, rank, world_size, whole_records))
                yield Step(number, epoch + done / len(plan), share, weight, len(indices))


def count_steps(
    store: Examples,
    *,
    batch_size: int,
    group_size: int | None = None,
    seed: int = 0,
    epochs: float = 1,
    whole_records: bool = False,
) -> int:
    """How many steps `iterate_steps` yields from the start with the same arguments."""
    _check_positive(batch_size=batch_size)
    if whole_records:
        steps = iterate_steps(
            store, batch_size=batch_size, group_size=group_size, seed=seed, epochs=epochs, whole_records=True
        )
        return sum(1 for _ in steps)
    length, whole = _epoch_length(store, batch_size), math.floor(epochs)
    return whole * length + _steps_taken(length, whole, epochs)


def _check_positive(**values: int) -> None:
    for name, value in values.items():
        if value < 1:
            raise ConfigError(f"{name}={value} is too small. Give 1 or more.")


def _steps_taken(length: int, epoch: int, epochs: float | None) -> int:
    if epochs is None or epochs >= epoch + 1:
        return length
    # Rounded first, since 1.1 - 1 is a little more than 0.1.
    return math.ceil(round((epochs - epoch) * length, 9))


def _quotas(store: Examples) -> list[int]:
    """How many examples each source gives to an epoch."""
    counts = np.bincount(store.examples().source, minlength=len(store.source_weights)).tolist()
    return [
        max(round(count * weight), 1) if count and weight else 0
        for count, weight in zip(counts, store.source_weights, strict=True)
    ]


def _epoch_length(store: Examples, batch_size: int) -> int:
    return math.ceil(sum(_quotas(store)) / batch_size)


def _runs(labels: Indices) -> tuple[Indices, Indices]:
    """The start and the length of each run of equal labels."""
    starts = np.flatnonzero(np.concatenate([[True], labels[1:] != labels[:-1]]))
    return starts, np.diff(starts, append=len(labels))


def _draw(store: Examples, random: np.random.Generator, whole_records: bool) -> tuple[Indices, Indices]:
    """The epoch's examples, sorted by group, and their groups: one for each repeat of a prompt."""
    keys, prompts = np.unique(store.prompt, return_inverse=True)
    prompts = random.permutation(len(keys))[prompts]
    records = store.record
    places = random.permutation(int(records.max(initial=0)) + 1)[records]
    shuffled = np.argsort(prompts * (int(places.max(initial=0)) + 1) + places, kind="stable")
    drawn, groups = [np.empty(0, np.int64)], [np.empty(0, np.int64)]
    for source, quota in enumerate(_quotas(store)):
        if not quota:
            continue
        own = shuffled[store.source[shuffled] == source]
        if whole_records and (rest := quota % len(own)):
            quota += int(np.count_nonzero(records[own[rest:]] == records[own[rest - 1]]))
        repeats, positions = np.divmod(np.arange(quota), len(own))
        drawn.append(own[positions])
        groups.append(repeats * len(keys) + prompts[own[positions]])
    order = np.argsort(np.concatenate(groups), kind="stable")
    return np.concatenate(drawn)[order], np.concatenate(groups)[order]


def _pack(pieces: Indices, batch_size: int, random: np.random.Generator) -> Indices:
    """An order in which few pieces lie across a multiple of `batch_size`.

    The pieces come in random order, each into the open step that it fits best. The steps that never fill
    up go last, where they are joined and cut again.
    """
    sizes = np.bincount(pieces)
    shuffled = random.permutation(len(sizes))
    open_steps: dict[int, list[int]] = {}
    placed, count = [], 0
    for size in sizes[shuffled].tolist():
        room = min([room for room in open_steps if room >= size], default=batch_size)
        if room == batch_size:
            step, count = count, count + 1
        else:
            step = open_steps[room].pop()
            if not open_steps[room]:
                del open_steps[room]
        if room > size:
            open_steps.setdefault(room - size, []).append(step)
        placed.append(step)
    steps = np.empty(len(sizes), np.int64)
    steps[shuffled] = placed
    unfilled = np.bincount(steps, weights=sizes) < batch_size
    return np.argsort((steps + count * unfilled[steps])[pieces], kind="stable")


def _steps_of_records(
    store: Examples,
    order: Indices,
    groups: Indices,
    batch_size: int,
    cap: int,
    random: np.random.Generator,
) -> list[Indices]:
    """A record goes whole to the piece, and to the step, in which its first comparison falls."""
    records = store.record[order]
    is_first = np.concatenate([[True], (records[1:] != records[:-1]) | (groups[1:] != groups[:-1])])
    units = np.cumsum(is_first)
    within = np.repeat(*_runs(units)) - np.repeat(*_runs(groups))
    _, pieces = np.unique(np.repeat(*_runs(groups)) + within // cap, return_inverse=True)
    shuffled = np.argsort(random.permutation(int(pieces.max()) + 1)[pieces], kind="stable")
    steps = np.repeat(*_runs(units[shuffled])) // batch_size
    return np.split(order[shuffled], _runs(steps)[0][1:])


def _share(store: Examples, indices: Indices, rank: int, world_size: int, whole_records: bool) -> Indices:
    """Neighbours share responses, so each rank takes one stretch of the step."""
    if world_size == 1:
        return indices
    positions = np.arange(len(indices))
    if whole_records or store.select(indices).is_label.any():
        # A record's labels are compared with each other. It stays on one rank, also if it is drawn twice.
        records = store.record[indices]
        _, inverse, sizes = np.unique(records, return_inverse=True, return_counts=True)
        positions = (np.bincount(inverse, weights=positions) // sizes).astype(np.int64)[inverse]
    share: Indices = indices[positions * world_size // len(indices) == rank]
    return share
