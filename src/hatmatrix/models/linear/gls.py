"""Generalised least squares: errors that are correlated, or whose variance changes."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
lazy from scipy.linalg import issymmetric

from hatmatrix.core.note import Note
from hatmatrix.data.types import (
    ColumnLike,
    FormulaOrMatrix,
    LinearEquations,
    SupportsShape,
    TableLike,
    Weights,
)
from hatmatrix.design.clusters import build_cluster_labels
from hatmatrix.design.design import Design
from hatmatrix.design.frame_builder import build_model_frame
from hatmatrix.design.model_frame import ModelFrame
from hatmatrix.errors import HatmatrixError, check_choice, check_keywords
from hatmatrix.inference.estimates import compute_gaussian_likelihood
from hatmatrix.inference.whitening import (
    compute_log_information,
    estimate_rho,
)
from hatmatrix.models.capabilities import ALL_CAPABILITIES
from hatmatrix.models.fit import Fit
from hatmatrix.models.linear.error_structures import (
    Ar1Errors,
    GlsErrors,
    KnownCovariance,
    ModelledVariance,
)
from hatmatrix.models.linear.fit import build_linear_fields
from hatmatrix.models.linear.model import LeastSquaresModel
from hatmatrix.models.linear.ols import solve_least_squares
from hatmatrix.models.linear.options import apply_options
from hatmatrix.models.linear.variance_model import estimate_variance, read_variance
from hatmatrix.reporting.numbers import format_linear_combination

_NEAR_UNIT_ROOT = 0.999


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class GlsFit(Fit):
    """A linear model whose errors are correlated or have unequal variances."""

    capabilities = ALL_CAPABILITIES

    title: str = "Generalised least squares"

    least_squares: LeastSquaresModel
    errors: GlsErrors

    @property
    def rho(self) -> float | None:
        """The AR(1) correlation of consecutive rows' errors, if that was estimated."""
        return self.errors.rho if isinstance(self.errors, Ar1Errors) else None

    @property
    def variance_coef(self) -> dict[str, float]:
        """The slope of the log variance in each column of the variance model.

        >>> fit = hm.gls("dist ~ speed", "examples/cars.csv", variance="~ speed")
        >>> round(fit.variance_coef["speed"], 3)
        0.117
        """
        if not isinstance(self.errors, ModelledVariance):
            return {}
        slopes = self.errors.variance.log_variance.shifted_coef[1:].tolist()
        return dict(zip(self.errors.variance.design.names[1:], slopes, strict=True))

    def _compute_likelihood(self) -> dict[str, float]:
        """Return the restricted likelihood if that was maximised, and the ordinary one."""
        moments, solution = self.least_squares.moments, self.least_squares.solution
        parameter_count = solution.rank + self.errors.parameter_count
        ordinary = compute_gaussian_likelihood(
            solution.rss, self.n, parameter_count, moments.log_weight
        )
        if isinstance(self.errors, KnownCovariance) or self.least_squares.constraints:
            return ordinary
        log_weight = moments.log_weight - compute_log_information(moments)
        restricted = compute_gaussian_likelihood(
            solution.rss, self.n - solution.rank, parameter_count, log_weight
        )
        return restricted | {f"ordinary_{name}": value for name, value in ordinary.items()}

    def compute_statistics(self) -> dict[str, Any]:
        statistics = super().compute_statistics() | self._compute_likelihood()
        return statistics if self.rho is None else statistics | {"rho": self.rho}

    def list_remarks(self) -> list[str]:
        lines = ["Errors: a known covariance, up to a factor"] * isinstance(
            self.errors, KnownCovariance
        )
        if self.rho is not None:
            lines.append(f"Errors: AR(1) in row order, rho = {self.rho:.4f} (REML)")
        if slopes := self.variance_coef:
            combination = format_linear_combination(list(slopes.values()), list(slopes))
            lines.append(f"Errors: variance proportional to exp({combination}) (REML)")
        if (aic := self.statistics().get("ordinary_aic")) is not None:
            lines.append(
                f"AIC and BIC are REML's. Against ols or other terms, use ordinary_aic ({aic:.1f})."
            )
        return lines + super().list_remarks()

    def collect_notes(self) -> list[Note]:
        notes = super().collect_notes()
        if self.rho is not None and abs(self.rho) > _NEAR_UNIT_ROOT:
            notes.append(Note("linear.near_unit_root", rho=self.rho))
        if self.rho is not None and self.n_dropped:
            notes.append(Note("linear.ar1_gaps", dropped_count=self.n_dropped))
        return notes


