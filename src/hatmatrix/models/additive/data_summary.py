"""The first pass of an additive model, which precedes the construction of its bases."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from hatmatrix.core.types import Floats, Mask
from hatmatrix.design.batch import Batch
from hatmatrix.design.model_frame import ModelFrame
from hatmatrix.design.smooths.smooth import stack_columns
from hatmatrix.design.smooths.unique_points import Points, Tally
from hatmatrix.families.exponential import Poisson
from hatmatrix.families.family import Family
from hatmatrix.formula.parser import Name
from hatmatrix.models.generalized.response import BlockTotals, ResponseSummary, summarize_response

_MAX_UNSCALED_COUNT = 1e6


def is_least_squares(family: Family) -> bool:
    return family.distribution.name == "gaussian" and family.is_canonical


def get_response(batch: Batch) -> tuple[Floats, Floats, Floats | float]:
    """Return the response, the prior weights and the offset."""
    assert batch.y is not None
    weights = np.ones(len(batch)) if batch.weights is None else batch.weights
    return batch.y, weights, 0.0 if batch.offset is None else batch.offset


@dataclass(frozen=True)
class DataSummary:
    """The distinct points of each set of variables, and weighted statistics of the response."""

    points: dict[tuple[str, ...], Points]
    response: ResponseSummary
    log_weight_sum: float
    #: The typical deviance of a row, to which the convergence tolerances are relative.
    deviance_unit: float


def summarize_data(
    frame: ModelFrame, family: Family, point_sets: Sequence[tuple[str, ...]]
) -> DataSummary:
    distribution, is_linear = family.distribution, is_least_squares(family)
    # This pass evaluates no bases, so larger blocks fit in the cache and amortize more overhead.
    block_count = (frame.source.row_count or 1 << 62) // frame.chunk_rows
    if (factor := min(block_count // 8, 8 // len(frame.design.layout.dense_indices))) > 1:
        frame = replace(frame, chunk_rows=factor * frame.chunk_rows)

    def summarize(batch: Batch) -> tuple[list[Any], list[Tally], Floats]:
        sums = np.zeros(2)
        totals = _sum_response(batch) if is_linear else summarize_response(batch, distribution)
        if distribution.name == "gaussian" and batch.weights is not None:
            sums[0] = np.log(batch.weights).sum()
        if isinstance(distribution, Poisson):
            sums[1] = np.count_nonzero(get_response(batch)[0])
        return [totals], list(_tally_points(batch, point_sets)), sums

    blocks, tallies, (log_weight_sum, positive_count) = frame.reduce_blocks(
        summarize,
        lambda a, b: (a[0] + b[0], list(map(Tally.merge, a[1], b[1], strict=True)), a[2] + b[2]),
    )
    points = dict(zip(point_sets, map(Tally.compute_points, tallies), strict=True))
    response = ResponseSummary.from_blocks(blocks, distribution)
    deviance_unit = min(response.weight / frame.n, 1.0)
    if not distribution.has_fixed_dispersion and distribution.name != "gamma":
        deviance_unit = response.deviance / frame.n or 1.0
    elif positive_count:
        mean_count = response.weight * response.mean / positive_count
        deviance_unit = max(min(mean_count, 1.0), mean_count / _MAX_UNSCALED_COUNT)
    return DataSummary(points, response, log_weight_sum, deviance_unit)


def _sum_response(batch: Batch) -> BlockTotals:
    """Return the totals that least squares needs. Its null deviance comes from a later pass."""
    y, weights, offset = batch.y, batch.weights, batch.offset
    weight = len(batch) if weights is None else weights.sum()
    total, offset_sum = (
        0.0 if values is None else (values if weights is None else values * weights).sum()
        for values in (y, offset)
    )
    return BlockTotals(len(batch), weight, total / (weight or 1), offset_sum)


def _tally_points(batch: Batch, point_sets: Sequence[tuple[str, ...]]) -> Iterator[Tally]:
    """A tally of an input column references the source's array, which avoids a copy."""
    is_kept: Mask | slice = slice(None)
    if batch.kept_rows is not None:
        is_kept = np.zeros(batch.chunk.size, dtype=bool)
        is_kept[batch.kept_rows] = True
    for names in point_sets:
        node = batch.design.extras[names[0]].node
        column = batch.chunk.columns[node.name] if isinstance(node, Name) else None
        if len(names) == 1 and isinstance(column, np.ndarray):
            yield Tally.from_values(column[:, None], is_kept)
        else:
            yield Tally.from_values(stack_columns(batch.extras, names))
