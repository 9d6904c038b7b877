"""Ordinary and weighted least squares."""

from hatmatrix.core.moments import Moments
from hatmatrix.data.types import ColumnLike, FormulaOrMatrix, LinearEquations, TableLike, Weights
from hatmatrix.design.clusters import build_cluster_labels
from hatmatrix.design.frame_builder import build_model_frame
from hatmatrix.design.model_frame import ModelFrame
from hatmatrix.errors import HatmatrixError, check_keywords
from hatmatrix.models.linear.fit import LinearFit, build_linear_fields
from hatmatrix.models.linear.model import LeastSquaresModel
from hatmatrix.models.linear.options import apply_options
from hatmatrix.solvers.least_squares import solve_moments


class UnderdeterminedError(HatmatrixError):
    """More columns than rows."""


@check_keywords
def ols(
    formula: FormulaOrMatrix,
    data: TableLike,
    *,
    constraints: LinearEquations | None = None,
    covariance: str = "classical",
    cluster: ColumnLike | None = None,
    lags: int | None = None,
    weights: Weights = None,
    frequency: Weights = None,
    missing: str = "drop",
    intercept: bool = True,
) -> LinearFit:
    """Fit a linear model by least squares.

    Parameters
    ----------
    formula
        A formula such as "y ~ x + g", or the matrix X.
    data
        A table or the path of a file, or the vector y.
    constraints
        Linear equalities and inequalities such as "x1 = x2, x3 >= 0", or (A, b) for A coef = b.
    covariance
        "classical"; "HC0" to "HC3" for unequal variances; "HAC" for rows in time order.
    cluster
        Labels of groups within which errors may be correlated, as a column name or an array.
        A list of several gives multi-way clustering.
    lags
        For "HAC", plain Newey-West with this number of lags. By default it is prewhitened,
        and the number of lags is estimated from the data.
    weights
        Precisions, as a column name or an array. Weight 0 leaves a row out.
    frequency
        The number of identical rows that each row stands for, as a column name or an array.
    missing
        "drop" leaves out and counts the rows with a missing value; "error" refuses them.
    intercept
        Whether the model has an intercept.

    Examples
    --------
    >>> hm.ols("y ~ x1 + x2", "examples/cement.csv").coef.round(4)
    array([52.5773,  1.4683,  0.6623])
    """
    labels = build_cluster_labels(cluster)
    frame = build_model_frame(
        formula,
        data,
        weights=weights,
        frequency=frequency,
        missing=missing,
        intercept=intercept,
        labels=labels,
    )
    model = apply_options(solve_least_squares(frame), constraints, covariance, lags)
    return LinearFit(**build_linear_fields(model))


def solve_least_squares(frame: ModelFrame) -> LeastSquaresModel:
    moments = compute_determined_moments(frame)
    return LeastSquaresModel(
        design=frame.design, frame=frame, moments=moments, solution=solve_moments(moments)
    )


def compute_determined_moments(frame: ModelFrame) -> Moments:
    """Return the moments of `frame`, if it has enough rows for least squares."""
    check_determined(frame)
    moments = frame.compute_moments()
    check_determined(frame, moments)
    return moments


def check_determined(frame: ModelFrame, moments: Moments | None = None) -> None:
    """Raise an error if the columns outnumber the rows. `moments` gives the exact count and
    rank."""
    column_count = len(frame.design.names)
    # Empty cells of an interaction have columns but no coefficients, so the rank is needed.
    if moments is None:
        row_count, is_rank_needed = (
            frame.source.row_count,
            frame.design.layout.coded and column_count <= 1000,
        )
        is_determined = row_count is None or row_count >= column_count or is_rank_needed
    else:
        is_determined = moments.row_count >= column_count or moments.rank < moments.row_count
    if not is_determined:
        raise UnderdeterminedError(
            f"The model has {column_count:,} columns but only {frame.n:,} rows, so least squares "
            f"has no "
            "unique answer. Use ridge or lasso, or fewer terms."
        )
