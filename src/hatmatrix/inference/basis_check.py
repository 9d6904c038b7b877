"""Lack-of-fit test for the basis dimension of a smooth.

Residuals are summed in bins of the smooth's variables that are finer than its basis. The sums merge
across chunks, and an F test compares the variance between bins with that within them. Each bin has
its own variance estimate, so the test keeps its level under heteroscedasticity.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from hatmatrix.core.binning import find_bin_indices
from hatmatrix.core.types import Floats, Ints
from hatmatrix.inference.estimates import compute_f_p_value
from hatmatrix.inference.residual_spectrum import ErrorModel
from hatmatrix.runtime.jit import kernel

#: Bins per basis function along one axis, from coarse to fine, by the number of variables.
_RESOLUTIONS = {1: (2, 4, 16), 2: (2, 4)}
# The proportion of a smooth's edf that is subtracted from the between-bin degrees of freedom.
_EDF_CORRECTION = 0.85
# The proportion of the significance level that is given to the lag-1 test of adjacent bins.
_SERIAL_WEIGHT = 0.1


class LackOfFit(NamedTuple):
    """`excess` is the between-bin sum of squares above its null mean, as a proportion of the
    model's Pearson statistic. `error_model` is set if autocorrelated errors explain the excess."""

    statistic: float = math.nan
    p_value: float = math.nan
    excess: float = 0.0
    error_model: ErrorModel | None = None


class ResidualSummary(NamedTuple):
    """The Pearson statistic of a model, its number of rows and its effective degrees of freedom."""

    pearson: float
    row_count: int
    edf: float
    known_scale: bool


def count_bins(basis_sizes: Sequence[float]) -> tuple[int, ...]:
    """Return the shape of the finest tested grid, given the basis dimension along each variable."""
    finest = _RESOLUTIONS.get(len(basis_sizes), (1,))[-1]
    return tuple(finest * math.ceil(size) for size in basis_sizes)


def compute_bin_sums(
    columns: Sequence[Floats],
    edges: Sequence[Floats],
    by_codes: Ints | None,
    level_count: int,
    residuals: Floats,
    root_weights: Floats,
) -> Floats:
    """Sum the score, the weight, the squared Pearson residual and the row count in each bin.

    The axes are (level of `by`, one for each variable, statistic). `edges` are interior edges, and
    `root_weights` are the signed square roots of the working weights.
    """
    index: Any = by_codes
    for x, interior in zip(columns, edges, strict=True):
        bins = find_bin_indices(x, interior)
        index = bins if index is None else index * (len(interior) + 1) + bins
    sums = np.zeros((level_count, *(len(interior) + 1 for interior in edges), 4))
    index = index.astype(np.uint32, copy=False)
    _accumulate_bins(index, residuals, root_weights, sums.reshape(-1, 4))
    return sums


@kernel()
def _accumulate_bins(index: Ints, residuals: Floats, root_weights: Floats, sums: Floats) -> None:
    for i in range(len(index)):
        row, residual, root_weight = index[i], residuals[i], root_weights[i]
        if root_weight != 0:
            sums[row, 0] += root_weight * residual
            sums[row, 1] += root_weight * root_weight
            sums[row, 2] += residual * residual
            sums[row, 3] += 1.0


