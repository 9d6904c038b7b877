"""Univariate spline bases. All are evaluated as B-splines, so that their rows are sparse."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
lazy from scipy.linalg import lapack

from hatmatrix.core.banded import RUN, Band
from hatmatrix.core.binning import find_bin_indices
from hatmatrix.core.bsplines import clamp_knots, evaluate_bspline_rows
from hatmatrix.core.types import Floats, Ints
from hatmatrix.design.smooths.basis import Basis, Shrunk
from hatmatrix.design.smooths.unique_points import Points
from hatmatrix.errors import HatmatrixError
from hatmatrix.runtime.jit import kernel


def _get_boundary_knots(points: Points) -> Floats:
    bounds = points.ends
    if points.knots is None:
        return bounds
    if len(points.knots) > 2 or points.knots[0] > bounds[0] or points.knots[1] < bounds[1]:
        raise HatmatrixError(
            f"The knots must be two boundary values that enclose the data, from {bounds[0]:g} to "
            f"{bounds[1]:g}. A cr or cc smooth also takes a full list."
        )
    return points.knots


@dataclass(frozen=True)
class CubicSpline(Basis, name="cr"):
    """A natural cubic spline given by its values at the knots, penalised by its squared second
    derivative."""

    knots: Floats
    holds_values = True
    # Whether the spline is periodic, and the knots at which f'' is not constrained to 0.
    _is_periodic, _curved_knots = False, slice(1, -1)

    @classmethod
    def get_min_size(cls, dimension: int, order: tuple[int, ...]) -> int:
        if order not in ((), (2,)):
            raise HatmatrixError(
                "m must be 2 for a cubic regression spline, which penalises the second derivative. "
                "Use the basis 'tp' or 'ps' for another order."
            )
        return 3 + cls._is_periodic

    @classmethod
    def construct(cls, points: Points, size: int, order: tuple[int, ...]) -> Self:
        if points.knots is None:
            return cls(points.quantiles(size))
        if len(points.knots) > 2:
            return cls(points.knots)
        values = np.unique(np.append(points.values, _get_boundary_knots(points)))
        return cls(replace(points, values=values[:, None], exact=None).quantiles(size))

    def evaluate(self, x: Floats) -> Band:
        return evaluate_spline_band(x[:, 0], self._knot_sequence, 3)

    def differentiate(self, x: Floats, axis: int) -> Band:
        return _differentiate_spline(x[:, 0], self._knot_sequence, 3)

    def penalty_root(self) -> Floats:
        root, second_derivatives = self._continuity
        return root.dot(second_derivatives[self._curved_knots])

    def compute_expansion(self) -> Floats:
        second_derivatives = self._continuity[1]
        coef = np.zeros((len(self.knots) + 2, len(second_derivatives)))
        _fill_expansion(self._knot_spacings, second_derivatives, coef)
        return coef

    @cached_property
    def _knot_sequence(self) -> Floats:
        return clamp_knots(self.knots)

    @cached_property
    def _knot_spacings(self) -> Floats:
        return (self.knots[1:] - self.knots[:-1]) / (self.knots[-1] - self.knots[0])

    @cached_property
    def _continuity(self) -> tuple[Floats, Floats]:
        """The Cholesky factor of the Gram matrix of the hat functions that span f'', and the map
        from function values to f'' at the knots that makes f' continuous.
        """
        count, free = len(self.knots) - self._is_periodic, self._curved_knots
        hat_gram, slope_differences, second_derivatives = np.zeros((3, count, count))
        _fill_continuity(self._knot_spacings, hat_gram, slope_differences)
        if not len(second_derivatives[free]):  # with two knots the spline is linear
            return hat_gram[free, free], second_derivatives
        root = lapack.dpotrf(hat_gram[free, free])[0]
        second_derivatives[free] = lapack.dpotrs(root, slope_differences[free])[0]
        return root, second_derivatives


@dataclass(frozen=True)
class ShrunkSpline(Shrunk, CubicSpline, name="cs"):
    """A natural cubic spline that its penalty can shrink to zero."""


@dataclass(frozen=True)
class CyclicSpline(CubicSpline, name="cc"):
    """A periodic cubic spline, continuous up to the second derivative at the boundary."""

    _is_periodic, _curved_knots = True, slice(None)

    def evaluate(self, x: Floats) -> Band:
        return super().evaluate(self._wrap_values(x))

    def differentiate(self, x: Floats, axis: int) -> Band:
        return super().differentiate(self._wrap_values(x), axis)

    def _wrap_values(self, x: Floats) -> Floats:
        low, high = self.knots[0], self.knots[-1]
        return np.where((x < low) | (x > high), low + (x - low) % (high - low), x)

    def penalty_root(self) -> Floats:
        # The second derivative integrates to 0 over a period, so one row is redundant.
        _, singular, directions = np.linalg.svd(super().penalty_root())
        return (singular[:, None] * directions)[:-1]


@dataclass(frozen=True)
class PSpline(Basis, name="ps"):
    """B-splines on evenly spaced knots, penalised by differences of their coefficients.

    `m=c(a, b)` gives degree a + 1 and differences of order b.
    """

    knots: Floats
    degree: int
    differences: int
    needs_points = False

    @staticmethod
    def _parse_orders(order: tuple[int, ...]) -> tuple[int, int]:
        if len(order) > 2:
            raise HatmatrixError(f"m takes one or two numbers for a P-spline, not {len(order)}.")
        return (order[0] + 1, order[-1]) if order else (3, 2)

    @classmethod
    def get_min_size(cls, dimension: int, order: tuple[int, ...]) -> int:
        return max(cls._parse_orders(order)) + 1

    @classmethod
    def construct(cls, points: Points, size: int, order: tuple[int, ...]) -> Self:
        degree, differences = cls._parse_orders(order)
        low, high = _get_boundary_knots(points)
        steps = np.arange(-degree, size + 1) / (size - degree)
        return cls(low + (high - low) * (1.002 * steps - 0.001), degree, differences)

    def evaluate(self, x: Floats) -> Band:
        return evaluate_spline_band(x[:, 0], self.knots, self.degree)

    def differentiate(self, x: Floats, axis: int) -> Band:
        return _differentiate_spline(x[:, 0], self.knots, self.degree)

    def penalty_root(self) -> Floats:
        return np.diff(np.eye(len(self.knots) - self.degree - 1), self.differences, axis=0)


def evaluate_spline_band(x: Floats, knots: Floats, degree: int) -> Band:
    """Evaluate B-splines, with linear extrapolation beyond the boundary knots."""
    columns, low, high = len(knots) - degree - 1, knots[degree], knots[-degree - 1]
    if degree == 3:
        x = np.ascontiguousarray(x)
        starts, values = find_bin_indices(x, knots[4:-4]), np.empty((len(x), RUN))
        if not _evaluate_cubic_rows(x, knots, starts, values):
            return Band(starts[None], values[None], columns)
    inside = np.clip(x, low, high)
    first, values = evaluate_bspline_rows(inside, knots, degree)
    values = values + (x - inside)[:, None] * evaluate_bspline_rows(inside, knots, degree, 1)[1]
    return Band.from_matrix(values, first, columns)


def _differentiate_spline(x: Floats, knots: Floats, degree: int) -> Band:
    inside = np.clip(x, knots[degree], knots[-degree - 1])
    first, slopes = evaluate_bspline_rows(inside, knots, degree, 1)
    return Band.from_matrix(slopes, first, len(knots) - degree - 1)


@kernel()
def _fill_continuity(spacings: Floats, hat_gram: Floats, slope_differences: Floats) -> None:
    for a in range(len(spacings)):
        b = (a + 1) % len(hat_gram)
        for this, other in ((a, b), (b, a)):
            hat_gram[this, this] += spacings[a] / 3
            hat_gram[this, other] += spacings[a] / 6
            slope_differences[this, this] -= 1 / spacings[a]
            slope_differences[this, other] += 1 / spacings[a]


@kernel()
def _fill_expansion(spacings: Floats, second_derivatives: Floats, coef: Floats) -> None:
    """Compute each B-spline coefficient from f, f' and f'' at the centre of its support."""
    coef[0, 0] = coef[-1, len(spacings) % len(second_derivatives)] = 1.0
    for a in range(len(spacings)):
        b, before, after = (
            (a + 1) % len(second_derivatives),
            spacings[a - 1] if a else 0.0,
            spacings[a],
        )
        for j in range(len(second_derivatives)):
            left, right = 1.0 if j == a else 0.0, 1.0 if j == b else 0.0
            slope = (right - left) / after - after * (
                2 * second_derivatives[a, j] + second_derivatives[b, j]
            ) / 6
            coef[a + 1, j] = (
                left + (after - before) * slope / 3 - before * after * second_derivatives[a, j] / 6
            )
            if a == len(spacings) - 1:
                slope += after * (second_derivatives[a, j] + second_derivatives[b, j]) / 2
                coef[a + 2, j] = right - after * slope / 3


