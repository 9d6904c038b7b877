"""Frequency weights: rows that each stand for several identical rows.

A block's `weights` are the precisions times the frequencies, which is all that moments need.
Results that depend on single rows, such as sandwich estimators, see each copy in turn.
"""

from collections.abc import Iterator

import numpy as np

from hatmatrix.core.types import Floats, Ints
from hatmatrix.design.batch import Batch
from hatmatrix.formula.values import InvalidValueError

#: The key of the extra that holds the frequencies.
FREQUENCY = "(frequency)"
#: The most copies, beyond the rows of the data, that a result may visit one by one.
MAX_COPIES = 20_000_000
_MIN_BLOCK_ROWS = 1 << 14


def count_rows(batch: Batch) -> int:
    """Return the number of rows that the block stands for."""
    if (frequencies := batch.extras.get(FREQUENCY)) is None:
        return len(batch)
    if (is_invalid := (frequencies < 0) | (frequencies != np.rint(frequencies))).any():
        row = int(is_invalid.argmax())
        raise InvalidValueError(
            f"frequency must be a whole number of rows, but is {frequencies[row]:g}",
            int(batch.positions[row]) - batch.chunk.start,
            "Use weights= for precisions.",
        )
    return int(frequencies.sum())


def get_precisions(batch: Batch) -> Floats | None:
    """Return the weight of one copy of each row."""
    return batch.weights / batch.extras[FREQUENCY] if FREQUENCY in batch.extras else batch.weights


def sum_log_precisions(batch: Batch) -> float:
    return float(batch.extras[FREQUENCY] @ np.log(batch.weights / batch.extras[FREQUENCY]))


def iterate_copies(batch: Batch) -> Iterator[tuple[Ints, Ints]]:
    """Yield the row of each copy and its ordinal, in at least one piece of bounded size."""
    ends, step = np.cumsum(batch.extras[FREQUENCY]), max(len(batch), _MIN_BLOCK_ROWS)
    total = int(ends[-1]) if len(ends) else 0
    for begin in range(0, max(total, 1), step):
        copies = np.arange(begin, min(begin + step, total))
        yield np.searchsorted(ends, copies, side="right"), batch.first_ordinal + copies
