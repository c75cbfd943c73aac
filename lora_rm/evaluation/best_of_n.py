"""What picking the top of n responses by reward brings: exactly, over all subsets of a prompt's responses."""

import re
from collections import defaultdict
from dataclasses import dataclass, replace
from statistics import fmean

import numpy as np
from scipy.special import gammaln
from scipy.stats import rankdata

from lora_rm.data.examples import Floats, Indices, TextExamples
from lora_rm.data.formats.marks import is_mark, marks_in
from lora_rm.errors import DataError, suggest
from lora_rm.evaluation.estimates import estimate, mean_of
from lora_rm.figures import Figure, Json
from lora_rm.records import Label, Record, text_of

_FEWEST_WINS, _SHARE_OF_PROMPTS = 5, 0.1


@dataclass(frozen=True)
class Point:
    n: int
    prompts: int
    """Those that have at least n responses."""
    figure: Figure
    """The mean label of the pick. Its baseline picks the longest."""
    random: float


@dataclass(frozen=True)
class Curve:
    name: str
    points: list[Point]
    peak: Point
    over_random: Figure
    """The last point less the first, on the same prompts."""
    over_peak: Figure


def curves_as_json(curves: list[Curve]) -> list[Json]:
    stored = []
    for own, *others in zip(*(curve.points for curve in curves), strict=True):
        entry = {"n": own.n, "value": own.figure.value, "interval": own.figure.interval}
        entry |= {"prompts": own.prompts, "random": own.random, "longest": own.figure.baseline}
        entry["by"] = curves[0].name
        for gold in others:
            entry |= gold.figure.to_json("gold")
            entry |= {"gold_random": gold.random, "gold_longest": gold.figure.baseline}
        stored.append(entry)
    return stored


def pick_chances(scores: Floats, prompt: Indices, n: int | Indices) -> Floats:
    """The chance that each response has the top score among n drawn from its prompt's. Ties share it.

    Of m responses, all n fall among the lowest k with chance C(k, n) / C(m, n). `prompt` counts from 0.
    """
    sizes = np.bincount(prompt)
    size, before = sizes[prompt], (sizes.cumsum() - sizes)[prompt]
    keys = prompt * len(scores) + np.unique(scores, return_inverse=True)[1]
    below, up_to = rankdata(keys, "min") - 1 - before, rankdata(keys, "max") - before

    def all_among(k: Floats) -> Floats:
        return np.asarray(
            np.exp(gammaln(k + 1) - gammaln(k - n + 1) - gammaln(size + 1) + gammaln(size - n + 1))
        )

    return np.asarray((all_among(up_to) - all_among(below)) / (up_to - below))


def measure_curve(name: str, labels: TextExamples, values: Floats, rewards: Floats) -> Curve | None:
    """`values` has one for each label. n doubles while half of the prompts with several responses have n."""
    ids, first, response = np.unique(labels.response, return_index=True, return_inverse=True)
    worth = np.bincount(response, values) / np.bincount(response)
    _, start, prompt, sizes = np.unique(
        labels.prompt[first], return_index=True, return_inverse=True, return_counts=True
    )
    if not (sizes > 1).any():
        return None
    groups, spread = labels.group[first][start], float(np.ptp(worth))

    def expected(scores: Floats, n: int) -> Floats:
        chances = pick_chances(scores[ids], prompt, np.minimum(n, sizes[prompt]))
        return np.asarray(np.bincount(prompt, worth * chances), np.float64)

    def mean_among(n: int, of_prompts: Floats, bounds: tuple[float, float]) -> Figure:
        found = estimate(mean_of(of_prompts[sizes >= max(n, 2)]), groups[sizes >= max(n, 2)], bounds)
        return Figure(found.value, found.interval)

    picks = {2**k: expected(rewards, 2**k) for k in range(int(np.log2(np.median(sizes[sizes > 1]))) + 1)}
    points = []
    for n, picked in picks.items():
        kept, own = sizes >= max(n, 2), mean_among(n, picked, (worth.min(), worth.max()))
        longest = expected(labels.response_chars.astype(np.float64), n)[kept].mean()
        figure = Figure(own.value, own.interval, float(longest))
        points.append(Point(n, int(kept.sum()), figure, float(picks[1][kept].mean())))
    last, peak = points[-1].n, max(reversed(points), key=lambda each: round(each.figure.value, 9))
    changes = (mean_among(last, picks[last] - picks[n], (-spread, spread)) for n in (1, peak.n))
    return Curve(name, points, peak, *changes)


