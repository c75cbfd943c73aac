"""The run folder: who may write to it, the files that a run begins with, and its log of metrics."""

import json
import os
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from datetime import datetime
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from filelock import FileLock, Timeout
from numpy.typing import NDArray

from lora_rm.artifacts.card import spare_edited_card
from lora_rm.artifacts.holdout import write_holdout
from lora_rm.artifacts.run_folder import (
    ADAPTER,
    CHECKPOINTS,
    CONFIG,
    CORRECTIONS,
    ENTRIES,
    HOLDOUT,
    MAPPINGS,
    METRICS,
    ORIGIN,
    PROMPTS,
    REPLACEMENT,
    REPORT,
    SUMMARY,
    TRACKERS,
    active_folder,
    run_name,
    write_trained_prompts,
)
from lora_rm.config.loading import dump_config, run_config, save_config
from lora_rm.config.schema import Config
from lora_rm.config.train import TrainSettings
from lora_rm.data.run_columns import save_mappings
from lora_rm.data.store import PreparedData
from lora_rm.errors import ConfigError
from lora_rm.files import PARTIAL, move, open_to_update, recover_folder, replace_folder, write_json
from lora_rm.training.checkpoint import delete_checkpoints, tidy_checkpoints
from lora_rm.training.origin import Origin, read_origin
from lora_rm.training.resume import flat_settings

_LOCK = ".lock"
_TRACKER_FOLDERS = ("tensorboard", "wandb")


def new_folder_name() -> str:
    return str(Path("runs") / f"{datetime.now():%Y%m%d-%H%M%S}")


@contextmanager
def claim_folder(folder: Path, check: Callable[[], None]) -> Iterator[None]:
    """Hold the folder for one run, if `check` passes. The system frees the lock however the process ends."""
    check()  # So that not even the lock is left in a folder that is refused.
    created = [path for path in (folder, *folder.parents) if not path.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / _LOCK)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise ConfigError(
            f"Another run is writing to {folder}. Wait for it, or give another --output."
        ) from None
    try:
        check()  # Another run may have come and gone.
        _tidy(folder)
        _tidy(folder / REPLACEMENT)
        finish_replacing(folder)
        yield
    finally:
        lock.release()
        # A run that failed before it began leaves nothing behind.
        if created and not (folder / CONFIG).exists():
            with suppress(OSError):
                (folder / _LOCK).unlink(missing_ok=True)
                for path in created:
                    path.rmdir()


def _tidy(folder: Path) -> None:
    recover_folder(folder / ADAPTER)
    tidy_checkpoints(folder / CHECKPOINTS)
    for name in ENTRIES:
        for leftover in folder.glob(f".{name}.*{PARTIAL}"):
            if leftover.is_dir():
                shutil.rmtree(leftover)
            else:
                leftover.unlink()


def mark_unfinished(folder: Path) -> None:
    """The summary and the report stand for a finished run, and describe its adapter."""
    for name in (SUMMARY, REPORT, CORRECTIONS):
        (folder / name).unlink(missing_ok=True)


def begin_run(
    config: Config, origin: Origin, data: PreparedData, prompts: NDArray[np.int64], *, overwrite: bool
) -> None:
    """With `overwrite`, an earlier run stays as it is, and this one begins in a folder inside it."""
    folder = Path(str(config.output))
    if overwrite and any((folder / name).exists() for name in ENTRIES):
        folder = folder / REPLACEMENT
        folder.mkdir(mode=0o700, exist_ok=True)  # The files that it replaces may be private.
        # An earlier attempt may have stopped here. Without its config.yaml, none of it can be resumed.
        (folder / CONFIG).unlink(missing_ok=True)
        if (folder / ADAPTER).exists():
            shutil.rmtree(folder / ADAPTER)
    else:
        folder = active_folder(folder)
    mark_unfinished(folder)
    _delete_progress(folder)
    write_trained_prompts(folder, prompts)
    (folder / METRICS).touch()
    write_holdout(folder / HOLDOUT, data.eval_records)
    save_mappings(folder, config.data, data.reports.values())
    write_json(folder / ORIGIN, origin.model_dump(mode="json"))
    save_config(config, folder / CONFIG)  # Last, since it marks the run as begun.


