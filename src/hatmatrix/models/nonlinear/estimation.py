"""Fitting a mean function to rows in memory: starting values, failures and profiles."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy.linalg import lapack

from hatmatrix.core.moments import MAX_ERROR_AMPLIFICATION
from hatmatrix.core.types import Floats, Ints
from hatmatrix.errors import HatmatrixError, format_list, warn
from hatmatrix.formula.mean_function import MeanFunction
from hatmatrix.formula.parser import list_column_names
from hatmatrix.inference.profile_intervals import compute_profile_interval
from hatmatrix.runtime.threads import map_on_threads
from hatmatrix.solvers.levenberg_marquardt import Point, Problem, Result, minimize_rss

# A block of this many Jacobian values stays in the cache and amortizes the interpreter's overhead.
_BLOCK_VALUES = 200_000
# Larger data is first fitted on a sample of this size, which leaves a few passes over all rows.
_SAMPLE_ROWS = 4096
_SAMPLE_TOLERANCE = 1e-4
_MAX_SELF_STARTS = 3
_MAX_KINK_RESTARTS = 20
# A Jacobian column this small belongs to a parameter that is about to overflow.
_MIN_NORM = 1e-280
_MAX_PROFILE_ITERATIONS, _PROFILE_TOLERANCE = 200, 1e-8


class ConvergenceError(HatmatrixError):
    """The iterations found no unique minimum."""


@dataclass(frozen=True, eq=False)
class Objective:
    """The weighted RSS of `function`. `rows` has the features, and then the response."""

    function: MeanFunction
    rows: Floats
    weights: Floats | None
    lower: Floats
    upper: Floats

    @cached_property
    def _root_weights(self) -> Floats | None:
        return None if self.weights is None else np.sqrt(self.weights)

    @property
    def problem(self) -> Problem:
        y = self.rows[:, -1]
        norm = math.sqrt(np.einsum("i,i", y, y if self.weights is None else y * self.weights))
        return Problem(self.compute_factor, len(y), norm, self.lower, self.upper)

    def compute_factor(self, parameters: Floats) -> Floats:
        """Return the R of a QR decomposition of the weighted [Jacobian, residuals]."""
        block_rows = max(_BLOCK_VALUES // (len(parameters) + 1), _SAMPLE_ROWS)

        def factor_block(begin: int) -> Floats:
            block = slice(begin, begin + block_rows)
            matrix = self.function.linearize(parameters, self.rows[block])
            with np.errstate(all="ignore"):
                np.subtract(self.rows[block, -1], matrix[:, -1], out=matrix[:, -1])
                if self._root_weights is not None:
                    matrix *= self._root_weights[block, None]
                return _triangularize(matrix)

        begins = range(0, len(self.rows), block_rows)
        factors = list(map_on_threads(factor_block, begins, max(len(begins) // 3, 1)))
        return factors[0] if len(factors) == 1 else _compute_qr_factor(np.vstack(factors))

    @cached_property
    def sample(self) -> Objective | None:
        """The objective on a sample of the rows, or None if there are too few to gain from it."""
        if len(self.rows) <= 4 * _SAMPLE_ROWS:
            return None
        indices: Ints = np.random.default_rng(0).integers(len(self.rows), size=_SAMPLE_ROWS)
        weights = None if self.weights is None else self.weights[indices]
        return replace(self, rows=np.asfortranarray(self.rows[indices]), weights=weights)

    @np.errstate(all="ignore")
    def solve_linear_parameters(self, start: Floats) -> tuple[float, Floats]:
        """Return the RSS and the parameters after a least-squares fit of the linear ones alone."""
        indices, parameters = self.function.linear_indices, start.clip(self.lower, self.upper)
        factor = self.compute_factor(parameters)
        if not np.isfinite(factor * factor).all():
            return math.inf, parameters
        columns, previous = factor[:, indices], parameters.copy()
        norms = np.fmax(np.linalg.norm(columns, axis=0), 1e-150)
        parameters[indices] += np.linalg.lstsq(columns / norms, factor[:, -1], 1e-12)[0] / norms
        parameters = parameters.clip(self.lower, self.upper)
        residuals = factor[:, -1] - factor[:, :-1] @ (parameters - previous)
        return float(residuals @ residuals), parameters


def _triangularize(matrix: Floats) -> Floats:
    """Return the R of `matrix`, from its cross-products if that keeps ten digits."""
    if len(matrix) >= _SAMPLE_ROWS:
        gram = np.vecdot(matrix.T[:, None], matrix.T)
        factor, info = lapack.dpotrf(gram)
        if not info and (gram.diagonal() < MAX_ERROR_AMPLIFICATION * factor.diagonal() ** 2).all():
            return factor
    return _compute_qr_factor(matrix)


def _compute_qr_factor(matrix: Floats) -> Floats:
    """Return a square R, even if `matrix` has fewer rows than columns."""
    return lapack.dtpqrt(0, 1, np.zeros((matrix.shape[1],) * 2), matrix, overwrite_b=True)[0]


def list_starts(objective: Objective, start: Floats) -> Iterable[Floats]:
    """Yield the user's `start` and, in case that fails, the same with fitted linear parameters."""
    yield start
    if objective.function.linear_indices:
        yield (objective.sample or objective).solve_linear_parameters(start)[1]


