"""Fill a model with a stored adapter's weights, strictly, and check that it is the model that was stored."""

import json
import logging
import re
from pathlib import Path
from typing import Any

import torch
from peft.tuners.tuners_utils import check_target_module_exists
from torch import Tensor

from lora_rm.artifacts.adapter import (
    check_base,
    file_key,
    missing_head_error,
    read_adapter_tensors,
    read_peft_config,
    warn_if_unfinished,
)
from lora_rm.artifacts.locate import Location, locate
from lora_rm.artifacts.manifest import Manifest, find_manifest
from lora_rm.errors import ModelError
from lora_rm.model.experts import has_quantized_experts, is_mixture
from lora_rm.model.network import RewardNetwork
from lora_rm.model.saving import check_probes, manifest_for
from lora_rm.text.pretrained import sft_adapter

logger = logging.getLogger(__name__)

_MISMATCH = "The backbone, the rank, the targets and the freezing must be those that it was trained with."
_OR_MERGE = "or merge the earlier run, and give the result as --model."


def keep_frozen_head_layers(model: RewardNetwork, stored: frozenset[str], tensors: dict[str, Any]) -> None:
    """peft saves only an encoder's last layer; a pooler that it left frozen is the base model's own."""
    for name, parameter in model.head.parameters().items():
        plain = name.replace(".base_layer.", ".")
        if plain in stored and plain.rpartition(".")[0] not in ("score", "classifier"):
            tensors.setdefault(file_key(name), parameter.data)


def check_loaded(model: RewardNetwork, manifest: Manifest, location: Location) -> None:
    settings = model.config.model
    # The probes hold no system turn, tool or second turn, so they miss most changes to a template.
    if model.encoder.settings.digest != manifest.encoding.digest:
        logger.warning(
            "The chat template or vocabulary in %s has changed since it was saved, and rewards may have too.",
            location.folder,
        )
    stored_as = manifest.quantization if location.kind == "adapter" else "none"
    if (settings.quantization, has_quantized_experts(model)) != (stored_as, manifest.quantized_experts):
        experts = f" model.quantize_experts={manifest.quantized_experts}".lower() if is_mixture(model) else ""
        logger.warning(
            "%s is meant to load with model.quantization=%s%s. Its rewards now differ, and are not checked.",
            *(location.folder, stored_as, experts),
        )
    elif settings.check_probes and manifest.probes is not None:
        check_probes(model, manifest.probes, location.folder)


def fill_parameters(model: RewardNetwork, tensors: dict[str, Tensor], folder: Path) -> None:
    """Every trained parameter must be in the file, and everything in the file must have a place."""
    expected = {file_key(name): name for name in model.trained_parameters()}
    missing = sorted(set(expected) - set(tensors))
    if head := [key for key in missing if model.architecture.in_head(expected[key])]:
        raise missing_head_error(folder, expected[head[0]])
    if missing:
        raise ModelError(f"{folder} lacks {len(missing)} adapter weights, such as {missing[0]}. {_MISMATCH}")
    if unknown := sorted(set(tensors) - set(expected)):
        raise ModelError(f"{folder} has {len(unknown)} unknown weights, such as {unknown[0]}. {_MISMATCH}")
    parameters = model.trained_parameters()
    for key, name in expected.items():
        if tensors[key].shape != parameters[name].shape:
            raise ModelError(
                f"{folder}: {key} has shape {tuple(tensors[key].shape)}, and the model needs "
                f"{tuple(parameters[name].shape)}. {_MISMATCH}"
            )
        if not tensors[key].isfinite().all():
            raise ModelError(f"{folder}: {key} is not finite. Restore the file, or train again.")
    with torch.no_grad():
        for key, name in expected.items():
            parameters[name].copy_(tensors[key])


def load_adapter_weights(model: RewardNetwork, folder: str | Path) -> None:
    """Continue from an earlier adapter. Layers that it did not train begin as they are in the backbone."""
    folder = locate(folder).folder
    if sft_adapter(str(folder)):
        raise ModelError(
            f"{folder} is a language model's adapter. Give it as --model, not as train.start_from."
        )
    stored, manifest, tensors = read_peft_config(folder), find_manifest(folder), read_adapter_tensors(folder)
    now = manifest_for(model)
    # Another program's adapter has one output, on all the blocks.
    before = (
        manifest.defining_settings() if manifest else {"data.columns.attributes": [], "model.layers": None}
    )
    if any(".lora_" in key for key in tensors):
        if stored.alpha_pattern:
            raise ModelError(
                f"{folder} scales each layer in its own way. Merge it, and give that as --model."
            )
        before |= _scale_settings(stored)
    _check_same(before, now.defining_settings() | _scale_settings(model.peft_config), folder)
    if manifest:
        if model.config.model.check_base:
            check_base(model.source, manifest.base, folder)
        if manifest.encoding.digest != now.encoding.digest:
            logger.warning(
                "%s was trained with another chat template or vocabulary, so its rewards start out "
                "different. To keep its template, set model.chat_template=%s.",
                *(folder, folder),
            )
        if manifest.encoding.tidies and not now.encoding.tidies:
            logger.info(
                "Without hardening, this run reads the trailing space and curly quotes that %s ignored.",
                folder,
            )
        warn_if_unfinished(manifest, folder)
        model.head_origin = manifest.head_origin or model.head_origin
    parameters = model.trained_parameters()
    if lost := tensors.keys() - set(map(file_key, parameters)):
        raise ModelError(
            f"{folder} trained layers that this run would not, such as {min(lost)}. "
            f"Leave out lora.targets, freeze.policy and freeze.layers to inherit them; {_OR_MERGE}"
        )
    new = {name: value for name, value in parameters.items() if _is_new(model, name, stored)}
    if new:
        layers = {re.sub(r"\.(lora_.*|weight|bias)$", "", name) for name in new}
        logger.info("%d layers that %s did not train are trained from here on.", len(layers), folder)
    fill_parameters(model, {file_key(name): value.data for name, value in new.items()} | tensors, folder)
    model.has_stored_head = True


def _is_new(model: RewardNetwork, name: str, stored: Any) -> bool:
    """By the earlier peft config and not by its tensors, so that a damaged file is still refused."""
    if ".lora_" in name:
        return not check_target_module_exists(stored, name.partition(".lora_")[0])
    is_saved = any(f".{module}." in f".{name}" for module in stored.modules_to_save or ())
    return not (is_saved or model.architecture.in_head(name) or "trainable_tokens" in name)


def _scale_settings(peft_config: Any) -> dict[str, Any]:
    names = {"rank": "r", "alpha": "lora_alpha", "rslora": "use_rslora", "dora": "use_dora"}
    return {f"lora.{key}": getattr(peft_config, name) for key, name in names.items()}


def _check_same(before: dict[str, Any], now: dict[str, Any], folder: Path) -> None:
    for key, value in before.items():
        if value != now[key]:
            old, new = (json.dumps(each, ensure_ascii=False).strip('"') for each in (value, now[key]))
            raise ModelError(
                f"{folder} was trained with {key}={old}, and this run has {new}. Leave {key} out to inherit "
                f"it; {_OR_MERGE}"
            )
