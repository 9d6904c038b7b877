"""Starting values for the S-estimator: the fast-S search of Salibian-Barrera and Yohai (2006).

Candidates are the rows of a matrix, so that each step treats all of them in a few matrix products.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy import linalg

from hatmatrix.core.design_block import DesignBlock
from hatmatrix.core.types import Floats, Ints
from hatmatrix.solvers.robust.psi import (
    S_BISQUARE,
    compute_m_scale,
    compute_mad_scale,
    compute_median,
)

_GROUP_COUNT, _FINALIST_COUNT = 5, 10
_MIN_GROUP_ROWS, _GROUP_ROWS_PER_COLUMN = 400, 8
# With many columns hardly any subset is free of outliers, so fewer are tried.
_MAX_SUBSET_OPERATIONS = 3e7
_L1_STEPS, _CAUCHY_STEPS, _FINALIST_STEPS = 8, 6, 12
_MIN_PIVOT = 1e-7


@dataclass(frozen=True)
class _Problem:
    """Rows in a basis in which the columns are orthonormal, apart from extreme rows."""

    x: Floats
    y: Floats
    min_scale: float

    @cached_property
    def row_products(self) -> Floats:
        return (self.x[:, :, None] * self.x[:, None, :]).reshape(len(self.x), -1)

    def compute_residuals(self, candidates: Floats) -> Floats:
        residuals = candidates @ self.x.T
        return np.subtract(self.y, residuals, out=residuals)

    def solve_weighted(self, weights: Floats, residuals: Floats) -> Floats:
        """Return each candidate's step. A direction that has no weight gets none."""
        x, rank = self.x, self.x.shape[1]
        if len(weights) > 2 * rank:
            grams = weights @ self.row_products
        else:
            grams = np.array([((x.T * row) @ x).ravel() for row in weights])
        grams[:, :: rank + 1] += 1e-11 * grams[:, :: rank + 1] + 1e-13
        gradients = (weights * residuals) @ x
        return np.linalg.solve(grams.reshape(-1, rank, rank), gradients[..., None])[..., 0]

    def refine_candidates(self, candidates: Floats, steps: int) -> tuple[Floats, Floats]:
        """Return the candidates after `steps` reweighted steps and their scales, best first."""
        df, residuals = len(self.x) - self.x.shape[1], self.compute_residuals(candidates)
        scales = compute_mad_scale(residuals, self.min_scale)
        for _ in range(steps):
            scales = compute_m_scale(residuals, df, self.min_scale, scales, 1)
            weights = S_BISQUARE.compute_weights(residuals / scales[:, None])
            candidates = candidates + self.solve_weighted(weights, residuals)
            residuals = self.compute_residuals(candidates)
        scales = compute_m_scale(residuals, df, self.min_scale, scales, 3)
        order = scales.argsort(kind="stable")
        return candidates[order], scales[order]

    def fit_subsets(self, count: int, random: np.random.Generator) -> Floats:
        """Return exact fits to random subsets of rows.

        Each row is drawn from those that are independent of the earlier ones, so that every subset
        is nonsingular even with rare factor levels (Koller and Stahel, 2017).
        """
        rank, norms = self.x.shape[1], np.sqrt(np.vecdot(self.x, self.x)) + 1e-300
        unit_rows = self.x / norms[:, None]
        candidates, null_space = np.zeros((count, rank)), np.tile(np.eye(rank), (count, 1, 1))
        for _ in range(rank):
            direction, null_space = null_space[:, 0], null_space[:, 1:]
            direction /= np.sqrt(np.vecdot(direction, direction))[:, None]
            rows = random.integers(len(self.x), size=count)
            pivots = np.vecdot(unit_rows[rows], direction)
            if len(retried := np.flatnonzero(np.abs(pivots) <= _MIN_PIVOT)):
                is_independent = np.abs(direction[retried] @ unit_rows.T) > _MIN_PIVOT
                priorities = random.random(is_independent.shape, np.float32)
                rows[retried] = (priorities * is_independent).argmax(axis=1)
                pivots = np.vecdot(unit_rows[rows], direction)
                pivots[np.abs(pivots) <= _MIN_PIVOT] = np.inf
            x = self.x[rows]
            direction /= (pivots * norms[rows])[:, None]
            candidates += direction * (self.y[rows] - np.vecdot(x, candidates))[:, None]
            null_space -= (null_space @ x[:, :, None]) * direction[:, None, :]
        return candidates

    def fit_convex_starts(self, row_weights: Floats) -> Floats:
        """Return an approximate L1 fit for each row of `row_weights`, which does not depend on a
        clean subset. Steps under the Cauchy loss then move it off any tie between two rows."""
        candidates = np.zeros((len(row_weights), self.x.shape[1]))
        for step in range(_L1_STEPS + _CAUCHY_STEPS):
            residuals = self.compute_residuals(candidates)
            squares = (residuals / compute_mad_scale(residuals, self.min_scale)[:, None]) ** 2
            weights = (squares + 0.01) ** -0.5 if step < _L1_STEPS else 1 / (squares + 1)
            candidates += self.solve_weighted(row_weights * weights, residuals)
        return candidates


