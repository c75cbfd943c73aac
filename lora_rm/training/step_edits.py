"""Edits inside the steps, for encoders. Their features hardly tell an edit until the adapters learn to."""

from dataclasses import dataclass
from random import Random

import numpy as np
import torch
from torch import Tensor

from lora_rm.artifacts.readout import Readout
from lora_rm.batching.collators import send
from lora_rm.config.schema import Config
from lora_rm.data.examples import Indices
from lora_rm.data.store import Store
from lora_rm.model.reward_model import RewardModel
from lora_rm.records import Encoded, digest
from lora_rm.text.pretrained import is_bidirectional, read_pretrained_config
from lora_rm.training.distributed import Processes
from lora_rm.training.editor import Editor, draw_sample

_RESPONSES, _EDITS = 4, 16
SEQUENCES_A_STEP = _RESPONSES + _EDITS
_WEIGHT = 4.0
"""Of the edits' mean loss, beside the labels'."""


@dataclass(frozen=True)
class StepEdits:
    editor: Editor
    seed: int

    def draw(self, step: int, processes: Processes) -> tuple[list[Encoded], Indices]:
        """This process's sequences, and for each edit among them, its good response's place and its own.

        The seed and the step alone decide them, so that a run resumes exactly.
        """
        random = Random(digest([self.seed, step]))
        edited = self.editor.edit(random.choices(list(self.editor.edits), k=_EDITS), _RESPONSES, random)
        pairs = np.array(edited.pairs, np.int64).reshape(-1, 2)
        own = pairs[np.isin(pairs[:, 0], np.unique(pairs[:, 0])[processes.rank :: processes.size])]
        used = np.unique(own)
        return [edited.sequences[at] for at in used], np.searchsorted(used, own)


def has_step_edits(config: Config) -> bool:
    has_adapters = config.freeze.policy != "backbone"
    return config.train.hardening and has_adapters and is_bidirectional(read_pretrained_config(config.model))


def step_edits(model: RewardModel, store: Store, config: Config, earlier: Readout | None) -> StepEdits | None:
    if not has_step_edits(config):
        return None
    # Not the model's own readout, which is another one when the run is resumed.
    readout = (earlier or Readout.equal(store.attributes)).with_mix(config.model.mix)
    editor = Editor(model.encoder, draw_sample(store, None, config.train.seed), readout, config)
    return StepEdits(editor, config.train.seed) if editor.good else None


def edit_loss(outputs: Tensor, pairs: Indices, readout: Readout) -> Tensor:
    """On the reward, in the units of the raw outputs. Over the processes, it adds up to that of one."""
    mix = torch.nn.functional.normalize(torch.tensor(readout.coefficients()), p=1, dim=0)
    good, edited = (outputs @ send(mix, outputs.device))[send(torch.from_numpy(pairs), outputs.device)].T
    return _WEIGHT / _EDITS * torch.nn.functional.softplus(edited - good).sum()
