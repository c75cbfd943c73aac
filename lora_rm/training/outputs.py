"""What a run leaves behind: the adapter, the summary and the report, each with the verdict."""

import logging
import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError
from torch import Tensor

from lora_rm.artifacts.card import spare_edited_card, write_card
from lora_rm.artifacts.corrections import write_corrections
from lora_rm.artifacts.manifest import read_manifest
from lora_rm.artifacts.public import numbered_sources, public_info
from lora_rm.artifacts.readout import Readout, short_names
from lora_rm.artifacts.run_folder import ADAPTER, SUMMARY, active_folder, read_trained_prompts
from lora_rm.config.schema import Config
from lora_rm.data.examples import Floats, Indices, Kind, Mask, TextExamples
from lora_rm.data.store import PreparedData, Store
from lora_rm.errors import InputError, TrainingError, VerificationError
from lora_rm.evaluation.assessment import Assessment
from lora_rm.evaluation.examination import examine, probe
from lora_rm.evaluation.figures import ModelFigures, measure_model
from lora_rm.evaluation.hacking import Probe, on_the_reward
from lora_rm.evaluation.report.html import write_training_report
from lora_rm.evaluation.request import read_attacks
from lora_rm.evaluation.verdict import KEEPS_EARLIER_PASS, RunFacts, judge
from lora_rm.figures import Finding, Json
from lora_rm.files import atomic_folder, without_nan, write_json
from lora_rm.metrics import fit_logistic, fit_temperature
from lora_rm.model.device import dtype_name
from lora_rm.model.inference import compute_finite_values
from lora_rm.model.reward_model import RewardModel
from lora_rm.model.saving import save_adapter
from lora_rm.records import Conversation
from lora_rm.training.anchor import anchored
from lora_rm.training.checkpoint import RunState, Tensors
from lora_rm.training.closing import log_warnings
from lora_rm.training.distributed import Processes
from lora_rm.training.folder import mark_unfinished
from lora_rm.training.forward import Forward
from lora_rm.training.objective import Objective
from lora_rm.training.optimizer import using_weights
from lora_rm.training.origin import Origin
from lora_rm.training.resume import fixed_settings
from lora_rm.training.settings import trains_backbone
from lora_rm.training.validation import Validator

logger = logging.getLogger(__name__)

_FEWEST_OF_A_CLASS = 10
_FEWEST_TO_REFIT = 100
_RECORDS_TO_PROBE = 1000


