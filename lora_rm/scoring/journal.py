"""Rewards kept beside an unfinished output file, so that the same command goes on where it stopped."""

import glob
import json
import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import astuple, fields, replace
from pathlib import Path
from typing import Any, BinaryIO

from filelock import FileLock, Timeout

from lora_rm.errors import InputError
from lora_rm.files import PARTIAL, open_to_update
from lora_rm.scoring.results import Score
from lora_rm.scoring.rows import CandidateRow

logger = logging.getLogger(__name__)


class Journal:
    """A header that identifies the model, then one line for each row: a hash of its text, and its results.

    Rows are replayed for as long as their hashes match. What follows a change or a torn line is dropped.
    """

    def __init__(self, file: BinaryIO, identity: int) -> None:
        self.rows = 0
        self._file = file
        header, wanted = self._read(), [identity, *(field.name for field in fields(Score))]
        self._replaying = header == wanted
        if not self._replaying:
            if header is not None:
                logger.warning("The saved progress is from another model or other settings: starting over.")
            file.seek(0)
            file.truncate()
            self._write([wanted])

    def replay(self, row: CandidateRow) -> CandidateRow | None:
        """The row with its saved results, if it is the next one that was saved."""
        if not self._replaying:
            return None
        start = self._file.tell()
        entry = self._read()
        if entry is not None and entry[0] == row.key():
            self.rows += 1
            scores = tuple(Score(*values) for values in entry[1])
            return replace(row, scores=scores, preference=entry[2], explanations=entry[3])
        if entry is not None:
            logger.warning("The input has changed after its first %d rows: scoring from there.", self.rows)
        elif self.rows:
            logger.info("Continuing after the %d rows that were already scored.", self.rows)
        self._replaying = False
        self._file.seek(start)
        self._file.truncate()
        return None

    def append(self, rows: Sequence[CandidateRow]) -> None:
        self._write(
            [[row.key(), list(map(astuple, row.scores)), row.preference, row.explanations] for row in rows]
        )
        self.rows += len(rows)

    def _read(self) -> Any:
        line = self._file.readline()
        try:
            return json.loads(line) if line.endswith(b"\n") else None
        except ValueError:
            return None

    def _write(self, entries: Sequence[object]) -> None:
        self._file.write("".join(json.dumps(entry) + "\n" for entry in entries).encode())
        self._file.flush()
        os.fsync(self._file.fileno())


@contextmanager
def open_journal(output: Path, identity: int) -> Iterator[Journal]:
    """Hold the journal of `output` against other processes, and delete it if the block ends well."""
    output.parent.mkdir(parents=True, exist_ok=True)
    path = output.with_name(f".{output.name}.progress")
    lock = FileLock(output.with_name(f".{output.name}.lock"), timeout=0)
    try:
        lock.acquire()
    except Timeout:
        raise InputError(f"Another process is writing {output}. Wait for it, or change --output.") from None
    try:
        # The half-written output of a process that was killed.
        for scratch in output.parent.glob(f".{glob.escape(output.name)}.{'?' * 8}{PARTIAL}"):
            scratch.unlink()
        path.touch(0o600)  # It holds the users' sentences, and the output may be private.
        with open_to_update(path) as file:
            journal = Journal(file, identity)
            try:
                yield journal
            except BaseException:
                if journal.rows:
                    logger.info("%d rows are saved. The same command continues after them.", journal.rows)
                raise
        with suppress(PermissionError):  # A virus scanner has it open. The output is whole.
            path.unlink()
    finally:
        lock.release()
        with suppress(OSError):
            Path(lock.lock_file).unlink()
