"""Smoothing splines, polynomials, regression splines, and the terms that learn from the data."""

from functools import partial

import numpy as np

import hatmatrix as hm
from benchmarks.datasets import make_r_peer
from benchmarks.interfaces import INTERFACES, SweepCase
from benchmarks.registry import register_job
from hatmatrix import sklearn
from hatmatrix.core.folds import assign_folds

PANDAS = ["pandas"]
# The size that cross-validation chooses, on our folds. `basis(k)` gives the columns of size k.
R_CV = """choose <- function(sizes, basis) sizes[which.min(sapply(sizes, function(k) {
    x <- cbind(1, basis(k))
    sum(sapply(split(seq_len(nrow(d)), d$fold), function(i) sum(
        (d$curve[i] - x[i, ] %*% .lm.fit(x[-i, ], d$curve[-i])$coefficients)^2)))
}))]"""


def compute_fitted(fit):
    return fit.predict()[:1000]


def register_smoothing_spline(name, x, r_options="", weighted=False, **options):
    @register_job(f"smoothing_spline, {name}")
    def build_case(table):
        # R thins the knots, most of all in the tails, so it is only near the exact curve.
        run = f"smooth.spline(d${x}, d$curve{r_options})"
        answer = f"predict(result, quantile(d${x}, 1:9 / 10))$y"
        deciles = table[x].quantile([tenth / 10 for tenth in range(1, 10)]).to_numpy()
        peer = make_r_peer("R smooth.spline", table[[x, "curve", "w"]], run, answer, 0.2)
        call = partial(hm.smoothing_spline, **options)
        estimator = None if weighted else partial(sklearn.SmoothingSpline, **options)

        def at_deciles(fit):
            return fit.predict(deciles[:, None])

        return SweepCase(call, f"curve ~ {x}", at_deciles, [peer], weighted, estimator=estimator)


register_smoothing_spline("GCV", "x5", smoothing="gcv")
register_smoothing_spline("tied x", "x4", smoothing="gcv")
register_smoothing_spline("skewed x, weighted", "x2", ", d$w", weighted=True, smoothing="gcv")
register_smoothing_spline("leave-one-out", "x6", ", cv = TRUE", smoothing="loocv")
register_smoothing_spline("given df", "x6", ", df = 8", df=8)


@register_job("smoothing_spline, derivative")
def build_derivative_case(table):
    def call(formula, data):
        return hm.smoothing_spline(formula, data, df=8).predict(data, derivative=1)

    run = "predict(smooth.spline(d$x5, d$curve, df = 8), d$x5, deriv = 1)$y"
    peer = make_r_peer("R smooth.spline", table[["x5", "curve"]], run, "head(result, 1000)", 0.05)
    return SweepCase(call, "curve ~ x5", lambda slopes: slopes[:1000], [peer], interfaces=PANDAS)


@register_job("smoothing_spline, REML and bands")
def build_bands_case(table):
    def call(formula, data):
        return hm.smoothing_spline(formula, data, smoothing="reml").intervals(data)

    run = "predict(bam(curve ~ s(x5, bs = 'cr', k = 30), data = d, discrete = TRUE), se.fit = TRUE)"
    peer = make_r_peer(
        "mgcv bam", table[["x5", "curve"]], run, "head(result$fit, 1000)", 0.2, "library(mgcv)"
    )
    return SweepCase(call, "curve ~ x5", lambda t: t["fitted"][:1000], [peer], interfaces=PANDAS)


def register_against_lm(name, call, formula, r_terms, interfaces=INTERFACES):
    @register_job(name)
    def build_case(table):
        used = table[[column for column in table if column in formula]]
        run, answer = f"lm(curve ~ {r_terms}, d)", "head(fitted(result), 1000)"
        peer = make_r_peer("R lm", used, run, answer, setup="library(splines)")
        return SweepCase(call, formula, compute_fitted, [peer], interfaces=interfaces)


register_against_lm(
    "polynomial, cubic", partial(hm.polynomial, degree=3), "curve ~ x5", "poly(x5, 3)"
)
register_against_lm(
    "polynomial, timestamps", partial(hm.polynomial, degree=8), "curve ~ x6", "poly(x6, 8)"
)
register_against_lm(
    "regression_spline, 5 knots", partial(hm.regression_spline, knots=5), "curve ~ x2", "ns(x2, 6)"
)
for terms in [
    "poly(x6, 4) + poly(x4, 2)",
    "poly(x5, 5, raw = TRUE)",
    "bs(x5, df = 8)",
    "ns(x2, df = 4) + ns(x4, df = 4) * h",
    "cut(x5, 6) + scale(x6)",
]:
    register_against_lm(
        f"terms: {terms}", hm.ols, f"curve ~ {terms}", terms, ["pandas", "polars", "Parquet"]
    )


def register_cross_validated(model, sizes, basis):
    @register_job(f"{model.__name__}, cross-validated")
    def build_case(table):
        used = table[["x5", "curve"]].assign(fold=assign_folds(np.arange(len(table)), 10, 0))
        run = f"k <- choose({sizes}, function(k) {basis}); lm(d$curve ~ {basis})"
        setup = f"library(splines); {R_CV}"
        peer = make_r_peer(
            "R .lm.fit by fold", used, run, "head(fitted(result), 1000)", 0.05, setup
        )
        return SweepCase(model, "curve ~ x5", compute_fitted, [peer] * (len(table) < 1e5))


register_cross_validated(hm.polynomial, "1:10", "poly(d$x5, k)")
register_cross_validated(hm.regression_spline, "0:20", "ns(d$x5, k + 1)")


@register_job("regression_spline, intervals")
def build_intervals_case(table):
    def call(formula, data):
        return hm.regression_spline(formula, data, knots=5).intervals(data)

    run = "predict(lm(curve ~ ns(x5, 6), d), d, interval = 'prediction')"
    answer, setup = "head(result[, 3], 1000)", "library(splines)"
    peer = make_r_peer("R lm", table[["x5", "curve"]], run, answer, setup=setup)
    return SweepCase(call, "curve ~ x5", lambda t: t["upper"][:1000], [peer], interfaces=PANDAS)
