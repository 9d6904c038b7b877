"""Plots of adjusted means, on the scale of the response."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from hatmatrix.design.reference_grid import check_settings
from hatmatrix.errors import HatmatrixError, check_choice
from hatmatrix.formula.parser import list_column_names
from hatmatrix.models.fit_plot import MAX_GROUPS, get_response_label, list_group_values, plot_fit
from hatmatrix.models.fit_protocol import FitLike
from hatmatrix.models.inverse_prediction import (
    check_single_values,
    format_setting,
    list_numeric_inputs,
)
from hatmatrix.models.margins import MarginOptions, Margins
from hatmatrix.reporting import fit_plots


def plot_means(
    fit: FitLike,
    margins: Margins,
    x: str | None = None,
    by: str | None = None,
    at: Mapping[str, Any] | None = None,
) -> Any:
    """Plot along `x`, by default the first factor, with a line for each value of `by`."""
    levels, spans = margins.space.levels, fit.domain.spans
    x = x or next((v.label for v in margins.space.variables if v.levels), None)
    if x is None:
        raise HatmatrixError("This plot needs a factor.")
    check_choice("x", x, levels.keys() | spans)
    grid = levels.get(x) or np.linspace(spans[x].low, spans[x].high, 101).tolist()
    settings = {x: grid} | check_settings(at, [*levels, *spans])
    groups: dict[str, dict[str, Any]] = {"": {}}
    if by is not None:
        check_choice("by", by, (levels.keys() | spans) - {x})
        values = settings.pop(by, None) or levels.get(by) or list_group_values(fit, by)
        groups = {format_setting(value): {by: value} for value in values[:MAX_GROUPS]}
        margins = margins.cross_factors([x, by])
    check_single_values({name: value for name, value in settings.items() if name != x})
    lines = {
        label: margins.compute_means(x, MarginOptions(settings | group, scale="response"))
        for label, group in groups.items()
    }
    labels: dict[str, Any] = {
        "x_label": x,
        "y_label": get_response_label(fit, "fitted"),
        "group": by or "",
    }
    if x in levels:
        is_plain = by is None and at is None  # the terms also name the parents of a nested factor
        ticks = lines[""]["term"] if is_plain else list(map(format_setting, settings[x]))
        return fit_plots.plot_means(ticks, lines, **labels)
    no_points = np.zeros(0)
    curves = [
        fit_plots.Curve(
            label,
            no_points,
            no_points,
            np.array(settings[x]),
            table["estimate"],
            np.array([table["lower"], table["upper"]]),
            None,
        )
        for label, table in lines.items()
    ]
    return fit_plots.plot_bands(curves, title="Adjusted means with 95% bands", **labels)


def plot_interaction(fit: FitLike, margins: Margins) -> Any:
    """The adjusted means over the first two predictors that interact, or else two factors."""
    design, levels = fit.design, margins.space.levels
    keys = [v.label if v.levels else list_column_names(v.node)[0] for v in design.variables]
    groups = [list(dict.fromkeys(keys[i] for i in term.variables)) for term in design.terms]
    groups.append([key for key in keys if key in levels])
    if not (pair := next((group[:2] for group in groups if len(group) > 1), None)):
        raise HatmatrixError("This plot needs an interaction, or two factors.")
    x, by = sorted(pair, key=lambda key: -len(levels[key]) if key in levels else -np.inf)
    return plot_means(fit, margins, x, by)


def plot_predictions(
    fit: FitLike, get_margins: Callable[[], Margins] | None, kind: str | None, *options: Any
) -> Any:
    """Serve `plot(kind, x=, by=, at=)`. A factor on the horizontal axis gives adjusted means."""
    x, numeric = options[0], list_numeric_inputs(fit)
    if kind is None:
        kind = "means" if get_margins and (x not in numeric if x else not numeric) else "fit"
    if kind == "means" and get_margins:
        return plot_means(fit, get_margins(), *options)
    if kind != "fit":
        raise HatmatrixError(f'x=, by= and at= do not apply to kind={kind!r}. Use kind="fit".')
    return plot_fit(fit, *options)
