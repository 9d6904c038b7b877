"""Write ridge, principal components, the lasso and the elastic net."""

from typing import cast

import numpy as np
from msgspec.structs import replace

from hatmatrix.core.types import Ints
from hatmatrix.families.family import Family
from hatmatrix.families.links import LINKS
from hatmatrix.models.shrinkage.components import TITLES, ComponentFit
from hatmatrix.models.shrinkage.elastic_net_fit import ElasticNetFit
from hatmatrix.models.shrinkage.penalty_path import CoefficientPath, PenaltyPath
from hatmatrix.models.shrinkage.ridge import RidgeFit
from hatmatrix.models.shrinkage.spectral import SpectralPredictor
from hatmatrix.serialization.matrices import encode_matrix
from hatmatrix.serialization.schema import model as schema
from hatmatrix.serialization.schema import predictor, tuning
from hatmatrix.serialization.schema.model import Model, ModelType
from hatmatrix.serialization.writer import common
from hatmatrix.serialization.writer.design import (
    compress_by_level,
    find_column_levels,
    make_unsupported_error,
    write_design,
)
from hatmatrix.solvers.spectral import Spectrum


def write_penalty_path(fit: PenaltyPath) -> Model:
    return Model(
        model_type="penalty_path",
        formula=fit.formula,
        design=write_design(fit.design, fit.training.is_pandas),
        family=_write_family(fit.coefficient_path.family),
        predictor=_write_path(fit.coefficient_path),
        covariance=None,
        statistics=common.write_row_counts(fit),
        diagnostics=common.write_diagnostics(fit),
    )


def write_shrinkage(fit: RidgeFit | ComponentFit | ElasticNetFit) -> Model:
    design = write_design(fit.design, fit.training.is_pandas)
    family = common.GAUSSIAN_FAMILY
    model_type: ModelType
    covariance: predictor.Covariance
    search: tuning.Tuning
    if isinstance(fit, RidgeFit):
        model_type = "ridge"
        search = _write_ridge_tuning(fit, find_column_levels(design)[design.intercept :])
        covariance = (
            predictor.RidgeCovariance(bool(fit.predictor.null_variance))
            if fit.k
            else _write_factor(fit.predictor)
        )
    elif isinstance(fit, ComponentFit):
        model_type = "pls" if fit.title == TITLES["pls"] else "pcr"
        covariance, scores = _write_factor(fit.predictor), None
        if fit.scores is not None:
            scores = common.write_cross_validation(fit.scores.error, fit.scores.std_error)
        search = tuning.ComponentTuning(
            fit.component_count, fit.cumulative_variance.tolist(), scores
        )
    else:
        model_type = cast(ModelType, fit.title.lower().replace(" ", "_"))
        family = _write_family(fit.coefficient_path.family)
        covariance = predictor.PredictionErrorVariance(fit.predictor.prediction_variance)
        search = _write_elastic_net_tuning(fit)
    statistics = replace(
        common.write_row_counts(fit),
        deviance=fit.predictor.solution.rss,
        null_deviance=fit.predictor.null_deviance,
        df_model=fit.predictor.df_model,
        df_residual=fit.predictor.df_residual,
        tuning=search,
    )
    return Model(
        model_type=model_type,
        formula=fit.formula,
        design=design,
        family=family,
        predictor=common.write_linear_predictor(fit.predictor.solution, include_null_space=True),
        covariance=covariance,
        statistics=statistics,
        diagnostics=common.write_diagnostics(fit),
    )


def _write_family(family: Family) -> schema.Family:
    if type(family.link) is not type(LINKS.get(family.link.name)):
        raise make_unsupported_error(family.link)
    power = vars(family.distribution).get("power")
    return schema.Family(family.distribution.name, family.link.name, power=power)


def _write_factor(spectral: SpectralPredictor) -> predictor.FactoredCovariance:
    variance = spectral.null_variance
    return predictor.FactoredCovariance(
        factor=encode_matrix(spectral.solution.covariance_factor),
        centered_first_row=spectral.solution.shifted_covariance_factor[0].tolist(),
        null_space_variance=predictor.NullSpaceVariance(variance.coef.tolist(), variance.mean)
        if variance
        else None,
    )


def _write_ridge_tuning(fit: RidgeFit, levels: Ints) -> tuning.RidgeTuning:
    spectrum = fit.spectrum
    return tuning.RidgeTuning(
        penalty=fit.k,
        rule=fit.rule,
        penalties_by_rule=fit.known_rules,
        total_weight=spectrum.weight,
        center=spectrum.shift.tolist(),
        center_residual=spectrum.offset.tolist(),
        column_norms=spectrum.column_norms.tolist(),
        decomposition=_write_decomposition(spectrum, levels),
        minimum_rss=spectrum.ols_rss,
    )


def _write_decomposition(spectrum: Spectrum, levels: Ints) -> tuning.Svd | tuning.Qr:
    """Singular vectors have no structure to compress, but the triangular factor has."""
    values, vectors, target = (
        spectrum.singular_values,
        spectrum.vectors,
        spectrum.projected_response,
    )
    if (levels >= 0).any() and 2 * spectrum.rank > len(levels):
        factor, ones = np.zeros((len(levels) + 1,) * 2), np.ones(len(levels) + 1)
        rows = np.column_stack([(vectors * values).T, target])
        factor[: spectrum.rank] = np.linalg.qr(rows, mode="r")
        if compressed := compress_by_level(factor, np.append(levels, -1), ones, ones):
            return tuning.Qr(compressed, spectrum.rank)
    return tuning.Svd(values.tolist(), encode_matrix(vectors), target.tolist())


def _write_path(path: CoefficientPath) -> predictor.CoefficientPath:
    return predictor.CoefficientPath(
        mix=path.mix,
        penalties=path.solutions.penalties.tolist(),
        coefficients=encode_matrix(path.solutions.coef),
        column_scales=path.column_scales.tolist(),
        kkt_violation=path.solutions.optimality,
        group_count=path.group_count,
    )


def _write_elastic_net_tuning(fit: ElasticNetFit) -> tuning.ElasticNetTuning:
    if fit.tuning is None:
        return tuning.ElasticNetTuning(fit.penalty, fit.scale_y, _write_path(fit.coefficient_path))
    search, scores = fit.tuning.search, fit.tuning.search.scores
    candidates = [
        tuning.MixCandidate(
            mix=mix,
            penalties=search.penalties[row].tolist(),
            nonzero_counts=fit.tuning.nonzero[row].tolist(),
            cross_validation=common.write_cross_validation(
                scores.error[row], scores.std_error[row]
            ),
        )
        for row, mix in enumerate(fit.tuning.mixes.tolist())
    ]
    rule = cast(tuning.PenaltyRule | None, fit.tuning.rule)
    return tuning.ElasticNetTuning(
        fit.penalty, fit.scale_y, _write_path(fit.coefficient_path), rule, candidates
    )
