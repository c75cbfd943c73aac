import csv
import json

import numpy as np
import pytest
from scipy import stats
from scipy.special import expit
from sklearn import metrics as reference

import lora_rm
from lora_rm.artifacts.readout import Readout, Scale
from lora_rm.data.examples import TextExamples
from lora_rm.errors import DataError
from lora_rm.evaluation import estimates
from lora_rm.evaluation.figures import measure_model
from lora_rm.records import Label, Record, as_messages
from tests.tiny import PAIRS
from tests.training.helpers import run, write_rows

RANDOM = np.random.default_rng(0)
LENGTHS, RAW, NOISE = RANDOM.integers(1, 30, 400), RANDOM.normal(size=400).round(1), RANDOM.normal(size=400)
SIDES = [(pair["prompt"], pair[side], side == "chosen") for pair in PAIRS for side in ("chosen", "rejected")]
THUMBS = [
    {"prompt": f"{p} {n}", "completion": r, "label": g, "team": n % 3} for n, (p, r, g) in enumerate(SIDES)
]
RUBRIC = [{"prompt": p, "response": r, "right": 2 + 2 * g, "size": len(r)} for p, r, g in SIDES]


def entry_of(kind, wanted, raw=RAW, each=4):
    def record(start):
        own = range(start, start + each)
        texts = [as_messages(f"{n:03}" + "a" * LENGTHS[n], "assistant") for n in own]
        labels = [Label(n - start, kind, float(wanted[n])) for n in own]
        return Record(as_messages(f"q{start}", "user"), texts, [], labels=labels)

    readout = Readout(scales=[Scale(source="", attribute="", kind=kind, offset=0.55, slope=2)])
    data = TextExamples(map(record, range(0, len(wanted), each)))
    return measure_model(data, raw[:, None], readout).to_json()["labels"][0]


def test_good_and_bad_agree_with_scikit_learn():
    good, probability = RAW + NOISE > -0.5, expit(0.55 + 2 * RAW)
    entry = entry_of("good_bad", good)
    assert entry["auc"] == pytest.approx(reference.roc_auc_score(good, RAW))
    assert entry["length_baseline"] == pytest.approx(0.5 + abs(reference.roc_auc_score(good, LENGTHS) - 0.5))
    assert entry["balanced_accuracy"] == pytest.approx(
        reference.balanced_accuracy_score(good, probability > 0.5)
    )
    assert entry["calibration"]["brier"] == pytest.approx(reference.brier_score_loss(good, probability))
    false, true, _ = reference.roc_curve(good, RAW)
    assert entry["threshold"]["balanced_accuracy"] < (1 + (true - false).max()) / 2
    for said in (entry["threshold"]["reward"] < RAW, probability > entry["threshold"]["probability"]):
        assert reference.balanced_accuracy_score(good, said) == pytest.approx((1 + (true - false).max()) / 2)


def test_ratings_agree_with_scipy():
    ratings = (RAW + NOISE).round().clip(-1, 1)
    entry = entry_of("rating", ratings)
    assert entry["spearman"] == pytest.approx(stats.spearmanr(RAW, ratings).statistic)
    assert entry["mae"] == pytest.approx(reference.mean_absolute_error(ratings, 0.55 + 2 * RAW))
    assert entry["rmse"] == pytest.approx(reference.root_mean_squared_error(ratings, 0.55 + 2 * RAW))
    prompts = zip(RAW.reshape(-1, 4), ratings.reshape(-1, 4), strict=True)
    within = [stats.spearmanr(x, y).statistic for x, y in prompts if np.ptp(x) and np.ptp(y)]
    assert entry["within_prompt"]["spearman"] == pytest.approx(np.mean(within))
    draws = RANDOM.integers(0, 100, (500, 100, 1)) * 4 + np.arange(4)
    resampled = [stats.spearmanr(RAW[rows.ravel()], ratings[rows.ravel()]).statistic for rows in draws]
    assert entry["spearman_interval"] == pytest.approx(np.quantile(resampled, [0.025, 0.975]), abs=0.04)


def test_weights_count_as_repeated_rows():
    counts, good = RANDOM.integers(1, 4, 400), RAW + NOISE > 0
    weights = counts[:, None].astype(float)
    assert estimates.auc(RAW, good)(weights) == pytest.approx(
        reference.roc_auc_score(good, RAW, sample_weight=counts)
    )
    expected = stats.spearmanr(RAW.repeat(counts), LENGTHS.repeat(counts)).statistic
    assert estimates.spearman(RAW, LENGTHS)(weights) == pytest.approx(expected)


def test_a_perfect_auc_is_only_as_sure_as_the_rarer_class_allows():
    entry = entry_of("good_bad", np.arange(400) >= 5, np.arange(400.0), each=1)
    assert entry["auc_interval"] == pytest.approx(stats.binomtest(5, 5).proportion_ci(), abs=0.01)


