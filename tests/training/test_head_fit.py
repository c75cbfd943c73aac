import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression

from lora_rm.config.train import LossSettings
from lora_rm.training.head_fit import fit_head, narrowed
from tests.test_losses import targets


def labelled(count=300, width=12, signal=1.0):
    """Features with an offset and very unequal scales, as hidden states have."""
    random = np.random.default_rng(0)
    plain = random.normal(size=(2 * count, width))
    scores = signal * plain[:, :3].sum(axis=1) + random.gumbel(size=2 * count)
    pairs = [(i, i + count) if scores[i] > scores[i + count] else (i + count, i) for i in range(count)]
    return (plain + 5) * np.geomspace(1, 30, width), pairs


def test_it_agrees_with_scikit_learn():
    features, pairs = labelled()
    fit = fit_head(features, targets(pairs), np.arange(300), LossSettings(centering=0))
    gaps = np.array([features[i] - features[j] for i, j in pairs])
    spread = np.sqrt((gaps**2).mean(axis=0))
    reference = LogisticRegression(C=1 / (600 * fit.regularization), fit_intercept=False, tol=1e-9)
    reference.fit(np.concatenate([gaps, -gaps]) / spread, [1] * 300 + [0] * 300)
    np.testing.assert_allclose(fit.weight * spread, reference.coef_[0], atol=1e-3)
    assert fit.accuracy > 0.75


def test_it_minimises_the_loss_that_training_goes_on_with():
    features, pairs = labelled()
    given = targets(pairs, weight=np.linspace(0.5, 1.5, 300), margin=0.2)
    settings = LossSettings(centering=0.05, label_smoothing=0.1)
    fit = fit_head(features, given, np.arange(300), settings)
    values, weight = torch.from_numpy(features), torch.tensor(fit.weight, requires_grad=True)
    spread = (given.weight.double() @ (values[given.chosen] - values[given.rejected]) ** 2 / 300).sqrt()
    ridge = fit.regularization / 2 * (weight * spread).square().sum()
    (given.loss(values @ weight, settings) / 300 + ridge).backward()
    assert (weight.grad / spread).abs().max() < 1e-3


def test_folds_by_group_see_through_repeated_noise():
    features, pairs = labelled(count=40, width=64, signal=0)
    given, settings = targets(pairs * 5), LossSettings(centering=0)
    assert fit_head(features, given, np.arange(200) // 40, settings).accuracy > 0.95
    honest = fit_head(features, given, np.arange(200) % 40, settings)
    assert honest.accuracy < 0.7
    assert honest.loss == pytest.approx(np.log(2), abs=0.05)


def test_unseen_outputs_are_those_of_a_fit_without_their_fold():
    features, pairs = labelled(count=50)
    settings = LossSettings(centering=0)
    fit = fit_head(features, targets(pairs), np.arange(50), settings, strengths=[0.05])
    gaps, outputs = np.array([features[i] - features[j] for i, j in pairs]), fit.unseen_outputs(features)
    gaps /= np.sqrt((gaps**2).mean(axis=0))
    is_left_out = fit.fold[:50] == 0
    reference = LogisticRegression(C=1 / (80 * 0.05), fit_intercept=False, tol=1e-9)
    reference.fit(np.concatenate([gaps[~is_left_out], -gaps[~is_left_out]]), [1] * 40 + [0] * 40)
    found = np.array([outputs[i] - outputs[j] for i, j in pairs])
    np.testing.assert_allclose(found[is_left_out], reference.decision_function(gaps[is_left_out]), atol=5e-3)


def test_narrowing_a_few_wide_rows_keeps_the_inner_products_of_their_standardised_gaps():
    values = np.random.default_rng(0).standard_normal((16, 4096), np.float32)
    found = np.diff(narrowed(values * np.logspace(0, 1, 4096, dtype=np.float32)), axis=0)
    expected = np.diff(values / values.std(axis=0), axis=0)
    assert found.shape[1] < 4096
    np.testing.assert_allclose(found @ found.T / 4096, expected @ expected.T / 4096, atol=1e-3)


def test_features_that_never_differ_give_a_head_of_zeros():
    fit = fit_head(np.ones((4, 3)), targets([(0, 1), (2, 3)]), np.arange(2), LossSettings())
    np.testing.assert_allclose(fit.weight, 0, atol=1e-9)


def test_the_length_penalty_is_part_of_the_fit():
    features, pairs = labelled()
    # The first feature, which the labels favour, is the response's length.
    given = targets(pairs, np.round(100 * np.exp(features[:, 0] - 5)).tolist(), margin=0.2)
    settings = LossSettings(length_penalty=2)
    fit = fit_head(features, given, np.arange(300), settings)
    plain = fit_head(features, given, np.arange(300), LossSettings())
    assert fit.weight[0] < plain.weight[0] / 3

    values = torch.from_numpy(features)
    spread = (values[given.chosen] - values[given.rejected]).square().mean(0).sqrt()

    def objective(weight):
        ridge = fit.regularization / 2 * (weight * spread).square().sum()
        return given.loss(values @ weight, settings) / 300 + ridge

    found = torch.from_numpy(fit.weight)
    nudges = 0.02 * torch.cat([torch.eye(12), -torch.eye(12)]) / spread
    assert min(objective(found + nudge) for nudge in nudges) > objective(found) - 1e-4


def test_in_a_nested_fit_a_folds_labels_have_no_say_in_its_outputs():
    features, pairs = labelled(count=60, signal=0.5)

    def fitted(given, nested):
        return fit_head(features, targets(given), np.arange(60), LossSettings(), nested=nested)

    is_own = fitted(pairs, True).fold[:60] == 0
    flipped = [pair[::-1] if flips else pair for pair, flips in zip(pairs, is_own, strict=True)]
    (plain, plain_flipped), (nested, nested_flipped) = (
        [fitted(given, nested) for given in (pairs, flipped)] for nested in (False, True)
    )
    assert nested.inner_losses[0] == pytest.approx(nested_flipped.inner_losses[0], abs=1e-4)
    # But for one factor, which puts them on the kept head's scale.
    assert np.corrcoef(nested.gaps[is_own], -nested_flipped.gaps[is_own])[0, 1] > 1 - 1e-6
    assert np.corrcoef(plain.gaps[is_own], -plain_flipped.gaps[is_own])[0, 1] < 0.999
    np.testing.assert_allclose(nested.weight, plain.weight, atol=1e-4)
