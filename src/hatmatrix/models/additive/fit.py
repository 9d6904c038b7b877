"""The result of fitting a generalised additive model."""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
lazy from matplotlib.figure import Figure

from hatmatrix.core.note import Note
from hatmatrix.core.types import Floats
from hatmatrix.data.types import DataFrame, TableLike, Weights
from hatmatrix.design.smooths.unique_points import Points
from hatmatrix.errors import HatmatrixError, check_keywords
from hatmatrix.families.family import Family, get_family
from hatmatrix.families.tweedie import Tweedie
from hatmatrix.inference.estimates import build_estimate_columns
from hatmatrix.models.additive.data_summary import is_least_squares
from hatmatrix.models.additive.effects import compute_effects, find_terms
from hatmatrix.models.additive.predictor import AdditivePredictor
from hatmatrix.models.additive.residuals import ResidualChecks, check_residuals
from hatmatrix.models.additive.summary import (
    FitSummary,
    compute_statistics,
    count_parameters,
    tabulate_concurvity,
    tabulate_smooths,
)
from hatmatrix.models.capabilities import COEFFICIENTS, COVARIANCE
from hatmatrix.models.fit import Fit
from hatmatrix.models.linear.fit import LinearFit
from hatmatrix.reporting.numbers import format_number
from hatmatrix.reporting.page import Section
from hatmatrix.reporting.tables import Table, build_table
lazy from hatmatrix.models.additive import anova, notes, plots
lazy from hatmatrix.models.family_plots import list_family_plots


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class AdditiveFit(Fit):
    """A generalised additive model. `distinct_values` has those of each smooth's variables, and
    `known_checks` the residual checks if fitting ran them. Neither outlives the training rows."""

    capabilities = frozenset((COEFFICIENTS, COVARIANCE))

    title: str = "Additive model"
    predictor: AdditivePredictor
    fit_summary: FitSummary
    distinct_values: dict[str, Points] = field(default_factory=dict, metadata={"saved": False})
    known_checks: ResidualChecks | None = None

    @property
    def edf(self) -> float:
        """The effective degrees of freedom of the whole model."""
        return float(self.predictor.posterior.edf.sum())

    @property
    def converged(self) -> bool:
        return self.fit_summary.converged

    @property
    def family(self) -> str:
        """The name of the family."""
        return self.predictor.family.distribution.name

    @property
    def link(self) -> str:
        """The name of the link."""
        return self.predictor.link.name

    @property
    def theta(self) -> float | None:
        """The negative binomial's theta, or None for another family."""
        return getattr(self.predictor.family.distribution, "theta", None)

    @check_keywords
    def anova(self, type: int | str = 2) -> DataFrame:
        """The Wald test of each parametric term, of the `type` given, then that of each smooth.

        >>> fit = hm.gam("breaks ~ wool + s(tension, bs='re')", "examples/warpbreaks.csv")
        >>> fit.anova()["term"].to_list()
        ['wool', 's(tension)']
        """
        table = anova.tabulate_terms(self.design, self.estimates, self._smooth_table, type)
        return self.convert_table(table)

    @check_keywords
    def predict(
        self,
        new: TableLike | None = None,
        *,
        exclude: str | Sequence[str] | None = None,
        scale: str | None = None,
        mean: bool = False,
        weights: Weights = None,
        derivative: int = 0,
    ) -> Floats:
        """The fitted mean for each row of `new`, or else of the rows used.

        The smooths named in `exclude` are set to zero, and `new` need not have their variables.
        A level of a random effect that was not fitted gets the effect zero, with a warning.
        `scale="link"` gives the linear predictor. The other options are as for `ols`.

        >>> fit = hm.gam("breaks ~ wool + s(tension, bs='re')", "examples/warpbreaks.csv")
        >>> fit.predict({"wool": ["A", "B"]}, exclude=["s(tension)"]).round(2)
        array([31.04, 25.26])
        """
        fit = self if exclude is None else self._exclude_terms(exclude)
        return Fit.predict(fit, new, scale=scale, mean=mean, weights=weights, derivative=derivative)

    def smooths(self) -> DataFrame:
        """Each smooth's effective degrees of freedom, and the test that it is zero.

        The statistic is an F ratio on `df`, or a chi-square where the scale is known.

        >>> hm.gam("dist ~ s(speed)", "examples/cars.csv").smooths().columns
        ['term', 'edf', 'df', 'statistic', 'p_value']
        """
        return self.convert_table(self._smooth_table)

    @check_keywords
    def effects(
        self, term: str, at: Mapping[str, Any] | None = None, level: float = 0.95
    ) -> DataFrame:
        """A smooth's contribution on the link's scale, with its band, on a grid or `at` values.

        >>> fit = hm.gam("dist ~ s(speed)", "examples/cars.csv")
        >>> fit.effects("s(speed)", at={"speed": [10, 20]})["estimate"].round(1).to_list()
        [-21.0, 17.7]
        """
        return self.convert_table(compute_effects(self.design, self.predictor, term, at, level))

    def concurvity(self) -> DataFrame:
        """The proportion of each smooth that lies in the span of the other terms: for its `worst`
        possible shape, for the `observed` one, and as an `estimate` over its whole basis.

        >>> fit = hm.gam("y ~ s(x2, k=4) + s(x4, k=4)", "examples/cement.csv")
        >>> fit.concurvity()["worst"][0] > 0.9
        True
        """
        matrix, gram = self.predictor.matrix, self.predictor.posterior.gram
        if self.training.is_weighted or not is_least_squares(self.predictor.family):
            gram = self.get_frame("concurvity").reduce_blocks(
                lambda batch: matrix.evaluate_batch(batch).compute_gram(), operator.add
            )
            gram = matrix.reduce_gram(gram)
        return self.convert_table(tabulate_concurvity(self.predictor, gram))

    def basis_check(self) -> DataFrame:
        """Each smooth's basis size `k`, and an F test for a pattern that it left in the residuals.

        >>> fit = hm.gam("accel ~ s(times, k=5)", "examples/mcycle.csv")
        >>> fit.basis_check()["p_value"][0] < 0.001
        True
        """
        matrix, tests = self.predictor.matrix, self._checks.lack_of_fit
        rows = [
            (term.name, math.prod(matrix.smooths[term.smooth].sizes), edf, *test[:2])
            for term, edf, test in zip(matrix.terms, self.predictor.term_edf, tests, strict=True)
        ]
        return self.convert_table(build_table(("term", "k", "edf", "statistic", "p_value"), rows))

    def get_coefficients(self) -> Floats:
        parametric = self.predictor.matrix.parametric
        coef = self.predictor.posterior.coef[: parametric.to_original.shape[1]]
        return np.where(parametric.aliased, np.nan, parametric.to_original @ coef)

    def tabulate_coefficients(self, level: float = 0.95) -> Table:
        # This needs one block of the covariance, and `estimates` would factorize all of it.
        posterior, parametric = self.predictor.reported, self.predictor.matrix.parametric
        to_original, span = parametric.to_original, slice(parametric.to_original.shape[1])
        variances = np.vecdot(to_original @ posterior.inverse[span, span], to_original)
        std_error = np.where(parametric.aliased, np.nan, np.sqrt(posterior.scale * variances))
        columns = build_estimate_columns(self.get_coefficients(), std_error, posterior.df, level)
        return {"term": self.design.names, **columns}

    def tabulate_nested_tests(self, fits: Sequence[Fit]) -> Table:
        return anova.tabulate_nested_tests(fits, list(map(_summarize_deviance, fits)))

    def compute_statistics(self) -> dict[str, Any]:
        return compute_statistics(self.predictor, self.fit_summary, self.n, self.design.intercept)

    def collect_notes(self) -> list[Note]:
        design, predictor, summary = self.design, self.predictor, self.fit_summary
        structural_notes = notes.describe_structure(design, predictor.matrix)
        if failure := notes.describe_failure(design, predictor, summary):
            return failure + structural_notes
        return [
            *structural_notes,
            *notes.describe_clusters(predictor),
            *notes.describe_lack_of_fit(predictor.matrix, self._checks, self.distinct_values),
            *notes.describe_overdispersion(predictor, summary, self._checks, self.n - self.edf),
            *notes.describe_concurvity(design, predictor, self.n),
        ]

    def list_remarks(self) -> list[str]:
        summary, response, robust = self.fit_summary, self.design.response, self.predictor.robust
        line = _describe_family(self.predictor.family).capitalize()
        line += (
            f", for {response.text}"
            if response and self.family.endswith("binomial") and not self.theta
            else ""
        )
        if self.theta:
            origin = "estimated" if summary.is_theta_estimated else "given"
            line += f", theta {format_number(self.theta)} ({origin})"
        line += f"; smoothness by {summary.method.upper()}" * bool(summary.criterion_hessian.any())
        lines = [line, robust.describe()] if robust else [line]
        if self.family != "gaussian" and summary.null_deviance > 0:
            lines.append(f"Deviance explained {summary.deviance_explained:.1%}")
        return lines

    def build_sections(self) -> list[Section]:
        sections = [Section(table=self.tabulate_coefficients())] * bool(self.design.names)
        sections += [Section(table=self._smooth_table)] * bool(self.predictor.matrix.terms)
        return [*sections, Section(lines=self.list_remarks())]

    def list_plots(self) -> dict[str, Callable[[], Figure]]:
        design, predictor, frame = self.design, self.predictor, self.frame
        is_binary = self.fit_summary.is_binary
        kinds: dict[str, Callable[[], Figure]] = {}
        if predictor.matrix.terms:
            kinds["effects"] = partial(plots.plot_effects, design, predictor, frame, is_binary)
        family_plots = list_family_plots(self, lambda: self.margins)
        kinds["fit"] = family_plots["fit"]
        kinds["residuals"] = lambda: plots.plot_residuals(predictor, self.get_frame("this plot"))
        return kinds | {name: draw for name, draw in family_plots.items() if name not in kinds}

    @cached_property
    def _checks(self) -> ResidualChecks:
        frame = self.get_frame("the basis check")
        return self.known_checks or check_residuals(frame, self.predictor, self.distinct_values)

    @cached_property
    def _smooth_table(self) -> Table:
        return tabulate_smooths(self.predictor)

    def _exclude_terms(self, names: str | Sequence[str]) -> AdditiveFit:
        names = names if np.iterable(names) and not isinstance(names, str) else [str(names)]
        design, matrix = self.design, self.predictor.matrix
        predictor = self.predictor.drop_terms(
            {index for name in names for index in find_terms(design, matrix, name)}
        )
        used = {n for s in predictor.matrix.smooths for n in (*s.bounds, *s.groups, s.spec.by)}
        extras = {name: variable for name, variable in design.extras.items() if name in used}
        return replace(self, design=replace(design, extras=extras), predictor=predictor)


