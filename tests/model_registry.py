"""The registry of models, and a table with edge cases for partitioning."""

import numpy as np
import pandas as pd

import hatmatrix as hm
from hatmatrix.models.shrinkage.penalty_path import PenaltyPath

LINEAR = "y ~ x + z + g"
SAVED_ROWS = 120

TABLE, CURVE = "y ~ x + z + g", "y ~ x"
#: The formula and options of each public model function, for the contract test.
MODELS = {
    "ols": (TABLE, {}),
    "glm": (TABLE, {"covariance": "HC3"}),
    "gls": (TABLE, {"variance": "~ z"}),
    "boxcox": (TABLE, {}),
    "stepwise": (TABLE, {}),
    "best_subsets": (TABLE, {}),
    "pcr": (TABLE, {}),
    "pls": (TABLE, {}),
    "ridge": (TABLE, {}),
    "lasso": (TABLE, {}),
    "elastic_net": (TABLE, {"mix": 0.5}),
    "polynomial": (CURVE, {}),
    "regression_spline": (CURVE, {}),
    "smoothing_spline": (CURVE, {}),
    "local_polynomial": (CURVE, {}),
    "nadaraya_watson": (CURVE, {}),
    "loess": (CURVE, {}),
    "robust_regression": (TABLE, {}),
    "gam": ("y ~ s(x) + z + g", {}),
    "random_forest": (TABLE, {"trees": 12, "sample_size": 200}),
    "quantile_regression": (TABLE, {"quantile": 0.6}),
    "nonlinear_regression": (
        "y ~ a + b * tanh(scale(x) - k) + c * z + d * (g == 'c')",
        {"start": {"a": 1, "b": 1, "k": 0, "c": 0, "d": 0}},
    ),
}
#: Calls that cover the options, for streaming and saving: function name, formula and options.
CALLS = {
    "ols": ("ols", "log(y) ~ ns(x, df=4) + poly(z, 2) * g + scale(w)", {"weights": "w"}),
    "ols_bases": (
        "ols",
        "y ~ bs(x, df=6) + cut(z, 3) + tp(w, df=4) + factor(block) + offset(w)",
        {},
    ),
    "ols_robust": ("ols", LINEAR, {"covariance": "HC3"}),
    "ols_clustered": ("ols", LINEAR, {"cluster": "block"}),
    "ols_serial": ("ols", LINEAR, {"covariance": "HAC"}),
    "ols_constrained": ("ols", LINEAR, {"constraints": "x = z"}),
    "glm_logistic": ("glm", "I(y > 9) ~ x + z + g", {"family": "binomial", "cluster": "block"}),
    "glm_counts": (
        "glm",
        "I(count * block) ~ x + g + offset(log(w))",
        {"family": "negative_binomial"},
    ),
    "glm_stepwise": ("stepwise", "count ~ x + z + g", {"family": "poisson"}),
    "glm_firth": ("glm", "cbind(count, block) ~ x + g", {"family": "binomial", "firth": True}),
    "glm_tweedie": ("glm", LINEAR, {"family": "tweedie", "power": 1.5, "weights": "w"}),
    "ols_frequency": ("ols", LINEAR, {"frequency": "block", "covariance": "HC3"}),
    "gls": ("gls", LINEAR, {"correlation": "ar1"}),
    "gls_variance": ("gls", LINEAR, {"variance": "~ z"}),
    "boxcox": ("boxcox", LINEAR, {}),
    "stepwise": ("stepwise", "y ~ x * g + z + w", {}),
    "best_subsets": ("best_subsets", "y ~ x + z + w", {}),
    "pcr": ("pcr", LINEAR, {}),
    "pls": ("pls", LINEAR, {}),
    "lasso_poisson": (
        "lasso",
        "count ~ x + z + g + offset(log(w))",
        {"family": "poisson", "groups": "terms", "penalties": [0.5, 0.1], "folds": 3},
    ),
    "ridge_tweedie": ("ridge", LINEAR, {"family": "tweedie", "power": 1.5, "k": 0.1}),
    "ridge": ("ridge", LINEAR, {"k": "cv"}),
    "ridge_loocv": ("ridge", LINEAR, {"k": "loocv"}),
    "lasso": ("lasso", LINEAR, {"folds": "block"}),
    "elastic_net": ("elastic_net", LINEAR, {"mix": 0.5}),
    "polynomial": ("polynomial", "y ~ x", {}),
    "regression_spline": ("regression_spline", "y ~ x", {}),
    "smoothing_spline": ("smoothing_spline", "y ~ x", {}),
    "local_polynomial": ("local_polynomial", "y ~ x", {"bandwidth": 0.7}),
    "nadaraya_watson": ("nadaraya_watson", "y ~ x", {"bandwidth": 0.7}),
    "loess": ("loess", "y ~ x + z", {}),
    "nonlinear_regression": (
        "nonlinear_regression",
        "y ~ a + b * sin(f * x) + c * z + e * (g == 't')",
        {"start": {"a": 1, "b": 1, "f": 0.9, "c": 0, "e": 0}},
    ),
    "robust_regression": ("robust_regression", LINEAR, {"weights": "w"}),
    "robust_huber": ("robust_regression", LINEAR, {"method": "huber", "cluster": "block"}),
    "gam": ("gam", "y ~ s(x) + s(z, k=5) + g", {}),
    "gam_poisson": ("gam", "count ~ te(x, z, k=3) + s(g, bs='re')", {"family": "poisson"}),
}
#: With the calls that add nothing but another kind of record to a saved file.
SAVED = CALLS | {
    "gam_bases": ("gam", "y ~ s(x, bs='cc', k=5) + s(z, bs='ps', k=5) + s(w, bs='tp', k=4)", {}),
    "gam_shrunk": ("gam", "y ~ s(x, bs='cs', k=5) + s(z, bs='ts', k=5)", {}),
    "glm_separated": ("glm", "I(count * (g != 'a')) ~ x + g", {"family": "quasipoisson"}),
    "gls_known": ("gls", "y ~ I(x + z)", {"sigma": np.eye(SAVED_ROWS) + 0.1}),
    "random_forest": ("random_forest", LINEAR, {"trees": 10, "min_leaf_size": 10}),
    "penalty_path": ("penalty_path", "y ~ x + z", {"penalties": [0.5, 0.1]}),
}


