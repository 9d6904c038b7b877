"""Write a quantile regression."""

import numpy as np

from hatmatrix.models.quantile.fit import QuantileFit
from hatmatrix.serialization.matrices import encode_matrix
from hatmatrix.serialization.schema import predictor as schema
from hatmatrix.serialization.schema.model import Family, Model
from hatmatrix.serialization.writer import common
from hatmatrix.serialization.writer.design import write_cross_products, write_design


def write_quantile(fit: QuantileFit) -> Model:
    moments = fit.quantile_estimates[0].moments
    quantiles = [
        schema.FittedQuantile(
            quantile=estimates.quantile,
            centered_coefficients=estimates.solution.shifted_coef.tolist(),
            check_loss=estimates.summary.check_loss,
            null_loss=estimates.summary.null_loss,
            sandwich=encode_matrix(estimates.sandwich) if estimates.has_density else None,
        )
        for estimates in fit.quantile_estimates
    ]
    cross_products = write_cross_products(moments, np.full(len(moments.aliased), -1))
    return Model(
        model_type="quantile_regression",
        formula=fit.formula,
        design=write_design(fit.design, fit.training.is_pandas),
        family=Family("quantile", "identity"),
        predictor=schema.QuantilePredictor(
            center=moments.shift.tolist(),
            response_center=float(fit.estimates.solution.shift[-1]),
            quantiles=quantiles,
            multiple=fit.is_multiple,
        ),
        covariance=schema.LeastSquaresCovariance(cross_products),
        statistics=common.write_row_counts(fit),
        diagnostics=common.write_diagnostics(fit),
    )
