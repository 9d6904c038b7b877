"""Selection and shrinkage. Peers get our folds and penalties, and keep their own tolerances."""

import numpy as np
import pandas as pd
from scipy import sparse

import hatmatrix as hm
from benchmarks.datasets import make_linear_data, name_columns
from benchmarks.harness import ExternalPythonCall, PythonCall, RCall
from benchmarks.interfaces import FixedCase
from benchmarks.registry import register_job


def make_ten_folds(y):
    return np.arange(len(y)) % 10


def compute_standardized(x):
    return (x - x.mean(axis=0)) / x.std(axis=0)


def get_errors(fit):
    return fit.cv()["error"][:100]


@register_job("Stepwise, AIC", "1e4 x 40")
def build_stepwise_case():
    frame = pd.DataFrame(name_columns(*make_linear_data(10_000, 40)))
    setup, run = f"d <- data.frame({', '.join(frame)})", "step(lm(y ~ ., d), trace = 0)"
    return FixedCase(
        PythonCall("", lambda: hm.stepwise("y ~ .", frame), lambda fit: fit.coef),
        [RCall("R step", dict(frame.items()), setup, run, "coef(result)")],
    )


@register_job("Best subsets, exact", "1000 x 36")
def build_best_subsets_case():
    x, y = make_linear_data(1000, 36)
    run = "regsubsets(x, y, nvmax = 36, really.big = TRUE)"
    return FixedCase(
        PythonCall("", lambda: hm.best_subsets(x, y), lambda fit: fit.subsets()["rss"]),
        [RCall("leaps", {"x": x, "y": y}, "library(leaps)", run, "summary(result)$rss")],
    )


@register_job("PCR, 10-fold", "2e4 x 100")
def build_pcr_case():
    x, y = make_linear_data(20_000, 100)
    folds = make_ten_folds(y)
    run = "pcr(y ~ x, scale = TRUE, validation = 'CV', segments = split(seq_along(y), folds))"
    data, answer = {"x": x, "y": y, "folds": folds}, "result$validation$PRESS / length(y)"
    return FixedCase(
        PythonCall("", lambda: hm.pcr(x, y, folds=folds), get_errors),
        [RCall("pls", data, "library(pls)", run, answer)],
    )


def build_ridge_case(x, y):
    z, ks = compute_standardized(x), np.geomspace(1e-6, 100, 100)

    def scikit_learn():
        from sklearn.linear_model import RidgeCV

        return RidgeCV(alphas=len(y) * ks).fit(z, y)

    return FixedCase(
        PythonCall("", lambda: hm.ridge(x, y, k="loocv"), lambda fit: fit.predict()),
        [PythonCall("scikit-learn", scikit_learn, lambda fit: fit.predict(z), tolerance=1e-2)],
    )


@register_job("Ridge, leave-one-out", "1e5 x 200")
def build_tall_ridge_case():
    return build_ridge_case(*make_linear_data(100_000, 200))


def make_glmnet_cv_peer(x, y, penalties):
    data = {"x": x, "y": y, "folds": make_ten_folds(y) + 1, "penalties": penalties}
    run = "cv.glmnet(x, y, lambda = penalties, foldid = folds)"
    return RCall("glmnet", data, "library(glmnet)", run, "result$cvm", tolerance=2e-2)


def build_tall_lasso_case(x, y):
    z, folds = compute_standardized(x), make_ten_folds(y)
    penalties = hm.penalty_path(x, y).penalties

    def scikit_learn():
        from sklearn.linear_model import LassoCV
        from sklearn.model_selection import PredefinedSplit

        return LassoCV(alphas=penalties, cv=PredefinedSplit(folds)).fit(z, y)

    return FixedCase(
        PythonCall("", lambda: hm.lasso(x, y, folds=folds), get_errors),
        [
            PythonCall("scikit-learn", scikit_learn, lambda fit: fit.mse_path_.mean(axis=1), 2e-2),
            make_glmnet_cv_peer(x, y, penalties),
        ],
    )


@register_job("Lasso, 10-fold, tall", "1e5 x 200")
def build_lasso_tall_case():
    return build_tall_lasso_case(*make_linear_data(100_000, 200))


@register_job("Lasso, 10-fold, less tall", "5e4 x 300")
def build_lasso_less_tall_case():
    return build_tall_lasso_case(*make_linear_data(50_000, 300))


@register_job("Lasso, 10-fold, correlation 0.99", "2e4 x 200")
def build_lasso_correlated_case():
    return build_tall_lasso_case(*make_linear_data(20_000, 200, correlation=0.99))


