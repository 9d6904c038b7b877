"""The candidate models of a comparison."""

import inspect
import math
from annotationlib import Format
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np
lazy from sklearn.base import clone, is_classifier
lazy from sklearn.utils.validation import has_fit_parameter

import hatmatrix
from hatmatrix.analysis.dataset import Dataset
from hatmatrix.analysis.fold_schemes import list_index_pairs
from hatmatrix.core.folds import FoldSplits
from hatmatrix.core.types import Floats
from hatmatrix.design.batch import compute_variable_values
from hatmatrix.errors import HatmatrixError, check_choice
from hatmatrix.families.exponential import Distribution
from hatmatrix.families.family import get_family
from hatmatrix.formula.parser import format_expression
from hatmatrix.formula.terms import format_formula
from hatmatrix.models.forest.random_forest import has_scikit_learn

FOREST = "random_forest"
# Simplest first. The order breaks ties between models of the same size.
BUILTIN_MODELS = (
    *("mean", "ols", "glm", "stepwise", "lasso", "ridge", "elastic_net", "pcr", "pls", "gam"),
    FOREST,
)
_GAUSSIAN_MODELS = ("ols", "pcr", "pls")
_PENALIZED_MODELS = ("lasso", "ridge", "elastic_net")
# The family with the same mean model and no extra parameter. Its deviance is a proper score.
_BASE_FAMILIES = {
    "quasibinomial": "binomial",
    "quasipoisson": "poisson",
    "negative_binomial": "poisson",
}
# The default grid costs twenty times as much in every fold, for no measurable gain in RMSE.
_ELASTIC_NET_MIXES = [0.1, 0.3, 0.5, 0.7, 0.9]
_FOREST_TREE_COUNT, _MAX_FOREST_ROWS = 40, 10_000

# These models expand factors into dense matrices, at a cost that is cubic in the number of
# indicator columns. Above its limit a model is skipped, unless `models` names it.
_MAX_DEFAULT_INDICATORS = dict.fromkeys(("stepwise", "lasso", "pcr", "pls", "gam", FOREST), 500)
_MAX_DEFAULT_INDICATORS |= {"elastic_net": 250, "ridge": 750}
_MAX_REQUESTED_INDICATORS = 2000
_MAX_DENSE_VALUES = 100_000_000


class Estimator(Protocol):
    """A scikit-learn regressor or classifier."""

    def fit(self, X: Any, y: Any) -> Any: ...
    def predict(self, X: Any) -> Any: ...


type ModelSpec = str | Callable[..., Any] | Estimator
type ModelSpecs = ModelSpec | Sequence[ModelSpec] | Mapping[str, ModelSpec]


class FoldPrediction(NamedTuple):
    """The predictions for a fold's test rows, and the number of slopes in the fitted model."""

    predictions: Floats
    size: float


class SkippedModel(NamedTuple):
    """A model that is not fitted, because the design has too many indicator columns."""

    reason: str


class ModelCall(NamedTuple):
    """The call `hatmatrix.model(formula, data, **options)`, without `folds` and `weights`."""

    model: str
    formula: str
    options: dict[str, Any]


type Candidate = Callable[[Dataset, Dataset], FoldPrediction] | SkippedModel


def build_candidates(
    models: ModelSpecs | None, dataset: Dataset, seed: int
) -> dict[str, Candidate]:
    is_default = models is None
    if models is None:
        models = list_default_models(dataset)
    if isinstance(models, Mapping):
        specs = {str(name): model for name, model in models.items()}
    else:
        specs = {}
        items: Sequence[Any] = models if isinstance(models, list | tuple) else [models]
        for model in items:
            name = model if isinstance(model, str) else _get_model_name(model)
            specs[f"{name} {len(specs) + 1}" if name in specs else name] = model
    if not specs:
        raise HatmatrixError("models must contain at least one model.")
    return {name: _build_candidate(spec, dataset, seed, is_default) for name, spec in specs.items()}


def list_default_models(dataset: Dataset) -> list[str]:
    excluded = {"mean", *(_GAUSSIAN_MODELS if dataset.family_options else ["glm"])}
    if not dataset.additive_formula:
        excluded.add("gam")
    if not (has_scikit_learn() and _supports_forest(dataset)):
        excluded.add(FOREST)
    return [name for name in BUILTIN_MODELS if name not in excluded]


def get_base_family(dataset: Dataset) -> str:
    family = dataset.family_options.get("family", "gaussian")
    return _BASE_FAMILIES.get(family, family)


