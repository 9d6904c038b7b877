"""The number of rows per block in a pass, which depends on the design and the row count alone."""

from hatmatrix.core.moments import MAX_COLUMNS
from hatmatrix.data.source import Source
from hatmatrix.design.design import Design
from hatmatrix.errors import HatmatrixError

# A block of this many values fits in the CPU cache and amortizes the interpreter's overhead.
_BLOCK_VALUES = 500_000
_MIN_ROWS = 1024
_MAX_EXPANDED_VALUES = 500_000_000
_WIDE_BLOCK_VALUES = 20_000_000


def choose_block_rows(design: Design, source: Source) -> int:
    layout, row_count = design.layout, source.row_count
    if (width := len(layout.dense_indices)) > MAX_COLUMNS:
        _check_expanded_size(design, row_count or 0, width)
        return max(_WIDE_BLOCK_VALUES // width, 1)
    if row_count is not None and row_count <= _MIN_ROWS:
        return _MIN_ROWS
    row_values = width + len(design.extras) + 2 * len(layout.coded)
    rows = min(_BLOCK_VALUES // row_values, 1 << 16)
    if row_count is not None:
        # The blocks in flight stay a small fraction of the data.
        block_count = 48 if layout.coded else 32
        rows = min(rows, max(row_count // block_count, _BLOCK_VALUES // 4 // row_values))
    # Merging two summaries must cost less than computing one.
    return max(rows, _MIN_ROWS, 2 * row_values, min(len(layout.names) ** 2 // row_values, 1 << 20))


def _check_expanded_size(design: Design, row_count: int, width: int) -> None:
    """Terms can expand a small table into more values than a pass could process."""
    if width > len(design.inputs) * 10 and row_count * width > _MAX_EXPANDED_VALUES:
        raise HatmatrixError(
            f"The terms expand to {width - 1:,} numeric columns by {row_count:,} rows, and the "
            f"limit for so wide a model is {_MAX_EXPANDED_VALUES:,} values."
        )
