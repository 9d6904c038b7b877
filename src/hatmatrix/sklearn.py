"""hatmatrix models as scikit-learn estimators.

The parameters are those of the functions of the same names. After `fit`, `fit_` is the hatmatrix
result, and linear models have `coef_` and `intercept_` too.

>>> from sklearn.model_selection import GridSearchCV
>>> from hatmatrix.sklearn import Ridge
>>> X, y = [[1, 5], [2, 3], [3, 4], [4, 1], [5, 2], [6, 0]], [1, 2, 3, 4, 5, 6]
>>> GridSearchCV(Ridge(), {"k": [0.001, 10]}, cv=2).fit(X, y).best_params_
{'k': 0.001}
"""

from dataclasses import dataclass, field, fields, replace
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy import linalg, sparse, special
from sklearn import get_config
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin, is_classifier
from sklearn.model_selection import check_cv
from sklearn.utils import Tags, assert_all_finite
from sklearn.utils.metadata_routing import MetadataRouter, MethodMapping, process_routing
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, check_X_y, column_or_1d, validate_data

import hatmatrix
from hatmatrix.core.types import Floats
from hatmatrix.data.frames import is_instance_of
from hatmatrix.data.memory import create_matrix_source
from hatmatrix.design.design import list_input_names
from hatmatrix.errors import HatmatrixError, check_choice, warn
from hatmatrix.formula.terms import parse_formula

__all__ = [
    "GAM",
    "OLS",
    "PCR",
    "PLS",
    "ElasticNet",
    "ElasticNetClassifier",
    "GLMClassifier",
    "GLMRegressor",
    "Lasso",
    "LassoClassifier",
    "Loess",
    "NonlinearRegression",
    "QuantileRegression",
    "Ridge",
    "RidgeClassifier",
    "RobustRegression",
    "SmoothingSpline",
    "Stepwise",
]

# scikit-learn requires a constructor that only stores its arguments, and supplies the repr.
_estimator_dataclass: Any = dataclass(eq=False, repr=False)

_MAX_DENSIFIED_VALUES = 250_000_000
# The model functions reject NaN and infinity themselves, which saves a pass over X.
_VALIDATION_OPTIONS = {"accept_sparse": ["csc", "csr"], "ensure_all_finite": False}