def sample_rows(leverage: Floats, count: int, random: np.random.Generator) -> Ints:
    """Return about `count` random rows, and about ten more of each rare factor level."""
    return np.flatnonzero(random.random(len(leverage)) < count / len(leverage) + 10 * leverage)


def search_s_candidates(
    rows: DesignBlock, columns: Ints, leverage: Floats, min_scale: float, seed: int, count: int
) -> Floats:
    """Return one or two sets of coefficients, near the least local minima of the M-scale.

    `columns` are linearly independent, and the others get the coefficient 0. `count` is the
    number of random subsets.
    """
    random, rank = np.random.default_rng(seed), len(columns)
    group_size = max(_MIN_GROUP_ROWS, _GROUP_ROWS_PER_COLUMN * rank)
    sampled = sample_rows(leverage, _GROUP_COUNT * group_size, random)
    matrix = rows.take(sampled).to_dense()
    x, y = matrix[:, columns], matrix[:, -1].copy()
    sizes = np.array([compute_typical_size(column) for column in x.T])
    distances = np.linalg.norm(x / sizes, axis=1)
    median_distance = compute_typical_size(distances)
    shrinkage = 1 / np.maximum(distances / median_distance, 1.0)
    # The appended rows keep the factor invertible if the sample misses a level.
    stacked = np.vstack([x * shrinkage[:, None], np.diag(1e-13 * sizes)])
    basis = linalg.solve_triangular(np.linalg.qr(stacked, mode="r"), np.eye(rank))
    problem = _Problem((basis.T @ x.T).T, y, min_scale)

    groups = [problem]
    if len(y) > 1.5 * group_size:
        subsets = (sample_rows(leverage[sampled], group_size, random) for _ in range(_GROUP_COUNT))
        groups = [replace(problem, x=problem.x[subset], y=y[subset]) for subset in subsets]
    count = int(min(count, _MAX_SUBSET_OPERATIONS / rank**3)) // len(groups)
    best = [
        group.refine_candidates(group.fit_subsets(count, random), 1 + (len(groups) == 1))[0]
        for group in groups * bool(count)
    ]
    central = np.where(distances <= median_distance, 1.0, 1e-3 * shrinkage**2)
    row_weights = np.array([shrinkage, central]) * random.uniform(0.9, 1.1, len(y))
    finalists = [candidates[: _FINALIST_COUNT // len(groups)] for candidates in best]
    candidates, scales = problem.refine_candidates(
        np.vstack([problem.fit_convex_starts(row_weights), *finalists]), _FINALIST_STEPS
    )
    # A second candidate is kept if it is distinct and could be the best on all the rows.
    differences = np.abs((candidates - candidates[0]) @ problem.x.T).mean(axis=1)
    is_subsample = len(sampled) < len(rows)
    is_rival = (differences > scales[0] * (0.5 if is_subsample else 0.02)) & (
        scales < 1.1 * scales[0]
    )
    kept = candidates[[0, *np.flatnonzero(is_rival)[:1]]]
    coefficients = np.zeros((len(kept), rows.width - 1))
    coefficients[:, columns] = kept @ basis.T
    return coefficients


def compute_typical_size(values: Floats) -> float:
    """Return the median of the non-zero absolute values, or 1 if there are none."""
    sizes = np.abs(values[values != 0])
    return float(compute_median(sizes)) if len(sizes) else 1.0
