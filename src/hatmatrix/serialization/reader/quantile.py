"""Read a quantile regression."""

from functools import partial

import numpy as np

from hatmatrix.models.quantile.estimation import QuantileEstimates, QuantileSummary
from hatmatrix.models.quantile.fit import QuantileFit, build_quantile_fit
from hatmatrix.serialization.matrices import check, decode_matrix, decode_vector
from hatmatrix.serialization.reader.common import read_fit_fields, read_moments, require_type
from hatmatrix.serialization.schema import predictor as schema
from hatmatrix.serialization.schema.model import Model


def read_quantile(model: Model) -> QuantileFit:
    saved = require_type("predictor", model.predictor, schema.QuantilePredictor)
    covariance = require_type("covariance", model.covariance, schema.LeastSquaresCovariance)
    moments = read_moments(covariance.cross_products, saved.center, model)
    count = len({record.quantile for record in saved.quantiles})
    check(count == len(saved.quantiles), "predictor.quantiles repeats a quantile")
    check(saved.multiple or count == 1, "predictor.multiple must be true for several quantiles")
    rank, estimates = moments.rank, []
    for record in saved.quantiles:
        coef = decode_vector(
            "centered_coefficients", record.centered_coefficients, len(moments.aliased)
        )
        sandwich = np.broadcast_to(np.nan, (rank, rank))
        if record.sandwich is not None:
            sandwich = decode_matrix("sandwich", record.sandwich, rank, rank)
        summarize = partial(QuantileSummary, record.check_loss, record.null_loss, sandwich)
        estimates.append(
            QuantileEstimates(record.quantile, moments, saved.response_center, coef, summarize)
        )
    return build_quantile_fit(estimates, saved.multiple, **read_fit_fields(model))
