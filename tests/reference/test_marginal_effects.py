"""Margins of models with a link, against emmeans, marginaleffects, mvtnorm and brute force."""

from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import hatmatrix as hm
from hatmatrix.inference.hypotheses import CoefficientEstimates
from tests.support import assert_close, dataset, reference

CASES = reference("marginal_effects")


@cache
def fit_model(data, formula, **options):
    return (hm.glm if options else hm.ols)(formula, dataset(data), **options)


def fit_case(case):
    return fit_model(case["data"], case["formula"], **case["options"] or {})


def format_case(case):
    return f"{case['data']}-{case['method']}-{'-'.join(map(str, case['arguments'].values()))}"


def simulate_rows(row_count=300, seed=0):
    rng = np.random.default_rng(seed)
    x, z, g = rng.uniform(1, 4, row_count), rng.normal(size=row_count), np.arange(row_count) % 3
    eta = np.sin(2 * x) + 0.5 * z + 0.4 * g - 0.5
    columns = {"x": x, "z": z, "g": np.array(list("abc"))[g], "id": np.arange(row_count) % 10}
    responses = {"y": rng.binomial(1, special.expit(eta)), "count": rng.poisson(np.exp(eta))}
    return pd.DataFrame(columns | responses | {"eta": eta + rng.normal(size=row_count)})


DATA = simulate_rows()


@pytest.mark.parametrize("case", [c for c in CASES if c["method"] != "dunnett"], ids=format_case)
def test_margins_match_r(case):
    table = getattr(fit_case(case), case["method"])(**case["arguments"])
    for column, expected in case["expected"].items():
        assert_close(table[column], np.atleast_1d(expected), 1e-6)


@pytest.mark.parametrize("case", [c for c in CASES if c["method"] == "dunnett"], ids=format_case)
def test_dunnett_p_values_match_the_multivariate_t_distribution(case):
    fit = fit_case(case)
    table = fit.contrasts(**case["arguments"])
    assert_close(table.estimate, case["expected"]["estimate"])
    np.testing.assert_allclose(table.p_value, case["expected"]["p_value"], atol=5e-5)
    # At the level 1 - p, the interval ends at 0.
    row = table.p_value.idxmax()
    limits = fit.contrasts(**case["arguments"], level=1 - table.p_value[row]).loc[row]
    assert min(abs(limits.lower), abs(limits.upper)) < 1e-8 * limits.std_error


@pytest.mark.parametrize(
    ("model", "formula", "options"),
    [
        (hm.glm, "y ~ poly(x, 3) * g + z + x:z", {"family": "binomial"}),
        (hm.glm, "count ~ ns(x, 3) + C(g, sum) * x + offset(log(x))", {"family": "poisson"}),
        (hm.gam, "y ~ s(x) + g + z", {"family": "binomial"}),
        (hm.gam, "count ~ g + s(log(x), by=g, k=5) + s(id, bs='re')", {"family": "poisson"}),
        (hm.gam, "eta ~ te(x, z, k=4) + g", {}),
        (
            hm.nonlinear_regression,
            "eta ~ a * sin(b * x) + c * z",
            {"start": {"a": 1, "b": 2, "c": 1}},
        ),
    ],
)
def test_average_slopes_match_differences_of_predictions(model, formula, options):
    fit = model(formula, DATA, **options)
    above, below = (fit.predict(DATA.assign(x=DATA.x + step)) for step in (1e-5, -1e-5))
    slopes = pd.Series((above - below) / 2e-5)
    assert_close(fit.slopes("x", average=True).estimate, [slopes.mean()], 1e-6)
    if "g" in fit.design.inputs:
        by_group = fit.slopes("x", by="g", average=True)
        assert_close(by_group.estimate, slopes.groupby(DATA.g).mean(), 1e-6)
    # A slope is the limit of a contrast, and so is its standard error.
    for average in (False, True):
        difference = fit.contrasts("x", at={"x": [2 + 1e-5, 2 - 1e-5]}, average=average)
        slope = fit.slopes("x", at={"x": 2}, average=average)
        for column in ("estimate", "std_error"):
            assert_close(slope[column], difference[column] / 2e-5, 1e-6)