@dataclass
class Outputs:
    """It reads the run's state and changes none of it. Every process calls it, and the first writes."""

    config: Config
    processes: Processes
    data: PreparedData
    model: RewardModel
    state: RunState
    origin: Origin
    validator: Validator
    objective: Objective
    _findings: list[Finding] = field(default_factory=list)
    _keeps_earlier_pass: bool = False
    _values: Tensor | None = None
    """The result's held-out values, as they are published."""
    _correction: Floats | None = None

    def use_readout(self, weights: Mapping[str, Tensor]) -> Readout:
        """Have the model read its outputs as it does with these weights, the objective's among them."""
        self.model.head.readout = self.objective.readout(weights)
        return self.model.head.readout

    def _settle(self, weights: Tensors, *, roughly: bool) -> tuple[Tensors, Tensor | None]:
        """The weights to write, with the held-out values to publish. The model is given their readout."""
        readout, origin = self.use_readout({**self.objective.parameters, **weights}), self.origin
        store, values = self.data.eval, self.validator.best_values
        forward = Forward(self.model, self.processes, self.state.memory.token_budget)
        if origin.anchor and origin.earlier_readout:
            with using_weights(self.model.trained_parameters(), weights):
                kept = anchored(
                    forward, origin.anchor, self.data.train, readout, origin.earlier_readout, roughly=roughly
                )
            weights, readout, self._findings = weights | kept.head, kept.readout, kept.findings
            self._keeps_earlier_pass = kept.holds_up and origin.earlier_passed
        if self.data.is_cross_validated or (values is not None and (self.state.hardening or origin.anchor)):
            with using_weights(self.model.trained_parameters(), weights):
                values = self.validator.values(forward, readout)
        if store and values is not None:
            self._correction = self.validator.correction(values, readout).double().numpy()
            values = values + torch.from_numpy(readout.values(self._correction)).float()
            readout = _calibrated(readout, store.select(self._unseen(store)), values[:, 0].double().numpy())
        self.model.head.readout = readout
        return weights, values

    def check_result(self) -> None:
        if self.data.eval and self.validator.best_values is None and not self.data.is_cross_validated:
            raise TrainingError(
                "The held-out rewards were never finite, so there is no result. "
                "Lower train.learning_rate, or set model.dtype=float32."
            )

    def write_adapter(self, weights: Tensors) -> Tensors:
        """Write the model with these weights laid over its own. Return them as they were written."""
        weights, values = self._settle(weights, roughly=False)
        self._values = values
        self.processes.from_main(lambda: self._write_adapter(weights, values, unfinished=False))
        return weights

    def write_adapter_so_far(self, weights: Tensors) -> None:
        """Leave a model to use, should the run go no further. One from a later step stays."""
        step = self._step_of_result

        def write() -> None:
            with suppress(InputError):
                if read_manifest(self._folder / ADAPTER).info.get("step", -1) >= step:
                    return
            mark_unfinished(self._folder)
            try:
                self._write_adapter(weights, values, unfinished=True)
            except VerificationError:
                logger.warning("No adapter is written at step %d: its rewards are not finite.", step)

        if step or self.state.best:
            weights, values = self._settle(weights, roughly=True)
            self.processes.from_main(write)

    def write_summary_and_report(self) -> Json:
        def write() -> Json:
            verdict = self._verdict(short_names(self._source_names))
            summary = self._summary(verdict)
            log_warnings(summary)
            store, values = self.data.eval, self._values
            sides: Any = values.double().numpy()[store.sides] if store and values is not None else []
            self._write_corrections()
            records, readout = self.data.eval_records(), self.model.head.readout
            write_training_report(self._folder, records, sides, readout, self._figures, verdict)
            write_json(self._folder / SUMMARY, summary)  # Last, since it marks the run as finished.
            return summary

        return self.processes.from_main(write)

    def _write_corrections(self) -> None:
        """So that `evaluate` gives the run's own figures on its hold-out."""
        store, changes = self.data.eval, self._correction
        if store and changes is not None and changes.any():
            text = TextExamples(store.records(), store.attributes)
            by_text = np.zeros((len(text.conversations), changes.shape[1]))
            by_text[text.sides] = changes[store.sides]
            is_cross_validated = self.data.is_cross_validated
            write_corrections(
                self._folder, text.conversations, by_text, is_cross_validated=is_cross_validated
            )

    @property
    def _folder(self) -> Path:
        return active_folder(Path(str(self.config.output)))

    @property
    def _step_of_result(self) -> int:
        return int(self.state.best["step"]) if self.state.best else self.state.step

    @property
    def _source_names(self) -> list[str]:
        return list(self.data.eval.by_source()) if self.data.eval else []

    def _trained_prompts(self) -> Indices:
        """Those of this run, and of the one that it began with. Cross-validated values have seen none."""
        if self.data.is_cross_validated:
            return np.empty(0, np.int64)
        trained = read_trained_prompts(self._folder)
        return self.data.train_prompt_keys if trained is None else trained

    def _unseen(self, store: Store) -> Mask:
        return ~store.seen_in(self._trained_prompts())

    def _held_out(self, rewards: Tensor | None) -> Json | None:
        store = self.data.eval
        if store is None or rewards is None:
            return None
        figures = self.validator.figures(rewards, self.model.head.readout, unseen=self._unseen(store))
        return dict(without_nan(figures))

    def _temperature(self, store: Store, values: Tensor) -> float | None:
        # Fitted to prompts that were trained on, it would make the model overconfident.
        pairs = store.select(self._unseen(store)).pairs() or store.pairs()
        if len(pairs) < _FEWEST_TO_REFIT and "temperature" in self.origin.earlier_figures:
            return self.origin.earlier_figures["temperature"]
        return fit_temperature(pairs.gaps(values[:, 0].numpy()), pairs.value) if pairs else None

    @cached_property
    def _figures(self) -> ModelFigures | None:
        """Of the result, so only for a run that has ended."""
        store, values = self.data.eval, self._values
        if store is None or values is None:
            return None
        figures = measure_model(
            store,
            values.double().numpy(),
            self.model.head.readout,
            trained=self._trained_prompts(),
            temperature=self._temperature(store, values) or 1.0,
            is_cross_validated=self.data.is_cross_validated,
        )
        sides, model = values.double().numpy()[store.sides], self.model
        held_out = Assessment.of_run(self._folder, self.data.eval_records(), sides, model.head.readout)
        attacks = read_attacks(self.config.train.attacks)
        return examine(figures, held_out, self._rewards, model.encoder.markers.between, attacks)

    @cached_property
    def _probes_without_hold_out(self) -> dict[str, Probe]:
        if self._figures:
            return {}
        train, model = self.data.train, self.model
        sample = TextExamples(islice(train.records(), _RECORDS_TO_PROBE), train.attributes)
        data, attacks = on_the_reward(sample, model.head.readout)[0], read_attacks(self.config.train.attacks)
        return probe(data, self._rewards, model.encoder.markers.between, attacks)

    def _rewards(self, conversations: Sequence[Conversation]) -> Floats:
        """In this process alone, with the weights that are in the model."""
        encoded = self.model.encoder.encode(conversations, self.config.data.max_length)
        return compute_finite_values(self.model, encoded, self.state.memory.token_budget)[:, 0]

    def _verdict(self, source_names: Mapping[str, str], *, public: bool = False) -> list[Finding]:
        state, train = self.state, self.config.train
        unbeaten_start = None
        if state.best and state.best["step"] == 0 and state.step and trains_backbone(self.model):
            unbeaten_start = "the fitted head" if state.warm_start else "the model that the run started from"
        # A resumed update has only its anchor to show for its trained head.
        is_new_head = not (self.model.has_stored_head or self.origin.anchor)
        facts = RunFacts(
            steps=state.step,
            skipped_steps=state.totals.skipped_steps,
            seconds=state.totals.seconds,
            max_time=train.max_time,
            has_unknown_prompts=self.origin.has_unknown_prompts,
            unbeaten_start=unbeaten_start,
            is_cross_validated=self.data.is_cross_validated,
            last_comparisons=self._last_steps()[1:],
            judges=self.data.train.judges(),
            since_earlier=self._findings,
            had_nothing_to_learn=is_new_head and not _prefers_any(self.data.train),
            probes=self._probes_without_hold_out,
        )
        return judge(
            self._figures,
            facts,
            lambda name: source_names.get(name, "other sources"),
            public=public,
            hardened=bool(train.hardening),
            keeps_earlier_pass=self._keeps_earlier_pass,
        )

    def _write_adapter(self, weights: Tensors, rewards: Tensor | None, *, unfinished: bool) -> None:
        store, figures = self.data.eval, self._held_out(rewards)
        recorded = {
            "data": self.data.counts(),
            "data_fingerprint": self.origin.data_fingerprint,
            "has_unknown_prompts": self.origin.has_unknown_prompts,
            "metrics": figures,
            "settings": fixed_settings(self.config),
            "step": self._step_of_result,
            "unfinished": unfinished,
        }
        info = public_info(recorded)
        if self._keeps_earlier_pass:
            info[KEEPS_EARLIER_PASS] = True
        if not unfinished:
            with using_weights(self.model.trained_parameters(), weights):  # The probes score with them.
                verdict = self._verdict(numbered_sources(self._source_names), public=True)
            info["verdict"] = list(map(asdict, verdict))
        fields: dict[str, Any] = {"info": info}
        if store and figures and rewards is not None:
            fields |= {"reward_mean": figures["reward_mean"], "reward_std": figures["reward_std"] or None}
        fields |= self.origin.earlier_figures  # The rewards are on the earlier scale.
        if store and rewards is not None and (temperature := self._temperature(store, rewards)):
            fields["temperature"] = temperature
        path = self._folder / ADAPTER
        try:
            with using_weights(self.model.trained_parameters(), weights), atomic_folder(path) as scratch:
                write_card(scratch, save_adapter(self.model.eval(), scratch, **fields))
                spare_edited_card(scratch, path)
        except (OSError, SafetensorError) as error:
            raise TrainingError(
                f"Cannot write {path}: {error}. Once that is put right, go on with --resume."
            ) from error

    def _summary(self, verdict: list[Finding]) -> Json:
        state, held_out = self.state, self._held_out(self._values)
        train_seconds = state.totals.warm_start_seconds + state.totals.step_seconds
        recent, correct, decided = self._last_steps()
        return {
            "steps": state.step,
            "epochs": state.epoch,
            "ended_by": state.ended_by,
            "skipped_steps": state.totals.skipped_steps,
            "best_step": self._step_of_result,
            "eval": held_out,
            "initial_eval": state.initial,
            "train": {
                "loss": sum(step[0] for step in recent) / len(recent) if recent else None,
                "accuracy": correct / decided if decided else None,
            },
            "warm_start": without_nan(state.warm_start),
            "hardening": without_nan(state.hardening),
            "data": self.data.counts(),
            "data_fingerprint": self.origin.data_fingerprint,
            "comparisons_trained": state.totals.comparisons,
            "tokens_computed": state.totals.tokens,
            "train_seconds": train_seconds,
            "warm_start_seconds": state.totals.warm_start_seconds,
            "eval_seconds": state.totals.eval_seconds,
            "total_seconds": state.totals.seconds,
            "comparisons_per_second": state.totals.comparisons / train_seconds if train_seconds else 0.0,
            "peak_memory_bytes": state.totals.peak_memory_bytes,
            "device": str(self.model.device),
            "dtype": dtype_name(self.model.dtype),
            "processes": self.processes.size,
            "token_budget": state.memory.token_budget,
            "checkpoint_blocks": state.memory.checkpoint_blocks,
            "verdict": list(map(asdict, verdict)),
            "warnings": [each.text for each in verdict if each.level in ("warning", "bad")],
        }

    def _last_steps(self) -> tuple[list[tuple[float, float, int]], float, int]:
        """The last quarter of a short run, with its comparisons that were right and that were not ties."""
        recent = self.state.totals.recent[-math.ceil(self.state.step / 4) :]
        if self.data.train.is_label.all():  # Labels imply comparisons only on the prompts that repeat.
            return recent, 0, 0
        return recent, sum(step[1] for step in recent), sum(step[2] for step in recent)


def _prefers_any(store: Store) -> bool:
    """Whether a comparison is not a tie, or some labels of one kind differ."""
    return any(
        each.judgments.decided.any() if each.kind == Kind.COMPARISON else np.ptp(each.judgments.value) > 0
        for each in store.questions()
    )


def _calibrated(readout: Readout, held_out: Store, rewards: Floats) -> Readout:
    """A model is surer of what it trained on, so probabilities are refitted where enough is held out."""
    scales, labels = [], held_out.labels()
    for scale in readout.scales:
        if scale.kind == "good_bad" and not scale.attribute:
            good_or_bad = labels.select(labels.kind == Kind.GOOD_BAD)
            own = good_or_bad.by_source().get(scale.source)
            # Data in data.eval has a name of its own, and stands for the source that is reported.
            if own is None and scale == readout.scale_of("", "good_bad"):
                own = good_or_bad
            if own and min(own.value.sum(), (1 - own.value).sum()) >= _FEWEST_OF_A_CLASS:
                offset, slope = fit_logistic(rewards[own.response], own.value)
                scale = scale.model_copy(update={"offset": offset, "slope": slope})
        scales.append(scale)
    return readout.model_copy(update={"scales": scales})
