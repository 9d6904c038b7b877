"""The residuals of a GLM, and one-step approximations to the effect of deleting each row."""

from dataclasses import dataclass, replace

import numpy as np

from hatmatrix.core.types import Floats
from hatmatrix.design.batch import Batch
from hatmatrix.design.frequency import get_precisions
from hatmatrix.families.family import Family
from hatmatrix.inference.influence import ResidualBlock
from hatmatrix.models.generalized.estimation import Likelihood
from hatmatrix.models.linear.model import LeastSquaresModel, build_residual_block
from hatmatrix.reporting.tables import Table
from hatmatrix.solvers.least_squares import LeastSquaresSolution
from hatmatrix.solvers.weighted_least_squares import WorkingTransform


@dataclass(frozen=True, eq=False)
class DevianceInfluence:
    """`solution` is that of the working problem, with the deviance as its `rss`."""

    family: Family
    solution: LeastSquaresSolution
    row_count: int
    dispersion: float

    def build_block(self, batch: Batch) -> tuple[ResidualBlock, Floats]:
        """Return the working rows with deviance residuals as errors, and the Pearson residuals."""
        assert batch.y is not None
        solution, family, weights = self.solution, self.family, get_precisions(batch)
        working = WorkingTransform(family, solution.shift, solution.shifted_coef)(batch)
        block = build_residual_block(working, solution, get_precisions(working))
        eta = solution.evaluate_rows(batch) + (0.0 if batch.offset is None else batch.offset)
        weights = np.ones(len(batch)) if weights is None else weights
        mean, residual, variance, _ = family.distribution.evaluate_rows(batch.y, eta, family.link)
        errors = family.compute_deviance_residuals(batch.y, eta, weights)
        pearson = np.where(residual, residual * np.sqrt(weights / variance), 0.0)
        return replace(block, errors=errors, fitted=mean, residual=residual), pearson

    @np.errstate(all="ignore")
    def tabulate_block(self, batch: Batch) -> Table:
        """The studentised residual is that of Williams (1987)."""
        block, pearson = self.build_block(batch)
        table, deviance = block.compute_influence(self.row_count), block.errors
        leverage, complement = block.leverage, block.one_minus_leverage
        studentized = np.copysign(
            np.sqrt(deviance**2 + leverage * pearson**2 / complement), deviance
        )
        if not self.family.distribution.has_fixed_dispersion:
            df = self.row_count - self.solution.rank - 1
            studentized /= np.sqrt((self.solution.rss - deviance**2 / complement) / (df or np.nan))
        scale = self.dispersion * self.solution.rank
        return {
            "row": batch.positions,
            "fitted": block.fitted,
            "residual": block.residual,
            "deviance_residual": deviance,
            "pearson_residual": pearson,
            **table,
            "standardized": deviance / np.sqrt(self.dispersion * complement),
            "studentized": studentized,
            "cooks_distance": (pearson / complement) ** 2 * leverage / scale,
        }

    @np.errstate(all="ignore")
    def compute_dfbetas(self, batch: Batch) -> Table:
        return {"dfbetas": self.build_block(batch)[0].compute_dfbetas(self.row_count)}


def build_influence(working: LeastSquaresModel, likelihood: Likelihood) -> DevianceInfluence:
    solution = replace(working.solution, rss=likelihood.deviance)
    return DevianceInfluence(likelihood.family, solution, working.n, working.estimates.sigma**2)
