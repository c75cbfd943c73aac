"""`lora_rm.json`: what a model was trained on, and reference rewards that show if it still is that model."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, FiniteFloat, ValidationError, model_validator

from lora_rm.artifacts.public import LOCAL_BASE, is_hub_id, public_info
from lora_rm.artifacts.readout import Readout
from lora_rm.config.model import Pooling, Quantization
from lora_rm.errors import ConfigError, ModelError
from lora_rm.files import read_json, write_json
from lora_rm.migrations import FORMAT_VERSION, stored_version
from lora_rm.migrations.manifests import migrate_manifest
from lora_rm.text.encoding import EncodingSettings

logger = logging.getLogger(__name__)

MANIFEST = "lora_rm.json"


class BaseInfo(BaseModel):
    """Which weights an adapter was trained on."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    name: str
    revision: str | None = None
    fingerprint: str


class Probes(BaseModel):
    """A few (prompt, response) texts and their rewards when the model was saved. Loading checks them."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    texts: list[tuple[str, str]]
    rewards: list[float]
    """Without the manifest's offset."""
    scale: FiniteFloat
    """The size of the terms that a reward sums, which sets how far rounding can move it."""
    device: str
    dtype: Literal["float32", "float16", "bfloat16"]
    outputs: list[list[float]] = []
    """With attributes: (texts, attributes), the head's raw outputs."""
    output_scales: list[FiniteFloat] = []
    """As `scale`, for each of them."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not self.texts or len(self.texts) != len(self.rewards):
            raise ValueError(f"there are {len(self.texts)} texts and {len(self.rewards)} rewards")
        widths = [len(row) for row in self.outputs]
        if widths != ([len(self.output_scales)] * len(self.texts) if self.output_scales else []):
            raise ValueError("there is not one output for each text and each of output_scales")
        return self

    def mixed_by(self, readout: Readout) -> Self | None:
        """With the rewards of another mix, if the stored outputs tell them."""
        if not self.outputs:
            return None
        rewards = readout.values(np.array(self.outputs))[:, 0].tolist()
        scale = float(np.abs(readout.coefficients()) @ self.output_scales)
        return self.model_copy(update={"rewards": rewards, "scale": scale})

    def without_outputs(self) -> Self:
        return self.model_copy(update={"outputs": [], "output_scales": []})


class Manifest(BaseModel):
    model_config = ConfigDict(extra="forbid")

    format_version: int = FORMAT_VERSION
    kind: Literal["adapter", "merged"]
    base: BaseInfo
    layers: int | None = Field(None, ge=1)
    """How many of its base's blocks an adapter keeps, if not all. A merged model's own config says it."""
    quantization: Quantization
    double_quantization: bool = True
    quantized_experts: bool = False
    pooling: Pooling = "last"
    encoding: EncodingSettings
    head_origin: str | None = None
    """A hash of the head that training started from. Only adapters that share it can be averaged."""
    offset: FiniteFloat = 0.0
    """Added to every reward: the bias of an imported head."""
    reward_mean: FiniteFloat | None = None
    reward_std: FiniteFloat | None = Field(None, ge=0)
    temperature: FiniteFloat | None = Field(None, gt=0)
    """A gap in reward, divided by this, is the log-odds of the preference."""
    readout: Readout = Readout()
    probes: Probes | None = None
    info: dict[str, Any] = {}

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.probes and len(self.probes.output_scales) not in (0, len(self.readout.attributes)):
            raise ValueError("the reference texts do not have one output for each attribute")
        return self

    def public(self) -> Self:
        """As it is stored: with no path, and no text from the data."""
        base = self.base if is_hub_id(self.base.name) else self.base.model_copy(update={"name": LOCAL_BASE})
        fields = {"base": base, "readout": self.readout.anonymous(), "info": public_info(self.info)}
        return self.model_copy(update=fields)

    def defining_settings(self) -> dict[str, Any]:
        """What gives an adapter's weights their meaning. Going on and averaging need all to match."""
        return {
            "data.columns.attributes": self.readout.attributes,
            "model.layers": self.layers,
            "model.quantization": self.quantization,
            "model.double_quantization": self.double_quantization and self.quantization in ("nf4", "fp4"),
            "model.quantize_experts": self.quantized_experts,
            "model.pooling": self.pooling,
            "model.new_tokens": self.encoding.new_tokens,
        }

    def with_mix(self, mix: Mapping[str, float], name: str) -> Self:
        """Apply `model.mix` to the model called `name`, and say what that costs."""
        if mix and not self.readout.attributes and (self.info.get("merge") or {}).get("mix"):
            raise ConfigError(
                f"model.mix cannot change {name}, whose attributes were folded into one output by the merge. "
                "Give it to the adapter, or merge again with model.mix or with --keep-attributes."
            )
        try:
            changed = self.with_readout(self.readout.with_mix(mix))
        except ConfigError as error:
            raise ConfigError(f"{name}: {error}") from None
        stored = {
            "reward mean and deviation": self.reward_mean,
            "temperature": self.temperature,
            "probability": self.readout.scale_of("", "good_bad"),
            "rating": self.readout.scale_of("", "rating"),
        }
        if changed is not self and (lost := [key for key, value in stored.items() if value is not None]):
            logger.warning(
                "With this model.mix, %s gives another reward, so what was fitted to the old one is not "
                "used: %s.",
                *(name, "; ".join(lost)),
            )
        return changed

    def with_readout(self, readout: Readout) -> Self:
        """If that changes the reward, without all that was measured on the old one."""
        if readout == self.readout:
            return self
        if readout.coefficients() == self.readout.coefficients():
            return self.model_copy(update={"readout": readout})
        info = self.info | {"has_other_mix": True, "metrics": _of_attributes(self.info.get("metrics") or {})}
        info["verdict"] = [each for each in self.info.get("verdict", ()) if each["level"] != "good"]
        probes = self.probes and self.probes.mixed_by(readout)
        lost = dict.fromkeys(("reward_mean", "reward_std", "temperature"))
        return self.model_copy(update={"readout": readout, "probes": probes, "info": info, **lost})


def _of_attributes(metrics: Mapping[str, Any]) -> dict[str, Any]:
    kept = {"labels": [entry for entry in metrics.get("labels", ()) if entry["attribute"]]}
    return kept | ({"unseen": _of_attributes(metrics["unseen"])} if "unseen" in metrics else {})


def write_manifest(folder: Path, manifest: Manifest) -> None:
    write_json(folder / MANIFEST, manifest.public().model_dump(mode="json"))


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    stored = read_json(path)
    version = stored_version(stored, path, ModelError)
    try:
        return Manifest.model_validate(migrate_manifest(stored, version))
    except ValidationError as error:
        first = error.errors()[0]
        key = ".".join(map(str, first["loc"])) or "the file"
        raise ModelError(f"{path} is damaged at {key}: {first['msg']}. Restore it from a copy.") from None


def find_manifest(folder: Path) -> Manifest | None:
    """None for a model that another program saved."""
    return read_manifest(folder) if (folder / MANIFEST).exists() else None
