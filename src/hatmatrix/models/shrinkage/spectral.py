"""The fits that filter the principal directions of X: ridge, PCR and PLS."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from hatmatrix.core.folds import FoldSplits
from hatmatrix.core.types import Floats, Mask
from hatmatrix.design.batch import Batch
from hatmatrix.design.design import Design
from hatmatrix.design.model_frame import ModelFrame
from hatmatrix.inference.estimates import build_estimate_columns
from hatmatrix.models.error_structure import ErrorStructure
from hatmatrix.models.predictor import LinkEstimate
from hatmatrix.models.shrinkage.predictor import (
    ShrinkagePredictor,
    build_solution,
    list_constant_columns,
)
from hatmatrix.models.shrinkage.training_data import compute_centered_moments, load_rows, needs_rows
from hatmatrix.reporting.tables import Table
from hatmatrix.runtime.threads import limit_blas_threads
from hatmatrix.solvers.cross_validation import map_folds
from hatmatrix.solvers.least_squares import LeastSquaresSolution
from hatmatrix.solvers.ridge_rules import estimate_prior_variance
from hatmatrix.solvers.spectral import Scatter, Spectrum, TestFoldProjection, decompose_scatter

_MIN_PARALLEL_WIDTH = 90  # columns


@dataclass(frozen=True, eq=False)
class NullSpaceVariance:
    """The prior variance, over sigma^2, that the directions outside the row space of X add to
    each coefficient, and on average to the mean of a new row."""

    coef: Floats
    mean: float


@dataclass(frozen=True, eq=False)
class SpectralFilter:
    """A fit as one filter factor for each principal direction.

    The factors of partial least squares depend on y through `pls_scores`, and can exceed 1.
    """

    design: Design
    spectrum: Spectrum
    filter_factors: Floats
    includes_bias: bool
    pls_scores: Floats | None = None

    @property
    def df_model(self) -> float:
        """The trace of the derivative of the fitted values with respect to y."""
        trace, scores = float(self.filter_factors.sum()), self.pls_scores
        if scores is None:
            return trace
        trace += 2 * float((scores**2).sum(axis=0) @ (1 - self.filter_factors))
        return float(np.clip(trace, len(scores), self.spectrum.rank))

    @property
    def df_residual(self) -> float:
        spectrum = self.spectrum
        squares = np.minimum((1 - self.filter_factors) ** 2, 1)
        return spectrum.total_df - spectrum.rank + float(squares.sum())

    def build_solution(self, covariance_factor: Floats) -> LeastSquaresSolution:
        spectrum = self.spectrum
        slopes = spectrum.compute_standardized_coef(self.filter_factors) / spectrum.column_norms
        center, rss = (
            spectrum.shift + spectrum.offset,
            float(spectrum.compute_rss(self.filter_factors)),
        )
        return build_solution(self.design, center, spectrum.weight, slopes, covariance_factor, rss)

    @cached_property
    def uncertainty(self) -> tuple[LeastSquaresSolution, NullSpaceVariance | None]:
        """The solution with a factor of its mean squared error matrix, and what that omits.

        The error is the posterior expectation under an isotropic normal prior. The posterior
        never shrinks a direction more than the fit, so an unshrunk fit has the errors of `ols`.
        """
        spectrum, filter_factors = self.spectrum, self.filter_factors
        axes, values = spectrum.axes, spectrum.singular_values
        variance = (
            float(spectrum.compute_rss(filter_factors)) / self.df_residual
            if self.df_residual > 1e-9
            else 0.0
        )
        if not (self.includes_bias and variance and spectrum.rank):
            if (scores := self.pls_scores) is not None:  # the delta method
                jacobian = np.diag(filter_factors) + 2 * scores.T @ scores * (1 - filter_factors)
                return self.build_solution(axes / values @ jacobian), None
            used = slice(np.count_nonzero(filter_factors))
            return self.build_solution(axes[:, used] * (filter_factors / values)[used]), None
        prior_ratio = estimate_prior_variance(spectrum) / variance
        posterior = np.maximum(
            spectrum.compute_ridge_factors(1 / prior_ratio), np.minimum(filter_factors, 1)
        )
        bias = (
            axes @ spectrum.compute_component_coef(posterior - filter_factors) / np.sqrt(variance)
        )
        solution = self.build_solution(
            np.column_stack([axes * (np.sqrt(posterior) / values), bias])
        )
        return solution, self._compute_null_variance(axes, prior_ratio)

    def _compute_null_variance(self, axes: Floats, prior_ratio: float) -> NullSpaceVariance:
        spectrum = self.spectrum
        coef, intercept, mean = np.zeros(len(axes)), 0.0, 0.0
        if spectrum.rank < (column_count := np.isfinite(spectrum.column_norms).sum()):
            coef = prior_ratio * np.maximum(spectrum.column_norms**-2 - np.vecdot(axes, axes), 0)
            center = (spectrum.shift + spectrum.offset)[:-1]
            squared_norm = np.sum((center / spectrum.column_norms) ** 2) - np.sum(
                (center @ axes) ** 2
            )
            intercept = prior_ratio * max(float(squared_norm), 0.0)
            if column_count > spectrum.total_df:
                # The harmonic mean is a row's squared distance from the span of the other rows.
                harmonic_mean = spectrum.rank / float(np.sum(spectrum.singular_values**-2))
                mean = prior_ratio * harmonic_mean * spectrum.count / spectrum.weight
        return NullSpaceVariance(np.append([intercept] * spectrum.intercept, coef), mean)


@dataclass(frozen=True, eq=False, kw_only=True)
class SpectralPredictor(ShrinkagePredictor):
    """Its covariance factor can be as large as X, so `spectral_filter` computes it on demand, and
    only a detached fit holds it in `solution` and `null_variance`. The latter is None if the
    standard errors exclude the bias.
    """

    null_variance: NullSpaceVariance | None = None
    spectral_filter: SpectralFilter | None = None

    @property
    def _uncertainty(self) -> tuple[LeastSquaresSolution, NullSpaceVariance | None]:
        if self.spectral_filter:
            return self.spectral_filter.uncertainty
        return self.solution, self.null_variance

    def materialize_covariance(self) -> Self:
        solution, null_variance = self._uncertainty
        return replace(self, solution=solution, null_variance=null_variance, spectral_filter=None)

    def tabulate_coefficients(self, names: list[str], level: float) -> Table:
        solution, null_variance = self._uncertainty
        variance = np.vecdot(solution.covariance_factor, solution.covariance_factor)
        variance += null_variance.coef if null_variance else 0
        std_error = self.get_error_scale()[0] * np.sqrt(variance)
        std_error[self.solution.aliased] = np.nan
        columns = build_estimate_columns(self.coef, std_error, self.df_residual, level)
        del columns["statistic"], columns["p_value"]  # a biased estimate has no t test
        return {"term": names, **columns}

    def compute_leverage(self, batch: Batch) -> Floats:
        return self._uncertainty[0].compute_unit_variances(batch)

    def estimate_eta(self, batch: Batch) -> LinkEstimate:
        leverage, null_variance = self.compute_leverage(batch), self._uncertainty[1]
        variance = leverage + (null_variance.mean if null_variance else 0)
        std_error = self.get_error_scale()[0] * np.sqrt(variance)
        return LinkEstimate(self.compute_eta(batch), std_error, leverage)

    def describe_errors(self, setting: str) -> str:
        if self._uncertainty[1]:
            return (
                "Standard errors and intervals include the bias of shrinkage (empirical Bayes), "
                "so their level holds on average over the coefficients. "
                "adjust_for_selection=False gives the sampling variance alone."
            )
        return (
            f"Standard errors and intervals show sampling spread with {setting} held fixed. They "
            "leave out the bias of shrinking, so they are not tests, and may miss the true values "
            "more often than their level says."
        )


def build_spectral_predictor(
    frame: ModelFrame,
    spectrum: Spectrum,
    filter_factors: Floats,
    includes_bias: bool,
    pls_scores: Floats | None = None,
) -> SpectralPredictor:
    spectral_filter = SpectralFilter(
        frame.design, spectrum, filter_factors, includes_bias, pls_scores
    )
    return SpectralPredictor(
        errors=ErrorStructure(frame.weighted),
        solution=spectral_filter.build_solution(np.zeros((len(spectrum.column_norms), 0))),
        spectral_filter=spectral_filter,
        null_deviance=spectrum.total,
        df_model=spectral_filter.df_model,
        df_residual=spectral_filter.df_residual,
        constant_columns=list_constant_columns(frame.design, spectrum.column_norms),
    )


class FoldScatters:
    """The scatter of any set of folds, from one pass over the data."""

    def __init__(self, frame: ModelFrame, folds: Any, seed: Any) -> None:
        intercept = frame.design.intercept
        self.width = len(frame.design.names)
        self.splits = FoldSplits() if folds is None else frame.splits

        def read_rows() -> tuple[Any, Callable[[Mask], Scatter]]:
            rows = load_rows(frame, folds, seed)
            return np.bincount(rows.folds, rows.weights), lambda is_selected: Scatter.from_rows(
                rows.matrix,
                rows.y,
                rows.weights,
                np.flatnonzero(is_selected[rows.folds]),
                intercept,
            )

        if needs_rows(frame):
            group_weights, self.compute_scatter = read_rows()
            self.compute_test_scatter = self.compute_scatter
        else:
            groups = compute_centered_moments(frame, folds, seed, refine=True)
            group_weights = groups.plain.grams[:, 0, 0]
            self.compute_scatter = lambda is_selected: Scatter.from_groups(
                groups, is_selected, intercept
            )
            # One fold can be wide though the full data is tall.
            is_wide = len(groups) > 1 and frame.n <= len(groups) * self.width
            self.compute_test_scatter = read_rows()[1] if is_wide else self.compute_scatter
        self.group_count = len(group_weights)
        self.fold_weights = self.splits.sum_test_weights(group_weights)

    def decompose_all(self) -> Spectrum:
        with limit_blas_threads(self.width):
            return decompose_scatter(self.compute_scatter(np.ones(self.group_count, dtype=bool)))

    def project_test_folds(self) -> list[TestFoldProjection]:
        """Each fold's test rows, projected on the decomposition of its training rows."""

        def project_fold(fold: int, advance: Callable[[], None]) -> TestFoldProjection:
            training, test = self.splits.select_groups(fold, self.group_count)
            result = decompose_scatter(self.compute_scatter(training)).project_test_rows(
                self.compute_test_scatter(test)
            )
            advance()
            return result

        return map_folds(project_fold, self.fold_weights, is_small=self.width < _MIN_PARALLEL_WIDTH)
