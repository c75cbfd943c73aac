"""A run from its request to its summary: load, fit the head, resolve the settings, and train."""

import json
import logging
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from lora_rm.artifacts.adapter import read_adapter_tensors
from lora_rm.artifacts.locate import Location
from lora_rm.artifacts.manifest import find_manifest, read_manifest
from lora_rm.artifacts.readout import Readout
from lora_rm.artifacts.run_folder import ADAPTER, CHECKPOINTS, SUMMARY, active_folder, is_finished
from lora_rm.config.schema import Config
from lora_rm.data.run_columns import with_criteria
from lora_rm.data.splits import FEW_EXAMPLES, EarlierSplit
from lora_rm.data.store import PreparedData, prepare_data
from lora_rm.display import format_bytes
from lora_rm.errors import ConfigError, DataError, TrainingError
from lora_rm.files import read_json
from lora_rm.model.allocator import within_memory
from lora_rm.model.device import device_info, pick_device
from lora_rm.model.loading import fill_parameters, load_adapter_weights
from lora_rm.model.reward_model import RewardModel, build_model
from lora_rm.model.sft import with_sft_layout
from lora_rm.planning.plan import make_plan
from lora_rm.planning.result import Plan
from lora_rm.text.encoding import ConversationEncoder
from lora_rm.text.tokenizer import load_encoder
from lora_rm.training.checkpoint import Checkpoint, Memory, RunState, load_checkpoint
from lora_rm.training.closing import log_warnings
from lora_rm.training.distributed import Processes, join_processes
from lora_rm.training.events import Callback, StopSignalled
from lora_rm.training.folder import (
    begin_run,
    check_trackers,
    claim_folder,
    finish_replacing,
    new_folder_name,
    reopen_run,
)
from lora_rm.training.forward import Forward
from lora_rm.training.monitor import Monitor, clock
from lora_rm.training.objective import Objective
from lora_rm.training.optimizer import Schedule
from lora_rm.training.origin import Origin, inherit, read_origin
from lora_rm.training.progress import RunProgress
from lora_rm.training.request import check_complete, check_paths, holds_run
from lora_rm.training.resume import MEMORY_SETTINGS, check_settings, how_to_resume
from lora_rm.training.settings import may_skip_steps, resolve, with_length
from lora_rm.training.start_from import earlier_adapter, earlier_split, with_inherited_settings
from lora_rm.training.trainer import Trainer
from lora_rm.training.validation import check_validation
from lora_rm.training.warm_start import WarmStart, warm_start

logger = logging.getLogger(__name__)


def prepare_and_train(
    request: Config, callbacks: Sequence[Callback], *, resume: bool, overwrite: bool
) -> tuple[Path, dict[str, Any]]:
    """Return the run's folder and its summary."""
    began = clock()
    is_resumed = resume and holds_run(request)
    if not is_resumed:
        request = with_sft_layout(with_inherited_settings(request))
        if not request.train.start_from:
            request = request.changed(data=with_criteria(request.data))
    check_complete(request)
    check_trackers(request.train)
    Readout(attributes=request.data.attributes()).with_mix(request.model.mix)

    with ExitStack() as stack:
        processes = stack.enter_context(join_processes(pick_device(request.model)))
        stack.enter_context(within_memory(processes.device, request.model.memory))
        output = Path(request.output or processes.from_main(new_folder_name)).expanduser()
        claim = claim_folder(
            output, partial(check_paths, request, output, resume=resume, overwrite=overwrite)
        )
        processes.from_main(lambda: stack.enter_context(claim))
        folder = active_folder(output)

        origin, checkpoint, is_done = Origin(), None, False
        if is_resumed:
            origin, checkpoint, is_done = _find_progress(request, folder, processes)
        start_from = None
        if not (checkpoint or is_done):
            # Chosen again, since cross-validated figures must allow for the choice.
            request = request.changed(dict.fromkeys(origin.chosen))
            start_from = earlier_adapter(request)
        earlier_run = folder if is_resumed else start_from.run_folder if start_from else None

        # Cheap checks come first, and nothing in the folder is touched until the model has loaded.
        encoder = load_encoder(request.model, tidies=_tidies(request, folder, is_resumed))
        data = _prepare_data(request, encoder, earlier_split(earlier_run, is_own=is_resumed), processes)
        request = with_length(request, data)
        if is_resumed:
            origin.check_data(request, data, folder)
        check_validation(request.train, data.eval)
        state = checkpoint.state if checkpoint else RunState()
        plan = _plan_memory(request, data, state.memory, processes)
        model = _build_model(request, encoder, plan, start_from)
        origin.check_base(request, model, folder)

        schedule = Schedule(request, data.train)
        monitor = Monitor(model, processes, state, schedule.total_steps, [RunProgress(), *callbacks], began)
        stages = _Stages(request, output, data, schedule, monitor)
        with monitor.requests.catch_signals():
            if is_done:
                summary = stages.open_finished()
            elif checkpoint:
                summary = stages.go_on(origin, checkpoint)
            else:
                summary = stages.begin(start_from, overwrite=overwrite)
        processes.from_main(lambda: finish_replacing(output))
        monitor.emit("end", summary)
        return output, summary


