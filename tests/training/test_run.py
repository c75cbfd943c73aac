import itertools
import json
import re
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import lora_rm
from lora_rm.artifacts.manifest import read_manifest
from lora_rm.config.loading import load_config
from lora_rm.config.train import TrainSettings
from lora_rm.errors import ConfigError, TrainingError
from lora_rm.losses import bradley_terry
from lora_rm.metrics import bradley_terry_loss
from lora_rm.model.reward_model import RewardModel
from lora_rm.training.validation import Validator, selection_key
from tests.tiny import PAIRS
from tests.training.helpers import (
    COLD,
    FLIPPED,
    HARDENED,
    LAST_TOKEN,
    assert_identical,
    final_tensors,
    lines,
    mixed_sources,
    reworded,
    run,
    write_rows,
)

pytestmark = [pytest.mark.usefixtures("no_report"), pytest.mark.slow]


@pytest.fixture
def backbone_passes(monkeypatch):
    """Every sequence that goes through the backbone after a run has started."""
    seen, last_states = [], RewardModel._last_states

    def counted(model, batch):
        seen.extend(sequence.ids.tobytes() for sequence in batch.sequences)
        return last_states(model, batch)

    monkeypatch.setattr(RewardModel, "_last_states", counted)
    return seen


def held_out_rewards(folder):
    scorer = lora_rm.load(folder)
    rows = [json.loads(line) for line in (folder / "holdout.jsonl").read_bytes().splitlines()]
    return np.array([scorer.score(row["prompt"], [row["chosen"], row["rejected"]]) for row in rows])


def test_a_run_learns_and_stores_what_it_measured(backbone, pairs_file, tmp_path):
    result = run(backbone, pairs_file, tmp_path / "run", HARDENED | {"train.best_by": "last"})
    summary, manifest = result.summary, read_manifest(result.adapter)
    assert summary == json.loads((result.folder / "summary.json").read_bytes())
    assert summary["eval"]["loss"] < 0.3
    assert summary["comparisons_per_second"] == summary["comparisons_trained"] / summary["train_seconds"]
    assert summary["tokens_computed"] == sum(line["tokens"] for line in lines(result.folder, "train"))

    rewards = held_out_rewards(result.folder)
    assert bradley_terry_loss(rewards[:, 0] - rewards[:, 1]) == pytest.approx(
        summary["eval"]["loss"], abs=1e-5
    )
    assert (manifest.reward_mean, manifest.reward_std) == pytest.approx(
        (rewards.mean(), rewards.std()), abs=1e-4
    )

    repeated = lora_rm.train(result.folder / "config.yaml", output=tmp_path / "again")
    assert_identical(repeated.folder, result.folder)


@pytest.mark.parametrize("kind", ["bradley_terry", "plackett_luce"])
def test_rankings_ties_soft_labels_and_weights_train(backbone, tmp_path, kind):
    ranking = mixed_sources()[1][0]
    rows = [PAIRS[0] | {"probability": 0.5}, PAIRS[1] | {"probability": 0.8}]
    flipped = PAIRS[2] | {"chosen": PAIRS[2]["rejected"], "rejected": PAIRS[2]["chosen"]}
    rows += [PAIRS[2] | {"weight": 3}, flipped]
    settings = {"data.eval_fraction": 0, "train.batch_size": 16, "train.max_steps": 60, "loss.centering": 0}
    scorer = lora_rm.load(run(backbone, [rows, [ranking]], tmp_path, settings | {"loss.kind": kind}).folder)
    assert scorer.rank(ranking["prompt"], ranking["responses"]) == [0, 1, 2, 3]
    chances = [scorer.compare(pair["prompt"], pair["chosen"], pair["rejected"]) for pair in PAIRS[:3]]
    assert chances == pytest.approx([0.5, 0.8, 0.75], abs=0.03)


def test_early_stopping_keeps_the_best_and_says_that_nothing_was_learned(backbone, tmp_path):
    settings = COLD | {"train.max_steps": 30, "train.eval_every": 2, "train.early_stopping": 2}
    result = run(backbone, PAIRS, tmp_path, settings, eval_data=reworded(FLIPPED))
    summary, evaluations = result.summary, lines(tmp_path, "eval")
    assert (summary["ended_by"], summary["steps"], summary["best_step"]) == ("early_stopping", 6, 2)
    assert [line["step"] for line in evaluations] == [2, 4, 6]
    rewards = held_out_rewards(tmp_path)
    assert bradley_terry_loss(rewards[:, 0] - rewards[:, 1]) == pytest.approx(
        evaluations[0]["loss"], abs=1e-5
    )
    assert summary["verdict"][0]["level"] == "bad"
    assert "chance" in summary["warnings"][0]


