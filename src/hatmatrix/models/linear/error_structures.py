"""The error structures of generalised least squares. Each also whitens the training rows."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from hatmatrix.core.design_block import BlockReducer
from hatmatrix.core.moments import Moments
from hatmatrix.core.types import Floats
from hatmatrix.data.types import TableLike, Weights
from hatmatrix.design.batch import Batch
from hatmatrix.design.model_frame import ModelFrame
from hatmatrix.design.prediction import evaluate_new_data
from hatmatrix.errors import HatmatrixError
from hatmatrix.formula.parser import Node
from hatmatrix.inference.whitening import Decorrelated, Innovations
from hatmatrix.models.error_structure import NEEDS_WEIGHTS, ErrorStructure
from hatmatrix.models.linear.model import map_residuals
from hatmatrix.models.linear.variance_model import VarianceModel
from hatmatrix.solvers.least_squares import LeastSquaresSolution


@dataclass(frozen=True, eq=False)
class Ar1Errors(ErrorStructure):
    """`rho` is the correlation of the errors of consecutive rows."""

    rho: float
    mixes_rows = True
    parameter_count = 1

    def whiten_residuals(self, frame: ModelFrame, solution: LeastSquaresSolution) -> BlockReducer:
        return Innovations(map_residuals(frame, solution), solution, self.rho)

    def compute_log_weight(self, moments: Moments) -> float:
        return moments.log_weight - (moments.row_count - 1) * math.log1p(-self.rho * self.rho)


@dataclass(frozen=True, eq=False)
class KnownCovariance(ErrorStructure):
    """`common_variance` is the diagonal if it is constant. `cholesky_factor` is the lower factor
    for the rows used, which a loaded model lacks."""

    common_variance: float | None
    cholesky_factor: Floats | None = None
    mixes_rows = True
    parameter_count = 0

    def whiten_residuals(self, frame: ModelFrame, solution: LeastSquaresSolution) -> BlockReducer:
        assert self.cholesky_factor is not None
        return Decorrelated(map_residuals(frame, solution), solution, self.cholesky_factor)

    def compute_log_weight(self, moments: Moments) -> float:
        assert self.cholesky_factor is not None
        return moments.log_weight - 2 * float(np.log(self.cholesky_factor.diagonal()).sum())

    def compute_row_weights(self, batch: Batch) -> Floats:
        assert self.cholesky_factor is not None
        rows = self.cholesky_factor[batch.first_ordinal : batch.first_ordinal + len(batch)]
        precisions = 1 / np.einsum("ij,ij->i", rows, rows)
        return precisions if batch.weights is None else precisions * batch.weights

    def resolve_new_weights(self, new: TableLike, weights: Weights) -> Weights:
        if super().resolve_new_weights(new, weights) is not None:
            return weights
        if self.common_variance is None:
            raise HatmatrixError(f"{NEEDS_WEIGHTS} A weight is 1 over sigma's diagonal entry.")
        return 1 / self.common_variance


@dataclass(frozen=True, eq=False)
class ModelledVariance(ErrorStructure):
    variance: VarianceModel
    mixes_rows = False

    @property
    def parameter_count(self) -> int:
        return self.variance.rank

    @property
    def input_nodes(self) -> tuple[Node, ...]:
        return self.variance.design.predictor_nodes

    def whiten_residuals(self, frame: ModelFrame, solution: LeastSquaresSolution) -> BlockReducer:
        return map_residuals(frame, solution, self.variance.compute_weights)

    def compute_log_weight(self, moments: Moments) -> None:
        return None

    def compute_row_weights(self, batch: Batch) -> Floats:
        return self.variance.compute_weights(batch)

    def resolve_new_weights(self, new: TableLike, weights: Weights) -> Weights:
        def compute_weights(batch: Batch, prior_weights: Any) -> dict[str, Any]:
            return {"weights": prior_weights * self.variance.compute_precisions(batch)}

        weights = super().resolve_new_weights(new, weights)
        return evaluate_new_data(self.variance.design, new, compute_weights, weights)[0]["weights"]


type GlsErrors = Ar1Errors | KnownCovariance | ModelledVariance
