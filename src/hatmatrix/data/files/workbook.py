"""A worksheet of an Excel workbook, which is read whole."""

import functools
import io
import logging
import re
from typing import Any, NamedTuple
lazy import zipfile
lazy from xml.etree import ElementTree

import numpy as np
lazy import fastexcel
lazy import polars as pl
lazy from xlsxwriter.utility import xl_cell_to_rowcol

from hatmatrix.core.types import Floats
from hatmatrix.data.files.cell_formats import Cells
from hatmatrix.data.files.grid import SAMPLE_ROWS, Block, BlockJobs, Grid, ReadOptions, Request
from hatmatrix.data.files.stored import StoredFile
from hatmatrix.errors import HatmatrixError, suggest_choice
from hatmatrix.runtime.fork_safety import require_polars
from hatmatrix.runtime.threads import map_on_threads

# Without a handler, fastexcel reports each empty column on standard error.
logging.getLogger("fastexcel").addHandler(logging.NullHandler())

_PRINTED_NUMBER = r"^-?(0|[1-9]\d*)(\.\d{0,8}[1-9])?$"  # fastexcel rounds text to nine decimals.
_AMBIGUOUS_NUMBER = re.compile(r"-?[1-9]\d{0,2}\.\d{3}|\d\d?\.\d{4}|\d{4}\.\d\d?")
_EUROPEAN_NUMBER = r"^-?([\d.]+,\d+|\d{1,3}(\.\d{3}){2,})$"
_TIMESTAMP = r"^(\d{4}-\d\d-\d\d) (\d\d):"
_MIDNIGHT = r"^(\d{4}-\d\d-\d\d) 00:00:00(\.0+)?$"


class _Sheet(NamedTuple):
    """Cells by column and row. `numbers` is NaN wherever `texts` is not empty."""

    numbers: Floats
    texts: Any
    source: Any


class WorkbookGrid(Grid):
    def __init__(self, file: StoredFile, options: ReadOptions) -> None:
        require_polars(file.origin)
        self.file, self.decimal, content = file, options.decimal, file.read_bytes()
        try:
            try:
                sheet, has_others = _load_sheet(content, options, file.origin)
            except fastexcel.CalamineError:
                sheet, has_others = _load_sheet(_replace_errors(content), options, file.origin)
        except (fastexcel.FastExcelError, zipfile.BadZipFile) as error:
            cause = str(error).splitlines()[0]
            raise HatmatrixError(f"{file.origin} is not a readable workbook: {cause}") from error
        self.numbers, self.texts, title = sheet.numbers, sheet.texts, sheet.source.name
        self.origin = f"{file.origin} (sheet {title!r})" if has_others else file.origin
        is_filled = np.array(~np.isnan(self.numbers).all(axis=0))
        for row in np.flatnonzero(~is_filled):
            is_filled[row] = any(map(str.strip, self.texts[:, row]))
        is_filled[: (options.header_row or 1) - 1] = False
        rows = np.flatnonzero(is_filled[: options.last_row])
        first = rows[:SAMPLE_ROWS]
        numbered = list(zip((first + 1).tolist(), self._format_rows(first), strict=True))
        guesses = [f"sheet={title!r}"] if options.sheet is None and has_others else []
        start = self.locate_header(numbered, options.header_row, guesses)
        self.rows, self.sample = rows[start:], [row for _, row in numbered[start:]]
        is_blank = (np.isnan(self.numbers) & (self.texts == ""))[:, self.rows]
        if content.startswith(b"PK") and (is_blank[:, 1:] & ~is_blank[:, :-1]).any():
            self._fill_merged_cells(content, sheet.source)
        self.text_sample = self.texts[:, self.rows[:SAMPLE_ROWS]].T.tolist()
        self.expected_rows = len(self.rows)

    def _fill_merged_cells(self, content: bytes, source: Any) -> None:
        """Copy the value of each merged range of data cells down its first column."""
        first_column = source.available_columns()[0].absolute_index
        for first, last in _find_merged_ranges(content, source.name):
            (top, column), (bottom, _) = map(xl_cell_to_rowcol, (first.decode(), last.decode()))
            column -= first_column
            if self.first_row - 1 <= top < self.texts.shape[1] and 0 <= column < len(self.texts):
                for cells in (self.numbers, self.texts):
                    cells[column, top : bottom + 1] = cells[column, top]
        self.sample = self._format_rows(self.rows[:SAMPLE_ROWS])

    def _format_rows(self, rows: Any) -> list[tuple[str, ...]]:
        columns = (self._format_cells(index, rows) for index in range(len(self.texts)))
        return list(zip(*columns, strict=True))

    def _format_cells(self, index: int, rows: Any, is_label: bool = False) -> list[str]:
        """Return cells as text. An exponent keeps a stored 1.234 from being ambiguous."""
        cells = self.texts[index, rows].tolist()
        for row, number in enumerate(self.numbers[index, rows].tolist()):
            if number == number:
                text = repr(number).removesuffix(".0")
                text += "e0" * bool(not is_label and _AMBIGUOUS_NUMBER.fullmatch(text))
                cells[row] = text.replace(".", self.decimal or ".")
        return cells

    def is_typed(self, index: int) -> bool:
        texts = set(self.texts[index, self.rows]) - {""}
        is_date = re.compile(r"\d{4}-\d\d-\d\d( [\d:.]+)?").fullmatch
        has_numbers = not np.isnan(self.numbers[index, self.rows]).all()
        return not texts or (not has_numbers and all(map(is_date, texts)))

    def iter_blocks(self, request: Request, keeps_empty_rows: bool) -> BlockJobs:
        rows, start = self.rows, self.first_row - 1
        if keeps_empty_rows and len(rows):
            rows = np.arange(start, rows[-1] + 1)
        cells = {index: self._get_cells(index, rows, mode) for index, mode in request.items()}
        yield lambda: Block(cells, rows - start, len(rows))

    def _get_cells(self, index: int, rows: Any, mode: str) -> Cells:
        if mode not in ("text", "labels") and not any(self.texts[index, rows]):
            return pl.Series(self.numbers[index, rows])
        return self._format_cells(index, rows, mode == "labels")


