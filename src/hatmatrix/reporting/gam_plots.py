"""Plots of an additive model: a panel for each smooth, and checks of the residuals."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure
lazy from scipy.spatial import KDTree

from hatmatrix.core.normal_scores import compute_normal_scores
from hatmatrix.core.types import Floats
from hatmatrix.reporting.canvas import (
    BLUE,
    GREY,
    ORANGE,
    apply_plot_style,
    create_panels,
    draw_points,
)

_MAX_TICKS = 1_000
# A surface is masked beyond this distance from the data, as a proportion of the axis ranges.
_MAX_DISTANCE = 0.1


class Panel(NamedTuple):
    """One smooth evaluated on a grid (empty for a random effect), with its data points."""

    title: str
    names: Sequence[str]
    grid: Sequence[Floats]
    estimate: Floats
    lower: Floats
    upper: Floats
    points: Sequence[Floats]
    partial: Floats | None


@apply_plot_style
def plot_effects(smooth_panels: Sequence[Panel], count: int) -> Figure:
    figure, all_axes = create_panels(len(smooth_panels), 2 if len(smooth_panels) <= 4 else 3)
    for axes, panel in zip(all_axes, smooth_panels, strict=True):
        (_draw_random_effect, _draw_curve, _draw_surface)[len(panel.names)](axes, panel)
        axes.set_title(panel.title)
    if count > len(smooth_panels):
        figure.suptitle(f"The first {len(smooth_panels)} of {count} smooths")
    return figure


def _draw_random_effect(axes: Any, panel: Panel) -> None:
    order, x = np.argsort(panel.estimate), compute_normal_scores(len(panel.estimate))
    axes.vlines(x, panel.lower[order], panel.upper[order], color=BLUE, alpha=0.25, linewidth=1)
    draw_points(axes, x, panel.estimate[order], BLUE)
    axes.plot(x, x * panel.estimate.std(), color=GREY, linewidth=0.8, linestyle="--")
    axes.set(xlabel="Normal quantile", ylabel="Effect of each level")


def _draw_curve(axes: Any, panel: Panel) -> None:
    (x,) = panel.grid
    axes.axhline(0, color=GREY, linewidth=0.6)
    if panel.partial is not None and len(panel.partial):
        # Outlying working residuals are omitted, so that they do not set the axis limits.
        low, high = np.quantile(panel.partial, [0.01, 0.99])
        is_inlier = np.abs(panel.partial - (low + high) / 2) <= high - low
        draw_points(axes, panel.points[0][is_inlier], panel.partial[is_inlier], "#8a8a8a")
    axes.fill_between(x, panel.lower, panel.upper, color=BLUE, alpha=0.25, linewidth=0)
    axes.plot(x, panel.estimate, color=BLUE, linewidth=1.8)
    if panel.points:
        ticks = np.unique(panel.points[0])
        ticks = ticks[:: len(ticks) // _MAX_TICKS + 1]
        transform = axes.get_xaxis_transform()
        axes.vlines(ticks, 0, 0.025, transform=transform, color="black", alpha=0.5, linewidth=0.5)
    axes.set(xlabel=panel.names[0], ylabel="Effect")


def _draw_surface(axes: Any, panel: Panel) -> None:
    side, grid = math.isqrt(len(panel.estimate)), np.column_stack(panel.grid)
    is_masked = np.zeros(len(grid), dtype=bool)
    if panel.points:
        points, ranges = np.column_stack(panel.points), np.ptp(grid, axis=0)
        is_masked = KDTree(points / ranges).query(grid / ranges)[0] > _MAX_DISTANCE
        subsample = points[:: len(points) // _MAX_TICKS + 1]
        axes.scatter(*subsample.T, s=2, color="black", alpha=0.4, linewidths=0, zorder=3)
    x, y = grid.T.reshape(2, side, side)
    z = np.ma.masked_array(panel.estimate, is_masked).reshape(side, side)
    size = float(np.abs(z).max()) or 1.0
    filled = axes.contourf(x, y, z, levels=12, cmap="RdBu_r", vmin=-size, vmax=size)
    axes.contour(filled, colors=GREY, linewidths=0.4)
    axes.figure.colorbar(filled, ax=axes, label="Effect")
    axes.set(xlabel=panel.names[0], ylabel=panel.names[1])


@apply_plot_style
def plot_residuals(
    response: str, y: Floats, mean: Floats, eta: Floats, residuals: Floats, expected: Floats | None
) -> Figure:
    """Plot residual diagnostics. `expected` are the reference quantiles, or None for normal."""
    figure, (quantiles, trend, histogram, agreement) = create_panels(4)
    label = "Residual" if expected is None else "Deviance residual"
    if expected is None:
        expected = compute_normal_scores(len(y)) * residuals.std()
    draw_points(quantiles, expected, np.sort(residuals))
    quantiles.axline((0, 0), slope=1, color=BLUE, linewidth=1)
    quantiles.set(title="Quantiles", xlabel="Expected under the model", ylabel=label)
    draw_points(trend, eta, residuals)
    trend.axhline(0, color=BLUE, linewidth=1)
    trend.set(title="Residuals", xlabel="Linear predictor", ylabel=label)
    histogram.hist(residuals, bins=min(max(math.isqrt(len(y)), 5), 60), color=BLUE, alpha=0.6)
    histogram.set(title="Distribution", xlabel=label, ylabel="Rows")
    draw_points(agreement, mean, y)
    groups = np.array_split(np.argsort(mean), min(max(len(y) // 20, 1), 20))
    averages = [[values[group].mean() for group in groups] for values in (mean, y)]
    agreement.plot(*averages, "o", color=ORANGE, markersize=4, label="Means of similar rows")
    agreement.axline((mean.mean(),) * 2, slope=1, color=BLUE, linewidth=1)
    agreement.set(title="Response against fit", xlabel="Fitted", ylabel=response)
    agreement.legend()
    return figure
