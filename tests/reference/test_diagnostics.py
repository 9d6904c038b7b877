"""Notes and plots of linear fits, and the rates at which intervals cover and tests reject."""

import io
import re
from collections import defaultdict

import numpy as np
import pandas as pd
import pytest
from scipy import signal, stats

import hatmatrix as hm
from tests.support import D, assert_close, dataset


def get_finding_kinds(fit):
    return [finding.kind for finding in fit.findings if finding.kind != "equal_slopes"]


def simulate_data(count, seed=0):
    random = np.random.default_rng(seed)
    x, z, e = random.standard_normal((3, count))
    g = random.permutation(np.arange(count) % 3)
    return pd.DataFrame({"x": x, "z": z, "e": e, "b": g == 1, "g": np.array(list("abc"))[g]})


def fit_response(data, expression, formula="y ~ x + z + g", **options):
    return hm.ols(formula, data.assign(y=data.eval(expression)), **options)


def test_anscombe_sets_get_distinct_findings():
    fits = [hm.ols(f"y{k} ~ x{k}", dataset("anscombe")) for k in range(1, 5)]
    assert list(map(get_finding_kinds, fits)) == [
        [],
        ["curvature"],
        ["outliers", "influential"],
        ["leverage_one"],
    ]
    assert "row 2 " in fits[2].notes[0] and "row 7" in fits[3].notes[0]
    assert fits[3].observations().iloc[7, 4:].isna().all()
    assert np.isnan(fits[3].dfbetas()[7]).all()


@pytest.mark.parametrize(
    ("expression", "kind", "columns", "remedy"),
    [
        ("x + z**2 + e", "curvature", ("z",), "ns(z"),
        ("x + e * exp(z / 2)", "unequal_variance", ("z",), "HC3"),
        ("x * (1 + 2 * b) + e", "unequal_slopes", ("x", "g"), "x:g"),
        ("x + exp(e / 2)", "non_normal", (), "boxcox"),
        ("x + e.rolling(5, min_periods=1).mean()", "autocorrelation", (), "ar1"),
        ("x + e + 9 * (index == 17)", "outliers", (), "row 17"),
    ],
)
def test_each_violation_is_reported_first_with_its_remedy(expression, kind, columns, remedy):
    fit = fit_response(simulate_data(400), expression)
    assert get_finding_kinds(fit)[0] == kind and set(get_finding_kinds(fit)) <= {kind, "outliers"}
    assert next(f.columns for f in fit.findings if f.kind == kind) == columns
    assert remedy in fit.notes[0]


def test_ancova_reports_whether_slopes_differ():
    tooth_fit = hm.ols("len ~ dose + supp", dataset("ToothGrowth"))
    assert "slopes of dose differ by supp (p = 0.02" in "".join(tooth_fit.notes)
    coded, factor = (hm.ols(f"mpg ~ wt + {g}", dataset("mtcars")) for g in ("am", "factor(am)"))
    assert "slopes of wt differ by am" in coded.notes[0]
    assert_close(coded.equal_slopes().p_value, factor.equal_slopes().p_value)
    for formula in ("y ~ x + g", "y ~ x * g", "y ~ x + z + I(x * z) + g"):
        parallel = fit_response(simulate_data(200), "x + b + e", formula)
        assert not parallel.notes and "do not differ significantly" in repr(parallel)


def test_only_false_constraints_are_rejected():
    false, true = (
        fit_response(simulate_data(200), "x + e", constraints=f"x = {b}") for b in (0.3, 1)
    )
    assert get_finding_kinds(false) == ["rejected_constraints"] and "contradict" in false.notes[0]
    expected = fit_response(simulate_data(200), "x + e").test("x = 0.3")["p_value"]
    assert_close(false.findings[0].figures["p_value"], expected)
    assert not true.notes


def test_single_outlier_is_reported_in_a_large_sample():
    (finding,) = fit_response(simulate_data(20_000), "x + e.mask(index == 17, 8)", "y ~ x").findings
    assert (finding.kind, finding.positions) == ("outliers", (17,))


def test_applying_a_remedy_removes_its_note():
    data = simulate_data(400)
    assert not fit_response(data, "x + e * exp(z / 2)", covariance="HC3").notes
    assert not hm.gls("y ~ x", data.assign(y=data.eval("e * exp(z / 2)")), variance="~ z").notes
    series = data.assign(y=signal.lfilter([1], [1, -0.7], data.e))
    assert not hm.gls("y ~ x", series, correlation="ar1").notes


def test_collinearity_is_flagged_among_inputs_but_not_within_one():
    data = simulate_data(100).assign(x=lambda d: d.x + 30, twin=lambda d: d.x + d.z / 20)
    assert not fit_response(data, "x + e", "y ~ x * g + I(x^2) + x:z + z").notes
    (finding,) = fit_response(data, "x + e", "y ~ x + twin").findings
    assert (finding.kind, finding.columns) == ("collinearity", ("x", "twin"))


