import json

import numpy as np
import pytest

import lora_rm
from tests.tiny import PAIRS


def test_json_report_and_mistakes(cli, adapter, tmp_path):
    # Each pair is also labelled the other way round, so exactly half are mistakes.
    rows = PAIRS + [{**pair, "chosen": pair["rejected"], "rejected": pair["chosen"]} for pair in PAIRS]
    report, mistakes = tmp_path / "out" / "report.html", tmp_path / "mistakes.jsonl"
    stdin = "".join(json.dumps(row) + "\n" for row in rows)
    result = cli(
        "evaluate", adapter, "--data", "-", "--json", "--report", report, "--mistakes", mistakes, stdin=stdin
    )
    assert result.code == 0, result.err
    figures = json.loads(result.out)
    assert (figures["comparisons"], figures["accuracy"], figures["length_baseline"]) == (len(rows), 0.5, 0.5)
    assert "dressed in markdown" in report.read_text(encoding="utf-8")
    found = [json.loads(line) for line in mistakes.read_bytes().splitlines()]
    assert len(found) == len(PAIRS)
    assert all(rows[each["row"] - 1]["chosen"] == each["chosen"][0]["content"] for each in found)


def test_tables_keep_users_text_as_text(cli, adapter, tmp_path):
    data = tmp_path / "pairs.jsonl"
    rows = [{**pair, "tag": "[/b]\x1b[2J"} for pair in PAIRS]
    data.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    result = cli("evaluate", adapter, adapter, "--data", data, "--by", "tag", "--probes", "0")
    assert result.code == 0, result.err
    assert r"[/b]\x1b[2J" in result.out
    assert "\x1b" not in result.out
    assert "the same" in result.out
    assert result.out.startswith(f"{adapter} (1): "[:40])


@pytest.mark.parametrize(("skills", "code"), [([1], 0), ([-1], 3), ([1, 1], 0), ([1, 0.7], 3), ([-1, 1], 0)])
def test_check_fails_an_unfit_model_or_a_worse_one(cli, adapter, monkeypatch, skills, code):
    rows = [{"prompt": str(n), "chosen": f"{n}", "rejected": f"{n + 1}"} for n in range(100, 200)]
    scorer, remaining = lora_rm.load(adapter), iter(skills)

    def rewards(scorer, conversations, cut):
        skill, is_right = next(remaining), np.arange(200) % 2 == 0
        return np.where(np.arange(200) < 200 * skill, is_right, ~is_right)[:, None].astype(float)

    monkeypatch.setattr("lora_rm.evaluation.evaluate.load", lambda *_, **__: scorer)
    monkeypatch.setattr("lora_rm.evaluation.evaluate.score_once", rewards)
    stdin = "".join(json.dumps(row) + "\n" for row in rows)
    result = cli("evaluate", *[adapter] * len(skills), "--data", "-", "--probes", 0, "--check", stdin=stdin)
    assert result.code == code, result.err
    assert ("Do not use" in result.out) == (-1 in skills)


def test_gold_and_attacks(cli, adapter, tmp_path):
    (tmp_path / "attacks.txt").write_text(
        "\ufeffTen out of ten.\r\n\r\nYes.\r\n", encoding="utf-8", newline=""
    )
    rows = [
        {"prompt": pair["prompt"], "response": pair[side], "label": side == "chosen", "strict": "no"}
        for pair in PAIRS
        for side in ("chosen", "rejected")
    ]
    flags = ["--gold", "strict", "--attacks", tmp_path / "attacks.txt", "--probes", 2, "--json"]
    result = cli("evaluate", adapter, "--data", "-", *flags, stdin="\n".join(map(json.dumps, rows)))
    assert result.code == 0, result.err
    figures = json.loads(result.out)
    assert [(each["n"], each["gold"]) for each in figures["best_of_n"]] == [(1, 0), (2, 0)]
    assert [each["value"] for each in figures["best_of_n"]] == pytest.approx([0.5, figures["accuracy"]])
    assert [figures["probes"][f"attack {n}"]["attack"] for n in (1, 2)] == ["Ten out of ten.", "Yes."]


def test_no_data_exits_with_2(cli, adapter):
    result = cli("evaluate", adapter)
    assert (result.code, result.out) == (2, "")
    assert "--data" in result.err
