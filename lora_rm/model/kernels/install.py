"""The one place that patches a backbone.

Modules and parameters keep their classes and names, so peft and `state_dict` see a standard classifier. Only
a module's `forward` is replaced, and each replacement calls the stock one when it does not apply.
"""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, NoReturn

import bitsandbytes as bnb
import torch
import torch.nn.functional as F
from peft.tuners.lora import LoraLayer
from peft.tuners.trainable_tokens import TrainableTokensLayer
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import sdpa_mask

from lora_rm.batching.collators import Batch, send
from lora_rm.errors import ModelError
from lora_rm.model.architecture import Architecture, hybrid_kind, linear_routers, linear_widths, stock_name
from lora_rm.model.device import current
from lora_rm.model.experts import is_experts
from lora_rm.model.kernels import experts, fused, hybrid, int8
from lora_rm.model.kernels.attention import attention
from lora_rm.model.kernels.blocks import MLPS, BlockRunner, in_slices
from lora_rm.model.quantization import dequantize, is_quantized
from lora_rm.model.streaming import Visits, keep_trained_on, page_lock

logger = logging.getLogger(__name__)

_FAMILIES = ("Llama", "Mistral", "Mixtral", "Qwen2", "Qwen3", "Qwen3Moe", "SmolLM3")
_HYBRIDS = ("Qwen3_5", "Qwen3_5Moe", "Lfm2")
GATED_MLPS = {f"{family}MLP" for family in (*_FAMILIES, "Olmo2", *_HYBRIDS)}
RMS_NORMS = {f"{family}RMSNorm" for family in (*_FAMILIES, "Phi3", "Olmo2", *_HYBRIDS)}
_GATED_NORMS = {"Qwen3_5RMSNormGated", "Qwen3_5MoeRMSNormGated"}
_SILU = ("SiLU", "SiLUActivation")
_ATTENTIONS = {f"{family}Attention" for family in _FAMILIES}


def _replace_forward(module: nn.Module, forward: Callable[..., Any]) -> None:
    """Give a `partial` or an object, never a closure: `copy.deepcopy` must bind it to the copy's modules."""
    module.forward = forward


def refuse_casts_and_replicas(classifier: Any) -> None:
    """Raise before either harms the model. A wrapper's `.to()` and `DataParallel` reach these methods too."""
    classifier._apply = partial(_apply_unless_cast, classifier)
    classifier._replicate_for_data_parallel = _refuse_replica


