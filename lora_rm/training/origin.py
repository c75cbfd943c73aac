"""What a run began with. It is written once, as origin.json, and a resume must bring the same."""

import logging
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel, Field, ValidationError

from lora_rm.artifacts.holdout import read_holdout
from lora_rm.artifacts.locate import Location, locate
from lora_rm.artifacts.manifest import find_manifest
from lora_rm.artifacts.readout import Readout
from lora_rm.artifacts.run_folder import HOLDOUT, ORIGIN, read_trained_prompts
from lora_rm.config.schema import Config
from lora_rm.data.groups import Keys
from lora_rm.data.store import PreparedData
from lora_rm.errors import DataError, InputError, ModelError
from lora_rm.evaluation.verdict import has_passed
from lora_rm.files import read_json
from lora_rm.migrations.runs import earlier_origin
from lora_rm.model.reward_model import RewardModel
from lora_rm.records import Record
from lora_rm.text.pretrained import model_name
from lora_rm.training.anchor import Anchor, drop_anchor
from lora_rm.training.forward import Forward
from lora_rm.training.resume import describe_changes, fixed_settings, how_to_train_again

logger = logging.getLogger(__name__)

_FIGURES = {"temperature", "reward_mean", "reward_std"}


class Origin(BaseModel, frozen=True):
    settings: dict[str, Any] = Field(default_factory=dict)
    """The fixed ones, since config.yaml may be edited."""
    chosen: list[str] = Field(default_factory=list)
    """Those of them that the warm start chose."""
    data_fingerprint: str | None = None
    data_counts: dict[str, int] = Field(default_factory=dict)
    base_fingerprint: str | None = None
    head_origin: str | None = None
    has_unknown_prompts: bool = False
    """The run began with a trained model, and there is no record of what that was trained on."""
    earlier_readout: Readout | None = None
    earlier_figures: dict[str, float] = Field(default_factory=dict)
    """Of the trained model that the run began with. This run keeps its scale, and so these too."""
    earlier_passed: bool = False
    anchor: Anchor | None = None

    def with_inputs(self, config: Config, data: PreparedData, model: RewardModel) -> "Origin":
        inputs = {
            "settings": fixed_settings(config),
            "data_fingerprint": data.fingerprint,
            "data_counts": _counts(data),
            "base_fingerprint": model.source.fingerprint,
            "head_origin": model.head_origin,
        }
        return self.model_copy(update=inputs)

    def check_data(self, config: Config, data: PreparedData, folder: Path) -> None:
        if self.data_fingerprint is None:
            logger.warning(
                "%s has no record of its tokens and labels: only its prompts are compared.", folder
            )
        if self.data_fingerprint in (None, data.fingerprint):
            return
        before, now = self.data_counts, _counts(data)
        changes = [
            f"{name} had {before.get(name, 0):,} examples and now has {now.get(name, 0):,}"
            for name in before | now
            if before.get(name) != now.get(name)
        ]
        changes += describe_changes(self.settings, config).values()
        detail = "; ".join(changes) or "the text, labels, order, weights or tokenizer differ"
        raise DataError(f"Cannot resume {folder}: the data changed: {detail}. {how_to_train_again(folder)}")

    def check_base(self, config: Config, model: RewardModel, folder: Path) -> None:
        if config.model.check_base and self.base_fingerprint not in (None, model.source.fingerprint):
            raise ModelError(
                f"Cannot resume {folder}: the weights of {config.model.name} are not those that the run "
                "began with. Restore them, name their commit with model.revision, or set "
                "model.check_base=false."
            )


def read_origin(folder: Path) -> Origin:
    path = folder / ORIGIN
    try:
        return Origin.model_validate(read_json(path) if path.is_file() else earlier_origin(folder))
    except ValidationError:
        raise InputError(f"{path} is damaged. Restore it from a copy, or delete it.") from None


def _counts(data: PreparedData) -> dict[str, int]:
    return {
        f"{name} ({side})": source[split]
        for name, source in data.counts()["sources"].items()
        for split, side in (("train", "training"), ("eval", "held out"))
    }


def inherit(forward: Forward, data: PreparedData, start_from: Location | None) -> tuple[Origin, Keys]:
    """What a new run takes over from a trained model, and all the prompts that its result will have seen."""
    model, prompts = forward.model, data.train_prompt_keys
    if not model.has_stored_head:
        return Origin(), prompts
    settings = model.config.model
    manifest = find_manifest((start_from or locate(model_name(settings), settings.revision)).folder)
    if not (manifest or start_from):
        return Origin(has_unknown_prompts=True), prompts

    run = start_from.run_folder if start_from else None
    trained = read_trained_prompts(run)
    if trained is not None:
        prompts = np.union1d(prompts, trained)
    readout, is_same_reward = _earlier_readout(model, manifest.readout if manifest else model.head.readout)
    held_out = _earlier_hold_out(run)
    first = next(held_out, None)
    records = chain([first], held_out) if first else chain(data.eval_records(), data.train.records())
    figures = manifest.model_dump(include=_FIGURES, exclude_none=True) if manifest else {}
    facts = {"is_hold_out": first is not None, "is_same_reward": is_same_reward}
    origin = Origin(
        has_unknown_prompts=trained is None or not manifest or bool(manifest.info.get("has_unknown_prompts")),
        earlier_readout=readout,
        earlier_figures=figures if is_same_reward else {},
        earlier_passed=bool(manifest and has_passed(manifest.info)),
        anchor=drop_anchor(forward, records, prompts, readout, **facts),
    )
    return origin, prompts


def _earlier_hold_out(run: Path | None) -> Iterator[Record]:
    """With that of the runs before it, so that a small update does not leave the next one a handful."""
    if run is None:
        return
    if (run / HOLDOUT).is_file() and (run / HOLDOUT).stat().st_size:
        yield from read_holdout(run / HOLDOUT)
    if (anchor := read_origin(run).anchor) and anchor.is_hold_out:
        yield from anchor.records()


def _earlier_readout(model: RewardModel, stored: Readout) -> tuple[Readout, bool]:
    """The mix and the scales that still hold, and whether the reward is the same."""
    attributes = model.head.readout.attributes
    scales = [each for each in stored.scales if each.attribute in ("", *attributes)]
    if attributes and set(attributes) != set(stored.attributes):
        # Other attributes give another reward, so only their own units still hold.
        units = [each for each in scales if each.attribute]
        return Readout.equal(attributes).model_copy(update={"scales": units}), False
    readout = Readout(attributes=attributes, mix=stored.mix if attributes else {}, scales=scales)
    return readout, readout.with_mix(model.config.model.mix) == readout
