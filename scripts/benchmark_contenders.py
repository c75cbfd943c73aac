"""One timed run of one contender in benchmark.py. It has the process to itself."""

import contextlib
import functools
import gc
import json
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

import lora_rm
from lora_rm.config.loading import load_config
from lora_rm.diagnostics.shapes import random_weights
from lora_rm.model.device import (
    asked_dtype,
    card_memory,
    device_info,
    is_out_of_memory,
    peak_memory,
    pick_device,
    pick_dtype,
)
from lora_rm.records import Encoded
from lora_rm.text.pretrained import is_bare_config

PROMPT_TOKENS, RESPONSE_TOKENS, RESPONSES = 400, 100, 8
CUDA_CONTEXT_BYTES = 2**29
"""About what the driver takes from a card before the allocator gets any."""


def run(name, job):
    config = load_config(None, job.settings)
    device = pick_device(config.model)
    # cuDNN's attention, which torch prefers on data-centre cards, compiles a kernel for each new length.
    torch.backends.cuda.enable_cudnn_sdp(False)
    if device.type == "cuda" and config.model.memory:
        # What other programs hold is left out too, or on Windows a large micro-batch would spill and crawl.
        free, total = card_memory(device)
        share = min(config.model.memory - CUDA_CONTEXT_BYTES, free) / total
        torch.cuda.set_per_process_memory_fraction(share, device.index)
    contender = {"ours": train_ours, "trl": train_trl, "score": score}[name.split("-")[0]]
    try:
        with contextlib.redirect_stdout(sys.stderr), tempfile.TemporaryDirectory(dir=job.scratch) as folder:
            result = contender(name, job, config, device, Path(folder))
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise MemoryError from None
        raise
    return {"rate": result["items"] / result["seconds"], "peak_bytes": peak_memory(device), **result}


def now(device):
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def train_ours(name, job, config, device, folder):
    from lora_rm.data.store import prepare_data
    from lora_rm.planning.plan import make_plan
    from lora_rm.planning.work import estimate_work
    from lora_rm.text.tokenizer import load_encoder

    file = job.files["ten times" if name == "ours-10x" else "once"]
    settings = job.settings | {
        "data.train": str(file),
        "data.eval_fraction": 0,
        "data.duplicates": "keep",
        "train.batch_size": job.pairs_per_step,
        "train.warm_start": False,
        "train.hardening": False,
        "train.epochs": 1,
    }
    if name == "ours-int8":
        settings |= {"train.products": "int8"}
    if name == "ours-half-frozen":
        settings |= {"freeze.policy": "bottom", "freeze.layers": 0.5}
    marks, tokens = [], []

    def clock(event):
        if event.kind == "start" and name == "ours-int8" and not event.model.int8_layers:
            raise RuntimeError("int8 products are not in use here")
        if event.kind == "step":
            marks.append(now(device))
            tokens.append(event.metrics["tokens"])

    lora_rm.train(output=folder / "run", settings=settings, callbacks=[clock])
    peak_bytes = peak_memory(device)

    config = load_config(None, settings)
    store = prepare_data(config.data, load_encoder(config.model), config.train.seed).train
    check_count(len(store), file)
    plan = make_plan(config, store=store)
    work = estimate_work(config, plan, store)
    return {
        "items": len(store) - job.pairs_per_step,
        "seconds": marks[-1] - marks[0],
        "setting": f"{plan.token_budget} tokens, {plan.checkpoint_blocks} blocks checkpointed",
        "peak_bytes": peak_bytes,
        "tokens": sum(tokens[1:]),
        "flops": work.flops * sum(tokens[1:]) / work.tokens,
    }


def check_count(count, file):
    rows = len(file.read_bytes().splitlines())
    if count != rows:
        raise RuntimeError(f"A trainer kept {count} of {rows} pairs, so the times cannot be compared.")


def stock_dtype(config, device):
    """bfloat16 is TRL's default, and spares it a loss scaler."""
    return (
        torch.bfloat16
        if device_info(device).has_bfloat16 and not asked_dtype(config.model)
        else pick_dtype(config.model, device)
    )


def stock_model(config, device, quantization):
    """The backbone as the transformers documentation loads it, in our quantization, with no Hub kernels."""
    import transformers
    from transformers import BitsAndBytesConfig

    dtype = stock_dtype(config, device)
    options = {"dtype": dtype, "device_map": {"": device}, "use_kernels": False}
    if quantization == "int8":
        options["quantization_config"] = BitsAndBytesConfig(load_in_8bit=True)
    elif quantization != "none":
        options["quantization_config"] = BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type=quantization,
            bnb_4bit_use_double_quant=True,
            bnb_4bit_compute_dtype=dtype,
        )
    stored = transformers.AutoConfig.from_pretrained(config.model.name, num_labels=1)
    kind = transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING[type(stored)]
    if is_bare_config(config.model.name):
        return kind.from_pretrained(None, config=stored, state_dict=random_weights(stored), **options)
    return kind.from_pretrained(config.model.name, config=stored, **options)


def stock_lora(config):
    from peft import LoraConfig

    rank = config.lora.rank
    return LoraConfig(task_type="SEQ_CLS", r=rank, lora_alpha=2 * rank, target_modules="all-linear")


