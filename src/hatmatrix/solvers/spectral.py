"""Ridge, PCR and PLS, which all filter the directions of one decomposition.

With Z = U diag(d) V' the columns at unit length, each solution is V diag(f / d) U'y, where
the filter factor f is d^2 / (d^2 + k) for ridge, and 1 or 0 for principal components.
"""

import itertools
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from hatmatrix.core.moments import GroupMoments, Moments
from hatmatrix.core.types import Floats, Ints, Mask
from hatmatrix.runtime.threads import map_on_threads, raise_if_cancelled
from hatmatrix.solvers.elastic_net.columns import (
    compute_checked_sqrt,
    compute_moments_from_gram,
    is_constant,
)

_TILE_VALUES, _THREAD_VALUES = 100_000, 1_000_000
_ROW_RANK_TOLERANCE, _MAX_FACTOR_ERROR = 1e-10, 1e-8
_MIN_EIGENVALUE_RATIO = 1e-5  # an eigenvalue this large has eleven accurate digits

_Svd = tuple[Floats, Floats, Floats, Floats | None]


@dataclass(frozen=True, eq=False)
class Scatter:
    """Some rows of [X y]. `centred_factor.T @ root` holds their cross-products about `shift +
    offset`.

    That point is their mean, or 0 in a model with no intercept. If there are `weights`,
    `centred_factor` is the weighted rows themselves.
    """

    count: int
    weight: float
    intercept: bool
    shift: Floats
    offset: Floats
    centred_factor: Floats
    weights: Floats | None = None

    @classmethod
    def from_groups(cls, groups: GroupMoments, is_selected: Mask, intercept: bool) -> Scatter:
        """`groups` must have an intercept, whether or not the model has."""
        moments = groups.merge_groups(is_selected)
        factor = _compute_centred_factor(moments, groups.sum_grams(is_selected))
        shift, offset = (
            moments.shift[1:],
            moments.cholesky_factor[0, 1:] / moments.cholesky_factor[0, 0],
        )
        if not intercept:
            factor = np.vstack([np.sqrt(moments.weight) * (shift + offset), factor])
            shift = offset = np.zeros(len(shift))
        return cls(moments.row_count, moments.weight, intercept, shift, offset, factor)

    @classmethod
    def from_rows(
        cls, matrix: Floats, y: Floats, weights: Floats, row_indices: Ints, intercept: bool
    ) -> Scatter:
        weights, width = weights[row_indices], matrix.shape[1] + 1
        factor, (shift, offset) = np.empty((len(row_indices), width)), np.zeros((2, width))
        weight, step = float(weights.sum()), max(_TILE_VALUES // len(row_indices), 1)

        @np.errstate(over="ignore", invalid="ignore")
        def fill_columns(columns: slice) -> None:
            part = (
                y[row_indices, None] if columns.start == width - 1 else matrix[row_indices, columns]
            )
            if intercept:
                shift[columns] = weights / weight @ part
                part -= shift[columns]
                offset[columns] = weights / weight @ part  # the rounding error of the mean
                part -= offset[columns]
            part *= np.sqrt(weights)[:, None]
            sd = compute_checked_sqrt(np.einsum("ij,ij->j", part, part) / weight)
            np.multiply(part, ~is_constant(shift[columns], sd), out=factor[:, columns])

        edges = itertools.pairwise([*range(0, width - 1, step), width - 1, width])
        list(
            map_on_threads(
                fill_columns, itertools.starmap(slice, edges), factor.size // _THREAD_VALUES + 1
            )
        )
        return cls(len(row_indices), weight, intercept, shift, offset, factor, weights)


def _compute_centred_factor(moments: Moments, sums: Floats) -> Floats:
    """The centred factor of `moments`, recomputed if it disagrees with the cross-products.

    It is refined for all the rows. In a fold, a constant column can hold the other folds' rounding
    errors, and a tiny pivot can corrupt the columns after it.
    """
    mean, sd = compute_moments_from_gram(sums, moments.shift)
    norms = sd * np.sqrt(sums[0, 0]) * ~is_constant(mean, sd)
    factor = moments.cholesky_factor[1:, 1:] * (norms > 0)
    products = sums[1:, 1:] - np.outer(sums[0, 1:], sums[0, 1:] / sums[0, 0])
    inverse_norms = 1 / np.where(norms > 0, norms, np.inf)
    if (
        inverse_norms * np.abs(factor.T @ factor - products) * inverse_norms[:, None]
    ).max() > _MAX_FACTOR_ERROR:
        squares, eigenvectors = np.linalg.eigh(inverse_norms * products * inverse_norms[:, None])
        factor = (eigenvectors * np.sqrt(squares * (squares > 1e-13 * squares[-1]))).T * norms
    return factor[factor.any(axis=1)]


@dataclass(frozen=True, eq=False)
class Spectrum:
    """`singular_values` is d, `vectors` is V and `projected_response` is U'y. The first five fields
    are the scatter's.

    A constant column has an infinite length, so it scales to zeros. While there is a `mixing`, V
    is `vectors @ mixing`, a product that is expensive on wide data and seldom needed.
    `row_projections` holds the rows' coordinates, centred y and weights, if the scatter had rows.
    """

    count: int
    weight: float
    intercept: bool
    shift: Floats
    offset: Floats
    column_norms: Floats
    singular_values: Floats
    vectors: Floats
    projected_response: Floats
    ols_rss: float
    mixing: Floats | None = field(default=None, metadata={"saved": False})
    row_projections: Any = field(default=None, metadata={"saved": False})

    def materialize_vectors(self) -> Spectrum:
        """The same with V itself in `vectors`, and no per-row data."""
        return replace(self, vectors=self._mixed(self.vectors), mixing=None, row_projections=None)

    def _mixed(self, products: Floats) -> Floats:
        return products if self.mixing is None else products @ self.mixing

    @property
    def axes(self) -> Floats:
        """The map from centred rows of X to their coordinates, U diag(d)."""
        return self.materialize_vectors().vectors / self.column_norms[:, None]

    @property
    def total(self) -> float:
        return self.ols_rss + float(self.projected_response @ self.projected_response)

    @property
    def total_df(self) -> int:
        return self.count - self.intercept

    @property
    def rank(self) -> int:
        return len(self.singular_values)

    def compute_ridge_factors(self, ks: Floats | float) -> Floats:
        """The filter factor of each direction, with a row per k."""
        return self.singular_values**2 / np.add.outer(ks, self.singular_values**2)

    def compute_pls_scores(self, max_components: int) -> Floats:
        """Return the orthonormal scores of partial least squares in the basis U, one per row.

        This is NIPALS on diag(d). It ends early once the fit equals least squares.
        """
        values, residual = self.singular_values, self.projected_response.copy()
        scores = np.zeros((min(max_components, self.rank), self.rank))
        limit = 1e-14 * np.linalg.norm(residual)
        for count in range(len(scores)):
            raise_if_cancelled()
            if np.linalg.norm(residual) <= limit:
                return scores[:count]
            score, earlier = values**2 * residual, scores[:count]
            for _ in range(2):  # the second projection removes the rounding errors of the first
                score -= earlier @ score @ earlier
            scores[count] = score / np.linalg.norm(score)
            residual -= scores[: count + 1] @ residual @ scores[: count + 1]
        return scores

    def compute_pls_factors(self, scores: Floats) -> Floats:
        """Return the filter factors with 0, 1, 2, ... of `scores`, one count per row."""
        target = self.projected_response
        parts = np.vstack([np.zeros(self.rank), scores * (scores @ target)[:, None]])
        return np.divide(parts.cumsum(axis=0), target, out=np.zeros(parts.shape), where=target != 0)

    def compute_component_coef(self, filter_factors: Floats) -> Floats:
        """The coefficients of the coordinates."""
        return filter_factors * (self.projected_response / self.singular_values)

    def compute_standardized_coef(self, filter_factors: Floats) -> Floats:
        """The coefficients of Z."""
        loadings = self.compute_component_coef(filter_factors)
        return (loadings if self.mixing is None else loadings @ self.mixing.T) @ self.vectors.T

    def compute_rss(self, filter_factors: Floats) -> Floats:
        return self.ols_rss + (1 - filter_factors) ** 2 @ self.projected_response**2

    def project_test_rows(self, other: Scatter) -> TestFoldProjection:
        mean_difference = (other.shift - self.shift) + (other.offset - self.offset)
        factor = np.vstack([other.centred_factor / np.sqrt(other.weight), mean_difference])
        coordinates = self._mixed(factor[:, :-1] / self.column_norms @ self.vectors)
        unshrunk = coordinates * (self.projected_response / self.singular_values)
        return TestFoldProjection(
            replace(self, vectors=np.zeros((0, 0)), mixing=None, row_projections=None),
            unshrunk,
            factor[:, -1].copy(),
        )


@dataclass(frozen=True, eq=False)
class TestFoldProjection:
    """The contribution of each training direction to the predictions for the test rows."""

    spectrum: Spectrum
    parts: Floats
    y: Floats

    def compute_ridge_errors(self, ks: Floats) -> Floats:
        """The mean squared error at each k, less a constant."""
        filter_factors = self.spectrum.compute_ridge_factors(ks)
        return compute_excess_loss(
            (self.y[:, None] - self.parts @ filter_factors.T) ** 2, np.ones(len(self.y))
        )

    def compute_component_errors(self, max_components: int) -> Floats:
        """For 1 to `max_components` components. Constant above the fold's rank."""
        totals = np.hstack([np.zeros((len(self.y), 1)), self.parts]).cumsum(axis=1)
        return self._score_counts(totals, max_components)

    def compute_pls_errors(self, max_components: int) -> Floats:
        """The same for partial least squares."""
        factors = self.spectrum.compute_pls_factors(
            self.spectrum.compute_pls_scores(max_components)
        )
        return self._score_counts(self.parts @ factors.T, max_components)

    def _score_counts(self, predictions: Floats, max_components: int) -> Floats:
        errors = ((self.y[:, None] - predictions) ** 2).sum(axis=0)
        return errors.take(np.arange(1, max_components + 1), mode="clip")


def compute_excess_loss(squares: Floats, weights: Floats) -> Floats:
    """Each column's weighted sum less the least of them. `squares` is overwritten.

    On many rows the sums agree to ten digits near their minimum. Subtracting row by row keeps the
    digits that locate it.
    """
    squares -= squares[:, [np.argmin(weights @ squares)]]
    return weights @ squares


def decompose_scatter(scatter: Scatter) -> Spectrum:
    """The scatter's root is overwritten."""
    x, y = scatter.centred_factor[:, :-1], scatter.centred_factor[:, -1]
    norms = np.sqrt(np.einsum("ij,ij->j", x, x))
    norms[norms == 0] = np.inf
    x /= norms
    left, values, vectors, mixing = _compute_thin_svd(x, is_rows=scatter.weights is not None)
    target = y @ left
    residual = y - left @ target
    fits_exactly = len(values) >= scatter.count - scatter.intercept
    least_rss = 0.0 if fits_exactly else float(residual @ residual)
    metadata = scatter.count, scatter.weight, scatter.intercept, scatter.shift, scatter.offset
    cases = None
    if scatter.weights is not None:
        sqrt_weights = np.sqrt(scatter.weights)
        cases = left * values / sqrt_weights[:, None], y / sqrt_weights, scatter.weights
    return Spectrum(*metadata, norms, values, vectors, target, least_rss, mixing, cases)


def _compute_thin_svd(matrix: Floats, is_rows: bool, tolerance: float = 0) -> _Svd:
    """U, d and V of the thin singular value decomposition, without the null directions.

    V comes as a matrix, and perhaps another that it must be multiplied by. Rows are overwritten.
    """
    height, width = matrix.shape
    squares, eigenvectors = np.linalg.eigh(matrix @ matrix.T)
    squares, eigenvectors, largest = (
        squares[::-1],
        eigenvectors[:, ::-1].copy(),
        squares.max(initial=0.0),
    )
    relative_tolerance = _ROW_RANK_TOLERANCE if is_rows or width > height else 1e-14
    tolerance = tolerance or relative_tolerance * np.sqrt(largest)
    # An eigendecomposition is several times faster, and as accurate if the small values are 0.
    count = int(np.count_nonzero(squares > max(_MIN_EIGENVALUE_RATIO * largest, tolerance**2)))
    values, left, remainder = (
        np.sqrt(squares[:count]),
        eigenvectors[:, :count],
        eigenvectors[:, count:].T @ matrix,
    )
    if not count or np.linalg.norm(remainder) <= tolerance:
        return left, values, matrix.T, left / values
    if not is_rows:
        right, values, left = np.linalg.svd(matrix.T, full_matrices=False)
        count = int(np.count_nonzero(values > tolerance))
        return left[:count].T, values[:count], right[:, :count], None
    # Deflate the leading directions, so that their rounding errors do not dominate the remainder.
    matrix[:count] = (left / values).T @ matrix
    leading, trailing = matrix[:count], matrix[count:]
    np.subtract(remainder, np.matmul(remainder @ leading.T, leading, out=trailing), out=trailing)
    del remainder
    trailing_left, trailing_values, _, trailing_mixing = _compute_thin_svd(
        trailing, True, tolerance
    )
    mixing = np.eye(height, count + len(trailing_values))
    mixing[count:, count:] = trailing_mixing
    left = np.hstack([left, eigenvectors[:, count:] @ trailing_left])
    return left, np.append(values, trailing_values), matrix.T, mixing
