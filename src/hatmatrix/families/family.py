"""A distribution and a link, combined into a loss by the chain rule."""

from dataclasses import dataclass
from numbers import Real

import numpy as np

from hatmatrix.core.types import Floats
from hatmatrix.errors import HatmatrixError, check_choice
from hatmatrix.families import exponential
from hatmatrix.families.exponential import Distribution
from hatmatrix.families.links import LINKS, Link
from hatmatrix.families.loss import LossDerivatives
from hatmatrix.families.tweedie import Tweedie

DISTRIBUTIONS: dict[str, type[Distribution]] = {
    distribution.name: distribution
    for distribution in (
        exponential.Gaussian,
        exponential.Binomial,
        exponential.Poisson,
        exponential.Gamma,
        exponential.InverseGaussian,
        exponential.NegativeBinomial,
        Tweedie,
        exponential.QuasiBinomial,
        exponential.QuasiPoisson,
    )
}
_TWEEDIE_SPECIAL_CASES = {0: "gaussian", 1: "quasipoisson", 2: "gamma", 3: "inverse_gaussian"}


@dataclass(frozen=True)
class Family:
    """The loss is half the deviance. With theta the natural parameter, its score is
    `(y - mean) * theta_slope`, where `theta_slope` = d theta / d eta = mean' / V(mean)."""

    distribution: Distribution
    link: Link

    @property
    def is_canonical(self) -> bool:
        """Whether the observed information equals the expected information."""
        return self.link.name == self.distribution.canonical_link

    def compute_derivatives(self, y: Floats, eta: Floats) -> LossDerivatives:
        """Return the derivatives for Fisher scoring: `weight` is the expected information."""
        mean, residual, variance, deviance = self.distribution.evaluate_rows(y, eta, self.link)
        theta_slope: Floats | float = self.distribution.canonical_slope
        if not self.is_canonical:
            theta_slope = next(self.link.differentiate(eta, mean)) / variance
        elif theta_slope == 1:
            return LossDerivatives(deviance, residual, variance)
        return LossDerivatives(deviance, residual * theta_slope, variance * theta_slope**2)

    def compute_newton_derivatives(
        self, y: Floats, eta: Floats, with_gradient: bool = True
    ) -> LossDerivatives:
        """Return the exact derivatives: `weight` is the observed information, of either sign."""
        mean, residual, variance, deviance = self.distribution.evaluate_rows(y, eta, self.link)
        variance_slope, variance_curvature = self.distribution.differentiate_variance(mean)
        if self.is_canonical:
            slope = self.distribution.canonical_slope
            if slope != 1:
                residual, variance = slope * residual, slope**2 * variance
                variance_slope = slope * variance_slope
            return LossDerivatives(deviance, residual, variance, variance * variance_slope)
        # Differentiate the identity theta_slope * V(mean) = mean' twice.
        mean_1, mean_2, mean_3 = self.link.differentiate(eta, mean)
        variance_1, theta_1 = variance_slope * mean_1, mean_1 / variance
        theta_2 = (mean_2 - theta_1 * variance_1) / variance
        score, weight = residual * theta_1, mean_1 * theta_1 - residual * theta_2
        if not with_gradient:
            return LossDerivatives(deviance, score, weight)
        variance_2 = variance_curvature * mean_1**2 + variance_slope * mean_2
        theta_3 = (mean_3 - 2 * theta_2 * variance_1 - theta_1 * variance_2) / variance
        gradient = mean_2 * theta_1 + 2 * mean_1 * theta_2 - residual * theta_3
        return LossDerivatives(deviance, score, weight, gradient)

    def compute_deviance_residuals(self, y: Floats, eta: Floats, weights: Floats) -> Floats:
        rows = self.distribution.evaluate_rows(y, eta, self.link)
        return np.copysign(np.sqrt(np.maximum(weights * rows.deviance, 0.0)), rows.residual)

    def compute_fletcher_sum(self, y: Floats, mean: Floats) -> float:
        """Return the sum in Fletcher's (2012) correction of the Pearson dispersion."""
        slope = self.distribution.differentiate_variance(mean)[0]
        return float((slope * (y - mean) / self.distribution.compute_variance(mean)).sum())


@dataclass(frozen=True)
class NewtonLoss:
    """The loss of `family`, with the observed information as its weight."""

    family: Family
    with_gradient: bool = True

    def compute_derivatives(self, y: Floats, eta: Floats) -> LossDerivatives:
        return self.family.compute_newton_derivatives(y, eta, self.with_gradient)


def get_family(
    name: str,
    link: str | Link | None = None,
    *,
    theta: float | None = None,
    power: float | None = None,
) -> Family:
    """Return the family `name` with `link`, which defaults to R's link for that family.

    The negative binomial's `theta` defaults to 1, which is a starting value for its estimation.
    """
    key = name.lower().replace("normal", "gaussian") if isinstance(name, str) else name
    kind = DISTRIBUTIONS[check_choice("family", key, DISTRIBUTIONS)]
    if not isinstance(link, Link):
        link = LINKS[check_choice("link", kind.links[0] if link is None else link, kind.links)]
    for parameter, value, owner in (
        ("theta", theta, "negative_binomial"),
        ("power", power, "tweedie"),
    ):
        if value is not None and key != owner:
            raise HatmatrixError(f"{parameter}={value!r} needs family={owner!r}, not {name!r}.")
    if kind is exponential.NegativeBinomial:
        if theta is not None and not (isinstance(theta, Real) and 0 < theta < np.inf):
            raise HatmatrixError(f"theta must be a finite number above 0, not {theta!r}.")
        return Family(exponential.NegativeBinomial(float(theta or 1)), link)
    if kind is Tweedie:
        if power is None or not (isinstance(power, Real) and (power == 0 or 1 <= power < np.inf)):
            raise HatmatrixError(
                f"family='tweedie' needs power to be 0, or 1 or more, not {power!r}. "
                "A power between 1 and 2 suits a positive response with exact zeros."
            )
        if power not in _TWEEDIE_SPECIAL_CASES:
            return Family(Tweedie(float(power)), link)
        kind = DISTRIBUTIONS[_TWEEDIE_SPECIAL_CASES[int(power)]]
    return Family(kind(), link)
