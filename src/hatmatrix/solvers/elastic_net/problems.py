"""Standardised elastic-net problems, from cross-products (tall data) or rows (wide or sparse)."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np

from hatmatrix.core.cross_products import CrossProducts
from hatmatrix.core.folds import FoldSplits
from hatmatrix.core.types import Floats, Ints, Mask
from hatmatrix.errors import HatmatrixError
from hatmatrix.solvers.elastic_net.block_descent import create_gram_solver
from hatmatrix.solvers.elastic_net.columns import (
    RowData,
    StandardizedColumns,
    compute_column_moments,
    compute_moments_from_gram,
    is_constant,
)
from hatmatrix.solvers.elastic_net.coordinate_descent import solve_by_coordinate_descent
from hatmatrix.solvers.elastic_net.groups import ColumnGroups, compute_whitening
from hatmatrix.solvers.elastic_net.newton_cg import solve_by_newton_cg
from hatmatrix.solvers.elastic_net.penalty import GroupPenalty, PathSegment, Penalty
from hatmatrix.solvers.elastic_net.working_set import solve_by_working_sets

#: The mean loss on held-out rows, given some columns, rows of their slopes, and the intercepts of
#: a `PathSegment`.
type HeldOutError = Callable[[Ints, Floats, Any], Floats]

# Limits on the coefficients and multiplications of one segment, so that Ctrl-C is prompt.
_MAX_SEGMENT_VALUES, _MAX_SEGMENT_WORK = 100_000, 25_000_000
_FACTOR_WIDTH, _MAX_FACTOR_WIDTH = 1000, 4000
_MAX_GROUPED_WIDTH = 8000
_MIN_THREADED_COEFFICIENTS = 12_000  # coefficients along all the paths of one fold


class PenaltyStructure(NamedTuple):
    factors: Floats
    intercept: bool
    groups: ColumnGroups | None = None


class SolutionSummary(NamedTuple):
    """The intercept of the centred columns, and three weighted means over the rows."""

    intercept: float
    deviance: float
    pearson: float
    null_deviance: float


class Problem(ABC):
    """`lambda_max` is the smallest lasso penalty at which all penalised coefficients are 0.

    A constant column has an infinite `scale`, so it standardises to zeros and never enters. With
    groups, `solve` works on the standardised columns times `whitening`.
    """

    lambda_max: float
    whitening: Any = None
    #: Whether an unpenalised fit has been found to have no finite solution.
    is_separated = False

    def __init__(self, mean: Floats, sd: Floats, structure: PenaltyStructure) -> None:
        """`mean` and `sd` cover the columns and then the response."""
        (factors, intercept, groups), constant = structure, is_constant(mean, sd)
        sd = np.where(constant, np.inf, sd)
        if not intercept:
            # The first constant column then is the user's own intercept, which is never penalised.
            is_intercept = constant & (mean != 0)
            is_intercept[:-1] &= np.cumsum(is_intercept[:-1]) == 1
            sd = np.where(is_intercept, np.abs(mean), sd)
            sd[-1] = sd[-1] if constant[-1] else np.hypot(sd[-1], mean[-1])
            is_free = (
                groups.membership.sum_by_group(1.0 * is_intercept[:-1])
                if groups
                else is_intercept[:-1]
            )
            factors, mean = np.where(is_free, 0.0, factors), np.zeros(len(mean))
        self.centre, self.mean_y = mean[:-1], float(mean[-1])
        self.scale, self.scale_y, self.factors = sd[:-1], float(sd[-1]), factors
        self.penalty = Penalty(factors, np.zeros(0), np.zeros(0))

    def set_lambda_max(self, negative_gradient: Floats, minimum: float, default: float) -> None:
        """Below `minimum` the residual is 0, so the scale is arbitrary and `default` is used."""
        self.lambda_max = float(self.penalty.compute_priorities(negative_gradient.copy()).max())
        if self.lambda_max < minimum:
            self.lambda_max = default if np.isfinite(default) else 1.0

    def set_groups(self, groups: ColumnGroups, compute_grams: Callable[[Ints], Floats]) -> None:
        self.whitening, index = compute_whitening(groups, compute_grams), groups.membership
        ranks = index.sum_by_group(1.0 * (abs(self.whitening).sum(axis=0) > 0))
        self.penalty = GroupPenalty(self.factors, np.zeros(0), np.zeros(0), index, np.sqrt(ranks))

    def whiten_columns(
        self, data: StandardizedColumns, structure: PenaltyStructure
    ) -> StandardizedColumns:
        if structure.groups is None:
            return data
        self.set_groups(structure.groups, data.compute_grams)
        return data.transform_columns(self.whitening)

    @staticmethod
    def compute_null_gradient(data: StandardizedColumns, residual: Floats) -> Floats:
        """Z'r. The largest entries are recomputed from centred columns, for full precision."""
        magnitudes = np.abs(gradient := data.transposed_dot(residual))
        largest = np.flatnonzero(magnitudes > 0.999 * magnitudes.max())[:99]
        gradient[largest] = data.take(largest).transposed_dot(residual)
        return gradient

    @abstractmethod
    def solve(self, penalty: Penalty, tolerance: float) -> Iterator[PathSegment]:
        """Yield the standardised solutions for the steps of `penalty`, in order."""

    @abstractmethod
    def summarize_solution(self, coef: Floats) -> SolutionSummary:
        """`coef` is in the data's units, and starts with the intercept or 0."""

    def _summarize_error(self, error: float) -> SolutionSummary:
        null_error = self.scale_y**2 if self.scale_y < np.inf else 0.0
        return SolutionSummary(self.mean_y, error, error, null_error)


