from fractions import Fraction

import numpy as np
import pytest

import hatmatrix as hm
from hatmatrix.solvers.curves import ordered
from tests.curve_support import SHAPES, load_case_data, make_noisy_curve, solve_exactly
from tests.support import assert_close, reference


def compute_dense_smoother(x, weights, smoothing):
    """Green and Silverman's matrices: the smoother, and the posterior variances over sigma^2."""
    knots, indices = np.unique((x - x.min()) / np.ptp(x), return_inverse=True)
    h, incidence = np.diff(knots), np.eye(len(knots))[indices]
    q = np.diff(np.diff(np.eye(len(knots)), axis=0) / h[:, None], axis=0)
    r = np.diag((h[:-1] + h[1:]) / 3) + np.diag(h[1:-1] / 6, 1) + np.diag(h[1:-1] / 6, -1)
    penalty = smoothing * weights.mean() * q.T @ np.linalg.solve(r, q)
    covariance = incidence @ np.linalg.solve(
        incidence.T * weights @ incidence + penalty, incidence.T
    )
    return covariance * weights, np.diag(covariance)


def make_small_sample(seed):
    x, y, weights, _ = make_noisy_curve("uniform", 60, seed)
    return np.round(x, 2), y, weights


@pytest.mark.parametrize("case", reference("curves")["splines"], ids=lambda case: case["data"])
def test_matches_smooth_spline_at_equal_df(case):
    table, weights = load_case_data(case)
    fit = hm.smoothing_spline(case["formula"], table, df=case["df"], weights=weights)
    assert_close(fit.df, case["df"])
    # R's penalty is good to about three digits; the next two tests are the exact ones.
    assert_close(fit.smoothing, case["lambda"], 1e-3)
    for order, (name, tolerance) in enumerate({"fit": 1e-4, "slope": 1e-3, "bend": 2e-3}.items()):
        error = fit.predict(case["new"], derivative=order) - case[name]
        assert np.abs(error).max() < tolerance * np.abs(case[name]).max()


@pytest.mark.parametrize("case", reference("curves")["criteria"], ids=lambda case: case["method"])
def test_choice_and_bands_match_mgcv_with_a_knot_at_every_value(case):
    table, _ = load_case_data(case)
    fit = hm.smoothing_spline(case["formula"], table, smoothing=case["method"])
    bands = fit.intervals(table.iloc[case["rows"]])
    assert_close(fit.df, case["df"], 1e-5)
    assert_close(bands["fitted"], case["fit"], 1e-4)
    assert_close(bands["std_error"], case["se"], 1e-5)


def test_weighted_fit_with_ties_equals_the_dense_solution():
    x, y, w = make_small_sample(0)
    fit = hm.smoothing_spline(x, y, smoothing=1e-3, weights=w)
    smoother, variances = compute_dense_smoother(x, w, 1e-3)
    sigma = np.sqrt(w @ (y - smoother @ y) ** 2 / (60 - np.trace(smoother)))
    assert_close(fit.predict(x), smoother @ y)
    assert_close([fit.df, fit.statistics()["sigma"]], [np.trace(smoother), sigma])
    assert_close(fit.intervals(x, kind="confidence")["std_error"], sigma * np.sqrt(variances))
    points = np.array([-1, 0.123, 0.777, 2])
    for order in (1, 2, 3):
        above, below = (fit.predict(points + step, derivative=order - 1) for step in (1e-5, -1e-5))
        assert_close(fit.predict(points, derivative=order), (above - below) / 2e-5, 1e-6)


@pytest.mark.parametrize("n", [256, 257, 600])
def test_scanned_scores_equal_the_dense_ones_across_blocks_of_points(n):
    random = np.random.default_rng(n)
    x, w = np.arange(n) + random.uniform(0, 0.8, n), random.uniform(0.5, 2, n)
    y = np.sin(x / 9) + random.normal(0, 0.3, n)
    table = hm.smoothing_spline(x, y, smoothing="loocv", weights=w).cv()
    for smoothing, df, error in table.rows()[14:21:3]:
        smoother = compute_dense_smoother(x, w, smoothing)[0]
        errors = (y - smoother @ y) / (1 - np.diag(smoother))
        assert_close([df, error], [np.trace(smoother), w @ errors**2 / n])


@pytest.mark.parametrize("smoothing", [1e-30, 1e-24, 1e-3])
def test_near_ties_and_a_far_outlier_match_exact_arithmetic(smoothing):
    x = np.array([0, 1e-13, 1, 2, 2 + 1e-11, 3, 5, 1e8])
    y = np.array([1.0, 2, 4, 3, 6, 5, 9, -4])
    h = np.diff([Fraction(value) / Fraction(x[-1]) for value in x])
    q = np.diff(np.diff(np.eye(8, dtype=int).astype(object), axis=0) / h[:, None], axis=0)
    r = np.diag((h[:-1] + h[1:]) / 3) + np.diag(h[1:-1] / 6, 1) + np.diag(h[1:-1] / 6, -1)
    system = np.column_stack([r / Fraction(smoothing) + q @ q.T, q @ [Fraction(v) for v in y]])
    expected = y - (solve_exactly(system) @ q).astype(float)
    assert_close(hm.smoothing_spline(x, y, smoothing=smoothing).predict(), expected, 1e-10)


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("criterion", ["gcv", "loocv"])
def test_search_beats_every_point_of_a_fine_grid(criterion, seed):
    x, y, w = make_small_sample(seed)

    def compute_score(smoothing):
        smoother = compute_dense_smoother(x, w, smoothing)[0]
        leverage = np.diag(smoother) if criterion == "loocv" else np.trace(smoother) / 60
        return w @ ((y - smoother @ y) / (1 - leverage)) ** 2

    fit = hm.smoothing_spline(x, y, smoothing=criterion, weights=w)
    assert compute_score(fit.smoothing) <= min(map(compute_score, np.geomspace(1e-6, 10, 60))) * (
        1 + 1e-9
    )


