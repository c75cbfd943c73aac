"""What a run holds out: its file, and the figures that are published from it."""

import json
import random
import re
from dataclasses import astuple

import pytest

import lora_rm
from lora_rm.artifacts.holdout import read_holdout, write_holdout
from lora_rm.artifacts.manifest import read_manifest
from lora_rm.config.data import DataSettings, as_sources
from lora_rm.data.reading import read_records
from lora_rm.data.report import ReadReport
from lora_rm.files import write_json
from lora_rm.records import text_of
from tests.tiny import PAIRS
from tests.training.helpers import LAST_TOKEN, THUMBS, run, write_rows

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_report")]


def ranking(number, size, levels=1000, prompt="Which one? " * 20):
    scores = random.Random(number).choices(range(levels), k=size)
    responses = [f"Answer {index} to question {number}. " * 4 for index in range(size)]
    return {"prompt": prompt and f"{prompt}{number}", "responses": responses, "scores": scores, "topic": "a"}


def read(source, **settings):
    return list(read_records(as_sources(source)[0], DataSettings(**settings), ReadReport()))


def labelled(records):
    return sorted(
        (*map(text_of, (r.prompt, r.responses[c.chosen], r.responses[c.rejected])), *astuple(c)[2:])
        for r in records
        for c in r.comparisons
    )


@pytest.mark.parametrize(("levels", "ties"), [(1000, "keep"), (5, "keep"), (2, "skip")])
def test_rankings_are_stored_in_proportion_and_read_back_whole(tmp_path, levels, ties):
    source = write_rows(tmp_path / "data.jsonl", [ranking(number, 80, levels) for number in range(3)])
    tools = [{"type": "function", "function": {"name": "f"}}]
    records = read([PAIRS[0] | {"margin": 0.5, "weight": 2, "probability": 0.7, "tools": tools}])
    records += read(source, ties=ties)
    write_holdout(path := tmp_path / "holdout.jsonl", lambda: records)
    assert path.stat().st_size < 3 * source.stat().st_size
    for found in (list(read_holdout(path)), read(path)):
        assert labelled(found) == labelled(records)
        assert (found[0].template_kwargs, found[1].columns["topic"]) == ({"tools": tools}, "a")


def test_small_rankings_stay_pairs(tmp_path):
    records = read([ranking(number, 4) for number in range(3)])
    write_holdout(path := tmp_path / "holdout.jsonl", lambda: records)
    assert ["chosen" in json.loads(line) for line in path.read_bytes().splitlines()] == [True] * 18
    found = list(read_holdout(path))
    assert (labelled(found), len(found)) == (labelled(records), 3)


@pytest.mark.parametrize("reversed_columns", [[], ["scores"]])
@pytest.mark.parametrize(("size", "others"), [(2, []), (4, []), (80, []), (4, THUMBS)])
def test_scores_are_read_back_from_pairs_rankings_and_whole_records(tmp_path, size, others, reversed_columns):
    def scores(records):
        return sorted(
            (text_of(r.responses[s.response]), s.value, s.is_negated) for r in records for s in r.scores
        )

    records = read([ranking(number, size) for number in range(3)], lower_is_better=reversed_columns)
    records += read(others) if others else []
    write_holdout(path := tmp_path / "holdout.jsonl", lambda: records)
    assert len(scores(records)) == 3 * size
    assert scores(read_holdout(path)) == scores(records)
    assert labelled(read(path)) == labelled(records)


@pytest.mark.parametrize("damage", [{"response": 2}, {"value": "high"}, {"colour": 1}])
def test_a_damaged_score_is_named(tmp_path, damage):
    row = PAIRS[0] | {"hold_out_values": [{"response": 0, "kind": "rating", "value": 3} | damage]}
    with pytest.raises(lora_rm.DataError, match=r"holdout\.jsonl.*1.*hold_out_values"):
        list(read_holdout(write_rows(tmp_path / "holdout.jsonl", [row])))


def test_a_damaged_ranking_is_named(tmp_path):
    row = {"prompt": "a", "responses": ["b", "c"], "comparisons": [{"chosen": 0, "from": 1, "to": 2}]}
    with pytest.raises(lora_rm.DataError, match=r"holdout\.jsonl.*1.*not there"):
        list(read_holdout(write_rows(tmp_path / "holdout.jsonl", [row])))


