"""Reading what `label` wrote."""

import numpy as np
import pytest

import lora_rm
from lora_rm.config.loading import load_config
from lora_rm.data.examples import TextExamples
from lora_rm.data.reading import read_records
from lora_rm.data.report import ReadReport
from lora_rm.data.run_columns import with_criteria
from lora_rm.data.splits import divide


def judged(number, label, confidence=None, /, **own):
    texts = own if {"responses", "response_a"} & own.keys() else {"response": f"Reply {number}", **own}
    added = {"judge_label": label, "judge_confidence": confidence, "judge_model": "big-1"}
    return {"prompt": f"Question {number}?", **texts, **added}


def read(*sources, **settings):
    data = with_criteria(load_config(None, {"data.train": list(sources), **settings}).data)
    records = [each for source in data.train for each in read_records(source, data, ReadReport())]
    return TextExamples(records, data.attributes()), data


def test_labels_are_soft_and_people_overrule_the_judge_however_late_they_come():
    rows = [judged(n, "good", 0.9) for n in range(120)] + [judged(120, "bad", 0.8), judged(121, None)]
    examples, _ = read([*rows, judged(122, "good", 0.99, label=False)])
    assert list(examples.value[-3:]) == pytest.approx([0.9, 0.2, 0])
    assert list(examples.is_model_labelled[-3:]) == [True, True, False]
    assert examples.judges() == {"big-1": 121}


def test_soft_labels_of_one_prompt_are_compared_only_across_the_classes_and_softly():
    said = [("good", 0.9), ("good", 0.8), ("bad", 0.8)]
    examples, _ = read([judged(0, *each, response=f"Reply {n}") for n, each in enumerate(said)])
    assert examples.pairs().sides.T.tolist() == [[0, 2], [1, 2]]
    assert list(examples.labels().implied_comparisons().value) == pytest.approx([0.72 / 0.74, 0.64 / 0.68])


def test_beside_ratings_a_judge_spans_their_range():
    rows = [judged(0, "good", 0.75), judged(1, "good", rating=1), judged(2, "bad", rating=5)]
    assert list(read(rows)[0].value) == [4, 1, 5]


def test_comparisons_and_criteria():
    tone = {"judge_label.tone": "A=B", "judge_confidence.tone": 0.5}
    examples, data = read([judged(0, "B>A; a > c", [0.8, 0.5], responses=["x", "y", "z"]) | tone])
    found = [(c.chosen, c.rejected, c.probability, c.attribute) for c in examples.records[0].comparisons]
    assert found == [(1, 0, 0.8, ""), (0, 2, 1, ""), (0, 1, 0.5, "tone")]
    assert data.attributes() == ["tone"]


@pytest.mark.parametrize(("label", "confidence"), [("A>C", 1), ("good", 1), ("A>B", 0.2), ("A>B", [1, 1])])
def test_a_wrong_correction_is_refused(label, confidence):
    with pytest.raises(lora_rm.DataError, match="judge_"):
        read([judged(0, label, confidence, responses=["x", "y"])])


@pytest.mark.parametrize(("people", "held", "by_judge"), [(100, 40, 0), (40, 20, 0), (3, 30, 28)])
def test_a_run_is_judged_on_people_s_labels_if_there_are_enough(people, held, by_judge):
    rows = [judged(n, "A>B", response_a="x", response_b=f"y{n}", winner=None) for n in range(300 + people)]
    for row in rows[300:]:
        row["winner"] = "B"
    examples, data = read(rows)
    split = divide(examples, data, seed=0)
    assert split.is_held.sum() == held
    assert np.sum(split.is_held & examples.is_model_labelled) >= by_judge
    assert by_judge or split.is_trained[examples.is_model_labelled].all()


def test_a_list_of_mistakes_keeps_the_judge_s_rows_and_takes_a_correction():
    listed = {"model": "run", "source": "out.csv", "row": 2, "reward_gap": -1, "chosen_reward": 0}
    listed |= {"rejected_reward": 1, "chosen": "x", "rejected": "y"}
    listed |= {"label_prefers": "response_a", "model_prefers": "response_b"}
    own = {"response_a": "x", "response_b": "y", "prompt column": "Question 0?"}
    rows = [listed | judged(0, label, 0.9, **own, winner=None) for label in ("A>B", "B>A")]
    examples, _ = read(rows)
    assert list(examples.value) == pytest.approx([0.9, 0.1])
    assert examples.judges() == {"big-1": 2}