def fitted(name, data):
    function, formula, options = SAVED[name]
    return getattr(hm, function)(formula, data, **options)


def table(rows=240):
    """Sorted by x, with missing values, and with a level that only the last rows have."""
    random = np.random.default_rng(0)
    x, z = np.sort(random.uniform(0, 6, rows)), random.normal(size=rows)
    g = np.where(np.arange(rows) < rows - 15, random.choice(["m", "t"], rows), "a")
    y = 9 + 2 * np.sin(x) + 0.3 * z * z + z + (g == "t") + random.normal(0, 0.5, rows)
    more = {"w": random.uniform(0.5, 2, rows), "block": np.arange(rows) % 7}
    frame = pd.DataFrame({"x": x, "z": z, "g": g, "y": y, "count": random.poisson(y), **more})
    frame.loc[[3, 100, 101], "z"] = np.nan
    frame.loc[:4, "g"] = None
    return frame


#: Where `table` is cut: some pieces are empty, and in the first all of g is missing.
CUTS = [0, 0, 4, 90, 90, 91, 220, 240, 240]
NEW = {"x": [0.5, 3.0, 5.9], "z": [-1.0, 0.2, 1.0], "g": list("tma"), "w": [1.0, 1.5, 0.7]}
NEW["block"] = [0, 3, 6]


def answers(fit):
    """What a fit says without its rows, by name."""
    if isinstance(fit, PenaltyPath):
        return {"coef": fit.coef}
    found = {"predictions": fit.predict(NEW)}
    found |= {k: v for k, v in fit.statistics().items() if not isinstance(v, str)}
    if hasattr(fit, "coefficients"):
        found |= numbers("coefficients", fit.coefficients())
    return found | numbers("intervals", fit.intervals(NEW, weights="w"))


def numbers(name, frame):
    columns = {f"{name}.{column}": frame[column].to_numpy() for column in frame.columns}
    return {key: values for key, values in columns.items() if values.dtype.kind in "fib"}
