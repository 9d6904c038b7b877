"""Sources that are already in memory."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from hatmatrix.data.frames import (
    convert_column,
    convert_frame,
    get_frame_names,
    is_instance_of,
    is_sparse,
)
from hatmatrix.data.source import Categorical, Chunk, Column, MatrixColumns, Source
from hatmatrix.errors import HatmatrixError
from hatmatrix.runtime.threads import map_on_threads

# Up to this many values are copied, so that the caller can modify the originals after a fit.
_COPIED_VALUES = 150_000
# With fewer values than this, a pass uses threads only if its chunks are small: the caller chooses
# small chunks when it expands each row into many columns.
_THREADED_VALUES, _SMALL_CHUNK_VALUES = 2_500_000, 60_000


class MemorySource(Source):
    """Columns in memory. They are `borrowed` if the caller can still modify them."""

    #: A shallow copy of a borrowed pandas frame, which makes pandas copy before any write.
    shared_frame: Any = None
    #: The row labels and decimal mark of the file that the columns were read from, if any.
    row_labels: Callable[[int], int | str] | None = None
    decimal: str | None = None

    def __init__(
        self, chunk: Chunk, units: dict[str, str] | None = None, borrowed: bool = False
    ) -> None:
        self.chunk, self.units, self.is_snapshot = chunk, units or {}, not borrowed
        self.row_count = chunk.size
        self.missing_markers: dict[str, tuple[str, ...]] = {}
        columns = chunk.columns
        self.names = (
            *(columns.column_indices if isinstance(columns, MatrixColumns) else ()),
            *columns,
        )

    def __getstate__(self) -> dict[str, Any]:
        # NumPy pickles only the elements of a view, and not its base.
        return self.__dict__ | {"shared_frame": None, "index": _remove_unused_labels(self.index)}

    @property
    def resident_columns(self) -> dict[str, Column]:
        return self.chunk.columns

    @property
    def is_self_contained(self) -> bool:
        return True

    def select(self, names: Sequence[str]) -> Source:
        return self

    def head(self) -> Chunk:
        return self.chunk

    def reduce[S](
        self, summarize: Callable[[Chunk], S], merge: Callable[[S, S], S], chunk_rows: int
    ) -> S:
        size = self.chunk.size
        if size <= chunk_rows:
            return summarize(self.chunk)
        # An even number of equal chunks balances the load on the threads.
        step = -(-size // (2 * -(-size // (2 * chunk_rows))))
        chunks = (self.chunk.slice_rows(begin, begin + step) for begin in range(0, size, step))
        width = len(self.names)
        if size * width < _THREADED_VALUES and chunk_rows * width > _SMALL_CHUNK_VALUES:
            return functools.reduce(merge, map(summarize, chunks))
        # The chunks in flight stay a small fraction of the data, however many cores there are.
        return functools.reduce(merge, map_on_threads(summarize, chunks, max(2, size // step // 8)))

    def unit(self, name: str) -> str | None:
        return self.units.get(name)

    def get_missing_markers(self, name: str) -> tuple[str, ...]:
        return self.missing_markers.get(name, ())

    def row_label(self, position: int) -> Any:
        return super().row_label(position) if self.row_labels is None else self.row_labels(position)


def _remove_unused_labels(index: Any) -> Any:
    """A slice of a pandas index can still hold the labels of the rows outside the slice."""
    if is_instance_of(index, "pandas", "MultiIndex"):
        index = index.remove_unused_levels()
        return index.set_levels([_remove_unused_labels(level) for level in index.levels])
    return (
        index.remove_unused_categories()
        if is_instance_of(index, "pandas", "CategoricalIndex")
        else index
    )


def _copy_or_borrow(chunk: Chunk, units: dict[str, str]) -> MemorySource:
    """Copy the caller's columns if they are small, and otherwise borrow them."""
    columns = chunk.columns
    width = len(columns) + (
        len(columns.column_indices) if isinstance(columns, MatrixColumns) else 0
    )
    if chunk.size * width > _COPIED_VALUES:
        return MemorySource(chunk, units, borrowed=True)
    for name, column in columns.items():
        if not isinstance(column, Categorical):
            columns[name] = column.copy()
    if isinstance(columns, MatrixColumns):
        columns.matrix = columns.matrix.copy(order="K")
    return MemorySource(chunk, units)


class TableSource(Source):
    """A frame or a mapping, of which only the selected columns are ever converted."""

    def __init__(self, table: Any) -> None:
        self.table = table
        self.is_pandas = is_instance_of(table, "pandas", "DataFrame")
        self.index = table.index if self.is_pandas else None
        self.is_mapping = not self.is_pandas and isinstance(table, Mapping)
        self.names = tuple(map(str, table)) if self.is_mapping else get_frame_names(table)

    def select(self, names: Sequence[str]) -> Source:
        units: dict[str, str] = {}
        if self.is_mapping:
            chunk = self._convert_mapping(names, units)
        else:
            chunk = convert_frame(self.table, names, units=units, present=self.names)
        source = _copy_or_borrow(chunk, units)
        if self.is_pandas and not source.is_snapshot:
            source.shared_frame = self.table.copy(deep=False)
        source.is_pandas, source.index = self.is_pandas, self.index
        return source

    def _convert_mapping(self, names: Sequence[str], units: dict[str, str]) -> Chunk:
        values_by_name = dict(zip(self.names, self.table.values(), strict=True))
        columns: dict[str, Column] = {}
        first_index = None
        for name in names or self.names[:1]:
            if is_instance_of(values_by_name[name], "pandas", "Series"):
                first_index = values_by_name[name].index if first_index is None else first_index
                _check_aligned(name, values_by_name[name].index, first_index)
            columns[name], unit = convert_column(values_by_name[name], name)
            if unit:
                units[name] = unit
        size = max(map(len, columns.values()), default=0)
        for name, column in columns.items():
            if np.isscalar(values_by_name[name]):
                columns[name] = column[np.zeros(size, dtype=np.intp)]
        _check_lengths(columns, size)
        return Chunk(columns, 0, size)

    def head(self) -> Chunk:
        return self.select(self.names).head()

    def reduce[S](
        self, summarize: Callable[[Chunk], S], merge: Callable[[S, S], S], chunk_rows: int
    ) -> S:
        return self.select(self.names).reduce(summarize, merge, chunk_rows)