@pytest.mark.parametrize("n", [30, 100])
def test_gcv_never_interpolates_plain_noisy_samples(n):
    for seed in range(60):
        x, y, _, truth = make_noisy_curve("uniform", n, seed)
        fit = hm.smoothing_spline(x, y, smoothing="gcv")
        assert fit.df < 0.7 * n
        assert np.std(fit.predict(x) - truth) < 0.9 * np.std(y - truth)


def test_the_default_is_reml_and_does_not_undersmooth():
    random = np.random.default_rng(0)
    for _ in range(100):
        x = random.random(80)
        fit = hm.smoothing_spline(x, np.sin(6 * x) + random.normal(0, 0.3, 80))
        assert fit.df < 12
    assert "REML" in repr(fit)


@pytest.mark.parametrize("jitter", [0, 1e-15, 1e-9, 1e-6])
def test_near_ties_give_the_fit_of_ties(jitter):
    random = np.random.default_rng(1)
    x = np.repeat(np.linspace(0, 1, 50), 4)
    y = np.sin(6 * x) + random.normal(0, 0.3, 200)
    fit = hm.smoothing_spline(x + jitter * random.normal(size=200), y)
    assert np.abs(fit.predict(x) - hm.smoothing_spline(x, y).predict(x)).max() < 1e-4
    assert fit.df < 15


def test_twenty_thousand_even_points():
    x = np.linspace(0, 1, 20_000)
    fit = hm.smoothing_spline(x, np.sin(6 * x) + np.random.default_rng(0).normal(0, 0.3, 20_000))
    assert np.std(fit.predict(x) - np.sin(6 * x)) < 0.3 * np.sqrt(40 / 20_000)
    assert fit.df < 40


@pytest.mark.parametrize("criterion", ["gcv", "loocv", "reml"])
@pytest.mark.parametrize("shape", SHAPES)
def test_binned_fit_matches_the_exact_fit(shape, criterion, monkeypatch):
    x, y, w, truth = make_noisy_curve(shape, 30_000)
    fit = hm.smoothing_spline(x, y, smoothing=criterion, weights=w)
    monkeypatch.setattr(ordered, "MAX_EXACT_ROWS", len(x))
    exact = hm.smoothing_spline(x, y, smoothing=criterion, weights=w)
    points = np.r_[x, np.linspace(*np.quantile(x, [0.01, 0.99]), 100)]
    assert shape == "tied" or fit.smoothing != exact.smoothing
    assert np.abs(fit.predict(points) - exact.predict(points)).max() < 1e-3 * y.std()
    assert_close(fit.statistics()["sigma"], exact.statistics()["sigma"], 1e-4)
    assert np.std(fit.predict(x) - truth) < 0.03


@pytest.mark.parametrize("cycles", [1000, 5000])
def test_high_frequency_signal_is_resolved(cycles):
    random = np.random.default_rng(0)
    x = random.random(60_000)
    truth = np.sin(2 * np.pi * cycles * x)
    fit = hm.smoothing_spline(x, truth + random.normal(0, 0.1, len(x)))
    assert np.std(fit.predict(x) - truth) < 0.1


@pytest.mark.parametrize("seed", range(6))
def test_loocv_matches_refits_near_interpolation(seed):
    x, y, _, _ = make_noisy_curve("skewed", 12, seed)
    last = hm.smoothing_spline(x, y, smoothing="loocv").cv().row(-1, named=True)
    errors = []
    for i in range(12):
        others = np.delete(x, i)
        rescaled = last["smoothing"] * (np.ptp(x) / np.ptp(others)) ** 3
        errors += [
            y[i] - hm.smoothing_spline(others, np.delete(y, i), smoothing=rescaled).predict([x[i]])
        ]
    assert_close(last["error"], np.mean(np.square(errors)), 1e-7)


def test_extreme_df_gives_the_line_and_the_interpolant():
    x, y = np.array([0.0, 1, 3, 4, 7]), np.array([1.0, 3, 2, 5, 4])
    assert_close(hm.smoothing_spline(x, y, df=2).predict(x), np.polyval(np.polyfit(x, y, 1), x))
    for interpolant in (hm.smoothing_spline(x, y, df=5), hm.smoothing_spline(x, y, smoothing=0)):
        assert_close(interpolant.predict(x), y)
        assert np.isnan(interpolant.statistics()["sigma"])
        assert "passes through every row" in interpolant.notes[0]
