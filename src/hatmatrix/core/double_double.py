"""Arithmetic in about twice float64's precision, on pairs (high, low) of arrays."""

import numpy as np

from hatmatrix.core.types import Floats

type Pair = tuple[Floats, Floats]


def add_exactly(a: Floats, b: Floats) -> Pair:
    """The rounded sum and its rounding error (Knuth)."""
    total = a + b
    b_part = total - a
    return total, (a - (total - b_part)) + (b - b_part)


def multiply_exactly(a: Floats, b: Floats) -> Pair:
    """The rounded product and its rounding error (Dekker)."""
    product = a * b
    (a_high, a_low), (b_high, b_low) = _split_mantissa(a), _split_mantissa(b)
    return product, ((a_high * b_high - product) + a_high * b_low + a_low * b_high) + a_low * b_low


def _split_mantissa(a: Floats) -> Pair:
    scaled = a * (2.0**27 + 1)
    high = scaled - (scaled - a)
    return high, a - high


def multiply(a: Pair, b: Pair) -> Pair:
    high, low = multiply_exactly(a[0], b[0])
    return high, low + (a[0] * b[1] + a[1] * b[0])


def round_to_leading_bits(a: Floats, bound: Floats | float, bits: int) -> Floats:
    """`a` rounded to a grid of 2**bits steps up to `bound`, on which short sums are exact."""
    pivot = np.ldexp(0.75, np.frexp(bound)[1] + (54 - bits))
    return (a + pivot) - pivot


def multiply_matrices(a: Floats, b: Floats) -> Pair:
    """`a @ b`, with an error about 1e-13 times that of the ordinary product.

    Both are split into slices so short that BLAS multiplies the leading ones without rounding
    (Ozaki, Ogita, Oishi and Rump, 2012).
    """
    bits = (53 - len(b).bit_length()) // 2
    # Powers of two bring every column of `a` below 1 and change no digit.
    exponents = np.frexp(np.abs(a).max(axis=0, initial=0.0))[1]
    a, b = a * np.ldexp(1.0, -exponents), np.ldexp(b, exponents[:, None])
    a_first, a_second, a_rest = _split_into_slices(a, 0.5, bits)
    b_first, b_second, b_rest = _split_into_slices(b, np.abs(b).max(axis=0, initial=0.0), bits)
    high, low = add_exactly(a_first @ b_first, a_first @ b_second + a_second @ b_first)
    return high, low + (a_first @ b_rest + a_second @ (b - b_first) + a_rest @ b)


def _split_into_slices(
    a: Floats, bound: Floats | float, bits: int
) -> tuple[Floats, Floats, Floats]:
    first = round_to_leading_bits(a, bound, bits)
    rest = a - first
    second = round_to_leading_bits(rest, bound * 2.0**-bits, bits)
    rest -= second
    return first, second, rest
