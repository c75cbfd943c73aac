"""Find and read a model's weight files, and tell them from those of other models of the same shape."""

import hashlib
import json
import math
import zipfile
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from pickle import UnpicklingError

import torch
from huggingface_hub import file_exists, get_safetensors_metadata, try_to_load_from_cache
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers.modeling_utils import str_to_torch_dtype
from transformers.utils import cached_file

from lora_rm.artifacts.manifest import BaseInfo
from lora_rm.errors import ModelError
from lora_rm.files import read_json
from lora_rm.text.pretrained import explain_loading

MODEL_WEIGHTS = ("model.safetensors", "pytorch_model.bin")
ALL_ROWS = slice(None)
_PIECE_VALUES = 2**22
_SAMPLED_ROWS = 4


def find_weight_files(name: str, revision: str | None, file_names: Sequence[str]) -> list[Path]:
    """The first of `file_names` that a folder or a Hub repository has, or its shards, as local files."""

    def fetch(file: str, required: bool = False) -> Path | None:
        found = cached_file(name, file, revision=revision, _raise_exceptions_for_missing_entries=required)
        return Path(found) if found else None

    with explain_loading(name):
        for single in file_names:
            if path := fetch(single):
                return [path]
            if index := fetch(f"{single}.index.json"):
                shards = sorted(set(map(str, _weight_map(index).values())))
                return [path for shard in shards if (path := fetch(shard, required=True))]
    return []


def _weight_map(index: Path) -> dict[str, str]:
    match read_json(index):
        case {"weight_map": dict(shards)} if shards:
            return shards
    raise ModelError(f"{index} lists no shards under weight_map. Restore it from a copy.")


def weight_files(name: str, revision: str | None = None) -> list[Path]:
    """The local files that hold a whole model's weights."""
    if files := find_weight_files(name, revision, MODEL_WEIGHTS):
        return files
    raise ModelError(
        f"{name} has no weights ({' or '.join(MODEL_WEIGHTS)}). Download the whole model; "
        "for random weights, name its config.json file."
    )


def stored_names(name: str, revision: str | None) -> list[str]:
    """The names of a model's tensors. Safetensors files are not downloaded for that."""
    single, index = MODEL_WEIGHTS[0], f"{MODEL_WEIGHTS[0]}.index.json"
    with explain_loading(name):
        if Path(name).exists() or isinstance(try_to_load_from_cache(name, single, revision=revision), str):
            return list(list_tensors(weight_files(name, revision)))
        if path := cached_file(name, index, revision=revision, _raise_exceptions_for_missing_entries=False):
            return list(_weight_map(Path(path)))
        if file_exists(name, single, revision=revision):
            return list(get_safetensors_metadata(name, revision=revision).weight_map)
    return list(list_tensors(weight_files(name, revision)))


@dataclass(frozen=True, slots=True)
class StoredTensor:
    """A tensor in a file, not read yet."""

    path: Path
    key: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    offset: int = 0
    """Of its bytes in a safetensors file."""
    unpickled: Tensor | None = field(default=None, compare=False, repr=False)

    def read(self, rows: slice = ALL_ROWS) -> Tensor:
        """Only these rows are read.

        safetensors either maps the whole file, which fails if it is larger than memory, or reads a whole
        tensor for any slice of it.
        """
        if self.unpickled is not None:
            return (self.unpickled if rows == ALL_ROWS else self.unpickled[rows]).clone()
        first, shape = 0, self.shape
        if rows != ALL_ROWS:
            first, stop, _ = rows.indices(shape[0])
            shape = (stop - first, *shape[1:])
        tensor = torch.empty(math.prod(shape), dtype=self.dtype, device="cpu")
        with _reading(self.path), self.path.open("rb") as file:
            file.seek(self.offset + first * math.prod(shape[1:]) * self.dtype.itemsize)
            if file.readinto(tensor.view(torch.uint8).numpy().data) != tensor.nbytes:
                raise OSError(f"it ends within {self.key}")
        return tensor.view(shape)


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise ModelError(f"{path} is damaged or unreadable: {error}. Copy or download it again.") from error


