"""Firth's (1993) bias reduction for a family with fixed dispersion."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from hatmatrix.core.mapped_blocks import MappedBlocks
from hatmatrix.core.types import Floats
from hatmatrix.families.family import Family
from hatmatrix.families.loss import LossDerivatives
from hatmatrix.solvers.least_squares import LeastSquaresSolution, solve_moments
from hatmatrix.solvers.weighted_least_squares import (
    WeightedLeastSquaresSolver,
    predict_observations,
)

_MAX_ITERATIONS = 500


@dataclass(frozen=True)
class _AdjustedLoss:
    """For a fixed leverage h, the adjusted score is that of the deviance less h log|mean'|.

    `y` has the responses and the leverages per unit of prior weight as its two rows.
    """

    family: Family

    def compute_derivatives(self, y: Floats, eta: Floats) -> LossDerivatives:
        link, (response, leverage) = self.family.link, y
        deviance, score, weight, _ = self.family.compute_derivatives(response, eta)
        first, second, third = link.differentiate(eta, link.invert(eta))
        curvature = np.maximum((second / first) ** 2 - third / first, 0.0)
        return LossDerivatives(
            deviance - leverage * np.log(np.abs(first)),
            score + 0.5 * leverage * second / first,
            weight + 0.5 * leverage * curvature,
        )


@dataclass(frozen=True)
class AdjustedScoreLoss(_AdjustedLoss):
    """The family's deviance and weight, with the adjusted score. At the solution, its working
    residuals are orthogonal to the columns, as tests and sandwich estimators assume."""

    def compute_derivatives(self, y: Floats, eta: Floats) -> LossDerivatives:
        score = super().compute_derivatives(y, eta).score
        return self.family.compute_derivatives(y[0], eta)._replace(score=score)


def _attach_leverage(
    family: Family, solution: LeastSquaresSolution, coefficients: Floats, block: Any
) -> Any:
    _, y, eta, _ = predict_observations(solution.shift, coefficients, block)
    leverage = family.compute_derivatives(y, eta).weight * solution.compute_unit_variances(block)
    return replace(block, y=np.array([y, leverage]))


def solve_adjusted_scores(
    solver: WeightedLeastSquaresSolver, family: Family, coefficients: Floats
) -> tuple[Floats, bool, Callable[[Any], Any]]:
    """From a feasible start, return the coefficients, whether they converged, and the transform
    that prepares a block for `AdjustedScoreLoss`."""
    adjusted = replace(
        solver, loss=_AdjustedLoss(family), newton_loss=None, min_decrease=0.0, max_response=None
    )
    for _ in range(_MAX_ITERATIONS):
        totals = solver.compute_totals(coefficients)
        moments = solver.compute_moments(coefficients, totals, coefficients)
        transform = partial(_attach_leverage, family, solve_moments(moments), coefficients)
        adjusted.rows = MappedBlocks(solver.rows, transform)
        result = adjusted.minimize_loss(coefficients, tolerance=0.0, max_iterations=2)
        step = moments.cholesky_factor[:, :-1] @ (result.origin - coefficients)
        coefficients = result.origin
        if step @ step <= 1e-17 + 1e-24 * totals.magnitude:
            return coefficients, result.pass_count <= 2, transform
    return coefficients, False, transform
