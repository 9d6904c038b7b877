"""Kernel regression: local polynomials with one bandwidth everywhere."""

from dataclasses import dataclass, replace
from typing import Any

from hatmatrix.core.types import Floats
from hatmatrix.data.types import FormulaOrMatrix, TableLike, Weights
from hatmatrix.design.frame_builder import build_model_frame
from hatmatrix.errors import check_choice, check_count, check_keywords
from hatmatrix.models.curves.curve import Curve, CurveFit, build_curve_fit
from hatmatrix.models.curves.curve_data import check_positive, read_rows
from hatmatrix.models.training_summary import summarize_training
from hatmatrix.solvers.curves.bandwidth import select_cv_bandwidth, select_plugin_bandwidth
from hatmatrix.solvers.curves.local import LocalCurve, LocalData
from hatmatrix.solvers.curves.local_sums import BETA, GAUSSIAN
from hatmatrix.solvers.curves.ordered import Totals

_BETA_NAMES = ("uniform", "epanechnikov", "biweight", "triweight")
_SELECTORS = {"cv": select_cv_bandwidth, "plugin": select_plugin_bandwidth}
MAX_POWER = 100


@dataclass(frozen=True, eq=False)
class KernelCurve(Curve):
    title = "Local polynomial"
    smoothness_name = "bandwidth"
    undefined_reason = (
        "their kernel windows hold no data, or too little for that derivative. "
        "Use a wider bandwidth"
    )

    smoother: LocalCurve

    @property
    def kernel(self) -> str | int:
        if self.smoother.exponent == GAUSSIAN:
            return "gaussian"
        return dict(enumerate(_BETA_NAMES)).get(self.smoother.power, self.smoother.power)

    def evaluate_at(self, points: Floats, derivative: int = 0, variance: bool = True) -> Floats:
        return self.smoother.evaluate_at(points, derivative)

    def get_totals(self) -> Totals:
        return self.smoother.totals

    def get_settings(self) -> dict[str, Any]:
        bandwidth, degree = float(self.smoother.width), self.smoother.degree
        return {"bandwidth": bandwidth, "degree": degree, "kernel": self.kernel}

    def describe_method(self) -> str:
        kernel = self.kernel if isinstance(self.kernel, str) else f"(1 - t²)^{self.kernel}"
        degree = self.smoother.degree
        return f"Degree {degree}{' (Nadaraya-Watson)' * (not degree)}, {kernel} kernel"


@check_keywords
def local_polynomial(
    formula: FormulaOrMatrix,
    data: TableLike,
    *,
    degree: int = 1,
    kernel: str | int = "gaussian",
    bandwidth: str | float = "cv",
    weights: Weights = None,
    missing: str = "drop",
) -> CurveFit:
    """Fit a polynomial about each point x0, with weights K((x - x0) / bandwidth).

    Parameters
    ----------
    formula
        A formula with one predictor, such as "y ~ x", or the vector x.
    data
        A table or the path of a file, or the vector y.
    degree
        From 0 to 3.
    kernel
        "gaussian", "uniform", "epanechnikov", "biweight", "triweight", or the g of (1 - t²)^g.
    bandwidth
        "cv" for leave-one-out, "plugin" for Ruppert, Sheather and Wand's rule, or a number: the
        Gaussian kernel's SD, or another kernel's half-width.
    weights
        Precisions, as a column name or an array. Weight 0 leaves a row out.
    missing
        "drop" leaves out and counts the rows with a missing value; "error" refuses them.

    Examples
    --------
    >>> round(hm.local_polynomial("accel ~ times", "examples/mcycle.csv").bandwidth, 2)
    1.48
    """
    degree = check_count("degree", degree, least=0, most=3)
    if not isinstance(kernel, str):
        shape = BETA, check_count("kernel", kernel, least=0, most=MAX_POWER)
    elif check_choice("kernel", kernel, ("gaussian", *_BETA_NAMES)) == "gaussian":
        shape = GAUSSIAN, 0
    else:
        shape = BETA, _BETA_NAMES.index(kernel)
    if isinstance(bandwidth, str):
        select, width = _SELECTORS[check_choice("bandwidth", bandwidth, _SELECTORS)], 1.0
    else:
        select, width = None, check_positive("bandwidth", bandwidth)
    frame = build_model_frame(formula, data, weights=weights, missing=missing)
    x, y, w, scaling = read_rows(frame, "Kernel regression")
    curve, search = LocalCurve(LocalData(x, y, w), degree, *shape, width), None
    if select:
        search = select(curve)
        curve = replace(curve, width=search.best)
    return build_curve_fit(
        KernelCurve(curve), scaling, search, frame.design, summarize_training(frame), frame
    )


@check_keywords
def nadaraya_watson(
    formula: FormulaOrMatrix,
    data: TableLike,
    *,
    kernel: str | int = "gaussian",
    bandwidth: str | float = "cv",
    weights: Weights = None,
    missing: str = "drop",
) -> CurveFit:
    """Fit the kernel-weighted mean about each point: a local polynomial of degree 0.

    Parameters
    ----------
    formula
        A formula with one predictor, such as "y ~ x", or the vector x.
    data
        A table or the path of a file, or the vector y.
    kernel
        "gaussian", "uniform", "epanechnikov", "biweight", "triweight", or the g of (1 - t²)^g.
    bandwidth
        "cv", "plugin", or a number: the Gaussian kernel's SD, or another kernel's half-width.
    weights
        Precisions, as a column name or an array. Weight 0 leaves a row out.
    missing
        "drop" leaves out and counts the rows with a missing value; "error" refuses them.

    Examples
    --------
    >>> fit = hm.nadaraya_watson([0, 1, 5], [2, 4, 9], kernel="uniform", bandwidth=2)
    >>> fit.predict([0.5, 5])
    array([3., 9.])
    """
    return local_polynomial(
        formula,
        data,
        degree=0,
        kernel=kernel,
        bandwidth=bandwidth,
        weights=weights,
        missing=missing,
    )
