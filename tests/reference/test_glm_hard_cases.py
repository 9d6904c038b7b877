"""`glm` on inputs that are numerically or statistically awkward, for every family."""

import itertools
import warnings

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from scipy import optimize, special

import hatmatrix as hm
from hatmatrix.design import model_frame
from hatmatrix.models.generalized import estimation
from hatmatrix.solvers import warm_start
from tests.support import assert_close

FAMILIES = {
    "gaussian": {"link": "log"},
    "binomial": {},
    "quasibinomial": {"link": "probit"},
    "poisson": {},
    "quasipoisson": {"link": "sqrt"},
    "negative_binomial": {},
    "gamma": {},
    "inverse_gaussian": {"link": "log"},
    "tweedie": {"power": 1.5},
}
for_each_family = pytest.mark.parametrize("family", FAMILIES)


def make_table(family, row_count=200, level_count=3):
    rng = np.random.default_rng(1)
    x, z = rng.integers(18, 81, row_count).astype(float), rng.normal(size=row_count)
    codes = rng.integers(level_count, size=row_count)
    mean = np.exp(0.5 + 0.01 * x + 0.2 * np.tanh(z) + 0.2 * (codes % 2))
    y = rng.gamma(4, mean / 4)
    if family.endswith("binomial") and family != "negative_binomial":
        y = (y > 3).astype(float)
    elif family in ("poisson", "quasipoisson", "negative_binomial", "tweedie"):
        y = rng.poisson(y).astype(float)
    columns = {"x": x, "z": z, "g": codes.astype(str), "w": rng.integers(1, 4, row_count)}
    return pd.DataFrame(columns | {"y": y})


def fit_glm(formula, data, family, **options):
    return hm.glm(formula, data, family=family, **FAMILIES[family] | options)


def get_slopes(fit):
    return fit.coefficients()[["estimate", "std_error"]].to_numpy()[1:]


@for_each_family
def test_offsets_and_units_of_predictors_change_nothing(family):
    data = make_table(family)
    moved = data.assign(x=data["x"] + 1.7e9, z=data["z"] * 1e-12)
    actual, expected = (get_slopes(fit_glm("y ~ x + z", rows, family)) for rows in (moved, data))
    assert_close(actual * [[1], [1e-12]], expected, 1e-7)


@for_each_family
def test_raw_powers_equal_orthogonal_polynomial(family):
    data = make_table(family)
    raw = fit_glm("y ~ x + I(x^2) + I(x^3) + I(x^4) + I(x^5)", data, family)
    expected = fit_glm("y ~ poly(x, 5)", data, family)
    assert_close(raw.intervals(kind="confidence"), expected.intervals(kind="confidence"), 1e-6)


@for_each_family
def test_dependent_columns_are_aliased_and_named(family):
    data = make_table(family).assign(fahrenheit=lambda rows: 32 + 1.8 * rows["z"], constant=0.1)
    fit = fit_glm("y ~ z + fahrenheit + constant + g", data, family)
    assert np.isnan(fit.coef[2:4]).all() and "fahrenheit has no estimate" in " ".join(fit.notes)
    assert_close(get_slopes(fit)[[0, 3, 4]], get_slopes(fit_glm("y ~ z + g", data, family)), 1e-7)
    with pytest.warns(hm.HatmatrixWarning, match="NaN"):
        assert np.isnan(fit.predict(data[:1].assign(fahrenheit=0))).all()


@for_each_family
def test_zero_weights_equal_omitted_rows(family):
    data = make_table(family).assign(w=lambda rows: rows["w"] - 1)
    fit, expected = (
        fit_glm("y ~ x", rows, family, weights="w") for rows in (data, data[data["w"] > 0])
    )
    assert fit.statistics() == pytest.approx(expected.statistics(), nan_ok=True)
    with pytest.raises(hm.HatmatrixError, match="weights"):
        fit.intervals(data)


