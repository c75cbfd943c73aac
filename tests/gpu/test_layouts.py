"""Each published layout trains, merges and scores on the card, on the fast paths and within its plan."""

import numpy as np
import pytest
import torch

import lora_rm
from lora_rm.batching.collators import TreeCollator
from lora_rm.config.loading import load_config
from lora_rm.data.store import prepare_data
from lora_rm.planning.plan import make_plan, with_margin
from lora_rm.text.tokenizer import load_encoder
from tests.gpu.helpers import Operators, only_on, rewards_of
from tests.layouts import LAYOUTS, publish
from tests.tiny import PAIRS
from tests.training.helpers import lines

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("no_report"), pytest.mark.slow]
# The plan has room for these in its reserve: cuBLAS takes a workspace for each thread that multiplies.
WORKSPACES = 2**27
# Each layout is simulated on one kind of card, since it takes seconds.
ON_A_T4 = ("skywork-llama", "mistral", "gemma4", "unsloth-gemma3", "qwen3.5")


@pytest.mark.parametrize(
    "name", [only_on("7.5" if name in ON_A_T4 else "8.6", name, name=name) for name in LAYOUTS]
)
def test_a_layout_trains_merges_and_scores(name, card, tmp_path, caplog):
    base, run = publish(tmp_path / "base", LAYOUTS[name]), tmp_path / "run"
    settings = {
        "model.name": base,
        "data.train": PAIRS,
        "data.eval_fraction": 0,
        "train.token_budget": 2048,
        "train.batch_size": 24,
        "train.epochs": 3,
        "train.warm_start": False,
        "train.hardening": name == "qwen3",
        "train.learning_rate": 1e-3,
    }
    config = load_config(None, settings)
    plan = make_plan(config, store=prepare_data(config.data, load_encoder(config.model), 0).train)
    allowed = torch.cuda.memory_allocated() + with_margin(plan.parts) + (0 if card else WORKSPACES)

    torch.cuda.reset_peak_memory_stats()
    lora_rm.train(output=run, settings=settings)
    losses = [line["loss"] for line in lines(run, "train")]
    peaks = [torch.cuda.max_memory_allocated(), *(line["peak_memory_bytes"] for line in lines(run, "train"))]
    assert losses[-1] < 0.95 * losses[0]
    assert max(peaks) <= allowed

    scorer = lora_rm.load(run)
    assert isinstance(scorer.models[0].collator, TreeCollator)
    assert scorer.models[0].is_fused
    assert scorer.models[0].dtype == torch.float16
    with Operators() as operators:
        rewards = rewards_of(scorer)
    assert operators.counts["_flash_attention_forward"] + operators.counts["_efficient_attention_forward"]
    assert [record.message for record in caplog.records if "Not using" in record.message] == []

    merged = lora_rm.merge_adapters(run, tmp_path / "merged", dtype="float32")
    assert merged.drift.largest <= merged.drift.limit
    assert np.abs(rewards_of(lora_rm.load(merged)) - rewards).max() < 0.1 * rewards.std()
