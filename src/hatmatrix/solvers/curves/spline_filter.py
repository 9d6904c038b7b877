"""The cubic smoothing spline as two information filters, one from each end.

The spline is the posterior mean of an integrated Wiener process with a flat prior on its line
(Wahba 1978). A filter's state is one side's information about (g, g'): the precision
[[a, -b], [-b, c]], its determinant d, the precision times the mean (v0, v1), and d times the mean
(u0, u1). Carrying d makes every update of the precision a sum of positive terms, and no gap is ever
divided by, so ties, near ties and far outliers cost no digits. `q` is 1 / lambda.

Each filter step depends on the last, so a search runs `LANES` lambdas in parallel in vector
registers. A row then holds each part of the state for all the lanes, one part after another.
"""

from typing import Any

import numpy as np

from hatmatrix.core.types import Floats, Ints
from hatmatrix.runtime.jit import kernel
from hatmatrix.solvers.curves.ordered import LEVERAGE_TOLERANCE, Points

type State = Any

LANES = 16
_BLOCK_SIZE = 256  # points whose states stay in the cache
_RESCALE_THRESHOLD = 1e100
_INLINED = {"forceinline": True, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}


@kernel(**_INLINED)
def _propagate_state(state: State, gap: float, q: float) -> tuple[State, float]:
    """The state a gap further on, and the factor by which its determinant fell."""
    a, b, c, d, v0, v1, u0, u1 = state
    q1 = q * gap
    q2, q3 = q1 * (gap / 2), q1 * (gap * gap / 3)
    determinant_ratio = 1 + a * q3 + 2 * b * q2 + c * q1 + d * (q1 * q3 / 4)
    scale, u0 = 1 / determinant_ratio, u0 + gap * u1
    return (
        (a + d * q1) * scale,
        (b + gap * a + d * q2) * scale,
        (c + gap * (2 * b + gap * a) + d * q3) * scale,
        d * scale,
        (v0 + q1 * u0 - q2 * u1) * scale,
        (v1 - gap * v0 - q2 * u0 + q3 * u1) * scale,
        u0 * scale,
        u1 * scale,
    ), determinant_ratio


@kernel(**_INLINED)
def _update_state(state: State, w: float, y: float) -> State:
    a, b, c, d, v0, v1, u0, u1 = state
    return a + w, b, c, d + w * c, v0 + w * y, v1, u0 + c * w * y, u1 + w * (b * y + v1)


@kernel(**_INLINED)
def _combine_states(left: State, right: State) -> tuple[float, float, float, float]:
    """The joint determinant, and its products with g, g' and the variance of g."""
    a, b, c, d, v0, v1, u0, u1 = left
    ra, rb, rc, rd, rv0, rv1, ru0, ru1 = right
    return (
        d + rd + a * rc + ra * c + 2 * b * rb,
        u0 + ru0 + c * rv0 - b * rv1 + rc * v0 - rb * v1,
        u1 - ru1 + b * rv0 - a * rv1 - rb * v0 + ra * v1,
        c + rc,
    )


@kernel(**_INLINED)
def _load_state(row: Floats, k: int, lanes: int) -> State:
    return (
        row[k], row[k + lanes], row[k + 2 * lanes], row[k + 3 * lanes],
        row[k + 4 * lanes], row[k + 5 * lanes], row[k + 6 * lanes], row[k + 7 * lanes],
    )  # fmt: skip


@kernel(**_INLINED)
def _store_state(row: Floats, k: int, lanes: int, state: State) -> None:
    (
        row[k], row[k + lanes], row[k + 2 * lanes], row[k + 3 * lanes],
        row[k + 4 * lanes], row[k + 5 * lanes], row[k + 6 * lanes], row[k + 7 * lanes],
    ) = state  # fmt: skip


@kernel()
def run_filter(x: Floats, y: Floats, w: Floats, q: float, backward: bool, states: Floats) -> Floats:
    """From a row of zeros, make row k the state just after k points, counted from that end."""
    n = len(x)
    state, previous = _load_state(states[0], 0, 1), x[n - 1 if backward else 0]
    for k in range(n):
        i = n - 1 - k if backward else k
        state = _update_state(_propagate_state(state, abs(x[i] - previous), q)[0], w[i], y[i])
        previous = x[i]
        _store_state(states[k + 1], 0, 1, state)
    return states


