"""Generalised linear models. Ours always includes the standard errors."""

import numpy as np
import pandas as pd

import hatmatrix as hm
from benchmarks.harness import ExternalPythonCall, PythonCall, RCall
from benchmarks.interfaces import FixedCase
from benchmarks.registry import register_job


def make_predictors(row_count, column_count):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((row_count, column_count))
    return rng, x, x @ rng.standard_normal(column_count) / np.sqrt(column_count)


def make_table(x, **columns):
    return pd.DataFrame(x, columns=[f"x{index}" for index in range(x.shape[1])]).assign(**columns)


def call_glm(formula, data, family):
    def run():
        return hm.glm(formula, data, family=family).coefficients()

    return PythonCall("", run, lambda table: np.asarray(table["estimate"]))


def call_glum(data, family, convert):
    """glum has no build for this Python. `convert` turns the column-major `x` into its input."""
    setup = f"import pandas as pd\nfrom glum import GeneralizedLinearRegressor\nx = {convert}"
    run = f"GeneralizedLinearRegressor(family={family!r}, alpha=0, drop_first=True).fit(x, y)"
    answer = "np.append(result.intercept_, result.coef_)"
    return ExternalPythonCall("glum", data, setup, run, answer, 1e-3)


@register_job("Logistic, formula to table", "200 x 5")
def build_small_logistic_case():
    rng, x, eta = make_predictors(200, 5)
    y = (rng.logistic(size=len(x)) < eta).astype(float)
    run = "coef(summary(glm(y ~ X1 + X2 + X3 + X4 + X5, binomial, d)))"
    peer = RCall("R glm", {"x": x, "y": y}, "d <- data.frame(x, y)", run, "result[, 1]", 1e-6)
    return FixedCase(call_glm("y ~ x0 + x1 + x2 + x3 + x4", make_table(x, y=y), "binomial"), [peer])


@register_job("Logistic with standard errors", "1e6 x 50")
def build_large_logistic_case():
    rng, x, eta = make_predictors(1_000_000, 50)
    y = (rng.logistic(size=len(x)) < eta).astype(float)
    return FixedCase(
        call_glm(x, y, "binomial"),
        [call_glum({"x": x, "y": y}, "binomial", "np.ascontiguousarray(x)")],
    )


@register_job("Logistic with standard errors, pandas", "1e6 x 50")
def build_large_logistic_table_case():
    rng, x, eta = make_predictors(1_000_000, 50)
    y = (rng.logistic(size=len(x)) < eta).astype(float)
    peer = call_glum({"x": x, "y": y}, "binomial", "pd.DataFrame(x).add_prefix('x')")
    return FixedCase(call_glm(make_table(x), y, "binomial"), [peer])


@register_job("Poisson with a 200-level factor", "5e5 x 10")
def build_poisson_factor_case():
    rng, x, eta = make_predictors(500_000, 10)
    codes = rng.integers(200, size=len(x))
    y = rng.poisson(np.exp(0.5 * eta + 0.5 * rng.standard_normal(200)[codes])).astype(float)
    table = make_table(x, g=pd.Categorical(codes))
    ours = call_glm("y ~ .", table.assign(y=y), "poisson")
    convert = "pd.DataFrame(x).add_prefix('x').assign(g=pd.Categorical(g.astype(int)))"
    return FixedCase(ours, [call_glum({"x": x, "g": codes, "y": y}, "poisson", convert)])


@register_job("Negative binomial", "2e5 x 10")
def build_negative_binomial_case():
    rng, x, eta = make_predictors(200_000, 10)
    y = rng.poisson(rng.gamma(2, np.exp(1 + 0.5 * eta) / 2)).astype(float)

    def run_statsmodels():
        import statsmodels.api as sm

        return sm.NegativeBinomial(y, sm.add_constant(x)).fit(disp=0)

    peer = PythonCall("statsmodels", run_statsmodels, lambda fit: fit.params[:-1], 1e-3)
    return FixedCase(call_glm(x, y, "negative_binomial"), [peer])
