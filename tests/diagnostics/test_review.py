import csv
import json
import re
import shlex
import shutil

import numpy as np
import openpyxl
import pytest
import torch
import transformers

import lora_rm
from lora_rm.artifacts.adapter import open_adapter
from lora_rm.cli.common import split_arguments
from lora_rm.config.loading import load_config, save_config
from lora_rm.config.model import ModelSettings
from lora_rm.data.examples import TextExamples
from lora_rm.data.reading import read_records
from lora_rm.data.report import ReadReport
from lora_rm.diagnostics.review.features import frozen_features, load_frozen
from lora_rm.diagnostics.review.groups import disagreeing_groups
from lora_rm.diagnostics.review.judging import can_judge, judge, questions_in
from lora_rm.records import Comparison, Conversation, Label, Record, as_messages, text_of
from tests import tiny

COUNT, WRONG = 60, {7, 23, 41}
GOOD, BAD = "The sky is blue.", "=No idea."
ASKED = [f"Question {number}?" for number in range(COUNT)]
RIGHT_PAIRS = {(prompt, GOOD, BAD) for prompt in ASKED}


def write(path, rows):
    if path.suffix == ".csv":
        with path.open("w", encoding="utf-8", newline="") as file:
            writer = csv.DictWriter(file, rows[0])
            writer.writeheader()
            writer.writerows(rows)
    else:
        path.write_text("".join(json.dumps(row) + "\n" for row in rows), "utf-8")
    return path


def lines(path):
    return [json.loads(line) for line in path.read_text("utf-8").splitlines()]


def pairs(wrong=WRONG):
    sides = [(BAD, GOOD) if number in wrong else (GOOD, BAD) for number in range(COUNT)]
    return [{"prompt": p, "chosen": a, "rejected": b} for p, (a, b) in zip(ASKED, sides, strict=True)]


def singles(column, good, bad):
    """Even rows hold the good response."""
    return [
        {"prompt": prompt, "response": (GOOD, BAD)[n % 2], column: (good, bad)[(n + (n in WRONG)) % 2]}
        for n, prompt in enumerate(ASKED)
    ]


@pytest.fixture
def run_on(tmp_path, adapter, backbone):
    """A run's folder without the training, since review reads no weight of it."""

    def make(data, **settings):
        shutil.copytree(adapter, tmp_path / "run/adapter")
        config = load_config(None, {"model.name": str(backbone), "data.train": data}, settings)
        save_config(config, tmp_path / "run/config.yaml")
        return tmp_path / "run"

    return make


def trained_on(result):
    """The records that the suggested command reads."""
    _, _, run, *words, _, _ = shlex.split(result["next"])
    data = {"data.train": words[1]} if words[0] == "--data" else {}
    settings = load_config(run, split_arguments(words)[1], data).data
    sources = [*settings.train, *settings.eval]
    return [record for source in sources for record in read_records(source, settings, ReadReport())]


def as_pairs(records):
    return [
        (text_of(r.prompt), text_of(r.responses[c.chosen]), text_of(r.responses[c.rejected]))
        for r in records
        for c in r.comparisons
    ]


@pytest.mark.slow
@pytest.mark.usefixtures("no_report")
def test_a_corrected_ab_sheet_trains_with_every_row(tmp_path, backbone, cli):
    rows = [
        {"Id": f"{n:03}", "Asked": prompt, "Old": (GOOD, BAD)[n % 2], "New": (BAD, GOOD)[n % 2]}
        | {"Pick": ("Old", "New")[(n + (n in WRONG)) % 2]}
        for n, prompt in enumerate(ASKED)
    ]
    rows.append({"Id": "099", "Asked": "Not judged yet", "Old": "a", "New": "b", "Pick": ""})
    columns = {"prompt": "Asked", "responses": ["Old", "New"], "winner": "Pick"}
    source = {"path": write(tmp_path / "ab.csv", rows), "columns": columns, "encoding": "ascii"}
    run = lora_rm.train(model=backbone, data=source, output=tmp_path / "run", max_steps=1)

    printed = cli("review", run.folder).out
    assert re.search("60 comparisons: .* 95%", printed)
    assert "61 rows, 3 doubtful" in printed
    book = openpyxl.load_workbook(run.folder / "review.xlsx")
    header, *values = book.active.values
    assert header == ("review_doubt", "review_hint", "review_row", *rows[0])
    assert sorted(row[3:] for row in values) == [tuple(v or None for v in row.values()) for row in rows]
    assert {row[1:4] for row in values[:3]} == {("prefers New to Old", n + 2, f"{n:03}") for n in WRONG}
    for number in (2, 3, 4):
        book.active.cell(number, 8, "New")
    book.save(run.folder / "review.xlsx")

    command = printed.splitlines()[-1]
    assert sorted(as_pairs(trained_on({"next": command}))) == sorted(RIGHT_PAIRS)
    assert cli(*shlex.split(command)[1:]).code == 0
    held_out = [
        {text_of(row["prompt"]) for row in lines(tmp_path / name / "holdout.jsonl")}
        for name in ("run", "run-reviewed")
    ]
    assert held_out[0] == held_out[1]
    again = json.loads(cli("review", tmp_path / "run-reviewed", "--json").out)
    assert (again["labels"][0]["agreement"], again["sheets"][0]["doubtful"]) == (pytest.approx(1), [])
    assert next(openpyxl.load_workbook(again["sheets"][0]["path"]).active.values) == header


