"""The columns responsible for the rows that a fit drops."""

from collections.abc import Mapping

import numpy as np

from hatmatrix.data.columns import find_missing
from hatmatrix.data.source import MatrixColumns
from hatmatrix.design.batch import Batch, ModelVariables
from hatmatrix.formula.evaluation import evaluate_vector


def count_missing_values(batch: Batch, variables: ModelVariables) -> dict[str, int]:
    """Count the missing values of each column among the dropped rows of `batch`."""
    columns, is_dropped = batch.chunk.columns, np.ones(batch.chunk.size, dtype=bool)
    is_dropped[batch.kept_rows] = False
    if variables.weights is not None:
        with np.errstate(all="ignore"):
            is_dropped &= evaluate_vector(variables.weights, columns) != 0
    rows, counts = is_dropped.nonzero()[0], {}
    if isinstance(columns, MatrixColumns):
        totals = np.isnan(columns.matrix[rows]).sum(axis=0).tolist()
        counts = {name: totals[index] for name, index in columns.column_indices.items()}
    for name, column in columns.items():
        counts[name] = int(np.count_nonzero(find_missing(column[rows])))
    for name, variable in variables.auxiliary.items():
        # Cluster and fold labels are a renamed copy of the column that the user named.
        if variable.label != name and variable.label.strip("`") != name:
            counts.pop(name, None)
    return {name: count for name, count in counts.items() if count}


def format_missing_counts(
    counts: Mapping[str, int], markers: Mapping[str, tuple[str, ...]]
) -> list[str]:
    """Describe each column, as in: 3 in z (marked 'NA')."""
    return [
        f"{count:,} in {name}"
        + (f" (marked {' or '.join(map(repr, markers[name]))})" if name in markers else "")
        for name, count in counts.items()
    ]