def compute_sums(points: Points, smoothings: Floats, remote: float, steps: float) -> Floats:
    """For up to `LANES` lambdas, five rows: points minus trace, RSS, leave-one-out RSS, penalised
    RSS, and the log determinant.

    A row with no other within `remote` is predicted by its neighbour, once its leverage nears 1.
    """
    x, y, w, qs = points.x, points.y, points.weights, 1 / smoothings
    starts = np.zeros((-(-len(x) // _BLOCK_SIZE) + 1, 8 * LANES))
    right, left = np.empty((min(_BLOCK_SIZE, len(x)) + 1, 8 * LANES)), np.zeros(14 * LANES)
    totals = left[8 * LANES :].reshape(6, LANES)[:, : len(qs)]
    totals[5] = 1.0
    _accumulate_sums(x, y, w, points.within, points.row_weight, qs, remote, starts, right, left)
    totals[4] += np.log(totals[5]) + np.log(left[3 * LANES :][: len(qs)])
    return totals[:5]


@kernel(**_INLINED)
def _add_point(
    left: Floats, right: Floats, qs: Floats, point: tuple[float, ...], gap: float, is_remote: bool
) -> None:
    """Add a point to the totals, which follow the state in `left`, and update the state."""
    y, w, within, row_weight, neighbour_error = point
    for k in range(len(qs)):
        state, determinant_ratio = _propagate_state(_load_state(left, k, LANES), gap, qs[k])
        det, value, _, variance = _combine_states(state, _load_state(right, k, LANES))
        scale = 1 / (det + w * variance)
        squares = within + w * ((y * det - value) * scale) ** 2
        one_minus_leverage = (det + (w - row_weight) * variance) * scale  # 1 - a row's leverage
        a, _, c, d, v0, _, u0, _ = state
        # The one-step prediction from the left. If d is 0, those points are tied with this one.
        precision, mean, variance_scale = (d, u0, c) if d > 0 else (a * (c == 0), v0, 1.0)
        innovation_ss = (
            w * (y - mean / precision) ** 2 * precision / (precision + w * variance_scale)
            if precision > 0
            else 0.0
        )
        product = left[k + 13 * LANES] * determinant_ratio
        left[k + 8 * LANES] += det * scale
        left[k + 9 * LANES] += squares
        left[k + 10 * LANES] += (
            squares / one_minus_leverage**2
            if one_minus_leverage > LEVERAGE_TOLERANCE * is_remote
            else neighbour_error
        )
        left[k + 11 * LANES] += within + innovation_ss
        left[k + 12 * LANES] += np.log(_RESCALE_THRESHOLD) * (product > _RESCALE_THRESHOLD)
        left[k + 13 * LANES] = product * (
            1 / _RESCALE_THRESHOLD if product > _RESCALE_THRESHOLD else 1.0
        )
        _store_state(left, k, LANES, _update_state(state, w, y))


@kernel(fastmath={"contract"})
def _accumulate_sums(
    x: Floats,
    y: Floats,
    w: Floats,
    within: Floats,
    row_weight: Floats,
    qs: Floats,
    remote: float,
    starts: Floats,
    right: Floats,
    left: Floats,
) -> None:
    """The filter from the right runs twice: to find each block's start, and as it is needed."""
    n, blocks = len(x), len(starts) - 1
    for visit in range(1 - blocks, blocks):
        block = abs(visit)
        begin, end = block * _BLOCK_SIZE, min(block * _BLOCK_SIZE + _BLOCK_SIZE, n)
        for j in range(8 * LANES):
            right[end - begin, j] = starts[block + 1, j]
        for i in range(end - 1, begin - 1, -1):
            old, new = right[i - begin + 1], right[i - begin]
            weight, value, gap = w[i], y[i], x[i] - x[max(i - 1, 0)]
            for k in range(len(qs)):
                state = _update_state(_load_state(old, k, LANES), weight, value)
                _store_state(new, k, LANES, _propagate_state(state, gap, qs[k])[0])
        for j in range(8 * LANES):
            starts[block, j] = right[0, j]
        for i in range(begin, end if visit >= 0 else begin):
            gap = x[i] - x[max(i - 1, 0)]
            neighbour = i - 1 if i == n - 1 or (i > 0 and gap <= x[i + 1] - x[i]) else i + 1
            point = y[i], w[i], within[i], row_weight[i], w[i] * (y[i] - y[neighbour]) ** 2
            _add_point(
                left, right[i - begin + 1], qs, point, gap, abs(x[neighbour] - x[i]) > remote
            )


@kernel()
def evaluate_posterior(
    x: Floats,
    q: float,
    left: Floats,
    right: Floats,
    points: Floats,
    knot_counts: Ints,
    derivative: int,
) -> Floats:
    """A derivative of g, and the variance of g, at points that follow `knot_counts` knots."""
    n = len(x)
    out = np.empty((2, len(points)))
    for j in range(len(points)):
        k = knot_counts[j]
        state = _propagate_state(_load_state(left[k], 0, 1), abs(points[j] - x[max(k - 1, 0)]), q)[
            0
        ]
        after = _propagate_state(
            _load_state(right[n - k], 0, 1), abs(x[min(k, n - 1)] - points[j]), q
        )[0]
        det, value, slope, variance = _combine_states(state, after)
        value, slope = value / det, slope / det
        a, b, c, _, v0, v1, _, _ = state
        # Higher derivatives are the gradient of the left quadratic form at (g, g').
        second, third = q * (c * slope - b * value - v1), q * (v0 - a * value + b * slope)
        inside = 0 < k < n
        out[0, j] = (value, slope, second * inside, third * inside)[derivative]
        out[1, j] = variance / det
    return out
