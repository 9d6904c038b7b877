"""Weighted polynomial fits at many points, each in time logarithmic in its window.

Sorted rows are grouped into nested blocks. Each block is replaced by weights on Chebyshev nodes
that give the same sum as its rows for any polynomial of degree 11, and so, to about 1e-12, for a
kernel that is wide beside the block. A window uses the largest such blocks, and rows at its edges.

Rows are (x, y, w, v): v is w squared times the variance of y, which is w unless a robust fit has
lowered the weights. The kernel is (1 - |t|^exponent)^power, or Gaussian where the exponent is 0.
"""

from typing import NamedTuple

import numpy as np

from hatmatrix.core.types import Floats, Ints
from hatmatrix.runtime.jit import kernel

GAUSSIAN, BETA, TRICUBE = 0, 2, 3
_NODE_COUNT = 12
_SIMD_WIDTH = 16  # buffers are padded to a multiple of this, so that loops have no scalar tail
# The minimum relative squared norm of a power after projecting out lower powers: to solve from the
# sums, and to count toward the rank.
_CONDITION_TOLERANCE, _RANK_TOLERANCE = 1e-4, 1e-20
_FASTMATH = {"reassoc", "contract"}
_UNIT_NODES = -np.cos(np.pi * np.arange(_NODE_COUNT) / (_NODE_COUNT - 1))
_SUMS_TO_WEIGHTS = np.linalg.inv(np.cos(np.outer(np.arccos(_UNIT_NODES), np.arange(_NODE_COUNT))))


class Blocks(NamedTuple):
    """The concatenated nodes of all levels: position, w, w y and v."""

    x: Floats
    w: Floats
    wy: Floats
    v: Floats
    level_starts: Ints
    leaf_bits: int


def build_blocks(x: Floats, y: Floats, w: Floats) -> Blocks:
    leaf_bits = 8 if len(x) < 256 else 5 if len(x) < 50_000 else 7 if len(x) < 500_000 else 8
    size, levels = 1 << leaf_bits, [np.empty((3, 0))]
    while len(x) >= size:
        sums = _sum_chebyshev(x, y, w, size, len(levels) == 1)
        w, y = (sums @ _SUMS_TO_WEIGHTS).reshape(2, -1)
        high = x[size - 1 :: size, None]
        low = x[::size, None][: len(high)]
        x = np.minimum(low + (high - low) * (_UNIT_NODES + 1) / 2, high).ravel()
        levels.append(np.array([x, w, y]))
        size = 2 * _NODE_COUNT
    starts = np.cumsum([level.shape[1] for level in levels])[:-1]
    x, w, wy = np.concatenate(levels, axis=1)
    return Blocks(x, w, wy, w, starts, leaf_bits)


