"""An update keeps the earlier model's scale, and says whether it got worse on the earlier hold-out."""

import shutil

import numpy as np
import pytest
import torch
from scipy.special import logit
from transformers import AutoModelForSequenceClassification

import lora_rm
from lora_rm.artifacts.holdout import read_holdout
from lora_rm.artifacts.manifest import read_manifest
from lora_rm.artifacts.readout import Readout, Scale
from lora_rm.data.examples import TextExamples
from lora_rm.figures import decide
from lora_rm.records import Comparison, Record, as_messages
from lora_rm.training.anchor import Anchor, _compared, for_moved_outputs, with_kept_scales
from lora_rm.training.origin import read_origin
from tests.tiny import PAIRS, make_backbone
from tests.training.helpers import ATTRIBUTES, FLIPPED, THUMBS, crash, fit, rated, reworded, run

pytestmark = pytest.mark.usefixtures("no_report")
HARD = {"train.max_steps": 12, "train.learning_rate": 3e-3, "train.best_by": "last", "data.eval": []}
SMALL = {"train.max_steps": 1, "train.epochs": 1, "train.hardening": False}


def scale(attribute, offset, slope):
    return Scale(source="old", attribute=attribute, kind="rating", offset=offset, slope=slope)


RUBRIC = Readout(
    attributes=["a", "b"],
    mix={"a": 0.7, "b": -0.2},
    scales=[scale("", 3, 0.5), scale("a", 2, 1.5), scale("b", 40, 9)],
)
OUTPUTS = np.random.default_rng(0).normal(size=(200, 2))


def in_units(readout, outputs):
    offsets, slopes = np.transpose([readout.line_of(name) for name in ("", *readout.attributes)])
    return offsets + slopes * readout.values(outputs)


def test_moving_the_outputs_moves_the_reward_and_no_prediction():
    shifts = np.array([0.4, -2.0])
    moved = for_moved_outputs(RUBRIC, 0.25, shifts)
    assert moved.coefficients() == pytest.approx(RUBRIC.coefficients())
    assert in_units(moved, 0.25 * OUTPUTS + shifts) == pytest.approx(in_units(RUBRIC, OUTPUTS))


def test_kept_scales_follow_each_output_and_leave_the_reward_as_it_was_trained():
    now = OUTPUTS * [3, 0.5] + [1, -4]
    kept = with_kept_scales(RUBRIC, RUBRIC, RUBRIC.values(OUTPUTS), RUBRIC.values(now))
    assert kept.coefficients() == pytest.approx(RUBRIC.coefficients())
    before, after = in_units(RUBRIC, OUTPUTS), in_units(kept, now)
    assert after[:, 1:] == pytest.approx(before[:, 1:], abs=0.01)
    assert (after[:, 0].mean(), after[:, 0].std()) == pytest.approx(
        (before[:, 0].mean(), before[:, 0].std()), 1e-3
    )


@pytest.mark.parametrize(("right", "holds_up"), [(10, True), (5, False)])
def test_chance_does_not_hold_up_though_few_pairs_cannot_show_it_to_be_worse(right, holds_up):
    def record(n):
        responses = [as_messages(f"{side} {n}", "assistant") for side in ("Yes", "No")]
        return Record(as_messages(f"Question {n}", "user"), responses, [Comparison(0, 1)])

    before = np.tile([1.0, -1.0], 10)[:, None]
    now = np.where(np.arange(20)[:, None] < 2 * right, before, -before)
    pairs = TextExamples(list(map(record, range(10))))
    anchor = Anchor(rows=[], is_hold_out=True, was_trained_on=False, is_same_reward=True)
    [found], verdict = _compared(anchor, pairs, before, now, Readout())
    assert ("not clearly worse" in found.text, verdict) == (True, holds_up)


def test_a_scale_that_the_update_fitted_is_left_alone():
    assert (
        with_kept_scales(RUBRIC, Readout(), np.zeros((200, 3)), RUBRIC.values(OUTPUTS)).scales
        == RUBRIC.scales
    )


def test_responses_that_are_all_alike_shift_a_kept_scale_and_do_not_stretch_it():
    kept = Readout(scales=[scale("", 0, 1)])
    assert with_kept_scales(kept, kept, np.full((9, 1), 2.0), np.full((9, 1), 3.0)).line_of("") == (-1, 1)