def test_a_good_result_on_few_prompts_is_not_called_nothing(backbone, tmp_path):
    held_out = [pair | {"prompt": "Which colour?"} for pair in PAIRS]
    summary = run(backbone, PAIRS, tmp_path, eval_data=held_out).summary
    assert summary["eval"]["accuracy"] > 0.8
    assert any("prompts (1)" in warning for warning in summary["warnings"])
    assert not any("learned nothing" in warning for warning in summary["warnings"])


def test_a_named_source_picks_the_result(backbone, tmp_path):
    sources = [
        {"rows": reworded(PAIRS), "alias": "same"},
        {"rows": reworded(FLIPPED[:8]), "alias": "opposite"},
    ]
    for name, step in [("same", 6), ("opposite", 3)]:
        settings = COLD | {"train.eval_every": 3, "train.best_source": name}
        summary = run(backbone, PAIRS, tmp_path / name, settings, eval_data=sources).summary
        assert summary["best_step"] == step
        assert [figures["comparisons"] for figures in summary["eval"]["sources"].values()] == [24, 8]
    with pytest.raises(ConfigError, match=r"'same'\?"):
        run(backbone, PAIRS, tmp_path / "typo", {"train.best_source": "sam"}, eval_data=sources)


def test_sources_count_equally_in_picking_the_best():
    def evaluation(pooled, *sources):
        return {"loss": pooled, "sources": {n: {"loss": v, "accuracy": v} for n, v in enumerate(sources)}}

    even, lopsided = evaluation(0.5, 0.5, 0.5), evaluation(0.41, 0.4, 0.9)
    assert selection_key(even, TrainSettings()) < selection_key(lopsided, TrainSettings())
    by_accuracy = TrainSettings(best_by="accuracy")
    assert selection_key(lopsided, by_accuracy) < selection_key(even, by_accuracy)


def test_held_out_rewards_that_are_never_finite_give_no_result(backbone, tmp_path, monkeypatch):
    monkeypatch.setattr(Validator, "values", lambda *_: torch.full((12, 1), torch.nan))
    with pytest.raises(TrainingError, match="never finite"):
        run(backbone, PAIRS, tmp_path, {"train.max_steps": 1})


def test_the_length_penalty_counts_in_picking_the_best(backbone, tmp_path):
    settings = {"loss.length_penalty": 30, "train.eval_every": 1, "train.max_steps": 8}
    first = run(backbone, FLIPPED, tmp_path / "first", COLD)
    second = run(backbone, FLIPPED, tmp_path / "second", settings | {"train.start_from": first})
    evaluations = lines(second.folder, "eval")
    best = min(evaluations, key=lambda line: line["loss"] + line["length_penalty"])
    assert min(evaluations, key=lambda line: line["loss"])["step"] == 0
    assert second.summary["best_step"] == best["step"] > 0


def test_weights_that_a_users_loss_has_not_trained_are_never_the_result(backbone, tmp_path):
    def contrary(chosen, rejected, probability, margin):
        return bradley_terry(rejected, chosen)

    summary = run(backbone, PAIRS, tmp_path, {"loss.kind": contrary}).summary
    assert lines(tmp_path, "eval")[0]["loss"] < summary["eval"]["loss"]
    assert summary["best_step"] > 0


def test_the_warm_start_learns_before_the_first_step_from_one_pass(backbone, tmp_path, backbone_passes):
    counts = {}
    result = run(
        backbone, PAIRS, tmp_path, {"train.warm_start_sequences": 24},
        callbacks=[lambda event: counts.setdefault(event.kind, len(backbone_passes))],
    )  # fmt: skip
    [warmed] = [line for line in lines(tmp_path, "eval") if line["step"] == 0]
    assert (warmed["stage"], result.summary["initial_eval"]) == ("warm_start", warmed)
    assert warmed["loss"] < np.log(2) - 0.1
    assert result.summary["warm_start"]["sequences"] == 24
    assert counts["save"] - counts["start"] == 24 + result.summary["data"]["eval"]["sequences"]
    steps = sum(line["step_seconds"] for line in lines(tmp_path, "train"))
    assert result.summary["train_seconds"] == pytest.approx(steps + result.summary["warm_start_seconds"])


def test_an_earlier_adapter_is_the_start_and_its_head_is_kept(backbone, tmp_path):
    whole = run(backbone, PAIRS, tmp_path / "first", LAST_TOKEN)
    settings = {"train.start_from": whole.folder}
    second = run(backbone, PAIRS, tmp_path / "second", settings).summary
    assert second["initial_eval"]["loss"] == pytest.approx(whole.summary["eval"]["loss"])
    assert min(line["loss"] for line in lines(tmp_path / "second", "eval")) < whole.summary["eval"]["loss"]
    assert second["warm_start"] is None
    with pytest.raises(ConfigError, match=r"--output.*reads"):
        run(backbone, PAIRS, whole.folder, settings, overwrite=True)


