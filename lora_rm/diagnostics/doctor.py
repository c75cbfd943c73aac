"""Check each fast path against the plain one, and planned against real memory, on this machine's device."""

import gc
import os
import platform
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from pathlib import Path

import torch
from torch import Tensor

from lora_rm import __version__
from lora_rm.batching.collators import Collator, PaddedCollator, TreeCollator
from lora_rm.config.loading import load_config
from lora_rm.config.model import Quantization
from lora_rm.config.schema import Config
from lora_rm.diagnostics.memory_check import compare_with_plan, random_sequences
from lora_rm.diagnostics.shapes import write_shape
from lora_rm.display import format_bytes
from lora_rm.errors import InputError
from lora_rm.model.adapters import lora_config
from lora_rm.model.allocator import within_memory
from lora_rm.model.architecture import attention_shape
from lora_rm.model.backbone import load_backbone
from lora_rm.model.device import device_info, dtype_name, free_memory, pick_device, pick_dtype, why_no_gpu
from lora_rm.model.fast_paths import TOLERANCE
from lora_rm.model.kernels.attention import candidates, choose_kernel
from lora_rm.model.kernels.install import stream_blocks, use_stock_attention
from lora_rm.model.offloading import offloading
from lora_rm.model.quantization import dequantize, quantize
from lora_rm.model.reward_model import RewardModel, assemble, build_model
from lora_rm.model.saving import PROBE_CONVERSATIONS
from lora_rm.model.streaming import move
from lora_rm.planning.plan import with_margin
from lora_rm.records import Encoded
from lora_rm.text.tokenizer import load_encoder

# A little above what rounding normal weights to each format costs.
_ROUNDING: dict[Quantization, float] = {"nf4": 0.11, "fp4": 0.14, "int8": 0.015}
_LIBRARIES = ("torch", "transformers", "peft", "bitsandbytes", "accelerate", "trl")
# With checkpoints a short pair's activations vanish beside the weights, and a long pair's still fit.
_CHECKPOINTED_LENGTH = 512
# Of the whole: small tensors that the estimate leaves out, and the allocator's rounding.
_MEMORY_SLACK = 0.02
_FLOAT16_LOSS_SCALE = 256.0
# int8 products are advised if they are this much faster, with gradients this close to the exact ones.
_INT8_SPEED_UP, _INT8_COSINE = 1.15, 0.95
_INT8_TOKENS = 2048

Outcome = tuple[bool | None, str]


@dataclass(frozen=True, slots=True)
class Check:
    name: str
    passed: bool | None
    """None where the check does not apply."""
    detail: str


def describe_machine(config: Config) -> dict[str, str]:
    device = pick_device(config.model)
    name = f"cpu, {torch.get_num_threads()} threads"
    if device.type == "cuda":
        gpu = device_info(device)
        major, minor = gpu.capability
        name = f"{gpu.name}, compute capability {major}.{minor}, CUDA {torch.version.cuda}"
    return {
        "lora-rm": __version__,
        "python": f"{platform.python_version()} on {platform.system()}",
        **{library: version(library) for library in _LIBRARIES},
        "device": name,
        "free memory": format_bytes(free_memory(device)),
        "compute type": dtype_name(pick_dtype(config.model, device)),
    }


def run_checks(config: Config) -> Iterator[Check]:
    """Without `model.name`, on a small backbone with random weights."""
    device = pick_device(config.model)
    dtype = pick_dtype(config.model, device)
    asked_for_cpu = "cpu" in (config.model.device, os.environ.get("LORA_RM_DEVICE"))
    if not asked_for_cpu and (reason := why_no_gpu(device.index or 0)):
        yield Check("GPU", False, reason)
    for kind in _ROUNDING:
        yield _attempt(f"{kind} kernels", partial(_round_trip, kind, device, dtype))
    yield _attempt("8-bit optimizer", partial(_optimizer, device))
    try:
        with within_memory(device, config.model.memory):
            yield from _check_backbone(config, device)
            gc.collect()
            yield _attempt("int8 products", partial(_int8_products, config, device))
    except InputError:
        raise
    except Exception as error:
        yield _failure("loading", error)


def _check_backbone(config: Config, device: torch.device) -> Iterator[Check]:
    if config.model.name:
        # Short, since the plain path keeps every activation of what may be a large model.
        yield from _check_model(config, 48)
        return
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        write_shape("135m" if device.type == "cuda" else "10m", Path(folder))
        yield from _check_model(config.changed({"model.name": folder}), device_info(device).attention_span)


def _attempt(name: str, check: Callable[[], Outcome]) -> Check:
    try:
        return Check(name, *check())
    except Exception as error:  # A broken install can raise anything, and the other checks still help.
        return _failure(name, error)


def _failure(name: str, error: Exception) -> Check:
    return Check(name, False, f"{type(error).__name__}: {' '.join(str(error).split()):.300}")


def _distance(value: Tensor, reference: Tensor) -> float:
    return float((value.float() - reference.float()).norm() / reference.float().norm())


