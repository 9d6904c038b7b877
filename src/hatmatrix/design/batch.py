"""Conversion of a chunk to rows of [X y]. Missing rows are dropped and invalid values rejected."""

import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from hatmatrix.core import double_double
from hatmatrix.core.design_block import DesignBlock, take_rows
from hatmatrix.core.types import Floats, Ints, Mask
from hatmatrix.data.columns import convert_to_categorical, find_missing
from hatmatrix.data.source import Categorical, Chunk, Column, MatrixColumns
from hatmatrix.design.design import Design, Variable
from hatmatrix.design.layout import multiply_columns
from hatmatrix.formula.evaluation import (
    LearnedCall,
    evaluate,
    evaluate_precisely,
    evaluate_vector,
    has_low_part,
)
from hatmatrix.formula.parser import Call, Name, Node, list_column_names, walk
from hatmatrix.formula.values import InvalidValueError, convert_to_numbers, recode_labels


@dataclass
class Batch(DesignBlock):
    """The usable rows of a chunk. The last dense column is `y - offset`, or 0 with no `y`.

    `extras` has a float array for each numeric extra, and a Categorical on the learned levels for
    each factor. `kept_rows` has the indices of the rows in the chunk, or is None if none was
    dropped. `first_ordinal` counts the usable rows of earlier chunks, during passes that assign
    folds.
    """

    design: Design = field(kw_only=True)
    chunk: Chunk = field(kw_only=True)
    kept_rows: Ints | None = None
    y: Floats | None = None
    offset: Floats | None = None
    extras: dict[str, Any] = field(default_factory=dict)
    dropped_count: int = 0
    dense_sums: Floats | None = None
    first_ordinal: int = 0

    @property
    def positions(self) -> Ints:
        """Each row's index in the whole data."""
        return self.chunk.start + (
            np.arange(len(self)) if self.kept_rows is None else self.kept_rows
        )

    def get_input(self, name: str) -> Column:
        """Return these rows of the input column `name`."""
        column = self.chunk.columns[name]
        return column if self.kept_rows is None else column[self.kept_rows]

    def compute_checksum(self) -> Floats:
        """Return sums that depend on every value and on the order of the rows."""
        checksum_weights = _get_checksum_weights(len(self))
        parts = [self.weights, self.offset, *(s.codes for s in self.categoricals)]
        parts += [categorical.values for categorical in self.categoricals]
        parts += [getattr(extra, "codes", extra) for extra in self.extras.values()]
        sums = [(checksum_weights @ part).sum() for part in parts if part is not None]
        return np.append(
            checksum_weights @ self.dense if self.dense_sums is None else self.dense_sums, sums
        )

    def get_rounding_errors(self) -> Floats | None:
        design, errors = self.design, np.zeros_like(self.dense)
        if design.plain_inputs is not None:
            return None
        rows = slice(None) if self.kept_rows is None else self.kept_rows

        @functools.cache
        def evaluate_variable(v: int) -> Floats:
            with np.errstate(all="ignore"):
                pair = evaluate_precisely(design.variables[v].node, self.chunk.columns)
            return np.array(pair)[:, rows]

        for index, product in enumerate(design.layout.products, design.intercept):
            if any(v >= len(design.variables) for v, _ in product):
                continue  # a product with a contrast column has no extended-precision form
            if len(product) > 1 or has_low_part(design.variables[product[0][0]].node):
                parts = [
                    evaluate_variable(v) if j is None else evaluate_variable(v)[..., j]
                    for v, j in product
                ]
                high, low = functools.reduce(double_double.multiply, parts)  # type: ignore[arg-type]
                errors[:, index] = (high - self.dense[:, index]) + low
        return errors


@dataclass(frozen=True, eq=False)
class ModelVariables:
    """The variables other than the predictors. Without a response, rows are for prediction."""

    response: Node | None = None
    weights: Node | None = None
    auxiliary: Mapping[str, Variable] = field(default_factory=dict)
    refuse_missing: bool = False


def compute_variable_values(variable: Variable, columns: Mapping[str, Column]) -> Any:
    node = variable.node
    value = columns[node.name] if type(node) is Name else evaluate(node, columns)
    if variable.levels is not None:
        return convert_to_categorical(value)
    # A plain column is converted to float64 as it is copied.
    return value if type(value) is np.ndarray else convert_to_numbers(value, node)


