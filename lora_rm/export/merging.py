"""Write the merged classifier, verify it, and describe it in its manifest and card."""

import logging
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from lora_rm.artifacts.card import CARD, spare_edited_card, write_card
from lora_rm.artifacts.card_outputs import code
from lora_rm.artifacts.manifest import Manifest, write_manifest
from lora_rm.config.data import Source
from lora_rm.config.schema import Config
from lora_rm.errors import VerificationError
from lora_rm.export.hub import upload
from lora_rm.export.members import MergeInputs
from lora_rm.export.readouts import MEAN_CAVEAT
from lora_rm.export.sample import PROBE_SAMPLE, Sample, choose_sample
from lora_rm.export.verify import Drift, Verified, check_memory, verify_merge
from lora_rm.export.writing import copy_custom_code, plain_caveats, stored_bytes, write_classifier
from lora_rm.files import atomic_folder, delete
from lora_rm.model.device import DTYPES

logger = logging.getLogger(__name__)

_FROM_ADAPTER = ("has_unknown_prompts", "data", "metrics", "imported_from", "verdict")


@dataclass(frozen=True)
class Merged:
    """What `merge_adapters` wrote."""

    folder: Path
    dtype: str
    merged_bytes: int
    """The merged model's weights, on disk and in memory."""
    adapter_bytes: int
    """The adapters and their quantized base in memory, with its other weights in the same type."""
    drift: Drift | None
    """None if the merge was not verified."""
    attribute_drift: dict[str, Drift] = field(default_factory=dict)
    """With `keep_attributes`: the same for each attribute's raw output."""

    def __fspath__(self) -> str:
        return str(self.folder)


def merge(
    inputs: MergeInputs,
    output: Path,
    config: Config,
    sources: Sequence[Source],
    *,
    verify: bool,
    push_to_hub: str | None,
) -> Merged:
    sample = PROBE_SAMPLE
    if verify:
        check_memory(inputs, config)
        sample = choose_sample(inputs.members, sources, config)

    with atomic_folder(output) as folder:
        verified, size = _write_and_verify(folder, inputs, sample if verify else None, config)
        excess = _excess_drift(verified)
        if excess and inputs.asked_dtype is None and not inputs.is_onto_other_weights:
            logger.info("%s. So the weights are stored in float32, at twice the size of bfloat16.", excess)
            for file in folder.glob("model*.safetensors*"):
                delete(file)
            inputs = replace(inputs, asked_dtype="float32")
            verified, size = _write_and_verify(folder, inputs, sample, config)
        if excess := _excess_drift(verified):
            raise VerificationError(f"{excess}, so nothing was written. {_drift_advice(inputs)}")
        manifest = _merged_manifest(inputs, sample, verified)
        write_manifest(folder, manifest)
        write_card(folder, manifest, push_to_hub)
        spare_edited_card(folder, output)
        names_to_upload = sorted({CARD, *(file.name for file in folder.iterdir())})
    for caveat in manifest.info["caveats"]:
        logger.warning("%s", caveat)
    if push_to_hub is not None:
        upload(output, names_to_upload, push_to_hub)
    return Merged(
        folder=output,
        dtype=inputs.dtype,
        merged_bytes=size,
        adapter_bytes=inputs.adapter_bytes(DTYPES[inputs.dtype]),
        drift=verified.drift if verified else None,
        attribute_drift=verified.attribute_drift if verified else {},
    )


def _write_and_verify(
    folder: Path, inputs: MergeInputs, sample: Sample | None, config: Config
) -> tuple[Verified | None, int]:
    """With the size of the weights."""
    first, target, dtype = inputs.members[0], inputs.base, DTYPES[inputs.dtype]
    if inputs.is_onto_other_weights or inputs.fold:
        other = {"quantization": "none"} if inputs.is_onto_other_weights else {}
        target = first.open_base(inputs.merged_readout.attributes, **other)
    write_classifier(folder, target, inputs.weighted, first.encoder, dtype, inputs.fold)
    copy_custom_code(first.files[0].parent, folder)
    verified = verify_merge(folder, inputs, sample, config) if sample else None
    return verified, stored_bytes(target, dtype)


