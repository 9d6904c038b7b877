"""Smoothing parameter estimation by Newton's method on the cross-products (Wood 2011).

For given rho the coefficients minimise deviance(b) + sum_j exp(rho_j) b' diag(penalties[j]) b. The
penalties are diagonal, so their determinant is a product that stays accurate for any ratio of the
smoothing parameters, and all derivatives follow from one matrix inverse.
"""

import math
import operator
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
lazy from scipy.linalg import lapack
lazy from scipy.optimize import nnls

from hatmatrix.core.types import EPSILON, Floats, Mask

_MAX_STEPS, _MAX_STEP_LENGTH = 100, 5.0
# The convergence tolerance on the predicted reduction of the criterion.
_TOLERANCE = 1e-6
# The bounds on each rho, relative to its initial value.
_MAX_RHO_DECREASE, _MAX_RHO_INCREASE = 25.0, 50.0
_MIN_SCHUR_SIZE = 64
_FACTORS = 10.0 ** np.arange(-1, 8)


@dataclass(frozen=True)
class Penalties:
    """`diagonals` has a row for each smoothing parameter, and the Gram matrix is diagonal on the
    columns `levels`. `initial_rho` is the initial rho, which is fixed where `free` is false.
    """

    diagonals: Floats
    levels: slice
    initial_rho: Floats
    free: Mask | bool = True

    def fix_parameters(self, fixed_values: Floats) -> Penalties:
        """Return a copy with the smoothing parameters fixed where `fixed_values` is not NaN."""
        free = np.isnan(fixed_values)
        fixed_rho = np.log(
            fixed_values.clip(
                np.exp(self.initial_rho - _MAX_RHO_DECREASE),
                np.exp(self.initial_rho + _MAX_RHO_INCREASE),
            )
        )
        return replace(self, initial_rho=np.where(free, self.initial_rho, fixed_rho), free=free)

    @cached_property
    def bounds(self) -> tuple[Floats, Floats]:
        return (
            self.initial_rho - _MAX_RHO_DECREASE * self.free,
            self.initial_rho + _MAX_RHO_INCREASE * self.free,
        )

    @cached_property
    def unpenalized(self) -> Floats:
        return np.where(self.diagonals.any(axis=0), 0.0, 1.0)

    @cached_property
    def null_size(self) -> int:
        return int(np.count_nonzero(self.unpenalized))


def compute_initial_rho(information: Floats, penalties: Floats) -> Floats:
    """Return an initial rho from the information and the penalties of each basis function.

    The criterion can have several local minima. Starting from an undersmoothed fit avoids the flat
    region in which a term is reduced to its null space.
    """
    if not len(penalties):
        return np.zeros(0)
    is_penalized = penalties > 1e-12 * penalties.max(axis=1, keepdims=True)
    ratios = np.maximum(is_penalized @ information, 1e-100) / penalties.sum(axis=1)
    used = is_penalized.any(axis=0) & (information > 0)
    shrinkage = (ratios @ penalties)[used] / information[used]
    # With uneven knots a few functions dominate a trace, so a common factor sets the edf.
    edf = (1 / (1 + _FACTORS[1:, None] * shrinkage)).sum(axis=1)
    return np.log(ratios * _FACTORS[np.count_nonzero(edf >= 0.4 * len(shrinkage))])


class ValueGradientHessian(NamedTuple):
    """A function of rho with its first and second derivatives."""

    value: float
    gradient: Floats
    hessian: Floats

    def __add__(self, other: Any) -> ValueGradientHessian:
        return ValueGradientHessian(*map(operator.add, self, other, strict=False))

    def multiply(self, factor: float) -> ValueGradientHessian:
        return ValueGradientHessian(
            factor * self.value, factor * self.gradient, factor * self.hessian
        )

    def log(self, factor: float) -> ValueGradientHessian:
        value, gradient, hessian = self
        scaled_gradient = gradient * (factor / value)
        scaled_hessian = hessian * (factor / value) - scaled_gradient[:, None] * (gradient / value)
        return ValueGradientHessian(factor * math.log(value), scaled_gradient, scaled_hessian)


