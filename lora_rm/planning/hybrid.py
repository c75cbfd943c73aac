"""The memory of the layers that a hybrid backbone has in place of attention."""

from typing import Any, NamedTuple

import torch
from torch import nn

from lora_rm.model.architecture import hybrid_kind
from lora_rm.model.kernels.chains import CHUNK
from lora_rm.model.kernels.delta_rule import Heads, group_chunks


class HybridLayers(NamedTuple):
    """Those of one backbone, which are all alike. For any other backbone, every figure is zero."""

    share: float
    """Of the blocks, those that have one."""
    channels: int
    """Of the convolution."""
    heads: Heads | None
    """Of the delta rule, where one follows the convolution."""
    is_fused: bool
    is_stock: bool
    """transformers' own layers run, and keep all that they compute."""

    @classmethod
    def of(cls, blocks: nn.ModuleList, *, is_fused: bool, is_tree: bool) -> "HybridLayers":
        layers: list[Any] = [module for module in blocks.modules() if hybrid_kind(module)]
        channels, heads = 0, None
        if layers:
            channels = next(each.in_channels for each in layers[0].modules() if isinstance(each, nn.Conv1d))
            heads = Heads.of(layers[0]) if hybrid_kind(layers[0]) == "linear_attention" else None
        return cls(len(layers) / len(blocks), channels, heads, is_fused, not (is_fused or is_tree))

    def kept_bytes(self, size: int) -> int:
        """For each token, between one layer's projections. `size` is the bytes of the compute type."""
        if self.heads is None:
            # The three parts of the input, the convolution's output, and its product with the gate.
            return (5 + self.is_stock) * self.channels * size
        # The gate, the rule's output before the norm and after, and their product. The stock norm uses fp32.
        after_rule = self.heads.widths[2] * (4 * size if self.is_fused else 12 + 2 * size)
        in_rule = (
            self.channels * (size + 4) + _chunk_bytes(self.heads, backward=False) if self.is_stock else 0
        )
        return self.channels * size + in_rule + after_rule

    def workspace_bytes(self, tokens: int, device: torch.device, size: int, *, backward: bool) -> int:
        """What one layer's pass needs beside what it keeps, with the delta rule in plain torch."""
        mixed = self.channels * size
        if self.heads is None:
            return tokens * mixed * (4 if backward else 5)
        slots = min(group_chunks(tokens, self.heads, device) * CHUNK, tokens + CHUNK)
        if self.is_stock:
            slots = 0 if backward else tokens
        in_group = slots * ((3 if backward else 2) * mixed + _chunk_bytes(self.heads, backward=backward))
        # A forward pass holds the gate and the output. A backward pass has freed two such tensors.
        outputs = (-2 if backward else 2) * self.heads.widths[2] * size
        return tokens * (mixed + outputs) + max(in_group, tokens * mixed)


def _chunk_bytes(heads: Heads, *, backward: bool) -> int:
    """For each token of a chunk, in fp32: rows as wide as a head or a chunk, and a share of its states."""
    rows, states = (12, 3) if backward else (6, 2)
    state = heads.key_width * heads.value_width
    return (
        4
        * heads.values
        * (4 * (heads.key_width + heads.value_width) + rows * CHUNK + states * state // CHUNK)
    )
