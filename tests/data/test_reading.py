import csv
import json
from contextlib import suppress
from itertools import permutations

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lora_rm.config.data import DataSettings, as_sources
from lora_rm.data.readers import CandidateReader
from lora_rm.data.reading import read_records
from lora_rm.data.report import ReadReport
from lora_rm.data.sources.rows import Row
from lora_rm.errors import DataError
from lora_rm.records import text_of
from tests.data.reading import assistant, jsonl, pair, read, user
from tests.data.test_shapes import SAME

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=60)


def flat(chosen, rejected, **more):
    return {"prompt": "p", "chosen": chosen, "rejected": rejected, **more}


MESSY = [
    flat("a", "b"),
    flat("a", "b "),
    flat("b", "a"),
    flat("a", "c", probability=0.5),
    flat("a", " a"),
    flat(" ", "a"),
    flat("a", "d", weight=0),
]


def test_each_kind_of_bad_row_has_its_rule_and_count():
    _, report = read(MESSY)
    assert (report.used, report.ties, report.duplicates, report.contradictions) == (4, 1, 1, 1)
    assert report.skipped == {"identical responses": 1, "empty response": 1, "zero weight": 1}
    assert ReadReport.from_json(json.loads(json.dumps(report.to_json()))) == report


def test_settings_change_the_rules():
    found, report = read(MESSY, ties="skip", duplicates="skip", empty_responses="keep")
    assert found == [pair("p", "a", "b"), pair("p", "b", "a"), pair("p", " ", "a")]
    assert (report.skipped["tie"], report.skipped["duplicate"], report.duplicates) == (1, 1, 0)


@pytest.mark.parametrize(
    ("row", "field"),
    [
        ({"prompt": "p", "chosen": "a"}, "rejected"),
        ({"chosen": "a", "rejected": "b"}, "prompt"),
        (flat(None, "b"), "chosen"),
        (flat("a", {"score": 1}), "rejected"),
        (flat([{"role": "asistant", "content": "a"}], "b"), "chosen"),
        (flat([{"role": "assistant", "content": [{"type": "image"}]}], "b"), "chosen"),
        (flat([user("p")], [user("q")]), "chosen"),
        (flat("a", "b", margin="wide"), "margin"),
        (flat("a", "b", probability=70), "probability"),
        (flat("a", "b", weight=-1), "weight"),
    ],
)
def test_a_malformed_row_stops_or_is_counted(tmp_path, row, field):
    path = tmp_path / "pairs.jsonl"
    path.write_text(jsonl([row, flat("a", "b")]), encoding="utf-8")
    with pytest.raises(DataError, match=rf"pairs\.jsonl, line 1: field '{field}'.*data\.on_error=skip"):
        read(path)
    found, report = read(path, on_error="skip")
    assert (found, report.skipped) == ([pair("p", "a", "b")], {"malformed": 1})


def test_a_row_without_its_verdict_does_not_become_another_shape():
    row = {"prompt": "p", "response_a": "a", "response_b": "b", "score_a": 2, "score_b": 1}
    found, report = read([{**row, "winner": "A"}, row])
    assert (found, report.skipped) == ([pair("p", "a", "b")], {"no verdict": 1})


def test_too_many_responses_are_refused():
    texts = [str(number) for number in range(257)]
    with pytest.raises(DataError, match="limit is 256"):
        read([{"prompt": "p", "responses": texts, "scores": texts}])
    with pytest.raises(DataError, match=r"row 257: .* 256 .*data\.columns\.prompt"):
        read([{"prompt": "p", "response": text, "rank": text} for text in texts])


def test_a_record_keeps_its_place_and_the_columns_that_can_slice_it():
    row = {
        "prompt": "p",
        "A": "a",
        "B": "b",
        "winner": "A",
        "topic": "maths",
        "probability": 0.1,
        "why": "x" * 999,
    }
    (source,) = as_sources({"rows": [{**row, "winner": ""}, row], "alias": "mine"})
    (record,) = read_records(source, DataSettings(), ReadReport())
    assert (record.source, record.row, record.columns) == ("mine", 2, {"topic": "maths"})


def candidates(fields, **options):
    return CandidateReader(as_sources("-")[0], DataSettings(**options)).read(Row(7, fields, "in.jsonl"))


