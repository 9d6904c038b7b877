"""The plots of any model that has a family and a link."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from hatmatrix.design.batch import Batch
from hatmatrix.design.model_frame import FREQUENCY, require_frame
from hatmatrix.errors import HatmatrixError
from hatmatrix.families.exponential import Binomial
from hatmatrix.inference import binary_diagnostics
from hatmatrix.inference.margins import exponentiate_estimates
from hatmatrix.inference.quantile_residuals import compute_quantile_residuals
from hatmatrix.models.fit_plot import MAX_POINTS, get_response_label, plot_fit, subsample_block
from hatmatrix.models.fit_protocol import FitLike
from hatmatrix.models.inverse_prediction import get_distribution
from hatmatrix.models.linear.plots import plot_coefficients
from hatmatrix.models.margin_plots import plot_interaction, plot_means
from hatmatrix.models.margins import Margins
from hatmatrix.reporting import family_plots, fit_plots
from hatmatrix.reporting.tables import Table

_MAX_RESIDUALS = 20_000


def list_family_plots(
    fit: FitLike, get_margins: Callable[[], Margins]
) -> dict[str, Callable[[], Any]]:
    """The default is the fitted curve, or the means if every predictor is a factor."""
    plots: dict[str, Callable[[], Any]] = {
        "fit": partial(plot_fit, fit),
        "means": lambda: plot_means(fit, get_margins()),
        "interaction": lambda: plot_interaction(fit, get_margins()),
        "coefficients": partial(plot_coefficients, fit),
        "residuals": partial(_plot_quantile_residuals, fit),
        "quantile_residuals": partial(_plot_quantile_residuals, fit),
    }
    if fit.predictor.link.name in ("log", "logit"):
        plots["ratios"] = partial(_plot_ratios, fit)
    if isinstance(get_distribution(fit), Binomial):
        plots |= {"calibration": partial(_plot_calibration, fit), "roc": partial(_plot_roc, fit)}
    default = "means" if fit.design.inputs else "residuals"
    if not all(v.levels for v in (*fit.design.variables, *fit.design.extras.values())):
        default = "fit"
    return {default: plots[default]} | plots


def _collect_rows(fit: FitLike, max_count: int) -> Table:
    predictor, count = fit.predictor, fit.training.row_count

    def extract_rows(batch: Batch) -> Table:
        eta, ones = predictor.compute_eta(batch), np.ones(len(batch))
        table = {
            "y": batch.y,
            "eta": eta,
            "mean": predictor.link.invert(eta),
            "weight": ones if batch.weights is None else batch.weights,
            "frequency": batch.extras.get(FREQUENCY, ones),
        }
        return subsample_block(table, batch.first_ordinal + np.arange(len(batch)), count, max_count)

    return require_frame(fit.frame, "this plot").collect_arrays(extract_rows)


def _plot_quantile_residuals(fit: FitLike) -> Any:
    rows, dispersion = _collect_rows(fit, _MAX_RESIDUALS), fit.predictor.get_error_scale()[0] ** 2
    if not dispersion > 0:
        raise HatmatrixError(f"This plot needs a positive dispersion, not {dispersion:g}.")
    rows["weight"] = rows["weight"] / rows["frequency"]
    # A row with a frequency stands for that many observations.
    ends = rows["frequency"].cumsum()
    positions = np.linspace(0.5, ends[-1] - 0.5, min(round(ends[-1]), 2 * _MAX_RESIDUALS))
    y, eta, mean, weights = (
        rows[name][np.searchsorted(ends, positions)] for name in ("y", "eta", "mean", "weight")
    )
    residuals = compute_quantile_residuals(get_distribution(fit), y, mean, weights, dispersion)
    return family_plots.plot_quantile_residuals(eta, residuals)


def _plot_calibration(fit: FitLike) -> Any:
    rows = _collect_rows(fit, MAX_POINTS)
    trials, (fitted, observed) = binary_diagnostics.average_in_bins(
        rows["weight"], rows["mean"], rows["y"]
    )
    limits = binary_diagnostics.compute_wilson_limits(observed, trials)
    return family_plots.plot_calibration(fitted, observed, limits, get_response_label(fit))


def _plot_roc(fit: FitLike) -> Any:
    rows = _collect_rows(fit, MAX_POINTS)
    if not 0 < rows["y"].mean() < 1:
        raise HatmatrixError("The ROC curve needs both outcomes in the data.")
    curve = binary_diagnostics.compute_roc_curve(rows["y"], rows["mean"], rows["weight"])
    return family_plots.plot_roc_curve(*curve)


def _plot_ratios(fit: FitLike) -> Any:
    table = fit.tabulate_coefficients()
    table = {name: column[fit.design.intercept :] for name, column in table.items()}
    if not np.isfinite(table["estimate"]).any():
        raise HatmatrixError("This plot needs a finite coefficient besides the intercept.")
    name = "odds ratio" if fit.predictor.link.name == "logit" else "ratio of means"
    return fit_plots.plot_estimates(
        exponentiate_estimates(table),
        x_label=f"{name}, with 95% interval",
        title="Ratios",
        is_ratio=True,
    )
