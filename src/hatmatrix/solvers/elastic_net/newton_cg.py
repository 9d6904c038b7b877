"""The elastic net by Newton steps that need only products with the columns, and no factor."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from hatmatrix.core.types import Floats, Ints
from hatmatrix.runtime.threads import raise_if_cancelled
from hatmatrix.solvers.elastic_net.columns import RowData, StandardizedColumns
from hatmatrix.solvers.elastic_net.inexact_path import iterate_inexact_path
from hatmatrix.solvers.elastic_net.penalty import PathSegment, Penalty


def solve_by_newton_cg(data: RowData, penalty: Penalty, start: Floats) -> Iterator[PathSegment]:
    """Yield solutions at decreasing penalties, for any number of non-zeros."""
    return iterate_inexact_path(
        data, penalty, start, partial(_take_newton_steps, data), stop_on_failure=False
    )


def _take_newton_steps(
    data: RowData, columns: Ints, coef: Floats, threshold: Floats, ridge: Floats, tolerance: float
) -> tuple[Floats, Floats]:
    """Damped steps that keep the present signs; a coefficient that would change sign stops at 0."""
    submatrix, damping = data.matrix.take(columns), 1.0
    residual = data.response - submatrix.dot(coef)
    for _ in range(200):
        raise_if_cancelled()
        negative_gradient = submatrix.transposed_dot(residual) - ridge * coef
        sign = np.sign(
            np.where(coef != 0, coef, negative_gradient * (np.abs(negative_gradient) > threshold))
        )
        descent_direction = (negative_gradient - threshold * sign) * np.abs(sign)
        if np.abs(descent_direction).max(initial=0) <= 0.9 * tolerance:
            break
        gradient_norm = np.linalg.norm(descent_direction)
        regularization = damping * gradient_norm / (np.linalg.norm(coef) + gradient_norm)
        step = _run_conjugate_gradients(
            submatrix, ridge + regularization, descent_direction, sign != 0
        )
        for halvings in range(40):
            trial = coef + step / 2**halvings
            change = np.where((trial * sign < 0) & (threshold > 0), 0, trial) - coef
            shift = submatrix.dot(change)
            if shift @ shift + ridge @ change**2 < 1.99 * descent_direction @ change:
                break
        else:  # rounding errors exceed the decrease
            break
        damping *= 4 if halvings else 0.5
        coef, residual = coef + change, residual - shift
    return coef, data.matrix.transposed_dot(residual)


def _run_conjugate_gradients(
    submatrix: StandardizedColumns, ridge: Floats, target: Floats, is_free: Floats
) -> Floats:
    """Return an inexact solution of (Z'Z + ridge) x = target among the free columns."""
    solution, residual, direction = np.zeros(len(target)), target.copy(), target.copy()
    squared_norm = initial_squared_norm = residual @ residual
    for _ in range(200):
        raise_if_cancelled()
        product = (submatrix.transposed_dot(submatrix.dot(direction)) + ridge * direction) * is_free
        step_length = squared_norm / (direction @ product)
        solution += step_length * direction
        residual -= step_length * product
        squared_norm, previous_squared_norm = residual @ residual, squared_norm
        if squared_norm < 0.04 * initial_squared_norm:
            break
        direction = residual + squared_norm / previous_squared_norm * direction
    return solution
