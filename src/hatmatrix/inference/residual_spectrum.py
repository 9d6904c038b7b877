"""Discrimination between autocorrelated errors and a misspecified mean along one variable.

Both make neighbouring residuals similar. The binned residuals are cosine-transformed, and AR(1)
errors with an optional white-noise component (nugget) are fitted by the Whittle (1953) likelihood.
That model is rejected in favour of a signal by any of four tests:

- a band-limited signal plus white noise has a better penalised likelihood;
- the whitened periodogram has a peak, as for a periodic signal;
- the spectrum changes along the variable, as for a chirp;
- the whitened residuals have a local feature, such as a step or a spike.
"""

import functools
import math
from typing import NamedTuple

import numpy as np
lazy from scipy import fft, special

from hatmatrix.core.types import Floats, Ints

# Up to this many distinct values each has its own bin. More are aggregated to half as many bins.
_MAX_BINS = 1_280
# The number of cosine frequencies that the largest automatic basis can represent.
_MAX_SIGNAL_FREQUENCY = 160
_MIN_ORDINATES = 8
# Tied values of the variable can be consecutive time points only if there are this many bins.
_MIN_BINS_FOR_SERIAL_TIES = 64
# The nugget as a proportion of the variance. The sampling noise of a non-Gaussian response is one.
_GAUSSIAN_NUGGETS = (0.0, 0.1, 0.25, 0.5)
_NON_GAUSSIAN_NUGGETS = (*_GAUSSIAN_NUGGETS, 0.65, 0.8, 0.9)
# Penalties on the deviance scale: for each band of a signal, and for the AR(1) model.
_BAND_PENALTY, _AUTOREGRESSION_PENALTY = 5.0, 4.0
# The family-wise level of each test on the whitened residuals.
_SIGNIFICANCE_LEVEL = 5e-4
_SEGMENT_COUNT = 8
# The factor on critical values that allows for the excess kurtosis of non-Gaussian residuals.
_NON_GAUSSIAN_TOLERANCE = 1.3


class ErrorModel(NamedTuple):
    """The low-frequency spectral density of the errors divided by their variance, and the
    reduction in Whittle deviance from white noise."""

    variance_inflation: float
    deviance_reduction: float


class _Periodogram(NamedTuple):
    """Sums of squares in frequency bands, with their degrees of freedom. The last entry is the
    within-bin sum of squares. `edges` are the bands' limits as frequency indices."""

    edges: Ints
    sums: Floats
    df: Floats


def count_spectral_bins(distinct_count: int, multiple_of: int = 1) -> int:
    """Return the number of bins to use for a variable with `distinct_count` distinct values."""
    min_count = distinct_count if distinct_count <= _MAX_BINS else _MAX_BINS // 2
    return multiple_of * math.ceil(min_count / multiple_of)


def fit_error_model(
    bin_sums: Floats, distinct_count: int, edf: float, basis_size: float, is_gaussian: bool
) -> ErrorModel | None:
    """Return the AR(1) model of the errors, or None unless it explains the residuals.

    `bin_sums` has the columns of `basis_check.compute_bin_sums`. The frequencies up to `edf`,
    which the fit has removed, are not used.
    """
    scores, weights, squares, counts = bin_sums[bin_sums[:, 1] > 0].T
    bin_count, row_count, first = len(scores), float(counts.sum()), math.ceil(edf) + 1
    if bin_count - first < _MIN_ORDINATES:
        return None
    series = scores / np.sqrt(weights)
    transform = fft.dct(series, norm="ortho")
    transform[:first] = 0.0
    power = transform * transform
    edges = _get_band_edges(first, bin_count)
    within = max(float(squares.sum() - series.dot(series)), 0.0)
    periodogram = _Periodogram(
        edges,
        np.append(np.add.reduceat(power, edges[:-1]), within),
        np.append(np.diff(edges), row_count - bin_count),
    )
    steps = {max(min(distinct_count, row_count) / bin_count, 1.0)}
    if bin_count >= _MIN_BINS_FOR_SERIAL_TIES:
        steps.add(row_count / bin_count)
    nuggets = _GAUSSIAN_NUGGETS if is_gaussian else _NON_GAUSSIAN_NUGGETS
    deviance, band_density = min(
        (_fit_autoregression(periodogram, step, nuggets, basis_size) for step in sorted(steps)),
        key=lambda candidate: candidate[0],
    )
    if _fit_band_limited_signal(periodogram) < deviance + _AUTOREGRESSION_PENALTY:
        return None
    density = np.interp(np.arange(bin_count), (edges[:-1] + edges[1:] - 1) / 2, band_density)
    whitened = transform / np.sqrt(density)
    if not is_gaussian:
        whitened /= math.sqrt(_NON_GAUSSIAN_TOLERANCE)
    if (
        _has_peak(whitened[first:] ** 2)
        or _has_varying_spectrum(whitened, first, is_gaussian)
        or _has_local_feature(whitened, density, first)
    ):
        return None
    total_df = periodogram.df.sum()
    white_deviance = total_df * math.log(periodogram.sums.sum() / total_df)
    inflation = max(band_density[0] * row_count / squares.sum(), 1.0)
    return ErrorModel(inflation, white_deviance - deviance)


