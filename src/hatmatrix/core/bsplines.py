"""B-splines by the Cox-de Boor recurrence, stored as each row's non-zeros."""

import numpy as np

from hatmatrix.core.types import Floats, Ints


def clamp_knots(breaks: Floats, degree: int = 3) -> Floats:
    """The full knot sequence: the sorted breaks, with each end repeated `degree` more times."""
    return breaks.take(np.arange(-degree, len(breaks) + degree), mode="clip")


def evaluate_bspline_rows(
    x: Floats, knots: Floats, degree: int = 3, derivative: int = 0
) -> tuple[Ints, Floats]:
    """Each row's first non-zero column, and its `degree + 1` values from there on.

    `knots` is the full sequence, for `len(knots) - degree - 1` functions. Beyond `knots[degree]`
    and `knots[-degree - 1]` the end pieces continue as polynomials.

    >>> evaluate_bspline_rows(np.array([1.5]), clamp_knots(np.array([0.0, 1, 2]), 1), degree=1)
    (array([1]), array([[0.5, 0.5]]))
    """
    # Repeated knots make empty intervals, to which no point may be assigned.
    lowest = knots.searchsorted(knots[degree], "right") - 1
    inner = knots[lowest + 1 : knots.searchsorted(knots[-degree - 1])]
    interval = lowest + inner.searchsorted(x, "right")
    local_knots = knots.take(interval + np.arange(1 - degree, degree + 1)[:, None])
    distances, values = local_knots - x, np.zeros((degree + 1, len(x)))
    values[0] = derivative <= degree
    for order in range(1, degree + 1):
        left, right = slice(degree - order, degree), slice(degree, degree + order)
        scaled_values = values[:order] / (local_knots[right] - local_knots[left])
        differentiate = order > degree - derivative
        np.multiply(
            scaled_values, -order if differentiate else distances[right], out=values[:order]
        )
        scaled_values *= -order if differentiate else distances[left]
        values[1 : order + 1] -= scaled_values
    return interval - degree, values.T


def evaluate_bspline_matrix(
    x: Floats, knots: Floats, degree: int = 3, derivative: int = 0
) -> Floats:
    """The same basis with a column for every function."""
    return expand_banded_rows(
        *evaluate_bspline_rows(x, knots, degree, derivative), len(knots) - degree - 1
    )


def expand_banded_rows(first: Ints, values: Floats, columns: int) -> Floats:
    """The full matrix, column-major, of rows that hold `values` from column `first` on."""
    rows = len(first)
    flat, flat_indices = np.zeros(rows * columns), first * rows + np.arange(rows)
    for step, column in enumerate(values.T):
        flat[step * rows :][flat_indices] = column
    return flat.reshape(columns, rows).T


def evaluate_natural_spline_rows(
    x: Floats, knots: Floats, derivative: int = 0
) -> tuple[Ints, Floats]:
    """Cubic `evaluate_bspline_rows` that continue as straight lines beyond the boundary knots."""
    clipped = np.minimum(np.maximum(x, knots[3]), knots[-4])
    first, values = evaluate_bspline_rows(clipped, knots, 3, derivative)
    outside = (clipped != x).nonzero()[0]
    if derivative == 0 and len(outside):
        slopes = evaluate_bspline_rows(clipped[outside], knots, 3, 1)[1]
        values[outside] += (x - clipped)[outside, None] * slopes
    elif derivative > 1:
        values[outside] = 0.0
    return first, values
