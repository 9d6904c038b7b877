"""Ridge, principal components, the lasso and the elastic net.

scikit-learn is given standardised columns and our penalties. Answers are fitted values about
their mean, or cross-validated errors. Each side draws its own folds, so those agree only roughly.
"""

from functools import partial

import numpy as np
from sklearn import linear_model
from sklearn.decomposition import PCA
from sklearn.pipeline import make_pipeline

import hatmatrix as hm
from benchmarks.datasets import NUMERIC, SUM, make_r_peer
from benchmarks.harness import PythonCall
from benchmarks.interfaces import SweepCase
from benchmarks.registry import register_job
from hatmatrix import sklearn

FORMULA = f"y ~ {SUM}"
MASS = "library(MASS); ks <- nrow(d) * 10^seq(-6, 2, length = 100)"
GLMNET = f"library(glmnet); x <- model.matrix(~ {SUM}, d)[, -1]"


def get_arrays(table):
    x = table[NUMERIC].to_numpy(float)
    return (x - x.mean(axis=0)) / x.std(axis=0), table["y"].to_numpy()


def compute_centred(values):
    return values - values.mean(axis=0)


def compute_fitted(fit):
    return compute_centred(fit.predict())


def make_sklearn_peer(table, make, tolerance=1e-6):
    z, y = get_arrays(table)
    return PythonCall(
        "scikit-learn",
        lambda: make().fit(z, y),
        lambda fit: compute_centred(fit.predict(z)),
        tolerance,
    )


def compute_cv_tolerance(table):
    return 4 / len(table) ** 0.5


def make_lm_ridge_peer(table, tolerance, answer=None):
    best = f"scale(model.matrix(~ {SUM}, d)[, -1]) %*% result$coef[, which.min(result$GCV)]"
    run = f"lm.ridge({FORMULA}, d, lambda = ks)"
    return make_r_peer("MASS", table, run, answer or best, tolerance, MASS)


@register_job("ridge, k given")
def build_ridge_given_case(table):
    peer = make_sklearn_peer(table, partial(linear_model.Ridge, 0.1 * len(table)))
    estimator = partial(sklearn.Ridge, k=0.1)
    return SweepCase(partial(hm.ridge, k=0.1), FORMULA, compute_fitted, [peer], estimator=estimator)


def build_ridge_by_case(rule, table):
    # No peer has the rules after "loocv", so they are timed against the two that peers do have.
    tolerance = compute_cv_tolerance(table) if rule in ("gcv", "loocv") else 1
    make = partial(linear_model.RidgeCV, len(table) * np.geomspace(1e-6, 100, 100))
    peers = [make_sklearn_peer(table, make, tolerance)] + [make_lm_ridge_peer(table, tolerance)] * (
        rule != "loocv"
    )
    interfaces = {} if rule == "gcv" else {"interfaces": ["pandas"]}
    return SweepCase(partial(hm.ridge, k=rule), FORMULA, compute_fitted, peers, **interfaces)


for name in ["gcv", "loocv", "trace", "rss", "vif", "hkb"]:
    register_job(f"ridge, {name}")(partial(build_ridge_by_case, name))


@register_job("ridge, cv")
def build_ridge_cv_case(table):
    run = "cv.glmnet(x, d$y, alpha = 0, lambda = 10^seq(2, -4, length = 100))"
    answer = "predict(result, x, s = 'lambda.min') - mean(d$y)"
    peers = [make_r_peer("glmnet", table, run, answer, compute_cv_tolerance(table), GLMNET)] * (
        len(table) < 1e6
    )
    return SweepCase(
        partial(hm.ridge, k="cv"), FORMULA, compute_fitted, peers, interfaces=["pandas"]
    )


@register_job("ridge, trace()")
def build_ridge_trace_case(table):
    ks = np.geomspace(1e-6, 100, 100)
    peer = make_lm_ridge_peer(table, 1e-6, "result$coef / sd(d$y) / sqrt(1 - 1 / nrow(d))")
    return SweepCase(
        lambda *data: hm.ridge(*data).trace(ks),
        FORMULA,
        lambda trace: trace[NUMERIC],
        [peer],
        interfaces=["pandas"],
    )


