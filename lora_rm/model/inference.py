"""Forward passes without gradients, in micro-batches that shrink when memory runs out."""

import logging
from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lora_rm.batching.collators import Batch
from lora_rm.batching.microbatches import split_by_budget
from lora_rm.errors import DataError
from lora_rm.model.device import is_out_of_memory
from lora_rm.model.network import RewardNetwork
from lora_rm.model.overflow import widen
from lora_rm.records import Encoded

logger = logging.getLogger(__name__)


def compute_values(
    model: RewardNetwork, sequences: Sequence[Encoded], token_budget: int
) -> NDArray[np.float64]:
    """(sequences, 1 + attributes): the reward, then each attribute's raw output."""
    if not len(sequences):
        return np.empty((0, 1 + len(model.head.readout.attributes)))
    outputs = compute_outputs(model, sequences, token_budget)
    return model.head.readout.values(outputs.double().numpy())


def compute_finite_values(
    model: RewardNetwork, sequences: Sequence[Encoded], token_budget: int
) -> NDArray[np.float64]:
    """For scoring: if float16 overflows, again in a wider type."""
    values = compute_values(model, sequences, token_budget)
    if not np.isfinite(values).all() and widen(model, for_scoring=True):
        return compute_values(model, sequences, token_budget)
    return values


def compute_outputs(model: RewardNetwork, sequences: Sequence[Encoded], token_budget: int) -> Tensor:
    """(sequences, the head's outputs), on the CPU."""
    return _compute(model, model.outputs, sequences, token_budget)


def compute_features(model: RewardNetwork, sequences: Sequence[Encoded], token_budget: int) -> Tensor:
    """(sequences, width), on the CPU."""
    return _compute(model, model.features, sequences, token_budget)


def compute_features_by_depth(
    model: RewardNetwork,
    sequences: Sequence[Encoded],
    token_budget: int,
    depths: Sequence[int],
    backs: Sequence[int] = (0,),
) -> Tensor:
    """(sequences, places, width), on the CPU. `depths` rise, and the model's own comes last."""
    return _compute(
        model, lambda batch: model.features_by_depth(batch, depths, backs), sequences, token_budget
    )


@torch.no_grad()
def _compute(
    model: RewardNetwork, function: Callable[[Batch], Tensor], sequences: Sequence[Encoded], budget: int
) -> Tensor:
    was_training = model.training
    if was_training:
        model.eval()
    is_on_card = model.device.type == "cuda"
    order: list[int] = []
    results = []
    waiting = split_by_budget(sequences, budget, model.collator)
    try:
        while waiting:
            group = waiting.pop()
            batch = model.collator([sequences[index] for index in group])
            try:
                results.append(function(batch))
                order += group
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                if len(group) == 1:
                    raise DataError(
                        f"One sequence of {batch.tokens:,} tokens does not fit in memory on {model.device}. "
                        f"Set a lower data.max_length{' or a higher model.host_blocks' * is_on_card}."
                    ) from None
                logger.info("Out of memory at %d tokens: splitting the batch.", batch.tokens)
                waiting += [group[: len(group) // 2], group[len(group) // 2 :]]
    finally:
        if was_training:
            model.train()
    return torch.cat(results).cpu()[torch.tensor(order).argsort()]
