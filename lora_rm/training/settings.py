"""What a run chooses for the settings that were left at None. docs/training.md gives the recipe."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lora_rm.batching.schedule import batch_size_for
from lora_rm.config.schema import Config
from lora_rm.data.store import PreparedData
from lora_rm.model.depth import can_cut
from lora_rm.model.reward_model import RewardModel
from lora_rm.text.pretrained import is_bidirectional, read_pretrained_config, sft_adapter

LOW_RATE = 2e-4
"""The most that is chosen for a trained head, or where nothing else trains."""
USUAL_DEPTH = 0.6
"""The share of the blocks after which a head reads best. Higher blocks serve the next token."""
# An AdamW step moves every weight by about the rate, and so a layer's output by the rate times its width.
_RATE_TIMES_WIDTH = 0.6
_HIGHEST_RATE = 2e-3


def fits_new_head(request: Config) -> bool:
    """Whether there is a warm start, as far as the backbone's config tells."""
    stored = read_pretrained_config(request.model)
    has_head = any(name.endswith("ForSequenceClassification") for name in stored.architectures or ())
    is_cut = request.model.kept_blocks(stored.get_text_config())
    keeps_head = has_head and not is_cut and stored.num_labels == (len(request.data.attributes()) or 1)
    return request.train.warm_start and not (keeps_head or request.train.start_from)


def may_skip_steps(request: Config) -> bool:
    """Whether the warm start may be the whole run. An encoder's frozen features say too little for that."""
    if not (request.leaves_steps_open() and fits_new_head(request)):
        return False
    is_asked_for = request.train.epochs == 0 or request.freeze.policy == "backbone"
    return is_asked_for or not is_bidirectional(read_pretrained_config(request.model))


def with_length(request: Config, data: PreparedData) -> Config:
    """Choose whether there are steps."""
    is_head_alone = request.freeze.policy == "backbone" and may_skip_steps(request)
    return request.changed({"train.epochs": 0}) if data.is_cross_validated or is_head_alone else request


def chooses_depth(request: Config) -> bool:
    """A policy that counts blocks, and an SFT adapter, were made for all of them."""
    if request.model.layers or request.freeze.policy not in ("none", "backbone"):
        return False
    stored = read_pretrained_config(request.model).get_text_config()
    return can_cut(stored) and not sft_adapter(request.model.name) and fits_new_head(request)


def resolve(
    request: Config,
    output: Path,
    data: PreparedData,
    model: RewardModel,
    choices: Mapping[str, Any] | None = None,
) -> Config:
    """The settings that config.yaml records and the loop runs with. `choices` are the warm start's."""
    chosen = {
        **(choices or {}),
        "train.batch_size": batch_size_for(request, data.train),
        "train.learning_rate": request.train.learning_rate or _choose_rate(model),
        "output": str(output),
    }
    return request.changed(chosen)


def trains_backbone(model: RewardModel) -> bool:
    return model.trained_parameters().keys() != model.head.parameters().keys()


def rate_for_width(model: RewardModel) -> float:
    rate = min(_RATE_TIMES_WIDTH / model.transformer.config.get_text_config().hidden_size, _HIGHEST_RATE)
    return float(f"{rate:.2g}")


def _choose_rate(model: RewardModel) -> float:
    if model.has_stored_head or not trains_backbone(model):
        return min(rate_for_width(model), LOW_RATE)
    return rate_for_width(model)
