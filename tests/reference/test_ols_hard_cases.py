import datetime
from fractions import Fraction

import numpy as np
import pandas as pd
import polars as pl
import pytest

import hatmatrix as hm
from tests.support import D, assert_close, dataset

X, Y = D["x"], D["y"]


def compute_exact_coefficients(columns, y):
    """Least squares in rational arithmetic."""
    table = [[Fraction(v) for v in column] for column in [[1] * len(y), *columns, y]]
    rows = [[sum(a * b for a, b in zip(u, v, strict=True)) for v in table] for u in table[:-1]]
    for j in range(len(rows)):
        pivot = [value / rows[j][j] for value in rows[j]]
        rows = [[a - row[j] * b for a, b in zip(row, pivot, strict=True)] for row in rows]
        rows[j] = pivot
    return [float(row[-1]) for row in rows]


def get_slope_estimates(fit):
    return np.array([fit.coefficients()[name][1:] for name in ("estimate", "std_error")])


START = datetime.datetime(2024, 1, 1)
TIMESTAMPS = [START + datetime.timedelta(seconds=second) for second in X]


@pytest.mark.parametrize(
    "x",
    [
        X + 1.7e9,
        X + 1.7e12,
        TIMESTAMPS,
        np.array(TIMESTAMPS, "datetime64[ns]"),
        pd.Series(TIMESTAMPS).dt.tz_localize("UTC"),
        pl.Series(TIMESTAMPS),
        pl.Series([START.date() + datetime.timedelta(days=day) for day in X]),
    ],
)
def test_fit_is_invariant_to_shifts_and_datetime_types(x):
    fit, baseline = hm.ols("y ~ x", {"x": x, "y": Y}), hm.ols("y ~ x", D)
    assert_close(fit.coef[1], 107 / 84, 1e-14)
    assert_close(get_slope_estimates(fit), get_slope_estimates(baseline), 1e-14)
    assert_close(fit.intervals({"x": x})["lower"], baseline.intervals(D)["lower"], 1e-13)


def test_the_unit_of_times_is_stated():
    assert "x counts seconds" in str(hm.ols("y ~ x", {"x": TIMESTAMPS, "y": Y}))


@pytest.mark.parametrize("formula", ["y ~ x * g", "y ~ 0 + g + x", "y ~ x + I(x^2)"])
@pytest.mark.parametrize("repeats", [1, 5000])
def test_an_offset_does_not_change_the_rank(formula, repeats):
    data = {name: np.tile(values, repeats) for name, values in D.items()}
    offset = 1e6 if "^" in formula else 1.7e9
    shifted, baseline = hm.ols(formula, data | {"x": data["x"] + offset}), hm.ols(formula, data)
    assert_close(shifted.coef[-1], baseline.coef[-1])
    assert_close(shifted.statistics()["sigma"], baseline.statistics()["sigma"])


def test_columns_with_very_different_scales():
    data, scales = dataset("cement"), np.array([1e-12, 1e12, 1, 365.25])
    scaled = hm.ols(data.iloc[:, :4] * scales, data["y"])
    assert_close(scaled.coef[1:] * scales, hm.ols("y ~ .", data).coef[1:], 1e-12)


def test_narrow_types_are_computed_in_float64():
    a = (np.arange(8) * 1000 + 3_000_000).astype(np.int32)
    b = np.array([5, 1, 4, 2, 8, 3, 9, 7], dtype=np.int32) * 100_000
    float32_values = (1e4 + X / 8).astype(np.float32)
    data = {"a": a, "b": b, "c": float32_values, "y": Y}
    product = [int(u) * int(v) for u, v in zip(a, b, strict=True)]
    for formula, column in [
        ("y ~ I(a*b)", product),
        ("y ~ a:b", product),
        ("y ~ I(a^4)", [int(u) ** 4 for u in a]),
        ("y ~ I(b^2)", [int(u) ** 2 for u in b]),
        ("y ~ c", float32_values.tolist()),
    ]:
        assert_close(hm.ols(formula, data).coef, compute_exact_coefficients([column], Y), 1e-12)


@pytest.mark.parametrize("repeats", [1, 2000])
@pytest.mark.parametrize(("first", "last"), [(18, 80), (1990, 2020)])
def test_raw_powers_are_full_rank(first, last, repeats):
    x = np.arange(first, last + 1)
    y = np.sin(x / 9) + np.random.default_rng(0).normal(size=len(x))
    fit = hm.ols("y ~ poly(x, 5, raw=TRUE)", {"x": np.tile(x, repeats), "y": np.tile(y, repeats)})
    powers = [[int(value) ** power for value in x] for power in range(1, 6)]
    np.testing.assert_allclose(fit.coef, compute_exact_coefficients(powers, y), rtol=1e-9)


@pytest.mark.parametrize("n", [50, 50_000])
def test_sigma_is_accurate_for_small_residuals(n):
    rng = np.random.default_rng(1)
    x, noise = rng.normal(size=(n, 3)), 1e-8 * rng.normal(size=n)
    sigma = hm.ols(x, x @ [1, 2, 3] + noise).statistics()["sigma"]
    rss = np.linalg.lstsq(np.column_stack([np.ones(n), x]), noise)[1][0]
    assert_close(sigma, np.sqrt(rss / (n - 4)), 1e-7)


