"""The tutorials and the notebook run as they are written, on tiny backbones and for two steps."""

import json
import re
import runpy
import shutil
from importlib.resources import files
from pathlib import Path

import pandas
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoTokenizer

import lora_rm
from tests.labelling.stand_in import serving
from tests.pages import blocks, commands, fences

pytestmark = pytest.mark.slow
TUTORIALS = Path(__file__).parents[1] / "docs/tutorials"
SHORTER = {
    "train": ["train.max_steps=2", "train.batch_size=8"],
    "evaluate": ["--probes=2", "data.max_rows=8"],
}
# The lines of a page's output that are the same for every backbone.
SAME_LINE = re.compile(
    r"\S+\.(xlsx|csv): |builtin:|(Training|Evaluation) data|Adapter:|Report:"
    r"|Read |Longer wins|Hold-out| +columns:"
)


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch, backbone_of):
    """A working folder in which the real models' names are the paths of tiny ones."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(backbone_of("bert"), "sentence-transformers/all-MiniLM-L6-v2")
    for name in ("HuggingFaceTB/SmolLM2-135M-Instruct", "Qwen/Qwen3-1.7B"):
        shutil.copytree(backbone_of("llama"), name)
        AutoTokenizer.from_pretrained(name, pad_token="<pad>").save_pretrained(name)
    # Drawing it takes longer than the run. tests/cli/test_train.py checks it.
    monkeypatch.setattr("lora_rm.training.outputs.write_training_report", lambda *arguments: None)


@pytest.fixture
def follow(cli, capsys):
    """Run a page's commands and Python in order, and return the names that the Python defined."""

    def output_of(command):
        if script := re.fullmatch(r"python \S*docs/tutorials/(\w+\.py)", command):
            runpy.run_path(str(TUTORIALS / script[1]), run_name="__main__")
            return capsys.readouterr().out
        (arguments,) = commands(command)
        result = cli(*arguments, *SHORTER.get(arguments[0], ()))
        assert result.code == 0, result.err
        return result.err + result.out

    def run(page):
        names = {}
        for language, text in fences(TUTORIALS / page):
            if language == "python":
                exec(re.sub(r"max_steps=\d+", "max_steps=2", text), names)
            for entry in re.split(r"(?m)^\$ ", text.replace("\\\n", ""))[1:] * (language == "console"):
                command, *shown = entry.splitlines()
                printed = [line.rstrip() for line in output_of(command).splitlines()]
                assert [line for line in shown if SAME_LINE.match(line) and line not in printed] == []
        return names

    return run


def test_from_a_spreadsheet_to_a_second_model(follow):
    follow("spreadsheet.md")
    assert {"Reply A", "Reply B", "Winner", "Flaw"} < {*pandas.read_excel("mistakes.xlsx").columns}
    assert all(name in Path("compare.html").read_text("utf-8") for name in ("runs/first", "runs/second"))


def test_from_thumbs_to_a_filter(follow):
    follow("thumbs.md")
    scored = lora_rm.score("runs/thumbs", pandas.read_csv("drafts.csv"))
    best = pandas.read_csv("best.csv")
    assert sorted(best["reward"]) == pytest.approx(sorted(scored["reward"].nlargest(42)), abs=1e-4)
    assert Path("kept.csv").exists()


def test_from_a_guideline_to_a_reward_model(follow, monkeypatch):
    rude = runpy.run_path(str(TUTORIALS / "make_data.py"))["RUDE"]
    Path("guideline.md").write_text(blocks(TUTORIALS / "judge.md", "text")[0], "utf-8")
    with serving(lambda call: "No" if call.responses[0].startswith(tuple(rude)) else "Yes") as judge:
        monkeypatch.setitem(SHORTER, "label", ["--judge", judge.url])
        follow("judge.md")
    labelled = pandas.read_csv("labelled.csv")
    assert list(labelled["judge_label"] == "bad") == list(labelled["flaw"] == "rude")
    assert "model-labelled by" in Path("runs/judged/adapter/README.md").read_text("utf-8")


def test_from_a_reward_model_to_grpo(follow):
    names = follow("grpo.md")
    assert names["reward"].counts["completions"] == 16 + 2 * 8 + 16
    for run in ("plain", "hardened"):
        weights = load_file(f"runs/{run}-policy/adapter_model.safetensors")
        assert any(value.any() for name, value in weights.items() if "lora_B" in name)


@pytest.mark.gpu(capability="7.5", simulated=True)
def test_the_notebook_on_a_card_without_bfloat16():
    names = {}
    for cell in json.loads((TUTORIALS / "t4.ipynb").read_text("utf-8"))["cells"]:
        source = "".join(cell["source"])
        if cell["cell_type"] == "code" and not source.startswith("%pip"):
            exec(source.replace("data=DATA", "data={'path': DATA, 'max_rows': 20}"), names)
    assert (names["plan"]["fits"], names["plan"]["dtype"]) == (True, "float16")
    shutil.unpack_archive(names["archive"], "unpacked")
    rewards = lora_rm.load("unpacked", device="cpu").score("My piano arrived broken.", names["replies"])
    assert list(names["scored"]["reward"]) == pytest.approx(
        rewards, abs=0.1 * torch.tensor(rewards).std().item()
    )


def test_the_script_holds_the_built_in_set_and_replaces_no_file():
    script = runpy.run_path(str(TUTORIALS / "make_data.py"))
    lines = files("lora_rm").joinpath("builtin/support.jsonl").read_bytes().splitlines()
    assert [*map(json.loads, lines)] == script["builtin_pairs"]()
    Path("round1.xlsx").write_text("mine", "utf-8")
    with pytest.raises(FileExistsError):
        script["main"]()
    assert Path("round1.xlsx").read_text("utf-8") == "mine"
