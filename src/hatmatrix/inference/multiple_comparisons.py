"""Family-wise p-values and intervals for contrasts."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import special
lazy from scipy.interpolate import make_interp_spline
lazy from scipy.stats import qmc

from hatmatrix.core.types import Floats
from hatmatrix.inference.band_inversion import find_transitions
from hatmatrix.inference.estimates import build_estimate_columns, compute_critical_value

ADJUSTMENTS = ("tukey", "dunnett", "holm", "bonferroni", "none")
_MAX_RANGE = 50.0
_RANGE_GRID = _MAX_RANGE * np.linspace(0, 1, 600) ** 1.5
_MAX_LOADING = 0.9995
_MAX_SOBOL_VALUES = 1 << 21

#: The survival function of the largest absolute t statistic, given the degrees of freedom.
type Tail = Callable[[Floats, float], Floats]


def tabulate_adjusted(
    estimate: Floats,
    std_error: Floats,
    df: float | Floats,
    level: float,
    adjust: str,
    mean_count: int,
    loadings: Floats | None,
) -> dict[str, Any]:
    """The columns of a table of estimates, for one family of contrasts.

    "tukey" needs the `mean_count`, and "dunnett" a factor `loadings` of the covariance. Holm's
    method defines no intervals, so Bonferroni's are used.
    """
    table = build_estimate_columns(estimate, std_error, df, level)
    p_value = table["p_value"]
    tested = np.flatnonzero(~np.isnan(p_value))
    if adjust == "none" or len(tested) < 2:
        return table
    critical = np.full(len(estimate), compute_critical_value(1 - (1 - level) / len(tested), df))
    if adjust == "holm":
        p_value = adjust_holm(p_value)
    elif adjust == "bonferroni":
        p_value *= len(tested)
    else:
        tail: Tail = (
            (lambda t, df: compute_studentized_range_tail(t * 2**0.5, mean_count, df))
            if loadings is None
            else build_max_t_tail(loadings[tested])
        )
        row_df = np.broadcast_to(df, len(estimate))
        for value in np.unique(row_df[tested]).tolist():
            rows = tested[row_df[tested] == value]
            p_value[rows] = tail(np.abs(table["statistic"][rows]), value)
            critical[rows] = _invert_tail(tail, 1 - level, value, 1.1 * critical[rows[0]])
    margin = critical * std_error
    limits = {"lower": estimate - margin, "upper": estimate + margin}
    return table | {"p_value": np.minimum(p_value, 1.0), **limits}


def _invert_tail(tail: Tail, alpha: float, df: float, upper_bound: float) -> float:
    bracket, states = np.array([0.0, upper_bound]), np.array([True, False])
    return find_transitions(lambda t: tail(t, df) > alpha, bracket, states)[0]


def adjust_holm(p_values: Floats) -> Floats:
    """Holm's step-down adjustment. NaN stays NaN, and is not counted."""
    adjusted = np.array(p_values, dtype=np.float64)
    order = np.argsort(adjusted)[: np.count_nonzero(~np.isnan(adjusted))]
    adjusted[order] = np.maximum.accumulate(adjusted[order] * np.arange(len(order), 0, -1))
    return np.minimum(adjusted, 1.0)


def compute_studentized_range_tail(q: Floats, mean_count: int, df: float) -> Floats:
    """The survival function at `q` of the studentized range of `mean_count` normal values.

    SciPy's version takes milliseconds per value, and a factor of 100 levels has 4,950 pairs.
    """
    return _studentize_tail(_interpolate_log_range_tail(mean_count), q, df)


