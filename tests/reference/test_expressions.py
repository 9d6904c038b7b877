"""Seeded random expressions give R's values from every kind of table."""

import datetime
import re
from functools import cache

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import hatmatrix as hm
from hatmatrix.design.batch import compute_variable_values
from hatmatrix.design.frame_builder import build_model_frame
from hatmatrix.formula.values import recode_labels
from tests.support import assert_close, reference

STORED = reference("expressions")
LEVELS = {"f": ["r", "unused", "p", "q"], "o": ["low", "mid", "high"]}
# CSV cannot declare levels, so its expressions do.
CSV_FACTORS = {
    "f": "factor(f, levels=c('r', 'unused', 'p', 'q'))",
    "o": "ordered(o, levels=c('low', 'mid', 'high'))",
}
TABLE_KINDS = ["pandas", "nullable", "arrow_backed", "polars", "arrow", "dict", "csv", "parquet"]


@cache
def build_arrow_table():
    temporal_types = {
        "d": pa.date32(),
        "t": pa.timestamp("s"),
        "z": pa.timestamp("s", "Europe/Berlin"),
        "u": pa.duration("s"),
    }
    columns = {}
    for name, values in STORED["columns"].items():
        if name in LEVELS:
            codes = pa.array([value and LEVELS[name].index(value) for value in values], pa.int32())
            columns[name] = pa.DictionaryArray.from_arrays(codes, LEVELS[name], ordered=name == "o")
        elif name == "id":
            columns[name] = pa.array([value and int(value) for value in values], pa.int64())
        else:
            columns[name] = pa.array(values, temporal_types.get(name))
    return pa.table(columns)


def format_cell(value):
    if isinstance(value, datetime.timedelta):
        return str(value).zfill(8)
    return "" if value is None else str(value)


def build_table(kind, directory):
    table = build_arrow_table()
    if kind == "pandas":
        return table.to_pandas(integer_object_nulls=True).astype({"k": float})
    if kind == "nullable":
        dtypes = {pa.int64(): "Int64", pa.float64(): "Float64", pa.bool_(): "boolean"}
        dtypes = {key: pd.api.types.pandas_dtype(name) for key, name in dtypes.items()}
        return table.to_pandas(types_mapper=(dtypes | {pa.string(): pd.StringDtype("python")}).get)
    if kind == "arrow_backed":
        return table.to_pandas(types_mapper=pd.ArrowDtype)
    if kind == "polars":
        enums = [pl.col(name).cast(pl.String).cast(pl.Enum(LEVELS[name])) for name in LEVELS]
        return pl.from_arrow(table).with_columns(enums)
    if kind == "dict":
        return table.to_pydict() | {name: table[name] for name in LEVELS}
    path = directory / f"table.{kind}"
    if kind == "parquet":
        pq.write_table(table, path, row_group_size=7)
    elif kind == "csv":
        rows = [table.column_names, *(row.values() for row in table.to_pylist())]
        path.write_text("".join(",".join(map(format_cell, row)) + "\n" for row in rows))
    else:
        return pa.concat_tables([table[:5], table[5:]])
    return hm.read(path)


def evaluate_term(expression, table):
    """Return the levels of the term, and its values or codes with NaN in the dropped rows."""
    frame = build_model_frame(f"y ~ I({expression})", table)
    (variable,) = frame.design.variables

    def select_values(batch):
        values = compute_variable_values(
            variable, {n: batch.get_input(n) for n in batch.design.inputs}
        )
        values = recode_labels(values, variable.levels, "") if variable.levels else values
        return {"rows": batch.positions, "values": values}

    collected = frame.collect_arrays(select_values)
    values = np.full(len(STORED["columns"]["y"]), np.nan)
    values[collected["rows"]] = collected["values"]
    return variable.levels and list(variable.levels), values


@pytest.mark.parametrize("kind", TABLE_KINDS)
def test_random_expressions_match_r(kind, tmp_path):
    table, failures = build_table(kind, tmp_path), []
    assert len(STORED["expressions"]) > 400
    for case in STORED["expressions"]:
        expression = case["expression"]
        if kind == "csv":
            expression = re.sub(r"\b[fo]\b", lambda match: CSV_FACTORS[match[0]], expression)
        try:
            levels, values = evaluate_term(expression, table)
            assert levels == case.get("levels")
            assert_close(values, case["values"], 1e-12)
        except (hm.HatmatrixError, AssertionError) as error:
            failures.append(f"{expression}: {' '.join(str(error).split())[:200]}")
    assert not failures, "\n".join(failures)


@pytest.mark.parametrize("case", STORED["fits"], ids=lambda case: case["formula"])
def test_model_matrix_matches_r(case):
    frame = build_model_frame(case["formula"], build_arrow_table())
    actual = frame.collect_arrays(
        lambda batch: {"rows": batch.positions, "matrix": batch.to_dense()}
    )
    assert actual["rows"].tolist() == case["rows"]
    assert_close(actual["matrix"][:, :-1], case["matrix"], 1e-10)


@pytest.mark.parametrize("kind", ["lazy", "dask"])
def test_partitioned_tables_match_r(kind, tmp_path):
    if kind == "lazy":
        table = build_table("polars", tmp_path).lazy()
    else:
        dask_frames = pytest.importorskip("dask.dataframe")
        table = dask_frames.from_pandas(build_table("arrow_backed", tmp_path), npartitions=4)
    for case in STORED["expressions"][::25]:
        levels, values = evaluate_term(case["expression"], table)
        assert levels == case.get("levels"), case["expression"]
        assert_close(values, case["values"], 1e-12)


def test_saved_expressions_give_the_fitted_values_for_any_rows(tmp_path):
    """Two rows hold few of the levels, so all that was learned must be in the file."""
    table = build_arrow_table()
    for case in STORED["expressions"][::3]:
        fit = hm.ols(f"y ~ I({case['expression']})", table)
        fit.save(tmp_path / "model.json")
        assert_close(hm.load(tmp_path / "model.json").predict(table[6:8]), fit.predict(table)[6:8])
