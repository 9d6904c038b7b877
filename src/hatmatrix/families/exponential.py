"""Exponential dispersion distributions, parameterised by the mean and independent of any link.

A response with prior weight w has variance `dispersion * V(mean) / w`, as the mean of w
independent responses of weight 1 has.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np
from scipy import special
lazy from scipy import stats

from hatmatrix.core.types import Floats, Mask
from hatmatrix.families.links import Link

type Weights = Floats | float


class RowValues(NamedTuple):
    """For each row: the mean, `y - mean`, V(mean) and the unit deviance."""

    mean: Floats
    residual: Floats
    variance: Floats
    deviance: Floats


class Distribution(ABC):
    """`links` lists the supported links, default first. `support` describes a valid response."""

    name: ClassVar[str]
    links: ClassVar[tuple[str, ...]]
    support: ClassVar[str] = "0 or more"
    has_fixed_dispersion: ClassVar[bool] = False
    has_likelihood: ClassVar[bool] = True
    canonical_link: ClassVar[str | None] = None
    #: The derivative of the natural parameter with respect to `eta` under the canonical link.
    canonical_slope: ClassVar[float] = 1.0

    @abstractmethod
    def compute_variance(self, mean: Floats) -> Floats:
        """Return the variance function V(mean)."""

    @abstractmethod
    def differentiate_variance(self, mean: Floats) -> tuple[Floats | float, Floats | float]:
        """Return the first and second derivatives of V(mean)."""

    @abstractmethod
    def compute_deviance(self, y: Floats, mean: Floats) -> Floats:
        """Return each row's unit deviance."""

    @abstractmethod
    def compute_saturated_log_likelihood(
        self, y: Floats, weights: Floats, dispersion: float
    ) -> Floats:
        """Return each row's log likelihood when its mean equals its response."""

    @abstractmethod
    def compute_predictive_quantile(
        self,
        probability: float,
        mean: Floats,
        mean_variance: Floats,
        weights: Weights,
        dispersion: float,
    ) -> Floats:
        """Return a quantile of a new response whose mean has the variance `mean_variance`."""

    @abstractmethod
    def draw_responses(
        self, rng: np.random.Generator, mean: Floats, weights: Floats, dispersion: float
    ) -> Floats:
        """Return a random response for each mean."""

    def count_effective_rows(self, y: Floats, weights: Floats, dispersion: float) -> float:
        """Return -2 times the derivative of the saturated log likelihood by log(dispersion)."""
        return len(weights)

    def evaluate_rows(self, y: Floats, eta: Floats, link: Link) -> RowValues:
        """Return the values at `eta`, which are NaN where the mean is infeasible."""
        mean = self.mask_infeasible(link.invert(eta))
        deviance = self.compute_deviance(y, mean)
        return RowValues(mean, y - mean, self.compute_variance(mean), deviance)

    def mask_infeasible(self, mean: Floats) -> Floats:
        """Return `mean` with NaN in place of values outside the parameter space."""
        return mean if mean.min(initial=1.0) > 0 else np.where(mean > 0, mean, np.nan)

    def compute_initial_mean(self, y: Floats, weights: Weights, mean_response: float) -> Floats:
        """Return feasible means near the responses, equivariant in the units of y."""
        return y + 0.1 * mean_response

    def find_invalid_responses(self, y: Floats) -> Mask:
        return y < 0


def _compute_y_log_ratio(y: Floats, mean: Floats, residual: Floats) -> Floats:
    """Return `y * log(y / mean)`, which is 0 where y is 0, with the digits of `y - mean`."""
    return y * np.log1p(np.maximum(residual / mean, -1 + 2**-53))


def compute_stirling_remainder(x: Floats) -> Floats:
    """Return log(gamma(x)) less Stirling's formula, and its two derivatives, as three rows."""
    log_x, r = np.log(x), 1 / x
    exact = [
        special.gammaln(x) - (x - 0.5) * log_x + x - 0.5 * np.log(2 * np.pi),
        special.digamma(x) - log_x + r / 2,
        special.zeta(2, x) - r - r * r / 2,
    ]
    series = [
        r / 12 - r**3 / 360 + r**5 / 1260,
        -(r**2) / 12 + r**4 / 120 - r**6 / 252,
        r**3 / 6 - r**5 / 30 + r**7 / 42,
    ]
    return np.where(x < 50, exact, series)