@pytest.mark.parametrize("offset", [0.0, 0.1, 1e6 / 3, 1e10 / 3])
@pytest.mark.parametrize("formula", ["breaks ~ 1", "breaks ~ wool", "breaks ~ orthogonal"])
def test_reset_is_undefined_without_variation_in_fitted_values(formula, offset):
    data = dataset("warpbreaks")
    x, y = np.arange(54.0), data.breaks - data.breaks.mean()
    data["orthogonal"] = x - y * (x @ y) / (y @ y)
    fit = hm.ols(formula, data.assign(breaks=data.breaks + offset))
    if "orthogonal" not in formula:
        assert "curvature" not in get_finding_kinds(fit)
    if "orthogonal" not in formula or offset < 1:
        assert np.isnan(fit.checks().p_value[3])


@pytest.mark.parametrize("formula", ["time ~ dist + climb", "time ~ dist * climb"])
def test_dominant_outlier_is_reported_first(formula):
    first = hm.ols(formula, dataset("hills")).findings[0]
    assert (first.kind, first.positions[0]) == ("outliers", 17)
    if "+" in formula:
        assert_close(first.figures["studentized"], 7.610845, 1e-6)  # car::outlierTest


def test_end_of_a_curve_is_not_reported_as_an_outlier():
    x = np.linspace(0, 1, 40)
    assert get_finding_kinds(hm.ols(x, np.exp(8 * x)))[0] == "curvature"


@pytest.mark.parametrize("count", [50, 100, 400])
def test_independent_random_walks_report_autocorrelation(count):
    walks = np.random.default_rng(count).standard_normal((100, 2, count)).cumsum(axis=2)
    results = [get_finding_kinds(hm.ols(x, y)) for x, y in walks]
    assert all("autocorrelation" in result for result in results)
    assert sum("curvature" in result for result in results) <= 3


def test_random_walk_against_time_reports_autocorrelation():
    for y in np.random.default_rng(0).standard_normal((30, 200)).cumsum(axis=1):
        assert "autocorrelation" in get_finding_kinds(hm.ols(np.arange(200.0), y))


@pytest.mark.parametrize("function", [np.square, np.exp, np.abs, lambda x: np.sin(2 * x)])
@pytest.mark.parametrize("noise", [0.0, 0.2, 0.5])
def test_sorted_curve_reports_curvature_without_autocorrelation(function, noise):
    random = np.random.default_rng(0)
    for count in (60, 400):
        x = np.sort(random.uniform(-2, 2, count))
        result = get_finding_kinds(hm.ols(x, function(x) + noise * random.standard_normal(count)))
        assert result[0] == "curvature" and "autocorrelation" not in result


def test_curve_with_autocorrelated_errors_reports_both():
    x, e = signal.lfilter([1], [1, -0.8], np.random.default_rng(0).standard_normal((2, 300)))
    assert get_finding_kinds(hm.ols(x, x**2 + e))[:2] == ["curvature", "autocorrelation"]


@pytest.mark.parametrize("seed", range(8))
def test_collinearity_equation_accounts_for_the_largest_vif(seed):
    random = np.random.default_rng(seed)
    a, b, c, d, e, f, g, y = random.standard_normal((8, 200))
    data = pd.DataFrame(
        {"a": a, "b": b, "c": c, "d": d, "s": a + b + e / 16, "t": a + c + f / 3, "u": d + g / 4}
    )
    data = data[random.permutation(data.columns)]
    (finding,) = (f for f in hm.ols("y ~ .", data.assign(y=y)).findings if f.kind == "collinearity")
    left, right = finding.equations[0].split(" ≈ ")
    assert {left, *(token for token in right.split() if token in data)} == {"a", "b", "s"}
    residual = data[left] - data.eval(re.sub(r"(\d) ([a-z])", r"\1 * \2", right))
    assert 0.75 < data[left].var() / residual.var() / finding.figures["vif"] <= 1.001


def test_rows_are_named_by_their_index():
    data = simulate_data(50).set_axis([f"plot {k}" for k in range(50)])
    data.loc["plot 7", "e"] = 12.0
    fit = fit_response(data, "x + e")
    assert "plot 7" in fit.notes[0] and "plot 7" in fit.checks().advice[4]


@pytest.mark.parametrize("count", [15, 60, 300])
def test_false_positive_rate_of_notes_is_low(count):
    has_notes = [
        bool(fit_response(simulate_data(count, seed), "x + b + e").notes) for seed in range(100)
    ]
    assert sum(has_notes) <= 8


def test_trivial_departures_at_large_n_are_significant_but_not_noted():
    data = simulate_data(200_000)
    noise = signal.lfilter([1], [1, -0.03], np.random.default_rng(1).standard_t(12, len(data)))
    fit = fit_response(data.assign(e=noise), "x * (1 + b / 20) + x**2 / 40 + e * (1 + z / 40)")
    assert (fit.checks().p_value < 0.05).all()
    assert not fit.notes


