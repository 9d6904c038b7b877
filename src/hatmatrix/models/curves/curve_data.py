"""Validation and scaling of the training data of a curve."""

import numbers
import operator
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from hatmatrix.core.types import Floats
from hatmatrix.design.batch import Batch
from hatmatrix.design.design import Design
from hatmatrix.design.model_frame import ModelFrame
from hatmatrix.errors import HatmatrixError, check_number, format_list
from hatmatrix.solvers.curves.ordered import sort_together


def check_predictors(design: Design, model: str, max_count: int = 1) -> None:
    """Refuse a formula whose right side is not plain numeric predictors."""
    count = len(design.variables)
    if not 1 <= count <= max_count:
        expected = "one predictor" if max_count == 1 else f"1 to {max_count} predictors"
        labels = f" ({format_list(v.label for v in design.variables)})" * bool(count)
        raise HatmatrixError(
            f"{model} takes {expected}, but the formula has {count}{labels}. "
            "For a curve beside other terms use gam, or ols with ns()."
        )
    for variable in design.variables:
        if variable.levels is not None or variable.width not in (None, 1):
            raise HatmatrixError(f"{model} needs {variable.label!r} to be one numeric column.")
    if not design.intercept:
        raise HatmatrixError(f"{model} always has an intercept. Leave out the '0' or '- 1'.")
    if sum(len(term.variables) == 1 for term in design.terms) < count:
        raise HatmatrixError(f"{model} lets its predictors interact already. Join them with '+'.")


def check_positive(option: str, value: object) -> float:
    if isinstance(value, numbers.Real) and value <= 0:
        raise HatmatrixError(f"{option} must be positive, not {value!r}.")
    return check_number(option, value)


def get_predictors(batch: Batch) -> Floats:
    """Return a vector for one predictor, or a column for each of several."""
    count = len(batch.design.variables)  # the columns of any x:z come after these
    return batch.dense[:, 1] if count == 1 else batch.dense[:, 1 : 1 + count]


@dataclass(frozen=True, eq=False)
class Scaling:
    """Solvers receive `(x - origin) / scale`, `y - response_mean` and `weights / mean_weight`."""

    origin: Floats
    scale: Floats
    response_mean: float
    mean_weight: float
    log_weight_sum: float
    total_ss: float


def _copy_columns(frame: ModelFrame) -> list[Floats]:
    """Return copies of x, y and any weights."""

    def get_columns(batch: Batch) -> dict[str, Floats]:
        weights = {} if batch.weights is None else {"w": batch.weights}
        return {"x": get_predictors(batch), "y": batch.response, **weights}

    if (row_count := frame.source.row_count) is not None:
        # A single batch needs no concatenation, and all its rows share one interpolation.
        frame.chunk_rows = max(row_count, 1)
        columns = frame.reduce_blocks(get_columns, operator.or_).values()
    else:
        columns = frame.collect_arrays(get_columns).values()
    if len(frame.design.variables) == 1:
        return sort_together(*columns)
    return [np.array(column, order="C") for column in columns]


def read_rows(
    frame: ModelFrame,
    model: str,
    compute_scale: Callable[[Floats], Floats] | None = None,
    max_count: int = 1,
) -> tuple[Floats, Floats, Floats, Scaling]:
    """Return scaled x, y and weights in memory, sorted by x if there is one predictor."""
    check_predictors(frame.design, model, max_count)
    x, y, *weights = _copy_columns(frame)
    extents = [x[-1] - x[0]] if x.ndim == 1 else np.ptp(x, axis=0)
    for variable, extent in zip(frame.design.variables, extents, strict=True):
        if not extent:
            raise HatmatrixError(
                f"{variable.label!r} is constant, so no curve in it can be fitted."
            )
    origin = np.array(x[len(x) // 2], ndmin=1) if x.ndim == 1 else np.median(x, axis=0)
    x -= origin
    scale = np.array(compute_scale(x) if compute_scale else 1.0, ndmin=1)
    if compute_scale:
        x /= scale
    mean_weight, log_weight_sum = 1.0, 0.0
    w = weights[0] if weights else np.ones(len(y))
    if weights:
        mean_weight, log_weight_sum = w.sum() / len(w), np.log(w).sum()
        w /= mean_weight
    is_constant = y[0] == y[-1] and y.min() == y.max()
    response_mean = y[0] if is_constant else np.einsum("i,i", w, y) / len(y)
    y -= response_mean
    total = np.einsum("i,i,i", w, y, y)
    return (
        x,
        y,
        w,
        Scaling(origin, scale, *map(float, (response_mean, mean_weight, log_weight_sum, total))),
    )
