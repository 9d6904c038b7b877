"""Predictions from the rows of a sparse X, which no design block holds."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from hatmatrix.core.types import Floats
from hatmatrix.design.batch import Batch
from hatmatrix.design.design import Design
from hatmatrix.errors import HatmatrixError
from hatmatrix.models.fit_protocol import FitLike
from hatmatrix.models.training_domain import TrainingDomain, VariableRange


@dataclass(frozen=True, eq=False)
class SparseRows:
    """A sparse training matrix. The fit's frame covers only y, the weights and the folds, and
    its blocks have `placeholder_design`."""

    matrix: Any
    placeholder_design: Design

    def covers(self, batch: Batch) -> bool:
        return batch.design is self.placeholder_design

    def compute_eta(self, batch: Batch, coef: Floats) -> Floats:
        return _multiply(self.matrix[batch.positions], coef)

    def compute_domain(self, fit: FitLike) -> TrainingDomain:
        assert fit.frame is not None
        rows = self.matrix[fit.frame.collect_arrays(lambda batch: {"row": batch.positions})["row"]]
        summary = rows.min(axis=0).toarray(), rows.max(axis=0).toarray(), rows.sum(axis=0)
        columns = np.vstack(summary).T.tolist()
        spans = [VariableRange(low, high, total, fit.frame.n, True) for low, high, total in columns]
        return TrainingDomain(dict(zip(fit.design.inputs, spans, strict=True)), {}, 0.0)


def _multiply(matrix: Any, coef: Floats) -> Floats:
    """`coef` may have a row per penalty, and starts with the intercept if there is one."""
    coef = np.nan_to_num(coef).T
    return matrix @ coef[1:] + coef[0] if len(coef) > matrix.shape[1] else matrix @ coef


def predict_sparse(fit: FitLike, coef: Floats, new: Any, scale: str | None, mean: bool) -> Floats:
    design = fit.design
    if design.plain_inputs is None or design.offsets or scale not in (None, "link") or mean:
        raise HatmatrixError("This formula or scale needs a table, not a sparse matrix.")
    column_count = len(design.names) - design.intercept
    if new.ndim != 2 or new.shape[1] != column_count:
        raise HatmatrixError(
            f"The new data has {new.shape[-1]} columns, but the model takes {column_count}."
        )
    if np.isinf((rows := new.tocsr()).data).any():
        raise HatmatrixError("The new data has infinite values.")
    eta = _multiply(rows, coef)
    return eta if scale == "link" else fit.predictor.link.invert(eta)