@pytest.mark.parametrize("n", [20, 50_000])
@pytest.mark.parametrize("offset", [0, 1e6])
def test_aliased_columns_are_named(n, offset):
    rng = np.random.default_rng(2)
    celsius, z, y = rng.normal(15 + offset, 8, n), *rng.normal(size=(2, n))
    data = {"c": celsius, "f": celsius * 9 / 5 + 32, "k": np.full(n, 0.1), "z": z, "y": y}
    fit = hm.ols("y ~ c + f + k + z", data)
    assert np.isnan(fit.coef).tolist() == [False, False, True, True, False]
    assert_close(fit.coef[[0, 1, 4]], hm.ols("y ~ c + z", data).coef)
    assert "f = 32 + 1.8 c" in " ".join(fit.notes)
    assert "k = 0.1" in " ".join(fit.notes)
    assert np.isfinite(fit.predict(data)).all()
    with pytest.warns(hm.HatmatrixWarning, match="cannot estimate"):
        predicted = fit.predict({"c": [10, 10], "f": [50, 51], "k": [0.1, 0.1], "z": [0, 0]})
    assert np.isnan(predicted).tolist() == [False, True]


@pytest.mark.parametrize(
    ("data", "note", "r_squared"),
    [
        ({"x": X, "y": np.full(8, 0.1)}, "constant", None),
        ({"x": X, "y": 0.1 * X + 0.7}, "perfect", 1),
        ({"x": X[:2], "y": Y[:2]}, "as many coefficients as rows", None),
    ],
)
def test_undefined_statistics_are_nan(data, note, r_squared):
    fit = hm.ols("y ~ x", data)
    assert_close(fit.statistics()["r_squared"], r_squared)
    assert np.isnan(fit.statistics()["f_p_value"])
    assert np.isnan(fit.coefficients()["p_value"].to_numpy()).all()
    assert note in str(fit)


@pytest.mark.parametrize(
    ("formula", "changes", "options", "message"),
    [
        ("y ~ poly(x, 6) + g + log(x) + exp(x)", {}, {}, "ridge or lasso"),
        ("y ~ x", {"x": np.where(X > 2, np.inf, X)}, {}, "'x' is infinite in row 2"),
        ("y ~ x:g", {"x": np.where(X > 2, np.inf, X)}, {}, "'x' is infinite in row 2"),
        ("y ~ log(x - 1)", {}, {}, "log.*x = 1 in row 0"),
        ("log(y) ~ x", {"y": np.where(X == 4, -1, Y)}, {}, "y = -1 in row 3"),
        ("y ~ poly(log(x - 1), 2)", {}, {}, "x = 1 in row 0"),
        ("y ~ I(log(x - 2) > 1)", {}, {}, "x = 1 in row 0"),
        ("y ~ x", {"w": 3 - X}, {"weights": "w"}, "'w' has the negative weight -1 in row 3"),
        ("y ~ x", {}, {"weights": [1, 2]}, "2 values for 8 rows"),
        ("y ~ x", {}, {"weights": 0 * X}, "weight 0"),
        ("y ~ x", {}, {"weigths": X}, "Did you mean 'weights'"),
        ("y ~ x", {"x": [1, None] * 4}, {"missing": "error"}, "'x' is missing in row 1"),
        ("y ~ x", {"x": [None] * 8}, {}, "8 have a missing value"),
        ("y ~ x", {"x": X * 1e200}, {}, "column 'x' overflows"),
        ("y ~ x", {"y": X * 1e200}, {}, "column 'y' overflows"),
        ("y ~ x", {"x": X * 1e-170}, {}, "column 'x' underflows"),
        ("y ~ g", {"g": ["a"] * 8}, {}, "'g' has the one level"),
        ("y ~ g", {"g": list("abcdefgh")}, {}, "'g' has a level for every row"),
        ("y ~ x", {"x": [1, 2, 3, "oops", 5, 6, 1, 2]}, {}, "'x'.*'oops' in row 3"),
        ("y ~ x", {"x": [], "y": []}, {}, "no rows"),
    ],
)
def test_bad_input_is_refused(formula, changes, options, message):
    with pytest.raises(hm.HatmatrixError, match=message):
        hm.ols(formula, D | changes, **options)


def test_zero_weights_exclude_rows():
    data = pd.DataFrame(D | {"g": list("aaabbbbc"), "w": [1, 2, 0, 1, 3, 1, 2, 0]})
    data.loc[2, "y"] = np.inf
    formula = "y ~ poly(x, 2) + g"
    fit, filtered = (hm.ols(formula, rows, weights="w") for rows in (data, data[data.w > 0]))
    assert_close(fit.coef, filtered.coef, 1e-12)
    assert fit.statistics() == pytest.approx(filtered.statistics())
    assert list(fit.observations().index) == [0, 1, 3, 4, 5, 6]


