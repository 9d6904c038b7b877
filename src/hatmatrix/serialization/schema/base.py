"""The number, vector and matrix types of the schema."""

import sys
from typing import Annotated, Literal

from msgspec import Meta, Struct

type Count = Annotated[int, Meta(ge=0, le=2**53)]
type PositiveCount = Annotated[int, Meta(ge=1, le=2**53)]
type Finite = Annotated[float, Meta(ge=-sys.float_info.max, le=sys.float_info.max)]
type NonNegative = Annotated[float, Meta(ge=0, le=sys.float_info.max)]
type Positive = Annotated[float, Meta(gt=0, le=sys.float_info.max)]
type Proportion = Annotated[float, Meta(ge=0, le=1)]
type Vector = list[Finite]


class Record(Struct, forbid_unknown_fields=True, omit_defaults=True):
    """A JSON object. A member of a union has its tag under the key "type"."""


class DenseMatrix(Record, tag="dense"):
    """`values` are little-endian float64, in row-major ("C") or column-major ("F") order."""

    shape: tuple[Count, Count]
    order: Literal["C", "F"]
    values: bytes


class SparseMatrix(Record, tag="sparse"):
    """The non-zero `values` of a dense matrix, and their `indices` as little-endian int64."""

    shape: tuple[Count, Count]
    order: Literal["C", "F"]
    indices: bytes
    values: bytes


type Matrix = DenseMatrix | SparseMatrix


class Panel(Record):
    """One step of the recurrence for the entries on one side of the block diagonal.

    With a state S, initially without columns, the panel's columns hold `S @ right` in the rows
    of the earlier panels. S then becomes `S @ transition` stacked on `left`.
    """

    left: Matrix
    transition: Matrix
    right: Matrix


class SemiseparableMatrix(Record, tag="semiseparable"):
    """A square matrix whose rows and columns `indices`, in that order, form a block in which
    every submatrix above or below the diagonal has low rank.

    `border_rows` are the other rows, and `border_columns` the other columns of the block's rows.
    `lower` describes the block's transpose. An empty `upper` or `lower` stands for zeros.
    """

    indices: list[Count]
    border_rows: Matrix
    border_columns: Matrix
    diagonal: list[Matrix]
    upper: list[Panel]
    lower: list[Panel]


type SquareMatrix = DenseMatrix | SparseMatrix | SemiseparableMatrix
