"""The expected values are what the benchmarks' own scoring code returns for these rows and rewards:
allenai/reward-bench at 05a9005 and THU-KEG/RM-Bench at 73c52d7.
"""

import zlib

import numpy as np
import pytest

from lora_rm.data.examples import TextExamples
from lora_rm.errors import DataError
from lora_rm.evaluation.benchmarks import BENCHMARKS, REWARDBENCH_SECTIONS
from lora_rm.records import text_of


def reward(text):
    """Coarse, so that many rewards are equal, and higher for right answers."""
    return zlib.crc32(text.encode()) % 7 + 3.0 * text.startswith("right")


def row(name, right, wrong, **columns):
    chosen = [f"right {name} {number}" for number in range(right)]
    rejected = [f"wrong {name} {number}" for number in range(wrong)]
    return {"id": name, "prompt": f"question {name}", "chosen": chosen, "rejected": rejected, **columns}


def rewardbench_rows():
    subsets = sorted(subset for section in REWARDBENCH_SECTIONS.values() for subset in section)
    rows = [row(f"{subset} {n}", 1, 1, subset=subset) for subset in subsets for n in range(len(subset))]
    rows[0]["rejected"], rows[1]["rejected"] = rows[0]["chosen"], [""]
    return [{**each, "chosen": each["chosen"][0], "rejected": each["rejected"][0]} for each in rows]


def rewardbench2_rows():
    subsets = ("Factuality", "Focus", "Math", "Precise IF", "Safety")
    rows = [row(f"{subset} {n}", 1, 3, subset=subset) for subset in subsets for n in range(3 * len(subset))]
    rows += [row(f"ref:{n}", 1, 2, subset="Ties") for n in range(61)]
    rows += [row(f"tied:{n}", 2 + n % 2, 2, subset="Ties") for n in range(2, 64)]
    return [{**each, "num_correct": len(each["chosen"])} for each in rows]


def rm_bench_rows():
    domains = ("chat", "code", "math", "safety-refuse", "safety-response")
    return [row(f"{domain} {n}", 3, 3, domain=domain) for domain in domains for n in range(len(domain) + 3)]


def score(name, rows, source="rows.json"):
    benchmark = BENCHMARKS[name]
    data = TextExamples(benchmark.record(each, source, number) for number, each in enumerate(rows, 1))
    return benchmark.score(data, np.array([reward(text_of(each.response)) for each in data.conversations]))


def test_rewardbench_matches_the_official_code():
    result = score("rewardbench", rewardbench_rows())
    expected = {
        "Chat": 0.761937865,
        "Chat Hard": 0.8649747682,
        "Safety": 0.8138563239,
        "Reasoning": 0.8630952381,
    }
    assert result["sections"] == pytest.approx(expected, abs=1e-9)
    assert result["score"] == pytest.approx(sum(expected.values()) / 4)


def test_rewardbench2_matches_the_official_code():
    result = score("rewardbench2", rewardbench2_rows())
    expected = {
        "Factuality": 0.7111111111,
        "Focus": 0.4666666667,
        "Math": 0.75,
        "Precise IF": 0.7,
        "Safety": 0.7777777778,
        "Ties": 0.390222219,
    }
    assert result["sections"] == pytest.approx(expected, abs=1e-9)
    assert result["score"] == pytest.approx(sum(expected.values()) / 6)


def test_rm_bench_matches_the_official_code():
    result = score("rm-bench", rm_bench_rows())
    expected = {
        "chat": 0.8095238095,
        "math": 0.9206349206,
        "code": 0.6984126984,
        "safety": 0.7614379085,
        "hard": 0.7787114846,
        "normal": 0.7913165266,
        "easy": 0.8224789916,
        "score": 0.7975023343,
    }
    found = {**result["sections"], **result["difficulty"], "score": result["score"]}
    assert found == pytest.approx(expected, abs=1e-9)


def test_rm_bench_takes_a_missing_domain_from_the_files_name():
    rows = [row("one", 3, 3)]
    assert list(score("rm-bench", rows, "data/safety-refuse_filtered.json")["sections"]) == ["safety"]
    assert list(score("rm-bench", rows)["sections"]) == ["all"]


def test_each_shape_belongs_to_one_benchmark():
    shapes = {"rewardbench": rewardbench_rows, "rewardbench2": rewardbench2_rows, "rm-bench": rm_bench_rows}
    for name, rows in shapes.items():
        assert [each.name for each in BENCHMARKS.values() if all(map(each.accepts, rows()))] == [name]


def test_a_row_of_another_shape_is_named():
    with pytest.raises(DataError, match=r"rows\.json, row 2.*RewardBench.*my-subset"):
        score("rewardbench", [rewardbench_rows()[0], {**rewardbench_rows()[0], "subset": "my-subset"}])
