"""Smooth options, random effects and weighted likelihoods, against mgcv::gam and glm."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import hatmatrix as hm
from tests.support import assert_close, dataset, reference

EXPECTED = reference("gam_options")
ROWS = EXPECTED["rows"]
CHICKS = dataset("ChickWeight").assign(
    Diet=lambda d: d.Diet.astype("category"), o=lambda d: d.Diet.cat.as_ordered()
)
COUNTS = pd.DataFrame(
    {"x": range(4), "count": [1, 3, 4, 9], "exposure": [10, 20, 15, 30], "w": [1, 2, 3, 1]}
)
SLOPES = "Time + s(Chick, bs='re') + s(Time, Chick, bs='re')"
CHICK_MODELS = [
    ("ordered", "Diet + s(Time, k=6) + s(Time, k=6, by=o)", "gaussian"),
    ("ordered_only", "Time + s(Time, k=6, m=1, by=o)", "poisson"),
    ("slopes", SLOPES, "gaussian"),
    ("slopes", "Time + s(Chick, bs='re', k=50) + s(Chick, Time, bs='re')", "gaussian"),
    ("slopes", "Time + s(Chick, bs='re') + s(Chick, by=Time, bs='re')", "gaussian"),
    ("slopes_only", "Time + s(Time, Chick, bs='re')", "gaussian"),
    ("slopes_only", "Time + s(Chick, Time, bs='re')", "gaussian"),
    ("curve_and_intercepts", "s(Time, k=6) + s(Chick, bs='re')", "poisson"),
]


@pytest.mark.parametrize(("name", "terms", "family"), CHICK_MODELS)
def test_ordered_by_integer_ids_and_exclude_match_mgcv(name, terms, family, tmp_path):
    expected, fit = EXPECTED[name], hm.gam(f"weight ~ {terms}", CHICKS, family=family)
    assert_close(fit.predict()[ROWS], expected["fitted"], 1e-3)
    assert_close(fit.smooths()["edf"], expected["edf"], 5e-3)
    assert_close(fit.coef, expected["coef"], 1e-3)
    labels = fit.smooths()["term"].tolist()
    fit.save(tmp_path / "fit.json")
    loaded = hm.load(tmp_path / "fit.json")
    for key, exclude in {"first": labels[0], "last": labels[-1:], "all": labels}.items():
        assert_close(fit.predict(exclude=exclude)[ROWS], expected[f"without_{key}"], 2e-3)
        assert_close(
            loaded.predict(CHICKS.iloc[ROWS], exclude=exclude), expected[f"without_{key}"], 2e-3
        )


def test_id_of_a_random_effect_is_a_factor_in_by():
    data, formula = (
        CHICKS.astype({"Diet": int}),
        "weight ~ s(Time, k=4, by=Diet) + s(Diet, bs='re')",
    )
    assert_close(hm.gam(formula, data).predict(), hm.gam(formula, CHICKS).predict())


def test_excluded_variables_are_not_required():
    fit = hm.gam(f"weight ~ {SLOPES}", CHICKS)
    predicted = fit.predict({"Time": [0, 10]}, exclude=["s(Chick)", "s(Time, Chick)"])
    assert_close(predicted, np.dot([[1, 0], [1, 10]], EXPECTED["slopes"]["coef"]), 1e-4)
    with pytest.raises(hm.HatmatrixError, match=r"Did you mean 's\(Chick\)'"):
        fit.predict(exclude=["s(chick)"])


@pytest.mark.parametrize("unseen", [999, "new"])
def test_unseen_level_gets_the_population_prediction(unseen):
    fit = hm.gam(f"weight ~ {SLOPES}", CHICKS)
    new = {"Time": [0, 10, 10], "Chick": [CHICKS.Chick[0], unseen, None]}
    with pytest.warns(hm.HatmatrixWarning, match=r"1 of the 3 rows .* s\(Chick\)"):
        predicted = fit.predict(new)
    population = np.dot([1, 10], EXPECTED["slopes"]["coef"])
    assert_close(predicted, [EXPECTED["slopes"]["fitted"][0], population, None], 1e-3)
    assert fit.intervals(new)["extrapolated"].tolist() == [False, True, False]


def test_prediction_interval_of_an_unseen_level_includes_its_variance():
    fit, expected = hm.gam("weight ~ Time + s(Chick, bs='re')", CHICKS), EXPECTED["population"]
    interval = fit.intervals({"Time": [10], "Chick": [999]}).iloc[0]
    std_dev = np.linalg.norm([expected["std_error"], *expected["std_devs"]])
    upper = expected["fitted"] + stats.t.ppf(0.975, fit.n - fit.edf) * std_dev
    assert_close(
        interval[["fitted", "std_error", "upper"]],
        [expected["fitted"], expected["std_error"], upper],
        1e-4,
    )


@pytest.mark.parametrize("case", EXPECTED["penalty_order"], ids=lambda case: f"m={case['m']}")
def test_penalty_order_matches_mgcv(case):
    fit = hm.gam(f"dist ~ s(speed, m={case['m']})", dataset("cars"))
    assert_close(fit.predict({"speed": [5, 15, 25, 40]}), case["fitted"], 1e-3)


@pytest.mark.parametrize(
    ("terms", "options", "message"),
    [
        ("s(Time, bs='cr', m=1)", {}, "m must be 2"),
        ("s(Time, bs='cc', m=3)", {}, "m must be 2"),
        ("te(Time, Chick, bs='cr', m=1)", {}, "m must be 2"),
        ("s(Time %% 3, m=3)", {}, "at least 4 distinct values"),
        ("s(Chick, bs='re', m=1)", {}, "m does not apply"),
        ("s(Chick, bs='re', k=10)", {}, "50 levels, so k cannot be 10"),
        ("s(Time, k=5, k=6)", {}, "given twice"),
        ("s(Time, bs='')", {}, "bs="),
        ("s(Time, fx=TRUE, sp=1)", {}, "sp cannot be combined"),
        ("s(Time, Chick, bs='re')", {}, r"ambiguous.*factor\(Chick\)"),
        ("s(Time) + s(Time, Chick)", {"knots": {"Time": [0, 9, 21]}}, "thin plate"),
        ("s(Time)", {"intercept": "no"}, "intercept must be True or False"),
    ],
)
def test_option_that_cannot_be_applied_is_rejected(terms, options, message):
    with pytest.raises(hm.HatmatrixError, match=message):
        hm.gam(f"weight ~ {terms}", CHICKS, **options)


def test_shrinkage_basis_of_two_distinct_values_is_penalized():
    data = {"x": [0, 1] * 10, "y": np.repeat(np.arange(10.0), 2)}
    assert hm.gam("y ~ s(x, bs='cs')", data).smooths()["edf"][0] < 0.01


def assert_matches_glm(fit, expected, intercept_shift=0.0):
    assert fit.converged and not fit.notes
    assert_close(fit.coef + np.array([intercept_shift, 0]), expected["coef"], 1e-6)
    assert_close(fit.coefficients()["std_error"], expected["std_error"], 1e-5)
    assert_close(fit.statistics()["aic"], expected["aic"], 1e-6)


@pytest.mark.parametrize("unit", [1e-3 * np.pi, 1, 1e10, 1e25])
def test_poisson_rates_equal_the_count_model(unit):
    data = COUNTS.assign(t=unit * COUNTS.exposure, equal=7.0 * unit)
    fit = hm.gam("I(count / t) ~ x", data, family="poisson", weights="t")
    assert_matches_glm(fit, EXPECTED["exposures"], np.log(unit))
    fit = hm.gam("I(count / equal) ~ x", data, family="poisson", weights="equal")
    assert_matches_glm(fit, EXPECTED["equal_exposures"], np.log(7 * unit))


def test_poisson_rates_equal_the_count_model_with_a_smooth():
    random = np.random.default_rng(0)
    x, exposure = random.random(300), 1e12 * random.lognormal(size=300)
    data = {"x": x, "t": exposure, "n": random.poisson(1e-12 * exposure * np.exp(np.sin(6 * x)))}
    rates = hm.gam("I(n / t) ~ s(x)", data, family="poisson", weights="t")
    counts = hm.gam("n ~ s(x) + offset(log(t))", data, family="poisson")
    assert_close(rates.predict() * exposure, counts.predict(), 1e-5)
    for key in ("aic", "deviance", "null_deviance", "edf"):
        assert_close(rates.statistics()[key], counts.statistics()[key], 1e-5)


@pytest.mark.parametrize("unit", [1e-30, 1e-10, 1e10, 1e30])
def test_poisson_convergence_is_independent_of_units(unit):
    fit = hm.gam("y ~ x", COUNTS.assign(y=unit * COUNTS["count"]), family="poisson")
    assert fit.converged
    assert_close(fit.coef[1], EXPECTED["equal_exposures"]["coef"][1], 1e-7)
    separated = {"g": list("aabb"), "y": unit * np.array([0, 0, 2, 3])}
    assert hm.gam("y ~ g", separated, family="poisson").fit_summary.separating_terms == ("g",)


@pytest.mark.parametrize(
    ("name", "formula", "options"),
    [
        ("frequencies", "count ~ x", {"family": "poisson", "weights": "w"}),
        ("weighted_trials", "cbind(count, 10 - count) ~ x", {"family": "binomial", "weights": "w"}),
        ("many_trials", "cbind(count, 1e10 - count) ~ x", {"family": "binomial"}),
    ],
)
def test_weighted_likelihood_matches_glm(name, formula, options):
    assert_matches_glm(hm.gam(formula, COUNTS, **options), EXPECTED[name])
