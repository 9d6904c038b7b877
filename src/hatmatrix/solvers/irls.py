"""Iteratively reweighted least squares: minimize a loss plus a penalty, one pass per iteration.

The loop evaluates the loss, halves steps and tests convergence. The solver decides what a pass
sums and how the quadratic model is minimized, so it may apply a penalty, move smoothing parameters
or absorb fixed effects. `coefficients` is any vector in which the linear predictor is affine.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np

from hatmatrix.core.design_block import BlockReducer
from hatmatrix.core.types import Floats
from hatmatrix.errors import HatmatrixError
from hatmatrix.families.loss import Loss, LossDerivatives

_MAX_HALVINGS = 40


class Observations(NamedTuple):
    """One block. `eta` includes any offset, and the loop passes `design` on unread."""

    design: Any
    y: Floats
    eta: Floats
    weights: Floats | None = None


class WeightedPass[Sums](NamedTuple):
    """The functions of one pass. They may run on other machines, so must not reference the rows.

    `summarize` receives derivatives that are already multiplied by the prior weights. It is not
    called for an infeasible block. `loss` replaces the loop's loss, for a solver that keeps a
    parameter of the loss among the coefficients.
    """

    predict: Callable[[Any], Observations]
    summarize: Callable[[Observations, LossDerivatives], Sums]
    merge: Callable[[Sums, Sums], Sums]
    loss: Loss | None = None


class PassTotals[Sums](NamedTuple):
    """`magnitude` is the sum of `weight * eta**2`, which scales the rounding errors."""

    deviance: float
    magnitude: float
    sums: Sums


class QuadraticSolution(NamedTuple):
    """The minimizer of the quadratic model, and the predicted decrease of the objective.

    `converged` overrides the loop's test unless it is None. `abort` ends the loop unconverged.
    """

    coefficients: Floats
    decrease: float
    converged: bool | None = None
    abort: bool = False


class QuadraticSolver[Sums](Protocol):
    def create_pass(self, coefficients: Floats) -> WeightedPass[Sums]:
        """Return the pass that sums the quadratic model of the deviance at `coefficients`."""

    def solve_quadratic(self, totals: PassTotals[Sums], coefficients: Floats) -> QuadraticSolution:
        """Minimize that model plus the penalty. Called once for each accepted pass."""

    def compute_penalty(self, coefficients: Floats) -> float:
        """Return the penalty of the latest solution, on the scale of the deviance."""


class IrlsResult[Sums](NamedTuple):
    """`totals` were summed at `origin`, and `coefficients` are one full step from there."""

    coefficients: Floats
    origin: Floats
    totals: PassTotals[Sums]
    converged: bool
    pass_count: int


def reduce_weighted[Sums](
    rows: BlockReducer, loss: Loss, weighted_pass: WeightedPass[Sums]
) -> PassTotals[Sums]:
    """Run one pass. If any row is infeasible, the deviance is NaN and the sums are None."""
    predict, summarize, merge, pass_loss = weighted_pass
    loss = pass_loss or loss

    def summarize_block(block: Any) -> PassTotals[Any]:
        with np.errstate(all="ignore"):
            _, y, eta, weights = observations = predict(block)
            derivatives = loss.compute_derivatives(y, eta)
            if weights is not None:
                weighted: list[Any] = [
                    None if part is None else part * weights for part in derivatives
                ]
                derivatives = LossDerivatives(*weighted)
            deviance = float(derivatives.deviance.sum())
            magnitude = abs(float(np.dot(derivatives.weight * eta, eta)))
            if not deviance + magnitude < np.inf:
                return PassTotals(np.nan, np.nan, None)
            return PassTotals(deviance, magnitude, summarize(observations, derivatives))

    def merge_totals(a: PassTotals[Any], b: PassTotals[Any]) -> PassTotals[Any]:
        deviance = a.deviance + b.deviance
        sums = None if np.isnan(deviance) else merge(a.sums, b.sums)
        return PassTotals(deviance, a.magnitude + b.magnitude, sums)

    return rows.reduce_blocks(summarize_block, merge_totals)


def fit_irls[Sums](
    rows: BlockReducer,
    loss: Loss,
    solver: QuadraticSolver[Sums],
    start: Floats,
    *,
    fallback: Floats | None = None,
    fallback_objective: float = np.inf,
    tolerance: float = 1e-14,
    max_iterations: int = 100,
) -> IrlsResult[Sums]:
    """Minimize the deviance plus the solver's penalty.

    `start` is halved towards `fallback` until it is feasible and its objective is at most
    `fallback_objective`. The loop has converged when the predicted decrease is below `tolerance`
    times the objective, or is rounding error. Both tests compare quantities in
    the units of the deviance, so neither depends on the units of y.
    """
    origin, target = start if fallback is None else fallback, start
    ceiling, last_decrease, magnitude, pass_count = fallback_objective, np.inf, 0.0, 0
    result: IrlsResult[Sums] | None = None
    for _ in range(max_iterations):
        for _ in range(1 if target is origin else _MAX_HALVINGS):
            totals = reduce_weighted(rows, loss, solver.create_pass(target))
            pass_count += 1
            penalty = solver.compute_penalty(target) if ceiling < np.inf else 0.0
            rounding_error = 1e-11 * abs(ceiling) + 1e-14 * magnitude
            if totals.deviance + penalty <= ceiling + rounding_error:
                break
            target = (origin + target) / 2
        else:
            break
        solution = solver.solve_quadratic(totals, target)
        origin, (target, decrease, converged, abort) = target, solution
        objective = totals.deviance + solver.compute_penalty(origin)
        if converged is None:
            threshold = tolerance * abs(objective) + 1e-28 * totals.magnitude
            has_stalled = (
                last_decrease <= decrease <= 1e-12 * abs(objective) + 1e-22 * totals.magnitude
            )
            converged = decrease <= threshold or has_stalled
        result = IrlsResult(target, origin, totals, bool(converged) and not abort, pass_count)
        if converged or abort:
            break
        ceiling, last_decrease, magnitude = objective, decrease, totals.magnitude
    if result is None:
        raise HatmatrixError(
            "The deviance is not finite at the starting values: no coefficients were found that "
            "keep every mean in the range of the family. Use a link that cannot leave it, such as "
            'link="log" for a positive response.'
        )
    return result._replace(pass_count=pass_count)
