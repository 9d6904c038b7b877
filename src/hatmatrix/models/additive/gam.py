"""Generalised additive models."""

import math
import numbers
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import numpy as np

from hatmatrix.data.types import ColumnLike, FormulaOrMatrix, TableLike, Weights
from hatmatrix.design.clusters import build_cluster_labels, count_clusters
from hatmatrix.design.smooths.model_matrix import ParametricTerms
from hatmatrix.design.smooths.shape import build_shape_constraints
from hatmatrix.design.smooths.smooth import (
    Smooth,
    construct_smooth,
    get_initial_sizes,
    list_point_sets,
)
from hatmatrix.errors import HatmatrixError, check_choice, check_keywords
from hatmatrix.families.family import get_family
from hatmatrix.families.links import Link
from hatmatrix.inference.covariance import CovarianceSpec
from hatmatrix.models.additive import residuals as gam_residuals
from hatmatrix.models.additive.arguments import (
    MAX_COEFFICIENTS,
    attach_knots,
    build_additive_frame,
    check_coefficient_count,
)
from hatmatrix.models.additive.data_summary import is_least_squares, summarize_data
from hatmatrix.models.additive.estimation import apply_covariance, build_fit, solve_model
from hatmatrix.models.additive.fit import AdditiveFit
from hatmatrix.models.additive.passes import AdditiveModel, ModelSpec
from hatmatrix.models.additive.residuals import MAX_CURVE_SIZE
from hatmatrix.runtime.threads import limit_blas_threads
from hatmatrix.solvers.additive.smoothing import impose_constraints

_MAX_TRIAL_ROWS = 2_000


@check_keywords
def gam(
    formula: FormulaOrMatrix,
    data: TableLike,
    *,
    family: str = "gaussian",
    link: str | Link | None = None,
    theta: float | None = None,
    power: float | None = None,
    method: str = "reml",
    gamma: float = 1.0,
    select: bool = False,
    knots: dict[str, list[float]] | None = None,
    covariance: str = "classical",
    cluster: ColumnLike | None = None,
    lags: int | None = None,
    weights: Weights = None,
    missing: str = "drop",
    intercept: bool = True,
) -> AdditiveFit:
    """Fit a sum of smooth curves and ordinary terms, choosing each curve's smoothness.

    Parameters
    ----------
    formula
        A formula such as "y ~ s(x) + s(z, by=g) + te(a, b) + g", or the matrix X, each of whose
        numeric columns then gets a smooth.
    data
        A table or the path of a file, or the vector y.
    family
        "gaussian", "binomial", "poisson", "gamma", "inverse_gaussian", "negative_binomial",
        "tweedie", "quasibinomial" or "quasipoisson".
    link
        Any link that `glm` takes for the family. Each family has the default that it has in R.
    theta
        For the negative binomial, with variance mean + mean^2 / theta. By default it is estimated.
    power
        For the Tweedie family, whose variance is proportional to mean^power.
    method
        How smoothness is chosen: "reml" or "gcv".
    gamma
        Smoothness is chosen as if there were n / gamma rows, so a value above 1 smooths more.
    select
        Whether to penalise the straight part of each smooth too, so that it can vanish.
    knots
        For a variable, the two ends of its spline (the period of a cyclic one), or all its knots.
    covariance
        "classical"; "HC0" to "HC3" if the variance may be misspecified; "HAC" for rows in time
        order.
    cluster
        Labels of groups within which responses may be correlated, as a column name or an array.
    lags
        For "HAC", the number of Newey-West lags. By default the data choose it.
    weights
        Precisions, binomial trials or the exposures of Poisson rates, as a column name or an
        array. Weight 0 leaves a row out.
    missing
        "drop" leaves out and counts the rows with a missing value; "error" refuses them.
    intercept
        Whether the model has an intercept.

    Examples
    --------
    >>> fit = hm.gam("accel ~ s(times, k=20)", "examples/mcycle.csv")
    >>> round(fit.smooths()["edf"][0], 1)
    11.8
    """
    resolved = get_family(family, link, theta=theta, power=power)
    method = check_choice("method", str(method).lower().removesuffix(".cp"), ("reml", "gcv"))
    for name, value in (("select", select), ("intercept", intercept)):
        if value not in (True, False):
            raise HatmatrixError(f"{name} must be True or False, not {value!r}.")
    if not (isinstance(gamma, numbers.Real) and 0 < gamma < math.inf):
        raise HatmatrixError(f"gamma must be a finite number above 0, not {gamma!r}.")
    estimates_theta = resolved.distribution.name == "negative_binomial" and theta is None
    if estimates_theta and method == "gcv":
        raise HatmatrixError('method="gcv" cannot estimate theta. Pass theta=, or use "reml".')
    options = {"weights": weights, "missing": missing, "intercept": intercept}
    labels = build_cluster_labels(cluster)
    frame, specs = build_additive_frame(formula, data, resolved, (), labels=labels, **options)
    covariance_spec = CovarianceSpec(covariance, lags, count_clusters(frame))
    variables, distribution = frame.design.extras, resolved.distribution
    point_sets = dict.fromkeys(
        names for spec in specs for names in list_point_sets(spec, variables)
    )
    summary = summarize_data(frame, resolved, list(point_sets))
    points = attach_knots(knots, specs, summary.points)
    smooths = [construct_smooth(spec, get_initial_sizes(spec), points, variables) for spec in specs]
    check_coefficient_count(len(frame.design.names), smooths)
    mean = np.array([summary.response.mean])
    if not distribution.compute_variance(mean).all():
        raise HatmatrixError(f"The response is {mean[0]:g} in every row, so there is no fit.")
    parametric = ParametricTerms.from_frame(frame)
    model_spec = ModelSpec(
        frame, resolved, parametric, summary, method, select, float(gamma), estimates_theta
    )
    while True:
        fit, larger_sizes = _fit_with_bases(model_spec, smooths, points)
        if not larger_sizes:
            return apply_covariance(fit, covariance_spec)
        for index, sizes in larger_sizes.items():
            smooths[index] = construct_smooth(specs[index], sizes, points, variables)