def update(earlier, folder, data, settings=None):
    return lora_rm.train(
        data=data, output=folder, settings={"train.start_from": earlier} | HARD | (settings or {})
    )


def scored(model, records, key="reward"):
    scorer = lora_rm.load(model)
    return np.array([each[key] for r in records for each in scorer.details(r.prompt, r.responses)])


def moments(values):
    return [*np.ravel(values.mean(0)), *np.ravel(values.std(0))]


def finding(result):
    (found,) = [
        each
        for each in result.summary["verdict"]
        if "earlier" in each["text"] and "model passed" not in each["text"]
    ]
    return found


@pytest.fixture(scope="module")
def first(backbone, tmp_path_factory):
    """With a probability and a rating, and a hold-out of 24 pairs."""
    folder = tmp_path_factory.mktemp("first")
    return run(backbone, [THUMBS, rated(4, 2)], folder, {"train.max_steps": 1}, eval_data=reworded(PAIRS))


@pytest.fixture(scope="module")
def held_out(first):
    return list(read_holdout(first.folder / "holdout.jsonl"))


@pytest.fixture(scope="module")
def second(first, tmp_path_factory):
    return update(first, tmp_path_factory.mktemp("second"), PAIRS)


@pytest.mark.slow
@pytest.mark.parametrize("key", ["reward", "probability", "rating"])
def test_an_update_keeps_the_scale_of_the_earlier_hold_out(first, second, held_out, key):
    before, after = (scored(each, held_out, key) for each in (first, second))
    if key == "probability":
        before, after = logit(before), logit(after)
    assert moments(after) == pytest.approx(moments(before), abs=0.05 * before.std())
    assert np.abs(after - before).max() > 0.2 * before.std()
    threshold = before.mean()
    assert (after > threshold).sum() == pytest.approx((before > threshold).sum(), abs=3)


@pytest.mark.slow
def test_plain_transformers_has_the_scale_too(first, second, held_out, tmp_path):
    lora_rm.merge_adapters(second, tmp_path / "merged", settings={"model.dtype": "float32"})
    plain = AutoModelForSequenceClassification.from_pretrained(tmp_path / "merged")
    conversations = [each for record in held_out for each in record.conversations()]
    sequences = lora_rm.load(second).models[0].encoder.encode(conversations)
    with torch.no_grad():
        rewards = np.array([plain(torch.tensor(each.ids)[None].long()).logits.item() for each in sequences])
    before = scored(first, held_out)
    assert moments(rewards) == pytest.approx(moments(before), abs=0.05 * before.std())


@pytest.mark.slow
def test_the_normalisation_stays_and_the_verdict_finds_no_loss(first, second):
    before, after = read_manifest(first.adapter), read_manifest(second.adapter)
    for name in ("reward_mean", "reward_std", "temperature"):
        assert getattr(after, name) == getattr(before, name) is not None
    assert finding(second)["level"] == "note"
    assert all(word in finding(second)["text"] for word in ("hold-out", "accuracy"))


@pytest.mark.slow
def test_hardening_a_cross_validated_run_claims_no_fit_and_no_hold_out(
    backbone, pairs_file, tmp_path, caplog
):
    first = fit(backbone, pairs_file, tmp_path / "first", {"train.hardening": False})
    caplog.clear()
    caplog.set_level("INFO", "lora_rm")
    result = lora_rm.train(
        output=tmp_path / "second", settings={"train.start_from": first, "train.epochs": 0}
    )
    (announced,) = [each for each in caplog.messages if "train.epochs" in each]
    assert "hardened" in announced and "fitted" not in announced
    assert "trained on" in finding(result)["text"] and "hold-out" not in finding(result)["text"]


@pytest.mark.slow
def test_a_later_update_that_unlearns_is_found_out_on_the_first_hold_out(second, held_out, tmp_path):
    third = update(second, tmp_path, FLIPPED, {"train.max_steps": 24})
    assert finding(third)["level"] == "warning"
    anchor = read_origin(tmp_path).anchor
    assert {repr(each.prompt) for each in held_out} <= {repr(each.prompt) for each in anchor.records()}


def said(numbers, chosen="Yes!", rejected="Nope"):
    return [{"prompt": f"Say {n}.", "chosen": chosen, "rejected": rejected} for n in numbers]


def decision(result):
    return decide([each["level"] for each in result.summary["verdict"]])


