"""Columns of a dense or sparse matrix that act as if centred, scaled and weighted."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from hatmatrix.core.types import EPSILON, Floats, Ints, Mask
from hatmatrix.errors import HatmatrixError
from hatmatrix.runtime.threads import get_worker_count, map_on_threads

_TILE_VALUES = 120_000  # values: few enough to stay in cache between passes
_MAX_IMPLICIT_MEAN = 10  # in SDs; a mostly zero column has a smaller mean
_MIN_THREADED_WORK = 6e7  # multiplications, where reading a value counts as ten


@dataclass(slots=True)
class StandardizedColumns:
    """Represents Z = sqrt_weights * (matrix - centre) / scale, where the weights sum to 1.

    The matrix, an array or a SciPy CSC array, is never copied whole. Weight 0 excludes a row.
    """

    matrix: Any
    sqrt_weights: Floats
    centre: Floats
    scale: Floats

    @property
    def is_dense(self) -> bool:
        return isinstance(self.matrix, np.ndarray)

    def dot(self, coefs: Floats) -> Floats:
        """Z b, for one b or a row of them."""
        raw = coefs / self.scale
        products = raw @ self.matrix.T if self.is_dense else (self.matrix @ raw.T).T
        return (products - (raw @ self.centre)[..., None]) * self.sqrt_weights

    def transposed_dot(self, residuals: Floats) -> Floats:
        """Z'r, for one r or a row of them."""
        weighted = np.atleast_2d(residuals * self.sqrt_weights)
        if self.is_dense:
            products = _multiply_threaded(weighted, self.matrix)
        else:
            products = np.ascontiguousarray((self.matrix.T @ weighted.T).T)
        for row, total in zip(products, weighted.sum(axis=1), strict=True):
            row -= total * self.centre
            row /= self.scale
        return products if residuals.ndim == 2 else products[0]

    def take(self, columns: Ints) -> StandardizedColumns:
        """Copy some columns. Dense ones are centred now, so that offsets cost no precision."""
        submatrix, centre, scale = (
            self.matrix[:, columns],
            self.centre[columns],
            self.scale[columns],
        )
        if self.is_dense:
            submatrix, centre = (
                np.subtract(submatrix, centre, out=submatrix),
                np.zeros(len(columns)),
            )
        elif (large_centre := centre * (np.abs(centre) > _MAX_IMPLICIT_MEAN * scale)).any():
            ones, offsets = map(
                type(submatrix), (np.ones((submatrix.shape[0], 1)), large_centre[None])
            )
            submatrix, centre = submatrix - ones @ offsets, centre - large_centre
        return StandardizedColumns(submatrix, self.sqrt_weights, centre, scale)

    def compute_cross_products(self, other: StandardizedColumns) -> Floats:
        """Z'W, where W is other columns of the same rows."""
        weighted = self.matrix.T * self.sqrt_weights**2
        if self.is_dense:
            products = _multiply_threaded(weighted, other.matrix)
        else:
            products = (weighted @ other.matrix).toarray() - np.outer(self.centre, other.centre)
        products /= self.scale[:, None]
        products /= other.scale
        return products

    def compute_gram(self, columns: Ints) -> Floats:
        """Z'Z of some columns."""
        if not self.is_dense:
            part = self.take(columns)
            return np.ascontiguousarray(part.compute_cross_products(part))
        gram, scale = np.zeros((len(columns),) * 2), self.scale[columns]
        for block in self.split_rows(max(_TILE_VALUES // max(len(columns), 1), 2 * len(columns))):
            tile = block.take(columns).matrix
            tile *= block.sqrt_weights[:, None]
            gram += tile.T @ tile
        gram /= scale
        gram /= scale[:, None]
        return gram

    def split_rows(self, height: int) -> list[StandardizedColumns]:
        """Views of consecutive blocks of rows of a dense matrix."""
        blocks = (slice(begin, begin + height) for begin in range(0, len(self.matrix), height))
        return [
            replace(self, matrix=self.matrix[rows], sqrt_weights=self.sqrt_weights[rows])
            for rows in blocks
        ]

    def compute_grams(self, indices: Ints) -> Floats:
        """A stack of Z'Z, one for each row of column `indices`."""
        if not self.is_dense:
            return np.array([self.compute_gram(columns) for columns in indices])
        part = self.take(indices.ravel())
        part.matrix *= self.sqrt_weights[:, None]
        part.matrix /= part.scale
        stack = part.matrix.T.reshape(*indices.shape, -1)
        return stack @ stack.mT

    def transform_columns(self, transform: Any) -> StandardizedColumns:
        """Z T, for a sparse T."""
        part, width = self.take(np.arange(len(self.scale))), transform.shape[1]
        transform = transform.multiply(1 / self.scale[:, None]).tocsc()
        matrix = (
            (transform.T @ part.matrix.T).T if self.is_dense else (part.matrix @ transform).tocsc()
        )
        return StandardizedColumns(
            matrix, self.sqrt_weights, part.centre @ transform, np.ones(width)
        )


class RowData(NamedTuple):
    """`null_gradient` is Z'r at `lambda_max`, where only unpenalised columns are in the model."""

    matrix: StandardizedColumns
    response: Floats
    null_gradient: Floats
    lambda_max: float
    tolerance: float

    def compute_negative_gradient(self, coef: Floats) -> Floats:
        return self.matrix.transposed_dot(self.response - self.matrix.dot(coef))


def _multiply_threaded(left: Floats, right: Floats) -> Floats:
    """Return `left @ right`, computed on the thread pool if it is large."""
    width = right.shape[1]
    if (len(left) + 10) * right.size < _MIN_THREADED_WORK:
        return left @ right
    product, step = np.empty((len(left), width)), -(-width // get_worker_count())
    parts = [slice(begin, begin + step) for begin in range(0, width, step)]
    list(
        map_on_threads(
            lambda submatrix: np.matmul(left, right[:, submatrix], out=product[:, submatrix]), parts
        )
    )
    return product


def is_constant(mean: Floats, sd: Floats) -> Mask:
    """Which columns vary by no more than their own rounding."""
    return sd <= 2 * EPSILON * np.abs(mean)


def compute_moments_from_gram(sums: Floats, shift: Floats) -> tuple[Floats, Floats]:
    """Means and population SDs, from the cross-products of a 1 and the columns, less `shift`."""
    offset = sums[0, 1:] / sums[0, 0]
    variance = sums.diagonal()[1:] / sums[0, 0] - offset**2
    return shift[1:] + offset, np.sqrt(variance * (variance > 1e3 * EPSILON * offset**2))


def compute_column_moments(matrix: Any, weights: Floats) -> tuple[Floats, Floats]:
    """Weighted means and population SDs. A constant column gets an SD of exactly 0."""
    rows, width = matrix.shape
    anchor = int(np.argmax(weights))
    if isinstance(matrix, np.ndarray):
        summarize, step = _compute_dense_moments, max(_TILE_VALUES // rows, 1) * 8
    else:
        summarize, step = (
            _compute_sparse_moments,
            max(8 * _TILE_VALUES * width // max(matrix.nnz, 1), 1),
        )

    @np.errstate(over="ignore", invalid="ignore")
    def summarize_block(begin: int) -> Floats:
        return summarize(matrix[:, begin : begin + step], weights, anchor)

    mean, variance = np.hstack(list(map_on_threads(summarize_block, range(0, width, step))))
    return mean, compute_checked_sqrt(variance)


def compute_checked_sqrt(variance: Floats) -> Floats:
    if not np.isfinite(variance).all():
        raise HatmatrixError(
            "The sum of squares of a column overflows float64. Rescale the column."
        )
    return np.sqrt(np.maximum(variance, 0))


def _compute_dense_moments(submatrix: Floats, weights: Floats, anchor: int) -> Floats:
    # Measured from one of the column's own values, the sum of squares does not cancel.
    sums = np.zeros((2, submatrix.shape[1]))
    by_rows = abs(submatrix.strides[0]) > abs(submatrix.strides[1])
    height = max(_TILE_VALUES // submatrix.shape[1], 1) if by_rows else len(submatrix)
    width = submatrix.shape[1] if by_rows else max(_TILE_VALUES // len(submatrix), 1)
    for first_row in range(0, len(submatrix), height):
        for first_column in range(0, submatrix.shape[1], width):
            rows, columns = (
                slice(first_row, first_row + height),
                slice(first_column, first_column + width),
            )
            shifted = submatrix[rows, columns] - submatrix[anchor, columns]
            sums[0, columns] += weights[rows] @ shifted
            sums[1, columns] += weights[rows] @ np.square(shifted, out=shifted)
    return np.array([submatrix[anchor] + sums[0], sums[1] - sums[0] ** 2])


def _compute_sparse_moments(submatrix: Any, weights: Floats, anchor: int) -> Floats:
    def sum_columns(values: Floats, by_row: Floats) -> Floats:
        return (
            type(submatrix)((values, submatrix.indices, submatrix.indptr), submatrix.shape).T
            @ by_row
        )

    # Only a column without zeros can be constant or far from 0, so only those are shifted.
    is_full = sum_columns(np.ones(submatrix.nnz), np.sign(weights)) == np.count_nonzero(weights)
    shift = is_full * sum_columns(submatrix.data, 1.0 * (np.arange(len(weights)) == anchor))
    shifted = submatrix.data - np.repeat(shift, np.diff(submatrix.indptr))
    first = sum_columns(shifted, weights)
    return np.array([shift + first, sum_columns(shifted**2, weights) - first**2])
