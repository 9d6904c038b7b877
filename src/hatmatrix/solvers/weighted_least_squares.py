"""The unpenalised solver for IRLS: a Newton step from the weighted cross-products of [X r].

A block is a `DesignBlock` dataclass that also has the fields `y` and `offset`. Coefficients refer
to the columns minus `shift`, so that a column with a large offset costs no digits.
"""

import math
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from scipy.linalg import lapack

from hatmatrix.core.cross_products import CrossProducts
from hatmatrix.core.design_block import BlockReducer, DesignBlock
from hatmatrix.core.mapped_blocks import MappedBlocks
from hatmatrix.core.moments import PLAIN_TOLERANCE, Moments, compute_moments
from hatmatrix.core.rank import RankTolerance
from hatmatrix.core.types import EPSILON, Floats, Ints
from hatmatrix.families.compiled import compile_loss
from hatmatrix.families.loss import Loss, LossDerivatives
from hatmatrix.runtime.threads import limit_blas_threads
from hatmatrix.solvers.irls import (
    IrlsResult,
    Observations,
    PassTotals,
    QuadraticSolution,
    WeightedPass,
    fit_irls,
    reduce_weighted,
)
from hatmatrix.solvers.least_squares import solve_moments

# Below this ratio of a squared pivot to its diagonal entry, a step needs refined moments.
_MIN_PIVOT_RATIO = 1e-9
# Shorter blocks do not repay the import of numba.
_MIN_KERNEL_ROWS = 5000
_TAIL_STEP = 5.0


class WorkingSums(NamedTuple):
    """`gram` is [X r]' W [X r] for the working residual r = score / weight, so its last column
    holds the gradient and the Pearson statistic. `min_pearson` is the least term of the latter
    among the rows whose response is 0 or the solver's `max_response`."""

    gram: Floats
    row_count: int
    min_pearson: float

    def merge(self, other: WorkingSums) -> WorkingSums:
        min_pearson = min(self.min_pearson, other.min_pearson)
        return WorkingSums(self.gram + other.gram, self.row_count + other.row_count, min_pearson)


def predict_observations(shift: Floats, coefficients: Floats, block: Any) -> Observations:
    design = block.subtract_shift(shift)
    design.is_overwritable |= design is not block
    eta = design.dot(coefficients)
    if block.offset is not None:
        eta += block.offset
    return Observations(design, block.y, eta, block.weights)


def compute_working_sums(
    observations: Observations, derivatives: LossDerivatives, max_response: float | None = None
) -> WorkingSums:
    block, (_, score, weight, _) = observations.design, derivatives
    pearson = score * score / weight
    if not isinstance(block, DesignBlock):  # column views
        roots = np.sqrt(np.maximum(weight, 1e-280))
        gram = block.compute_scaled_gram(roots, score / roots)
        if weight.min() < 0:
            gram -= block.compute_scaled_gram(np.sqrt(np.maximum(-weight, 0)), np.zeros(len(block)))
    elif block.categoricals and len(block) >= _MIN_KERNEL_ROWS:
        gram = block.densify_if_narrow().compute_weighted_products(weight, [score])[0]
    elif block.categoricals:
        block = DesignBlock(block.dense, block.dense_columns, block.categoricals, block.width)
        gram = replace(block, weights=np.maximum(weight, 0.0)).compute_gram()
        if (weight < 0).any():
            gram -= replace(block, weights=-weight).take(weight < 0).compute_gram()
        gram[-1] = gram[:, -1] = block.transposed_dot(score[:, None])[:, 0]
    elif np.minimum.reduce(weight, initial=1.0) <= 0:
        scaled = block.dense * weight[:, None]
        scaled[:, -1] = score
        gram = scaled.T @ block.dense
        gram[:, -1] = gram[-1]
    else:
        roots = np.sqrt(weight)
        scaled = np.multiply(
            block.dense, roots[:, None], out=block.dense if block.is_overwritable else None
        )
        np.divide(score, roots, out=scaled[:, -1])
        gram = np.dot(scaled.T, scaled)  # unlike `@`, it always releases the GIL
    gram[-1, -1] = np.add.reduce(pearson)
    if max_response is None:
        return WorkingSums(gram, len(block), 0.0)
    pearson += np.abs(observations.y * (max_response - observations.y)) * 1e100
    return WorkingSums(gram, len(block), float(np.minimum.reduce(pearson, initial=np.inf)))


@dataclass(frozen=True, eq=False)
class WorkingTransform:
    """Maps a block to the working weights and the working response, or residual, of `loss`."""

    loss: Loss
    shift: Floats
    coefficients: Floats
    is_residual: bool = False

    @np.errstate(all="ignore")
    def __call__(self, block: Any) -> Any:
        _, y, eta, prior = predict_observations(self.shift, self.coefficients, block)
        _, score, weight, _ = self.loss.compute_derivatives(y, eta)
        dense, residual = block.dense.copy(order="K"), score / weight
        response = eta + residual
        adjusted = response if block.offset is None else response - block.offset
        dense[:, -1] = residual if self.is_residual else adjusted
        weights = weight if prior is None else weight * prior
        return replace(block, dense=dense, weights=weights, y=response, is_overwritable=True)


