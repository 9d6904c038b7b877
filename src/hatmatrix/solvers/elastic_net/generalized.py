"""Penalised generalised linear models. Each solution minimises

deviance / 2n + penalty * sum_j factor_j (mix |b_j| + (1 - mix) b_j^2 / 2).
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import special

from hatmatrix.core.types import Floats, Ints, Mask
from hatmatrix.families.exponential import Binomial
from hatmatrix.families.family import Family
from hatmatrix.solvers.elastic_net.columns import (
    RowData,
    StandardizedColumns,
    compute_column_moments,
)
from hatmatrix.solvers.elastic_net.penalty import KKT_TOLERANCE, PathSegment, Penalty
from hatmatrix.solvers.elastic_net.problems import (
    HeldOutError,
    PenaltyStructure,
    Problem,
    RowSplits,
    SolutionSummary,
    check_unpenalized_count,
)
from hatmatrix.solvers.elastic_net.proximal_newton import (
    Iterate,
    ProximalNewton,
    Response,
    compute_extrapolation_weights,
)
from hatmatrix.solvers.elastic_net.working_set import (
    DEFAULT_LIMITS,
    ScreeningLimits,
    solve_by_screening,
)

_HISTORY_LENGTH = 4
_MAX_SCREENED_PROPORTION = 0.8  # above this, copying each new working set costs more than it saves
_MAX_BATCH_VALUES = 4_000_000  # rows times penalties that await one KKT check
_MIN_LARGE_VALUES, _MIN_THREADED_VALUES = 100_000, 200_000
# A pass over many rows is bound by memory bandwidth, so a narrow working set pays for its copies.
_TALL_LIMITS, _MIN_TALL_VALUES = ScreeningLimits(10, 10, 32), 1_000_000
_MIN_PROBABILITY = 1e-5  # bounds the held-out deviance of one row, as in glmnet


class GeneralizedProblem(Problem):
    """`null` is the solution at `lambda_max`, where only unpenalised columns are nonzero."""

    null: Iterate

    def __init__(self, matrix: Any, response: Response, structure: PenaltyStructure) -> None:
        ones = np.ones(len(response.y))
        proportions = (ones if response.weights is None else response.weights) / len(ones)
        mean, sd = compute_column_moments(matrix, proportions)
        super().__init__(np.append(mean, 0.0), np.append(sd, 1.0), structure)
        self.response, self.intercept = response, structure.intercept
        weighted = StandardizedColumns(matrix, np.sqrt(proportions), self.centre, self.scale)
        self.columns = replace(weighted, sqrt_weights=ones)
        self.data = replace(self.whiten_columns(weighted, structure), sqrt_weights=ones)
        self._fit_null_model(proportions)

    def _fit_null_model(self, proportions: Floats) -> None:
        """Fit the intercept, and then the unpenalised columns with it."""
        (family, y, _, offset), free = self.response, np.flatnonzero(self.factors == 0)
        check_unpenalized_count(free, len(y))
        with np.errstate(all="ignore"):
            mean = np.array([proportions @ y if np.ptp(y) else y[0]])
            if not np.isfinite(family.link.apply(mean)):  # a fold with one class, or only zeros
                mean = family.distribution.compute_initial_mean(mean, 1, 1)
        start = family.link.apply(mean)
        score = family.compute_derivatives(y, np.repeat(start, len(y))).score
        score_scale = float(np.sqrt(proportions @ score**2)) or 1.0
        if offset is not None:  # exact for a log link, and feasible for the power links
            is_log = family.link.name in ("log", "logit")
            start = start - (special.logsumexp(offset, b=proportions) if is_log else offset.min())
        penalty = self.penalty.with_steps(np.zeros(1), np.zeros(1))

        def fit_columns(columns: Ints, intercept: Floats) -> ProximalNewton:
            solver = ProximalNewton(self.data.take(columns), self.response, self.intercept)
            coefficients = np.append(intercept * self.intercept, np.zeros(len(columns)))
            self.null = solver.minimize_objective(
                penalty.select_columns(columns), 1e-11 * score_scale, coefficients
            )
            return solver

        fit_columns(free[:0], start)
        self.null_deviance = self.null.deviance / len(y)
        if len(free):
            self.is_separated = fit_columns(free, self.null.coefficients).is_diverging(self.null)
        self.null_gradient = self.compute_null_gradient(self.data, self.null.score / len(y))
        self.set_lambda_max(self.null_gradient, 1e-9 * score_scale, score_scale)

    def solve(self, penalty: Penalty, tolerance: float) -> Iterator[PathSegment]:
        row_count, width = len(self.response.y), len(self.scale)
        is_tall = self.data.is_dense and row_count > max(10 * width, _MIN_TALL_VALUES / width)
        limits = _TALL_LIMITS if is_tall else DEFAULT_LIMITS
        for path in penalty.split_paths():
            if not path.l1.any() and self.data.is_dense and width > row_count:
                yield from self._solve_wide_ridge(path, tolerance)
                continue
            subproblem = _Subproblem(self, self.data, tolerance, path)
            relaxed = subproblem.relaxed_tolerance
            data = RowData(self.data, self.response.y, self.null_gradient, self.lambda_max, relaxed)
            for segment in solve_by_screening(
                data, path, np.zeros(width), subproblem, limits=limits
            ):
                yield segment._replace(intercepts=subproblem.intercepts[: len(segment.coefs)])

    def summarize_solution(self, coef: Floats) -> SolutionSummary:
        (family, y, weights, offset), support = self.response, np.flatnonzero(slopes := coef[1:])
        intercept = float(coef[0] + slopes @ self.centre)
        eta = intercept + self.columns.take(support).dot(slopes[support] * self.scale[support])
        deviance, score, weight, _ = family.compute_derivatives(
            y, eta if offset is None else eta + offset
        )
        means = np.average([deviance, score**2 / weight], axis=1, weights=weights)
        return SolutionSummary(intercept, *np.maximum([*means, self.null_deviance], 0).tolist())

    def _solve_wide_ridge(self, penalty: Penalty, tolerance: float) -> Iterator[PathSegment]:
        """The solutions lie in the row space, so solve for its coordinates, which are fewer."""
        columns, is_free = np.arange(len(self.scale)), self.factors == 0
        roots = np.sqrt(np.where(is_free, np.inf, self.factors))
        scaled = self.data.take(columns).matrix
        free = scaled[:, is_free] / self.data.scale[is_free]
        scaled /= self.data.scale * roots
        squares, vectors = np.linalg.eigh(scaled @ scaled.T)
        is_kept = squares > 1e-13 * squares[-1]
        values, vectors = np.sqrt(squares[is_kept]), vectors[:, is_kept]
        matrix, first = np.column_stack([free, vectors * values]), free.shape[1]
        width = matrix.shape[1]
        data = StandardizedColumns(matrix, self.data.sqrt_weights, np.zeros(width), np.ones(width))
        remaining = Penalty(1.0 * (np.arange(width) >= first), penalty.l1, penalty.l2)
        subproblem, count = _Subproblem(self, data, tolerance / 4, remaining), 1
        while len(remaining):
            _, reduced, residuals = subproblem.solve_batch(
                np.ones(width, bool), remaining[:8], count
            )
            coefs, count = reduced[:, first:] / values @ vectors.T @ scaled / roots, len(reduced)
            coefs[:, is_free] = reduced[:, :first]
            violations = penalty[:count].compute_violations(
                coefs, self.data.transposed_dot(residuals)
            )
            yield PathSegment(columns, coefs, violations, subproblem.intercepts)
            remaining, penalty = remaining[count:], penalty[count:]


class _Subproblem:
    """Solves batches of penalties on the candidate columns, and keeps the latest solutions."""

    def __init__(
        self,
        problem: GeneralizedProblem,
        data: StandardizedColumns,
        tolerance: float,
        path: Penalty,
    ) -> None:
        self.problem, self.data, self.tolerance = problem, data, tolerance
        self.columns = np.flatnonzero(path.factors == 0)
        self.solver: ProximalNewton | None = None
        self.last_step = path.l1[-1] + path.l2[-1]
        #: (penalty, solution) pairs. The last `len(intercepts)` of them await the KKT check.
        self.history, self.intercepts = [(0.0, problem.null)], np.zeros(0)
        # Convergence is linear, so a large problem stops earlier on all but the last penalty.
        ratio = 1000 if len(data.scale) * len(problem.response.y) > _MIN_LARGE_VALUES else 5
        limit = min(KKT_TOLERANCE / 2 * problem.lambda_max, self.last_step / 100)
        self.relaxed_tolerance = max(tolerance, min(ratio * tolerance, limit))

    def solve_batch(
        self, requested: Mask, penalty: Penalty, accepted: int
    ) -> tuple[Ints, Floats, Floats]:
        """The first `accepted` solutions of the previous batch passed the KKT check."""
        if (rejected := len(self.intercepts) - accepted) > 1:
            del self.history[1 - rejected :]  # the first rejected solution is a good start
        del self.history[:-_HISTORY_LENGTH]
        solver, row_count = self._select_columns(requested, accepted), len(self.problem.response.y)
        count = max(_MAX_BATCH_VALUES // row_count, 1) if accepted else 2
        penalty, points = penalty[:count].select_columns(self.columns), []
        for step, size in enumerate((penalty.l1 + penalty.l2).tolist()):
            current = penalty[step : step + 1]
            tolerance = self.tolerance if size == self.last_step else self.relaxed_tolerance
            sizes, history = zip(*self.history[-_HISTORY_LENGTH:], strict=True)
            weights = compute_extrapolation_weights(sizes, size)
            start = solver.predict_solution(current, tolerance, history, weights)
            points.append(solver.minimize_objective(current, tolerance, start, history[-1]))
            if sizes[-1] == size:
                self.history.pop()
            self.history.append((size, points[-1]))
            if size == 0:
                self.problem.is_separated |= solver.is_diverging(points[-1])
        coefficients = np.array([point.coefficients for point in points])
        self.intercepts, scores = coefficients[:, 0], np.array([point.score for point in points])
        scores /= row_count
        return self.columns, coefficients[:, 1:], scores

    def _select_columns(self, requested: Mask, accepted: int) -> ProximalNewton:
        """Return a solver for the `requested` columns, and express `history` in them."""
        for _, point in self.history:
            requested[self.columns[point.coefficients[1:] != 0]] = True
        requested[self.columns] |= not accepted
        if requested.mean() > _MAX_SCREENED_PROPORTION:
            requested[:] = True
        columns, problem = np.flatnonzero(requested), self.problem
        if (
            self.solver
            and np.isin(columns, self.columns).all()
            and len(self.columns) < 1.2 * len(columns)
        ):
            return self.solver
        self.solver = solver = ProximalNewton(
            self.data.take(columns), problem.response, problem.intercept
        )

        def convert_point(point: Iterate) -> Iterate:
            slopes = np.zeros(len(requested))
            slopes[self.columns] = point.coefficients[1:]
            coefficients = np.append(point.coefficients[0], slopes[columns])
            gradient = solver.compute_gradient(solver.data, point.score)
            return point._replace(coefficients=coefficients, gradient=gradient)

        self.history = [(size, convert_point(point)) for size, point in self.history]
        self.columns = columns
        return solver


@dataclass(frozen=True)
class GeneralizedSplits(RowSplits):
    """Each fold copies its training rows, since a mean may be infeasible in the other rows."""

    family: Family
    offset: Floats | None

    def _select_rows(self, rows: Ints | slice) -> tuple[Any, Response]:
        weights = self.weights[rows]
        response = Response(
            self.family,
            self.y[rows],
            weights / weights.mean() if np.ptp(weights) else None,
            None if self.offset is None else self.offset[rows],
        )
        if isinstance(rows, slice):
            return self.matrix, response
        is_column_major = isinstance(self.matrix, np.ndarray) and self.matrix.flags.f_contiguous
        return self.matrix.T.take(rows, axis=1).T if is_column_major else self.matrix[
            rows
        ], response

    def is_small(self, penalty_count: int) -> bool:
        return self.matrix.size < _MIN_THREADED_VALUES

    def build_full_problem(self) -> GeneralizedProblem:
        return GeneralizedProblem(*self._select_rows(slice(None)), self.structure)

    def build_fold_problem(self, fold: int) -> tuple[Problem, HeldOutError]:
        training, test = self.fold_splits.select_groups(fold, len(self.group_weights))
        rows = self._select_rows(np.flatnonzero(training[self.folds]))
        problem = GeneralizedProblem(*rows, self.structure)
        matrix, (_, y, weights, offset) = self._select_rows(np.flatnonzero(test[self.folds]))
        held_out = StandardizedColumns(
            matrix, np.ones(len(y)), problem.centre, np.ones(matrix.shape[1])
        )
        distribution, link = self.family.distribution, self.family.link

        @np.errstate(all="ignore")
        def compute_error(columns: Ints, slopes: Floats, intercepts: Floats | float) -> Floats:
            """The mean deviance, which is infinite if a mean is infeasible."""
            eta = held_out.take(columns).dot(slopes) + np.reshape(intercepts, (-1, 1))
            mean = link.invert(eta if offset is None else eta + offset)
            if isinstance(distribution, Binomial):
                mean = np.clip(mean, _MIN_PROBABILITY, 1 - _MIN_PROBABILITY)
            deviance = distribution.compute_deviance(y, distribution.mask_infeasible(mean))
            errors = np.average(deviance, axis=1, weights=weights)
            return np.where(np.isnan(errors), np.inf, np.maximum(errors, 0))

        return problem, compute_error