def compute_lack_of_fit(
    sums: Floats,
    shape: Sequence[int],
    term_edf: float,
    model: ResidualSummary,
    variance_inflation: float = 1.0,
) -> LackOfFit:
    """Return the most significant F test over the resolutions, with a Bonferroni adjustment.

    `sums` are the bin sums of one term, on a refinement of the grid `shape` of `count_bins`.
    `variance_inflation` multiplies the null variance of a bin mean.
    """
    if not model.pearson > 0 or model.row_count - model.edf < 1:
        return LackOfFit()
    resolutions = _RESOLUTIONS.get(len(shape), (1,))
    # The other terms reduce the within-bin sum of squares by their degrees of freedom.
    df_ratio = (model.row_count - model.edf) / (model.row_count - term_edf)
    min_scale = max(model.known_scale, 1e-12 * model.pearson / model.row_count)
    tests: list[LackOfFit] = []
    for resolution in resolutions:
        grid = [count * resolution // resolutions[-1] for count in shape]
        merged = sums if len(grid) == 1 else _merge_bins(sums, grid)
        bin_count, between, within_df, variance, homogeneity, denominator_df = _analyze_variance(
            merged, len(merged) // math.prod(grid)
        )
        numerator_df = bin_count - 1 - _EDF_CORRECTION * term_edf
        # In bins of one or two rows a single outlier would be significant.
        if numerator_df < 1 or within_df * df_ratio < numerator_df * (4 if tests else 1):
            continue
        scale = max(variance / df_ratio, min_scale) * variance_inflation
        statistic = between / numerator_df / scale
        p_value = compute_f_p_value(
            statistic, numerator_df * homogeneity, denominator_df * df_ratio * homogeneity
        )
        excess = (between - numerator_df * scale) / model.pearson
        tests.append(LackOfFit(statistic, p_value, excess))
    if not tests:
        return LackOfFit()
    best = min(tests, key=lambda test: test.p_value)
    best = best._replace(p_value=min(best.p_value * len(tests), 1.0))
    if len(shape) == 1 and len(tests) < len(resolutions):
        # There are too few rows for the finest F test, so adjacent bins are compared directly.
        scores, weights = sums[sums[:, 1] > 0, :2].T
        series = scores / np.sqrt(weights)
        products = series[1:] * series[:-1]
        p_value = compute_serial_p_value(products.sum(), products.dot(products)) / _SERIAL_WEIGHT
        if p_value < best.p_value:
            return LackOfFit(best.statistic, p_value, float(products.sum()) / model.pearson)
    return best


def compute_serial_p_value(product_sum: float, product_squares: float) -> float:
    """Return the one-sided p-value for positive lag-1 autocorrelation, from the sum and the sum of
    squares of the lag-1 products. Self-normalisation makes it robust to unequal variances."""
    return math.erfc(product_sum / math.sqrt(2 * product_squares + 1e-300)) / 2


def _merge_bins(sums: Floats, grid: Sequence[int]) -> Floats:
    """Aggregate `sums` to the coarser `grid`, and return a row for each bin."""
    for axis, count in enumerate(grid):
        size = sums.shape[axis]
        sums = np.add.reduceat(sums, np.arange(0, size, size // count), axis=axis)
    return sums.reshape(-1, 4)


@kernel()
def _analyze_variance(sums: Floats, group_size: int) -> tuple[float, ...]:
    """Run a one-way analysis of variance on bins of `group_size` consecutive rows of `sums`.

    Returns the non-empty bin count, the between-bin sum of squares, the within-bin df, the mean of
    the bin variances, Box's (1954) df factor for unequal variances, and the df of that mean.
    """
    bin_count = explained = total_score = total_weight = within_df = 0.0
    variance_count = variances = squared_variances = inverse_df = 0.0
    for start in range(0, len(sums), group_size):
        score = weight = squares = count = 0.0
        for row in range(start, start + group_size):
            score, weight = score + sums[row, 0], weight + sums[row, 1]
            squares, count = squares + sums[row, 2], count + sums[row, 3]
        if not weight > 0:
            continue
        bin_count += 1
        explained += score * score / weight
        total_score, total_weight = total_score + score, total_weight + weight
        if count > 1:
            within, df = max(squares - score * score / weight, 0.0), count - 1
            variance_count += 1
            variances += within / df
            squared_variances += within * within / (df * (df + 2))  # unbiased under normality
            within_df, inverse_df = within_df + df, inverse_df + 1 / df
    homogeneity = 1.0
    if squared_variances > 0:
        homogeneity = min(variances * variances / (variance_count * squared_variances), 1.0)
    between = explained - total_score * total_score / total_weight
    mean_df = variance_count * variance_count / inverse_df
    return bin_count, between, within_df, variances / variance_count, homogeneity, mean_df