class _Estimator(RegressorMixin, BaseEstimator):
    _model: ClassVar[str]
    _fits_sparse: ClassVar[bool] = False

    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        return self._fit(X, y, None, {})

    def _fit(self, X: Any, y: Any, weights: Any, split_params: dict[str, Any]) -> Self:
        matrix, response = _get_float_array(X, 2), _get_float_array(y, 1)
        if matrix is not None and response is not None and len(matrix) == len(response) > 1:
            validate_data(self, X, skip_check_array=True, y=y)
            X, y = matrix, response
        else:
            X, y = validate_data(
                self, X, y, y_numeric=True, ensure_min_samples=2, **_VALIDATION_OPTIONS
            )
        if not self._fits_sparse:
            X = _densify_matrix(X)
        options = self.get_params(deep=False) | {"weights": weights, "missing": "error"}
        if (cv := options.pop("cv", None)) is not None:
            options["folds"] = list(
                check_cv(cv, y, classifier=is_classifier(self)).split(X, y, **split_params)
            )
        try:
            self.fit_ = self._fit_model(X, y, options)
        except HatmatrixError:
            # Prefer scikit-learn's standard message for non-finite values.
            check_X_y(X, y, accept_sparse=True, estimator=self)
            raise
        indices = self._get_column_indices(use_names=not sparse.issparse(X), with_aliases=True)
        self._input_indices = [indices[name] for name in self.fit_.design.inputs]
        return self

    def _fit_model(self, X: Any, y: Any, options: dict[str, Any]) -> Any:
        return getattr(hatmatrix, self._model)(self._label_columns(X), y, **options)

    def _get_column_indices(
        self, use_names: bool = True, with_aliases: bool = False
    ) -> dict[str, int]:
        """Map column names to indices: the feature names, or else x1, x2, ..., the aliases."""
        aliases = {f"x{index + 1}": index for index in range(self.n_features_in_)}
        if not (use_names and hasattr(self, "feature_names_in_")):
            return aliases
        names = {name: index for index, name in enumerate(self.feature_names_in_)}
        return aliases | names if with_aliases else names

    def _label_columns(self, X: Any) -> Any:
        if sparse.issparse(X) or not hasattr(self, "feature_names_in_"):
            return X
        return create_matrix_source(X, self._get_column_indices())

    def predict(self, X: ArrayLike) -> Floats:
        if not hasattr(self, "fit_"):
            check_is_fitted(self)
        matrix: Any = _get_float_array(X, 2)
        if matrix is None:
            matrix = validate_data(self, X, reset=False, **_VALIDATION_OPTIONS)
        elif (
            matrix.shape[1] != self.n_features_in_
            or matrix is not X
            or hasattr(self, "feature_names_in_")
        ):
            validate_data(self, X, reset=False, skip_check_array=True)
        predictions = self._predict_matrix(matrix)
        # A non-finite value propagates to the predictions, unless the model omits its column.
        if len(self._input_indices) < self.n_features_in_ or not np.isfinite(predictions).all():
            assert_all_finite(matrix, input_name="X")
        return predictions

    def _predict_matrix(self, X: Any) -> Floats:
        return self.fit_.predict(_densify_matrix(X[:, self._input_indices]))

    def __getstate__(self) -> dict[str, Any]:
        """Return the state without the training rows."""
        state = dict(super().__getstate__())
        if (fit := state.get("fit_")) is not None and fit.frame is not None:
            # The notes are unavailable if X was overwritten after `fit`.
            fit = fit.compute_if_available(fit.detach_rows) or fit
            # The fields that a saved model omits can hold rows too, such as a sparse X.
            defaults = {
                attribute.name: attribute.default_factory()
                if callable(attribute.default_factory)
                else attribute.default
                for attribute in fields(fit)
                if not attribute.metadata.get("saved", True)
            }
            state["fit_"] = replace(fit, **defaults)
        return state

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags


def _get_float_array(values: Any, ndim: int) -> Any:
    """Return the float64 array if no conversion is needed. `check_array` outlasts a small fit."""
    array = values.to_numpy() if is_instance_of(values, "pandas", "DataFrame", "Series") else values
    is_float64 = type(array) is np.ndarray and array.dtype == np.float64 and array.ndim == ndim
    return array if is_float64 and array.size else None


def _densify_matrix(X: Any) -> Any:
    if not sparse.issparse(X):
        return X
    if X.shape[0] * X.shape[1] > _MAX_DENSIFIED_VALUES:
        raise HatmatrixError(
            f"This estimator converts a sparse X to dense, and shape {X.shape} exceeds the limit "
            f"of {_MAX_DENSIFIED_VALUES:,} values. Use Lasso or ElasticNet."
        )
    return X.toarray()


def _check_sample_weight(sample_weight: ArrayLike | None) -> Any:
    if sample_weight is None:
        return None
    if (weights := np.asarray(sample_weight)).ndim != 1:
        raise HatmatrixError(f"sample_weight must be one-dimensional, not {weights.shape}.")
    if not weights.any():
        raise HatmatrixError("Every sample_weight is zero.")
    return weights


class _LinearEstimator(_Estimator):
    """The linear predictor is `X @ coef_ + intercept_`, so it is finite for every finite row."""

    coef_: Floats
    intercept_: Any

    def _fit(self, X: Any, y: Any, weights: Any, split_params: dict[str, Any]) -> Self:
        super()._fit(X, y, weights, split_params)
        coef, has_intercept = self._get_coefficients(), self.fit_.design.intercept
        self.intercept_ = float(coef[0]) if has_intercept else 0.0
        self.coef_ = np.zeros(self.n_features_in_)
        self.coef_[self._input_indices] = coef[int(has_intercept) :]
        return self

    def _get_coefficients(self) -> Floats:
        return np.nan_to_num(self.fit_.coef)

    def _predict_matrix(self, X: Any) -> Floats:
        with np.errstate(invalid="ignore"):
            eta = X @ self.coef_.ravel() + self.intercept_
        if (link := self.fit_.predictor.link).name == "identity" or is_classifier(self):
            return eta
        if not np.isfinite(eta).all():  # a bounded link would hide an infinite input
            assert_all_finite(X, input_name="X")
        return link.invert(eta)


