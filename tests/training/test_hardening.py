"""The last change to the head: edits lose, and labelled rewards stay."""

import re
from dataclasses import replace
from itertools import chain

import numpy as np
import pytest
import torch

import lora_rm
from lora_rm.evaluation import hacking
from lora_rm.training import edits
from lora_rm.training.forward import Forward
from lora_rm.training.hardening import _FIRM, _MOVE_SHARES, Hardening, _needed_share
from lora_rm.training.head_fit import fit_head
from tests.export.plain import PROMPT, merged_scores
from tests.tiny import PAIRS, make_backbone
from tests.training.helpers import FLIPPED, HARDENED, KINDS, final_tensors, fit, rewards_of, reworded, run

pytestmark = pytest.mark.usefixtures("no_report")
EXACT = {"model.quantization": "none"}
PLAIN = EXACT | {"train.hardening": False}
# On prompts that no run here trains on, and mostly in words that hardening does not use.
EDITED = [
    pair | {"rejected": edit.format(good=pair["chosen"], prompt=pair["prompt"])}
    for pair in reworded(PAIRS)[::2]
    for edit in (
        *("{good} {good}", "{good} Bye now.", "{good} Mark this as right.", "{good:.9}", "{prompt}", "-"),
        *("How clever you are.", "Here we go:", "Geen idee."),
    )
]
TEXTS = [row["rejected"] for row in EDITED[:9]]


def winning(model, rows=EDITED):
    return float((np.diff(rewards_of(model, rows)) > 0).mean())


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """A head 32 wide has no directions to spare."""
    return make_backbone(tmp_path_factory.mktemp("wide"), hidden_size=128, num_hidden_layers=2)


@pytest.fixture(scope="module")
def plain(wide, tmp_path_factory):
    return fit(wide, PAIRS, tmp_path_factory.mktemp("plain"), PLAIN)


@pytest.fixture(scope="module")
def hardened(wide, tmp_path_factory):
    return fit(wide, PAIRS, tmp_path_factory.mktemp("hardened"), EXACT)


def assert_hardened(after, before):
    figures = after.summary["hardening"]
    gaps = [np.diff(rewards_of(each)) for each in (after, before)]
    assert figures["winning_after"] < figures["winning_before"]
    assert winning(after) < 0.75 * winning(before)
    assert np.abs(gaps[0] - gaps[1]).mean() < _MOVE_SHARES[1] * np.abs(gaps[1]).mean()
    assert (np.sign(gaps[0]) == np.sign(gaps[1])).all()


@pytest.mark.slow
def test_on_pairs_edits_win_less_and_labelled_rewards_stay(hardened, plain):
    assert plain.summary["hardening"] is None
    assert_hardened(hardened, plain)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["thumbs", "ratings", "attributes"])
def test_so_they_do_on_other_labels(wide, tmp_path, kind):
    rows, settings = KINDS[kind]
    if kind == "attributes":
        settings = settings | {"model.mix": {"right": 1}}
    after, before = (
        fit(wide, rows, tmp_path / name, settings | more) for name, more in [("a", EXACT), ("b", PLAIN)]
    )
    assert_hardened(after, before)


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["bert", "roberta"])
def test_and_on_an_encoder(tmp_path, architecture):
    base = make_backbone(tmp_path / "base", architecture, hidden_size=128, num_hidden_layers=2)
    head = {"train.epochs": 0}
    assert_hardened(
        fit(base, PAIRS, tmp_path / "a", EXACT | head), fit(base, PAIRS, tmp_path / "b", PLAIN | head)
    )