def test_means_of_an_additive_model_match_its_intervals(tmp_path):
    fit = hm.gam("y ~ g + s(x, by=g, k=5) + s(z)", DATA, family="binomial")
    expected = fit.intervals(
        {"g": list("abc"), "x": [2] * 3, "z": [DATA.z.mean()] * 3}, "confidence"
    )
    fit.save(tmp_path / "model.json")
    for model in (fit, hm.load(tmp_path / "model.json")):
        means = model.means("g", at={"x": 2}, scale="response")
        assert_close(means["estimate"], expected["fitted"])
        for column in ("std_error", "lower", "upper"):
            assert_close(means[column], expected[column])
    assert list(fit.slopes("x").term) == ["g = a", "g = b", "g = c"]


def test_random_effects_are_zero_on_the_grid_unless_they_are_set():
    fit = hm.gam("eta ~ g + s(id, bs='re')", DATA.assign(eta=DATA.eta + DATA.id))
    intercept = fit.coefficients().iloc[0]
    assert_close(fit.means("g").iloc[0][["estimate", "std_error"]], intercept.iloc[1:3])
    assert_close(
        fit.means("g", at={"id": 7}).estimate, fit.predict({"g": list("abc"), "id": [7] * 3})
    )
    assert list(fit.slopes(average=True).term) == ["g[b]", "g[c]"]


def test_average_effects_cover_every_kind_of_predictor():
    data = DATA.assign(flag=DATA.id % 2, is_large=DATA.id > 6)
    fit = hm.glm("y ~ z + flag + is_large + g + cut(x, c(0, 2, 5))", data, family="binomial")
    table = fit.slopes(average=True)
    assert list(table.contrast) == [
        "dy/dx",
        "1 - 0",
        "TRUE - FALSE",
        "b - a",
        "c - a",
        "(2,5] - (0,2]",
    ]
    changes = [
        ("flag", 1, 0),
        ("is_large", True, False),
        ("g", "b", "a"),
        ("g", "c", "a"),
        ("x", 3, 1),
    ]
    expected = [
        (fit.predict(data.assign(**{name: a})) - fit.predict(data.assign(**{name: b}))).mean()
        for name, a, b in changes
    ]
    assert_close(table.estimate[1:], expected)


def test_averages_count_frequencies_and_do_not_depend_on_chunks():
    counts = np.arange(len(DATA)) % 5 * 200 + 1
    compact = hm.glm("y ~ x * g + z", DATA, family="binomial", frequency=counts)
    expanded = hm.glm("y ~ x * g + z", DATA.loc[DATA.index.repeat(counts)], family="binomial")
    assert expanded.frame.chunk_rows < expanded.n
    expanded = replace(expanded, predictor=compact.predictor)  # only the averaging differs
    tables = [fit.slopes(by="g", average=True) for fit in (compact, expanded)]
    pd.testing.assert_frame_equal(*tables, rtol=1e-9)


def test_tables_have_a_column_for_each_factor():
    fit = hm.ols("eta ~ g * x + term", DATA.assign(term=np.where(DATA.z > 0, "u", "v")))
    means = fit.means("g", by="term", at={"x": 2})
    assert list(means.columns[:5]) == ["term", "g", "term_", "x", "estimate"]
    assert list(means.iloc[4, :4]) == ["b, term = v, x = 2", "b", "v", 2.0]
    contrasts = fit.contrasts("g", control="c", at={"x": [2, 3]})
    assert list(contrasts.iloc[3, :3]) == ["b - c | x = 3", "b - c", 3.0]
    custom = fit.contrasts("g", comparison={"b": 1, "c": -1}, at={"x": 3})
    assert_close(custom.estimate, contrasts.estimate[3:])


