"""`folds=` as a scikit-learn splitter or index pairs, checked against a refit of each fold."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn import model_selection

import hatmatrix as hm
from hatmatrix.solvers.curves.ordered import OUTLIER_RANGE_FACTOR
from tests.support import assert_close

ROW_COUNT = 90
SPLITTERS = {
    "time series": model_selection.TimeSeriesSplit(3, gap=4),
    "shuffle": model_selection.ShuffleSplit(4, train_size=0.5, test_size=0.3, random_state=0),
    "repeated": model_selection.RepeatedKFold(n_splits=2, n_repeats=2, random_state=0),
}


def create_table(width=3):
    random = np.random.default_rng(5)
    table = pd.DataFrame(random.normal(size=(ROW_COUNT, width))).add_prefix("x")
    table["y"] = table["x0"] ** 2 + table["x1"] + random.normal(size=ROW_COUNT)
    table.loc[[2, 50], "y"] = np.nan
    return table


def compute_refit_error(fit_model, table, splitter):
    """Pool the squared test errors of `fit_model(training_rows)` over the folds."""
    errors = []
    for training, test in splitter.split(table):
        rows = table.iloc[test].dropna()
        errors.extend((rows["y"] - fit_model(table.iloc[training]).predict(rows)) ** 2)
    return np.mean(errors)


@pytest.mark.parametrize(
    ("name", "width"), [*((name, 3) for name in SPLITTERS), ("time series", 160)]
)
def test_lasso_trains_on_the_training_indices(name, width):
    table, splitter = create_table(width), SPLITTERS[name]
    fit = hm.lasso("y ~ .", table, folds=splitter, penalties=[0.4, 0.3])
    expected = compute_refit_error(lambda t: hm.lasso("y ~ .", t, penalty=0.3), table, splitter)
    assert_close(fit.cv()["error"].iloc[1], expected, 1e-4)
    assert_close(fit.coef, hm.lasso("y ~ .", table, penalty=fit.penalty).coef, 1e-6)


@pytest.mark.parametrize("name", SPLITTERS)
@pytest.mark.parametrize("intercept", [True, False])
def test_pcr_trains_on_the_training_indices(name, intercept):
    table, splitter = create_table(), SPLITTERS[name]
    fit = hm.pcr("y ~ .", table, folds=splitter, intercept=intercept)
    expected = compute_refit_error(
        lambda t: hm.pcr("y ~ .", t, components=2, intercept=intercept), table, splitter
    )
    assert_close(fit.cv()["error"].iloc[1], expected)


def test_ridge_minimizes_the_error_of_the_given_splits():
    table, splitter = create_table(8), SPLITTERS["time series"]
    k = hm.ridge("y ~ .", table, k="cv", folds=splitter).k
    below, chosen, above = (
        compute_refit_error(lambda t, k=each: hm.ridge("y ~ .", t, k=k), table, splitter)
        for each in (k / 1.05, k, k * 1.05)
    )
    assert chosen < min(below, above)


@pytest.mark.parametrize("name", SPLITTERS)
def test_basis_search_trains_on_the_training_indices(name):
    table, splitter = create_table(), SPLITTERS[name]
    expected = compute_refit_error(lambda t: hm.ols("y ~ poly(x0, 3)", t), table, splitter)
    polynomial = hm.polynomial("y ~ x0", table, folds=splitter).cv()
    spline = hm.regression_spline("y ~ x0", table, natural=False, folds=splitter).cv()
    assert_close([polynomial["error"].iloc[2], spline["error"].iloc[0]], [expected] * 2, 1e-7)


def test_remote_row_trains_only_the_folds_that_list_it():
    table, splitter = create_table(), SPLITTERS["time series"]
    table.loc[43, "x0"] = (
        10 * OUTLIER_RANGE_FACTOR
    )  # in the first test set, and in the last training set only
    pairs = [(training, test[test != 43]) for training, test in splitter.split(table)]
    without_remote_test = type("Splitter", (), {"split": lambda *_: pairs})()
    expected = compute_refit_error(lambda t: hm.ols("y ~ x0", t), table, without_remote_test)
    assert_close(hm.polynomial("y ~ x0", table, folds=splitter).cv()["error"].iloc[0], expected)


def test_equivalent_forms_of_folds_give_the_same_errors():
    table, splitter = create_table(), model_selection.KFold(3)
    labels, pairs = np.arange(ROW_COUNT) // 30, list(splitter.split(table))
    masks = [(labels != fold, labels == fold) for fold in range(3)]
    expected = hm.lasso("y ~ .", table, folds=labels).cv()["error"]
    for folds in (splitter, pairs, iter(pairs), masks, [(list(a), list(b)) for a, b in pairs]):
        np.testing.assert_array_equal(hm.lasso("y ~ .", table, folds=folds).cv()["error"], expected)
    stream = pl.from_pandas(table).lazy()
    assert_close(hm.lasso("y ~ .", stream, folds=splitter).cv()["error"], expected)


@pytest.mark.parametrize(
    ("folds", "message"),
    [
        ([([0, 1], [90]), ([3], [4])], r"test set of folds\[0\] has index 90, outside 0 to 89"),
        ([([0, 1], [5]), ([-1], [4])], r"training set of folds\[1\] has index -1"),
        ([([0, 0], [5]), ([3], [4])], "repeats index 0"),
        ([([0.5], [5]), ([3], [4])], "integer row indices"),
        ([([0, 1], [5]), ([3],)], r"folds\[1\] must be a \(train, test\) pair"),
        ([([0, 1], [5]), ([2], [4])], r"folds\[1\] has no usable training rows"),
        ([([0, 1, 3], [5, 6])], "at least two folds"),
        (iter([]), "no .train, test. pairs"),
        (model_selection.GroupKFold(3), r"splitter.split\(X, y, groups\)"),
    ],
)
def test_invalid_splits_are_rejected(folds, message):
    with pytest.raises(hm.HatmatrixError, match=message):
        hm.lasso("y ~ .", create_table(), folds=folds)


@pytest.mark.parametrize("name", SPLITTERS)
def test_compare_trains_on_the_training_indices(name):
    table, splitter = create_table(), SPLITTERS[name]
    expected = compute_refit_error(lambda t: hm.ols("y ~ .", t), table, splitter)
    result = hm.compare("y ~ .", table, models=["ols"], folds=splitter).set_index("model")
    assert_close(result.loc["ols", "rmse"] ** 2, expected)