@np.errstate(all="ignore")
def build_batch(design: Design, chunk: Chunk, model_variables: ModelVariables) -> Batch:
    columns, layout, size = chunk.columns, design.layout, chunk.size
    is_plain_matrix = isinstance(columns, MatrixColumns) and (
        columns.column_indices is design.plain_inputs
        or columns.column_indices == design.plain_inputs
    )
    values = (
        [] if is_plain_matrix else [compute_variable_values(v, columns) for v in design.variables]
    )
    for index in layout.expanded:
        values.append(_expand_contrast(values[index], design.variables[index]))
    others = {**design.extras, **model_variables.auxiliary}
    extras = {name: compute_variable_values(variable, columns) for name, variable in others.items()}
    y = (
        None
        if model_variables.response is None
        else evaluate_vector(model_variables.response, columns)
    )
    weights = (
        None
        if model_variables.weights is None
        else evaluate_vector(model_variables.weights, columns)
    )
    offset: Any = (
        sum(evaluate_vector(node, columns) for node in design.offsets) if design.offsets else None
    )
    dense = _build_dense_matrix(design, chunk, None if is_plain_matrix else values)
    dense[:, -1] = 0.0 if y is None else y if offset is None else y - offset

    # One product shows whether any value is not finite, and later whether any has changed.
    # Unlike `@`, `np.dot` releases the GIL for a short result.
    dense_sums, non_finite = np.dot(_get_checksum_weights(size), dense), None
    if not math.isfinite(sum(dense_sums.tolist())):
        non_finite = np.isnan(dense @ np.zeros(dense.shape[1]))
    non_dense = [*map(values.__getitem__, layout.non_dense_variables), *extras.values(), offset]
    non_finite = find_non_finite_rows(non_dense, weights, non_finite)
    usable, dropped = None, 0
    if non_finite is not None:
        nodes = [*design.predictor_nodes, *(v.node for v in model_variables.auxiliary.values())]
        usable, dropped = select_usable_rows(chunk, nodes, model_variables, non_finite, weights)

    for index, variable in enumerate(design.variables if layout.non_dense_variables else ()):
        if variable.levels is not None:
            values[index] = _recode_variable(values[index], variable, usable)
    for name, variable in others.items():
        if variable.levels is None:
            extras[name] = extras[name].astype(np.float64, copy=False)
        elif variable.levels:
            extras[name] = Categorical(
                _recode_variable(extras[name], variable, usable), variable.levels
            )
    categoricals = [
        categorical for term in layout.coded for categorical in term.build_blocks(values)
    ]
    for categorical in categoricals:
        categorical.values = (
            None
            if categorical.values is None
            else categorical.values.astype(np.float64, copy=False)
        )
    batch = Batch(
        dense,
        layout.dense_indices,
        categoricals,
        len(layout.names) + 1,
        weights,
        design=design,
        chunk=chunk,
        y=y,
        offset=offset,
        extras=extras,
        dense_sums=dense_sums,
    )
    if usable is not None:
        _filter_rows(batch, usable.nonzero()[0], dropped)
    return batch


def _expand_contrast(labels: Categorical, variable: Variable) -> Floats:
    """Return the contrast columns, with zeros for the missing (-1) and unknown (-2) codes."""
    matrix: Any = variable.contrast_matrix
    table = np.vstack([matrix, np.zeros((2, matrix.shape[1]))])
    return table.T.take(recode_labels(labels, variable.levels or (), "", kept=False), axis=1).T


def _build_dense_matrix(design: Design, chunk: Chunk, values: list[Any] | None) -> Floats:
    first, width = int(design.intercept), len(design.layout.dense_indices)
    if values is None:
        matrix = chunk.columns.matrix  # type: ignore[attr-defined]
        is_row_major = width > 8 and abs(matrix.strides[0]) > abs(matrix.strides[1])
        dense = np.empty((chunk.size, width), order="C" if is_row_major else "F")
        dense[:, first:-1] = matrix
    else:
        dense = np.empty((chunk.size, width), order="F")
        for index, product in enumerate(design.layout.products, first):
            dense[:, index] = multiply_columns(product, values)
    if first:
        dense[:, 0] = 1.0
    return dense


def _get_checksum_weights(length: int) -> Floats:
    return _build_golden_sequence(1 << length.bit_length())[:length]


@functools.lru_cache(maxsize=8)
def _build_golden_sequence(length: int) -> Floats:
    return 1.0 + (np.arange(length) * 0.6180339887498949) % 1.0


def find_non_finite_rows(
    values: Iterable[Any], weights: Any, non_finite: Mask | None = None
) -> Mask | None:
    """Add the non-finite rows of the arguments to `non_finite`. Return None if all are valid."""
    for value in (*values, weights):
        if value is not None and not _is_complete(value):
            non_finite = (
                find_non_finite(value)
                if non_finite is None
                else non_finite | find_non_finite(value)
            )
    if non_finite is None and weights is not None and np.minimum.reduce(weights, initial=1) <= 0:
        return np.zeros(len(weights), dtype=bool)
    return non_finite


def _is_complete(value: Any) -> bool:
    if isinstance(value, Categorical):
        return bool(np.minimum.reduce(value.codes, initial=0) == 0)
    return math.isfinite(np.add.reduce(value, axis=None))