@kernel(fastmath=_FASTMATH)
def _sum_chebyshev(x: Floats, y: Floats, w: Floats, size: int, is_leaf_level: bool) -> Floats:
    sums = np.empty((2, len(x) // size, _NODE_COUNT))
    u, wy, previous, current = np.empty(size), np.empty(size), np.empty(size), np.empty(size)
    for block in range(len(x) // size):
        xs, ys, ws = x[block * size :], y[block * size :], w[block * size :]
        scale = 2 / (xs[size - 1] - xs[0]) if xs[size - 1] > xs[0] else 0.0
        for i in range(size):
            u[i] = previous[i] = (xs[i] - xs[0]) * scale - 1
            current[i] = 1.0
            wy[i] = ws[i] * ys[i] if is_leaf_level else ys[i]
        for k in range(0, _NODE_COUNT, 2):
            w0 = w1 = y0 = y1 = 0.0
            for i in range(size):
                even = current[i]
                odd = 2 * u[i] * even - previous[i]
                previous[i], current[i] = odd, 2 * u[i] * odd - even
                w0, w1 = w0 + ws[i] * even, w1 + ws[i] * odd
                y0, y1 = y0 + wy[i] * even, y1 + wy[i] * odd
            sums[0, block, k], sums[0, block, k + 1] = w0, w1
            sums[1, block, k], sums[1, block, k + 1] = y0, y1
    return sums


@kernel()
def _gather_window(
    rows: tuple[Floats, ...],
    blocks: Blocks,
    leaves: tuple[int, int, int],
    max_width: float,
    work: Floats,
) -> int:
    """Write (x, w, w y, v) for `leaves[0]` to `leaves[2]` into `work`, and return their count.

    The three `leaves` are copied as rows, and the others as blocks no wider than `max_width`.
    """
    x, y, w, v = rows
    start, count = leaves[0] << blocks.leaf_bits, 0
    middle, last = leaves[1] << blocks.leaf_bits, leaves[2] << blocks.leaf_bits
    while start <= last:
        level, bits = 0, blocks.leaf_bits
        while count and level < len(blocks.level_starts):
            stop, end = start + (1 << bits), middle if start <= middle else last
            if start & ((1 << bits) - 1) or stop > end or x[stop - 1] - x[start] > max_width:
                break
            level, bits = level + 1, bits + 1
        to_x, to_w, to_wy, to_v = work[0, count:], work[1, count:], work[2, count:], work[3, count:]
        if level:
            first = blocks.level_starts[level - 1] + _NODE_COUNT * (start >> (bits - 1))
            xs, ws, ys, vs = blocks.x[first:], blocks.w[first:], blocks.wy[first:], blocks.v[first:]
            for i in range(_NODE_COUNT):
                to_x[i], to_w[i], to_wy[i], to_v[i] = xs[i], ws[i], ys[i], vs[i]
            start, count = start + (1 << (bits - 1)), count + _NODE_COUNT
        else:
            size = min(1 << bits, len(x) - start)
            xs, ws, ys, vs = x[start:], w[start:], y[start:], v[start:]
            for i in range(size):
                to_x[i], to_w[i], to_wy[i], to_v[i] = xs[i], ws[i], ws[i] * ys[i], vs[i]
            start, count = start + size, count + size
    while count % _SIMD_WIDTH:
        work[0, count], work[1, count], work[2, count], work[3, count] = np.inf, 0.0, 0.0, 0.0
        count += 1
    return count


@kernel(fastmath={"contract"})
def _apply_kernel(t: Floats, k: Floats, nearest: float, exponent: int, power: int) -> None:
    """Multiply k by the kernel's values at t."""
    if exponent == GAUSSIAN:
        # exp(z) as a series for exp(z / 64), squared six times: libm's does not vectorise.
        for i in range(len(t)):
            z, value = (nearest * nearest - t[i] * t[i]) * (1 / 128), 1.0
            for term in range(14, 0, -1):
                value = 1 + value * (z * (1 / term))
            for _ in range(6):
                value *= value
            k[i] *= value
    elif power <= 3:
        for i in range(len(t)):
            base = 1 - t[i] * t[i] * (abs(t[i]) if exponent == TRICUBE else 1.0)
            square = base * base if power >= 2 else 1.0
            k[i] *= square * base if power & 1 else square
    else:
        for i in range(len(t)):
            k[i] *= (1 - t[i] * t[i]) ** power


@kernel(fastmath=_FASTMATH)
def _sum_powers(
    t: Floats, k: Floats, w: Floats, wy: Floats, noise: Floats
) -> tuple[tuple[float, ...], ...]:
    """Sums of k w t^j, of k^2 v t^j, and of k w y t^j."""
    s0 = s1 = s2 = s3 = s4 = s5 = s6 = v0 = v1 = v2 = v3 = v4 = v5 = v6 = r0 = r1 = r2 = r3 = 0.0
    for i in range(len(t)):
        t1, s, r = t[i], k[i] * w[i], k[i] * wy[i]
        t2, t3, v = t1 * t1, t1 * t1 * t1, k[i] * k[i] * noise[i]
        s0, s1, s2, s3 = s0 + s, s1 + s * t1, s2 + s * t2, s3 + s * t3
        v0, v1, v2, v3 = v0 + v, v1 + v * t1, v2 + v * t2, v3 + v * t3
        r0, r1, r2, r3 = r0 + r, r1 + r * t1, r2 + r * t2, r3 + r * t3
        s, v = s * t3, v * t3
        s4, s5, s6 = s4 + s * t1, s5 + s * t2, s6 + s * t3
        v4, v5, v6 = v4 + v * t1, v5 + v * t2, v6 + v * t3
    return (s0, s1, s2, s3, s4, s5, s6), (v0, v1, v2, v3, v4, v5, v6), (r0, r1, r2, r3)


@kernel()
def _solve_from_sums(
    sums: tuple[tuple[float, ...], ...], degree: int, order: int, basis: Floats, out: Floats
) -> bool:
    """Fit by Gram-Schmidt on the power sums. Return False if they are ill-conditioned."""
    (s, v, r), basis[:] = sums, 0.0
    equivalent = basis[4]  # the coefficients of the equivalent kernel
    for j in range(degree + 1):
        norm = s[2 * j]
        basis[j, j] = 1.0
        for lower in range(j):
            projection = 0.0
            for a in range(lower + 1):
                projection += basis[lower, a] * s[a + j]
            norm -= projection * projection
            for a in range(lower + 1):
                basis[j, a] -= projection * basis[lower, a]
        if not norm > _CONDITION_TOLERANCE * abs(s[2 * j]):
            return False
        norm = 1 / np.sqrt(norm)
        for a in range(j + 1):
            basis[j, a] *= norm
        for a in range(j + 1):
            equivalent[a] += basis[j, order] * basis[j, a]
    out[0], out[1], out[2] = 0.0, 0.0, equivalent[0]
    for a in range(degree + 1):
        out[0] += equivalent[a] * r[a]
        for b in range(degree + 1):
            out[1] += equivalent[a] * equivalent[b] * v[a + b]
    return True


@kernel(fastmath=_FASTMATH)
def _compute_inner(a: Floats, b: Floats, w: Floats) -> float:
    total = 0.0
    for i in range(len(w)):
        total += a[i] * b[i] * w[i]
    return total


@kernel()
def _add_scaled(target: Floats, factor: float, source: Floats) -> None:
    for i in range(len(target)):
        target[i] += factor * source[i]


@kernel()
def build_orthonormal_basis(t: Floats, w: Floats, degree: int) -> Floats:
    """Return polynomials orthonormal under `w`, by Arnoldi iteration, up to the highest degree
    that `t` supports. Each row holds the values at `t`, then the coefficients."""
    m = len(t)
    basis = np.zeros((degree + 1, m + degree + 1))
    basis[0, : m + 1] = 1.0
    for j in range(degree + 1):
        new = basis[j]
        if j:
            for i in range(m):
                new[i] = basis[j - 1, i] * t[i]
            for a in range(j):
                new[m + a + 1] = basis[j - 1, m + a]
        initial_norm = _compute_inner(new, new, w)
        for step in range(2 * j):
            _add_scaled(new, -_compute_inner(new, basis[step % j], w), basis[step % j])
        norm = _compute_inner(new, new, w)
        if not norm > _RANK_TOLERANCE * abs(initial_norm):
            return basis[:j]
        norm = 1 / np.sqrt(norm)
        for i in range(len(new)):
            new[i] *= norm
    return basis


@kernel()
def _solve_from_points(
    t: Floats, k: Floats, work: Floats, degree: int, order: int, out: Floats
) -> bool:
    """Fit by Arnoldi iteration on the points, at the highest degree that they support.

    Return False if the negative weights of blocks make that degree ambiguous.
    """
    m, w, wy, v = len(t), work[1], work[2], work[3]
    kw, magnitudes, equivalent, has_negative = np.empty(m), np.empty(m), np.zeros(m + 1), False
    for i in range(m):
        kw[i], magnitudes[i], has_negative = (
            k[i] * w[i],
            abs(k[i] * w[i]),
            has_negative | (w[i] < 0),
        )
    basis = build_orthonormal_basis(t, kw, degree)
    if has_negative and len(basis) <= degree:
        return False
    for j in range(len(basis)):
        if _CONDITION_TOLERANCE * _compute_inner(basis[j], basis[j], magnitudes) > 1:
            return False
        _add_scaled(equivalent, basis[j, m + order], basis[j])
    if order < len(basis):
        for i in range(m):
            kw[i] = k[i] * k[i] * v[i]
        out[0], out[1] = (
            _compute_inner(equivalent, wy, k),
            _compute_inner(equivalent, equivalent, kw),
        )
        out[2] = equivalent[m]
    return True


class Windows(NamedTuple):
    """For each point: its row range, the first row at or above it, and its kernel parameters."""

    center: Floats
    start: Ints
    middle: Ints
    end: Ints
    scale: Floats
    nearest: Floats  # the distance, in scales, at which a Gaussian kernel is 1
    power: Ints
    max_block_width: Floats


@kernel()
def fit_windows(
    rows: tuple[Floats, ...],
    blocks: Blocks,
    windows: Windows,
    exponent: int,
    degree: int,
    order: int,
) -> Floats:
    """For each window: coefficient `order` in t, its variance, and a unit weight's leverage."""
    x, bits, out = rows[0], blocks.leaf_bits, np.full((len(windows.center), 3), np.nan)
    work, basis = np.empty((6, len(x) + _SIMD_WIDTH)), np.empty((5, 4))
    cached, cached_width, count = (-1, -1, -1), 0.0, 0
    for j in range(len(out)):
        start, end, max_width = windows.start[j], windows.end[j], windows.max_block_width[j]
        if start >= end:
            continue
        # |t|^3 is not smooth at 0, so no block may contain the center.
        middle = min(max(windows.middle[j], start), end - 1) if exponent == TRICUBE else start
        leaves = start >> bits, middle >> bits, (end - 1) >> bits
        low, high, center, inverse = x[start], x[end - 1], windows.center[j], 1 / windows.scale[j]
        while True:
            # Adjacent windows with the same leaves reuse the gathered buffer.
            if leaves != cached or not cached_width <= max_width <= 1.5 * cached_width:
                cached, cached_width = leaves, 0.9 * max_width
                count = _gather_window(rows, blocks, leaves, cached_width, work)
            positions, t, k = work[0], work[4, :count], work[5, :count]
            for i in range(count):
                inside = (positions[i] >= low) & (positions[i] <= high)
                t[i], k[i] = ((positions[i] if inside else low) - center) * inverse, inside
            _apply_kernel(t, k, windows.nearest[j], exponent, windows.power[j])
            sums = _sum_powers(t, k, work[1], work[2], work[3])
            if _solve_from_sums(sums, degree, order, basis, out[j]):
                break
            if _solve_from_points(t, k, work, degree, order, out[j]) or max_width < 0:
                break
            max_width = -1.0
    return out
