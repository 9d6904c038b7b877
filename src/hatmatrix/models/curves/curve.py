"""The predictor and the result of the smoothing spline, kernel regression and loess."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
lazy from matplotlib.figure import Figure

from hatmatrix.core.note import Note
from hatmatrix.core.types import Floats
from hatmatrix.data.types import DataFrame
from hatmatrix.design.batch import Batch
from hatmatrix.design.design import Design
from hatmatrix.design.model_frame import ModelFrame
from hatmatrix.errors import HatmatrixError
from hatmatrix.inference.estimates import compute_gaussian_likelihood, compute_variance_explained
from hatmatrix.models.curves.curve_data import Scaling, get_predictors
from hatmatrix.models.error_structure import ErrorStructure
from hatmatrix.models.fit import Fit
from hatmatrix.models.predictor import LinkEstimate, Predictor
from hatmatrix.models.training_summary import TrainingSummary
from hatmatrix.reporting.numbers import format_number
from hatmatrix.reporting.page import Section
from hatmatrix.solvers.curves.ordered import Totals
from hatmatrix.solvers.scalar_minimization import Search
lazy from hatmatrix.reporting.canvas import plot_criterion

_CRITERION_LABELS = {
    "gcv": "generalised cross-validation error",
    "loocv": "leave-one-out error",
    "reml": "REML criterion",
    "amise": "estimated error of the curve (plug-in)",
}


class Curve(ABC):
    """A linear smoother of scaled data. `smoothness_name` is the option that sets its smoothness,
    and `undefined_reason` says why it can give NaN."""

    title: ClassVar[str]
    smoothness_name: ClassVar[str]
    undefined_reason: ClassVar[str] = Predictor.undefined_reason

    @abstractmethod
    def evaluate_at(self, points: Floats, derivative: int = 0, variance: bool = True) -> Floats:
        """Return a row of estimates and, if `variance`, a row of variances over sigma^2."""

    @abstractmethod
    def get_totals(self) -> Totals: ...

    @abstractmethod
    def get_settings(self) -> dict[str, Any]:
        """Return the options that the fit reports as attributes."""

    @abstractmethod
    def describe_method(self) -> str: ...

    def collect_notes(self) -> list[Note]:
        return []


@dataclass(frozen=True, eq=False, kw_only=True)
class CurvePredictor(Predictor):
    """A `Curve` in the units of the data."""

    curve: Curve
    scaling: Scaling
    row_count: int

    def compute_eta(self, batch: Batch) -> Floats:
        return self._unscale_estimates(self._evaluate_batch(batch, 0, False)[0], batch)

    def estimate_eta(self, batch: Batch) -> LinkEstimate:
        estimates, variance = self._evaluate_batch(batch, 0, True)[:2]
        std_error = self.get_error_scale()[0] * np.sqrt(variance / self.scaling.mean_weight)
        return LinkEstimate(self._unscale_estimates(estimates, batch), std_error)

    def differentiate_block(self, batch: Batch, order: int) -> Floats:
        if (count := len(batch.design.variables)) > 1:
            raise HatmatrixError(
                f"derivative={order} needs a curve in one predictor, but the fit has {count}."
            )
        return self._evaluate_batch(batch, order, False)[0] / self.scaling.scale**order

    def get_error_scale(self) -> tuple[float, float]:
        totals = self.curve.get_totals()
        if totals.df_residual < 0.01:
            return math.nan, 0.0
        return math.sqrt(self.unscale_squares(totals.noise_ss) / totals.df_residual), totals.t_df

    def unscale_squares(self, squares: float) -> float:
        """Return a sum of squares in the units of the data, or 0 if it is rounding error."""
        scaling = self.scaling
        rounding = 1e-26 * scaling.total_ss + 1e-31 * self.row_count * scaling.response_mean**2
        return float(squares * scaling.mean_weight) if squares > rounding else 0.0

    def _evaluate_batch(self, batch: Batch, derivative: int, variance: bool) -> Floats:
        points = (get_predictors(batch) - self.scaling.origin) / self.scaling.scale
        return self.curve.evaluate_at(points, derivative, variance)

    def _unscale_estimates(self, estimates: Floats, batch: Batch) -> Floats:
        fitted = estimates + self.scaling.response_mean
        return fitted if batch.offset is None else fitted + batch.offset


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class CurveFit(Fit):
    """A fitted smoother. `search` records the automatic choice of its smoothness, if any."""

    predictor: CurvePredictor
    search: Search | None

    @property
    def df(self) -> float:
        """The effective degrees of freedom: the trace of the smoother matrix."""
        return float(self.predictor.curve.get_totals().df)

    @property
    def smoothing(self) -> float:
        """A spline's lambda, for x scaled to a range of 1 and weights that average 1, as in R."""
        return self._get_setting("smoothing")

    @property
    def bandwidth(self) -> float:
        """The Gaussian kernel's SD, or another kernel's half-width, in the units of x."""
        return self._get_setting("bandwidth")

    @property
    def kernel(self) -> str | int:
        return self._get_setting("kernel")

    @property
    def span(self) -> float:
        """The proportion of the rows in each neighborhood of loess."""
        return self._get_setting("span")

    @property
    def degree(self) -> int:
        return self._get_setting("degree")

    @property
    def robust(self) -> bool:
        return self._get_setting("robust")

    def cv(self) -> DataFrame:
        """The values that the automatic choice scanned, with their `df` and `error`.

        >>> hm.loess("dist ~ speed", "examples/cars.csv", span="cv").cv().columns
        ['span', 'df', 'error']
        """
        name = self.predictor.curve.smoothness_name
        if (search := self.search) is None:
            value = self._get_setting(name)
            raise HatmatrixError(f"The {name} was given as {value:g}, so nothing was searched.")
        errors = self._unscale_scores(search)
        return self.convert_table({name: search.values, "df": search.df, "error": errors})

    def compute_statistics(self) -> dict[str, Any]:
        predictor, scaling = self.predictor, self.predictor.scaling
        totals, sigma = predictor.curve.get_totals(), predictor.get_error_scale()[0]
        rss, df_residual = predictor.unscale_squares(totals.rss), float(totals.df_residual)
        model_ss = predictor.unscale_squares(scaling.total_ss) - rss
        explained = compute_variance_explained(model_ss, rss, self.n - 1 - df_residual, df_residual)
        values = {name: explained[name] for name in ("r_squared", "adj_r_squared")}
        # A robust fit does not maximize the normal likelihood.
        if not predictor.curve.get_settings().get("robust"):
            values |= compute_gaussian_likelihood(rss, self.n, self.df, scaling.log_weight_sum)
        if math.isnan(sigma):
            values = dict.fromkeys(values, math.nan)
        return {"df_model": self.df - 1, "df_residual": df_residual, "sigma": sigma, **values}

    def collect_notes(self) -> list[Note]:
        curve, sigma = self.predictor.curve, self.predictor.get_error_scale()[0]
        note = self.search.note if self.search else None
        if not self.predictor.scaling.total_ss:
            note = Note("curve.constant_response")
        elif math.isnan(sigma):
            note = Note("curve.interpolates", option=curve.smoothness_name)
        elif not sigma:
            note = Note("curve.perfect_fit")
        return ([note] if note else []) + curve.collect_notes()

    def build_sections(self) -> list[Section]:
        name = self.predictor.curve.smoothness_name
        setting = f"{name.capitalize()} {format_number(self._get_setting(name))}"
        if self.search:
            setting += f", which minimises the {_CRITERION_LABELS[self.search.criterion]}"
        df_line = f"{format_number(self.df)} effective degrees of freedom"
        return [Section(lines=[self.predictor.curve.describe_method(), setting, df_line])]

    def list_plots(self) -> dict[str, Callable[[], Figure]]:
        return super().list_plots() | ({"cv": self._plot_search} if self.search else {})

    def _get_setting(self, name: str) -> Any:
        if name not in (settings := self.predictor.curve.get_settings()):
            raise AttributeError(f"A {self.title.lower()} fit has no attribute {name!r}.")
        return settings[name]

    def _unscale_scores(self, search: Search) -> Floats:
        is_variance = search.criterion in ("gcv", "loocv")
        return search.scores * (self.predictor.scaling.mean_weight if is_variance else 1.0)

    def _plot_search(self) -> Figure:
        assert self.search
        name, best = self.predictor.curve.smoothness_name, self.search.best
        errors = self._unscale_scores(self.search)
        # Near interpolation a criterion can diverge, which would compress the axis at the minimum.
        is_shown = errors <= 3 * max(errors[0], np.median(errors)) - 2 * errors.min()
        return plot_criterion(
            self.search.values[is_shown],
            errors[is_shown],
            x_label=name,
            y_label=_CRITERION_LABELS[self.search.criterion],
            marks={f"{name} {format_number(best)}, {self.df:.1f} df": best},
            log_x=True,
            title=self.formula,
        )


def build_curve_fit(
    curve: Curve,
    scaling: Scaling,
    search: Search | None,
    design: Design,
    training: TrainingSummary,
    frame: ModelFrame | None = None,
) -> CurveFit:
    predictor = CurvePredictor(
        errors=ErrorStructure(training.is_weighted),
        undefined_reason=curve.undefined_reason,
        curve=curve,
        scaling=scaling,
        row_count=training.row_count,
    )
    return CurveFit(
        title=curve.title,
        design=design,
        predictor=predictor,
        training=training,
        frame=frame,
        search=search,
    )