class GramProblem(Problem):
    def __init__(self, sums: Floats, shift: Floats, structure: PenaltyStructure) -> None:
        """`sums` are the cross-products of [1 X y] minus `shift`."""
        self.sums, self.offset = sums, sums[0, 1:] / sums[0, 0]
        mean, sd = compute_moments_from_gram(sums, shift)
        super().__init__(mean, sd, structure)
        products = np.outer(-self.offset, sums[0, 1:])
        products += sums[1:, 1:]
        if not structure.intercept:
            products, self.offset = products + sums[0, 0] * np.outer(mean, mean), -shift[1:]
        unit = 1 / self.scale / np.sqrt(sums[0, 0])
        self.gram = products[:-1, :-1] * unit
        self.gram *= unit[:, None]
        self.cross = negative_gradient = (
            products[-1, :-1] / self.scale * (np.isfinite(self.scale_y) / sums[0, 0])
        )
        if structure.groups:
            self.set_groups(structure.groups, lambda i: self.gram[i[:, :, None], i[:, None]])
            self.gram = self.whitening.T @ np.ascontiguousarray((self.whitening.T @ self.gram).T)
            self.cross = negative_gradient = self.cross @ self.whitening
        if len(free := np.flatnonzero(self.factors == 0)):
            negative_gradient = (
                negative_gradient
                - np.linalg.lstsq(self.gram[np.ix_(free, free)], negative_gradient[free])[0]
                @ self.gram[free]
            )
        self.set_lambda_max(negative_gradient, 1e-12 * self.scale_y, self.scale_y)

    def solve(self, penalty: Penalty, tolerance: float) -> Iterator[PathSegment]:
        width, is_new = len(self.cross), penalty.find_path_starts()
        step = max(min(_MAX_SEGMENT_VALUES // width, _MAX_SEGMENT_WORK // width**2), 2)
        for begin in range(0, len(penalty), step):
            if is_new[begin]:
                solver, coef = create_gram_solver(penalty), np.zeros(width)
            batch = penalty[begin : begin + step]
            coefs = solver.solve(self.gram, self.cross, batch, coef, tolerance)
            negative_gradients = self.cross - coefs @ self.gram
            yield PathSegment(
                np.arange(width), coefs, batch.compute_violations(coefs, negative_gradients)
            )
            coef = coefs[-1]

    def summarize_solution(self, coef: Floats) -> SolutionSummary:
        errors = self.build_error_function(self.sums)(
            np.arange(len(coef) - 1), coef[None, 1:], None
        )
        return self._summarize_error(float(errors[0]))

    def build_error_function(self, sums: Floats) -> HeldOutError:
        """Build the error function of the rows whose shifted cross-products are `sums`."""

        def compute_error(columns: Ints, slopes: Floats, intercepts: None) -> Floats:
            """A residual is a combination of [1 X y]."""
            combinations = np.empty((len(slopes), len(sums)))
            combinations[:, 0], combinations[:, 1:-1] = (
                self.offset[-1] - slopes @ self.offset[:-1],
                slopes,
            )
            combinations[:, -1] = -1
            return np.maximum(
                np.einsum("ij,ij->i", combinations @ sums, combinations) / sums[0, 0], 0
            )

        return compute_error


class RowProblem(Problem):
    def __init__(
        self, matrix: Any, y: Floats, weights: Floats, structure: PenaltyStructure
    ) -> None:
        normalized_weights = weights / weights.sum()
        mean, sd = np.hstack(
            [
                compute_column_moments(matrix, normalized_weights),
                compute_column_moments(y[:, None], normalized_weights),
            ]
        )
        super().__init__(mean, sd, structure)
        self.columns = StandardizedColumns(
            matrix, np.sqrt(normalized_weights), self.centre, self.scale
        )
        self.data = self.whiten_columns(self.columns, structure)
        residual = (y - self.mean_y) * self.data.sqrt_weights * np.isfinite(self.scale_y)
        self.response = residual
        if len(free := np.flatnonzero(self.factors == 0)):
            check_unpenalized_count(free, int(np.count_nonzero(weights)))
            part = self.data.take(free)
            unpenalised: Any = np.linalg.lstsq(
                part.compute_cross_products(part), part.transposed_dot(residual)
            )[0]
            residual = residual - part.dot(unpenalised)
        self.null_gradient = self.compute_null_gradient(self.data, residual)
        self.set_lambda_max(self.null_gradient, 1e-12 * self.scale_y, self.scale_y)

    def solve(self, penalty: Penalty, tolerance: float) -> Iterator[PathSegment]:
        data = RowData(self.data, self.response, self.null_gradient, self.lambda_max, tolerance)
        for path in penalty.split_paths():
            yield from solve_row_path(data, path, np.zeros(len(self.scale)))

    def summarize_solution(self, coef: Floats) -> SolutionSummary:
        support = np.flatnonzero(slopes := coef[1:])
        residual = self.response - self.columns.take(support).dot(
            slopes[support] * self.scale[support]
        )
        return self._summarize_error(float(residual @ residual))


def check_unpenalized_count(columns: Ints, row_count: int) -> None:
    if len(columns) >= row_count:
        raise HatmatrixError(
            f"There are {len(columns):,} unpenalised columns but only {row_count:,} rows. "
            "Penalise more columns."
        )


def compute_max_support(data: StandardizedColumns, penalty: Penalty) -> int:
    """Return the number of nonzero coefficients up to which a Gram matrix is used."""
    if isinstance(penalty, GroupPenalty):
        return _MAX_GROUPED_WIDTH
    # On dense data, a Cholesky factor is the fastest method up to twice as many columns as rows.
    return max(_FACTOR_WIDTH, min(2 * len(data.sqrt_weights), _MAX_FACTOR_WIDTH) * data.is_dense)


def solve_row_path(data: RowData, penalty: Penalty, coef: Floats) -> Iterator[PathSegment]:
    """Solve one path. Each method continues from the step at which the previous one stops."""
    max_support, width = compute_max_support(data.matrix, penalty), len(coef)
    methods: list[Callable[[RowData, Penalty, Floats], Iterator[PathSegment]]]
    methods = [partial(solve_by_working_sets, max_support=max_support)]
    if not isinstance(penalty, GroupPenalty):
        methods = [solve_by_coordinate_descent] * (not data.matrix.is_dense) + [
            *methods,
            solve_by_newton_cg,
        ]
    for method in methods:
        for segment in method(data, penalty, coef) if len(penalty) else ():
            yield segment
            penalty, coef = penalty[len(segment.coefs) :], np.zeros(width)
            coef[segment.columns] = segment.coefs[-1]
    if len(penalty):
        raise HatmatrixError(
            f"With groups, at most {max_support:,} coefficients can be nonzero. Use a larger mix "
            "or larger penalties."
        )


class Splits(Protocol):
    """The whole problem, and those that leave out one fold each."""

    @property
    def group_weights(self) -> Floats: ...

    @property
    def fold_weights(self) -> Floats: ...

    def is_small(self, penalty_count: int) -> bool:
        """Whether the interpreter's overhead dominates a fold, so that threads would not help."""

    def build_full_problem(self) -> Problem: ...

    def build_fold_problem(self, fold: int) -> tuple[Problem, HeldOutError]: ...


@dataclass(frozen=True)
class GramSplits:
    sums: CrossProducts
    structure: PenaltyStructure
    fold_splits: FoldSplits

    @property
    def group_weights(self) -> Floats:
        return self.sums.grams[:, 0, 0]

    @property
    def fold_weights(self) -> Floats:
        return self.fold_splits.sum_test_weights(self.group_weights)

    def is_small(self, penalty_count: int) -> bool:
        return penalty_count * len(self.structure.factors) < _MIN_THREADED_COEFFICIENTS

    def _create_problem(self, groups: Mask) -> GramProblem:
        grams = self.sums.grams
        total = groups @ grams.reshape(len(grams), -1)
        return GramProblem(total.reshape(grams[0].shape), self.sums.shift, self.structure)

    def build_full_problem(self) -> Problem:
        return self._create_problem(np.ones(len(self.sums.grams), dtype=bool))

    def build_fold_problem(self, fold: int) -> tuple[Problem, HeldOutError]:
        grams = self.sums.grams
        training, test = self.fold_splits.select_groups(fold, len(grams))
        problem = self._create_problem(training)
        test_gram = grams[fold] if self.fold_splits.is_partition else grams[test].sum(axis=0)
        return problem, problem.build_error_function(test_gram)


@dataclass(frozen=True)
class RowSplits:
    """A fold is left out by giving its rows weight 0, so the matrix is never copied."""

    matrix: Any
    y: Floats
    weights: Floats
    folds: Ints
    structure: PenaltyStructure
    fold_splits: FoldSplits

    @property
    def group_weights(self) -> Floats:
        return np.bincount(self.folds, self.weights)

    @property
    def fold_weights(self) -> Floats:
        return self.fold_splits.sum_test_weights(self.group_weights)

    def is_small(self, penalty_count: int) -> bool:
        return False

    def build_full_problem(self) -> Problem:
        return RowProblem(self.matrix, self.y, self.weights, self.structure)

    def build_fold_problem(self, fold: int) -> tuple[Problem, HeldOutError]:
        training, test = self.fold_splits.select_groups(fold, len(self.group_weights))
        rows, weights = np.flatnonzero(test[self.folds]), self.weights * training[self.folds]
        problem = RowProblem(self.matrix, self.y, weights, self.structure)
        sqrt_weights = np.sqrt(self.weights[rows] / self.weights[rows].sum())
        held_out = StandardizedColumns(
            self.matrix[rows], sqrt_weights, problem.centre, np.ones(len(problem.scale))
        )
        target = (self.y[rows] - problem.mean_y) * sqrt_weights

        def compute_error(columns: Ints, slopes: Floats, intercepts: None) -> Floats:
            return ((target - held_out.take(columns).dot(slopes)) ** 2).sum(axis=1)

        return problem, compute_error
