import pickle

import numpy as np
import pytest
from scipy import sparse
from sklearn import config_context
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import (
    GridSearchCV,
    GroupKFold,
    KFold,
    TimeSeriesSplit,
    cross_val_score,
)
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import hatmatrix as hm
from hatmatrix import sklearn as estimators
from hatmatrix.sklearn import (
    GAM,
    OLS,
    PCR,
    ElasticNet,
    GLMClassifier,
    GLMRegressor,
    Lasso,
    Loess,
    NonlinearRegression,
    Ridge,
    SmoothingSpline,
    Stepwise,
)
from tests.support import assert_close, dataset

CHECKED_ESTIMATORS = [OLS(), Ridge(), Lasso(), ElasticNet(mix=0.5), PCR(), Stepwise(), GAM()]
CHECKED_ESTIMATORS += [GLMRegressor(family="poisson"), GLMClassifier()]
CHECKED_ESTIMATORS += [SmoothingSpline(columns=0), Loess(columns=0)]
CHECKED_ESTIMATORS += [NonlinearRegression("a + b * x1", {"a": 0, "b": 0})]
CHECKED_ESTIMATORS += [estimators.RobustRegression()]
CHECKED_ESTIMATORS += [estimators.LassoClassifier(penalty=0.01)]
CHECKED_ESTIMATORS += [estimators.QuantileRegression()]
REGRESSOR_NAMES = [name for name in estimators.__all__ if not name.endswith("Classifier")]


@pytest.mark.filterwarnings("ignore::hatmatrix.HatmatrixWarning")
@parametrize_with_checks(CHECKED_ESTIMATORS)
def test_scikit_learn_estimator_checks(estimator, check):
    check(estimator)


def get_required_options(name, expression):
    options = {"expression": expression, "start": {"a": 30, "b": -0.5, "c": 0, "d": 0}}
    return options if name == "NonlinearRegression" else {}


def load_boston(columns):
    data = dataset("Boston")
    return data[columns], data["medv"]


@pytest.mark.parametrize("name", REGRESSOR_NAMES)
def test_estimator_matches_its_function(name):
    options = get_required_options(name, "a * lstat^b + c * age + d * rm")
    estimator = getattr(estimators, name)(**options)
    X, y = load_boston(["lstat"] if name == "SmoothingSpline" else ["lstat", "age", "rm"])
    expected = getattr(hm, estimator._model)(X, y, **options).predict(X)
    restored = pickle.loads(pickle.dumps(estimator.fit(X, y)))
    assert_close(restored.predict(X), expected)
    if hasattr(restored, "coef_"):
        assert_close(X @ restored.coef_ + restored.intercept_, expected)


@pytest.mark.parametrize(
    ("estimator", "grid"),
    [(Lasso(), {"lasso__penalty": [100.0, 0.1]}), (Loess(), {"loess__span": [5.0, 0.3]})],
)
def test_pipeline_and_grid_search(estimator, grid):
    pipeline = make_pipeline(StandardScaler(), estimator)
    search = GridSearchCV(pipeline, grid, cv=KFold(4, shuffle=True, random_state=0))
    search.fit(*load_boston(["lstat"]))
    assert search.best_index_ == 1


