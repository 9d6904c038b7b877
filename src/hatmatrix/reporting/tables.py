"""Conversion between internal tables (dicts of equal-length columns) and data frames."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
lazy import pandas as pd
lazy import polars as pl
lazy from pandas.api.internals import create_dataframe_from_blocks

Table = dict[str, Any]


def convert_to_frame(table: Table, pandas: bool, index: Any = None) -> Any:
    """A pandas or polars frame that shares no memory with the table."""
    if pandas:
        return _build_pandas_frame(table, index)
    return pl.DataFrame(
        [pl.Series(name, v.copy() if isinstance(v, np.ndarray) else v) for name, v in table.items()]
    )


def _build_pandas_frame(table: Table, index: Any) -> Any:
    numbers, blocks = {}, []
    for position, column in enumerate(table.values()):
        if type(column) is np.ndarray and column.dtype == np.float64:
            numbers[position] = column
        elif type(column) is np.ndarray and column.dtype.kind in "ib":
            blocks.append((np.array([column]), np.array([position])))
        elif type(column) is list and len(column) < 10_000 and set(map(type, column)) == {str}:
            blocks.append((_get_pandas_index(tuple(column)).array.copy(), np.array([position])))
        elif type(column) is list and set(map(type, column)) == {list}:
            blocks.append((np.fromiter(column, object)[None], np.array([position])))
    if not numbers or len(numbers) + len(blocks) < len(table) or pd.__version__ < "3":
        return pd.DataFrame(table, index=index)
    # The ordinary constructor takes as long as a small fit.
    blocks.append((stacked := np.array([*numbers.values()]), np.array([*numbers])))
    rows = pd.RangeIndex.from_range(range(stacked.shape[1])) if index is None else index.view()
    return create_dataframe_from_blocks(blocks, rows, _get_pandas_index(tuple(table)).view())


@functools.lru_cache(maxsize=64)
def _get_pandas_index(labels: tuple[str, ...]) -> Any:
    return pd.Index(labels, dtype="str")


def convert_to_table(frame: Any) -> Table:
    """The columns of a pandas or polars frame, as lists."""
    return {name: frame[name].to_list() for name in frame.columns}


def build_table(names: Sequence[str], rows: Sequence[Sequence[Any]]) -> Table:
    return {name: [row[position] for row in rows] for position, name in enumerate(names)}


def list_records(table: Table) -> list[dict[str, Any]]:
    return [dict(zip(table, row, strict=True)) for row in zip(*table.values(), strict=True)]
