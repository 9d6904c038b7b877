"""Identifiability constraints, and the reparameterisation that diagonalises every penalty.

Each margin is rotated to the singular vectors of its penalty. The penalties of a tensor product are
Kronecker products of a diagonal matrix and identities, so they are simultaneously diagonal.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
lazy from scipy.linalg import lapack

from hatmatrix.core.types import Floats, Ints
from hatmatrix.design.smooths.smooth import Smooth, evaluate_basis
from hatmatrix.errors import HatmatrixError


@dataclass(frozen=True, eq=False)
class Coordinates:
    """`mapping` maps the coefficients to those of the sparse basis, or is a vector of column
    indices.

    Each column of `natural` holds the coefficients of one function of the conventional basis, under
    orthonormal constraints. `penalties` has a diagonal for each smoothing parameter.
    """

    mapping: Floats | Ints
    natural: Floats | None
    penalties: Floats


def build_coordinates(smooth: Smooth, sums: Sequence[Floats], select: bool) -> Coordinates:
    """Return the constrained parameterisation. `sums` are the column sums used for centring."""
    spec = smooth.spec
    if spec.is_random:
        result = Coordinates(np.arange(smooth.sizes[0]), None, np.ones((1, smooth.sizes[0])))
    else:
        # With a numeric `by` the constant is identifiable, so only ti() is centred.
        is_centred = spec.by is None or bool(smooth.by_levels)
        centres_margins = spec.function == "ti" or (is_centred and len(smooth.bases) == 1)
        result = multiply_margins(smooth, sums if centres_margins else None)
        if is_centred and not centres_margins:
            result = _apply_centring_constraint(result, sums[0], spec.text)
    penalties = result.penalties[:0] if spec.fixed else result.penalties
    if select and not spec.fixed and not (penalized := penalties.any(axis=0)).all():
        penalties = np.vstack([penalties, ~penalized])
    return Coordinates(result.mapping, result.natural, penalties)


def multiply_margins(smooth: Smooth, sums: Sequence[Floats] | None) -> Coordinates:
    """Return the tensor product of the margins, each centred first if `sums` is given."""
    margins = [
        _diagonalize_margin(smooth, i, sums[i] if sums else None) for i in range(len(smooth.bases))
    ]
    return functools.reduce(_form_tensor_product, margins)


def compute_orthogonal_complement(direction: Floats) -> Floats:
    """Return an orthonormal basis of the complement of `direction` (Householder reflection)."""
    householder_vector = direction.copy()
    length = math.copysign(math.sqrt(direction.dot(direction)), direction[0])
    householder_vector[0] += length
    reflection = householder_vector[:, None] * (
        householder_vector[1:] / (-length * householder_vector[0])
    )
    reflection.ravel()[len(householder_vector) - 1 :: len(householder_vector)] += 1.0
    return reflection


def _diagonalize_margin(smooth: Smooth, index: int, sums: Floats | None) -> Coordinates:
    basis, names = smooth.bases[index], smooth.spec.margins[index].variables
    root = basis.penalty_root()
    root = root / math.sqrt(np.vdot(root, root))
    mapping = basis.compute_expansion()
    if mapping is None:
        corners = np.column_stack([smooth.bounds[name] for name in names])
        mapping = np.eye(evaluate_basis(basis, corners).columns, root.shape[1])
    if sums is not None:
        constraint_basis = compute_orthogonal_complement(sums.dot(mapping))
        mapping, root = mapping.dot(constraint_basis), root.dot(constraint_basis)
    if smooth.spec.function != "s" and len(names) == 1 and not basis.holds_values:
        grid = smooth.build_grid(names[0], root.shape[1])[:, None]
        from_values = np.linalg.pinv(evaluate_basis(basis, grid).to_dense() @ mapping)
        mapping, root = mapping @ from_values, root @ from_values
    singular, axes = _compute_right_singular_vectors(root)
    penalty = np.zeros((min(len(singular), 1), len(axes)))  # a linear basis has no penalty
    penalty[:, : len(singular)] = singular * singular
    return Coordinates(mapping.dot(axes.T), axes, penalty)


def _compute_right_singular_vectors(root: Floats) -> tuple[Floats, Floats]:
    return lapack.dgesdd(root)[1:3] if len(root) else (np.zeros(0), np.eye(root.shape[1]))


def _form_tensor_product(outer: Coordinates, inner: Coordinates) -> Coordinates:
    assert outer.natural is not None and inner.natural is not None
    penalties = [
        np.repeat(outer.penalties, len(inner.natural), axis=1),
        np.tile(inner.penalties, len(outer.natural)),
    ]
    mapping, natural = np.kron(outer.mapping, inner.mapping), np.kron(outer.natural, inner.natural)
    return Coordinates(mapping, natural, np.vstack(penalties))  # type: ignore[arg-type]


def _apply_centring_constraint(product: Coordinates, sums: Floats, text: str) -> Coordinates:
    """Absorb the sum-to-zero constraint into the null space, leaving the penalties unchanged."""
    assert product.natural is not None
    sums = sums @ product.mapping
    is_null_space = ~product.penalties.any(axis=0)
    if not is_null_space.any():
        raise HatmatrixError(f"{text} penalises a constant, so it cannot be centred. Use ti().")
    identity, null_sums = np.eye(len(sums)), sums * is_null_space
    range_basis = identity[:, ~is_null_space] - np.outer(
        null_sums / (null_sums @ null_sums), sums[~is_null_space]
    )
    constraint_basis = np.hstack(
        [
            range_basis,
            identity[:, is_null_space] @ compute_orthogonal_complement(sums[is_null_space]),
        ]
    )
    penalties = np.hstack(
        [product.penalties[:, ~is_null_space], product.penalties[:, is_null_space][:, 1:]]
    )
    natural = np.linalg.inv(
        compute_orthogonal_complement(sums @ product.natural).T
        @ product.natural.T
        @ constraint_basis
    )
    return Coordinates(product.mapping @ constraint_basis, natural.astype(np.float64), penalties)
