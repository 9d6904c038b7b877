"""The interface that all file formats implement, and the detection of the header row."""

import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, compress
from typing import Any

from hatmatrix.data.files.cell_formats import (
    MISSING,
    MISSING_UNLESS_TEXT,
    Cells,
    is_number,
    normalize_label,
)
from hatmatrix.data.files.dates import get_date_pattern
from hatmatrix.data.files.stored import StoredFile
from hatmatrix.errors import HatmatrixError

SAMPLE_ROWS = 100
_MAX_TITLE_CELLS = 3  # A title that contains commas can span a table of this width.
_DIGIT = re.compile(r"\d")
_UNIT = re.compile(
    r"[(\[（【].*[)\]）】]|[-–%‰$€£¥]|°.?|\w{1,4}/\w{1,4}|[kcmµn]?[gmsl][²³23]?|kWh?|years?|days?|min"
    r"|h|USD|EUR|[万亿千]?[元吨人]|"
)

type BlockJobs = Iterator[Callable[[], Block]]
type NumberedRows = Sequence[tuple[int, Sequence[str]]]
#: How to deliver each column, by index: as "text", as "labels" (text with `QUOTED_NA`), or as
#: numbers if possible (a decimal mark or "integer"). A typed file ignores this.
type Request = Mapping[int, str]


@dataclass(frozen=True)
class ReadOptions:
    """The options of `read`, after validation."""

    encoding: str | None = None
    separator: str | None = None
    decimal: str | None = None
    sheet: str | int | None = None
    header_row: int | None = None
    last_row: int | None = None
    day_first: bool | None = None
    date_format: str | None = None
    min_year: int | None = None
    totals: str = "error"
    missing_values: frozenset[str] = frozenset()
    #: The text columns, each with the missing-value markers that are labels in it.
    text: Mapping[str, Collection[str]] = field(default_factory=dict)
    #: For prediction: the decimal mark of the training file, and whether empty rows are kept.
    default_decimal: str | None = None
    keeps_empty_rows: bool = False


@dataclass(frozen=True)
class Dialect:
    separator: str = ","
    decimal: str = "."
    encoding: str = "utf-8"


@dataclass(slots=True)
class Block:
    """Consecutive rows. `offsets` has the index of each among `row_count` spreadsheet rows."""

    cells: dict[int, Cells]
    offsets: Any
    row_count: int


class Grid(ABC):
    """The table in one file."""

    file: StoredFile
    origin: str
    header: Sequence[str]
    expected_rows: float
    #: The spreadsheet row number at which the first block starts.
    first_row: int = 1
    #: The first data rows as text, and the same without the cells that are stored as numbers.
    sample: Sequence[Sequence[str]] = ()
    text_sample: Sequence[Sequence[str]] = ()
    #: The polars type of each column, if the file declares types.
    dtypes: Sequence[Any] = ()
    separator: str | None = None
    encoding: str = "utf-8"
    remarks: Sequence[str] = ()

    @abstractmethod
    def iter_blocks(self, request: Request, keeps_empty_rows: bool) -> BlockJobs:
        """Yield at least one job. Each returns the next block, and may run on any thread."""

    def is_typed(self, index: int) -> bool:
        """Return whether the file stores the column as values and not as text."""
        return bool(self.dtypes)

    def get_level_order(self, index: int) -> tuple[tuple[str, ...], bool] | None:
        """Return the declared levels of a factor and whether it is ordered."""
        return None

    def locate_header(self, rows: NumberedRows, header_row: int | None, guesses: list[str]) -> int:
        """Set `header`, `first_row` and `remarks`. Return the index of the first data row."""
        if not rows:
            raise HatmatrixError(f"{self.origin} is empty.")
        if header_row is not None and rows[0][0] != header_row:
            raise HatmatrixError(
                f"header_row={header_row}, but that row of {self.origin} is empty."
            )
        index = 0 if header_row else _find_header(rows, self.origin)
        number, self.header = rows[index]
        if header_row is None and number > 1:
            guesses.append(f"header_row={number}")
        self.remarks = [f"Read {self.file.origin} with {', '.join(guesses)}."] if guesses else []
        if _is_units_row(rows, index + 1):
            index += 1
            self.remarks.append(f"Skipped the units in row {rows[index][0]} of {self.origin}.")
        self.first_row = rows[index][0] + 1
        return index + 1


