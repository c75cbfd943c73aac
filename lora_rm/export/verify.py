"""Compare a merged folder, loaded in plain transformers, with the adapters that it came from."""

import gc
import logging
import re
import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate import infer_auto_device_map
from numpy.typing import NDArray
from peft import LoraConfig
from peft.utils.constants import DUMMY_TARGET_MODULES
from torch import Tensor
from transformers import AutoModelForSequenceClassification
from transformers.core_model_loading import revert_weight_conversion

from lora_rm.artifacts.adapter import read_peft_config, write_adapter
from lora_rm.artifacts.locate import locate
from lora_rm.artifacts.manifest import Probes, write_manifest
from lora_rm.artifacts.readout import Readout
from lora_rm.batching.collators import PaddedBatch, PaddedCollator
from lora_rm.batching.microbatches import split_by_budget
from lora_rm.config.model import ModelSettings
from lora_rm.config.schema import Config
from lora_rm.display import format_bytes, progress_logger
from lora_rm.errors import InputError, VerificationError
from lora_rm.export.arithmetic import concatenate
from lora_rm.export.base import Base
from lora_rm.export.kernels import without_optional_kernels
from lora_rm.export.members import MergeInputs
from lora_rm.export.sample import Sample
from lora_rm.export.writing import stored_bytes
from lora_rm.model.allocator import reclaim_memory, within_memory
from lora_rm.model.backbone import quiet_transformers
from lora_rm.model.device import free_memory, is_out_of_memory, pick_device
from lora_rm.model.inference import compute_values
from lora_rm.model.reward_model import load_models
from lora_rm.model.saving import PROBE_CONVERSATIONS, measure_probes
from lora_rm.text.tokenizer import load_encoder

logger = logging.getLogger(__name__)

DRIFT_LIMITS = {"float32": 1e-3, "float16": 0.02, "bfloat16": 0.1}
"""The largest drift allowed, as a share of the rewards' deviation, by the type of the stored weights."""
# For rewards that are all alike: what fp32 itself rounds away, as a share of the terms that a reward sums.
_ROUNDING = 1e-5
_FEW_RESPONSES = 20
_CHUNK = 32
_TOKEN_BUDGET = 2048
# Of a device's free memory, the share that the merged model's weights may take.
_WEIGHT_SHARE = 0.6
Floats = NDArray[np.float64]


@dataclass(frozen=True)
class Drift:
    """How far the merged model's rewards are from the adapter's."""

    largest: float
    mean: float
    deviation: float
    """Of the adapter's rewards on the same texts or, if those are few, on its hold-out."""
    limit: float
    responses: int
    pairs: int
    flipped: int


@dataclass(frozen=True)
class Verified:
    drift: Drift
    attribute_drift: dict[str, Drift]
    """Of each raw output, if the merged model keeps them."""
    rewards: Floats
    """The merged model's, on the sample."""
    probes: Probes
    ignores_padding: bool


def check_memory(inputs: MergeInputs, config: Config) -> int:
    """Return the room for verifying, which the adapter's model must fit in."""
    device = pick_device(config.model)
    reclaim_memory()
    room = _room(device, config.model.memory)
    if device.type == "cuda":  # What does not fit there waits in host memory.
        room += free_memory(torch.device("cpu"))
    if (needed := inputs.adapter_bytes(torch.float32)) > room:
        raise _cannot_verify(f"it needs {format_bytes(needed)} in fp32, and {format_bytes(room)} is free")
    return room


def _cannot_verify(reason: str) -> VerificationError:
    return VerificationError(
        f"The merge cannot be verified, so nothing was written: {reason}. --no-verify writes it unchecked."
    )


def verify_merge(folder: Path, inputs: MergeInputs, sample: Sample, config: Config) -> Verified:
    """Measure the drift of the merged model in `folder`."""
    offloaded = _rewritten_bytes(inputs.base, check_memory(inputs, config))
    if offloaded > (free := shutil.disk_usage(folder).free):
        raise _cannot_verify(
            f"its experts need {format_bytes(offloaded)} of disk, and {format_bytes(free)} is free"
        )
    adapters = [member.location.folder for member in inputs.members]
    with tempfile.TemporaryDirectory(prefix="mean-", dir=folder, ignore_cleanup_errors=True) as scratch:
        if len(adapters) > 1:
            _write_mean_adapter(Path(scratch), inputs)
            adapters.append(Path(scratch))
        try:
            return _compare(folder, adapters, inputs, sample, config)
        except (RuntimeError, MemoryError, InputError) as error:
            if not (is_out_of_memory(error) or is_out_of_memory(error.__cause__ or error)):
                raise
    raise _cannot_verify(f"{pick_device(config.model)} ran out of memory. Try model.device=cpu")


