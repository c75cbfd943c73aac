"""An update keeps the scale of the model that it began with, so that thresholds on that model still hold.

Training stretches and shifts the rewards. So both models score the same responses, the *anchor*, and the
new head is changed to give them the earlier mean and deviation. The change is in the head's own weights,
so a merged model and plain transformers have it too.
"""

import heapq
import json
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np
import torch
from pydantic import BaseModel

from lora_rm.artifacts.readout import Readout, Scale
from lora_rm.data.cache import temporary_entry
from lora_rm.data.examples import Floats, Indices, TextExamples
from lora_rm.data.formats.stored import export_record, read_ranking
from lora_rm.data.groups import stored_group
from lora_rm.data.report import ReadReport
from lora_rm.data.store import Store
from lora_rm.evaluation.sets import judgment_sets
from lora_rm.figures import Finding
from lora_rm.records import Record
from lora_rm.training.checkpoint import Tensors
from lora_rm.training.forward import Forward

_TASK = "Keeping the scale"
_MOST_RESPONSES = 1000
_FEWEST_UNSEEN = 100  # A small update's hold-out alone cannot show that the next one got worse.
_FEW_RESPONSES = 64
# Added to each sum of squares: responses that are all alike say nothing about a stretch.
_PRIOR_SQUARES = 1e-4


class Anchor(BaseModel, frozen=True):
    """It is stored with the run, which may be resumed when the earlier one is gone."""

    rows: list[str]
    """Records, as JSON."""
    values: list[list[float]] = []
    """(responses, 1 + attributes): the earlier model's reward, and its attributes' raw outputs."""
    is_hold_out: bool
    """The rows are those of the earlier run's figures, held out or cross-validated, and not new data."""
    was_trained_on: bool
    is_same_reward: bool
    """False for another mix or other attributes, which have no earlier scale to keep."""

    def records(self) -> list[Record]:
        return [record for row in self.rows if (record := read_ranking(json.loads(row)).stored)]

    def store(self, forward: Forward) -> Store:
        settings = forward.model.config.data.changed(on_error="skip")
        entries = {
            source: temporary_entry(records, ReadReport(), settings, forward.model.encoder)
            for source, records in groupby(self.records(), lambda record: record.source)
        }
        return Store(entries, settings.attributes())


@dataclass(frozen=True)
class Anchored:
    head: Tensors
    """The weights that take the place of the model's own."""
    readout: Readout
    findings: list[Finding]
    """Whether the model got worse on the anchor."""
    holds_up: bool
    """The anchor is the earlier run's data, and there the model beats chance and is not clearly worse."""


def drop_anchor(
    forward: Forward, records: Iterable[Record], trained: Indices, earlier: Readout, **facts: bool
) -> Anchor:
    """Before training. A model is surer of what it trained on, so other prompts are preferred."""
    sample = _first_responses(heapq.nsmallest(_MOST_RESPONSES, records, key=stored_group))
    table = TextExamples(sample, earlier.attributes)
    seen = set(table.record[table.seen_in(trained)].tolist())
    unseen = [record for number, record in enumerate(sample) if number not in seen]
    has_enough = not seen or sum(len(record.responses) for record in unseen) >= _FEWEST_UNSEEN
    chosen = sorted(unseen if has_enough else sample, key=lambda record: record.source)
    rows = [json.dumps(export_record(record), ensure_ascii=False, default=str) for record in chosen]
    anchor = Anchor.model_validate({"rows": rows, "was_trained_on": not has_enough, **facts})
    store = anchor.store(forward)
    outputs = forward.outputs(store, np.arange(len(store.lengths)), _TASK).double().numpy()
    return anchor.model_copy(update={"values": earlier.values(outputs).tolist()})


def anchored(
    forward: Forward,
    anchor: Anchor,
    train: Store,
    readout: Readout,
    earlier: Readout,
    *,
    roughly: bool = False,
) -> Anchored:
    """After training, with the result's weights in the model, which stay as they are.

    `roughly` reads only a few responses, for the adapters that a run leaves on its way.
    """
    head, store = forward.model.head, anchor.store(forward)
    ids = _sample(store, _FEW_RESPONSES if roughly else len(store.lengths))
    weights = {name: value.detach().cpu() for name, value in head.parameters().items()}
    features = forward.features(store, ids, _TASK)
    outputs = head.outputs_on_host(features).double().numpy()
    before, now = np.array(anchor.values)[ids], readout.values(outputs)
    findings, holds_up = ([], False) if roughly else _compared(anchor, store, before, now, readout)
    if not np.isfinite([before, now]).all():
        return Anchored(weights, readout, findings, holds_up=False)

    given_mix = forward.model.config.model.mix
    readout = with_kept_scales(readout, earlier, before, now).with_mix(given_mix)
    if not anchor.is_same_reward:
        return Anchored(weights, readout, findings, holds_up)
    rewards = readout.values(outputs)[:, 0]
    # A mix that the user gave fixes the reward's units, and leaves only its level to be kept.
    factor = 1.0 if given_mix else _line(rewards, before[:, 0])[1]
    coefficients = np.array(readout.coefficients())
    shifts = (before[:, 0].mean() - factor * rewards.mean()) * coefficients / (coefficients @ coefficients)

    weight, bias = f"{head.layer_name}.weight", f"{head.layer_name}.bias"
    if bias in weights:
        weights[weight] = factor * weights[weight]
        weights[bias] = factor * weights[bias] + torch.from_numpy(shifts).float()
    else:
        new = forward.features(train, _sample(train, _FEW_RESPONSES), _TASK)
        change = np.outer(shifts, _constant_direction(features.double().numpy(), new.double().numpy()))
        weights[weight] = factor * weights[weight] + torch.from_numpy(change).float()
    readout = for_moved_outputs(readout, factor, shifts).with_mix(given_mix)
    return Anchored(weights, readout, findings, holds_up)


