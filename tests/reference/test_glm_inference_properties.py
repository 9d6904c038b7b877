"""Inference on GLMs against refits, and its error rates in seeded simulations."""

import numpy as np
import pandas as pd
import pytest
from scipy import optimize, special

import hatmatrix as hm


def simulate_data(family, seed=0, row_count=120, slope=0.6):
    rng = np.random.default_rng(seed)
    x, z = rng.normal(size=(2, row_count))
    mean = 2 * np.exp(slope * x)
    responses = {
        "binomial": rng.binomial(1, special.expit(slope * x)),
        "poisson": rng.poisson(mean),
        "gamma": mean * rng.gamma(3, 1 / 3, row_count),
    }
    return {"x": x, "z": z, "g": rng.choice(list("abc"), row_count), "y": responses[family]}


def compute_deviance(formula, data, **options):
    return hm.glm(formula, data, **options).statistics()["deviance"]


def test_separated_fit_has_likelihood_ratio_tests_and_one_sided_limits():
    data = pd.DataFrame(simulate_data("binomial"))
    data.loc[data.g == "c", "y"] = 1
    fit = hm.glm("y ~ x + g", data, family="binomial")
    minimum = fit.statistics()["deviance"]
    expected = [compute_deviance(f"y ~ {t}", data, family="binomial") - minimum for t in "gx"]
    np.testing.assert_allclose(fit.anova().statistic[:2], expected, rtol=1e-6)
    assert fit.test("g = 0")["statistic"] == pytest.approx(expected[1])
    lower, upper = fit.coefficients(interval="profile")[["lower", "upper"]].iloc[-1]
    data["fixed"] = lower * (data.g == "c")
    at_limit = compute_deviance("y ~ x + I(g == 'b') + offset(fixed)", data, family="binomial")
    assert (at_limit - minimum, upper) == (pytest.approx(special.chdtri(1, 0.05)), np.inf)


def test_firth_test_is_a_penalized_likelihood_ratio():
    x, y = np.arange(10.0) - 4, np.arange(10) > 4
    matrix = np.column_stack([np.ones(10), x])

    def compute_objective(coefficients):
        p = special.expit(matrix @ coefficients)
        information = matrix.T * (p * (1 - p)) @ matrix
        return -2 * np.log(np.where(y, p, 1 - p)).sum() - np.linalg.slogdet(information)[1]

    fit = hm.glm("y ~ x", {"x": x, "y": y}, family="binomial", firth=True)

    def compute_increase(slope):
        best = optimize.minimize_scalar(lambda a: compute_objective([a, slope]), (-1, 0))
        return best.fun - compute_objective(fit.coef)

    assert fit.anova()["statistic"][0] == pytest.approx(compute_increase(0.0))
    lower = fit.coefficients(interval="profile")["lower"][1]
    assert compute_increase(lower) == pytest.approx(special.chdtri(1, 0.05))


def test_gaussian_family_matches_ols_with_aliased_and_offset_columns():
    data = pd.DataFrame(simulate_data("gamma")).eval("w = 1e6 + z").eval("v = 2 * x")
    linear, generalized = (fit("y ~ x + v + w * g", data) for fit in (hm.ols, hm.glm))
    for test_type in (1, 2):
        actual, expected = generalized.anova(test_type), linear.anova(test_type)
        np.testing.assert_allclose(actual[["df", "p_value"]], expected[["df", "p_value"]], 1e-6)
    limits = generalized.coefficients(interval="profile")[["lower", "upper"]]
    np.testing.assert_allclose(limits, linear.coefficients()[["lower", "upper"]], rtol=1e-6)


def test_nested_fits_are_validated():
    data = pd.DataFrame(simulate_data("poisson"))
    small = hm.glm("y ~ z", data, family="poisson")
    for other, message in [
        (hm.glm("y ~ x + g", data, family="poisson"), "not a special case"),
        (hm.glm("y ~ x + z", data[1:], family="poisson"), "120 and 119"),
        (hm.glm("y ~ x + z", data, family="poisson", link="sqrt"), "same family, link"),
        (hm.ols("y ~ x + z", data), "other glm fits"),
    ]:
        with pytest.raises(hm.HatmatrixError, match=message):
            hm.anova(small, other)
    assert hm.anova(small, hm.glm("y ~ poly(z, 2)", data, family="poisson")).df[1] == 1
    larger = hm.glm("y ~ z", data, family="negative_binomial")
    ratio = larger.statistics()["log_likelihood"] - small.statistics()["log_likelihood"]
    assert hm.anova(small, larger).p_value[1] == pytest.approx(special.chdtrc(1, 2 * ratio) / 2)
    with pytest.raises(hm.HatmatrixError, match="robust covariance"):
        hm.glm("y ~ z", data, family="poisson", cluster="g").coefficients(interval="profile")


