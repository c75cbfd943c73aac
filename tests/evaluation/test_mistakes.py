"""`--mistakes` keeps the user's rows, and the report explains the worst."""

import html
import json
import re

import pandas
import pytest

import lora_rm
from lora_rm.artifacts.readout import Readout, Scale
from lora_rm.config.data import DataSettings, Source
from lora_rm.config.loading import load_config
from lora_rm.data.reading import read_records
from lora_rm.data.report import ReadReport
from lora_rm.data.sources.stream import read_rows
from lora_rm.data.writing import SUFFIXES, write_table
from lora_rm.evaluation.report.shading import excerpt
from lora_rm.records import as_messages, text_of
from tests.data.reading import offers
from tests.tiny import make_model
from tests.training.helpers import COLD, run, write_rows

TEXTS = ["- The sky is blue. <b>Sure</b>.", "No idea. Ask someone else."]
# Each pair is labelled both ways, so exactly half are mistakes.
VOTES = [
    {"Id": f"v{n}", "Prompt": f"Question {n // 2}?", "Answer A": TEXTS[0], "Answer B": TEXTS[1]}
    | {"Winner": "AB"[n % 2], "source": "web", "Note": "long " * 50 + "note"}
    for n in range(8)
]
PAIRS = [{"prompt": "Q", "chosen": TEXTS[n], "rejected": TEXTS[1 - n], "id": n} for n in (0, 1)]
FIRST = [
    "model",
    "source",
    "row",
    "reward_gap",
    "chosen_reward",
    "rejected_reward",
    "prompt",
    "chosen",
    "rejected",
]


@pytest.fixture(scope="module")
def scorer(adapter):
    return lora_rm.load(adapter)


def mistakes_of(model, data, path, **options):
    lora_rm.evaluate(model, data, probes=0, mistakes=path, overwrite=True, **options)
    return [row.fields for row in read_rows(Source(path=str(path)))]


def winner(comparison):
    return comparison.chosen if comparison.probability > 0.5 else comparison.rejected


def swapped(row):
    return row | {"chosen": row["rejected"], "rejected": row["chosen"]}


def winners(path, **settings):
    records = list(read_records(Source(path=str(path)), DataSettings(**settings), report := ReadReport()))
    report.warn(path.name)
    return [(text_of(r.prompt), text_of(r.responses[winner(c)])) for r in records for c in r.comparisons]


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.slow
def test_the_users_columns_follow_and_a_corrected_verdict_is_what_is_read(scorer, tmp_path, suffix):
    pandas.DataFrame(VOTES).to_csv(data := tmp_path / "votes.csv", index=False)
    found = mistakes_of(scorer, data, path := tmp_path / f"wrong{suffix}")
    own = ["Id", "Prompt column", "Answer A", "Answer B", "Winner", "source column", "Note"]
    assert (len(found), list(found[0])) == (4, [*FIRST, "label_prefers", "model_prefers", *own])
    for each in found:
        assert [each[name] for name in own] == list(VOTES[int(each["row"]) - 2].values())
        assert each["label_prefers"] == f"Answer {each['Winner']}" != each["model_prefers"]
    corrected = [each | {"Winner": each["model_prefers"][-1]} for each in found]
    for rows in (corrected, map(swapped, found), map(swapped, corrected)):
        write_table(path, rows)
        assert winners(path) == [(each["Prompt column"], each[each["model_prefers"]]) for each in found]


BOTH_WAYS = {
    "ranking": [
        {"prompt": "Q", "responses": [*TEXTS, "Maybe."], "scores": n} for n in ([1, 2, 3], [3, 2, 1])
    ],
    "soft": [pair | {"probability": 0.2} for pair in PAIRS],
    "system": [pair | {"system": "Be brief."} for pair in PAIRS],
    "numbered": [{"prompt": "Q", "a": TEXTS[0], "b": TEXTS[1], "winner": n} for n in (0, 1)],
    "named sides": [{"prompt": "Q", "good": pair["chosen"], "bad": pair["rejected"]} for pair in PAIRS],
}


