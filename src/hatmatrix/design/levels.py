"""Collection of factor levels, and rejection of columns that are unusable as factors."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from hatmatrix.core.types import Ints
from hatmatrix.data.columns import convert_to_categorical
from hatmatrix.data.source import Categorical, Chunk, Column, MatrixColumns, Source
from hatmatrix.design.batch import ModelVariables, find_non_finite_rows, select_usable_rows
from hatmatrix.design.scan import scan_source
from hatmatrix.errors import HatmatrixError
from hatmatrix.formula.evaluation import (
    evaluate,
    evaluate_constant,
    evaluate_vector,
    get_basis_input,
)
from hatmatrix.formula.factor_rules import find_level
from hatmatrix.formula.parser import Call, Name, Node
from hatmatrix.formula.values import InvalidValueError, convert_to_labels, parse_levels

MAX_LEVELS = 100_000


def learn_levels(
    source: Source,
    nodes: Sequence[Node],
    factors: Sequence[int],
    model_variables: ModelVariables,
    predictor_count: int,
) -> tuple[tuple[str, ...], ...]:
    """Return the used levels of `nodes[i]` for each i in `factors`. Predictors come first."""
    rows, summaries = scan_source(
        source,
        functools.partial(_summarize_factors, nodes, factors, model_variables),
        _merge_summaries,
    )
    levels = []
    for index, summary in zip(factors, summaries, strict=True):
        levels.append(summary.sort_levels(nodes[index]))
        if index < predictor_count:
            _check_factor(nodes[index], levels[-1], summary, rows, source)
    return tuple(levels)


def collect_all_levels(source: Source, node: Node, keeps_unused: bool) -> tuple[str, ...]:
    """Return the levels that R's `factor` gives `node` over all rows, usable or not."""

    def summarize(chunk: Chunk) -> _FactorSummaries:
        with np.errstate(all="ignore"):
            labels = convert_to_labels(evaluate(node, chunk.columns))
        return chunk.size, [_summarize_levels(labels, labels.codes[labels.codes >= 0])]

    (summary,) = scan_source(source, summarize, _merge_summaries)[1]
    levels = (
        tuple(summary.listed) if keeps_unused and summary.declared else summary.sort_levels(node)
    )
    if len(levels) > MAX_LEVELS:
        raise HatmatrixError(f"{node.text!r} has more levels than the limit of {MAX_LEVELS:,}.")
    return levels


def _summarize_levels(labels: Categorical, codes: Ints) -> _LevelSummary:
    used = {labels.levels[code] for code in np.bincount(codes).nonzero()[0].tolist()}
    listed = dict.fromkeys(labels.levels if labels.declared else ())
    return _LevelSummary(listed, used, labels.declared, labels.numeric)


def _get_numeric_key(label: str) -> float:
    """Return the sort key of a numeric label. Long integers differ beyond float64's digits."""
    return int(label) if len(label) > 15 and label.lstrip("-").isdigit() else float(label)


@dataclass(slots=True)
class _LevelSummary:
    """A factor's levels in declared order, and those that occur in usable rows."""

    listed: dict[str, None]
    used: set[str]
    declared: bool
    numeric: bool

    def sort_levels(self, node: Node) -> tuple[str, ...]:
        if self.declared:
            levels = [level for level in self.listed if level in self.used]
        else:
            levels = sorted(self.used, key=_get_numeric_key if self.numeric else None)
        if isinstance(node, Call) and node.function == "relevel":
            index = find_level(node, tuple(levels), evaluate_constant(node.args[1]))
            levels.insert(0, levels.pop(index))
        return tuple(levels)


type _FactorSummaries = tuple[int, list[_LevelSummary]]


