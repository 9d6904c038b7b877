"""The checks of a GLM's assumptions, and the findings that follow from its residuals.

The F tests of added columns in the working least-squares problem are score tests. They estimate the
dispersion, so overdispersion does not trigger them.
"""

import math
import operator
from collections.abc import Sequence

import numpy as np
from scipy import special

from hatmatrix.core.types import Floats
from hatmatrix.design.batch import Batch
from hatmatrix.design.frequency import FREQUENCY
from hatmatrix.design.model_frame import require_frame
from hatmatrix.families.exponential import NegativeBinomial, Poisson
from hatmatrix.inference.durbin_watson import compute_durbin_watson_p_value
from hatmatrix.inference.finding import Finding
from hatmatrix.inference.residual_diagnostics import ResidualSummary, TestResult
from hatmatrix.models.generalized.deviance_tests import GeneralizedModel
from hatmatrix.models.generalized.influence import build_influence
from hatmatrix.models.linear import findings as linear
from hatmatrix.models.linear.checks import build_advice_table
from hatmatrix.models.linear.equal_slopes import test_omitted_interactions
from hatmatrix.reporting.tables import Table

_MIN_ZERO_RATIO = 1.1
# A misfit that explains this proportion of the Pearson statistic also distorts the dispersion.
_LARGE_MISFIT = 0.25
# Pearson residuals are skewed and working weights uneven, so smaller distances arise by chance.
_MIN_COOKS_DISTANCE = 2.0
_ADVICE = {
    "overdispersion": 'The variance exceeds that of the family. Try family="negative_binomial", '
    'a quasi family or covariance="HC3".',
    "excess_zeros": "There are more zeros than the family predicts. Try "
    'family="negative_binomial", or model y > 0 separately with family="binomial".',
    "breusch_pagan": 'The dispersion is not constant. Try another family or covariance="HC3".',
    "durbin_watson": 'Adjacent rows have correlated residuals. Try covariance="HAC" if their order '
    "is time, or cluster= if they come in groups.",
    "link": "The linear predictor does not fit. Try ns() or poly() terms, an interaction, another "
    "link, or gam.",
    "outlier": "Row {row} lies far from the fit. Check it, and compare the fit without it.",
}


def test_excess_zeros(model: GeneralizedModel) -> TestResult | None:
    """Compare the observed and expected counts of zeros, with the variance corrected for the
    estimated coefficients. The size is their ratio. None unless the model has unweighted counts."""
    family, solution = model.likelihood.family, model.working.solution
    frame = require_frame(model.frame, "the checks")
    if type(family.distribution) not in (Poisson, NegativeBinomial):
        return None

    def summarize_block(batch: Batch) -> Floats:
        assert batch.y is not None
        copies = batch.extras.get(FREQUENCY, np.ones(len(batch)))
        eta = solution.evaluate_rows(batch) + (0.0 if batch.offset is None else batch.offset)
        deviance, score, _, _ = family.compute_derivatives(np.zeros(len(batch)), eta)
        expected = copies * (probability := np.exp(-deviance / 2))
        gradient = batch.subtract_shift(solution.shift).transposed_dot((expected * score)[:, None])
        is_count = np.array_equal(batch.y, np.rint(batch.y))
        is_count &= batch.weights is None or np.array_equal(batch.weights, copies)
        totals = [copies @ (batch.y == 0), expected.sum(), expected @ (1 - probability)]
        return np.append([not is_count, *totals], gradient[:-1])

    sums = frame.reduce_blocks(summarize_block, operator.add)
    invalid_count, observed, expected, variance = sums[:4].tolist()
    if invalid_count:
        return None
    loadings = sums[4:] @ solution.shifted_covariance_factor
    if not (variance := variance - float(loadings @ loadings)) > 0:
        return TestResult()
    # The count is skewed where few zeros are expected, so its tail is that of a Poisson count with
    # the same variance.
    excess = observed - expected
    p_value = special.gammainc(variance + excess, variance) if variance + excess > 0 else 1.0
    return TestResult(excess / math.sqrt(variance), float(p_value), 1, observed / expected)