def is_value(cell: str) -> bool:
    """Return whether `cell` is a number or a date."""
    return bool(_DIGIT.search(cell) and (is_number(cell.strip()) or get_date_pattern(cell.strip())))


def is_empty(row: Sequence[str]) -> bool:
    return not any(map(str.strip, row))


def index_names(header: Sequence[str]) -> dict[str, int]:
    """Map each name to its column index, or to -1 if it is repeated. Omit unnamed columns."""
    indices: dict[str, int] = {}
    for index, cell in enumerate(header):
        if name := " ".join(normalize_label(cell).splitlines()):
            indices[name] = -1 if name in indices else index
    return indices


def _find_header(rows: NumberedRows, origin: str) -> int:
    index = _find_first_full_row(rows)
    if index:  # The row above may be a header with unnamed columns.
        (above, names), (number, cells) = rows[index - 1 : index + 1]
        has_names = 2 * sum(bool(n.strip()) for n in names) > len(cells) == len(names)
        has_names &= number == above + 1 and bool(_find_words_above_values(names, cells))
        index -= has_names or _has_only_values(cells) or _is_units_row(rows, index)
    number, cells = rows[index]
    if _has_only_values(cells):
        raise HatmatrixError(
            f"{origin} seems to have no header: row {number} holds numbers, not names. "
            f"Add a row of names, or give header_row={number} if these are the names."
        )
    return index


def _find_first_full_row(rows: NumberedRows) -> int:
    """Return the index of the first row that spans the table, which a title does not."""

    def get_filled(row: Sequence[str]) -> set[int]:
        return set(compress(range(len(row)), map(str.strip, row)))

    body = rows[len(rows) // 2 :][:20]
    counts = Counter(chain.from_iterable(get_filled(row) for _, row in body))
    width = max(len(row) for _, row in rows[: len(rows) // 2 + 1])
    filled = sorted(i for i, count in counts.items() if 2 * count > len(body) and i < width)
    required = set(filled[1:] or filled)  # Row labels in the first column often have no name.
    first = next((i for i, (_, row) in enumerate(rows) if required <= get_filled(row)), 0)
    # A note such as "Author, Ann" also spans a narrow table, but has the header below it.
    for index in range(first + 1, min(len(rows) - 1, first + 12)):
        (above, _), (number, row), (_, below) = rows[index - 1 : index + 2]
        if _has_only_values(row) or is_value(row[0]) or _is_units_row(rows, index):
            break
        is_separate = number > above + 1 or len(filled) == 1 or len(rows[first][1]) != len(row)
        # A single word above numbers is more likely a typing error than a name.
        has_names = len(_find_words_above_values(row, below)) >= (1 if is_separate else 2)
        is_candidate = is_separate or len(row) <= _MAX_TITLE_CELLS
        if has_names and is_candidate and required <= get_filled(row):
            return index
    return first


def _is_units_row(rows: NumberedRows, index: int) -> bool:
    if index + 1 >= len(rows) or rows[index][0] != rows[index - 1][0] + 1:
        return False
    (_, names), (_, row), (_, below) = rows[index - 1 : index + 2]
    words = _find_words_above_values(row, below)
    if not words or any(
        cell.strip() and not n.strip() for n, cell in zip(names, row, strict=False)
    ):
        return False
    has_no_label = len(words) > 1 and not row[0].strip() and not is_empty(names[:1])
    return len(names) >= len(row) and (has_no_label or all(_UNIT.fullmatch(c.strip()) for c in row))


def _has_only_values(row: Sequence[str]) -> bool:
    return all(is_value(cell) for cell in row if cell.strip())


def _find_words_above_values(row: Sequence[str], below: Sequence[str]) -> set[str]:
    if any(map(is_value, row)):
        return set()
    words = {cell.strip() for cell, lower in zip(row, below, strict=False) if is_value(lower)}
    return words - MISSING - MISSING_UNLESS_TEXT
