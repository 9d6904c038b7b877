"""Stratified, grouped and forward-in-time assignments of rows to folds."""

from typing import Literal

import numpy as np

from hatmatrix.core.folds import FoldSplits
from hatmatrix.core.types import Floats, Ints
from hatmatrix.errors import HatmatrixError

type FoldScheme = Literal["random", "stratified", "grouped", "forward"]


def assign_stratified_folds(y: Floats, fold_count: int, seed: int) -> Ints:
    """Return random folds in which each class has the same count, to within one row."""
    order = np.lexsort((np.random.default_rng(seed).random(len(y)), y))
    return order.argsort() % fold_count


def assign_grouped_folds(labels: Ints, fold_count: int, seed: int) -> Ints:
    """Return random folds that split no group and have equally many groups, to within one."""
    groups, codes = np.unique(labels, return_inverse=True)
    if len(groups) < 2:
        raise HatmatrixError(f"cluster must have at least two distinct values, not {len(groups)}.")
    return np.random.default_rng(seed).permutation(len(groups))[codes] % fold_count


def assign_forward_folds(times: Floats, fold_count: int) -> tuple[Ints, FoldSplits]:
    """Return each row's period, and splits that test on a period and train on the earlier ones.

    The first half of the distinct times is period 0, which is only used for training.
    """
    distinct, ranks = np.unique(times, return_inverse=True)
    if len(distinct) < 3:
        raise HatmatrixError(f"time must have at least three distinct values, not {len(distinct)}.")
    initial_count = len(distinct) // 2
    test_count = len(distinct) - initial_count
    fold_count = min(fold_count, test_count)
    periods = np.maximum((ranks - initial_count) * fold_count // test_count + 1, 0)
    lags = np.arange(fold_count + 1) - np.arange(1, fold_count + 1)[:, None]
    return periods, FoldSplits(np.stack([lags < 0, lags == 0]))


def list_index_pairs(groups: Ints, splits: FoldSplits) -> list[tuple[Ints, Ints]]:
    """Return the training and test indices of each fold."""
    group_count = groups.max() + 1
    fold_count = group_count if splits.masks is None else splits.masks.shape[1]
    masks = (splits.select_groups(fold, group_count) for fold in range(fold_count))
    return [(np.flatnonzero(train[groups]), np.flatnonzero(test[groups])) for train, test in masks]


def is_forward_in_time(groups: Ints, splits: FoldSplits) -> bool:
    """Whether every fold's training rows precede all its test rows."""
    return not splits.is_partition and all(
        train[-1] < test[0] for train, test in list_index_pairs(groups, splits)
    )
