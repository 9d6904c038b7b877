"""Inference on linear fits: published values, explicit refits, edge cases and chunk sizes."""

import contextlib
import itertools
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import hatmatrix as hm
from hatmatrix.design import model_frame
from hatmatrix.inference.multiple_comparisons import compute_studentized_range_tail
from tests.support import ROOT, D, assert_close, dataset

CEMENT, CARS = dataset("cement"), dataset("cars")
WEIGHTS = np.repeat([1.0, 9.0], 4)
CELLS = {"a": list("ppppqq"), "b": list("uuvvuu"), "y": [1, 2, 4, 6, 3, 5]}


def make_mixed_data(count=60, seed=0):
    rng = np.random.default_rng(seed)
    x, z, noise = rng.standard_normal((3, count))
    data = pd.DataFrame({"x": x, "z": z + x, "w": rng.uniform(0.5, 3, count)})
    data["g"], data["h"] = rng.choice(list("abc"), count), rng.choice(list("uv"), count)
    return data.assign(y=20 + x + (data.g == "b") + noise, c=rng.integers(9, size=count))


def get_numeric_values(frame):
    return frame.select_dtypes("number").to_numpy(float)


def test_hald_collinearity():
    collinearity = hm.ols("y ~ .", CEMENT).collinearity()
    assert_close(collinearity.vif.vif, [38.4962, 254.423, 46.8684, 282.513], 2e-6)
    assert_close(
        [collinearity.condition_number, collinearity.belsley.condition_index.max()],
        [1376.88, 249.578],
        3e-6,
    )
    assert_close(collinearity.eigenvalues, np.linalg.eigvalsh(CEMENT.iloc[:, :4].corr())[::-1])
    assert_close(collinearity.belsley.iloc[-1, 1:], [1.0, 0.93, 1.0, 0.95, 1.0], 5e-3)
    assert "severe" in repr(collinearity)
    (relation,) = collinearity.relations
    left, right = relation.split(" ≈ ")
    x = CEMENT.iloc[:, :4]
    vector = np.linalg.eigh(x.corr())[1][:, 0] / x.std()
    expected = (x - x.mean()) @ vector / vector[left]
    np.testing.assert_allclose(x[left] - x.eval(right.replace(" x", "*x")), expected, atol=1e-3)


def test_separate_dependencies_get_separate_equations():
    a, b, c, e, f, y = np.random.default_rng(0).standard_normal((6, 200))
    data = {
        "a": a,
        "b": b,
        "c": c,
        "s": a + b + e / 100,
        "t": 1000 * c + 10 * f,
        "u": 2 * a,
        "y": y,
    }
    exact, *near = hm.ols("y ~ .", data).collinearity().relations
    assert exact == "u = 2 a"
    named = {frozenset(word for word in text.split() if word in data) for text in near}
    assert named == {frozenset("abs"), frozenset("ct")}


def test_hald_constraint_in_each_notation():
    expected = [60.5362305, 0.72939768, 0.72939768, -0.45617920, -0.01033359]
    for constraints in ("x1 = x2", "2 x1 - x2*2 == 0; x2 = `x1`", ([[0, 1, -1, 0, 0]], [0])):
        fit = hm.ols("y ~ .", CEMENT, constraints=constraints)
        assert_close(fit.coef, expected, 1e-6)
        assert fit.statistics()["df_residual"] == 9
        assert_close(fit.statistics()["sigma"] ** 2 * 9, 169.634437)


@pytest.mark.parametrize("covariance", ["classical", "HC3"])
def test_a_constrained_fit_is_the_substituted_model(covariance):
    data, options = make_mixed_data(), {"weights": "w", "covariance": covariance}
    fit = hm.ols("y ~ x + z + g", data, constraints="x + z = 1, g[b] = g[c]", **options)
    equivalent = hm.ols("y ~ I(x - z) + I(g != 'a') + offset(z)", data, **options)
    assert_close(
        get_numeric_values(fit.coefficients())[[0, 1, 3]],
        get_numeric_values(equivalent.coefficients()),
    )
    assert_close(
        get_numeric_values(fit.observations()), get_numeric_values(equivalent.observations())
    )
    assert_close(
        get_numeric_values(fit.intervals(data, weights=2)),
        get_numeric_values(equivalent.intervals(data, weights=2)),
    )
    assert_close(fit.test("g = 0")["p_value"], equivalent.coefficients().p_value[2])
    free = hm.ols("y ~ x + z + g", data, weights="w")
    assert_close(hm.anova(fit, free).statistic[1], free.test("x + z = 1, g[b] = g[c]")["statistic"])


