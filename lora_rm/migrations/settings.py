"""Settings files, and the settings in a manifest."""

import logging
from typing import Any

logger = logging.getLogger(__name__)

_FORMATS = {
    **dict.fromkeys(["trl", "transcripts", "sharegpt", "orca", "colossalchat", "stack_exchange"], "pairs"),
    **dict.fromkeys(["arena", "safe_rlhf", "votes", "spreadsheet"], "verdict"),
}
# Before format 5, only these keys under `data` tell a run's config.yaml from a file written by hand.
_ALWAYS_STORED = {"config", "split", "sheet", "encoding", "train", "eval", "ties", "empty_responses"}


def migrate_settings(stored: dict[str, Any], version: int, where: object) -> dict[str, Any]:
    """For a new run: what the user chose stays, and a former default that does harm goes."""
    if version >= 6:
        return stored
    stored = _with_todays_names(stored)
    if _is_of_a_run(stored):
        former = [("train", "hardening", "false")]  # A file's values are still text here.
        if version < 5:
            former.append(("data", "empty_responses", "skip"))
        for section, key, value in former:
            if stored[section].get(key) == value:
                del stored[section][key]
                logger.info("%s.%s in %s was the default then, and takes today's now.", section, key, where)
    return stored


def migrate_run_settings(stored: dict[str, Any], version: int) -> dict[str, Any]:
    """For the run that wrote the file: add what it did about each setting that came after it."""
    if version >= 6:
        return stored
    stored = _with_todays_names(stored)
    if version < 5 and _is_of_a_run(stored):
        stored["train"].setdefault("hardening", False)
        stored["data"].setdefault("labels", "comparisons")
        stored["data"].setdefault("lower_is_better", [])
        stored["model"].setdefault("quantize_experts", False)
        stored["train"].setdefault("rescale_head", False)
        stored["model"].setdefault("layers", 1.0)
        if stored["freeze"].get("policy") != "backbone":  # No other run chose its depth.
            stored["model"]["layers"] = stored["model"]["layers"] or 1.0
    return stored


def _with_todays_names(stored: dict[str, Any]) -> dict[str, Any]:
    """Format 6 has no moving average: a run that kept one goes on from its own weights."""
    stored = dict(_with_todays_formats(stored))
    stored.pop("train.ema_decay", None)
    if isinstance(stored.get("train"), dict):
        stored["train"].pop("ema_decay", None)
    return stored


def _with_todays_formats(value: Any, key: str = "") -> Any:
    """Shapes had several names. One may stand under `data` or in any source, nested or dotted."""
    if isinstance(value, dict):
        return {name: _with_todays_formats(item, name) for name, item in value.items()}
    if isinstance(value, list):
        return [_with_todays_formats(item) for item in value]
    return _FORMATS.get(value, value) if key in ("format", "data.format") else value


def _is_of_a_run(stored: dict[str, Any]) -> bool:
    has_sections = all(isinstance(stored.get(name), dict) for name in ("model", "freeze", "data", "train"))
    return has_sections and stored["data"].keys() >= _ALWAYS_STORED