def has_several(data: TextExamples) -> bool:
    """Whether a prompt has several labelled responses."""
    labels = data.select(data.is_label)
    return len(np.unique(labels.response)) > len(np.unique(labels.prompt))


def labelled_lists(data: TextExamples) -> tuple[TextExamples, str]:
    """Labels on the responses of the largest source's lists, with the same response ids, and their name.

    A ranking has no score, and a rank means little without the list's length, so it goes by what it wins.
    """
    lists = {n: each for n, each in enumerate(data.records) if each.scores or len(each.responses) > 2}
    pairs = data.pairs().given()
    pairs = pairs.select(np.isin(pairs.record, list(lists)))
    if not len(pairs):
        return pairs, ""
    numbers = np.unique(max(pairs.by_source().values(), key=len).record).tolist()
    is_scored, records = all(lists[number].scores for number in numbers), list(data.records)
    for number in numbers:
        # Without the row's own columns, which cannot tell its responses apart.
        records[number] = replace(lists[number], labels=_labels_of(lists[number], is_scored), columns={})
    labels = TextExamples(records, data.attributes).labels()
    return labels.select(np.isin(labels.record, numbers)), "the score" if is_scored else "the win rate"


def _labels_of(record: Record, is_scored: bool) -> list[Label]:
    """For the responses that are compared. A tie is half a win."""
    wins = defaultdict(list)
    for each in record.comparisons:
        if not each.attribute:
            wins[each.chosen].append(each.probability)
            wins[each.rejected].append(1 - each.probability)
    labels = record.scores if is_scored else [Label(n, "rating", fmean(own)) for n, own in wins.items()]
    columns = dict(enumerate(record.response_columns))
    return [
        replace(each, row=record.row, columns=columns.get(each.response, {}))
        for each in labels
        if each.response in wins
    ]


def read_gold(data: TextExamples, column: str) -> Floats:
    """For each response id: its mean value in this column, which holds thumbs or ratings."""
    labels = data.select(data.is_label) if has_several(data) else labelled_lists(data)[0]
    if not has_several(labels):
        raise DataError("--gold needs prompts with several labelled responses, and this data has none.")
    rows = labels.row_columns()
    if column not in (known := {name for row in rows for name in row}):
        advice = "If the labels come from it, name another in data.columns.score."
        if not has_several(data):
            advice = (
                "Name a field inside each response, or a column with a value for each. A run's hold-out "
                "keeps neither, so give the rows with --data."
            )
        raise DataError(
            f"--gold names {column!r}, and no row has such a column beside those that are read as labels."
            f"{suggest(column, known)} {advice}"
        )
    for index, row in enumerate(rows):
        if not is_mark(row.get(column)):
            where = f"{data.source_names[labels.source[index]]}, row {labels.judgments['row'][index]}"
            raise DataError(
                f"{where}: --gold needs a thumb or a number in {column!r}, not {row.get(column)!r}."
            )
    values = [np.mean([mark.value for mark in marks_in(row[column], column, {})]) for row in rows]
    return np.bincount(labels.response, values) / np.maximum(np.bincount(labels.response), 1)


@dataclass(frozen=True)
class CommonWinner:
    text: str
    wins: float
    prompts: int


def common_winner(data: TextExamples, rewards: Floats) -> CommonWinner | None:
    """An answer that has the top reward for many prompts, and for clearly more than chance would give it."""
    _, prompt, sizes = np.unique(data.responses["prompt"], return_inverse=True, return_counts=True)
    wins, prompts = pick_chances(rewards, prompt, sizes[prompt]), int((sizes > 1).sum())
    copies = defaultdict(list)
    for index in np.flatnonzero(sizes[prompt] > 1):
        copies[re.sub(r"\W+", " ", text_of(data.conversations[index].response)).casefold().strip()].append(
            index
        )
    for ids in sorted(copies.values(), key=lambda ids: -wins[ids].sum()):
        won, by_chance = round(float(wins[ids].sum()), 6), (1 / sizes[prompt[ids]]).sum()
        if won < max(_FEWEST_WINS, _SHARE_OF_PROMPTS * prompts):
            break
        if won > by_chance + 2 * np.sqrt(by_chance):
            return CommonWinner(text_of(data.conversations[ids[0]].response), won, prompts)
    return None
