"""Properties common to all curve models."""

from functools import partial

import numpy as np
import pytest

import hatmatrix as hm
from tests.curve_support import make_noisy_curve
from tests.support import assert_close

MODELS = {
    "polynomial": hm.polynomial,
    "regression_spline": hm.regression_spline,
    "smoothing_spline": hm.smoothing_spline,
    "local_polynomial": hm.local_polynomial,
    "plugin": partial(hm.local_polynomial, bandwidth="plugin"),
    "nadaraya_watson": partial(hm.nadaraya_watson, kernel="biweight"),
    "loess": partial(hm.loess, span="cv"),
    "robust": partial(hm.loess, span="cv", robust=True),
}
X, Y, W, _ = make_noisy_curve("uniform", 150)
X = np.round(X * 1024)  # so that shifting it is exact
NEW_X = np.array([0.0, 300, 700, 1000])
parametrize_models = pytest.mark.parametrize("model", MODELS.values(), ids=MODELS)


@parametrize_models
@pytest.mark.parametrize(("scale", "shift"), [(1, 1.7e9), (365.25e6, 0), (1e-9, -3e-7)])
def test_fit_is_invariant_to_scale_and_shift(model, scale, shift):
    fit, transformed = model(X, Y, weights=W), model(X * scale + shift, Y + 1e4, weights=W * 100)
    new_x = NEW_X * scale + shift
    bands, expected = (
        transformed.intervals(new_x, kind="confidence"),
        fit.intervals(NEW_X, kind="confidence"),
    )
    assert_close(transformed.df, fit.df, 1e-5)
    assert_close(bands["fitted"] - 1e4, expected["fitted"], 1e-4)
    assert_close(bands["std_error"], expected["std_error"], 1e-5)
    assert_close(
        transformed.predict(new_x, derivative=1) * scale, fit.predict(NEW_X, derivative=1), 1e-4
    )


@parametrize_models
def test_zero_weight_and_incomplete_rows_are_excluded(model):
    x, y, w = np.r_[5e6, np.nan, X], np.r_[1e9, 1, Y], np.r_[0, 1, W]
    before = x.copy(), y.copy(), w.copy()
    fit, expected = model(x, y, weights=w), model(X, Y, weights=W)
    assert_close(fit.predict([*NEW_X, np.nan]), [*expected.predict(NEW_X), None])
    assert fit.statistics() == pytest.approx(expected.statistics() | {"n_dropped": 1})
    np.testing.assert_array_equal(before, (x, y, w))


@parametrize_models
def test_transformed_predictors_and_offsets(model):
    data = {"u": np.exp(X / 1024), "y": Y + W, "w": W}
    fit = model("y ~ log(u) + offset(w)", data)
    assert_close(fit.observations()["residual"], Y - model(X, Y).predict(), 1e-4)


@parametrize_models
def test_two_tied_values_give_their_means(model):
    if model is not MODELS["plugin"]:
        fit = model(np.repeat([0, 1], 4), [1, 2, 3, 4, 10, 11, 12, 13])
        assert np.abs(fit.predict([0, 1]) - [2.5, 11.5]).max() < 0.1


@pytest.mark.parametrize("name", [name for name in MODELS if name != "polynomial"])
@pytest.mark.parametrize("outlier_x", [-1e9, 1e7])
def test_one_outlying_x_does_not_determine_the_smoothness(name, outlier_x):
    x, y, _, truth = make_noisy_curve("uniform", 400)
    fit = MODELS[name](np.append(x * 1000, outlier_x), np.append(y, 0))
    assert np.std(fit.predict()[:-1] - truth) < 0.1


@parametrize_models
def test_constant_response_gives_a_constant_fit_and_nan_r_squared(model):
    fit = model(X, np.full(len(X), 0.1))
    assert_close(fit.predict(NEW_X), np.full(4, 0.1))
    assert np.isnan(fit.statistics()["r_squared"])
    assert any("constant" in note for note in fit.notes)


@parametrize_models
def test_extrapolation_is_flagged_and_a_loaded_fit_agrees(model, tmp_path):
    fit = model(X, Y)
    fit.save(tmp_path / "fit.json")
    loaded, new_x = hm.load(tmp_path / "fit.json"), [500, X.max() + 1]
    assert fit.intervals(new_x)["extrapolated"].to_list() == [False, True]
    assert_close(loaded.intervals(new_x).to_numpy(), fit.intervals(new_x).to_numpy())
    assert repr(loaded) == repr(fit)


@parametrize_models
def test_calibration_and_control_invert_the_band(model):
    fit = model("y ~ x", {"x": X, "y": Y})
    estimates = fit.calibrate(0.0, solve_for="x")["estimate"].drop_nans()
    assert len(estimates) >= 2
    assert np.abs(fit.predict(estimates.to_numpy())).max() < 1e-6
    limits = fit.control(-0.2, 3, solve_for="x").row(0)[:2]
    assert_close(fit.intervals(list(limits))["lower"], [-0.2, -0.2], 1e-5)


@parametrize_models
def test_plots_show_the_data_and_the_criterion(model):
    fit = model("y ~ `$x$`", {"$x$": X, "y": Y})
    assert fit.plot().axes[0].get_xlabel().strip("`") == "$x$"
    criterion, marker = fit.plot("cv").axes[0].lines
    minimizer = criterion.get_xdata()[np.argmin(criterion.get_ydata())]
    assert 0.5 < marker.get_xdata()[0] / minimizer < 2


@parametrize_models
@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("y ~ g", "one numeric column"),
        ("y ~ 1", "the formula has 0"),
        ("y ~ 0 + x", "always has an intercept"),
        ("y ~ I(0 * x)", "is constant"),
    ],
)
def test_formulas_that_are_not_curves_are_refused(model, formula, message):
    with pytest.raises(hm.HatmatrixError, match=message):
        model(formula, {"x": X, "y": Y, "g": np.where(X > 500, "a", "b")})


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (hm.smoothing_spline, {"df": 1}, "from 2 to"),
        (hm.smoothing_spline, {"df": 5, "smoothing": 1}, "Give one"),
        (hm.smoothing_spline, {"smoothing": "rem"}, "Did you mean 'reml'"),
        (hm.smoothing_spline, {"smoothing": -1}, "at least 0"),
        (hm.local_polynomial, {"degree": 4}, "from 0 to 3"),
        (hm.local_polynomial, {"kernel": "epanechnikow"}, "Did you mean"),
        (hm.local_polynomial, {"bandwidth": np.nan}, "must be a number"),
        (hm.loess, {"span": 0}, "positive"),
        (hm.loess, {"robust": "yes"}, "True or False"),
        (hm.polynomial, {"degree": 2.5}, "whole number"),
        (hm.regression_spline, {"knots": [-5]}, "not inside"),
        (hm.regression_spline, {"knots": ["a"]}, "must be numbers"),
    ],
)
def test_bad_options_name_the_cause(model, options, message):
    with pytest.raises(hm.HatmatrixError, match=message):
        model(X, Y, **options)


@parametrize_models
@pytest.mark.parametrize("n", [2, 3, 4, 7])
def test_small_samples_give_a_fit_or_a_hatmatrix_error(model, n):
    try:
        fit = model(X[:n], Y[:n])
    except hm.HatmatrixError as error:
        assert "needs at least" in str(error)
    else:
        assert np.isfinite(fit.predict()).all()
        assert f"{n} rows" in repr(fit)