@pytest.mark.parametrize(
    ("fields", "texts", "single"),
    [
        ({"prompt": "p", "response": ""}, [""], True),
        ({"question": "p", "answer": 144, "score": "bad"}, ["144"], True),
        ({"messages": [user("p"), assistant("a")]}, ["a"], True),
        ({"text": "\n\nHuman: p\n\nAssistant: a"}, ["a"], True),
        ({"messages": [user("p")], "response": "a"}, ["a"], True),
        ({"prompt": "p", "responses": ["a"]}, ["a"], False),
        ({"prompt": [user("p")], "responses": ["a", "a", ""]}, ["a", "a", ""], False),
        (flat("a", "a", response="c", margin="wide"), ["a", "a"], False),
        (flat(["a"], ["b", "c"]), ["a", "b", "c"], False),
        ({"prompt": "p", "response_a": "a", "response_b": "b", "label": 1}, ["a", "b"], False),
    ],
)
def test_scoring_reads_every_response_and_drops_none(fields, texts, single):
    found = candidates(fields)
    assert [text_of(each.response) for each in found.conversations] == texts
    assert all(each.prompt == [user("p")] for each in found.conversations)
    assert found.single is single


def test_scoring_follows_named_columns():
    found = candidates(flat("a", "b", draft="c"), columns={"response": "draft"})
    assert [text_of(each.response) for each in found.conversations] == ["c"]


@pytest.mark.parametrize(
    "fields",
    [{"prompt": "p"}, {"response": "a"}, {"messages": [user("p")]}, {"prompt": "p", "responses": []}],
)
def test_a_row_with_nothing_to_score_names_its_line(fields):
    with pytest.raises(DataError, match=r"in\.jsonl, line 7: "):
        candidates(fields)


TEXTS = st.text(st.characters(codec="utf-8", exclude_characters="\r\0\ufeff\x1a"), max_size=20).map(
    "<{}>".format
)


@seeded
@given(
    st.lists(
        st.tuples(st.lists(TEXTS, min_size=3, max_size=3, unique=True), st.booleans()), min_size=1, max_size=4
    ),
    st.sampled_from(",;\t"),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    st.permutations(["Prompt", "Answer A", "Answer B", "Winner"]),
)
def test_any_text_survives_a_table_with_its_preference(tmp_path_factory, rows, delimiter, encoding, header):
    path = tmp_path_factory.getbasetemp() / "property.csv"
    with path.open("w", encoding=encoding, newline="") as file:
        writer = csv.DictWriter(file, header, delimiter=delimiter)
        writer.writeheader()
        for (prompt, good, bad), swap in rows:
            first, second = (bad, good) if swap else (good, bad)
            writer.writerow({"Prompt": prompt, "Answer A": first, "Answer B": second, "Winner": "AB"[swap]})
    assert read(path)[0] == [pair(*texts) for texts, _ in rows]


@seeded
@given(st.dictionaries(TEXTS, st.integers(0, 3), min_size=2, max_size=5))
def test_scores_ranks_and_rated_rows_agree_and_survive_an_export(scores):
    found, report = read([{"prompt": "p", "responses": list(scores), "scores": list(scores.values())}])
    wins = {(text_of(row["chosen"]), text_of(row["rejected"])) for row in found if "probability" not in row}
    assert wins == {(one, other) for one, other in permutations(scores, 2) if scores[one] > scores[other]}
    assert len(wins) + report.ties == len(scores) * (len(scores) - 1) // 2
    ranks = [9 - score for score in scores.values()]
    assert read([{"prompt": "p", "responses": list(scores), "ranks": ranks}])[0] == found
    rated = [{"prompt": "p", "response": text, "rating": mark + 2} for text, mark in scores.items()]
    assert read(rated, labels="comparisons")[0] == found
    assert not wins or read(rated)[0] == found
    assert read(found)[0] == found


TURNS = st.lists(st.sampled_from([user("u"), user("v"), assistant("a"), assistant("b")]), max_size=3)


@seeded
@given(TURNS, TURNS, TURNS)
def test_parting_two_conversations_loses_no_turn(shared, one, other):
    chosen, rejected = (
        [user("p"), *shared, *one, assistant("x")],
        [user("p"), *shared, *other, assistant("y")],
    )
    (row,), _ = read([{"chosen": chosen, "rejected": rejected}])
    assert (row["prompt"] + row["chosen"], row["prompt"] + row["rejected"]) == (chosen, rejected)
    assert read([row])[0] == [row]


KEYS = st.sampled_from(["role", "content", "text", "rank", "replies", "result", "value", "selected", "score"])
JUNK = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-2, 3)
    | st.floats()
    | st.sampled_from(["", "A", "user", "[", "[[]]", "{}"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=2),
    max_leaves=4,
)


@settings(seeded, max_examples=300)
@given(st.sampled_from(SAME), st.integers(0, 9), JUNK, st.booleans())
def test_junk_in_any_field_is_counted_or_refused_and_never_a_crash(sample, index, junk, alone):
    rows = sample[1] if isinstance(sample[1], list) else [sample[1]]
    broken = {**rows[-1], list(rows[-1])[index % len(rows[-1])]: junk}
    with suppress(DataError):
        _, report = read([broken] if alone else [*rows, broken], on_error="skip")
        assert report.rows == (1 if alone else len(rows) + 1)
    with suppress(DataError):
        assert candidates(broken).conversations