class _CrossValidatedEstimator(_LinearEstimator):
    cv: Any

    def fit(
        self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None, **params: Any
    ) -> Self:
        """Fit the model. `params`, such as `groups`, are passed to the `split` method of `cv`."""
        if params and self.cv is None:
            raise HatmatrixError(
                f"fit received {', '.join(params)}, which requires a splitter such as "
                "cv=GroupKFold()."
            )
        if params and get_config()["enable_metadata_routing"]:
            params = process_routing(self, "fit", **params).splitter.split
        return self._fit(X, y, _check_sample_weight(sample_weight), params)

    def get_metadata_routing(self) -> MetadataRouter:
        router = MetadataRouter(owner=self).add_self_request(self)
        mapping = MethodMapping().add(caller="fit", callee="split")
        return router.add(splitter=self.cv, method_mapping=mapping)


@_estimator_dataclass
class OLS(_LinearEstimator):
    """Least squares. With linearly dependent columns, the minimum-norm solution.

    >>> OLS().fit([[1], [2], [4]], [3, 5, 9]).coef_
    array([2.])
    """

    _model = "ols"
    intercept: bool = True

    def fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        return self._fit(X, y, _check_sample_weight(sample_weight), {})

    def _fit_model(self, X: Any, y: Any, options: dict[str, Any]) -> Any:
        weights = options["weights"]
        row_count = len(y) if weights is None else np.count_nonzero(weights)
        if row_count >= X.shape[1] + self.intercept:
            return super()._fit_model(X, y, options)
        warn(
            "There are more columns than rows, so least squares is not unique. Use Ridge or Lasso."
        )
        return hatmatrix.pcr(self._label_columns(X), y, components=1 - 1e-15, **options)

    def _get_coefficients(self) -> Floats:
        return self._minimize_norm(super()._get_coefficients())

    def _minimize_norm(self, coef: Floats) -> Floats:
        """Project the slopes off the null space, so that no one-hot column is the baseline."""
        model = self.fit_.least_squares
        if model is None or not (solution := self.fit_.estimates.solution).null_space.size:
            return coef
        slopes = slice(int(self.intercept), None)
        step = solution.null_space @ np.linalg.lstsq(solution.null_space[slopes], coef[slopes])[0]
        if self.intercept:  # The null space refers to the shifted columns.
            step[0] -= solution.shift[1:-1] @ step[1:]
        return coef - step


@dataclass(eq=False, repr=False, kw_only=True)
class _FamilyParameters:
    family: str = "gaussian"
    link: str | None = None
    power: float | None = None


@_estimator_dataclass
class Ridge(_FamilyParameters, _CrossValidatedEstimator):
    """Ridge regression. By default k is chosen by GCV, or by cross-validation if there is a `cv`
    or a `family`."""

    _model = "ridge"
    k: float | str | None = None
    rss_ratio: float = 1.1
    max_vif: float = 10
    folds: Any = 10
    seed: int = 0
    cv: Any = None
    intercept: bool = True
    adjust_for_selection: bool = True

    def _fit_model(self, X: Any, y: Any, options: dict[str, Any]) -> Any:
        default = None if self.cv is None else "cv"
        return super()._fit_model(X, y, options | {"k": default if self.k is None else self.k})