def _summarize_factors(
    nodes: Sequence[Node], factors: Sequence[int], model_variables: ModelVariables, chunk: Chunk
) -> _FactorSummaries:
    with np.errstate(all="ignore"):
        values = _evaluate_variables(nodes, chunk.columns)
        weights = (
            None
            if model_variables.weights is None
            else evaluate_vector(model_variables.weights, chunk.columns)
        )
        response = (
            None
            if model_variables.response is None
            else evaluate_vector(model_variables.response, chunk.columns)
        )
        usable: Any = slice(None)
        if (non_finite := find_non_finite_rows([*values, response], weights)) is not None:
            usable = select_usable_rows(chunk, nodes, model_variables, non_finite, weights)[0]
    summaries, count = [], 0
    for index in factors:
        labels = convert_to_categorical(values[index])
        codes = labels.codes[usable]
        summaries.append(_summarize_levels(labels, codes))
        count = len(codes)
    return count, summaries


def _evaluate_variables(nodes: Sequence[Node], columns: Mapping[str, Column]) -> list[Any]:
    """Evaluate `nodes`. A matrix's columns are replaced by one vector, finite where all are."""
    if not isinstance(columns, MatrixColumns):
        return [evaluate(get_basis_input(node), columns) for node in nodes]
    indices = columns.column_indices
    values = [
        None if type(n) is Name and n.name in indices else evaluate(n, columns) for n in nodes
    ]
    if sum(value is None for value in values) < len(indices):
        return [evaluate(node, columns) for node in nodes]
    return [*values, columns.matrix @ np.zeros(len(indices), columns.matrix.dtype)]


def _merge_summaries(a: _FactorSummaries, b: _FactorSummaries) -> _FactorSummaries:
    for summary, other in zip(a[1], b[1], strict=True):
        summary.listed |= other.listed
        # Above the limit the model is rejected anyway, and memory must not grow with the rows.
        if len(summary.used) <= 20 * MAX_LEVELS:
            summary.used |= other.used
    return a[0] + b[0], a[1]


def _check_factor(
    node: Node, levels: tuple[str, ...], summary: _LevelSummary, rows: int, source: Source
) -> None:
    label = repr(node.text)
    if not rows:
        return
    if isinstance(node, Name) and not summary.declared and not all(s[:1].isalpha() for s in levels):
        _check_not_numbers(node, levels, source)
    if len(levels) == 1:
        raise HatmatrixError(
            f"{label} has the one level {levels[0]!r} in the rows used, so it is constant. "
            "Remove it from the formula."
        )
    if len(levels) == rows > 2 or len(levels) > MAX_LEVELS:
        description = (
            "a level for every row" if len(levels) == rows else f"over {MAX_LEVELS:,} levels"
        )
        raise HatmatrixError(
            f"{label} has {description}, like a row id. Remove it, as in 'y ~ . - {node.text}'."
        )


def _check_not_numbers(node: Name, levels: tuple[str, ...], source: Source) -> None:
    """Reject text that is mostly numbers: it is usually a numeric column with invalid cells."""
    numbers = parse_levels(levels)
    non_numeric = {level for level, number in zip(levels, numbers, strict=True) if np.isnan(number)}
    remedy = f"If it is meant as categories, write factor({node.text})."
    if not non_numeric and len(levels) > 12 and (numbers != np.floor(numbers)).any():
        raise HatmatrixError(
            f"{node.text!r} holds numbers as text. Write as.numeric({node.text}). {remedy}"
        )
    if not non_numeric or 2 * len(non_numeric) >= len(levels):
        return

    def reject_non_numeric(chunk: Chunk) -> None:
        labels = convert_to_categorical(chunk.columns[node.name])
        is_non_numeric = np.array([*(level in non_numeric for level in labels.levels), False])[
            labels.codes
        ]
        if is_non_numeric.any():
            row = int(is_non_numeric.argmax())
            label = labels.levels[labels.codes[row]]
            raise InvalidValueError(
                f"{node.text!r} is mostly numbers, but holds {label!r}", row, remedy
            )

    scan_source(source, reject_non_numeric, lambda a, b: None)
