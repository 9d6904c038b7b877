"""Weights from a log-linear model of the error variance, estimated by REML."""

import math
import operator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
lazy from scipy.optimize import minimize

from hatmatrix.core.mapped_blocks import MappedBlocks
from hatmatrix.core.moments import Moments, compute_moments
from hatmatrix.core.types import Floats
from hatmatrix.data.source import Chunk
from hatmatrix.design.batch import Batch, ModelVariables, build_batch
from hatmatrix.design.design import Design
from hatmatrix.design.model_frame import ModelFrame
from hatmatrix.errors import HatmatrixError
from hatmatrix.formula.parser import Node
from hatmatrix.formula.terms import Formula, parse_formula
from hatmatrix.inference.whitening import compute_log_information, compute_whitened_moments
from hatmatrix.models.linear.model import build_residual_block, map_residuals
from hatmatrix.solvers.least_squares import LeastSquaresSolution, LinearFunction, solve_moments

# A ratio of e^40 to the variance at the column means indicates rows that are fitted exactly.
_MAX_LOG_VARIANCE = 40.0


@dataclass(frozen=True, eq=False)
class VarianceModel:
    """The log of the variance, which is 0 at the mean of the design's columns."""

    design: Design
    log_variance: LinearFunction
    rank: int

    def compute_precisions(self, columns: Batch) -> Floats:
        limit = 2 * _MAX_LOG_VARIANCE
        return np.exp(-self.log_variance.evaluate_rows(columns).clip(-limit, limit))

    def compute_weights(self, batch: Batch) -> Floats:
        precisions = self.compute_precisions(_build_variance_batch(self.design, batch))
        return precisions if batch.weights is None else precisions * batch.weights


def read_variance(text: Any) -> tuple[Formula, dict[str, Node]]:
    """Return the formula, and its variables as auxiliary variables of a model frame."""
    formula = parse_formula(text if "~" in text else f"~ {text}") if isinstance(text, str) else None
    if formula is None or formula.response or formula.offsets or not formula.terms:
        raise HatmatrixError(f'variance must be a formula of columns such as "~ z", not {text!r}.')
    nodes = {f"(variance {index})": node for index, node in enumerate(formula.variables)}
    return replace(formula, intercept=True), nodes


def _build_variance_batch(design: Design, batch: Batch) -> Batch:
    chunk = Chunk({name: batch.get_input(name) for name in design.inputs}, 0, len(batch))
    return build_batch(design, chunk, ModelVariables())


def estimate_variance(frame: ModelFrame, ols_moments: Moments, design: Design) -> VarianceModel:
    """Search along an orthonormal basis of the centred columns, where the Hessian is near I."""
    columns = MappedBlocks(frame, partial(_build_variance_batch, design))
    ols_solution, variance_solution = (
        solve_moments(ols_moments),
        solve_moments(compute_moments(columns, True, design.tolerance)),
    )
    basis, shift = (
        variance_solution.shifted_covariance_factor[:, 1:],
        np.append(variance_solution.shift[:-1], 0.0),
    )
    df = ols_moments.row_count - ols_moments.rank
    if not 0 < basis.shape[1] < df:
        cause = (
            f"needs more rows (df_residual={df})" if basis.shape[1] else "has no column that varies"
        )
        raise HatmatrixError(f"The variance model {design.formula.text!r} {cause}.")

    def build_model(parameters: Floats) -> VarianceModel:
        return VarianceModel(design, LinearFunction(shift, basis @ parameters), len(parameters))

    def compute_deviance(parameters: Floats) -> tuple[float, Floats]:
        model = build_model(parameters)
        moments = compute_whitened_moments(
            map_residuals(frame, ols_solution, model.compute_weights), ols_moments
        )
        if moments.rank < ols_moments.rank or not moments.rss:
            return math.inf, np.zeros(len(parameters))
        value = df * math.log(moments.rss) + compute_log_information(moments) - moments.log_weight
        score = partial(_compute_score, model, solve_moments(moments), df)
        return value, frame.reduce_blocks(score, operator.add) @ basis

    result = minimize(compute_deviance, np.zeros(basis.shape[1]), jac=True, method="BFGS", tol=1e-6)
    model = build_model(result.x)
    max_log_variance = columns.reduce_blocks(
        lambda z: np.abs(model.log_variance.evaluate_rows(z)).max(initial=0), max
    )
    if max_log_variance > _MAX_LOG_VARIANCE or np.abs(result.jac).max() > 0.05:
        raise HatmatrixError(
            f"The variance model {design.formula.text!r} has no estimate: the variance of some "
            "rows tends to 0. Use fewer terms in it, or merge groups whose residuals are all 0."
        )
    return model


def _compute_score(
    model: VarianceModel, solution: LeastSquaresSolution, df: int, batch: Batch
) -> Floats:
    residuals = build_residual_block(batch, solution, model.compute_weights(batch))
    excess = 1 - residuals.leverage - residuals.errors**2 * (df / solution.rss)
    columns = _build_variance_batch(model.design, batch).subtract_shift(model.log_variance.shift)
    return columns.transposed_dot(excess[:, None])[:-1, 0]
