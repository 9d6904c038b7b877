"""The evaluator for one predictor, with a fixed bandwidth or with nearest neighbors."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property

import numpy as np
lazy from scipy.spatial import KDTree

from hatmatrix.core.binning import find_bin_indices
from hatmatrix.core.types import Floats, Ints, Mask
from hatmatrix.runtime.threads import map_on_threads
from hatmatrix.solvers.curves import local_sums
from hatmatrix.solvers.curves.local_sums import GAUSSIAN, TRICUBE, Blocks, Windows
from hatmatrix.solvers.curves.local_table import InterpolationTable, build_table
from hatmatrix.solvers.curves.ordered import MAX_EXACT_ROWS, Totals

# Relative. Rounding must not decide whether a row on the boundary of a window is inside it.
EDGE_TOLERANCE = 1e-9
# In bandwidths: the distance beyond the nearest row at which relative weights fall below 1e-21,
# and the distance at which the Gaussian density underflows.
_GAUSSIAN_CUTOFF, _GAUSSIAN_UNDERFLOW = 10.0, 38.0
_MAX_EXACT_SCAN_ROWS, _MIN_THREADED_POINTS, _CHUNK_SIZE = 2000, 3000, 8192


@dataclass(frozen=True)
class LocalData:
    """Centered `x` and `y`, and weights of mean 1. `x` is sorted, or has a column per predictor."""

    x: Floats
    y: Floats
    weights: Floats
    #: The robustness factors that `weights` already includes.
    robustness: Floats | None = None

    @cached_property
    def noise_weights(self) -> Floats:
        """Each squared weight times its row's variance over sigma^2."""
        return self.weights if self.robustness is None else self.weights * self.robustness

    @cached_property
    def blocks(self) -> Blocks:
        blocks = local_sums.build_blocks(self.x, self.y, self.weights)
        if self.robustness is None:
            return blocks
        return blocks._replace(v=local_sums.build_blocks(self.x, self.y, self.noise_weights).w)

    @cached_property
    def tolerance(self) -> float:
        """An interpolation error that is small relative to both the SD of `y` and its noise."""
        step = 1 + len(self.y) // 2000
        differences = np.abs(self.y[1::step] - self.y[:-1:step])
        noise = np.median(differences[differences > 0]) if differences.any() else np.inf
        std = np.sqrt(np.einsum("i,i", self.y, self.y) / len(self.y) - self.y.mean() ** 2)
        return float(min(1e-4 * std, 1e-2 * noise))

    def find_nearest_neighbors(self, rows: Ints) -> Ints:
        """Return the index of the nearest other row for each index in `rows`."""
        if self.x.ndim == 1:
            before, after = np.abs(rows - 1), len(self.x) - 1 - np.abs(len(self.x) - 2 - rows)
            gaps = np.abs(self.x[[before, after]] - self.x[rows])
            return np.where(gaps[0] <= gaps[1] * (1 + EDGE_TOLERANCE), before, after)
        pairs = KDTree(self.x).query(self.x[rows], k=2)[1]
        return np.where(pairs[:, 0] == rows, pairs[:, 1], pairs[:, 0])


def count_neighbors(span: float, row_count: int) -> int:
    return max(1, min(row_count, math.floor(row_count * span + 1e-5)))


@dataclass(frozen=True)
class Smoother(ABC):
    data: LocalData
    degree: int

    @abstractmethod
    def evaluate_at(self, points: Floats, derivative: int = 0, variance: bool = True) -> Floats:
        """Return three rows: the estimate, its variance over sigma^2, and a unit weight's leverage.

        If `variance` is false, the second row may be 0.
        """

    @abstractmethod
    def evaluate_at_rows(
        self, tolerance_factor: float | None = None, variance: bool = True
    ) -> Floats:
        """Evaluate at `data.x`. A `tolerance_factor` permits interpolation on fewer rows, to that
        multiple of `data.tolerance`."""

    @cached_property
    def totals(self) -> Totals:
        (fitted, variance, leverage), weights = self.evaluate_at_rows(), self.data.weights
        df, rss = float(weights @ leverage), float(weights @ (self.data.y - fitted) ** 2)
        df_residual = max(len(weights) - 2 * df + float(weights @ variance), 0.0)
        return Totals(df, rss, rss, df_residual, df_residual)


