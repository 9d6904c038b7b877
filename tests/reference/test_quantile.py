"""Quantile regression against quantreg, and against the optimality conditions."""

import json
import pickle

import numpy as np
import pandas as pd
import pytest
from scipy.optimize import linprog

import hatmatrix as hm
from hatmatrix.cli import main
from hatmatrix.models.quantile import estimation
from hatmatrix.runtime import memory_limit
from tests.support import ROOT, assert_close, dataset, reference

EXPECTED = reference("quantile")
BOSTON = "medv ~ lstat + rm + crim + ptratio"
QUARTILES = [0.25, 0.5, 0.75]


def fit_boston(quantile, formula=BOSTON):
    return hm.quantile_regression(formula, dataset("Boston"), quantile=quantile)


@pytest.mark.parametrize("case", EXPECTED["fits"], ids=lambda case: case["data"])
def test_fit_matches_rq(case):
    options = {"quantile": case["quantile"], "weights": case["weights"]}
    fit = hm.quantile_regression(case["formula"], dataset(case["data"]), **options)
    table, expected = fit.coefficients(), np.array(case["table"])
    assert_close(fit.coef, expected[:, 0], 1e-9)
    assert_close(fit.statistics()["check_loss"], case["loss"], 1e-9)
    # rq subtracts 1.5e-8 from the denominator of each density.
    assert_close(table["std_error"], expected[:, 1], 1e-5)
    assert_close(table["p_value"], expected[:, 3], 1e-4)


def test_tests_and_intervals_match_rq():
    columns = ["df", "statistic", "p_value"]
    assert_close(fit_boston(QUARTILES).equal_slopes()[columns], EXPECTED["equal_slopes"], 1e-5)
    nested = hm.anova(fit_boston(0.75, "medv ~ lstat + rm"), fit := fit_boston(0.75))
    assert_close(nested[columns].iloc[1], EXPECTED["nested"], 1e-4)
    intervals = fit.intervals(dataset("Boston")[:3])
    assert_close(intervals[["fitted", "lower", "upper"]], EXPECTED["limits"], 1e-6)


def assert_optimal(matrix, residuals, quantile, weights):
    """The rows of zero residual must have multipliers in [quantile - 1, quantile] that cancel the
    gradient of the other rows."""
    is_zero = np.abs(residuals) < 1e-9
    gradient = (weights * (quantile - (residuals < 0)))[~is_zero] @ matrix[~is_zero]
    rows, groups = np.unique(matrix[is_zero], axis=0, return_inverse=True)
    bounds = np.outer(np.bincount(groups, weights[is_zero]), [quantile - 1, quantile])
    assert linprog(np.zeros(len(rows)), A_eq=rows.T, b_eq=-gradient, bounds=bounds).status == 0


@pytest.mark.parametrize("row_count", [30, 400, 12_000])
@pytest.mark.parametrize("kind", ["heavy tails", "discrete", "rare levels", "weighted"])
def test_solution_is_optimal(kind, row_count):
    random = np.random.default_rng(row_count)
    X, weights = np.exp(random.normal(size=(row_count, 3))), np.ones(row_count)
    y = X.sum(axis=1) + X[:, 0] * random.standard_t(2, row_count)
    if kind == "discrete":
        X = random.integers(0, 3, X.shape).astype(float)
        y = random.poisson(1 + X[:, 0]).astype(float)
    elif kind == "rare levels":
        levels = random.geometric(0.5, row_count)
        X, y = (levels[:, None] == np.unique(levels)[1:]) * 1.0, y.round(1)
    elif kind == "weighted":
        weights = 1e6 * np.exp(2 * random.normal(size=row_count))
    quantiles, matrix = [0.02, 0.5, 0.8], np.column_stack([np.ones(row_count), X])
    fit = hm.quantile_regression(X, y, quantile=quantiles, weights=weights)
    for quantile, coef in zip(quantiles, fit.coef.T, strict=True):
        assert_optimal(matrix, y - matrix @ coef, quantile, weights / weights.mean())


def test_size_of_an_outlier_changes_nothing():
    data = dataset("Boston")
    fits = [
        hm.quantile_regression(BOSTON, data.assign(medv=data["medv"].mask(data.index == 7, value)))
        for value in (1e3, 1e12)
    ]
    columns = ["estimate", "std_error"]
    assert_close(fits[1].coefficients()[columns], fits[0].coefficients()[columns])