@for_each_family
def test_constant_response_and_too_few_rows(family):
    data = make_table(family)
    fit = fit_glm(
        "y ~ x",
        data.assign(y=0.5 if family.endswith("ibinomial") or family == "binomial" else 2),
        family,
    )
    assert "constant" in " ".join(fit.notes) and not fit.coefficients()["p_value"][1] < 0.99
    with pytest.raises(hm.HatmatrixError, match="ridge or lasso"):
        fit_glm("y ~ x + z + w", data[:3], family)


@pytest.mark.parametrize("family", [name for name in FAMILIES if name != "gaussian"])
def test_response_outside_support_names_its_row(family):
    data = make_table(family)
    data.loc[17, "y"] = -1
    with pytest.raises(hm.HatmatrixError, match="but it is -1 in row 17"):
        fit_glm("y ~ x", data, family)


@pytest.mark.parametrize(
    "family", ["gaussian", "gamma", "inverse_gaussian", "tweedie", "quasipoisson"]
)
def test_response_units_move_only_the_intercept(family):
    data = make_table(family)
    expected = get_slopes(fit_glm("y ~ x + z", data, family, link="log"))
    for unit in (1e-12, 1e12):
        fit = fit_glm("y ~ x + z", data.assign(y=data["y"] * unit), family, link="log")
        assert_close(get_slopes(fit), expected, 1e-6)


@pytest.mark.parametrize("family", ["gaussian", "gamma", "quasipoisson"])
def test_tiny_residuals_keep_six_digits_and_exact_fit_has_no_tests(family):
    data = make_table("gaussian")
    mean = np.exp(0.02 * data["x"])
    fits = [
        fit_glm("y ~ x", data.assign(y=mean * (1 + size * data["z"])), family, link="log")
        for size in (1e-7, 1e-8, 0)
    ]
    assert_close(get_slopes(fits[0])[0, 1], 10 * get_slopes(fits[1])[0, 1], 1e-6)
    assert fits[2].coefficients()["p_value"].isna().all() and "perfect" in fits[2].notes[0]


def test_rate_with_exposures_has_the_likelihood_of_counts():
    data = {"x": [0, 1, 2, 3], "count": [1, 3, 4, 9], "t": [10, 20, 15, 30]}
    rates = hm.glm("I(count / t) ~ x", data, family="poisson", weights="t")
    counts = hm.glm("count ~ x + offset(log(t))", data, family="poisson")
    assert rates.statistics() == pytest.approx(counts.statistics())
    assert rates.statistics()["aic"] == pytest.approx(16.474, abs=1e-3)
    tiny = hm.glm("I(count / t) ~ x", data | {"t": [1e10] * 4}, family="poisson", weights="t")
    assert (tiny.coef[1], tiny.notes) == (pytest.approx(0.657386, abs=1e-6), [])


def find_infinite_by_linear_programming(matrix, y):
    """A coefficient is infinite if it is non-zero in some direction of recession."""
    constraints = -(2 * y - 1)[:, None] * matrix
    costs = np.vstack([np.eye(matrix.shape[1]), -np.eye(matrix.shape[1])])
    optima = [optimize.linprog(c, constraints, 0 * y, bounds=(-1, 1)).fun for c in costs]
    return (np.reshape(optima, (2, -1)) < -1e-7).any(axis=0)


@pytest.mark.parametrize("link", ["logit", "probit", "cloglog", "cauchit"])
def test_separation_matches_linear_programming(link):
    rng, separated_count = np.random.default_rng(0), 0
    for _ in range(25):
        x = np.column_stack([rng.integers(4, size=(16, 2)), rng.permutation(16) < 3]).astype(float)
        y = (rng.logistic(size=16) < 1.5 * x[:, 0] - 2).astype(float)
        fit = hm.glm(x, y, family="binomial", link=link)
        expected = find_infinite_by_linear_programming(np.c_[np.ones(16), x], y)
        assert np.isinf(fit.coef).tolist() == expected.tolist()
        assert np.isnan(fit.coefficients()["p_value"].to_numpy()).tolist() == expected.tolist()
        assert ("firth=True" in " ".join(fit.notes)) == expected.any()
        separated_count += expected.any()
    assert 5 < separated_count < 22


