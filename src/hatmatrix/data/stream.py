"""Tables read in pieces: once if the selected columns are small, otherwise on each pass."""

import functools
import operator
import sys
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from hatmatrix.data.columns import concatenate_columns
from hatmatrix.data.memory import MemorySource
from hatmatrix.data.source import Categorical, Chunk, Column, Source, SourceUnavailableError
from hatmatrix.errors import HatmatrixError
from hatmatrix.runtime.progress import track_progress
from hatmatrix.runtime.threads import map_on_threads

# The largest selection that a source caches. A larger limit would take some fits near 1 GB.
MAX_CACHED_BYTES = 256 << 20
# Up to this many values, joining the pieces costs less than the threads of one pass over them.
_JOINED_VALUES = 1 << 20
# Each worker holds a few pieces, so their number bounds the memory.
_MAX_WORKERS = 8


class RestartPass(Exception):
    """A later row requires earlier rows to be parsed differently. `revise` applies the change."""

    def __init__(self, revise: Callable[[], None]) -> None:
        self.revise = revise


class Table(ABC):
    """Rows stored outside this process's memory."""

    names: Sequence[str]
    remarks: Sequence[str] = ()
    #: The approximate row count, if it is known without reading the rows.
    expected_rows: float | None = None
    #: A small picklable object that maps a row's position to its label in messages.
    row_labels: Callable[[int], int | str] | None = None
    #: The decimal mark of a text file, which is known after a pass.
    decimal: str | None = None

    @abstractmethod
    def iterate_pieces(self, names: Sequence[str]) -> Iterator[Callable[[], Chunk]]:
        """Yield at least one job, each returning the next rows. Jobs may run on any thread."""

    @abstractmethod
    def head(self, names: Sequence[str]) -> Chunk:
        """As `Source.head`."""

    @abstractmethod
    def unit(self, name: str) -> str | None:
        """As `Source.unit`."""

    def with_empty_rows(self) -> Table:
        """As `Source.with_empty_rows`."""
        return self

    def with_text_columns(self, names: Mapping[str, Sequence[str]]) -> Table:
        """As `Source.with_text_columns`."""
        return self

    def with_default_decimal(self, mark: str) -> Table:
        """As `Source.with_default_decimal`."""
        return self

    def get_missing_markers(self, name: str) -> tuple[str, ...]:
        """As `Source.get_missing_markers`."""
        return ()


class _CachedTable(Table):
    """The selected columns of a table, with no reference to its file, query or other columns."""

    def __init__(self, source: StreamSource, chunks: Sequence[Chunk]) -> None:
        self.names, self.chunks = source.names, chunks
        self.row_labels, self.decimal = source.table.row_labels, source.table.decimal
        self.metadata = source.wrap_chunk(source.head().slice_rows(0, 0))

    def iterate_pieces(self, names: Sequence[str]) -> Iterator[Callable[[], Chunk]]:
        return (functools.partial(_select_columns, chunk, names) for chunk in self.chunks)

    def head(self, names: Sequence[str]) -> Chunk:
        return _select_columns(self.metadata.head(), names)

    def unit(self, name: str) -> str | None:
        return self.metadata.unit(name)

    def get_missing_markers(self, name: str) -> tuple[str, ...]:
        return self.metadata.get_missing_markers(name)


