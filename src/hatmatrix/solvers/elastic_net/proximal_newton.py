"""The penalised solver for IRLS: each quadratic model is an elastic-net problem.

A pass costs far less than a Hessian, so one Hessian serves several iterations and penalties. Every
solution is verified with its exact gradient. Coefficients and gradients start with the intercept.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from hatmatrix.core.types import Floats, Ints
from hatmatrix.families.exponential import Binomial
from hatmatrix.families.family import Family
from hatmatrix.families.loss import LossDerivatives
from hatmatrix.runtime.threads import map_on_threads, raise_if_cancelled
from hatmatrix.solvers.elastic_net.active_set import ActiveSet
from hatmatrix.solvers.elastic_net.block_descent import BlockDescent, create_gram_solver
from hatmatrix.solvers.elastic_net.columns import RowData, StandardizedColumns
from hatmatrix.solvers.elastic_net.logistic_pass import run_logistic_pass
from hatmatrix.solvers.elastic_net.penalty import GroupPenalty, Penalty
from hatmatrix.solvers.elastic_net.problems import compute_max_support, solve_row_path
from hatmatrix.solvers.irls import (
    Observations,
    PassTotals,
    QuadraticSolution,
    WeightedPass,
    fit_irls,
)

# The Hessian also covers the likeliest entrants: a count, plus a proportion of the support.
_SPARE_COUNT, _SPARE_PROPORTION = 24, 0.2
_MAX_CONTRACTION = 0.5  # an iteration that reduces the KKT violation less gets a new Hessian
# A Hessian costs a count of passes, plus one pass for each so many columns.
_HESSIAN_PASS_COUNT, _HESSIAN_WIDTH_PER_PASS = 6, 40
_MIN_UPDATED_VALUES = 10_000  # below this, a new Hessian costs no more than a BFGS update
_MAX_SPARSE_GRAM_WIDTH = 250
_VALUES_PER_PART, _MAX_PART_COUNT = 1_500_000, 2  # of a logistic pass, for the thread pool
_BLOCK_ROWS = 25_000  # shorter blocks make the threads of the folds contend for the GIL


class Response(NamedTuple):
    """`weights` average 1, and are None if they are all equal."""

    family: Family
    y: Floats
    weights: Floats | None
    offset: Floats | None

    def is_binary_logistic(self) -> bool:
        family, y = self.family, self.y
        is_binary = isinstance(family.distribution, Binomial) and not y @ (1 - y)
        return is_binary and family.is_canonical

    def select_rows(self, rows: slice) -> Response:
        family, y, weights, offset = self
        return Response(
            family, y[rows], *(None if part is None else part[rows] for part in (weights, offset))
        )


class Iterate(NamedTuple):
    """The loss at `coefficients`. `gradient` is the negative gradient of half the mean deviance."""

    coefficients: Floats
    gradient: Floats
    deviance: float
    eta: Floats
    score: Floats
    weight: Floats


@dataclass(slots=True)
class _Hessian:
    """The Gram matrix of `columns` about their `means`, under IRLS weights that sum to 1."""

    columns: Ints
    is_omitted: Any
    means: Floats
    gram: Floats
    penalty: Penalty
    solver: ActiveSet | BlockDescent
    weight_ratio: float
    spare_passes: float
    previous: Iterate  # the origin of the next secant


class ProximalNewton:
    """`data` has unit weights and comes from `take`. The solver is also the loop's row source."""

    def __init__(self, data: StandardizedColumns, response: Response, intercept: bool) -> None:
        self.data, self.response, self.intercept = data, response, intercept
        self.row_count = len(response.y)
        self.hessian: _Hessian | None = None
        self.is_small = self.row_count * len(data.scale) < _MIN_UPDATED_VALUES
        self.is_logistic = data.is_dense and response.is_binary_logistic()
        # A block stays in cache between the products for eta and for the gradient.
        self.blocks = [(data, response)]
        if data.is_dense and self.row_count > _BLOCK_ROWS:
            height = -(-self.row_count // -(-self.row_count // _BLOCK_ROWS))
            self.blocks = [
                (block, response.select_rows(slice(index * height, (index + 1) * height)))
                for index, block in enumerate(data.split_rows(height))
            ]

    def reduce_blocks[S](self, summarize: Callable[[Any], S], merge: Callable[[S, S], S]) -> Any:
        if self.is_logistic:
            return self._sum_logistic_pass()
        return functools.reduce(merge, map(summarize, self.blocks))

    def _sum_logistic_pass(self) -> PassTotals[Any]:
        """Return the totals of the latest `create_pass`, from one fused kernel."""
        data, (_, y, weights, offset) = self.data, self.response
        eta, score, weight = by_row = np.empty((3, len(y)))
        eta[:] = self.coefficients[0] if offset is None else self.coefficients[0] + offset
        columns, y = np.ascontiguousarray(data.matrix.T), np.require(y, float, ["C", "W"])
        weights = np.empty(0) if weights is None else weights
        arguments = columns, self.coefficients[1:] / data.scale, y, weights, by_row
        # The parts depend on the size alone, so the thread count does not change the sums.
        part_count = min(max(columns.size // _VALUES_PER_PART, 1), _MAX_PART_COUNT)
        part_products = np.zeros((part_count, len(columns)))

        def sum_part(part: int) -> float:
            begin, end = part * len(y) // part_count, (part + 1) * len(y) // part_count
            return run_logistic_pass(*arguments, part_products[part], begin, end)

        deviance = sum(map_on_threads(sum_part, range(part_count)))
        products = part_products.sum(axis=0)
        gradient = np.append(score.sum() * self.intercept, products / data.scale) / len(y)
        magnitude = float(np.einsum("i,i,i", weight, eta, eta))
        return PassTotals(deviance, magnitude, [(gradient, eta, score, weight)])

    def minimize_objective(
        self, penalty: Penalty, tolerance: float, start: Floats, previous: Iterate | None = None
    ) -> Iterate:
        """Solve the one step of `penalty`. `previous` is the fallback if `start` is worse."""
        self.penalty, self.tolerance, self.iteration, self.violation = penalty, tolerance, 0, np.inf
        options: dict[str, Any] = {}
        if previous is not None:
            objective = previous.deviance + self.compute_penalty(previous.coefficients)
            options = {"fallback": previous.coefficients, "fallback_objective": objective}
        fit_irls(self, self.response.family, self, start, max_iterations=300, **options)
        return self.point

    def predict_solution(
        self, penalty: Penalty, tolerance: float, history: Sequence[Iterate], weights: Floats
    ) -> Floats:
        """Extrapolate the coefficients and gradients of `history`, and take a step from there.

        The step finds the columns that enter or leave, which extrapolation alone would miss.
        """
        self.penalty, self.tolerance, last = penalty, tolerance, history[-1]
        coefficients = weights @ np.array([point.coefficients for point in history])
        gradient = weights @ np.array([point.gradient for point in history])
        if self._prepare_hessian(last, coefficients, gradient):
            return self._step_by_gram(last, coefficients, gradient)
        return coefficients * (coefficients * last.coefficients > 0)

    def is_diverging(self, point: Iterate) -> bool:
        """Whether a Newton step from a solution still changes a weight, as under separation."""
        self.hessian = None
        eta = _predict_block(self._take_step(point), (self.data, self.response)).eta
        before, after = (
            self.response.family.compute_derivatives(self.response.y, values).weight
            for values in (point.eta, eta)
        )
        return bool((after < 0.7 * before).any())

    def compute_gradient(self, data: StandardizedColumns, score: Floats) -> Floats:
        gradient = np.empty(len(data.scale) + 1)
        gradient[0] = total = np.add.reduce(score)
        gradient[1:] = (score @ data.matrix - total * data.centre) / data.scale
        gradient[0] *= self.intercept
        return gradient / self.row_count

    def create_pass(self, coefficients: Floats) -> WeightedPass[Any]:
        def summarize_block(rows: Observations, derivatives: LossDerivatives) -> list[Any]:
            _, score, weight, _ = derivatives
            return [(self.compute_gradient(rows.design, score), rows.eta, score, weight)]

        raise_if_cancelled()
        self.coefficients = coefficients
        return WeightedPass(
            functools.partial(_predict_block, coefficients), summarize_block, operator.add
        )

    def compute_penalty(self, coefficients: Floats) -> float:
        return 2 * self.row_count * self.penalty.evaluate(coefficients[1:])

    def solve_quadratic(self, totals: PassTotals[Any], coefficients: Floats) -> QuadraticSolution:
        gradients, *by_row = zip(*totals.sums, strict=True)
        gradient, previous_violation = functools.reduce(np.add, gradients), self.violation
        arrays = (parts[0] if len(parts) == 1 else np.concatenate(parts) for parts in by_row)
        point = Iterate(coefficients, gradient, totals.deviance, *arrays)
        if self.hessian:
            self._update_hessian(self.hessian, point)
        self.point = point
        violations = self.penalty.compute_violations(coefficients[None, 1:], point.gradient[1:])
        self.violation = max(violations[0], abs(point.gradient[0]))
        if self.violation <= self.tolerance:
            return QuadraticSolution(coefficients, 0.0, converged=True)
        self.iteration += 1
        if self.hessian and self.iteration > 1:
            self.hessian.spare_passes -= 1
            is_slow = self.violation > _MAX_CONTRACTION * previous_violation
            if is_slow or self.hessian.spare_passes < 0:
                self.hessian = None
        return QuadraticSolution(self._take_step(point), 0.0, converged=False)

    def _take_step(self, point: Iterate) -> Floats:
        if self._prepare_hessian(point, point.coefficients, point.gradient):
            return self._step_by_gram(point, point.coefficients, point.gradient)
        return self._step_by_rows(point)

    def _weight_columns(self, point: Iterate, floor: float) -> tuple[StandardizedColumns, float]:
        """Return the columns under the IRLS weights, and the mean of those weights."""
        (family, y, prior_weights, _), weight, data = self.response, point.weight, self.data
        if not family.is_canonical:
            observed = family.compute_newton_derivatives(y, point.eta).weight
            if observed.min() >= 0:
                weight = observed if prior_weights is None else observed * prior_weights
        weight = np.maximum(weight, floor * weight.mean())
        proportions = weight / weight.sum()
        center = proportions @ data.matrix if self.intercept else data.centre
        return replace(data, sqrt_weights=np.sqrt(proportions), centre=center), weight.mean()

    def _prepare_hessian(self, point: Iterate, coefficients: Floats, gradient: Floats) -> bool:
        """Make the Hessian cover the columns that can move. Return false if they are too many."""
        penalty = self.penalty
        priority = penalty.compute_priorities(gradient[1:].copy())
        is_nonzero = penalty.compute_norms(coefficients[1:]) + np.abs(point.coefficients[1:]) > 0
        is_required = (priority > penalty.l1[0]) | is_nonzero | (penalty.factors == 0)
        if self.hessian and not (is_required & self.hessian.is_omitted).any():
            return True
        count, self.hessian = int(np.count_nonzero(is_required)), None
        is_grouped = isinstance(penalty, GroupPenalty)
        is_sparse = not (self.data.is_dense or is_grouped)
        if count > (
            _MAX_SPARSE_GRAM_WIDTH if is_sparse else compute_max_support(self.data, penalty)
        ):
            return False
        count += _SPARE_COUNT + int(_SPARE_PROPORTION * count)
        priority[is_required] = np.inf
        threshold = np.partition(priority, -count)[-count] if count < len(priority) else -1
        is_omitted = penalty.compute_norms((priority >= threshold).astype(float)) == 0
        columns, (weighted, mean_weight) = (
            np.flatnonzero(~is_omitted),
            self._weight_columns(point, 1e-14),
        )
        self.hessian = _Hessian(
            columns=columns,
            previous=point,
            is_omitted=is_omitted,
            means=((weighted.centre - self.data.centre) / self.data.scale)[columns],
            gram=weighted.compute_gram(columns),
            penalty=penalty.select_columns(columns),
            solver=create_gram_solver(penalty),
            weight_ratio=mean_weight / point.weight.sum(),
            spare_passes=len(columns) / _HESSIAN_WIDTH_PER_PASS
            + (0 if self.is_small else _HESSIAN_PASS_COUNT),
        )
        return True

    def _update_hessian(self, hessian: _Hessian, new: Iterate) -> None:
        """Apply a BFGS update, unless the new factorisation would cost more than a pass."""
        old, hessian.previous = hessian.previous, new
        if self.is_small or len(hessian.columns) ** 2 > 2 * self.row_count:
            return
        indices, total_weight = np.append(0, hessian.columns + 1), new.weight.sum()
        step = (new.coefficients - old.coefficients)[indices]
        change = (old.gradient - new.gradient)[indices] / (hessian.weight_ratio * total_weight)
        means = np.append(1.0, hessian.means)
        matrix = np.outer(means, means)
        matrix[1:, 1:] += hessian.gram
        predicted = matrix @ step
        # A large discrepancy is rounding error, or calls for a new Hessian.
        if not np.linalg.norm(change - predicted) < np.linalg.norm(predicted) / 2:
            return
        if not 0 < step @ predicted / 2 < step @ change:
            return
        matrix += np.outer(change, change / (step @ change))
        matrix -= np.outer(predicted, predicted / (step @ predicted))
        hessian.weight_ratio *= matrix[0, 0]
        matrix /= matrix[0, 0]
        hessian.means = means = matrix[0, 1:]
        hessian.gram = matrix[1:, 1:] - np.outer(means, means)
        hessian.solver = create_gram_solver(self.penalty)

    def _step_by_gram(self, point: Iterate, coefficients: Floats, gradient: Floats) -> Floats:
        """The Hessian is rescaled to the total weight at `point`, and the intercept eliminated."""
        hessian, result = self.hessian, np.zeros(len(coefficients))
        assert hessian is not None
        unit, indices = 1 / (hessian.weight_ratio * point.weight.sum()), hessian.columns + 1
        old = new = coefficients[indices]
        if len(indices):
            cross = (gradient[indices] - gradient[0] * hessian.means) * unit + hessian.gram @ old
            penalty = hessian.penalty.with_steps(self.penalty.l1 * unit, self.penalty.l2 * unit)
            start, tolerance = point.coefficients[indices], self.tolerance * unit / 4
            new = hessian.solver.solve(hessian.gram, cross, penalty, start, tolerance)[0]
        result[indices] = new
        result[0] = coefficients[0] + gradient[0] * unit - hessian.means @ (new - old)
        return result

    def _step_by_rows(self, point: Iterate) -> Floats:
        """Solve the weighted problem to a tolerance that shrinks with the KKT violation."""
        (weighted, mean_weight), old = self._weight_columns(point, 1e-8), point.coefficients[1:]
        unit, roots = 1 / mean_weight, weighted.sqrt_weights
        residual = (point.score / self.row_count / roots - point.gradient[0] * roots) * unit
        tolerance = max(self.tolerance / 4, self.violation / 100) * unit
        data = RowData(
            weighted, weighted.dot(old) + residual, point.gradient[1:] * unit, 0, tolerance
        )
        penalty = self.penalty.with_steps(self.penalty.l1 * unit, self.penalty.l2 * unit)
        segment, result = next(solve_row_path(data, penalty, old)), np.zeros(len(old) + 1)
        result[segment.columns + 1] = segment.coefs[0]
        means = (weighted.centre - self.data.centre) / self.data.scale
        result[0] = point.coefficients[0] + point.gradient[0] * unit - means @ (result[1:] - old)
        return result


def _predict_block(
    coefficients: Floats, block: tuple[StandardizedColumns, Response]
) -> Observations:
    data, (_, y, weights, offset) = block
    slopes = coefficients[1:] / data.scale
    eta = data.matrix @ slopes
    eta += coefficients[0] - slopes @ data.centre
    return Observations(data, y, eta if offset is None else eta + offset, weights)


def compute_extrapolation_weights(known: Sequence[float], target: float) -> Floats:
    """Return Lagrange weights in log(penalty), of the highest order that is stable."""
    weights = np.zeros(len(known))
    for first in range(len(known) - 1 if target > 0 and min(known) > 0 else 0):
        logs = [math.log(value / target) for value in known[first:]]
        if len(set(logs)) == len(logs):
            weights[first:] = [math.prod(b / (b - a) for b in logs if b != a) for a in logs]
            if np.abs(weights).sum() < 40:
                return weights
            weights[:] = 0
    weights[-1] = 1
    return weights
