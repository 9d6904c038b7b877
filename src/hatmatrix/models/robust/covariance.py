"""The covariance of a robust estimate, as a sandwich on its reweighted least-squares model."""

import math
from dataclasses import replace

import numpy as np
from scipy import linalg

from hatmatrix.core.types import Floats
from hatmatrix.inference.covariance import CovarianceUnavailableError, RobustCovariance
from hatmatrix.inference.sandwich import factor_meat
from hatmatrix.models.linear.model import LeastSquaresModel
from hatmatrix.solvers.least_squares import LeastSquaresSolution
from hatmatrix.solvers.robust.estimation import RobustEstimate, WhitenedRows
from hatmatrix.solvers.robust.psi import S_BISQUARE, Psi

#: The `RobustCovariance.kind` of each estimator's own covariance.
ASYMPTOTIC = "asymptotic"
_MIN_CURVATURE, _PART_ROWS = 1e-10, 4096


def estimate_robust_covariance(
    model: LeastSquaresModel,
    least_squares: LeastSquaresSolution,
    rows: WhitenedRows,
    estimate: RobustEstimate,
    psi: Psi,
) -> RobustCovariance:
    """`model` has the robustness weights, and `least_squares` does not. A sandwich that `model`
    already has treats those weights as fixed, so its bread is replaced by the inverse Hessian."""
    u, scale, df = (
        estimate.residuals / estimate.scale,
        estimate.scale,
        model.n - model.solution.rank,
    )
    scores, curvatures = u * psi.compute_weights(u), psi.compute_curvatures(u)
    basis, initial = rows.convert_factor(model.solution), estimate.initial_residuals
    if model.sandwich is None and initial is None:
        # Huber (1981), section 7.6: a multiple of the least-squares covariance.
        mean, kept = curvatures.mean(), ~least_squares.aliased
        correction = 1 + least_squares.rank * curvatures.var(ddof=1) / (model.n * mean**2)
        sigma = scale * math.sqrt(scores @ scores / df) * correction / mean
        factor = linalg.solve_triangular(basis[kept], rows.convert_factor(least_squares)[kept])
        return RobustCovariance(ASYMPTOTIC, sigma * factor, df)

    initial = u if initial is None else initial / scale
    losses = S_BISQUARE.compute_losses(initial)
    vectors = np.array([curvatures * u, scores * losses])
    hessian, meat, products = np.zeros((3, 1, 1))
    for start in range(0, len(rows), _PART_ROWS):
        part = slice(start, start + _PART_ROWS)
        z = np.asfortranarray(rows.take(part).dot(basis))
        hessian, products = hessian + (z.T * curvatures[part]) @ z, products + vectors[:, part] @ z
        z *= scores[part, None]
        meat = meat + z.T @ z
    bread = _invert_hessian(hessian)
    if model.sandwich is not None:
        return replace(model.sandwich, covariance_factor=bread @ model.sandwich.covariance_factor)

    # Croux, Dhaene and Hoorelbeke (2003): the sandwich with the sampling error of the scale.
    loss_slope = 6 / S_BISQUARE.c**2 * (S_BISQUARE.compute_weights(initial) * initial) @ initial
    sensitivity, cross = products[0] / loss_slope, np.outer(products[0] / loss_slope, products[1])
    outer = np.outer(sensitivity, sensitivity)
    meat = meat - cross - cross.T + (losses @ losses - model.n / 4) * outer
    if np.linalg.eigvalsh(meat)[0] < -1e-12:
        # In a small sample that can be indefinite. This makes it a sum of squared influences.
        meat += (model.n / 2 - losses.sum()) * outer
    return RobustCovariance(ASYMPTOTIC, scale * bread @ factor_meat(meat), df)


def _invert_hessian(hessian: Floats) -> Floats:
    eigenvalues, eigenvectors = np.linalg.eigh(hessian)
    if eigenvalues[0] < _MIN_CURVATURE:
        raise CovarianceUnavailableError(
            "The loss has no curvature along some coefficient, as when every row of a factor level "
            "is down-weighted, so there is no sandwich covariance. Merge rare levels, or use "
            'method="huber" with covariance="classical".'
        )
    return (eigenvectors / eigenvalues) @ eigenvectors.T
