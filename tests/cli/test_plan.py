import json
import re
import shlex
import shutil
import subprocess
import sys
from unittest import mock

import huggingface_hub
import pytest
import yaml

import lora_rm
from lora_rm.diagnostics import shortlist
from lora_rm.diagnostics.shapes import write_shape
from tests.builtin.test_recipes import RECIPES
from tests.tiny import PAIRS
from tests.training.helpers import THUMBS, reworded, write_rows

pytestmark = pytest.mark.slow


@pytest.fixture
def few_backbones(monkeypatch):
    """Each listed backbone takes half a second to plan."""
    names = [f"Skywork/Skywork-Reward-V2-Qwen3-{size}" for size in ("0.6B", "1.7B", "8B")] + ["Qwen/Qwen3-8B"]
    monkeypatch.setattr(shortlist, "BACKBONES", {name: shortlist.BACKBONES[name] for name in names})


def test_a_recipe_is_planned_for_a_card_from_the_config_alone(cli, tmp_path):
    backbone = write_shape("8b", tmp_path, weights=False)
    result = json.loads(cli("plan", "8gb", "--model", backbone, "--memory", "8GB", "--json").out)
    assert result["fits"]
    assert result["device"] == "cuda"
    assert result["peak_bytes"] == sum(result["parts"].values())
    assert result["settings"]["model.host_embeddings"]

    in_int8 = ("plan", "8gb", "--model", backbone, "--memory", "8GB", "model.quantization=int8")
    assert re.search(r"host memory +\d\.\d+ GiB\n\nIt fits.*model.host_blocks=[1-9]", cli(*in_int8).out, re.S)
    result = cli(*in_int8, "model.host_blocks=0")
    assert result.code == 0
    assert "does not fit" in result.out
    assert "model.quantization=nf4" in result.out


def test_data_adds_steps_tokens_and_a_duration(cli, backbone, pairs_file):
    arguments = (
        "plan",
        "--model",
        backbone,
        "--data",
        pairs_file,
        "data.eval_fraction=0",
        "train.batch_size=8",
    )
    result = json.loads(cli(*arguments, "--json").out)
    assert (result["device"], result["comparisons"], result["steps"]) == ("cpu", 24, 3)
    assert result["tokens"] > result["longest"]
    assert result["seconds"] > 0
    assert re.search("24 comparisons.* 3 steps", cli(*arguments, "--memory", "8GB").out)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (("--card", "RTX 9999"), "RTX 3060"),
        (("--card", "T4", "--cards", "0"), "--cards"),
        (("--card", "T4", "model.device=cpu"), "only one"),
        (("--cards", "2"), "--card T4"),
        (("8gb", "12gb"), "8gb, 12gb"),
        (("8gb", "--memory", "lots"), "12GB"),
        (("8gb", "--memory", "8"), "12GB"),
        (("8gb", "model.device=gpu"), "cuda:N"),
        (("8gb", "lora.rnak=8"), "lora.rank"),
    ],
)
def test_mistakes_exit_with_2(cli, arguments, words):
    result = cli("plan", *arguments)
    assert result.code == 2
    assert words in result.err


