"""Additive models against mgcv::gam, and without smooths against glm."""

from functools import cache

import numpy as np
import pytest

import hatmatrix as hm
from hatmatrix.solvers.additive import smoothing
from tests.support import assert_close, dataset, reference

GAMS, GLMS = reference("gam")["gam"], reference("gam")["glm"]


def load_data(case):
    data = dataset(case["data"])
    return data.astype({name: "category" for name in ("Chick", "Diet", "District") if name in data})


def fit_case(case):
    family, _, link = case["family"].partition(" ")
    options = {
        name: case[name] for name in ("weights", "method", "select", "knots") if name in case
    }
    return hm.gam(case["formula"], load_data(case), family=family, link=link or None, **options)


@cache
def get_cached_fit(name):
    return fit_case(GAMS[name])


@pytest.mark.parametrize("name", GAMS)
def test_fitted_values_and_their_standard_errors(name):
    case, fit = GAMS[name], get_cached_fit(name)
    bands = fit.intervals(kind="confidence").iloc[case["at"]]
    assert fit.converged
    assert np.abs(bands["fitted"] - case["fitted"]).max() < 0.003 * case["sd"]
    assert_close(bands["std_error"], case["std_error"], 0.005)
    table = fit.coefficients()
    assert_close(table["std_error"], case["coef_std_error"], 0.005)
    assert (np.abs(table["estimate"] - case["coef"]) < 0.005 * table["std_error"]).all()


@pytest.mark.parametrize("name", [name for name in GAMS if GAMS[name]["family"] != "gaussian"])
@pytest.mark.parametrize("passes", [0, 3])  # at 0 the scale has not converged
def test_nested_iteration_converges_to_the_same_fit(name, passes, monkeypatch):
    monkeypatch.setattr(smoothing, "_MAX_JOINT_ITERATIONS", passes)
    case, fit = GAMS[name], fit_case(GAMS[name])
    assert fit.converged
    assert np.abs(fit.predict()[case["at"]] - case["fitted"]).max() < 0.003 * case["sd"]


@pytest.mark.parametrize("name", GAMS)
def test_degrees_of_freedom_and_tests(name):
    actual, expected = get_cached_fit(name).smooths(), np.array(GAMS[name]["smooths"])
    np.testing.assert_allclose(actual[["edf", "df", "statistic"]], expected[:, :3], rtol=0.02)
    # mgcv's p-values are good to about 1e-5, and 0 below that.
    np.testing.assert_allclose(actual["p_value"], expected[:, 3], rtol=0.02, atol=2e-5)


@pytest.mark.parametrize("name", GAMS)
def test_model_statistics(name):
    case, statistics = GAMS[name], get_cached_fit(name).statistics()
    for key in ("edf", "scale", "deviance_explained"):
        assert statistics[key] == pytest.approx(case[key], rel=0.002)
    # mgcv's gamma likelihood alone takes weights for frequencies, and ours for precisions.
    if name != "gamma_weights":
        assert statistics["log_likelihood"] == pytest.approx(case["log_likelihood"], abs=0.02)
        assert statistics["aic"] == pytest.approx(case["aic"], abs=0.2)


# A random effect spans the intercept, and mgcv's figures then depend on rounding errors.
@pytest.mark.parametrize("name", [name for name in GAMS if "'re'" not in GAMS[name]["formula"]])
def test_concurvity(name):
    actual = get_cached_fit(name).concurvity()[["worst", "observed", "estimate"]]
    np.testing.assert_allclose(actual, GAMS[name]["concurvity"], atol=0.002)


@pytest.mark.parametrize("name", ["cr", "tp", "cc", "ordinary", "surface", "te", "ti", "poisson"])
def test_effects(name):
    case, fit = GAMS[name], get_cached_fit(name)
    effects = fit.effects(fit.smooths()["term"][0], at=load_data(case).iloc[case["at"][:10]])
    expected = np.array(case["effect"])
    assert (np.abs(effects["estimate"] - expected[:, 0]) < 0.01 * expected[:, 1]).all()
    assert_close(effects["std_error"], expected[:, 1], 0.005)


@pytest.mark.parametrize("name", GLMS)
def test_parametric_model_matches_glm(name):
    case, fit = GLMS[name], fit_case(GLMS[name])
    table, statistics = np.array(case["table"]), fit.statistics()
    assert_close(fit.coef, table[:, 0])
    for index, column in enumerate(["std_error", "statistic", "p_value"], 1):
        assert_close(fit.coefficients()[column], table[:, index], 1e-6)
    for key in ("aic", "deviance", "null_deviance", "scale"):
        assert_close(statistics[key], case[key], 1e-7)
