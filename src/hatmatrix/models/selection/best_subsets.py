"""Exact best subsets."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
lazy from matplotlib.figure import Figure

from hatmatrix.core.moments import Moments
from hatmatrix.core.note import Note
from hatmatrix.core.rank import compute_qr_factor
from hatmatrix.data.types import DataFrame, FormulaOrMatrix, TableLike, Weights
from hatmatrix.design.design import Design
from hatmatrix.design.frame_builder import build_model_frame
from hatmatrix.errors import HatmatrixError, check_choice, check_count, check_keywords
from hatmatrix.models.capabilities import ALL_CAPABILITIES
from hatmatrix.models.fit import Fit
from hatmatrix.models.linear.model import LeastSquaresModel
from hatmatrix.models.selection.selected import (
    compute_information_criteria,
    find_prerequisites,
    fit_selected_terms,
    list_selection_notes,
)
from hatmatrix.reporting.page import Section
from hatmatrix.reporting.tables import Table
from hatmatrix.solvers.stepwise import compute_rss_tolerance
from hatmatrix.solvers.subsets import MAX_COLUMNS, MAX_TERMS, find_best_subsets
lazy from hatmatrix.reporting.canvas import plot_criterion

_CRITERIA = {"bic": "BIC", "aic": "AIC", "cp": "Mallows' Cp", "adj_r_squared": "adjusted R²"}
_RANK_TOLERANCE = 1e-10

type Subset = tuple[int, list[int], float]  # column count, term indices and RSS


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class BestSubsetsFit(Fit):
    capabilities = ALL_CAPABILITIES

    title: str = "Best subset"

    least_squares: LeastSquaresModel
    criterion: str
    subset_table: Table
    size: int

    @property
    def terms(self) -> list[str]:
        """The names of the selected terms."""
        return [term.label for term in self.design.terms]

    def subsets(self) -> DataFrame:
        """The terms with the least RSS at each size, which counts the columns that they make.

        >>> hm.best_subsets("y ~ .", "examples/cement.csv").subsets()["terms"].to_list()[:2]
        [['x4'], ['x1', 'x2']]
        """
        return self.convert_table(
            self.subset_table | {"terms": [list(terms) for terms in self.subset_table["terms"]]}
        )

    def collect_notes(self) -> list[Note]:
        return [*super().collect_notes(), *list_selection_notes(self.least_squares)]

    def build_sections(self) -> list[Section]:
        table = {name: self.subset_table[name] for name in ("size", "rss", self.criterion)}
        table["terms"] = [" + ".join(terms) for terms in self.subset_table["terms"]]
        line = f"Size {self.size} is the best by {_CRITERIA[self.criterion]}."
        return [Section("The best of each size", table, [line]), *super().build_sections()]

    def list_plots(self) -> dict[str, Callable[[], Figure]]:
        def plot_subsets() -> Figure:
            return plot_criterion(
                self.subset_table["size"],
                self.subset_table[self.criterion],
                x_label="Size",
                y_label=f"{_CRITERIA[self.criterion]} of the best subset",
                marks={f"chosen: {self.size}": self.size},
            )

        return {"subsets": plot_subsets} | super().list_plots()


@check_keywords
def best_subsets(
    formula: FormulaOrMatrix,
    data: TableLike,
    *,
    criterion: str = "bic",
    max_size: int | None = None,
    adjust_for_selection: bool = True,
    weights: Weights = None,
    missing: str = "drop",
    intercept: bool = True,
) -> BestSubsetsFit:
    """Find the best of all subsets of up to 50 terms, exactly.

    Parameters
    ----------
    formula
        The largest model, such as "y ~ x + g + z", or the matrix X.
    data
        A table or the path of a file, or the vector y.
    criterion
        The criterion that selects the size: "bic", "aic", "cp" or "adj_r_squared".
    max_size
        The maximum number of columns in a subset, excluding the intercept.
    adjust_for_selection
        Whether tests and intervals account for the search. False gives those of `ols` on the
        selected model.
    weights
        Precisions, as a column name or an array. Weight 0 leaves a row out.
    missing
        "drop" leaves out and counts the rows with a missing value; "error" refuses them.
    intercept
        Whether the model has an intercept.

    Examples
    --------
    >>> hm.best_subsets("y ~ .", "examples/cement.csv").terms
    ['x1', 'x2']
    """
    check_choice("criterion", criterion, _CRITERIA)
    max_columns = MAX_COLUMNS if max_size is None else check_count("max_size", max_size)
    frame = build_model_frame(formula, data, weights=weights, missing=missing, intercept=intercept)
    design, first = frame.design, int(frame.design.intercept)
    if not 0 < len(design.terms) <= MAX_TERMS or len(design.names) - first > MAX_COLUMNS:
        raise HatmatrixError(
            f"The model has {len(design.terms):,} terms in {len(design.names) - first:,} columns, "
            f"and best subsets takes from 1 to {MAX_TERMS} terms in up to {MAX_COLUMNS} columns. "
            "Above that limit, use stepwise or lasso."
        )
    moments = frame.compute_moments()
    if moments.rank >= moments.row_count:
        raise HatmatrixError(
            f"The full model has {len(design.names):,} columns for {moments.row_count:,} rows, so "
            f"it "
            'fits them exactly. Use stepwise with start="empty", or ridge or lasso.'
        )
    response = moments.cholesky_factor[first:, -1]
    candidates = [
        (0, [], float(response @ response)),
        *_search_subsets(design, moments, max_columns),
    ]
    table = _build_subset_table(design, moments, candidates)
    # The intercept-only model is a candidate, though the table starts at size 1.
    min_index = int(not design.intercept and len(candidates) > 1)
    selected = min_index + int(_compute_scores(criterion, table)[min_index:].argmin())
    return BestSubsetsFit(
        **fit_selected_terms(frame, moments, candidates[selected][1], adjust_for_selection),
        criterion=criterion,
        subset_table={name: values[1:] for name, values in table.items()},
        size=candidates[selected][0],
    )


def _find_estimable_columns(
    design: Design, moments: Moments, term_index: int, margins: set[int]
) -> list[int]:
    """A term's columns, less those that no model can estimate, such as empty cells."""
    columns = design.terms[term_index].columns
    if not moments.aliased[columns.start : columns.stop].any():
        return list(columns)
    given = [column for margin in sorted(margins) for column in design.terms[margin].columns]
    model = moments.select([*range(design.intercept), *given, *columns])
    return np.array(columns)[~model.aliased[-len(columns) :]].tolist()


