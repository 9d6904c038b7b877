"""Least squares under linear constraints: minimise the RSS where A b = c and G b >= h.

A system of equations is one matrix with the right-hand sides as its last column.
"""

from dataclasses import replace

import numpy as np
lazy from scipy.optimize import nnls

from hatmatrix.core import rank
from hatmatrix.core.moments import Moments
from hatmatrix.core.types import Floats, Ints, Mask
from hatmatrix.errors import HatmatrixError
from hatmatrix.solvers.least_squares import LeastSquaresSolution, solve_moments

_CANCELLATION_TOLERANCE = 1e-11


def compute_column_norms(moments: Moments) -> Floats:
    """Return the norm of each shifted column, or 1 if that is 0, to scale the coefficients."""
    factor = moments.cholesky_factor[:, :-1]
    norms = np.sqrt(np.einsum("ij,ij->j", factor, factor))
    norms[norms == 0] = 1.0
    return norms


def make_homogeneous(functions: Floats) -> Floats:
    """The equations that set these functions of the coefficients to 0."""
    return np.concatenate((functions, np.zeros((len(functions), 1))), axis=1)


def shift_equations(system: Floats, shift: Floats) -> Floats:
    """Rewrite equations in terms of the coefficients of the shifted columns."""
    return system - system[:, :1] * shift


def multiply_and_flush(left: Floats, right: Floats) -> Floats:
    """Return the matrix product, with entries below their rounding error flushed to 0."""
    product = left @ right
    return np.where(np.abs(product) <= 1e-14 * (np.abs(left) @ np.abs(right)), 0.0, product)


def eliminate(system: Floats, norms: Floats) -> tuple[Floats, Ints] | None:
    """Return the reduced row echelon form of `system` without zero rows, and its pivot columns.

    None if the equations contradict one another.
    """
    rows, magnitudes = system.copy(), np.abs(system)
    kept, pivots = [], []
    for i, row in enumerate(rows):
        if not row[:-1].any():
            if row[-1]:
                return None
            continue
        pivot = int((np.abs(row[:-1]) / norms).argmax())
        magnitudes[i] /= abs(row[pivot])
        row /= row[pivot]
        if len(others := rows[:, pivot].nonzero()[0]) > 1:
            others = others[others != i]
            factors = rows[others, pivot, None]
            magnitudes[others] = np.maximum(magnitudes[others], np.abs(factors * row))
            reduced = rows[others] - factors * row
            rows[others] = np.where(
                np.abs(reduced) <= _CANCELLATION_TOLERANCE * magnitudes[others], 0.0, reduced
            )
        kept.append(i)
        pivots.append(pivot)
    return rows[kept], np.array(pivots, dtype=np.intp)


def find_estimable(functions: Floats, solution: LeastSquaresSolution, norms: Floats) -> Mask:
    """Which functions of the shifted coefficients have the same value at every solution."""
    null_space = solution.null_space
    if not null_space.size:
        return np.ones(len(functions), dtype=bool)
    magnitudes = np.outer(
        np.linalg.norm(functions / norms, axis=1),
        np.linalg.norm(null_space * norms[:, None], axis=0),
    )
    return (np.abs(functions @ null_space) <= 1e-8 * magnitudes).all(axis=1)


