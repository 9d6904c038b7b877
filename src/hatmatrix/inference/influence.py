"""The residuals of a block of rows, and the effect of deleting each row."""

from dataclasses import dataclass

import numpy as np

from hatmatrix.core.types import Floats, Ints
from hatmatrix.inference.scores import ScoreBlock
from hatmatrix.solvers.least_squares import LeastSquaresSolution


@dataclass(eq=False, kw_only=True)
class ResidualBlock(ScoreBlock):
    """`rows` are shifted, and whitened if the errors are correlated.

    `fitted` and `residual` are in the units of the response, and `errors` are the residuals of
    `rows` times the square roots of the weights. `positions` index the rows in the data, and
    `ordinals` among the rows used.
    """

    solution: LeastSquaresSolution
    fitted: Floats
    residual: Floats
    positions: Ints
    ordinals: Ints

    def _standardize_errors(self, row_count: int) -> tuple[Floats, Floats]:
        """Return the standardised residuals, and the ratio of the error variance without each row
        to that with it."""
        df, rss = row_count - self.solution.rank, self.solution.rss
        standardized = self.errors / np.sqrt(
            (rss / df if rss and df else np.nan) * self.one_minus_leverage
        )
        remainder = np.maximum(df - standardized * standardized, 0.0)
        return standardized, remainder / (df - 1 if df > 1 else np.nan)

    @np.errstate(all="ignore")
    def compute_outlier_measures(self, row_count: int) -> dict[str, Floats]:
        """Return leverages, scaled residuals and Cook's distances in a fit to `row_count` rows."""
        standardized, variance_ratio = self._standardize_errors(row_count)
        cooks_distance = standardized * standardized * self.leverage / self.one_minus_leverage
        return {
            "leverage": self.leverage,
            "standardized": standardized,
            "studentized": standardized / np.sqrt(variance_ratio),
            "cooks_distance": cooks_distance / self.solution.rank,
        }

    @np.errstate(all="ignore")
    def compute_influence(self, row_count: int) -> dict[str, Floats]:
        """Return the outlier measures and those of Belsley, Kuh and Welsch (1980)."""
        table = self.compute_outlier_measures(row_count)
        variance_ratio = self._standardize_errors(row_count)[1]
        return table | {
            "dffits": table["studentized"] * np.sqrt(self.leverage / self.one_minus_leverage),
            "covratio": variance_ratio**self.solution.rank / self.one_minus_leverage,
        }

    @np.errstate(all="ignore")
    def compute_dfbetas(self, row_count: int) -> Floats:
        """Return the change in each coefficient on deleting each row, in standard errors."""
        standardized, variance_ratio = self._standardize_errors(row_count)
        factor = self.solution.covariance_factor
        changes = self.rows.dot(self.bread_factor @ (factor.T / np.linalg.norm(factor, axis=1)))
        scales = self.apply_sqrt_weights(
            standardized / np.sqrt(variance_ratio * self.one_minus_leverage)
        )
        changes *= scales[:, None]
        changes[:, self.solution.aliased] = np.nan
        return changes

    def compute_press(self) -> float:
        return float(np.sum((self.errors / self.one_minus_leverage) ** 2))
