"""Features from a run's backbone without its adapters, which have seen the labels."""

import logging
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lora_rm.artifacts.adapter import Adapter
from lora_rm.batching.collators import Batch
from lora_rm.config.schema import Config
from lora_rm.display import progress_logger
from lora_rm.errors import DataError, ModelError
from lora_rm.model.backbone import load_backbone, resize_embeddings
from lora_rm.model.depth import can_cut
from lora_rm.model.head import Head
from lora_rm.model.inference import compute_features
from lora_rm.model.overflow import overflow_advice, widen
from lora_rm.model.reward_model import RewardModel, assemble
from lora_rm.planning.plan import scoring_budget
from lora_rm.records import Encoded
from lora_rm.text.encoding import ConversationEncoder
from lora_rm.text.pretrained import read_pretrained_config

logger = logging.getLogger(__name__)

MOST_FEATURE_BYTES = 2**30
# The highest blocks serve the next token. Those in the middle tell more about the response.
_SHARE_OF_BLOCKS = 0.6
_CHUNK_TOKENS = 2**15


class _BothPoolings(Head):
    """Gives (sequences, 2, width): the last token's state and the response's mean, also of an encoder."""

    def __init__(self, model: RewardModel) -> None:
        super().__init__(model.transformer, model.architecture, "mean")
        self.is_linear = True
        self._last = Head(model.transformer, model.architecture, "last")

    def pool(self, states: Tensor, batch: Batch, back: int = 0) -> Tensor:
        return torch.stack([self._last.pool(states, batch, back), super().pool(states, batch)], dim=1)


def check_size(adapter: Adapter, responses: int) -> None:
    with adapter.reading_base():
        width = read_pretrained_config(adapter.settings).get_text_config().hidden_size
    if responses > (most := MOST_FEATURE_BYTES // (2 * 4 * width)):
        raise DataError(
            f"The data has {responses:,} responses, and with this backbone review takes {most:,}. "
            "Split the file, and give each part with --data."
        )


def load_frozen(adapter: Adapter, encoder: ConversationEncoder) -> RewardModel:
    settings = adapter.settings
    with adapter.reading_base():
        stored = read_pretrained_config(settings).get_text_config()
        if can_cut(stored):
            count = max(round(_SHARE_OF_BLOCKS * stored.num_hidden_layers), 1)
            settings = settings.changed(layers=min(count, settings.layers or count))
        backbone = load_backbone(settings, 1)
    adapter.check_base(backbone.source)
    if backbone.has_head:
        logger.warning(
            "%s is a trained reward model. If it has seen these labels, it hides the wrong ones.",
            settings.name,
        )
    if encoder.settings.new_tokens:
        rows = backbone.classifier.get_input_embeddings().num_embeddings
        resize_embeddings(backbone.classifier, max(rows, len(encoder.tokenizer)))
    model = assemble(backbone, encoder, Config(model=settings), None, for_scoring=True)
    model.head = _BothPoolings(model)
    return model


def frozen_features(
    model: RewardModel, sequences: Sequence[Encoded], token_budget: int | None = None
) -> NDArray[np.float32]:
    """(sequences, 2, width), from a model that `load_frozen` gave."""
    budget, report = token_budget or scoring_budget(model), progress_logger("Features", len(sequences))
    numbers = np.cumsum([len(each.ids) for each in sequences]) // _CHUNK_TOKENS
    found = []
    for chunk in np.split(np.arange(len(sequences)), np.flatnonzero(np.diff(numbers)) + 1):
        own = [sequences[index] for index in chunk]
        while not (values := compute_features(model, own, budget)).isfinite().all():
            if not widen(model, for_scoring=True):
                raise ModelError(
                    f"{model.source.name} gives features that are not finite. Set {overflow_advice(model)}."
                )
        found.append(values.numpy())
        report(int(chunk[-1]) + 1)
    return np.concatenate(found)
