"""Write a model as an adapter folder, with reference rewards by which loading can check it."""

import copy
import logging
from pathlib import Path
from typing import Any

import numpy as np
import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from transformers import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING

from lora_rm.artifacts.adapter import file_key, write_adapter
from lora_rm.artifacts.manifest import Manifest, Probes, write_manifest
from lora_rm.errors import ModelError, VerificationError
from lora_rm.model.device import dtype_name
from lora_rm.model.experts import has_quantized_experts, is_mixture
from lora_rm.model.inference import compute_features, compute_finite_values, compute_values
from lora_rm.model.network import RewardNetwork
from lora_rm.records import Conversation, as_messages

logger = logging.getLogger(__name__)

_PROBE_TEXTS = [
    ("What is the capital of France?", "The capital of France is Paris."),
    ("What is the capital of France?", "I like trains."),
    ("Name a prime number above ten.", "Eleven is prime: only 1 and 11 divide it."),
    ("Name a prime number above ten.", "Twelve."),
]
# The drift allowed, as a share of the probes' scale, by the coarser of the two compute types.
_PROBE_TOLERANCE = {"float32": 2e-3, "float16": 0.02, "bfloat16": 0.25}
_PROBE_FLOOR = {"float32": 1e-4, "float16": 5e-3, "bfloat16": 0.03}
# Devices round some weights to different quantization codes: about one in 200 in FP4, far fewer otherwise.
_ACROSS_DEVICES, _ACROSS_DEVICES_IN_FP4 = "float16", "bfloat16"
_PROBE_BUDGET = 512


def _conversations(texts: list[tuple[str, str]]) -> list[Conversation]:
    return [Conversation(as_messages(p, "user"), as_messages(r, "assistant")) for p, r in texts]


PROBE_CONVERSATIONS = _conversations(_PROBE_TEXTS)


def save_adapter(model: RewardNetwork, folder: Path, **fields: Any) -> Manifest:
    """Write the adapter, the tokenizer and the manifest, which takes `fields`."""
    if model.peft_config is None:
        raise ModelError(f"{model.source.name} was loaded as a whole model, so it has no adapter to save.")
    layers = [module for module in model.modules() if isinstance(module, BaseTunerLayer)]
    if others := {name for layer in layers for name in layer.active_adapters} - {"default"}:
        raise ModelError(
            f"The adapter {min(others)!r} is active, and only lora_rm's own, 'default', would be saved. "
            "Activate that one alone first, and save the other with peft."
        )
    manifest = manifest_for(model, probes=measure_probes(model), **fields)
    if type(model.transformer.config) not in MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING:
        manifest.info["lacks_classifier"] = True
    config = copy.copy(model.peft_config)
    config.base_model_name_or_path, config.revision = model.source.name, model.source.revision
    config.inference_mode = True
    if isinstance(config.target_modules, set):
        config.target_modules = sorted(config.target_modules)
    tensors: dict[str, Any] = {file_key(name): value for name, value in model.trained_parameters().items()}
    write_adapter(folder, config, tensors, model.encoder.tokenizer)
    write_manifest(folder, manifest)
    return manifest


def manifest_for(model: RewardNetwork, **fields: Any) -> Manifest:
    settings = model.config.model
    known = {
        "kind": "merged" if model.peft_config is None else "adapter",
        "base": model.source,
        "layers": settings.layers,
        "quantization": settings.quantization,
        "double_quantization": settings.double_quantization,
        "quantized_experts": has_quantized_experts(model),
        "pooling": model.head.pooling,
        "encoding": model.encoder.settings,
        "head_origin": model.head_origin,
        "offset": model.offset,
        "readout": model.head.readout,
    }
    return Manifest.model_validate(known | fields)


def measure_probes(model: RewardNetwork) -> Probes:
    sequences = model.encoder.encode(PROBE_CONVERSATIONS)
    readout = model.head.readout
    if not model.head.is_linear:
        values = compute_values(model, sequences, _PROBE_BUDGET)
        scales = np.abs(values).max(axis=0)
        if readout.attributes:  # The outputs may cancel in the reward, and their errors do not.
            scales[0] = np.abs(readout.coefficients()) @ scales[1:]
    else:
        weights = model.head.weight.detach().cpu()
        if readout.attributes:
            weights = torch.cat([model.head.combine(weights.T)[None], weights])
        # (texts, the reward and each attribute, width)
        terms = compute_features(model, sequences, _PROBE_BUDGET)[:, None] * weights
        values, scales = terms.sum(2).double().numpy(), terms.norm(dim=2).amax(0).double().numpy()
    if not np.isfinite(values).all():
        raise VerificationError("The model gives non-finite rewards. Train again with a lower learning rate.")
    return Probes.model_validate(
        {
            "texts": _PROBE_TEXTS,
            "rewards": values[:, 0].tolist(),
            "scale": float(scales[0]),
            "outputs": values[:, 1:].tolist() if readout.attributes else [],
            "output_scales": scales[1:].tolist(),
            "device": model.device.type,
            "dtype": dtype_name(model.dtype),
        }
    )


def check_probes(model: RewardNetwork, probes: Probes, folder: Path) -> None:
    sequences = model.encoder.encode(_conversations(probes.texts))
    values = compute_finite_values(model, sequences, _PROBE_BUDGET)
    kinds = [probes.dtype, dtype_name(model.dtype)]
    # The median, since rounding to bfloat16 can move one reward a lot, while wrong weights move them all.
    # So can a token that 16-bit rounding sends to another expert.
    may_reroute = is_mixture(model) and kinds != ["float32", "float32"]
    summary = np.median if kinds.count("bfloat16") == 1 or may_reroute else np.max
    if probes.device != model.device.type:
        kinds.append(_ACROSS_DEVICES_IN_FP4 if model.config.model.quantization == "fp4" else _ACROSS_DEVICES)
    # An attribute that the mix leaves out does not show in the rewards.
    columns = [("rewards", probes.rewards, probes.scale)] + [
        (
            f"outputs for {model.head.readout.attributes[index]!r}",
            [row[index] for row in probes.outputs],
            scale,
        )
        for index, scale in enumerate(probes.output_scales)
    ]
    for column, (what, stored, scale) in enumerate(columns):
        drift = float(summary(np.abs(values[:, column] - stored)))
        limit = max(_PROBE_FLOOR[kind] + _PROBE_TOLERANCE[kind] * scale for kind in kinds)
        if not drift <= limit:
            raise ModelError(
                f"{folder} no longer gives its reference {what}: off by {drift:.3g}, past the limit "
                f"{limit:.3g}. Its weights, tokenizer or base have changed since it was saved. Restore them, "
                "or set model.check_probes=false to use it as it is."
            )
        logger.debug("Reference %s are within %.1e of those stored (limit %.1e).", what, drift, limit)
