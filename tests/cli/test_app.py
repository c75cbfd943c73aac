import errno
import json
import logging
import os
import signal
import subprocess
import sys
import warnings
from types import SimpleNamespace

import pytest

from lora_rm import __version__
from lora_rm.errors import DataError, TrainingError
from tests.fixtures.make import unpack
from tests.tiny import PAIRS
from tests.training.helpers import write_rows

pytestmark = pytest.mark.slow

PROGRAM = [sys.executable, "-m", "lora_rm"]


@pytest.fixture
def during_a_command(cli, monkeypatch):
    def run(action):
        monkeypatch.setattr("lora_rm.cli.inspect.split_arguments", lambda arguments: action())
        return cli("inspect", "x")

    return run


def throw(error):
    raise error


@pytest.mark.parametrize(
    ("error", "code", "message"),
    [
        (DataError("[b]row\x1b"), 2, "[b]row\\x1b"),
        (TrainingError("diverged"), 1, "diverged"),
        (PermissionError(errno.EACCES, "Permission denied", "out"), 2, "out: Permission denied"),
        (OSError(errno.ENOSPC, "No space left"), 1, "No space left"),
        (KeyboardInterrupt(), 1, "Interrupted."),
    ],
)
def test_an_error_is_one_line_and_a_code(during_a_command, error, code, message):
    result = during_a_command(lambda: throw(error))
    assert (result.code, result.out, result.err) == (code, "", f"error: {message}\n")


def test_sigterm_unwinds_like_ctrl_c(during_a_command):
    result = during_a_command(lambda: signal.raise_signal(signal.SIGTERM))
    assert (result.code, result.err) == (1, "error: Interrupted.\n")


def test_a_fault_of_ours_is_not_hidden(during_a_command):
    with pytest.raises(KeyError):
        during_a_command(lambda: throw(KeyError()))


def test_only_our_notices_are_shown(during_a_command, monkeypatch, recwarn):
    def speak():
        logging.getLogger("lora_rm.data").warning("%s", "ours\x07 " * 30)
        warnings.warn("theirs", stacklevel=1)
        raise DataError("end")

    assert during_a_command(speak).err == "warning: " + "ours\\x07 " * 30 + "\nerror: end\n"
    assert not recwarn
    monkeypatch.setenv("LORA_RM_DEBUG", "1")
    assert "Traceback" in during_a_command(speak).err
    assert str(recwarn.pop().message) == "theirs"


def test_the_version(cli):
    assert cli("--version").out == f"lora-rm {__version__}\n"


def test_help_lists_the_commands_and_loads_nothing_heavy():
    result = subprocess.run([sys.executable, "-X", "importtime", *PROGRAM[1:], "--help"], capture_output=True)
    loaded = {line.rpartition("|")[2].strip() for line in result.stderr.decode().splitlines()}
    assert "typer" in loaded
    assert not loaded & {"torch", "numpy", "pydantic", "transformers"}
    listed = [line.split()[0] for line in result.stdout.decode().partition("Commands:\n")[2].splitlines()]
    assert listed == [
        "train", "score", "merge-adapters", "inspect", "evaluate", "review", "label", "plan", "doctor",
        "import", "serve",
    ]  # fmt: skip