def _add_diagonal(matrix: Floats, diagonal: Floats) -> Floats:
    """Add `diagonal` to the diagonal of `matrix` in place."""
    matrix.ravel()[:: len(matrix) + 1] += diagonal
    return matrix


def invert_penalized_gram(
    gram: Floats, ridge: Floats, levels: slice = slice(0, 0)
) -> tuple[Floats, float]:
    """Return the inverse and the log determinant of gram + diag(ridge).

    Raises LinAlgError unless it is positive definite. The diagonal block `levels` of a random
    effect is eliminated by a Schur complement, which avoids a cost cubic in its size.
    """
    if _MIN_SCHUR_SIZE < levels.stop - levels.start < len(gram):
        pivots = (gram.diagonal() + ridge)[levels]
        rest = np.r_[: levels.start, levels.stop : len(gram)]
        elimination = gram[rest]
        elimination[:, levels] /= -pivots
        reduced = elimination[:, rest] + elimination[:, levels] @ gram[levels, rest]
        inner, log_determinant = invert_penalized_gram(reduced, ridge[rest])
        elimination[:, rest] = np.eye(len(rest))
        inverse = elimination.T @ (inner @ elimination)
        inverse.reshape(-1)[:: len(gram) + 1][levels] += 1 / pivots
        return inverse, log_determinant + float(np.log(pivots).sum())
    cholesky_factor, failed = lapack.dpotrf(
        _add_diagonal(gram.copy(), ridge).T, lower=True, overwrite_a=True
    )
    if failed:
        raise np.linalg.LinAlgError("not positive definite")
    log_determinant = 2 * float(np.log(cholesky_factor.diagonal()).sum())
    inverse_factor = lapack.dtrtri(cholesky_factor, lower=True, overwrite_c=True)[0]
    return inverse_factor.T.dot(inverse_factor), log_determinant


def _compute_projection(coef: Floats, inverse: Floats, constraints: Floats) -> Floats:
    """Return the shortest step, in the metric inv(`inverse`), to `constraints @ coef >= 0`.

    The dual problem is non-negative least squares in the constrained columns alone.
    """
    columns = np.flatnonzero(constraints.any(axis=0))
    rows, factor = constraints[:, columns], np.linalg.cholesky(inverse[np.ix_(columns, columns)])
    # A small margin keeps active constraints satisfied after rounding.
    margins = np.full(len(rows), 1e-10 * np.abs(rows @ coef[columns]).max())
    target = np.linalg.solve(factor, np.linalg.lstsq(rows, margins)[0] - coef[columns])
    normals = rows @ factor
    normals /= np.linalg.norm(normals, axis=1, keepdims=True)
    whitened_step = nnls(normals.T, target, maxiter=30 * len(rows))[0] @ normals
    return inverse[:, columns] @ np.linalg.solve(factor.T, whitened_step)


