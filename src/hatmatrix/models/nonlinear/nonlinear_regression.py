"""Nonlinear least squares."""

from collections.abc import Iterable, Mapping

import numpy as np

from hatmatrix.core.types import Floats
from hatmatrix.data.types import FormulaOrMatrix, TableLike, Weights
from hatmatrix.errors import HatmatrixError, check_count, check_keywords
from hatmatrix.formula.parser import Call, Node
from hatmatrix.models.error_structure import ErrorStructure
from hatmatrix.models.nonlinear import arguments
from hatmatrix.models.nonlinear.estimation import (
    Objective,
    fit_parameters,
    list_starts,
    select_starts,
)
from hatmatrix.models.nonlinear.fit import NonlinearFit
from hatmatrix.models.nonlinear.predictor import NonlinearPredictor, build_estimates
from hatmatrix.models.nonlinear.self_starting import CURVES, bind_curve_arguments
from hatmatrix.models.training_summary import summarize_training


@check_keywords
def nonlinear_regression(
    formula: FormulaOrMatrix,
    data: TableLike,
    *,
    start: Mapping[str, float] | None = None,
    bounds: Mapping[str, tuple[float | None, float | None]] | None = None,
    expression: str | None = None,
    max_iterations: int = 500,
    weights: Weights = None,
    missing: str = "drop",
) -> NonlinearFit:
    """Fit a nonlinear model by least squares.

    The rows that it uses are held in memory during the fit.

    Parameters
    ----------
    formula
        A formula whose right side is arithmetic, such as "y ~ a * x / (b + x)", or the matrix X.
    data
        A table or the path of a file, or the vector y.
    start
        Each parameter's starting value, as in a=1,b=1. The self-starting curves SSlogis, SSfpl,
        SSmicmen, SSasymp and SSgompertz need none.
    bounds
        The lower and upper limit of some parameters, as in a=0,inf,b=0,1. In Python a limit may
        be None. Equal limits fix a parameter.
    expression
        The right side for (X, y), such as "a * x1^b". It replaces that of a formula.
    max_iterations
        The limit on the iterations from one set of starting values.
    weights
        Precisions, as a column name or an array. Weight 0 leaves a row out.
    missing
        "drop" leaves out and counts the rows with a missing value; "error" refuses them.

    Returns
    -------
    NonlinearFit
        Its coefficients are in the order of `start`.

    Raises
    ------
    HatmatrixError
        If the model is not finite at `start`, a parameter is not identified, or the iterations
        do not converge. The message names the parameters.

    Examples
    --------
    >>> formula, start = "rate ~ Vm * conc / (K + conc)", {"Vm": 100, "K": 1}
    >>> hm.nonlinear_regression(formula, "examples/Puromycin.csv", start=start).coef[0].round(2)
    np.float64(190.81)
    """
    max_iterations = check_count("max_iterations", max_iterations)
    model = arguments.parse_model(formula, expression)
    parameters = arguments.list_parameters(model[1], start)
    frame, function = arguments.build_nonlinear_frame(
        formula, data, model, parameters, weights=weights, missing=missing
    )
    lower, upper = arguments.read_bounds(bounds, parameters)
    values = None if start is None else arguments.read_start(start, lower, upper)
    rows = frame.materialize_rows()
    if len(rows) < (count := np.count_nonzero(lower < upper)):
        raise HatmatrixError(f"The model has {count} parameters but only {len(rows)} rows.")
    objective = Objective(function, rows.dense, rows.weights, lower, upper)
    starts = _find_starts(objective, model[1]) if values is None else list_starts(objective, values)
    point = fit_parameters(objective, starts, max_iterations).point
    rss = 0.0 if point.norms[-1] <= 16 * point.rounding_error else point.rss
    factor = point.tangent_plane.covariance_factor
    return NonlinearFit(
        design=frame.design,
        predictor=NonlinearPredictor(
            function=function,
            estimates=build_estimates(point.parameters, factor, rss, len(rows)),
            errors=ErrorStructure(frame.weighted),
        ),
        training=summarize_training(frame),
        frame=frame,
        bounds=(lower, upper),
        log_weight_sum=0.0 if rows.weights is None else float(np.log(rows.weights).sum()),
    )


def _find_starts(objective: Objective, curve: Node) -> Iterable[Floats]:
    """Return starting values for a self-starting `curve`, whose only feature is its input."""
    assert isinstance(curve, Call)
    input_node = (bind_curve_arguments(curve) or {})["input"]
    if objective.function.features != (input_node,):
        raise HatmatrixError(
            f"{curve.text} is self-starting only if its input uses columns and no parameter. "
            "Give the starting values in start."
        )
    sample = objective.sample or objective
    if not np.ptp(objective.rows[:, 0]):
        raise HatmatrixError(f"{input_node.text} is constant, so {curve.text} is not identified.")
    return select_starts(sample, CURVES[curve.function].list_candidates(sample.rows[:, 0]))
