"""The notes of a nonlinear fit."""

import numpy as np
from scipy import special

from hatmatrix.core.note import Note
from hatmatrix.core.types import Floats
from hatmatrix.design.batch import Batch
from hatmatrix.design.model_frame import ModelFrame
from hatmatrix.models.nonlinear.predictor import NonlinearPredictor

_SIGNIFICANCE_LEVEL = 0.01
_MIN_DF = 5


def list_parameter_notes(predictor: NonlinearPredictor, lower: Floats, upper: Floats) -> list[Note]:
    estimates, notes = predictor.estimates, []
    if not estimates.df:
        notes.append(Note("linear.saturated", coefficient_count=estimates.solution.rank))
    elif not estimates.sigma:
        notes.append(Note("nonlinear.constant_or_perfect"))
    for index in np.flatnonzero(~estimates.solution.covariance_factor.any(axis=1)):
        name, value = predictor.function.parameters[index], estimates.solution.coef[index]
        side = "lower" if value == lower[index] else "upper"
        side = "fixed" if lower[index] == upper[index] else side
        notes.append(Note("nonlinear.at_bound", name=name, side=side, value=float(value)))
    return notes


def list_residual_notes(predictor: NonlinearPredictor, frame: ModelFrame) -> list[Note]:
    """Test the largest studentized residual with Bonferroni's adjustment, and then the correlation
    of the squared residuals with the fitted values (Koenker, 1981)."""
    sigma, df = predictor.get_error_scale()
    if df < _MIN_DF or not sigma:
        return []

    def summarize_block(batch: Batch) -> tuple[float, Floats]:
        fitted, _, leverage = predictor.estimate_eta(batch)
        assert leverage is not None
        weights = 1.0 if batch.weights is None else batch.weights
        squares = weights * ((batch.response - fitted) / sigma) ** 2
        largest = np.max(squares / np.fmax(1 - weights * leverage, 1e-8), initial=0.0)
        columns = np.array([np.ones(len(batch)), fitted / sigma, squares])
        return largest, np.linalg.qr(columns.T, mode="r")

    largest, factor = frame.reduce_blocks(
        summarize_block, lambda a, b: (max(a[0], b[0]), np.linalg.qr(np.vstack([a[1], b[1]]), "r"))
    )
    notes, (explained, unexplained) = [], factor[1:, 2] ** 2
    statistic = frame.n * explained / (explained + unexplained + 1e-8)
    is_varying = abs(factor[1, 1]) > 1e-10 * abs(factor[0, 1])
    if is_varying and (p_value := special.chdtrc(1, statistic)) < _SIGNIFICANCE_LEVEL:
        notes.append(Note("nonlinear.unequal_variance", p_value=float(p_value)))
    studentized = np.sqrt(largest * (df - 1) / max(df - largest, 1e-12))
    if (p_value := 2 * frame.n * special.stdtr(df - 1, -studentized)) < _SIGNIFICANCE_LEVEL:
        notes.append(Note("nonlinear.outlier", p_value=float(p_value)))
    return notes