def list_tensors(files: Iterable[Path]) -> dict[str, StoredTensor]:
    """The tensors of safetensors files or PyTorch pickles, by their stored names. No pickled code is run."""
    tensors: dict[str, StoredTensor] = {}
    for path in files:
        with _reading(path):
            if path.suffix == ".safetensors":
                tensors |= _read_header(path)
                continue
            for key, tensor in _unpickle(path).items():
                tensors[key] = StoredTensor(path, key, tuple(tensor.shape), tensor.dtype, unpickled=tensor)
    return tensors


def stored_tensors(files: Iterable[Path]) -> Iterator[tuple[str, Tensor]]:
    return ((key, tensor.read()) for key, tensor in list_tensors(files).items())


def _read_header(path: Path) -> dict[str, StoredTensor]:
    # This checks the header, and that the tensors fill the file.
    with safe_open(path, "pt", backend="pread") as checked:
        keys = checked.keys()
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        start = file.tell()
    tensors = {}
    for key in keys:
        shape, kind, (offset, _) = (header[key][part] for part in ("shape", "dtype", "data_offsets"))
        if kind not in str_to_torch_dtype:
            raise ModelError(f"{path} holds {key} as {kind}, which cannot be read. Name a 16-bit copy.")
        tensors[key] = StoredTensor(path, key, tuple(shape), str_to_torch_dtype[kind], start + offset)
    return tensors


def _unpickle(path: Path) -> dict[str, Tensor]:
    try:
        # Files from before PyTorch 1.6 are not zip archives, and cannot be memory-mapped.
        content = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except (UnpicklingError, RuntimeError, EOFError, LookupError, ValueError) as error:
        raise ModelError(
            f"{path} is damaged, or holds Python objects besides tensors, and loading those can run code. "
            "Save the plain state dict again, best as safetensors."
        ) from error
    if not isinstance(content, dict) or not all(isinstance(value, Tensor) for value in content.values()):
        raise ModelError(f"{path} is not a flat state dict of tensors. Save the model's state_dict() alone.")
    return content


def row_slices(shape: tuple[int, ...]) -> Iterator[slice]:
    """Cut the first dimension into pieces of a few million values."""
    step = max(1, _PIECE_VALUES // max(1, math.prod(shape[1:])))
    return (slice(start, min(start + step, shape[0])) for start in range(0, shape[0], step))


def stored_dtype(tensors: Mapping[str, StoredTensor]) -> torch.dtype:
    """The floating-point type that holds most of the weights."""
    sizes: Counter[torch.dtype] = Counter()
    for tensor in tensors.values():
        if tensor.dtype.is_floating_point and len(tensor.shape) == 2:
            sizes[tensor.dtype] += math.prod(tensor.shape)
    return sizes.most_common(1)[0][0] if sizes else torch.float32


def fingerprint(files: list[Path]) -> str:
    """Hash a few rows of every matrix. Names, sharding, tied copies and upcasting do not change it."""
    parts = set()
    for tensor in list_tensors(files).values():
        if len(tensor.shape) == 2 and all(tensor.shape):
            sampled = range(0, tensor.shape[0], max(1, tensor.shape[0] // _SAMPLED_ROWS))
            rows = torch.cat([tensor.read(slice(row, row + 1)) for row in sampled]).float()
            parts.add(hashlib.sha256(rows.contiguous().numpy().tobytes()).digest())
    return hashlib.sha256(b"".join(sorted(parts))).hexdigest()[:32]


def base_info(name: str, files: list[Path]) -> BaseInfo:
    """Identify the model whose weights are in `files`."""
    if Path(name).exists():
        return BaseInfo(name=str(Path(name).resolve()), fingerprint=fingerprint(files))
    # In the Hub's cache, a folder is named after its commit.
    folder = files[0].parent
    revision = folder.name if folder.parent.name == "snapshots" else None
    return BaseInfo(name=name, revision=revision, fingerprint=fingerprint(files))
