"""What every model promises, checked for every model."""

import copy
import json
import multiprocessing
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import polars as pl
import pytest

import hatmatrix as hm
from hatmatrix.cli import main
from tests.model_registry import CURVE, MODELS
from tests.support import assert_close

CROSS_VALIDATED = {"pcr", "pls", "lasso", "elastic_net", "polynomial", "regression_spline"}
# Several models end a search for their tuning at about this precision.
SEARCH_TOLERANCE = 1e-5

pytestmark = pytest.mark.parametrize("name", MODELS)


def make_table(n=90):
    random = np.random.default_rng(7)
    x, z, g = random.integers(0, 640, n) / 64, random.normal(size=n), random.choice(list("abc"), n)
    y = 12 + x + 2 * np.sin(x) + z + 2 * (g == "b") + random.normal(size=n)
    weights, folds = random.integers(1, 4, n).astype(float), np.arange(n) % 5
    return pd.DataFrame({"x": x, "z": z, "g": g, "y": y, "w": weights, "fold": folds})


def fit_model(name, data, **options):
    formula, model_options = MODELS[name]
    return getattr(hm, name)(formula, data, **model_options, **options)


def get_fixed_folds(name):
    return {"folds": "fold"} if name in CROSS_VALIDATED else {}


def test_every_model_is_listed(name):
    assert {*MODELS, "penalty_path"} == set(hm.MODEL_MODULES)


def test_tables_have_the_common_columns(name):
    data = make_table().set_axis(range(100, 190))
    data.loc[103, "y"] = np.nan
    fit = fit_model(name, data)
    assert (fit.statistics()["n"], fit.statistics()["n_dropped"]) == (89, 1)
    assert "1 dropped" in str(fit) and "1 dropped" in fit._repr_html_()
    assert all(isinstance(note, str) for note in fit.notes)
    observed = fit.observations()
    assert list(observed)[:3] == ["row", "fitted", "residual"]
    assert list(observed.index) == [row for row in data.index if row != 103]
    intervals = fit.intervals(data)
    assert list(intervals) == ["fitted", "std_error", "lower", "upper", "extrapolated"]
    assert_close(intervals["fitted"], fit.predict(data))
    assert (intervals["lower"] < intervals["fitted"]).all()
    if name != "quantile_regression":  # its intervals are for the quantile
        assert data["y"].between(intervals["lower"], intervals["upper"]).mean() > 0.85
    if hasattr(fit, "coef"):
        assert list(fit.coefficients())[:2] == ["term", "estimate"]
        assert_close(fit.coefficients()["estimate"], fit.coef)


@pytest.mark.parametrize(("scale", "offset"), [(365.25, 0), (1e-12, 0), (1e12, 0), (1, 1.7e9)])
def test_units_and_offsets_of_x_change_nothing(name, scale, offset):
    data = make_table()
    moved = data.assign(x=data["x"] * scale + offset)
    assert_close(
        fit_model(name, moved).predict(moved), fit_model(name, data).predict(data), SEARCH_TOLERANCE
    )


@pytest.mark.parametrize(
    "stored",
    [
        lambda ticks: (1e4 + ticks / 64).astype("float32"),
        lambda ticks: 2**40 + 1000 * ticks,
        lambda ticks: pd.Timestamp("2024-01-01") + pd.to_timedelta(ticks, unit="s"),
    ],
    ids=["float32", "large integers", "datetimes"],
)
def test_the_type_of_x_changes_nothing(name, stored):
    data = make_table()
    other = data.assign(x=stored((64 * data["x"]).astype("int64")))
    assert_close(
        fit_model(name, other).predict(other), fit_model(name, data).predict(data), SEARCH_TOLERANCE
    )


def test_every_kind_of_table_gives_the_same_fit(name, tmp_path):
    data = make_table()
    frame, expected = pl.from_pandas(data), fit_model(name, data).predict(data)
    frame.write_parquet(tmp_path / "data.parquet")
    frame.write_csv(tmp_path / "data.csv", separator=";", decimal_comma=True, include_bom=True)
    frame.write_excel(tmp_path / "data.xlsx")
    for other in (frame, frame.lazy(), frame.to_arrow(), data.to_dict("list"), *tmp_path.iterdir()):
        assert_close(fit_model(name, other).predict(other), expected, SEARCH_TOLERANCE)


