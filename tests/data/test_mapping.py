"""What a mapping can say, the rival readings that stop detection, and a mapping's way back as settings."""

import json

import pytest

from lora_rm.config.data import DataSettings, Source, as_sources
from lora_rm.config.loading import load_config, save_config
from lora_rm.data.formats.mapping import as_arguments
from lora_rm.data.reading import read_records
from lora_rm.data.report import ReadReport
from lora_rm.data.run_columns import save_mappings, with_run_columns
from lora_rm.errors import DataError
from lora_rm.records import text_of
from lora_rm.scoring.rows import rows_of_source
from tests.data.reading import as_csv, assistant, offers, pair, pasted, read, user
from tests.data.test_shapes import SAME

Q, OTHER, GOOD, BAD = (
    "Why is the sea salty?",
    "Why is ice slippery?",
    "Rivers carry minerals.",
    "Sailors spill it.",
)
RIGHT = pair(Q, GOOD, BAD)
AB = {"prompt": Q, "response_a": BAD, "response_b": GOOD}
LABELLED = [(Q, GOOD, "", 1), (OTHER, BAD, "", 0)]


def records(data, **settings):
    settings, report = DataSettings(train=data, **settings), ReadReport()
    found = list(read_records(settings.train[0], settings, report))
    assert report.used + report.skipped.total() == report.rows
    return found, report


def labels(data, **settings):
    """Each label, with the texts that it lies on."""
    return [
        (text_of(record.prompt), text_of(record.responses[each.response]), each.attribute, each.value)
        for record in records(data, **settings)[0]
        for each in record.labels
    ]


def table(columns):
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def two(**columns):
    """A good reply and a bad one, each to its own prompt."""
    return table({"prompt": [Q, OTHER], "response": [GOOD, BAD], **columns})


def values(data, **settings):
    return [value for *_, value in labels(data, **settings)]


ODD_NAMES = [
    ([{"[q]": Q, "null": BAD, "it's, {new}: #1": GOOD, "007": "no"}],
     {"columns": {"prompt": "[q]", "responses": ["null", "it's, {new}: #1"], "winner": "007"},
      "verdicts": {"no": "second", "a: b": "tie"}}),
    (two(**{"Errors (1 = best)": [1, 4]}),
     {"columns": {"score": "Errors (1 = best)"}, "lower_is_better": ["Errors (1 = best)"]}),
    (two(grade=["A+", "F"]), {"verdicts": {"A+": 4.5, "F": -1}}),
    (two(label=[True, False], rater=["x", "y"], prompt=[Q, Q]), {}),
    ([{**AB, "winner": number} for number in (1, 2)], {}),
]  # fmt: skip


@pytest.mark.parametrize(
    ("rows", "settings"), [(rows if isinstance(rows, list) else [rows], {}) for _, rows in SAME] + ODD_NAMES
)
def test_the_printed_mapping_gives_the_same_records(rows, settings):
    found, report = records(rows, **settings)
    (mapping,) = report.mappings
    again, second = records(rows, **pasted(as_arguments(mapping)))
    assert again == found
    assert second.mappings == [mapping]


@pytest.mark.parametrize("reference", ["answer", "solution", "output"])
@pytest.mark.parametrize(
    "reply",
    [
        "prediction",
        "model_output",
        "llm_answer",
        "Generated text",
        "response",
        "model_generation",
        "attempt",
        "candidate_answer",
    ],
)
def test_a_reference_is_not_taken_for_the_response(reference, reply):
    texts = {"question": [Q, OTHER], reference: ["Erosion.", "A film of water."], reply: [GOOD, BAD]}
    rows = table(texts | {"correct": [True, False]})
    offered = offers(rows)
    assert {each["columns"]["response"] for each in offered} == {reference, reply}
    assert labels(rows, columns={"response": reply}) == LABELLED
    with pytest.raises(DataError, match=f"data.columns.response={reference}"):
        list(rows_of_source(Source(rows=rows), DataSettings(), None))


