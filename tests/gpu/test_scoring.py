"""Scoring, serving and merging on the card."""

import json
import logging

import pytest
import torch
from transformers import PreTrainedModel

import lora_rm
from lora_rm.diagnostics.shapes import write_shape
from tests.gpu.helpers import rewards_of
from tests.serving.live import serving
from tests.tiny import PAIRS, make_adapter

pytestmark = [pytest.mark.gpu, pytest.mark.slow]
BODY = {"prompt": PAIRS[0]["prompt"], "responses": [PAIRS[0]["chosen"], PAIRS[0]["rejected"]]}


@pytest.fixture(scope="module")
def on_cpu(adapter):
    return rewards_of(lora_rm.load(adapter, device="cpu"))


def near(expected, on_cpu):
    return pytest.approx(expected, abs=0.02 * on_cpu.std())


def test_default_rewards_are_within_a_fiftieth_of_their_deviation_of_float32s(adapter, on_cpu):
    scorer = lora_rm.load(adapter)
    assert (scorer.models[0].device.type, scorer.models[0].dtype) == ("cuda", torch.float16)
    assert rewards_of(scorer) == near(on_cpu, on_cpu)


@pytest.mark.gpu(capability="8.6")
def test_the_score_command(adapter, on_cpu, cli):
    result = cli("score", adapter, "--data", "-", stdin=json.dumps(BODY))
    assert json.loads(result.out)["rewards"] == near(on_cpu[0], on_cpu)


@pytest.mark.gpu(capability="8.6")
def test_the_server(adapter, on_cpu):
    with serving(lora_rm.load(adapter)) as client:
        assert client.post("/v1/score", json=BODY).json()["rewards"] == near(on_cpu[0], on_cpu)


@pytest.mark.gpu(capability="8.6")
def test_a_merge_too_large_for_the_card_is_verified_partly_on_the_host(
    adapter, tmp_path, monkeypatch, caplog
):
    monkeypatch.setattr("lora_rm.export.members.MergeInputs.adapter_bytes", lambda *_: 0)
    monkeypatch.setattr(
        "lora_rm.export.verify.free_memory", lambda place: 2**30 if place.type == "cpu" else 200_000
    )
    with caplog.at_level(logging.INFO, "lora_rm"):
        merged = lora_rm.merge_adapters(adapter, tmp_path / "merged")
    assert "offloaded" in caplog.text
    assert merged.drift.largest <= merged.drift.limit


@pytest.mark.gpu(capability="8.6")
@pytest.mark.parametrize("quantization", ["nf4", "fp4", "int8"])
def test_a_merge_has_the_cards_own_quantization_codes(tmp_path, quantization):
    # Weights stored in bfloat16 often lie midway between two codes, where devices differ.
    backbone = write_shape("tiny", tmp_path / "base")
    adapter = make_adapter(tmp_path / "adapter", backbone, **{"model.quantization": quantization})
    drift = lora_rm.merge_adapters(adapter, tmp_path / "merged", dtype="float32").drift
    assert drift.largest < 1e-3 * drift.deviation
    assert len(lora_rm.load(adapter, device="cpu").score("Why?", ["Because."])) == 1


@pytest.mark.gpu(capability="8.6")
def test_no_kernels_from_the_hub_are_asked_for(adapter, tmp_path, monkeypatch):
    asked = []
    monkeypatch.setattr(PreTrainedModel, "set_use_kernels", lambda _, use, *rest, **named: asked.append(use))
    lora_rm.load(lora_rm.merge_adapters(adapter, tmp_path / "merged"))
    assert asked
    assert not any(asked)
