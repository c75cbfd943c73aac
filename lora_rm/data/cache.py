"""One source as tokens on disk: written once, as a stream, and then memory-mapped.

An entry depends on the data and on how it is read and encoded, but not on the seed, the hold-out or the
other sources. It is a folder that appears whole or not at all. The records are an Arrow file. The numbers
are plain numpy arrays, since Arrow streams a column in chunks and training slices one contiguous array.
"""

import hashlib
import json
import logging
import os
import re
import shutil
import struct
import tempfile
import uuid
import weakref
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import astuple, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow
from filelock import FileLock, Timeout
from numpy.typing import NDArray

from lora_rm.config.data import DataSettings, Source
from lora_rm.data.examples import JUDGMENT, judgments_of
from lora_rm.data.groups import TIE, Links, links_of
from lora_rm.data.reading import read_records
from lora_rm.data.report import ReadReport
from lora_rm.data.sources.locate import find_files, is_dataset
from lora_rm.data.sources.stream import source_fingerprint
from lora_rm.display import clear_progress, show_progress
from lora_rm.errors import DataError
from lora_rm.files import PARTIAL, atomic_folder, cache_folder, read_json, write_json, writing_to
from lora_rm.records import Comparison, Conversation, Encoded, Label, Record, digest, text_of
from lora_rm.text.encoding import ConversationEncoder

logger = logging.getLogger(__name__)

SEQUENCE = np.dtype([
    ("hash", "<i8"), ("offset", "<i8"), ("length", "<i4"), ("response_start", "<i4"), ("chars", "<i4"),
    ("source", "<i2"), ("truncated", "?"), ("notes", "<u2"), ("exchange", "<i8"),
])  # fmt: skip
IDENTICAL = "identical after encoding"
REFUSED = "refused by the chat template"
MAX_BYTES = 10 * 10**9

# Part of the key, so that a fix to a reader takes effect whatever the version number says.
_PACKAGE = Path(__file__).parents[1]
_CODE = digest([
    file.read_bytes().hex()
    for pattern in ("data/**/*.py", "text/*.py", "config/data.py", "records.py")
    for file in sorted(_PACKAGE.glob(pattern))
])  # fmt: skip
_LIBRARIES = ("transformers", "tokenizers", "jinja2")
_RECORDS = "records.arrow"
_FILES: dict[str, Any] = {
    "tokens": "<i4", "sequences": SEQUENCE, "judgments": JUDGMENT, "ties": TIE, _RECORDS: "u1",
}  # fmt: skip
_RECORD_SCHEMA = pyarrow.schema({"json": pyarrow.large_string()})
# Of a judgment. Runs store the hash and resume only if it is the same, so later fields stay out of it.
_HASHED_BYTES = 75
_BATCH_RESPONSES = 512
_BATCH_CHARACTERS = 2_000_000
_MAX_REMEMBERED = 200_000
# Anything else in the folder is not ours to delete.
_ENTRY = re.compile(r"[0-9a-f]{16}")
_UNFINISHED = re.compile(rf"\.([0-9a-f]{{16}})\.\w{{8}}{re.escape(PARTIAL)}|(temporary-\w{{8}})")


class Entry:
    """A source's tokens, sequences and judgments, and the records that they came from."""

    def __init__(self, folder: Path) -> None:
        index = read_json(folder / "index.json")
        self.report = ReadReport.from_json(index["report"])
        self.dropped: dict[str, int] = index["dropped"]
        self.judged: dict[str, list[int]] = index["judged"]
        self.opposed: int = index["opposed"]
        """How many pairs of responses have the same tokens and different labels."""
        self.content: str = index["content"]
        self.tokens: NDArray[np.int32] = _map(folder, "tokens")
        self.sequences: NDArray[np.void] = _map(folder, "sequences")
        self.judgments: NDArray[np.void] = _map(folder, "judgments")
        self.ties: NDArray[np.void] = _map(folder, "ties")
        self._records = pyarrow.ipc.open_file(pyarrow.py_buffer(_map(folder, _RECORDS))).read_all()["json"]

    @property
    def record_count(self) -> int:
        return len(self._records)

    def record(self, index: int, source: str) -> Record:
        """The record, without the comparisons that were dropped."""
        prompt, responses, comparisons, options, row, columns, labels, alone, scores = json.loads(
            self._records[index].as_py()
        )
        return Record(
            prompt,
            responses,
            [Comparison(*c) for c in comparisons],
            options,
            source,
            row,
            columns,
            [Label(*each) for each in labels],
            alone,
            scores=[Label(*each) for each in scores],
        )


