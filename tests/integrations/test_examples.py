"""The examples, on tiny models. The GRPO one runs TRL's real trainer with our function."""

import inspect
import json
import runpy
from pathlib import Path

import pytest
from datasets import Dataset
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, set_seed
from trl import RLOOConfig, RLOOTrainer

import lora_rm
from tests import tiny

pytestmark = pytest.mark.slow
EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture(scope="module")
def policy(backbone, adapter, tmp_path_factory):
    folder = tmp_path_factory.mktemp("policy")
    set_seed(0)
    AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(backbone)).save_pretrained(folder)
    AutoTokenizer.from_pretrained(adapter).save_pretrained(folder)
    return folder


@pytest.mark.filterwarnings("error::FutureWarning")
@pytest.mark.parametrize("path", sorted(EXAMPLES.glob("*.py")), ids=lambda path: path.stem)
def test_every_example_does_what_it_says(path, request):
    """examples/NAME.py needs a `check_NAME` below, which gets the example's `main` and then fixtures."""
    check = globals()[f"check_{path.stem}"]
    _, *fixtures = inspect.signature(check).parameters
    check(runpy.run_path(str(path))["main"], *map(request.getfixturevalue, fixtures))


def check_own_loop(main, backbone, pairs_file, tmp_path, capsys):
    paths = [f"--model={backbone}", f"--data={pairs_file}", f"--output={tmp_path}"]
    main([*paths, "--epochs=10", "--learning-rate=0.01"])
    assert capsys.readouterr().out.endswith("held-out accuracy 1.000\n")
    scorer = lora_rm.load(tmp_path)
    assert all(scorer.best(pair["prompt"], [pair["rejected"], pair["chosen"]]) for pair in tiny.PAIRS)


def check_grpo(main, adapter, policy, tmp_path, monkeypatch):
    """It trains on the rewards that `score` gives."""
    scorer = lora_rm.load(adapter)
    reward, expected = lora_rm.reward_function(scorer), []

    def watched(prompts, completions, **kwargs):
        rewards = scorer.score(prompts[0], completions)
        expected.append(sum(rewards) / len(rewards))
        return reward(prompts, completions, **kwargs)

    monkeypatch.setattr(lora_rm, "reward_function", lambda *args, **kwargs: watched)
    logged = main(
        [str(adapter), f"--policy={policy}", f"--output={tmp_path}", "--steps=3", "--generations=4"]
    )
    assert logged == pytest.approx(expected, abs=1e-4)
    assert reward.counts["completions"] == 12
    assert (tmp_path / "adapter_model.safetensors").exists()


def check_best_of_n(main, adapter, policy, tmp_path, cli, capsys):
    """It shows the response that `score --best` picks."""
    file = tmp_path / "candidates.jsonl"
    main([str(adapter), f"--policy={policy}", "--prompt=Hi", "-n4", "--max-new-tokens=6", f"--output={file}"])
    shown = capsys.readouterr().out.split("\n")[1]
    row = json.loads(cli("score", adapter, "--data", file, "--best").out)
    assert shown.endswith(repr(row["responses"][row["best"]]))


def test_rloo_takes_the_function_as_it_is(adapter, policy, tmp_path):
    scorer, seen = lora_rm.load(adapter), []

    def watcher(prompts, completions, **kwargs):
        seen.append(sum(scorer.score(prompts[0], completions)) / len(completions))
        return [0.0] * len(completions)

    sizes = {"per_device_train_batch_size": 4, "num_generations": 4, "max_completion_length": 6}
    trainer = RLOOTrainer(
        model=AutoModelForCausalLM.from_pretrained(policy),
        reward_funcs=[lora_rm.reward_function(scorer), watcher],
        train_dataset=Dataset.from_dict({"prompt": ["Name a fruit.", "Say hello."]}),
        args=RLOOConfig(
            tmp_path, max_steps=2, logging_steps=1, use_cpu=True, bf16=False, save_strategy="no", **sizes
        ),
    )
    trainer.train()
    logged = [line for line in trainer.state.log_history if "reward" in line]
    assert [line["rewards/lora_rm/mean"] for line in logged] == pytest.approx(seen, abs=1e-4)
    assert [line["rewards/lora_rm/truncated"] for line in logged] == [0, 0]
