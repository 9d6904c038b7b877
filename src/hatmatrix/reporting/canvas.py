"""The figure that every plot is drawn on. Importing it imports matplotlib."""

import functools
import io
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib import font_manager, ticker
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler
from matplotlib.text import Text
lazy from matplotlib import pyplot

from hatmatrix.core.types import Floats
from hatmatrix.errors import escape_control_characters

# Okabe and Ito's colours, which colour-blind readers can distinguish.
PALETTE = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#7F3C8D", "#555555")
BLUE, ORANGE = PALETTE[:2]
GREY = "#666666"

_CHINESE_FONTS = (
    "Noto Sans CJK SC",
    "Noto Sans SC",
    "Source Han Sans SC",
    "PingFang SC",
    "Hiragino Sans GB",
    "Microsoft YaHei",
    "SimHei",
    "WenQuanYi Micro Hei",
    "WenQuanYi Zen Hei",
    "Noto Sans CJK JP",
    "Arial Unicode MS",
)
_MAX_POINTS = 20_000
_rc_params_lock = threading.RLock()


@functools.cache
def _get_rc_params() -> dict[Any, Any]:
    installed = {font.name for font in font_manager.fontManager.ttflist}
    return {
        "font.family": ["DejaVu Sans", *[name for name in _CHINESE_FONTS if name in installed][:1]],
        "font.size": 9.5,
        "text.parse_math": False,
        "text.usetex": False,
        "axes.formatter.use_mathtext": False,
        "axes.prop_cycle": cycler(color=PALETTE),
        "axes.spines.top": False,
        "axes.spines.right": False,
        "axes.titlesize": 10.5,
        "axes.titlelocation": "left",
        "legend.frameon": False,
        "legend.fontsize": 8.5,
    }


@contextmanager
def _apply_style() -> Iterator[None]:
    with _rc_params_lock, mpl.rc_context(_get_rc_params()):
        yield


def apply_plot_style[**P](draw: Callable[P, Figure]) -> Callable[P, Figure]:
    """Run `draw` under the library's rcParams, which disable mathtext and add a CJK font."""
    return _apply_style()(draw)


class Canvas(Figure):
    """A figure that is not registered with pyplot, so it is garbage-collected normally."""

    def draw(self, renderer: Any) -> None:
        # Tick labels are created at draw time, and LogFormatter would produce mathtext.
        for axis in (axis for axes in self.axes for axis in (axes.xaxis, axes.yaxis)):
            if isinstance(axis.get_major_formatter(), ticker.LogFormatter):
                axis.set_major_formatter(ticker.FuncFormatter(_format_tick))
                low, high = sorted(axis.get_view_interval())
                if high < 30 * low:
                    axis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))
                if high < 4 * low:
                    axis.set_major_locator(ticker.MaxNLocator(5))
                axis.set_minor_formatter(ticker.NullFormatter())
            elif not isinstance(axis.get_major_formatter(), ticker.ScalarFormatter):
                locations = axis.get_majorticklocs()
                labels = axis.get_major_formatter().format_ticks(list(locations))
                if (escaped := list(map(escape_control_characters, labels))) != labels:
                    axis.set_ticks(locations, escaped)
        for text in self.findobj(Text):
            text.set_text(escape_control_characters(text.get_text(), keep_newlines=True))
        with _apply_style():
            super().draw(renderer)

    def show(self, warn: bool = True) -> None:
        """Open the figure in a window."""
        pyplot.figure(FigureClass=lambda **_: self)  # type: ignore[arg-type]
        pyplot.show()

    def _repr_png_(self) -> bytes:
        buffer = io.BytesIO()
        self.savefig(buffer, format="png")
        return buffer.getvalue()


def _format_tick(value: float, position: Any) -> str:
    return f"{value:g}"