@pytest.fixture
def no_probes(monkeypatch):
    """They fool any tiny model, which would decide every verdict."""
    monkeypatch.setattr("lora_rm.evaluation.examination.run_probes", lambda *arguments: {})


@pytest.mark.slow
@pytest.mark.usefixtures("no_probes")
@pytest.mark.parametrize(
    ("prompts", "test", "expected"),
    [
        pytest.param(40, None, "use with care", id="cross-validated"),
        pytest.param(4, None, "do not use", id="cross-validated and too few"),
        pytest.param(40, said(range(40, 70)), "use with care", id="held out"),
        pytest.param(40, said(range(40, 70), "Nope", "Yes!"), "do not use", id="reversed"),
    ],
)
def test_a_small_update_stands_on_an_earlier_run_that_passed(backbone, tmp_path, prompts, test, expected):
    settings = {"train.hardening": False} | ({"train.epochs": 0} if test else {})
    first = fit(backbone, said(range(prompts)), tmp_path / "first", settings, eval_data=test)
    assert (first.summary["data"]["cross_validated"], decision(first)) == (test is None, expected)
    second = update(first, tmp_path / "second", said(range(100, 140)), SMALL)
    assert decision(second) == lora_rm.evaluate(second.folder, probes=0)["decision"] == expected
    assert "too few prompts (4)" in second.summary["verdict"][0]["text"]
    assert ("only what it remembers" in finding(second)["text"]) == (test is None)
    assert lora_rm.evaluate(second.folder, said(range(200, 203)), probes=0)["decision"] == "do not use"
    assert decision(update(second, tmp_path / "third", said(range(300, 340)), SMALL)) == expected


@pytest.mark.slow
@pytest.mark.usefixtures("no_probes")
def test_a_small_update_that_got_worse_cannot_stand_on_the_earlier_run(backbone, tmp_path):
    first = fit(backbone, said(range(40)), tmp_path / "first", {"train.hardening": False})
    second = update(first, tmp_path / "second", said(range(100, 200)), SMALL)
    reversed_labels = said(range(300, 340), "Nope", "Yes!")
    third = update(second, tmp_path / "third", reversed_labels, SMALL | {"train.max_steps": 24})
    assert (decision(second), decision(third)) == ("use with care", "do not use")
    assert "got worse" in finding(third)["text"]
    assert "too few prompts to tell" in third.summary["verdict"][0]["text"]
    assert len(read_origin(third.folder).anchor.rows) == 40 + 10


@pytest.mark.slow
def test_the_adapter_of_a_run_that_was_killed_has_the_scale_too(backbone, first, held_out, tmp_path):
    crash(backbone, PAIRS, tmp_path, {"train.start_from": first, "train.save_every": 8} | HARD, step=9)
    before, after = (scored(each, held_out) for each in (first, tmp_path))
    assert moments(after) == pytest.approx(moments(before), abs=0.05 * before.std())
    assert np.abs(after - before).max() > 0.2 * before.std()


@pytest.mark.slow
def test_an_adapter_without_its_run_keeps_the_scale_of_the_new_responses(first, tmp_path):
    alone = shutil.copytree(first.adapter, tmp_path / "alone")
    result = update(alone, tmp_path / "run", PAIRS, {"data.eval_fraction": 0})
    records = read_origin(result.folder).anchor.records()
    before, after = (scored(each, records) for each in (alone, result))
    assert len(before) == 2 * len(PAIRS)
    assert moments(after) == pytest.approx(moments(before), abs=0.05 * before.std())
    assert "no earlier hold-out" in finding(result)["text"]


@pytest.mark.slow
def test_pairs_keep_the_units_of_attributes_under_a_head_with_a_bias(tmp_path):
    encoder = make_backbone(tmp_path / "encoder", "bert")
    settings = {"data.columns.attributes": ["right", "long"], "train.best_by": "last"}
    first = run(encoder, ATTRIBUTES, tmp_path / "first", settings)
    second = update(first, tmp_path / "second", [ATTRIBUTES[:8], PAIRS])
    records = read_origin(second.folder).anchor.records()
    assert moments(scored(second, records)) == pytest.approx(moments(scored(first, records)), abs=0.02)
    before, after = (
        np.array([list(row.values()) for row in scored(each, records, "attributes")])
        for each in (first, second)
    )
    assert moments(after) == pytest.approx(moments(before), rel=0.1, abs=0.01)
