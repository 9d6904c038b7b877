"""Rank-revealing triangular factorisations without pivoting, invariant to units and offsets.

Each returns a factor R, with a row of zeros for each aliased column, and an orthogonalizer: a unit
upper triangular matrix whose column j gives the residual of column j on the earlier columns.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
from scipy.linalg import lapack

from hatmatrix.core.types import EPSILON, Floats, Mask

_PANEL_WIDTH = 48
_IS_UPPER = np.triu(np.ones((_PANEL_WIDTH, _PANEL_WIDTH), dtype=bool))


@dataclass(frozen=True, slots=True)
class RankTolerance:
    """The residual norm below which a column is aliased.

    `rounding_error` is the norm of each column's rounding errors, which add up along a dependency.
    `floor` is a small proportion of each centred column's norm, for data stored with few digits.
    """

    rounding_error: Floats
    floor: Floats

    def compute_threshold(self, orthogonalizer: Floats, columns: Any = slice(None)) -> Any:
        return (
            self.rounding_error[: len(orthogonalizer)] @ np.abs(orthogonalizer)
            + self.floor[columns]
        )

    def select(self, columns: Any) -> RankTolerance:
        return RankTolerance(self.rounding_error[columns], self.floor[columns])


def compute_qr_factor(matrix: Floats) -> Floats:
    """Return the R of a QR decomposition. LAPACK is called directly to avoid NumPy's overhead."""
    size = matrix.shape[1]
    if 0 < size <= len(matrix) <= _PANEL_WIDTH:
        return np.where(_IS_UPPER[:size, :size], lapack.dgeqrf(matrix)[0][:size], 0.0)
    return cast(Floats, np.linalg.qr(matrix, mode="r"))


def invert_triangular(upper: Floats) -> Floats:
    """Invert an upper triangular matrix recursively, so that most work is matrix products."""
    inverse = np.zeros(upper.shape)
    _invert_into(inverse, upper)
    return inverse