def _search_subsets(design: Design, moments: Moments, max_columns: int) -> list[Subset]:
    prerequisites = find_prerequisites(design, numeric_margins=False)
    estimable = {
        index: columns
        for index, margins in enumerate(prerequisites)
        if (columns := _find_estimable_columns(design, moments, index, margins))
    }
    if not estimable:
        return []
    terms, columns = list(estimable), [column for each in estimable.values() for column in each]
    factor = moments.cholesky_factor[int(design.intercept) :, [*columns, -1]]
    norms = np.sqrt(np.einsum("ij,ij->j", factor, factor)[:-1])
    factor[:, :-1] /= norms
    tolerance = 0.0
    if moments.aliased.any():
        factor = compute_qr_factor(factor)
        rounding_error = float((moments.rank_tolerance.rounding_error[columns] / norms).max())
        tolerance = max(_RANK_TOLERANCE, 4 * rounding_error)
    subsets = find_best_subsets(
        factor,
        [len(estimable[term]) for term in terms],
        [
            {terms.index(other) for other in prerequisites[term] & estimable.keys()}
            for term in terms
        ],
        max_columns,
        tolerance,
    )
    return [(size, [terms[index] for index in indices], rss) for size, indices, rss in subsets]


def _build_subset_table(design: Design, moments: Moments, candidates: list[Subset]) -> Table:
    size, rss = np.array([row[0] for row in candidates]), np.array([row[2] for row in candidates])
    rss[rss <= compute_rss_tolerance(moments)] = 0.0
    n, ranks = moments.row_count, size + design.intercept
    variance = rss / (n - ranks)
    return {
        "size": size,
        "terms": [[design.terms[term].label for term in row[1]] for row in candidates],
        "rss": rss,
        "adj_r_squared": 1 - variance / (variance[0] or np.nan),
        "cp": rss / (moments.rss / (n - moments.rank) or np.nan) - n + 2 * ranks,
        **compute_information_criteria(moments, rss, ranks),
    }


def _compute_scores(criterion: str, table: Table) -> Any:
    """Scores to minimise. Exact fits score -inf, so the smallest of them is selected."""
    scores = -table[criterion] if criterion == "adj_r_squared" else table[criterion]
    return np.where(table["rss"] == 0, -np.inf, np.where(np.isnan(scores), table["rss"], scores))
