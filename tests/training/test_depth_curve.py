import logging

import numpy as np
import pytest
import torch

import lora_rm
from lora_rm.config.loading import load_config
from lora_rm.errors import ConfigError, ModelError
from lora_rm.training import depth_curve
from lora_rm.training.distributed import Processes
from lora_rm.training.forward import Features
from lora_rm.training.head_fit import HeadFit
from tests.tiny import PAIRS
from tests.training.helpers import assert_identical, crash, make_spoiled, run

pytestmark = [pytest.mark.usefixtures("no_report"), pytest.mark.slow]
HEAD = {"train.save_every": 2, "freeze.policy": "backbone"}


@pytest.fixture(scope="module")
def spoiled(tmp_path_factory):
    return make_spoiled(tmp_path_factory.mktemp("spoiled"))


@pytest.fixture
def few_are_enough(monkeypatch):
    monkeypatch.setattr(depth_curve, "_FEWEST_TO_CHOOSE", 0)


def depth_of(result):
    return lora_rm.load(result).manifest.layers, load_config(result.folder).model.layers


def test_the_curve_is_what_each_depth_gets_and_changes_nothing(backbone, tmp_path, monkeypatch, caplog):
    settings = {"train.max_steps": 1}
    with caplog.at_level(logging.INFO, "lora_rm"):
        whole = run(backbone, PAIRS, tmp_path / "whole", settings)
    curve = {point["layers"]: point["loss"] for point in whole.summary["warm_start"]["depths"]}
    assert f"by model.layers: 2: {curve[2]:.3f}, 3: {curve[3]:.3f}, 4: {curve[4]:.3f}." in caplog.text
    assert curve[4] == whole.summary["warm_start"]["loss"]

    monkeypatch.setattr(depth_curve, "_SHARES_OF_BLOCKS", ())
    assert_identical(run(backbone, PAIRS, tmp_path / "no curve", settings).folder, whole.folder)
    two = run(backbone, PAIRS, tmp_path / "two", settings | {"model.layers": 2}).summary["warm_start"]
    assert two["loss"] == pytest.approx(curve[2], rel=1e-2)
    assert two["loss"] != pytest.approx(curve[3], rel=5e-2)


@pytest.mark.parametrize("feature_bytes", [2**20, 2**13], ids=["one pass", "room for one depth"])
def test_a_baseline_chooses_its_depth_and_can_be_repeated_and_resumed(
    spoiled, pairs_file, tmp_path, few_are_enough, monkeypatch, feature_bytes
):
    monkeypatch.setattr("lora_rm.training.forward.FEATURE_BYTES", feature_bytes)
    first = run(spoiled, pairs_file, tmp_path / "first", HEAD)
    assert depth_of(first) == (2, 2)
    assert_identical(lora_rm.train(first.folder, output=tmp_path / "again").folder, first.folder)
    crash(spoiled, pairs_file, tmp_path / "broken", HEAD, step=3)
    assert_identical(run(spoiled, pairs_file, tmp_path / "broken", HEAD, resume=True).folder, first.folder)


def test_the_settings_are_written_once_with_the_chosen_depth(spoiled, tmp_path, few_are_enough):
    file, versions = tmp_path / "config.yaml", set()

    def watch(event):
        if file.exists():
            versions.add((file.stat().st_mtime_ns, load_config(file).model.layers))

    run(spoiled, PAIRS, tmp_path, HEAD, callbacks=[watch])
    assert [layers for _, layers in versions] == [2]


def test_later_runs_keep_the_chosen_depth(spoiled, pairs_file, tmp_path, few_are_enough):
    head = run(spoiled, pairs_file, tmp_path / "head", HEAD)
    with pytest.raises(ConfigError, match=r"model\.layers was 2 and is now 3"):
        run(spoiled, pairs_file, head.folder, HEAD | {"model.layers": 3}, resume=True)
    settings = {"train.start_from": head, "freeze.policy": "none", "train.max_steps": 1}
    with pytest.raises(ModelError, match=r"model\.layers=2"):
        run(spoiled, pairs_file, tmp_path / "grown", settings | {"model.layers": 1.0})
    grown = run(spoiled, pairs_file, tmp_path / "grown", settings)
    assert depth_of(grown) == (2, 2)
    assert grown.summary["initial_eval"]["loss"] == pytest.approx(head.summary["eval"]["loss"], abs=1e-5)


def test_few_examples_keep_every_block_and_so_does_the_runs_config(
    spoiled, pairs_file, tmp_path, monkeypatch
):
    first = run(spoiled, pairs_file, tmp_path / "first", HEAD)
    assert depth_of(first) == (None, 1.0)

    monkeypatch.setattr(depth_curve, "_FEWEST_TO_CHOOSE", 0)
    again = lora_rm.train(first.folder / "config.yaml", output=tmp_path / "again")
    assert_identical(again.folder, first.folder)
    with pytest.raises(ConfigError, match=r"model\.layers was 1\.0 and is now 1\."):
        lora_rm.train(output=again.folder, resume=True, settings={"model.layers": 1})


def test_the_curve_stops_at_the_deadline_and_fits_narrow_features():
    ids, seen = np.arange(16), []
    values = torch.randn(16, 4096, generator=torch.Generator().manual_seed(0))

    def fit(features):
        seen.append(features)
        return [HeadFit(features[0], 1.0, 0.5, 0.5, features[:, 0], features[:, 0])]

    features = dict.fromkeys((1, 2, 3), Features(ids, values * torch.logspace(0, 1, 4096)))
    curve = depth_curve.measure_curve(features, ids, fit, Processes(), lambda: len(seen) == 2)
    assert [point["layers"] for point in curve] == [2, 3]
    assert seen[0].shape == (16, 1024)
    # So few rows lose nothing: their gaps keep the inner products of the standardised features.
    found, expected = np.diff(seen[0], axis=0), (values / values.std(0, correction=0)).diff(dim=0).numpy()
    np.testing.assert_allclose(found @ found.T / 4096, expected @ expected.T / 4096, atol=1e-3)
