"""Collecting rows in memory, with an error before they exceed the machine's memory."""

import functools
import math
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hatmatrix.errors import HatmatrixError

_CGROUP_LIMIT_PATHS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


@functools.cache
def get_memory_limit() -> float:
    """Return the memory of the machine or its container in bytes, or infinity if it is unknown."""
    limits = [math.inf]
    with suppress(AttributeError, ValueError, OSError):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    for path in _CGROUP_LIMIT_PATHS:
        with suppress(ValueError, OSError):
            limits.append(int(Path(path).read_text()))
    return min(limits)


@dataclass
class CollectedArrays:
    """Per-row arrays of consecutive blocks, whose processing will take `byte_count` bytes."""

    parts: list[dict[str, Any]]
    byte_count: float

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Any], copies: float) -> CollectedArrays:
        return cls([dict(arrays)], copies * sum(array.nbytes for array in arrays.values()))

    def merge(self, later: CollectedArrays) -> CollectedArrays:
        self.parts += later.parts
        self.byte_count += later.byte_count
        if self.byte_count > get_memory_limit():
            row_count = sum(len(next(iter(part.values()))) for part in self.parts)
            raise HatmatrixError(
                f"This needs every row in memory at once, and the first {row_count:,} rows need "
                f"more than the {get_memory_limit() / 1e9:.2g} GB available. Use fewer rows, or a "
                "model that streams, such as regression_spline or gam."
            )
        return self