@pytest.mark.parametrize("suffix", [".jsonl", ".csv"])
@pytest.mark.slow
def test_swapped_pairs_train_as_corrected(tmp_path, run_on, suffix):
    output = tmp_path / f"out{suffix}"
    result = lora_rm.review(run_on(write(tmp_path / "pairs.jsonl", pairs())), output=output)
    found = {(each["row"], each["hint"]) for each in result["sheets"][0]["doubtful"]}
    assert found == {(n + 1, "prefers rejected to chosen") for n in WRONG}
    if suffix == ".csv":
        rows = list(csv.DictReader(output.read_text("utf-8-sig").splitlines()))
        assert rows[0]["chosen"] == f"'{BAD}"
    else:
        rows = lines(output)
    for row in rows[:3]:
        row["chosen"], row["rejected"] = row["rejected"], row["chosen"]
    write(output, rows)
    assert sorted(as_pairs(trained_on(result))) == sorted(RIGHT_PAIRS)


@pytest.mark.slow
def test_thumbs_ratings_and_attributes_each_get_a_sheet(tmp_path, run_on):
    kinds = [("label", True, False), ("rating", 5, 1), ("clear", 9, 2)]
    files = [write(tmp_path / f"{kind[0]}.jsonl", singles(*kind)) for kind in kinds]
    run = run_on([*files[:2], {"path": files[2], "columns": {"attributes": ["clear"]}}])
    result = lora_rm.review(run, output=tmp_path / "out.jsonl")
    said = [(each["kind"], each["attribute"], each["labels"]) for each in result["labels"]]
    assert said == [("good_bad", None, 60), ("rating", None, 60), ("rating", "clear", 60)]
    hints = ["looks bad", "expected about 1.", "clear: expected about 2."]
    for number, ((column, _, bad), hint) in enumerate(zip(kinds, hints, strict=True), 1):
        rows = lines(tmp_path / f"out-{number}.jsonl")
        assert {row["review_row"] - 1 for row in rows[:3]} == WRONG
        assert rows[0]["review_hint"].startswith(hint)
        write(tmp_path / f"out-{number}.jsonl", [row | {column: bad} for row in rows[:3]] + rows[3:])
    labels = [(text_of(r.responses[e.response]), e.value) for r in trained_on(result) for e in r.labels]
    assert sorted(labels) == sorted([(GOOD, 1), (BAD, 0), (GOOD, 5), (BAD, 1), (GOOD, 9), (BAD, 2)] * 30)


@pytest.mark.slow
def test_a_folder_of_rankings_and_the_data_to_evaluate_on(tmp_path, run_on):
    rows = [
        {"prompt": prompt, "responses": [GOOD, "Ask someone else.", BAD], "ranks": [1, 2, 3]}
        for prompt in ASKED
    ]
    rows[45]["ranks"] = [3, 2, 1]
    (tmp_path / "parts").mkdir()
    write(tmp_path / "parts/a.jsonl", rows[:30])
    write(tmp_path / "parts/b.jsonl", rows[30:])
    held = write(tmp_path / "test.jsonl", pairs()[:10])
    result = lora_rm.review(run_on(tmp_path / "parts", **{"data.eval": held}), output=tmp_path / "out.jsonl")
    assert [[each["row"] for each in sheet["doubtful"]] for sheet in result["sheets"]] == [[16], [8]]
    assert lines(tmp_path / "out-1.jsonl")[0]["prompt"] == ASKED[45]
    assert result["sheets"][0]["doubtful"][0]["hint"].startswith("prefers responses[")
    assert len(as_pairs(trained_on(result))) == 3 * COUNT + 10


@pytest.mark.slow
def test_a_rater_who_flips_labels_is_named(tmp_path, run_on, cli):
    raters = (np.random.default_rng(0).permutation(COUNT) % 5).tolist()
    rows = pairs({n for n, rater in enumerate(raters) if rater == 0})
    rows = [row | {"rater": f"r{raters[n]}", "id": n} for n, row in enumerate(rows)]
    printed = cli("review", run_on(write(tmp_path / "pairs.jsonl", rows))).out
    assert printed.count("Check") == 1
    assert re.search("rater = 'r0'.* 0% .* 12 labels", printed)


