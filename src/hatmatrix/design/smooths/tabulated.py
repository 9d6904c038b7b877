"""Bicubic spline interpolation of expensive bivariate functions from their values on a grid."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from hatmatrix.core.bsplines import clamp_knots, evaluate_bspline_matrix
from hatmatrix.core.types import Floats
from hatmatrix.design.smooths.splines import evaluate_spline_band

Functions = Callable[[Floats], Floats]


def build_grid(points: Floats, cell_count: int) -> tuple[Floats, ...]:
    """Return the breakpoints of about `cell_count` square cells over percentiles 1 to 99."""
    low, high = np.quantile(points, [0.01, 0.99], axis=0)
    width, height = np.maximum(high - low, 1e-3 * np.ptp(points, axis=0))
    aspect_ratio = np.clip(width / height, 0.01, 100)
    x_count, y_count = (
        int((cell_count * aspect_ratio) ** 0.5),
        int((cell_count / aspect_ratio) ** 0.5),
    )
    return low[0] + np.linspace(0, width, x_count), low[1] + np.linspace(0, height, y_count)


@dataclass(frozen=True)
class BicubicInterpolant:
    """`coef` has a row for each function. Points outside the grid are evaluated exactly."""

    functions: Functions
    knots: list[Floats]
    coef: Floats

    @classmethod
    def from_grid(cls, functions: Functions, grid: tuple[Floats, ...]) -> BicubicInterpolant:
        knots = [clamp_knots(breaks) for breaks in grid]
        sites = [
            (axis_knots[1:-3] + axis_knots[2:-2] + axis_knots[3:-1]) / 3 for axis_knots in knots
        ]
        x_inverse, y_inverse = map(
            np.linalg.inv, map(evaluate_bspline_matrix, sites, knots, strict=False)
        )
        values = functions(np.stack(np.meshgrid(*sites, indexing="ij"), axis=2).reshape(-1, 2))
        coef = x_inverse @ values.T.reshape(-1, len(x_inverse), len(y_inverse)) @ y_inverse.T
        return cls(functions, knots, coef.reshape(len(coef), -1))

    def __call__(self, x: Floats) -> Floats:
        clipped = [
            v.clip(axis_knots[0], axis_knots[-1])
            for v, axis_knots in zip(x.T, self.knots, strict=True)
        ]
        first, second = map(evaluate_spline_band, clipped, self.knots, (3, 3), strict=False)
        values = (
            first.multiply_rowwise(second)
            .add_product(self.coef, np.zeros((len(self.coef), len(x))))
            .T
        )
        outside_rows = np.flatnonzero((clipped[0] != x[:, 0]) | (clipped[1] != x[:, 1]))
        values[outside_rows] = self.functions(x[outside_rows])
        return values
