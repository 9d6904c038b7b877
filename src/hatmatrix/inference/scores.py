"""Blocks of scores, from which every robust covariance is estimated."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from hatmatrix.core.design_block import DesignBlock
from hatmatrix.core.types import EPSILON, Floats, Ints

#: A larger leverage equals 1 to within rounding error.
MAX_LEVERAGE = 1 - 1e-10
_MAX_DENSE_VALUES = 1 << 19


@dataclass(eq=False)
class ScoreBlock:
    """The score of row i is `rows[i] * sqrt(rows.weights[i]) * errors[i]`.

    The last column of `rows` (the response) is ignored. The bread, which is the inverse of any
    penalty plus X'WX, is `bread_factor @ bread_factor.T`. `clusters` comes from `encode_clusters`.
    """

    bread_factor: Floats
    rows: DesignBlock
    errors: Floats
    clusters: Ints

    def __len__(self) -> int:
        return len(self.rows)

    def apply_sqrt_weights(self, values: Floats) -> Floats:
        """Multiply each row of a vector or matrix by the square root of its weight."""
        weights = self.rows.weights
        return values if weights is None else (values.T * np.sqrt(weights)).T

    @cached_property
    def leverage(self) -> Floats:
        norms = self.rows.compute_squared_norms(self.bread_factor)
        weights = self.rows.weights
        leverage = norms if weights is None else norms * weights
        leverage[leverage > MAX_LEVERAGE] = 1.0
        if len(near_one := ((leverage > 1 - 1e-4) & (leverage < 1)).nonzero()[0]):
            error_bound = self._bound_leverage_error(self.rows.take(near_one))
            leverage[near_one[1 - leverage[near_one] < error_bound]] = 1.0
        return leverage

    def _bound_leverage_error(self, rows: DesignBlock) -> Floats:
        """Bound the rounding error of a leverage near 1 under cancellation (x:g with a large x)."""
        row_norms = np.linalg.norm(self.bread_factor, axis=1)
        bound = 16 * EPSILON * np.abs(rows.to_dense()[:, :-1]) @ row_norms
        return bound if rows.weights is None else bound * np.sqrt(rows.weights)

    @cached_property
    def one_minus_leverage(self) -> Floats:
        """1 - leverage, or NaN where the leverage is 1."""
        return np.where(self.leverage < 1, 1 - self.leverage, np.nan)

    def iterate_parts(self) -> Iterator[tuple[slice, DesignBlock]]:
        """Yield at least one slice of the rows, each small enough to convert to a dense matrix."""
        part_size = max(256, _MAX_DENSE_VALUES // self.rows.width)
        for start in range(0, max(len(self), 1), part_size):
            part = slice(start, start + part_size)
            yield part, DesignBlock.take(self.rows, part)

    def iterate_scores(
        self, multipliers: Floats | None = None, directions: Floats | None = None
    ) -> Iterator[tuple[slice, Floats]]:
        """Yield the rows of `sqrt(W) X @ bread_factor @ directions`, times their `multipliers`."""
        scales = self.apply_sqrt_weights(np.ones(len(self)) if multipliers is None else multipliers)
        basis = self.bread_factor if directions is None else self.bread_factor @ directions
        for part, rows in self.iterate_parts():
            scores = rows.dot(basis)
            scores *= scales[part, None]
            yield part, scores
