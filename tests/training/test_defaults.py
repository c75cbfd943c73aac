"""The learning rate and the batch size that a run chooses."""

from types import SimpleNamespace

import numpy as np
import pytest
from transformers import LlamaConfig

import lora_rm
from lora_rm.batching.schedule import batch_size_for
from lora_rm.config.loading import load_config
from lora_rm.training.settings import rate_for_width
from tests.tiny import PAIRS
from tests.training.helpers import QUICK, SAVING, THUMBS, Crash, assert_identical, lines

pytestmark = pytest.mark.usefixtures("no_report")
NO_RATE = {key: value for key, value in QUICK.items() if "learning_rate" not in key}


def run(backbone, folder, settings, data=PAIRS, **options):
    lora_rm.train(model=backbone, data=data, output=folder, settings=NO_RATE | settings, **options)
    return load_config(folder).train.learning_rate


@pytest.mark.parametrize(("width", "rate"), [(64, 2e-3), (576, 1e-3), (1024, 5.9e-4), (4096, 1.5e-4)])
def test_a_wider_backbone_gets_a_lower_rate(width, rate):
    model = SimpleNamespace(transformer=SimpleNamespace(config=LlamaConfig(hidden_size=width)))
    assert rate_for_width(model) == rate


@pytest.mark.parametrize(
    ("settings", "rate"),
    [
        ({}, 2e-3),
        ({"learning_rate": 2e-4}, 2e-4),
        ({"data.eval_fraction": 0}, 2e-3),
        ({"freeze.policy": "backbone"}, 2e-4),
    ],
)
def test_the_rate_suits_what_trains_with_a_hold_out_or_without(backbone, tmp_path, settings, rate):
    assert run(backbone, tmp_path, {"train.max_steps": 1, **settings}) == rate
    assert lines(tmp_path, "train")[0]["learning_rate"] == rate


def crash_in_first_step(event):
    if event.kind == "step":
        raise Crash


def test_a_chosen_rate_repeats_and_resumes_exactly(backbone, tmp_path):
    settings = SAVING
    run(backbone, tmp_path / "whole", settings, THUMBS)
    lora_rm.train(tmp_path / "whole/config.yaml", data=THUMBS, output=tmp_path / "again")
    with pytest.raises(Crash):
        run(backbone, tmp_path / "cut", settings, THUMBS, callbacks=[crash_in_first_step])
    run(backbone, tmp_path / "cut", settings, THUMBS, resume=True)
    assert_identical(tmp_path / "again", tmp_path / "whole")
    assert_identical(tmp_path / "cut", tmp_path / "whole")


@pytest.mark.parametrize(
    ("examples", "settings", "size"),
    [
        (399, {}, 8),
        (400, {}, 16),
        (1999, {}, 16),
        (2000, {}, 32),
        (200, {"train.epochs": 3}, 16),
        (200, {"train.batch_size": 32}, 32),
        (200, {"train.max_steps": 10}, 32),
    ],
)
def test_a_short_run_takes_smaller_steps(examples, settings, size):
    store = SimpleNamespace(
        examples=lambda: SimpleNamespace(source=np.zeros(examples, int)), source_weights=[1]
    )
    assert batch_size_for(load_config(None, settings), store) == size


def test_a_chosen_batch_size_is_planned_recorded_and_resumed(backbone, tmp_path):
    settings = {"lora.rank": 4, "train.save_every": 1, "train.epochs": 1}
    options = {"model": backbone, "data": PAIRS, "settings": settings}
    whole = lora_rm.train(output=tmp_path / "whole", **options)
    assert load_config(whole.folder).train.batch_size == lines(whole.folder, "train")[0]["comparisons"] == 8
    assert lora_rm.plan(**options)["steps"] == whole.summary["steps"]
    with pytest.raises(Crash):
        lora_rm.train(output=tmp_path / "cut", callbacks=[crash_in_first_step], **options)
    lora_rm.train(output=tmp_path / "cut", resume=True, **options)
    assert_identical(tmp_path / "cut", tmp_path / "whole")