def _map(folder: Path, name: str) -> NDArray[Any]:
    path, dtype = folder / name, _FILES[name]
    return np.asarray(np.memmap(path, dtype, mode="r")) if path.stat().st_size else np.empty(0, dtype)


def load_entry(source: Source, settings: DataSettings, encoder: ConversationEncoder) -> Entry:
    """Open the source's entry, building it first if there is none. One process builds; the others wait."""
    report = ReadReport()
    records = read_records(source, settings, report, "evaluation" if settings.is_eval(source) else "training")
    if (content := source_fingerprint(settings.resolve(source))) is None:
        return temporary_entry(records, report, settings, encoder)
    if (root := _cache_root()) is None:
        logger.warning(
            "Tokens are not kept: %s is read-only or not yours. Set LORA_RM_CACHE.", cache_folder()
        )
        return temporary_entry(records, report, settings, encoder)
    folder = root / _key(source, content, settings, encoder)
    if entry := _open(folder):
        return entry
    with ExitStack() as stack:
        lock = FileLock(root / f"{folder.name}.lock")
        try:
            stack.enter_context(lock.acquire(timeout=2))
        except Timeout:
            logger.info("Waiting for another process that is encoding %s.", source.name)
            stack.enter_context(lock)
        if entry := _open(folder):
            return entry
        if folder.exists():
            logger.warning("The cached tokens of %s in %s are damaged: encoding again.", source.name, folder)
            shutil.rmtree(folder, ignore_errors=True)
        # The process that we waited for may have died.
        for leftover in root.glob(f".{folder.name}.*{PARTIAL}"):
            shutil.rmtree(leftover, ignore_errors=True)
        with atomic_folder(folder) as scratch:
            _build(scratch, records, report, settings, encoder)
            if source_fingerprint(settings.resolve(source)) != content:
                raise DataError(f"{source.name} changed while it was read. Run again once it is complete.")
            (scratch / "checksum").write_bytes(_checksum(scratch))
        _make_room(root, keep=folder)
        return Entry(folder)


def _key(source: Source, content: str, settings: DataSettings, encoder: ConversationEncoder) -> str:
    is_local = source.rows is None and not is_dataset(source)
    parts = [
        _CODE, [version(name) for name in _LIBRARIES],
        content, Path(source.path).name,
        # A file's suffix decides how it is read, and its purpose which rows of a split column.
        [file.name for file in find_files(settings.resolve(source))] if is_local else None,
        settings.is_eval(source),
        encoder.fingerprint(), _tokenizer_options(encoder.tokenizer),
        source.model_dump(exclude={"path", "alias", "weight"}),
        settings.model_dump(exclude={"train", "eval", "eval_fraction"}), settings.attributes(),
    ]  # fmt: skip
    return f"{digest(parts):016x}"


def _tokenizer_options(tokenizer: Any) -> dict[str, Any]:
    """All plain options, such as `split_special_tokens`: a list of those that matter would go stale."""
    options: dict[str, Any] = {"class": type(tokenizer).__name__}
    for name, value in (tokenizer.init_kwargs | vars(tokenizer)).items():
        if name.endswith("_file") and isinstance(value, str) and Path(value).is_file():
            options[name] = _hash(Path(value).read_bytes())
        elif isinstance(value, str | int | float) and name != "name_or_path":
            options[name] = value
    return options


def _cache_root() -> Path | None:
    root = cache_folder() / "tokens"
    try:
        root.mkdir(0o700, parents=True, exist_ok=True)
        if root.stat().st_mode & 0o077:  # The entries hold the users' text.
            root.chmod(0o700)
        tempfile.TemporaryFile(dir=root).close()
    except OSError:
        return None
    _remove_leftovers(root)
    return root


def _remove_leftovers(root: Path) -> None:
    """Whoever builds an entry holds its lock. One that is unfinished and not locked was left by a kill."""
    for folder in root.iterdir():
        if match := _UNFINISHED.fullmatch(folder.name):
            with suppress(OSError), FileLock(root / f"{match[1] or match[2]}.lock", timeout=0):
                shutil.rmtree(folder)


