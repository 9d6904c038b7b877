"""The negative binomial's theta, estimated with the smoothing parameters by REML."""

import math
import operator
from dataclasses import replace

import numpy as np

from hatmatrix.core.types import Floats
from hatmatrix.design.batch import Batch
from hatmatrix.families.exponential import NegativeBinomial
from hatmatrix.families.family import Family, NewtonLoss
from hatmatrix.models.additive.data_summary import get_response, summarize_data
from hatmatrix.models.additive.passes import AdditiveModel
from hatmatrix.solvers.additive.penalized import Solution
from hatmatrix.solvers.additive.smoothing import SmoothingResult, estimate_smoothing

_MAX_STEPS, _MAX_LOG_STEP, _DIFFERENCE_STEP = 30, 2.0, 5e-3
# The convergence tolerance on the predicted reduction of -2 log likelihood.
_TOLERANCE = 1e-6
# At this multiple of the mean count, the variance is the Poisson's to five digits.
_MAX_THETA_RATIO = 1e5


def estimate_theta(model: AdditiveModel) -> SmoothingResult:
    """Alternate between theta and the other parameters, and leave the estimate in `model.spec`."""
    result = estimate_smoothing(model)
    for _ in range(_MAX_STEPS):
        if not result.converged and result.separation_direction is None:
            break
        if (family := _update_theta(model, result.solution)) is None:
            data = summarize_data(model.spec.frame, model.spec.family, [])
            model.spec = replace(model.spec, data=replace(data, points=model.spec.data.points))
            return result
        model.spec, model.loss = replace(model.spec, family=family), NewtonLoss(family)
        problem = model.compute_expected_problem(result.solution.problem.origin)
        result = estimate_smoothing(model, Solution(problem, result.solution.rho))
    return result._replace(converged=False)


def _update_theta(model: AdditiveModel, solution: Solution) -> Family | None:
    """Return the family at a better theta, or None at the optimum.

    Newton's method runs on a function that has the criterion's gradient at the current theta: the
    likelihood at fixed coefficients, plus the linearized log determinant of the Hessian. Without
    smooths it is the likelihood alone, as in `glm`.
    """
    spec, matrix, gradient = model.spec, model.matrix, solution.problem.weight_gradient
    link, gamma, predict = spec.family.link, spec.gamma, model.create_pass(solution.coef).predict
    if gradient is not None:
        inverse = matrix.expand_covariance(solution.inverse)
        direction = matrix.expand_coefficients(solution.inverse @ gradient)

    def evaluate_criterion(batch: Batch) -> Floats:
        (block, y, eta, _), weights, values = predict(batch), get_response(batch)[1], []
        leverage, sensitivity = 0.0, 0.0
        if gradient is not None:
            leverage, sensitivity = block.compute_quadratic_forms(inverse), block.dot(direction)
        for distribution in map(NegativeBinomial, thetas):
            deviance, score, weight, _ = Family(distribution, link).compute_newton_derivatives(
                y, eta
            )
            saturated = distribution.compute_saturated_log_likelihood(y, weights, 1.0).sum()
            complexity = weights @ (weight * leverage + score * sensitivity)
            values.append((weights @ deviance - 2 * saturated) / gamma + complexity)
        return np.array(values)

    assert isinstance(spec.family.distribution, NegativeBinomial)
    theta = initial_theta = spec.family.distribution.theta
    max_theta = _MAX_THETA_RATIO * max(spec.data.response.mean, 1.0)
    for _ in range(_MAX_STEPS):
        thetas = theta * np.exp(_DIFFERENCE_STEP * np.array([-1, 0, 1]))
        below, center, above = spec.frame.reduce_blocks(evaluate_criterion, operator.add)
        slope = (above - below) / (2 * _DIFFERENCE_STEP)
        curvature = (above - 2 * center + below) / _DIFFERENCE_STEP**2
        step = -slope / max(curvature, abs(slope) / _MAX_LOG_STEP, 1e-300)
        if not -slope * step > _TOLERANCE or (step > 0 and theta == max_theta):
            break
        theta = min(theta * math.exp(step), max_theta)
        if abs(step) < 0.1:  # the remaining error is below that of the linearization
            break
    return None if theta == initial_theta else Family(NegativeBinomial(theta), link)
