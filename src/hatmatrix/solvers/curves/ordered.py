"""Sorting by one predictor, and condensation of sorted rows into fewer weighted points."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from hatmatrix.core.types import Floats, Ints
from hatmatrix.runtime.jit import kernel
from hatmatrix.runtime.threads import map_on_threads

MAX_EXACT_ROWS = 5000
# A row whose leverage is this close to 1 has no leave-one-out fit. Its nearest neighbor predicts
# it instead, so that one outlier in x cannot determine the smoothing parameter.
LEVERAGE_TOLERANCE = 1e-6
# A row is an outlier in x beyond this multiple of the range of the middle 90% of x.
OUTLIER_RANGE_FACTOR = 20
_MAX_ARGSORT_ROWS, _BUCKET_ROWS = 1000, 40_000
_MIN_RUN_LENGTH = 8


def compute_central_range(x: Floats) -> float:
    """Return the range of the middle 90% of sorted `x`, or the full range if that is 0."""
    trim = round(len(x) / 20)
    return float((x[-1 - trim] - x[trim]) or (x[-1] - x[0]))


def sort_together(x: Floats, *others: Floats) -> list[Floats]:
    """Return copies of the arrays, stably sorted by `x`.

    Large inputs are first distributed into buckets that fit in the CPU cache.
    """
    if len(x) <= _MAX_ARGSORT_ROWS or (low := x.min()) == (high := x.max()):
        order = x.argsort(kind="stable")
        return [array[order] for array in (x, *others)]
    if (count := min(len(x) // _BUCKET_ROWS + 1, 255)) == 1:
        return _sort_in_place([np.array(array) for array in (x, *others)])
    buckets, ends = _assign_buckets(x, low, high - low, count)
    arrays = [_scatter_values(array, buckets, ends, np.empty(len(x))) for array in (x, *others)]
    parts = [[array[start:end] for array in arrays] for start, end in pairwise(ends) if end > start]
    list((map_on_threads if count > 4 else map)(_sort_in_place, parts))
    return arrays


@kernel()
def _assign_buckets(x: Floats, low: float, extent: float, count: int) -> tuple[Ints, Ints]:
    """Return each value's index among `count` equal-width buckets, and the buckets' offsets."""
    buckets, sizes = np.empty(len(x), np.uint8), np.zeros(count + 1, np.int64)
    for i in range(len(x)):
        buckets[i] = min(int((x[i] - low) / extent * count), count - 1)
    for i in range(len(x)):
        sizes[buckets[i] + 1] += 1
    for bucket in range(count):
        sizes[bucket + 1] += sizes[bucket]
    return buckets, sizes


@kernel()
def _scatter_values(values: Floats, buckets: Ints, starts: Ints, out: Floats) -> Floats:
    next_indices = starts.copy()
    for i in range(len(values)):
        out[np.uint64(next_indices[buckets[i]])] = values[i]
        next_indices[buckets[i]] += 1
    return out


def _sort_in_place(arrays: list[Floats]) -> list[Floats]:
    """Sort integer keys with the row index in their low bits, which is several times faster than
    `argsort`. A second sort orders values whose high bits collide."""
    x = arrays[0]
    low, position_bits = x.min(), len(x).bit_length()
    order = ((x - low) / ((x.max() - low) or 1.0) * 2.0 ** (62 - position_bits)).astype(np.int64)
    order <<= position_bits
    order |= np.arange(len(x))
    order.sort()
    order &= (1 << position_bits) - 1
    ordered = x.take(order)
    if (ordered[1:] < ordered[:-1]).any():
        order = order[np.argsort(ordered, kind="stable")]
    for array in arrays:
        array[:] = array.take(order)
    return arrays


@dataclass(frozen=True)
class Points:
    """Weighted points in order of x. Each represents one or more rows.

    `within` is the residual sum of squares of those rows, and `row_weight` is one row's weight.
    """

    x: Floats
    y: Floats
    weights: Floats
    within: Floats
    row_weight: Floats
    #: Rows were merged only where weight * width**3 stayed below this; 0 if nothing was lost.
    coarseness: float = 0.0
    #: Whether the residuals within merged runs are autocorrelated.
    has_autocorrelation: bool = False


@dataclass(frozen=True)
class Totals:
    """A smoother's sums over its own rows. `noise_ss / df_residual` estimates sigma^2, with
    `t_df` degrees of freedom; `noise_ss` is the RSS unless the fit is robust."""

    df: float
    rss: float
    noise_ss: float
    df_residual: float
    t_df: float


def is_autocorrelated(lag_sum: float, lag_squares: float) -> bool:
    """Return whether the sum of lag-1 residual products exceeds four standard errors."""
    return bool(lag_sum > 4 * np.sqrt(lag_squares))


def convert_to_points(x: Floats, y: Floats, weights: Floats) -> Points:
    return Points(x, y, weights, np.zeros(len(x)), weights)


def condense_rows(
    x: Floats, y: Floats, weights: Floats, coarseness: float, cuts: Sequence[int] = ()
) -> Points:
    """Replace each short run of sorted rows by two points on its least-squares line.

    The two are the run's Gauss quadrature nodes, which keep its moments of x up to the third, so
    any curve that is nearly straight over a run has the same sum of squares as on the rows.
    A new run starts at each row in `cuts`.
    """
    stops = np.array(sorted({*cuts, len(x)}), np.int64)
    columns, lag_sum, lag_squares, merged = _condense_runs(x, y, weights, coarseness, stops)
    x, y, weights, within, row_weight = np.ascontiguousarray(columns.T)
    has_autocorrelation = is_autocorrelated(lag_sum, lag_squares)
    return Points(
        x, y, weights, within, row_weight, coarseness if merged else 0.0, has_autocorrelation
    )


def iterate_condensations(
    x: Floats, y: Floats, weights: Floats, runs: int, cuts: Sequence[int] = ()
) -> Iterator[Points]:
    """Yield successively finer condensations, from about `runs` runs to the rows themselves."""
    if len(x) <= MAX_EXACT_ROWS:
        yield convert_to_points(x, y, weights)
        return
    mean_weight = weights.mean()
    while _MIN_RUN_LENGTH * runs < len(x):
        widths = np.diff(x[:: len(x) // runs])
        median_width = np.median(widths[widths > 0]) if widths.any() else 0.0
        points = condense_rows(x, y, weights, mean_weight * len(x) / runs * median_width**3, cuts)
        yield points
        if points.coarseness == 0:
            return
        runs *= 4
    yield condense_rows(x, y, weights, 0.0, cuts)


@kernel(fastmath={"reassoc", "contract"})
def _merge_run(x: Floats, y: Floats, w: Floats, out: Floats) -> tuple[int, float, float]:
    """Write the run's one or two points to `out`. Return their count and the lag-1 sums."""
    total = center = mean_y = 0.0
    for i in range(len(x)):
        total += w[i]
        center += w[i] * (x[i] - x[0])
        mean_y += w[i] * y[i]
    center, mean_y = x[0] + center / total, mean_y / total
    second = third = slope = 0.0
    for i in range(len(x)):
        d = x[i] - center
        second += w[i] * d * d
        third += w[i] * d * d * d
        slope += w[i] * d * (y[i] - mean_y)
    slope = slope / second if second > 0 else 0.0
    within = weighted_within = lag_sum = lag_squares = 0.0
    for i in range(len(x)):
        square = w[i] * (y[i] - mean_y - slope * (x[i] - center)) ** 2
        within += square
        weighted_within += w[i] * square
    row_weight = weighted_within / within if within > 0 else total / len(x)
    if second == 0:
        _write_point(out[0], center, mean_y, total, within, row_weight)
        return 1, 0.0, 0.0
    for i in range(len(x) - 1):
        product = (y[i] - mean_y - slope * (x[i] - center)) * min(w[i], w[i + 1])
        product *= y[i + 1] - mean_y - slope * (x[i + 1] - center)
        lag_sum += product
        lag_squares += product * product
    skew = third / second / 2
    far = skew + np.copysign(np.sqrt(skew * skew + second / total), skew)
    near = -second / total / far
    left, right = min(near, far), max(near, far)
    for j in range(2):
        d, proportion = (left, right / (right - left)) if j == 0 else (right, left / (left - right))
        position = min(max(center + d, x[0]), x[-1])
        _write_point(
            out[j],
            position,
            mean_y + slope * d,
            proportion * total,
            proportion * within,
            row_weight,
        )
    # Fitting the line takes about two rows' variance out of the lagged products.
    return 2, lag_sum + 1.5 * within / len(x), lag_squares


