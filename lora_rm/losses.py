"""Losses on comparisons, and on labels of single responses.

Each function takes tensors of shape (C,) and returns one loss an example, never a mean. A step's loss is
their weighted sum over the step's total weight, so it does not matter how the step is split.
"""

from dataclasses import dataclass, fields
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import logsigmoid, relu

from lora_rm.batching.collators import send
from lora_rm.config.train import LossFunction, LossSettings
from lora_rm.data.examples import Examples, Floats, Indices, positions_in
from lora_rm.errors import ConfigError


def bradley_terry(
    chosen: Tensor, rejected: Tensor, probability: Tensor | float = 1.0, margin: Tensor | float = 0.0
) -> Tensor:
    """-p log sigmoid(g) - (1 - p) log sigmoid(-g), where g = chosen - rejected - margin."""
    gap = chosen - rejected - margin
    return -probability * logsigmoid(gap) - (1 - probability) * logsigmoid(-gap)


def hinge(
    chosen: Tensor, rejected: Tensor, probability: Tensor | float = 1.0, margin: Tensor | float = 0.0
) -> Tensor:
    """p max(0, 1 - g) + (1 - p) max(0, 1 + g), where g = chosen - rejected - margin."""
    gap = chosen - rejected - margin
    return probability * relu(1 - gap) + (1 - probability) * relu(1 + gap)


def plackett_luce(
    chosen: Tensor,
    rejected: Tensor,
    choice: Tensor,
    margin: Tensor | float = 0.0,
    copies: Tensor | float = 1.0,
) -> Tensor:
    """The negative log-likelihood of rankings, given as all their pairs, shared out among those pairs.

    Comparisons with the same `choice`, an integer below C, set one winner against everything ranked below
    it. Together they cost log(1 + sum exp(rejected + margin - chosen)). `copies` says how often each
    comparison is listed, so that a ranking drawn twice counts twice.
    """
    logits = rejected + margin - chosen
    zeros = torch.zeros_like(logits)
    share = torch.ones_like(logits) / copies
    peak = zeros.scatter_reduce(0, choice, logits.detach(), "amax")
    total = torch.exp(-peak).index_add(0, choice, share * torch.exp(logits - peak[choice]))
    return (peak + total.log())[choice] / zeros.index_add(0, choice, share)[choice]


def centering(chosen: Tensor, rejected: Tensor) -> Tensor:
    """(chosen + rejected)². The other losses see gaps only, and leave the rewards' level free."""
    return (chosen + rejected).square()


def length_penalty(chosen: Tensor, rejected: Tensor, length_gap: Tensor) -> Tensor:
    """max(0, (chosen - rejected) d), where d is the lengths' difference over their sum."""
    return relu((chosen - rejected) * length_gap)


