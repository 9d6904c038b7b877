"""The result of `nonlinear_regression`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, ClassVar

import numpy as np
lazy from matplotlib.figure import Figure

from hatmatrix.core.note import Note
from hatmatrix.core.types import Floats
from hatmatrix.data.types import DataFrame, LinearEquations
from hatmatrix.design.batch import Batch
from hatmatrix.design.design import Design, Variable
from hatmatrix.errors import check_choice, check_keywords
from hatmatrix.formula.parser import build_name
from hatmatrix.formula.terms import Formula
from hatmatrix.inference.estimates import compute_critical_value, compute_gaussian_likelihood
from hatmatrix.models.capabilities import COEFFICIENTS, COVARIANCE
from hatmatrix.models.fit import Fit
from hatmatrix.models.linear.fit import LinearFit
from hatmatrix.models.nonlinear.estimation import Objective, compute_profile_limits
from hatmatrix.models.nonlinear.predictor import NonlinearPredictor
from hatmatrix.reporting.tables import Table
lazy from hatmatrix.models.fit_plot import plot_fit, subsample_block
lazy from hatmatrix.models.linear.plots import plot_coefficients
lazy from hatmatrix.models.nonlinear.nested import compare_nonlinear_fits
lazy from hatmatrix.models.nonlinear.notes import list_parameter_notes, list_residual_notes
lazy from hatmatrix.reporting.residual_plots import plot_residuals

_LABELED_ROW_COUNT = 3


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class NonlinearFit(Fit):
    """A nonlinear least-squares fit. `bounds` has the lower and the upper limits, unless loaded."""

    capabilities: ClassVar[frozenset[str]] = frozenset((COEFFICIENTS, COVARIANCE))

    title: str = "Nonlinear least squares"
    predictor: NonlinearPredictor
    bounds: tuple[Floats, ...] = ()
    log_weight_sum: float

    @check_keywords
    def coefficients(self, level: float = 0.95, *, interval: str = "wald") -> DataFrame:
        """Each parameter with its standard error, t test and interval.

        `interval="profile"` gives the values that an F test does not reject when the other
        parameters are fitted again. They are more accurate than Wald intervals in small samples.

        >>> fit = hm.nonlinear_regression("rate ~ SSmicmen(conc, Vm, K)", "examples/Puromycin.csv")
        >>> fit.coefficients(interval="profile")["upper"].round(3).to_list()
        [210.969, 0.089]
        """
        table, estimates = self.tabulate_coefficients(level), self.estimates
        if (
            check_choice("interval", interval, ("wald", "profile")) == "profile"
            and estimates.sigma > 0
        ):
            rows = self.get_frame("profile intervals").materialize_rows()
            objective = Objective(self.predictor.function, rows.dense, rows.weights, *self.bounds)
            critical_value = compute_critical_value(level, estimates.df)
            limits = compute_profile_limits(objective, self.coef, estimates.sigma, critical_value)
            table["lower"], table["upper"] = limits.T
        return self.convert_table(table)

    def covariance(self) -> Floats:
        """The covariance matrix of the parameters, with NaN for one that is at a bound."""
        return self._tangent_fit.covariance()

    @check_keywords
    def test(self, hypothesis: LinearEquations) -> dict[str, float]:
        """The Wald F test of linear equations in the parameters, given as text or as (A, b)."""
        return self._tangent_fit.test(hypothesis)

    def get_coefficients(self) -> Floats:
        return self.estimates.get_coefficients()

    def tabulate_coefficients(self, level: float = 0.95) -> Table:
        return self._tangent_fit.tabulate_coefficients(level)

    @cached_property
    def _tangent_fit(self) -> Fit:
        """The same estimates on a design that has a column for each parameter."""
        names = tuple(map(build_name, self.predictor.function.parameters))
        formula = Formula(self.formula, None, False, tuple((name,) for name in names))
        design = Design(formula, tuple(map(Variable, names)), None)
        return LinearFit(
            design=design, predictor=self.predictor, training=self.training, title=self.title
        )

    @property
    def coefficient_design(self) -> Design:
        return self._tangent_fit.design

    def compute_statistics(self) -> dict[str, Any]:
        estimates, solution = self.estimates, self.estimates.solution
        return {
            "df_model": solution.rank,
            "df_residual": estimates.df,
            "sigma": estimates.sigma,
            **compute_gaussian_likelihood(solution.rss, self.n, solution.rank, self.log_weight_sum),
        }

    def tabulate_nested_tests(self, fits: Sequence[Fit]) -> Table:
        return compare_nonlinear_fits(fits)

    def tabulate_observations(self) -> Table:
        tabulate = partial(_tabulate_block, self.predictor, self.n)
        return self.get_frame("observations").collect_arrays(tabulate)

    def collect_notes(self) -> list[Note]:
        notes = list_parameter_notes(self.predictor, *self.bounds)
        frame = self.get_frame("notes")
        return notes + (
            self.compute_if_available(partial(list_residual_notes, self.predictor, frame)) or []
        )

    def list_remarks(self) -> list[str]:
        return [
            "Standard errors and intervals come from the linear approximation at the estimates."
        ]

    def list_plots(self) -> dict[str, Callable[[], Figure]]:
        return {
            "fit": partial(plot_fit, self),
            "residuals": self._plot_residuals,
            "coefficients": partial(plot_coefficients, self),
        }

    def _plot_residuals(self) -> Figure:
        frame, predictor, row_count = self.get_frame("this plot"), self.predictor, self.n

        def sample_block(batch: Batch) -> Table:
            table = _tabulate_block(predictor, row_count, batch)
            if batch.weights is not None:
                table["residual"] = table["residual"] * np.sqrt(batch.weights)
            is_extreme = np.abs(table["standardized"]) > 5
            return subsample_block(table, batch.positions, row_count, is_required=is_extreme)

        return plot_residuals(
            frame.collect_arrays(sample_block),
            lambda row: str(frame.source.row_label(row)),
            self.estimates.solution.rank,
            _LABELED_ROW_COUNT,
        )


def _tabulate_block(predictor: NonlinearPredictor, row_count: int, batch: Batch) -> Table:
    block = predictor.build_residual_block(batch)
    table = {"row": block.positions, "fitted": block.fitted, "residual": block.residual}
    return table | block.compute_influence(row_count)
