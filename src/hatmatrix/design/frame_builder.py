"""Builds a model frame from the arguments that every model takes."""

import functools
import numbers
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from hatmatrix.data.columns import convert_to_categorical
from hatmatrix.data.frames import is_instance_of
from hatmatrix.data.inputs import build_source, build_table_source
from hatmatrix.data.memory import append_arrays, create_matrix_source
from hatmatrix.data.source import Source
from hatmatrix.design.batch import ModelVariables
from hatmatrix.design.design import Variable, list_input_names
from hatmatrix.design.explicit_folds import group_rows_by_split, has_explicit_splits, select_splits
from hatmatrix.design.fold_assignment import FOLDS
from hatmatrix.design.frequency import FREQUENCY
from hatmatrix.design.learning import learn_design
from hatmatrix.design.model_frame import ModelFrame
from hatmatrix.errors import HatmatrixError, check_choice, suggest_choice
from hatmatrix.formula.parser import (
    Call,
    Literal,
    Name,
    Node,
    build_name,
    format_expression,
    get_children,
    replace_children,
)
from hatmatrix.formula.terms import Formula, parse_formula

WEIGHTS = "(weights)"
_CONSTANTS = {"pi": np.pi, "T": True, "F": False}

#: Removes terms from a formula, and returns the expressions that they need as named extras.
type Split = Callable[[Formula], tuple[Formula, Mapping[str, Node]]]


def build_model_frame(
    formula: Any,
    data: Any,
    *,
    weights: Any = None,
    frequency: Any = None,
    missing: str = "drop",
    intercept: bool = True,
    folds: Any = None,
    labels: Mapping[str, Any] | None = None,
    auxiliary: Mapping[str, Node] | None = None,
    split: Split | None = None,
) -> ModelFrame:
    """Return the model frame for `(formula, data)` or `(X, y)`.

    `labels` (column names or arrays, such as clusters) and `auxiliary` (expressions) appear in
    each batch's extras, are not needed for prediction, and drop the rows in which they are missing.
    """
    refuse_missing = check_choice("missing", missing, ("drop", "error")) == "error"
    row_options = dict(labels or {})
    if folds is not None and not isinstance(folds, numbers.Real):
        row_options[FOLDS] = folds
    if weights is not None:
        row_options[WEIGHTS] = weights
    if frequency is not None:
        row_options[FREQUENCY] = frequency
    arrays = {name: value for name, value in row_options.items() if not isinstance(value, str)}
    nodes = {
        name: build_name(name if name in arrays else value) for name, value in row_options.items()
    }
    reserved = {node.name for node in nodes.values()}

    if isinstance(formula, str):
        source = build_source(data)
        predictor_names = tuple(name for name in source.names if name not in reserved)
        parsed = parse_source_formula(formula, source, predictor_names if "." in formula else ())
        if parsed.response is None:
            raise HatmatrixError(f"The formula needs a response before '~', as in 'y {formula}'.")
        if not intercept:
            parsed = replace(parsed, intercept=False)
    else:
        source = _build_predictor_source(formula, data)
        predictor_names = tuple(name for name in source.names if name not in reserved)
        parsed = _build_matrix_formula(predictor_names, bool(intercept))
        arrays[_choose_response_name(predictor_names)] = data
    if not parsed.terms and not parsed.intercept:
        raise HatmatrixError(
            f"The formula {parsed.text!r} has no terms and no intercept, so there is nothing to "
            f"fit."
        )
    parsed, extras = split(parsed) if split else (parsed, {})

    required_names = _list_required_columns(parsed)
    if nodes or extras or auxiliary:
        extra_names = list_input_names(
            (*extras.values(), *nodes.values(), *(auxiliary or {}).values())
        )
        required_names = tuple(dict.fromkeys(required_names + extra_names))
    source = select_columns(
        source, [name for name in required_names if name not in arrays], "The data"
    )
    split_masks = None
    if FOLDS in arrays and has_explicit_splits(folds):
        response = None if isinstance(formula, str) else data
        arrays[FOLDS], split_masks = group_rows_by_split(folds, source, response)
    if arrays:
        source = append_arrays(source, arrays)
    weight_node: Node | None = nodes.pop(WEIGHTS, None)
    if (counts := nodes.pop(FREQUENCY, None)) is not None:
        auxiliary = {**(auxiliary or {}), FREQUENCY: counts}
        text = weight_node and f"{weight_node.text} * {counts.text}"
        weight_node = Call(str(text), "*", (weight_node, counts)) if weight_node else counts
    if nodes and (columns := source.resident_columns) is not None:
        # Labels are encoded once, because encoding each chunk of each pass is slow.
        source = append_arrays(
            source, {k: convert_to_categorical(columns[v.name]) for k, v in nodes.items()}
        )
        nodes = {name: Name(node.text, name) for name, node in nodes.items()}
    auxiliary_variables = {name: Variable(node, levels=()) for name, node in nodes.items()}
    auxiliary_variables |= {name: Variable(node) for name, node in (auxiliary or {}).items()}
    variables = ModelVariables(parsed.response, weight_node, auxiliary_variables, refuse_missing)
    design, variables = learn_design(parsed, source, variables, extras)
    frame = ModelFrame(design, source, variables)
    if split_masks is not None and (groups := variables.auxiliary[FOLDS].levels):
        frame.splits = select_splits(split_masks, groups)
    return frame


