"""Tests and intervals for a model that was selected on the rows to which it is fitted."""

import math
from dataclasses import dataclass

import numpy as np

from hatmatrix.core.types import Floats

# Beyond this count, an adjusted confidence level rounds to 1.
_MAX_TEST_COUNT = 10**12


@dataclass(frozen=True, eq=False, kw_only=True)
class SelectionAdjustment:
    """What inference needs to know about the search that selected a model.

    `sigma`, on `df` degrees of freedom, replaces the refit's estimate. A test of one coefficient
    counts as one of `multiplicity * column_count` simultaneous tests. A fitted mean of leverage h
    has mean squared error `sigma**2 * (leverage_factor * h + omitted_variance)`. The `f_` fields
    hold the overall test, and `method` names the reference model for the printout.
    """

    method: str
    sigma: float
    df: float
    column_count: int
    multiplicity: float
    leverage_factor: float
    omitted_variance: float
    f_statistic: float
    f_df: int
    f_p_value: float

    def count_tests(self, df: int = 1, is_one_term: bool = True) -> float:
        """The size of the family that holds a test with `df` numerator degrees of freedom.

        Terms partition the columns, whereas a hypothesis across terms can be any subset of them.
        """
        column_count = max(self.column_count, df, 1)
        count = column_count / max(df, 1) if is_one_term else math.comb(column_count, df)
        return min(self.multiplicity * min(count, _MAX_TEST_COUNT), _MAX_TEST_COUNT)

    def adjust_level(self, level: float) -> float:
        """The confidence level of each interval that makes `level` simultaneous."""
        return min(level ** (1 / self.count_tests()), 1 - 1e-15)

    def inflate_leverage(self, leverage: Floats) -> Floats:
        return self.leverage_factor * leverage + self.omitted_variance

    def describe(self) -> str:
        return (
            f"Tests and intervals are adjusted for selection: {self.method}, and a Šidák "
            f"correction for {self.count_tests():.4g} simultaneous tests. "
            "adjust_for_selection=False gives the unadjusted figures."
        )


@np.errstate(divide="ignore")
def compute_sidak_p_value(p_value: float | Floats, test_count: float) -> Floats:
    """The probability that the minimum of `test_count` independent p-values is below `p_value`."""
    return -np.expm1(test_count * np.log1p(-p_value))
