"""Infer the format of a column from its distinct cells, and refuse an ambiguous one."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from hatmatrix.core.types import Floats
from hatmatrix.data.files import cell_formats, dates
from hatmatrix.data.files.cell_formats import MISSING_UNLESS_TEXT, Cells
from hatmatrix.data.files.grid import ReadOptions, is_value

#: A column with more distinct numbers than this holds measurements, not labels.
MAX_LABELS = 12

_PLAIN = {m: re.compile(rf"(?:-?\d++(?:[{m}]\d++)?+(?:[eE][-+]?\d++)?+\0)*+") for m in ".,"}
_NOT_GROUPING = re.compile(r"[.,](?:(?!\d{3}\D)|(?<=\d{4}.)|(?<=\b0.))")
_MONTH_OR_NUMBER = re.compile(
    r"(?:(?:0?[1-9]|1[0-2])\.(?:19|20)\d\d\0)++|(?:(?:19|20)\d\d\.(?:0[1-9]|1[0-2]?)\0)++"
)
_MIN_YEARS = (1930, 1969)  # Excel and strptime start the two-digit years here.


@dataclass(frozen=True)
class CellFormat:
    kind: str
    #: The decimal mark of a number, or the first field of a date.
    style: str | None = None
    min_year: int | None = None
    pattern: str | None = None

    def parse_cells(self, cells: Cells) -> Floats:
        """Return the values, with NaN for each cell that does not have this format."""
        match self.kind:
            case "number":
                return cell_formats.parse_numbers(cells, self.style or ".")
            case "duration":
                return cell_formats.parse_durations(cells)
            case "logical value":
                return cell_formats.parse_logicals(cells)
        if self.pattern:
            seconds = dates.parse_with_pattern(cells, self.pattern, self.min_year)
        else:
            seconds = dates.parse_times(cells, self.style, self.min_year, self.kind == "time")
        return seconds if self.kind == "time" else seconds / 86400


#: The formats that parse every cell seen so far to the same value. A text column has none.
type Formats = tuple[CellFormat, ...]
type MarkSelector = Callable[[str], str | None]


@dataclass
class AmbiguousFormatError(Exception):
    """`cell` cannot be parsed without a guess. Unless `is_final`, later rows may resolve that."""

    cell: str
    problem: str
    is_final: bool = False


def infer_formats(counts: Counter[str], options: ReadOptions, select_mark: MarkSelector) -> Formats:
    """Return the formats of cells with these `counts`, or raise `AmbiguousFormatError`."""
    cells = [cell for cell in counts if cell not in MISSING_UNLESS_TEXT]
    numbers = tuple(CellFormat("number", mark) for mark in options.decimal or ".,")
    if not cells:
        return numbers
    text = "\0".join([*cells, ""])
    if options.decimal != "." and _MONTH_OR_NUMBER.fullmatch(text) and not options.date_format:
        month_count = len({min(cell.split("."), key=len) for cell in cells})
        if any(cell.startswith("0") for cell in cells) and month_count > 1:
            return (CellFormat("date"),)
        if month_count > 2:
            pattern = "%Y.%m" if cells[0][4] == "." else "%m.%Y"
            problem = f"may be a month or a number. Give date_format={pattern!r} or decimal='.'."
            raise AmbiguousFormatError(cells[0], problem)
    plain = tuple(each for each in numbers if _PLAIN[each.style or "."].fullmatch(text))
    if plain and not options.date_format and (plain == numbers or _NOT_GROUPING.search(text)):
        return plain
    results = []
    for candidates in _list_candidates(cells, numbers, options):
        formats, words = _select_formats(cells, candidates, select_mark)
        if not words:
            return formats
        results.append((sum(counts[word] for word in words), formats, words))
    if not results:
        return ()
    word_count, formats, words = min(results, key=lambda result: result[0])
    distinct = len(cells) - len(words)
    value_count = sum(counts[cell] for cell in cells) - word_count
    is_mostly_words = word_count >= value_count and distinct <= max(len(words), MAX_LABELS)
    # Grades such as 0, 1, 2, 3+ are few, and each is frequent.
    is_graded = distinct <= MAX_LABELS and value_count >= 3 * distinct
    if is_mostly_words or (is_graded and all(counts[w] >= max(2, value_count / 50) for w in words)):
        return ()
    problem = (
        f"is not a {formats[0].kind}, unlike other cells of that column. Correct it, "
        "or name it in missing_values=. For labels, name the column in text= and use factor()."
    )
    raise AmbiguousFormatError(words[0], problem, is_final=distinct > MAX_LABELS)


def _list_candidates(cells: list[str], numbers: Formats, options: ReadOptions) -> list[Formats]:
    """Return the possible formats for each kind of value that some cell resembles."""
    candidates: list[Formats] = []
    if pattern := options.date_format:
        kind = "time" if re.search("%[HIRT]", pattern) else "date"
        candidates.append((CellFormat(kind, None, options.min_year or 1969, pattern),))
    values = [cell for cell in cells if is_value(cell)]
    if any(map(cell_formats.is_number, values)):
        candidates.append(numbers)
    if patterns := " ".join(filter(None, set(map(dates.get_date_pattern, values)))):
        kind, is_short = "time" if "%M" in patterns else "date", "%y" in patterns
        orders: Sequence[str | None] = [None]
        if re.search("%d.%m", patterns):
            orders = ["day", "month", "year"][: 2 + is_short]
            if options.day_first is not None:
                orders = ["day" if options.day_first else "month"]
        years = [options.min_year] if options.min_year or not is_short else _MIN_YEARS
        candidates.append(tuple(CellFormat(kind, o, year) for o in orders for year in years))
    if any(cell.count(":") == 2 for cell in cells):
        candidates.append((CellFormat("duration"),))
    if any(cell.lower() in ("true", "false") for cell in cells):
        candidates.append((CellFormat("logical value"),))
    return candidates


def _select_formats(
    cells: list[str], formats: Formats, select_mark: MarkSelector
) -> tuple[Formats, list[str]]:
    """Return the `formats` that parse the most cells, and the cells that they do not parse."""
    values = {each: each.parse_cells(cells) for each in formats}

    def find_conflict(one: CellFormat, other: CellFormat) -> int | None:
        return next(map(int, np.flatnonzero(abs(values[one] - values[other]) > 0)), None)

    if formats[0].kind == "number" and (row := find_conflict(formats[0], formats[-1])) is not None:
        mark = select_mark(cells[row])
        formats = tuple(each for each in formats if mark in (None, each.style))
    failures = {each: np.flatnonzero(np.isnan(values[each])) for each in formats}
    min_failures = min(map(len, failures.values()))
    first, *others = (each for each in formats if len(failures[each]) == min_failures)
    # Year-first dates with slashes or points are rare, so they count only with a shorter range.
    if "-" not in cells[0][:3]:
        others = [
            f for f in others if f.style != "year" or np.ptp(values[f]) < np.ptp(values[first])
        ]
    for other in () if min_failures else others[::-1]:
        if (row := find_conflict(first, other)) is None:
            continue
        if first.kind == "number":
            one, two = values[first][row], values[other][row]
            problem = f"may be {one:g} or {two:g}. Give decimal='.' or decimal=','."
        elif other.style == first.style:
            problem = (
                "has a year format of two digits that does not determine the century. Give the "
                "earliest possible year, such as min_year=1930, or write four digits."
            )
        elif other.style == "year":
            patterns = (
                f"date_format={dates.get_date_pattern(cells[row], f.style)!r}"
                for f in (other, first)
            )
            problem = f"may have the year first or last. Give {' or '.join(patterns)}."
        else:
            problem = "may have the day or the month first. Give day_first=True or day_first=False."
        raise AmbiguousFormatError(cells[row], problem)
    return (first, *others), [cells[row] for row in failures[first]]
