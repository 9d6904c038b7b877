"""The importance and partial-dependence plots of a random forest."""

from collections.abc import Mapping

from matplotlib.dates import ConciseDateFormatter
from matplotlib.figure import Figure

from hatmatrix.reporting.canvas import BLUE, GREY, apply_plot_style, create_panels
from hatmatrix.reporting.tables import Table

_MAX_BARS, _MAX_TICK_LABELS = 20, 12


@apply_plot_style
def plot_importance(table: Table) -> Figure:
    figure, (axes,) = create_panels()
    terms, importance, std_error = (column[:_MAX_BARS] for column in table.values())
    axes.barh(range(len(terms)), importance, xerr=std_error, color=BLUE, ecolor=GREY)
    axes.set_yticks(range(len(terms)), terms)
    axes.invert_yaxis()
    axes.set(xlabel="increase in mean squared error", title="Permutation importance")
    return figure


@apply_plot_style
def plot_partial_dependence(curves: Mapping[str, Table], y_label: str) -> Figure:
    """Plot each input's `estimate` against its `value`, on a common vertical scale."""
    column_count = 2 if len(curves) == 4 else 3
    figure, panels = create_panels(len(curves), column_count)
    for index, (axes, (name, curve)) in enumerate(zip(panels, curves.items(), strict=True)):
        values, estimates = curve["value"], curve["estimate"]
        if isinstance(values, list):
            positions, step = range(len(values)), 1 + (len(values) - 1) // _MAX_TICK_LABELS
            axes.plot(positions, estimates, "o", color=BLUE)
            axes.set_xticks(positions[::step], values[::step])
            axes.tick_params("x", labelrotation=90 * (sum(map(len, values[::step])) > 24))
            axes.margins(x=0.15)
        else:
            axes.plot(values, estimates, marker="o", markersize=2.5, color=BLUE)
            if values.dtype.kind == "M":
                axes.xaxis.set_major_formatter(ConciseDateFormatter(axes.xaxis.get_major_locator()))
        if index:
            axes.sharey(panels[0])
        axes.set(xlabel=name, ylabel="" if index % column_count else y_label)
    panels[0].autoscale(axis="y")
    panels[0].set_title("Partial dependence")
    return figure
