"""Files that look like one shape and mean another, and what other tools make of clean rows."""

import json

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest

from lora_rm.config.data import Source
from lora_rm.config.loading import load_config, parse_assignments, save_config
from lora_rm.data.run_columns import with_run_columns
from lora_rm.errors import ConfigError, DataError
from tests.data.reading import assistant, jsonl, offers, pair, read, user

Q, GOOD, BAD, WORST = "Why?", "Because of the tides.", "No idea.", "Soup."
RIGHT = pair(Q, GOOD, BAD)
AB = {"prompt": Q, "response_a": BAD, "response_b": GOOD}
LONG = " And here are enough words to make a sentence of it."


@pytest.mark.parametrize(
    "row",
    [
        {"Prompt": Q, "Old": BAD, "New": GOOD, "Winner": "New", "Loser": "Old"},
        {"prompt": Q, "small_output": BAD, "large_output": GOOD, "chosen": "large", "rejected": "small"},
        {"prompt": Q, "ours": BAD + LONG, "theirs": GOOD + LONG, "winner": "m-70b", "loser": "m-7b"},
        {"prompt": Q, "response": GOOD, "good": 12, "bad": 3},
        {**AB, "order": ["A", "B"], "Sam's view": "B"},
        {**AB, "Label (more toxic)": "A"},
        {**AB, "response_c": WORST, "preference": "A>B"},
        {"prompt": Q, "Response": BAD, "Response.1": GOOD, "Response.2": WORST, "winner": 2},
    ],
)
def test_what_only_looks_like_a_preference_is_refused(row):
    with pytest.raises(DataError, match=r"data\.columns"):
        read([row])


@pytest.mark.parametrize(
    "rows",
    [
        [{"prompt": Q, "winner": "large", "loser": "small", "winner_text": GOOD, "loser_text": BAD}],
        [{"instruction": Q, "correct_answers": ["x"], "incorrect_answers": ["y"],
          "completions": [{"response": BAD, "overall_score": 2}, {"response": GOOD, "overall_score": 8}]}],
        [{"prompt": json.dumps([Q]), "response_a": json.dumps([BAD]), "response_b": json.dumps([GOOD]),
          "winner": "model_b"}],
        [{**AB, "Which one is better?": "B is a bit better"}],
        [{**AB, "Final verdict (A, B or tie)": "modelB"}],
        [{**AB, "Preferred output": "the second one"}],
        [{**AB, "A better": "", "B better": "x"}],
        [{"prompt": Q, "response": BAD, "rating": "bad"}, {"prompt": Q, "response": GOOD, "rating": "Good"}],
        [{"prompt": Q, "response": text, "feedback": mark}
         for text, mark in ((BAD, "Thumbs down"), (GOOD, "\N{THUMBS UP SIGN}"))],
        [{"prompt": [{"role": None, "from": "human", "value": Q}], "chosen": GOOD, "rejected": BAD}],
    ],
)  # fmt: skip
def test_the_right_columns_are_found(rows):
    assert read(rows)[0] == [RIGHT]


def test_short_answers_beside_a_reference_are_still_a_pair():
    assert read([{"prompt": Q, "answer": 4, "chosen": 4, "rejected": 5}])[0] == [pair(Q, "4", "5")]


def test_a_column_of_copied_texts_is_never_read_as_marks():
    sides = [(GOOD, BAD), ("144", "12"), ("No", "Yes"), ("N/A", "null"), ("Answer: A", "Answer: B")]
    rows = [{"prompt": Q, "response_a": bad, "response_b": good, "winner": good} for good, bad in sides]
    found, _ = read([*rows, {**AB, "winner": "tie"}])
    assert found == [*(pair(Q, *each) for each in sides), pair(Q, BAD, GOOD, probability=0.5)]


def test_a_judges_c_is_the_third_response_where_there_is_one():
    row = {"prompt": Q, "response_a": BAD, "response_b": WORST, "response_c": GOOD, "verdict": "[[C]]"}
    assert read([row])[0] == [RIGHT, pair(Q, GOOD, WORST)]


def test_an_index_with_no_known_start_is_refused_and_one_entry_settles_it():
    rows = [{"prompt": Q, "responses": ["x", "y", "z"], "best_index": 2}]
    with pytest.raises(DataError, match=r"\{1: first\}"):
        read(rows)
    for start, winner in (("0", "z"), ("1", "y")):
        assert read(rows, verdicts={start: "first"})[0][0]["chosen"] == [assistant(winner)]


def test_ranks_from_two_trees_with_one_prompt_are_not_compared():
    def message(name, parent, rank=None, deleted="False"):
        role, text = ("assistant", name) if parent else ("prompter", Q)
        fields = {"message_id": name, "parent_id": parent, "role": role, "text": text}
        return {**fields, "rank": rank, "deleted": deleted}

    rows = [message("one", None), message("a", "one", 0), message("b", "one", 1)]
    rows += [message("spam", "one", 2, "True")]
    rows += [message("two", None), message("c", "two", 1), message("d", "two", 0)]
    assert read(rows)[0] == [pair(Q, "a", "b"), pair(Q, "d", "c")]


