"""F tests between nested fits, of which some are nonlinear."""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from hatmatrix.errors import HatmatrixError
from hatmatrix.inference.estimates import compute_f_p_value
from hatmatrix.models.fit import Fit
from hatmatrix.models.linear.nested import check_same_rows
from hatmatrix.models.nonlinear.predictor import NonlinearPredictor
from hatmatrix.models.predictor import IDENTITY
from hatmatrix.reporting.tables import Table


def compare_nonlinear_fits(fits: Sequence[Fit]) -> Table:
    """Test each fit against the one before it, with the error variance of the largest."""
    if len(fits) < 2 or not all(map(_is_comparable, fits)):
        raise HatmatrixError(
            "anova compares a nonlinear fit with other nonlinear fits, or with fits of ols that "
            "have the classical covariance."
        )
    df_residual = np.array([fit.estimates.df for fit in fits], dtype=np.int64)
    rss = np.array([fit.estimates.solution.rss for fit in fits])
    largest = fits[int(df_residual.argmin())].estimates
    rows = [(math.nan,) * 4]
    for pair in itertools.pairwise(fits):
        check_same_rows([fit.n for fit in pair], [fit.get_frame("anova") for fit in pair])
        small, large = sorted(pair, key=lambda fit: -fit.estimates.df)
        df = small.estimates.df - large.estimates.df
        reduction = small.estimates.solution.rss - large.estimates.solution.rss
        if (reduction if df else -abs(reduction)) < -1e-9 * small.estimates.solution.rss:
            raise HatmatrixError(
                f"{small.formula!r} is not a special case of {large.formula!r}, or the latter "
                "stopped at a local minimum. Compare their AIC, or give other values in start."
            )
        reduction = max(reduction, 0.0)
        statistic = reduction / df / largest.sigma**2 if df and largest.sigma > 0 else math.nan
        rows.append((df, reduction, statistic, compute_f_p_value(statistic, df, largest.df)))
    return {
        "model": [fit.formula for fit in fits],
        "df_residual": df_residual,
        "rss": rss,
        **dict(zip(("df", "sum_sq", "statistic", "p_value"), np.array(rows).T, strict=True)),
    }


def _is_comparable(fit: Fit) -> bool:
    if isinstance(getattr(fit, "predictor", None), NonlinearPredictor):
        return True
    model = getattr(fit, "least_squares", None)
    if model is None or fit.predictor.link is not IDENTITY or fit.get_response_inverse(None).steps:
        return False
    return not (model.sandwich or model.whitener or model.selection or model.fixed_sigma)