@pytest.mark.slow
def test_a_model_of_pairs_on_thumbs(adapter, tmp_path):
    files = {"report": tmp_path / "r.html", "mistakes": tmp_path / "m.jsonl"}
    result = lora_rm.evaluate(adapter, THUMBS, by="team", probes=2, **files)
    (entry,) = result["labels"]
    scorer = lora_rm.load(adapter)
    rewards = [scorer.score(row["prompt"], [row["completion"]])[0] for row in THUMBS]
    assert entry["auc"] == pytest.approx(reference.roc_auc_score([row["label"] for row in THUMBS], rewards))
    assert (result["comparisons"], result["accuracy"], entry["scale"]["fitted"]) == (0, None, True)
    assert [part["value"] for part in entry["slices"]["team"]] == ["0", "1", "2"]
    assert any("AUC" in each["text"] for each in result["verdict"])
    assert result["probes"]["padded"]["responses"] == 2
    found = list(map(json.loads, files["mistakes"].read_bytes().splitlines()))
    sureness = [abs(each["prediction"] - 0.5) for each in found]
    assert found
    assert sureness == sorted(sureness, reverse=True)
    assert all(THUMBS[each["row"] - 1]["label"] == (each["prediction"] < 0.5) for each in found)
    assert "Comparisons" not in files["report"].read_text(encoding="utf-8")
    with pytest.raises(DataError, match="no such comparison"):
        lora_rm.evaluate(adapter, THUMBS, save_temperature=True)


@pytest.mark.slow
def test_training_on_thumbs_prints_no_accuracy(cli, backbone, tmp_path):
    data, settings = write_rows(tmp_path / "t.jsonl", THUMBS), ["train.max_steps=2", "data.eval_fraction=0.4"]
    result = cli("train", "--model", backbone, "--data", data, "--output", tmp_path / "run", *settings)
    assert result.code == 0, result.err
    assert "AUC" in result.out
    assert "warm start: loss" in result.err
    assert not any(word in result.out + result.err for word in ("None", ", accuracy"))


@pytest.mark.slow
def test_attributes_beside_pairs_and_a_model_of_one_output(cli, backbone, adapter, tmp_path):
    data = write_rows(tmp_path / "rubric.jsonl", RUBRIC)
    settings = {"data.columns.attributes": ["right", "size"], "train.max_steps": 2}
    trained = run(backbone, [data, PAIRS, THUMBS], tmp_path / "run", settings)
    held_out = lora_rm.evaluate(trained, probes=0, mistakes=tmp_path / "m.csv")
    for own, stored in zip(held_out["labels"], trained.summary["eval"]["labels"], strict=True):
        assert own["loss"] == pytest.approx(stored["loss"], rel=1e-2, abs=1e-3)
    with (tmp_path / "m.csv").open(encoding="utf-8-sig", newline="") as file:
        assert {"reward_gap", "prediction"} <= set(next(csv.reader(file)))
    with pytest.raises(DataError, match=r"data\.columns\.score=right"):
        lora_rm.evaluate([trained, adapter], data)
    both = lora_rm.evaluate([trained, adapter], data, probes=1, settings={"data.columns.score": "right"})
    first, second = ({each["attribute"]: each["spearman"] for each in m["labels"]} for m in both["models"])
    assert (set(first), set(second)) == ({"right", "size"}, {"right"})
    (difference,) = both["differences"][0]["labels"]
    assert difference["difference"] == pytest.approx(second["right"] - first["right"])
    shown = cli("evaluate", trained.folder, trained.folder, "--data", data, "--report", tmp_path / "r.html")
    assert shown.code == 0, shown.err
    assert all(words in shown.out for words in ("Spearman", "Models on size", "trained on"))


@pytest.mark.slow
@pytest.mark.parametrize("role", ["score", "attributes"])
@pytest.mark.usefixtures("no_report")
def test_a_rating_in_which_lower_is_better_is_predicted_as_it_was_written(backbone, tmp_path, role):
    rows = [{"prompt": p, "response": r, "errors": 11 if good else 15} for p, r, good in SIDES]
    data, mistakes = write_rows(tmp_path / "errors.jsonl", rows), tmp_path / "mistakes.jsonl"
    settings = {f"data.columns.{role}": ["errors"], "data.lower_is_better": ["errors"]}
    assert lora_rm.inspect(data, settings=settings)["judgments"][0]["min"] == 11
    settings |= {"train.max_steps": 1, "data.eval_fraction": 0.3}
    trained = lora_rm.train(model=backbone, data=data, output=tmp_path / "run", settings=settings)
    scored = lora_rm.score(trained, data)
    predicted = [row["rating"] if role == "score" else row["attributes"]["errors"] for row in scored]
    assert np.mean(predicted) == pytest.approx(13, abs=2)
    assert np.corrcoef(predicted, [row["reward"] for row in scored])[0, 1] == pytest.approx(-1)
    for given in (None, data):
        result = lora_rm.evaluate(trained, given, probes=0, mistakes=mistakes, overwrite=True)
        assert result["labels"][0]["mae"] < 4
        assert {json.loads(line)["label"] for line in mistakes.read_text("utf-8").splitlines()} <= {11, 15}
