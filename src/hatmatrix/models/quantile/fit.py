"""The result of `quantile_regression`."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, ClassVar, Never

import numpy as np
lazy from matplotlib.figure import Figure

from hatmatrix.core.note import Note
from hatmatrix.core.types import Floats
from hatmatrix.data.types import DataFrame, TableLike, Weights
from hatmatrix.design.design import Design
from hatmatrix.design.model_frame import ModelFrame
from hatmatrix.errors import HatmatrixError, check_choice, check_keywords, check_number
from hatmatrix.models.capabilities import COEFFICIENTS, COVARIANCE
from hatmatrix.models.error_structure import ErrorStructure
from hatmatrix.models.fit import Fit
from hatmatrix.models.linear.fit import has_spline_term
from hatmatrix.models.predictor import LinearPredictor
from hatmatrix.models.quantile.estimation import QuantileEstimates
from hatmatrix.models.training_summary import TrainingSummary
from hatmatrix.reporting.page import Section
from hatmatrix.reporting.tables import Table, convert_to_table
lazy from hatmatrix.models.fit_plot import plot_fit
lazy from hatmatrix.models.inverse_prediction import list_numeric_inputs
lazy from hatmatrix.models.linear.plots import plot_coefficients
lazy from hatmatrix.models.margin_plots import plot_means
lazy from hatmatrix.models.quantile import hypotheses, notes, plots


class QuantileErrors(ErrorStructure):
    """A quantile regression assumes no distribution of the errors."""

    def resolve_new_weights(self, *_: Any, **__: Any) -> Never:
        raise HatmatrixError(
            "A quantile regression assumes no error distribution, so it has no prediction "
            "interval, calibration or control. For limits on new observations, fit "
            "quantile=[0.025, 0.975] and predict. For the uncertainty of a fitted quantile, ask "
            'intervals for kind="confidence".'
        )

    compute_prediction_limits = resolve_new_weights


def _stack_tables(quantiles: Sequence[float], tables: Sequence[Table]) -> Table:
    stacked: Table = {"quantile": np.repeat(quantiles, len(next(iter(tables[0].values()))))}
    for name, first in tables[0].items():
        parts = [table[name] for table in tables]
        is_text = isinstance(first, list) and first and isinstance(first[0], str)
        stacked[name] = [cell for part in parts for cell in part] if is_text else np.concat(parts)
    return stacked


def _map_quantiles[F: Callable[..., Any]](method: F) -> F:
    """Extend a method of one quantile to a list. Arrays gain a last axis, and tables and dicts are
    stacked into one table with a `quantile` column."""

    @functools.wraps(method)
    def call_for_each(self: QuantileFit, *args: Any, **kwargs: Any) -> Any:
        if not self.is_multiple:
            return method(self, *args, **kwargs)
        results = [method(fit, *args, **kwargs) for fit in self.single_fits]
        if isinstance(first := results[0], dict):
            if not np.ndim(next(iter(first.values()))):
                rows = [{name: [value] for name, value in row.items()} for row in results]
                return self.convert_table(_stack_tables(self.quantiles, rows))
            return _stack_tables(self.quantiles, results)
        if not hasattr(first, "columns"):
            return np.stack(results, axis=-1)
        table = _stack_tables(self.quantiles, list(map(convert_to_table, results)))
        index = getattr(first, "index", None) if "fitted" in table else None
        return self.convert_table(
            table, None if index is None else index.append([index] * (len(results) - 1))
        )

    return call_for_each  # type: ignore[return-value]


def _get_method(name: str) -> Any:
    """Return a method of `Fit` without the check of its components."""
    attribute = vars(Fit)[name]
    return getattr(attribute, "attribute", attribute)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class QuantileFit(Fit):
    """Fitted quantiles. `is_multiple` says whether `quantile` was a list, and `predictor` belongs
    to the quantile that is nearest the median."""

    capabilities: ClassVar[frozenset[str]] = frozenset((COEFFICIENTS, COVARIANCE))

    title: str = "Quantile regression"
    predictor: LinearPredictor
    quantile_estimates: tuple[QuantileEstimates, ...]
    is_multiple: bool

    @property
    def quantiles(self) -> list[float]:
        return [estimates.quantile for estimates in self.quantile_estimates]

    @cached_property
    def single_fits(self) -> list[QuantileFit]:
        """The fit of each of `quantiles`."""
        return [
            replace(
                self,
                predictor=replace(self.predictor, estimates=estimates),
                quantile_estimates=(estimates,),
                is_multiple=False,
            )
            for estimates in self.quantile_estimates
        ]

    def select_quantile(self, quantile: float) -> QuantileFit:
        """The fit of one of the fitted quantiles.

        >>> fit = hm.quantile_regression("dist ~ speed", "examples/cars.csv", quantile=[0.5, 0.9])
        >>> fit.select_quantile(0.5).coef.round(2)
        array([-11.6,   3.4])
        """
        fits = {f"{fit.quantiles[0]:g}": fit for fit in self.single_fits}
        if (label := f"{check_number('quantile', quantile, most=1):g}") not in fits:
            raise HatmatrixError(
                f"quantile={label} was not fitted. Choose from: {', '.join(fits)}."
            )
        return fits[label]

    @_map_quantiles
    @check_keywords
    def predict(
        self,
        new: TableLike | None = None,
        *,
        scale: str | None = None,
        mean: bool = False,
        weights: Weights = None,
        derivative: int = 0,
    ) -> Floats:
        """The fitted quantile for each row of `new`, or else of the rows used, with a column for
        each quantile of a list. `scale="original"` undoes a transform such as log(y)."""
        if mean:
            raise HatmatrixError("mean=True does not apply to a fit of quantiles. Use ols or glm.")
        return Fit.predict(self, new, scale=scale, derivative=derivative)

    @_map_quantiles
    @check_keywords
    def intervals(
        self,
        new: TableLike | None = None,
        kind: str = "confidence",
        level: float = 0.95,
        weights: Weights = None,
        *,
        scale: str | None = None,
    ) -> DataFrame:
        """Confidence intervals for the fitted quantiles. For limits on new observations, fit two
        quantiles such as 0.025 and 0.975, and `predict`."""
        return Fit.intervals(self, new, kind, level, weights, scale=scale)

    def equal_slopes(self) -> DataFrame:
        """Wald tests that each term, and then all terms, have the same coefficients at every
        quantile. They do if the predictors only shift the distribution of the response."""
        return self.convert_table(
            hypotheses.tabulate_equal_slopes(self.design, self.quantile_estimates)
        )

    covariance = _map_quantiles(_get_method("covariance"))
    test = _map_quantiles(_get_method("test"))
    estimate_expression = _map_quantiles(_get_method("estimate_expression"))
    means = _map_quantiles(_get_method("means"))
    contrasts = _map_quantiles(_get_method("contrasts"))
    slopes = _map_quantiles(_get_method("slopes"))
    observations = _map_quantiles(_get_method("observations"))
    get_coefficients = _map_quantiles(_get_method("get_coefficients"))
    tabulate_coefficients = _map_quantiles(_get_method("tabulate_coefficients"))
    fitted = property(_map_quantiles(_get_method("fitted").fget))
    residuals = property(_map_quantiles(_get_method("residuals").fget))

    @property
    def params(self) -> Any:
        """The coefficients by name, or for a list of quantiles a dict of those by quantile."""
        if self.is_multiple:
            return {fit.quantiles[0]: fit.params for fit in self.single_fits}
        return super().params

    @check_keywords
    def plot(
        self,
        kind: str | None = None,
        *,
        x: str | None = None,
        by: str | None = None,
        at: Mapping[str, Any] | None = None,
    ) -> Figure:
        """The fitted quantiles along `x` ("fit"), or the "coefficients" across the quantiles."""
        if not self.is_multiple or (x, by, at) == (None, None, None):
            return super().plot(kind, x=x, by=by, at=at)
        check_choice("kind", kind or "fit", ("fit",))
        return plots.plot_quantiles(self.single_fits, self.quantiles, x, by, at)

    def list_plots(self) -> dict[str, Callable[[], Figure]]:
        draw_fit: Callable[[], Figure] = partial(plot_fit, self)
        others: dict[str, Callable[[], Figure]] = {"coefficients": partial(plot_coefficients, self)}
        if self.is_multiple:
            draw_fit = partial(plots.plot_quantiles, self.single_fits, self.quantiles)
            others["coefficients"] = lambda: plots.plot_coefficient_paths(
                self.tabulate_coefficients(), self.quantile_estimates[0].moments
            )
        else:
            others["means"] = lambda: plot_means(self, self.margins)
        return (
            {"fit": draw_fit} | others if list_numeric_inputs(self) else others | {"fit": draw_fit}
        )

    def tabulate_nested_tests(self, fits: Sequence[Fit]) -> Table:
        quantile_fits = [
            fit for fit in fits if isinstance(fit, QuantileFit) and fit.quantiles == self.quantiles
        ]
        if len(quantile_fits) < len(fits):
            raise HatmatrixError(
                "anova compares a quantile fit with other fits of the same quantiles."
            )
        groups = zip(*(fit.single_fits for fit in quantile_fits), strict=True)
        tables = list(map(hypotheses.tabulate_nested_tests, groups))
        return _stack_tables(self.quantiles, tables) if self.is_multiple else tables[0]

    def _tabulate_losses(self) -> Table:
        summaries = [estimates.summary for estimates in self.quantile_estimates]
        return {
            "quantile": self.quantiles,
            "check_loss": [summary.check_loss for summary in summaries],
            "pseudo_r_squared": [
                max(1 - summary.check_loss / summary.null_loss, 0.0)
                if summary.null_loss
                else math.nan
                for summary in summaries
            ],
        }

    def compute_statistics(self) -> dict[str, Any]:
        losses = self._tabulate_losses()
        return {
            "df_model": self.estimates.solution.rank - self.design.intercept,
            "df_residual": self.estimates.df,
            **{name: values if self.is_multiple else values[0] for name, values in losses.items()},
        }

    def collect_notes(self) -> list[Note]:
        fit_notes = notes.list_estimate_notes(self.design, self.quantile_estimates)
        find_crossings = partial(
            notes.list_crossing_notes, self.get_frame("notes"), self.quantile_estimates
        )
        return fit_notes + (self.compute_if_available(find_crossings) or [])

    def build_sections(self) -> list[Section]:
        sections = [
            Section(f"Quantile {fit.quantiles[0]:g}", fit.tabulate_coefficients())
            for fit in self.single_fits
        ]
        losses = self._tabulate_losses() | {"quantile": [f"{value:g}" for value in self.quantiles]}
        remark = "Standard errors allow the density of the response to differ between rows."
        return [*sections, Section(table=losses, lines=[remark])]


def build_quantile_fit(
    estimates: Sequence[QuantileEstimates],
    is_multiple: bool,
    design: Design,
    training: TrainingSummary,
    frame: ModelFrame | None = None,
) -> QuantileFit:
    predictor = LinearPredictor(
        estimates=min(estimates, key=lambda each: abs(each.quantile - 0.5)),
        errors=QuantileErrors(training.is_weighted),
        is_parametric=not has_spline_term(design),
    )
    return QuantileFit(
        design=design,
        predictor=predictor,
        training=training,
        frame=frame,
        quantile_estimates=tuple(estimates),
        is_multiple=is_multiple,
    )