@pytest.mark.parametrize("covariance", ["classical", "HC3"])
@pytest.mark.parametrize("kind", [1, 2, 3])
def test_a_constrained_anova_is_that_of_the_substituted_model(kind, covariance):
    data, options = make_mixed_data(), {"weights": "w", "covariance": covariance}
    table = hm.ols("y ~ z + g * h + x", data, constraints="z = 2", **options).anova(kind)
    equivalent = hm.ols("y ~ g * h + x + offset(2 * z)", data, **options).anova(kind)
    assert_close(get_numeric_values(table)[1:], get_numeric_values(equivalent))
    assert table.df[0] == 0 and np.isnan(table.p_value[0])


def test_tied_terms_are_tested_jointly_and_active_bounds_have_no_test():
    fit = hm.ols("y ~ .", CEMENT, constraints="x1 = x2, x3 >= 0")
    assert_close(fit.anova().p_value[:-1], fit.coefficients().p_value[1:])
    assert np.isnan(fit.anova().p_value[2])


def test_clustered_hc3_equals_the_cluster_jackknife():
    data = make_mixed_data()
    fit = hm.ols("y ~ x + g", data, weights="w", cluster="c", covariance="HC3")
    refits = [hm.ols("y ~ x + g", data[data.c != c], weights="w").coef for c in set(data.c)]
    changes = np.array(refits) - fit.coef
    assert_close(fit.covariance(), changes.T @ changes)


def test_the_ordinary_likelihood_of_ar1_is_that_of_the_known_covariance():
    fit, rows = hm.gls("y ~ x", make_mixed_data(), correlation="ar1"), np.arange(60)
    known = hm.gls("y ~ x", make_mixed_data(), sigma=fit.rho ** np.abs(rows[:, None] - rows))
    assert_close(fit.statistics()["ordinary_aic"], known.statistics()["aic"] + 2)


def test_fixed_coefficient_has_no_test_and_constraints_resolve_aliasing():
    table = hm.ols("y ~ x", pd.DataFrame(D), constraints="Intercept = 0").coefficients()
    assert table.iloc[0, 1:3].tolist() == [0, 0] and np.isnan(table.p_value[0])
    assert_close(table.iloc[1, 1:], hm.ols("y ~ 0 + x", pd.DataFrame(D)).coefficients().iloc[0, 1:])
    duplicated = hm.ols("y ~ x + x_copy", D | {"x_copy": D["x"]}, constraints="x = x_copy")
    assert_close(duplicated.coef[1:], [107 / 168] * 2)


