import json

import numpy as np
import pytest
import torch

from lora_rm.batching.collators import TreeCollator
from lora_rm.batching.microbatches import split_step
from lora_rm.config.loading import load_config, parse_assignments
from lora_rm.data.store import prepare_data
from lora_rm.diagnostics.shapes import write_shape
from lora_rm.errors import ConfigError, ModelError
from lora_rm.model.saving import manifest_for
from lora_rm.planning.memory import held_bytes
from lora_rm.planning.plan import make_plan, scoring_budget
from lora_rm.scoring.scorer import Scorer
from lora_rm.text.tokenizer import load_encoder
from tests.tiny import make_model

pytestmark = pytest.mark.slow

GIB = 2**30
RESIDENT = {"train.offload_activations": False, "model.host_blocks": 0}


@pytest.fixture(scope="module")
def plan(tmp_path_factory):
    """Plan the 1B shape for a card of so many GiB."""
    backbone = write_shape("1b", tmp_path_factory.mktemp("1b"), weights=False)
    base = {"model.name": backbone, "model.device": "cuda", "data.max_length": 2048}
    return lambda card, settings=None: make_plan(load_config(None, base, settings), memory=int(card * GIB))


def test_nothing_is_given_up_on_a_large_card(plan):
    assert plan(24).settings == {
        "train.token_budget": 8192,
        "train.checkpoint_blocks": 0,
        "model.host_embeddings": False,
        **RESIDENT,
    }


def test_less_memory_means_more_checkpointing(plan):
    plans = [plan(card) for card in (8, 4, 3, 2)]
    counts = [each.checkpoint_blocks for each in plans]
    assert all(each.fits and each.token_budget >= 2048 and not each.advice for each in plans)
    assert counts == sorted(counts)
    assert counts[0] < counts[-1]
    assert plans[-1].host_embeddings
    assert plans[-1].parts["embeddings"] == 0


def test_host_memory_is_the_last_resort_and_takes_more_blocks_as_the_card_shrinks(plan):
    settings = {"model.quantization": "none"}
    roomy, *tight = (plan(card, settings) for card in (4, 2.75, 2.5, 2))
    assert roomy.settings.items() >= RESIDENT.items()
    assert all(each.fits and each.checkpoint_blocks == 16 for each in tight)
    assert 0 < tight[0].host_blocks < tight[-1].host_blocks
    assert tight[-1].host_parts["weights"] >= tight[-1].host_blocks * 60e6 * 2


def test_a_long_input_moves_its_checkpoints_before_any_block(plan):
    long = plan(5, {"data.max_length": 30000})
    assert (long.fits, long.offload_activations, long.host_blocks) == (True, True, 0)
    assert long.host_parts["activations"] >= 16 * 30000 * 2048 * 2
    assert "activations" in long.describe()


def test_given_settings_are_kept_even_if_they_do_not_fit(plan):
    given = {"train.token_budget": 16384, "train.checkpoint_blocks": 1, "model.host_embeddings": False}
    result = plan(4, given)
    assert result.settings == given | RESIDENT
    assert not result.fits
    assert result.advice[0].startswith("train.token_budget=null train.checkpoint_blocks=auto")


def test_a_sequence_longer_than_the_budget_is_still_counted(plan):
    assert plan(8, {"train.token_budget": 10}).parts == plan(8, {"train.token_budget": 2048}).parts


def test_only_trained_blocks_are_checkpointed(plan):
    settings = {"freeze.policy": "all_but_top", "freeze.layers": 3, "train.checkpoint_blocks": "all"}
    assert plan(8, settings).checkpoint_blocks == 3


@pytest.mark.parametrize(
    ("card", "settings"),
    [
        (3, {"model.quantization": "none", **RESIDENT}),
        (2, {"data.max_length": 20000}),
        (2.2, {"lora.rank": 256}),
    ],
)
def test_each_piece_of_advice_works_when_typed(plan, card, settings):
    result = plan(card, settings)
    *options, _smaller_model = result.advice
    assert not result.fits
    assert options
    for line in options:
        changes = parse_assignments([word for word in line.split() if "=" in word])
        assert plan(card, settings | changes).fits, line