@dataclass(frozen=True)
class _Stages:
    """The three ways from a loaded model to a summary."""

    request: Config
    output: Path
    data: PreparedData
    schedule: Schedule
    monitor: Monitor

    def begin(self, start_from: Location | None, *, overwrite: bool) -> dict[str, Any]:
        data, monitor, model = self.data, self.monitor, self.monitor.model
        forward = Forward(model, monitor.processes, monitor.state.memory.token_budget)
        inherited, prompts = inherit(forward, data, start_from)
        objective = self._objective(inherited)

        def record(start: WarmStart) -> tuple[Config, Origin]:
            config = resolve(self.request, self.output, data, model, start.choices)
            origin = inherited.with_inputs(config, data, model).model_copy(
                update={"chosen": [*start.choices]}
            )
            monitor.processes.from_main(lambda: begin_run(config, origin, data, prompts, overwrite=overwrite))
            return config, origin

        def stopped(config: Config) -> TrainingError:
            advice = how_to_resume(config, monitor.processes.size)
            return TrainingError(f"Stopped before the first step. {advice}")

        self._emit_start()
        blocks, memory = len(model.blocks), monitor.state.memory
        try:
            with monitor.timing_the_warm_start():
                start = warm_start(
                    monitor.forward(), self.schedule, objective, data, self.request, monitor.seconds
                )
        except StopSignalled:
            raise stopped(record(WarmStart())[0]) from None
        if self.request.train.checkpoint_blocks == "auto":  # Each dropped block makes room for one more.
            memory.checkpoint_blocks = max(memory.checkpoint_blocks - (blocks - len(model.blocks)), 0)
        data = data.followed_by(start.opening)
        config, origin = record(start)
        trainer = Trainer(config, origin, data, objective, monitor)
        if trainer.folder != self.output:
            logger.info("The earlier run stays in %s until this one is complete.", self.output)
        self._announce(config)
        try:
            return trainer.run(start)
        except StopSignalled:
            raise stopped(config) from None

    def go_on(self, origin: Origin, checkpoint: Checkpoint) -> dict[str, Any]:
        model = self.monitor.model
        model.head_origin = origin.head_origin or model.head_origin
        config = resolve(self.request, self.output, self.data, model)
        origin = origin.with_inputs(config, self.data, model)
        trainer = Trainer(config, origin, self.data, self._objective(origin), self.monitor)
        trainer.restore(checkpoint.tensors)
        self.monitor.processes.from_main(lambda: reopen_run(trainer.folder, config, origin))
        steps = checkpoint.state.step, self.schedule.total_steps
        logger.info("Resuming %s after step %d of %d.", trainer.folder, *steps)
        self._emit_start()
        return trainer.run()

    def open_finished(self) -> dict[str, Any]:
        """Write nothing: since it ended, the adapter may have been given a temperature or a card."""
        folder, model, state = active_folder(self.output), self.monitor.model, self.monitor.state
        summary: dict[str, Any] = read_json(folder / SUMMARY)
        logger.info("The run in %s has finished, so there is nothing to resume.", folder)
        log_warnings(summary)
        fill_parameters(model, read_adapter_tensors(folder / ADAPTER), folder / ADAPTER)
        model.head.readout = read_manifest(folder / ADAPTER).readout
        state.step, state.progress = summary["steps"], 1.0
        self._emit_start()
        return summary

    def _announce(self, config: Config) -> None:
        store, steps = self.data.train, self.schedule.total_steps
        if steps:
            for line in self.monitor.model.describe()[1:]:
                logger.info("%s", line)
            size, rate = min(self.schedule.batch_size, len(store.examples())), config.train.learning_rate
            logger.info("Training for %d steps of %d %s, at a rate of %g.", steps, size, store.noun, rate)
        elif self.monitor.model.has_stored_head:
            change = "is only hardened" if config.train.hardening else "keeps its weights"
            logger.info("With train.epochs=0, the trained model %s.", change)
        elif config.freeze.policy != "backbone":
            why = f"With fewer than {FEW_EXAMPLES} examples, only" if self.data.is_cross_validated else "Only"
            logger.info("%s the head is fitted. train.epochs=1 trains the adapters too.", why)

    def _objective(self, origin: Origin) -> Objective:
        objective = Objective(self.data.train, self.request, self.monitor.model.device)
        if origin.earlier_readout:
            objective.continue_from(origin.earlier_readout)
        return objective

    def _emit_start(self) -> None:
        self.monitor.emit(
            "start", {"progress": self.monitor.state.progress, "data": self.data.train.counts()}
        )


