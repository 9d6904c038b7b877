"""The estimation of an additive model with given bases, and the assembly of its result."""

import math
import operator
from dataclasses import replace

import numpy as np

from hatmatrix.core.mapped_blocks import MappedBlocks
from hatmatrix.core.types import Floats
from hatmatrix.design.batch import Batch
from hatmatrix.design.clusters import encode_clusters
from hatmatrix.errors import HatmatrixError
from hatmatrix.inference.covariance import CovarianceSpec, EstimatingEquations, estimate_covariance
from hatmatrix.inference.estimates import compute_gaussian_likelihood
from hatmatrix.inference.scores import ScoreBlock
from hatmatrix.inference.smooth_tests import compute_posterior
from hatmatrix.models.additive.data_summary import get_response
from hatmatrix.models.additive.fit import AdditiveFit
from hatmatrix.models.additive.passes import AdditiveModel, add_nested
from hatmatrix.models.additive.predictor import allow_unseen_levels, build_predictor
from hatmatrix.models.additive.summary import FitSummary
from hatmatrix.models.generalized.response import sum_saturated_log_likelihood
from hatmatrix.models.training_summary import summarize_training
from hatmatrix.solvers.additive.penalized import Solution, invert_penalized_gram
from hatmatrix.solvers.additive.smoothing import SmoothingResult, estimate_smoothing
from hatmatrix.solvers.irls import reduce_weighted
lazy from hatmatrix.models.additive.theta import estimate_theta


def solve_model(model: AdditiveModel) -> SmoothingResult:
    try:
        return estimate_theta(model) if model.spec.estimates_theta else estimate_smoothing(model)
    except np.linalg.LinAlgError:
        raise HatmatrixError(
            f"The penalised Hessian is singular ({model.matrix.size:,} coefficients, "
            f"n={model.spec.frame.n:,}). Remove collinear terms, reduce k, or transform a variable "
            "that has an extreme outlier."
        ) from None


def build_fit(model: AdditiveModel, result: SmoothingResult) -> AdditiveFit:
    spec, matrix, solution = model.spec, model.matrix, result.solution
    frame, family, gram, inverse = spec.frame, spec.family, solution.problem.gram, solution.inverse
    if not family.is_canonical:  # the covariance uses the expected information
        totals = reduce_weighted(frame, family, model.create_pass(solution.coef))
        if totals.sums is None:  # the last step left the range of the mean
            result, problem = result._replace(converged=False), solution.problem
            solution.coef, solution.deviance = problem.origin, problem.deviance
        else:
            gram = matrix.reduce_gram(totals.sums.grams[0])
        inverse = invert_penalized_gram(gram, solution.ridge, matrix.levels)[0]
    summary, known_scale = _summarize_fit(model, result), solution.problem.known_scale
    posterior = compute_posterior(
        solution.coef, gram, solution.ridge, inverse, frame.n, None if known_scale else math.nan
    )
    if not known_scale:
        scale, log_likelihood = _estimate_scale(model, solution, summary.deviance, posterior.df)
        posterior = posterior._replace(scale=scale)
        summary = replace(summary, log_likelihood=log_likelihood)
    return AdditiveFit(
        design=allow_unseen_levels(frame.design, matrix),
        predictor=build_predictor(family, matrix, posterior, solution.rho, frame.weighted),
        training=summarize_training(frame),
        frame=frame,
        fit_summary=summary,
        distinct_values={names[0]: p for names, p in spec.data.points.items() if len(names) == 1},
    )


def apply_covariance(fit: AdditiveFit, spec: CovarianceSpec) -> AdditiveFit:
    """Return `fit` with the sandwich covariance that `spec` requests, if any."""
    predictor = fit.predictor
    if not (spec.is_robust and predictor.posterior.scale > 0):
        return fit
    bread_factor = predictor.matrix.expand_coefficients(predictor.bread_factor)

    def build_scores(batch: Batch) -> ScoreBlock:
        block, (y, weights, _) = predictor.matrix.evaluate_batch(batch), get_response(batch)
        eta = predictor.compute_eta(batch, block)
        _, score, working_weight, _ = predictor.family.compute_derivatives(y, eta)
        block.weights = np.maximum(weights * working_weight, 1e-300)
        errors, clusters = weights * score / np.sqrt(block.weights), np.arange(0)
        return ScoreBlock(bread_factor, block, errors, encode_clusters(batch, clusters))

    equations = EstimatingEquations(
        blocks=MappedBlocks(fit.get_frame("the covariance"), build_scores),
        bread_factor=bread_factor,
        row_count=fit.n,
        parameter_count=fit.edf,
        sigma=math.sqrt(predictor.posterior.scale),
    )
    return replace(fit, predictor=replace(predictor, robust=estimate_covariance(equations, spec)))


