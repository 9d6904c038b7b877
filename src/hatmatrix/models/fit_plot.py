"""The data with the fit and its bands, for any model."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from hatmatrix.core.folds import assign_folds
from hatmatrix.core.types import Floats
from hatmatrix.data.columns import format_label
from hatmatrix.design.batch import Batch, compute_variable_values
from hatmatrix.design.design import list_input_names
from hatmatrix.design.factor_structure import get_factor_input
from hatmatrix.design.reference_grid import Settings, check_settings, parse_level
from hatmatrix.errors import HatmatrixError, check_choice, format_list
from hatmatrix.families.exponential import Binomial, Gaussian
from hatmatrix.formula.evaluation import recode_labels
from hatmatrix.inference.binary_diagnostics import average_in_bins
from hatmatrix.models.fit_protocol import FitLike
from hatmatrix.models.inverse_prediction import (
    Slice,
    check_single_values,
    convert_columns,
    format_setting,
    get_distribution,
    get_factor_inputs,
    list_band_nodes,
    list_numeric_inputs,
)
from hatmatrix.reporting.fit_plots import Curve, plot_bands
from hatmatrix.reporting.numbers import format_number
from hatmatrix.reporting.tables import Table

MAX_POINTS = 1_000_000
MAX_GROUPS = 8


def subsample_block(
    table: Table, ordinals: Any, count: int, max_count: int = MAX_POINTS, is_required: Any = False
) -> Table:
    """Subsample a block, so that the blocks of `count` rows keep about `max_count` in total."""
    if count <= max_count:
        return table
    is_kept = (assign_folds(ordinals, -(-count // max_count), 0) == 0) | is_required
    return {name: column[is_kept] for name, column in table.items()}


def get_response_label(fit: FitLike, scale: str | None = None) -> str:
    label = fit.get_response_inverse(scale).label
    is_event = isinstance(get_distribution(fit), Binomial) and "/" not in label
    return f"probability of {label}" if is_event else label


def list_group_values(fit: FitLike, name: str) -> list[Any]:
    """The levels of a factor, or the ends and any midpoint of a numeric input's range."""
    if levels := get_factor_inputs(fit.design).get(name):
        return list(levels)
    span = fit.domain.spans[name]
    return np.linspace(span.low, span.high, 2 + span.has_interior).tolist()


def plot_fit(
    fit: FitLike, x: str | None = None, by: str | None = None, at: Mapping[str, Any] | None = None
) -> Any:
    curves, options = build_fit_curves(fit, x, by, at)
    return plot_bands(curves, **options)


def build_fit_curves(
    fit: FitLike, x: str | None, by: str | None, at: Mapping[str, Any] | None
) -> tuple[list[Curve], dict[str, Any]]:
    """Return a curve along `x` for each value of `by`, and the keywords of `plot_bands`.

    The defaults are the first continuous predictor and, unless `x` is given, the first factor of
    few levels. Other predictors are fixed at `at` or at typical values, and the points are adjusted
    to them.
    """
    design, domain, factors = fit.design, fit.domain, get_factor_inputs(fit.design)
    if not (numeric := list_numeric_inputs(fit)):
        raise HatmatrixError("This plot needs a numeric predictor.")
    settings = check_settings(at, design.inputs)
    if x is None:
        small = (n for n, levels in factors.items() if len(levels) <= MAX_GROUPS)
        by = by or next((name for name in small if name not in settings), None)
        x = min(numeric, key=lambda n: (n == by or n in settings, not domain.spans[n].has_interior))
    if check_choice("x", x, numeric) in settings:
        raise HatmatrixError(f"at cannot fix {x!r}, which is on the horizontal axis.")
    values: list[Any] = [""]
    if by is not None:
        check_choice("by", by, [name for name in (*factors, *numeric) if name != x])
        values = settings.pop(by, []) or list_group_values(fit, by)
        if len(values) > MAX_GROUPS:
            raise HatmatrixError(
                f"by={by!r} has {len(values):,} values, and the limit is {MAX_GROUPS}. "
                "Select some with at={...}."
            )
    fixed: Settings = {name: [span.mean] for name, span in domain.spans.items()}
    fixed |= {name: [label] for name, label in domain.labels.items()}
    fixed |= {name: [levels[0]] for name, levels in factors.items()} | check_single_values(settings)
    fixed = {name: value for name, value in fixed.items() if name not in (x, by)}
    is_adjusted = bool(fixed) or by in numeric
    points, curves = _collect_points(fit, x, by, values, is_adjusted), []
    for code, value in enumerate(values):
        inputs = fixed | ({by: [value]} if by else {})
        inputs |= {n: [parse_level(inputs[n][0], True)] for n in design.units if n in inputs}
        members = {name: column[points["group"] == code] for name, column in points.items()}
        curve = _build_curve(Slice(fit, x, convert_columns(inputs)), members, is_adjusted, not by)
        curves.append(curve._replace(label=format_setting(value)))
    description = format_list((f"{n} = {format_number(v[0])}" for n, v in fixed.items()), 3)
    return curves, {
        "x_label": x,
        "y_label": get_response_label(fit),
        "title": f"Adjusted to {description}" if fixed else fit.title,
        "group": by or "",
        "is_probability": isinstance(get_distribution(fit), Binomial),
    }


