"""Sparse matrices whose rows consist of runs of four adjacent non-zeros.

A cubic B-spline basis has one run per row, and a tensor product of two has four. A dense basis is
split into runs too, so the same kernels serve every basis. The kernels check no bounds.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from hatmatrix.core.types import Floats, Ints
from hatmatrix.runtime.jit import Kernel, kernel
from hatmatrix.runtime.simd import ZERO_VECTOR, add_from, add_to

RUN = 4


def pad_column_count(columns: int) -> int:
    """Round `columns` up to a multiple of `RUN`."""
    return columns + -columns % RUN


@dataclass(slots=True)
class Band:
    """Row i holds `values[r, i]` from column `starts[r, i]` on, summed over the runs r."""

    starts: Ints  # uint32, so that the kernels need no test for negative indices
    values: Floats
    columns: int

    def __post_init__(self) -> None:
        self.values = np.ascontiguousarray(self.values, np.float64)  # for vector loads

    def __getitem__(self, rows: Any) -> Band:
        return Band(np.ascontiguousarray(self.starts[:, rows]), self.values[:, rows], self.columns)

    def __add__(self, other: Band) -> Band:
        starts, values = np.vstack([self.starts, other.starts]), (self.values, other.values)
        return Band(starts, np.vstack(values), self.columns)

    @classmethod
    def from_matrix(cls, matrix: Floats, first: Ints | None = None, columns: int = 0) -> Band:
        """Convert a dense matrix. With `first`, row i starts in the column `first[i]`."""
        rows, width = matrix.shape
        padded_matrix = np.zeros((rows, pad_column_count(width)))
        padded_matrix[:, :width] = matrix
        offsets = np.arange(0, pad_column_count(width), RUN)
        starts = offsets[:, None] + (np.zeros(rows, int) if first is None else first)
        values = padded_matrix.reshape(rows, len(offsets), RUN).transpose(1, 0, 2)
        columns = max(columns, width) + pad_column_count(width) - width
        return cls(starts.astype(np.uint32), values, columns)

    @classmethod
    def from_codes(cls, codes: Ints, columns: int, values: Floats | float = 1.0) -> Band:
        """Return the matrix whose row i has one non-zero, in the column `codes[i]`."""
        runs = np.zeros((1, len(codes), RUN))
        lanes = codes & (RUN - 1)
        runs[0, np.arange(len(codes)), lanes] = values
        return cls((codes - lanes).astype(np.uint32)[None], runs, pad_column_count(columns))

    def scale_rows(self, factors: Floats) -> Band:
        return Band(self.starts, self.values * factors[:, None], self.columns)

    def expand_by_level(self, codes: Ints, levels: int) -> Band:
        """Return the row-wise Kronecker product of the indicators of `codes` and X."""
        starts = self.starts + (codes * self.columns).astype(np.uint32)
        return Band(starts, self.values, levels * self.columns)

    def multiply_rowwise(self, inner: Band) -> Band:
        """Return the row-wise Kronecker product, in which the columns of `inner` vary fastest."""
        runs, rows = RUN * len(self.starts) * len(inner.starts), self.starts.shape[1]
        starts, values = np.empty((runs, rows), np.uint32), np.empty((runs, rows, RUN))
        _compute_row_kronecker(
            self.starts, self.values, inner.starts, inner.values, inner.columns, starts, values
        )
        return Band(starts, values, self.columns * inner.columns)

    def sum_rows(self, weights: Floats) -> Floats:
        """Return `weights @ X`."""
        out = np.zeros((len(weights), self.columns))
        _add_rows(self.starts, self.values, np.ascontiguousarray(weights), out)
        return out

    def sum_by_group(self, codes: Ints, group_count: int, weights: Floats | None) -> Floats:
        """Return the sum of the weighted rows for each code."""
        grouped = self.expand_by_level(codes, group_count)
        weights = np.ones(len(codes)) if weights is None else weights
        out = np.zeros((1, grouped.columns))
        _add_each_row(grouped.starts, grouped.values, np.ascontiguousarray(weights), out)
        return out.reshape(group_count, self.columns)

    def add_product(self, coef: Floats, out: Floats) -> Floats:
        """Add `coef @ X.T` to `out`."""
        _dot_rows(self.starts, self.values, np.ascontiguousarray(coef), out)
        return out

    def dot(self, coef: Floats) -> Floats:
        """Return `X @ coef` for a vector."""
        return self.add_product(coef[None], np.zeros((1, self.starts.shape[1])))[0]

    def to_dense(self) -> Floats:
        matrix = np.zeros((self.starts.shape[1], self.columns))
        rows = np.arange(len(matrix))[:, None]
        for starts, values in zip(self.starts, self.values, strict=True):
            matrix[rows, starts[:, None] + np.arange(RUN)] += values
        return matrix


#: Bands, each with the slice of its columns in a wider matrix X.
type Bands = Sequence[tuple[Band, slice]]


def add_half_gram(bands: Bands, weights: Floats, half_gram: Floats) -> None:
    """Add to `half_gram` a matrix H for which H + H' = X' diag(weights) X."""
    _run_on_pairs(_add_products, bands, half_gram, np.ascontiguousarray(weights))


def add_quadratic_forms(bands: Bands, matrix: Floats, out: Floats) -> Floats:
    """Add `x @ matrix @ x` for each row x to `out`. `matrix` is symmetric."""
    _run_on_pairs(_add_forms, bands, np.ascontiguousarray(matrix), out)
    return out


def _run_on_pairs(pair_kernel: Kernel, bands: Bands, square: Floats, per_row: Floats) -> None:
    """Call `pair_kernel` once for each pair of bands, with their block of `square`."""
    for i, (left, rows) in enumerate(bands):
        for j, (right, columns) in enumerate(bands[i:]):
            arrays = left.starts, left.values, right.starts, right.values
            pair_kernel(*arrays, j == 0, square[rows, columns], per_row)


@kernel()
def _add_each_row(starts: Ints, values: Floats, weights: Floats, out: Floats) -> None:
    for run in range(len(starts)):
        rows = values[run]
        for i in range(len(rows)):
            add_to(out, 0, starts[run, i], weights[i], add_from(rows, i, 0, 1.0, ZERO_VECTOR))


@kernel()
def _add_rows(starts: Ints, values: Floats, weights: Floats, out: Floats) -> None:
    for j in range(len(out)):
        # Partly overlapping stores defeat store forwarding, so each start has an accumulator.
        accumulators = np.zeros((out.shape[1], RUN))
        for run in range(len(starts)):
            rows = values[run]
            for i in range(len(rows)):
                add_to(
                    accumulators,
                    starts[run, i],
                    0,
                    weights[j, i],
                    add_from(rows, i, 0, 1.0, ZERO_VECTOR),
                )
        for start in range(len(accumulators) - RUN + 1):
            add_to(out, j, start, 1.0, add_from(accumulators, start, 0, 1.0, ZERO_VECTOR))


@kernel(fastmath={"contract"})
def _dot_rows(starts: Ints, values: Floats, coef: Floats, out: Floats) -> None:
    for j in range(len(out)):
        for run in range(len(starts)):
            for i in range(out.shape[1]):
                start, total = starts[run, i], out[j, i]
                for a in range(RUN):
                    total += coef[j, start + a] * values[run, i, a]
                out[j, i] = total


@kernel()
def _add_products(
    left_starts: Ints,
    left: Floats,
    right_starts: Ints,
    right: Floats,
    is_same: bool,
    half: Floats,
    weights: Floats,
) -> None:
    # Separate accumulators as in `_add_rows`, if the row count amortizes them.
    stride = RUN if 4 * half.size < left.size * len(right) else 1
    accumulators = half if stride == 1 else np.zeros((len(half), RUN * half.shape[1]))
    for r in range(len(left)):
        # A band with itself needs each pair of runs once, and half of each run with itself.
        for s in range(r if is_same else 0, len(right)):
            factor, rows = 0.5 if is_same and r == s else 1.0, right[s]
            for i in range(len(weights)):
                row, column = left_starts[r, i], stride * right_starts[s, i]
                vector = add_from(rows, i, 0, factor * weights[i], ZERO_VECTOR)
                for a in range(RUN):
                    add_to(accumulators, row + a, column, left[r, i, a], vector)
    for row in range(len(half) if stride > 1 else 0):
        for column in range(half.shape[1] - RUN + 1):
            add_to(
                half, row, column, 1.0, add_from(accumulators, row, RUN * column, 1.0, ZERO_VECTOR)
            )


@kernel(fastmath={"contract"})
def _add_forms(
    left_starts: Ints,
    left: Floats,
    right_starts: Ints,
    right: Floats,
    is_same: bool,
    matrix: Floats,
    out: Floats,
) -> None:
    for r in range(len(left)):
        for s in range(r if is_same else 0, len(right)):
            factor = 1.0 if is_same and r == s else 2.0
            for i in range(len(out)):
                vector, total = ZERO_VECTOR, 0.0
                for a in range(RUN):
                    vector = add_from(
                        matrix, left_starts[r, i] + a, right_starts[s, i], left[r, i, a], vector
                    )
                for a in range(RUN):
                    total += vector[a] * right[s, i, a]
                out[i] += factor * total


@kernel()
def _compute_row_kronecker(
    outer_starts: Ints,
    outer: Floats,
    inner_starts: Ints,
    inner: Floats,
    stride: int,
    starts: Ints,
    values: Floats,
) -> None:
    for run in range(len(starts)):
        r, a, s = run // (RUN * len(inner)), run // len(inner) % RUN, run % len(inner)
        for i in range(starts.shape[1]):
            starts[run, i] = (outer_starts[r, i] + a) * stride + inner_starts[s, i]
            for b in range(RUN):
                values[run, i, b] = outer[r, i, a] * inner[s, i, b]