class Solution:
    """The penalised fit at one rho, and its criterion on the scale of -2 log likelihood.

    With `constraints`, `constraints @ coef >= 0`, and the criterion is not valid.
    """

    def __init__(self, problem: Problem, rho: Floats, constraints: Floats | None = None) -> None:
        penalties = problem.penalties
        self.problem, self.rho = problem, rho
        smoothing = np.exp(rho)
        self.parts = smoothing[:, None] * penalties.diagonals
        self.ridge = smoothing.dot(penalties.diagonals)
        self.inverse, self.log_determinant = invert_penalized_gram(
            problem.gram, self.ridge, penalties.levels
        )
        self.step = self.inverse.dot(problem.score - self.ridge * problem.origin)
        if constraints is not None:
            self.step += _compute_projection(problem.origin + self.step, self.inverse, constraints)
        self.coef = problem.origin + self.step
        gain = float(2 * self.step.dot(problem.score) - self.step.dot(problem.gram.dot(self.step)))
        # The deviance of a perfect fit is bounded below, so that its logarithm is finite.
        self.deviance = max(
            problem.deviance - gain, 64 * EPSILON * problem.deviance, problem.rounding
        )
        self.penalty_gradients = self.parts * self.coef
        self.penalized_deviance = self.deviance + float(self.ridge.dot(self.coef * self.coef))
        #: The derivatives of the coefficients, a row per rho.
        self.coef_jacobian = -self.penalty_gradients.dot(self.inverse)
        #: The degrees of freedom that each penalty removes.
        self.removed_df = self.parts.dot(self.inverse.diagonal())
        self.prior = self.ridge + penalties.unpenalized
        #: The further degrees of freedom that each penalty removes as its rho goes to infinity.
        self.remaining_df = self.parts.dot(1 / self.prior) - self.removed_df

    @property
    def scale(self) -> float:
        """The scale parameter that maximises the restricted likelihood."""
        if self.problem.known_scale:
            return 1.0
        return self.penalized_deviance / max(self.problem.residual_df, 1.0)

    @cached_property
    def criterion(self) -> ValueGradientHessian:
        return self._compute_reml() if self.problem.method == "reml" else self._compute_gcv()

    @cached_property
    def sensitivity(self) -> Floats:
        """The derivative of the criterion's complexity term with respect to the Gram matrix."""
        if self.problem.method == "reml":
            return self.inverse
        return (self.inverse * self.ridge) @ self.inverse

    def _compute_reml(self) -> ValueGradientHessian:
        problem = self.problem
        gradient, hessian = (
            self.penalty_gradients.dot(self.coef),
            2 * self.penalty_gradients.dot(self.coef_jacobian.T),
        )
        fit = ValueGradientHessian(
            self.penalized_deviance, gradient, _add_diagonal(hessian, gradient)
        )
        if not self.problem.known_scale:
            fit = fit.log(problem.residual_df / problem.gamma)
        elif problem.gamma != 1:
            fit = fit.multiply(1 / problem.gamma)
        proportions, gradient = self.parts / self.prior, -self.remaining_df
        hessian = _add_diagonal(
            proportions.dot(proportions.T) - self._compute_pair_traces(self.inverse), gradient
        )
        value = self.log_determinant - float(np.log(self.prior).sum())
        return fit + self._add_weight_dependence(ValueGradientHessian(value, gradient, hessian))

    def _compute_gcv(self) -> ValueGradientHessian:
        """Generalised cross-validation, or Mallows' Cp (UBRE) if the scale is known."""
        problem = self.problem
        _, gradient, hessian = self._project_step(-2 * self.ridge * self.coef)
        fit = ValueGradientHessian(
            self.deviance,
            gradient,
            hessian + 2 * self.coef_jacobian @ problem.gram @ self.coef_jacobian.T,
        )
        gradient = self.parts @ self.sensitivity.diagonal() - self.removed_df
        hessian = np.diag(gradient) + 2 * self._compute_pair_traces(self.inverse - self.sensitivity)
        edf = self._add_weight_dependence(
            ValueGradientHessian(len(self.coef) - self.removed_df.sum(), gradient, hessian)
        )
        edf = edf.multiply(problem.gamma)
        if problem.known_scale:
            return fit + edf + edf
        residual_df = ValueGradientHessian(
            max(problem.count - edf.value, 1e-100), -edf.gradient, -edf.hessian
        )
        return fit.log(problem.count) + residual_df.log(-2 * problem.count)

    def _compute_pair_traces(self, matrix: Floats) -> Floats:
        """tr(inverse S_j matrix S_k) for each pair of penalties."""
        return self.parts.dot(self.inverse * matrix).dot(self.parts.T)

    def _project_step(self, direction: Floats) -> ValueGradientHessian:
        """Return `direction` @ step, with its derivatives with respect to rho."""
        gradient = self.coef_jacobian @ direction
        crossed = (self.parts * (self.inverse @ direction)) @ self.coef_jacobian.T
        return ValueGradientHessian(
            float(direction @ self.step), gradient, np.diag(gradient) - crossed - crossed.T
        )

    def _add_weight_dependence(self, complexity: ValueGradientHessian) -> ValueGradientHessian:
        gradient = self.problem.weight_gradient
        return complexity if gradient is None else complexity + self._project_step(gradient)


