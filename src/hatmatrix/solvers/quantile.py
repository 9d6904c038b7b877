"""Exact regression quantiles: minimise the sum of `r * (quantile - (r < 0))` over the residuals r.

The linear program is solved by a primal-dual interior-point method, and its solution is then moved
to a vertex. On many rows, those far from the fitted plane are aggregated into two pseudo-rows, and
the signs of their residuals are verified afterwards (Portnoy and Koenker 1997).
"""

import math
from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

from hatmatrix.core.types import Floats, Ints
from hatmatrix.errors import HatmatrixError

_MAX_ITERATIONS, _GAP_TOLERANCE, _STEP_FRACTION = 200, 1e-13, 0.9995
# A move to a vertex that exceeds this proportion of a typical residual shows a non-unique solution.
_MIN_FACE_WIDTH = 1e-6
_MIN_BAND_ROWS, _NEWTON_STEPS = 600, 4


class QuantileProblem(NamedTuple):
    """The columns of `matrix @ whitening` are orthonormal. Rows are multiplied by their weights."""

    matrix: Floats
    y: Floats
    whitening: Floats

    def take(self, rows: Ints | slice) -> Floats:
        """Return some rows of the orthonormal columns."""
        return self.matrix[rows] @ self.whitening

    def compute_residuals(self, coef: Floats) -> Floats:
        return self.y - self.matrix @ (self.whitening @ coef)

    def sum_rows(self, multipliers: Floats) -> Floats:
        return multipliers @ self.matrix @ self.whitening


class QuantileSolution(NamedTuple):
    """`coef` belongs to the orthonormal columns."""

    coef: Floats
    residuals: Floats
    is_unique: bool


def solve_quantile(
    problem: QuantileProblem, quantile: float, start: Floats | None = None
) -> QuantileSolution:
    row_count, rank = len(problem.y), problem.whitening.shape[1]
    band_size = max(_MIN_BAND_ROWS, int(1.5 * rank**0.75 * row_count**0.4))
    if row_count < 6 * band_size:
        coef, is_unique = _solve_program(problem.take(slice(None)), problem.y, quantile)
        return QuantileSolution(coef, problem.compute_residuals(coef), is_unique)
    coef, residuals = _approximate_solution(problem, quantile, start, band_size)
    distances = np.abs(residuals)
    rounding = 1e-13 * np.abs(problem.y[:band_size]).mean()
    is_in_band = distances <= max(np.partition(distances, band_size)[band_size], rounding)
    while True:
        rows = np.flatnonzero(is_in_band)
        signs = np.sign(residuals) * ~is_in_band
        members = np.array([signs > 0, signs < 0], dtype=np.float64)
        matrix = np.vstack([problem.take(rows), problem.sum_rows(members)])
        step, is_unique = _solve_program(
            matrix, np.append(residuals[rows], members @ residuals), quantile
        )
        new_residuals = problem.compute_residuals(coef + step)
        # The aggregated loss is a lower bound of the loss, and equals it if no sign has changed.
        changed = np.flatnonzero(signs * new_residuals < -rounding)
        if not len(changed):
            return QuantileSolution(coef + step, new_residuals, is_unique)
        # The band at most doubles, by the rows that change sign earliest along the step.
        crossings = residuals[changed] / (residuals[changed] - new_residuals[changed])
        is_in_band[changed[np.argsort(crossings)[: len(rows)]]] = True


