"""The formula terms bs(), ns(), tp() and cut(), with R's columns."""

import math
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np

from hatmatrix.core.bsplines import (
    clamp_knots,
    evaluate_bspline_matrix,
    evaluate_natural_spline_rows,
    expand_banded_rows,
)
from hatmatrix.core.types import Floats, Mask
from hatmatrix.data.columns import format_label
from hatmatrix.data.source import Categorical
from hatmatrix.data.values import Values
from hatmatrix.errors import HatmatrixError, check_count, format_list

MAX_KNOTS = 2000
MAX_DEGREE = 20


@dataclass(frozen=True, eq=False)
class BSpline:
    """`breaks` are the knots with a boundary knot at each end."""

    breaks: Floats
    degree: int
    intercept: bool

    @property
    def width(self) -> int:
        return len(self.breaks) - 2 + self.degree + self.intercept

    def __call__(self, x: Floats, derivative: int = 0) -> Floats:
        knots = clamp_knots(self.breaks, self.degree)
        return evaluate_bspline_matrix(x, knots, self.degree, derivative)[:, 1 - self.intercept :]


@dataclass(frozen=True, eq=False)
class NaturalSpline:
    """The combinations of cubic B-splines with zero second derivative at the boundary knots."""

    breaks: Floats
    intercept: bool

    @property
    def width(self) -> int:
        return len(self.breaks) - 1 + self.intercept

    @cached_property
    def combinations(self) -> Floats:
        knots, dropped = clamp_knots(self.breaks), 1 - self.intercept
        # Three B-splines have curvature at each end, in ratios set by the next two knots.
        a, b = (knots[4:6] - knots[0]).tolist()
        c, d = (knots[-1] - knots[-6:-4]).tolist()
        curvatures = np.zeros((len(knots) - 4, 2))
        curvatures[:3, 0], curvatures[-3:, 1] = (b, -a - b, a), (d, -c - d, c)
        null_space = np.zeros((len(curvatures), self.width))
        null_space[dropped:] = np.linalg.qr(curvatures[dropped:], mode="complete")[0][:, 2:]
        return null_space

    def __call__(self, x: Floats, derivative: int = 0) -> Floats:
        first, values = evaluate_natural_spline_rows(x, clamp_knots(self.breaks), derivative)
        return (self.combinations.T @ expand_banded_rows(first, values, len(self.combinations)).T).T


@dataclass(frozen=True, eq=False)
class TruncatedPowers:
    knots: Floats
    degree: int

    def __call__(self, x: Floats, derivative: int = 0) -> Floats:
        """At a knot, a derivative is the one from the right."""
        orders, distances = np.arange(1, self.degree + 1), x - self.knots[:, None]
        powers = x ** np.maximum(orders - derivative, 0)[:, None]
        truncated = np.maximum(distances, 0) ** max(self.degree - derivative, 0)
        if derivative:
            factors = np.array([math.perm(order, derivative) for order in orders])
            powers, truncated = (
                powers * factors[:, None],
                truncated * factors[-1] * (distances >= 0),
            )
        return np.vstack([powers, truncated]).T


@dataclass(frozen=True, eq=False)
class Intervals:
    breaks: Floats
    labels: tuple[str, ...]
    right: bool
    include_lowest: bool

    def __call__(self, x: Floats) -> Categorical:
        codes = np.searchsorted(self.breaks, x, side="left" if self.right else "right") - 1
        codes[(codes == len(self.labels)) | np.isinf(x)] = -1
        if self.include_lowest:
            end = 0 if self.right else -1
            codes[x == self.breaks[end]] = end % len(self.labels)
        return Categorical(codes, self.labels, declared=True)

    def is_excluded(self, x: Floats) -> Mask:
        """Return which values are on the open outer end, which makes them missing, as in R."""
        return (x == self.breaks[0 if self.right else -1]) & np.isfinite(x)


def bs(
    values: Values,
    df: int | None = None,
    knots: Any = None,
    degree: int = 3,
    intercept: bool = False,
    boundary_knots: Any = None,
) -> BSpline:
    degree = check_count("bs()'s degree", degree, most=MAX_DEGREE)
    count = _count_knots("bs", df, degree + bool(intercept))
    return BSpline(_compute_breaks(values, count, knots, boundary_knots), degree, bool(intercept))


def ns(
    values: Values,
    df: int | None = None,
    knots: Any = None,
    intercept: bool = False,
    boundary_knots: Any = None,
) -> NaturalSpline:
    count = _count_knots("ns", df, 1 + bool(intercept))
    return NaturalSpline(_compute_breaks(values, count, knots, boundary_knots), bool(intercept))


