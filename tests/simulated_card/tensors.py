"""What Python sees of a tensor on the card: its device, and the ways to make one there and to move it."""

import functools

import torch
from torch import Tensor
from torch.utils._device import _device_constructors

from tests.simulated_card import meta
from tests.simulated_card.card import HOST, UNDECIDED, backstage, is_pinned, place_of, require

_Base = torch._C.TensorBase
_LIKE = ("empty_like", "zeros_like", "ones_like", "full_like", "rand_like", "randn_like")
_NEW = ("new_empty", "new_zeros", "new_ones", "new_full", "new_tensor")
_FROM_DATA = ("tensor", "as_tensor", "asarray", "new_tensor")


def replacements(card):
    """(owner, attribute, value) for each patch."""

    def is_on_card(tensor):
        return card.is_active and place_of(tensor) >= 0

    def device(tensor):
        return torch.device("cuda", place_of(tensor)) if is_on_card(tensor) else _Base.device.__get__(tensor)

    def numpy(tensor, *, force=False):
        if is_on_card(tensor) and not force:
            raise TypeError(f"can't convert {tensor.device} device type tensor to numpy.")
        return _on_host(card, tensor, functools.partial(_Base.numpy, force=force))

    def pin_memory(tensor):
        require(not is_on_card(tensor), "only dense CPU tensors can be pinned")
        return tensor if is_pinned(tensor) else card.pin(tensor.clone())

    def data_ptr(storage):
        # Meta storages all have the address 0, and libraries tell storages apart by address.
        return id(storage.block) if hasattr(storage, "block") and not card.has_values else address(storage)

    address = torch.UntypedStorage.data_ptr
    members = {
        "device": property(device),
        "is_cuda": property(is_on_card),
        "is_cpu": property(lambda tensor: not is_on_card(tensor) and _Base.is_cpu.__get__(tensor)),
        "is_meta": property(lambda tensor: not is_on_card(tensor) and _Base.is_meta.__get__(tensor)),
        "get_device": lambda tensor: place_of(tensor) if is_on_card(tensor) else -1,
        "to": lambda tensor, *args, **kwargs: _to(card, tensor, *args, **kwargs),
        "cpu": lambda tensor: _to(card, tensor, "cpu"),
        "cuda": lambda tensor, device=None, **options: _to(card, tensor, card.index(device), **options),
        "type_as": lambda tensor, other: _to(card, tensor, other),
        "numpy": numpy,
        "tolist": lambda tensor: _on_host(card, tensor, _Base.tolist),
        "pin_memory": pin_memory,
        "is_pinned": is_pinned,
        "record_stream": lambda _tensor, _stream: None,
    }
    members |= {name: _factory(card, getattr(_Base, name)) for name in _NEW}
    # torch may have listed its factories while transformers had replaced `linspace` to load a model.
    _device_constructors.cache_clear()
    # This call also fixes torch's list of factories, by which `with torch.device(...)` knows the originals.
    factories = [f.__name__ for f in _device_constructors() if getattr(torch, f.__name__, None) is f]
    return [
        *((Tensor, name, value) for name, value in members.items()),
        *((torch, name, _factory(card, getattr(torch, name))) for name in (*factories, *_LIKE)),
        (torch.UntypedStorage, "data_ptr", data_ptr),
    ]


def _on_host(card, tensor, read):
    if card.is_active and place_of(tensor) >= 0:
        tensor = _to(card, tensor.detach(), "cpu")
    with backstage():
        return read(tensor)


def _to(card, tensor, *args, copy=False, **kwargs):
    if not card.is_active:
        return _Base.to(tensor, *args, copy=copy, **kwargs)
    if args and isinstance(args[0], Tensor):
        args = (args[0].device, args[0].dtype, *args[1:])
    elif args and isinstance(args[0], int):
        args = (torch.device(args[0]), *args[1:])
    if isinstance(kwargs.get("device"), int):
        kwargs["device"] = torch.device(kwargs["device"])
    device, dtype, non_blocking, layout = torch._C._nn._parse_to(*args, **kwargs)
    dtype, source = dtype or tensor.dtype, place_of(tensor)
    if device is not None and device.type == "meta":
        with backstage():
            return _Base.to(tensor, device, dtype, copy=copy or source >= 0)
    target = source if device is None else card.place_named(device)
    if source == UNDECIDED:
        source = place_of(card.put(tensor, target))
    if target == source:
        here = device if target == HOST else None
        return _Base.to(tensor, here, dtype, copy=copy, memory_format=layout or torch.preserve_format)
    require(not tensor.is_meta, "Cannot copy out of meta tensor; no data!")
    # torch pins the result of a non-blocking download itself. An upload needs a pinned source.
    if HOST in (source, target) and not (non_blocking and (target == HOST or is_pinned(tensor))):
        card.wait("download" if target == HOST else "upload")
    moved = _Move.apply(tensor, card, target, dtype)
    return card.pin(moved) if non_blocking and target == HOST else moved


class _Move(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor, card, place, dtype):
        ctx.origin = card, place_of(tensor), tensor.dtype
        with backstage():
            if place == HOST and tensor.is_meta:
                return meta.stand_in(tensor).to(dtype)
            is_real = place == HOST or card.has_values or (dtype in meta.REAL_TYPES and not tensor.is_meta)
            return card.put(_Base.to(tensor.detach(), "cpu" if is_real else "meta", dtype, copy=True), place)

    @staticmethod
    def backward(ctx, gradient):
        return _Move.apply(gradient, *ctx.origin), None, None, None


def _factory(card, original):
    name = original.__name__

    @functools.wraps(original)
    def make(*args, **kwargs):
        if not card.is_active:
            return original(*args, **kwargs)
        pinned, device = kwargs.pop("pin_memory", False), kwargs.get("device")
        model = args[0] if args and isinstance(args[0], Tensor) else None
        if name in _FROM_DATA and model is not None and name not in _NEW:
            kwargs.pop("device", None)
            result = _to(card, original(*args, **kwargs), device=device)
        elif device is None and model is not None and name not in _FROM_DATA:
            result = original(*args, **kwargs)
        else:
            if device is None and model is not None:
                device = model.device
            result = _make(card, original, args, kwargs, HOST if device is None else card.place_named(device))
        return card.pin(result) if pinned else result

    return make


def _make(card, original, args, kwargs, place):
    with backstage():
        if place == HOST:
            return original(*args, **kwargs)
        result = None if card.has_values else original(*args, **kwargs | {"device": "meta"})
        if result is None or result.dtype in meta.REAL_TYPES:
            result = original(*args, **kwargs | {"device": "cpu"})
        card.put(result, place)
        if original.__name__ in _FROM_DATA:
            card.wait("upload")
        elif card.observer and "empty" not in original.__name__:
            card.observer(torch.ops.aten.fill_.Scalar, (), {}, [], [result])
    return result
