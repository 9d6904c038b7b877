"""Groups of columns: their norms, and the change of basis that makes each one orthonormal."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
lazy from scipy import sparse

from hatmatrix.core.types import Floats, Ints

_MIN_EIGENVALUE_RATIO = 1e-11


class GroupIndex(NamedTuple):
    """Column j is in group `codes[j]`, and group g is `order[edges[g] : edges[g + 1]]`."""

    codes: Ints
    order: Ints
    edges: Ints

    @classmethod
    def from_labels(cls, labels: Ints) -> GroupIndex:
        _, codes, sizes = np.unique(labels, return_inverse=True, return_counts=True)
        return cls(codes, np.argsort(codes, kind="stable"), np.append(0, np.cumsum(sizes)))

    def sum_by_group(self, values: Floats) -> Floats:
        """Return, for each column (the last axis), the sum over its group."""
        sums = np.add.reduceat(values.take(self.order, axis=-1), self.edges[:-1], axis=-1)
        return sums.take(self.codes, axis=-1)


class ColumnGroups(NamedTuple):
    """`margins` maps a group to the columns that are projected out of it before it is penalised."""

    membership: GroupIndex
    margins: dict[int, Ints]


def compute_whitening(groups: ColumnGroups, compute_grams: Callable[[Ints], Floats]) -> Any:
    """Return a sparse T such that each group of Z T is orthonormal, apart from columns of zeros.

    `compute_grams` maps rows of column indices to a stack of their Gram matrices.
    """
    _, order, edges = groups.membership
    stacks: dict[tuple[int, int], list[Ints]] = {}
    for group, members in enumerate(np.split(order, edges[1:-1])):
        margin = groups.margins.get(group, members[:0])
        stacks.setdefault((len(margin), len(members)), []).append(np.append(margin, members))
    entries = []
    for (first, _), stack in stacks.items():
        grams = compute_grams(indices := np.array(stack))
        inverses = np.linalg.pinv(grams[:, :first, :first], _MIN_EIGENVALUE_RATIO, hermitian=True)
        regression, own = inverses @ grams[:, :first, first:], grams[:, first:, first:]
        values, vectors = np.linalg.eigh(own - grams[:, first:, :first] @ regression)
        threshold = _MIN_EIGENVALUE_RATIO * own.max(axis=(1, 2))[:, None]
        vectors /= np.sqrt(np.where(values > threshold, values, np.inf))[:, None]
        # A constant column gets exact zeros, and not the eigenvectors' rounding errors.
        vectors *= own.any(axis=2, keepdims=True)
        blocks = np.concatenate([-regression @ vectors, vectors], axis=1)
        arrays = np.broadcast_arrays(blocks, indices[:, :, None], indices[:, None, first:])
        entries.append([array.ravel() for array in arrays])
    values, rows, columns = map(np.concatenate, zip(*entries, strict=True))
    return sparse.csc_array((values, (rows, columns)), shape=(len(order), len(order)))
