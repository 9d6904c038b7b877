"""Derivative rules, and forward-mode differentiation of an expression's syntax tree."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from hatmatrix.data.source import Column
from hatmatrix.formula.evaluation import LearnedCall, evaluate_number
from hatmatrix.formula.function_table import FUNCTIONS
from hatmatrix.formula.parser import (
    Call,
    Name,
    Node,
    Sum,
    get_children,
    list_column_names,
    replace_children,
)


class Dual(NamedTuple):
    """A value and its derivative. Each is a scalar, a vector, or a matrix with one row per row."""

    value: Any
    derivative: Any


#: The derivative of each function of one argument, given the function's value `y`.
_DERIVATIVES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("I", "(", "as.numeric"), lambda y, x: 1.0),
    "log2": lambda y, x: 1 / (x * math.log(2)),
    "log10": lambda y, x: 1 / (x * math.log(10)),
    "log1p": lambda y, x: 1 / (1 + x),
    "exp": lambda y, x: y,
    "expm1": lambda y, x: np.exp(x),
    "sqrt": lambda y, x: 0.5 / y,
    "sin": lambda y, x: np.cos(x),
    "cos": lambda y, x: -np.sin(x),
    "tan": lambda y, x: 1 + y * y,
    "asin": lambda y, x: 1 / np.sqrt((1 - x) * (1 + x)),
    "acos": lambda y, x: -1 / np.sqrt((1 - x) * (1 + x)),
    "atan": lambda y, x: 1 / (1 + x * x),
    "sinh": lambda y, x: np.cosh(x),
    "cosh": lambda y, x: np.sinh(x),
    "tanh": lambda y, x: np.cosh(x) ** -2,
    "asinh": lambda y, x: 1 / np.hypot(1, x),
    "acosh": lambda y, x: 1 / np.sqrt((x - 1) * (x + 1)),
    "atanh": lambda y, x: 1 / ((1 - x) * (1 + x)),
    "qlogis": lambda y, p: 1 / (p * (1 - p)),
    "plogis": lambda y, q: 0.25 * np.cosh(q / 2) ** -2,
}
#: The partial derivative in each argument, given the function's value `y` and all its arguments.
_PARTIALS: dict[str, tuple[Callable[..., Any], ...]] = {
    **{name: (derivative,) for name, derivative in _DERIVATIVES.items()},
    "*": (lambda y, a, b: b, lambda y, a, b: a),
    "/": (lambda y, a, b: 1 / b, lambda y, a, b: -y / b),
    "^": (lambda y, a, b: _multiply(b, a ** (b - 1)), lambda y, a, b: _multiply(y, np.log(a))),
    "%%": (lambda y, a, b: 1.0, lambda y, a, b: -(a // b)),
    "log": (
        lambda y, x, base=math.e: 1 / (x * np.log(base)),
        lambda y, x, base: -y / (base * np.log(base)),
    ),
}


def _differentiate_extremum(select: np.ufunc, y: Any, *arguments: Dual) -> Any:
    """Among tied arguments, the right derivative follows the one that becomes the extremum."""
    candidates = (np.where(a.value == y, a.derivative, np.nan) for a in arguments)
    return functools.reduce(select, candidates)


def _differentiate_polynomial_product(y: Any, *bases: Dual) -> Any:
    """The product rule for poly(x, z). The product is affine in each basis."""
    multiply, values = FUNCTIONS[".polym"].implementation, [basis.value for basis in bases]

    def replace_basis(index: int, matrix: Any) -> Any:
        matrix = np.broadcast_to(matrix, values[index].shape)
        return multiply(*values[:index], matrix, *values[index + 1 :])

    return sum(replace_basis(i, b.derivative) - replace_basis(i, 0.0) for i, b in enumerate(bases))


#: The derivatives of the other functions, given their value `y` and their `Dual` arguments.
_RULES: dict[str, Callable[..., Any]] = {
    ".polym": _differentiate_polynomial_product,
    "abs": lambda y, x: np.where(y == 0, np.abs(x.derivative), np.sign(x.value) * x.derivative),
    "ifelse": lambda y, test, yes, no: np.where(test.value != 0, yes.derivative, no.derivative),
    "pmin": functools.partial(_differentiate_extremum, np.fmin),
    "pmax": functools.partial(_differentiate_extremum, np.fmax),
}


def _multiply(factor: Any, other: Any) -> Any:
    """A product that is 0 where `factor` is 0, even if `other` is infinite or NaN."""
    return factor * other if np.all(factor) else np.where(factor == 0, 0.0, factor * other)


def is_differentiable(node: Node) -> bool:
    """Whether `node` has a derivative rule. Other nodes are conditions or step functions."""
    return isinstance(node, Sum | LearnedCall) or (
        isinstance(node, Call) and (node.function in _PARTIALS or node.function in _RULES)
    )


def compute_partial(node: Node, index: int, value: Any, operands: Sequence[Any]) -> Any:
    """The derivative of `node` in child `index`, given its `value` and its children's values."""
    if isinstance(node, Sum):
        return node.signs[index]
    assert isinstance(node, Call)
    if node.function in _RULES:
        seeds = [Dual(operand, float(i == index)) for i, operand in enumerate(operands)]
        return _apply_chain_rule(node, value, seeds)
    if node.keywords and node.keywords[0][0] == "base" and not node.args:
        index, operands = 1 - index, operands[::-1]
    return _PARTIALS[node.function][index](value, *operands)


def differentiate_expression(node: Node, columns: Mapping[str, Column], name: str) -> Dual:
    """A numeric expression and its exact derivative with respect to `columns[name]`.

    Conditions and step functions have derivative 0, so a jump takes the derivative of the branch
    that contains the point. A kink of `abs`, `pmin` or `pmax` takes the right derivative.

    >>> from hatmatrix.formula.parser import parse
    >>> differentiate_expression(parse("a * x^2"), {"a": 3.0, "x": np.array([1.0, 2])}, "x")
    Dual(value=array([ 3., 12.]), derivative=array([ 6., 12.]))
    """
    with np.errstate(all="ignore"):
        value, derivative = _propagate(node, columns, name)
    return Dual(value, np.where(np.isnan(value), np.nan, derivative))


def _propagate(node: Node, columns: Mapping[str, Column], name: str) -> Dual:
    if isinstance(node, Name):
        return Dual(evaluate_number(node, columns), float(node.name == name))
    if not is_differentiable(node) or name not in list_column_names(node):
        return Dual(evaluate_number(node, columns), 0.0)
    operands = [_propagate(child, columns, name) for child in get_children(node)]
    # The evaluator gets the operands' values as columns, so each subtree is evaluated once.
    values = {str(index): operand.value for index, operand in enumerate(operands)}
    names = [Name(child.text, key) for child, key in zip(get_children(node), values, strict=True)]
    value = evaluate_number(replace_children(node, [*names]), values)
    return Dual(value, _apply_chain_rule(node, value, operands))


def _apply_chain_rule(node: Node, value: Any, operands: list[Dual]) -> Any:
    if isinstance(node, LearnedCall):
        return _multiply(operands[0].derivative, node.basis(operands[0].value, derivative=1).T).T
    if isinstance(node, Call) and node.function in _RULES:
        return _RULES[node.function](value, *operands[: len(node.args)])
    values = [operand.value for operand in operands]
    return sum(
        _multiply(operand.derivative, compute_partial(node, index, value, values))
        for index, operand in enumerate(operands)
    )
