"""Which device and compute type to use, why a GPU cannot be used, and how much memory there is."""

import ctypes
import logging
import os
import platform
import re
import sys
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import psutil
import pynvml
import torch

from lora_rm.config.model import DEVICE_NAME, ModelSettings, full_dtype_name
from lora_rm.errors import ConfigError

logger = logging.getLogger(__name__)

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
# The oldest drivers for torch's two CUDA builds. CUDA 13 starts at capability 7.5, and CUDA 12.6 ends at 9.0.
_DRIVER_FOR_CUDA_12, _DRIVER_FOR_CUDA_13 = 525, 580
_INSTALL = "pip install uv, then: python -m uv pip install torch --reinstall-package torch --torch-backend {}"
CGROUP = Path("/sys/fs/cgroup")
# For each version of cgroups: the limit, the use, the statistics, and their entry for reclaimable file pages.
_CGROUP_FILES = [
    ("memory.max", "memory.current", "memory.stat", "(?:in)?active_file"),
    (
        *("memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes"),
        *("memory/memory.stat", "total_(?:in)?active_file"),
    ),
]


@dataclass(frozen=True, slots=True)
class DeviceInfo:
    """What a device is, and the sizes of work that suit it."""

    name: str
    capability: tuple[int, int]
    memory: int
    """Bytes in all, of a GPU that is present."""
    attention_span: int
    """Queries in one call of masked attention. A CPU pays for each masked pair, a GPU for each launch."""
    probe_tokens: int
    """The length of the sequences that check the fast paths on every load."""
    enough_tokens: int
    """A micro-batch of this size runs the matrix products at full speed."""
    most_tokens: int
    """A larger micro-batch than this gains nothing."""
    expert_weights: int = 2**22
    """The most weights of a mixture's experts that are dequantized together, to share their launches."""

    @property
    def has_bfloat16(self) -> bool:
        """torch.cuda.is_bf16_supported() also counts slow emulation."""
        return self.capability >= (8, 0)

    @property
    def kind(self) -> str:
        """The same for two devices that one memory plan suits."""
        return f"cuda, {self.memory / 2**30:.0f} GiB" if self.memory else self.name


CPU = DeviceInfo("cpu", (0, 0), 0, attention_span=128, probe_tokens=32, enough_tokens=1024, most_tokens=1024)
PLANNED_GPU = DeviceInfo(
    "cuda",
    (8, 0),
    0,
    attention_span=1024,
    probe_tokens=192,
    enough_tokens=2048,
    most_tokens=8192,
    expert_weights=2**27,
)


def device_info(device: torch.device) -> DeviceInfo:
    """`cuda` without an index stands for a GPU that is planned for, and not in this machine."""
    if device.type != "cuda":
        return CPU
    if device.index is None:
        return PLANNED_GPU
    gpu = torch.cuda.get_device_properties(device)
    return replace(PLANNED_GPU, name=gpu.name, capability=(gpu.major, gpu.minor), memory=gpu.total_memory)


def pick_device(settings: ModelSettings) -> torch.device:
    name, where = settings.device, "model.device"
    if name == "auto":
        name, where = os.environ.get("LORA_RM_DEVICE") or "auto", "LORA_RM_DEVICE"
    if not re.fullmatch(DEVICE_NAME, name):
        raise ConfigError(f"{where}={name} is not a device. Use auto, cpu, cuda or cuda:N.")
    if name == "cpu":
        return torch.device("cpu")
    index = int(name.partition(":")[2] or os.environ.get("LOCAL_RANK", "0"))
    reason = why_no_gpu(index)
    if name == "auto" and (reason or not torch.cuda.is_available()):
        if reason:
            _warn_once(f"Running on the CPU, which is far slower: {reason}")
        return torch.device("cpu")
    if reason:
        raise ConfigError(f"{where}={name} cannot be used: {reason}")
    if index >= torch.cuda.device_count():
        raise ConfigError(
            f"{where}={name} needs GPU {index}, but torch {torch.__version__} sees "
            f"{torch.cuda.device_count()} GPUs. Check `nvidia-smi` and your torch build, or use cpu."
        )
    return torch.device("cuda", index)


@cache
def _warn_once(message: str) -> None:
    logger.warning("%s", message)


