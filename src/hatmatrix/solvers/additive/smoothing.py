"""Smoothing parameter estimation by REML or GCV, as a solver for the IRLS loop.

Each pass gives a quadratic model of the deviance, on which the smoothing parameters and the
coefficients are updated together (Wood, Goude and Shaw 2015). The pass also sums the criterion's
gradient through the working weights, so the fixed point is a stationary point of the Laplace
approximate marginal likelihood (Wood 2011). Near separation or with extreme outliers the joint
update can oscillate. The search then runs IRLS to convergence at each rho instead.
"""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from hatmatrix.core.cross_products import CrossProducts
from hatmatrix.core.design_block import BlockReducer
from hatmatrix.core.types import Floats
from hatmatrix.families.loss import Loss
from hatmatrix.solvers.additive.multistart import find_lower_minimum, is_significantly_lower
from hatmatrix.solvers.additive.penalized import Problem, Solution, ValueGradientHessian
from hatmatrix.solvers.irls import (
    PassTotals,
    QuadraticSolution,
    WeightedPass,
    fit_irls,
    reduce_weighted,
)

_MAX_JOINT_ITERATIONS, _MAX_ITERATIONS, _MAX_RESTARTS = 12, 300, 10
# The convergence tolerance on the squared distance to the optimum, in standard errors.
_TOLERANCE = 1e-7
# rho is held fixed until the mean squared step of the linear predictor is below this.
_MAX_STEP_TO_UPDATE_RHO = 0.03


class PenalizedModel(Protocol):
    """The rows of a model. `initial_problem` is the quadratic model at the starting values.

    The convergence tolerances are relative to `deviance_unit`, a row's typical deviance.
    `can_separate` is true if the likelihood can increase without bound.
    """

    frame: BlockReducer
    loss: Loss
    initial_problem: Problem
    deviance_unit: float
    can_separate: bool
    is_least_squares: bool

    def create_pass(
        self, coef: Floats, sensitivity: Floats | None = None, scale: float | None = None
    ) -> WeightedPass[CrossProducts]:
        """Return the pass at `coef`. `sensitivity` adds the weight gradient, and `scale` makes
        the row count that of the scale's likelihood."""

    def build_problem(self, sums: CrossProducts, coef: Floats) -> Problem: ...

    def compute_expected_problem(self, coef: Floats) -> Problem:
        """Run a pass at `coef` with the expected information as the weights."""


class SmoothingResult(NamedTuple):
    """`separation_direction` is a step along which the likelihood has no maximum."""

    solution: Solution
    converged: bool
    separation_direction: Floats | None = None


def estimate_smoothing(model: PenalizedModel, start: Solution | None = None) -> SmoothingResult:
    """Return the fit at the lowest minimum of the criterion that a multistart search finds."""

    def search(start: Solution | None) -> SmoothingResult:
        problem = model.initial_problem
        start = start or Solution(problem, problem.penalties.initial_rho)
        if model.is_least_squares:
            return _fit_least_squares(model, start)
        if not len(start.rho):
            return _FixedSolver(model, start).run_irls(_MAX_ITERATIONS)
        result = _JointSolver(model, start).run_irls(_MAX_JOINT_ITERATIONS)
        is_final = result.converged or result.separation_direction is not None
        return result if is_final else _NestedSearch(model).minimize_criterion(result.solution)

    best = search(start)
    for _ in range(_MAX_RESTARTS):
        if not best.converged or not (start := find_lower_minimum(best.solution)):
            break
        other = search(start)
        if not other.converged or not is_significantly_lower(other.solution, best.solution):
            break
        best = other
    return best


def impose_constraints(
    model: PenalizedModel, free: SmoothingResult, constraints: Floats
) -> SmoothingResult:
    """Return the fit under `constraints @ coef >= 0`, at the smoothing parameters of `free`."""
    if (constraints @ free.solution.coef >= 0).all():
        return free
    result = free._replace(solution=Solution(free.solution.problem, free.solution.rho, constraints))
    if not model.is_least_squares:
        solver = _FixedSolver(model, result.solution, constraints=constraints)
        # The free fit is infeasible, so the first step is halved towards the constant fit.
        result = solver.run_irls(_MAX_ITERATIONS, model.initial_problem)
    result.solution.criterion = free.solution.criterion
    return result


