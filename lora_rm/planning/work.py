"""How much there is to compute in a run's steps or in a pass over its data, and how long that takes."""

import math
import time
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from lora_rm.batching.schedule import count_steps, order_options, plan_epoch
from lora_rm.batching.tree import shared_tokens
from lora_rm.config.schema import Config
from lora_rm.data.examples import Indices
from lora_rm.data.store import Store
from lora_rm.model.kernels.projections import multiply
from lora_rm.planning.cards import Card
from lora_rm.planning.footprint import Footprint
from lora_rm.planning.memory import copied_bytes
from lora_rm.planning.plan import COPY_RATE
from lora_rm.planning.result import Plan

_SAMPLED_STEPS, _SAMPLED_SEQUENCES = 64, 2048
# Of a block's products, as counted with the simulated card's uneven loads.
_EXPERT_PADDING = 0.1
# The values that one pass through a block reads and writes for a token, over the root of the block's weights.
# Like the next, it is as scripts/count_step.py counts it.
_VALUES_A_WIDTH = 23
_VALUES_A_DEQUANTIZED_WEIGHT = 1.75
# The shares of a card's specified rates that a step reaches.
_PRODUCT_SHARE, _BANDWIDTH_SHARE = 0.8, 0.85
_HOST_SECONDS_A_BLOCK_PASS = 1.5e-3
# A device that is here has its products timed. This many of their operations take as long as moving a byte.
_OPERATIONS_A_BYTE = {"cuda": 100, "cpu": 35}


@dataclass(frozen=True, slots=True)
class Work:
    """With several processes, all but the first two figures are those of the busiest."""

    steps: int
    tokens: int
    """With what is shared within a step counted once."""
    flops: float
    """The arithmetic that the result needs, without what is recomputed or padded."""
    recomputed_flops: float
    moved_bytes: float
    """What everything but the large products reads and writes in the device's memory."""
    block_passes: float
    """How often a micro-batch goes through a block, forward or backward. The host launches each pass."""
    copied_bytes: float
    """Between host memory and the card."""


class _Counts(NamedTuple):
    tokens: float
    attended: float
    """Pairs of a query and a key."""
    micro_batches: float


def estimate_work(config: Config, plan: Plan, store: Store, ids_a_token: int = 1, processes: int = 1) -> Work:
    """Count the tokens in a sample of the first epoch's steps, and scale them to the run.

    `ids_a_token` is for a store that was encoded more finely than the backbone's tokenizer would.
    """
    train = config.train
    order = order_options(config, store)
    epoch = plan_epoch(store, epoch=0, **order)
    steps = train.max_steps or count_steps(store, epochs=train.passes, **order)
    if not steps:
        return _work(plan, _Counts(0, 0, 0), 0, 0)
    sample = epoch[: min(steps, _SAMPLED_STEPS)]
    tokens, busiest = 0.0, []
    for indices in sample:
        shares = [store.select(share) for share in np.array_split(indices, processes) if len(share)]
        counts = [_count(plan, store, share.response_ids(), ids_a_token) for share in shares]
        tokens += sum(each.tokens for each in counts)
        busiest.append(max(counts))
    whole, rest = divmod(steps, len(epoch))
    sizes = [len(indices) for indices in epoch]
    scale = (whole * sum(sizes) + sum(sizes[:rest])) / sum(sizes[: len(sample)])
    total = _Counts(*(np.sum(busiest, axis=0) * scale).tolist())
    return _work(plan, total, steps, round(tokens * scale))


def estimate_reading(plan: Plan, store: Store, ids_a_token: int = 1, processes: int = 1) -> Work:
    """One forward pass over all of a store's sequences, as an evaluation makes."""
    ids = store.by_prompt().response_ids()
    sample = ids[:_SAMPLED_SEQUENCES]
    scale = float(store.lengths[ids].sum() / store.lengths[sample].sum())
    counts = _count(plan, store, sample, ids_a_token)
    share = _Counts(*(count * scale / processes for count in counts))
    return _work(plan, share, 0, round(counts.tokens * scale))


