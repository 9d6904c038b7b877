"""Nonlinear least squares against R's nls, closed forms and brute-force refits."""

import json

import numpy as np
import pytest
from scipy import optimize, stats

import hatmatrix as hm
from hatmatrix.cli import main
from tests.support import D, assert_close, dataset, reference

R = reference("nonlinear")
MICHAELIS_MENTEN = "rate ~ Vm * conc / (K + conc)"
START = {"Vm": 200, "K": 0.05}


def fit_case(case):
    return hm.nonlinear_regression(
        case["formula"], dataset(case["data"]), start=case["start"], weights=case["weights"]
    )


def fit_puromycin(formula=MICHAELIS_MENTEN, start=START, **options):
    return hm.nonlinear_regression(formula, dataset("Puromycin"), start=start, **options)


@pytest.mark.parametrize("case", R["fits"], ids=lambda case: case["formula"])
def test_fit_agrees_with_nls(case):
    fit = fit_case(case)
    table, expected = fit.coefficients(), np.array(case["table"])
    assert list(table["term"]) == case["terms"]
    assert_close(table[["estimate", "std_error", "statistic"]], expected[:, :3], 1e-6)
    assert_close(table["p_value"], expected[:, 3], 1e-5)
    assert_close(fit.covariance(), case["covariance"], 1e-5)
    for name in ("sigma", "df_residual", "log_likelihood", "aic", "bic"):
        assert_close(fit.statistics()[name], case[name], 1e-10)
    bands = fit.intervals(kind="confidence")[:6]
    assert_close(bands["fitted"], case["fitted"], 1e-6)
    assert_close(bands["std_error"], case["std_error"], 1e-6)
    limits = fit.coefficients(interval="profile")[["lower", "upper"]]
    assert_close(limits, case["profile"], 1e-6)


def test_profile_limit_is_where_a_refit_has_the_critical_f_statistic():
    fit = fit_puromycin()
    limit = fit.coefficients(level=0.99, interval="profile")["upper"][1]
    fixed = hm.ols(f"rate ~ 0 + I(conc / ({limit:.17g} + conc))", dataset("Puromycin"))
    statistic = 22 * fixed.statistics()["sigma"] ** 2 / fit.statistics()["sigma"] ** 2 - 21
    assert_close(statistic, stats.f.ppf(0.99, 1, 21), 1e-7)


def test_nested_test_agrees_with_r():
    fits = [fit_puromycin(model["formula"], model["start"]) for model in R["nested"]["models"]]
    columns = ["df_residual", "rss", "df", "sum_sq", "statistic", "p_value"]
    assert_close(hm.anova(*fits)[columns], R["nested"]["table"])


def test_nested_test_accepts_a_linear_fit():
    line, power = "y ~ x", "y ~ a + b * x^c"
    small, large = hm.ols(line, D), hm.nonlinear_regression(power, D, start=dict.fromkeys("abc", 1))
    rss = [np.sum((D["y"] - fit.predict()) ** 2) for fit in (small, large)]
    assert_close(hm.anova(small, large)["statistic"][1], (rss[0] - rss[1]) / (rss[1] / 5))


def test_nested_test_rejects_other_rows_and_non_nested_fits():
    fit, data = fit_puromycin(), dataset("Puromycin")
    with pytest.raises(hm.HatmatrixError, match="22 and 23"):
        hm.anova(hm.nonlinear_regression(MICHAELIS_MENTEN, data[1:], start=START), fit)
    with pytest.raises(hm.HatmatrixError, match="not a special case"):
        hm.anova(fit, hm.ols("rate ~ conc + state", data))


def test_active_bound_equals_a_fixed_parameter():
    fit = fit_puromycin(start={"Vm": 150, "K": 0.1}, bounds={"Vm": (None, 180)})
    table = fit.coefficients()
    assert table["estimate"][0] == 180 and np.isnan(table["std_error"][0])
    assert_close(table[["estimate", "std_error"]].iloc[1], R["bounded"]["table"][0][:2], 1e-6)
    assert "Vm is at its upper bound" in fit.notes[0]
    assert fit.coefficients(interval="profile")["upper"][0] == 180


def test_inactive_bounds_do_not_affect_the_fit():
    assert_close(fit_puromycin(bounds={"K": (0, np.inf)}).coef, fit_puromycin().coef, 1e-9)


@pytest.mark.parametrize("seed", range(10))
def test_bounded_linear_model_agrees_with_bvls(seed):
    random = np.random.default_rng(seed)
    x = random.normal(size=(30, 1)) + 0.3 * random.normal(size=(30, 4))
    y = x @ random.normal(size=4) + random.normal(size=30)
    fit = hm.nonlinear_regression(
        x,
        y,
        expression="a * x1 + b * x2 + c * x3 + d * x4",
        start=dict.fromkeys("abcd", 0),
        bounds=dict.fromkeys("abcd", (0, 0.7)),
    )
    assert fit.coef == pytest.approx(optimize.lsq_linear(x, y, (0, 0.7), method="bvls").x, abs=1e-9)