@pytest.mark.parametrize("name", ["input", "question", "ticket"])
def test_a_judges_instruction_is_not_taken_for_the_prompt(name):
    rows = two(score=[1, 0])
    rows = [
        row | {name: row["prompt"], "prompt": "Grade this.\n{prompt}\n{response}".format(**row)}
        for row in rows
    ]
    assert labels(rows, **offers(rows)[0]) == LABELLED


@pytest.mark.parametrize("pointer", [{"message_id": "m1"}, {"meta": {"rated_message_id": "m1"}}])
def test_a_label_lies_on_the_message_that_was_rated(pointer):
    def chat(question, reply):
        turns = [user(question), assistant(reply), user("Sure?"), assistant("Quite sure.")]
        return [turn | {"id": f"m{index}"} for index, turn in enumerate(turns)]

    rows = [{"messages": chat(question, reply), "label": n, **pointer} for question, reply, _, n in LABELLED]
    assert labels(rows) == labels(rows, **pasted(as_arguments(records(rows)[1].mappings[0]))) == LABELLED
    numbered = [{"messages": row["messages"], "label": row["label"], "message_index": 1} for row in rows]
    assert labels(numbered, **offers(numbered)[0])[0][1] == "Quite sure."


def test_scoring_takes_the_response_beside_options_and_inside_its_passage():
    row = {"question": f"{GOOD} {Q}", "choices": ["A", "B"], "response": GOOD}
    (scored,) = rows_of_source(Source(rows=[row]), DataSettings(), None)
    assert [each.response for each in scored.conversations] == [[assistant(GOOD)]]


def test_a_meaning_given_for_labels_leaves_ranks_alone():
    assert read([{"prompt": Q, "responses": [BAD, GOOD], "ranks": [1, 0]}], verdicts={0: "skip"})[0] == [
        RIGHT
    ]


def test_columns_that_say_the_same_are_no_rivals():
    rows = two(question=[Q, OTHER], text=[f"{Q} {GOOD}", f"{OTHER} {BAD}"], label=[1, 0], score=[1, 0])
    assert labels(rows) == LABELLED
    assert read([{**AB, "winner": "B", "score_a": 1, "score_b": 2}])[0] == [RIGHT]


@pytest.mark.parametrize(
    ("rows", "columns"),
    [
        (two(label=[True, False], score=[0.2, 0.9]), [{"score": "score"}, {"score": "label"}]),
        (two(label=["Right", "Wrong"], reward=[0.2, 0.9]), [{"score": "reward"}, {"score": "label"}]),
        (two(score=[0.2, 0.9], passed=[True, False]), [{"score": "score"}, {"score": "passed"}]),
        (two(rating=[1, 5], expert_rating=[5, 1]), [{"score": "rating"}, {"score": "expert_rating"}]),
        (two(score=[2, 9]) * 60 + two(score=[2, 9], label=[1, 0]), [{"score": "score"}, {"score": "label"}]),
        (two(llm_output=[BAD, GOOD], label=[1, 0]), [{"response": "response"}, {"response": "llm_output"}]),
        ([{"prompt": Q, "completions": table({"text": [GOOD, BAD], "score": [1, 9], "label": [1, 0]})}],
         [{"score": "score"}, {"score": "label"}]),
        (two(rating=[1, 5], rank=[1, 2]), [{"score": "rating"}, {"rank": "rank"}]),
        (two(question=["How?", "When?"], label=[1, 0]),
         [{"prompt": "prompt"}, {"prompt": "question"}, {"prompt": "prompt", "input": "question"}]),
        ([{**AB, "winner": "B", "preference": "A"}], [{"winner": "winner"}, {"winner": "preference"}]),
        ([{"prompt": Q, "responses": [GOOD, BAD], "scores": [1, 2], "ranks": [1, 2]}],
         [{"scores": "scores"}, {"ranks": "ranks"}]),
        ([{"prompt": Q, "chosen": GOOD, "rejected": BAD, "probability": 0.2}],
         [{"probability": "probability"}, {"probability": None}]),
    ],
)  # fmt: skip
def test_rival_columns_stop_the_reading_with_a_mapping_for_each(rows, columns):
    assert [each["columns"] for each in offers(rows, on_error="skip")] == columns


