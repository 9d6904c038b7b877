"""Multiply-add on four adjacent float64 values, a loop too short for numba to vectorize.

In a compiled kernel each function is one vector instruction, which checks no bounds and requires
the rows of `matrix` to be contiguous. The Python bodies run under NUMBA_DISABLE_JIT.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray
lazy import numba
lazy from llvmlite import ir
lazy from numba import extending, types
lazy from numba.core import cgutils

from hatmatrix.runtime.jit import Kernel

type Vector = tuple[float, ...]
#: The additive identity of IEEE 754, which the compiler may eliminate from a sum.
ZERO_VECTOR = (-0.0, -0.0, -0.0, -0.0)


class _MultiplyAdd(Kernel):
    """A `numba.extending.intrinsic`, written with numba's documented low-level extension API."""

    @functools.cached_property
    def uncached_dispatcher(self) -> Callable[..., Any]:
        def infer_types(_: Any, matrix: Any, row: Any, column: Any, scale: Any, vector: Any) -> Any:
            return vector(matrix, types.intp, types.intp, types.float64, vector), self._emit_code

        is_disabled = numba.config.DISABLE_JIT  # type: ignore[attr-defined]
        return self.function if is_disabled else extending.intrinsic(infer_types)

    def _emit_code(self, context: Any, builder: Any, signature: Any, args: Any) -> Any:
        array, row, column, scalar, result = args
        vector_type = ir.VectorType(ir.DoubleType(), 4)
        lanes = list(enumerate(map(ir.IntType(32), range(4))))
        scale = vector = vector_type(ir.Undefined)
        for index, lane in lanes:
            scale = builder.insert_element(scale, scalar, lane)
            vector = builder.insert_element(vector, builder.extract_value(result, index), lane)
        matrix = cgutils.create_struct_proxy(signature.args[0])(context, builder, value=array)
        row_offset = builder.mul(row, builder.extract_value(matrix.strides, 0))
        offset = builder.add(row_offset, builder.mul(column, column.type(8)))
        data = builder.bitcast(matrix.data, ir.IntType(8).as_pointer())
        address = builder.bitcast(builder.gep(data, [offset]), vector_type.as_pointer())
        loaded, in_place = builder.load(address, align=8), self.options["in_place"]
        product = builder.fmul(scale, vector if in_place else loaded, flags=["contract"])
        total = builder.fadd(loaded if in_place else vector, product, flags=["contract"])
        if in_place:
            builder.store(total, address, align=8)
        for index, lane in lanes:
            result = builder.insert_value(result, builder.extract_element(total, lane), index)
        return result


def _define_intrinsic(in_place: bool) -> Callable[[Callable[..., Any]], Kernel]:
    return lambda function: _MultiplyAdd(function, {"in_place": in_place})


@_define_intrinsic(in_place=True)
def add_to(matrix: NDArray[np.float64], row: int, column: int, scale: float, v: Vector) -> None:
    """Add `scale * v` to `matrix[row, column : column + 4]`."""
    for lane, value in enumerate(v):
        matrix[row, column + lane] += scale * value


@_define_intrinsic(in_place=False)
def add_from(matrix: NDArray[np.float64], row: int, column: int, scale: float, v: Vector) -> Vector:
    """Return `v + scale * matrix[row, column : column + 4]`."""
    return tuple((v + scale * matrix[row, column : column + 4]).tolist())
