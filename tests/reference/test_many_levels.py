"""The specialized code paths for high-cardinality factors must agree with dense algebra."""

import numpy as np
import pandas as pd
import pytest

import hatmatrix as hm
from hatmatrix.design import model_frame
from tests.support import assert_close

ROW_COUNT, LEVEL_COUNT = 1500, 170
RNG = np.random.default_rng(3)
DATA = pd.DataFrame(RNG.standard_normal((ROW_COUNT, 3)), columns=["x", "z", "y"])
DATA["g"] = [f"g{row % LEVEL_COUNT:03}" for row in range(ROW_COUNT)]
DATA["h"], DATA["w"] = RNG.choice(list("abc"), ROW_COUNT), RNG.uniform(0.5, 2, ROW_COUNT)
DATA["nested"], DATA["crossed"] = np.arange(ROW_COUNT) % 85, RNG.integers(400, size=ROW_COUNT)
DATA["z"] += DATA.x + DATA.nested / 50
G, H = (pd.get_dummies(DATA[name]).to_numpy(float) for name in "gh")
ONES, X, Z = np.ones((ROW_COUNT, 1)), DATA[["x"]].to_numpy(), DATA[["z"]].to_numpy()
COLUMNS = {
    "y ~ x + g + z + h": [ONES, X, G[:, 1:], Z, H[:, 1:]],
    "y ~ 0 + g + x": [G, X],
    "y ~ z + x:g": [ONES, Z, X * G],
}


@pytest.fixture(autouse=True, params=[400, ROW_COUNT])
def chunk_rows(request, monkeypatch):
    monkeypatch.setattr(model_frame, "choose_block_rows", lambda design, source: request.param)


def fit_dense(formula):
    """Return the weighted design's pseudo-inverse, coefficients, residuals and leverages."""
    sqrt_weights = np.sqrt(DATA.w.to_numpy())
    x, y = np.hstack(COLUMNS[formula]) * sqrt_weights[:, None], DATA.y.to_numpy() * sqrt_weights
    inverse = np.linalg.pinv(x)
    return inverse, inverse @ y, y - x @ (inverse @ y), (x * inverse.T).sum(axis=1)


@pytest.mark.parametrize("formula", COLUMNS)
def test_estimates_leverages_and_covariances(formula):
    inverse, coef, residuals, leverage = fit_dense(formula)
    fit, df = hm.ols(formula, DATA, weights="w"), ROW_COUNT - len(coef)
    assert_close(fit.coef, coef)
    assert_close(fit.covariance(), inverse @ inverse.T * (residuals @ residuals) / df)
    assert_close(fit.observations().leverage, leverage)
    scores = inverse * residuals / (1 - leverage)
    robust = hm.ols(formula, DATA, weights="w", covariance="HC3")
    assert_close(robust.covariance(), scores @ scores.T)
    for cluster in ("nested", "crossed"):
        totals = (inverse * residuals) @ pd.get_dummies(DATA[cluster]).to_numpy(float)
        factor = totals.shape[1] / (totals.shape[1] - 1) * (ROW_COUNT - 1) / df
        actual = hm.ols(formula, DATA, weights="w", cluster=cluster).covariance()
        assert_close(actual, factor * totals @ totals.T)


def test_a_column_that_is_constant_within_levels_is_aliased():
    fit = hm.ols("y ~ x + g + nested + z + h", DATA, weights="w")
    assert np.isnan(fit.coef[LEVEL_COUNT + 1])
    assert_close(np.delete(fit.coef, LEVEL_COUNT + 1), fit_dense("y ~ x + g + z + h")[1])


def test_vif_of_a_factor_with_most_of_the_columns():
    correlations = np.corrcoef(np.hstack([X, Z, G[:, 1:]]).T)
    full_det, numeric_det, factor_det = (
        np.linalg.det(correlations[block, block])
        for block in (slice(None), slice(2), slice(2, None))
    )
    expected = [*np.linalg.inv(correlations).diagonal()[:2], numeric_det * factor_det / full_det]
    assert_close(hm.ols("y ~ x + z + g", DATA).collinearity().vif.vif, expected)


@pytest.mark.parametrize("kind", ["int8", "uint64", "float32", "halves", "widely spaced"])
def test_numeric_levels_are_labeled_and_sorted_by_value(kind):
    numbers = np.arange(ROW_COUNT) % 7 * 40 + (0 if kind == "uint64" else -120)
    numbers = {"halves": numbers / 16, "widely spaced": numbers * 10**9}.get(kind, numbers)
    column = pd.Series(numbers.astype(kind) if kind[-1].isdigit() else numbers)
    if column.dtype.kind == "f":
        column[5] = np.nan
    fit = hm.ols("y ~ 0 + factor(k)", DATA.assign(k=column))
    means = DATA.y.groupby(column).mean()
    assert [float(name[10:-1]) for name in fit.design.names] == means.index.tolist()
    assert_close(fit.coef, means)


@pytest.mark.parametrize("options", [{"covariance": "HC0"}, {"covariance": "HAC", "lags": 2}])
def test_robust_tests_are_nan_when_determined_by_unit_leverage_rows(options):
    data = DATA[:60].assign(g=[*"aabbcc", *"de" * 27], x=DATA.x[:60] * 3 + 40)
    fit = hm.ols("y ~ x * g", data, **options)
    assert np.isnan(fit.anova().set_index("term").statistic["x:g"])
    assert np.isnan(fit.test("x:g[b] = 0")["p_value"])
    row = fit.coefficients().set_index("term").loc["x:g[d]"]
    assert_close(fit.test("x:g[d] = 0")["statistic"], row.statistic**2)


def test_unit_leverage_is_detected_after_a_large_shift():
    data = DATA[: 2 * LEVEL_COUNT + 60]
    baseline, shifted = (
        hm.ols("y ~ x * g", data.assign(x=data.x + offset), covariance="HC3") for offset in (0, 1e6)
    )
    assert (shifted.observations().leverage == 1).sum() == 2 * (LEVEL_COUNT - 60)
    assert_close(
        shifted.coefficients().std_error[-100:], baseline.coefficients().std_error[-100:], 1e-5
    )
