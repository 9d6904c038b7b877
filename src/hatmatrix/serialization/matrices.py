"""Conversion between arrays and the schema's vectors and matrices.

Decoding checks each shape against the expected one before it allocates.
"""

import itertools
from collections.abc import Sequence
from typing import Literal

import numpy as np

from hatmatrix.core.types import Floats, Ints, Mask
from hatmatrix.runtime.threads import use_single_blas_thread
from hatmatrix.serialization.schema.base import (
    DenseMatrix,
    Matrix,
    Panel,
    SemiseparableMatrix,
    SparseMatrix,
    SquareMatrix,
)

#: No fit makes a larger matrix that is mostly zeros.
MAX_SPARSE_SIZE = 2**27
#: Singular values below this are rounding errors in a matrix whose entries are at most about 1.
_RANK_TOLERANCE = 2e-14


def encode_matrix(array: Floats) -> Matrix:
    """The exact values and memory order, on which the rounding of later products depends."""
    order: Literal["C", "F"] = "F" if array.strides[0] < array.strides[1] else "C"
    values, shape = array.astype("<f8", copy=False).ravel(order), (len(array), array.shape[1])
    if 2 * np.count_nonzero(values) >= values.size or values.size > MAX_SPARSE_SIZE:
        return DenseMatrix(shape, order, values.tobytes())
    indices = np.flatnonzero(values).astype("<i8")
    return SparseMatrix(shape, order, indices.tobytes(), values[indices].tobytes())


