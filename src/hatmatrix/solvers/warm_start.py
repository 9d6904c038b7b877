"""Starting values for IRLS on many rows: a fit to a subsample, improved by gradient-only passes."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from hatmatrix.core.design_block import CategoricalBlock, DesignBlock, take_rows
from hatmatrix.core.types import Floats, Mask
from hatmatrix.runtime.threads import map_on_threads
from hatmatrix.solvers.irls import Observations, PassTotals, QuadraticSolution, WeightedPass

_MAX_PROPORTION, _MAX_VALUES, _BLOCK_VALUES = 1 / 16, 8_000_000, 250_000
# Gradient-only passes go on while each reduces the predicted decrease by this factor. The
# Hessian of few dense columns is cheap, so the factor is then smaller.
_MAX_DECREASE_RATIO, _DECREASE_RATIO_PER_COLUMN = 0.05, 5e-4
_MIN_COMMON_ROWS = 40


@dataclass
class SampledBlock(DesignBlock):
    """`keys` are evenly spread over (0, 1) in any run of rows, whatever the period of the data."""

    y: Floats = field(kw_only=True)
    offset: Floats | None = field(kw_only=True)
    keys: Floats = field(kw_only=True)


def _combine_blocks(
    blocks: Sequence[Any], keys: Any, combine: Callable[[list[Any]], Any]
) -> SampledBlock:
    """Return the block of which each array is `combine` of that array in all `blocks`."""

    def combine_field(owners: Sequence[Any], name: str) -> Any:
        arrays = [getattr(owner, name) for owner in owners]
        return None if arrays[0] is None else combine(arrays)

    categoricals = [
        CategoricalBlock(
            parts[0].columns, combine_field(parts, "codes"), combine_field(parts, "values")
        )
        for parts in zip(*(block.categoricals for block in blocks), strict=True)
    ]
    dense, weights, y, offset = (
        combine_field(blocks, name) for name in ("dense", "weights", "y", "offset")
    )
    columns, width = blocks[0].dense_columns, blocks[0].width
    return SampledBlock(
        dense, columns, categoricals, width, weights, y=y, offset=offset, keys=combine(keys)
    )


def _select_rows(block: Any, keys: Floats, proportion: float) -> SampledBlock:
    rows = np.flatnonzero(keys < proportion)
    return _combine_blocks([block], [keys], lambda arrays: take_rows(arrays[0], rows))


class Subsample(NamedTuple):
    """The rows whose key is below `proportion`, which is halved until they fit in memory."""

    blocks: list[SampledBlock]
    proportion: float = _MAX_PROPORTION

    @classmethod
    def from_block(cls, block: Any, positions: Any) -> Subsample:
        keys = positions * 0.6180339887498949
        return cls([_select_rows(block, keys - np.floor(keys), _MAX_PROPORTION)])

    def merge(self, other: Subsample) -> Subsample:
        proportion = min(self.proportion, other.proportion)
        blocks = self._thin_blocks(proportion) + other._thin_blocks(proportion)
        if sum(block.dense.size for block in blocks) <= _MAX_VALUES:
            return Subsample(blocks, proportion)
        return Subsample(Subsample(blocks, proportion)._thin_blocks(proportion / 2), proportion / 2)

    def join_blocks(self) -> Subsample:
        """Return the same rows in blocks of an efficient size."""
        size = sum(block.dense.size for block in self.blocks)
        count = -(-len(self.blocks) // (2 * (size // (2 * _BLOCK_VALUES) + 1)))
        groups = itertools.batched(self.blocks, count, strict=False)
        blocks = map_on_threads(
            lambda group: _combine_blocks(group, [b.keys for b in group], np.concatenate), groups
        )
        return Subsample(list(blocks), self.proportion)

    def describe_columns(self, shift: Floats) -> tuple[Floats, Mask]:
        """Return the largest squared distance of each column of X from its shift (or else 1), and
        whether the column's sum of squares amounts to many such rows."""
        ranges, squares = np.zeros((2, len(shift)))
        for block in self.blocks:
            columns, step = block.dense_columns, len(block) // 500 + 1
            distances = (block.dense[::step] - shift[columns]) ** 2
            ranges[columns] = np.maximum(ranges[columns], distances.max(axis=0, initial=0.0))
            squares[columns] += step * distances.sum(axis=0)
            for categorical in block.categoricals:
                squares[categorical.columns] += categorical.sum_by_level(None)
        ranges = np.where(ranges > 0, ranges, 1.0)
        return ranges[:-1], (squares > _MIN_COMMON_ROWS * ranges)[:-1]

    def _thin_blocks(self, proportion: float) -> list[SampledBlock]:
        if proportion == self.proportion:
            return self.blocks
        return [_select_rows(block, block.keys, proportion) for block in self.blocks]


@dataclass(eq=False)
class QuasiNewtonSolver:
    """Takes BFGS steps from `hessian` until the next would be within `tolerance`, or they slow."""

    hessian: Floats
    shift: Floats
    tolerance: float
    dense_column_count: int
    last_decrease: float = np.inf
    #: The coefficients and the gradient of the previous pass.
    previous: tuple[Floats, Floats] | None = None

    def create_pass(self, coefficients: Floats) -> WeightedPass[Floats]:
        unshifted = coefficients.copy()
        unshifted[0] -= self.shift[:-1] @ coefficients

        def predict(block: Any) -> Observations:
            eta = block.dot(unshifted)
            return Observations(
                block, block.y, eta if block.offset is None else eta + block.offset, block.weights
            )

        return WeightedPass(
            predict, lambda rows, d: rows.design.transposed_dot(d.score[:, None])[:-1, 0], np.add
        )

    def compute_penalty(self, coefficients: Floats) -> float:
        return 0.0

    def solve_quadratic(
        self, totals: PassTotals[Floats], coefficients: Floats
    ) -> QuadraticSolution:
        gradient = totals.sums - self.shift[:-1] * totals.sums[0]
        if self.previous is not None:
            move, change = coefficients - self.previous[0], self.previous[1] - gradient
            if (curvature := move @ change) > 0:
                expected = self.hessian @ move
                self.hessian += np.outer(change, change / curvature)
                self.hessian -= np.outer(expected, expected / (move @ expected))
        self.previous = coefficients, gradient
        step = np.linalg.solve(self.hessian, gradient)
        decrease = float(step @ gradient)
        ratio, self.last_decrease = decrease / self.last_decrease, decrease
        is_close = (ratio or 1.0) * decrease <= self.tolerance * totals.deviance
        max_ratio = min(_DECREASE_RATIO_PER_COLUMN * self.dense_column_count, _MAX_DECREASE_RATIO)
        return QuadraticSolution(coefficients + step, decrease, is_close or ratio > max_ratio)
