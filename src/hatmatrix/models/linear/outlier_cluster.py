"""Checks apparent curvature and unequal variance against a robust fit.

A cluster of bad rows causes both in least squares. It differs from a true curve or variance trend
in that a gap separates its robust residuals from the others, and that the other rows show neither.
"""

import math
import operator
from typing import NamedTuple

import numpy as np
from scipy import linalg, special

from hatmatrix.core.design_block import DesignBlock
from hatmatrix.core.folds import assign_folds
from hatmatrix.core.mapped_blocks import ListedBlocks
from hatmatrix.core.moments import compute_moments
from hatmatrix.core.types import Floats, Ints, Mask
from hatmatrix.inference.estimates import compute_f_p_value
from hatmatrix.inference.influence import ResidualBlock
from hatmatrix.models.linear.model import LeastSquaresModel
from hatmatrix.runtime.threads import use_single_blas_thread
from hatmatrix.solvers.least_squares import solve_moments
from hatmatrix.solvers.robust.estimation import estimate_robustly, whiten_rows

_SAMPLE_ROWS, _SUBSET_COUNT, _MAX_COLUMNS, _MIN_ROWS_PER_COLUMN = 2000, 100, 50, 5
_MAX_LISTED_ROWS, _MAX_PROPORTION = 100, 0.4
# Sizes are absolute robust residuals in units of the scale. The gap is relative to the median size.
_MIN_SIZE, _GROSS_SIZE, _GAP, _MAX_GAP_PROPORTION = 4.0, 10.0, (0.45, 0.7), 0.08
_MIN_CURVE_SHARE, _MIN_VARIANCE_SHARE, _SIGNIFICANCE_LEVEL = 0.02, 0.015, 0.02
_MAX_COMPACT_RATIO, _MAX_CURVE_RMS_RATIO = 1.4, 1.6


class OutlierCluster(NamedTuple):
    """`positions` are those of the first rows. `remaining` are the kinds of finding that the
    other rows still show, of "curvature", "unequal_variance" and "autocorrelation"."""

    positions: Ints
    row_count: int
    median_size: float
    remaining: frozenset[str]