def test_mistakes_are_answered_before_torch_is_imported():
    program = """
import sys
from lora_rm.cli.app import app

mistakes = "--card=9999 --memory=8 --cards=0 lora.rnak=8 model.device=gpu --data=no.csv train.start_from=./no"
for word in mistakes.split():
    assert app(["plan", "8gb", word], standalone_mode=False) == 2, word
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize("recipe", [path.stem for path in RECIPES])
def test_a_recipes_plan_needs_no_network(recipe, pairs_file, monkeypatch):
    download = mock.Mock(side_effect=OSError("There is no network."))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr("transformers.utils.hub.hf_hub_download", download)
    result = lora_rm.plan(recipe, memory=recipe, data=pairs_file)
    assert (result["model"].partition("-")[0], result["fits"]) == ("Qwen/Qwen3", True)
    assert not download.called


@pytest.mark.parametrize("is_downloaded", [False, True])
def test_a_listed_backbone_at_a_runs_revision_needs_no_network(
    is_downloaded, backbone, tmp_path, monkeypatch
):
    revision = "a" * 40
    if is_downloaded:
        shutil.copytree(backbone, tmp_path / "models--Qwen--Qwen3-4B/snapshots" / revision)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    request = mock.Mock(side_effect=OSError("There is no network."))
    monkeypatch.setattr(type(huggingface_hub.get_session()), "send", request)
    result = lora_rm.plan(model="Qwen/Qwen3-4B", data=PAIRS, card="T4", settings={"model.revision": revision})
    assert (result["parts"]["weights"] < 2**20, request.called) == (is_downloaded, False)


def test_with_eval_data_nothing_is_held_out(cli, backbone, pairs_file, tmp_path):
    other = write_rows(tmp_path / "other.jsonl", reworded(PAIRS))
    result = cli("plan", "--model", backbone, "--data", pairs_file, "--eval-data", other)
    assert re.search("24 comparisons.* 3 steps.* 24 more", result.out)


def test_a_card_alone_lists_the_backbones_that_fit(cli):
    result = cli("plan", "--memory", "4GB")
    assert "Skywork/Skywork-Reward-V2-Qwen3-1.7B  a reward model" in result.out
    assert "Qwen3-8B" not in result.out
    assert "Add --data" in result.out

    result = cli("plan", "--memory", "0.5GB")
    assert result.code == 2
    assert "Not even Skywork" in result.err


def test_a_cpu_gets_the_small_backbones_that_hold_the_data(pairs_file):
    def listed(**options):
        return [each["model"].rpartition("/")[2] for each in lora_rm.plan(**options)["backbones"]]

    small = [
        "all-MiniLM-L6-v2",
        "SmolLM2-135M-Instruct",
        "SmolLM2-360M-Instruct",
        "Skywork-Reward-V2-Qwen3-0.6B",
    ]
    assert listed() == listed(data=pairs_file) == small
    assert listed(data=[{"prompt": "word " * 600, "chosen": "yes", "rejected": "no"}]) == small[1:]


@pytest.mark.parametrize(
    ("card", "settings", "size"),
    [
        ("4090", {}, "8B"),
        ("RTX 2060", {"model.quantization": "none"}, "1.7B"),
        ("4090", {"train.max_steps": 10**7}, "0.6B"),
    ],
)
@pytest.mark.usefixtures("few_backbones")
def test_the_largest_reward_model_that_fits_and_ends_in_time_is_recommended(card, settings, size, pairs_file):
    result = lora_rm.plan(card=card, data=pairs_file, settings=settings | {"train.epochs": 1})
    assert result["recommended"] == f"Skywork/Skywork-Reward-V2-Qwen3-{size}"


@pytest.mark.usefixtures("few_backbones")
def test_few_labels_get_a_backbone_that_uses_them_all(cli, pairs_file):
    printed = cli("plan", "--card", "4090", "--data", pairs_file).out
    assert "--model Qwen/Qwen3-8B" in printed
    assert re.search("only the head.* 24 comparisons", printed)
    assert "0 steps" not in printed


@pytest.mark.usefixtures("few_backbones")
@pytest.mark.parametrize("rows", [PAIRS, THUMBS], ids=["pairs", "thumbs"])
def test_a_listed_reward_model_is_planned_with_the_hold_out_that_it_will_get(backbone, rows):
    listed = lora_rm.plan(card="T4", memory="4GB", data=rows)
    alone = lora_rm.plan(card="T4", memory="4GB", data=rows, model=listed["recommended"])
    divided = lora_rm.plan(card="T4", data=rows, model=backbone, settings={"train.epochs": 1})
    for key in ("comparisons", "held_out", "steps"):
        assert listed[key] == alone[key] == divided[key] > 0
    assert listed["backbones"][-1]["seconds"] == pytest.approx(alone["seconds"])


@pytest.mark.usefixtures("few_backbones")
def test_a_deadline_decides_which_backbone_ends_in_time(pairs_file):
    seconds = lora_rm.plan(card="T4", data=pairs_file)["backbones"][1]["seconds"]
    result = lora_rm.plan(card="T4", data=pairs_file, settings={"train.max_time": seconds + 1})
    assert result["recommended"] == "Skywork/Skywork-Reward-V2-Qwen3-1.7B"


@pytest.mark.usefixtures("few_backbones")
@pytest.mark.usefixtures("no_report")
def test_the_printed_command_trains_what_was_planned(cli, backbone, pairs_file, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(pairs_file, "my pairs; $new.jsonl")
    arguments = ("--data", "my pairs; $new.jsonl", "train.max_steps=1", "lora.targets=[q_proj, v_proj]")
    printed = cli("plan", "--card", "T4", *arguments).out
    program, *words = shlex.split(printed.splitlines()[-1])
    recommended = re.search(r"(\S+) .* recommended", printed)[1]
    shutil.copytree(backbone, recommended)
    assert (program, cli(*words).code) == ("lora-rm", 0)
    config = yaml.safe_load(next(tmp_path.glob("runs/*/config.yaml")).read_text())
    assert config["model"]["name"].endswith(recommended)
    assert (config["train"]["max_steps"], config["lora"]["targets"]) == (1, ["q_proj", "v_proj"])

    printed = cli("plan", "8gb", "--card", "T4", "--cards", "2", "--data", "builtin:demo").out
    assert printed.endswith("WSL:\n  torchrun --nproc-per-node 2 -m lora_rm train 8gb --data builtin:demo\n")


def test_listed_times_are_those_of_a_plan_for_a_tokenizer_of_four_bytes(tmp_path):
    def pairs(length):
        return [
            {"prompt": chr(48 + n) * length, "chosen": "a" * length, "rejected": "b" * length}
            for n in range(40)
        ]

    options = {"memory": "24GB", "settings": {"data.eval_fraction": 0}}
    listed = {each["model"]: each for each in lora_rm.plan(data=pairs(1200), **options)["backbones"]}
    alone = lora_rm.plan(model=write_shape("30b-a3b", tmp_path, weights=False), data=pairs(300), **options)
    assert listed["Qwen/Qwen3-30B-A3B"]["seconds"] == pytest.approx(alone["seconds"], rel=0.03)


def test_reasoning_and_tool_calls_count_for_a_backbone_that_is_not_downloaded():
    def reply(letter):
        call = {"type": "function", "function": {"name": "find", "arguments": {"what": letter * 400}}}
        return [{"role": "assistant", "content": "", "reasoning_content": letter * 800, "tool_calls": [call]}]

    rows = [{"prompt": f"Question {n}", "chosen": reply("a"), "rejected": reply("b")} for n in range(4)]
    assert 300 < lora_rm.plan(model="Qwen/Qwen3-4B", data=rows, card=3060)["longest"] < 400


def test_a_depth_narrows_the_list_and_makes_a_reward_model_start_a_new_head():
    options = {"data": PAIRS, "card": "4060", "settings": {"model.layers": 32}}
    first = lora_rm.plan(**options)["backbones"][0]["model"]
    assert first == "Skywork/Skywork-Reward-V2-Qwen3-4B"
    assert lora_rm.plan(model=first, **options)["stages"]["warm_start"] > 0
