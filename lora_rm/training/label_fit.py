"""Heads for a store's labels, of whatever kind, on frozen features."""

from dataclasses import dataclass

import numpy as np
import torch

from lora_rm.config.train import LossSettings
from lora_rm.data.examples import Floats, Indices, Kind, positions_in
from lora_rm.data.store import Store
from lora_rm.losses import Targets
from lora_rm.training.head_fit import HeadFit, fit_head
from lora_rm.training.objective import Objective


@dataclass(frozen=True)
class Fitted:
    head: HeadFit
    unseen: Floats
    """For each response, the output of a head that never saw its group."""


Fits = list[Fitted | None]
"""One for each of the head's outputs. None where there are too few records to cross-validate."""


@dataclass(frozen=True)
class Fitter:
    objective: Objective
    settings: LossSettings
    nested: bool

    def fit(self, features: Floats, sample: Store, ids: Indices) -> Fits:
        columns = range(1, len(self.objective.attributes) + 1) or [0]
        heads = (self._fit_column(features, sample, ids, column) for column in columns)
        return [Fitted(head, head.unseen_outputs(features)) if head else None for head in heads]

    def _fit_column(self, features: Floats, sample: Store, ids: Indices, column: int) -> HeadFit | None:
        """A label is fitted as a comparison with its source's mean response, which stands for the offset."""
        objective, settings = self.objective, self.settings
        pairs, labels = objective.examples_on(sample, column)
        both = pairs.joined(labels)
        # Data with a single group, such as an empty one, is cross-validated by record.
        groups = both.group if len(np.unique(both.group)) > 1 else both.record
        if len(np.unique(groups)) < 2:
            return None
        is_rating, is_label = both.kind == Kind.RATING, both.is_label
        if not len(labels):
            targets = Targets.of(pairs, ids, sample.response_lengths)
            return fit_head(features, targets, groups, settings, nested=self.nested)
        # The margin of the settings is for comparisons, and is taken off here where it will be added.
        prior = objective.prior_offsets[labels.source, column] + settings.margin * np.sign(labels.value - 0.5)
        both.judgments["margin"][is_label] = np.where(
            is_rating[is_label], objective.standardized(labels, column), -prior
        )
        both.judgments["value"][is_rating] = 0.5
        targets = Targets.of(both, ids, sample.response_lengths)
        sources, source = np.unique(labels.source, return_inverse=True)
        own = features[positions_in(ids, labels.response)]
        means = [own[source == number].mean(axis=0) for number in range(len(sources))]
        targets.rejected[torch.from_numpy(is_label)] = torch.from_numpy(len(ids) + source)
        return fit_head(
            np.vstack([features, *means]), targets, groups, settings, is_rating, nested=self.nested
        )
