import json

import pytest

import lora_rm
from lora_rm.cli.common import stderr
from lora_rm.figures import first_line
from tests.tiny import PAIRS
from tests.training.helpers import write_rows


def test_train_with_the_defaults_writes_the_run_folder(cli, backbone, pairs_file, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = cli("train", "--model", backbone, "--data", pairs_file)
    assert result.code == 0, result.err
    (folder,) = (tmp_path / "runs").iterdir()
    assert {path.name for path in folder.glob("[!.]*")} == {
        *("config.yaml", "metrics.jsonl", "origin.json", "summary.json", "holdout.jsonl", "report.html"),
        *("adapter", "holdout_corrections.safetensors", "trained_prompts.safetensors", "mappings.json"),
    }
    assert (folder / "adapter/README.md").exists()
    accuracy = json.loads((folder / "summary.json").read_bytes())["eval"]["accuracy"]
    assert f"accuracy {accuracy:.1%}" in result.out
    assert "Cross-validated" in result.out
    assert "train.epochs=1" in result.err


@pytest.mark.usefixtures("no_report")
def test_the_verdict_comes_first_and_each_finding_once(cli, backbone, tmp_path, caplog):
    data, folder = write_rows(tmp_path / "few.jsonl", PAIRS[:3]), tmp_path / "run"
    arguments = "train", "--model", backbone, "--data", data, "--output", folder, "train.hardening=false"
    for result in (cli(*arguments), cli(*arguments, "--resume")):
        summary = json.loads((folder / "summary.json").read_bytes())
        assert result.out.startswith(first_line(summary["verdict"]))
        assert {(result.err + result.out).count(each["text"]) for each in summary["verdict"]} == {1}
    lora_rm.train(output=folder, resume=True)
    assert summary["warnings"] and set(summary["warnings"]) <= set(caplog.messages)


@pytest.mark.usefixtures("no_report")
def test_a_run_shows_its_steps_and_says_that_its_deadline_shortened_it(cli, backbone, pairs_file, tmp_path):
    settings = ["train.epochs=50", "train.max_time=0.001", "train.hardening=false"]
    result = cli("train", "--model", backbone, "--data", pairs_file, "--output", tmp_path / "run", *settings)
    assert "train.max_time shortened" in result.out
    assert all(word in result.err for word in ("Held out", "Step 1/", "comparisons/s", "iB", "left"))


@pytest.mark.usefixtures("no_report")
def test_a_file_of_settings_and_a_bar_on_a_terminal(cli, backbone, pairs_file, tmp_path, monkeypatch):
    monkeypatch.setattr(stderr, "_force_terminal", True)
    monkeypatch.setenv("TERM", "xterm")
    settings = tmp_path / "settings.yaml"
    settings.write_text(json.dumps({"model": {"name": str(backbone)}, "train": {"max_steps": 9}}), "utf-8")
    arguments = [
        "train.max_steps=2",
        "data.eval_fraction=0",
        "train.hardening=false",
        "--data",
        pairs_file,
        "--output",
        tmp_path / "run",
    ]
    result = cli("train", settings, *arguments)
    assert result.code == 0, result.err
    assert "--data TEST_FILE" in result.out
    assert json.loads((tmp_path / "run/summary.json").read_bytes())["steps"] == 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--data", "DATA"], "Give --model"),
        (["--model", "MODEL"], "Give --data"),
        (["--resume"], "Give --output"),
        (["--resume", "--output", "nowhere"], "nowhere: config.yaml"),
        (["--resume", "--overwrite"], "only one"),
        (["a.yaml", "b.yaml"], "a.yaml, b.yaml"),
        (["--model", "MODEL", "--data", "DATA", "--output", "DATA"], "--output"),
        (["--model", "MODEL", "--data", "DATA", "train.max_time=tonight"], "8h"),
        (
            ["--model", "MODEL", "--data", "DATA", "train.early_stopping=2", "data.eval_fraction=0"],
            "held-out",
        ),
    ],
)
def test_mistakes_exit_with_2_and_leave_nothing(
    cli, backbone, pairs_file, tmp_path, monkeypatch, arguments, message
):
    monkeypatch.chdir(tmp_path)
    result = cli("train", *({"MODEL": backbone, "DATA": pairs_file}.get(item, item) for item in arguments))
    assert (result.code, result.out) == (2, "")
    assert message in result.err
    assert not list(tmp_path.iterdir())
