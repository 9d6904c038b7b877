"""The formats of numbers, durations, logical values and missing values in text cells."""

import contextlib
import re
import unicodedata
from collections.abc import Iterable

import numpy as np
lazy import polars as pl

from hatmatrix.core.types import Floats
from hatmatrix.runtime.fork_safety import require_polars

#: The cells of one column in one block: a list from `csv.reader`, or a series from polars.
type Cells = list[str] | pl.Series

MISSING = frozenset({"", "NA", "N/A", "#N/A", "n/a", "#NA", "<NA>", "NaN", "nan", "NULL", "null"})
# These are missing among numbers and dates, but are valid labels in a text column.
MISSING_UNLESS_TEXT = {".", "-", "--", "–", "—", "na", "n.a.", "NAN", "None", "NaT", "\\N", "#NV"}
MISSING_UNLESS_TEXT |= {"-nan", "Nan", "#DIV/0!", "#VALUE!", "#NUM!", "#REF!", "#NAME?", "#NULL!"}
MISSING_UNLESS_TEXT |= {"#SPILL!", "#CALC!"}
#: Replaces a quoted NA, which is a label in text. The suffix is whitespace to every other parser.
QUOTED_NA = "NA\v"

_CURRENCY = "[$€£¥￥₹元]"
_ACCOUNTING_ZERO = rf"^(?:{_CURRENCY}\s*-|-\s*{_CURRENCY})$"


def _build_number_pattern(mark: str, grouping: str) -> str:
    """Return a pattern that is valid in both `re` and polars."""
    plain = rf"(?:\d+(?:[{mark}]\d*)?|[{mark}]\d+)(?:[eE][-+]?\d+)?"
    groups = rf"\d{{0,2}}(?:(?:[{grouping}]\d{{3}})+|(?:['’\s]\d{{3}})+)"
    lakhs = rf"\d?(?:[{grouping}]\d\d)+[{grouping}]\d{{3}}"
    digits = rf"(?:{plain}|[1-9](?:{groups}|{lakhs})(?:[{mark}]\d*)?)"
    signed = rf"[-+−－]?(?:{_CURRENCY}\s*-?)?{digits}\s*(?:[%％]|{_CURRENCY})?"
    return rf"^(?:{signed}|(?:{_CURRENCY}\s*)?\({signed}\))$"


NUMBER_PATTERNS = {mark: re.compile(_build_number_pattern(mark, g)) for mark, g in (".,", ",.")}


def to_series(cells: Cells) -> pl.Series:
    require_polars("This file")
    return pl.Series(cells, dtype=pl.String) if isinstance(cells, list) else cells


def normalize_label(cell: str) -> str:
    """Strip padding, and use one encoding for a space and for each accented letter."""
    return unicodedata.normalize("NFC", cell.strip().replace("\xa0", " "))


def is_number(cell: str) -> bool:
    return any(pattern.match(cell) for pattern in NUMBER_PATTERNS.values())


def find_decimal_marks(cells: Iterable[str]) -> list[str]:
    """Return the decimal mark of each cell that is a number under only one of the marks."""
    candidates = (cell.strip() for cell in cells if "." in cell or "," in cell)
    matches = ([m for m, p in NUMBER_PATTERNS.items() if p.match(cell)] for cell in candidates)
    return [marks[0] for marks in matches if len(marks) == 1]


def parse_numbers(cells: Cells, mark: str) -> Floats:
    """Return the value of each cell under the decimal mark `mark`, or NaN if it has none."""
    text = "\0".join(cells) if isinstance(cells, list) else ""
    if text and "_" not in text and (mark == "." or "." not in text):  # `float` accepts 1_000.
        plain = text.replace(",", ".").split("\0") if mark == "," else cells
        with contextlib.suppress(ValueError):
            return np.array([np.nan if cell in MISSING else float(cell) for cell in plain], float)
    series = to_series(cells)
    if series.dtype != pl.String:
        return series.cast(pl.Float64).to_numpy()
    swapped = series if mark == "." else series.str.replace_many([".", ","], [",", "."])
    values = swapped.cast(pl.Float64, strict=False).to_numpy(writable=True)
    if len(rows := np.flatnonzero(np.isnan(values))):
        values[rows] = _parse_formatted_numbers(swapped.gather(rows))
    return values


def _parse_formatted_numbers(series: pl.Series) -> Floats:
    """Parse cells with a decimal point and padding, grouping, a currency or a percent sign."""
    cell = pl.first()
    digits = cell.str.replace_all(r"^[^\d.]+|[^\d.eE+\-%]", "").str.replace("%", "e-2")
    sign = pl.when(cell.str.contains(r"^[^\d.]*[-−(]")).then(-1).otherwise(1)
    value = (
        pl.when(cell.str.contains(NUMBER_PATTERNS["."].pattern))
        .then(sign * digits.cast(pl.Float64, strict=False))
        .when(cell.str.contains(_ACCOUNTING_ZERO))
        .then(0.0)
        .otherwise(cell.cast(pl.Float64, strict=False))
    )
    stripped = series.str.normalize("NFKC").str.strip_chars()
    return stripped.to_frame().select(value).to_series().to_numpy()


def parse_durations(cells: Cells) -> Floats:
    """Return seconds. A cell with two fields is not parsed: it may be h:mm or m:ss."""
    groups = to_series(cells).str.extract_groups(r"^\s*(\d{1,6}):([0-5]\d):([0-5]\d(?:\.\d+)?)\s*$")
    return groups.struct.unnest().cast(pl.Float64).to_numpy() @ np.array([3600.0, 60.0, 1.0])


def parse_logicals(cells: Cells) -> Floats:
    values = {"false": 0.0, "true": 1.0}
    if isinstance(cells, list):
        return np.array([values.get(cell.strip().lower()) for cell in cells], float)
    lowercase = cells.str.strip_chars().str.to_lowercase()
    return lowercase.replace_strict(values, default=None, return_dtype=pl.Float64).to_numpy()
