"""Estimates of nonlinear expressions in the coefficients, by the delta method."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from hatmatrix.core.types import Floats
from hatmatrix.design.design import Design
from hatmatrix.errors import HatmatrixError, format_list, suggest_choice
from hatmatrix.formula.derivatives import differentiate_expression
from hatmatrix.formula.parser import FormulaError, list_column_names, parse
from hatmatrix.inference.hypotheses import CoefficientEstimates
from hatmatrix.inference.margins import Linearization, tabulate_margins
from hatmatrix.models.linear.equations import substitute_coefficient_names
from hatmatrix.reporting.tables import Table


def estimate_expressions(
    expressions: str | Sequence[str] | Mapping[str, str],
    design: Design,
    coef: Floats,
    estimates: CoefficientEstimates,
    level: float,
) -> Table:
    """`design` names the coefficients `coef`, which are the first of those in `estimates`."""
    given: Any = expressions if isinstance(expressions, Mapping | list | tuple) else [expressions]
    terms, texts = (
        list(map(str, given)),
        [*(given.values() if isinstance(given, Mapping) else given)],
    )
    if not texts or not all(isinstance(text, str) for text in texts):
        raise HatmatrixError(f'expression must be text such as "x1 / x2", not {expressions!r}.')
    jacobian, values = np.zeros((len(texts), len(estimates.solution.coef))), np.zeros(len(texts))
    for row, text in enumerate(texts):
        values[row], jacobian[row, : len(coef)] = _linearize_expression(text, design, coef)
    margins = Linearization(np.where(np.isfinite(jacobian), jacobian, np.nan), values, False)
    return {"term": terms, **tabulate_margins(margins, estimates, level)}


def _linearize_expression(text: str, design: Design, coef: Floats) -> tuple[float, Floats]:
    substituted, columns = substitute_coefficient_names(text, design)
    invalid = HatmatrixError(
        f"Cannot read {text!r} as an expression in {format_list(design.names, 12)}."
    )
    try:
        node = parse(substituted)
    except FormulaError:
        raise invalid from None
    if not (names := list_column_names(node)):
        raise invalid
    for name in names:
        if name not in columns:
            hint = suggest_choice(name, design.names)
            raise HatmatrixError(f"There is no coefficient {name!r}. {hint}")
        if len(columns[name]) != 1:
            choices = format_list(design.names[index] for index in columns[name])
            raise HatmatrixError(f"{text!r} names a term with several columns: {choices}.")
    inputs, gradient = {name: coef[columns[name]] for name in names}, np.zeros(len(coef))
    for name in names:
        value, derivative = differentiate_expression(node, inputs, name)
        gradient[columns[name]] += derivative
    return float(value[0]), gradient
