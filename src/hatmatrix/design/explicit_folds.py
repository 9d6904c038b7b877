"""A scikit-learn splitter or (train, test) index pairs, converted to groups of rows.

Rows that belong to the same training and test sets form a group. Each set is then a union of
groups, so one pass that summarizes every group serves all the folds.
"""

import operator
from collections.abc import Iterator, Sequence, Sized
from typing import Any

import numpy as np

from hatmatrix.core.folds import FoldSplits
from hatmatrix.core.types import Ints, Mask
from hatmatrix.data.source import Source
from hatmatrix.design.scan import CHUNK_ROWS
from hatmatrix.errors import HatmatrixError


def has_explicit_splits(folds: Any) -> bool:
    """Whether `folds` is a splitter or index pairs, and not a count, column name or labels."""
    if isinstance(folds, list | tuple):
        first = folds[0] if folds else None
        return isinstance(first, list | tuple | np.ndarray) and len(first) == 2
    return isinstance(folds, Iterator) or (hasattr(folds, "split") and not isinstance(folds, str))


def group_rows_by_split(folds: Any, source: Source, response: Any) -> tuple[Ints, Mask]:
    """Return each row's group, and `FoldSplits.masks` for those groups.

    Indices are positions in `source`, before rows are dropped. `response` is passed to a splitter.
    """
    row_count = source.row_count or source.reduce(
        lambda chunk: chunk.size, operator.add, CHUNK_ROWS
    )
    pairs = _list_pairs(folds, row_count, response)
    groups = np.zeros(row_count, np.intp)
    for fold, pair in enumerate(pairs):
        training, test = _build_row_masks(pair, fold, row_count)
        keys = 4 * groups + 2 * training + test
        groups = (np.cumsum(np.bincount(keys) > 0) - 1)[keys]
    representatives = np.unique(groups, return_index=True)[1]
    masks = [
        _build_row_masks(p, fold, row_count)[:, representatives] for fold, p in enumerate(pairs)
    ]
    stacked = np.stack(masks, axis=1)
    # Number the groups by their first test set, so that the folds of a partition keep their order.
    order = stacked[1].argmax(axis=0).argsort(kind="stable")
    return order.argsort()[groups], stacked[..., order]


def select_splits(masks: Mask, group_labels: Sequence[str]) -> FoldSplits:
    """Restrict `masks` to the groups that still have rows after missing values are dropped."""
    masks = masks[..., list(map(int, group_labels))]
    has_training, has_test = masks.any(axis=2)
    if (untrained := has_test & ~has_training).any():
        raise HatmatrixError(f"folds[{untrained.argmax()}] has no usable training rows.")
    if has_test.sum() < 2:
        raise HatmatrixError(
            f"folds must give test rows to at least two folds, not {has_test.sum()}."
        )
    training, test = masks = masks[:, has_test]
    is_partition = np.array_equal(test, np.eye(len(test), dtype=bool)) and (training != test).all()
    return FoldSplits(None if is_partition else masks)


def _list_pairs(folds: Any, row_count: int, response: Any) -> list[Any]:
    try:
        if hasattr(folds, "split"):
            folds = folds.split(np.broadcast_to(0.0, (row_count, 1)), response)
        pairs = list(folds)
    except (TypeError, ValueError) as error:
        raise HatmatrixError(
            f"The splitter in folds failed on {row_count:,} rows: {str(error).rstrip('.')}. If it "
            "needs y or groups, pass folds=list(splitter.split(X, y, groups))."
        ) from error
    if not pairs:
        raise HatmatrixError("folds yielded no (train, test) pairs. A generator can be used once.")
    return pairs


def _build_row_masks(pair: Any, fold: int, row_count: int) -> Mask:
    """Return the training and test masks of one pair, with shape (2, row_count)."""
    if not isinstance(pair, Sized) or len(pair) != 2:
        raise HatmatrixError(f"folds[{fold}] must be a (train, test) pair of row indices.")
    masks = np.zeros((2, row_count), dtype=bool)
    for mask, name, given in zip(masks, ("training", "test"), pair, strict=True):  # type: ignore[call-overload]
        indices, subject = np.asarray(given), f"The {name} set of folds[{fold}]"
        if indices.dtype.kind == "b" and indices.shape == mask.shape:
            indices = np.flatnonzero(indices)
        if indices.ndim != 1 or (indices.size and indices.dtype.kind not in "iu"):
            raise HatmatrixError(
                f"{subject} must be a vector of integer row indices, not {indices.dtype} with "
                f"shape {indices.shape}."
            )
        if len(invalid := indices[(indices < 0) | (indices >= row_count)]):
            raise HatmatrixError(f"{subject} has index {invalid[0]}, outside 0 to {row_count - 1}.")
        mask[indices.astype(np.intp)] = True
        if np.count_nonzero(mask) < len(indices):
            raise HatmatrixError(f"{subject} repeats index {np.bincount(indices).argmax()}.")
    return masks
