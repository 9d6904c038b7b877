"""The data of the effect plots and the residual plots of an additive model."""

import numpy as np
lazy from matplotlib.figure import Figure

from hatmatrix.data.source import Categorical
from hatmatrix.design.batch import Batch
from hatmatrix.design.design import Design
from hatmatrix.design.model_frame import ModelFrame
from hatmatrix.models.additive.data_summary import get_response
from hatmatrix.models.additive.effects import GRID_SIZES, build_effect_grid, compute_term_effect
from hatmatrix.models.additive.predictor import AdditivePredictor
from hatmatrix.reporting.tables import Table
lazy from hatmatrix.reporting import gam_plots

_MAX_PLOTTED_ROWS, _MAX_PANELS = 200_000, 36


def plot_effects(
    design: Design, predictor: AdditivePredictor, frame: ModelFrame | None, is_binary: bool
) -> Figure:
    data = None if frame is None else _collect_plot_data(predictor, frame)
    term_count = len(predictor.matrix.terms)
    indices = range(min(term_count, _MAX_PANELS))
    panels = [_build_panel(design, predictor, index, data, is_binary) for index in indices]
    return gam_plots.plot_effects(panels, term_count)


def plot_residuals(predictor: AdditivePredictor, frame: ModelFrame) -> Figure:
    data, family = _collect_plot_data(predictor, frame), predictor.family
    y, mean, eta, residuals, weights = (
        data[f"({name})"] for name in ("y", "mean", "eta", "deviance", "weights")
    )
    expected, scale = None, predictor.posterior.scale
    if family.distribution.name != "gaussian" and scale > 0:
        # Deviance residuals of small counts are not normal, so reference quantiles are simulated.
        rng, means = np.random.default_rng(0), np.tile(mean, (np.clip(100_000 // len(y), 1, 20), 1))
        simulated = family.distribution.draw_responses(rng, means, weights, scale)
        replicates = family.compute_deviance_residuals(simulated, eta, weights)
        expected = np.sort(replicates, axis=1).mean(axis=0)
    response = frame.design.response.text if frame.design.response else "y"
    return gam_plots.plot_residuals(response, y, mean, eta, residuals, expected)


def _collect_plot_data(predictor: AdditivePredictor, frame: ModelFrame) -> Table:
    """Return residuals, variables and partial residuals for a bounded subsample of the rows."""
    family, step = predictor.family, -(-frame.n // _MAX_PLOTTED_ROWS)

    def select_rows(batch: Batch) -> Table:
        block, (y, weights, _) = predictor.matrix.evaluate_batch(batch), get_response(batch)
        eta = predictor.compute_eta(batch, block)
        _, score, working_weight, _ = family.compute_derivatives(y, eta)
        working_residual = score / np.maximum(working_weight, 1e-150)
        table: Table = {
            "(y)": y,
            "(mean)": family.link.invert(eta),
            "(eta)": eta,
            "(deviance)": family.compute_deviance_residuals(y, eta, weights),
            "(weights)": weights,
        }
        for index, (band, span) in enumerate(block.bands):
            table[f"({index})"] = band.dot(predictor.basis_coef[span]) + working_residual
        for name, column in batch.extras.items():
            table[name] = column.codes if isinstance(column, Categorical) else column
        # A multiplicative hash of the row number is aperiodic and independent of the chunking.
        is_sampled = (batch.positions * 0.6180339887498949) % 1 < 1 / step
        return {name: column[is_sampled] for name, column in table.items()}

    return frame.collect_arrays(select_rows)


def _build_panel(
    design: Design, predictor: AdditivePredictor, index: int, data: Table | None, is_binary: bool
) -> gam_plots.Panel:
    term = predictor.matrix.terms[index]
    smooth = predictor.matrix.smooths[term.smooth]
    names = () if smooth.spec.is_random else smooth.spec.variables[:2]
    title, grid = f"{term.name}, edf {predictor.term_edf[index]:.1f}", build_effect_grid(smooth)
    if names and len(smooth.bounds) > 2:
        midpoints = {name: ends.mean() for name, ends in smooth.bounds.items() if name not in names}
        mesh = np.meshgrid(*(smooth.build_grid(n, GRID_SIZES[2]) for n in names), indexing="ij")
        grid = {name: np.full(mesh[0].size, midpoint) for name, midpoint in midpoints.items()}
        grid |= zip(names, map(np.ravel, mesh), strict=True)
        title += "\nat " + ", ".join(f"{name} = {value:.3g}" for name, value in midpoints.items())
    table = compute_term_effect(design, predictor, index, grid, 0.95)
    points, partial_residuals = [], None
    if data is not None:
        by = smooth.spec.by
        rows = slice(None) if term.level is None else data[str(by)] == term.level
        points = [data[name][rows] for name in names]
        # Partial residuals are uninformative for a binary response or a numeric `by`.
        if (by is None or smooth.by_levels) and not is_binary:
            partial_residuals = data[f"({term.smooth})"][rows]
    axes, curve = (
        [grid[name] for name in names],
        (table["estimate"], table["lower"], table["upper"]),
    )
    return gam_plots.Panel(title, names, axes, *curve, points, partial_residuals)
