"""One IRLS pass for a binary response with the logit link, which reads the matrix only once."""

import math

import numpy as np

from hatmatrix.core.types import Floats
from hatmatrix.runtime.jit import kernel

_BLOCK_ROWS = 512  # a block stays in cache, and a product of this many values up to 2 is finite
_MAX_EXPONENT = 230.0  # keeps the weights positive, as in `LogitLink`
_FAST_MATH = {"reassoc", "contract"}
_index = np.uintp  # a possibly negative index stops vectorisation


@kernel(fastmath=_FAST_MATH, no_cfunc_wrapper=True, _nrt=False)
def run_logistic_pass(
    columns: Floats,
    slopes: Floats,
    y: Floats,
    weights: Floats,
    by_row: Floats,
    products: Floats,
    begin: int,
    end: int,
) -> float:
    """Return the deviance of rows `begin` to `end`, and add their `columns @ score` to `products`.

    `by_row` holds eta, the score and the IRLS weight. On entry eta is the intercept plus the
    offset. `y` is 0 or 1, and the prior `weights` are empty if they are all 1.
    """
    eta, score, deviance = by_row[0], by_row[1], 0.0
    unrolled_width = len(columns) - len(columns) % 4
    # The products of the previous block are summed while the current block loads from memory.
    for start in range(begin, end + _BLOCK_ROWS, _BLOCK_ROWS):
        first, last = _index(min(start, end)), _index(min(start + _BLOCK_ROWS, end))
        previous = _index(max(start - _BLOCK_ROWS, begin))
        is_fused = last - first == first - previous
        fused_width = unrolled_width if is_fused else 0
        for j in range(0, fused_width, 4):
            a, b, c, d = slopes[j], slopes[j + 1], slopes[j + 2], slopes[j + 3]
            p, q, r, s = columns[j], columns[j + 1], columns[j + 2], columns[j + 3]
            e = f = g = h = 0.0
            for step in range(last - first):
                i, k = first + step, previous + step
                value = score[k]
                e, f, g, h = e + value * p[k], f + value * q[k], g + value * r[k], h + value * s[k]
                eta[i] += a * p[i] + b * q[i] + c * r[i] + d * s[i]
            products[j] += e
            products[j + 1] += f
            products[j + 2] += g
            products[j + 3] += h
        for j in range(fused_width, len(columns)):
            total, slope, column = 0.0, slopes[j], columns[j]
            for row in range(previous, first):
                total += score[row] * column[row]
            products[j] += total
            if slope != 0:
                for row in range(first, last):
                    eta[row] += slope * column[row]
        deviance += _evaluate_loss(y, weights, by_row, first, last)
    return deviance


@kernel(fastmath=_FAST_MATH, no_cpython_wrapper=True, no_cfunc_wrapper=True, _nrt=False)
def _evaluate_loss(y: Floats, weights: Floats, by_row: Floats, first: int, last: int) -> float:
    """Fill the score and the weight of one block from its eta, and return its deviance."""
    eta, score, weight, half_deviance = by_row[0], by_row[1], by_row[2], 0.0
    for i in range(first, last):
        weight[i] = math.exp(-min(abs(eta[i]), _MAX_EXPONENT))
    if len(weights):
        for i in range(first, last):
            excess = max((1 - 2 * y[i]) * eta[i], 0.0)
            half_deviance += weights[i] * (excess + math.log(1 + weight[i]))
    else:
        product = 1.0
        for i in range(first, last):
            half_deviance += max((1 - 2 * y[i]) * eta[i], 0.0)
            product *= 1 + weight[i]
        half_deviance += math.log(product)
    for i in range(first, last):
        sign, larger = 2 * y[i] - 1, 1 / (1 + weight[i])
        smaller = weight[i] * larger
        score[i] = sign * (smaller if sign * eta[i] > 0 else larger)
        weight[i] = smaller * larger
    if len(weights):
        for i in range(first, last):
            score[i] *= weights[i]
            weight[i] *= weights[i]
    return 2 * half_deviance
