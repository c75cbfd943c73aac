"""The training loop. Between two steps, `RunState` and the saved tensors alone say what comes next."""

import logging
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

from lora_rm.artifacts.run_folder import CHECKPOINTS, active_folder
from lora_rm.batching.schedule import Step
from lora_rm.config.schema import Config
from lora_rm.data.store import PreparedData
from lora_rm.errors import ConfigError, TrainingError
from lora_rm.files import without_nan
from lora_rm.model.device import dtype_name
from lora_rm.model.overflow import overflow_advice
from lora_rm.training.checkpoint import Checkpoint, Evaluation, Tensors, save_checkpoint
from lora_rm.training.events import StopSignalled
from lora_rm.training.folder import MetricsLog
from lora_rm.training.forward import Features
from lora_rm.training.hardening import harden
from lora_rm.training.head_scale import best_factor, can_fit_scale, scaled, starting_factor
from lora_rm.training.monitor import Monitor
from lora_rm.training.objective import Objective
from lora_rm.training.optimizer import Schedule, peak_rate, set_weights, using_weights
from lora_rm.training.origin import Origin
from lora_rm.training.outputs import Outputs
from lora_rm.training.resume import how_to_resume, how_to_train_again
from lora_rm.training.step import Stepper
from lora_rm.training.step_edits import step_edits
from lora_rm.training.validation import TRIAL_SHARE, Validator, selection_loss
from lora_rm.training.warm_start import WarmStart

logger = logging.getLogger(__name__)

_SAVE_SECONDS = 600
_MOST_SKIPPED_IN_A_ROW = 5
_RECENT_STEPS = 50
_GAIN_OF_CLEAR_LABELS = 0.25