def _find_progress(
    request: Config, folder: Path, processes: Processes
) -> tuple[Origin, Checkpoint | None, bool]:
    """What the run in `folder` began with, its newest checkpoint, and whether it has nothing left to do."""
    origin = read_origin(folder)
    check_settings(origin.settings, request, folder)
    checkpoint = load_checkpoint(folder / CHECKPOINTS)
    is_done = processes.from_main(lambda: is_finished(folder))
    if checkpoint is None:
        if not is_done:
            logger.info("There is no checkpoint in %s, so the run starts from the beginning.", folder)
        return origin, None, is_done
    state = checkpoint.state
    if state.ended_by == "early_stopping" and state.has_patience(request.train.early_stopping):
        logger.info("The run had stopped early, and goes on with the new train.early_stopping.")
        state.ended_by = None
    # With steps left after its newest checkpoint, a run was given more patience or set back by hand.
    has_steps_left = checkpoint.is_newest and not state.ended_by
    return origin, checkpoint, is_done and not has_steps_left


def _tidies(request: Config, folder: Path, is_resumed: bool) -> bool:
    """A run goes on reading as it began, and not every hardened one began with tidying."""
    saved = find_manifest(folder / ADAPTER) if is_resumed else None
    return saved.encoding.tidies if saved else request.train.hardening


def _prepare_data(
    request: Config, encoder: ConversationEncoder, split: EarlierSplit | None, processes: Processes
) -> PreparedData:
    """The first process fills the cache, and the others then read it."""
    prepared: list[PreparedData] = []

    def prepare() -> str:
        prepared.append(
            prepare_data(
                request.data, encoder, request.train.seed, split, may_cross_validate=may_skip_steps(request)
            )
        )
        return prepared[0].fingerprint

    fingerprint = processes.from_main(prepare)
    # Each process picks its share of a step by index, which means nothing unless all have the same data.
    if processes.maximum(not processes.is_main and prepare() != fingerprint)[0]:
        raise DataError(
            "The processes were given different data. Give each all of it, in the same order: "
            "training shares it out by itself."
        )
    return prepared[0]


def _plan_memory(request: Config, data: PreparedData, memory: Memory, processes: Processes) -> Plan:
    """A resumed run splits its steps as before, unless the device or a memory setting has changed."""
    plan = make_plan(request, store=data.train)
    if plan.lacks_host_memory:
        raise ConfigError(
            f"This run needs {format_bytes(plan.host_bytes)} of host memory for what does not fit on the "
            f"card, and {format_bytes(plan.available_host_bytes or 0)} is available. Close other programs, "
            f"or change the run. {' '.join(plan.advice)}"
        )
    if not plan.fits:
        logger.warning("By the estimate, this run does not fit in memory. %s", " ".join(plan.advice))
    planned_for = json.dumps([device_info(processes.device).kind, *map(request.get, MEMORY_SETTINGS)])
    if memory.planned_for != planned_for:
        logger.info("%s", plan.describe())
        memory.planned_for = planned_for
        memory.token_budget, memory.checkpoint_blocks = plan.token_budget, plan.checkpoint_blocks
    return plan


def _build_model(
    request: Config, encoder: ConversationEncoder, plan: Plan, start_from: Location | None
) -> RewardModel:
    """The plan suits this machine today, so it goes into the model and not into the run's settings."""
    planned = {
        "model.host_embeddings": plan.host_embeddings,
        "model.host_blocks": plan.host_blocks,
        "train.offload_activations": plan.offload_activations or request.train.offload_activations,
    }
    model = build_model(request.changed(planned), encoder)
    logger.info("%s", model.describe()[0])
    for key in ("train.offload_activations", "model.host_blocks"):
        if model.device.type != "cuda" and request.get(key):
            logger.info("%s has no effect on %s.", key, model.device)
    if start_from:
        load_adapter_weights(model, start_from.folder)
    return model
