"""How a block is run: recomputed in the backward pass or not, and in the last block, for which tokens."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

MLPS = ("mlp", "feed_forward")
# These work token by token and feed no key or value.
_SCORED_ONLY = ("q_proj", "o_proj", "out_proj", *MLPS)
SLICE_TOKENS = 8192
"""The most tokens that go through an MLP together. More would not make its products faster."""


def in_slices(forward: Callable[..., Any], x: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Stands in for an MLP's `forward`. Its wide temporaries are then those of one slice, in both passes."""
    count = -(-x.shape[:-1].numel() // SLICE_TOKENS)
    if count == 1 or args or kwargs:
        return forward(x, *args, **kwargs)
    return torch.cat([forward(part[None]) for part in x.flatten(0, -2).chunk(count)], 1).view(x.shape)


class BlockRunner:
    """Stands in for a block's `forward`. A narrowed block computes only the nodes that the head pools.

    Stock checkpointing would need train mode, which turns dropout on, and gradients at the embeddings,
    which sends the backward pass through frozen blocks.
    """

    def __init__(self, block: nn.Module) -> None:
        self.recompute = False
        self._forward: Callable[..., Any] = block.forward
        self._narrowed: list[nn.Module] = []

    def narrow(self, block: nn.Module) -> None:
        named = block.named_modules()
        self._narrowed = [module for name, module in named if name.rpartition(".")[2] in _SCORED_ONLY]

    @contextmanager
    def whole(self) -> Iterator[None]:
        narrowed, self._narrowed = self._narrowed, []
        try:
            yield
        finally:
            self._narrowed = narrowed

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.recompute and torch.is_grad_enabled():
            return checkpoint(self._run, *args, use_reentrant=False, **kwargs)
        return self._run(*args, **kwargs)

    def _run(self, *args: Any, **kwargs: Any) -> Any:
        layout = kwargs.get("tree_layout")
        if not self._narrowed or layout is None or layout.scored is None:
            return self._forward(*args, **kwargs)
        rows, size = layout.scored, len(layout.tree.ids)

        def select(_module: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
            return inputs[0].index_select(-2, rows)

        def spread(_module: nn.Module, _inputs: Any, output: Tensor) -> Tensor:
            return output.new_zeros(*output.shape[:-2], size, output.shape[-1]).index_copy_(-2, rows, output)

        with ExitStack() as hooks:
            for module in self._narrowed:
                hooks.enter_context(module.register_forward_pre_hook(select))
                hooks.enter_context(module.register_forward_hook(spread))
            return self._forward(*args, **kwargs)