@pytest.mark.parametrize("seed", range(8))
def test_inequalities_give_the_best_of_all_feasible_faces(seed):
    rng = np.random.default_rng(seed)
    x, y = rng.standard_normal((30, 4)) * [1, 1e3, 1e-3, 1] + 5, rng.standard_normal(30)
    fit = hm.ols(x, y, constraints="x1 >= 0, x2 >= 0, x3 >= 0, x4 >= 0")
    best = np.inf
    for free in itertools.product([False, True], repeat=4):
        columns = np.c_[np.ones(30), x[:, list(free)]]
        coef = np.linalg.lstsq(columns, y)[0]
        best = min(best, np.sum((y - columns @ coef) ** 2)) if (coef[1:] >= 0).all() else best
    assert_close(np.sum((y - fit.predict(x)) ** 2), best)
    is_active = fit.coef == 0
    assert np.array_equal(np.isnan(fit.coefficients()["std_error"].to_numpy()), is_active)
    assert any("no ordinary standard error" in note for note in fit.notes) == is_active.any()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"constraints": "x1 = 1, x1 = 2"}, "contradict"),
        ({"constraints": "x1 >= 1, x1 + x2 <= 0, x2 >= 0"}, "contradict"),
        ({"constraints": "x1 = 0, x1 >= 1"}, "contradict"),
        ({"constraints": "x1 * x2 = 1"}, "linear equations"),
        ({"constraints": "x1 = "}, "linear equations"),
        ({"constraints": "x11 = 0"}, "Did you mean 'x1'"),
        ({"constraints": ([[1, -1, 0, 0]], [0])}, "each of the 5"),
        ({"covariance": "hc3"}, "Did you mean 'HC3'"),
        ({"lags": 2}, "HAC"),
        ({"cluster": np.arange(13) % 4, "covariance": "HAC"}, "cluster goes with"),
        ({"cluster": np.ones(13)}, "at least two"),
        ({"sigma": np.ones((13, 13))}, "not positive definite"),
        ({"sigma": np.triu(np.ones((13, 13)))}, "not symmetric"),
        ({"sigma": np.eye(12)}, "13 by 13"),
        ({"variance": "~ 1"}, "formula of columns"),
        ({"variance": "~ x1", "correlation": "ar1"}, "one of"),
    ],
)
def test_invalid_options_are_rejected(options, message):
    model = hm.gls if options.keys() & {"sigma", "variance"} else hm.ols
    with pytest.raises(hm.HatmatrixError, match=message):
        model("y ~ .", CEMENT, **options)


def test_random_equations_raise_only_hatmatrix_errors():
    text = "x z x:z g g[b] Intercept = = >= , + - * / ( ) 0 2.5 1e308 Inf ^ ` ' log( : ["
    tokens = text.split()
    rng, data, parsed_count = np.random.default_rng(0), make_mixed_data(), 0
    for _ in range(600):
        text = " ".join(rng.choice(tokens, rng.integers(1, 6)))
        with contextlib.suppress(hm.HatmatrixError):
            parsed_count += np.isfinite(hm.ols("y ~ x * z + g", data, constraints=text).coef).all()
    assert 20 < parsed_count < 300


def test_hypotheses_name_any_coefficient():
    data = (
        make_mixed_data().replace({"g": {"b": "b, =1", "c": "c-d"}}).rename(columns={"z": "身 高"})
    )
    fit = hm.ols("y ~ x * g + I(x^2) + `身 高`", data)
    for term, p_value in fit.coefficients()[["term", "p_value"]].to_numpy():
        assert_close(fit.test(f"{term} = 0")["p_value"], p_value)
    assert fit.test("I(x ^ 2) = 0, x = 0, x + I(x^2) = 0")["df"] == 2
    with pytest.raises(hm.HatmatrixError, match="contradicts"):
        fit.test("x = 0, x = 1")


@pytest.mark.parametrize("constraints", [None, "x = z"])
def test_deletion_measures_match_leave_one_out_refits(constraints):
    data = make_mixed_data(25)

    def fit_rows(rows):
        return hm.ols("y ~ x + z + g", rows, weights="w", constraints=constraints)

    fit, press = fit_rows(data), 0.0
    table, dfbetas, full = fit.observations(), fit.dfbetas(), fit.statistics()
    rank = len(data) - full["df_residual"]
    for row, actual in table.iterrows():
        refit = fit_rows(data.drop(row))
        ratio, change = refit.statistics()["sigma"] / full["sigma"], fit.coef - refit.coef
        new = refit.intervals(data.loc[[row]], "confidence").iloc[0]
        error, fitted_change = data.y[row] - new.fitted, fit.predict(data) - refit.predict(data)
        std_error = fit.intervals(data.loc[[row]], "confidence").std_error.iloc[0]
        determinants = [np.linalg.eigvalsh(f.covariance())[-rank:].prod() for f in (refit, fit)]
        error_variance = (ratio * full["sigma"]) ** 2 / data.w[row]
        assert_close(actual.studentized, error / np.sqrt(new.std_error**2 + error_variance))
        assert_close(actual.cooks_distance, data.w @ fitted_change**2 / rank / full["sigma"] ** 2)
        assert_close(actual.dffits, fitted_change[row] / (std_error * ratio))
        assert_close(actual.covratio, determinants[0] / determinants[1])
        assert_close(dfbetas[row], change / (ratio * fit.coefficients().std_error))
        press += data.w[row] * error**2
    assert_close(fit.press(), press)