def _fit_with_bases(
    spec: ModelSpec, smooths: Sequence[Smooth], points: gam_residuals.PointSets
) -> tuple[AdditiveFit, Mapping[int, tuple[int, ...]]]:
    """Return the fit, and new basis dimensions for the automatic ones that are too small."""
    width = len(spec.frame.design.names) + sum(smooth.coefficient_count for smooth in smooths)
    row_count = spec.data.response.row_count
    budget = min(row_count // 2, MAX_COEFFICIENTS) - width
    proposals = gam_residuals.propose_basis_sizes(smooths, points, row_count, budget)
    with limit_blas_threads(width):
        model = AdditiveModel(spec, smooths, bool(proposals) or not is_least_squares(spec.family))
        fit, larger_sizes = build_fit(model, result := solve_model(model)), {}
        if (
            proposals
            and not fit.fit_summary.separating_terms
            and fit.predictor.posterior.scale != 0
        ):
            checks = gam_residuals.check_residuals(
                spec.frame, fit.predictor, fit.distinct_values, model.evaluate_batch
            )
            fit = replace(fit, known_checks=checks)
            undersized = gam_residuals.find_undersized_smooths(model.matrix, checks)
            if not undersized and model.is_least_squares and fit.n <= _MAX_TRIAL_ROWS:
                undersized = _find_by_trial_fit(model, checks, points, proposals, budget)
            for index in filter(proposals.__contains__, undersized):
                if (added := smooths[index].count_added_coefficients(proposals[index])) <= budget:
                    larger_sizes[index], budget = proposals[index], budget - added
        # The basis dimensions and the smoothness are those of the unconstrained fit.
        if not larger_sizes and any(smooth.spec.shape for smooth in smooths):
            constraints = build_shape_constraints(model.matrix)
            fit = build_fit(model, impose_constraints(model, result, constraints))
    return fit, larger_sizes


def _find_by_trial_fit(
    model: AdditiveModel,
    checks: gam_residuals.ResidualChecks,
    points: gam_residuals.PointSets,
    candidates: Collection[int],
    coefficient_budget: int,
) -> list[int]:
    """Return the curves for which a fourfold basis gains more restricted likelihood than AR(1)
    errors do. With few rows, uneven spacing can make the spectrum of a signal look like theirs.
    """
    spec = replace(model.spec, method="reml")

    def minimize_reml(smooths: Sequence[Smooth]) -> float:
        try:
            return solve_model(
                AdditiveModel(spec, smooths, use_cache=False)
            ).solution.criterion.value
        except HatmatrixError:
            return math.inf

    smooths, undersized = model.matrix.smooths, []
    for term, test in zip(model.matrix.terms, checks.lack_of_fit, strict=True):
        smooth = smooths[term.smooth]
        is_curve = len(smooth.bounds) == smooth.level_count == 1
        if not (test.error_model and is_curve and term.smooth in candidates):
            continue
        size = min(
            4 * smooth.coefficient_count,
            smooth.coefficient_count + coefficient_budget,
            MAX_CURVE_SIZE,
        )
        trial = list(smooths)
        trial[term.smooth] = construct_smooth(
            smooth.spec, (size,), points, spec.frame.design.extras
        )
        if minimize_reml(smooths) - minimize_reml(trial) > test.error_model.deviance_reduction:
            undersized.append(term.smooth)
    return undersized
