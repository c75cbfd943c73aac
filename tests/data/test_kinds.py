"""Files that would give a wrong comparison if one of their columns or conventions were overlooked."""

import bz2
import json
import logging

import datasets
import pytest

from lora_rm.config.data import DataSettings, Source
from lora_rm.data.reading import read_records
from lora_rm.data.report import ReadReport
from lora_rm.errors import DataError
from lora_rm.scoring.rows import rows_of_source
from tests.data.reading import assistant, jsonl, offers, pair, read, user

Q, GOOD, BAD = "Why?", "The tides.", "Soup."
RIGHT = pair(Q, GOOD, BAD)
ROW = {"prompt": Q, "chosen": GOOD, "rejected": BAD}


@pytest.fixture
def save(tmp_path):
    def write(name, text):
        (tmp_path / name).write_text(text, encoding="utf-8")
        return tmp_path / name

    return write


def rated(good, bad):
    """The same two scores in every shape that has scores."""
    entries = [{"response": GOOD, "score": good}, {"response": BAD, "score": bad}]
    return [
        [{"prompt": Q, **entry} for entry in entries],
        [{"prompt": Q, "completions": entries}],
        [{"prompt": Q, "responses": [GOOD, BAD], "scores": [good, bad]}],
        [{"prompt": Q, "response_a": GOOD, "response_b": BAD, "score_a": good, "score_b": bad}],
        [{**ROW, "chosen_score": good, "rejected_score": bad}],
    ]


@pytest.mark.parametrize(("good", "bad"), [("5/5", 2), ("90%", "40"), (4, "3/5"), ("4/5", "1")])
def test_a_share_is_not_compared_with_a_plain_number(good, bad):
    for rows in rated(good, bad):
        with pytest.raises(DataError, match="notation") as error:
            read(rows)
        assert repr(good) in str(error.value)
        assert repr(bad) in str(error.value)


@pytest.mark.parametrize(("good", "bad"), [("4/5", "7/10"), ("90%", "4/5"), (0.9, "80%"), ("1/5", "0")])
def test_shares_in_one_row_are_compared_with_each_other(good, bad):
    assert [read(rows)[0] for rows in rated(good, bad)[1:]] == [[RIGHT]] * 4


def chat(*answers):
    return [message for answer in answers for message in (user(Q), assistant(answer))]


@pytest.mark.parametrize("first", [0, 1])
def test_a_verdict_on_one_turn_does_not_see_the_later_ones(first):
    row = {"conversation_a": chat(GOOD, "x"), "conversation_b": chat(BAD, "y"), "winner": "model_a"}
    rows = [{**row, "turn": first}, {**row, "turn": str(first + 1)}]
    whole = pair(Q, chat(GOOD, "x")[1:], chat(BAD, "y")[1:])
    assert read(rows)[0] == [RIGHT, whole]
    assert read(rows, columns={"turn": None})[0] == [whole, whole]
    (record, _) = read_records(Source(rows=rows), DataSettings(), ReadReport())
    assert record.columns == {"turn": first}


@pytest.mark.parametrize("first", [0, 1])
def test_scoring_reads_the_turns_that_training_reads(first, caplog):
    row = {"conversation_a": chat(GOOD, "x"), "conversation_b": chat(BAD, "y")}
    rows = [{**row, "turn": first + 1}, {**row, "turn": first}]

    def responses(**options):
        scored = rows_of_source(Source(rows=rows), DataSettings(**options), None)
        return [each.conversations[0].response for each in scored]

    assert responses() == [chat(GOOD, "x")[1:], [assistant(GOOD)]]
    assert "data.columns.turn=null" in caplog.text
    assert responses(columns={"turn": None}) == [chat(GOOD, "x")[1:]] * 2


def test_pairs_are_cut_at_their_turn_only_if_they_differ_by_then():
    rows = [{"chosen": chat(GOOD, "x"), "rejected": chat(BAD, "y"), "turn": 1}]
    rows += [{"chosen": chat("x", GOOD), "rejected": chat("x", BAD), "turn": 1}]
    assert read(rows)[0] == [RIGHT, pair([*chat("x"), user(Q)], GOOD, BAD)]


