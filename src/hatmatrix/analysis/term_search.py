"""The search for the terms that a linear model lacks: factors, seasons, interactions and curves.

A term is added only if it is significant under both the classical and a robust covariance, and
reduces the deviance materially. So neither unequal variance nor a single row produces a curve.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from hatmatrix.analysis import column_roles as roles
from hatmatrix.analysis.input_table import InputTable
from hatmatrix.analysis.model_spec import (
    MAX_INDICATORS,
    ModelSpec,
    Season,
    count_indicators,
    get_deviance,
    test_columns,
)
from hatmatrix.analysis.table_profile import TableProfile
from hatmatrix.core.types import Floats
from hatmatrix.design.design import list_input_names
from hatmatrix.errors import HatmatrixError
from hatmatrix.formula.parser import Name, build_name, format_expression
from hatmatrix.inference.estimates import compute_f_p_value
from hatmatrix.models.linear.findings import MIN_RSS_PROPORTION, SIGNIFICANCE_LEVEL

_SPLINE_DFS = (2, 3, 4, 6, 9, 13)
_MAX_TREND_DF = 4
_MIN_ROWS_PER_DF = 5
_MIN_SPLINE_VALUES = 7
_MAX_CODES, _MAX_NAMED_CODES = 6, 31
_MAX_HARMONICS = 6
#: With more inputs than these, only the candidates that the residual diagnostics name are fitted.
_MAX_CURVE_INPUTS, _MAX_PAIRED_INPUTS = 25, 5
_MAX_INTERACTION_COLUMNS, _MAX_INTERACTIONS = 30, 2
#: A trend's p-value must be below this if a random walk could have produced the residuals.
UNIT_ROOT_LEVEL = 1e-7


def is_near_unit_root(fit: Any) -> bool:
    """Whether a Dickey-Fuller test would not reject a unit root in the AR(1) errors at 1%."""
    rho = getattr(fit, "rho", None)
    return rho is not None and fit.n * (1 - rho) < 30


class TermSearch:
    """Refines `spec`, whose covariance is that of the tests. `fit` is its classical fit."""

    def __init__(self, profile: TableProfile, spec: ModelSpec, table: InputTable) -> None:
        self.profile, self.table = profile, table
        self._accept(spec)
        formula = spec.formula
        transformed = list_input_names(v for v in formula.variables if not isinstance(v, Name))
        fixed = {*transformed, *profile.identifiers}
        self.collinear_inputs = {
            name
            for f in self.fit.collect_findings()
            if f.kind == "collinearity"
            for name in f.columns
        }
        #: The inputs that have a main effect and appear only untransformed.
        self.inputs = [
            term[0].name
            for term in formula.terms
            if len(term) == 1 and isinstance(term[0], Name) and term[0].name not in fixed
        ]
        self.distinct = {
            name: roles.list_distinct_values(values)
            for name in self.inputs
            if (values := table.get_numbers(name)) is not None
        }

    def add_terms(self) -> TermSearch:
        self._convert_codes()
        for season in self._list_seasons():
            self._add_season(*season)
        # An omitted interaction with a factor looks like curvature, and the reverse.
        self._add_interactions(self._list_diagnosed_pairs())
        self._add_curves()
        if len(self.inputs) <= _MAX_PAIRED_INPUTS:
            self._add_interactions(list(itertools.combinations(self.inputs, 2)))
        return self

    def compute_bic(self, fit: Any) -> float:
        deviance, df = get_deviance(fit)
        if self.spec.family != "binomial":
            deviance = fit.n * math.log(max(deviance, 1e-300))
        return deviance + (fit.n - df) * math.log(fit.n)

    def _accept(self, spec: ModelSpec) -> None:
        self.spec, self.fit = spec, spec.independent.fit_table(self.table)

    def _try_fit(self, spec: ModelSpec, terms: Sequence[str] = ()) -> Any:
        try:
            return spec.fit_table(self.table, terms)
        except HatmatrixError:
            return None

    def _test_classically(self, terms: Sequence[str], name: str | None = None) -> float:
        """Return the p-value of adding `terms`, or 1 if they reduce the deviance too little.

        A basis of the input `name` replaces it, because a rank-deficient fit is much slower.
        """
        spec = self.spec.independent
        use_count = sum(name in list_input_names(term) for term in spec.formula.terms)
        if name and use_count == 1 and not terms[0].startswith("log("):
            spec, terms = spec.replace_input(name, terms[0]), ()
        if (larger := self._try_fit(spec, terms)) is None:
            return 1.0
        (before, df_before), (after, df) = get_deviance(self.fit), get_deviance(larger)
        is_binomial, added_df = self.spec.family == "binomial", df_before - df
        min_reduction = MIN_RSS_PROPORTION * before / (4 if is_binomial else 1)
        if added_df < 1 or df < max(_MIN_ROWS_PER_DF, added_df) or before - after <= min_reduction:
            return 1.0
        dispersion = 1.0 if is_binomial else max(after / df, 1e-30 * before)
        statistic = (before - after) / added_df / dispersion
        return compute_f_p_value(statistic, added_df, math.inf if is_binomial else df)

    def _test_robustly(self, terms: Sequence[str]) -> float:
        if (larger := self._try_fit(self.spec, terms)) is None:
            return 1.0
        known = set(self.fit.design.names)
        added = [index for index, name in enumerate(larger.design.names) if name not in known]
        if np.isinf(larger.coef).any():  # separation
            return 1.0
        return test_columns(larger, added)["p_value"] if get_deviance(larger)[0] else 0.0

    def _is_significant(self, terms: Sequence[str], level: float, name: str | None = None) -> bool:
        # A robust test has less power, so it only has to confirm the classical one.
        is_dependent = self.spec.cluster or self.spec.covariance in ("ar1", "HAC")
        robust_level = level if is_dependent else max(level, SIGNIFICANCE_LEVEL)
        return (
            self._test_classically(terms, name) < level
            and self._test_robustly(terms) < robust_level
        )

    def _convert_codes(self) -> None:
        for name, values in self.distinct.items():
            if len(values) < 3 or len(self.table) < 3 * len(values) or name in self.table.units:
                continue
            factor = f"factor({self.spec.format_input(name)})"
            is_named = roles.has_role_name(name, "code")
            is_calendar = roles.has_role_name(name, "calendar") and name != self.profile.time
            max_count = _MAX_NAMED_CODES if is_named or is_calendar else _MAX_CODES
            if len(values) > max_count or not roles.is_integer(values):
                continue
            is_sequence = values[0] in (0, 1) and np.ptp(values) == len(values) - 1
            if is_named or ((is_sequence or is_calendar) and self._is_significant([factor], 0.01)):
                self._accept(self.spec.replace_input(name, factor))

    def _list_seasons(self) -> Iterator[tuple[str, float, float]]:
        """Yield each cycle that the time column covers twice, its period and the time step."""
        name = self.profile.time
        if name not in self.distinct or (values := self.table.get_numbers(name)) is None:
            return
        if len(times := np.unique(values)) < 8:
            return
        step = float(np.median(np.diff(times)))
        if day := self.table.get_day_length(name):
            periods = [("year", 365.25 * day), ("week", 7 * day), ("day", day)]
        elif roles.is_calendar_year(name, times):
            periods = [("year", 1.0)]
        else:
            periods = [("steps", count * step) for count in (12, 7, 24, 52)]
        for cycle, period in periods:
            if 3.5 * step < period <= (np.ptp(times) + 2 * step) / 2:
                yield cycle, period, step

    def _add_season(self, cycle: str, period: float, step: float) -> None:
        name, step_count = str(self.profile.time), round(period / step)
        if cycle == "steps" and self.spec.seasons:
            return
        times, harmonics = self.distinct[name], []
        max_order = min(step_count // 2, _MAX_HARMONICS, len(self.table) // 6)
        for order in range(1, max_order + 1):
            angle = f"{2 * order} * pi * {self._format_number(name)} / {period:.10g}"
            functions = ["sin", "cos"]
            if 2 * order == step_count:  # At the Nyquist frequency the two are collinear.
                sine_variance = np.sin(2 * np.pi * order * times / period).var()
                functions = ["sin" if sine_variance > 0.5 else "cos"]
            harmonics.append([f"{function}({angle})" for function in functions])
        # A harmonic is tested beside all the others, which would otherwise inflate the variance.
        all_terms = list(itertools.chain(*harmonics))
        if (fit := self._try_fit(self.spec, all_terms)) is None:
            return
        names = fit.design.names
        p_values = [test_columns(fit, list(map(names.index, h)))["p_value"] for h in harmonics]
        count = max((index + 1 for index, p in enumerate(p_values) if p < 0.01), default=0)
        terms = tuple(itertools.chain(*harmonics[:count]))
        if terms and self._is_significant(terms, SIGNIFICANCE_LEVEL / 10):
            seasons = (*self.spec.seasons, Season(cycle, period, terms))
            self._accept(replace(self.spec, seasons=seasons))

    def _format_number(self, name: str) -> str:
        text = format_expression(build_name(name))
        return f"as.numeric({text})" if name in self.table.units else text

    def _list_diagnosed_pairs(self) -> list[tuple[str, ...]]:
        names = {self.spec.replacements.get(name, name): name for name in self.inputs}
        return [
            tuple(names[label] for label in finding.columns)
            for finding in self.fit.collect_findings()
            if finding.kind == "unequal_slopes" and names.keys() >= set(finding.columns)
        ]

    def _add_interactions(self, pairs: Sequence[tuple[str, ...]]) -> None:
        level = SIGNIFICANCE_LEVEL / max(len(pairs), 1)
        added_count = len(self.spec.formula.terms) - len(self.profile.spec.formula.terms)
        for _ in range(_MAX_INTERACTIONS - added_count):
            present = {frozenset(list_input_names(term)) for term in self.spec.formula.terms}
            widths = {term.label: len(term.columns) for term in self.fit.design.terms}
            products = {
                pair: [":".join(map(self.spec.format_input, pair))]
                for pair in pairs
                if frozenset(pair) not in present
                and math.prod(widths.get(self.spec.replacements.get(n, n), 1) for n in pair)
                <= _MAX_INTERACTION_COLUMNS
            }
            best = min(products, key=lambda p: self._test_classically(products[p]), default=None)
            if best is None or not self._is_significant(products[best], level):
                return
            self._accept(self.spec.add_interaction(best))

    def _add_curves(self) -> None:
        names = [
            name
            for name, values in self.distinct.items()
            if len(values) > 2 and name not in self.spec.replacements and self._list_forms(name)
        ]
        level = SIGNIFICANCE_LEVEL / math.sqrt(max(len(names), 1))
        if len(names) > _MAX_CURVE_INPUTS or count_indicators(self.fit) > MAX_INDICATORS:
            findings = self.fit.collect_findings()
            diagnosed = {name for f in findings if f.kind == "curvature" for name in f.columns}
            names = [name for name in names if name in diagnosed]
        probes = {
            name: min(
                (self._test_classically([form], name), form) for form in self._list_probes(name)
            )
            for name in names
        }
        for name in sorted(names, key=lambda name: probes[name][0]):
            if probes[name][0] > 0.05:
                break
            is_trend = name == self.profile.time and self.spec.covariance == "ar1"
            is_strict = is_trend and is_near_unit_root(self._try_fit(self.spec))
            if self._is_significant(
                [probes[name][1]], UNIT_ROOT_LEVEL if is_strict else level, name
            ):
                self._choose_curve(name)

    def _list_forms(self, name: str) -> list[str]:
        """Return the expressions that could replace an input, simplest first."""
        values: Floats = self.distinct[name]
        text, is_time = self._format_number(name), name == self.profile.time
        forms = [f"log({text})"] * bool(values[-1] > 2 * values[0] > 0 and not is_time)
        if name in self.collinear_inputs:  # A flexible curve would trade off against the others.
            return forms
        if len(values) < _MIN_SPLINE_VALUES:
            return [*forms, f"poly({text}, 2)"]
        max_df = min(len(values) // 2, len(self.table) // _MIN_ROWS_PER_DF)
        if is_time or self.spec.covariance == "ar1":
            max_df = min(max_df, _MAX_TREND_DF)
        return forms + [f"ns({text}, df={df})" for df in _SPLINE_DFS if df <= max(max_df, 2)]

    def _list_probes(self, name: str) -> list[str]:
        """Return the few forms with which an input is tested for curvature."""
        forms = self._list_forms(name)
        return [form for form in forms if not form.endswith(("=3)", "=6)", "=9)", "=13)"))]

    def _choose_curve(self, name: str) -> None:
        best, best_bic = None, self.compute_bic(self.fit) + math.log(len(self.table))
        for index, form in enumerate(self._list_forms(name)):
            spec = self.spec.replace_input(name, form)
            fit = self._try_fit(spec.independent)
            if fit is not None and (bic := self.compute_bic(fit)) < best_bic:
                # A larger basis must also reduce the deviance by about 0.5%.
                best, best_bic, best_index = spec, bic - len(self.table) / 200, index
            elif best and index >= best_index + 2:
                break
        if best:
            self._accept(best)