def _invert_into(inverse: Floats, upper: Floats) -> None:
    if len(upper) <= _PANEL_WIDTH:
        inverse[:] = lapack.dtrtri(upper)[0] if len(upper) else upper
        return
    first, second = slice(len(upper) // 2), slice(len(upper) // 2, None)
    for half in (first, second):
        _invert_into(inverse[half, half], upper[half, half])
    off_diagonal = inverse[first, first] @ upper[first, second]
    np.matmul(
        np.negative(off_diagonal, out=off_diagonal), inverse[second, second], inverse[first, second]
    )


def _factor_and_invert(gram: Floats) -> tuple[Floats, Floats]:
    # SciPy's call has less overhead, but NumPy's releases the GIL and shares our BLAS.
    lower: Any
    if len(gram) > _PANEL_WIDTH:
        lower, info = np.linalg.cholesky(gram.T), 0
    else:
        lower, info = lapack.dpotrf(gram.T, 1)
    if info:
        raise np.linalg.LinAlgError
    return lower.T, invert_triangular(lower.T)


def _factor_and_invert_structured(gram: Floats, diagonal_columns: range) -> tuple[Floats, Floats]:
    """Factor `gram` in time quadratic in `diagonal_columns`, whose block must be diagonal.

    After the earlier columns are eliminated, that block is diagonal minus low rank, and stays so as
    its panels are eliminated: the Schur complement is `gram - left_factor.T @ right_factor`.
    """
    factor, inverse = np.zeros(gram.shape), np.zeros(gram.shape)
    head, tail, factored = (
        slice(diagonal_columns.start),
        slice(diagonal_columns.stop, None),
        slice(diagonal_columns.stop),
    )
    factor[head, head], inverse[head, head] = _factor_and_invert(gram[head, head])
    factor[head, diagonal_columns.start :] = np.linalg.solve(
        factor[head, head].T, gram[head, diagonal_columns.start :]
    )
    left_factor, right_factor = factor[head], factor[head].copy()
    for begin in diagonal_columns[::_PANEL_WIDTH]:
        end = min(begin + _PANEL_WIDTH, diagonal_columns.stop)
        panel, earlier = slice(begin, end), slice(diagonal_columns.start, begin)
        schur_complement = gram[panel, begin:] - left_factor[:, panel].T @ right_factor[:, begin:]
        factor[panel, panel], inverse[panel, panel] = _factor_and_invert(
            schur_complement[:, : end - begin]
        )
        np.matmul(
            inverse[panel, panel].T, schur_complement[:, end - begin :], out=factor[panel, end:]
        )
        step = right_factor[:, panel] @ inverse[panel, panel]
        right_factor[:, end:] -= step @ factor[panel, end:]
        inverse[head, panel] = -inverse[head, head] @ step
        inverse[earlier, panel] = (left_factor[:, earlier] / gram.diagonal()[earlier]).T @ step
    above = factor[factored, tail]
    factor[tail, tail], inverse[tail, tail] = _factor_and_invert(gram[tail, tail] - above.T @ above)
    inverse[factored, tail] = inverse[factored, factored] @ (above @ -inverse[tail, tail])
    return factor, inverse


def factor_gram(
    gram: Floats,
    to_original: Callable[[Floats], Floats],
    rank_tolerance: RankTolerance,
    max_amplification: float,
    diagonal_columns: range | None = None,
) -> tuple[Floats, Floats, Mask]:
    """Factor the cross-products of some working columns.

    `to_original` rewrites combinations of the leading working columns in terms of the original
    columns, and may overwrite its argument. Returns the factor, the orthogonalizer in terms of the
    original columns, and a mask of the columns whose pivots amplify rounding errors by more than
    `max_amplification`.
    """
    try:
        factor, inverse = (
            _factor_and_invert_structured(gram, diagonal_columns)
            if diagonal_columns
            else _factor_and_invert(gram)
        )
    except np.linalg.LinAlgError:
        return _factor_by_column(gram, to_original, rank_tolerance, max_amplification)
    pivots = factor.diagonal()
    amplification = np.einsum("i,ij,ij->j", gram.diagonal(), inverse, inverse)
    inverse *= pivots
    orthogonalizer = to_original(inverse)
    is_full_rank = (amplification < 1e12) & (
        pivots > rank_tolerance.compute_threshold(orthogonalizer)
    )
    if np.count_nonzero(is_full_rank) == len(gram):
        return factor, orthogonalizer, amplification > max_amplification
    return _factor_by_column(gram, to_original, rank_tolerance, max_amplification)


def _factor_by_column(
    gram: Floats,
    to_original: Callable[[Floats], Floats],
    rank_tolerance: RankTolerance,
    max_amplification: float,
) -> tuple[Floats, Floats, Mask]:
    """Eliminate the earlier columns from each panel, then factor it column by column."""
    size, squares = len(gram), gram.diagonal()
    factor, inverse, orthogonalizer = np.zeros((3, size, size))
    needs_refinement = np.zeros(size, dtype=bool)
    for begin in range(0, size, _PANEL_WIDTH):
        end = min(begin + _PANEL_WIDTH, size)
        earlier, panel_inverse = inverse[:begin, :begin], inverse[begin:end, begin:end]
        above = factor[:begin, begin:end] = earlier.T @ gram[:begin, begin:end]
        schur_complement = gram[begin:end, begin:end] - above.T @ above
        residualizer = np.vstack([-(earlier @ above), np.eye(end - begin)])
        original_residualizer = to_original(residualizer.copy())
        for k, j in enumerate(range(begin, end)):
            projections = factor[begin:end, j] = schur_complement[:, k] @ panel_inverse
            combination = -(panel_inverse @ projections)
            combination[k] = 1.0
            step = residualizer @ combination
            direction = orthogonalizer[:end, j] = original_residualizer @ combination
            squared_pivot, cancelled_squares = (
                schur_complement[k, k] - projections @ projections,
                squares[:end] @ (step * step),
            )
            uncertainty = 256 * EPSILON * cancelled_squares
            threshold = rank_tolerance.compute_threshold(direction, j) ** 2
            if max(squared_pivot, 0.0) + uncertainty <= threshold:
                continue
            needs_refinement[j] = cancelled_squares > max_amplification * squared_pivot
            if squared_pivot > max(threshold, 4 * uncertainty):
                factor[j, j] = np.sqrt(squared_pivot)
                inverse[:end, j] = step / factor[j, j]
    return factor, orthogonalizer, needs_refinement


def triangularize(matrix: Floats, rank_tolerance: RankTolerance) -> tuple[Floats, Floats]:
    """Return the factor and orthogonalizer of a short matrix, such as columns of a factor."""
    height, size = matrix.shape
    if height >= size:
        factor = compute_qr_factor(matrix)
        factor *= np.where(factor.diagonal() < 0, -1.0, 1.0)[:, None]
        pivots = factor.diagonal()
        if (pivots > rank_tolerance.rounding_error + rank_tolerance.floor).all():
            orthogonalizer = invert_triangular(factor) * pivots
            if (pivots > rank_tolerance.compute_threshold(orthogonalizer)).all():
                return factor, orthogonalizer
    factor, orthogonalizer = np.zeros((size, size)), np.eye(size)
    orthonormal, inverse = np.zeros((size, height)), np.zeros((size, size), order="F")
    for j in range(size):
        residual = matrix[:, j].copy()
        for _ in range(2):  # the second projection removes the first one's rounding errors
            projections = orthonormal[:j] @ residual
            residual -= projections @ orthonormal[:j]
            factor[:j, j] += projections
        orthogonalizer[:j, j] = -(inverse[:j, :j] @ factor[:j, j])
        norm = np.sqrt(residual @ residual)
        if norm > rank_tolerance.compute_threshold(orthogonalizer[:, j], j):
            factor[j, j] = norm
            orthonormal[j], inverse[:, j] = residual / norm, orthogonalizer[:, j] / norm
    return factor, orthogonalizer
