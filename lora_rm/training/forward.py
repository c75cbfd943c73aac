"""Forward passes without gradients over many sequences, shared among the processes."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from lora_rm.data.examples import Indices
from lora_rm.data.store import Store
from lora_rm.model.inference import compute_features, compute_features_by_depth, compute_outputs
from lora_rm.model.overflow import widen
from lora_rm.model.reward_model import RewardModel
from lora_rm.records import Encoded
from lora_rm.training.distributed import Processes

# Between two chunks the processes meet, progress is shown and signals are heard.
_CHUNK_TOKENS = 2**15

Report = Callable[[str, int, int], None]
"""Told the task, how many sequences are done, and how many there are."""
_Compute = Callable[[RewardModel, list[Encoded], int], Tensor]


class Features:
    """The head's inputs for some of a store's responses. They hold while only the head changes."""

    def __init__(self, ids: Indices, values: Tensor) -> None:
        self.ids, self.values = ids, values
        self._rows = np.full(int(ids.max(initial=0)) + 1, len(values))
        self._rows[ids] = np.arange(len(ids))

    def __getitem__(self, ids: Indices) -> Tensor:
        return self.values[torch.from_numpy(self._rows[ids])]


@dataclass
class Forward:
    """Every process gets every result, in host memory and in the order in which it was asked for."""

    model: RewardModel
    processes: Processes
    token_budget: int
    report: Report | None = None

    def outputs(self, store: Store, ids: Indices, task: str) -> Tensor:
        """(ids, the head's outputs)."""
        return torch.cat(list(self._of_store(store, ids, task, compute_outputs, (self.model.head.size,))))

    def features(self, store: Store, ids: Indices, task: str) -> Tensor:
        """(ids, width)."""
        return torch.cat(list(self._of_store(store, ids, task, compute_features, (self.model.head.width,))))

    def features_of(self, sequences: Sequence[Encoded], task: str) -> Tensor:
        """(sequences, width)."""
        lengths, shape = np.array([len(each.ids) for each in sequences]), (self.model.head.width,)
        return torch.cat(list(self._chunks(sequences.__getitem__, lengths, task, compute_features, shape)))

    def features_by_depth(
        self,
        store: Store,
        ids: Indices,
        depths: Sequence[int],
        backs: Sequence[int],
        out_of_time: Callable[[], bool],
    ) -> Tensor:
        """(as many of the ids as time allows, places, width), as the model's method of this name."""
        compute = partial(compute_features_by_depth, depths=depths, backs=backs)
        shape, found = ((len(depths) + 1) * len(backs), self.model.head.width), []
        for chunk in self._of_store(store, ids, "Warm start", compute, shape):
            found.append(chunk)
            if out_of_time():
                break
        return torch.cat(found)

    def _of_store(
        self, store: Store, ids: Indices, task: str, compute: _Compute, shape: tuple[int, ...]
    ) -> Iterator[Tensor]:
        return self._chunks(lambda at: store.sequence(int(ids[at])), store.lengths[ids], task, compute, shape)

    def _chunks(
        self,
        sequence_at: Callable[[int], Encoded],
        lengths: Indices,
        task: str,
        compute: _Compute,
        shape: tuple[int, ...],
    ) -> Iterator[Tensor]:
        self.model.eval()
        numbers, done = np.cumsum(lengths) // (_CHUNK_TOKENS * self.processes.size), 0
        report = self.report or (lambda *_: None)
        report(task, 0, len(lengths))
        for chunk in np.split(np.arange(len(lengths)), np.flatnonzero(np.diff(numbers)) + 1):
            own = np.array_split(np.arange(len(chunk)), self.processes.size)[self.processes.rank]
            sequences = list(map(sequence_at, chunk[own].tolist()))
            while True:
                values = torch.zeros(len(chunk), *shape)
                if sequences:
                    values[own] = compute(self.model, sequences, self.token_budget)
                # After the exchange, so that every process widens its model or none does.
                values = self.processes.add(values)
                if values.isfinite().all() or not widen(self.model):
                    break
            done += len(chunk)
            report(task, done, len(lengths))
            yield values
