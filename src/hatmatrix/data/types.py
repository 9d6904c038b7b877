"""The types of the arguments and tables of the public functions."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol

from numpy.typing import ArrayLike

from hatmatrix.data.source import Source

if TYPE_CHECKING:
    import pandas as pd
    import polars as pl


class SupportsShape(Protocol):
    """An array, a sparse matrix, or a pandas, polars, Arrow or Dask table."""

    @property
    def shape(self) -> tuple[Any, ...]: ...


class SupportsCollect(Protocol):
    """A lazy query, such as a polars LazyFrame."""

    def collect(self) -> object: ...


class Splitter(Protocol):
    """A scikit-learn cross-validator."""

    def split(self, *arrays: Any) -> Iterable[tuple[ArrayLike, ArrayLike]]: ...


type FilePath = str | os.PathLike[str]
#: A table, one or more files, a matrix or a vector.
type TableLike = (
    SupportsShape
    | SupportsCollect
    | Mapping[str, Any]
    | FilePath
    | Sequence[FilePath]
    | Source
    | ArrayLike
)
#: A formula, or the matrix X.
type FormulaOrMatrix = str | SupportsShape | Mapping[str, Any] | ArrayLike
#: The name of a column, or one value for each row.
type ColumnLike = str | ArrayLike
type Weights = ColumnLike | None
#: A number of folds, each row's fold, a splitter, or (train, test) index pairs.
type Folds = int | ColumnLike | Splitter | Iterable[tuple[ArrayLike, ArrayLike]]
#: Linear equations in the coefficients, as text or as (A, b).
type LinearEquations = str | Sequence[str] | tuple[ArrayLike, ArrayLike]
#: A result table: pandas if the data was pandas, and otherwise polars.
type DataFrame = pd.DataFrame | pl.DataFrame
