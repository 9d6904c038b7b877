"""Nonlinear least squares within bounds, by Moré's (1978) trust-region Levenberg-Marquardt method.

The solver sees only the triangular factor of [Jacobian, residuals]. Near the minimum the residual
sum of squares is constant to rounding, which would leave half the digits of the parameters
undetermined. There a step is judged by the norm of the residuals' projection on the tangent plane.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from hatmatrix.core.types import EPSILON, Floats, Mask

# Of a Gauss-Newton step, relative to the larger of the parameter and its standard error.
TOLERANCE = 1e-10
# Of a singular value of the Jacobian with unit columns.
_RANK_TOLERANCE = 1e-12
# Of the projected residuals relative to sigma, if rounding errors prevent further progress.
_STALLED_TOLERANCE = 1e-6
_MAX_HALVINGS, _MAX_TRIALS = 12, 1000

type Status = Literal["converged", "undefined", "singular", "stalled", "iteration_limit"]


class Problem(NamedTuple):
    """`compute_factor(parameters)` is the R of a QR decomposition of [Jacobian, residuals].

    A parameter with equal bounds is fixed.
    """

    compute_factor: Callable[[Floats], Floats]
    row_count: int
    response_norm: float
    lower: Floats
    upper: Floats


@dataclass(frozen=True, eq=False)
class Point:
    """The problem's linearization at `parameters`."""

    problem: Problem
    parameters: Floats

    @cached_property
    def factor(self) -> Floats:
        return self.problem.compute_factor(self.parameters)

    @cached_property
    def norms(self) -> Floats:
        """The norm of each column of the Jacobian, and then that of the residuals."""
        return np.hypot.reduce(self.factor, axis=0)

    @cached_property
    def rss(self) -> float:
        """NaN if the function or a derivative is not finite."""
        return float(self.norms[-1] ** 2) if math.isfinite(self.norms @ self.norms) else math.nan

    @property
    def sigma(self) -> float:
        return self.norms[-1] / math.sqrt(max(self.problem.row_count - len(self.parameters), 1))

    @property
    def std_errors(self) -> Floats:
        return self.sigma * np.hypot.reduce(self.tangent_plane.covariance_factor, axis=1)

    @cached_property
    def rounding_error(self) -> float:
        """The norm of the errors that rounding puts in the residuals."""
        return EPSILON * float(self.problem.response_norm + abs(self.parameters) @ self.norms[:-1])

    def find_blocked(self, direction: Floats) -> Mask:
        """Return the parameters that a bound prevents from moving along `direction`."""
        at_lower = (self.parameters <= self.problem.lower) & (direction <= 0)
        return at_lower | ((self.parameters >= self.problem.upper) & (direction >= 0))

    @cached_property
    def is_free(self) -> Mask:
        return ~self.find_blocked(self.factor[:, -1] @ self.factor[:, :-1])

    def decompose(self, is_free: Mask, scales: Floats) -> tuple[Floats, Floats, Floats]:
        """Return the SVD of the free columns over `scales`, as the residuals' coordinates, the
        singular values, and the right vectors in the units of the parameters."""
        scales = np.where(scales > 0, scales, 1.0)[is_free]
        left, values, right = np.linalg.svd(self.factor[:, :-1][:, is_free] / scales, False)
        directions = np.zeros((len(is_free), len(values)))
        directions[is_free] = (right / scales).T
        return self.factor[:, -1] @ left, values, directions

    @cached_property
    def tangent_plane(self) -> TangentPlane:
        coordinates, values, directions = self.decompose(self.is_free, self.norms[:-1])
        kept = values > _RANK_TOLERANCE
        covariance_factor = directions[:, kept] / values[kept]
        null_weights = np.abs(directions[:, ~kept].T) * np.where(self.norms, self.norms, 1.0)[:-1]
        return TangentPlane(
            covariance_factor @ coordinates[kept],
            math.sqrt(coordinates[kept] @ coordinates[kept]),
            covariance_factor,
            (null_weights > 1e-4).any(axis=0),
        )

    def compute_damped_step(self, is_free: Mask, scales: Floats, radius: float) -> Floats:
        coordinates, values, directions = self.decompose(is_free, scales)
        return directions @ _solve_damped(coordinates, values, radius)

    def move(self, step: Floats) -> Point:
        problem = self.problem
        return Point(problem, (self.parameters + step).clip(problem.lower, problem.upper))


class TangentPlane(NamedTuple):
    """The Gauss-Newton `step`, which reduces the linearized RSS by `offset` squared."""

    step: Floats
    offset: float
    #: Times its transpose, the inverse of J'J for the free parameters.
    covariance_factor: Floats
    is_unidentified: Mask


