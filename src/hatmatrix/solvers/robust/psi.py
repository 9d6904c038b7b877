"""The psi functions of M-estimators, and the M-estimate of scale.

Each takes residuals in units of the scale. The robustness weight is psi(u) / u, and the curvature
is the derivative of psi.
"""

from typing import NamedTuple, Protocol

import numpy as np

from hatmatrix.core.types import Floats

#: The median absolute value of a standard normal variable, rounded as in MASS.
NORMAL_MAD = 0.6745


class Psi(Protocol):
    def compute_weights(self, u: Floats) -> Floats: ...

    def compute_curvatures(self, u: Floats) -> Floats: ...


class Huber(NamedTuple):
    k: float = 1.345

    def compute_weights(self, u: Floats) -> Floats:
        return self.k / np.maximum(np.abs(u), self.k)

    def compute_curvatures(self, u: Floats) -> Floats:
        return np.where(np.abs(u) <= self.k, 1.0, 0.0)


class Hampel(NamedTuple):
    a: float = 2.0
    b: float = 4.0
    c: float = 8.0

    def compute_weights(self, u: Floats) -> Floats:
        descent = np.clip((self.c - np.abs(u)) / (self.c - self.b), 0.0, 1.0)
        return Huber(self.a).compute_weights(u) * descent

    def compute_curvatures(self, u: Floats) -> Floats:
        size = np.abs(u)
        return (size <= self.a) - ((size > self.b) & (size <= self.c)) * self.a / (self.c - self.b)


class Bisquare(NamedTuple):
    c: float = 4.685

    def compute_complements(self, u: Floats) -> Floats:
        """Return 1 - (u / c)^2, or 0 beyond c."""
        squares = u * u
        squares *= -1 / self.c**2
        squares += 1
        return np.maximum(squares, 0.0, out=squares)

    def compute_weights(self, u: Floats) -> Floats:
        return self.compute_complements(u) ** 2

    def compute_curvatures(self, u: Floats) -> Floats:
        complements = self.compute_complements(u)
        return complements * (5 * complements - 4)

    def compute_losses(self, u: Floats) -> Floats:
        """Return the integral of psi, scaled to a maximum of 1."""
        complements = self.compute_complements(u)
        return 1 - complements * complements * complements


#: The S-estimator has a breakdown point of 50%, and the M step an efficiency of 95%.
S_BISQUARE = Bisquare(1.54764)
PSI_FUNCTIONS: dict[str, Psi] = {
    "mm": Bisquare(4.685061),
    "huber": Huber(),
    "bisquare": Bisquare(),
    "hampel": Hampel(),
}


def compute_median(values: Floats) -> Floats:
    """Return the median along the last axis, with less overhead than `np.median`."""
    count = values.shape[-1]
    ordered = np.partition(values, count // 2)
    upper = ordered[..., count // 2]
    return upper if count % 2 else (upper + ordered[..., : count // 2].max(axis=-1)) / 2


def compute_mad_scale(residuals: Floats, min_scale: float) -> Floats:
    return np.maximum(compute_median(np.abs(residuals)) / NORMAL_MAD, min_scale)


def compute_m_scale(
    residuals: Floats, df: int, min_scale: float, start: Floats | None = None, steps: int = 200
) -> Floats:
    """Return, along the last axis, the scale at which the losses of `S_BISQUARE` sum to df / 2.

    The sum is concave in 1 / scale^2, so Newton's method in that variable converges from below.
    """
    scale = compute_mad_scale(residuals, min_scale) if start is None else start
    for _ in range(steps):
        complements = S_BISQUARE.compute_complements(residuals * (1 / scale)[..., None])
        squares = complements * complements
        cube_sum = np.vecdot(squares, complements)
        shortfall = df / 2 - residuals.shape[-1] + cube_sum
        slope = np.maximum(3 * (squares.sum(axis=-1) - cube_sum), 1e-300)
        ratio = np.clip(1 + shortfall / slope, 0.1, 1e8)
        previous, scale = scale, np.maximum(scale / np.sqrt(ratio), min_scale)
        if np.abs(scale / previous - 1).max() < 1e-8:
            break
    return scale
