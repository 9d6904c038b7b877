"""Every model gives the same answer from memory, from files, from a lazy frame and from Dask."""

import functools
import io
import itertools
import re
import sys

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pytest

import hatmatrix as hm
from hatmatrix.data import lazy, stream
from hatmatrix.data.files import delimited
from hatmatrix.runtime import memory_limit, progress
from tests.model_registry import CALLS, CUTS, answers, fitted, numbers, table
from tests.support import assert_close

PARTITIONS = [table().iloc[begin:end] for begin, end in itertools.pairwise(CUTS)]


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("pieces")
    table().to_csv(directory / "whole.csv", index=False)
    for number, partition in enumerate(PARTITIONS):
        partition.to_csv(directory / f"{number}.csv", index=False)
        partition.to_parquet(directory / f"{number}.parquet")
    return directory


SOURCES = {
    "blocks": lambda directory: directory / "whole.csv",
    "csv list": lambda directory: sorted(directory.glob("?.csv")),
    "parquet list": lambda directory: sorted(directory.glob("?.parquet")),
    "lazy": lambda directory: pl.from_pandas(table()).lazy(),
    "dask": lambda directory: dd.from_map(
        lambda index: PARTITIONS[index], range(len(PARTITIONS)), meta=PARTITIONS[0]
    ),
}


@pytest.fixture(autouse=True)
def force_small_streamed_chunks(monkeypatch):
    monkeypatch.setattr(stream, "MAX_CACHED_BYTES", 0)
    monkeypatch.setattr(delimited, "BLOCK_BYTES", 5000)
    monkeypatch.setattr(lazy, "_MIN_BATCH_ROWS", 50)
    monkeypatch.setattr(lazy, "_BATCH_CELLS", 0)
    with dask.config.set(scheduler="synchronous"):
        yield


def collect_results(fit):
    actual = answers(fit) | numbers("observations", fit.observations())
    for method in ("anova", "checks", "cv", "smooths", "subsets", "steps"):
        try:
            actual |= numbers(method, getattr(fit, method)()) if hasattr(fit, method) else {}
        except hm.HatmatrixError as error:
            actual[str(error)] = 0
    return actual | dict.fromkeys(strip_row_labels(fit.notes), 0)


def strip_row_labels(notes):
    """Files number their rows as a spreadsheet does, and tables by position."""
    label = r"\d+(?: of \S+\.(?:csv|parquet))?"
    return [re.sub(rf"(rows?) {label}(?:(?:,| and) {label})*", r"\1", note) for note in notes]


@functools.cache
def compute_in_memory_results(name):
    return collect_results(fitted(name, table()))


def assert_same_results(actual, expected):
    assert actual.keys() == expected.keys()
    for key, values in expected.items():
        try:
            assert_close(actual[key], values)
        except AssertionError as error:
            raise AssertionError(key) from error


# Models are independent of the stream's type, so each is tested with Dask and one other source.
PAIRS = [
    *zip(CALLS, itertools.cycle(["blocks", "csv list", "parquet list", "lazy"])),
    *((name, "dask") for name in CALLS),
]


@pytest.mark.parametrize(("name", "source"), PAIRS)
def test_same_answer_as_in_memory(directory, name, source):
    assert_same_results(
        collect_results(fitted(name, SOURCES[source](directory))), compute_in_memory_results(name)
    )


@pytest.mark.parametrize("source", ["csv list", "parquet list"])
def test_small_files_are_joined_in_memory(directory, monkeypatch, source):
    monkeypatch.setattr(stream, "MAX_CACHED_BYTES", 1 << 20)
    assert_same_results(
        collect_results(fitted("ols", SOURCES[source](directory))), compute_in_memory_results("ols")
    )


@pytest.mark.parametrize("source", SOURCES)
def test_stream_accepts_array_weights_and_prediction(directory, source):
    data, frame = SOURCES[source](directory), table()
    fit, expected = (
        hm.ols("y ~ x + g", each, weights=frame["w"].to_numpy()) for each in (data, frame)
    )
    assert_close(fit.predict(data), expected.predict(frame))
    assert_close(hm.ols("y ~ 1", frame).predict(data), np.full(240, frame["y"].mean()))
    row = {"blocks": "5", "csv list": "5 of .*1.csv", "parquet list": "4 of .*1.parquet"}
    with pytest.raises(hm.HatmatrixError, match=f"'z' is missing in row {row.get(source, 3)}"):
        hm.ols("y ~ z", data, missing="error")


