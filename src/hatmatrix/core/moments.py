"""Moments: the sufficient statistics of weighted least squares.

One pass sums the shifted cross-products. Where their Cholesky factor would lose digits, another
pass replaces the ill-conditioned columns by their residuals, in double-double if necessary.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from scipy.linalg import blas

from hatmatrix.core import rank
from hatmatrix.core.cross_products import ChangeOfBasis, CrossProducts, compute_cross_products
from hatmatrix.core.design_block import BlockReducer, DesignBlock
from hatmatrix.core.rank import RankTolerance
from hatmatrix.core.types import EPSILON, Floats, Ints, Mask
from hatmatrix.errors import HatmatrixError
from hatmatrix.runtime.threads import limit_blas_threads

MAX_COLUMNS = 8_000

# A column is aliased if its residual norm is below this proportion of its centred norm. Powers and
# products have a smaller tolerance, because an offset in their variable shrinks their residuals.
PLAIN_TOLERANCE, PRODUCT_TOLERANCE = 1e-10, 1e-13

# The factor by which a pivot may amplify rounding errors before a refinement pass is made. On small
# inputs that pass is cheap, so the threshold is lower.
MAX_ERROR_AMPLIFICATION, _MAX_SMALL_AMPLIFICATION = 1e6, 500.0
_MAX_SMALL_VALUES, _MAX_SMALL_WIDTH = 20_000, 64
_MAX_PASSES = 6
_MIN_SUM_OF_SQUARES = 1e-280


@dataclass(frozen=True, eq=False)
class Moments:
    """A summary of the weighted rows of [X y], where X starts with the intercept if there is one.

    `cholesky_factor` is upper triangular, and `cholesky_factor.T @ root` holds the cross-products
    of the columns minus `shift`. So with an intercept `cholesky_factor[1:, 1:]` is the factor of
    the centred cross-products, and `cholesky_factor[-1, -1] ** 2` is always the residual sum of
    squares. An aliased column has a row of zeros. Column j of `orthogonalizer` combines the
    unshifted columns into the residual of column j on the earlier ones. `log_weight` is the sum of
    the weights' logarithms.
    """

    row_count: int
    log_weight: float
    intercept: bool
    shift: Floats
    cholesky_factor: Floats
    orthogonalizer: Floats
    rank_tolerance: RankTolerance

    @property
    def weight(self) -> float:
        """The sum of the weights. Needs an intercept."""
        return float(self.cholesky_factor[0, 0] ** 2)

    @property
    def means(self) -> Floats:
        """The weighted mean of each column. Needs an intercept."""
        return self.shift + self.cholesky_factor[0] / self.cholesky_factor[0, 0]

    @property
    def aliased(self) -> Mask:
        """Which columns of X are combinations of earlier ones."""
        return self.cholesky_factor.diagonal()[:-1] == 0

    @property
    def rank(self) -> int:
        return int(np.count_nonzero(self.cholesky_factor.diagonal()[:-1]))

    @property
    def rss(self) -> float:
        return float(self.cholesky_factor[-1, -1] ** 2)

    def compute_unshifted_factor(self) -> Floats:
        """Return the factor of the unshifted columns, which offsets make less precise."""
        return self.cholesky_factor + np.outer(self.cholesky_factor[:, 0], self.shift)

    def select(self, columns: Sequence[int] | Ints, response: int = -1) -> Moments:
        """The moments of the submodel that has these columns of X, in this order."""
        selected = np.append(np.asarray(columns, dtype=np.intp), response)
        intercept = self.intercept and len(selected) > 1 and selected[0] == 0
        shift = self.shift[selected] if intercept else np.zeros(len(selected))
        matrix = (self.cholesky_factor if intercept else self.compute_unshifted_factor())[
            :, selected
        ]
        rank_tolerance = self.rank_tolerance.select(selected)
        factor, orthogonalizer = rank.triangularize(matrix, rank_tolerance)
        orthogonalizer[0] -= shift @ orthogonalizer
        return Moments(
            self.row_count,
            self.log_weight,
            intercept,
            shift,
            factor,
            orthogonalizer,
            rank_tolerance,
        )


@dataclass(frozen=True, eq=False)
class GroupMoments:
    """The moments of any union of groups of rows, such as folds.

    Groups are never subtracted, so an outlier in one cannot reduce the precision of the others.
    `plain` are the sums of the shifted columns. `working` are the same, or if there is a `basis`,
    those of the columns times it.
    """

    intercept: bool
    tolerance: Floats | float
    plain: CrossProducts
    working: CrossProducts
    basis: Floats | None = None

    def __len__(self) -> int:
        return len(self.counts)

    @property
    def counts(self) -> Ints:
        return self.plain.counts

    def merge_all(self) -> Moments:
        return self.merge_groups(slice(None))

    def merge_training(self, group: int) -> Moments:
        return self.merge_groups(np.arange(len(self)) != group)

    def get_held_out(self, group: int) -> Moments:
        return self.merge_groups([group])

    def merge_groups(self, groups: Any) -> Moments:
        return self._factor_groups(groups, MAX_ERROR_AMPLIFICATION)[0]

    def sum_grams(self, groups: Any) -> Floats:
        """Sum the cross-products of the shifted columns, for solvers that need no factor."""
        grams = self.plain.grams[groups]
        return grams[0] if len(grams) == 1 else grams.sum(axis=0)

    def _factor_groups(self, groups: Any, max_amplification: float) -> tuple[Moments, Mask]:
        with limit_blas_threads(len(self.plain.shift)):
            return self._compute_cholesky(groups, max_amplification)

    def _compute_cholesky(self, groups: Any, max_amplification: float) -> tuple[Moments, Mask]:
        plain, shift = self.sum_grams(groups), self.plain.shift
        rank_tolerance = self._compute_rank_tolerance(plain)
        gram = plain
        if self.basis is not None:
            gram = self.working.grams[groups].sum(axis=0)
            if self.working.response_low_bits is not None:
                gram[-1] = gram[:, -1] = gram[-1] + self.working.response_low_bits[0]
        factor, orthogonalizer, needs_refinement = rank.factor_gram(
            gram,
            self._to_original,
            rank_tolerance,
            max_amplification,
            self.working.diagonal_columns,
        )
        if self.basis is not None:
            # Only the first row depends on the shift, and the first pass gave it in full.
            first = int(self.intercept)
            basis, rest = self.basis[first:, first:], factor[first:, first:]
            rest[:] = blas.dtrsm(1.0, basis, rest, side=1)  # an inverse would lose digits
            if self.intercept and plain[0, 0]:
                factor[0] = plain[0] / np.sqrt(plain[0, 0])
        count = sum(self.counts[groups].tolist())
        log_weight = sum(self.plain.log_weights[groups].tolist())
        moments = Moments(
            count, log_weight, self.intercept, shift, factor, orthogonalizer, rank_tolerance
        )
        return moments, needs_refinement

    def _to_original(self, combinations: Floats) -> Floats:
        count = len(combinations)
        if self.basis is not None:
            return self.basis[:count, :count] @ combinations
        combinations[0] -= self.plain.shift[:count] @ combinations
        return combinations

    def _compute_rank_tolerance(self, gram: Floats) -> RankTolerance:
        norms = np.sqrt(np.abs(gram.diagonal()))
        rounding_error = (16 * EPSILON) * norms + (2 * EPSILON * norms[0]) * np.abs(
            self.plain.shift
        )
        if self.intercept:
            rounding_error[0] = 0.0
        # With no intercept nothing is centred, so an offset is part of a column's length.
        floor = norms * (self.tolerance if self.intercept else PRODUCT_TOLERANCE)
        floor[-1] = 0.0
        return RankTolerance(rounding_error, floor)


def compute_moments(
    rows: BlockReducer,
    intercept: bool,
    tolerance: Floats | float = PLAIN_TOLERANCE,
    sums: CrossProducts | None = None,
    names: Sequence[str] = (),
) -> Moments:
    """Return the moments of all the rows. `sums` are their cross-products, if already known.

    `names` label the columns in error messages.
    """
    run_pass = _build_pass(rows, intercept, None, 1)
    grouped = _wrap_sums(sums or run_pass(None), intercept, tolerance, names)
    return _refine_moments(grouped, run_pass)[1]


def compute_group_moments(
    rows: BlockReducer,
    intercept: bool,
    tolerance: Floats | float,
    get_groups: Callable[[Any], Ints] | None,
    group_count: int,
    refine: bool = True,
    names: Sequence[str] = (),
) -> GroupMoments:
    """Compute moments by group. `refine=False` makes one pass, with no refinement."""
    run_pass = _build_pass(rows, intercept, get_groups, group_count)
    grouped = _wrap_sums(run_pass(None), intercept, tolerance, names)
    return _refine_moments(grouped, run_pass)[0] if refine else grouped


type _Pass = Callable[[ChangeOfBasis | None], CrossProducts]


def _build_pass(
    rows: BlockReducer, intercept: bool, get_groups: Callable[[Any], Ints] | None, group_count: int
) -> _Pass:
    def summarize_block(change_of_basis: ChangeOfBasis | None, block: DesignBlock) -> CrossProducts:
        groups = get_groups(block) if get_groups else None
        return compute_cross_products(
            block, intercept, change_of_basis, groups, group_count, block.is_overwritable
        )

    return lambda change_of_basis: rows.reduce_blocks(
        partial(summarize_block, change_of_basis), CrossProducts.merge
    )


def _wrap_sums(
    plain: CrossProducts, intercept: bool, tolerance: Floats | float, names: Sequence[str]
) -> GroupMoments:
    _check_magnitudes(plain, names)
    return GroupMoments(intercept, tolerance, plain, plain)


def _check_magnitudes(sums: CrossProducts, names: Sequence[str]) -> None:
    """`names` are those of the last columns. The other columns are identified by their index."""
    squares = np.add.reduce(sums.grams.diagonal(0, 1, 2)).tolist()
    if math.isfinite(sum(squares)) and min(squares) >= _MIN_SUM_OF_SQUARES:
        return
    labels = [*map(str, range(len(squares) - len(names))), *map(repr, names)]
    if not math.isfinite(sum(squares)):
        raise HatmatrixError(
            f"The sum of squares of column {labels[np.argmax(squares)]} overflows float64. "
            "Rescale the column."
        )
    for label, square, magnitude in zip(labels, squares, np.abs(sums.shift).tolist(), strict=True):
        is_tiny = square < _MIN_SUM_OF_SQUARES and magnitude < _MIN_SUM_OF_SQUARES**0.45
        if is_tiny and square + magnitude > 0:
            raise HatmatrixError(
                f"The sum of squares of column {label} underflows float64. Rescale the column."
            )


def _refine_moments(grouped: GroupMoments, run_pass: _Pass) -> tuple[GroupMoments, Moments]:
    """Run refinement passes until no pivot needs one. Return the groups and their total."""
    plain, width = grouped.plain, len(grouped.plain.shift)
    is_small = width <= _MAX_SMALL_WIDTH and sum(plain.counts.tolist()) * width <= _MAX_SMALL_VALUES
    moments, needs_refinement = grouped._factor_groups(
        slice(None), _MAX_SMALL_AMPLIFICATION if is_small else MAX_ERROR_AMPLIFICATION
    )
    if not np.count_nonzero(needs_refinement):
        return grouped, moments
    is_replaced, use_double_double, basis = np.full(width, is_small), is_small, np.eye(width)
    basis[0] -= plain.shift
    for attempt in range(_MAX_PASSES):
        if attempt and not use_double_double and _has_cancellation(moments, is_replaced):
            use_double_double = True
        elif not needs_refinement.any():
            break
        is_replaced |= needs_refinement
        columns = np.flatnonzero(is_replaced)
        basis = basis.copy()
        basis[:, columns] = moments.orthogonalizer[:, columns]
        if not is_small:
            # Most dependencies involve a few columns, and the others need not be read.
            contributions, norms = _compute_contributions(moments, columns)
            basis[:, columns] *= contributions >= 1e-14 * norms
        basis[columns, columns] = 1.0
        working = run_pass(
            ChangeOfBasis(plain.shift, columns, basis[:, columns], use_double_double)
        )
        np.copyto(working.grams, plain.grams, where=~(is_replaced | is_replaced[:, None]))
        grouped = replace(grouped, working=working, basis=basis)
        moments, needs_refinement = grouped._factor_groups(
            slice(None), 20.0 if is_small else MAX_ERROR_AMPLIFICATION
        )
    return grouped, moments


def _compute_contributions(moments: Moments, columns: Ints | Mask) -> tuple[Floats, Floats]:
    """Return the norm of each term in the residuals of `columns`, and the norms of `columns`."""
    norms = np.linalg.norm(moments.compute_unshifted_factor(), axis=0)
    return np.abs(moments.orthogonalizer[:, columns]) * norms[:, None], norms[columns]


def _has_cancellation(moments: Moments, is_replaced: Mask) -> bool:
    """Whether forming a residual in float64 amplifies rounding errors beyond the limit."""
    pivots = moments.cholesky_factor.diagonal().copy()
    # Rounding errors in the response's residual act as independent noise, and average out.
    pivots[-1] *= 1e4
    contribution_sums = _compute_contributions(moments, is_replaced)[0].sum(axis=0)
    return bool(
        (
            (pivots[is_replaced] > 0)
            & (contribution_sums > MAX_ERROR_AMPLIFICATION * pivots[is_replaced])
        ).any()
    )
