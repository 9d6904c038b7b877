"""Exact statistics of one numeric variable, whatever its length or partitioning."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from hatmatrix.core.types import Floats, Ints, Mask
from hatmatrix.data.tally import ValueTally

# The most distinct values that a pass collects. With more, further passes narrow the range.
_MAX_DISTINCT = 2_000_000
# The first pass has a lower limit, so that its memory stays small beside a table in memory.
_FIRST_PASS_DIVISOR = 20
_BIN_COUNT = 1024


class _Description(NamedTuple):
    """The mean is `center + correction`, and `squares` is the sum of squares about it."""

    size: int
    minimum: float
    maximum: float
    center: float
    correction: float
    squares: float


@dataclass
class Values:
    """The finite values of a variable. `reduce(summarize, merge)` visits them as arrays."""

    label: str
    reduce: Callable[[Callable[[Floats], Any], Callable[[Any, Any], Any]], Any]

    @cached_property
    def _description(self) -> _Description:
        return self.reduce(_describe_values, _merge_descriptions)

    @property
    def count(self) -> int:
        return self._description.size

    @property
    def range(self) -> tuple[float, float]:
        return self._description.minimum, self._description.maximum

    @property
    def mean(self) -> float:
        return self._description.center + self._description.correction

    @property
    def variance(self) -> float:
        return self._description.squares / (self.count - 1) if self.count > 1 else 0.0

    @cached_property
    def distinct(self) -> tuple[Floats, Ints] | None:
        """The sorted distinct values and their counts, or None if there are too many to hold."""
        max_points = _MAX_DISTINCT // _FIRST_PASS_DIVISOR
        self._description, tally = self.reduce(  # one pass computes both
            lambda x: (_describe_values(x), ValueTally.from_rows(x[:, None].copy(), max_points)),
            lambda a, b: (_merge_descriptions(a[0], b[0]), _merge_exactly(a[1], b[1])),
        )
        return _extract_exact_counts(tally)

    def select_range(self, low: float, high: float) -> Values:
        """Return the values from `low` to `high`, inclusive."""
        reduce = self.reduce
        return Values(
            self.label, lambda f, merge: reduce(lambda x: f(x[(x >= low) & (x <= high)]), merge)
        )

    def compute_quantiles(self, probabilities: Sequence[float] | Floats) -> Floats:
        """Return quantiles by linear interpolation between order statistics, as R's type 7 does."""
        distinct = self.distinct
        positions = (self.count - 1) * np.asarray(probabilities, dtype=np.float64)
        ranks = np.concatenate([np.floor(positions), np.ceil(positions)]).astype(np.int64)
        if distinct is None:
            ordered = self._find_order_statistics(ranks)
        else:
            ordered = distinct[0][distinct[1].cumsum().searchsorted(ranks, side="right")]
        below, above = ordered.reshape(2, -1)
        return below + (positions - np.floor(positions)) * (above - below)

    def _find_order_statistics(self, ranks: Ints) -> Floats:
        """Subdivide the bins that contain `ranks` until their values fit in a tally."""
        low, high = self.range
        edges = np.linspace(low, high, 16 * _BIN_COUNT)
        while True:
            counts = self.reduce(partial(_count_bins, edges), operator.add)
            bins = np.searchsorted(np.cumsum(counts), ranks, side="right")
            selected = np.zeros(len(edges), dtype=bool)
            selected[bins] = True
            tally = self.reduce(partial(_tally_bins, edges, selected), _merge_exactly)
            if distinct := _extract_exact_counts(tally):
                values, repeats = distinct
                skipped = np.cumsum(np.where(selected, 0, counts))[bins]
                return values[np.searchsorted(np.cumsum(repeats), ranks - skipped, side="right")]
            upper_edges = np.append(edges[1:], high)
            subdivided = np.linspace(edges[selected], upper_edges[selected], _BIN_COUNT)
            edges = np.unique(np.append(subdivided, low))


def _describe_values(x: Floats) -> _Description:
    if not len(x):
        return _Description(0, np.inf, -np.inf, 0.0, 0.0, 0.0)
    center = float(x.sum()) / len(x)
    deviations = x - center
    correction = float(deviations.sum()) / len(x)
    squares = max(float(deviations @ deviations) - len(x) * correction**2, 0.0)
    return _Description(len(x), float(x.min()), float(x.max()), center, correction, squares)


def _merge_descriptions(a: _Description, b: _Description) -> _Description:
    if not a.size or not b.size:
        return a if a.size else b
    size, difference = a.size + b.size, (b.center - a.center) + (b.correction - a.correction)
    return _Description(
        size,
        min(a.minimum, b.minimum),
        max(a.maximum, b.maximum),
        a.center,
        a.correction + difference * b.size / size,
        a.squares + b.squares + difference**2 * a.size * b.size / size,
    )


def _merge_exactly(a: ValueTally | None, b: ValueTally | None) -> ValueTally | None:
    """Merge two tallies, or return None once there are too many distinct values."""
    return None if a is None or b is None or (merged := a.merge(b)).thinning else merged


def _extract_exact_counts(tally: ValueTally | None) -> tuple[Floats, Ints] | None:
    if tally is None or tally.thinning:
        return None
    values, counts = tally.sort_rows()
    return values[:, 0], counts


def _count_sorted_bins(edges: Floats, ordered: Floats) -> Ints:
    return np.diff(ordered.searchsorted(edges), append=len(ordered))


def _count_bins(edges: Floats, x: Floats) -> Ints:
    return _count_sorted_bins(edges, np.sort(x))


def _tally_bins(edges: Floats, selected: Mask, x: Floats) -> ValueTally:
    ordered = np.sort(x)
    values = ordered[np.repeat(selected, _count_sorted_bins(edges, ordered))]
    return ValueTally.from_rows(values[:, None], _MAX_DISTINCT)
