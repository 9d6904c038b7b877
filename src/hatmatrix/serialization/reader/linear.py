"""Read the least-squares models."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from msgspec.structs import astuple
lazy from scipy.linalg import lapack

from hatmatrix.core.types import Floats
from hatmatrix.inference.box_cox import BoxCox, Profile
from hatmatrix.inference.covariance import RobustCovariance
from hatmatrix.inference.selection import SelectionAdjustment
from hatmatrix.models.fit import Fit
from hatmatrix.models.linear.equations import Equations
from hatmatrix.models.linear.fit import LinearFields, LinearFit, build_linear_fields
from hatmatrix.models.linear.model import LeastSquaresModel
from hatmatrix.reporting.tables import Table
from hatmatrix.serialization.matrices import (
    check,
    decode_mask,
    decode_matrix,
    decode_square_matrix,
    decode_vector,
)
from hatmatrix.serialization.reader import common
from hatmatrix.serialization.reader.common import require_type, require_value
from hatmatrix.serialization.reader.design import read_design
from hatmatrix.serialization.schema import design, predictor, tuning
from hatmatrix.serialization.schema import model as schema
from hatmatrix.serialization.schema.base import Record
from hatmatrix.solvers.constrained import solve_equalities
from hatmatrix.solvers.least_squares import LinearFunction, solve_moments
lazy from hatmatrix.models.curves.basis_curves import POLYNOMIAL_TITLE, SPLINE_TITLE, BasisFit
lazy from hatmatrix.models.linear.boxcox import BoxCoxFit
lazy from hatmatrix.models.linear.error_structures import (
    Ar1Errors,
    GlsErrors,
    KnownCovariance,
    ModelledVariance,
)
lazy from hatmatrix.models.linear.gls import GlsFit
lazy from hatmatrix.models.linear.variance_model import VarianceModel
lazy from hatmatrix.models.selection.best_subsets import BestSubsetsFit
lazy from hatmatrix.models.selection.history import SearchHistory
lazy from hatmatrix.models.selection.stepwise import StepwiseFit
lazy from hatmatrix.solvers.curves.basis_cv import SizeSearch

_MAX_CONSTRAINTS = 100_000


def read_least_squares(model: schema.Model) -> Fit:
    fields, search = read_linear_fields(model), model.statistics.tuning
    match model.model_type:
        case "gls":
            return _read_gls(fields, require_value("family.errors", model.family.errors))
        case "boxcox":
            return _read_box_cox(fields, model)
        case "stepwise":
            return StepwiseFit(**fields, search=read_search_history(model, "rss"))
        case "best_subsets":
            search = require_type("tuning", search, tuning.SubsetSearch)
            best = _read_table(tuning.SUBSET_COLUMNS, search.subsets)
            return BestSubsetsFit(
                **fields,
                criterion=search.criterion,
                subset_table=best,
                size=search.selected_size,
            )
        case "polynomial" | "regression_spline":
            return _read_basis_curve(fields, model)
    return LinearFit(**fields)


def read_search_history(model: schema.Model, loss_name: str) -> SearchHistory:
    search = require_type("tuning", model.statistics.tuning, tuning.StepwiseSearch)
    names = tuple(loss_name if name == "rss" else name for name in tuning.STEP_COLUMNS)
    steps = {"step": np.arange(len(search.steps))} | _read_table(names, search.steps)
    return SearchHistory(search.criterion, steps)


def read_linear_fields(model: schema.Model) -> LinearFields:
    fields = common.read_fit_fields(model)
    saved = require_type("predictor", model.predictor, predictor.LinearPredictor)
    covariance = require_type("covariance", model.covariance, predictor.LeastSquaresCovariance)
    coefficients, centered = common.read_coefficients(saved, len(model.design.column_names))
    moments = common.read_moments(covariance.cross_products, saved.center, model)
    equations, active = None, None
    if (constraints := covariance.constraints) is None:
        solution = solve_moments(moments)
    else:
        row_counts = range(_MAX_CONSTRAINTS)
        system = decode_matrix("constraints", constraints.system, row_counts, len(saved.center))
        is_bound = decode_mask("inequalities", constraints.inequalities, len(system))
        is_active = decode_mask("active", constraints.active, len(system))
        solution = solve_equalities(moments, system[~is_bound | is_active])
        equations = Equations(system=system, is_bound=is_bound)
        active = is_active if constraints.active else None
    rss = require_value("statistics.deviance", model.statistics.deviance)
    least_squares = LeastSquaresModel(
        design=fields["design"],
        frame=None,
        moments=moments,
        solution=replace(solution, coef=coefficients, shifted_coef=centered, rss=rss),
        sandwich=read_sandwich(covariance.sandwich, solution.rank),
        constraints=equations,
        active=active,
        selection=_read_selection(covariance.selection) if covariance.selection else None,
    )
    return build_linear_fields(least_squares, fields["training"])


def _read_selection(saved: predictor.SelectionAdjustment) -> SelectionAdjustment:
    check(not abs(saved.sigma) > 1e154, f"selection.sigma is {saved.sigma}, whose square overflows")
    return SelectionAdjustment(
        method=saved.method,
        sigma=saved.sigma,
        df=saved.df,
        column_count=saved.column_count,
        multiplicity=saved.multiplicity,
        leverage_factor=saved.leverage_factor,
        omitted_variance=saved.omitted_variance,
        f_statistic=saved.f_statistic,
        f_df=saved.f_df,
        f_p_value=saved.f_p_value,
    )


def read_sandwich(saved: predictor.Sandwich | None, rank: int) -> RobustCovariance | None:
    if saved is None:
        return None
    if isinstance(saved.factor, predictor.GramMatrix):
        root = _factor_gram_matrix(saved.factor, rank)
    else:
        root = decode_matrix("sandwich.factor", saved.factor, rank, range(rank + 1))
    return RobustCovariance(
        kind=saved.estimator,
        covariance_factor=root,
        df=saved.df,
        cluster_count=saved.cluster_count,
        lag_count=saved.lag_count,
        prewhitened=saved.prewhitened,
        multiway_counts=saved.multiway_counts,
        is_clipped=saved.clipped,
    )


def _factor_gram_matrix(saved: predictor.GramMatrix, size: int) -> Floats:
    product = decode_square_matrix("sandwich.factor", saved.product, size)
    lower, pivots, rank, _ = lapack.dpstrf(product.T, 0.0, lower=1, overwrite_a=True)
    return np.tril(lower[:, : min(rank, saved.rank)])[pivots.argsort()]


def _read_table(names: tuple[str, ...], rows: Sequence[Record]) -> Table:
    """Text columns are lists, and numeric columns are arrays."""
    values = [astuple(row) for row in rows]
    columns = {name: [row[index] for row in values] for index, name in enumerate(names)}
    is_text = {"action", "term", "terms"}.__contains__
    return {name: column if is_text(name) else np.array(column) for name, column in columns.items()}


def _read_gls(fields: LinearFields, saved: schema.ErrorStructure) -> GlsFit:
    errors = _read_errors(saved, fields["training"].is_weighted)
    model = replace(fields["least_squares"], whitener=errors)
    return GlsFit(**build_linear_fields(model, fields["training"], errors), errors=errors)


def _read_errors(errors: schema.ErrorStructure, is_weighted: bool) -> GlsErrors:
    if isinstance(errors, schema.Ar1Errors):
        return Ar1Errors(is_weighted, errors.correlation)
    if isinstance(errors, schema.KnownCovariance):
        return KnownCovariance(is_weighted, errors.common_variance)
    column_count = len(errors.design.column_names)
    log_variance = LinearFunction(
        shift=np.append(decode_vector("errors.center", errors.center, column_count), 0.0),
        shifted_coef=decode_vector("errors.coefficients", errors.coefficients, column_count),
    )
    variance = VarianceModel(
        design=read_design(errors.formula, errors.design),
        log_variance=log_variance,
        rank=errors.parameter_count,
    )
    return ModelledVariance(is_weighted, variance)


def _read_box_cox(fields: LinearFields, model: schema.Model) -> BoxCoxFit:
    saved = require_type("tuning", model.statistics.tuning, tuning.BoxCoxProfile)
    response = require_type("design.response", model.design.response, design.Transform)
    basis = require_type("design.response.basis", response.basis, design.BoxCox)
    profile = Profile(
        power=basis.power,
        interval=saved.interval,
        powers=decode_vector("powers", saved.powers, len(saved.log_likelihoods)),
        log_likelihood=np.array(saved.log_likelihoods),
    )
    transform = BoxCox(power=basis.power, unit=basis.unit)
    return BoxCoxFit(**fields, search=profile, transform=transform, log_jacobian=saved.log_jacobian)


def _read_basis_curve(fields: LinearFields, model: schema.Model) -> Fit:
    check(model.design.terms == [[0]] and model.design.intercept, "a curve must have one term")
    term = require_type("the term", model.design.variables[0].expression, design.Transform)
    search = None
    if model.statistics.tuning is not None:
        saved = require_type("tuning", model.statistics.tuning, tuning.BasisSizeSearch)
        scores = common.read_cross_validation(saved.cross_validation, len(saved.sizes))
        search = SizeSearch(sizes=np.array(saved.sizes), scores=scores)
    if isinstance(term.basis, design.RawPolynomial | design.OrthogonalPolynomial):
        return BasisFit(**fields, title=POLYNOMIAL_TITLE, search=search, remarks=())
    check(isinstance(term.basis, design.BSpline | design.NaturalSpline), "the term is no spline")
    return BasisFit(**fields, title=SPLINE_TITLE, search=search, remarks=())
