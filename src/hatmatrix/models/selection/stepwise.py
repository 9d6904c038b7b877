"""Stepwise selection."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
lazy from matplotlib.figure import Figure

from hatmatrix.core.note import Note
from hatmatrix.data.types import DataFrame, FormulaOrMatrix, TableLike, Weights
from hatmatrix.design.frame_builder import build_model_frame
from hatmatrix.errors import HatmatrixError, check_choice, check_keywords, check_number
from hatmatrix.models.capabilities import ALL_CAPABILITIES
from hatmatrix.models.fit import Fit
from hatmatrix.models.linear.model import LeastSquaresModel
from hatmatrix.models.selection.history import SearchHistory, tabulate_steps
from hatmatrix.models.selection.selected import (
    compute_information_criteria,
    find_prerequisites,
    fit_selected_terms,
)
from hatmatrix.reporting.page import Section
from hatmatrix.solvers.stepwise import (
    Candidates,
    Move,
    StepRule,
    TermSearch,
    compute_rss_tolerance,
    search_stepwise,
)
lazy from hatmatrix.families.family import get_family
lazy from hatmatrix.models.generalized.fit import GeneralizedFit
lazy from hatmatrix.models.generalized.response import build_family_frame
lazy from hatmatrix.models.selection.generalized import GeneralizedCandidates

_LEAST_SQUARES_ARGUMENTS = [("gaussian", link, None, None) for link in (None, "identity")]


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class StepwiseFit(Fit):
    capabilities = ALL_CAPABILITIES

    title: str = "Stepwise selection"

    least_squares: LeastSquaresModel
    search: SearchHistory

    @property
    def criterion(self) -> str:
        return self.search.criterion

    @property
    def terms(self) -> list[str]:
        """The names of the selected terms."""
        return [term.label for term in self.design.terms]

    def steps(self) -> DataFrame:
        """A row for the starting model and for each move, with the F test of that move.

        >>> hm.stepwise("y ~ .", "examples/cement.csv").steps()["action"].to_list()
        ['start', 'drop']
        """
        return self.convert_table(self.search.steps)

    def collect_notes(self) -> list[Note]:
        return self.search.extend_notes(self.least_squares, super().collect_notes())

    def build_sections(self) -> list[Section]:
        return [self.search.build_section(), *super().build_sections()]

    def list_plots(self) -> dict[str, Callable[[], Figure]]:
        return super().list_plots() | self.search.list_plots()


@check_keywords
def stepwise(
    formula: FormulaOrMatrix,
    data: TableLike,
    *,
    family: str = "gaussian",
    link: str | None = None,
    theta: float | None = None,
    power: float | None = None,
    direction: str = "both",
    criterion: str = "aic",
    start: str | None = None,
    p_enter: float = 0.05,
    p_remove: float = 0.10,
    adjust_for_selection: bool = True,
    weights: Weights = None,
    missing: str = "drop",
    intercept: bool = True,
) -> StepwiseFit | GeneralizedFit:
    """Add and drop whole terms, one at a time, while that improves a criterion.

    Parameters
    ----------
    formula
        The largest model, such as "y ~ x * g + z", or the matrix X.
    data
        A table or the path of a file, or the vector y.
    family, link, theta, power
        As for `glm`. The result is then that of `glm`, with `.steps()` and `.terms`.
    direction
        "both", "forward" or "backward".
    criterion
        "aic", "bic", or "f" for F tests (likelihood-ratio tests if the dispersion is fixed).
    start
        "full" or "empty". By default "full", except going forward.
    p_enter
        With F tests, a term enters if its p-value is below this.
    p_remove
        With F tests, a term is removed if its p-value is above this.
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
    >>> hm.stepwise("y ~ .", "examples/cement.csv").terms
    ['x1', 'x2', 'x4']
    """
    check_choice("direction", direction, ("both", "forward", "backward"))
    check_choice("criterion", criterion, ("aic", "bic", "f"))
    if start is None:
        start = "empty" if direction == "forward" else "full"
    is_full = check_choice("start", start, ("full", "empty")) == "full"
    if direction == ("forward" if is_full else "backward"):
        raise HatmatrixError(
            f"No step is possible with direction={direction!r} and start={start!r}."
        )
    thresholds = check_number("p_enter", p_enter, 0, 1), check_number("p_remove", p_remove, 0, 1)
    if direction == "both" and p_enter > p_remove:
        raise HatmatrixError(
            f"p_enter={p_enter} is above p_remove={p_remove}, so the search could cycle."
        )
    options: dict[str, Any] = {"weights": weights, "missing": missing, "intercept": intercept}

    def run_search(candidates: TermSearch, row_count: int) -> tuple[set[int], list[Move]]:
        rule = StepRule({"aic": 2.0, "bic": math.log(row_count)}.get(criterion), *thresholds)
        terms = set(range(len(candidates.prerequisites) * is_full))
        may_add, may_drop = direction != "backward", direction != "forward"
        return search_stepwise(candidates, terms, may_add, may_drop, rule)

    if (family, link, theta, power) not in _LEAST_SQUARES_ARGUMENTS:
        chosen = get_family(family, link, theta=theta, power=power)
        if not (
            frame := build_family_frame(formula, data, chosen.distribution, **options)
        ).design.intercept:
            raise HatmatrixError(f"stepwise with family={family!r} needs an intercept.")
        estimate_theta = chosen.distribution.name == "negative_binomial" and theta is None
        search = GeneralizedCandidates(frame, chosen, estimate_theta)
        return search.build_fit(*run_search(search, frame.n), criterion, adjust_for_selection)
    frame = build_model_frame(formula, data, **options)
    design, moments = frame.design, frame.compute_moments()
    if is_full and moments.rank >= moments.row_count:
        raise HatmatrixError(
            f"The full model has {len(design.names):,} columns for {moments.row_count:,} rows, so "
            'it fits them exactly. Use start="empty", or ridge or lasso.'
        )
    columns = [term.columns for term in design.terms]
    candidates = Candidates(moments, columns, find_prerequisites(design, numeric_margins=True))
    kept, moves = run_search(candidates, moments.row_count)
    _, ranks, rss = map(np.array, zip(*moves, strict=True))
    rss[rss <= compute_rss_tolerance(moments)] = 0.0
    criteria = {"rss": rss, **compute_information_criteria(moments, rss, ranks)}
    steps = tabulate_steps(candidates, moves, [term.label for term in design.terms], criteria)
    fields = fit_selected_terms(frame, moments, kept, adjust_for_selection)
    return StepwiseFit(**fields, search=SearchHistory(criterion, steps))
