"""Results are invariant to chunk size, row order and input type."""

import multiprocessing
import pickle
import sys
import tracemalloc

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import hatmatrix as hm
from hatmatrix.data import memory, values
from hatmatrix.design.frame_builder import build_model_frame
from tests.support import assert_close

FORMULAS = [
    "y ~ x + z",
    "log(y) ~ x * g + poly(z, 3)",
    "y ~ 0 + g * h + scale(z) + offset(z)",
    "y ~ z + I(2 * z + 1) + g / x + flag",
    "y ~ poly(z, 7, raw=TRUE) + factor(k)",
]


def make_incomplete_data(seed, n=300):
    rng = np.random.default_rng(seed)
    x, z = rng.normal(1e4, 3, n), np.sort(rng.lognormal(1, 0.4, n))
    frame = pd.DataFrame({"x": x, "z": z, "y": np.exp(rng.normal(size=n)) + z})
    frame["g"], frame["h"] = rng.choice(list("cab"), n), np.where(z > z[-30], "late", "early")
    frame["k"], frame["flag"] = rng.integers(8, 12, n), rng.random(n) < 0.5
    frame["w"] = rng.integers(0, 5, n)
    frame.loc[rng.choice(n, 9), "x"] = np.nan
    frame.loc[rng.choice(n, 9), "g"] = None
    return frame


def summarize_fit(formula, data):
    fit = hm.ols(formula, data, weights="w")
    table = fit.coefficients()
    return list(table["term"]), table["estimate"], table["std_error"], [*fit.statistics().values()]


def assert_same(actual, expected):
    assert actual[0] == expected[0]
    for a, b in zip(actual[1:], expected[1:], strict=True):
        assert_close(a, b, 1e-9)


def set_chunk_rows(rows, monkeypatch):
    original_reduce = memory.MemorySource.reduce
    monkeypatch.setattr(
        memory.MemorySource,
        "reduce",
        lambda self, f, merge, _: original_reduce(self, f, merge, rows),
    )


@pytest.mark.parametrize("formula", FORMULAS)
@pytest.mark.parametrize("rows", [1, 7, 64])
def test_chunk_size(formula, rows, monkeypatch):
    data = make_incomplete_data(rows)
    expected = summarize_fit(formula, data)
    set_chunk_rows(rows, monkeypatch)
    assert_same(summarize_fit(formula, data), expected)


@pytest.mark.parametrize("formula", FORMULAS)
@pytest.mark.parametrize("n", [300, 40_000])
def test_row_order(formula, n):
    data = make_incomplete_data(n, n)
    assert_same(
        summarize_fit(formula, data.sample(frac=1, random_state=0)), summarize_fit(formula, data)
    )


@pytest.mark.parametrize("formula", FORMULAS)
def test_input_type(formula, tmp_path):
    data = make_incomplete_data(0)
    data.to_csv(tmp_path / "data.csv", index=False)
    for other in [
        pl.from_pandas(data),
        pa.Table.from_pandas(data),
        {name: column.to_numpy() for name, column in data.items()},
        data.to_dict("list"),
        data.to_dict("records"),
        data.convert_dtypes(),
        data.convert_dtypes(dtype_backend="pyarrow"),
        data.astype(object),
        data.astype({"g": "category"}),
        tmp_path / "data.csv",
    ]:
        assert_same(summarize_fit(formula, other), summarize_fit(formula, data))


def test_a_categorical_keeps_its_order():
    data = make_incomplete_data(0).astype({"g": pd.CategoricalDtype(["c", "unused", "a", "b"])})
    enum = pl.from_pandas(data).with_columns(pl.col("g").cast(pl.Enum(["c", "a", "b"])))
    for table in (data, pa.Table.from_pandas(data), enum):
        assert hm.ols("y ~ g", table).design.names == ["Intercept", "g[a]", "g[b]"]


def make_large_arrays(n=60_000, m=12):
    rng = np.random.default_rng(0)
    x = rng.normal(50, 3, (n, m))
    return x, x @ np.arange(m) + rng.normal(size=n)


def test_arrays_in_any_layout():
    x, y = make_large_arrays()
    expected = np.linalg.lstsq(np.column_stack([np.ones(len(y)), x]), y)[0]
    for matrix in (
        x,
        np.asfortranarray(x),
        np.repeat(x, 2, 1)[:, ::2],
        pd.DataFrame(x),
        pl.DataFrame(x),
    ):
        fit = hm.ols(matrix, y)
        assert_close(fit.coef, expected)
        assert_close(fit.predict(x[:5]), expected[0] + x[:5] @ expected[1:])
    assert_close(hm.ols(x, y, intercept=False).coef, np.linalg.lstsq(x, y)[0])