class StreamSource(Source):
    """A selection of a table's columns, cached after one pass if they fit in `MAX_CACHED_BYTES`."""

    #: A Python expression that opens the same files again, or "" if there is none.
    call: str = ""

    def __init__(self, table: Table, names: Sequence[str] | None = None) -> None:
        self.table, self.remarks, self.decimal = table, table.remarks, table.decimal
        self.names = tuple(table.names if names is None else names)
        self.may_cache = (table.expected_rows or 0) * len(self.names) * 8 < MAX_CACHED_BYTES
        self._name_set = frozenset(self.names)
        self._cached_pieces: Sequence[Chunk] = ()
        self._cached_head: Chunk | None = None
        self._was_read = False

    def __getstate__(self) -> dict[str, Any]:
        if not self._cached_pieces:
            return self.__dict__
        return self.__dict__ | {"table": _CachedTable(self, self._cached_pieces)}

    @property
    def is_self_contained(self) -> bool:
        return bool(self._cached_pieces)

    def select(self, names: Sequence[str]) -> Source:
        source = StreamSource(self.table, names)
        source._cached_pieces = [_select_columns(piece, names) for piece in self._cached_pieces]
        source._prefetch_pieces()
        pieces = source._cached_pieces
        row_count = sum(piece.size for piece in pieces)
        if not pieces or row_count * len(names) > _JOINED_VALUES:
            return source
        parts = {name: [piece.columns[name] for piece in pieces] for name in names}
        columns = {
            name: concatenate_columns(each) if len(each) > 1 else each[0]
            for name, each in parts.items()
        }
        return source.wrap_chunk(Chunk(columns, 0, row_count))

    def wrap_chunk(self, chunk: Chunk) -> MemorySource:
        """Return a source of the rows in `chunk`, with this source's metadata."""
        units = {name: unit for name in self.names if (unit := self.table.unit(name))}
        source = MemorySource(chunk, units)
        source.remarks, source.decimal = self.remarks, self.table.decimal
        source.row_labels = self.table.row_labels
        source.missing_markers = {name: self.get_missing_markers(name) for name in self.names}
        return source

    def with_empty_rows(self) -> StreamSource:
        return self._replace_table(self.table.with_empty_rows())

    def with_text_columns(self, names: Mapping[str, Sequence[str]]) -> StreamSource:
        return self._replace_table(self.table.with_text_columns(names))

    def with_default_decimal(self, mark: str) -> StreamSource:
        return self._replace_table(self.table.with_default_decimal(mark))

    def row_label(self, position: int) -> Any:
        return position if self.table.row_labels is None else self.table.row_labels(position)

    def _replace_table(self, table: Table) -> StreamSource:
        return self if table is self.table else StreamSource(table, self.names)

    def unit(self, name: str) -> str | None:
        return self.table.unit(name) if name in self._name_set else None

    def get_missing_markers(self, name: str) -> tuple[str, ...]:
        return self.table.get_missing_markers(name) if name in self._name_set else ()

    def head(self) -> Chunk:
        if self._cached_head is None:
            self._prefetch_pieces()
            self._cached_head = self.table.head(self.names)
        return self._cached_head

    def _prefetch_pieces(self) -> None:
        """Read what will be cached anyway, since a late row may change a column's type."""
        if self.table.expected_rows is not None and self.may_cache and not self._cached_pieces:
            self.consume_chunks(lambda chunks: deque(chunks, maxlen=0), sys.maxsize)

    def reduce[S](
        self, summarize: Callable[[Chunk], S], merge: Callable[[S, S], S], chunk_rows: int
    ) -> S:
        return self.consume_chunks(
            lambda chunks: functools.reduce(merge, map_on_threads(summarize, chunks, _MAX_WORKERS)),
            chunk_rows,
        )

    def consume_chunks[S](self, consumer: Callable[[Iterator[Chunk]], S], chunk_rows: int) -> S:
        """Pass the chunks in order to `consumer`, which may be interrupted and called again."""
        while True:
            try:
                with track_progress("Reading", self.table.expected_rows) as advance:
                    return consumer(self._iterate_chunks(chunk_rows, advance))
            except RestartPass as restart:
                self._cached_pieces, self._cached_head = (), None
                restart.revise()

    def _iterate_chunks(self, chunk_rows: int, advance: Callable[[int], None]) -> Iterator[Chunk]:
        is_empty = True
        for piece in self._cached_pieces or self._read_pieces():
            for begin in range(0, piece.size, chunk_rows):
                is_empty = False
                yield piece.slice_rows(begin, begin + chunk_rows)
            advance(piece.size)
        if is_empty:
            yield piece

    def _read_pieces(self) -> Iterator[Chunk]:
        pieces: list[Chunk] = []
        start = byte_count = 0
        try:
            for piece in map_on_threads(
                operator.call, self.table.iterate_pieces(self.names), _MAX_WORKERS
            ):
                piece.start, start = start, start + piece.size
                byte_count += sum(map(_count_bytes, piece.columns.values()))
                self.may_cache &= byte_count <= MAX_CACHED_BYTES
                if self.may_cache:
                    pieces.append(piece)
                else:
                    pieces.clear()
                yield piece
        except HatmatrixError as error:
            if self._was_read:
                raise SourceUnavailableError(str(error)) from error
            raise
        self._cached_pieces, self._was_read, self.decimal = pieces, True, self.table.decimal


def _select_columns(chunk: Chunk, names: Sequence[str]) -> Chunk:
    return Chunk({name: chunk.columns[name] for name in names}, chunk.start, chunk.size)


def _count_bytes(column: Column) -> int:
    if isinstance(column, Categorical):
        return column.codes.nbytes + sum(map(len, column.levels)) + 60 * len(column.levels)
    return column.nbytes
