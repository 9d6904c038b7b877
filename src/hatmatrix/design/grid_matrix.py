"""The design matrix, or its derivative in one input, averaged over a reference grid."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from hatmatrix.core.types import Floats, Ints
from hatmatrix.design.batch import compute_variable_values
from hatmatrix.design.design import Variable
from hatmatrix.design.reference_grid import GridRows, ReferenceGrid, check_grid_size, encode_levels
from hatmatrix.errors import HatmatrixError
from hatmatrix.formula.derivatives import differentiate_expression
from hatmatrix.formula.evaluation import InvalidValueError, recode_labels
from hatmatrix.formula.parser import list_column_names


class _SparseRows(NamedTuple):
    """Row i has `values[i]` in `columns[i]` of `width` columns. `derivatives` match `values`."""

    columns: Ints
    values: Floats
    derivatives: Floats
    width: int

    def multiply(self, other: _SparseRows) -> _SparseRows:
        """The row-wise Kronecker product, in which this operand's columns vary fastest."""

        def combine(operation: np.ufunc, left: Any, right: Any) -> Any:
            return operation(left[:, None, :], right[:, :, None]).reshape(len(left), -1)

        check_grid_size(len(self.values), self.values.shape[1] * other.values.shape[1])
        return _SparseRows(
            combine(np.add, self.columns, other.columns * self.width),
            combine(np.multiply, self.values, other.values),
            combine(np.multiply, self.derivatives, other.values)
            + combine(np.multiply, self.values, other.derivatives),
            self.width * other.width,
        )


def average_design_matrix(grid: ReferenceGrid, slope: str | None = None) -> tuple[Floats, Floats]:
    """For each estimate of the grid, the averaged row of X and the averaged offset. With `slope`,
    their derivatives with respect to that input."""
    design = grid.space.design
    matrix = np.zeros((grid.estimate_count, len(design.names)))
    offset = np.zeros(grid.estimate_count)
    matrix[:, : design.intercept] = slope is None
    for term in design.terms:
        members = [(design.variables[i], i in term.contrasted) for i in term.variables]
        matrix[:, term.columns.start : term.columns.stop] = _average_term(grid, members, slope)
    for node in design.offsets:
        offset += _average_term(grid, [(Variable(node), False)], slope)[:, 0]
    return matrix, offset


def _average_term(
    grid: ReferenceGrid, members: Sequence[tuple[Variable, bool]], slope: str | None
) -> Floats:
    """`members` are the term's variables, each with whether it is contrast-coded."""
    if slope is not None and not any(slope in list_column_names(v.node) for v, _ in members):
        return np.zeros((1, 1))
    axes = [grid.get_factor_axis(variable) for variable, _ in members]
    rows = grid.expand_rows(name for variable, _ in members for name in grid.list_axes(variable))
    product, *others = (
        _evaluate_variable(grid, rows, variable, axis, is_contrasted, slope)
        for (variable, is_contrasted), axis in zip(members, axes, strict=True)
    )
    for other in others:
        product = product.multiply(other)
    values = product.values if slope is None else product.derivatives
    cells = rows.groups[:, None] * product.width + product.columns
    size = (rows.groups[-1] + 1) * product.width
    sums = np.bincount(cells.ravel(), (values * rows.weights[:, None]).ravel(), size)
    return sums.reshape(-1, product.width)[rows.group_of_estimate]


def _evaluate_variable(
    grid: ReferenceGrid,
    rows: GridRows,
    variable: Variable,
    axis: str | None,
    is_contrasted: bool,
    slope: str | None,
) -> _SparseRows:
    if axis:
        codes = encode_levels(variable.label, grid.get_values(axis), variable.levels or ())
        return _encode_factor(variable, codes[rows.codes[axis]], is_contrasted)
    columns = {
        name: grid.space.build_column(name, grid.get_values(name))[rows.codes[name]]
        for name in list_column_names(variable.node)
    }
    try:
        with np.errstate(all="ignore"):
            values = compute_variable_values(variable, columns)
        if variable.levels:
            codes = recode_labels(values, variable.levels, f"{variable.label!r} has no level")
            _check_defined(variable.label, codes >= 0)
            return _encode_factor(variable, codes, is_contrasted)
    except InvalidValueError as error:
        raise HatmatrixError(f"{error.problem}. {error.remedy}".strip()) from None
    _check_defined(variable.label, np.isfinite(values))
    derivatives = np.zeros(values.shape)
    if slope is not None:
        derivatives = differentiate_expression(variable.node, columns, slope).derivative
        _check_defined(f"The derivative of {variable.label}", np.isfinite(derivatives))
    return _wrap_dense(values.reshape(len(values), -1), derivatives.reshape(len(values), -1))


def _wrap_dense(values: Floats, derivatives: Floats) -> _SparseRows:
    columns = np.arange(values.shape[1])[None].repeat(len(values), axis=0)
    return _SparseRows(columns, values.astype(np.float64), derivatives, values.shape[1])


def _encode_factor(variable: Variable, codes: Ints, is_contrasted: bool) -> _SparseRows:
    if is_contrasted and variable.contrast_matrix is not None:
        values = variable.contrast_matrix[codes]
        return _wrap_dense(values, np.zeros(values.shape))
    columns, width = codes[:, None] - is_contrasted, len(variable.levels or ()) - is_contrasted
    values = (columns >= 0).astype(np.float64)
    return _SparseRows(np.maximum(columns, 0), values, np.zeros(values.shape), width)


def _check_defined(label: str, is_defined: Any) -> None:
    if not is_defined.all():
        raise HatmatrixError(
            f"{label} is undefined on the reference grid. Set other values with at={{...}}."
        )
