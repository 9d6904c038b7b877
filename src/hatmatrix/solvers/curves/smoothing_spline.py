"""Minimise sum w (y - g(x))^2 + lambda * integral of g''^2, and choose lambda.

x is sorted and has a range of 1, y is centred, and the weights average 1.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from hatmatrix.core.binning import find_bin_indices
from hatmatrix.core.note import Note
from hatmatrix.core.types import EPSILON, Floats, Ints
from hatmatrix.solvers.curves import spline_filter
from hatmatrix.solvers.curves.ordered import (
    OUTLIER_RANGE_FACTOR,
    Points,
    Totals,
    compute_central_range,
    condense_rows,
    convert_to_points,
    iterate_condensations,
)
from hatmatrix.solvers.curves.spline_filter import LANES
from hatmatrix.solvers.scalar_minimization import (
    Search,
    find_local_minima,
    minimize_analytic,
    select_candidate_minima,
)

CRITERIA = ("gcv", "loocv", "reml")
# A bin's weight * width^3 / lambda is the fourth power of its width over the spline's bandwidth.
_MAX_COARSENESS = 1e-3
_MAX_BINS = 2000
_WIDE_GAP = 0.1
_MIN_SMOOTHING = 1e-70
_LANE_FRACTIONS = np.linspace(0, 1, LANES)


@dataclass(frozen=True)
class Spline:
    """A solved spline: its knots with their mean responses and weights, and lambda."""

    x: Floats
    y: Floats
    weights: Floats
    smoothing: float

    @cached_property
    def _states(self) -> list[Floats]:
        run, knots = spline_filter.run_filter, (self.x, self.y, self.weights)
        return [
            run(*knots, 1 / self.smoothing, backward, np.zeros((len(self.x) + 1, 8)))
            for backward in (False, True)
        ]

    def evaluate_at(self, points: Floats, derivative: int = 0) -> Floats:
        """Two rows: a derivative of the curve, and the curve's posterior variance over sigma^2."""
        knot_counts = find_bin_indices(points, np.nextafter(self.x, -np.inf)).astype(np.intp)
        kernel = spline_filter.evaluate_posterior
        return kernel(self.x, 1 / self.smoothing, *self._states, points, knot_counts, derivative)