def create_panels(count: int = 1, columns: int = 2) -> tuple[Figure, list[Any]]:
    """Return a figure and its `count` axes, in row-major order."""
    columns = min(columns, count)
    rows = -(-count // columns)
    size = (6.8, 4.4) if count == 1 else (min(4.4 * columns, 11.5), 3.3 * rows)
    figure = Canvas(figsize=size, dpi=110, layout="constrained")
    return figure, [figure.add_subplot(rows, columns, index + 1) for index in range(count)]


def draw_points(axes: Any, x: Floats, y: Floats, color: str = GREY) -> None:
    """Draw points, or above `_MAX_POINTS` a log density in which a single point is visible."""
    finite = np.isfinite(x) & np.isfinite(y)
    x, y = x[finite], y[finite]
    if len(x) <= _MAX_POINTS:
        density_ratio = max(len(x), 100) / 100
        size, alpha = max(18 / density_ratio**0.4, 2), max(0.75 / density_ratio**0.25, 0.2)
        axes.scatter(
            x, y, s=size, color=color, alpha=alpha, linewidths=0, rasterized=density_ratio > 20
        )
        return
    bins = 140
    edges = [np.linspace(v.min(), v.max() if np.ptp(v) else v.min() + 1, bins + 1) for v in (x, y)]
    x_bins, y_bins = (
        np.minimum(((v - e[0]) * (bins / (e[-1] - e[0]))).astype(np.intp), bins - 1)
        for v, e in zip((x, y), edges, strict=True)
    )
    counts = np.bincount(y_bins * bins + x_bins, minlength=bins * bins).reshape(bins, bins)
    colormap = mpl.colors.LinearSegmentedColormap.from_list("density", ["#c4c4c4", "#303030"])
    density = np.ma.masked_array(np.log(np.maximum(counts, 1)), counts == 0)
    axes.use_sticky_edges = False
    axes.pcolormesh(*edges, density, cmap=colormap, rasterized=True, zorder=0.5)


def draw_trend(axes: Any, x: Floats, y: Floats, color: str = BLUE) -> None:
    """Draw a local linear trend, computed from 200 bins."""
    is_finite = np.isfinite(x) & np.isfinite(y)
    x, y = x[is_finite], y[is_finite]
    if len(x) < 10 or not np.ptp(x):
        return
    low, high = np.quantile(
        x[:: 1 + len(x) // 10_000], [0.0, 1.0] if len(x) < 500 else [0.002, 0.998]
    )
    is_inside = (x >= low) & (x <= high)
    u, y = (x[is_inside] - low) / ((high - low) or 1.0), y[is_inside]
    bins = (u * 199).astype(np.intp)
    count, total = np.bincount(bins, minlength=200), np.bincount(bins, y, minlength=200)
    grid = np.linspace(0, 1, 60)
    distances = (np.arange(200) + 0.5) / 199 - grid[:, None]
    kernel = np.exp(-0.5 * (distances / max(0.4 * len(x) ** -0.25, 0.04)) ** 2)
    s0, s1, s2 = ((kernel * distances**power) @ count for power in range(3))
    s2 = s2 + 1e-3 * s0  # keeps the slope finite where one bin has all the weight
    fit = (s2 * (kernel @ total) - s1 * ((kernel * distances) @ total)) / (
        s0 * s2 - s1 * s1 + 1e-300
    )
    axes.plot(low + grid * (high - low), fit, color=color, linewidth=1.2, scaley=False)


def draw_markers(axes: Any, marks: Mapping[str, float]) -> None:
    """Draw a labelled vertical line at each value."""
    for index, (label, value) in enumerate(marks.items()):
        color = PALETTE[1:][index % (len(PALETTE) - 1)]
        axes.axvline(value, color=color, linestyle="--", linewidth=1, label=label)
    if marks:
        axes.legend()


@apply_plot_style
def plot_criterion(
    x: Floats,
    y: Floats,
    *,
    x_label: str,
    y_label: str,
    marks: Mapping[str, float],
    std_error: Floats | None = None,
    log_x: bool = False,
    title: str = "",
) -> Figure:
    """Plot a selection criterion against its tuning parameter, and mark the selected values."""
    figure, (axes,) = create_panels()
    if std_error is not None:
        axes.vlines(x, y - std_error, y + std_error, color="#bbbbbb", linewidth=1)
    axes.plot(x, y, marker="o", markersize=3, color=BLUE)
    if log_x:
        axes.set_xscale("log")
    elif np.array_equal(x, np.round(x)):
        axes.xaxis.set_major_locator(ticker.MaxNLocator(integer=True))
    axes.set(xlabel=x_label, ylabel=y_label, title=title)
    draw_markers(axes, marks)
    return figure
