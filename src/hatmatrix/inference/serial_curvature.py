"""Distinguishes curvature from autocorrelation, each of which causes false positives in the test
for the other: a curve along the row order correlates adjacent residuals, and two independent
random walks have a spurious nonlinear relation."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from hatmatrix.core.design_block import BlockReducer
from hatmatrix.core.types import Floats
from hatmatrix.inference.estimates import compute_f_p_value
from hatmatrix.inference.influence import ResidualBlock
from hatmatrix.inference.residual_diagnostics import ResidualSummary
from hatmatrix.inference.windows import reduce_windows

#: The rows are sorted by a column if this proportion of its steps have the same sign.
_MIN_SORTED_PROPORTION = 0.9
#: The first differences of white noise have the autocorrelation -0.5.
_WHITE_NOISE_THRESHOLD = 0.33
_RANK_TOLERANCE = 1e-9


@dataclass(frozen=True)
class SerialCurvature:
    """A comparison of two extensions of a linear model: curvature terms, and AR(1) errors.

    `prefers_curvature` is true if the curvature terms alone give the smaller residual variance.
    `curvature_p_value` tests the curvature terms under AR(1) errors. `correlation` is the lag-1
    autocorrelation of the residuals after the curvature terms, and `difference_correlation` that of
    their first differences: 0 for a random walk, -0.5 for white noise, near 1 for a smooth curve.
    `is_sorted` is true if the rows are sorted by the fitted values or by a curved column.
    """

    prefers_curvature: bool
    curvature_p_value: float
    correlation: float
    difference_correlation: float
    is_sorted: bool


def compare_curvature_with_ar1(
    blocks: BlockReducer, summary: ResidualSummary, curved_columns: Sequence[int]
) -> SerialCurvature:
    """One pass over the rows. The curvature terms are those of RESET and the squares of
    `curved_columns`, which must be in `summary.plan.squared_columns`."""
    plan = summary.plan
    selected = [
        0,
        1,
        *(2 + plan.squared_columns.tolist().index(column) for column in curved_columns),
    ]
    factor = plan.solution.shifted_covariance_factor
    projection = factor @ (factor.T @ summary.sums["curvature_products"][:-1, selected])
    linear_count = 2 + len(curved_columns)

    def build_matrices(block: ResidualBlock) -> list[Floats]:
        """The columns [1, fitted, curved columns, residualized curvature terms, errors]."""
        rows, fitted = block.rows, plan.standardize_fitted(block)
        linear = rows.dense[:, np.searchsorted(rows.dense_columns, curved_columns)].T
        terms = np.vstack([fitted**2, fitted**2 * fitted, linear**2]) - rows.dot(projection).T
        columns = block.apply_sqrt_weights(np.vstack([np.ones(len(rows)), fitted, linear, terms]).T)
        return [np.vstack([columns.T, block.errors]).T]

    def summarize_windows(matrix: Floats) -> Floats:
        steps = np.diff(matrix, axis=0)
        parts = (matrix[2:], steps[1:], np.diff(steps, axis=0))
        directions = [(steps[1:] > 0).sum(axis=0), (steps[1:] < 0).sum(axis=0)]
        return np.vstack([*(part.T @ part for part in parts), *directions])

    totals, head, _ = reduce_windows(blocks, build_matrices, 2, summarize_windows)
    levels, steps, second_steps = np.split(totals[:-2], 3)
    levels, steps = levels + head.T @ head, steps + np.outer(head[1] - head[0], head[1] - head[0])
    increases, decreases = totals[-2:, 1:linear_count]

    def fit_ar1(weights: Floats, column_count: int) -> tuple[float, int]:
        """The RSS and rank after quasi-differencing at the autocorrelation of these residuals."""
        rho = max(_compute_correlation(weights, levels, steps), 0.0)
        return _regress_last_column((1 - rho) ** 2 * levels + rho * steps, column_count)[1:]

    full_count = len(levels) - 1
    weights, curved_rss, _ = _regress_last_column(levels, full_count)
    ar1_rss, ar1_rank = fit_ar1(np.eye(len(levels))[-1], linear_count)
    joint_rss, joint_rank = fit_ar1(weights, full_count)
    df = joint_rank - ar1_rank
    df_residual = plan.df - df - 1
    p_value = math.nan
    if df > 0 and df_residual > 0:
        improvement = max(ar1_rss - joint_rss, 0.0)
        statistic = improvement / df / (joint_rss / df_residual) if joint_rss else math.inf
        p_value = compute_f_p_value(statistic, df, df_residual)
    is_exact = curved_rss <= _RANK_TOLERANCE * levels[-1, -1]
    return SerialCurvature(
        prefers_curvature=curved_rss * (plan.df - 1) < ar1_rss * (plan.df - df),
        curvature_p_value=p_value,
        correlation=0.0 if is_exact else _compute_correlation(weights, levels, steps),
        difference_correlation=_compute_correlation(weights, steps, second_steps),
        is_sorted=_is_sorted(increases, decreases),
    )


def is_sorted_with_white_noise(summary: ResidualSummary) -> bool:
    """Whether the rows are sorted by fitted value, and the residuals are a smooth curve plus
    nearly white noise. This common case needs no further pass."""
    sums = summary.sums
    is_white = sums["lagged_differences"] < -_WHITE_NOISE_THRESHOLD * sums["squared_differences"]
    return bool(is_white) and _is_sorted(sums["fitted_increases"], sums["fitted_decreases"])


def _is_sorted(increases: Floats, decreases: Floats) -> bool:
    majority = np.maximum(increases, decreases)
    return bool(np.any(majority > _MIN_SORTED_PROPORTION * (increases + decreases)))


def _compute_correlation(weights: Floats, gram: Floats, difference_gram: Floats) -> float:
    """The lag-1 autocorrelation of a linear combination of columns, as 1 - Durbin-Watson / 2."""
    total = float(weights @ gram @ weights)
    return 1 - float(weights @ difference_gram @ weights) / total / 2 if total > 0 else 0.0


def _regress_last_column(gram: Floats, column_count: int) -> tuple[Floats, float, int]:
    """Regress the last column on the first `column_count`. Returns the weights of the columns in
    the residual, the RSS and the rank."""
    scale = np.sqrt(np.where(gram.diagonal() > 0, gram.diagonal(), np.inf))[:column_count]
    correlations = gram[:column_count, :column_count] / scale / scale[:, None]
    solution, _, rank, _ = np.linalg.lstsq(
        correlations, gram[:column_count, -1] / scale, rcond=_RANK_TOLERANCE
    )
    weights = np.eye(len(gram))[-1]
    weights[:column_count] = -solution / scale
    return weights, max(float(weights @ gram @ weights), 0.0), int(rank)
