import json
import logging
import re
import shutil
import subprocess
import sys

import huggingface_hub
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import lora_rm
from lora_rm.artifacts.adapter import ADAPTER_WEIGHTS
from lora_rm.errors import ConfigError, DataError, ModelError
from lora_rm.model.loading import load_adapter_weights
from tests.tiny import make_adapter, make_backbone, make_model

pytestmark = pytest.mark.slow
QUESTION = ("What colour is the sky?", ["The sky is blue.", "No idea.", "Ask someone else."])


@pytest.fixture
def copy(adapter, tmp_path):
    return shutil.copytree(adapter, tmp_path / "adapter")


def edit_tensors(folder, change):
    tensors = {key: value.clone() for key, value in load_file(folder / ADAPTER_WEIGHTS).items()}
    change(tensors)
    save_file(tensors, folder / ADAPTER_WEIGHTS)


def edit_manifest(folder, **changes):
    path = folder / "lora_rm.json"
    path.write_text(json.dumps(json.loads(path.read_bytes()) | changes), encoding="utf-8")


# bitsandbytes fetches a kernel only on a CPU with AVX512-BF16, which this one claims to have.
OFFLINE = """
import ctypes, sys
asked = []
def refuse(event, details):
    if event in ("socket.connect", "socket.getaddrinfo"):
        asked.append(details)
        raise OSError("offline")
sys.addaudithook(refuse)
ctypes.CDLL.has_avx512bf16_cpu = staticmethod(lambda: True)
import lora_rm
print(lora_rm.load(sys.argv[1]).score(sys.argv[2], sys.argv[3:]))
from bitsandbytes.backends.cpu import ops
import kernels
assert ops.gemm_4bit_forward_kernel is None and not asked, asked
"""


def test_a_new_process_gives_the_same_rewards_in_silence_and_offline(backbone, tmp_path):
    model = make_model(backbone, **{"freeze.train_norms": True, "model.new_tokens": ["<verdict>"]})
    model.save_pretrained(tmp_path)
    prompt, responses = "<verdict>" + QUESTION[0], QUESTION[1]
    command = [sys.executable, "-c", OFFLINE, tmp_path, prompt, *responses]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    assert json.loads(result.stdout) == pytest.approx(
        lora_rm.Scorer.of(model).score(prompt, responses), abs=1e-6
    )


def test_a_sound_adapter_is_fetched_once_and_loads_in_silence(adapter, monkeypatch, caplog):
    fetched = []
    monkeypatch.setattr(
        huggingface_hub, "snapshot_download", lambda name, **_: fetched.append(name) or adapter
    )
    with caplog.at_level(logging.INFO, "lora_rm"):
        lora_rm.load("team/reward")
    assert (fetched, caplog.messages) == (["team/reward"], [])


def test_the_file_holds_adapters_and_an_fp32_head_and_nothing_else(backbone, tmp_path):
    make_adapter(tmp_path, backbone, **{"model.dtype": "bfloat16", "model.new_tokens": ["<a>", "<b>"]})
    tensors = load_file(tmp_path / ADAPTER_WEIGHTS)
    assert {value.dtype for value in tensors.values()} == {torch.float32}
    assert sorted(value.shape for key, value in tensors.items() if "lora_" not in key) == [(1, 32), (2, 32)]


@pytest.mark.parametrize("architecture", ["llama", "bert"])
@pytest.mark.parametrize(("saved", "loaded"), [("bfloat16", "float32"), ("float32", "float16")])
def test_probes_allow_another_compute_type(architecture, saved, loaded, backbone_of, tmp_path):
    make_adapter(tmp_path, backbone_of(architecture), **{"model.dtype": saved})
    rewards = [lora_rm.load(tmp_path, settings={"model.dtype": t}).score(*QUESTION) for t in (saved, loaded)]
    assert rewards[0] == pytest.approx(rewards[1], abs=0.05)


HEAD = "base_model.model.score.weight"
FACTOR = "base_model.model.model.layers.0.mlp.up_proj.lora_B.weight"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors: tensors.pop(HEAD), "value head"),
        (lambda tensors: tensors.pop(FACTOR), "lacks 1 adapter weights"),
        (lambda tensors: tensors.update(stray=torch.ones(1)), "unknown.*stray"),
        (lambda tensors: tensors.update({HEAD: torch.ones(2, 32)}), "has shape"),
        (lambda tensors: tensors[FACTOR].zero_(), "reference rewards"),
        (lambda tensors: tensors[HEAD].fill_(torch.nan), "finite"),
    ],
)
def test_loading_is_strict(change, message, copy):
    edit_tensors(copy, change)
    with pytest.raises(ModelError, match=message):
        lora_rm.load(copy)


def test_a_cut_off_file_is_named(copy):
    (copy / ADAPTER_WEIGHTS).write_bytes((copy / ADAPTER_WEIGHTS).read_bytes()[:500])
    with pytest.raises(ModelError, match=f"{ADAPTER_WEIGHTS} is damaged"):
        lora_rm.load(copy)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"format_version": 99}, "Upgrade lora_rm"),
        ({"quantization": "q"}, "quantization"),
        ({"temperature": -1}, "temperature"),
        (
            {"probes": {"texts": [], "rewards": [1], "scale": 1, "device": "cpu", "dtype": "float32"}},
            "0 texts and 1 rewards",
        ),
    ],
)
def test_a_newer_or_damaged_manifest_is_refused(changes, message, copy):
    edit_manifest(copy, **changes)
    with pytest.raises(ModelError, match=message):
        lora_rm.load(copy)


