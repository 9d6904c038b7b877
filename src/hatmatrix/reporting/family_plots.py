"""Diagnostic plots for a response that is not normal."""

import numpy as np
from matplotlib.figure import Figure
from scipy import special

from hatmatrix.core.types import Floats
from hatmatrix.reporting.canvas import (
    BLUE,
    GREY,
    apply_plot_style,
    create_panels,
    draw_points,
    draw_trend,
)

_MAX_CURVE_POINTS = 2000


@apply_plot_style
def plot_calibration(predicted: Floats, observed: Floats, limits: Floats, label: str) -> Figure:
    figure, (axes,) = create_panels()
    axes.axline((0, 0), slope=1, color=GREY, linestyle="--", linewidth=0.8)
    axes.vlines(predicted, *limits, color=BLUE, linewidth=1)
    axes.plot(predicted, observed, "o", color=BLUE, markersize=4.5)
    bounds = np.array([-0.02, 1.02]) * min(1.0, 1.1 * max(limits.max(), predicted.max()))
    axes.set(xlabel=f"fitted {label}", ylabel="observed proportion", xlim=bounds, ylim=bounds)
    axes.set(aspect="equal", title="Calibration, with 95% intervals")
    figure.set_figwidth(4.8)
    return figure


@apply_plot_style
def plot_roc_curve(false_positive: Floats, true_positive: Floats, area: float) -> Figure:
    figure, (axes,) = create_panels()
    shown = np.unique(np.linspace(0, len(true_positive) - 1, _MAX_CURVE_POINTS).round()).astype(int)
    axes.plot([0, 1], [0, 1], color=GREY, linestyle="--", linewidth=0.8)
    axes.plot(false_positive[shown], true_positive[shown], color=BLUE)
    axes.set(xlabel="false positive rate", ylabel="true positive rate", aspect="equal")
    axes.set_title(f"ROC curve of the rows used, AUC {area:.3f}")
    figure.set_figwidth(4.8)
    return figure


@apply_plot_style
def plot_quantile_residuals(eta: Floats, residuals: Floats) -> Figure:
    figure, (scatter, quantiles) = create_panels(2)
    scatter.axhline(0, color=GREY, linewidth=0.8)
    draw_points(scatter, eta, residuals)
    draw_trend(scatter, eta, residuals)
    scatter.set(xlabel="linear predictor", ylabel="quantile residual", title="Quantile residuals")
    ranks = np.arange(1, len(residuals) + 1)
    expected = special.ndtri((ranks - 0.5) / len(ranks))
    # The i-th of n uniform order statistics has the distribution Beta(i, n + 1 - i).
    knots = np.unique(np.searchsorted(expected, np.linspace(expected[0], expected[-1], 100)))
    band = special.betaincinv(ranks[knots], ranks[::-1][knots], np.array([[0.025], [0.975]]))
    quantiles.fill_between(expected[knots], *special.ndtri(band), color=BLUE, alpha=0.15, lw=0)
    quantiles.axline((0, 0), slope=1, color=BLUE, linewidth=1)
    draw_points(quantiles, expected, np.sort(residuals))
    quantiles.set(xlabel="normal quantile", ylabel="quantile residual")
    quantiles.set_title("Normal Q-Q, with a pointwise 95% band")
    return figure
