"""Nothing that exists is replaced without --overwrite, and an input never is."""

import errno
import gzip
import io
import json
import shutil
import sys
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import datasets
import pytest
import torch
from safetensors.torch import save_file

import lora_rm
from lora_rm import files
from tests.export.plain import contents
from tests.fixtures.make import unpack
from tests.tiny import CHAT_TEMPLATE, PAIRS
from tests.training.helpers import write_rows

pytestmark = pytest.mark.slow
TRAIN = "train --model base lora.rank=2 model.quantization=none train.max_steps=1 train.warm_start=false"
# Each option that names a file: its command, up to the data, and a suffix that it takes.
FILE_OPTIONS = {
    "--output": ("score run --data", ".jsonl"),
    "--pairs": ("score run --data", ".jsonl"),
    "--mistakes": ("evaluate run --probes 0 --data", ".jsonl"),
    "--report": ("evaluate run --probes 0 --data", ".html"),
    "--export": ("inspect --model run", ".jsonl"),
}
# Each option that names a folder: its command, up to the data, and a folder that it may replace.
FOLDER_OPTIONS = {
    "train": (f"{TRAIN} --overwrite --data", "run"),
    "merge": ("merge-adapters run --overwrite --data", "merged"),
}
DATA_KINDS = ["file", "folder", "glob", "deep glob", "link", "hard link", "home", "stdin", "saved set"]
PARTS = [
    *("run/holdout.jsonl", "run/metrics.jsonl", "run/config.yaml", "run/summary.json"),
    "run/trained_prompts.safetensors",
    *("run/adapter/adapter_model.safetensors", "run/adapter/README.md", "run/adapter/chat_template.jinja"),
    *("base/model.safetensors", "base/generation_config.json"),
]
SCORED = {"prompt": "Q", "response": "A", "reward": 0.5, "truncated": False}
USERS_FILES = {
    "corrected mistakes": json.dumps({"row": 1, "reward_gap": -0.2, **PAIRS[0]}).encode(),
    "scores with labels": json.dumps(SCORED | {"label": "good"}).encode(),
    "log": b'{"request": 7, "truncated": true}',
    "DPO set": json.dumps(PAIRS[0] | {"chosen_reward": 1.0}).encode(),
    "commented": b"# Labelled in May\n" + json.dumps(PAIRS[0]).encode(),
    "gzipped": gzip.compress(json.dumps(PAIRS[0]).encode()),
}


@pytest.fixture
def place(tmp_path, monkeypatch):
    """A base, a run and a merged folder as the first release wrote them."""
    monkeypatch.chdir(unpack("v1", tmp_path))
    return tmp_path


@pytest.fixture
def refuses(cli, place):
    def check(command, reason):
        before = contents(place)
        result = cli(*command.split())
        assert (result.code, reason in result.err) == (2, True), f"{command}: {result.err}"
        assert contents(place) == before

    return check


def name_as(kind, file, monkeypatch, request):
    """A source of this kind that expands to `file`."""
    if kind in ("link", "hard link"):
        link = Path("link.jsonl")
        link.symlink_to(file.resolve()) if kind == "link" else link.hardlink_to(file)
        return link
    if kind == "stdin":
        monkeypatch.setattr(sys, "stdin", file.open(encoding="utf-8"))
        request.addfinalizer(sys.stdin.close)
    if kind == "saved set":
        datasets.Dataset.from_list(PAIRS).save_to_disk(file.parent)
    monkeypatch.setenv("HOME", str(Path.cwd()))
    names = {"file": file, "glob": f"{file.parent}/*.jsonl", "deep glob": f"**/{file.name}"}
    return (names | {"home": f"~/{file}", "stdin": "-"}).get(kind, file.parent)


def spelled_for(option, target):
    """Options that insist on a suffix reach any file through a link."""
    suffix = FILE_OPTIONS[option][1]
    if Path(target).suffix == suffix:
        return target
    (link := Path(f"out{suffix}")).unlink(missing_ok=True)
    link.symlink_to(target)
    return link


@pytest.mark.parametrize("kind", DATA_KINDS)
@pytest.mark.parametrize("option", FILE_OPTIONS)
def test_no_file_option_replaces_the_data(refuses, monkeypatch, request, option, kind):
    Path("d").mkdir()
    file = write_rows(Path("d/a.jsonl"), PAIRS)
    source = name_as(kind, file, monkeypatch, request)
    command = f"{FILE_OPTIONS[option][0]} {source} --overwrite"
    refuses(f"{command} {option} {spelled_for(option, file)}", "which it reads")


@pytest.mark.parametrize("kind", DATA_KINDS)
@pytest.mark.parametrize("option", FOLDER_OPTIONS)
def test_no_folder_option_replaces_the_data(refuses, monkeypatch, request, option, kind):
    command, folder = FOLDER_OPTIONS[option]
    file = write_rows(Path(folder) / "holdout.jsonl", PAIRS)
    if kind == "hard link" and option == "merge":
        # The data keeps its own name outside the folder, so nothing that is read is lost.
        kind = "link"
    refuses(f"{command} {name_as(kind, file, monkeypatch, request)} --output {folder}", "which it reads")


