"""Thin plate regression splines (Wood 2003): the optimal low-rank thin plate approximation."""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import product
from math import comb, prod
from typing import Self

import numpy as np
lazy from scipy.linalg import blas
lazy from scipy.sparse.linalg import LinearOperator, eigsh
lazy from scipy.spatial.distance import cdist

from hatmatrix.core.binning import find_bin_indices
from hatmatrix.core.types import Floats
from hatmatrix.design.smooths.basis import Basis, Shrunk
from hatmatrix.design.smooths.tabulated import BicubicInterpolant, Functions, build_grid
from hatmatrix.design.smooths.unique_points import Points
from hatmatrix.errors import HatmatrixError
from hatmatrix.runtime.threads import use_single_blas_thread

MAX_CENTRES = 2_000
_BLOCK_VALUES = 1 << 16
# Tabulating one grid cell costs as much as evaluating one row exactly.
_MIN_CELLS, _MAX_CELLS, _ROWS_PER_CELL = 4_000, 80_000, 3
# The maximum interpolation error at a centre, for any function with unit mean square.
_GRID_TOLERANCE = 1e-3


@dataclass(frozen=True)
class ThinPlate(Basis, name="tp"):
    """Linear combinations (`radial_coefficients`) of radial functions at the centres, then the
    polynomials of degree below `order`, which span the null space of the penalty.

    For two variables and many rows, the radial part is interpolated from its values on `grid`.
    """

    shift: Floats
    centres: Floats
    order: int
    radial_coefficients: Floats
    polynomial_scales: Floats
    penalty_factor: Floats
    grid: tuple[Floats, ...] = ()
    multivariate = True

    @staticmethod
    def _parse_order(dimension: int, order: tuple[int, ...]) -> int:
        m = order[0] if order else (dimension + 1) // 2 + 1
        if len(order) > 1 or 2 * m <= dimension:
            raise HatmatrixError(f"m must be one number above {dimension / 2:g} for a thin plate.")
        return m

    @classmethod
    def get_min_size(cls, dimension: int, order: tuple[int, ...]) -> int:
        return comb(cls._parse_order(dimension, order) + dimension - 1, dimension) + 1

    @classmethod
    def get_default_size(cls, dimension: int) -> int:
        return cls.get_min_size(dimension, ()) - 1 + {1: 8, 2: 27}.get(dimension, 100)

    @classmethod
    def construct(cls, points: Points, size: int, order: tuple[int, ...]) -> Self:
        m = cls._parse_order(points.values.shape[1], order)
        centre_indices = points.select_evenly(MAX_CENTRES)
        proportions = points.counts[centre_indices] / points.counts[centre_indices].sum()
        shift = proportions @ points.values[centre_indices]
        centres = points.values[centre_indices] - shift
        eigenvalues, eigenvectors = _compute_leading_eigenpairs(centres, m, size)
        polynomials = _evaluate_polynomials(centres, m)
        # The radial part must be orthogonal to the polynomials.
        q_factor = np.linalg.qr((eigenvectors.T @ polynomials)[::-1], mode="complete")[0]
        constraint_basis = q_factor[::-1, ::-1][:, : size - polynomials.shape[1]]
        constraint_basis = constraint_basis / np.sqrt(
            proportions @ ((eigenvectors * eigenvalues) @ constraint_basis) ** 2
        )
        # The sign of the radial function is the one that makes the penalty positive.
        penalty_eigenvalues, axes = np.linalg.eigh(
            (constraint_basis.T * eigenvalues) @ constraint_basis
        )
        root = np.zeros((len(axes), size))
        root[:, : len(axes)] = (axes * np.sqrt(np.abs(penalty_eigenvalues))).T
        lengths = np.sqrt(proportions @ polynomials**2)
        exact = cls(
            shift,
            centres,
            m,
            eigenvectors @ constraint_basis,
            1 / np.where(lengths, lengths, 1),
            root,
        )
        if centres.shape[1] != 2 or not lengths.all():
            return exact
        max_cells = min(points.counts.sum() / _ROWS_PER_CELL, _MAX_CELLS)
        return exact._tabulate(
            np.hstack([(eigenvectors * eigenvalues) @ constraint_basis, polynomials / lengths]),
            max_cells,
        )

    def _tabulate(self, at_centres: Floats, max_cells: float) -> Self:
        """Return the interpolated basis if a grid of at most `max_cells` meets the tolerance."""
        radial, cells = self.radial_coefficients.shape[1], _MIN_CELLS
        while cells <= max_cells:
            interpolated = replace(self, grid=build_grid(self.centres, cells))
            whitening = np.linalg.pinv(np.linalg.qr(at_centres, mode="r")) * len(at_centres) ** 0.5
            errors = (
                interpolated._radial_functions(self.centres) - at_centres[:, :radial]
            ) @ whitening[:radial]
            error_ratio = np.linalg.norm(errors, axis=1).max() / _GRID_TOLERANCE
            if error_ratio < 1:
                return interpolated
            cells = int(cells * min(1.5 * error_ratio, 1e3))  # error is linear in cell area
        return self

    def evaluate(self, x: Floats) -> Floats:
        x = x - self.shift
        polynomials = _evaluate_polynomials(x, self.order) * self.polynomial_scales
        return np.hstack([self._radial_functions(x), polynomials])

    def penalty_root(self) -> Floats:
        return self.penalty_factor

    @cached_property
    def _radial_functions(self) -> Functions:
        combine = _evaluate_univariate if self.centres.shape[1] == 1 else _evaluate_multivariate
        exact = partial(
            combine, centres=self.centres, order=self.order, mixing=self.radial_coefficients
        )
        is_gridded = self.grid and prod(map(len, self.grid)) <= _MAX_CELLS
        return BicubicInterpolant.from_grid(exact, self.grid) if is_gridded else exact


