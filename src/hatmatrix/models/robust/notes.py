"""The findings and notes of a robust fit."""

from collections.abc import Callable, Iterable

import numpy as np
from scipy import special

from hatmatrix.core.note import Note
from hatmatrix.design.batch import Batch
from hatmatrix.design.model_frame import ModelFrame
from hatmatrix.inference.finding import Finding
from hatmatrix.inference.scores import MAX_LEVERAGE
from hatmatrix.models.linear import findings
from hatmatrix.models.linear.checks import summarize_residuals
from hatmatrix.models.linear.model import LeastSquaresModel
from hatmatrix.models.linear.notes import convert_findings
from hatmatrix.reporting.tables import Table

_OWN_KINDS = ("not_converged", "exact_fit", "downweighted", "unresisted_leverage")
_MAX_LISTED_ROWS, _MIN_OUTLIER_SIZE = 10, 4.0
_HIGH_LEVERAGE, _HIGH_LEVERAGE_RATIO = 0.15, 3.5


def diagnose_estimate(model: LeastSquaresModel, converged: bool) -> list[Finding]:
    """Return the findings that need no rows."""
    found = [Finding("not_converged")] * (not converged)
    found += findings.find_degeneracies(model.design, model.moments)
    if not model.solution.rss and model.n > model.solution.rank:
        found = [f for f in found if f.kind not in ("constant_response", "perfect_fit")]
        return [Finding("exact_fit"), *found]
    found += filter(None, [findings.diagnose_cluster_count(model)])
    return [*found, *findings.diagnose_collinearity(model)]


def diagnose_rows(
    model: LeastSquaresModel, frame: ModelFrame, tabulate: Callable[[Batch], Table], method: str
) -> list[Finding]:
    """Return the outliers, the rows of high leverage, and any curvature of the other rows."""
    threshold = max(_MIN_OUTLIER_SIZE, -special.ndtri(findings.SIGNIFICANCE_LEVEL / model.n))
    high_leverage = max(_HIGH_LEVERAGE, _HIGH_LEVERAGE_RATIO * model.solution.rank / model.n)

    def select_rows(batch: Batch) -> Table:
        table = tabulate(batch)
        is_outlier = (np.abs(table["standardized"]) > threshold) | (table["robustness_weight"] == 0)
        return {
            "downweighted": table["row"][is_outlier],
            "leverage_one": table["row"][table["leverage"] > MAX_LEVERAGE],
            "unresisted_leverage": table["row"][
                (table["leverage"] > high_leverage) & (method != "mm")
            ],
        }

    found: list[Finding | None] = []
    if summary := None if model.has_too_many_copies else summarize_residuals(model):
        found.append(findings.diagnose_curvature(model, summary))
    for kind, rows in frame.collect_arrays(select_rows).items():
        if kind == "downweighted" or model.solution.rss:
            listed = rows[:_MAX_LISTED_ROWS]
            found.append(findings.build_row_finding(model, kind, listed, count=len(rows)))
    return [finding for finding in found if finding]


def convert_robust_findings(found: Iterable[Finding]) -> list[Note]:
    notes = []
    for finding in found:
        if finding.kind not in _OWN_KINDS:
            notes += convert_findings([finding])
        elif finding.rows:
            code = f"robust.{finding.kind}"
            notes.append(Note(code, rows=finding.rows, row_count=finding.count_rows()))
        else:
            notes.append(Note(f"robust.{finding.kind}"))
    return notes
