import tracemalloc

import numpy as np
import pytest

import hatmatrix as hm
from tests.support import assert_close, dataset, reference

REFERENCE = reference("shrinkage")
HALD = dataset("cement")


def make_correlated_data(row_count, column_count):
    random = np.random.default_rng(2)
    x = random.normal(size=(row_count, column_count)) + random.normal(size=(row_count, 1)) + 3
    return (
        x,
        x[:, :4].sum(axis=1) + 3 * random.normal(size=row_count),
        random.uniform(0.2, 3, row_count),
    )


def compute_ridge_operator(x, weights, k, squared_norms=None):
    """The matrix that turns y into the coefficients, from the normal equations."""
    if squared_norms is None:
        squared_norms = weights @ (x - np.average(x, axis=0, weights=weights)) ** 2
    full = np.column_stack([np.ones(len(x)), x])
    return np.linalg.solve(
        full.T * weights @ full + k * np.diag([0, *squared_norms]), full.T * weights
    )


@pytest.mark.parametrize("case", REFERENCE["ridge"], ids=lambda case: case["data"])
def test_ridge_agrees_with_lm_ridge(case):
    data = dataset(case["data"])
    for k, coef in zip(case["ks"], case["coef"], strict=True):
        assert_close(hm.ridge(case["formula"], data, k=k).coef, coef)
    assert_close(hm.ridge(case["formula"], data).k, case["gcv"], 1e-5)
    count = len(case["coef"][0]) - 1
    assert_close(hm.ridge(case["formula"], data, k="hkb").k * (1 - 2 / count), case["modified_hkb"])


def test_the_rules_on_hald():
    rules = hm.ridge("y ~ .", HALD).rules().set_index("rule").k
    expected = [0.05696124, 0.00720100, 0.00980724, 0.01307631, 0.00510445]
    assert_close(rules[["rss", "vif", "hoerl-kennard", "hkb", "hk1970"]], expected, 1e-6)
    assert len(rules) == 9
    for rule, k in rules.items():
        assert_close(hm.ridge("y ~ .", HALD, k=rule).k, k, 1e-7)


def test_the_trace_rule_is_the_first_stable_k():
    fit = hm.ridge("y ~ .", HALD, k="trace")

    def compute_change(k):
        current, shifted = fit.trace([k, k + 0.01]).to_numpy()[:, 1:]
        return np.abs(shifted - current).max() / np.abs(current).max()

    assert_close(compute_change(fit.k), 0.02)
    assert all(compute_change(k) > 0.02 for k in np.linspace(0, 0.99 * fit.k, 20))
    assert_close(fit.trace([0]).iloc[0, 1:], hm.ols("y ~ .", HALD).standardized().estimate)


@pytest.mark.parametrize("shape", [(30, 6), (20, 45)], ids=str)
@pytest.mark.parametrize("rule", ["loocv", "cv"])
def test_cross_validated_k_minimises_the_error_of_refits(rule, shape):
    x, y, weights = make_correlated_data(*shape)
    folds = np.arange(len(y)) % (len(y) if rule == "loocv" else 4)
    squared_norms = weights @ (x - np.average(x, axis=0, weights=weights)) ** 2

    def compute_error(k):
        total = 0
        for is_test in np.unique(folds)[:, None] == folds:
            scale = squared_norms if rule == "loocv" else None
            coef = compute_ridge_operator(x[~is_test], weights[~is_test], k, scale) @ y[~is_test]
            total += weights[is_test] @ (y[is_test] - coef[0] - x[is_test] @ coef[1:]) ** 2
        return total

    k = hm.ridge(x, y, k=rule, weights=weights, folds=folds).k
    assert compute_error(k) < min(
        map(compute_error, [0.999 * k, 1.001 * k, *np.geomspace(1e-3, 1e3, 13)])
    )


@pytest.mark.parametrize("shape", [(30, 6), (20, 45)], ids=str)
def test_unadjusted_standard_errors_equal_the_sampling_sd(shape):
    x, y, weights = make_correlated_data(*shape)
    fit = hm.ridge(x, y, k=0.3, weights=weights, adjust_for_selection=False)
    operator = compute_ridge_operator(x, weights, 0.3)
    full = np.column_stack([np.ones(len(x)), x])
    left = (np.eye(len(y)) - full @ operator) * np.sqrt(weights[:, None] / weights)
    variance = weights @ (y - full @ operator @ y) ** 2 / (left**2).sum()
    covariance = variance * (operator / weights) @ operator.T
    table = fit.coefficients()
    assert table.columns == ["term", "estimate", "std_error", "lower", "upper"]
    assert_close(table["estimate"], operator @ y)
    assert_close(table["std_error"], np.sqrt(covariance.diagonal()))
    bands = fit.intervals(x, kind="confidence")
    assert_close(bands["std_error"], np.sqrt((full @ covariance @ full.T).diagonal()))
    assert "bias" in repr(fit)


