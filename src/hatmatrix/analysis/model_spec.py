"""A model as a formula and options, which `analyze` refines step by step."""

import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

import hatmatrix
from hatmatrix.analysis.input_table import InputTable
from hatmatrix.design.design import list_input_names
from hatmatrix.design.smooths.specification import split_smooths
from hatmatrix.errors import HatmatrixError, HatmatrixWarning
from hatmatrix.formula.parser import Name, build_name, format_expression
from hatmatrix.formula.terms import Formula, format_formula
from hatmatrix.models.fit import Fit

COUNT_FAMILIES = ("poisson", "quasipoisson", "negative_binomial")
#: Above this many indicator columns, the steps whose cost is cubic in that number are skipped.
MAX_INDICATORS = 750


class ModelCall(NamedTuple):
    """The call `hatmatrix.model(formula, data, **options)`."""

    model: str
    formula: str
    options: dict[str, Any]

    def fit_table(self, table: InputTable) -> Any:
        with warnings.catch_warnings(action="ignore", category=HatmatrixWarning):
            return getattr(hatmatrix, self.model)(self.formula, table.source, **self.options)


class Season(NamedTuple):
    """Fourier `terms` of the time column. `cycle` is "year", "week", "day" or "steps"."""

    cycle: str
    period: float
    terms: tuple[str, ...]


@dataclass(frozen=True, eq=False)
class ModelSpec:
    """`replacements` maps an input to the expression that takes its place in every term, such as
    `factor(x)`. `covariance` is an option of `ols`, or "ar1" for `gls`."""

    formula: Formula
    response: str
    family: str
    weights: str | None = None
    cluster: tuple[str, ...] = ()
    covariance: str = "classical"
    is_log: bool = False
    firth: bool = False
    replacements: Mapping[str, str] = field(default_factory=dict)
    seasons: tuple[Season, ...] = ()

    @property
    def inputs(self) -> tuple[str, ...]:
        return list_input_names(self.formula.variables)

    @property
    def has_smooths(self) -> bool:
        return bool(split_smooths(self.formula)[2])

    @property
    def seasonal_terms(self) -> list[str]:
        return [term for season in self.seasons for term in season.terms]

    @property
    def independent(self) -> ModelSpec:
        """The same mean function with the classical covariance."""
        return replace(self, covariance="classical", cluster=())

    def format_input(self, name: str) -> str:
        return self.replacements.get(name) or format_expression(build_name(name))

    def replace_input(self, name: str, expression: str) -> ModelSpec:
        return replace(self, replacements={**self.replacements, name: expression})

    def add_interaction(self, names: Sequence[str]) -> ModelSpec:
        terms = (*self.formula.terms, tuple(map(build_name, names)))
        return replace(self, formula=replace(self.formula, terms=terms))

    def build_call(self, extra_terms: Sequence[str] = ()) -> ModelCall:
        terms = [
            ":".join(self.format_input(n.name) if isinstance(n, Name) else n.text for n in term)
            for term in self.formula.terms
        ]
        formula = format_formula(
            f"log({self.response})" if self.is_log else self.response,
            [*terms, *self.seasonal_terms, *extra_terms],
            self.formula.intercept,
            self.formula.offsets,
        )
        model, options = "ols", dict[str, Any]()
        if self.family != "gaussian":
            model, options["family"] = "glm", self.family
            options |= {"link": "log"} if self.family in ("gamma", "inverse_gaussian") else {}
        if self.covariance == "ar1":
            model, options["correlation"] = "gls", "ar1"
        elif self.covariance != "classical":
            options["covariance"] = self.covariance
        cluster = self.cluster[0] if len(self.cluster) == 1 else list(self.cluster)
        optional = {"cluster": cluster, "weights": self.weights, "firth": self.firth}
        options |= {name: value for name, value in optional.items() if value}
        return ModelCall("gam" if self.has_smooths else model, formula, options)

    def fit_table(self, table: InputTable, extra_terms: Sequence[str] = ()) -> Any:
        return self.build_call(extra_terms).fit_table(table)


def get_deviance(fit: Fit) -> tuple[float, float]:
    """Return the deviance, which is the RSS for least squares, and its degrees of freedom."""
    statistics = fit.statistics()
    df = statistics["df_residual"]
    return statistics["deviance"] if "deviance" in statistics else statistics["sigma"] ** 2 * df, df


def count_indicators(fit: Fit) -> int:
    return len(fit.design.names) + 1 - len(fit.design.layout.dense_indices)


def test_columns(fit: Fit, columns: Sequence[int]) -> dict[str, float]:
    """The Wald test that the estimable `columns` are 0. It is NaN if the covariance allows none."""
    coefficients = fit.coef
    estimable = [column for column in columns if not np.isnan(coefficients[column])]
    matrix = np.zeros((len(estimable), len(coefficients)))
    matrix[range(len(estimable)), estimable] = 1.0
    try:
        return fit.test((matrix, np.zeros(len(estimable))))
    except HatmatrixError:
        return {"statistic": math.nan, "df": len(estimable), "p_value": math.nan}
