"""The diagnoses of a linear fit, as language-independent records.

A departure is reported only if it is statistically significant and exceeds a minimum effect size.
"""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy import special

from hatmatrix.core.moments import Moments
from hatmatrix.core.types import Ints, Mask
from hatmatrix.design.design import Design
from hatmatrix.formula.parser import list_column_names
from hatmatrix.inference import collinearity
from hatmatrix.inference.durbin_watson import (
    bound_durbin_watson_p_value,
    compute_durbin_watson_p_value,
)
from hatmatrix.inference.estimates import compute_f_p_value
from hatmatrix.inference.finding import Finding
from hatmatrix.inference.normality import compute_shapiro_wilk, compute_skewness_and_kurtosis
from hatmatrix.inference.residual_diagnostics import ResidualSummary, TestResult
from hatmatrix.inference.serial_curvature import (
    compare_curvature_with_ar1,
    is_sorted_with_white_noise,
)
from hatmatrix.models.linear.collinearity import format_relation
from hatmatrix.models.linear.equal_slopes import (
    test_by_refitting,
    test_included_interactions,
    test_omitted_interactions,
)
from hatmatrix.models.linear.model import LeastSquaresModel
from hatmatrix.solvers.least_squares import LeastSquaresSolution
lazy from hatmatrix.models.linear.outlier_cluster import find_outlier_cluster

# The significance level is low because each fit gets several tests.
SIGNIFICANCE_LEVEL = 0.005
MIN_RSS_PROPORTION = 0.02
MIN_VARIANCE_CHANGE = 0.25
MIN_CORRELATION = 0.15
MIN_SKEWNESS, MIN_KURTOSIS = 0.8, 2.0
MAX_VIF = 10.0
MIN_CLUSTERS = 20
_MIN_ANCOVA_PROPORTION, _LARGE_PROPORTION = 0.05, 0.25
_MAX_ISOLATED_OUTLIERS, _ISOLATED_OUTLIER_RATIO = 3, 2
_HIGH_LEVERAGE, _HIGH_LEVERAGE_RATIO = 0.8, 4
_MAX_DEPENDENCIES = 5
# Larger integers without zeros are usually rounded measurements.
_MAX_MEAN_COUNT = 50
_MAX_EQUATION_TERMS, _MAX_EQUATION_COLUMNS = 12, 500
_NEGLIGIBLE_P_VALUE = 1e-16
#: The first differences of a random walk have an autocorrelation of at most this magnitude.
_MAX_DIFFERENCE_CORRELATION = 0.3


def diagnose_fit(fit: LeastSquaresModel, summary: ResidualSummary | None) -> tuple[Finding, ...]:
    findings = list(
        find_degeneracies(fit.design, fit.moments, fit.solution if fit.constraints else None)
    )
    if fit.constraints is not None and fit.active is not None:
        texts = np.array(fit.constraints.texts(fit.design.names))[fit.active]
        constrained_names = np.array(fit.design.names)[fit.estimates.pinned]
        findings.append(
            Finding(
                "active_bound", tuple(constrained_names.tolist()), equations=tuple(texts.tolist())
            )
        )
    findings += filter(None, [diagnose_cluster_count(fit)])
    if summary is not None:
        findings += _diagnose_constraints(fit) or _check_against_robust_fit(
            fit, summary, _diagnose_residuals(fit, summary)
        )
        findings = [*_diagnose_response_type(fit, summary, findings), *findings]
        findings += diagnose_collinearity(fit) if fit.constraints is None else ()
    return tuple(findings)


def classify_response(summary: ResidualSummary) -> str | None:
    """Return "binary" or "count", if the response may be one."""
    if not summary.sums["non_binary"]:
        return "binary"
    is_small = summary.sums["has_zero"] or summary.plan.center <= _MAX_MEAN_COUNT
    return "count" if is_small and not summary.sums["non_count"] else None


def _diagnose_response_type(
    fit: LeastSquaresModel, summary: ResidualSummary, findings: list[Finding]
) -> list[Finding]:
    """Integers are reported as counts only if the residuals depart as those of counts do."""
    kind = classify_response(summary)
    has_symptom = any(
        f.figures.get("rises_with_fit") or f.figures.get("skewness", 0) >= MIN_SKEWNESS
        for f in findings
    )
    if kind is None or (kind == "count" and not has_symptom) or fit.design.response is None:
        return []
    figures = {"is_robust": float(fit.sandwich is not None)}
    return [Finding(f"{kind}_response", (fit.design.response.text,), figures)]


