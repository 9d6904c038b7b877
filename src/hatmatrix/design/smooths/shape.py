"""Linear constraints that make a cubic spline monotone."""

import numpy as np

from hatmatrix.core.types import Floats
from hatmatrix.design.smooths.model_matrix import ModelMatrix
from hatmatrix.design.smooths.smooth import Smooth
from hatmatrix.design.smooths.splines import CubicSpline, PSpline
from hatmatrix.errors import HatmatrixError

# With more parts per knot interval, the constraints exclude fewer monotone splines.
_MIN_PARTS_PER_INTERVAL, _MIN_TOTAL_PARTS = 4, 256


def build_shape_constraints(matrix: ModelMatrix) -> Floats:
    """Return the rows A for which `A @ coef >= 0` gives each smooth its `shape`."""
    blocks = [np.zeros((0, matrix.size))]
    for term, span in zip(matrix.terms, matrix.spans, strict=True):
        if (spec := matrix.smooths[term.smooth].spec).shape is None:
            continue
        if term.aliased_count:
            raise HatmatrixError(
                f"{spec.text}: another term holds the linear effect of {spec.variables[0]}, so "
                "their sum would not be monotone. Remove that term."
            )
        slopes = _build_slope_bounds(matrix.smooths[term.smooth]) @ term.coordinates.mapping
        blocks.append(np.zeros((len(slopes), matrix.size)))
        blocks[-1][:, span] = slopes if spec.shape == "increasing" else -slopes
    return np.vstack(blocks)


def _build_slope_bounds(smooth: Smooth) -> Floats:
    """Return the map to the quadratic B-spline coefficients of the derivative on refined knots.

    The derivative lies in their convex hull everywhere, including beyond the boundary knots.
    """
    (basis,) = smooth.bases
    assert isinstance(basis, CubicSpline | PSpline)
    knots = basis.knots[3:-3] if isinstance(basis, PSpline) else basis.knots
    interval_count = len(knots) - 1
    part_count = max(_MIN_PARTS_PER_INTERVAL, -(-_MIN_TOTAL_PARTS // interval_count))
    positions = np.linspace(0, interval_count, 2 * part_count * interval_count + 1)
    points = np.interp(positions, np.arange(len(knots)), knots)
    slopes = basis.differentiate(points[:, None], 0).to_dense() * np.ptp(knots)
    interior = 2 * slopes[1::2] - (slopes[:-1:2] + slopes[2::2]) / 2
    return np.vstack([slopes[:1], interior, slopes[-1:]])
