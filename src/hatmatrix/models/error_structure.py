"""The distribution of an observation about its mean."""

from dataclasses import dataclass

import numpy as np

from hatmatrix.core.types import Floats
from hatmatrix.data.types import TableLike, Weights
from hatmatrix.design.batch import Batch
from hatmatrix.design.frequency import get_precisions
from hatmatrix.errors import HatmatrixError
from hatmatrix.formula.parser import Node
from hatmatrix.inference.estimates import compute_critical_value

NEEDS_WEIGHTS = (
    "The fit is weighted, so the variance of new observations needs their weights. "
    'Pass weights=, or ask intervals for kind="confidence".'
)


@dataclass(frozen=True, eq=False)
class ErrorStructure:
    """Independent normal errors with variance `sigma**2 / weight`. Subclasses generalise that."""

    is_weighted: bool

    @property
    def input_nodes(self) -> tuple[Node, ...]:
        """The expressions, besides the predictors, on which the variance depends."""
        return ()

    def compute_row_weights(self, batch: Batch) -> Floats | None:
        """Return the precisions of a block of training rows."""
        return get_precisions(batch)

    def resolve_new_weights(self, new: TableLike, weights: Weights) -> Weights:
        """Return the precisions of the rows of `new`, given the `weights` argument."""
        if self.is_weighted and weights is None:
            raise HatmatrixError(NEEDS_WEIGHTS)
        return weights

    def compute_prediction_limits(
        self,
        mean: Floats,
        std_error: Floats,
        weights: Floats | float,
        sigma: float,
        df: float,
        level: float,
    ) -> tuple[Floats, Floats]:
        """Return the limits for new observations whose `mean` has the standard error given."""
        margin = compute_critical_value(level, df) * np.sqrt(std_error**2 + sigma**2 / weights)
        return mean - margin, mean + margin

    def clip_mean_limits(self, mean: Floats, lower: Floats, upper: Floats) -> tuple[Floats, Floats]:
        """Return the limits of a confidence interval, restricted to the possible means."""
        return lower, upper
