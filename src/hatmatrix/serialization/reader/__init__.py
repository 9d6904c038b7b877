"""Build a fit from the schema, checking the shapes and cross-references that types cannot."""

import contextlib

import numpy as np

from hatmatrix.design.design import list_input_names
from hatmatrix.design.prediction import evaluate_new_data
from hatmatrix.errors import HatmatrixError
from hatmatrix.models.fit import Fit
from hatmatrix.models.inverse_prediction import list_band_nodes
from hatmatrix.serialization.schema.model import Model
lazy from hatmatrix.serialization.reader.additive import read_additive
lazy from hatmatrix.serialization.reader.forest import read_forest
lazy from hatmatrix.serialization.reader.generalized import read_generalized
lazy from hatmatrix.serialization.reader.linear import read_least_squares
lazy from hatmatrix.serialization.reader.nonlinear import read_nonlinear
lazy from hatmatrix.serialization.reader.quantile import read_quantile
lazy from hatmatrix.serialization.reader.robust import read_robust
lazy from hatmatrix.serialization.reader.shrinkage import (
    read_components,
    read_elastic_net,
    read_penalty_path,
    read_ridge,
)
lazy from hatmatrix.serialization.reader.smoothers import (
    read_kernel_regression,
    read_loess,
    read_smoothing_spline,
)


def read_model(model: Model) -> Fit:
    with np.errstate(all="ignore"):
        fit = _build_fit(model)
        _exercise_fit(fit, model)
    return fit


def _build_fit(model: Model) -> Fit:
    match model.model_type:
        case "ridge":
            return read_ridge(model)
        case "pcr" | "pls":
            return read_components(model)
        case "lasso" | "elastic_net":
            return read_elastic_net(model)
        case "penalty_path":
            return read_penalty_path(model)
        case "smoothing_spline":
            return read_smoothing_spline(model)
        case "local_polynomial":
            return read_kernel_regression(model)
        case "loess":
            return read_loess(model)
        case "nonlinear_regression":
            return read_nonlinear(model)
        case "robust_regression":
            return read_robust(model)
        case "quantile_regression":
            return read_quantile(model)
        case "glm":
            return read_generalized(model)
        case "random_forest":
            return read_forest(model)
        case "gam":
            return read_additive(model)
    return read_least_squares(model)


def _exercise_fit(fit: Fit, model: Model) -> None:
    """Print the fit and predict a few rows, so that inconsistent values fail now and not later."""
    repr(fit)
    row: dict[str, list[object]] = {name: [1.0] for name in list_input_names(list_band_nodes(fit))}
    if domain := model.diagnostics.domain:
        row |= {name: [label] for name, label in domain.reference_labels.items()}
        row |= {name: [span.minimum] for name, span in domain.input_ranges.items()}
    # With one row, broadcasting would hide a wrong column count.
    rows = {name: values * 3 for name, values in row.items()}
    # A valid model may refuse this row, which need not be one of the training rows.
    with contextlib.suppress(HatmatrixError):
        evaluate_new_data(
            fit.design,
            rows,
            lambda batch, _: fit.predictor.compute_intervals(batch, "prediction", 0.95, 1),
        )
    with contextlib.suppress(HatmatrixError):
        fit.predictor.errors.resolve_new_weights(rows, 1.0)
    with contextlib.suppress(HatmatrixError):
        fit.get_response_inverse("original")
