"""Type checking of an expression, and its lowering to the functions that the evaluator has.

A lowered expression gives the same values on any chunk: unit conversions are explicit, and the
levels, statistics and bases that it needs from the whole data are constants in the tree.
"""

import functools
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import Protocol

import numpy as np

from hatmatrix.errors import HatmatrixError
from hatmatrix.formula import factor_rules, time_rules
from hatmatrix.formula.evaluation import (
    LearnedCall,
    build_argument_error,
    build_unknown_function_error,
    evaluate_constant,
)
from hatmatrix.formula.function_table import FUNCTIONS
from hatmatrix.formula.operators import COMPARISONS
from hatmatrix.formula.parser import (
    Call,
    Literal,
    Name,
    Node,
    Sum,
    list_column_names,
    replace_children,
)
from hatmatrix.formula.time_rules import unify_temporal
from hatmatrix.formula.types import (
    LABEL_KINDS,
    LOGICAL,
    NUMBER,
    TEMPORAL_KINDS,
    TEXT,
    Kind,
    Typed,
    ValueType,
    bind_arguments,
    build_call,
    infer_column_type,
)

# Statistics whose result has the type of their argument.
_LOCATION_STATISTICS = ("mean", "median", "min", "max", "range", "quantile")
# Functions whose result is a duration if their first argument is.
_DURATION_FUNCTIONS = ("/", "%%", "abs", "round", "floor", "ceiling", "trunc")
_MAX_TEMPORAL_OPERANDS = 50
_LITERAL_TYPES: dict[type, ValueType] = {bool: LOGICAL, str: TEXT, tuple: TEXT}


class Learner(Protocol):
    """Access to the whole data."""

    @property
    def functions(self) -> Collection[str]:
        """The names of the transforms and statistics."""

    def learn_call(self, node: Call) -> Node:
        """Bind a transform to the data, or replace a statistic by its value."""

    def collect_levels(self, node: Node, keeps_unused: bool) -> tuple[str, ...]: ...