def test_units_and_offsets_of_y_are_equivariant(name):
    data, offset = make_table(), 0 if name == "boxcox" else 1000
    moved = fit_model(name, data.assign(y=(data["y"] + offset) * 1e-6)).predict(data)
    assert_close(moved * 1e6 - offset, fit_model(name, data).predict(data), SEARCH_TOLERANCE)


def test_row_order_changes_nothing(name):
    data = make_table()
    shuffled = fit_model(name, data.sample(frac=1, random_state=0), **get_fixed_folds(name))
    assert_close(
        shuffled.predict(data),
        fit_model(name, data, **get_fixed_folds(name)).predict(data),
        SEARCH_TOLERANCE,
    )


def test_zero_weights_leave_rows_out(name):
    data = make_table()
    data.loc[::7, ["w", "y"]] = 0, 500
    fit, without = (fit_model(name, rows, weights="w") for rows in (data, data[data["w"] > 0]))
    assert fit.statistics() == pytest.approx(without.statistics(), rel=1e-8, nan_ok=True)
    assert_close(fit.predict(data[1:7]), without.predict(data[1:7]))
    if name == "quantile_regression":  # it has no prediction intervals
        return
    with pytest.raises(hm.HatmatrixError, match="weights"):
        fit.intervals(data)


@pytest.mark.parametrize(
    ("column", "value", "message"),
    [("x", np.inf, "('x' is infinite|x = inf) in row 4"), ("w", -1, "negative weight -1 in row 4")],
)
def test_bad_values_are_refused(name, column, value, message):
    data = make_table()
    data.loc[4, column] = value
    with pytest.raises(hm.HatmatrixError, match=message):
        fit_model(name, data, weights="w")


@pytest.mark.parametrize(
    ("term", "message"),
    [("log(w - 1)", r"log\(w - 1\).* row \d"), ("folds", "Did you mean 'fold'")],
)
def test_a_bad_term_is_named(name, term, message):
    formula, options = MODELS[name]
    with pytest.raises(hm.HatmatrixError, match=message):
        getattr(hm, name)(formula.replace("x", term), make_table(), **options)


@pytest.mark.parametrize("labels", [["a"] * 90, [f"row {row}" for row in range(90)]])
def test_uninformative_factor_is_named(name, labels):
    formula, options = MODELS[name]
    formula = formula.replace("g" if "g" in formula else "x", "useless")
    with pytest.raises(hm.HatmatrixError, match="useless"):
        getattr(hm, name)(formula, make_table().assign(useless=labels), **options)


def test_redundant_columns_leave_predictions_unchanged(name):
    formula, options = MODELS[name]
    data = make_table().assign(fahrenheit=lambda rows: 32 + 1.8 * rows["z"], constant=0.1)
    if formula == CURVE:
        with pytest.raises(hm.HatmatrixError, match=r"constant|one .*predictor"):
            getattr(hm, name)(f"{formula} + constant", data, **options)
        return
    if name == "nonlinear_regression":
        with pytest.raises(hm.HatmatrixError, match="does not identify a, c, f:"):
            start = options["start"] | {"f": 0}
            hm.nonlinear_regression(f"{formula} + f * fahrenheit", data, start=start)
        return
    fit = getattr(hm, name)(f"{formula} + fahrenheit + constant", data, **options)
    # A penalty is shared between the duplicates, so only the unpenalised fits stay as they were.
    tolerance = (
        0.01 if name in ("pcr", "pls", "ridge", "lasso", "elastic_net") else SEARCH_TOLERANCE
    )
    assert_close(fit.predict(data), fit_model(name, data).predict(data), tolerance)


def test_a_misspelt_option_is_refused(name):
    with pytest.raises(hm.HatmatrixError, match="Did you mean 'weights'"):
        fit_model(name, make_table(), weigths="w")


def test_constant_response_has_no_r_squared(name):
    data = make_table().assign(y=0.3)
    if name in ("boxcox", "gls"):
        with pytest.raises(hm.HatmatrixError, match=r"constant|perfect"):
            fit_model(name, data)
        return
    fit = fit_model(name, data)
    assert_close(fit.predict(data), data["y"])
    assert np.isnan(fit.statistics().get("r_squared", np.nan))
    assert "constant" in " ".join(fit.notes)


