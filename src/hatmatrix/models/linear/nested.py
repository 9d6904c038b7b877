"""F tests between nested least-squares models."""

import itertools
import math
import operator
from collections.abc import Sequence

import numpy as np

from hatmatrix.core.types import Floats
from hatmatrix.design.batch import Batch
from hatmatrix.design.model_frame import ModelFrame
from hatmatrix.errors import HatmatrixError
from hatmatrix.models.linear.model import LeastSquaresModel
from hatmatrix.reporting.tables import Table

_MAX_COMPARED_ROWS = 5_000_000


def build_nested_table(models: Sequence[LeastSquaresModel]) -> Table:
    largest = max(models, key=lambda model: model.solution.rank)
    sigma = largest.estimates.sigma
    rows = [(math.nan,) * 4]
    for pair in itertools.pairwise(models):
        small, large = sorted(pair, key=lambda model: model.solution.rank)
        _check_comparable(*pair)
        df, sum_sq = large.solution.rank - small.solution.rank, _compute_rss_decrease(small, large)
        statistic = sum_sq / df / sigma**2 if df and sigma > 0 else math.nan
        if df and largest.sandwich:
            check_robust(large)
            statistic = large.estimates.test(build_omitted_equations(small, large))["statistic"]
        p_value = largest.estimates.compute_p_value(statistic, df, is_one_term=False)
        rows.append((df, sum_sq, statistic, p_value))
    return {
        "model": [model.formula for model in models],
        "df_residual": np.array([model.n - model.solution.rank for model in models]),
        "rss": np.array([model.solution.rss for model in models]),
        **dict(zip(("df", "sum_sq", "statistic", "p_value"), np.array(rows).T, strict=True)),
    }


def check_same_rows(row_counts: Sequence[int], frames: Sequence[ModelFrame | None]) -> None:
    """Raise an error unless two fits have the same number of rows, responses and weights."""
    if row_counts[0] != row_counts[1]:
        raise HatmatrixError(
            f"The fits use different rows: {row_counts[0]:,} and {row_counts[1]:,}. "
            "Drop the rows with a missing value in either model, and fit both again."
        )
    if all(frames):
        a, b = (frame.reduce_blocks(_compute_checksum, operator.add) for frame in frames if frame)
        if not np.allclose(a, b, rtol=0, atol=1e-11 * a[0]):
            raise _create_response_error(row_counts[0])


def _create_response_error(row_count: int) -> HatmatrixError:
    return HatmatrixError(
        f"Both fits have {row_count:,} rows, but not the same rows, weights or the same response."
    )


def _check_comparable(first: LeastSquaresModel, second: LeastSquaresModel) -> None:
    log_weights = first.moments.log_weight, second.moments.log_weight
    if first.n == second.n and not math.isclose(*log_weights, abs_tol=1e-7):
        raise HatmatrixError(
            "The fits have different weights, so their sums of squares cannot be compared. "
            "Use .test() or .anova() on the larger fit."
        )
    check_same_rows((first.n, second.n), (first.frame, second.frame))
    if not ((first.frame and second.frame) or first.design.offsets + second.design.offsets):
        factors = (model.moments.compute_unshifted_factor() for model in (first, second))
        if not math.isclose(*(np.linalg.norm(factor[:, -1]) for factor in factors), rel_tol=1e-10):
            raise _create_response_error(first.n)


def _compute_checksum(batch: Batch) -> Floats:
    assert batch.y is not None
    y = batch.y if batch.weights is None else batch.y * batch.weights
    return np.array([np.abs(y).sum(), y @ np.sin(batch.first_ordinal + np.arange(len(batch)))])


def _compute_rss_decrease(small: LeastSquaresModel, large: LeastSquaresModel) -> float:
    """For nested models the decrease equals the squared distance between the residuals."""
    decrease = small.solution.rss - large.solution.rss
    distance = abs(decrease)
    if small.frame and large.frame and large.n <= _MAX_COMPARED_ROWS:
        a, b = (
            model.collect_residuals("anova", lambda block: {"errors": block.errors})["errors"]
            for model in (small, large)
        )
        distance = float((a - b) @ (a - b))
    rounding = large.moments.rank_tolerance.rounding_error[-1] * math.sqrt(small.solution.rss)
    if abs(distance - decrease) > 1e-6 * distance + 1e-9 * small.solution.rss + 1e3 * rounding:
        raise create_not_nested_error(small.formula, large.formula)
    return max(decrease, 0.0)


def check_robust(model: LeastSquaresModel) -> None:
    if model.sandwich is None:
        raise HatmatrixError(
            f"The largest fit has a robust covariance, so {model.formula!r} needs one too."
        )


def create_not_nested_error(small_formula: str, large_formula: str) -> HatmatrixError:
    return HatmatrixError(
        f"{small_formula!r} is not a special case of {large_formula!r}, so there is no nested "
        "test. Compare their AIC, or their cross-validated errors."
    )


def build_omitted_equations(small: LeastSquaresModel, large: LeastSquaresModel) -> Floats:
    """Return the equations that set the coefficients of `large` that `small` omits to 0."""
    names, small_names = large.design.names, set(small.design.names)
    if not small_names <= set(names) or small.constraints:
        raise HatmatrixError(
            f"With a robust covariance or firth=True, the columns of {small.formula!r} must be a "
            f"subset of those of {large.formula!r}. Use .test() on the larger fit."
        )
    is_added = np.array([name not in small_names for name in names]) & ~large.solution.aliased
    return np.eye(len(names) + 1)[:-1][is_added]