def test_peak_memory_is_below_a_quarter_of_the_input():
    x, y = make_large_arrays(400_000, 20)
    frame = pd.DataFrame(x).add_prefix("x").assign(y=y, g=pd.Categorical(np.arange(len(y)) % 300))
    for arguments in [(x, y), ("y ~ .", frame)]:
        hm.ols(*arguments)  # imports are not counted
        tracemalloc.start()
        hm.ols(*arguments)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < x.nbytes / 4


def test_changing_the_data_later_never_changes_a_result():
    x, y = make_large_arrays()
    frame = pd.DataFrame(x).add_prefix("x").assign(y=y)
    fits = hm.ols(x[:50], y[:50]), hm.ols("y ~ .", frame), hm.ols(x, y)
    before = [fit.observations()["fitted"] for fit in fits]
    x[3, 2] += 1e-3
    frame.loc[3, "x2"] = 0.0
    for fit, fitted in zip(fits[:2], before, strict=False):
        assert np.array_equal(fit.observations()["fitted"], fitted)
    with pytest.raises(hm.HatmatrixError, match="has changed"):
        fits[2].observations()


def fit_after_a_fork(data):
    """Fit in a child process that inherits `data` without pickling."""
    context = multiprocessing.get_context("fork")
    results = context.Queue()

    def run_fit():
        try:
            results.put(hm.ols("y ~ .", data).observations()["fitted"].to_list())
        except hm.HatmatrixError as error:
            results.put(str(error))

    (child := context.Process(target=run_fit, daemon=True)).start()
    try:
        return results.get(timeout=30)
    finally:
        child.kill()


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:.*fork")
@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_polars_does_not_hang_a_forked_process(tmp_path):
    rng = np.random.default_rng(0)
    labels = [rng.choice(["a", "b", None], 20_000).tolist() for _ in range(3)]
    columns = {"y": rng.normal(size=20_000), "text": labels[0]}
    columns["enum"] = pl.Series(labels[1], dtype=pl.Enum(["b", "a"]))
    columns["category"] = pl.Series(labels[2], dtype=pl.Categorical)
    for kind in (pl.Boolean, pl.Int16, pl.Int64, pl.Float64, pl.Date):
        columns[str(kind)] = pl.Series(rng.choice([0, 1, None], 20_000).tolist()).cast(kind)
    frame = pl.concat([pl.DataFrame(columns)] * 2)
    frame.write_parquet(tmp_path / "data.parquet")
    assert_close(fit_after_a_fork(frame), hm.ols("y ~ .", frame).predict())
    for needs_polars in (frame.lazy(), tmp_path / "data.parquet"):
        assert "spawn" in fit_after_a_fork(needs_polars)


def test_a_fit_can_be_pickled():
    data = make_incomplete_data(0)
    fit = hm.ols(FORMULAS[1], data)
    assert pickle.loads(pickle.dumps(fit)).intervals(data).equals(fit.intervals(data))


@pytest.mark.parametrize("rows", [11, 1000])
def test_folds_ignore_chunks_and_dropped_rows(rows, monkeypatch):
    data = make_incomplete_data(0)

    def assign_folds(table):
        frame = build_model_frame("y ~ x", table, weights="w")
        get_folds = frame.assign_groups(7, 1)[1]
        return frame.collect_arrays(lambda batch: {"fold": get_folds(batch)})["fold"]

    expected = assign_folds(data[data.w > 0].dropna(subset="x"))
    set_chunk_rows(rows, monkeypatch)
    assert np.array_equal(assign_folds(data), expected)
    assert np.ptp(np.bincount(expected)) <= 1


def test_outlier_in_one_fold_does_not_affect_the_other_folds():
    x, y = make_large_arrays(200, 3)
    x[0, 1], labels = 999999999, np.arange(200) % 5
    training = (
        build_model_frame(x, y, folds=labels).compute_fold_moments(labels, 0).merge_training(0)
    )
    assert_close(
        -training.orthogonalizer[:-1, -1], hm.ols(x[labels > 0], y[labels > 0]).coef, 1e-10
    )


@pytest.mark.parametrize("distinct_limit", [5, 10**6])
def test_quantiles_are_exact(distinct_limit, monkeypatch):
    monkeypatch.setattr(values, "_MAX_DISTINCT", 20 * distinct_limit)
    rng = np.random.default_rng(0)
    x = rng.permutation(np.r_[rng.lognormal(0, 3, 3000), np.ones(900), 1e15])
    set_chunk_rows(97, monkeypatch)
    summary = build_model_frame("y ~ x", {"x": x, "y": x}).summarize_values(
        "x", lambda batch: batch.y
    )
    probabilities = np.linspace(0, 1, 12)
    np.testing.assert_allclose(
        summary.compute_quantiles(probabilities), np.quantile(x, probabilities), rtol=1e-12
    )
    assert_close([summary.mean, summary.variance], [x.mean(), x.var(ddof=1)], 1e-12)
