"""`lora-rm score`."""

import json
import re
import shutil

import numpy as np
import pytest
from filelock import FileLock

from lora_rm.artifacts.manifest import read_manifest, write_manifest
from lora_rm.scoring.batch import score_rows
from lora_rm.scoring.rows import rows_of_prompt
from lora_rm.scoring.scorer import Scorer, load
from tests.tiny import make_adapter

pytestmark = pytest.mark.slow

PROMPT, ANSWERS = "Name a fruit.", ["An apple.", "No.", "A stone, I think."]


def close(values):
    return pytest.approx(values, abs=1e-4)


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def parse(text):
    return [json.loads(line, parse_constant=pytest.fail) for line in text.splitlines()]


@pytest.fixture(scope="module")
def scorer(adapter):
    return load(adapter)


@pytest.fixture(scope="module")
def expected(scorer):
    return scorer.score(PROMPT, ANSWERS)


@pytest.fixture
def score(cli, adapter):
    def run(rows, *arguments, model=adapter):
        result = cli("score", model, "--data", "-", *arguments, stdin=lines(rows))
        assert result.code == 0, result.err
        return parse(result.out)

    return run


def test_each_shape_keeps_its_fields_and_its_place(score, expected):
    chat = [{"role": "user", "content": PROMPT}, {"role": "assistant", "content": ANSWERS[1]}]
    rows = [
        {"id": 7, "prompt": PROMPT, "response": ANSWERS[0], "note": "é\u2028\x9b[2J"},
        {"messages": chat},
        {"prompt": PROMPT, "responses": ANSWERS},
        {"prompt": PROMPT, "chosen": ANSWERS[2], "rejected": ANSWERS[0]},
        {"prompt": PROMPT, "chosen": ANSWERS[1], "rejected": ANSWERS[1]},
    ]
    first_wins = 1 / (1 + np.exp(expected[0] - expected[2]))
    added = [
        {"reward": close(expected[0])},
        {"reward": close(expected[1])},
        {"rewards": close(expected)},
        {"rewards": close([expected[2], expected[0]]), "preference_probability": close(first_wins)},
        {"rewards": close([expected[1], expected[1]]), "preference_probability": close(0.5)},
    ]
    assert score(rows) == [{**row, **new, "truncated": False} for row, new in zip(rows, added, strict=True)]


def test_a_prompt_on_the_command_line(cli, adapter, expected):
    responses = [f"--response={text}" for text in ANSWERS]
    [row] = parse(cli("score", adapter, "--prompt", PROMPT, *responses, "--best").out)
    assert (row["rewards"], row["best"]) == (close(expected), np.argmax(expected))
    assert parse(cli("score", adapter, "--prompt", PROMPT, responses[0]).out)[0]["reward"] == close(
        expected[0]
    )


def test_long_and_empty_responses_are_scored_and_nan_becomes_null(score):
    rows = [{"prompt": PROMPT, "response": text, "cost": float("nan")} for text in ("very long " * 99, "")]
    scored = score(rows, "data.max_length=64")
    assert [(row["truncated"], row["cost"]) for row in scored] == [(True, None), (False, None)]


def test_a_field_of_the_users_is_replaced_only_when_asked(cli, adapter, score, expected):
    rows = [{"prompt": PROMPT, "response": ANSWERS[0], "reward": "mine"}]
    refused = cli("score", adapter, "--data", "-", stdin=lines(rows))
    assert (refused.code, refused.out) == (2, "")
    assert "line 1 already has 'reward'" in refused.err
    assert score(rows, "--prefix", "rm_") == [
        {**rows[0], "rm_reward": close(expected[0]), "rm_truncated": False}
    ]
    assert score(rows, "--overwrite-fields")[0]["reward"] == close(expected[0])