def _round_trip(kind: Quantization, device: torch.device, dtype: torch.dtype) -> Outcome:
    weight = torch.randn(256, 512, generator=torch.Generator().manual_seed(0)).to(device, torch.float16)
    error = _distance(dequantize(quantize(weight, kind), dtype), weight)
    return error <= _ROUNDING[kind], f"rounding error {error:.3f}, limit {_ROUNDING[kind]}"


def _optimizer(device: torch.device) -> Outcome:
    from bitsandbytes.optim import AdamW8bit

    gradients = torch.randn(4, 16, 1024, generator=torch.Generator().manual_seed(0)).to(device)
    results = []
    for kind in (AdamW8bit, torch.optim.AdamW):
        parameter = torch.nn.Parameter(torch.zeros_like(gradients[0]))
        optimizer = kind([parameter], lr=1e-3, weight_decay=0.0)
        for gradient in gradients:
            parameter.grad = gradient.clone()
            optimizer.step()
        results.append(parameter.detach())
    error = _distance(*results)
    return error <= 0.1, f"update off AdamW's by {error:.3f}, limit 0.1"


def _check_model(config: Config, prompt: int) -> Iterator[Check]:
    model, plain = _fast_and_plain(config)
    context = model.encoder.context_length
    prompt = min(prompt, context // 3)
    # Three responses to one prompt, of which one spans several runs of attention, and an unrelated sequence.
    sequences = random_sequences(model, [prompt + 5, 3 * prompt, prompt + prompt // 2], shared=prompt)
    sequences.append(Encoded(sequences[1].ids[: prompt // 2 : -1][: prompt // 2].copy(), 1))
    padded = PaddedCollator(model.encoder.tokenizer.pad_token_id)
    alone = [[index] for index in range(len(sequences))]
    reference = _pass(plain, sequences, padded, alone)
    del plain
    gc.collect()

    def compare(
        collator: Collator = model.collator,
        groups: list[list[int]] | None = None,
        around: Callable[[], AbstractContextManager[object]] = nullcontext,
    ) -> Outcome:
        found = _pass(model, sequences, collator, groups or [list(range(len(sequences)))], around)
        (outputs, gradients), limit = map(_distance, found, reference), TOLERANCE[model.dtype]
        detail = f"outputs off by {outputs:.1e}, gradients by {gradients:.1e}, limit {limit}"
        return outputs <= limit and gradients <= limit, detail

    if config.model.fused and not model.is_fused:
        yield Check("fused layers", False, "on loading, they gave other results than the stock layers")
    else:
        yield _attempt("fused layers", partial(compare, padded, alone))
    yield _attempt("padded batches", partial(compare, padded))
    turned_off = "train.packing=padded" if config.train.packing == "padded" else None
    if obstacle := model.architecture.tree_obstacle or turned_off:
        yield Check("prefix tree", None, obstacle)
    else:
        yield _attempt("prefix tree", partial(compare, TreeCollator()))
        yield _attempt("attention kernel", partial(_attention_kernel, model))
    model.checkpoint_blocks(len(model.blocks))
    yield _attempt("checkpointing", compare)
    model.checkpoint_blocks(0)
    for name, length, count in [
        ("memory", 2 * prompt, 0),
        ("memory, checkpointed", max(2 * prompt, _CHECKPOINTED_LENGTH), len(model.blocks)),
    ]:
        yield _attempt(name, partial(_memory, model, min(length, context), count))
    if model.device.type != "cuda" or model.architecture.is_bidirectional:
        names = ("host embeddings", "offloading", "host blocks")
        yield from (Check(name, None, "for decoders on CUDA") for name in names)
        return
    model.get_input_embeddings().to("cpu")
    model.config = model.config.changed({"model.host_embeddings": True})
    yield _attempt("host embeddings", compare)
    yield _attempt("offloading", partial(compare, around=offloading))
    yield _attempt("host blocks", partial(_host_blocks, model, compare))


def _host_blocks(model: RewardModel, compare: Callable[[], Outcome]) -> Outcome:
    """Move two blocks to host memory."""
    for parameter in model.blocks[:2].parameters():
        if not parameter.requires_grad:
            move(parameter, "cpu")
    stream_blocks(model.blocks[:2], model.device)
    model.checkpoint_blocks(len(model.blocks))
    return compare()


def _attention_kernel(model: RewardModel) -> Outcome:
    """A kernel that fails its check is not a fault: the next one, or the masked path, takes its place."""
    if not candidates(model.device, model.dtype, windowed=False) or model.architecture.needs_eager:
        return None, "masked attention, as always on a CPU or with a softcap"
    heads, key_heads, width = attention_shape(model.transformer.config)
    if kernel := choose_kernel(model.device, model.dtype, key_heads, heads, width, False):
        return True, f"{kernel.name}, with no mask"
    return None, "none passed its check, so masked attention is used, which is slower"


def _int8_products(config: Config, device: torch.device) -> Outcome:
    """Measure what `train.products=int8` gains in speed, and how far it turns the gradient."""
    if device.type != "cuda":
        return None, "for cards alone"
    changes = {"train.products": "int8", "lora.dropout": 0.0, "model.dropout": False}
    name = config.model.name
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        if not name:
            write_shape("8b", Path(folder), weights=False, num_hidden_layers=4, vocab_size=512)
            changes["model.name"], name = str(Path(folder, "config.json")), "blocks of an 8B model"
        model = build_model(load_config(None, dict(config), changes))
    if not model.int8_layers:
        return None, "they cannot be used here. Keep train.products=exact"
    _randomize_adapters(model)

    def timed_step(sequences: list[Encoded], in_int8: bool) -> float:
        model.train(in_int8)
        start = time.perf_counter()
        rewards = model.rewards(model.collator(sequences))
        gaps = (rewards[::2] - rewards[1::2]).sum()
        _backward(model, gaps)
        gaps.item()  # Waits for the device.
        return time.perf_counter() - start

    gradients = []
    for in_int8 in (False, True):
        timed_step(model.encoder.encode(PROBE_CONVERSATIONS), in_int8)
        gradients.append(_take_gradient(model).double())
    cosine = float(torch.cosine_similarity(gradients[0], gradients[1], dim=0))

    length = min(_INT8_TOKENS // 4, model.encoder.context_length)
    batch = random_sequences(model, [length] * 4, shared=1)
    model.checkpoint_blocks(len(model.blocks))  # So that a large model fits.
    exact, rounded = (min(timed_step(batch, in_int8) for _ in range(3)) for in_int8 in (False, True))
    is_worth_it = exact / rounded >= _INT8_SPEED_UP and cosine >= _INT8_COSINE
    advice = "Set train.products=int8" if is_worth_it else "Keep train.products=exact"
    detail = f"{exact / rounded:.2f}x as fast on {name}, gradient cosine {cosine:.3f}. {advice}"
    return cosine >= _INT8_COSINE or config.train.products == "exact", detail


def _fast_and_plain(config: Config) -> tuple[RewardModel, RewardModel]:
    """Two models over the same frozen weights, with equal adapters that are not zero."""
    backbone, encoder = load_backbone(config.model), load_encoder(config.model)
    twin = backbone.twin(config.model.changed(fused=False))
    # Dropout would make two passes differ, and the tree is checked here even where loading would refuse it.
    models = []
    settings = config.changed({"lora.dropout": 0.0, "train.packing": "padded", "train.products": "exact"})
    for base in (backbone, twin):
        model = assemble(base, encoder, settings, lora_config(base.classifier, base.architecture, settings))
        _randomize_adapters(model)
        models.append(model)
    fast, plain = models
    fast.config = fast.config.changed({"train.packing": config.train.packing})
    if fast.architecture.tree_obstacle is None:
        use_stock_attention(plain.transformer, plain.architecture)
        if config.train.packing != "padded":
            fast.collator = TreeCollator()
    return fast, plain


def _pass(
    model: RewardModel,
    sequences: list[Encoded],
    collator: Collator,
    groups: list[list[int]],
    around: Callable[[], AbstractContextManager[object]] = nullcontext,
) -> tuple[Tensor, Tensor]:
    """The head's inputs, or an encoder's rewards, and the gradient of a weighted sum of the rewards."""
    head, outputs = model.head, []
    model.zero_grad()
    for group in groups:
        batch = collator([sequences[index] for index in group])
        with around():
            output = model.features(batch) if head.is_linear else model.rewards(batch)
        rewards = head.rewards(output) if head.is_linear else output
        _backward(model, rewards @ (1.0 + torch.tensor(group, device=model.device)))
        outputs.append(output.detach().cpu())
    return torch.cat(outputs), _take_gradient(model)


def _randomize_adapters(model: RewardModel) -> None:
    """A new adapter is zero, and so is half of its gradient."""
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.trained_parameters().items():
        if "lora_B" in name:
            parameter.data.copy_(0.01 * torch.randn(parameter.shape, generator=generator))


def _backward(model: RewardModel, loss: Tensor) -> None:
    (loss * (_FLOAT16_LOSS_SCALE if model.dtype == torch.float16 else 1.0)).backward()


def _take_gradient(model: RewardModel) -> Tensor:
    """The head's is left out where there is another: it is far larger, and would hide the rest."""
    trained, head = model.trained_parameters(), model.head.parameters()
    chosen = [value for name, value in trained.items() if name not in head] or list(head.values())
    gradient = torch.cat([value.grad.flatten() for value in chosen if value.grad is not None]).cpu()
    model.zero_grad()
    return gradient


def _memory(model: RewardModel, length: int, checkpoint_blocks: int) -> Outcome:
    plan, real = compare_with_plan(model, length, checkpoint_blocks)
    planned = plan.peak_bytes
    detail = f"planned {format_bytes(planned)}, real {format_bytes(real)} ({planned / real - 1:+.0%})"
    limit = with_margin(plan.parts) + _MEMORY_SLACK * planned
    # Too high an estimate costs only speed.
    return real <= limit, f"{detail}, limit {format_bytes(limit)}"
