"""Select among scored rows: the best and worst response to each prompt, and the rows that pass a filter."""

import math
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain

from lora_rm.files import Spool
from lora_rm.records import Conversation, digest
from lora_rm.scoring.options import Options
from lora_rm.scoring.results import Score
from lora_rm.scoring.rows import CandidateRow

Candidate = tuple[Conversation, Score]
_NO_RESPONSE = Score(-math.inf, truncated=False, response_cut=True)


@dataclass(frozen=True, slots=True)
class Choice:
    """A row, and how the candidates for its prompt came out. On a tie the earlier one is `best`."""

    row: CandidateRow
    best: int | None = None
    position: int = 0
    """For a row with one response: its index among the rows with its prompt."""
    extremes: tuple[Candidate, Candidate] | None = None
    """The highest and the lowest candidate, given once for each group."""


def choose(rows: Iterable[CandidateRow], worst_case: bool) -> Iterator[Choice]:
    """A row with several responses is a group. So are all rows with one response and the same prompt."""
    stream = iter(rows)
    for row in stream:
        if row.single:
            yield from _choose_across_rows(chain([row], stream), worst_case)
        else:
            yield _choose_within(row, worst_case)


def _best_and_worst(standings: list[tuple[bool, float]]) -> tuple[int, int]:
    rewards = [reward for _, reward in standings]
    return standings.index(max(standings)), rewards.index(min(rewards))


def _choose_within(row: CandidateRow, worst_case: bool) -> Choice:
    if not row.scores:
        return Choice(row)
    high, low = _best_and_worst([score.standing(worst_case) for score in row.scores])
    return Choice(row, high, extremes=(_candidate(row, high), _candidate(row, low)))


def _choose_across_rows(rows: Iterable[CandidateRow], worst_case: bool) -> Iterator[Choice]:
    """A prompt's rows may lie anywhere in the input, so their text waits on disk."""
    with tempfile.TemporaryFile() as file:
        waiting = Spool[tuple[int | None, int, CandidateRow]](file)
        numbers: dict[int, list[int]] = defaultdict(list)
        standings: dict[int, list[tuple[bool, float]]] = defaultdict(list)
        for number, row in enumerate(rows):
            prompt, position = None, 0
            if row.single:
                prompt = digest([row.conversations[0].prompt, row.conversations[0].template_kwargs])
                position = len(numbers[prompt])
                numbers[prompt].append(number)
                standings[prompt].append(row.scores[0].standing(worst_case))
            waiting.append((prompt, position, row))

        ends = {prompt: _best_and_worst(own) for prompt, own in standings.items()}
        for prompt, position, row in waiting:
            if prompt is None:
                yield _choose_within(row, worst_case)
            elif position:
                yield Choice(row, ends[prompt][0], position)
            else:
                high, low = (_candidate(waiting[numbers[prompt][end]][2], 0) for end in ends[prompt])
                yield Choice(row, ends[prompt][0], extremes=(high, low))


def _candidate(row: CandidateRow, index: int) -> Candidate:
    return row.conversations[index], row.scores[index]


def keep_highest(choices: Iterable[Choice], options: Options) -> Iterator[Choice]:
    """The rows that pass every filter, in order. A row counts by its best response."""
    if options.top is not None:
        choices = _top_share(choices, options.top, options.worst_case)
    for choice in choices:
        if _passes(best_score(choice.row, options.worst_case), options):
            yield choice


def best_score(row: CandidateRow, worst_case: bool) -> Score:
    return max(row.scores, key=lambda score: score.standing(worst_case), default=_NO_RESPONSE)


def _passes(score: Score, options: Options) -> bool:
    """A response that was not read whole reaches no threshold."""
    limits = (
        (options.min_reward, score.value(options.worst_case)),
        (options.min_probability, score.probability),
    )
    return all(
        least is None or (not score.response_cut and (value or 0.0) >= least) for least, value in limits
    )


def _top_share(choices: Iterable[Choice], share: float, worst_case: bool) -> Iterator[Choice]:
    """The count is rounded up. Of equal rewards at the cut, the earlier rows are kept."""
    with tempfile.TemporaryFile() as file:
        waiting, standings = Spool[Choice](file), []
        for choice in choices:
            waiting.append(choice)
            standings.append(best_score(choice.row, worst_case).standing(worst_case))
        count = math.ceil(share * len(standings) * (1 - 1e-12))  # In floats, 0.07 * 100 is above 7.
        kept = set(sorted(range(len(standings)), key=standings.__getitem__, reverse=True)[:count])
        yield from (choice for number, choice in enumerate(waiting) if number in kept)
