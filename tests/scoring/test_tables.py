"""Scoring tables: `lora_rm.score`, sheets as output, and filtering."""

import json
import shutil

import datasets
import numpy as np
import pandas
import pytest

import lora_rm
from lora_rm.artifacts.manifest import read_manifest, write_manifest
from lora_rm.config.data import DataSettings, Source
from lora_rm.data.reading import read_records
from lora_rm.data.report import ReadReport
from lora_rm.records import Conversation
from lora_rm.scoring.fields import AddedFields, letters
from lora_rm.scoring.options import Options
from lora_rm.scoring.results import Score
from lora_rm.scoring.rows import CandidateRow
from lora_rm.scoring.selection import Choice, choose, keep_highest

PROMPT, ANSWERS = "Name a fruit.", ["An apple.", "=1+1", "- A stone.", "No."]
ROWS = [{"id": 10 + n, "prompt": PROMPT, "response": text} for n, text in enumerate(ANSWERS)]


def close(values):
    return pytest.approx(values, abs=1e-4)


@pytest.fixture(scope="module")
def scorer(adapter):
    return lora_rm.load(adapter)


@pytest.fixture(scope="module")
def expected(scorer):
    return np.array(scorer.score(PROMPT, ANSWERS))


def test_a_frame_keeps_its_index_and_its_types(scorer, expected):
    frame = pandas.DataFrame(ROWS, index=["d", "a", "a", "b"]).astype({"id": "Int8", "prompt": "category"})
    frame[3] = pandas.to_datetime(["2024-01-02", None, None, None])
    scored = lora_rm.score(scorer, frame)
    pandas.testing.assert_frame_equal(scored.drop(columns=["reward", "truncated"]), frame)
    assert scored["reward"].tolist() == close(expected)
    kept = lora_rm.score(scorer, frame, top=0.5)
    pandas.testing.assert_frame_equal(kept, scored[expected > np.median(expected)])
    assert list(lora_rm.score(scorer, frame, min_reward=99)) == list(scored)
    assert lora_rm.score(scorer, frame.iloc[:0]).empty


def test_a_data_set_a_list_and_a_path(adapter, scorer, expected, tmp_path):
    added = [{"reward": close(reward), "truncated": False} for reward in expected]
    wanted = [row | new for row, new in zip(ROWS, added, strict=True)]
    pandas.DataFrame(ROWS).to_parquet(tmp_path / "a.parquet")
    assert lora_rm.score(adapter, tmp_path / "a.parquet") == lora_rm.score(scorer.models[0], ROWS) == wanted
    assert ("reward" not in ROWS[0], lora_rm.score(scorer, [])) == (True, [])
    shuffled = datasets.Dataset.from_list(ROWS).select([3, 2, 1, 0])
    scored = lora_rm.score(scorer, shuffled)
    assert scored.to_list() == wanted[::-1]
    assert lora_rm.score(scorer, scored, top=0.1, overwrite_fields=True).to_list() == [
        wanted[expected.argmax()]
    ]
    assert len(lora_rm.score(scorer, shuffled, min_reward=99)) == 0


@pytest.mark.parametrize(
    ("data", "options", "words"),
    [
        (ROWS[0], {}, "mapping"),
        (pandas.DataFrame([["a", "b", "c"]], columns=["prompt", "response", "prompt"]), {}, "named 'prompt'"),
        (pandas.DataFrame([ROWS[0], {"prompt": "a"}]), {}, "row 2: field 'response' is null"),
        (ROWS, {"top": 0}, "--top"),
        (ROWS, {"settings": {"data.max_length": 9}}, r"data\.max_length.*lora_rm\.load"),
    ],
)
def test_bad_requests_name_their_fix(scorer, data, options, words):
    with pytest.raises(lora_rm.InputError, match=words):
        lora_rm.score(scorer, data, **options)


def test_a_pair_gets_the_probability_at_the_stored_temperature(adapter, expected, tmp_path):
    copy = shutil.copytree(adapter, tmp_path / "adapter")
    write_manifest(copy, read_manifest(copy).model_copy(update={"temperature": 0.2}))
    scorer, rows = lora_rm.load(copy), [{"prompt": PROMPT, "responses": ANSWERS[:2]}]
    wanted = close(1 / (1 + np.exp((expected[1] - expected[0]) / 0.2)))
    for normalize in (False, True):
        assert lora_rm.score(scorer, rows, normalize=normalize)[0]["preference_probability"] == wanted
    [own] = lora_rm.score(scorer, [rows[0] | {"preference_probability": "mine"}])
    assert (own["preference_probability"], own["predicted_preference_probability"]) == ("mine", wanted)


