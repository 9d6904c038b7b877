"""The Shapiro-Wilk test, by Royston's (1992) approximations for 3 to 5,000 values."""

import math

import numpy as np
from numpy.polynomial.polynomial import polyval
from scipy import special

from hatmatrix.core.normal_scores import compute_normal_scores
from hatmatrix.core.types import Floats

MAX_VALUES = 5_000

_END_CORRECTIONS = (
    (0, 0.221157, -0.147981, -2.071190, 4.434685, -2.706056),
    (0, 0.042981, -0.293762, -1.752461, 5.682633, -3.582633),
)


def compute_skewness_and_kurtosis(values: Floats) -> tuple[float, float]:
    """The kurtosis is in excess of the normal's. Both are 0 if the values do not vary."""
    centered = values - values.sum() / max(len(values), 1)
    squares = centered * centered
    if not (total := float(squares.sum())):
        return 0.0, 0.0
    variance = total / len(values)
    third, fourth = float(squares @ centered) / len(values), float(squares @ squares) / len(values)
    return third / variance**1.5, fourth / variance**2 - 3


def compute_shapiro_wilk(values: Floats) -> tuple[float, float]:
    """W and its p-value."""
    n = len(values)
    if n < 3 or not np.ptp(values):
        return math.nan, math.nan
    centered = np.sort(values) - values.mean()
    w = min(
        float(_compute_shapiro_weights(n) @ centered) ** 2 / float(centered @ centered), 1 - 1e-16
    )
    if n == 3:
        return w, max(6 / math.pi * math.asin(math.sqrt(w)) - 2, 0.0)
    transformed = math.log1p(-w)
    if n <= 11:
        transformed = -math.log(max(0.459 * n - 2.273 - transformed, 1e-300))
        mean = polyval(n, (0.5440, -0.39978, 0.025054, -0.0006714))
        log_sd = polyval(n, (1.3822, -0.77857, 0.062767, -0.0020322))
    else:
        mean = polyval(math.log(n), (-1.5861, -0.31082, -0.083751, 0.0038915))
        log_sd = polyval(math.log(n), (-0.4803, -0.082676, 0.0030302))
    return w, float(special.ndtr((mean - transformed) / math.exp(log_sd)))


def _compute_shapiro_weights(n: int) -> Floats:
    weights = compute_normal_scores(n)
    weights /= np.linalg.norm(weights)
    if n > 3:
        end_count = 1 if n <= 5 else 2
        outer = -weights[:end_count] + [polyval(n**-0.5, c) for c in _END_CORRECTIONS[:end_count]]
        weights *= math.sqrt(
            (1 - 2 * outer @ outer) / (1 - 2 * weights[:end_count] @ weights[:end_count])
        )
        weights[:end_count], weights[-end_count:] = -outer, outer[::-1]
    return weights
