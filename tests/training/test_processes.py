"""Faults and several processes, with real child processes."""

import json
import os
import random
import re
import shlex
import shutil
import signal
import socket
import sys

import pytest
import torch

from lora_rm.artifacts.manifest import read_manifest
from tests.tiny import PAIRS
from tests.training.helpers import (
    ATTRIBUTES,
    QUICK,
    THUMBS,
    assert_identical,
    final_tensors,
    lines,
    make_spoiled,
    mixed_sources,
    rewards_of,
    write_rows,
)

if sys.platform == "win32":
    pytest.skip("needs fork and POSIX signals", allow_module_level=True)

from tests.training.children import start, wait

pytestmark = pytest.mark.slow
STEPS = 12
SETTINGS = QUICK | {
    "train.max_steps": STEPS,
    "train.batch_size": 5,
    "train.save_every": 2,
    "train.eval_every": 3,
    "freeze.policy": "gradual",
}


@pytest.fixture(scope="module")
def command(backbone, tmp_path_factory):
    (pairs, rankings), place = mixed_sources(), tmp_path_factory.mktemp("data")
    data = ["--data", write_rows(place / "pairs.jsonl", pairs + PAIRS[12:])]
    data += ["--data", write_rows(place / "rankings.jsonl", rankings)]
    settings = [f"{key}={value}" for key, value in SETTINGS.items()]
    return lambda folder, *more: ["--model", backbone, *data, "--output", folder, *settings, *more]


