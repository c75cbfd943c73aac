"""The queue in front of the model: whatever waits while the model works goes into its next batch."""

import queue
import threading
import time
from collections import Counter
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from typing import Literal

from lora_rm.errors import DataError, LoraRMError
from lora_rm.records import Encoded
from lora_rm.scoring.results import FLAGS, Score, count_flags
from lora_rm.serving.protocols import Inputs
from lora_rm.serving.served import About, Served

# Enough to find shared prompts and fill the scorer's passes; more would only delay the first replies.
_BATCH_SEQUENCES = 256
# The longest wait for a batch to fill, as a share of the last batch's time and in seconds.
_WAIT_SHARE, _WAIT_SECONDS = 0.1, 0.2


@dataclass(frozen=True, slots=True)
class Result:
    scores: list[Score]
    tokens: int
    model: About


@dataclass(slots=True)
class _Job:
    inputs: Inputs
    normalize: bool
    for_policy: bool
    future: Future[Result] = field(default_factory=Future)
    sequences: list[Encoded] = field(default_factory=list)
    refused: list[bool] = field(default_factory=list)


class Batcher:
    """One thread does all tokenizing, scoring and loading. Requests wait in the queue while it loads."""

    def __init__(self, served: Served) -> None:
        self.counts: Counter[str] = Counter(dict.fromkeys(("batches", "responses", "tokens", *FLAGS), 0))
        self._served = served
        self._jobs: queue.SimpleQueue[_Job | Literal["reload", "stop"]] = queue.SimpleQueue()
        self._order: str | None = None
        self._thread = threading.Thread(target=self._work, name="lora_rm-batcher", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        """Finish what is queued, then end the thread."""
        self._jobs.put("stop")
        self._thread.join()

    def reload(self) -> None:
        """After the requests that are queued now. A signal handler may call this."""
        self._jobs.put("reload")

    def submit(self, inputs: Inputs, normalize: bool, for_policy: bool) -> Future[Result]:
        """Queue conversations, or texts that are already rendered. A cancelled future costs no work."""
        job = _Job(inputs, normalize, for_policy)
        self._jobs.put(job)
        return job.future

    def _work(self) -> None:
        expected, deadline = 0, 0.0
        while self._order != "stop":
            batch = self._gather(expected, deadline)
            start = time.monotonic()
            for normalize in {job.normalize for job in batch}:
                self._score([job for job in batch if job.normalize == normalize])
            # Clients that just got a reply tend to ask again at once. Without a short wait for them,
            # they split into two groups that alternate, and each pass is half as full as it could be.
            end = time.monotonic()
            expected = len(batch) + self._jobs.qsize()
            deadline = end + min(_WAIT_SHARE * (end - start), _WAIT_SECONDS)
            if self._order == "reload":
                self._order = None
                self._served.reload()

    def _gather(self, expected: int, deadline: float) -> list[_Job]:
        """Take what is queued, and wait until `deadline` if that is fewer than `expected` requests."""
        batch: list[_Job] = []
        size = 0
        while size < _BATCH_SEQUENCES:
            wait = max(deadline - time.monotonic(), 0) if len(batch) < expected else 0
            try:
                job = self._jobs.get(timeout=wait if batch else None)
            except queue.Empty:
                break
            if isinstance(job, str):
                self._order = job
                break
            if job.future.set_running_or_notify_cancel() and self._encode(job):
                batch.append(job)
                size += len(job.sequences)
        return batch

    def _encode(self, job: _Job) -> bool:
        try:
            if job.for_policy:
                job.sequences, job.refused = self._served.scorer.encode_for_policy(job.inputs)
            else:
                job.sequences, job.refused = self._served.scorer.encode(job.inputs), [False] * len(job.inputs)
        except Exception as error:
            # A template is a program, and odd input can make it raise anything.
            problem = DataError(f"The request's text cannot be encoded: {error!r:.300}")
            job.future.set_exception(error if isinstance(error, LoraRMError) else problem)
            return False
        return True

    def _score(self, jobs: list[_Job]) -> None:
        sequences = [sequence for job in jobs for sequence in job.sequences]
        try:
            scores = iter(self._served.scorer.scores(sequences, normalize=jobs[0].normalize))
        except Exception as error:
            # Without its traceback, the error no longer holds the failed pass's tensors.
            failure = error.with_traceback(None)
        else:
            self.counts["batches"] += 1
            for job in jobs:
                self._finish(job, [replace(next(scores), refused=flag) for flag in job.refused])
            return
        if len(jobs) == 1:
            jobs[0].future.set_exception(failure)
        else:
            self._score(jobs[: len(jobs) // 2])
            self._score(jobs[len(jobs) // 2 :])

    def _finish(self, job: _Job, scores: list[Score]) -> None:
        tokens = sum(len(sequence.ids) for sequence in job.sequences)
        self.counts.update(count_flags(scores), responses=len(scores), tokens=tokens)
        job.future.set_result(Result(scores, tokens, self._served.about))