def _excess_drift(verified: Verified | None) -> str | None:
    """Describe the first drift that is past its limit."""
    if verified is None:
        return None
    outputs = {f"The outputs for {code(name)}": drift for name, drift in verified.attribute_drift.items()}
    for what, drift in {"Rewards": verified.drift, **outputs}.items():
        if drift.largest > drift.limit:
            return (
                f"{what} moved by up to {drift.largest:.3g}, where the limit is {drift.limit:.3g}, and "
                f"{drift.flipped:,} of {drift.pairs:,} pairs flipped"
            )
    return None


def _drift_advice(inputs: MergeInputs) -> str:
    if inputs.is_onto_other_weights:
        return (
            "The adapter was not trained against the original weights. Leave --onto out, or add --no-verify."
        )
    if inputs.dtype != "float32":
        return "--dtype float32 keeps the rewards, and --no-verify accepts the drift."
    return "This model cannot be merged faithfully: score with the adapter, and report it to us."


def _merged_manifest(inputs: MergeInputs, sample: Sample, verified: Verified | None) -> Manifest:
    manifests = [member.manifest for member in inputs.members]
    first, settings = manifests[0], inputs.base.settings
    offset = sum(weight * each.offset for weight, each in zip(inputs.weights, manifests, strict=True))
    usable, caveats = plain_caveats(inputs.base, first.pooling, offset)
    if verified and not verified.ignores_padding:
        caveats.append("Padding changes this backbone's output: in plain transformers, score one at a time.")
    readout = inputs.merged_readout
    if len(manifests) > 1 and readout.scales:
        caveats.append(MEAN_CAVEAT)
    for kind, name in (("good_bad", "probability"), ("rating", "rating")):
        if not readout.scale_of("", kind) and any(each.readout.scale_of("", kind) for each in manifests):
            logger.warning("Not every adapter gives a %s, so their mean gives none.", name)
    info: dict[str, Any] = {
        "merge": {
            "onto": inputs.onto,
            "quantization": settings.quantization,
            "dtype": inputs.dtype,
            "members": [
                {"weight": w, **_history(each)} for w, each in zip(inputs.weights, manifests, strict=True)
            ],
            "drift": asdict(verified.drift) if verified else None,
            **({"layers": first.layers} if first.layers else {}),
            **({"mix": inputs.readout.mix} if inputs.fold else {}),
        },
        "plain_transformers": usable,
        "caveats": caveats,
    }
    if any(each.info.get("unfinished") for each in manifests):
        info["unfinished"] = True
    fields: dict[str, Any] = {"kind": "merged", "offset": offset, "info": info, "probes": None}
    fields |= {"quantized_experts": False, "layers": None}
    fields["readout"] = readout
    is_new = True
    if (
        len(manifests) == 1
        and not inputs.is_onto_other_weights
        and settings.quantization == first.quantization
        and inputs.base.quantizes_experts == first.quantized_experts
    ):
        info |= _history(first)
        is_new = first.info.get("has_other_mix", False)
        if first.probes and not verified:
            # Then the first load checks what could not be checked here.
            coarser = max(first.probes.dtype, inputs.dtype, key=["float32", "float16", "bfloat16"].index)
            probes = first.probes.without_outputs() if inputs.fold else first.probes
            fields["probes"] = probes.model_copy(update={"dtype": coarser})
    elif len(manifests) == 1:
        info["data"] = first.info.get("data")
        if readout.scales:
            caveats.append(
                "The offsets and slopes were fitted to the adapter, and these weights give other outputs. "
                "Check them with `lora-rm evaluate`."
            )
    if is_new:
        # It gives a new reward, so nothing that was measured on an adapter's holds for it.
        fields |= {"reward_mean": None, "reward_std": None, "temperature": None}
        if verified and sample is not PROBE_SAMPLE:
            fields["reward_mean"] = float(verified.rewards.mean()) + offset
            fields["reward_std"] = float(verified.rewards.std()) or None
        else:
            logger.info("The result has no reward mean and deviation to normalise by; --data measures them.")
    if verified:
        fields["probes"] = verified.probes
    return first.model_copy(update=fields)


def _history(adapter: Manifest) -> dict[str, Any]:
    return {key: adapter.info[key] for key in _FROM_ADAPTER if key in adapter.info}
