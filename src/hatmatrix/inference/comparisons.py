"""The weights of each kind of comparison among a family of means."""

import math
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from hatmatrix.core.types import Floats, Ints
from hatmatrix.errors import HatmatrixError, check_choice, format_list
from hatmatrix.inference.multiple_comparisons import ADJUSTMENTS

type Comparison = str | Mapping[str, Any]

_DEFAULT_ADJUSTMENTS = {
    "pairwise": "tukey",
    "control": "dunnett",
    "consecutive": "dunnett",
    "polynomial": "none",
}
_DEGREE_NAMES = ("linear", "quadratic", "cubic", "quartic", "degree 5", "degree 6")


class Contrasts(NamedTuple):
    """Contrast i has `weights[i]` on the means `indices[i]`. Differences have no `names`."""

    indices: Ints
    weights: Floats
    names: Sequence[str] | None = None

    def format_labels(self, labels: Sequence[str], operator: str) -> list[str]:
        if self.names is not None:
            return list(self.names)
        return [f"{labels[i]} {operator} {labels[j]}" for i, j in self.indices.tolist()]


def resolve_adjustment(comparison: Comparison, adjust: str | None) -> str:
    default = "none"
    if not isinstance(comparison, Mapping):
        default = _DEFAULT_ADJUSTMENTS[check_choice("comparison", comparison, _DEFAULT_ADJUSTMENTS)]
    if adjust == "tukey" != default:
        raise HatmatrixError('adjust="tukey" needs comparison="pairwise". Use adjust="dunnett".')
    return default if adjust is None else check_choice("adjust", adjust, ADJUSTMENTS)


def build_contrasts(
    comparison: Comparison, labels: Sequence[str], control: str | None
) -> Contrasts:
    """`labels` name the means of one family."""
    count = len(labels)
    indices = np.arange(count)
    if isinstance(comparison, Mapping) or comparison == "polynomial":
        rows = (
            _parse_weights(comparison, labels)
            if isinstance(comparison, Mapping)
            else _compute_polynomial_weights(count)
        )
        weights = np.array(list(rows.values()), dtype=np.float64).reshape(len(rows), count)
        return Contrasts(np.broadcast_to(indices, weights.shape), weights, list(rows))
    if comparison == "pairwise":
        first, second = np.triu_indices(count, 1)
    elif comparison == "consecutive":
        first, second = indices[1:], indices[:-1]
    else:
        index = 0 if control is None else labels.index(check_choice("control", control, labels))
        first, second = np.delete(indices, index), np.full(count - 1, index)
    return Contrasts(np.column_stack([first, second]), np.tile([1.0, -1.0], (len(first), 1)))


def _compute_polynomial_weights(count: int) -> dict[str, list[int]]:
    """The orthogonal polynomials on equally spaced levels, scaled to the smallest integers."""
    x = np.array([Fraction(2 * index - count + 1, 2) for index in range(count)])
    previous, current, rows = 0 * x, 0 * x + 1, {}
    for degree, name in zip(range(count - 1), _DEGREE_NAMES, strict=False):
        factor = Fraction(degree**2 * (count**2 - degree**2), 4 * (4 * degree**2 - 1))
        previous, current = current, x * current - factor * previous
        integers = list(map(int, current * math.lcm(*(value.denominator for value in current))))
        divisor = math.gcd(*integers)
        rows[name] = [value // divisor for value in integers]
    return rows


def _parse_weights(comparison: Mapping[str, Any], labels: Sequence[str]) -> dict[str, Floats]:
    """Each value is a weight for every level, or a mapping from levels to weights. A mapping from
    levels to weights is also accepted as the only contrast."""
    if not any(map(np.iterable, comparison.values())):
        comparison = {"contrast": comparison}
    rows = {}
    for name, given in comparison.items():
        values = given
        if isinstance(given, Mapping):
            by_label = {check_choice("comparison", str(k), labels): v for k, v in given.items()}
            values = [by_label.get(label, 0.0) for label in labels]
        weights = np.asarray(values)
        is_numeric = weights.shape == (len(labels),) and weights.dtype.kind in "iuf"
        if not (is_numeric and np.isfinite(weights).all() and weights.any()):
            raise HatmatrixError(
                f"comparison {name!r} needs {len(labels)} finite weights, not all 0, for "
                f"{format_list(labels)}, but it has {given!r}."
            )
        rows[str(name)] = weights
    return rows