@register_job("Elastic net, 99 mixes, 10-fold", "5000 x 100")
def build_mixes_case():
    x, y = make_linear_data(5000, 100)
    z, y, folds = compute_standardized(x), y / y.std(), make_ten_folds(y)

    def scikit_learn():
        from sklearn.linear_model import ElasticNetCV
        from sklearn.model_selection import PredefinedSplit

        mixes = np.arange(1, 100) / 100
        return ElasticNetCV(l1_ratio=mixes, eps=1e-4, cv=PredefinedSplit(folds)).fit(z, y)

    return FixedCase(
        PythonCall(
            "", lambda: hm.elastic_net(x, y, folds=folds), lambda fit: fit.cv()["error"][:9900]
        ),
        [PythonCall("scikit-learn", scikit_learn, lambda fit: fit.mse_path_.mean(axis=2), 1e-2)],
    )


def make_adelie_peer(x, y, penalties, run, answer, tolerance):
    """adelie is given standardised columns in its own memory order, and both cores."""
    setup = (
        "import adelie as ad; np.random.seed(0);"
        "options = dict(n_threads=2, early_exit=False, progress_bar=False)"
    )
    data = {"x": compute_standardized(x), "y": y, "penalties": penalties}
    return ExternalPythonCall(
        "adelie", data, setup, run, answer, tolerance, variable="ADELIE_PYTHON"
    )


def build_wide_path_case(rows, columns, correlation=0.5):
    x, y = make_linear_data(rows, columns, correlation)
    penalties = hm.penalty_path(x, y).penalties
    run = "ad.grpnet(x, ad.glm.gaussian(y), lmda_path=penalties, **options)"
    data = {"x": x, "y": y, "penalties": penalties}
    fit = "glmnet(x, y, lambda = penalties)"
    return FixedCase(
        PythonCall("", lambda: hm.penalty_path(x, y), lambda path: path.predict(x[:5]).T),
        [
            make_adelie_peer(x, y, penalties, run, "result.betas @ x[:5].T + y.mean()", 1e-2),
            RCall("glmnet", data, "library(glmnet)", fit, "predict(result, x[1:5, ])", 1e-2),
        ],
    )


register_job("Lasso path, wide", "500 x 20,000")(lambda: build_wide_path_case(500, 20_000))
register_job("Lasso path, less wide", "1000 x 10,000")(lambda: build_wide_path_case(1000, 10_000))
register_job("Lasso path, very wide", "200 x 50,000")(lambda: build_wide_path_case(200, 50_000))
register_job("Lasso path, hardly wide", "2000 x 5000")(lambda: build_wide_path_case(2000, 5000))
register_job("Lasso path, correlation 0.9", "300 x 5000")(
    lambda: build_wide_path_case(300, 5000, 0.9)
)


@register_job("Lasso path, sparse", "5000 x 20,000")
def build_sparse_path_case():
    random = np.random.default_rng(0)
    x = sparse.random_array((5000, 20_000), density=0.002, rng=random, format="csc")
    signal = x[:, :15] @ random.uniform(0.5, 1.5, 15)
    y = signal + signal.std() / 3**0.5 * random.standard_normal(5000)
    data = {"i": x.indices, "p": x.indptr, "v": x.data, "y": y}
    data["penalties"] = hm.penalty_path(x, y).penalties
    setup = "library(glmnet); x <- sparseMatrix(i + 1, p = p, x = v, dims = c(5000, 20000))"
    return FixedCase(
        PythonCall("", lambda: hm.penalty_path(x, y), lambda path: path.predict(x).T),
        [
            RCall(
                "glmnet",
                data,
                setup,
                "glmnet(x, y, lambda = penalties)",
                "predict(result, x)",
                1e-2,
            )
        ],
    )


@register_job("Ridge, leave-one-out, wide spectra", "500 x 20,000")
def build_ridge_spectra_case():
    random = np.random.default_rng(0)
    peaks = np.exp(-(((np.linspace(0, 1, 20_000) - random.random((12, 1))) / 0.1) ** 2))
    amounts = random.random((500, 12))
    x = amounts @ peaks + 1e-5 * random.standard_normal((500, 20_000))
    return build_ridge_case(x, amounts[:, 0] + 0.1 * random.standard_normal(500))


@register_job("Lasso, 10-fold, wide", "500 x 20,000")
def build_wide_cv_case():
    x, y = make_linear_data(500, 20_000)
    penalties = hm.penalty_path(x, y).penalties
    # adelie draws folds of its own, and its loss is half the error, less a constant.
    run = "ad.cv_grpnet(x, ad.glm.gaussian(y), n_folds=10, min_ratio=1e-2, seed=0, **options)"
    answer = "2 * result.avg_losses + np.mean(y * y)"
    return FixedCase(
        PythonCall("", lambda: hm.lasso(x, y, folds=make_ten_folds(y)), get_errors),
        [make_adelie_peer(x, y, penalties, run, answer, 0.1), make_glmnet_cv_peer(x, y, penalties)],
    )