def _build_predictor_source(matrix: Any, response: Any) -> Source:
    if isinstance(response, str):
        raise HatmatrixError(
            f"Expected (formula, data) or (X, y), but the second argument is the string "
            f"{response!r}. Give the formula first."
        )
    if is_instance_of(matrix, "pandas", "Series") or is_instance_of(matrix, "polars", "Series"):
        matrix = matrix.to_frame(matrix.name or "x1")
    return build_table_source(matrix) or create_matrix_source(matrix)


def _choose_response_name(predictors: Sequence[str]) -> str:
    return "(y)" if "y" in predictors else "y"


@functools.lru_cache(maxsize=32)
def _build_matrix_formula(names: tuple[str, ...], intercept: bool) -> Formula:
    right = " + ".join(names) if len(names) <= 6 else f"{names[0]} + ... + {names[-1]}"
    text = f"y ~ {right or 1}" + ("" if intercept else " - 1")
    terms = tuple((build_name(name),) for name in names)
    return Formula(text, build_name(_choose_response_name(names)), intercept, terms)


@functools.lru_cache(maxsize=128)
def _list_required_columns(formula: Formula) -> tuple[str, ...]:
    return list_input_names(
        (*filter(None, [formula.response]), *formula.variables, *formula.offsets)
    )


def parse_source_formula(text: str, source: Source, dot_columns: tuple[str, ...]) -> Formula:
    """Parse `text`. If it has a column name that needs backticks, an error shows them."""
    try:
        formula = parse_formula(text, dot_columns)
        if not _CONSTANTS.keys().isdisjoint(_list_required_columns(formula)):
            formula = _bind_constants(formula, source.names)
        if formula.removed:
            _require_columns(source, formula.removed, "The data")
        if not set(source.names).issuperset(
            _list_required_columns(formula)
        ) and _find_unquoted_names(text, source):
            _require_columns(
                source, _list_required_columns(formula), "The data"
            )  # raised here to get the hint
        return formula
    except HatmatrixError as error:
        if not (quoted := _find_unquoted_names(text, source)):
            raise
        message = f"{error}\nWrite the column name in backticks: {', '.join(quoted)}."
        raise type(error)(message) from None


def _find_unquoted_names(text: str, source: Source) -> list[str]:
    unquoted = re.sub("`[^`]*`", " ", text)
    names = (name for name in source.names if name.strip() and name in unquoted)
    return [quoted for name in names if (quoted := format_expression(build_name(name))) != name]


def _bind_constants(formula: Formula, columns: Sequence[str]) -> Formula:
    """Replace `pi`, `T` and `F` inside expressions by their values, unless they name columns."""

    def bind_node(node: Any, is_term: bool = True) -> Any:
        if not isinstance(node, Name):
            return node and replace_children(
                node, [bind_node(child, False) for child in get_children(node)]
            )
        is_constant = not is_term and node.name in _CONSTANTS and node.name not in columns
        return Literal(node.text, _CONSTANTS[node.name]) if is_constant else node

    terms = tuple(tuple(map(bind_node, term)) for term in formula.terms)
    offsets = tuple(map(bind_node, formula.offsets))
    return replace(formula, response=bind_node(formula.response), terms=terms, offsets=offsets)


def select_columns(source: Source, names: Sequence[str], subject: str) -> Source:
    _require_columns(source, names, subject)
    return source.select(names)


def _require_columns(source: Source, names: Sequence[str], subject: str) -> None:
    available = set(source.names)
    if not available.issuperset(names):
        missing_name = next(name for name in names if name not in available)
        # The inferred format of a file may be the cause.
        hints = " ".join([suggest_choice(missing_name, source.names), *source.remarks])
        raise HatmatrixError(f"{subject} has no column {missing_name!r}. {hints}")