@pytest.mark.parametrize("suffix", [".csv", ".jsonl"])
@pytest.mark.parametrize("shape", BOTH_WAYS)
@pytest.mark.slow
def test_each_row_reads_back_as_its_one_comparison(scorer, tmp_path, shape, suffix):
    settings = {"data.verdicts": {"0": "second", "1": "first"}} if shape == "numbered" else {}
    if shape == "soft":
        settings = {"data.columns.probability": "probability"}
    found = mistakes_of(scorer, BOTH_WAYS[shape], path := tmp_path / f"m{suffix}", settings=settings)
    prompt = "Be brief.\n\nQ" if shape == "system" else "Q"
    given = load_config(None, settings).data.given()
    for side in ("chosen", "rejected"):
        assert winners(path, **given) == [
            (prompt, text_of(as_messages(each[side], "assistant"))) for each in found
        ]
        write_table(path, map(swapped, found))
    write_table(path, [found[0] | {"chosen": "Rewritten."}])
    assert [(asked.count("Be brief."), text) for asked, text in winners(path, **given)] == [
        (shape == "system", "Rewritten.")
    ]


@pytest.mark.slow
def test_columns_that_need_a_mapping_are_not_passed_over(scorer, tmp_path):
    rows = [{"Asked": "Q", "Old": TEXTS[0], "New": TEXTS[1], "Pick": pick} for pick in ("Old", "New")]
    columns = {"prompt": "Asked", "responses": ["Old", "New"], "winner": "Pick"}
    [found] = mistakes_of(scorer, rows, path := tmp_path / "m.csv", settings={"data.columns": columns})
    write_table(path, [found | {"Pick": found["model_prefers"]}])
    assert winners(path, columns=columns) == [("Q", found["rejected"])]
    assert winners(path, **offers(path)[0]) == [("Q", found["chosen"])]


@pytest.mark.slow
def test_plain_pairs_and_labels_do_not_repeat_their_texts(scorer, tmp_path):
    [found] = mistakes_of(scorer, PAIRS, tmp_path / "m.csv")
    assert list(found) == [*FIRST, "label_prefers", "model_prefers", "id"]
    assert winners(tmp_path / "m.csv") == [("Q", found["chosen"])]
    thumbs = [{"prompt": f"Q{n}", "response": TEXTS[n % 2], "label": n % 3 == 0} for n in range(12)]
    found = mistakes_of(scorer, thumbs, tmp_path / "t.jsonl")
    assert list(found[0])[-3:] == ["prompt", "response", "label column"]
    assert all((each["label"] == "good") is each["label column"] for each in found)
    assert offers(tmp_path / "t.jsonl") == [
        {"columns": {"score": name}} for name in ("label", "label column")
    ]


@pytest.mark.slow
def test_the_files_of_a_folder_are_told_apart_and_a_list_gives_its_places(scorer, tmp_path):
    (tmp_path / "data").mkdir()
    for name in "ab":
        rows = [
            {"prompt": f"In {name}?", "responses": TEXTS, "scores": [n, 1 - n], "f": name} for n in (0, 1)
        ]
        write_rows(tmp_path / f"data/{name}.jsonl", rows)
    found = mistakes_of(scorer, tmp_path / "data", tmp_path / "m.jsonl")
    assert sorted((text_of(each["prompt"]), each["f"]) for each in found) == [("In a?", "a"), ("In b?", "b")]
    assert found[0]["label_prefers"] == f"responses[{found[0]['scores'].index(1)}]"


