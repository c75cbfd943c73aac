import itertools
import math
from collections import defaultdict
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from lora_rm.config.train import LossSettings
from lora_rm.data.examples import JUDGMENT, Kind
from lora_rm.errors import ConfigError
from lora_rm.losses import Targets
from tests.batching.test_schedule import examples

KINDS = ["bradley_terry", "hinge", "plackett_luce"]


def targets(pairs, lengths=None, **columns):
    comparisons = np.zeros(len(pairs), JUDGMENT)
    comparisons["response"], comparisons["other"] = zip(*pairs, strict=True)
    for name, value in {"kind": Kind.COMPARISON, "probability": 1, "weight": 1, **columns}.items():
        comparisons["value" if name == "probability" else name] = value
    count = int(np.max(pairs)) + 1
    return Targets.of(examples(comparisons), np.arange(count), np.array(lengths or [1] * count))


def loss(rewards, pairs, lengths=None, columns=None, **settings):
    given = targets(pairs, lengths, **columns or {})
    return given.loss(torch.tensor(rewards), LossSettings(**{"centering": 0, **settings})).item()


def softplus(value):
    return math.log1p(math.exp(value))


def ranking(*order):
    return list(itertools.combinations(order, 2))


@pytest.mark.parametrize(
    ("columns", "settings", "expected"),
    [
        ({}, {}, softplus(-0.8)),
        ({"margin": 0.5}, {"margin": 0.1}, softplus(-0.2)),
        ({"weight": 3}, {}, 3 * softplus(-0.8)),
        ({"probability": 0.7}, {}, 0.7 * softplus(-0.8) + 0.3 * softplus(0.8)),
        ({"probability": 0.5}, {"margin": 2, "label_smoothing": 0.1}, (softplus(-0.8) + softplus(0.8)) / 2),
        ({}, {"label_smoothing": 0.1}, 0.9 * softplus(-0.8) + 0.1 * softplus(0.8)),
        ({}, {"centering": 0.1}, softplus(-0.8) + 0.1 * 1.2**2),
        ({}, {"kind": "hinge"}, 0.2),
        ({"margin": 0.5}, {"kind": "hinge"}, 0.7),
        ({"probability": 0.75}, {"kind": "hinge"}, 0.75 * 0.2 + 0.25 * 1.8),
    ],
)
def test_a_pair_follows_its_formula(columns, settings, expected):
    assert loss([1.0, 0.2], [(0, 1)], columns=columns, **settings) == pytest.approx(expected, rel=1e-6)


def test_the_length_penalty_applies_only_when_the_longer_response_wins():
    assert loss([1.0, 0.2], [(0, 1)], [30, 10], length_penalty=2) == pytest.approx(softplus(-0.8) + 0.8)
    assert loss([1.0, 0.2], [(0, 1)], [10, 30], length_penalty=2) == pytest.approx(softplus(-0.8))
    assert loss([0.2, 1.0], [(0, 1)], [10, 30], length_penalty=2) == pytest.approx(softplus(0.8) + 0.8)


def test_a_ranking_takes_all_pairs_or_its_likelihood():
    rewards, order = [0.3, -1.0, 2.0, 0.5], [2, 0, 3, 1]
    pairs = sum(softplus(rewards[j] - rewards[i]) for i, j in ranking(*order))
    scores = np.exp(rewards)[order]
    likelihood = np.prod([scores[i] / scores[i:].sum() for i in range(4)])
    assert loss(rewards, ranking(*order)) == pytest.approx(pairs)
    assert loss(rewards, ranking(*order), kind="plackett_luce") == pytest.approx(-math.log(likelihood))
    assert loss(rewards, ranking(*order) * 2, kind="plackett_luce") == pytest.approx(
        -2 * math.log(likelihood)
    )


def test_plackett_luce_keeps_records_apart_and_ties_out_of_the_order():
    rewards = [0.3, -1.0, 2.0]
    apart = loss(rewards, [(0, 1), (0, 2)], columns={"record": [0, 1]}, kind="plackett_luce")
    assert apart == pytest.approx(softplus(-1.3) + softplus(1.7))
    tied = loss(rewards, ranking(0, 1, 2), columns={"probability": [1, 1, 0.5]}, kind="plackett_luce")
    assert tied == pytest.approx(math.log(np.exp(rewards).sum()) - 0.3 + (softplus(3) + softplus(-3)) / 2)


def test_plackett_luce_on_a_pair_is_bradley_terry():
    options = {"columns": {"margin": 0.3}, "label_smoothing": 0.1}
    expected = loss([1.0, 0.2], [(0, 1)], **options)
    assert loss([1.0, 0.2], [(0, 1)], kind="plackett_luce", **options) == pytest.approx(expected)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("gap", "slope"), [(100.0, 0.0), (-100.0, -1.0)])
def test_huge_gaps_are_stable(kind, gap, slope):
    rewards = torch.tensor([gap, 0.0], requires_grad=True)
    value = targets([(0, 1)]).loss(rewards, LossSettings(kind=kind, centering=0))
    value.backward()
    assert value.item() == pytest.approx(max((kind == "hinge") - gap, 0), abs=1e-6)
    assert rewards.grad.tolist() == pytest.approx([slope, -slope], abs=1e-6)


@pytest.mark.parametrize("kind", KINDS)
def test_gradients_are_those_of_the_value(kind):
    given = targets(ranking(0, 1, 2, 3), [5, 9, 2, 7], probability=[1, 1, 1, 0.5, 1, 0.8], margin=0.1)
    settings = LossSettings(kind=kind, label_smoothing=0.1, length_penalty=0.3)
    rewards = torch.tensor([0.3, -1.0, 2.0, 0.55], dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda values: given.loss(values, settings), rewards)


def test_a_function_of_ones_own():
    def squared(chosen, rejected, probability, margin):
        return (chosen - rejected - 1) ** 2

    assert loss([1.0, 0.2], [(0, 1)], columns={"weight": 2}, kind=squared) == pytest.approx(0.08)
    with pytest.raises(ConfigError, match=r"loss\.kind.*returned"):
        loss([1.0, 0.2], [(0, 1)], kind=lambda *tensors: squared(*tensors).mean())


def test_the_pair_loss_equals_trls():
    from accelerate import Accelerator
    from trl import RewardTrainer

    rewards, margin = torch.randn(12, generator=torch.Generator().manual_seed(0)) * 3, torch.linspace(0, 2, 6)
    trainer = SimpleNamespace(
        model=SimpleNamespace(training=False),
        args=SimpleNamespace(center_rewards_coefficient=0.05),
        accelerator=Accelerator(cpu=True),
        _metrics=defaultdict(lambda: defaultdict(list)),
        _total_train_tokens=0,
        aux_loss_enabled=False,
    )
    theirs = RewardTrainer.compute_loss(
        trainer, lambda **inputs: SimpleNamespace(logits=rewards[:, None]), {"margin": margin}
    )
    given = targets([(index, index + 6) for index in range(6)], margin=margin.numpy())
    torch.testing.assert_close(given.loss(rewards, LossSettings(centering=0.05)) / 6, theirs)