class Result(NamedTuple):
    point: Point
    status: Status
    iterations: int


@np.errstate(all="ignore")
def minimize_rss(
    problem: Problem, start: Floats, max_iterations: int, tolerance: float = TOLERANCE
) -> Result:
    """Find the local minimum near `start`. A failure is reported in the result's `status`."""
    point = Point(problem, start)
    if math.isnan(point.rss):
        return Result(point, "undefined", 0)
    # The largest norms so far make the steps independent of the parameters' units.
    scales = point.norms[:-1]
    radius = float(np.linalg.norm(scales * start)) or point.norms[-1]
    status: Status = "iteration_limit"
    for iteration in range(max_iterations + 1):
        plane = point.tangent_plane
        is_negligible = abs(plane.step) <= tolerance * np.fmax(
            abs(point.parameters), point.std_errors
        )
        # A step that is small beside a large parameter can still be large beside the residuals.
        is_accurate = is_negligible.all() and plane.offset <= max(1e-5, tolerance) * point.sigma
        if is_accurate or plane.offset <= point.rounding_error / 4:
            status = "converged"
        if status == "converged" or iteration == max_iterations:
            break
        scales = np.fmax(scales, point.norms[:-1])
        following = None
        if plane.offset**2 > 16 * point.rounding_error * point.norms[-1]:
            following, radius = _search_trust_region(point, scales, radius)
        if (following := following or _reduce_offset(point)) is None:
            limit = max(_STALLED_TOLERANCE * point.sigma, 100 * point.rounding_error)
            status = "converged" if plane.offset <= limit else "stalled"
            break
        point = following
    if status == "converged" and point.tangent_plane.is_unidentified.any():
        status = "singular"
    return Result(point, status, iteration)


def _search_trust_region(point: Point, scales: Floats, radius: float) -> tuple[Point | None, float]:
    """Shrink `radius` until a step reduces the RSS. Return the new point and the next radius."""
    is_free, residuals = point.is_free, point.factor[:, -1]
    for _ in range(_MAX_TRIALS):
        step = point.tangent_plane.step
        if is_free is not point.is_free or math.hypot(*scales * step) > radius:
            step = point.compute_damped_step(is_free, scales, radius)
        length = math.hypot(*scales * step)
        if (is_blocked := is_free & point.find_blocked(step)).any():
            is_free = is_free & ~is_blocked
            continue
        change = point.factor[:, :-1] @ step
        if not change @ (2 * residuals - change) > point.rounding_error * point.norms[-1]:
            return None, math.inf
        trial = point.move(step)
        change = point.factor[:, :-1] @ (trial.parameters - point.parameters)
        predicted = change @ (2 * residuals - change)
        if point.rss - trial.rss < 0.75 * predicted:
            # A second-order correction: a shorter step offsets the curvature of the model.
            corrected = trial.move(trial.compute_damped_step(is_free, scales, length / 4))
            trial = corrected if corrected.rss < trial.rss else trial
        ratio = (point.rss - trial.rss) / predicted if predicted > 0 else 0.0
        if not ratio >= 0.25:
            radius = length / 4
        elif ratio > 0.75:
            radius = max(radius, 2 * length)
        if ratio > 1e-4:
            return trial, radius
        is_free = point.is_free
    return None, math.inf


def _solve_damped(coordinates: Floats, values: Floats, radius: float) -> Floats:
    """Return the least-squares step whose norm is at most about `radius`, in singular axes."""
    kept = values > EPSILON * values.max(initial=0.0)
    gradient, squares, damping = values * coordinates * kept, np.where(kept, values**2, 1.0), 0.0
    for _ in range(50):
        step = gradient / (squares + damping)
        length = math.sqrt(step @ step)
        if not length > 1.1 * radius:
            break
        # Newton's method on 1 / length, which is nearly linear in the damping.
        damping += (length / radius - 1) / np.sum((step / length) ** 2 / (squares + damping))
    return step


def _reduce_offset(point: Point) -> Point | None:
    """Halve the Gauss-Newton step until it reduces the offset and does not increase the RSS."""
    plane, limit = point.tangent_plane, point.rss + 16 * point.rounding_error * point.norms[-1]
    for halvings in range(_MAX_HALVINGS):
        trial = point.move(plane.step / 2**halvings)
        if trial.rss <= limit and trial.tangent_plane.offset < plane.offset * (1 - 1e-3):
            return trial
    return None