@pytest.mark.parametrize("kind", ["csv", "excel", "parquet"])
def test_a_scored_sheet_keeps_its_columns_and_trains_on_the_same_labels(
    cli, adapter, expected, tmp_path, kind
):
    votes = {"Id": [7, 8], "Question": [PROMPT] * 2, "Answer A": ANSWERS[:2], "Answer B": ANSWERS[2:]}
    pandas.DataFrame(votes | {"Winner": ["B", "A"]}).to_csv(data := tmp_path / "votes.csv", index=False)
    output = tmp_path / f"scored.{kind.replace('excel', 'xlsx')}"
    result = cli("score", adapter, "--data", data, "--output", output, "--json", "--explain")
    assert result.code == 0, result.err
    assert json.loads(result.out).items() >= {"output": str(output), "rows": 2, "responses": 4}.items()
    found = getattr(pandas, f"read_{kind}")(output)
    assert list(found)[:5] == [*votes, "Winner"]
    rewards = np.stack(found["rewards"]) if kind == "parquet" else found[["reward_a", "reward_b"]].to_numpy()
    assert rewards.T.ravel() == close(expected)

    def labels(path):
        records = read_records(Source(path=str(path)), DataSettings(), ReadReport())
        return [(each.prompt, each.responses, each.comparisons) for each in records]

    assert labels(output) == labels(data)


def test_a_sheet_has_a_column_for_each_number():
    scores = tuple(Score(n, False, False, attributes={"tone": n / 2}) for n in (1, 2))
    why = [[{"text": "Yes. ", "effect": 0.5}, {"text": "No.", "effect": -1}], []]
    row = CandidateRow("line 1", {}, [], False, 1, scores, 0.25, why)
    assert AddedFields(Options(explain=True), for_sheet=True).of(Choice(row, None)) == {
        **{"reward_a": 1, "reward_b": 2, "attributes_a.tone": 0.5, "attributes_b.tone": 1},
        **{"preference_probability": 0.25, "truncated": False},
        **{"explanation_a": "[+0.500] Yes.\n[-1.000] No.", "explanation_b": ""},
    }
    assert [letters(n) for n in (25, 26, 53)] == ["z", "aa", "bb"]


@pytest.mark.parametrize(
    ("rewards", "options", "kept"),
    [
        ([[1], [3], [2], [2]], {"min_reward": 2}, [1, 2, 3]),
        ([[1], [2], [2], [3]], {"top": 0.5}, [1, 3]),
        ([[1], [2], [0, 5]], {"top": 0.01}, [2]),
        ([[1], [2], [3], [4]], {"top": 0.75, "min_reward": 2.5}, [2, 3]),
        ([[n] for n in range(100)], {"top": 0.07}, list(range(93, 100))),
        ([], {"top": 1}, []),
    ],
)
def test_filters(rewards, options, kept):
    scores = [tuple(Score(reward, False, False) for reward in own) for own in rewards]
    choices = (Choice(CandidateRow("", {}, [], True, n, own), None) for n, own in enumerate(scores))
    assert [each.row.number for each in keep_highest(choices, Options(**options))] == kept


def test_min_probability_goes_by_a_rows_best_response_that_was_read_whole():
    unsure, sure = Score(1, False, probability=0.79), Score(2, False, probability=0.8)
    cut = Score(3, True, response_cut=True, probability=0.99)
    rows = [(unsure,), (sure,), (cut,), (unsure, sure), (cut, unsure), ()]
    choices = [Choice(CandidateRow("", {}, [], False, n, own)) for n, own in enumerate(rows)]
    assert [each.row.number for each in keep_highest(choices, Options(min_probability=0.8))] == [1, 3]
    assert not list(keep_highest(choices, Options(min_probability=0.8, min_reward=2.5)))


def test_a_response_that_was_cut_is_never_chosen_over_a_whole_one():
    scores = Score(9, True, response_cut=True), Score(1, False), Score(2, True)
    talk = Conversation([], [])
    rows = [CandidateRow("", {}, [talk], True, n, (score,)) for n, score in enumerate(scores)]
    assert [each.best for each in choose(rows, False)] == [2, 2, 2]
    assert next(choose([CandidateRow("", {}, [talk] * 3, False, 0, scores)], False)).best == 2
    for options in (Options(top=0.6), Options(min_reward=0)):
        assert [each.row.number for each in keep_highest(choose(rows, False), options)] == [1, 2]


def test_filtering_is_one_command(cli, adapter, expected, tmp_path):
    stdin, output = "".join(json.dumps(row) + "\n" for row in ROWS), tmp_path / "kept.csv"
    command = ("score", adapter, "--data", "-", "--output", output, "--pairs", tmp_path / "pairs.parquet")
    assert "Kept 1 of 4 rows" in cli(*command, "--top", 0.25, stdin=stdin).err
    assert pandas.read_csv(output)["id"].tolist() == [10 + expected.argmax()]
    assert pandas.read_parquet(command[-1])["rejected_reward"].tolist() == close([expected.min()])
    assert "No row" in cli(*command, "--min-reward", 99, "--overwrite", stdin=stdin).err
    assert list(pandas.read_csv(output)) == [*ROWS[0], "reward", "truncated"]


def test_a_text_too_long_for_a_cell_is_refused_at_its_own_line(cli, adapter, tmp_path):
    stdin = json.dumps(ROWS[0] | {"note": "x" * 40_000}) + "\n"
    result = cli("score", adapter, "--data", "-", "--output", tmp_path / "a.xlsx", stdin=stdin)
    assert (result.code, "stdin, line 1: 'note' is longer" in result.err) == (2, True)
