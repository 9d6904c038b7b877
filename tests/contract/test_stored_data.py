"""What a fit retains of its data, and what it does when the data is gone or reordered."""

import pickle

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import sparse

import hatmatrix as hm
from hatmatrix.data import memory, stream
from tests.model_registry import CALLS, NEW, fitted, table
from tests.support import assert_close

UNUSED_NUMBER, UNUSED_TEXT = 123456.789, "unused-value"


def create_table():
    return table().assign(number=UNUSED_NUMBER, text=UNUSED_TEXT)


def write_table(directory, extension="csv"):
    path, frame = directory / f"table.{extension}", create_table()
    frame.to_csv(path, index=False) if extension == "csv" else frame.to_parquet(path)
    return path


def round_trip_pickle(fit):
    payload = pickle.dumps(fit)
    for leak in (np.float64(UNUSED_NUMBER).tobytes(), b"123456.789", UNUSED_TEXT.encode()):
        assert leak not in payload
    return pickle.loads(payload)


@pytest.mark.parametrize("name", CALLS)
def test_pickle_of_borrowed_columns_omits_unused_ones(name, monkeypatch):
    monkeypatch.setattr(memory, "_COPIED_VALUES", 0)
    fit = fitted(name, create_table())
    assert_close(round_trip_pickle(fit).predict(), fit.predict(), 1e-12)


def test_pickle_omits_the_base_of_a_view_and_unused_index_labels(monkeypatch):
    monkeypatch.setattr(memory, "_COPIED_VALUES", 0)
    block = np.random.default_rng(0).normal(size=(40, 3))
    block[:, 2] = block[-1] = UNUSED_NUMBER
    labels = [*map(str, range(39)), UNUSED_TEXT]
    round_trip_pickle(hm.ols(block[:-1, :1], block[:-1, 1]))
    multi_index = pd.MultiIndex.from_arrays([labels, pd.Categorical(labels)])
    for index in (labels, pd.CategoricalIndex(labels), multi_index):
        frame = pd.DataFrame(block, index, ["x", "y", "unused"], copy=False).iloc[:-1]
        restored = round_trip_pickle(hm.ols("y ~ x", frame))
        assert restored.observations().index.tolist() == frame.index.tolist()


@pytest.mark.parametrize("joined_values", [0, 1 << 20])
@pytest.mark.parametrize("kind", ["csv", "parquet", "lazy"])
def test_pickle_of_cached_columns_needs_no_file(kind, joined_values, tmp_path, monkeypatch):
    monkeypatch.setattr(stream, "_JOINED_VALUES", joined_values)
    data = pl.from_pandas(create_table()).lazy() if kind == "lazy" else write_table(tmp_path, kind)
    fit = hm.ols("y ~ x + g", data, weights=np.ones(240))
    for path in tmp_path.iterdir():
        path.unlink()
    assert_close(round_trip_pickle(fit).predict(), hm.ols("y ~ x + g", table()).predict())