def tp(
    values: Values, df: int | None = None, knots: Any = None, degree: int = 3
) -> TruncatedPowers:
    """x to x^degree, and (x - knot)^degree past each knot: the same span as bs()."""
    degree = check_count("tp()'s degree", degree, most=MAX_DEGREE)
    return TruncatedPowers(
        _compute_breaks(values, _count_knots("tp", df, degree), knots)[1:-1], degree
    )


def _count_knots(term: str, df: int | None, min_df: int) -> int:
    if df is None:
        return 0
    return check_count(f"{term}()'s df", df, min_df, MAX_KNOTS) - min_df


def _parse_sorted_numbers(option: str, value: Any) -> Floats:
    numbers = np.ravel(value)
    if numbers.dtype.kind not in "iuf" or np.isnan(numbers).any() or len(numbers) > MAX_KNOTS:
        raise HatmatrixError(f"{option} must be numbers, at most {MAX_KNOTS:,} of them.")
    return np.sort(numbers.astype(np.float64))


def _compute_breaks(values: Values, count: int, knots: Any, boundary: Any = None) -> Floats:
    if boundary is not None:
        ends = _parse_sorted_numbers("Boundary.knots", boundary)
        if len(ends) != 2 or not 0 < ends[1] - ends[0] < np.inf:
            raise HatmatrixError(
                f"Boundary.knots must be two different finite numbers, not {format_list(ends)}."
            )
        values = values.select_range(*ends)
    if knots is None and count:
        if boundary is not None and not values.count:
            raise HatmatrixError(f"{values.label!r} has no values between the boundary knots.")
        inner = values.compute_quantiles(np.arange(1, count + 1) / (count + 1))
    else:
        inner = np.empty(0) if knots is None else _parse_sorted_numbers("knots", knots)
    low, high = values.range if boundary is None else ends
    if low == high:
        raise HatmatrixError(f"{values.label!r} is constant, so it has no spline.")
    if knots is None and count and (inner[0] == low or inner[-1] == high):
        # As in R, knots that ties put on a boundary move an eighth of the way to the next one.
        inner[inner == low] += (inner[inner > low].min(initial=high) - low) / 8
        inner[inner == high] -= (high - inner[inner < high].max(initial=low)) / 8
    if len(outside := inner[(inner <= low) | (inner >= high)]):
        raise HatmatrixError(
            f"The knot {outside[0]:g} is not inside the range of {values.label!r}, "
            f"{low:g} to {high:g}."
        )
    return np.concatenate([[low], inner, [high]])


def cut(
    values: Values,
    breaks: Any,
    labels: Any = None,
    include_lowest: bool = False,
    right: bool = True,
    dig_lab: int = 3,
) -> Intervals:
    """A count of breaks means equal intervals, of which the outer two are unbounded."""
    if np.ndim(breaks) == 0:
        low, high = values.range
        label_edges = np.linspace(
            low, high, check_count("cut()'s breaks", breaks, 2, MAX_KNOTS) + 1
        )
        label_edges[[0, -1]] += np.array([low - high, high - low]) / 1000
        edges = np.concatenate([[-np.inf], label_edges[1:-1], [np.inf]])
    else:
        label_edges = edges = _parse_sorted_numbers("breaks", breaks)
    if len(label_edges) < 2 or (label_edges[1:] == label_edges[:-1]).any():
        raise HatmatrixError(f"cut() of {values.label!r} needs two or more breaks, all different.")
    if labels is False:
        raise HatmatrixError("cut() always gives a factor. Remove labels=FALSE.")
    if labels is None:
        digits = check_count("dig.lab", dig_lab, most=17)
        labels = _format_interval_labels(label_edges, bool(right), bool(include_lowest), digits)
    names = tuple(map(format_label, labels))
    if not len(names) == len(set(names)) == len(edges) - 1:
        raise HatmatrixError(f"cut() needs {len(edges) - 1} different labels, one per interval.")
    return Intervals(edges, names, bool(right), bool(include_lowest))


def _format_interval_labels(
    breaks: Floats, right: bool, include_lowest: bool, digits: int
) -> list[str]:
    while len({f"{edge:.{digits}g}" for edge in breaks}) < len(breaks):
        digits += 1
    texts = [f"{edge + 0.0:.{digits}g}".replace("inf", "Inf") for edge in breaks]
    labels = [f"({a},{b}]" if right else f"[{a},{b})" for a, b in pairwise(texts)]
    if include_lowest:
        end = 0 if right else -1
        labels[end] = f"[{labels[end][1:-1]}]"
    return labels
