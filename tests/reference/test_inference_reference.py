"""Inference on linear fits against R: car, emmeans, lmtest, sandwich, nlme and quadprog."""

import warnings

import numpy as np
import pytest

import hatmatrix as hm
from hatmatrix.inference.normality import compute_shapiro_wilk
from tests.support import assert_close, dataset, reference

R = reference("inference")
ESTIMATES = ["estimate", "std_error", "statistic", "p_value", "lower", "upper"]
INFLUENCE = ["leverage", "standardized", "studentized", "cooks_distance", "dffits", "covratio"]
PRESTIGE = "prestige ~ type + education + log(income) + women"


def load_table(name):
    data = dataset(name)
    return data.assign(w=1.0 + (data.index + 1) % 4, group=(data.index + 1) % 7)


def fit_case(case, model=hm.ols, **options):
    weights = "w" if case["weighted"] else None
    return model(case["formula"], load_table(case["data"]), weights=weights, **options)


def parametrize_cases(name):
    return pytest.mark.parametrize("case", R[name], ids=lambda case: case["formula"])


def assert_columns(frame, names, expected, tolerance=1e-8):
    for name, column in zip(names, np.array(expected, dtype=float).T, strict=True):
        assert_close(frame[name], column, tolerance)


@parametrize_cases("anova")
def test_anova(case):
    fit, names = fit_case(case), ["df", "sum_sq", "statistic", "p_value"]
    first, second = fit.anova(1), fit.anova()
    assert_columns(first[first.df > 0], names, case["type1"])
    assert_columns(second[second.df > 0], names, [row for row in case["type2"] if row[0]])
    if "type3" in case:
        robust = fit_case(case, covariance="HC1")
        assert_columns(fit.anova(3), names, case["type3"])
        assert_close(robust.anova(2).statistic[:-1], case["robust2"])
        assert_close(robust.anova(3).statistic[:-1], case["robust3"])


@parametrize_cases("diagnostics")
def test_influence(case):
    fit = fit_case(case)
    assert_columns(fit.observations()[:8], INFLUENCE, case["influence"])
    assert_close(fit.dfbetas()[:8, ~np.isnan(fit.coef)], case["dfbetas"])
    assert_close(fit.press(), case["press"])


@parametrize_cases("diagnostics")
def test_checks(case):
    assert_columns(fit_case(case).checks(), ["statistic", "p_value"], case["checks"])


@parametrize_cases("diagnostics")
def test_robust_errors(case):
    options_by_name = {
        "cluster": {"cluster": "group"},
        **{f"cluster{k}": {"cluster": "group", "covariance": f"HC{k}"} for k in (0, 2, 3)},
        "lags3": {"covariance": "HAC", "lags": 3},
    }
    for name, expected in case["errors"].items():
        fit = fit_case(case, **options_by_name.get(name, {"covariance": name}))
        assert_close(fit.coefficients().std_error.dropna(), expected)


def test_shapiro_wilk_in_each_sample_size_range():
    depth = dataset("quakes").depth.to_numpy(float)
    for count, *expected in R["shapiro"]:
        np.testing.assert_allclose(compute_shapiro_wilk(depth[:count]), expected, rtol=1e-8)


def test_hypotheses_nested_fits_inflation_and_equal_slopes():
    data = load_table("Prestige").dropna()
    for covariance, expected in zip(("classical", "HC3"), R["hypothesis"], strict=True):
        fit = hm.ols(PRESTIGE, data, weights="w", covariance=covariance)
        test = fit.test("type[prof] = 2 * type[wc], education + women = 3")
        assert_close([test["statistic"], test["p_value"]], expected)
    formulas = "prestige ~ type", "prestige ~ type + education", PRESTIGE
    fits = [hm.ols(formula, data, weights="w") for formula in formulas]
    names = ["df_residual", "rss", "df", "sum_sq", "statistic", "p_value"]
    assert_columns(hm.anova(*fits), names, R["nested"])
    assert_columns(fits[-1].collinearity().vif, ["vif", "df"], R["vif"])
    assert_close(fits[-1].equal_slopes().iloc[0, 1:], R["slopes_differ"])


