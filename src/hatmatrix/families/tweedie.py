"""The Tweedie distribution, which for a power between 1 and 2 is a Poisson sum of gammas."""

from dataclasses import dataclass

import numpy as np
from scipy import special
lazy from scipy.optimize import elementwise

from hatmatrix.core.types import Floats, Mask
from hatmatrix.errors import HatmatrixError
from hatmatrix.families.exponential import PowerVariance, Weights

_TERM_COUNT = 64


def _list_poisson_terms(rate: Floats, deviation: Floats) -> tuple[Floats, Floats]:
    """Return positive counts within 10 `deviation`s of each rate, and their log probabilities.

    A wide series is smooth, so the trapezoid rule with a stride sums it to full precision.
    """
    stride = np.maximum(np.ceil(deviation / 3), 1)
    first = np.maximum(np.round(rate) - stride * (_TERM_COUNT // 2), 1)
    counts = first + stride * np.arange(_TERM_COUNT)[:, None]
    return counts, counts * np.log(rate) - rate - special.gammaln(counts + 1) + np.log(stride)


@dataclass(frozen=True)
class Tweedie(PowerVariance):
    """Above a power of 2 the response must be positive, and the density is not computed."""

    name, support = "tweedie", "0 or more (above 0 if power is above 2)"
    links = ("log", "identity", "inverse", "sqrt")
    power: float

    def compute_deviance(self, y: Floats, mean: Floats) -> Floats:
        first, second = 1 - self.power, 2 - self.power
        ratio = y / mean
        return 2 * mean**second * ((ratio**second / second - ratio) / first + 1 / second)

    def find_invalid_responses(self, y: Floats) -> Mask:
        return y < 0 if self.power < 2 else y <= 0

    def compute_saturated_log_likelihood(
        self, y: Floats, weights: Floats, dispersion: float
    ) -> Floats:
        if self.power > 2:
            return np.full(len(y), np.nan)
        result, is_positive = np.zeros(len(y)), y > 0
        y = y[is_positive]
        rate, shape, scale = self._compute_parameters(y, dispersion / weights[is_positive])
        counts, terms = _list_poisson_terms(rate, np.sqrt(rate / (1 + shape)))
        terms += counts * shape * np.log(y / scale) - special.gammaln(counts * shape)
        result[is_positive] = special.logsumexp(terms, axis=0) - y / scale - np.log(y)
        return result

    def count_effective_rows(self, y: Floats, weights: Floats, dispersion: float) -> float:
        if self.power > 2:
            return len(y)
        lower, upper = (
            self.compute_saturated_log_likelihood(y, weights, dispersion * np.exp(step)).sum()
            for step in (-1e-4, 1e-4)
        )
        return float(lower - upper) / 1e-4

    def compute_predictive_quantile(
        self,
        probability: float,
        mean: Floats,
        mean_variance: Floats,
        weights: Weights,
        dispersion: float,
    ) -> Floats:
        inflated = dispersion / weights + mean_variance / mean**self.power
        rate, shape, scale = self._compute_parameters(mean, inflated)

        def compute_excess(scaled_y: Floats, rate: Floats) -> Floats:
            counts, terms = _list_poisson_terms(rate, np.sqrt(rate))
            positive = (np.exp(terms) * special.gammainc(counts * shape, scaled_y)).sum(axis=0)
            return np.exp(-rate) + positive - probability

        # Markov's inequality bounds the quantile.
        bracket = np.zeros(len(rate)), 2 * rate * shape / (1 - probability)
        root = elementwise.find_root(
            compute_excess, bracket, args=(rate,), tolerances={"xrtol": 1e-9}
        )
        return np.where(np.exp(-rate) >= probability, 0.0, root.x * scale)

    def draw_responses(
        self, rng: np.random.Generator, mean: Floats, weights: Floats, dispersion: float
    ) -> Floats:
        rate, shape, scale = self._compute_parameters(mean, dispersion / weights)
        return rng.gamma(rng.poisson(rate) * shape, scale)

    def _compute_parameters(self, mean: Floats, dispersion: Floats) -> tuple[Floats, float, Floats]:
        """Return the Poisson rate, and the shape and scale of each gamma summand."""
        power = self.power
        if power > 2:
            raise HatmatrixError(
                f"Tweedie quantiles and draws need power between 1 and 2, not power={power:g}."
            )
        rate = mean ** (2 - power) / (dispersion * (2 - power))
        return rate, (2 - power) / (power - 1), dispersion * (power - 1) * mean ** (power - 1)
