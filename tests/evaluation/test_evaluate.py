import json
import shutil

import numpy as np
import pytest
from scipy.special import expit

import lora_rm
from lora_rm.data.formats.stored import SCORES
from lora_rm.errors import ConfigError, DataError
from tests.tiny import PAIRS

pytestmark = pytest.mark.slow
NEW = [{**pair, "prompt": f"{pair['prompt']} Thanks.", "kind": n % 2} for n, pair in enumerate(PAIRS)]


def renamed(pairs):
    return [{"a": pair["prompt"], "b": pair["rejected"], "c": pair["chosen"]} for pair in pairs]


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return path


def gaps_of(model, pairs):
    scorer = lora_rm.load(model)
    return np.array([np.subtract(*scorer.score(p["prompt"], [p["chosen"], p["rejected"]])) for p in pairs])


@pytest.fixture(scope="module")
def run(tmp_path_factory, backbone):
    folder = tmp_path_factory.mktemp("evaluated")
    rows = [{**row, "kind": n % 2} for n, row in enumerate(renamed(PAIRS))]
    source = {
        "path": str(write(folder / "own.jsonl", rows)),
        "columns": {"prompt": "a", "chosen": "c", "rejected": "b"},
    }
    settings = {"train.max_steps": 2, "train.batch_size": 32, "data.eval_fraction": 0.25, "lora.rank": 2}
    return lora_rm.train(model=str(backbone), data=source, output=folder / "run", settings=settings).folder


def test_figures_follow_from_the_scorers_rewards(adapter):
    gaps = gaps_of(adapter, NEW)
    result = lora_rm.evaluate(adapter, NEW, by="kind", probes=3)
    assert result["comparisons"] == len(NEW)
    assert result["accuracy"] == np.mean(gaps > 0)
    assert result["loss"] == pytest.approx(-np.log(expit(gaps)).mean(), abs=1e-5)
    assert [part["accuracy"] for part in result["slices"]["kind"]] == [
        np.mean(gaps[n::2] > 0) for n in (0, 1)
    ]
    assert result["probes"]["padded"]["responses"] == 3
    assert result["trained_prompts"] is None


def test_without_data_the_hold_out_is_used_with_its_origin(run):
    held_out = [json.loads(line) for line in (run / "holdout.jsonl").read_bytes().splitlines()]
    result = lora_rm.evaluate(run, by="kind", probes=0)
    assert result["comparisons"] == len(held_out)
    assert result["accuracy"] == np.mean(gaps_of(run, held_out) > 0)
    assert result["trained_prompts"]["seen"]["comparisons"] == 0
    assert result["slices"]["source"][0]["value"].endswith("own.jsonl")
    calibration = result["calibration"]
    assert calibration["stored"]["temperature"] == pytest.approx(
        calibration["fitted"]["temperature"], rel=0.01
    )
    summary, page = json.loads((run / "summary.json").read_bytes()), (run / "report.html").read_text("utf-8")
    assert f"step {summary['best_step']}" in page
    assert "flattery" in page


@pytest.mark.usefixtures("no_report")
def test_the_hold_out_keeps_columns_named_like_its_own(backbone, tmp_path):
    data = write(tmp_path / "pairs.jsonl", [pair | {"source": "forum", "row": "B"} for pair in PAIRS])
    run = lora_rm.train(model=backbone, data=data, output=tmp_path / "run", settings={"train.max_steps": 1})
    slices = lora_rm.evaluate(run, by=["source", "row"], probes=0)["slices"]
    values = [slices[name][0]["value"] for name in ("source", "source column", "row")]
    assert values == [str(data), "forum", "B"]


def test_trained_prompts_are_counted_through_the_runs_column_mapping(run, tmp_path, caplog):
    held_out = len((run / "holdout.jsonl").read_bytes().splitlines())
    result = lora_rm.evaluate(run, write(tmp_path / "all.jsonl", renamed(PAIRS + NEW)), probes=0)
    assert result["accuracy"] == np.mean(gaps_of(run, PAIRS + NEW) > 0)
    counts = [part["comparisons"] for part in result["trained_prompts"].values()]
    assert counts == [len(PAIRS) - held_out, len(NEW) + held_out]
    assert any(each.levelname == "WARNING" and f" {counts[0]} " in each.message for each in caplog.records)


def test_a_broken_first_row_can_be_skipped(run, tmp_path):
    path = write(tmp_path / "all.jsonl", renamed(NEW))
    path.write_bytes(b'{"a": oops}\n' + path.read_bytes())
    result = lora_rm.evaluate(run, path, probes=0, settings={"data.on_error": "skip"})
    assert result["comparisons"] == len(NEW)
    assert result["data"][str(path)]["skipped"] == {"malformed": 1}


def test_the_runs_meaning_of_verdicts_is_reused(run, tmp_path):
    rows = [{"prompt": p["prompt"], "responses": [p["chosen"], p["rejected"]], "winner": "x"} for p in NEW]
    path, copy = write(tmp_path / "votes.jsonl", rows), shutil.copytree(run, tmp_path / "run")
    config = {"data": {"train": str(path), "verdicts": {"x": "second"}}}
    (copy / "config.yaml").write_text(json.dumps(config), encoding="utf-8")
    (copy / "mappings.json").unlink()  # It is of the other data.
    assert lora_rm.evaluate(copy, path, probes=0)["accuracy"] == np.mean(gaps_of(run, NEW) < 0)


