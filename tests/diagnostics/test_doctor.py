import json

import pytest

from lora_rm.config.loading import load_config
from lora_rm.diagnostics import memory_check
from lora_rm.diagnostics.doctor import run_checks
from lora_rm.model.kernels.masked_attention import MaskedRuns
from lora_rm.model.kernels.projections import Projections
from tests.tiny import make_backbone

pytestmark = pytest.mark.slow


def outcomes(backbone, settings=None):
    return {
        each.name: each.passed for each in run_checks(load_config(None, {"model.name": backbone}, settings))
    }


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_sound_install_passes(cli, backbone, dtype):
    result = cli("doctor", "--model", backbone, f"model.dtype={dtype}")
    assert result.code == 0, result.out
    assert "bitsandbytes" in result.out
    assert "ok       prefix tree" in result.out


def test_the_tree_is_skipped_where_it_does_not_apply(backbone_of):
    found = outcomes(backbone_of("bert"))
    assert found["prefix tree"] is None
    assert found["padded batches"] is True


def test_a_wrong_tree_mask_is_caught(monkeypatch, cli, backbone):
    mask = MaskedRuns._mask
    monkeypatch.setattr(MaskedRuns, "_mask", lambda *a: None if (m := mask(*a)) is None else m.clamp(min=-3))
    result = cli("doctor", "--model", backbone)
    assert result.code == 1
    assert "FAILED   prefix tree" in result.out
    assert "ok       padded batches" in result.out
    assert "Set train.packing=padded." in result.err
    assert cli("doctor", "--model", backbone, "train.packing=padded").code == 0


def test_a_wrong_adapter_gradient_is_caught(monkeypatch, backbone):
    backward = Projections.backward

    def halved(*arguments):
        dx, factors = backward(*arguments)
        return dx, [each / 2 if index % 2 else each for index, each in enumerate(factors)]

    monkeypatch.setattr(Projections, "backward", halved)
    assert outcomes(backbone)["fused layers"] is False


def test_activations_beyond_the_plans_margin_are_caught_beside_large_weights(monkeypatch, tmp_path):
    backbone = make_backbone(tmp_path, vocab_size=100_000)
    assert outcomes(backbone)["memory"] is True
    growth = memory_check.peak_growth
    monkeypatch.setattr(memory_check, "peak_growth", lambda *arguments: 2 * growth(*arguments))
    assert outcomes(backbone)["memory"] is False


def test_a_backbone_that_cannot_be_loaded_is_a_failed_check(monkeypatch, cli, backbone):
    monkeypatch.setattr("lora_rm.diagnostics.doctor.load_backbone", lambda _: 1 / 0)
    result = cli("doctor", "--model", backbone)
    assert result.code == 1
    assert "FAILED   loading" in result.out
    last = json.loads(cli("doctor", "--model", backbone, "--json").out)["checks"][-1]
    assert (last["name"], last["passed"]) == ("loading", False)
