"""Loess: local polynomials on each point's nearest neighbours."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from hatmatrix.core.note import Note
from hatmatrix.core.types import Floats
from hatmatrix.data.types import FormulaOrMatrix, TableLike, Weights
from hatmatrix.design.frame_builder import build_model_frame
from hatmatrix.errors import HatmatrixError, check_choice, check_count, check_keywords
from hatmatrix.models.curves.curve import Curve, CurveFit, build_curve_fit
from hatmatrix.models.curves.curve_data import check_positive, read_rows
from hatmatrix.models.training_summary import summarize_training
from hatmatrix.solvers.curves.local import LocalData, count_neighbors
from hatmatrix.solvers.curves.loess import Loess, compute_predictor_scales, select_cv_span
from hatmatrix.solvers.curves.ordered import Totals


@dataclass(frozen=True, eq=False)
class LoessCurve(Curve):
    title = "Loess"
    smoothness_name = "span"
    undefined_reason = (
        "their neighbours have too few distinct values for that derivative. Use a larger span"
    )

    loess: Loess

    def evaluate_at(self, points: Floats, derivative: int = 0, variance: bool = True) -> Floats:
        return self.loess.smoother.evaluate_at(points, derivative, variance)

    def get_totals(self) -> Totals:
        return self.loess.totals

    def get_settings(self) -> dict[str, Any]:
        return {"span": self.loess.span, "degree": self.loess.degree, "robust": self.loess.robust}

    def describe_method(self) -> str:
        return f"Degree {self.loess.degree}, tricube weights{', robust' * self.loess.robust}"

    def collect_notes(self) -> list[Note]:
        notes, x, span, degree = [], self.loess.data.x, self.loess.span, self.loess.degree
        row_count, term_count = count_neighbors(span, len(x)), math.comb(x[0].size + degree, degree)
        if row_count <= term_count:
            notes.append(
                Note("curve.small_span", span=span, neighbor_count=row_count, term_count=term_count)
            )
        robustness = self.loess.smoother.data.robustness
        if robustness is not None and (outlier_count := np.count_nonzero(robustness < 1e-9)):
            notes.append(Note("curve.zero_weights", count=outlier_count))
        return notes


@check_keywords
def loess(
    formula: FormulaOrMatrix,
    data: TableLike,
    *,
    span: str | float = 0.75,
    degree: int = 2,
    robust: bool = False,
    normalize: bool = True,
    weights: Weights = None,
    missing: str = "drop",
) -> CurveFit:
    """Fit a polynomial to each point's nearest neighbours, with tricube weights.

    Parameters
    ----------
    formula
        A formula with one to four numeric predictors, such as "y ~ x + z", or the matrix X.
    data
        A table or the path of a file, or the vector y.
    span
        The proportion of the rows in each neighbourhood, or "cv" for the least leave-one-out error.
    degree
        0, 1 or 2.
    robust
        Whether to downweight the rows with large residuals.
    normalize
        Whether to measure distance in each predictor's trimmed SD. Turn it off for coordinates.
    weights
        Precisions, as a column name or an array. Weight 0 leaves a row out.
    missing
        "drop" leaves out and counts the rows with a missing value; "error" refuses them.

    Examples
    --------
    >>> hm.loess("dist ~ speed", "examples/cars.csv").predict({"speed": [10, 20]}).round(2)
    array([21.87, 56.45])
    """
    degree = check_count("degree", degree, least=0, most=2)
    if isinstance(span, str):
        check_choice("span", span, ("cv",))
    else:
        span = check_positive("span", span)
    if robust not in (True, False) or normalize not in (True, False):
        raise HatmatrixError(
            f"robust and normalize must each be True or False, not {robust!r} and {normalize!r}."
        )
    frame = build_model_frame(formula, data, weights=weights, missing=missing)
    compute_scale = (
        compute_predictor_scales if normalize and len(frame.design.variables) > 1 else None
    )
    x, y, w, scaling = read_rows(frame, "loess", compute_scale, max_count=4)
    rows = LocalData(x, y, w)
    search = select_cv_span(rows, degree, robust) if span == "cv" else None
    curve = LoessCurve(Loess(rows, degree, search.best if search else float(span), bool(robust)))
    return build_curve_fit(curve, scaling, search, frame.design, summarize_training(frame), frame)