def test_inequalities():
    text = "education + log(income) = 15, type[wc] >= 0, type[prof] <= 5, women >= -1"
    fit = hm.ols(PRESTIGE, load_table("Prestige"), weights="w", constraints=text)
    assert_close(fit.coef, R["bounded"])


@parametrize_cases("means")
def test_means_and_contrasts(case):
    fit = fit_case(case)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*empty cell")
        assert_columns(fit.means(case["factor"]), ESTIMATES, case["means"])
        for adjust in ("holm", "bonferroni"):
            assert_columns(fit.contrasts(case["factor"], adjust), ESTIMATES, case[adjust])
        assert_tukey(fit.contrasts(case["factor"]), case["tukey"])


def assert_tukey(frame, expected):
    """R's ptukey is accurate to about 8 decimals, and its qtukey to 4."""
    expected = np.array(expected, dtype=float)
    assert_columns(frame, ESTIMATES[:3], expected[:, :3])
    np.testing.assert_allclose(frame.p_value, expected[:, 3], atol=1e-8, rtol=0)
    assert_close(frame.upper - frame.lower, expected[:, 5] - expected[:, 4], 1e-4)


def test_slopes_and_contrasts_at_chosen_values():
    fit = hm.ols(
        "prestige ~ education * income + type * education", load_table("Prestige"), weights="w"
    )
    expected = R["slopes"]
    assert_columns(
        fit.slopes("education", {"income": [2000, 9000]}), ESTIMATES, expected["numeric"]
    )
    assert_columns(fit.slopes("education"), ESTIMATES, expected["factor"])
    assert_tukey(fit.contrasts("type", at={"education": [8, 14]}), expected["by"])


def assert_gls(fit, expected, tolerance=1e-4):
    assert_columns(
        fit.coefficients(), ESTIMATES[:2], np.c_[expected["coef"], expected["errors"]], tolerance
    )
    if not hasattr(fit.errors, "common_variance"):
        criteria = [fit.statistics()[name] for name in ("log_likelihood", "aic", "bic")]
        assert_close(criteria, expected["criteria"], 1e-7)


@pytest.mark.parametrize(("weights", "expected"), list(zip((None, "w"), R["ar1"], strict=True)))
def test_ar1(weights, expected):
    fit = hm.gls("level ~ year", load_table("LakeHuron"), correlation="ar1", weights=weights)
    assert_gls(fit, expected)
    assert_close([fit.rho, fit.statistics()["sigma"]], [expected["rho"], expected["sigma"]], 1e-4)


def test_variance_models():
    fit, expected = hm.gls("dist ~ speed", load_table("cars"), variance="~ speed"), R["variance"]
    assert_gls(fit, expected)
    assert_close(fit.variance_coef["speed"], expected["slope"], 1e-4)
    row = fit.intervals({"speed": [24]}).iloc[0]
    noise = expected["sigma"] ** 2 * np.exp(24 * expected["slope"])
    assert_close(row.upper - row.fitted, 2.010634758 * np.sqrt(row.std_error**2 + noise), 1e-4)
    grouped = hm.gls("len ~ supp + dose", load_table("ToothGrowth"), variance="~ factor(dose)")
    assert_gls(grouped, R["variance_by_group"])


def test_known_covariance():
    data, expected = load_table("ToothGrowth"), R["known"]
    sd, rows = np.sqrt(data.dose.to_numpy()), np.arange(len(data))
    sigma = 0.4 ** np.abs(rows[:, None] - rows) * np.outer(sd, sd)
    fit = hm.gls("len ~ supp * dose", data, sigma=sigma)
    assert_gls(fit, expected, 1e-8)
    assert_close(fit.anova(1).statistic[:-1], expected["f"])
    for name in ("sigma", "log_likelihood"):
        assert_close(fit.statistics()[name], expected[name])


@parametrize_cases("boxcox")
def test_boxcox(case):
    fit = fit_case(case, hm.boxcox)
    np.testing.assert_allclose(
        [fit.power, *fit.power_interval], [case["power"], *case["interval"]], atol=1e-6
    )
    assert_close(fit.statistics()["log_likelihood"], case["log_likelihood"])
    assert_close(fit.profile().log_likelihood.max(), case["log_likelihood"])
    assert_close(fit.coef, case["coef"], 1e-4)
