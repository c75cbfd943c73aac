"""Thumbs, ratings and attributes on single responses."""

import random

import pytest

from lora_rm.config.data import DataSettings, as_sources
from lora_rm.config.loading import load_config
from lora_rm.data.groups import record_key
from lora_rm.data.reading import read_records
from lora_rm.data.report import ReadReport
from lora_rm.errors import ConfigError, DataError
from tests.data.reading import offers

STARS = [1, 2, 3, 4, 5] * 4


def read(data, **settings):
    report, (source,) = ReadReport(), as_sources(data)
    records = list(read_records(source, DataSettings(**settings), report))
    assert report.used + report.skipped.total() == report.rows
    return records, report


def row(index, **more):
    return {"prompt": f"Question {index}", "response": f"Answer {index}", **more}


def column(values, name="rating"):
    return [row(index, **{name: value}) for index, value in enumerate(values)]


def said(data, **settings):
    return [(e.attribute, e.kind, e.value) for record in read(data, **settings)[0] for e in record.labels]


@pytest.mark.parametrize(
    ("written", "values"),
    [
        (["4/5", "2 / 5", "3 out of 5", "4,5/5", "1 star", 0], [4, 2, 3, 4.5, 1, 0]),
        (["4 stars", "1 Star", 3, "2,5", "5 - Excellent", "2-star"], [4, 1, 3, 2.5, 5, 2]),
        (["★★★★☆", "★★★★★", "⭐️⭐️", "★★★½"], [4, 5, 2, 3.5]),
        (["80%", "1 %"], [80, 1]),
        (["1/5", "0/5"], [1, 0]),
        ([0] * 50 + [1] * 60 + [2] * 40, [0] * 50 + [1] * 60 + [2] * 40),
    ],
)
def test_ratings_keep_their_units(written, values):
    assert said(column(written)) == [("", "rating", value) for value in values]


@pytest.mark.parametrize("name", ["label", "rating", "user_feedback"])
@pytest.mark.parametrize("written", [[True, False], [1, 0], ["1", "-1"], ["👍🏽", "Thumbs down"], ["up", 0]])
def test_two_levels_are_good_and_bad(name, written):
    assert said(column(written, name)) == [("", "good_bad", 1), ("", "good_bad", 0)]
    assert read(column(written, name))[1].format == "thumbs"


@pytest.mark.parametrize("blank", [{}, {"feedback": None}, {"feedback": "", "rating": None}])
def test_a_log_whose_first_feedback_comes_late(blank):
    rows = [row(index, **blank) for index in range(400)]
    rows[150]["feedback"], rows[390]["feedback"], rows[200]["response"] = "down", "up", None
    records, report = read(rows)
    assert [(e.row, e.value) for record in records for e in record.labels] == [(151, 0), (391, 1)]
    assert (report.skipped, report.warnings) == ({"no rating": 398}, [])
    with pytest.raises(DataError, match="no labels"):
        read(rows[:150])


def test_nested_feedback_is_named_with_dots():
    rows = column([None] * 120 + [{"vote": "up"}, {}, {"vote": "down"}], "feedback")
    with pytest.raises(DataError, match=r"data\.columns\.score=feedback\.vote"):
        read(rows)
    assert [value for *_, value in said(rows, columns={"score": "feedback.vote"})] == [1, 0]


def test_a_rating_that_comes_after_many_ones_and_zeros_still_makes_a_scale():
    assert {kind for _, kind, _ in said(column([0, 1] * 60 + [2, 3] * 30))} == {"rating"}


def test_weights_empty_responses_and_duplicates():
    rows = [row(0, label=True, weight=2), row(0, label=False, response="No", weight=3)]
    rows += [row(0, label=True), row(1, label=True, weight=0), row(2, label=False, response=" ")]
    (record,), report = read(rows, duplicates="skip", empty_responses="skip")
    assert ([e.weight for e in record.labels], [c.weight for c in record.comparisons]) == ([2, 3], [2])
    assert report.skipped == {"duplicate": 1, "zero weight": 1, "empty response": 1}
    report = read(rows)[1]
    assert (report.labels, report.repeated_labels) == (4, 1)


