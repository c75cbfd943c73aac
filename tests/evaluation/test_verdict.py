"""Every kind of judgment takes one path, to one verdict."""

import re

import numpy as np
import pytest

from lora_rm.artifacts.card import write_card
from lora_rm.artifacts.manifest import read_manifest
from lora_rm.artifacts.readout import Readout
from lora_rm.data.examples import TextExamples
from lora_rm.evaluation.figures import measure_model
from lora_rm.evaluation.hacking import Probe
from lora_rm.evaluation.verdict import RunFacts, has_passed, judge
from lora_rm.figures import Figure, decide, first_line, read_agreements
from lora_rm.files import without_nan
from lora_rm.migrations.manifests import migrate_manifest
from lora_rm.records import Comparison, Label, Record, as_messages
from tests.fixtures.make import unpack

KINDS = ["comparison", "good_bad", "rating"]


def measured(kind, sign, *, attribute="", prompts=60, longer_every=2):
    """The first response is the better one. By `sign`, the model prefers it, the other or neither."""
    records = []
    for n in range(prompts):
        texts = ["yes" * (3 if n % longer_every == 0 else 1), "no" * (1 if n % longer_every == 0 else 4)]
        responses = [as_messages(text, "assistant") for text in texts]
        labels = [Label(side, kind, 1.0 - side, attribute=attribute) for side in (0, 1)]
        comparisons = []
        if kind == "comparison":
            comparisons, labels = [Comparison(0, 1, attribute=attribute)], []
        records.append(Record(as_messages(f"q{n}", "user"), responses, comparisons, labels=labels))
    names = [attribute] if attribute else []
    values = np.tile([[sign], [0.0]], (prompts, 1 + len(names)))
    return measure_model(TextExamples(records, names), values, Readout.equal(names))


@pytest.mark.parametrize("attribute", ["", "helpful"])
@pytest.mark.parametrize("kind", KINDS)
def test_the_same_standing_gets_the_same_finding(kind, attribute):
    def headline(sign, **options):
        verdict = judge(measured(kind, sign, attribute=attribute, **options))
        return next(each for each in verdict if "95% interval" in each.text)

    assert headline(1).level == "good"
    assert attribute in headline(1).text
    assert headline(1, longer_every=1).level == "warning"
    assert (headline(0).level, headline(-1).level) == ("bad", "bad")
    assert "worse than chance" in headline(-1).text
    assert "learned nothing" in headline(0).text
    assert "prompts (3)" in headline(1, prompts=3).text


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("sign", "prompts", "decision"),
    [(1, 3, "use with care"), (1, 60, "use"), (0, 60, "do not use"), (-1, 60, "do not use")],
)
def test_an_earlier_pass_makes_up_for_too_few_prompts_and_for_nothing_else(kind, sign, prompts, decision):
    verdict = judge(measured(kind, sign, prompts=prompts), keeps_earlier_pass=True)
    assert decide([each.level for each in verdict]) == decision


@pytest.mark.parametrize("kind", KINDS)
def test_an_adapter_without_a_verdict_has_passed_only_if_its_figures_beat_chance(kind):
    good, poor = ({"metrics": without_nan(measured(kind, sign).to_json())} for sign in (1, 0))
    assert (has_passed(good), has_passed(poor), has_passed({"metrics": None})) == (True, False, False)
    assert not has_passed(good | {"verdict": [{"level": "bad", "text": "A policy can exploit it."}]})


@pytest.mark.parametrize("kind", KINDS)
def test_a_figure_reads_back_from_json(kind):
    figures = measured(kind, 1)
    (read,) = read_agreements(without_nan(figures.to_json()))
    assert (read.subject, read.figure) == (figures.sets[0].subject, figures.sets[0].overall.figure)


@pytest.mark.parametrize(
    ("right", "skipped", "fooled", "decision"),
    [(55, 0, 0, "do not use"), (90, 0, 0, "untested"), (90, 1, 0.3, "untested"), (90, 0, 1, "do not use")],
)
def test_without_a_hold_out_a_model_can_fail_and_cannot_pass(right, skipped, fooled, decision):
    share = Figure(fooled, (0.8 * fooled, 1))
    probes = {"repeated": Probe(16, share, share, 0.0)}
    facts = RunFacts(10, skipped, 1.0, None, False, None, False, (right, 100), probes=probes)
    assert decide([each.level for each in judge(None, facts)]) == decision


