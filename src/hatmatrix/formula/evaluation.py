"""Evaluation of an expression on the columns of a chunk.

The evaluator is dynamically typed and knows nothing about other chunks. `lowering` has already
rewritten everything that depends on units or on a factor's complete levels.
"""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from hatmatrix.core import double_double
from hatmatrix.core.types import Floats
from hatmatrix.data.source import Categorical, Column
from hatmatrix.errors import HatmatrixError, suggest_choice
from hatmatrix.formula.function_table import FUNCTIONS
from hatmatrix.formula.parser import Call, Dot, Literal, Name, Node, Sum, list_column_names
from hatmatrix.formula.values import InvalidValueError as InvalidValueError
from hatmatrix.formula.values import convert_to_numbers, is_per_row
from hatmatrix.formula.values import recode_labels as recode_labels

type Columns = Mapping[str, Column]

_MAX_EXACT_POWER = 64
# R argument names that are not Python identifiers.
_PYTHON_KEYWORDS = {"from": "first", "na.rm": "na_rm", "length.out": "length_out"}


class Basis(Protocol):
    """The learned state of a transform: a frozen dataclass, so that it can be saved.

    It maps a vector to a vector, a matrix or a Categorical, and NaN to missing. A basis that
    returns a matrix may define `width`, which avoids a trial evaluation.
    """

    def __call__(self, x: Floats) -> Column: ...


@dataclass(frozen=True)
class LearnedCall(Call):
    """A transform of one argument, with its learned `basis`."""

    basis: Any = None


def get_basis_input(node: Node) -> Node:
    """Return the input of a matrix-valued basis, which is missing in the same rows."""
    return node.args[0] if isinstance(node, LearnedCall) and hasattr(node.basis, "width") else node


def evaluate(node: Node, columns: Columns) -> Any:
    """Return an array, a Categorical or a constant. Call it under `np.errstate(all="ignore")`."""
    if isinstance(node, Name):
        return columns[node.name]
    if isinstance(node, Literal):
        return np.float64(node.value) if isinstance(node.value, float) else node.value
    if isinstance(node, LearnedCall):
        return node.basis(evaluate_vector(node.args[0], columns))
    if isinstance(node, Dot):
        raise HatmatrixError("A dot stands for terms, and cannot be inside a function.")
    try:
        if isinstance(node, Sum):
            parts = [_evaluate_numeric(part, columns) for part in node.parts]
            return _apply_numeric(functools.partial(_add_signed, node.signs), parts)
        assert isinstance(node, Call)
        return _evaluate_call(node, columns)
    except HatmatrixError:
        raise
    except TypeError, ValueError, OverflowError:
        raise build_argument_error(node) from None


def build_argument_error(node: Node) -> HatmatrixError:
    return HatmatrixError(f"{node.text} has the wrong number or type of arguments.")


def build_unknown_function_error(node: Call, known: Any = FUNCTIONS) -> HatmatrixError:
    hint = suggest_choice(node.function, [name for name in known if name[0].isalpha()])
    return HatmatrixError(f"{node.function}() is not a function that can be used here. {hint}")


def _add_signed(signs: tuple[int, ...], *parts: Any) -> Any:
    total = np.float64(0)
    for sign, part in zip(signs, parts, strict=True):
        total = total + part if sign > 0 else total - part
    return total


def _evaluate_call(node: Call, columns: Columns) -> Any:
    if (function := FUNCTIONS.get(node.function)) is None:
        raise build_unknown_function_error(node)
    convert = _evaluate_numeric if function.is_numeric else evaluate
    arguments = [convert(argument, columns) for argument in node.args]
    call = function.implementation
    if node.keywords:
        convert = evaluate_number if function.is_numeric else evaluate
        keywords = {_PYTHON_KEYWORDS.get(k, k): convert(v, columns) for k, v in node.keywords}
        call = functools.partial(call, **keywords)
    return _apply_numeric(call, arguments) if function.is_numeric else call(*arguments)


def _evaluate_numeric(node: Node, columns: Columns) -> Any:
    value = evaluate(node, columns)
    if isinstance(value, list):
        return [convert_to_numbers(item, node) for item in value]
    return convert_to_numbers(value, node)


def _apply_numeric(function: Callable[..., Any], arguments: list[Any]) -> Any:
    """Call `function`, item by item if there are constant lists. Lists are never recycled."""
    if list not in map(type, arguments):
        return function(*arguments)
    if any(is_per_row(value) for value in arguments if not isinstance(value, list)):
        raise TypeError
    return [function(*items) for items in zip(*np.broadcast_arrays(*arguments), strict=True)]


def evaluate_number(node: Node, columns: Columns) -> Any:
    """Evaluate `node` in float64, with logicals as 0 and 1."""
    return convert_to_numbers(evaluate(node, columns), node)


def evaluate_vector(node: Node, columns: Columns) -> Floats:
    value = evaluate_number(node, columns)
    if value.ndim != 1:
        raise HatmatrixError(f"{node.text} must give one number for each row.")
    return value


def evaluate_constant(node: Node) -> Any:
    """Evaluate an option, such as `df=4`, to a float, bool, str, None or a list of them."""
    if isinstance(node, Literal):
        return node.value
    if isinstance(node, Name) and node.name in ("T", "F"):
        return node.name == "T"
    if names := list_column_names(node):
        raise HatmatrixError(f"{node.text} must be a constant, but {names[0]!r} is a name.")
    with np.errstate(all="ignore"):
        return _convert_to_python(evaluate(node, {}))


def _convert_to_python(value: Any) -> Any:
    if isinstance(value, list):
        return [_convert_to_python(item) for item in value]
    if isinstance(value, Categorical):
        label = value.levels[value.codes] if value.codes >= 0 else np.nan
        return label == "TRUE" if value.declared and label == label else label
    return value.item() if isinstance(value, np.generic) else value


def has_low_part(node: Node) -> bool:
    """Return whether `evaluate_precisely` can return more digits than `evaluate`."""
    if isinstance(node, LearnedCall):
        return hasattr(node.basis, "evaluate_precisely")
    return isinstance(node, Call) and bool(node.args) and node.function in ("I", "(", "*", "^")


def evaluate_precisely(node: Node, columns: Columns) -> double_double.Pair:
    """Evaluate a numeric expression, with integer powers and products in double-double."""
    if isinstance(node, Call) and has_low_part(node):
        first, last = evaluate_precisely(node.args[0], columns), node.args[-1]
        if isinstance(node, LearnedCall):
            return node.basis.evaluate_precisely(first)
        if node.function in ("I", "("):
            return first
        if node.function == "*":
            return double_double.multiply(first, evaluate_precisely(last, columns))
        exponent = last.value if isinstance(last, Literal) else None
        if isinstance(exponent, float) and exponent in range(1, _MAX_EXACT_POWER + 1):
            return functools.reduce(double_double.multiply, [first] * int(exponent))
    value = evaluate_number(node, columns)
    return value, np.zeros_like(value)