def _load_sheet(content: bytes, options: ReadOptions, origin: str) -> tuple[_Sheet, bool]:
    """Return the requested sheet or the first with numbers, and whether there are others."""
    book = fastexcel.read_excel(content)
    titles = book.sheet_names
    if not titles:
        raise HatmatrixError(f"{origin} is empty.")
    if (sheet := options.sheet) is not None:
        numbered = {str(number): title for number, title in enumerate(titles, 1)}
        if (title := sheet if sheet in titles else numbered.get(str(sheet))) is None:
            hint = (
                suggest_choice(sheet, titles) if isinstance(sheet, str) else "Sheets count from 1."
            )
            raise HatmatrixError(f"{origin} has no sheet {sheet!r}. {hint}")
        titles = [str(title)]
    sheets = []
    for title in titles:
        cells = _load_uniform_sheet(book, title) or _load_mixed_sheet(content, title, options)
        sheets.append(cells)
        if cells.source.visible == "visible" and ((~np.isnan(cells.numbers)).sum(axis=1) > 1).any():
            return cells, len(book.sheet_names) > 1
    return sheets[0], len(book.sheet_names) > 1


def _load_uniform_sheet(book: Any, title: str) -> _Sheet | None:
    """Load a sheet once if it has distinct names in row 1 above columns of one type each."""
    markers = {"duplicate_column_separator": "\1", "unnamed_column_prefix": "\1"}
    try:
        source = book.load_sheet(
            title, skip_rows=0, schema_sample_rows=None, dtype_coercion="strict", **markers
        )
    except fastexcel.UnsupportedColumnTypeCombinationError:
        return None
    frame = source.to_polars()
    if not frame.width or "\1" in "".join(frame.columns) or pl.Duration in frame.dtypes:
        return None
    numbers = np.full((frame.width, 1 + frame.height), np.nan)
    texts = np.full(numbers.shape, "", object)
    texts[:, 0] = frame.columns
    for index, column in enumerate(frame):
        if column.dtype.is_numeric():
            numbers[index, 1:] = column.to_numpy()
        else:
            texts[index, 1:] = _format_texts(column.alias(""))
    return _Sheet(numbers, texts, source)


