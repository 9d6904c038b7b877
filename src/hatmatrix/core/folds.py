"""Cross-validation folds: assigning rows to groups, and groups to training and test sets."""

from dataclasses import dataclass

import numpy as np

from hatmatrix.core.types import Floats, Ints, Mask


@dataclass(frozen=True, eq=False)
class FoldSplits:
    """Which groups of rows each fold trains on and tests on.

    `masks` has shape (2, folds, groups), with the training sets first. Without `masks`, fold i
    tests on group i and trains on all the other groups.
    """

    masks: Mask | None = None

    @property
    def is_partition(self) -> bool:
        return self.masks is None

    def select_groups(self, fold: int, group_count: int) -> tuple[Mask, Mask]:
        """Return the masks of the training groups and the test groups of `fold`."""
        if self.masks is None:
            is_test = np.arange(group_count) == fold
            return ~is_test, is_test
        return self.masks[0, fold], self.masks[1, fold]

    def sum_test_weights(self, group_weights: Floats) -> Floats:
        """Return the total weight of each fold's test set."""
        return group_weights if self.masks is None else self.masks[1] @ group_weights


def assign_folds(ordinals: Ints, fold_count: int, seed: int) -> Ints:
    """Assign each run of `fold_count` rows to the folds cyclically, from a pseudorandom first fold.

    The result depends on a row's ordinal alone, so chunking cannot change it.
    """
    runs, offsets = np.divmod(ordinals, fold_count)
    # The SplitMix64 mixing function (Steele, Lea and Flood, 2014).
    state = (runs.astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    state += np.uint64((seed * 0xD1342543DE82EF95) % 2**64)
    state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return (offsets + (state >> np.uint64(33)).astype(np.int64)) % fold_count
