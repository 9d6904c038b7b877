"""Read a nonlinear least-squares fit."""

from hatmatrix.formula.mean_function import MeanFunction
from hatmatrix.models.error_structure import ErrorStructure
from hatmatrix.models.nonlinear.fit import NonlinearFit
from hatmatrix.models.nonlinear.predictor import NonlinearPredictor, build_estimates
from hatmatrix.serialization.matrices import check, decode_matrix, decode_vector
from hatmatrix.serialization.reader.common import read_fit_fields, require_type, require_value
from hatmatrix.serialization.reader.design import read_expression
from hatmatrix.serialization.schema import predictor as schema
from hatmatrix.serialization.schema.model import Model


def read_nonlinear(model: Model) -> NonlinearFit:
    saved = require_type("predictor", model.predictor, schema.NonlinearPredictor)
    covariance = require_type("covariance", model.covariance, schema.FactoredCovariance)
    fields, statistics, names = read_fit_fields(model), model.statistics, saved.parameter_names
    check(len(set(names)) == len(names), "predictor.parameter_names repeats a name")
    function = MeanFunction(read_expression(saved.expression), tuple(names))
    count = len(function.features)
    is_valid = (
        len(fields["design"].layout.dense_indices) - 1 == len(fields["design"].names) == count
    )
    check(is_valid, f"design must have {count} numeric columns")
    ranks = range(min(len(names), statistics.row_count) + 1)
    estimates = build_estimates(
        decode_vector("predictor.coefficients", saved.coefficients, len(names)),
        decode_matrix("covariance.factor", covariance.factor, len(names), ranks),
        require_value("statistics.deviance", statistics.deviance),
        statistics.row_count,
    )
    errors = ErrorStructure(statistics.weighted)
    return NonlinearFit(
        **fields,
        predictor=NonlinearPredictor(function=function, estimates=estimates, errors=errors),
        log_weight_sum=statistics.log_weight_sum,
    )
