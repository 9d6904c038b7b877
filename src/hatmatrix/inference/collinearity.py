"""Collinearity diagnostics, computed from the moments."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from hatmatrix.core.moments import Moments
from hatmatrix.core.rank import compute_qr_factor
from hatmatrix.core.types import Floats, Ints
from hatmatrix.solvers.constrained import eliminate, make_homogeneous

#: A VIF above 10 needs an eigenvalue below a tenth.
MAX_SMALL_EIGENVALUE = 0.1
_MIN_RELATION_WEIGHT = 0.05
#: A column is left out of a relation if the VIF keeps this proportion, in that step and overall.
_MIN_STEP_RETENTION, _MIN_TOTAL_RETENTION = 0.8, 0.5
#: Backward elimination starts from this many columns, those with the largest coefficients.
_MAX_CANDIDATES = 24


class Relation(NamedTuple):
    """A column as a linear combination of `others`. `error` is the RMS residual."""

    column: int
    others: Ints
    weights: Floats
    error: float


def find_exact_relation(moments: Moments, column: int) -> Relation:
    """An aliased column as a linear combination of earlier columns."""
    weights = -moments.orthogonalizer[:column, column]
    norms = np.linalg.norm(moments.cholesky_factor[:, : column + 1], axis=0)
    rounding = 1e-8 * norms[column] + 100 * moments.rank_tolerance.rounding_error[column]
    involved = np.flatnonzero(np.abs(weights) * norms[:column] > rounding)
    return Relation(column, involved, weights[involved], 0.0)


def _select_estimable_block(moments: Moments, matrix: Floats) -> Floats:
    first, kept = int(moments.intercept), ~moments.aliased[int(moments.intercept) :]
    block = matrix[first:-1, first:-1]
    return block if kept.all() else block[kept][:, kept]


def _list_estimable_columns(moments: Moments) -> Ints:
    """The predictors that have estimates."""
    return np.flatnonzero(~moments.aliased)[int(moments.intercept) :]


def compute_vifs(moments: Moments, groups: Iterable[Sequence[int]]) -> list[tuple[float, int]]:
    """The generalised VIF (Fox and Monette, 1992) and the df of each group of columns."""
    triangle, kept = (
        _select_estimable_block(moments, moments.cholesky_factor),
        _list_estimable_columns(moments).tolist(),
    )
    inverse = _select_estimable_block(moments, moments.orthogonalizer) / triangle.diagonal()
    single_vifs = (np.einsum("ij,ij->j", triangle, triangle) * np.vecdot(inverse, inverse)).tolist()
    indices = {column: index for index, column in enumerate(kept)}

    def compute_group_vif(group_indices: Any) -> float:
        if len(group_indices) < 2:
            return single_vifs[group_indices[0]] if group_indices else np.inf
        # The GVIF of a group equals that of its complement, so use the smaller of the two.
        group_indices = (
            group_indices
            if 2 * len(group_indices) <= len(triangle)
            else np.delete(np.arange(len(triangle)), group_indices)
        )
        pivots = (
            compute_qr_factor(triangle[:, group_indices]).diagonal()
            * compute_qr_factor(inverse[group_indices].T).diagonal()
        )
        return float(np.exp(min(2 * np.log(np.abs(pivots)).sum(), 700.0)))

    members = ([indices[column] for column in group if column in indices] for group in groups)
    return [(compute_group_vif(group_indices), len(group_indices)) for group_indices in members]


def compute_eigenvalues(moments: Moments) -> Floats:
    """The predictors' correlation eigenvalues, descending, with 0 for each aliased column."""
    first = int(moments.intercept)
    triangle = moments.cholesky_factor[first:-1, first:-1][~moments.aliased[first:]]
    norms = np.linalg.norm(triangle, axis=0)
    varies = norms > moments.rank_tolerance.rounding_error[first:-1]
    values = np.linalg.svd(triangle[:, varies] / norms[varies], compute_uv=False) ** 2
    return np.append(values, np.zeros(len(norms) - len(values)))


def compute_belsley_table(moments: Moments) -> tuple[Floats, Floats]:
    """The condition indices of the uncentered, unit-norm columns, and for each a row of
    variance-decomposition proportions."""
    kept = ~moments.aliased
    triangle = moments.compute_unshifted_factor()[:-1, :-1][kept][:, kept]
    _, singular, vectors = np.linalg.svd(triangle / np.linalg.norm(triangle, axis=0))
    components = (vectors / singular[:, None]) ** 2
    proportions = np.full((len(singular), len(kept)), np.nan)
    proportions[:, kept] = components / components.sum(axis=0)
    return singular[0] / singular, proportions