def select_starts(objective: Objective, candidates: Iterable[Iterable[float]]) -> list[Floats]:
    """Return the few `candidates` with the smallest RSS, with fitted linear parameters."""
    with np.errstate(all="ignore"):
        fits = [objective.solve_linear_parameters(np.array(c, dtype=float)) for c in candidates]
    return [parameters for _, parameters in sorted(fits, key=lambda f: f[0])[:_MAX_SELF_STARTS]]


def fit_parameters(objective: Objective, starts: Iterable[Floats], max_iterations: int) -> Result:
    """Return the first fit from `starts` that converges, or raise the error of the best one."""
    failures = []
    for start in _refine_on_sample(objective, starts, max_iterations):
        if (result := _minimize(objective, start, max_iterations)).status == "converged":
            return result
        failures.append(result)
    best = min(failures, key=lambda result: np.nan_to_num(result.point.rss, nan=math.inf))
    raise ConvergenceError(_format_failure(objective, best))


def _refine_on_sample(
    objective: Objective, starts: Iterable[Floats], max_iterations: int
) -> Iterable[Floats]:
    """Yield the sample's fit from each start, and then the starts from which it failed."""
    if objective.sample is None:
        yield from starts
        return
    deferred = []
    for start in starts:
        result = minimize_rss(objective.sample.problem, start, max_iterations, _SAMPLE_TOLERANCE)
        if result.status == "converged":
            yield result.point.parameters
        else:
            deferred.append(start)
    yield from deferred


def _minimize(objective: Objective, start: Floats, max_iterations: int) -> Result:
    """`minimize_rss`, which also accepts a minimum at a kink, such as a breakpoint on a row."""
    result = minimize_rss(objective.problem, start, max_iterations)
    for _ in range(_MAX_KINK_RESTARTS if objective.function.has_kinks else 0):
        if result.status != "stalled" or (kink := _search_kink(result.point)) is None:
            break
        point, is_minimum = kink
        if is_minimum and not point.tangent_plane.is_unidentified.any():
            return Result(point, "converged", result.iterations)
        result = minimize_rss(objective.problem, point.parameters, max_iterations)
    return result


def _search_kink(point: Point) -> tuple[Point, bool] | None:
    """Find a parameter whose profile is smooth in the others, and compare that profile on both
    sides of `point`. Return the lowest of the three points, and whether it is the middle one."""
    for index, margin in enumerate(1e-4 * point.std_errors):
        problem, fits = point.problem, []
        values = point.parameters[index] + np.array([0, -margin, margin])
        for value in values.clip(problem.lower[index], problem.upper[index]):
            fits.append(_minimize_fixed(problem, point.parameters, index, value))
        if all(fit.status == "converged" for fit in fits):
            best = min(fits, key=lambda fit: fit.point.rss)
            return Point(problem, best.point.parameters), best is fits[0]
    return None


