"""Few labels all fit the head, and what is published comes from heads that never saw them."""

import json
import re
import shutil

import numpy as np
import pytest

import lora_rm
from lora_rm.artifacts.corrections import read_corrections, write_corrections
from lora_rm.artifacts.run_folder import CORRECTIONS, REPLACEMENT
from lora_rm.config.loading import load_config
from lora_rm.errors import TrainingError
from lora_rm.figures import read_agreements
from lora_rm.records import Conversation
from tests.export.plain import contents
from tests.tiny import PAIRS
from tests.training.helpers import (
    KINDS,
    assert_identical,
    coin_flips,
    fit,
    rewards_of,
    reworded,
    run,
    terminate_in,
)

pytestmark = pytest.mark.usefixtures("no_report")
PLAIN = {"train.hardening": False}


def agreements(stored):
    """Those that the data itself gives, and not the comparisons that labels imply."""
    found = read_agreements(stored)
    return [each for each in found if each.subject.kind != "comparison"] or found


def figures(stored):
    return [each.figure.value for each in agreements(stored)]


@pytest.fixture(scope="module")
def default(backbone, pairs_file, tmp_path_factory):
    return fit(backbone, pairs_file, tmp_path_factory.mktemp("default"))


@pytest.mark.parametrize("kind", KINDS)
def test_labels_that_a_head_learns_by_heart_are_published_near_chance(backbone, tmp_path, kind):
    published, by_heart = [], []
    for seed in range(4):
        rows, settings = coin_flips(kind, seed), KINDS[kind][1] | {"train.hardening": seed == 0}
        result = fit(backbone, rows, tmp_path / str(seed), settings)
        data = result.summary["data"]
        assert data["cross_validated"] and data["train"] == data["eval"]
        assert result.summary["warm_start"]["comparisons"] == data["train"]["prompts"] == len(rows)
        published += figures(result.summary["eval"])
        by_heart += figures(lora_rm.evaluate(result, rows, probes=0))

        assert figures(lora_rm.evaluate(result, probes=0)) == pytest.approx(figures(result.summary["eval"]))
        card = (result.adapter / "README.md").read_text(encoding="utf-8")
        shown = re.findall(r"\| Cross-validated [^|]+\| (.+) \|", card)
        assert shown == [each.describe() for each in agreements(result.summary["eval"])]
        assert "| Held-out" not in card
    # Chance is 0.5 for accuracy and AUC, and 0 for a correlation, whose range is twice as wide.
    chance, reach = (0.5, 0.1) if kind in ("pairs", "thumbs") else (0, 0.2)
    assert np.mean(published) < chance + reach < np.mean(by_heart)
    assert np.mean(published) > chance - 1.5 * reach


def test_so_are_a_handful_of_ratings(backbone, tmp_path):
    runs = [fit(backbone, coin_flips("ratings", seed)[:7], tmp_path / str(seed), PLAIN) for seed in range(5)]
    assert np.mean([figures(each.summary["eval"]) for each in runs]) < 0.3


@pytest.mark.parametrize("seed", [1, 5, 7])
def test_the_stored_scale_is_the_kept_heads_though_the_folds_pick_others(backbone, tmp_path, seed):
    result = fit(backbone, coin_flips("pairs", seed), tmp_path, PLAIN)
    deviation = rewards_of(result, coin_flips("pairs", 99)).std()
    assert 0.6 < result.summary["eval"]["reward_std"] / deviation < 1.6


def test_labels_that_say_something_are_published_as_new_prompts_find_them(default):
    found = lora_rm.evaluate(default, reworded(PAIRS), probes=0)
    assert default.summary["eval"]["accuracy"] == pytest.approx(found["accuracy"], abs=0.1)
    assert (default.summary["steps"], found["accuracy"] > 0.85) == (0, True)


def test_the_same_rows_given_as_data_are_known_to_be_trained_on(default, caplog):
    own = lora_rm.evaluate(default, probes=0)
    assert own["loss"] == pytest.approx(default.summary["eval"]["loss"], abs=1e-4)
    assert not re.search("trained on.*prompts", caplog.text)
    given = lora_rm.evaluate(default, PAIRS, probes=0)
    assert given["trained_prompts"]["seen"]["comparisons"] == len(PAIRS)
    assert re.search("trained on.*prompts", caplog.text)
    assert given["loss"] < own["loss"]