@functools.lru_cache(maxsize=32)
def _get_band_edges(first: int, bin_count: int) -> Ints:
    """Return band limits from `first` to `bin_count`, eight to an octave."""
    count = math.ceil(8 * math.log2(bin_count / first)) + 1
    return np.unique(np.geomspace(first, bin_count, count).round().astype(np.intp))


def _fit_autoregression(
    periodogram: _Periodogram, steps: float, nuggets: tuple[float, ...], basis_size: float
) -> tuple[float, Floats]:
    """Return the least Whittle deviance over a grid of AR(1) models, and that model's spectral
    density in each band. Each bin is the mean of `steps` consecutive values of the process."""
    edges, sums, df = periodogram
    bin_count = edges[-1]
    # `decay` is -log(rho) for one step, and `rho ** steps` is the correlation one bin apart.
    decay = np.geomspace(3.0, 2.0 / (bin_count * steps), 48)[:, None]
    rho, bin_rho = np.exp(-decay), np.exp(-decay * steps)
    ratio = np.expm1(-decay * steps) / np.expm1(-decay)
    lag_1 = rho * ratio * ratio / steps
    lag_0 = (1 + rho - 2 * rho * ratio / steps) / (1 - rho)
    cosine = np.cos(np.pi * (edges[:-1] + edges[1:] - 1) / (2 * bin_count))
    density = lag_0 + 2 * lag_1 * (cosine - bin_rho) / (1 - 2 * bin_rho * cosine + bin_rho**2)
    # Rows that share a step are independent series, each with unit variance.
    rows_per_bin = 1 + df[-1] / bin_count
    within = (rows_per_bin - lag_0) / (rows_per_bin - 1) if df[-1] else np.ones_like(rho)
    shapes = np.maximum(np.hstack([density, within]), 1e-12)
    # With a nugget, a correlation length near the knot spacing cannot be told from a signal.
    is_short_range = decay[:, 0] * steps * bin_count / np.pi >= 1.5 * basis_size
    shapes = np.vstack([shapes, *(n + (1 - n) * shapes[is_short_range] for n in nuggets[1:])])
    scales = np.maximum((1 / shapes).dot(sums) / df.sum(), 1e-300)
    deviances = df.sum() * np.log(scales) + np.log(shapes).dot(df)
    best = deviances.argmin()
    return float(deviances[best]), scales[best] * shapes[best, :-1]


def _fit_band_limited_signal(periodogram: _Periodogram) -> float:
    """Return the least penalised Whittle deviance of white noise above a cutoff frequency, with a
    free spectral density in each half octave below it."""
    edges, sums, df = periodogram
    starts = np.arange(0, len(edges) - 1, 4)
    band_sums, band_df = np.add.reduceat(sums, starts), np.add.reduceat(df, starts)
    tail_sums, tail_df = band_sums[::-1].cumsum()[::-1], band_df[::-1].cumsum()[::-1]
    noise = np.maximum(tail_sums / tail_df, 1e-300)
    bands = band_df * np.log(np.maximum(band_sums / band_df, 1e-300)) + _BAND_PENALTY
    deviances = tail_df * np.log(noise) + bands.cumsum() - bands
    return float(deviances[tail_df >= df.sum() / 2].min())


