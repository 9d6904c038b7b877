"""Write the smoothing spline, kernel regression and loess."""

from typing import cast

import numpy as np
from msgspec.structs import replace

from hatmatrix.core.types import Floats
from hatmatrix.models.curves.curve import CurveFit
from hatmatrix.models.curves.local_polynomial import KernelCurve
from hatmatrix.models.curves.loess import LoessCurve
from hatmatrix.models.curves.smoothing_spline import SplineCurve
from hatmatrix.serialization.matrices import encode_matrix
from hatmatrix.serialization.schema import predictor as schema
from hatmatrix.serialization.schema.base import Matrix
from hatmatrix.serialization.schema.model import Model, ModelType
from hatmatrix.serialization.schema.tuning import SmoothnessCriterion, SmoothnessSearch
from hatmatrix.serialization.writer import common
from hatmatrix.serialization.writer.design import make_unsupported_error, write_design
from hatmatrix.solvers.curves.local_sums import GAUSSIAN


def write_smoother(fit: CurveFit) -> Model:
    scaling, curve, search = fit.predictor.scaling, fit.predictor.curve, None
    if fit.search is not None:
        search = SmoothnessSearch(
            criterion=cast(SmoothnessCriterion, fit.search.criterion),
            values=fit.search.values.tolist(),
            scores=fit.search.scores.tolist(),
            effective_dfs=fit.search.df.tolist(),
        )
    statistics = replace(
        common.write_row_counts(fit),
        log_weight_sum=scaling.log_weight_sum,
        null_deviance=scaling.total_ss,
        tuning=search,
    )
    if isinstance(curve, SplineCurve):
        statistics = replace(statistics, deviance=curve.totals.rss, df_model=curve.totals.df)
    model_type, predictor = _write_predictor(fit)
    return Model(
        model_type=model_type,
        formula=fit.formula,
        design=write_design(fit.design, fit.training.is_pandas),
        family=common.GAUSSIAN_FAMILY,
        predictor=predictor,
        covariance=None,
        statistics=statistics,
        diagnostics=common.write_diagnostics(fit),
    )


def _write_predictor(fit: CurveFit) -> tuple[ModelType, schema.Predictor]:
    source = fit.predictor.scaling
    origin, scale = source.origin.tolist(), source.scale.tolist()
    scaling = schema.Scaling(origin, scale, source.response_mean, source.mean_weight)
    match fit.predictor.curve:
        case SplineCurve(spline=spline):
            data = _write_data(spline.x, spline.y, spline.weights)
            return "smoothing_spline", schema.SmoothingSpline(scaling, data, spline.smoothing)
        case KernelCurve(smoother=curve):
            return "local_polynomial", schema.KernelRegression(
                scaling=scaling,
                data=_write_data(curve.data.x, curve.data.y, curve.data.weights),
                degree=curve.degree,
                bandwidth=curve.width,
                kernel_power=None if curve.exponent == GAUSSIAN else curve.power,
            )
        case LoessCurve(loess=loess):
            data = _write_data(loess.data.x, loess.data.y, loess.data.weights)
            return "loess", schema.Loess(scaling, data, loess.degree, loess.span, loess.robust)
    raise make_unsupported_error(fit)


def _write_data(x: Floats, y: Floats, weights: Floats) -> Matrix:
    return encode_matrix(np.vstack([x.T, y, weights]))
