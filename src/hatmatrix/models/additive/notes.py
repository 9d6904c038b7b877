"""The notes of an additive model."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from scipy import special

from hatmatrix.core.note import Note
from hatmatrix.design.design import Design
from hatmatrix.design.smooths.model_matrix import ModelMatrix
from hatmatrix.design.smooths.smooth import Smooth
from hatmatrix.design.smooths.unique_points import Points
from hatmatrix.families.exponential import Binomial
from hatmatrix.inference.concurvity import compute_concurvity
from hatmatrix.inference.finding import Finding
from hatmatrix.models.additive.predictor import AdditivePredictor
from hatmatrix.models.additive.residuals import ResidualChecks
from hatmatrix.models.additive.summary import FitSummary
from hatmatrix.models.linear.findings import MIN_CLUSTERS, find_degeneracies
from hatmatrix.models.linear.notes import convert_findings


def describe_failure(
    design: Design, predictor: AdditivePredictor, summary: FitSummary
) -> list[Note]:
    response, scale = design.response.text if design.response else "y", predictor.posterior.scale
    if summary.separating_terms:
        is_binomial = isinstance(predictor.family.distribution, Binomial)
        return [
            Note("additive.separation", terms=summary.separating_terms, is_binomial=is_binomial)
        ]
    if not summary.converged:
        return [Note("additive.not_converged")]
    if summary.null_deviance == 0:
        return convert_findings([Finding("constant_response", (response,))])
    if math.isnan(scale):
        return [Note("additive.saturated")]
    return convert_findings([Finding("perfect_fit", (response,))]) if scale == 0 else []


def describe_structure(design: Design, matrix: ModelMatrix) -> list[Note]:
    """Report aliased columns, and smooths that have fewer functions than requested."""
    moments = matrix.parametric.moments
    notes = [] if moments is None else convert_findings(find_degeneracies(design, moments))
    notes += [
        Note("additive.reduced_size", term=smooth.spec.text, size=size, variables=margin.variables)
        for smooth in matrix.smooths
        for margin, size in zip(smooth.spec.margins, smooth.sizes, strict=True)
        if margin.size and size < margin.size
    ]
    if overlapping := [term.name for term in matrix.terms if term.aliased_count]:
        notes.append(Note("additive.overlap", terms=overlapping))
    return notes


def describe_clusters(predictor: AdditivePredictor) -> list[Note]:
    if not (predictor.robust and 0 < (count := predictor.robust.cluster_count) < MIN_CLUSTERS):
        return []
    return convert_findings([Finding("few_clusters", figures={"clusters": count})])


def describe_lack_of_fit(
    matrix: ModelMatrix, checks: ResidualChecks, distinct_values: Mapping[str, Points]
) -> list[Note]:
    """Report undersized bases and autocorrelation, which the first can cause in sorted rows."""
    notes, correlated_terms = [], []
    for term, test in zip(matrix.terms, checks.lack_of_fit, strict=True):
        smooth = matrix.smooths[term.smooth]
        is_significant = test.p_value * smooth.level_count < 0.005 and test.excess > 0.005
        values: dict[str, Any] = {"term": term.name, "p_value": test.p_value}
        if smooth.spec.shape and is_significant:
            notes.append(Note("additive.contradicted_shape", **values, shape=smooth.spec.shape))
        elif test.error_model:
            correlated_terms.append(term.name)
        elif is_significant:
            remedy = _choose_remedy(smooth, distinct_values)
            notes.append(Note("additive.lack_of_fit", **values, **remedy))
    is_serial = checks.autocorrelation > 0.2
    if correlated_terms or (is_serial and not notes):
        values = {"is_serial": is_serial, "correlation": checks.autocorrelation}
        notes.append(Note("additive.autocorrelation", terms=correlated_terms, **values))
    return notes


def _choose_remedy(smooth: Smooth, distinct_values: Mapping[str, Points]) -> dict[str, str]:
    names, sizes = smooth.spec.variables, ", ".join(str(2 * size) for size in smooth.sizes)
    if len(names) > 1 or smooth.sizes[0] < len(distinct_values[names[0]]):
        return {"remedy": "size", "size": f"c({sizes})" if "," in sizes else sizes}
    is_cyclic = smooth.spec.margins[0].kind == "cc"
    return {"remedy": "period" if is_cyclic else "none", "variable": names[0]}


def describe_overdispersion(
    predictor: AdditivePredictor, summary: FitSummary, checks: ResidualChecks, df: float
) -> list[Note]:
    distribution = predictor.family.distribution
    if not distribution.has_fixed_dispersion or summary.is_binary or df < 1:
        return []
    pearson = checks.pearson
    if pearson < 1.5 * df or special.chdtrc(df, pearson) > 0.001:
        return []
    return [Note("additive.overdispersion", ratio=pearson / df, family=distribution.name)]


def describe_concurvity(design: Design, predictor: AdditivePredictor, row_count: int) -> list[Note]:
    """Random effects are excluded: they span the intercept, and any term constant in a group."""
    matrix, (coef, gram, *_) = predictor.matrix, predictor.posterior
    indices = [index for index, term in enumerate(matrix.terms) if not term.is_random]
    spans, parametric_count = [matrix.spans[i] for i in indices], len(matrix.parametric_columns)
    # With more columns than half the rows, high concurvity is expected by chance.
    if not indices or parametric_count + sum(matrix.terms[i].size for i in indices) > row_count / 2:
        return []
    if design.intercept:  # the smooths are centred without the weights
        gram = gram - np.outer(gram[0], gram[0] / gram[0, 0])
    results = compute_concurvity(gram, spans, slice(int(design.intercept), parametric_count))
    names = [
        matrix.terms[index].name
        for index, span, result in zip(indices, spans, results, strict=True)
        if predictor.term_edf[index] > 0.5
        and not matrix.terms[index].aliased_count
        and result.compute_proportion(coef[span]) > 0.9
    ]
    return [Note("additive.concurvity", terms=names)] if names else []
