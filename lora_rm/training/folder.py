"""The run folder: who may write to it, and the files that describe a run before its first step."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path

import numpy as np
from filelock import FileLock, Timeout
from numpy.typing import NDArray

from lora_rm.checkpoints.runs import (
    ADAPTER,
    CHECKPOINTS,
    CONFIG,
    HOLDOUT,
    METRICS,
    OWN_COLUMNS,
    PROMPTS,
    REPORT,
    SUMMARY,
    TRACKERS,
    write_trained_prompts,
)
from lora_rm.config.loading import save_config
from lora_rm.config.schema import Config
from lora_rm.data.export import export_rows
from lora_rm.data.store import PreparedData
from lora_rm.errors import ConfigError
from lora_rm.files import PARTIAL, atomic_file, recover_folder
from lora_rm.training.state import delete_checkpoints, tidy_checkpoints

_LOCK = ".lock"
_FILES = (SUMMARY, REPORT, METRICS, HOLDOUT, PROMPTS)
_FOLDERS = (ADAPTER, TRACKERS)
_RESULT = (ADAPTER, SUMMARY, REPORT)
_READ_AS_LABELS = ("probability", "margin", "weight", "tools", "chat_template_kwargs")


def new_folder_name() -> str:
    return str(Path("runs") / f"{datetime.now():%Y%m%d-%H%M%S}")


@contextmanager
def claim_folder(folder: Path, *, resume: bool, overwrite: bool) -> Iterator[None]:
    """Hold the folder for one run. The system frees the lock however the process ends."""
    if folder.exists() and not folder.is_dir():
        raise ConfigError(f"The output {folder} is a file. Give --output a folder.")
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
        _check_free(folder, resume, overwrite)
        _tidy(folder)
        yield
    finally:
        lock.release()
        # A run that failed before it began leaves nothing behind.
        if created and not (folder / CONFIG).exists():
            with suppress(OSError):
                (folder / _LOCK).unlink(missing_ok=True)
                for path in created:
                    path.rmdir()


def _check_free(folder: Path, resume: bool, overwrite: bool) -> None:
    taken = [name for name in (CONFIG, CHECKPOINTS, *_FOLDERS, *_FILES) if (folder / name).exists()]
    # Every run writes these two first, so without them the files are someone else's.
    is_run = CONFIG in taken and METRICS in taken
    if taken and not overwrite and not (resume and (is_run or taken == [METRICS])):
        holds, ways = ("a run", "--resume to go on with it, ") if is_run else (", ".join(taken), "")
        raise ConfigError(
            f"{folder} already holds {holds}. Give another --output, {ways}or --overwrite to replace it."
        )


def _tidy(folder: Path) -> None:
    recover_folder(folder / ADAPTER)
    tidy_checkpoints(folder / CHECKPOINTS)
    for name in (CONFIG, ADAPTER, *_FILES):
        for leftover in folder.glob(f".{name}.*{PARTIAL}"):
            if leftover.is_dir():
                shutil.rmtree(leftover)
            else:
                leftover.unlink()


def check_inputs(folder: Path, config: Config) -> None:
    """Refuse a run that would delete, as it begins, something that it reads."""
    replaced = {(folder / name).resolve() for name in (*_FILES, *_FOLDERS)}
    sources = [source.path for source in (*config.data.train, *config.data.eval) if source.rows is None]
    for name in filter(None, (*sources, config.model.name, config.model.chat_template)):
        path = Path(name).expanduser()
        if os.path.lexists(path) and replaced & {path.resolve(), *path.resolve().parents}:
            raise ConfigError(f"A run in {folder} would replace {name}, which it reads. Give a new --output.")


def mark_unfinished(folder: Path) -> None:
    """The summary and the report stand for a finished run, and describe its adapter."""
    for name in (SUMMARY, REPORT):
        (folder / name).unlink(missing_ok=True)


def begin_run(
    folder: Path, config: Config, data: PreparedData, prompts: NDArray[np.int64], *, keep_result: bool = False
) -> None:
    """Replace what an earlier run left. Other files in the folder stay.

    With `keep_result`, for the same run starting over, its model stays until there is a new one.
    """
    kept = (METRICS, *(_RESULT if keep_result and (folder / ADAPTER).exists() else ()))
    delete_checkpoints(folder / CHECKPOINTS)
    for name in _FILES:
        if name not in kept:
            (folder / name).unlink(missing_ok=True)
    for name in _FOLDERS:
        if name not in kept:
            shutil.rmtree(folder / name, ignore_errors=True)
    (folder / METRICS).write_bytes(b"")
    save_config(config, folder / CONFIG)
    write_trained_prompts(folder, prompts)
    with atomic_file(folder / HOLDOUT) as file:
        for record in data.eval_records():
            columns = {
                OWN_COLUMNS.get(key, key): value
                for key, value in record.columns.items()
                if key not in _READ_AS_LABELS
            }
            for row in export_rows(record):
                line = {**columns, **row, "source": record.source, "row": record.row}
                file.write(json.dumps(line, ensure_ascii=False, default=str) + "\n")