class Gaussian(Distribution):
    name, canonical_link, support = "gaussian", "identity", "any number"
    links = ("identity", "log", "inverse", "sqrt")

    def compute_variance(self, mean: Floats) -> Floats:
        return np.ones_like(mean)

    def differentiate_variance(self, mean: Floats) -> tuple[float, float]:
        return 0.0, 0.0

    def compute_deviance(self, y: Floats, mean: Floats) -> Floats:
        return (y - mean) ** 2

    def compute_saturated_log_likelihood(
        self, y: Floats, weights: Floats, dispersion: float
    ) -> Floats:
        return 0.5 * np.log(weights / (2 * np.pi * dispersion))

    def compute_predictive_quantile(
        self,
        probability: float,
        mean: Floats,
        mean_variance: Floats,
        weights: Weights,
        dispersion: float,
    ) -> Floats:
        return mean + special.ndtri(probability) * np.sqrt(mean_variance + dispersion / weights)

    def draw_responses(
        self, rng: np.random.Generator, mean: Floats, weights: Floats, dispersion: float
    ) -> Floats:
        return rng.normal(mean, np.sqrt(dispersion / weights))

    def mask_infeasible(self, mean: Floats) -> Floats:
        return mean

    def compute_initial_mean(self, y: Floats, weights: Weights, mean_response: float) -> Floats:
        return y

    def find_invalid_responses(self, y: Floats) -> Mask:
        return np.zeros(len(y), dtype=bool)


class Binomial(Distribution):
    """The response is a proportion of successes, and the weights are the numbers of trials."""

    name, canonical_link, support = "binomial", "logit", "between 0 and 1"
    links = ("logit", "probit", "cloglog", "cauchit", "log", "identity")
    has_fixed_dispersion = True

    def compute_variance(self, mean: Floats) -> Floats:
        return mean * (1 - mean)

    def differentiate_variance(self, mean: Floats) -> tuple[Floats, float]:
        return 1 - 2 * mean, -2.0

    def compute_deviance(self, y: Floats, mean: Floats, complement: Floats | None = None) -> Floats:
        complement, failures = 1 - mean if complement is None else complement, 1 - y
        if not np.vdot(y, failures):
            return -2 * np.log(y * mean + failures * complement)
        residual = y * complement - failures * mean
        successes = _compute_y_log_ratio(y, mean, residual)
        return 2 * (successes + _compute_y_log_ratio(failures, complement, -residual))

    def evaluate_rows(self, y: Floats, eta: Floats, link: Link) -> RowValues:
        # The link's own complement keeps the digits of probabilities near 1.
        mean, complement = link.compute_probabilities(eta)
        variance = mean * complement
        if not np.minimum.reduce(variance, None, initial=1.0) > 0:
            mean = np.where(variance > 0, mean, np.nan)
        residual = y * complement - (1 - y) * mean
        return RowValues(mean, residual, variance, self.compute_deviance(y, mean, complement))

    def mask_infeasible(self, mean: Floats) -> Floats:
        return np.where((mean >= 0) & (mean <= 1), mean, np.nan)

    def compute_saturated_log_likelihood(
        self, y: Floats, weights: Floats, dispersion: float
    ) -> Floats:
        result, is_mixed = np.zeros(len(y)), (y > 0) & (y < 1)
        y, trials = y[is_mixed], weights[is_mixed]
        log_choose = -np.log1p(trials) - special.betaln(trials * y + 1, trials * (1 - y) + 1)
        result[is_mixed] = log_choose + trials * (y * np.log(y) + (1 - y) * np.log1p(-y))
        return result

    def compute_predictive_quantile(
        self,
        probability: float,
        mean: Floats,
        mean_variance: Floats,
        weights: Weights,
        dispersion: float,
    ) -> Floats:
        trials = np.broadcast_to(np.ceil(weights), mean.shape)
        counts, is_grouped = np.heaviside(probability - (1 - mean), 0), trials > 1
        if is_grouped.any():
            mean, grouped_trials = np.clip(mean[is_grouped], 1e-12, 1 - 1e-12), trials[is_grouped]
            correlation = mean_variance[is_grouped] / self.compute_variance(mean)
            correlation += max(dispersion - 1, 0.0) / (grouped_trials - 1)
            size = np.clip(1 / (correlation + 1e-300) - 1, 1e-3, 1e8)
            counts[is_grouped] = stats.betabinom.ppf(
                probability, grouped_trials, mean * size, (1 - mean) * size
            )
        return counts / trials

    def draw_responses(
        self, rng: np.random.Generator, mean: Floats, weights: Floats, dispersion: float
    ) -> Floats:
        trials = np.ceil(weights)
        if dispersion > 1:
            size = np.maximum((trials - 1) / (dispersion - 1) - 1, 1e-3)
            mean = rng.beta(mean * size + 1e-300, (1 - mean) * size + 1e-300)
        return rng.binomial(trials.astype(int), mean) / trials

    def compute_initial_mean(self, y: Floats, weights: Weights, mean_response: float) -> Floats:
        return (weights * y + 0.5) / (weights + 1)

    def find_invalid_responses(self, y: Floats) -> Mask:
        return (y < 0) | (y > 1)