def test_sequential_sums_of_squares_and_weighted_leverages():
    small, large = (hm.ols(f, D).statistics() for f in ("y ~ x", "y ~ x + g"))
    rss_decrease = small["sigma"] ** 2 * 6 - large["sigma"] ** 2 * 5
    assert_close(hm.ols("y ~ x + g", D).anova(1)["sum_sq"][1], rss_decrease)
    assert round(rss_decrease, 2) == 0.61
    assert_close(hm.ols("y ~ x", D, weights=WEIGHTS).observations()["leverage"].sum(), 2)


def test_anova_and_means_with_an_empty_cell():
    fit = hm.ols("y ~ a*b", CELLS)
    for kind in (1, 2):
        assert fit.anova(kind)["df"].to_list() == [1, 1, 0, 3]
        assert np.isnan(fit.anova(kind)["p_value"][2])
    with pytest.raises(hm.HatmatrixError, match=r"empty: a\[q\]:b\[v\]"):
        fit.anova(3)
    with pytest.warns(hm.HatmatrixWarning, match="empty cell"):
        assert_close(fit.means("a")["estimate"], [3.25, None])


def test_type_3_is_the_same_under_any_coding():
    first = hm.ols("y ~ g * h * x", make_mixed_data()).anova(3)
    second = hm.ols("y ~ relevel(g, 'c') * relevel(h, 'v') * x", make_mixed_data()).anova(3)
    assert_close(get_numeric_values(first), get_numeric_values(second))


def test_anova_requires_nested_fits_on_the_same_rows():
    data = make_mixed_data().assign(incomplete=lambda d: d.z.where(d.index > 2))
    small = hm.ols("y ~ x", data)
    for other, message in [
        (hm.ols("y ~ x + incomplete", data), "60 and 57"),
        (hm.ols("log(y) ~ x + z", data), "same response"),
        (hm.ols("y ~ x + z", data, weights="w"), "weigh"),
        (hm.ols("y ~ z + g", data), "not a special case"),
    ]:
        with pytest.raises(hm.HatmatrixError, match=message):
            hm.anova(small, other)
    curved = hm.ols("y ~ poly(x, 2)", data)
    assert_close(hm.anova(small, curved).p_value[1], curved.coefficients().p_value[2])
    robust = hm.ols("y ~ x + g", data, covariance="HC3")
    assert_close(hm.anova(small, robust).p_value[1], robust.anova().p_value[1])


def compute_all_results(model, formula, data, **options):
    fit = model(formula, data, **options)
    means = fit.means("g", at={"x": data.x[20]}).drop(columns="x")
    tables = [fit.coefficients()[1:], fit.observations().iloc[:, 1:], fit.checks(), means]
    tables += [fit.anova(kind) for kind in (1, 2, 3)]
    kinds = [finding.kind for finding in fit.findings]
    return [*map(get_numeric_values, tables), fit.dfbetas()[:, 1:]], kinds


VARIANTS = [
    (hm.ols, {"covariance": "HAC"}),
    (hm.ols, {}),
    (hm.ols, {"covariance": "HC3"}),
    (hm.ols, {"covariance": "HAC", "lags": 9}),
    (hm.ols, {"cluster": "c"}),
    (hm.ols, {"cluster": "c", "covariance": "HC2"}),
    (hm.ols, {"constraints": "x = 2*z, g[b] <= 0"}),
    (hm.gls, {"correlation": "ar1"}),
    (hm.gls, {"variance": "~ x + h"}),
    (hm.boxcox, {}),
]


