"""The losses by which a comparison scores held-out predictions."""

from collections.abc import Sequence

import numpy as np

from hatmatrix.core.types import EPSILON, Floats
from hatmatrix.families.exponential import Binomial, Distribution, Gaussian
from hatmatrix.inference.binary_diagnostics import compute_log_losses, compute_roc_curve

#: The responses, the weights, and a row of predictions for each model.
type ScoredFold = tuple[Floats, Floats, Floats]


def get_metric_name(distribution: Distribution) -> str:
    if isinstance(distribution, Gaussian):
        return "rmse"
    return "log_loss" if isinstance(distribution, Binomial) else "deviance"


def compute_mean_losses(distribution: Distribution, fold: ScoredFold) -> Floats:
    """Return each model's mean squared error, log loss or deviance.

    A mean on or outside the boundary of the support is moved just inside, so its loss is finite.
    """
    y, weights, means = fold
    if isinstance(distribution, Gaussian):
        losses = (means - y) ** 2
    elif isinstance(distribution, Binomial):
        means = np.clip(means, EPSILON, 1 - EPSILON)
        losses = compute_log_losses(y, means)
    else:
        means = np.maximum(means, EPSILON * (y.max() or 1.0))
        losses = np.array([distribution.compute_deviance(y, row) for row in means])
    return np.average(losses, axis=1, weights=weights)


def compute_aucs(folds: Sequence[ScoredFold]) -> Floats:
    """Return each model's mean AUC over the folds that have both classes.

    Pooling folds biases the AUC downward, so they are pooled only if none has both classes.
    """
    mixed = [fold for fold in folds if 0 < fold[0].mean() < 1]
    if not mixed:
        y, weights, means = (np.concatenate(parts, axis=-1) for parts in zip(*folds, strict=True))
        if not 0 < y.mean() < 1:
            return np.full(len(means), np.nan)
        mixed = [(y, weights, means)]
    areas = [[compute_roc_curve(y, row, w)[2] for row in means] for y, w, means in mixed]
    return np.average(areas, axis=0, weights=[fold[1].sum() for fold in mixed])