def test_many_groups_and_hard_prompts_raise_no_false_alarms():
    alarms = 0
    for seed in range(40):
        random = np.random.default_rng(seed)
        prompts = np.repeat(np.arange(200), 5)
        agrees = random.random(1000) < random.beta(2, 0.6, 200)[prompts]
        columns = [{"rater": random.integers(60), "topic": prompt // 3} for prompt in prompts]
        alarms += bool(disagreeing_groups(columns, agrees, prompts))
    assert alarms <= 1


def judged(width, strength):
    """Two copies of a pair for each prompt, so that a head that saw the prompt would know the label."""
    random = np.random.default_rng(0)
    features = random.normal(size=(300, 2, 1, width)).astype(np.float32)
    gaps = strength * (features[:, 0] - features[:, 1]).sum((1, 2)) + random.logistic(size=300)
    responses = [as_messages(text, "assistant") for text in "ab"]
    records = [
        Record(as_messages(str(n), "user"), responses, [Comparison(int(gap < 0), int(gap >= 0))] * 2)
        for n, gap in enumerate(gaps)
    ]
    [question] = questions_in(TextExamples(records))
    return judge(question, features.reshape(600, 1, width)).figures


def test_the_verdicts_on_noise_on_a_hard_task_and_on_an_easy_one():
    noise, hard, easy = judged(200, 0), judged(100, 1), judged(1, 1)
    assert noise["agreement"] == pytest.approx(0.5, abs=0.08)
    assert [each["beats_chance"] for each in (noise, hard, easy)] == [False, True, True]
    assert [each["more_labels_help"] for each in (noise, hard, easy)] == [False, True, False]
    assert [point["labels"] for point in hard["curve"]] == [150, 300, 600]


def features_of(adapter):
    opened = open_adapter(adapter, ModelSettings(quantization="none", dtype="float32"))
    encoder, prompt = opened.load_encoder(), as_messages("What colour is the sky?", "user")
    chats = [Conversation(prompt, as_messages(text, "assistant")) for text in (GOOD, BAD)]
    sequences = encoder.encode(chats, 64)
    return sequences, frozen_features(load_frozen(opened, encoder), sequences)


@pytest.mark.parametrize("architecture", ["llama", "roberta"])
@pytest.mark.slow
def test_features_are_those_of_the_stock_backbone_without_adapters(tmp_path, backbone_of, architecture):
    sequences, found = features_of(tiny.make_adapter(tmp_path / "adapter", backbone_of(architecture)))
    stock = transformers.AutoModel.from_pretrained(backbone_of(architecture), num_hidden_layers=2)
    for sequence, own in zip(sequences, found, strict=True):
        states = stock(torch.tensor(sequence.ids)[None].long())[0][0].detach().numpy()
        np.testing.assert_allclose(own, [states[-1], states[sequence.response_start :].mean(0)], atol=1e-4)


@pytest.mark.gpu
@pytest.mark.slow
def test_on_a_card(tmp_path, run_on):
    result = lora_rm.review(run_on(write(tmp_path / "pairs.jsonl", pairs())))
    assert {each["row"] - 1 for each in result["sheets"][0]["doubtful"]} == WRONG


@pytest.mark.slow
def test_what_a_workbook_cannot_hold_goes_to_json_lines(tmp_path, run_on):
    run = run_on(write(tmp_path / "pairs.jsonl", [*pairs(), pairs()[0] | {"note": "x" * 40_000}]))
    with pytest.raises(lora_rm.DataError, match=r"Give --output a \.jsonl file"):
        lora_rm.review(run, output=tmp_path / "out.xlsx")
    assert lora_rm.review(run)["sheets"][0]["path"] == str(run / "review.jsonl")


@pytest.mark.slow
def test_refusals_name_the_fix_and_keep_every_file(tmp_path, run_on, adapter, cli, monkeypatch):
    data = write(tmp_path / "pairs.jsonl", pairs())
    run = run_on(data)
    moved = data.rename(tmp_path / "moved.jsonl")

    def error(*arguments):
        result = cli("review", *arguments)
        assert result.code == 2
        return result.err

    assert "run's folder" in error(adapter)
    assert re.search("moved.*--data", error(run))
    assert "not a file" in error(run, "--data", "-")
    assert "at least 20 labels" in error(run, "--data", moved, "data.max_rows=19")
    assert re.search("--output.*reads", error(run, "--data", moved, "--output", moved, "--overwrite"))
    assert lines(moved) == pairs()
    with monkeypatch.context() as patch:
        patch.setattr("lora_rm.diagnostics.review.features.MOST_FEATURE_BYTES", 100 * 8 * 32)
        assert re.search(r"120 responses.* 100\b", error(run, "--data", moved))
        patch.setattr("lora_rm.diagnostics.review.sheets.MOST_ROWS", 59)
        assert "over 59 rows" in error(run, "--data", moved)
    assert len(lora_rm.review(run, pairs())["sheets"][0]["doubtful"]) == 3
    (run / "review.xlsx").write_bytes(b"corrected")
    assert "--overwrite" in error(run, "--data", moved)
    assert cli("review", run, "--data", moved, "--overwrite").code == 0
    assert (run / "review.xlsx").read_bytes().startswith(b"PK")


def test_ratings_on_a_single_prompt_are_judged_by_response():
    responses = [as_messages(str(n), "assistant") for n in range(30)]
    labels = [Label(n, "rating", n % 5) for n in range(30)]
    [question] = questions_in(TextExamples([Record(as_messages("Q", "user"), responses, [], labels=labels)]))
    assert can_judge(question)
    assert judge(question, np.arange(30, dtype=np.float32).reshape(30, 1, 1) % 5).figures["agreement"] > 0.99
