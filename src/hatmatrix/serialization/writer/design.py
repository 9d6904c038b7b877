"""Write the part `design`, and the matrices whose structure follows from it."""

import math
from typing import cast

import numpy as np

from hatmatrix.core.moments import Moments
from hatmatrix.core.types import Floats, Ints
from hatmatrix.design import polynomials, splines
from hatmatrix.design.design import Design, Variable
from hatmatrix.design.transforms import Scaled
from hatmatrix.errors import HatmatrixError
from hatmatrix.formula.evaluation import LearnedCall
from hatmatrix.formula.parser import Call, Literal, Name, Node, Sum
from hatmatrix.inference.box_cox import BoxCox
from hatmatrix.serialization.matrices import encode_matrix, encode_semiseparable
from hatmatrix.serialization.schema import design as schema
from hatmatrix.serialization.schema.base import SemiseparableMatrix
from hatmatrix.serialization.schema.predictor import CrossProductFactor

#: A factor with fewer levels is saved exactly, in dense matrices.
_MIN_COMPRESSED_LEVELS = 100


def make_unsupported_error(part: object) -> HatmatrixError:
    return HatmatrixError(
        f"The model cannot be saved: the file format has no record for {type(part).__name__}."
    )


def write_design(design: Design, is_pandas: bool = False) -> schema.Design:
    return schema.Design(
        column_names=design.names,
        intercept=design.intercept,
        variables=[_write_variable(variable) for variable in design.variables],
        terms=[list(term.variables) for term in design.terms],
        response=write_expression(design.response) if design.response else None,
        offsets=[write_expression(offset) for offset in design.offsets],
        smooth_variables={name: _write_variable(extra) for name, extra in design.extras.items()},
        units=design.units,
        decimal_mark=cast(schema.DecimalMark | None, design.decimal),
        table_library="pandas" if is_pandas else "polars",
    )


def _write_variable(variable: Variable) -> schema.Variable:
    levels = None if variable.levels is None else list(variable.levels)
    return schema.Variable(
        write_expression(variable.node),
        levels,
        variable.width,
        variable.ordered,
        cast(schema.Contrast | None, variable.contrast),
    )


def write_expression(node: Node) -> schema.Expression:
    match node:
        case Name():
            return schema.Column(node.name)
        case Literal(value=bool(value)):
            return schema.Constant(node.text, logical=value)
        case Literal(value=float(value)):
            return schema.Constant(node.text, number=float(value))
        case Literal(value=str() | None as string):
            return schema.Constant(node.text, string=string)
        case Literal(value=tuple(labels)):
            return schema.Constant(node.text, labels=list(labels))
        case Sum():
            operands = zip(node.signs, map(write_expression, node.parts), strict=True)
            return schema.Sum(node.text, [(1 if sign > 0 else -1, part) for sign, part in operands])
        case LearnedCall():
            argument, basis = write_expression(node.args[0]), _write_basis(node.basis)
            return schema.Transform(node.text, node.function, argument, basis)
        case Call():
            keywords = {name: write_expression(value) for name, value in node.keywords}
            arguments = [write_expression(argument) for argument in node.args]
            return schema.Call(node.text, node.function, arguments, keywords)
    raise make_unsupported_error(node)


def _write_basis(basis: object) -> schema.Basis:
    match basis:
        case polynomials.RawPowers():
            return schema.RawPolynomial(basis.degree)
        case polynomials.OrthogonalPowers():
            recurrence, norms = basis.diagonal.tolist(), basis.lengths.tolist()
            return schema.OrthogonalPolynomial(basis.centre, recurrence, norms)
        case splines.BSpline():
            return schema.BSpline(basis.breaks.tolist(), basis.degree, basis.intercept)
        case splines.NaturalSpline():
            return schema.NaturalSpline(basis.breaks.tolist(), basis.intercept)
        case splines.TruncatedPowers():
            return schema.TruncatedPowerSpline(basis.knots.tolist(), basis.degree)
        case splines.Intervals():
            breaks, labels = basis.breaks.tolist(), list(basis.labels)
            return schema.Bins(breaks, labels, basis.right, basis.include_lowest)
        case Scaled():
            return schema.Standardization(basis.centre, basis.scale)
        case BoxCox():
            return schema.BoxCox(basis.power, basis.unit)
    raise make_unsupported_error(basis)


def find_column_levels(design: schema.Design) -> Ints:
    """Each column's level of the largest factor, or -1 if it does not involve that factor."""
    counts = [len(variable.levels or ()) for variable in design.variables]
    if max(counts, default=0) < _MIN_COMPRESSED_LEVELS:
        return np.full(len(design.column_names), -1)
    factor, levels = counts.index(max(counts)), [np.full(int(design.intercept), -1)]
    for term, sizes in zip(design.terms, schema.count_term_columns(design), strict=True):
        levels.append(np.full(math.prod(sizes), -1))
        if factor in term:
            axis = term.index(factor)
            indices = np.arange(math.prod(sizes)) // math.prod(sizes[:axis]) % sizes[axis]
            levels[-1] = indices + counts[factor] - sizes[axis]
    return np.concatenate(levels)


def compress_by_level(
    array: Floats, column_levels: Ints, row_scales: Floats, column_scales: Floats
) -> SemiseparableMatrix | None:
    """Sorted by level, the cross-products of a factor's columns are block diagonal. Eliminating k
    other columns leaves off-diagonal ranks of about k, in triangular factors and inverses too."""
    indices = np.argsort(column_levels, kind="stable")[np.count_nonzero(column_levels < 0) :]
    return encode_semiseparable(array, indices, row_scales, column_scales)


def write_cross_products(moments: Moments, column_levels: Ints) -> CrossProductFactor:
    root, directions, levels = (
        moments.cholesky_factor,
        moments.orthogonalizer,
        np.append(column_levels, -1),
    )
    norms = np.sqrt(np.einsum("ij,ij->j", root, root))
    norms[norms == 0] = 1.0
    return CrossProductFactor(
        cholesky=compress_by_level(root, levels, np.ones(len(root)), 1 / norms)
        or encode_matrix(root),
        gram_schmidt=compress_by_level(directions, levels, norms, 1 / norms)
        or encode_matrix(directions),
        rounding_errors=moments.rank_tolerance.rounding_error.tolist(),
        rank_tolerances=moments.rank_tolerance.floor.tolist(),
    )