@register_job("ridge, rules()")
def build_ridge_rules_case(table):
    return SweepCase(lambda *data: hm.ridge(*data).rules(), FORMULA, len, [], interfaces=["pandas"])


@register_job("pcr, components given")
def build_pcr_given_case(table):
    peer = make_sklearn_peer(table, lambda: make_pipeline(PCA(5), linear_model.LinearRegression()))
    run = f"pcr({FORMULA}, 5, data = d, scale = TRUE)"
    pls = make_r_peer("pls", table, run, "fitted(result)[, 1, 5] - mean(d$y)", setup="library(pls)")
    estimator = partial(sklearn.PCR, components=5)
    return SweepCase(
        partial(hm.pcr, components=5), FORMULA, compute_fitted, [peer, pls], estimator=estimator
    )


@register_job("pcr, cv()")
def build_pcr_cv_case(table):
    run = f"pcr({FORMULA}, data = d, scale = TRUE, validation = 'CV')"
    pls = make_r_peer(
        "pls",
        table,
        run,
        "result$validation$PRESS / nrow(d)",
        compute_cv_tolerance(table),
        "library(pls)",
    )
    peers = [pls] * (len(table) < 1e6)
    return SweepCase(lambda *data: hm.pcr(*data).cv(), FORMULA, lambda cv: cv["error"], peers)


@register_job("lasso, penalty given")
def build_lasso_given_case(table):
    glmnet = make_r_peer(
        "glmnet",
        table,
        "glmnet(x, d$y, lambda = 0.1)",
        "predict(result, x) - mean(d$y)",
        0.02,
        GLMNET,
    )
    peers = [make_sklearn_peer(table, partial(linear_model.Lasso, 0.1), 0.02), glmnet]
    estimator = partial(sklearn.Lasso, penalty=0.1)
    return SweepCase(
        partial(hm.lasso, penalty=0.1), FORMULA, compute_fitted, peers, estimator=estimator
    )


@register_job("lasso, cv")
def build_lasso_cv_case(table):
    peer = make_sklearn_peer(
        table, partial(linear_model.LassoCV, eps=1e-4, cv=10), compute_cv_tolerance(table)
    )
    return SweepCase(
        hm.lasso, FORMULA, compute_fitted, [peer] * (len(table) < 1e6), estimator=sklearn.Lasso
    )


@register_job("lasso, cv, weights, factors and gaps, predict()")
def build_lasso_awkward_case(table):
    terms = f"{SUM} + incomplete + g * h"
    run = f"e <- na.omit(d); x <- model.matrix(~ {terms}, e)[, -1]; "
    run += "predict(cv.glmnet(x, e$y, weights = e$w), x, s = 'lambda.min')"
    peer = make_r_peer(
        "glmnet",
        table,
        run,
        "result - mean(result)",
        compute_cv_tolerance(table),
        "library(glmnet)",
    )
    return SweepCase(
        lambda *data, **options: hm.lasso(*data, **options).predict(),
        f"y ~ {terms}",
        compute_centred,
        [peer] * (len(table) < 1e6),
        weighted=True,
    )


@register_job("elastic_net, 99 mixes")
def build_net_mixes_case(table):
    make = partial(linear_model.ElasticNetCV, l1_ratio=np.arange(1, 100) / 100, eps=1e-4, cv=10)
    peers = [make_sklearn_peer(table, make, compute_cv_tolerance(table))] * (len(table) < 1e6)
    return SweepCase(hm.elastic_net, FORMULA, compute_fitted, peers, estimator=sklearn.ElasticNet)


@register_job("penalty_path")
def build_path_case(table):
    (z, y), penalties = get_arrays(table), hm.penalty_path(FORMULA, table).penalties
    run = f"glmnet(x, d$y, lambda = {penalties[0]} * 10^seq(0, -4, length = 100))"
    peers = [
        make_r_peer("glmnet", table, run, "predict(result, x[1:50, ]) - mean(d$y)", 0.05, GLMNET),
        PythonCall(
            "scikit-learn",
            lambda: linear_model.lasso_path(z, compute_centred(y), alphas=penalties),
            lambda found: (z[:50] @ found[1]).T,
            0.05,
        ),
    ]
    return SweepCase(
        hm.penalty_path, FORMULA, lambda fit: (fit.predict(table[:50]) - y.mean()).T, peers
    )