@_estimator_dataclass
class _SparseEstimator(_CrossValidatedEstimator):
    _model, _fits_sparse = "lasso", True
    penalty: float | str = "min"
    penalties: Any = None
    penalty_factors: Any = None
    folds: Any = 10
    seed: int = 0
    cv: Any = None
    intercept: bool = True
    groups: Any = field(default=None, kw_only=True)

    def _fit_model(self, X: Any, y: Any, options: dict[str, Any]) -> Any:
        if isinstance(self.penalty_factors, dict):
            indices = self._get_column_indices(with_aliases=True)
            options["penalty_factors"] = factors = np.ones(self.n_features_in_)
            for name, factor in self.penalty_factors.items():
                factors[indices[check_choice("penalty_factors", name, indices)]] = factor
        return super()._fit_model(X, y, options)


@_estimator_dataclass
class Lasso(_FamilyParameters, _SparseEstimator):
    """The lasso. `cv`, a scikit-learn splitter, overrides `folds`."""


@_estimator_dataclass
class ElasticNet(Lasso):
    """The elastic net."""

    _model = "elastic_net"
    mix: float | str = "cv"


def _encode_classes(estimator: BaseEstimator, X: Any, y: Any) -> tuple[Any, Floats]:
    """Return the sorted classes, of which there are at most two, and each row's index in them."""
    validate_data(estimator, X, y=y, skip_check_array=True)
    assert_all_finite(labels := column_or_1d(y, warn=True), input_name="y")
    check_classification_targets(labels)
    classes, codes = np.unique(labels, return_inverse=True)
    if len(classes) > 2:
        raise HatmatrixError(
            f"Only binary classification is supported. y has {len(classes)} classes: wrap the "
            "estimator in OneVsRestClassifier."
        )
    return classes, codes.astype(np.float64)


class _BinaryClassifier(ClassifierMixin, _CrossValidatedEstimator):
    """Penalised logistic regression for two classes. `fit_` predicts `classes_[1]`."""

    def _fit(self, X: Any, y: Any, weights: Any, split_params: dict[str, Any]) -> Self:
        self.classes_, codes = _encode_classes(self, X, y)
        if (
            len(
                np.unique(
                    codes if weights is None or len(weights) != len(codes) else codes[weights > 0]
                )
            )
            == 1
        ):
            raise HatmatrixError(
                "y has one class among the rows of positive weight, and needs two."
            )
        super()._fit(X, codes, weights, split_params)
        self.coef_, self.intercept_ = self.coef_[None], np.array([self.intercept_])
        return self

    def _fit_model(self, X: Any, y: Any, options: dict[str, Any]) -> Any:
        return super()._fit_model(X, y, options | {"family": "binomial"})

    def decision_function(self, X: ArrayLike) -> Floats:
        """Return the log odds of `classes_[1]`."""
        return super().predict(X)

    def predict_proba(self, X: ArrayLike) -> Floats:
        """Return a column of probabilities for each of `classes_`."""
        return special.expit(np.outer(self.decision_function(X), [-1, 1]))

    def predict(self, X: ArrayLike) -> Any:
        is_event = self.decision_function(X) > 0
        return self.classes_[is_event.astype(int)]

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.regressor_tags, tags.classifier_tags.multi_class = None, False
        return tags


@_estimator_dataclass
class LassoClassifier(_BinaryClassifier, _SparseEstimator):
    """Logistic regression with the lasso penalty.

    >>> model = LassoClassifier(penalty=0.1).fit([[1], [2], [3], [4]], ["no", "no", "yes", "yes"])
    >>> model.predict_proba([[2.5]]).round(2)
    array([[0.5, 0.5]])
    """


@_estimator_dataclass
class ElasticNetClassifier(LassoClassifier):
    """Logistic regression with the elastic-net penalty."""

    _model = "elastic_net"
    mix: float | str = "cv"


@_estimator_dataclass
class RidgeClassifier(_BinaryClassifier):
    """Logistic regression with the ridge penalty."""

    _model, _fits_sparse = "ridge", True
    k: float | str = "cv"
    folds: Any = 10
    seed: int = 0
    cv: Any = None
    intercept: bool = True