FitFunction = Callable[[Floats, Solution], Solution]


@dataclass(frozen=True)
class Problem:
    """The quadratic model of the deviance at `origin` + d, deviance - 2 score'd + d' gram d, with
    its penalties and the criterion for their smoothing parameters.

    If the working weights depend on the coefficients, so does the criterion's complexity term.
    `weight_gradient` is the gradient of that term with respect to the coefficients.
    """

    gram: Floats
    score: Floats
    deviance: float
    origin: Floats
    count: float
    penalties: Penalties
    method: str
    known_scale: bool
    #: The deviance of a perfect fit that results from rounding error in the response.
    rounding: float = 0.0
    weight_gradient: Floats | None = None
    #: The factor by which the effective number of rows is divided, for a smoother fit.
    gamma: float = 1.0

    @property
    def residual_df(self) -> float:
        """The degrees of freedom of the scale in the restricted likelihood."""
        return self.count - self.gamma * self.penalties.null_size

    def solve(self, start: Floats) -> tuple[Solution, bool]:
        """Minimise the criterion from rho = `start`; return the fit and whether it converged."""
        return self.descend(Solution(self, start))

    def descend(
        self, best: Solution, fit_at_rho: FitFunction | None = None
    ) -> tuple[Solution, bool]:
        """Run Newton's method from `best`. `fit_at_rho(rho, previous)` replaces the default fit."""
        if not len(best.rho):
            return best, True
        lower_bounds, upper_bounds = self.penalties.bounds
        for _ in range(_MAX_STEPS):
            step, predicted_reduction = _compute_newton_step(best, lower_bounds, upper_bounds)
            while predicted_reduction >= _TOLERANCE:
                rho = np.minimum(np.maximum(best.rho + step, lower_bounds), upper_bounds)
                with suppress(np.linalg.LinAlgError):
                    trial = fit_at_rho(rho, best) if fit_at_rho else Solution(self, rho)
                    if trial.criterion.value < best.criterion.value:
                        break
                step, predicted_reduction = step / 2, predicted_reduction / 2
            else:  # the predicted reduction is below the tolerance
                return best, True
            best = trial
        return best, False


def _compute_newton_step(
    solution: Solution, lower_bounds: Floats, upper_bounds: Floats
) -> tuple[Floats, float]:
    """Return a modified Newton descent step and its predicted reduction of the criterion."""
    _, gradient, hessian = solution.criterion
    free = np.where(gradient > 0, solution.rho > lower_bounds, solution.rho < upper_bounds) & (
        np.abs(gradient) > 1e-11
    )
    if np.count_nonzero(free) < len(free):
        gradient, hessian = gradient * free, hessian * free * free[:, None]
    eigenvalues, eigenvectors, _ = lapack.dsyev(hessian)
    eigen_step = gradient.dot(eigenvectors) / np.minimum(-np.abs(eigenvalues), -1e-13)
    step = eigenvectors.dot(np.minimum(np.maximum(eigen_step, -_MAX_STEP_LENGTH), _MAX_STEP_LENGTH))
    predicted_reduction = -float(gradient.dot(step))
    # For large rho the criterion approaches its limit as exp(-rho), and Newton steps have length
    # 1. Extrapolate to that limit, or out of the flat region if the gradient is positive.
    for j, remaining_df in enumerate(solution.remaining_df.tolist()):
        if 1e-7 < remaining_df < 0.4 and step[j] > 0.95 and gradient[j] < 0:
            step[j] = math.log(remaining_df / 1e-8)
        elif 0 < remaining_df < 1e-3 and hessian[j, j] < 0 < gradient[j]:
            step[j] = math.log(remaining_df / 1e-2)
            predicted_reduction += gradient[j] * 1e-2 / remaining_df
    return step, predicted_reduction
