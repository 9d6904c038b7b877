"""Robust regression."""

import numpy as np

import hatmatrix as hm
from benchmarks.harness import PythonCall, RCall
from benchmarks.interfaces import FixedCase
from benchmarks.registry import register_job


def build_case(row_count, column_count, method, package, function):
    """A tenth of the responses are outliers. The tolerance is that of `rlm`'s convergence test."""
    random = np.random.default_rng(0)
    X = random.normal(size=(row_count, column_count))
    y = X.sum(axis=1) + random.normal(size=row_count) + 10 * (random.random(row_count) < 0.1)
    ours = PythonCall("", lambda: hm.robust_regression(X, y, method=method), lambda fit: fit.coef)
    arguments = {"X": X, "y": y}, f"library({package})", f"{function}(y ~ X)", "coef(result)"
    return FixedCase(ours, [RCall(f"R {function}", *arguments, tolerance=1e-4)])


@register_job("MM regression", "1e5 x 10")
def build_mm_case():
    return build_case(100_000, 10, "mm", "robustbase", "lmrob")


@register_job("MM regression, small", "200 x 5")
def build_small_mm_case():
    return build_case(200, 5, "mm", "robustbase", "lmrob")


@register_job("Huber regression", "1e5 x 10")
def build_huber_case():
    return build_case(100_000, 10, "huber", "MASS", "rlm")