def _load_mixed_sheet(content: bytes, title: str, options: ReadOptions) -> _Sheet:
    """Load a sheet as numbers, which omits words, and as text, which rounds numbers."""

    def load_as(dtype: Any) -> tuple[pl.DataFrame, Any]:
        book = fastexcel.read_excel(content)  # A reader is not thread-safe.
        source = book.load_sheet(title, skip_rows=0, header_row=None, dtypes=dtype)
        return source.to_polars(), source

    (floats, source), (strings, _) = map_on_threads(load_as, ["float", "string"])
    is_number = strings.select(pl.all().str.contains(_PRINTED_NUMBER).fill_null(False)).to_numpy().T
    if options.decimal == "," or any(c.str.contains(_EUROPEAN_NUMBER).any() for c in strings):
        # The text 1.234 is not a stored number. Only stored numbers convert to booleans.
        is_number = is_number & load_as("boolean")[0].select(pl.all().is_not_null()).to_numpy().T
    texts = np.full(is_number.shape, "", object)
    for index, column in enumerate(strings):
        rows = np.flatnonzero(~is_number[index])
        texts[index, rows] = _format_texts(column.gather(rows))
    return _Sheet(np.where(is_number, floats.to_numpy().T, np.nan), texts, source)


def _format_texts(column: pl.Series) -> list[str]:
    """Return text, with h:mm:ss for durations, which are stored as times just after the epoch."""
    texts = column.cast(pl.String).fill_null("")
    times = texts.filter(texts.str.contains(_TIMESTAMP))
    if len(times) and not times.str.contains(_MIDNIGHT).all():
        for epoch, limit in (("1899-12-31", "1901"), ("1904-01-01", "1905")):
            if epoch[:4] <= str(times.min()) <= str(times.max()) < limit:
                return [
                    re.sub(_TIMESTAMP, functools.partial(_format_hours, epoch), t) for t in texts
                ]
    return texts.str.replace(_MIDNIGHT, "$1").to_list()


def _format_hours(epoch: str, time: re.Match[str]) -> str:
    days = int((np.datetime64(time[1]) - np.datetime64(epoch)).astype(int))
    days += days >= 60 and epoch < "1900"  # Excel's calendar has a 29 February 1900.
    return f"{24 * days + int(time[2])}:"


def _replace_errors(content: bytes) -> bytes:
    """Rewrite every error cell as #N/A, because fastexcel rejects newer ones such as #SPILL!."""
    output, error_cell = io.BytesIO(), re.compile(rb'(t="e"(?:(?!</c>).)*?<v>)#[^<]*')
    with zipfile.ZipFile(io.BytesIO(content)) as source, zipfile.ZipFile(output, "w") as target:
        for name in source.namelist():
            target.writestr(name, error_cell.sub(rb"\1#N/A", source.read(name)))
    return output.getvalue()


def _find_merged_ranges(content: bytes, title: str) -> list[tuple[bytes, bytes]]:
    """Return the first and last cell of each merged range, which fastexcel does not report."""
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        if "xl/workbook.xml" not in archive.namelist():
            return []
        sheets = ElementTree.fromstring(archive.read("xl/workbook.xml")).iterfind(".//{*}sheet")
        sheet = next(each for each in sheets if each.get("name") == title)
        key = next(value for name, value in sheet.items() if name.endswith("}id"))
        links = ElementTree.fromstring(archive.read("xl/_rels/workbook.xml.rels"))
        path = next(link.attrib["Target"] for link in links if link.get("Id") == key)
        xml = archive.read(path[1:] if path.startswith("/") else f"xl/{path}")
    return re.findall(rb'mergeCell ref="([A-Z]+\d+):([A-Z]+\d+)"', xml)