def _approximate_solution(
    problem: QuantileProblem, quantile: float, start: Floats | None, band_size: int
) -> tuple[Floats, Floats]:
    """Take Newton steps on the subgradient, with a Hessian from the rows of small residual."""
    row_count = len(problem.y)
    if start is None:
        rows = np.random.default_rng(0).choice(row_count, band_size, replace=False)
        start = _solve_dual(problem.take(rows), problem.y[rows], quantile, 1e-3)
    coef, residuals = start, problem.compute_residuals(start)
    stride = max(row_count // (20 * band_size), 1)
    proportion = 0.4 * min(quantile, 1 - quantile)
    for iteration in range(_NEWTON_STEPS):
        if iteration < 2:
            distances = np.abs(residuals[::stride])
            bandwidth = float(np.quantile(distances, proportion))
            near = problem.take(np.flatnonzero(distances <= bandwidth) * stride)
            hessian = near.T @ near * stride + 0.01 * proportion * np.eye(len(coef))
        step = (
            2
            * bandwidth
            * np.linalg.solve(
                hessian, problem.sum_rows(np.where(residuals < 0, quantile - 1, quantile))
            )
        )
        trial = problem.compute_residuals(coef + step)
        if not compute_check_loss(trial, quantile) < compute_check_loss(residuals, quantile):
            break
        coef, residuals = coef + step, trial
    return coef, residuals


def compute_check_loss(residuals: Floats, quantile: float) -> float:
    return float(np.abs(residuals).sum() / 2 + (quantile - 0.5) * residuals.sum())


def _solve_program(matrix: Floats, y: Floats, quantile: float) -> tuple[Floats, bool]:
    """Return an optimal vertex, and whether it is the only solution."""
    coef = _solve_dual(matrix, y, quantile, _GAP_TOLERANCE)
    residuals, projected = y - matrix @ coef, matrix.copy()
    typical, min_norms = np.median(np.abs(residuals)), 1e-16 * np.vecdot(matrix, matrix)
    min_width = _MIN_FACE_WIDTH * typical + 1e-10 * np.median(np.abs(y))
    is_unique = True
    # Move to the nearest hyperplane of zero residual, and continue within it. No residual changes
    # sign on the way, so the loss is linear along the move and stays at its minimum.
    for _ in coef:
        norms = np.vecdot(projected, projected)
        is_candidate = norms > min_norms
        row = np.argmin(
            np.divide(
                np.abs(residuals), np.sqrt(norms), out=np.full(len(y), np.inf), where=is_candidate
            )
        )
        if not is_candidate[row]:
            return coef, False
        direction = projected[row] / norms[row]
        changes, length = projected @ direction, residuals[row]
        is_unique &= bool(abs(length) <= min_width)
        coef, residuals = coef + length * direction, residuals - length * changes
        projected -= np.outer(changes, projected[row])
    return coef, is_unique


def _solve_dual(matrix: Floats, y: Floats, quantile: float, tolerance: float) -> Floats:
    """Maximise y'a subject to X'a = (1 - quantile) X'1 and 0 <= a <= 1, by Mehrotra's method.

    The multipliers of the equations are the coefficients, which are returned. `slack` holds a and
    1 - a, and `parts` the negative and positive parts of the residuals.
    """
    row_count, sign = len(y), np.array([[1.0], [-1.0]])
    slack = np.array([[1 - quantile], [quantile]]).repeat(row_count, axis=1)
    target = slack[0] @ matrix
    row_weights = 1 / (np.vecdot(matrix, matrix) + 1e-300)
    coef = _solve_factored(_factor_gram(matrix, row_weights), row_weights * y @ matrix)
    residuals = y - matrix @ coef
    scale = float(np.median(np.abs(residuals))) or float(np.abs(residuals).mean())
    if not scale:
        return coef
    parts = np.maximum(-sign * residuals, 0) + scale
    for _ in range(_MAX_ITERATIONS):
        gap = float(np.vdot(slack, parts))
        if gap <= tolerance * scale * row_count:
            return coef
        ratios = parts / slack
        weights = 1 / (ratios[0] + ratios[1])
        factor, infeasibility = _factor_gram(matrix, weights), target - slack[0] @ matrix
        centering: Floats | float = 0.0
        right_side = parts[1] - parts[0]
        for is_corrector in (False, True):
            coef_step = _solve_factored(factor, weights * right_side @ matrix - infeasibility)
            slack_step = sign * (weights * (right_side - matrix @ coef_step))
            parts_step = centering - parts - ratios * slack_step
            primal = _STEP_FRACTION / max(-(slack_step / slack).min(), _STEP_FRACTION)
            dual = _STEP_FRACTION / max(-(parts_step / parts).min(), _STEP_FRACTION)
            new_slack, new_parts = slack + primal * slack_step, parts + dual * parts_step
            if not is_corrector:
                barrier = (float(np.vdot(new_slack, new_parts)) / gap) ** 3 * gap / slack.size
                centering = correction = (barrier - slack_step * parts_step) / slack
                right_side = right_side + correction[0] - correction[1]
        slack, parts, coef = new_slack, new_parts, coef + dual * coef_step
    raise HatmatrixError(
        f"The linear program for quantile={quantile:g} did not converge in {_MAX_ITERATIONS} "
        f"iterations (duality gap {gap / scale / row_count:.1e}). Remove nearly collinear terms."
    )


def _factor_gram(matrix: Floats, weights: Floats) -> Floats:
    """A ridge at the level of rounding keeps a singular matrix factorable."""
    scaled = matrix * np.sqrt(weights)[:, None]
    gram = scaled.T @ scaled
    gram.flat[:: len(gram) + 1] += 1e-15 * math.sqrt(len(gram)) * gram.trace() + 1e-300
    return lapack.dpotrf(gram)[0]


def _solve_factored(factor: Floats, right_side: Floats) -> Floats:
    return lapack.dpotrs(factor, right_side)[0]
