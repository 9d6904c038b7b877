"""Error rates, coverage and power after selection or shrinkage, on seeded simulations."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import hatmatrix as hm
from tests.support import assert_close, dataset

CEMENT = dataset("cement")
FORWARD_F = partial(hm.stepwise, direction="forward", criterion="f")


def simulate_fits(model, row_count, coef, correlation, run_count):
    """Yield each fit with 20 new rows, their means and their responses. Columns are AR(1)."""
    random, indices = np.random.default_rng(0), np.arange(len(coef))
    factor = np.linalg.cholesky(correlation ** np.abs(indices[:, None] - indices))
    for _ in range(run_count):
        x = random.normal(size=(row_count + 20, len(coef))) @ factor.T
        y = x @ coef + random.normal(size=len(x))
        yield model(x[20:], y[20:]), x[:20], x[:20] @ coef, y[:20]


def compute_coverage(table, values):
    return np.mean((table["lower"].to_numpy() <= values) & (values <= table["upper"].to_numpy()))


def get_rejections(fit):
    slope_p_values = fit.coefficients()["p_value"].to_numpy()[1:]
    return fit.statistics()["f_p_value"] < 0.05, (slope_p_values < 0.05).any()


def get_text(fit):
    return " ".join(repr(fit).split())


@pytest.mark.parametrize(
    ("model", "row_count", "column_count", "correlation"),
    [(hm.stepwise, 70, 15, 0), (hm.stepwise, 100, 10, 0.9), (FORWARD_F, 20, 25, 0)],
)
def test_subset_search_holds_its_level_on_noise(model, row_count, column_count, correlation):
    runs = simulate_fits(model, row_count, np.zeros(column_count), correlation, 200)
    assert np.mean([get_rejections(fit) for fit, *_ in runs], axis=0).max() <= 0.07


@pytest.mark.parametrize("model", [hm.polynomial, hm.regression_spline])
def test_size_search_holds_its_level_on_noise(model):
    runs = simulate_fits(model, 60, np.zeros(1), 0, 150)
    assert np.mean([get_rejections(fit) for fit, *_ in runs], axis=0).max() <= 0.07


@pytest.mark.parametrize(
    ("model", "row_count", "coef"),
    [
        (hm.stepwise, 40, np.repeat([1.0, 0], [3, 27])),
        (partial(hm.stepwise, criterion="bic"), 500, np.full(8, 0.1)),
        (FORWARD_F, 30, np.repeat([2.0, 0], [2, 48])),
        (hm.ridge, 30, np.repeat([1.0, 0], [3, 57])),
        (hm.pcr, 60, np.repeat([1.0, 0], [3, 7])),
    ],
)
def test_intervals_cover_new_means_and_responses(model, row_count, coef):
    coverage = [
        (
            compute_coverage(fit.intervals(x, kind="confidence"), mean),
            compute_coverage(fit.intervals(x), y),
        )
        for fit, x, mean, y in simulate_fits(model, row_count, coef, 0.3, 60)
    ]
    assert np.mean(coverage, axis=0).min() >= 0.92


@pytest.mark.parametrize("model", [hm.ridge, hm.pcr, partial(hm.ridge, k=1.0)])
def test_shrinkage_intervals_cover_coefficients(model):
    coef = np.array([1.5, 0, 0, -0.5, 0, 0, 0.3, 0])
    runs = simulate_fits(model, 60, coef, 0.9, 80)
    assert np.mean([compute_coverage(fit.coefficients()[1:], coef) for fit, *_ in runs]) >= 0.92


@pytest.mark.parametrize(
    ("model", "column_count"), [(hm.stepwise, 15), (FORWARD_F, 100), (hm.polynomial, 1)]
)
def test_a_strong_effect_stays_significant(model, column_count):
    runs = simulate_fits(model, 70, np.eye(column_count)[0], 0, 30)
    assert np.mean([get_rejections(fit) for fit, *_ in runs], axis=0).min() >= 0.9


@pytest.mark.parametrize("model", [hm.stepwise, hm.best_subsets])
def test_sigma_and_the_overall_test_are_those_of_the_full_model(model):
    fit, expected = model("y ~ .", CEMENT), hm.ols("y ~ .", CEMENT).statistics()
    for name in ("sigma", "f_statistic", "f_p_value"):
        assert_close(fit.statistics()[name], expected[name])
    assert fit.coefficients().set_index("term").p_value["x1"] < 0.001
    assert "adjusted for selection" in get_text(fit)


def test_orthogonal_columns_get_the_sidak_correction():
    x = np.array([[(row >> bit & 1) - 0.5 for bit in range(5)] for row in range(32)])
    y = x @ [2, 1, 0, 0, 0] + np.random.default_rng(0).normal(size=32)
    fit, full = hm.stepwise(x, y), hm.ols(x, y).coefficients()
    table, expected = fit.coefficients()[1:3], full[1:3]
    assert_close(table["p_value"], 1 - (1 - expected["p_value"].to_numpy()) ** 5)
    margin = stats.t.ppf((1 + 0.95**0.2) / 2, 26) * expected["std_error"].to_numpy()
    assert_close(table["upper"], expected["estimate"].to_numpy() + margin)


def test_every_table_applies_the_same_adjustment():
    random = np.random.default_rng(0)
    data = pd.DataFrame(random.normal(size=(80, 6)), columns=list("abcdey"))
    data["g"] = np.tile(["p", "q"], 40)
    data["y"] += 0.4 * data.a + 0.8 * (data.g == "q")
    fit = hm.stepwise("y ~ .", data)
    table = fit.coefficients().set_index("term")
    p_values = table.p_value
    assert_close(fit.anova().set_index("term").p_value[["a", "g"]], p_values[["a", "g[q]"]])
    assert_close(fit.test("a = 0")["p_value"], p_values["a"])
    assert_close(fit.standardized().p_value, p_values[1:])
    reduced = hm.ols("y ~ " + " + ".join(term for term in fit.terms if term != "a"), data)
    assert_close(hm.anova(reduced, fit).p_value[1], p_values["a"])
    assert_close(
        fit.slopes("a")[["p_value", "upper"]].iloc[0], table.loc["a", ["p_value", "upper"]]
    )
    contrast = fit.contrasts("g").iloc[0]
    assert_close([contrast.p_value, -contrast.lower], table.loc["g[q]", ["p_value", "upper"]])
    means = fit.means("g")
    assert_close(
        (means.upper - means.estimate) / means.std_error,
        [(table.upper["a"] - table.estimate["a"]) / table.std_error["a"]] * 2,
    )


@pytest.mark.parametrize(
    ("model", "formula"),
    [
        (hm.stepwise, "dist ~ speed + log(speed)"),
        (hm.best_subsets, "dist ~ speed + log(speed)"),
        (hm.polynomial, "dist ~ speed"),
        (hm.regression_spline, "dist ~ speed"),
    ],
)
def test_unadjusted_figures_are_those_of_ols(model, formula):
    cars = dataset("cars")
    fit = model(formula, cars, adjust_for_selection=False)
    term = fit.design.terms[0].label
    expected = hm.ols(f"dist ~ {term}", cars)
    assert_close(fit.coefficients().p_value, expected.coefficients().p_value)
    assert_close(fit.statistics()["f_p_value"], expected.statistics()["f_p_value"])
    assert_close(fit.intervals(cars), expected.intervals(cars))
    assert "adjusted for selection" not in get_text(fit)
    assert (model(formula, cars).intervals(cars).std_error > fit.intervals(cars).std_error).all()


def test_a_fixed_degree_is_not_adjusted_and_shares_no_state():
    cars = dataset("cars")
    for degree in (2, 4):
        table = hm.polynomial("dist ~ speed", cars, degree=degree).coefficients()
        expected = hm.ols(f"dist ~ poly(speed, {degree}, raw=TRUE)", cars).coefficients()
        assert list(table.term) == list(expected.term)
        assert_close(table.p_value, expected.p_value)


@pytest.mark.parametrize("model", [hm.stepwise, hm.best_subsets, hm.ridge, hm.pcr])
def test_the_scale_of_the_weights_changes_no_interval(model):
    weights = np.arange(1.0, 14)
    first, second = (
        model("y ~ .", CEMENT, weights=scale * weights).intervals(CEMENT, kind="confidence")
        for scale in (1, 1000)
    )
    assert_close(first, second, 1e-6)


@pytest.mark.parametrize("model", [hm.stepwise, hm.best_subsets])
@pytest.mark.parametrize("coef", [[0, 3, 0, 3], [0, 0, 3, 0], [0, 0, 0, 0]])
@pytest.mark.parametrize("convert", [np.asarray, np.ndarray.tolist, pd.DataFrame])
def test_prediction_accepts_the_training_matrix(model, coef, convert):
    random = np.random.default_rng(1)
    x = random.normal(size=(200, 4))
    fit = model(convert(x), x @ coef + random.normal(size=200), criterion="bic")
    assert len(fit.terms) == np.count_nonzero(coef)
    assert_close(fit.predict(convert(x)), fit.predict())
    assert_close(fit.intervals(convert(x))["upper"], fit.intervals()["upper"])
    if fit.terms:
        assert_close(fit.predict(x[:, np.flatnonzero(coef)]), fit.predict())
