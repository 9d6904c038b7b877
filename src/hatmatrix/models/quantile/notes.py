"""The notes of a quantile regression."""

import operator
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from hatmatrix.core.note import Note
from hatmatrix.design.batch import Batch
from hatmatrix.design.design import Design
from hatmatrix.design.model_frame import ModelFrame
from hatmatrix.models.linear.notes import list_degeneracy_notes
from hatmatrix.models.quantile.estimation import QuantileEstimates

_MAX_DEGENERATE_PROPORTION = 0.05
_MIN_TAIL_ROWS = 5


def list_estimate_notes(design: Design, estimates: Sequence[QuantileEstimates]) -> list[Note]:
    """Return one note for each condition, with the quantiles at which it holds."""
    moments, quantiles = estimates[0].moments, defaultdict(list)
    max_count = 2 * moments.rank + _MAX_DEGENERATE_PROPORTION * moments.row_count
    for each in estimates:
        summary, tail_count = (
            each.summary,
            moments.row_count * min(each.quantile, 1 - each.quantile),
        )
        conditions = {
            "not_unique": not summary.is_unique,
            "no_density": not each.has_density,
            "ties": each.has_density and summary.tie_count > max_count,
            "zero_density": each.has_density and summary.zero_density_count > max_count,
            "sparse_tail": round(tail_count, 6) < max(_MIN_TAIL_ROWS, moments.rank),
        }
        for code, holds in conditions.items():
            if holds and moments.rss:
                quantiles[code].append(f"{each.quantile:g}")
    notes = [Note(f"quantile.{code}", quantiles=labels) for code, labels in quantiles.items()]
    return list_degeneracy_notes(design, moments) + notes


def list_crossing_notes(frame: ModelFrame, estimates: Sequence[QuantileEstimates]) -> list[Note]:
    """Count the training rows at which a lower fitted quantile exceeds the next one."""
    if len(estimates) < 2:
        return []
    ordered = sorted(estimates, key=lambda each: each.quantile)
    coefficients = np.column_stack([each.solution.shifted_coef for each in ordered])
    shift = ordered[0].solution.shift

    def count_crossings(batch: Batch) -> np.ndarray:

        fitted = batch.subtract_shift(shift).dot(coefficients)
        rounding = 1e-10 * np.abs(fitted).sum() / max(fitted.size, 1)
        is_crossed = np.diff(fitted) < -rounding
        return np.append(is_crossed.sum(axis=0), is_crossed.any(axis=1).sum())

    *pair_counts, row_count = frame.reduce_blocks(count_crossings, operator.add)
    if not row_count:
        return []
    index = int(np.argmax(pair_counts))
    lower, upper = ordered[index].quantile, ordered[index + 1].quantile
    return [Note("quantile.crossing", count=row_count, lower=lower, upper=upper)]
