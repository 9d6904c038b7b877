"""The profile likelihood of the Box-Cox power, given the predictors."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.polynomial import chebyshev
from scipy import special

from hatmatrix.core.design_block import BlockReducer
from hatmatrix.core.types import Floats
from hatmatrix.solvers.least_squares import LeastSquaresSolution

#: The largest magnitude of a power in the search, unless a smaller one overflows.
MAX_POWER = 24.0
# The fine grid covers this multiple of the log-likelihood decrease that bounds the interval.
_PLOTTED_RANGE = 5
_NODE_COUNT = 21
_MAX_REFINEMENTS = 12


@dataclass(frozen=True)
class BoxCox:
    """(x^power - 1) / power of x in multiples of `unit`."""

    power: float
    unit: float = 1.0

    def __call__(self, x: Floats) -> Floats:
        return special.boxcox(x / self.unit, self.power)

    def invert(self, z: Floats) -> Floats:
        if not self.power:
            return self.unit * np.exp(z)
        return self.unit * np.exp(np.log1p(np.maximum(self.power * z, -1.0)) / self.power)


@dataclass(frozen=True, eq=False)
class Profile:
    """The estimated power, its 95% interval, whose limits may be infinite, and the profile."""

    power: float
    interval: tuple[float, float]
    powers: Floats
    log_likelihood: Floats


def compute_transformed_rss(
    batches: BlockReducer, solution: LeastSquaresSolution, unit: float, powers: Floats
) -> Floats:
    """The RSS with the response, in multiples of `unit`, transformed by each power."""
    covariance_factor, shift = solution.shifted_covariance_factor, solution.shift

    def compute_cross_products(coef: Floats | None, batch: Any) -> Floats:
        rows, logs = batch.subtract_shift(shift), np.log(batch.y / unit)
        sums = np.empty((rows.width, len(powers)))
        for indices in np.array_split(np.arange(len(powers)), 3):
            z = np.array([np.expm1(p * logs) / p if p else logs for p in powers[indices]]).T
            z -= 0.0 if batch.offset is None else batch.offset[:, None]
            z -= 0.0 if coef is None else rows.dot(coef[:, indices])
            weighted = z if rows.weights is None else z * rows.weights[:, None]
            sums[:, indices] = rows.transposed_dot(weighted)
            sums[-1, indices] = np.einsum("ij,ij->j", z, weighted)
        return sums

    coef = None
    for _ in range(2):
        sums = batches.reduce_blocks(partial(compute_cross_products, coef), operator.add)
        effects = covariance_factor.T @ sums[:-1]
        rss, coef = sums[-1] - (effects * effects).sum(axis=0), covariance_factor @ effects
        # If that difference suffers cancellation, a second pass sums the squared residuals.
        if (rss > 1e-5 * sums[-1]).all():
            break
    return np.maximum(rss, 1e-32 * sums[-1] + 1e-300)


def _evaluate_chebyshev(coef: Any, bounds: Floats, x: Any) -> Any:
    """Evaluate a Chebyshev series by cosines, which for few points is faster than recurrence."""
    scaled = np.minimum(np.maximum(2 * (x - bounds[0]) / (bounds[1] - bounds[0]) - 1, -1.0), 1.0)
    return np.cos(np.multiply.outer(np.arccos(scaled), np.arange(len(coef)))) @ coef


def _find_roots(coef: Any, bounds: Floats) -> Floats:
    roots = chebyshev.chebroots(chebyshev.chebtrim(coef, 1e-13 * np.abs(coef).max()))
    return bounds.mean() + np.ptp(bounds) / 2 * roots.real[(roots.imag == 0) & (np.abs(roots) <= 1)]


def profile_power(
    compute_rss: Callable[[Floats], Floats], row_count: int, constant: float, limit: float
) -> Profile:
    """Maximise `constant - row_count / 2 * log(rss)`, where `rss` includes the Jacobian.

    Each call of `compute_rss` is a pass over the rows. A coarse grid brackets the interval, and
    the function is interpolated there at Chebyshev points.
    """
    max_rss_ratio = np.exp(special.chdtri(1, 0.05) / row_count)
    radius = min(3.0, limit)
    while True:
        powers = np.linspace(-radius, radius, 13)
        rss = compute_rss(powers)
        if radius >= limit or min(rss[0], rss[-1]) > rss.min() * max_rss_ratio:
            break
        radius = min(2 * radius, limit)
    evaluations = [(powers, rss)]
    for _ in range(_MAX_REFINEMENTS):
        inside = np.flatnonzero(
            rss <= rss.min() * min(max_rss_ratio**_PLOTTED_RANGE, 4 * max_rss_ratio)
        )
        bounds = powers[[max(inside[0] - 1, 0), min(inside[-1] + 1, len(powers) - 1)]]
        powers = bounds.mean() + np.ptp(bounds) / 2 * chebyshev.chebpts2(_NODE_COUNT)
        rss = compute_rss(powers)
        evaluations.append((powers, rss))
        coef = np.linalg.solve(_evaluate_chebyshev(np.eye(_NODE_COUNT), bounds, powers), rss)
        interpolant = partial(_evaluate_chebyshev, coef, bounds)
        fine_grid = np.linspace(bounds[0], bounds[1], 81)
        if np.abs(coef[-2:]).sum() < 1e-6 * (max_rss_ratio - 1) * interpolant(fine_grid).min():
            break
    stationary_points = np.append(_find_roots(chebyshev.chebder(coef), bounds), bounds)
    best = float(stationary_points[interpolant(stationary_points).argmin()])
    max_rss = abs(interpolant(best)) * max_rss_ratio
    limits = _find_roots(np.append(coef[0] - max_rss, coef[1:]), bounds)
    unbounded = np.where(interpolant(bounds) <= max_rss, np.inf, 0.0)
    lower = float(limits[limits <= best].min(initial=best) - unbounded[0])
    upper = float(limits[limits >= best].max(initial=best) + unbounded[1])
    plotted = np.append(fine_grid, best)
    outside = [
        (p[is_outside], r[is_outside])
        for p, r in evaluations
        for is_outside in [(p < bounds[0]) | (p > bounds[1])]
    ]
    powers, rss = np.hstack([(plotted, np.abs(interpolant(plotted)) + 1e-300), *outside])
    powers, order = np.unique(powers, return_index=True)
    return Profile(best, (lower, upper), powers, constant - row_count / 2 * np.log(rss[order]))
