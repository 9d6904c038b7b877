"""Predictions of a nonlinear model, with uncertainty from its tangent plane."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from hatmatrix.core.design_block import DesignBlock
from hatmatrix.core.types import Floats
from hatmatrix.design.batch import Batch
from hatmatrix.formula.mean_function import MeanFunction
from hatmatrix.inference.hypotheses import CoefficientEstimates
from hatmatrix.inference.influence import ResidualBlock
from hatmatrix.models.linear.model import build_residual_block
from hatmatrix.models.predictor import LinkEstimate, Predictor
from hatmatrix.solvers.least_squares import LeastSquaresSolution

# The step of the central differences that give the Jacobian of a slope, in standard errors.
_RELATIVE_STEP = 1e-4


def build_estimates(
    coef: Floats, factor: Floats, rss: float, row_count: int
) -> CoefficientEstimates:
    """`factor @ factor.T` is the inverse of J'WJ, with a row of zeros for a parameter at a
    bound."""
    solution = LeastSquaresSolution(
        shift=np.zeros(len(coef) + 1),
        shifted_coef=coef,
        coef=coef,
        aliased=np.zeros(len(coef), dtype=bool),
        covariance_factor=factor,
        shifted_covariance_factor=factor,
        null_space=factor[:, :0],
        null_tolerance=coef[:0],
        rss=rss,
    )
    norms, df = np.hypot.reduce(factor, axis=1), row_count - solution.rank
    sigma = math.sqrt(rss / df) if df else math.nan
    return CoefficientEstimates(
        solution, 1 / np.where(norms, norms, 1), sigma, df, None, norms == 0
    )


@dataclass(frozen=True, eq=False, kw_only=True)
class NonlinearPredictor(Predictor):
    """The columns of a batch are the features of `function`."""

    is_linear = False

    function: MeanFunction
    estimates: CoefficientEstimates
    is_parametric: bool = True
    may_have_poles: bool = True
    undefined_reason: str = "the formula has no finite value for those rows"

    def get_estimates(self) -> CoefficientEstimates:
        return self.estimates

    def get_error_scale(self) -> tuple[float, float]:
        return self.estimates.sigma, self.estimates.df

    def compute_eta(self, batch: Batch) -> Floats:
        means = self.function.evaluate(self.estimates.solution.coef, batch.dense)
        return np.where(np.isfinite(means), means, np.nan)

    def compute_jacobian(self, batch: Batch) -> DesignBlock:
        """The last column, which is the response in other blocks, holds the means."""
        matrix = self.function.linearize(self.estimates.solution.coef, batch.dense)
        matrix[np.isinf(matrix)] = np.nan
        return DesignBlock(matrix, np.arange(matrix.shape[1]), [], matrix.shape[1], batch.weights)

    def differentiate_jacobian(
        self, batch: Batch, tangent: DesignBlock, extras: Mapping[str, Floats]
    ) -> DesignBlock:
        """The last column holds the slopes."""
        coef, std_errors = self.estimates.solution.coef, self.estimates.compute_std_errors()
        steps = np.maximum(_RELATIVE_STEP * np.nan_to_num(std_errors), 1e-7 * abs(coef))

        def compute_slopes(parameters: Floats) -> Floats:
            return self.function.differentiate(parameters, batch.dense, tangent.dense[:, :-1])

        matrix = np.zeros((len(batch), len(coef) + 1))
        matrix[:, -1] = compute_slopes(coef)
        for index in np.flatnonzero(std_errors > 0):
            step = np.diag(steps)[index]
            difference = compute_slopes(coef + step) - compute_slopes(coef - step)
            matrix[:, index] = difference / (2 * steps[index])
        matrix[np.isinf(matrix)] = np.nan
        return DesignBlock(matrix, np.arange(matrix.shape[1]), [], matrix.shape[1])

    def differentiate_eta(self, jacobian_derivative: DesignBlock) -> Floats:
        return jacobian_derivative.response

    def compute_leverage(self, batch: Batch) -> Floats | None:
        return self.estimate_eta(batch).leverage

    @np.errstate(all="ignore")
    def estimate_eta(self, batch: Batch) -> LinkEstimate:
        jacobian = self.compute_jacobian(batch)
        loadings = jacobian.dense[:, :-1] @ self.estimates.solution.covariance_factor
        leverage = np.vecdot(loadings, loadings)
        std_error = self.estimates.sigma * np.sqrt(leverage)
        return LinkEstimate(jacobian.dense[:, -1], std_error, leverage)

    def build_residual_block(self, batch: Batch) -> ResidualBlock:
        """Return the residuals as those of a regression on the Jacobian, whose solution is 0."""
        jacobian, solution = self.compute_jacobian(batch), self.estimates.solution
        dense = jacobian.dense
        dense[:, -1] = batch.response - dense[:, -1]
        rows = replace(
            batch, dense=dense, dense_columns=jacobian.dense_columns, width=jacobian.width
        )
        solution = replace(solution, shifted_coef=np.zeros_like(solution.coef))
        return build_residual_block(rows, solution, batch.weights)
