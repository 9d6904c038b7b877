"""Inverse prediction: the x at which a band contains a value or stays within bounds.

A band maps an array of x to three rows: the fit, and its lower and upper limits, each NaN where
the model is undefined.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from hatmatrix.core.types import Floats, Mask

type Band = Callable[[Floats], Floats]
type Interval = tuple[float, float]
type Predicate = Callable[[Floats], Mask]

_FITTED, _LOWER, _UPPER = range(3)
_SUBDIVISIONS = np.linspace(0, 1, 33)
_MAX_EXTREMA = 200


def find_transitions(predicate: Predicate, x: Floats, states: Mask) -> Floats:
    """Locate the changes of `predicate` between the increasing `x`, at which it has `states`."""
    cells = np.flatnonzero(states[1:] != states[:-1])
    if not len(cells):
        return x[:0]
    left, right, rows = x[cells], x[cells + 1], np.arange(len(cells))
    for _ in range(11):
        points = left[:, None] + (right - left)[:, None] * _SUBDIVISIONS
        has_changed = predicate(points.ravel()).reshape(points.shape) != states[cells, None]
        has_changed[:, 0], has_changed[:, -1] = False, True
        first = has_changed.argmax(axis=1)
        left, right = points[rows, first - 1], points[rows, first]
    return np.where(states[cells], left, right)


@dataclass(frozen=True)
class BandTrace:
    """A band, tabulated finely enough that each of its curves is monotone between points."""

    band: Band
    x: Floats
    values: Floats

    @staticmethod
    def from_band(band: Band, low: float, high: float, extension: float) -> BandTrace:
        """Tabulate from `low` to `high`, and `extension` times that width to either side."""
        width = (high - low) or abs(low) or 1.0
        steps = width * np.geomspace(1e-3, extension, int(24 * np.log10(1e3 * extension)))
        x = np.unique(np.concatenate([low - steps, np.linspace(low, high, 1025), high + steps]))
        values = band(x)
        # Far from the data, NaN is caused by overflow and is not a boundary of the domain.
        is_kept = ~np.isnan(values[_FITTED]) | (np.abs(x - low) < 1e4 * width)
        trace = BandTrace(band, x[is_kept], values[:, is_kept])
        trace = trace._insert_points(trace._sample_domain_boundaries())
        for _ in range(2):
            trace = trace._insert_points(trace._sample_extrema())
        return trace

    def _insert_points(self, points: Floats) -> BandTrace:
        if not len(points):
            return self
        x, order = np.unique(np.append(self.x, points), return_index=True)
        return BandTrace(self.band, x, np.hstack([self.values, self.band(points)])[:, order])

    def _sample_domain_boundaries(self) -> Floats:
        """A curve such as log(x) changes fastest next to the boundary of its domain."""
        boundaries = self._find_transitions(lambda values: ~np.isnan(values[_FITTED]))
        steps = np.geomspace(1e-14, 1, 57) * np.median(np.diff(self.x))
        return (boundaries[:, None] + np.concatenate([-steps, steps])).ravel()

    def _sample_extrema(self) -> Floats:
        with np.errstate(invalid="ignore"):
            signs = np.sign(np.diff(self.values, axis=1))
        extrema = np.flatnonzero((signs[:, 1:] * signs[:, :-1] < 0).any(axis=0))[:_MAX_EXTREMA]
        return np.linspace(self.x[extrema], self.x[extrema + 2], 17).ravel()

    def _find_transitions(self, predicate: Predicate) -> Floats:
        return find_transitions(lambda x: predicate(self.band(x)), self.x, predicate(self.values))

    def _find_intervals(self, *predicates: Predicate) -> list[Interval]:
        """The intervals where all are true. Each is solved separately, so none is too short."""
        transitions = map(self._find_transitions, predicates)
        breaks = np.unique(np.concatenate([self.x[[0, -1]], *transitions]))
        midpoint_values = self.band(breaks[:-1] + np.diff(breaks) / 2)
        is_satisfied = np.logical_and.reduce([test(midpoint_values) for test in predicates])
        breaks[[0, -1]] = -np.inf, np.inf
        endpoints = breaks[np.diff(is_satisfied, prepend=False, append=False)]
        return [(low, high) for low, high in endpoints.reshape(-1, 2).tolist()]

    def find_ranges_within(self, low: float, high: float) -> list[Interval]:
        """The ranges of x whose whole band lies within the bounds."""
        return self._find_intervals(lambda v: v[_LOWER] >= low, lambda v: v[_UPPER] <= high)

    def find_ranges_covering(self, value: float) -> list[tuple[float, float, float]]:
        """Each x at which the fit is `value`, with the range around it where the band contains it.

        A range in which the fit never equals `value` has the estimate NaN.
        """
        intervals = self._find_intervals(lambda v: v[_LOWER] <= value, lambda v: v[_UPPER] >= value)
        roots = self._find_transitions(lambda v: v[_FITTED] >= value)
        if len(roots):
            # A discontinuity, a pole or the boundary of the domain also changes the sign.
            after = np.searchsorted(self.x, roots).clip(1, len(self.x) - 1)
            neighbor_errors = np.abs(self.values[_FITTED, [after - 1, after]] - value)
            errors = np.abs(self.band(roots)[_FITTED] - value)
            roots = roots[errors <= 1e-3 * np.fmax(*neighbor_errors) + 1e-14 * abs(value)]
        rows = []
        for root in roots.tolist():
            enclosing = [(low, high) for low, high in intervals if low <= root <= high]
            rows.append((root, *(enclosing[0] if enclosing else (root, root))))
        used = {row[1:] for row in rows}
        rows += [(np.nan, *interval) for interval in intervals if interval not in used]
        return sorted(rows, key=lambda row: row[1])