def solve_equalities(moments: Moments, system: Floats) -> LeastSquaresSolution:
    """Eliminate the pivot coefficients, and solve for the free ones."""
    if not len(system):
        return solve_moments(moments)
    shift, norms = moments.shift, compute_column_norms(moments)
    unshifted, reduced = eliminate(system, norms), eliminate(shift_equations(system, shift), norms)
    if unshifted is None or reduced is None:
        raise HatmatrixError("The constraints contradict one another: the system is infeasible.")
    rows, pivots = reduced
    free = np.delete(np.arange(len(shift)), pivots)
    # The columns of [X y] times this are those of the free problem, response included.
    basis = np.eye(len(shift))[:, free]
    basis[pivots] = -rows[:, free]
    rounding_error, floor = np.array(
        [moments.rank_tolerance.rounding_error, moments.rank_tolerance.floor]
    ) @ np.abs(basis)
    floor[-1] = 0.0
    rank_tolerance = rank.RankTolerance(rounding_error, floor)
    cholesky_factor, orthogonalizer = rank.triangularize(
        moments.cholesky_factor @ basis, rank_tolerance
    )
    free_solution = solve_moments(
        Moments(
            moments.row_count,
            0.0,
            False,
            0 * rounding_error,
            cholesky_factor,
            orthogonalizer,
            rank_tolerance,
        )
    )
    expansion = basis[:-1, :-1]
    shifted_coef = expansion @ free_solution.coef - basis[:-1, -1]
    coef, factor = shifted_coef.copy(), expansion @ free_solution.covariance_factor
    coef[0] += shift[-1] - shift[:-1] @ shifted_coef
    factor[0] -= shift[:-1] @ factor
    is_fixed = np.count_nonzero(unshifted[0][:, :-1], axis=1) == 1
    coef[unshifted[1][is_fixed]], factor[unshifted[1][is_fixed]] = unshifted[0][is_fixed, -1], 0.0
    aliased = np.zeros(len(coef), dtype=bool)
    aliased[free[:-1]] = free_solution.aliased
    null_space = expansion @ free_solution.null_space
    tolerance = 1e-6 * norms + 100 * moments.rank_tolerance.rounding_error[:-1]
    total_weight = moments.weight if moments.intercept else moments.row_count
    return replace(
        free_solution,
        shift=shift,
        shifted_coef=shifted_coef,
        coef=coef,
        aliased=aliased,
        covariance_factor=factor,
        shifted_covariance_factor=expansion @ free_solution.covariance_factor,
        null_space=null_space,
        null_tolerance=tolerance @ np.abs(null_space) / np.sqrt(total_weight),
    )


def solve_constrained(
    moments: Moments, system: Floats, is_bound: Mask
) -> tuple[LeastSquaresSolution, Mask]:
    """Return the solution, and which inequalities (rows that mean >=) are active."""
    solution, active = solve_equalities(moments, system[~is_bound]), is_bound.copy()
    if not is_bound.any():
        return solution, active
    bounds = shift_equations(system[is_bound], moments.shift)
    if not find_estimable(bounds[:, :-1], solution, compute_column_norms(moments)).all():
        raise HatmatrixError(
            "An inequality in constraints involves linearly dependent columns. Drop the aliased "
            "column."
        )
    active[is_bound] = _find_active_bounds(bounds, solution)
    if active.any():
        solution = solve_equalities(moments, system[~is_bound | active])
    if (_compute_violations(bounds, solution, 1e-7) > 0).any():
        raise HatmatrixError("The constraints contradict one another: the system is infeasible.")
    return solution, active


def _compute_violations(bounds: Floats, solution: LeastSquaresSolution, tolerance: float) -> Floats:
    point = np.append(-solution.shifted_coef, 1.0)
    violations = bounds @ point
    return np.where(np.abs(violations) <= tolerance * np.abs(bounds) @ np.abs(point), 0, violations)


def _find_active_bounds(bounds: Floats, solution: LeastSquaresSolution) -> Mask:
    """The RSS grows by the squared length of a step z, so find the shortest feasible one.

    The dual problem is non-negative least squares (Lawson and Hanson, 1974, chapter 23).
    """
    normals = multiply_and_flush(bounds[:, :-1], solution.shifted_covariance_factor)
    norms = np.linalg.norm(normals, axis=1)
    distances = _compute_violations(bounds, solution, 1e-13) / np.where(norms > 0, norms, np.inf)
    if not (distances > 0).any():
        return distances > 0
    unit_normals = normals / np.where(norms > 0, norms, 1.0)[:, None]
    matrix = np.vstack([unit_normals.T, distances / distances.max()])
    target = np.append(np.zeros(solution.rank), 1.0)
    return nnls(matrix, target, maxiter=30 * len(bounds))[0] > 0
