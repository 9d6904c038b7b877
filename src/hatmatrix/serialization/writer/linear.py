"""Write the least-squares models."""

from typing import cast

import numpy as np
from msgspec.structs import replace

from hatmatrix.core.types import Ints
from hatmatrix.inference.covariance import RobustCovariance
from hatmatrix.inference.selection import SelectionAdjustment
from hatmatrix.models.curves.basis_curves import POLYNOMIAL_TITLE, BasisFit
from hatmatrix.models.fit import Fit
from hatmatrix.models.linear.boxcox import BoxCoxFit
from hatmatrix.models.linear.error_structures import KnownCovariance, ModelledVariance
from hatmatrix.models.linear.gls import GlsFit
from hatmatrix.models.linear.model import LeastSquaresModel
from hatmatrix.models.selection.best_subsets import BestSubsetsFit
from hatmatrix.models.selection.history import SearchHistory
from hatmatrix.models.selection.stepwise import StepwiseFit
from hatmatrix.serialization.matrices import encode_matrix
from hatmatrix.serialization.schema import model as schema
from hatmatrix.serialization.schema import predictor, tuning
from hatmatrix.serialization.writer import common
from hatmatrix.serialization.writer.design import (
    compress_by_level,
    find_column_levels,
    write_cross_products,
    write_design,
)


def write_least_squares(fit: Fit, model: LeastSquaresModel) -> schema.Model:
    design, (model_type, search) = (
        write_design(fit.design, fit.training.is_pandas),
        _write_tuning(fit),
    )
    design = replace(design, candidate_inputs=list(fit.training.candidate_inputs))
    levels = find_column_levels(design)
    covariance = predictor.LeastSquaresCovariance(
        cross_products=write_cross_products(model.moments, levels),
        constraints=_write_constraints(model),
        sandwich=write_sandwich(model.sandwich, levels[~model.solution.aliased]),
        selection=_write_selection(model.selection) if model.selection else None,
    )
    statistics = replace(
        common.write_row_counts(fit),
        log_weight_sum=model.moments.log_weight,
        deviance=model.solution.rss,
        tuning=search,
    )
    return schema.Model(
        model_type=model_type,
        formula=fit.formula,
        design=design,
        family=replace(common.GAUSSIAN_FAMILY, errors=_write_error_structure(fit)),
        predictor=common.write_linear_predictor(model.solution, include_null_space=False),
        covariance=covariance,
        statistics=statistics,
        diagnostics=common.write_diagnostics(fit),
    )


def _write_selection(adjustment: SelectionAdjustment) -> predictor.SelectionAdjustment:
    return predictor.SelectionAdjustment(
        method=adjustment.method,
        sigma=adjustment.sigma,
        df=adjustment.df,
        column_count=adjustment.column_count,
        multiplicity=adjustment.multiplicity,
        leverage_factor=adjustment.leverage_factor,
        omitted_variance=adjustment.omitted_variance,
        f_statistic=adjustment.f_statistic,
        f_df=adjustment.f_df,
        f_p_value=adjustment.f_p_value,
    )


def _write_constraints(model: LeastSquaresModel) -> predictor.Constraints | None:
    if model.constraints is None:
        return None
    return predictor.Constraints(
        system=encode_matrix(model.constraints.system),
        inequalities=np.flatnonzero(model.constraints.is_bound).tolist(),
        active=[] if model.active is None else np.flatnonzero(model.active).tolist(),
    )


def write_search_history(search: SearchHistory) -> tuning.StepwiseSearch:
    columns = (column for name, column in search.steps.items() if name != "step")
    steps = [tuning.Step(*row) for row in zip(*columns, strict=True)]
    return tuning.StepwiseSearch(cast(tuning.StepwiseCriterion, search.criterion), steps)


def write_sandwich(robust: RobustCovariance | None, levels: Ints) -> predictor.Sandwich | None:
    if robust is None:
        return None
    root, product = robust.covariance_factor, None
    if (levels >= 0).any() and root.shape[1] > 50:
        meat = root @ root.T
        scales = (meat.diagonal() + meat.diagonal().mean()) ** -0.5
        # Constraints remove a few columns, and a misaligned index only adds to the ranks.
        product = compress_by_level(meat, levels[len(levels) - len(root) :], scales, scales)
    return predictor.Sandwich(
        estimator=cast(predictor.RobustEstimator, robust.kind),
        factor=predictor.GramMatrix(product, root.shape[1]) if product else encode_matrix(root),
        df=robust.df,
        cluster_count=robust.cluster_count,
        lag_count=robust.lag_count,
        prewhitened=robust.prewhitened,
        multiway_counts=robust.multiway_counts,
        clipped=robust.is_clipped,
    )


def _write_error_structure(fit: Fit) -> schema.ErrorStructure | None:
    if not isinstance(fit, GlsFit):
        return None
    if isinstance(fit.errors, KnownCovariance):
        return schema.KnownCovariance(fit.errors.common_variance)
    if isinstance(fit.errors, ModelledVariance):
        variance = fit.errors.variance
        return schema.LogLinearVariance(
            formula=variance.design.formula.text,
            design=write_design(variance.design),
            center=variance.log_variance.shift[:-1].tolist(),
            coefficients=variance.log_variance.shifted_coef.tolist(),
            parameter_count=variance.rank,
        )
    return schema.Ar1Errors(fit.errors.rho)


def _write_tuning(fit: Fit) -> tuple[schema.ModelType, tuning.Tuning | None]:
    match fit:
        case GlsFit():
            return "gls", None
        case BoxCoxFit(search=profile):
            powers, values = profile.powers.tolist(), profile.log_likelihood.tolist()
            return "boxcox", tuning.BoxCoxProfile(
                powers, values, profile.interval, fit.log_jacobian
            )
        case StepwiseFit():
            return "stepwise", write_search_history(fit.search)
        case BestSubsetsFit():
            subsets = zip(*(fit.subset_table[name] for name in tuning.SUBSET_COLUMNS), strict=True)
            return "best_subsets", tuning.SubsetSearch(
                criterion=cast(tuning.SubsetCriterion, fit.criterion),
                selected_size=fit.size,
                subsets=[tuning.Subset(*row) for row in subsets],
            )
        case BasisFit(search=search):
            sizes = None
            if search is not None:
                scores = common.write_cross_validation(search.scores.error, search.scores.std_error)
                sizes = tuning.BasisSizeSearch(search.sizes.tolist(), scores)
            return "polynomial" if fit.title == POLYNOMIAL_TITLE else "regression_spline", sizes
    return "ols", None
