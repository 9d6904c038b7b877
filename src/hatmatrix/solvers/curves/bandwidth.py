"""Bandwidth and span selection by leave-one-out cross-validation or by a plug-in rule."""

import math
from collections.abc import Callable
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from hatmatrix.core.note import Note
from hatmatrix.core.types import EPSILON, Floats
from hatmatrix.errors import HatmatrixError
from hatmatrix.solvers.curves.local import LocalCurve, LocalData, Smoother
from hatmatrix.solvers.curves.local_sums import GAUSSIAN, build_orthonormal_basis
from hatmatrix.solvers.curves.ordered import (
    LEVERAGE_TOLERANCE,
    MAX_EXACT_ROWS,
    Points,
    compute_central_range,
    is_autocorrelated,
    iterate_condensations,
)
from hatmatrix.solvers.scalar_minimization import (
    Search,
    find_local_minima,
    refine_minima,
    select_candidate_minima,
)

_GAUSSIAN_ROUGHNESS = 1 / (2 * math.sqrt(math.pi))
_PILOT_RUN_COUNT = 400
_MAX_BLOCKS = 5
_MARGIN = 0.05  # the proportion of the range at each end that the curvature estimate excludes


class _Trial(NamedTuple):
    error: float
    df: float
    is_autocorrelated: bool


def _compute_loocv(smoother: Smoother, tolerance_factor: float | None) -> _Trial:
    data = smoother.data
    fitted, _, leverage = smoother.evaluate_at_rows(tolerance_factor, variance=False)
    leverage *= data.weights
    residuals = data.y - fitted
    isolated = np.flatnonzero(~(leverage < 1 - LEVERAGE_TOLERANCE))
    errors = residuals / np.maximum(1 - leverage, LEVERAGE_TOLERANCE)
    errors[isolated] = data.y[isolated] - data.y[data.find_nearest_neighbors(isolated)]
    errors *= errors
    # A width with any isolated row is penalized by ten times the mean error of one row.
    penalty_factor = 1 + 10 / len(errors) * bool(len(isolated))
    lagged = residuals[1:] * residuals[:-1]
    return _Trial(
        float(errors @ data.weights / len(errors) * penalty_factor),
        float(leverage.sum()),
        data.x.ndim == 1 and is_autocorrelated(lagged.sum(), lagged @ lagged),
    )


def cross_validate(
    build_smoother: Callable[[float], Smoother], start: float, min_width: float, max_width: float
) -> Search:
    """Minimize the leave-one-out error, scanning down from `start`, and up if necessary.

    Above 1,000 rows, the scan stops well below a best width with uncorrelated residuals.
    """
    data = build_smoother(start).data
    n = len(data.y)
    step = 1.1 if n <= 1000 else 1.4
    min_variance = (1e4 * EPSILON) ** 2 * float(data.y.var())  # exact fits tie at the largest width

    def run_trial(width: float, tolerance_factor: float | None = 10.0) -> _Trial:
        result = _compute_loocv(build_smoother(width), tolerance_factor)
        return result._replace(error=max(result.error, min_variance))

    widths, trials = [start], [run_trial(start)]
    while widths[-1] > min_width and trials[-1].df < 0.95 * n:
        widths.append(max(widths[-1] / step, min_width))
        trials.append(run_trial(widths[-1]))
        best = min(trials, key=lambda t: t.error)
        if n > 1000 and trials[-1].df > max(5 * best.df, 100) and not best.is_autocorrelated:
            break
    while widths[0] < max_width and trials[0].error <= min(t.error for t in trials):
        widths.insert(0, min(2 * widths[0], max_width))
        trials.insert(0, run_trial(widths[0]))
    values, (scores, df, _) = np.array(widths), np.array(trials).T
    tolerance_factor = None if n <= MAX_EXACT_ROWS else 0.3
    chosen = refine_minima(
        lambda width: run_trial(width, tolerance_factor).error,
        values,
        select_candidate_minima(scores, find_local_minima(scores)),
        tolerance=1e-4 if n <= 1000 else 1e-3,
    )
    notes = {values[-1]: Note("curve.min_width"), values[0]: Note("curve.max_width")}
    return Search("loocv", values, scores, df, chosen, notes.get(chosen))


def _get_bandwidth_ratio(curve: LocalCurve) -> float:
    """Return the bandwidth equivalent to a Gaussian bandwidth of 1 (Marron and Nolan)."""
    if curve.exponent == GAUSSIAN:
        return 1.0

    def integrate_kernel(power: int) -> float:
        return math.sqrt(math.pi) * math.exp(math.lgamma(power + 1) - math.lgamma(power + 1.5))

    roughness = integrate_kernel(2 * curve.power) / integrate_kernel(curve.power) ** 2
    return (roughness * (2 * curve.power + 3) ** 2 / _GAUSSIAN_ROUGHNESS) ** 0.2


def select_cv_bandwidth(curve: LocalCurve) -> Search:
    x, unit = curve.data.x, _get_bandwidth_ratio(curve)
    gaps = np.diff(x)
    return cross_validate(
        lambda width: replace(curve, width=width),
        start=unit * compute_central_range(x),
        min_width=unit * float(np.median(gaps[gaps > 0])) / 4,
        max_width=unit * 100 * (x[-1] - x[0]),
    )


