"""Read a backbone's weights a piece at a time, as the adapter saw them in training."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property, partial

import torch
from torch import Tensor, nn

from lora_rm.artifacts.weights import ALL_ROWS, StoredTensor, row_slices
from lora_rm.config.model import ModelSettings
from lora_rm.model.architecture import inspect_architecture, read_config, skeleton
from lora_rm.model.device import pick_device
from lora_rm.model.experts import Stack, quantize_stack, quantized_stacks
from lora_rm.model.filling import Checkpoint
from lora_rm.model.placement import quantized_weights
from lora_rm.model.quantization import came_quantized, dequantize, quantize
from lora_rm.model.stored_weights import loaded_dtype


class Base:
    """A base model on disk. `read` gives its tensors in fp32, and a linear layer's weight as (out, in).

    Weights are rounded as loading with these settings would round them.
    `vocabulary` resizes the embedding table as an adapter has. `attributes` name the head's outputs.
    """

    def __init__(
        self,
        settings: ModelSettings,
        stored: Mapping[str, StoredTensor],
        vocabulary: int = 0,
        attributes: Sequence[str] = (),
    ) -> None:
        self.settings = settings
        config = read_config(settings, len(attributes) or 1)
        if attributes:
            config.id2label = dict(enumerate(attributes))
            config.label2id = {name: index for index, name in enumerate(attributes)}
        self.came_quantized = came_quantized(config)
        self.skeleton = skeleton(config, settings)
        self.architecture = inspect_architecture(self.skeleton)
        self._checkpoint = Checkpoint(self.skeleton, self.architecture, settings, stored)
        self.weights = self._checkpoint.weights
        self._stacks = quantized_stacks(self.skeleton, self.architecture, settings)
        self.quantizes_experts = bool(self._stacks)
        self._quantized = quantized_weights(self.skeleton, self.architecture, settings)
        self._last_stack: tuple[str, Stack] | None = None
        vars(self.skeleton.config).pop("quantization_config", None)

        table = self.skeleton.get_input_embeddings()
        self._table = next(f"{n}.weight" for n, layer in self.skeleton.named_modules() if layer is table)
        self._stored_rows, width = table.weight.shape
        if vocabulary not in (0, config.vocab_size):
            self.skeleton.config.vocab_size = vocabulary
            table.weight = nn.Parameter(torch.empty(vocabulary, width, device="meta"))
        self.tensors: dict[str, Tensor] = self.skeleton.state_dict()
        """Shapes and types only."""

    def shape(self, name: str) -> tuple[int, ...]:
        shape = tuple(self.tensors[name].shape)
        return shape[::-1] if self.weights.is_transposed(name) else shape

    def is_quantized(self, name: str) -> bool:
        return name in self._quantized or self.weights.is_quantized(name)

    def dtype_of(self, name: str, dtype: torch.dtype) -> torch.dtype:
        """The type of one tensor in a model of this type."""
        if not self.tensors[name].is_floating_point():
            return self.tensors[name].dtype
        return torch.float32 if self.architecture.in_head(name) else loaded_dtype(self.skeleton, name, dtype)

    def slices(self, name: str) -> Iterator[slice]:
        """The pieces to read a tensor in: an embedding table alone can be a quarter of the model."""
        shape = self.shape(name)
        is_plain = len(shape) > 1 and self.weights.shape(name) is not None
        is_quantized_whole = name in self._quantized and name not in self._stacks
        if is_plain and not is_quantized_whole and not self.weights.is_transposed(name):
            return row_slices(shape)
        return iter([ALL_ROWS])

    def read(self, name: str, rows: slice = ALL_ROWS) -> Tensor:
        if name == self._table and self._stored_rows < self.shape(name)[0]:
            start, stop, _ = rows.indices(self.shape(name)[0])
            new = self._mean_row.expand(max(0, stop - max(start, self._stored_rows)), -1)
            if start >= self._stored_rows:
                return new
            return torch.cat([self._read(name, slice(start, min(stop, self._stored_rows))), new])
        return self._read(name, rows)

    def _stack(self, name: str) -> Stack:
        """Double quantization spans a stack, so its codes are made once for all its slices."""
        if self._last_stack is None or self._last_stack[0] != name:
            self._last_stack, read = None, partial(self.weights.read, name)
            codes = quantize_stack(read, self.shape(name), self.settings, pick_device(self.settings))
            self._last_stack = name, Stack(codes, torch.float32)
        return self._last_stack[1]

    def _read(self, name: str, rows: slice) -> Tensor:
        if name in self._stacks:
            return self._stack(name).read(rows).cpu()
        tensor = self._checkpoint.read(name, rows)
        if not tensor.is_floating_point():
            return tensor
        if self.weights.is_transposed(name):
            tensor = tensor.T.contiguous()
        if name in self._quantized and not self.came_quantized:
            # On the device that loading would use: a GPU and a CPU round some weights to different codes.
            settings = self.settings
            layer = quantize(
                tensor, settings.quantization, settings.double_quantization, pick_device(settings)
            )
            return dequantize(layer, torch.float32).cpu()
        return tensor.float()

    @cached_property
    def _mean_row(self) -> Tensor:
        pieces = row_slices((self._stored_rows, self.shape(self._table)[1]))
        sums = torch.stack([self._read(self._table, rows).sum(0) for rows in pieces])
        return sums.sum(0) / int(self._stored_rows)
