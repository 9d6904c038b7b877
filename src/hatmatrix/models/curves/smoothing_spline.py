"""The cubic smoothing spline."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from hatmatrix.core.types import Floats
from hatmatrix.data.types import FormulaOrMatrix, TableLike, Weights
from hatmatrix.design.frame_builder import build_model_frame
from hatmatrix.errors import HatmatrixError, check_choice, check_keywords, check_number
from hatmatrix.models.curves.curve import Curve, CurveFit, build_curve_fit
from hatmatrix.models.curves.curve_data import read_rows
from hatmatrix.models.training_summary import summarize_training
from hatmatrix.solvers.curves.ordered import Totals
from hatmatrix.solvers.curves.smoothing_spline import CRITERIA, Spline, solve_smoothing_spline


@dataclass(frozen=True, eq=False)
class SplineCurve(Curve):
    """A cubic smoothing spline, with Wahba's Bayesian bands."""

    title = "Smoothing spline"
    smoothness_name = "smoothing"

    spline: Spline
    totals: Totals

    def evaluate_at(self, points: Floats, derivative: int = 0, variance: bool = True) -> Floats:
        return self.spline.evaluate_at(points, derivative)

    def get_totals(self) -> Totals:
        return self.totals

    def get_settings(self) -> dict[str, Any]:
        return {"smoothing": self.spline.smoothing}

    def describe_method(self) -> str:
        return "Cubic, and straight beyond the data"


@check_keywords
def smoothing_spline(
    formula: FormulaOrMatrix,
    data: TableLike,
    *,
    df: float | None = None,
    smoothing: str | float = "reml",
    weights: Weights = None,
    missing: str = "drop",
) -> CurveFit:
    """Fit the curve g that minimises RSS + lambda * the integral of g''².

    Parameters
    ----------
    formula
        A formula with one predictor, such as "y ~ x", or the vector x.
    data
        A table or the path of a file, or the vector y.
    df
        The trace of the smoother, from 2 (a line) to the number of distinct x.
    smoothing
        "reml", "gcv" or "loocv" chooses lambda. A number is lambda, for x scaled to a range of 1.
    weights
        Precisions, as a column name or an array. Weight 0 leaves a row out.
    missing
        "drop" leaves out and counts the rows with a missing value; "error" refuses them.

    Examples
    --------
    >>> round(hm.smoothing_spline("accel ~ times", "examples/mcycle.csv").df, 2)
    13.93
    """
    if isinstance(smoothing, str):
        check_choice("smoothing", smoothing, CRITERIA)
    else:
        smoothing = check_number("smoothing", smoothing)
    if df is not None and smoothing not in ("reml", "gcv"):
        raise HatmatrixError(
            f"df={df!r} and smoothing={smoothing!r} both set lambda. Give one of them."
        )
    frame = build_model_frame(formula, data, weights=weights, missing=missing)
    x, y, w, scaling = read_rows(frame, "smoothing_spline", lambda x: x[-1] - x[0])
    label, distinct_count = frame.design.variables[0].label, 1 + np.count_nonzero(x[1:] != x[:-1])
    if len(x) < 3:
        raise HatmatrixError("A smoothing spline needs at least 3 rows, and there are 2.")
    if df is not None and not 2 <= check_number("df", df) <= distinct_count:
        raise HatmatrixError(
            f"df must be from 2 to {distinct_count:,}, the number of distinct values of {label!r}, "
            f"not {df!r}."
        )
    spline, totals, search = solve_smoothing_spline(x, y, w, smoothing, df)
    return build_curve_fit(
        SplineCurve(spline, totals), scaling, search, frame.design, summarize_training(frame), frame
    )
