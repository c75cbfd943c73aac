"""Get every question's answer, and pay for none twice."""

import json
import logging
import sqlite3
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import astuple
from multiprocessing.pool import ThreadPool

from lora_rm.display import clear_progress, counted, progress_logger
from lora_rm.errors import ConfigError, LoraRMError
from lora_rm.files import cache_folder
from lora_rm.labelling.answers import Answer
from lora_rm.labelling.endpoint import KEY, CallFailed, Endpoint
from lora_rm.labelling.questions import Question
from lora_rm.records import digest

logger = logging.getLogger(__name__)

_TRIAL_CALLS = 3
_MOST_SERVER_ERRORS = 16


def key_of(question: Question) -> int:
    """It covers the guideline and our own wording too."""
    return digest(question.message())


class SavedAnswers:
    """One judge's, by question. They do not depend on a row's place or file, and survive a kill."""

    def __init__(self, url: str, model: str) -> None:
        self.path = cache_folder() / "answers" / f"{digest([url, model]):016x}.sqlite"
        self.path.parent.mkdir(0o700, parents=True, exist_ok=True)  # Reasons quote the user's texts.
        with self._open() as database:
            database.execute("CREATE TABLE IF NOT EXISTS answers (key INTEGER PRIMARY KEY, answer TEXT)")

    @contextmanager
    def _open(self) -> Iterator[sqlite3.Connection]:
        try:
            with closing(sqlite3.connect(self.path, timeout=60)) as database, database:
                yield database
        except sqlite3.Error as error:
            raise LoraRMError(f"Cannot keep answers in {self.path}: {error}. Set LORA_RM_CACHE.") from error

    def among(self, keys: Mapping[int, object]) -> dict[int, Answer]:
        with self._open() as database:
            rows = database.execute("SELECT key, answer FROM answers")
            return {key: Answer(*json.loads(answer)) for key, answer in rows if key in keys}

    def add(self, key: int, answer: Answer) -> None:
        with self._open() as database:
            database.execute("REPLACE INTO answers VALUES (?, ?)", (key, json.dumps(astuple(answer))))


class Asking:
    def __init__(self, endpoint: Endpoint, saved: SavedAnswers, answers: dict[int, Answer]) -> None:
        """`answers` has those that are known, and gets the others."""
        self._endpoint, self._saved, self._answers = endpoint, saved, answers
        self._has_answered = bool(answers)
        self._server_errors = 0
        self._stop: LoraRMError | None = None

    def run(self, questions: dict[int, Question], parallel: int) -> None:
        self._endpoint.connect()
        report = progress_logger("Judging", len(questions))
        tried = self._try(questions)
        rest = [(key, question) for key, question in questions.items() if key not in tried]
        # Unlike an executor's, this pool's threads do not hold up Ctrl-C until a slow call ends.
        with ThreadPool(parallel) as pool:
            for done, _ in enumerate(pool.imap_unordered(self._ask_in_pool, rest), len(tried) + 1):
                if not self._stop:
                    report(done)
        clear_progress()
        if self._stop:
            logger.info("The answers so far are kept. The same command asks only for the others.")
            raise self._stop

    def _try(self, questions: dict[int, Question]) -> list[int]:
        """One call at a time until the judge answers. The shortest go first, as the least likely to fail."""
        tried, failure = [], None
        for key in sorted(questions, key=lambda key: len(questions[key].message()))[:_TRIAL_CALLS]:
            tried.append(key)
            failure = self._ask(key, questions[key])
            if failure is None or failure.status not in (400, 422):
                break
        if failure and not self._has_answered:
            error = LoraRMError if failure.status >= 500 else ConfigError
            raise error(
                f"--judge {self._endpoint.url} does not answer for --judge-model {self._endpoint.model!r}: "
                f"{failure}. Check both, and the key in {KEY}."
            )
        return tried

    def _ask(self, key: int, question: Question) -> CallFailed | None:
        """A call that failed cost nothing, so it is not saved, and the next run makes it again."""
        try:
            self._answers[key] = self._endpoint.ask(question)
        except CallFailed as failure:
            self._answers[key] = Answer(None, str(failure), "failed")
            self._server_errors += failure.status >= 500
            if self._server_errors >= _MOST_SERVER_ERRORS:
                calls = counted(self._server_errors, "call")
                raise LoraRMError(
                    f"--judge {self._endpoint.url} failed {calls} in a row: {failure}"
                ) from None
            return failure
        self._saved.add(key, self._answers[key])
        self._server_errors = 0
        return None

    def _ask_in_pool(self, task: tuple[int, Question]) -> None:
        """After an error no call begins, and those under way are still saved."""
        try:
            if not self._stop:
                self._ask(*task)
        except LoraRMError as error:
            self._stop = self._stop or error
