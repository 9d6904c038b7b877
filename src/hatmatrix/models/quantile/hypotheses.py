"""Wald tests across quantiles and between nested quantile fits."""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from hatmatrix.design.design import Design
from hatmatrix.errors import HatmatrixError
from hatmatrix.inference.estimates import compute_f_p_value
from hatmatrix.inference.hypotheses import compute_wald_statistic
from hatmatrix.models.fit import Fit
from hatmatrix.models.linear.nested import check_same_rows
from hatmatrix.models.quantile.estimation import QuantileEstimates
from hatmatrix.reporting.tables import Table, build_table

_MAX_JOINT_COEFFICIENTS = 4_000


def tabulate_equal_slopes(design: Design, estimates: Sequence[QuantileEstimates]) -> Table:
    """Koenker and Bassett's (1982) test. The quantiles' scores covary as a Brownian bridge."""
    solution, row_count = estimates[0].solution, estimates[0].moments.row_count
    if len(estimates) < 2 or solution.rank < 2 or not design.intercept:
        raise HatmatrixError(
            "equal_slopes needs an intercept, a predictor and several quantiles, as in "
            "quantile=[0.25, 0.75]."
        )
    if (count := len(estimates) * solution.rank) > _MAX_JOINT_COEFFICIENTS:
        raise HatmatrixError(
            f"The quantiles have {count:,} coefficients in total, and the limit for equal_slopes "
            f"is {_MAX_JOINT_COEFFICIENTS:,}. Fit fewer quantiles."
        )
    for each in estimates:
        each.check_density()
    quantiles = np.array([each.quantile for each in estimates])
    bridge = np.linalg.cholesky(
        np.minimum.outer(quantiles, quantiles) - np.outer(quantiles, quantiles)
    )
    bridge /= np.linalg.norm(bridge, axis=1, keepdims=True)
    factors = [
        np.kron(row, solution.covariance_factor @ each.sandwich)
        for row, each in zip(bridge, estimates, strict=True)
    ]
    loadings = np.diff(factors, axis=0)
    differences = np.diff([each.solution.coef for each in estimates], axis=0)
    terms = [(term.label, term.columns) for term in design.terms]
    rows = []
    for label, columns in [*terms, ("(all terms)", range(1, len(design.names)))]:
        if kept := [column for column in columns if not solution.aliased[column]]:
            df = len(kept) * len(differences)
            statistic = (
                compute_wald_statistic(
                    differences[:, kept].ravel(), loadings[:, kept].reshape(df, -1)
                )
                / df
            )
            p_value = compute_f_p_value(statistic, df, row_count * len(estimates) - df)
            rows.append((label, df, statistic, p_value))
    return build_table(("term", "df", "statistic", "p_value"), rows)


def tabulate_nested_tests(fits: Sequence[Fit]) -> Table:
    """Test the columns that each fit adds to the one before it, under the larger's covariance."""
    tests = [dict.fromkeys(("df", "statistic", "p_value"), math.nan)]
    for pair in itertools.pairwise(fits):
        check_same_rows([fit.n for fit in pair], [fit.get_frame("anova") for fit in pair])
        small, large = sorted(pair, key=lambda fit: len(fit.design.names))
        names, small_names = large.design.names, set(small.design.names)
        if not small_names < set(names) or small.estimates.df == large.estimates.df:
            raise HatmatrixError(
                f"The columns of {small.formula!r} must be a proper subset of those of "
                f"{large.formula!r}."
            )
        is_added = np.array([name not in small_names for name in names])
        tests.append(
            large.estimates.test(
                np.eye(len(names), len(names) + 1)[is_added & ~large.estimates.solution.aliased]
            )
        )
    return {
        "model": [fit.formula for fit in fits],
        "df_residual": np.array([fit.estimates.df for fit in fits]),
        **{name: np.array([test[name] for test in tests]) for name in tests[0]},
    }