@pytest.fixture(scope="module")
def unbroken(command, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    assert wait(start(command(folder / "run"), folder / "log")) == [0], (folder / "log").read_bytes()
    return folder / "run"


def test_twenty_kills_lose_nothing(command, unbroken, tmp_path):
    moments, log, during_a_save = random.Random(0), tmp_path / "log", 0
    for number in range(4):
        folder = tmp_path / f"run{number}"
        for step in sorted(moments.choices(range(STEPS + 1), k=5)):
            anywhere = {"operations": moments.randrange(16)}
            saving = {"operations": moments.randrange(2, 5), "under": "/checkpoints/.step"}
            child = start(
                command(folder, "--resume"), log, step=step, **moments.choice([anywhere, anywhere, saving])
            )
            assert wait(child) == [-signal.SIGKILL], log.read_bytes()
            assert b"damaged" not in log.read_bytes()
            during_a_save += any(folder.glob("checkpoints/.*.partial"))
        assert wait(start(command(folder, "--resume"), log)) == [0], log.read_bytes()
        assert b"Resuming" in log.read_bytes()
        assert_identical(folder, unbroken)
        assert not list(folder.rglob(".*.partial"))
        assert len(list((folder / "checkpoints").iterdir())) == 2
    assert during_a_save >= 4


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_and_the_printed_command_goes_on(command, unbroken, tmp_path, number):
    folder, log = tmp_path / "my run", tmp_path / "log"
    assert wait(start(command(folder), log, step=3, signals=[number])) == [1]
    text = log.read_text(encoding="utf-8")
    assert re.search(f"saved.* step 3 of {STEPS}", text)
    assert "Traceback" not in text
    assert wait(start(shlex.split(text.partition("lora-rm train")[2]), log)) == [0], log.read_bytes()
    assert_identical(folder, unbroken)


@pytest.mark.parametrize(("number", "ends"), [(signal.SIGINT, os.pipe), (signal.SIGHUP, os.openpty)])
def test_a_signal_that_also_ends_the_logs_reader_still_saves(command, tmp_path, number, ends):
    """Ctrl-C ends a `| tee log` too, and SIGHUP comes from a terminal that is gone."""
    wait(start(command(tmp_path / "run"), tmp_path / "log", step=3, signals=[number], lose_log=ends))
    assert max((tmp_path / "run/checkpoints").iterdir()).name == "step-000003"


def test_a_signal_before_the_first_step_does_not_wait_for_the_warm_start(command, tmp_path):
    assert wait(start(command(tmp_path / "run"), tmp_path / "log", step=0, signals=[signal.SIGTERM])) == [1]
    assert b"Stopped before the first step. To go on, run: lora-rm train" in (tmp_path / "log").read_bytes()


def test_a_second_ctrl_c_stops_at_once(command, tmp_path):
    folder, log = tmp_path / "run", tmp_path / "log"
    assert wait(start(command(folder), log, step=3, signals=[signal.SIGINT] * 2)) == [1]
    assert b"Traceback" not in log.read_bytes()
    assert max((folder / "checkpoints").iterdir()).name == "step-000002"


def launch(arguments, logs, more=(), **second):
    """Two processes with the environment that torchrun gives them. The options are for the second."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
    shared["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    return wait(
        *(
            start(own, logs / rank, environment=shared | {"RANK": rank, "LOCAL_RANK": rank}, **options)
            for rank, own, options in [("0", arguments, {}), ("1", [*arguments, *more], second)]
        )
    )


def test_two_processes_give_the_update_of_one_and_resume(command, unbroken, tmp_path):
    together = shutil.copytree(unbroken, tmp_path / "together")
    assert launch(command(together, "--overwrite"), tmp_path) == [0, 0], (tmp_path / "0").read_bytes()
    assert b"Adapter:" not in (tmp_path / "1").read_bytes()
    assert b'"processes": 2' in (together / "summary.json").read_bytes()
    for ours, single in zip(lines(together), lines(unbroken), strict=True):
        for key in ("step", "comparisons", "loss", "grad_norm"):
            assert ours.get(key, 0) == pytest.approx(single.get(key, 0), rel=2e-3)
    weights = [{k: v for k, v in final_tensors(f).items() if "weights/" in k} for f in (together, unbroken)]
    torch.testing.assert_close(*weights, rtol=0, atol=2e-4)

    stopped = tmp_path / "stopped"
    assert launch(command(stopped), tmp_path, step=5, signals=[signal.SIGTERM]) == [1, 1]
    assert b"Stopped and saved at step 5" in (tmp_path / "0").read_bytes()
    alone = shutil.copytree(stopped, tmp_path / "alone")
    assert wait(start(command(alone, "--resume"), tmp_path / "log")) == [0]
    assert lines(alone)[-1]["loss"] == pytest.approx(lines(unbroken)[-1]["loss"], rel=2e-3)
    assert launch(command(stopped, "--resume"), tmp_path) == [0, 0]
    assert_identical(stopped, together)
    assert launch(command(stopped), tmp_path) == [2, 2]


def test_two_processes_choose_the_depth_and_harden_as_one_does(tmp_path):
    arguments = [
        "--model",
        make_spoiled(tmp_path / "base"),
        "--data",
        write_rows(tmp_path / "a.jsonl", PAIRS),
    ]
    assert launch([*arguments, "--output", tmp_path / "two"], tmp_path) == [0, 0], (
        tmp_path / "0"
    ).read_bytes()
    assert wait(start([*arguments, "--output", tmp_path / "one"], tmp_path / "log")) == [0]
    assert read_manifest(tmp_path / "two/adapter").layers == 2
    two, one = (json.loads((tmp_path / name / "summary.json").read_bytes()) for name in ("two", "one"))
    assert two["hardening"]["edits"] == one["hardening"]["edits"]
    assert two["eval"]["loss"] == pytest.approx(one["eval"]["loss"], abs=1e-3)
    assert two["hardening"]["winning_after"] == pytest.approx(one["hardening"]["winning_after"], abs=0.01)
    two, one = (rewards_of(tmp_path / name) for name in ("two", "one"))
    assert two == pytest.approx(one, abs=0.02 * one.std())


def test_two_processes_give_the_update_of_one_on_labels_and_attributes(command, tmp_path):
    more = ["data.columns.attributes=[right, long]", "train.max_steps=4", "train.batch_size=9"]
    for name, rows in {"attributes": ATTRIBUTES, "thumbs": THUMBS}.items():
        more += ["--data", write_rows(tmp_path / f"{name}.jsonl", rows)]
    assert launch(command(tmp_path / "two", *more), tmp_path) == [0, 0], (tmp_path / "0").read_bytes()
    assert wait(start(command(tmp_path / "one", *more), tmp_path / "log")) == [0]
    for two, one in zip(lines(tmp_path / "two"), lines(tmp_path / "one"), strict=True):
        for key in ("loss", "grad_norm"):
            assert two.get(key, 0) == pytest.approx(one.get(key, 0), rel=5e-3)


def test_processes_with_different_data_are_refused(command, tmp_path):
    assert launch(command(tmp_path / "run"), tmp_path, more=["data.max_rows=9"]) == [2, 2]
    assert b"were given different data" in (tmp_path / "0").read_bytes()


def test_a_process_with_no_share_of_a_step_keeps_in_step(command, tmp_path):
    more = ["train.batch_size=1", "train.max_steps=3", "train.warm_start=false"]
    assert launch(command(tmp_path / "two", *more), tmp_path) == [0, 0], (tmp_path / "0").read_bytes()
    assert wait(start(command(tmp_path / "one", *more), tmp_path / "log")) == [0]
    torch.testing.assert_close(final_tensors(tmp_path / "two"), final_tensors(tmp_path / "one"))