def trl_arguments(config, device, folder, **options):
    from trl import RewardConfig

    dtype = stock_dtype(config, device)
    arguments = RewardConfig(
        output_dir=str(folder),
        # Its default is bf16 everywhere, which a CPU may emulate at a fraction of its fp32 speed.
        bf16=dtype == torch.bfloat16,
        fp16=dtype == torch.float16,
        use_cpu=device.type == "cpu",
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **options,
    )
    # With two cards in sight it would choose DataParallel, and then refuse it.
    arguments._n_gpu = min(arguments.n_gpu, 1)
    return arguments


def train_trl(name, job, config, device, folder):
    """Tuned, it is the fastest of `job.tuned`. Sizes are tried from the largest, until one is slower."""
    train = functools.partial(time_trl, job, config, device, folder)
    if name == "trl-defaults":
        return train(8)
    trials = []
    for checkpoints in (False, True):
        sizes = [int(each.removesuffix("c")) for each in job.tuned if each.endswith("c") == checkpoints]
        previous = float("inf")
        for size in sorted(sizes, reverse=True):
            try:
                trial = train(size, gradient_checkpointing=checkpoints, pad_to_multiple_of=None)
            except torch.OutOfMemoryError:
                continue
            trials.append(trial | {"setting": f"{size} pairs" + ", checkpointed" * checkpoints})
            if trial["seconds"] > previous:
                break
            previous = trial["seconds"]
    if not trials:
        raise MemoryError
    tried = {trial["setting"]: trial["seconds"] for trial in trials}
    return min(trials, key=lambda trial: trial["seconds"]) | {"tried": tried}


def time_trl(job, config, device, folder, micro_batch, **options):
    from datasets import Dataset
    from transformers import AutoTokenizer, PrinterCallback, TrainerCallback
    from trl import RewardTrainer

    gc.collect()
    if device.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)
    marks = []

    class Clock(TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            marks.append(now(device))

    arguments = trl_arguments(
        config,
        device,
        folder,
        num_train_epochs=1,
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=job.pairs_per_step // micro_batch,
        max_length=job.max_length,
        **options,
    )
    rows = [json.loads(line) for line in job.files["once"].read_bytes().splitlines()]
    trainer = RewardTrainer(
        stock_model(config, device, job.quantization),
        arguments,
        train_dataset=Dataset.from_list(rows),
        processing_class=AutoTokenizer.from_pretrained(job.model.removesuffix("config.json")),
        peft_config=stock_lora(config),
        callbacks=[Clock()],
    )
    check_count(len(trainer.train_dataset), job.files["once"])
    for parameter in trainer.model.parameters():
        if parameter.requires_grad and parameter.dtype == torch.float16:  # The loss scaler refuses those.
            parameter.data = parameter.data.float()
    trainer.remove_callback(PrinterCallback)
    trainer.train()
    items = len(rows) - job.pairs_per_step
    return {"items": items, "seconds": marks[-1] - marks[0], "peak_bytes": peak_memory(device)}


def score(name, job, config, device, folder):
    """Both sides start from token ids, end with rewards in host memory, and are warmed up first."""
    generator = np.random.default_rng(job.seed)
    prompt = generator.integers(10, 250, PROMPT_TOKENS)
    ids = np.hstack(
        [np.tile(prompt, (RESPONSES, 1)), generator.integers(10, 250, (RESPONSES, RESPONSE_TOKENS))]
    )

    def seconds(function):
        """On a card one call is too short to time, and the first at each size loads kernels."""
        times = []
        for _ in range(7 if device.type == "cuda" else 1):
            start = now(device)
            function()
            times.append(now(device) - start)
        return statistics.median(times)

    if name == "score-ours":
        from lora_rm.model.reward_model import build_model
        from lora_rm.scoring.scorer import Scorer

        scorer = Scorer.of(build_model(config))
        sequences = [Encoded(row.astype(np.int32), PROMPT_TOKENS) for row in ids]
        scorer.rewards(sequences[:1])
        return {"items": RESPONSES, "seconds": seconds(lambda: scorer.rewards(sequences))}

    from peft import get_peft_model

    model = stock_model(config, device, job.quantization if name == "score-plain" else "none")
    model.config.pad_token_id = 0
    if name == "score-plain":
        model = get_peft_model(model, stock_lora(config))
    model.eval()

    @torch.inference_mode()
    def rewards(rows, batch_size):
        batches = torch.from_numpy(rows).to(device).split(batch_size)
        return torch.cat([model(input_ids=batch, use_cache=False).logits for batch in batches]).cpu()

    rewards(ids[:1], 1)
    # The first run finds the best batch size, and each run then times it afresh.
    found = job.scratch / f"{name}.batch"
    if not found.exists():
        times = {size: seconds(functools.partial(rewards, ids, size)) for size in (1, 2, 4, 8)}
        found.write_text(str(min(times, key=times.get)), encoding="utf-8")
    best = int(found.read_bytes())
    return {"items": RESPONSES, "seconds": seconds(lambda: rewards(ids, best)), "setting": f"{best} a batch"}