def _room(device: torch.device, limit: int | None) -> int:
    free = free_memory(device)
    return min(free, limit or free)


def _rewritten_bytes(base: Base, room: int) -> int:
    """Offloading reads most weights from their own files, but writes again those that it has to stack."""
    saved = {id(tensor) for tensor in revert_weight_conversion(base.skeleton, base.tensors).values()}
    stacked = sum(4 * tensor.numel() for tensor in base.tensors.values() if id(tensor) not in saved)
    return stacked - int(_WEIGHT_SHARE * room)


def _write_mean_adapter(folder: Path, inputs: MergeInputs) -> None:
    configs = [read_peft_config(member.location.folder) for member in inputs.members]
    dora = any(config.use_dora for config in configs)
    tensors, ranks = concatenate(inputs.base, inputs.weighted, dora)
    # With alpha equal to the rank, peft scales by one.
    pattern = {f"^{re.escape(layer)}": rank for layer, rank in ranks.items()}
    first = inputs.members[0]
    config = LoraConfig(
        task_type="SEQ_CLS",
        base_model_name_or_path=first.manifest.base.name,
        target_modules=list(ranks) or DUMMY_TARGET_MODULES,
        rank_pattern=pattern,
        alpha_pattern=pattern,
        use_dora=dora,
        fan_in_fan_out=any(config.fan_in_fan_out for config in configs),
        modules_to_save=sorted({name for config in configs for name in config.modules_to_save or ()}),
        trainable_token_indices=configs[0].trainable_token_indices,
    )
    write_adapter(folder, config, tensors, first.encoder.tokenizer)
    write_manifest(folder, first.manifest.model_copy(update={"probes": None}))


def _compare(
    folder: Path, adapters: Sequence[Path], inputs: MergeInputs, sample: Sample, config: Config
) -> Verified:
    """The last of `adapters` is the reference. Loading the others checks their own probes.

    Both sides compute in fp32, one after the other, so that the drift is the merge's alone.
    """
    base, readout = inputs.base, inputs.merged_readout
    logger.info("Verifying on %s: %d responses.", sample.name, len(sample.conversations))
    with within_memory(pick_device(config.model), config.model.memory):
        expected, probes, ignores_padding = _adapter_values(adapters, inputs.readout, sample, config)
        _release()
        batched = ignores_padding and base.architecture.rope_boundary is None
        values = readout.values(_merged_outputs(folder, base, sample, batched))
        _release()
    if not (np.isfinite(values).all() and np.isfinite(expected).all()):
        raise VerificationError("Some rewards are not finite, so nothing was written. Check the adapter.")

    values, own = np.split(values, [len(expected)])
    if not readout.attributes:
        probes = probes.without_outputs()
    deviations = expected.std(axis=0)
    if len(expected) < _FEW_RESPONSES:
        deviations[0] = max(deviations[0], inputs.members[0].manifest.reward_std or 0.0)
    drifts = []
    for column, scale in enumerate([probes.scale, *probes.output_scales]):
        deviation = float(deviations[column])
        limit = max(DRIFT_LIMITS[inputs.dtype] * deviation, _ROUNDING * scale)
        drifts.append(_drift(values[:, column], expected[:, column], sample, deviation, limit))
    by_name = dict(zip(readout.attributes, drifts[1:], strict=True))
    update = {"rewards": own[:, 0].tolist(), "outputs": own[:, 1:].tolist() if by_name else []}
    return Verified(drifts[0], by_name, values[:, 0], probes.model_copy(update=update), ignores_padding)


def _drift(found: Floats, expected: Floats, sample: Sample, deviation: float, limit: float) -> Drift:
    distance = np.abs(found - expected)
    first, second = np.array(sample.pairs, dtype=int).reshape(-1, 2).T
    return Drift(
        largest=float(distance.max()),
        mean=float(distance.mean()),
        deviation=deviation,
        limit=limit,
        responses=len(found),
        pairs=len(first),
        flipped=int(((expected[first] - expected[second]) * (found[first] - found[second]) < 0).sum()),
    )


