"""Cross-validation of many bases in one predictor, from one pass over the rows.

Between neighbouring knots of all the candidates together, every candidate is a cubic. So sums of
powers for each fold and each such piece give every candidate's cross-products in every fold.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from hatmatrix.core.folds import FoldSplits
from hatmatrix.core.types import Floats, Ints
from hatmatrix.errors import HatmatrixError
from hatmatrix.runtime.threads import use_single_blas_thread
from hatmatrix.solvers.cross_validation import CrossValidation, summarize_folds

# Multiplying by (u + v)^3 = 1 turns a product of the third degree into some of the sixth.
_BINOMIAL = np.array([1.0, 3, 3, 1])
_SIXTH_TO_THIRD = np.array([np.convolve(_BINOMIAL, unit) for unit in np.eye(4)]).T


@dataclass(frozen=True, eq=False)
class SizeSearch:
    sizes: Ints
    scores: CrossValidation

    @property
    def best(self) -> int:
        return int(self.sizes[self.scores.best])


def search_sizes(
    compute_grams: Callable[[Ints], tuple[Iterable[Floats], Floats]],
    stages: Sequence[range],
    max_size: int,
    splits: FoldSplits,
) -> SizeSearch:
    """Try each stage of sizes in turn, for as long as the best is near the largest so far.

    `compute_grams` gives each size's cross-products by group, and the group weights. Remote rows
    are never test rows: they are the last group of a partition, or the second half of the groups.
    """
    sizes: list[int] = []
    errors: list[Floats] = []
    for stage in stages:
        if not (allowed := [size for size in stage if size <= max(max_size, stages[0][0])]):
            break
        grams, weights = compute_grams(np.array(allowed))
        weights = _sum_test_weights(weights, splits)
        if (fold_count := np.count_nonzero(weights)) < 2:
            raise HatmatrixError(
                f"Cross-validation needs rows in at least two folds, not {fold_count}."
            )
        sizes += allowed
        used = np.flatnonzero(weights)
        with use_single_blas_thread():
            errors += [compute_test_rss(each, splits)[used] / weights[used] for each in grams]
        search = SizeSearch(np.array(sizes), summarize_folds(np.transpose(errors), weights))
        if search.best < 0.8 * sizes[-1]:
            break
    return search


def _sum_test_weights(weights: Floats, splits: FoldSplits) -> Floats:
    return splits.sum_test_weights(weights[: -1 if splits.is_partition else len(weights) // 2])


@dataclass(frozen=True, eq=False)
class PieceSums:
    """By piece and fold: seven sums of w u^k v^(6-k), four of w y u^k v^(3-k), and one of w y^2.

    u runs from 0 to 1 in each piece, v is 1 - u, and `level` is taken from y. B-splines are
    positive combinations of such products, so a far outlier leaves nothing to cancel.
    """

    level: float
    sums: Floats

    @classmethod
    def from_rows(
        cls, x: Floats, y: Floats, weights: Floats | None, fold: Ints, folds: int, edges: Floats
    ) -> PieceSums:
        level = float(np.median(y[:: len(y) // 64 + 1])) if len(y) else 0.0
        y, pieces, piece = y - level, len(edges) - 1, edges[1:-1].searchsorted(x, "right")
        low, high, cell = edges[piece], edges[piece + 1], piece * folds + fold
        u, v = (x - low) / (high - low), (high - x) / (high - low)
        cubes, w = [v * v * v, u * v * v, u * u * v, u * u * u], 1.0 if weights is None else weights
        pairs = [(w * cubes[0], cubes), (w * cubes[3], cubes[1:]), (w * y, [*cubes, y])]
        sums = [np.bincount(cell, a * b, pieces * folds) for a, others in pairs for b in others]
        return cls(level, np.stack(sums, axis=-1, dtype=np.float64).reshape(pieces, folds, -1))

    @property
    def weights(self) -> Floats:
        return self.sums[..., :7] @ _SIXTH_TO_THIRD @ _BINOMIAL

    def merge(self, other: PieceSums) -> PieceSums:
        if not self.sums.any():
            return other
        sums, level_difference = self.sums + other.sums, other.level - self.level
        sums[..., 7:11] += level_difference * other.sums[..., :7] @ _SIXTH_TO_THIRD
        sums[..., 11] += level_difference * (
            2 * other.sums[..., 7:11] @ _BINOMIAL + level_difference * other.weights
        )
        return PieceSums(self.level, sums)

    def compute_grams(self, edges: Floats, knots: Floats) -> Floats:
        """Each fold's cross-products of [B y], for the cubic B-splines on these knots."""
        first, cubics = _compute_bernstein_coefficients(edges, knots)
        pieces, folds, size = *self.sums.shape[:2], len(knots) - 4
        # From a piece's sums to the products of its four B-splines with each other and with y.
        to_products = np.zeros((11, 5, 4, pieces))
        for power in range(4):
            to_products[power : power + 4, :4] += cubics[:, :, None] * cubics[power]
        to_products[7:, 4] = cubics
        products = self.sums[..., :11] @ to_products.reshape(11, 20, -1).transpose(2, 0, 1).copy()
        starts = first.searchsorted(np.arange(size - 3))
        blocks = np.add.reduceat(products, starts).reshape(-1, folds, 5, 4)
        grams = np.zeros((folds, size + 1, size + 1))
        for index, block in enumerate(blocks):
            grams[:, index : index + 4, index : index + 4] += block[:, :4]
            grams[:, -1, index : index + 4] += block[:, 4]
        grams[:, :, -1] = grams[:, -1]
        grams[:, -1, -1] = self.sums[..., 11].sum(axis=0)
        return grams


