"""Detection of a few rows that lie far from the pattern of all the others."""

import warnings
from dataclasses import replace
from typing import Any

import numpy as np
from scipy import special

from hatmatrix.analysis.input_table import InputTable, sample_rows
from hatmatrix.analysis.model_spec import COUNT_FAMILIES, ModelSpec
from hatmatrix.core.types import Floats, Ints, Mask
from hatmatrix.design.batch import compute_variable_values
from hatmatrix.design.design import Design
from hatmatrix.errors import HatmatrixError, HatmatrixWarning

_MAX_PROPORTION = 0.12
#: The rows' squared residuals must add this proportion to the RSS of the other rows.
_MIN_RSS_INCREASE = 0.25
#: The smallest t statistic of a bad row, and its smallest ratio to that of any other row.
_MIN_STATISTIC, _MIN_GAP = 4.5, 1.6
_SCREENING_THRESHOLD = 3.0
_MIN_RESIDUAL_DF = 6
_MAX_FITTED_ROWS = 20_000
#: On the scale of log1p, small counts are discrete, so their MAD understates their spread.
_MIN_COUNT_SCALE = 0.4


def find_bad_rows(
    spec: ModelSpec, design: Design, table: InputTable, y: Floats, suspects: Ints
) -> Ints:
    """Return the indices of the bad rows under `spec`, in a `table` without missing values.

    The first fit omits `suspects` and the rows with an extreme value in any column, so that bad
    rows cannot mask each other. The rows far from that fit are then tested against all the others.
    `design` has the model's factors.
    """
    is_count, no_rows = spec.family in COUNT_FAMILIES, np.arange(0)
    if spec.family != "gaussian" and not is_count:
        if spec.family.endswith("binomial") or y.min() <= 0:
            return no_rows
        spec = replace(spec, is_log=True)
    if is_count:
        spec, y = replace(spec, response=f"log1p({spec.response})"), np.log1p(y)
    # The logarithm of a count or a gamma variable has a long lower tail.
    is_one_sided, spec = spec.family != "gaussian", replace(spec, family="gaussian")
    y, df = np.log(y) if spec.is_log else y, len(y) - len(design.names)
    if df < _MIN_RESIDUAL_DF or not _compute_mad(y - np.median(y)):
        return no_rows
    spec, max_count = spec.independent, max(int(_MAX_PROPORTION * len(y)), 1)
    weights = table.get_numbers(spec.weights) if spec.weights else None
    sqrt_weights = np.ones(len(y)) if weights is None else np.sqrt(weights)
    factors = [
        compute_variable_values(variable, table.columns).codes
        for variable in (*design.variables, *design.extras.values())
        if variable.levels is not None
    ]

    def fit_without(excluded: Ints) -> tuple[Any, Floats, Floats]:
        is_fitted = np.zeros(len(y), dtype=bool)
        count = max(_MAX_FITTED_ROWS, 20 * len(design.names))
        is_fitted[sample_rows(np.delete(np.arange(len(y)), excluded), count)] = True
        for codes in factors:
            is_fitted |= np.bincount(codes, is_fitted)[codes] == 0
        fit = spec.fit_table(table.select_rows(is_fitted))
        fitted = fit.predict(table.source)
        residuals = np.nan_to_num((y - fitted) * sqrt_weights)
        return fit, fitted, residuals

    columns = [y, *(x for name in spec.inputs[:200] if (x := table.get_numbers(name)) is not None)]
    extremes = _select_largest(_compute_extremeness(columns), _SCREENING_THRESHOLD, max_count)
    try:
        with warnings.catch_warnings(action="ignore", category=HatmatrixWarning):
            residuals = fit_without(np.union1d(extremes, suspects))[2]
            threshold = _SCREENING_THRESHOLD * _compute_mad(residuals)
            rows = _select_largest(
                residuals if is_one_sided else abs(residuals), threshold, max_count
            )
            if not _is_material(residuals, rows):
                return no_rows
            fit, fitted, residuals = fit_without(rows)
            limits = fit.intervals(table.select_rows(rows).source, kind="confidence")
    except HatmatrixError:
        return no_rows
    df = max(df - len(rows), 1)
    mean_errors = np.asarray(limits["upper"] - limits["lower"]) / (2 * special.stdtrit(df, 0.975))
    sigma = np.sqrt((np.delete(residuals, rows) ** 2).sum() / df)
    scales = _compute_local_scales(fitted, residuals, max(sigma, _MIN_COUNT_SCALE * is_count))
    scales[rows] = np.hypot(scales[rows], mean_errors * sqrt_weights[rows])
    statistics = np.nan_to_num(abs(residuals) / np.maximum(scales, 1e-12 * y.std()))
    rows = rows[np.argsort(-statistics[rows])]
    ordered = np.append(statistics[rows], np.delete(statistics, rows).max())
    critical = max(_MIN_STATISTIC, -special.stdtrit(df, 0.005 / len(y)))
    is_boundary: Mask = (ordered[:-1] > critical) & (ordered[:-1] > _MIN_GAP * ordered[1:])
    rows = rows[: np.flatnonzero(is_boundary).max(initial=-1) + 1]
    return np.sort(rows) if _is_material(residuals, rows) else no_rows


def _compute_mad(deviations: Floats) -> float:
    return 1.4826 * float(np.median(abs(deviations[:: 1 + len(deviations) // 20_000])))


def _compute_extremeness(columns: list[Floats]) -> Floats:
    """Return each row's largest distance from a column's median, in that column's MADs."""
    extremeness = np.zeros(len(columns[0]))
    for values in columns:
        deviations = abs(values - np.median(values[:: 1 + len(values) // 20_000]))
        if scale := _compute_mad(deviations):
            np.fmax(extremeness, deviations / scale, out=extremeness)
    return extremeness


def _select_largest(values: Floats, threshold: float, max_count: int) -> Ints:
    rows = np.flatnonzero(values > threshold)
    return rows[np.argsort(-values[rows])[:max_count]]


def _is_material(residuals: Floats, rows: Ints) -> bool:
    squares = residuals**2
    return bool(squares[rows].sum() > _MIN_RSS_INCREASE * np.delete(squares, rows).sum())


def _compute_local_scales(fitted: Floats, residuals: Floats, sigma: float) -> Floats:
    """Return `sigma`, or the MAD in a row's bin of fitted values if that is clearly larger."""
    scales = np.full(len(fitted), sigma)
    for rows in np.array_split(np.argsort(fitted), np.clip(len(fitted) // 20, 1, 10)):
        if (scale := _compute_mad(residuals[rows])) > 1.5 * sigma:
            scales[rows] = scale
    return scales
