"""Interpolation of local fits: bisect until a polynomial matches exact fits at sampled rows.

The radius is an extra variable, because a fit is smooth in the point and the radius together but
the radius is not smooth in the point. A point that no verified polynomial covers is fitted exactly.
In one predictor the cells are intervals, stored as a table. In several they form a k-d tree.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from hatmatrix.core.binning import find_bin_indices
from hatmatrix.core.types import Floats, Ints, Mask
from hatmatrix.runtime.jit import kernel
from hatmatrix.runtime.threads import map_on_threads, use_single_blas_thread
from hatmatrix.solvers.curves.monomials import evaluate_monomials

_MAX_DIRECT_ROWS = 16  # an interval with this many rows is cheaper to fit than to bisect
_DEGREE, _SAMPLES_PER_TERM, _CHUNK_SIZE = 6, 2, 4096
# The polynomial of a cell covers points up to this leverage, and up to this proportion of the
# cell's extent from a sampled value on each axis, which excludes gaps in a discrete predictor.
_MAX_LEVERAGE, _MAX_GAP = 25.0, 0.04


@dataclass(frozen=True)
class InterpolationTable:
    """Coefficients of several functions by interval, function and power of the offset.

    An interval that is not `is_verified` is valid only at its left node.
    """

    nodes: Floats
    edges: Floats  # just below nodes[1:], so that a node belongs to the interval that it starts
    coefficients: Floats
    is_verified: Mask

    def evaluate_at(self, points: Floats) -> tuple[Floats, Mask]:
        """Return one row per function, and a mask of the `points` that the table covers."""
        intervals = find_bin_indices(points, self.edges)
        return _evaluate_table(self.nodes, self.coefficients, self.is_verified, points, intervals)


def build_table(
    x: Floats,
    evaluate: Callable[[Floats], Floats],
    is_close: Callable[[Floats, Floats, Floats, Floats], Mask],
) -> InterpolationTable:
    """Bisect each interval of sorted `x` until two successive midpoints match the parent
    interval's quadratic, or until it has at most `_MAX_DIRECT_ROWS` rows.

    `is_close` takes the midpoints, the interval lengths, and the interpolated and exact values.
    """
    nodes = np.unique(x[np.linspace(0, len(x) - 1, 33).astype(int)])
    values = evaluate(nodes)
    curvatures, pass_counts = np.zeros_like(values), np.zeros(len(nodes), int)
    left, right = np.arange(len(nodes) - 1), np.arange(1, len(nodes))
    while len(left):
        midpoints, is_divisible = _find_midpoints(x, nodes[left], nodes[right])
        left, right, exact = left[is_divisible], right[is_divisible], evaluate(midpoints)
        before, after = midpoints - nodes[left], nodes[right] - midpoints
        chord = (values[:, left] * after + values[:, right] * before) / (before + after)
        interpolated = chord - curvatures[:, left] * before * after
        has_passed = is_close(midpoints, before + after, interpolated, exact)
        # A midpoint near one end does not verify the rest of the interval.
        has_passed &= np.minimum(before, after) > np.maximum(before, after) / 4
        pass_counts[left] = (pass_counts[left] + 1) * has_passed
        curvatures[:, left] = (chord - exact) / (before * after)
        new, active = len(nodes) + np.arange(len(midpoints)), pass_counts[left] < 2
        nodes, values = np.append(nodes, midpoints), np.append(values, exact, axis=1)
        curvatures = np.append(curvatures, curvatures[:, left], axis=1)
        pass_counts = np.append(pass_counts, pass_counts[left])
        left, right = np.append(left[active], new[active]), np.append(new[active], right[active])
    order = np.argsort(nodes)
    nodes, values, curvatures = nodes[order], values[:, order], curvatures[:, order]
    lengths, is_verified = np.diff(nodes, append=nodes[-1] + np.ptp(nodes)), pass_counts[order] > 1
    slopes = np.diff(values, append=0) / lengths - curvatures * lengths
    coefficients = np.stack([values, *np.where(is_verified, [slopes, curvatures], 0)]).T.copy()
    return InterpolationTable(nodes, np.nextafter(nodes[1:], -np.inf), coefficients, is_verified)


def _find_midpoints(x: Floats, low: Floats, high: Floats) -> tuple[Floats, Mask]:
    """Return a value of `x` beside the center of each divisible interval, and a mask of those."""
    indices = np.searchsorted(x, (low + high) / 2)
    midpoints = np.where(x[indices] < high, x[indices], x[indices - 1])
    row_counts = np.searchsorted(x, high) - np.searchsorted(x, low, side="right")
    is_divisible = (low < midpoints) & (midpoints < high) & (row_counts > _MAX_DIRECT_ROWS)
    return midpoints[is_divisible], is_divisible


@kernel()
def _evaluate_table(
    nodes: Floats, coef: Floats, is_verified: Mask, points: Floats, intervals: Ints
) -> tuple[Floats, Mask]:
    values, is_covered = np.empty((coef.shape[1], len(points))), np.empty(len(points), np.bool_)
    for i in range(len(points)):
        j = intervals[i]
        offset = points[i] - nodes[j]
        is_covered[i] = offset == 0 or (offset > 0 and is_verified[j])
        for k in range(len(values)):
            values[k, i] = coef[j, k, 0] + offset * (coef[j, k, 1] + offset * coef[j, k, 2])
    return values, is_covered


def _compute_whitening(basis: Floats) -> Floats:
    """Return W such that |W b|^2 is the leverage of b, and is large outside the span of `basis`."""
    _, singular_values, vt = np.linalg.svd(np.linalg.qr(basis.T, mode="r"))
    return vt / np.hypot(singular_values, 1e-10 * singular_values[0])[:, None]


class _Polynomial:
    """A least-squares polynomial for an estimate and the logarithms of two positive values."""

    def __init__(
        self, points: Floats, evaluate: Callable[[Floats], Floats], tolerances: Floats
    ) -> None:
        self.center, self.tolerances = points.mean(axis=1, keepdims=True), tolerances
        extents = np.ptp(points, axis=1, keepdims=True)
        self.extents = np.maximum(extents, 1e-9 * extents.max() or 1.0)
        # Sampling in proportion to leverage covers the boundary and the sparse regions.
        basis = evaluate_monomials(scaled := self._scale_points(points), _DEGREE)
        cumulative = ((_compute_whitening(basis) @ basis) ** 2).sum(axis=0).cumsum()
        quantiles = np.linspace(0, cumulative[-1], _SAMPLES_PER_TERM * len(basis), endpoint=False)
        sample = np.unique(cumulative.searchsorted(quantiles))
        sample = np.union1d(sample, np.linspace(0, len(cumulative) - 1, len(basis)).astype(int))
        self.axes, self.whitening = np.sort(scaled[:, sample]), _compute_whitening(basis[:, sample])
        values, basis = evaluate(points[:, sample]), self.whitening @ basis[:, sample]
        values = np.vstack([values[0], np.log(values[1:])]) / tolerances
        self.coefficients = values @ basis.T
        residuals = np.abs(values - self.coefficients @ basis)
        self.error = (residuals / np.sqrt(np.maximum(1 - (basis**2).sum(axis=0), 0.01))).max()

    def _scale_points(self, points: Floats) -> Floats:
        return ((points - self.center) / self.extents).clip(-2, 2)

    def evaluate_at(self, points: Floats) -> Floats:
        """Return the three values, or NaN where their estimated error exceeds `tolerances`."""
        scaled = self._scale_points(points)
        basis = self.whitening @ evaluate_monomials(scaled, _DEGREE)
        leverage = np.einsum("ij,ij->j", basis, basis)
        is_covered = (leverage <= _MAX_LEVERAGE) & (self.error**2 * (1 + leverage) <= 2)
        for axis, x in zip(self.axes[:-1], scaled[:-1], strict=True):
            is_covered &= axis.searchsorted(x - _MAX_GAP) < axis.searchsorted(x + _MAX_GAP)
        values = np.where(is_covered, self.coefficients @ basis * self.tolerances, np.nan)
        return np.vstack([values[0], np.exp(values[1:])])


@dataclass
class Cell:
    """A node of the tree, with two `children`, a `polynomial`, or neither if it has few rows."""

    polynomial: _Polynomial | None = None
    children: tuple[Cell, ...] = ()
    axis: int = 0
    threshold: float = 0.0

    def evaluate_at(self, points: Floats) -> Floats:
        """Return three rows of values, with NaN at the `points` that no polynomial covers."""
        output, pending = (
            np.full((3, points.shape[1]), np.nan),
            [(self, np.arange(points.shape[1]))],
        )
        with use_single_blas_thread():
            for cell, indices in pending:
                if cell.polynomial:
                    for chunk in np.array_split(indices, len(indices) // _CHUNK_SIZE + 1):
                        output[:, chunk] = cell.polynomial.evaluate_at(points.take(chunk, axis=1))
                elif cell.children and len(indices):
                    is_lower = points[cell.axis, indices] < cell.threshold
                    pending += zip(
                        cell.children, (indices[is_lower], indices[~is_lower]), strict=True
                    )
        return output


def build_tree(points: Floats, evaluate: Callable[[Floats], Floats], tolerances: Floats) -> Cell:
    """Bisect each cell until fitting its uncovered rows exactly costs less than bisecting again.

    The columns of `points` are distinct rows, with their radii in the last row. `tolerances` is
    absolute for the first value of `evaluate`, and relative for the other two.
    """
    sample_count = _SAMPLES_PER_TERM * math.comb(len(points) + _DEGREE, _DEGREE)

    def refine_cell(task: tuple[Cell, Floats, float]) -> list[tuple[Cell, Floats, float]]:
        cell, x, error = task
        if x.shape[1] < 4 * sample_count:
            return []
        if (extents := np.ptp(x, axis=1)).max() <= 1e-12 * np.abs(x).max():
            return []  # rows that differ only by rounding cannot be bisected
        if error <= 2 and extents.max() <= 2 * x[-1].min():
            subset = x[:, :: x.shape[1] // _CHUNK_SIZE + 1]
            polynomial = _Polynomial(subset, evaluate, tolerances)
            if np.isnan(polynomial.evaluate_at(subset)[0]).mean() * x.shape[1] <= 2 * sample_count:
                cell.polynomial = polynomial
                return []
            error = min(polynomial.error, 100.0)
        # The predicted error of the children, which skips fits that are unlikely to pass.
        error /= 2 ** (_DEGREE / (len(x) - 1))
        cell.axis, cell.children = int(extents.argmax()), (Cell(), Cell())
        cell.threshold = x[cell.axis].min() + extents[cell.axis] / 2
        is_lower = x[cell.axis] < cell.threshold
        return [
            (cell.children[0], x[:, is_lower], error),
            (cell.children[1], x[:, ~is_lower], error),
        ]

    pending = [(root := Cell(), points, 0.0)]
    while pending:
        pending = [task for tasks in map_on_threads(refine_cell, pending) for task in tasks]
    return root
