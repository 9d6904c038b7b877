"""One or more files as a table. A late row may revise a format, which restarts the pass."""

import functools
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, compress, islice, pairwise
from typing import Any

import numpy as np

from hatmatrix.data.files.cell_formats import find_decimal_marks, is_number, parse_numbers
from hatmatrix.data.files.columns import RAW_PREFIX, FileColumn, TypeMismatchError, unify_formats
from hatmatrix.data.files.grid import Block, BlockJobs, Grid, ReadOptions, Request, index_names
from hatmatrix.data.files.inference import CellFormat
from hatmatrix.data.files.totals import SCREENED_ROWS, find_summary_rows, may_have_summary_rows
from hatmatrix.data.source import Chunk
from hatmatrix.data.stream import RestartPass, Table
from hatmatrix.errors import HatmatrixError, format_list

_MAX_SEARCHED_COLUMNS, _MAX_SEARCHED_CELLS = 8, 4_000_000


@dataclass
class RowLabels:
    """Maps the position of a data row to its spreadsheet row number. Each pass fills `blocks`."""

    files: list[tuple[str, int]]
    blocks: dict[tuple[int, int], tuple[Any, int]] = field(default_factory=dict)

    def __call__(self, position: int) -> int | str:
        starts = [first_row for _, first_row in self.files]
        for (file_index, _), (offsets, row_count) in sorted(self.blocks.copy().items()):
            if position < len(offsets):
                number = starts[file_index] + int(offsets[position])
                return f"{number} of {self.files[file_index][0]}" if len(starts) > 1 else number
            position -= len(offsets)
            starts[file_index] += row_count
        raise IndexError("The row has not been read.")


