import importlib
import json
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow


@pytest.fixture
def benchmark(monkeypatch):
    """The script, with its contenders run in this process."""
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "scripts")
    module = importlib.import_module("benchmark")
    monkeypatch.setattr(module, "in_fresh_process", module._call)
    monkeypatch.setattr(importlib.import_module("benchmark_inputs"), "matmul_rate", lambda *_, **__: 1e9)
    return module


def test_every_contender_runs_on_the_same_pairs(benchmark, tmp_path, capsys, vnni):
    output = tmp_path / "results.json"
    sizes = "--shape tiny --steps 1 --pairs-per-step 8 --prompt-tokens 8 --response-tokens 8 --repeats 1"
    assert (
        benchmark.main([*sizes.split(), "--output", str(output), "--contenders", *benchmark.CONTENDERS]) == 0
    )
    runs = {name: run for name, (run,) in json.loads(output.read_bytes())["runs"].items()}
    assert len(runs) == len(benchmark.CONTENDERS)
    assert runs.pop("ours-10x")["items"] == 80
    assert {run["items"] for run in runs.values()} == {8}
    assert runs["ours-half-frozen"]["flops"] < runs["ours"]["flops"]
    assert "| trl-defaults |" in capsys.readouterr().out


def test_a_slice_keeps_a_prompt_together_and_leaves_out_what_trl_would_drop(benchmark, tmp_path):
    rows = [{"prompt": f"q{n}", "chosen": "best", "rejected": other} for other in "abcd" for n in range(9)]
    rows += [{"prompt": f"q{n}", "chosen": "best", "rejected": "long" * 40} for n in range(9)]
    data = tmp_path / "pairs.jsonl"
    data.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    sizes = "--shape tiny --steps 1 --pairs-per-step 8 --max-length 64"
    options = benchmark.parse_arguments([*sizes.split(), "--data", str(data)])
    job, _ = benchmark.in_fresh_process("benchmark_inputs", "prepare", options, tmp_path)
    taken = [json.loads(line) for line in job.files["once"].read_bytes().splitlines()]
    assert len({row["prompt"][0]["content"] for row in taken}) == 2
    assert [row["rejected"][0]["content"] for row in taken] == [*"abcdabcd"]


def test_int8_without_vnni_is_refused_before_any_timing(benchmark, tmp_path, monkeypatch):
    monkeypatch.setattr("lora_rm.model.kernels.int8.has_instructions", lambda _: False)
    output = tmp_path / "results.json"
    with pytest.raises(SystemExit, match="VNNI"):
        benchmark.main(["--shape", "tiny", "--output", str(output), "--contenders", "ours", "ours-int8"])
    assert not output.exists()


def test_steps_of_unequal_size_are_refused(benchmark, capsys):
    with pytest.raises(SystemExit):
        benchmark.parse_arguments(["--pairs-per-step", "12"])
    assert "micro-batches of 8" in capsys.readouterr().err
