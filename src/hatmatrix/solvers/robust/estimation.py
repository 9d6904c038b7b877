"""M, S and MM estimates as losses on the IRLS loop.

The rows are one block in memory, so a loss can estimate the scale from all the residuals.
"""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from hatmatrix.core.design_block import CategoricalBlock, DesignBlock
from hatmatrix.core.mapped_blocks import ListedBlocks
from hatmatrix.core.types import Floats
from hatmatrix.families.loss import LossDerivatives
from hatmatrix.solvers.least_squares import LeastSquaresSolution, LinearFunction
from hatmatrix.solvers.robust.psi import (
    PSI_FUNCTIONS,
    S_BISQUARE,
    Bisquare,
    Psi,
    compute_m_scale,
    compute_mad_scale,
    compute_median,
)
from hatmatrix.solvers.robust.search import compute_typical_size, search_s_candidates
from hatmatrix.solvers.weighted_least_squares import WeightedLeastSquaresSolver

#: The weight of a rejected row in least squares, which needs positive weights.
MIN_WEIGHT = 1e-200
# A scale below this proportion of a typical response is rounding error.
_MIN_RELATIVE_SCALE = 3e-14
_TOLERANCE, _MAX_ITERATIONS, _MAX_NEWTON_ITERATIONS = 1e-18, 2000, 20
# Reweighted steps select the local minimum, and Newton steps then converge to it. With many rows
# for each column the objective is smooth, so Newton steps can start earlier.
_NEWTON_TOLERANCE, _SMOOTH_NEWTON_TOLERANCE, _SMOOTH_ROWS_PER_COLUMN = 1e-5, 1e-2, 500
_MAX_CENTER_ROWS = 2000


@dataclass
class WhitenedRows(DesignBlock):
    """Rows minus `shift`, times the square roots of their precisions."""

    y: Floats = field(kw_only=True)
    shift: Floats = field(kw_only=True)
    min_scale: float = field(kw_only=True)
    offset: None = None

    def compute_residuals(self, coefficients: Floats) -> Floats:
        return self.y - self.dot(coefficients)

    def convert_factor(self, solution: LeastSquaresSolution) -> Floats:
        """Return the covariance factor of `solution` for the columns of these rows."""
        factor = solution.shifted_covariance_factor.copy()
        factor[0] += (self.shift - solution.shift)[:-1] @ factor
        return factor


def whiten_rows(rows: DesignBlock, intercept: bool) -> WhitenedRows:
    """Centre the columns at medians, which an outlier cannot move away from the other rows.

    `rows` is overwritten.
    """
    shift, stride = np.zeros(rows.width), len(rows) // _MAX_CENTER_ROWS + 1
    if intercept:
        shift[rows.dense_columns[1:]] = compute_median(rows.dense[::stride, 1:].T)
    dense = np.asfortranarray(rows.dense)
    dense -= shift[rows.dense_columns]
    categoricals, response = rows.categoricals, dense[:, -1] + shift[-1]
    if rows.weights is not None:
        roots = np.sqrt(rows.weights)
        dense *= roots[:, None]
        response = response * roots
        categoricals = [
            CategoricalBlock(c.columns, c.codes, roots if c.values is None else roots * c.values)
            for c in categoricals
        ]
    min_scale = _MIN_RELATIVE_SCALE * compute_typical_size(response[::stride])
    layout = rows.dense_columns, categoricals, rows.width
    return WhitenedRows(dense, *layout, y=dense[:, -1], shift=shift, min_scale=min_scale)


@dataclass(kw_only=True)
class _RobustLoss:
    """`is_newton` replaces the robustness weights by the second derivatives."""

    is_newton: bool = False

    def differentiate_psi(
        self, psi: Psi, u: Floats, scale: float, deviance: Floats, is_scale: bool = False
    ) -> LossDerivatives:
        """Return the derivatives of a loss in units of the variance, or of log `scale`."""
        weights = np.maximum(psi.compute_weights(u), MIN_WEIGHT)
        scores = weights * u
        factor = len(u) / max(float(scores @ u), 1e-3 * len(u)) if is_scale else 1.0
        curvatures = psi.compute_curvatures(u) if self.is_newton else weights
        return LossDerivatives(deviance, scores * factor * scale, curvatures * factor)


@dataclass
class _FixedScaleLoss(_RobustLoss):
    psi: Bisquare
    scale: float

    def compute_derivatives(self, y: Floats, eta: Floats) -> LossDerivatives:
        u = (y - eta) / self.scale
        deviance = self.psi.compute_losses(u) * ((self.psi.c * self.scale) ** 2 / 3)
        return self.differentiate_psi(self.psi, u, self.scale, deviance)


