"""Nonlinear least squares."""

import numpy as np
from scipy.optimize import curve_fit

import hatmatrix as hm
from benchmarks.harness import PythonCall, RCall
from benchmarks.interfaces import FixedCase
from benchmarks.registry import register_job


def build_case(row_count, expression, function, parameters, start):
    random = np.random.default_rng(0)
    x = random.uniform(0.1, 10, row_count)
    data = {"x": x, "y": function(x, *parameters) + random.normal(0, 0.2, row_count)}
    formula, values = f"y ~ {expression}", ", ".join(f"{k} = {v}" for k, v in start.items())
    return FixedCase(
        PythonCall(
            "", lambda: hm.nonlinear_regression(formula, data, start=start), lambda fit: fit.coef
        ),
        [
            PythonCall(
                "SciPy curve_fit",
                lambda: curve_fit(function, x, data["y"], list(start.values())),
                lambda result: result[0],
            ),
            # nls stops at a relative offset of 1e-5.
            RCall(
                "R nls",
                data,
                "",
                f"nls({formula}, start = list({values}))",
                "coef(result)",
                tolerance=1e-5,
            ),
        ],
    )


@register_job("Nonlinear, two parameters", "1e6")
def build_michaelis_menten_case():
    def compute_mean(x, a, b):
        return a * x / (b + x)

    return build_case(1_000_000, "a * x / (b + x)", compute_mean, (3, 2), {"a": 1, "b": 1})


@register_job("Nonlinear, four-parameter logistic", "1e6")
def build_logistic_case():
    def compute_mean(x, a, b, m, s):
        return a + (b - a) / (1 + np.exp((m - x) / s))

    expression, start = "a + (b - a) / (1 + exp((m - x) / s))", {"a": 0, "b": 4, "m": 4, "s": 1}
    return build_case(1_000_000, expression, compute_mean, (1, 5, 5, 0.8), start)