def test_extreme_probabilities_are_not_separation():
    fit = hm.glm(
        "y ~ x",
        {"x": [-500, -1, 1, -1, 1, 0, 2, 900], "y": [0, 0, 0, 1, 1, 0, 1, 1]},
        family="binomial",
    )
    assert np.isfinite(fit.coef).all() and "Separation" not in " ".join(fit.notes)


@pytest.mark.parametrize("family", ["poisson", "negative_binomial", "tweedie"])
def test_level_of_zeros_is_infinite_and_leaves_other_estimates(family):
    data = make_table(family).assign(y=lambda rows: rows["y"] * (rows["g"] != "2"))
    fit, expected = (fit_glm("y ~ x + g", rows, family) for rows in (data, data[data["g"] != "2"]))
    assert fit.coef[-1] == -np.inf and "g[2]" in fit.notes[0]
    assert_close(fit.coef[:-1], expected.coef, 1e-7)


def test_separation_is_the_same_in_partitions():
    data = (
        make_table("poisson").assign(y=lambda rows: rows["y"] * (rows["g"] != "2")).sort_values("g")
    )
    with dask.config.set(scheduler="synchronous"):
        fit = fit_glm("y ~ x + g", dd.from_pandas(data, 5, sort=False), "poisson")
        slopes = np.array([fit.coefficients()[name] for name in ("estimate", "std_error")]).T[1:]
    np.testing.assert_allclose(slopes, get_slopes(fit_glm("y ~ x + g", data, "poisson")), 1e-8)


def test_firth_adds_one_half_to_each_cell_of_a_saturated_model():
    data = {"g": ["a", "b"], "s": [0, 7], "f": [5, 2]}
    fit = hm.glm("cbind(s, f) ~ g - 1", data, family="binomial", firth=True)
    assert_close(fit.coef, np.log([0.5 / 5.5, 7.5 / 2.5]), 1e-7)
    assert_close(
        hm.glm("s ~ g - 1", data, family="poisson", firth=True).coef, np.log([0.5, 7.5]), 1e-7
    )


def test_firth_maximizes_the_jeffreys_penalized_likelihood():
    x = np.linspace(-2, 2, 14)
    matrix, y = np.c_[np.ones(14), x], (x > 0.5).astype(float)

    def compute_objective(coefficients):
        p = special.expit(matrix @ coefficients)
        information = matrix.T @ (matrix * (p * (1 - p))[:, None])
        return -np.log(np.where(y, p, 1 - p)).sum() - np.linalg.slogdet(information)[1] / 2

    expected = optimize.minimize(compute_objective, [0, 1], method="Nelder-Mead", tol=1e-12).x
    assert_close(hm.glm(x, y, family="binomial", firth=True).coef, expected, 1e-6)


def test_maximum_on_the_boundary_is_found_and_reported():
    fit = hm.glm(
        "y ~ x", {"x": [0, 1, 2, 3, 4], "y": [0, 0, 1, 4, 9]}, family="poisson", link="identity"
    )
    np.testing.assert_allclose(fit.coef, [0, 1.4], atol=1e-7)
    assert "boundary of its range" in fit.notes[0]


def test_underdispersed_counts_have_infinite_theta():
    data = {"x": range(12), "y": [2, 3, 2, 3, 3, 4, 3, 4, 4, 5, 4, 5]}
    fit = hm.glm("y ~ x", data, family="negative_binomial")
    assert fit.theta == np.inf and "poisson" in fit.notes[0]
    assert_close(fit.coef, hm.glm("y ~ x", data, family="poisson").coef)


