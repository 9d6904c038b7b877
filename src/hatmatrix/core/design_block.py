"""A block of rows of [X y], with dense, categorical and banded columns."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate
from typing import Any, Protocol

import numpy as np
lazy from scipy.sparse import csc_array

from hatmatrix.core.double_double import round_to_leading_bits
from hatmatrix.core.types import Floats, Ints
lazy from hatmatrix.core.banded import RUN, Band, Bands, add_half_gram, add_quadratic_forms

_MAX_PRODUCT_VALUES = 1 << 17
_MAX_NAIVE_SUM_ROWS, _MAX_TINY_WIDTH = 128, 32
_CATEGORICAL_COST = 8  # the number of dense columns that cost as much as one categorical block
_MIN_WIDE_LEVELS = 100
_MIN_SPARSE_ROWS = 4000


@dataclass(slots=True)
class CategoricalBlock:
    """Columns of which each row has at most one non-zero.

    Row i has `values[i]` (1 if there are no values) in `columns[codes[i] - 1]`, or nothing if its
    code is 0.
    """

    columns: Ints
    codes: Ints
    values: Floats | None = None

    def __getitem__(self, rows: Any) -> CategoricalBlock:
        values = None if self.values is None else self.values[rows]
        return CategoricalBlock(self.columns, self.codes[rows], values)

    def to_band(self) -> tuple[Band, slice]:
        """Return the columns as a band, whose slice may end up to 3 columns after the last."""
        first = int(self.columns.min())
        indices = np.append(0, self.columns - first)
        values = _multiply_optional(self.codes > 0, self.values)  # type: ignore[arg-type]
        band = Band.from_codes(indices[self.codes], int(indices.max()) + 1, values)
        return band, slice(first, first + band.columns)

    def look_up_rows(self, matrix: Floats) -> Floats:
        """For each row, the row of `matrix` that belongs to its column."""
        table = np.zeros((len(self.columns) + 1, *matrix.shape[1:]))
        table[1:] = matrix[self.columns]
        return table.take(self.codes, axis=0)

    def split_orthogonally(self, matrix: Floats) -> tuple[Floats, Floats, Floats]:
        """Decompose `matrix` as `coordinates @ axes`, plus `orthogonal` in the rows `columns`.

        The orthonormal `axes` span the other rows of `matrix`, and `orthogonal` is the residual.
        """
        axes: Any = np.linalg.qr(np.delete(matrix, self.columns, axis=0).T)[0].T
        coordinates = matrix @ axes.T
        return coordinates, axes, matrix[self.columns] - coordinates[self.columns] @ axes

    def sum_by_level(self, values: Floats | None) -> Floats:
        """For each column, the sum of `values` over the rows that have an entry in it."""
        return np.bincount(self.codes, values, len(self.columns) + 1)[1:]  # type: ignore[return-value]


def _multiply_optional(a: Floats | None, b: Floats | None) -> Any:
    return b if a is None else a if b is None else a * b


@dataclass
class DesignBlock:
    """`width` columns, of which the last is the response and the first may be the intercept.

    `dense` holds the columns at the increasing indices `dense_columns`, and `categoricals` and
    `bands` hold the others. Methods do not mutate arrays, so a block may be shared unless it is
    `is_overwritable`.
    """

    dense: Floats
    dense_columns: Ints
    categoricals: list[CategoricalBlock]
    width: int
    weights: Floats | None = None
    bands: Bands = field(default=(), kw_only=True)
    is_overwritable: bool = field(default=False, kw_only=True)

    def __len__(self) -> int:
        return len(self.dense)

    @property
    def response(self) -> Floats:
        return self.dense[:, -1]

    def get_rounding_errors(self) -> Floats | None:
        """Return the rounding errors of the powers and products in `dense`, if they are known."""
        return None

    def take(self, rows: Any) -> DesignBlock:
        weights = None if self.weights is None else self.weights[rows]
        categoricals = [categorical[rows] for categorical in self.categoricals]
        dense, bands = take_rows(self.dense, rows), [(b[rows], span) for b, span in self.bands]
        return DesignBlock(
            dense, self.dense_columns, categoricals, self.width, weights, bands=bands
        )

    def append_bands(self, bands: Sequence[Band]) -> DesignBlock:
        """Return the block with the columns of `bands` inserted before the response."""
        edges = list(accumulate((band.columns for band in bands), initial=self.width - 1))
        spans = [*self.bands, *zip(bands, map(slice, edges, edges[1:], strict=False), strict=True)]
        dense_columns = self.dense_columns.copy()
        dense_columns[-1] = edges[-1]
        return DesignBlock(
            self.dense, dense_columns, self.categoricals, edges[-1] + 1, self.weights, bands=spans
        )

    def subtract_shift(self, shift: Floats, overwrite: bool = False) -> DesignBlock:
        """Subtract `shift` from each row. It must be 0 outside the dense columns."""
        if not np.count_nonzero(shift):
            return self
        dense = np.subtract(
            self.dense, shift[self.dense_columns], out=self.dense if overwrite else None
        )
        return DesignBlock(
            dense, self.dense_columns, self.categoricals, self.width, self.weights, bands=self.bands
        )

    def to_dense(self) -> Floats:
        """All of [X y] as one array, for wide data and for a few rows."""
        if not (self.categoricals or self.bands):
            return self.dense
        row_count = len(self)
        flat, row_indices = np.zeros(row_count * self.width), np.arange(row_count)
        for categorical in self.categoricals:
            # Code 0 writes to the response, which is filled in afterwards.
            starts = np.concatenate((self.dense_columns[-1:], categorical.columns)) * row_count
            flat[starts[categorical.codes] + row_indices] = (
                1.0 if categorical.values is None else categorical.values
            )
        dense_matrix = flat.reshape(self.width, row_count).T
        dense_matrix[:, self.dense_columns] = self.dense
        for band, span in self.bands:
            dense_matrix[:, span] = band.to_dense()
        return dense_matrix

    def densify_if_narrow(self) -> DesignBlock:
        """Return the block with all columns dense if that is faster, and otherwise `self`.

        A design of only factors stays categorical, because those sums are more accurate.
        """
        dense_count = len(self.dense_columns)
        is_tiny = len(self.dense) <= _MAX_NAIVE_SUM_ROWS and self.width <= _MAX_TINY_WIDTH
        is_narrow = dense_count > 2 and self.width <= min(
            dense_count + _CATEGORICAL_COST * len(self.categoricals), 100
        )
        if self.categoricals and (is_tiny or is_narrow):
            return DesignBlock(self.to_dense(), np.arange(self.width), [], self.width, self.weights)
        return self

    @property
    def wide_categorical(self) -> CategoricalBlock | None:
        """The categorical block that holds about half the columns or more, if there is one."""
        if self.width < _MIN_WIDE_LEVELS:
            return None
        min_columns = max(_MIN_WIDE_LEVELS, self.width // 2 - len(self.dense_columns))
        return next(
            (
                categorical
                for categorical in self.categoricals
                if len(categorical.columns) >= min_columns
            ),
            None,
        )

    def dot(self, matrix: Floats) -> Floats:
        """X times a vector or matrix; or [X y] times it, if it has one more row."""
        dense_count = len(self.dense_columns) - (self.width - len(matrix))
        dense = self.dense[:, :dense_count]
        factors = (
            matrix[self.dense_columns[:dense_count]] if self.categoricals or self.bands else matrix
        )
        # The kernel of a band writes a column at a time, so it takes a column-major product.
        product = factors.T.dot(dense.T).T if self.bands else dense @ factors
        for band, span in self.bands:
            band.add_product(np.atleast_2d(matrix[span].T), np.atleast_2d(product.T))
        for categorical in self.categoricals:
            product += _multiply_optional(categorical.look_up_rows(matrix).T, categorical.values).T
        return product

    def compute_squared_norms(self, matrix: Floats) -> Floats:
        """Return the squared norm of each row of `X @ matrix`, in bounded memory."""
        if (categorical := self.wide_categorical) and min(len(self), matrix.shape[1]) >= len(
            categorical.columns
        ):
            # A row has one categorical entry, so only the norm of its orthogonal part matters.
            coordinates, _, orthogonal = categorical.split_orthogonally(matrix)
            matrix = np.column_stack([coordinates, np.zeros(len(coordinates))])
            matrix[categorical.columns, -1] = np.sqrt(np.vecdot(orthogonal, orthogonal))
        norms = np.empty(len(self))
        step = max(256, _MAX_PRODUCT_VALUES // max(matrix.shape[1], 1))
        for begin in range(0, len(self), step):
            part = slice(begin, begin + step)
            product = DesignBlock.take(self, part).dot(matrix)
            np.einsum("ij,ij->i", product, product, out=norms[part])
        return norms

    def compute_quadratic_forms(self, matrix: Floats) -> Floats:
        """Return `x @ matrix @ x` for each row x of X. `to_dense` is symmetric."""
        dense_columns = self.dense_columns[:-1]
        factors = 2 * matrix[:, dense_columns]
        factors[dense_columns] /= 2
        forms = np.einsum("ij,ij->i", self.dot(factors), self.dense[:, :-1])
        padded_matrix = np.pad(matrix, (0, RUN)) if self.categoricals else matrix
        return add_quadratic_forms(self._sparse_bands, padded_matrix, forms)

    @cached_property
    def _sparse_bands(self) -> Bands:
        return [
            *(
                categorical.to_band()
                for categorical in self.categoricals
                if len(categorical.columns)
            ),
            *self.bands,
        ]

    def transposed_dot(self, matrix: Floats) -> Floats:
        """[X y]' times a matrix. Weights are not applied."""
        product = np.empty((self.width, matrix.shape[1]))
        product[self.dense_columns] = self.dense.T @ matrix
        for categorical in self.categoricals:
            product[categorical.columns] = _multiply_categorical(
                categorical, categorical.values, matrix
            )
        for band, span in self.bands:
            product[span] = band.sum_rows(matrix.T).T
        return product

    def sum_by_group(self, groups: CategoricalBlock) -> Floats:
        """Return `groups' [X y]`. Weights are not applied."""
        totals = np.empty((len(groups.columns), self.width))
        totals[:, self.dense_columns] = _multiply_categorical(groups, groups.values, self.dense)
        for categorical in self.categoricals:
            totals[:, categorical.columns] = cross_tabulate(
                groups, categorical, _multiply_optional(groups.values, categorical.values)
            )
        for band, span in self.bands:
            group_count = len(groups.columns) + 1
            totals[:, span] = band.sum_by_group(groups.codes, group_count, groups.values)[1:]
        return totals

    def compute_weighted_products(
        self, weights: Floats, vectors: Sequence[Floats]
    ) -> tuple[Floats, Floats]:
        """Return [X y]' W [X y] for `weights` of either sign, and `vectors[1:] @ [X y]`.

        `vectors[0]` stands for W y, so that y can be the working response of a Newton step.
        """
        count, width, dense_columns = len(vectors), self.width, self.dense_columns[:-1]
        left = np.empty((count + len(dense_columns), len(self)))
        for row, vector in zip(left, vectors, strict=False):
            row[:] = vector
        np.multiply(self.dense.T[:-1], weights, out=left[count:])
        products = self.transposed_dot(left.T)
        products[dense_columns, count:] /= 2
        half = np.zeros((width + RUN, width + RUN))
        half[dense_columns, :width] = products.T[count:]
        add_half_gram(self._sparse_bands, weights, half)
        gram = half[:width, :width] + half.T[:width, :width]
        gram[-1] = gram[:, -1] = products[:, 0]
        return gram, products.T[1:count]

    def compute_gram(self, overwrite: bool = False) -> Floats:
        """[X y]' W [X y]."""
        if self.bands:
            weights = np.ones(len(self)) if self.weights is None else self.weights
            return self.compute_weighted_products(weights, [weights * self.response])[0]
        if (compact := self.densify_if_narrow()) is not self:
            return compact.compute_gram(overwrite=True)
        dense, sqrt_weights = self.dense, None if self.weights is None else np.sqrt(self.weights)
        if sqrt_weights is not None:
            dense = np.multiply(dense, sqrt_weights[:, None], out=dense if overwrite else None)
        if not self.categoricals:
            return dense.T @ dense
        gram = np.zeros((self.width, self.width))
        gram[self.dense_columns[:, None], self.dense_columns] = dense.T @ dense
        # Designed experiments have long runs of equal values, over which naive summation drifts. So
        # the response is summed pairwise, or split so that its leading bits sum exactly.
        response, is_long = dense[:, -1], len(dense) > _MAX_NAIVE_SUM_ROWS
        if is_long:
            coarse = round_to_leading_bits(response, np.abs(response).max(), 26)
            parts = np.array([coarse, response - coarse]).T
            first, last = self.dense_columns[0], self.dense_columns[-1]
            gram[first, last] = gram[last, first] = (dense[:, 0] * response).sum()
            gram[last, last] = (response * response).sum()
        if _should_use_sparse_product(dense):
            dense = np.ascontiguousarray(dense)
        for index, categorical in enumerate(self.categoricals):
            values = _multiply_optional(categorical.values, sqrt_weights)
            block = _multiply_categorical(categorical, values, dense)
            if is_long:
                block[:, -1] = _multiply_categorical(categorical, values, parts).sum(axis=1)
            set_symmetric(gram, categorical.columns, self.dense_columns, block)
            gram[categorical.columns, categorical.columns] = categorical.sum_by_level(
                _multiply_optional(values, values)
            )
            for other in self.categoricals[:index]:
                products = _multiply_optional(
                    _multiply_optional(categorical.values, other.values), self.weights
                )
                set_symmetric(
                    gram,
                    categorical.columns,
                    other.columns,
                    cross_tabulate(categorical, other, products),
                )
        return gram


