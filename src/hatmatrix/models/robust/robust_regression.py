"""Linear regression that resists outliers."""

import math
from dataclasses import replace
from functools import partial

import numpy as np

from hatmatrix.core.design_block import DesignBlock
from hatmatrix.core.moments import Moments
from hatmatrix.core.note import Note
from hatmatrix.data.types import ColumnLike, FormulaOrMatrix, TableLike, Weights
from hatmatrix.design.batch import Batch
from hatmatrix.design.clusters import build_cluster_labels
from hatmatrix.design.frame_builder import build_model_frame
from hatmatrix.design.frequency import FREQUENCY, MAX_COPIES, get_precisions
from hatmatrix.design.model_frame import ModelFrame
from hatmatrix.errors import (
    HatmatrixError,
    check_choice,
    check_count,
    check_keywords,
    format_list,
    warn,
)
from hatmatrix.models.linear.model import LeastSquaresModel
from hatmatrix.models.linear.ols import solve_least_squares
from hatmatrix.models.linear.options import apply_options
from hatmatrix.models.robust.covariance import estimate_robust_covariance
from hatmatrix.models.robust.fit import RobustFit, build_robust_fit
from hatmatrix.models.training_summary import summarize_training
from hatmatrix.runtime.threads import use_single_blas_thread
from hatmatrix.solvers.least_squares import LinearFunction, solve_moments
from hatmatrix.solvers.robust.estimation import MIN_WEIGHT, estimate_robustly, whiten_rows
from hatmatrix.solvers.robust.psi import PSI_FUNCTIONS, Psi
lazy from hatmatrix.reporting.localization import MessageCatalog

MAX_MM_COLUMNS = 500


@check_keywords
def robust_regression(
    formula: FormulaOrMatrix,
    data: TableLike,
    *,
    method: str = "mm",
    seed: int = 0,
    covariance: str = "classical",
    cluster: ColumnLike | None = None,
    lags: int | None = None,
    weights: Weights = None,
    frequency: Weights = None,
    missing: str = "drop",
    intercept: bool = True,
) -> RobustFit:
    """Fit a linear model that down-weights outliers. The rows are held in memory.

    The parameters that are not listed are those of `ols`.

    Parameters
    ----------
    method
        "mm" resists outliers in up to half of the rows, at high leverage too, and is 95% efficient
        for normal errors. The M-estimators "huber", "bisquare" and "hampel" start from least
        squares and resist only outliers in the response.
    seed
        Selects the random subsets from which "mm" starts.
    covariance
        "classical" is the estimator's asymptotic covariance, which for "mm" allows for unequal
        variances. "HC0" to "HC3" and "HAC" are sandwiches that treat the scale as known.

    Returns
    -------
    RobustFit
        Its `observations()` has each row's `robustness_weight`, from 0 to 1.

    Raises
    ------
    HatmatrixError
        If the rows do not fit in memory, if "mm" gets more than 500 columns, or if all the rows
        that determine a coefficient get weight 0.

    Examples
    --------
    >>> hm.robust_regression("y3 ~ x3", "examples/anscombe.csv").coef.round(3)
    array([4.006, 0.345])
    """
    psi = PSI_FUNCTIONS[check_choice("method", method, PSI_FUNCTIONS)]
    seed = check_count("seed", seed, least=0)
    frame = build_model_frame(
        formula,
        data,
        weights=weights,
        frequency=frequency,
        missing=missing,
        intercept=intercept,
        labels=build_cluster_labels(cluster),
    )
    design = frame.design
    if method == "mm" and len(design.names) > MAX_MM_COLUMNS:
        raise HatmatrixError(
            f'The model has {len(design.names):,} columns, and the limit for method="mm" is '
            f'{MAX_MM_COLUMNS}. Use method="huber", or fewer terms.'
        )
    ordinary = solve_least_squares(frame)
    if not ordinary.solution.rank:
        raise HatmatrixError("Every column of the model is 0, so there is nothing to fit.")
    rows = whiten_rows(_materialize_copies(frame), design.intercept)
    with use_single_blas_thread():
        estimate = estimate_robustly(rows, ordinary.solution, method, seed)
    if not estimate.converged:
        warn(MessageCatalog().format_note(Note("robust.not_converged")))
    reweighted = frame.map_blocks(partial(_reweight_block, psi, estimate.function, estimate.scale))
    moments = replace(reweighted.compute_moments(), log_weight=0.0)
    _check_identified(ordinary, moments, method)
    solution = solve_moments(moments)
    is_exact = estimate.is_exact or not (solution.rss and ordinary.solution.rss)
    solution = replace(solution, rss=0.0) if is_exact else solution
    model = LeastSquaresModel(design=design, frame=reweighted, moments=moments, solution=solution)
    model = apply_options(model, None, covariance, lags)
    if not is_exact:
        with use_single_blas_thread():
            sandwich = estimate_robust_covariance(model, ordinary.solution, rows, estimate, psi)
        model = replace(model, sandwich=sandwich)
    scale = math.nan if frame.n == solution.rank else 0.0 if is_exact else estimate.scale
    fit = build_robust_fit(model, method, scale, estimate.converged, summarize_training(frame))
    return replace(fit, frame=frame, weight_scale=estimate.scale)


def _materialize_copies(frame: ModelFrame) -> DesignBlock:
    """Return the rows with their precisions as weights, each repeated by its frequency."""
    if FREQUENCY not in frame.variables.auxiliary:
        return frame.materialize_rows()
    counts = frame.collect_arrays(lambda batch: {"": batch.extras[FREQUENCY]})[""].astype(np.intp)
    if frame.n > MAX_COPIES + len(counts):
        raise HatmatrixError(
            f"The frequencies total {frame.n:,} rows, and the limit for robust_regression is "
            f"{MAX_COPIES:,} more than the data has."
        )
    rows = frame.materialize_rows()
    assert rows.weights is not None
    return replace(rows, weights=rows.weights / counts).take(np.repeat(range(len(rows)), counts))


def _reweight_block(psi: Psi, function: LinearFunction, scale: float, batch: Batch) -> Batch:
    residuals, precisions = function.compute_residuals(batch), get_precisions(batch)
    residuals = residuals if precisions is None else residuals * np.sqrt(precisions)
    weights = np.maximum(psi.compute_weights(residuals / scale), MIN_WEIGHT)
    return replace(batch, weights=weights if batch.weights is None else weights * batch.weights)


def _check_identified(ordinary: LeastSquaresModel, reweighted: Moments, method: str) -> None:
    before, after = (m.cholesky_factor.diagonal()[:-1] for m in (ordinary.moments, reweighted))
    if len(lost := np.flatnonzero((after < 1e-80 * before) | ((before == 0) & (after > 0)))):
        names = format_list(ordinary.design.names[index] for index in lost)
        raise HatmatrixError(
            f"method={method!r} gives weight 0 to all the rows that determine {names}. Merge rare "
            'factor levels, or use method="huber", which gives every row a positive weight.'
        )