def test_worst_outlier(model: GeneralizedModel) -> tuple[TestResult, int]:
    """Return the Bonferroni test of the largest studentised residual, and the index of its row."""
    working, influence = model.working, build_influence(model.working, model.likelihood)

    def find_extreme(batch: Batch) -> tuple[float, float, int]:
        if not len(batch):
            return -1.0, math.nan, 0
        studentized = influence.tabulate_block(batch)["studentized"]
        index = int((magnitudes := np.fmax(np.abs(studentized), -1.0)).argmax())
        return float(magnitudes[index]), float(studentized[index]), int(batch.positions[index])

    frame = require_frame(model.frame, "the checks")
    _, statistic, position = frame.reduce_blocks(find_extreme, max)
    df = math.inf if working.fixed_sigma else working.n - working.solution.rank - 1
    p_value = min(2 * working.n * float(special.stdtr(df, -abs(statistic))), 1.0)
    return TestResult(statistic, p_value if statistic == statistic else math.nan), position


def build_checks_table(
    model: GeneralizedModel,
    summary: ResidualSummary | None,
    overdispersion: dict[str, float] | None,
) -> Table:
    working, results = model.working, {}
    if overdispersion is not None and working.fixed_sigma:
        results["overdispersion"] = overdispersion["dispersion"], overdispersion["p_value"]
    if (zeros := test_excess_zeros(model)) is not None:
        results["excess_zeros"] = zeros[:2]
    untested = math.nan, math.nan
    if not (working.fixed_sigma or model.likelihood.is_binary):
        results["breusch_pagan"] = summary.test_breusch_pagan()[:2] if summary else untested
    results["durbin_watson"] = results["link"] = untested
    if summary is not None:
        statistic, residuals = summary.durbin_watson, working.get_residuals("the checks")
        p_value = compute_durbin_watson_p_value(statistic, residuals, working.n)
        results |= {"durbin_watson": (statistic, p_value), "link": summary.test_reset()[:2]}
    outlier, position = test_worst_outlier(model)
    label = working.get_frame("the checks").source.row_label(position)
    return build_advice_table(results | {"outlier": outlier[:2]}, _ADVICE, label)


def diagnose_residuals(
    model: GeneralizedModel, summary: ResidualSummary | None, known: Sequence[Finding]
) -> list[Finding]:
    """Return the findings beyond those `known`. A finding is omitted if another explains it."""
    working, likelihood = model.working, model.likelihood
    findings: list[Finding | None] = [linear.diagnose_cluster_count(working)]
    is_regular = likelihood.converged and not likelihood.is_on_boundary
    if summary is None or not is_regular or likelihood.infinite_signs is not None:
        return list(filter(None, findings))
    lack_of_fit_findings: list[Finding | None] = [linear.diagnose_curvature(working, summary)]
    interactions = test_omitted_interactions(working, summary)
    lack_of_fit_findings += [
        Finding("unequal_slopes", (x.label, g.label), {"p_value": test.p_value, "share": test.size})
        for (x, g), test in interactions.items()
        if linear.is_material(test, linear.MIN_RSS_PROPORTION, len(interactions))
    ]
    findings += lack_of_fit_findings
    has_valid_distribution = not any(lack_of_fit_findings) and all(
        f.kind != "overdispersion" for f in known
    )
    # Binary data are often sorted by outcome, and the distribution of each row is determined.
    if not (likelihood.is_binary or any(lack_of_fit_findings)):
        findings.append(linear.diagnose_autocorrelation(working, summary))
    if not likelihood.is_binary and working.sandwich is None:
        lack_of_fit = max(
            (finding.figures["share"] for finding in lack_of_fit_findings if finding), default=0.0
        )
        variance = None
        if not working.fixed_sigma and lack_of_fit < _LARGE_MISFIT:
            variance = linear.diagnose_variance(working, summary)
        if variance or has_valid_distribution:
            findings.append(variance or _diagnose_distribution(model))
    findings += [
        finding
        for finding in linear.diagnose_influence(working, summary, ())
        if finding and finding.figures.get("cooks_distance", math.inf) > _MIN_COOKS_DISTANCE
    ]
    return [*filter(None, findings), *linear.diagnose_collinearity(working)]


def _diagnose_distribution(model: GeneralizedModel) -> Finding | None:
    working, distribution = model.working, model.likelihood.family.distribution
    if (zeros := test_excess_zeros(model)) and linear.is_material(zeros, _MIN_ZERO_RATIO):
        return Finding("excess_zeros", figures={"p_value": zeros.p_value, "ratio": zeros.size})
    if not distribution.has_likelihood:  # a quasi family does not specify the tails
        return None
    test, position = test_worst_outlier(model)
    if not test.p_value < linear.SIGNIFICANCE_LEVEL:
        return None
    figures = {"studentized": test.statistic, "p_value": test.p_value}
    return linear.build_row_finding(working, "outliers", np.array([position]), **figures)
