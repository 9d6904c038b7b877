"""Sums of squares of terms, from moments alone. Degrees of freedom come from ranks."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from hatmatrix.core.moments import Moments
from hatmatrix.core.types import Floats, Ints
from hatmatrix.inference.hypotheses import compute_robust_wald_statistic, compute_wald_statistic
from hatmatrix.solvers.constrained import make_homogeneous, shift_equations
from hatmatrix.solvers.least_squares import LeastSquaresSolution


class Coding(NamedTuple):
    """How a variable enters a term: its column count, and its level count if it is a factor."""

    width: int
    levels: int = 0
    #: The factor's contrast matrix, if it is contrast-coded other than by treatment.
    contrast: Floats | None = None


class Term(NamedTuple):
    """A term's columns, in which the first of its variables changes fastest."""

    columns: range
    variables: dict[int, Coding]


class Effect(NamedTuple):
    """`wald` is the statistic under a sandwich covariance, before division by `df`."""

    df: int
    sum_sq: float
    wald: float = np.nan


def compute_term_effect(
    moments: Moments, given: Sequence[int], columns: range, sandwich: Floats | None
) -> Effect:
    """Return the sum of squares of `columns` after the columns `given`."""
    selected = [*given, *columns]
    model = moments if selected == list(range(len(selected))) else moments.select(selected)
    added = slice(len(given), len(selected))
    effects = model.cholesky_factor[added, -1][~model.aliased[added]]
    statistic = np.nan
    if sandwich is not None and len(effects):
        retained = np.array(selected)[~model.aliased[: len(selected)]]
        statistic = _compute_wald_difference(moments, retained, len(effects), sandwich)
    return Effect(len(effects), float(effects @ effects), statistic)


def _compute_wald_difference(
    moments: Moments, columns: Ints, added_count: int, sandwich: Floats
) -> float:
    """Return the Wald statistic of the columns that the smaller model omits, minus that of the
    columns that the larger omits."""
    factor = moments.cholesky_factor if columns[0] == 0 else moments.compute_unshifted_factor()
    factor = factor[:-1][~moments.aliased]
    basis = np.linalg.qr(factor[:, columns], mode="complete")[0].T
    values, meat_factor = basis @ factor[:, -1], basis @ sandwich
    smaller, larger = (
        compute_robust_wald_statistic(values[start:], meat_factor[start:], sandwich)
        for start in len(columns) - np.array([added_count, 0])
    )
    return smaller - larger


def compute_nested_effect(
    moments: Moments,
    large: LeastSquaresSolution,
    small: LeastSquaresSolution,
    sandwich: Floats | None,
) -> Effect:
    """Return the increase in RSS from `large` to the more constrained `small`."""
    columns = moments.cholesky_factor[:, :-1]
    basis = (columns @ large.shifted_covariance_factor).T
    retained = basis @ columns @ small.shifted_covariance_factor
    complement = np.linalg.qr(retained, mode="complete")[0].T[small.rank :]
    values = complement @ basis @ columns @ (large.shifted_coef - small.shifted_coef)
    statistic = (
        np.nan
        if sandwich is None
        else compute_robust_wald_statistic(values, complement @ sandwich, sandwich)
    )
    return Effect(len(values), float(values @ values), statistic)


def compute_hypothesis_effect(
    solution: LeastSquaresSolution, functions: Floats, sandwich: Floats | None
) -> Effect:
    """Return the increase in RSS when the linearly independent `functions` are set to 0."""
    system = shift_equations(make_homogeneous(functions), solution.shift)
    values = system @ np.append(solution.shifted_coef, -1.0)
    used = np.flatnonzero(system[:, :-1].any(axis=0))
    loadings = system[:, used] @ solution.shifted_covariance_factor[used]
    statistic = np.nan if sandwich is None else compute_wald_statistic(values, loadings, sandwich)
    return Effect(len(values), compute_wald_statistic(values, loadings), statistic)


def build_marginal_functions(terms: Sequence[Term], term: Term, width: int) -> Floats:
    """Return the type III hypothesis: the term's effect, averaged equally over the other factors'
    levels with the other numeric variables start 0. It is invariant to the contrast coding."""
    functions = np.zeros((len(term.columns), width))
    for other in terms:
        names = sorted(term.variables.keys() | other.variables.keys())
        parts = [
            _build_kronecker_factor(term.variables.get(name), other.variables.get(name))
            for name in names
        ]
        if not all(part.any() for part in parts):
            continue
        block: Any = np.ones((1, 1))
        for part in parts:
            block = np.kron(part, block)
        block = block.reshape([part.shape[axis] for axis in (0, 1) for part in parts[::-1]])
        # The slowest-varying variable of each term comes first.
        axes = [names[::-1].index(name) for name in _order_variables(term, names)]
        axes += [len(names) + names[::-1].index(name) for name in _order_variables(other, names)]
        functions[:, other.columns] = block.transpose(axes).reshape(len(functions), -1)
    if all(coding.width == coding.levels for coding in term.variables.values()):
        functions[:, : terms[0].columns.start] = 1.0
    return functions


def _order_variables(term: Term, names: list[int]) -> list[int]:
    return [*reversed(term.variables), *(name for name in names if name not in term.variables)]


def _build_kronecker_factor(tested: Coding | None, present: Coding | None) -> Floats:
    """Return one variable's Kronecker factor: its tested contrasts times its coding in a term."""
    width, levels, _ = tested or present or Coding(0)
    if not levels:
        shape = (tested.width if tested else 1, present.width if present else 1)
        return np.eye(width) if tested and present else np.zeros(shape)
    identity = np.eye(levels)
    contrasts = identity if tested else np.full((1, levels), 1 / levels)
    if tested and tested.width < levels:
        contrasts = identity[1:] - identity[0]
    if present and present.contrast is not None:
        return contrasts @ present.contrast
    return (
        contrasts[:, levels - present.width :] if present else contrasts.sum(axis=1, keepdims=True)
    )
