"""Multistart search for other local minima of the REML criterion, common with skewed predictors.

With the other smoothing parameters fixed, one small eigendecomposition gives the exact profile of
the criterion in one of them. Newton's method restarts from any other local minimum of a profile.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np
lazy from scipy.linalg import lapack

from hatmatrix.core.types import Floats
from hatmatrix.solvers.additive.penalized import Solution

_RHO_OFFSETS = np.arange(-27.0, 27.1, 1.5)
_ZERO_INDEX, _FACTORS = len(_RHO_OFFSETS) // 2, np.exp(_RHO_OFFSETS)[:, None]
# A profile minimum this much higher can become lower after all parameters are re-optimised.
_MAX_START_EXCESS = 2.0
# The minimum rise in the criterion that separates two local minima.
_MIN_BARRIER = 1e-3
# The first minimum, which is usually mgcv's, is replaced only at a Bayes factor of 20.
_MIN_IMPROVEMENT = 6.0
# A penalty on more coefficients is not profiled, because that would cost more than the fit.
_MAX_PROFILED_SIZE = 64


def find_lower_minimum(solution: Solution) -> Solution | None:
    """Return a local minimum that is significantly lower than `solution`, if one is found."""
    problem = solution.problem
    if problem.method != "reml" or not len(solution.rho) or solution.deviance <= problem.rounding:
        return None
    for start in _generate_starts(solution):
        with suppress(np.linalg.LinAlgError):
            candidate = problem.solve(start)[0]
            if is_significantly_lower(candidate, solution):
                return candidate
    return None


def is_significantly_lower(candidate: Solution, other: Solution) -> bool:
    """Compare by a Bayes factor. Both use one row count, since the gamma scale affects it."""
    candidate = Solution(replace(candidate.problem, count=other.problem.count), candidate.rho)
    return candidate.criterion.value < other.criterion.value - _MIN_IMPROVEMENT


def _generate_starts(solution: Solution) -> Iterator[Floats]:
    profile_values = compute_profiles(solution)
    barriers = np.empty_like(profile_values)
    for side in (slice(_ZERO_INDEX, None), slice(_ZERO_INDEX, None, -1)):
        np.maximum.accumulate(profile_values[:, side], axis=1, out=barriers[:, side])
    is_other_basin = profile_values < np.minimum(barriers - _MIN_BARRIER, _MAX_START_EXCESS)
    for j in np.flatnonzero(is_other_basin.any(axis=1) & solution.problem.penalties.free):
        start = solution.rho.copy()
        start[j] += _RHO_OFFSETS[np.where(is_other_basin[j], profile_values[j], np.inf).argmin()]
        yield start


def compute_profiles(solution: Solution) -> Floats:
    """Return the criterion's change for each rho (rows) and each of `_RHO_OFFSETS` (columns)."""
    problem, count = solution.problem, len(solution.rho)
    column_sets = [part.nonzero()[0] for part in solution.parts]
    width = max(
        (len(columns) for columns in column_sets if len(columns) <= _MAX_PROFILED_SIZE), default=0
    )
    # For each eigenvector: the penalty's proportion of the posterior and of the prior precision,
    # and the coefficient scaled by the square root of the penalty.
    posterior, prior, coef = np.zeros((3, count, 1, width))
    roots = np.sqrt(solution.parts)
    for j, columns in enumerate(column_sets):
        if 0 < (size := len(columns)) <= _MAX_PROFILED_SIZE:
            root = roots[j].take(columns)
            block = solution.inverse.take(columns, 0).take(columns, 1) * root * root[:, None]
            posterior[j, 0, :size], axes, _ = lapack.dsyev(block)
            prior[j, 0, :size] = root * root / solution.prior.take(columns)
            coef[j, 0, :size] = (root * solution.coef.take(columns)).dot(axes)
    precision_ratio = np.maximum(1 - posterior, 0.0) + _FACTORS * np.abs(posterior)
    complexity = np.log(precision_ratio / (np.maximum(1 - prior, 0.0) + _FACTORS * prior)).sum(
        axis=2
    )
    deviance_change = (coef * coef / precision_ratio).sum(axis=2) * (_FACTORS.T - 1)
    if not problem.known_scale:
        deviance_change = problem.residual_df * np.log(
            np.maximum(1 + deviance_change / solution.penalized_deviance, 1e-9)
        )
    return complexity + deviance_change / problem.gamma
