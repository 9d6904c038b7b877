"""Read ridge, principal components, the lasso and the elastic net."""

from dataclasses import replace
from typing import TypedDict

import numpy as np

from hatmatrix.families.family import Family, get_family
from hatmatrix.models.error_structure import ErrorStructure
from hatmatrix.models.family_errors import FamilyErrors
from hatmatrix.models.shrinkage.components import TITLES, ComponentFit
from hatmatrix.models.shrinkage.elastic_net_fit import ElasticNetFit, ElasticNetPredictor, Tuning
from hatmatrix.models.shrinkage.penalty_path import CoefficientPath, PenaltyPath
from hatmatrix.models.shrinkage.predictor import is_least_squares
from hatmatrix.models.shrinkage.ridge import RidgeFit
from hatmatrix.models.shrinkage.spectral import NullSpaceVariance, SpectralFilter, SpectralPredictor
from hatmatrix.serialization.matrices import (
    check,
    decode_mask,
    decode_matrix,
    decode_square_matrix,
    decode_vector,
)
from hatmatrix.serialization.reader import common
from hatmatrix.serialization.reader.common import require_type, require_value
from hatmatrix.serialization.schema import predictor, tuning
from hatmatrix.serialization.schema.model import Model
from hatmatrix.solvers.cross_validation import CrossValidation
from hatmatrix.solvers.elastic_net.path import PathSolutions, PenaltySearch
from hatmatrix.solvers.least_squares import LeastSquaresSolution
from hatmatrix.solvers.spectral import Spectrum


class _PredictorFields(TypedDict):
    errors: FamilyErrors
    solution: LeastSquaresSolution
    null_deviance: float
    df_model: float
    df_residual: float


def _read_family(model: Model) -> Family:
    return get_family(model.family.distribution, model.family.link, power=model.family.power)


def _count_slopes(model: Model) -> int:
    return len(model.design.column_names) - model.design.intercept


def _read_predictor_fields(model: Model) -> _PredictorFields:
    statistics = model.statistics
    return _PredictorFields(
        errors=FamilyErrors(statistics.weighted, _read_family(model).distribution),
        solution=_read_solution(model),
        null_deviance=require_value("statistics.null_deviance", statistics.null_deviance),
        df_model=require_value("statistics.df_model", statistics.df_model),
        df_residual=require_value("statistics.df_residual", statistics.df_residual),
    )


def _read_solution(model: Model) -> LeastSquaresSolution:
    saved = require_type("predictor", model.predictor, predictor.LinearPredictor)
    count, covariance, null_space = (
        len(model.design.column_names),
        model.covariance,
        saved.null_space,
    )
    coefficients, centered = common.read_coefficients(saved, count)
    factor = centered_factor = null_basis = np.zeros((count, 0))
    if isinstance(covariance, predictor.FactoredCovariance):
        rank = len(covariance.centered_first_row)
        factor = decode_matrix("covariance.factor", covariance.factor, count, rank)
        centered_factor = factor.copy(order="K")
        centered_factor[0] = covariance.centered_first_row
    if null_space is not None:
        null_basis = decode_matrix(
            "null_space", null_space.basis, count, len(null_space.tolerances)
        )
    return LeastSquaresSolution(
        shift=decode_vector("predictor.center", saved.center, count + 1),
        shifted_coef=centered,
        coef=coefficients,
        aliased=decode_mask("aliased", null_space.aliased_columns if null_space else [], count),
        covariance_factor=factor,
        shifted_covariance_factor=centered_factor,
        null_space=null_basis,
        null_tolerance=np.array(null_space.tolerances if null_space else []),
        rss=require_value("statistics.deviance", model.statistics.deviance),
    )


def read_ridge(model: Model) -> RidgeFit | ElasticNetFit:
    if not is_least_squares(_read_family(model)):
        return read_elastic_net(model)
    fit_fields, fields = common.read_fit_fields(model), _read_predictor_fields(model)
    saved = require_type("tuning", model.statistics.tuning, tuning.RidgeTuning)
    spectrum = _read_spectrum(saved, model)
    if isinstance(model.covariance, predictor.RidgeCovariance):
        derived, null_variance = SpectralFilter(
            design=fit_fields["design"],
            spectrum=spectrum,
            filter_factors=spectrum.compute_ridge_factors(saved.penalty),
            includes_bias=model.covariance.includes_bias,
        ).uncertainty
        fields["solution"] = replace(
            fields["solution"],
            covariance_factor=derived.covariance_factor,
            shifted_covariance_factor=derived.shifted_covariance_factor,
        )
    else:
        null_variance = _read_null_variance(model)
    return RidgeFit(
        **fit_fields,
        predictor=SpectralPredictor(**fields, null_variance=null_variance),
        k=saved.penalty,
        rule=saved.rule,
        spectrum=spectrum,
        known_rules=saved.penalties_by_rule,
    )


