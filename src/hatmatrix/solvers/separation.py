"""Exact detection of infinite maximum likelihood estimates (Konis 2007).

Estimates are infinite if some direction leaves eta unchanged in every row but some whose response
is on the boundary, and moves those towards it. The deviance of such rows tends to 0 under IRLS, so
the direction lies in the null space of all other rows. It is found there by linear programming.
"""

import operator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
lazy from scipy import optimize, sparse

from hatmatrix.core.design_block import DesignBlock
from hatmatrix.core.mapped_blocks import MappedBlocks
from hatmatrix.core.moments import Moments, compute_moments
from hatmatrix.core.types import Floats, Mask
from hatmatrix.families.family import Family
from hatmatrix.solvers.weighted_least_squares import (
    WeightedLeastSquaresSolver,
    predict_observations,
)

# The columns of the null space have unit length, so a smaller entry is rounding error.
_TOLERANCE = 1e-8
# The linearised scores after a step are orthogonal to X. If none changes its sign, no direction
# separates the rows. The limit is far below 1 to allow for rounding errors in the step.
_MAX_SCORE_CHANGE = 1e-3


class Separation(NamedTuple):
    """`signs` is 1 or -1 for each infinite coefficient and otherwise 0. `row_count` rows are
    fitted exactly in the limit."""

    signs: Floats
    row_count: int


def _find_candidates(
    family: Family, shift: Floats, coefficients: Floats, max_deviance: float, block: Any
) -> Floats:
    """Return the limit's sign for each boundary row that is fitted almost exactly, and else 0."""
    _, y, eta, weights = predict_observations(shift, coefficients, block)
    with np.errstate(all="ignore"):
        deviance, limit = family.compute_derivatives(y, eta).deviance, family.link.apply(y)
    is_boundary = (y == 0) | (family.distribution.compute_variance(y) == 0)
    is_exact = (deviance if weights is None else deviance * weights) <= max_deviance
    is_infinite = np.abs(limit) > 1e15  # the tangent of the Cauchit link stays finite
    return np.where(is_boundary & is_exact & is_infinite, np.sign(limit), 0.0)


def _measure_score_change(
    family: Family, shift: Floats, coefficients: Floats, step: Floats, block: Any
) -> float:
    """Return the largest relative change that `step` makes to the score of a boundary row."""
    design, y, eta, _ = predict_observations(shift, coefficients, block)
    with np.errstate(all="ignore"):
        _, score, weight, _ = family.compute_derivatives(y, eta)
        changes = np.abs(weight * design.dot(step) / score)
    largest = changes[family.distribution.compute_variance(y) == 0].max(initial=0.0)
    return float(np.nan_to_num(largest, nan=np.inf))


def find_separation(
    solver: WeightedLeastSquaresSolver,
    family: Family,
    coefficients: Floats,
    aliased: Mask,
    max_deviance: float,
    step: Floats | None = None,
) -> Separation | None:
    """`coefficients` must bring the deviance within `max_deviance` of its infimum.

    `step` is the step of Fisher scoring from there, if it is known accurately.
    """
    if step is not None and not aliased.any():
        measure_change = partial(_measure_score_change, family, solver.shift, coefficients, step)
        if (solver.views or solver.rows).reduce_blocks(measure_change, max) < _MAX_SCORE_CHANGE:
            return None
    find_candidates = partial(_find_candidates, family, solver.shift, coefficients, max_deviance)
    counts = solver.rows.reduce_blocks(
        lambda block: np.array([np.count_nonzero(find_candidates(block)), len(block)]), operator.add
    )
    if not counts[0]:
        return None

    def compute_unweighted_moments(keep_candidates: bool) -> Moments:
        def select_rows(block: Any) -> DesignBlock:
            rows = DesignBlock.take(block, (find_candidates(block) == 0) | keep_candidates)
            rows.weights, rows.dense[:, -1] = None, 0.0
            return rows

        rows = MappedBlocks(solver.rows, select_rows)
        return compute_moments(rows, solver.intercept, solver.rank_tolerance)

    is_free, null_space = np.ones(len(aliased), dtype=bool), np.eye(len(aliased))
    if counts[0] < counts[1]:
        others = compute_unweighted_moments(False)
        is_free, null_space = others.aliased, others.orthogonalizer[:-1, :-1].copy()
        null_space[0] += solver.shift[:-1] @ null_space
    if not (is_free & ~aliased).any():
        return None
    full = compute_unweighted_moments(True)
    is_free = is_free & ~full.aliased
    factor = full.cholesky_factor[:, :-1] + np.outer(
        full.cholesky_factor[:, 0], (full.shift - solver.shift)[:-1]
    )
    lengths = np.linalg.norm(factor @ null_space[:, is_free], axis=0)
    null_space, shift = null_space[:, is_free] / lengths, solver.shift
    direction = coefficients[is_free] * lengths

    def project_rows(block: Any) -> Floats:
        """Return the candidates that move in the null space, signed and of unit length."""
        signs = find_candidates(block)
        rows = DesignBlock.take(block, signs != 0).subtract_shift(shift).dot(null_space)
        norms = np.linalg.norm(rows, axis=1)
        return (rows * (signs[signs != 0] / norms.clip(1e-300))[:, None])[norms > _TOLERANCE]

    def count_separated(block: Any) -> Floats:
        margins = project_rows(block) @ direction
        return np.array([np.sum(margins > _TOLERANCE * np.linalg.norm(direction)), len(margins)])

    row_count, moving_count = solver.rows.reduce_blocks(count_separated, operator.add)
    free_space = null_space
    if row_count < moving_count:
        rows = np.vstack(solver.rows.reduce_blocks(lambda b: [project_rows(b)], operator.iadd))
        direction, is_separated = _maximize_separated_rows(rows)
        row_count = is_separated.sum()
        _, singular_values, axes = np.linalg.svd(np.linalg.qr(rows[~is_separated], mode="r"))
        free_space = null_space @ axes[np.sum(singular_values > _TOLERANCE) :].T
    if not row_count:
        return None
    unshifted = np.column_stack([free_space, null_space @ direction])
    unshifted[0] -= shift[:-1] @ unshifted
    column_norms = np.linalg.norm(full.compute_unshifted_factor()[:, :-1], axis=0)
    contributions = np.abs(unshifted[:, :-1]) * column_norms[:, None]
    is_infinite = (contributions > _TOLERANCE * contributions.max(axis=0)).any(axis=1)
    return Separation(np.where(unshifted[:, -1] < 0, -1.0, 1.0) * is_infinite, int(row_count))


def _maximize_separated_rows(rows: Floats) -> tuple[Floats, Mask]:
    """Return a direction d with `rows @ d >= 0` that has the most positive entries, and those."""
    distinct, inverse = np.unique(rows.round(12), axis=0, return_inverse=True)
    count, width = distinct.shape
    result = optimize.linprog(
        np.append(np.zeros(width), -np.ones(count)),
        sparse.hstack([sparse.csr_array(-distinct), sparse.eye_array(count)]),
        np.zeros(count),
        bounds=[(None, None)] * width + [(0, 1)] * count,
    )
    return result.x[:width], result.x[width:][inverse] > 0.5
