import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import lora_rm
from lora_rm.artifacts.manifest import read_manifest, write_manifest
from tests import tiny
from tests.export.plain import our_scores

pytestmark = pytest.mark.slow
SIBLINGS = {
    "ranks": (
        "llama",
        [{"lora.rank": 2}, {"lora.rank": 8, "lora.rslora": True}, {"lora.targets": ["q_proj"]}],
    ),
    "dora and norms": (
        "llama",
        [{"lora.dora": True}, {"freeze.train_norms": True}, {"freeze.policy": "backbone"}],
    ),
    "new tokens": ("llama", [{"model.new_tokens": ["capital"]}] * 3),
    "heads alone": ("llama", [{"freeze.policy": "backbone"}] * 3),
    "conv1d": ("gpt2", [{}, {"lora.rank": 2}, {}]),
    "encoder": ("bert", [{}, {"lora.rank": 2}, {}]),
}


@pytest.mark.parametrize(("architecture", "settings"), SIBLINGS.values(), ids=SIBLINGS)
def test_the_result_is_the_weighted_mean_of_the_single_merges(tmp_path, backbone_of, architecture, settings):
    adapters, singles = [], []
    for seed, own in enumerate(settings):
        adapters.append(tiny.make_adapter(tmp_path / f"a{seed}", backbone_of(architecture), seed, **own))
        lora_rm.merge_adapters(adapters[-1], tmp_path / f"m{seed}", dtype="float32", verify=False)
        singles.append(load_file(tmp_path / f"m{seed}" / "model.safetensors"))
    merged = lora_rm.merge_adapters(adapters, tmp_path / "mean", weights=[5, 2, 1], dtype="float32")

    for name, tensor in load_file(tmp_path / "mean" / "model.safetensors").items():
        expected = (5 * singles[0][name] + 2 * singles[1][name] + singles[2][name]) / 8
        torch.testing.assert_close(tensor, expected, atol=1e-6, rtol=0)
    assert merged.drift.largest < 1e-5
    manifest = read_manifest(tmp_path / "mean")
    assert manifest.reward_mean is None
    assert not np.allclose(manifest.probes.rewards, read_manifest(adapters[0]).probes.rewards, atol=1e-3)
    assert np.isfinite(our_scores(tmp_path / "mean")).all()


def test_normalisation_is_measured_anew_on_the_first_hold_out(cli, adapter, backbone, pairs_file, tmp_path):
    run = tiny.make_adapter(tmp_path / "run" / "adapter", backbone, seed=1).parent
    (run / "holdout.jsonl").write_bytes(pairs_file.read_bytes())
    (run / "config.yaml").write_text("{}", encoding="utf-8")
    result = cli("merge-adapters", run, adapter, "--output", tmp_path / "mean", "--weights", "1,3", "--json")
    assert json.loads(result.out)["drift"]["pairs"] == len(tiny.PAIRS)
    scorer = lora_rm.load(tmp_path / "mean")
    rewards = [scorer.score(p["prompt"], [p["chosen"], p["rejected"]], normalize=True) for p in tiny.PAIRS]
    assert (np.mean(rewards), np.std(rewards)) == pytest.approx((0, 1), abs=1e-3)
    assert "weight 0.75" in (tmp_path / "mean" / "README.md").read_text("utf-8")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model.quantization": "int8"}, r"quantization \(nf4 and int8\)"),
        ({"model.double_quantization": False}, "model.double_quantization"),
        ({"model.new_tokens": ["<tool>"]}, "model.new_tokens"),
        ({"model.pooling": "mean"}, "pooling"),
        ({"model.layers": 2}, "model.layers"),
        ({"model.head_seed": 1}, "different heads"),
        (None, "base model"),
    ],
)
def test_adapters_that_are_not_siblings_are_refused(adapter, backbone, tmp_path, settings, message):
    base = backbone if settings else tiny.make_backbone(tmp_path / "base", seed=1)
    other = tiny.make_adapter(tmp_path / "other", base, **(settings or {}))
    with pytest.raises(lora_rm.ModelError, match=message):
        lora_rm.merge_adapters([adapter, other], tmp_path / "mean")
    assert not (tmp_path / "mean").exists()


def test_only_a_single_adapter_passes_its_temperature_on(adapter, tmp_path):
    own = shutil.copytree(adapter, tmp_path / "own")
    write_manifest(own, read_manifest(own).model_copy(update={"temperature": 3.0}))
    for name, members, temperature in [("single", [own], 3.0), ("mean", [own, adapter], None)]:
        lora_rm.merge_adapters(members, tmp_path / name, verify=False)
        assert read_manifest(tmp_path / name).temperature == temperature
