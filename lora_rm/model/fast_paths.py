"""Switch on each fast path that gives the stock layers' results."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor

from lora_rm.batching.collators import Collator, TreeCollator
from lora_rm.errors import ConfigError, ModelError
from lora_rm.model.device import device_info, dtype_name
from lora_rm.model.experts import is_mixture
from lora_rm.model.kernels import install, int8, support
from lora_rm.model.kernels.attention import UnknownArgumentError
from lora_rm.model.network import RewardNetwork
from lora_rm.model.overflow import overflow_advice, widen
from lora_rm.records import Encoded

logger = logging.getLogger(__name__)

TOLERANCE = {torch.float32: 1e-3, torch.float16: 0.03, torch.bfloat16: 0.2}
"""The relative distance allowed between a fast path's outputs and the stock layers'."""
_TEXT = "Two and two make four, and four and four make eight. Why is the sea salty? Rivers bring it salt. "


def switch_on_fast_paths(model: RewardNetwork, *, for_scoring: bool) -> None:
    """The reference is taken before anything is patched, one sequence at a time."""
    settings, sequences = model.config, _probe_sequences(model)
    in_int8 = settings.train.products == "int8" and model.device.type == "cuda"
    install.make_int8_weight_only(model.transformer)
    install.use_hybrid_layers(model.blocks)
    install.group_experts(model.blocks, model.dtype, model.device)
    with torch.no_grad(), _adapters_not_zero(model):
        stock = _stock_outputs(model, [[sequence] for sequence in sequences], for_scoring)
        install.use_own_products(model.blocks, unquantized_too=in_int8)
        if model.architecture.tree_obstacle is None:
            install.use_tree_attention(model.transformer)
        if settings.model.fused:
            install.look_up_new_tokens_apart(model.transformer)
        try:
            _choose_batching(model, sequences, stock)
        except UnknownArgumentError as error:
            install.use_stock_attention(model.transformer, model.architecture)
            model.architecture = replace(model.architecture, tree_obstacle=str(error).rstrip("."))
            _choose_batching(model, sequences, stock)
    if model.architecture.tree_obstacle is None:
        install.slice_mlps(model.blocks)
    if not isinstance(model.collator, TreeCollator) and settings.train.packing != "padded":
        _explain_no_tree(model, for_scoring)
    if in_int8:
        _use_int8(model)


def _probe_sequences(model: RewardNetwork) -> list[Encoded]:
    """A long sequence, and one that leaves it and ends at once, before a leak from the first could fade."""
    length = min(device_info(model.device).probe_tokens, model.encoder.context_length)
    ids = np.array(model.encoder.tokenizer(_TEXT)["input_ids"], np.int32)
    ids, shared = np.concatenate([ids[:1], np.resize(ids[1:], length - 1)]), length // 4
    # A tree orders its branches by their bytes, and only the later one can read the other's tokens.
    ordered = sorted(ids[1:], key=np.int32.tobytes)
    ids[shared] = ordered[0]
    return [Encoded(ids, shared), Encoded(np.append(ids[:shared], ordered[-1:] + ordered[:1]), shared)]


@contextmanager
def _adapters_not_zero(model: RewardNetwork) -> Iterator[None]:
    """A new adapter adds nothing, and would hide a layer that applies it wrongly."""
    layers = [each for each in model.modules() if isinstance(each, LoraLayer) and "default" in each.lora_B]
    weights = [layer.lora_B["default"].weight for layer in layers]
    kept = [weight.clone() for weight in weights]
    generator = torch.Generator(model.device).manual_seed(0)
    for layer, weight in zip(layers, weights, strict=True):
        weight.normal_(std=0.05 / layer.scaling["default"] / weight.shape[1] ** 0.5, generator=generator)
    try:
        yield
    finally:
        for weight, value in zip(weights, kept, strict=True):
            weight.copy_(value)


def _outputs(model: RewardNetwork, collator: Collator, groups: list[list[Encoded]]) -> Tensor:
    compute = model.features if model.head.is_linear else model.outputs
    return torch.cat([compute(collator(group)) for group in groups])


def _stock_outputs(model: RewardNetwork, groups: list[list[Encoded]], for_scoring: bool) -> Tensor:
    while not support.is_finite(outputs := _outputs(model, model.collator, groups)):
        if not widen(model, for_scoring=for_scoring):
            fix = f"Set {overflow_advice(model)}."
            if model.dtype == torch.float32:
                fix = "Its weights are damaged: download it again."
            raise ModelError(
                f"{model.source.name} gives non-finite outputs in {dtype_name(model.dtype)}. {fix}"
            )
    return outputs


def _choose_batching(model: RewardNetwork, sequences: list[Encoded], stock: Tensor) -> None:
    """Take the fastest that agrees with `stock`: a tree, padded rows, or rows of equal length."""
    can_share = model.config.train.packing != "padded" and model.architecture.tree_obstacle is None
    if can_share and _fuse_if_right(model, TreeCollator(), [sequences], stock):
        model.collator = TreeCollator()
    elif not _fuse_if_right(model, model.collator, [sequences], stock):
        alone = [[sequence] for sequence in sequences]
        # There is no plainer way left, so only a difference that rounding cannot explain is refused.
        if not _fuse_if_right(model, model.collator, alone, stock) and not support.agrees(
            _outputs(model, model.collator, alone), stock, max(TOLERANCE.values())
        ):
            raise ModelError(
                f"lora_rm's layers give other results than the stock ones for {model.source.name} in "
                f"{dtype_name(model.dtype)} on {model.device}. Try model.dtype=float32, and run "
                "`lora-rm doctor`."
            )
        logger.warning("Padding changes this backbone's output: batching only sequences of equal length.")
        model.equal_lengths_only = True


def _fuse_if_right(
    model: RewardNetwork, collator: Collator, groups: list[list[Encoded]], stock: Tensor
) -> bool:
    """Whether these batches agree with `stock`: with the fused layers if they can, or else without."""

    # In 16 bits, rounding may send a token to another expert, which moves its output far more.
    is_coarse = model.dtype != torch.float32 and is_mixture(model)
    tolerance = max(TOLERANCE.values()) if is_coarse else TOLERANCE[model.dtype]

    def agrees() -> bool:
        return support.agrees(_outputs(model, collator, groups), stock, tolerance)

    if not model.config.model.fused:
        return agrees()
    unfuse = install.fuse(model.backbone, model.blocks)
    try:
        model.is_fused = agrees()
    finally:
        if not model.is_fused:
            unfuse()
    if model.is_fused:
        return True
    if is_right := agrees():
        logger.warning("Not using the fused layers, which gave other results than the stock ones.")
    return is_right


def _explain_no_tree(model: RewardNetwork, for_scoring: bool) -> None:
    disagrees = "on a sample, the prefix tree gave other results than the plain forward pass"
    obstacle = model.architecture.tree_obstacle or disagrees
    if model.config.train.packing == "tree":
        raise ConfigError(f"train.packing=tree cannot be used: {obstacle}. Set train.packing=auto.")
    model.architecture = replace(model.architecture, tree_obstacle=obstacle)
    # It matters while a backbone is chosen, and an encoder never has the tree.
    if not (for_scoring or model.architecture.is_bidirectional):
        logger.info("Using length-sorted padding and not the prefix tree: %s.", obstacle)


def _use_int8(model: RewardNetwork) -> None:
    layers = install.int8_layers(model.blocks)
    fault = int8.fault(model.device, model.dtype) if layers else "no layer has widths that suit them"
    if fault:
        logger.warning("Using exact products and not int8 ones: %s.", fault)
    else:
        model.int8_layers = layers
