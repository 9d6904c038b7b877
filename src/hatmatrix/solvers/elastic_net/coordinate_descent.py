"""The elastic net by coordinate descent, for sparse data.

A sweep then costs far less than a step with a Cholesky factor. After every few sweeps, Anderson's
extrapolation estimates their limit.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from hatmatrix.core.types import Floats, Ints
from hatmatrix.runtime.jit import kernel
from hatmatrix.runtime.threads import raise_if_cancelled
from hatmatrix.solvers.elastic_net.columns import RowData
from hatmatrix.solvers.elastic_net.inexact_path import iterate_inexact_path
from hatmatrix.solvers.elastic_net.penalty import PathSegment, Penalty

_SWEEPS_PER_EXTRAPOLATION, _EXTRAPOLATIONS_PER_CHECK = 8, 5


def solve_by_coordinate_descent(
    data: RowData, penalty: Penalty, start: Floats
) -> Iterator[PathSegment]:
    """Yield solutions at decreasing penalties, until the sweeps fail to converge."""
    return iterate_inexact_path(
        data, penalty, start, _CoordinateDescent(data).improve, stop_on_failure=True
    )


class _CoordinateDescent:
    """With Z = V - sqrt_weights centre', sweeps update the residual y - Vb, which needs only V."""

    def __init__(self, data: RowData) -> None:
        standardized = data.matrix.take(np.arange(len(data.null_gradient)))
        matrix, self.centre, self.response = (
            standardized.matrix,
            standardized.centre / standardized.scale,
            data.response,
        )
        matrix.data *= standardized.sqrt_weights[matrix.indices]
        matrix.data /= np.repeat(standardized.scale, np.diff(matrix.indptr))
        self.squares, self.transposed = matrix.power(2).sum(axis=0) - self.centre**2, matrix.T
        # Unsigned indices spare the loops a test for negative ones.
        rows = matrix.indices.view(f"u{matrix.indices.itemsize}")
        self.entries = matrix.indptr.astype(np.uintp), rows, matrix.data

    def improve(
        self, columns: Ints, coef: Floats, threshold: Floats, ridge: Floats, tolerance: float
    ) -> tuple[Floats, Floats]:
        """Alternate sweeps and extrapolations, until `columns` converge or a KKT check is due."""
        centre, iterates = (
            self.centre[columns],
            np.empty((_SWEEPS_PER_EXTRAPOLATION + 1, len(columns))),
        )
        arguments = (
            *self.entries,
            columns,
            centre,
            self.squares[columns],
            threshold,
            ridge,
            tolerance,
        )

        def update_residual(residual: Floats, change: Floats) -> Floats:
            _subtract_columns(*self.entries, columns, change, residual := residual.copy())
            return residual

        def compute_objective(coef: Floats, residual: Floats) -> Floats:
            return (
                residual @ residual - (centre @ coef) ** 2 + ridge @ coef**2
            ) / 2 + threshold @ np.abs(coef)

        residual = update_residual(self.response, coef)
        for _ in range(_EXTRAPOLATIONS_PER_CHECK):
            raise_if_cancelled()
            iterates[0] = coef
            count, has_converged = _run_sweeps(*arguments, iterates, residual)
            coef = iterates[count]
            if has_converged:
                break
            steps = np.diff(iterates, axis=0)
            products = steps @ steps.T
            products += 1e-12 * products.trace() * np.eye(count)
            mixing_weights = np.linalg.solve(products, np.ones(count))
            extrapolated = mixing_weights / mixing_weights.sum() @ iterates[1:]
            extrapolated *= (extrapolated * coef > 0) | (threshold == 0)
            if compute_objective(
                extrapolated, new_residual := update_residual(residual, extrapolated - coef)
            ) <= compute_objective(coef, residual):
                coef, residual = extrapolated, new_residual
        return coef, self.transposed @ residual + self.centre * (centre @ coef)


@kernel(no_cfunc_wrapper=True, _nrt=False)
def _subtract_columns(
    starts: Any, rows: Any, values: Floats, columns: Ints, changes: Floats, residual: Floats
) -> None:
    for k in range(len(columns)):
        step = changes[k]
        for entry in range(starts[columns[k]], starts[columns[k] + 1]):
            residual[rows[entry]] -= step * values[entry]


@kernel(fastmath={"reassoc", "contract"}, no_cfunc_wrapper=True, _nrt=False)
def _run_sweeps(
    starts: Any,
    rows: Any,
    values: Floats,
    columns: Ints,
    centre: Floats,
    squares: Floats,
    threshold: Floats,
    ridge: Floats,
    tolerance: float,
    iterates: Floats,
    residual: Floats,
) -> tuple[int, bool]:
    """Fill each row of `iterates` by one sweep. Return the count, and whether they converged."""
    mean_shift = 0.0
    for k in range(len(columns)):
        mean_shift += centre[k] * iterates[0, k]
    for sweep in range(1, len(iterates)):
        max_change = 0.0
        for k in range(len(columns)):
            begin, end, old = starts[columns[k]], starts[columns[k] + 1], iterates[sweep - 1, k]
            negative_gradient = centre[k] * mean_shift + squares[k] * old
            for entry in range(begin, end):
                negative_gradient += values[entry] * residual[rows[entry]]
            new = (negative_gradient - min(max(negative_gradient, -threshold[k]), threshold[k])) * (
                1 / (squares[k] + ridge[k])
            )
            iterates[sweep, k], step = new, new - old
            if step != 0:
                for entry in range(begin, end):
                    residual[rows[entry]] -= step * values[entry]
                mean_shift += step * centre[k]
                max_change = max(max_change, abs(step) * squares[k])
        if max_change <= tolerance:
            break
    return sweep, max_change <= tolerance