def test_every_command_takes_a_hold_out_of_rankings(cli, backbone, tmp_path):
    result = run(
        backbone, [ranking(n, 14, prompt="Q") for n in range(4)], tmp_path / "run", {"train.max_steps": 1}
    )
    path, stored = result.folder / "holdout.jsonl", result.summary["eval"]
    assert len(json.loads(path.read_bytes())["responses"]) == 14
    for data in (None, path):
        found = lora_rm.evaluate(result, data, probes=0)
        assert (found["comparisons"], found["loss"]) == (91, pytest.approx(stored["loss"], abs=1e-4))
    assert len(json.loads(cli("score", result.folder, "--data", path).out)["rewards"]) == 14
    assert lora_rm.merge_adapters([result, result], tmp_path / "mean", dtype="float32").drift.pairs == 91


def test_rows_without_a_prompt_are_not_one_prompt(backbone, tmp_path):
    rows = [{"chosen": f"Fine {number}.", "rejected": "No idea."} for number in range(40)]
    result = run(backbone, rows, tmp_path)
    found = lora_rm.evaluate(result, rows, probes=0)
    assert (found["prompts"], found["accuracy"]) == (40, 1)
    assert found["accuracy_interval"][0] == pytest.approx(0.025 ** (1 / 40), abs=0.01)
    assert found["trained_prompts"]["seen"]["comparisons"] == 30
    own = lora_rm.evaluate(result, probes=0)["accuracy_interval"]
    assert own == pytest.approx(result.summary["eval"]["accuracy_interval"])


def card(folder):
    return (folder / "README.md").read_text(encoding="utf-8")


def test_a_leaked_hold_out_is_not_published(backbone, tmp_path):
    first = run(backbone, PAIRS, tmp_path / "first", LAST_TOKEN)
    assert not re.search("trained on(?! nf4)", card(first.adapter))
    held = {json.loads(line)["row"] for line in (first.folder / "holdout.jsonl").read_bytes().splitlines()}
    seen = [pair for row, pair in enumerate(PAIRS, 1) if row not in held][:9]
    wrong = {"prompt": "New?", "chosen": PAIRS[0]["rejected"], "rejected": PAIRS[0]["chosen"]}
    settings, data = (
        {"train.start_from": first.folder, "train.max_steps": 1},
        [PAIRS[0] | {"prompt": "Other?"}],
    )
    second = run(backbone, data, tmp_path / "second", settings, eval_data=[*seen, wrong])
    assert (second.summary["eval"]["accuracy"], second.summary["eval"]["unseen"]["accuracy"]) == (0.9, 0)
    assert "9 of the 10 comparisons" in " ".join(second.summary["warnings"])
    lora_rm.merge_adapters(second, tmp_path / "merged", verify=False)
    lora_rm.merge_adapters([second, second], tmp_path / "mean", verify=False)
    for folder in (second.adapter, tmp_path / "merged"):
        assert "| Held-out accuracy | 0.0% " in card(folder)
        assert re.search(r"trained.* 9 of .*10\b", card(folder))
    assert "Held-out accuracy, adapter 2 alone | 0.0% " in card(tmp_path / "mean")

    all_seen = run(backbone, data, tmp_path / "third", settings, eval_data=seen)
    assert "Held-out accuracy" not in card(all_seen.adapter)
    assert "every prompt" in card(all_seen.adapter)

    # As the first release stored it.
    manifest = read_manifest(second.adapter)
    del manifest.info["has_unknown_prompts"], manifest.info["metrics"]["unseen"]
    manifest.info["settings"]["train.start_from"] = "first"
    del manifest.info["verdict"]
    write_json(second.adapter / "lora_rm.json", manifest.model_dump(mode="json") | {"format_version": 1})
    assert "may have" in card(lora_rm.merge_adapters(second, tmp_path / "old", verify=False).folder)


def test_a_start_whose_prompts_are_unknown_gets_a_caveat_that_is_handed_on(backbone, tmp_path):
    start = run(backbone, PAIRS, tmp_path / "first").adapter.rename(tmp_path / "alone")
    for name in ("second", "third"):
        start = run(
            backbone, PAIRS, tmp_path / name, {"train.start_from": start, "train.max_steps": 1}
        ).adapter
        assert re.search("may have.*held-out", card(start))
