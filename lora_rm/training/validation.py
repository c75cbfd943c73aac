"""Evaluation during training: when it happens, what it measures, and which weights are the best."""

import itertools
import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from lora_rm.artifacts.readout import Readout
from lora_rm.config.schema import Config
from lora_rm.config.train import TrainSettings
from lora_rm.data.examples import Indices, Mask, positions_in
from lora_rm.data.store import PreparedData, Store
from lora_rm.errors import ConfigError, suggest
from lora_rm.evaluation.figures import measure_set
from lora_rm.evaluation.sets import JudgmentSet, all_pairs, judgment_sets
from lora_rm.figures import PAIRS, Json
from lora_rm.losses import Targets
from lora_rm.metrics import mean
from lora_rm.model.head import Head
from lora_rm.training.checkpoint import Evaluation, RunState, Tensors
from lora_rm.training.cross_fitting import CrossFitting
from lora_rm.training.forward import Features, Forward
from lora_rm.training.hardening import Hardening
from lora_rm.training.optimizer import Schedule, copy_weights
from lora_rm.training.step_edits import has_step_edits

_MOST_EVALUATIONS = 10
_FEWEST_TO_TELL = 50
# Where the steps harden the model, the fitted head is kept only if it beats them by this much.
_WORTH_OF_EDITS = 0.15
_SHARE_OF_TRAINING_TIME = 0.1
_STEP_COST_IN_FORWARD_PASSES = 2.5
TRIAL_SHARE = 1 / 2
"""Of a run whose length was left open: the adapters get this long to beat what they started from."""


def check_validation(settings: TrainSettings, store: Store | None) -> None:
    if store is None:
        for key in ("early_stopping", "best_source"):
            if getattr(settings, key):
                raise ConfigError(f"train.{key} needs held-out data. Give --eval-data or data.eval_fraction.")
    elif (name := settings.best_source) and name not in (names := list(store.by_source())):
        raise ConfigError(
            f"train.best_source={name!r} is not a held-out source.{suggest(name, names)} "
            f"They are: {', '.join(names)}."
        )


def _judged(evaluation: Json, settings: TrainSettings) -> list[Json]:
    sources = evaluation["sources"]
    return [sources[settings.best_source]] if settings.best_source else list(sources.values())


def selection_loss(evaluation: Json, settings: TrainSettings) -> float:
    """Sources count equally, so a large one cannot hide a small one's decline."""
    judged = _judged(evaluation, settings)
    # By the plain loss alone, the weights that the length penalty has moved least would win.
    return math.fsum(figures["loss"] + figures.get("length_penalty", 0) for figures in judged) / len(judged)


def selection_key(evaluation: Json, settings: TrainSettings) -> tuple[float, float]:
    """Lower is better."""
    loss, judged = selection_loss(evaluation, settings), _judged(evaluation, settings)
    accuracies = [value for figures in judged for value in _accuracies(figures) if value is not None]
    if settings.best_by == "accuracy" and accuracies:
        return -math.fsum(accuracies) / len(accuracies), loss
    return loss, 0.0


def _accuracies(source: Json) -> list[float | None]:
    """For labels, their AUC or Spearman correlation stands for accuracy."""
    return [each[each["metric"]] for each in source.get("labels", ())] or [source["accuracy"]]


def _outputs(values: Tensor, readout: Readout) -> Tensor:
    return values[:, 1:] if readout.attributes else values


