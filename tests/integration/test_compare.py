from functools import partial

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LinearRegression, RidgeCV
from sklearn.model_selection import (
    KFold,
    ShuffleSplit,
    TimeSeriesSplit,
    cross_val_predict,
    cross_val_score,
)
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import hatmatrix as hm
from tests.support import D, assert_close, dataset


def index_by_model(table):
    return table.set_index("model")


@pytest.mark.parametrize("model", ["ols", "stepwise", "lasso", "ridge", "pcr"])
def test_errors_equal_refits_with_all_tuning_inside_the_folds(model):
    data = dataset("Prestige").dropna()
    labels, formula = np.arange(len(data)) % 4, "prestige ~ education + log(income) + women + type"
    errors, sizes = [], np.bincount(labels)
    for fold in range(4):
        options = {} if model in ("ols", "stepwise") else {"folds": labels[labels != fold]}
        options |= {"k": "cv"} if model == "ridge" else {}
        fit = getattr(hm, model)(formula, data[labels != fold], **options)
        test = data[labels == fold]
        errors.append(np.mean((fit.predict(test) - test["prestige"]) ** 2))
    mse = np.average(errors, weights=sizes)
    std_error = np.sqrt(np.average((errors - mse) ** 2, weights=sizes) / 3)
    row = hm.compare(formula, data, models=[model], folds=labels).iloc[0]
    assert_close([row["rmse"], row["std_error"]], [mse**0.5, std_error / (2 * mse**0.5)])


def test_estimators_receive_weights_and_offsets():
    models = {"ours": "ols", "theirs": LinearRegression(), "fixed": partial(hm.ridge, k=0)}
    formula = "prestige ~ type + women + offset(education)"
    table = hm.compare(formula, dataset("Prestige"), models=models, weights="income")
    assert_close(table["rmse"], [table["rmse"][0]] * 3)


def test_compare_does_not_favor_stepwise_on_null_data():
    random = np.random.default_rng(0)
    x, y = random.normal(size=(60, 25)), random.normal(size=60)
    table = hm.compare(x, y, models=["mean", "stepwise", "ols"], folds=5)
    assert table["model"][0] == "mean"
    assert table["recommended"].to_list() == [True, False, False]


def test_forest_is_recommended_for_an_interaction():
    random = np.random.default_rng(0)
    x = random.normal(size=(300, 2))
    table = hm.compare(x, x[:, 0] * x[:, 1], models=["ols", "gam", "random_forest"], folds=3)
    assert table.filter("recommended")["model"].to_list() == ["random_forest"]


def test_the_default_models_and_the_one_standard_error_rule():
    table = index_by_model(hm.compare("dist ~ speed", dataset("cars"), folds=3))
    expected = "ols stepwise pcr pls ridge lasso elastic_net gam random_forest"
    assert set(table.index) == set(expected.split())
    assert list(table.index[table["recommended"]]) == ["ols"]


def test_a_level_that_only_one_row_has_is_trained_on_and_not_scored():
    table = hm.compare("mpg ~ s(wt) + factor(carb)", dataset("mtcars"), models=["ols", "gam"])
    assert np.isfinite(table["rmse"]).all()
    assert "without 2 of the rows" in table["remark"][0]


def test_failed_model_has_a_remark():
    random = np.random.default_rng(0)
    table = hm.compare(
        random.normal(size=(20, 30)), random.normal(size=20), models=["ols", "ridge"]
    )
    assert table["model"].to_list() == ["ridge", "ols"]
    assert "no unique answer" in table["remark"][1]


def test_a_file_gives_the_same_comparison():
    tables = [
        hm.compare("Ozone ~ .", data, models=["ols", "lasso"])
        for data in (dataset("airquality"), "examples/airquality.csv")
    ]
    assert_close(tables[0]["rmse"], tables[1]["rmse"])


def test_a_misspelt_model_is_refused():
    with pytest.raises(hm.HatmatrixError, match="Did you mean 'lasso'"):
        hm.compare("dist ~ speed", dataset("cars"), models=["laso"])


def test_table_escapes_markdown_and_latex():
    data = dataset("cars").rename(columns={"speed": "a_b|$%\\"})
    fits = [hm.ols("dist ~ .", data), hm.lasso("dist ~ .", data, penalty=1)]
    markdown = hm.table(fits, stars=True).splitlines()
    assert markdown[4].startswith(r"| a\_b\|\$%\\ ")
    assert r"3.932\*\*\*" in markdown[4]
    latex = hm.table(fits, format="latex").splitlines()
    assert r"Intercept & $-$17.58 & $-$14.64 \\" in latex
    assert r"a\_b\textbar{}\$\%\textbackslash{} & 3.932 & 3.741 \\" in latex
    assert r" & (0.4155) &  \\" in latex


def make_grouped_data(group_count=12, group_size=8, column_count=20):
    """Predictors and errors that are nearly constant in each subject, and no true effect."""
    random = np.random.default_rng(0)
    subject = np.repeat(np.arange(group_count), group_size)
    x = random.normal(size=(group_count, column_count))[subject]
    x += random.normal(0, 0.05, x.shape)
    y = random.normal(size=group_count)[subject] + random.normal(0, 0.1, len(subject))
    return pd.DataFrame(x).add_prefix("x").assign(y=y, subject=subject)


