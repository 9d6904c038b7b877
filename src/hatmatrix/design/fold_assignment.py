"""Functions that give the cross-validation group of each row of a block."""

from collections.abc import Callable
from typing import Any

import numpy as np

from hatmatrix.core.folds import assign_folds
from hatmatrix.core.types import Ints
from hatmatrix.data.source import Categorical, Chunk
from hatmatrix.design.batch import Batch, ModelVariables
from hatmatrix.errors import HatmatrixError

#: The name of the auxiliary variable that holds the fold labels.
FOLDS = "(folds)"
MAX_FOLD_VALUES = 500_000_000


def create_label_assigner(variables: ModelVariables) -> tuple[int, Callable[[Batch], Ints]]:
    """Return the number of distinct fold labels, and a function that gives their codes."""
    count = len(variables.auxiliary[FOLDS].levels or ())
    if count < 2:
        raise HatmatrixError(f"folds must have at least two distinct values, not {count}.")
    return count, lambda batch: batch.extras[FOLDS].codes


def create_random_assigner(count: int, seed: int) -> Callable[[Batch], Ints]:
    """Return a function that assigns rows to `count` folds by their ordinal among the rows used."""
    return lambda batch: assign_folds(batch.first_ordinal + np.arange(len(batch)), count, seed)


def has_missing_values(chunk: Chunk) -> bool:
    columns: list[Any] = [*chunk.columns.values(), getattr(chunk.columns, "matrix", np.zeros(0))]
    return any(
        column.codes.min(initial=0) < 0
        if isinstance(column, Categorical)
        else column.size and np.isnan(column.max())
        for column in columns
    )


def check_fold_memory(group_count: int, width: int) -> None:
    if group_count * width**2 > MAX_FOLD_VALUES:
        raise HatmatrixError(
            f"{group_count:,} folds of {width:,} columns need too much memory: the limit is "
            f"{MAX_FOLD_VALUES:,} cross-products. Use fewer folds."
        )