def test_conversations_that_differ_only_in_tools_or_roles_keep_their_own_corrections(tmp_path):
    def said(role, **more):
        return [{"role": role, "content": "Let me look.", **more}]

    calls = [[{"type": "function", "function": {"name": name, "arguments": {}}}] for name in ("ls", "rm")]
    conversations = [Conversation(said("user"), said("assistant", tool_calls=each)) for each in calls]
    conversations.append(Conversation(said("user"), conversations[0].response, {"tools": [{"name": "ls"}]}))
    conversations += [
        Conversation(said(role) + said("user"), said("assistant")) for role in ("system", "tool")
    ]
    changes = np.arange(5.0)[:, None]
    write_corrections(tmp_path, conversations, changes, is_cross_validated=True)
    assert read_corrections(tmp_path, conversations)[0].tolist() == changes.tolist()


def test_its_settings_file_repeats_it_and_a_resume_changes_nothing(default, tmp_path):
    assert load_config(default.folder).train.epochs == 0
    again = lora_rm.train(default.folder / "config.yaml", output=tmp_path)
    assert_identical(again.folder, default.folder)
    assert again.summary["eval"] == default.summary["eval"]
    before = contents(tmp_path)
    assert lora_rm.train(output=tmp_path, resume=True).summary == again.summary
    assert contents(tmp_path) == before


@pytest.mark.parametrize("task", ["Warm start", "Hardening"])
def test_a_signal_spares_the_run_that_it_replaces_and_it_resumes(
    backbone, pairs_file, default, finished, task
):
    before = contents(finished)
    with pytest.raises(TrainingError, match="--resume"):
        fit(backbone, pairs_file, finished, overwrite=True, callbacks=[terminate_in(task)])
    assert before.items() <= contents(finished).items()
    resumed = lora_rm.train(output=finished, resume=True)
    assert_identical(finished, default.folder)
    assert resumed.summary["eval"] == default.summary["eval"]
    assert (finished / CORRECTIONS).read_bytes() == (default.folder / CORRECTIONS).read_bytes()
    assert not (finished / REPLACEMENT).exists()


def test_a_run_that_replaces_it_does_not_keep_its_corrections(backbone, default, tmp_path):
    folder = shutil.copytree(default.folder, tmp_path / "run")
    result = run(backbone, PAIRS, folder, {"train.best_by": "last", "train.max_steps": 1}, overwrite=True)
    assert lora_rm.evaluate(result, probes=0)["loss"] == pytest.approx(
        result.summary["eval"]["loss"], abs=1e-4
    )


def test_an_update_holds_out_none_of_its_prompts(default, tmp_path):
    settings = PLAIN | {"train.start_from": default, "train.max_steps": 1}
    later = lora_rm.train(data=PAIRS + coin_flips("pairs", 0), output=tmp_path, settings=settings)
    held = [json.loads(line) for line in (tmp_path / "holdout.jsonl").read_bytes().splitlines()]
    assert held and not {row["prompt"][0]["content"] for row in held} & {pair["prompt"] for pair in PAIRS}
    assert (later.summary["steps"], later.summary["data"]["cross_validated"]) == (1, False)


def test_beside_a_judges_labels_only_peoples_are_measured(backbone, tmp_path):
    def rows(pairs, column, good, bad, **more):
        sides = (("chosen", good), ("rejected", bad))
        return [{"prompt": p["prompt"], "response": p[s], column: v, **more} for p in pairs for s, v in sides]

    # The judge has more labels, and people disagree with it.
    pairs = [pair | {"prompt": f"{n} {pair['prompt']}"} for n in range(3) for pair in PAIRS]
    theirs = [pair for n, pair in enumerate(pairs) if n % 7]
    judged = rows(theirs, "judge_label", "good", "bad", judge_confidence=1, judge_model="big")
    people = rows(pairs[::7], "label", False, True)
    result = fit(backbone, [judged, people], tmp_path, PLAIN)
    data = result.summary["data"]
    assert (data["train"]["labels"], data["eval"]["labels"]) == (len(judged + people), len(people))
    [auc] = figures(result.summary["eval"])
    assert auc < 0.3
    assert figures(lora_rm.evaluate(result, probes=0)) == pytest.approx([auc])
