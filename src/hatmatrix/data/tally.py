"""The distinct rows of a numeric array and their counts, as a summary of bounded size."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from hatmatrix.core.types import Floats, Ints, Mask
from hatmatrix.runtime.threads import map_on_threads

_HASH_BLOCK_ROWS, _MIN_PARALLEL_SORT_ROWS, _MIN_TIE_CHECK_ROWS = 1 << 15, 1 << 18, 1 << 15
_MAX_SORTED_RUNS = 64
_ONES = np.broadcast_to(1, 1 << 40)  # has stride 0, so it takes no memory


class SortedRun(NamedTuple):
    """Distinct rows in lexicographic order, and the number of occurrences of each."""

    values: Floats
    counts: Ints


class _PendingRows(NamedTuple):
    """`values[selection]`, which has `row_count` rows and is not yet copied or sorted."""

    values: Floats
    selection: Mask | slice
    row_count: int


@dataclass(frozen=True)
class ValueTally:
    """Unsorted rows and sorted runs, which are exact while `thinning` is 0.

    Past `max_points` distinct rows, at most a quarter as many are retained: those whose hash starts
    with `thinning` zero bits, and the extremes of a single column. That sample does not depend on
    the order or the partitioning of the rows.
    """

    max_points: int
    pending: tuple[_PendingRows, ...]
    runs: tuple[SortedRun, ...] = ()
    thinning: int = 0

    @classmethod
    def from_rows(
        cls, values: Floats, max_points: int, selection: Mask | slice = slice(None)
    ) -> Self:
        """Tally `values[selection]`. `values` is two-dimensional and must not change afterwards."""
        size = len(values) if isinstance(selection, slice) else int(np.count_nonzero(selection))
        tally = cls(max_points, (_PendingRows(values, selection, size),))
        # Many rows with few distinct values are cheaper to sort now than to hold.
        is_tied = size > _MIN_TIE_CHECK_ROWS and len(np.unique(values[:: size // 512])) < 256
        return tally.compact() if is_tied else tally

    def merge(self, later: Self) -> Self:
        pending, runs = self.pending + later.pending, self.runs + later.runs
        merged = type(self)(self.max_points, pending, runs, max(self.thinning, later.thinning))
        size = sum(part.row_count for part in pending) + sum(len(run.values) for run in runs[1:])
        return (
            merged.compact() if size > self.max_points or len(runs) > _MAX_SORTED_RUNS else merged
        )

    def sort_rows(self) -> SortedRun:
        """Combine all the rows in one run, with no further thinning of sorted rows."""
        runs = list(self.runs)
        if self.pending:
            rows = _concatenate_rows(self.pending)
            if self.thinning and len(rows):
                rows = rows[_select_by_hash(rows, _hash_rows(rows), self.thinning)]
            runs.append(_count_distinct(rows))
        if len(runs) == 1:
            return runs[0]
        values, counts = zip(*runs, strict=True)
        return _count_distinct(np.concatenate(values), np.concatenate(counts))

    def compact(self) -> Self:
        """Return the tally as one run of at most `max_points` rows."""
        (values, counts), thinning = self.sort_rows(), self.thinning
        if thinning or len(values) > self.max_points:
            hashes = _hash_rows(values)
            while np.count_nonzero(hashes <= _compute_max_hash(thinning)) > self.max_points // 4:
                thinning += 1
            retained = _select_by_hash(values, hashes, thinning)
            values, counts = values[retained], counts[retained]
        return type(self)(self.max_points, (), (SortedRun(values, counts),), thinning)


def _concatenate_rows(parts: tuple[_PendingRows, ...]) -> Floats:
    rows, begin = np.empty((sum(part.row_count for part in parts), parts[0].values.shape[1])), 0
    for values, selection, row_count in parts:
        for column in range(rows.shape[1]):
            rows[begin : begin + row_count, column] = values[:, column][selection]
        begin += row_count
    return rows


def _count_distinct(values: Floats, counts: Ints | None = None) -> SortedRun:
    """Sort and deduplicate the rows of `values`, which may be overwritten."""
    if counts is None and values.shape[1] == 1:
        _sort_in_place(values[:, 0])
    else:
        order = values[:, 0].argsort()
        if values.shape[1] > 1 and not np.diff(values[:, 0].take(order)).all():
            order = np.lexsort(values.T[::-1])  # many times slower than argsort
        values, counts = values.take(order, axis=0), None if counts is None else counts[order]
    # True at the first row of each run of equal rows, and once more after the last row.
    is_boundary = np.ones(len(values) + 1, dtype=bool)
    np.not_equal(values[1:, 0], values[:-1, 0], out=is_boundary[1:-1])
    if np.count_nonzero(is_boundary) > len(values):
        return SortedRun(values, _ONES[: len(values)] if counts is None else counts)
    for column in values.T[1:]:
        is_boundary[1:-1] |= column[1:] != column[:-1]
    boundaries = is_boundary.nonzero()[0]
    starts = boundaries[:-1]
    totals = boundaries[1:] - starts if counts is None else np.add.reduceat(counts, starts)
    return SortedRun(values.take(starts, axis=0), totals)


def _sort_in_place(values: Floats) -> None:
    """Sort on two threads if `values` is long. A thread per column would double the memory."""
    if len(values) < _MIN_PARALLEL_SORT_ROWS:
        return values.sort()
    values.partition(half := len(values) // 2)
    list(map_on_threads(np.ndarray.sort, [values[:half], values[half:]]))


def _compute_max_hash(thinning: int) -> int:
    return (1 << 32 - thinning) - 1


def _select_by_hash(values: Floats, hashes: Ints, thinning: int) -> Mask:
    selected = hashes <= _compute_max_hash(thinning)
    if values.shape[1] == 1:
        selected[values.argmin()] = selected[values.argmax()] = True
    return selected


def _hash_rows(values: Floats) -> Ints:
    if len(values) > _HASH_BLOCK_ROWS:
        return np.concatenate([_hash_rows(half) for half in np.array_split(values, 2)])
    hashes = np.zeros(len(values), np.uint64)
    for column in (values + 0.0).view(np.uint64).T:  # adding 0.0 converts -0.0 to 0.0
        hashes ^= column
        for _ in range(2):
            hashes ^= hashes >> 32
            hashes *= 0x9E3779B97F4A7C15
    return (hashes >> 32).astype(np.uint32)
