"""Binned proportions and the ROC curve of a binomial response. Weights are numbers of trials."""

import numpy as np

from hatmatrix.core.types import Floats

_MAX_BINS = 20


def average_in_bins(weights: Floats, x: Floats, *columns: Floats) -> tuple[Floats, list[Floats]]:
    """Return each bin's weight, and its means of `x` and `columns`.

    The bins hold about equally many rows. If `x` has few distinct values, each is a bin.
    """
    values, bins = np.unique(x, return_inverse=True)
    bin_count = int(np.clip(np.sqrt(weights.sum() / 2), 3, _MAX_BINS))
    if (len(values) > bin_count and weights.sum() < 10 * len(values)) or len(values) > _MAX_BINS:
        edges = np.quantile(x, np.arange(1, bin_count) / bin_count)
        bins = np.unique(np.searchsorted(edges, x), return_inverse=True)[1]
    totals: Floats = np.bincount(bins, weights).astype(np.float64)
    return totals, [np.bincount(bins, weights * column) / totals for column in (x, *columns)]


def compute_wilson_limits(proportions: Floats, trials: Floats) -> Floats:
    """Return rows of the lower and upper limits of the 95% score intervals."""
    prior = 1.959963984540054**2 / trials
    margin = np.sqrt(prior * (proportions * (1 - proportions) + prior / 4))
    return (proportions + prior / 2 + np.array([-margin, margin])) / (1 + prior)


def compute_roc_curve(y: Floats, scores: Floats, weights: Floats) -> tuple[Floats, Floats, float]:
    """Return the false and true positive rates at each distinct score, and the area under them."""
    ranks = np.unique(-scores, return_inverse=True)[1] + 1
    false, true = (np.bincount(ranks, weights * outcome).cumsum() for outcome in (1 - y, y))
    false, true = false / false[-1], true / true[-1]
    return false, true, float(np.trapezoid(true, false))


def compute_log_losses(y: Floats, probabilities: Floats) -> Floats:
    """Return each row's log loss. `probabilities` must lie strictly between 0 and 1."""
    return -y * np.log(probabilities) - (1 - y) * np.log1p(-probabilities)