def test_the_prompts_of_an_earlier_run_count_as_trained_on(backbone, tmp_path, caplog):
    first = run(backbone, PAIRS[:12], tmp_path / "first", {"data.eval_fraction": 0, "train.max_steps": 1})
    settings = {"train.start_from": first, "train.max_steps": 1}
    second = run(backbone, PAIRS[12:20], tmp_path / "second", settings, eval_data=PAIRS[9:12] + PAIRS[20:])
    assert re.search("trained.* 3 of .*7 comparisons", caplog.text)
    assert lora_rm.evaluate(second, PAIRS, probes=0)["trained_prompts"]["seen"]["comparisons"] == 20


def test_the_run_stands_for_its_folder(whole, tmp_path):
    expected = pytest.approx(lora_rm.load(whole.folder).score("Hi", ["Hello."]), abs=1e-4)
    assert lora_rm.load(whole).score("Hi", ["Hello."]) == expected
    assert lora_rm.reward_function(whole)(["Hi"], ["Hello."]) == expected
    assert lora_rm.Scorer.of(RewardModel.from_pretrained(whole)).score("Hi", ["Hello."]) == expected
    merged = lora_rm.merge_adapters(whole, tmp_path / "merged", dtype="float32", verify=False)
    assert lora_rm.load(merged).score("Hi", ["Hello."]) == expected
    assert lora_rm.evaluate([whole], probes=0)["models"][0]["model"] == str(whole.folder)


def test_a_reward_model_as_the_backbone_keeps_its_head(whole, tmp_path):
    lora_rm.merge_adapters([whole.folder], tmp_path / "merged", dtype="float32")
    # Quantizing the merged weights again would move the rewards.
    second = run(tmp_path / "merged", PAIRS, tmp_path / "second", {"model.quantization": "none"}).summary
    assert second["warm_start"] is None
    assert second["initial_eval"]["loss"] == pytest.approx(whole.summary["eval"]["loss"], abs=1e-4)


@pytest.mark.parametrize("architecture", ["bert", "gpt2", "lfm2"])
def test_other_kinds_of_backbone_learn(backbone_of, tmp_path, architecture):
    settings = {"train.max_steps": 20}
    summary = run(backbone_of(architecture), PAIRS, tmp_path, settings).summary
    # The steps begin with a small head, so the last evaluation shows what they learned by themselves.
    assert lines(tmp_path, "eval")[-1]["loss"] < np.log(2) - 0.1
    assert summary["eval"]["loss"] < np.log(2) - 0.1


@pytest.fixture
def ten_seconds_a_step(monkeypatch):
    """A loss function, which alone moves the run's clock."""
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr("lora_rm.training.monitor.time", SimpleNamespace(perf_counter=lambda: clock.now))

    def loss(*tensors):
        clock.now += 10
        return bradley_terry(*tensors)

    return loss


def test_a_checkpoint_is_written_every_ten_minutes(backbone, tmp_path, ten_seconds_a_step):
    events, settings = (
        [],
        {"train.max_steps": 125, "freeze.policy": "backbone", "loss.kind": ten_seconds_a_step},
    )
    run(backbone, PAIRS, tmp_path, settings, callbacks=[events.append])
    assert [event.step for event in events if event.kind == "save"] == [0, 60, 120, 125]


def test_a_deadline_compresses_the_schedule(backbone, tmp_path, ten_seconds_a_step, caplog):
    settings = {"train.max_steps": 1000, "train.max_time": "2m", "loss.kind": ten_seconds_a_step}
    summary = run(backbone, PAIRS, tmp_path, settings).summary
    assert (summary["ended_by"], summary["steps"], summary["total_seconds"]) == ("max_time", 11, 110)
    rates = [line["learning_rate"] / 3e-3 for line in lines(tmp_path, "train")]
    assert max(rates) == pytest.approx(1, abs=0.01)
    assert rates[-1] == pytest.approx(0.1, abs=0.01)

    later = run(backbone, PAIRS, tmp_path, settings | {"train.max_time": "8h"}, resume=True)
    assert later.summary["steps"] == 11
    assert "train.max_time changes nothing" in caplog.text
    assert load_config(tmp_path).train.max_time == 120