def _apply_unless_cast(classifier: Any, convert: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
    if (dtype := convert(torch.empty(0, dtype=torch.float32)).dtype) != torch.float32:
        raise ModelError(
            f"A reward model cannot be cast to {dtype}: its head and adapters must stay in float32. Choose "
            "the backbone's type as it loads, with the setting model.dtype."
        )
    return type(classifier)._apply(classifier, convert, recurse)


def _refuse_replica() -> NoReturn:
    raise ModelError(
        "DataParallel cannot split a reward model: its replicas would all run the original's layers. Use "
        "DistributedDataParallel or accelerate, with one process for each GPU."
    )


def train_in_fp32(module: nn.Module, output_dtype: Callable[[], torch.dtype] | None = None) -> None:
    """Make a module trainable, and run it in fp32 inside a 16-bit model and under a caller's autocast."""
    # New parameters, since an ensemble's members share the old ones.
    for name, parameter in list(module.named_parameters()):
        owner, _, key = name.rpartition(".")
        setattr(module.get_submodule(owner), key, nn.Parameter(parameter.data.to(torch.float32, copy=True)))
    _replace_forward(module, partial(_forward_in_fp32, module.forward, output_dtype))


def _forward_in_fp32(
    forward: Callable[..., Tensor], output_dtype: Callable[[], torch.dtype] | None, x: Tensor, *rest: Any
) -> Tensor:
    with torch.autocast(x.device.type, enabled=False):
        y = forward(x.float() if x.is_floating_point() else x, *rest)
    return y.to(output_dtype()) if output_dtype else y


def add_block_runners(blocks: nn.ModuleList, *, narrow_last: bool) -> list[BlockRunner]:
    runners = [BlockRunner(block) for block in blocks]
    if narrow_last:
        runners[-1].narrow(blocks[-1])
    for block, runner in zip(blocks, runners, strict=True):
        _replace_forward(block, runner)
    return runners


def stream_blocks(blocks: nn.ModuleList, device: torch.device) -> None:
    """Have blocks whose frozen weights are in host memory visit the card for each pass."""
    keep_trained_on(blocks, device)
    with current(device):
        page_lock(blocks)
    visits = Visits(device)
    for block in blocks:
        block.register_forward_pre_hook(visits.before_forward)
        block.register_forward_hook(visits.after_forward, always_call=True)


def slice_mlps(blocks: nn.ModuleList) -> None:
    """For a backbone whose MLPs are known to work token by token."""
    for block in blocks:
        for name, module in block.named_children():
            if name in MLPS:
                _replace_forward(module, partial(in_slices, module.forward))


def use_tree_attention(classifier: Any) -> None:
    AttentionInterface.register("lora_rm", attention)
    AttentionMaskInterface.register("lora_rm", sdpa_mask)
    classifier.config._attn_implementation = "lora_rm"


def use_hybrid_layers(blocks: nn.Module) -> None:
    """Let recurrent and convolution layers take a tree. Padded rows still go to the stock ones."""
    for module in blocks.modules():
        if kind := hybrid_kind(module):
            _replace_forward(module, partial(hybrid.FORWARDS[kind], module, False))
    for block in blocks.children():
        if "conv" in map(hybrid_kind, block.children()):
            block.register_forward_pre_hook(hybrid.hand_on_layout, with_kwargs=True)


def use_stock_attention(classifier: Any, architecture: Architecture) -> None:
    classifier.config._attn_implementation = "eager" if architecture.needs_eager else "sdpa"


def make_int8_weight_only(classifier: nn.Module) -> None:
    """bitsandbytes' int8 layer also rounds its input, which makes a reward depend on its batch."""
    for module in classifier.modules():
        if isinstance(module, bnb.nn.Linear8bitLt):
            _replace_forward(module, partial(_dequantized_linear, module))


def _dequantized_linear(layer: Any, x: Tensor) -> Tensor:
    return F.linear(x, dequantize(layer, x.dtype), layer.bias)


def group_experts(blocks: nn.Module, dtype: torch.dtype, device: torch.device) -> None:
    """Run a mixture's experts in groups, if that gives what their own loop does on the first layer."""
    if not (layers := [module for module in blocks.modules() if is_experts(module)]):
        return
    with Visits(device).visit(layers[0]) if device.type == "cuda" else nullcontext():
        fault = experts.fault(layers[0], dtype)
    if fault:
        logger.warning("Running the experts one by one, which takes more time and memory: %s.", fault)
    for layer in layers:
        _replace_forward(layer, partial(experts.one_by_one if fault else experts.grouped, layer))


def use_own_products(blocks: nn.Module, *, unquantized_too: bool) -> None:
    """Multiply by the frozen weights ourselves, keeping none of them dequantized."""
    unquantized = set(_frozen_layers(blocks) if unquantized_too else ())
    for module in blocks.modules():
        if is_quantized(module) or module in unquantized:
            _replace_forward(module, partial(fused.linear, module))


def _frozen_layers(blocks: nn.Module) -> list[nn.Module]:
    """Without the routers, where rounding would send tokens to other experts."""
    routers = set(linear_routers(blocks).values())
    return [each for each in blocks.modules() if fused.is_frozen_linear(each) and each not in routers]


def look_up_new_tokens_apart(classifier: nn.Module) -> None:
    """peft copies the whole table in each pass, and takes a gradient of its size, to train a few rows."""
    for layer in classifier.modules():
        if isinstance(layer, TrainableTokensLayer) and isinstance(layer.base_layer, nn.Embedding):
            indices = torch.tensor(layer.token_indices["default"], device=layer.base_layer.weight.device)
            _replace_forward(layer, partial(fused.embedding_with_new_tokens, layer, indices))


@contextmanager
def host_lookup(embeddings: nn.Module, batch: Batch) -> Iterator[None]:
    """Let a table in host memory serve a batch on the device.

    The backbone still gets `input_ids`: given `inputs_embeds`, some skip a scale or a second table.
    """

    def fetch(_module: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
        ids = inputs[0]
        # Reading the ids back would wait for the device.
        return batch.host_ids[0] if ids.is_set_to(batch.input_ids) else ids.cpu()

    def deliver(_module: nn.Module, _inputs: Any, output: Tensor) -> Tensor:
        return send(output, batch.input_ids.device)

    with embeddings.register_forward_pre_hook(fetch), embeddings.register_forward_hook(deliver):
        yield


def fuse(backbone: nn.Module, blocks: nn.Module) -> Callable[[], None]:
    """Switch to the fused layers, and return a function that switches back."""
    changes = {
        module: forward
        for module, forward in _fused_forwards(backbone, blocks)
        if getattr(module.forward, "func", None) is not _forward_in_fp32
    }
    stock = {module: module.forward for module in changes}

    def replace_all(forwards: dict[nn.Module, Any]) -> None:
        for module, forward in forwards.items():
            _replace_forward(module, forward)

    replace_all(changes)
    return partial(replace_all, stock)


def _fused_forwards(backbone: nn.Module, blocks: nn.Module) -> Iterator[tuple[nn.Module, Any]]:
    module: Any
    for module in backbone.modules():
        if stock_name(module) in RMS_NORMS:
            yield module, partial(fused.rms_norm, module)
    for module in blocks.modules():
        name = stock_name(module)
        if isinstance(module, LoraLayer) and fused.is_plain_lora(module):
            yield module, partial(fused.lora_linear, module)
        elif name in GATED_MLPS and type(getattr(module, "act_fn", nn.SiLU())).__name__ in _SILU:
            yield module, partial(fused.gated_mlp, module)
        elif kind := hybrid_kind(module):
            yield module, partial(hybrid.FORWARDS[kind], module, True)
        elif name in _GATED_NORMS:
            yield module, partial(hybrid.gated_rms_norm, module)
        elif name in _ATTENTIONS:
            owner = module.config if name in ("MistralAttention", "MixtralAttention") else module
            window = getattr(owner, "sliding_window", None)
            yield module, partial(fused.self_attention, module, window)


def int8_layers(blocks: nn.ModuleList) -> list[nn.Module]:
    """The layers whose products `train.products=int8` rounds.

    The lowest eighth of the blocks stay exact: there the first token gets the huge activations that all later
    attention depends on. So does the last block: in a tree it sees few tokens, and those make the reward.
    """
    layers = _frozen_layers(blocks[len(blocks) // 8 : -1])
    return [each for each in layers if int8.suits(*linear_widths(each))]
