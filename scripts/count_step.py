"""Count one training step of a full-size model on the simulated card, and estimate its time by a roofline.

It needs no GPU and no download. The counts are exact for the operators that Python launches; the seconds are
estimates. docs/contributing/simulated-card.md gives the method.

    python scripts/count_step.py 0.6b
    python scripts/count_step.py llama8b train.products=int8
    python scripts/count_step.py 8b --gib 8 --capability 7.5 --data long
    python scripts/count_step.py llama70b --gib 24 --host-gib 64 --tokens 2048 --pairs 4

It exits with 1 if the step takes more memory than its plan allows.
"""

import argparse
import json
import math
import os
import sys
import tempfile
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import yaml

if __name__ == "__main__":
    # A real card would answer in the simulated one's place, and bitsandbytes looks for one as it is imported.
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
sys.path.append(str(Path(__file__).resolve().parent.parent))

from lora_rm.batching.microbatches import split_step
from lora_rm.batching.schedule import iterate_steps
from lora_rm.config.loading import load_config
from lora_rm.data.store import prepare_data
from lora_rm.diagnostics import shapes
from lora_rm.model.reward_model import build_model
from lora_rm.planning.cards import find_card
from lora_rm.planning.plan import COPY_RATE, make_plan, with_margin
from lora_rm.text.tokenizer import load_encoder
from lora_rm.training.step import Stepper
from tests.simulated_card import simulate
from tests.simulated_card.card import HOST, describe, is_plumbing, place_of

CARDS = {name: find_card(name) for name in ("RTX 3060", "RTX 4090")}
# The share of the 16-bit peak that each kind of kernel is assumed to reach.
PRODUCT_RATE, INT8_RATE, FLASH_RATE, EFFICIENT_RATE = 0.85, 4 * 0.85, 0.65, 0.35
BANDWIDTH_SHARE = 0.85
SHORTEST_LAUNCH = 2e-6
HOST_SECONDS_A_LAUNCH = 15e-6

COLUMNS = ("products", "LoRA", "attention", "dequantizing", "rounding", "element-wise")
SHAPES = shapes.SHAPES | {
    "llama8b": ("llama", 128256, 32, 4096, 14336, 32, 8, 128),
    "llama70b": ("llama", 128256, 80, 8192, 28672, 64, 8, 128),
}
# The mean tokens of a prompt and of a response.
DATA = {"chat": (200, 250), "short": (40, 40), "long": (600, 700)}
# What the system, Python and the libraries are taken to use of the host's memory.
HOST_IN_USE = 4 * 2**30
TEMPLATE_TOKENS = 7

_FREE = (
    "empty",
    "new_empty",
    "detach",
    "_unsafe_view",
    "is_set_to",
    "_local_scalar",
    "lift_fresh",
    "_has_compat",
)
_PRODUCTS = ("mm", "addmm", "addmm_", "bmm", "baddbmm", "baddbmm_")
_INT8_PRODUCTS = ("_int_mm", "int8_linear_matmul")
_GATHERS = ("index_select", "embedding", "index")
_TENSORS_A_LAUNCH = 36
_LARGEST_ROTATION = 512


@dataclass(frozen=True, slots=True)
class Work:
    """What one operator does."""

    column: str
    label: str
    launches: int
    bytes: int
    operations: float = 0
    rate: float = PRODUCT_RATE

    def seconds(self, card):
        peak, bandwidth = CARDS[card].tflops * 1e12, CARDS[card].bandwidth * 1e9
        arithmetic, traffic = self.operations / (peak * self.rate), self.bytes / (bandwidth * BANDWIDTH_SHARE)
        return max(arithmetic, traffic, SHORTEST_LAUNCH * self.launches)


