"""A run that finds more at the opening of the next turn than at the last token."""

import re
from contextlib import chdir

import numpy as np
import pytest
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

import lora_rm
from lora_rm.config.loading import load_config
from lora_rm.errors import ConfigError, ModelError, TrainingError
from lora_rm.model.inference import compute_features, compute_features_by_depth
from lora_rm.model.saving import PROBE_CONVERSATIONS
from lora_rm.text.rendering import Rendered
from tests.export.plain import PROMPT, RESPONSES, assert_same, chats, merged_scores, our_scores
from tests.tiny import PAIRS, make_backbone, make_model, make_tokenizer
from tests.training.helpers import (
    HARDENED,
    SAVING,
    assert_identical,
    crash,
    fit,
    rewards_of,
    run,
    terminate_in,
)

pytestmark = [pytest.mark.usefixtures("no_report"), pytest.mark.slow]
SETTINGS = SAVING | HARDENED | {"train.best_by": "last", "model.quantization": "none"}


@pytest.fixture(scope="module")
def deaf(tmp_path_factory):
    """The end token's embedding is so large that nothing which a block adds to it shows."""
    folder = make_backbone(tmp_path_factory.mktemp("deaf"))
    weights = load_file(folder / "model.safetensors")
    weights["model.embed_tokens.weight"][make_tokenizer().eos_token_id] *= 1e12
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.fixture(scope="module")
def chosen(deaf, pairs_file, tmp_path_factory):
    return run(deaf, pairs_file, tmp_path_factory.mktemp("chosen"), SETTINGS)


def pooling_of(result):
    return lora_rm.load(result).manifest.pooling, load_config(result.folder).model.pooling


@pytest.mark.parametrize(("name", "packing"), [("llama", "tree"), ("llama", "padded"), ("lfm2", "auto")])
def test_one_pass_gives_the_features_of_both_tokens(backbone_of, name, packing):
    settings = {"freeze.policy": "backbone", "train.packing": packing}
    model = make_model(backbone_of(name), **settings, **{"model.pooling": "next_turn"})
    backs = [len(model.encoder.opening.ids), 0]
    found = compute_features_by_depth(model, model.encoder.encode(PROBE_CONVERSATIONS), 64, [3], backs)
    places = [(layers, pooling) for layers in (3, None) for pooling in ("last", "next_turn")]
    for index, (layers, pooling) in enumerate(places):
        own = make_model(backbone_of(name), **settings, **{"model.layers": layers, "model.pooling": pooling})
        expected = compute_features(own, own.encoder.encode(PROBE_CONVERSATIONS), 64)
        np.testing.assert_allclose(found[:, index], expected, atol=1e-4)


def test_a_small_run_chooses_it_unless_told_where_to_read(deaf, tmp_path):
    found = fit(deaf, PAIRS, tmp_path / "free")
    assert pooling_of(found) == ("next_turn", "next_turn")
    assert found.summary["eval"]["accuracy"] > 0.8
    assert lora_rm.evaluate(found, probes=0)["loss"] == pytest.approx(found.summary["eval"]["loss"], abs=1e-4)
    for number, given in enumerate([{"model.pooling": "last"}, {"model.layers": 2}]):
        told = fit(deaf, PAIRS, tmp_path / str(number), given | {"train.hardening": False})
        assert lora_rm.load(told).manifest.pooling == "last"
        assert told.summary["eval"]["loss"] == pytest.approx(np.log(2), abs=0.01)


@pytest.mark.parametrize("part", ["prompt", "rejected"])
@pytest.mark.parametrize(("max_length", "pooling"), [(1024, "last"), (100, "next_turn")])
def test_it_is_not_tried_where_the_context_cuts_a_text(deaf, tmp_path, part, max_length, pooling):
    rows = [*PAIRS, PAIRS[0] | {"prompt": "Long?", part: "word " * 700}]
    result = fit(deaf, rows, tmp_path, {"train.hardening": False, "data.max_length": max_length})
    assert pooling_of(result) == (pooling, pooling)


