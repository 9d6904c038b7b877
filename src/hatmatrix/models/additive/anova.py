"""Tests of the terms of an additive model, and between nested additive models."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hatmatrix.core.types import Floats
from hatmatrix.design.design import Design
from hatmatrix.errors import HatmatrixError
from hatmatrix.inference.anova import build_marginal_functions
from hatmatrix.inference.estimates import compute_f_p_value
from hatmatrix.inference.hypotheses import CoefficientEstimates, compute_wald_statistic
from hatmatrix.models.fit import Fit
from hatmatrix.models.linear.nested import check_same_rows
from hatmatrix.models.linear.term_tests import (
    build_coded_terms,
    list_omitted_terms,
    parse_test_type,
)
from hatmatrix.reporting.tables import Table, build_table


def tabulate_terms(
    design: Design, estimates: CoefficientEstimates, smooth_table: Table, type: int | str
) -> Table:
    """Return the Wald test of each parametric term, followed by the tests of the smooths."""
    test_type, terms, solution = (
        parse_test_type(type),
        build_coded_terms(design),
        estimates.solution,
    )
    width, rows = len(design.names), []
    if test_type == 3 and solution.aliased.any():
        raise HatmatrixError("type=3 needs an estimate of every coefficient. Use type=2.")
    factor = estimates.scale_by_error_factor(solution.covariance_factor[:width])

    def compute_wald(functions: Floats) -> tuple[float, int]:
        """Return the statistic and the df of the estimable combinations of `functions`."""
        if solution.null_space.size and len(functions):
            # Dependencies are compared in units in which each column has norm 1.
            norms = estimates.lengths[:width, None]
            dependencies = np.linalg.qr(solution.null_space[:width] * norms)[0]
            vectors, singular_values, _ = np.linalg.svd(functions @ dependencies)
            functions = vectors.T[np.count_nonzero(singular_values > 1e-8) :] @ functions * norms.T
        values = functions @ solution.coef[:width]
        total = compute_wald_statistic(values, functions @ factor) if len(values) else 0.0
        return total, len(values)

    for index, term in enumerate(terms):
        if test_type == 3:
            total, df = compute_wald(build_marginal_functions(terms, term, width))
        else:
            omitted = [i for t in list_omitted_terms(terms, index, test_type) for i in t.columns]
            others, identity = [i for i in omitted if i not in term.columns], np.eye(width)
            total, df = np.subtract(compute_wald(identity[omitted]), compute_wald(identity[others]))
        rows.append((design.terms[index].label, df, *_compute_test(total, df, estimates.df)))
    names = ("term", "df", "statistic", "p_value")
    return build_table(names, rows + list(zip(*map(smooth_table.get, names), strict=True)))


class ModelDeviance(NamedTuple):
    """`family` describes the distribution and the link. `scale` is None if it is known."""

    family: str
    deviance: float
    df_residual: float
    scale: float | None


def tabulate_nested_tests(fits: Sequence[Fit], models: Sequence[ModelDeviance]) -> Table:
    """Test the change in deviance between consecutive fits, with the scale of the largest."""
    if len(families := dict.fromkeys(model.family for model in models)) > 1:
        raise HatmatrixError(f"anova needs one family and link, not {' and '.join(families)}.")
    largest, rows = min(models, key=lambda model: model.df_residual), [(math.nan,) * 4]
    denominator_df = math.inf if largest.scale is None else largest.df_residual
    for (a, b), pair in zip(itertools.pairwise(fits), itertools.pairwise(models), strict=True):
        check_same_rows([a.n, b.n], [a.frame, b.frame])
        inputs = set(a.design.inputs), set(b.design.inputs)
        if not (inputs[0] <= inputs[1] or inputs[1] <= inputs[0]):
            raise HatmatrixError(
                f"{a.formula!r} is not a special case of {b.formula!r}, nor the reverse, so there "
                "is no test. Compare their AIC, or their cross-validated errors."
            )
        small, large = sorted(pair, key=lambda model: -model.df_residual)
        df, decrease = small.df_residual - large.df_residual, small.deviance - large.deviance
        total, change = max(decrease, 0.0), decrease
        if largest.scale is None:  # theta may differ, so the deviances are not comparable
            change = 2 * (b.statistics()["log_likelihood"] - a.statistics()["log_likelihood"])
            total = max(change if large is pair[1] else -change, 0.0)
        else:
            total /= largest.scale or math.nan
        # As df tends to 0, a chi-square test would reject for any decrease at all.
        rows.append((df, decrease, *_compute_test(total, max(df, 1.0), denominator_df)))
    names = ("df", "deviance_change", "statistic", "p_value")
    return {
        "model": [fit.formula for fit in fits],
        "df_residual": np.array([model.df_residual for model in models]),
        "deviance": np.array([model.deviance for model in models]),
        **build_table(names, rows),
    }


def _compute_test(total: float, df: float, denominator_df: float) -> tuple[float, float]:
    """Return an F ratio, or a chi-square if `denominator_df` is infinite, and its p-value."""
    if not df:
        return math.nan, math.nan
    statistic = total / df if math.isfinite(denominator_df) else total
    return statistic, compute_f_p_value(total / df, df, denominator_df)
