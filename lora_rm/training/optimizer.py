"""AdamW over the trained parameters, and the learning-rate schedule."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lora_rm.batching.schedule import Step, count_steps, iterate_steps, order_options
from lora_rm.config.schema import Config
from lora_rm.config.train import TrainSettings
from lora_rm.data.store import Store
from lora_rm.model.reward_model import RewardModel
from lora_rm.training.checkpoint import RunState, Tensors
from lora_rm.training.distributed import Processes
from lora_rm.training.settings import LOW_RATE

_SMALLEST_8BIT = 4096
_SECONDS_TO_FINISH = 30
# The objective's offsets, slopes and mix are a few numbers of size about 1, and must keep up with the model.
_CALIBRATION_RATE = 0.01


def peak_rate(settings: TrainSettings) -> float:
    """A run's settings always have one. Steps that are taken outside a run may not."""
    return settings.learning_rate or LOW_RATE


def build_optimizer(
    model: RewardModel, settings: TrainSettings, calibration: Sequence[Tensor] = ()
) -> Optimizer:
    """Each group keeps its peak rate as `peak_lr`. Blocks that thaw later are in it from the start."""
    head = model.head.parameters()
    body = {name: value for name, value in model.trained_parameters().items() if name not in head}
    body_rate = peak_rate(settings)
    head_rate = body_rate if settings.head_learning_rate is None else settings.head_learning_rate
    matrices = [value for name, value in body.items() if value.ndim > 1 and "lora_" in name]
    others = [value for name, value in body.items() if value.ndim <= 1 or "lora_" not in name]
    groups = [
        {"params": parameters, "lr": rate, "peak_lr": rate, "weight_decay": decay}
        for parameters, rate, decay in [
            (matrices, body_rate, settings.weight_decay),
            (others, body_rate, 0.0),
            (list(head.values()), head_rate, 0.0),
            (list(calibration), _CALIBRATION_RATE, 0.0),
        ]
        if parameters
    ]
    if settings.optimizer == "adamw":
        return torch.optim.AdamW(groups, betas=settings.betas, fused=True)
    from bitsandbytes.optim import AdamW8bit

    # Tensors below this size keep their state in fp32, and a wide head must be one of them.
    smallest = max(_SMALLEST_8BIT, model.head.weight.numel() + 1 if model.head.is_linear else 0)
    optimizer: Optimizer = AdamW8bit(groups, betas=settings.betas, min_8bit_size=smallest)
    return optimizer


class Schedule:
    """A run's steps and their learning rates. A deadline compresses it into the steps that time allows."""

    def __init__(self, config: Config, store: Store) -> None:
        self.store, self._settings, self._order = store, config.train, order_options(config, store)
        epochs = config.train.passes
        planned = max(count_steps(store, epochs=epochs, **self._order), 1) if epochs else 0
        self.total_steps = config.train.max_steps or planned
        self.batch_size: int = self._order["batch_size"]

    def first_epoch(self) -> Iterator[Step]:
        return iterate_steps(self.store, epochs=1, **self._order)

    def remaining_steps(self, state: RunState, processes: Processes) -> Iterator[Step]:
        share: dict[str, Any] = {"rank": processes.rank, "world_size": processes.size}
        endless = iterate_steps(self.store, epochs=None, start=state.step, **self._order | share)
        return itertools.islice(endless, 0 if state.ended_by else max(self.total_steps - state.step, 1))

    def steps_left(self, state: RunState) -> int:
        """Counting the next one: as many as are planned, or as the deadline still allows."""
        planned, deadline = max(self.total_steps - state.step, 1), self._settings.max_time
        totals = state.totals
        if deadline is None or not state.step:
            return planned
        reserve = totals.last_eval_seconds + min(deadline / 20, _SECONDS_TO_FINISH)
        allowed = (deadline - totals.seconds - reserve) / (totals.step_seconds / state.step or 1e-9)
        return max(min(planned, math.floor(allowed)), 1)

    def next_step(self, state: RunState) -> tuple[float, float]:
        """The share of the run that is done after the next step, and that step's share of the peak rate."""
        left = self.steps_left(state)
        after = 1.0 if left == 1 else state.progress + (1 - state.progress) / left
        return after, rate_factor(self._settings, state.step + 1, self.total_steps, state.progress, after)


def rate_factor(settings: TrainSettings, step: int, total_steps: int, before: float, after: float) -> float:
    """The share of the peak rate for the step, counted from 1, that takes the run from `before` to `after`.

    Both are shares of the whole run. Neither the first step nor the last is wasted on a rate of zero.
    """
    if settings.warmup >= 1:
        # Under a deadline the schedule runs ahead of the steps, and the warm-up must keep up with it.
        rising, warm = max(step, after * total_steps) / settings.warmup, settings.warmup / total_steps
    else:
        rising, warm = after / settings.warmup if settings.warmup else 1.0, settings.warmup
    decayed = (before - warm) / (1 - warm) if before > warm else 0.0
    falling = {"linear": 1 - decayed, "cosine": (1 + math.cos(math.pi * decayed)) / 2, "constant": 1.0}
    return min(rising, falling[settings.schedule])


def optimizer_tensors(optimizer: Optimizer, parameters: Mapping[str, Tensor]) -> Tensors:
    """The optimizer's state under `key/parameter name`, in a form that safetensors takes."""
    return {
        # bitsandbytes counts steps in an int, and shares one code book among all the parameters.
        f"{key}/{name}": torch.as_tensor(value).detach().to("cpu", copy=True)
        for name, parameter in parameters.items()
        for key, value in optimizer.state.get(parameter, {}).items()
    }


def restore_optimizer(optimizer: Optimizer, parameters: Mapping[str, Tensor], tensors: Tensors) -> None:
    for label, value in tensors.items():
        key, name = label.split("/", 1)
        parameter = parameters[name]
        is_count = value.dtype == torch.int64 and value.ndim == 0
        optimizer.state[parameter][key] = int(value) if is_count else value.to(parameter.device, copy=True)


def copy_weights(parameters: Mapping[str, Tensor]) -> Tensors:
    return {name: value.detach().to("cpu", copy=True) for name, value in parameters.items()}


@torch.no_grad()
def set_weights(parameters: Mapping[str, Tensor], weights: Mapping[str, Tensor]) -> None:
    for name in parameters.keys() & weights.keys():
        parameters[name].copy_(weights[name])


@contextmanager
def using_weights(parameters: Mapping[str, Tensor], weights: Mapping[str, Tensor]) -> Iterator[None]:
    """Put `weights` in the model for the length of the block. It keeps its own for the others."""
    own = copy_weights({name: parameters[name] for name in parameters.keys() & weights.keys()})
    set_weights(parameters, weights)
    try:
        yield
    finally:
        set_weights(parameters, own)