def test_best_and_pairs_group_rows_by_prompt_wherever_they_lie(score, scorer, expected, tmp_path):
    other = scorer.score("Say hello.", ANSWERS)
    rows = [{"prompt": prompt, "response": text} for text in ANSWERS for prompt in (PROMPT, "Say hello.")]
    rows.insert(3, {"prompt": PROMPT, "responses": ANSWERS[::-1]})
    rows.append({"prompt": "Alone.", "response": "Yes."})
    scored = score(rows, "--best", "--pairs", tmp_path / "pairs.jsonl")

    assert [{key: new[key] for key in row} for row, new in zip(rows, scored, strict=True)] == rows
    assert scored.pop(3)["best"] == np.argmax(expected[::-1])
    for group, rewards in ((scored[0:6:2], expected), (scored[1:6:2], other)):
        assert [row["best"] for row in group] == [np.argmax(rewards)] * 3
        assert [row["is_best"] for row in group] == [value == max(rewards) for value in rewards]

    pairs = parse((tmp_path / "pairs.jsonl").read_text(encoding="utf-8"))
    for pair, rewards in zip(pairs, (expected, other, expected), strict=True):
        assert pair["chosen"] == [{"role": "assistant", "content": ANSWERS[np.argmax(rewards)]}]
        assert pair["rejected"] == [{"role": "assistant", "content": ANSWERS[np.argmin(rewards)]}]
        assert [pair["chosen_reward"], pair["rejected_reward"]] == close([max(rewards), min(rewards)])


@pytest.mark.parametrize(("factor", "count"), [(0.9, 1), (1.1, 0)])
def test_min_gap(score, expected, tmp_path, factor, count):
    file = tmp_path / "pairs.jsonl"
    score(
        [{"prompt": PROMPT, "responses": ANSWERS}], "--pairs", file, f"--min-gap={np.ptp(expected) * factor}"
    )
    assert len(parse(file.read_text(encoding="utf-8"))) == count


def test_normalize_uses_the_stored_mean_and_deviation(score, adapter, expected, tmp_path):
    copy = shutil.copytree(adapter, tmp_path / "adapter")
    write_manifest(copy, read_manifest(copy).model_copy(update={"reward_mean": 3.0, "reward_std": 2.0}))
    [row] = score([{"prompt": PROMPT, "responses": ANSWERS}], "--normalize", model=copy)
    assert row["rewards"] == close([(value - 3) / 2 for value in expected])


def test_an_ensemble_adds_its_deviation_and_worst_case(score, backbone, expected, tmp_path):
    other = make_adapter(tmp_path / "other", backbone, seed=1)
    members = np.array([expected, load(other).score(PROMPT, ANSWERS)])
    rows = [{"prompt": PROMPT, "responses": ANSWERS}]
    [row] = score(rows, other)
    assert row["rewards"] == close(members.mean(0))
    assert (row["reward_deviation"], row["reward_worst"]) == (close(members.std(0)), close(members.min(0)))
    [row] = score(rows, other, "--worst-case", "--best")
    assert (row["rewards"], row["best"]) == (close(members.min(0)), members.min(0).argmax())


def test_the_runs_column_mapping_is_used_where_it_fits(score, adapter, expected, tmp_path):
    shutil.copytree(adapter, tmp_path / "adapter")
    columns = {"prompt": "Asked", "responses": ["Old", "New"], "winner": "Pick"}
    nested = {"path": "log.jsonl", "columns": {"prompt": "meta.q", "responses": ["left", "right"]}}
    config = {"data": {"train": [{"path": "votes.csv", "columns": columns}, nested]}}
    (tmp_path / "config.yaml").write_text(json.dumps(config), encoding="utf-8")
    for row in (
        {"Asked": PROMPT, "Old": ANSWERS[0], "New": ANSWERS[1]},
        {"asked": PROMPT, "OLD": ANSWERS[0], "NEW": ANSWERS[1]},
        {"meta": {"q": PROMPT}, "left": ANSWERS[0], "right": ANSWERS[1]},
        {"prompt": PROMPT, "responses": ANSWERS[:2]},
    ):
        assert score([row], model=tmp_path)[0]["rewards"] == close(expected[:2])


def test_several_files_are_scored_one_after_another(cli, adapter, expected, tmp_path):
    arguments = []
    for number, answer in enumerate(ANSWERS):
        (tmp_path / f"{number}.jsonl").write_text(lines([{"prompt": PROMPT, "response": answer}]), "utf-8")
        arguments += ["--data", tmp_path / f"{number}.jsonl"]
    rows = parse(cli("score", adapter, *arguments, "--best").out)
    assert [row["reward"] for row in rows] == close(expected)
    assert {row["best"] for row in rows} == {np.argmax(expected)}