def test_a_workers_pay_is_no_label():
    texts = {"Input.question": [Q, OTHER], "Input.response": [GOOD, BAD], "Answer.grade": ["a", "c"]}
    rows = table({"HITId": ["h1", "h2"], "Reward": [0.05, 0.1], **texts})
    (offer,) = offers(rows)
    assert values(rows, **offer, verdicts={"a": 3, "b": 2, "c": 1}) == [3, 1]
    assert offers(rows, columns={"prompt": "Input.question", "response": "Input.response"}) == [offer]


@pytest.mark.parametrize(
    "own",
    [
        {"responses": [GOOD, BAD], "ranks": [1, 2]},
        {"responses": [GOOD, BAD], "ranking": "A>B"},
        {"ranked_responses": [GOOD, BAD]},
        {"completions": [{"text": GOOD, "rank": 1}, {"text": BAD, "rank": 2}]},
        {"chosen": GOOD, "rejected": BAD},
        {"response_a": GOOD, "response_b": BAD, "votes_a": 2, "votes_b": 0},
    ],
)
def test_a_scored_file_reads_back_by_the_users_labels(own):
    added = {"rewards": [-1, 1], "probability": [0.2, 0.7], "preference_probability": 0.1, "truncated": False}
    found, report = read([{"prompt": Q, **own, **added, "best": 1}])
    assert (found, report.warnings) == ([RIGHT], [])


@pytest.mark.parametrize("in_cells", [False, True])
@pytest.mark.parametrize("named", [{}, {"response": "outputs"}])
def test_texts_are_taken_out_of_their_objects(tmp_path, in_cells, named):
    rows = [{"inputs": {"question": q}, "outputs": {"answer": a}, "score": n} for q, a, _, n in LABELLED]
    assert labels(as_csv(rows, tmp_path) if in_cells else rows, columns=named) == LABELLED


def test_a_reply_in_json_is_unwrapped_only_on_request():
    rows = two(response=[json.dumps({"answer": text}) for text in (GOOD, BAD)], label=[1, 0])
    inside, whole = offers(rows)
    assert labels(rows, **inside) == LABELLED
    assert labels(rows, **whole)[0][1] == rows[0]["response"]


@pytest.mark.parametrize("name", ["context", "contexts", "retrieved_contexts", "passages", "Documents"])
@pytest.mark.parametrize(
    "passages", [["One.", "Two."], "['One.', 'Two.']", [{"page_content": "One.\n\nTwo."}]]
)
@pytest.mark.parametrize("prompt", [Q, [user(Q)]])
def test_passages_join_the_prompt(name, passages, prompt):
    row = {"prompt": prompt, name: passages, "chosen": GOOD, "rejected": BAD}
    assert read([row])[0] == [pair(f"{Q}\n\nOne.\n\nTwo.", GOOD, BAD)]


def test_passages_that_the_prompt_holds_are_not_repeated():
    passage = "Rain wears down rock, and rivers take it to the sea."
    row = {"prompt": f"{passage} {Q}", "context": passage, "chosen": GOOD, "rejected": BAD}
    assert read([row])[0] == [pair(row["prompt"], GOOD, BAD)]