@dataclass(eq=False)
class WeightedLeastSquaresSolver:
    """The weights of `loss` must be positive. The iteration uses those of `newton_loss`, if given,
    wherever they give a positive definite Hessian. It stops at a decrease of `min_decrease`."""

    rows: BlockReducer
    loss: Loss
    shift: Floats
    intercept: bool
    rank_tolerance: Floats | float = PLAIN_TOLERANCE
    newton_loss: Loss | None = None
    min_decrease: float = 0.0
    max_response: float | None = None
    #: The weights of a penalty on the squared coefficients, which keeps a subsample's fit finite.
    ridge: Floats | None = None
    #: The same rows without a copy of their columns, if they are available so.
    views: BlockReducer | None = None
    _last_decrease: float = field(default=math.inf, init=False)
    _estimable: Ints | None = field(default=None, init=False)

    def minimize_loss(self, start: Floats, **options: Any) -> IrlsResult[WorkingSums]:
        """Run `fit_irls` with these `options`."""
        with limit_blas_threads(len(self.shift)):
            loss = self.newton_loss or self.loss
            loss = compile_loss(loss) if self.views else loss
            return fit_irls(self.views or self.rows, loss, self, start, **options)

    def create_pass(self, coefficients: Floats) -> WeightedPass[Any]:
        predict = partial(predict_observations, self.shift, coefficients)
        return WeightedPass(
            predict,
            partial(compute_working_sums, max_response=self.max_response),
            WorkingSums.merge,
        )

    def compute_penalty(self, coefficients: Floats) -> float:
        return 0.0 if self.ridge is None else float(self.ridge @ coefficients**2)

    def solve_quadratic(self, totals: PassTotals[Any], coefficients: Floats) -> QuadraticSolution:
        gram = totals.sums.gram
        if self.ridge is not None:
            gram = gram + np.diag(np.append(self.ridge, 0.0))
            gram[-1, :-1] -= self.ridge * coefficients
        if (step := self.solve_by_cholesky(gram)) is None:
            sums = self.compute_totals(coefficients, totals).sums
            solution = solve_moments(self.compute_residual_moments(coefficients, sums))
            step = solution.shifted_coef
            self._estimable = np.flatnonzero(~solution.aliased) if solution.aliased.any() else None
        decrease = float(step @ gram[-1, :-1])
        ratio, self._last_decrease = decrease / self._last_decrease, decrease or math.inf
        if self.max_response is not None:
            # Under separation an exponential tail lets Newton's method move eta by only 1. In the
            # Cauchy's tail each step doubles eta, and the weights would soon lose their rank.
            if 0.35 < ratio < 0.39 and decrease > max(
                1e-10 * totals.deviance, 1e3 * self.min_decrease
            ):
                step *= _TAIL_STEP
            if 0.49 < ratio < 0.51 and decrease < 1e9 * self.min_decrease:
                return QuadraticSolution(coefficients, decrease, abort=True)
        return QuadraticSolution(
            coefficients + step, decrease, decrease <= self.min_decrease or None
        )

    def compute_totals(
        self, coefficients: Floats, known: PassTotals[Any] | None = None
    ) -> PassTotals[WorkingSums]:
        """Return the sums under `loss`. `known` are the iteration's totals at the same point."""
        if known is not None and self.newton_loss is None:
            return known
        return reduce_weighted(self.views or self.rows, self.loss, self.create_pass(coefficients))

    def compute_moments(
        self, origin: Floats, totals: PassTotals[WorkingSums], coefficients: Floats
    ) -> Moments:
        """Return the moments of the working response at `origin`, solved by `coefficients`."""
        moments = self.compute_residual_moments(origin, totals.sums)
        factor, orthogonalizer = moments.cholesky_factor.copy(), moments.orthogonalizer.copy()
        remainder = factor[:, -1] - factor[:, :-1] @ (coefficients - origin)
        noise, floor = moments.rank_tolerance.rounding_error.copy(), moments.rank_tolerance.floor
        noise[-1] += 64 * EPSILON * math.sqrt(totals.magnitude)
        residual_norm = math.sqrt(remainder @ remainder)
        factor[:, -1] = factor[:, :-1] @ coefficients
        factor[-1, -1] = residual_norm if residual_norm > noise[-1] else 0.0
        unshifted = np.append(coefficients, -1.0)
        unshifted[0] -= self.shift @ unshifted
        if (aliased := moments.aliased).any():
            unshifted -= orthogonalizer[:, :-1][:, aliased] @ unshifted[:-1][aliased]
        orthogonalizer[:, -1] = -unshifted
        return Moments(
            moments.row_count, 0.0, self.intercept, self.shift, factor, orthogonalizer,
            RankTolerance(noise, floor),
        )  # fmt: skip

    def solve_by_cholesky(self, gram: Floats) -> Floats | None:
        """Return the Newton step, or None if the Hessian is ill-conditioned."""
        columns = slice(-1) if self._estimable is None else self._estimable
        hessian, step = gram[columns][:, columns], np.zeros(len(gram) - 1)
        if not len(hessian):
            return step
        factor, solution, info = lapack.dposv(hessian, gram[-1, columns])
        if (
            info
            or not np.minimum.reduce(factor.diagonal() ** 2 / hessian.diagonal()) > _MIN_PIVOT_RATIO
        ):
            return None
        if self._estimable is None:
            return solution
        step[columns] = solution
        return step

    def compute_residual_moments(self, coefficients: Floats, sums: WorkingSums) -> Moments:
        transform = WorkingTransform(self.loss, self.shift, coefficients, is_residual=True)
        first = CrossProducts(np.array([sums.row_count]), np.zeros(1), self.shift, sums.gram[None])
        rows = MappedBlocks(self.rows, transform)
        return compute_moments(rows, self.intercept, self.rank_tolerance, first)
