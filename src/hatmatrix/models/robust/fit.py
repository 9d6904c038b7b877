"""The result of `robust_regression`."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
lazy from matplotlib.figure import Figure

from hatmatrix.core.note import Note
from hatmatrix.data.types import DataFrame
from hatmatrix.design.batch import Batch
from hatmatrix.design.frequency import get_precisions
from hatmatrix.errors import HatmatrixError, check_keywords
from hatmatrix.inference.finding import Finding
from hatmatrix.models.capabilities import COEFFICIENTS, COVARIANCE
from hatmatrix.models.fit import Fit
from hatmatrix.models.linear.fit import build_linear_fields
from hatmatrix.models.linear.model import LeastSquaresModel
from hatmatrix.models.predictor import LinearPredictor
from hatmatrix.models.robust.covariance import ASYMPTOTIC
from hatmatrix.models.training_summary import TrainingSummary
from hatmatrix.reporting.tables import Table
from hatmatrix.solvers.robust.psi import PSI_FUNCTIONS, Psi
lazy from hatmatrix.models.fit_plot import plot_fit, subsample_block
lazy from hatmatrix.models.linear import summary as linear_summary
lazy from hatmatrix.models.linear.collinearity import Collinearity, compute_collinearity
lazy from hatmatrix.models.linear.nested import build_omitted_equations, check_same_rows
lazy from hatmatrix.models.linear.plots import plot_coefficients
lazy from hatmatrix.models.linear.term_tests import build_anova_table
lazy from hatmatrix.models.robust import notes
lazy from hatmatrix.reporting.residual_plots import plot_robustness_weights

_TITLES = {"mm": "MM", "huber": "Huber", "bisquare": "bisquare", "hampel": "Hampel"}


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class RobustFit(Fit):
    """A robust linear model. `least_squares` is the problem under the final robustness weights.

    `weight_scale` is the scale of those weights: sigma, or for an exact fit the rounding error.
    """

    capabilities = frozenset((COEFFICIENTS, COVARIANCE))

    predictor: LinearPredictor
    least_squares: LeastSquaresModel
    method: str
    converged: bool
    weight_scale: float = math.nan

    @check_keywords
    def anova(self, type: int | str = 2) -> DataFrame:
        """The Wald F test of each term, of the same types as for `ols`.

        >>> fit = hm.robust_regression("breaks ~ wool * tension", "examples/warpbreaks.csv")
        >>> fit.anova()["df"].to_list()
        [1, 2, 2, 48]
        """
        table = build_anova_table(self.least_squares, type)
        del table["sum_sq"]
        return self.convert_table(table)

    def collinearity(self) -> Collinearity:
        """As for `ols`, for the columns under the robustness weights."""
        return compute_collinearity(self.least_squares, self.convert_table)

    def tabulate_nested_tests(self, fits: Sequence[Fit]) -> Table:
        if any(fit.title != self.title for fit in fits):
            titles = ", ".join(fit.title for fit in fits)
            raise HatmatrixError(f"anova compares robust fits of one method, not: {titles}.")
        models, tests = [fit.least_squares for fit in fits if fit.least_squares], [(math.nan,) * 3]
        for a, b in itertools.pairwise(fits):
            check_same_rows((a.n, b.n), (a.frame, b.frame))
        for pair in itertools.pairwise(models):
            small, large = sorted(pair, key=lambda model: model.solution.rank)
            test = large.estimates.test(build_omitted_equations(small, large))
            tests.append((test["df"], test["statistic"], test["p_value"]))
        return {
            "model": [fit.formula for fit in fits],
            "df_residual": np.array([model.n - model.solution.rank for model in models]),
            **dict(zip(("df", "statistic", "p_value"), np.array(tests).T, strict=True)),
        }

    def tabulate_observations(self) -> Table:
        return self.get_frame("observations").collect_arrays(self._bind_tabulation())

    def compute_statistics(self) -> dict[str, Any]:
        """R-squared is that of Renaud and Victoria-Feser (2010)."""
        statistics = linear_summary.compute_statistics(self.least_squares)
        for name in ("log_likelihood", "aic", "bic"):
            del statistics[name]
        weighted, df = statistics["r_squared"], statistics["df_residual"]
        factor = _compute_consistency_factor(PSI_FUNCTIONS[self.method])
        r_squared = weighted / (weighted + factor * (1 - weighted))
        adjusted = 1 - (1 - r_squared) * (self.n - self.design.intercept) / df if df else math.nan
        return statistics | {
            "sigma": self.estimates.sigma,
            "r_squared": r_squared,
            "adj_r_squared": adjusted,
        }

    def collect_findings(self) -> tuple[Finding, ...]:
        def diagnose_rows() -> list[Finding]:
            frame, tabulate = self.get_frame("notes"), self._bind_tabulation()
            return notes.diagnose_rows(self.least_squares, frame, tabulate, self.method)

        return (
            *notes.diagnose_estimate(self.least_squares, self.converged),
            *(self.compute_if_available(diagnose_rows) or ()),
        )

    def collect_notes(self) -> list[Note]:
        return notes.convert_robust_findings(self.findings)

    def list_remarks(self) -> list[str]:
        sandwich = self.least_squares.sandwich
        remarks = ["The residual SD and R² are robust estimates, which discount the outliers."]
        return remarks + ([sandwich.describe()] if sandwich and sandwich.kind != ASYMPTOTIC else [])

    def list_plots(self) -> dict[str, Callable[[], Figure]]:
        return {
            "weights": self._plot_weights,
            "fit": partial(plot_fit, self),
            "coefficients": partial(plot_coefficients, self),
        }

    def _plot_weights(self) -> Figure:
        frame, tabulate, row_count = self.get_frame("this plot"), self._bind_tabulation(), self.n
        table = frame.collect_arrays(
            lambda batch: subsample_block(tabulate(batch), batch.positions, row_count)
        )
        return plot_robustness_weights(table, lambda row: str(frame.source.row_label(row)))

    def _bind_tabulation(self) -> Callable[[Batch], Table]:
        psi = PSI_FUNCTIONS[self.method]
        return partial(_tabulate_block, self.predictor, psi, self.weight_scale)


def build_robust_fit(
    model: LeastSquaresModel, method: str, scale: float, converged: bool, training: TrainingSummary
) -> RobustFit:
    """Return the fit without its rows."""
    predictor = build_linear_fields(model, training)["predictor"]
    assert isinstance(predictor, LinearPredictor)
    return RobustFit(
        title=f"Robust regression ({_TITLES[method]})",
        design=model.design,
        predictor=replace(predictor, estimates=replace(model.estimates, sigma=scale)),
        training=training,
        least_squares=model,
        method=method,
        converged=converged,
    )


def _tabulate_block(predictor: LinearPredictor, psi: Psi, scale: float, batch: Batch) -> Table:
    table, given = predictor.compute_observations(batch), get_precisions(batch)
    precisions = 1.0 if given is None else given
    standardized = table["residual"] * np.sqrt(precisions) / scale
    weights = psi.compute_weights(standardized)
    if not predictor.estimates.sigma > 0:
        weights, standardized = 1.0 * (np.abs(standardized) < 100), np.full(len(batch), np.nan)
    return {
        "row": batch.positions,
        **table,
        "standardized": standardized,
        "robustness_weight": weights,
        "leverage": np.minimum(weights * precisions * predictor.compute_leverage(batch), 1.0),
    }


def _compute_consistency_factor(psi: Psi) -> float:
    """Return E w(u) / E u psi(u) for a standard normal u."""
    u = np.linspace(0, 9, 9001)[1::2]
    weighted_density = psi.compute_weights(u) * np.exp(-u * u / 2)
    return float(weighted_density.sum() / (weighted_density @ (u * u)))
