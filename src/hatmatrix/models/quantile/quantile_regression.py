"""Linear quantile regression."""

import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np

from hatmatrix.data.types import FormulaOrMatrix, TableLike, Weights
from hatmatrix.design.frame_builder import build_model_frame
from hatmatrix.errors import HatmatrixError, check_keywords
from hatmatrix.models.linear.ols import compute_determined_moments
from hatmatrix.models.quantile.estimation import estimate_quantiles
from hatmatrix.models.quantile.fit import QuantileFit, build_quantile_fit
from hatmatrix.models.training_summary import summarize_training

MAX_COLUMNS, MAX_QUANTILES, MIN_TAIL_PROBABILITY = 1_000, 1_000, 1e-6


@check_keywords
def quantile_regression(
    formula: FormulaOrMatrix,
    data: TableLike,
    *,
    quantile: float | Sequence[float] = 0.5,
    weights: Weights = None,
    missing: str = "drop",
    intercept: bool = True,
) -> QuantileFit:
    """Fit one or several conditional quantiles of the response exactly.

    The rows are held in memory. Standard errors are computed when they are first needed.

    Parameters
    ----------
    formula
        A formula such as "y ~ ns(x, df=4) + g", or the matrix X.
    data
        A table or the path of a file, or the vector y.
    quantile
        A probability between 0 and 1, or a list of them, as in 0.1,0.5,0.9.
    weights
        The multiplier of each row's loss, as a column name or an array. Weight 0 leaves a row out.
    missing
        "drop" leaves out and counts the rows with a missing value; "error" refuses them.
    intercept
        Whether the model has an intercept.

    Returns
    -------
    QuantileFit
        If `quantile` is a list, its tables have a `quantile` column, and its arrays have a column
        for each quantile.

    Raises
    ------
    HatmatrixError
        If a quantile is invalid or repeated, the model has more than 1,000 columns or more columns
        than rows, or the rows exceed the available memory.

    Examples
    --------
    >>> hm.quantile_regression("dist ~ speed", "examples/cars.csv").coef.round(2)
    array([-11.6,   3.4])
    """
    quantiles = _check_quantiles(quantile)
    frame = build_model_frame(formula, data, weights=weights, missing=missing, intercept=intercept)
    if (column_count := len(frame.design.names)) > MAX_COLUMNS:
        raise HatmatrixError(
            f"The model has {column_count:,} columns, and the limit for quantile_regression is "
            f"{MAX_COLUMNS:,}. Use fewer terms, or merge factor levels."
        )
    moments = compute_determined_moments(frame)
    if not moments.rank:
        raise HatmatrixError("Every column of the model is 0, so there is nothing to fit.")
    estimates = estimate_quantiles(frame, moments, quantiles)
    is_multiple = np.ndim(quantile) > 0
    return build_quantile_fit(
        estimates, is_multiple, frame.design, summarize_training(frame), frame
    )


def _check_quantiles(quantile: Any) -> list[float]:
    values = np.atleast_1d(np.asarray(quantile, dtype=object)).tolist()
    for value in values:
        if not (
            isinstance(value, numbers.Real)
            and MIN_TAIL_PROBABILITY <= float(value) <= 1 - MIN_TAIL_PROBABILITY
        ):
            raise HatmatrixError(
                "quantile must be a number from 0.000001 to 0.999999, such as 0.9, or a list of "
                f"them, not {value!r}."
            )
    if not 1 <= len(values) <= MAX_QUANTILES:
        raise HatmatrixError(
            f"quantile must have 1 to {MAX_QUANTILES:,} values, not {len(values):,}."
        )
    if len({f"{float(value):g}" for value in values}) < len(values):
        raise HatmatrixError("quantile repeats a value, to six significant digits.")
    return list(map(float, values))