def get_scoring_distribution(dataset: Dataset) -> Distribution:
    power = dataset.family_options.get("power")
    return get_family(get_base_family(dataset), power=power).distribution


def get_model_options(model: str, dataset: Dataset, seed: int) -> dict[str, Any]:
    """Return the options with which a built-in model is compared, other than `folds`."""
    options = {} if model in (FOREST, *_GAUSSIAN_MODELS) else dict(dataset.family_options)
    # A quasi family has no AIC, and a penalized fit estimates no dispersion.
    is_quasi = model == "stepwise" and options.get("family", "").startswith("quasi")
    if dataset.family_options and (is_quasi or model in (FOREST, *_PENALIZED_MODELS)):
        options["family"] = get_base_family(dataset)
    if model == "elastic_net":
        options["mix"] = [0.5] if dataset.family_options else _ELASTIC_NET_MIXES
    if model == "ridge" and dataset.has_groups:  # GCV treats the rows as independent.
        options["k"] = "cv"
    is_seeded = model in ("lasso", "elastic_net", "pcr", "pls", FOREST)
    return options | ({"seed": seed} if seed and is_seeded else {})


def build_model_call(model: str, dataset: Dataset, seed: int) -> ModelCall:
    """Return the call that fits a built-in model."""
    design, formula = dataset.design, dataset.linear_formula
    if model == "mean":
        assert design.response
        formula = format_formula(format_expression(design.response), [], True, design.offsets)
        model = "glm" if dataset.family_options else "ols"
    elif model == "gam":
        formula = dataset.additive_formula or formula
    return ModelCall(model, formula, get_model_options(model, dataset, seed))


def _supports_forest(dataset: Dataset) -> bool:
    is_binomial = get_base_family(dataset) == "binomial"
    return not dataset.family_options or (is_binomial and not dataset.design.offsets)


def accepts_folds(model: Callable[..., Any]) -> bool:
    """Whether the function has a `folds` parameter that the user has not bound to labels."""
    bound = getattr(model, "keywords", {}).get("folds", 0)
    return _has_parameter(model, "folds") and isinstance(bound, int)


def _has_parameter(model: Callable[..., Any], name: str) -> bool:
    return name in inspect.signature(model, annotation_format=Format.STRING).parameters


def _get_model_name(model: Any) -> str:
    return getattr(getattr(model, "func", model), "__name__", type(model).__name__)


def _build_candidate(model: Any, dataset: Dataset, seed: int, is_default: bool) -> Candidate:
    if isinstance(model, str):
        name = check_choice("models", model.replace("-", "_"), BUILTIN_MODELS)
        is_unsupported = name == FOREST and not _supports_forest(dataset)
        if is_unsupported or (dataset.family_options and name in _GAUSSIAN_MODELS):
            raise HatmatrixError(
                f"models={name!r} does not support family={dataset.family_options['family']!r} "
                f"with this formula. Choose from {', '.join(list_default_models(dataset))}."
            )
        if skipped := _check_indicator_count(name, dataset, is_default):
            return skipped
        function, formula, options = build_model_call(name, dataset, seed)
        fit_model = partial(getattr(hatmatrix, function), **options)
        return partial(_fit_forest if name == FOREST else _fit_function, fit_model, formula)
    if hasattr(model, "fit") and hasattr(model, "predict"):
        return partial(_fit_estimator, model)
    if callable(model):
        is_additive = _get_model_name(model) == "gam" and dataset.additive_formula
        bound = getattr(model, "keywords", {}).keys()
        if _has_parameter(model, "family") and "family" not in bound:
            options = get_model_options(_get_model_name(model), dataset, 0)
            names = (options.keys() & dataset.family_options.keys()) - bound
            model = partial(model, **{name: options[name] for name in names})
        return partial(_fit_function, model, is_additive or dataset.linear_formula)
    raise HatmatrixError(
        "Each item of models must be a name, a hatmatrix function or a scikit-learn estimator, "
        f"not {type(model).__name__}."
    )


def _check_indicator_count(model: str, dataset: Dataset, is_default: bool) -> SkippedModel | None:
    if model not in _MAX_DEFAULT_INDICATORS:
        return None
    limit = _MAX_DEFAULT_INDICATORS[model] if is_default else _MAX_REQUESTED_INDICATORS
    if (count := dataset.indicator_count) <= limit:
        return None
    reason = f"Skipped: the factors make {count:,} columns, and the limit is {limit:,}."
    if count <= _MAX_REQUESTED_INDICATORS:
        reason += " Name it in models= to fit it."
    return SkippedModel(reason)


