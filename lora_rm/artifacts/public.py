"""What adapters and merged folders may hold, since users share them.

Numbers pass. Text passes only under a key that is listed here, so what a later change adds stays out.
"""

import inspect
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

from lora_rm.files import read_json, write_json

LOCAL_BASE = "a local model"
"""Stands for the path of a base. An adapter has that in adapter_config.json alone, where peft needs it."""

# Each is one of our own choices, or names parts of the model.
_SETTINGS = (
    *("model.quantization", "model.pooling", "model.new_tokens", "model.mix"),
    *("lora.targets", "freeze.policy", "freeze.patterns", "loss.kind"),
    *("train.schedule", "train.optimizer", "train.best_by", "train.products"),
    *("data.labels", "data.on_error", "data.ties", "data.equal_scores", "data.duplicates"),
    "data.empty_responses",
)
_LABEL_FIGURES = ("scale", "threshold", "calibration", "within_prompt", "over_length_baseline")
# Those that a config's class may not declare, though transformers or another program reads them.
_CONFIG_KEYS = (
    *("auto_map", "per_layer_config", "position_embedding_type"),
    *("hidden_act", "hidden_activation", "mamba_ssm_dtype"),
)
# Those that transformers' tokenizers take without naming them as parameters.
_TOKENIZER_KEYS = (
    *("tokenizer_class", "backend", "auto_map", "init_inputs", "model_input_names", "chat_template"),
    *("padding_side", "truncation_side", "special_tokens_pattern", "token_type_ids_pattern"),
    *("added_tokens_decoder", "additional_special_tokens", "extra_special_tokens"),
    *("model_specific_special_tokens", "chat_control_tokens"),
)


def listed(values: Mapping[str, Any], text_keys: Collection[str] = ()) -> dict[str, Any]:
    """The numbers, and what is under `text_keys`."""
    return {key: value for key, value in values.items() if key in text_keys or not _has_text(value)}


def _has_text(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_has_text, value))
    return isinstance(value, str | Mapping) and bool(value)


def is_hub_id(name: str) -> bool:
    from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

    try:
        validate_repo_id(name)
    except ValueError:
        return False
    return True


def public_info(info: Mapping[str, Any]) -> dict[str, Any]:
    """What may be stored of a manifest's `info`."""
    public = listed(info, ("data_fingerprint", "imported_from", "caveats", "verdict"))
    if data := info.get("data"):
        splits = {split: listed(data[split]) for split in ("train", "eval") if data.get(split)}
        public["data"] = listed(data, ("judges",)) | splits
    if metrics := info.get("metrics"):
        names = [*metrics.get("sources", ()), *(each["source"] for each in metrics.get("labels", ()))]
        public["metrics"] = _public_metrics(metrics, numbered_sources(names))
    if settings := info.get("settings"):
        public["settings"] = listed(settings, _SETTINGS)
    if merge := info.get("merge"):
        public["merge"] = listed(merge, ("onto", "quantization", "dtype", "drift", "mix"))
        public["merge"]["members"] = [public_info(member) for member in merge["members"]]
    return public


def numbered_sources(names: Iterable[str]) -> dict[str, str]:
    """What a shared folder calls each held-out source."""
    return {name: f"source {number}" for number, name in enumerate(dict.fromkeys(names), 1)}


def _public_metrics(metrics: Mapping[str, Any], names: Mapping[str, str]) -> dict[str, Any]:
    public = listed(metrics)
    if sources := metrics.get("sources"):
        public["sources"] = {names[name]: _public_metrics(own, names) for name, own in sources.items()}
    if entries := metrics.get("labels"):
        public["labels"] = [_public_entry(each) | {"source": names[each["source"]]} for each in entries]
    for key in ("direct", "unseen"):
        if metrics.get(key):
            public[key] = _public_metrics(metrics[key], names)
    return public


def _public_entry(entry: Mapping[str, Any]) -> dict[str, Any]:
    parts = {key: listed(entry[key]) for key in _LABEL_FIGURES if entry.get(key)}
    return listed(entry, ("attribute", "kind", "metric")) | parts


def save_tokenizer(folder: Path, tokenizer: Any) -> None:
    """transformers writes back whatever the base's file held, such as the paths of its own training."""
    tokenizer.save_pretrained(folder)
    initializers = [vars(kind)["__init__"] for kind in type(tokenizer).__mro__ if "__init__" in vars(kind)]
    parameters = [name for each in initializers for name in inspect.signature(each).parameters]
    _keep(folder / "tokenizer_config.json", {*_TOKENIZER_KEYS, *parameters, *tokenizer.special_tokens_map})


def save_model_config(folder: Path, config: Any) -> None:
    """As `save_tokenizer`, with the keys that the config's class declares."""
    config.save_pretrained(folder)
    _keep(folder / "config.json", {*type(config)().to_dict(), *_CONFIG_KEYS})


def _keep(file: Path, text_keys: Collection[str]) -> None:
    write_json(file, listed(read_json(file), text_keys))
