import gzip
import importlib
import json
import logging
from pathlib import Path

import numpy as np
import pytest

import lora_rm
from lora_rm.model.network import RewardNetwork
from tests.tiny import PAIRS
from tests.training.helpers import THUMBS, rated

SETS = {"reasons": PAIRS, "truthful": THUMBS, "translations": rated(5, 1)}


@pytest.fixture(autouse=True)
def suite(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "scripts")
    monkeypatch.setattr("lora_rm.training.outputs.write_training_report", lambda *_: None)
    logger = logging.getLogger("lora_rm")
    level = logger.level
    yield importlib.import_module("suite")
    logger.setLevel(level)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sets")
    for name, rows in SETS.items():
        for part, opening in (("train", ""), ("test", "So ")):
            text = "".join(json.dumps(row | {"prompt": opening + row["prompt"]}) + "\n" for row in rows)
            (folder / f"{name}_{part}.jsonl.gz").write_bytes(gzip.compress(text.encode()))
    return folder


@pytest.fixture
def table(suite, data, tmp_path, capsys):
    """Run the script, and give the words of each set's line."""

    def run(results, *more, sets=("reasons",)):
        options = ["--part", "test", "--labels", 48, "--seeds", 0, "--sets", *sets, *more]
        suite.main(list(map(str, [data, tmp_path / results, *options])))
        lines = map(str.split, capsys.readouterr().out.splitlines())
        return {words[0]: words[1:] for words in lines if words[0] in sets}

    return run


def tiny(backbone, *settings):
    # On some CPUs, bitsandbytes' own 4-bit layers refuse so narrow a model.
    return "--model", backbone, "--set", "model.quantization=none", "train.hardening=false", *settings


def predictions(folder):
    return json.loads((folder / "reasons-48-0-test.json").read_bytes())["predictions"]


def test_tuning_judges_by_other_prompts_of_the_training_file(suite, data):
    rows, judged = suite.draw(data, "translations", 100, 0, "dev")
    assert judged and len(rows + judged) == len(SETS["translations"])
    assert not {row["prompt"] for row in rows} & {row["prompt"] for row in judged}


def test_a_bag_of_words_learns_each_kind_and_does_not_differ_from_itself(table, tmp_path):
    found = table("words", "--contender", "words", sets=SETS)
    assert [float(found[name][1]) > 0.8 for name in SETS] == [True] * 3
    # Stored runs are not repeated, so no model is needed.
    again = table("words", "--against", tmp_path / "words", "--model", tmp_path / "none")
    assert again["reasons"][4:] == ["+0.000", "±0.000", "+0.000", "±0.000", "x1.00"]


def test_our_figures_are_those_of_evaluate(suite, table, data, backbone, tmp_path):
    found = table("ours", *tiny(backbone), sets=SETS)
    assert [float(found[name][1]) > 0.7 for name in SETS] == [True] * 3
    settings = {"model.quantization": "none", "train.hardening": False}
    rows, judged = suite.draw(data, "reasons", 48, 0, "test")
    model = lora_rm.train(model=backbone, data=rows, output=tmp_path / "run", settings=settings)
    expected = lora_rm.evaluate(model, judged, probes=0)
    assert found["reasons"][:3] == ["24", f"{expected['accuracy']:.3f}", f"{expected['loss']:.3f}"]


def test_cached_features_spare_the_backbone_and_change_nothing(table, backbone, tmp_path, monkeypatch):
    table("plain", *tiny(backbone))
    options = "--cache", tmp_path / "features", *tiny(backbone)
    table("filling", *options)
    sizes, compute = [], RewardNetwork.features_by_depth

    def counted(model, batch, depths):
        sizes.append(len(batch.sequences))
        return compute(model, batch, depths)

    monkeypatch.setattr(RewardNetwork, "features_by_depth", counted)
    table("cached", *options)
    assert max(sizes, default=0) <= 2
    np.testing.assert_allclose(predictions(tmp_path / "cached"), predictions(tmp_path / "plain"), atol=1e-3)


def test_trl_learns_and_is_compared_in_pairs(table, backbone, tmp_path):
    words = table("words", "--contender", "words")["reasons"]
    options = "--contender", "trl", "--against", tmp_path / "words"
    found = table("trl", *options, *tiny(backbone, "train.learning_rate=0.01"))["reasons"]
    assert float(found[1]) > 0.8
    assert float(found[6]) == pytest.approx(float(found[2]) - float(words[2]), abs=2e-3)