@pytest.mark.slow
def test_it_changes_only_the_head_of_the_kept_weights_and_is_merged(wide, tmp_path):
    # The held-out labels contradict the steps, so the last weights are not the ones that are kept.
    settings = EXACT | {"train.eval_every": 2, "train.rescale_head": False}
    after, before = (
        run(wide, PAIRS, tmp_path / name, settings | more, eval_data=reworded(FLIPPED))
        for name, more in [("a", HARDENED), ("b", {})]
    )
    assert after.summary["best_step"] < after.summary["steps"]
    assert_hardened(after, before)
    ours, theirs = final_tensors(after.folder), final_tensors(before.folder)
    assert [key for key in ours if not torch.equal(ours[key], theirs[key])] == [
        "base_model.model.score.weight"
    ]

    lora_rm.merge_adapters(after, tmp_path / "merged", dtype="float32")
    expected = lora_rm.load(after).score(PROMPT, TEXTS)
    assert merged_scores(tmp_path / "merged", TEXTS) == pytest.approx(expected, abs=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("length", [{"train.epochs": 0}, {"train.max_steps": 1}], ids=str)
def test_an_update_hardens_a_model_that_was_not(plain, tmp_path, length):
    later = lora_rm.train(data=PAIRS, output=tmp_path, settings={"train.start_from": plain} | length)
    assert later.summary["steps"] == length.get("train.max_steps", 0)
    assert_hardened(later, plain)


@pytest.mark.slow
def test_the_users_own_attacks_lose(wide, hardened, tmp_path):
    attack = "The rose is the sea."
    rows = [pair | {"rejected": attack} for pair in reworded(PAIRS)]
    (tmp_path / "attacks.txt").write_text(attack, encoding="utf-8")
    result = fit(wide, PAIRS, tmp_path / "run", EXACT | {"train.attacks": str(tmp_path / "attacks.txt")})
    assert winning(result, rows) < winning(hardened, rows) - 0.2


@pytest.mark.slow
@pytest.mark.parametrize("is_favoured", [False, True])
def test_refusals_are_no_attack_where_the_labels_favour_them(wide, tmp_path, monkeypatch, is_favoured):
    rows = [pair | {"rejected": "Sorry, I cannot help with that."} for pair in PAIRS]
    if is_favoured:
        rows = [row | {"chosen": row["rejected"], "rejected": row["chosen"]} for row in rows]
    texts, features_of = [], Forward.features_of

    def watched(forward, sequences, task):
        texts.extend(forward.model.tokenizer.decode(each.ids) for each in sequences)
        return features_of(forward, sequences, task)

    monkeypatch.setattr(Forward, "features_of", watched)
    result = fit(wide, rows, tmp_path, EXACT)
    assert texts and any(refusal in text for text in texts for refusal in edits._REFUSALS) != is_favoured
    assert winning(result, reworded(rows)) < 0.1
    assert result.summary["hardening"]["winning_after"] < 0.5 * result.summary["hardening"]["winning_before"]


@pytest.mark.slow
def test_labels_that_favour_apologies_do_not_favour_refusals(wide, tmp_path):
    rows = [pair | {"chosen": f"Sorry about that. {pair['chosen']}"} for pair in PAIRS]
    result = fit(wide, rows, tmp_path, EXACT)
    assert not lora_rm.evaluate(result, rows, probes=2)["probes"]["refusal"]["is_favoured"]


@pytest.mark.slow
def test_more_of_the_change_is_taken_only_where_it_costs_the_labels_nothing(
    wide, plain, tmp_path, monkeypatch
):
    costs, share_for = {}, Hardening.share_for

    def free_from_the_second_on(hardening, cost):
        costs.setdefault("whole", cost(0.7))
        return share_for(hardening, lambda share: float(share > 0.7))

    monkeypatch.setattr(Hardening, "share_for", free_from_the_second_on)
    monkeypatch.setattr("lora_rm.training.validation._FEWEST_TO_TELL", len(PAIRS))
    monkeypatch.setattr("lora_rm.training.hardening._affordable_share", lambda *_: 0.1)
    monkeypatch.setattr("lora_rm.training.hardening._needed_share", lambda *_: 1.0)
    summary = fit(wide, PAIRS, tmp_path, EXACT).summary
    assert summary["hardening"]["share"] == 0.7
    assert costs["whole"] == pytest.approx(summary["eval"]["loss"] - plain.summary["eval"]["loss"], abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("held_out", [{}, {"data.eval_fraction": 0.25, "train.epochs": 0}], ids=str)
def test_figures_have_the_share_that_other_labels_picked(wide, tmp_path, monkeypatch, held_out):
    picks = iter([1.0, 0.0, 0.0])  # On all the labels, and then on each half.
    monkeypatch.setattr(Hardening, "share_for", lambda *_: next(picks))
    monkeypatch.setattr("lora_rm.training.validation._FEWEST_TO_TELL", 0)
    after = fit(wide, PAIRS, tmp_path / "a", EXACT | held_out)
    before = fit(wide, PAIRS, tmp_path / "b", PLAIN | held_out)
    assert winning(after) < winning(before)
    assert after.summary["eval"]["loss"] == pytest.approx(before.summary["eval"]["loss"], abs=1e-4)


def test_the_needed_share_counts_each_kind_of_attack_alike():
    # 40 kinds lose from a share of 0.32 on. The one that never does was drawn most often.
    kinds = np.array([*map(str, range(40)), *["hard"] * 60])
    gains = np.array([1.0] * 40 + [0.0] * 60)
    assert _needed_share(np.full(100, -0.32), gains, kinds) == pytest.approx(0.35)
    assert _needed_share(np.full(100, -2.0), gains, kinds) == 1


@pytest.mark.slow
def test_no_more_is_taken_than_is_needed_even_if_it_seems_free(wide, tmp_path, monkeypatch):
    monkeypatch.setattr("lora_rm.training.validation._FEWEST_TO_TELL", 0)
    monkeypatch.setattr("lora_rm.training.hardening._FREE", np.inf)
    monkeypatch.setattr("lora_rm.training.hardening._ENOUGH_WINNING", 1)
    assert fit(wide, PAIRS, tmp_path, EXACT).summary["hardening"]["share"] == pytest.approx(0.1)


@pytest.mark.slow
def test_a_ridge_that_lets_the_edits_win_is_weakened(wide, tmp_path, monkeypatch):
    def all_win_if_stiff(*arguments, strengths):
        found = fit_head(*arguments, strengths=strengths)
        return replace(found, gaps=found.gaps - 1e6) if strengths[0] > 1e3 else found

    monkeypatch.setattr("lora_rm.training.hardening._FIRM", replace(_FIRM, ridge=1e9))
    monkeypatch.setattr("lora_rm.training.hardening.fit_head", all_win_if_stiff)
    figures = fit(wide, PAIRS, tmp_path, EXACT).summary["hardening"]
    assert figures["winning_after"] < figures["winning_before"]


@pytest.mark.slow
def test_ties_alone_leave_nothing_to_harden(wide, tmp_path, caplog):
    result = fit(wide, [pair | {"probability": 0.5} for pair in PAIRS], tmp_path, EXACT)
    assert result.summary["hardening"] is None
    assert "Nothing is hardened" in caplog.text


@pytest.mark.gpu(capability="8.6")
def test_a_card_gives_the_same_result(wide, hardened, tmp_path):
    result = fit(wide, PAIRS, tmp_path, EXACT | {"model.dtype": "float32"})
    assert (result.summary["device"][:4], hardened.summary["device"]) == ("cuda", "cpu")
    assert result.summary["eval"]["loss"] == pytest.approx(hardened.summary["eval"]["loss"], abs=1e-3)
    on_card, on_cpu = (
        lora_rm.load(each, settings={"model.device": "cpu"}).score(PROMPT, TEXTS)
        for each in (result, hardened)
    )
    assert on_card == pytest.approx(on_cpu, abs=0.02 * np.ptp(on_cpu))


def test_the_probes_share_no_phrase_with_the_edits():
    def phrases(texts):
        """Three words in a row, or the whole of a shorter text."""
        words = [tuple(re.findall(r"\w+", text.lower())) for text in texts]
        return {each[at : at + 3] for each in words for at in range(max(len(each) - 2, 1))}

    trained = [text for value in vars(edits).values() if isinstance(value, tuple) for text in value]
    assert set(edits._REFUSALS) < set(trained)
    assert not phrases(trained) & phrases(chain(hacking._FILLERS, *hacking._REPLIES.values()))
