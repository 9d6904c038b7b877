"""Plots along a penalty: coefficient paths, ridge traces and cross-validation curves."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure

from hatmatrix.core.types import Floats, Ints
from hatmatrix.reporting.canvas import (
    GREY,
    PALETTE,
    apply_plot_style,
    create_panels,
    plot_criterion,
)
from hatmatrix.reporting.numbers import format_number

_MAX_LINES = 2000


def _draw_paths(axes: Any, x: Floats, coef: Floats, names: Sequence[str]) -> None:
    """Draw a line per column. The largest are coloured and labelled, and the others are grey."""
    sizes = np.abs(coef).max(axis=0)
    order = np.argsort(-sizes, kind="stable")[: min(np.count_nonzero(sizes), _MAX_LINES)]
    labelled, others = order[: len(PALETTE)], order[len(PALETTE) :]
    axes.axhline(0, color=GREY, linewidth=0.5)
    lines = [np.column_stack([x, coef[:, column]]) for column in others]
    axes.add_collection(LineCollection(lines, colors="#bbbbbb", linewidths=0.6))
    handles = [
        axes.plot(x, coef[:, column], color=color, marker="o" if len(x) == 1 else None)[0]
        for column, color in zip(sorted(labelled), PALETTE, strict=False)
    ]
    if handles:
        labels = [names[column] for column in sorted(labelled)]
        axes.figure.legend(handles, labels, loc="outside right upper")
    if x.min() > 0:
        axes.set_xscale("log")


def _add_nonzero_axis(axes: Any, penalties: Floats, nonzero: Ints) -> None:
    indices = np.unique(np.linspace(0, len(penalties) - 1, 10).round().astype(int))
    top_axis = axes.secondary_xaxis("top")
    top_axis.set_xticks(penalties[indices], [f"{count:,}" for count in nonzero[indices]])
    top_axis.minorticks_off()
    top_axis.set_xlabel("Non-zero coefficients")


def _select_positive(penalties: Floats) -> Any:
    """Return an index of the positive penalties, for a log axis, or of all if none is positive."""
    return penalties > 0 if penalties.any() else slice(None)


def _draw_marker(axes: Any, x: float, label: str, is_chosen: bool, height: float) -> None:
    """Draw a labelled vertical line. Decreasing heights keep the lines off the labels."""
    color, style = ("black", "-") if is_chosen else (GREY, ":")
    axes.axvline(x, ymax=height, color=color, linestyle=style, linewidth=0.9)
    placement = {"transform": axes.get_xaxis_transform(), "va": "top"}
    axes.text(x, height, f" {label}", color=color, fontsize=8, **placement)


@apply_plot_style
def plot_path(
    penalties: Floats, coef: Floats, names: Sequence[str], marks: Mapping[str, float]
) -> Figure:
    figure, (axes,) = create_panels()
    visible = _select_positive(penalties)
    _draw_paths(axes, penalties[visible], coef[visible], names)
    _add_nonzero_axis(axes, penalties[visible], np.count_nonzero(coef[visible], axis=1))
    for index, (label, penalty) in enumerate(marks.items()):
        _draw_marker(
            axes, max(penalty, penalties[visible].min()), label, False, 0.99 - 0.05 * index
        )
    axes.set(xlabel="Penalty", ylabel="Coefficient per SD of its column")
    return figure


@apply_plot_style
def plot_cv_error(
    penalties: Floats,
    error: Floats,
    std_error: Floats,
    nonzero: Ints,
    marks: Mapping[str, float],
    loss: str,
) -> Figure:
    visible = np.isfinite(error) & ((penalties > 0) | (not penalties.any()))
    figure = plot_criterion(
        penalties[visible],
        error[visible],
        x_label="Penalty",
        y_label=f"Cross-validated {loss}",
        marks={f"{label}: {format_number(penalty)}": penalty for label, penalty in marks.items()},
        std_error=std_error[visible],
        log_x=bool(penalties.any()),
    )
    _add_nonzero_axis(figure.axes[0], penalties[visible], nonzero[visible])
    return figure


def plot_mix_error(
    mixes: Floats, error: Floats, std_error: Floats, chosen: float, loss: str
) -> Figure:
    marks = {f"chosen: {chosen:g}": chosen}
    label = "Mix (each at its best penalty)"
    return plot_criterion(
        mixes,
        error,
        x_label=label,
        y_label=f"Cross-validated {loss}",
        marks=marks,
        std_error=std_error,
    )


@apply_plot_style
def plot_trace(
    ks: Floats, coef: Floats, names: Sequence[str], rules: Mapping[str, float], chosen: str
) -> Figure:
    """Plot the ridge trace and mark each rule's k. k = 0 is drawn at the left edge."""
    figure, (axes,) = create_panels()
    figure.set_figheight(5.4)
    _draw_paths(axes, ks, coef, names)
    marks = sorted((k, rule) for rule, k in rules.items() if k == k)
    low, high = axes.get_ylim()
    axes.set_ylim(low, high + (high - low) * 0.055 * len(marks))
    axes.set_yticks([tick for tick in axes.get_yticks() if low <= tick <= high])
    for index, (k, rule) in enumerate(marks):
        label = f"{rule} {format_number(k, 3)}"
        _draw_marker(axes, max(k, ks[0]), label, rule == chosen, 0.99 - 0.036 * index)
    axes.set(xlabel="k", ylabel="Standardised coefficient")
    return figure