def test_a_model_that_can_never_fit_says_so(plan):
    (advice,) = plan(0.1).advice
    assert "smaller model" in advice


def test_a_cpu_takes_small_micro_batches_but_keeps_a_pair_whole(plan):
    on_cpu = {"model.device": "cpu", "model.host_embeddings": True}
    assert plan(64, on_cpu | {"data.max_length": 128}).token_budget == 1024
    long = plan(64, on_cpu)
    assert long.token_budget == 4096
    assert long.parts["embeddings"] == 128256 * 2048 * 4


def test_the_data_decides_the_length(tmp_path):
    rows = [{"prompt": "p" * 900, "chosen": "a" * 200, "rejected": "b" * 100}]
    settings = {"data.train": rows, "data.eval_fraction": 0, "data.max_length": 8192}
    config = load_config(None, settings, {"model.name": write_shape("tiny", tmp_path, weights=False)})
    result = make_plan(config, store=prepare_data(config.data, load_encoder(config.model), 0).train)
    assert 1100 < result.longest < 1120
    assert 1200 < result.token_budget < 1220


def test_a_memory_limit_lowers_the_scoring_budget(backbone, caplog):
    model = make_model(backbone)
    tight, loose = (scoring_budget(model, held_bytes(model) + extra) for extra in (2**20, 2**30))
    assert 64 < tight < loose == scoring_budget(model)
    assert "model.memory" not in caplog.text
    assert scoring_budget(model, 1) == 64
    assert "model.memory" in caplog.text


def test_an_unknown_shape_is_refused(tmp_path):
    with pytest.raises(ConfigError, match="8b"):
        write_shape("9b", tmp_path)


def test_a_combination_stops_at_the_mildest_changes_that_are_enough(plan):
    settings = {"lora.rank": 256, "data.max_length": 20000}
    combination, _smaller_model = plan(2, settings).advice
    assert "freeze.layers=0.5 data.max_length=16384 together" in combination


def test_embeddings_that_train_stay_on_the_card(plan):
    result = plan(8, {"model.host_embeddings": True, "model.new_tokens": ["<tool>"]})
    assert (result.host_embeddings, result.parts["embeddings"]) == (False, 128256 * 2048 * 2)


def test_a_card_is_planned_for_in_the_type_that_training_would_use(plan, monkeypatch):
    monkeypatch.setenv("LORA_RM_DTYPE", "fp32")
    assert plan(8, {"model.device": "cuda:0"}).footprint.dtype == torch.float32
    assert plan(8, {"model.dtype": "fp16"}).footprint.dtype == torch.float16


def test_a_checkpoint_that_training_would_refuse_is_not_planned(tmp_path):
    path = write_shape("tiny", tmp_path, weights=False) / "config.json"
    stored = json.loads(path.read_bytes()) | {"quantization_config": {"quant_method": "gptq", "bits": 4}}
    path.write_text(json.dumps(stored), encoding="utf-8")
    with pytest.raises(ModelError, match="gptq"):
        make_plan(load_config(None, {"model.name": tmp_path}))


def test_a_ranking_stays_in_one_pass_where_memory_allows(tmp_path):
    rows = [{"prompt": "p" * 300, "responses": [c * 200 for c in "abcdefgh"], "scores": [*range(8)]}]
    settings = {"data.train": rows, "data.eval_fraction": 0}
    config = load_config(None, settings, {"model.name": write_shape("tiny", tmp_path, weights=False)})
    store = prepare_data(config.data, load_encoder(config.model), 0).train
    budget = make_plan(config, store=store).token_budget
    (batch,) = split_step(store, np.arange(len(store)), budget, TreeCollator())
    assert len(batch.pieces) == 1
    assert budget < 2000


@pytest.mark.parametrize(("token_budget", "passes"), [(None, 1), (2048, 4)])
def test_responses_share_a_prompt_longer_than_the_usual_pass(tmp_path, token_budget, passes):
    model = make_model(write_shape("tiny", tmp_path))
    scorer = Scorer([(model, manifest_for(model))], token_budget=token_budget)
    calls = []
    model.get_input_embeddings().register_forward_hook(lambda *_: calls.append(1))
    scorer.score("p" * 2100, [*"abcd"])
    assert len(calls) == passes
