"""What a run needs to go on, and the checkpoints that hold it."""

import json
import logging
import re
import shutil
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, Field
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from lora_rm.errors import InputError, TrainingError
from lora_rm.files import PARTIAL, atomic_folder, move, recover_folder
from lora_rm.migrations import FORMAT_VERSION, stored_version
from lora_rm.migrations.runs import migrated_checkpoint

logger = logging.getLogger(__name__)

Tensors = dict[str, Tensor]
Line = dict[str, Any]
"""Of metrics.jsonl."""

_KEPT = 2
_STATE, _TENSORS = "state.json", "tensors.safetensors"


@dataclass
class Totals:
    """For the summary, and for keeping to a deadline."""

    comparisons: int = 0
    tokens: int = 0
    skipped_steps: int = 0
    recent: list[tuple[float, float, int]] = field(default_factory=list)
    """The loss, the correct comparisons and the decided ones, for each of the latest steps."""
    seconds: float = 0.0
    step_seconds: float = 0.0
    warm_start_seconds: float = 0.0
    eval_seconds: float = 0.0
    last_eval_seconds: float = 0.0
    peak_memory_bytes: int = 0


@dataclass
class Memory:
    """How a step is computed, which running out of memory or range may have changed."""

    planned_for: str = ""
    """The kind of device and the memory settings that the next two suit."""
    token_budget: int = 0
    checkpoint_blocks: int = 0
    loss_scale: float = 1.0
    overflowed: bool = False
    """The run left float16 for a wider type."""


@dataclass(frozen=True)
class Evaluation:
    line: Line
    is_best: bool
    """When it was made."""
    progress: float
    step_seconds: float


class RunState(BaseModel):
    """The order of the data, the rate, the freezing stage and the random seeds all follow from this."""

    format_version: int = FORMAT_VERSION
    step: int = 0
    epoch: float = 0.0
    progress: float = 0.0
    """The share of the schedule that is done. Under a deadline it runs ahead of the steps."""
    ended_by: Literal["schedule", "max_time", "early_stopping", "no_gain", "callback"] | None = None
    warm_start: dict[str, Any] | None = None
    hardening: dict[str, float] | None = None
    evaluations: list[Evaluation] = Field(default_factory=list)
    totals: Totals = Field(default_factory=Totals)
    memory: Memory = Field(default_factory=Memory)
    metrics_bytes: int = 0

    @property
    def initial(self) -> Line | None:
        """Before the first step: of the fitted head, or of the model that the run started from."""
        return next((each.line for each in self.evaluations if not each.line["step"]), None)

    @property
    def latest(self) -> Line | None:
        return self.evaluations[-1].line if self.evaluations else None

    @property
    def best(self) -> Line | None:
        return next((each.line for each in reversed(self.evaluations) if each.is_best), None)

    def has_patience(self, patience: int | None) -> bool:
        """Whether fewer than this many evaluations in training have passed since the best."""
        since = takewhile(lambda each: not each.is_best, reversed(self.evaluations))
        return patience is None or sum(each.line["stage"] == "training" for each in since) < patience


@dataclass
class Checkpoint:
    state: RunState
    tensors: dict[str, Tensors] = field(default_factory=dict)
    """Groups of named tensors: the weights, the optimizer's state, the best weights and so on."""
    is_newest: bool = True
    """False when a later one was damaged."""


def _listed(folder: Path) -> list[Path]:
    """The checkpoints in `folder`, oldest first."""
    found = [path for path in folder.glob("step-*") if re.fullmatch(r"step-\d+", path.name)]
    # A deleted checkpoint's folder stays if the user keeps something in it.
    found = [path for path in found if (path / _STATE).exists() or (path / _TENSORS).exists()]
    return sorted(found, key=lambda path: int(path.name.removeprefix("step-")))


def save_checkpoint(folder: Path, checkpoint: Checkpoint) -> None:
    """Write it whole or not at all, and only then delete the old ones."""
    path = folder / f"step-{checkpoint.state.step:06d}"
    flat = {
        f"{group}/{name}": value.contiguous()
        for group, tensors in checkpoint.tensors.items()
        for name, value in tensors.items()
    }
    try:
        with atomic_folder(path) as scratch:
            save_file(flat, scratch / _TENSORS)
            (scratch / _STATE).write_text(checkpoint.state.model_dump_json(indent=2), encoding="utf-8")
    except (OSError, SafetensorError) as error:
        raise TrainingError(
            f"Cannot write the checkpoint {path}: {error}. Earlier checkpoints are intact. "
            "Once that is put right, go on with --resume."
        ) from error
    for old in _listed(folder)[:-_KEPT]:
        with suppress(PermissionError):  # Another program has it open. The next save tries again.
            _discard(old)


def _discard(path: Path) -> None:
    if {file.name for file in path.iterdir()} <= {_STATE, _TENSORS}:
        # Renamed first, so that a half-deleted checkpoint is never taken for a whole one.
        doomed = path.with_name(f".{path.name}{PARTIAL}")
        move(path, doomed)
        shutil.rmtree(doomed, ignore_errors=True)
    else:
        for name in (_STATE, _TENSORS):
            (path / name).unlink(missing_ok=True)


def tidy_checkpoints(folder: Path) -> None:
    """Clear up after a process that was killed while it saved."""
    for replaced in folder.glob(".step-*.replaced"):
        recover_folder(folder / replaced.stem.removeprefix("."))
    for leftover in folder.glob(f".step-*{PARTIAL}"):
        shutil.rmtree(leftover, ignore_errors=True)


def delete_checkpoints(folder: Path) -> None:
    for path in _listed(folder):
        _discard(path)


def _read(path: Path) -> tuple[RunState, dict[str, Tensors]]:
    state = json.loads((path / _STATE).read_bytes())
    version = stored_version(state, path / _STATE)
    tensors: dict[str, Tensors] = {}
    for label, value in load_file(path / _TENSORS).items():
        group, name = label.split("/", 1)
        # A copy, since a mapped file cannot be deleted on Windows.
        tensors.setdefault(group, {})[name] = value.clone()
    state, tensors = migrated_checkpoint(state, tensors, version)
    return RunState.model_validate(state), tensors


def load_checkpoint(folder: Path) -> Checkpoint | None:
    """The newest checkpoint that can be read, or None if there are none at all."""
    paths = _listed(folder)
    for path in reversed(paths):
        try:
            return Checkpoint(*_read(path), is_newest=path == paths[-1])
        except InputError:
            raise  # A newer format must not pass for damage, which is skipped and in time deleted.
        except (OSError, ValueError, KeyError, TypeError, SafetensorError) as error:
            logger.warning("Skipping the damaged checkpoint %s: %s", path, str(error).partition("\n")[0])
    if paths:
        raise InputError(f"No checkpoint in {folder} can be read. Delete that folder to start the run over.")
    return None
