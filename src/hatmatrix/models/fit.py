"""The result of every model: a facade over a design, a predictor and a training summary."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, ClassVar, Self

import numpy as np
lazy from matplotlib.figure import Figure

import hatmatrix
from hatmatrix.core.note import Note
from hatmatrix.core.types import Floats
from hatmatrix.data.source import SourceUnavailableError
from hatmatrix.data.types import DataFrame, FilePath, LinearEquations, TableLike, Weights
from hatmatrix.design.design import Design
from hatmatrix.design.model_frame import ModelFrame, require_frame
from hatmatrix.errors import HatmatrixError, check_choice, check_count, check_keywords, check_level
from hatmatrix.inference.finding import Finding
from hatmatrix.inference.hypotheses import CoefficientEstimates
from hatmatrix.models import prediction
from hatmatrix.models.capabilities import COEFFICIENTS, COVARIANCE, LEAST_SQUARES, requires
from hatmatrix.models.linear.equations import read_hypothesis
from hatmatrix.models.linear.model import LeastSquaresModel
from hatmatrix.models.predictor import Predictor
from hatmatrix.models.response_scale import ResponseInverse, resolve_inverse
from hatmatrix.models.training_domain import TrainingDomain
from hatmatrix.models.training_summary import StoredDiagnostics, TrainingSummary
from hatmatrix.reporting.numbers import format_summary_lines
from hatmatrix.reporting.page import Page, Section
from hatmatrix.reporting.tables import Table, convert_to_frame
lazy from hatmatrix.inference.residual_diagnostics import ResidualSummary
lazy from hatmatrix.models import fit_accessors, inverse_prediction
lazy from hatmatrix.models.coefficient_expression import estimate_expressions
lazy from hatmatrix.models.fit_plot import plot_fit
lazy from hatmatrix.models.linear import summary as linear_summary
lazy from hatmatrix.models.linear.checks import build_checks_table, summarize_residuals
lazy from hatmatrix.models.linear.collinearity import Collinearity, compute_collinearity
lazy from hatmatrix.models.linear.equal_slopes import build_equal_slopes_table
lazy from hatmatrix.models.linear.findings import diagnose_fit
lazy from hatmatrix.models.linear.nested import build_nested_table
lazy from hatmatrix.models.linear.notes import convert_findings
lazy from hatmatrix.models.linear.plots import list_linear_plots
lazy from hatmatrix.models.linear.term_tests import build_anova_table
lazy from hatmatrix.models.margin_plots import plot_predictions
lazy from hatmatrix.models.margins import MarginOptions, Margins, build_grid_space
lazy from hatmatrix.reporting.localization import MessageCatalog

_OMITTED_NOTES, _UNKNOWN_RANGE = Note("common.omitted_notes"), Note("common.unknown_range")


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Fit:
    """A fitted model. Results about single rows are computed from `frame` on request.

    A model subclasses it directly, lists the `components` that it has, and overrides the methods
    under "Extension points". Their defaults describe `least_squares`, if there is one.
    """

    capabilities: ClassVar[frozenset[str]] = frozenset()

    title: str
    design: Design
    predictor: Predictor
    training: TrainingSummary
    frame: ModelFrame | None = None
    least_squares: LeastSquaresModel | None = None

    # Results of every model.

    @property
    def formula(self) -> str:
        return self.design.formula.text

    @property
    def n(self) -> int:
        """The number of rows used."""
        return self.training.row_count

    @property
    def n_dropped(self) -> int:
        """The number of rows dropped for missing values."""
        return self.training.dropped_row_count

    @property
    def notes(self) -> list[str]:
        """What needs attention, each with its remedy."""
        return self.format_notes()

    def format_notes(self, language: str = "en") -> list[str]:
        """The notes in English ("en") or Chinese ("zh")."""
        return list(map(MessageCatalog(language).format_note, self._notes))

    @property
    def fitted(self) -> Floats:
        """The fitted mean of each row used. For pandas data it is a Series on their index."""
        return fit_accessors.collect_observation_column(self, "fitted")

    @property
    def residuals(self) -> Floats:
        """The response minus `fitted`."""
        return fit_accessors.collect_observation_column(self, "residual")

    def summary(self) -> Page:
        """The printout of the fit, which displays as text or as HTML."""
        return self.build_page()

    def statistics(self) -> dict[str, Any]:
        """The figures that describe the whole fit, as far as they apply.

        >>> hm.ols("dist ~ speed", "examples/cars.csv").statistics()["df_residual"]
        48
        """
        return {"n": self.n, "n_dropped": self.n_dropped, **self._statistics}

    def observations(self) -> DataFrame:
        """A table of the rows used. `row` is the position in the data, from 0.

        >>> hm.ols("dist ~ speed", "examples/cars.csv").observations().columns[:3]
        ['row', 'fitted', 'residual']
        """
        table, index = self.tabulate_observations(), self.get_frame("observations").source.index
        if index is not None and len(index) > len(table["row"]):
            index = index[table["row"]]
        return self.convert_table(table, index)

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
        """The fitted mean for each row of `new`, or else of the rows used.

        With `scale="original"` a transform such as log(y) is undone. That gives the median of y,
        or with `mean=True` its mean under normal errors, for which a weighted fit needs `weights`.
        `scale="link"` gives the linear predictor. For a curve in one predictor, `derivative` of
        1 to 3 gives that derivative with respect to the predictor as the formula writes it.

        >>> hm.ols("dist ~ speed", "examples/cars.csv").predict({"speed": [10, 20]}).round(2)
        array([21.74, 61.07])
        >>> fit = hm.ols("log(dist) ~ speed", "examples/cars.csv")
        >>> fit.predict({"speed": [10]}, scale="original").round(2)
        array([17.88])
        """
        if not (order := check_count("derivative", derivative, least=0, most=3)):
            return prediction.predict_means(self, new, scale, mean, weights)
        if scale == "original" or mean:
            raise HatmatrixError(
                f"derivative={order} is on the fitted scale, so it takes no scale= or mean=."
            )
        differentiate = partial(self.predictor.differentiate_block, order=order)
        return prediction.evaluate_column(self, new, differentiate)

    @check_keywords
    def intervals(
        self,
        new: TableLike | None = None,
        kind: str = "prediction",
        level: float = 0.95,
        weights: Weights = None,
        *,
        scale: str | None = None,
    ) -> DataFrame:
        """Intervals for new observations, or with `kind="confidence"` for their means.

        After a weighted fit, a prediction interval needs the `weights` of the new rows. With
        `scale="original"` a transform such as log(y) is undone, and `fitted` is the median of y.

        >>> fit = hm.ols("dist ~ speed", "examples/cars.csv")
        >>> fit.intervals({"speed": [20, 40]})["extrapolated"].to_list()
        [False, True]
        """
        check_choice("kind", kind, ("prediction", "confidence"))
        arguments = self._available_domain, new, kind, check_level(level), weights, scale
        return self.convert_table(*prediction.predict_intervals(self, *arguments))

    @check_keywords
    def calibrate(
        self,
        value: float,
        solve_for: str | None = None,
        at: Mapping[str, Any] | None = None,
        *,
        level: float = 0.95,
        scale: str | None = None,
        weights: float | None = None,
    ) -> DataFrame:
        """Each value of a predictor that explains an observed response, with the range around it
        whose prediction interval holds the observation. `at` fixes the other predictors. A binomial
        fit gives the dose at which the probability is `value`, with Fieller's interval.

        An unbounded range has an infinite limit, and `extrapolated` marks one that leaves the
        data. A range in which the fit itself never reaches the value has no estimate.

        >>> hm.ols("dist ~ speed", "examples/cars.csv").calibrate(100)["lower"].round(4).to_list()
        [21.8412]
        """
        arguments = value, solve_for, at, level, scale, weights
        return self.convert_table(inverse_prediction.compute_calibration(self, *arguments))

    @check_keywords
    def control(
        self,
        low: float | None,
        high: float | None,
        solve_for: str | None = None,
        at: Mapping[str, Any] | None = None,
        *,
        level: float = 0.95,
        scale: str | None = None,
        weights: float | None = None,
    ) -> DataFrame:
        """The ranges of a predictor whose whole prediction interval lies within the bounds.

        A bound may be None. `at` fixes the other predictors.

        >>> hm.ols("dist ~ speed", "examples/cars.csv").control(20, 100)["lower"].round(4).to_list()
        [17.5107]
        """
        arguments = low, high, solve_for, at, level, scale, weights
        return self.convert_table(inverse_prediction.compute_control_ranges(self, *arguments))

    @check_keywords
    def plot(
        self,
        kind: str | None = None,
        *,
        x: str | None = None,
        by: str | None = None,
        at: Mapping[str, Any] | None = None,
    ) -> Figure:
        """A matplotlib figure. By default, the one to look at first. `x`, `by` and `at` give the
        predictions along `x`, for each value of `by`, with other predictors fixed by `at`.

        >>> hm.ols("dist ~ speed", "examples/cars.csv").plot("fit").axes[0].get_xlabel()
        'speed'
        """
        if (x, by, at) != (None, None, None):
            get_margins = (lambda: self.margins) if COVARIANCE in type(self).capabilities else None
            return plot_predictions(self, get_margins, kind, x, by, at)
        plots = self.list_plots()
        return plots[next(iter(plots)) if kind is None else check_choice("kind", kind, plots)]()

    def save(self, path: FilePath) -> None:
        """Write the model as JSON, for `hatmatrix.load`."""
        hatmatrix.save(self, path)

    # Results of a model with coefficients.

    @requires(COEFFICIENTS)  # type: ignore[prop-decorator]
    @property
    def coef(self) -> Floats:
        """The coefficients, intercept first, with NaN for an aliased column."""
        return self.get_coefficients()

    @requires(COEFFICIENTS)  # type: ignore[prop-decorator]
    @property
    def params(self) -> Mapping[str, float]:
        """The coefficients by name: a dict, or for pandas data a Series."""
        return fit_accessors.label_coefficients(self)

    @requires(COEFFICIENTS)
    @check_keywords
    def coefficients(self, level: float = 0.95) -> DataFrame:
        """Each coefficient with its standard error, t test and interval, as far as they are valid.

        >>> fit = hm.ols("dist ~ speed", "examples/cars.csv")
        >>> fit.coefficients()["estimate"].round(3).to_list()
        [-17.579, 3.932]
        """
        return self.convert_table(self.tabulate_coefficients(level))

    @requires(COVARIANCE)
    def covariance(self) -> Floats:
        """The covariance matrix of the coefficients, with NaN where there is no standard error.

        >>> hm.ols("dist ~ speed", "examples/cars.csv").covariance().round(3)
        array([[45.677, -2.659],
               [-2.659,  0.173]])
        """
        return self.estimates.compute_covariance(len(self.design.names))

    @requires(COVARIANCE)
    @check_keywords
    def test(self, hypothesis: LinearEquations) -> dict[str, float]:
        """The F test of linear equations in the coefficients, given as text or as (A, b).

        >>> fit = hm.ols("y ~ .", "examples/cement.csv")
        >>> round(fit.test("x3 = 0, x4 = 0")["p_value"], 4)
        0.4668
        """
        system = read_hypothesis(hypothesis, self.design)
        # The estimates may have further coefficients, such as those of smooths.
        padding = [-1] * (len(self.estimates.solution.coef) - len(self.design.names))
        return self.estimates.test(np.insert(system, padding, 0.0, axis=1))

    @requires(COVARIANCE)
    @check_keywords
    def estimate_expression(
        self, expression: str | Sequence[str] | Mapping[str, str], level: float = 0.95
    ) -> DataFrame:
        """Estimate an expression in the coefficients, or a list or dict of them, by the delta
        method. The table has the columns of `coefficients`.

        >>> fit = hm.ols("dist ~ speed", "examples/cars.csv")
        >>> fit.estimate_expression("-Intercept / speed")["estimate"].round(3).to_list()
        [4.47]
        """
        arguments = self.coefficient_design, self.get_coefficients(), self.estimates, level
        return self.convert_table(estimate_expressions(expression, *arguments))

    @requires(COVARIANCE)
    @check_keywords
    def means(
        self,
        factor: str | Sequence[str],
        at: Mapping[str, Any] | None = None,
        *,
        by: str | Sequence[str] | None = None,
        scale: str | None = None,
        average: bool = False,
        level: float = 0.95,
    ) -> DataFrame:
        """The adjusted mean at each level of a factor, or of several, as in "a:b".

        Other factors are averaged equally over their levels, and numbers are held at their means,
        unless `at` gives values or `by` names a factor to keep apart. `average=True` averages over
        the rows of the data instead, and `by` then selects subgroups of rows. `scale` is "link",
        "response" (the default with `average=True`) or "original", which undoes log(y).

        >>> fit = hm.ols("breaks ~ wool + tension", "examples/warpbreaks.csv")
        >>> fit.means("wool")["estimate"].round(2).to_list()
        [31.04, 25.26]
        """
        options = MarginOptions(at, by, scale, average, level)
        return self.convert_table(self.margins.compute_means(factor, options))

    @requires(COVARIANCE)
    @check_keywords
    def contrasts(
        self,
        factor: str | Sequence[str],
        adjust: str | None = None,
        at: Mapping[str, Any] | None = None,
        *,
        comparison: str | Mapping[str, Any] = "pairwise",
        control: str | float | None = None,
        ratio: bool = False,
        by: str | Sequence[str] | None = None,
        scale: str | None = None,
        average: bool = False,
        level: float = 0.95,
    ) -> DataFrame:
        """The differences between the adjusted `means`, or with `ratio=True` their ratios.

        `comparison` is "pairwise", "control" (each level minus `control`, by default the first),
        "consecutive", "polynomial" or a dict of weights. `adjust` is "tukey", "dunnett", "holm",
        "bonferroni" or "none". Its default suits `comparison`, and it applies to the intervals too.

        >>> fit = hm.ols("breaks ~ wool + tension", "examples/warpbreaks.csv")
        >>> fit.contrasts("tension")["term"].to_list()
        ['H - L', 'H - M', 'L - M']
        """
        options = MarginOptions(at, by, scale, average, level)
        table = self.margins.compute_contrasts(factor, options, comparison, control, adjust, ratio)
        return self.convert_table(table)

    @requires(COVARIANCE)
    @check_keywords
    def slopes(
        self,
        variable: str | Sequence[str] | None = None,
        at: Mapping[str, Any] | None = None,
        *,
        by: str | Sequence[str] | None = None,
        scale: str | None = None,
        average: bool = False,
        level: float = 0.95,
    ) -> DataFrame:
        """The slope of the fit in a numeric predictor, or in each, with the options of `means`.

        `average=True` gives average marginal effects, which for a factor or a 0/1 predictor are
        differences from its first level.

        >>> fit = hm.ols("y ~ x1 * x2", "examples/cement.csv")
        >>> fit.slopes("x1", at={"x2": [30, 60]})["term"].to_list()
        ['x2 = 30', 'x2 = 60']
        """
        options = MarginOptions(at, by, scale, average, level)
        return self.convert_table(self.margins.compute_slopes(variable, options))

    # Results of a least-squares model.

    @requires(LEAST_SQUARES)
    @check_keywords
    def standardized(self, level: float = 0.95) -> DataFrame:
        """The coefficients that centring and scaling the response and each column would give.

        >>> fit = hm.ols("dist ~ speed", "examples/cars.csv")
        >>> fit.standardized()["estimate"].round(3).to_list()
        [0.807]
        """
        return self.convert_table(linear_summary.standardize_coefficients(self._model, level))

    @requires(LEAST_SQUARES)
    @check_keywords
    def anova(self, type: int | str = 2) -> DataFrame:
        """The F test of each term: after the earlier terms (type 1), after all that do not contain
        it (type 2), or averaged equally over the other factors' levels (type 3).

        >>> hm.ols("breaks ~ wool * tension", "examples/warpbreaks.csv").anova()["df"].to_list()
        [1, 2, 2, 48]
        """
        return self.convert_table(build_anova_table(self._model, type))

    @requires(LEAST_SQUARES)
    def equal_slopes(self) -> DataFrame:
        """For each numeric term and each factor or 0/1 column, the F test of a common slope.

        >>> data = {"x": [1, 2, 3, 1, 2, 3], "g": list("aaabbb"), "y": [1, 2, 4, 2, 5, 7]}
        >>> hm.ols("y ~ x + g", data).equal_slopes()["statistic"].round(2).to_list()
        [6.0]
        """
        summarize = partial(summarize_residuals, self._model, every_pair=True)
        return self.convert_table(build_equal_slopes_table(self._model, summarize))

    @requires(LEAST_SQUARES)
    def dfbetas(self) -> Floats:
        """How far leaving out each row would move each coefficient, in its standard errors.

        >>> hm.ols("dist ~ speed", "examples/cars.csv").dfbetas().shape
        (50, 2)
        """
        return self._model.compute_dfbetas()

    @requires(LEAST_SQUARES)
    def press(self) -> float:
        """The weighted sum of squared errors in predicting each row from all the others.

        >>> round(hm.ols("y ~ .", "examples/cement.csv").press(), 2)
        110.35
        """
        return self._model.compute_press()

    @requires(LEAST_SQUARES)
    def checks(self) -> DataFrame:
        """Tests of constant variance, independence, normality, linearity and the worst outlier.

        >>> hm.ols("dist ~ speed", "examples/cars.csv").checks()["p_value"].round(3).to_list()
        [0.073, 0.095, 0.022, 0.222, 0.129]
        """
        return self.convert_table(build_checks_table(self._model, self.residual_summary))

    @requires(LEAST_SQUARES)
    def collinearity(self) -> Collinearity:
        """Variance inflation, eigenvalues, Belsley's table, and the dependencies as equations.

        >>> round(hm.ols("y ~ .", "examples/cement.csv").collinearity().condition_number, 2)
        1376.88
        """
        return compute_collinearity(self._model, self.convert_table)

    @property
    def findings(self) -> tuple[Finding, ...]:
        """The diagnoses behind `notes`, as records.

        >>> [finding.kind for finding in hm.ols("y3 ~ x3", "examples/anscombe.csv").findings]
        ['outliers', 'influential']
        """
        return self._findings

    # Extension points.

    def get_coefficients(self) -> Floats:
        return self.estimates.get_coefficients()[: len(self.design.names)]

    def tabulate_coefficients(self, level: float = 0.95) -> Table:
        names, estimates = self.design.names, self.estimates
        std_error = estimates.compute_std_errors()[: len(names)]
        return {
            "term": names,
            **estimates.tabulate_estimates(self.get_coefficients(), std_error, level),
        }

    def tabulate_observations(self) -> Table:
        if self.least_squares:
            return self.least_squares.tabulate_observations()
        frame, compute = self.get_frame("observations"), self.predictor.compute_observations
        return frame.collect_arrays(lambda batch: {"row": batch.positions, **compute(batch)})

    def tabulate_nested_tests(self, fits: Sequence[Fit]) -> Table:
        """Return the table of `hm.anova(*fits)`. This fit is one of `fits`."""
        for fit in fits:
            if LEAST_SQUARES not in fit.capabilities:
                raise HatmatrixError(f"anova has no nested test for this model ({fit.title}).")
        return build_nested_table([fit._model for fit in fits])

    def compute_statistics(self) -> dict[str, Any]:
        return linear_summary.compute_statistics(self.least_squares) if self.least_squares else {}

    def collect_findings(self) -> tuple[Finding, ...]:
        if not self.least_squares:
            return ()
        if self.least_squares.has_too_many_copies:
            return diagnose_fit(self.least_squares, None)
        summary = self.compute_if_available(lambda: self.residual_summary)
        return diagnose_fit(self.least_squares, summary)

    def collect_notes(self) -> list[Note]:
        return convert_findings(self._findings) if self._findings else []

    def list_remarks(self) -> list[str]:
        """Return the lines under the coefficient table that say how to read it."""
        if not self.least_squares:
            return []
        is_inverted = bool(self.get_response_inverse(None).steps)
        return linear_summary.list_remarks(self.least_squares, self._findings, is_inverted)

    def build_sections(self) -> list[Section]:
        has_table, lines = COEFFICIENTS in type(self).capabilities, self.list_remarks()
        sections = [Section(table=self.tabulate_coefficients())] if has_table else []
        return sections + [Section(lines=lines)] * bool(lines)

    def list_plots(self) -> dict[str, Callable[[], Figure]]:
        """Return the function that draws each kind of plot, with the default first."""
        if not self.least_squares:
            return {"fit": partial(plot_fit, self)}
        return list_linear_plots(
            self, self._model, lambda: self.residual_summary, lambda: self.margins
        )

    def compute_domain(self) -> TrainingDomain:
        return TrainingDomain.from_frame(
            self.get_frame("intervals"), self.predictor.compute_leverage
        )

    def get_response_inverse(self, scale: str | None) -> ResponseInverse:
        """Return the map from the fitted scale to `scale`. None is the model's default scale."""
        return resolve_inverse(self.design.response, scale)

    def detach_rows(self) -> Self:
        """Return the fit without its training rows. It still predicts, tests and prints."""
        domain, factors, notes = self._available_domain, None, self._notes
        if domain and COVARIANCE in type(self).capabilities:
            factors = self.compute_if_available(lambda: self.margins.space.structure)
        if domain is None and _UNKNOWN_RANGE not in notes:
            notes += (_UNKNOWN_RANGE,)
        stored = StoredDiagnostics(notes, domain, self._findings, factors)
        model = self.least_squares and replace(self.least_squares, frame=None)
        training = replace(self.training, stored=stored)
        return replace(self, frame=None, least_squares=model, training=training)

    # Components and shared state.

    @property
    def estimates(self) -> CoefficientEstimates:
        estimates = self.predictor.get_estimates()
        assert estimates is not None
        return estimates

    @property
    def coefficient_design(self) -> Design:
        """The design whose columns name the coefficients."""
        return self.design

    @cached_property
    def margins(self) -> Margins:
        rows = self.training.stored.factors if self.training.stored else self.frame
        return Margins(build_grid_space(self.design, self.domain, rows), self.predictor, self.frame)

    @cached_property
    def residual_summary(self) -> ResidualSummary | None:
        return summarize_residuals(self._model)

    @cached_property
    def domain(self) -> TrainingDomain:
        if not (stored := self.training.stored):
            return self.compute_domain()
        if stored.domain is None:
            raise SourceUnavailableError(
                "This result needs the range of the training data, which was unavailable when "
                "the model was saved. Fit the model again."
            )
        return stored.domain

    def get_frame(self, purpose: str) -> ModelFrame:
        return require_frame(self.frame, purpose)

    def convert_table(self, table: Table, index: Any = None) -> DataFrame:
        return convert_to_frame(table, self.training.is_pandas or index is not None, index)

    def compute_if_available[T](self, compute: Callable[[], T]) -> T | None:
        """Return `compute()`, or None if it needs rows that have changed or are unreadable."""
        try:
            return compute()
        except SourceUnavailableError:
            self.__dict__["_has_lost_rows"] = True
            return None

    def build_page(self) -> Page:
        lines = [self.training.describe_rows(), *format_summary_lines(self.statistics())]
        lines += self.frame.source.remarks if self.frame else ()
        sections = [*self.build_sections(), Section(lines=lines)]
        return Page(f"{self.title}: {self.formula}", sections, self.notes)

    @property
    def _model(self) -> LeastSquaresModel:
        assert self.least_squares is not None
        return self.least_squares

    @property
    def _available_domain(self) -> TrainingDomain | None:
        return self.compute_if_available(lambda: self.domain)

    @cached_property
    def _statistics(self) -> dict[str, Any]:
        return self.compute_statistics()

    @cached_property
    def _findings(self) -> tuple[Finding, ...]:
        return self.training.stored.findings if self.training.stored else self.collect_findings()

    @cached_property
    def _notes(self) -> tuple[Note, ...]:
        if self.training.stored:
            return self.training.stored.notes
        notes = (*(self.compute_if_available(self.collect_notes) or ()), *self.design.notes)
        return (*notes, _OMITTED_NOTES) if "_has_lost_rows" in self.__dict__ else notes

    def __getstate__(self) -> dict[str, Any]:
        """A query or an open file can hold unused columns, so its fit is pickled without rows."""
        if self.frame is None or self.frame.source.is_self_contained:
            return self.__dict__
        return self.detach_rows().__dict__

    def __repr__(self) -> str:
        return self.build_page().render_text()

    def _repr_html_(self) -> str:
        return self.build_page().render_html()
