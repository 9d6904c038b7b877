"""Read CSV, TSV, xlsx, Parquet, Stata, SPSS and SAS files."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple
lazy from urllib.parse import unquote

lazy import polars as pl

from hatmatrix.data.files.columns import RAW_PREFIX
from hatmatrix.data.files.delimited import DelimitedGrid
from hatmatrix.data.files.grid import Dialect, Grid, ReadOptions
from hatmatrix.data.files.stored import StoredFile
from hatmatrix.data.files.table import FileTable
from hatmatrix.data.files.typed import TYPED_SIGNATURE, TypedGrid
from hatmatrix.data.files.workbook import WorkbookGrid
from hatmatrix.data.stream import StreamSource
from hatmatrix.errors import (
    HatmatrixError,
    check_choice,
    check_count,
    check_keywords,
    suggest_choice,
)
from hatmatrix.runtime.fork_safety import require_polars

PathLike = str | os.PathLike[str]

_WORKBOOK_SIGNATURES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_SEPARATOR_NAMES = {"tab": "\t", "\\t": "\t", "space": " "}


@check_keywords
def read(
    path: PathLike | Sequence[PathLike],
    *,
    encoding: str | None = None,
    separator: str | None = None,
    decimal: str | None = None,
    sheet: str | int | None = None,
    header_row: int | None = None,
    last_row: int | None = None,
    day_first: bool | None = None,
    date_format: str | None = None,
    min_year: int | None = None,
    totals: Literal["error", "drop", "keep"] = "error",
    missing_values: Sequence[str] = (),
    text: Sequence[str] = (),
) -> StreamSource:
    """Open CSV, TSV, xlsx, Parquet, Stata, SPSS or SAS files with options, to pass as `data`.

    Parameters
    ----------
    path
        A file, a list of files, a directory of Parquet files, or "-" for standard input.
    encoding
        The text's encoding, such as "gbk" or "cp1252".
    separator
        The character between cells, or "tab" or "space".
    decimal
        The decimal mark: "." or ",".
    sheet
        The worksheet's name, or its number from 1.
    header_row
        The row that names the columns, from 1.
    last_row
        The last row of data, if footnotes follow it.
    day_first
        Whether 01/02/2024 is the first of February.
    date_format
        The strptime format of dates whose format is ambiguous, such as "%y-%m-%d".
    min_year
        The earliest year that a two-digit year can denote, such as 1930.
    totals
        What to do with rows that are the sum, mean or another summary of adjacent rows.
    missing_values
        Further cells that mean "missing", such as "?" or "-999".
    text
        Columns that hold labels, even where these look like numbers or dates.

    Examples
    --------
    >>> read("examples/cars.csv", separator=",", decimal=".").names
    ('speed', 'dist')
    """
    arguments = {key: value for key, value in locals().items() if value not in (None, (), "error")}
    arguments.pop("path", None)
    paths: Any = path if isinstance(path, list | tuple) else [path]
    if not paths or not all(isinstance(each, str | os.PathLike) for each in paths):
        raise HatmatrixError("Give the path of a file, or a list of at least one path.")
    names = [os.fspath(each) for each in paths]
    options = _validate_options(arguments | {"missing_values": missing_values, "text": text})
    files = [StoredFile(each) for name in names for each in _expand_directory(name)]
    partitions = _parse_partitions(files, names)
    grids = [_open_grid(file, options, keys) for file, keys in zip(files, partitions, strict=True)]
    source = StreamSource(FileTable(grids, options))
    for name in options.text.keys() - set(source.names):
        raise HatmatrixError(
            f"text= names no column {name!r}. {suggest_choice(name, source.names)}"
        )
    if "-" not in names:
        keywords = "".join(f", {key}={value!r}" for key, value in arguments.items())
        source.call = f"hm.read({names if len(names) > 1 else names[0]!r}{keywords})"
    return source


class RawColumns(NamedTuple):
    """A `source` whose columns `names` hold the unconverted cells under each cell of `header`."""

    source: StreamSource
    names: list[str]
    header: Sequence[str]

    @property
    def dialect(self) -> Dialect:
        """The dialect of the first file. A pass may still find a decimal comma in a late row."""
        table: Any = self.source.table
        grid, mark = table.grids[0], table.decimal or table.readers[0].get_decimal_mark()
        return Dialect(grid.separator, mark, grid.encoding) if grid.separator else Dialect()


def add_raw_columns(source: StreamSource) -> RawColumns:
    """Add every column of the first file, even if unnamed or repeated, and keep empty rows."""
    table: Any = source.table.with_empty_rows()
    reader, grid = table.readers[0], table.grids[0]
    skipped = {i for i, dtype in enumerate(grid.dtypes) if dtype.is_nested() or dtype == pl.Binary}
    indices = [index for index in range(len(grid.header)) if index not in skipped]
    names = [f"{RAW_PREFIX}{index}" for index in indices]
    unique = [name for name in source.names if reader.indices[name] >= 0]
    header = [grid.header[index] for index in indices]
    return RawColumns(StreamSource(table, [*unique, *names]), names, header)


def _validate_options(options: dict[str, Any]) -> ReadOptions:
    check_choice("decimal", options.get("decimal", "."), (".", ","))
    check_choice("totals", options.get("totals", "error"), ("error", "drop", "keep"))
    for name in ("header_row", "last_row", "min_year"):
        if name in options:
            minimum = {"last_row": options.get("header_row", 1) + 1, "min_year": 1000}.get(name, 1)
            options[name] = check_count(name, options[name], minimum)
    if options.get("day_first") not in (None, True, False):
        raise HatmatrixError(f"day_first must be True or False, not {options['day_first']!r}.")
    if "%y" not in str(pattern := options.get("date_format", "%y")).lower():
        raise HatmatrixError(f"date_format={pattern!r} must contain a year, as '%d/%m/%Y' does.")
    if (separator := options.get("separator")) is not None:
        options["separator"] = character = _SEPARATOR_NAMES.get(str(separator), str(separator))
        if len(character) != 1 or character in '"\r\n':
            raise HatmatrixError(f"separator={separator!r} is not one character, 'tab' or 'space'.")
    try:
        "a".encode(encoding := options.get("encoding", "utf-8"))
    except LookupError, TypeError:
        raise HatmatrixError(f"encoding={encoding!r} is unknown. Try 'utf-8' or 'gbk'.") from None
    for name in ("missing_values", "text"):
        items = options[name] if isinstance(options[name], list | tuple | set) else [options[name]]
        options[name] = frozenset(str(item).strip() for item in items)
    options["text"] = dict.fromkeys(options["text"], ("NA",))
    return ReadOptions(**options)


def _expand_directory(path: str) -> Sequence[PathLike]:
    directory = Path(path).expanduser()
    return (sorted(directory.rglob("*.parquet")) if directory.is_dir() else ()) or [path]


def _parse_partitions(files: list[StoredFile], roots: list[str]) -> list[dict[str, Any]]:
    """Return the columns that hive-style directories (key=value) define for each Parquet file."""
    if not any("=" in file.origin for file in files) or not files[0].signature.startswith(b"PAR1"):
        return [{} for _ in files]
    root = os.path.commonpath([os.path.abspath(os.path.expanduser(each)) for each in roots])
    directories = (file.path.relative_to(root).parent.parts for file in files)
    rows = [dict(unquote(p).split("=", 1) for p in parts if "=" in p) for parts in directories]
    if not any(rows):
        return rows
    require_polars(files[0].origin)
    text = pl.DataFrame(rows, infer_schema_length=None).write_csv().encode()
    nulls = ["", "__HIVE_DEFAULT_PARTITION__"]
    frame = pl.read_csv(text, null_values=nulls, try_parse_dates=True, infer_schema_length=None)
    return [{c.name: pl.lit(c[row], c.dtype) for c in frame} for row in range(len(files))]


def _open_grid(file: StoredFile, options: ReadOptions, partition: Mapping[str, Any]) -> Grid:
    if file.signature.startswith(_WORKBOOK_SIGNATURES):
        return WorkbookGrid(file, options)
    if options.sheet is not None:
        raise HatmatrixError(f"sheet= is for workbooks, and {file.origin} is not one.")
    if match := TYPED_SIGNATURE.match(file.signature):
        return TypedGrid(file, str(match.lastgroup), options, partition)
    return DelimitedGrid(file, options)
