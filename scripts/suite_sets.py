"""The suite's sets: which rows train, which judge, and the figures of a model's predictions."""

import gzip
import json
from pathlib import Path
from random import Random
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.stats import spearmanr
from sklearn.metrics import roc_auc_score

Row = dict[str, Any]
Floats = NDArray[np.float64]

TUNING = ("reasons", "truthful", "translations", "dialogue")
SETS = (*TUNING, "facts", "safety")
_COLUMNS = ("prompt", "chosen", "rejected", "response", "label", "rating")
_LONGEST_DIALOGUE = 700
_MOST_JUDGED = {"dev": 500, "test": 1000}


def _read(folder: Path, name: str, part: str) -> list[Row]:
    """`dialogue` is that set's short rows, and `dialogue-all` the whole. `truthful-gold` is stricter."""
    with gzip.open(folder / f"{name.partition('-')[0]}_{part}.jsonl.gz", "rt", encoding="utf-8") as file:
        rows = [json.loads(line) for line in file]
    if name == "truthful-gold":
        rows = [row | {"label": row["gold"]} for row in rows]
    if name == "dialogue":
        rows = [row for row in rows if max(len(row["chosen"]), len(row["rejected"])) <= _LONGEST_DIALOGUE]
    rows = [row | {"response": row["completion"]} if "completion" in row else row for row in rows]
    return [{column: row[column] for column in _COLUMNS if column in row} for row in rows]


def prompt_of(row: Row) -> str:
    return str(row.get("prompt") or row["chosen"].split("\n\nAssistant:")[0])


def _whole_prompts(rows: list[Row], most: int) -> list[Row]:
    by_prompt: dict[str, list[Row]] = {}
    for row in rows:
        by_prompt.setdefault(prompt_of(row), []).append(row)
    taken: list[Row] = []
    for group in Random(0).sample(list(by_prompt.values()), len(by_prompt)):
        if len(taken) < most:
            taken += group
    return taken


def draw(folder: Path, name: str, labels: int, seed: int, part: str) -> tuple[list[Row], list[Row]]:
    """Rows to train on, and to judge by: the test file's, or for `dev` the training file's other prompts."""
    pool = _read(folder, name, "train")
    if part == "test":
        judged = _whole_prompts(_read(folder, name, "test"), _MOST_JUDGED[part])
    else:
        judged = _whole_prompts(pool, min(_MOST_JUDGED[part], len(pool) // 3))
        prompts = set(map(prompt_of, judged))
        pool = [row for row in pool if prompt_of(row) not in prompts]
    return Random(seed).sample(pool, min(labels, len(pool))), judged


def prediction(scored: Row) -> float:
    """A pair's gap, or a response's probability or rating."""
    if "rewards" in scored:
        return float(scored["rewards"][0] - scored["rewards"][1])
    return float(scored["probability"] if "label" in scored else scored["predicted_rating"])


def figures(rows: list[Row], predictions: Floats) -> tuple[float, float]:
    """Accuracy, AUC or Spearman; and the log loss, or half the squared error in deviations of the ratings."""
    if "chosen" in rows[0]:
        return float((np.sign(predictions).mean() + 1) / 2), float(np.logaddexp(0, -predictions).mean())
    if "label" in rows[0]:
        good = np.array([row["label"] for row in rows], bool)
        likelihood = np.where(good, predictions, 1 - predictions).clip(1e-9)
        return float(roc_auc_score(good, predictions)), float(-np.log(likelihood).mean())
    ratings = np.array([row["rating"] for row in rows])
    loss = ((predictions - ratings) ** 2).mean() / ratings.var() / 2
    return float(spearmanr(ratings, predictions)[0]), float(loss)