class QuasiBinomial(Binomial):
    name, has_fixed_dispersion, has_likelihood = "quasibinomial", False, False


class PowerVariance(Distribution):
    """V(mean) = mean ** power."""

    power: float

    def compute_variance(self, mean: Floats) -> Floats:
        return mean if self.power == 1 else mean**self.power

    def differentiate_variance(self, mean: Floats) -> tuple[Floats | float, Floats | float]:
        if self.power == 1:
            return 1.0, 0.0
        slope = self.power * mean ** (self.power - 1)
        return slope, (self.power - 1) * slope / mean


class Poisson(PowerVariance):
    """The response is a count, or a rate whose weight is its exposure."""

    name, canonical_link, power, has_fixed_dispersion = "poisson", "log", 1, True
    links = ("log", "identity", "sqrt")

    def compute_deviance(self, y: Floats, mean: Floats) -> Floats:
        residual = y - mean
        return 2 * (_compute_y_log_ratio(y, mean, residual) - residual)

    def compute_saturated_log_likelihood(
        self, y: Floats, weights: Floats, dispersion: float
    ) -> Floats:
        counts = weights * y
        return special.xlogy(counts, counts) - counts - special.gammaln(counts + 1)

    def compute_predictive_quantile(
        self,
        probability: float,
        mean: Floats,
        mean_variance: Floats,
        weights: Weights,
        dispersion: float,
    ) -> Floats:
        excess = mean_variance + max(dispersion - 1, 0.0) * mean / weights
        return _compute_count_quantile(probability, mean, excess, weights)

    def draw_responses(
        self, rng: np.random.Generator, mean: Floats, weights: Floats, dispersion: float
    ) -> Floats:
        counts = mean * weights
        if dispersion > 1:
            counts = rng.gamma(counts / (dispersion - 1), dispersion - 1)
        return rng.poisson(counts) / weights


class QuasiPoisson(Poisson):
    name, has_fixed_dispersion, has_likelihood = "quasipoisson", False, False


def _compute_count_quantile(
    probability: float, mean: Floats, rate_variance: Floats, weights: Weights
) -> Floats:
    """Return a quantile of a Poisson variable whose rate has a gamma distribution."""
    size = np.clip(mean**2 / (rate_variance + 1e-300), 1e-3, 1e8 * mean * weights)
    return stats.nbinom.ppf(probability, size, size / (size + mean * weights)) / weights