@pytest.mark.parametrize("option", FILE_OPTIONS)
def test_no_file_option_replaces_a_part_of_the_model_that_it_reads(refuses, option):
    command = f"{FILE_OPTIONS[option][0]} pairs.jsonl --overwrite {option}"
    for part in PARTS:
        refuses(f"{command} {spelled_for(option, part)}", "which it reads")
    Path("template.txt").write_text(CHAT_TEMPLATE, encoding="utf-8")
    command = command.replace("--model run", "--model base")
    refuses(f"{command} {spelled_for(option, 'template.txt')} model.chat_template=template.txt", "it reads")


@pytest.mark.parametrize("kind", USERS_FILES)
@pytest.mark.parametrize("option", FILE_OPTIONS)
def test_a_file_stays_whatever_it_holds(refuses, option, kind):
    command, suffix = FILE_OPTIONS[option]
    Path(f"mine{suffix}").write_bytes(USERS_FILES[kind])
    refuses(f"{command} pairs.jsonl {option} mine{suffix}", "replace it with --overwrite")


@pytest.mark.parametrize("option", FILE_OPTIONS)
def test_overwrite_replaces_a_file_and_keeps_its_permissions(cli, refuses, option):
    start, suffix = FILE_OPTIONS[option]
    write_rows(Path("d.jsonl"), [PAIRS[0], PAIRS[0] | {"chosen": "No idea.", "rejected": "The sky is blue."}])
    result = Path(f"run/result{suffix}")
    result.touch(0o600)  # As mktemp leaves it.
    command = f"{start} d.jsonl {option} {result}"
    assert cli(*command.split()).code == 0
    written = result.read_bytes()
    refuses(command, "replace it with --overwrite")
    result.write_text("mine", encoding="utf-8")
    assert cli(*command.split(), "--overwrite").code == 0
    assert (result.read_bytes()[:15], result.stat().st_mode & 0o777) == (written[:15], 0o600)


@pytest.mark.parametrize(
    ("keyword", "name"), [("export", "a.jsonl"), ("mistakes", "a.csv"), ("report", "a.html")]
)
def test_a_function_replaces_a_file_only_with_overwrite(place, keyword, name):
    write = (
        partial(lora_rm.inspect, "pairs.jsonl")
        if keyword == "export"
        else partial(lora_rm.evaluate, "run", probes=0)
    )
    Path(name).write_bytes(b"mine")
    with pytest.raises(lora_rm.ConfigError, match="exists"):
        write(**{keyword: name})
    assert Path(name).read_bytes() == b"mine"
    write(**{keyword: name}, overwrite=True)
    assert Path(name).read_bytes() != b"mine"


def test_a_runs_report_can_be_written_anew(cli, place):
    Path("run/report.html").write_text("<!DOCTYPE html>", encoding="utf-8")
    assert cli("evaluate", "run", "--probes", 0, "--report", "run/report.html", "--overwrite").code == 0
    assert "Written by lora-rm" in Path("run/report.html").read_text("utf-8")


def make_foreign():
    """A whole model as LLaMA-Factory writes it."""
    head = {
        "v_head.summary.weight": torch.ones(
            1, json.loads(Path("base/config.json").read_bytes())["hidden_size"]
        )
    }
    save_file(head, shutil.copytree("base", Path("foreign")) / "value_head.safetensors")


@pytest.mark.parametrize(
    "command", [f"{TRAIN} --data pairs.jsonl", "merge-adapters run --no-verify", "import foreign"]
)
def test_no_folder_option_replaces_a_model_or_what_is_not_its_own(refuses, command):
    make_foreign()
    for name in ("project/adapter/notes.txt", "project/config.yaml", "project/metrics.jsonl"):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text("train: mine\n", encoding="utf-8")
    other_kind = "merged" if command.startswith("train") else "run"
    parts = ("run/adapter", "run/checkpoints", "merged/adapter")
    for output in ("base", "foreign", *parts, "project", "pairs.jsonl", other_kind):
        refuses(f"{command} --overwrite --output {output}", output)


def test_a_folder_is_not_replaced_under_a_model_that_is_read(refuses):
    train = f"{TRAIN} --data pairs.jsonl --overwrite --output run"
    for setting in ("train.start_from=run", "model.chat_template=run/adapter", "--model run"):
        refuses(f"{train} {setting}", "which it reads")
    make_foreign()
    for command in (
        "merge-adapters run model.name=merged model.check_base=false",
        "import foreign --model merged",
    ):
        refuses(f"{command} --overwrite --output merged", "which it reads")
    Path("config.yaml").write_text("lora.rank: 2\n", encoding="utf-8")
    refuses(
        f"{TRAIN} config.yaml --data pairs.jsonl --overwrite --output .", "config.yaml, which no run wrote"
    )