def assert_same(first, second, tolerance):
    assert first[1] == second[1]
    for actual_table, expected_table in zip(first[0], second[0], strict=True):
        for column, expected in zip(actual_table.T, expected_table.T, strict=True):
            assert_close(column, expected, tolerance)


@pytest.mark.parametrize(("model", "options"), VARIANTS)
def test_results_are_invariant_to_chunk_size_and_zero_weight_rows(model, options, monkeypatch):
    data = make_mixed_data(130)
    data.loc[[0, 1, 2, 3, 4, 5, 6, 7, 50, 129], "w"] = 0.0
    expected = compute_all_results(model, "y ~ x + z + g", data[data.w > 0], weights="w", **options)
    monkeypatch.setattr(model_frame, "choose_block_rows", lambda *_: 7)
    assert_same(
        compute_all_results(model, "y ~ x + z + g", data, weights="w", **options), expected, 1e-7
    )


@pytest.mark.parametrize(("model", "options"), VARIANTS)
def test_results_are_invariant_to_predictor_shifts(model, options):
    data = make_mixed_data().assign(x=lambda d: np.round(d.x * 64) / 64)
    baseline = compute_all_results(model, "y ~ x + z + g", data, **options)
    shifted = compute_all_results(model, "y ~ x + z + g", data.assign(x=data.x + 1.7e9), **options)
    assert_same(shifted, baseline, 1e-7)


def test_diagonal_sigma_matches_weighted_fit_with_dropped_rows():
    data = make_mixed_data().assign(z=lambda d: d.z.where(d.index != 4))
    known = hm.gls("y ~ x + z + g", data, sigma=np.diag(1 / data.w))
    weighted = hm.ols("y ~ x + z + g", data, weights="w")
    for method in ("coefficients", "observations", "anova", "intervals"):
        assert_close(
            get_numeric_values(getattr(known, method)()),
            get_numeric_values(getattr(weighted, method)()),
        )
    assert_close(known.statistics()["aic"], weighted.statistics()["aic"])
    with pytest.raises(hm.HatmatrixError, match="weights"):
        known.intervals(data)


@pytest.mark.parametrize("width", [3, 150])
def test_extrapolation_uses_per_column_ranges(width, monkeypatch):
    monkeypatch.setattr(model_frame, "choose_block_rows", lambda *_: 70)
    x = np.random.default_rng(0).standard_normal((400, width)) + np.arange(width)
    x[5, 0], x[5, 1] = np.nan, 99.0
    used = np.delete(x, 5, axis=0)
    fit, new = hm.ols(x, np.cos(np.arange(400))), np.tile(used.mean(axis=0), (3, 1))
    new[1:, 1] = used[:, 1].max() + np.array([0, 1e-9])
    assert fit.intervals(new)["extrapolated"][::2].to_list() == [False, True]
    assert_close(fit.means("x1", {"x1": new[0, 0]})["estimate"], fit.predict(new[:1]))


def test_slopes_of_nonlinear_terms():
    fit = hm.ols("dist ~ log(speed) + I(speed^2)", CARS)
    x = np.array([5.0, 20.0])
    assert_close(fit.slopes("speed", {"speed": x}).estimate, fit.coef[1] / x + 2 * fit.coef[2] * x)


@pytest.mark.parametrize(("means", "df"), [(2, 1), (3, 2), (5, 30), (100, 8), (20, 5000)])
def test_the_studentized_range(means, df):
    q = np.array([0.5, 3.0, 6.0])
    expected = stats.studentized_range.sf(q, means, df)
    np.testing.assert_allclose(
        compute_studentized_range_tail(q, means, df), expected, atol=1e-10, rtol=0
    )


def test_calibration_and_control_of_cars():
    fit = hm.ols("dist ~ speed", CARS)
    assert_close(
        get_numeric_values(fit.calibrate(100, solve_for="speed")), [[29.9, 21.8412, 39.3297]], 2e-6
    )
    assert_close(get_numeric_values(fit.control(20, 100)), [[17.5107, 21.8412]], 2e-6)
    assert [fit.calibrate(100).extrapolated[0], fit.control(20, 100).extrapolated[0]] == [1, 0]
    assert fit.control(40, 50).empty
    assert fit.control(None, 100).lower[0] == -np.inf


