"""The fused logistic pass against the definitions of its sums."""

import numpy as np
import pytest
from scipy import special

from hatmatrix.solvers.elastic_net.logistic_pass import run_logistic_pass


@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize(
    ("begin", "end", "width"), [(0, 3, 0), (0, 512, 4), (0, 1536, 9), (700, 2400, 7)]
)
def test_pass_matches_definitions(begin, end, width, is_weighted):
    random, rows = np.random.default_rng(0), slice(begin, end)
    columns, slopes = random.normal(size=(width, 2500)), 10 * random.normal(size=width)
    y, offset = 1.0 * random.integers(2, size=2500), random.normal(size=2500)
    weights = random.uniform(0, 2, 2500) if is_weighted else np.ones(2500)
    by_row, products = np.tile(offset, (3, 1)), np.zeros(width)
    prior_weights = weights if is_weighted else np.empty(0)

    deviance = run_logistic_pass(columns, slopes, y, prior_weights, by_row, products, begin, end)

    eta, sign = offset + slopes @ columns, 2 * y - 1
    score = weights * sign * special.expit(-sign * eta)
    weight = weights * special.expit(eta) * special.expit(-eta)
    assert deviance == pytest.approx(-2 * (weights * special.log_expit(sign * eta))[rows].sum())
    np.testing.assert_allclose(by_row[:, rows], np.array([eta, score, weight])[:, rows], rtol=1e-10)
    np.testing.assert_allclose(products, columns[:, rows] @ score[rows], rtol=1e-10)
