"""Estimates and Wald tests of linear functions of the coefficients."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from hatmatrix.core.design_block import DesignBlock
from hatmatrix.core.rank import compute_qr_factor
from hatmatrix.core.types import Floats, Mask
from hatmatrix.errors import HatmatrixError, check_level
from hatmatrix.inference.estimates import build_estimate_columns, compute_f_p_value
from hatmatrix.inference.selection import SelectionAdjustment, compute_sidak_p_value
from hatmatrix.solvers.constrained import (
    eliminate,
    find_estimable,
    make_homogeneous,
    multiply_and_flush,
    shift_equations,
)
from hatmatrix.solvers.least_squares import LeastSquaresSolution


def compute_wald_statistic(
    values: Floats, loadings: Floats, sandwich: Floats | None = None
) -> float:
    """values' V^-1 values, where V = L L' and L is the loadings times any sandwich. NaN if V is
    singular."""
    norms = np.linalg.norm(loadings, axis=1)
    if len(values) > loadings.shape[1] or not (norms > 0).all():
        return math.nan
    triangular_factor = compute_qr_factor(loadings.T / norms)
    if np.abs(triangular_factor.diagonal()).min(initial=1.0) < 1e-13:
        return math.nan
    whitened = np.linalg.solve(triangular_factor.T, values / norms)
    if sandwich is None:
        return float(whitened @ whitened)
    axes = np.linalg.solve(triangular_factor.T, loadings / norms[:, None])
    return compute_robust_wald_statistic(whitened, axes @ sandwich, sandwich)


def compute_robust_wald_statistic(effects: Floats, error_factor: Floats, sandwich: Floats) -> float:
    """The Wald statistic of `effects` on orthonormal axes, with the covariance factor
    `error_factor`.

    A sandwich is singular where a row or a cluster determines its own fitted value. The result is
    then NaN, because the rounding error in that direction would give an arbitrarily large value.
    """
    if len(effects) > error_factor.shape[1]:
        return math.nan
    triangular_factor = compute_qr_factor(error_factor.T)
    if (
        triangular_factor.diagonal() ** 2 <= 1e-14 * np.vecdot(sandwich, sandwich).max(initial=0.0)
    ).any():
        return math.nan
    whitened = np.linalg.solve(triangular_factor.T, effects)
    return float(whitened @ whitened)


@dataclass(frozen=True, eq=False)
class CoefficientEstimates:
    """A solution with its uncertainty.

    The coefficients' errors are `solution.covariance_factor @ z`, where z has covariance
    sigma^2 I, or else `sandwich @ sandwich.T`. `pinned` marks the coefficients in an active
    inequality. `selection` adjusts every test and interval if the data selected the model.
    """

    solution: LeastSquaresSolution
    lengths: Floats
    sigma: float
    df: float
    sandwich: Floats | None
    pinned: Mask | None
    selection: SelectionAdjustment | None = None
    #: Whether `pinned` marks coefficients that separation makes infinite.
    is_separated: bool = False

    def get_coefficients(self) -> Floats:
        return np.where(self.solution.aliased, np.nan, self.solution.coef)

    def compute_std_errors(self) -> Floats:
        """Return NaN for a coefficient that is aliased or in an active inequality."""
        factor, scale, is_unknown = (
            self.solution.covariance_factor,
            self.sigma,
            self.solution.aliased,
        )
        if self.sandwich is not None:
            factor, scale = factor @ self.sandwich, 1.0
        if self.pinned is not None:
            is_unknown = is_unknown | self.pinned
        return np.where(is_unknown, np.nan, scale * np.sqrt(np.vecdot(factor, factor)))

    def compute_covariance(self, count: int) -> Floats:
        """Return the covariance matrix of the first `count` coefficients."""
        factor = self.scale_by_error_factor(self.solution.covariance_factor[:count])
        factor[np.isnan(self.compute_std_errors()[:count])] = np.nan
        return factor @ factor.T

    def compute_row_std_errors(self, jacobian: DesignBlock, leverage: Floats) -> Floats:
        """Return the standard error of each row's product with the coefficients."""
        if self.sandwich is not None:
            factor = self.solution.shifted_covariance_factor @ self.sandwich
            return np.sqrt(
                jacobian.subtract_shift(self.solution.shift).compute_squared_norms(factor)
            )
        variance = self.selection.inflate_leverage(leverage) if self.selection else leverage
        return self.sigma * np.sqrt(variance)

    def tabulate_estimates(
        self,
        estimate: Floats,
        std_error: Floats,
        level: float,
        make_columns: Callable[
            [Floats, Floats, float | Floats, float], dict[str, Any]
        ] = build_estimate_columns,
        df: float | Floats | None = None,
    ) -> dict[str, Any]:
        """The t tests and intervals of estimates. `make_columns` can add its own correction."""
        df = self.df if df is None else df
        if (selection := self.selection) is None:
            return make_columns(estimate, std_error, df, level)
        table = make_columns(estimate, std_error, df, selection.adjust_level(check_level(level)))
        return table | {"p_value": compute_sidak_p_value(table["p_value"], selection.count_tests())}

    def compute_p_value(self, statistic: float, df: int, is_one_term: bool = True) -> float:
        """The p-value of an F statistic with `df` numerator degrees of freedom."""
        p_value = compute_f_p_value(statistic, df, self.df)
        if self.selection is None:
            return p_value
        return float(compute_sidak_p_value(p_value, self.selection.count_tests(df, is_one_term)))

    def scale_by_error_factor(self, loadings: Floats) -> Floats:
        return self.sigma * loadings if self.sandwich is None else loadings @ self.sandwich

    def compute_df(self, functions: Floats) -> float | Floats:
        """Return the degrees of freedom of linear functions of the coefficients. A subclass may
        return one value for each function, which adds a `df` column to tables of margins."""
        return self.df

    def compute_loadings(self, functions: Floats) -> Floats:
        """Return a factor L of the covariance L L' of linear functions of the coefficients."""
        shifted = shift_equations(functions, self.solution.shift[:-1])
        factor = self.solution.shifted_covariance_factor
        return self.scale_by_error_factor(multiply_and_flush(shifted, factor))

    def estimate_functions(self, functions: Floats) -> tuple[Floats, Floats]:
        """Each function's value and standard error, or NaN if it is not estimable."""
        solution = self.solution
        system = shift_equations(make_homogeneous(functions), solution.shift)
        values = system @ np.append(solution.shifted_coef, -1.0)
        std_error = np.linalg.norm(self.compute_loadings(functions), axis=1)
        if self.pinned is not None:
            std_error[functions[:, self.pinned].any(axis=1)] = np.nan
        is_estimable = find_estimable(system[:, :-1], solution, self.lengths)
        return np.where(is_estimable, values, np.nan), np.where(is_estimable, std_error, np.nan)

    def test(self, system: Floats, is_one_term: bool = False) -> dict[str, float]:
        """The F test of the equations, whose right-hand sides are the last column."""
        solution = self.solution
        if self.pinned is not None and system[:, :-1][:, self.pinned].any():
            raise HatmatrixError(
                "The hypothesis involves a coefficient that is infinite or in an active "
                "inequality, which has no ordinary test."
            )
        shifted = shift_equations(system, solution.shift)
        is_estimable = find_estimable(shifted[:, :-1], solution, self.lengths)
        if system[~is_estimable, :-1][:, solution.aliased].any():
            raise HatmatrixError(
                "The hypothesis involves an aliased column, which has no estimate."
            )
        values, loadings = self._remove_redundant_equations(shifted)
        scale = self.sigma if self.sandwich is None else 1.0
        statistic = compute_wald_statistic(values, scale * loadings, self.sandwich) / len(values)
        p_value = self.compute_p_value(statistic, len(values), is_one_term)
        return {"statistic": statistic, "df": len(values), "p_value": p_value}

    def _remove_redundant_equations(self, system: Floats) -> tuple[Floats, Floats]:
        """Return the discrepancies and loadings of a linearly independent subset of `system`."""
        solution = self.solution
        if reduced := eliminate(system, self.lengths):
            point = np.append(solution.shifted_coef, -1.0)
            augmented = multiply_and_flush(reduced[0][:, :-1], solution.shifted_covariance_factor)
            augmented = np.column_stack([augmented, multiply_and_flush(reduced[0], point)])
            if solution.rank < len(solution.coef):  # constraints may imply some of the equations
                reduced = eliminate(augmented, np.ones(solution.rank))
                augmented = reduced[0] if reduced else augmented
        if not reduced:
            raise HatmatrixError("The hypothesis contradicts itself or the fit's constraints.")
        if not len(augmented):
            raise HatmatrixError(
                "The hypothesis is an identity or follows from the constraints, so there is no "
                "test."
            )
        return augmented[:, -1], augmented[:, :-1]