def _compute_bernstein_coefficients(edges: Floats, knots: Floats) -> tuple[Ints, Floats]:
    """Each piece's first B-spline, and the coefficients of u^k v^(3-k) by k, B-spline and piece.

    This is the Cox-de Boor recurrence, in which x is v times the left edge plus u times the right.
    """
    first = knots[4:-4].searchsorted(edges[:-1], "right")
    local_knots = knots[first + np.arange(1, 7)[:, None]]
    by_v, by_u, cubics = (
        local_knots - edges[:-1],
        local_knots - edges[1:],
        np.zeros((4, 4, len(first))),
    )
    cubics[0, 0] = 1.0
    for order in range(1, 4):
        left, right = slice(3 - order, 3), slice(3, 3 + order)
        ratios = cubics[:order, :order] / (local_knots[right] - local_knots[left])
        cubics[:order, :order] = ratios * by_v[right]
        cubics[1 : order + 1, :order] += ratios * by_u[right]
        cubics[:order, 1 : order + 1] -= ratios * by_v[left]
        cubics[1 : order + 1, 1 : order + 1] -= ratios * by_u[left]
    return first, cubics


def convert_to_natural_grams(grams: Floats, knots: Floats) -> Floats:
    """The same for natural splines, whose second and last but one coefficients lie on the line
    between their neighbours. This basis stays local, so a far outlier costs no accuracy."""
    size, steps = len(knots) - 4, (knots[4:-1] - knots[1:-4]).tolist()
    step_count = 2 if size > 4 else 3
    left, right = steps[0] / sum(steps[:step_count]), steps[-1] / sum(steps[-step_count:])
    basis_change = np.eye(size + 1)[:, [0, *range(2, size - 2), size - 1, size]]
    basis_change[1, :2], basis_change[-3, -3:-1] = (1 - left, left), (right, 1 - right)
    return basis_change.T @ grams @ basis_change


def compute_test_rss(grams: Floats, splits: FoldSplits) -> Floats:
    """Each fold's sum of squared test errors under the least-squares fit to its training rows."""
    if splits.masks is None:
        training = np.zeros_like(grams)
        np.cumsum(grams[:-1], axis=0, out=training[1:])
        training[:-1] += grams[:0:-1].cumsum(axis=0)[::-1]
    else:
        central, remote = np.split(grams, 2)
        training = np.tensordot(splits.masks[0], central + remote, 1)
        grams = np.tensordot(splits.masks[1], central, 1)
    squares = np.einsum("fii->fi", training)
    norms = np.sqrt(np.abs(squares) + (squares == 0))[:, :-1, None]
    scaled = training[:, :-1] / norms
    scaled[:, :, :-1] /= norms.mT
    # A ridge penalty just above rounding error handles a rank-deficient training set.
    np.einsum("fii->fi", scaled[:, :, :-1])[:] += 1e-14
    residual = np.full((*squares.shape, 1), -1.0)
    residual[:, :-1] = np.linalg.solve(scaled[:, :, :-1], scaled[:, :, -1:]) / norms
    # Cross-products cannot resolve smaller errors, so these tie and the first size is selected.
    return np.maximum((residual.mT @ grams @ residual).ravel(), 1e-13 * grams[:, -1, -1])