@kernel(fastmath={"contract"})
def _evaluate_cubic_rows(x: Floats, knots: Floats, starts: Ints, values: Floats) -> int:
    """Run the unrolled Cox-de Boor recurrence, and return the count of `x` out of range."""
    out_of_range, low, high = 0, knots[3], knots[len(knots) - 4]
    for i in range(len(x)):
        out_of_range += (x[i] < low) | (x[i] > high)
    reciprocals = np.empty((len(knots) - 3, 3))  # reciprocal widths of 1, 2 and 3 intervals
    for j in range(len(reciprocals)):
        for interval_count in range(3):
            reciprocals[j, interval_count] = 1.0 / (knots[j + interval_count + 1] - knots[j])
    for i in range(len(x)):
        j, value = starts[i], x[i]
        l3, l2, l1 = value - knots[j + 1], value - knots[j + 2], value - knots[j + 3]
        r1, r2, r3 = knots[j + 4] - value, knots[j + 5] - value, knots[j + 6] - value
        unit = reciprocals[j + 3, 0]
        a, b = r1 * unit * reciprocals[j + 2, 1], l1 * unit * reciprocals[j + 3, 1]
        c, e = r1 * a * reciprocals[j + 1, 2], l1 * b * reciprocals[j + 3, 2]
        d = (l2 * a + r2 * b) * reciprocals[j + 2, 2]
        values[i, 0] = r1 * c
        values[i, 1] = l3 * c + r2 * d
        values[i, 2] = l2 * d + r3 * e
        values[i, 3] = l1 * e
    return out_of_range