@pytest.mark.slow
@pytest.mark.usefixtures("no_report")
def test_a_hold_out_finds_its_rows_while_the_runs_data_is_unchanged(backbone, tmp_path):
    data = write_rows(tmp_path / "votes.jsonl", VOTES)
    trained = run(backbone, data, tmp_path / "run", COLD | {"train.max_steps": 1, "data.eval_fraction": 0.4})
    scorer = lora_rm.load(trained)
    found = mistakes_of(scorer, None, tmp_path / "m.jsonl")
    assert found
    assert all(each["Note"] == VOTES[0]["Note"] and each["Id"] == f"v{each['row'] - 1}" for each in found)
    for change in (lambda: write_rows(data, VOTES[2:] + VOTES[:2]), data.unlink):
        change()
        found = mistakes_of(scorer, None, tmp_path / "m.jsonl")
        assert all("Note" not in each and each["Id"] == f"v{each['row'] - 1}" for each in found)


@pytest.mark.slow
def test_a_pipe_keeps_its_short_columns(cli, adapter, tmp_path):
    stdin, path = "".join(json.dumps(row) + "\n" for row in PAIRS), tmp_path / "m.jsonl"
    assert cli("evaluate", adapter, "--data", "-", "--probes", 0, "--mistakes", path, stdin=stdin).code == 0
    found = json.loads(path.read_bytes())
    assert found["id"] == found["row"] - 1


@pytest.mark.slow
def test_a_text_too_long_for_a_workbook_is_refused_before_a_model_loads(tmp_path, adapter, monkeypatch):
    monkeypatch.delattr("lora_rm.evaluation.evaluate.load")
    with pytest.raises(lora_rm.DataError, match=r"row 1.*'response'"):
        lora_rm.evaluate(adapter, [PAIRS[0] | {"chosen": "x" * 40_000}], mistakes=tmp_path / "m.xlsx")


@pytest.mark.slow
def test_the_report_shades_the_worst_mistakes_as_score_explains_them(scorer, tmp_path):
    lora_rm.evaluate(scorer, PAIRS, probes=0, report=tmp_path / "r.html")
    page = (tmp_path / "r.html").read_text("utf-8")
    marks = re.findall(r'<mark class="(\w+)" style="[^"]*" data-effect="([^"]*)">([^<]*)</mark>', page)
    explained = lora_rm.score(scorer, PAIRS[:1], explain=True)[0]["explanation"]
    assert {html.unescape(text): (kind, float(effect)) for kind, effect, text in marks} == {
        each["text"].strip(): (
            "raises" if each["effect"] > 0 else "lowers",
            pytest.approx(each["effect"], abs=0.006),
        )
        for own in explained
        for each in own
    }


@pytest.mark.slow
def test_a_mistake_on_an_attribute_is_explained_in_that_attributes_units(backbone, tmp_path):
    model = make_model(backbone, **{"data.columns.attributes": ["size", "tone"]})
    scale = Scale(source="", attribute="tone", kind="rating", offset=50, slope=30)
    model.head.readout = Readout(attributes=["size", "tone"], mix={"size": 1}, scales=[scale])
    rows = [{"prompt": f"Q{n}", "response": "Yes.", "tone": -900 - 100 * n} for n in range(3)]
    lora_rm.evaluate(model, rows, probes=0, report=tmp_path / "r.html")
    shown = re.search(r'data-effect="([^"]*)"', (tmp_path / "r.html").read_text("utf-8"))[1]
    whole, empty = (
        each["attributes"]["tone"] for each in lora_rm.Scorer.of(model).details("Q2", ["Yes.", ""])
    )
    assert abs(whole - empty) > 0.1
    assert float(shown) == pytest.approx(whole - empty, abs=0.01)


def test_shading_follows_a_long_text_to_both_of_its_ends():
    parts = ["a" * 1500 + ". ", "b" * 900 + ". ", "c" * 600 + "."]
    explanation = [{"text": text, "effect": n} for n, text in enumerate(parts)]
    spans = excerpt(as_messages("".join(parts), "assistant"), explanation, [0, 0.5, 1])
    shaded = [(span.text[0], len(span.text), span.effect) for span in spans if span.effect is not None]
    assert shaded == [("a", 1000, 0), ("b", 398, 1), ("c", 601, 2)]