@dataclass(frozen=True, slots=True)
class Targets:
    """What training asks of a vector of rewards: C comparisons between its entries. Each field is (C,)."""

    chosen: Tensor
    rejected: Tensor
    probability: Tensor
    margin: Tensor
    weight: Tensor
    length_gap: Tensor
    choice: Tensor
    copies: Tensor

    @classmethod
    def of(cls, examples: Examples, ids: Indices, lengths: Indices) -> "Targets":
        """For rewards in the order of the response `ids`. `lengths` has the responses' lengths, by id."""
        chosen, rejected = examples.sides
        first, second = lengths[chosen].astype(np.float64), lengths[rejected].astype(np.float64)
        # A tie or a soft label is no part of a strict order, so it is a choice of its own.
        alone = np.where(examples.value == 1, -1, np.arange(len(examples)))
        choice = _number_rows(examples.record, chosen, alone)
        copy = _number_rows(choice, rejected)

        def floats(values: NDArray[Any]) -> Tensor:
            return torch.from_numpy(np.array(values, dtype=np.float32))

        return cls(
            chosen=torch.from_numpy(positions_in(ids, chosen)),
            rejected=torch.from_numpy(positions_in(ids, rejected)),
            probability=floats(examples.value),
            margin=floats(examples.judgments["margin"]),
            weight=floats(examples.weight),
            length_gap=floats((first - second) / np.maximum(first + second, 1)),
            choice=torch.from_numpy(choice),
            copies=floats(np.bincount(copy)[copy]),
        )

    @classmethod
    def between(cls, chosen: Indices, rejected: Indices, margin: Floats, weight: Floats) -> "Targets":
        """Plain comparisons that `chosen` wins."""
        ones, sides = torch.ones(len(chosen)), (torch.from_numpy(chosen), torch.from_numpy(rejected))
        terms = ones, torch.from_numpy(margin), torch.from_numpy(weight), 0 * ones
        return cls(*sides, *terms, torch.arange(len(chosen)), ones)

    def to(self, device: torch.device) -> "Targets":
        return Targets(*(send(getattr(self, field.name), device) for field in fields(self)))

    def adjusted(self, settings: LossSettings) -> tuple[Tensor, Tensor]:
        """The probabilities after label smoothing, and the margins with the settings' own added."""
        probability = self.probability + settings.label_smoothing * (1 - 2 * self.probability)
        return probability, self.margin + settings.margin * torch.sign(self.probability - 0.5)

    def loss(self, rewards: Tensor, settings: LossSettings) -> Tensor:
        """The weighted sum of the losses that `settings` describe, penalties included."""
        chosen, rejected = rewards[self.chosen], rewards[self.rejected]
        probability, margin = self.adjusted(settings)
        if callable(settings.kind):
            losses = _users_losses(settings.kind, chosen, rejected, probability, margin)
        elif settings.kind == "hinge":
            losses = hinge(chosen, rejected, probability, margin)
        else:
            losses = bradley_terry(chosen, rejected, probability, margin)
        if settings.kind == "plackett_luce":
            ranked = plackett_luce(chosen, rejected, self.choice, margin, self.copies)
            # Smoothing mixes in the pair the wrong way round, so two responses give Bradley-Terry exactly.
            ranked = probability * ranked - (1 - probability) * logsigmoid(rejected + margin - chosen)
            losses = torch.where(self.probability == 1, ranked, losses)
        if settings.centering:
            losses = losses + settings.centering * centering(chosen, rejected)
        if settings.length_penalty:
            losses = losses + settings.length_penalty * length_penalty(chosen, rejected, self.length_gap)
        total: Tensor = (self.weight * losses).sum()
        return total

    def correct_and_decided(self, rewards: Tensor) -> Tensor:
        """How many the rewards get right (equal ones count half), and how many are not ties."""
        label = torch.sign(self.probability - 0.5)
        agreement = torch.sign(rewards[self.chosen] - rewards[self.rejected]).detach() * label
        decided = label.abs().sum()
        return torch.stack([(agreement.sum() + decided) / 2, decided])

    def mean_length_penalty(self, rewards: Tensor) -> float:
        return float(length_penalty(rewards[self.chosen], rewards[self.rejected], self.length_gap).mean())


def label_losses(predicted: Tensor, target: Tensor, is_rating: Tensor, settings: LossSettings) -> Tensor:
    """Logistic loss for good (1) or bad (0), and half the squared error for a standardized rating.

    A function in `loss.kind` gets each label as a comparison. A good response beats 0 and a bad one loses
    to it, which under Bradley-Terry is the logistic loss. A rating ties with its standardized value.
    """
    zeros, smoothed = torch.zeros_like(target), target + settings.label_smoothing * (1 - 2 * target)
    if callable(settings.kind):
        other, probability = target.where(is_rating, zeros), smoothed.where(~is_rating, 0.5)
        return _users_losses(settings.kind, predicted, other, probability, zeros)
    return torch.where(
        is_rating, (predicted - target).square() / 2, bradley_terry(predicted, zeros, smoothed)
    )


def _users_losses(function: LossFunction, chosen: Tensor, *rest: Tensor) -> Tensor:
    losses = function(chosen, *rest)
    if not isinstance(losses, Tensor) or losses.shape != chosen.shape:
        seen = f"shape {tuple(losses.shape)}" if isinstance(losses, Tensor) else type(losses).__name__
        raise ConfigError(
            f"The function in loss.kind returned {seen} for {len(chosen)} comparisons. "
            "Return a tensor with one loss a comparison, without a mean or a sum."
        )
    return losses


def _number_rows(*columns: NDArray[Any]) -> NDArray[np.int64]:
    """Number the distinct rows from 0."""
    rows = np.stack([column.astype(np.int64) for column in columns], axis=1)
    return np.unique(rows, axis=0, return_inverse=True)[1].reshape(-1).astype(np.int64)