def _check_lengths(columns: Mapping[str, Column], size: int) -> None:
    for name, column in columns.items():
        if len(column) != size:
            raise HatmatrixError(f"{name!r} has {len(column):,} values for {size:,} rows.")


@functools.lru_cache(maxsize=32)
def get_matrix_indices(width: int) -> dict[str, int]:
    """Map the column names of an unlabeled matrix (x1, x2, ...) to their indices."""
    return {f"x{index + 1}": index for index in range(width)}


def create_matrix_source(values: Any, indices: dict[str, int] | None = None) -> MemorySource:
    """Wrap a matrix as a source. A vector is one column, or one row if `indices` has several."""
    if is_sparse(values):
        raise HatmatrixError(
            "Only lasso and elastic_net fit to, and predict for, a sparse X. Pass X.toarray()."
        )
    try:
        if is_instance_of(values, "numpy.ma", "MaskedArray"):
            values = values.astype(np.float64).filled(np.nan)
        matrix = np.asarray(values)
        if matrix.dtype.kind not in "fiuc":
            matrix = matrix.astype(np.float64)
    except (TypeError, ValueError) as error:
        raise HatmatrixError(f"X must be a data frame or a matrix of numbers: {error}.") from None
    if matrix.ndim > 2 or matrix.dtype.kind == "c":
        raise HatmatrixError(f"X must be a real matrix, not {matrix.dtype} {matrix.shape}.")
    if matrix.ndim < 2:
        matrix = matrix.reshape((1, -1) if indices and len(indices) > 1 else (-1, 1))
    if indices is not None and matrix.shape[1] != len(indices):
        raise HatmatrixError(
            f"The new data has {matrix.shape[1]} columns, but the model takes {len(indices)}."
        )
    columns = MatrixColumns(matrix, indices or get_matrix_indices(matrix.shape[1]), {})
    return _copy_or_borrow(Chunk(columns, 0, len(matrix)), {})


class _ExtendedSource(Source):
    """A streamed source with additional columns that were passed as arrays, such as weights."""

    def __init__(self, source: Source, extra_columns: dict[str, Column]) -> None:
        self.source, self.extra_columns = source, extra_columns
        self.names = (*source.names, *extra_columns)
        self.is_pandas, self.index, self.remarks = source.is_pandas, source.index, source.remarks
        self.decimal = source.decimal

    @property
    def is_self_contained(self) -> bool:
        return self.source.is_self_contained

    def get_missing_markers(self, name: str) -> tuple[str, ...]:
        return self.source.get_missing_markers(name)

    def select(self, names: Sequence[str]) -> Source:
        return self

    def head(self) -> Chunk:
        return _append_columns(self.source.head(), self.extra_columns)

    def reduce[S](
        self, summarize: Callable[[Chunk], S], merge: Callable[[S, S], S], chunk_rows: int
    ) -> S:
        extra_columns = self.extra_columns
        summary, size = self.source.reduce(
            lambda chunk: (summarize(_append_columns(chunk, extra_columns)), chunk.size),
            lambda a, b: (merge(a[0], b[0]), a[1] + b[1]),
            chunk_rows,
        )
        _check_lengths(extra_columns, size)
        return summary

    def unit(self, name: str) -> str | None:
        return self.source.unit(name)

    def row_label(self, position: int) -> Any:
        return self.source.row_label(position)


def _append_columns(chunk: Chunk, extra_columns: dict[str, Column]) -> Chunk:
    end = chunk.start + chunk.size
    for name, column in extra_columns.items():
        if len(column) < end:
            raise HatmatrixError(f"{name!r} has {len(column):,} values, fewer than there are rows.")
    parts = {name: column[chunk.start : end] for name, column in extra_columns.items()}
    return Chunk(chunk.columns | parts, chunk.start, chunk.size)


def append_arrays(source: Source, arrays: Mapping[str, Any]) -> Source:
    """Add columns, each with one value per row, to a source whose columns are selected."""
    extra_columns = {}
    for name, values in arrays.items():
        if source.index is not None and is_instance_of(values, "pandas", "Series"):
            _check_aligned(name, values.index, source.index)
        column = convert_column(values, name)[0]
        extra_columns[name] = column if isinstance(column, Categorical) else column.copy()
    if not isinstance(source, MemorySource):
        return _ExtendedSource(source, extra_columns)
    _check_lengths(extra_columns, source.chunk.size)
    extended = object.__new__(type(source))
    extended.__dict__.update(
        source.__dict__, names=tuple(dict.fromkeys((*source.names, *extra_columns)))
    )
    extended.chunk = source.chunk.slice_rows(0, source.chunk.size)
    extended.chunk.columns.update(extra_columns)
    return extended


def _check_aligned(name: str, index: Any, expected: Any) -> None:
    """Reject an index for which alignment by position and by label would differ."""
    if len(index) == len(expected) and not index.equals(expected) and index.isin(expected).all():
        raise HatmatrixError(
            f"{name!r} has the data's index in another order. Reindex it, or pass an array."
        )
