"""Residual diagnostic plots of a linear fit."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure
from scipy import special

from hatmatrix.core.normal_scores import compute_normal_scores
from hatmatrix.core.types import Floats
from hatmatrix.reporting.canvas import (
    BLUE,
    GREY,
    ORANGE,
    apply_plot_style,
    create_panels,
    draw_points,
    draw_trend,
)
from hatmatrix.reporting.tables import Table

_MAX_QUANTILES, _MAX_COLORED_POINTS = 3000, 20_000


@apply_plot_style
def plot_residuals(table: Table, label: Callable[[int], str], rank: int, labelled: int) -> Figure:
    """Plot the residual, Q-Q, scale-location and leverage panels, and label the extreme rows."""
    figure, (residual_axes, qq_axes, scale_axes, leverage_axes) = create_panels(4)
    fitted, z, leverage = table["fitted"], table["standardized"], table["leverage"]
    outlying, influential = (
        _find_largest(np.abs(values), labelled) for values in (z, table["cooks_distance"])
    )
    names = {index: label(int(table["row"][index])) for index in (*outlying, *influential)}

    def draw_panel(axes: Any, x: Floats, y: Floats, rows: Sequence[int], *texts: str) -> None:
        draw_points(axes, x, y)
        _annotate_points(axes, [(names[index], x[index], y[index]) for index in rows])
        axes.set(title=texts[0], xlabel=texts[1], ylabel=texts[2])

    sqrt_abs_z = np.sqrt(np.abs(z))
    draw_panel(
        residual_axes,
        fitted,
        table["residual"],
        outlying,
        "Residuals against the fit",
        "fitted",
        "residual",
    )
    draw_panel(
        scale_axes,
        fitted,
        sqrt_abs_z,
        outlying,
        "Scale and location",
        "fitted",
        "√|standardised residual|",
    )
    draw_panel(
        leverage_axes,
        leverage,
        z,
        influential,
        "Residuals against leverage",
        "leverage",
        "standardised residual",
    )
    draw_trend(residual_axes, fitted, table["residual"])
    draw_trend(scale_axes, fitted, sqrt_abs_z)
    for axes in (residual_axes, leverage_axes):
        axes.axhline(0, color=GREY, linewidth=0.7, linestyle=":")
    _draw_qq_plot(qq_axes, z, [(names[index], z[index]) for index in outlying])
    _draw_cook_contours(leverage_axes, rank)
    leverage_axes.locator_params("x", nbins=4)
    unit_leverage = np.flatnonzero(leverage == 1)[:labelled]
    if len(unit_leverage):
        leverage_axes.plot(
            np.ones(len(unit_leverage)), np.zeros(len(unit_leverage)), "x", color=ORANGE
        )
        leverage_axes.set_xlim(0, 1.05)
        _annotate_points(
            leverage_axes,
            [(", ".join(label(int(table["row"][index])) for index in unit_leverage), 1.0, 0.0)],
        )
    return figure


@apply_plot_style
def plot_robustness_weights(table: Table, label: Callable[[int], str]) -> Figure:
    """Plot the residuals and the weights of a robust fit, and label the largest outliers."""
    figure, (residual_axes, weight_axes) = create_panels(2)
    weights, residuals, rows = table["robustness_weight"], table["residual"], table["row"]
    is_low = weights < 0.5
    # More points would be drawn as a density, which has no colour.
    low_rows = np.flatnonzero(is_low)[:: is_low.sum() // _MAX_COLORED_POINTS + 1]
    largest = _find_largest(np.abs(residuals) * is_low, 6)
    for axes, x, y in ((residual_axes, table["fitted"], residuals), (weight_axes, rows, weights)):
        draw_points(axes, x[~is_low], y[~is_low])
        draw_points(axes, x[low_rows], y[low_rows], ORANGE)
    _annotate_points(
        residual_axes, [(label(int(rows[i])), table["fitted"][i], residuals[i]) for i in largest]
    )
    residual_axes.axhline(0, color=GREY, linewidth=0.7, linestyle=":")
    residual_axes.set(title="Residuals against the fit", xlabel="fitted", ylabel="residual")
    weight_axes.set(title="Weights (orange: below 0.5)", xlabel="row", ylabel="robustness weight")
    weight_axes.set_ylim(-0.05, 1.05)
    return figure


def _find_largest(values: Floats, count: int) -> list[int]:
    sizes = np.fmax(values, -1.0)
    rows = np.argpartition(-sizes, min(count, len(sizes)) - 1)[:count]
    return [int(row) for row in rows if sizes[row] > 0]


def _annotate_points(axes: Any, points: Sequence[tuple[str, float, float]]) -> None:
    """Label points on the side facing the centre, shifting labels down to avoid overlaps."""
    axes.autoscale_view()
    (left, right), (bottom, top) = axes.get_xlim(), axes.get_ylim()
    occupied: list[tuple[float, float]] = []
    for text, x, y in sorted(points, key=lambda point: -point[2]):
        x_fraction, y_fraction = (x - left) / (right - left), (y - bottom) / (top - bottom)
        label_y = y_fraction
        for other_x, other_y in occupied:
            if abs(other_x - x_fraction) < 0.2 and label_y > other_y - 0.05:
                label_y = other_y - 0.05
        occupied.append((x_fraction, label_y))
        side = -1 if x_fraction > 0.5 else 1
        axes.plot(x, y, "o", color=ORANGE, markersize=3.5, scalex=False, scaley=False)
        axes.annotate(
            text[:24],
            (x, y),
            (4 * side, 180 * (label_y - y_fraction)),
            textcoords="offset points",
            horizontalalignment="left" if side > 0 else "right",
            verticalalignment="center",
            fontsize=8,
            color=ORANGE,
        )


def _draw_qq_plot(axes: Any, z: Floats, extremes: Sequence[tuple[str, float]]) -> None:
    ordered = np.sort(z[np.isfinite(z)])
    count = len(ordered)
    ranks = np.arange(count)
    if count > _MAX_QUANTILES:  # Even spacing on the axis retains all of the tails.
        probabilities = special.ndtr(np.linspace(-6, 6, _MAX_QUANTILES))
        ranks = np.unique((count * probabilities).astype(np.intp))
    draw_points(axes, compute_normal_scores(count, ranks), ordered[ranks])
    _annotate_points(
        axes, [(t, compute_normal_scores(count, ordered.searchsorted(y)), y) for t, y in extremes]
    )
    axes.axline((0, 0), slope=1, color=BLUE, linewidth=1.2)
    axes.set(title="Normal Q-Q", xlabel="normal quantile", ylabel="standardised residual")


def _draw_cook_contours(axes: Any, rank: int) -> None:
    axes.set(xlim=(0, axes.get_xlim()[1]), ylim=axes.get_ylim())
    leverage = np.linspace(0, min(axes.get_xlim()[1], 1), 200)[1:]
    for distance, style in ((0.5, ":"), (1.0, "--")):
        bound = np.sqrt(distance * rank * (1 - leverage) / leverage)
        if bound[-1] < np.abs(axes.get_ylim()).max():
            axes.plot(leverage, np.array([bound, -bound]).T, style, color=BLUE, linewidth=0.9)
            axes.set_xlabel("leverage (Cook's distance: dotted 0.5, dashed 1)")


class PartialResiduals(NamedTuple):
    """One predictor's component of the fitted values, and the residuals."""

    x_label: str
    y_label: str
    x: Floats
    fitted: Floats
    residual: Floats


@apply_plot_style
def plot_partial_residuals(parts: Sequence[PartialResiduals], title: str, trend: bool) -> Figure:
    figure, all_axes = create_panels(len(parts), 2 if len(parts) <= 4 else 3)
    for axes, part in zip(all_axes, parts, strict=True):
        draw_points(axes, part.x, part.fitted + part.residual)
        indices = np.append(
            np.arange(0, len(part.x), 1 + len(part.x) // 500), [part.x.argmin(), part.x.argmax()]
        )
        indices = indices[np.argsort(part.x[indices])]
        axes.plot(part.x[indices], part.fitted[indices], color=BLUE)
        if trend:
            draw_trend(axes, part.x, part.fitted + part.residual, ORANGE)
        axes.set(xlabel=part.x_label, ylabel=part.y_label)
    figure.suptitle(title + " (blue: the model; orange: the trend)" * trend, x=0.01, ha="left")
    return figure
