"""The warm-started head's scale: lowered for the first step, and fitted on held-out data for the result."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
import yaml
from safetensors.torch import load_file

import lora_rm
from lora_rm.config.loading import load_config
from lora_rm.training.head_scale import _ENCODER_NORM, best_factor, scaled, starting_factor
from tests.tiny import PAIRS
from tests.training.helpers import THUMBS, lines, run
from tests.training.test_step import prepare

pytestmark = pytest.mark.usefixtures("no_report")
CHOSEN = {"train.learning_rate": 2e-3, "train.head_learning_rate": None}
# One label in six is wrong, so the best scale is finite.
NOISY = [
    {
        "prompt": f"Question {n}?",
        **dict(zip(("chosen", "rejected")[:: 1 if n % 6 else -1], sides, strict=True)),
    }
    for n, sides in enumerate([(pair["chosen"], pair["rejected"]) for pair in PAIRS] * 10)
][:160]


@pytest.mark.parametrize(
    ("settings", "factor"),
    [
        ({}, 0.2),
        ({"train.learning_rate": 8e-4}, 0.5),
        ({"train.learning_rate": 2e-4}, 1),
        ({"train.rescale_head": False}, 1),
        # Nothing could scale it back.
        ({"train.best_by": "last"}, 1),
        ({"loss.margin": 1}, 1),
    ],
)
def test_the_higher_the_rate_the_smaller_the_first_steps_head(backbone, tmp_path, settings, factor):
    run(backbone, PAIRS, tmp_path, CHOSEN | {"train.max_steps": 1} | settings)
    assert ("head_scale" in lines(tmp_path, "eval")[-1]) == (factor < 1)
    start = load_file(tmp_path / "checkpoints/step-000000/tensors.safetensors")
    [name] = [key.removeprefix("best/") for key in start if key.startswith("best/") and "score" in key]
    torch.testing.assert_close(start[f"weights/{name}"], start[f"best/{name}"] * factor)


def test_an_encoders_steps_start_from_a_small_head(backbone_of, tmp_path):
    run(backbone_of("bert"), PAIRS, tmp_path, {"train.max_steps": 1, "model.quantization": "none"})
    start = load_file(tmp_path / "checkpoints/step-000000/tensors.safetensors")
    fitted, small = (start[f"{part}/classifier.weight"] for part in ("best", "weights"))
    assert fitted.norm() > 2 * _ENCODER_NORM
    torch.testing.assert_close(small, fitted / fitted.norm() * _ENCODER_NORM)
    assert "head_scale" in lines(tmp_path, "eval")[-1]


def test_labels_are_scaled_around_their_mean(backbone):
    stepper, _ = prepare(backbone, **{"data.train": THUMBS})
    config = load_config(None, {"train.learning_rate": 2e-3, "train.rescale_head": False})
    data = SimpleNamespace(train=stepper.store, eval=None)
    assert starting_factor(stepper.model, stepper.objective, config, data, 1) == pytest.approx(0.2)
    stepper.parameters["objective.offsets"].data += 3
    weights = scaled(stepper.parameters, stepper.model, stepper.objective, 0.2)
    assert weights["objective.offsets"].item() - stepper.objective.prior_offsets.item() == pytest.approx(0.6)


def test_the_result_has_the_scale_that_suits_the_held_out_data(backbone, tmp_path):
    settings = CHOSEN | {"data.eval_fraction": 0.4, "train.max_steps": 4, "train.eval_every": 4}
    # Leave the steps' weights as the only candidate.
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("lora_rm.training.validation.Validator.is_better", lambda *_: True)
        result = run(backbone, NOISY, tmp_path, settings)
    last = lines(tmp_path, "eval")[-1]
    assert last["head_scale"] > 1.5

    scorer = lora_rm.load(result)
    held = list(map(yaml.safe_load, (tmp_path / "holdout.jsonl").read_text().splitlines()))
    gaps = np.array([np.subtract(*scorer.score(r["prompt"], [r["chosen"], r["rejected"]])) for r in held])
    half, stored = (np.logaddexp(0, -gaps * factor).mean() for factor in (0.5, 1))
    assert stored == pytest.approx(last["loss"], abs=1e-4)
    assert stored < half


@pytest.mark.parametrize(("examples", "factor"), [(2, 1), (100, 2), (10**6, 4)])
def test_a_few_held_out_examples_move_the_scale_less(examples, factor):
    assert best_factor(lambda each: np.log(each / 4) ** 2 / 100, examples) == factor
