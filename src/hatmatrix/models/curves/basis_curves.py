"""Polynomials and regression splines: least squares on a basis whose size CV can choose."""

import math
import numbers
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
lazy from matplotlib.figure import Figure

from hatmatrix.core.moments import Moments
from hatmatrix.core.note import Note
from hatmatrix.core.types import Floats
from hatmatrix.data.types import DataFrame, Folds, FormulaOrMatrix, TableLike, Weights
from hatmatrix.data.values import Values
from hatmatrix.design import polynomials, splines
from hatmatrix.design.frame_builder import build_model_frame
from hatmatrix.design.model_frame import ModelFrame
from hatmatrix.errors import HatmatrixError, check_choice, check_count, check_keywords, format_list
from hatmatrix.formula.evaluation import LearnedCall
from hatmatrix.inference.estimates import compute_variance_explained
from hatmatrix.inference.selection import SelectionAdjustment, compute_sidak_p_value
from hatmatrix.models.capabilities import ALL_CAPABILITIES
from hatmatrix.models.curves.basis_search import (
    compute_quantile_knots,
    expand_basis,
    search_degrees,
    search_knots,
)
from hatmatrix.models.curves.curve_data import check_predictors, get_predictors
from hatmatrix.models.fit import Fit
from hatmatrix.models.linear.fit import LinearFields, build_linear_fields
from hatmatrix.models.linear.ols import solve_least_squares
from hatmatrix.reporting.numbers import format_number
from hatmatrix.reporting.page import Section
from hatmatrix.solvers.curves.basis_cv import SizeSearch
lazy from hatmatrix.models.fit_plot import plot_fit
lazy from hatmatrix.reporting.canvas import plot_criterion

POLYNOMIAL_TITLE, SPLINE_TITLE = "Polynomial", "Regression spline"

# Cross-validation adds error to the curve by selecting too large a basis, which scales with the
# leverage, and too small a one, which is a bias. Both constants are calibrated by simulation.
_LEVERAGE_INFLATION, _OMITTED_DF = 0.5, 3.0


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class BasisFit(Fit):
    """A linear fit whose one term is a basis in one predictor."""

    capabilities = ALL_CAPABILITIES

    search: SizeSearch | None
    remarks: tuple[Note, ...]

    @property
    def df(self) -> int:
        """The number of coefficients, which is the trace of the hat matrix."""
        return self.estimates.solution.rank

    @property
    def _term(self) -> LearnedCall:
        node = self.design.variables[0].node
        assert isinstance(node, LearnedCall)
        return node

    @property
    def degree(self) -> int:
        return len(self.design.names) - 1 if self._setting == "degree" else 3

    @property
    def knots(self) -> Floats:
        """The positions of the interior knots."""
        return np.zeros(0) if self._setting == "degree" else self._term.basis.breaks[1:-1].copy()

    @property
    def _setting(self) -> str:
        return "degree" if self._term.function == "poly" else "knots"

    def cv(self) -> DataFrame:
        """Each size that was tried, with its mean squared error and the standard error of that.

        >>> hm.polynomial("dist ~ speed", "examples/cars.csv").cv().columns
        ['degree', 'error', 'std_error']
        """
        if (search := self.search) is None:
            raise HatmatrixError(f"{self._setting}= was given, so nothing was cross-validated.")
        errors = {"error": search.scores.error, "std_error": search.scores.std_error}
        return self.convert_table({self._setting: search.sizes, **errors})

    def collect_notes(self) -> list[Note]:
        return [*self.remarks, *super().collect_notes()]

    def _describe_basis(self) -> str:
        if self._setting == "degree":
            return f"Degree {self.degree}"
        kind = "Natural cubic" if self._term.function == "ns" else "Cubic"
        if not len(self.knots):
            return f"{kind} spline with no interior knots"
        return f"{kind} spline with knots at {format_list(map(format_number, self.knots), 12)}"

    def build_sections(self) -> list[Section]:
        suffix = ", chosen by cross-validation" * bool(self.search)
        return [Section(lines=[self._describe_basis() + suffix]), *super().build_sections()]

    def list_plots(self) -> dict[str, Callable[[], Figure]]:
        cv_plots = {"cv": self._plot_criterion} if self.search else {}
        return {"fit": partial(plot_fit, self)} | super().list_plots() | cv_plots

    def _plot_criterion(self) -> Figure:
        assert self.search
        sizes, scores = self.search.sizes, self.search.scores
        is_visible = scores.error <= 3 * max(scores.error[0], np.median(scores.error))
        return plot_criterion(
            sizes[is_visible].astype(np.float64),
            scores.error[is_visible],
            std_error=scores.std_error[is_visible],
            x_label=self._setting,
            y_label="cross-validated mean squared error",
            marks={f"least error: {self.search.best}": self.search.best},
            title=self.formula,
        )


