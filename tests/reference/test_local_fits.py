"""Kernel regression and loess."""

import math

import numpy as np
import pytest
from scipy import stats

import hatmatrix as hm
from hatmatrix.solvers.curves import local, local_surface, neighborhoods, ordered
from hatmatrix.solvers.curves.ordered import sort_together
from tests.curve_support import (
    SHAPES,
    compute_kernel_weights,
    compute_tricube_weights,
    compute_wls_matrix,
    load_case_data,
    make_noisy_curve,
    select_probe_rows,
)
from tests.support import assert_close, dataset, reference

KERNELS = ["gaussian", "uniform", "epanechnikov", "biweight", "triweight", 9]


def compute_local_rows(x, points, degree, weights):
    return compute_wls_matrix(np.vander(x - points, degree + 1, increasing=True), weights)


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("degree", range(4))
def test_local_polynomial_is_a_direct_weighted_fit(degree, kernel):
    x, y, w, _ = make_noisy_curve("uniform", 3000)
    fit = hm.local_polynomial(x, y, degree=degree, kernel=kernel, bandwidth=0.2, weights=w)
    points = np.array([-0.1, 0, 0.31, 0.5, 0.98, 1.05])
    rows = np.array(
        [
            compute_local_rows(x, a, degree, w * compute_kernel_weights((x - a) / 0.2, kernel))
            for a in points
        ]
    )
    for order in range(degree + 1):
        assert_close(
            fit.predict(points, derivative=order), math.factorial(order) * rows[:, order] @ y
        )
    std_errors = fit.statistics()["sigma"] * np.sqrt(rows[:, 0] ** 2 @ (1 / w))
    assert_close(fit.intervals(points, kind="confidence")["std_error"], std_errors)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("order", [0, 2])
def test_gaussian_fit_at_dense_points_matches_direct_fit(order, shape):
    x, y, w, _ = make_noisy_curve(shape, 2000)
    rows = select_probe_rows(x)[8:]
    weights = [w * compute_kernel_weights((x - a) / 0.1, "gaussian") for a in x[rows]]
    expected = [
        compute_local_rows(x, a, 2, k)[order] @ y for a, k in zip(x[rows], weights, strict=True)
    ]
    fit = hm.local_polynomial(x, y, degree=2, bandwidth=0.1, weights=w)
    actual = fit.predict(np.minimum(x, x[rows].max()), derivative=order)[rows]
    assert_close(actual, math.factorial(order) * np.array(expected))


def test_loess_far_from_most_rows_is_the_direct_fit():
    x, y, w, _ = make_noisy_curve("uniform", 3000)
    x[0], points = 300, np.array([-200, 3, 100, 200, 400])
    expected = [
        compute_local_rows(x, a, 2, w * compute_tricube_weights(abs(x - a), 0.75))[0] @ y
        for a in points
    ]
    np.testing.assert_allclose(hm.loess(x, y, weights=w).predict(points), expected, rtol=1e-6)


@pytest.mark.parametrize("shape", SHAPES)
def test_fits_are_exact_on_irregular_predictors(shape):
    x, y, w, _ = make_noisy_curve(shape, 2000)
    points = x[select_probe_rows(x)]
    kernel = [
        compute_local_rows(x, a, 2, w * compute_kernel_weights((x - a) / 2, "biweight"))[0] @ y
        for a in points
    ]
    fit = hm.local_polynomial(x, y, degree=2, kernel="biweight", bandwidth=2, weights=w)
    assert_close(fit.predict(points), kernel, 1e-7)
    nearest = [
        compute_local_rows(x, a, 2, w * compute_tricube_weights(abs(x - a), 0.3))[0] @ y
        for a in points
    ]
    assert_close(hm.loess(x, y, span=0.3, weights=w).predict(points), nearest, 1e-7)


@pytest.mark.parametrize("shape", SHAPES)
def test_many_rows_are_sorted_stably(shape):
    x = make_noisy_curve(shape, 130_000)[0]
    ordered, rows = sort_together(x, np.arange(len(x), dtype=float))
    np.testing.assert_array_equal(rows, np.argsort(x, kind="stable"))
    np.testing.assert_array_equal(ordered, np.sort(x))


