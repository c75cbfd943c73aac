"""The `lora_rm.json` of adapters and merged models."""

from typing import Any

from lora_rm.migrations import FORMAT_VERSION
from lora_rm.migrations.figures import migrate_findings


def migrate_manifest(stored: Any, version: int) -> Any:
    """The defaults of `readout`, `quantized_experts`, `layers` and `tidies` say what came before them."""
    if version == FORMAT_VERSION or not isinstance(stored, dict):
        return stored
    info = stored.get("info", {})
    if isinstance(info, dict) and version < 5:
        info = migrate_findings(_migrate_info(info))
    return stored | {"format_version": FORMAT_VERSION, "info": info}


def _migrate_info(info: dict[str, Any]) -> dict[str, Any]:
    settings = info.get("settings")
    # A run that starts from this adapter inherits its settings, and nobody chose this former default.
    if isinstance(settings, dict) and settings.get("data.empty_responses") == "skip":
        del settings["data.empty_responses"]
    return info
