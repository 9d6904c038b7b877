"""Conversion of the `data` argument to a source."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from hatmatrix.data.frames import get_arrow_columns, is_instance_of
from hatmatrix.data.memory import TableSource
from hatmatrix.data.source import Source
from hatmatrix.errors import HatmatrixError
lazy from hatmatrix.data.dask_source import create_dask_source
lazy from hatmatrix.data.files import read
lazy from hatmatrix.data.lazy import create_lazy_source


def build_table_source(data: Any) -> Source | None:
    """Return the source of `data` if it has named columns, and otherwise None."""
    if is_instance_of(data, "pandas", "DataFrame") or is_instance_of(data, "polars", "DataFrame"):
        return TableSource(data)
    if isinstance(data, np.ndarray):
        names = data.dtype.names
        return TableSource({name: data[name] for name in names}) if names else None
    if isinstance(data, Mapping):
        return TableSource(data)
    if isinstance(data, Source):
        return data
    if is_instance_of(data, "pyarrow", "Table", "RecordBatch"):
        return TableSource(get_arrow_columns(data))
    if is_instance_of(data, "polars", "LazyFrame"):
        return create_lazy_source(data)
    if is_instance_of(data, "dask.dataframe", "DataFrame"):
        return create_dask_source(data)
    first = data[0] if isinstance(data, list | tuple) and data else data
    if isinstance(first, str | os.PathLike):
        return read(data)
    if isinstance(first, Mapping):
        return TableSource({name: [row.get(name) for row in data] for name in first})
    return None


def build_source(data: Any) -> Source:
    source = build_table_source(data)
    if source is None:
        raise HatmatrixError(
            "The data must be a data frame, a dict of columns or a file's path, "
            f"not {type(data).__name__}."
        )
    return source