def _adapter_values(
    adapters: Sequence[Path], readout: Readout, sample: Sample, config: Config
) -> tuple[Floats, Probes, bool]:
    """(conversations, 1 + attributes), as `readout` reads the last adapter. It has the user's mix."""
    config = config.changed({"model.dtype": "float32", "model.mix": {}})
    model, _ = load_models([*map(locate, adapters)], config)[-1]
    model.head.readout = readout
    sequences, chunks = model.encoder.encode(sample.conversations, sample.max_length), []
    notice = progress_logger("Scored with the adapter", len(sequences))
    for start in range(0, len(sequences), _CHUNK):
        notice(start)
        chunks.append(compute_values(model, sequences[start : start + _CHUNK], _TOKEN_BUDGET))
    return np.concatenate(chunks), measure_probes(model), not model.equal_lengths_only


def _release() -> None:
    gc.collect()  # A model holds reference cycles, and the next one needs its memory.
    torch.cuda.empty_cache()
    reclaim_memory()


def _merged_outputs(folder: Path, base: Base, sample: Sample, batched: bool) -> Floats:
    """For the sample and then the reference texts.

    In plain transformers, with none of our layers and the folder's own tokenizer, offloaded if need be.
    """
    settings = base.settings.changed(name=str(folder), revision=None, chat_template=None)
    encoder = load_encoder(settings)
    sequences = encoder.encode(sample.conversations, sample.max_length) + encoder.encode(PROBE_CONVERSATIONS)
    collator = PaddedCollator(encoder.tokenizer.pad_token_id)
    kind = (
        AutoModelForSequenceClassification if base.architecture.has_stock_classifier else type(base.skeleton)
    )
    device = pick_device(settings)
    # Beside the output, since the system's temporary folder may itself be in memory.
    with (
        tempfile.TemporaryDirectory(dir=folder, ignore_cleanup_errors=True) as offload,
        quiet_transformers(),
        without_optional_kernels(base.skeleton),
        torch.no_grad(),
    ):
        model, report = kind.from_pretrained(
            str(folder),
            dtype=torch.float32,
            output_loading_info=True,
            use_kernels=False,
            trust_remote_code=settings.trust_remote_code,
            **_placement(base, settings, device, offload),
        )
        if wrong := sorted({*report["missing_keys"], *report["unexpected_keys"]}):
            raise VerificationError(f"transformers misses or does not expect {wrong[0]} in the merged model.")
        outputs = np.empty((len(sequences), model.config.num_labels))
        notice, done = progress_logger("Scored with the merged model", len(sequences)), 0
        for group in split_by_budget(sequences, _TOKEN_BUDGET if batched else 1, collator):
            batch = collator([sequences[index] for index in group]).to(device)
            outputs[group] = _forward(model, batch, settings.pooling, encoder.uses_token_types).cpu().numpy()
            notice(done := done + len(group))
    return outputs


def _placement(base: Base, settings: ModelSettings, device: torch.device, offload: str) -> dict[str, Any]:
    def room(place: torch.device) -> int:
        return int(_WEIGHT_SHARE * _room(place, settings.memory if place == device else None))

    if stored_bytes(base, torch.float32) <= room(device):
        return {"device_map": {"": device}}
    logger.info(
        "The merged model does not fit on %s in fp32: verifying it offloaded, which is slower.", device
    )
    memory: dict[int | str, int] = {"cpu": room(torch.device("cpu"))}
    options = {"offload_folder": offload, "offload_buffers": True}
    if device.type != "cuda":
        return {"device_map": "sequential", "max_memory": memory, **options}
    memory[device.index] = room(device)
    blocks = list(base.skeleton._no_split_modules or ())
    places = infer_auto_device_map(base.skeleton, memory, blocks, clean_result=False, offload_buffers=True)
    # A small card may have no room even for the embeddings. With nothing on it, the CPU would do the work.
    head = {name: device.index for name in places if base.architecture.in_head(name)}
    return {"device_map": {**places, **head}, **options}


def _forward(model: Any, batch: PaddedBatch, pooling: str | None, uses_token_types: bool) -> Tensor:
    inputs = {"input_ids": batch.input_ids, "attention_mask": batch.attention_mask}
    if uses_token_types:
        inputs["token_type_ids"] = batch.response_mask
    if pooling != "mean":
        logits: Tensor = model(**inputs).logits
        return logits
    values: Tensor = model.score(model.base_model(**inputs)[0]).to(batch.response_mask.device)
    mask = batch.response_mask[..., None].bool()
    return values.where(mask, 0.0).sum(1) / mask.sum(1)
