"""Fits on a real cluster of two processes on this machine."""

import os

import dask.dataframe as dd
import pytest
from distributed import Client, LocalCluster

import hatmatrix as hm
from hatmatrix.data.dask_source import create_dask_source
from tests.model_registry import answers, fitted, table
from tests.support import assert_close


@pytest.fixture(scope="module")
def client():
    scheduler_options = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    cluster = LocalCluster(
        n_workers=2,
        threads_per_worker=1,
        processes=True,
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs=scheduler_options,
    )
    with cluster, Client(cluster) as client:
        yield client


def assert_matches_in_memory_fit(fit, name):
    actual = answers(fit)
    for key, values in answers(fitted(name, table())).items():
        assert_close(actual[key], values)


@pytest.mark.parametrize("name", ["ols_clustered", "ridge", "gam", "glm_logistic"])
def test_same_answer_as_in_memory(client, name):
    assert_matches_in_memory_fit(fitted(name, dd.from_pandas(table(), 3)), name)


def test_fit_after_a_merge_matches_the_fit_in_memory(client):
    blocks = dd.from_dict({"block": range(7), "size": range(7)}, npartitions=2)
    merged = dd.from_pandas(table(), 4).merge(blocks, on="block", broadcast=False)
    assert_matches_in_memory_fit(fitted("ols_robust", merged), "ols_robust")


def test_rows_are_summarized_in_the_workers(client):
    source = create_dask_source(dd.from_pandas(table(), 12)).select(["x"])
    visits = source.reduce(lambda chunk: [(chunk.start, os.getpid())], lambda a, b: a + b, 10)
    assert [start for start, _ in visits] == list(range(0, 240, 10))
    assert {pid for _, pid in visits} <= set(client.run(os.getpid).values())


def test_an_error_in_a_worker_names_the_row(client):
    frame = table()
    frame.loc[200, "y"] = -1
    with pytest.raises(hm.HatmatrixError, match="y = -1 in row 200"):
        hm.ols("log(y) ~ x", dd.from_pandas(frame, 3))


def test_fit_survives_a_killed_worker(client, tmp_path):
    frame, visits, test_pid = table(), tmp_path / "visits", os.getpid()

    def load_partition(number):
        if number == 10 and os.getpid() != test_pid:
            with visits.open("a") as log:
                log.write(".")
            # The first pass counts rows and the second finds levels; the third is the fit.
            if visits.read_text() == "...":
                os._exit(1)
        return frame.iloc[20 * number : 20 * number + 20]

    initial_pids = set(client.run(os.getpid).values())
    fit = fitted("ols_robust", dd.from_map(load_partition, range(12), meta=frame.iloc[:0]))
    assert visits.read_text().startswith("....")
    assert set(client.run(os.getpid, on_error="ignore").values()) != initial_pids
    assert_matches_in_memory_fit(fit, "ols_robust")
