"""Learning a design from data: first types and bases, then the levels of the usable rows."""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from hatmatrix.core.types import Floats
from hatmatrix.data.source import Chunk, Source
from hatmatrix.data.values import Values
from hatmatrix.design.batch import ModelVariables
from hatmatrix.design.design import Design, Variable
from hatmatrix.design.levels import collect_all_levels, learn_levels
from hatmatrix.design.scan import scan_source
from hatmatrix.design.transforms import LEARNED_FUNCTIONS, learn_call
from hatmatrix.errors import HatmatrixError
from hatmatrix.formula.evaluation import LearnedCall, evaluate, evaluate_vector
from hatmatrix.formula.lowering import lower_expression
from hatmatrix.formula.parser import Call, Name, Node, list_column_names
from hatmatrix.formula.terms import Formula
from hatmatrix.formula.types import LABEL_KINDS, NUMBER, Kind, ValueType, infer_column_type

_LEARNING_ROWS = 1 << 15


class _DataRequiredError(Exception):
    """The design depends on the values in the data, and not only on the column types."""


@dataclass
class _Learner:
    """Lowers expressions. As in R, each learns from all rows that have its input, used or not."""

    column_types: Mapping[str, ValueType]
    source: Source | None = None
    weights: Node | None = None

    @property
    def functions(self) -> Collection[str]:
        return LEARNED_FUNCTIONS

    def _require_source(self) -> Source:
        if self.source is None:
            raise _DataRequiredError
        return self.source

    def learn_call(self, node: Call) -> Node:
        return learn_call(node, _build_values(self._require_source(), self.weights, node.args[0]))

    def collect_levels(self, node: Node, keeps_unused: bool) -> tuple[str, ...]:
        return collect_all_levels(self._require_source(), node, keeps_unused)

    def lower_numeric(self, node: Node) -> Node:
        if type(node) is Name:
            return node
        return lower_expression(node, self.column_types, self).node

    def build_variable(self, node: Node, is_factor: bool = False) -> Variable:
        """Return the variable of `node`. A factor's `levels` are empty until they are learned."""
        if type(node) is Name:
            value_type = self.column_types.get(node.name, NUMBER)
        elif not list_column_names(node):
            raise HatmatrixError(f"{node.text} uses no column, so it cannot be a term.")
        else:
            typed = lower_expression(node, self.column_types, self)
            node, value_type = typed.node, typed.type
        if is_factor or value_type.kind in (*LABEL_KINDS, Kind.LOGICAL):
            return Variable(node, (), ordered=value_type.ordered, contrast=value_type.contrast)
        return Variable(node, width=_get_width(node) if value_type.kind is Kind.MATRIX else None)

    def build_design(self, formula: Formula) -> tuple[Design, list[int]]:
        """Return the design without its factors' levels, and the indices of the factors."""
        variables = tuple(map(self.build_variable, formula.variables))
        response = formula.response and self.lower_numeric(formula.response)
        offsets = tuple(map(self.lower_numeric, formula.offsets))
        return Design(formula, variables, response, offsets), _find_factors(variables)


def _get_width(node: Node) -> int:
    if isinstance(node, LearnedCall) and hasattr(node.basis, "width"):
        return node.basis.width
    with np.errstate(all="ignore"):
        return evaluate(node, dict.fromkeys(list_column_names(node), np.zeros(0))).shape[1]


def _build_values(source: Source, weights: Node | None, node: Node) -> Values:
    """Return the finite values of `node` in the rows whose weight is not 0."""

    def select_finite(chunk: Chunk) -> Floats:
        with np.errstate(all="ignore"):
            x = evaluate_vector(node, chunk.columns)
        usable = np.isfinite(x)
        if weights is not None:
            usable &= evaluate_vector(weights, chunk.columns) != 0
        return x if usable.all() else x[usable]

    def reduce(summarize: Callable[[Floats], Any], merge: Callable[[Any, Any], Any]) -> Any:
        summary, count = scan_source(
            source,
            lambda chunk: (summarize(x := select_finite(chunk)), len(x)),
            lambda a, b: (merge(a[0], b[0]), a[1] + b[1]),
            _LEARNING_ROWS,
        )
        if not count:
            raise HatmatrixError(f"{node.text!r} has no finite values.")
        return summary

    return Values(node.text, reduce)


@functools.lru_cache(maxsize=128)
def _build_static_design(
    formula: Formula, column_types: tuple[tuple[str, ValueType], ...]
) -> tuple[Design, list[int]] | None:
    """Return `build_design`'s result if it depends only on the cache key, and otherwise None."""
    try:
        return _Learner(dict(column_types)).build_design(formula)
    except _DataRequiredError:
        return None


@functools.lru_cache(maxsize=32)
def _set_design_levels(design: Design, levels: tuple[tuple[str, ...], ...]) -> Design:
    return replace(design, variables=_set_levels(design.variables, levels))


def _find_factors(variables: Sequence[Variable]) -> list[int]:
    return [index for index, variable in enumerate(variables) if variable.levels is not None]


def _set_levels(
    variables: Sequence[Variable], levels: Sequence[tuple[str, ...]]
) -> tuple[Variable, ...]:
    remaining = iter(levels)
    return tuple(v if v.levels is None else replace(v, levels=next(remaining)) for v in variables)


def learn_design(
    formula: Formula, source: Source, model_variables: ModelVariables, extras: Mapping[str, Node]
) -> tuple[Design, ModelVariables]:
    columns = source.head().columns
    units = {name: unit for name in columns if (unit := source.unit(name))}
    column_types = {
        name: value_type
        for name, column in columns.items()
        if (value_type := infer_column_type(column, units.get(name))) is not NUMBER
    }
    learner = _Learner(column_types, source, model_variables.weights)
    static_design = _build_static_design(formula, tuple(column_types.items()))
    design, factors = static_design or learner.build_design(formula)
    if model_variables.response is not design.response:
        model_variables = replace(model_variables, response=design.response)
    others = [*map(learner.build_variable, extras.values())]
    for variable in model_variables.auxiliary.values():
        others.append(learner.build_variable(variable.node, variable.levels is not None))
    factor_count, node_count = len(factors), len(design.predictor_nodes)
    if factors := factors + [node_count + index for index in _find_factors(others)]:
        nodes = (*design.predictor_nodes, *(variable.node for variable in others))
        levels = learn_levels(source, nodes, factors, model_variables, node_count + len(extras))
        design = _set_design_levels(design, levels[:factor_count]) if factor_count else design
        others = list(_set_levels(others, levels[factor_count:]))
    if extras or units or source.decimal:
        learned_extras = dict(zip(extras, others, strict=False))
        design = replace(design, extras=learned_extras, units=units, decimal=source.decimal)
    if model_variables.auxiliary:
        auxiliary = dict(zip(model_variables.auxiliary, others[len(extras) :], strict=True))
        model_variables = replace(model_variables, auxiliary=auxiliary)
    return design, model_variables
