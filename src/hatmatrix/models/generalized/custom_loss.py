"""Linear models that minimise a loss written by the user."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from hatmatrix.core.note import Note
from hatmatrix.core.types import Floats
from hatmatrix.data.types import ColumnLike, FormulaOrMatrix, TableLike, Weights
from hatmatrix.design.clusters import build_cluster_labels
from hatmatrix.design.frame_builder import build_model_frame
from hatmatrix.errors import HatmatrixError, check_choice, check_keywords
from hatmatrix.families.exponential import Gaussian
from hatmatrix.families.family import Family
from hatmatrix.families.links import LINKS, Link
from hatmatrix.families.loss import Loss, LossDerivatives
from hatmatrix.models.capabilities import COEFFICIENTS, COVARIANCE
from hatmatrix.models.error_structure import ErrorStructure
from hatmatrix.models.fit import Fit
from hatmatrix.models.generalized.estimation import fit_family
from hatmatrix.models.linear.notes import list_degeneracy_notes
from hatmatrix.models.linear.options import apply_options
from hatmatrix.models.predictor import LinearPredictor
from hatmatrix.models.training_summary import summarize_training
from hatmatrix.solvers.least_squares import solve_moments
from hatmatrix.solvers.weighted_least_squares import WeightedLeastSquaresSolver, WorkingTransform


@dataclass(frozen=True)
class _PositiveWeightLoss:
    """Gives a negligible weight to a row that has none, so that its working residual is finite."""

    loss: Loss

    def compute_derivatives(self, y: Floats, eta: Floats) -> LossDerivatives:
        deviance, score, weight, _ = self.loss.compute_derivatives(y, eta)
        floor = 1e-10 * score * score / (np.abs(deviance) + 1e-300) + 1e-300
        return LossDerivatives(deviance, score, np.where(weight > 0, weight, floor))


class _UnknownErrors(ErrorStructure):
    def compute_prediction_limits(self, *arguments: Any, **keywords: Any) -> tuple[Floats, Floats]:
        raise HatmatrixError('A loss defines no distribution of y, so use kind="confidence".')


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class LossFit(Fit):
    """A linear predictor that minimises a loss, with a sandwich covariance."""

    capabilities = frozenset((COEFFICIENTS, COVARIANCE))

    deviance: float
    degeneracy_notes: list[Note]

    def compute_statistics(self) -> dict[str, Any]:
        return {"df_residual": self.n - self.estimates.solution.rank, "deviance": self.deviance}

    def collect_notes(self) -> list[Note]:
        return self.degeneracy_notes


@check_keywords
def fit_loss(
    formula: FormulaOrMatrix,
    data: TableLike,
    loss: Loss,
    *,
    link: str | Link = "identity",
    covariance: str = "HC0",
    cluster: ColumnLike | None = None,
    lags: int | None = None,
    weights: Weights = None,
    missing: str = "drop",
    intercept: bool = True,
) -> LossFit:
    """Minimise a sum over the rows of any smooth loss of the response and the linear predictor.

    The search starts from least squares. The other parameters are those of `glm`.

    Parameters
    ----------
    loss
        An object whose `compute_derivatives(y, eta)` returns a `LossDerivatives`. The standard
        errors are valid if its `weight` is the second derivative or its expected value.
    link
        Maps the linear predictor to predictions. The loss itself receives the linear predictor.
    covariance
        "HC0" to "HC3" or "HAC". "classical" treats the loss as minus a log likelihood.

    Raises
    ------
    HatmatrixError
        If the search does not converge.

    Examples
    --------
    >>> from hatmatrix.families.family import get_family
    >>> loss = get_family("poisson")
    >>> hm.fit_loss("breaks ~ wool", "examples/warpbreaks.csv", loss, link="log").coef.round(4)
    array([ 3.4352, -0.206 ])
    """
    if not hasattr(loss, "compute_derivatives"):
        raise HatmatrixError(f"loss must have a method compute_derivatives, but is {loss!r}.")
    link = link if isinstance(link, Link) else LINKS[check_choice("link", link, LINKS)]
    labels = build_cluster_labels(cluster)
    frame = build_model_frame(
        formula, data, weights=weights, missing=missing, intercept=intercept, labels=labels
    )
    design, positive = frame.design, _PositiveWeightLoss(loss)
    model = fit_family(frame, Family(Gaussian(), link))[0]
    shift, start = model.solution.shift, model.solution.shifted_coef
    solver = WeightedLeastSquaresSolver(frame, positive, shift, design.intercept, design.tolerance)
    result = solver.minimize_loss(start, fallback=0 * start, max_iterations=500)
    if not result.converged:
        raise HatmatrixError(
            f"The minimisation of {type(loss).__name__} did not converge in {result.pass_count} "
            "passes. Check that score is minus the derivative of half the deviance."
        )
    moments = solver.compute_moments(result.origin, result.totals, result.coefficients)
    deviance, is_classical = result.totals.deviance, covariance == "classical" and cluster is None
    model = replace(
        model,
        frame=frame.map_blocks(WorkingTransform(positive, shift, result.origin)),
        moments=moments,
        solution=solve_moments(moments),
        fixed_sigma=1.0 if is_classical else math.sqrt(abs(deviance) / frame.n),
    )
    estimates = apply_options(model, None, covariance, lags).estimates
    return LossFit(
        title=f"{type(loss).__name__}, {covariance if cluster is None else 'clustered'} covariance",
        design=design,
        predictor=LinearPredictor(estimates=estimates, errors=_UnknownErrors(False), link=link),
        training=summarize_training(frame),
        frame=frame,
        deviance=deviance,
        degeneracy_notes=list_degeneracy_notes(design, moments),
    )
