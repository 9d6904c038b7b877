"""The choice of the one model behind a report: its rows, terms, family and covariance."""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from hatmatrix.analysis.bad_rows import find_bad_rows
from hatmatrix.analysis.input_table import InputTable, sample_rows
from hatmatrix.analysis.model_spec import MAX_INDICATORS, ModelSpec, count_indicators
from hatmatrix.analysis.table_profile import TableProfile
from hatmatrix.analysis.term_search import TermSearch
from hatmatrix.core.types import Floats, Ints
from hatmatrix.data.columns import convert_to_categorical
from hatmatrix.design.model_frame import ModelFrame
from hatmatrix.design.smooths.specification import split_smooths
from hatmatrix.errors import HatmatrixError
from hatmatrix.families.family import get_family
from hatmatrix.formula.parser import Name, list_column_names
from hatmatrix.inference.finding import Finding
from hatmatrix.inference.normality import compute_skewness_and_kurtosis
from hatmatrix.models.generalized.response import build_family_frame
from hatmatrix.models.linear.findings import MIN_CORRELATION, MIN_SKEWNESS
from hatmatrix.models.linear.ols import UnderdeterminedError

DEGENERACIES = ("saturated", "constant_response", "perfect_fit")
_MAX_SEARCH_ROWS = 20_000
#: From this autocorrelation, HAC standard errors are too small, so the errors are modelled.
_MIN_AR1_CORRELATION = 0.6
#: Up to this many clusters, the covariance gets the jackknife correction.
_MAX_JACKKNIFE_CLUSTERS = 100


@dataclass(frozen=True, eq=False, kw_only=True)
class FinalModel:
    """`rows` and `bad_rows` index `table`, which has a missing response in the bad rows. `fit` is
    None if there are more columns than rows. `independent_fit` has the classical covariance."""

    profile: TableProfile
    frame: ModelFrame
    spec: ModelSpec
    table: InputTable
    rows: Ints
    bad_rows: Ints = field(default_factory=lambda: np.arange(0))
    fit: Any = None
    independent_fit: Any = None
    #: The lag-1 autocorrelation of the residuals, or 0 if it is not significant.
    autocorrelation: float = 0.0
    #: The Pearson dispersion of a Poisson or binomial fit, if it is significantly above 1.
    dispersion: float | None = None

    @property
    def response(self) -> str:
        assert self.spec.formula.response
        return self.spec.formula.response.text

    @cached_property
    def used_table(self) -> InputTable:
        return self.table.select_rows(self.rows) if len(self.rows) < len(self.table) else self.table

    @cached_property
    def findings(self) -> tuple[Finding, ...]:
        return self.fit.collect_findings() if self.fit else ()

    def select_findings(self, *kinds: str) -> list[Finding]:
        return [finding for finding in self.findings if finding.kind in kinds]

    @property
    def is_degenerate(self) -> bool:
        return bool(self.select_findings(*DEGENERACIES))

    @property
    def has_many_levels(self) -> bool:
        return self.fit is not None and count_indicators(self.fit) > MAX_INDICATORS

    @cached_property
    def cluster_count(self) -> int:
        return _count_clusters(self.spec, self.used_table)


