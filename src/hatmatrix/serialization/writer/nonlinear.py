"""Write a nonlinear least-squares fit."""

from msgspec.structs import replace

from hatmatrix.models.nonlinear.fit import NonlinearFit
from hatmatrix.serialization.matrices import encode_matrix
from hatmatrix.serialization.schema.model import Model
from hatmatrix.serialization.schema.predictor import FactoredCovariance, NonlinearPredictor
from hatmatrix.serialization.writer import common
from hatmatrix.serialization.writer.design import write_design, write_expression


def write_nonlinear(fit: NonlinearFit) -> Model:
    function, solution = fit.predictor.function, fit.estimates.solution
    return Model(
        model_type="nonlinear_regression",
        formula=fit.formula,
        design=write_design(fit.design, fit.training.is_pandas),
        family=common.GAUSSIAN_FAMILY,
        predictor=NonlinearPredictor(
            expression=write_expression(function.expression),
            parameter_names=list(function.parameters),
            coefficients=solution.coef.tolist(),
        ),
        covariance=FactoredCovariance(
            encode_matrix(solution.covariance_factor), solution.covariance_factor[0].tolist()
        ),
        statistics=replace(
            common.write_row_counts(fit), log_weight_sum=fit.log_weight_sum, deviance=solution.rss
        ),
        diagnostics=common.write_diagnostics(fit),
    )
