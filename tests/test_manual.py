"""The README, the docs and the examples do what they say, with a tiny model in place of the real one."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
import typer

import lora_rm
from lora_rm.cli.app import app
from lora_rm.cli.common import split_arguments
from lora_rm.config.loading import load_config
from tests import tiny
from tests.pages import blocks, commands, fences

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda path: path.relative_to(ROOT).as_posix())


@pytest.fixture
def folder(tmp_path, monkeypatch, backbone, pairs_file):
    """A working folder in which the real model's name is the path of the tiny one."""
    shutil.copytree(backbone, tmp_path / REAL_MODEL)
    shutil.copy(pairs_file, tmp_path)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def run_all(cli, script):
    results = [cli(*arguments) for arguments in commands(script)]
    assert [result.err for result in results if result.code] == []
    return results


def test_the_commands_in_the_readme(folder, cli):
    first_screen = [block for block in blocks(PAGES[0], "sh") if "lora-rm inspect" in block]
    assert len(json.loads(run_all(cli, *first_screen)[-1].out)["rewards"]) == 2


def test_the_commands_in_the_quickstart(folder, cli):
    script = (ROOT / "scripts/quickstart.sh").read_text("utf-8").replace("$run", "run")
    assert len(json.loads(run_all(cli, script)[-1].out)["rewards"]) == 2
    assert (folder / "run/report.html").exists()


def run_python(page):
    names = {}
    for block in blocks(ROOT / page, "python"):
        exec(block, names)
    return names


def test_the_python_in_the_readme(folder):
    names = run_python("README.md")
    prompt, responses = "What is 2 + 2?", ["It is 4.", "Work it out yourself.", "Hello."]
    scores = lora_rm.load("runs/python").score(prompt, responses)
    assert names["reward"]([prompt] * 3, responses) == pytest.approx(scores, abs=1e-4)
    assert max(scores) - min(scores) > 0.1


def test_the_python_in_the_docs(folder):
    run = run_python("docs/training.md")["run"]
    trained = lora_rm.RewardModel.from_pretrained(run.adapter).trained_parameters()
    assert {name.split(".")[2] for name in trained if "lora_" in name} == {"0", "2"}


def test_the_functions_and_the_loop_on_the_python_page(folder):
    names = run_python("docs/python.md")
    assert names["run"].summary["steps"] == 2
    assert names["scored"][0]["reward"] == pytest.approx(names["scorer"].score("What is 2 + 2?", ["4"])[0])
    assert all(value.any() for value in names["model"].trained_parameters().values())
    assert len(lora_rm.load("runs/own").score("Hi", ["Hello."])) == 1


def test_data_for_a_loop_follows_the_model_and_then_the_settings(backbone):
    model = lora_rm.RewardModel.from_pretrained(backbone, {"data.max_length": 12, "data.eval_fraction": 0})
    data = lora_rm.load_data(model, tiny.PAIRS)
    assert (data.eval, data.train.lengths.max()) == (None, 12)
    whole = lora_rm.load_data(model, tiny.PAIRS, settings={"data.max_length": 1024}).train
    by_name = lora_rm.load_data(backbone, tiny.PAIRS, eval_data=tiny.PAIRS[-2:])
    assert (len(by_name.eval), list(by_name.train.lengths)) == (2, list(whole.lengths[:-4]))

    batch = lora_rm.PaddedCollator(0)([whole.sequence(0), whole.sequence(1)])
    with torch.no_grad():
        rewards = model(batch.input_ids, batch.attention_mask).tolist()
    prompt, *responses = tiny.PAIRS[0].values()
    assert rewards == pytest.approx(lora_rm.Scorer.of(model).score(prompt, responses), abs=1e-5)


def test_a_freezing_policy_takes_plain_settings():
    frozen = lora_rm.freezing_policy({"policy": "bottom", "layers": 0.5}, 4)
    assert [frozen("any", block) for block in range(4)] == [True, True, False, False]
    with pytest.raises(lora_rm.ConfigError, match=r"freeze\.layers"):
        lora_rm.freezing_policy({"policy": "bottom"}, 4)


@each_page
def test_commands_have_flags_and_settings_that_exist(page):
    known = typer.main.get_command(app).commands
    for name, *arguments in commands("".join(text for _, text in fences(page)).replace("$seed", "1")):
        parsed = known[name].make_context(name, arguments).params["arguments"]
        load_config(None, split_arguments(list(parsed or ()))[1])


@each_page
def test_each_fence_names_its_language_and_is_valid_in_it(page, tmp_path):
    for language, text in fences(page):
        assert language in ("sh", "console", "text", "python", "py", "json", "yaml"), text
        if language in ("python", "py"):
            compile(text, page.name, "exec")
        elif language == "json":
            json.loads(text)
        elif language == "yaml":
            (tmp_path / "run.yaml").write_text(text, "utf-8")
            load_config(tmp_path / "run.yaml")


@each_page
def test_links_and_named_files_exist(page):
    text = page.read_text("utf-8")
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", text):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]
    for path in re.findall(r"(?<![\w/])(?:scripts|examples|configs|tests)/[\w/]+\.(?:py|sh)\b", text):
        assert (ROOT / path).exists(), path
    assert not re.search(r"@[A-Z]+@", text), "a placeholder is left"


def test_the_index_lists_every_page():
    index = ROOT / "docs/README.md"
    assert "(docs/README.md)" in PAGES[0].read_text("utf-8")
    links = [f"({page.relative_to(index.parent).as_posix()})" for page in PAGES[1:] if page != index]
    assert [link for link in links if link not in index.read_text("utf-8")] == []
