"""Read the part `design`."""

import itertools

import numpy as np

from hatmatrix.core.types import Floats
from hatmatrix.design import polynomials, splines
from hatmatrix.design.design import Design, Variable
from hatmatrix.design.transforms import Scaled
from hatmatrix.formula.evaluation import Basis, LearnedCall
from hatmatrix.formula.parser import MAX_DEPTH, Call, Literal, Node, Sum, build_name
from hatmatrix.formula.terms import Formula
from hatmatrix.inference.box_cox import BoxCox
from hatmatrix.serialization.matrices import check, decode_vector
from hatmatrix.serialization.schema import design as schema

#: The parser's limit, with room for the calls that type checking and migrations insert.
_MAX_EXPRESSION_DEPTH = 8 * MAX_DEPTH


def read_design(formula_text: str, saved: schema.Design) -> Design:
    used = dict.fromkeys(itertools.chain.from_iterable(saved.terms))
    is_valid = list(used) == list(range(len(saved.variables)))
    check(is_valid, "design.terms must use every variable, in order of first use")
    check(all(len(set(term)) == len(term) for term in saved.terms), "a term repeats a variable")
    count = schema.count_columns(saved)
    check(len(saved.column_names) == count, f"design.column_names must have {count} entries")
    variables = tuple(map(_read_variable, saved.variables))
    nodes: dict[Node, None] = {}
    for index, variable in enumerate(variables):
        # A formula merges equal nodes, and x - min(z) equals x - max(z) once z is a constant.
        node = variable.node
        nodes[Call(node.text, f"({index}", (node,)) if node in nodes else node] = None
    keys = list(nodes)
    response = read_expression(saved.response) if saved.response else None
    offsets = tuple(map(read_expression, saved.offsets))
    terms = tuple(tuple(keys[index] for index in term) for term in saved.terms)
    formula = Formula(
        text=formula_text,
        response=response,
        intercept=saved.intercept,
        terms=terms,
        offsets=offsets,
    )
    return Design(
        formula=formula,
        variables=variables,
        response=response,
        offsets=offsets,
        extras={name: _read_variable(extra) for name, extra in saved.smooth_variables.items()},
        units=saved.units,
        decimal=saved.decimal_mark,
    )


def _read_variable(saved: schema.Variable) -> Variable:
    node, levels, width = read_expression(saved.expression), saved.levels, saved.column_count
    check(levels or not saved.contrast, f"{node.text!r} has a contrast but no levels")
    if levels is not None:
        check(len(set(levels)) == len(levels), f"{node.text!r} repeats a level")
        check(width is None, f"{node.text!r} has both levels and a column_count")
    return Variable(
        node=node,
        levels=None if levels is None else tuple(levels),
        width=width,
        ordered=saved.ordered,
        contrast=saved.contrast,
    )


def read_expression(saved: schema.Expression, depth: int = 0) -> Node:
    check(depth < _MAX_EXPRESSION_DEPTH, f"an expression is over {_MAX_EXPRESSION_DEPTH} deep")
    match saved:
        case schema.Column():
            return build_name(saved.text)
        case schema.Constant():
            labels = None if saved.labels is None else tuple(saved.labels)
            values = (saved.number, saved.string, saved.logical, labels)
            return Literal(saved.text, next((v for v in values if v is not None), None))
        case schema.Sum():
            parts = tuple(read_expression(part, depth + 1) for _, part in saved.operands)
            return Sum(saved.text, tuple(sign for sign, _ in saved.operands), parts)
        case schema.Transform():
            argument = read_expression(saved.argument, depth + 1)
            return LearnedCall(
                saved.text, saved.function, (argument,), basis=_read_basis(saved.basis)
            )
        case schema.Call():
            arguments = tuple(read_expression(part, depth + 1) for part in saved.arguments)
            keywords = tuple((k, read_expression(v, depth + 1)) for k, v in saved.keywords.items())
            return Call(saved.text, saved.function, arguments, keywords)


def read_knots(values: list[float], allow_ties: bool) -> Floats:
    knots = np.array(values)
    is_sorted = knots[1:] >= knots[:-1] if allow_ties else knots[1:] > knots[:-1]
    is_valid = is_sorted.all() and knots[0] < knots[1] and knots[-2] < knots[-1]
    check(is_valid, "knots and breaks must be increasing")
    return knots


def _read_basis(saved: schema.Basis) -> Basis:
    match saved:
        case schema.RawPolynomial():
            return polynomials.RawPowers(degree=saved.degree)
        case schema.OrthogonalPolynomial():
            norms = decode_vector("norms", saved.norms, len(saved.recurrence) + 1)
            check((norms > 0).all(), "the norms of orthogonal polynomials must be positive")
            return polynomials.OrthogonalPowers(
                centre=saved.center, diagonal=np.array(saved.recurrence), lengths=norms
            )
        case schema.BSpline():
            knots = read_knots(saved.knots, allow_ties=True)
            return splines.BSpline(breaks=knots, degree=saved.degree, intercept=saved.intercept)
        case schema.NaturalSpline():
            knots = read_knots(saved.knots, allow_ties=True)
            return splines.NaturalSpline(breaks=knots, intercept=saved.intercept)
        case schema.TruncatedPowerSpline():
            return splines.TruncatedPowers(knots=np.array(saved.knots), degree=saved.degree)
        case schema.Bins():
            check(len(saved.labels) == len(saved.breaks) - 1, "bins need one label per interval")
            return splines.Intervals(
                breaks=read_knots(saved.breaks, allow_ties=False),
                labels=tuple(saved.labels),
                right=saved.closed_right,
                include_lowest=saved.include_lowest,
            )
        case schema.Standardization():
            return Scaled(centre=saved.center, scale=saved.scale)
        case schema.BoxCox():
            return BoxCox(power=saved.power, unit=saved.unit)
