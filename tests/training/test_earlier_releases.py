"""tests/fixtures/stopped is a run on thumbs that a signal stopped after step 4 of 10, under format 4.

Its expected.json has the figures of the same run, unbroken, under that release.
"""

import json
import shutil

import pytest

import lora_rm
from lora_rm.artifacts.manifest import read_manifest
from lora_rm.config.loading import load_config, run_config, save_config
from lora_rm.errors import ConfigError, DataError, ModelError, TrainingError
from tests.fixtures.make import unpack
from tests.training.helpers import assert_identical, lines, reworded, terminate_at, write_rows

pytestmark = [pytest.mark.usefixtures("no_report"), pytest.mark.slow]


@pytest.fixture
def old(tmp_path):
    unpack("v1", tmp_path)  # For its backbone.
    shutil.rmtree(tmp_path / "run")
    return unpack("stopped", tmp_path)


def resume(old, **options):
    return lora_rm.train(output=old / "run", resume=True, **options)


def rows_of(old):
    return list(map(json.loads, (old / "thumbs.jsonl").read_bytes().splitlines()))


@pytest.mark.parametrize(("lost", "first_step"), [((), 5), (("adapter", "checkpoints"), 1)])
def test_it_goes_on_from_its_weights_optimizer_and_step_or_else_starts_over(old, lost, first_step):
    for name in lost:
        shutil.rmtree(old / "run" / name)
    expected, events = json.loads((old / "expected.json").read_bytes()), []
    summary = resume(old, callbacks=[events.append]).summary
    assert [event.step for event in events if event.kind == "step"] == list(range(first_step, 11))
    losses = [line["loss"] for line in lines(old / "run", "train")]
    # Starting over takes today's warm start, which calibrates a little otherwise.
    assert losses == pytest.approx(expected["step_losses"], abs=0.01 if lost else 1e-3)
    assert read_manifest(old / "run/adapter").layers is None
    assert summary["best_step"] == expected["best_step"]
    kept = [line for line in lines(old / "run", "eval") if line["step"] == summary["best_step"]][-1]
    assert kept["loss"] == pytest.approx(expected["held_out_loss"], abs=0.01 if lost else 1e-3)


def test_from_then_on_it_is_a_run_of_today(old):
    unbroken = shutil.copytree(old / "run", old / "unbroken")
    lora_rm.train(output=unbroken, resume=True)
    with pytest.raises(TrainingError, match=r"step 6\b.*--resume"):
        resume(old, callbacks=[terminate_at("step", 6)])
    with pytest.raises(DataError, match="data changed"):
        resume(old, data=[row | {"label": not row["label"]} for row in rows_of(old)])
    assert_identical(resume(old).folder, unbroken)


def test_its_best_weights_are_measured_on_the_hold_out_as_it_reads_today(old):
    write_rows(old / "thumbs.jsonl", [row | {"label": not row["label"]} for row in rows_of(old)])
    # The stored figures of the warm start, which these labels contradict, would never be beaten.
    assert resume(old).summary["best_step"] > 0


def test_other_settings_prompts_or_weights_are_refused(old, backbone):
    with pytest.raises(ConfigError, match=r"lora\.rank was 1"):
        resume(old, settings={"lora.rank": 2})
    with pytest.raises(DataError):
        resume(old, data=reworded(reworded(rows_of(old))))
    with pytest.raises(ModelError, match=r"model\.check_base"):
        resume(old, model=backbone)


@pytest.mark.parametrize("column", ["context", "question"])
def test_a_column_that_it_left_out_stays_out(old, column):
    rows = [row | {column: "A text that was not read." * (n % 2)} for n, row in enumerate(rows_of(old))]
    write_rows(old / "thumbs.jsonl", rows)
    with pytest.raises(TrainingError, match=r"step 6\b.*--resume"):
        resume(old, callbacks=[terminate_at("step", 6)])
    resume(old)
    losses = [line["loss"] for line in lines(old / "run", "train")]
    assert losses == pytest.approx(json.loads((old / "expected.json").read_bytes())["step_losses"], abs=1e-3)


def test_it_stays_out_of_rows_that_are_in_no_file_too(old):
    resume(old, data=[row | {"context": "A text that was not read."} for row in rows_of(old)])
    losses = [line["loss"] for line in lines(old / "run", "train")]
    assert losses == pytest.approx(json.loads((old / "expected.json").read_bytes())["step_losses"], abs=1e-3)


def test_a_moving_average_is_dropped_and_only_a_new_run_is_hardened(old):
    file = old / "run/config.yaml"
    stored = file.read_text(encoding="utf-8")
    assert "ema_decay: null" in stored and "hardening: false" in stored
    file.write_text(stored.replace("ema_decay: null", "ema_decay: 0.9"), encoding="utf-8")
    assert load_config(file).train.hardening
    summary = resume(old).summary
    assert (summary["steps"], summary["hardening"]) == (10, None)
    # From now on, it is a choice.
    save_config(run_config(old / "run"), old / "chosen.yaml")
    assert not load_config(old / "chosen.yaml").train.hardening
