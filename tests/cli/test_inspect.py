import json
import re
import shutil
import subprocess
import sys

import pytest
from transformers import AutoTokenizer

from lora_rm.artifacts.holdout import write_holdout
from lora_rm.config.data import DataSettings
from lora_rm.data.reading import read_records
from lora_rm.data.report import ReadReport

ROWS = [
    {"prompt": "Q1", "chosen": "longer", "rejected": "b"},
    {"prompt": "Q1", "chosen": "longer", "rejected": "b"},
    {"prompt": "Q1", "chosen": "b", "rejected": "longer"},
    {"prompt": "Q2", "chosen": "x" * 70, "rejected": "é", "margin": 2},
    {"prompt": "Q3", "chosen": "this", "rejected": "that one", "probability": 0.5},
    {"prompt": "Q4", "chosen": "same", "rejected": "same"},
]


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


@pytest.fixture
def file(tmp_path):
    (tmp_path / "pairs.jsonl").write_text(lines(ROWS), encoding="utf-8")
    return tmp_path / "pairs.jsonl"


def test_the_counts(cli, file, tmp_path):
    other = tmp_path / "eval.jsonl"
    other.write_text(lines([*ROWS[:2], {**ROWS[0], "prompt": "new"}]), encoding="utf-8")
    found = json.loads(cli("inspect", file, "--json", "--eval-data", other, "data.max_length=16").out)
    expected = {
        "format": "pairs", "rows": 6, "comparisons": 5, "ties": 1, "duplicates": 1, "contradictions": 1,
        "prompts": 3, "responses": 6, "longer_wins": 0.75, "truncated": 1,
        "leaked": {"prompts": 1, "comparisons": 2, "of": 3},
    }  # fmt: skip
    assert {key: found[key] for key in expected} == expected
    assert sum(found["skipped"].values()) == 1
    bins = {row["up_to"]: row["count"] for row in found["lengths"]["histogram"]}
    assert bins == {4: 4, 8: 4, 16: 1, 32: 0, 64: 0, 128: 1}
    assert (found["sharing"]["in_pairs"], found["sharing"]["computed"]) == (124, 96)


def test_users_text_cannot_drive_the_terminal_or_pass_for_a_label(cli):
    row = {"prompt": "[red]Q[/red]\x1b[2J", "chosen": "a\n  rejected    fake", "rejected": "b"}
    result = cli("inspect", "-", stdin=lines([row]))
    assert "[red]Q[/red]\\x1b[2J" in result.out
    assert [line.split() for line in result.out.splitlines() if line.startswith("  rejected")] == [
        ["rejected", "b"]
    ]


def test_an_export_reads_back_as_itself(cli, file, tmp_path):
    assert cli("inspect", file, "--export", tmp_path / "out.jsonl").code == 0
    written = (tmp_path / "out.jsonl").read_text(encoding="utf-8")
    assert json.loads(written.splitlines()[3]) == {
        "prompt": [{"role": "user", "content": "Q2"}],
        "chosen": [{"role": "assistant", "content": "x" * 70}],
        "rejected": [{"role": "assistant", "content": "é"}],
        "margin": 2,
    }
    assert cli("inspect", "-", "--export", "-", stdin=written).out == written


def test_an_export_loses_nothing(cli, file, tmp_path):
    assert re.search("--export.*reads", cli("inspect", tmp_path, "--export", file).err)
    assert cli("inspect", "-", "--export", file, stdin=lines(ROWS) + "{broken\n").code == 2
    assert file.read_text(encoding="utf-8") == lines(ROWS)


def test_the_tokens_are_the_chat_templates(cli, file, backbone, adapter):
    found = json.loads(cli("inspect", file, "--model", backbone, "--show", 1, "--json").out)
    exported = map(json.loads, cli("inspect", file, "--export", "-").out.splitlines())
    (example,) = found["examples"]
    tokenizer, tokens = AutoTokenizer.from_pretrained(backbone), example["tokens"]["chosen"]
    assert tokens["ids"] == tokenizer.apply_chat_template(example["prompt"] + example["chosen"])["input_ids"]
    assert tokens["scored"] == len(tokens["ids"]) - 1
    assert found["lengths"]["unit"] == "tokens"
    chats = [row["prompt"] + row[side] for row in exported for side in ("chosen", "rejected")]
    sequences = tokenizer.apply_chat_template(chats)["input_ids"]
    prefixes = {tuple(ids[:end]) for ids in sequences for end in range(1, len(ids) + 1)}
    assert found["sharing"]["computed"] == len(prefixes)
    assert found["sharing"]["in_pairs"] == sum(map(len, sequences))
    piped = cli("inspect", "-", "--model", adapter, "--show", 1, "--json", stdin=lines(ROWS))
    assert json.loads(piped.out) == found
    shown = cli("inspect", file, "--model", backbone, "--show", 1).out
    assert f"(id {tokens['ids'][-1]}), token {len(tokens['ids'])} of" in shown