@cache
def why_no_gpu(index: int) -> str | None:
    """Why torch cannot use this GPU, and how to fix that. None if it can, or if there is no such GPU."""
    if torch.cuda.is_available():
        built = [
            int(found[1]) for arch in torch.cuda.get_arch_list() if (found := re.match(r"sm_(\d+)", arch))
        ]
        if not built or index >= torch.cuda.device_count():
            return None
        major, minor = torch.cuda.get_device_capability(index)
        if min(built) <= 10 * major + minor and major <= max(built) // 10:
            return None
        cause = f"torch {torch.__version__} has no kernels for the {torch.cuda.get_device_name(index)}"
        return f"{cause}. {_fix(major + minor / 10, _DRIVER_FOR_CUDA_13)}"
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1") or not (card := _ask_driver()):
        return None
    name, driver, capability = card
    cause = f"torch {torch.__version__} is a CPU-only build, so it cannot use the {name}"
    if torch.version.cuda:
        cause = f"torch's CUDA {torch.version.cuda} does not start on the {name} with driver {driver}"
    return f"{cause}. {_fix(capability, driver)}"


def _ask_driver() -> tuple[str, int, float] | None:
    """The first card's name, the driver's major version, and the compute capability."""
    try:
        pynvml.nvmlInit()
        card = pynvml.nvmlDeviceGetHandleByIndex(0)
        major, minor = pynvml.nvmlDeviceGetCudaComputeCapability(card)
        driver = int(pynvml.nvmlSystemGetDriverVersion().partition(".")[0])
        return pynvml.nvmlDeviceGetName(card), driver, major + minor / 10
    except pynvml.NVMLError:
        return None


def _fix(capability: float, driver: int) -> str:
    if capability < 6:
        return "bitsandbytes needs compute capability 6.0 or more, so no other build helps."
    if driver < (_DRIVER_FOR_CUDA_13 if capability >= 10 else _DRIVER_FOR_CUDA_12):
        return f"Update the NVIDIA driver to {_DRIVER_FOR_CUDA_13} or later."
    build = "cu130" if capability >= 7.5 and driver >= _DRIVER_FOR_CUDA_13 else "cu126"
    return f"To fix it, run {_INSTALL.format(build)}"


def current(device: torch.device) -> AbstractContextManager[object]:
    """Page-locked memory, streams and some libraries go to the thread's current card, which is cuda:0."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


def asked_dtype(settings: ModelSettings) -> torch.dtype | None:
    name = settings.dtype if settings.dtype != "auto" else os.environ.get("LORA_RM_DTYPE") or "auto"
    if name != "auto" and full_dtype_name(name) not in DTYPES:
        raise ConfigError(f"LORA_RM_DTYPE={name} is not a compute type. Use one of {', '.join(DTYPES)}.")
    return DTYPES.get(full_dtype_name(name))


def pick_dtype(settings: ModelSettings, device: torch.device) -> torch.dtype:
    """float16 is as fast as bfloat16 on a card, and rounds eight times more finely. See overflow.py."""
    return asked_dtype(settings) or (torch.float16 if device.type == "cuda" else torch.float32)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def driver_spills() -> bool:
    """On Windows and WSL, what does not fit on the card goes to system memory, and runs many times slower."""
    return platform.system() == "Windows" or "microsoft" in platform.release().lower()


def card_memory(device: torch.device) -> tuple[int, int]:
    """The bytes that no program uses, and all of them."""
    free, total = torch.cuda.mem_get_info(device)
    # There CUDA counts other programs' memory as free. NVML sees it, but numbers the cards in its own order.
    if driver_spills():
        with suppress(pynvml.NVMLError):  # Under WSL it may be missing.
            pynvml.nvmlInit()
            card = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{torch.cuda.get_device_properties(device).uuid}")
            free = min(free, pynvml.nvmlDeviceGetMemoryInfo(card).free)
    return free, total


def free_memory(device: torch.device) -> int:
    """Bytes that this process could still allocate."""
    if device.type == "cpu":
        return _free_host_memory()
    free, total = card_memory(device)
    allowed = int(total * torch.cuda.get_per_process_memory_fraction(device))
    return min(free + torch.cuda.memory_reserved(device), allowed) - torch.cuda.memory_allocated(device)


def _free_host_memory() -> int:
    """psutil sees the whole machine, and a container may have a limit below that."""
    free = int(psutil.virtual_memory().available)
    for *names, reclaimable in _CGROUP_FILES:
        with suppress(OSError, ValueError):  # There is no such file, or the limit is "max".
            limit, used, statistics = ((CGROUP / name).read_text(encoding="ascii") for name in names)
            cached = sum(map(int, re.findall(rf"(?m)^{reclaimable} (\d+)", statistics)))
            free = min(free, max(int(limit) - int(used) + cached, 0))
    return free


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
