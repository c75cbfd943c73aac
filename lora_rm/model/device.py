"""Which device and compute type to use, and how much memory there is."""

import ctypes
import os
import re
import sys

import psutil
import torch

from lora_rm.config.model import ModelSettings, full_dtype_name
from lora_rm.errors import ConfigError

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


def pick_device(settings: ModelSettings) -> torch.device:
    name, where = settings.device, "model.device"
    if name == "auto":
        name, where = os.environ.get("LORA_RM_DEVICE") or "auto", "LORA_RM_DEVICE"
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if not re.fullmatch(r"cpu|cuda(:\d+)?", name):
        raise ConfigError(f"{where}={name} is not a device. Use auto, cpu, cuda or cuda:N.")
    if name == "cpu":
        return torch.device("cpu")
    index = int(name.partition(":")[2] or os.environ.get("LOCAL_RANK", "0"))
    if index >= torch.cuda.device_count():
        raise ConfigError(
            f"{where}={name} needs GPU {index}, but torch {torch.__version__} sees "
            f"{torch.cuda.device_count()} GPUs. Check `nvidia-smi` and your torch build, or use cpu."
        )
    return torch.device("cuda", index)


def pick_dtype(settings: ModelSettings, device: torch.device) -> torch.dtype:
    name = settings.dtype if settings.dtype != "auto" else os.environ.get("LORA_RM_DTYPE") or "auto"
    if dtype := DTYPES.get(full_dtype_name(name)):
        return dtype
    if name != "auto":
        raise ConfigError(f"LORA_RM_DTYPE={name} is not a compute type. Use one of {', '.join(DTYPES)}.")
    if device.type == "cpu":
        return torch.float32
    # torch.cuda.is_bf16_supported() also counts slow emulation.
    # A card that is only planned for has no index, and is taken to be a recent one.
    is_recent = device.index is None or torch.cuda.get_device_capability(device)[0] >= 8
    return torch.bfloat16 if is_recent else torch.float16


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def device_kind(device: torch.device) -> str:
    """The same for two devices that one memory plan suits."""
    if device.type == "cpu":
        return "cpu"
    return f"cuda, {torch.cuda.get_device_properties(device).total_memory / 2**30:.0f} GiB"


def free_memory(device: torch.device) -> int:
    """Bytes that this process could still allocate."""
    if device.type == "cpu":
        return int(psutil.virtual_memory().available)
    free, total = torch.cuda.mem_get_info(device)
    allowed = int(total * torch.cuda.get_per_process_memory_fraction(device))
    return min(free + torch.cuda.memory_reserved(device), allowed) - torch.cuda.memory_allocated(device)


def peak_memory(device: torch.device) -> int:
    """Peak reserved bytes on CUDA; peak resident bytes on the CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved(device)
    if sys.platform == "win32":
        return int(psutil.Process().memory_info().peak_wset)
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def return_freed_memory() -> None:
    """glibc keeps what quantizing frees, in holes between the weights that are too small to use again."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def is_out_of_memory(error: BaseException) -> bool:
    signs = ("out of memory", "can't allocate memory", "not enough memory", "cublas_status_alloc_failed")
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or (
        isinstance(error, RuntimeError) and any(sign in str(error).lower() for sign in signs)
    )