def select_final_model(profile: TableProfile, missing: str, seed: int) -> FinalModel:
    spec, table = profile.spec, profile.table
    frame = build_family_frame(
        spec.build_call().formula,
        table.source,
        get_family(spec.family).distribution,
        split=lambda formula: split_smooths(formula)[:2],
        weights=spec.weights,
        missing=missing,
        labels={f"(label {index})": name for index, name in enumerate(spec.cluster)},
    )
    rows = frame.collect_arrays(lambda batch: {"rows": batch.positions})["rows"]
    model = FinalModel(profile=profile, frame=frame, spec=spec, table=table, rows=rows)
    table, y = model.used_table, profile.y[rows]
    sample_size = max(_MAX_SEARCH_ROWS, 20 * len(frame.design.names))

    def select_terms(excluded: Ints) -> ModelSpec:
        sample = sample_rows(np.delete(np.arange(len(rows)), excluded), sample_size, seed)
        return _select_terms(profile, table.select_rows(sample), y[sample])

    def find_rows(spec: ModelSpec, suspects: Ints) -> Ints:
        is_column = isinstance(spec.formula.response, Name) or spec.family == "gaussian"
        return find_bad_rows(spec, frame.design, table, y, suspects) if is_column else suspects

    try:
        fit = spec.independent.fit_table(model.table)
    except UnderdeterminedError:
        return model
    statistics = fit.statistics()
    is_exact = not statistics["df_residual"] or not statistics.get("sigma", 1) > 0
    if is_exact or not np.ptp(y):
        return replace(model, spec=spec.independent, fit=fit, independent_fit=fit)
    # Bad rows distort the search for terms, and a missing term makes good rows look bad.
    bad_rows = suspects = find_rows(spec, model.bad_rows)
    spec = select_terms(suspects)
    if spec.build_call() != profile.spec.build_call():
        bad_rows = find_rows(spec, suspects)
        spec = spec if np.array_equal(bad_rows, suspects) else select_terms(bad_rows)
    model = replace(model, spec=spec)
    if len(bad_rows):
        model = _exclude_rows(model, rows[bad_rows])
    return _select_covariance(_select_family(model))


def _exclude_rows(model: FinalModel, bad_rows: Ints) -> FinalModel:
    """Mark the response as missing, so that every row keeps its position and label."""
    assert model.spec.formula.response
    for name in model.frame.source.names:
        is_input = name in list_column_names(model.spec.formula.response)
        if is_input and (values := model.table.get_numbers(name)) is not None:
            values = values.copy()
            values[bad_rows] = np.nan
            table, rows = model.table.replace_column(name, values), model.rows
            return replace(model, table=table, rows=np.setdiff1d(rows, bad_rows), bad_rows=bad_rows)
    return model


def _select_terms(profile: TableProfile, table: InputTable, y: Floats) -> ModelSpec:
    """Return the best terms for the response or its logarithm, with the initial covariance."""
    spec = profile.spec
    if spec.has_smooths:
        return spec
    # The dispersion is unknown until the terms are, so the search estimates it.
    is_overdispersible = spec.family == "poisson" or profile.response_kind == "trials"
    family = f"quasi{spec.family.removeprefix('quasi')}" if is_overdispersible else spec.family
    family = "quasipoisson" if family == "negative_binomial" else family
    best = _search_terms(profile, replace(spec, family=family), table, y)
    can_transform = family == "gaussian" and not (profile.is_family_given or spec.formula.offsets)
    if can_transform and isinstance(spec.formula.response, Name) and y.max() > 2 * y.min() > 0:
        logarithmic = _search_terms(profile, replace(spec, is_log=True), table, np.log(y))
        gain = best.compute_bic(best.fit) - logarithmic.compute_bic(logarithmic.fit)
        gain -= 2 * float(np.log(y).sum())  # the Jacobian of the transform
        # A straight line with unequal variance is simpler than a curve in the logarithm.
        is_simpler = len(logarithmic.spec.replacements) <= len(best.spec.replacements)
        is_skewed = compute_skewness_and_kurtosis(y - best.fit.predict())[0] > MIN_SKEWNESS
        if gain > max(10, 0.03 * len(y)) and (
            is_simpler or is_skewed or profile.time in spec.inputs
        ):
            best = logarithmic
    return replace(best.spec, family=spec.family, covariance=spec.covariance)


def _search_terms(
    profile: TableProfile, spec: ModelSpec, table: InputTable, y: Floats
) -> TermSearch:
    """Search as if the rows were independent, and again if the residuals then are not."""
    covariance = _choose_cluster_covariance(spec, table) if spec.cluster else "HC3"
    search = TermSearch(profile, replace(spec, covariance=covariance), table)
    # A flexible trend would absorb autocorrelation, so a series is tested before it gets one.
    if not (profile.time in spec.inputs and _measure_autocorrelation(profile, search.fit, y)):
        search.add_terms()
    if correlation := _measure_autocorrelation(profile, search.fit, y):
        covariance = _choose_serial_covariance(profile, search.fit, correlation)
        return TermSearch(profile, replace(spec, covariance=covariance), table).add_terms()
    return search