class Lowering:
    """The lowering of the expression `root`. Columns not in `column_types` are numbers."""

    def __init__(self, root: Node, column_types: Mapping[str, ValueType], learner: Learner) -> None:
        self.root, self.column_types, self.learner = root, column_types, learner

    def collect_levels(self, value: Typed) -> tuple[str, ...]:
        if not (levels := self.learner.collect_levels(value.node, value.type.keeps_unused)):
            raise HatmatrixError(f"{value.node.text!r} has only missing values.")
        return levels

    def lower(self, node: Node) -> Typed:
        if isinstance(node, Name):
            return Typed(node, self.column_types.get(node.name, NUMBER))
        if isinstance(node, Literal):
            return Typed(node, _LITERAL_TYPES.get(type(node.value), NUMBER))
        if isinstance(node, LearnedCall):
            return Typed(node, _infer_basis_type(node))
        if isinstance(node, Sum):
            return self._lower_sum(node)
        if not isinstance(node, Call):
            raise HatmatrixError("A dot stands for terms, and cannot be inside a function.")
        if node.function in self.learner.functions:
            return self._lower_learned(node)
        if rule := _RULES.get(node.function):
            return rule(self, node)
        if node.function not in FUNCTIONS:
            known = dict.fromkeys((*FUNCTIONS, *_RULES, *self.learner.functions))
            raise build_unknown_function_error(node, known)
        return self._lower_call(node)

    def lower_numeric(self, node: Node) -> Typed:
        """Lower an operand of arithmetic. Text is left to the evaluator, which names its row."""
        value = self.lower(node)
        if value.kind is Kind.FACTOR:
            raise HatmatrixError(
                f"{node.text!r} must be numbers, but is a factor. Write as.numeric({node.text}) "
                f"for its codes, or as.numeric(as.character({node.text})) for its labels."
            )
        return value

    def _lower_sum(self, node: Sum) -> Typed:
        parts = list(map(self.lower_numeric, node.parts))
        if len(parts) == 1 or not any(part.kind in TEMPORAL_KINDS for part in parts):
            is_duration = parts[0].kind is Kind.DURATION
            return _rebuild(node, parts, parts[0].type if is_duration else NUMBER)
        if len(parts) > _MAX_TEMPORAL_OPERANDS:
            raise HatmatrixError(
                f"A sum of dates or times has {len(parts)} operands, over the limit of "
                f"{_MAX_TEMPORAL_OPERANDS}."
            )
        total = parts[0]
        for sign, part in zip(node.signs[1:], parts[1:], strict=True):
            if total.kind in TEMPORAL_KINDS or part.kind in TEMPORAL_KINDS:
                total = time_rules.add_temporal(node, total, sign, part)
            else:
                total = Typed(Sum(node.text, (1, sign), (total.node, part.node)), NUMBER)
        return total

    def _lower_call(self, node: Call) -> Typed:
        function = FUNCTIONS[node.function]
        lower = self.lower_numeric if function.is_numeric else self.lower
        parts = [*map(lower, node.args), *(lower(value) for _, value in node.keywords)]
        result = ValueType(function.result)
        if node.function in ("I", "(") and len(parts) == 1:
            result = parts[0].type
        elif node.function in ("pmin", "pmax", "c"):
            count = len(node.args)
            parts[:count] = unify_temporal(parts[:count])
            result = _find_common_type(node, parts[:count])
        elif durations := [part for part in parts if part.kind is Kind.DURATION]:
            if node.function in ("/", "%%", "%/%") and len(durations) == 2:
                parts = unify_temporal(parts)
                result = parts[0].type if node.function == "%%" else NUMBER
            elif node.function == "*" and len(durations) == 1:
                result = durations[0].type
            elif node.function in _DURATION_FUNCTIONS and parts[0].kind is Kind.DURATION:
                result = parts[0].type
        return _rebuild(node, parts, result)

    def _lower_learned(self, node: Call) -> Typed:
        if node.function == "poly" and len(node.args) > 1 and list_column_names(node.args[1]):
            return self._lower_multivariate_polynomial(node)
        if not node.args or not list_column_names(node.args[0]):
            raise HatmatrixError(f"{node.text} needs a column as its first argument.")
        options = dict(node.keywords)
        ordered = (
            bool(evaluate_constant(options.pop("ordered_result")))
            if _is_ordered_cut(node)
            else False
        )
        node = replace(node, keywords=tuple(options.items()))
        first = self.lower_numeric(node.args[0])
        others = [self.lower(option) for option in (*node.args[1:], *options.values())]
        if first.kind in TEMPORAL_KINDS:  # knots and breaks may be dates for a column of times
            others = [
                time_rules.convert_temporal(part, first.type)
                if part.kind in TEMPORAL_KINDS
                else part
                for part in others
            ]
        lowered = replace_children(node, [part.node for part in (first, *others)])
        learned = self.learner.learn_call(lowered)
        if isinstance(learned, LearnedCall):
            result = _infer_basis_type(learned)
            if ordered:
                result = result._replace(ordered=True, contrast="poly")
            return Typed(learned, result)
        keeps_type = node.function in _LOCATION_STATISTICS and first.kind in TEMPORAL_KINDS
        return Typed(learned, first.type if keeps_type else NUMBER)

    def _lower_multivariate_polynomial(self, node: Call) -> Typed:
        bases = [self._lower_learned(replace(node, args=(x,))).node for x in node.args]
        return Typed(build_call(node, ".polym", *bases), ValueType(Kind.MATRIX))


def _is_ordered_cut(node: Call) -> bool:
    return node.function == "cut" and "ordered_result" in dict(node.keywords)


def _infer_basis_type(node: LearnedCall) -> ValueType:
    if hasattr(node.basis, "width"):
        return ValueType(Kind.MATRIX)
    value = node.basis(np.zeros(0))
    is_matrix = isinstance(value, np.ndarray) and value.ndim == 2
    return ValueType(Kind.MATRIX) if is_matrix else infer_column_type(value)


def _rebuild(node: Node, parts: list[Typed], result: ValueType) -> Typed:
    """Return `node` on its lowered `parts`. A matrix combines only with constants."""
    if any(part.kind is Kind.MATRIX for part in parts) and result.kind is not Kind.MATRIX:
        if (
            result.kind is not Kind.NUMBER
            or sum(bool(list_column_names(p.node)) for p in parts) > 1
        ):
            raise HatmatrixError(f"{node.text} needs one value for each row, but got a matrix.")
        result = ValueType(Kind.MATRIX)
    return Typed(replace_children(node, [part.node for part in parts]), result)


def _find_common_type(node: Call, parts: list[Typed]) -> ValueType:
    kinds = {part.kind for part in parts}
    if Kind.TEXT in kinds:
        if node.function != "c":
            raise HatmatrixError(f"{node.text} needs numbers, but got text. Use as.numeric().")
        return TEXT
    return parts[0].type if kinds & set(TEMPORAL_KINDS) else NUMBER