@pytest.mark.parametrize("prompt", ["Tell a joke.", ""])
def test_rows_without_a_prompt_of_their_own_can_be_held_out(prompt):
    records, _ = read([row(index, prompt=prompt, label=index % 2) for index in range(300)])
    assert len({record_key(record) for record in records}) == 300


def test_ranks_give_no_labels():
    (record,), _ = read([row(index, prompt="Q", rank=index) for index in range(2)])
    assert (len(record.comparisons), len(record.labels)) == (1, 0)


@pytest.mark.parametrize(
    ("name", "values", "settings", "cause"),
    [
        ("rating", [*STARS, "up"], {}, "one notation"),
        ("rating", ["up", "down", 4], {}, "one notation"),
        ("rating", ["4/5", "2/5", "7/10"], {}, "one notation"),
        ("rating", ["4/5", "2/5", "80%"], {}, "one notation"),
        ("rating", ["4/5", "2/5", "6/5"], {}, "0 to 5 of its notation"),
        ("Rating (1-5)", [4, 2, 0], {}, "1 to 5 in its header"),
        ("Rating\uff081-5\uff09", [4, 2, 0], {}, "1 to 5 in its header"),
        ("Stars 1-5", [4, 2, 6], {}, "1 to 5 in its header"),
        ("rating", [4, 7, 8], {"scale": [1, 7]}, "1 to 7 that data.scale"),
        *(("rating", [*STARS, odd], {}, "1 to 5 .*data.scale") for odd in (55, 7, -1)),
        ("rating", [*STARS, 6], {}, "1 to 5 .*data.scale"),
        ("rating", [0, 1] * 10 + [5], {}, "0 to 1 .*data.scale"),
    ],
)
def test_a_cell_that_does_not_belong_names_its_row(name, values, settings, cause):
    rows = column(values, name)
    with pytest.raises(DataError, match=rf"row {len(values)}: .*{cause}"):
        read(rows, **settings)
    assert said(rows, on_error="skip", **settings) == said(rows[:-1], **settings)


@pytest.mark.parametrize(
    ("ratings", "code"), [(STARS, -1), (STARS, 9), (STARS, 99), ([2, 4.25, 5], -1), ([*range(11)], -1)]
)
def test_a_code_for_no_answer_is_no_rating_however_frequent(ratings, code):
    rows = column(ratings * 2 + [code] * 15)
    with pytest.raises(DataError, match=rf"data\.scale.*data\.verdicts='\{{{code}: MEANING"):
        read(rows)
    assert said(rows, verdicts={code: "skip"}) == said(column(ratings * 2))
    assert len(said(rows, scale=[-1, 99])) == len(rows)


def test_a_code_in_a_scored_list_is_asked_about():
    rows = [{"prompt": f"Q{n}", "responses": [*"abc"], "scores": [n % 4 + 2, -1, 1]} for n in range(8)]
    unrated, lowest = offers(rows)
    assert (read(rows, **unrated)[1].comparisons, read(rows, **lowest)[1].comparisons) == (8, 24)


def test_a_column_of_responses_that_lost_all_its_text_is_refused():
    with pytest.raises(DataError, match=r"data\.columns\.response"):
        read([row(index, response="", label=index % 2) for index in range(4)])


def test_what_may_be_a_wider_scale_is_left_alone():
    rng = random.Random(0)
    continuous = [rng.uniform(1, 5) for _ in range(200)] + STARS + [9.5]
    thinning = [1] * 64 + [2] * 32 + [3] * 16 + [4] * 8 + [5] * 4 + [6, 6, 7, 8]
    for values in (
        continuous,
        thinning,
        [*STARS, 0],
        [1, 2, 3, 4] * 9 + [5],
        [*STARS, 6, 7],
        [-2, -1, 0, 1, 2] * 4,
        [*STARS, 6, 6, 6],
    ):
        assert len(said(column(values))) == len(values)
    assert len(said(column([*STARS, 7]), scale=[1, 7])) == 21
    assert len(said(column([4, "3/5"]), scale=[1, 5])) == 2