@check_keywords
def gls(
    formula: FormulaOrMatrix,
    data: TableLike,
    *,
    sigma: ArrayLike | SupportsShape | None = None,
    correlation: str | None = None,
    variance: str | None = None,
    constraints: LinearEquations | None = None,
    covariance: str = "classical",
    cluster: ColumnLike | None = None,
    lags: int | None = None,
    weights: Weights = None,
    missing: str = "drop",
    intercept: bool = True,
) -> GlsFit:
    """Fit a linear model whose errors are correlated or have unequal variances.

    Parameters
    ----------
    formula, data
        As for `ols`.
    sigma
        The errors' covariance matrix, up to a factor, with a row for each row of the data.
    correlation
        "ar1" estimates the correlation of consecutive rows by REML.
    variance
        A formula such as "~ z" for the log of the variance, which is estimated by REML.
    constraints, covariance, cluster, lags, weights, missing, intercept
        As for `ols`.

    Examples
    --------
    >>> round(hm.gls("Employed ~ GNP", "examples/longley.csv", correlation="ar1").rho, 2)
    0.32
    """
    if (option_count := sum(option is not None for option in (sigma, correlation, variance))) != 1:
        raise HatmatrixError(
            'gls takes one of sigma=, correlation="ar1" and variance="~ z", '
            f"but {option_count} were given."
        )
    if correlation is not None:
        check_choice("correlation", correlation, ("ar1",))
    variance_formula, auxiliary = (None, None) if variance is None else read_variance(variance)
    labels = build_cluster_labels(cluster)
    options: dict[str, Any] = {"weights": weights, "missing": missing, "intercept": intercept}
    frame = build_model_frame(formula, data, labels=labels, auxiliary=auxiliary, **options)
    errors: GlsErrors
    model = solve_least_squares(frame)
    ols_moments = model.moments
    if sigma is not None:
        errors = _factor_covariance(sigma, frame)
    elif not ols_moments.rss or ols_moments.row_count - ols_moments.rank < 2:
        cause = (
            f"there are too few rows ({ols_moments.row_count})"
            if ols_moments.rss
            else "the fit is perfect"
        )
        raise HatmatrixError(f"The error structure cannot be estimated, because {cause}.")
    elif variance_formula is not None and auxiliary is not None:
        design = Design(
            variance_formula, tuple(frame.variables.auxiliary[name] for name in auxiliary), None
        )
        errors = ModelledVariance(frame.weighted, estimate_variance(frame, ols_moments, design))
    else:
        errors = Ar1Errors(frame.weighted, estimate_rho(model.get_residuals("gls"), model.n))
    model = replace(model, whitener=errors).solve_moments(ols_moments)
    model = apply_options(model, constraints, covariance, lags)
    return GlsFit(**build_linear_fields(model, errors=errors), errors=errors)


def _factor_covariance(sigma: Any, frame: ModelFrame) -> KnownCovariance:
    """Return the Cholesky factor of the submatrix of `sigma` for the rows used."""
    try:
        matrix = np.asarray(sigma.toarray() if hasattr(sigma, "toarray") else sigma, np.float64)
    except TypeError, ValueError:
        raise HatmatrixError(
            f"sigma must be a matrix of numbers, but the {type(sigma).__name__} cannot be "
            f"converted."
        ) from None
    row_count = frame.reduce_blocks(lambda batch: batch.chunk.size, lambda a, b: a + b)
    if matrix.shape != (row_count, row_count):
        hint = " For variances alone, pass weights=1/variance to ols." * (matrix.ndim == 1)
        raise HatmatrixError(
            f"sigma must be {row_count:,} by {row_count:,}, not {matrix.shape}.{hint}"
        )
    if frame.n < row_count:
        used = frame.collect_arrays(lambda batch: {"row": batch.positions})["row"]
        matrix = matrix[np.ix_(used, used)]
    if not np.isfinite(matrix).all():
        raise HatmatrixError(
            f"sigma contains {matrix[~np.isfinite(matrix)][0]}, but must be finite."
        )
    diagonal = matrix.diagonal()
    scale = np.sqrt(np.abs(diagonal))
    if not issymmetric(matrix) and (abs(matrix - matrix.T) > 1e-8 * np.outer(scale, scale)).any():
        raise HatmatrixError(
            "sigma is not symmetric: it differs from its transpose by up to "
            f"{abs(matrix - matrix.T).max():g}."
        )
    try:
        lower: Any = np.linalg.cholesky(matrix.T if matrix.flags.c_contiguous else matrix)
        if (lower.diagonal() <= 1e-7 * scale).any():
            raise np.linalg.LinAlgError
    except np.linalg.LinAlgError:
        raise HatmatrixError(
            "sigma is not positive definite: a linear combination of the errors would have a "
            "variance of 0 or less."
        ) from None
    common_variance = float(diagonal[0]) if np.ptp(diagonal) <= 1e-12 * diagonal[0] else None
    return KnownCovariance(frame.weighted, common_variance, lower)
