"""Read the smoothing spline, kernel regression and loess."""

import numpy as np

from hatmatrix.core.types import Floats
from hatmatrix.models.curves.curve import Curve, CurveFit, build_curve_fit
from hatmatrix.models.curves.curve_data import Scaling, check_predictors
from hatmatrix.models.curves.local_polynomial import KernelCurve
from hatmatrix.models.curves.loess import LoessCurve
from hatmatrix.models.curves.smoothing_spline import SplineCurve
from hatmatrix.serialization.matrices import check, decode_matrix, decode_vector
from hatmatrix.serialization.reader import common
from hatmatrix.serialization.reader.common import require_type, require_value
from hatmatrix.serialization.schema import predictor as schema
from hatmatrix.serialization.schema.base import Matrix
from hatmatrix.serialization.schema.model import Model
from hatmatrix.serialization.schema.tuning import SmoothnessSearch
from hatmatrix.solvers.curves.local import LocalCurve, LocalData
from hatmatrix.solvers.curves.local_sums import BETA, GAUSSIAN
from hatmatrix.solvers.curves.loess import Loess
from hatmatrix.solvers.curves.ordered import Totals
from hatmatrix.solvers.curves.smoothing_spline import Spline
from hatmatrix.solvers.scalar_minimization import Search


def _read_fields(model: Model, max_predictor_count: int = 1) -> common.FitFields:
    fields = common.read_fit_fields(model)
    check_predictors(fields["design"], model.model_type, max_predictor_count)
    return fields


def _read_curve_fit(
    model: Model, fields: common.FitFields, scaling: schema.Scaling, curve: Curve
) -> CurveFit:
    count = len(model.design.variables)
    check(len(scaling.scale) in (1, count), f"scaling.scale must have 1 or {count} entries")
    decoded = Scaling(
        origin=decode_vector("scaling.origin", scaling.origin, count),
        scale=np.array(scaling.scale),
        response_mean=scaling.response_mean,
        mean_weight=scaling.mean_weight,
        log_weight_sum=model.statistics.log_weight_sum,
        total_ss=require_value("statistics.null_deviance", model.statistics.null_deviance),
    )
    search = None
    if model.statistics.tuning is not None:
        saved = require_type("tuning", model.statistics.tuning, SmoothnessSearch)
        search = Search(
            criterion=saved.criterion,
            values=np.array(saved.values),
            scores=decode_vector("tuning.scores", saved.scores, len(saved.values)),
            df=decode_vector("tuning.effective_dfs", saved.effective_dfs, len(saved.values)),
            best=curve.get_settings()[curve.smoothness_name],
        )
    return build_curve_fit(curve, decoded, search, **fields)


def _read_data(saved: Matrix, model: Model, lengths: int | range) -> tuple[Floats, Floats, Floats]:
    """Return x, y and the weights. The kernels rely on these checks for their indices."""
    count = len(model.design.variables)
    data = np.ascontiguousarray(decode_matrix("predictor.data", saved, count + 2, lengths))
    x, y, weights = data[:-2], data[-2], data[-1]
    check((weights > 0).all(), "predictor.data has a weight that is not positive")
    check(np.ptp(x, axis=1).all(), "predictor.data has a constant predictor")
    check(count > 1 or (np.diff(x[0]) >= 0).all(), "predictor.data is not sorted by x")
    return x[0] if count == 1 else np.ascontiguousarray(x.T), y, weights


def read_smoothing_spline(model: Model) -> CurveFit:
    saved = require_type("predictor", model.predictor, schema.SmoothingSpline)
    fields = _read_fields(model)
    x, y, weights = _read_data(saved.data, model, range(2, model.statistics.row_count + 1))
    df = require_value("statistics.df_model", model.statistics.df_model)
    rss = require_value("statistics.deviance", model.statistics.deviance)
    df_residual = model.statistics.row_count - df
    curve = SplineCurve(
        spline=Spline(x=x, y=y, weights=weights, smoothing=saved.penalty),
        totals=Totals(df=df, rss=rss, noise_ss=rss, df_residual=df_residual, t_df=df_residual),
    )
    return _read_curve_fit(model, fields, saved.scaling, curve)


def read_kernel_regression(model: Model) -> CurveFit:
    saved = require_type("predictor", model.predictor, schema.KernelRegression)
    fields = _read_fields(model)
    curve = LocalCurve(
        data=LocalData(*_read_data(saved.data, model, model.statistics.row_count)),
        degree=saved.degree,
        exponent=GAUSSIAN if saved.kernel_power is None else BETA,
        power=saved.kernel_power or 0,
        width=saved.bandwidth,
    )
    return _read_curve_fit(model, fields, saved.scaling, KernelCurve(curve))


def read_loess(model: Model) -> CurveFit:
    saved = require_type("predictor", model.predictor, schema.Loess)
    fields = _read_fields(model, max_predictor_count=4)
    data = LocalData(*_read_data(saved.data, model, model.statistics.row_count))
    loess = Loess(data=data, degree=saved.degree, span=saved.span, robust=saved.robust)
    return _read_curve_fit(model, fields, saved.scaling, LoessCurve(loess))
