"""The interface of all inputs: named columns that are read one chunk at a time."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from hatmatrix.core.types import Floats, Ints
from hatmatrix.errors import HatmatrixError


@dataclass(slots=True)
class Categorical:
    """Labels as codes into `levels`, with -1 for missing.

    Each chunk may have different levels. The flags give the column's type:

    - none: text, whose levels are sorted after all chunks have been read;
    - `declared`: a factor with the user's level order, and with `ordered` an ordered factor;
    - `declared` with exactly `LOGICAL_LEVELS`: a logical column;
    - `numeric`: numbers as exact labels, such as integers above 2**53 with missing values.
    """

    codes: Ints
    levels: tuple[str, ...]
    declared: bool = False
    numeric: bool = False
    ordered: bool = False

    def __getitem__(self, rows: Any) -> Categorical:
        return Categorical(self.codes[rows], self.levels, self.declared, self.numeric, self.ordered)

    def __len__(self) -> int:
        return len(self.codes)


# Numbers are an array of any real dtype with NaN for missing. 64-bit integers keep their dtype.
# Dates, times and durations are float64, and `Source.unit` gives their unit and time zone.
# Booleans are a bool array, or a Categorical with the levels below where some are missing.
type Column = Floats | Categorical
LOGICAL_LEVELS = ("FALSE", "TRUE")


class MatrixColumns(dict[str, Column]):
    """Columns backed by one matrix, which can be copied in one operation, plus `others`."""

    def __init__(
        self, matrix: Floats, column_indices: dict[str, int], others: dict[str, Column]
    ) -> None:
        super().__init__(others)
        self.matrix, self.column_indices = matrix, column_indices

    def __missing__(self, name: str) -> Column:
        return self.matrix[:, self.column_indices[name]]


@dataclass(slots=True)
class Chunk:
    """Consecutive rows. `start` is the zero-based index of the first row in the source."""

    columns: dict[str, Column]
    start: int
    size: int

    def slice_rows(self, begin: int, end: int) -> Chunk:
        end = min(end, self.size)
        columns = {name: column[begin:end] for name, column in self.columns.items()}
        if isinstance(self.columns, MatrixColumns):
            columns = MatrixColumns(
                self.columns.matrix[begin:end], self.columns.column_indices, columns
            )
        return Chunk(columns, self.start + begin, end - begin)


class SourceUnavailableError(HatmatrixError):
    """Rows that an earlier pass read are now unreadable or different."""


class Source(ABC):
    """A table that can be mapped and reduced any number of times, in the same chunks each time."""

    names: Sequence[str]
    #: Whether results are returned as pandas tables, and the index that labels their rows.
    is_pandas: bool = False
    index: Any = None
    #: Messages about how the input was read, such as a detected encoding.
    remarks: Sequence[str] = ()
    #: The decimal mark of a file, if it was given as an option or detected as a comma.
    decimal: str | None = None
    #: The number of rows, or None if counting them takes a pass.
    row_count: int | None = None
    #: Whether the rows are a private copy in memory, which cannot change between passes.
    is_snapshot: bool = False

    @property
    def resident_columns(self) -> dict[str, Column] | None:
        """The complete columns if they are in memory, or None if the rows are streamed."""
        return None

    @property
    def is_self_contained(self) -> bool:
        """Whether a pickle of this source holds its rows, and only the selected columns."""
        return False

    @abstractmethod
    def select(self, names: Sequence[str]) -> Source:
        """Return a source that reads and converts only the columns `names`, which must exist."""

    @abstractmethod
    def head(self) -> Chunk:
        """Return a chunk, possibly empty, that gives each column's type."""

    @abstractmethod
    def reduce[Summary](
        self,
        summarize: Callable[[Chunk], Summary],
        merge: Callable[[Summary, Summary], Summary],
        chunk_rows: int,
    ) -> Summary:
        """Summarise each chunk of at most `chunk_rows` rows, and merge them in row order.

        `summarize` may run on any thread or machine. An empty table is one chunk of no rows.
        """

    def with_empty_rows(self) -> Source:
        """Return a source that keeps the empty rows that a file reader skips by default."""
        return self

    def with_text_columns(self, names: Mapping[str, Sequence[str]]) -> Source:
        """Return a source that reads the columns `names` of an untyped file as text."""
        return self

    def with_default_decimal(self, mark: str) -> Source:
        """Return a source that parses a file's ambiguous numbers with the decimal `mark`."""
        return self

    def unit(self, name: str) -> str | None:
        """Return the unit of a date or time column, such as "days since 1970-01-01"."""
        return None

    def get_missing_markers(self, name: str) -> tuple[str, ...]:
        """Return the non-empty cell texts, such as "NA", that were read as missing in a column."""
        return ()

    def row_label(self, position: int) -> Any:
        """Return the row's pandas index label, or else its zero-based `position`."""
        return position if self.index is None else self.index[position]