@dataclass(frozen=True)
class ShrunkThinPlate(Shrunk, ThinPlate, name="ts"):
    """A thin plate that its penalty can shrink to zero."""


def _evaluate_multivariate(x: Floats, centres: Floats, order: int, mixing: Floats) -> Floats:
    values, step = np.empty((len(x), mixing.shape[1])), max(_BLOCK_VALUES // len(centres), 1)
    for start in range(0, len(x), step):
        values[start : start + step] = (
            _compute_radial_matrix(x[start : start + step], centres, order) @ mixing
        )
    return values


def _evaluate_univariate(x: Floats, centres: Floats, order: int, mixing: Floats) -> Floats:
    """Evaluate univariate radial functions, which are piecewise polynomial, by prefix sums."""
    degree, terms = 2 * order - 1, mixing.reshape(len(centres), -1)
    bin_indices = find_bin_indices(x[:, 0], centres[:, 0]).astype(np.intp)
    values, sums = (np.zeros((rows, terms.shape[1])) for rows in (len(x), len(centres) + 1))
    for power in range(degree + 1):
        np.cumsum(terms, axis=0, out=sums[1:])
        values *= x
        values += (comb(degree, power) * (2 * sums - sums[-1])).take(bin_indices, axis=0)
        terms = terms * -centres
    return values


def _compute_radial_matrix(x: Floats, centres: Floats, order: int) -> Floats:
    """Return r^(2m - d), times log r if d is even, up to a constant factor."""
    squares = cdist(x, centres, "sqeuclidean")
    squares += 1e-300  # for a finite logarithm
    values = np.sqrt(squares) if x.shape[1] % 2 else np.log(squares)
    for _ in range((2 * order - x.shape[1]) // 2):
        values *= squares
    return values


def _evaluate_polynomials(x: Floats, order: int) -> Floats:
    powers = [p[::-1] for p in product(range(order), repeat=x.shape[1]) if sum(p) < order]
    return np.array([prod(map(pow, x.T, power, strict=False)) for power in powers]).T


def _compute_leading_eigenpairs(centres: Floats, order: int, count: int) -> tuple[Floats, Floats]:
    """Return the `count` largest-magnitude eigenpairs of the radial matrix, descending."""
    if len(centres) < max(200, 5 * count):
        values, vectors = np.linalg.eigh(_compute_radial_matrix(centres, centres, order))
    else:
        if centres.shape[1] == 1:
            matvec = partial(_evaluate_univariate, centres, centres, order)
        else:
            matvec = partial(blas.dsymv, 1.0, _compute_radial_matrix(centres, centres, order).T)
        matrix = LinearOperator((len(centres),) * 2, matvec, dtype=np.float64)
        start = np.random.default_rng(0).standard_normal(len(centres))
        with use_single_blas_thread():
            values, vectors = eigsh(matrix, count, v0=start, tol=1e-12)
    largest = np.argsort(-np.abs(values))[:count]
    descending = largest[np.argsort(-values[largest])]
    return values[descending], vectors[:, descending]
