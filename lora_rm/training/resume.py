"""What must be the same for a run to go on."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lora_rm.checkpoints.runs import CONFIG, SUMMARY
from lora_rm.config.loading import dump_config, load_config
from lora_rm.config.parsing import parse_yaml
from lora_rm.config.schema import Config
from lora_rm.data.store import PreparedData
from lora_rm.errors import ConfigError, DataError
from lora_rm.files import read_json
from lora_rm.training.state import RunState

MEMORY_SETTINGS = (
    *("model.device", "model.dtype", "model.memory", "model.host_embeddings", "model.fused"),
    *("train.packing", "train.token_budget", "train.checkpoint_blocks", "train.offload_activations"),
)
"""They change how a step is computed, and its result only by rounding."""
_FREE = (
    *MEMORY_SETTINGS,
    *("model.check_base", "model.check_probes", "model.trust_remote_code"),
    *("train.max_time", "train.eval_every", "train.early_stopping"),
    *("train.save_every", "train.log_every", "train.trackers"),
)
# A run that began under one of these resumes with the command that began it, which does not name the value.
_FORMER_DEFAULTS = {"loss.centering": 0.01}
_ADVICE = "To build on the run with other {}, start a new one with train.start_from={}."


def flat_settings(config: Config) -> dict[str, Any]:
    """Dotted keys and JSON values. The sources are left out: their content counts, not their place."""
    return {
        f"{section}.{key}": value
        for section, values in dump_config(config).items()
        if isinstance(values, dict)
        for key, value in values.items()
        if f"{section}.{key}" not in ("data.train", "data.eval")
    }


def with_former_defaults(config: Config, folder: Path) -> Config:
    """Keep the value that the run in `folder` took by default, where the default has changed since."""
    if not (path := folder / CONFIG).is_file():
        return config
    # Not `load_config`, which refuses the file of a run that was given a function.
    stored = parse_yaml(path.read_bytes(), str(path))
    for key, value in _FORMER_DEFAULTS.items():
        name, _, field = key.partition(".")
        section, before = getattr(config, name), stored.get(name)
        if field not in section.model_fields_set and isinstance(before, dict) and before.get(field) == value:
            config = config.model_copy(update={name: section.model_copy(update={field: value})})
    return config


def check_settings(before: Mapping[str, Any], config: Config, folder: Path) -> None:
    changes = [
        f"{key} was {json.dumps(before[key])} and is now {json.dumps(value)}"
        for key, value in flat_settings(config).items()
        if key not in _FREE and before.get(key, value) != value
    ]
    if changes:
        raise ConfigError(
            f"Cannot resume {folder}: {'; '.join(changes)}. {_ADVICE.format('settings', folder)}"
        )


def data_counts(data: PreparedData) -> dict[str, int]:
    return {
        f"{name} ({split})": int((store.comparisons["source"] == index).sum())
        for split, store in (("training", data.train), ("held out", data.eval))
        if store
        for index, name in enumerate(store.source_names)
    }


def check_data(state: RunState, data: PreparedData, folder: Path) -> None:
    if state.data_fingerprint == data.fingerprint:
        return
    before, now = state.data_counts, data_counts(data)
    changes = [
        f"{name} had {before.get(name, 0):,} comparisons and now has {now.get(name, 0):,}"
        for name in before | now
        if before.get(name) != now.get(name)
    ]
    detail = (
        "; ".join(changes) or f"the text, labels, order, weights or tokenizer differ for {', '.join(now)}"
    )
    raise DataError(f"Cannot resume {folder}: the data changed: {detail}. {_ADVICE.format('data', folder)}")


def check_finished(config: Config, data: PreparedData, folder: Path) -> None:
    """With no checkpoint a run starts over, which must not replace a finished model with a different one."""
    if not (folder / SUMMARY).exists():
        return
    check_settings(flat_settings(load_config(folder / CONFIG)), config, folder)
    if read_json(folder / SUMMARY).get("data_fingerprint") != data.fingerprint:
        raise DataError(
            f"Cannot resume {folder}: it holds a finished run on other data. {_ADVICE.format('data', folder)}"
        )