def _fit_function(
    model: Callable[..., Any], formula: str, training: Dataset, test: Dataset
) -> FoldPrediction:
    options = training.options
    if training.fold_scheme != "random" and accepts_folds(model):
        options["folds"] = training.assign_inner_folds(getattr(model, "keywords", {}).get("folds"))
    fit = model(formula, training.source, **options)
    if getattr(fit, "is_multiple", False):
        raise HatmatrixError("compare scores one prediction per row, so quantile must be a number.")
    if hasattr(fit, "coef") and _get_model_name(model) != "gam":
        size = np.count_nonzero(np.nan_to_num(fit.coef[fit.design.intercept :]))
    else:
        size = fit.statistics().get("df_model", math.nan)
    return FoldPrediction(fit.predict(test.source), float(size))


def _collect_arrays(dataset: Dataset) -> dict[str, Floats]:
    first_slope, column_count = int(dataset.design.intercept), len(dataset.design.names)
    if len(dataset) * dataset.indicator_count > _MAX_DENSE_VALUES:
        raise HatmatrixError(
            f"Skipped: a dense X of {len(dataset):,} rows by {column_count:,} columns exceeds the "
            f"limit of {_MAX_DENSE_VALUES:,} values."
        )
    return dataset.build_frame().collect_arrays(
        lambda batch: {"x": batch.to_dense()[:, first_slope:-1], "y": batch.response}
    )


def _fit_estimator(estimator: Any, training: Dataset, test: Dataset) -> FoldPrediction:
    estimator, options = clone(estimator), {}
    if training.family_options and training.design.offsets:
        raise HatmatrixError(f"{type(estimator).__name__} does not support an offset with family=.")
    if is_classifier(estimator):
        if get_base_family(training) != "binomial" or not hasattr(estimator, "predict_proba"):
            raise HatmatrixError("A classifier requires family='binomial' and predict_proba.")
        if set(np.unique(training.y)) != {0, 1}:
            raise HatmatrixError("A classifier requires both 0 and 1, and no other response.")
    if training.weights is not None:
        if not has_fit_parameter(estimator, "sample_weight"):
            raise HatmatrixError(f"{type(estimator).__name__}.fit does not accept sample_weight.")
        options["sample_weight"] = training.weights
    if training.has_groups:
        _set_inner_folds(estimator, training)
    training_arrays, test_arrays = _collect_arrays(training), _collect_arrays(test)
    estimator.fit(training_arrays["x"], training_arrays["y"], **options)
    if is_classifier(estimator):
        return FoldPrediction(estimator.predict_proba(test_arrays["x"])[:, 1], math.nan)
    offset = test.y - test_arrays["y"]
    return FoldPrediction(np.ravel(estimator.predict(test_arrays["x"])) + offset, math.nan)


def _set_inner_folds(estimator: Any, training: Dataset) -> None:
    """Replace each `cv` that is a fold count or None, in a pipeline too, by the inner folds."""
    parameters = estimator.get_params()
    for name, cv in parameters.items():
        *parents, leaf = name.split("__")
        # An estimator inside a search is fitted to other rows, which these indices do not fit.
        is_nested = any("__".join([*parents[:i], "cv"]) in parameters for i in range(len(parents)))
        if leaf == "cv" and isinstance(cv, int | None) and not is_nested:
            folds = training.assign_inner_folds(cv)
            if isinstance(folds, np.ndarray):
                folds = list_index_pairs(folds, FoldSplits())
            if not isinstance(folds, int):
                estimator.set_params(**{name: folds})


def _fit_forest(
    model: Callable[..., Any], formula: str, training: Dataset, test: Dataset
) -> FoldPrediction:
    """Fit fewer trees than the default to a sample, which slightly overstates the error."""
    if len(training) > _MAX_FOREST_ROWS:
        rows = [np.random.default_rng(0).choice(len(training), _MAX_FOREST_ROWS, replace=False)]
        for variable in training.design.variables:  # The sample must have every level.
            if variable.levels is not None:
                codes = compute_variable_values(variable, training.columns).codes
                rows.append(np.unique(codes, return_index=True)[1])
        training = training.select_rows(np.unique(np.concatenate(rows)))
    return _fit_function(partial(model, trees=_FOREST_TREE_COUNT), formula, training, test)
