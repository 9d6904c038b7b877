"""The result of `glm`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from hatmatrix.core.note import Note
from hatmatrix.core.types import Floats
from hatmatrix.data.types import DataFrame, LinearEquations
from hatmatrix.design.model_frame import ModelFrame
from hatmatrix.errors import HatmatrixError, check_choice, check_keywords
from hatmatrix.families.exponential import Binomial, NegativeBinomial
from hatmatrix.inference.finding import Finding
from hatmatrix.models.capabilities import COEFFICIENTS, COVARIANCE
from hatmatrix.models.family_errors import FamilyErrors
from hatmatrix.models.fit import Fit
from hatmatrix.models.generalized.estimation import Likelihood
from hatmatrix.models.linear.equations import read_hypothesis
from hatmatrix.models.linear.model import LeastSquaresModel
from hatmatrix.models.predictor import LinearPredictor
from hatmatrix.models.training_summary import TrainingSummary
from hatmatrix.reporting.numbers import format_number, format_p_statement
from hatmatrix.reporting.page import Section
from hatmatrix.reporting.tables import Table
lazy from hatmatrix.inference.margins import exponentiate_estimates
lazy from hatmatrix.models.family_plots import list_family_plots
lazy from hatmatrix.models.generalized import deviance_tests, diagnostics, notes
lazy from hatmatrix.models.generalized.influence import build_influence
lazy from hatmatrix.models.linear import summary as linear_summary
lazy from hatmatrix.models.linear.collinearity import Collinearity, compute_collinearity
lazy from hatmatrix.models.selection.history import SearchHistory


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class GeneralizedFit(Fit):
    """A generalised linear model. `least_squares` is the weighted problem at convergence."""

    capabilities = frozenset((COEFFICIENTS, COVARIANCE))

    title: str = "Generalised linear model"
    least_squares: LeastSquaresModel
    likelihood: Likelihood
    search: SearchHistory | None = None

    @property
    def family(self) -> str:
        """The name of the family."""
        is_estimated = self.likelihood.theta_std_error is not None
        return NegativeBinomial.name if is_estimated else self.likelihood.family.distribution.name

    @property
    def link(self) -> str:
        """The name of the link."""
        return self.likelihood.family.link.name

    @property
    def theta(self) -> float | None:
        """The negative binomial's theta, or None for another family."""
        if self.family != NegativeBinomial.name:
            return None
        return getattr(self.likelihood.family.distribution, "theta", math.inf)

    @property
    def ratio_name(self) -> str | None:
        """What an exponentiated slope is, if the link gives it a meaning."""
        if self.link != "log":
            return "odds_ratio" if self.link == "logit" else None
        if isinstance(self.likelihood.family.distribution, Binomial):
            return "risk_ratio"
        is_count = self.family in ("poisson", "quasipoisson", NegativeBinomial.name)
        return "rate_ratio" if is_count else "mean_ratio"

    @check_keywords
    def coefficients(
        self, level: float = 0.95, *, exponentiate: bool = False, interval: str = "wald"
    ) -> DataFrame:
        """Each coefficient with its standard error, Wald test and interval.

        `exponentiate=True` gives odds, risk or rate ratios, with delta-method standard errors.
        `interval="profile"` inverts the likelihood-ratio test, which is better in small samples.

        >>> fit = hm.glm("breaks ~ wool", "examples/warpbreaks.csv", family="poisson")
        >>> fit.coefficients(exponentiate=True)["estimate"].round(3).to_list()
        [31.037, 0.814]
        """
        table = self.tabulate_coefficients(level)
        if check_choice("interval", interval, ("wald", "profile")) == "profile":
            refitter = self._generalized.create_refitter('interval="profile"', 'interval="wald"')
            table["lower"], table["upper"] = refitter.compute_profile_limits(level)
        return self.convert_table(self.exponentiate_table(table) if exponentiate else table)

    @check_keywords
    def anova(self, type: int | str = 2, *, method: str | None = None) -> DataFrame:
        """The analysis of deviance, of the same types as for `ols`.

        `method` is "lr" (likelihood ratio, the default) or "wald" (the default under a robust
        covariance). The statistic is a chi-square, or an F if the dispersion is estimated.

        >>> fit = hm.glm("breaks ~ wool + tension", "examples/warpbreaks.csv", family="poisson")
        >>> fit.anova()["statistic"].round(2).to_list()[:2]
        [16.04, 70.94]
        """
        table = deviance_tests.build_deviance_table(self._generalized, type, method)
        return self.convert_table(table)

    @check_keywords
    def test(self, hypothesis: LinearEquations, *, method: str | None = None) -> dict[str, float]:
        """The test of linear equations in the coefficients, given as text or as (A, b).

        `method` is "wald" (the default) or "lr" (the default for an infinite coefficient). The
        statistic is a chi-square, or an F if the dispersion is estimated.

        >>> fit = hm.glm("breaks ~ wool + tension", "examples/warpbreaks.csv", family="poisson")
        >>> round(fit.test("tension = 0", method="lr")["statistic"], 2)
        70.94
        """
        system = read_hypothesis(hypothesis, self.design)
        return deviance_tests.test_equations(self._generalized, system, method)

    def checks(self) -> DataFrame:
        """The tests that apply to the family: of the dispersion, the count of zeros, independence,
        the link and the worst outlier.

        >>> fit = hm.glm("breaks ~ wool + tension", "examples/warpbreaks.csv", family="poisson")
        >>> fit.checks()["test"].to_list()
        ['overdispersion', 'excess_zeros', 'durbin_watson', 'link', 'outlier']
        """
        arguments = self._generalized, self.residual_summary, self._overdispersion
        return self.convert_table(diagnostics.build_checks_table(*arguments))

    @property
    def terms(self) -> list[str]:
        """The names of the terms."""
        return [term.label for term in self.design.terms]

    def steps(self) -> DataFrame:
        """For a result of `stepwise`, a row for the starting model and for each move."""
        if self.search is None:
            raise HatmatrixError("steps() needs a result of stepwise(..., family=), not of glm.")
        return self.convert_table(self.search.steps)

    def collinearity(self) -> Collinearity:
        """As for `ols`, for the columns under the working weights."""
        return compute_collinearity(self.least_squares, self.convert_table)

    def dfbetas(self) -> Floats:
        """The one-step change in each coefficient on deleting each row, scaled as in R."""
        influence = build_influence(self.least_squares, self.likelihood)
        return self.get_frame("dfbetas").collect_arrays(influence.compute_dfbetas)["dfbetas"]

    def test_overdispersion(self) -> dict[str, float]:
        """The Pearson dispersion, with Farrington's one-sided test that it is 1.

        >>> fit = hm.glm("breaks ~ wool + tension", "examples/warpbreaks.csv", family="poisson")
        >>> round(fit.test_overdispersion()["dispersion"], 3)
        4.262
        """
        if self._overdispersion is None:
            raise HatmatrixError(
                "The test of overdispersion needs counts or grouped binomial data with residual "
                f"degrees of freedom, which this {self.family} fit does not have."
            )
        return dict(self._overdispersion)

    def exponentiate_table(self, table: Table) -> Table:
        if self.ratio_name is None:
            raise HatmatrixError(
                f"exponentiate=True needs link 'log' or 'logit', not {self.link!r}."
            )
        return exponentiate_estimates(table)

    def get_coefficients(self) -> Floats:
        coefficients, signs = super().get_coefficients(), self.likelihood.infinite_signs
        return (
            coefficients
            if signs is None
            else np.where(signs, np.copysign(np.inf, signs), coefficients)
        )

    def tabulate_observations(self) -> Table:
        influence = build_influence(self.least_squares, self.likelihood)
        return self.get_frame("observations").collect_arrays(influence.tabulate_block)

    def tabulate_nested_tests(self, fits: Sequence[Fit]) -> Table:
        models = [fit._generalized for fit in fits if isinstance(fit, GeneralizedFit)]
        if len(models) < len(fits):
            titles = ", ".join(fit.title for fit in fits)
            raise HatmatrixError(f"anova compares a glm fit with other glm fits, not: {titles}.")
        return deviance_tests.build_nested_deviance_table(models)

    def compute_statistics(self) -> dict[str, Any]:
        likelihood, model = self.likelihood, self.least_squares
        rank, first, null = (
            model.solution.rank,
            int(self.design.intercept),
            likelihood.null_deviance,
        )
        has_fixed_dispersion = likelihood.family.distribution.has_fixed_dispersion
        parameter_count = rank + (
            not has_fixed_dispersion or likelihood.theta_std_error is not None
        )
        statistics = {
            "df_model": max(rank - first, 0),
            "df_residual": self.n - rank,
            "deviance": likelihood.deviance,
            "null_deviance": null,
            "df_null": self.n - first,
            "deviance_explained": 1 - likelihood.deviance / null if null else math.nan,
            "dispersion": self.estimates.sigma**2,
            "log_likelihood": likelihood.log_likelihood,
            "aic": 2 * (parameter_count - likelihood.log_likelihood),
            "bic": math.log(self.n) * parameter_count - 2 * likelihood.log_likelihood,
        }
        if self.family == "gaussian":
            statistics["sigma"] = self.estimates.sigma
        if model.selection is not None:
            statistics["overall_p_value"] = model.selection.f_p_value
        if self.theta is not None:
            statistics["theta"] = self.theta
        if likelihood.theta_std_error is not None:
            statistics["theta_std_error"] = likelihood.theta_std_error
        if model.sandwich is not None and model.sandwich.cluster_count:
            statistics["n_clusters"] = model.sandwich.cluster_count
        return statistics

    def collect_findings(self) -> tuple[Finding, ...]:
        overdispersion = self.compute_if_available(lambda: self._overdispersion)
        known = notes.diagnose_likelihood(self.least_squares, self.likelihood, overdispersion)

        def diagnose_residuals() -> list[Finding]:
            summary = None if self.least_squares.has_too_many_copies else self.residual_summary
            return diagnostics.diagnose_residuals(self._generalized, summary, known)

        return (*known, *(self.compute_if_available(diagnose_residuals) or ()))

    def collect_notes(self) -> list[Note]:
        records = notes.convert_generalized_findings(self.findings)
        return self.search.extend_notes(self.least_squares, records) if self.search else records

    def list_remarks(self) -> list[str]:
        statistics, response = self.statistics(), self.design.response
        text = {name: format_number(value) for name, value in statistics.items()}
        description = [f"Family {self.family}", f"link {self.link}"]
        if self.family == "tweedie":
            description.insert(1, f"power {vars(self.likelihood.family.distribution)['power']:g}")
        if self.likelihood.is_binary and response is not None:
            description.append(f"probability of {response.text}")
        if not self.likelihood.family.distribution.has_fixed_dispersion:
            description.append(f"dispersion {text['dispersion']}")
        if self.theta is not None:
            origin = f"SE {text['theta_std_error']}" if "theta_std_error" in text else "given"
            description.append(f"theta {text['theta']} ({origin})")
        description += ["Firth's bias reduction"] * self.likelihood.is_firth
        deviances = (
            f"Deviance {text['deviance']} on {text['df_residual']} df   "
            f"Null deviance {text['null_deviance']} on {text['df_null']} df"
        )
        robust = linear_summary.list_remarks(self.least_squares, (), is_inverted=True)
        if selection := self.least_squares.selection:
            robust.append(
                f"Score test of all candidates: {format_p_statement(selection.f_p_value)}"
            )
        return [", ".join(description), *robust, deviances]

    def build_sections(self) -> list[Section]:
        table = self.tabulate_coefficients()
        if self.ratio_name is not None:
            ratios = self.exponentiate_table(table)
            table = {name: table[name] for name in table if name not in ("lower", "upper")}
            table[self.ratio_name] = ratios["estimate"]
            table |= {f"ratio_{name}": ratios[name] for name in ("lower", "upper")}
        steps = [self.search.build_section()] if self.search else []
        return [*steps, Section(table=table), Section(lines=self.list_remarks())]

    def list_plots(self) -> dict[str, Any]:
        plots = list_family_plots(self, lambda: self.margins)
        return plots | (self.search.list_plots() if self.search else {})

    @property
    def _generalized(self) -> deviance_tests.GeneralizedModel:
        return deviance_tests.GeneralizedModel(self.least_squares, self.likelihood, self.frame)

    @cached_property
    def _overdispersion(self) -> dict[str, float] | None:
        if not notes.can_test_overdispersion(self.least_squares, self.likelihood):
            return None
        frame = self.get_frame("the test of overdispersion")
        return notes.compute_overdispersion_test(frame, self.least_squares, self.likelihood.family)


def build_generalized_fit(
    model: LeastSquaresModel,
    likelihood: Likelihood,
    training: TrainingSummary,
    frame: ModelFrame | None,
) -> GeneralizedFit:
    estimates, family = model.estimates, likelihood.family
    if likelihood.infinite_signs is not None:
        estimates = replace(estimates, pinned=likelihood.infinite_signs != 0, is_separated=True)
    errors = FamilyErrors(training.is_weighted, family.distribution)
    return GeneralizedFit(
        design=model.design,
        predictor=LinearPredictor(estimates=estimates, errors=errors, link=family.link),
        training=training,
        frame=frame,
        least_squares=model,
        likelihood=likelihood,
    )
