"""Writers of CSV and xlsx files in which no text is evaluated as a spreadsheet formula."""

import codecs
import datetime
import io
import itertools
import math
import tempfile
from collections.abc import Container, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

lazy import polars as pl
lazy import xlsxwriter

from hatmatrix.data.columns import DAYS, get_time_zone, is_time_unit
from hatmatrix.data.files.grid import Dialect
from hatmatrix.data.source import Categorical, Column
from hatmatrix.errors import HatmatrixError
from hatmatrix.runtime.temporary_files import register_temporary_file, remove_temporary_file
from hatmatrix.runtime.threads import map_on_threads

_WORKER_COUNT = 2  # polars has its own thread pool.
_FORMULA_PATTERN = r"^([\t\r]|\s*[-+=@＝＠＋－])"
# A leading sign is harmless only in a number.
_SIGNED_NUMBER_PATTERN = r"^ *[-+][\d.,]*([eE][-+]?\d+)?%? *$"
# Codes that a spreadsheet number cannot represent: a leading zero or plus, or over 15 digits.
_CODE_PATTERN = r"^(0\d+|\+\d+|-?\d{16,})$"

_MAX_SHEET_ROWS, _MAX_SHEET_COLUMNS, _MAX_CELL_LENGTH = 1_048_576, 16_384, 32_767
_MAX_SHEET_INTEGER = 10**15
_MIN_SHEET_DATE = (1900, 3)  # Earlier serial dates are negative or off by one day.


class OutputBlock(NamedTuple):
    """Consecutive output rows. Names in `header` may be empty or repeated."""

    header: list[str]
    columns: list[pl.Series]


def convert_column(column: Column, unit: str | None = None) -> pl.Series:
    """Convert to a series of text, numbers, dates or times, with null for missing or empty."""
    if isinstance(column, Categorical):
        levels = pl.Series(values=column.levels, dtype=pl.String).replace("", None)
        return levels.gather(pl.Series(column.codes).cast(pl.Int64).replace(-1, None))
    series = pl.Series(column, nan_to_null=True)
    if unit == DAYS:
        return series.cast(pl.Int32).cast(pl.Date)
    if is_time_unit(unit):
        microseconds = (series * 1e6).round().cast(pl.Int64)
        return microseconds.cast(pl.Datetime("us", get_time_zone(unit) and "UTC"))
    return series


def write_csv(
    file: BinaryIO, blocks: Iterator[OutputBlock], dialect: Dialect, allow_bom: bool
) -> None:
    """Write one or more blocks as UTF-8, with the dialect's separator and decimal mark."""

    def encode_rows(columns: Sequence[pl.Series]) -> bytes:
        texts = (_format_csv_column(column, dialect.decimal) for column in columns)
        frame = pl.DataFrame({str(index): column for index, column in enumerate(texts)})
        buffer = io.BytesIO()
        frame.write_csv(buffer, include_header=False, separator=dialect.separator)
        return buffer.getvalue()

    header, columns = next(blocks)
    start = encode_rows([pl.Series([name or None], dtype=pl.String) for name in header])
    start += encode_rows(columns)
    if allow_bom and not (start.isascii() and dialect.encoding in ("utf-8", "ascii")):
        file.write(codecs.BOM_UTF8)  # Without it, Excel assumes the system's legacy encoding.
    file.write(start)
    file.writelines(map_on_threads(encode_rows, (block.columns for block in blocks), _WORKER_COUNT))


def _format_csv_column(series: pl.Series, decimal: str) -> pl.Series:
    if series.dtype == pl.String:
        is_formula = series.str.contains(_FORMULA_PATTERN)
        is_formula &= ~series.str.contains(_SIGNED_NUMBER_PATTERN)
        return ("'" + series).zip_with(is_formula, series) if is_formula.any() else series
    if isinstance(series.dtype, pl.Datetime):
        return series.dt.strftime("%Y-%m-%d %H:%M:%S%.f" + "Z" * bool(series.dtype.time_zone))
    if series.dtype.is_float() and (decimal != "." or (series == series.round()).any()):
        return series.cast(pl.String).str.strip_suffix(".0").str.replace(".", decimal, literal=True)
    return series