def test_the_run_repeats_and_resumes(chosen, deaf, pairs_file, tmp_path):
    assert pooling_of(chosen) == ("next_turn", "next_turn")
    assert_identical(
        lora_rm.train(chosen.folder / "config.yaml", output=tmp_path / "again").folder, chosen.folder
    )
    crash(deaf, pairs_file, tmp_path / "broken", SETTINGS, step=3)
    assert_identical(run(deaf, pairs_file, tmp_path / "broken", SETTINGS, resume=True).folder, chosen.folder)
    with pytest.raises(ConfigError, match=r"model\.pooling"):
        run(deaf, pairs_file, chosen.folder, SETTINGS | {"model.pooling": "last"}, resume=True)


def test_a_small_run_that_is_resumed_chooses_again_and_gives_the_same_figures(deaf, pairs_file, tmp_path):
    whole = fit(deaf, pairs_file, tmp_path / "whole").summary
    with pytest.raises(TrainingError):
        fit(deaf, pairs_file, tmp_path / "broken", callbacks=[terminate_in("Hardening")])
    assert load_config(tmp_path / "broken").model.pooling == "next_turn"
    resumed = lora_rm.train(output=tmp_path / "broken", resume=True).summary
    assert (resumed["warm_start"], resumed["eval"]) == (whole["warm_start"], whole["eval"])


def test_a_small_run_that_is_resumed_keeps_a_pooling_that_was_given(deaf, pairs_file, tmp_path):
    with pytest.raises(TrainingError):
        fit(deaf, pairs_file, tmp_path, {"model.pooling": "mean"}, callbacks=[terminate_in("Hardening")])
    assert pooling_of(lora_rm.train(output=tmp_path, resume=True)) == ("mean", "mean")


def test_peft_and_plain_transformers_give_its_rewards(chosen, tmp_path):
    blocks = re.findall(r"```python\n(.*?)```", (chosen.adapter / "README.md").read_text("utf-8"), re.DOTALL)
    with chdir(chosen.adapter):
        exec(next(code for code in blocks if "PeftModel" in code), names := {})
    expected = lora_rm.load(chosen).score(names["prompt"], names["responses"])
    assert_same(names["rewards"].numpy(), np.array(expected), 1e-3)
    lora_rm.merge_adapters(chosen, tmp_path / "merged", dtype="float32")
    assert_same(merged_scores(tmp_path / "merged"), our_scores(chosen), 1e-3)
    assert_same(our_scores(tmp_path / "merged"), our_scores(chosen), 1e-3)


def test_later_runs_read_at_the_same_token(chosen, deaf, pairs_file, tmp_path):
    lora_rm.merge_adapters(chosen, tmp_path / "merged", dtype="float32")
    still = {"train.epochs": 0, "train.hardening": False, "train.rescale_head": False}
    for number, (model, start) in enumerate(
        [
            (deaf, {"train.start_from": chosen}),
            (deaf, {"train.start_from": chosen.adapter}),
            (tmp_path / "merged", {"model.quantization": "none"}),
        ]
    ):
        later = fit(model, pairs_file, tmp_path / str(number), still | start)
        assert lora_rm.load(later).manifest.pooling == "next_turn"
        assert_same(rewards_of(later), rewards_of(chosen), 1e-3)
    with pytest.raises(ModelError, match=r"model\.pooling"):
        fit(
            deaf,
            pairs_file,
            tmp_path / "other",
            still | {"train.start_from": chosen, "model.pooling": "last"},
        )


def test_an_ensembles_members_each_read_at_their_own_token(backbone, tmp_path):
    runs = [
        fit(backbone, PAIRS, tmp_path / pooling, {"model.pooling": pooling, "model.layers": 2})
        for pooling in ("last", "next_turn")
    ]
    expected = np.mean(list(map(our_scores, runs)), axis=0)
    texts = AutoTokenizer.from_pretrained(runs[1].adapter).apply_chat_template(chats(), tokenize=False)
    for scorer in map(lora_rm.load, (runs, runs[::-1])):
        assert_same(np.array(scorer.score(PROMPT, RESPONSES)), expected)
        assert_same(scorer.rewards(scorer.encode(list(map(Rendered, texts)))), expected)
    with pytest.raises(ModelError, match=r"model\.pooling"):
        lora_rm.merge_adapters(runs, tmp_path / "mean")
