"""The sizes that decide a model's memory, read from its modules. They may be on the meta device."""

from typing import Any, NamedTuple

import torch
from torch import nn

from lora_rm.config.schema import Config
from lora_rm.model.adapters import adapted_layers, trained_norms
from lora_rm.model.architecture import (
    attention_shape,
    hybrid_kind,
    inspect_architecture,
    is_linear,
    linear_widths,
)
from lora_rm.model.device import device_info
from lora_rm.model.experts import is_experts
from lora_rm.model.kernels import experts, fused
from lora_rm.model.kernels.attention import candidates
from lora_rm.model.kernels.install import GATED_MLPS, RMS_NORMS
from lora_rm.model.kernels.tiled_attention import most_pairs
from lora_rm.model.placement import weight_bytes
from lora_rm.model.quantization import as_stored, quantized_layers
from lora_rm.planning.hybrid import HybridLayers

# What configs call the number of experts that a token goes through.
_EXPERTS_USED = ("num_experts_per_tok", "top_k_experts", "moe_topk", "moe_k")
# With fewer tokens, dequantizing an expert takes about as long as multiplying by it.
_ENOUGH_FOR_AN_EXPERT = 256


class BlockCost(NamedTuple):
    """The activations of one block, for each token."""

    kept_bytes: int
    """Kept for the backward pass."""
    mlp_bytes: int
    """The MLP's share of that."""
    mlp_backward_bytes: int
    """What the MLP's backward pass needs on top."""
    mlp_width: int


