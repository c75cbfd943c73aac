"""A warm-started head is scaled down before the first step, and held-out data decides its final scale.

The fitted head already explains the examples that the adapters train on, so at full size it leaves them a
small and biased gradient. It also multiplies how far a step shifts all rewards together, which makes
training on single labels unstable.
"""

import math
from collections.abc import Callable, Mapping

import numpy as np
from torch import Tensor

from lora_rm.config.schema import Config
from lora_rm.data.store import PreparedData
from lora_rm.model.reward_model import RewardModel
from lora_rm.training.checkpoint import Tensors
from lora_rm.training.objective import Objective
from lora_rm.training.optimizer import peak_rate
from lora_rm.training.settings import rate_for_width, trains_backbone

_SHARE_AT_THE_CHOSEN_RATE = 0.2
_MOST_LEAKED = 0.1
_ENCODER_NORM = 0.5
_STEPS_TO_GROW = 50
# From 0.5 to a little past the fitted head's size. Where no loss is finite, the first is taken.
_FACTORS: list[float] = [1.0, *(2 ** (np.arange(-4, 11) / 4)).tolist()]


def starting_factor(
    model: RewardModel, objective: Objective, config: Config, data: PreparedData, steps: int
) -> float:
    """The lower the rate, the less of the head the adapters can make up for, and the more of it stays."""
    # A head that neither held-out data nor the steps bring back would end far too unsure.
    is_long = config.train.rescale_head and steps >= _STEPS_TO_GROW
    comes_back = can_fit_scale(config, data) or is_long or objective.has_single_labels
    if steps and not model.head.is_linear:
        # An encoder's pooled features hardly vary, so its fitted weights are huge, and would make steps wild.
        return _ENCODER_NORM / max(float(model.head.weight.detach().norm(dim=1).max()), _ENCODER_NORM)
    if not (steps and trains_backbone(model) and comes_back):
        return 1.0
    return min(_SHARE_AT_THE_CHOSEN_RATE * rate_for_width(model) / peak_rate(config.train), 1.0)


def can_fit_scale(config: Config, data: PreparedData) -> bool:
    """Other losses give the rewards a scale on purpose, and trained prompts would ask for too large a one."""
    loss = config.loss
    is_plain = loss.kind in ("bradley_terry", "plackett_luce") and not (
        loss.margin or loss.label_smoothing or data.train.judgments["margin"].any()
    )
    has_evidence = data.eval is not None and data.leaked() <= _MOST_LEAKED * len(data.eval.examples())
    return config.train.rescale_head and config.train.best_by != "last" and is_plain and has_evidence


def best_factor(loss_at: Callable[[float], float], examples: int) -> float:
    """By the mean loss of this many held-out examples. A prior keeps a few from moving the scale far."""
    return min(_FACTORS, key=lambda factor: loss_at(factor) + math.log(factor) ** 2 / examples)


def scaled(weights: Mapping[str, Tensor], model: RewardModel, objective: Objective, factor: float) -> Tensors:
    """These weights, with the head's outputs multiplied by `factor`."""
    head = {
        name: weights[name].detach() * factor
        for name in model.head.parameters()
        if name.startswith(model.head.layer_name)
    }
    return {**weights, **head, **objective.scaled_offsets(weights, factor)}