def test_degrees_of_freedom_and_sigma_come_from_the_smoother_matrix():
    x, y, w, _ = make_noisy_curve("uniform", 80)
    smoother = np.array(
        [
            compute_local_rows(x, a, 1, w * compute_kernel_weights((x - a) / 0.1, "gaussian"))[0]
            for a in x
        ]
    )
    fit = hm.local_polynomial(x, y, bandwidth=0.1, weights=w)
    expected_rss = w @ (np.eye(80) - smoother) ** 2 @ (1 / w)
    assert_close(fit.df, np.trace(smoother))
    assert_close(fit.statistics()["sigma"] ** 2, w @ (y - smoother @ y) ** 2 / expected_rss)


@pytest.mark.parametrize(("degree", "kernel"), [(0, "gaussian"), (1, "gaussian"), (2, "biweight")])
def test_cv_bandwidth_minimises_the_error_of_refits(degree, kernel):
    x, y, w, _ = make_noisy_curve("uniform", 70, seed=2)

    def compute_error(h):
        weights = w * compute_kernel_weights((x - x[:, None]) / h, kernel) * (1 - np.eye(70))
        return (
            w
            @ (y - [compute_local_rows(x, x[i], degree, weights[i])[0] @ y for i in range(70)]) ** 2
        )

    h = hm.local_polynomial(x, y, degree=degree, kernel=kernel, weights=w).bandwidth
    assert compute_error(h) <= min(
        compute_error(h * factor) for factor in (0.6, 0.8, 0.99, 1.01, 1.3, 2, 5)
    )


def test_cv_prefers_a_bandwidth_at_which_every_row_can_be_left_out():
    table = dataset("mcycle")
    fit = hm.local_polynomial("accel ~ times", table, kernel="epanechnikov")
    assert fit.bandwidth > 1.01 * np.ptp(np.unique(table["times"])[-3:])


@pytest.mark.parametrize("case", reference("curves")["plugin"], ids=lambda case: case["data"])
def test_plugin_bandwidth_matches_dpill_to_within_its_binning(case):
    table, _ = load_case_data(case)
    fit = hm.local_polynomial(case["formula"], table, bandwidth="plugin")
    assert_close(fit.bandwidth, case["bandwidth"], 5e-3)
    other = hm.local_polynomial(case["formula"], table, kernel="epanechnikov", bandwidth="plugin")
    assert_close(other.bandwidth / fit.bandwidth, (30 * math.sqrt(math.pi)) ** 0.2)


@pytest.mark.parametrize("bandwidth", ["cv", "plugin"])
@pytest.mark.parametrize("shape", SHAPES)
def test_automatic_bandwidths_recover_the_true_curve(shape, bandwidth):
    x, y, w, truth = make_noisy_curve(shape, 6000)
    fit = hm.local_polynomial(x, y, bandwidth=bandwidth, weights=w)
    assert np.std(fit.predict() - truth) < 0.05


@pytest.mark.parametrize("shape", SHAPES)
def test_plugin_bandwidth_is_unchanged_by_condensation(shape, monkeypatch):
    x, y, w, _ = make_noisy_curve(shape, 12_000)
    approximate = hm.local_polynomial(x, y, bandwidth="plugin", weights=w).bandwidth
    monkeypatch.setattr(ordered, "MAX_EXACT_ROWS", len(x))
    assert_close(
        approximate, hm.local_polynomial(x, y, bandwidth="plugin", weights=w).bandwidth, 1e-3
    )


@pytest.mark.parametrize("levels", [9, 40, 10_000])
def test_plugin_bandwidth_matches_direct_pilot_fits(levels, monkeypatch):
    x, y, w, _ = make_noisy_curve("uniform", 1500)
    x = np.round(x * levels)
    approximate = hm.local_polynomial(x, y, bandwidth="plugin", weights=w).bandwidth

    def fit_directly(curve, points, derivative=0):
        data, values = curve.data, []
        for point in points:
            weights = data.weights * compute_kernel_weights(
                (data.x - point) / curve.width, "gaussian"
            )
            columns = np.vander(data.x - point, curve.degree + 1, increasing=True)
            inverse = np.linalg.inv(columns.T * weights @ columns)
            row = columns @ inverse[derivative] * weights
            estimate = math.factorial(derivative) * row @ data.y
            values.append([estimate, row**2 @ (1 / data.weights), inverse[0, 0]])
        return np.transpose(values)

    monkeypatch.setattr(local.LocalCurve, "evaluate_exactly", fit_directly)
    assert_close(approximate, hm.local_polynomial(x, y, bandwidth="plugin", weights=w).bandwidth)


