"""Fitted values, residuals and coefficients in the containers that statsmodels returns."""

from typing import Any

lazy import pandas as pd

from hatmatrix.design.batch import Batch
from hatmatrix.design.model_frame import require_frame
from hatmatrix.models.fit_protocol import FitLike
from hatmatrix.reporting.tables import Table


def collect_observation_column(fit: FitLike, name: str) -> Any:
    """Return an array, or for pandas data a Series on the index of the rows used."""
    frame, predictor = require_frame(fit.frame, f"the {name} values"), fit.predictor

    def extract_column(batch: Batch) -> Table:
        return {"row": batch.positions, name: predictor.compute_observations(batch)[name]}

    table, index = frame.collect_arrays(extract_column), frame.source.index
    return table[name] if index is None else pd.Series(table[name], index[table["row"]], name=name)


def label_coefficients(fit: FitLike) -> Any:
    """Return a dict, or for pandas data a Series."""
    table = fit.tabulate_coefficients()
    labeled = dict(zip(table["term"], map(float, table["estimate"]), strict=True))
    return pd.Series(labeled, dtype=float) if fit.training.is_pandas else labeled
