"""Conversion of arrays and lists to columns of numbers, times, logicals or labels."""

import datetime
import decimal
import itertools
import numbers
from dataclasses import replace
from typing import Any

import numpy as np

from hatmatrix.core.types import Floats, Ints
from hatmatrix.data.source import LOGICAL_LEVELS, Categorical, Column
from hatmatrix.errors import HatmatrixError

DAYS = "days since 1970-01-01"
#: Times without a time zone.
SECONDS = "seconds since 1970-01-01 00:00"
#: Durations and times of day.
DURATION = "seconds"
#: Times in models saved by 0.1.0, which did not record whether they had a time zone.
UNKNOWN_ZONE_SECONDS = "seconds since 1970-01-01"
_ZONE_PREFIX = "seconds since 1970-01-01 00:00 UTC, time zone "
MAX_EXACT_INTEGER = 2**53


def format_time_unit(time_zone: str | None) -> str:
    """Return the unit of times in `time_zone`: an IANA name, an offset "+02:00", or None."""
    return SECONDS if time_zone is None else _ZONE_PREFIX + time_zone


def get_time_zone(unit: str | None) -> str | None:
    return unit.removeprefix(_ZONE_PREFIX) if unit and unit.startswith(_ZONE_PREFIX) else None


def is_time_unit(unit: str | None) -> bool:
    """Return whether `unit` is that of timestamps, with or without a time zone."""
    return unit is not None and unit.startswith(UNKNOWN_ZONE_SECONDS)


def build_integer_column(values: Any, missing: Any) -> Column:
    """Return the integer array `values` with the rows of the mask `missing` marked as missing."""
    if not missing.any():
        return values
    present = values[~missing]
    if max(int(present.max(initial=0)), -int(present.min(initial=0))) < MAX_EXACT_INTEGER:
        return np.where(missing, np.nan, values)
    labels, codes = convert_to_categorical(present), np.full(len(values), -1)
    codes[~missing] = labels.codes
    return replace(labels, codes=codes)


def format_label(value: object) -> str:
    """Return the label of `value`, such that 2, 2.0 and "2" are one level."""
    if isinstance(value, str):
        return value
    if isinstance(value, bool | np.bool_):
        return LOGICAL_LEVELS[bool(value)]
    if isinstance(value, numbers.Integral):
        return str(int(value))
    if isinstance(value, float | np.floating):
        number = float(value)
        if isinstance(value, np.float32 | np.float16) and not number.is_integer():
            number = float(str(value))  # the shortest decimal that identifies the value
        return str(int(number)) if number.is_integer() and abs(number) < 2**53 else f"{number:.15g}"
    return str(value)


def convert_array(values: Any, name: str) -> tuple[Column, str | None]:
    """Return the column, and its unit if it holds dates, times or durations."""
    if type(values) is np.ndarray and values.ndim == 1 and values.dtype.kind in "fiub":
        return values, None
    if isinstance(values, np.ndarray) and hasattr(values, "mask"):
        values = values.tolist()
    array = np.asarray(values)
    if array.ndim == 2 and array.shape[1] == 1:
        array = array[:, 0]
    if array.ndim > 1:
        raise HatmatrixError(
            f"{name!r} must have one value for each row, but has shape {array.shape}."
        )
    array = array.reshape(-1)
    kind = array.dtype.kind
    # NumPy converts a list with both long integers and NaN to float64, which loses digits.
    is_rounded = kind == "f" and isinstance(values, list) and (abs(array) >= 2**53).any()
    if kind in "fiub" and not is_rounded:
        return array, None
    if kind in "mM":
        return _convert_times(array)
    if kind == "c":
        raise HatmatrixError(f"{name!r} holds complex numbers, which cannot be modelled.")
    # A list is read as it is, since NumPy would turn its NaN into the text "nan".
    return _convert_objects(values if isinstance(values, list) else array.tolist(), name)


def _convert_times(array: Any) -> tuple[Floats, str]:
    if array.dtype.kind == "m":
        return array / np.timedelta64(1, "s"), DURATION
    if np.datetime_data(array.dtype)[0] in "YMWD":
        return (array - np.datetime64(0, "D")) / np.timedelta64(1, "D"), DAYS
    return (array - np.datetime64(0, "s")) / np.timedelta64(1, "s"), SECONDS


def _is_missing(value: Any) -> bool:
    return value is None or type(value).__name__ == "NAType" or value != value


