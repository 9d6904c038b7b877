"""Maximum likelihood for the negative binomial's theta, jointly with the coefficients."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from hatmatrix.core.types import Floats
from hatmatrix.families.exponential import NegativeBinomial, compute_stirling_remainder
from hatmatrix.families.family import Family, NewtonLoss
from hatmatrix.families.loss import LossDerivatives
from hatmatrix.solvers.irls import Observations, PassTotals, QuadraticSolution, WeightedPass
from hatmatrix.solvers.weighted_least_squares import (
    WeightedLeastSquaresSolver,
    WorkingSums,
    compute_working_sums,
)

_MAX_LOG_STEP = 2.0


@dataclass(eq=False)
class ThetaSolver:
    """Appends log(theta) to the coefficients of `inner`. The two are orthogonal parameters, so
    each takes its own Newton step. The penalty is the part of -2 log likelihood that the deviance
    omits, summed over the distinct `counts` with their total `weights`."""

    inner: WeightedLeastSquaresSolver
    family: Family
    counts: Floats
    weights: Floats
    max_theta: float
    #: Minus the second derivative of the log likelihood in log(theta), at the latest pass.
    information: float = math.nan

    def get_family(self, parameters: Floats) -> Family:
        return replace(self.family, distribution=NegativeBinomial(math.exp(parameters[-1])))

    def create_pass(self, parameters: Floats) -> WeightedPass[Any]:
        link, theta = self.family.link, math.exp(parameters[-1])

        def summarize(
            rows: Observations, derivatives: LossDerivatives
        ) -> tuple[WorkingSums, Floats]:
            mean = link.invert(rows.eta)
            ratio = (rows.y - mean) / (mean + theta)
            terms = np.array([np.log1p(ratio) - ratio, ratio * ratio / (rows.y + theta)])
            totals = terms.sum(axis=1) if rows.weights is None else terms @ rows.weights
            return compute_working_sums(rows, derivatives), totals

        return WeightedPass(
            self.inner.create_pass(parameters[:-1]).predict,
            summarize,
            lambda a, b: (a[0].merge(b[0]), a[1] + b[1]),
            NewtonLoss(self.get_family(parameters), with_gradient=False),
        )

    def compute_penalty(self, parameters: Floats) -> float:
        saturated = float(self._differentiate_saturated(math.exp(parameters[-1]))[0])
        return self.inner.compute_penalty(parameters[:-1]) - 2 * saturated

    def solve_quadratic(self, totals: PassTotals[Any], parameters: Floats) -> QuadraticSolution:
        (sums, derivatives), theta = totals.sums, math.exp(parameters[-1])
        self.inner.loss = family = self.get_family(parameters)
        self.inner.newton_loss = NewtonLoss(family)
        inner = self.inner.solve_quadratic(totals._replace(sums=sums), parameters[:-1])
        first, second = derivatives + self._differentiate_saturated(theta)[1:]
        score = theta * first
        self.information = -(score + theta * theta * second)
        step = score / max(self.information, abs(score) / _MAX_LOG_STEP, 1e-300)
        updated = np.append(inner.coefficients, parameters[-1] + step)
        abort = theta > self.max_theta and step > 0
        return QuadraticSolution(updated, inner.decrease + step * score, abort=abort)

    def _differentiate_saturated(self, theta: float) -> Floats:
        """Return the saturated log likelihood less the Poisson's, and two derivatives in theta."""
        counts, shifted = self.counts, self.counts + theta
        remainders = compute_stirling_remainder(np.append(shifted, theta))
        slope = counts / (2 * theta * shifted)
        logs = [-0.5 * np.log1p(counts / theta), slope, -slope * (1 / theta + 1 / shifted)]
        return (remainders[:, :-1] - remainders[:, -1:] + logs) @ self.weights