def keep_things_in(*folders):
    kept = [Path(folder, name) for folder in folders for name in (".git/HEAD", "notes.txt", "state.py")]
    for file in kept:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text("mine", encoding="utf-8")
    return kept


@pytest.mark.parametrize("flag", ["--overwrite", "--resume"])
def test_a_run_keeps_what_the_user_put_in_it(cli, place, flag):
    kept = keep_things_in("run", "run/adapter", "run/trackers", "run/checkpoints/step-000003")
    Path("run/summary.json").unlink()
    assert cli("train", "run/config.yaml", "train.save_every=1", "--output", "run", flag).code == 0
    assert {file.read_text("utf-8") for file in kept} == {"mine"}
    assert [file.parent.name for file in sorted(place.glob("run/checkpoints/*/state.json"))] == [
        "step-000005",
        "step-000006",
    ]


@pytest.mark.parametrize("command", ["merge-adapters run --no-verify", "import foreign"])
def test_an_export_keeps_what_the_user_put_in_it_and_drops_its_old_weights(cli, place, command):
    make_foreign()
    kept, run = keep_things_in("merged"), contents(shutil.copytree("run", place / "merged/runs/first"))
    (stale := Path("merged/model-00001-of-00002.safetensors")).touch()
    assert cli(*command.split(), "--output", "merged", "--overwrite").code == 0
    assert {file.read_text("utf-8") for file in kept} == {"mine"}
    assert (contents(place / "merged/runs"), stale.exists()) == (run, False)


def test_a_swap_that_was_killed_still_keeps_the_users_files(tmp_path):
    keep_things_in(tmp_path / ".out.replaced")
    (tmp_path / "out").mkdir()
    files.recover_folder(tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["out"]
    assert list(contents(tmp_path / "out").values()) == [b"mine"] * 3


def test_save_pretrained_replaces_only_an_adapter_of_ours(place):
    model = lora_rm.RewardModel.from_pretrained("run")
    (shutil.copytree("run/adapter", place / "peft") / "lora_rm.json").unlink()
    before = contents(place)
    for folder in ("base", "base/adapter", "merged", "peft", "run"):
        with pytest.raises(lora_rm.ConfigError, match="new folder"):
            model.save_pretrained(folder, overwrite=True)
    assert contents(place) == before
    kept = keep_things_in("own")
    model.save_pretrained("own")
    with pytest.raises(lora_rm.ConfigError, match="overwrite=True"):
        model.save_pretrained("own")
    model.save_pretrained("own", overwrite=True)
    assert {file.read_text("utf-8") for file in kept} == {"mine"}


@contextmanager
def files_of_at_most(size):
    """The system then refuses a write just as it does on a full disk."""
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize(
    ("command", "size", "path"),
    [
        ("score run --data pairs.jsonl --output out.jsonl", 500, ".out.jsonl.progress"),
        ("score run --data pairs.jsonl --pairs out.jsonl", 500, "out.jsonl"),
        ("evaluate run --probes 0 --report out.html", 500, "out.html"),
        ("inspect pairs.jsonl --export out.jsonl", 500, "out.jsonl"),
        ("merge-adapters run --no-verify --overwrite --output merged", 500, "merged"),
        (f"{TRAIN} --data pairs.jsonl --output new", 500, "cache/tokens"),
        (f"{TRAIN} --data pairs.jsonl --output new", 8000, "new/checkpoints"),
    ],
)
def test_a_full_disk_names_the_path(cli, place, monkeypatch, command, size, path):
    monkeypatch.setenv("LORA_RM_CACHE", str(place / "cache"))
    before = contents(place)
    with files_of_at_most(size):
        result = cli(*command.split())
    assert (result.code, str(Path(path)) in result.err.splitlines()[-1]) == (1, True), result.err
    assert before.items() <= contents(place).items()


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
@pytest.mark.parametrize(
    "command",
    ["score run --data pairs.jsonl", "inspect pairs.jsonl --export -", "inspect pairs.jsonl --json"],
)
def test_a_full_stdout_is_named(cli, place, monkeypatch, command):
    with Path("/dev/full").open("wb", buffering=0) as full, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", io.TextIOWrapper(full, "utf-8", write_through=True))
        result = cli(*command.split())
    assert (result.code, "error: stdout: " in result.err) == (1, True)


def test_a_full_disk_leaves_the_saved_adapter_whole(place):
    model, before = lora_rm.RewardModel.from_pretrained("run"), contents(place)
    with files_of_at_most(500), pytest.raises(OSError, match="adapter") as caught:
        model.save_pretrained("run/adapter", overwrite=True)
    assert (caught.value.errno, contents(place)) == (errno.EFBIG, before)
