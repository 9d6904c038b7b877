"""Links and distributions, against finite differences and SciPy's densities."""

import numpy as np
import pytest
from scipy import stats

from hatmatrix.families.family import DISTRIBUTIONS, get_family
from hatmatrix.families.links import LINKS

PAIRS = [(name, link) for name, kind in DISTRIBUTIONS.items() for link in kind.links]
MEANS = np.array([0.08, 0.3, 0.55, 0.9])
RESPONSES = np.array([0.25, 0.5, 0.25, 0.75])
STEP = 1e-6
PARAMETERS = {"negative_binomial": {"theta": 1.7}, "tweedie": {"power": 1.4}}


def differentiate_numerically(function, eta):
    return (function(eta + STEP) - function(eta - STEP)) / (2 * STEP)


@pytest.mark.parametrize("link", LINKS.values(), ids=list(LINKS))
def test_link_inverse_and_derivatives(link):
    eta = link.apply(MEANS)
    np.testing.assert_allclose(link.invert(eta), MEANS, rtol=1e-13)
    np.testing.assert_allclose(link.compute_complement(eta, MEANS), 1 - MEANS, rtol=1e-13)

    def compute_all_orders(eta):
        mean = link.invert(eta)
        return np.array([mean, *link.differentiate(eta, mean)])

    expected = differentiate_numerically(compute_all_orders, eta)[:3]
    np.testing.assert_allclose(compute_all_orders(eta)[1:], expected, rtol=1e-6, atol=1e-9)


@pytest.mark.parametrize(("name", "link"), PAIRS)
def test_newton_derivatives_match_finite_differences(name, link):
    family = get_family(name, link, **PARAMETERS.get(name, {}))
    eta = family.link.apply(MEANS)

    def compute_all_orders(eta):
        deviance, score, weight, gradient = family.compute_newton_derivatives(RESPONSES, eta)
        return np.array([deviance / 2, -score, weight, gradient])

    expected = differentiate_numerically(compute_all_orders, eta)[:3]
    np.testing.assert_allclose(compute_all_orders(eta)[1:], expected, rtol=1e-5, atol=1e-8)


@pytest.mark.parametrize(("name", "link"), PAIRS)
def test_fisher_weight_is_observed_weight_at_zero_residual(name, link):
    family = get_family(name, link, **PARAMETERS.get(name, {}))
    eta = family.link.apply(MEANS)
    fisher = family.compute_derivatives(RESPONSES, eta)
    np.testing.assert_allclose(fisher.weight, family.compute_newton_derivatives(MEANS, eta).weight)
    np.testing.assert_allclose(fisher[:2], family.compute_newton_derivatives(RESPONSES, eta)[:2])


@pytest.mark.parametrize(
    ("name", "dispersion", "expected"),
    [
        ("gaussian", 2.0, stats.norm.logpdf(RESPONSES, MEANS, np.sqrt(0.5))),
        ("binomial", 1.0, stats.binom.logpmf(4 * RESPONSES, 4, MEANS)),
        ("poisson", 1.0, stats.poisson.logpmf(4 * RESPONSES, 4 * MEANS)),
        ("gamma", 2.0, stats.gamma.logpdf(RESPONSES, 2, scale=MEANS / 2)),
        ("inverse_gaussian", 2.0, stats.invgauss.logpdf(RESPONSES, MEANS / 2, scale=2)),
    ],
)
def test_log_likelihood_at_weight_four(name, dispersion, expected):
    distribution, weights = get_family(name).distribution, np.full(4, 4.0)
    saturated = distribution.compute_saturated_log_likelihood(RESPONSES, weights, dispersion)
    deviance = weights * distribution.compute_deviance(RESPONSES, MEANS)
    np.testing.assert_allclose(saturated - deviance / (2 * dispersion), expected, rtol=1e-12)


@pytest.mark.parametrize("link", ["logit", "probit", "cauchit"])
def test_binomial_tails_are_symmetric_to_full_precision(link):
    family, eta = get_family("binomial", link), np.array([8.0, 15.0, 40.0, 1e4])
    for y in (np.zeros(4), np.ones(4)):
        upper, lower = family.compute_derivatives(y, eta), family.compute_derivatives(1 - y, -eta)
        np.testing.assert_allclose(upper.score, -lower.score, rtol=1e-13)
        np.testing.assert_allclose(upper.weight, lower.weight, rtol=1e-13)
        assert (upper.weight > 0).all()


@pytest.mark.parametrize(
    ("name", "link", "eta"),
    [("binomial", "log", 0.1), ("poisson", "identity", -1.0), ("gamma", "inverse", -1.0)],
)
def test_infeasible_mean_gives_nan_deviance(name, link, eta):
    derivatives = get_family(name, link).compute_derivatives(np.ones(1), np.array([eta]))
    assert np.isnan(derivatives.deviance).all()


@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_draws_match_variance_function_and_predictive_quantile(name):
    distribution = get_family(name, **PARAMETERS.get(name, {})).distribution
    dispersion = 1.0 if distribution.has_fixed_dispersion else 1.8
    mean, weights = np.full(40_000, 0.4), np.full(40_000, 30.0)
    draws = distribution.draw_responses(np.random.default_rng(0), mean, weights, dispersion)
    expected_variance = dispersion * distribution.compute_variance(mean)[0] / 30
    np.testing.assert_allclose([draws.mean(), draws.var()], [0.4, expected_variance], rtol=0.03)
    quantile = distribution.compute_predictive_quantile(0.9, mean[:1], np.zeros(1), 30, dispersion)
    assert np.mean(draws < quantile - 1e-9) - 0.005 < 0.9 < np.mean(draws <= quantile) + 0.005


@pytest.mark.parametrize("dispersion", [0.002, 0.1, 2.0])
def test_tweedie_density_integrates_to_one(dispersion):
    distribution = get_family("tweedie", power=1.4).distribution
    y = np.concatenate([[0], np.exp(np.linspace(-30, 5, 7001))])
    log_density = distribution.compute_saturated_log_likelihood(y, np.ones(len(y)), dispersion)
    log_density -= distribution.compute_deviance(y, np.full(len(y), 1.5)) / (2 * dispersion)
    density = np.exp(log_density)
    assert density[0] + 0.005 * density @ y == pytest.approx(1, rel=1e-9)