class Recorder:
    """An observer for the simulated card, which turns each operator into `Work`."""

    def __init__(self, rank):
        self.work = []
        self.attention_operations = 0
        self.copies = []
        """The bytes of each copy between the host and the card."""
        # Adapters that share an input may be multiplied as one.
        self._ranks = (rank, 2 * rank, 3 * rank)
        self._origins = {}

    def __call__(self, operator, args, kwargs, inputs, outputs):
        name, site = operator.overloadpacket.__name__, self._site()
        if operator.is_view or name.startswith(_FREE):
            return
        if name == "copy_" and HOST in map(place_of, inputs):
            self.copies.append(_size(inputs[0]))
            return
        label, file = f"{name} in {site}", site.partition(" ")[0]
        traffic = _traffic(name, kwargs, inputs, outputs)
        if name in _INT8_PRODUCTS:
            operations = 2 * args[0].numel() * outputs[0].shape[-1]
            self.work.append(Work("products", label, 1, traffic, operations, INT8_RATE))
        elif name in _PRODUCTS:
            left, right = [value for value in args if isinstance(value, torch.Tensor)][-2:]
            column = self._product_column(left, right, file)
            self.work.append(Work(column, label, 1, traffic, 2 * left.numel() * right.shape[-1]))
        elif "_attention_" in name:
            operations = _attention_operations(operator, args, kwargs)
            self.attention_operations += operations
            rate = FLASH_RATE if "flash" in name else EFFICIENT_RATE
            self.work.append(
                Work("attention", label, 3 if "backward" in name else 1, traffic, operations, rate)
            )
        else:
            is_batched = name.startswith(("_foreach", "_fused_adam"))
            launches = 1 + len(args[0]) // _TENSORS_A_LAUNCH if is_batched else 1
            self.work.append(Work(_other_column(name, file), label, launches, traffic))

    def _product_column(self, left, right, file):
        is_rotation = any(m.shape[-2] == m.shape[-1] <= _LARGEST_ROTATION for m in (left, right))
        if is_rotation and file == "kernels/int8.py":
            return "rounding"
        if "attention" in file:
            return "attention"
        is_thin = min(right.shape[-2:]) <= max(self._ranks) or left.shape[-2] in self._ranks
        return "LoRA" if is_thin else "products"

    def _site(self):
        """The code that launched an operator. A built-in backward pass goes to the code of its forward."""
        frame = sys._getframe(2)
        while is_plumbing(frame):
            if frame.f_code.co_name == "_engine_run_backward":
                node = torch._C._current_autograd_node()
                if node is None:
                    return "autograd"
                return f"{self._origins.get(node._sequence_nr(), 'autograd')} ({node.name()})"
            frame = frame.f_back
        # An operator's node is made just before the operator runs.
        self._origins.setdefault(torch.autograd._get_sequence_nr() - 1, site := describe(frame))
        return site


def _other_column(name, file):
    if name.startswith("dequantize") or file.endswith(("/quantization.py", "bitsandbytes/functional.py")):
        return "dequantizing"
    if name.startswith("int8_") or file == "kernels/int8.py":
        return "rounding"
    return "attention" if "attention" in file else "element-wise"


def _size(tensor):
    """Bytes, counting a broadcast dimension once."""
    return (
        math.prod(n for n, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride)
        * tensor.itemsize
    )


def _traffic(name, kwargs, inputs, outputs):
    """Each input is read once and each output written once."""
    if name in _GATHERS:
        return 2 * _size(outputs[0])
    if name == "index_copy_":
        return 2 * _size(inputs[-1])
    is_only_written = name == "copy_" or "out" in kwargs or "grad_input" in kwargs
    return sum(map(_size, inputs)) + (0 if is_only_written else sum(map(_size, outputs)))


def _attention_operations(operator, args, kwargs):
    named = dict(zip((argument.name for argument in operator._schema.arguments), args, strict=False)) | kwargs
    query, key = named["query"], named["key"]
    if "flash" in operator.name():
        starts, is_causal = (named["cum_seq_q"], named["cum_seq_k"]), named["is_causal"]
        left = named.get("window_size_left")
        window = None if left is None or left < 0 else left + 1
    else:
        starts, is_causal = (named["cu_seqlens_q"], named["cu_seqlens_k"]), named["custom_mask_type"] != 0
        window = named.get("window_size")
    if starts[0] is None:
        # What a mask hides is computed all the same.
        pairs = len(query) * query.shape[1] * key.shape[1] * (0.5 if is_causal else 1)
    else:
        pairs = 0
        for queries, keys in zip(*(np.diff(each.tolist()) for each in starts), strict=True):
            seen = np.arange(keys - queries, keys) + 1 if is_causal else np.full(queries, keys)
            pairs += int(seen.clip(0, window or keys).sum())
    # Two products forward and five backward, at two operations an element.
    return (10 if "backward" in operator.name() else 4) * pairs * query.shape[-2] * query.shape[-1]


