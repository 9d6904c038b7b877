"""The active-set method on rows, for data too wide or too sparse to reduce to a Gram matrix.

Several penalties are solved on a small working set of columns. One pass over all columns then
checks their KKT conditions together, and selects the next working set.
"""

from collections.abc import Iterator
from typing import NamedTuple, Protocol

import numpy as np

from hatmatrix.core.types import Floats, Ints, Mask
from hatmatrix.runtime.threads import raise_if_cancelled
from hatmatrix.solvers.elastic_net.active_set import enlarge_square
from hatmatrix.solvers.elastic_net.block_descent import create_gram_solver
from hatmatrix.solvers.elastic_net.columns import RowData, StandardizedColumns
from hatmatrix.solvers.elastic_net.penalty import GroupPenalty, PathSegment, Penalty

# A column is a candidate if its gradient reaches this proportion of its threshold.
_SCREENING_RATIO = 0.85
_CANDIDATE_PROPORTION = 0.3


class ScreeningLimits(NamedTuple):
    """The first working set serves more penalties, because a small model changes slowly.

    New candidates are limited to `candidate_count` plus `_CANDIDATE_PROPORTION` of the support.
    """

    first_batch_length: int = 32
    batch_length: int = 16
    candidate_count: int = 250


DEFAULT_LIMITS = ScreeningLimits()


class Subproblem(Protocol):
    def solve_batch(
        self, requested: Mask, penalty: Penalty, accepted: int
    ) -> tuple[Ints, Floats, Floats]:
        """Solve at least the first step of `penalty`, on at least the `requested` columns.

        Return the columns, and a row of coefficients and of residuals for each step solved. The
        first `accepted` solutions of the previous call met the KKT conditions of all columns.
        """


