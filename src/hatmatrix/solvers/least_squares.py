"""Least squares from moments: minimise the weighted sum of (y - X b)^2."""

from dataclasses import dataclass

import numpy as np

from hatmatrix.core.design_block import DesignBlock
from hatmatrix.core.moments import Moments
from hatmatrix.core.types import Floats, Ints, Mask


@dataclass(frozen=True, eq=False)
class LinearFunction:
    """The function `level + (X - shift) b`, which avoids cancellation if columns have large means.

    `shift` includes the response, and `level` is its last entry.
    """

    shift: Floats
    shifted_coef: Floats

    def evaluate_rows(self, rows: DesignBlock) -> Floats:
        return rows.subtract_shift(self.shift).dot(self.shifted_coef) + self.shift[-1]

    def compute_residuals(self, rows: DesignBlock) -> Floats:
        return rows.subtract_shift(self.shift).dot(np.append(-self.shifted_coef, 1.0))


@dataclass(frozen=True, eq=False)
class LeastSquaresSolution(LinearFunction):
    """Coefficients, with 0 for the aliased columns, and what their inference needs.

    The covariance of `coef` is sigma^2 F F' with F = `covariance_factor`, and
    `shifted_covariance_factor` is the F of `shifted_coef`. Each column of `null_space` is a
    combination of the shifted columns that was zero in every row, to within `null_tolerance`.
    """

    coef: Floats
    aliased: Mask
    covariance_factor: Floats
    shifted_covariance_factor: Floats
    null_space: Floats
    null_tolerance: Floats
    rss: float

    @property
    def rank(self) -> int:
        return self.covariance_factor.shape[1]

    def predict_rows(self, rows: DesignBlock, offset: Floats | None) -> Floats:
        """The values with any offset, and NaN for rows that are not estimable."""
        fitted = self.evaluate_rows(rows)
        fitted[~self.find_estimable(rows)] = np.nan
        return fitted if offset is None else fitted + offset

    @np.errstate(all="ignore")
    def predict_matrix(self, matrix: Floats) -> Floats | None:
        """The values for the columns after any intercept, without copying them. None if rows must
        be checked individually, or if the shift is needed to avoid cancellation."""
        first = len(self.coef) - matrix.shape[1]
        slopes, shift = self.shifted_coef[first:], self.shift[first:-1]
        if self.null_space.size or not slopes.all():  # BLAS may skip a NaN times 0
            return None
        fitted = matrix @ slopes
        fitted += self.shift[-1] + self.shifted_coef[:first].sum() - shift @ slopes
        is_precise = np.abs(shift) @ np.abs(slopes) <= 1e3 * np.abs(fitted[:16]).sum() / 16
        return fitted if is_precise and np.isfinite(fitted.sum()) else None

    def compute_unit_variances(self, rows: DesignBlock) -> Floats:
        """x' (X'WX)^-1 x for each row, which times the row's weight is its leverage."""
        return rows.subtract_shift(self.shift).compute_squared_norms(self.shifted_covariance_factor)

    def find_estimable(self, rows: DesignBlock) -> Mask:
        """Return which rows satisfy the linear dependencies of the training data."""
        if not self.null_space.size:
            return np.ones(len(rows), dtype=bool)
        violations = np.abs(rows.subtract_shift(self.shift).dot(self.null_space))
        return np.all(violations <= self.null_tolerance, axis=1)


def solve_moments(moments: Moments) -> LeastSquaresSolution:
    cholesky_factor, orthogonalizer, aliased = (
        moments.cholesky_factor,
        moments.orthogonalizer[:-1],
        moments.aliased,
    )
    constants, pivots = moments.orthogonalizer[0], cholesky_factor.diagonal()[:-1]
    if moments.intercept:
        # Every residual has mean zero, which determines its constant independently of the shift.
        constants = cholesky_factor[0, 1:] @ moments.orthogonalizer[1:] / -cholesky_factor[0, 0]
        constants[0] = 1.0
    null_space, null_tolerance = orthogonalizer[:, :0], pivots[:0]
    kept: slice | Ints = slice(len(pivots))
    if np.count_nonzero(aliased):
        kept, dropped = np.flatnonzero(pivots), np.flatnonzero(aliased)
        null_space = orthogonalizer[:, dropped]
        null_space[0] = constants[dropped]
        total_weight = moments.weight if moments.intercept else moments.row_count
        tolerance = (
            1e-6 * np.linalg.norm(cholesky_factor, axis=0)
            + 100 * moments.rank_tolerance.rounding_error
        )
        null_tolerance = tolerance[:-1] @ np.abs(null_space) / np.sqrt(total_weight)
    coef, factor = 0.0 - orthogonalizer[:, -1], orthogonalizer[:, kept] / pivots[kept]
    shifted_coef, shifted_factor = coef.copy(), factor.copy()
    shifted_coef[:1], shifted_factor[:1] = 0.0 - constants[-1], constants[kept] / pivots[kept]
    return LeastSquaresSolution(
        shift=moments.shift,
        shifted_coef=shifted_coef,
        coef=coef,
        aliased=aliased,
        covariance_factor=factor,
        shifted_covariance_factor=shifted_factor,
        null_space=null_space,
        null_tolerance=null_tolerance,
        rss=moments.rss,
    )
