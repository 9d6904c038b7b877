"""Block reducers over a list of blocks, and over a lazy transformation of blocks."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from hatmatrix.core.design_block import BlockReducer
from hatmatrix.runtime.threads import map_on_threads


class MappedBlocks(NamedTuple):
    """Rows with each block passed through `change`, which may be sent to other machines."""

    rows: BlockReducer
    change: Callable[[Any], Any]

    def reduce_blocks(
        self, summarize: Callable[[Any], Any], merge: Callable[[Any, Any], Any]
    ) -> Any:
        change = self.change
        return self.rows.reduce_blocks(lambda block: summarize(change(block)), merge)


class ListedBlocks(NamedTuple):
    blocks: Sequence[Any]

    def reduce_blocks(
        self, summarize: Callable[[Any], Any], merge: Callable[[Any, Any], Any]
    ) -> Any:
        return functools.reduce(merge, map_on_threads(summarize, self.blocks))
