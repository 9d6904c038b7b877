"""The columns that `analyze` reads, held in memory with the user's row labels."""

import datetime
import operator
import zoneinfo
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from hatmatrix.analysis.dataset import MAX_VALUES
from hatmatrix.core.types import Floats, Ints
from hatmatrix.data.columns import (
    DAYS,
    concatenate_columns,
    convert_to_categorical,
    format_label,
    get_time_zone,
    is_time_unit,
)
from hatmatrix.data.memory import MemorySource
from hatmatrix.data.source import Categorical, Chunk, Column, Source
from hatmatrix.design.scan import CHUNK_ROWS, scan_source
from hatmatrix.errors import HatmatrixError
from hatmatrix.formula.times import SECONDS_PER_DAY
from hatmatrix.reporting.numbers import format_number


@dataclass(frozen=True, eq=False)
class InputTable:
    """`positions` has the zero-based index of each row in `origin`."""

    columns: dict[str, Column]
    units: dict[str, str]
    positions: Ints
    origin: Source

    def __len__(self) -> int:
        return len(self.positions)

    @property
    def source(self) -> MemorySource:
        source = MemorySource(Chunk(self.columns, 0, len(self)), self.units)
        source.is_pandas, source.decimal = self.origin.is_pandas, self.origin.decimal
        if self.origin.index is not None:
            source.index = self.origin.index[self.positions]
        source.row_labels = partial(_get_row_label, self.origin, self.positions)
        return source

    def select_rows(self, rows: Any) -> InputTable:
        columns = {name: values[rows] for name, values in self.columns.items()}
        return replace(self, columns=columns, positions=self.positions[rows])

    def replace_column(self, name: str, values: Column) -> InputTable:
        return replace(self, columns=self.columns | {name: values})

    def get_numbers(self, name: str) -> Floats | None:
        """Return a numeric column as float64, or None for labels and logical values."""
        column = self.columns[name]
        if isinstance(column, Categorical) or column.dtype.kind == "b":
            return None
        return column.astype(np.float64, copy=False)

    def get_day_length(self, name: str) -> float | None:
        """Return one day in the units of a date or timestamp column, or None for other columns."""
        unit = self.units.get(name)
        return 1.0 if unit == DAYS else float(SECONDS_PER_DAY) if is_time_unit(unit) else None

    def convert_to_datetime(self, name: str, value: float) -> datetime.datetime:
        seconds = round(value * SECONDS_PER_DAY / (self.get_day_length(name) or 1.0))
        time = datetime.datetime(1970, 1, 1, tzinfo=datetime.UTC) + datetime.timedelta(0, seconds)
        if zone := get_time_zone(self.units.get(name)):
            with suppress(zoneinfo.ZoneInfoNotFoundError):
                is_offset = zone[0] in "+-"
                offset = datetime.datetime.strptime(zone, "%z").tzinfo if is_offset else None
                time = time.astimezone(offset or zoneinfo.ZoneInfo(zone))
        return time

    def format_value(self, name: str, value: Any) -> str:
        """Format a number, date or timestamp of a column, or the level whose code is `value`."""
        if (values := self.get_numbers(name)) is None:
            return convert_to_categorical(self.columns[name]).levels[int(value)]
        if (day_length := self.get_day_length(name)) is None:
            label = format_label(value)
            return label if len(label) <= 6 else format_number(float(value), 4)
        has_time_of_day = (np.diff(values[:100]) % day_length > 0).any()
        time = self.convert_to_datetime(name, value)
        return time.strftime("%Y-%m-%d %H:%M" if has_time_of_day else "%Y-%m-%d")


def _get_row_label(origin: Source, positions: Ints, index: int) -> Any:
    return origin.row_label(int(positions[index]))


def collect_table(source: Source, names: Sequence[str]) -> InputTable:
    """Copy the columns `names`, which `source` has selected, into memory."""
    row_count = source.row_count or source.reduce(
        lambda chunk: chunk.size, operator.add, CHUNK_ROWS
    )
    if row_count * len(names) > MAX_VALUES:
        raise HatmatrixError(
            f"The data has {row_count:,} rows by {len(names):,} columns, and the limit of analyze "
            f"is {MAX_VALUES:,} values. Pass a sample of the rows."
        )
    parts = scan_source(
        source,
        lambda chunk: [[chunk.columns[name] for name in names]],
        operator.iadd,
        row_count if source.resident_columns is not None and row_count else CHUNK_ROWS,
    )
    columns = {
        name: concatenate_columns([part[index] for part in parts])
        for index, name in enumerate(names)
    }
    units = {name: unit for name in names if (unit := source.unit(name))}
    return InputTable(columns, units, np.arange(row_count), source)


def sample_rows(rows: Ints, count: int, seed: int = 0) -> Ints:
    """Return a random sample of `count` of the `rows` in their order, or all if there are fewer."""
    if len(rows) <= count:
        return rows
    return rows[np.sort(np.random.default_rng(seed).choice(len(rows), count, replace=False))]
