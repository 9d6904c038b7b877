"""Diagnostics of a linear fit."""

import numpy as np

import hatmatrix as hm
from benchmarks.datasets import make_linear_data
from benchmarks.harness import PythonCall, RCall
from benchmarks.interfaces import FixedCase
from benchmarks.registry import register_job

MEASURES = ("leverage", "studentized", "cooks_distance", "dffits", "covratio")


def build_influence_case(rows, columns):
    x, y = make_linear_data(rows, columns)

    def run_ours():
        fit = hm.ols(x, y)
        return fit.observations(), fit.dfbetas()

    def first_rows(result):
        table, dfbetas = result
        return np.column_stack([dfbetas, *(table[name] for name in MEASURES)])[:50].ravel("F")

    # One call of lm.influence serves every measure, which is R's fastest way to them.
    run = (
        "fit <- lm(y ~ x); i <- lm.influence(fit); list(dfbetas(fit, i), i$hat, rstudent(fit, i),"
        "cooks.distance(fit, i), dffits(fit, i), covratio(fit, i), rstandard(fit, i))"
    )
    answer = "do.call(cbind, result[1:6])[1:50, ]"
    return FixedCase(
        PythonCall("", run_ours, first_rows),
        [RCall("R lm.influence", {"x": x, "y": y}, "", run, answer)],
    )


@register_job("Fit and all influence measures", "1e5 x 20")
def build_tall_influence_case():
    return build_influence_case(100_000, 20)