def reopen_run(folder: Path, config: Config, origin: Origin) -> None:
    """Record a resume's changes, such as a base that has moved, so that they need not be given again."""
    mark_unfinished(folder)
    if origin != read_origin(folder):
        write_json(folder / ORIGIN, origin.model_dump(mode="json"))
    if dump_config(config) != dump_config(run_config(folder)):
        save_config(config, folder / CONFIG)


def _delete_progress(folder: Path) -> None:
    delete_checkpoints(folder / CHECKPOINTS)
    for name in _TRACKER_FOLDERS:
        shutil.rmtree(folder / TRACKERS / name, ignore_errors=True)
    with suppress(OSError):
        (folder / TRACKERS).rmdir()


def finish_replacing(folder: Path) -> None:
    """Put a complete replacement in the earlier run's place. If that is cut short, the next call goes on."""
    new = folder / REPLACEMENT
    if not (new / SUMMARY).is_file():
        return
    if (new / ADAPTER).exists():
        spare_edited_card(new / ADAPTER, folder / ADAPTER)
        replace_folder(new / ADAPTER, folder / ADAPTER)
    if (new / CONFIG).exists():  # Once it has moved, the checkpoints in `folder` are the new run's.
        _delete_progress(folder)
        (folder / CORRECTIONS).unlink(missing_ok=True)
    for name in (CONFIG, ORIGIN, PROMPTS, HOLDOUT, CORRECTIONS, MAPPINGS, METRICS, REPORT):
        if (new / name).exists():
            move(new / name, folder / name)
    for name in (CHECKPOINTS, TRACKERS):
        for entry in sorted((new / name).glob("*")):
            (folder / name).mkdir(exist_ok=True)
            replace_folder(entry, folder / name / entry.name)
    move(new / SUMMARY, folder / SUMMARY)
    for emptied in (new / CHECKPOINTS, new / TRACKERS, new):
        with suppress(OSError):  # The user may have put something there.
            emptied.rmdir()


class MetricsLog:
    """`metrics.jsonl` and the trackers. In all but the first process it writes nothing."""

    def __init__(self) -> None:
        self._file: BinaryIO | None = None
        self._trackers: list[Any] = []

    @contextmanager
    def open(self, folder: Path, config: Config, kept_bytes: int, is_writer: bool) -> Iterator[None]:
        """Lines that came after the checkpoint are cut, since their steps are about to be taken again."""
        with ExitStack() as stack:
            if is_writer:
                self._file = file = stack.enter_context(open_to_update(folder / METRICS))
                file.seek(file.truncate(min(kept_bytes, file.seek(0, os.SEEK_END))))
                for name in dict.fromkeys(config.train.trackers):
                    self._trackers.append(_start_tracker(name, folder, flat_settings(config)))
                    stack.callback(self._trackers[-1].finish)
            yield

    def write(self, line: Mapping[str, Any]) -> None:
        if self._file is None:
            return
        self._file.write(json.dumps(line).encode() + b"\n")
        self._file.flush()
        groups = {line["split"]: line}
        groups |= {f"{line['split']}/{name}": figures for name, figures in line.get("sources", {}).items()}
        scalars = {
            f"{group}/{key}": value
            for group, figures in groups.items()
            for key, value in figures.items()
            if isinstance(value, int | float) and key != "step"
        }
        for tracker in self._trackers:
            tracker.log(scalars, step=line["step"])

    def size(self) -> int:
        """The length of the file, once all of it is on the disk."""
        assert self._file is not None
        os.fsync(self._file.fileno())
        return self._file.tell()


def check_trackers(settings: TrainSettings) -> None:
    from accelerate.utils import is_tensorboard_available, is_wandb_available

    available = {"tensorboard": is_tensorboard_available, "wandb": is_wandb_available}
    for name in settings.trackers:
        if not available[name]():
            raise ConfigError(
                f"train.trackers names {name}, which is not installed. Run `pip install {name}`."
            )


def _start_tracker(name: str, folder: Path, settings: dict[str, Any]) -> Any:
    from accelerate import PartialState
    from accelerate.tracking import TensorBoardTracker, WandBTracker

    # The trackers write to accelerate's logger, which raises until this state exists.
    PartialState()
    place = folder / TRACKERS
    place.mkdir(exist_ok=True)
    if name == "tensorboard":
        tracker = TensorBoardTracker(name, place)
    else:
        project = os.environ.get("WANDB_PROJECT", "lora_rm")
        tracker = WandBTracker(project, name=run_name(folder), dir=str(place), config=settings)
    tracker.start()
    return tracker
