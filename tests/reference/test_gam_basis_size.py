"""The automatic basis dimension follows the mean, and not correlated or heteroscedastic errors."""

import numpy as np
import pandas as pd
import pytest
from scipy.signal import lfilter

import hatmatrix as hm
from hatmatrix.models.additive import arguments

REPLICATES = 20
CURVES = {
    "sine": lambda x: np.sin(2 * np.pi * x),
    "quadratic": lambda x: 4 * (x - 0.3) ** 2,
    "fast_sine": lambda x: np.sin(60 * x),
    "chirp": lambda x: np.sin(60 * x * x),
    "spike": lambda x: 2 * np.exp(-(((x - 0.4) / 0.015) ** 2)),
    "doppler": lambda x: 3 * np.sqrt(x * (1 - x)) * np.sin(2.1 * np.pi / (x + 0.05)),
}
SAMPLERS = {
    "poisson": lambda random, eta: random.poisson(np.exp(1 + eta)),
    "binomial": lambda random, eta: 1.0 * (2 * eta > random.logistic(size=len(eta))),
    "gamma": lambda random, eta: random.gamma(5, np.exp(eta) / 5),
}


def simulate_ar1(random, row_count, rho):
    """A stationary AR(1) series with unit variance."""
    innovations = random.normal(size=row_count + 100) * np.sqrt(1 - rho**2)
    return lfilter([1], [1, -rho], innovations)[100:]


def get_basis_size(fit):
    return fit.basis_check()["k"].max()


def has_autocorrelation_note(fit):
    return any("show autocorrelation" in note for note in fit.notes)


@pytest.mark.parametrize("order", ["sorted", "shuffled", "unrelated"])
@pytest.mark.parametrize(
    ("curve", "row_count", "rho"),
    [("sine", 400, 0.6), ("sine", 400, 0.8), ("quadratic", 200, 0.8), ("sine", 5000, 0.7)],
)
def test_ar1_errors_keep_the_basis_and_get_a_note(curve, row_count, rho, order):
    random = np.random.default_rng(0)
    for _ in range(REPLICATES // 2):
        x = random.random(row_count) if order == "unrelated" else np.sort(random.random(row_count))
        y = CURVES[curve](x) + 0.5 * simulate_ar1(random, row_count, rho)
        rows = random.permutation(row_count) if order == "shuffled" else slice(None)
        fit = hm.gam("y ~ s(x)", {"x": x[rows], "y": y[rows]})
        assert fit.edf < 12 and has_autocorrelation_note(fit)
        assert not any("Try" in note for note in fit.notes)


@pytest.mark.parametrize("layout", ["panel", "rounded", "surface"])
def test_ar1_errors_with_tied_times_or_a_surface_keep_the_basis(layout):
    random, sizes = np.random.default_rng(1), []
    t = np.arange(1000) % 200 / 200 if layout == "panel" else np.arange(1000) / 1000
    t = t.round(2) if layout == "rounded" else t
    for _ in range(REPLICATES):
        y = np.sin(3 * t) + 0.5 * simulate_ar1(random, 1000, 0.8)
        data = {"t": t, "z": random.random(1000), "y": y}
        fit = hm.gam("y ~ te(t, z)" if layout == "surface" else "y ~ s(t)", data)
        sizes.append(get_basis_size(fit))
        assert has_autocorrelation_note(fit)
    assert np.mean(np.array(sizes) > (25 if layout == "surface" else 10)) <= 0.1


@pytest.mark.parametrize("family", SAMPLERS)
def test_non_gaussian_basis_grows_for_a_signal_but_rarely_for_latent_ar1(family):
    random, x, sizes = np.random.default_rng(2), np.linspace(0, 1, 1500), []
    options = {"family": family, "link": "log" if family == "gamma" else None}
    for _ in range(REPLICATES):
        eta = CURVES["sine"](x) + 0.5 * simulate_ar1(random, len(x), 0.8)
        fit = hm.gam("y ~ s(x)", {"x": x, "y": SAMPLERS[family](random, eta)}, **options)
        sizes.append(get_basis_size(fit))
    assert np.mean(np.array(sizes) > 10) <= 0.15
    y = SAMPLERS[family](random, CURVES["fast_sine"](x))
    assert get_basis_size(hm.gam("y ~ s(x)", {"x": x, "y": y}, **options)) >= 40


@pytest.mark.parametrize(
    ("curve", "row_count"),
    [("fast_sine", 100), ("fast_sine", 400), ("chirp", 400), ("spike", 400), ("doppler", 2000)],
)
def test_high_frequency_signal_gets_a_larger_basis(curve, row_count):
    random, errors = np.random.default_rng(3), []
    for _ in range(REPLICATES // 2):
        x = np.sort(random.random(row_count))
        mean = CURVES[curve](x)
        fit = hm.gam("y ~ s(x)", {"x": x, "y": random.normal(mean, 0.25)})
        errors.append(np.std(fit.predict() - mean))
    # With 10 unevenly spaced rows per period, AR(1) errors can be the more likely explanation.
    assert (np.median if row_count == 100 else np.mean)(errors) < 0.2


def test_periodic_signal_with_ar1_errors_gets_a_larger_basis_and_a_note():
    random, x = np.random.default_rng(4), np.linspace(0, 1, 1000)
    y = CURVES["fast_sine"](x) + 0.3 * simulate_ar1(random, len(x), 0.6)
    fit = hm.gam("y ~ s(x)", {"x": x, "y": y})
    assert get_basis_size(fit) == 40 and has_autocorrelation_note(fit)


@pytest.mark.parametrize("family", ["gaussian", "gamma"])
def test_one_noisier_level_of_by_keeps_the_basis(family):
    random = np.random.default_rng(5)
    t, group = random.random(30_000), np.arange(30_000) % 30
    noise = random.normal(size=len(t)) * np.where(group == 7, 0.6, 0.3)
    y = np.sin(4 * t + group) + noise
    data = {"t": t, "g": group.astype(str), "y": np.exp(y) if family == "gamma" else y}
    link = "log" if family == "gamma" else None
    fit = hm.gam("y ~ factor(g) + s(t, by=g)", data, family=family, link=link)
    assert get_basis_size(fit) == 10 and not fit.notes


def test_heteroscedastic_errors_rarely_enlarge_the_basis():
    random, sizes = np.random.default_rng(6), []
    for _ in range(100):
        x = random.random(400)
        fit = hm.gam("y ~ s(x)", {"x": x, "y": random.normal(x * x, 0.05 * np.exp(5 * x))})
        sizes.append(get_basis_size(fit))
    assert np.mean(np.array(sizes) > 10) <= 0.03


def test_rows_sorted_by_the_response_get_no_autocorrelation_note():
    x, noise = np.random.default_rng(7).random((2, 400))
    data = pd.DataFrame({"x": x, "y": x + 3 * noise}).sort_values("y")
    assert not hm.gam("y ~ s(x)", data).notes


def test_autocorrelation_estimate_is_independent_of_the_blocks(monkeypatch):
    monkeypatch.setattr(arguments, "choose_block_rows", lambda *_: 4)
    random = np.random.default_rng(8)
    fit = hm.gam("y ~ s(x)", {"x": random.random(400), "y": simulate_ar1(random, 400, 0.7)})
    residuals = fit.observations()["residual"].to_numpy()
    assert f"{residuals[1:] @ residuals[:-1] / (residuals @ residuals):.2f})" in fit.notes[0]
