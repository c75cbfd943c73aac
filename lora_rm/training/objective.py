"""What training minimises, for every kind of label, and the few parameters that belong to it alone.

Sources rate on scales of their own, so each has an offset and a slope between a raw value and its labels.
With attributes, the reward is a mix of the head's outputs, which is learned from the labels on the reward.
"""

import logging
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor, nn

from lora_rm.artifacts.readout import Readout, Scale
from lora_rm.batching.collators import send
from lora_rm.config.schema import Config
from lora_rm.data.examples import Floats, Indices, Kind, positions_in
from lora_rm.data.store import Store
from lora_rm.losses import Targets, label_losses

logger = logging.getLogger(__name__)

_OFFSETS, _LOG_SLOPES, _MIX = "objective.offsets", "objective.log_slopes", "objective.mix"
# A trained head's rewards may lie far from zero, so an offset is held only loosely.
_OFFSET_PRIOR = 0.01
# With fewer labels that differ from the most common one, an earlier model's scale is the better estimate.
# Ratings are refitted sooner, since they may be in new units.
_FEWEST_TO_REFIT = {Kind.GOOD_BAD: 50, Kind.RATING: 10}


class Objective:
    """Values have a column for the reward, then one for each attribute. Plain pairs need no parameter."""

    def __init__(self, store: Store, config: Config, device: torch.device) -> None:
        self.attributes, self._settings, self._given_mix = store.attributes, config.loss, config.model.mix
        self._source_names, self._has_reward_labels = store.source_names, bool(len(store.on(0)))
        shape = len(store.source_names), store.columns
        self._kinds: dict[tuple[int, int], Kind] = {}
        """By source and column, where there are labels."""
        self._means, self._deviations = np.zeros(shape), np.ones(shape)
        self._signs = np.ones(shape)
        """-1 where lower is better. Such ratings train negated, and are predicted as the user wrote them."""
        self.prior_offsets = np.zeros(shape)
        """What predicts each source's labels best without a look at the response."""
        self._can_refit = np.zeros(shape, bool)
        self._earlier = Readout.equal(self.attributes)
        for part in store.select(store.is_label).by_source().values():
            for question in part.questions():
                place = int(part.source[0]), question.column
                self._add_scale(place, question.kind, question.judgments.value)
                self._signs[place] = question.judgments.sign
        if self._given_mix and len(store.labels()):
            logger.warning(
                "With model.mix, the model gives no overall probability or rating, since those are fitted "
                "to the learned mix. To keep them, set model.mix when scoring or merging instead."
            )
        start: dict[str, Floats] = {}
        self.has_single_labels = bool(self._kinds)
        if self.has_single_labels:
            start |= {_OFFSETS: self.prior_offsets, _LOG_SLOPES: np.zeros(shape)}
        if self.attributes:
            start[_MIX] = np.full(len(self.attributes), 1 / len(self.attributes))
        self.parameters = {
            name: nn.Parameter(torch.tensor(value, dtype=torch.float32, device=device))
            for name, value in start.items()
        }

    def _add_scale(self, place: tuple[int, int], kind: Kind, values: Floats) -> None:
        self._kinds[place] = kind
        most_common = np.unique(values, return_counts=True)[1].max()
        self._can_refit[place] = len(values) - most_common >= _FEWEST_TO_REFIT[kind]
        if kind == Kind.RATING:
            self._means[place], self._deviations[place] = values.mean(), values.std() or 1.0
        else:
            self.prior_offsets[place] = np.log((values.sum() + 1) / ((1 - values).sum() + 1))

    def continue_from(self, earlier: Readout) -> None:
        """Start at a trained model's mix. What this data cannot estimate stays as that model has it."""
        self._earlier = earlier
        if self.attributes:
            mix = self.parameters[_MIX]
            mix.data.copy_(mix.new_tensor(earlier.coefficients()))

    def loss(self, outputs: Tensor, examples: Store, ids: Indices) -> tuple[Tensor, Tensor]:
        """The examples' weighted sum, given the head's (responses, outputs) for these response ids.

        With it comes how many comparisons are ranked rightly, and how many are not ties.
        """
        values = outputs
        if self.attributes:
            values = torch.cat([(outputs @ self.parameters[_MIX])[:, None], outputs], dim=1)
        losses, counts = [], outputs.new_zeros(2)
        for column in range(examples.columns):
            comparisons, labels = self.examples_on(examples, column)
            if len(comparisons):
                targets = Targets.of(comparisons, ids, examples.response_lengths).to(outputs.device)
                losses.append(targets.loss(values[:, column], self._settings))
                counts += targets.correct_and_decided(values[:, column])
            if len(labels):
                losses.append(self._label_loss(values[:, column], labels, ids, column))
        return torch.stack(losses).sum(), counts

    def examples_on(self, examples: Store, column: int) -> tuple[Store, Store]:
        """One column's comparisons, with those that its labels imply; and its labels."""
        labels = examples.labels(column)
        if column:  # A response counts as one example, however many attributes it is rated on.
            labels.judgments["weight"] /= len(self.attributes)
        return examples.pairs(column).joined(labels.implied_comparisons()), labels

    def standardized(self, labels: Store, column: int) -> Floats:
        """Ratings with their source's mean and deviation taken out. Good and bad stay 1 and 0."""
        place = labels.source, column
        return np.asarray((labels.value - self._means[place]) / self._deviations[place])

    def _label_loss(self, values: Tensor, labels: Store, ids: Indices, column: int) -> Tensor:
        numbers = np.stack([positions_in(ids, labels.response), labels.source, labels.kind == Kind.RATING])
        index, source, is_rating = send(torch.from_numpy(numbers), values.device)
        floats = np.stack([self.standardized(labels, column), labels.weight], dtype=np.float32)
        target, weight = send(torch.from_numpy(floats), values.device)
        offset, log_slope = (self.parameters[name][source, column] for name in (_OFFSETS, _LOG_SLOPES))
        raw = values[index]
        losses = label_losses(offset + log_slope.exp() * raw, target, is_rating.bool(), self._settings)
        total: Tensor = (weight * (losses + self._settings.centering * (2 * raw).square())).sum()
        return total

    def calibrate(self, outputs: Tensor, examples: Store, ids: Indices) -> None:
        """Fit the objective's own parameters to outputs that stay as they are."""
        parameters = list(self.parameters.values())
        outputs = outputs.to(parameters[0].device)
        start = {name: each.detach().clone() for name, each in self.parameters.items()}
        optimizer = torch.optim.LBFGS(parameters, max_iter=40, line_search_fn="strong_wolfe")

        def closure() -> Tensor:
            optimizer.zero_grad()
            # Without a prior, labels that the outputs separate would drive a slope to infinity.
            prior = sum(
                (_OFFSET_PRIOR if name == _OFFSETS else 1.0) * (each - start[name]).square().sum()
                for name, each in self.parameters.items()
            )
            loss = (self.loss(outputs, examples, ids)[0] + prior / 2) / len(examples.examples())
            loss.backward()
            return loss

        optimizer.step(closure)
        optimizer.zero_grad()

    def scaled_offsets(self, weights: Mapping[str, Tensor], factor: float) -> dict[str, Tensor]:
        """Those that keep each source's mean prediction, when the outputs are multiplied by `factor`."""
        if not self.has_single_labels:
            return {}
        offsets = weights[_OFFSETS].detach()
        return {_OFFSETS: offsets.lerp(offsets.new_tensor(self.prior_offsets), 1 - factor)}

    def moved_offsets(self, moves: Tensor, store: Store, ids: Indices) -> dict[str, Tensor]:
        """Those that keep each source's mean prediction, when these responses' outputs grow by `moves`."""
        if not self.has_single_labels:
            return {}
        own = {name: each.detach().cpu().clone() for name, each in self.parameters.items()}
        if self.attributes:
            moves = torch.cat([(moves @ own[_MIX])[:, None], moves], dim=1)
        for source, column in self._kinds:
            is_own = torch.from_numpy(np.isin(ids, store.response[store.source == source]))
            move = (moves[is_own] if is_own.any() else moves)[:, column].mean()
            own[_OFFSETS][source, column] -= own[_LOG_SLOPES][source, column].exp() * move
        return {_OFFSETS: own[_OFFSETS]}

    def readout(self, weights: Mapping[str, Tensor]) -> Readout:
        """What a model with these weights, the objective's among them, makes of its head's outputs."""
        own = {name: weights[name].detach().cpu().double().numpy() for name in self.parameters}
        scales, refitted = [], set()
        for place, kind in self._kinds.items():
            sign = self._signs[place]
            scale = Scale(
                source=self._source_names[place[0]],
                attribute=["", *self.attributes][place[1]],
                kind="rating" if kind == Kind.RATING else "good_bad",
                offset=sign * (self._means[place] + self._deviations[place] * own[_OFFSETS][place]),
                slope=sign * self._deviations[place] * np.exp(own[_LOG_SLOPES][place]),
            )
            scales.append(scale)
            if self._can_refit[place]:
                refitted.add((scale.attribute, scale.kind))
        # These go first, since values are reported on the first scale.
        kept = [each for each in self._earlier.scales if (each.attribute, each.kind) not in refitted]
        readout = Readout(attributes=self.attributes, scales=kept + scales)
        # A learned mix is kept as it weighs the raw outputs, since new labels may be in other units.
        was_learned = self._earlier.mix != _even_mix(self._earlier)
        mix = _even_mix(readout)
        if self.attributes and (self._has_reward_labels or was_learned):
            mix = dict(zip(self.attributes, (own[_MIX] / readout.slopes()).tolist(), strict=True))
        readout = readout.model_copy(update={"mix": mix})
        return readout.with_mix(self._given_mix)


def _even_mix(readout: Readout) -> dict[str, float]:
    """An attribute in which lower is better counts against the reward."""
    slopes = zip(readout.attributes, readout.slopes(), strict=True)
    return {name: (-1 if slope < 0 else 1) / len(readout.attributes) for name, slope in slopes}