def test_input_is_read_only_a_bounded_way_ahead(scorer):
    read = 0

    def endless():
        nonlocal read
        while True:
            read += 1
            yield from rows_of_prompt("Hi", [str(read % 9)])

    for done, _ in zip(range(800), score_rows(scorer, endless(), normalize=False), strict=False):
        assert read - done <= 256


class TestContinuing:
    ROWS = tuple({"prompt": f"Question {number}", "response": "Yes."} for number in range(60))

    @pytest.fixture
    def output(self, cli, adapter, tmp_path):
        """An output whose run stopped at a bad row, with 48 rows scored and a torn line after them."""
        output = tmp_path / "scored.jsonl"
        output.write_text("earlier", encoding="utf-8")
        stdin = lines(self.ROWS[:50]) + "{\n"
        result = cli("score", adapter, "--data", "-", "--output", output, "--overwrite", stdin=stdin)
        assert (result.code, "line 51" in result.err) == (2, True)
        assert re.search(r"\b48 rows.*saved", result.err)
        assert output.read_text(encoding="utf-8") == "earlier"
        with (tmp_path / ".scored.jsonl.progress").open("a", encoding="utf-8") as file:
            file.write("[12")
        (tmp_path / ".scored.jsonl.0123abcd.partial").touch()
        return output

    @pytest.mark.parametrize(("change", "computed"), [("nothing", 12), ("row", 50), ("model", 60)])
    def test_only_what_is_missing_or_changed_is_computed(
        self, score, output, adapter, backbone, tmp_path_factory, monkeypatch, change, computed
    ):
        rows, model = list(self.ROWS), adapter
        if change == "row":
            rows[10] = {"prompt": "Another", "response": "No."}
        if change == "model":
            model = make_adapter(tmp_path_factory.mktemp("other") / "adapter", backbone, seed=1)
        unbroken = score(rows, model=model)
        sizes, original = [], Scorer.member_values

        def counting(self, sequences, **options):
            sizes.append(len(sequences))
            return original(self, sequences, **options)

        monkeypatch.setattr(Scorer, "member_values", counting)
        assert score(rows, "--output", output, "--overwrite", model=model) == []
        assert sum(sizes[1:]) == computed  # The first pass identifies the model.
        assert parse(output.read_text(encoding="utf-8")) == [
            {**row, "reward": close(row["reward"])} for row in unbroken
        ]
        assert list(output.parent.iterdir()) == [output]

    def test_two_processes_cannot_share_an_output(self, cli, adapter, tmp_path):
        with FileLock(tmp_path / ".out.jsonl.lock"):
            result = cli("score", adapter, "--prompt=a", "--response=b", "--output", tmp_path / "out.jsonl")
        assert (result.code, "Another process" in result.err) == (2, True)


@pytest.mark.parametrize(
    ("arguments", "hint"),
    [
        ([], "Give either"),
        (["--prompt=a"], "Give either"),
        (["--data=x.jsonl", "--response=b"], "Give either"),
        (["--data=missing.jsonl"], "missing.jsonl"),
        (["--data=builtin:demo", "--pairs=x.jsonl", "--output=./x.jsonl"], "both"),
        (["--data=x.jsonl", "--pairs=-"], "JSON Lines"),
        (["--data=x.jsonl", "--output=x.tsv"], "JSON Lines"),
        (["--data=x.jsonl", "--min-gap=1"], "needs --pairs"),
        (["--data=x.jsonl", "--min-probability=80"], "--min-probability"),
        (["--prompt=a", "--response=b", "--min-probability=0.8"], "--min-probability"),
        (["--data=x.jsonl", "--top=25"], "0.25 keeps"),
        (["--data=x.jsonl", "--min-reward=nan"], "--min-reward"),
        (["--prompt=a", "--response=b", "--worst-case"], "ensemble"),
    ],
)
def test_mistakes_exit_with_2_and_say_why(cli, adapter, arguments, hint):
    result = cli("score", adapter, *arguments)
    assert (result.code, result.out) == (2, "")
    assert hint in result.err