def _studentize_tail(log_tail: Callable[[Floats], Floats], q: Floats, df: float) -> Floats:
    """Average a normal-theory tail over the distribution of the estimated standard deviation."""
    scales = weights = np.ones(1)
    if df < math.inf:
        low, high = special.gammaincinv(df / 2, 1e-40), special.gammainccinv(df / 2, 1e-18)
        logs = np.log(np.geomspace(low, high, 200 + int(4000 / df)) / (df / 2))
        scales, weights = np.exp(logs / 2), np.exp(df / 2 * (logs - np.expm1(logs)))
    parts = np.array_split(q, 1 + len(q) // 500)
    tails = (np.exp(log_tail(np.outer(part, scales).clip(max=_MAX_RANGE))) for part in parts)
    return np.concatenate([tail @ weights for tail in tails]) / weights.sum()


@functools.lru_cache(maxsize=8)
def _interpolate_log_range_tail(count: int) -> Any:
    """A spline for log P(range > w), computed as an integral over the sample maximum."""
    w, step = _RANGE_GRID, 0.08
    maximum = w[:, None] / 2 + np.arange(-9, 9, step)
    cdf = special.ndtr(maximum)
    with np.errstate(divide="ignore"):
        log_all_within = (count - 1) * np.log1p(-special.ndtr(maximum - w[:, None]) / cdf)
    density = count * np.exp(-(maximum**2) / 2) / np.sqrt(2 * np.pi) * cdf ** (count - 1)
    return make_interp_spline(
        w, np.log(step * (density * -np.expm1(log_all_within)).sum(axis=1)), 5
    )


def build_max_t_tail(loadings: Floats) -> Tail:
    """The tail of max |t| for estimates whose covariance is `loadings @ loadings.T`.

    If the correlations are products, as in Dunnett's (1955) one-way layout, quadrature is exact.
    Otherwise the nearest such structure (Hsu 1992) is a control variate for a fixed Sobol sequence.
    """
    unit_rows = loadings / np.linalg.norm(loadings, axis=1, keepdims=True)
    correlation, count = unit_rows @ unit_rows.T, len(loadings)
    factor = _fit_common_factor(correlation)
    approximation = np.outer(factor, factor) + np.diag(1 - factor**2)
    log_tail, lengths, masses = _interpolate_log_factor_tail(factor), np.zeros(0), np.zeros(0)
    if np.abs(correlation - approximation).max() > 1e-8:
        lengths, masses = _sample_direction_difference(correlation, approximation)

    def compute_tail(t: Floats, df: float) -> Floats:
        squares = (t[:, None] / lengths) ** 2
        radial_tails = (
            special.chdtrc(count, squares)
            if df == math.inf
            else special.fdtrc(count, df, squares / count)
        )
        tail = _studentize_tail(log_tail, t * 2**0.5, df) + radial_tails @ masses
        unadjusted = 2 * special.stdtr(df, -t)
        return tail.clip(unadjusted, count * unadjusted)

    return compute_tail


def _fit_common_factor(correlation: Floats) -> Floats:
    """Return the vector whose outer product is nearest to `correlation` off the diagonal."""
    off_diagonal = correlation - np.eye(len(correlation))
    values, vectors = np.linalg.eigh(off_diagonal)
    factor = vectors[:, -1] * math.sqrt(max(values[-1], 0.0))
    for _ in range(500):
        target = off_diagonal @ factor / np.maximum(factor @ factor - factor**2, 1e-300)
        factor, previous = ((factor + target) / 2).clip(-_MAX_LOADING, _MAX_LOADING), factor
        if np.abs(factor - previous).max() < 1e-13:
            break
    return factor


def _interpolate_log_factor_tail(factor: Floats) -> Any:
    """A spline for log P(sqrt(2) max |z| > w), computed as an integral over the common factor."""
    magnitudes, counts = np.unique(np.abs(factor).round(12), return_counts=True)
    deviations = np.sqrt(1 - magnitudes**2)
    step = deviations.min() / (2 + math.log(len(factor)) / 2)
    w, common = _RANGE_GRID[np.r_[:599:3, 599]], np.arange(step / 2, 40, step)
    log_all_within = np.zeros((len(w), len(common)))
    for magnitude, deviation, count in zip(magnitudes, deviations, counts, strict=True):
        limit, mean = w[:, None] / (2**0.5 * deviation), common * (magnitude / deviation)
        outside = special.ndtr(mean - limit) + special.ndtr(-mean - limit)
        log_all_within += count * np.log1p(-np.minimum(outside, 1 - 1e-16))
    density = 2 * step * np.exp(-(common**2) / 2) / np.sqrt(2 * np.pi)
    return make_interp_spline(w, np.log(-np.expm1(log_all_within) @ density), 5)


def _sample_direction_difference(first: Floats, second: Floats) -> tuple[Floats, Floats]:
    """Return bins of max |z| over uniform directions of unit length, and their probabilities under
    the correlation matrix `first` minus those under `second`."""
    exponent = max(_MAX_SOBOL_VALUES // len(first), 4096).bit_length() - 1
    uniform = qmc.Sobol(len(first), rng=0).random_base2(exponent)
    directions = special.ndtri(uniform.clip(1e-12)).T
    directions /= np.linalg.norm(directions, axis=0)
    bin_count, masses = 1000, []
    for correlation in (first, second):
        values, vectors = np.linalg.eigh(correlation)
        root = (vectors * np.sqrt(values.clip(0))) @ vectors.T
        positions = np.abs(root @ directions).max(axis=0).clip(max=1 - 1e-12) * bin_count
        fractions, bins = positions % 1, positions.astype(np.intp)
        masses.append(
            np.bincount(bins, 1 - fractions, bin_count + 1)
            + np.bincount(bins + 1, fractions, bin_count + 1)
        )
    lengths = np.linspace(0, 1, bin_count + 1).clip(1e-6)
    return lengths, (masses[0] - masses[1]) / 2**exponent