def _summarize_fit(model: AdditiveModel, result: SmoothingResult) -> FitSummary:
    """The log likelihood is that for a known scale."""
    spec, (solution, converged, direction), initial = model.spec, result, model.initial_problem
    rounding, free = initial.rounding, initial.penalties.free
    hessian = solution.criterion.hessian if len(solution.rho) else np.zeros((0, 0))
    null_deviance = initial.deviance if model.is_least_squares else spec.null_deviance
    is_binary = (
        spec.family.distribution.name == "binomial" and not spec.data.response.log_likelihood
    )
    # This deviance implies that every row is classified correctly, so only the penalty is binding.
    is_separated = is_binary and solution.deviance < 0.5 * spec.data.response.weight / spec.frame.n
    if is_separated and direction is None:
        direction, converged = solution.coef, False
    return FitSummary(
        method=spec.method,
        criterion_hessian=hessian * free * np.reshape(free, (-1, 1)),
        deviance=0.0 if solution.deviance <= rounding else solution.deviance,
        null_deviance=0.0 if null_deviance <= rounding else null_deviance,
        log_likelihood=float(spec.data.response.log_likelihood - solution.deviance / 2),
        is_binary=is_binary,
        is_theta_estimated=spec.estimates_theta,
        converged=converged,
        separating_terms=() if direction is None else _find_separating_terms(model, direction),
    )


def _estimate_scale(
    model: AdditiveModel, solution: Solution, deviance: float, df: float
) -> tuple[float, float]:
    """Return the scale and the log likelihood, as mgcv does, or without smooths as R's glm does."""
    spec, family, n = model.spec, model.spec.family, model.spec.frame.n
    if df < 0.05:
        return math.nan, math.nan
    if family.distribution.name == "gaussian":
        likelihood = compute_gaussian_likelihood(deviance, n, 0, spec.data.log_weight_sum)
        return float(deviance / df), likelihood["log_likelihood"]
    if not deviance:
        return 0.0, math.nan
    predict, distribution = model.create_pass(solution.coef).predict, family.distribution

    def sum_residuals(batch: Batch) -> Floats:
        (y, weights, _), mean = get_response(batch), family.link.invert(predict(batch).eta)
        pearson = weights @ ((y - mean) ** 2 / distribution.compute_variance(mean))
        return np.array([pearson, family.compute_fletcher_sum(y, mean)])

    pearson, fletcher_sum = spec.frame.reduce_blocks(sum_residuals, add_nested)
    scale, likelihood_scale = float(pearson / df), deviance / n
    if model.matrix.terms:
        scale /= 1 + max(float(fletcher_sum) / n, -0.9)
        likelihood_scale = solution.scale if spec.method == "reml" else scale
    if not distribution.has_likelihood:
        return scale, math.nan

    saturated = spec.frame.reduce_blocks(
        lambda batch: sum_saturated_log_likelihood(batch, distribution, likelihood_scale),
        operator.add,
    )
    return scale, float(saturated - deviance / (2 * likelihood_scale))


def _find_separating_terms(model: AdditiveModel, direction: Floats) -> tuple[str, ...]:
    """Return the terms that contribute to a `direction` in which the likelihood has no maximum."""
    matrix, gram, lengths = model.matrix, model.initial_problem.gram, {}
    span = slice(len(matrix.parametric_columns))
    original = matrix.parametric.to_original @ direction[span]
    for term in model.spec.frame.design.terms:
        is_in_term = np.isin(np.arange(len(original)), term.columns)
        step = matrix.parametric.from_original(np.where(is_in_term, original, 0.0))
        lengths[term.label] = step @ gram[span, span] @ step
    for smooth, span in zip(matrix.terms, matrix.spans, strict=True):
        lengths[smooth.name] = direction[span] @ gram[span, span] @ direction[span]
    max_length = max(lengths.values(), default=0.0)
    return tuple(name for name, length in lengths.items() if length > 0.01 * max_length)
