"""A linear head fitted to frozen features, with cross-validation by prompt."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import combinations
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import minimize
from scipy.sparse import csr_array, diags_array
from scipy.special import expit
from threadpoolctl import ThreadpoolController

from lora_rm.config.train import LossSettings
from lora_rm.data.examples import Floats, Mask
from lora_rm.losses import Targets
from lora_rm.metrics import accuracy

_FOLDS = 5
_STRENGTHS = tuple(np.logspace(2, -4, 13).tolist())
_WIDEST = 1024
_WORSE_IN_A_ROW = 2
# L-BFGS needs a smooth function, so the length penalty's corner is rounded over this width.
_CORNER = 0.01


@dataclass(frozen=True)
class HeadFit:
    weight: Floats
    regularization: float
    loss: float
    """Cross-validated, like `accuracy`, and a little too good, since it picked `regularization`."""
    accuracy: float
    gain: float
    """How much lower `loss` is than that of a head of zeros."""
    gaps: Floats
    """For each comparison, chosen minus rejected, from a head that never saw its group."""
    heads: Floats
    """(width, folds + 1): each fold's, and then `weight`."""
    fold: NDArray[np.int64]
    """For each sequence, the head that never saw it."""
    inner_losses: Floats
    """For each fold, the loss that picked its strength. In a nested fit, its own labels had no part in it."""

    def unseen_outputs(self, features: Floats) -> Floats:
        """For the first sequences of the fit. Gaps leave a head's level free, so all get that of `weight`."""
        outputs = features @ self.heads
        outputs += outputs[:, -1].mean() - outputs.mean(axis=0)
        return np.asarray(outputs[np.arange(len(features)), self.fold[: len(features)]])

    def fold_levels(self, outputs: Floats) -> Floats:
        """For each of those sequences, how far its fold's mean output lies above that of all."""
        fold = self.fold[: len(outputs)]
        return np.asarray(np.bincount(fold, outputs)[fold] / np.bincount(fold)[fold] - outputs.mean())


