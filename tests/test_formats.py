"""What earlier releases wrote still opens, with the same rewards. The files are in tests/fixtures."""

import json
import shutil

import pytest
from safetensors.torch import load_file

import lora_rm
from lora_rm.artifacts.holdout import read_holdout
from lora_rm.config.loading import run_config
from lora_rm.files import read_json
from lora_rm.migrations import FORMAT_VERSION
from tests.fixtures.make import PROMPT, RESPONSES, VERSIONS, unpack

pytestmark = pytest.mark.slow


@pytest.fixture(params=VERSIONS)
def old(request, tmp_path):
    return unpack(request.param, tmp_path)


def expected(old, name, key="rewards"):
    return pytest.approx(json.loads((old / "expected.json").read_bytes())[name][key], abs=5e-3)


def is_todays(old):
    return read_json(old / "merged/lora_rm.json")["format_version"] == FORMAT_VERSION


def rewards(folder, **options):
    return lora_rm.load(folder, **options).score(PROMPT, RESPONSES)


def test_every_format_has_its_fixtures():
    assert [f"v{number + 1}" for number in range(FORMAT_VERSION)] == VERSIONS


@pytest.mark.parametrize("name", ["run", "merged"])
def test_a_model_gives_the_same_rewards(old, name, caplog):
    scorer = lora_rm.load(old / name)
    assert scorer.score(PROMPT, RESPONSES) == expected(old, name)
    assert scorer.score(PROMPT, RESPONSES, normalize=True) == expected(old, name, "normalized")
    assert scorer.compare(PROMPT, *RESPONSES[:2]) == expected(old, name, "probability")
    assert [record for record in caplog.records if record.levelname == "WARNING"] == []


@pytest.mark.parametrize("name", ["run", "merged", "kept"])
@pytest.mark.parametrize("version", VERSIONS[1:])
def test_a_model_gives_the_same_attributes_and_probabilities(tmp_path, version, name):
    old = unpack(version, tmp_path)
    stored = json.loads((old / "expected.json").read_bytes())[name]["details"]
    for found, row in zip(lora_rm.load(old / name).details(PROMPT, RESPONSES), stored, strict=True):
        assert found.pop("attributes", {}) == pytest.approx(row.pop("attributes", {}), rel=5e-3)
        assert found == pytest.approx(row, abs=5e-3)


def test_a_finished_run_opens_with_its_readout(tmp_path):
    run, events = unpack("v2", tmp_path) / "run", []
    shutil.rmtree(run / "checkpoints")
    lora_rm.train(output=run, resume=True, callbacks=[events.append])
    assert lora_rm.Scorer.of(events[-1].model).score(PROMPT, RESPONSES) == expected(tmp_path, "run")


def test_a_merge_with_another_mix_is_normalised_on_the_hold_out(tmp_path):
    run = unpack("v2", tmp_path) / "run"
    merged = lora_rm.merge_adapters(run, tmp_path / "again", settings={"model.mix.length": -1})
    scorer = lora_rm.load(merged)
    texts = [each for record in read_holdout(run / "holdout.jsonl") for each in record.conversations()]
    values = scorer.rewards(scorer.encode(texts), normalize=True)
    assert (values.mean(), values.std()) == pytest.approx((0, 1), abs=1e-3)


def test_an_adapter_opens_and_merges_away_from_its_run_and_base(old):
    adapter, settings = (old / "run/adapter").rename(old / "alone"), {"model.name": old / "moved"}
    (old / "base").rename(old / "moved")
    assert rewards(adapter, settings=settings) == expected(old, "run")
    lora_rm.merge_adapters(adapter, old / "again", dtype="float32", settings=settings)
    assert rewards(old / "again") == expected(old, "run")


def test_a_run_is_evaluated_as_it_was(old):
    stored = json.loads((old / "run/summary.json").read_bytes())["eval"]
    found = lora_rm.evaluate(old / "run", probes=0)
    assert found["comparisons"] == stored["comparisons"]
    # With labels, a run's own `loss` is a mean over all of them, so each is compared.
    now, then = ([each["loss"] for each in figures.get("labels") or [figures]] for figures in (found, stored))
    assert now == pytest.approx(then, abs=1e-3)
    seen = lora_rm.evaluate(old / "run", old / "pairs.jsonl", probes=0)["trained_prompts"]
    assert seen["unseen"]["comparisons"] == next(iter(stored["sources"].values()))["comparisons"]


def test_a_checkpoint_resumes_from_its_weights_with_its_hold_out(old):
    run, steps, at_start = old / "run", [], {}
    held_out = json.loads((run / "summary.json").read_bytes())["data"]["eval"]["prompts"]
    stored = load_file(run / "checkpoints/step-000003/tensors.safetensors")
    shutil.rmtree(run / "adapter")
    (run / "summary.json").unlink()

    def watch(event):
        if event.kind == "start":
            at_start.update({name: value.clone() for name, value in event.model.trained_parameters().items()})
        elif event.kind == "step":
            steps.append(event.step)

    summary = lora_rm.train(output=run, resume=True, callbacks=[watch]).summary
    assert steps == [4, 5, 6]
    assert at_start
    assert all(value.equal(stored[f"weights/{name}"]) for name, value in at_start.items())
    assert summary["data"]["eval"]["prompts"] == held_out
    if is_todays(old):  # Earlier releases drew their steps otherwise.
        assert rewards(run) == expected(old, "run")


@pytest.mark.usefixtures("no_report")
def test_a_config_trains_again(old):
    summary = lora_rm.train(old / "run/config.yaml", output=old / "again").summary
    assert summary["steps"] == 6
    assert run_config(old / "again").data.empty_responses == "auto"
    if is_todays(old):
        assert rewards(old / "again") == expected(old, "run")


@pytest.mark.parametrize(
    ("file", "command"),
    [
        ("run/adapter/lora_rm.json", "score run --prompt a --response b"),
        ("run/adapter/lora_rm.json", "merge-adapters run --output again"),
        ("merged/lora_rm.json", "evaluate merged --data pairs.jsonl"),
        ("run/checkpoints/step-000003/state.json", "train --output run --resume"),
    ],
)
def test_a_newer_format_is_refused(old, cli, monkeypatch, file, command):
    newer = json.loads((old / file).read_bytes()) | {"format_version": 99, "a_new_key": True}
    (old / file).write_text(json.dumps(newer), encoding="utf-8")
    monkeypatch.chdir(old)
    result = cli(*command.split())
    assert result.code == 2
    assert "format version 99" in result.err
    assert "Upgrade lora_rm" in result.err
