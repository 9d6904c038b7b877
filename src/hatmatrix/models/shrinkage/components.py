"""Regression on components: principal components and partial least squares."""

import numbers
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
lazy from matplotlib.figure import Figure

from hatmatrix.core.note import Note
from hatmatrix.core.types import Floats
from hatmatrix.data.types import DataFrame, Folds, FormulaOrMatrix, TableLike, Weights
from hatmatrix.design.frame_builder import build_model_frame
from hatmatrix.design.model_frame import ModelFrame
from hatmatrix.errors import HatmatrixError, check_choice, check_count, check_keywords
from hatmatrix.models.capabilities import COEFFICIENTS
from hatmatrix.models.fit import Fit
from hatmatrix.models.shrinkage.spectral import (
    FoldScatters,
    SpectralPredictor,
    build_spectral_predictor,
)
from hatmatrix.models.training_summary import summarize_training
from hatmatrix.reporting.tables import Table
from hatmatrix.solvers.cross_validation import CrossValidation, summarize_folds
lazy from hatmatrix.reporting.canvas import plot_criterion

TITLES = {"pcr": "Principal components regression", "pls": "Partial least squares"}


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class ComponentFit(Fit):
    """`cumulative_variance` holds the cumulative proportion of the predictors' variance."""

    capabilities = frozenset({COEFFICIENTS})

    predictor: SpectralPredictor
    component_count: int
    cumulative_variance: Floats
    scores: CrossValidation | None

    def __post_init__(self) -> None:
        # On an instance, the public attribute `components` is the number of components.
        object.__setattr__(self, "components", self.component_count)

    def cv(self) -> DataFrame:
        """The cross-validated mean squared error for each number of components.

        >>> hm.pcr("y ~ .", "examples/cement.csv").cv().columns
        ['components', 'error', 'std_error', 'variance_share']
        """
        if self.scores is None:
            raise HatmatrixError('This fit was not cross-validated. Use components="cv".')
        return self.convert_table(
            {
                "components": np.arange(1, len(self.cumulative_variance) + 1),
                "error": self.scores.error,
                "std_error": self.scores.std_error,
                "variance_share": self.cumulative_variance,
            }
        )

    def get_coefficients(self) -> Floats:
        return self.predictor.coef

    def tabulate_coefficients(self, level: float = 0.95) -> Table:
        return self.predictor.tabulate_coefficients(self.design.names, level)

    def detach_rows(self) -> Self:
        return replace(super().detach_rows(), predictor=self.predictor.materialize_covariance())

    def collect_notes(self) -> list[Note]:
        return self.predictor.list_notes(self.design)

    def compute_statistics(self) -> dict[str, Any]:
        return self.predictor.compute_statistics() | {"components": self.component_count}

    def list_remarks(self) -> list[str]:
        suffix = ", chosen by cross-validation," * (self.scores is not None)
        choice = (
            f"{self.component_count:,} of {len(self.cumulative_variance):,} components{suffix} "
            f"hold {self.cumulative_variance[self.component_count - 1]:.1%} of the predictors' "
            "variance."
        )
        return [choice, self.predictor.describe_errors("the components")]

    def list_plots(self) -> dict[str, Callable[[], Figure]]:
        def plot_by_component(y: Floats, y_label: str, std_error: Floats | None = None) -> Figure:
            return plot_criterion(
                np.arange(1.0, len(y) + 1),
                y,
                x_label="Components",
                y_label=y_label,
                marks={f"chosen: {self.component_count}": self.component_count},
                std_error=std_error,
            )

        plots: dict[str, Callable[[], Figure]] = {
            "variance": lambda: plot_by_component(
                self.cumulative_variance, "Share of the predictors' variance"
            )
        }
        if scores := self.scores:
            label = "Cross-validated mean squared error"
            plots = {"cv": lambda: plot_by_component(scores.error, label, scores.std_error)} | plots
        return plots | super().list_plots()