@_estimator_dataclass
class PCR(_CrossValidatedEstimator):
    """Principal components regression."""

    _model = "pcr"
    components: int | float | str = "cv"
    folds: Any = 10
    seed: int = 0
    cv: Any = None
    intercept: bool = True
    adjust_for_selection: bool = True


@_estimator_dataclass
class PLS(PCR):
    """Partial least squares."""

    _model = "pls"


@_estimator_dataclass
class Stepwise(_LinearEstimator):
    """Stepwise selection of columns."""

    _model = "stepwise"
    direction: str = "both"
    criterion: str = "aic"
    start: str | None = None
    intercept: bool = True
    adjust_for_selection: bool = True


class _RowSpaceEstimator(_LinearEstimator):
    """An unpenalised model that fits wide data in the row space of X."""

    intercept: bool

    def _fit_model(self, X: Any, y: Any, options: dict[str, Any]) -> Any:
        weights, self._components = options["weights"], None
        weights = np.ones(len(y)) if weights is None else weights
        if np.count_nonzero(weights) >= X.shape[1] + self.intercept:
            return getattr(hatmatrix, self._model)(self._label_columns(X), y, **options)
        warn("There are more columns than rows, so the fit is not unique. Use Ridge or Lasso.")
        # The row space gives the minimum-norm solution.
        check_X_y(X, y, estimator=self)
        rows = X[weights > 0] - self.intercept * np.average(X, 0, weights)
        self._components = linalg.orth(rows.T, rcond=1e-10)
        return getattr(hatmatrix, self._model)(X @ self._components, y, **options)

    def _fit(self, X: Any, y: Any, weights: Any, split_params: dict[str, Any]) -> Self:
        super()._fit(X, y, weights, split_params)
        if self._components is not None:
            self.coef_ = self._components @ self.coef_[: self._components.shape[1]]
        return self


@_estimator_dataclass
class GLMRegressor(_RowSpaceEstimator, OLS):
    """A generalised linear model. `predict` gives the mean, and `coef_` is on the link scale.

    >>> GLMRegressor(family="poisson").fit([[0], [1], [2]], [1, 2, 4]).predict([[3]]).round(6)
    array([8.])
    """

    _model = "glm"
    family: str = "gaussian"
    link: str | None = None
    theta: float | None = None
    power: float | None = None
    firth: bool = False

    def _get_coefficients(self) -> Floats:
        """Under separation these are the last iterate, which has the limiting predictions."""
        return self._minimize_norm(self.fit_.estimates.solution.coef)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.positive_only = self.family != "gaussian"
        return tags


@_estimator_dataclass
class GLMClassifier(ClassifierMixin, BaseEstimator):
    """Binomial regression for two classes: logistic by default, and without a penalty.

    >>> classifier = GLMClassifier().fit([[0], [0], [0], [1], [1]], ["a", "a", "b", "a", "b"])
    >>> classifier.predict_proba([[0]]).round(3)
    array([[0.667, 0.333]])
    """

    link: str = "logit"
    firth: bool = False
    intercept: bool = True

    def fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        self.classes_, codes = _encode_classes(self, X, y)
        regressor = GLMRegressor(family="binomial", **self.get_params())
        self._regressor = regressor.fit(X, codes, sample_weight)
        if len(self.classes_) < 2:
            raise HatmatrixError(f"y has one class ({self.classes_[0]!r}), and needs two.")
        self.coef_, self.intercept_ = regressor.coef_[None], np.array([regressor.intercept_])
        return self

    @property
    def fit_(self) -> Any:
        return self._regressor.fit_

    def predict_proba(self, X: ArrayLike) -> Floats:
        check_is_fitted(self)
        probability = np.clip(self._regressor.predict(X), 0.0, 1.0)
        return np.column_stack([1 - probability, probability])

    def predict(self, X: ArrayLike) -> Any:
        indices = self.predict_proba(X).argmax(axis=1)
        return self.classes_[indices]

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse, tags.classifier_tags.multi_class = True, False
        return tags