def test_an_empty_window_is_nan_with_a_warning():
    for kernel in ("gaussian", "epanechnikov"):
        fit = hm.nadaraya_watson([0, 0.1, 9, 9.1], [1, 1, 5, 5], kernel=kernel, bandwidth=0.1)
        with pytest.warns(hm.HatmatrixWarning, match="hold no data"):
            assert_close(fit.predict([0, 4.5, 9]), [1, None, 5])


@pytest.mark.parametrize("case", reference("curves")["loess"], ids=lambda case: case["formula"])
def test_loess_matches_the_direct_surface_of_r(case):
    table, weights = load_case_data(case)
    options = {name: case[name] for name in ("span", "degree", "robust")}
    fit = hm.loess(case["formula"], table, weights=weights, **options)
    bands = fit.intervals(case["new"], kind="confidence")
    assert_close(fit.predict()[case["rows"]], case["fitted"], 1e-7)
    assert_close([fit.df, fit.statistics()["sigma"]], [case["df"], case["sigma"]], 1e-7)
    assert_close(bands["std_error"], case["se"], 1e-7)
    margin = stats.t.ppf(0.975, case["t_df"]) * np.array(case["se"])
    assert_close(bands["upper"] - bands["fitted"], margin, 1e-6)
    # R's predictions from a robust fit forget the prior weights that its fitted values use.
    if not (case["robust"] and case["weighted"]):
        assert_close(bands["fitted"], case["fit"], 1e-7)


@pytest.mark.parametrize("columns", [1, 2])
@pytest.mark.parametrize("n", [500, 501])
def test_sigma_of_weighted_loess_has_one_definition_at_every_size(n, columns):
    random = np.random.default_rng(0)
    x, y, w = random.random((n, columns)), random.normal(size=n), random.lognormal(0, 2, n)
    rows = [
        compute_wls_matrix(
            np.c_[np.ones(n), d], w * compute_tricube_weights(np.linalg.norm(d, axis=1), 0.2)
        )[0]
        for d in x - x[:, None]
    ]
    residual_matrix = np.eye(n) - rows
    fit = hm.loess(x, y, span=0.2, degree=1, normalize=False, weights=w)
    assert_close(
        fit.statistics()["sigma"] ** 2, w @ (residual_matrix @ y) ** 2 / (residual_matrix**2).sum()
    )


@pytest.mark.parametrize("span", [0.1, 0.3, 0.5, 0.75])
@pytest.mark.parametrize("columns", [1, 2])
def test_loess_on_two_tied_values_gives_their_means(span, columns):
    x = np.repeat([0.0, 1], 4)[:, None].repeat(columns, axis=1)
    fit = hm.loess(x, [1, 2, 3, 4, 10, 11, 12, 13], span=span)
    assert_close(fit.predict(x), np.repeat([2.5, 11.5], 4))
    assert_close(fit.predict(x[:1] + 0.5), [7])


def test_robust_loess_and_its_cv_span_resist_outliers():
    x, y, _, truth = make_noisy_curve("uniform", 400)
    y[::40] += 50
    fit = hm.loess(x, y, span="cv", robust=True)
    assert np.std(fit.predict() - truth) < 0.08
    assert "no weight to 1" in fit.notes[-1]