def diagnose_cluster_count(fit: LeastSquaresModel) -> Finding | None:
    count = fit.sandwich.cluster_count if fit.sandwich else 0
    return (
        Finding("few_clusters", figures={"clusters": count}) if 0 < count < MIN_CLUSTERS else None
    )


def find_degeneracies(
    design: Design, moments: Moments, constrained: LeastSquaresSolution | None = None
) -> Iterator[Finding]:
    """The causes of a non-unique solution or of a zero residual variance."""
    names, problem = design.names, constrained or moments
    aliased, max_explained = (
        np.flatnonzero(problem.aliased),
        0 if constrained else _MAX_DEPENDENCIES,
    )
    for column in aliased[:max_explained]:
        relation = collinearity.find_exact_relation(moments, column)
        involved = (names[column], *(names[index] for index in relation.others))
        is_short = 0 < len(relation.others) <= _MAX_EQUATION_TERMS
        equations = (format_relation(relation, names),) if is_short else ()
        yield Finding("dependency", involved, equations=equations)
    if len(aliased) > max_explained:
        yield Finding("aliased", tuple(names[index] for index in aliased[max_explained:]))
    response = (design.response.text if design.response else "y",)
    response_norm = np.linalg.norm(moments.cholesky_factor[int(design.intercept) :, -1])
    if moments.row_count == problem.rank:
        yield Finding("saturated", figures={"rows": moments.row_count})
    elif response_norm <= moments.rank_tolerance.rounding_error[-1]:
        yield Finding("constant_response", response)
    elif not problem.rss:
        yield Finding("perfect_fit", response)


def _diagnose_constraints(fit: LeastSquaresModel) -> list[Finding]:
    """Test the constraints. False constraints would trigger most residual diagnostics."""
    unconstrained, rss = fit.moments, fit.solution.rss
    df, df_residual = unconstrained.rank - fit.solution.rank, fit.n - unconstrained.rank
    if not (df and df_residual) or fit.active is not None or fit.sandwich:
        return []
    statistic = (
        (rss - unconstrained.rss) / df / (unconstrained.rss / df_residual)
        if unconstrained.rss
        else math.inf
    )
    test = TestResult(
        statistic, compute_f_p_value(statistic, df, df_residual), df, 1 - unconstrained.rss / rss
    )
    figures = {"p_value": test.p_value, "share": test.size}
    return [Finding("rejected_constraints", figures=figures)] * is_material(
        test, MIN_RSS_PROPORTION
    )


def diagnose_collinearity(fit: LeastSquaresModel) -> Iterator[Finding]:
    """Only among different inputs: powers and products are expected to correlate with theirs."""
    design, groups = fit.design, dict[frozenset[str], list[Any]]()
    for term in design.terms:
        if len(term.variables) == 1:
            inputs = frozenset(list_column_names(design.variables[term.variables[0]].node))
            groups.setdefault(inputs, []).append(term)
    single_inputs = {name for inputs in groups if len(inputs) == 1 for name in inputs}
    kept = [
        terms for inputs, terms in groups.items() if len(inputs) == 1 or not inputs <= single_inputs
    ]
    if len(kept) < 2:
        return
    columns, column_groups = [0] * design.intercept, []
    for terms in kept:
        columns_of_input = [index for term in terms for index in term.columns]
        column_groups.append(range(len(columns), len(columns) + len(columns_of_input)))
        columns += columns_of_input
    has_all_columns = columns == list(range(len(design.names)))
    moments = fit.moments if has_all_columns else fit.moments.select(columns)
    vifs = [
        vif ** (1 / df) if df else 0.0
        for vif, df in collinearity.compute_vifs(moments, column_groups)
    ]
    flagged = [t[0].label for t, vif in zip(kept, vifs, strict=True) if vif > MAX_VIF]
    if flagged:
        names = [design.names[index] for index in columns]
        equations: tuple[str, ...] = ()
        if len(names) <= _MAX_EQUATION_COLUMNS and math.isfinite(max(vifs)):
            relation, vif = collinearity.explain_inflation(
                moments, column_groups[int(np.argmax(vifs))]
            )
            if len(relation.others) <= _MAX_EQUATION_TERMS and vif > max(vifs) / 4:
                equations = (format_relation(relation, names),)
        yield Finding("collinearity", tuple(flagged), {"vif": max(vifs)}, equations=equations)