@pytest.mark.parametrize(("values", "cause"), [([True, True], "one class.*good"), ([4, "4"], "one rating")])
def test_a_column_that_does_not_vary_is_refused(values, cause):
    with pytest.raises(DataError, match=cause):
        read(column(values))


def test_comparisons_alone_are_those_that_the_labels_imply():
    rows = [row(index, prompt="Q", rating=value, weight=2) for index, value in enumerate([2, 5])]
    (record,), report = read([*rows, row(2, rating=1)], labels="comparisons")
    assert (record.comparisons, list(record.labels)) == (read(rows)[0][0].comparisons, [])
    assert (report.labels, report.used, report.skipped.total()) == (0, 2, 1)


def test_attributes_of_every_kind_beside_a_score():
    rows = [row(0, Style=4, meta={"safe": "yes"}, total=7), row(1, Style="", meta={"safe": "no"}, total=2)]
    rows += [row(2, Style=1), row(3)]
    columns = {"attributes": ["style", "meta.safe", "elsewhere"], "score": "total"}
    assert said(rows, columns=columns) == [
        ("", "rating", 7), ("style", "rating", 4), ("meta.safe", "good_bad", 1),
        ("", "rating", 2), ("meta.safe", "good_bad", 0), ("style", "rating", 1),
    ]  # fmt: skip


def test_attributes_reach_a_source_with_columns_of_its_own_and_keep_raters_apart():
    rows = [{"q": "Q", "a": f"A{index}", "style": index + 2, "rater": index % 2} for index in range(4)]
    source = {"rows": rows, "columns": {"prompt": "q", "response": "a"}}
    records, _ = read(source, columns={"attributes": ["style"]})
    assert [[e.value for e in record.labels] for record in records] == [[2, 4], [3, 5]]


def test_a_source_without_the_attributes_is_read_as_usual():
    columns = {"attributes": ["style"]}
    assert read([{"prompt": "Q", "chosen": "a", "rejected": "b"}], columns=columns)[1].format == "pairs"
    assert said(column([2, 3]), columns=columns) == said(column([2, 3]))
    with pytest.raises(DataError, match="step-level"):
        read([{"prompt": "Q", "completions": ["a", "b"], "labels": [True, False]}], columns=columns)
    with pytest.raises(DataError, match="step-level"):
        read([row(index, prompt="Q", step=index, style=index) for index in range(3)], columns=columns)


def test_wrong_names_of_attributes():
    rows = [row(index, style=index + 2, depth=index + 2) for index in range(2)]
    for names in (["styel"], ["styel", "depth"]):
        settings = DataSettings(train=rows, columns={"attributes": names})
        with pytest.raises(DataError, match=r"'style'\?"):
            list(read_records(settings.train[0], settings, ReadReport()))
    with pytest.raises(ConfigError, match="'Style' twice"):
        load_config(None, {"data.columns.attributes": ["style", "Style"]})
    with pytest.raises(DataError, match=r"data.columns.attributes='\[style, depth\]'"):
        read(rows)


def test_comparisons_for_each_attribute():
    texts = {"prompt": "Q", "response_0": "a", "response_1": "b"}
    rows = [{**texts, "better_response_id": 0, "safer_response_id": 1}, {**texts, "safer_response_id": 1}]
    records, report = read(rows, columns={"attributes": ["better_response_id", "safer_response_id"]})
    found = [[(c.attribute[:5], c.chosen) for c in record.comparisons] for record in records]
    assert found == [[("bette", 0), ("safer", 1)], [("safer", 1)]]
    assert (report.duplicates, report.contradictions) == (1, 0)

    sheet = [{"prompt": "Q", "response_a": "a", "response_b": "b", "Tone": "new", "winner": "A"}]
    (record,), _ = read(sheet, columns={"attributes": "tone", "winner": "winner"}, verdicts={"new": "second"})
    assert [(c.attribute, c.chosen) for c in record.comparisons] == [("", 0), ("tone", 1)]