def test_a_wide_fit_holds_one_copy_of_x_and_saves_none_of_its_rows():
    x, y, _ = make_correlated_data(100, 20_000)
    hm.ridge(x, y)
    tracemalloc.start()
    fit = hm.ridge(x, y, k="loocv")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2.5 * x.nbytes
    vectors = hm.ridge(x[:, :300], y).detach_rows().spectrum.vectors
    assert_close(vectors.T @ vectors, np.eye(99))
    assert 0 < fit.k < np.inf


@pytest.mark.parametrize("shape", [(30, 6), (20, 45)], ids=str)
def test_no_intercept_means_no_centring(shape):
    x, y, _ = make_correlated_data(*shape)
    x[:, 1] = 2
    expected = np.linalg.solve(x.T @ x + 0.2 * np.diag((x**2).sum(axis=0)), x.T @ y)
    assert_close(hm.ridge(x, y, k=0.2, intercept=False).coef, expected)


@pytest.mark.parametrize("k", [1e-3, 1e-9, 1e-13])
def test_nearly_singular_wide_data_is_accurate(k):
    random = np.random.default_rng(0)
    x = random.normal(size=(30, 30)) * np.geomspace(1, 1e-8, 30) @ random.normal(size=(30, 90))
    y, z = random.normal(size=30), (x - x.mean(axis=0)) / x.std(axis=0) / 30**0.5
    left, values, right = np.linalg.svd(z, full_matrices=False)
    expected = (values / (values**2 + k) * ((y - y.mean()) @ left)) @ right
    fit = hm.ridge(x, y, k=k)
    assert_close(fit.coef[1:] * x.std(axis=0) * 30**0.5, expected, 1e-7)
    assert_close(fit.predict(), y.mean() + z @ expected, 1e-7)


@pytest.mark.parametrize("seed", [1, 3, 15, 19])
@pytest.mark.parametrize("kind", ["rare dummies", "near duplicates", "spectra"])
def test_singular_folds_of_tall_data(kind, seed):
    random = np.random.default_rng(seed)
    x, y, folds = random.normal(size=(24, 20)), random.normal(size=24), np.arange(24) % 3
    if kind == "rare dummies":
        x = 1.0 * (x > 1.2)
    elif kind == "near duplicates":
        x[:, 10:] = x[:, :10] * (1 + 1e-9 * x[:, 10:])
    else:
        peaks = np.exp(-(((np.linspace(0, 1, 20) - random.random((12, 1))) / 0.2) ** 2))
        x = random.random((24, 12)) @ peaks + 1e-8 * x
    squares = np.zeros(3)
    for is_test in folds == np.arange(3)[:, None]:
        sd, centred = x[~is_test].std(axis=0), y - y[~is_test].mean()
        z = (x - x[~is_test].mean(axis=0)) / np.where(sd > 0, sd, np.inf)
        left, values, right = np.linalg.svd(z[~is_test], full_matrices=False)
        parts = z[is_test] @ right[:3].T * (centred[~is_test] @ left / values)[:3]
        squares += ((centred[is_test, None] - parts.cumsum(axis=1)) ** 2).sum(axis=0)
    assert_close(hm.pcr(x, y, folds=folds).cv()["error"][:3], squares / 24, 1e-7)


def test_gcv_does_not_interpolate_wide_noise():
    x, y, _ = make_correlated_data(40, 200)
    fit = hm.ridge(x, y)
    assert fit.statistics()["df_model"] < 30
    assert fit.rules()["k"].is_nan().sum() == 4
    with pytest.raises(hm.HatmatrixError, match="residual degrees"):
        hm.ridge(x, y, k="hkb")


def test_a_note_reports_k_at_the_grid_boundary():
    data = {"x": [-1.0, 0, 1, -1, 0, 1] * 3, "y": [1.0, -2, 1, 1.1, -2, 1] * 3}
    assert "largest k" in hm.ridge("y ~ x", data).notes[0]


@pytest.mark.parametrize("case", REFERENCE["pcr"], ids=lambda case: case["data"])
def test_pcr_agrees_with_pls(case):
    data = dataset(case["data"]).dropna()[: case["rows"]]
    fit = hm.pcr(case["formula"], data, folds=np.arange(len(data)) % 5)
    table = fit.cv()[: len(case["error"])]
    assert_close(table.error, case["error"], 1e-7)
    assert_close(table.variance_share, case["shares"])
    assert fit.components == np.argmin(case["error"]) + 1
    for components in (3, case["shares"][1] + 1e-6):
        three = hm.pcr(case["formula"], data, components=components)
        assert_close(three.coef[1:], case["slopes"])
        assert_close(three.predict()[:6], case["fitted"])


def test_all_components_give_least_squares():
    fit, expected_fit = hm.pcr("y ~ .", HALD, components=4), hm.ols("y ~ .", HALD)
    assert_close(fit.coefficients().std_error, expected_fit.coefficients().std_error)
    assert_close(fit.intervals(HALD * 1.1), expected_fit.intervals(HALD * 1.1))


@pytest.mark.parametrize("components", [0, 5, 1.5, -0.1, "all", True])
def test_invalid_components_are_rejected(components):
    with pytest.raises(hm.HatmatrixError, match="components"):
        hm.pcr("y ~ .", HALD, components=components)
