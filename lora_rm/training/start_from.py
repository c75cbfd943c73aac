"""What a run inherits from the one in `train.start_from`: its settings, its data and its hold-out."""

import json
import logging
import re
from pathlib import Path
from typing import Any

import numpy as np

from lora_rm.artifacts.adapter import read_peft_config
from lora_rm.artifacts.holdout import read_holdout
from lora_rm.artifacts.locate import Location, locate
from lora_rm.artifacts.manifest import find_manifest
from lora_rm.artifacts.run_folder import CONFIG, HOLDOUT, read_trained_prompts
from lora_rm.config.data import Source
from lora_rm.config.loading import load_config
from lora_rm.config.schema import Config, known_keys
from lora_rm.data.groups import stored_group
from lora_rm.data.run_columns import with_run_columns
from lora_rm.data.splits import EarlierSplit
from lora_rm.errors import ConfigError
from lora_rm.training.resume import MEMORY_SETTINGS
from lora_rm.training.settings import LOW_RATE

logger = logging.getLogger(__name__)

# The machine, the run's length and logs, and what the user trusts are decided anew for each run.
_NOT_INHERITED = {
    *MEMORY_SETTINGS,
    *("output", "train.start_from", "model.trust_remote_code", "model.check_base", "model.check_probes"),
    *("train.epochs", "train.max_steps", "train.max_time", "train.early_stopping", "train.best_by"),
    *("train.best_source", "train.eval_every", "train.save_every", "train.log_every", "train.trackers"),
    *("train.batch_size", "train.rescale_head", "train.hardening"),
}
_FOR_ANY_DATA = ("data.max_length", "data.eval_fraction")
# A key's old value would not suit a new value of these.
_GOES_WITH = {
    "model.revision": "model.name",
    "freeze.layers": "freeze.policy",
    "freeze.patterns": "freeze.policy",
}


def earlier_adapter(config: Config) -> Location | None:
    if not config.train.start_from:
        return None
    location = locate(config.train.start_from)
    if location.kind != "adapter":
        raise ConfigError(
            f"train.start_from={config.train.start_from} is not a run or an adapter. "
            "To go on from a merged model or another reward model, give it as --model."
        )
    return location


def with_inherited_settings(config: Config) -> Config:
    """Fill in what the user did not set."""
    if (location := earlier_adapter(config)) is None:
        return config
    run = location.run_folder if location.run_folder and (location.run_folder / CONFIG).is_file() else None
    earlier = _settings_of(location, run)
    inherited = _inherited(config, earlier)
    if inherited:
        logger.info("From %s: %s.", location.name, ", ".join(_shown(*each) for each in inherited.items()))
    if inherited.get("freeze.policy") == "backbone" and config.train.epochs != 0:
        logger.info("Only the head trains, as in %s. freeze.policy=none adds adapters.", location.name)
    given, functions = config.given(), ["loss.kind", "freeze.policy"]
    if not config.data.train:
        functions.append("data.format")
    for key in functions:
        if callable(earlier.get(key)) and key not in given:
            logger.warning("In %s, %s was a function. Pass it again to keep it.", location.name, key)
    return _with_data_of(earlier, run, load_config(None, dict(config), inherited))


def earlier_split(run: Path | None, *, is_own: bool) -> EarlierSplit | None:
    if run is None or (trained := read_trained_prompts(run)) is None:
        return None
    path = run / HOLDOUT
    if is_own and not path.is_file():  # The seed draws it again.
        return None
    has_holdout = path.is_file() and path.stat().st_size
    held = np.fromiter(map(stored_group, read_holdout(path) if has_holdout else ()), np.int64)
    return EarlierSplit(held, trained, is_own)


