import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression, PoissonRegressor
from sklearn.metrics import log_loss, mean_poisson_deviance, roc_auc_score
from sklearn.model_selection import TimeSeriesSplit

import hatmatrix as hm
from hatmatrix.analysis.compare import run_comparison
from tests.support import assert_close


def make_table(row_count=120):
    random = np.random.default_rng(0)
    x, z = random.normal(size=(2, row_count))
    index = np.arange(row_count)
    return pd.DataFrame(
        {
            "x": x,
            "z": z,
            "event": np.where(2 * x + random.logistic(size=row_count) > 1, "yes", "no"),
            "count": random.poisson(np.exp(1 + x / 2)),
            "failures": random.poisson(3, row_count) + 1,
            "fold": index % 4,
            "subject": index // 4,
            "day": pd.Timestamp("2024-01-01") + pd.to_timedelta(index // 2, unit="D"),
            "index": index.astype(float),
        }
    )


def predict_folds(estimator, data, y):
    for fold in range(4):
        is_test, x = data["fold"] == fold, data[["x", "z"]]
        estimator.fit(x[~is_test], y[~is_test])
        yield y[is_test], getattr(estimator, "predict_proba", estimator.predict)(x[is_test])


def test_log_loss_and_auc_match_scikit_learn():
    data, estimator = make_table(), LogisticRegression(alpha=0, tol=1e-12)
    folds = list(predict_folds(estimator, data, data["event"] == "yes"))
    table = hm.compare(
        "event ~ x + z", data, family="binomial", models=["glm", estimator], folds="fold"
    )
    assert list(table)[:4] == ["model", "log_loss", "std_error", "auc"]
    assert_close(table["log_loss"], [np.mean([log_loss(*fold) for fold in folds])] * 2, 1e-6)
    assert_close(table["auc"], [np.mean([roc_auc_score(y, p[:, 1]) for y, p in folds])] * 2)


@pytest.mark.parametrize("family", ["poisson", "quasipoisson"])
def test_deviance_matches_scikit_learn(family):
    data = make_table()
    folds = predict_folds(PoissonRegressor(alpha=0, tol=1e-12), data, data["count"])
    table = hm.compare("count ~ x + z", data, family=family, models=[hm.glm], folds="fold")
    assert_close(table["deviance"], [np.mean([mean_poisson_deviance(*f) for f in folds])], 1e-6)


@pytest.mark.parametrize(
    ("formula", "family"),
    [
        ("event ~ x + z", "binomial"),
        ("cbind(count, failures) ~ s(x, k=4) + z", "quasibinomial"),
        ("count ~ x + z + offset(log(failures) / 9)", "negative_binomial"),
    ],
)
def test_default_models_fit_the_family_and_outperform_the_mean(formula, family):
    comparison = run_comparison(formula, make_table(), family=family, folds=2, baseline=True)
    assert {"glm", "stepwise", "lasso", "ridge", "elastic_net", "gam"} < {
        row["model"] for row in comparison.rows
    }
    assert not any(comparison.table["remark"])
    assert (
        comparison.get_row("glm")[comparison.metric] < comparison.get_row("mean")[comparison.metric]
    )
    expected = hm.glm(formula.replace("s(x, k=4)", "x"), make_table(), family=family)
    assert_close(comparison.refit("glm").predict(), expected.predict())


def record_folds(formula, **options):
    """Return the training rows and inner folds that a tuned model receives in each fold."""
    calls = []

    def fit_model(formula, data, *, folds=10):
        fit = hm.ols("index ~ 1", data)
        calls.append((np.rint(fit.fitted + fit.residuals).astype(int), folds))
        return hm.ols(formula, data)

    hm.compare(formula, make_table(), models=[fit_model], **options)
    return calls


def test_binary_response_is_stratified_in_outer_and_inner_folds():
    y = (make_table()["event"] == "yes").to_numpy()
    calls = record_folds("event ~ index", family="binomial", folds=4)
    assert np.ptp([y[rows].sum() for rows, _ in calls]) <= 1
    assert all(np.ptp(np.bincount(folds, y[rows])) <= 1 for rows, folds in calls)


def test_cluster_is_never_split():
    calls = record_folds("x ~ index", cluster="subject", folds=5)
    assert len(calls) == 5
    for rows, folds in calls:
        assert set(np.bincount(rows // 4)) == {0, 4}
        assert not np.ptp(folds.reshape(-1, 4), axis=1).any()


@pytest.mark.parametrize(
    "options",
    [
        {"time": "day", "folds": 3},
        {"time": np.arange(120), "folds": 3},
        {"folds": TimeSeriesSplit(3, test_size=20)},
    ],
)
def test_forward_folds_train_and_tune_on_earlier_rows(options):
    calls = record_folds("x ~ index", **options)
    assert sorted((len(rows), rows.max() + 1) for rows, _ in calls) == [
        (n, n) for n in (60, 80, 100)
    ]
    assert all(train.max() < test.min() for _, folds in calls for train, test in folds)


@pytest.mark.parametrize("options", [{"cluster": "subject"}, {"time": "day"}, {}])
def test_refit_uses_every_complete_row(options):
    data = make_table()
    data.loc[[3, 119], "x"] = np.nan
    comparison = run_comparison(
        "count ~ . - event - day", data, models=["lasso"], folds=3, max_rows=60, **options
    )
    fit = comparison.refit()
    assert (fit.n, fit.n_dropped) == (118, 2)
    assert list(fit.observations().index) == list(data.dropna().index)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"family": "poisson", "models": ["pcr"]}, "does not support family"),
        ({"family": "binomial"}, "between 0 and 1"),
        ({"time": "event"}, "numbers|numeric"),
        ({"time": [1, 2]}, "for each row"),
        ({"time": "day", "cluster": "subject"}, "only one"),
    ],
)
def test_invalid_options_are_refused(options, message):
    with pytest.raises(hm.HatmatrixError, match=message):
        hm.compare("count ~ x", make_table(), **options)