def _minimize_fixed(problem: Problem, start: Floats, index: int, value: float) -> Result:
    """Minimize the RSS with parameter `index` fixed at `value`."""
    start, lower, upper = (np.array(array) for array in (start, problem.lower, problem.upper))
    start[index] = lower[index] = upper[index] = value
    problem = problem._replace(lower=lower, upper=upper)
    return minimize_rss(problem, start, _MAX_PROFILE_ITERATIONS, _PROFILE_TOLERANCE)


def compute_profile_limits(
    objective: Objective, estimates: Floats, sigma: float, critical_value: float
) -> Floats:
    """Return a row of profile-t limits for each parameter."""
    problem = objective.problem
    minimum = Point(problem, estimates)
    # A parameter at a bound has no standard error, so the column's norm sets its first step.
    scales = np.where(minimum.is_free, minimum.std_errors, sigma / minimum.norms[:-1])

    def compute_limits(index: int) -> tuple[float, float]:
        solutions = {estimates[index]: estimates}

        def compute_increase(value: float) -> float:
            start = solutions[min(solutions, key=lambda known: abs(known - value))]
            result = _minimize_fixed(problem, start, index, value)
            increase = (result.point.rss - minimum.rss) / sigma**2
            if increase < critical_value**2:
                solutions[value] = result.point.parameters
            elif result.status == "iteration_limit" or 0 < result.point.norms.min() < _MIN_NORM:
                return math.nan  # an unfinished fit gives only an upper bound on the increase
            return increase

        bounds = problem.lower[index], problem.upper[index]
        return compute_profile_interval(
            compute_increase, estimates[index], scales[index], critical_value, bounds
        )

    limits = np.array([compute_limits(index) for index in range(len(estimates))])
    is_failed = np.isnan(limits).any(axis=1) & (problem.lower < problem.upper)
    if is_failed.any():
        names = format_list(np.array(objective.function.parameters)[is_failed])
        warn(f"A profile limit of {names} is NaN, because the fits near it did not converge.")
    return limits


def _format_failure(objective: Objective, result: Result) -> str:
    point, names = result.point, np.array(objective.function.parameters)

    def format_values(is_selected: Any) -> str:
        pairs = zip(names[is_selected], point.parameters[is_selected], strict=True)
        return format_list(f"{name} = {value:.6g}" for name, value in pairs)

    if result.status == "undefined":
        return _format_undefined(objective, point.parameters, format_values)
    plane = point.tangent_plane
    if plane.is_unidentified.any():
        selected = plane.is_unidentified
        cause = (
            "the fitted values do not depend on it"
            if selected.sum() == 1
            else "the Jacobian is singular in these parameters"
        )
        return (
            f"The data does not identify {format_list(names[selected])}: at "
            f"{format_values(selected)}, {cause}. Remove or fix a redundant parameter, or give "
            "better values in start."
        )
    effects = np.abs(plane.step) * point.norms[:-1]
    cause = (
        f"in max_iterations={result.iterations} iterations"
        if result.status == "iteration_limit"
        else "because no step reduces the residual sum of squares"
    )
    return (
        f"The fit did not converge {cause}. The estimates that are still changing are "
        f"{format_values(effects >= effects.max() / 10)}. Give better values in start, or set "
        "bounds; if an estimate grows without limit, the data needs a simpler model."
    )


def _format_undefined(
    objective: Objective, start: Floats, format_values: Callable[[Any], str]
) -> str:
    """Name the innermost subexpression that is not finite at `start`, and its parameters."""
    function = objective.function
    node = function.find_undefined(start, objective.rows)
    is_involved = np.isin(function.parameters, list_column_names(node or function.expression))
    subject = f"{node.text} is not finite" if node else "The sum of squares overflows"
    if node is None:
        is_finite = np.isfinite(function.linearize(start, objective.rows)[:, :-1]).all(axis=0)
        if not is_finite.all():
            subject, is_involved = "The derivative is not finite", ~is_finite
    return f"{subject} at the starting values {format_values(is_involved)}. Change them in start."