TRAIN = "train --model base --data pairs.jsonl"
MISTAKES = [
    ("train --model base --data pair.jsonl", "Did you mean 'pairs.jsonl'"),
    ("train --model base data.train=pair.jsonl", "Did you mean 'pairs.jsonl'"),
    ("train --model ./bse --data pairs.jsonl", "no such folder"),
    ("train --data pairs.jsonl", "Give --model"),
    ("train setings.yaml", "no settings file"),
    (f"{TRAIN} train.epoch=3", "train.epochs"),
    (f"{TRAIN} model.memory=lots", "model.memory"),
    (f"{TRAIN} train.start_from=./rnu", "no such folder"),
    (f"{TRAIN} --output run", "already holds a run"),
    ("train --output nowhere --resume", "no run to resume"),
    ("plan --data pair.jsonl", "Did you mean 'pairs.jsonl'"),
    ("merge-adapters run --output new --data pair.jsonl", "Did you mean 'pairs.jsonl'"),
    ("merge-adapters run --output merged", "--overwrite"),
    ("merge-adapters run --output new model.nmae=x", "model.name"),
    ("import base --output merged", "--overwrite"),
    ("serve run --port 0 lora.rnk=1", "lora.rank"),
    ("score run ./rnu --prompt Q --response A", "no such folder"),
    ("score run --prompt Q --response A --output pairs.jsonl", "--overwrite"),
    ("evaluate run --data pair.jsonl", "Did you mean 'pairs.jsonl'"),
    ("evaluate run data.max_lenght=9", "data.max_length"),
    ("evaluate ./rnu", "no such folder"),
    ("merge-adapters ./rnu --output new", "no such folder"),
    ("plan --model ./bse", "model.name"),
    (f"{TRAIN} model.chat_template=./no.jinja", "model.chat_template"),
    ("evaluate run --mistakes pairs.jsonl", "--overwrite"),
    ("evaluate run --report report.pdf", ".html"),
    ("review base", "takes a run's folder"),
    ("review run data.max_lenght=9", "data.max_length"),
    ("review run --data pairs.jsonl --output pairs.jsonl", "which it reads"),
    ("inspect pair.jsonl --model run", "Did you mean 'pairs.jsonl'"),
    ("inspect builtin:demo --model run --export pairs.jsonl", "--overwrite"),
]
# One process answers them all, since starting one takes a second.
ANSWER_EACH = """
import contextlib, io, json, sys
from lora_rm.cli.app import app

answers = {}
for command in sys.argv[1:]:
    with contextlib.redirect_stderr(io.StringIO()) as error:
        code = app(command.split(), standalone_mode=False)
    answers[command] = code, sorted({"torch", "transformers"} & set(sys.modules)), error.getvalue()
print(json.dumps(answers))
"""


@pytest.fixture(scope="module")
def answers(tmp_path_factory):
    folder = unpack("v1", tmp_path_factory.mktemp("mistakes"))
    arguments = [sys.executable, "-c", ANSWER_EACH, *dict(MISTAKES)]
    return json.loads(subprocess.run(arguments, stdout=subprocess.PIPE, cwd=folder, check=True).stdout)


@pytest.mark.parametrize(("command", "message"), MISTAKES)
def test_a_mistake_is_refused_before_torch_loads(command, message, answers):
    code, loaded, error = answers[command]
    assert (code, loaded) == (2, [])
    assert message in error.rpartition("error: ")[2]


def test_a_glob_reaches_us_unexpanded_on_windows(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "parts").mkdir()
    write_rows(tmp_path / "parts/a.jsonl", PAIRS[:2])
    write_rows(tmp_path / "parts/b.jsonl", PAIRS[2:5])
    monkeypatch.setattr("typer.core.os", SimpleNamespace(**vars(os) | {"name": "nt"}))
    result = cli("inspect", "parts/*.jsonl", "--json")
    assert (result.code, json.loads(result.out)["comparisons"]) == (0, 5)


def test_output_is_utf8_in_any_locale_and_ends_quietly_when_its_reader_leaves(tmp_path):
    rows = [{"prompt": f"问题 {number}", "chosen": "a" * 500, "rejected": "b"} for number in range(2000)]
    (tmp_path / "pairs.json").write_text(json.dumps(rows), encoding="utf-8")
    command = [*PROGRAM, "inspect", tmp_path / "pairs.json", "--export", "-"]
    environment = os.environ | {"PYTHONIOENCODING": "ascii"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, env=environment) as child:
        assert "问题 0".encode() in child.stdout.readline()
        child.stdout.close()
        assert child.stderr.read() == b""


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("merge run", "'merge-adapters'"),
        ("train --epochs 3", "KEY=VALUE, "),
        ("inspect caf\udce9.csv", "PYTHONUTF8"),
        ("train --model m --data builtin:demo --output caf\udce9", "PYTHONUTF8"),
        ("import runs/first --output new", "lora-rm score"),
    ],
)
def test_a_newcomers_mistake_gets_its_fix(cli, tmp_path, monkeypatch, arguments, message):
    (tmp_path / "runs/first/adapter").mkdir(parents=True)
    (tmp_path / "runs/first/adapter/lora_rm.json").touch()
    monkeypatch.chdir(tmp_path)
    result = cli(*arguments.split())
    assert result.code == 2
    assert message in result.err


def test_a_person_at_a_terminal_is_told_why_the_start_is_slow(cli, monkeypatch):
    assert "Loading PyTorch" not in cli("plan").err
    monkeypatch.setattr("lora_rm.display._NoticeConsole.is_terminal", True)
    assert "Loading PyTorch" in cli("plan").err