@np.errstate(all="ignore")
def find_outlier_cluster(model: LeastSquaresModel, is_serial: bool) -> OutlierCluster | None:
    """Fit the MM-estimator to a sample of the rows, and return its outliers if they stand apart.

    `is_serial` is true if the least-squares residuals are autocorrelated.
    """
    rank, width = model.solution.rank, len(model.design.names)
    if not rank or width > _MAX_COLUMNS or model.n < _MIN_ROWS_PER_COLUMN * max(rank, 2):
        return None
    blocks, stride = model.get_residuals("notes"), -(-model.n // _SAMPLE_ROWS)

    def sample_block(block: ResidualBlock) -> list[Floats]:
        rows = block.rows.take(assign_folds(block.ordinals, stride, 0) == 0)
        return [rows.to_dense() * (1.0 if rows.weights is None else np.sqrt(rows.weights)[:, None])]

    matrix = np.vstack(blocks.reduce_blocks(sample_block, operator.iadd))
    rows = whiten_rows(DesignBlock(matrix, np.arange(width + 1), [], width + 1), intercept=False)
    with use_single_blas_thread():
        solution = solve_moments(compute_moments(ListedBlocks([rows]), False, 1e-10))
        if not (solution.rank and solution.rss):
            return None
        estimate = estimate_robustly(rows, solution, "mm", 0, _SUBSET_COUNT)
        u, x = estimate.residuals / estimate.scale, matrix[:, :-1]
        is_outlier = np.abs(u) > _MIN_SIZE
        if estimate.is_exact or not 0 < is_outlier.mean() <= _MAX_PROPORTION:
            return None
        size = float(np.median(np.abs(u[is_outlier])))
        if not _has_gap(np.abs(u), size):
            return None
        remaining = _list_remaining_faults(x, rows.y - estimate.residuals, u, is_outlier, size)
    kept = u[~is_outlier]
    is_serial &= bool(kept[1:] @ kept[:-1] / (kept @ kept) > max(0.2, 2.6 / math.sqrt(len(kept))))
    # A random walk also has excursions that stand apart.
    if remaining is None or (is_serial and size < 2 * _GROSS_SIZE):
        return None
    remaining |= {"autocorrelation"} if is_serial else set()
    threshold = np.clip(-special.ndtri(0.05 / model.n), _MIN_SIZE, max(_GAP[1] * size, _MIN_SIZE))
    function, limit = estimate.function, threshold * estimate.scale

    def list_outliers(block: ResidualBlock) -> tuple[Ints, int]:
        errors = block.apply_sqrt_weights(function.compute_residuals(block.rows))
        positions = block.positions[np.abs(errors) > limit]
        return np.unique(positions)[:_MAX_LISTED_ROWS], len(positions)

    positions, count = blocks.reduce_blocks(
        list_outliers, lambda a, b: (np.union1d(a[0], b[0])[:_MAX_LISTED_ROWS], a[1] + b[1])
    )
    return OutlierCluster(positions, count, size, remaining) if count else None


def _has_gap(sizes: Floats, median_size: float) -> bool:
    """Whether few rows lie between the outliers and the others, beyond those of a normal tail."""
    low, high = (ratio * median_size for ratio in _GAP)
    allowed = _MAX_GAP_PROPORTION * (sizes > high).sum() + 3 * len(sizes) * special.ndtr(-low)
    return bool(((sizes > low) & (sizes <= high)).sum() <= allowed + 0.5)


def _list_remaining_faults(
    x: Floats, fitted: Floats, u: Floats, is_outlier: Mask, size: float
) -> frozenset[str] | None:
    """Return the faults of the other rows, or None if a curve or a variance trend could have
    produced the outliers."""
    is_kept, outliers = ~is_outlier, u[is_outlier]
    columns = np.column_stack([x, fitted])
    columns = (columns - columns[is_kept].mean(axis=0)) / (columns[is_kept].std(axis=0) + 1e-300)
    columns = np.nan_to_num(columns.clip(-1e6, 1e6))
    linear, curved = np.column_stack([np.ones(len(u)), x]), columns**2
    curved = np.column_stack([linear, curved, columns[:, -1] ** 3])
    faults = set()
    if _is_explained(u[is_kept], linear[is_kept], curved[is_kept], _MIN_CURVE_SHARE):
        faults.add("curvature")
    if _is_explained(np.abs(u[is_kept]), linear[is_kept, :1], linear[is_kept], _MIN_VARIANCE_SHARE):
        faults.add("unequal_variance")
    is_one_sided = abs(np.sign(outliers).mean()) > 0.8
    low, high = np.quantile(np.abs(outliers), [0.2, 0.8])
    is_compact = is_one_sided and len(outliers) > 2 and high < _MAX_COMPACT_RATIO * low
    rss, df = _compute_rss(u, curved)
    is_curve = math.sqrt(rss / max(df, 1)) < _MAX_CURVE_RMS_RATIO * u[is_kept].std()
    if is_curve or (faults and not is_compact):
        return frozenset() if is_compact and not faults else None
    is_distinct = size > _GROSS_SIZE or (is_compact and not faults)
    return frozenset(faults) if is_distinct else None


def _compute_rss(y: Floats, x: Floats) -> tuple[float, int]:
    """Return the residual sum of squares and its degrees of freedom."""
    x = x / (np.linalg.norm(x, axis=0) + 1e-300)
    coefficients, _, rank, _ = linalg.lstsq(x, y, cond=1e-9, lapack_driver="gelsy")
    return float(((y - x @ coefficients) ** 2).sum()), len(y) - rank


def _is_explained(y: Floats, small: Floats, large: Floats, min_share: float) -> bool:
    """Whether the further columns of `large` are significant and explain `min_share` of the RSS."""
    (total, df_total), (rss, df) = _compute_rss(y, small), _compute_rss(y, large)
    if not (0 < df < df_total and 0 < rss < (1 - min_share) * total):
        return False
    statistic = (total - rss) / (df_total - df) / (rss / df)
    return compute_f_p_value(statistic, df_total - df, df) < _SIGNIFICANCE_LEVEL
