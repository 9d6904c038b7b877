"""The options that every linear fit takes: constraints, and robust covariances."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from hatmatrix.core.types import Floats
from hatmatrix.design.clusters import count_clusters
from hatmatrix.design.design import Design
from hatmatrix.design.model_frame import ModelFrame
from hatmatrix.inference.covariance import CovarianceSpec, EstimatingEquations, estimate_covariance
from hatmatrix.models.linear.equations import read_equations
from hatmatrix.models.linear.model import LeastSquaresModel
from hatmatrix.solvers.constrained import solve_constrained


def apply_options(
    model: LeastSquaresModel,
    constraints: Any,
    covariance: str,
    lags: int | None,
    default_cluster_kind: str = "HC1",
) -> LeastSquaresModel:
    """Return `model` under the `constraints`, with the requested covariance."""
    if constraints is not None:
        equations = read_equations(constraints, model.design)
        solution, active = solve_constrained(model.moments, equations.system, equations.is_bound)
        model = replace(
            model, solution=solution, constraints=equations, active=active if active.any() else None
        )
    frame = model.get_frame("the covariance")
    spec = CovarianceSpec(covariance, lags, count_clusters(frame), default_cluster_kind)
    if not (spec.is_robust and model.solution.rss):
        return model
    return replace(model, sandwich=estimate_covariance(build_estimating_equations(model), spec))


def build_estimating_equations(model: LeastSquaresModel) -> EstimatingEquations:
    return EstimatingEquations(
        blocks=model.get_residuals("the covariance"),
        bread_factor=model.solution.shifted_covariance_factor,
        row_count=model.n,
        parameter_count=model.solution.rank,
        sigma=model.estimates.sigma,
        get_hac_direction=partial(_compute_hac_direction, model),
    )


def refit_with_terms(model: LeastSquaresModel, design: Design) -> LeastSquaresModel:
    """Refit with the same options under a `design` that has additional terms."""
    old_frame, constraints, robust = model.get_frame("the test"), model.constraints, model.sandwich
    frame = ModelFrame(design, old_frame.source, old_frame.variables)
    model = replace(
        model, design=design, frame=frame, sandwich=None, constraints=None, active=None
    ).solve_moments(frame.compute_moments())
    if constraints is not None:
        indices = [-1] * (len(design.names) + 1 - constraints.system.shape[1])
        constraints = replace(constraints, system=np.insert(constraints.system, indices, 0, axis=1))
    if robust is None:
        return apply_options(model, constraints, "classical", None)
    lags = robust.lag_count if robust.kind == "HAC" and not robust.prewhitened else None
    return apply_options(model, constraints, robust.kind, lags)


def _compute_hac_direction(model: LeastSquaresModel) -> Floats:
    """Return the sum of the standardised columns in the model's orthonormal basis, which is
    invariant to units and origins. Without slopes it is the intercept."""
    factor, is_summed = model.moments.cholesky_factor[:, :-1], ~model.solution.aliased
    columns = factor.copy()
    if model.moments.intercept and is_summed[1:].any():
        columns[0], is_summed[0] = 0.0, False
    norms = np.linalg.norm(columns, axis=0)
    is_summed &= norms > 0
    total = (columns[:, is_summed] / norms[is_summed]).sum(axis=1)
    return (factor @ model.solution.shifted_covariance_factor).T @ total
