"""Small data sets and runs, and ways to look at their results."""

import itertools
import json
import signal
from random import Random

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import lora_rm
from lora_rm.training.run import train
from tests.tiny import PAIRS, make_backbone

FLIPPED = [{**pair, "chosen": pair["rejected"], "rejected": pair["chosen"]} for pair in PAIRS]
QUICK = {
    "lora.rank": 4,
    "data.eval_fraction": 0.25,
    "train.batch_size": 4,
    "train.max_steps": 6,
    "train.learning_rate": 3e-3,
    "train.head_learning_rate": 0.02,
    "train.hardening": False,
}
"""Few steps with 4-bit weights, at a depth that the run chooses. Hardening would double the time."""
HARDENED = {"train.hardening": True}
COLD = {"train.warm_start": False}
"""For a test of what the steps learn, since the warm start leaves them little on this data."""
LAST_TOKEN = {"model.pooling": "last"}
"""For a test that counts on what a random backbone makes of particular rows at that token."""
SAVING = {"train.save_every": 2, "train.eval_every": 2}


_SIDES = [(pair["prompt"], pair[side], side == "chosen") for pair in PAIRS for side in ("chosen", "rejected")]
# Half of the prompts have one response.
THUMBS = [
    {"prompt": prompt + "!" * (n % 4 == 0), "completion": text, "label": good}
    for n, (prompt, text, good) in enumerate(_SIDES)
]
ATTRIBUTES = [
    {"prompt": prompt, "response": text, "right": 4 if good else 2, "long": len(text) if n % 5 else None}
    for n, (prompt, text, good) in enumerate(_SIDES)
]


def reworded(pairs):
    """For evaluation data, whose prompts leave the training data."""
    return [pair | {"prompt": "So " + pair["prompt"]} for pair in pairs]


def rated(high, low):
    return [{"prompt": p, "response": text, "rating": high if good else low} for p, text, good in _SIDES]


RUBRIC = {"data.columns.attributes": ["right", "long"]}
KINDS = {
    "pairs": (PAIRS, {}),
    "thumbs": (THUMBS, {}),
    "ratings": (rated(5, 1), {}),
    "attributes": (ATTRIBUTES, RUBRIC),
}
"""For each kind of label, rows and the settings that read them."""


def coin_flips(kind, seed):
    """Labels that say nothing, and so few that a head 32 wide can learn many by heart."""
    random = Random(seed)

    def text():
        return "".join(random.choices("abcdefghijklmnopqrstuvwxyz ", k=12))

    def row():
        if kind == "pairs":
            return {"chosen": text(), "rejected": text()}
        if kind == "thumbs":
            return {"completion": text(), "label": random.random() < 0.5}
        names = ["rating"] if kind == "ratings" else RUBRIC["data.columns.attributes"]
        return {"response": text(), **{name: random.randint(1, 5) for name in names}}

    return [{"prompt": text(), **row()} for _ in range(40)]


def mixed_sources():
    """Pairs with margins, weights, soft labels and ties, and two rankings of four."""
    extras = [{}, {"margin": 0.5}, {"weight": 2.5}, {"probability": 0.7}, {"probability": 0.5}]
    pairs = [pair | extra for pair, extra in zip(PAIRS[:10], itertools.cycle(extras))]
    rankings = []
    for pair in PAIRS[10:12]:
        responses = [pair["chosen"], pair["chosen"] + " Or not.", "Maybe.", pair["rejected"]]
        rankings.append({"prompt": pair["prompt"], "responses": responses, "scores": [4, 3, 2, 1]})
    return [pairs, rankings]


def make_spoiled(folder):
    """A backbone whose third block adds a huge constant, which rounds away all that those below it found."""
    file = make_backbone(folder, mlp_bias=True) / "model.safetensors"
    weights = load_file(file)
    weights["model.layers.2.mlp.down_proj.bias"] += 1e12
    save_file(weights, file, {"format": "pt"})
    return folder


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return path


def run(backbone, data, folder, settings=None, **options):
    return train(model=backbone, data=data, output=folder, settings=QUICK | (settings or {}), **options)


def fit(backbone, data, folder, settings=None, **options):
    """With no setting but those given."""
    return train(model=backbone, data=data, output=folder, settings=settings, **options)


def rewards_of(model, pairs=PAIRS):
    """(pairs, 2): of the chosen response, and of the rejected one."""
    return np.array([row["rewards"] for row in lora_rm.score(model, pairs)])


class Crash(Exception):
    pass


def crash(backbone, data, folder, settings=SAVING, step=5, **options):
    def callback(event):
        if event.kind == "step" and event.step == step:
            raise Crash

    with pytest.raises(Crash):
        run(backbone, data, folder, settings, callbacks=[callback], **options)


def terminate_at(kind, step):
    return lambda event: (event.kind, event.step) == (kind, step) and signal.raise_signal(signal.SIGTERM)


def terminate_in(task):
    return lambda event: event.metrics.get("task") == task and signal.raise_signal(signal.SIGTERM)


def lines(folder, split=None):
    found = [json.loads(line) for line in (folder / "metrics.jsonl").read_bytes().splitlines()]
    return [line for line in found if split in (None, line["split"])]


def history(folder):
    """The log without what a clock or the allocator decides."""
    timed = ("seconds", "step_seconds", "peak_memory_bytes")
    return [{key: value for key, value in line.items() if key not in timed} for line in lines(folder)]


def final_tensors(folder):
    """The adapter and, if there were steps, the last checkpoint's weights and optimizer state."""
    tensors = load_file(folder / "adapter/adapter_model.safetensors")
    if checkpoints := list(folder.glob("checkpoints/step-*")):
        tensors |= load_file(max(checkpoints) / "tensors.safetensors")
    return tensors


def assert_identical(folder, reference):
    torch.testing.assert_close(final_tensors(folder), final_tensors(reference), rtol=0, atol=0)
    assert history(folder) == history(reference)
