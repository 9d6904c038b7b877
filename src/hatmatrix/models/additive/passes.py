"""The passes over the rows that fit an additive model with given bases."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
lazy from scipy.linalg import lapack

from hatmatrix.core.cross_products import CrossProducts, summarize_quadratic_model
from hatmatrix.core.design_block import BlockReducer, DesignBlock
from hatmatrix.core.types import Floats, Mask
from hatmatrix.design.batch import Batch
from hatmatrix.design.model_frame import ModelFrame
from hatmatrix.design.smooths.fixed_smoothing import convert_mgcv_smoothing
from hatmatrix.design.smooths.model_matrix import ModelMatrix, ParametricTerms, evaluate_rows
from hatmatrix.design.smooths.smooth import Smooth
from hatmatrix.errors import HatmatrixError
from hatmatrix.families.exponential import Binomial, Distribution, NegativeBinomial, Poisson
from hatmatrix.families.family import Family, NewtonLoss
from hatmatrix.families.loss import Loss, LossDerivatives
from hatmatrix.models.additive.data_summary import DataSummary, get_response, is_least_squares
from hatmatrix.solvers.additive.penalized import Penalties, Problem, compute_initial_rho
from hatmatrix.solvers.irls import (
    Observations,
    PassTotals,
    QuadraticSolution,
    WeightedPass,
    fit_irls,
    reduce_weighted,
)

# Splines are cheap to evaluate again, so fewer of their values are cached than of a thin plate.
_MAX_CACHED_VALUES, _MAX_CACHED_THIN_PLATE_VALUES = 1 << 18, 1 << 23

type BlockEvaluator = Callable[[Batch], DesignBlock]


def add_nested(a: Any, b: Any) -> Any:
    """Add two nested lists of numbers and arrays. The arrays of `a` are overwritten."""
    if isinstance(a, tuple | list):
        return [add_nested(*pair) for pair in zip(a, b, strict=True)]
    a += b
    return a


@dataclass(frozen=True)
class ModelSpec:
    """The parts of an additive model that do not depend on the basis dimensions."""

    frame: ModelFrame
    family: Family
    parametric: ParametricTerms
    data: DataSummary
    method: str
    select: bool
    gamma: float
    estimates_theta: bool

    @cached_property
    def constant_eta(self) -> float:
        """The link of the mean response, or of its magnitude if the mean is infeasible."""
        mean = self.data.response.mean
        with np.errstate(all="ignore"):
            candidates = self.family.link.apply(np.array([mean, abs(mean), 1.0]))
        return float(candidates[np.isfinite(candidates)][0])

    @property
    def initial_intercept(self) -> float:
        intercept = self.constant_eta - self.data.response.mean_offset
        return intercept if self.frame.design.intercept else 0.0

    @cached_property
    def null_deviance(self) -> float:
        """The deviance of the model that has only the offset and the intercept, if any."""
        design, start = self.frame.design, np.array([self.initial_intercept])
        if design.intercept and not design.offsets:
            return self.data.response.deviance
        solver = _InterceptSolver()
        totals = reduce_weighted(self.frame, self.family, solver.create_pass(start))
        if design.intercept and totals.sums is not None:
            start = solver.solve_quadratic(totals, start).coefficients
            fallback = np.array([self.initial_intercept])
            totals = fit_irls(self.frame, self.family, solver, start, fallback=fallback).totals
        return totals.deviance


class _InterceptSolver:
    """The `QuadraticSolver` of a model whose only coefficient is the intercept."""

    def create_pass(self, coefficients: Floats) -> WeightedPass[Floats]:
        def predict(batch: Batch) -> Observations:
            y, _, offset = get_response(batch)
            return Observations(None, y, np.full(len(y), coefficients[0]) + offset, batch.weights)

        return WeightedPass(predict, lambda _, d: np.array([d.score.sum(), d.weight.sum()]), np.add)

    def solve_quadratic(
        self, totals: PassTotals[Floats], coefficients: Floats
    ) -> QuadraticSolution:
        score, weight = totals.sums
        return QuadraticSolution(coefficients + score / weight, score**2 / weight)

    def compute_penalty(self, coefficients: Floats) -> float:
        return 0.0


class AdditiveModel:
    """The `PenalizedModel` with given bases. Its first pass also finds the centring constraints.

    With `use_cache`, the evaluated bases of rows in memory are kept for later passes.
    """

    def __init__(self, spec: ModelSpec, smooths: Sequence[Smooth], use_cache: bool) -> None:
        frame, family, parametric = spec.frame, spec.family, spec.parametric
        self.spec, self.deviance_unit = spec, spec.data.deviance_unit
        self.frame: BlockReducer = frame
        self.loss: Loss = NewtonLoss(family)
        self.is_least_squares = is_least_squares(family)
        self.can_separate = isinstance(family.distribution, Binomial | Poisson | NegativeBinomial)
        self.can_separate &= family.link.name not in ("identity", "sqrt")
        intercept, constant_eta = spec.initial_intercept, spec.constant_eta
        data = replace(spec.data, points={})  # the passes may be sent to other machines
        # With unit weights, the intercept's row of the Gram matrix has the column sums.
        has_unit_column = self.is_least_squares and frame.design.intercept and not frame.weighted
        cache: dict[int, DesignBlock] = {}
        is_costly = any(basis.multivariate for smooth in smooths for basis in smooth.bases)
        max_values = _MAX_CACHED_THIN_PLATE_VALUES if is_costly else _MAX_CACHED_VALUES
        max_row_values = use_cache * max_values / (frame.source.row_count or np.inf)

        def summarize(batch: Batch) -> tuple[CrossProducts, list[list[Floats]]]:
            block, margins = evaluate_rows(parametric, smooths, batch)
            value_count = block.dense.size + sum(band.values.size for band, _ in block.bands)
            if value_count < max_row_values * len(batch):
                cache[batch.chunk.start] = block
            weights, working_response = _compute_initial_response(batch, family, constant_eta, data)
            residual = working_response - intercept
            score, ones = weights * residual, np.ones((1, len(batch)))
            vectors = [] if has_unit_column else [ones[0]]
            sums = summarize_quadratic_model(
                block, weights, score, float(score @ residual), vectors
            )
            assert sums.vector_products is not None
            column_sums = sums.grams[0, 0] if has_unit_column else sums.vector_products[0]
            return sums, [
                [band.sum_rows(ones)[0] for band in marginal_bands]
                or [column_sums[span].reshape(smooth.level_count, -1).sum(axis=0)]
                for smooth, marginal_bands, (_, span) in zip(
                    smooths, margins, block.bands, strict=True
                )
            ]

        sums, centring_sums = frame.reduce_blocks(
            summarize, lambda a, b: (a[0].merge(b[0]), add_nested(a[1], b[1]))
        )
        matrix = ModelMatrix.from_frame(frame, parametric, smooths, centring_sums, spec.select)
        gram = matrix.reduce_gram(sums.grams[0])
        if not (is_identified := _find_identified_columns(gram, matrix)).all():
            matrix = matrix.select_columns(is_identified)
            gram = matrix.reduce_gram(sums.grams[0])
        self.matrix = matrix
        self.evaluate_batch: BlockEvaluator = lambda batch: (
            cache.get(batch.chunk.start) or matrix.evaluate_batch(batch)
        )
        origin, deviance = np.zeros(matrix.size), float(sums.grams[0, -1, -1])
        origin[:1] = intercept
        self.initial_problem = Problem(
            gram,
            matrix.reduce_sums(sums.grams[0, -1]),
            deviance,
            origin,
            frame.n,
            _build_penalties(matrix, gram, centring_sums, spec),
            spec.method,
            family.distribution.has_fixed_dispersion,
            _compute_rounding_error(family.distribution, data, deviance),
            gamma=spec.gamma,
        )

    def create_pass(
        self, coef: Floats, sensitivity: Floats | None = None, scale: float | None = None
    ) -> WeightedPass[CrossProducts]:
        distribution, evaluate_batch = self.spec.family.distribution, self.evaluate_batch
        coef = self.matrix.expand_coefficients(coef)
        if sensitivity is not None:
            sensitivity = self.matrix.expand_covariance(sensitivity)

        def predict(batch: Batch) -> Observations:
            block = evaluate_batch(batch)
            eta = block.dot(coef) if batch.offset is None else block.dot(coef) + batch.offset
            return Observations(block, batch.y, eta, batch.weights)  # type: ignore[arg-type]

        def summarize(rows: Observations, derivatives: LossDerivatives) -> CrossProducts:
            block, (deviances, score, weight, weight_gradient) = rows.design, derivatives
            vectors = []
            if sensitivity is not None:
                vectors.append(weight_gradient * block.compute_quadratic_forms(sensitivity))
            sums = summarize_quadratic_model(block, weight, score, deviances.sum(), vectors)
            if scale is not None and not distribution.has_fixed_dispersion:
                weights = np.ones(len(block)) if rows.weights is None else rows.weights
                sums.counts = np.array([distribution.count_effective_rows(rows.y, weights, scale)])
            return sums

        return WeightedPass(predict, summarize, CrossProducts.merge)

    def build_problem(self, sums: CrossProducts, coef: Floats) -> Problem:
        matrix, gram, products = self.matrix, sums.grams[0], sums.vector_products
        assert products is not None
        return replace(
            self.initial_problem,
            gram=matrix.reduce_gram(gram),
            score=matrix.reduce_sums(gram[-1]),
            deviance=float(gram[-1, -1]),
            origin=coef,
            count=float(sums.counts[0]),
            weight_gradient=matrix.reduce_sums(products[0]) if len(products) else None,
        )

    def compute_expected_problem(self, coef: Floats) -> Problem:
        totals = reduce_weighted(self.frame, self.spec.family, self.create_pass(coef))
        return self.build_problem(totals.sums, coef)


def _compute_initial_response(
    batch: Batch, family: Family, constant_eta: float, data: DataSummary
) -> tuple[Floats, Floats]:
    """Return the working weights and the working response at means near y."""
    y, weights, offset = get_response(batch)
    if is_least_squares(family):
        return weights, batch.response
    # A Poisson rate starts where the equivalent count with an offset does.
    is_poisson = family.distribution.name == "poisson"
    unit: Any = data.deviance_unit / weights if is_poisson else data.response.mean
    with np.errstate(all="ignore"):
        eta = family.link.apply(family.distribution.compute_initial_mean(y, weights, unit))
        eta = np.where(np.isfinite(family.link.invert(eta) + eta), eta, constant_eta)
    _, score, weight, _ = family.compute_derivatives(y, eta)
    return weights * weight, eta - offset + score / weight


def _compute_rounding_error(
    distribution: Distribution, data: DataSummary, deviance: float
) -> float:
    """Return the deviance that rounding error alone gives a perfect fit."""
    weight, mean = data.response.weight, data.response.mean
    if distribution.name == "gaussian":
        return 1e-30 * weight * mean**2 + 1e-28 * deviance + 1e-280
    return 1e-15 * weight * mean ** (2 - getattr(distribution, "power", 1))


def _build_penalties(
    matrix: ModelMatrix, gram: Floats, centring_sums: Sequence[Sequence[Floats]], spec: ModelSpec
) -> Penalties:
    frame, gamma = spec.frame, spec.gamma
    initial_rho = compute_initial_rho(*matrix.compute_natural_diagonals(gram))
    penalties = Penalties(matrix.penalties, matrix.levels, initial_rho)
    if (count := penalties.null_size) > frame.n or (count == frame.n and len(initial_rho)):
        raise HatmatrixError(
            f"The model has {count:,} unpenalised coefficients but only {frame.n:,} rows. "
            "Use fewer terms, or select=True, or ridge or lasso."
        )
    if len(initial_rho) and gamma * count >= frame.n:
        raise HatmatrixError(
            f"gamma={gamma:g} must be below {frame.n / count:.4g}, the number of rows for each "
            "unpenalised coefficient."
        )
    if not any(smooth.spec.smoothing for smooth in matrix.smooths):
        return penalties
    fixed_values = []
    for index, smooth in enumerate(matrix.smooths):
        terms = [term for term in matrix.terms if term.smooth == index]
        values = np.full(len(terms[0].coordinates.penalties), np.nan)
        if smooth.spec.smoothing:
            values = convert_mgcv_smoothing(smooth, centring_sums[index], len(values), frame)
        fixed_values += [values] * len(terms)
    return penalties.fix_parameters(np.concatenate(fixed_values))


def _find_identified_columns(gram: Floats, matrix: ModelMatrix) -> Mask:
    """Return the columns that are penalised, or independent of the earlier unpenalised columns."""
    unpenalized = np.flatnonzero(~matrix.penalties.any(axis=0))
    is_identified = np.ones(len(gram), dtype=bool)
    while len(unpenalized) > len(matrix.parametric_columns):
        block = gram[unpenalized[:, None], unpenalized]
        factor, failed = lapack.dpotrf(block)
        is_aliased = factor.diagonal() ** 2 <= 1e-11 * block.diagonal()
        is_aliased[failed - 1] |= failed > 0
        if not is_aliased.any() or is_aliased.argmax() < len(matrix.parametric_columns):
            break
        is_identified[unpenalized[is_aliased.argmax()]] = False
        unpenalized = np.delete(unpenalized, is_aliased.argmax())
    return is_identified
