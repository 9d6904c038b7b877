"""Regression trees as flat arrays, and their predictions. Nothing here needs scikit-learn."""

from dataclasses import dataclass

import numpy as np

from hatmatrix.core.types import Floats, Ints
from hatmatrix.design.batch import Batch
from hatmatrix.errors import HatmatrixError
from hatmatrix.models.family_errors import FamilyErrors
from hatmatrix.models.predictor import LinkEstimate, Predictor
from hatmatrix.reporting.tables import Table
from hatmatrix.runtime.jit import kernel

#: The entry of `Trees.columns` that marks a leaf.
LEAF = -1
# The quantiles of a family need a positive variance of the mean.
_NEGLIGIBLE_STD_ERROR = 1e-6


@dataclass(frozen=True, eq=False)
class Trees:
    """The nodes of all trees, each tree in preorder from its entry of `roots`.

    At node i, a row goes to i + 1 if its entry in `columns[i]` is at most `values[i]`, and
    otherwise to `right_children[i]`. The value of a leaf is its prediction.
    """

    roots: Ints
    columns: Ints
    values: Floats
    right_children: Ints

    def predict_rows(self, x: Floats, tree_indices: slice = slice(None)) -> Floats:
        """Return the mean prediction of the selected trees."""
        roots, x = self.roots[tree_indices], np.ascontiguousarray(x)
        return _sum_leaves(x, roots, self.columns, self.values, self.right_children) / len(roots)


@kernel()
def _sum_leaves(x: Floats, roots: Ints, columns: Ints, values: Floats, right: Ints) -> Floats:
    totals = np.zeros(len(x))
    for root in roots:
        for row in range(len(x)):
            node = root
            while columns[node] != LEAF:
                node = node + 1 if x[row, columns[node]] <= values[node] else right[node]
            totals[row] += values[node]
    return totals


def extract_columns(batch: Batch) -> Floats:
    """Return the columns of the design without the intercept."""
    return batch.to_dense()[:, int(batch.design.intercept) : -1]


@dataclass(frozen=True, eq=False, kw_only=True)
class ForestPredictor(Predictor):
    """`sigma` is the root mean squared out-of-bag error at weight 1, or 1 for a binomial forest."""

    is_linear = False

    trees: Trees
    sigma: float

    @property
    def is_binomial(self) -> bool:
        return isinstance(self.errors, FamilyErrors)

    def compute_eta(self, batch: Batch) -> Floats:
        means = self.trees.predict_rows(extract_columns(batch))
        return means if batch.offset is None else means + batch.offset

    def estimate_eta(self, batch: Batch) -> LinkEstimate:
        """The out-of-bag error includes that of the mean, which has no estimate of its own."""
        std_error = _NEGLIGIBLE_STD_ERROR if self.is_binomial else 0.0
        return LinkEstimate(self.compute_eta(batch), np.full(len(batch), std_error))

    def get_error_scale(self) -> tuple[float, float]:
        return self.sigma, np.inf

    def compute_intervals(
        self, batch: Batch, kind: str, level: float, weights: Floats | float
    ) -> Table:
        if kind != "prediction":
            raise HatmatrixError(
                f"kind={kind!r} needs a standard error of the mean, which a random forest does not "
                "have. Use kind='prediction'."
            )
        table = super().compute_intervals(batch, kind, level, weights)
        return table | {"std_error": np.full(len(batch), np.nan)}