def test_splitter_defines_the_folds():
    X, y = load_boston(["lstat", "age", "rm", "indus"])
    expected = hm.lasso(X, y, folds=np.arange(506) // 253)
    assert Lasso(cv=KFold(2)).fit(X, y).fit_.penalty == pytest.approx(expected.penalty)


@pytest.mark.parametrize("name", REGRESSOR_NAMES)
def test_feature_names_reach_the_fit(name):
    X, y = load_boston(["lstat"] if name == "SmoothingSpline" else ["lstat", "rm"])
    X = X.rename(columns={"rm": "y"})
    options = get_required_options(name, "a + b * lstat + c * y + d * y^2")
    estimator = getattr(estimators, name)(**options).fit(X, y)
    assert estimator.fit_.design.inputs == tuple(X.columns)
    with pytest.raises(ValueError, match="feature names"):
        estimator.predict(X.add_suffix("_other"))


@pytest.mark.parametrize(
    ("by_name", "by_position"),
    [
        (GAM("y ~ s(rm) + lstat"), GAM("y ~ s(x2) + x1")),
        (GAM("medv ~ ."), GAM("y ~ x1 + x2")),
        (Lasso(1, penalty_factors={"rm": 0}), Lasso(1, penalty_factors={"x2": 0})),
        (Loess(columns="rm"), Loess(columns=1)),
    ],
)
def test_parameters_accept_feature_names(by_name, by_position):
    X, y = load_boston(["lstat", "rm"])
    expected = clone(by_position).fit(X.to_numpy(), y).predict(X.to_numpy())
    assert_close(by_name.fit(X, y).predict(X), expected)
    assert_close(by_position.fit(X, y).predict(X), expected)


def test_training_indices_of_the_splitter_are_used():
    X, y = load_boston(["lstat", "age", "rm"])
    splitter = TimeSeriesSplit(3, test_size=100, gap=20)
    scores = cross_val_score(
        LinearRegression(), X, y, cv=splitter, scoring="neg_mean_squared_error"
    )
    fit = Lasso(penalties=[0.0], cv=splitter).fit(X, y).fit_
    assert_close(fit.cv()["error"], [-scores.mean()], 1e-6)


@pytest.mark.parametrize("use_routing", [False, True])
@pytest.mark.parametrize("estimator_class", [Lasso, Ridge, PCR])
def test_groups_reach_the_splitter(estimator_class, use_routing):
    X, y = load_boston(["lstat", "age", "rm", "indus"])
    groups = np.arange(len(y)) // 127
    options = {"k": "cv"} if estimator_class is Ridge else {}
    expected = getattr(hm, estimator_class._model)(X, y, folds=groups, **options).predict(X)
    pipeline = Pipeline([("model", estimator_class(cv=GroupKFold(4)))])
    with config_context(enable_metadata_routing=use_routing):
        pipeline.fit(X, y, **{"groups" if use_routing else "model__groups": groups})
    assert_close(pipeline.predict(X), expected)


def test_weights_are_routed_beside_groups():
    X, y = load_boston(["lstat", "rm"])
    params = {"groups": np.arange(len(y)) // 127, "sample_weight": X["rm"].to_numpy()}
    expected = Lasso(cv=GroupKFold(4)).fit(X, y, **params).coef_
    with config_context(enable_metadata_routing=True):
        estimator = Lasso(cv=GroupKFold(4)).set_fit_request(sample_weight=True)
        assert_close(make_pipeline(estimator).fit(X, y, **params)[-1].coef_, expected)


def test_groups_without_a_splitter_are_rejected():
    with pytest.raises(hm.HatmatrixError, match="GroupKFold"):
        Lasso().fit(*load_boston(["lstat"]), groups=np.arange(506) % 5)


def score_one_hot(estimator, sparse_output, **options):
    """Cross-validate on a factor that has levels of one row, which some training sets lack."""
    data = dataset("mtcars")
    encoder = OneHotEncoder(sparse_output=sparse_output, **options)
    columns = make_column_transformer(
        (encoder, ["carb"]), ("passthrough", ["wt"]), sparse_threshold=1
    )
    pipeline = make_pipeline(columns, estimator)
    return cross_val_score(pipeline, data, data["mpg"], cv=4, error_score="raise")


@pytest.mark.parametrize(
    "options", [{"handle_unknown": "ignore"}, {"categories": [[1, 2, 3, 4, 6, 8]]}]
)
@pytest.mark.parametrize("sparse_output", [False, True])
def test_scores_are_finite_after_one_hot_encoding(sparse_output, options):
    expected = score_one_hot(LinearRegression(), False, **options)
    assert_close(score_one_hot(OLS(), sparse_output, **options), expected)
    for estimator in (Ridge(), Ridge(k=0), Lasso(), PCR(), Stepwise(), GAM()):
        assert np.isfinite(score_one_hot(estimator, sparse_output, **options)).all(), estimator


@pytest.mark.parametrize(
    ("estimator", "convert"),
    [
        *((each, np.asarray) for each in (OLS(), Ridge(), Lasso(), PCR(), Stepwise(), GAM())),
        (Lasso(), sparse.csr_array),
    ],
)
def test_pickle_holds_no_rows(estimator, convert):
    random = np.random.default_rng(0)
    X = random.normal(size=(20_000, 2))
    y = X.sum(axis=1) + random.normal(size=len(X))
    content = pickle.dumps(estimator.fit(convert(X), y))
    assert len(content) < y.nbytes / 2
    assert_close(pickle.loads(content).predict(X[:5]), estimator.predict(X[:5]))
    assert estimator.fit_.frame is not None


def test_pickle_succeeds_after_x_is_overwritten():
    X = np.random.default_rng(0).normal(size=(100_000, 2))
    estimator = OLS().fit(X, X @ [1.0, 2.0] + np.sin(np.arange(len(X))))
    X[:] = 0
    assert_close(pickle.loads(pickle.dumps(estimator)).coef_, estimator.coef_)


def test_classifier_matches_glm():
    data = dataset("Pima.tr")
    X = data[["glu", "bmi"]]
    classifier = pickle.loads(pickle.dumps(GLMClassifier(link="probit").fit(X, data["type"])))
    expected = hm.glm("type ~ glu + bmi", data, family="binomial", link="probit").predict()
    assert_close(classifier.predict_proba(X)[:, 1], expected)
    assert list(classifier.predict(X)) == list(np.where(expected > 0.5, "Yes", "No"))
    assert list(classifier.fit_.coefficients()["term"]) == ["Intercept", "glu", "bmi"]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("LassoClassifier", {"penalties": [0.1, 0.01], "groups": [0, 0, 1]}),
        ("ElasticNetClassifier", {"mix": 0.5, "penalty": 0.01}),
        ("RidgeClassifier", {"k": 0.1}),
    ],
)
def test_classifier_probabilities_match_the_function(name, options):
    X, y = load_boston(["lstat", "age", "rm"])
    labels = np.where(y > 22, "high", "low")
    estimator = pickle.loads(pickle.dumps(getattr(estimators, name)(**options).fit(X, labels)))
    expected = getattr(hm, estimator._model)(X, labels, family="binomial", **options).predict()
    assert_close(estimator.predict_proba(X), np.column_stack([1 - expected, expected]))
    assert np.array_equal(estimator.predict(X), np.where(expected > 0.5, "low", "high"))


def test_regressor_with_a_family_predicts_means():
    X, y = load_boston(["lstat", "age", "rm"])
    options = {"family": "gamma", "link": "log", "penalty": 0.01}
    assert_close(Lasso(**options).fit(X, y).predict(X), hm.lasso(X, y, **options).predict())
