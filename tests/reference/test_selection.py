import itertools

import numpy as np
import pandas as pd
import pytest

import hatmatrix as hm
from tests.support import D, assert_close, dataset, reference

REFERENCE = reference("selection")
HALD = dataset("cement")


def format_case_id(case):
    return " ".join([case["data"], *case.get("options", {}).values()])


def get_term_variables(term):
    return frozenset(term.split(":"))


def compute_rss(x, y):
    x = np.column_stack([np.ones(len(y)), x])
    coef, _, rank, _ = np.linalg.lstsq(x, y)
    return ((y - x @ coef) ** 2).sum(), rank - 1


@pytest.mark.parametrize("case", REFERENCE["steps"], ids=format_case_id)
def test_stepwise_moves_match_r(case):
    data = dataset(case["data"])
    fit = hm.stepwise(case["formula"], data, weights=case["weights"], **case["options"])
    steps = fit.steps()
    moves = [
        (a == "add", get_term_variables(t)) for a, t in zip(steps.action, steps.term, strict=True)
    ]
    assert moves[1:] == [(move[0] == "+", get_term_variables(move[2:])) for move in case["moves"]]
    assert set(map(get_term_variables, fit.terms)) == set(map(get_term_variables, case["terms"]))
    assert_close(steps.rss, case["rss"])
    assert_close(fit.predict()[:6], case["fitted"])
    for name in ("aic", "bic"):
        assert_close([fit.statistics()[name], steps[name].iloc[-1]], [case[name]] * 2)


def test_f_tests_follow_the_textbook_on_hald():
    fit = hm.stepwise("y ~ .", HALD, criterion="f", start="empty", p_enter=0.1, p_remove=0.1)
    assert list(fit.steps().term[1:]) == ["x4", "x1", "x2", "x4"]
    assert_close(fit.steps().statistic[1:], [22.7985, 108.2239, 5.0259, 1.8633], 1e-4)
    assert fit.terms == hm.stepwise("y ~ .", HALD, criterion="f").terms == ["x1", "x2"]


def test_rows_are_fixed_once_but_prediction_needs_only_the_kept_terms():
    data = HALD.assign(x3=HALD.x3.mask(HALD.index == 2))
    fit = hm.stepwise("y ~ x1 + x2 + x3", data, criterion="bic", adjust_for_selection=False)
    expected_fit = hm.ols("y ~ " + " + ".join(fit.terms), data.dropna())
    assert "x3" not in fit.terms
    assert (fit.n, fit.n_dropped, len(fit.observations())) == (12, 1, 12)
    assert_close(fit.intervals(HALD[fit.terms]), expected_fit.intervals(HALD))


@pytest.mark.parametrize("model", [hm.stepwise, hm.best_subsets])
class TestBothSearches:
    def test_selection_is_invariant_to_scale_and_shift(self, model):
        transformed = HALD.assign(x1=HALD.x1 + 1.7e9, x2=HALD.x2 * 1e12, y=HALD.y + 1000)
        assert model("y ~ .", transformed).terms == model("y ~ .", HALD).terms

    def test_duplicate_and_constant_columns_are_dropped(self, model):
        fit = model("y ~ .", HALD.assign(again=1.8 * HALD.x1 + 32, same=7.0))
        assert np.isfinite(fit.coef).all()
        assert_close(fit.predict(), model("y ~ .", HALD).predict())

    def test_an_exact_fit_selects_the_minimal_subset(self, model):
        assert model("y ~ .", HALD.assign(y=HALD.x1 - 0.3 * HALD.x3)).terms == ["x1", "x3"]
        assert model("y ~ .", HALD.assign(y=0.1)).terms == []

    def test_zero_weights_exclude_rows(self, model):
        weights = np.arange(13.0) % 5
        fit = model("y ~ .", HALD, weights=weights)
        expected_fit = model("y ~ .", HALD[weights > 0], weights=weights[weights > 0])
        assert_close(fit.coef, expected_fit.coef)

    @pytest.mark.parametrize("right_side", ["0 + Eth + Age + Sex", "Eth:Age + Eth:Sex + Age * Lrn"])
    def test_the_result_is_the_fit_of_its_own_formula(self, model, right_side):
        fit = model(f"Days ~ {right_side}", dataset("quine"))
        assert_close(fit.predict(), hm.ols(fit.formula, dataset("quine")).predict())

    def test_more_columns_than_rows_are_refused(self, model):
        with pytest.raises(hm.HatmatrixError, match="ridge or lasso"):
            model("y ~ .", HALD[:4])


