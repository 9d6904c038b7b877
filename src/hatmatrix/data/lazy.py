"""A polars LazyFrame as a source: its query runs in batches, for the columns in use."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

lazy import polars as pl

from hatmatrix.data.frames import convert_frame
from hatmatrix.data.source import Chunk
from hatmatrix.data.stream import StreamSource, Table
from hatmatrix.errors import HatmatrixError
from hatmatrix.runtime.fork_safety import require_polars

_BATCH_CELLS = 1 << 20
_MIN_BATCH_ROWS = 256


def create_lazy_source(frame: pl.LazyFrame) -> StreamSource:
    return StreamSource(LazyTable(frame, "The LazyFrame"))


@contextmanager
def translate_polars_errors(origin: str) -> Iterator[None]:
    try:
        yield
    except (pl.exceptions.PolarsError, OSError) as error:
        raise HatmatrixError(f"{origin} cannot be read: {error}") from error


class LazyTable(Table):
    def __init__(self, frame: pl.LazyFrame, origin: str) -> None:
        require_polars(origin)
        self.frame, self.origin = frame, origin
        with translate_polars_errors(origin):
            self.schema = frame.collect_schema()
        self.names = self.schema.names()

    @functools.cached_property
    def empty(self) -> pl.DataFrame:
        return self.schema.to_frame()

    def unit(self, name: str) -> str | None:
        units: dict[str, str] = {}
        if self.schema[name].is_temporal():
            convert_frame(self.empty, [name], units=units)
        return units.get(name)

    def head(self, names: Sequence[str]) -> Chunk:
        return convert_frame(self.empty, names)

    def iterate_pieces(self, names: Sequence[str]) -> Iterator[Callable[[], Chunk]]:
        for batch in self.iterate_batches(names):
            yield functools.partial(convert_frame, batch, names, 0)

    def iterate_batches(self, names: Sequence[str]) -> Iterator[pl.DataFrame]:
        # Select by position, since polars reads some names as regexes. A row count needs a column.
        positions = {name: position for position, name in enumerate(self.names)}
        query = self.frame.select(pl.nth([positions[name] for name in names] or [0]))
        with translate_polars_errors(self.origin):
            batches = self._execute_query(
                query, max(_BATCH_CELLS // (len(names) + 1), _MIN_BATCH_ROWS)
            )
            first = next(batches, None)
            yield self.empty if first is None else first
            del first
            yield from batches

    def _execute_query(self, query: pl.LazyFrame, rows: int) -> Iterator[pl.DataFrame]:
        return iter(query.collect_batches(chunk_size=rows))