def take_rows(matrix: Floats, rows: Any) -> Floats:
    """Take rows by slice, mask or index, along whichever axis is contiguous."""
    if isinstance(rows, slice):
        return matrix[rows]
    indices = np.flatnonzero(rows) if rows.dtype == bool else rows
    if matrix.flags.f_contiguous:
        return matrix.T.take(indices, axis=-1).T
    return matrix.take(indices, axis=0)


def _should_use_sparse_product(matrix: Floats) -> bool:
    """Whether one sparse product for all columns repays SciPy's import and call overhead."""
    return matrix.shape[1] > 4 and len(matrix) > _MIN_SPARSE_ROWS


def _multiply_categorical(
    categorical: CategoricalBlock, values: Floats | None, matrix: Floats
) -> Floats:
    codes, bin_count = categorical.codes, len(categorical.columns) + 1
    if _should_use_sparse_product(matrix):
        entries = np.ones(len(codes)) if values is None else values
        sparse = csc_array(
            (entries, codes, np.arange(len(codes) + 1)), shape=(bin_count, len(codes))
        )
        return (sparse @ matrix)[1:]
    products = np.empty((matrix.shape[1], bin_count))
    for index, column in enumerate(matrix.T):
        products[index] = np.bincount(
            codes, column if values is None else column * values, bin_count
        )
    return products[:, 1:].T


def cross_tabulate(a: CategoricalBlock, b: CategoricalBlock, values: Floats | None) -> Any:
    height, width = len(a.columns) + 1, len(b.columns) + 1
    cells = np.bincount(a.codes * width + b.codes, values, height * width)
    return cells.reshape(height, width)[1:, 1:]


def set_symmetric(gram: Floats, rows: Ints, columns: Ints, block: Floats) -> None:
    gram[rows[:, None], columns] = block
    gram[columns[:, None], rows] = block.T


class BlockReducer(Protocol):
    """Rows that can be mapped and reduced block by block, any number of times."""

    def reduce_blocks[Summary](
        self, summarize: Callable[[Any], Summary], merge: Callable[[Summary, Summary], Summary]
    ) -> Summary: ...