def _settings_of(location: Location, run: Path | None) -> Config:
    """A run records them all. An adapter alone has most in its manifest, and another program's a few."""
    manifest = find_manifest(location.folder)
    if run:
        config = load_config(run)
        if manifest is None:
            return config
        pinned: dict[str, Any] = {"model.layers": manifest.layers, "model.pooling": manifest.pooling}
        if manifest.base.name == config.model.name:  # The Hub's main branch may have moved on since.
            pinned["model.revision"] = manifest.base.revision
        return load_config(None, {"model.quantize_experts": manifest.quantized_experts}, dict(config), pinned)
    peft = read_peft_config(location.folder)
    settings = {
        "model.name": peft.base_model_name_or_path,
        "model.revision": peft.revision,
        "lora.rank": peft.r,
        "lora.alpha": None if peft.lora_alpha == 2 * peft.r else peft.lora_alpha,
        "lora.rslora": peft.use_rslora,
        "lora.dora": peft.use_dora,
    }
    if manifest is None:
        return load_config(None, settings)
    recorded = manifest.info.get("settings", {})
    settings |= {
        "model.layers": manifest.layers,
        "model.quantization": manifest.quantization,
        "model.double_quantization": manifest.double_quantization,
        "model.pooling": manifest.pooling,
        "model.new_tokens": manifest.encoding.new_tokens,
        # The name of a template is not recorded, only that there was none.
        "model.chat_template": str(location.folder) if recorded.get("model.chat_template", True) else None,
        "data.columns": {"attributes": manifest.readout.attributes} if manifest.readout.attributes else {},
    }
    known = {key: recorded[key] for key in known_keys() if key in recorded}
    return load_config(None, {"model.quantize_experts": manifest.quantized_experts}, known, settings)


def _inherited(config: Config, earlier: Config) -> dict[str, Any]:
    """The earlier run's values that differ from the defaults, where the user gave none."""

    given = config.given()

    def is_changed(key: str) -> bool:
        return key in given and config.get(key) != earlier.get(key)

    left_out = _NOT_INHERITED | {key for key, other in _GOES_WITH.items() if is_changed(other)}
    if config.data.train:  # How the earlier files were read says nothing about other files.
        left_out |= {key for key in known_keys() if key.startswith("data.") and key not in _FOR_ANY_DATA}
    if (earlier.train.learning_rate or LOW_RATE) >= LOW_RATE:
        left_out.add("train.learning_rate")  # A rate that suits a new head is too high for a trained one.
    values = {key: earlier.get(key) for key in known_keys() if key not in left_out}
    values["data.eval"] = []
    if "data.eval_fraction" not in given and all(map(_can_be_read, earlier.data.eval)):
        values["data.eval"] = list(map(earlier.data.resolve, earlier.data.eval))
    return {
        key: value
        for key, value in values.items()
        if key not in given and not callable(value) and value != config.get(key)
    }


def _can_be_read(source: Source) -> bool:
    """Rows from Python were not stored, and a file may be gone. A Hub id is not an absolute path."""
    path = Path(source.path)
    return not re.fullmatch(r"-|<.*rows.*>", source.path) and (path.exists() or not path.is_absolute())


def _shown(key: str, value: Any) -> str:
    if key in ("data.train", "data.eval"):
        value = [source.name for source in value]
    return f"{key}={value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)}"


def _with_data_of(earlier: Config, run: Path | None, config: Config) -> Config:
    """Read files that have the earlier ones' columns in the same way, and keep the head's attributes."""
    data = config.data

    def mapped(source: Source) -> Source:
        resolved = data.resolve(source)
        found = with_run_columns(resolved, [run] if run else [])
        if found is resolved:
            return source
        # Each source takes the attributes from `data`, where they are in the head's order.
        columns = {role: name for role, name in found.columns.items() if role != "attributes"}
        return found.changed(columns=columns)

    update: dict[str, Any] = {split: list(map(mapped, getattr(data, split))) for split in ("train", "eval")}
    if (attributes := earlier.data.attributes()) and not data.attributes():
        update["columns"] = {**data.columns, "attributes": attributes}
    return config.changed(data=data.changed(update))