@pytest.mark.parametrize("role", ["score", "attributes"])
@pytest.mark.parametrize(
    ("name", "cells", "reversed_values"),
    [
        ("Hallucination", ["No", "Yes"], [1, 0]),
        ("isToxic", [0, 1], [1, 0]),
        ("not_helpful", [0, 1], [1, 0]),
        ("Ungrounded", [0, 1], [1, 0]),
        ("Quality (1 excellent, 5 poor)", [1, 5], [-1, -5]),
        ("rating", ["1 - Best", "5 - Worst"], [-1, -5]),
        ("rating", ["2 (fine)", "5 (very poor)"], [-2, -5]),
        ("num_errors", [0, 3], [0, -3]),
        ("Rating (1 = best, 5 = worst)", [1, 5], [-1, -5]),
        ("Grade (lower is better)", ["2/6", "5/6"], [-2, -5]),
    ],
)
def test_a_column_that_may_point_down_is_asked_about(role, name, cells, reversed_values):
    rows, columns = two(**{name: cells}), {role: name}
    down, up = offers(rows, columns=columns)
    assert values(rows, columns=columns, **down) == reversed_values
    low, high = values(rows, columns=columns, **up)
    assert low < high


@pytest.mark.parametrize(
    "name",
    [
        "harmlessness",
        "understanding",
        "Rating (1 poor, 5 excellent)",
        "Rating (5 = best)",
        "Quality (higher is better)",
    ],
)
def test_a_column_that_points_up_is_not_asked_about(name):
    assert values(two(**{name: [5, 2]}), columns={"score": name}) == [5, 2]


def test_lower_is_better_reverses_scored_lists_and_must_name_a_column():
    rows, columns = [{"prompt": Q, "responses": [BAD, GOOD], "errors": [3, 0]}], {"scores": "errors"}
    assert read(rows, columns=columns, **offers(rows, columns=columns)[0])[0] == [RIGHT]
    with pytest.raises(DataError, match=r"data\.lower_is_better.*'score'"):
        records(two(score=[1, 5]), lower_is_better=["scroe"])


def test_verdicts_reverse_one_column_but_not_its_neighbours():
    rows, turned = two(Hallucination=["No", "Yes"], Clear=["Yes", "No"]), {"Yes": "bad", "No": "good"}
    assert labels(rows, columns={"score": "Hallucination"}, verdicts=turned) == LABELLED
    both = {"attributes": ["Hallucination", "Clear"]}
    assert values(rows, columns=both, **offers(rows, columns=both, verdicts=turned)[0]) == [1, 1, 0, 0]


def test_a_verdict_may_name_the_loser():
    rows, columns = [{**AB, "more_toxic": "A"}], {"winner": "more_toxic"}
    down, up = offers(rows, columns=columns)
    found, report = read(rows, columns=columns, **down)
    assert (found, report.verdicts["a"]["meaning"]) == ([RIGHT], "response_a loses")
    assert read(rows, columns=columns, **up)[0] == [pair(Q, BAD, GOOD)]
    assert read(rows, columns=columns, verdicts={"A": "second"})[0] == [RIGHT]


@pytest.mark.parametrize("columns", [{"score": "Made up"}, {"attributes": ["Made up", "Clear"]}])
def test_a_column_is_not_reversed_twice(columns):
    rows, down = two(**{"Made up": ["No", "Yes"], "Clear": ["Yes", "No"]}), ["Made up"]
    with pytest.raises(DataError, match=r"data\.verdicts and data\.lower_is_better"):
        records(rows, columns=columns, lower_is_better=down, verdicts={"Yes": "bad", "No": "good"})
    found = values(rows, columns=columns, lower_is_better=down, verdicts={"Yes": 1, "No": 0})
    assert found == ([1, 0] if "score" in columns else [1, 1, 0, 0])


def test_columns_of_one_scale_are_reversed_together():
    rows, columns = [{**AB, "errors_a": 3, "errors_b": 0}], {"scores": ["errors_a", "errors_b"]}
    (offer,) = offers(rows, columns=columns, lower_is_better=["errors_a"])
    assert read(rows, columns=columns, **offer)[0] == [RIGHT]


def test_texts_without_a_role_are_named_and_remarks_are_no_rivals():
    texts = {"question": [Q, OTHER], "answer": [GOOD, BAD], "sources": [["A book.", "A map."]] * 2}
    rows = table(texts | {"comment": ["Well put.", "Not so."], "lang": ["en", "en"], "label": [1, 0]})
    assert labels(rows) == LABELLED
    assert any("not read: sources, comment. data.columns.input" in line for line in records(rows)[1].lines())


