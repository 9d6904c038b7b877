"""Blocks that read the columns of a table in memory in place, for the passes of IRLS. Copying the
columns into a `Batch` would take most of such a pass."""

import copy
import itertools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from hatmatrix.core.design_block import CategoricalBlock, cross_tabulate, set_symmetric
from hatmatrix.core.mapped_blocks import ListedBlocks
from hatmatrix.core.types import Floats, Ints
from hatmatrix.data.source import MatrixColumns
from hatmatrix.design.batch import Batch
from hatmatrix.design.model_frame import ModelFrame
from hatmatrix.formula.parser import Name
from hatmatrix.runtime.jit import kernel

# A kernel is compiled for one length of tuple, so a shorter group repeats its columns.
_GROUP_SIZE, _MAX_COPIED_COLUMNS = 16, 4
_BLOCK_VALUES, _MAX_BLOCK_ROWS, _BUFFER_VALUES = 1_500_000, 40_000, 100_000

type _Group = tuple[Floats, ...]


class BlockParts(NamedTuple):
    """What `ColumnViews` keeps of a batch. Each of `vectors` is the name of a column or a copy;
    there are none if the predictors are the source's matrix."""

    start: int
    vectors: list[str | Floats]
    categoricals: list[CategoricalBlock]
    y: Floats
    offset: Floats | None
    weights: Floats | None