@pytest.mark.parametrize("mean", [0.3, 5.0])
def test_overdispersion_test_holds_its_level_and_has_power(mean):
    rng = np.random.default_rng(0)
    x = rng.normal(size=150)
    means = mean * np.exp(0.5 * x)
    fits = (hm.glm(x, rng.poisson(means), family="poisson") for _ in range(200))
    assert 0.01 < np.mean([fit.test_overdispersion()["p_value"] < 0.05 for fit in fits]) < 0.095
    overdispersed = hm.glm(x, rng.poisson(rng.gamma(0.3, means / 0.3)), family="poisson")
    assert 'family="negative_binomial"' in " ".join(overdispersed.notes)


@pytest.mark.parametrize(
    ("family", "layout"),
    list(zip(FAMILIES, itertools.cycle(["factor", "matrix", "rare"]), strict=False)),
)
def test_warm_start_gives_the_same_fit(family, layout, monkeypatch):
    data = make_table(family, 12_000, 6)
    arguments = "y ~ x + log(x) + z + g + offset(0.001 * w)", data
    if layout == "matrix":
        arguments = data[["x", "z"]].to_numpy(), data["y"]
    elif layout == "rare":
        data.loc[:5, ["g", "y"]] = "99", data["y"].min()
        data.loc[9, "z"] = np.nan
    monkeypatch.setattr(warm_start, "_MAX_VALUES", 3000)
    monkeypatch.setattr(model_frame, "choose_block_rows", lambda *_: 6000)
    monkeypatch.setattr(estimation, "_MIN_WARM_ROWS", 5000)
    fit = fit_glm(*arguments, family, weights=data["w"])
    monkeypatch.setattr(estimation, "_MIN_WARM_ROWS", 10**9)
    expected = fit_glm(*arguments, family, weights=data["w"])
    np.testing.assert_allclose(get_slopes(fit), get_slopes(expected), rtol=3e-6, atol=1e-8)
    assert fit.statistics() == pytest.approx(expected.statistics(), rel=1e-6, nan_ok=True)


@pytest.mark.parametrize("layout", ["C", "F", "factors"])
@pytest.mark.parametrize("link", ["logit", "cauchit"])
def test_column_views_give_the_same_fit_as_copied_blocks(layout, link, monkeypatch):
    rng = np.random.default_rng(3)
    z = rng.normal(size=(9001, 19))
    y = (rng.logistic(size=len(z)) < 4 * z[:, 0] + z[:, 1]).astype(float)
    x = z * np.logspace(-2, 2, 19) + 1e7
    if layout == "factors":
        data = {f"x{index}": column.copy() for index, column in enumerate(x.T)}
        data |= {name: rng.choice(list("abcd"), len(y)) for name in "gh"}
        arguments = "y ~ . + z:g", data | {"y": y, "z": rng.normal(size=len(y))}
    else:
        arguments = np.array(x, order=layout), y
    expected = hm.glm(*arguments, family="binomial", link=link)
    monkeypatch.setattr(estimation, "_MIN_WARM_ROWS", 5000)
    fit = hm.glm(*arguments, family="binomial", link=link)
    for column in ("estimate", "std_error"):
        actual = fit.coefficients()[column]
        np.testing.assert_allclose(actual, expected.coefficients()[column], rtol=3e-6)


@pytest.mark.parametrize("link", ["logit", "probit"])
def test_separation_is_found_after_a_warm_start(link):
    rng = np.random.default_rng(4)
    x = rng.normal(size=(45_000, 3))
    y = (rng.normal(size=len(x)) < 3 * x[:, 0]).astype(float)
    overlapping = hm.glm(x, y, family="binomial", link=link)
    assert not any("Separation" in note for note in overlapping.notes)
    x[:, 2] = x[:, 1] + y * (rng.random(len(x)) < 0.2)
    with warnings.catch_warnings(action="ignore"):
        fit = hm.glm(x, y, family="binomial", link=link)
    assert any("Separation" in note for note in fit.notes)
