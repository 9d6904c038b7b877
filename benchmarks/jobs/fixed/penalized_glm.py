"""The logistic lasso and the group lasso. Peers keep their own tolerances."""

import numpy as np

import hatmatrix as hm
from benchmarks.datasets import make_linear_data
from benchmarks.harness import PythonCall, RCall
from benchmarks.interfaces import FixedCase
from benchmarks.jobs.fixed.shrinkage import get_errors, make_adelie_peer, make_ten_folds
from benchmarks.registry import register_job


def make_binary_data(rows, columns):
    x, latent = make_linear_data(rows, columns)
    return x, 1.0 * (latent > 0)


@register_job("Logistic lasso, 10-fold", "5e4 x 100")
def build_logistic_cv_case():
    x, y = make_binary_data(50_000, 100)
    folds, penalties = make_ten_folds(y), hm.penalty_path(x, y, family="binomial").penalties
    data = {"x": x, "y": y, "folds": folds + 1, "penalties": penalties}
    run = "cv.glmnet(x, y, family = 'binomial', lambda = penalties, foldid = folds)"
    return FixedCase(
        PythonCall("", lambda: hm.lasso(x, y, family="binomial", folds=folds), get_errors),
        [RCall("glmnet", data, "library(glmnet)", run, "result$cvm", 1e-2)],
    )


@register_job("Logistic lasso path", "500 x 20,000")
def build_logistic_path_case():
    x, y = make_binary_data(500, 20_000)
    penalties = hm.penalty_path(x, y, family="binomial").penalties
    run = "ad.grpnet(x, ad.glm.binomial(y), lmda_path=penalties, **options)"
    answer = "1 / (1 + np.exp(-(result.betas @ x[:5].T + result.intercepts[:, None])))"
    data = {"x": x, "y": y, "penalties": penalties}
    fit = "glmnet(x, y, family = 'binomial', lambda = penalties)"
    probabilities = "predict(result, x[1:5, ], type = 'response')"
    return FixedCase(
        PythonCall(
            "", lambda: hm.penalty_path(x, y, family="binomial"), lambda path: path.predict(x[:5]).T
        ),
        [
            make_adelie_peer(x, y, penalties, run, answer, 1e-2),
            RCall("glmnet", data, "library(glmnet)", fit, probabilities, 1e-2),
        ],
    )


@register_job("Group lasso, 10-fold, groups of 5", "5000 x 600")
def build_group_cv_case():
    """adelie draws folds of its own, and is given groups that are already orthonormal."""
    x, y = make_linear_data(5000, 600)
    blocks = (x - x.mean(axis=0)).reshape(len(y), -1, 5).transpose(1, 0, 2)
    orthonormal = np.hstack(np.linalg.qr(blocks)[0])
    groups, folds = np.arange(600) // 5, make_ten_folds(y)
    run = (
        "ad.cv_grpnet(x, ad.glm.gaussian(y), groups=np.arange(0, 600, 5), n_folds=10, "
        "min_ratio=1e-4, seed=0, **options)"
    )
    answer = "2 * result.avg_losses + np.mean(y * y)"
    return FixedCase(
        PythonCall("", lambda: hm.lasso(x, y, groups=groups, folds=folds), get_errors),
        [make_adelie_peer(orthonormal, y, np.zeros(1), run, answer, 0.05)],
    )