def test_forward_selection_works_on_wide_data():
    random = np.random.default_rng(0)
    x = random.normal(size=(40, 90))
    y = 5 * x[:, 3] - 4 * x[:, 70] + random.normal(size=40)
    fit = hm.stepwise(x, y, direction="forward", criterion="f", p_enter=1e-4)
    assert fit.terms == ["x4", "x71"]
    assert "by chance" not in " ".join(fit.notes)
    assert "by chance" in hm.stepwise(x, y, direction="forward").notes[0]


@pytest.mark.parametrize("case", REFERENCE["subsets"], ids=format_case_id)
def test_best_subsets_agree_with_leaps(case):
    fit = hm.best_subsets(case["formula"], dataset(case["data"]))
    table = fit.subsets()
    assert list(table.terms) == case["terms"]
    assert list(table["size"]) == list(range(1, len(table) + 1))
    for name in ("rss", "cp", "adj_r_squared"):
        assert_close(table[name], case[name])
    assert_close(np.diff(table.bic), np.diff(case["bic"]), 1e-6)
    assert fit.terms == case["terms"][np.argmin(case["bic"])]
    assert_close(fit.statistics()["bic"], table.bic.min())


@pytest.mark.parametrize("seed", range(6))
def test_best_subsets_equal_brute_force_with_factors_and_dependencies(seed):
    random = np.random.default_rng(seed)
    numbers = random.normal(size=(40, 6)) + seed * random.normal(size=(40, 1))
    data = pd.DataFrame(numbers, columns=list("abcdef"))
    if seed % 2:
        data["f"] = data.a + data.b
    data = data.assign(g=random.choice(list("pqr"), 40), h=random.choice(list("pqrs"), 40))
    y = (data.f + (data.h == "q") + random.normal(size=40)).to_numpy()
    blocks = [pd.get_dummies(data[[name]], drop_first=True).to_numpy(float) for name in data]
    best = {}
    for count in range(1, 9):
        for subset in itertools.combinations(blocks, count):
            rss, size = compute_rss(np.hstack(subset), y)
            best[size] = min(best.get(size, np.inf), rss)
    expected = {k: v for k, v in sorted(best.items()) if all(v <= best[s] for s in best if s < k)}
    table = hm.best_subsets(data, y).subsets()
    assert list(table["size"]) == list(expected)
    assert_close(table.rss, list(expected.values()))
    assert_close(hm.best_subsets(data, y, max_size=3).subsets().rss, table.rss[:3])


def test_the_intercept_only_model_can_be_selected():
    x = np.random.default_rng(1).normal(size=(500, 4))
    assert hm.best_subsets(x[:, :3], x[:, 3]).terms == []


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: hm.best_subsets(np.eye(100, 51), np.ones(100)), "1 to 50 terms"),
        (lambda: hm.best_subsets("y ~ x", D, criterion="bick"), "Did you mean 'bic'"),
        (lambda: hm.stepwise("y ~ x", D, direction="foward"), "Did you mean 'forward'"),
        (lambda: hm.stepwise("y ~ x", D, direction="backward", start="empty"), "No step"),
        (lambda: hm.stepwise("y ~ x", D, p_enter=0.2), "above p_remove"),
    ],
)
def test_invalid_arguments_raise_descriptive_errors(call, message):
    with pytest.raises(hm.HatmatrixError, match=message):
        call()


def test_exact_steps_have_no_criterion():
    x = np.random.default_rng(0).normal(size=(30, 4))
    fit = hm.stepwise(x, 0.3 * x[:, 0] + 0.1)
    assert fit.terms == ["x1"]
    assert fit.steps()["aic"].is_nan().all()