def temporary_entry(
    records: Iterable[Record], report: ReadReport, settings: DataSettings, encoder: ConversationEncoder
) -> Entry:
    """For data that has no fingerprint. Beside the cache, since the system's folder may be in memory."""
    root = _cache_root() or Path(tempfile.gettempdir())
    folder = root / f"temporary-{uuid.uuid4().hex[:8]}"
    lock = folder.with_suffix(".lock")
    try:
        with writing_to(root), FileLock(lock):
            folder.mkdir(0o700)
            _build(folder, records, report, settings, encoder)
            entry = Entry(folder)
    finally:
        # POSIX keeps a mapped file alive once it is deleted, so a later kill leaves nothing. Windows refuses.
        shutil.rmtree(folder, ignore_errors=True)
        with suppress(OSError):
            lock.unlink()
    weakref.finalize(entry, shutil.rmtree, folder, ignore_errors=True)
    return entry


def _checksum(folder: Path) -> bytes:
    whole = hashlib.sha256()
    for name in ("index.json", *_FILES):
        with (folder / name).open("rb") as file:
            whole.update(hashlib.file_digest(file, "sha256").digest())
    return whole.digest()


def _open(folder: Path) -> Entry | None:
    """The entry, if it is there and as it was written."""
    try:
        if (folder / "checksum").read_bytes() != _checksum(folder):
            return None
        entry = Entry(folder)
    except (OSError, ValueError):
        return None
    with suppress(OSError):  # Another process has just deleted it.
        os.utime(folder)
    return entry


def _make_room(root: Path, keep: Path) -> None:
    """Delete the least recently used entries past the size limit. A run that has one mapped can read on."""
    entries = []
    for folder in root.iterdir():
        if _ENTRY.fullmatch(folder.name):
            with suppress(OSError):  # Another process has just deleted it.
                size = sum(file.stat().st_size for file in folder.iterdir())
                entries.append((folder.stat().st_mtime, size, folder))
    total = sum(size for _, size, _ in entries)
    for _, size, folder in sorted(entries):
        if total > MAX_BYTES and folder != keep:
            # An entry that is being built is locked, and stays.
            with suppress(OSError), FileLock(root / f"{folder.name}.lock", timeout=0):
                shutil.rmtree(folder)
                total -= size


def _build(
    folder: Path,
    records: Iterable[Record],
    report: ReadReport,
    settings: DataSettings,
    encoder: ConversationEncoder,
) -> None:
    with ExitStack() as stack:
        writer = _Writer(folder, stack, encoder, settings)
        for batch in _batches(records):
            writer.add(batch)
            show_progress(f"Encoding {batch[0].source}", None, f"{report.rows:,} rows so far")
        clear_progress()
    index = {"report": report.to_json(), "dropped": writer.dropped, "content": writer.content.hexdigest()}
    write_json(folder / "index.json", index | {"judged": writer.judged, "opposed": writer.opposed})


def _batches(records: Iterable[Record]) -> Iterator[list[Record]]:
    batch: list[Record] = []
    responses = characters = 0
    for record in records:
        batch.append(record)
        responses += len(record.responses)
        prompt = len(text_of(record.prompt))
        characters += sum(prompt + len(text_of(response)) for response in record.responses)
        if responses >= _BATCH_RESPONSES or characters >= _BATCH_CHARACTERS:
            yield batch
            batch, responses, characters = [], 0, 0
    if batch:
        yield batch


