"""Global minimization over one positive parameter: a grid scan, then local refinement."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
lazy from scipy.optimize import minimize_scalar

from hatmatrix.core.note import Note
from hatmatrix.core.types import Floats, Ints

# A polynomial through 16 Chebyshev points, as a matrix from its values there to those on a grid.
_NODES, _GRID = np.pi * (np.arange(16) + 0.5) / 16, np.linspace(0, np.pi, 1025)
_TO_GRID = np.cos(np.outer(_GRID, range(1, 16))) @ np.cos(np.outer(range(1, 16), _NODES))


@dataclass(frozen=True)
class Search:
    """The values that were tried, smoothest first, with their scores and degrees of freedom."""

    criterion: str
    values: Floats
    scores: Floats
    df: Floats
    best: float
    note: Note | None = None


def find_local_minima(scores: Floats) -> Ints:
    """Return the indices of the local minima, endpoints included, in ascending order of score."""
    padded = np.concatenate([[np.inf], scores, [np.inf]])
    minima = ((scores < padded[:-2]) & (scores <= padded[2:])).nonzero()[0]
    return minima[scores[minima].argsort(kind="stable")]


def refine_minima(
    score: Callable[[float], float], values: Floats, starts: Ints, tolerance: float
) -> float:
    """Return the minimizer within one grid step of any of `starts`, to a relative `tolerance`."""
    minima = []
    for start in starts:
        center = float(values[start])
        minima.append((score(center), center))
        if 0 < start < len(values) - 1:
            result = minimize_scalar(
                lambda step, center=center: score(center * np.exp(step)),
                bounds=np.log(values[[start + 1, start - 1]] / center),
                method="bounded",
                options={"xatol": tolerance},
            )
            minima.append((result.fun, center * float(np.exp(result.x))))
    return min(minima, key=lambda pair: pair[0])[1]


def minimize_analytic(compute_scores: Callable[[Floats], Floats], low: float, high: float) -> float:
    """Return the minimizer from `low` to `high`, by Chebyshev interpolation of 16 scores.

    A score that is rational in the value, with negative poles, is very nearly a polynomial in the
    value's logarithm over a range of up to sixteenfold.
    """
    center, ratio = math.sqrt(low * high), math.sqrt(high / low)
    scores = compute_scores(center * ratio ** np.cos(_NODES))
    curve = _TO_GRID @ (scores - scores[0])
    index = min(max(int(curve.argmin()), 1), len(curve) - 2)
    before, minimum, after = curve[index - 1 : index + 2].tolist()
    step = (
        (before - after) / (2 * curvature)
        if (curvature := before - 2 * minimum + after) > 0
        else 0.0
    )
    return center * ratio ** math.cos(_GRID[1] * (index + min(max(step, -1), 1)))


def select_candidate_minima(scores: Floats, starts: Ints) -> Ints:
    """Return up to three of `starts` whose minimum between grid points could be the global one."""
    padded = np.concatenate([scores[:1], scores, scores[-1:]])
    rise = np.maximum(padded[starts], padded[starts + 2]) - scores[starts]
    return starts[scores[starts] - rise / 2 <= scores[starts[0]]][:3]
