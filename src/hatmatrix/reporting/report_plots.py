"""The plots that are specific to a report: the data, the fitted curves and the comparison."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib import dates, ticker
from matplotlib.figure import Figure

from hatmatrix.core.types import Floats, Ints
from hatmatrix.reporting.canvas import (
    BLUE,
    GREY,
    ORANGE,
    apply_plot_style,
    create_panels,
    draw_points,
    draw_trend,
)

_MAX_BOXES, _MAX_LABEL_LENGTH = 10, 22
_MIN_TREND_VALUES = 7


@apply_plot_style
def plot_overview(
    name: str, y: Floats, predictors: Mapping[str, tuple[Any, Sequence[str] | None]]
) -> Figure:
    """`predictors` maps each name to (values, None), or to (codes, levels) for a factor."""
    count = len(predictors) + 1
    figure, (first, *others) = create_panels(count, 2 if count in (2, 4) else 3)
    figure.set_size_inches(9.5, (2.6 if count > 4 else 3.2) * first.get_gridspec().nrows)
    first.hist(y, bins=min(max(int(len(y) ** 0.5), 5), 40), color=BLUE, alpha=0.7)
    _format_axis(first, y)
    first.set(xlabel=name, ylabel="Rows")
    for axes, (label, (x, levels)) in zip(others, predictors.items(), strict=True):
        if levels is None:
            x = _format_axis(axes, x)
            draw_points(axes, x, y)
            if len(np.unique(x[:: 1 + len(x) // 1000])) >= _MIN_TREND_VALUES:
                draw_trend(axes, x, y, ORANGE)
            axes.set(xlabel=label, ylabel=name)
        else:
            _draw_boxes(axes, x, levels, y)
            _format_axis(axes, y)
            axes.set(xlabel=name, ylabel=label)
    return figure


def _format_axis(axes: Any, x: Any, width: int = 30) -> Floats:
    """Set x ticks whose labels fit in `width` characters, and return `x` as coordinates."""
    if x.dtype.kind != "M":
        magnitude = np.abs(x[np.isfinite(x)]).max(initial=0.0)
        label_length = 8 if magnitude >= 1e4 or magnitude < 0.1 else 6
        axes.xaxis.set_major_locator(ticker.MaxNLocator(width // label_length, steps=(1, 2, 5, 10)))
        return x
    days = dates.date2num(x)
    span = np.nanmax(days) - np.nanmin(days)
    patterns = ((1500, "%Y"), (150, "%Y-%m"), (4, "%Y-%m-%d"), (-1, "%m-%d\n%H:%M"))
    pattern = next(pattern for min_span, pattern in patterns if span > min_span)
    count = max(width // (len(pattern) + 4), 3)
    axes.xaxis.set_major_locator(dates.AutoDateLocator(minticks=2, maxticks=count))
    axes.xaxis.set_major_formatter(dates.DateFormatter(pattern))
    return days


@apply_plot_style
def plot_curves(curves: Mapping[str, tuple[Any, Floats]], y_label: str) -> Figure:
    """`curves` maps each name to its grid, and the rows estimate, lower and upper."""
    figure, all_axes = create_panels(len(curves), 2 if len(curves) in (2, 4) else 3)
    figure.set_figheight(2.9 * all_axes[0].get_gridspec().nrows)
    for axes, (name, (grid, (estimate, lower, upper))) in zip(
        all_axes, curves.items(), strict=True
    ):
        x = _format_axis(axes, grid)
        axes.fill_between(x, lower, upper, color=BLUE, alpha=0.2, linewidth=0)
        axes.plot(x, estimate, color=BLUE)
        axes.set(xlabel=name, ylabel=y_label)
    return figure


@apply_plot_style
def plot_series(times: Any, y: Floats, fitted: Floats, labels: tuple[str, str]) -> Figure:
    figure, (axes,) = create_panels()
    figure.set_size_inches(9.5, 3.2)
    x = _format_axis(axes, times, 80)
    draw_points(axes, x, y)
    axes.plot(x, fitted, color=BLUE, linewidth=1.2)
    axes.set(xlabel=labels[0], ylabel=labels[1])
    return figure


def _draw_boxes(axes: Any, codes: Ints, levels: Sequence[str], y: Floats) -> None:
    counts = np.bincount(codes + 1, minlength=len(levels) + 1)[1:]
    frequent_codes = [
        code for code in np.argsort(-counts, kind="stable")[:_MAX_BOXES] if counts[code]
    ]
    groups = sorted(
        ((y[codes == code], levels[code]) for code in frequent_codes), key=lambda g: g[0].mean()
    )
    quantiles = np.array([np.quantile(values, [0.05, 0.25, 0.75, 0.95]) for values, _ in groups]).T
    positions = np.arange(len(groups))
    axes.hlines(positions, quantiles[0], quantiles[3], color=GREY, linewidth=1)
    axes.hlines(positions, quantiles[1], quantiles[2], color="#aaaaaa", linewidth=7)
    axes.plot([values.mean() for values, _ in groups], positions, "o", color=ORANGE, markersize=5)
    labels = [
        n if len(n) <= _MAX_LABEL_LENGTH else n[: _MAX_LABEL_LENGTH - 1] + "…" for _, n in groups
    ]
    axes.set_yticks(positions, labels)
    axes.set_ylim(-0.6, len(groups) - 0.4)


@apply_plot_style
def plot_comparison(
    names: Sequence[str],
    rmse: Floats,
    std_error: Floats,
    is_recommended: Sequence[bool],
    label: str,
) -> Figure:
    figure, (axes,) = create_panels()
    figure.set_size_inches(6.8, 0.9 + 0.28 * len(names))
    positions, colors = (
        -np.arange(len(names)),
        [ORANGE if flag else BLUE for flag in is_recommended],
    )
    axes.hlines(positions, rmse - std_error, rmse + std_error, colors=colors)
    axes.scatter(rmse, positions, c=colors, zorder=3)
    axes.axvline(rmse[0] + std_error[0], color=GREY, linestyle="--", linewidth=0.8)
    axes.set_yticks(positions, names)
    axes.set_xlabel(label)
    return figure
