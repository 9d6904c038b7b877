"""The options that define a penalty: its values, its factors by column, and its groups."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from hatmatrix.core.types import Floats, Ints
from hatmatrix.design.design import Design
from hatmatrix.errors import HatmatrixError, check_choice, check_number, suggest_choice
from hatmatrix.solvers.elastic_net.groups import ColumnGroups, GroupIndex
from hatmatrix.solvers.elastic_net.problems import PenaltyStructure

#: Multiples of the penalty, by term or with one for each column.
type PenaltyFactors = Mapping[str, float] | ArrayLike | None
#: "terms", or a label for each column.
type Groups = str | ArrayLike | None

_MAX_PENALTIES = 10_000
_MAX_GROUP_SIZE = 2000


def resolve_structure(
    design: Design, penalty_factors: PenaltyFactors, groups: Groups
) -> PenaltyStructure:
    factors = _resolve_penalty_factors(design, penalty_factors)
    if groups is None:
        return PenaltyStructure(factors, design.intercept)
    resolved, names = _resolve_groups(design, groups), design.names[design.intercept :]
    codes, order, edges = resolved.membership
    if (size := np.diff(edges).max()) > _MAX_GROUP_SIZE:
        raise HatmatrixError(
            f"The group of {names[order[edges[np.diff(edges).argmax()]]]!r} has {size:,} columns, "
            f"and the limit is {_MAX_GROUP_SIZE:,}."
        )
    leaders = order[edges[codes]]
    if len(differing := np.flatnonzero(factors != factors[leaders])):
        raise HatmatrixError(
            f"{names[leaders[differing[0]]]!r} and {names[differing[0]]!r} are in one group, so "
            "their penalty_factors must be equal."
        )
    return PenaltyStructure(factors, design.intercept, resolved)


def _resolve_groups(design: Design, groups: Any) -> ColumnGroups:
    first = int(design.intercept)
    if isinstance(groups, str):
        check_choice("groups", groups, ["terms"])
        sizes = [len(term.columns) for term in design.terms]
        codes = np.repeat(np.arange(len(sizes)), sizes)
        return ColumnGroups(GroupIndex.from_labels(codes), _find_margins(design))
    labels, count = np.asarray(groups, dtype=object), len(design.names) - first
    if labels.shape != (count,) or not all(map(np.isscalar, labels)) or (labels != labels).any():
        raise HatmatrixError(
            f'groups must be "terms", or one label for each of the {count:,} predictor columns '
            f"with none missing. Its shape is {labels.shape}."
        )
    return ColumnGroups(GroupIndex.from_labels(labels.astype(str)), {})


def _find_margins(design: Design) -> dict[int, Ints]:
    """Map each interaction to the columns of the terms that lack only some of its factors.

    A change of reference level adds those columns to the interaction's, so only its residual on
    them is independent of the coding.
    """
    factors = {index for index, variable in enumerate(design.variables) if variable.levels}
    margins: dict[int, Ints] = {}
    for index, term in enumerate(design.terms):
        if len(variables := set(term.variables)) > 1 and variables & factors:
            columns = [
                column - design.intercept
                for other in design.terms
                if variables - factors <= set(other.variables) < variables
                for column in other.columns
            ]
            margins[index] = np.array(columns, dtype=np.intp)
    return margins


def _resolve_penalty_factors(design: Design, penalty_factors: Any) -> Floats:
    """A factor per column, rescaled to average 1, as in glmnet."""
    first = int(design.intercept)
    factors = np.ones(len(design.names) - first)
    if penalty_factors is None:
        return factors
    if not isinstance(penalty_factors, Mapping):
        values = np.ravel(penalty_factors).tolist()
        if len(values) not in (len(factors), len(design.terms)):
            raise HatmatrixError(
                f"penalty_factors has {len(values):,} values, but the model has {len(factors):,} "
                "predictor columns. Give one for each, or a dict by name."
            )
        labels = [term.label for term in design.terms]
        labels = design.names[first:] if len(values) == len(factors) else labels
        penalty_factors = dict(zip(labels, values, strict=True))
    column_ranges = {
        name: range(index, index + 1) for index, name in enumerate(design.names) if index >= first
    }
    column_ranges |= {term.label: term.columns for term in design.terms}
    for name, value in penalty_factors.items():
        if name not in column_ranges:
            raise HatmatrixError(
                f"penalty_factors names {name!r}, which is not a term. "
                f"{suggest_choice(name, column_ranges)}"
            )
        columns = slice(column_ranges[name].start - first, column_ranges[name].stop - first)
        factors[columns] = check_number(f"The penalty factor of {name!r}", value)
    if not factors.any():
        raise HatmatrixError("Every penalty factor is 0, so nothing is penalised. Use ols.")
    return factors / factors.mean()


def check_penalties(penalties: Any) -> Floats:
    """The distinct values, largest first."""
    values = np.ravel(penalties)
    if not 0 < len(values) <= _MAX_PENALTIES:
        raise HatmatrixError(f"penalties must hold from 1 to {_MAX_PENALTIES:,} numbers.")
    return np.unique([check_number("Each of penalties", value) for value in values.tolist()])[::-1]
