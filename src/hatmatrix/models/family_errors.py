"""Intervals for a response that has an exponential dispersion distribution."""

from dataclasses import dataclass

import numpy as np
from scipy import special

from hatmatrix.core.types import Floats
from hatmatrix.families.exponential import Binomial, Distribution, Gaussian
from hatmatrix.inference.estimates import compute_critical_value
from hatmatrix.models.error_structure import ErrorStructure


@dataclass(frozen=True, eq=False)
class FamilyErrors(ErrorStructure):
    """The dispersion is `sigma**2`. Weights are precisions, numbers of trials or exposures."""

    distribution: Distribution

    def compute_prediction_limits(
        self,
        mean: Floats,
        std_error: Floats,
        weights: Floats | float,
        sigma: float,
        df: float,
        level: float,
    ) -> tuple[Floats, Floats]:
        if isinstance(self.distribution, Gaussian) or not sigma > 0:
            return super().compute_prediction_limits(mean, std_error, weights, sigma, df, level)
        # The normal tail beyond the t quantile allows for an estimated dispersion.
        tail, limits = (
            special.ndtr(-compute_critical_value(level, df)),
            np.full((2, len(mean)), np.nan),
        )
        is_valid = np.isfinite(self.distribution.mask_infeasible(mean) + std_error + weights)
        rows = (np.broadcast_to(a, mean.shape)[is_valid] for a in (mean, std_error**2, weights))
        valid_mean, variance, valid_weights = rows
        for limit, probability in zip(limits, (tail, 1 - tail), strict=True):
            limit[is_valid] = self.distribution.compute_predictive_quantile(
                probability, valid_mean, variance, valid_weights, sigma**2
            )
        return limits[0], limits[1]

    def clip_mean_limits(self, mean: Floats, lower: Floats, upper: Floats) -> tuple[Floats, Floats]:
        """A limit that is NaN or on the wrong side of the mean has passed the end of the link."""
        if isinstance(self.distribution, Gaussian):
            minimum, maximum = -np.inf, np.inf
        else:
            minimum, maximum = 0.0, 1.0 if isinstance(self.distribution, Binomial) else np.inf
        is_unknown = np.isnan(lower) & np.isnan(upper)
        lower = np.where(lower <= mean, np.maximum(lower, minimum), minimum)
        upper = np.where(upper >= mean, np.minimum(upper, maximum), maximum)
        is_unknown |= np.isnan(self.distribution.mask_infeasible(mean))
        return np.where(is_unknown, np.nan, lower), np.where(is_unknown, np.nan, upper)