def test_each_estimate_can_have_its_own_degrees_of_freedom():
    @dataclass(frozen=True, eq=False)
    class VaryingEstimates(CoefficientEstimates):
        def compute_df(self, functions):
            return 5.0 + np.arange(len(functions))

    fit = hm.ols("eta ~ g + z", DATA)
    predictor = replace(fit.predictor, estimates=VaryingEstimates(**vars(fit.estimates)))
    table = replace(fit, predictor=predictor).contrasts("g")
    assert list(table.df) == [5, 6, 7]
    expected = stats.studentized_range.sf(table.statistic.abs() * 2**0.5, 3, table.df)
    assert_close(table.p_value, expected, 1e-6)


@pytest.mark.parametrize("link", ["logit", "probit"])
def test_calibration_of_a_binomial_fit_gives_fiellers_interval(link):
    fit = hm.glm("y ~ z", DATA, family="binomial", link=link)
    target = special.logit(0.7) if link == "logit" else special.ndtri(0.7)
    coef = fit.coef - [target, 0]
    form = np.outer(coef, coef) - special.ndtri(0.975) ** 2 * fit.covariance()
    limits = np.sort(np.roots([form[1, 1], 2 * form[0, 1], form[0, 0]]))
    assert_close(fit.calibrate(0.7).iloc[0, :3], [-coef[0] / coef[1], *limits])


def test_estimates_that_depend_on_separated_levels_give_a_warning():
    fit = hm.glm("y ~ z + g", DATA.assign(y=DATA.y * (DATA.g != "c")), family="binomial")
    with pytest.warns(hm.HatmatrixWarning, match="1 of the estimates are unreliable"):
        assert list(fit.means("g").std_error.isna()) == [False, False, True]


def test_intervals_of_average_effects_hold_their_level():
    rng, repetitions = np.random.default_rng(1), 400
    x, g = rng.normal(size=400), np.arange(400) % 2
    eta = 0.8 * x + 0.6 * g - 0.5
    truth = [
        0.8 * (special.expit(eta) * special.expit(-eta)).mean(),
        (special.expit(eta + 0.6 * (1 - g)) - special.expit(eta - 0.6 * g)).mean(),
    ]
    covered = np.zeros(2)
    for y in rng.binomial(1, special.expit(eta), (repetitions, 400)):
        table = hm.glm("y ~ x + g", {"x": x, "g": g, "y": y}, family="binomial").slopes(
            average=True
        )
        covered += (table["lower"].to_numpy() < truth) & (truth < table["upper"].to_numpy())
    assert (np.abs(covered / repetitions - 0.95) < 3 * (0.95 * 0.05 / repetitions) ** 0.5).all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda fit: fit.means("g", scale="odds"), "scale='odds'"),
        (lambda fit: fit.means("g", average="yes"), "average must be"),
        (lambda fit: fit.detach_rows().means("g", average=True), "no data"),
        (lambda fit: fit.means("g", at={"x": -1}, average=True), r"log\(x\)"),
        (lambda fit: fit.contrasts("g", "tukey", comparison="control"), "needs comparison"),
        (lambda fit: fit.contrasts("g", control="d"), "control='d'"),
        (lambda fit: fit.contrasts("g", comparison={"u": [1, -1]}), "needs 3 finite weights"),
        (lambda fit: fit.contrasts("g", comparison={"d": 1}), "'d'"),
        (lambda fit: fit.contrasts("g", ratio=True, scale="link"), "log or logit"),
        (lambda fit: fit.slopes("g"), "variable='g'"),
        (lambda fit: fit.estimate_expression("g / 2"), "several columns"),
        (lambda fit: fit.estimate_expression("w / z"), "no coefficient 'w'"),
        (lambda fit: fit.estimate_expression("z +"), "Cannot read"),
        (lambda fit: fit.estimate_expression("eval(z)"), "not a function"),
        (lambda fit: fit.calibrate(50, "z", {"x": 2, "g": "a"}), "probability"),
        (lambda fit: fit.plot("roc", x="z"), "do not apply"),
        (lambda fit: fit.plot(x="z", by="z"), "by='z'"),
    ],
)
def test_invalid_options_are_rejected(call, message):
    with pytest.raises(hm.HatmatrixError, match=message):
        call(hm.glm("y ~ log(x) + z + g", DATA, family="binomial", link="probit"))