@check_keywords
def polynomial(
    formula: FormulaOrMatrix,
    data: TableLike,
    *,
    degree: str | int = "cv",
    folds: Folds = 10,
    seed: int = 0,
    adjust_for_selection: bool = True,
    weights: Weights = None,
    missing: str = "drop",
) -> BasisFit:
    """Fit a polynomial in one predictor. The coefficients are those of 1, x, x² and so on.

    Parameters
    ----------
    formula
        A formula with one predictor, such as "y ~ x", or the vector x.
    data
        A table or the path of a file, or the vector y.
    degree
        An integer, or "cv" for the degree with the least cross-validated error.
    folds
        The number of folds, each row's fold as a column name or an array, a scikit-learn splitter,
        or (train, test) index pairs.
    seed
        The seed for the random assignment of rows to folds.
    adjust_for_selection
        Whether tests and intervals account for the search. False gives those of `ols` on the
        selected model.
    weights
        Precisions, as a column name or an array. Weight 0 leaves a row out.
    missing
        "drop" leaves out and counts the rows with a missing value; "error" refuses them.

    Examples
    --------
    >>> hm.polynomial("dist ~ speed", "examples/cars.csv", degree=2).coef.round(3)
    array([2.47 , 0.913, 0.1  ])
    """
    frame, x = _read_predictor("polynomial", formula, data, weights, missing, folds)
    search = None
    if isinstance(degree, str):
        check_choice("degree", degree, ("cv",))
        search, orthogonal = search_degrees(frame, x, folds, seed)
    else:
        degree = check_count("degree", degree, most=polynomials.MAX_DEGREE)
        orthogonal = polynomials.build_orthogonal_powers(x, degree)
    basis: Any = orthogonal
    options, notes = str(basis.width), _list_search_notes(search)
    if _are_raw_powers_accurate(orthogonal):
        basis, options = polynomials.RawPowers(basis.width), f"{options}, raw=TRUE"
    else:
        notes.append(Note("basis.orthogonal_coefficients", predictor=x.label))
    fields = _fit_basis(
        expand_basis(frame, "poly", options, basis), search if adjust_for_selection else None
    )
    return BasisFit(**fields, title=POLYNOMIAL_TITLE, search=search, remarks=tuple(notes))