def _count(plan: Plan, store: Store, ids: Indices, ids_a_token: int) -> _Counts:
    lengths = store.lengths[ids] / ids_a_token
    tokens = float(lengths.sum())
    if plan.footprint.shares_prefixes:
        tokens = shared_tokens([store.sequence(number) for number in ids.tolist()]) / ids_a_token
    # A token sees half of its sequence on average. Sharing removes early tokens, so this is a floor.
    attended = tokens * float((lengths**2).sum() / lengths.sum()) / 2
    return _Counts(tokens, attended, math.ceil(tokens / plan.token_budget))


def _work(plan: Plan, counts: _Counts, steps: int, all_tokens: int) -> Work:
    """Without steps, there is no backward pass. The optimizer and a delta rule are too small to count."""
    footprint, tokens = plan.footprint, counts.tokens
    trained, checkpointed = (footprint.trained_blocks, plan.checkpoint_blocks) if steps else (0, 0)
    # A last block whose MLP sees only the scored tokens is left out.
    forward = footprint.block_count - footprint.narrows_last_block
    backward = max(trained - footprint.narrows_last_block, 0)
    passes = forward + backward + checkpointed

    block = 2 * footprint.active_block_parameters * tokens
    attention = 4 * footprint.query_width * counts.attended * (1 - footprint.hybrid.share)
    # Frozen weights need no gradient, so a backward pass costs one forward pass, and two in attention.
    adapters = 6 * footprint.trained_parameters * tokens * backward / max(trained, 1)
    flops = forward * (block + attention) + backward * (block + 2 * attention) + adapters
    extra = checkpointed * (block + attention)
    if footprint.expert_parameters:
        extra += passes * _EXPERT_PADDING * block

    moved = passes * _moved_in_a_block(footprint, counts)
    a_batch, a_token = copied_bytes(footprint, plan.choice, plan.longest)
    if not steps:
        a_batch, a_token = sum(footprint.block_bytes[: plan.host_blocks]), 0
    copied = counts.micro_batches * a_batch + tokens * a_token
    return Work(steps, all_tokens, flops, extra, moved, passes * counts.micro_batches, copied)


def _moved_in_a_block(footprint: Footprint, counts: _Counts) -> float:
    """In bytes. Each micro-batch dequantizes all the weights, a mixture's idle experts too."""
    values = _VALUES_A_WIDTH * math.sqrt(footprint.active_block_parameters) * counts.tokens
    if footprint.dequantized_weights:
        weights = max(footprint.active_block_parameters, footprint.expert_parameters)
        values += _VALUES_A_DEQUANTIZED_WEIGHT * weights * counts.micro_batches
    return values * footprint.dtype.itemsize


@dataclass(frozen=True, slots=True)
class Speed:
    matmul_flops: float
    bandwidth: float
    copy_rate: float = COPY_RATE

    def seconds(self, work: Work) -> float:
        """The host launches work while a card computes, so the slower of the two sets the pace."""
        products = (work.flops + work.recomputed_flops) / (self.matmul_flops * _PRODUCT_SHARE)
        rest = work.moved_bytes / (self.bandwidth * _BANDWIDTH_SHARE) + work.copied_bytes / self.copy_rate
        return max(products + rest, work.block_passes * _HOST_SECONDS_A_BLOCK_PASS)


def specified_speed(card: Card) -> Speed:
    return Speed(card.tflops * 1e12, card.bandwidth * 1e9, COPY_RATE * card.lanes / 16)


def measured_speed(device: torch.device, dtype: torch.dtype) -> Speed:
    rate = matmul_rate(device, dtype)
    return Speed(rate, rate / _OPERATIONS_A_BYTE[device.type])


def matmul_rate(device: torch.device, dtype: torch.dtype, seconds: float = 0.3) -> float:
    """The best rate, in operations a second, at which the device multiplies two large matrices."""
    size = 4096 if device.type == "cuda" else 1024
    matrix = torch.full((size, size), 0.01, device=device, dtype=dtype)
    times: list[float] = []
    while len(times) < 3 or sum(times[1:]) < seconds:
        start = time.perf_counter()
        multiply(matrix, matrix)[0, 0].item()
        times.append(time.perf_counter() - start)
    return float(2 * size**3 / min(times))
