"""The IRLS solver for coefficients that satisfy linear equations."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from scipy.linalg import lapack

from hatmatrix.core.types import Floats
from hatmatrix.solvers.irls import PassTotals, QuadraticSolution
from hatmatrix.solvers.weighted_least_squares import WeightedLeastSquaresSolver

# Below this ratio of a squared pivot to its diagonal entry, a step needs refined moments.
_MIN_PIVOT_RATIO = 1e-9


@dataclass(eq=False)
class RestrictedSolver(WeightedLeastSquaresSolver):
    """Every step lies in the span of `basis`, so it preserves the equations that hold at the
    starting values."""

    basis: Floats = field(kw_only=True)

    def solve_quadratic(self, totals: PassTotals[Any], coefficients: Floats) -> QuadraticSolution:
        gram, basis = totals.sums.gram, self.basis
        if not basis.size:
            return QuadraticSolution(coefficients, 0.0)
        hessian, gradient = basis.T @ gram[:-1, :-1] @ basis, gram[-1, :-1] @ basis
        factor, step, info = lapack.dposv(hessian, gradient)
        if info or not (factor.diagonal() ** 2 > _MIN_PIVOT_RATIO * hessian.diagonal()).all():
            sums = self.compute_totals(coefficients, totals).sums
            factor = self.compute_residual_moments(coefficients, sums).cholesky_factor
            step = solve_scaled_least_squares(factor[:, :-1] @ basis, factor[:, -1])
        decrease = float(step @ gradient)
        return QuadraticSolution(
            coefficients + basis @ step, decrease, decrease <= self.min_decrease or None
        )


def solve_scaled_least_squares(matrix: Floats, target: Floats) -> Floats:
    """Return the least-squares solution, with a rank that is invariant to the column scales."""
    norms = np.linalg.norm(matrix, axis=0)
    norms[norms == 0] = 1.0
    return np.linalg.lstsq(matrix / norms, target, rcond=1e-12)[0] / norms
