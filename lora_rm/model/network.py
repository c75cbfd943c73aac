"""A backbone, its adapters and a value head, over prefix trees or padded rows."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from lora_rm.batching.collators import Batch, Collator, PaddedBatch, PaddedCollator, TreeBatch, send
from lora_rm.config.schema import Config
from lora_rm.errors import DataError, ModelError
from lora_rm.model.adapters import modules_saved_whole
from lora_rm.model.backbone import Backbone, resize_embeddings
from lora_rm.model.depth import cut_config, layers_after_blocks
from lora_rm.model.device import current, dtype_name
from lora_rm.model.freezing import describe_frozen, lowest_thawed
from lora_rm.model.head import Head
from lora_rm.model.kernels import install
from lora_rm.model.kernels.attention import TreeLayout
from lora_rm.model.quantization import quantized_share
from lora_rm.records import Encoded
from lora_rm.text.encoding import ConversationEncoder
from lora_rm.text.next_turn import Opening


class RewardNetwork(nn.Module):
    """All that a `RewardModel` computes. It knows nothing of files."""

    def __init__(
        self, backbone: Backbone, encoder: ConversationEncoder, config: Config, peft_config: Any
    ) -> None:
        super().__init__()
        self.transformer = backbone.classifier
        self.architecture, self.source = backbone.architecture, backbone.source
        self.dtype = backbone.dtype
        self.overflowed = False
        """Set once `dtype` has been widened from float16."""
        self.has_stored_head = backbone.has_head
        self.encoder, self.config, self.peft_config = encoder, config, peft_config
        self.head = Head(self.transformer, self.architecture, encoder.pooling(config.model.pooling))
        self.head_origin = self.head.digest()
        self.offset = 0.0
        """An imported head's bias. `forward` and `token_values` add it, and `rewards` does not."""
        self.collator: Collator = PaddedCollator(encoder.tokenizer.pad_token_id)
        self.equal_lengths_only = False
        """Set for a backbone whose output changes with padding."""
        self.is_fused = False
        self.int8_layers: list[Any] = []
        """The frozen layers that multiply in int8 while the model is in training mode."""
        for name in self.architecture.head_names:
            install.train_in_fp32(self.transformer.get_submodule(name))
        for name in modules_saved_whole(self.transformer, self.architecture, peft_config):
            install.train_in_fp32(self.transformer.get_submodule(name), self._compute_dtype)
        self._trained = [name for name, value in self.transformer.named_parameters() if value.requires_grad]
        self._runners = install.add_block_runners(self.blocks, narrow_last=config.model.fused)
        install.stream_blocks(self.blocks[: config.model.host_blocks or 0], self.device)
        self.checkpoint_blocks(0)
        install.refuse_casts_and_replicas(self.transformer)
        self.eval()

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        response_mask: Tensor | None = None,
    ) -> Tensor:
        """Return one fp32 reward for each row, as (batch,). Each argument is (batch, tokens).

        `attention_mask` is 0 at padding, which may be on either side. `response_mask` is 1 at the response's
        tokens; only `model.pooling=mean` needs it.
        """
        sequences = self._unpad(input_ids, attention_mask, response_mask)
        if self.head.pooling == "mean" and (
            response_mask is None or any(each.response_start == len(each.ids) for each in sequences)
        ):
            raise DataError("With model.pooling=mean, response_mask must mark tokens to average in each row.")
        return self.rewards(self.collator(sequences)) + self.offset

    def token_values(self, input_ids: Tensor, attention_mask: Tensor | None = None) -> Tensor:
        """Return the reward of every prefix, as a critic needs: (batch, tokens), and 0 at padding."""
        self._require_linear_head("a value for each token")

        def values(batch: Batch) -> Tensor:
            rows = self.head.rewards(self._last_states(batch)) + self.offset
            return nn.functional.pad(rows, (0, input_ids.shape[1] - rows.shape[1]))

        collator = PaddedCollator(self.encoder.tokenizer.pad_token_id)
        packed = self._run(collator(self._unpad(input_ids, attention_mask, None)), values, collator)
        if attention_mask is None:
            return packed
        mask = attention_mask.to(self.device).bool()
        return packed.gather(1, (mask.cumsum(1) - 1).clamp(min=0)).where(mask, 0.0)

    def rewards(self, batch: Batch) -> Tensor:
        """Return (sequences,) for a batch made by `model.collator(sequences)`, in the order given."""
        return self.head.combine(self.outputs(batch))

    def outputs(self, batch: Batch) -> Tensor:
        """(sequences, outputs): the head's raw outputs, one for each attribute or else the reward alone."""
        if self.head.is_linear:
            return self.head.outputs(self.features(batch))
        return self._run(batch, self._classifier_outputs, self.collator)

    def features(self, batch: Batch) -> Tensor:
        """(sequences, width) in fp32: what the head's last layer reads."""
        if not self.head.is_linear:
            return self._run(batch, self._classifier_features, self.collator)
        return self._run(batch, lambda part: self.head.pool(self._last_states(part), part), self.collator)

    def features_by_depth(self, batch: Batch, depths: Sequence[int], backs: Sequence[int] = (0,)) -> Tensor:
        """`features` with `model.layers` at each depth, then as is: (sequences, places, width).

        Each depth has a place for each of `backs`, which is read so many tokens before the last.
        """
        if not (depths or self.head.is_linear):
            return self.features(batch)[:, None]
        after_blocks = layers_after_blocks(self.transformer, self.architecture.blocks_name)

        def read(pooled: list[Tensor], part: Batch, _block: nn.Module, _inputs: Any, output: Any) -> None:
            states = output if isinstance(output, Tensor) else output[0]
            for layer in after_blocks:
                states = layer(states)
            pooled.extend(self.head.pool(states, part, back) for back in backs)

        def compute(part: Batch) -> Tensor:
            pooled: list[Tensor] = []
            with ExitStack() as hooks:
                # A depth then rounds alike whether it is chosen or given, so config.yaml repeats the run.
                hooks.enter_context(self._runners[-1].whole())
                for depth in depths:
                    hooks.enter_context(
                        self.blocks[depth - 1].register_forward_hook(partial(read, pooled, part))
                    )
                states = self._last_states(part)
            return torch.stack([*pooled, *(self.head.pool(states, part, back) for back in backs)], dim=1)

        return self._run(batch, compute, self.collator)

    def keep_blocks(self, count: int) -> None:
        """Drop the blocks above the lowest `count`, with their adapters."""

        def kept(names: Iterable[str]) -> list[str]:
            return [name for name in names if (self.architecture.block_of(name) or 0) < count]

        self.eval()
        self._trained = kept(self._trained)
        self.peft_config.modules_to_save = kept(self.peft_config.modules_to_save)
        if not isinstance(self.peft_config.target_modules, str):
            self.peft_config.target_modules = set(kept(self.peft_config.target_modules))
        del self.blocks[count:], self._runners[count:]
        if self.config.model.fused:
            self._runners[-1].narrow(self.blocks[-1])
        cut_config(self.transformer.config, count)
        self.architecture = replace(self.architecture, block_count=count)
        on_host = min(self.config.model.host_blocks or 0, count)
        self.config = self.config.changed({"model.layers": count, "model.host_blocks": on_host})
        if self.int8_layers:
            self.int8_layers = install.int8_layers(self.blocks)

    def read_after(self, opening: Opening) -> None:
        """Become a model with `model.pooling=next_turn`."""
        self.encoder.follow_with(opening)
        self.head.pooling = "next_turn"
        self.config = self.config.changed({"model.pooling": "next_turn"})

    @property
    def device(self) -> torch.device:
        """Where the model computes. Batches are moved there for you."""
        return self.head.device

    @property
    def tokenizer(self) -> Any:
        """The transformers tokenizer, with the chat template and the padding token that the model uses."""
        return self.encoder.tokenizer

    @property
    def backbone(self) -> Any:
        """The transformers model below the head, which gives the last hidden states."""
        return self.transformer.base_model

    @property
    def blocks(self) -> nn.ModuleList:
        """The backbone's transformer blocks, from the lowest to the highest."""
        blocks: nn.ModuleList = self.transformer.get_submodule(self.architecture.blocks_name)
        return blocks

    def trained_parameters(self) -> dict[str, nn.Parameter]:
        """Every parameter that trains at some point of a run, by its name in `transformer`."""
        parameters = dict(self.transformer.named_parameters())
        return {name: parameters[name] for name in self._trained}

    def thaw(self, progress: float) -> None:
        """With `freeze.policy=gradual`, unfreeze the blocks due when the run is at `progress` (0 to 1)."""
        if self.config.freeze.policy == "gradual":
            lowest = lowest_thawed(self.config.freeze, len(self.blocks), progress)
            for name, parameter in self.trained_parameters().items():
                block = self.architecture.block_of(name)
                parameter.requires_grad_(block is None or block >= lowest)

    @property
    def trained_blocks(self) -> int:
        """How many the backward pass goes through: the lowest with a trained parameter, and all above it."""
        return self.architecture.backward_blocks(self._trained, bool(self.encoder.settings.new_tokens))

    def checkpoint_blocks(self, count: int) -> None:
        """Use gradient checkpointing in the lowest `count` blocks that the backward pass reaches.

        Blocks that wait in host memory always use it, or what they save could keep their weights on the card.
        """
        lowest = len(self.blocks) - self.trained_blocks
        end = max(lowest + count, self.config.model.host_blocks or 0)
        for index, runner in enumerate(self._runners):
            runner.recompute = lowest <= index < end

    def describe(self) -> list[str]:
        """Return three lines: what is quantized, what is frozen and what is trained."""
        stored = "none"
        if (quantization := self.config.model.quantization) != "none":
            share = quantized_share(self.transformer, self.architecture)
            stored = f"{share:.0%} of the blocks' weights, in {quantization}"
        sizes: Counter[str] = Counter()
        for name, parameter in self.trained_parameters().items():
            kind = "adapters" if "lora_" in name else "new tokens" if "trainable_tokens" in name else "norms"
            sizes["head" if self.architecture.in_head(name) else kind] += parameter.numel()
        part = f"'s lowest {count} blocks" if (count := self.config.model.layers) else ""
        return [
            f"Quantized: {stored}. Computing in {dtype_name(self.dtype)} on {self.device}.",
            f"Frozen: the backbone{part}. {describe_frozen(self.architecture, self._trained)}",
            f"Trained, in fp32: {', '.join(f'{kind} {size:,}' for kind, size in sizes.items())} parameters.",
        ]

    def get_input_embeddings(self) -> nn.Module:
        """Return the backbone's table of token embeddings."""
        embeddings: nn.Module = self.transformer.get_input_embeddings()
        return embeddings

    def resize_token_embeddings(self, size: int) -> nn.Module:
        """Resize the embedding table to `size` rows, and return it.

        New rows hold the mean of the old, and are neither trained nor saved: `model.new_tokens` does that.
        """
        resize_embeddings(self.transformer, size)
        return self.get_input_embeddings()

    def train(self, mode: bool = True) -> Self:
        """Switch to training mode. Dropout stays off unless `model.dropout` or `lora.dropout` is set."""
        self.training = mode
        self.transformer.train(mode and self.config.model.dropout)
        for name, module in self.transformer.named_modules():
            if name.endswith(".lora_dropout"):
                module.train(mode)
        for layer in self.int8_layers:
            layer.int8_products = mode
        return self

    def _compute_dtype(self) -> torch.dtype:
        return self.dtype

    def _require_linear_head(self, purpose: str) -> None:
        if not self.head.is_linear:
            raise ModelError(f"{self.source.name} has a head of several layers, which cannot give {purpose}.")

    def _last_states(self, batch: Batch) -> Tensor:
        """(rows, tokens, width). In a tree, only the nodes that the head pools are meaningful."""
        device = batch.input_ids.device
        inputs: dict[str, Any] = {"input_ids": batch.input_ids}
        if isinstance(batch, TreeBatch):
            inputs["tree_layout"] = TreeLayout(batch.tree, device, self.head.pooled_nodes(batch))
            inputs["position_ids"] = batch.position_ids
            # transformers builds no mask of its own when it is given one with four dimensions.
            inputs["attention_mask"] = torch.ones(1, 1, 1, 1, dtype=torch.bool, device=device)
        else:
            assert isinstance(batch, PaddedBatch)
            inputs["attention_mask"] = batch.attention_mask
        on_host = self.config.model.host_embeddings
        with install.host_lookup(self.get_input_embeddings(), batch) if on_host else nullcontext():
            states: Tensor = self.backbone(**inputs, use_cache=False)[0]
        return states

    def _classifier_outputs(self, batch: Batch) -> Tensor:
        """For a head that pools by itself."""
        assert isinstance(batch, PaddedBatch)
        inputs = {"input_ids": batch.input_ids, "attention_mask": batch.attention_mask}
        if self.encoder.uses_token_types:
            inputs["token_type_ids"] = batch.response_mask
        logits: Tensor = self.transformer(**inputs).logits
        return logits.float()

    def _classifier_features(self, batch: Batch) -> Tensor:
        read: list[Tensor] = []
        with self.head.layer.register_forward_pre_hook(lambda _, inputs: read.append(inputs[0])):
            self._classifier_outputs(batch)
        return read[0].float()

    def _unpad(self, ids: Tensor, mask: Tensor | None, response_mask: Tensor | None) -> list[Encoded]:
        real = (torch.ones_like(ids) if mask is None else mask).bool().cpu().numpy()
        if ids.dim() != 2 or real.shape != ids.shape or not real.any(1).all():
            raise DataError(
                f"Expected input_ids and attention_mask of one shape (batch, tokens), with a token in every "
                f"row; got {tuple(ids.shape)} and {real.shape}."
            )
        rows = ids.cpu().numpy().astype(np.int32)
        if response_mask is not None:
            starts = response_mask.bool().cpu().numpy()
        else:
            # A text pair's second part follows the first separator.
            starts = np.roll(rows == self.encoder.tokenizer.sep_token_id, 1, axis=1)
            starts[:, 0] = False
        return [
            Encoded(row[keep], int(start[keep].argmax()) if start[keep].any() else int(keep.sum()))
            for row, keep, start in zip(rows, real, starts, strict=True)
        ]

    def _run(self, batch: Batch, compute: Callable[[Batch], Tensor], collator: Collator) -> Tensor:
        """Call `compute`, on separate batches where sequences would change each other's result."""
        self._check(batch)
        groups: dict[int, list[int]] = {}
        boundary = self.architecture.rope_boundary
        for index, sequence in enumerate(batch.sequences):
            length = len(sequence.ids)
            kind = length if self.equal_lengths_only else boundary is not None and length > boundary
            groups.setdefault(kind, []).append(index)
        # The model runs in its own compute type, whatever a caller's autocast says.
        with current(self.device), torch.autocast(self.device.type, enabled=False):
            if len(groups) == 1:
                return compute(batch.to(self.device))
            parts = [collator([batch.sequences[index] for index in group]) for group in groups.values()]
            results = torch.cat([compute(part.to(self.device)) for part in parts])
        order = torch.tensor([index for group in groups.values() for index in group]).argsort()
        return results[send(order, self.device)]

    def _check(self, batch: Batch) -> None:
        if isinstance(batch, TreeBatch) and self.architecture.tree_obstacle:
            raise ModelError(f"Use PaddedCollator with this backbone: {self.architecture.tree_obstacle}.")
        # On CUDA, an id past the table is a device-side assert, which the process does not survive.
        rows = max(map(len, self.get_input_embeddings().parameters()))
        if (largest := int(batch.host_ids[0].max())) >= rows:
            token = self.encoder.tokenizer.convert_ids_to_tokens(largest)
            raise DataError(
                f"Token {largest} ({token!r}) has no row among the {rows} embeddings of {self.source.name}. "
                "Remove it from the text, or train with it in model.new_tokens."
            )