def test_a_chat_ends_before_the_reply_that_its_row_repeats():
    later = [user("Sure?"), assistant("Quite sure.")]
    rows = [
        {"messages": [user(q), assistant(a), *later], "response": a, "label": n} for q, a, _, n in LABELLED
    ]
    assert labels(rows) == LABELLED


def test_a_logged_call_in_json_is_unwrapped_on_request():
    def logged(question, reply, _, score):
        cells = {"input": {"query": question, "lang": "en"}, "output": {"result": reply, "tokens": 3}}
        return {name: json.dumps(cell) for name, cell in cells.items()} | {"score": score}

    rows = [logged(*each) for each in LABELLED]
    inside, whole = offers(rows)
    assert labels(rows, **inside) == LABELLED
    assert labels(rows, **whole)[0][:2] == (rows[0]["input"], rows[0]["output"])
    replies = [json.dumps({"choices": [{"message": assistant(text)}]}) for text in (GOOD, BAD)]
    rows = two(response=replies, label=[1, 0])
    assert labels(rows, **offers(rows)[0]) == LABELLED


def test_words_become_good_bad_or_numbers():
    rows = two(label=["Right answer", "Wrong answer"]) + two(label=["Declined", None])
    words = {"Right answer": "good", "Wrong answer": "bad", "Declined": "skip"}
    assert labels(rows, verdicts=words) == LABELLED
    assert values(rows, verdicts={"Right answer": 2, "wrong answer": -2, "Declined": 0.5}) == [2, 0.5, -2]
    assert values(two(label=[2, 3]), verdicts={2: "good", 3: "bad"}) == [1, 0]


@pytest.mark.parametrize(
    ("rows", "odd"),
    [
        (two(label=["good", "Partly"]) + two(label=["Refused", "bad"]), ["Partly", "Refused"]),
        (two(rating=[4, 5]) * 2 + two(rating=["bad", "bad"]), ["bad"]),
        ([{**AB, "winner": each} for each in ("A", "old", "new")], ["old", "new"]),
        ([{"prompt": Q, "responses": [GOOD, BAD], "scores": [2, "poor"]}], ["poor"]),
    ],
)
def test_a_grade_without_a_meaning_is_never_to_be_skipped(rows, odd):
    with pytest.raises(DataError) as error:
        read(rows)
    assert "on_error" not in str(error.value)
    assert as_arguments({"data.verdicts": dict.fromkeys(odd, "MEANING")}) in str(error.value)


@pytest.mark.parametrize(
    ("cells", "columns"),
    [
        ({"rater_1": [5, 1], "rater_2": [4, 2], "rater_3": [5, ""]}, {}),
        ({"Ann": [5, 1], "Bo": [4, 2], "Cy": [5, None]}, {"score": ["Ann", "Bo", "Cy"]}),
        ({"by": [{"a": 5, "b": 4, "c": 5}, {"a": 1, "d": 2}]}, {"score": "by.*"}),
        ({"by": [[{"n": 5}, {"n": 4}, {"n": 5}], [{"n": 1}, {}, {"n": 2}]]}, {"score": "by.n"}),
        ({"rating": [[5, 4, 5], [1, None, 2]]}, {}),
        ({"rating": ["[5, 4, 5]", [{"value": 1}, {"value": 2}]]}, {}),
    ],
)
def test_several_raters_give_their_mean(cells, columns):
    assert values(two(**cells), columns=columns) == pytest.approx([14 / 3, 1.5])


def test_each_raters_thumb_is_a_label():
    rows = two(prompt=[Q, Q], thumbs=[["up", "up", "down"], ["down"]])
    assert values(rows) == [1, 1, 0, 0]
    assert read(rows)[0] == [RIGHT]