@pytest.mark.parametrize("columns", [1, 2])
def test_cv_span_minimizes_leave_one_out_error(columns):
    random = np.random.default_rng(5)
    x = random.random((90, columns))
    y = np.sin(5 * x.sum(axis=1)) + random.normal(0, 0.2, 90)

    def compute_error(span):
        total = 0.0
        for i, offsets in enumerate(x - x[:, None]):
            weights = compute_tricube_weights(np.linalg.norm(offsets, axis=1), span) * (
                np.arange(90) != i
            )
            total += (y[i] - compute_wls_matrix(np.c_[np.ones(90), offsets], weights)[0] @ y) ** 2
        return total

    span = hm.loess(x, y, span="cv", degree=1, normalize=False).span
    assert compute_error(span) <= min(map(compute_error, np.arange(8, 40) / 90)) * (1 + 1e-9)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(
    ("model", "options"),
    [
        (hm.local_polynomial, {"bandwidth": 0.02}),
        (hm.local_polynomial, {"bandwidth": 0.1, "kernel": "epanechnikov", "degree": 3}),
        (hm.nadaraya_watson, {"bandwidth": 0.05, "kernel": "uniform"}),
        (hm.loess, {"span": 0.05}),
        (hm.loess, {"span": 0.5, "degree": 1, "robust": True}),
    ],
)
def test_interpolation_matches_exact_fit(model, options, shape, monkeypatch):
    x, y, w, _ = make_noisy_curve(shape, 8000)
    monkeypatch.setattr(local, "MAX_EXACT_ROWS", 1000)
    approximate = model(x, y, weights=w, **options).intervals(kind="confidence")
    monkeypatch.setattr(local, "MAX_EXACT_ROWS", len(x))
    exact = model(x, y, weights=w, **options).intervals(kind="confidence")
    assert (approximate["fitted"] - exact["fitted"]).abs().max() < 1e-3 * y.std()
    assert_close(approximate["std_error"], exact["std_error"], 5e-3)


@pytest.mark.parametrize("second", ["skewed", "counts", "collinear", "remote", "two more"])
def test_interpolated_surface_matches_exact_fit(second, monkeypatch):
    random, n = np.random.default_rng(0), 16_000 if second == "two more" else 7000
    first = random.random(n)
    others = {
        "skewed": random.lognormal(0, 0.5, n),
        "counts": random.poisson(2, n),
        "collinear": 2 * first,
        "remote": np.append(random.random(n - 1), 1e6),
        "two more": random.random((n, 2)),
    }
    x = np.c_[first, others[second]]
    y = np.sin(3 * first) * np.sin(x[:, 1]) + random.normal(0, 0.3, n)
    perturbations = random.normal(size=(100, x.shape[1])) * np.geomspace(1e-3, 1, 100)[:, None]
    new = np.r_[x[::7], x[:100] + perturbations]
    monkeypatch.setattr(local_surface, "_MIN_NEIGHBORS", n)
    # In three predictors, interpolation needs more rows and a smoother surface.
    span = 0.75 if x.shape[1] == 2 else 3
    predictor = hm.loess(x, y, span=span).predictor
    points = (new - predictor.scaling.origin) / predictor.scaling.scale
    exact = predictor.curve.evaluate_at(points)
    monkeypatch.setattr(local_surface, "_MIN_NEIGHBORS", 0)
    curve = hm.loess(x, y, span=span).predictor.curve
    approximate = curve.evaluate_at(points)
    assert 1e-8 < np.abs(approximate[0] - exact[0]).max() < 1e-3 * y.std()
    np.testing.assert_allclose(approximate[1:], exact[1:], rtol=1e-2)
    # A point's value does not depend on the other requested points.
    assert_close(curve.evaluate_at(points[::100]), approximate[:, ::100], 1e-7)


@pytest.mark.parametrize("columns", [1, 2, 3, 4])
@pytest.mark.parametrize("shape", [*SHAPES, "two values"])
def test_neighborhood_radii_match_sorted_distances(shape, columns, monkeypatch):
    random = np.random.default_rng(0)
    draw = SHAPES.get(shape, lambda r, n: r.integers(2, size=n))
    given = np.array([draw(random, 700) for _ in range(columns)], float)
    leaves = neighborhoods.partition_points(given, np.arange(700), 200)
    x = given.take(order := np.concatenate(leaves), axis=1)
    np.testing.assert_array_equal(np.sort(order), np.arange(700))
    monkeypatch.setattr(neighborhoods, "CHUNK_PAIR_COUNT", 10_000)
    squares = np.sort(((x[:, :, None] - x[:, None]) ** 2).sum(axis=0))
    for last in (0, 9, 350, 699):
        actual = [neighborhoods.find_squared_radii(given.take(i, axis=1), x, last) for i in leaves]
        np.testing.assert_allclose(np.concatenate(actual), squares[:, last], rtol=1e-14)


