"""Files and folders that are written whole or not at all."""

import errno
import io
import json
import math
import os
import pickle
import re
import shutil
import tempfile
import time
import uuid
from array import array
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, BinaryIO, Generic, TextIO, TypeVar, cast

from lora_rm.errors import InputError

T = TypeVar("T")

PARTIAL = ".partial"
SAVED_FILE = re.compile(
    r"(lora_rm|config|adapter_config|tokenizer(_config)?|special_tokens_map|added_tokens)\.json"
    r"|(model(-\d+-of-\d+)?|adapter_model)\.safetensors|model\.safetensors\.index\.json"
    r"|README\.new\.md|chat_template\.jinja|vocab\.(json|txt)|merges\.txt"
    r"|(tokenizer|spiece|spm|sentencepiece\.bpe)\.model"
)
"""The files that a saved model consists of. Anything else in its folder is the user's."""
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_PAUSES = (0.05, 0.1, 0.2, 0.4, 0.8, 1.6, 3.2, 6.4)

Name = str | os.PathLike[str]
"""A Hub id or a folder, which may be the `Run` that `train` returns."""


def as_names(value: Name | Sequence[Name]) -> list[str]:
    return [os.fspath(name) for name in ([value] if isinstance(value, str | os.PathLike) else value)]


def _scratch_beside(path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    return path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}{PARTIAL}")


def _backup_of(path: Path) -> Path:
    return path.with_name(f".{path.name}.replaced")


def _patiently(action: Callable[..., object], *paths: Path) -> None:
    """Windows refuses to rename or delete what is open, and a virus scanner opens every new file."""
    for pause in _PAUSES:
        try:
            action(*paths)
            return
        except PermissionError:
            time.sleep(pause)
    action(*paths)


def _copy_permissions(old: Path, new: Path) -> None:
    # There may be no old one, a file system without permissions, or a group that we are not in.
    with suppress(OSError):
        shutil.copymode(old, new)
        if new.stat().st_gid != old.stat().st_gid:
            shutil.chown(new, group=old.stat().st_gid)


@contextmanager
def _keeping(result: Path, path: Path) -> Iterator[None]:
    """If `result` cannot be put at `path`, say where it is."""
    try:
        yield
    except PermissionError as error:
        advice = f"Another program, such as a virus scanner, may have it open. The result is kept as {result}"
        raise PermissionError(errno.EBUSY, f"{error.strerror or error}. {advice}", str(path)) from error


def move(source: Path, target: Path) -> None:
    """Rename. A file that is there is replaced, and its permissions are kept."""
    _copy_permissions(target, source)
    with _keeping(source, target):
        _patiently(os.replace, source, target)


def delete(path: Path) -> None:
    _patiently(os.unlink, path)


@contextmanager
def writing_to(path: Name) -> Iterator[None]:
    """Make the error of a full disk name `path`. The system names no file, or else our scratch copy."""
    try:
        yield
    except OSError as error:
        if error.errno in _NO_ROOM and (error.filename is None or PARTIAL in str(error.filename)):
            error.filename, error.filename2 = os.fspath(path), None
        raise
    except Exception as error:
        # safetensors and tokenizers pass the system's error on as text.
        match = re.search(r"\(os error (\d+)\)", str(error))
        if match and (number := int(match[1])) in _NO_ROOM:
            raise OSError(number, os.strerror(number), os.fspath(path)) from error
        raise


class _NamedFile(io.FileIO):
    """With several files open, only the write itself knows whose disk is full."""

    def __init__(self, path: Path, mode: str, shown: Path) -> None:
        super().__init__(path, mode)
        self._shown = shown

    def write(self, data: Any) -> int:
        with writing_to(self._shown):
            return super().write(data)


def open_to_update(path: Path) -> BinaryIO:
    """Open a file, new if need be, to read it and write it in place."""
    path.touch()
    return io.BufferedRandom(_NamedFile(path, "r+", path))


def _open_text(path: Path, shown: Path) -> TextIO:
    return io.TextIOWrapper(io.BufferedWriter(_NamedFile(path, "w", shown)), "utf-8", "backslashreplace", "")