@_estimator_dataclass
class GAM(_Estimator):
    """An additive model with a smooth of each column, or else of `formula`.

    The formula's response is y, and its columns are the feature names or x1, x2, ...
    """

    _model = "gam"
    formula: str | None = None
    family: str = "gaussian"
    method: str = "reml"
    select: bool = False

    def _fit_model(self, X: Any, y: Any, options: dict[str, Any]) -> Any:
        if (formula := options.pop("formula")) is None:
            return super()._fit_model(X, y, options)
        parsed = parse_formula(formula, tuple(self._get_column_indices()))
        used_names = list_input_names((*parsed.variables, *parsed.offsets))
        indices = self._get_column_indices(with_aliases=True)
        names = {*used_names, *self._get_column_indices()}
        columns = {name: X[:, index] for name, index in indices.items() if name in names}
        (response, *_) = list_input_names([parsed.response] if parsed.response else []) or ("y",)
        if response in columns:
            raise HatmatrixError(
                f"The response of formula={formula!r} has the name of a feature. Rename it."
            )
        return hatmatrix.gam(formula, columns | {response: y}, **options)

    def _predict_matrix(self, X: Any) -> Floats:
        fit = self.fit_
        if (matrix := fit.predictor.matrix).parametric.moments is not None:
            # Without the moments there is no estimability check: an aliased coefficient is 0.
            matrix = replace(matrix, parametric=replace(matrix.parametric, moments=None))
            fit = replace(fit, predictor=replace(fit.predictor, matrix=matrix))
        return fit.predict(_densify_matrix(X[:, self._input_indices]))


@_estimator_dataclass
class RobustRegression(_LinearEstimator):
    """A linear model that down-weights outliers. The parameters are `robust_regression`'s."""

    _model = "robust_regression"
    method: str = "mm"
    seed: int = 0
    intercept: bool = True


@_estimator_dataclass
class NonlinearRegression(_Estimator):
    """Nonlinear least squares. The columns in `expression` are the feature names or x1, x2, ..."""

    _model = "nonlinear_regression"
    expression: str | None = None
    start: dict[str, float] | None = None
    bounds: dict[str, tuple[float | None, float | None]] | None = None
    max_iterations: int = 500

    def fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        return self._fit(X, y, _check_sample_weight(sample_weight), {})

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.regressor_tags.poor_score = True
        return tags


@_estimator_dataclass
class QuantileRegression(_RowSpaceEstimator):
    """Linear regression of one quantile, without a penalty."""

    _model = "quantile_regression"
    quantile: float = 0.5
    intercept: bool = True

    def fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        if np.ndim(self.quantile):
            raise HatmatrixError(f"quantile must be one number, not {self.quantile!r}.")
        return self._fit(X, y, _check_sample_weight(sample_weight), {})


class _CurveEstimator(_Estimator):
    """Smoothers of a few columns. `columns` selects them from X, by index or by feature name."""

    columns: Any

    def _fit_model(self, X: Any, y: Any, options: dict[str, Any]) -> Any:
        if (columns := options.pop("columns")) is None:
            return super()._fit_model(X, y, options)
        indices = self._get_column_indices()
        names = np.ravel(columns)
        if names.dtype.kind in "iub":
            names = np.array(list(indices))[names]
        table = {n: X[:, indices[check_choice("columns", n, indices)]] for n in names.tolist()}
        return getattr(hatmatrix, self._model)(table, y, **options)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.two_d_array = tags.regressor_tags.poor_score = self.columns is not None
        return tags


@_estimator_dataclass
class SmoothingSpline(_CurveEstimator):
    """A cubic smoothing spline in one column."""

    _model = "smoothing_spline"
    df: float | None = None
    smoothing: str | float = "reml"
    columns: Any = None


@_estimator_dataclass
class Loess(_CurveEstimator):
    """Local regression in up to four columns."""

    _model = "loess"
    span: str | float = 0.75
    degree: int = 2
    robust: bool = False
    columns: Any = None
