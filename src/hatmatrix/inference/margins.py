"""Tests and intervals for functions of the coefficients, by the delta method."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from hatmatrix.core.types import Floats, Ints
from hatmatrix.errors import HatmatrixError, warn
from hatmatrix.inference.hypotheses import CoefficientEstimates
from hatmatrix.inference.multiple_comparisons import tabulate_adjusted


class Linearization(NamedTuple):
    """Functions of the coefficients, with a row of `jacobian` for each.

    If `is_linear`, their values are `jacobian @ coefficients + offset`, so that a difference keeps
    its digits and can be estimable although its operands are not. Otherwise they are `offset`.
    """

    jacobian: Floats
    offset: Floats
    is_linear: bool = True

    def take(self, rows: Ints | slice) -> Linearization:
        return Linearization(self.jacobian[rows], self.offset[rows], self.is_linear)

    def combine(self, indices: Ints, weights: Floats) -> Linearization:
        """Return, for each row i, the sum over j of `weights[i, j]` times row `indices[i, j]`."""
        jacobian, offset = np.zeros((len(indices), self.jacobian.shape[1])), np.zeros(len(indices))
        for rows, column in zip(indices.T, weights.T, strict=True):
            is_used = column != 0
            jacobian[is_used] += column[is_used, None] * self.jacobian[rows[is_used]]
            offset[is_used] += column[is_used] * self.offset[rows[is_used]]
        return Linearization(jacobian, offset, self.is_linear)

    def estimate_values(self, estimates: CoefficientEstimates) -> tuple[Floats, Floats]:
        """Return the values and standard errors, with NaN for a function that is not estimable."""
        products, std_error = estimates.estimate_functions(self.jacobian)
        values = self.offset + (products if self.is_linear else 0 * products)
        return values, np.where(np.isnan(values), np.nan, std_error)

    def take_logarithm(self, estimates: CoefficientEstimates) -> Linearization:
        values = self.estimate_values(estimates)[0]
        if (values <= 0).any():
            raise HatmatrixError(
                f"ratio=True needs positive means, but one is {np.nanmin(values):g}."
            )
        return Linearization(self.jacobian / values[:, None], np.log(values), False)


def tabulate_margins(
    margins: Linearization,
    estimates: CoefficientEstimates,
    level: float,
    adjust: str = "none",
    pairs: Ints | None = None,
) -> dict[str, Any]:
    """The rows are one family for `adjust`. "tukey" needs the `pairs` of compared means."""
    values, std_error = margins.estimate_values(estimates)
    is_estimable = ~np.isnan(values)
    if count := len(values) - int(is_estimable.sum()):
        warn(
            f"{count:,} of the estimates are NaN: they need an empty cell, an aliased column or "
            "a value that is undefined."
        )
    if estimates.is_separated and (count := int(np.isnan(std_error[is_estimable]).sum())):
        warn(
            f"{count:,} of the estimates are unreliable and have no standard error: they depend "
            "on a coefficient that separation makes infinite."
        )
    adjustment = partial(
        tabulate_adjusted,
        adjust=adjust,
        mean_count=0 if pairs is None else len(np.unique(pairs[is_estimable])),
        loadings=estimates.compute_loadings(margins.jacobian) if adjust == "dunnett" else None,
    )
    df = estimates.compute_df(margins.jacobian)
    return estimates.tabulate_estimates(values, std_error, level, adjustment, df)


@np.errstate(over="ignore", invalid="ignore")
def exponentiate_estimates(table: dict[str, Any]) -> dict[str, Any]:
    """Convert log ratios to ratios, with delta-method standard errors. The tests are unchanged."""
    ratios = {name: np.exp(table[name]) for name in ("estimate", "lower", "upper")}
    return table | ratios | {"std_error": ratios["estimate"] * table["std_error"]}
