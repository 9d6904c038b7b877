"""Link functions, which map the mean of the response to the linear predictor `eta`."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from scipy import special

from hatmatrix.core.types import Floats

# The cube of exp(MAX_EXPONENT) and of its reciprocal are finite and non-zero in float64.
MAX_EXPONENT = 230.0


def _clip_exponent(eta: Floats) -> Floats:
    return np.minimum(np.maximum(eta, -MAX_EXPONENT), MAX_EXPONENT)  # half the overhead of clip


class Link(ABC):
    """A monotone link function. A subclass defines `name` and the three abstract methods."""

    name: str

    @abstractmethod
    def apply(self, mean: Floats) -> Floats:
        """Return `eta` for each mean."""

    @abstractmethod
    def invert(self, eta: Floats) -> Floats:
        """Return the mean for each `eta`, or NaN where `eta` is outside the link's range."""

    @abstractmethod
    def differentiate(self, eta: Floats, mean: Floats) -> Iterator[Floats]:
        """Yield the first, second and third derivatives of the mean with respect to `eta`.

        Only as many are computed as the caller takes.
        """

    def compute_complement(self, eta: Floats, mean: Floats) -> Floats:
        """Return `1 - mean`. Links to (0, 1) override this to avoid cancellation near 1."""
        return 1 - mean

    def compute_probabilities(self, eta: Floats) -> tuple[Floats, Floats]:
        """Return the mean and its complement."""
        mean = self.invert(eta)
        return mean, self.compute_complement(eta, mean)


class LogLink(Link):
    name = "log"

    def apply(self, mean: Floats) -> Floats:
        return np.log(mean)

    def invert(self, eta: Floats) -> Floats:
        return np.exp(_clip_exponent(eta))

    def differentiate(self, eta: Floats, mean: Floats) -> Iterator[Floats]:
        yield from (mean, mean, mean)


class IdentityLink(Link):
    name = "identity"

    def apply(self, mean: Floats) -> Floats:
        return mean

    def invert(self, eta: Floats) -> Floats:
        return eta

    def differentiate(self, eta: Floats, mean: Floats) -> Iterator[Floats]:
        yield np.ones_like(eta)
        yield np.zeros_like(eta)
        yield np.zeros_like(eta)


@dataclass(frozen=True)
class PowerLink(Link):
    """`eta = mean ** exponent`. Only the reciprocal is defined for a negative `eta`."""

    name: str
    exponent: float

    def apply(self, mean: Floats) -> Floats:
        return mean**self.exponent

    def invert(self, eta: Floats) -> Floats:
        is_valid = eta != 0 if self.exponent == -1 else eta > 0
        return np.where(is_valid, eta, np.nan) ** (1 / self.exponent)

    def differentiate(self, eta: Floats, mean: Floats) -> Iterator[Floats]:
        derivative = mean
        for order in range(3):
            derivative = (1 / self.exponent - order) * derivative / eta
            yield derivative


class _SymmetricLink(Link):
    """The quantile function of a distribution that is symmetric about 0."""

    def compute_complement(self, eta: Floats, mean: Floats) -> Floats:
        return self.invert(-eta)


class LogitLink(_SymmetricLink):
    name = "logit"

    def apply(self, mean: Floats) -> Floats:
        return special.logit(mean)

    def invert(self, eta: Floats) -> Floats:
        return 1 / (1 + np.exp(np.minimum(-eta, MAX_EXPONENT)))

    def compute_probabilities(self, eta: Floats) -> tuple[Floats, Floats]:
        odds = np.exp(_clip_exponent(eta))
        complement = 1 / (1 + odds)
        return odds * complement, complement

    def differentiate(self, eta: Floats, mean: Floats) -> Iterator[Floats]:
        slope = mean * self.compute_complement(eta, mean)
        yield slope
        yield slope * (1 - 2 * mean)
        yield slope * (1 - 6 * slope)


class ProbitLink(_SymmetricLink):
    name = "probit"
    _MAX_ETA: ClassVar[float] = 21.0  # ndtr(-21) is about exp(-MAX_EXPONENT)

    def apply(self, mean: Floats) -> Floats:
        return special.ndtri(mean)

    def invert(self, eta: Floats) -> Floats:
        return special.ndtr(np.maximum(eta, -self._MAX_ETA))

    def differentiate(self, eta: Floats, mean: Floats) -> Iterator[Floats]:
        eta = np.clip(eta, -self._MAX_ETA, self._MAX_ETA)
        density = np.exp(-0.5 * eta * eta) / np.sqrt(2 * np.pi)
        yield density
        yield -eta * density
        yield (eta * eta - 1) * density


class CauchitLink(_SymmetricLink):
    name = "cauchit"

    def apply(self, mean: Floats) -> Floats:
        return np.tan(np.pi * (mean - 0.5))

    def invert(self, eta: Floats) -> Floats:
        return np.arctan2(1.0, -eta) / np.pi

    def differentiate(self, eta: Floats, mean: Floats) -> Iterator[Floats]:
        reciprocal = 1 / (1 + eta * eta)
        yield reciprocal / np.pi
        yield -2 * eta * reciprocal**2 / np.pi
        yield (6 * eta * eta - 2) * reciprocal**3 / np.pi


class ComplementaryLogLogLink(Link):
    name = "cloglog"

    def apply(self, mean: Floats) -> Floats:
        return np.log(-np.log1p(-mean))

    def invert(self, eta: Floats) -> Floats:
        return -np.expm1(-self._compute_hazard(eta))

    def compute_complement(self, eta: Floats, mean: Floats) -> Floats:
        return np.exp(-self._compute_hazard(eta))

    def differentiate(self, eta: Floats, mean: Floats) -> Iterator[Floats]:
        hazard = self._compute_hazard(eta)
        slope = hazard * np.exp(-hazard)
        yield slope
        yield slope * (1 - hazard)
        yield slope * ((1 - hazard) ** 2 - hazard)

    @staticmethod
    def _compute_hazard(eta: Floats) -> Floats:
        return np.exp(np.clip(eta, -MAX_EXPONENT, np.log(MAX_EXPONENT)))


LINKS: dict[str, Link] = {
    link.name: link
    for link in (
        IdentityLink(),
        LogLink(),
        LogitLink(),
        ProbitLink(),
        ComplementaryLogLogLink(),
        CauchitLink(),
        PowerLink("inverse", -1),
        PowerLink("inverse_squared", -2),
        PowerLink("sqrt", 0.5),
    )
}