class Validator:
    """Measures the held-out data, and holds the best weights so far with the rewards that they gave."""

    def __init__(self, config: Config, data: PreparedData, schedule: Schedule) -> None:
        self._features: Tensor | None = None
        self._unseen_change: Tensor | None = None
        self._hardening_change = torch.zeros(())
        self.best_weights: Tensors = {}
        self.best_values: Tensor | None = None
        self._store, self._is_cross_validated, self._schedule = data.eval, data.is_cross_validated, schedule
        self._settings, self._length_penalty = config.train, config.loss.length_penalty
        self._cross_fitting = CrossFitting(data.eval, config.train.best_source)
        self._has_step_edits = has_step_edits(config)
        self.evaluations = 0
        if data.eval and schedule.total_steps:
            self.evaluations = self._count_evaluations(data.train, data.eval)

    def _count_evaluations(self, train: Store, held_out: Store) -> int:
        """From counts of tokens, not from clocks, so that a run can be repeated."""
        sample = [train.select(step.indices) for step in itertools.islice(self._schedule.first_epoch(), 8)]
        tokens = sum(int(train.lengths[step.response_ids()].sum()) for step in sample) / len(sample)
        training = self._schedule.total_steps * tokens * _STEP_COST_IN_FORWARD_PASSES
        affordable = int(training * _SHARE_OF_TRAINING_TIME / int(held_out.lengths.sum()))
        # Evaluate often enough that early stopping can trigger before the last step.
        needed = 3 * (self._settings.early_stopping + 1) if self._settings.early_stopping else 1
        if self._settings.is_open_ended:
            needed = max(needed, round(1 / TRIAL_SHARE))
        return max(min(affordable, _MOST_EVALUATIONS), needed)

    def is_due(self, state: RunState) -> bool:
        if not (self.evaluations and state.step) or (state.latest and state.latest["step"] == state.step):
            return False
        if state.ended_by:
            return True
        if self._settings.eval_every:
            return state.step % self._settings.eval_every == 0
        previous = state.evaluations[-1] if state.evaluations else Evaluation({}, False, 0.0, 0.0)
        last, now = (int(share * self.evaluations + 1e-9) for share in (previous.progress, state.progress))
        # A deadline can cut a run to a small part of the steps that the count was made for.
        trained_since = state.totals.step_seconds - previous.step_seconds
        is_costly = state.totals.last_eval_seconds > _SHARE_OF_TRAINING_TIME * trained_since
        is_hurried = self._schedule.steps_left(state) < self._schedule.total_steps - state.step
        return now > last and not (is_hurried and is_costly)

    def values(self, forward: Forward, readout: Readout) -> Tensor:
        """(held-out response ids, columns): the reward, then each attribute's raw output."""
        assert self._store is not None
        if not self._schedule.total_steps:
            self.keep_features(forward)
        if self._features is None:
            ids = self._store.by_prompt().response_ids()
            outputs = forward.outputs(self._store, ids, "Evaluating")[np.argsort(ids)]
        else:
            outputs = forward.model.head.outputs_on_host(self._features)
        return torch.from_numpy(readout.values(outputs.double().numpy())).float()

    def keep_features(self, forward: Forward) -> None:
        """For when only the head's last layer will change. The backbone is then not run again."""
        if self._store and self._features is None:
            ids = self._store.by_prompt().response_ids()
            self._features = forward.features(self._store, ids, "Evaluating")[np.argsort(ids)]

    def cross_validate(self, train: Store, features: Features, unseen_change: Features) -> None:
        """Where the data is the training data: take its features, and what heads that never saw it give."""
        ids = self._ids_in(train)
        self._features, self._unseen_change = features[ids], unseen_change[ids]

    def pick_share(self, head: Head, train: Store, hardening: Hardening) -> float:
        """How much of the change to take. Each half's figures then get what the other half would take."""
        if self._store is None or self._features is None:
            return hardening.shares[-1]
        store, outputs = self._store, head.outputs_on_host(self._features)
        # The labels' scales follow the mean.
        moves = (self._features - self._features.mean(0)) @ hardening.change.T
        unseen = torch.zeros_like(moves)
        if self._unseen_change is not None:
            ids, outputs = self._ids_in(train), outputs + self._unseen_change
            is_known = np.isin(ids, hardening.unseen_change.ids)
            unseen[torch.from_numpy(is_known)] = hardening.unseen_change[ids[is_known]]
        moves += unseen

        def loss(part: Store, share: float) -> float:
            values = torch.from_numpy(head.readout.values((outputs + share * moves).double().numpy()))
            return selection_loss(self.figures(values.float(), head.readout, store=part), self._settings)

        def picked_on(part: Store) -> float:
            if len(store.examples()) < _FEWEST_TO_TELL:
                return hardening.shares[-1]
            before = loss(part, 0)
            return hardening.share_for(lambda share: loss(part, share) - before)

        share = picked_on(store)
        self._hardening_change = share * unseen
        for own, other in self._cross_fitting.crossed():
            ids = own.response_ids()
            self._hardening_change[ids] = (share * unseen + (picked_on(other) - share) * moves)[ids]
        return share

    def _ids_in(self, train: Store) -> Indices:
        assert self._store is not None
        return positions_in(train.responses["hash"], self._store.responses["hash"])

    def correction(self, values: Tensor, readout: Readout) -> Tensor:
        """What to add to the outputs behind a result's `values`, so that their labels had no say in them."""
        if self._unseen_change is not None:
            return self._unseen_change + self._hardening_change
        best = values if self.best_values is None else self.best_values
        picked = self._cross_fitting.correction(_outputs(best, readout), _outputs(values, readout))
        return picked + self._hardening_change

    def figures(
        self, values: Tensor, readout: Readout, *, unseen: Mask | None = None, store: Store | None = None
    ) -> Json:
        """As the log and the summary hold them: for all the held-out data and, under `sources`, for each.

        `unseen` is given for a run's result, and marks the judgments whose prompt was not trained on. Unless
        that is all, they get figures of their own. A result has intervals, and no length penalty.
        """
        store = store or self._store
        assert store is not None
        table, is_result = values.double().numpy(), unseen is not None

        def stored(judged: JudgmentSet[Store]) -> Json:
            if is_result:
                return measure_set(replace(judged, is_cross_validated=self._is_cross_validated)).whole_json()
            return judged.agreement(intervals=False).to_json(intervals=False)

        def entries(part: Store) -> list[Json]:
            sets = [each for each in judgment_sets(part, table, readout) if each.subject != PAIRS]
            return [each.subject.to_json() | stored(each) for each in sets]

        def of(part: Store, labels: list[Json]) -> Json:
            pairs = all_pairs(part, table)
            is_implied, figures = pairs.examples.is_implied, stored(pairs)
            if self._length_penalty and not is_result and len(pairs.examples):
                targets = Targets.of(pairs.examples, np.arange(len(table)), part.response_lengths)
                figures["length_penalty"] = self._length_penalty * targets.mean_length_penalty(values[:, 0])
            if not labels:
                return figures
            figures |= {"implied_comparisons": int(is_implied.sum()), "labels": labels}
            if is_implied.any() and not is_implied.all():
                figures["direct"] = stored(pairs.select(~is_implied))
            compared = [] if is_implied.all() else [figures["loss"]]
            return figures | {"loss": mean([*compared, *(each["loss"] for each in labels)])}

        labels = entries(store)
        figures = {
            **of(store, labels),
            "reward_mean": float(values[:, 0].double().mean()),
            "reward_std": float(values[:, 0].double().std(correction=0)),
            "sources": {
                name: of(part, [each for each in labels if each["source"] == name])
                for name, part in store.by_source().items()
            },
        }
        if unseen is not None and not unseen.all():
            figures["unseen"] = of(store.select(unseen), entries(store.select(unseen)))
        return figures

    def is_better(self, new: Json, best: Json | None) -> bool:
        if new["loss"] is None:
            return False
        if best is None or self._settings.best_by == "last":
            return True
        return self._key(new, new["stage"]) < self._key(best, best.get("stage"))

    def _key(self, figures: Json, stage: str | None) -> tuple[float, float]:
        first, second = selection_key(figures, self._settings)
        return first + _WORTH_OF_EDITS * (stage == "warm_start" and self._has_step_edits), second

    def offer_to_halves(self, values: Tensor, readout: Readout, stage: str | None) -> None:
        def key_on(half: Store) -> tuple[float, float]:
            return self._key(self.figures(values, readout, store=half), stage)

        if self._settings.best_by != "last" and values.isfinite().all():
            self._cross_fitting.offer(_outputs(values, readout), key_on)

    def keep_best(self, parameters: Mapping[str, Tensor], values: Tensor) -> None:
        self.best_weights, self.best_values = copy_weights(parameters), values

    def tensors(self) -> dict[str, Tensors]:
        held_out = {} if self.best_values is None else {"rewards": self.best_values.squeeze(1)}
        return {"best": self.best_weights, "held_out": held_out, "halves": self._cross_fitting.picked}

    def restore(self, tensors: dict[str, Tensors]) -> None:
        self.best_weights, self._cross_fitting.picked = tensors.get("best", {}), tensors.get("halves", {})
        if (values := tensors.get("held_out", {}).get("rewards")) is not None:
            self.best_values = values.reshape(len(values), -1)