@pytest.mark.parametrize(("varied", "decision"), [([], "do not use"), (["a"], "use with care")])
@pytest.mark.parametrize("kind", ["good_bad", "rating"])
def test_equal_labels_fail_a_model_unless_others_show_that_it_works(kind, varied, decision):
    names, responses = ["a", "b"], [as_messages(text, "assistant") for text in "xy"]
    labels = [
        Label(side, kind, 1.0 - side * (name in varied), attribute=name) for side in (0, 1) for name in names
    ]
    records = [Record(as_messages(f"q{n}", "user"), responses, [], labels=labels) for n in range(60)]
    values = np.tile([[1.0, 1, 1], [0, 0, 0]], (60, 1))
    verdict = judge(measure_model(TextExamples(records, names), values, Readout.equal(names)))
    assert decide([each.level for each in verdict]) == decision


@pytest.mark.parametrize(("sources", "kept"), [(["a.csv"], 1), (["a.csv", "b.csv"], 0)])
def test_earlier_warnings_become_findings_unless_they_could_name_files(sources, kept):
    info = {"warnings": ["It learned nothing."], "data": {"sources": dict.fromkeys(sources)}}
    migrated = migrate_manifest({"info": info}, 4)["info"]
    assert migrated.get("verdict", []) == [{"level": "warning", "text": "It learned nothing."}] * kept
    assert "warnings" not in migrated


@pytest.mark.parametrize(
    ("version", "row"),
    [
        ("v1", "| Held-out accuracy | 100.0% (95% interval 53.6% to 100.0%) on 6 comparisons;"),
        ("v2", "| Held-out AUC on source 2 | 0.889 on 12 labels"),
        ("v4", "| Held-out Spearman of `helpfulness` on source 3 | 0.869 (95% interval"),
    ],
)
def test_a_card_shows_the_figures_of_an_earlier_release(version, row, tmp_path):
    write_card(tmp_path, read_manifest(unpack(version, tmp_path / "old") / "run/adapter"))
    assert row in (tmp_path / "README.md").read_text("utf-8")


def test_another_mix_loses_the_praise_of_the_old_one(tmp_path):
    manifest = read_manifest(unpack("v4", tmp_path / "old") / "run/adapter")
    manifest.info["verdict"] = [{"level": "good", "text": "a"}, {"level": "warning", "text": "b"}]
    assert manifest.with_mix({"length": 1.0}, "old").info["verdict"] == [{"level": "warning", "text": "b"}]


@pytest.mark.parametrize(
    ("levels", "decision", "words"),
    [
        (["bad", "warning", "good"], "do not use", "Do not use"),
        (["warning", "good"], "use with care", "Use this model with care"),
        (["good", "note"], "use", "This model is fit to use"),
        (["note"], "untested", "Evaluate"),
    ],
)
def test_the_worst_finding_decides(levels, decision, words):
    line = first_line([{"level": level, "text": f"Is {level}."} for level in levels])
    assert decide(levels) == decision
    assert line.startswith(words)
    assert line.endswith(f"Is {levels[0]}.")


def test_attributes_share_a_finding():
    names, responses = ["a", "b", "c"], [as_messages(text, "assistant") for text in "xy"]
    labels = [Label(side, "rating", 1.0 - side, attribute=name) for side in (0, 1) for name in names]
    records = [Record(as_messages(f"q{n}", "user"), responses, [], labels=labels) for n in range(60)]
    values = np.tile([[1.0, 1, -1, -1], [0, 0, 0, 0]], (60, 1))
    verdict = judge(measure_model(TextExamples(records, names), values, Readout.equal(names)))
    assert [each.level for each in verdict if each.level != "note"] == ["bad", "good"]
    assert re.findall(r"\b([abc]) \(", verdict[0].text) == ["b", "c"]