@dataclass(frozen=True)
class LocalCurve(Smoother):
    """`width` is the bandwidth, or the span if `exponent` is `TRICUBE`."""

    exponent: int
    power: int
    width: float

    def evaluate_at(self, points: Floats, derivative: int = 0, variance: bool = True) -> Floats:
        if derivative or self._table is None:
            distinct, inverse = np.unique(points, return_inverse=True)
            return self.evaluate_exactly(distinct, derivative).take(inverse, axis=1)
        return self._interpolate_table(self._table, points)

    def evaluate_at_rows(
        self, tolerance_factor: float | None = None, variance: bool = True
    ) -> Floats:
        if tolerance_factor is None or len(self.data.x) <= _MAX_EXACT_SCAN_ROWS:
            return self.evaluate_at(self.data.x)
        return self._interpolate_table(self._build_table(tolerance_factor), self.data.x)

    def evaluate_exactly(self, points: Floats, derivative: int = 0) -> Floats:
        return self._fit_points(points, self._compute_radii(points), derivative)

    def _fit_points(self, points: Floats, radii: Floats, derivative: int) -> Floats:
        data, degree = self.data, max(self.degree, derivative)
        rows, blocks = (data.x, data.y, data.weights, data.noise_weights), data.blocks

        def fit_chunk(start: int) -> Floats:
            windows = self._build_windows(points[start : start + step], radii[start : start + step])
            fits = local_sums.fit_windows(rows, blocks, windows, self.exponent, degree, derivative)
            if derivative:
                fits[:, 0] *= math.factorial(derivative) / windows.scale**derivative
            return fits.T

        count = len(points)
        step = count + 1 if count < _MIN_THREADED_POINTS else min(count // 2 + 1, 10_000)
        return np.concatenate(list(map_on_threads(fit_chunk, range(0, count or 1, step))), axis=1)

    @cached_property
    def _breakpoints(self) -> Floats:
        """The points at which the nearest-neighbor window advances by one row."""
        x, neighbor_count = self.data.x, count_neighbors(self.width, len(self.data.x))
        return (x[: len(x) - neighbor_count] + x[neighbor_count:]) / 2

    def _compute_radii(self, points: Floats) -> Floats:
        x = self.data.x
        if self.exponent != TRICUBE:
            # A wider kernel is equally flat, and its powers of t would underflow.
            return np.full(len(points), min(self.width, 1e20 * (x[-1] - x[0])))
        first = find_bin_indices(points, self._breakpoints)
        last = x[count_neighbors(self.width, len(x)) - 1 :].take(first)
        return np.maximum(points - x.take(first), last - points) * math.sqrt(max(1.0, self.width))

    def _build_windows(self, points: Floats, radii: Floats) -> Windows:
        x = self.data.x
        middle = np.searchsorted(x, points)
        below, above = x.take(middle - 1, mode="clip"), x.take(middle, mode="clip")
        distance = np.minimum(np.abs(points - below), np.abs(above - points))
        scale = np.where(radii > 0, radii, 1.0)
        nearest, power = distance / scale, np.full(len(points), self.power)
        if self.exponent == TRICUBE:
            # If all neighbors are on the boundary, they get equal kernel weights.
            power[distance >= radii * (1 - EDGE_TOLERANCE)] = 0
        if self.exponent == GAUSSIAN:
            cutoff = np.hypot(nearest, _GAUSSIAN_CUTOFF) * radii * (nearest < _GAUSSIAN_UNDERFLOW)
            block_width = 0.6 * scale / (1 + nearest)
            nearest[nearest < 2] = 0.0  # beyond 2, the weights are rescaled to prevent underflow
        else:
            cutoff = radii * np.where(power == 0, 1 + EDGE_TOLERANCE, 1 - EDGE_TOLERANCE)
            # Blocks of any width are exact for power <= 1.
            block_width = scale * np.where(power <= 1, 2.0, (1 - nearest) / (power + 1))
        if len(x) > MAX_EXACT_ROWS:
            block_width *= 2.5  # the relative error is still about 1e-8
        start = np.searchsorted(x, points - cutoff)
        end = np.searchsorted(x, points + cutoff, side="right")
        return Windows(np.array(points), start, middle, end, scale, nearest, power, block_width)

    def _evaluate_nodes(self, nodes: Floats) -> Floats:
        """Return the fit, and for `TRICUBE` also the radius and the fit's derivatives in it."""
        if self.exponent != TRICUBE:
            return self.evaluate_exactly(nodes)
        radii = self._compute_radii(nodes)
        pairs = self._fit_points(nodes.repeat(2), np.outer(radii, [1, 1.0001]).ravel(), 0)
        exact, change = pairs[:, ::2], pairs[:, 1::2] - pairs[:, ::2]
        return np.vstack([exact, radii, change / np.where(radii > 0, 0.0001 * radii, np.inf)])

    def _correct_for_radii(self, points: Floats, values: Floats) -> Floats:
        """The fit is smooth in the point and the radius, but the radius is not smooth."""
        if self.exponent == TRICUBE:
            values[:3] += values[4:] * (self._compute_radii(points) - values[3])
        return values[:3]

    @cached_property
    def _table(self) -> InterpolationTable | None:
        is_discontinuous = self.exponent != GAUSSIAN and self.power == 0  # the uniform kernel
        is_small = len(self.data.x) <= MAX_EXACT_ROWS * (6 if self.exponent == GAUSSIAN else 1)
        return None if is_discontinuous or is_small else self._build_table(1.0)

    def _build_table(self, tolerance_factor: float) -> InterpolationTable:
        # With a less smooth kernel or few neighbors, the error between checked points is larger.
        if self.exponent != TRICUBE or self.width * len(self.data.x) >= 2000:
            tolerance_factor *= 3 if self.exponent == GAUSSIAN or self.power > 2 else 1 / 3
        max_length = 2.0 if self.exponent == GAUSSIAN else 0.5  # in radii

        def is_close(points: Floats, lengths: Floats, interpolated: Floats, exact: Floats) -> Mask:
            errors = np.abs(self._correct_for_radii(points, interpolated) - exact[:3])
            errors /= tolerance_factor
            is_short = lengths <= self._compute_radii(points) * max_length
            is_accurate = (errors[1:] <= 1e-3 * exact[1:3]).all(axis=0)
            return is_short & is_accurate & (errors[0] <= self.data.tolerance)

        return build_table(self.data.x, self._evaluate_nodes, is_close)

    def _interpolate_table(self, table: InterpolationTable, points: Floats) -> Floats:
        output, is_covered = np.empty((3, len(points))), np.empty(len(points), bool)
        for start in range(0, len(points), _CHUNK_SIZE):
            chunk = slice(start, start + _CHUNK_SIZE)
            values, is_covered[chunk] = table.evaluate_at(points[chunk])
            output[:, chunk] = self._correct_for_radii(points[chunk], values)
        if not is_covered.all():
            output[:, ~is_covered] = self.evaluate_exactly(points[~is_covered])
        return output
