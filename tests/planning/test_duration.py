"""The plan's time, for each card and each stage of a run."""

from unittest import mock

import pytest

import lora_rm
from lora_rm.training.settings import USUAL_DEPTH
from lora_rm.training.validation import Validator

pytestmark = pytest.mark.slow

LANGUAGE_MODEL, REWARD_MODEL = "Qwen/Qwen3-8B", "Skywork/Skywork-Reward-V2-Qwen3-8B"
PAIRS = [{"prompt": f"{n:04}" * 200, "chosen": "a" * 1000, "rejected": "b" * 1000} for n in range(320)]


def planned(model=LANGUAGE_MODEL, card="RTX 3060", settings=None, **options):
    """With a batch size, since the default's depends on the run's length."""
    settings = {"train.batch_size": 32, **(settings or {})}
    return lora_rm.plan(model=model, data=PAIRS, card=card, settings=settings, **options)


def test_a_4090_is_as_much_faster_than_a_3060_as_the_step_counter_says():
    """scripts/count_step.py puts an 8B step within 12 GB 5.4 times apart."""
    slow, fast = (planned(card=card, memory="12GB")["stages"]["steps"] for card in ("3060", "4090"))
    assert slow / fast == pytest.approx(5.4, rel=0.1)


def test_a_size_alone_is_timed_as_its_common_card():
    assert planned(card=None, memory="24GB") == planned(card="RTX 3090")


def test_two_cards_share_the_steps_and_not_the_loading():
    one, two = planned(card="T4"), planned(card="T4", cards=2)
    assert (two["steps"], two["peak_bytes"]) == (one["steps"], one["peak_bytes"])
    assert two["stages"]["loading"] == one["stages"]["loading"]
    assert 0.5 < two["stages"]["steps"] / one["stages"]["steps"] < 0.6


def test_the_time_covers_the_stages_that_the_run_has():
    whole = planned()
    stages = whole["stages"]
    assert whole["seconds"] == sum(stages.values())
    all_blocks = planned(settings={"model.layers": 1.0})["stages"]
    # A forward pass over all that the steps go through forward and backward, and some of it twice.
    assert 1 / 3 < all_blocks["warm_start"] / all_blocks["steps"] < 0.7
    assert stages["steps"] == pytest.approx(USUAL_DEPTH * all_blocks["steps"])
    assert planned(REWARD_MODEL)["stages"] == all_blocks | {"warm_start": 0}
    assert planned(settings={"train.hardening": False})["stages"]["hardening"] == 0 < stages["hardening"]
    assert planned(settings={"train.warm_start": False})["stages"]["warm_start"] == 0
    assert planned(settings={"data.eval_fraction": 0})["stages"]["evaluations"] == 0
    assert planned(settings={"train.max_time": "5m"})["seconds"] == pytest.approx(300)


def test_a_head_alone_is_timed_without_steps():
    few = planned(settings={"train.batch_size": None})
    assert (few["steps"], few["stages"]["steps"], few["stages"]["evaluations"]) == (0, 0, 0)
    assert few["stages"]["warm_start"] > planned()["stages"]["warm_start"]  # Nothing is held out.


@pytest.mark.usefixtures("no_report")
def test_each_evaluation_of_a_real_run_is_counted(backbone, tmp_path):
    rows = [{"prompt": f"q{n}", "chosen": "yes", "rejected": "no"} for n in range(24)]
    settings = {"train.batch_size": 1, "data.eval_fraction": 0.05, "train.epochs": 1}
    options = {"model": backbone, "data": rows}
    with mock.patch.object(Validator, "values", autospec=True, side_effect=Validator.values) as values:
        lora_rm.train(**options, settings=settings, output=tmp_path)
    passes = values.call_count

    def seconds(more):
        return lora_rm.plan(**options, card="T4", settings=settings | more)["stages"]["evaluations"]

    assert passes > 3  # Before the steps, after them, and after hardening.
    assert seconds({}) / passes == pytest.approx(seconds({"train.eval_every": 1000}) / 3)


@pytest.mark.gpu(capability="7.5", simulated=True, values=False, gib=15)
def test_a_named_card_gets_the_plan_that_it_would_make_itself():
    """A T4 has no flash attention, and the other kernel needs more memory."""
    options = {"model": LANGUAGE_MODEL, "settings": {"data.max_length": 16384}}
    assert lora_rm.plan(card="T4", **options)["parts"] == lora_rm.plan(memory="15GB", **options)["parts"]
    assert (
        lora_rm.plan(card="T4", **options)["parts"]
        != lora_rm.plan(card=4090, memory="15GB", **options)["parts"]
    )
