"""Refits of a GLM under linear equations, for likelihood-ratio tests and profile intervals."""

import contextlib
import math

import numpy as np

from hatmatrix.core.types import Floats
from hatmatrix.design.model_frame import ModelFrame
from hatmatrix.errors import HatmatrixError, check_level
from hatmatrix.inference.estimates import compute_critical_value
from hatmatrix.inference.profile_intervals import compute_profile_interval
from hatmatrix.models.generalized.estimation import Fitter, Likelihood, summarize_frame
from hatmatrix.models.linear.model import LeastSquaresModel
from hatmatrix.runtime.progress import track_progress
from hatmatrix.solvers.constrained import compute_column_norms, eliminate, shift_equations
from hatmatrix.solvers.restricted import RestrictedSolver, solve_scaled_least_squares
lazy from hatmatrix.solvers.firth import solve_adjusted_scores


def explain_missing_likelihood(model: LeastSquaresModel, likelihood: Likelihood) -> str | None:
    """Return the argument that makes likelihood-ratio inference invalid, if there is one."""
    if model.sandwich is not None:
        return "a robust covariance"
    if likelihood.is_firth and not likelihood.family.is_canonical:
        return f"firth=True with link={likelihood.family.link.name!r}"
    return None


class Refitter:
    """Minimises the deviance subject to equations. The negative binomial's theta stays fixed, and
    the deviance of a Firth fit includes the penalty of the full design (Heinze and Schemper, 2002).
    """

    def __init__(self, frame: ModelFrame, model: LeastSquaresModel, likelihood: Likelihood) -> None:
        self.model, self.likelihood = model, likelihood
        design, family, solution = model.design, likelihood.family, model.solution
        self.solver = RestrictedSolver(
            frame, family, solution.shift, design.intercept, design.tolerance, basis=np.empty(0)
        )
        self.fitter = Fitter(self.solver, family, summarize_frame(frame, family)[0])
        self.constant = np.zeros(len(design.names))
        self.constant[0] = self.fitter.level * design.intercept
        self.min_deviance = likelihood.deviance
        if likelihood.is_firth:
            self.min_deviance = self._compute_firth_deviance(solution.shifted_coef)

    def compute_increase(self, system: Floats) -> float:
        """Return the increase in deviance under the equations `[A b]`, or NaN if the fit fails."""
        return self._refit(system, self.model.solution.shifted_coef)[0] if len(system) else 0.0

    def compute_profile_limits(self, level: float) -> Floats:
        """Return the lower and upper limits of all coefficients, as two rows."""
        model, estimates = self.model, self.model.estimates
        level = model.selection.adjust_level(check_level(level)) if model.selection else level
        critical_value = compute_critical_value(level, estimates.df)
        limits = np.full((2, len(self.constant)), np.nan)
        with track_progress("Profiling coefficients") as advance:
            for column, std_error in enumerate(estimates.compute_std_errors().tolist()):
                limits[:, column] = self._profile_column(column, std_error, critical_value)
                advance()
        return limits

    def _profile_column(
        self, column: int, std_error: float, critical_value: float
    ) -> tuple[float, float]:
        solution, signs = self.model.solution, self.likelihood.infinite_signs
        estimate, dispersion = float(solution.coef[column]), self.model.estimates.sigma**2
        fixed_columns = np.append(column, np.flatnonzero(solution.aliased))
        system = np.eye(len(solution.shift))[fixed_columns]
        solutions = {estimate: solution.shifted_coef}

        def compute_scaled_increase(value: float) -> float:
            system[0, -1] = value
            nearest = solutions[min(solutions, key=lambda known: abs(known - value))]
            increase, coefficients = self._refit(system, nearest)
            if not math.isnan(increase):
                solutions[value] = coefficients
            return increase / dispersion

        bounds = [-math.inf, math.inf]
        if sign := 0 if signs is None else signs[column]:
            # The deviance is flat from the last iterate to the infinite estimate.
            bounds[int(sign > 0)], std_error = estimate, abs(estimate) / 10
        lower, upper = compute_profile_interval(
            compute_scaled_increase, estimate, std_error, critical_value, (bounds[0], bounds[1])
        )
        return -math.inf if sign < 0 else lower, math.inf if sign > 0 else upper

    def _refit(self, system: Floats, reference: Floats) -> tuple[float, Floats]:
        """Start from the projection of `reference` on the equations, or else of a constant fit."""
        moments = self.model.moments
        reduced = eliminate(shift_equations(system, moments.shift), compute_column_norms(moments))
        assert reduced is not None
        equations, pivots = reduced
        free_columns = np.delete(np.arange(len(reference)), pivots)
        self.solver.basis = basis = np.eye(len(reference))[:, free_columns]
        basis[pivots] = -equations[:, free_columns]

        def project(coefficients: Floats) -> Floats:
            point, factor = coefficients.copy(), moments.cholesky_factor[:, :-1]
            point[pivots] -= equations @ np.append(coefficients, -1.0)
            discrepancy = factor @ (coefficients - point)
            return point + basis @ solve_scaled_least_squares(factor @ basis, discrepancy)

        fallback = project(self.constant)
        starts = [project(reference), fallback]
        if self.likelihood.infinite_signs is not None:
            # The weights of separated rows are 0, so a projection may move those rows far.
            fallback = self.constant.copy()
            fallback[pivots] -= equations @ np.append(fallback, -1.0)
            starts = [fallback, *starts]
        for start in starts:
            with contextlib.suppress(HatmatrixError):  # the start is infeasible
                deviance, coefficients = self._minimize_deviance(start, fallback)
                if not math.isnan(deviance):
                    return max(deviance - self.min_deviance, 0.0), coefficients
        return math.nan, reference

    def _minimize_deviance(self, start: Floats, fallback: Floats) -> tuple[float, Floats]:
        if self.likelihood.is_firth:
            solution, converged, _ = solve_adjusted_scores(
                self.solver, self.likelihood.family, start
            )
            return self._compute_firth_deviance(solution) if converged else math.nan, solution
        result, is_on_boundary = self.fitter.minimize_deviance(start, fallback)
        has_converged = result.converged or is_on_boundary
        return result.totals.deviance if has_converged else math.nan, result.origin

    def _compute_firth_deviance(self, coefficients: Floats) -> float:
        totals = self.solver.compute_totals(coefficients)
        factor = self.solver.compute_moments(coefficients, totals, coefficients).cholesky_factor
        pivots = np.abs(factor.diagonal()[:-1][~self.model.solution.aliased])
        return totals.deviance - 2 * float(np.log(pivots).sum()) if pivots.all() else math.nan