class _WorkingSet:
    """Selected columns and their Gram matrix. A new column reuses the slot of an evicted one."""

    def __init__(self, data: RowData, penalty: Penalty, start: Floats) -> None:
        self.data, self.matrix, self.solver = data, data.matrix, create_gram_solver(penalty)
        self.solved_columns: Ints = np.arange(len(start))
        self.coefs = start[None]
        self.columns: Ints = np.zeros(0, np.intp)
        self.submatrix = self.matrix.take(self.columns)
        self.gram, self.buffer = np.zeros((0, 0)), np.zeros((0, len(data.response)))

    def solve_batch(
        self, requested: Mask, penalty: Penalty, accepted: int
    ) -> tuple[Ints, Floats, Floats]:
        start, data = np.zeros(len(requested)), self.data
        start[self.solved_columns] = self.coefs[min(accepted, len(self.coefs) - 1)]
        self.include_columns(requested, accepted > 0, penalty)
        columns, cross = self.columns.copy(), self.submatrix.transposed_dot(data.response)
        penalty, self.solved_columns = penalty.select_columns(columns), columns
        self.coefs = self.solver.solve(self.gram, cross, penalty, start[columns], data.tolerance)
        return columns, self.coefs, data.response - self.submatrix.dot(self.coefs)

    def include_columns(self, requested: Mask, evict: bool, penalty: Penalty) -> None:
        is_new, old_width = requested.copy(), len(self.columns)
        is_new[self.columns] = False
        new = np.flatnonzero(is_new)
        free = np.flatnonzero(~requested[self.columns])[: len(new) if evict else 0]
        if isinstance(penalty, GroupPenalty):  # a group is evicted whole or not at all
            codes = penalty.groups.codes[self.columns]
            free = free[~np.isin(codes[free], np.delete(codes, free))]
        if (width := old_width + len(new) - len(free)) > len(self.gram):
            self._reserve_capacity(width)
        slots = np.concatenate([free, np.arange(old_width, width)])
        self.columns = np.resize(self.columns, width)
        self.columns[slots], added = new, self.matrix.take(new)
        if self.matrix.is_dense:
            self.buffer[slots], scale = added.matrix.T, self.matrix.scale[self.columns]
            centered = self.buffer[:width].T, added.sqrt_weights, np.zeros(width)
            self.submatrix = StandardizedColumns(*centered, scale)
        else:
            self.submatrix = self.matrix.take(self.columns)
        products = added.compute_cross_products(self.submatrix)
        self.gram[slots, :width] = products
        self.gram[:width, slots] = products.T

    def _reserve_capacity(self, width: int) -> None:
        """Page faults are slow, so grow quickly towards the capacity of a saturated lasso."""
        row_count, old_width = len(self.matrix.sqrt_weights), len(self.columns)
        saturated = int((1 + _CANDIDATE_PROPORTION) * row_count) + DEFAULT_LIMITS.candidate_count
        capacity = min(8 * width, saturated if width <= saturated else width * 5 // 4)
        self.gram = enlarge_square(self.gram, old_width, min(capacity, len(self.matrix.scale)))
        if self.matrix.is_dense:
            old_buffer, self.buffer = self.buffer, np.empty((len(self.gram), row_count))
            self.buffer[:old_width] = old_buffer[:old_width]


def solve_by_working_sets(
    data: RowData, penalty: Penalty, start: Floats, max_support: int
) -> Iterator[PathSegment]:
    """Yield solutions at decreasing penalties, until more than `max_support` are non-zero."""
    subproblem = _WorkingSet(data, penalty, start)
    return solve_by_screening(data, penalty, start, subproblem, max_support, DEFAULT_LIMITS)


def solve_by_screening(
    data: RowData,
    penalty: Penalty,
    start: Floats,
    subproblem: Subproblem,
    max_support: float = np.inf,
    limits: ScreeningLimits = DEFAULT_LIMITS,
) -> Iterator[PathSegment]:
    """Alternate `subproblem` with checks of the KKT conditions of all columns."""
    is_free, is_null = (penalty.factors == 0) | (not penalty.l1.any()), not start.any()
    support, priority = (
        is_free | (start != 0),
        penalty.compute_priorities(data.null_gradient.copy()),
    )
    remaining, accepted = penalty, 1
    while len(remaining) and np.count_nonzero(support) <= max_support:
        raise_if_cancelled()
        length = limits.first_batch_length if is_null else limits.batch_length
        batch = remaining[:length] if len(remaining) > 1.3 * length else remaining
        requested = _select_candidates(priority, batch.l1[-1], support, limits.candidate_count)
        requested = penalty.compute_norms(requested.astype(float)) > 0
        columns, coefs, residuals = subproblem.solve_batch(requested, batch, accepted)
        batch = batch[: len(coefs)].select_columns(columns)
        gradients = data.matrix.transposed_dot(residuals)
        violations = batch.compute_violations(coefs, gradients[:, columns])
        gradients = penalty.compute_priorities(gradients)
        priority, gradients[:, columns] = gradients[-1].copy(), 0
        outside_violations = (gradients.max(axis=1) - batch.l1) * penalty.l1_factors.max()
        if accepted := int(np.argmax(np.append(outside_violations > data.tolerance, True))):
            violations = np.maximum(violations, outside_violations)
            yield PathSegment(columns, coefs[:accepted], violations[:accepted])
        remaining, last = remaining[accepted:], min(accepted, len(coefs) - 1)
        support, is_null = is_free.copy(), not coefs[last].any()
        support[columns] |= coefs[last:].any(axis=0)
        # Columns that violated the KKT conditions get the highest priority.
        priority += (gradients[last] > batch.l1[last]) * (priority.max() + penalty.l1[0])


def _select_candidates(priority: Floats, l1: float, support: Mask, count: int) -> Mask:
    """Return `support` and the columns of highest priority among those that may enter by `l1`."""
    candidates = np.flatnonzero((priority > _SCREENING_RATIO * l1) & ~support)
    limit = count + int(_CANDIDATE_PROPORTION * np.count_nonzero(support))
    if len(candidates) > limit:
        candidates = candidates[np.argpartition(-priority[candidates], limit)[:limit]]
    requested = support.copy()
    requested[candidates] = True
    return requested
