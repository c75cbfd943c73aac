"""A resume is the run's stored settings plus the permitted changes. Nothing here imports torch."""

import json
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lora_rm.artifacts.run_folder import ADAPTER, CONFIG, is_finished
from lora_rm.config.data import Reading, Source
from lora_rm.config.loading import dump_config, run_config
from lora_rm.config.schema import Config
from lora_rm.data.run_columns import with_migrated_sources
from lora_rm.display import shell_word
from lora_rm.errors import ConfigError
from lora_rm.text.pretrained import ADAPTER_CONFIG, sft_adapter

logger = logging.getLogger(__name__)

MEMORY_SETTINGS = (
    *("model.device", "model.dtype", "model.memory", "model.fused"),
    *("model.host_embeddings", "model.host_blocks"),
    *("train.packing", "train.token_budget", "train.checkpoint_blocks", "train.offload_activations"),
)
"""They change how a step is computed, and its result only by rounding."""
_FREE = (
    *MEMORY_SETTINGS,
    # The base may have moved: its weights are compared once they have loaded.
    *("model.name", "model.revision"),
    *("model.check_base", "model.check_probes", "model.trust_remote_code"),
    *("train.max_time", "train.eval_every", "train.early_stopping"),
    *("train.save_every", "train.log_every", "train.trackers"),
)
_SOURCES = ("data.train", "data.eval")
# The data is compared once it is read, so it does not matter where it is or how it is read.
_READING = tuple(f"data.{name}" for name in Reading.model_fields)
_CHOSEN = ("model.layers", "model.pooling", "train.epochs", "train.batch_size", "train.learning_rate")
_SFT_LAYOUT = ("lora.rank", "lora.alpha", "lora.rslora", "lora.dora")


def flat_settings(config: Config) -> dict[str, Any]:
    """Dotted keys and JSON values, without the sources."""
    return {
        f"{section}.{key}": value
        for section, values in dump_config(config).items()
        if isinstance(values, dict)
        for key, value in values.items()
        if f"{section}.{key}" not in _SOURCES
    }


def fixed_settings(config: Config) -> dict[str, Any]:
    """Those that decide what a run learns."""
    return {key: value for key, value in flat_settings(config).items() if key not in _FREE}


def resumed_config(given: Config, folder: Path) -> Config:
    """Lay what was given over the settings of the run in `folder`, and refuse what may not change."""
    stored, changes = run_config(folder), {}
    for key, value in given.given().items():
        before = stored.get(key)
        # The run may have added to what its command said, and the same command must undo none of that.
        if isinstance(value, dict):
            changes[key] = before | value
        elif key in _SOURCES and len(value) == len(before):
            changes[key] = list(map(_laid_over, before, value))
        elif value is not None or key not in _CHOSEN:
            changes[key] = value
    if sft_adapter(given.model.name or stored.model.name):  # Its own layout overruled the command's.
        changes = {key: value for key, value in changes.items() if key not in _SFT_LAYOUT}
    config = with_migrated_sources(folder, run_config(folder, changes))
    check_settings(fixed_settings(stored), config, folder)
    for key in ("loss.kind", "freeze.policy"):
        if callable(changes.get(key)):
            logger.warning("%s is a function, so only its name is compared with the run's own.", key)
    if is_finished(folder) and config.train.max_time != stored.train.max_time:
        logger.warning("The run has ended, so train.max_time changes nothing. %s", how_to_train_again(folder))
    return config


def _laid_over(stored: Source, given: Source) -> Source:
    """A source that has moved keeps its name, by which the run's figures and scales know it."""
    name = {"alias": stored.name} if given.path != stored.path else {}
    return stored.changed(name | given.given())


def describe_changes(before: Mapping[str, Any], config: Config) -> dict[str, str]:
    """By key. As JSON, since `model.layers` tells 1 from 1.0."""
    changes = {}
    for key, value in fixed_settings(config).items():
        was, now = (json.dumps(each, sort_keys=True) for each in (before.get(key, value), value))
        if was != now:
            changes[key] = f"{key} was {was} and is now {now}"
    return changes


def check_settings(before: Mapping[str, Any], config: Config, folder: Path) -> None:
    changes = [text for key, text in describe_changes(before, config).items() if key not in _READING]
    if changes:
        raise ConfigError(f"Cannot resume {folder}: {'; '.join(changes)}. {how_to_train_again(folder)}")


def how_to_resume(config: Config, processes: int) -> str:
    sources = [*config.data.train, *config.data.eval]
    # config.yaml cannot hold rows or functions, so the command would fail.
    functions = [config.loss.kind, config.freeze.policy, config.data.format, *(s.format for s in sources)]
    if any(source.rows is not None for source in sources) or any(map(callable, functions)):
        return "To go on, make the same call with resume=True."
    program = "lora-rm" if processes == 1 else f"torchrun --nproc-per-node {processes} -m lora_rm"
    return f"To go on, run: {program} train --output {shell_word(str(config.output))} --resume"


def how_to_train_again(folder: Path) -> str:
    advice = (
        f"For a new run, repeat the call or give {folder / CONFIG} as the settings file, with your changes "
        "and another --output (or --overwrite, to replace this run)."
    )
    if (folder / ADAPTER / ADAPTER_CONFIG).exists():
        advice += f" train.start_from={folder} builds on its adapter."
    return advice