def _lower_comparison(lowering: Lowering, node: Call) -> Typed:
    if any(isinstance(side, Call) and side.function in COMPARISONS for side in node.args):
        raise HatmatrixError(f"{node.text} chains comparisons. Join them with &.")
    parts = unify_temporal(list(map(lowering.lower, node.args)))
    if not any(part.kind in LABEL_KINDS for part in parts):
        return _rebuild(node, parts, LOGICAL)
    if node.function not in ("==", "!="):
        return _rebuild(node, factor_rules.rank_ordered(lowering, node, parts), LOGICAL)
    # Labels that look like logicals must still be compared as text.
    if not all(list_column_names(part.node) for part in parts):
        return _rebuild(node, list(map(_convert_constant_to_text, parts)), LOGICAL)
    equality = _rebuild(replace(node, function=".equal_labels"), parts, LOGICAL).node
    return Typed(equality if node.function == "==" else build_call(node, "!", equality), LOGICAL)


def _convert_constant_to_text(value: Typed) -> Typed:
    if value.kind is Kind.TEXT or list_column_names(value.node):
        return value
    return Typed(build_call(value.node, "as.character", value.node), TEXT)


def _lower_membership(lowering: Lowering, node: Call) -> Typed:
    value, table = unify_temporal(list(map(lowering.lower, node.args)))
    if list_column_names(table.node):
        raise HatmatrixError(f"{node.text} needs constants on the right of %in%.")
    if value.kind in LABEL_KINDS:
        table = _convert_constant_to_text(table)
    return _rebuild(node, [value, table], LOGICAL)


def _lower_ifelse(lowering: Lowering, node: Call) -> Typed:
    bound = bind_arguments(node, "test", "yes", "no", required=3)
    test = lowering.lower_numeric(bound["test"])
    branches = [lowering.lower(bound["yes"]), lowering.lower(bound["no"])]
    kinds = {branch.kind for branch in branches}
    if Kind.FACTOR in kinds:
        raise HatmatrixError(
            f"{node.text} has a factor as a result. Use as.character() for its labels, or "
            "as.numeric() for its codes."
        )
    if not list_column_names(test.node) and any(
        list_column_names(branch.node) for branch in branches
    ):
        raise HatmatrixError(f"{node.text} needs a test with one value for each row.")
    parts = [test, *unify_temporal(branches)]
    result = TEXT if Kind.TEXT in {part.kind for part in parts[1:]} else NUMBER
    call = build_call(
        node, ".select_text" if result is TEXT else "ifelse", *(p.node for p in parts)
    )
    selected = _rebuild(call, parts, result)
    if kinds == {Kind.LOGICAL} and selected.kind is Kind.NUMBER:
        return Typed(build_call(node, "as.logical", selected.node), LOGICAL)
    # R returns plain numbers. The unit is kept so that later arithmetic cannot mix units.
    return Typed(selected.node, parts[1].type) if parts[1].kind in TEMPORAL_KINDS else selected


def _lower_as_number(function: str, lowering: Lowering, node: Call) -> Typed:
    bound = bind_arguments(node, "x", *["units"] * (function == "as.numeric"))
    value = lowering.lower(bound["x"])
    if "units" in bound:
        value = time_rules.convert_duration(value, bound["units"])
    if value.kind is Kind.FACTOR:
        value = factor_rules.bind_codes(lowering, value)
    elif node.function == "unclass" and value.kind in (Kind.TEXT, Kind.LOGICAL):
        return Typed(build_call(node, "(", value.node), value.type)
    return _rebuild(build_call(node, function, value.node), [value], NUMBER)


def _lower_sequence(lowering: Lowering, node: Call) -> Typed:
    parts = [lowering.lower(part) for part in (*node.args, *dict(node.keywords).values())]
    if any(
        part.kind not in (Kind.NUMBER, Kind.LOGICAL) or list_column_names(part.node)
        for part in parts
    ):
        raise build_argument_error(node)
    return _rebuild(node, parts, NUMBER)


_RULES: dict[str, Callable[[Lowering, Call], Typed]] = {
    **dict.fromkeys(COMPARISONS, _lower_comparison),
    "%in%": _lower_membership,
    "ifelse": _lower_ifelse,
    **dict.fromkeys((":", "seq"), _lower_sequence),
    **dict.fromkeys(
        ("as.numeric", "as.double", "unclass"), functools.partial(_lower_as_number, "as.numeric")
    ),
    "as.integer": functools.partial(_lower_as_number, "as.integer"),
    "as.character": factor_rules.lower_as_character,
    **dict.fromkeys(
        ("factor", "ordered", "as.factor", "as.ordered", "droplevels"), factor_rules.lower_factor
    ),
    "relevel": factor_rules.lower_relevel,
    "C": factor_rules.lower_contrast,
    "interaction": factor_rules.lower_interaction,
    "as.Date": time_rules.lower_as_date,
    "as.POSIXct": time_rules.lower_as_time,
    "difftime": time_rules.lower_difftime,
}


def lower_expression(node: Node, column_types: Mapping[str, ValueType], learner: Learner) -> Typed:
    return Lowering(node, column_types, learner).lower(node)
