"""The partial effect of each smooth."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from hatmatrix.core.banded import add_quadratic_forms
from hatmatrix.data.inputs import build_table_source
from hatmatrix.data.source import Categorical
from hatmatrix.design.design import Design, Variable
from hatmatrix.design.prediction import evaluate_new_data
from hatmatrix.design.smooths.model_matrix import ModelMatrix
from hatmatrix.design.smooths.smooth import Smooth
from hatmatrix.errors import HatmatrixError, format_list, suggest_choice
from hatmatrix.formula import parser as syntax
from hatmatrix.inference.estimates import compute_critical_value
from hatmatrix.models.additive.predictor import AdditivePredictor
from hatmatrix.reporting.tables import Table

#: Grid points along each variable, by the number of variables.
GRID_SIZES = {1: 100, 2: 40, 3: 12}


def compute_effects(
    design: Design,
    predictor: AdditivePredictor,
    name: str,
    at: Mapping[str, Any] | None,
    level: float,
) -> Table:
    indices = find_terms(design, predictor.matrix, name)
    smooth = predictor.matrix.smooths[predictor.matrix.terms[indices[0]].smooth]
    values = build_effect_grid(smooth) if at is None else _evaluate_variables(design, smooth, at)
    tables = [compute_term_effect(design, predictor, index, values, level) for index in indices]
    return {key: np.concatenate([table[key] for table in tables]) for key in tables[0]}


def find_terms(design: Design, matrix: ModelMatrix, name: str) -> list[int]:
    """Return the indices of the terms that match `name` by term, smooth or variable name."""
    terms, requested = matrix.terms, "".join(str(name).split())
    specs = [matrix.smooths[term.smooth].spec for term in terms]
    for names in (
        [term.name for term in terms],
        [spec.label for spec in specs],
        [spec.text for spec in specs],
        [",".join(spec.variables) for spec in specs],
    ):
        indices = [
            index
            for index, candidate in enumerate(names)
            if "".join(candidate.split()) == requested
        ]
        if len({terms[index].smooth for index in indices}) == 1:
            return indices
    if any(term.label == name for term in design.terms):
        raise HatmatrixError(f"{name!r} is a parametric term, so its effect is in coefficients().")
    raise HatmatrixError(
        f"There is no smooth {name!r}. {suggest_choice(name, [t.name for t in terms])}"
    )


def build_effect_grid(smooth: Smooth) -> dict[str, Any]:
    if smooth.spec.is_random:
        shape = [len(levels) for levels in reversed(smooth.groups.values())]
        codes = np.indices(shape).reshape(len(shape), math.prod(shape))[::-1]
        labels = {
            n: Categorical(c, smooth.groups[n]) for n, c in zip(smooth.groups, codes, strict=True)
        }
        return labels | {name: np.ones(math.prod(shape)) for name in smooth.bounds}
    count = GRID_SIZES.get(len(smooth.bounds), 4)
    axes = [smooth.build_grid(name, count) for name in smooth.bounds]
    return dict(zip(smooth.bounds, map(np.ravel, np.meshgrid(*axes, indexing="ij")), strict=True))


def _evaluate_variables(design: Design, smooth: Smooth, at: Any) -> dict[str, Any]:
    """Evaluate the smooth's variables from `at`, which holds them or their input columns."""
    if smooth.spec.is_random:
        raise HatmatrixError("A random effect has a row for each level, so it takes no at=.")
    extras = {name: design.extras[name] for name in smooth.bounds}
    if (table := build_table_source(at)) and set(extras) <= set(table.names):
        extras = {name: Variable(syntax.build_name(name)) for name in extras}
    smooth_design = replace(design.select_terms([]), offsets=(), extras=extras)
    values = evaluate_new_data(
        smooth_design, at, lambda batch, _: {name: batch.extras[name] for name in extras}
    )[0]
    if np.isnan(list(values.values())).any():
        raise HatmatrixError(f"at= has a missing value of {format_list(extras)}.")
    return values


def compute_term_effect(
    design: Design, predictor: AdditivePredictor, index: int, values: dict[str, Any], level: float
) -> Table:
    term = predictor.matrix.terms[index]
    smooth, columns = (
        predictor.matrix.smooths[term.smooth],
        slice(term.column_start, term.column_stop),
    )
    band = smooth.evaluate_without_by(values)[0]
    estimate = band.dot(predictor.basis_coef[columns])
    covariance = predictor.basis_covariance[columns, columns]
    variances = add_quadratic_forms([(band, slice(None))], covariance, np.zeros(len(estimate)))
    std_error = np.sqrt(np.maximum(variances, 0.0))
    margin = compute_critical_value(level, predictor.reported.df) * std_error
    table = {}
    for name, column in values.items():
        if isinstance(column, Categorical):
            table[design.extras[name].label] = np.array(column.levels)[column.codes]
        elif not smooth.spec.is_random:
            table[name] = column
    if term.level is not None:
        table[str(smooth.spec.by)] = np.full(len(estimate), smooth.by_levels[term.level])
    estimates = {"estimate": estimate, "std_error": std_error}
    estimates |= {"lower": estimate - margin, "upper": estimate + margin}
    return {f"{name}_" if name in estimates else name: v for name, v in table.items()} | estimates
