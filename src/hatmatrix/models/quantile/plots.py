"""Plots of a fit of several quantiles."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure

from hatmatrix.core.moments import Moments
from hatmatrix.models.fit_plot import build_fit_curves
from hatmatrix.models.fit_protocol import FitLike
from hatmatrix.reporting.canvas import (
    BLUE,
    GREY,
    ORANGE,
    apply_plot_style,
    create_panels,
    draw_points,
)
from hatmatrix.reporting.tables import Table
from hatmatrix.solvers.least_squares import solve_moments

_MAX_PANELS, _MAX_BANDS, _MAX_LEGEND_ENTRIES = 12, 5, 12


@apply_plot_style
def plot_quantiles(
    fits: Sequence[FitLike],
    quantiles: Sequence[float],
    x: str | None = None,
    by: str | None = None,
    at: Mapping[str, Any] | None = None,
) -> Figure:
    """Draw a panel for each group. The points are adjusted by the fit nearest the median."""
    central = int(np.abs(np.subtract(quantiles, 0.5)).argmin())
    groups, labels = build_fit_curves(fits[central], x, by, at)
    figure, panels = create_panels(len(groups), columns=3)
    for axes, group in zip(panels, groups, strict=True):
        draw_points(axes, group.x, group.y)
        title = f"{labels['group']} = {group.label}" if labels["group"] else labels["title"]
        axes.set(xlabel=labels["x_label"], ylabel=labels["y_label"], title=title)
        if axes is not panels[0]:
            axes.sharey(panels[0])
    legend, colors = {}, colormaps["viridis"](np.linspace(0.85, 0, len(fits)))
    for index, color in zip(np.argsort(quantiles)[::-1], colors, strict=True):
        for axes, curve in zip(panels, build_fit_curves(fits[index], x, by, at)[0], strict=True):
            (legend[f"{quantiles[index]:g}"],) = axes.plot(curve.grid, curve.fitted, color=color)
            if curve.confidence is not None and len(fits) <= _MAX_BANDS:
                axes.fill_between(curve.grid, *curve.confidence, color=color, alpha=0.15, lw=0)
    if labels["group"]:
        figure.suptitle(labels["title"])
    names = list(legend)[:: -(-len(legend) // _MAX_LEGEND_ENTRIES)]
    figure.legend(
        [legend[name] for name in names], names, title="quantile", loc="outside right upper"
    )
    return figure


@apply_plot_style
def plot_coefficient_paths(table: Table, moments: Moments) -> Figure:
    """Draw each coefficient across the quantiles, with its least-squares estimate. Of more than
    `_MAX_PANELS` coefficients, those with the largest test statistics are drawn."""
    least_squares = solve_moments(moments).coef
    columns = {name: np.reshape(values, (-1, len(least_squares))) for name, values in table.items()}
    order = columns["quantile"][:, 0].argsort()
    estimable = np.flatnonzero(~moments.aliased)
    scores = np.nan_to_num(np.abs(columns["statistic"][:, estimable])).max(axis=0)
    indices = np.sort(estimable[np.argsort(-scores, kind="stable")[:_MAX_PANELS]])
    figure, panels = create_panels(len(indices), columns=2 if len(indices) == 4 else 3)
    for axes, index in zip(panels, indices, strict=True):
        quantiles, estimate, lower, upper = (
            columns[name][order, index] for name in ("quantile", "estimate", "lower", "upper")
        )
        axes.plot(quantiles, estimate, "o-", color=BLUE, markersize=3, label="Estimate")
        axes.fill_between(
            quantiles, lower, upper, color=BLUE, alpha=0.2, lw=0, label="95% confidence"
        )
        axes.axhline(least_squares[index], color=ORANGE, ls="--", lw=1, label="Least squares")
        axes.set(xlabel="quantile", title=columns["term"][0, index], ylim=axes.get_ylim())
        axes.axhline(0, color=GREY, linewidth=0.8)
    if len(indices) < len(estimable):
        figure.suptitle(f"The {len(indices)} most significant of {len(estimable):,} coefficients")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=3)
    return figure
