"""The evaluator for loess in several predictors.

The points of a leaf share one polynomial basis, so one matrix product of monomials and kernel
weights gives all their normal equations. Points are columns, except in `evaluate_at`.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from hatmatrix.core.types import Floats, Ints
from hatmatrix.runtime.jit import kernel
from hatmatrix.runtime.threads import raise_if_cancelled
from hatmatrix.solvers.curves.local import EDGE_TOLERANCE, Smoother
from hatmatrix.solvers.curves.local_table import Cell, build_tree
from hatmatrix.solvers.curves.monomials import evaluate_monomials, index_products
from hatmatrix.solvers.curves.neighborhoods import (
    CHUNK_PAIR_COUNT,
    Leaf,
    Neighborhoods,
    apply_tricube,
    compute_squared_distances,
)

# Interpolation saves time from this many neighbors in two predictors, times 3 for each further one.
_MIN_NEIGHBORS = 6000
_RELATIVE_TOLERANCE = 4e-3  # of an interpolated variance or leverage
_MAX_VARIANCE_INFLATION = 1e7  # above this, a point is fitted by SVD
# Relative squared norms that are rounding error: from the moments, and at the evaluation point.
_ALIAS_TOLERANCE, _ZERO_TOLERANCE = 1e-13, 1e-20


@kernel(fastmath={"contract"})
def _solve_normal_equations(grams: Floats, targets: Floats) -> Floats:
    """Solve `grams[p] @ solution = targets[p]` by Gram-Schmidt; NaN if it is ill-conditioned."""
    solutions, basis = np.zeros(targets.shape), np.empty((targets.shape[1], targets.shape[1]))
    for p in range(len(targets)):
        gram, leverage = grams[p], 0.0
        for j in range(len(basis)):
            for a in range(j + 1):
                basis[j, a] = a == j
            norm, value, magnitude = gram[j, j], 0.0, 0.0
            for lower in range(j):
                projection = 0.0
                for a in range(lower + 1):
                    projection += basis[lower, a] * gram[j, a]
                norm -= projection * projection
                for a in range(lower + 1):
                    basis[j, a] -= projection * basis[lower, a]
            for a in range(j + 1):
                value += basis[j, a] * targets[p, a]
                magnitude += basis[j, a] * basis[j, a] * gram[a, a]
            scale = np.nan
            if norm * _MAX_VARIANCE_INFLATION > magnitude:
                scale = 1 / np.sqrt(norm)
            elif norm <= _ALIAS_TOLERANCE * magnitude:
                # Drop an aliased term that is 0 at the point, such as a binary predictor's square.
                scale = 0.0 if value * value <= _ZERO_TOLERANCE * magnitude * leverage else np.nan
            leverage += (value * scale) ** 2
            for a in range(j + 1):
                basis[j, a] *= scale
                solutions[p, a] += basis[j, a] * value * scale
    return solutions


@dataclass(frozen=True)
class LocalSurface(Smoother):
    neighborhoods: Neighborhoods

    def evaluate_at(self, points: Floats, derivative: int = 0, variance: bool = True) -> Floats:
        if np.array_equal(points, self.data.x):
            return self.evaluate_at_rows(variance=variance)
        return self._evaluate_points(*self.neighborhoods.add_radii(points.T), self._tree, variance)

    def evaluate_at_rows(
        self, tolerance_factor: float | None = None, variance: bool = True
    ) -> Floats:
        if tolerance_factor is None and (variance or "_training_values" in vars(self)):
            return self._training_values.copy()
        tree = self._tree if tolerance_factor is None else self._build_tree(tolerance_factor)
        return self._evaluate_points(*self.neighborhoods.training_points, tree, variance)

    @cached_property
    def _training_values(self) -> Floats:
        return self._evaluate_points(*self.neighborhoods.training_points, self._tree, True)

    @cached_property
    def _tree(self) -> Cell | None:
        return self._build_tree(1.0)

    def _build_tree(self, tolerance_factor: float) -> Cell | None:
        neighborhoods = self.neighborhoods
        if neighborhoods.neighbor_count < _MIN_NEIGHBORS * 3 ** (len(neighborhoods.x) - 2):
            return None
        tolerances = np.array([3 * self.data.tolerance or 1.0, *[_RELATIVE_TOLERANCE] * 2])
        points = neighborhoods.training_points[0]
        return build_tree(points, self._fit_points, tolerance_factor * tolerances[:, None])

    def _evaluate_points(
        self, points: Floats, inverse: Ints, tree: Cell | None, variance: bool
    ) -> Floats:
        output = tree.evaluate_at(points) if tree else np.full((3, points.shape[1]), np.nan)
        is_missing = np.isnan(output[0])
        output[:, is_missing] = self._fit_points(points.compress(is_missing, axis=1), variance)
        return output.take(inverse, axis=1)

    def compute_smoother_matrix(self) -> Floats:
        x, (points, inverse) = self.neighborhoods.x, self.neighborhoods.training_points
        matrix = np.zeros((points.shape[1], len(inverse)))
        for leaf in self.neighborhoods.build_leaves(points):
            _, solutions, center = self._solve_leaf(leaf, variance=False)
            offsets = self.neighborhoods.shear @ (x - center)
            rows = solutions @ evaluate_monomials(offsets, self.degree, self.data.weights)
            rows *= apply_tricube(compute_squared_distances(leaf.points, x), leaf.radii)
            for j in np.flatnonzero(np.isnan(solutions[:, 0])):
                neighbors, row, _ = self._fit_local_svd(leaf.points[:, j], leaf.radii[j])
                rows[j], rows[j, neighbors] = 0.0, row
            matrix[leaf.indices] = rows
        return matrix[inverse]

    def _fit_points(self, points: Floats, variance: bool = True) -> Floats:
        data, output = self.data, np.empty((3, points.shape[1]))

        def fit_leaf(leaf: Leaf) -> None:
            values = self._solve_leaf(leaf, variance)[0]
            for j in np.flatnonzero(np.isnan(values[0])):
                raise_if_cancelled()
                neighbors, row, leverage = self._fit_local_svd(leaf.points[:, j], leaf.radii[j])
                row_variance = (row / data.weights[neighbors]) ** 2 @ data.noise_weights[neighbors]
                values[:, j] = row @ data.y[neighbors], row_variance, leverage
            output[:, leaf.indices] = values

        list(self.neighborhoods.map_tasks(fit_leaf, self.neighborhoods.build_leaves(points)))
        return output

    @np.errstate(all="ignore")  # an overflow gives NaN, which selects the SVD fallback
    def _solve_leaf(self, leaf: Leaf, variance: bool) -> tuple[Floats, Floats, Floats]:
        """Return `evaluate_at`'s three rows, the equivalent kernels' coefficients, and the center
        of their basis, which is the point with the smallest radius."""
        data, x, shear = self.data, self.neighborhoods.x, self.neighborhoods.shear
        center = leaf.points[:, leaf.radii.argmin(), None].copy()
        max_distance = (np.linalg.norm(leaf.points - center, axis=0) + leaf.radii).max()
        candidates = np.flatnonzero(compute_squared_distances(center, x) <= max_distance**2)
        product_indices = index_products(len(x), self.degree)
        moments, noise_moments = np.zeros((2, len(leaf.radii), product_indices.max() + 1))
        responses = np.zeros((len(leaf.radii), len(product_indices)))
        step = CHUNK_PAIR_COUNT // max(len(leaf.radii), 32)
        for start in range(0, len(candidates), step):
            raise_if_cancelled()
            chunk = x.take(rows := candidates[start : start + step], axis=1)
            weights = apply_tricube(compute_squared_distances(leaf.points, chunk), leaf.radii)
            terms = evaluate_monomials(
                shear @ (chunk - center), 2 * self.degree, data.weights[rows]
            )
            sums = weights @ np.vstack([terms, terms[: len(product_indices)] * data.y[rows]]).T
            moments += sums[:, : len(terms)]
            responses += sums[:, len(terms) :]
            if variance:
                terms *= 1.0 if data.robustness is None else data.robustness[rows]
                noise_moments += np.square(weights, out=weights) @ terms.T
        targets = evaluate_monomials(shear @ (leaf.points - center), self.degree).T.copy()
        solutions = _solve_normal_equations(moments.take(product_indices, axis=1), targets)
        noise = np.einsum("pab,pb->pa", noise_moments.take(product_indices, axis=1), solutions)
        return np.einsum("kpa,pa->kp", [responses, noise, targets], solutions), solutions, center

    def _fit_local_svd(self, point: Floats, radius: float) -> tuple[Ints, Floats, float]:
        """Return the neighbors of `point`, its smoother weights on them, and its unit leverage.

        The pseudo-inverse is of the centered basis, so that it does not shrink the local mean.
        """
        offsets = self.neighborhoods.x - point[:, None]
        distances = np.sqrt(np.einsum("ai,ai->i", offsets, offsets))
        if len(neighbors := np.flatnonzero(distances < radius * (1 - EDGE_TOLERANCE))):
            weights = (1 - (distances[neighbors] / radius) ** 3) ** 3 * self.data.weights[neighbors]
        else:  # all neighbors are on the boundary, and get equal kernel weights
            neighbors = np.flatnonzero(distances <= radius * (1 + EDGE_TOLERANCE))
            weights = self.data.weights[neighbors]
        total, sqrt_weights = weights.sum(), np.sqrt(weights)
        basis = evaluate_monomials(offsets.take(neighbors, axis=1), self.degree)[1:]
        norms = np.sqrt(basis**2 @ weights)
        basis /= np.where(norms > 0, norms, 1.0)[:, None]
        means = basis @ weights / total
        u, s, vt = np.linalg.svd((basis - means[:, None]) * sqrt_weights, full_matrices=False)
        rotated = -means @ u[:, s > 1e-10] / s[s > 1e-10]
        row = weights / total + rotated @ vt[s > 1e-10] * sqrt_weights
        return neighbors, row, 1 / total + rotated @ rotated