@pytest.mark.parametrize(
    "columns", [("prompt", "response_a", "response_b"), ("Question", "Answer A", "Answer B")]
)
def test_cells_that_list_turns_are_read_under_any_name_and_inside_label_studio(columns):
    cells = dict(zip(columns, (json.dumps([text] * 2) for text in (Q, BAD, GOOD)), strict=True))
    task = {"data": cells, "annotations": [{"result": [{"value": {"selected": "right"}}]}]}
    expected = [pair(Q, chat(GOOD, GOOD)[1:], chat(BAD, BAD)[1:])]
    assert read([task])[0] == read([{**cells, "winner": "B"}])[0] == expected


def test_helpsteers_markers_become_turns_in_any_shape():
    prompt = "Hi\n<extra_id_1>Assistant\nHello\n<extra_id_1>User\nWhy?"
    expected = [pair([user("Hi"), assistant("Hello"), user(Q)], GOOD, BAD)]
    preference = {"prompt": prompt, "response_1": GOOD, "response_2": BAD, "preference_strength": -2}
    ratings = [{"prompt": prompt, "response": text, "helpfulness": n} for text, n in ((GOOD, 4), (BAD, 0))]
    assert read([preference])[0] == read(ratings)[0] == expected
    assert read([{**ROW, "prompt": "Fill <extra_id_1> in."}])[0] == [pair("Fill <extra_id_1> in.", GOOD, BAD)]


SPLIT_ROWS = [{**ROW, "prompt": "a", "split": "train"}, {**ROW, "prompt": "b", "split": "val"}]
IN_TRAIN, IN_VALIDATION = pair("a", GOOD, BAD), pair("b", GOOD, BAD)


def test_data_dir_picks_a_folder_on_the_hub_or_here(monkeypatch, tmp_path, save):
    def load_dataset(path, config, **options):
        assert (path, config, options) == ("nvidia/HelpSteer2", None, {"data_dir": "preference"})
        return datasets.DatasetDict(train=datasets.Dataset.from_list(SPLIT_ROWS))

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    assert read("helpsteer2", data_dir="preference")[0] == [IN_TRAIN]
    assert read({"path": "helpsteer2", "data_dir": "preference", "split": "val"})[0] == [IN_VALIDATION]
    (tmp_path / "preference").mkdir()
    save("preference/rows.jsonl", jsonl([ROW]))
    save("other.jsonl", jsonl(SPLIT_ROWS))
    assert read(tmp_path, data_dir="preference")[0] == [RIGHT]
    with pytest.raises(DataError, match="no folder 'prefs'"):
        read(tmp_path, data_dir="prefs")


def by_two(column):
    marks = [(GOOD, 5, "one"), (BAD, 4, "one"), (GOOD, 2, "two"), (BAD, 1, "Two. ")]
    return [{"prompt": Q, "response": text, "score": score, column: who} for text, score, who in marks]


@pytest.mark.parametrize("column", ["rater", "Annotator ID", "WorkerId", "rated_by", "round", "batch_id"])
def test_ratings_are_compared_within_one_rater_or_round(column):
    rows, report = read(by_two(column))
    assert (rows, report.warnings) == ([RIGHT, RIGHT], [])
    assert len(read(by_two(column), columns={"group": None})[0]) == 4


def test_raters_under_an_unknown_name_can_be_named():
    assert read(by_two("who"), columns={"group": "who"})[0] == [RIGHT, RIGHT]


def test_one_rater_for_each_response_names_the_setting():
    with pytest.raises(DataError, match=r"data\.columns.*'group': 'rater'"):
        read(by_two("rater")[::3], labels="comparisons")