@pytest.mark.parametrize("kind", ["csv", "lazy", "dask"])
def test_pickle_of_streamed_fit_has_no_rows(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(stream, "MAX_CACHED_BYTES", 0)
    data = {
        "csv": write_table(tmp_path),
        "lazy": pl.from_pandas(create_table()).lazy(),
        "dask": dd.from_pandas(create_table(), 2),
    }[kind]
    fit = hm.ols("y ~ x + g", data)
    restored = round_trip_pickle(fit)
    assert restored.notes == fit.notes
    assert restored.intervals(NEW).equals(fit.intervals(NEW))


def test_later_fits_do_not_evict_cached_columns(tmp_path, monkeypatch):
    monkeypatch.setattr(stream, "MAX_CACHED_BYTES", 6000)  # two columns fit, but not four
    monkeypatch.setattr(stream, "_JOINED_VALUES", 0)
    source = hm.read(path := write_table(tmp_path))
    fits = {formula: hm.ols(formula, source) for formula in ("y ~ x", "w ~ z", "y ~ w")}
    path.unlink()
    for formula, fit in fits.items():
        assert fit.notes == hm.ols(formula, table()).notes
        assert_close(fit.predict(), hm.ols(formula, table()).predict())


@pytest.mark.parametrize("name", CALLS)
def test_fit_prints_and_saves_after_its_file_is_removed(name, tmp_path, monkeypatch):
    monkeypatch.setattr(stream, "MAX_CACHED_BYTES", 0)
    fit = fitted(name, path := write_table(tmp_path))
    path.unlink()
    assert fit.title in repr(fit)
    fit.save(tmp_path / "model.json")
    loaded = hm.load(tmp_path / "model.json")
    assert loaded.title in repr(loaded)
    assert_close(loaded.predict(NEW), fit.predict(NEW))
    assert loaded.training.missing_counts == fit.training.missing_counts


def test_only_the_results_that_need_rows_are_lost(tmp_path, monkeypatch):
    monkeypatch.setattr(stream, "MAX_CACHED_BYTES", 0)
    fit = hm.ols("y ~ x + I(2 * x)", path := write_table(tmp_path))
    path.write_text("x,y\n1,2\n")
    assert "I(2 * x)" in fit.notes[0]
    assert "notes that need its rows are omitted" in fit.notes[-1]
    fit.save(tmp_path / "model.json")
    loaded = hm.load(tmp_path / "model.json")
    assert loaded.intervals(NEW)["extrapolated"].all()
    assert "every row as extrapolated" in loaded.notes[-1]
    for method in (fit.observations, fit.checks):
        with pytest.raises(hm.HatmatrixError, match="has changed"):
            method()


@pytest.mark.parametrize(
    "operation",
    [
        lambda left, right: left.merge(right, on="block"),
        lambda left, right: left.sort_values("block"),
        lambda left, right: left.set_index("block"),
    ],
)
def test_dask_shuffle_is_repeatable_on_the_default_scheduler(operation):
    left, right = table(), pd.DataFrame({"block": range(7), "size": range(7)})
    shuffled = operation(dd.from_pandas(left, 6), dd.from_pandas(right, 4))
    with dask.config.set(scheduler="threads", num_workers=4):
        fit = hm.ols("y ~ x + g", shuffled, covariance="HC3")
        predictions = [fit.predict() for _ in range(3)]
    expected = hm.ols("y ~ x + g", left, covariance="HC3")
    assert_close(fit.coefficients()["std_error"], expected.coefficients()["std_error"])
    np.testing.assert_array_equal(predictions[0], predictions[2])


@pytest.mark.parametrize("name", CALLS)
def test_every_model_reports_the_columns_of_dropped_rows(name):
    frame = table()
    frame.loc[[7, 9], ["y", "count"]] = np.nan
    fit = fitted(name, frame)
    response = "count" if "count" in CALLS[name][1] else "y"
    used = fit.frame.source.names
    if frequency := CALLS[name][2].get("frequency"):
        frame = frame[frame[frequency] > 0]  # a row of weight 0 is omitted, not dropped
    expected = {key: frame[key].isna().sum() for key in ("g", "z", response) if key in used}
    expected = dict(sorted(expected.items(), key=lambda item: (-item[1], item[0])))
    assert fit.training.missing_counts == expected
    summary = ", ".join(f"{count} in {key}" for key, count in expected.items())
    assert f"dropped for missing values: {summary}" in " ".join(repr(fit).split())


def test_missing_counts_name_labels_once_and_skip_zero_weights():
    frame = table().assign(w=lambda f: f["w"].mask(f.index == 100, 0).mask(f.index == 8))
    fit = hm.ols("y ~ z", frame, cluster="g", weights="w")
    assert (fit.n_dropped, fit.training.missing_counts) == (7, {"g": 5, "z": 2, "w": 1})
    arrays = hm.ols("y ~ z", frame, cluster=frame["g"].to_numpy())
    assert list(arrays.training.missing_counts.values()) == [5, 3]


@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array])
def test_missing_counts_name_the_columns_of_a_matrix(convert):
    x, y = np.random.default_rng(0).normal(size=(30, 3)), np.arange(30.0)
    x[[1, 2, 3], 2] = x[[1, 4], 1] = y[5] = np.nan
    assert hm.lasso(convert(x), y, penalty=0.1).training.missing_counts == {
        "x3": 3,
        "x2": 2,
        "y": 1,
    }


def test_printout_names_the_marker_that_a_file_uses(tmp_path):
    (path := tmp_path / "table.csv").write_text("x,y\n1,2\nNA,3\n3,\n4,5\n5,9\nNA,1\n6,8\n")
    fit = hm.ols("y ~ x", path)
    fit.save(tmp_path / "model.json")
    for model in (fit, hm.load(tmp_path / "model.json"), pickle.loads(pickle.dumps(fit))):
        assert "3 dropped for missing values: 2 in x (marked 'NA'), 1 in y" in repr(model)