@pytest.mark.filterwarnings("ignore::hatmatrix.HatmatrixWarning")
@pytest.mark.parametrize("rows", [1, 2, 3, 5, 8])
def test_very_few_rows_give_a_fit_or_hatmatrix_error(name, rows):
    try:
        fit = fit_model(name, make_table()[:rows])
    except hm.HatmatrixError:
        return
    assert f"{rows} rows" in str(fit)
    assert len(fit.intervals(make_table()[:rows])) == rows


def test_new_data_is_matched_by_name_and_keeps_its_rows(name):
    data = make_table()
    fit = fit_model(name, data)
    new = data[data["g"] == "b"].iloc[:4, ::-1].reset_index(drop=True)
    expected = fit.predict(data)[data["g"] == "b"][:4]
    new.loc[1, "x"], expected[1] = np.nan, np.nan
    assert_close(fit.predict(new), expected)
    assert len(fit.intervals(new[:0])) == 0
    beyond = fit.intervals(new[:1].assign(x=data["x"].max() + 0.05))
    assert np.isfinite(beyond["fitted"]).all() and beyond["extrapolated"].all()
    if "g" in fit.design.inputs:
        with pytest.raises(hm.HatmatrixError, match="'new'"):
            fit.predict(new.assign(g="new"))


def test_fit_and_input_arrays_are_independent(name):
    data = {column: values.to_numpy(copy=True) for column, values in make_table().items()}
    before = copy.deepcopy(data)
    fit = fit_model(name, data)
    assert all(np.array_equal(data[column], before[column]) for column in data)
    for column in "xzy":
        data[column][:] = 0
    reference = fit_model(name, before)
    assert str(fit) == str(reference)
    assert_close(fit.observations()["residual"], reference.observations()["residual"])


def compute_intervals(name, rows):
    data = make_table(rows)
    return fit_model(name, data).intervals(data[:50]).to_numpy(float)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_threads_and_forks_give_the_same_fit(name):
    sizes = [90, 60_000, 90, 60_000]
    expected = [compute_intervals(name, rows) for rows in sizes[:2]]
    with ThreadPoolExecutor(4) as threads:
        assert_close(list(threads.map(compute_intervals, [name] * 4, sizes)), 2 * expected, 1e-12)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert_close(
            pool.apply_async(compute_intervals, (name, 60_000)).get(60), expected[1], 1e-12
        )


def test_saved_and_pickled_fits_give_the_same_results(name, tmp_path):
    data = make_table()
    fit = fit_model(name, data)
    fit.save(tmp_path / "model.json")
    for other in (hm.load(tmp_path / "model.json"), pickle.loads(pickle.dumps(fit))):
        pd.testing.assert_frame_equal(other.intervals(data), fit.intervals(data), rtol=1e-12)
        assert str(other) == str(fit)


def test_fitted_residuals_params_and_summary_agree_with_the_tables(name):
    fit = fit_model(name, make_table())
    observations = fit.observations()
    assert_close(fit.fitted, observations["fitted"])
    assert_close(fit.residuals, observations["residual"])
    assert fit.fitted.index.equals(observations.index)
    assert str(fit.summary()) == str(fit)
    if hasattr(fit, "coefficients"):
        coefficients = fit.coefficients()
        assert_close(fit.params[coefficients["term"]], coefficients["estimate"])


def test_every_plot_draws_with_awkward_names(name):
    formula, options = MODELS[name]
    data = make_table().rename(columns={"x": r"$a\b$"}).replace({"g": {"b": r"$\b_$"}})
    fit = getattr(hm, name)(formula.replace("x", r"`$a\b$`"), data, **options)
    assert fit.plot()._repr_png_().startswith(b"\x89PNG")


def format_option(value):
    return ",".join(f"{k}={v}" for k, v in value.items()) if isinstance(value, dict) else value


def test_the_command_gives_the_same_fit(name, tmp_path, capsys):
    formula, options = MODELS[name]
    make_table().to_csv(tmp_path / "data.csv", index=False)
    flags = [f"--{option}={format_option(value)}" for option, value in options.items()]
    main([name, str(tmp_path / "data.csv"), formula, "--json", *flags])
    printed, fit = json.loads(capsys.readouterr().out), fit_model(name, make_table())
    statistic = "check_loss" if name == "quantile_regression" else "sigma"
    assert_close(printed["statistics"][statistic], fit.statistics()[statistic])
    assert printed["notes"] == fit.notes
    assert_close([row["estimate"] for row in printed["coefficients"]], getattr(fit, "coef", []))