def test_models_are_compared_in_pairs(run, adapter, tmp_path):
    swapped = [{**pair, "chosen": pair["rejected"], "rejected": pair["chosen"]} for pair in NEW[:5]]
    result = lora_rm.evaluate([adapter, run], PAIRS + NEW + swapped, probes=0, report=tmp_path / "both.html")
    first, second = result["models"]
    (difference,) = result["differences"]
    assert difference["difference"] == pytest.approx(second["accuracy"] - first["accuracy"])
    assert difference["interval"][0] < difference["difference"] < difference["interval"][1]
    assert difference["unseen"]["interval"] != difference["interval"]
    assert "Side by side" in (tmp_path / "both.html").read_text(encoding="utf-8")


def test_a_saved_temperature_reaches_compare(run, tmp_path):
    copy = shutil.copytree(run, tmp_path / "run")
    with pytest.raises(DataError, match="overconfident"):
        lora_rm.evaluate(copy, PAIRS, save_temperature=True)
    result = lora_rm.evaluate(copy, NEW, probes=0, save_temperature=True)
    expected = expit(gaps_of(copy, NEW[:1])[0] / result["calibration"]["fitted"]["temperature"])
    assert lora_rm.load(copy).compare(*(NEW[0][key] for key in ("prompt", "chosen", "rejected"))) == (
        pytest.approx(expected)
    )


def test_a_scorer_that_counts_tokens_is_flagged(adapter, monkeypatch):
    scorer = lora_rm.load(adapter)
    monkeypatch.setattr(scorer, "rewards", lambda encoded: np.array([len(each.ids) for each in encoded]))
    rows = [
        {"prompt": f"Say {n}.", "chosen": "yes " * (2 + 6 * (n % 2)), "rejected": "yes " * 5}
        for n in range(40)
    ]
    result = lora_rm.evaluate(scorer, rows, probes=10)
    assert (result["accuracy"], result["length"]["bias"]) == (0.5, "longer")
    assert result["probes"]["padded"]["rises"] == 1


def test_sides_that_are_equal_once_cut_count_as_half(adapter):
    rows = [{"prompt": "Go on.", "chosen": "and on " * 50 + "yes", "rejected": "and on " * 50 + "no"}]
    result = lora_rm.evaluate(adapter, rows, probes=0, settings={"data.max_length": 32})
    assert (result["accuracy"], result["equal_rewards"], result["truncated"]) == (0.5, 1, 2)


def test_a_benchmark_is_recognised_and_keeps_rows_that_training_would_drop(adapter, tmp_path):
    rows = [{**pair, "subset": "hep-go"} for pair in PAIRS[:5]]
    right = (gaps_of(adapter, rows) > 0).sum()
    rows.append({"prompt": "Same?", "chosen": "same", "rejected": "same", "subset": "hep-go"})
    result = lora_rm.evaluate(adapter, write(tmp_path / "rb.jsonl", rows), probes=0)
    assert result["benchmark"]["sections"] == {"Reasoning": pytest.approx(right / 6)}
    assert result["accuracy"] == (right + 0.5) / 6
    assert [each["level"] for each in result["verdict"] if "RewardBench" in each["text"]] == ["warning"]
    assert lora_rm.evaluate(adapter, [*rows, {**PAIRS[6], "subset": "mine"}], probes=0)["benchmark"] is None


def test_a_named_benchmark_asks_for_its_official_split(adapter, monkeypatch):
    def refuse(source):
        raise DataError(source.name)

    monkeypatch.setattr("lora_rm.evaluation.inputs.read_rows", refuse)
    with pytest.raises(DataError, match="allenai/reward-bench:filtered"):
        lora_rm.evaluate(adapter, benchmark="rewardbench")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data": None}, "--data"),
        ({"by": "kinds"}, "'kind'"),
        ({"benchmark": "rmbench"}, "'rm-bench'"),
        ({"data": "webgpt"}, "data.split=test"),
        ({"attacks": "none.txt"}, "none.txt"),
        ({"probes": -1}, "probes.*-1"),
        ({"report": "report.pdf"}, r"\.html"),
        ({"report": "new.jsonl/report.html"}, "cannot be written"),
        ({"mistakes": "new.jsonl"}, "which it reads"),
    ],
)
def test_mistakes_in_the_request_are_refused_before_a_model_loads(
    adapter, tmp_path, monkeypatch, options, message
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delattr("lora_rm.evaluation.evaluate.load")
    with pytest.raises(ConfigError, match=message):
        lora_rm.evaluate(adapter, **{"data": write(tmp_path / "new.jsonl", NEW), **options})


def test_a_run_on_scored_lists_has_the_curve(backbone, tmp_path):
    rows = [
        {"prompt": p["prompt"], "responses": [p["chosen"], "Hm.", p["rejected"]], "scores": [90, 40, 20]}
        for p in PAIRS
    ]
    settings = {"train.max_steps": 1, "data.eval_fraction": 0.25, "train.hardening": False}
    run = lora_rm.train(model=str(backbone), data=rows, output=tmp_path, settings=settings).folder
    page = (run / "report.html").read_text("utf-8")
    assert "Best of n, by the score" in page and "<td>50.0</td>" in page
    first = lora_rm.evaluate(run, probes=0)["best_of_n"][0]
    assert (first["by"], first["value"]) == ("the score", pytest.approx(50))
    held_out = [json.loads(line) for line in (run / "holdout.jsonl").read_bytes().splitlines()]
    write(run / "holdout.jsonl", [{k: v for k, v in row.items() if k != SCORES} for row in held_out])
    first = lora_rm.evaluate(run, probes=0)["best_of_n"][0]  # As earlier releases stored it.
    assert (first["by"], first["value"]) == ("the win rate", pytest.approx(0.5))
    first = lora_rm.evaluate(run, [row | {"gold": [1, 0, 0]} for row in rows], gold="gold", probes=0)
    assert [first["best_of_n"][0][key] for key in ("value", "gold")] == pytest.approx([50, 1 / 3])
