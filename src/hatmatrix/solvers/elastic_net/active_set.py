"""The elastic net from a Gram matrix, by an active-set method.

For each pair (l1, l2) this minimises

    b'Gb / 2 - c'b + sum_j f_j (l1 |b_j| + l2 b_j^2 / 2).

Once the non-zero columns and their signs are known, that is a linear system, so correlation
between columns costs nothing. Its Cholesky factor is updated as columns enter and leave. The factor
may hold a larger ridge than l2 (`shift`); the excess acts as a proximal term, which vanishes
on iterating. That lets one factor serve many penalties, and makes duplicate columns harmless.
"""

import numpy as np

from hatmatrix.core.types import Floats, Ints
from hatmatrix.runtime.jit import kernel
from hatmatrix.solvers.elastic_net.penalty import Penalty

_RELATIVE_JITTER = 1e-11  # added to the diagonal, so that duplicate columns can be factored
_PANEL_WIDTH = 4  # columns appended to the factor together, in one read of it
# Kernels called only from other kernels need no wrappers, which shortens compilation.
_inner_kernel = kernel(
    fastmath={"reassoc", "contract"}, no_cpython_wrapper=True, no_cfunc_wrapper=True, _nrt=False
)
# Loops count with unsigned integers because a possibly negative index stops vectorisation.
_index = np.uintp