def test_steps_that_are_not_finite_are_skipped_and_several_in_a_row_stop_the_run(backbone, tmp_path):
    def broken(steps):
        calls = itertools.count(1)
        return {
            "loss.kind": lambda *tensors: bradley_terry(*tensors) * (np.nan if next(calls) in steps else 1)
        }

    summary = run(backbone, PAIRS, tmp_path / "some", broken({2, 3})).summary
    assert summary["skipped_steps"] == 2
    assert [line["step"] for line in lines(tmp_path / "some", "train") if line["loss"] is None] == [2, 3]
    assert all(value.isfinite().all() for value in final_tensors(tmp_path / "some").values())
    with pytest.raises(TrainingError, match=r"5 steps.* step 6.*train\.learning_rate"):
        run(backbone, PAIRS, tmp_path / "all", broken(range(2, 9)))


def test_a_callback_sees_the_run_and_can_end_it(backbone, tmp_path):
    seen = []

    def callback(event):
        seen.extend([] if event.kind == "work" else [f"{event.kind} {event.step}"])
        if event.step == 2:
            event.stop()

    assert run(backbone, PAIRS, tmp_path, callbacks=[callback]).summary["ended_by"] == "callback"
    assert seen == ["start 0", "eval 0", "save 0", "step 1", "step 2", "eval 2", "save 2", "end 2"]


def test_tensorboard_gets_the_logged_figures(backbone, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    run(backbone, PAIRS, tmp_path, {"train.trackers": "tensorboard", "train.log_every": 4})
    logged = EventAccumulator(str(tmp_path / "trackers/tensorboard")).Reload().Scalars("train/loss")
    assert [entry.step for entry in logged] == [4, 6]
    assert [entry.value for entry in logged] == pytest.approx([v["loss"] for v in lines(tmp_path, "train")])


def test_wandb_gets_them_through_accelerate_or_is_asked_for(backbone, tmp_path, monkeypatch):
    monkeypatch.setattr("accelerate.utils.is_wandb_available", lambda: False)
    with pytest.raises(ConfigError, match=r"train\.trackers.*wandb"):
        run(backbone, PAIRS, tmp_path, {"train.trackers": "wandb"})
    calls = []
    session = SimpleNamespace(
        log=lambda values, step: calls.append(values), finish=lambda: calls.append("end")
    )
    monkeypatch.setitem(sys.modules, "wandb", SimpleNamespace(init=lambda **options: session))
    monkeypatch.setattr("accelerate.utils.is_wandb_available", lambda: True)
    # As in a new process, whatever the tests before this one have set up.
    monkeypatch.setattr("accelerate.PartialState._shared_state", {})
    run(backbone, PAIRS, tmp_path, {"train.trackers": "wandb"})
    assert (calls[-2]["eval/loss"], calls[-1]) == (lines(tmp_path, "eval")[-1]["loss"], "end")


def test_a_run_is_replaced_only_when_asked_and_only_by_one_that_starts(backbone, finished, tmp_path):
    (finished / "notes.txt").write_text("mine", encoding="utf-8")
    before = final_tensors(finished)
    with pytest.raises(ConfigError, match=r"--resume.*--overwrite"):
        run(backbone, PAIRS, finished)
    bad = write_rows(tmp_path / "bad.jsonl", [{"nothing": 1}])
    for output in (finished, tmp_path / "new/run"):
        with pytest.raises(lora_rm.errors.DataError):
            run(backbone, bad, output, overwrite=True)
    with pytest.raises(ConfigError, match=r"--output.*holdout\.jsonl"):
        run(backbone, PAIRS, finished, eval_data=finished / "holdout.jsonl", overwrite=True)
    torch.testing.assert_close(final_tensors(finished), before)
    assert not (tmp_path / "new").exists()

    run(backbone, PAIRS, finished, {"train.max_steps": 2}, overwrite=True)
    assert sorted(path.name for path in (finished / "checkpoints").iterdir()) == [
        "step-000000",
        "step-000002",
    ]
    assert len(lines(finished, "train")) == 2
    assert (finished / "notes.txt").exists()


def test_two_runs_cannot_share_a_folder(backbone, tmp_path):
    refused = []

    def intrude(event):
        if event.kind == "start":
            with pytest.raises(ConfigError, match="Another run") as caught:
                run(backbone, PAIRS, tmp_path, overwrite=True)
            refused.append(caught)

    assert run(backbone, PAIRS, tmp_path, callbacks=[intrude]).summary["steps"] == 6
    assert refused


def test_the_stored_temperature_gives_the_held_out_rate_of_agreement(backbone, tmp_path):
    votes = reworded([PAIRS[0]] * 36 + [FLIPPED[0]] * 4)
    scorer = lora_rm.load(run(backbone, PAIRS, tmp_path, {"train.best_by": "last"}, eval_data=votes))
    assert abs(scorer.manifest.temperature - 1) > 0.2
    assert scorer.compare(*votes[0].values()) == pytest.approx(0.9, abs=0.03)
