"""By simulation: cross-validated figures hold on new data, though labels pick the depth and the ridge."""

import numpy as np
import pytest
from scipy.special import expit

from lora_rm.config.train import LossSettings
from lora_rm.data.examples import TextExamples
from lora_rm.evaluation.sets import JudgmentSet
from lora_rm.figures import PAIRS
from lora_rm.records import Comparison, Record, as_messages
from lora_rm.training.head_fit import fit_head
from lora_rm.training.label_fit import Fitted
from lora_rm.training.warm_start import Chooser, Place, _at_each_folds_place
from tests.test_losses import targets

COUNT, WIDTH, DEPTHS, BLOCKS = 40, 16, (59, 60, 61, 62), 100


def one_run(seed, signal):
    """The kept head's accuracy on new pairs, that which picked it, and each response's published output."""
    random = np.random.default_rng(seed)
    truth = random.normal(size=(COUNT + 2000, WIDTH))
    labels = np.where(random.random(len(truth)) < expit(signal * truth[:, 0]), 1, -1)[:, None]
    gaps = {depth: labels * (truth + random.normal(size=truth.shape)) for depth in DEPTHS}
    given, tried = targets([(2 * at, 2 * at + 1) for at in range(COUNT)]), {}
    for depth in DEPTHS:
        features = np.stack([gaps[depth][:COUNT], -gaps[depth][:COUNT]], axis=1).reshape(-1, WIDTH) / 2
        head = fit_head(features, given, np.arange(COUNT), LossSettings(), nested=True)
        tried[Place(depth, "last")] = [Fitted(head, head.unseen_outputs(features))]
    chooser = Chooser(COUNT, BLOCKS, False)
    kept = chooser.best({place: fits[0].head.loss for place, fits in tried.items()})
    [published], head = _at_each_folds_place(tried[kept], tried, chooser), tried[kept][0].head
    return np.mean(gaps[kept.layers][COUNT:] @ head.weight > 0), head.accuracy, published.unseen


@pytest.mark.slow
@pytest.mark.parametrize("signal", [0, 1.5])
def test_the_published_figure_does_not_flatter_and_its_interval_covers(signal):
    sides = [[as_messages(f"{side} {n}", "assistant") for side in ("Yes", "No")] for n in range(COUNT)]
    data = TextExamples(
        [
            Record(as_messages(f"Question {n}", "user"), each, [Comparison(0, 1)])
            for n, each in enumerate(sides)
        ]
    )
    found = []
    for seed in range(100):
        true, picking, outputs = one_run(seed, signal)
        figure = JudgmentSet(PAIRS, data, outputs, is_cross_validated=True).agreement().figure
        found.append((picking - true, figure.value - true, figure.low <= true <= figure.high))
    flattered, published, covered = np.mean(found, axis=0)
    assert published < 0.015 < 0.03 < flattered
    assert covered >= 0.95
