"""Predictions and intervals of a fit, for new rows or for its training rows."""

from collections.abc import Callable
from functools import partial
from itertools import compress
from typing import Any

import numpy as np

from hatmatrix.core.types import Floats
from hatmatrix.data.frames import is_instance_of
from hatmatrix.data.inputs import build_table_source
from hatmatrix.data.memory import create_matrix_source, get_matrix_indices
from hatmatrix.data.types import Weights
from hatmatrix.design.batch import Batch
from hatmatrix.design.model_frame import require_frame
from hatmatrix.design.prediction import evaluate_new_data, is_design_matrix
from hatmatrix.errors import format_list, warn
from hatmatrix.models.fit_protocol import FitLike
from hatmatrix.models.predictor import Predictor
from hatmatrix.models.training_domain import TrainingDomain
from hatmatrix.reporting.tables import Table


def predict_means(
    fit: FitLike, new: Any, scale: str | None, mean: bool, weights: Weights
) -> Floats:
    predictor = fit.predictor
    if scale == "link":
        return evaluate_column(fit, new, predictor.compute_eta)
    inverse = fit.get_response_inverse(scale)
    if not (mean and inverse.steps):
        if is_design_matrix(fit.design, new) and (eta := predictor.predict_matrix(new)) is not None:
            return inverse(predictor.link.invert(eta))
        return inverse(evaluate_column(fit, new, predictor.predict_block))
    sigma = predictor.get_error_scale()[0]

    def compute_means(batch: Batch, row_weights: Any) -> Table:
        return {
            "mean": inverse.compute_mean(
                predictor.predict_block(batch), sigma / np.sqrt(row_weights)
            )
        }

    weights = None if new is None else predictor.errors.resolve_new_weights(new, weights)
    return evaluate_rows(fit, new, compute_means, weights)[0]["mean"]


def predict_intervals(
    fit: FitLike,
    domain: TrainingDomain | None,
    new: Any,
    kind: str,
    level: float,
    weights: Weights,
    scale: str | None,
) -> tuple[Table, Any]:
    """Without a `domain`, every row is marked as extrapolated."""
    predictor, inverse = fit.predictor, fit.get_response_inverse(scale)
    if kind == "prediction" and new is not None:
        weights = predictor.errors.resolve_new_weights(new, weights)

    def compute_intervals(batch: Batch, row_weights: Any) -> Table:
        table = predictor.compute_intervals(batch, kind, level, row_weights)
        table = inverse.transform_intervals(table) if inverse.steps else table
        leverage = table.pop("leverage", None)
        flags = (
            domain.find_extrapolated(batch, leverage) if domain else np.ones(len(batch), dtype=bool)
        )
        return table | {"extrapolated": flags}

    return evaluate_rows(fit, new, compute_intervals, weights)


def evaluate_column(fit: FitLike, new: Any, compute: Callable[[Batch], Floats]) -> Floats:
    return evaluate_rows(fit, new, lambda batch, _: {"values": compute(batch)})[0]["values"]


def evaluate_rows(
    fit: FitLike, new: Any, compute: Callable[[Batch, Any], Table], weights: Weights = None
) -> tuple[Table, Any]:
    """Return the columns of `compute(batch, weights)`, and the rows' pandas index if any."""
    if new is not None:
        new = _name_candidate_columns(fit, new)
        if labels := fit.predictor.random_effect_labels:
            compute = partial(_flag_unseen_levels, compute, fit.predictor)
        table, index, undefined_count = evaluate_new_data(fit.design, new, compute, weights)
        if labels:
            _report_unseen_levels(table, labels)
        if undefined_count:
            reason = fit.predictor.undefined_reason
            warn(f"{undefined_count:,} of the predictions are NaN: {reason}.")
        return table, index
    frame, errors = require_frame(fit.frame, "a result for the rows used"), fit.predictor.errors

    def evaluate_block(batch: Batch) -> Table:
        row_weights = errors.compute_row_weights(batch)
        return compute(batch, 1.0 if row_weights is None else row_weights) | {
            "row": batch.positions
        }

    table = frame.collect_arrays(evaluate_block)
    rows, index = table.pop("row"), frame.source.index
    return table, None if index is None else index[rows]


def _flag_unseen_levels(
    compute: Callable[[Batch, Any], Table], predictor: Predictor, batch: Batch, weights: Any
) -> Table:
    return compute(batch, weights) | {"(unseen)": predictor.find_unseen_levels(batch)}


def _report_unseen_levels(table: Table, labels: tuple[str, ...]) -> None:
    """Move the flags into the column `extrapolated` if `table` has one, and otherwise warn."""
    is_unseen = table.pop("(unseen)")
    if "extrapolated" in table:
        table["extrapolated"] |= is_unseen.any(axis=1)
    elif is_unseen.any():
        warn(
            f"{is_unseen.any(axis=1).sum():,} of the {len(is_unseen):,} rows have a level of "
            f"{format_list(list(compress(labels, is_unseen.any(axis=0))))} that was not fitted. "
            "Their random effect is 0, which gives the population-level prediction."
        )


def _name_candidate_columns(fit: FitLike, new: Any) -> Any:
    """Name the columns of a matrix that holds every candidate input. Other data is kept."""
    names = fit.training.candidate_inputs
    if len(names) <= len(fit.design.inputs):
        return new
    if is_instance_of(new, "pandas", "DataFrame"):
        is_unnamed = new.columns.dtype.kind == "i" and names == tuple(
            get_matrix_indices(new.shape[1])
        )
        return new.set_axis(list(names), axis=1) if is_unnamed else new
    if is_instance_of(new, "pandas", "Series"):
        return new
    if (source := build_table_source(new)) is not None:
        return source
    source = create_matrix_source(new)
    is_one_row = len(fit.design.inputs) != 1 and np.shape(new) == (len(names),)
    if is_one_row or len(source.names) == len(names):
        return create_matrix_source(new, {name: index for index, name in enumerate(names)})
    return new
