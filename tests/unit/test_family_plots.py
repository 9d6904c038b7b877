"""The numbers behind the plots of models with a family."""

import numpy as np
import pytest
from scipy import stats

import hatmatrix as hm
from hatmatrix.families.family import get_family
from hatmatrix.inference import binary_diagnostics
from hatmatrix.inference.quantile_residuals import compute_quantile_residuals
from tests.support import assert_close, dataset


@pytest.mark.parametrize(
    ("name", "options", "dispersion"),
    [
        ("gaussian", {}, 2),
        ("binomial", {}, 1),
        ("poisson", {}, 1),
        ("negative_binomial", {"theta": 1.5}, 1),
        ("gamma", {}, 2),
        ("quasipoisson", {}, 2),
        ("tweedie", {"power": 1.5}, 2),
    ],
)
def test_quantile_residuals_are_normal_only_under_the_model(name, options, dispersion):
    rng, distribution = np.random.default_rng(1), get_family(name, **options).distribution
    mean, weights = rng.uniform(0.2, 0.9, 1500), rng.integers(1, 5, 1500).astype(float)
    y = distribution.draw_responses(rng, mean, weights, dispersion)
    valid, biased = (
        compute_quantile_residuals(distribution, y, factor * mean, weights, dispersion)
        for factor in (1, 0.6)
    )
    assert stats.kstest(valid, "norm").pvalue > 0.01
    assert stats.kstest(biased, "norm").pvalue < 1e-4


def test_roc_area_is_the_mann_whitney_statistic():
    data = dataset("birthwt")
    statistic = stats.mannwhitneyu(data.age[data.low == 1], data.age[data.low == 0]).statistic
    area = binary_diagnostics.compute_roc_curve(data.low, data.age, np.ones(len(data)))[2]
    assert_close(area, statistic / (data.low.sum() * (1 - data.low).sum()))


def test_wilson_limits_match_scipy():
    expected = stats.binomtest(3, 11).proportion_ci(method="wilson")
    assert_close(binary_diagnostics.compute_wilson_limits(3 / 11, 11), expected)


@pytest.mark.parametrize(("model", "term"), [(hm.glm, "lwt"), (hm.gam, "s(lwt)")])
def test_plots_of_a_binomial_fit(model, term):
    fit = model(f"low ~ age + {term} + smoke * factor(race)", dataset("birthwt"), family="binomial")
    assert all(fit.plot(kind).axes[0].has_data() for kind in fit.list_plots())
    axes = fit.plot(x="lwt", by="smoke", at={"age": 30, "race": 2}).axes[0]
    x, y = axes.lines[1].get_data()
    assert_close(y, fit.predict({"lwt": x, "smoke": x**0, "age": 30 * x**0, "race": 2 * x**0}))
    assert 0 <= axes.dataLim.ymin < axes.dataLim.ymax <= 1