def random_pairs(prompt, response, count):
    """Texts with log-normal lengths, for a tokenizer that makes a token of each letter."""
    generator, letters = np.random.default_rng(0), list("abcdefghijklmnopqrstuvwxyz")

    def text(mean):
        length = int(np.clip(generator.lognormal(np.log(mean) - 0.18, 0.6), 4, 3 * mean))
        return "".join(generator.choice(letters, length))

    return [
        {"prompt": text(prompt), "chosen": text(response), "rejected": text(response)} for _ in range(count)
    ]


def longest_pairs(tokens, count):
    """Pairs that have this many tokens a side, and share next to none."""
    sides = {"chosen": "a" * (tokens - TEMPLATE_TOKENS), "rejected": "b" * (tokens - TEMPLATE_TOKENS)}
    return [{"prompt": chr(33 + index % 90), **sides} for index in range(count)]


def count(options, folder, card):
    """Take the steps, and return their figures a step."""
    with mock.patch.dict(shapes.SHAPES, SHAPES):
        shapes.write_shape(options.shape, folder, weights=False, max_position_embeddings=2**20)
    rows = options.pairs * (options.steps + 1)
    settings = {
        "model.name": str(folder / "config.json"),
        "model.device": "cuda",
        "data.train": longest_pairs(options.tokens, rows)
        if options.tokens
        else random_pairs(*DATA[options.data], rows),
        "data.eval_fraction": 0,
        "data.max_length": options.tokens or 2048,
    } | {key: yaml.safe_load(value) for key, value in (each.split("=", 1) for each in options.settings)}
    config = load_config(None, settings)
    encoder = load_encoder(config.model)
    store = prepare_data(config.data, encoder, 0).train
    plan = make_plan(config, store=store)
    config = load_config(None, settings, plan.settings)
    model = build_model(config, encoder)
    stepper = Stepper(
        model, store, config, token_budget=plan.token_budget, checkpoint_blocks=plan.checkpoint_blocks
    )
    # The optimizer makes its state in its first step, which is no part of a usual one.
    for parameter in stepper.parameters.values():
        parameter.grad = torch.zeros_like(parameter)
    stepper.optimizer.step()
    stepper.optimizer.zero_grad()

    steps = list(iterate_steps(store, batch_size=options.pairs))[: options.steps]
    card.waits.clear()
    loading_peak = torch.cuda.max_memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    card.observer = recorder = Recorder(config.lora.rank)
    for step in steps:
        stepper.run(step)
    card.observer = None

    batches = [
        batch
        for step in steps
        for batch in split_step(store, step.indices, plan.token_budget, model.collator)
    ]
    pairs = sum(_visible_pairs(piece) for batch in batches for piece in batch.pieces)
    _, _, blocks, _, _, heads, _, width = SHAPES[options.shape]
    needed = pairs * heads * width * (4 * (blocks + plan.checkpoint_blocks) + 10 * model.trained_blocks)

    def a_step(values):
        return sum(values) / len(steps)

    work, peak = recorder.work, max(loading_peak, torch.cuda.max_memory_allocated())
    host = card.pinned.held + sum(
        each.nbytes for each in model.get_input_embeddings().parameters() if each.is_cpu
    )
    was_redone = (stepper.token_budget, stepper.checkpoint_blocks) != (
        plan.token_budget,
        plan.checkpoint_blocks,
    )
    return {
        "plan": plan.describe(),
        "tokens": a_step(piece.tokens for batch in batches for piece in batch.pieces),
        "micro_batches": len(batches) / len(steps),
        "longest": plan.longest,
        "launches": a_step([*(each.launches for each in work), len(recorder.copies)]),
        "bytes": a_step(each.bytes for each in work),
        "peak_bytes": peak,
        "host_bytes": host,
        "within_plan": plan.fits
        and not was_redone
        and peak <= with_margin(plan.parts)
        and host <= (plan.locked_host_bytes or math.inf),
        "copied_bytes": a_step(recorder.copies),
        "copying_seconds": a_step(max(size / COPY_RATE, SHORTEST_LAUNCH) for size in recorder.copies),
        "host_waits": {site: number / len(steps) for site, number in card.waits.items()},
        "attention_computed_over_needed": recorder.attention_operations / needed,
        "estimated_seconds": {
            name: {column: a_step(w.seconds(name) for w in work if w.column == column) for column in COLUMNS}
            for name in CARDS
        },
        "largest": {column: _largest(work, column, options.top, len(steps)) for column in options.list},
    }


