"""The fields of a `Fit` that follow from a least-squares model."""

from dataclasses import dataclass
from typing import TypedDict

from hatmatrix.design.design import Design
from hatmatrix.design.model_frame import ModelFrame
from hatmatrix.design.transforms import SPLINE_TERMS
from hatmatrix.formula.parser import Call, Name, walk
from hatmatrix.models.capabilities import ALL_CAPABILITIES
from hatmatrix.models.error_structure import ErrorStructure
from hatmatrix.models.fit import Fit
from hatmatrix.models.linear.model import LeastSquaresModel
from hatmatrix.models.linear.options import apply_options
from hatmatrix.models.predictor import LinearPredictor, Predictor
from hatmatrix.models.training_summary import TrainingSummary, summarize_training


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class LinearFit(Fit):
    """A linear model fitted by least squares."""

    capabilities = ALL_CAPABILITIES

    title: str = "Least squares"


class LinearFields(TypedDict):
    design: Design
    predictor: Predictor
    training: TrainingSummary
    frame: ModelFrame | None
    least_squares: LeastSquaresModel


def build_linear_fields(
    model: LeastSquaresModel,
    training: TrainingSummary | None = None,
    errors: ErrorStructure | None = None,
) -> LinearFields:
    training = training or summarize_training(model.get_frame("the fit"))
    predictor = LinearPredictor(
        estimates=model.estimates,
        errors=errors or ErrorStructure(training.is_weighted),
        is_parametric=not has_spline_term(model.design),
    )
    return LinearFields(
        design=model.design,
        predictor=predictor,
        training=training,
        frame=model.frame,
        least_squares=model,
    )


def replace_covariance(fit: Fit, covariance: str) -> LinearFit:
    """Return the same least-squares fit under another covariance."""
    assert fit.least_squares is not None
    model = apply_options(fit.least_squares, None, covariance, None)
    return LinearFit(**build_linear_fields(model, fit.training))


def has_spline_term(design: Design) -> bool:
    parts = (
        part for node in design.predictor_nodes if type(node) is not Name for part in walk(node)
    )
    return any(isinstance(part, Call) and part.function in SPLINE_TERMS for part in parts)