def test_dask_keeps_declared_category_order_and_sorts_inferred_categories():
    frame = table().assign(g=lambda f: pd.Categorical(f["g"], ["t", "a", "m"]))
    assert hm.ols("y ~ g", dd.from_pandas(frame, 3)).design.names[1:] == ["g[a]", "g[m]"]
    actual = dd.from_pandas(table(), 3).astype({"g": "category"})
    assert hm.ols("y ~ g", actual).design.names[1:] == ["g[m]", "g[t]"]


def test_datetimes_and_booleans_agree_across_sources(tmp_path):
    frame = table().assign(
        t=pd.date_range("2024-01-01", periods=240, freq="7h"), b=lambda f: f["w"] > 1
    )
    frame = frame.astype({"b": "boolean"})
    frame.loc[[7, 200], ["t", "b"]] = None
    frame.to_csv(tmp_path / "a.csv")
    frame.to_parquet(tmp_path / "a.parquet")
    expected = hm.ols("y ~ t + b", frame)
    for data in (*tmp_path.iterdir(), pl.from_pandas(frame).lazy(), dd.from_pandas(frame, 5)):
        fit = hm.ols("y ~ t + b", data)
        assert fit.design.names == expected.design.names
        assert strip_row_labels(fit.notes) == strip_row_labels(expected.notes)
        assert_close(fit.coef, expected.coef)


def test_no_rows_and_a_failing_query():
    for data in (dd.from_pandas(PARTITIONS[0], 1), pl.from_pandas(PARTITIONS[0]).lazy()):
        with pytest.raises(hm.HatmatrixError, match="no rows"):
            hm.ols("y ~ x + g", data)
    query = pl.LazyFrame({"x": ["1", "a"], "y": [1, 2]}).cast({"x": pl.Float64})
    with pytest.raises(hm.HatmatrixError, match="LazyFrame cannot be read"):
        hm.ols("y ~ x", query)


@pytest.fixture
def passes(monkeypatch):
    recorded_passes, blocks = [], delimited.DelimitedGrid._split_blocks

    def record_pass(grid):
        recorded_passes.append(grid)
        yield from blocks(grid)

    monkeypatch.setattr(delimited.DelimitedGrid, "_split_blocks", record_pass)
    return recorded_passes


def test_least_squares_reads_a_large_file_once(directory, passes):
    hm.ols("y ~ x + z", directory / "whole.csv").coefficients()
    assert len(passes) == 1


@pytest.mark.parametrize("joined_values", [0, 1 << 20])
def test_cached_file_is_parsed_once_for_all_results(directory, passes, monkeypatch, joined_values):
    monkeypatch.setattr(stream, "MAX_CACHED_BYTES", 1 << 20)
    monkeypatch.setattr(stream, "_JOINED_VALUES", joined_values)
    assert_same_results(
        collect_results(fitted("ols", directory / "whole.csv")), compute_in_memory_results("ols")
    )
    assert len(passes) == 1


@pytest.mark.parametrize(("is_terminal", "delay"), [(True, 0), (True, 60), (False, 0)])
def test_progress_shows_on_a_terminal_after_a_delay(directory, monkeypatch, is_terminal, delay):
    terminal = type("Terminal", (io.StringIO,), {"isatty": lambda _: is_terminal})()
    monkeypatch.setattr(sys, "stderr", terminal)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(progress, "_DELAY_SECONDS", delay)
    hm.ols("y ~ x", directory / "whole.csv")
    assert ("Reading" in terminal.getvalue()) == (is_terminal and not delay)


@pytest.mark.parametrize("name", ["smoothing_spline", "local_polynomial", "loess"])
def test_rows_over_the_memory_limit_are_rejected(directory, monkeypatch, name):
    monkeypatch.setattr(memory_limit, "get_memory_limit", lambda: 5000)
    with pytest.raises(hm.HatmatrixError, match="needs every row in memory"):
        fitted(name, directory / "whole.csv")
