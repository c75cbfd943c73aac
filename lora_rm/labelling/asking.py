"""Get every question's answer, and pay for none twice."""

import json
import logging
import sqlite3
from collections.abc import Container, Iterator
from contextlib import closing, contextmanager
from dataclasses import astuple
from multiprocessing.pool import ThreadPool

from lora_rm.display import clear_progress, progress_logger
from lora_rm.errors import LoraRMError
from lora_rm.files import cache_folder
from lora_rm.labelling.answers import FAILED, Answer
from lora_rm.labelling.endpoint import Endpoint
from lora_rm.labelling.questions import Question
from lora_rm.records import digest

logger = logging.getLogger(__name__)

_MOST_USELESS_ANSWERS = 32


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

    def among(self, keys: Container[int]) -> dict[int, Answer]:
        with self._open() as database:
            rows = database.execute("SELECT key, answer FROM answers")
            return {key: Answer(*json.loads(answer)) for key, answer in rows if key in keys}

    def add(self, key: int, answer: Answer) -> None:
        with self._open() as database:
            database.execute("REPLACE INTO answers VALUES (?, ?)", (key, json.dumps(astuple(answer))))


def ask_all(
    endpoint: Endpoint,
    questions: list[Question],
    saved: SavedAnswers,
    answers: dict[int, Answer],
    parallel: int,
) -> None:
    """`answers` has those that are known, and gets the others."""
    is_untried = all(each.problem for each in answers.values())
    paid: list[Answer] = []
    errors: list[LoraRMError] = []

    def ask(question: Question) -> None:
        """After an error no call begins, and those under way are still saved."""
        if errors:
            return
        try:
            answer = answers[question.key] = endpoint.ask(question)
            if answer.problem != FAILED:  # That cost nothing, so the next run asks again.
                saved.add(question.key, answer)
                paid.append(answer)
            if len(paid) >= _MOST_USELESS_ANSWERS and is_untried and all(each.problem for each in paid):
                raise LoraRMError(
                    f"The judge's first {len(paid)} answers have no verdict. One is {paid[0].problem}: "
                    f"{paid[0].reason[-200:]!r}. Try another --judge-model."
                )
        except LoraRMError as error:
            errors.append(error)

    report = progress_logger("Judging", len(questions))
    ask(questions[0])  # Alone, so that a wrong key or model costs one call.
    # Unlike an executor's, this pool's threads do not hold up Ctrl-C until a slow call ends.
    with ThreadPool(parallel) as pool:
        for done, _ in enumerate(pool.imap_unordered(ask, questions[1:]), 2):
            if not errors:
                report(done)
    clear_progress()
    if errors:
        if answers:
            logger.info("The answers so far are kept. The same command asks only for the others.")
        raise errors[0]