@pytest.mark.parametrize(("model", "options"), [("lasso", {}), ("pcr", {}), ("ridge", {"k": "cv"})])
def test_inner_folds_preserve_groups(model, options):
    data, residuals = make_grouped_data(group_count=6), []
    for subject, test in data.groupby("subject"):
        training = data[data["subject"] != subject]
        fit = getattr(hm, model)("y ~ .", training, folds="subject", **options)
        residuals.extend(fit.predict(test) - test["y"])
    table = hm.compare("y ~ .", data, models=[model], folds="subject")
    assert_close(table["rmse"], [np.sqrt(np.mean(np.square(residuals)))])


def test_inner_folds_of_functions_and_estimators_split_no_group():
    data, inner_labels = make_grouped_data(group_count=5, column_count=2), []

    def record_folds(formula, data, *, folds=10):
        inner_labels.append(folds.reshape(4, 8))
        return hm.ols(formula, data)

    search = make_pipeline(StandardScaler(), RidgeCV([0.1, 1000], cv=4))
    table = hm.compare(
        "y ~ .", data, models={"a": partial(record_folds, folds=3), "b": search}, folds="subject"
    )
    assert all((labels == labels[:, :1]).all() for labels in inner_labels)
    assert {len(np.unique(labels)) for labels in inner_labels} == {3}
    search.set_params(ridgecv__cv=KFold(4))  # The subjects are consecutive blocks of rows.
    fitted = cross_val_predict(search, data[["x0", "x1"]], data["y"], cv=KFold(5))
    assert_close(index_by_model(table)["rmse"]["b"], np.sqrt(np.mean((fitted - data["y"]) ** 2)))


def test_two_groups_are_tuned_by_row():
    table = hm.compare("y ~ x0", make_grouped_data(2, 20), models=["lasso"], folds="subject")
    assert np.isfinite(table["rmse"]).all()


@pytest.mark.parametrize("splitter", [TimeSeriesSplit(4), ShuffleSplit(4, random_state=0)])
def test_splitter_defines_training_and_test_rows(splitter):
    data = dataset("cars")
    scores = cross_val_score(
        LinearRegression(),
        data[["speed"]],
        data["dist"],
        cv=splitter,
        scoring="neg_mean_squared_error",
    )
    table = hm.compare("dist ~ speed", data, models=["ols"], folds=splitter)
    assert_close(table["rmse"], [np.sqrt(-scores.mean())])


def make_many_levels(level_count):
    random = np.random.default_rng(0)
    codes = np.arange(4 * level_count) // 4
    x = random.normal(size=len(codes))
    y = x + random.normal(size=level_count)[codes] + random.normal(size=len(codes))
    return pd.DataFrame({"x": x, "g": [f"level{code}" for code in codes], "y": y})


def test_models_are_skipped_above_their_limit_of_levels():
    data = make_many_levels(1002)
    table = index_by_model(hm.compare("y ~ x + g", data, folds=2))
    assert list(table.index[table["rmse"].notna()]) == ["ols"]
    assert table["remark"].drop("ols").str.contains("Skipped: the factors make 1,001").all()
    report = hm.analyze("y ~ x + g", data, folds=2)
    assert "so the comparison skips" in report.findings[-1]
    assert "random forest does not" not in " ".join(report.findings)
    assert "pcr" not in report.code


def test_a_named_model_has_a_higher_limit():
    table = hm.compare("y ~ x + g", make_many_levels(502), models=["stepwise"], folds=2)
    assert np.isfinite(table["rmse"]).all()
    with pytest.raises(hm.HatmatrixError, match="limit is 2,000"):
        hm.compare("y ~ x + g", make_many_levels(5000), models=["pcr"])


def test_interrupt_stops_the_remaining_fits():
    calls = []

    def interrupt(formula, data):
        calls.append(formula)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        hm.compare("y ~ x + g", make_many_levels(1000), models=[interrupt, "ols"])
    assert len(calls) == 1


def test_a_column_named_intercept_has_its_own_coefficient(tmp_path):
    hm.ols("y ~ Intercept", {"Intercept": D["x"], "y": D["y"]}).save(tmp_path / "model.json")
    fit, expected = hm.load(tmp_path / "model.json"), hm.ols("y ~ x", D)
    assert fit.coefficients()["term"].to_list() == ["Intercept", "`Intercept`"]
    assert fit.test("`Intercept` = 1") == pytest.approx(expected.test("x = 1"))
    assert fit.test("Intercept = `Intercept`") == pytest.approx(expected.test("Intercept = x"))


def test_table_distinguishes_the_intercept_from_a_column_of_that_name():
    data = {"Intercept": D["x"], "y": D["y"]}
    fits = [hm.ols("y ~ Intercept", data), hm.ols("y ~ Intercept - 1", data)]
    rows = [line.split(" & ") for line in hm.table(fits, format="latex").splitlines()]
    assert ["Intercept", "$-$0.3571", r" \\"] in rows
    assert ["`Intercept`", "1.274", r"1.211 \\"] in rows