def test_list_stacks_the_results_of_each_quantile(tmp_path):
    formula, new = "medv ~ lstat + factor(chas)", dataset("Boston")[5:8]
    fit, single = fit_boston([0.9, 0.5], formula), fit_boston(0.9, formula)
    fit.save(tmp_path / "model.json")
    for each in (fit, hm.load(tmp_path / "model.json"), pickle.loads(pickle.dumps(fit))):
        assert str(each) == str(fit)
        assert_close(each.coef[:, 0], single.coef)
        assert_close(each.covariance()[..., 0], single.covariance())
        assert_close(each.predict(new)[:, 0], single.predict(new))
        assert_close(each.test("lstat = 0")["statistic"][0], single.test("lstat = 0")["statistic"])
        calls = {"coefficients": 0.9, "intervals": new, "means": "chas", "slopes": "lstat"}
        for method, argument in (calls | {"contrasts": "chas"}).items():
            table, expected = getattr(each, method)(argument), getattr(single, method)(argument)
            actual = table[table.pop("quantile") == 0.9]
            pd.testing.assert_frame_equal(actual, expected, check_index_type=False)
    assert_close(fit.residuals[:, 0], single.residuals)
    assert_close(fit.select_quantile(0.9).params, fit.params[0.9])
    assert len(fit.observations()) == 2 * fit.n
    assert "(1) 0.9" in hm.table(fit)
    assert [len(fit.plot(kind).axes) for kind in ("fit", "coefficients")] == [2, 3]


def test_coefficients_need_one_solve(monkeypatch):
    calls, solve = [], estimation.solve_quantile
    monkeypatch.setattr(estimation, "solve_quantile", lambda *a: calls.append(a) or solve(*a))
    fit = fit_boston(0.5)
    assert np.isfinite([*fit.coef, *fit.predict()]).all() and len(calls) == 1
    assert "lstat" in str(fit) and len(calls) == 3


def test_notes_report_non_uniqueness_and_crossing():
    for values, is_unique in (([1, 2, 4, 8], False), ([1, 2, 4, 8, 9], True)):
        notes = hm.quantile_regression("y ~ 1", {"y": values}).notes
        assert ("not unique" not in str(notes)) == is_unique
    fit = fit_boston([0.55, 0.5])
    count = (np.diff(fit.predict()) > 1e-9).sum()
    assert count and f"cross at {count} of the rows" in str(fit.notes)
    assert "交叉" in str(fit.format_notes("zh"))


def test_discrete_response_has_no_standard_errors(tmp_path):
    data = {"g": list("abc") * 200, "y": np.random.default_rng(0).poisson(1, 600)}
    hm.quantile_regression("y ~ g", data).save(tmp_path / "model.json")
    fit = hm.load(tmp_path / "model.json")
    assert_close(fit.coef, [1, 0, 0], 1e-14)
    for table in (fit.coefficients(), fit.contrasts("g"), fit.intervals({"g": ["a"]})):
        assert np.isnan(table["std_error"].to_numpy()).all()
    assert "density of the response undefined" in str(fit.notes)
    with pytest.raises(hm.HatmatrixError, match="no standard errors"):
        fit.test("g[b] = 0")


@pytest.mark.parametrize("quantile", [0, 1, 50, np.nan, "median", [], [0.5, 0.5], [[0.5]], None])
def test_invalid_quantile_is_refused(quantile):
    with pytest.raises(hm.HatmatrixError, match="quantile"):
        fit_boston(quantile)


def test_inapplicable_results_and_limits_are_refused(monkeypatch):
    fit = fit_boston(0.5, "medv ~ lstat")
    for call in (lambda: fit.intervals(kind="prediction"), lambda: fit.calibrate(20)):
        with pytest.raises(hm.HatmatrixError, match=r"quantile=\[0.025, 0.975\]"):
            call()
    with pytest.raises(hm.HatmatrixError, match="limit for quantile_regression is 1,000"):
        hm.quantile_regression(np.zeros((3, 1000)), np.zeros(3))
    monkeypatch.setattr(memory_limit, "get_memory_limit", lambda: 10_000)
    with pytest.raises(hm.HatmatrixError, match="every row in memory"):
        fit_boston(0.5)


def test_commands_fit_and_predict_several_quantiles(tmp_path, capsys):
    data, model = str(ROOT / "examples/cars.csv"), str(tmp_path / "model.json")
    options = ["--quantile", "0.25,0.75", "--save", model, "--json"]
    main(["quantile_regression", data, "dist ~ speed", *options])
    rows = json.loads(capsys.readouterr().out)["coefficients"]
    assert [row["quantile"] for row in rows] == [0.25, 0.25, 0.75, 0.75]
    main(["predict", model, data, "-o", str(tmp_path / "new.csv")])
    predictions = pd.read_csv(tmp_path / "new.csv")[["fitted_0.25", "fitted_0.75"]]
    assert_close(predictions, hm.load(model).predict(data))
