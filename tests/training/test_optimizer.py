import pytest
import torch

from lora_rm.config.train import TrainSettings
from lora_rm.training.optimizer import build_optimizer, rate_factor
from tests.tiny import make_model


def factors(steps, **settings):
    given = TrainSettings(**settings)
    return [rate_factor(given, n, steps, (n - 1) / steps, n / steps) for n in range(1, steps + 1)]


def test_the_schedules():
    assert factors(6, warmup=2) == pytest.approx([0.5, 1, 1, 0.75, 0.5, 0.25])
    assert factors(8, warmup=0.25) == pytest.approx(factors(8, warmup=2))
    assert factors(3, warmup=0, schedule="cosine") == pytest.approx([1, 0.75, 0.25])
    assert factors(4, warmup=2, schedule="constant") == pytest.approx([0.5, 1, 1, 1])
    assert factors(2, warmup=4) == pytest.approx([0.25, 0.5])
    assert factors(1) == [1]


def test_a_deadline_compresses_a_warm_up_that_is_given_in_steps():
    given = TrainSettings(warmup=500)
    hurried = [rate_factor(given, n, 10_000, (n - 1) / 200, n / 200) for n in range(1, 201)]
    assert hurried == pytest.approx(factors(200, warmup=10))


def test_the_head_has_its_own_rate_and_only_adapters_decay(backbone):
    model = make_model(backbone, **{"freeze.train_norms": True})
    optimizer = build_optimizer(model, TrainSettings(learning_rate=1, head_learning_rate=5, weight_decay=0.1))
    found = {id(value): (g["lr"], g["weight_decay"]) for g in optimizer.param_groups for value in g["params"]}
    for name, value in model.trained_parameters().items():
        assert found[id(value)] == ((5, 0) if "score" in name else (1, 0) if "norm" in name else (1, 0.1))


def test_the_8_bit_optimizer_leaves_a_wide_heads_state_in_fp32(backbone, monkeypatch):
    monkeypatch.setattr("lora_rm.training.optimizer._SMALLEST_8BIT", 16)
    model = make_model(backbone)
    optimizer = build_optimizer(model, TrainSettings(optimizer="adamw_8bit"))
    model(torch.tensor([[5, 6, 7]])).sum().backward()
    optimizer.step()
    for name, value in model.trained_parameters().items():
        assert optimizer.state[value]["state1"].dtype == (torch.float32 if "score" in name else torch.uint8)


@pytest.mark.parametrize(("text", "seconds"), [("90", 90), (2.5, 2.5), ("45m", 2700), ("1h 30m", 5400)])
def test_durations(text, seconds):
    assert TrainSettings(max_time=text).max_time == seconds


@pytest.mark.parametrize("settings", [{"max_time": "soon"}, {"max_time": "0s"}, {"warmup": 2.5}])
def test_settings_that_mean_nothing_are_refused(settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        TrainSettings(**settings)
