"""Randomized quantile residuals (Dunn and Smyth 1996), which are normal if the model is true."""

import numpy as np
from scipy import special

from hatmatrix.core.types import Floats
from hatmatrix.families.exponential import Distribution

_DRAW_COUNT = 400
_MIN_TAIL = 1e-15


def compute_quantile_residuals(
    distribution: Distribution, y: Floats, mean: Floats, weights: Floats, dispersion: float
) -> Floats:
    """The seed is fixed. A family with no closed-form CDF uses each response's rank among draws."""
    rng = np.random.default_rng(0)
    if limits := _evaluate_cdf(distribution, y, mean, weights, dispersion):
        lower, upper = limits
    else:
        lower, upper = np.zeros(len(y)), np.ones(len(y))
        for _ in range(_DRAW_COUNT):
            draws = distribution.draw_responses(rng, mean, weights, dispersion)
            is_tied = np.isclose(draws, y, rtol=1e-9, atol=0)
            lower += (draws < y) & ~is_tied
            upper += (draws < y) | is_tied
        lower, upper = lower / (_DRAW_COUNT + 1), upper / (_DRAW_COUNT + 1)
    uniform = lower + rng.random(len(y)) * (upper - lower)
    return special.ndtri(uniform.clip(_MIN_TAIL, 1 - _MIN_TAIL))


def _evaluate_cdf(
    distribution: Distribution, y: Floats, mean: Floats, weights: Floats, dispersion: float
) -> tuple[Floats, Floats] | None:
    """Return P(Y < y) and P(Y <= y), or None if there is no closed form."""
    counts = np.rint(y * weights) + np.array([[0], [1]])
    match distribution.name:
        case "gaussian":
            return (cdf := special.ndtr((y - mean) * np.sqrt(weights / dispersion))), cdf
        case "gamma":
            shape = weights / dispersion
            return (cdf := special.gammainc(shape, shape * y / mean)), cdf
        case "binomial":
            failures = np.ceil(weights) - counts + 1
            cdf = np.where(failures > 0, special.betaincc(counts, failures, mean), 1.0)
        case "poisson":
            cdf = special.gammaincc(counts, mean * weights)
        case "negative_binomial":
            theta = vars(distribution)["theta"]
            cdf = special.betaincc(counts, theta * weights, mean / (mean + theta))
        case _:
            return None
    return np.where(counts[0] > 0, cdf[0], 0.0), cdf[1]
