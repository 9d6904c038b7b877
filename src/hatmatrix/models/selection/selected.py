"""A linear fit whose terms were chosen from the data."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from hatmatrix.core.moments import Moments
from hatmatrix.core.note import Note
from hatmatrix.core.types import Floats, Ints
from hatmatrix.design.design import Design
from hatmatrix.design.model_frame import ModelFrame
from hatmatrix.errors import HatmatrixError
from hatmatrix.inference.estimates import compute_gaussian_likelihood
from hatmatrix.models.linear.fit import LinearFields, build_linear_fields
from hatmatrix.models.linear.model import LeastSquaresModel
from hatmatrix.models.selection.adjustment import adjust_for_subset_search
from hatmatrix.models.training_summary import summarize_training
from hatmatrix.reporting.tables import Table
from hatmatrix.solvers.least_squares import solve_moments


def list_selection_notes(model: LeastSquaresModel) -> list[Note]:
    return [Note("selection.unadjusted")] if model.selection is None else []


def fit_selected_terms(
    frame: ModelFrame, moments: Moments, kept: Iterable[int], adjust_for_selection: bool
) -> LinearFields:
    """The fields of the least-squares fit of these terms, on the rows of the full model."""
    design, kept = frame.design, sorted(kept)
    columns = [0] * design.intercept + [
        column for term in kept for column in design.terms[term].columns
    ]
    if not columns:
        raise HatmatrixError("The search selected no terms, and intercept=False leaves no columns.")
    selected_moments, selected_design = moments.select(columns), design.select_terms(kept)
    solution, selection = solve_moments(selected_moments), None
    if adjust_for_selection:
        prerequisites = find_prerequisites(design, numeric_margins=True)
        selection = adjust_for_subset_search(
            design, moments, prerequisites, selected_moments, solution
        )
    model = LeastSquaresModel(
        design=selected_design,
        frame=frame.replace_design(selected_design),
        moments=selected_moments,
        solution=solution,
        selection=selection,
    )
    training = replace(summarize_training(frame), candidate_inputs=design.inputs)
    return build_linear_fields(model, training)


def find_prerequisites(design: Design, numeric_margins: bool) -> list[set[int]]:
    """For each term, those that must be in any model that has it.

    How a factor is coded depends on the terms before it, so those are always needed. The margins
    of a product of numeric variables are needed only if `numeric_margins` is set.
    """
    variables = [frozenset(term.variables) for term in design.terms]
    factors = {
        index for index, variable in enumerate(design.variables) if variable.levels is not None
    }
    indices = {members: index for index, members in enumerate(variables)}
    prerequisites: list[set[int]] = [set() for _ in variables]
    for index, members in enumerate(variables):
        if len(members) > 1 and (numeric_margins or members & factors):
            prerequisites[index] |= {indices[other] for other in indices if other < members}
    factor_terms = [index for index, members in enumerate(variables) if members & factors]
    for later in factor_terms:
        if not design.intercept and later != factor_terms[0]:
            prerequisites[later].add(factor_terms[0])  # the first factor spans the intercept
        for factor in variables[later] & factors:
            margin = variables[later] - {factor}
            if margin and margin not in indices:  # a margin that an earlier term spans
                prerequisites[later].update(
                    [index for index in range(later) if margin < variables[index]][:1]
                )
    return prerequisites


def compute_information_criteria(moments: Moments, rss: Floats, ranks: Ints) -> Table:
    """AIC and BIC of models with these RSS and ranks, as `ols` would report them."""
    likelihoods = [
        compute_gaussian_likelihood(value, moments.row_count, rank, moments.log_weight)
        for value, rank in zip(rss.tolist(), ranks.tolist(), strict=True)
    ]
    return {
        name: np.array([likelihood[name] for likelihood in likelihoods]) for name in ("aic", "bic")
    }
