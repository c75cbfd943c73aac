"""Held-out outputs that had no say in the weights that gave them.

The weights that did best on a hold-out look better there than they are. So each half of the hold-out also
picks weights, and its figures are published from those that the other half picked.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from lora_rm.data.store import Store
from lora_rm.training.checkpoint import Tensors


class CrossFitting:
    def __init__(self, store: Store | None, best_source: str | None) -> None:
        self._halves: list[Store] = []
        self.picked: Tensors = {}
        """For each half: the best key so far, and the outputs of those weights on the whole hold-out."""
        if store is None:
            return
        picking = store.by_source()[best_source] if best_source else store
        groups = np.unique(picking.group)
        if len(groups) > 1:
            self._halves = [picking.select(np.isin(picking.group, groups[half::2])) for half in (0, 1)]

    def crossed(self) -> list[tuple[Store, Store]]:
        """Each half, with the one that picks for it."""
        return list(zip(self._halves, reversed(self._halves), strict=True))

    def offer(self, outputs: Tensor, key_on: Callable[[Store], tuple[float, float]]) -> None:
        """Of weights that compete. A lower key is better."""
        for half, store in enumerate(self._halves):
            key, best = key_on(store), self.picked.get(f"key{half}")
            if best is None or key < tuple(best.tolist()):
                self.picked[f"key{half}"] = torch.tensor(key, dtype=torch.float64)
                self.picked[f"outputs{half}"] = outputs.clone()

    def correction(self, best: Tensor, final: Tensor) -> Tensor:
        """What to add to the `final` outputs, which are the `best` after hardening and rescaling."""

        def in_final_units(outputs: Tensor) -> Tensor:
            spread = outputs.std(0, correction=0).clamp(min=1e-9)
            return (outputs - outputs.mean(0)) / spread * final.std(0, correction=0)

        change = torch.zeros_like(final)
        for half, store in enumerate(self._halves):
            if (other := self.picked.get(f"outputs{1 - half}")) is not None:
                ids = store.response_ids()
                change[ids] = (in_final_units(other) - in_final_units(best))[ids]
        return change