def _describe_family(family: Family) -> str:
    power = f" (power {d.power:g})" if isinstance(d := family.distribution, Tweedie) else ""
    return f"{d.name.replace('_', ' ')} family{power}, {family.link.name} link"


def _summarize_deviance(fit: Fit) -> anova.ModelDeviance:
    """The residual df allow for smoothing bias and for the uncertainty of the smoothness."""
    if isinstance(fit, AdditiveFit) and fit.predictor.robust is None:
        predictor, summary, posterior = fit.predictor, fit.fit_summary, fit.predictor.posterior
        df = float(posterior.reference_df.sum()) + count_parameters(predictor, summary) - fit.edf
        scale = posterior.scale if math.isfinite(posterior.df) else None
        family = _describe_family(predictor.family)
        return anova.ModelDeviance(family, summary.deviance, fit.n - df, scale)
    if isinstance(fit, LinearFit) and (model := fit.least_squares) and not model.sandwich:
        family, df = _describe_family(get_family("gaussian")), fit.n - model.solution.rank
        return anova.ModelDeviance(family, model.solution.rss, df, model.estimates.sigma**2)
    raise HatmatrixError(
        f"anova compares fits of gam and ols with the classical covariance, which {fit.formula!r} "
        "is not. Use .anova() or .test() on the larger fit."
    )
