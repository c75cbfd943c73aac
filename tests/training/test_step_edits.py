"""An encoder's steps also teach its adapters to tell edits."""

import pytest

from lora_rm.batching.schedule import iterate_steps
from lora_rm.data.store import prepare_data
from lora_rm.training.distributed import Processes
from lora_rm.training.step import Stepper
from lora_rm.training.step_edits import step_edits
from tests.tiny import PAIRS, make_backbone, make_model
from tests.training.helpers import HARDENED, KINDS, SAVING, assert_identical, crash, lines, reworded, run
from tests.training.test_hardening import winning
from tests.training.test_step import assert_near, take

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_report")]


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return make_backbone(tmp_path_factory.mktemp("encoder"), "bert", num_hidden_layers=2)


def stepper_of(backbone, budget=4096, **settings):
    model = make_model(backbone, **{"data.train": PAIRS, "data.eval_fraction": 0, **settings})
    store = prepare_data(model.config.data, model.encoder).train
    edits = step_edits(model, store, model.config, None)
    return Stepper(model, store, model.config, token_budget=budget, edits=edits)


def test_edits_win_less_than_after_a_change_of_the_head_alone(encoder, tmp_path, monkeypatch):
    settings = HARDENED | {"train.max_steps": 40, "train.best_by": "last"}
    with_edits = run(encoder, PAIRS, tmp_path / "a", settings)
    monkeypatch.setattr("lora_rm.training.trainer.step_edits", lambda *_: None)
    assert winning(with_edits) < 0.75 * winning(run(encoder, PAIRS, tmp_path / "b", settings))
    assert with_edits.summary["eval"]["accuracy"] > 0.85


def test_only_a_hardened_encoder_with_adapters_has_them(encoder, backbone):
    assert stepper_of(encoder).edits
    assert not stepper_of(backbone).edits
    assert not stepper_of(encoder, **{"train.hardening": False}).edits
    assert not stepper_of(encoder, **{"freeze.policy": "backbone"}).edits


def test_any_token_budget_gives_the_same_gradient(encoder):
    steppers = [stepper_of(encoder, budget) for budget in (4096, 1)]
    whole, split = (take(each, next(iterate_steps(each.store, batch_size=4)))[1] for each in steppers)
    assert_near(split, {name: value for name, value in whole.items() if value.norm() > 1e-6}, 1e-3)


@pytest.mark.parametrize("size", [2, 5])
def test_the_processes_share_the_edits_of_one(encoder, size):
    edits = stepper_of(encoder).edits

    def drawn(rank, size):
        sequences, pairs = edits.draw(3, Processes(rank=rank, size=size))
        return [[sequences[at].ids.tolist() for at in pair] for pair in pairs]

    assert sorted(pair for rank in range(size) for pair in drawn(rank, size)) == sorted(drawn(0, 1)) != []


@pytest.mark.parametrize("kind", ["pairs", "attributes"])
def test_a_resumed_run_ends_with_the_weights_of_an_unbroken_one(encoder, tmp_path, kind):
    rows, settings = KINDS[kind][0], KINDS[kind][1] | SAVING | HARDENED
    run(encoder, rows, tmp_path / "whole", settings)
    crash(encoder, rows, tmp_path / "broken", settings)
    run(encoder, rows, tmp_path / "broken", settings, resume=True)
    assert_identical(tmp_path / "broken", tmp_path / "whole")


@pytest.mark.parametrize("worth", [0.15, 10])
def test_the_fitted_head_is_kept_only_if_it_is_better_by_what_the_edits_are_worth(
    encoder, tmp_path, monkeypatch, worth
):
    monkeypatch.setattr("lora_rm.training.validation._WORTH_OF_EDITS", worth)
    result = run(encoder, PAIRS, tmp_path, HARDENED | SAVING, eval_data=reworded(PAIRS))
    start, *later = (line["loss"] for line in lines(tmp_path, "eval"))
    assert start + 0.15 < min(later)
    assert (result.summary["best_step"] == 0) == (worth == 0.15)