@dataclass
class _ScaleLoss(_RobustLoss):
    """The deviance of each row is the square of the M-scale."""

    df: int
    min_scale: float
    last_scale: Floats | None = None

    def compute_scale(self, residuals: Floats) -> float:
        self.last_scale = compute_m_scale(residuals, self.df, self.min_scale, self.last_scale)
        return float(self.last_scale)

    def compute_derivatives(self, y: Floats, eta: Floats) -> LossDerivatives:
        scale = self.compute_scale(residuals := y - eta)
        deviance = np.full(len(y), scale**2)
        return self.differentiate_psi(S_BISQUARE, residuals / scale, scale, deviance, True)


@dataclass
class _MadScaleLoss(_RobustLoss):
    """Estimating equations whose scale is the MAD of the current residuals. They minimise no
    objective, so the deviance is constant and only sets the unit of the convergence test."""

    psi: Psi
    min_scale: float

    def compute_derivatives(self, y: Floats, eta: Floats) -> LossDerivatives:
        scale = float(compute_mad_scale(residuals := y - eta, self.min_scale))
        ones, score, weight, _ = self.differentiate_psi(
            self.psi, residuals / scale, scale, np.ones(len(y))
        )
        return LossDerivatives(ones, score / scale**2, weight / scale / scale)


class RobustEstimate(NamedTuple):
    """`function` gives the residuals of unwhitened rows. `initial_residuals` are the S-estimate's.
    If `is_exact`, about half of the residuals or more are 0, and `scale` is their rounding error.
    """

    function: LinearFunction
    residuals: Floats
    scale: float
    is_exact: bool
    converged: bool
    initial_residuals: Floats | None


def _minimize_loss(
    rows: WhitenedRows, loss: _FixedScaleLoss | _ScaleLoss | _MadScaleLoss, start: Floats
) -> tuple[Floats, bool]:
    solver = WeightedLeastSquaresSolver(ListedBlocks([rows]), loss, 0 * rows.shift, False)
    is_smooth = len(rows) > _SMOOTH_ROWS_PER_COLUMN * rows.width
    tolerance = _SMOOTH_NEWTON_TOLERANCE if is_smooth else _NEWTON_TOLERANCE
    near = solver.minimize_loss(start, tolerance=tolerance, max_iterations=_MAX_ITERATIONS)
    result = replace(solver, newton_loss=replace(loss, is_newton=True)).minimize_loss(
        near.coefficients, tolerance=_TOLERANCE, max_iterations=_MAX_NEWTON_ITERATIONS
    )
    if not result.converged:
        result = solver.minimize_loss(
            near.coefficients, tolerance=_TOLERANCE, max_iterations=_MAX_ITERATIONS
        )
    return result.coefficients, result.converged


@np.errstate(over="ignore", under="ignore")
def estimate_robustly(
    rows: WhitenedRows,
    least_squares: LeastSquaresSolution,
    method: str,
    seed: int,
    subset_count: int = 500,
) -> RobustEstimate:
    """Return the MM-estimate (Yohai, 1987), or the M-estimate that starts from least squares."""
    psi, min_scale, initial_residuals = PSI_FUNCTIONS[method], rows.min_scale, None
    if method == "mm":
        assert isinstance(psi, Bisquare)
        leverage = rows.compute_squared_norms(rows.convert_factor(least_squares))
        columns, minima = np.flatnonzero(~least_squares.aliased), []
        for start in search_s_candidates(rows, columns, leverage, min_scale, seed, subset_count):
            loss = _ScaleLoss(len(rows) - len(columns), min_scale)
            coefficients, converged = _minimize_loss(rows, loss, start)
            residuals = rows.compute_residuals(coefficients)
            minima.append((loss.compute_scale(residuals), coefficients, converged, residuals))
        scale, start, has_scale_converged, initial_residuals = min(minima, key=lambda m: m[0])
        coefficients, converged = _minimize_loss(rows, _FixedScaleLoss(psi, scale), start)
        residuals, converged = rows.compute_residuals(coefficients), converged & has_scale_converged
    else:
        start = least_squares.shifted_coef.copy()
        start[0] += (rows.shift - least_squares.shift) @ np.append(start, -1.0)
        coefficients, converged = _minimize_loss(rows, _MadScaleLoss(psi, min_scale), start)
        residuals = rows.compute_residuals(coefficients)
        scale = float(compute_mad_scale(residuals, min_scale))
    function, is_exact = LinearFunction(rows.shift, coefficients), scale <= 2 * min_scale
    return RobustEstimate(
        function, residuals, scale, is_exact, converged or is_exact, initial_residuals
    )
