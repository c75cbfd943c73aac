"""`train.products=int8`, in fp32 so that the only rounding is its own."""

import re

import pytest
import torch

from lora_rm.model.inference import compute_values
from lora_rm.model.kernels import int8
from tests.gpu.helpers import distance, flat
from tests.model.test_parity import sequences_for
from tests.tiny import PAIRS, make_model
from tests.training.helpers import SAVING, assert_identical, crash, run

pytestmark = [pytest.mark.gpu(capability="8.6"), pytest.mark.slow]
EXACT = {"model.dtype": "float32"}
INT8 = EXACT | {"train.products": "int8"}


def rewards_and_gradient(model):
    rewards, parameters = model.rewards(model.collator(sequences_for(model))), model.trained_parameters()
    weights = torch.linspace(-1, 2, len(rewards), device=rewards.device)
    gradients = torch.autograd.grad(rewards @ weights, list(parameters.values()))
    return rewards.detach().cpu(), flat(dict(zip(parameters, gradients, strict=True)))


@pytest.mark.parametrize("settings", [{}, {"model.quantization": "none", "model.fused": False}], ids=str)
def test_int8_products_are_for_training_mode_alone(backbone, settings):
    model = make_model(backbone, **settings, **INT8)
    exact, exact_gradient = rewards_and_gradient(make_model(backbone, **settings, **EXACT))
    assert rewards_and_gradient(model)[0] == pytest.approx(exact, abs=1e-4)
    rewards, gradient = rewards_and_gradient(model.train())
    assert 1e-4 < (rewards - exact).abs().max() < 0.2 * exact.std()
    assert torch.cosine_similarity(gradient, exact_gradient, dim=0) > 0.99
    assert compute_values(model, sequences_for(model), 1000)[:, 0] == pytest.approx(exact, abs=1e-5)


def test_a_tokens_int8_product_does_not_depend_on_its_batch(backbone):
    layer = make_model(backbone, **INT8).train().blocks[0].mlp.up_proj.base_layer
    x = torch.randn(8, 32, generator=torch.Generator().manual_seed(0)) * 10.0 ** torch.arange(8)[:, None]
    torch.testing.assert_close(layer(x.cuda())[:1].cpu(), layer(x[:1].cuda()).cpu())


@pytest.mark.gpu(simulated=True)
def test_an_int8_run_resumes_exactly(backbone, tmp_path, no_report):
    settings, rows = SAVING | INT8 | {"train.max_steps": 3}, PAIRS[:8]
    whole = run(backbone, rows, tmp_path / "whole", settings).folder
    crash(backbone, rows, tmp_path / "broken", settings, step=3)
    assert_identical(run(backbone, rows, tmp_path / "broken", settings, resume=True).folder, whole)


def test_wrong_int8_operators_leave_the_products_exact(backbone, monkeypatch, caplog):
    multiply = int8.multiply
    monkeypatch.setattr(int8, "multiply", lambda *arguments: 1.1 * multiply(*arguments))
    monkeypatch.setattr(int8, "fault", int8.fault.__wrapped__)
    found, exact = (rewards_and_gradient(make_model(backbone, **each).train()) for each in (INT8, EXACT))
    assert max(map(distance, found, exact)) < 1e-4
    assert re.search("int8.*wrong", caplog.text)