@np.errstate(all="ignore")
def _build_curve(fit_slice: Slice, points: Table, is_adjusted: bool, is_alone: bool) -> Curve:
    """An adjusted point keeps its residual: as a difference for a normal response, an odds ratio
    for a bin of binomial rows, and otherwise a ratio."""
    fit, x, y, sizes = fit_slice.fit, points["x"], points["y"], None
    low, high = (x.min(), x.max()) if len(x) and np.ptp(x) else fit.domain.ranges[fit_slice.name]
    grid, distribution = np.linspace(low, high, 401), get_distribution(fit)
    curve = fit_slice.evaluate(grid, lambda batch: {"y": fit.predictor.predict_block(batch)})["y"]
    fitted, target = points["fitted"], np.asarray(np.interp(x, grid, curve))
    if isinstance(distribution, Binomial):
        sizes, (x, y, fitted, target) = average_in_bins(points["weight"], x, y, fitted, target)
        odds_ratio = target * (1 - fitted) / ((1 - target) * fitted) if is_adjusted else 1.0
        y = y * odds_ratio / (1 - y + y * odds_ratio)
    elif is_adjusted:
        y = y - fitted + target if isinstance(distribution, Gaussian) else y / fitted * target
    confidence = _compute_limits(fit_slice, grid, "confidence")
    has_prediction_band = is_alone and sizes is None
    prediction = _compute_limits(fit_slice, grid, "prediction") if has_prediction_band else None
    inverse = fit.get_response_inverse(None)
    return Curve("", x, inverse(y), grid, inverse(curve), confidence, prediction, sizes)


def _compute_limits(fit_slice: Slice, grid: Floats, kind: str) -> Floats | None:
    """Return the band, or None if the model has none of this `kind`."""
    required = set(list_input_names(list_band_nodes(fit_slice.fit)))
    if kind == "prediction" and not required <= {fit_slice.name, *fit_slice.fixed}:
        return None
    try:
        return fit_slice.compute_band(grid, kind, 0.95, None)[1:]
    except HatmatrixError:
        return None


def _collect_points(
    fit: FitLike, name: str, by: str | None, values: list[Any], is_adjusted: bool
) -> Table:
    """`group` indexes `values`. For a numeric `by` it is the nearest one."""
    if fit.frame is None:
        return dict.fromkeys(("x", "y", "fitted", "weight", "group"), np.zeros(0))
    predictor, count = fit.predictor, fit.training.row_count
    variables = (*fit.design.variables, *fit.design.extras.values())
    factor = {get_factor_input(variable): variable for variable in variables}.get(by)

    def extract_points(batch: Batch) -> Table:
        codes = np.zeros(len(batch), dtype=np.intp)
        if by and factor:
            labels = compute_variable_values(factor, {by: batch.get_input(by)})
            codes = recode_labels(labels, tuple(map(format_label, values)), "", kept=False)
        elif by:
            codes = np.abs(np.subtract.outer(np.asarray(batch.get_input(by)), values)).argmin(
                axis=1
            )
        table = {
            "x": np.asarray(batch.get_input(name), dtype=np.float64),
            "y": batch.y,
            "fitted": predictor.predict_block(batch) if is_adjusted else batch.y,
            "weight": np.ones(len(batch)) if batch.weights is None else batch.weights,
            "group": codes,
        }
        return subsample_block(table, batch.first_ordinal + np.arange(len(batch)), count)

    return fit.frame.collect_arrays(extract_points)