def _diagnose_residuals(fit: LeastSquaresModel, summary: ResidualSummary) -> list[Finding]:
    """A finding is omitted if another one explains it."""
    slopes, curvature, variance = (
        _diagnose_slopes(fit, summary),
        diagnose_curvature(fit, summary),
        diagnose_variance(fit, summary),
    )
    interaction_share = max(
        (f.figures["share"] for f in slopes if f.kind == "unequal_slopes"), default=0.0
    )
    if curvature and curvature.figures["share"] < interaction_share:
        curvature = None
    trend_share = interaction_share
    if curvature and is_sorted_with_white_noise(summary):
        trend_share = curvature.figures["share"]
    has_trend = trend_share >= 2 * _LARGE_PROPORTION
    autocorrelation = None if has_trend else diagnose_autocorrelation(fit, summary)
    if curvature and autocorrelation:
        curvature, autocorrelation = _resolve_curvature_and_autocorrelation(
            fit, summary, curvature, autocorrelation
        )
    lack_of_fit = max(interaction_share, curvature.figures["share"] if curvature else 0.0)
    is_misspecified = lack_of_fit > _LARGE_PROPORTION
    # Outliers that explain more of the RSS than any other fault are the primary diagnosis.
    threshold = max(lack_of_fit, 2 * _LARGE_PROPORTION if variance else _LARGE_PROPORTION)
    outliers_dominate = _compute_outlier_proportion(fit, summary) > threshold
    outliers = _diagnose_outliers(
        fit, summary, 2.0 if (variance or is_misspecified) and not outliers_dominate else 1.0
    )
    if is_misspecified and not (curvature and variance and variance.figures["rises_with_fit"]):
        variance = None
    others = [variance if fit.sandwich is None else None]
    normality = (
        None
        if is_misspecified
        else _diagnose_normality(summary, outliers.positions if outliers else ())
    )
    if normality and not (variance and abs(normality.figures["skewness"]) < MIN_SKEWNESS):
        others.append(normality)
    influence = diagnose_influence(fit, summary, outliers.positions if outliers else ())
    # Autocorrelation invalidates the tests of variance and normality, so it precedes them.
    ordered = [curvature, *slopes, autocorrelation, *others]
    ordered.insert(0 if outliers_dominate else len(ordered), outliers)
    return [finding for finding in (*ordered, *influence) if finding]


def _check_against_robust_fit(
    fit: LeastSquaresModel, summary: ResidualSummary, findings: list[Finding]
) -> list[Finding]:
    """Replace the findings that a cluster of outliers causes by one that names its rows."""
    kinds = {finding.kind for finding in findings}
    suspects = kinds & {"curvature", "unequal_variance"}
    if not suspects or fit.constraints or fit.whitener or classify_response(summary) == "binary":
        return findings
    if (cluster := find_outlier_cluster(fit, "autocorrelation" in kinds)) is None:
        return findings
    listed = next((f.positions for f in findings if f.kind == "outliers"), ())
    if set(cluster.positions) <= set(listed):
        return [f for f in findings if f.kind not in suspects - cluster.remaining]
    if cluster.row_count == 1:
        return findings
    figures = {"count": cluster.row_count, "size": cluster.median_size}
    named = build_row_finding(fit, "outlier_cluster", cluster.positions, **figures)
    dominant = findings[0] if findings[0].kind == "outliers" else None
    kept = (f for f in findings if f.kind in (*cluster.remaining, "leverage_one"))
    return list(filter(None, (dominant, named, *kept)))


def _resolve_curvature_and_autocorrelation(
    fit: LeastSquaresModel, summary: ResidualSummary, curvature: Finding, autocorrelation: Finding
) -> tuple[Finding | None, Finding | None]:
    """Replace by None whichever of the two findings is an artifact of the other."""
    names = fit.design.names
    columns = [
        index
        for index in summary.plan.squared_columns.tolist()
        if names[index] in curvature.columns
    ]
    comparison = compare_curvature_with_ar1(fit.get_residuals("notes"), summary, columns)
    standard_error = 1 / math.sqrt(fit.n)
    critical = -special.ndtri(SIGNIFICANCE_LEVEL) * standard_error
    is_removed = comparison.prefers_curvature
    is_removed &= comparison.correlation < max(MIN_CORRELATION, critical)
    # A cubic can track a short random walk, so unsorted rows need much stronger evidence.
    if is_removed and (
        comparison.is_sorted or comparison.curvature_p_value < SIGNIFICANCE_LEVEL**3
    ):
        return curvature, None
    if comparison.is_sorted:
        # Along sorted rows any curve that the terms miss looks like autocorrelation, unless the
        # residuals have the uncorrelated increments of a random walk.
        is_random_walk = (
            max(critical - 0.5, -_MAX_DIFFERENCE_CORRELATION)
            < comparison.difference_correlation
            < _MAX_DIFFERENCE_CORRELATION
        )
        is_large = curvature.figures["share"] >= 2 * _LARGE_PROPORTION
        return curvature, None if is_large and not is_random_walk else autocorrelation
    return curvature if comparison.curvature_p_value < SIGNIFICANCE_LEVEL else None, autocorrelation


