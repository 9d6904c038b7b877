"""Smoothing splines, kernel regression and loess.

The peers run at their defaults, which thin the knots, bin or interpolate, so they agree with us
only as closely as those shortcuts allow. The tests hold our own accuracy.
"""

import numpy as np

import hatmatrix as hm
from benchmarks.harness import ExternalPythonCall, PythonCall, RCall
from benchmarks.interfaces import FixedCase
from benchmarks.registry import register_job


def make_curve_data(rows, skewed=False):
    random = np.random.default_rng(0)
    x = random.beta(1, 4, rows) if skewed else random.random(rows)
    return {"x": x, "y": np.sin(6 * x) + x + 0.3 * random.standard_normal(rows)}


def build_spline_case(data):
    def run_ours():
        return hm.smoothing_spline("y ~ x", data, smoothing="gcv").predict()

    peer = RCall(
        "R smooth.spline", data, "", "smooth.spline(x, y)", "predict(result, x[1:99])$y", 0.02
    )
    return FixedCase(PythonCall("", run_ours, lambda fitted: fitted[:99]), [peer])


@register_job("Smoothing spline, GCV", "1e6")
def build_uniform_spline_case():
    return build_spline_case(make_curve_data(1_000_000))


@register_job("Smoothing spline, GCV, skewed x", "2e5")
def build_skewed_spline_case():
    return build_spline_case(make_curve_data(200_000, skewed=True))


def build_local_linear_case(data):
    grid = {"x": np.linspace(data["x"].min(), data["x"].max(), 401)}
    run = "locpoly(x, y, bandwidth = dpill(x, y))"
    return FixedCase(
        PythonCall(
            "", lambda: hm.local_polynomial("y ~ x", data, bandwidth="plugin").predict(grid)
        ),
        [RCall("KernSmooth", data, "library(KernSmooth)", run, "result$y", 0.01)],
    )


@register_job("Local linear, plug-in bandwidth, 401 points", "1e6")
def build_uniform_local_linear_case():
    return build_local_linear_case(make_curve_data(1_000_000))


@register_job("Local linear, plug-in bandwidth, skewed x", "1e6")
def build_skewed_local_linear_case():
    return build_local_linear_case(make_curve_data(1_000_000, skewed=True))


@register_job("Loess, span 0.3, fitted values", "1e5")
def build_loess_fitted_case():
    data = make_curve_data(100_000)

    # By default it pads the data and drops to a lower degree at the ends, unlike R's loess.
    ends = "boundary_policy='noboundary', boundary_degree_fallback=False"
    fastloess = f"Loess(0.3, iterations=0, degree='quadratic', {ends}).fit(x, y)"
    run = 'loess(y ~ x, span = 0.3, statistics = "none")'
    return FixedCase(
        PythonCall("", lambda: hm.loess("y ~ x", data, span=0.3).predict()),
        [
            ExternalPythonCall(
                "fastloess", data, "from fastloess import Loess", fastloess, "result.y", 0.002
            ),
            RCall("R loess", data, "", run, "fitted(result)", 0.02),
        ],
    )


@register_job("Loess with bands", "5000")
def build_loess_bands_case():
    data = make_curve_data(5000)

    def run_ours():
        return hm.loess("y ~ x", data, span=0.3).intervals(data, kind="confidence")

    run = "predict(loess(y ~ x, span = 0.3), se = TRUE)"
    return FixedCase(
        PythonCall("", run_ours, lambda table: table["fitted"]),
        [RCall("R loess", data, "", run, "result$fit", 0.02)],
    )