@pytest.mark.parametrize(
    "text",
    [
        "prompt,chosen,rejected,\na,b,c,\nWhy?,Tides, of course,Soup,\n",
        "prompt,chosen,rejected,\na,b,c,\nPrice?,1,000,500,\n",
        "prompt,chosen,rejected,\na,b,c,\nWhy?,Tides, of course,Soup\n",
        "prompt,chosen,rejected,notes\na,b,c,\nPrice?,1,000,500,\n",
        "prompt,chosen,rejected,notes\na,b,c,fine\nWhy?,Tides, of course,Soup,\n",
        "prompt,chosen,rejected,notes\na,b,c\nWhy?,Tides, of course,Soup\nd,e,f\n",
        "prompt;chosen;rejected;;\na;b;c;;\nWhy?;Tides; of course;Soup;;\n",
    ],
)
def test_an_unquoted_separator_is_found_behind_empty_cells(save, text):
    with pytest.raises(DataError, match=r"line 3: .*double quotes"):
        read(save("a.csv", text))


@pytest.mark.parametrize(
    ("header", "ends"),
    [("", [",", ","]), ("", ["", ","]), (",", [",", ",check this"]), (",notes", ["", ",x"])],
)
def test_stray_separators_and_notes_beside_the_table_are_harmless(save, header, ends):
    text = f"prompt,chosen,rejected{header}\n" + "".join(f"{Q},{GOOD},{BAD}{end}\n" for end in ends)
    assert read(save("a.csv", text))[0] == [RIGHT, RIGHT]


@pytest.mark.parametrize("before", [0, 300])
def test_a_tsv_without_quoting_keeps_its_quotes(save, before):
    texts = [GOOD] * before + ['"Moo" it says.', '"Unclosed', '"Whole"', 'six inches, 6"']
    file = save("a.tsv", "prompt\tchosen\trejected\n" + "".join(f"{Q}\t{text}\t{BAD}\n" for text in texts))
    assert read(file)[0] == [pair(Q, text, BAD) for text in texts]


def test_a_tsv_with_quoting_is_still_unquoted_and_checked(save):
    text = f'prompt\tchosen\trejected\n{Q}\t"Say ""moo"""\t{BAD}\n'
    rows = read(save("a.tsv", f'{text}{Q}\t{GOOD}\t"a\nb"\n'))[0]
    assert rows == [pair(Q, 'Say "moo"', BAD), pair(Q, GOOD, "a\nb")]
    with pytest.raises(DataError, match=r"line 3: .*quoted"):
        read(save("a.tsv", f'{text}{Q}\t"a" b\t{BAD}\n'))


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": Q, "completions": ["a", "b"], "labels": [True, False]},
        {"prompt": Q, "completions": '["a", "b"]', "labels": '["+", "-"]'},
        {"prompt": Q, "completions": ["a", "b"], "labels": ["good", "bad"]},
    ],
)
def test_step_labels_are_refused_as_such(row):
    with pytest.raises(DataError, match="step-level labels"):
        read([row])


@pytest.mark.parametrize(
    "row",
    [
        {"problem": Q, "steps": ["a", "b"], "label": 1},
        {"prompt": Q, "completions": ["a", "b"], "step_labels": [1, 0]},
        {"question": {"problem": Q}, "label": {"steps": [{"completions": []}]}},
        {"input": "Why? Step 1: a \u043a\u0438", "label": "Why? Step 1: a +"},
    ],
)
def test_other_shapes_of_step_labels_fit_no_mapping(row):
    with pytest.raises(DataError, match=r"data\.columns"):
        read([row])


def test_scoring_does_not_take_steps_for_responses():
    row = {"completions": ["a", "b"], "labels": [True, False]}
    source = Source(rows=[{"prompt": Q, **row}])
    with pytest.raises(DataError, match="step-level labels"):
        list(rows_of_source(source, DataSettings(), None))
    (named,) = rows_of_source(source, DataSettings(columns={"responses": next(iter(row))}), None)
    assert len(named.conversations) == 2


@pytest.mark.parametrize(("column", "marks"), [("label", (True, False)), ("rating", (1, -1))])
def test_steps_that_come_one_to_a_row_are_refused_but_rollouts_are_not(column, marks):
    def rows(*steps):
        sides = zip((GOOD, BAD), marks, steps, strict=True)
        return [{"prompt": Q, "response": text, column: mark, "step": step} for text, mark, step in sides]

    with pytest.raises(DataError, match="step-level labels"):
        read(rows(1, 2))
    assert read(rows(1, 2), columns={"response": "response"})[0] == [RIGHT]
    assert read(rows(1, 1))[0] == read(rows(0, 50))[0] == [RIGHT]