class FileReader:
    """Reads the blocks of one file without its summary rows."""

    def __init__(self, grid: Grid, options: ReadOptions, remarks: list[str]) -> None:
        self.grid, self.options, self.remarks = grid, options, remarks
        self.indices = index_names(grid.header)
        self.is_searched = options.totals == "keep" or bool(grid.dtypes)
        self.summary_rows: Collection[int] = ()

    def read_blocks(self, request: Request) -> BlockJobs:
        jobs = self.grid.iter_blocks(request, self.options.keeps_empty_rows)
        if not self.summary_rows:
            yield from jobs
            return
        start = 0
        for job in jobs:
            block = job()
            is_kept = ~np.isin(np.arange(len(block.offsets)) + start, list(self.summary_rows))
            start += len(is_kept)
            cells = {
                index: list(compress(each, is_kept))
                if isinstance(each, list)
                else each.filter(is_kept)
                for index, each in block.cells.items()
            }
            yield functools.partial(Block, cells, np.array(block.offsets)[is_kept], block.row_count)

    def select_searched_columns(self, used: Sequence[int]) -> dict[int, str]:
        """Return a request for the first numeric columns, starting with those in `used`."""
        grid, rows = self.grid, self.grid.sample[:: len(self.grid.sample) // 3 + 1]
        indices = dict.fromkeys([*used, *range(len(grid.header))])
        numeric = (i for i in indices if any(is_number(row[i].strip()) for row in rows))
        limit = min(_MAX_SEARCHED_COLUMNS, int(_MAX_SEARCHED_CELLS / (grid.expected_rows + 1)) + 1)
        mark = self.options.decimal or self.get_decimal_mark()
        return dict.fromkeys(islice(numeric, limit), mark)

    def search_summary_rows(self, used: Sequence[int]) -> None:
        """Find the summary rows of the whole file, and apply the option `totals`."""
        grid, request = self.grid, self.select_searched_columns(used)
        labels, parts = RowLabels([(grid.origin, grid.first_row)]), []
        for block_index, job in enumerate(self.read_blocks(request) if request else ()):
            block = job()
            labels.blocks[0, block_index] = block.offsets, block.row_count
            parts.append([parse_numbers(block.cells[i], mark) for i, mark in request.items()])
        summaries = find_summary_rows(np.hstack(parts).T) if parts else {}
        if summaries:
            noun = "rows" if len(summaries) > 1 else "row"
            listed = format_list(f"{labels(row)} ({name})" for row, name in summaries.items())
            if self.options.totals == "error":
                raise HatmatrixError(
                    f"{grid.origin} has totals or other summary statistics in {noun} "
                    f"{listed}. Give totals='drop' to omit them, or totals='keep' if they are data."
                )
            self.remarks.append(f"Dropped summary {noun} {listed} of {grid.origin}.")
        self.summary_rows, self.is_searched = summaries, True

    def get_decimal_mark(self) -> str:
        """Return the most frequent decimal mark of the first rows."""
        rows = self.grid.text_sample[:: len(self.grid.text_sample) // 5 + 1]
        cells = [cell for row in rows for cell in row[:20]]
        marks = Counter(find_decimal_marks(cells)) if "," in "".join(cells) else Counter(".")
        return max(",." if self.grid.separator == ";" else ".,", key=marks.__getitem__)

    def get_index(self, name: str) -> int:
        if name.startswith(RAW_PREFIX) and int(name[1:]) < len(self.grid.header):
            return int(name[1:])
        if name not in self.indices:
            raise HatmatrixError(f"{self.grid.origin} has no column {name!r}.")
        if self.indices[name] < 0:
            raise HatmatrixError(f"{self.grid.origin} has more than one column named {name!r}.")
        return self.indices[name]

    def build_column(self, name: str, peers: Sequence[int]) -> FileColumn:
        index, options = self.get_index(name), self.options
        if name.startswith(RAW_PREFIX):
            options = ReadOptions(decimal=None if self.grid.dtypes else options.decimal)
            if not self.grid.is_typed(index):
                options = replace(options, text={name: ()})
        rows = enumerate(self.grid.sample)
        sample = [row[index] for position, row in rows if position not in self.summary_rows]
        try:
            return FileColumn(self.grid, name, index, options, self.read_blocks, sample, peers)
        except HatmatrixError:
            if self.is_searched:
                raise
        self.search_summary_rows(peers)  # The invalid cell may be the label of a total.
        return self.build_column(name, peers)


class FileTable(Table):
    def __init__(self, grids: Sequence[Grid], options: ReadOptions) -> None:
        self.grids, self.options = grids, options
        self.remarks = [remark for grid in grids for remark in grid.remarks][:3]
        self.readers = [FileReader(grid, options, self.remarks) for grid in grids]
        self.names = tuple(self.readers[0].indices)
        self.expected_rows = sum(grid.expected_rows for grid in grids)
        self.row_labels: RowLabels = RowLabels([(grid.origin, grid.first_row) for grid in grids])
        self._columns: dict[str, list[FileColumn]] = {}
        self._reported_kinds: dict[str, str] = {}

    @property
    def decimal(self) -> str | None:  # type: ignore[override]
        formats = (part.formats for parts in self._columns.values() for part in parts)
        return self.options.decimal or ("," if (CellFormat("number", ","),) in formats else None)

    def with_empty_rows(self) -> FileTable:
        totals = "keep" if self.options.totals == "error" else self.options.totals
        return FileTable(self.grids, replace(self.options, keeps_empty_rows=True, totals=totals))

    def with_text_columns(self, names: Mapping[str, Collection[str]]) -> FileTable:
        """Read the columns in `names` as text, in which the given levels are never missing."""
        text = {**names, **self.options.text} if not all(g.dtypes for g in self.grids) else None
        return FileTable(self.grids, replace(self.options, text=text)) if text else self

    def with_default_decimal(self, mark: str) -> FileTable:
        return FileTable(self.grids, replace(self.options, default_decimal=mark))

    def get_missing_markers(self, name: str) -> tuple[str, ...]:
        return tuple(sorted({m for part in self._columns.get(name, ()) for m in part.markers if m}))

    def head(self, names: Sequence[str]) -> Chunk:
        parts = [_get_typical_part(each) for each in self._get_columns(names)]
        self._reported_kinds |= {part.name: part.kind for part in parts}
        return Chunk({part.name: part.convert_cells(part.empty_cells) for part in parts}, 0, 0)

    def unit(self, name: str) -> str | None:
        # The other used columns are unknown here, but the decimal mark does not affect the unit.
        table = self if name in self._columns else self.with_default_decimal(".")
        return _get_typical_part(table._get_columns([name])[0]).unit

    def iterate_pieces(self, names: Sequence[str]) -> Iterator[Callable[[], Chunk]]:
        columns = self._get_columns(names)
        for file_index, reader in enumerate(self.readers):
            parts = [each[file_index] for each in columns]
            # Raw columns come last, so their mode wins. A parsed column also accepts text.
            request = {part.index: part.mode for part in parts}
            unused = {}  # In a short file, these add evidence for or against summary rows.
            if not reader.is_searched and reader.grid.expected_rows <= SCREENED_ROWS:
                searched = reader.select_searched_columns(list(request))
                parsed = {part.index for part in parts if part.kind == "number"}
                unused = {index: mark for index, mark in searched.items() if index not in parsed}
            jobs: Any = pairwise(chain(reader.read_blocks(unused | request), [None]))
            for block_index, (job, following) in enumerate(jobs):
                key = file_index, block_index
                yield functools.partial(self._convert_block, job, key, parts, unused, not following)

    def _convert_block(
        self,
        job: Callable[[], Block],
        key: tuple[int, int],
        parts: list[FileColumn],
        unused: Request,
        is_last: bool,
    ) -> Chunk:
        block, reader = job(), self.readers[key[0]]
        self.row_labels.blocks[key] = block.offsets, block.row_count
        columns: dict[str, Any] = {}
        mismatches = []
        for part in parts:
            try:
                columns[part.name] = part.convert_cells(block.cells[part.index], key[1])
            except TypeMismatchError:
                mismatches.append(part)
        if mismatches:
            raise RestartPass(functools.partial(self._revise_formats, mismatches, *key))
        if not reader.is_searched:
            numbers = [columns[part.name] for part in parts if part.kind == "number"]
            numbers += [parse_numbers(block.cells[index], mark) for index, mark in unused.items()]
            numbers = [n for n in numbers if isinstance(n, np.ndarray)][:_MAX_SEARCHED_COLUMNS]
            if numbers and may_have_summary_rows(numbers, key[1] == 0, is_last):
                raise RestartPass(functools.partial(self._search_summary_rows, reader, parts))
        return Chunk(columns, 0, len(block.offsets))

    def _search_summary_rows(self, reader: FileReader, parts: list[FileColumn]) -> None:
        if not reader.is_searched:
            reader.search_summary_rows([part.index for part in parts])
        if reader.summary_rows:
            self._columns.clear()  # The labels of those rows must not affect the formats.

    def _revise_formats(self, parts: list[FileColumn], file_index: int, block_index: int) -> None:
        reader = self.readers[file_index]
        for part in parts:
            columns = self._columns.pop(part.name)  # If this fails, the next use fails too.
            try:
                part.revise_formats(block_index)
            except HatmatrixError:
                if reader.is_searched:
                    raise
                return self._search_summary_rows(reader, parts)
            kind = _get_typical_part(unify_formats(columns)).kind
            if (reported := self._reported_kinds.get(part.name, kind)) != kind:
                remedy = "Name it in text=." if kind == "text" else "Use one format for its cells."
                raise HatmatrixError(
                    f"Column {part.name!r} starts with a {reported}, but later rows of "
                    f"{part.grid.origin} hold {kind}. {remedy}"
                )
            self._columns[part.name] = columns

    def _get_columns(self, names: Sequence[str]) -> list[list[FileColumn]]:
        """Return the parts of each column, one for each file."""
        if new_names := [name for name in names if name not in self._columns]:
            parsed = [
                n for n in names if n not in self.options.text and not n.startswith(RAW_PREFIX)
            ]
            peers = [(reader, [reader.get_index(n) for n in parsed]) for reader in self.readers]
            for name in new_names:
                parts = [reader.build_column(name, indices) for reader, indices in peers]
                self._columns[name] = unify_formats(parts)
        return [self._columns[name] for name in names]


def _get_typical_part(parts: list[FileColumn]) -> FileColumn:
    return next((part for part in parts if not part.is_empty), parts[0])
