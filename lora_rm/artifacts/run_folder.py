"""What a run folder holds, for training, which writes it, and for those who read it."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError
from safetensors.numpy import load_file, save

from lora_rm.artifacts.manifest import MANIFEST
from lora_rm.errors import ModelError
from lora_rm.files import atomic_file

CONFIG, METRICS, SUMMARY, REPORT = "config.yaml", "metrics.jsonl", "summary.json", "report.html"
HOLDOUT, PROMPTS, ORIGIN = "holdout.jsonl", "trained_prompts.safetensors", "origin.json"
ADAPTER, CHECKPOINTS, TRACKERS, MAPPINGS = "adapter", "checkpoints", "trackers", "mappings.json"
CORRECTIONS = "holdout_corrections.safetensors"
ENTRIES = (
    CORRECTIONS,
    CONFIG,
    CHECKPOINTS,
    ADAPTER,
    TRACKERS,
    SUMMARY,
    REPORT,
    METRICS,
    HOLDOUT,
    PROMPTS,
    ORIGIN,
    MAPPINGS,
)
REPLACEMENT = "replacement.partial"
"""Inside a run's folder: the run that `--overwrite` began, until it is complete and moves up."""


def active_folder(run: Path) -> Path:
    """Where training writes, and what `--resume` goes on with."""
    return run / REPLACEMENT if (run / REPLACEMENT / CONFIG).is_file() else run


def is_finished(run: Path) -> bool:
    return (run / SUMMARY).is_file() and (run / ADAPTER / MANIFEST).is_file()


def run_name(folder: Path) -> str:
    folder = folder.resolve()
    return folder.parent.name if folder.name == REPLACEMENT else folder.name


def write_trained_prompts(run: Path, keys: NDArray[np.int64]) -> None:
    with atomic_file(run / PROMPTS) as file:
        file.buffer.write(save({"keys": keys}))


def read_trained_prompts(run: Path | None) -> NDArray[np.int64] | None:
    """The `prompt_key` of every prompt that the run's model was trained on; None where that is not known."""
    if run is None or not (path := run / PROMPTS).is_file():
        return None
    try:
        return np.asarray(load_file(path)["keys"], dtype=np.int64)
    except (SafetensorError, KeyError) as error:
        raise ModelError(f"Cannot read {path}: {error}. Restore the file, or delete it.") from error
