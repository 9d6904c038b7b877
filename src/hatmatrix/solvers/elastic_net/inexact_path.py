"""The path-following loop of the methods that only converge to each solution."""

from collections.abc import Callable, Iterator

import numpy as np

from hatmatrix.core.types import Floats, Ints
from hatmatrix.solvers.elastic_net.columns import RowData
from hatmatrix.solvers.elastic_net.penalty import KKT_TOLERANCE, PathSegment, Penalty

#: Maps (columns, coefficients, thresholds, ridge weights, tolerance) to improved coefficients and
#: the negative gradient Z'r of all columns. The coefficients of the other columns stay at zero.
type Improve = Callable[[Ints, Floats, Floats, Floats, float], tuple[Floats, Floats]]

_MAX_KKT_CHECKS = 12
_MIN_LARGE_SUPPORT = 100
# A column is a candidate if its predicted gradient reaches this proportion of its threshold.
_SCREENING_RATIO = 0.97


def iterate_inexact_path(
    data: RowData, penalty: Penalty, start: Floats, improve: Improve, stop_on_failure: bool
) -> Iterator[PathSegment]:
    """Yield solutions at decreasing penalties, or with `stop_on_failure` until one fails."""
    coef, previous_coef, support, l1 = start.copy(), start, np.flatnonzero(start), penalty.l1
    gradient = previous_gradient = data.compute_negative_gradient(start)
    for step in range(len(penalty)):
        threshold, ridge = penalty.compute_column_weights(step)
        # Convergence is linear, so a large model stops two digits earlier.
        relaxed = min(100 * data.tolerance, KKT_TOLERANCE / 2 * data.lambda_max, l1[step] / 100)
        tolerance = max(data.tolerance, relaxed * (len(support) >= _MIN_LARGE_SUPPORT))
        # Warm start: extrapolate linearly from the two previous values of `l1`.
        decrement = l1[step - 2] - l1[step - 1] if step > 1 else 0
        ratio = min((l1[step - 1] - l1[step]) / decrement, 2) if decrement else 0
        predicted = coef[support] + ratio * (coef[support] - previous_coef[support])
        previous_gradient, gradient = gradient, gradient + ratio * (gradient - previous_gradient)
        previous_coef = coef.copy()
        coef[support] = predicted * (predicted * coef[support] > 0)
        for _ in range(_MAX_KKT_CHECKS):
            active = np.flatnonzero((np.abs(gradient) > _SCREENING_RATIO * threshold) | (coef != 0))
            weights = threshold[active], ridge[active]
            coef[active], gradient = improve(active, coef[active], *weights, tolerance)
            active = np.flatnonzero((np.abs(gradient) > threshold) | (coef != 0))
            current = penalty[step : step + 1].select_columns(active)
            violations = current.compute_violations(coef[None, active], gradient[None, active])
            if violations[0] <= tolerance:
                break
        if stop_on_failure and not violations[0] <= tolerance:
            return
        support = active[coef[active] != 0]
        yield PathSegment(support, coef[None, support], violations)
