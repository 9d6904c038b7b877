"""A fit with `frequency=` equals the fit to the repeated rows."""

import numpy as np
import pandas as pd
import pytest

import hatmatrix as hm

RNG = np.random.default_rng(3)
DATA = pd.DataFrame(
    {
        "x": RNG.normal(size=60),
        "g": RNG.choice(list("abc"), 60),
        "y": RNG.negative_binomial(2, 0.3, 60) + 1,
        "failures": RNG.integers(0, 9, 60),
        "w": RNG.uniform(0.5, 2, 60),
        "copies": RNG.integers(0, 5, 60),
        "cluster": np.arange(60) % 12,
    }
)
REPEATED = DATA.loc[DATA.index.repeat(DATA["copies"])].reset_index(drop=True)
OPTIONS = [{}, {"weights": "w"}, {"covariance": "HC3"}, {"covariance": "HAC", "lags": 2}]
OPTIONS += [{"cluster": "cluster", "weights": "w"}]


def fit_both(function, formula, **options):
    fit = function(formula, DATA, frequency="copies", **options)
    expected = function(formula, REPEATED, **options)
    pd.testing.assert_frame_equal(fit.coefficients(), expected.coefficients(), rtol=1e-6)
    assert fit.statistics() == pytest.approx(expected.statistics(), rel=1e-6, nan_ok=True)
    first_copies = ~DATA.index.repeat(DATA["copies"]).duplicated()
    for method in ("observations", "intervals"):
        actual, reference = (getattr(each, method)().astype(float) for each in (fit, expected))
        columns = actual.columns.drop("row", errors="ignore")
        np.testing.assert_allclose(actual[columns], reference[columns][first_copies], 1e-6)
    return fit, expected


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_ols_equals_fit_to_repeated_rows(options):
    fit, expected = fit_both(hm.ols, "y ~ x + g", **options)
    for method in ("anova", "checks", "equal_slopes"):
        pd.testing.assert_frame_equal(getattr(fit, method)(), getattr(expected, method)())
    assert fit.press() == pytest.approx(expected.press())


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("family", ["binomial", "poisson", "gamma", "negative_binomial"])
def test_glm_equals_fit_to_repeated_rows(family, options):
    response = "cbind(y, failures)" if family == "binomial" else "y"
    fit, expected = fit_both(hm.glm, f"{response} ~ x + g", family=family, **options)
    if family in ("binomial", "poisson"):
        assert fit.test_overdispersion() == pytest.approx(expected.test_overdispersion())


@pytest.mark.parametrize(
    ("value", "message"), [(1.5, "whole number.*row 7"), (-1, "negative.*row 7")]
)
def test_invalid_frequency_names_its_row(value, message):
    with pytest.raises(hm.HatmatrixError, match=message):
        hm.ols("y ~ x", DATA, frequency=np.where(DATA.index == 7, value, 1))


@pytest.mark.parametrize("function", [hm.ols, hm.glm])
def test_huge_frequencies_fit_and_print_but_refuse_a_sandwich(function):
    frequency = DATA["copies"] * 10**9
    fit = function("y ~ x", DATA, frequency=frequency)
    np.testing.assert_allclose(fit.coef, function("y ~ x", REPEATED).coef)
    assert f"{frequency.sum():,} rows" in str(fit)
    with pytest.raises(hm.HatmatrixError, match="limit for the covariance"):
        function("y ~ x", DATA, frequency=frequency, covariance="HC0")
