"""Families, links, `gamma=`, sandwich covariances and tests of additive models, against mgcv."""

from functools import cache

import numpy as np
import pandas as pd
import pytest

import hatmatrix as hm
from hatmatrix.design.batch import ModelVariables, build_batch
from hatmatrix.design.prediction import build_prediction_source
from tests.support import assert_close, reference

EXPECTED = reference("gam_families")
CASES, DATA = EXPECTED["cases"], pd.DataFrame(EXPECTED["data"])


@cache
def fit_case(name, **options):
    return hm.gam(CASES[name]["formula"], DATA, **CASES[name]["options"], **options)


@pytest.mark.parametrize("name", CASES)
def test_fit_matches_mgcv(name):
    fit, case = fit_case(name), CASES[name]
    statistics = fit.statistics()
    assert fit.converged
    errors = (fit.predict(DATA[:12], scale="link") - case["eta"]) / case["eta_se"]
    assert np.abs(errors).max() < 0.005
    assert_close(fit.covariance(), case["covariance"], 2e-3)
    assert_close(fit.coefficients()["std_error"] ** 2, np.diag(fit.covariance()))
    assert_close(fit.smooths()["edf"], case["edf"], 2e-3)
    for key in ("scale", "deviance", "null_deviance"):
        assert_close(statistics[key], case[key], 2e-4)
    if case["theta"]:
        assert_close(fit.theta, case["theta"], 2e-4)
    if case["aic"] == "NA":
        assert np.isnan(statistics["aic"])
    elif fit.family != "inverse_gaussian":  # mgcv takes deviance / scale to be n there
        assert abs(statistics["log_likelihood"] - case["log_likelihood"]) < 0.01
        # The allowance for the uncertainty of the smoothness depends on the parameterisation.
        assert abs(statistics["aic"] - case["aic"]) < 0.5
    p_values = fit.anova()["p_value"]
    np.testing.assert_allclose(p_values[:2], case["term_p"], rtol=0.02, atol=1e-12)
    np.testing.assert_allclose(p_values[2:], case["smooth_p"], rtol=0.05, atol=1e-4)
    assert_close(fit.test("g[b] = 0, g[c] = 0")["p_value"], p_values[0])


@pytest.mark.parametrize("name", ["gaussian", "logit", "probit", "quasipoisson", "fixed_theta"])
def test_sandwich_matches_mgcv(name):
    fit = fit_case(name, covariance="HC1")
    assert_close(fit.covariance(), CASES[name]["sandwich"], 2e-3)
    assert_close(fit.coefficients()["std_error"] ** 2, np.diag(fit.covariance()))


def test_cluster_covariance_matches_the_formula():
    fit = fit_case("gaussian", cluster="id")
    assert_close(fit.covariance(), EXPECTED["clustered"], 1e-4)
    intervals = fit.intervals(DATA[:12], kind="confidence")
    assert_close(intervals["std_error"], EXPECTED["clustered_se"], 1e-4)
    assert fit.statistics()["n_clusters"] == 30 and "30 clusters" in repr(fit)
    assert any("clusters" in note for note in fit_case("gaussian", cluster="g").notes)


@pytest.mark.parametrize(
    "options",
    [
        {"covariance": "HC3"},
        {"covariance": "HAC", "lags": 2},
        {"cluster": "id", "covariance": "HC2"},
        {"cluster": ["id", "level"]},
    ],
)
def test_unpenalised_smooth_has_the_covariance_of_ols(options):
    fit = hm.gam("normal ~ g + u + s(x, bs='ps', k=4, fx=TRUE)", DATA, **options)
    expected = hm.ols("normal ~ g + u + poly(x, 3)", DATA, **options)
    assert_close(fit.covariance()[1:, 1:], expected.covariance()[1:4, 1:4], 1e-7)
    actual, expected = (f.intervals(DATA[:9], kind="confidence") for f in (fit, expected))
    assert_close(actual["lower"], expected["lower"], 1e-7)


@pytest.mark.parametrize("case", EXPECTED["nested"], ids=lambda case: case["family"])
def test_nested_tests_match_mgcv(case):
    fits = [hm.gam(formula, DATA, family=case["family"]) for formula in case["formulas"]]
    for table in (hm.anova(*fits), hm.anova(*fits[::-1])):
        np.testing.assert_allclose(
            sorted(table["df_residual"])[::-1], case["df_residual"], atol=0.25
        )
        assert_close(table["deviance_change"][1], case["deviance"], 1e-3)
        assert_close(table["p_value"][1], case["p_value"], 0.1)


