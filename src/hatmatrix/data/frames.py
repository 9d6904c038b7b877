"""Columns of pandas, polars and Arrow tables, without copies where the memory layout allows."""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
lazy import pandas as pd
lazy import polars as pl
lazy import pyarrow as pa

from hatmatrix.data.columns import (
    DURATION,
    MAX_EXACT_INTEGER,
    build_integer_column,
    convert_array,
    format_label,
    format_time_unit,
)
from hatmatrix.data.source import LOGICAL_LEVELS, Categorical, Chunk, Column
from hatmatrix.errors import HatmatrixError
from hatmatrix.runtime import fork_safety

#: A column, and its unit if it holds dates, times or durations.
type Converted = tuple[Column, str | None]

# Python encodes fewer labels than this in the time that polars takes to plan a query.
_MIN_POLARS_ROWS = 1000
# Stands for the values of a name that several columns of an Arrow table have.
_DUPLICATE = object()


def is_instance_of(value: object, module: str, *kinds: str) -> bool:
    """`isinstance` without an import: a module that is not loaded has no instances."""
    if library := sys.modules.get(module):
        for kind in kinds:
            if isinstance(value, getattr(library, kind, ())):
                return True
    return False


def is_sparse(value: object) -> bool:
    return is_instance_of(value, "scipy.sparse", "spmatrix", "sparray")


def get_frame_names(frame: Any) -> tuple[str, ...]:
    names = frame.columns
    if isinstance(names, list):
        return tuple(names)
    if _is_arrow_text(names):
        return tuple(map(str, names.array.__arrow_array__().to_pylist()))
    return tuple(map(str, names.tolist()))


def _is_arrow_text(values: Any) -> bool:
    """Return whether pandas stores this text in Arrow, which reads it several times faster."""
    return getattr(values.dtype, "storage", "") == "pyarrow" and values.dtype.type is str


def convert_frame(
    frame: Any,
    names: Sequence[str],
    start: int = 0,
    units: dict[str, str] | None = None,
    present: Sequence[str] = (),
) -> Chunk:
    """Return the columns `names` of a pandas or polars frame, and add their units to `units`.

    `present` are all the frame's column names, if the caller already has them.
    """
    if is_instance_of(frame, "pandas", "DataFrame"):
        arrays = _get_pandas_arrays(frame, names, present or get_frame_names(frame))
        converted = [_convert_pandas_array(values, name) for name, values in arrays.items()]
    else:
        converted = [convert_polars_series(frame.get_column(name), name) for name in names]
    columns = {}
    for name, (column, unit) in zip(names, converted, strict=True):
        columns[name] = column
        if unit and units is not None:
            units[name] = unit
    return Chunk(columns, start, len(frame))


def convert_column(values: Any, name: str) -> Converted:
    """Convert a series of any library, an array or a list."""
    if isinstance(values, Categorical):
        return values, None
    if type(values) is np.ndarray:
        return convert_array(values, name)
    if values is _DUPLICATE:
        raise _build_duplicate_error(name)
    if is_instance_of(values, "pandas", "DataFrame") or is_instance_of(
        values, "polars", "DataFrame"
    ):
        return convert_array(values.to_numpy(), name)
    if is_instance_of(values, "pandas", "Series", "Index"):
        is_numpy = isinstance(values.dtype, np.dtype)
        return _convert_pandas_array(values.to_numpy() if is_numpy else values.array, name)
    if is_instance_of(values, "pandas.api.extensions", "ExtensionArray"):
        return _convert_pandas_array(values, name)
    if is_instance_of(values, "pyarrow", "Array", "ChunkedArray"):
        return _convert_arrow_array(values, name)
    if is_instance_of(values, "polars", "Series"):
        return convert_polars_series(values, name)
    return convert_array(values, name)


def _build_duplicate_error(name: str) -> HatmatrixError:
    return HatmatrixError(f"The data has more than one column named {name!r}.")


def _build_type_error(name: str, dtype: object) -> HatmatrixError:
    return HatmatrixError(f"{name!r} has the type {dtype}, which is neither numbers nor labels.")


def _get_pandas_arrays(frame: Any, names: Sequence[str], present: Sequence[str]) -> dict[str, Any]:
    indices = {name: index for index, name in enumerate(present)}
    if len(indices) < len(present):
        for name in names:
            if present.count(name) > 1:
                raise _build_duplicate_error(name)
    # A private method, because building a Series for each column takes longer than a small fit.
    return {name: frame._get_column_array(indices[name]) for name in names}


def _convert_pandas_array(values: Any, name: str) -> Converted:
    dtype = values.dtype
    if isinstance(values, np.ndarray):
        if dtype.kind != "O":
            return convert_array(values, name)
    elif _is_arrow_text(values):
        return _encode_arrow_text(values.__arrow_array__()), None
    elif hasattr(dtype, "pyarrow_dtype"):
        return _convert_arrow_array(values.__arrow_array__(), name)
    elif dtype.name == "category":
        categories = values.categories
        is_narrow = categories.dtype == np.float32  # tolist() would change 0.1 to 0.10000000149
        levels = tuple(
            map(format_label, categories.to_numpy() if is_narrow else categories.tolist())
        )
        return Categorical(np.array(values.codes), levels, True, ordered=values.ordered), None
    elif dtype.kind == "f":
        return values.to_numpy(dtype.type, na_value=np.nan), None
    elif dtype.kind in "iu":
        integers = values.to_numpy(dtype.type, na_value=0)
        return build_integer_column(integers, np.asarray(values.isna())), None
    elif dtype.kind in "mM" and hasattr(values, "asi8"):
        column, unit = convert_array(values.asi8.view(f"{dtype.kind}8[{values.unit}]"), name)
        return column, format_time_unit(str(dtype.tz)) if hasattr(dtype, "tz") else unit
    try:
        is_numpy = isinstance(values, np.ndarray)
        codes, distinct = pd.factorize(values) if is_numpy else values.factorize()
    except TypeError, NotImplementedError:
        raise HatmatrixError(f"{name!r} holds lists or other nested values.") from None
    lookup, unit = convert_array([*distinct.tolist(), None], name)  # None is the code -1
    return lookup[codes], unit