@pytest.mark.parametrize("columns", [2, 3, 4])
@pytest.mark.parametrize("levels", [2, 1000])
def test_a_surface_and_its_bands_are_direct_fits_in_each_dimension(columns, levels):
    random = np.random.default_rng(3)
    x = np.c_[random.integers(levels, size=900) / levels, random.normal(size=(900, columns - 1))]
    y, w = np.sin(x.sum(axis=1)) + random.normal(0, 0.3, 900), random.uniform(0.5, 2, 900)
    rows = []
    for offsets in x - x[:40, None]:
        terms = np.c_[np.ones(900), offsets]
        basis = (terms[:, :, None] * terms[:, None])[:, *np.triu_indices(columns + 1)]
        rows.append(
            compute_wls_matrix(
                basis, w * compute_tricube_weights(np.linalg.norm(offsets, axis=1), 0.5)
            )[0]
        )
    fit = hm.loess(x, y, span=0.5, normalize=False, weights=w)
    assert_close(fit.predict()[:40], np.array(rows) @ y, 1e-7)
    std_errors = fit.statistics()["sigma"] * np.sqrt(np.array(rows) ** 2 @ (1 / w))
    assert_close(fit.intervals(x[:40], kind="confidence")["std_error"], std_errors, 1e-7)


@pytest.mark.parametrize("shape", SHAPES)
def test_a_surface_is_a_direct_weighted_fit(shape):
    u, y, w, _ = make_noisy_curve(shape, 2500)
    x = np.c_[u, np.random.default_rng(1).integers(0, 12, len(u)) / 12]
    rows, expected = select_probe_rows(u)[8:], []
    for a, b in (x - x[rows, None]).mT:
        columns = np.c_[np.ones(len(a)), a, b, a * a, a * b, b * b]
        expected.append(
            compute_wls_matrix(columns, w * compute_tricube_weights(np.hypot(a, b), 0.4))[0] @ y
        )
    assert_close(
        hm.loess(x, y, span=0.4, normalize=False, weights=w).predict()[rows], expected, 1e-7
    )


@pytest.mark.parametrize("n", [400, 900])
def test_nearly_collinear_predictors_are_fitted_directly_from_the_sums(n, monkeypatch):
    u, v, noise = np.random.default_rng(0).normal(size=(3, n))
    x, y, rows = np.c_[u, u + 1e-3 * v], np.sin(u) + v * v + noise, []
    for a, b, offsets in zip(u - u[:, None], v - v[:, None], x - x[:, None], strict=True):
        weights = compute_tricube_weights(np.hypot(*offsets.T), 0.75)
        rows.append(compute_wls_matrix(np.c_[np.ones(n), a, b, a * a, a * b, b * b], weights)[0])
    monkeypatch.delattr(local_surface.LocalSurface, "_fit_local_svd")
    fit, residual_matrix = hm.loess(x, y, normalize=False), np.eye(n) - rows
    assert_close(fit.predict(), np.array(rows) @ y, 1e-7)
    assert_close(fit.statistics()["df_residual"], (residual_matrix**2).sum(), 1e-7)


def test_surface_at_a_majority_tie_equals_the_tied_mean():
    random = np.random.default_rng(0)
    x, y = random.random((9000, 2)), random.normal(size=9000)
    x[:7000] = 0.0
    fit = hm.loess(x, y)
    assert_close(fit.predict()[0], y[:7000].mean())
    assert_close(fit.predict([[0, 0], [np.nan, 1]]), [y[:7000].mean(), None])


def test_loess_takes_a_product_of_predictors_as_r_does():
    table = dataset("Prestige")
    crossed, added = (hm.loess(f"prestige ~ income {sign} education", table) for sign in "*+")
    assert_close(crossed.predict(table), added.predict(table))
    with pytest.raises(hm.HatmatrixError, match="Join them"):
        hm.loess("prestige ~ income:education", table)