def _measure_autocorrelation(profile: TableProfile, fit: Any, y: Floats) -> float:
    """Return the residuals' lag-1 autocorrelation if it needs a remedy, and otherwise 0."""
    if profile.spec.cluster or not profile.has_row_order or len(y) < 15:
        return 0.0
    residuals = np.nan_to_num(y - fit.predict())
    if not (total := float(residuals @ residuals)):
        return 0.0
    correlation = float(residuals[1:] @ residuals[:-1]) / total
    critical = (1.645 if profile.time else 2.576) / math.sqrt(len(y))
    return correlation if correlation > max(MIN_CORRELATION, critical) else 0.0


def _choose_serial_covariance(profile: TableProfile, fit: Any, correlation: float) -> str:
    spec = profile.spec
    # The estimate is biased downward in a short series.
    is_strong = correlation + bool(profile.time) * 4 / fit.n > _MIN_AR1_CORRELATION
    # HAC tests of a trend reject too often at any autocorrelation.
    is_modelled = is_strong or profile.time in spec.inputs or count_indicators(fit) > MAX_INDICATORS
    return "ar1" if is_modelled and spec.family == "gaussian" and not spec.has_smooths else "HAC"


def _count_clusters(spec: ModelSpec, table: InputTable) -> int:
    columns = (convert_to_categorical(table.columns[name]) for name in spec.cluster)
    return min((len(np.unique(column.codes)) for column in columns), default=0)


def _choose_cluster_covariance(spec: ModelSpec, table: InputTable) -> str:
    is_small = _count_clusters(spec, table) <= _MAX_JACKKNIFE_CLUSTERS and len(spec.cluster) == 1
    return "HC3" if is_small else "classical"


def _select_family(model: FinalModel) -> FinalModel:
    """Fit the model, with a dispersion parameter or Firth's penalty if it needs one."""
    spec, dispersion = model.spec, None
    fit = spec.independent.fit_table(model.table)
    if spec.family in ("binomial", "poisson") and not spec.has_smooths:
        findings = {finding.kind: finding for finding in fit.collect_findings()}
        if overdispersion := findings.get("overdispersion"):
            dispersion = overdispersion.figures["dispersion"]
            if not model.profile.is_family_given:
                spec = replace(spec, family=overdispersion.columns[0])
        elif "separation" in findings and count_indicators(fit) <= MAX_INDICATORS:
            spec = replace(spec, firth=True)
        fit = fit if spec is model.spec else spec.independent.fit_table(model.table)
    return replace(model, spec=spec, fit=fit, independent_fit=fit, dispersion=dispersion)


def _select_covariance(model: FinalModel) -> FinalModel:
    spec, y = model.spec, model.profile.y[model.rows]
    if model.is_degenerate:
        return replace(model, spec=spec.independent)
    correlation = _measure_autocorrelation(
        model.profile, model.fit, np.log(y) if spec.is_log else y
    )
    has_fixed_dispersion = spec.family in ("binomial", "poisson")
    if spec.cluster:
        covariance = _choose_cluster_covariance(spec, model.used_table)
    elif correlation:
        covariance = _choose_serial_covariance(model.profile, model.fit, correlation)
    elif model.select_findings("unequal_variance", "excess_zeros") or (
        model.dispersion and has_fixed_dispersion
    ):
        covariance = "HC3"
    else:
        return model
    spec = replace(spec, covariance=covariance)
    try:
        fit = spec.fit_table(model.table)
    except HatmatrixError:
        if not (spec.cluster and covariance == "HC3"):
            raise
        spec = replace(spec, covariance="classical")  # The jackknife exceeds its memory limit.
        fit = spec.fit_table(model.table)
    return replace(model, spec=spec, fit=fit, autocorrelation=correlation)