def encode_semiseparable(
    array: Floats, indices: Ints, row_scales: Floats, column_scales: Floats
) -> SemiseparableMatrix | None:
    """The square array with its block `indices` compressed, or None if the ranks are not low.

    Multiplying by the scales must make the rounding errors of all entries comparable.
    """
    border = np.delete(np.arange(len(array)), indices)
    if len(indices) <= 4 * len(border):
        return None
    panels = np.array_split(indices, max(len(indices) // (16 + len(border) // 2), 1))
    # Threads only slow down these many thin decompositions.
    with use_single_blas_thread():
        upper = _compress_upper(array, panels, row_scales, column_scales)
        lower = (
            None if upper is None else _compress_upper(array.T, panels, column_scales, row_scales)
        )
    if upper is None or lower is None:
        return None
    return SemiseparableMatrix(
        indices=indices.tolist(),
        border_rows=encode_matrix(array[border]),
        border_columns=encode_matrix(array[np.ix_(indices, border)]),
        diagonal=[encode_matrix(array[np.ix_(panel, panel)]) for panel in panels],
        upper=upper,
        lower=lower,
    )


def _compute_max_rank(size: int, panel_size: int) -> int:
    """A higher rank saves no space, and would make decoding slower than a factorization."""
    return min(size // 6, 8 * panel_size)


def _compress_upper(
    array: Floats, panels: list[Ints], row_scales: Floats, column_scales: Floats
) -> list[Panel] | None:
    """Sweep down the panels, keeping the earlier rows in an orthonormal basis of low rank."""
    remaining = np.concatenate(panels)
    state, steps = np.zeros((0, len(remaining))), []
    for panel in panels:
        right, remaining = state[:, : len(panel)], remaining[len(panel) :]
        rows = array[np.ix_(panel, remaining)] * row_scales[panel, None] * column_scales[remaining]
        stacked = np.vstack([state[:, len(panel) :], rows])
        if not np.isfinite(np.vdot(stacked, stacked)):
            return None
        basis = stacked[:, :0]
        if stacked.any():
            vectors, singular_values, _ = np.linalg.svd(np.linalg.qr(stacked.T, mode="r").T)
            basis = vectors[:, : np.count_nonzero(singular_values > _RANK_TOLERANCE)]
        if basis.shape[1] > _compute_max_rank(len(array), len(panel)):
            return None
        left, transition = basis[len(state) :] / row_scales[panel, None], basis[: len(state)]
        steps.append(Panel(*map(encode_matrix, (left, transition, right / column_scales[panel]))))
        state = basis.T @ stacked
    return steps if any(step.left.shape[1] for step in steps) else []


def check(condition: object, message: str) -> None:
    if not condition:
        raise ValueError(message)


def decode_vector(name: str, values: Sequence[float], length: int) -> Floats:
    check(len(values) == length, f"{name} has {len(values)} entries, expected {length}")
    return np.array(values, dtype=np.float64)


def decode_indices(name: str, indices: Sequence[int], length: int) -> Ints:
    is_valid = len(set(indices)) == len(indices) and max(indices, default=-1) < length
    check(is_valid, f"{name} must be distinct indices below {length}")
    return np.array(indices, dtype=np.intp)


def decode_mask(name: str, indices: Sequence[int], length: int) -> Mask:
    return np.isin(np.arange(length), decode_indices(name, indices, length))


def decode_matrix(
    name: str,
    matrix: Matrix,
    row_count: int | range,
    column_count: int | range,
    finite: bool = True,
) -> Floats:
    """The array, if each dimension equals the expected count or lies in the expected range."""
    expected = row_count, column_count
    for actual, allowed in zip(matrix.shape, expected, strict=True):
        is_valid = actual in allowed if isinstance(allowed, range) else actual == allowed
        check(is_valid, f"{name} has the shape {matrix.shape}, expected {expected}")
    values, size = np.frombuffer(matrix.values, "<f8"), matrix.shape[0] * matrix.shape[1]
    check(not finite or np.isfinite(values).all(), f"{name} has non-finite values")
    if isinstance(matrix, DenseMatrix):
        check(len(values) == size, f"{name} has {len(values)} values, expected {size}")
        return values.astype(np.float64).reshape(matrix.shape, order=matrix.order)
    check(size <= MAX_SPARSE_SIZE, f"{name} has {size} entries, over {MAX_SPARSE_SIZE}")
    indices, array = np.frombuffer(matrix.indices, "<i8"), np.zeros(size)
    is_inside = (indices >= 0) & (indices < size)
    check(
        len(indices) == len(values) and is_inside.all(),
        f"{name} needs an index below {size} for each value",
    )
    array[indices] = values
    return array.reshape(matrix.shape, order=matrix.order)


def decode_square_matrix(name: str, matrix: SquareMatrix, size: int) -> Floats:
    check(size * size <= MAX_SPARSE_SIZE, f"{name} would have {size} rows, more than any fit")
    if not isinstance(matrix, SemiseparableMatrix):
        return decode_matrix(name, matrix, size, size)
    indices = decode_indices(name, matrix.indices, size)
    border, array = np.delete(np.arange(size), indices), np.zeros((size, size))
    edges = [0, *itertools.accumulate(block.shape[0] for block in matrix.diagonal)]
    check(edges[-1] == len(indices), f"{name} has diagonal blocks for {edges[-1]} rows")
    panels = np.split(indices, edges[1:-1])
    array[border] = decode_matrix(name, matrix.border_rows, len(border), size)
    columns = decode_matrix(name, matrix.border_columns, len(indices), len(border))
    array[np.ix_(indices, border)] = columns
    for panel, block in zip(panels, matrix.diagonal, strict=True):
        array[np.ix_(panel, panel)] = decode_matrix(name, block, len(panel), len(panel))
    for target, steps in ((array, matrix.upper), (array.T, matrix.lower)):
        state = np.zeros((0, 0))
        for panel, step in zip(panels, steps, strict=bool(steps)):
            right = decode_matrix(name, step.right, state.shape[1], len(panel))
            target[np.ix_(indices[: len(state)], panel)] = state @ right
            left = decode_matrix(
                name, step.left, len(panel), range(_compute_max_rank(size, len(panel)) + 1)
            )
            transition = decode_matrix(name, step.transition, state.shape[1], left.shape[1])
            state = np.vstack([state @ transition, left])
    return array
