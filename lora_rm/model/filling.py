"""Give a skeleton its weights, each straight in the type and the place that it keeps.

So loading holds the loaded model and at most one more layer, on the card and on the host. `from_pretrained`
maps whole files, has one type for what it quantizes and what it keeps, and cannot quantize a layer on the
card that is to wait in host memory.
"""

import re
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from lora_rm.artifacts.weights import ALL_ROWS, StoredTensor, row_slices, stored_dtype
from lora_rm.config.model import ModelSettings
from lora_rm.display import progress_logger
from lora_rm.errors import ModelError
from lora_rm.model.architecture import Architecture
from lora_rm.model.experts import quantize_stack, quantized_stacks
from lora_rm.model.placement import host_modules, quantized_weights
from lora_rm.model.quantization import came_quantized, quantize, set_compute_dtype
from lora_rm.model.stored_weights import Weights, loaded_dtype
from lora_rm.model.streaming import move

_HOST = torch.device("cpu")


class Checkpoint:
    """The weights in a model's files."""

    def __init__(
        self,
        empty: Any,
        architecture: Architecture,
        settings: ModelSettings,
        stored: Mapping[str, StoredTensor],
    ) -> None:
        self.weights = Weights(empty, stored)
        self._empty, self._architecture, self._main_dtype = empty, architecture, stored_dtype(stored)
        self._quantizes = settings.quantization != "none" and not came_quantized(empty.config)
        self._stacks = quantized_stacks(empty, architecture, settings)
        self._check(settings)

    def slices(self, name: str) -> Iterable[slice]:
        shape = self.weights.shape(name)
        return row_slices(shape) if shape else [ALL_ROWS]

    def read(self, name: str, rows: slice = ALL_ROWS) -> Tensor:
        tensor = self.weights.read(name, rows)
        is_exact = name in self._stacks or self._architecture.in_head(name)
        if self._quantizes and tensor.is_floating_point() and not is_exact:
            # As transformers loads a model in its stored type, which gives the same codes on every device.
            return tensor.to(loaded_dtype(self._empty, name, self._main_dtype))
        return tensor

    def _check(self, settings: ModelSettings) -> None:
        """Before anything is read, which takes minutes for a large model."""
        optional = self._empty._keys_to_ignore_on_load_missing or ()
        buffers = dict(self._empty.named_buffers())
        missing = [
            name
            for name, tensor in self._empty.state_dict().items()
            if not (self._architecture.in_head(name) or self.weights.holds(name, tuple(tensor.shape)))
            and not (name in buffers and any(re.search(pattern, name) for pattern in optional))
        ]
        if came_quantized(self._empty.config) and any("experts" in name for name in missing):
            raise ModelError(
                f"{settings.name} holds experts that are already quantized, which transformers 5 cannot "
                "read. Name the unquantized model: it is quantized as it loads."
            )
        if missing:
            raise ModelError(
                f"{settings.name} lacks {len(missing)} of the backbone's weights, or holds them in another "
                f"shape: {', '.join(missing[:3])}. Download it again, and check that its config.json "
                "belongs to it."
            )


class RandomWeights:
    """Those of a bare config. They are drawn on the device, in the order in which they are read."""

    def __init__(self, empty: Any, device: torch.device) -> None:
        self._shapes = {name: tuple(parameter.shape) for name, parameter in empty.named_parameters()}
        self._device, self._generator = device, torch.Generator(device).manual_seed(0)

    def slices(self, name: str) -> Iterable[slice]:
        return row_slices(self._shapes[name]) if len(self._shapes[name]) > 1 else [ALL_ROWS]

    def read(self, name: str, rows: slice = ALL_ROWS) -> Tensor:
        shape = self._shapes[name]
        if len(shape) < 2:
            return torch.full(shape, float(not name.endswith(".bias")))
        value = torch.empty(len(range(shape[0])[rows]), *shape[1:], dtype=torch.bfloat16, device=self._device)
        return value.normal_(std=0.02, generator=self._generator)


@torch.no_grad()
def fill(
    empty: Any,
    architecture: Architecture,
    settings: ModelSettings,
    source: Checkpoint | RandomWeights,
    device: torch.device,
    dtype: torch.dtype,
) -> None:
    """Turn a skeleton into the classifier. Its head gets room in fp32, and no values."""
    on_host = host_modules(empty, architecture, settings)
    stacks = quantized_stacks(empty, architecture, settings)
    quantized = quantized_weights(empty, architecture, settings)

    def place_of(name: str) -> torch.device:
        return _HOST if name.startswith(on_host) else device

    for name, buffer in list(empty.named_buffers(remove_duplicate=False)):
        if isinstance(source, Checkpoint) and source.weights.holds(name, tuple(buffer.shape)):
            buffer.copy_(source.read(name))
        _put(empty, name, buffer.to(place_of(name)))

    shapes = {name: parameter.shape for name, parameter in empty.named_parameters()}
    report = progress_logger("Loading weights", len(shapes))
    for done, (name, shape) in enumerate(shapes.items(), 1):
        if architecture.in_head(name):
            _put(empty, name, nn.Parameter(torch.empty(shape, dtype=torch.float32, device=device)))
        elif name in stacks:
            _put(empty, name, quantize_stack(partial(source.read, name), shape, settings, device))
        elif name in quantized:
            _quantize_layer(empty, name, settings, source, device, dtype)
        else:
            value = torch.empty(shape, dtype=dtype, device=place_of(name))
            for rows in source.slices(name):
                (value if rows == ALL_ROWS else value[rows]).copy_(source.read(name, rows))
            _put(empty, name, nn.Parameter(value, requires_grad=False))
        # What waits in host memory is quantized on the card too: a CPU rounds some weights to other codes.
        if name in quantized and place_of(name) == _HOST:
            move(empty.get_parameter(name), _HOST)
        report(done)
    # peft chooses its layers by these.
    empty.is_loaded_in_8bit = settings.quantization == "int8"
    empty.is_loaded_in_4bit = settings.quantization in ("nf4", "fp4")
    vars(empty.config).pop("quantization_config", None)


def _put(model: nn.Module, name: str, value: Tensor) -> None:
    owner, _, key = name.rpartition(".")
    setattr(model.get_submodule(owner), key, value)


def _quantize_layer(
    model: Any,
    name: str,
    settings: ModelSettings,
    source: Checkpoint | RandomWeights,
    device: torch.device,
    dtype: torch.dtype,
) -> None:
    """Replace the linear layer whose weight has this name."""
    owner = name.removesuffix(".weight")
    plain = model.get_submodule(owner)
    if isinstance(source, Checkpoint) and came_quantized(model.config):
        layer = source.weights.quantized_layer(name, device)
    else:
        weight = source.read(name).T.contiguous() if isinstance(plain, Conv1D) else source.read(name)
        layer = quantize(weight, settings.quantization, settings.double_quantization, device)
    layer.bias = plain.bias
    set_compute_dtype(layer, dtype)
    model.set_submodule(owner, layer)