class _SplineProblem:
    def __init__(self, points: Points, rows: Floats) -> None:
        self.points, self.n, self.remote = (
            points,
            len(rows),
            OUTLIER_RANGE_FACTOR * compute_central_range(rows),
        )
        self.distinct = 1 + np.count_nonzero(points.x[1:] != points.x[:-1])
        self.total = float(points.weights @ points.y**2 + points.within.sum())
        self.max_smoothing = 1e3 * self.n

    def compute_sums(self, smoothings: Floats) -> Floats:
        """The filter's sums for up to `LANES` lambdas, which cost little more than one."""
        steps = 300 * len(self.points.x)  # up to 1,000 rows, a search is over before the compiler
        return spline_filter.compute_sums(self.points, smoothings, self.remote, steps)

    def compute_df(self, sums: Floats) -> Floats:
        return len(self.points.x) - sums[0]

    def compute_score(self, criterion: str, sums: Floats) -> Floats:
        n, (residual_trace, rss, press, penalized, log_det) = self.n, sums
        # Without a floor, rounding would choose among curves that all fit perfectly.
        floor = (1e4 * EPSILON) ** 2 * self.total or 1.0
        if criterion == "gcv":
            return n * (rss + floor) / (n - len(self.points.x) + residual_trace) ** 2
        if criterion == "loocv":
            return (press + floor) / n
        return (n - 2) * np.log((penalized + floor) / (n - 2)) + log_det

    def scan_grid(self) -> tuple[Floats, Floats]:
        """Sums from the straight line down to interpolation, or to the resolution of the bins."""
        min_smoothing = max(self.points.coarseness * _MAX_COARSENESS, _MIN_SMOOTHING)
        step = 2.0 if self.n <= 200 else 4.0  # only a small sample has narrow local minima
        values = self.max_smoothing / step ** np.arange(
            math.log(self.max_smoothing / min_smoothing, step) + 1
        )
        parts, max_df = [], self.distinct - 1e-3
        for begin in range(0, len(values), LANES):
            parts.append(self.compute_sums(values[begin : begin + LANES]))
            if (df := self.compute_df(parts[-1]))[-1] >= max_df:
                values = values[: begin + 1 + (df >= max_df).argmax()]
                break
        return values, np.concatenate(parts, axis=1)[:, : len(values)]

    def refine_minimum(self, criterion: str, values: Floats, starts: Ints) -> float:
        """The best value between the neighbours of any of the starts."""

        def evaluate_score(smoothings: Floats) -> Floats:
            return self.compute_score(criterion, self.compute_sums(smoothings))

        candidates = [
            minimize_analytic(evaluate_score, values[start + 1], values[start - 1])
            if 0 < start < len(values) - 1
            else values[start]
            for start in starts.tolist()
        ]
        return float(
            candidates[evaluate_score(np.array(candidates)).argmin() if len(candidates) > 1 else 0]
        )

    def search_smoothing(self, criterion: str) -> Search:
        values, sums = self.scan_grid()
        scores, df = self.compute_score(criterion, sums), self.compute_df(sums)
        starts, note = find_local_minima(scores), None
        # Near interpolation GCV depends on the few closest pairs of x, and has a spurious minimum
        # in about one sample in ten. REML has no such minimum, so it serves as the check.
        is_rough = df[starts] > self.n / 2
        if (
            criterion == "gcv"
            and is_rough[0]
            and df[self.compute_score("reml", sums).argmin()] <= self.n / 2
        ):
            if not is_rough.all():
                starts, note = starts[~is_rough], Note("curve.gcv_minimum_skipped")
            elif df[starts[0]] > 0.9 * self.n:
                criterion, scores, note = (
                    "reml",
                    self.compute_score("reml", sums),
                    Note("curve.reml_fallback"),
                )
                starts = find_local_minima(scores)
        best = self.refine_minimum(criterion, values, select_candidate_minima(scores, starts))
        if best == values[0]:
            note = Note("curve.linear")
        elif best == values[-1]:
            note = Note("curve.interpolant")
        return Search(criterion, values, scores, df, best, note)

    def find_smoothing(self, df: float) -> float:
        """Each round narrows the range of log lambda fifteenfold, and interpolation finishes."""
        target_df, lower, upper = (
            min(df, self.distinct - 1e-9),
            _MIN_SMOOTHING,
            1e9 * self.max_smoothing,
        )
        for _ in range(5):
            values = upper * (lower / upper) ** _LANE_FRACTIONS
            dfs = self.compute_df(self.compute_sums(values))
            index = min(max(int((dfs < target_df).sum()), 1), LANES - 1)
            upper, lower = values[index - 1 : index + 1]
        return float(np.interp(target_df, dfs[index - 1 : index + 1], [upper, lower]))

    def is_resolved(self, smoothing: float, df: float | None) -> bool:
        """Whether the unbinned rows would give the same curve."""
        points = self.points
        if df is not None and df > self.distinct / 4:
            return False
        if points.within.sum() < 1e-12 * self.total:
            return True
        return points.coarseness <= _MAX_COARSENESS * smoothing and not points.has_autocorrelation


def _merge_ties(points: Points) -> Points:
    is_tied = np.count_nonzero(points.x[1:] == points.x[:-1])
    return condense_rows(points.x, points.y, points.weights, 0.0) if is_tied else points


def solve_smoothing_spline(
    x: Floats, y: Floats, weights: Floats, smoothing: str | float, df: float | None = None
) -> tuple[Spline, Totals, Search | None]:
    """The spline with this trace, or else with lambda given or chosen by a criterion."""
    for points in iterate_condensations(x, y, weights, min(_MAX_BINS, len(x) // 10)):
        # Only LOOCV distinguishes tied rows, and only by their weights.
        if points.x is x and (smoothing != "loocv" or weights.min() == weights.max()):
            points = _merge_ties(points)
        problem, search = _SplineProblem(points, x), None
        if df is not None:
            selected = problem.find_smoothing(df)
        elif isinstance(smoothing, str):
            search = problem.search_smoothing(smoothing)
            selected = search.best
        else:
            selected = max(smoothing, _MIN_SMOOTHING)
        if problem.is_resolved(selected, df):
            break
    if search and smoothing == "loocv" and points.coarseness and not search.note:
        # Merged rows have lost their own leverages, so the last step is taken on the rows.
        exact = _SplineProblem(convert_to_points(x, y, weights), x)
        bracket = selected * np.array([1.5, 1, 1 / 1.5])
        selected = exact.refine_minimum("loocv", bracket, np.array([1]))
        search = replace(search, best=selected)
    if points.coarseness and np.diff(points.x).max() > _WIDE_GAP:
        # A gap magnifies errors in the slopes at its edges, so the bins become a quarter as wide.
        points = condense_rows(x, y, weights, points.coarseness / 4**4)
    sums = problem.compute_sums(np.array([selected]))[:, 0]
    trace, rss = float(problem.compute_df(sums)), float(sums[1])
    totals = Totals(trace, rss, rss, len(x) - trace, len(x) - trace)
    knots = _merge_ties(points)
    return Spline(knots.x, knots.y, knots.weights, selected), totals, search