def fit_head(
    features: Floats,
    targets: Targets,
    groups: NDArray[Any],
    settings: LossSettings,
    squared: Mask | None = None,
    taught: Mask | None = None,
    strengths: Sequence[float] = _STRENGTHS,
    nested: bool = False,
) -> HeadFit:
    """Minimise the weighted mean of Bradley-Terry and the two penalties, plus strength / 2 * |w|².

    `features` is (sequences, H), and w is measured in units that give each feature's gaps a spread of 1.
    `groups` labels the comparisons, with at least two labels; a group is never split between folds.
    Comparisons that `squared` marks cost half their squared gap, less the margin, as ratings do.
    With `taught`, the heads learn from those comparisons alone, and are still judged on all.
    With `nested`, each fold's strength is picked by a cross-validation of the other folds alone.
    Centring is part of the fit, or the first steps would spend themselves on undoing the head's offset.
    """
    probability, margin = (values.double().numpy()[:, None] for values in targets.adjusted(settings))
    weight, length_gap = targets.weight.double().numpy(), targets.length_gap.double().numpy()[:, None]
    weight = weight / weight.sum()
    rows, shape = np.arange(len(weight)), (len(weight), len(features))
    chosen, rejected = (
        csr_array((np.ones(len(rows)), (rows, side.numpy())), shape=shape)
        for side in (targets.chosen, targets.rejected)
    )
    difference, total = chosen - rejected, chosen + rejected

    def second_moments(combination: csr_array) -> Floats:
        moments: Floats = features.T @ (combination.T @ diags_array(weight) @ combination @ features)
        return moments

    gap_moments = second_moments(difference)
    spread = np.sqrt(np.maximum(gap_moments.diagonal(), 0))
    spread = np.maximum(spread, max(0.1 * float(np.median(spread)), 1e-6))
    # In the eigenvectors of the curvature at zero, L-BFGS needs tens of iterations in place of thousands.
    curvature = gap_moments / 4 + 2 * settings.centering * second_moments(total)
    eigenvalues, basis = np.linalg.eigh(curvature / np.outer(spread, spread))
    # No label reaches the other directions, which with few labels are most.
    is_reached = eigenvalues >= 1e-12 * eigenvalues[-1]
    eigenvalues, basis = eigenvalues[is_reached], basis[:, is_reached] / spread[:, None]
    rotated = features @ basis

    fold = _assign_folds(groups)
    folds = int(fold.max()) + 1
    sequence_fold = np.full(len(features), folds)
    sequence_fold[targets.rejected] = sequence_fold[targets.chosen] = fold
    # One column for each fold's head, one for the head that sees everything, and one for each two folds.
    twos = list(combinations(range(folds), 2)) if nested else []
    left_out = [*((each,) for each in range(folds)), (), *twos]
    shares = weight[:, None] * np.stack([~np.isin(fold, each) for each in left_out], axis=1)
    if taught is not None:
        shares *= taught[:, None]
    shares /= np.maximum(shares.sum(axis=0), 1e-300)

    def objective(flat: Floats, stretch: Floats, strength: float) -> tuple[float, Floats]:
        heads = flat.reshape(-1, len(left_out)) * stretch
        rewards = rotated @ heads
        gaps, sums = difference @ rewards - margin, total @ rewards
        losses = np.logaddexp(0, gaps) - probability * gaps + settings.centering * sums**2
        gap_slopes = expit(gaps) - probability
        if squared is not None:
            losses[squared] = gaps[squared] ** 2 / 2 + settings.centering * sums[squared] ** 2
            gap_slopes[squared] = gaps[squared]
        if settings.length_penalty:
            favour = (gaps + margin) * length_gap / _CORNER
            losses += settings.length_penalty * _CORNER * np.logaddexp(0, favour)
            gap_slopes += settings.length_penalty * length_gap * expit(favour)
        slopes = difference.T @ (shares * gap_slopes)
        slopes += total.T @ (shares * 2 * settings.centering * sums)
        value = (shares * losses).sum() + strength / 2 * (heads**2).sum()
        return float(value), ((rotated.T @ slopes + strength * heads) * stretch).reshape(-1)

    def loss_of(gaps: Floats, among: Mask | bool = True) -> float:
        shifted = gaps - margin[:, 0]
        losses = np.logaddexp(0, shifted) - probability[:, 0] * shifted
        losses = losses if squared is None else np.where(squared, shifted**2 / 2, losses)
        return float(np.average(losses, weights=weight * among + 1e-300))

    def inner_loss(by_head: Floats, outer: int) -> float:
        columns = [left_out.index(tuple(sorted({outer, each}))) for each in range(folds)]
        return loss_of(by_head[rows, np.array(columns)[fold]], fold != outer)

    heads = np.zeros((len(eigenvalues), len(left_out)))
    fits: list[HeadFit] = []
    for strength in strengths:
        stretch = 1 / np.sqrt(np.maximum(eigenvalues, 0) + strength)[:, None]
        start, options = (heads / stretch).reshape(-1), {"maxiter": 200, "ftol": 1e-10}
        with _scipys_own_blas().limit(limits=1):
            solved = minimize(objective, start, (stretch, strength), "L-BFGS-B", jac=True, options=options)
        heads = solved.x.reshape(heads.shape) * stretch
        by_head, own = difference @ (rotated @ heads), basis @ heads[:, : folds + 1]
        gaps = by_head[rows, fold]
        loss, right = loss_of(gaps), accuracy(gaps, probability[:, 0])
        inner = np.array([inner_loss(by_head, each) if nested else loss for each in range(folds)])
        gain = loss_of(0 * gaps) - loss
        fits.append(HeadFit(own[:, -1], strength, loss, right, gain, gaps, own, sequence_fold, inner))
        picks = np.argmin([[*fit.inner_losses, fit.loss] for fit in fits], axis=0)
        if len(fits) - 1 - picks.max() >= _WORSE_IN_A_ROW:
            break
    if not nested:
        return fits[int(picks[-1])]
    # The saved model's scale is fitted to the folds' outputs, and other strengths give other scales.
    heads = np.stack([fits[pick].heads[:, at] for at, pick in enumerate(picks)], axis=1)
    by_head = difference @ (features @ heads)
    sizes = np.sqrt(weight @ by_head**2)
    factors = sizes[-1] / np.maximum(sizes, 1e-300)
    return replace(
        fits[int(picks[-1])],
        gaps=(by_head * factors)[rows, fold],
        heads=heads * factors,
        inner_losses=np.min([fit.inner_losses for fit in fits], axis=0),
    )


@cache
def _scipys_own_blas() -> Any:
    """Its idle threads spin against numpy's, which makes a fit up to ten times as slow."""
    pools = ThreadpoolController()
    return pools.select(
        filepath=[each["filepath"] for each in pools.info() if "scipy.libs" in each["filepath"]]
    )


def narrowed(values: Any) -> Floats:
    """Project wide features onto about their main directions, which are those that a ridge fit uses.

    A fit's time grows with the cube of the width.
    """
    if values.shape[1] > _WIDEST:
        spread = values.std(axis=0)
        # Or the few features that are huge in most backbones would drown the rest.
        values = values / np.maximum(spread, max(0.1 * float(np.median(spread)), 1e-6))
        blend = np.random.default_rng(0).standard_normal((len(values), _WIDEST), np.float32)
        directions = ((values - values.mean(axis=0)).T @ blend).astype(np.float64)
        # Made orthonormal all alike. With QR the first would be the widest, and the fit would rescale them.
        squares, axes = np.linalg.eigh(directions.T @ directions)
        inverse_root = axes / np.sqrt(np.maximum(squares, 1e-10 * squares[-1] + 1e-30)) @ axes.T
        values = values @ (directions @ inverse_root).astype(np.float32)
    return np.asarray(values, np.float64)


def _assign_folds(groups: NDArray[Any]) -> NDArray[np.int64]:
    """Deal the groups out, largest first, so that the folds are of about one size."""
    _, group, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    places = np.argsort(np.argsort(-sizes, kind="stable"))
    fold: NDArray[np.int64] = (places % _FOLDS)[group]
    return fold
