"""The statistics, standardised coefficients and remarks of a least-squares model."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from hatmatrix.errors import HatmatrixError, format_list
from hatmatrix.inference.estimates import (
    compute_f_p_value,
    compute_gaussian_likelihood,
    compute_variance_explained,
)
from hatmatrix.inference.finding import Finding
from hatmatrix.inference.hypotheses import compute_robust_wald_statistic
from hatmatrix.models.linear.model import LeastSquaresModel
from hatmatrix.models.response_scale import ResponseInverse
from hatmatrix.reporting.tables import Table
lazy from hatmatrix.models.linear.notes import format_slope_comparisons


def compute_statistics(model: LeastSquaresModel) -> dict[str, Any]:
    rank, rss, first = model.solution.rank, model.solution.rss, int(model.design.intercept)
    effects = model.moments.cholesky_factor[first:-1, -1]
    explained = float(effects @ effects) + (model.moments.rss - rss)
    if not rss and explained <= model.moments.rank_tolerance.rounding_error[-1] ** 2:
        explained = 0.0
    statistics = {
        "df_model": max(rank - first, 0),
        "df_residual": model.n - rank,
        **compute_variance_explained(explained, rss, rank - first, model.n - rank),
        **compute_gaussian_likelihood(rss, model.n, rank, model.moments.log_weight),
    }
    if model.sandwich is not None and model.sandwich.cluster_count:
        statistics |= {"n_clusters": model.sandwich.cluster_count, "df_tests": model.sandwich.df}
    if (selection := model.selection) is not None:
        statistics |= {
            "sigma": selection.sigma,
            "f_statistic": selection.f_statistic,
            "f_p_value": selection.f_p_value,
            "df_sigma": selection.df,
            "df_overall": selection.f_df,
            "df_tests": selection.df,
        }
    is_classical = model.sandwich is None and model.constraints is None
    return statistics if is_classical else statistics | _test_all_slopes(model)


def _test_all_slopes(model: LeastSquaresModel) -> dict[str, float]:
    """Test that all slopes are 0. The result is NaN if the constraints exclude that."""
    first, is_estimable = int(model.design.intercept), ~model.solution.aliased
    slopes = np.flatnonzero(is_estimable)[first:]
    if model.sandwich is not None and model.constraints is None and len(slopes):
        effects, factor = (
            model.moments.cholesky_factor[slopes, -1],
            model.sandwich.covariance_factor,
        )
        statistic = compute_robust_wald_statistic(effects, factor[first:], factor) / len(slopes)
        p_value = compute_f_p_value(statistic, len(slopes), model.sandwich.df)
        return {"f_statistic": statistic, "f_p_value": p_value}
    try:
        test = model.estimates.test(np.eye(len(model.moments.shift))[slopes])
    except HatmatrixError:
        return {"f_statistic": math.nan, "f_p_value": math.nan}
    names = {"df_model": "df", "f_statistic": "statistic", "f_p_value": "p_value"}
    return {name: test[key] for name, key in names.items()}


def standardize_coefficients(model: LeastSquaresModel, level: float) -> Table:
    if not model.design.intercept:
        raise HatmatrixError(
            "standardized() needs an intercept, because centring would change this model."
        )
    norms = np.linalg.norm(model.moments.cholesky_factor[1:, 1:], axis=0)
    if not norms[-1]:
        raise HatmatrixError("The response is constant, so it cannot be standardised.")
    scale = norms[:-1] / norms[-1]
    estimate, std_error = (
        model.estimates.get_coefficients()[1:] * scale,
        model.estimates.compute_std_errors()[1:] * scale,
    )
    columns = model.estimates.tabulate_estimates(estimate, std_error, level)
    return {"term": model.design.names[1:], **columns}


def list_remarks(
    model: LeastSquaresModel, findings: Sequence[Finding], is_inverted: bool
) -> list[str]:
    """`is_inverted` is true if predictions undo the response's transform by default."""
    lines, sandwich, inverse = (
        [],
        model.sandwich,
        ResponseInverse.from_expression(model.design.response),
    )
    if model.constraints is not None:
        lines.append(f"Constraints: {format_list(model.constraints.texts(model.design.names))}")
    if sandwich is not None:
        lines.append(sandwich.describe())
    if model.selection is not None:
        lines.append(model.selection.describe())
    if inverse.steps and not is_inverted:
        lines.append(
            f'predict(scale="original") gives the median of {inverse.label}; '
            "add mean=True for its mean."
        )
    return lines + format_slope_comparisons(findings)
