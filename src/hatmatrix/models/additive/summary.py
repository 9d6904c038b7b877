"""The statistics of an additive model, and the tests of its smooths."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from hatmatrix.core.types import Floats
from hatmatrix.families.exponential import NegativeBinomial
from hatmatrix.inference import smooth_tests
from hatmatrix.inference.concurvity import compute_concurvity
from hatmatrix.models.additive.predictor import AdditivePredictor
from hatmatrix.reporting.tables import Table, build_table
from hatmatrix.runtime.threads import limit_blas_threads


@dataclass(frozen=True, eq=False, kw_only=True)
class FitSummary:
    """`criterion_hessian` is with respect to the log smoothing parameters, with zeros for the
    fixed ones. `separating_terms` names the terms whose effects have no finite estimate."""

    method: str
    criterion_hessian: Floats
    deviance: float
    null_deviance: float
    log_likelihood: float
    is_binary: bool
    is_theta_estimated: bool
    converged: bool
    separating_terms: tuple[str, ...]

    @property
    def deviance_explained(self) -> float:
        return 1 - self.deviance / self.null_deviance if self.null_deviance > 0 else math.nan


def compute_statistics(
    predictor: AdditivePredictor, summary: FitSummary, n: int, has_intercept: bool
) -> dict[str, Any]:
    distribution, scale = predictor.family.distribution, predictor.posterior.scale
    edf, explained = float(predictor.posterior.edf.sum()), summary.deviance_explained
    statistics = {"df_model": edf - has_intercept, "df_residual": n - edf, "edf": edf}
    if distribution.name == "gaussian":
        null_variance = summary.null_deviance / max(n - has_intercept, 1) or math.nan
        statistics |= {"sigma": math.sqrt(scale), "r_squared": explained}
        statistics["adj_r_squared"] = 1 - scale / null_variance
    if isinstance(distribution, NegativeBinomial):
        statistics["theta"] = distribution.theta
    if predictor.robust and predictor.robust.cluster_count:
        statistics["n_clusters"] = predictor.robust.cluster_count
    count = count_parameters(predictor, summary)
    count += summary.is_theta_estimated or not distribution.has_fixed_dispersion
    return statistics | {
        "log_likelihood": summary.log_likelihood,
        "aic": 2 * count - 2 * summary.log_likelihood,
        "bic": math.log(n) * count - 2 * summary.log_likelihood,
        "deviance": summary.deviance,
        "null_deviance": summary.null_deviance,
        "deviance_explained": explained,
        "scale": scale,
        "converged": summary.converged,
    }


def count_parameters(predictor: AdditivePredictor, summary: FitSummary) -> float:
    """Return the edf, corrected under REML for the uncertainty of the smoothing parameters."""
    posterior, is_estimated = predictor.posterior, summary.criterion_hessian.any(axis=0)
    if summary.method != "reml" or not is_estimated.any() or not posterior.scale > 0:
        return float(posterior.edf.sum())
    penalties = np.exp(predictor.log_smoothing)[:, None] * predictor.matrix.penalties
    information = summary.criterion_hessian[np.ix_(is_estimated, is_estimated)] / 2
    with limit_blas_threads(predictor.matrix.size):
        return smooth_tests.compute_corrected_edf(posterior, penalties[is_estimated], information)


def tabulate_smooths(predictor: AdditivePredictor) -> Table:
    terms, spans, posterior = predictor.matrix.terms, predictor.matrix.spans, predictor.posterior
    pairs = list(zip(terms, spans, strict=True))
    random_spans = [span for term, span in pairs if term.is_random and posterior.ridge[span].all()]
    tests = np.full((len(terms), 3), math.nan)
    with limit_blas_threads(predictor.matrix.size):
        reference_df = posterior.reference_df
        for index, (term, span) in enumerate(pairs):
            if not posterior.scale > 0 or not posterior.gram.diagonal()[span].any():
                continue
            if posterior.ridge[span].all() and predictor.robust is None:
                others = [other for other in random_spans if other != span]
                tests[index] = smooth_tests.compute_variance_test(posterior, span, others)
            elif not (term.is_random and predictor.robust):
                rank, function = reference_df[span].sum(), term.functions[:, 0]
                tests[index] = smooth_tests.compute_wald_test(
                    predictor.reported, span, rank, function
                )
    columns = dict(zip(("df", "statistic", "p_value"), tests.T, strict=True))
    return {"term": [term.name for term in terms], "edf": predictor.term_edf, **columns}


def tabulate_concurvity(predictor: AdditivePredictor, gram: Floats) -> Table:
    """`gram` is the unweighted Gram matrix of the model's columns."""
    matrix, rows = predictor.matrix, []
    results = compute_concurvity(gram, matrix.spans, slice(len(matrix.parametric_columns)))
    for term, span, result in zip(matrix.terms, matrix.spans, results, strict=True):
        functions = predictor.posterior.coef[span], term.functions
        rows.append((term.name, result.compute_worst(), *map(result.compute_proportion, functions)))
    return build_table(("term", "worst", "observed", "estimate"), rows)
