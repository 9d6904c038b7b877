"""Additive models."""

import numpy as np
import pandas as pd

import hatmatrix as hm
from benchmarks.harness import ExternalPythonCall, PythonCall, RCall
from benchmarks.interfaces import FixedCase
from benchmarks.registry import register_job

COMPARED_ROWS = 500


def make_additive_data(rows):
    """Gu and Wahba's test functions, of which the fourth is zero."""
    random = np.random.default_rng(0)
    x = random.uniform(size=(4, rows))
    bump = 0.2 * x[2] ** 11 * (10 * (1 - x[2])) ** 6 + 10 * (10 * x[2]) ** 3 * (1 - x[2]) ** 10
    signal = 2 * np.sin(np.pi * x[0]) + np.exp(2 * x[1]) + bump
    return pd.DataFrame({f"x{j}": column for j, column in enumerate(x)}), signal, random


def build_gam_case(frame, terms, gamrs_terms, family="gaussian", tolerance=0.02):
    """bam rounds x to a grid and approximates the criterion, so its fit agrees only roughly."""
    formula, x = f"y ~ {terms}", frame.drop(columns="y").astype(float)
    numbers = {name: column.to_numpy(float) for name, column in frame.items()}
    setup = f"library(mgcv); d <- data.frame({', '.join(frame)})"
    setup += "; d$g <- factor(d$g)" * ("g" in frame)
    matrix, y = x.to_numpy(), numbers["y"]

    fit = f"g.Gam(terms={gamrs_terms}, family={family!r}).fit(x, y)"
    gamrs_setup = "import gamrs as g; x = np.ascontiguousarray(x)"
    answer = f"result.predict(x[:{COMPARED_ROWS}])"
    gamrs = ExternalPythonCall("gamrs", {"x": matrix, "y": y}, gamrs_setup, fit, answer, tolerance)

    def bam(threads):
        call = f"bam({formula}, {family}, d, discrete=TRUE, nthreads={threads})"
        name = f"mgcv bam, {threads} thread{'s' * (threads > 1)}"
        return RCall(name, numbers, setup, call, f"fitted(result)[1:{COMPARED_ROWS}]", tolerance)

    return FixedCase(
        PythonCall(
            "",
            lambda: hm.gam(formula, frame, family=family),
            lambda f: f.predict(frame[:COMPARED_ROWS]),
        ),
        [gamrs, bam(1), bam(2)],
    )


def build_four_smooths_case(rows, family="gaussian"):
    frame, signal, random = make_additive_data(rows)
    if family == "gaussian":
        frame["y"] = signal + 2 * random.standard_normal(rows)
    else:
        frame["y"] = 1.0 * ((signal - 7.5) / 3 > random.logistic(size=rows))
    terms = " + ".join(f"s(x{j}, bs='cr', k=20)" for j in range(4))
    return build_gam_case(frame, terms, "[g.CrTerm(j, k=20) for j in range(4)]", family)


@register_job("GAM, small", "2000 x 4")
def build_small_case():
    return build_four_smooths_case(2000)


@register_job("GAM, large", "1e6 x 4")
def build_large_case():
    return build_four_smooths_case(1_000_000)


@register_job("GAM, logistic", "2e5 x 4")
def build_logistic_case():
    return build_four_smooths_case(200_000, "binomial")


@register_job("GAM, random effect of 1,000 levels", "2e4 x 2")
def build_random_effect_case():
    frame, _, random = make_additive_data(20_000)
    frame = frame[["x0"]].assign(g=random.integers(1000, size=len(frame)))
    effects = np.sin(6 * frame["x0"]) + random.standard_normal(1000)[frame["g"]]
    frame["y"] = effects + random.standard_normal(len(frame))
    terms = "s(x0, bs='cr', k=20) + s(g, bs='re')"
    return build_gam_case(frame, terms, "[g.CrTerm(0, k=20), g.ReTerm(1)]")


@register_job("GAM, tensor product", "1e5 x 2")
def build_tensor_case():
    frame, _, random = make_additive_data(100_000)
    frame = frame[["x0", "x1"]]
    surface = np.sin(5 * frame["x0"]) * np.cos(4 * frame["x1"]) + frame["x0"] * frame["x1"]
    frame = frame.assign(y=surface + random.standard_normal(len(frame)))
    return build_gam_case(frame, "te(x0, x1, k=10)", "[g.TeTerm(cols=(0, 1), k=(10, 10))]")