def test_models_without_smooths_match_ols_and_glm():
    formula = "normal ~ g * u + I(2 * u) + z"
    fit, expected = hm.gam(formula, DATA), hm.ols(formula, DATA)
    for type in (1, 2):
        assert_close(fit.anova(type)["p_value"], expected.anova(type)["p_value"][:-1], 1e-7)
    assert_close(fit.test("z = 0.1")["p_value"], expected.test("z = 0.1")["p_value"])
    small = hm.ols("normal ~ g + u", DATA)
    assert_close(hm.anova(small, fit)["p_value"][1], hm.anova(small, expected)["p_value"][1])
    counts = [f("count ~ g + x", DATA, family="negative_binomial") for f in (hm.gam, hm.glm)]
    assert_close(counts[0].theta, counts[1].theta, 2e-4)
    assert_close(counts[0].statistics()["aic"], counts[1].statistics()["aic"], 1e-7)


def test_theta_of_underdispersed_counts_gives_the_poisson_fit():
    fit = hm.gam(
        "successes ~ s(x)", DATA.assign(successes=DATA.event + 3), family="negative_binomial"
    )
    expected = hm.gam("successes ~ s(x)", DATA.assign(successes=DATA.event + 3), family="poisson")
    assert fit.converged and fit.theta > 1e4
    assert_close(fit.predict(), expected.predict(), 1e-4)


@pytest.mark.parametrize("family", ["poisson", "negative_binomial"])
def test_optimum_at_the_edge_of_the_range_is_reported(family):
    data = DATA.assign(count=DATA["count"] * (DATA.x < 0.5))
    fit = hm.gam("count ~ s(x, k=5)", data, family=family, link="identity")
    assert "did not converge" in fit.notes[0] and (fit.predict() > 0).all()


@pytest.mark.parametrize("name", ["gaussian_log", "inverse_gaussian", "quasipoisson", "tweedie"])
@pytest.mark.parametrize("unit", [1e-9, 1e9])
def test_fit_is_equivariant_in_the_units_of_the_response(name, unit):
    formula, options = CASES[name]["formula"], CASES[name]["options"]
    response = formula.split()[0]
    fit = hm.gam(formula, DATA.assign(**{response: DATA[response] * unit}), **options)
    assert_close(fit.predict() / unit, fit_case(name).predict(), 1e-4)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("estimated_theta", {"cluster": "id"}),
        ("tweedie", {}),
        ("quasibinomial", {"covariance": "HC3"}),
    ],
)
def test_saved_fit_gives_the_same_answers(name, options, tmp_path):
    fit = fit_case(name, **options)
    fit.save(tmp_path / "fit.json")
    loaded = hm.load(tmp_path / "fit.json")
    assert repr(loaded) == repr(fit)
    assert_close(loaded.covariance(), fit.covariance())
    pd.testing.assert_frame_equal(*(f.intervals(DATA[:5], weights=12) for f in (loaded, fit)))


def test_jacobian_and_its_derivative_match_the_predictions():
    terms = (
        "g * u + s(x, bs='cc', by=g) + te(z, u, k=3) + s(z, bs='tp', k=5, by=x) + s(x, id, bs='re')"
    )
    fit = hm.gam(f"normal ~ {terms}", DATA.assign(id=DATA.id.astype(str)))
    new, solution = DATA[:9].assign(id=DATA.id[:9].astype(str)), fit.estimates.solution
    chunk = build_prediction_source(fit.design, new).head()
    batch = build_batch(fit.design, chunk, ModelVariables())
    jacobian = fit.predictor.compute_jacobian(batch)
    assert_close(solution.evaluate_rows(jacobian), fit.predict(new))
    std_error = fit.estimates.sigma * np.sqrt(solution.compute_unit_variances(jacobian))
    assert_close(std_error, fit.intervals(new)["std_error"], 1e-7)
    for name in ("x", "z"):
        derivative = fit.predictor.differentiate_jacobian(batch, batch, {name: np.ones(9)})
        slopes = derivative.dot(solution.coef * (np.arange(len(solution.coef)) >= len(fit.coef)))
        above, below = (fit.predict(new.assign(**{name: new[name] + h})) for h in (1e-6, -1e-6))
        assert_close(slopes, (above - below) / 2e-6, 1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"gamma": 0}, "gamma must be a finite number above 0"),
        ({"gamma": 500}, "gamma=500 must be below 120"),
        ({"family": "negative_binomial", "method": "gcv"}, "cannot estimate theta"),
        ({"family": "poisson", "theta": 2}, "needs family='negative_binomial'"),
        ({"covariance": "HC9"}, "covariance"),
    ],
)
def test_invalid_options_are_refused(options, message):
    with pytest.raises(hm.HatmatrixError, match=message):
        hm.gam("count ~ s(x)", DATA, **options)


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("count ~ s(z)", {}, "not a special case"),
        ("count ~ x", {"family": "poisson"}, "one family and link"),
        ("count ~ x", {"covariance": "HC1"}, "classical covariance"),
        ("level ~ x", {}, "same response"),
    ],
)
def test_incomparable_fits_are_refused(formula, options, message):
    with pytest.raises(hm.HatmatrixError, match=message):
        hm.anova(hm.gam(formula, DATA, **options), hm.gam("count ~ s(x)", DATA))