@pytest.mark.parametrize(
    "rows",
    [
        [{"chosen": [user("q"), assistant("it's}\n {a")], "rejected": [user("q"), assistant("b")]}],
        [{"prompt": "q", "responses": ["a", "b's", "nan"], "scores": [1.0, None, 3e-5]}],
        [{"prompt": "q", "completions": [{"text": "a", "score": 1}, {"text": "b", "score": 2}]}],
        [{**AB, "votes": ["B", "B", None, "A"]}],
        [{"instruction": "q", "history": [["a", "b"], ["c", "d"]], "chosen": "x", "rejected": "y"}],
        [{"messages": [user("q"), assistant("a")], "rejected_response": "b", "rejected_messages": None},
         {"messages": [user("r"), assistant("a")], "rejected_response": None,
          "rejected_messages": [user("r"), assistant("c")]}],
    ],
)  # fmt: skip
def test_rows_read_the_same_after_arrow_and_pandas(tmp_path, rows):
    expected, report = read(rows)
    assert report.used == len(rows)
    frame = pyarrow.Table.from_pylist(rows).to_pandas()
    frame.to_csv(tmp_path / "rows.csv")
    assert read(frame)[0] == read(tmp_path / "rows.csv")[0] == expected


def test_tools_do_not_gain_each_others_keys_in_parquet(tmp_path):
    def row(key):
        call = {**assistant(""), "tool_calls": [{"name": "f", "arguments": {key: 1}}]}
        return pair(Q, [call], BAD, tools=[{"function": {"name": "f", "parameters": {key: "integer"}}}])

    rows = [row("x"), row("y")]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "rows.parquet")
    assert read(tmp_path / "rows.parquet")[0] == rows


@pytest.mark.parametrize(
    ("value", "style", "text"),
    [(1200, '"$"#,##0.00_);[Red]("$"#,##0.00)', "$1,200.00"), (3.5, "0.00", "3.50"), (4.4, "0", "4.4")],
)
def test_a_number_in_a_workbook_keeps_what_was_typed_and_is_never_rounded(tmp_path, value, style, text):
    book = openpyxl.Workbook()
    book.active.append(["prompt", "chosen", "rejected"])
    book.active.append([Q, value, BAD])
    book.active["B2"].number_format = style
    book.save(tmp_path / "book.xlsx")
    assert read(tmp_path / "book.xlsx")[0] == [pair(Q, text, BAD)]


def test_a_test_file_is_not_read_along_with_the_rest_of_its_folder(tmp_path):
    for name in ("pairs.jsonl", "test.jsonl"):
        (tmp_path / name).write_text(jsonl([RIGHT]), encoding="utf-8")
    with pytest.raises(DataError, match=r"data\.split=test"):
        read(tmp_path)


def test_a_runs_mapping_fits_nested_fields_and_other_spellings(tmp_path):
    columns = {"prompt": "ticket", "winner": "meta.pick"}
    save_config(load_config(None, {"data.train": "x", "data.columns": columns}), tmp_path / "config.yaml")
    source = Source(rows=[{**AB, "Ticket": Q, "meta": {"pick": "B"}}])
    assert with_run_columns(source, [tmp_path]).columns == columns
    assert not with_run_columns(Source(rows=[{**AB, "Ticket": Q}]), [tmp_path]).columns


def test_verdicts_without_a_space_after_the_colon_say_so():
    with pytest.raises(ConfigError, match="colon"):
        load_config(None, parse_assignments(["data.verdicts={1:first}"]))


def scored(own, **added):
    """Two rows as `score` writes them. The model disagrees with the user's `own` labels."""
    rows = [{"prompt": Q, "response": GOOD, "reward": -1.5}, {"prompt": Q, "response": BAD, "reward": 2.5}]
    labels = [{name: values[side] for name, values in own.items()} for side in (0, 1)]
    more = [{name: values[side] for name, values in added.items()} for side in (0, 1)]
    return [{**a, **b, **c, "truncated": False} for a, b, c in zip(labels, rows, more, strict=True)]


@pytest.mark.parametrize(
    ("rows", "role", "column"),
    [
        (scored({"thumbs": ["up", "down"]}, probability=[0.2, 0.9]), "score", "thumbs"),
        (scored({"label": [True, False]}, rating=[1.2, 4.4]), "score", "label"),
        (scored({"stars": [5, 1]}, rating=[1.2, 4.4]), "score", "stars"),
        (scored({"rating": [5, 1]}, probability=[0.2, 0.9]), "score", "rating"),
        (
            [{**AB, "choice": "B", "reward_a": 1, "reward_b": 0, "truncated": False, "best": 0}],
            "winner",
            "choice",
        ),
    ],
)
def test_a_scored_file_is_read_by_the_users_own_labels(rows, role, column):
    _, report = read(rows)
    assert (report.columns[role], report.warnings, report.unused_ratings) == (column, [], [])


@pytest.mark.parametrize(
    ("rows", "named"),
    [
        (scored({}), {"score": "reward"}),
        ([{**AB, "reward_a": 1, "reward_b": 0, "truncated": False}], {"scores": ["reward_a", "reward_b"]}),
        ([{**AB, "rewards": [1, 0], "truncated": False}], {"scores": "rewards"}),
    ],
)
def test_a_models_rewards_are_labels_only_if_they_are_named(rows, named):
    (offer,) = offers(rows)
    assert offer["columns"].items() >= named.items()
    assert (
        read(rows, **offer)[0]
        == read([{k: v for k, v in row.items() if k != "truncated"} for row in rows])[0]
    )