@contextmanager
def atomic_file(path: Path) -> Iterator[TextIO]:
    """Write UTF-8 text that appears at `path` only if the block ends without an error."""
    if path.exists() and not path.is_file():
        # A device or a pipe cannot be replaced, and a folder fails here with its own name.
        with _open_text(path, path) as file:
            yield file
        return
    path = path.resolve()
    scratch = _scratch_beside(path)
    try:
        with _open_text(scratch, path) as file:
            _copy_permissions(path, scratch)
            yield file
            file.flush()
            with writing_to(path):
                os.fsync(file.fileno())
    except BaseException:
        scratch.unlink(missing_ok=True)
        raise
    move(scratch, path)


@contextmanager
def _filling(scratch: Path, path: Path) -> Iterator[None]:
    """Make the folder `scratch`, which is as private as `path`. It is deleted if the block fails."""
    try:
        with writing_to(path):
            scratch.mkdir()
            _copy_permissions(path, scratch)
            yield
            for name in filter(Path.is_file, scratch.rglob("*")):
                with suppress(PermissionError), name.open("rb+") as file:  # A scanner may have it open.
                    os.fsync(file.fileno())
    except BaseException as error:
        if getattr(error, "errno", None) != errno.EBUSY:  # `move` has said that it is kept.
            shutil.rmtree(scratch, ignore_errors=True)
        raise


@contextmanager
def atomic_files(folder: Path) -> Iterator[Path]:
    """Yield an empty folder whose files move into `folder` only if the block ends without an error."""
    scratch = _scratch_beside(folder / "files")
    with _filling(scratch, folder):
        yield scratch
    for file in sorted(scratch.iterdir()):
        move(file, folder / file.name)
    scratch.rmdir()


@contextmanager
def atomic_folder(path: Path) -> Iterator[Path]:
    """Yield an empty folder that takes the place of `path` only if the block ends without an error."""
    path = path.resolve()
    recover_folder(path)
    scratch = _scratch_beside(path)
    with _filling(scratch, path):
        yield scratch
    replace_folder(scratch, path)


def replace_folder(new: Path, path: Path) -> None:
    """The old folder's permissions stay, and so does what the user keeps in it, such as `.git` or notes."""
    path = path.resolve()
    if new.stat().st_dev != path.parent.stat().st_dev:  # A link has led to another disk.
        new = Path(shutil.move(new, _scratch_beside(path)))
    for entry in (*new.rglob("*"), new):
        _copy_permissions(path / entry.relative_to(new), entry)
    with _keeping(new, path):
        try:
            if path.exists():
                _patiently(os.replace, path, _backup_of(path))
            _patiently(os.replace, new, path)
        except BaseException:
            recover_folder(path)
            raise
    recover_folder(path)


def recover_folder(path: Path) -> None:
    """Finish or undo a swap by `replace_folder` that stopped after its first rename."""
    replaced = _backup_of(path)
    if not replaced.exists():
        return
    if not path.exists():
        move(replaced, path)
        return
    for entry in list(replaced.iterdir()):
        if not SAVED_FILE.fullmatch(entry.name) and not os.path.lexists(path / entry.name):
            move(entry, path / entry.name)
    with suppress(PermissionError):  # The new folder is whole, and the next swap tries again.
        _patiently(shutil.rmtree, replaced)


def last_whole(path: Path) -> Path:
    """Where to read a folder whose swap has stopped, or is under way, between its two renames."""
    return _backup_of(path) if not path.exists() and _backup_of(path).exists() else path


def without_nan(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become null."""
    if isinstance(value, Mapping):
        return {key: without_nan(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [without_nan(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def write_json(path: Path, value: Any) -> None:
    with atomic_file(path) as file:
        file.write(json.dumps(value, indent=2, ensure_ascii=False) + "\n")


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read {path}: {error}. Restore the file from a copy.") from error


def cache_folder() -> Path:
    """Where derived data lives. Everything in it can be deleted."""
    if folder := os.environ.get("LORA_RM_CACHE"):
        return Path(folder)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "lora_rm"


class Spool(Generic[T]):
    """Items that wait on disk. They can be read several times, once all are there."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._offsets = file, array("q")

    def __len__(self) -> int:
        return len(self._offsets)

    def append(self, item: T) -> None:
        with writing_to(tempfile.gettempdir()):
            self._offsets.append(self._file.tell())
            pickle.dump(item, self._file)

    def __getitem__(self, index: int) -> T:
        self._file.seek(self._offsets[index])
        return cast(T, pickle.load(self._file))

    def __iter__(self) -> Iterator[T]:
        return map(self.__getitem__, range(len(self)))
