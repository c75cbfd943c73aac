"""The adapters that go into a merge: their base, and whether they can be averaged."""

import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from lora_rm.artifacts.adapter import adapter_file, missing_head_error, open_adapter
from lora_rm.artifacts.locate import Location
from lora_rm.artifacts.manifest import Manifest
from lora_rm.artifacts.readout import Readout
from lora_rm.artifacts.weights import base_info, list_tensors, stored_tensors, weight_files
from lora_rm.config.model import ModelSettings
from lora_rm.errors import ConfigError, ModelError
from lora_rm.export.arithmetic import Change, Weighted, read_changes
from lora_rm.export.base import Base
from lora_rm.export.readouts import folded, mean_readout
from lora_rm.model.architecture import read_config
from lora_rm.model.device import pick_device
from lora_rm.model.quantization import bytes_per_weight
from lora_rm.text.encoding import ConversationEncoder
from lora_rm.text.pretrained import is_bare_config, model_name

logger = logging.getLogger(__name__)

_TABLE = re.compile(r"\b(embed_tokens|embed_in|wte|(word|tok)_embeddings)\.weight$")


@dataclass(frozen=True)
class Member:
    """One adapter of a merge."""

    location: Location
    manifest: Manifest
    """For an adapter of another program, derived from its files. `model.mix` has been applied."""
    settings: ModelSettings
    """What its base loads with."""
    encoder: ConversationEncoder
    files: list[Path]
    """The base's weights."""
    changes: dict[str, Change]

    def open_base(self, attributes: Sequence[str], **settings: str) -> Base:
        return Base(self.settings.changed(settings), list_tensors(self.files), self._vocabulary(), attributes)

    def _vocabulary(self) -> int:
        """The rows of the embedding table, which the adapter may have resized."""
        for name, change in self.changes.items():
            if change.replacement is not None and _TABLE.search(name):
                return change.replacement.shape[0]
        has_new_tokens = any(change.token_ids for change in self.changes.values())
        return max(int(read_config(self.settings).vocab_size), len(self.encoder.tokenizer) * has_new_tokens)


@dataclass(frozen=True)
class MergeInputs:
    """What a merge is made of. The last three are as `merge_adapters` takes them."""

    base: Base
    """As the adapters were trained on it."""
    members: Sequence[Member]
    weights: Sequence[float]
    onto: str
    asked_dtype: str | None
    keep_attributes: bool

    @property
    def dtype(self) -> str:
        return self.asked_dtype or "bfloat16"

    @property
    def readout(self) -> Readout:
        """That of the adapters' mean."""
        return mean_readout([member.manifest.readout for member in self.members], self.weights)

    @property
    def merged_readout(self) -> Readout:
        return self.readout if self.keep_attributes else folded(self.readout)

    @property
    def fold(self) -> list[float]:
        """What each attribute's raw output counts for in the one that is written, if they are folded."""
        return self.readout.coefficients() if self.readout.attributes and not self.keep_attributes else []

    @property
    def weighted(self) -> Weighted:
        return [(weight, member.changes) for weight, member in zip(self.weights, self.members, strict=True)]

    @property
    def is_onto_other_weights(self) -> bool:
        return self.onto == "original" and self.base.settings.quantization != "none"

    def adapter_bytes(self, dtype: torch.dtype) -> int:
        """The unmerged model's weights, with those that are not quantized in this type."""
        quantized = bytes_per_weight(self.base.settings, self.base.skeleton.config.hidden_size)
        size = sum(
            tensor.numel() * (quantized if self.base.is_quantized(name) else dtype.itemsize)
            for name, tensor in self.base.tensors.items()
        )
        files = [adapter_file(member.location.folder) for member in self.members]
        return int(size) + 4 * sum(tensor.numel() for _, tensor in stored_tensors(files))