def select_plugin_bandwidth(curve: LocalCurve) -> Search:
    """Ruppert, Sheather and Wand's (1995) direct plug-in rule for a local linear fit."""
    data, trim = curve.data, len(curve.data.x) // 100
    x, y, weights = (a[trim : len(a) - trim] for a in (data.x, data.y, data.weights))
    # The pilot fits are sensitive to single rows, so no merged run may cross a block boundary.
    counts = range(1, max(min(len(x) // 20, _MAX_BLOCKS), 1) + 1)
    blocks = [len(x) // count * np.arange(count) for count in counts]
    margins = np.searchsorted(x, x[0] + (x[-1] - x[0]) * np.array([_MARGIN, 1 - _MARGIN]))
    cut_weights = [np.cumsum(np.add.reduceat(weights, starts))[:-1] for starts in blocks]
    for points in iterate_condensations(
        x, y, weights, _PILOT_RUN_COUNT, [*np.concatenate(blocks), *margins]
    ):
        bias, variance = _estimate_amise_terms(points, len(x), x[0], x[-1], cut_weights)
        best = min((variance / (4 * bias)) ** 0.2, 100 * (x[-1] - x[0]))
        if best > 3 * np.median(np.diff(points.x)):
            break
    values, unit = best * np.geomspace(2, 1 / 4, 31), _get_bandwidth_ratio(curve)
    scores = bias * values**4 + variance / values
    return Search("amise", unit * values, scores, np.full(len(values), np.nan), unit * best)


def _estimate_amise_terms(
    points: Points, n: int, low: float, high: float, cut_weights: list[Floats]
) -> tuple[float, float]:
    """B and V of the asymptotic mean squared error B h^4 + V / h of the Gaussian kernel."""
    if (distinct_count := np.count_nonzero(np.diff(points.x)) + 1) < 6:
        raise HatmatrixError(
            'bandwidth="plugin" needs at least 6 distinct values of the predictor, besides the '
            f'outer 1% of rows, but found {distinct_count}. Use bandwidth="cv".'
        )
    extent, total = high - low, points.weights.sum()
    unit = replace(points, x=(points.x - low) / extent)
    data, w = LocalData(unit.x, unit.y, unit.weights), unit.weights
    min_variance = EPSILON**2 * (float(unit.y.var()) or 1.0)
    noise, theta24 = _fit_quartic_pilot(unit, n, cut_weights)
    noise = max(noise, min_variance)

    def build_pilot(degree: int, width: float) -> LocalCurve:
        return LocalCurve(data, degree, GAUSSIAN, 0, min(width, 100.0))

    constant = (3 / 8 if theta24 < 0 else 15 / 16) / math.sqrt(math.pi)
    width = (constant * noise / (max(abs(theta24), min_variance) * total)) ** (1 / 7)
    inner = (unit.x > _MARGIN) & (unit.x < 1 - _MARGIN)
    second_derivatives = build_pilot(3, width).evaluate_exactly(unit.x[inner], derivative=2)[0]
    theta22 = max(float(np.nansum(w[inner] * second_derivatives**2) / total), min_variance)

    constant = 4 * (1 / 2 + 2 * math.sqrt(2) - 4 / 3 * math.sqrt(3)) / math.sqrt(2 * math.pi)
    width = (constant * (noise / (theta22 * total)) ** 2) ** (1 / 9)
    fitted, variance, leverage = build_pilot(1, width).evaluate_exactly(unit.x)
    rss, df = w @ (unit.y - fitted) ** 2 + unit.within.sum(), n - w @ (2 * leverage - variance)
    noise = max(rss / df, min_variance) if df > 0.5 else noise
    return theta22 / 4 / extent**4, noise * _GAUSSIAN_ROUGHNESS * extent / total


def _fit_quartic_pilot(points: Points, n: int, cut_weights: list[Floats]) -> tuple[float, float]:
    """The variance, and the mean of m'' m'''', from quartics on blocks counted by Mallows' Cp.

    For each count of blocks, `cut_weights` has the total weight of the rows before each cut.
    """
    total = points.weights.sum()
    cumulative_weights = np.cumsum(points.weights) - points.weights / 2
    fits = []
    for count, before in enumerate(cut_weights, start=1):
        rss, theta, cuts = points.within.sum(), 0.0, np.searchsorted(cumulative_weights, before)
        for start, end in pairwise([0, *cuts, len(cumulative_weights)]):
            if start == end:
                continue
            x, y, w = points.x[start:end], points.y[start:end], points.weights[start:end]
            u = x - x[len(x) // 2]
            basis = build_orthonormal_basis(u, w, 4)
            quartic = basis[:, : len(u)] @ (w * y) @ basis
            rss += w @ (y - quartic[: len(u)]) ** 2
            second, third, fourth = quartic[-3:].tolist()
            theta += w @ (2 * second + u * (6 * third + 12 * fourth * u)) * 24 * fourth / total
        fits.append((rss, rss / (n - 5 * count), theta, count))
    reference_variance = fits[-1][1]
    _, noise, theta, _ = min(fits, key=lambda fit: fit[0] + 10 * fit[3] * reference_variance)
    return noise, theta
