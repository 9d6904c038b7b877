"""Reductions over sliding windows of rows that do not depend on the block boundaries."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from hatmatrix.core.design_block import BlockReducer
from hatmatrix.core.types import Floats


class WindowSummary(NamedTuple):
    """The summary of all complete windows, and the first and last `max_lag` rows."""

    total: Any
    head: Floats
    tail: Floats


def reduce_windows(
    blocks: BlockReducer,
    extract_matrices: Callable[[Any], Iterable[Floats]],
    max_lag: int,
    summarize: Callable[[Floats], Any],
    merge: Callable[[Any, Any], Any] = np.add,
) -> WindowSummary:
    """Summarise each window of `max_lag + 1` consecutive rows once, in order.

    `extract_matrices` converts a block to consecutive matrices. `summarize` covers the complete
    windows of one matrix, of which there may be none.
    """

    def take_tail(matrix: Floats) -> Floats:
        return matrix[max(len(matrix) - max_lag, 0) :]

    def summarize_matrix(matrix: Floats) -> WindowSummary:
        return WindowSummary(summarize(matrix), matrix[:max_lag].copy(), take_tail(matrix).copy())

    def merge_summaries(a: WindowSummary, b: WindowSummary) -> WindowSummary:
        total = merge(merge(a.total, summarize(np.vstack([a.tail, b.head]))), b.total)
        head, tail = np.vstack([a.head, b.head]), np.vstack([a.tail, b.tail])
        return WindowSummary(total, head[:max_lag], take_tail(tail))

    def summarize_block(block: Any) -> WindowSummary:
        return functools.reduce(merge_summaries, map(summarize_matrix, extract_matrices(block)))

    return blocks.reduce_blocks(summarize_block, merge_summaries)