def test_nested_fields_of_unknown_names_are_listed():
    row = {"item": {"ask": Q, "kept": GOOD, "dropped": BAD}}
    with pytest.raises(DataError, match=r"'item\.ask', 'item\.kept', 'item\.dropped'"):
        read([row])
    columns = {"prompt": "item.ask", "chosen": "item.kept", "rejected": "item.dropped"}
    assert read([row], columns=columns)[0] == [RIGHT]


def test_marked_whole_answers_can_still_be_named():
    row = {"prompt": Q, "completions": [BAD, GOOD], "labels": [False, True]}
    assert read([row], columns={"scores": "labels"})[0] == [RIGHT]


def test_scoring_refuses_the_empty_prompts_of_merged_cells(save):
    file = save("a.csv", "prompt,response\nWhy?,a\n,b\n")
    with pytest.raises(DataError, match=r"line 3: field 'prompt' is empty.*merged"):
        list(rows_of_source(Source(path=str(file)), DataSettings(), None))


def test_alpaca_evals_preference_is_one_plus_a_probability():
    row = {"instruction": Q, "output_1": BAD, "output_2": GOOD, "generator_1": "m", "generator_2": "n"}
    rows = read([{**row, "preference": value} for value in (2.0, 1.9, "1,25", 1.5, 0, None)])[0]
    soft = [pair(Q, GOOD, BAD, probability=0.9), pair(Q, BAD, GOOD, probability=0.75)]
    assert rows == [RIGHT, *soft, *[pair(Q, BAD, GOOD, probability=0.5)] * 2]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": Q, "selected": GOOD, "rejected": BAD},
        {"prompt": Q, "chosen": {"answer": {"body": GOOD}}, "rejected": {"answer": {"body": BAD}}},
        {"prompt": Q, "response_a": {"x": {"body": BAD}}, "response_b": {"x": {"body": GOOD}}, "winner": "B"},
        {
            "conversation_input": [user(Q)],
            "chosen": {"m": 1, "answer": GOOD},
            "reject": {"m": 2, "answer": BAD},
        },
        {"prompt": {"id": 1, "question": Q}, "chosen": {"output": GOOD}, "rejected": {"output": BAD}},
    ],
)
def test_texts_under_other_usual_names(row):
    assert read([row])[0] == [RIGHT]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": Q, "chosen": {"m": "x", "body": GOOD}, "rejected": {"m": "y", "body": BAD}},
        {**ROW, "prompt": {"id": 1, "body": Q}},
        {"id": 1, "record": ROW},
        {"prompt": Q, "pair": {"better": GOOD, "worse": BAD}},
        {"prompt": Q, "texts": {"a": BAD, "b": GOOD}, "my notes": {"winner": "b"}},
        {"prompt": Q, "response_a": BAD, "response_b": GOOD, "meta": {"winner": "B"}},
        {"prompt": Q, "a": {"m": "x", "body": BAD}, "b": {"m": "y", "body": GOOD}, "winner": "B"},
    ],
)
def test_the_mapping_that_a_refusal_gives_works(row):
    assert read([row], **offers([row])[0])[0] == [RIGHT]


@pytest.mark.parametrize("level", [1, 5, 9])
def test_bzip2_at_any_level(tmp_path, level):
    (tmp_path / "a.jsonl.bz2").write_bytes(bz2.compress(jsonl([ROW]).encode(), level))
    assert read(tmp_path / "a.jsonl.bz2")[0] == [RIGHT]


def test_losing_most_rows_is_a_warning_that_a_stored_report_repeats(caplog):
    assert not read([ROW, {**ROW, "chosen": ""}])[1].warnings
    report = read([ROW, {**ROW, "chosen": ""}, {"prompt": Q}], on_error="skip")[1]
    ReadReport.from_json(json.loads(json.dumps(report.to_json()))).log("a.csv")
    (warning,) = (record.message for record in caplog.records if record.levelno == logging.WARNING)
    assert warning.startswith("a.csv: ") and "2 of 3 (empty response: 1, malformed: 1)" in warning