@dataclass(frozen=True)
class NegativeBinomial(Distribution):
    """V(mean) = mean + mean**2 / theta. A weight multiplies its row's log likelihood."""

    name = "negative_binomial"
    links = ("log", "identity", "sqrt")
    has_fixed_dispersion = True
    theta: float

    def compute_variance(self, mean: Floats) -> Floats:
        return mean * (1 + mean / self.theta)

    def differentiate_variance(self, mean: Floats) -> tuple[Floats, float]:
        return 1 + mean * (2 / self.theta), 2 / self.theta

    def compute_deviance(self, y: Floats, mean: Floats) -> Floats:
        residual = y - mean
        shifted = _compute_y_log_ratio(y + self.theta, mean + self.theta, residual)
        return 2 * (_compute_y_log_ratio(y, mean, residual) - shifted)

    def compute_saturated_log_likelihood(
        self, y: Floats, weights: Floats, dispersion: float
    ) -> Floats:
        theta = self.theta
        log_choose = -np.log(y + theta) - special.betaln(y + 1, theta)
        log_odds = special.xlogy(y, y / (y + theta)) - theta * np.log1p(y / theta)
        return weights * (log_choose + log_odds)

    def compute_predictive_quantile(
        self,
        probability: float,
        mean: Floats,
        mean_variance: Floats,
        weights: Weights,
        dispersion: float,
    ) -> Floats:
        excess = mean_variance + (mean**2 + mean_variance) / (self.theta * weights)
        return _compute_count_quantile(probability, mean, excess, weights)

    def draw_responses(
        self, rng: np.random.Generator, mean: Floats, weights: Floats, dispersion: float
    ) -> Floats:
        return rng.poisson(rng.gamma(self.theta * weights, mean / self.theta)) / weights


class _Positive(PowerVariance):
    support = "above 0"

    def compute_initial_mean(self, y: Floats, weights: Weights, mean_response: float) -> Floats:
        return y

    def find_invalid_responses(self, y: Floats) -> Mask:
        return y <= 0


class Gamma(_Positive):
    name, canonical_link, canonical_slope, power = "gamma", "inverse", -1.0, 2
    links = ("inverse", "log", "identity", "sqrt")

    def compute_deviance(self, y: Floats, mean: Floats) -> Floats:
        relative = (y - mean) / mean
        # log1p keeps the digits of a small residual, and log those of a small response.
        return 2 * (
            relative - np.where(relative > -0.5, np.log1p(relative.clip(-0.5)), np.log(y / mean))
        )

    def compute_saturated_log_likelihood(
        self, y: Floats, weights: Floats, dispersion: float
    ) -> Floats:
        shape = weights / dispersion
        return shape * (np.log(shape) - 1) - special.gammaln(shape) - np.log(y)

    def compute_predictive_quantile(
        self,
        probability: float,
        mean: Floats,
        mean_variance: Floats,
        weights: Weights,
        dispersion: float,
    ) -> Floats:
        squared_cv = (1 + dispersion / weights) * (1 + mean_variance / mean**2) - 1
        squared_cv = np.maximum(squared_cv, 1e-30)
        return mean * squared_cv * special.gammaincinv(1 / squared_cv, probability)

    def draw_responses(
        self, rng: np.random.Generator, mean: Floats, weights: Floats, dispersion: float
    ) -> Floats:
        return np.maximum(rng.gamma(weights / dispersion, mean * dispersion / weights), 1e-300)

    def count_effective_rows(self, y: Floats, weights: Floats, dispersion: float) -> float:
        is_constant = len(weights) > 0 and weights.min() == weights.max()
        shape = np.minimum((weights[:1] if is_constant else weights) / dispersion, 1e7)
        total = 2 * float(shape @ (np.log(shape) - special.digamma(shape)))
        return total * len(weights) if is_constant else total


class InverseGaussian(_Positive):
    name, canonical_link, canonical_slope, power = "inverse_gaussian", "inverse_squared", -0.5, 3
    links = ("inverse_squared", "inverse", "log", "identity")

    def compute_deviance(self, y: Floats, mean: Floats) -> Floats:
        return (y / mean - 1) ** 2 / y

    def compute_saturated_log_likelihood(
        self, y: Floats, weights: Floats, dispersion: float
    ) -> Floats:
        return 0.5 * np.log(weights / (2 * np.pi * dispersion)) - 1.5 * np.log(y)

    def compute_predictive_quantile(
        self,
        probability: float,
        mean: Floats,
        mean_variance: Floats,
        weights: Weights,
        dispersion: float,
    ) -> Floats:
        squared_cv = np.maximum(dispersion * mean / weights + mean_variance / mean**2, 1e-12)
        return stats.invgauss.ppf(probability, squared_cv, scale=mean / squared_cv)

    def draw_responses(
        self, rng: np.random.Generator, mean: Floats, weights: Floats, dispersion: float
    ) -> Floats:
        return rng.wald(mean, weights / dispersion)
