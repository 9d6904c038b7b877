"""The number of rows per block for which the bases of the smooths fit in the CPU cache."""

import math
from collections.abc import Sequence

from hatmatrix.design.design import Design
from hatmatrix.design.smooths.basis import KINDS
from hatmatrix.design.smooths.smooth import get_initial_sizes
from hatmatrix.design.smooths.specification import SmoothSpec, get_group_key

_BLOCK_VALUES, _MIN_ROWS = 1 << 19, 4096


def choose_block_rows(design: Design, specs: Sequence[SmoothSpec], row_count: int | None) -> int:
    """Return a block size that fits in cache and amortises the cost of merging its sums."""
    if row_count is not None and row_count <= _MIN_ROWS:
        return _MIN_ROWS
    values, columns = len(design.layout.dense_indices), len(design.names)
    for spec in specs:
        sizes = get_initial_sizes(spec)
        dense = [
            k if KINDS[m.kind].multivariate else 4
            for m, k in zip(spec.margins, sizes, strict=False)
        ]
        values += max(math.prod(dense), 4)
        names = [*spec.variables, spec.by, get_group_key(spec.variables[0])]
        levels = [len(design.extras[n].levels or "1") for n in names if n in design.extras]
        columns += math.prod(sizes) * math.prod(levels)
    rows = max(_BLOCK_VALUES // max(values, 32), min(columns**2 // 4, 64 * _BLOCK_VALUES // values))
    return max(rows, _MIN_ROWS)