def _read_null_variance(model: Model) -> NullSpaceVariance | None:
    covariance = require_type("covariance", model.covariance, predictor.FactoredCovariance)
    if (saved := covariance.null_space_variance) is None:
        return None
    variances = decode_vector(
        "null_space_variance", saved.coefficients, len(model.design.column_names)
    )
    return NullSpaceVariance(coef=variances, mean=saved.mean)


def _read_spectrum(saved: tuning.RidgeTuning, model: Model) -> Spectrum:
    count, decomposition = _count_slopes(model), saved.decomposition
    if isinstance(decomposition, tuning.Qr):
        rank = decomposition.rank
        factor = decode_square_matrix("decomposition", decomposition.factor, count + 1)[:rank]
        left, values, right = np.linalg.svd(factor[:, :-1], full_matrices=False)
        vectors, target = right.T, factor[:, -1] @ left
    else:
        values = np.array(decomposition.singular_values)
        vectors = decode_matrix("right_vectors", decomposition.right_vectors, count, len(values))
        target = decode_vector("projected_response", decomposition.projected_response, len(values))
    # The columns have unit norm, so the squares of the singular values sum to at most their count.
    is_valid = ((values > 1e-50) & (values**2 < count + 1)).all() and np.isfinite(target @ target)
    check(is_valid, "tuning.decomposition is not that of columns of unit norm")
    return Spectrum(
        count=model.statistics.row_count,
        weight=saved.total_weight,
        intercept=model.design.intercept,
        shift=decode_vector("tuning.center", saved.center, count + 1),
        offset=decode_vector("tuning.center_residual", saved.center_residual, count + 1),
        column_norms=decode_vector("tuning.column_norms", saved.column_norms, count),
        singular_values=values,
        vectors=vectors,
        projected_response=target,
        ols_rss=saved.minimum_rss,
    )


def read_components(model: Model) -> ComponentFit:
    saved = require_type("tuning", model.statistics.tuning, tuning.ComponentTuning)
    proportions, scores = saved.cumulative_variance_proportions, saved.cross_validation
    check(saved.component_count <= len(proportions), "component_count exceeds the rank")
    return ComponentFit(
        title=TITLES[model.model_type],
        **common.read_fit_fields(model),
        predictor=SpectralPredictor(
            **_read_predictor_fields(model), null_variance=_read_null_variance(model)
        ),
        component_count=saved.component_count,
        cumulative_variance=np.array(proportions),
        scores=common.read_cross_validation(scores, len(proportions)) if scores else None,
    )


def _read_path(saved: predictor.CoefficientPath, model: Model) -> CoefficientPath:
    slope_count = _count_slopes(model)
    shape = len(saved.penalties), slope_count + 1
    solutions = PathSolutions(
        penalties=np.array(saved.penalties),
        coef=decode_matrix("path.coefficients", saved.coefficients, *shape, finite=False),
        optimality=saved.kkt_violation,
    )
    scales = decode_vector("path.column_scales", saved.column_scales, slope_count)
    return CoefficientPath(saved.mix, solutions, scales, _read_family(model), saved.group_count)


def read_penalty_path(model: Model) -> PenaltyPath:
    saved = require_type("predictor", model.predictor, predictor.CoefficientPath)
    path = _read_path(saved, model)
    fields, errors = common.read_fit_fields(model), ErrorStructure(model.statistics.weighted)
    return PenaltyPath(
        **fields,
        predictor=path.build_predictor(fields["design"], errors),
        coefficient_path=path,
    )


def read_elastic_net(model: Model) -> ElasticNetFit:
    saved = require_type("tuning", model.statistics.tuning, tuning.ElasticNetTuning)
    error = require_type("covariance", model.covariance, predictor.PredictionErrorVariance)
    fields = _read_predictor_fields(model)
    df = model.statistics.row_count - 1 if saved.candidates else fields["df_residual"]
    return ElasticNetFit(
        **common.read_fit_fields(model),
        title=model.model_type.replace("_", " ").capitalize(),
        predictor=ElasticNetPredictor(
            **fields,
            link=_read_family(model).link,
            prediction_variance=error.variance,
            interval_df=df,
        ),
        coefficient_path=_read_path(saved.path, model),
        penalty=saved.penalty,
        scale_y=saved.response_scale,
        tuning=_read_candidates(saved) if saved.candidates else None,
    )


def _read_candidates(saved: tuning.ElasticNetTuning) -> Tuning:
    rows = saved.candidates
    length = len(saved.path.penalties) if saved.rule else len(rows[0].penalties)
    scores = [common.read_cross_validation(row.cross_validation, length) for row in rows]
    counts = [decode_vector("nonzero_counts", row.nonzero_counts, length) for row in rows]
    search = PenaltySearch(
        penalties=np.array([decode_vector("penalties", row.penalties, length) for row in rows]),
        scores=CrossValidation(
            error=np.array([score.error for score in scores]),
            std_error=np.array([score.std_error for score in scores]),
        ),
        optimality=saved.path.kkt_violation,
    )
    mixes = np.array([row.mix for row in rows])
    return Tuning(mixes=mixes, search=search, nonzero=np.array(counts, dtype=int), rule=saved.rule)
