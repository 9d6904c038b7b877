"""Adjusted means, contrasts and slopes against emmeans and against exact derivatives."""

import numpy as np
import pandas as pd
import polars as pl
import pytest

import hatmatrix as hm
from tests.support import D, assert_close, reference

REFERENCE = reference("margins")
DATA = pd.DataFrame(REFERENCE["data"])


def assert_estimates(table, expected, tolerance=1e-8):
    for column in ("estimate", "std_error"):
        assert_close(table[column], expected[column], tolerance)


@pytest.mark.parametrize("case", REFERENCE["means"], ids=lambda c: f"{c['formula']}|{c['factor']}")
def test_means_and_contrasts_match_emmeans(case):
    fit = hm.ols(case["formula"], DATA)
    options = {"at": case["at"], "by": case["by"]}
    for model in (fit, fit.detach_rows()):
        assert_estimates(model.means(case["factor"], **options), case["means"])
        assert_estimates(model.contrasts(case["factor"], **options), case["contrasts"])


@pytest.mark.parametrize("case", REFERENCE["slopes"], ids=lambda case: case["formula"])
def test_slopes_match_emtrends(case):
    fit = hm.ols(case["formula"], DATA).detach_rows()
    assert_estimates(fit.slopes("x", case["at"]), case["slopes"], 1e-5)


@pytest.mark.parametrize(
    ("formula", "x", "expected"),
    [
        ("y ~ x + I(x^2)", [2, 6], [169 / 168, 241 / 168]),
        ("y ~ poly(x, 2)", [2, 6], [169 / 168, 241 / 168]),
        ("y ~ x * I(x > 4)", [2, 4, 4 + 1e-12, 6], [1.4, 1.4, 1.7, 1.7]),
    ],
)
def test_slopes_are_exact(formula, x, expected):
    assert_close(hm.ols(formula, D).slopes("x", at={"x": x})["estimate"], expected, 1e-13)


@pytest.mark.parametrize(
    "terms", ["x + pmax(x - 4, 0)", "tp(x, knots=4, degree=1)", "bs(x, knots=4, degree=1)"]
)
def test_slope_at_a_kink_is_the_right_derivative(terms):
    fit = hm.ols(f"y ~ {terms}", D)
    left, right = np.diff(fit.predict({"x": [3, 4, 5]}))
    slopes = fit.slopes("x", at={"x": [4 - 1e-12, 4, 4 + 1e-12]})
    assert_close(slopes["estimate"], [left, right, right], 1e-12)


@pytest.mark.parametrize(
    "terms",
    ["poly(x, z, degree=3)", "tp(x, df=5) * z", "poly(x, 3, raw=TRUE)", "z + offset(log(x))"],
)
def test_slopes_match_differences_of_predictions(terms):
    fit = hm.ols(f"y ~ {terms}", DATA)
    low, high = fit.predict({"x": [7 - 1e-4, 7 + 1e-4], "z": [DATA.z.mean()] * 2})
    assert_close(fit.slopes("x", {"x": 7}).estimate, [(high - low) / 2e-4], 1e-7)


def test_nested_factor_is_listed_within_its_parent():
    fit = hm.ols("y ~ g / unit", DATA)
    assert list(fit.means("unit").term) == ["r1, a", "r2, a", "r3, a", "r1, b", "r2, b", "r1, c"]
    assert list(fit.contrasts("unit", by="g").term) == [
        "r1 - r2 | g = a",
        "r1 - r3 | g = a",
        "r2 - r3 | g = a",
        "r1 - r2 | g = b",
    ]
    with pytest.raises(hm.HatmatrixError, match="'unit' is nested in 'g'"):
        fit.means("unit", at={"unit": "r3", "g": "c"})


def test_interaction_plot_of_nested_factors_leaves_gaps():
    with pytest.warns(hm.HatmatrixWarning, match="empty cell"):
        assert hm.ols("y ~ g / site", DATA).plot("interaction").axes[0].has_data()


def test_factor_of_dates_is_set_by_its_labels():
    data = DATA.assign(day=pd.to_datetime(DATA.dose, unit="D").dt.date)
    fit = hm.ols("y ~ x + factor(day)", data)
    assert_close(
        fit.means("day").estimate, hm.ols("y ~ x + factor(dose)", data).means("dose").estimate
    )
    assert fit.plot("fit").axes[0].has_data()


def test_nesting_is_detected_across_chunks():
    site = np.repeat(np.arange(6), 40_000)
    data = pl.DataFrame({"site": site, "g": site // 4, "y": np.sin(np.arange(len(site))) + site})
    cell_means = data["y"].to_numpy().reshape(6, -1).mean(axis=1)
    means = hm.ols("y ~ factor(g) + factor(site)", data).means("g")
    assert_close(means["estimate"], [cell_means[:4].mean(), cell_means[4:].mean()])
    # One row in the last chunk makes the factors crossed.
    crossed = data.with_columns(g=pl.Series(np.append(site[:-1] // 4, 0)))
    fit = hm.ols("y ~ factor(g) + factor(site)", crossed)
    expected = [fit.predict({"g": [g] * 6, "site": np.arange(6)}).mean() for g in (0, 1)]
    assert_close(fit.means("g")["estimate"], expected)


def test_factor_expressions_can_be_named_and_are_averaged_over_their_levels():
    fit = hm.ols("y ~ g + cut(x, c(0, 5, 10, 20))", DATA)
    cells = fit.predict({"g": list("abc") * 3, "x": np.repeat([1, 6, 11], 3)}).reshape(3, 3)
    assert_close(fit.means("g").estimate, cells.mean(axis=0))
    assert_close(fit.means("cut(x, c(0, 5, 10, 20))").estimate, cells.mean(axis=1))
    assert_close(fit.means("g", at={"x": 6}).estimate, cells[1])
    with pytest.raises(hm.HatmatrixError, match="step function"):
        fit.slopes("x")


def test_many_additive_factors_do_not_expand_to_their_product():
    random = np.random.default_rng(0)
    X, y = random.integers(0, 2, (200, 40)).astype(float), random.standard_normal(200)
    fit = hm.ols(X, y)
    expected = fit.predict(np.column_stack([[0.0, 1.0], np.full((2, 39), 0.5)]))
    assert_close(fit.means("x1")["estimate"], expected)


def test_dates_in_at_use_the_units_of_the_fit():
    times = pd.date_range("2021-03-01", periods=len(DATA), freq="6h")
    fit, day = hm.ols("y ~ g + t", DATA.assign(t=times)), np.datetime64("2021-03-05")
    expected = fit.predict({"g": list("abc"), "t": np.array([day] * 3)})
    assert_close(fit.means("g", at={"t": day.item()}).estimate, expected)
    assert_close(fit.means("g", at={"t": "2021-03-05"}).estimate, expected)


@pytest.mark.parametrize(
    ("formula", "at", "message"),
    [
        ("y ~ log(x)", {"x": -1}, r"log\(x\) is undefined"),
        ("y ~ sqrt(x)", {"x": 0}, r"derivative of sqrt\(x\) is undefined"),
        ("y ~ x * g", {"g": "d"}, "no level 'd'"),
        ("y ~ x * I(h == 'u')", {"h": "U"}, "no level 'U'"),
        ("y ~ x + I(x^2)", {"x": "low"}, "low"),
    ],
)
def test_invalid_grid_values_are_rejected(formula, at, message):
    with pytest.raises(hm.HatmatrixError, match=message):
        hm.ols(formula, DATA).slopes("x", at)