def test_linear_expression_equals_ols():
    options = {"weights": np.arange(1.0, 9)}
    fit = hm.nonlinear_regression("y ~ a + b * x", D, start={"a": 0, "b": 0}, **options)
    linear, new = hm.ols("y ~ x", D, **options), {"x": [0.0, 4.5]}
    assert_close(fit.intervals(new, weights=2), linear.intervals(new, weights=2))
    assert_close(fit.calibrate(6, weights=2), linear.calibrate(6, weights=2))
    assert_close(fit.test("b = 1")["p_value"], linear.test("x = 1")["p_value"])
    columns = ["lower", "upper"]
    assert_close(fit.coefficients(interval="profile")[columns], linear.coefficients()[columns])


def test_calibration_inverts_the_curve_and_its_prediction_band():
    fit = hm.nonlinear_regression("density ~ SSfpl(log(conc), A, B, xmid, scal)", dataset("DNase"))
    ((estimate, lower, upper, extrapolated),) = fit.calibrate(1.0).to_numpy()
    a, b, xmid, scal = fit.coef
    assert_close(estimate, np.exp(xmid - scal * np.log((b - a) / (1 - a) - 1)))
    bands = fit.intervals({"conc": [lower, upper]})
    assert_close([bands["upper"][0], bands["lower"][1]], [1, 1])
    assert not extrapolated


def test_calibration_ignores_the_pole_outside_the_data():
    fit = fit_puromycin()
    assert_close(fit.calibrate(100)["estimate"], [100 * fit.coef[1] / (fit.coef[0] - 100)])


def test_slope_and_mean_follow_the_delta_method():
    fit, x = fit_puromycin(), 0.3
    (vm, k), covariance = fit.coef, fit.covariance()
    gradient = np.array([k / (k + x) ** 2, vm * (x - k) / (k + x) ** 3])
    expected = [[vm * k / (k + x) ** 2, np.sqrt(gradient @ covariance @ gradient)]]
    assert_close(fit.slopes("conc", at={"conc": x})[["estimate", "std_error"]], expected)
    grouped = fit_case(R["fits"][2])
    bands = grouped.intervals({"conc": [x, x], "state": ["treated", "untreated"]}, "confidence")
    means = grouped.means("state", at={"conc": x})
    assert_close(means[["lower", "upper"]], bands[["lower", "upper"]])


def test_profile_is_unbounded_where_the_data_has_no_asymptote():
    table = hm.nonlinear_regression("y ~ SSmicmen(x, Vm, K)", D).coefficients(interval="profile")
    assert table["lower"].to_list() == [-np.inf, -np.inf]


def test_notes_name_an_outlier_and_unequal_variance():
    x, noise = np.linspace(1, 10, 200), np.random.default_rng(0).normal(size=200)

    def get_notes(errors):
        data = {"x": x, "y": 50 * x / (2 + x) + errors}
        return " ".join(hm.nonlinear_regression("y ~ SSmicmen(x, Vm, K)", data).notes)

    assert not get_notes(noise)
    assert "variance changes" in get_notes(noise * x / 5)
    assert "outlier" in get_notes(noise + 9 * (x == x[100]))


CURVES = [
    ("SSlogis(x, a, b, c)", lambda x: 5 / (1 + np.exp((4 - x) / -1.2))),
    ("SSfpl(x, a, b, c, d)", lambda x: 9 - 7 / (1 + np.exp((6 - x) / 0.4))),
    ("SSmicmen(x, a, b)", lambda x: -8 * x / (0.7 + x)),
    ("SSasymp(x, a, b, c)", lambda x: 3 + 6 * np.exp(-0.5 * x)),
    ("SSgompertz(x, a, b, c)", lambda x: 7 * np.exp(-9 * 0.5**x)),
]


@pytest.mark.parametrize("scale", [1e-4, 1, 1e6])
@pytest.mark.parametrize(("expression", "curve"), CURVES, ids=[name for name, _ in CURVES])
def test_self_starting_curve_recovers_exact_data_in_any_unit(expression, curve, scale):
    x = np.linspace(0, 10, 25)
    data = {"x": x * scale**0.5, "y": curve(x) / scale}
    fit = hm.nonlinear_regression(f"y ~ {expression}", data)
    assert_close(fit.predict(), data["y"], 1e-9)
    assert "perfect" in fit.notes[0] and fit.coefficients()["p_value"].is_nan().all()


def test_zero_dose_has_the_limit_of_the_derivative():
    x = np.repeat([0, 0.1, 1, 3, 10, 100], 2)
    y = 9 / (1 + (x / 2) ** 0.7) + np.tile([0.1, -0.1], 6)
    start = {"top": 5, "ec50": 1, "hill": 0.5}
    fit = hm.nonlinear_regression("y ~ top / (1 + (x / ec50)^hill)", {"x": x, "y": y}, start=start)
    assert_close(fit.coef, [9, 2, 0.7])


