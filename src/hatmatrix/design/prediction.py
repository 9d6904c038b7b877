"""A learned design applied to new data, with a result for every row."""

import numbers
from collections.abc import Callable
from typing import Any

import numpy as np

from hatmatrix.data.frames import is_instance_of
from hatmatrix.data.inputs import build_table_source
from hatmatrix.data.memory import append_arrays, create_matrix_source, get_matrix_indices
from hatmatrix.data.source import Chunk, Source
from hatmatrix.data.units import convert_units
from hatmatrix.design.batch import Batch, ModelVariables, build_batch
from hatmatrix.design.design import Design, Variable
from hatmatrix.design.frame_builder import WEIGHTS, select_columns
from hatmatrix.design.model_frame import choose_block_rows, concatenate_parts, copy_views
from hatmatrix.design.scan import scan_source
from hatmatrix.errors import HatmatrixError
from hatmatrix.formula.parser import build_name

type Columns = dict[str, Any]


def build_prediction_source(
    design: Design, new: Any, extra_columns: tuple[str, ...] = ()
) -> Source:
    """Return the source of `new`. A table is matched by name, and an array by column order."""
    if is_instance_of(new, "pandas", "Series") and all(name in new.index for name in design.inputs):
        new = new.to_dict()  # a row of a frame
    source = build_table_source(new)
    is_unnamed = design.inputs == tuple(get_matrix_indices(len(design.inputs))) and design.inputs
    if is_unnamed and is_instance_of(new, "pandas", "DataFrame") and new.columns.dtype.kind == "i":
        source = None
    if source is None:
        source = create_matrix_source(
            new, {name: index for index, name in enumerate(design.inputs)}
        )
    source = source.with_empty_rows()
    if design.decimal:
        source = source.with_default_decimal(design.decimal)
    if text_inputs := design.text_inputs:
        source = source.with_text_columns(text_inputs)
    source = select_columns(
        source, list(dict.fromkeys(design.inputs + extra_columns)), "The new data"
    )
    return convert_units(
        source, {name: unit for name, unit in design.units.items() if name in design.inputs}
    )


def is_design_matrix(design: Design, new: Any) -> bool:
    """Return whether `new` is a matrix of exactly the columns of X."""
    if type(new) is not np.ndarray or new.dtype != np.float64 or design.offsets:
        return False
    return design.plain_inputs is not None and new.shape[1:] == (len(design.inputs),)


def evaluate_new_data(
    design: Design, new: Any, compute: Callable[[Batch, Any], Columns], weights: Any = None
) -> tuple[Columns, Any, int]:
    """Apply `compute(batch, weights)` to the rows of `new`.

    Return its columns, with NaN where an input is missing; the pandas index; and the number of
    complete rows with NaN in the first column.
    """
    source = build_prediction_source(design, new, (weights,) if isinstance(weights, str) else ())
    model_variables, common_weight = ModelVariables(), 1.0
    if isinstance(weights, numbers.Real):
        common_weight = float(weights)
    elif weights is not None:
        if not isinstance(weights, str):
            source, weights = append_arrays(source, {WEIGHTS: weights}), WEIGHTS
        model_variables = ModelVariables(auxiliary={WEIGHTS: Variable(build_name(weights))})

    def evaluate_chunk(chunk: Chunk) -> tuple[list[Columns], int]:
        batch = build_batch(design, chunk, model_variables)
        row_weights = batch.extras.get(WEIGHTS, common_weight)
        if not np.all(row_weights > 0):
            raise HatmatrixError(
                f"The weights of new rows must be positive, but one is {np.min(row_weights):g}."
            )
        columns = copy_views(compute(batch, row_weights))
        undefined_count = int(np.isnan(next(iter(columns.values()))).sum())
        return [_restore_dropped_rows(columns, batch)], undefined_count

    parts, undefined_count = scan_source(
        source,
        evaluate_chunk,
        lambda a, b: (a[0] + b[0], a[1] + b[1]),
        choose_block_rows(design, source),
    )
    return concatenate_parts(parts), source.index, undefined_count


def _restore_dropped_rows(columns: Columns, batch: Batch) -> Columns:
    if batch.kept_rows is None:
        return columns
    filled = {}
    for name, values in columns.items():
        fill_value = False if values.dtype == bool else np.nan
        filled[name] = np.full((batch.chunk.size, *values.shape[1:]), fill_value)
        filled[name][batch.kept_rows] = values
    return filled