@check_keywords
def regression_spline(
    formula: FormulaOrMatrix,
    data: TableLike,
    *,
    knots: str | int | Sequence[float] = "cv",
    natural: bool = True,
    folds: Folds = 10,
    seed: int = 0,
    adjust_for_selection: bool = True,
    weights: Weights = None,
    missing: str = "drop",
) -> BasisFit:
    """Fit a cubic spline in one predictor by least squares.

    Parameters
    ----------
    formula
        A formula with one predictor, such as "y ~ x", or the vector x.
    data
        A table or the path of a file, or the vector y.
    knots
        A number of interior knots, set at quantiles; their positions; or "cv" to choose the number.
    natural
        Whether the spline is linear beyond the data.
    folds
        The number of folds, each row's fold as a column name or an array, a scikit-learn splitter,
        or (train, test) index pairs.
    seed
        The seed for the random assignment of rows to folds.
    adjust_for_selection
        Whether tests and intervals account for the search. False gives those of `ols` on the
        selected model.
    weights
        Precisions, as a column name or an array. Weight 0 leaves a row out.
    missing
        "drop" leaves out and counts the rows with a missing value; "error" refuses them.

    Examples
    --------
    >>> hm.regression_spline("dist ~ speed", "examples/cars.csv", knots=3).knots
    array([12., 15., 19.])
    """
    if natural not in (True, False):
        raise HatmatrixError(f"natural must be True or False, not {natural!r}.")
    frame, x = _read_predictor("regression_spline", formula, data, weights, missing, folds)
    search, notes = None, []
    if isinstance(knots, str):
        check_choice("knots", knots, ("cv",))
        search, breaks = search_knots(frame, x, natural, folds, seed)
        notes = _list_search_notes(search)
    elif isinstance(knots, numbers.Real):
        count = check_count("knots", knots, least=0, most=splines.MAX_KNOTS)
        breaks = np.unique(compute_quantile_knots(x, [count])[count])
        if (distinct_count := len(breaks) - 2) < count:
            values = {"distinct_count": distinct_count, "count": count}
            notes = [Note("basis.tied_knots", predictor=x.label, **values)]
    else:
        breaks = splines.bs(x, knots=knots).breaks
    basis = splines.NaturalSpline(breaks, False) if natural else splines.BSpline(breaks, 3, False)
    fields = _fit_basis(
        expand_basis(frame, "ns" if natural else "bs", f"df={basis.width}", basis),
        search if adjust_for_selection else None,
    )
    return BasisFit(**fields, title=SPLINE_TITLE, search=search, remarks=tuple(notes))


def _read_predictor(
    model: str,
    formula: FormulaOrMatrix,
    data: TableLike,
    weights: Weights,
    missing: str,
    folds: Folds,
) -> tuple[ModelFrame, Values]:
    frame = build_model_frame(formula, data, weights=weights, missing=missing, folds=folds)
    check_predictors(frame.design, model)
    return frame, frame.summarize_values(frame.design.variables[0].label, get_predictors)


def _fit_basis(frame: ModelFrame, search: SizeSearch | None) -> LinearFields:
    model = solve_least_squares(frame)
    if search:
        model = replace(model, selection=_adjust_for_size_search(search, model.moments))
    return build_linear_fields(model)


def _adjust_for_size_search(search: SizeSearch, moments: Moments) -> SelectionAdjustment:
    """Candidate i gets a share of the error rate that is proportional to 1 / i.

    Each candidate's own tests are exact, so this holds the level however the size is selected,
    and costs a small basis less power than a test of the largest basis would.
    """
    candidate_count = len(search.sizes)
    multiplicity = (search.scores.best + 1) * sum(1 / i for i in range(1, candidate_count + 1))
    column_count, df = moments.rank - 1, moments.row_count - moments.rank
    effects = moments.cholesky_factor[1:-1, -1]
    statistics = compute_variance_explained(float(effects @ effects), moments.rss, column_count, df)
    is_searched = candidate_count > 1
    return SelectionAdjustment(
        method=f"the error rate divided among {candidate_count} candidate sizes",
        sigma=statistics["sigma"],
        df=df,
        column_count=column_count,
        multiplicity=multiplicity,
        leverage_factor=1 + _LEVERAGE_INFLATION * is_searched,
        omitted_variance=_OMITTED_DF * is_searched / moments.weight,
        f_statistic=statistics["f_statistic"],
        f_df=column_count,
        f_p_value=float(compute_sidak_p_value(statistics["f_p_value"], multiplicity)),
    )


def _are_raw_powers_accurate(basis: polynomials.OrthogonalPowers) -> bool:
    """Whether raw powers reproduce the last orthogonal polynomial to 8 significant digits."""
    norms = basis.lengths[1:].tolist()
    # The recurrence bounds the polynomials' roots, which lie among the values.
    root_bound = float(np.abs(basis.centre + basis.diagonal).max()) + 2 * max(norms)
    in_range = abs(math.log10(root_bound)) * len(norms) < 100
    return in_range and sum(math.log10(2 * root_bound / length) for length in norms) < 8


def _list_search_notes(search: SizeSearch | None) -> list[Note]:
    if search is None or search.best < search.sizes[-1]:
        return []
    return [Note("basis.search_limit", size=search.best)]
