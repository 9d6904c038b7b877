"""Dates and times: the strptime format is derived from a cell's layout, and polars parses it."""

import re

import numpy as np
lazy import polars as pl

from hatmatrix.core.types import Floats
from hatmatrix.data.files.cell_formats import Cells, to_series
from hatmatrix.errors import HatmatrixError

_MONTH_NAME = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}"
_DATE = re.compile(
    rf"(\d{{4}}|\d\d?|{_MONTH_NAME})([-/. 年])(\d\d?|{_MONTH_NAME})(\2|, |月)(\d{{4}}|\d\d?)(日?)"
    r"(?:(,?[ T])\d\d?:\d\d(:\d\d([.,]\d+)?)?(\s*)(?:([ap]m)|(UTC)|(Z|[-+]\d\d(?::?\d\d)?))?)?",
    re.IGNORECASE,
)
_MONTH_FORMATS = {
    re.compile(r"[012]\d{3}([-/])\d\d?"): r"%Y\1%m",
    re.compile(r"\d\d?([-/.])[012]\d{3}"): r"%m\1%Y",
    re.compile(rf"{_MONTH_NAME}([-/ ]|, )\d{{4}}", re.IGNORECASE): r"%B\1%Y",
    re.compile(r"\d{4}年\d\d?月"): "%Y年%m月",
    re.compile(r"\d{4}年"): "%Y年",
}
_MAX_LAYOUTS = 500
_MIN_SECONDS = -3.07e10  # The year 1000: %Y also accepts two digits, as a year in antiquity.


def get_date_pattern(cell: str, order: str | None = "day") -> str | None:
    """Return the strptime format of `cell`, or None if it is not a date.

    `order` ("day", "month" or "year") is the first field of an otherwise ambiguous layout.
    """
    if not (match := _DATE.fullmatch(cell)):
        months = ((regex.fullmatch(cell), pattern) for regex, pattern in _MONTH_FORMATS.items())
        return next((month.expand(pattern) for month, pattern in months if month), None)
    a, gap, b, second_gap, c, suffix, clock, seconds, fraction, space, half, utc, zone = (
        match.groups()
    )
    year = "%Y" if len(c) == 4 else "%y"
    if a.isdigit() and len(a) == 4:
        fields = "%Y", "%m" if b.isdigit() else "%B", "%d"
    elif a.isalpha() or b.isalpha():
        fields = ("%B", "%d", year) if a.isalpha() else ("%d", "%B", year)
    elif order is None or (year == "%y" and gap != "/" and len(a + b) < 4):
        return None  # A code such as 1.2.10 is not a date.
    else:
        orders = {"day": ("%d", "%m", year), "month": ("%m", "%d", year)}
        fields = orders.get(order, ("%y", "%m", "%d"))
    if fields[2] == "%y" and len(c) < 2:
        return None
    pattern = f"{fields[0]}{gap}{fields[1]}{second_gap}{fields[2]}{suffix}"
    if clock:
        pattern += f"{clock}{'%I' if half else '%H'}:%M{':%S' if seconds else ''}"
        pattern += f"{'%.f' if fraction else ''}{space}{utc or ''}"
        pattern += "%p" if half else "%#z" if zone else ""
    return pattern


def parse_times(cells: Cells, order: str | None, min_year: int | None, has_clock: bool) -> Floats:
    """Return seconds since 1970, or NaN for a cell that is not a date with these properties."""
    series = to_series(cells)
    seconds, rows = np.full(len(series), np.nan), np.arange(len(series))

    def parse_layouts(examples: pl.Series) -> None:
        nonlocal rows, series
        for pattern in dict.fromkeys(get_date_pattern(cell or "", order) for cell in examples):
            if pattern and (has_clock or "%M" not in pattern) and (min_year or "%y" not in pattern):
                seconds[rows] = values = parse_with_pattern(series, pattern, min_year)
                rows, series = rows[np.isnan(values)], series.filter(np.isnan(values))

    parse_layouts(series.head(1))
    if len(rows):
        next_days = rows[series.str.contains("[ T]24:00").fill_null(False).to_numpy()]
        series = series.str.strip_chars().str.replace(r"(:\d\d:\d\d),", "$1.")
        series = series.str.replace_many(
            [" 24:00", "T24:00", "Sept "], [" 00:00", "T00:00", "Sep "]
        )
        parse_layouts(series.str.replace_all(r"\d", "0").unique().sort().head(_MAX_LAYOUTS))
        seconds[next_days] += 86400
    return seconds


def parse_with_pattern(cells: Cells, pattern: str, min_year: int | None) -> Floats:
    """Return seconds since 1970. A two-digit year is the first match from `min_year` on."""
    series = to_series(cells)
    if re.search("%[mbB]", pattern) and not re.search("%-?[de]", pattern):
        series, pattern = "1|" + series, "%d|" + pattern
    try:
        times = series.str.to_datetime(pattern, time_unit="us", strict=False)
    except pl.exceptions.ComputeError as error:
        cause = str(error).splitlines()[0]
        raise HatmatrixError(f"date_format={pattern!r} is not valid. {cause}") from error
    if "%y" in pattern and min_year:
        years = (min_year + 99 - times.dt.year()) // 100 * 100
        times = times.dt.offset_by(years.cast(pl.String) + "y")
    seconds = times.to_physical().to_numpy() / 1e6
    return np.where(seconds < _MIN_SECONDS, np.nan, seconds)