def read_inputs(
    locations: Sequence[Location],
    given: ModelSettings,
    weights: Sequence[float],
    onto: str,
    dtype: str | None,
    keep_attributes: bool,
) -> MergeInputs:
    """Refuse whatever cannot be merged, before anything is written."""
    pick_device(given)
    members = [_read_member(location, given) for location in locations]
    _check_averageable(members)
    first = members[0]
    attributes = first.manifest.readout.attributes
    if keep_attributes and not attributes:
        raise ConfigError(f"{first.location.name} has no attributes to keep. Leave --keep-attributes out.")
    base = first.open_base(attributes)
    for member in members:
        _check_fit(member, base)
    if onto == "original" and base.came_quantized:
        raise ModelError(
            f"{first.settings.name} is stored quantized, so there is no original. Leave --onto out."
        )
    return MergeInputs(base, members, weights, onto, dtype, keep_attributes)


def _read_member(location: Location, given: ModelSettings) -> Member:
    name, folder = location.name, location.folder
    if location.kind != "adapter":
        raise ModelError(f"{name} is a whole model, so it has no adapter to merge. Name a run or an adapter.")
    adapter = open_adapter(folder, given)
    manifest, settings, changes = adapter.manifest, adapter.settings, read_changes(folder)
    with adapter.reading_base():
        if is_bare_config(base := model_name(settings)):
            raise ModelError(f"{base} is a bare config, whose random weights are in no file to merge onto.")
        files = weight_files(base, settings.revision)
    source = base_info(base, files)
    adapter.check_base(source)
    encoder = adapter.load_encoder()
    if manifest is None:
        manifest = Manifest(
            kind="adapter",
            base=source,
            quantization=settings.quantization,
            double_quantization=settings.double_quantization,
            pooling=encoder.pooling(settings.pooling),
            encoding=encoder.settings,
        )
    manifest = manifest.public().model_copy(update={"base": source}).with_mix(given.mix, location.name)
    return Member(location, manifest, settings, encoder, files, changes)


def _check_averageable(members: Sequence[Member]) -> None:
    first = members[0]
    for other in members[1:]:
        ours, theirs = _identity(first), _identity(other)
        for what, value in ours.items():
            if value != theirs[what]:
                raise ModelError(
                    f"{first.location.name} and {other.location.name} differ in {what} ({value} and "
                    f"{theirs[what]}), so their mean is not a model. "
                    "Merge each by itself, or train them alike."
                )
        if why := first.manifest.encoding.difference(other.manifest.encoding):
            raise ModelError(f"{first.location.name} and {other.location.name} cannot be averaged: {why}")
    origins = {member.manifest.head_origin: member.location.name for member in members}
    if len(members) > 1 and (unknown := origins.pop(None, None)):
        logger.warning("%s does not record its first head. A mean only works if all share one.", unknown)
    if len(origins) > 1:
        raise ModelError(
            f"{' and '.join(origins.values())} started from different heads, so their mean would be noise. "
            "Train them with the same model.head_seed and different train.seed, or score them as an ensemble."
        )


def _identity(member: Member) -> dict[str, Any]:
    """What adapters must share to be averaged."""
    manifest, readout = member.manifest, member.manifest.readout
    return manifest.defining_settings() | {
        "the base model's weights": manifest.base.fingerprint,
        "the attributes' kinds": [readout.kind_of(name) for name in readout.attributes],
    }


def _check_fit(member: Member, base: Base) -> None:
    """Everything in the adapter has a place in the base, and the head is whole."""
    folder = member.location.folder
    for name in base.tensors:
        is_frozen_pooler = name in base.weights and name.rpartition(".")[0] not in ("score", "classifier")
        is_saved = name in member.changes and member.changes[name].replacement is not None
        if base.architecture.in_head(name) and not (is_saved or is_frozen_pooler):
            raise missing_head_error(folder, name)
    for name, change in member.changes.items():
        if name not in base.tensors:
            raise ModelError(f"{folder} has unknown weights: {base.settings.name} has no {name}.")
        found = []
        if change.replacement is not None:
            found.append((change.replacement.shape, tuple(base.tensors[name].shape)))
        if change.a is not None and change.b is not None:
            shape = (change.b.shape[0], change.a.shape[1])
            found.append((shape[::-1] if change.is_embedding else shape, base.shape(name)))
        for shape_found, needed in found:
            if shape_found != needed:
                raise ModelError(
                    f"{folder} changes {name} in the shape {shape_found}, and a classifier on "
                    f"{base.settings.name} needs {needed}. Check model.name, and that it is a reward model."
                )
