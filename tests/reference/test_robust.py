"""Robust regression against robustbase and MASS, and the outlier clusters of `ols`."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import hatmatrix as hm

CASES = json.loads(Path(__file__).with_name("robust.json").read_text())
METHODS = ("mm", "huber", "bisquare", "hampel")
STACKLOSS = pd.DataFrame(CASES["stackloss"]["data"])


def fit_case(name, function=hm.robust_regression, **options):
    data = CASES[name]["data"]
    return function(CASES[name]["formula"], data, weights=data.get("w"), **options)


def list_kinds(fit):
    return [finding.kind for finding in fit.findings]


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("name", CASES)
def test_agrees_with_r(name, method):
    fit, expected = fit_case(name, method=method), CASES[name]["fits"][method]
    assert_allclose(fit.coef, expected["coef"], rtol=1e-6)
    assert_allclose(fit.coefficients()["std_error"], expected["std_error"], rtol=1e-6)
    assert_allclose(fit.statistics()["sigma"], expected["sigma"], rtol=1e-6)
    assert_allclose(fit.observations()["robustness_weight"], expected["weights"], atol=1e-6)
    if method == "mm" and name != "hills":
        assert_allclose(fit.statistics()["r_squared"], expected["r_squared"], rtol=1e-6)


def test_nested_test_agrees_with_lmrob():
    small, large = (hm.robust_regression(f, STACKLOSS) for f in ("y ~ air", "y ~ ."))
    assert_allclose(hm.anova(small, large)["statistic"][1], 7.0280813 / 2, rtol=1e-5)
    with pytest.raises(hm.HatmatrixError, match="one method"):
        hm.anova(hm.ols("y ~ air", STACKLOSS), large)


@pytest.mark.parametrize(("row_count", "column_count"), [(100, 1), (300, 5), (10_000, 10)])
def test_mm_recovers_the_line_with_30_percent_at_a_bad_leverage_point(row_count, column_count):
    random, bad_count = np.random.default_rng(0), row_count * 3 // 10
    X = random.normal(size=(row_count, column_count))
    y = X.sum(axis=1) + random.normal(0, 0.5, row_count)
    X[:bad_count], y[:bad_count] = 10, -50
    fit = hm.robust_regression(X, y)
    assert_allclose(fit.coef[1:], 1, atol=2 / np.sqrt(row_count))
    assert not fit.observations()["robustness_weight"].to_numpy()[:bad_count].any()


def test_mm_finds_every_level_of_a_factor_with_outliers():
    random, codes = np.random.default_rng(0), np.repeat(np.arange(60), 12)
    x = random.normal(size=len(codes))
    mean = x + 5 * np.sin(codes)
    y = mean + random.normal(0, 0.3, len(x)) + 40 * (np.arange(len(x)) % 6 == 0)
    fit = hm.robust_regression("y ~ x + factor(g)", {"x": x, "y": y, "g": codes})
    assert np.abs(fit.predict() - mean).max() < 0.5


@pytest.mark.parametrize("method", METHODS)
def test_offsets_units_and_aliased_columns_change_nothing(method):
    expected = hm.robust_regression("y ~ air + water", STACKLOSS, method=method).coefficients()
    data = STACKLOSS.assign(copy=STACKLOSS.water * 2, air=STACKLOSS.air + 1.7e9)
    formula = "I(y * 1e-12) ~ air + water + copy"
    table = hm.robust_regression(formula, data, method=method).coefficients()
    for column in ("estimate", "std_error"):
        assert_allclose(table[column][1:], [*expected[column][1:] * 1e-12, np.nan], rtol=1e-6)


@pytest.mark.parametrize("column", ["air", "y"])
def test_size_of_a_gross_outlier_does_not_matter(column):
    tables = []
    for value in (1e4, 999_999_999_999.0):
        data = STACKLOSS.astype(float)
        data.loc[0, column] = value
        tables.append(hm.robust_regression("y ~ .", data).coefficients())
    assert_allclose(*(table[["estimate", "std_error"]] for table in tables), rtol=1e-6)


def test_frequency_equals_repeated_rows():
    counts = np.arange(21) % 3 + 1
    fit = hm.robust_regression("y ~ .", STACKLOSS, frequency=counts)
    repeated = hm.robust_regression("y ~ .", STACKLOSS.loc[STACKLOSS.index.repeat(counts)])
    assert_allclose(fit.covariance(), repeated.covariance(), rtol=1e-6)


def test_sandwich_equals_its_definition():
    fit = hm.robust_regression("y ~ .", STACKLOSS, method="huber", covariance="HC0")
    X, u = np.c_[np.ones(21), STACKLOSS.iloc[:, :3]], fit.observations()["standardized"].to_numpy()
    inner = X[np.abs(u) <= 1.345]
    influence = X * u.clip(-1.345, 1.345)[:, None] @ np.linalg.inv(inner.T @ inner)
    expected = fit.statistics()["sigma"] ** 2 * influence.T @ influence
    assert_allclose(fit.covariance(), expected, rtol=1e-6)


def test_exact_fit_to_most_rows_has_no_tests():
    x = np.arange(20.0)
    fit = hm.robust_regression(x[:, None], 0.1 + 0.3 * x + (x % 4 == 0) * x**2 + (x == 0))
    assert_allclose(fit.coef, [0.1, 0.3])
    assert np.isnan(fit.coefficients()["p_value"].to_numpy()).all()
    assert list_kinds(fit) == ["exact_fit", "downweighted"]
    assert fit.findings[1].positions == (0, 4, 8, 12, 16)


def test_level_without_weight_is_named():
    data = {"g": ["a"] * 20 + ["b"] * 2, "y": [*np.sin(np.arange(20)), -100, 100]}
    with pytest.raises(hm.HatmatrixError, match=r"weight 0 .*g\[b\]"):
        hm.robust_regression("y ~ g", data, method="bisquare")


def test_plot_labels_the_downweighted_rows():
    labels = {text.get_text() for text in fit_case("stars").plot().axes[0].texts}
    assert labels >= {"10", "19", "29", "33"}


@pytest.mark.parametrize(
    ("name", "rows"), [("stars", (10, 19, 29, 33)), ("phones", range(14, 21)), ("hbk", range(10))]
)
def test_ols_names_a_cluster_of_outliers(name, rows):
    fit = fit_case(name, hm.ols)
    assert fit.findings[0].positions == tuple(rows)
    assert set(list_kinds(fit)) - {"collinearity", "autocorrelation"} == {"outlier_cluster"}
    assert "robust_regression" in fit.notes[0]


def test_ols_counts_a_cluster_beyond_the_sample():
    x, errors = np.random.default_rng(0).normal(size=(2, 20_000))
    y = x + errors
    x[:1000], y[:1000] = 8 + x[:1000] / 5, y[:1000] - 10
    (finding,) = hm.ols(x[:, None], y).findings
    assert finding.kind == "outlier_cluster"
    assert 1000 <= finding.count_rows() <= 1001


@pytest.mark.parametrize("seed", range(3))
def test_ols_does_not_mistake_a_curve_or_a_variance_trend_for_outliers(seed):
    random = np.random.default_rng(seed)
    x, skewed, e = random.uniform(0, 10, 200), random.lognormal(size=200), random.normal(size=200)
    for predictor, y, kind in [
        (x, np.exp(x / 2) + e, "curvature"),
        (x, 8 * np.maximum(x - 7.5, 0) + e, "curvature"),
        (skewed, skewed**2 + e, "curvature"),
        (skewed, skewed * (1 + e), "unequal_variance"),
    ]:
        kinds = list_kinds(hm.ols(predictor[:, None], y))
        assert kind in kinds
        assert "outlier_cluster" not in kinds