def find_non_finite(value: Any) -> Mask:
    if isinstance(value, Categorical):
        return value.codes < 0
    return ~np.isfinite(value) if value.ndim == 1 else ~np.isfinite(value).all(axis=1)


def select_usable_rows(
    chunk: Chunk,
    nodes: Sequence[Node],
    model_variables: ModelVariables,
    non_finite: Mask,
    weights: Floats | None,
) -> tuple[Mask, int]:
    """Return a mask of the usable rows, and the number of rows with a missing value.

    A `non_finite` row is dropped only if an input is missing. Infinity, or NaN computed from
    present values, is an error.
    """
    present = np.ones(chunk.size, dtype=bool)
    if weights is not None and model_variables.weights is not None:
        if (negative := weights < 0).any():
            row = int(negative.argmax())
            raise InvalidValueError(
                f"{model_variables.weights.text!r} has the negative weight {weights[row]:g}", row
            )
        present = weights != 0
    rows = np.flatnonzero(non_finite & present)
    if len(rows):
        columns = _RowSubset(chunk.columns, rows)
        is_missing = np.zeros(len(rows), dtype=bool)
        for node in (model_variables.response, *nodes, model_variables.weights):
            if node is not None:
                is_missing |= _find_missing_or_raise(node, columns, model_variables.refuse_missing)
        if not is_missing.all():
            raise InvalidValueError(
                "A product of columns overflows", int(rows[is_missing.argmin()])
            )
    return present & ~non_finite, len(rows)


class _RowSubset(dict[str, Column]):
    def __init__(self, columns: Mapping[str, Column], rows: Ints) -> None:
        self.columns, self.rows = columns, rows

    def __missing__(self, name: str) -> Column:
        self[name] = column = self.columns[name][self.rows]
        return column


def _find_missing_or_raise(node: Node, columns: _RowSubset, refuse_missing: bool) -> Mask:
    try:
        value = evaluate(node, columns)
    except InvalidValueError as error:
        raise InvalidValueError(error.problem, int(columns.rows[error.row]), error.remedy) from None
    non_finite = find_non_finite(value)
    count = np.count_nonzero(non_finite)
    is_plain = type(node) is Name and not refuse_missing
    if not count or (is_plain and np.count_nonzero(find_missing(value)) == count):
        return non_finite
    missing_by_input = {name: find_missing(columns[name]) for name in list_column_names(node)}
    missing = non_finite & np.logical_or.reduce(list(missing_by_input.values()))
    is_undefined = find_missing(value)
    is_undefined = is_undefined.any(axis=1) if is_undefined.ndim > 1 else is_undefined
    missing |= is_undefined & _find_declared_missing(node, columns)
    if (invalid := non_finite & ~missing).any():
        row = int(invalid.argmax())
        if isinstance(node, Name):
            raise InvalidValueError(f"{node.text!r} is infinite", int(columns.rows[row]))
        inputs = ", ".join(
            f"{name} = {_format_cell(columns[name], row)}" for name in missing_by_input
        )
        raise InvalidValueError(
            f"{node.text} has no finite value for {inputs}", int(columns.rows[row])
        )
    if refuse_missing:
        row = int(missing.argmax())
        name = next((name for name, mask in missing_by_input.items() if mask[row]), node.text)
        name = node.text if isinstance(node, Name) else name
        remedy = 'Use missing="drop" to drop such rows.'
        raise InvalidValueError(f"{name!r} is missing", int(columns.rows[row]), remedy)
    return missing


def _find_declared_missing(node: Node, columns: Mapping[str, Column]) -> Any:
    """Return the rows in which the expression may be missing although its inputs are present."""
    mask: Any = False
    for part in walk(node):
        if isinstance(part, LearnedCall) and hasattr(part.basis, "is_excluded"):
            mask = mask | part.basis.is_excluded(evaluate_vector(part.args[0], columns))
        elif isinstance(part, Call) and part.function == "NA":
            return True
    return mask


def _format_cell(column: Column, row: int) -> str:
    if isinstance(column, Categorical):
        return repr(column.levels[column.codes[row]])
    return f"{float(column[row]):g}"


def _recode_variable(labels: Categorical, variable: Variable, usable: Mask | None) -> Ints:
    problem = f"{variable.label!r} has a level that the fit never saw,"
    return recode_labels(
        labels, variable.levels or (), problem, False if variable.allows_unseen else usable
    )


def _filter_rows(batch: Batch, kept: Ints, dropped: int) -> None:
    batch.dense = take_rows(batch.dense, kept)
    batch.categoricals = [categorical[kept] for categorical in batch.categoricals]
    batch.extras = {name: value[kept] for name, value in batch.extras.items()}
    for name in ("weights", "y", "offset"):
        if (value := getattr(batch, name)) is not None:
            setattr(batch, name, value[kept])
    batch.kept_rows, batch.dropped_count, batch.dense_sums = kept, dropped, None