def test_a_runs_column_mapping_is_reused(cli, file, adapter, tmp_path):
    shutil.copytree(adapter, tmp_path / "run" / "adapter")
    mapping = "data: {train: old.jsonl, columns: {chosen: rejected, rejected: chosen}}"
    (tmp_path / "run" / "config.yaml").write_text(mapping, encoding="utf-8")
    assert json.loads(cli("inspect", file, "--model", tmp_path / "run", "--json").out)["longer_wins"] == 0.25


@pytest.mark.slow
def test_without_a_model_torch_is_not_loaded(file):
    program = (
        "import atexit, sys; atexit.register(lambda: print({'torch', 'transformers'} & {*sys.modules}))\n"
    )
    command = [sys.executable, "-c", program + "from lora_rm.cli.app import main; main()", "inspect", file]
    output = subprocess.check_output(command, encoding="utf-8")
    assert "Longer wins   75.0%" in output
    assert output.endswith("set()\n")


RATED = [
    {
        "id": index,
        "prompt": f"Q{index // 2}",
        "response": "ab" * (index + 1),
        "rating": mark,
        "safe": index > 0,
    }
    for index, mark in enumerate([1, 5, 4, 2])
]


def test_labels_are_described_and_counted_once(cli):
    found = json.loads(cli("inspect", "-", "--json", stdin=lines(RATED)).out)
    assert found["judgments"] == [
        {"attribute": None, "kind": "rating", "count": 4, "min": 1, "max": 5, "mean": 3}
    ]
    assert (found["longer_wins"], found["unused_ratings"]) == (0.5, ["safe"])
    assert found["held_out"] == {"prompts": 0, "comparisons": 0, "labels": 0}
    with_steps = json.loads(cli("inspect", "-", "--json", "train.epochs=1", stdin=lines(RATED)).out)
    assert with_steps["held_out"] == {"prompts": 1, "comparisons": 1, "labels": 2}
    assert (found["sharing"]["in_pairs"], found["sharing"]["computed"]) == (28, 24)
    assert "data.columns.attributes='[rating, safe]'" in cli("inspect", "-", stdin=lines(RATED)).out

    text = cli("inspect", "-", "data.columns.attributes=[rating, safe]", stdin=lines(RATED)).out
    assert "safe: 3 good (75.0%) and 1 bad" in text
    assert "rating 1, safe bad" in text
    assert "Longer wins" not in text


def test_the_hold_out_of_few_rows_depends_on_the_backbone(cli, file, backbone_of):
    def line(*arguments):
        out = cli("inspect", file, *arguments).out
        assert "step" not in out
        return next(line for line in out.splitlines() if line.startswith("Hold-out"))

    decoder = line("--model", backbone_of("llama"))
    assert "cross-validated" in decoder and "encoder" not in decoder
    assert line().startswith(decoder) and "encoder" in line()
    assert "1 prompt" in line("--model", backbone_of("bert"))


def test_a_hold_out_names_its_own_attributes(cli, tmp_path):
    settings = DataSettings(train=RATED, columns={"attributes": ["safe"], "score": "rating"})
    records = list(read_records(settings.train[0], settings, ReadReport()))
    write_holdout(tmp_path / "holdout.jsonl", lambda: records)
    found = json.loads(cli("inspect", tmp_path / "holdout.jsonl", "--json").out)
    assert [(each["attribute"], each["count"]) for each in found["judgments"]] == [(None, 4), ("safe", 4)]


def test_an_export_of_ratings_holds_their_comparisons(cli, tmp_path):
    def export(*marks, prompts="QQ"):
        rows = [{"prompt": p, "response": str(m), "rating": m} for p, m in zip(prompts, marks, strict=True)]
        (tmp_path / "rated.jsonl").write_text(lines(rows))
        return cli("inspect", tmp_path / "rated.jsonl", "--export", "-")

    assert json.loads(export("3/5", "4/5").out)["chosen"][0]["content"] == "4/5"
    assert json.loads(export("1 star", "4 stars").out)["chosen"][0]["content"] == "4 stars"
    assert re.search("no comparisons.*--export", export(1, 4, prompts="PQ").err)