def with_kept_scales(readout: Readout, earlier: Readout, before: Floats, now: Floats) -> Readout:
    """The scales that `readout` took from `earlier` read the values of `before`. Have them read `now`."""
    scales = []
    for scale in readout.scales:
        column = ["", *readout.attributes].index(scale.attribute)
        is_kept = scale in earlier.scales
        scales.append(_after(scale, *_line(now[:, column], before[:, column])) if is_kept else scale)
    return _with_scales(readout, scales)


def for_moved_outputs(readout: Readout, factor: float, shifts: Floats) -> Readout:
    """The same probabilities and ratings, once the head's outputs are `factor * outputs + shifts`."""
    moves = dict(zip(["", *readout.attributes], readout.values(shifts[None])[0].tolist(), strict=True))
    scales = [_after(scale, -moves[scale.attribute] / factor, 1 / factor) for scale in readout.scales]
    return _with_scales(readout, scales)


def _first_responses(records: list[Record]) -> list[Record]:
    """An earlier run's hold-out and its own anchor may have the same record."""
    distinct = list(
        {repr((each.prompt, sorted(map(repr, each.responses)))): each for each in records}.values()
    )
    totals = np.cumsum([len(record.responses) for record in distinct])
    return distinct[: np.searchsorted(totals, _MOST_RESPONSES) + 1]


def _sample(store: Store, size: int) -> Indices:
    """Response ids, in order. A record's responses are neighbours, so they share its prompt."""
    return np.sort(np.random.default_rng(0).permutation(len(store.lengths))[:size])


def _line(now: Floats, before: Floats) -> tuple[float, float]:
    """(offset, slope) that give `now` the mean and the deviation of `before`."""
    prior = _PRIOR_SQUARES / len(now)
    slope = float(np.sqrt((before.var() + prior) / (now.var() + prior)))
    return float(before.mean() - slope * now.mean()), slope


def _after(scale: Scale, offset: float, slope: float) -> Scale:
    """The scale that first applies this line."""
    return scale.model_copy(
        update={"offset": scale.offset + scale.slope * offset, "slope": scale.slope * slope}
    )


def _with_scales(readout: Readout, scales: list[Scale]) -> Readout:
    """The mix is in the attributes' units, so it changes with them to weigh the raw outputs as it did."""
    changed = readout.model_copy(update={"scales": scales})
    weights = zip(readout.attributes, readout.coefficients(), changed.slopes(), strict=False)
    return changed.model_copy(update={"mix": {name: weight / slope for name, weight, slope in weights}})


def _constant_direction(old: Floats, new: Floats) -> Floats:
    """Weights that give about 1 for any response's features: they stand in for a bias."""
    from sklearn.linear_model import RidgeCV

    both = np.concatenate([old, new])
    strengths = np.square(both).sum(1).mean() * np.logspace(-4, 0, 9)
    ridge: Any = RidgeCV(strengths, fit_intercept=False).fit(both, np.ones(len(both)))
    return np.asarray(ridge.coef_ / (old @ ridge.coef_).mean())


def _compared(
    anchor: Anchor, store: Store, before: Floats, now: Floats, readout: Readout
) -> tuple[list[Finding], bool]:
    """A finding on the judgments on which the model lost most, and whether it holds up there."""
    measured = []
    for own, earlier in zip(*(judgment_sets(store, each, readout) for each in (now, before)), strict=True):
        figure, lead = own.against(earlier)
        if lead.is_measured:
            measured.append((own.subject, figure, lead))
    if not (anchor.is_hold_out and measured):
        return [Finding("note", "There is no earlier hold-out to show whether the model got worse.")], False
    subject, figure, lead = min(measured, key=lambda each: each[2].high)
    metric = subject.metric
    name = f"{subject.attribute} {metric.name}".lstrip()
    evidence = (
        f"{name} went from {metric.show(figure.baseline)} to {metric.show(figure.value)} "
        f"(95% interval of the change {lead.span(metric.show_lead)})."
    )
    where = "the earlier run's hold-out"
    if anchor.was_trained_on:
        where = "earlier data that it was trained on"
        evidence += " This shows only what it remembers."
    if lead.high < 0:
        advice = "Unless that is meant, train on the earlier data too."
        return [Finding("warning", f"It got worse on {where}: {evidence} {advice}")], False
    # On a few rows, even chance is not clearly worse.
    return [Finding("note", f"It is not clearly worse on {where}: {evidence}")], figure.low > metric.chance
