"""A Dask DataFrame as a source: each partition is summarized on the worker that holds it."""

import copy
import copyreg
import functools
import itertools
import operator
import types
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

lazy import dask

from hatmatrix.data.columns import convert_to_categorical, find_missing
from hatmatrix.data.frames import convert_frame, get_frame_names
from hatmatrix.data.source import Categorical, Chunk, Column, Source, SourceUnavailableError
from hatmatrix.errors import HatmatrixError
from hatmatrix.runtime.threads import use_single_blas_thread

_MERGE_FAN_IN = 8

# A closure is sent to the workers with its globals, which can include unresolved lazy imports.
copyreg.pickle(types.LazyImportType, lambda proxy: (operator.getitem, ([proxy.resolve()], 0)))


def create_dask_source(frame: Any) -> Source:
    return DaskSource(frame, get_frame_names(frame))


@dataclass
class _PartitionSchema:
    """A partition's row count, and an empty copy of each column that is not entirely missing."""

    size: int
    columns: dict[str, Column]
    units: dict[str, str]


class DaskSource(Source):
    """Runs on whichever scheduler or client is active at each pass."""

    def __init__(self, frame: Any, names: Sequence[str]) -> None:
        self.frame, self.names = frame, names

    def select(self, names: Sequence[str]) -> Source:
        labels = dict(zip(get_frame_names(self.frame), self.frame.columns, strict=True))
        # A row count needs at least one column.
        return DaskSource(self.frame[[labels[name] for name in names or self.names[:1]]], names)

    @functools.cached_property
    def _partitions(self) -> list[Any]:
        # The default shuffles ("disk" and "p2p") order a partition's rows differently on each pass.
        with dask.config.set({"dataframe.shuffle.method": "tasks"}):
            return self.frame.to_delayed()

    @functools.cached_property
    def _schemas(self) -> Sequence[_PartitionSchema]:
        """Computed in a separate pass, since row positions continue across partitions."""
        describe = dask.delayed(functools.partial(_describe_partition, self.names))
        return dask.compute(*map(describe, self._partitions))

    @functools.cached_property
    def _column_types(self) -> dict[str, Column]:
        declared = convert_frame(self.frame._meta, self.names).columns
        return {
            name: _infer_common_type(name, self._schemas, declared[name]) for name in self.names
        }

    def head(self) -> Chunk:
        return Chunk(dict(self._column_types), 0, 0)

    def unit(self, name: str) -> str | None:
        return next((part.units[name] for part in self._schemas if name in part.units), None)

    def reduce[S](
        self, summarize: Callable[[Chunk], S], merge: Callable[[S, S], S], chunk_rows: int
    ) -> S:
        sizes = [part.size for part in self._schemas]
        if not any(sizes):
            return summarize(self.head())
        # One task holds the functions, so they are sent once and not once for each partition.
        job = dask.delayed(
            _ReductionJob(self._column_types, summarize, merge, chunk_rows), traverse=False
        )
        starts = itertools.accumulate(sizes, initial=0)
        level = [
            dask.delayed(_ReductionJob.summarize_partition)(job, partition, start, size)
            for partition, start, size in zip(self._partitions, starts, sizes, strict=False)
            if size
        ]
        while len(level) > 1:
            level = [
                dask.delayed(_ReductionJob.merge_summaries)(
                    job, *level[first : first + _MERGE_FAN_IN]
                )
                for first in range(0, len(level), _MERGE_FAN_IN)
            ]
        try:
            summary = level[0].compute()
        except FileNotFoundError as error:
            raise SourceUnavailableError(f"The Dask DataFrame cannot be read: {error}.") from error
        if isinstance(summary, HatmatrixError):
            raise summary
        return summary


def _describe_partition(names: Sequence[str], partition: Any) -> _PartitionSchema:
    units: dict[str, str] = {}
    columns = convert_frame(partition, names, units=units).columns
    # Indexing with a list copies, so the result does not reference the rows.
    present = {name: each[[]] for name, each in columns.items() if not find_missing(each).all()}
    for name, column in present.items():
        if isinstance(column, Categorical) and not column.declared:
            present[name] = replace(column, levels=())
    return _PartitionSchema(len(partition), present, units)


def _infer_common_type(name: str, schemas: Sequence[_PartitionSchema], default: Column) -> Column:
    columns = [part.columns[name] for part in schemas if name in part.columns] or [default]
    labels = [column for column in columns if isinstance(column, Categorical)]
    if not labels:
        return columns[0]
    if all(column.numeric for column in labels):  # integers above 2**53 with missing values
        return labels[0]
    if any(not isinstance(column, Categorical) and column.dtype.kind != "b" for column in columns):
        raise HatmatrixError(f"{name!r} holds numbers in some partitions and labels in others.")
    first = labels[0]
    if all(column.levels == first.levels for column in labels):
        return first
    # Categories that were inferred per partition have no declared order.
    levels = (level for column in labels for level in column.levels)
    numeric = all(level.removeprefix("-").replace(".", "", 1).isdecimal() for level in levels)
    return Categorical(first.codes, (), numeric=numeric)


class _ReductionJob:
    def __init__(
        self,
        column_types: dict[str, Column],
        summarize: Callable[[Chunk], Any],
        merge: Callable[[Any, Any], Any],
        chunk_rows: int,
    ) -> None:
        self.column_types, self.summarize, self.merge = column_types, summarize, merge
        self.chunk_rows = chunk_rows

    def summarize_partition(self, partition: Any, start: int, size: int) -> Any:
        if len(partition) != size:
            raise SourceUnavailableError(
                f"The Dask DataFrame has changed since it was first read: the partition at row "
                f"{start:,} had {size:,} rows and now has {len(partition):,}."
            )
        chunk = convert_frame(partition, list(self.column_types), start)
        for name, column_type in self.column_types.items():
            if isinstance(column_type, Categorical):
                chunk.columns[name] = _convert_categorical(column_type, chunk.columns[name])
        parts = (
            chunk.slice_rows(begin, begin + self.chunk_rows)
            for begin in range(0, size, self.chunk_rows)
        )
        try:
            with use_single_blas_thread():
                return functools.reduce(self.merge, map(self.summarize, parts))
        except HatmatrixError as error:
            return error  # returned, so that the error of the first partition is reported

    def merge_summaries(self, *summaries: Any) -> Any:
        for summary in summaries:
            if isinstance(summary, HatmatrixError):
                return summary
        # A merge may modify its arguments, which Dask reuses if it loses a worker.
        return functools.reduce(self.merge, copy.deepcopy(summaries))


def _convert_categorical(column_type: Categorical, column: Column) -> Categorical:
    labels = convert_to_categorical(column)
    return replace(column_type, codes=labels.codes, levels=labels.levels)