def test_a_moved_base_loads_and_another_base_is_refused(adapter, backbone, tmp_path):
    moved = {"model.name": str(shutil.copytree(backbone, tmp_path / "moved"))}
    assert lora_rm.load(adapter, settings=moved).score(*QUESTION) == lora_rm.load(adapter).score(*QUESTION)
    other = {"model.name": str(make_backbone(tmp_path / "other", seed=1))}
    with pytest.raises(ModelError, match=r"model\.check_base"):
        lora_rm.load(adapter, settings=other)
    forced = lora_rm.load(adapter, settings={**other, "model.check_base": False, "model.check_probes": False})
    assert forced.score(*QUESTION) != lora_rm.load(adapter).score(*QUESTION)


def test_what_is_not_a_reward_model_is_refused(backbone, tmp_path):
    with pytest.raises(ModelError, match="no one-label value head"):
        lora_rm.load(backbone)
    with pytest.raises(ModelError, match=r"adapter_config\.json"):
        lora_rm.load(tmp_path)
    with pytest.raises(ModelError, match="no such folder"):
        lora_rm.load(tmp_path / "absent")


def test_an_ensemble_shares_one_backbone(adapter, backbone, tmp_path):
    other = make_adapter(tmp_path, backbone, seed=1, **{"lora.rank": 2, "freeze.train_norms": True})
    ensemble = lora_rm.load([adapter, other])
    first, second = (model.blocks[0].mlp.up_proj.base_layer.weight for model in ensemble.models)
    assert first is second
    alone = [lora_rm.load(folder).score(*QUESTION) for folder in (adapter, other)]
    assert ensemble.score(*QUESTION) == pytest.approx(np.mean(alone, axis=0))


def test_a_run_killed_while_swapping_its_adapter_loads_untouched(adapter, copy):
    aside = copy.rename(copy.with_name(".adapter.replaced"))
    assert lora_rm.load(aside.parent).score(*QUESTION) == lora_rm.load(adapter).score(*QUESTION)
    assert aside.exists()


def test_scorer_methods(adapter, copy):
    edit_manifest(copy, temperature=2.0, offset=1.0)
    scorer = lora_rm.load(copy)
    prompt, responses = QUESTION
    raw = np.array(scorer.score(prompt, responses))
    assert raw == pytest.approx(np.array(lora_rm.load(adapter).score(prompt, responses)) + 1)
    model = lora_rm.RewardModel.from_pretrained(copy)
    plain = lora_rm.Scorer.of(model)
    assert plain.score(prompt, responses) == pytest.approx(raw)
    ids = torch.tensor([[5, 60, 70]])
    unshifted = lora_rm.RewardModel.from_pretrained(adapter)(ids)
    torch.testing.assert_close(model(ids), unshifted + 1)
    torch.testing.assert_close(model.token_values(ids)[:, -1], unshifted + 1)
    assert scorer.score(prompt, responses, normalize=True) == pytest.approx((raw - 0.25) / 0.5)
    assert scorer.rank(prompt, responses) == np.argsort(-raw).tolist()
    assert scorer.best(prompt, responses) == raw.argmax()
    assert scorer.compare(prompt, *responses[:2]) == pytest.approx(1 / (1 + np.exp((raw[1] - raw[0]) / 2)))
    assert scorer.score(prompt, []) == []
    with pytest.raises(DataError, match=r"\[response\]"):
        scorer.score(prompt, "one")
    with pytest.raises(ConfigError, match="reward mean"):
        plain.score(prompt, responses, normalize=True)


def test_scoring_cuts_only_at_the_context_unless_told(adapter, caplog):
    assert lora_rm.load(adapter).max_length == 512
    lora_rm.load(adapter, settings={"data.max_length": 16}).score("sky " * 40, ["blue"])
    assert re.search(r"WARNING.* 1 of 1 .* 16 tokens", caplog.text)


def test_starting_from_an_adapter_needs_its_scale(adapter, backbone):
    model = make_model(backbone, seed=5)
    load_adapter_weights(model, adapter)
    assert lora_rm.Scorer.of(model).score(*QUESTION) == lora_rm.load(adapter).score(*QUESTION)
    with pytest.raises(ModelError, match=r"lora\.alpha=8"):
        load_adapter_weights(make_model(backbone, **{"lora.alpha": 1}), adapter)


def test_starting_from_an_adapter_checks_its_encoding(backbone, tmp_path, caplog):
    template, tokens = tmp_path / "own.jinja", {"model.new_tokens": ["<a>", "<b>"]}
    template.write_text("{% for m in messages %}{{ m['content'] + eos_token }}{% endfor %}", encoding="utf-8")
    folder = make_adapter(tmp_path / "adapter", backbone, **tokens, **{"model.chat_template": str(template)})
    with pytest.raises(ModelError, match="new_tokens"):
        load_adapter_weights(make_model(backbone, **{"model.new_tokens": ["<b>", "<a>"]}), folder)
    load_adapter_weights(make_model(backbone, **tokens, **{"model.chat_template": str(folder)}), folder)
    assert "model.chat_template" not in caplog.text
    load_adapter_weights(make_model(backbone, **tokens), folder)
    assert f"set model.chat_template={folder}" in caplog.text
    with pytest.raises(ModelError, match="double_quantization=true"):
        load_adapter_weights(make_model(backbone, **tokens, **{"model.double_quantization": False}), folder)


def test_a_template_change_that_the_probes_miss_is_reported(copy, caplog):
    lora_rm.load(copy)
    assert "has changed" not in caplog.text
    with (copy / "chat_template.jinja").open("a", encoding="utf-8") as file:
        file.write("{{ 'tools' if tools }}")
    lora_rm.load(copy)
    assert re.search("WARNING.*chat template", caplog.text)


def test_whoever_may_read_an_adapters_manifest_may_read_its_weights(adapter):
    assert len({path.stat().st_mode for path in adapter.iterdir()}) == 1