class _Writer:
    """Appends records to an entry's files, in memory that does not grow with the data."""

    def __init__(
        self, folder: Path, stack: ExitStack, encoder: ConversationEncoder, settings: DataSettings
    ) -> None:
        self.dropped: Counter[str] = Counter()
        self.judged: dict[str, list[int]] = {}
        self.opposed = 0
        self.content = hashlib.blake2b(digest_size=16)
        self._encoder, self._settings, self._attributes = encoder, settings, settings.attributes()
        self._files = {name: stack.enter_context((folder / name).open("wb")) for name in _FILES}
        self._records = stack.enter_context(pyarrow.ipc.new_file(self._files[_RECORDS], _RECORD_SCHEMA))
        self._counts: Counter[str] = Counter()
        # From a conversation's hash to its sequence and the hash of its tokens. It only saves work.
        self._known: dict[int, tuple[int, int]] = {}

    def add(self, records: list[Record]) -> None:
        links = list(map(links_of, records))
        try:
            found = self._encode(records, links)
        except DataError as error:
            if len(records) > 1:
                for record in records:
                    self.add([record])
            elif self._settings.on_error == "skip":
                self.dropped[REFUSED] += len(records[0].labels or records[0].comparisons)
            else:
                raise DataError(
                    f"{records[0].source}, row {records[0].row}: {error} "
                    "To leave such rows out, set data.on_error=skip."
                ) from error
            return
        texts = []
        for record, linked, sequences in zip(records, links, found, strict=True):
            kept = [c for c in record.comparisons if sequences[c.chosen][1] != sequences[c.rejected][1]]
            if record.labels:
                self.opposed += sum(not c.is_tie for c in record.comparisons) - sum(
                    not c.is_tie for c in kept
                )
            elif len(kept) < len(record.comparisons):
                self.dropped[IDENTICAL] += len(record.comparisons) - len(kept)
            if kept or record.labels:
                ids = [index for index, _ in sequences]
                texts.append(self._add_record(replace(record, comparisons=kept), linked, ids))
        self._records.write(pyarrow.record_batch([texts], schema=_RECORD_SCHEMA))

    def _encode(self, records: list[Record], links: list[Links]) -> list[list[tuple[int, int]]]:
        """For each response of each record, its sequence and the hash of its tokens."""
        if len(self._known) > _MAX_REMEMBERED:
            self._known.clear()
        keys = []
        new: dict[int, Conversation] = {}
        exchanges: dict[int, int] = {}
        for record, linked in zip(records, links, strict=True):
            # repr keeps the order of keys, which a template can show.
            context = repr((record.prompt, record.template_kwargs))
            own = [_hash((context + repr(response)).encode()) for response in record.responses]
            new |= {k: c for k, c in zip(own, record.conversations(), strict=True) if k not in self._known}
            exchanges.update(zip(own, linked.exchanges, strict=True))
            keys.append(own)
        encoded = self._encoder.encode(list(new.values()), self._settings.max_length)
        for (key, conversation), sequence in zip(new.items(), encoded, strict=True):
            self._known[key] = self._add_sequence(sequence, conversation, exchanges[key])
        return [[self._known[key] for key in own] for own in keys]

    def _add_sequence(self, sequence: Encoded, conversation: Conversation, exchange: int) -> tuple[int, int]:
        index, offset = self._counts["sequences"], self._counts["tokens"]
        self._append("tokens", sequence.ids)
        # Without the opening, which a run may add after it has read its data, and must resume with.
        hashed = _hash(self._encoder.opening.removed_from(sequence.ids).tobytes())
        characters = len(text_of(conversation.response))
        fields = hashed, offset, len(sequence.ids), sequence.response_start, characters, 0
        self._append("sequences", [(*fields, sequence.truncated, sequence.notes, exchange)])
        self.content.update(struct.pack("<qq", hashed, sequence.response_start))
        return index, hashed

    def _add_record(self, record: Record, links: Links, sequences: list[int]) -> str:
        """Write its judgments, and return the record as JSON."""
        number = self._counts["records"]
        judgments = judgments_of(record, number, links.prompt, sequences, self._attributes)
        for start in range(0, len(judgments), JUDGMENT.itemsize):
            self.content.update(judgments[start : start + _HASHED_BYTES])
        self._files["judgments"].write(judgments)
        self._files["ties"].write(links.ties(number))
        self._counts["records"] += 1
        if record.judge:
            self.judged.setdefault(record.judge, []).append(number)
        comparisons = [
            (c.chosen, c.rejected, c.probability, c.margin, c.weight, c.attribute) for c in record.comparisons
        ]
        labels = [astuple(label) for label in record.labels]
        options, columns = dict(record.template_kwargs), dict(record.columns)
        stored = [record.prompt, record.responses, comparisons, options, record.row, columns, labels]
        return json.dumps([*stored, record.stands_alone, list(map(astuple, record.scores))], default=str)

    def _append(self, name: str, rows: Any) -> None:
        self._files[name].write(np.asarray(rows, _FILES[name]).tobytes())
        self._counts[name] += len(rows)


def _hash(data: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest(), "little", signed=True)
