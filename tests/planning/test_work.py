import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from lora_rm.batching.schedule import iterate_steps
from lora_rm.config.loading import load_config
from lora_rm.data.store import prepare_data
from lora_rm.model.reward_model import build_model
from lora_rm.planning.plan import make_plan
from lora_rm.planning.work import estimate_work
from lora_rm.text.tokenizer import load_encoder
from lora_rm.training.step import Stepper
from tests.tiny import PAIRS, make_backbone
from tests.training.helpers import run, write_rows

# The counter knows neither these nor the CPU's attention, which is small at these lengths.
IN_PLACE = {
    torch.ops.aten.addmm_: lambda _sum, left, right, **_: 2 * left[0] * left[1] * right[1],
}
if torch.backends.mkldnn.is_available():
    IN_PLACE[torch.ops.mkldnn._linear_pointwise] = lambda x, weight, *_, **__: 2 * x.numel() * weight[0]


@pytest.mark.parametrize("freeze", [{}, {"freeze.policy": "bottom", "freeze.layers": 0.5}], ids=str)
def test_tokens_and_arithmetic_match_what_training_does(tmp_path, freeze):
    backbone = make_backbone(tmp_path, hidden_size=128, intermediate_size=384, num_hidden_layers=6)
    settings = {"data.train": PAIRS, "data.eval_fraction": 0, "train.batch_size": 12, "lora.rank": 2}
    config = load_config(None, settings, freeze, {"model.name": backbone})
    model = build_model(config)
    store = prepare_data(config.data, model.encoder, 0).train
    plan = make_plan(config, store=store)
    stepper = Stepper(model, store, config, token_budget=plan.token_budget)
    with FlopCounterMode(display=False, custom_mapping=IN_PLACE) as counter:
        results = [stepper.run(step) for step in iterate_steps(store, batch_size=12)]

    work = estimate_work(config, plan, store)
    assert work.steps == len(results)
    assert work.tokens == sum(result.tokens for result in results)
    assert work.flops == pytest.approx(counter.get_total_flops(), rel=0.06)

    longer = load_config(None, dict(config), {"train.epochs": 3})
    assert estimate_work(longer, plan, store).tokens == 3 * work.tokens


@pytest.mark.parametrize("loss", ["bradley_terry", "plackett_luce"])
@pytest.mark.parametrize("weight", [0.5, 2])
@pytest.mark.usefixtures("no_report")
def test_the_count_follows_weights_and_whole_rankings(backbone, tmp_path, weight, loss):
    rows = [{"prompt": f"q{n}", "responses": [*"abcd"], "scores": [4, 3, 2, 1]} for n in range(6)]
    source = {"path": write_rows(tmp_path / "rankings.jsonl", rows), "weight": weight}
    settings = {"data.eval_fraction": 0, "train.max_steps": None, "loss.kind": loss}
    trained = run(backbone, source, tmp_path / "run", settings)
    config = load_config(trained.folder / "config.yaml")
    store = prepare_data(config.data, load_encoder(config.model), 0).train
    work = estimate_work(config, make_plan(config, store=store), store)
    assert (work.steps, work.tokens) == (trained.summary["steps"], trained.summary["tokens_computed"])


def test_a_frozen_backbone_is_paid_for_in_each_epoch(backbone):
    config = load_config(None, {"model.name": backbone, "data.train": PAIRS, "freeze.policy": "backbone"})
    store = prepare_data(config.data, load_encoder(config.model), 0).train
    plan = make_plan(config, store=store)
    none, one, five = (estimate_work(config.changed({"train.epochs": n}), plan, store) for n in (0, 1, 5))
    assert none.flops == 0 < one.flops
    assert five.flops == pytest.approx(5 * one.flops, rel=0.05)
