"""Conversion of the dates and times in new data to the units of a fit."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from hatmatrix.data.columns import DAYS, UNKNOWN_ZONE_SECONDS, get_time_zone, is_time_unit
from hatmatrix.data.source import Chunk, Source
from hatmatrix.errors import HatmatrixError


def convert_units(source: Source, units: Mapping[str, str]) -> Source:
    """Return `source` with its date and time columns in `units`. Plain numbers are unchanged."""
    for name, unit in units.items():
        if (actual := source.unit(name)) in (None, unit):
            continue
        if not all(u == DAYS or is_time_unit(u) for u in (actual, unit)):
            raise HatmatrixError(
                f"{name!r} counted {unit} in the fit, but counts {actual} here. "
                "Give it the same type."
            )
        zone, actual_zone = get_time_zone(unit), get_time_zone(actual)
        if unit not in (DAYS, UNKNOWN_ZONE_SECONDS) and (zone is None) != (actual_zone is None):
            fitted, given = (
                f"time zone {z!r}" if z else "no time zone" for z in (zone, actual_zone)
            )
            raise HatmatrixError(f"{name!r} had {fitted} in the fit, but has {given} here.")
        if DAYS in (actual, unit):
            source = _ConvertedSource(source, name, unit)
    return source


class _ConvertedSource(Source):
    """A source whose column `name` is converted from days to seconds, or the reverse."""

    def __init__(self, source: Source, name: str, unit: str) -> None:
        self.source, self.name, self.target_unit = source, name, unit
        self.names, self.is_pandas, self.index = source.names, source.is_pandas, source.index

    def select(self, names: Sequence[str]) -> Source:
        return convert_units(self.source.select(names), {self.name: self.target_unit})

    def head(self) -> Chunk:
        return self.source.head()

    def unit(self, name: str) -> str | None:
        return self.target_unit if name == self.name else self.source.unit(name)

    def row_label(self, position: int) -> Any:
        return self.source.row_label(position)

    def reduce[S](
        self, summarize: Callable[[Chunk], S], merge: Callable[[S, S], S], chunk_rows: int
    ) -> S:
        converted = functools.partial(_summarize_converted, summarize, self.name, self.target_unit)
        return self.source.reduce(converted, merge, chunk_rows)


def _summarize_converted(summarize: Any, name: str, unit: str, chunk: Chunk) -> Any:
    values: Any = chunk.columns[name]
    values = values / 86400 if unit == DAYS else values * 86400
    return summarize(Chunk({**chunk.columns, name: values}, chunk.start, chunk.size))
