"""One column of one file: its format is inferred from the first rows and checked on the others."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import filterfalse, islice, repeat
from typing import Any

import numpy as np
lazy import polars as pl

from hatmatrix.data.columns import (
    DAYS,
    DURATION,
    MAX_EXACT_INTEGER,
    build_integer_column,
    format_label,
    format_time_unit,
)
from hatmatrix.data.files.cell_formats import (
    MISSING,
    MISSING_UNLESS_TEXT,
    QUOTED_NA,
    Cells,
    find_decimal_marks,
    normalize_label,
    parse_numbers,
    to_series,
)
from hatmatrix.data.files.grid import SAMPLE_ROWS, Block, Grid, ReadOptions, Request, is_value
from hatmatrix.data.files.inference import (
    MAX_LABELS,
    AmbiguousFormatError,
    CellFormat,
    Formats,
    infer_formats,
)
from hatmatrix.data.frames import convert_polars_series
from hatmatrix.data.source import LOGICAL_LEVELS, Categorical, Column
from hatmatrix.errors import HatmatrixError

#: The column named RAW_PREFIX + str(index) has the unconverted cells at that index.
RAW_PREFIX = "\0"
_MAX_INSPECTED_CELLS = 100_000
_TIME_ZONE = re.compile(r":\d\d[\d.,]*\s*(?:Z|UTC|[-+]\d\d[:\d]*)$")
_TYPE_KINDS = {"Date": "date", "Datetime": "time", "Duration": "duration", "Time": "duration"}
_TYPE_KINDS |= {"Boolean": "logical value"}

type BlockReader = Callable[[Request], Iterator[Callable[[], Block]]]


class TypeMismatchError(Exception):
    """A block has a cell that the inferred format of its column does not parse."""


class FileColumn:
    """`read_blocks` reads `grid` without its summary rows. `peers` are the other used columns."""

    def __init__(
        self,
        grid: Grid,
        name: str,
        index: int,
        options: ReadOptions,
        read_blocks: BlockReader,
        sample: Sequence[str],
        peers: Sequence[int],
    ) -> None:
        self.grid, self.name, self.index, self.options = grid, name, index, options
        self.read_blocks, self.peers, self.is_text = read_blocks, peers, name in options.text
        self.dtype = grid.dtypes[index] if grid.dtypes else None
        if grid.dtypes and self.dtype == pl.String and (options.decimal or options.date_format):
            self.dtype = None
        self.stored_kind = _TYPE_KINDS.get(type(self.dtype).__name__)
        self.empty_cells: Cells = [] if self.dtype is None else pl.Series(dtype=self.dtype)
        defaults = MISSING.difference(options.text.get(name, ())) if self.dtype is None else ()
        self.missing = options.missing_values.union(defaults)
        self.markers = set(self.missing.intersection(sample))
        self.counts = Counter(filterfalse(self.missing.__contains__, map(str.strip, sample)))
        self.inspected: set[int] = set()
        self.formats: Formats = ()
        self.level_order = grid.get_level_order(index)
        if self.dtype is not None and not self.is_text:
            kind = "number" if self.dtype.is_numeric() else self.stored_kind
            self.formats = (CellFormat(kind),) if kind else ()
        elif not self.is_text:
            self._infer_formats()

    @property
    def kind(self) -> str:
        return self.formats[0].kind if self.formats else "text"

    @property
    def is_empty(self) -> bool:
        if self.dtype is not None:
            return self.dtype == pl.Null
        return bool(self.formats) and self.counts.keys() <= MISSING_UNLESS_TEXT

    @property
    def unit(self) -> str | None:
        if self.kind == self.stored_kind:
            return convert_polars_series(self.empty_cells, self.name)[1]
        if self.kind == "time":
            return format_time_unit("UTC" if any(map(_TIME_ZONE.search, self.counts)) else None)
        return {"date": DAYS, "duration": DURATION}.get(self.kind)

    @property
    def mode(self) -> str:
        """The entry of this column in a `Request`."""
        if self.kind != "number":
            return "text" if self.formats else "labels"
        has_long_integers = max(map(len, self.counts), default=0) > 15
        if len(self.formats) > 1 or (has_long_integers and "".join(self.counts).isdigit()):
            return "integer"
        return self.formats[0].style or "."

    def _infer_formats(self) -> None:
        """Inspect further blocks while the column is empty or its format is ambiguous."""
        jobs = enumerate(self.read_blocks({self.index: "text"}))
        blocks = ((index, job()) for index, job in jobs if index not in self.inspected)
        while True:
            try:
                self.formats = infer_formats(self.counts, self.options, self._select_decimal_mark)
                if not self.is_empty or not (following := next(blocks, None)):
                    self.is_text = not self.formats and len(self.counts) > 2 * SAMPLE_ROWS
                    return
            except AmbiguousFormatError as error:
                is_final = error.is_final or len(self.counts) > _MAX_INSPECTED_CELLS
                if is_final or not (following := next(blocks, None)):
                    raise HatmatrixError(
                        f"{error.cell[:60]!r} in row {self._find_row(error.cell):,} of "
                        f"{self.grid.origin}, column {self.name!r}, {error.problem}"
                    ) from None
            self._inspect_block(*following)

    def revise_formats(self, block_index: int) -> None:
        if block_index in self.inspected:
            raise HatmatrixError(
                f"Column {self.name!r} of {self.grid.origin} has a different format from the same "
                "column in the other files."
            )
        job = next(islice(self.read_blocks({self.index: "text"}), block_index, None))
        self._inspect_block(block_index, job())
        self._infer_formats()

    def _inspect_block(self, block_index: int, block: Block) -> None:
        if block_index == 0 and not self.inspected:
            self.counts.clear()  # The block contains the sample.
        self.inspected.add(block_index)
        cells = ((cell or "").strip() for cell in block.cells[self.index])
        self.counts.update(cell for cell in cells if cell not in self.missing)

    def _find_row(self, cell: str) -> int:
        start = self.grid.first_row
        for job in self.read_blocks({self.index: "text"}):
            block = job()
            for offset, other in zip(block.offsets, block.cells[self.index], strict=True):
                if other and other.strip() == cell:
                    return start + int(offset)
            start += block.row_count
        raise HatmatrixError(f"{self.grid.origin} has changed since it was first read.")

    def _select_decimal_mark(self, cell: str) -> str | None:
        """Return the decimal mark for a `cell` such as 1.234, if the file gives evidence of it."""
        rows, separator = self.grid.text_sample[:30], self.grid.separator
        in_file = Counter(find_decimal_marks(other for row in rows for other in row[:100]))
        if separator == ",":  # Here a quoted "1,2" may be a decimal number or a list.
            count = sum("." in other for other in self.counts)
            return "." if in_file[","] <= in_file["."] + count // 4 else None
        used = (row[index] for row in rows for index in self.peers)
        if marks := set(find_decimal_marks(other for other in used if not re.match(r"0\d", other))):
            return marks.pop() if len(marks) == 1 else None
        usual = "," if separator == ";" else "."
        if self.options.default_decimal or usual not in cell:
            return self.options.default_decimal
        # An unused column may hold lists or codes, so it can only confirm the usual mark.
        if in_file or usual == ".":
            return usual if set(in_file) == {usual} else None
        is_fixed_point = all("," in other for other in self.counts)
        looks_grouped = re.search(r",\d\d0\b", " ".join(self.counts))
        return usual if is_fixed_point or not looks_grouped else None

    def convert_cells(self, cells: Cells, block_index: int = 0) -> Column:
        if self.is_text and self.name.startswith(RAW_PREFIX):
            cells = cells if isinstance(cells, list) else cells.fill_null("")
            raw = _encode_cells(cells, self.name)
            return Categorical(raw.codes, tuple(level.removesuffix("\v") for level in raw.levels))
        if not self.formats:
            return self._convert_labels(cells, block_index)
        if not len(cells) and self.dtype is None and self.kind != "logical value":
            return np.empty(0)
        values: Any
        if isinstance(cells, list) or cells.dtype == pl.String:
            values = self._parse_values(cells)
        elif cells.dtype == pl.Float64:
            values = cells.to_numpy()
        elif cells.dtype == pl.Date and self.kind == "time":
            values = convert_polars_series(cells.cast(pl.Datetime), self.name)[0]
        else:
            values = convert_polars_series(cells, self.name)[0]
        if (extra := list(self.options.missing_values)) and isinstance(values, np.ndarray):
            # Compare by value, so that -999 also matches -999.0.
            markers = self.formats[0].parse_cells(extra)
            if self.kind == "number":
                markers = np.where(np.isnan(markers), parse_numbers(extra, "."), markers)
            self.markers.update(np.compress(np.isin(markers, values), extra).tolist())
            is_missing = np.isin(values, markers)
            if values.dtype.kind in "iu":
                values = build_integer_column(values, is_missing)
            else:
                values = np.where(is_missing, np.nan, values)
        if self.kind == "logical value" and isinstance(values, np.ndarray):
            codes = np.nan_to_num(values, nan=-1).astype(np.int32)
            values = Categorical(codes, LOGICAL_LEVELS, True) if (codes < 0).any() else codes > 0
        return values

    def _parse_values(self, cells: Cells) -> Column:
        values, *others = (each.parse_cells(cells) for each in self.formats)
        for other in others:
            values[values != other] = np.nan
        if len(rows := np.flatnonzero(np.isnan(values))):
            rest = [cells[row] for row in rows] if isinstance(cells, list) else cells[rows].unique()
            markers = {(cell or "").strip() for cell in rest}
            if not markers <= self.missing | MISSING_UNLESS_TEXT:
                raise TypeMismatchError
            self.markers |= markers
        if self.kind == "number" and np.fmax.reduce(abs(values), initial=0) >= MAX_EXACT_INTEGER:
            for dtype in (pl.Int64, pl.UInt64):
                integers = to_series(cells).str.strip_chars().cast(dtype, strict=False)
                if integers.null_count() == len(rows):
                    return convert_polars_series(integers, self.name)[0]
            if all(map(str.isdigit, (labels := self._convert_labels(cells, -1)).levels)):
                return replace(labels, numeric=True)
        return values

    def _convert_labels(self, cells: Cells, block_index: int) -> Categorical:
        labels = _encode_cells(cells, self.name)
        names: Sequence[str | None] = labels.levels
        text = "".join(labels.levels)
        if self.dtype is None and not (text.isascii() and text.split() == [text]):
            names = [normalize_label(level) for level in labels.levels]
        if not self.missing.isdisjoint(names):
            pairs = list(zip(names, labels.levels, strict=True))
            self.markers |= self.missing & {name for name, level in pairs if level != QUOTED_NA}
            names = [None if n in self.missing and level != QUOTED_NA else n for n, level in pairs]
        if self.level_order or tuple(names) != labels.levels:
            order, is_ordered = self.level_order or (names, labels.ordered)
            excluded = self.missing if self.level_order else ()
            levels = tuple(n for n in dict.fromkeys(order) if n is not None and n not in excluded)
            indices: dict[str | None, int] = {level: i for i, level in enumerate(levels)}
            codes = np.array([*map(indices.get, names, repeat(-1)), -1], np.int32)[labels.codes]
            is_declared = labels.declared or bool(self.level_order)
            labels = Categorical(codes, levels, is_declared, ordered=is_ordered)
        if self.dtype is None and not self.is_text and block_index not in {*self.inspected, -1}:
            examples = labels.levels[:: len(labels.levels) // 100 + 1]
            if len(examples) > MAX_LABELS and 2 * sum(map(is_value, examples)) > len(examples):
                raise TypeMismatchError
        return labels


def _encode_cells(cells: Cells, name: str) -> Categorical:
    """Return `cells` as codes, with each distinct text unchanged as a level."""
    if not isinstance(cells, list) and cells.dtype.is_float():
        cells = ["" if cell is None else format_label(cell) for cell in cells]
    if isinstance(cells, list):
        indices = {cell: index for index, cell in enumerate(dict.fromkeys(cells))}
        return Categorical(np.fromiter(map(indices.get, cells), np.int32), tuple(indices))
    if not (cells.dtype in (pl.Categorical, pl.Enum, pl.Binary) or cells.dtype.is_nested()):
        cells = cells.cast(pl.String)
    labels: Any = convert_polars_series(cells, name)[0]
    return labels


def unify_formats(parts: list[FileColumn]) -> list[FileColumn]:
    """Give a column the same kind in all files."""
    typed = [part for part in parts if not part.is_empty] or parts
    model = max(typed, key=lambda part: (part.kind == "text", part.kind == "time"))
    has_one_order = len({part.level_order for part in typed}) == 1
    for part in parts:
        part.level_order = model.level_order if has_one_order else None
        if part.kind == model.kind:
            continue
        if part.is_empty:
            part.formats = model.formats
        elif (part.kind, model.kind) == ("date", "time"):
            part.formats = tuple(replace(each, kind="time") for each in part.formats)
        elif model.kind == "text" and part.dtype is None and len(part.counts) <= MAX_LABELS:
            part.formats = ()
        else:
            example = repr(next(iter(model.counts))) if model.counts else model.dtype
            raise HatmatrixError(
                f"Column {part.name!r} holds a {part.kind} in {part.grid.origin}, but {example} in "
                f"{model.grid.origin}. Name it in text= if it holds labels."
            )
    return parts
