"""What turns a model's outputs on its run's holdout.jsonl into outputs that those labels had no say in.

The labels fitted the head of a cross-validated run, and picked the weights of any other. Figures from the
model's own outputs on them would flatter it.
"""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file, save

from lora_rm.artifacts.run_folder import CORRECTIONS
from lora_rm.data.examples import Floats
from lora_rm.errors import ModelError
from lora_rm.files import atomic_file
from lora_rm.records import Conversation, digest


def _keys(conversations: Sequence[Conversation]) -> list[int]:
    return [digest([each.prompt, each.response, dict(each.template_kwargs)]) for each in conversations]


def write_corrections(
    run: Path, conversations: Sequence[Conversation], changes: Floats, *, is_cross_validated: bool
) -> None:
    """`changes` is (conversations, the head's outputs)."""
    tensors = {
        "keys": np.array(_keys(conversations), np.int64),
        "changes": np.ascontiguousarray(changes),
        "is_cross_validated": np.array([is_cross_validated]),
    }
    with atomic_file(run / CORRECTIONS) as file:
        file.buffer.write(save(tensors))


def read_corrections(run: Path | None, conversations: Sequence[Conversation]) -> tuple[Floats, bool] | None:
    """The changes, and whether the run was cross-validated. None unless it has one for each conversation."""
    if run is None or not (path := run / CORRECTIONS).is_file():
        return None
    try:
        stored = load_file(path)
        rows = {key: row for row, key in enumerate(stored["keys"].tolist())}
    except (SafetensorError, KeyError) as error:
        raise ModelError(f"Cannot read {path}: {error}. Restore the file, or delete it.") from error
    keys = _keys(conversations)
    if not rows.keys() >= set(keys):
        return None
    return stored["changes"][[rows[key] for key in keys]], bool(stored["is_cross_validated"][0])
