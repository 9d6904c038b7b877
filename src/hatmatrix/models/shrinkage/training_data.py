"""The input of a shrinkage solver: moments by fold from tall data, and the rows from wide data."""

import functools
import numbers
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
lazy from scipy import sparse

from hatmatrix.core import moments
from hatmatrix.core.design_block import CategoricalBlock, DesignBlock
from hatmatrix.core.folds import assign_folds
from hatmatrix.core.types import Floats, Ints
from hatmatrix.data.source import MatrixColumns
from hatmatrix.design.batch import Batch
from hatmatrix.design.fold_assignment import check_fold_memory
from hatmatrix.design.model_frame import ModelFrame
from hatmatrix.errors import HatmatrixError
from hatmatrix.families.exponential import Binomial, Distribution
from hatmatrix.models.generalized.response import check_response

_MAX_ALWAYS_GRAM_WIDTH = 1000
_MAX_DENSE_VALUES = 500_000_000
_BLOCK_VALUES = 1_200_000


def count_predictors(frame: ModelFrame) -> int:
    count = len(frame.design.names) - frame.design.intercept
    if not count:
        raise HatmatrixError("The model has no predictors, so there is nothing to shrink.")
    return count


def needs_rows(frame: ModelFrame) -> bool:
    """Whether the rows take less memory and time than their cross-products would."""
    width, row_count = count_predictors(frame), frame.source.row_count
    if width >= moments.MAX_COLUMNS:
        return True
    masks = frame.splits.masks
    if masks is not None and masks.shape[-1] * width > (row_count or frame.n):
        return True  # overlapping folds split the rows into many small groups
    if row_count is not None:
        return row_count <= width * (1 if width <= _MAX_ALWAYS_GRAM_WIDTH else 2)
    return width > _MAX_ALWAYS_GRAM_WIDTH and frame.n <= 2 * width


@dataclass
class _InterceptBlock(DesignBlock):
    folds: Ints = field(kw_only=True)


def _prepend_intercept(get_groups: Callable[[Batch], Ints], batch: Batch) -> _InterceptBlock:
    """Add a column of ones to a model with no intercept, so that its moments include the means."""
    dense = np.column_stack([np.ones(len(batch)), batch.dense])
    categoricals = [
        CategoricalBlock(categorical.columns + 1, categorical.codes, categorical.values)
        for categorical in batch.categoricals
    ]
    indices, width = np.append(0, batch.dense_columns + 1), batch.width + 1
    return _InterceptBlock(
        dense, indices, categoricals, width, batch.weights, folds=get_groups(batch)
    )


def _assign_groups(frame: ModelFrame, folds: Any, seed: Any) -> tuple[int, Callable[[Batch], Ints]]:
    if folds is None:
        return 1, lambda batch: np.zeros(len(batch), np.intp)
    return frame.assign_groups(folds, seed)


def compute_centered_moments(
    frame: ModelFrame, folds: Any, seed: Any, refine: bool
) -> moments.GroupMoments:
    """The moments of [1 X y] in each fold; or in one group, if `folds` is None."""
    design = frame.design
    if design.intercept and folds is not None:
        return frame.compute_fold_moments(folds, seed, refine)
    if design.intercept:
        return moments.compute_group_moments(frame, True, design.tolerance, None, 1, refine)
    count, get_groups = _assign_groups(frame, folds, seed)
    tolerance = np.append(moments.PLAIN_TOLERANCE, design.tolerance)
    check_fold_memory(count, len(tolerance))
    rows = frame.map_blocks(functools.partial(_prepend_intercept, get_groups))
    return moments.compute_group_moments(
        rows, True, tolerance, lambda block: block.folds, count, refine
    )


@dataclass(frozen=True, eq=False)
class TrainingRows:
    """The rows used, without the intercept. `matrix` may be the caller's, so it is only read."""

    matrix: Any
    y: Floats
    weights: Floats
    folds: Ints
    offset: Floats | None


def is_binary(distribution: Distribution | None, y: Floats) -> bool:
    return isinstance(distribution, Binomial) and not (y * (1 - y)).any()


def _stratify_folds(y: Floats, count: int, seed: int) -> Ints:
    """Assign the rarer class first, so that its rows are spread evenly over the folds."""
    ordinals = np.empty(len(y), np.intp)
    ordinals[np.argsort(y == (y.mean() > 0.5), kind="stable")] = np.arange(len(y))
    return assign_folds(ordinals, count, seed)


def load_rows(
    frame: ModelFrame,
    folds: Any,
    seed: Any,
    source_matrix: Any = None,
    as_sparse: bool = False,
    distribution: Distribution | None = None,
) -> TrainingRows:
    """`source_matrix` has a row per row of the source, and replaces the frame's columns.

    With a `distribution`, y is validated and the offset is not subtracted from it.
    """
    design, source = frame.design, frame.source
    columns = source.resident_columns
    if source_matrix is None and isinstance(columns, MatrixColumns):
        source_matrix = columns.matrix
        if needs_rows(frame):  # then no earlier pass has fixed the chunks
            frame.chunk_rows = max(_BLOCK_VALUES // source_matrix.shape[1], 1)
    (count, get_groups), predictors = (
        _assign_groups(frame, folds, seed),
        slice(int(design.intercept), -1),
    )
    if is_built := source_matrix is None and not as_sparse:
        rows = source.row_count or frame.n
        if rows * len(design.names) > _MAX_DENSE_VALUES:
            raise HatmatrixError(
                f"This model holds its {rows:,} rows by {len(design.names):,} columns in memory, "
                f"and the limit for that is {_MAX_DENSE_VALUES:,} values."
            )

    def extract_columns(batch: Batch) -> dict[str, Any]:
        weights = np.ones(len(batch)) if batch.weights is None else batch.weights
        columns = {"row": batch.positions, "y": batch.response, "weight": weights}
        if distribution is not None:
            columns["y"] = check_response(batch, distribution)
            columns |= {} if batch.offset is None else {"offset": batch.offset}
        return (
            columns
            | {"fold": get_groups(batch)}
            | ({"x": batch.to_dense()[:, predictors]} if is_built else {})
        )

    table = frame.collect_arrays(extract_columns)
    if is_built:
        matrix = table["x"]
    elif source_matrix is None:
        matrix = _build_sparse_matrix(frame)[:, predictors]
    else:
        matrix = (
            source_matrix
            if len(table["row"]) == source_matrix.shape[0]
            else source_matrix[table["row"]]
        )
    matrix = matrix.astype(np.float64, copy=False)
    if isinstance(folds, numbers.Real) and is_binary(distribution, table["y"]):
        table["fold"] = _stratify_folds(table["y"], count, seed)
    return TrainingRows(matrix, table["y"], table["weight"], table["fold"], table.get("offset"))


def _build_sparse_matrix(frame: ModelFrame) -> Any:
    """[X y] as a sparse matrix, for factors with so many levels that dummies would not fit."""
    block = frame.materialize_rows()
    rows, columns = np.nonzero(block.dense)
    parts = [(block.dense[rows, columns], rows, block.dense_columns[columns])]
    for categorical in block.categoricals:
        rows = np.flatnonzero(categorical.codes)
        values = np.ones(len(rows)) if categorical.values is None else categorical.values[rows]
        parts.append((values, rows, categorical.columns[categorical.codes[rows] - 1]))
    values, rows, columns = map(np.concatenate, zip(*parts, strict=True))
    return sparse.csc_array((values, (rows, columns)), shape=(len(block), block.width))
