"""Run-time functions that parse, format and convert dates and times."""

import datetime
import re
from typing import Any
lazy from zoneinfo import ZoneInfo

import numpy as np

from hatmatrix.data.source import Categorical
from hatmatrix.errors import HatmatrixError
from hatmatrix.formula.values import convert_to_labels, is_text, reject_levels

SECONDS_PER_DAY = 86400.0
_EPOCH = datetime.datetime(1970, 1, 1)
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d(?:[ T]|\Z)")


def _load_zone(name: str) -> datetime.tzinfo:
    try:
        if name == "UTC":
            return datetime.UTC
        if offset := re.fullmatch(r"(?:UTC)?([+-]\d\d:\d\d)", name):
            return datetime.datetime.strptime(offset[1], "%z").tzinfo or datetime.UTC
        return ZoneInfo(name)
    except KeyError, ValueError, OSError:
        raise HatmatrixError(f"The time zone {name!r} is unknown.") from None


def parse_timestamp(text: str) -> datetime.datetime | None:
    """Parse an ISO 8601 date or time, with - or / in the date. Return None for other text."""
    text = text.strip().replace("/", "-")
    try:
        return datetime.datetime.fromisoformat(text) if _ISO_DATE.match(text) else None
    except ValueError:
        return None


def count_seconds(timestamp: datetime.datetime, zone: str | None) -> float:
    """Return seconds since 1970. A `timestamp` without an offset is a local time in `zone`."""
    return timestamp.replace(tzinfo=timestamp.tzinfo or _load_zone(zone or "UTC")).timestamp()


def parse_dates(x: Any) -> Any:
    """Convert a text column of ISO 8601 dates to days since 1970."""
    labels = convert_to_labels(x)
    if (labels.codes >= 0).any() and not is_text(x):
        raise HatmatrixError("The argument of as.Date() was text in the fit. Pass it as text.")
    timestamps = list(map(parse_timestamp, labels.levels))
    days = np.array([np.nan if m is None else (m.date() - _EPOCH.date()).days for m in timestamps])
    reject_levels(labels, np.isnan(days), "as.Date() needs the format YYYY-MM-DD, but got")
    return np.append(days, np.nan)[labels.codes]


def _list_dates(days: Any) -> tuple[list[datetime.datetime], Any]:
    """Return the distinct dates in `days`, and the index of each row's date or -1."""
    labels = convert_to_labels(np.atleast_1d(np.floor(days)))
    dates = [_EPOCH + datetime.timedelta(float(level)) for level in labels.levels]
    return dates, labels.codes.reshape(np.shape(days))


def format_dates(days: Any) -> Any:
    dates, codes = _list_dates(days)
    labels = tuple(date.date().isoformat() for date in dates)
    return Categorical(codes, labels) if np.ndim(days) else labels[0]


def convert_to_midnight(days: Any, zone: str) -> Any:
    """Return the seconds since 1970 at which each date starts in `zone`."""
    dates, codes = _list_dates(days)
    seconds = np.array([*(count_seconds(date, str(zone)) for date in dates), np.nan])[codes]
    return seconds.tolist() if isinstance(days, list) else seconds


def format_naive_time(seconds: float) -> str:
    try:
        return (_EPOCH + datetime.timedelta(seconds=seconds)).isoformat()
    except ValueError, OverflowError:
        raise HatmatrixError(f"{seconds:g} seconds since 1970 is not a valid time.") from None
