"""The lower-tail p-value of the Durbin-Watson statistic under independent errors."""

import math
import operator
from collections.abc import Iterator

import numpy as np
from scipy import special

from hatmatrix.core.design_block import BlockReducer
from hatmatrix.core.types import Floats
from hatmatrix.inference.influence import ResidualBlock
from hatmatrix.inference.windows import reduce_windows

_MIN_ROWS_FOR_APPROXIMATION = 100


def compute_durbin_watson_p_value(statistic: float, blocks: BlockReducer, count: int) -> float:
    """Exact below 100 rows, and from there on normal with the exact mean and variance."""
    if count < _MIN_ROWS_FOR_APPROXIMATION:
        basis = np.vstack(
            blocks.reduce_blocks(lambda block: list(_iterate_basis(block)), operator.add)
        )
        residual_space = np.linalg.qr(basis, mode="complete")[0][:, basis.shape[1] :]
        differences = np.diff(residual_space, axis=0)
        return _compute_negative_probability(
            np.linalg.eigvalsh(differences.T @ differences) - statistic
        )
    # With A the matrix of squared differences and Q the basis: Q'AQ, and the trace of Q'AAQ.
    (gram, second_differences), head, tail = reduce_windows(
        blocks, _iterate_basis, 2, _summarize_differences, lambda a, b: (a[0] + b[0], a[1] + b[1])
    )
    first, last = head[1] - head[0], tail[1] - tail[0]
    gram, second_differences = (
        gram + np.outer(first, first),
        second_differences + first @ first + last @ last,
    )
    df = count - len(gram)
    mean = (2 * (count - 1) - np.trace(gram)) / df
    squares = 2 * (3 * count - 4) - 2 * second_differences + (gram * gram).sum()
    variance = 2 * (squares - df * mean**2) / (df * (df + 2))
    return float(special.ndtr((statistic - mean) / math.sqrt(variance))) if df > 1 else math.nan


def bound_durbin_watson_p_value(statistic: float, count: int, rank: int) -> float:
    """An upper bound on the p-value for any design matrix. It needs no pass over the rows."""
    df = count - rank
    min_mean = (2 * (count - 1) - 4 * rank) / df
    if count < _MIN_ROWS_FOR_APPROXIMATION or statistic >= min_mean:
        return 1.0
    return float(special.ndtr((statistic - min_mean) * df / math.sqrt(12 * count)))


def _iterate_basis(block: ResidualBlock) -> Iterator[Floats]:
    return (rows for _, rows in block.iterate_scores())


def _summarize_differences(basis: Floats) -> tuple[Floats, float]:
    differences = np.diff(basis, axis=0)
    second_differences = np.diff(differences, axis=0)
    return differences[1:].T @ differences[1:], float(
        np.vdot(second_differences, second_differences)
    )


def _compute_negative_probability(weights: Floats) -> float:
    """P(sum of weights times independent chi-squared(1) < 0).

    The inversion contour passes through the saddle point, which keeps small probabilities accurate.
    """
    if len(weights) < 2:
        return math.nan
    if weights.min() >= -1e-12 or weights.max() <= 1e-12:
        return float(weights.max() <= 1e-12)

    # The integrand is 1 / (s sqrt(prod(1 + 2 s w))), on the line s = saddle (1 + i height).
    candidates = special.expit(np.linspace(-12, 4, 65)) / (-2 * weights.min())
    log_peaks = -0.5 * np.log1p(2 * np.outer(candidates, weights)).sum(axis=1)
    best, step = (log_peaks - np.log(candidates)).argmin(), 0.1
    scaled_weights, imaginary_parts = (
        2 * candidates[best] * weights,
        np.exp(np.arange(-36, 44, step)),
    )
    tangents = np.outer(
        imaginary_parts, np.append(scaled_weights / (1 + scaled_weights), [1.0, 1.0])
    )
    modulus = np.exp(log_peaks[best] - np.log1p(tangents**2).sum(axis=1) / 4)
    probability = (
        step / np.pi * (modulus * np.cos(np.arctan(tangents).sum(axis=1) / 2)) @ imaginary_parts
    )
    return float(np.clip(probability, 0, 1))
