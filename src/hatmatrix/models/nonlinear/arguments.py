"""The arguments of `nonlinear_regression`: the formula, the starting values and the bounds."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from hatmatrix.core.types import Floats
from hatmatrix.data.inputs import build_source
from hatmatrix.design.frame_builder import build_model_frame
from hatmatrix.design.model_frame import ModelFrame
from hatmatrix.errors import HatmatrixError, check_number, format_list, suggest_choice
from hatmatrix.formula.mean_function import MeanFunction
from hatmatrix.formula.parser import (
    Call,
    FormulaError,
    Literal,
    Name,
    Node,
    Sum,
    format_expression,
    list_column_names,
    parse,
    walk,
)
from hatmatrix.formula.terms import Formula
from hatmatrix.models.nonlinear.self_starting import bind_curve_arguments, substitute_names

MAX_PARAMETERS = 200


def parse_model(formula: Any, expression: str | None) -> tuple[Node | None, Node]:
    """Return the response, which is None for `(X, y)`, and the right side."""
    if not isinstance(formula, str):
        if not isinstance(expression, str):
            raise HatmatrixError(
                'With (X, y), expression must give the model, as in "a * x1 / (b + x1)".'
            )
        return None, parse(expression)
    match parse(formula):
        case Call(function="~", args=[response, right_side]):
            return response, right_side if expression is None else parse(str(expression))
    raise FormulaError(
        f"The formula needs a response and a '~', as in 'y ~ a * x^b', not {formula[:80]!r}."
    )


def list_parameters(right_side: Node, start: Any) -> tuple[str, ...]:
    """Return the names in `start`, or else those of a self-starting curve, or else none."""
    if start is None:
        _, *nodes = (bind_curve_arguments(right_side) or {"input": right_side}).values()
        names = tuple(node.name for node in nodes if isinstance(node, Name))
        return names if len(set(names)) == len(nodes) else ()
    if not isinstance(start, Mapping) or not start:
        raise HatmatrixError(
            f'start must map each parameter to a number, as in start={{"a": 1}}, not {start!r}.'
        )
    if len(start) > MAX_PARAMETERS:
        raise HatmatrixError(
            f"start has {len(start):,} parameters, over the limit of {MAX_PARAMETERS}."
        )
    used = list_column_names(right_side)
    if unused := [name for name in start if name not in used]:
        raise HatmatrixError(f"start has {unused[0]!r}, which is not in the formula's right side.")
    return tuple(start)


def build_nonlinear_frame(
    formula: Any,
    data: Any,
    model: tuple[Node | None, Node],
    parameters: tuple[str, ...],
    **options: Any,
) -> tuple[ModelFrame, MeanFunction]:
    """Return the mean function, and a frame whose columns are its features."""
    response, right_side = model
    functions, columns = [], None
    if response is not None:
        if shared := set(parameters).intersection(list_column_names(response)):
            raise HatmatrixError(f"The response cannot depend on the parameter {min(shared)!r}.")
        formula, data = f"{format_expression(response)} ~ 1", build_source(data)
        columns = data.names

    def replace_terms(parsed: Formula) -> tuple[Formula, Mapping[str, Node]]:
        known = columns or [variable.text for variable in parsed.variables]
        functions.append(function := _build_function(right_side, parameters, known))
        # A unary plus makes a logical feature a number, where a term would make it a factor.
        terms = tuple((Sum(node.text, (1,), (node,)),) for node in function.features)
        text = f"{format_expression(response) if response else 'y'} ~ {right_side.text}"
        return replace(parsed, text=text, intercept=False, terms=terms), _find_groups(right_side)

    frame = build_model_frame(formula, data, split=replace_terms, **options)
    if matrices := [variable.label for variable in frame.design.variables if variable.width]:
        raise HatmatrixError(f"{matrices[0]} must give one number for each row.")
    return frame, functions[0]


def _build_function(
    right_side: Node, parameters: tuple[str, ...], columns: Collection[str]
) -> MeanFunction:
    unknown = [n for n in list_column_names(right_side) if n not in parameters and n not in columns]
    constants: dict[str, Node] = {"pi": Literal("pi", math.pi)} if "pi" in unknown else {}
    unknown = [name for name in unknown if name not in constants]
    if not parameters:
        raise HatmatrixError(
            f"start must give a starting value for each parameter: {format_list(unknown)}."
            if unknown
            else "The formula has no parameter. Name each one in start, as in start={'a': 1}."
        )
    if unknown:
        hint = suggest_choice(unknown[0], columns)
        raise HatmatrixError(f"{unknown[0]!r} is neither a column nor in start. {hint}")
    return MeanFunction(substitute_names(right_side, constants), parameters)


def _find_groups(right_side: Node) -> dict[str, Node]:
    """Return the columns that are compared with a label. As extras of the design, they get levels,
    so that plots show each group and a prediction for an unknown group is an error."""
    groups: dict[str, Node] = {}
    for node in walk(right_side):
        match node:
            case Call(function="==" | "!=", args=[Name() as column, Literal(value=str())]):
                groups[column.name] = column
    return groups


def read_bounds(bounds: Any, parameters: Sequence[str]) -> tuple[Floats, Floats]:
    if not isinstance(bounds, Mapping | None):
        raise HatmatrixError(
            f'bounds must map parameters to limits, as in bounds={{"a": (0, 1)}}, not {bounds!r}.'
        )
    limits = np.tile([-math.inf, math.inf], (len(parameters), 1))
    for name, pair in (bounds or {}).items():
        if name not in parameters:
            hint = suggest_choice(name, parameters)
            raise HatmatrixError(f"bounds has {name!r}, which is not a parameter. {hint}")
        row = limits[parameters.index(name)]
        try:
            row[:] = [old if new is None else new for old, new in zip(row, pair, strict=True)]
        except TypeError, ValueError:
            row[:] = math.nan
        if not (row[0] <= row[1] and row[0] < math.inf and row[1] > -math.inf):
            raise HatmatrixError(
                f"bounds[{name!r}] must be a lower and an upper limit, in that order, not {pair!r}."
            )
    return limits[:, 0], limits[:, 1]


def read_start(start: Mapping[str, Any], lower: Floats, upper: Floats) -> Floats:
    values = [check_number(f"start[{name!r}]", value, -math.inf) for name, value in start.items()]
    for name, value, low, high in zip(start, values, lower, upper, strict=True):
        if not low <= value <= high:
            raise HatmatrixError(
                f"The starting value {name} = {value:g} is outside its bounds, {low:g} to {high:g}."
            )
    return np.array(values)
