"""The analysis of variance table of a linear fit."""

import math
import operator
from functools import partial

import numpy as np

from hatmatrix.core.types import Floats, Ints
from hatmatrix.design.batch import Batch, compute_variable_values
from hatmatrix.design.design import Design, Variable
from hatmatrix.errors import HatmatrixError, format_list
from hatmatrix.formula.evaluation import recode_labels
from hatmatrix.inference import anova
from hatmatrix.models.linear.model import LeastSquaresModel
from hatmatrix.reporting.tables import Table
from hatmatrix.solvers.constrained import make_homogeneous, solve_equalities

_TYPES = {"1": 1, "2": 2, "3": 3, "I": 1, "II": 2, "III": 3}


def build_coded_terms(design: Design) -> list[anova.Term]:
    def get_coding(index: int, is_contrasted: bool) -> anova.Coding:
        variable = design.variables[index]
        if variable.levels is None:
            return anova.Coding(variable.width or 1)
        count, contrast = len(variable.levels), variable.contrast_matrix if is_contrasted else None
        return anova.Coding(count - is_contrasted, count, contrast)

    return [
        anova.Term(term.columns, {i: get_coding(i, i in term.contrasted) for i in term.variables})
        for term in design.terms
    ]


def parse_test_type(type: object) -> int:
    if str(type) not in _TYPES:
        raise HatmatrixError(f"type must be 1, 2 or 3, not {type!r}.")
    return _TYPES[str(type)]


def list_omitted_terms(terms: list[anova.Term], index: int, type: int) -> list[anova.Term]:
    """Return the terms that the null model of a type 1 or 2 test of `terms[index]` omits."""
    if type == 1:
        return terms[index:]
    return [other for other in terms if terms[index].variables.keys() <= other.variables.keys()]


def build_anova_table(fit: LeastSquaresModel, type: object) -> Table:
    test_type, terms = parse_test_type(type), build_coded_terms(fit.design)
    effects = [compute_term_effect(fit, terms, index, test_type) for index in range(len(terms))]
    tests = np.array([compute_f_test(fit, effect) for effect in effects] + [(math.nan, math.nan)])
    return {
        "term": [*(term.label for term in fit.design.terms), "Residuals"],
        "df": np.array([*(effect.df for effect in effects), fit.n - fit.solution.rank]),
        "sum_sq": np.array([*(effect.sum_sq for effect in effects), fit.solution.rss]),
        "statistic": tests[:, 0],
        "p_value": tests[:, 1],
    }


def compute_f_test(fit: LeastSquaresModel, effect: anova.Effect) -> tuple[float, float]:
    sigma = fit.estimates.sigma
    if not (effect.df and sigma > 0):
        return math.nan, math.nan
    statistic = (effect.sum_sq / sigma**2 if fit.sandwich is None else effect.wald) / effect.df
    return statistic, fit.estimates.compute_p_value(statistic, effect.df)


def compute_term_effect(
    fit: LeastSquaresModel, terms: list[anova.Term], index: int, type: int
) -> anova.Effect:
    term, width = terms[index], len(fit.design.names)
    meat_factor = fit.sandwich.covariance_factor if fit.sandwich else None
    is_full_rank = not fit.solution.aliased.any()
    if type == 3:
        check_type_3_estimable(fit)
        functions = anova.build_marginal_functions(terms, term, width)
        if fit.constraints:
            return _compute_constrained_effect(fit, functions, functions[:0])
        return anova.compute_hypothesis_effect(fit.solution, functions, meat_factor)
    omitted = list_omitted_terms(terms, index, type)
    columns = [column for other in omitted for column in other.columns]
    if fit.constraints:
        others = [column for column in columns if column not in term.columns]
        return _compute_constrained_effect(fit, np.eye(width)[columns], np.eye(width)[others])
    if is_full_rank and len(omitted) == 1 and index < len(terms) - 1 and fit.solution.rss:
        functions = np.eye(len(term.columns), width, term.columns.start)
        return anova.compute_hypothesis_effect(fit.solution, functions, meat_factor)
    given = np.delete(np.arange(width), columns)
    return anova.compute_term_effect(fit.moments, given.tolist(), term.columns, meat_factor)


def _compute_constrained_effect(
    fit: LeastSquaresModel, smaller: Floats, larger: Floats
) -> anova.Effect:
    """Compare the models in which the functions `smaller` or `larger` are 0 besides the
    constraints.

    There is no test if that is infeasible, or if an active inequality involves the term.
    """
    assert fit.constraints is not None
    is_binding = ~fit.constraints.is_bound | (False if fit.active is None else fit.active)
    equations = fit.constraints.system[is_binding]
    untestable = anova.Effect(0, math.nan)
    meat_factor = fit.sandwich.covariance_factor if fit.sandwich else None
    if (pinned := fit.estimates.pinned) is not None and (
        smaller.any(0) & ~larger.any(0) & pinned
    ).any():
        return untestable

    def compute_effect(functions: Floats) -> anova.Effect:
        system = np.vstack([equations, make_homogeneous(functions)])
        solution = solve_equalities(fit.moments, system)
        return anova.compute_nested_effect(fit.moments, fit.solution, solution, meat_factor)

    try:
        a, b = compute_effect(smaller), compute_effect(larger)
    except HatmatrixError:
        return untestable
    return anova.Effect(a.df - b.df, max(a.sum_sq - b.sum_sq, 0.0), a.wald - b.wald)


def check_type_3_estimable(fit: LeastSquaresModel) -> None:
    if not fit.solution.aliased.any():
        return
    if cells := _find_empty_cells(fit):
        cause = f"rows in every cell, but these cells are empty: {format_list(cells, 4)}"
    else:
        aliased = (fit.design.names[column] for column in np.flatnonzero(fit.solution.aliased))
        cause = f"an estimate of every coefficient, but these are aliased: {format_list(aliased)}"
    raise HatmatrixError(f"Type III tests need {cause}. Use type=2, or drop the term.")


def _find_empty_cells(fit: LeastSquaresModel) -> list[str]:
    """Return the combinations of interacting factors' levels that no row has."""
    design, cells = fit.design, []
    groups = (
        tuple(design.variables[i] for i in term.variables if design.variables[i].levels)
        for term in design.terms
    )
    for factors in dict.fromkeys(group for group in groups if len(group) > 1 and fit.frame):
        counts = fit.get_frame("anova").reduce_blocks(partial(_count_cells, factors), operator.add)
        for cell in np.argwhere(counts == 0):
            parts = zip(factors, cell, strict=True)
            cells.append(":".join(f"{v.label}[{(v.levels or ())[code]}]" for v, code in parts))
    return cells


def _count_cells(factors: tuple[Variable, ...], batch: Batch) -> Ints:
    columns = {name: batch.get_input(name) for name in batch.design.inputs}
    shape = [len(factor.levels or ()) for factor in factors]
    codes = [
        recode_labels(compute_variable_values(f, columns), f.levels or (), "Unknown level")
        for f in factors
    ]
    return np.bincount(np.ravel_multi_index(codes, shape), None, math.prod(shape)).reshape(shape)
