"""Findings about a GLM's likelihood: separation, boundaries, convergence and overdispersion."""

import operator
from collections.abc import Iterable

import numpy as np
from scipy import special

from hatmatrix.core.note import Note
from hatmatrix.core.types import Floats
from hatmatrix.design.batch import Batch
from hatmatrix.design.frequency import FREQUENCY
from hatmatrix.design.model_frame import ModelFrame
from hatmatrix.families.exponential import Binomial, Poisson
from hatmatrix.families.family import Family
from hatmatrix.inference.finding import Finding
from hatmatrix.models.generalized.estimation import Likelihood
from hatmatrix.models.linear.findings import find_degeneracies
from hatmatrix.models.linear.model import LeastSquaresModel
from hatmatrix.models.linear.notes import convert_findings

_KINDS = ("separation", "boundary", "not_converged", "infinite_theta", "overdispersion")
_RESIDUAL_KINDS = ("curvature", "unequal_variance", "autocorrelation", "excess_zeros")
# A smaller excess changes the standard errors by less than 5%.
_MIN_DISPERSION, _SIGNIFICANCE_LEVEL = 1.1, 0.01


def can_test_overdispersion(model: LeastSquaresModel, likelihood: Likelihood) -> bool:
    is_count = isinstance(likelihood.family.distribution, Binomial | Poisson)
    df = model.n - model.solution.rank - likelihood.separated_row_count
    return is_count and not likelihood.is_binary and df > 0


def compute_overdispersion_test(
    frame: ModelFrame, model: LeastSquaresModel, family: Family
) -> dict[str, float]:
    """Farrington's (1996) statistic is Pearson's less a term that is linear in the residuals, which
    keeps its variance independent of the means. So it holds its level with small counts."""
    distribution, solution = family.distribution, model.solution

    def summarize_block(batch: Batch) -> Floats:
        assert batch.y is not None
        eta = solution.predict_rows(batch, batch.offset)
        mean, residual, variance, _ = distribution.evaluate_rows(batch.y, eta, family.link)
        copies = batch.extras.get(FREQUENCY, np.ones(len(batch)))
        linear = distribution.differentiate_variance(mean)[0] * residual / variance
        information = np.ones(len(batch))
        if isinstance(distribution, Binomial) and batch.weights is not None:
            information = np.maximum(1 - copies / batch.weights, 0.0)
        weights = copies if batch.weights is None else batch.weights
        return np.array([weights @ (residual**2 / variance), copies @ linear, copies @ information])

    pearson, linear, information = frame.reduce_blocks(summarize_block, operator.add).tolist()
    df, statistic = model.n - solution.rank, pearson - linear
    effective_df = information * df / model.n
    p_value = float(special.chdtrc(effective_df, max(effective_df + statistic - df, 0.0)))
    return {"dispersion": pearson / df, "statistic": statistic, "df": df, "p_value": p_value}


def diagnose_likelihood(
    model: LeastSquaresModel, likelihood: Likelihood, overdispersion: dict[str, float] | None
) -> tuple[Finding, ...]:
    distribution, design = likelihood.family.distribution, model.design
    is_fixed, findings = distribution.has_fixed_dispersion, []
    if (signs := likelihood.infinite_signs) is not None:
        names = tuple(design.names[index] for index in np.flatnonzero(signs))
        has_firth = is_fixed and isinstance(distribution, Binomial | Poisson)
        figures = {"count": likelihood.separated_row_count, "has_firth": int(has_firth)}
        findings.append(Finding("separation", names, dict(figures)))
    flags = {
        "not_converged": not likelihood.converged,
        "boundary": likelihood.is_on_boundary,
        "infinite_theta": likelihood.theta_std_error is not None
        and isinstance(distribution, Poisson),
    }
    findings += [Finding(kind) for kind, is_set in flags.items() if is_set]
    if design.intercept and not design.offsets and not likelihood.null_deviance and design.response:
        findings.append(Finding("constant_response", (design.response.text,)))
    # With a known dispersion, an exact fit still has tests.
    omitted = {"constant_response"} | ({"saturated", "perfect_fit"} if is_fixed else set())
    findings += [f for f in find_degeneracies(design, model.moments) if f.kind not in omitted]
    is_overdispersed = (
        overdispersion is not None
        and overdispersion["p_value"] < _SIGNIFICANCE_LEVEL
        and overdispersion["dispersion"] > _MIN_DISPERSION
    )
    if overdispersion and is_overdispersed and is_fixed and model.sandwich is None:
        better = "quasibinomial" if isinstance(distribution, Binomial) else "negative_binomial"
        findings.append(Finding("overdispersion", (better,), overdispersion))
    return tuple(findings)


def convert_generalized_findings(findings: Iterable[Finding]) -> list[Note]:
    notes = []
    for finding in findings:
        if finding.kind in _KINDS + _RESIDUAL_KINDS:
            topic = "glm" if finding.kind in _KINDS else "glm_diagnostics"
            notes.append(
                Note(f"{topic}.{finding.kind}", columns=finding.columns, **finding.figures)
            )
        else:
            notes += convert_findings([finding])
    return notes