def is_material(test: TestResult, min_size: float, test_count: int = 1) -> bool:
    return bool(test.p_value * test_count < SIGNIFICANCE_LEVEL and test.size >= min_size)


def _diagnose_slopes(fit: LeastSquaresModel, summary: ResidualSummary) -> list[Finding]:
    findings, results = [], test_omitted_interactions(fit, summary)
    for (x, g), test in results.items():
        if fit.sandwich and (len(results) <= 2 or test.p_value * len(results) < 0.05):
            test = test_by_refitting(fit, (x, g))._replace(size=test.size)
        # ANCOVA depends on this one test, which has low power in small samples.
        is_ancova = (
            len(fit.design.terms) == 2
            and test.p_value < 0.05
            and test.size > _MIN_ANCOVA_PROPORTION
        )
        is_different = is_ancova or is_material(test, MIN_RSS_PROPORTION, len(results))
        kind = "unequal_slopes" if is_different else "equal_slopes"
        if not math.isnan(test.p_value):
            figures = {"p_value": test.p_value, "share": test.size}
            findings.append(Finding(kind, (x.label, g.label), figures))
    for (x, g), test in test_included_interactions(fit, max_count=2).items():
        if not math.isnan(test.p_value):
            findings.append(Finding("equal_slopes", (x.label, g.label), {"p_value": test.p_value}))
    return findings


def diagnose_curvature(fit: LeastSquaresModel, summary: ResidualSummary) -> Finding | None:
    results, reset = summary.test_squares(), summary.test_reset()
    candidates = [test for test in results if is_material(test, MIN_RSS_PROPORTION, len(results))]
    candidates += [reset] * is_material(reset, MIN_RSS_PROPORTION)
    if not candidates:
        return None
    best = max(candidates, key=lambda test: test.size)
    shares = {
        fit.design.names[column]: test.size
        for column, test in zip(summary.plan.squared_columns, results, strict=True)
        if test.p_value < 0.05 and test.size > best.size / 3
    }
    columns = sorted(shares, key=lambda name: -shares[name])[:3]
    if not columns and len(fit.design.terms) == 1:
        columns = [fit.design.terms[0].label]
    return Finding("curvature", tuple(columns), {"p_value": best.p_value, "share": best.size})


def diagnose_variance(fit: LeastSquaresModel, summary: ResidualSummary) -> Finding | None:
    test = summary.test_breusch_pagan()
    if not is_material(test, MIN_VARIANCE_CHANGE):
        return None
    column = int(np.abs(summary.compute_variance_trends()).argmax())
    terms = tuple(term.label for term in fit.design.terms if column in term.columns)
    figures = {"p_value": test.p_value, "change": test.size}
    is_increasing = float(summary.sums["variance_fitted"] > 0)
    return Finding("unequal_variance", terms, figures | {"rises_with_fit": is_increasing})


def diagnose_autocorrelation(fit: LeastSquaresModel, summary: ResidualSummary) -> Finding | None:
    statistic = summary.durbin_watson
    correlation = 1 - statistic / 2
    is_handled = fit.sandwich is not None and (
        fit.sandwich.kind == "HAC" or fit.sandwich.cluster_count
    )
    if is_handled or correlation < max(MIN_CORRELATION, 1.5 / math.sqrt(fit.n)):
        return None
    if (
        p_value := bound_durbin_watson_p_value(statistic, fit.n, fit.solution.rank)
    ) > _NEGLIGIBLE_P_VALUE:
        p_value = compute_durbin_watson_p_value(statistic, fit.get_residuals("notes"), fit.n)
    figures = {"p_value": p_value, "correlation": correlation}
    return Finding("autocorrelation", figures=figures) if p_value < SIGNIFICANCE_LEVEL else None


