"""Delimited text, split into blocks of whole rows that polars parses on any thread.

polars pads short rows and merges the rows between stray quotes without an error. A block that
fails the checks for this goes to `csv.reader`, which locates the row. So does a small file.
"""

import codecs
import contextlib
import csv
import functools
import io
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

import numpy as np
lazy import chardet
lazy import polars as pl

from hatmatrix.data.files.cell_formats import MISSING, QUOTED_NA
from hatmatrix.data.files.grid import (
    SAMPLE_ROWS,
    Block,
    BlockJobs,
    Grid,
    NumberedRows,
    ReadOptions,
    Request,
    is_empty,
    is_value,
)
from hatmatrix.data.files.stored import StoredFile
from hatmatrix.errors import HatmatrixError
from hatmatrix.runtime.fork_safety import require_polars

BLOCK_BYTES = 8 << 20
MIN_POLARS_BYTES = 32 << 10  # Below this, importing polars would take far longer than the fit.
_SAMPLE_BYTES = 200_000
_MAX_CELL_LENGTH = csv.field_size_limit()
_GZIP_RATIO = 2.5
# With more candidates, chardet misidentifies short GBK and Windows-1252 files.
_ENCODINGS = ["ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
_ENCODINGS += ["cp1252", "gb18030"]
_QUOTED_CELL = re.compile(r'"(?<![^\t;|,\n ]")[^"]*+(?:""[^"]*+)*+"')


class DelimitedGrid(Grid):
    def __init__(self, file: StoredFile, options: ReadOptions) -> None:
        self.file, self.origin, self.last_row = file, file.origin, options.last_row
        head = file.read_bytes(_SAMPLE_BYTES)
        self.encoding = codecs.lookup(options.encoding or _detect_encoding(head)).name
        self.is_utf8 = self.encoding.startswith("utf-8") and not re.search(rb"\r[^\n]", head)
        skipped = (options.header_row or 1) - 1
        lines = self._read_first_lines(skipped)
        self.separator: str = options.separator or _detect_separator(lines[skipped:])
        guesses = []
        if options.encoding is None and not self.encoding.startswith("utf-8"):
            guesses.append(f"encoding={self.encoding!r}")
        if options.separator is None and self.separator != ",":
            guesses.append(f"separator={self.separator!r}")
        records = self._split_rows(lines, lambda: 1)[: self.last_row]
        rows = [row for row in enumerate(records, 1) if row[0] > skipped and not is_empty(row[1])]
        if _lacks_label_name(rows) and (self.separator != "," or lines[skipped].startswith('"')):
            rows[0] = rows[0][0], ["", *rows[0][1]]
        body = [row for _, row in rows[self.locate_header(rows, options.header_row, guesses) :]]
        if options.encoding is None and not self.encoding.startswith("utf"):
            advice = "The encoding is a guess: if names or levels are garbled, give encoding=, such"
            self.remarks = [f"{self.remarks[0]} {advice} as 'gbk' or 'cp1251'.", *self.remarks[1:]]
        if not options.separator and len(self.header) == 1 and re.search("[\t;|]", self.header[0]):
            raise HatmatrixError(
                f"The rows of {self.origin} have no consistent separator. Give separator=."
            )
        above = records[: self.first_row - 1]
        self.header_lines = sum(1 + "".join(row).count("\n") for row in above)
        # All rows may end in extra separators that the header lacks, or the reverse.
        width = Counter(map(len, body)).most_common(1)[0][0] if body else len(self.header)
        shared = min(width, len(self.header))
        is_padded = all(is_empty(row[shared:]) for row in (self.header, *body) if row[shared:])
        self.width = width if is_padded else len(self.header)
        self.header = [*self.header, *[""] * self.width][: self.width]
        self.sample = self.text_sample = [row for row in body if len(row) == self.width]
        self.text_bytes = file.size * (_GZIP_RATIO if file.is_compressed else 1)
        data_lines = lines[self.header_lines :] or lines
        self.expected_rows = self.text_bytes * len(data_lines) / sum(map(len, data_lines))

    def _read_first_lines(self, skipped: int) -> list[str]:
        with self.file.open_stream(self.encoding) as stream:
            lines = list(islice(stream, skipped + 12))
            line_length = sum(map(len, lines)) // (len(lines) or 1) + 1
            lines += islice(stream, min(SAMPLE_ROWS - 10, _SAMPLE_BYTES // line_length))
        if "\0" in "".join(lines):
            raise HatmatrixError(
                f"{self.origin} is not CSV, TSV, xlsx, Parquet, Stata, SPSS or SAS."
            )
        return [line.removeprefix("\ufeff") for line in lines[:1]] + lines[1:]

    def _split_rows(self, lines: Iterable[str], get_start: Callable[[], int]) -> list[list[str]]:
        rows: list[list[str]] = []
        try:
            rows.extend(csv.reader(lines, delimiter=self.separator, skipinitialspace=True))
        except csv.Error as error:
            raise self._build_quote_error(get_start() + len(rows)) from error
        return rows

    def _build_quote_error(self, number: int) -> HatmatrixError:
        return HatmatrixError(
            f"Row {number:,} of {self.origin} opens a quote that is never closed in that row, or "
            f"has a cell of over {_MAX_CELL_LENGTH:,} characters. Remove or close the quote."
        )

    def _split_blocks(self) -> Iterator[bytes]:
        """Yield UTF-8 blocks that end outside quotes, up to `last_row`."""
        remaining = self.last_row - self.first_row + 1 if self.last_row else None
        size = int(BLOCK_BYTES * min(max(1, self.text_bytes / self.expected_rows / 1024), 4))
        with self.file.open_stream(None if self.is_utf8 else self.encoding) as stream:
            for _ in range(self.header_lines):
                stream.readline()
            is_last = False
            while not is_last:
                data, is_last = self._read_block(stream, size)
                self.file.check_unchanged()
                if remaining is not None:
                    ends = self._find_row_ends(data)
                    if len(ends) >= remaining:
                        data, is_last = data[: ends[remaining - 1] if remaining > 0 else 0], True
                    remaining -= len(ends)
                if is_last and not re.search(rb"[^\r\n]\r?\n\Z", data[-3:]):  # `rstrip` copies.
                    data = data.rstrip(b"\r\n")
                yield data

    def _read_block(self, stream: Any, size: int) -> tuple[bytes, bool]:
        if self.is_utf8 and not self.file.is_compressed:  # Find the line end first, to save a copy.
            start = stream.tell()
            stream.seek(size, io.SEEK_CUR)
            size = min(size + len(stream.readline()), self.file.size - start)
            stream.seek(start)
            data = stream.read(size)
            is_last = stream.tell() >= self.file.size
        else:
            data = stream.read(size) + (line := stream.readline())
            data, is_last = data if self.is_utf8 else data.encode(), not line
        quote_count, rest = _count_bytes(data, '"') if b'"' in data else 0, b""
        while quote_count % 2 and not is_last and len(rest) < _MAX_CELL_LENGTH:
            line = stream.readline() if self.is_utf8 else stream.readline().encode()
            rest, quote_count, is_last = rest + line, quote_count + line.count(b'"'), not line
        return data + rest, is_last

    def _find_row_ends(self, data: bytes) -> Any:
        """Return the offset after each row. A row with a multi-line cell counts once."""
        ends = np.append(_find_bytes(data.removesuffix(b"\n"), "\n") + 1, len(data))
        if b'"' not in data:
            return ends
        lines = io.StringIO(data.decode(errors="replace").replace("\r", ""))
        reader = csv.reader(lines, delimiter=self.separator, skipinitialspace=True)
        line_numbers: list[int] = []
        with contextlib.suppress(csv.Error):  # The parser reports this error, with its row.
            line_numbers.extend(reader.line_num - 1 for _ in reader)
        return ends[line_numbers]

    def iter_blocks(self, request: Request, keeps_empty_rows: bool) -> BlockJobs:
        for index, data in enumerate(self._split_blocks()):
            yield functools.partial(self._parse_block, data, index, request, keeps_empty_rows)

    def _parse_block(self, data: bytes, index: int, request: Request, keeps_empty: bool) -> Block:
        block = self._parse_rows(data, index, request, keeps_empty)
        labels = (block.cells[i] for i, mode in request.items() if mode == "labels")
        if b'"' in data and any("NA" in cells for cells in labels):  # Parsers discard the quotes.
            marked, count = re.subn(rb'"NA"(?<!""NA")', f'"{QUOTED_NA}"'.encode(), data)
            return self._parse_rows(marked, index, request, keeps_empty) if count else block
        return block

    def _parse_rows(self, data: bytes, index: int, request: Request, keeps_empty: bool) -> Block:
        if data and self.text_bytes >= MIN_POLARS_BYTES and self.separator.isascii():
            require_polars(self.origin)
            if block := self._parse_with_polars(data, request, keeps_empty):
                return block

        def get_start() -> int:
            earlier = islice(self._split_blocks(), index)
            return self.first_row + sum(len(self._find_row_ends(each)) for each in earlier)

        with self.file.translate_errors(self.encoding):
            text = data.decode().removesuffix("\n")
        # An unclosed quote consumes the sentinel line.
        *rows, last = self._split_rows(io.StringIO(f"{text}\n\0" if data else "\0", ""), get_start)
        if last != ["\0"]:
            raise self._build_quote_error(get_start() + len(rows))
        offsets, has_quotes = [], '"' in text
        for offset, row in enumerate(rows):
            if has_quotes and any(
                "\n" in c and self._contains_rows(row, i) for i, c in enumerate(row)
            ):
                raise self._build_quote_error(get_start() + offset)
            if len(row := row or [""]) == self.width:
                offsets += [offset] * (keeps_empty or bool(row[0].strip()) or not is_empty(row))
            elif not is_empty(row):
                raise HatmatrixError(
                    f"Row {get_start() + offset:,} of {self.origin} has {len(row)} "
                    f"cell{'s' * (len(row) > 1)} where {self.width} are expected, "
                    f"with separator={self.separator!r}: {self.separator.join(row)[:80]!r}."
                    + " If the data ends above it, give last_row=."
                    * (len(row) < self.width)
                )
        columns = list(zip(*(rows[i] or [""] for i in offsets), strict=True)) or [()] * self.width
        return Block({i: list(columns[i]) for i in request}, np.array(offsets, np.int32), len(rows))

    def _contains_rows(self, row: list[str], index: int) -> bool:
        """Return whether a multi-line cell is the text between stray quotes in different rows."""
        first, *others = row[index].split("\n")
        lines = [first, *filter(str.strip, others[:-1]), others[-1]]
        expected = [self.width - 1 - index, *[self.width - 1] * (len(lines) - 2), index]
        has_row_layout = [line.count(self.separator) for line in lines] == expected
        has_values = any(map(is_value, self.separator.join(lines).split(self.separator)))
        is_data = self.separator == "\t" or has_values or (len(lines) > 3 and self.width > 1)
        return len(row) != self.width or (has_row_layout and is_data)

    def _parse_with_polars(self, data: bytes, request: Request, keeps_empty: bool) -> Block | None:
        """Return the block, or None if polars rejects it or may have misread it."""
        frame = self._read_frame(data, request)
        if frame is None:
            return None
        columns, has_quotes = frame.get_columns(), b'"' in data
        if has_quotes and _count_bytes(data, "\n") + (not data.endswith(b"\n")) != frame.height:
            return None
        is_padded = any(_has_padding(column) for column in columns[0 if has_quotes else -1 :])
        if is_padded and has_quotes and re.search(rb'"(?<= ")', data):
            return None
        offsets: Any = range(frame.height)
        # polars rejects a long row if it reads all columns, and a short row ends in null.
        if (
            is_padded
            or columns[-1].has_nulls()
            or (
                frame.width < self.width
                and _count_bytes(data, self.separator) != frame.height * (self.width - 1)
            )
        ):
            separators, ends = _find_bytes(data, self.separator), _find_bytes(data, "\n")
            if has_quotes:
                separators = separators[_find_bytes(data, '"').searchsorted(separators) % 2 == 0]
            bounds = np.concatenate([[0], ends, [len(data)]])[: frame.height + 1]
            is_complete = np.diff(separators.searchsorted(bounds)) == self.width - 1
            is_null = np.ones(frame.height, bool)
            for column in columns[::-1][:4]:
                is_null &= _strip_padding(column).is_null().to_numpy()
            is_kept, padding = np.ones(frame.height, bool), f'{self.separator}" \t\r\n'.encode()
            for row in np.flatnonzero(is_null | ~is_complete):
                if not data[bounds[row] : bounds[row + 1]].strip(padding):
                    is_kept[row] = keeps_empty and is_complete[row]
                elif not is_complete[row]:
                    return None
            if not is_kept.all():
                offsets, columns = np.flatnonzero(is_kept), frame.filter(is_kept).get_columns()
        return Block({int(column.name): column for column in columns}, offsets, frame.height)

    def _read_frame(self, data: bytes, request: Request) -> pl.DataFrame | None:
        """Read the requested columns and the last one, as numbers if possible, else as text."""
        # With decimal_comma, polars also accepts a point, which there is a thousands separator.
        has_commas = "," in request.values() and self.separator != "," and b"." not in data
        dtypes = {"integer": pl.Int64, "," if has_commas else ".": pl.Float64}
        numeric = {str(i): dtypes[mode] for i, mode in request.items() if mode in dtypes}
        known = {name: marker for name, marker in self._sample_markers.items() if name in numeric}
        markers = dict.fromkeys(numeric, "NA") | known
        indices = sorted({*request, self.width - 1})
        for schema, null_values in ((numeric, known), (numeric, markers), ({}, {})):
            with contextlib.suppress(pl.exceptions.PolarsError):
                return pl.read_csv(
                    data,
                    has_header=False,
                    separator=self.separator,
                    schema=dict.fromkeys(map(str, range(self.width)), pl.String) | schema,
                    columns=indices if len(indices) < self.width else None,
                    null_values=null_values or None,
                    decimal_comma=has_commas,
                )
        return None

    @functools.cached_property
    def _sample_markers(self) -> dict[str, str]:
        return {str(i): c for row in self.sample for i, c in enumerate(row) if c and c in MISSING}


def _has_padding(column: pl.Series) -> bool:
    return column.dtype == pl.String and str(column.min()) < "!"


def _strip_padding(column: pl.Series) -> pl.Series:
    return column.str.strip_chars().replace("", None) if column.dtype == pl.String else column


def _find_bytes(data: bytes, character: str) -> Any:
    return np.flatnonzero(np.frombuffer(data, np.uint8) == ord(character))


def _count_bytes(data: bytes, character: str) -> int:
    parts = np.array_split(np.frombuffer(data, np.uint8), len(data) // 2**19 + 1)  # cache-sized
    return sum(int(np.count_nonzero(part == ord(character))) for part in parts)


def _lacks_label_name(rows: NumberedRows) -> bool:
    """Return whether the header has no cell above the row labels, as from R's write.table."""
    if len(rows) < 2 or len(rows[1][1]) != len(rows[0][1]) + 1:
        return False
    header, *body = (row for _, row in rows[:10])
    labels = {row[0] for row in body if len(row) == len(header) + 1}
    is_title = len(header) == 1 or not all(header) or not any(map(is_value, body[0]))
    return len(labels) == len(body) and not is_title and not is_empty([row[-1] for row in body])


def _detect_encoding(head: bytes) -> str:
    # The sample has each cell once: chardet rules out GBK if a few characters are very frequent.
    sample = head if head.isascii() else b",".join(dict.fromkeys(re.split(rb'[\t\r\n,;|"]', head)))
    result = chardet.detect(sample, include_encodings=_ENCODINGS, compat_names=False)
    return (result["encoding"] or "ascii").replace("ascii", "utf-8")


def _detect_separator(lines: Sequence[str]) -> str:
    """Sniff rows from the middle of `lines`, because titles and footnotes are at the ends."""
    rows = [line for line in _QUOTED_CELL.sub("x", "".join(lines)).split("\n") if line.strip()]
    sniffer = csv.Sniffer()
    # The comma is last because it is also a decimal mark. R's write.table separates by spaces.
    sniffer.preferred = ["\t", ";", "|", ",", *" " * ('" "' in "".join(lines[:1]))]
    middle = rows[len(rows) // 3 : len(rows) - len(rows) // 4]
    try:
        sample = "\n".join(middle[len(middle) // 2 :][:3]).replace('"', "").replace("'", "")
        return sniffer.sniff(sample, "".join(sniffer.preferred)).delimiter
    except csv.Error:
        return ","  # A file with one column has no separator.