def _list_cells(series: pl.Series, decimal: str | None) -> list[Any]:
    """Return the cells. With `decimal`, parse plain numbers unless there are codes such as 007."""
    if decimal is None or series.dtype != pl.String or series.str.contains(_CODE_PATTERN).any():
        return series.to_list()
    is_number = series.str.contains(rf"^-?[0-9]+([{decimal}][0-9]+)?([eE][-+]?[0-9]{{1,2}})?$")
    return [
        float(text.replace(decimal, ".")) if flag else text
        for text, flag in zip(series, is_number, strict=True)
    ]


def write_xlsx(
    file: BinaryIO, blocks: Iterable[OutputBlock], decimal: str | None, text_names: Container[str]
) -> None:
    """Write one worksheet. `decimal` is given if numbers arrive as the text of a CSV file.

    All blocks are buffered first, so an oversized table is refused before any cell is written.
    """
    buffered, row_count = [], 0
    for header, columns in blocks:
        row_count += len(columns[0])
        if row_count >= _MAX_SHEET_ROWS or len(header) > _MAX_SHEET_COLUMNS:
            raise HatmatrixError(
                f"An xlsx sheet holds at most {_MAX_SHEET_ROWS - 1:,} data rows and "
                f"{_MAX_SHEET_COLUMNS:,} columns, but the output has at least {row_count:,} rows "
                f"and {len(header):,} columns. Write a .csv file."
            )
        buffered.append(columns)
    decimals = [None if name in text_names else decimal for name in header]
    rows = (
        row
        for columns in buffered
        for row in zip(*map(_list_cells, columns, decimals, strict=True), strict=True)
    )
    directory = Path(tempfile.mkdtemp(prefix="hatmatrix-"))
    register_temporary_file(directory)
    try:
        options = {"constant_memory": True, "tmpdir": directory, "use_zip64": True}
        with xlsxwriter.Workbook(file, options) as workbook:
            sheet = workbook.add_worksheet()
            formats = {
                datetime.date: workbook.add_format({"num_format": "yyyy-mm-dd"}),
                datetime.datetime: workbook.add_format({"num_format": "yyyy-mm-dd hh:mm:ss"}),
            }
            sheet.freeze_panes(1, 0)
            sheet.set_column(0, len(header) - 1, 18)  # A narrower column shows a time as ####.
            for row_index, row in enumerate(itertools.chain([header], rows)):
                for column_index, value in enumerate(row):
                    if value is not None and value != "":
                        _write_cell(sheet, row_index, column_index, value, formats)
    finally:
        remove_temporary_file(directory)


def _write_cell(sheet: Any, row: int, column: int, value: Any, formats: dict[Any, Any]) -> None:
    """Write a typed cell, or text where a sheet's number or date would change the value."""
    value_type = type(value)
    if (value_type is float and math.isfinite(value)) or (
        value_type is int and abs(value) < _MAX_SHEET_INTEGER
    ):
        sheet.write_number(row, column, value)
    elif value_type is bool:
        sheet.write_boolean(row, column, value)
    elif (
        value_type in formats
        and (value.year, value.month) >= _MIN_SHEET_DATE
        and not getattr(value, "tzinfo", None)
    ):
        sheet.write_datetime(row, column, value, formats[value_type])
    elif len(text := str(value)) > _MAX_CELL_LENGTH:
        raise HatmatrixError(
            f"Row {row + 1}, column {column + 1} of the output has {len(text):,} characters, and "
            f"the limit for an xlsx cell is {_MAX_CELL_LENGTH:,}. Write a .csv file."
        )
    elif text.startswith("<r>") and text.endswith("</r>"):
        # XlsxWriter would insert such a string into the sheet as unescaped rich-text XML.
        sheet.write_rich_string(row, column, text[0], text[1], text[2:])
    else:
        sheet.write_string(row, column, text)
