"""Bands cover and tests reject at their stated rates, in seeded simulations."""

import numpy as np
import pytest
from scipy import integrate, stats

import hatmatrix as hm
from hatmatrix.inference.smooth_tests import compute_mixture_tail

REPLICATES, ROWS = 200, 300
SAMPLERS = {
    "gaussian": lambda random, eta: random.normal(eta, 0.7),
    "binomial": lambda random, eta: random.binomial(1, 1 / (1 + np.exp(-eta))),
    "poisson": lambda random, eta: random.poisson(np.exp(eta)),
    "gamma": lambda random, eta: random.gamma(3, np.exp(eta) / 3),
}


@pytest.mark.parametrize("family", SAMPLERS)
def test_bands_cover_and_a_null_term_is_rejected_at_the_stated_rates(family):
    random, link = np.random.default_rng(1), "log" if family == "gamma" else None
    covered, rejected, inside = [], [], []
    # With few binary rows the curve is often shrunk to a line, which lowers the coverage.
    rows = 1000 if family == "binomial" else ROWS
    for _ in range(REPLICATES):
        x, z = random.uniform(size=(2, rows))
        curve = 1.2 * np.sin(6 * x)
        data = {"x": x, "z": z, "y": SAMPLERS[family](random, 0.5 + curve)}
        fit = hm.gam("y ~ s(x, k=10) + s(z, k=10)", data, family=family, link=link)
        band = fit.effects("s(x)", at=data)
        truth = curve - curve.mean()
        covered.append(
            np.mean((band["lower"].to_numpy() < truth) & (truth < band["upper"].to_numpy()))
        )
        rejected.append(fit.smooths()["p_value"][1] < 0.05)
        intervals, new_y = (
            fit.intervals({"x": x[:50], "z": z[:50]}),
            SAMPLERS[family](random, 0.5 + curve[:50]),
        )
        inside.append(
            np.mean(
                (intervals["lower"].to_numpy() <= new_y) & (new_y <= intervals["upper"].to_numpy())
            )
        )
    assert 0.93 < np.mean(covered) < 0.98
    assert 0.02 <= np.mean(rejected) <= 0.09  # 5% plus or minus 2.5 standard errors
    # An interval for a discrete response is conservative.
    assert 0.94 < np.mean(inside) <= (0.96 if family in ("gaussian", "gamma") else 1)


def test_a_null_random_effect_is_rejected_at_the_stated_rate():
    random, groups = np.random.default_rng(2), np.arange(120) % 12
    p_values = [
        hm.gam("y ~ s(g, bs='re')", {"g": groups, "y": random.normal(size=120)}).smooths()[
            "p_value"
        ][0]
        for _ in range(300)
    ]
    assert 0.025 <= np.mean(np.array(p_values) < 0.05) <= 0.08


def test_sufficient_basis_is_rarely_enlarged():
    random, sizes = np.random.default_rng(3), []
    for _ in range(200):
        x = random.uniform(size=ROWS)
        fit = hm.gam("y ~ s(x)", {"x": x, "y": random.normal(np.sin(5 * x), 0.3)})
        sizes.append(fit.basis_check()["k"][0])
    assert np.mean(np.array(sizes) > 10) <= 0.03


@pytest.mark.parametrize("count", [1, 2, 9, 500])
@pytest.mark.parametrize("tail", [0.999, 0.5, 0.05, 1e-6, 1e-40])
def test_mixture_tail_with_equal_weights(count, tail):
    weights = np.full(count, 3.0)
    assert compute_mixture_tail(3 * stats.chi2.isf(tail, count), weights) == pytest.approx(
        tail, 1e-5, 0
    )
    ratio = stats.chi2.isf(tail, count) / count
    expected = stats.f.sf(ratio, count, 7)
    assert compute_mixture_tail(3 * count * ratio, weights, 7) == pytest.approx(expected, 1e-5, 0)


def test_mixture_tail_with_unequal_weights():
    def conditional_tail(z):
        return 2 * stats.norm.pdf(z) * stats.chi2.sf((5 - 0.2 * z * z) / 1.4, 1)

    expected = integrate.quad(conditional_tail, 0, 12, points=[5])[0]
    assert compute_mixture_tail(5, np.array([1.4, 0.2])) == pytest.approx(expected, 1e-6)
