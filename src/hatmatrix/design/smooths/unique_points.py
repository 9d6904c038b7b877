"""The distinct values of a smooth's variables, from which its knots are chosen."""

from dataclasses import dataclass

import numpy as np

from hatmatrix.core.types import Floats, Ints, Mask
from hatmatrix.data.tally import ValueTally

MAX_POINTS = 1 << 20
# More than `_MAX_EXACT_POINTS` points are subsampled to `_SUBSAMPLE_SIZE`. The subsample still
# gives the exact quantiles for up to `_MAX_EXACT_KNOTS` knots.
_MAX_EXACT_POINTS, _SUBSAMPLE_SIZE, _MAX_EXACT_KNOTS = 1 << 15, 5_041, 160


@dataclass(frozen=True)
class Points:
    """Distinct rows in sorted order, and their counts. `knots` are the user's, if any.

    In a subsample, `exact` concatenates the full data's quantiles for 1 knot, 2 knots, and so on.
    """

    values: Floats
    counts: Ints
    knots: Floats | None = None
    exact: Floats | None = None

    def __len__(self) -> int:
        return len(self.values)

    @property
    def ends(self) -> Floats:
        """The minimum and maximum of the first variable."""
        return np.array([self.values[0, 0], self.values[-1, 0]])

    def subsample(self) -> Points:
        """Return at most `_MAX_EXACT_POINTS` points with approximately the same quantiles."""
        if len(self) <= _MAX_EXACT_POINTS:
            return self
        indices = self.select_evenly(_SUBSAMPLE_SIZE)
        counts = self.counts[indices]
        if self.values.shape[1] > 1:
            return Points(self.values[indices], counts * (len(self) // _SUBSAMPLE_SIZE))
        denominators, numerators = np.tril_indices(_MAX_EXACT_KNOTS)
        exact = self._interpolate_quantiles(numerators, np.maximum(denominators, 1))
        return Points(self.quantiles(_SUBSAMPLE_SIZE)[:, None], counts, exact=exact)

    def select_evenly(self, max_count: int) -> Ints:
        """Return the indices of at most `max_count` points, evenly spaced in sorted order."""
        return np.linspace(0, len(self) - 1, min(len(self), max_count)).round().astype(np.intp)

    def quantiles(self, count: int) -> Floats:
        """Return evenly spaced quantiles of the first variable's distinct values, ends included."""
        if self.exact is not None and count <= _MAX_EXACT_KNOTS:
            return self.exact[count * (count - 1) // 2 :][:count].copy()
        return self._interpolate_quantiles(np.arange(count), count - 1)

    def _interpolate_quantiles(self, numerators: Ints, denominators: Ints | int) -> Floats:
        position = numerators * (len(self) - 1) / denominators
        index = position.astype(np.intp)
        low, high = (self.values[:, 0].take(each, mode="clip") for each in (index, index + 1))
        return low + (position - index) * (high - low)


class Tally(ValueTally):
    """A `ValueTally` of at most `MAX_POINTS` rows, which yields `Points`."""

    @classmethod
    def from_values(cls, values: Floats, selection: Mask | slice = slice(None)) -> Tally:
        return cls.from_rows(values, MAX_POINTS, selection)

    def compute_points(self) -> Points:
        return Points(*self.compact().runs[0]).subsample()