def _diagnose_normality(summary: ResidualSummary, outliers: tuple[int, ...]) -> Finding | None:
    """Isolated outliers are excluded, because they have a separate finding."""
    errors = summary.sampled_errors
    if 0 < len(outliers) <= _MAX_ISOLATED_OUTLIERS:
        errors = errors[~_is_member(summary.sampled_positions, outliers)]
    skewness, kurtosis = compute_skewness_and_kurtosis(errors)
    if abs(skewness) < MIN_SKEWNESS and kurtosis < MIN_KURTOSIS:
        return None
    figures = {
        "p_value": compute_shapiro_wilk(errors)[1],
        "skewness": skewness,
        "kurtosis": kurtosis,
    }
    return (
        Finding("non_normal", figures=figures) if figures["p_value"] < SIGNIFICANCE_LEVEL else None
    )


def _is_member(rows: Ints, selected: Any) -> Any:
    return (rows[:, None] == np.asarray(selected)).any(axis=1)


def build_row_finding(
    fit: LeastSquaresModel, kind: str, positions: Any, **figures: float
) -> Finding | None:
    source, groups = fit.get_frame("notes").source, tuple(positions.tolist())
    labels = tuple(str(source.row_label(position)) for position in groups)
    values = {name: float(value) for name, value in figures.items()}
    return Finding(kind, (), values, labels, groups) if groups else None


def _flag_outliers(fit: LeastSquaresModel, summary: ResidualSummary, multiplier: float) -> Mask:
    """Which extreme rows exceed `multiplier` times the Bonferroni critical value."""
    critical = -special.stdtrit(summary.plan.df - 1, SIGNIFICANCE_LEVEL / fit.n)
    return np.abs(summary.extremes["studentized"]["studentized"]) > multiplier * critical


def _compute_outlier_proportion(fit: LeastSquaresModel, summary: ResidualSummary) -> float:
    """The proportion of the RSS that the few largest significant outliers explain."""
    residuals = summary.extremes["studentized"]["standardized"][_flag_outliers(fit, summary, 1.0)]
    return float((residuals[:_MAX_ISOLATED_OUTLIERS] ** 2).sum() / summary.plan.df)


def _diagnose_outliers(
    fit: LeastSquaresModel, summary: ResidualSummary, multiplier: float
) -> Finding | None:
    """A minimum effect size applies, because at large n slightly heavy tails give outliers."""
    table, df = summary.extremes["studentized"], summary.plan.df
    magnitudes, is_outlying = np.abs(table["studentized"]), _flag_outliers(fit, summary, multiplier)
    share = (table["standardized"][is_outlying] ** 2).sum() / df
    if share < MIN_RSS_PROPORTION:
        is_outlying &= magnitudes > _ISOLATED_OUTLIER_RATIO * magnitudes[-1]
    figures = {
        "studentized": table["studentized"][0],
        "p_value": summary.compute_outlier_p_values()[0],
    }
    return build_row_finding(fit, "outliers", table["row"][is_outlying], **figures)


def diagnose_influence(
    fit: LeastSquaresModel, summary: ResidualSummary, outliers: tuple[int, ...]
) -> Iterator[Finding | None]:
    rank, df = fit.solution.rank, summary.plan.df
    table, leverage_threshold = (
        summary.extremes["cooks_distance"],
        _HIGH_LEVERAGE_RATIO * rank / fit.n,
    )
    # In a small sample some ordinary row often has a large distance.
    is_influential = (table["leverage"] > leverage_threshold) | _is_member(table["row"], outliers)
    is_influential &= table["cooks_distance"] > special.fdtri(rank, df, 0.5)
    influential, max_distance = (
        table["row"][is_influential],
        table["cooks_distance"][is_influential].max(initial=0.0),
    )
    yield build_row_finding(fit, "influential", influential, cooks_distance=max_distance)
    rows, leverage = (summary.extremes["leverage"][name] for name in ("row", "leverage"))
    yield build_row_finding(
        fit, "leverage_one", rows[leverage == 1], count=summary.sums["saturated"]
    )
    is_high_leverage = (
        (leverage > max(_HIGH_LEVERAGE, leverage_threshold))
        & (leverage < 1)
        & ~_is_member(rows, influential)
    )
    max_leverage = leverage[is_high_leverage].max(initial=0.0)
    yield build_row_finding(fit, "high_leverage", rows[is_high_leverage], leverage=max_leverage)
