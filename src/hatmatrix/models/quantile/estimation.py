"""The estimates at one quantile. What needs further solves is computed on first use."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from hatmatrix.core.moments import Moments
from hatmatrix.core.types import Floats
from hatmatrix.design.model_frame import ModelFrame
from hatmatrix.errors import HatmatrixError
from hatmatrix.inference.hypotheses import CoefficientEstimates
from hatmatrix.runtime import memory_limit
from hatmatrix.runtime.threads import limit_blas_threads
from hatmatrix.solvers.constrained import compute_column_norms
from hatmatrix.solvers.least_squares import solve_moments
from hatmatrix.solvers.quantile import QuantileProblem, compute_check_loss, solve_quantile

_MATRIX_COPIES = 4
_BLOCK_VALUES = 1 << 17


class QuantileSummary(NamedTuple):
    """`sandwich` is NaN if the density is undefined. The counts only serve the notes of a fit that
    has its rows: `tie_count` rows lie on the fit, and `zero_density_count` have no density."""

    check_loss: float
    null_loss: float
    sandwich: Floats
    is_unique: bool = True
    tie_count: int = 0
    zero_density_count: int = 0


class QuantileEstimates(CoefficientEstimates):
    """The centred coefficients predict `y - response_center`. `summarize` may reference the rows,
    so it is released after its first call, which pickling forces."""

    quantile: float
    moments: Moments
    _summarize: Callable[[], QuantileSummary]

    def __init__(
        self,
        quantile: float,
        moments: Moments,
        response_center: float,
        centered_coef: Floats,
        summarize: Callable[[], QuantileSummary],
    ) -> None:
        shift, coef = np.append(moments.shift[:-1], response_center), centered_coef.copy()
        coef[0] += response_center - shift[:-1] @ centered_coef
        vars(self).update(
            quantile=quantile,
            moments=moments,
            solution=replace(
                solve_moments(moments), shift=shift, shifted_coef=centered_coef, coef=coef
            ),
            lengths=compute_column_norms(moments),
            sigma=math.nan,
            df=moments.row_count - moments.rank,
            pinned=None,
            _summarize=summarize,
        )

    @cached_property
    def summary(self) -> QuantileSummary:
        summary = self._summarize()
        self._summarize = partial(QuantileSummary, *summary)
        return summary

    @property
    def sandwich(self) -> Floats:
        return self.summary.sandwich

    @property
    def has_density(self) -> bool:
        return not np.isnan(self.sandwich).any()

    def check_density(self) -> None:
        if not self.has_density:
            raise HatmatrixError(
                f"The fit at quantile={self.quantile:g} has no standard errors, so there is no "
                "test. Its notes give the cause."
            )

    def test(self, system: Floats, is_one_term: bool = False) -> dict[str, float]:
        self.check_density()
        return super().test(system, is_one_term)

    def __getstate__(self) -> dict[str, Any]:
        return {"summary": self.summary} | vars(self)


def estimate_quantiles(
    frame: ModelFrame, moments: Moments, quantiles: list[float]
) -> list[QuantileEstimates]:
    if (size := 8 * _MATRIX_COPIES * frame.n * len(moments.shift)) > (
        limit := memory_limit.get_memory_limit()
    ):
        raise HatmatrixError(
            f"quantile_regression needs every row in memory at once: {frame.n:,} rows of "
            f"{len(moments.shift):,} columns take {size / 1e9:.2g} GB, and {limit / 1e9:.2g} GB "
            "is available. Use a sample of the rows, or fewer terms."
        )
    rows = frame.materialize_rows()
    # Unlike the mean, the median loses no digits of the other rows to an extreme outlier.
    center = float(np.median(rows.response[:: 1 + len(rows) // 1000])) * moments.intercept
    matrix = rows.subtract_shift(np.append(moments.shift[:-1], center), overwrite=True).to_dense()
    weight_scale = 1.0
    if rows.weights is not None:
        # This scale keeps the whitened columns near unit length.
        weight_scale = math.sqrt(
            np.average(rows.weights, weights=rows.weights / rows.weights.max())
        )
        matrix *= rows.weights[:, None] / weight_scale
    whitening = solve_moments(moments).shifted_covariance_factor
    problem = QuantileProblem(matrix[:, :-1], matrix[:, -1], whitening)

    def estimate_quantile(quantile: float) -> QuantileEstimates:
        with limit_blas_threads(len(whitening)):
            coef, _, is_unique = solve_quantile(problem, quantile)
        centered = whitening @ coef
        # Ties give coefficients of exactly 0, which the change of basis turns into rounding error.
        centered[np.abs(centered) < 1e-14 * np.abs(whitening).sum(axis=1) * np.abs(coef).max()] = 0
        arguments = problem, quantile, coef, is_unique, weight_scale, moments.intercept
        return QuantileEstimates(
            quantile, moments, center, centered, partial(_summarize_solution, *arguments)
        )

    return list(map(estimate_quantile, quantiles))


def _summarize_solution(
    problem: QuantileProblem,
    quantile: float,
    coef: Floats,
    is_unique: bool,
    weight_scale: float,
    has_intercept: bool,
) -> QuantileSummary:
    residuals = problem.compute_residuals(coef)
    null_residuals = problem.y
    if has_intercept:
        weights = problem.matrix[:, 0]
        level = np.quantile(problem.y / weights, quantile, method="inverted_cdf", weights=weights)
        null_residuals = problem.y - level * weights
    rounding = 1e-11 * (np.abs(problem.y - residuals).mean() + np.median(np.abs(residuals)))
    is_tied = np.abs(residuals) <= rounding
    with limit_blas_threads(len(coef)):
        densities = _estimate_densities(problem, quantile, coef, rounding)
        sandwich = _compute_sandwich(problem, densities)
    return QuantileSummary(
        check_loss=weight_scale * compute_check_loss(residuals * ~is_tied, quantile),
        null_loss=weight_scale * compute_check_loss(null_residuals, quantile),
        sandwich=math.sqrt(quantile * (1 - quantile)) * sandwich,
        is_unique=is_unique,
        tie_count=int(np.count_nonzero(is_tied)),
        zero_density_count=int(np.count_nonzero(densities == 0)),
    )


def _estimate_densities(
    problem: QuantileProblem, quantile: float, start: Floats, rounding: float
) -> Floats:
    """Return each row's difference quotient of two adjacent quantiles (Hendricks and Koenker 1992)
    at Hall and Sheather's (1988) bandwidth, or 0 where those quantiles touch or cross."""
    score = special.ndtri(quantile)
    shape = 1.5 * math.exp(-(score**2)) / (2 * math.pi) / (2 * score**2 + 1)
    bandwidth = math.cbrt(special.ndtri(0.975) ** 2 * shape / len(problem.y))
    while bandwidth >= min(quantile, 1 - quantile):
        bandwidth /= 2
    lower, upper = (solve_quantile(problem, quantile + h, start) for h in (-bandwidth, bandwidth))
    widths = problem.matrix @ (problem.whitening @ (upper.coef - lower.coef))
    return 2 * bandwidth / np.where(widths > rounding, widths, np.inf)


def _compute_sandwich(problem: QuantileProblem, densities: Floats) -> Floats:
    """Return H^-1 L, where H = X' diag(densities) X and L L' = X'X, or NaN if H is singular."""
    rank = problem.whitening.shape[1]
    gram, hessian = np.zeros((2, rank, rank))
    step = max(_BLOCK_VALUES // rank, 1000)
    for start in range(0, len(densities), step):
        rows = problem.take(block := slice(start, start + step))
        gram += rows.T @ rows
        hessian += rows.T * densities[block] @ rows
    if np.linalg.matrix_rank(hessian, rtol=1e-12, hermitian=True) < rank:
        return np.full((rank, rank), np.nan)
    values, vectors = np.linalg.eigh(gram)
    return np.linalg.solve(hessian, vectors * np.sqrt(np.abs(values)) @ vectors.T)
