"""Convert a fit to the schema."""

from hatmatrix.models.fit import Fit
from hatmatrix.models.linear.model import LeastSquaresModel
from hatmatrix.serialization.schema.model import Model
from hatmatrix.serialization.writer.design import make_unsupported_error
lazy from hatmatrix.models.additive.fit import AdditiveFit
lazy from hatmatrix.models.curves.curve import CurveFit
lazy from hatmatrix.models.forest.fit import ForestFit
lazy from hatmatrix.models.generalized.fit import GeneralizedFit
lazy from hatmatrix.models.nonlinear.fit import NonlinearFit
lazy from hatmatrix.models.quantile.fit import QuantileFit
lazy from hatmatrix.models.robust.fit import RobustFit
lazy from hatmatrix.models.shrinkage.components import ComponentFit
lazy from hatmatrix.models.shrinkage.elastic_net_fit import ElasticNetFit
lazy from hatmatrix.models.shrinkage.penalty_path import PenaltyPath
lazy from hatmatrix.models.shrinkage.ridge import RidgeFit
lazy from hatmatrix.serialization.writer.additive import write_additive
lazy from hatmatrix.serialization.writer.forest import write_forest
lazy from hatmatrix.serialization.writer.generalized import write_generalized
lazy from hatmatrix.serialization.writer.linear import write_least_squares
lazy from hatmatrix.serialization.writer.nonlinear import write_nonlinear
lazy from hatmatrix.serialization.writer.quantile import write_quantile
lazy from hatmatrix.serialization.writer.robust import write_robust
lazy from hatmatrix.serialization.writer.shrinkage import write_penalty_path, write_shrinkage
lazy from hatmatrix.serialization.writer.smoothers import write_smoother


def write_model(fit: Fit) -> Model:
    match fit := fit.detach_rows():
        case GeneralizedFit():
            return write_generalized(fit)
        case RobustFit():
            return write_robust(fit)
        case Fit(least_squares=LeastSquaresModel() as model):
            return write_least_squares(fit, model)
        case NonlinearFit():
            return write_nonlinear(fit)
        case QuantileFit():
            return write_quantile(fit)
        case CurveFit():
            return write_smoother(fit)
        case RidgeFit() | ComponentFit() | ElasticNetFit():
            return write_shrinkage(fit)
        case PenaltyPath():
            return write_penalty_path(fit)
        case ForestFit():
            return write_forest(fit)
        case AdditiveFit():
            return write_additive(fit)
    raise make_unsupported_error(fit)