class Footprint:
    """What a run with these settings holds on a device. `classifier` is a skeleton, without adapters."""

    def __init__(self, classifier: Any, config: Config, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.dtype, self.on_cuda = device, dtype, device.type == "cuda"
        self._config, self._sizes = config, classifier.config
        self._architecture = architecture = inspect_architecture(classifier)
        self.block_count = architecture.block_count
        self.hidden_width: int = classifier.config.hidden_size
        self._count_weights(classifier)
        self._count_trained(classifier)
        self._describe_attention(classifier)
        self._experts = next((experts.Sizes.of(m) for m in classifier.modules() if is_experts(m)), None)

        blocks = classifier.get_submodule(architecture.blocks_name)
        self.hybrid = HybridLayers.of(blocks, is_fused=config.model.fused, is_tree=self.shares_prefixes)
        # The first, middle and last cover backbones whose lowest blocks are dense or whose blocks alternate.
        costs = [self._block_cost(blocks[index]) for index in {0, len(blocks) // 2, len(blocks) - 1}]
        self.block = max(costs, key=lambda cost: cost.kept_bytes)
        if self.hybrid.share:
            mean = sum(self._block_cost(block).kept_bytes for block in blocks) // len(blocks)
            self.block = self.block._replace(kept_bytes=mean)
        self.active_block_parameters = sum(map(self._active_parameters, blocks)) // len(blocks)
        """The weights of one block that a token is multiplied by."""

        self.expert_parameters = sum(p.numel() for p in _stacked_experts(blocks)) // len(blocks)
        """The weights of all the experts of one block, which each pass reads however few its tokens."""

        model, train = config.model, config.train
        self.fuses_final_norm = model.fused and bool(_class_names(classifier) & RMS_NORMS)
        self.rounds_to_int8 = self.on_cuda and train.products == "int8"
        self.narrows_last_block = self.shares_prefixes and model.fused and model.pooling != "mean"
        """Only the scored tokens go through its MLP."""
        # Gemma 4's experts stand beside its MLP, and take all tokens at once.
        self.slices_mlps = architecture.tree_obstacle is None and not hasattr(blocks[-1], "experts")
        self.can_move_embeddings = self.on_cuda and not (architecture.is_bidirectional or model.new_tokens)

    @property
    def enough_tokens(self) -> int:
        """A micro-batch that runs the products at full speed. An expert sees only a share of it."""
        device = device_info(self.device)
        for_experts = (
            _ENOUGH_FOR_AN_EXPERT * self._experts.count // self._experts_used if self._experts else 0
        )
        return min(max(device.enough_tokens, for_experts), device.most_tokens)

    def expert_workspace(self, tokens: int, *, backward: bool) -> int:
        """What a mixture's experts need in one layer's pass, beside what they keep."""
        if self._experts is None:
            return 0
        used = self._experts_used
        return self._experts.workspace_bytes(tokens, used, self.device, self.dtype, backward=backward)

    def _count_weights(self, classifier: Any) -> None:
        settings = as_stored(self._config.model, classifier.config)
        sizes = weight_bytes(classifier, self._architecture, settings, self.dtype)
        self.block_bytes, self.embedding_bytes, self.other_weight_bytes = sizes
        layers = quantized_layers(classifier, self._architecture, routers=False)
        quantized = [layer.weight.numel() for layer in layers.values() if settings.quantization != "none"]
        self.dequantized_weights: int = max(quantized, default=0)
        """The most that are dequantized at once: those of the largest layer."""

    def _count_trained(self, classifier: Any) -> None:
        config, architecture = self._config, self._architecture
        adapted = adapted_layers(classifier, architecture, config)
        norms = trained_norms(classifier, architecture, config.freeze)
        count = len(config.model.new_tokens) * classifier.get_input_embeddings().weight.shape[1]
        count += sum(_count(classifier.get_submodule(name)) for name in (*architecture.head_names, *norms))
        for name in adapted:
            inputs, outputs = linear_widths(classifier.get_submodule(name))
            count += config.lora.rank * (inputs + outputs) + config.lora.dora * outputs
        self.trained_parameters: int = count
        self.optimizer_bytes: int = round(count * (8 if config.train.optimizer == "adamw" else 2.03))
        self.trained_blocks = architecture.backward_blocks([*adapted, *norms], bool(config.model.new_tokens))

    def _describe_attention(self, classifier: Any) -> None:
        config, architecture, size = self._config, self._architecture, self.dtype.itemsize
        heads, key_heads, width = attention_shape(self._sizes)
        self.query_width, self._key_width = heads * width, key_heads * width
        self.shares_prefixes = config.train.packing != "padded" and architecture.tree_obstacle is None

        drops = config.model.dropout and getattr(self._sizes, "attention_dropout", True)
        window = getattr(self._sizes, "sliding_window", None) or config.data.max_length
        kernels = candidates(self.device, self.dtype, windowed=window < config.data.max_length)
        is_varlen = kernels and self.shares_prefixes and not (architecture.needs_eager or drops)
        self.attention_kernel = kernels[0] if is_varlen else None
        """The variable-length kernel that a tree is expected to get."""
        self.tile_pairs = None if drops else most_pairs(heads, architecture.needs_eager)
        """Without such a kernel, a tree with more pairs of a query and a key is computed in tiles."""
        self.tile_backward_bytes = 4 * size * self.query_width + (8 + 4 * size) * self._key_width
        """For each token: the gradients, those of keys and values in fp32, and a last tile's copies."""

        is_eager = architecture.needs_eager or not classifier._supports_sdpa
        repeats_keys = (self.on_cuda and not is_varlen) or is_eager or architecture.tree_obstacle
        self.key_bytes = 2 * size * (self.query_width if repeats_keys else self._key_width)
        """Kept for each key that attention is given. Masked attention is given some several times."""
        self.score_bytes = (
            heads * (4 + size * architecture.needs_eager + size * (size < 4)) if is_eager else 0
        )
        """Kept for each pair of a query and a key, where no fused attention kernel applies."""

    def _block_cost(self, block: nn.Module) -> BlockCost:
        """Count what the layers in model/kernels, or the stock ones, save."""
        config, lora, size = self._config, self._config.lora, self.dtype.itemsize
        hidden, queries = self.hidden_width, self.query_width
        fused_adapters = config.model.fused and not (lora.dora or lora.dropout)
        layers = [linear_widths(module) for module in block.modules() if is_linear(module)]
        kinds = _class_names(block)

        # The inputs of attention and of the MLP; the queries; attention's output, as computed and as joined.
        is_masked = self._architecture.tree_obstacle is None and not self.attention_kernel
        kept = (2 * hidden + (3 if is_masked else 2) * queries) * size
        if any(map(hybrid_kind, block.modules())):
            kept = 2 * hidden * size + self.hybrid.kept_bytes(size)
        elif self.hybrid.heads:  # Qwen3.5 gates attention's output: the gate, its sigmoid and the product.
            kept += (2 if self.on_cuda else 3) * queries * size
        for name, module in block.named_modules():
            if (kind := type(module).__name__).endswith("Norm"):
                width = {"q_": queries, "k_": self._key_width}.get(name.rpartition(".")[2][:2], hidden)
                is_lean = isinstance(module, nn.LayerNorm) or (config.model.fused and kind in RMS_NORMS)
                kept += width * (size if is_lean else 4) + width * 4 * config.freeze.train_norms

        stacks, used = _stacked_experts(block), self._experts_used
        grouped = [experts.Sizes.of(module) for module in block.modules() if is_experts(module)]
        if stacks and not grouped:
            width = used * sum(each[0].numel() for each in stacks) // (3 * hidden)
            mlp, backward = (3 * width + used * hidden) * size, 3
        else:
            # Beside experts, the only plain MLP is a shared expert.
            shared = [linear_widths(m)[0] for n, m in block.named_modules() if n.endswith(".down_proj")]
            width = (
                max(shared, default=0) if grouped else max((inputs for inputs, _ in layers), default=hidden)
            )
            is_gated = bool(grouped) or sum(outputs // width for _, outputs in layers) >= 2
            copies, backward = (4, 2) if is_gated else (2, 1)
            if fused_adapters and kinds & GATED_MLPS:
                copies, backward = fused.MLP_KEPT, fused.MLP_BACKWARD
            # This GELU is written out in Python, and autograd keeps each step of it.
            mlp = (copies + 3 * ("NewGELUActivation" in kinds)) * width * size
            # Each slot's gate and up outputs and indices, the router's softmax, a shared expert's output.
            mlp += sum(used * (2 * each.inner * size + 32) + 4 * each.count for each in grouped)
            mlp += hidden * size * bool(grouped and shared)

        if fused_adapters:
            kept += len(layers) * lora.rank * size
        else:
            # peft gives each adapter its own fp32 input when it casts it or drops some of it.
            dropout_mask = 0 if not lora.dropout else 1 if self.on_cuda else 4
            per_input = (4 if size < 4 or lora.dropout else 0) + dropout_mask
            for inputs, outputs in layers:
                kept += inputs * per_input + 4 * lora.rank + 8 * outputs * lora.dora
            if lora.dropout:  # Then the inputs themselves are not kept.
                kept -= (2 * hidden + queries + width) * size
        return BlockCost(kept + mlp, mlp, backward * width * size, width)

    @property
    def _experts_used(self) -> int:
        counts = (getattr(self._sizes, key, None) for key in _EXPERTS_USED)
        return next((count for count in counts if isinstance(count, int)), 1)

    def _active_parameters(self, block: nn.Module) -> int:
        idle = sum(each[0].numel() * (len(each) - self._experts_used) for each in _stacked_experts(block))
        return _count(block) - idle


def _count(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _class_names(module: nn.Module) -> set[str]:
    return {type(each).__name__ for each in module.modules()}


def _stacked_experts(block: nn.Module) -> list[nn.Parameter]:
    return [p for name, p in block.named_parameters() if p.dim() == 3 and "experts" in name]