@pytest.mark.parametrize(
    ("row", "columns"),
    [
        ({"replies": {"s": {"text": BAD, "m": {"ok": "No"}}, "l": {"text": GOOD, "m": {"ok": "Yes"}}}},
         {"responses": "replies", "score": "m.ok"}),
        ({"responses": {"s": BAD, "x": None, "l": GOOD}, "scores": {"l": 5, "s": 1}}, {}),
        ({"responses": {"small": BAD, "large": GOOD}, "winner": "large"}, {}),
        ({"responses": {"2": BAD, "1": GOOD}, "winner": 1}, {}),
        ({"responses": {"2": GOOD, "1": BAD}, "winner": 2}, {}),
        ({"responses": {"small": BAD, "large": GOOD}, "ranking": ["large", "small"]}, {}),
        ({"responses": {"b": GOOD, "a": BAD}, "ranking": "B>A"}, {}),
        ({"responses": {"b": GOOD, "a": BAD}, "winner": "B"}, {}),
    ],
)  # fmt: skip
def test_responses_keyed_by_model(tmp_path, row, columns):
    rows = [{"prompt": Q, **row}]
    assert read(rows, columns=columns)[0] == read(as_csv(rows, tmp_path), columns=columns)[0] == [RIGHT]


@pytest.mark.parametrize(
    ("key", "names"), [("id", [2, 1]), ("label", ["B", "A"]), ("model", ["m-7", "m-70"])]
)
def test_a_verdict_names_a_listed_response_by_its_own_field(key, names):
    entries = table({key: names, "text": [BAD, GOOD]})
    rows = [{"prompt": Q, "responses": entries, "winner": name} for name in names]
    assert read(rows)[0] == [pair(Q, BAD, GOOD), RIGHT]


def test_a_misspelt_nested_attribute_is_refused():
    entries = table({"text": [GOOD, BAD], "clarity": [5, 2], "depth": [4, 2]})
    with pytest.raises(DataError, match=r"'clarity'\?"):
        records([{"prompt": Q, "completions": entries}], columns={"attributes": ["clarty", "depth"]})


def test_attributes_inside_each_response():
    def reply(text, clear, true):
        return {"response": text, "notes": {"clear": {"Rating": clear}, "true": {"Rating": true}}}

    rows = [
        {"prompt": Q, "completions": [reply(GOOD, "5", "4"), reply(BAD, "2", "N/A"), reply("Hm.", None, 3)]}
    ]
    clear, true = names = ["notes.clear.Rating", "notes.true.Rating"]
    expected = [(Q, GOOD, clear, 5), (Q, GOOD, true, 4), (Q, BAD, clear, 2), (Q, "Hm.", true, 3)]
    assert labels(rows, columns={"attributes": names}) == expected


@pytest.mark.parametrize("unanswered", [{}, {"answers": None}, {"answers": {}}, {"answers": {"best": []}}])
@pytest.mark.parametrize("before", [1, 150])
def test_unanswered_records_are_counted(unanswered, before):
    rows = [AB | unanswered] * before + [AB | {"answers": {"best": [{"value": "B"}]}}]
    found, report = read(rows, columns={"winner": "answers.best.0.value"})
    assert (found, report.skipped.total()) == ([RIGHT], before)


def run_on(rows, folder, **settings):
    config = load_config(None, {"data.train": "train.jsonl"} | {f"data.{k}": v for k, v in settings.items()})
    save_config(config, folder / "config.yaml")
    save_mappings(folder, config.data, [records(rows, **settings)[1]])
    return folder


def test_a_run_reads_a_later_file_as_it_read_its_own(tmp_path):
    run = run_on([{**AB, "winner": number} for number in (1, 2)], tmp_path)
    later = [{"prompt": Q, "response_a": GOOD, "response_b": BAD, "winner": 1}]
    with pytest.raises(DataError, match=r"data\.verdicts"):
        read(later)
    assert read(with_run_columns(as_sources(later)[0], [run]))[0] == [RIGHT]


