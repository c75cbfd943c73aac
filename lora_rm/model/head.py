"""The value head: how last hidden states are pooled, and the layers that turn them into a reward."""

import hashlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from lora_rm.artifacts.readout import Readout
from lora_rm.batching.collators import Batch, PaddedBatch, TreeBatch, send
from lora_rm.errors import ModelError
from lora_rm.model.architecture import Architecture, output_layer


class Head:
    """A view of a classifier's own output layers, which are stored, trained and computed in fp32.

        last hidden states --pool--> features --layer--> outputs --combine--> reward

    It is not a module, so each parameter keeps its one name in the classifier. An encoder's head has several
    layers and pools by itself: its features are the input of its last layer.
    """

    def __init__(self, classifier: Any, architecture: Architecture, pooling: str = "last") -> None:
        self._classifier, self._architecture, self.pooling = classifier, architecture, pooling
        self.layer_name = output_layer(classifier, architecture)
        is_single = len(architecture.head_names) == 1 and not architecture.is_bidirectional
        self.is_linear = is_single and isinstance(self.layer, nn.Linear) and self.layer.bias is None
        """Whether it is a decoder's single bias-free layer."""
        self.size = int(classifier.config.num_labels)
        """How many outputs it has: one for each attribute, or else one."""
        self.readout = Readout()

    @property
    def weight(self) -> nn.Parameter:
        """(outputs, width), of the last layer."""
        weight: nn.Parameter = self.layer.weight
        return weight

    @property
    def width(self) -> int:
        """The size of the features that the last layer reads."""
        return self.weight.shape[1]

    @property
    def device(self) -> torch.device:
        device: torch.device = next(self.layer.parameters()).device
        return device

    @property
    def layer(self) -> Any:
        return self._classifier.get_submodule(self.layer_name)

    def parameters(self) -> dict[str, nn.Parameter]:
        """By their names in the classifier."""
        named = self._classifier.named_parameters()
        return {name: parameter for name, parameter in named if self._architecture.in_head(name)}

    def initialize(self, stored: Mapping[str, Tensor], seed: int) -> frozenset[str]:
        """Keep the stored layers that fit and draw the rest. Return the names of those kept.

        The last layer starts at std 1 / (width + 1), so that the first rewards are near zero.
        """
        parameters = self.parameters()
        kept = {name for name in parameters.keys() & stored if stored[name].shape == parameters[name].shape}
        if kept == set(parameters) and (extra := sorted(set(stored) - kept)):
            raise ModelError(
                f"The checkpoint's head has {', '.join(extra)}, which a standard "
                f"{type(self._classifier).__name__} lacks. Convert it with `lora-rm import`."
            )
        generator = torch.Generator().manual_seed(seed)
        for name, parameter in parameters.items():
            value = torch.full(parameter.shape, float(not name.endswith("bias")))
            if name in kept:
                value = stored[name]
            elif value.dim() == 2:
                is_last = len(value) == self.size
                value.normal_(std=1 / (value.shape[1] + 1) if is_last else 0.02, generator=generator)
            parameter.data = value.to(parameter.device)
        return frozenset(kept)

    def digest(self) -> str:
        """Hashes the signs alone, because the last bits of a seeded normal draw depend on the processor."""
        values = torch.cat([value.detach().cpu().flatten() for value in self.parameters().values()])
        return hashlib.sha256((values > 0).numpy().tobytes()).hexdigest()[:16]

    def pooled_nodes(self, batch: TreeBatch) -> Tensor | None:
        """The nodes of a tree whose states `pool` reads, or None if it may read any."""
        if self.pooling == "mean":
            return None
        ends = sorted({int(path[-1]) for path in batch.tree.paths})
        return send(torch.tensor(ends), batch.input_ids.device)

    def pool(self, states: Tensor, batch: Batch, back: int = 0) -> Tensor:
        """(rows, tokens, width) -> (sequences, width) in fp32.

        The last token, or the one `back` tokens before it, or the response's mean.
        """
        if isinstance(batch, TreeBatch):
            if self.pooling == "mean":
                return _response_weights(batch, states) @ states[0].float()
            nodes = [int(path[-1 - back]) for path in batch.tree.paths] if back else batch.ends
            return states[0, nodes].float()
        assert isinstance(batch, PaddedBatch)
        if self.pooling == "mean":
            mask = batch.response_mask[..., None].bool()
            return states.float().where(mask, 0.0).sum(1) / mask.sum(1)
        return states[torch.arange(len(states), device=states.device), batch.lengths - 1 - back].float()

    def rewards(self, features: Tensor) -> Tensor:
        """(..., width) -> (...), with a linear head."""
        return self.combine(self.outputs(features))

    def outputs(self, features: Tensor) -> Tensor:
        """(..., width) -> (..., outputs)."""
        outputs: Tensor = self.layer(features)
        return outputs

    @torch.no_grad()
    def outputs_on_host(self, features: Tensor) -> Tensor:
        bias = self.layer.bias
        return nn.functional.linear(features, self.weight.cpu(), None if bias is None else bias.cpu())

    def combine(self, outputs: Tensor) -> Tensor:
        """(..., outputs) -> (...): the reward that the head's outputs stand for."""
        if not self.readout.attributes:
            return outputs[..., 0].float()
        return (outputs.float() * send(torch.tensor(self.readout.coefficients()), outputs.device)).sum(-1)


def _response_weights(batch: TreeBatch, states: Tensor) -> Tensor:
    """(sequences, nodes): each row averages the nodes of one response."""
    weights = torch.zeros(len(batch.sequences), states.shape[1])
    for row, path, sequence in zip(weights, batch.tree.paths, batch.sequences, strict=True):
        row[path[sequence.response_start :]] = 1 / (len(path) - sequence.response_start)
    return send(weights, states.device)