def _has_peak(whitened_power: Floats) -> bool:
    """Test the sums of two adjacent ordinates, which are chi-square with 2 df under the null."""
    pairs = (whitened_power[1:] + whitened_power[:-1])[:_MAX_SIGNAL_FREQUENCY]
    return bool(pairs.max() > 2 * math.log(len(pairs) / _SIGNIFICANCE_LEVEL))


def _has_varying_spectrum(whitened: Floats, first: int, is_gaussian: bool) -> bool:
    """Test for an interaction in the table of power by segment and octave (Priestley and Subba Rao
    1969). A variance that changes along the variable is a main effect, so it does not count."""
    # The nugget of a non-Gaussian response varies with its mean, and dominates high frequencies.
    bandwidth = len(whitened) if is_gaussian else min(len(whitened), _MAX_SIGNAL_FREQUENCY)
    length, lowest = bandwidth // _SEGMENT_COUNT, math.ceil(first / _SEGMENT_COUNT)
    starts = lowest * 2 ** np.arange(max(length // lowest, 1).bit_length() - 1)
    if len(starts) < 2:
        return False
    segments = fft.idct(whitened[: length * _SEGMENT_COUNT]).reshape(_SEGMENT_COUNT, length)
    df = np.diff(starts, append=length)
    power = np.maximum(np.add.reduceat(fft.dct(segments) ** 2, starts, axis=1) / df, 1e-300)
    for _ in range(5):  # iterative proportional fitting of the main effects
        power /= power.mean(axis=0)
        power /= power.dot(df / df.sum())[:, None]
    # Bartlett's correction matches the deviance's null mean to its degrees of freedom.
    deviance = ((power - 1 - np.log(power)) * df / (1 + 1 / (3 * df))).sum()
    interaction_df = (_SEGMENT_COUNT - 1) * (len(starts) - 1)
    return bool(deviance > special.chdtri(interaction_df, _SIGNIFICANCE_LEVEL))


def _has_local_feature(whitened: Floats, density: Floats, first: int) -> bool:
    """Apply score tests for a Gaussian bump and for its derivative, at every position and at
    dyadic widths."""
    bin_count, transform = len(whitened), whitened * np.sqrt(density)
    cutoffs = [cutoff for cutoff in (20, 40, 80, 160) if first < cutoff <= bin_count / 2]
    if not cutoffs:
        return False
    frequencies = np.arange(bin_count)
    gaussian_windows = np.exp(-((frequencies / np.array(cutoffs)[:, None]) ** 2)) * (
        frequencies >= first
    )
    steps = gaussian_windows / np.maximum(frequencies, 1)
    bump_scores = fft.idct(gaussian_windows * transform / density, norm="ortho")
    step_scores = fft.idst(np.roll(steps * transform / density, -1, axis=1), norm="ortho")
    variances = (np.vstack([gaussian_windows, steps]) ** 2).dot(1 / density) / bin_count
    z_squared = np.vstack([bump_scores, step_scores]) ** 2 / variances[:, None]
    # The local variance is a median, so that it allows for heteroscedasticity but not a feature.
    length = bin_count // 4
    segments = fft.idct(whitened, norm="ortho")[: 4 * length].reshape(4, length)
    local_variance = np.maximum(np.median(segments**2, axis=1) / special.chdtri(1, 0.5), 1.0)
    z_squared /= np.interp(frequencies, (np.arange(4) + 0.5) * length, local_variance)
    # The variance of a cosine or sine series doubles at the boundaries.
    for row, cutoff in zip(z_squared, 2 * cutoffs, strict=True):
        margin = math.ceil(bin_count / (2 * cutoff))
        row[:margin] /= 2
        row[-margin:] /= 2
    return bool(z_squared.max() > special.chdtri(1, _SIGNIFICANCE_LEVEL / (4 * sum(cutoffs))))
