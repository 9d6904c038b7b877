"""Monomials in several variables, in ascending order of degree."""

from functools import cache
from itertools import combinations_with_replacement

import numpy as np

from hatmatrix.core.types import Floats, Ints


@cache
def _list_monomials(column_count: int, degree: int) -> list[tuple[int, ...]]:
    """Return the factors of each monomial, in ascending order of degree."""
    columns, orders = range(column_count), range(degree + 1)
    return [term for order in orders for term in combinations_with_replacement(columns, order)]


@cache
def index_products(column_count: int, degree: int) -> Ints:
    """Return the index of each product of two monomials among the monomials of `2 * degree`."""
    terms, products = (_list_monomials(column_count, d) for d in (degree, 2 * degree))
    return np.array([[products.index(tuple(sorted(a + b))) for a in terms] for b in terms])


def evaluate_monomials(x: Floats, degree: int, factor: Floats | float = 1.0) -> Floats:
    """Return one row per monomial in the rows of `x`, multiplied by `factor`."""
    terms = _list_monomials(len(x), degree)
    values = np.empty((len(terms), x.shape[1]))
    rows, values[0] = dict(zip(terms, values, strict=True)), factor
    for term in terms[1:]:
        np.multiply(rows[term[:-1]], x[term[-1]], out=rows[term])
    return values