class Trainer:
    def __init__(
        self, config: Config, origin: Origin, data: PreparedData, objective: Objective, monitor: Monitor
    ) -> None:
        model, processes, state = monitor.model, monitor.processes, monitor.state
        self.config, self.data, self.model, self.monitor, self.state = config, data, model, monitor, state
        self.folder = active_folder(Path(str(config.output)))
        self.schedule = Schedule(config, data.train)
        self.stepper = Stepper(
            model,
            data.train,
            config,
            token_budget=state.memory.token_budget,
            checkpoint_blocks=state.memory.checkpoint_blocks,
            processes=processes,
            objective=objective,
            edits=step_edits(model, data.train, config, origin.earlier_readout),
        )
        self.validator = Validator(config, data, self.schedule)
        self.outputs = Outputs(config, processes, data, model, state, origin, self.validator, objective)
        self.log = MetricsLog()
        self._features: Features | None = None
        """The warm start's, in a run without steps."""
        self._starting_factor = starting_factor(model, objective, config, data, self.schedule.total_steps)
        self._skipped_in_a_row = 0

    def run(self, start: WarmStart | None = None) -> dict[str, Any]:
        """Train to the end, from the warm start or else from what `restore` took. Return the summary."""
        state, processes = self.state, self.monitor.processes
        with self.log.open(self.folder, self.config, state.metrics_bytes, processes.is_main):
            if start:
                self._begin(start)
            if not self.schedule.total_steps:  # There is no progress to save.
                state.ended_by, state.progress = "schedule", 1.0
                return self._finish()
            try:
                self._measure_best_again()
                self._loop()
                if state.totals.skipped_steps == state.step:
                    raise self._diverged()
                self.save(with_adapter=False)
                return self._finish()
            except StopSignalled:
                self.save()
                raise TrainingError(
                    f"Stopped and saved at step {state.step} of {self.schedule.total_steps}. "
                    + how_to_resume(self.config, processes.size)
                ) from None

    def _loop(self) -> None:
        state, every = self.state, self.config.train.save_every
        saved_at = self.monitor.seconds()
        self._evaluate_if_due()  # A run that was stopped right after a step may still owe it.
        for step in self.stepper.ahead(self.schedule.remaining_steps(state, self.monitor.processes)):
            self._take_step(step)
            self._evaluate_if_due()
            if state.ended_by:
                break
            if state.step % every == 0 if every else state.totals.seconds - saved_at >= _SAVE_SECONDS:
                self.save()
                saved_at = state.totals.seconds

    def _begin(self, start: WarmStart) -> None:
        """Evaluate what the steps start from, unless that is a random head."""
        self.state.warm_start, has_steps = start.fit, bool(self.schedule.total_steps)
        if not has_steps:
            self._features = start.features
        if self.data.is_cross_validated and start.features and start.unseen_outputs:
            change = start.unseen_outputs.values - self.model.head.outputs_on_host(start.features.values)
            self.validator.cross_validate(
                self.data.train, start.features, Features(start.features.ids, change)
            )
        elif start.fit or self.model.has_stored_head:
            # Weights that the user's own loss never touched are not the model that was asked for.
            may_win = not (callable(self.config.loss.kind) and has_steps)
            self._evaluate("warm_start" if start.fit else "initial", competes=may_win)
        if start.fit and has_steps:
            set_weights(self.stepper.parameters, self._scaled(self._starting_factor))
            self.save()

    def restore(self, tensors: dict[str, Tensors]) -> None:
        """Take over what `save` wrote."""
        if differing := sorted(tensors["weights"].keys() ^ self.stepper.parameters.keys()):
            raise ConfigError(
                f"Cannot resume {self.folder}: it trained other layers, such as {differing[0]}. "
                "Give the freeze.policy that it began with."
            )
        self.stepper.restore(tensors, self.state.memory)
        if self.data.eval:
            self.validator.restore(tensors)
        else:
            self.state.evaluations.clear()
        tensors.clear()

    def _measure_best_again(self) -> None:
        """For a checkpoint that holds the best weights without their held-out rewards."""
        validator, best = self.validator, self.state.best
        if best and validator.best_values is None:
            with using_weights(self.stepper.parameters, validator.best_weights):
                readout = self.outputs.use_readout(self.stepper.parameters)
                validator.best_values = validator.values(self.monitor.forward(), readout)
            best.update(without_nan(validator.figures(validator.best_values, readout)))
            validator.offer_to_halves(validator.best_values, readout, best.get("stage"))

    def _take_step(self, step: Step) -> None:
        state, totals, settings = self.state, self.state.totals, self.config.train
        started = self.monitor.seconds()
        progress, rate_factor = self.schedule.next_step(state)
        self.model.thaw(state.progress)
        result = self.stepper.run(step, rate_factor)

        state.step, state.epoch, state.progress = step.number, step.epoch, progress
        if progress == 1:
            state.ended_by = "schedule" if state.step >= self.schedule.total_steps else "max_time"
        self.stepper.record(state.memory)
        totals.tokens += result.tokens
        totals.comparisons += step.total_comparisons
        if result.skipped:
            logger.warning("Step %d was skipped: its loss or gradient is not finite.", step.number)
            totals.skipped_steps += 1
            self._skipped_in_a_row += 1
        else:
            self._skipped_in_a_row = 0
            totals.recent = [*totals.recent, (result.loss, result.correct, result.decided)][-_RECENT_STEPS:]
        seconds = self.monitor.seconds() - started
        totals.step_seconds += seconds

        figures = {
            **result.figures(),
            "learning_rate": peak_rate(settings) * rate_factor,
            "comparisons": step.total_comparisons,
            "step_seconds": seconds,
            "progress": progress,
            "peak_memory_bytes": totals.peak_memory_bytes,
        }
        line = self._line("train", figures)
        if state.step % settings.log_every == 0 or result.skipped or progress == 1:
            self.log.write(line)
        self.monitor.emit("step", line)
        if self._skipped_in_a_row >= _MOST_SKIPPED_IN_A_ROW:
            raise self._diverged()

    def _evaluate_if_due(self) -> None:
        state = self.state
        self.monitor.act_on_requests()
        if not self.validator.is_due(state):
            return
        self._evaluate("training")
        if not state.ended_by and not state.has_patience(self.config.train.early_stopping):
            state.ended_by = "early_stopping"
            patience = self.config.train.early_stopping
            logger.info("Stopping early at step %d: no new best in %d evaluations.", state.step, patience)
        if not state.ended_by and self._has_failed_its_trial():
            state.ended_by = "no_gain"
        if state.best is state.latest and not state.ended_by:
            self.outputs.write_adapter_so_far(self._result)
        self.monitor.act_on_requests()

    def _has_failed_its_trial(self) -> bool:
        """On clear labels, or with edits, the adapters may pass the head only as the rate falls."""
        state = self.state
        if self.stepper.edits:
            return False
        is_noisy = state.warm_start and state.warm_start.get("gain", 0) < _GAIN_OF_CLEAR_LABELS
        is_due = self.config.train.is_open_ended and state.progress >= TRIAL_SHARE - 1e-9
        return bool(is_noisy and is_due and state.best and not state.best["step"])

    def _evaluate(self, stage: str, *, competes: bool = True) -> None:
        """Measure the held-out data. If these weights compete and are the best so far, keep them."""
        if self.data.eval is None:
            return
        state, validator, started = self.state, self.validator, self.monitor.seconds()
        readout = self.outputs.use_readout(self.stepper.parameters)
        values = validator.values(self.monitor.forward(), readout)
        weights: Mapping[str, Tensor] = self.stepper.parameters
        described: dict[str, Any] = {"stage": stage}
        was_scaled_down = self._starting_factor < 1 or not self.model.head.is_linear
        if (
            stage == "training"
            and state.warm_start
            and was_scaled_down
            and can_fit_scale(self.config, self.data)
        ):
            factor = best_factor(partial(self._held_out_loss, values), len(self.data.eval.examples()))
            described["head_scale"] = factor
            weights, values = self._scaled(factor), values * factor
            readout = self.outputs.use_readout(weights)
        seconds = self.monitor.seconds() - started
        line = self._line("eval", described | validator.figures(values, readout))
        is_best = competes and validator.is_better(line, state.best)
        if is_best:
            validator.keep_best(weights, values)
        if competes:
            validator.offer_to_halves(values, readout, stage)
        state.totals.eval_seconds += seconds
        state.totals.last_eval_seconds = seconds
        state.evaluations.append(Evaluation(line, is_best, state.progress, state.totals.step_seconds))
        self.log.write(line)
        self.monitor.emit("eval", line)

    def save(self, *, with_adapter: bool = True) -> None:
        """Write a checkpoint, and a model to use should the run go no further."""
        self.stepper.record(self.state.memory)

        def write() -> None:
            self.state.metrics_bytes = self.log.size()
            tensors = {**self.stepper.tensors(), **self.validator.tensors()}
            save_checkpoint(self.folder / CHECKPOINTS, Checkpoint(self.state, tensors))

        self.monitor.processes.from_main(write)
        self.monitor.emit("save", {})
        if with_adapter:
            self.outputs.write_adapter_so_far(self._result)

    def _finish(self) -> dict[str, Any]:
        """Leave the result in the model and on the disk."""
        parameters = self.stepper.parameters
        with using_weights(parameters, self._result):
            self.outputs.use_readout(parameters)
            self.outputs.check_result()
            weights = self._result | self._hardened_head()
        set_weights(parameters, self.outputs.write_adapter(weights))
        self.monitor.seconds()
        return self.outputs.write_summary_and_report()

    def _hardened_head(self) -> Tensors:
        if not self.config.train.hardening:
            return {}
        head, train, started = self.model.head, self.data.train, self.monitor.seconds()
        forward = self.monitor.forward()
        self.validator.keep_features(forward)
        found = harden(forward, train, self.config, self._features)
        if found is None:
            return {}
        share = self.validator.pick_share(head, train, found)
        self.state.hardening = {**found.figures(share), "seconds": self.monitor.seconds() - started}
        offsets = self.stepper.objective.moved_offsets(share * found.moves.values, train, found.moves.ids)
        return {f"{head.layer_name}.weight": head.weight.detach().cpu() + share * found.change, **offsets}

    @property
    def _result(self) -> Tensors:
        """The weights that the run gives if it ends now. Empty where they are those in the model."""
        return self.validator.best_weights

    def _scaled(self, factor: float) -> Tensors:
        return scaled(self.stepper.parameters, self.model, self.stepper.objective, factor)

    def _held_out_loss(self, values: Tensor, factor: float) -> float:
        """With the head scaled by `factor`. Its outputs are linear in that, so nothing is computed again."""
        readout = self.stepper.objective.readout(self._scaled(factor))
        return selection_loss(self.validator.figures(values * factor, readout), self.config.train)

    def _line(self, split: str, figures: Mapping[str, Any]) -> dict[str, Any]:
        state = self.state
        place = {"step": state.step, "epoch": state.epoch, "seconds": round(state.totals.seconds, 3)}
        return dict(without_nan({**place, "split": split, **figures}))

    def _diverged(self) -> TrainingError:
        wider = ""
        if dtype_name(self.model.dtype) == "float16":
            wider = f" set {overflow_advice(self.model)}, since this backbone may overflow float16;"
        return TrainingError(
            f"The loss or the gradient was not finite in {self._skipped_in_a_row} steps in a row, up to step "
            f"{self.state.step}. To fix it:{wider} lower train.learning_rate from "
            f"{self.config.train.learning_rate:g}, and look for huge margins or weights in the data. "
            f"{how_to_train_again(self.folder)}"
        )
