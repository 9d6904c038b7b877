"""Cross-validation: score every candidate on every fold, then pool the folds."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from hatmatrix.core.types import Floats
from hatmatrix.errors import HatmatrixError
from hatmatrix.runtime.progress import track_progress
from hatmatrix.runtime.threads import map_on_threads


@dataclass(frozen=True, eq=False)
class CrossValidation:
    """Each candidate's mean loss and its standard error, in order of increasing complexity."""

    error: Floats
    std_error: Floats

    @property
    def best(self) -> int:
        """The index of the minimum error. Ties within rounding error go to the lowest index."""
        return int(np.argmax(self.error <= self.error.min() * (1 + 1e-13)))

    @property
    def within_one_error(self) -> int:
        """The lowest index whose error is within one standard error of the minimum."""
        return int(np.argmax(self.error <= self.error[self.best] + self.std_error[self.best]))


@np.errstate(invalid="ignore")  # an infinite error has no standard error
def summarize_folds(errors: Floats | Sequence[Floats], fold_weights: Floats) -> CrossValidation:
    """Pool the folds' mean errors, weighted by `fold_weights`, as glmnet does."""
    proportions = fold_weights[fold_weights > 0] / fold_weights.sum()
    error = np.tensordot(proportions, np.asarray(errors), 1)
    variance = np.tensordot(proportions, (np.asarray(errors) - error) ** 2, 1)
    return CrossValidation(error, np.sqrt(variance / (len(proportions) - 1)))


def map_folds[Result](
    process_fold: Callable[[int, Callable[..., None]], Result],
    fold_weights: Floats,
    steps: int = 1,
    is_small: bool = False,
) -> list[Result]:
    """Return `process_fold(fold, advance)` for each non-empty fold. Each advances by `steps`.

    With `is_small`, the folds run serially, because the interpreter lock would dominate.
    """
    folds = np.flatnonzero(fold_weights).tolist()
    if len(folds) < 2:
        raise HatmatrixError(
            f"Cross-validation needs rows in at least two folds, not {len(folds)}."
        )
    with track_progress("Cross-validating", len(folds) * steps) as advance:
        map_function = map if is_small else map_on_threads
        return list(map_function(lambda fold: process_fold(fold, advance), folds))