def test_a_weak_slope_gives_fiellers_two_rays():
    fit = hm.ols("y ~ x3", CEMENT)
    (a, b), v, sigma = fit.coef - [10, 0], fit.covariance(), fit.statistics()["sigma"]
    t2 = stats.t.isf(0.025, 11) ** 2
    limits = np.roots(
        [b * b - t2 * v[1, 1], 2 * (a * b - t2 * v[0, 1]), a * a - t2 * (v[0, 0] + sigma**2)]
    )
    expected = [[None, -np.inf, limits.min()], [-a / b, limits.max(), np.inf]]
    assert_close(get_numeric_values(fit.calibrate(10)), expected)


def test_calibration_limits_lie_on_a_narrow_prediction_band():
    x = np.linspace(1, 9, 400)
    noise = 1e-6 * np.random.default_rng(0).standard_normal(400)
    data = pd.DataFrame({"x": x, "g": ["a", "b"] * 200, "y": np.log(x / 3) ** 2 + noise})
    fit = hm.ols("y ~ log(x) + I(log(x)^2) + g", data)
    solutions = fit.calibrate(25.0, "x", {"g": "b"})
    assert_close(solutions.estimate, 3 * np.exp([-5, 5]), 1e-5)
    assert_close(fit.intervals({"x": solutions.lower, "g": "b"}).iloc[[0], 2], [25], 1e-12)
    assert len(fit.control(0.5, 0.5001, at={"g": "a"})) == 2
    with pytest.raises(hm.HatmatrixError, match="value of g"):
        fit.calibrate(1.0, "x")


def test_a_periodic_fit_is_solved_within_the_data():
    x = np.linspace(0, 12, 200)
    y = np.sin(x) + 1e-3 * np.random.default_rng(0).standard_normal(200)
    with pytest.warns(hm.HatmatrixWarning, match="repeats"):
        solutions = hm.ols("y ~ sin(x)", {"x": x, "y": y}).calibrate(0.5)
    assert_close(solutions["estimate"], np.pi / 6 * np.array([1, 5, 13, 17]), 1e-3)


def test_clusters_that_the_model_absorbs_are_refused():
    with pytest.raises(hm.HatmatrixError, match="coefficients of its own"):
        hm.ols("y ~ g", make_mixed_data(), cluster="g")


@pytest.mark.parametrize(
    ("left", "invert"),
    [
        ("log(dist)", np.exp),
        ("log(dist + 1, base = 2)", lambda z: 2**z - 1),
        ("sqrt(dist / 10)", lambda z: 10 * z**2),
        ("I(-1 / dist^0.25)", lambda z: z**-4),
    ],
)
def test_back_transformed_intervals(left, invert):
    fit, new = hm.ols(f"{left} ~ speed", CARS), {"speed": [10, 15]}
    assert_close(fit.predict(new, scale="original"), invert(fit.predict(new)))
    limits = [
        fit.intervals(new, scale=scale)[["lower", "upper"]] for scale in ("fitted", "original")
    ]
    assert_close(limits[1], invert(limits[0]))
    assert "median of dist" in repr(fit)


def test_the_mean_of_a_log_linear_model():
    fit, new = hm.ols("log(dist) ~ speed", CARS), {"speed": [10]}
    expected = np.exp(fit.predict(new) + fit.statistics()["sigma"] ** 2 / 2)
    assert_close(fit.predict(new, scale="original", mean=True), expected)
    with pytest.raises(hm.HatmatrixError, match="no finite mean"):
        hm.ols("I(1 / dist) ~ speed", CARS).predict(new, scale="original", mean=True)