def enlarge_square(matrix: Floats, kept: int, width: int) -> Floats:
    """Return a square of at least `width`, with the first `kept` rows and columns of `matrix`."""
    # An odd number of cache lines per row keeps a column from landing in one cache set.
    enlarged_matrix = np.empty(((-(-width // 8) | 1) * 8,) * 2)
    enlarged_matrix[:kept, :kept] = matrix[:kept, :kept]
    return enlarged_matrix


class ActiveSet:
    """Keeps the Cholesky factor between calls, so an active column must keep its index."""

    def __init__(self) -> None:
        self.cholesky_factor, self.shift, self.proximal_steps = np.empty((0, 0)), 0.0, 0
        self.factored: Ints = np.zeros(0, np.intp)

    def solve(
        self,
        gram: Floats,
        cross: Floats,
        penalty: Penalty,
        start: Floats,
        tolerance: float,
    ) -> Floats:
        """Return a row of coefficients for each step. `gram` may be larger than `cross`."""
        width = len(cross)
        coefs = np.zeros((len(penalty), width))
        if width > len(self.cholesky_factor):
            self.cholesky_factor = enlarge_square(
                self.cholesky_factor, len(self.factored), len(gram)
            )
        work = np.zeros((_PANEL_WIDTH + 6, width))
        work[_PANEL_WIDTH], magnitudes = start, np.abs(start)
        if self.shift < penalty.l2[0] or not len(self.factored):
            self.shift, self.factored = penalty.l2[0], self.factored[:0]
        magnitudes[self.factored] = np.inf
        order = np.argsort(
            -magnitudes
        )  # small coefficients go last, where they are cheapest to remove
        order[: len(self.factored)] = self.factored
        problem = gram, cross, penalty.factors, penalty.l1, penalty.l2, tolerance
        factor_state = (
            self.cholesky_factor,
            order,
            len(self.factored),
            self.shift,
            self.proximal_steps,
        )
        size, self.shift, self.proximal_steps = _solve_steps(*problem, *factor_state, work, coefs)
        self.factored = order[:size]
        return coefs


@_inner_kernel
def _update_gradient(
    negative_gradient: Floats, gram: Floats, order: Ints, size: int, coef: Floats, sign: Floats
) -> None:
    """Subtract `gram @ coef` for the inactive columns, reading the fewer rows of `gram`."""
    if 2 * size > len(negative_gradient):
        for j in range(len(negative_gradient)):
            if sign[j] == 0:
                total = 0.0
                for i in range(len(negative_gradient)):
                    total += gram[j, i] * coef[i]
                negative_gradient[j] -= total
        return
    unrolled_size = size - size % 4
    for i in range(0, unrolled_size, 4):
        p, q = _index(order[i]), _index(order[i + 1])
        r, s = _index(order[i + 2]), _index(order[i + 3])
        a, b, c, d = coef[p], coef[q], coef[r], coef[s]
        for j in range(len(negative_gradient)):
            negative_gradient[j] -= (
                a * gram[p, j] + b * gram[q, j] + c * gram[r, j] + d * gram[s, j]
            )
    for i in range(unrolled_size, size):
        p = _index(order[i])
        for j in range(len(negative_gradient)):
            negative_gradient[j] -= coef[p] * gram[p, j]


@_inner_kernel
def _solve_diagonal_block(factor: Floats, i: int, x: Floats) -> tuple[float, float, float, float]:
    """Solve for four unknowns. Unlike divisions, reciprocals need not wait for earlier results."""
    p, q, r, s = _index(i), _index(i + 1), _index(i + 2), _index(i + 3)
    a = x[p] * (1 / factor[p, p])
    b = (x[q] - a * factor[p, q]) * (1 / factor[q, q])
    c = (x[r] - a * factor[p, r] - b * factor[q, r]) * (1 / factor[r, r])
    d = (x[s] - a * factor[p, s] - b * factor[q, s] - c * factor[r, s]) * (1 / factor[s, s])
    x[p], x[q], x[r], x[s] = a, b, c, d
    return a, b, c, d


@_inner_kernel
def _substitute_forward(factor: Floats, size: int, x: Floats, count: int) -> None:
    """Solve R' z = x[k] in place for each k below `count`, in 4 x 4 blocks."""
    unrolled_size = size - size % 4
    for i in range(0, unrolled_size, 4):
        p, q, r, s = factor[i], factor[i + 1], factor[i + 2], factor[i + 3]
        if count == _PANEL_WIDTH:
            t, u, v, w = x[0], x[1], x[2], x[3]
            a, b = _solve_diagonal_block(factor, i, t), _solve_diagonal_block(factor, i, u)
            c, d = _solve_diagonal_block(factor, i, v), _solve_diagonal_block(factor, i, w)
            for j in range(_index(i + 4), _index(size)):
                e, f, g, h = p[j], q[j], r[j], s[j]
                t[j] -= a[0] * e + a[1] * f + a[2] * g + a[3] * h
                u[j] -= b[0] * e + b[1] * f + b[2] * g + b[3] * h
                v[j] -= c[0] * e + c[1] * f + c[2] * g + c[3] * h
                w[j] -= d[0] * e + d[1] * f + d[2] * g + d[3] * h
            continue
        for k in range(count):
            a = _solve_diagonal_block(factor, i, x[k])
            for j in range(_index(i + 4), _index(size)):
                x[k, j] -= a[0] * p[j] + a[1] * q[j] + a[2] * r[j] + a[3] * s[j]
    for i in range(unrolled_size, size):
        for k in range(count):
            for earlier in range(unrolled_size, i):
                x[k, i] -= x[k, earlier] * factor[earlier, i]
            x[k, i] /= factor[i, i]


@_inner_kernel
def _substitute_backward(factor: Floats, size: int, x: Floats) -> None:
    """Solve R z = x in place, four rows at a time."""
    for i in range(size - 4, -1, -4):
        p, q, r, s = _index(i), _index(i + 1), _index(i + 2), _index(i + 3)
        a, b, c, d = x[p], x[q], x[r], x[s]
        for j in range(_index(i + 4), _index(size)):
            a -= factor[p, j] * x[j]
            b -= factor[q, j] * x[j]
            c -= factor[r, j] * x[j]
            d -= factor[s, j] * x[j]
        d = d * (1 / factor[s, s])
        c = (c - factor[r, s] * d) * (1 / factor[r, r])
        b = (b - factor[q, s] * d - factor[q, r] * c) * (1 / factor[q, q])
        a = (a - factor[p, s] * d - factor[p, r] * c - factor[p, q] * b) * (1 / factor[p, p])
        x[p], x[q], x[r], x[s] = a, b, c, d
    for i in range(size % 4 - 1, -1, -1):
        a = x[i]
        for j in range(_index(i + 1), _index(size)):
            a -= factor[i, j] * x[j]
        x[i] = a / factor[i, i]


@_inner_kernel
def _append_columns(
    factor: Floats,
    size: int,
    count: int,
    order: Ints,
    gram: Floats,
    shift: float,
    factors: Floats,
    panel: Floats,
) -> None:
    """Append the `count` columns from `order[size]` onwards to the factor."""
    for k in range(count):
        new = _index(order[size + k])
        for i in range(size + count):
            panel[k, i] = gram[new, _index(order[i])]
    _substitute_forward(factor, size, panel, count)
    for k in range(count):
        for other in range(k + 1):
            index = size + other
            remainder = panel[k, index]
            for i in range(index):
                remainder -= panel[k, i] * panel[other, i]
            if other < k:
                panel[k, index] = remainder / panel[other, index]
            else:
                remainder += shift * factors[order[index]]
                panel[k, index] = np.sqrt(max(remainder, 0.0) + _RELATIVE_JITTER * panel[k, index])
        for i in range(size + k + 1):
            factor[i, size + k] = panel[k, i]


@_inner_kernel
def _delete_column(factor: Floats, size: int, order: Ints, position: int) -> None:
    """Delete a column from the factor, and restore triangular form by Givens rotations."""
    one = _index(1)
    for i in range(size):
        for j in range(_index(max(position, i - 1)), _index(size - 1)):
            factor[i, j] = factor[i, j + one]
    for i in range(position, size - 1):
        order[i] = order[i + 1]
        length = np.sqrt(factor[i, i] ** 2 + factor[i + 1, i] ** 2)
        cos, sin = factor[i, i] / length, factor[i + 1, i] / length
        for j in range(_index(i), _index(size - 1)):
            upper, lower = factor[i, j], factor[i + 1, j]
            factor[i, j], factor[i + 1, j] = cos * upper + sin * lower, cos * lower - sin * upper


@_inner_kernel
def _add_violators(
    order: Ints,
    size: int,
    negative_gradient: Floats,
    sign: Floats,
    factors: Floats,
    l1: float,
    tolerance: float,
) -> int:
    """Append the largest KKT violators to the active set, and return its new size."""
    total = size
    for _ in range(4 + size // 8):
        best, max_excess = -1, tolerance
        for j in range(len(negative_gradient)):
            excess = abs(negative_gradient[j]) - l1 * factors[j]
            if excess > max_excess and sign[j] == 0:
                best, max_excess = j, excess
        if best < 0:
            break
        order[total], sign[best] = best, 1.0 if negative_gradient[best] > 0 else -1.0
        total += 1
    return total


@_inner_kernel
def _step_to_boundary(
    factor: Floats,
    size: int,
    order: Ints,
    coef: Floats,
    sign: Floats,
    factors: Floats,
    target: Floats,
) -> int:
    """Step towards `target` until a coefficient reaches zero. Return the new active size."""
    step = 1.0
    for i in range(size):
        j = order[i]
        if target[i] * sign[j] < 0 and factors[j] > 0:
            step = min(step, coef[j] / (coef[j] - target[i]))
    for i in range(size - 1, -1, -1):
        j = order[i]
        crossing = target[i] * sign[j] < 0 and factors[j] > 0
        if crossing and coef[j] / (coef[j] - target[i]) <= step * (1 + 1e-12):
            coef[j] = sign[j] = 0.0
            _delete_column(factor, size, order, i)
            size -= 1
        else:
            coef[j] += step * (target[i] - coef[j])
    return size


@kernel(no_cfunc_wrapper=True, _nrt=False)
def _solve_steps(
    gram: Floats,
    cross: Floats,
    factors: Floats,
    l1s: Floats,
    l2s: Floats,
    tolerance: float,
    factor: Floats,
    order: Ints,
    factored: int,
    shift: float,
    proximal_steps: int,
    work: Floats,
    coefs: Floats,
) -> tuple[int, float, int]:
    """Fill `coefs`, and return the new `factored`, `shift` and `proximal_steps`."""
    target, coef, sign, predicted = (
        work[0],
        work[_PANEL_WIDTH],
        work[_PANEL_WIDTH + 1],
        work[_PANEL_WIDTH + 2],
    )
    negative_gradient, previous_gradient, predicted_gradient = (
        work[_PANEL_WIDTH + 3],
        work[_PANEL_WIDTH + 4],
        work[_PANEL_WIDTH + 5],
    )  # c - Gb
    width, first, size = len(cross), 0, factored
    one = int(np.intp(1))  # a literal would have numba compile a callee once more, just for it
    for i in range(width):
        if coef[order[i]] != 0:
            sign[order[i]], size = 1.0 if coef[order[i]] > 0 else -1.0, max(size, i + 1)
    for step in range(len(l1s)):
        l1, l2 = l1s[step], l2s[step]
        if step and (l1 > l1s[step - 1] or l2 > l2s[step - 1]):
            first, size, factored, proximal_steps, shift = step, 0, 0, 0, l2
            for j in range(width):
                coef[j] = sign[j] = negative_gradient[j] = 0.0
        # Warm start: extrapolate linearly from the two previous values of `l1`.
        ratio = 0.0
        if step > first + 1 and l1s[step - 2] > l1s[step - 1]:
            ratio = min((l1s[step - 1] - l1) / (l1s[step - 2] - l1s[step - 1]), 2.0)
        for j in range(width):
            predicted[j] = coef[j] + ratio * (coef[j] - coefs[max(step - 2, 0), j])
            predicted_gradient[j] = negative_gradient[j] + ratio * (
                negative_gradient[j] - previous_gradient[j]
            )
            previous_gradient[j] = negative_gradient[j]
        for i in range(factored - 1, -1, -1):
            j = order[i]
            if sign[j] == 0 or predicted[j] * sign[j] < 0 < factors[j]:
                coef[j] = sign[j] = 0.0
                _delete_column(factor, factored, order, i)
                if size > factored:
                    order[factored - 1] = order[size - 1]
                size, factored = size - 1, factored - 1
        size = _add_violators(order, size, predicted_gradient, sign, factors, l1, tolerance)
        current_tolerance, max_iterations = tolerance, 100 + 10 * width
        for attempt in range(1, 10 * max_iterations):
            if attempt % max_iterations == 0:  # rounding errors exceed the tolerance
                current_tolerance *= 10
            # Refactor once the proximal iterations have cost as much as a factorisation.
            if shift > l2 and proximal_steps > 2 + size // 6:
                shift, factored, proximal_steps = l2, 0, 0
            for i in range(factored, size, _PANEL_WIDTH):
                _append_columns(
                    factor, i, min(size - i, _PANEL_WIDTH), order, gram, shift, factors, work
                )
            for i in range(size):
                j = order[i]
                excess = (shift - l2) * factors[j] + _RELATIVE_JITTER * gram[j, j]
                target[i] = cross[j] - l1 * factors[j] * sign[j] + excess * predicted[j]
            _substitute_forward(factor, size, work, one)
            _substitute_backward(factor, size, target)
            factored = _step_to_boundary(factor, size, order, coef, sign, factors, target)
            if factored < size:
                size = factored
                continue
            proximal_residual = 0.0
            for i in range(size):
                j = order[i]
                excess = (shift - l2) * factors[j] + _RELATIVE_JITTER * gram[j, j]
                proximal_residual = max(proximal_residual, excess * abs(coef[j] - predicted[j]))
                predicted[j] = coef[j]
            if proximal_residual > current_tolerance:
                proximal_steps += 1
                continue
            for j in range(width):
                negative_gradient[j], predicted[j] = cross[j], coef[j]
            _update_gradient(negative_gradient, gram, order, size, coef, sign)
            for j in order[:size]:
                negative_gradient[j] = factors[j] * (l1 * sign[j] + l2 * coef[j])
            size = _add_violators(
                order, size, negative_gradient, sign, factors, l1, current_tolerance
            )
            if size == factored:
                break
        for j in range(width):
            coefs[step, j] = coef[j]
    return factored, shift, proximal_steps
