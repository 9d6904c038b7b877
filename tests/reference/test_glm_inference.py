"""Inference on GLMs against R's glm, MASS, car and sandwich. glm_inference.R writes the values."""

import functools
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import hatmatrix as hm

DIRECTORY = Path(__file__).parent
REFERENCE = json.loads((DIRECTORY / "glm_inference.json").read_text())
FIXED_DISPERSION = ("binomial", "poisson", "negative_binomial")


@functools.cache
def read_data(name):
    return pd.read_csv(DIRECTORY.parent / "data" / f"{name}.csv")


def format_case_id(case):
    return "-".join(map(str, [case["data"], *case["options"].values()]))


def assert_close(actual, expected, name, atol=0.0):
    np.testing.assert_allclose(actual, expected, rtol=1e-6, atol=atol, err_msg=name)


@pytest.mark.parametrize("case", REFERENCE["cases"], ids=format_case_id)
def test_inference_matches_r(case):
    fit_glm = functools.partial(hm.glm, data=read_data(case["data"]), **case["options"])
    fit = fit_glm(case["formula"])
    for test_type, expected in enumerate(case["anova"], 1):
        table = fit.anova(test_type)[:-1]
        assert_close(table.statistic, expected["statistic"], f"type {test_type}")
        assert_close(table.p_value, expected["p_value"], f"type {test_type}", atol=1e-10)
    nested = hm.anova(fit_glm(case["smaller"]), fit)
    assert_close([nested.statistic[1], nested.p_value[1]], case["nested"], "nested", atol=1e-10)
    test = fit.test((np.eye(len(fit.coef))[1:3], 0))
    assert_close([test["statistic"], test["p_value"]], case["hypothesis"], "test", atol=1e-10)
    for name, expected in case["std_errors"].items():
        options = {"cluster": case["cluster"]} if name == "cluster" else {"covariance": name}
        robust = fit_glm(case["formula"], lags=3 if name == "HAC" else None, **options)
        assert_close(robust.coefficients().std_error, expected, name)
        if name == "HC3":
            table = robust.anova()[:-1]
            scale = 1 if case["options"]["family"] in FIXED_DISPERSION else table.df
            assert_close(table.statistic * scale, case["robust_chi_square"], "robust Wald")
    observations = fit.observations()
    for name, expected in case["observations"].items():
        if expected is not None:
            assert_close(observations[name][:4], expected, name)
    assert_close(fit.dfbetas()[0], case["dfbetas"], "dfbetas", atol=1e-9)
    assert_close(fit.collinearity().vif.vif, case["vif"], "vif")
    limits = fit.coefficients(interval="profile")[["lower", "upper"]]
    assert_close(limits.iloc[-1], case["profile"], "profile")


@pytest.mark.parametrize("case", REFERENCE["searches"], ids=format_case_id)
def test_stepwise_matches_step_aic(case):
    fit = hm.stepwise(case["formula"], read_data(case["data"]), **case["options"])
    assert {frozenset(term.split(":")) for term in fit.terms} == {
        frozenset(term.split(":")) for term in case["terms"]
    }
    assert_close([fit.statistics()["aic"], fit.steps().aic.iloc[-1]], case["aic"], "aic")