def test_missing_rows_are_counted_and_unused_levels_dropped():
    fit = hm.ols("y ~ x + g", D | {"g": [None, *"aabbbbc"], "x": [*X[:7], np.nan]})
    assert fit.design.names == ["Intercept", "x", "g[b]"]
    assert "6 rows, 2 dropped" in str(fit)


def test_weighted_prediction_interval_requires_weights():
    with pytest.raises(hm.HatmatrixError, match="needs their weights"):
        hm.ols("y ~ x", D, weights=X).intervals(D)


def test_new_data_is_matched_by_name():
    fit = hm.ols("y ~ poly(x, 2) + g", D)
    fitted = fit.observations()["fitted"]
    new = {"other": [0, 0, 0, 0], "g": ["b", "b", None, "b"], "x": [8, np.nan, 5, 4]}
    assert_close(fit.predict(new), [fitted[7], None, None, fitted[3]])
    assert_close(fit.predict({"g": "a", "x": 1}), [fitted[0]])
    assert_close(fit.predict(pd.DataFrame(D).iloc[4]), [fitted[4]])
    assert len(fit.intervals({"g": [], "x": []})) == 0
    with pytest.raises(hm.HatmatrixError, match="never saw, 'c' in row 1"):
        fit.predict({"g": ["a", "c"], "x": [1, 2]})
    with pytest.raises(hm.HatmatrixError, match="no column 'x'"):
        fit.predict({"g": ["a"]})


def test_extrapolation_includes_unusual_combinations():
    data = dataset("cement")
    fit = hm.ols("y ~ x2 + x4", data)
    assert not fit.intervals(data)["extrapolated"].any()
    new = {"x2": [48, 70, 72], "x4": [30, 59, 6]}
    assert fit.intervals(new)["extrapolated"].tolist() == [False, True, True]


def test_standardized_coefficients_are_those_of_scaled_variables():
    data = dataset("cement")
    scaled = hm.ols("y ~ .", (data - data.mean()) / data.std()).coefficients()
    assert_close(hm.ols("y ~ .", data).standardized().iloc[:, 1:], scaled.iloc[1:, 1:])


def test_many_empty_cells():
    rng = np.random.default_rng(3)
    data = pd.DataFrame({name: rng.integers(12, size=200) for name in "ab"})
    data["y"] = rng.normal(size=200)
    fit, cells = hm.ols("y ~ factor(a) * factor(b)", data), data.groupby(["a", "b"])["y"]
    assert np.isfinite(fit.coef).sum() == cells.ngroups
    assert_close(fit.predict(data), cells.transform("mean"))


@pytest.mark.parametrize("formula", ["y ~ x + factor(g)", "y ~ x + I(g > 0)"])
def test_overwriting_the_levels_of_a_large_array_is_detected(formula):
    rng = np.random.default_rng(0)
    data = dict(zip("xy", rng.random((2, 60_000)), strict=True), g=np.arange(60_000) % 3)
    fit = hm.ols(formula, data)
    data["g"][[0, 1]] = 1, 0
    with pytest.raises(hm.HatmatrixError, match="has changed"):
        fit.observations()


@pytest.mark.parametrize("model", [hm.ols, hm.ridge])
@pytest.mark.parametrize("offset", [0, 3, 1e9])
def test_matrix_and_table_inputs_give_the_same_predictions(model, offset):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((60, 3))
    fit = model(x + offset, x @ [1, 2, 3] + rng.standard_normal(60))
    for perturbation in (0.0, np.nan):
        new = x + offset
        new[40, 1] += perturbation
        expected = fit.predict(dict(zip(["x1", "x2", "x3"], new.T, strict=True)))
        np.testing.assert_allclose(fit.predict(new), expected, rtol=0, atol=1e-13)
    new[40, 1] = np.inf
    with pytest.raises(hm.HatmatrixError, match="row 40"):
        fit.predict(new)


@pytest.mark.parametrize("rows", [400, 20_000])
def test_weighted_checks_do_not_depend_on_the_origin_of_x(rows):
    rng = np.random.default_rng(0)
    x, weights = np.round(64 * rng.normal(size=rows)) / 64, rng.uniform(0.5, 2, rows)
    data = {"y": x + rng.normal(size=rows) * np.exp(x / 3), "g": np.arange(rows) % 15}
    baseline, shifted = (
        hm.ols("y ~ x * factor(g)", data | {"x": x + origin}, weights=weights).checks()
        for origin in (0, 1.7e9)
    )
    np.testing.assert_allclose(shifted["statistic"], baseline["statistic"], rtol=1e-4)


@pytest.mark.parametrize("origin", [1e7, 1e8, 3e8])
def test_unit_leverage_clusters_are_detected_after_a_large_shift(origin):
    x = np.array([-92, -7, -54, 35, 107, -62, 16, 55, -50]) / 64
    z, y = np.random.default_rng(0).normal(size=(2, 9))
    data = {"y": y, "z": z, "g": list("acbcabcaa"), "c": list("ccaacbaba")}
    baseline, shifted = (
        hm.ols("y ~ z + x * g", data | {"x": values}, cluster="c", covariance="HC3").coefficients()
        for values in (x, x + origin)
    )
    assert shifted["std_error"][1] == pytest.approx(baseline["std_error"][1], rel=1e-5)