def _convert_objects(values: list[Any], name: str) -> tuple[Column, str | None]:
    try:
        present = [value for value in dict.fromkeys(values) if not _is_missing(value)]
    except TypeError:
        raise HatmatrixError(f"{name!r} holds lists or other nested values.") from None
    indices = {value: index for index, value in enumerate(present)}
    codes = np.fromiter(map(indices.get, values, itertools.repeat(-1)), np.intp, len(values))
    if present and all(isinstance(value, bool | np.bool_) for value in present):
        return Categorical(np.array([*present, -1])[codes], LOGICAL_LEVELS, True), None
    if all(isinstance(value, numbers.Real | decimal.Decimal) for value in present):
        floats = np.array([*present, np.nan], dtype=np.float64)
        if (abs(floats) >= MAX_EXACT_INTEGER).any() and all(map(_is_exact_integer, present)):
            return Categorical(codes, tuple(str(int(v)) for v in present), numeric=True), None
        return floats[codes], None
    if all(isinstance(value, datetime.date | np.datetime64) for value in present):
        timestamps, unit = _convert_timestamps(present, name)
    elif all(isinstance(value, datetime.timedelta | datetime.time) for value in present):
        timestamps, unit = np.array(list(map(_count_seconds, present))), DURATION
    else:
        labels = {
            label: code for code, label in enumerate(dict.fromkeys(map(format_label, present)))
        }
        if len(labels) < len(present):  # 2 and "2" are one level
            codes = np.array([*(labels[format_label(value)] for value in present), -1])[codes]
        return Categorical(codes, tuple(labels)), None
    return np.append(timestamps, np.nan)[codes], unit


def _is_exact_integer(value: Any) -> bool:
    return isinstance(value, numbers.Integral | decimal.Decimal) and value == int(value)


def _count_seconds(value: datetime.timedelta | datetime.time) -> float:
    if isinstance(value, datetime.timedelta):
        return value.total_seconds()
    return value.hour * 3600 + value.minute * 60 + value.second + value.microsecond / 1e6


def _convert_timestamps(timestamps: list[Any], name: str) -> tuple[Floats, str]:
    """Convert date and datetime objects. With several time zones, the column's zone is UTC."""
    zones = {getattr(timestamp, "tzinfo", None) for timestamp in timestamps}
    if zones == {None}:
        return _convert_times(np.array(timestamps, "datetime64"))
    if None in zones:
        raise HatmatrixError(f"{name!r} mixes times with and without a time zone.")
    zone = str(zones.pop()) if len(zones) == 1 else "UTC"
    return np.array([timestamp.timestamp() for timestamp in timestamps]), format_time_unit(zone)


def holds_labels(column: Column) -> bool:
    return not column.numeric if isinstance(column, Categorical) else column.dtype.kind == "b"


def convert_to_categorical(column: Column) -> Categorical:
    """Return `column` with each distinct value as a level."""
    if isinstance(column, Categorical):
        return column
    if column.dtype.kind == "b":
        return Categorical(column.astype(np.intp), LOGICAL_LEVELS, declared=True)
    distinct, codes = _encode_by_counting(column) or _encode_by_sorting(column)
    label: Any = str if distinct.dtype.kind in "iu" else format_label
    items = distinct if distinct.dtype in (np.float32, np.float16) else distinct.tolist()
    levels = tuple(map(label, items))
    if label is format_label and len(unique := dict.fromkeys(levels)) < len(levels):
        # As in R, numbers that agree to 15 digits, such as 0.3 and 0.1 * 3, are one level.
        indices = {level: index for index, level in enumerate(unique)}
        codes, levels = np.array([*map(indices.get, levels), -1])[codes], tuple(unique)
    return Categorical(codes, levels, numeric=True)


def _encode_by_counting(column: Floats) -> tuple[Any, Ints] | None:
    """Return the distinct values and the codes, if the values are integers in a small range."""
    if len(column) < 500:
        return None
    low, high = float(np.fmin.reduce(column)) - 1, float(np.fmax.reduce(column))
    if not (high - low <= 4 * len(column) and max(high, -low) < 2**52):
        return None
    filled = np.fmax(column, low, dtype=np.float64)  # a missing value is one below the minimum
    if ((offsets := filled.astype(np.intp)) != filled).any():
        return None
    offsets -= int(low)
    is_present = np.bincount(offsets) > 0
    is_present[0] = False
    return is_present.nonzero()[0] + int(low), (is_present.cumsum() - 1)[offsets]


def _encode_by_sorting(column: Floats) -> tuple[Any, Ints]:
    distinct = np.unique(column)
    distinct = distinct[distinct == distinct]
    # Sorting the rows is faster than searching a table that is larger than the CPU cache.
    has_many_levels = len(distinct) > 1000
    codes = (
        np.unique(column, return_inverse=True)[1]
        if has_many_levels
        else np.searchsorted(distinct, column)
    )
    codes[codes == len(distinct)] = -1
    return distinct, codes


def concatenate_columns(parts: list[Any]) -> Any:
    """Concatenate `parts` into a new column. They may have different levels."""
    first = next((part for part in parts if isinstance(part, Categorical)), None)
    if first is None:
        merged = np.concatenate(parts)
        is_widened = merged.dtype.kind == "f" and any(part.dtype.kind in "iu" for part in parts)
        if not (is_widened and (abs(merged) >= MAX_EXACT_INTEGER).any()):
            return merged
        first = convert_to_categorical(parts[0])
    indices: dict[str, int] = {}
    codes = []
    for part in map(convert_to_categorical, parts):
        recoded = [indices.setdefault(level, len(indices)) for level in part.levels]
        codes.append(np.array([*recoded, -1], np.int32)[part.codes])
    return replace(first, codes=np.concatenate(codes), levels=tuple(indices))


def find_missing(column: Column) -> Any:
    """Return a mask of the missing values."""
    return column.codes < 0 if isinstance(column, Categorical) else column != column
