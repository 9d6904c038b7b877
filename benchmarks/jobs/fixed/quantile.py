"""Quantile regression."""

import numpy as np

import hatmatrix as hm
from benchmarks.harness import PythonCall, RCall
from benchmarks.interfaces import FixedCase
from benchmarks.registry import register_job


def build_case(X, y, quantile):
    return FixedCase(
        PythonCall("", lambda: hm.quantile_regression(X, y, quantile=quantile).coef),
        [
            # The interior-point method of pfn stops at a duality gap of 1e-6.
            RCall(
                "quantreg pfn",
                {"X": X, "y": y},
                "library(quantreg)",
                f"suppressWarnings(rq(y ~ X, tau = {quantile}, method = 'pfn'))",
                "coef(result)",
                tolerance=1e-6,
            )
        ],
    )


@register_job("Quantile 0.75, coefficients", "5e5 x 20")
def build_normal_case():
    random = np.random.default_rng(0)
    X = random.normal(size=(500_000, 20))
    return build_case(X, X.sum(axis=1) + random.normal(size=len(X)), 0.75)


@register_job("Quantile 0.1, skewed and heteroscedastic", "1e5 x 5")
def build_skewed_case():
    random = np.random.default_rng(0)
    X = np.exp(random.normal(size=(100_000, 5)))
    return build_case(X, X.sum(axis=1) + X[:, 0] * random.standard_t(2, len(X)), 0.1)