@pytest.mark.parametrize("seed", range(12))
def test_breakpoint_is_a_local_minimum_even_on_a_row(seed):
    x = np.arange(20.0)
    y = x - 2 * np.maximum(x - 10, 0) + np.random.default_rng(seed).normal(size=20)
    start = {"a": 0, "b": 1, "c": -1, "k": 8.5}
    fit = hm.nonlinear_regression(
        "y ~ a + b * x + c * pmax(x - k, 0)", {"x": x, "y": y}, start=start
    )

    def compute_rss(k):
        return np.linalg.lstsq(np.column_stack([x**0, x, np.maximum(x - k, 0)]), y)[1][0]

    rss = np.sum((y - fit.predict()) ** 2)
    assert_close(rss, compute_rss(fit.coef[3]))
    assert rss < min(compute_rss(fit.coef[3] + step) for step in (-1e-3, 1e-3))


def test_large_data_reaches_the_minimum_with_a_parameter_that_the_sample_misses():
    random = np.random.default_rng(1)
    x, is_rare = random.uniform(0, 10, 150_000), np.arange(150_000) == 77
    y = 3 * x / (2 + x) + 5 * is_rare + random.normal(0, 0.3, len(x))
    data, start = {"x": x, "y": y, "is_rare": is_rare}, dict.fromkeys("abc", 1)
    fit = hm.nonlinear_regression("y ~ a * x / (b + x) + c * is_rare", data, start=start)
    a, b, _ = fit.coef
    jacobian = np.column_stack([x / (b + x), -a * x / (b + x) ** 2, is_rare])
    assert np.abs(np.linalg.lstsq(jacobian, y - fit.predict())[0]).max() < 1e-9
    variances = np.linalg.inv(jacobian.T @ jacobian).diagonal() * fit.statistics()["sigma"] ** 2
    assert_close(fit.coefficients()["std_error"], np.sqrt(variances))


@pytest.mark.parametrize(
    ("expression", "options", "message"),
    [
        ("a * b * x + c", {"start": {"a": 1, "b": 1, "c": 1}}, "does not identify a, b:"),
        ("a + b * (x > 9)", {"start": {"a": 1, "b": 1}}, "does not identify b:"),
        ("a * log(x - b)", {"start": {"a": 1, "b": 3}}, r"log\(x - b\) is not finite .* b = 3\."),
        ("a * exp(b * x)", {"start": {"a": 1, "b": 99}}, r"exp\(b \* x\) is not .* b = 99\."),
        ("a + sqrt(b) * x", {"start": {"a": 1, "b": 0}}, r"derivative .* b = 0\."),
        ("a * x^b", {"start": {"a": 1, "b": 5}, "max_iterations": 1}, "max_iterations=1.* b = "),
        ("a * x^b", {"start": {"a": 1}}, "'b' is neither a column nor in start"),
        ("a * x^b", {}, "start must give .* a, b"),
        ("a * x", {"start": {"a": 1, "b": 1}}, "'b'.* not in the formula"),
        ("a * x", {"start": {"a": np.nan}}, r"start\['a'\]"),
        ("a * x", {"start": [1]}, "start must map"),
        ("a * y", {"start": {"a": 1, "y": 1}}, "response .* 'y'"),
        ("a * x", {"start": {"a": 1}, "bounds": {"a": (2, 3)}}, "a = 1 is outside"),
        ("a * x", {"start": {"a": 1}, "bounds": {"a": (3, 2)}}, r"bounds\['a'\]"),
        ("a * x", {"start": {"a": 1}, "bounds": {"b": (0, 2)}}, "bounds.*'b'"),
        ("a * g", {"start": {"a": 1}}, "'g' must be numbers"),
        ("a * poly(x, 2)", {"start": {"a": 1}}, "one number for each row"),
        ("expp(a * x)", {"start": {"a": 1}}, "Did you mean 'exp'"),
        ("SSlogis(x, a, b)", {}, "SSlogis"),
    ],
)
def test_error_names_the_cause(expression, options, message):
    with pytest.raises(hm.HatmatrixError, match=message):
        hm.nonlinear_regression(f"y ~ {expression}", D, **options)


def test_minimum_at_infinity_is_an_error():
    with pytest.raises(hm.HatmatrixError, match=r"Vm = .*K = "):
        hm.nonlinear_regression(
            "y ~ SSmicmen(x, Vm, K)", D | {"y": D["x"] ** 2}, bounds={"K": (0, None)}
        )


def test_command_takes_start_and_bounds(capsys):
    options = ["--start", "Vm=100,K=1", "--bounds", "Vm=0,180,K=0,inf"]
    main(["nonlinear_regression", "examples/Puromycin.csv", MICHAELIS_MENTEN, *options])
    assert "Vm is at its upper bound" in capsys.readouterr().out


def test_command_gives_profile_intervals(capsys):
    case = R["fits"][0]
    options = ["--interval", "profile", "--json"]
    main(["nonlinear_regression", "examples/Puromycin.csv", case["formula"], *options])
    rows = json.loads(capsys.readouterr().out)["coefficients"]
    assert_close([[row["lower"], row["upper"]] for row in rows], case["profile"], 1e-6)
