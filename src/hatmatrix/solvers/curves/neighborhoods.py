"""Nearest-neighbor radii and tricube weights in several predictors.

Points are columns: each array has one row per predictor.
"""

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from hatmatrix.core.types import Floats, Ints
from hatmatrix.runtime.jit import kernel
from hatmatrix.runtime.threads import map_on_threads, raise_if_cancelled
from hatmatrix.solvers.curves.local import EDGE_TOLERANCE, count_neighbors

CHUNK_PAIR_COUNT = 2**17  # the entries of a point-by-row matrix that fit in the L2 cache
_MAX_COORDINATE = 1e75  # fourth powers stay finite


@kernel(fastmath={"contract"})
def compute_squared_distances(points: Floats, x: Floats) -> Floats:
    """Return a matrix with one row per column of `points` and one column per column of `x`."""
    distances = np.empty((points.shape[1], x.shape[1]))
    for j in range(len(distances)):
        for axis in range(len(x)):
            row, values, coordinate = distances[j], x[axis], points[axis, j]
            for i in range(len(row)):
                row[i] = (row[i] if axis else 0.0) + (values[i] - coordinate) ** 2
    return distances


@kernel(fastmath={"contract"})
def apply_tricube(squared_distances: Floats, radii: Floats) -> Floats:
    """Overwrite `squared_distances` with tricube weights, exactly 0 at each row's radius."""
    for j in range(len(radii)):
        row, scale = squared_distances[j], (1 + 1e-12) / (radii[j] * radii[j])
        for i in range(len(row)):
            square = row[i] * scale
            base = 1 - square * np.sqrt(square) if square < 1 else 0.0
            row[i] = base * base * base
    return squared_distances


def partition_points(points: Floats, indices: Ints, leaf_size: int) -> list[Ints]:
    """Split `indices` into the leaves of a k-d tree over those columns of `points`."""
    if len(indices) <= leaf_size:
        return [indices] if len(indices) else []
    subset, median = points.take(indices, axis=1), len(indices) // 2
    indices = indices[subset[np.ptp(subset, axis=1).argmax()].argpartition(median)]
    halves = indices[:median], indices[median:]
    return [leaf for half in halves for leaf in partition_points(points, half, leaf_size)]


def find_squared_radii(points: Floats, x: Floats, rank: int) -> Floats:
    """Return each point's squared distance to the column of `x` with this zero-based `rank`."""
    if points.shape[1] * x.shape[1] > CHUNK_PAIR_COUNT:
        # By the triangle inequality, that column lies in an annulus about the points' center.
        center = points.mean(axis=1, keepdims=True)
        distances = np.sqrt(compute_squared_distances(center, x)[0])
        radius = np.partition(distances, rank)[rank]
        margin = 2 * np.sqrt(compute_squared_distances(center, points).max())
        margin += EDGE_TOLERANCE * (radius + margin)
        is_inner = distances < radius - margin
        rank -= int(np.count_nonzero(is_inner))
        x = x.compress(~is_inner & (distances <= radius + margin), axis=1)
    count, step = points.shape[1], CHUNK_PAIR_COUNT // x.shape[1] + 1
    squared_radii = np.empty(count)
    if count > max(2 * step, 24):  # each subset has a thinner annulus
        for indices in partition_points(points, np.arange(count), count // 4 + 1):
            squared_radii[indices] = find_squared_radii(points.take(indices, axis=1), x, rank)
        return squared_radii
    for start in range(0, count, step):
        raise_if_cancelled()
        distances = compute_squared_distances(points[:, start : start + step].copy(), x)
        distances.partition(rank)
        squared_radii[start : start + step] = distances[:, rank]
    return squared_radii


def _compute_shear(x: Floats) -> Floats:
    """Return a matrix that removes from each predictor a near dependence on earlier predictors.

    Polynomials in the sheared predictors span the same space, with better conditioning.
    """
    shear, sample = np.eye(len(x)), x[:, :: x.shape[1] // 256 + 1]
    if x.shape[1] < 256:  # the SVD fallback is fast enough
        return shear
    norms = np.abs(sample).sum(axis=0)
    sample = sample[:, norms <= np.sort(norms)[-len(norms) // 10]]
    sample -= sample.mean(axis=1, keepdims=True)
    for j in range(1, len(x)):
        slopes, extent = np.linalg.lstsq(sample[:j].T, sample[j], rcond=1e-6)[0], np.ptp(sample[j])
        if 1e-6 * extent < np.ptp(sample[j] - slopes @ sample[:j]) < extent / 5:
            shear[j, :j] = -slopes
    return shear


class Leaf(NamedTuple):
    """Nearby evaluation points, their indices, and their radii."""

    indices: Ints
    points: Floats
    radii: Floats


class Neighborhoods:
    """State that depends only on `x` and `span`, which the iterations of a robust fit share."""

    def __init__(self, x: Floats, span: float) -> None:
        self.x, self.span = np.array(x.T, order="C"), span
        self.shear, self.neighbor_count = _compute_shear(self.x), count_neighbors(span, len(x))

    def add_radii(self, points: Floats) -> tuple[Floats, Ints]:
        """Return the distinct `points` with radii as a last row, and each point's index in them."""
        points = points.clip(-_MAX_COORDINATE, _MAX_COORDINATE)
        order = np.lexsort(points)
        points, is_first, inverse = points[:, order], np.ones(len(order), bool), order.copy()
        is_first[1:] = (points[:, 1:] != points[:, :-1]).any(axis=0)
        points, inverse[order] = points.compress(is_first, axis=1), is_first.cumsum() - 1
        squares, rank = np.empty(points.shape[1]), self.neighbor_count - 1

        def fill_squares(indices: Ints) -> None:
            squares[indices] = find_squared_radii(points.take(indices, axis=1), self.x, rank)

        list(self.map_tasks(fill_squares, partition_points(points, np.arange(len(squares)), 2048)))
        return np.vstack([points, np.sqrt(squares * max(1.0, self.span))]), inverse

    @cached_property
    def training_points(self) -> tuple[Floats, Ints]:
        return self.add_radii(self.x)

    def build_leaves(self, points: Floats) -> list[Leaf]:
        """Partition `points`, whose last row holds their radii."""
        leaf_size = min(max(2 * self.neighbor_count, 32), 128)
        groups = partition_points(points[:-1], np.arange(points.shape[1]), leaf_size)
        return [Leaf(group, points[:-1].take(group, axis=1), points[-1, group]) for group in groups]

    @property
    def map_tasks(self) -> Callable[..., Iterator[Any]]:
        """`map_on_threads`, or `map` if there are too few rows to repay the cost of threads."""
        return map_on_threads if self.x.shape[1] > 1500 else map