@kernel()
def _write_point(
    point: Floats, x: float, y: float, w: float, within: float, row_weight: float
) -> None:
    point[0], point[1], point[2], point[3], point[4] = x, y, w, within, min(row_weight, w)


@kernel()
def _condense_runs(
    x: Floats, y: Floats, w: Floats, limit: float, stops: Ints
) -> tuple[Floats, float, float, bool]:
    out = np.empty((min(len(x), 2 * MAX_EXACT_ROWS) + 4, 5))
    count = start = stop = 0
    lag_sum = lag_squares = 0.0
    merged = False
    while start < len(x):
        end, total = start + 1, w[start]
        while stops[stop] <= start:
            stop += 1
        while end < stops[stop]:
            total += w[end]
            width = x[end] - x[start]
            if total * width * width * width > limit and x[end] > x[end - 1]:
                break
            end += 1
        if count + 4 > len(out):
            out = np.concatenate((out, out))
        if end - start <= 4 and x[end - 1] > x[start]:
            for i in range(start, end):
                _write_point(out[count], x[i], y[i], w[i], 0.0, w[i])
                count += 1
        else:
            added, lag, squares = _merge_run(x[start:end], y[start:end], w[start:end], out[count:])
            count, lag_sum, lag_squares = count + added, lag_sum + lag, lag_squares + squares
            merged |= added == 2
        start = end
    return out[:count], lag_sum, lag_squares, merged