def _fit_least_squares(model: PenalizedModel, start: Solution) -> SmoothingResult:
    solution, converged = start.problem.descend(start)
    # A small deviance suffers cancellation, so it is summed again from the residuals.
    for _ in range(2):
        if solution.deviance > 1e-5 * solution.problem.deviance + solution.problem.rounding:
            break
        totals = reduce_weighted(model.frame, model.loss, model.create_pass(solution.coef))
        solution, converged = model.build_problem(totals.sums, solution.coef).solve(solution.rho)
    return SmoothingResult(solution, converged)


@dataclass
class _FixedSolver:
    """The `QuadraticSolver` at the rho of `solution`. `scale` overrides the solution's scale."""

    model: PenalizedModel
    solution: Solution
    scale: float | None = None
    constraints: Floats | None = None
    separation_direction: Floats | None = None
    iteration_count: int = 0

    def run_irls(self, max_iterations: int, fallback: Problem | None = None) -> SmoothingResult:
        model, problem, converged = self.model, fallback or self.solution.problem, False
        objective = problem.deviance + self.compute_penalty(problem.origin)
        if max_iterations > 0:
            converged = fit_irls(
                model.frame,
                model.loss,
                self,
                self.solution.coef,
                fallback=problem.origin,
                # The initial problem approximates the deviance at the responses, not at `origin`.
                fallback_objective=np.inf if problem is model.initial_problem else objective,
                max_iterations=max_iterations,
            ).converged
        return SmoothingResult(self.solution, converged, self.separation_direction)

    def create_pass(self, coefficients: Floats) -> WeightedPass[CrossProducts]:
        solution = self.solution
        sensitivity = solution.sensitivity if self._needs_weight_gradient else None
        scale = self.scale or solution.scale if solution.problem.method == "reml" else None
        return self.model.create_pass(coefficients, sensitivity, scale)

    def compute_penalty(self, coefficients: Floats) -> float:
        return float(self.solution.ridge.dot(coefficients * coefficients))

    def solve_quadratic(
        self, totals: PassTotals[CrossProducts], coefficients: Floats
    ) -> QuadraticSolution:
        self.iteration_count += 1
        problem, failure = self.model.build_problem(totals.sums, coefficients), (0.0, False, True)
        try:
            if not self._update_solution(problem):
                return QuadraticSolution(coefficients, *failure)
        except np.linalg.LinAlgError:
            # For proportions and counts, vanishing weights indicate separation.
            self.separation_direction = self.solution.step if self.model.can_separate else None
            return QuadraticSolution(coefficients, *failure)
        solution, initial, unit = (
            self.solution,
            self.model.initial_problem,
            self.model.deviance_unit,
        )
        step = solution.step
        decrease = step.dot(solution.problem.gram).dot(step) + solution.ridge.dot(step * step)
        # The initial weights cannot vanish, so they detect a long step that gains nothing.
        length = step.dot(initial.gram).dot(step) / unit
        if self.model.can_separate and length > 0.05 and decrease < 1e-8 * length * unit:
            self.separation_direction = step
            return QuadraticSolution(coefficients, *failure)
        error = decrease / solution.scale / (unit if problem.known_scale else 1.0)
        converged = self._test_convergence(error, length / initial.count)
        return QuadraticSolution(solution.coef, decrease, converged)

    @property
    def _needs_weight_gradient(self) -> bool:
        return len(self.solution.rho) > 0

    def _update_solution(self, problem: Problem) -> bool:
        """Replace `solution` with that of `problem`, and return whether to continue."""
        rho, constraints = self.solution.rho, self.constraints
        try:
            self.solution = Solution(problem, rho, constraints)
        except np.linalg.LinAlgError:  # far from the optimum the Hessian can be indefinite
            expected = self.model.compute_expected_problem(problem.origin)
            self.solution = Solution(expected, rho, constraints)
        return True

    def _test_convergence(self, decrease: float, mean_square_step: float) -> bool:
        """`decrease` is the squared step length in standard errors."""
        return min(decrease, mean_square_step) < (1e-16 if self.constraints is None else 1e-12)


