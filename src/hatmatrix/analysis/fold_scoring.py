"""Fits every candidate in every fold, and ranks them by their held-out loss."""

import math
import warnings
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from hatmatrix.analysis import metrics
from hatmatrix.analysis.candidate_models import (
    BUILTIN_MODELS,
    Candidate,
    SkippedModel,
    get_scoring_distribution,
)
from hatmatrix.analysis.dataset import Dataset
from hatmatrix.core.types import Floats, Ints
from hatmatrix.design.batch import compute_variable_values
from hatmatrix.errors import HatmatrixError, HatmatrixWarning
from hatmatrix.reporting.tables import Table
from hatmatrix.runtime.threads import raise_if_cancelled
from hatmatrix.solvers.cross_validation import map_folds, summarize_folds

_MAX_CONCURRENT_INDICATORS = 500


def cross_validate(dataset: Dataset, candidates: Mapping[str, Candidate]) -> Table:
    """Return the table of `compare`. Every model is scored on the same rows."""
    failures = {name: c.reason for name, c in candidates.items() if isinstance(c, SkippedModel)}
    weights = np.ones(len(dataset)) if dataset.weights is None else dataset.weights

    def predict_fold(fold: int, advance: Callable[[], None]) -> _FoldResult:
        training_rows, test_rows, excluded_rows = _split_rows(dataset, fold)
        training, test = dataset.select_rows(training_rows), dataset.select_rows(test_rows)
        predictions = np.full((len(candidates), len(test)), np.nan)
        sizes = np.full(len(candidates), np.nan)
        for index, (name, candidate) in enumerate(candidates.items()):
            raise_if_cancelled()
            if len(test) and name not in failures and callable(candidate):
                try:
                    predictions[index], sizes[index] = candidate(training, test)
                except HatmatrixError as error:
                    failures[name] = str(error)
            advance()
        return _FoldResult(test_rows, excluded_rows, predictions, sizes)

    with warnings.catch_warnings():
        # A row with a NaN prediction from any model is excluded below, for all models.
        warnings.simplefilter("ignore", HatmatrixWarning)
        # Concurrent folds would each hold several square matrices of the indicator columns.
        is_serial = dataset.indicator_count > _MAX_CONCURRENT_INDICATORS
        results = map_folds(predict_fold, dataset.test_row_counts, len(candidates), is_serial)
    if not any(len(result.test_rows) for result in results):
        raise HatmatrixError(
            "Every test row has a factor level that is absent from its training rows. "
            "Remove the factor that identifies the folds from the formula."
        )
    is_fitted = np.array([name not in failures for name in candidates])
    if not is_fitted.any():
        raise HatmatrixError(next(iter(failures.values())))
    scored: list[metrics.ScoredFold] = []
    fold_sizes = []
    is_excluded = np.zeros(len(dataset), dtype=bool)
    for test_rows, excluded_rows, predictions, sizes in results:
        is_finite = np.isfinite(predictions[is_fitted]).all(axis=0)
        is_excluded[excluded_rows] = is_excluded[test_rows[~is_finite]] = True
        if len(rows := test_rows[is_finite]):
            scored.append((dataset.y[rows], weights[rows], predictions[is_fitted][:, is_finite]))
            fold_sizes.append(sizes)
    if len(scored) < 2:
        raise HatmatrixError("Fewer than two folds have test rows that every model can predict.")
    distribution = get_scoring_distribution(dataset)
    losses = [metrics.compute_mean_losses(distribution, fold) for fold in scored]
    pooled = summarize_folds(losses, np.array([fold[1].sum() for fold in scored]))
    metric, error, std_error = metrics.get_metric_name(distribution), pooled.error, pooled.std_error
    if metric == "rmse":
        error = np.sqrt(error)
        std_error = std_error / np.where(error == 0, 1.0, 2 * error)
    scores = {metric: error, "std_error": std_error}
    if metric == "log_loss":
        scores["auc"] = metrics.compute_aucs(scored)
    scores["size"] = np.mean(fold_sizes, axis=0)[is_fitted]
    scores = {
        name: np.where(is_fitted, values[is_fitted.cumsum() - 1], np.nan)
        for name, values in scores.items()
    }
    remark = (
        f"Scored without {is_excluded.sum():,} of the rows, which some model cannot predict from "
        "the other folds."
    )
    remarks = [failures.get(name, remark if is_excluded.any() else "") for name in candidates]
    return _rank_models(list(candidates), scores, metric, remarks)


class _FoldResult(NamedTuple):
    """`predictions` has a row for each model and a column for each of `test_rows`."""

    test_rows: Ints
    excluded_rows: Ints
    predictions: Floats
    sizes: Floats


def _split_rows(dataset: Dataset, fold: int) -> tuple[Ints, Ints, Ints]:
    """Return a fold's training rows, its test rows, and the rows excluded from its test rows.

    A row is excluded if the training rows lack one of its levels. With random folds it is then
    used for training; with groups that would leak information about the group's other rows.
    """
    group_masks = dataset.splits.select_groups(fold, dataset.folds.max() + 1)
    is_training, is_test = (mask[dataset.folds] for mask in group_masks)
    has_new_level = np.zeros(len(dataset), dtype=bool)
    for variable in dataset.design.variables:
        if variable.levels is not None:
            codes = compute_variable_values(variable, dataset.columns).codes
            has_new_level |= ~np.isin(codes, codes[is_training])
    is_excluded = is_test & has_new_level
    if not dataset.has_groups:
        is_training |= is_excluded
    return (
        np.flatnonzero(is_training),
        np.flatnonzero(is_test & ~is_excluded),
        np.flatnonzero(is_excluded),
    )


def _rank_models(
    names: list[str], scores: Mapping[str, Floats], metric: str, remarks: list[str]
) -> Table:
    error, std_error, sizes = scores[metric], scores["std_error"], scores["size"]
    order = np.argsort(error, kind="stable")
    near_best = np.flatnonzero(error <= (error[order[0]] + std_error[order[0]]) * (1 + 1e-9))

    def get_complexity(index: int) -> tuple[float, int]:
        size = math.inf if np.isnan(sizes[index]) else round(sizes[index])
        return size, (*BUILTIN_MODELS, names[index]).index(names[index])

    return {
        "model": [names[index] for index in order],
        **{name: values[order] for name, values in scores.items()},
        "recommended": order == min(near_best.tolist(), key=get_complexity),
        "remark": [remarks[index] for index in order],
    }