@pytest.mark.parametrize(
    ("formula", "rows"),
    [("y ~ 1", 8), ("y ~ g", 8), ("y ~ x", 3), ("y ~ x", 2), ("I(2 * x) ~ x", 8)],
)
def test_small_and_degenerate_fits_print_check_and_plot(formula, rows):
    fit = hm.ols(formula, pd.DataFrame(D)[:rows])
    untestable = fit.checks().p_value.isna()
    assert untestable.any() and untestable.all() == (not fit.statistics()["sigma"] > 0)
    assert fit.anova().term.iloc[-1] == "Residuals" and formula in repr(fit)
    assert len(fit.plot("residuals").axes) == 4


def assert_rates(outcomes, rate):
    for name, events in outcomes.items():
        assert stats.binomtest(int(sum(events)), len(events), rate).pvalue > 0.001, name


def test_exact_intervals_and_tests_have_nominal_error_rates():
    data, random, rejections = simulate_data(30), np.random.default_rng(2), defaultdict(list)
    data["w"], new = random.uniform(0.3, 3, 30), {"x": 1.0, "z": 0.0, "g": "a"}
    for _ in range(300):
        data["y"] = 2 * data.x + random.standard_normal(30) / np.sqrt(data.w)
        fit, future = hm.ols("y ~ x + z + g", data, weights="w"), 2 + random.standard_normal()
        band, slope = (
            fit.intervals(new, level=0.8, weights=1).iloc[0],
            fit.coefficients(0.8).iloc[1],
        )
        rejections["prediction"].append(not band.lower < future < band.upper)
        rejections["slope"].append(not slope.lower < 2 < slope.upper)
        rejections["test"].append(fit.test("x = 2, z = 0")["p_value"] < 0.2)
        rejections["anova"].append(fit.anova(3).p_value[2] < 0.2)
        rejections["tukey"].append(fit.contrasts("g", level=0.8).eval("lower * upper > 0").any())
        for name, p_value in fit.checks()[["test", "p_value"]].to_numpy()[1:]:
            rejections[name].append(p_value < 0.2)
    assert_rates(rejections, 0.2)


def test_asymptotic_intervals_have_nominal_error_rates():
    random, rejections, count = np.random.default_rng(3), defaultdict(list), 400
    groups = np.arange(count) // 10
    for _ in range(200):
        x, e = random.standard_normal((2, count))
        ar1_x, ar1_errors = signal.lfilter([1], [1, -0.7], [x, e])
        fits = {
            "HC3": hm.ols(x, e * np.exp(x / 2), covariance="HC3"),
            "cluster": hm.ols(x + x[groups], e + e[groups[::-1] + 200], cluster=groups),
            "HAC": hm.ols(ar1_x, ar1_errors, covariance="HAC"),
            "ar1": hm.gls(ar1_x, ar1_errors, correlation="ar1"),
            "variance": hm.gls(x, e * np.exp(x / 2), variance="~ x1"),
        }
        for name, fit in fits.items():
            rejections[name].append(fit.coefficients()["p_value"][1] < 0.1)
        rejections["breusch_pagan"].append(hm.ols(x, e).checks()["p_value"][0] < 0.1)
        lower, upper = hm.boxcox(x, (10 + x + e) ** 2).power_interval
        rejections["power"].append(not lower < 0.5 < upper)
    assert_rates({"power": rejections.pop("power")}, 0.05)
    assert_rates(rejections, 0.1)


@pytest.mark.parametrize(
    "kind",
    [
        "fit",
        "residuals",
        "added_variable",
        "partial_residual",
        "coefficients",
        "means",
        "interaction",
    ],
)
def test_each_plot_draws_and_keeps_names_as_text(kind):
    data = (
        simulate_data(60).assign(y=lambda d: d.x + d.e).rename(columns={"x": "$\\x$", "g": "$_$"})
    )
    figure = hm.ols("y ~ `$\\x$` * `$_$` + z", data).plot(kind)
    figure.savefig(buffer := io.BytesIO(), format="png", dpi=30)
    assert buffer.getvalue().startswith(b"\x89PNG") and figure.axes[0].has_data()


def test_plots_match_the_coefficients():
    fit = hm.ols("y ~ x1 + x2", dataset("cement"))
    x, y = fit.plot("added_variable").axes[1].collections[0].get_offsets().T
    assert_close(np.polyfit(x, y, 1)[0], fit.coef[2])
    x, y = fit.plot("partial_residual").axes[0].collections[0].get_offsets().T
    assert_close(np.polyfit(x, y, 1)[0], fit.coef[1])
    assert "2" in [
        text.get_text()
        for text in hm.ols("y3 ~ x3", dataset("anscombe")).plot("residuals").axes[0].texts
    ]
    assert hm.boxcox("dist ~ speed", dataset("cars")).plot().axes[0].get_xlabel() == "power"