def find_near_relations(moments: Moments) -> list[Relation]:
    """An equation for each small eigenvalue, omitting columns with negligible weights.

    The eigenvectors mix separate dependencies, so they are first reduced by Gaussian elimination.
    """
    kept, triangle = (
        _list_estimable_columns(moments),
        _select_estimable_block(moments, moments.cholesky_factor),
    )
    norms = np.linalg.norm(triangle, axis=0)
    triangle = triangle / norms
    _, singular, vectors = np.linalg.svd(triangle)
    system = make_homogeneous(vectors[singular**2 < MAX_SMALL_EIGENVALUE][::-1])
    rows, pivots = eliminate(system, np.ones(len(kept))) or ((), ())
    relations = []
    for row, pivot in zip(rows, pivots, strict=True):
        threshold = min(_MIN_RELATION_WEIGHT, float(np.linalg.norm(triangle @ row[:-1])))
        row = np.where(np.abs(row[:-1]) >= threshold, row[:-1], 0.0)
        relations.append(_build_relation(moments, row / norms * norms[pivot], pivot))
    return relations


def _build_relation(moments: Moments, combination: Floats, pivot: int) -> Relation:
    """`combination` weights the estimable predictors so that they nearly cancel; at `pivot` it
    is 1."""
    kept, triangle = (
        _list_estimable_columns(moments),
        _select_estimable_block(moments, moments.cholesky_factor),
    )
    total = moments.weight if moments.intercept else moments.row_count
    error = float(np.linalg.norm(triangle @ combination) / np.sqrt(total))
    weights = np.zeros(len(moments.aliased))
    weights[kept] = -combination
    if moments.intercept:
        weights[0] = -weights @ moments.means[:-1]
    weights[kept[pivot]] = 0.0
    others = np.flatnonzero(weights)
    return Relation(int(kept[pivot]), others, weights[others], error)


def _regress_columns(
    matrix: Floats, predictors: Ints, responses: Ints
) -> tuple[Floats, Floats, Floats]:
    """The coefficients, the predictors' inverse Gram matrix, and the RSS of each response."""
    count, factor = len(predictors), compute_qr_factor(matrix[:, np.append(predictors, responses)])
    inverse = np.linalg.inv(factor[:count, :count])
    residual_sums = (factor[count:, count:] ** 2).sum(axis=0)
    return inverse @ factor[:count, count:], inverse @ inverse.T, residual_sums


def explain_inflation(moments: Moments, group: Sequence[int]) -> tuple[Relation, float]:
    """The regression that causes the VIF of a group of columns, and the VIF that it accounts for.

    The group's most inflated column is regressed on the columns outside the group, and backward
    elimination removes those that contribute little.
    """
    kept, triangle = (
        _list_estimable_columns(moments),
        _select_estimable_block(moments, moments.cholesky_factor),
    )
    norms = np.linalg.norm(triangle, axis=0)
    triangle, is_member = triangle / norms, np.isin(kept, group)
    members, predictors = np.flatnonzero(is_member), np.flatnonzero(~is_member)
    coefficients, _, residual_sums = _regress_columns(triangle, predictors, members)
    most_inflated = int(residual_sums.argmin())
    predictors = predictors[np.argsort(-np.abs(coefficients[:, most_inflated]))[:_MAX_CANDIDATES]]
    coefficients, precision, (rss,) = _regress_columns(
        triangle, predictors, members[[most_inflated]]
    )
    coefficients, is_retained = coefficients[:, 0], np.ones(len(predictors), dtype=bool)
    for _ in range(len(predictors) - 1):
        candidates = np.flatnonzero(is_retained)
        increases = coefficients[candidates] ** 2 / precision.diagonal()[candidates]
        index, new_rss = candidates[increases.argmin()], rss + increases.min()
        if new_rss > min(
            rss / _MIN_STEP_RETENTION, residual_sums[most_inflated] / _MIN_TOTAL_RETENTION
        ):
            break
        update = precision[index] / precision[index, index]
        coefficients -= update * coefficients[index]
        precision -= np.outer(update, precision[index])
        rss, is_retained[index] = new_rss, False
    pivot, combination = int(members[most_inflated]), np.zeros(len(kept))
    combination[predictors[is_retained]], combination[pivot] = -coefficients[is_retained], 1.0
    return _build_relation(moments, combination / norms * norms[pivot], pivot), float(1 / rss)