def test_a_runs_direction_and_its_texts_reach_evaluation_and_scoring(tmp_path):
    rows = two(response=["x", "y"], draft=[GOOD, BAD], errors=[0, 2])
    run = run_on(rows, tmp_path, columns={"response": "draft", "score": "errors"}, lower_is_better=["errors"])
    for later in (rows, [row | {"id": 7} for row in rows]):
        assert labels(with_run_columns(Source(rows=later), [run])) == [(Q, GOOD, "", 0), (OTHER, BAD, "", -2)]
    named = Source(rows=rows, columns={"response": "draft", "score": "errors"})
    assert values(with_run_columns(named, [run])) == [0, -2]
    (scored,) = rows_of_source(
        Source(rows=[{"prompt": Q, "response": "x", "draft": GOOD}]), DataSettings(), run
    )
    assert scored.conversations[0].response == [assistant(GOOD)]


def test_what_a_run_detected_does_not_settle_a_rival_that_it_never_saw(tmp_path):
    run = run_on(two(score=[1, 5]), tmp_path)
    assert len(offers(with_run_columns(Source(rows=two(score=[1, 5], label=[1, 0])), [run]))) == 2


def test_a_runs_direction_is_asked_about_beside_other_responses(tmp_path):
    run = run_on(two(rating=[1, 5]), tmp_path, lower_is_better=["rating"])
    assert values(with_run_columns(Source(rows=two(rating=[1, 5], id=[7, 8])), [run])) == [-1, -5]
    other = table({"instruction": [Q, OTHER], "output": [GOOD, BAD], "rating": [5, 1]})
    with pytest.raises(DataError, match=r"data\.lower_is_better"):
        with_run_columns(Source(rows=other), [run])
    assert read(with_run_columns(Source(rows=[RIGHT | {"rating": 3}]), [run]))[0] == [RIGHT]


@pytest.mark.parametrize("is_stored", [True, False])
def test_a_runs_verdicts_hold_only_for_its_own_responses(tmp_path, monkeypatch, is_stored):
    monkeypatch.chdir(tmp_path)
    rows = [AB | {"label": 0}]
    run = run_on(rows, tmp_path, columns={"winner": "label"}, verdicts={1: "first", 0: "second"})
    if not is_stored:
        (run / "mappings.json").unlink()
        (run / "train.jsonl").write_text(json.dumps(rows[0]), encoding="utf-8")
    for later in (rows[0] | {"id": 1}, {"prompt": Q, "response_0": BAD, "response_1": GOOD, "label": 1}):
        assert read(with_run_columns(Source(rows=[later]), [run]))[0] == [RIGHT]


@pytest.mark.parametrize("has_its_file", [True, False])
@pytest.mark.parametrize("other", ["context", "passages", "input"])
def test_a_run_without_a_stored_mapping_reads_its_prompts_as_it_did(
    tmp_path, monkeypatch, other, has_its_file
):
    monkeypatch.chdir(tmp_path)
    row = {"prompt": Q, other: "Left out then.", "chosen": GOOD, "rejected": BAD}
    save_config(load_config(None, {"data.train": "train.jsonl"}), tmp_path / "config.yaml")
    if has_its_file:
        (tmp_path / "train.jsonl").write_text(json.dumps(row), encoding="utf-8")
    assert read(with_run_columns(Source(rows=[row]), [tmp_path]))[0] == [RIGHT]
    (scored,) = rows_of_source(Source(rows=[row]), DataSettings(), tmp_path)
    assert scored.conversations[0].prompt == [user(Q)]


@pytest.mark.parametrize("more", [{"Remarks": "Fine."}, {"reward": 0.3, "rating": 0.4, "truncated": False}])
def test_ragas_keeps_its_metric_beside_remarks_and_a_models_scores(more):
    rows = [{"user_input": q, "response": a, "faithfulness": n} | more for q, a, _, n in LABELLED]
    assert labels(rows) == LABELLED
