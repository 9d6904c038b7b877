"""Plots of fitted curves and of estimates with their intervals."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure

from hatmatrix.core.types import Floats
from hatmatrix.reporting.canvas import (
    BLUE,
    GREY,
    PALETTE,
    apply_plot_style,
    create_panels,
    draw_markers,
    draw_points,
)
from hatmatrix.reporting.tables import Table

_MAX_GROUPED_POINTS = 6_000
_MAX_LABELS = 40


class Curve(NamedTuple):
    """Points, and a fit over a grid. Each band is a row of lower and a row of upper limits."""

    label: str
    x: Floats
    y: Floats
    grid: Floats
    fitted: Floats
    confidence: Floats | None
    prediction: Floats | None
    #: The number of trials behind each point, if the points are binned proportions.
    sizes: Floats | None = None


def _limit_probability_axis(axes: Any) -> tuple[float, float]:
    """Start at 0, and end at 1 unless all probabilities are below a half."""
    top = 1.0 if axes.dataLim.ymax > 0.5 else max(axes.dataLim.ymax, 1e-12)
    return -0.02 * top, 1.02 * top


@apply_plot_style
def plot_bands(
    curves: Sequence[Curve],
    *,
    x_label: str,
    y_label: str,
    title: str,
    group: str = "",
    is_probability: bool = False,
) -> Figure:
    figure, (axes,) = create_panels()
    # Density plots of several groups would overlap, so grouped points are subsampled.
    step = 1 + bool(group) * sum(len(curve.x) for curve in curves) // _MAX_GROUPED_POINTS
    max_size = max((c.sizes.max(initial=0) for c in curves if c.sizes is not None), default=0)
    legend: dict[str, Any] = {}
    for curve, color in zip(curves, PALETTE, strict=False):
        point_color = color if group else GREY
        if curve.sizes is None:
            draw_points(axes, curve.x[::step], curve.y[::step], point_color)
        elif len(curve.sizes):
            areas = 6 + 34 * curve.sizes / max_size
            points = axes.scatter(curve.x, curve.y, areas, point_color, alpha=0.8, linewidths=0)
            legend |= {} if group else {"Binned data": points}
        (legend[curve.label if group else "Fit"],) = axes.plot(curve.grid, curve.fitted, c=color)
        if curve.confidence is not None:
            band = axes.fill_between(curve.grid, *curve.confidence, color=color, alpha=0.2, lw=0)
            legend |= {} if group else {"95% confidence": band}
        if curve.prediction is not None:
            lines = axes.plot(curve.grid, curve.prediction.T, c=color, ls="--", lw=0.9)
            legend["95% prediction"] = lines[0]
    axes.set(xlabel=x_label, ylabel=y_label, title=title)
    if is_probability:
        axes.set_ylim(_limit_probability_axis(axes))
    figure.legend(legend.values(), legend, title=group or None, loc="outside right upper")
    return figure


@apply_plot_style
def plot_estimates(table: Table, *, x_label: str, title: str, is_ratio: bool = False) -> Figure:
    """Plot estimates with intervals, at most `_MAX_LABELS` with the largest test statistics."""
    abs_statistics = np.nan_to_num(np.abs(table["statistic"]))
    rows = np.sort(np.argsort(-abs_statistics, kind="stable")[:_MAX_LABELS])
    if len(rows) < len(abs_statistics):
        title += f": the {len(rows)} most significant of {len(abs_statistics):,}"
    figure, (axes,) = create_panels()
    figure.set_figheight(max(2.4, 1.2 + 0.22 * len(rows)))
    positions = np.arange(len(rows))
    axes.set_xscale("log" if is_ratio else "linear")
    axes.axvline(int(is_ratio), color=GREY, linewidth=0.8)
    axes.hlines(positions, table["lower"][rows], table["upper"][rows], color=BLUE)
    axes.plot(table["estimate"][rows], positions, "o", color=BLUE, markersize=4)
    axes.set_yticks(positions, [table["term"][row] for row in rows])
    axes.set(xlabel=x_label, title=title, ylim=(max(len(rows), 1) - 0.5, -0.5))
    return figure


@apply_plot_style
def plot_means(
    levels: Sequence[str], lines: Mapping[str, Table], *, x_label: str, y_label: str, group: str
) -> Figure:
    """Plot the mean and interval of each level, connected if there are several `lines`."""
    figure, (axes,) = create_panels()
    positions, handles = np.arange(len(levels)), []
    for index, table in enumerate(lines.values()):
        x = positions + (index - (len(lines) - 1) / 2) * 0.2 / len(lines)
        handles += axes.plot(x, table["estimate"], "o-" if group else "o", markersize=5)
        axes.vlines(x, table["lower"], table["upper"], color=handles[-1].get_color())
    step = 1 + len(levels) // _MAX_LABELS
    needs_rotation = sum(len(level) + 2 for level in levels[::step]) > 60
    axes.set_xticks(positions[::step], levels[::step], rotation=90 if needs_rotation else 0)
    axes.set(xlabel=x_label, ylabel=y_label, xlim=(-0.5, len(levels) - 0.5))
    axes.set_title("Adjusted means with 95% intervals")
    if group:
        figure.legend(handles, lines, title=group, loc="outside right upper")
    return figure


@apply_plot_style
def plot_profile(
    powers: Floats, log_likelihood: Floats, best: float, interval: tuple[float, float]
) -> Figure:
    """Plot the profile log-likelihood of the Box-Cox power, within 9 of its maximum."""
    figure, (axes,) = create_panels()
    lower, upper = np.clip(interval, powers[0], powers[-1])
    is_visible = log_likelihood >= log_likelihood.max() - 9
    axes.plot(powers[is_visible], log_likelihood[is_visible], color=BLUE)
    axes.axvspan(lower, upper, color=BLUE, alpha=0.15, linewidth=0, label="95% interval")
    draw_markers(axes, {f"best: {best:.4g}": best})
    axes.set(xlabel="power", ylabel="log-likelihood", title="Box-Cox profile")
    return figure