@check_keywords
def pcr(
    formula: FormulaOrMatrix,
    data: TableLike,
    *,
    components: int | float | str = "cv",
    folds: Folds = 10,
    seed: int = 0,
    adjust_for_selection: bool = True,
    weights: Weights = None,
    missing: str = "drop",
    intercept: bool = True,
) -> ComponentFit:
    """Regress on the leading principal components of the standardised predictors.

    Parameters
    ----------
    formula
        A formula such as "y ~ x + g", or the matrix X.
    data
        A table or the path of a file, or the vector y.
    components
        The number to keep: "cv" for the least cross-validated error, a count, or a proportion of
        the predictors' variance between 0 and 1.
    folds
        The number of folds, each row's fold as a column name or an array, a scikit-learn splitter,
        or (train, test) index pairs.
    seed
        The seed for the random assignment of rows to folds.
    adjust_for_selection
        Whether standard errors and intervals include the bias of shrinkage. False gives the
        sampling variance alone.
    weights
        Precisions, as a column name or an array. Weight 0 leaves a row out.
    missing
        "drop" leaves out and counts the rows with a missing value; "error" refuses them.
    intercept
        Whether the model has an intercept.

    Returns
    -------
    ComponentFit
        The fit, with the number kept in `components`.

    Raises
    ------
    HatmatrixError
        If `components` exceeds the rank of the predictors.

    Examples
    --------
    >>> hm.pcr("y ~ .", "examples/cement.csv", components=3).coef.round(4)
    array([85.7433,  1.3119,  0.2694, -0.1428, -0.3801])
    """
    frame = build_model_frame(
        formula, data, folds=folds, weights=weights, missing=missing, intercept=intercept
    )
    return _fit_components("pcr", frame, components, folds, seed, adjust_for_selection)


@check_keywords
def pls(
    formula: FormulaOrMatrix,
    data: TableLike,
    *,
    components: int | float | str = "cv",
    folds: Folds = 10,
    seed: int = 0,
    adjust_for_selection: bool = True,
    weights: Weights = None,
    missing: str = "drop",
    intercept: bool = True,
) -> ComponentFit:
    """Fit partial least squares, on components that have the most covariance with y.

    Parameters
    ----------
    formula
        A formula such as "y ~ x + g", or the matrix X.
    data
        A table or the path of a file, or the vector y.
    components
        The number to keep: "cv" for the least cross-validated error, a count, or a proportion of
        the predictors' variance between 0 and 1.
    folds
        The number of folds, each row's fold as a column name or an array, a scikit-learn splitter,
        or (train, test) index pairs.
    seed
        The seed for the random assignment of rows to folds.
    adjust_for_selection
        Whether standard errors and intervals include the bias of shrinkage. False gives the
        sampling variance alone.
    weights
        Precisions, as a column name or an array. Weight 0 leaves a row out.
    missing
        "drop" leaves out and counts the rows with a missing value; "error" refuses them.
    intercept
        Whether the model has an intercept.

    Returns
    -------
    ComponentFit
        The fit, with the number kept in `components`.

    Raises
    ------
    HatmatrixError
        If `components` exceeds the rank of the predictors.

    Examples
    --------
    >>> hm.pls("y ~ .", "examples/cement.csv", components=2).coef.round(2)
    array([85.4 ,  1.27,  0.28, -0.13, -0.38])
    """
    frame = build_model_frame(
        formula, data, folds=folds, weights=weights, missing=missing, intercept=intercept
    )
    return _fit_components("pls", frame, components, folds, seed, adjust_for_selection)


def _fit_components(
    method: str,
    frame: ModelFrame,
    components: float | str,
    folds: Folds,
    seed: int,
    includes_bias: bool,
) -> ComponentFit:
    by_cv = isinstance(components, str) and bool(check_choice("components", components, ["cv"]))
    scatters = FoldScatters(frame, folds if by_cv else None, seed)
    spectrum, scores, is_pls = scatters.decompose_all(), None, method == "pls"
    if not (rank := spectrum.rank):
        raise HatmatrixError("Every predictor is constant, so there are no principal components.")
    variances = squares = spectrum.singular_values**2
    if is_pls:
        pls_scores = spectrum.compute_pls_scores(rank)
        variances = np.pad(pls_scores**2 @ squares, (0, rank - len(pls_scores)))
    cumulative_variance = np.cumsum(variances) / squares.sum()
    if by_cv:
        errors = [
            fold.compute_pls_errors(rank) if is_pls else fold.compute_component_errors(rank)
            for fold in scatters.project_test_folds()
        ]
        scores = summarize_folds(errors, scatters.fold_weights)
        count = scores.best + 1
    elif isinstance(components, numbers.Real) and 0 < float(components) < 1:
        proportion = min(float(components), cumulative_variance[-1])
        count = int(np.argmax(cumulative_variance >= proportion - 1e-12)) + 1
    else:
        count = check_count("components, unless a proportion below 1,", components, 1, rank)
    if is_pls:
        factors = spectrum.compute_pls_factors(pls_scores[:count])[-1]
        predictor = build_spectral_predictor(
            frame, spectrum, factors, includes_bias, pls_scores[:count]
        )
    else:
        factors = (np.arange(rank) < count).astype(float)
        predictor = build_spectral_predictor(frame, spectrum, factors, includes_bias)
        predictor = replace(predictor, df_model=count, df_residual=spectrum.total_df - count)
    return ComponentFit(
        title=TITLES[method],
        design=frame.design,
        predictor=predictor,
        training=summarize_training(frame),
        frame=frame,
        component_count=count,
        cumulative_variance=cumulative_variance,
        scores=scores,
    )
