"""The predictor of an additive model."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate

import numpy as np

from hatmatrix.core.design_block import DesignBlock
from hatmatrix.core.rank import invert_triangular
from hatmatrix.core.types import Floats, Mask
from hatmatrix.design.batch import Batch
from hatmatrix.design.design import Design
from hatmatrix.design.smooths.model_matrix import ModelMatrix
from hatmatrix.families.family import Family
from hatmatrix.inference.covariance import RobustCovariance
from hatmatrix.inference.hypotheses import CoefficientEstimates
from hatmatrix.inference.smooth_tests import Posterior
from hatmatrix.models.family_errors import FamilyErrors
from hatmatrix.models.predictor import BasisTerm, LinkEstimate, Predictor, Scale
from hatmatrix.reporting.tables import Table
from hatmatrix.solvers.constrained import compute_column_norms
from hatmatrix.solvers.least_squares import LeastSquaresSolution, solve_moments


@dataclass(frozen=True, eq=False, kw_only=True)
class AdditivePredictor(Predictor):
    """`posterior` has the coefficients of `matrix`, with their expected information.

    The coefficients of `get_estimates` are those of the design's columns, followed by those of the
    smooths' sparse bases, so that the Jacobian is banded.
    """

    family: Family
    matrix: ModelMatrix
    posterior: Posterior
    log_smoothing: Floats
    robust: RobustCovariance | None = None
    undefined_reason: str = (
        "those rows break a dependency among the columns, or give a mean that the link rules out"
    )

    @cached_property
    def basis_coef(self) -> Floats:
        return self.matrix.expand_coefficients(self.posterior.coef)

    @cached_property
    def basis_inverse(self) -> Floats:
        """The inverse of the penalised information, mapped to the sparse columns."""
        return self.matrix.expand_covariance(self.posterior.inverse)

    @cached_property
    def bread_factor(self) -> Floats:
        """The upper triangle L for which `posterior.inverse` is L L'."""
        information = self.posterior.gram + np.diag(self.posterior.ridge)
        return invert_triangular(np.linalg.cholesky(information, upper=True))

    @cached_property
    def reported(self) -> Posterior:
        """`posterior`, with `scale * inverse` and `df` those of the requested covariance."""
        posterior = self.posterior
        if self.robust is None:
            return posterior
        factor, df = self.bread_factor @ self._error_factor, posterior.df
        df = self.robust.df if self.robust.cluster_count and math.isfinite(df) else df
        return posterior._replace(inverse=factor @ factor.T / posterior.scale, df=df)

    @cached_property
    def basis_covariance(self) -> Floats:
        inverse = self.basis_inverse
        if self.robust is not None:
            inverse = self.matrix.expand_covariance(self.reported.inverse)
        return self.posterior.scale * inverse

    @cached_property
    def term_edf(self) -> Floats:
        edf = self.posterior.edf
        return np.array([max(edf[span].sum(), 0.0) for span in self.matrix.spans])

    def get_error_scale(self) -> tuple[float, float]:
        return math.sqrt(self.posterior.scale), self.reported.df

    def compute_eta(self, batch: Batch, block: DesignBlock | None = None) -> Floats:
        """`block` is the evaluated model matrix of `batch`, if the caller has it."""
        eta = (block or self.matrix.evaluate_batch(batch)).dot(self.basis_coef)
        if (moments := self.matrix.parametric.moments) is not None:
            eta[~solve_moments(moments).find_estimable(batch)] = np.nan
        return eta if batch.offset is None else eta + batch.offset

    def predict_block(self, batch: Batch, scale: Scale = "response") -> Floats:
        eta = self.compute_eta(batch)
        return eta if scale == "link" else self._compute_mean(eta)

    def compute_leverage(self, batch: Batch, block: DesignBlock | None = None) -> Floats:
        block = block or self.matrix.evaluate_batch(batch)
        return np.maximum(block.compute_quadratic_forms(self.basis_inverse), 0.0)

    def estimate_eta(self, batch: Batch) -> LinkEstimate:
        block = self.matrix.evaluate_batch(batch)
        eta, leverage = self.compute_eta(batch, block), self.compute_leverage(batch, block)
        eta[np.isnan(self._compute_mean(eta))] = np.nan
        variance = self.posterior.scale * leverage
        if self.robust is not None:
            variance = np.maximum(block.compute_quadratic_forms(self.basis_covariance), 0.0)
        return LinkEstimate(eta, np.sqrt(variance), leverage)

    def compute_intervals(
        self, batch: Batch, kind: str, level: float, weights: Floats | float
    ) -> Table:
        table = super().compute_intervals(batch, kind, level, weights)
        if kind != "prediction" or not (variance := self._compute_unseen_variance(batch)).any():
            return table
        # A new observation at an unseen level also has that level's random effect.
        mean = table["fitted"]
        slope = next(self.link.differentiate(self.compute_eta(batch), mean))
        std_error = np.sqrt(table["std_error"] ** 2 + slope**2 * variance)
        lower, upper = self.errors.compute_prediction_limits(
            mean, std_error, weights, *self.get_error_scale(), level
        )
        return table | {"lower": lower, "upper": upper}

    def compute_observations(self, batch: Batch) -> Table:
        assert batch.y is not None
        mean = self._compute_mean(eta := self.compute_eta(batch))
        table = {"fitted": mean, "residual": batch.y - mean}
        if self.family.distribution.name != "gaussian":
            weights = np.ones(len(batch)) if batch.weights is None else batch.weights
            residuals = self.family.compute_deviance_residuals(batch.y, eta, weights)
            table["deviance_residual"] = residuals
        return table

    def compute_jacobian(self, batch: Batch) -> DesignBlock:
        return batch.append_bands([s.evaluate(batch.extras)[0] for s in self.matrix.smooths])

    def differentiate_jacobian(
        self, batch: Batch, tangent: DesignBlock, extras: Mapping[str, Floats]
    ) -> DesignBlock:
        smooths = self.matrix.smooths
        return tangent.append_bands([s.differentiate(batch.extras, extras) for s in smooths])

    def list_basis_terms(self) -> list[BasisTerm]:
        smooths, start = self.matrix.smooths, len(self.matrix.parametric.aliased)
        edges = list(accumulate((smooth.column_count for smooth in smooths), initial=start))
        return [
            BasisTerm(span, (*s.spec.variables, *filter(None, [s.spec.by])), tuple(s.groups))
            for s, span in zip(smooths, map(slice, edges, edges[1:], strict=False), strict=True)
        ]

    def get_estimates(self) -> CoefficientEstimates:
        return self._estimates

    def find_unseen_levels(self, batch: Batch) -> Mask:
        smooths = (smooth for smooth in self.matrix.smooths if smooth.groups)
        return np.column_stack([smooth.find_unseen_rows(batch.extras) for smooth in smooths])

    def drop_terms(self, excluded: Collection[int]) -> AdditivePredictor:
        """Return a predictor without the terms at these indices, for point predictions only."""
        matrix, is_kept = self.matrix.drop_terms(excluded)
        posterior = self.posterior._replace(coef=self.posterior.coef[is_kept])
        is_weighted = self.errors.is_weighted
        return build_predictor(self.family, matrix, posterior, self.log_smoothing, is_weighted)

    @cached_property
    def _error_factor(self) -> Floats:
        """A factor of the sandwich's meat plus the prior's squared bias, which the Bayesian
        covariance also includes, in the coordinates of `bread_factor`."""
        assert self.robust is not None
        variances = self.posterior.scale * self.posterior.ridge
        bias_factor = (self.bread_factor.T * np.sqrt(variances))[:, variances > 0]
        return np.hstack([self.robust.covariance_factor, bias_factor])

    @cached_property
    def _estimates(self) -> CoefficientEstimates:
        parametric = self.matrix.parametric
        shifted = self.matrix.map_to_design(
            np.column_stack([self.posterior.coef, self.bread_factor])
        )
        count, width = len(parametric.aliased), len(shifted)
        shift, norms = np.zeros(width + 1), np.ones(width)
        shift[:count], null_space, tolerance = parametric.shift[:-1], shifted[:count, :0], norms[:0]
        if (moments := parametric.moments) is not None:
            unpenalized = solve_moments(moments)
            null_space, tolerance = unpenalized.null_space, unpenalized.null_tolerance
            shift[:count], norms[:count] = moments.shift[:-1], compute_column_norms(moments)
        original = shifted.copy()
        original[0] -= shift[:-1] @ shifted
        solution = LeastSquaresSolution(
            shift=shift,
            shifted_coef=shifted[:, 0],
            coef=original[:, 0],
            aliased=np.pad(parametric.aliased, (0, width - count)),
            covariance_factor=original[:, 1:],
            shifted_covariance_factor=shifted[:, 1:],
            null_space=np.pad(null_space, ((0, width - count), (0, 0))),
            null_tolerance=tolerance,
            rss=math.nan,
        )
        error_factor = None if self.robust is None else self._error_factor
        return CoefficientEstimates(solution, norms, *self.get_error_scale(), error_factor, None)

    def _compute_mean(self, eta: Floats) -> Floats:
        return self.family.distribution.mask_infeasible(self.link.invert(eta))

    def _compute_unseen_variance(self, batch: Batch) -> Floats:
        """Return the variance of each row's eta that is due to the effects of unseen levels."""
        variance = np.zeros(len(batch))
        for term, span in zip(self.matrix.terms, self.matrix.spans, strict=True):
            smooth = self.matrix.smooths[term.smooth]
            if not smooth.groups or not (is_unseen := smooth.find_unseen_rows(batch.extras)).any():
                continue
            multiplier = is_unseen.astype(np.float64)
            for name in smooth.bounds:
                multiplier *= batch.extras[name]
            if by := smooth.spec.by:
                column = batch.extras[by]
                multiplier *= column if term.level is None else column.codes == term.level
            # Under fx=TRUE the effects have no distribution.
            effect_variance = self.posterior.scale / (self.posterior.ridge[span.start] or np.nan)
            variance += np.where(multiplier, multiplier**2 * effect_variance, 0.0)
        return variance


def build_predictor(
    family: Family,
    matrix: ModelMatrix,
    posterior: Posterior,
    log_smoothing: Floats,
    is_weighted: bool,
    robust: RobustCovariance | None = None,
) -> AdditivePredictor:
    return AdditivePredictor(
        errors=FamilyErrors(is_weighted, family.distribution),
        link=family.link,
        random_effect_labels=tuple(s.spec.label for s in matrix.smooths if s.groups),
        family=family,
        matrix=matrix,
        posterior=posterior,
        log_smoothing=log_smoothing,
        robust=robust,
    )


def allow_unseen_levels(design: Design, matrix: ModelMatrix) -> Design:
    """Return the design for new rows, which accepts new levels of the random effects' factors."""
    names = {n for s in matrix.smooths if s.groups for n in (*s.groups, *s.spec.variables)}
    # A `by` factor has a curve for each level, so it has no population-level prediction.
    names -= {smooth.spec.by for smooth in matrix.smooths}
    extras = {
        name: replace(variable, allows_unseen=True)
        for name, variable in design.extras.items()
        if name in names and variable.levels is not None
    }
    return replace(design, extras={**design.extras, **extras}) if extras else design
