"""Tests of equal covariate slopes across groups, an assumption of ANCOVA."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from hatmatrix.design.layout import TermColumns
from hatmatrix.errors import HatmatrixError
from hatmatrix.inference.covariance import CovarianceUnavailableError
from hatmatrix.inference.residual_diagnostics import ResidualSummary, TestResult
from hatmatrix.models.linear.model import LeastSquaresModel
from hatmatrix.models.linear.options import refit_with_terms
from hatmatrix.models.linear.term_tests import (
    build_coded_terms,
    compute_f_test,
    compute_term_effect,
)
from hatmatrix.reporting.tables import Table, build_table

Pair = tuple[TermColumns, TermColumns]


def classify_main_effects(fit: LeastSquaresModel) -> tuple[list[TermColumns], list[TermColumns]]:
    """The terms that are one covariate, and those that form groups: factors, and 0/1 columns."""
    design, moments = fit.design, fit.moments
    dense_columns = design.layout.dense_indices
    factor = (
        moments.cholesky_factor[:, dense_columns]
        + moments.cholesky_factor[:, :1] * moments.shift[dense_columns]
    )
    squares, totals = np.einsum("ij,ij->j", factor, factor), factor[:, 0] @ factor
    indicators = set(
        dense_columns[design.intercept & (np.abs(squares - totals) < 1e-11 * squares)].tolist()
    )
    numeric, groups = list[TermColumns](), list[TermColumns]()
    for term in design.terms:
        if len(term.variables) > 1:
            continue
        if design.variables[term.variables[0]].levels:
            groups.append(term)
        elif len(term.columns) == 1:
            (groups if term.columns[0] in indicators else numeric).append(term)
    return numeric, groups


def list_slope_pairs(
    fit: LeastSquaresModel, numeric: list[TermColumns], groups: list[TermColumns]
) -> dict[Pair, int | None]:
    """Each (covariate, grouping) pair, with the index of its interaction term or None."""
    term_indices = {frozenset(term.variables): index for index, term in enumerate(fit.design.terms)}
    return {
        (x, g): term_indices.get(frozenset(x.variables + g.variables))
        for g in groups
        for x in numeric
    }


def test_omitted_interactions(
    fit: LeastSquaresModel, summary: ResidualSummary
) -> dict[Pair, TestResult]:
    """The classical tests of the interactions that the model lacks."""
    terms = {term.columns[0]: term for term in fit.design.terms}
    return {(terms[x], terms[g]): test for (x, g), test in summary.test_interactions().items()}


def test_included_interactions(
    fit: LeastSquaresModel, max_count: float = math.inf
) -> dict[Pair, TestResult]:
    """The tests of the interactions that the model has, unless there are more than `max_count`."""
    if all(len(term.variables) != 2 for term in fit.design.terms):
        return {}
    term_indices = {
        pair: index
        for pair, index in list_slope_pairs(fit, *classify_main_effects(fit)).items()
        if index is not None
    }
    return {
        pair: _test_term(fit, index)
        for pair, index in term_indices.items()
        if len(term_indices) <= max_count
    }


def test_by_refitting(fit: LeastSquaresModel, pair: Pair) -> TestResult:
    """Test an omitted interaction under the fit's covariance type, by refitting with it."""
    formula = fit.design.formula
    product = tuple(formula.variables[term.variables[0]] for term in pair)
    design = replace(fit.design, formula=replace(formula, terms=(*formula.terms, product)))
    try:
        return _test_term(refit_with_terms(fit, design), len(formula.terms))
    except CovarianceUnavailableError:
        return TestResult()


def _test_term(fit: LeastSquaresModel, index: int) -> TestResult:
    effect = compute_term_effect(fit, build_coded_terms(fit.design), index, 2)
    return TestResult(*compute_f_test(fit, effect), effect.df)


def build_equal_slopes_table(
    fit: LeastSquaresModel, summarize_all_pairs: Callable[[], ResidualSummary | None]
) -> Table:
    pairs, tests, rows = (
        list_slope_pairs(fit, *classify_main_effects(fit)),
        test_included_interactions(fit),
        [],
    )
    if not pairs:
        raise HatmatrixError(
            f"equal_slopes() needs a numeric term and a factor, which {fit.formula!r} lacks."
        )
    if len(tests) < len(pairs) and (summary := summarize_all_pairs()):
        if fit.mixes_rows or fit.sandwich:
            tests |= {pair: test_by_refitting(fit, pair) for pair in pairs if pair not in tests}
        else:
            tests |= test_omitted_interactions(fit, summary)
    for x, g in pairs:
        test = tests.get((x, g), TestResult())
        rows.append((f"{x.label}:{g.label}", test.df, test.statistic, test.p_value))
    return build_table(("term", "df", "statistic", "p_value"), rows)
