"""The tests of a linear fit's assumptions."""

import math
from collections.abc import Mapping

import numpy as np

from hatmatrix.inference.durbin_watson import compute_durbin_watson_p_value
from hatmatrix.inference.normality import compute_shapiro_wilk
from hatmatrix.inference.residual_diagnostics import DiagnosticPlan, ResidualSummary
from hatmatrix.models.linear.equal_slopes import classify_main_effects, list_slope_pairs
from hatmatrix.models.linear.findings import classify_response
from hatmatrix.models.linear.model import LeastSquaresModel
from hatmatrix.reporting.tables import Table

_MAX_SQUARED_COLUMNS = 100
# By default, slopes are compared only while the cost is small relative to the fit.
_MAX_INTERACTION_VALUES, _MAX_INTERACTION_LEVELS, _MAX_PAIRS = 100_000_000, 100, 60

_ADVICE = {
    "breusch_pagan": "The variance is not constant. Try boxcox, gls(variance=...) or "
    'covariance="HC3".',
    "durbin_watson": "Adjacent rows have correlated errors. If their order is time, try "
    'gls(correlation="ar1") or covariance="HAC".',
    "shapiro_wilk": "The errors are not normal, which matters most for prediction intervals. "
    "Try boxcox, and look at the outliers.",
    "reset": "The relation is curved. Try ns() or poly() terms, an interaction, or gam.",
    "outlier": "Row {row} lies far from the fit. Check it, and compare the fit without it.",
}


def summarize_residuals(fit: LeastSquaresModel, every_pair: bool = False) -> ResidualSummary | None:
    """None if the RSS or the residual degrees of freedom are 0."""
    moments, design = fit.moments, fit.design
    if not fit.solution.rss or fit.n == fit.solution.rank:
        return None
    numeric, groups = classify_main_effects(fit)
    pairs = [
        pair for pair, index in list_slope_pairs(fit, numeric, groups).items() if index is None
    ]
    if not every_pair:
        pairs = [(x, g) for x, g in pairs if len(g.columns) < _MAX_INTERACTION_LEVELS]
        pair_budget = _MAX_INTERACTION_VALUES // (fit.n * (len(design.layout.dense_indices) + 4))
        pairs = pairs[: min(max(pair_budget, 2), _MAX_PAIRS)]
    interactions: dict[int, list[int]] = {}
    for x, g in () if fit.mixes_rows else pairs:
        interactions.setdefault(g.columns[0], []).append(x.columns[0])
    first = int(design.intercept)
    total = moments.weight if first else moments.row_count
    plan = DiagnosticPlan(
        solution=fit.solution,
        count=fit.n,
        center=float(moments.means[-1]) if first else 0.0,
        scale=float(np.linalg.norm(moments.cholesky_factor[first:, -1])) / math.sqrt(total) or 1.0,
        squared_columns=np.array(
            [term.columns[0] for term in numeric[:_MAX_SQUARED_COLUMNS]], dtype=np.intp
        ),
        interactions=interactions,
    )
    return fit.get_residuals("the checks").reduce_blocks(
        plan.summarize_block, ResidualSummary.merge
    )


def build_checks_table(fit: LeastSquaresModel, summary: ResidualSummary | None) -> Table:
    results, row = [(math.nan, math.nan)] * len(_ADVICE), None
    if summary is not None:
        durbin_watson, extreme = summary.durbin_watson, summary.extremes["studentized"]
        results = [
            summary.test_breusch_pagan()[:2],
            (
                durbin_watson,
                compute_durbin_watson_p_value(
                    durbin_watson, fit.get_residuals("the checks"), fit.n
                ),
            ),
            compute_shapiro_wilk(summary.sampled_errors),
            summary.test_reset()[:2],
            (extreme["studentized"][0], summary.compute_outlier_p_values()[0]),
        ]
        row = fit.get_frame("the checks").source.row_label(int(extreme["row"][0]))
    texts = _ADVICE
    if kind := summary and classify_response(summary):
        model = (
            'glm(family="binomial")' if kind == "binary" else 'glm(family="poisson") for a count'
        )
        texts = {name: text.replace("boxcox", model) for name, text in texts.items()}
    return build_advice_table(dict(zip(_ADVICE, results, strict=True)), texts, row)


def build_advice_table(
    results: Mapping[str, tuple[float, float]], texts: Mapping[str, str], row_label: object
) -> Table:
    """`results` has the statistic and p-value of each test. `row_label` is that of the outlier."""
    statistic, p_value = np.array(list(results.values())).T
    advice = [
        texts[name].replace("{row}", str(row_label)) if p < 0.05
        else "Not significant at the 5% level." if p == p else "Cannot be tested in this fit."
        for name, p in zip(results, p_value, strict=True)
    ]  # fmt: skip
    return {"test": list(results), "statistic": statistic, "p_value": p_value, "advice": advice}
