"""t tests and intervals of estimates, and the statistics of a whole least-squares fit."""

import functools
import math
from typing import Any

import numpy as np
from scipy import special

from hatmatrix.core.types import Floats
from hatmatrix.errors import check_level


def compute_critical_value(level: float, df: float | Floats) -> Any:
    """The two-sided t quantile: normal if `df` is infinite, and NaN if `df` is 0."""
    if isinstance(df, np.ndarray):
        return -special.stdtrit(df, (1 - check_level(level)) / 2)
    return _compute_upper_quantile((1 - check_level(level)) / 2, float(df))


@functools.lru_cache(maxsize=64)
def _compute_upper_quantile(tail_probability: float, df: float) -> float:
    if df == math.inf:
        return -float(special.ndtri(tail_probability))
    return -float(special.stdtrit(df, tail_probability)) if df > 0 else math.nan


def build_estimate_columns(
    estimate: Floats, std_error: Floats, df: float | Floats, level: float
) -> dict[str, Any]:
    """The columns that every table of estimates has. A standard error of 0 gives no test."""
    statistic = estimate / np.where(std_error > 0, std_error, np.nan)
    margin = compute_critical_value(level, df) * std_error
    return {
        "estimate": estimate,
        "std_error": std_error,
        **({"df": df} if isinstance(df, np.ndarray) else {}),
        "statistic": statistic,
        "p_value": 2 * special.stdtr(df + 0.0, -np.abs(statistic)),
        "lower": estimate - margin,
        "upper": estimate + margin,
    }


def compute_f_p_value(statistic: float, df: float, df_residual: float) -> float:
    if df_residual == math.inf:
        return float(special.chdtrc(df, df * statistic))
    return float(special.fdtrc(df, df_residual, statistic))


def compute_gaussian_likelihood(
    rss: float, n: int, parameters: float, log_weight: float = 0.0
) -> dict[str, float]:
    """The maximised log-likelihood, with AIC and BIC that count sigma in addition to the
    `parameters`."""
    value = math.nan
    if rss > 0:
        value = 0.5 * (log_weight - n * (math.log(2 * math.pi * rss / n) + 1))
    return {
        "log_likelihood": value,
        "aic": -2 * value + 2 * (parameters + 1),
        "bic": -2 * value + math.log(n) * (parameters + 1),
    }


def compute_variance_explained(
    explained: float, rss: float, df_model: float, df_residual: float
) -> dict[str, float]:
    """Sigma, R-squared and the overall F test, each NaN where it is undefined."""
    total = explained + rss
    variance = rss / df_residual if df_residual > 0 else math.nan
    has_r_squared = total > 0 and df_residual > 0
    statistic = explained / df_model / variance if df_model > 0 and variance > 0 else math.nan
    return {
        "sigma": math.sqrt(variance),
        "r_squared": explained / total if has_r_squared else math.nan,
        "adj_r_squared": 1 - variance * (df_model + df_residual) / total
        if has_r_squared
        else math.nan,
        "f_statistic": statistic,
        "f_p_value": compute_f_p_value(statistic, df_model, df_residual),
    }