@dataclass
class _JointSolver(_FixedSolver):
    """The `QuadraticSolver` that also minimizes the criterion on each quadratic model.

    `checkpoint` is the last solution before rho moved, from which a failed search restarts.
    """

    checkpoint: Solution | None = None
    updates_rho: bool = False
    is_rho_converged: bool = False
    last_decrease: float = 0.0

    def run_irls(self, max_iterations: int, fallback: Problem | None = None) -> SmoothingResult:
        result = super().run_irls(max_iterations, fallback)
        if result.converged or result.separation_direction is not None:
            return result
        return SmoothingResult(self.checkpoint or self.solution, False)

    @property
    def _needs_weight_gradient(self) -> bool:
        return self.updates_rho

    def _update_solution(self, problem: Problem) -> bool:
        last = self.solution
        if self.checkpoint:
            second_order = last.step.dot(last.problem.gram).dot(last.step)
            if not abs(problem.deviance - last.deviance) < 2 * last.scale + second_order / 2:
                return False  # the quadratic model did not predict the deviance
        super()._update_solution(problem)
        if self.updates_rho:
            self.checkpoint = self.solution
            self.solution, self.is_rho_converged = self.solution.problem.descend(self.solution)
        return True

    def _test_convergence(self, decrease: float, mean_square_step: float) -> bool:
        """The remaining steps are extrapolated as a geometric series."""
        rate = np.sqrt(decrease / self.last_decrease) if decrease < self.last_decrease else 1.0
        self.last_decrease = decrease * self.updates_rho
        self.updates_rho |= mean_square_step < _MAX_STEP_TO_UPDATE_RHO or self.iteration_count > 4
        return self.is_rho_converged and (
            decrease < 1e-3 * _TOLERANCE
            or mean_square_step < 1e-24
            or (mean_square_step < 1e-8 and decrease * rate**2 < _TOLERANCE * (1 - rate) ** 2)
        )


@dataclass
class _NestedSearch:
    """Newton's method on the exact criterion, with IRLS run to convergence at each rho.

    A symmetric rank-one update estimates the Hessian's terms from the change of the weights.
    """

    model: PenalizedModel
    iteration_count: int = 0

    def minimize_criterion(self, start: Solution) -> SmoothingResult:
        scale, correction = start.scale, np.zeros((len(start.rho),) * 2)

        def fit_at_rho(rho: Floats, last: Solution) -> Solution:
            nonlocal correction
            solution, converged, direction = self._run_irls(Solution(last.problem, rho), scale)
            if not converged and direction is None:
                raise np.linalg.LinAlgError("IRLS did not converge")
            value, gradient, hessian = solution.criterion
            # Steps in the flat region of a parameter carry no information on the curvature.
            is_active = np.abs(solution.remaining_df) > 1e-3
            step = (rho - last.rho) * is_active
            if value < last.criterion.value and 0 < step @ step < 4:
                error = gradient - last.criterion.gradient - (hessian + correction) @ step
                if abs(error @ step) > 1e-3 * np.linalg.norm(error) * np.linalg.norm(step):
                    correction = correction + np.outer(error, error) / (error @ step)
            hessian = hessian + correction * np.outer(is_active, is_active)
            solution.criterion = ValueGradientHessian(value, gradient, hessian)
            return solution

        if not (result := self._run_irls(start, scale)).converged:
            return result
        best, converged = start.problem.descend(result.solution, fit_at_rho)
        if not converged:
            return SmoothingResult(best, False)
        # The effective row count depends on the scale, which was fixed during the search.
        is_stale = abs(best.scale / scale - 1) > 3e-3
        return self.minimize_criterion(best) if is_stale else self._run_irls(best, scale)

    def _run_irls(self, start: Solution, scale: float) -> SmoothingResult:
        solver = _FixedSolver(self.model, start, scale)
        result = solver.run_irls(_MAX_ITERATIONS - self.iteration_count)
        self.iteration_count += solver.iteration_count
        return result
