"""The data of the diagnostic plots of a linear fit."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from hatmatrix.design.batch import Batch
from hatmatrix.errors import HatmatrixError
from hatmatrix.formula.parser import list_column_names
from hatmatrix.inference.influence import ResidualBlock
from hatmatrix.inference.residual_diagnostics import ResidualSummary
from hatmatrix.models.fit_plot import MAX_GROUPS, MAX_POINTS, plot_fit, subsample_block
from hatmatrix.models.fit_protocol import FitLike
from hatmatrix.models.inverse_prediction import get_factor_inputs, list_numeric_inputs
from hatmatrix.models.linear.model import LeastSquaresModel
from hatmatrix.models.margin_plots import plot_interaction, plot_means
from hatmatrix.models.margins import Margins
from hatmatrix.reporting import fit_plots, residual_plots
from hatmatrix.reporting.tables import Table

_MAX_PANELS = 12
_LABELED_ROW_COUNT = 3


def has_one_numeric_input(fit: FitLike) -> bool:
    """Whether one plot can show the unadjusted data with the whole fit."""
    groups = [
        levels for levels in get_factor_inputs(fit.design).values() if len(levels) <= MAX_GROUPS
    ]
    other_count = len(fit.design.inputs) - len(groups[:1])
    return other_count == 1 and len(list_numeric_inputs(fit)) == 1


def _plot_residuals(fit: LeastSquaresModel, summary: ResidualSummary | None) -> Any:
    count = fit.n
    extreme = (
        []
        if summary is None
        else [t["row"][:_LABELED_ROW_COUNT] for t in summary.extremes.values()]
    )
    extreme_rows = np.concatenate(extreme) if extreme else np.zeros(0)

    def extract_points(block: ResidualBlock) -> Table:
        table = {"row": block.positions, "fitted": block.fitted, "residual": block.errors}
        measures = block.compute_influence(count)
        table |= {name: measures[name] for name in ("standardized", "leverage", "cooks_distance")}
        return subsample_block(
            table, block.ordinals, count, is_required=np.isin(block.positions, extreme_rows)
        )

    table, source = (
        fit.collect_residuals("this plot", extract_points),
        fit.get_frame("this plot").source,
    )
    return residual_plots.plot_residuals(
        table, lambda row: str(source.row_label(row)), fit.solution.rank, _LABELED_ROW_COUNT
    )


def _select_significant_columns(fit: FitLike, columns: list[int]) -> list[int]:
    if not columns:
        raise HatmatrixError("The model has no term that this plot can show.")
    statistics = np.nan_to_num(np.abs(fit.tabulate_coefficients()["statistic"][columns]))
    return sorted(np.array(columns)[np.argsort(-statistics, kind="stable")[:_MAX_PANELS]].tolist())


def _plot_added_variables(fit: FitLike, model: LeastSquaresModel) -> Any:
    """The residuals of the response on the other columns, against those of each column."""
    solution, design, count = model.solution, model.design, model.n
    free = np.flatnonzero(solution.covariance_factor.any(axis=1) & ~solution.aliased)
    columns = _select_significant_columns(
        fit, [column for column in free.tolist() if column >= design.intercept]
    )
    factor = solution.covariance_factor[columns]
    directions = solution.shifted_covariance_factor @ (factor.T / (factor * factor).sum(axis=1))

    def extract_points(block: ResidualBlock) -> Table:
        table = {"x": block.apply_sqrt_weights(block.rows.dot(directions)), "errors": block.errors}
        return subsample_block(table, block.ordinals, count, MAX_POINTS // 4)

    table, response, parts = (
        model.collect_residuals("this plot", extract_points),
        fit.get_response_inverse("fitted").label,
        [],
    )
    for x, column in zip(table["x"].T, columns, strict=True):
        labels = f"{design.names[column]} | others", f"{response} | others"
        parts.append(
            residual_plots.PartialResiduals(*labels, x, solution.coef[column] * x, table["errors"])
        )
    return residual_plots.plot_partial_residuals(parts, "Added-variable plots", trend=False)


def _plot_partial_residuals(fit: FitLike, model: LeastSquaresModel) -> Any:
    """The terms in each numeric input alone plus the residuals, against that input."""
    solution, design, count = model.solution, model.design, model.n
    input_columns: dict[str, list[int]] = {name: [] for name in list_numeric_inputs(fit)}
    for term in design.terms:
        inputs = {
            name
            for column in term.variables
            for name in list_column_names(design.variables[column].node)
        }
        if len(inputs) == 1 and (name := inputs.pop()) in input_columns:
            input_columns[name] += term.columns
    first_columns = {columns[0]: name for name, columns in input_columns.items() if columns}
    names = [
        first_columns[column] for column in _select_significant_columns(fit, list(first_columns))
    ]
    coef = np.zeros((len(design.names), len(names)))
    for index, name in enumerate(names):
        coef[input_columns[name], index] = solution.coef[input_columns[name]]

    def extract_points(batch: Batch) -> Table:
        table = {
            "x": np.array([batch.get_input(name) for name in names], dtype=np.float64).T,
            "part": batch.subtract_shift(solution.shift).dot(coef),
            "residual": solution.compute_residuals(batch),
        }
        return subsample_block(
            table, batch.first_ordinal + np.arange(len(batch)), count, MAX_POINTS // 4
        )

    table = model.get_frame("this plot").collect_arrays(extract_points)
    parts = [
        residual_plots.PartialResiduals(
            name, "term + residual", x, part - part.mean(), table["residual"]
        )
        for name, x, part in zip(names, table["x"].T, table["part"].T, strict=True)
    ]
    return residual_plots.plot_partial_residuals(parts, "Partial-residual plots", trend=True)


def plot_coefficients(fit: FitLike) -> Any:
    first = int(fit.design.intercept and len(fit.design.names) > 1)
    table = {name: column[first:] for name, column in fit.tabulate_coefficients().items()}
    return fit_plots.plot_estimates(
        table, x_label="estimate, with 95% interval", title="Coefficients"
    )


def list_linear_plots(
    fit: FitLike,
    model: LeastSquaresModel,
    get_summary: Callable[[], ResidualSummary | None],
    get_margins: Callable[[], Margins],
) -> dict[str, Callable[[], Any]]:
    fit_plot = {"fit": partial(plot_fit, fit)}
    plots: dict[str, Callable[[], Any]] = {
        "residuals": lambda: _plot_residuals(model, get_summary()),
        "added_variable": partial(_plot_added_variables, fit, model),
        "partial_residual": partial(_plot_partial_residuals, fit, model),
        "coefficients": partial(plot_coefficients, fit),
        "means": lambda: plot_means(fit, get_margins()),
        "interaction": lambda: plot_interaction(fit, get_margins()),
    }
    return fit_plot | plots if has_one_numeric_input(fit) else plots | fit_plot
