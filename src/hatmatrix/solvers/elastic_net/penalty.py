"""The penalty that every method takes, and the solutions that every method yields."""

from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np

from hatmatrix.core.types import Floats, Ints, Mask
from hatmatrix.solvers.elastic_net.groups import GroupIndex

#: The largest violation of the KKT conditions in any solution, as a proportion of `lambda_max`.
KKT_TOLERANCE = 1e-6


@dataclass(slots=True)
class Penalty:
    """The sequence of penalties `sum_j factors[j] * (l1[k] * |b_j| + l2[k] * b_j**2 / 2)`.

    Where `l1` or `l2` increases, a new path starts from zero coefficients.
    """

    factors: Floats
    l1: Floats
    l2: Floats

    def __len__(self) -> int:
        return len(self.l1)

    def __getitem__(self, steps: slice) -> Self:
        return self.with_steps(self.l1[steps], self.l2[steps])

    @property
    def l1_factors(self) -> Floats:
        return self.factors

    def with_steps(self, l1: Floats, l2: Floats) -> Self:
        return type(self)(self.factors, l1, l2)

    def select_columns(self, columns: Ints) -> Self:
        return type(self)(self.factors[columns], self.l1, self.l2)

    def split_paths(self) -> list[Self]:
        edges = [*np.flatnonzero(self.find_path_starts()), len(self)]
        return [self[begin:end] for begin, end in pairwise(edges)]

    def compute_norms(self, values: Floats, out: Floats | None = None) -> Floats:
        """Return, for each column, the norm that the penalty applies to `values`."""
        return np.abs(values, out=out)

    def compute_priorities(self, gradients: Floats) -> Floats:
        """Overwrite `gradients` with the `l1` below which each column enters. Unpenalised: 0."""
        factors, norms = self.l1_factors, self.compute_norms(gradients, out=gradients)
        norms *= (factors > 0) / (factors + (factors == 0))
        return norms

    def evaluate(self, coef: Floats) -> float:
        """Return the penalty of `coef` at the first step."""
        weighted = self.factors * coef
        return self.l1[0] * np.abs(weighted).sum() + self.l2[0] / 2 * (weighted @ coef)

    def find_path_starts(self) -> Mask:
        return np.append(True, (np.diff(self.l1) > 0) | (np.diff(self.l2) > 0))

    def compute_column_weights(self, step: int) -> tuple[Floats, Floats]:
        """Return each column's soft threshold and ridge weight at one step of the sequence."""
        return self.l1[step] * self.l1_factors, self.l2[step] * self.factors

    def compute_violations(self, coefs: Floats, negative_gradient: Floats) -> Floats:
        """Return the largest violation of the KKT conditions at each step.

        `coefs` and the loss's `negative_gradient` have one row for each step.
        """
        is_zero, l1, l2 = coefs == 0, self.l1[:, None], self.l2[:, None]
        excess = np.copysign(l1, coefs)
        excess *= ~is_zero
        excess += l2 * coefs
        excess *= self.factors
        excess -= negative_gradient
        np.abs(excess, out=excess)
        excess -= l1 * self.factors * is_zero
        return excess.max(axis=-1, initial=0)


@dataclass(slots=True)
class GroupPenalty(Penalty):
    """`sqrt(rank)` times the Euclidean norm of a group replaces the sum of its `|b_j|`.

    `factors` and `sqrt_ranks` are constant within a group, and a selection keeps groups whole.
    """

    groups: GroupIndex
    sqrt_ranks: Floats

    @property
    def l1_factors(self) -> Floats:
        return self.factors * self.sqrt_ranks

    def with_steps(self, l1: Floats, l2: Floats) -> Self:
        return type(self)(self.factors, l1, l2, self.groups, self.sqrt_ranks)

    def select_columns(self, columns: Ints) -> Self:
        groups = GroupIndex.from_labels(self.groups.codes[columns])
        return type(self)(self.factors[columns], self.l1, self.l2, groups, self.sqrt_ranks[columns])

    def compute_norms(self, values: Floats, out: Floats | None = None) -> Floats:
        return np.sqrt(self.groups.sum_by_group(values * values), out=out)

    def evaluate(self, coef: Floats) -> float:
        threshold, ridge = self.compute_column_weights(0)
        norms = self.compute_norms(coef)
        return (threshold / (norms + (norms == 0)) + ridge / 2) @ coef**2

    def compute_violations(self, coefs: Floats, negative_gradient: Floats) -> Floats:
        norms, thresholds = self.compute_norms(coefs), self.l1[:, None] * self.l1_factors
        slopes = thresholds / (norms + (norms == 0)) + self.l2[:, None] * self.factors
        excess = self.compute_norms(slopes * coefs - negative_gradient) - thresholds * (norms == 0)
        return excess.max(axis=-1, initial=0)


class PathSegment(NamedTuple):
    """Solutions at consecutive steps: one row of `coefs` each, for `columns` only.

    `intercepts` are those of the centred columns, and None stands for the mean of y.
    """

    columns: Ints
    coefs: Floats
    violations: Floats
    intercepts: Floats | None = None