def extract_parts(batch: Batch) -> BlockParts | None:
    """Return None if rows were dropped, or if too many columns would need a copy."""
    design, columns = batch.design, batch.chunk.columns
    if batch.kept_rows is not None or batch.y is None:
        return None
    parts = BlockParts(
        batch.chunk.start, [], batch.categoricals, batch.y, batch.offset, batch.weights
    )
    if isinstance(columns, MatrixColumns) and columns.column_indices == design.plain_inputs:
        return parts if columns.matrix.dtype == np.float64 and 8 in columns.matrix.strides else None
    copy_budget = max(_MAX_COPIED_COLUMNS, len(design.layout.products) // 8)
    for position, product in enumerate(design.layout.products, design.intercept):
        is_variable = len(product) == 1 and product[0][0] < len(design.variables)
        node = design.variables[product[0][0]].node if is_variable else None
        column: Any = columns[node.name] if type(node) is Name else None
        if (
            type(node) is Name
            and getattr(column, "strides", ()) == (8,)
            and column.dtype == np.float64
        ):
            parts.vectors.append(node.name)
        elif (copy_budget := copy_budget - 1) >= 0:
            parts.vectors.append(batch.dense[:, position].copy())
        else:
            return None
    return parts


def build_column_views(frame: ModelFrame, parts: Sequence[BlockParts]) -> ListedBlocks:
    """Join the parts into blocks that fit in the CPU cache but rarely contend for the GIL."""
    block_rows = min(_BLOCK_VALUES // len(frame.design.layout.dense_indices), _MAX_BLOCK_ROWS)
    count = min(-(-block_rows // len(parts[0].y)), -(-len(parts) // 2))
    groups = itertools.batched(parts, count, strict=False)
    return ListedBlocks([ColumnViews(frame, group) for group in groups])


def _concatenate(arrays: Iterable[Any]) -> Any:
    arrays = list(arrays)
    return arrays[0] if arrays[0] is None or len(arrays) == 1 else np.concatenate(arrays)


class ColumnViews:
    """Consecutive rows of X minus `shift`, with the methods of a `DesignBlock` that IRLS needs.

    The columns `indices` are in `groups`. Each group is a row-major matrix or a tuple of vectors,
    with the slice of `indices` that it holds.
    """

    is_overwritable = False

    def __init__(self, frame: ModelFrame, parts: Sequence[BlockParts]) -> None:
        starts, vectors, categoricals, *others = zip(*parts, strict=True)
        self.y, self.offset, self.weights = map(_concatenate, others)
        design, rows = frame.design, slice(starts[0], starts[0] + len(self.y))
        self.width, self.intercept = len(design.names) + 1, design.intercept
        self.dense_columns = design.layout.dense_indices
        self.indices = self.dense_columns[self.intercept : -1]
        self.shift = np.zeros(len(self.indices))
        self.categoricals = [
            CategoricalBlock(
                blocks[0].columns,
                _concatenate(b.codes for b in blocks),
                _concatenate(b.values for b in blocks),
            )
            for blocks in zip(*categoricals, strict=True)
        ]
        columns: Any = frame.source.resident_columns
        arrays = [
            columns[pieces[0]][rows] if isinstance(pieces[0], str) else _concatenate(pieces)
            for pieces in zip(*vectors, strict=True)
        ]
        is_matrix = len(self.indices) > len(arrays)
        self.is_row_major = is_matrix and columns.matrix.strides[0] != 8
        if is_matrix:
            arrays = [columns.matrix[rows]] if self.is_row_major else list(columns.matrix[rows].T)
        for array in arrays:
            array.flags.writeable = False  # one signature for the kernels
        self.groups: list[tuple[Any, slice]] = []
        if self.is_row_major:
            self.groups.append((arrays.pop(), slice(None)))
        for first in range(0, len(arrays), _GROUP_SIZE):
            span = slice(first, first + _GROUP_SIZE)
            self.groups.append((tuple((arrays[span] * _GROUP_SIZE)[:_GROUP_SIZE]), span))

    def __len__(self) -> int:
        return len(self.y)

    def subtract_shift(self, shift: Floats) -> ColumnViews:
        shifted = copy.copy(self)
        shifted.shift = self.shift + shift[self.indices]
        return shifted

    def dot(self, coefficients: Floats) -> Floats:
        slopes = coefficients[self.indices]
        eta = np.full(len(self), coefficients[0] if self.intercept else 0.0)
        add_product = _add_row_products if self.is_row_major else _add_column_products
        for group, span in self.groups:
            add_product(group, self.shift[span], slopes[span], eta)
        for categorical in self.categoricals:
            values = categorical.look_up_rows(coefficients)
            eta += values if categorical.values is None else values * categorical.values
        return eta

    def transposed_dot(self, matrix: Floats) -> Floats:
        """Return [X 0]' times a matrix of one column."""
        vector, product = np.ascontiguousarray(matrix[:, 0]), np.zeros(self.width)
        sums = np.zeros(len(self.indices))
        sum_products = _sum_rows if self.is_row_major else _sum_columns
        for group, span in self.groups:
            sum_products(group, self.shift[span], vector, sums[span])
        product[0] = vector.sum()
        product[self.indices] = sums
        for categorical in self.categoricals:
            values = vector if categorical.values is None else vector * categorical.values
            product[categorical.columns] = categorical.sum_by_level(values)
        return product[:, None]

    def compute_scaled_gram(self, scales: Floats, last_column: Floats) -> Floats:
        """Return the cross-products of [diag(scales) X, last_column]."""
        columns, first = self.dense_columns, int(self.intercept)
        step = max(_BUFFER_VALUES // len(columns), 4 * len(columns))
        dense_gram = np.zeros((len(columns), len(columns)))
        level_sums = [np.zeros((len(c.columns) + 1, len(columns) + 1)) for c in self.categoricals]
        entries = [scales if c.values is None else scales * c.values for c in self.categoricals]
        buffer = np.empty(min(step, len(self)) * len(columns))
        for start in range(0, len(self), step):
            rows = slice(start, start + step)
            values = buffer[: len(scales[rows]) * len(columns)]
            if self.is_row_major:
                scaled = values.reshape(-1, len(columns))
                _scale_rows(self.groups[0][0][rows], self.shift, scales[rows], scaled)
            else:
                scaled = values.reshape(len(columns), -1).T
                scaled[:, 0] = scales[rows]
                for group, span in self.groups:
                    _scale_columns(group, self.shift[span], scales, start, scaled.T[first:][span])
            scaled[:, -1] = last_column[rows]
            dense_gram += np.dot(scaled.T, scaled)  # unlike `@`, it always releases the GIL
            for categorical, entry, sums in zip(
                self.categoricals, entries, level_sums, strict=True
            ):
                _sum_levels(categorical.codes[rows], entry[rows], scaled, sums)
        gram = np.zeros((self.width, self.width))
        gram[columns[:, None], columns] = dense_gram
        for index, (categorical, sums) in enumerate(
            zip(self.categoricals, level_sums, strict=True)
        ):
            set_symmetric(gram, categorical.columns, columns, sums[1:, :-1])
            gram[categorical.columns, categorical.columns] = sums[1:, -1]
            for other, entry in zip(self.categoricals[:index], entries, strict=False):
                table = cross_tabulate(categorical, other, entries[index] * entry)
                set_symmetric(gram, categorical.columns, other.columns, table)
        return gram


@kernel(fastmath={"contract", "reassoc"})
def _add_row_products(matrix: Floats, shift: Floats, factors: Floats, out: Floats) -> None:
    """Set `out` to `out + (matrix - shift) @ factors`, reading four distant rows at a time."""
    step, last = (len(out) + 3) // 4, len(out) - 1
    sums = np.empty((4, step))
    for i in range(step):
        a, b = matrix[i], matrix[min(i + step, last)]
        c, d = matrix[min(i + 2 * step, last)], matrix[min(i + 3 * step, last)]
        p = q = r = s = 0.0
        for j in range(len(shift)):
            factor, center = factors[j], shift[j]
            p += factor * _subtract_exactly(a[j], center)
            q += factor * _subtract_exactly(b[j], center)
            r += factor * _subtract_exactly(c[j], center)
            s += factor * _subtract_exactly(d[j], center)
        sums[0, i], sums[1, i], sums[2, i], sums[3, i] = p, q, r, s
    for i, value in enumerate(sums.ravel()[: len(out)]):
        out[i] += value


@kernel(fastmath={"contract"})
def _add_column_products(columns: _Group, shift: Floats, factors: Floats, out: Floats) -> None:
    for j in range(0, len(shift) - 3, 4):
        a, b, c, d = columns[j], columns[j + 1], columns[j + 2], columns[j + 3]
        (p, q, r, s), (e, f, g, h) = factors[j : j + 4], shift[j : j + 4]
        for i in range(len(out)):
            out[i] += p * (a[i] - e) + q * (b[i] - f) + r * (c[i] - g) + s * (d[i] - h)
    for j in range(len(shift) // 4 * 4, len(shift)):
        a, p, e = columns[j], factors[j], shift[j]
        for i in range(len(out)):
            out[i] += p * (a[i] - e)


@kernel(fastmath={"contract"})
def _sum_rows(matrix: Floats, shift: Floats, vector: Floats, out: Floats) -> None:
    step = len(vector) // 4
    for i in range(step):
        a, b, c, d = matrix[i], matrix[i + step], matrix[i + 2 * step], matrix[i + 3 * step]
        p, q, r, s = vector[i], vector[i + step], vector[i + 2 * step], vector[i + 3 * step]
        for j in range(len(shift)):
            e = shift[j]
            out[j] += p * (a[j] - e) + q * (b[j] - e) + r * (c[j] - e) + s * (d[j] - e)
    for i in range(4 * step, len(vector)):
        for j in range(len(shift)):
            out[j] += vector[i] * (matrix[i, j] - shift[j])


@kernel(fastmath={"contract", "reassoc"})
def _sum_columns(columns: _Group, shift: Floats, vector: Floats, out: Floats) -> None:
    for first in range(0, len(shift), 2):
        second = min(first + 1, len(shift) - 1)
        a, b, e, f = columns[first], columns[second], shift[first], shift[second]
        p = q = 0.0
        for i in range(len(vector)):
            p += vector[i] * _subtract_exactly(a[i], e)
            q += vector[i] * _subtract_exactly(b[i], f)
        out[first], out[second] = p, q


@kernel(fastmath=False)
def _subtract_exactly(value: float, center: float) -> float:
    """A separate function, so that a caller's reassociation cannot move the subtraction."""
    return value - center


@kernel()
def _scale_rows(matrix: Floats, shift: Floats, scales: Floats, out: Floats) -> None:
    """Fill all but the last column of `out`, which has an intercept if there is room for one."""
    first = out.shape[1] - 1 - len(shift)
    for i in range(len(scales)):
        out[i, 0] = scale = scales[i]
        row = out[i, first:]
        for j in range(len(shift)):
            row[j] = scale * (matrix[i, j] - shift[j])


@kernel()
def _scale_columns(columns: _Group, shift: Floats, scales: Floats, start: int, out: Floats) -> None:
    scales = scales[start:]
    for j in range(len(shift)):
        column, center = columns[j][start:], shift[j]
        for i in range(out.shape[1]):
            out[j, i] = scales[i] * (column[i] - center)


@kernel(fastmath={"contract"})
def _sum_levels(codes: Ints, entries: Floats, matrix: Floats, out: Floats) -> None:
    """Add each row of [matrix, entries], times its entry, to the row of `out` for its code."""
    width = matrix.shape[1]
    for i in range(len(codes)):
        totals, entry = out[codes[i]], entries[i]
        for j in range(width):
            totals[j] += entry * matrix[i, j]
        totals[width] += entry * entry