def test_files_and_frequencies_give_the_same_inference(tmp_path):
    data = pd.DataFrame(simulate_data("poisson")).assign(copies=np.arange(120) % 3 + 1)
    data.loc[data.index.repeat(data.copies)].to_csv(tmp_path / "repeated.csv", index=False)
    expected = hm.glm("y ~ x * g", tmp_path / "repeated.csv", family="poisson")
    actual = hm.glm("y ~ x * g", data, family="poisson", frequency="copies")
    np.testing.assert_allclose(actual.anova(3).statistic, expected.anova(3)["statistic"])
    np.testing.assert_allclose(actual.checks().p_value, expected.checks()["p_value"], rtol=1e-6)


@pytest.mark.parametrize("family", ["binomial", "poisson", "gamma"])
def test_tests_and_intervals_hold_their_level(family):
    link, p_values, noncoverage, note_count = None if family == "binomial" else "log", [], [], 0
    for seed in range(100):
        fit = hm.glm("y ~ x + z + g", simulate_data(family, seed), family=family, link=link)
        p_values += fit.anova()["p_value"][1:3].to_list()
        if seed < 20:
            limits = fit.coefficients(0.8, interval="profile")[1:]
            expected = np.array([0.6, 0, 0, 0])
            noncoverage += [
                *(np.array(limits["lower"]) > expected) | (np.array(limits["upper"]) < expected)
            ]
        note_count += seed < 50 and bool(fit.notes)
    # The bounds are three binomial standard errors from the nominal rates.
    assert 0.035 <= np.mean(np.array(p_values) < 0.1) <= 0.165
    assert 0.06 <= np.mean(noncoverage) <= 0.34
    assert note_count <= 4


def test_stepwise_adjustment_controls_false_discoveries():
    rng, counts = np.random.default_rng(1), np.zeros(2)
    for _ in range(40):
        X, y = rng.normal(size=(70, 6)), rng.binomial(1, 0.5, 70)
        fit = hm.stepwise(X, y, family="binomial", direction="backward")
        is_significant = (fit.coefficients()["p_value"][1:] < 0.05).any()
        counts += is_significant, fit.statistics()["overall_p_value"] < 0.05
    assert counts.max() <= 5  # 2 are expected at the 5% level


@pytest.mark.parametrize(
    ("formula", "family", "expected"),
    [
        ("curved ~ x", "poisson", "not linear on the scale of the link"),
        ("interacting ~ x + g", "poisson", "interaction x:g"),
        ("inflated ~ x", "negative_binomial", "as many zeros"),
        ("heteroscedastic ~ x", "gamma", "dispersion is not constant"),
        ("y ~ x + similar", "poisson", "Collinearity"),
    ],
)
def test_notes_identify_the_fault(formula, family, expected):
    rng, data = np.random.default_rng(2), simulate_data("poisson", row_count=600)
    x, shape = data["x"], np.exp(2 + data["x"])
    data |= {
        "curved": rng.poisson(np.exp(2 - x**2 / 2)),
        "interacting": rng.poisson(np.exp(1 + x * (data["g"] == "a") / 2)),
        "inflated": rng.poisson(6, 600) * (rng.random(600) > 0.2),
        "heteroscedastic": rng.gamma(shape, 1 / shape),
        "similar": x + data["z"] / 20,
    }
    notes = " ".join(hm.glm(formula, data, family=family, link="log").notes)
    assert expected in notes
    assert "boxcox" not in notes


@pytest.mark.parametrize("family", ["binomial", "poisson"])
def test_ols_on_a_discrete_response_points_to_glm(family):
    fit = hm.ols("y ~ x", simulate_data(family, row_count=400))
    assert f'glm(family="{family}")' in " ".join(fit.notes)
    assert "boxcox" not in " ".join([*fit.notes, *fit.checks()["advice"]])
