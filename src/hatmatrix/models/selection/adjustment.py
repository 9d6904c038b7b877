"""The selection adjustment for a search among the subsets of a model's terms."""

import math

import numpy as np

from hatmatrix.core.moments import Moments
from hatmatrix.design.design import Design
from hatmatrix.inference.estimates import compute_f_p_value
from hatmatrix.inference.selection import SelectionAdjustment, compute_sidak_p_value
from hatmatrix.solvers.least_squares import LeastSquaresSolution
from hatmatrix.solvers.stepwise import Candidates, Move, StepRule, search_stepwise

# With fewer residual degrees of freedom, the t quantiles of a large full model leave no power.
_MIN_RESIDUAL_DF = 5
_SCREENING_LEVEL = 0.05
# Calibrated by simulation over n, the column count, correlation and signal strength.
_SEARCH_COUNT_SCALE, _OMITTED_VARIANCE_SCALE = 2.5, 1.6


def adjust_for_subset_search(
    design: Design,
    full: Moments,
    prerequisites: list[set[int]],
    selected: Moments,
    solution: LeastSquaresSolution,
) -> SelectionAdjustment:
    """`design` and `full` describe the largest candidate; `solution` solves `selected`."""
    first, n = int(design.intercept), full.row_count
    column_count = full.rank - first
    if n - full.rank >= max(min(_MIN_RESIDUAL_DF, column_count // 4), 1):
        method, rss, df = "sigma and the overall test from the full model", full.rss, n - full.rank
        effects = full.cholesky_factor[first:-1, -1]
        f_df, mean_square = column_count, float(effects @ effects) / max(column_count, 1)
        f_statistic = mean_square * df / rss if rss and column_count else math.nan
        overall_p_value = compute_f_p_value(f_statistic, f_df, df)
        # The t statistics share one sigma, so with a small df extra tests add little error rate.
        entropy = _compute_search_entropy(column_count, selected, solution)
        search_count = 1 + _SEARCH_COUNT_SCALE * entropy * df / (df + column_count)
        omitted_scale = _OMITTED_VARIANCE_SCALE
    else:
        method = "sigma and the overall test from Bonferroni forward selection"
        column_count = len(design.names) - first
        candidates = Candidates(full, [term.columns for term in design.terms], prerequisites)
        rule = StepRule(None, _SCREENING_LEVEL / max(len(design.terms), 1), 1.0)
        moves = search_stepwise(candidates, set(), True, False, rule)[1]
        rss, df = moves[-1].rss, n - moves[-1].rank
        f_statistic, f_df, overall_p_value = _test_best_term(candidates, moves[0])
        search_count = math.exp(min(_compute_search_entropy(column_count, selected, solution), 50))
        omitted_scale = 1.0
    variance = rss / df if df else math.nan
    # New rows need not have the dropped columns. Their contributions to the full model's
    # variance and to the difference between the two fits are averaged over those columns.
    gap = max(selected.rss - rss, 0.0) / variance if variance > 0 else 0.0
    omitted = omitted_scale * (full.rank - selected.rank + gap) / max(n - selected.rank, 1)
    mean_weight = full.weight / n if first else math.exp(full.log_weight / n)
    return SelectionAdjustment(
        method=method,
        sigma=math.sqrt(variance),
        df=df,
        column_count=column_count,
        multiplicity=search_count,
        leverage_factor=1 + omitted,
        omitted_variance=omitted / mean_weight,
        f_statistic=f_statistic,
        f_df=f_df,
        f_p_value=overall_p_value,
    )


def _compute_search_entropy(
    column_count: int, selected: Moments, solution: LeastSquaresSolution
) -> float:
    """The log count of the selected-size models that hold a given column, times the mean R² of
    a selected column on the others.

    Orthogonal columns have the same t statistic in every submodel, and this is then 0.
    """
    first = int(selected.intercept)
    columns = np.flatnonzero(~solution.aliased)[first:]
    if not 1 < len(columns) < column_count:
        return 0.0
    centred_factor, covariance_factor = (
        selected.cholesky_factor[first:, columns],
        solution.covariance_factor[columns],
    )
    vif = (centred_factor**2).sum(axis=0) * (covariance_factor**2).sum(axis=1)
    r_squared = max(1 - float(np.mean(1 / vif)), 0.0)
    return r_squared * math.log(math.comb(column_count - 1, len(columns) - 1))


def _test_best_term(candidates: Candidates, empty: Move) -> tuple[float, int, float]:
    """The most significant single term's F, its df, and its p-value among all the terms."""
    tests = [
        (*candidates.test_moves(empty, move), move.rank - empty.rank)
        for move in candidates.list_additions(set(), empty.rank)
    ]
    statistic, p_value, df = min(tests, key=lambda test: test[1], default=(math.nan, math.nan, 0))
    return statistic, df, float(compute_sidak_p_value(p_value, len(candidates.columns)))