def test_boxcox_predicts_on_the_response_scale_at_any_magnitude():
    fit, new = hm.boxcox("dist ~ speed", CARS), {"speed": [10, 20]}
    equivalent = hm.ols(f"I(dist^{fit.power!r}) ~ speed", CARS)
    assert_close(fit.predict(new), equivalent.predict(new) ** (1 / fit.power))
    assert_close(
        get_numeric_values(fit.calibrate(50)),
        get_numeric_values(equivalent.calibrate(50**fit.power)),
    )
    large = hm.boxcox("y ~ speed", CARS.assign(y=1e60 / CARS.dist))
    assert_close([large.power, *large.predict(new)], [-fit.power, *1e60 / fit.predict(new)], 1e-7)
    with pytest.raises(hm.HatmatrixError, match=r"positive response.*row 2"):
        hm.boxcox("y ~ x", D | {"y": [1, 2, 0, 4, 5, 6, 7, 8]})


@pytest.mark.parametrize(("power", "noise"), [(5.0, 1e-2), (-0.7, 1e-7), (0.3, 0.0)])
def test_boxcox_handles_narrow_profiles_and_large_powers(power, noise):
    x = np.linspace(1, 30, 200)
    y = (x + noise * np.random.default_rng(0).standard_normal(200)) ** (1 / power)
    fit = hm.boxcox("y ~ x", {"x": x, "y": y})
    assert_close(fit.power, power, noise + 1e-9)
    assert fit.power_interval[0] <= fit.power <= fit.power_interval[1] < power + 0.1


@pytest.mark.parametrize(("model", "options"), [*VARIANTS[4:], (hm.gls, {"sigma": 2 * np.eye(60)})])
def test_loaded_fit_gives_the_same_inference(model, options, tmp_path):
    data = make_mixed_data()
    fit = model("y ~ x + z + g", data, **options)
    fit.save(tmp_path / "fit.json")
    loaded, at = hm.load(tmp_path / "fit.json"), {"z": 0, "g": "a"}
    at |= {"h": "u"} if "variance" in options else {}
    assert repr(loaded) == repr(fit) and loaded.findings == fit.findings
    for compute_table in (
        lambda f: f.intervals(data),
        lambda f: f.means("g"),
        lambda f: f.calibrate(20, "x", at),
    ):
        assert_close(
            get_numeric_values(compute_table(loaded)), get_numeric_values(compute_table(fit))
        )


def test_printing_a_small_fit_avoids_slow_imports():
    script = (
        "import sys, hatmatrix as hm;"
        "repr(hm.ols('level ~ year', 'tests/data/LakeHuron.csv'));"
        "heavy = {'numba', 'scipy.stats', 'scipy.optimize', 'pandas', 'matplotlib'};"
        "print(heavy & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], cwd=ROOT).strip() == b"set()"


@pytest.mark.parametrize(
    "options",
    [
        {"covariance": "HC3", "weights": "w"},
        {"cluster": "c"},
        {"covariance": "HAC", "lags": 2},
        {"covariance": "HC1", "constraints": "z = 0.1"},
    ],
)
def test_equal_slopes_uses_the_robust_covariance(options):
    fit, larger = (
        hm.ols(f"y ~ {terms} + z", make_mixed_data(), **options) for terms in ("x + g", "x * g")
    )
    expected = larger.test("x:g = 0")["p_value"]
    assert_close(fit.equal_slopes().p_value[0], expected)
    assert_close(
        [f.figures["p_value"] for f in fit.findings if f.columns == ("x", "g")], [expected]
    )


def test_equal_slopes_uses_the_error_correlation():
    fit, indices = hm.gls("y ~ x + g", make_mixed_data(), correlation="ar1"), np.arange(60)
    larger = hm.gls(
        "y ~ x * g", make_mixed_data(), sigma=fit.rho ** abs(indices - indices[:, None])
    )
    assert_close(fit.equal_slopes().p_value, [larger.test("x:g = 0")["p_value"]])


def test_equal_slopes_is_nan_when_groups_are_the_clusters():
    assert hm.ols("y ~ x + g", make_mixed_data(), cluster="g").equal_slopes().p_value.isna().all()