def _visible_pairs(piece):
    if hasattr(piece, "tree"):
        return int((piece.tree.depth + 1).sum())
    return sum(len(each.ids) * (len(each.ids) + 1) // 2 for each in piece.sequences)


def _largest(work, column, top, steps):
    seconds, launches = Counter(), Counter()
    for each in work:
        if each.column == column:
            seconds[each.label] += each.seconds(next(iter(CARDS))) / steps
            launches[each.label] += each.launches / steps
    return [(label, value, launches[label]) for label, value in seconds.most_common(top)]


def show(figures):
    print(figures["plan"])
    print(
        f"Counted a step: {figures['tokens']:,.0f} tokens in {figures['micro_batches']:g} micro-batches, "
        f"{figures['launches']:,.0f} launches, {figures['bytes'] / 1e9:,.0f} GB moved, "
        f"a peak of {figures['peak_bytes'] / 2**30:.2f} GiB."
    )
    print(
        f"With sequences of up to {figures['longest']:,} tokens and {figures['host_bytes'] / 2**30:.2f} GiB "
        f"in host memory, that is {'within' if figures['within_plan'] else 'BEYOND'} the plan."
    )
    print(f"Attention arithmetic, computed / needed: {figures['attention_computed_over_needed']:.2f}")
    print(f"Host waits: {sum(figures['host_waits'].values()):g}")
    for site, number in figures["host_waits"].items():
        print(f"  {number:g} in {site}")
    print("\n| Estimated seconds |", " | ".join(COLUMNS), "| total |")
    print("|---" * (len(COLUMNS) + 2) + "|")
    for name, seconds in figures["estimated_seconds"].items():
        print(f"| {name} |", " | ".join(f"{s:.2f}" for s in (*seconds.values(), sum(seconds.values()))), "|")
    if copying := figures["copying_seconds"]:
        shares = [
            f"{copying / sum(seconds.values()):.1%} on an {name}"
            for name, seconds in figures["estimated_seconds"].items()
        ]
        print(
            f"\nCopying {figures['copied_bytes'] / 1e9:,.1f} GB between the host and the card adds an "
            f"estimated {copying:.2f} s: {', '.join(shares)}."
        )
    host = figures["launches"] * HOST_SECONDS_A_LAUNCH
    print(f"\nBeside that, the host needs an estimated {host:.2f} s to launch the work.")
    for column, items in figures["largest"].items():
        print(f"\nThe largest items of {column}: estimated seconds on an {next(iter(CARDS))}, and launches")
        for label, seconds, launches in items:
            print(f"  {seconds:6.3f} {launches:7,.0f}  {label}")


def main(arguments=None):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("settings", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--gib", type=float, default=12, help="the card's memory")
    parser.add_argument("--host-gib", type=float, default=32, help="the host's memory")
    parser.add_argument("--capability", default="8.6", choices=["7.5", "8.6", "8.9"])
    parser.add_argument("--data", choices=DATA, default="chat")
    parser.add_argument("--tokens", type=int, help="in place of --data: unshared pairs of this many a side")
    parser.add_argument("--pairs", type=int, default=32, help="in a step")
    parser.add_argument("--steps", type=int, default=1)
    parser.add_argument(
        "--list", nargs="+", choices=COLUMNS, default=["element-wise"], help="columns to itemize"
    )
    parser.add_argument("--top", type=int, default=15, help="items to list for each")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_intermixed_args(arguments)
    capability = tuple(map(int, options.capability.split(".")))
    free_on_host = int(options.host_gib * 2**30) - HOST_IN_USE
    with (
        tempfile.TemporaryDirectory() as folder,
        simulate(capability, gib=options.gib, values=False) as card,
        mock.patch("lora_rm.model.device._free_host_memory", lambda: free_on_host),
    ):
        figures = count(options, Path(folder), card)
    if options.json:
        print(json.dumps(figures))
    else:
        show(figures)
    return int(not figures["within_plan"])


if __name__ == "__main__":
    sys.exit(main())