def convert_polars_series(series: Any, name: str) -> Converted:
    # Series methods select by name, and would read a name such as ^x$ as a pattern.
    series, dtype = series.alias(""), series.dtype
    if dtype in (pl.Float64, pl.Float32, pl.Date, pl.Duration):
        return convert_array(series.to_numpy(), name)
    if dtype == pl.Datetime:
        return convert_array(series.to_numpy(), name)[0], format_time_unit(dtype.time_zone)
    if dtype == pl.Time:
        return series.to_physical().to_numpy() / 1e9, DURATION
    if dtype in (pl.Int64, pl.UInt64, pl.Int32):
        values = series.to_numpy()
        if series.has_nulls() and (np.abs(values) >= MAX_EXACT_INTEGER).any():
            return build_integer_column(series.fill_null(0).to_numpy(), np.isnan(values)), None
        return values, None
    if dtype.is_numeric() or dtype == pl.Null:
        values = series.cast(pl.Float64).to_numpy()
        if (np.abs(values) >= MAX_EXACT_INTEGER).any():  # Int128 or Decimal
            return convert_array(series.to_list(), name)
        return values, None
    if dtype == pl.Boolean:
        return Categorical(_get_polars_codes(series.cast(pl.Int8)), LOGICAL_LEVELS, True), None
    if dtype == pl.Enum:
        levels = tuple(dtype.categories)
        return Categorical(_get_polars_codes(series), levels, True, ordered=True), None
    if dtype in (pl.String, pl.Categorical):
        return _encode_polars_text(series), None
    raise _build_type_error(name, dtype)


def _encode_polars_text(series: Any) -> Categorical:
    uses_polars = len(series) >= _MIN_POLARS_ROWS and not fork_safety.polars_is_stalled
    texts = (series.unique() if uses_polars else series).to_list()
    levels = tuple(text for text in dict.fromkeys(texts) if text is not None)
    if uses_polars:
        return Categorical(_get_polars_codes(series.cast(pl.Enum(levels))), levels)
    indices = {level: index for index, level in enumerate((None, *levels), -1)}
    return Categorical(np.fromiter(map(indices.get, texts), np.intp), levels)


def _get_polars_codes(series: Any) -> Any:
    codes = series.to_physical().to_numpy()
    return (np.nan_to_num(codes, nan=-1) if series.has_nulls() else codes).astype("i4")


def _combine_chunks(array: Any) -> Any:
    if not hasattr(array, "num_chunks"):
        return array
    return array.chunk(0) if array.num_chunks == 1 else array.combine_chunks()


def _get_arrow_codes(indices: Any) -> Any:
    return (indices.cast("int32").fill_null(-1) if indices.null_count else indices).to_numpy()


def _encode_arrow_text(array: Any) -> Categorical:
    encoded = _combine_chunks(array).dictionary_encode()
    return Categorical(_get_arrow_codes(encoded.indices), tuple(encoded.dictionary.to_pylist()))


def _convert_arrow_dictionary(array: Any) -> Categorical:
    """A dictionary is a factor in its own order. It may hold nulls and repeated values."""
    indices: dict[str, int] = {}
    parts = [np.zeros(0, np.int32)]
    for chunk in getattr(array, "chunks", [array]):
        table = [
            -1 if value is None else indices.setdefault(format_label(value), len(indices))
            for value in chunk.dictionary.to_pylist()
        ]
        parts.append(np.array([*table, -1], np.int32)[_get_arrow_codes(chunk.indices)])
    return Categorical(np.concatenate(parts), tuple(indices), True, ordered=array.type.ordered)


def _convert_arrow_array(array: Any, name: str) -> Converted:
    dtype, types = array.type, pa.types
    if types.is_dictionary(dtype):
        return _convert_arrow_dictionary(array), None
    if types.is_string(dtype) or types.is_large_string(dtype) or types.is_string_view(dtype):
        return _encode_arrow_text(array.cast(pa.large_string())), None
    if types.is_boolean(dtype):
        codes = _get_arrow_codes(array.cast("int8"))
        return Categorical(codes, LOGICAL_LEVELS, declared=True), None
    if types.is_integer(dtype) and array.null_count:
        missing = array.is_null().to_numpy(zero_copy_only=False)
        return build_integer_column(array.fill_null(0).to_numpy(), missing), None
    if types.is_decimal(dtype) or types.is_null(dtype):
        return convert_array(array.to_pylist(), name)
    if types.is_time(dtype):
        return array.cast(pa.time64("ns")).cast("int64").to_numpy(False) / 1e9, DURATION
    if not types.is_primitive(dtype) or types.is_interval(dtype):
        raise _build_type_error(name, dtype)
    values = (array.cast("date32") if types.is_date(dtype) else array).to_numpy(False)
    column, unit = convert_array(values, name)
    return column, format_time_unit(dtype.tz) if types.is_timestamp(dtype) else unit


def get_arrow_columns(table: Any) -> dict[str, Any]:
    """Return an Arrow table's columns by name. A repeated name is an error once it is used."""
    columns: dict[str, Any] = {}
    for name, values in zip(table.column_names, table.columns, strict=True):
        columns[name] = _DUPLICATE if name in columns else values
    return columns
