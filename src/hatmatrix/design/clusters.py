"""The `cluster=` argument: its columns in a model frame, and their codes in a batch."""

import math
from collections.abc import Sequence
from typing import Any

from hatmatrix.core.types import Ints
from hatmatrix.design.batch import Batch
from hatmatrix.design.model_frame import ModelFrame
from hatmatrix.errors import HatmatrixError

#: The keys of the extras that hold the cluster columns.
CLUSTER_KEYS = ("(cluster)", "(cluster 2)", "(cluster 3)", "(cluster 4)")
# Whitening stores the codes as float64.
_MAX_COMBINATIONS = 2**53


def build_cluster_labels(cluster: Any) -> dict[str, Any]:
    """Return the `labels` of `build_model_frame` for one or several names or arrays.

    A list of strings is a list of names, unless it is too long or repeats a value.
    """
    columns = [] if cluster is None else [cluster]
    if isinstance(cluster, Sequence) and not isinstance(cluster, str):
        if all(isinstance(item, str) for item in cluster):
            if 0 < len(set(cluster)) == len(cluster) <= len(CLUSTER_KEYS):
                columns = list(cluster)
        elif all(hasattr(item, "__len__") for item in cluster[: len(CLUSTER_KEYS) + 1]):
            columns = list(cluster)
    elif len(getattr(cluster, "shape", ())) == 2:
        names = getattr(cluster, "columns", None)
        columns = [cluster[:, index] if names is None else cluster[names[index]]
                   for index in range(cluster.shape[1])]  # fmt: skip
    if len(columns) > len(CLUSTER_KEYS):
        raise HatmatrixError(
            f"cluster has {len(columns):,} columns, and the limit is {len(CLUSTER_KEYS)}."
        )
    return dict(zip(CLUSTER_KEYS, columns, strict=False))


def count_clusters(frame: ModelFrame) -> tuple[int, ...]:
    """Return the number of levels of each cluster column."""
    variables = frame.variables.auxiliary
    counts = tuple(len(variables[key].levels or ()) for key in CLUSTER_KEYS if key in variables)
    if math.prod(counts) > _MAX_COMBINATIONS:
        raise HatmatrixError(
            f"The cluster columns have {counts} levels, whose product exceeds the limit of 2^53."
        )
    return counts


def encode_clusters(batch: Batch, default: Ints) -> Ints:
    """Return each row's index in the array of shape `count_clusters`, or else `default`."""
    if CLUSTER_KEYS[0] not in batch.extras:
        return default
    codes = batch.extras[CLUSTER_KEYS[0]].codes
    for key in CLUSTER_KEYS[1:]:
        if (column := batch.extras.get(key)) is not None:
            codes = codes.astype("int64") * len(column.levels) + column.codes
    return codes
