import threading
from concurrent.futures import CancelledError
from itertools import islice

import numpy as np
import pytest
from scipy import sparse

import hatmatrix as hm
from hatmatrix.runtime.threads import get_worker_count, map_on_threads
from hatmatrix.solvers.elastic_net import coordinate_descent, problems, working_set
from tests.support import D, assert_close, dataset, reference

HALD = dataset("cement")


def make_data(kind, rows, columns, seed=0):
    random = np.random.default_rng(seed)
    x = random.normal(size=(rows, columns))
    if kind == "correlated":
        x = 0.1 * x + random.normal(size=(rows, 1))
    elif kind == "spectra":
        peaks = np.exp(-(((np.linspace(0, 1, columns) - random.random((12, 1))) / 0.1) ** 2))
        x = random.random((rows, 12)) @ peaks + 1e-5 * x
    elif kind == "duplicates":
        x[:, columns // 2 :] = -2 * x[:, : columns // 2]
    elif kind == "sparse":
        x *= random.random(x.shape) < 0.1
    signal = x[:, :: columns // 5] @ random.normal(size=5)
    return x, signal + 0.5 * signal.std() * random.normal(size=rows)


def compute_kkt_violation(x, y, path, factors=1.0):
    """The optimality conditions, straight from the objective."""
    sd = np.where(x.std(axis=0) > 0, x.std(axis=0), 1)
    z, b = (x - x.mean(axis=0)) / sd, path.coef[:, 1:] * sd
    penalty = path.penalties[:, None] * factors
    residuals = y - path.coef[:, 1:] @ x.T - path.coef[:, :1]
    negative_gradient = residuals @ z / len(y) - penalty * (1 - path.mix) / y.std() * b
    threshold = penalty * path.mix
    excess = np.where(
        b != 0,
        np.abs(negative_gradient - threshold * np.sign(b)),
        np.abs(negative_gradient) - threshold,
    )
    return excess.max() / np.abs(z.T @ y / len(y)).max()


def truncate_coordinate_descent(monkeypatch, solutions):
    monkeypatch.setattr(
        problems,
        "solve_by_coordinate_descent",
        lambda *path: islice(coordinate_descent.solve_by_coordinate_descent(*path), solutions),
    )


def test_hald():
    fit = hm.elastic_net("y ~ .", HALD, penalty=1, mix=0.5)
    assert_close(fit.coef, [81.7961516, 1.24382347, 0.30786859, -0.10156669, -0.30945354], 1e-7)
    assert list(fit.coefficients()) == ["term", "estimate"]
    assert_close(
        fit.statistics()["r_squared"], 1 - fit.observations().residual.var() / HALD.y.var()
    )


@pytest.mark.parametrize(
    "case", reference("shrinkage")["nets"], ids=lambda c: f"{c['data']} {c['options']['mix']}"
)
def test_paths_and_cv_curves_agree_with_glmnet(case):
    data, places = dataset(case["data"]).dropna()[: case["rows"]], case["places"]
    options = case["options"] | {"folds": np.arange(len(data)) % 5}
    fit = hm.elastic_net(case["formula"], data, **options)
    table = fit.cv()
    assert_close(table.penalty[places], case["penalties"], 1e-7)
    expected = np.array(case["coef"])[:, int(not options["intercept"]) :]
    for ours, theirs in zip(fit.path.coef[places[1:]], expected[1:], strict=True):
        assert_close(ours, theirs, 1e-5)
    assert_close(table.error[:100], case["error"], 1e-5)
    assert_close(table.std_error[places], case["std_error"], 1e-5)
    assert list(table.nonzero[places[1:]]) == case["nonzero"]
    for rule in ("min", "1se"):
        grid = table.penalty[:100]
        chosen = hm.elastic_net(case["formula"], data, penalty=rule, penalties=grid, **options)
        assert_close(chosen.penalty, case[rule], 1e-7)


@pytest.mark.parametrize("mix", [1, 0.4])
def test_reported_parameters_reproduce_the_fit(mix):
    from sklearn.linear_model import ElasticNet

    x, y = make_data("plain", 80, 10)
    fit, z = hm.elastic_net(x, 30 * y, mix=mix, penalty=4), (x - x.mean(axis=0)) / x.std(axis=0)
    theirs = ElasticNet(**fit.sklearn_parameters, tol=1e-14).fit(z, 30 * y)
    b = fit.coef[1:] * x.std(axis=0)
    assert_close(b, theirs.coef_, 1e-7)
    size, share = fit.textbook_parameters.values()
    slope_of_penalty = size * (share * np.sign(b) + 2 * (1 - share) * b)
    assert_close((2 * z.T @ (30 * y - z @ b))[b != 0], slope_of_penalty[b != 0], 1e-7)


@pytest.mark.parametrize("mix", [1, 0.5, 0.02, 0])
@pytest.mark.parametrize("shape", [(150, 40), (50, 50), (30, 80), (40, 900)], ids=str)
@pytest.mark.parametrize("kind", ["plain", "correlated", "spectra", "duplicates"])
def test_every_solution_is_optimal(kind, shape, mix):
    x, y = make_data(kind, *shape)
    path = hm.penalty_path(x, y, mix=mix)
    assert path.coef.shape == (100, shape[1] + 1)
    assert_close(path.penalties[-1] / path.penalties[0], 1e-2 if shape[1] > shape[0] else 1e-4)
    assert compute_kkt_violation(x, y, path) <= path.optimality + 1e-9 < 1e-6
    assert mix == 0 or (path.nonzero[0], path.nonzero[1] > 0) == (0, True)


@pytest.mark.parametrize(("kind", "mix"), [("plain", 1), ("correlated", 0.1), ("sparse", 0.9)])
@pytest.mark.parametrize("stall", [0, 30, 100])
def test_each_method_continues_from_the_previous(kind, mix, stall, monkeypatch):
    truncate_coordinate_descent(monkeypatch, stall)
    monkeypatch.setattr(problems, "_FACTOR_WIDTH", 15)
    x, y = make_data(kind, 60, 300)
    factors = np.r_[0, np.full(299, 300 / 299)]
    path = hm.penalty_path(sparse.csr_array(x), y, mix=mix, penalty_factors=factors)
    assert path.nonzero.max() > 20
    assert compute_kkt_violation(x, y, path, factors) < 1e-6


def test_sparse_near_duplicates_with_support_at_the_factor_limit(monkeypatch):
    monkeypatch.setattr(problems, "_FACTOR_WIDTH", 82)
    monkeypatch.setattr(
        working_set, "DEFAULT_LIMITS", working_set.ScreeningLimits(candidate_count=40)
    )
    x, y = make_data("sparse", 200, 300, seed=2)
    x[:, 150:] = x[:, :150] * np.random.default_rng(1).normal(1, 0.01, (200, 150))
    assert compute_kkt_violation(x, y, hm.penalty_path(sparse.csc_array(x), y)) < 1e-6


def test_far_more_non_zeros_than_rows():
    x, y = make_data("plain", 30, 1200)
    factors, x[:, 7] = np.linspace(0.5, 1.5, 1200), 3
    path = hm.penalty_path(x, y, mix=0.005, penalty_factors=factors)
    assert path.nonzero.max() > 500
    assert compute_kkt_violation(x, y, path, factors) <= path.optimality + 1e-9 < 1e-6


@pytest.mark.parametrize("mix", [1, 0.3, 0])
@pytest.mark.parametrize("rows", [12, 60])
@pytest.mark.parametrize("kind", ["plain", "correlated", "spectra", "duplicates"])
def test_small_problems_with_penalty_factors_are_optimal(kind, rows, mix):
    (x, y), factors = make_data(kind, rows, 20), np.linspace(0, 2, 20)
    assert (
        compute_kkt_violation(
            x, y, hm.penalty_path(x, y, mix=mix, penalty_factors=factors), factors
        )
        < 1e-8
    )


@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("shape", [(200, 30), (60, 200)], ids=str)
def test_sparse_equals_dense(shape, intercept):
    x, y = make_data("sparse", *shape)
    x[:, 1], x[:, 2], x[5, 3], y[7] = 0, 0.1, np.nan, np.nan
    options = {"mix": 0.8, "weights": np.arange(len(y)) % 4, "intercept": intercept}
    sparse_x = sparse.coo_matrix(x)
    fit, expected = hm.elastic_net(sparse_x, y, **options), hm.elastic_net(x, y, **options)
    assert (fit.n, fit.n_dropped) == (expected.n, 2)
    assert_close(fit.cv()["error"], expected.cv()["error"], 1e-4)
    assert_close(fit.coef, expected.coef, 1e-6)
    assert_close(fit.predict(sparse_x), expected.predict(x), 1e-6)
    assert_close(fit.observations(), expected.observations(), 1e-6)
    assert_close(
        fit.intervals(x[:4] * 2, weights=1), expected.intervals(x[:4] * 2, weights=1), 1e-4
    )
    assert_close(fit.path.predict(), expected.path.predict(), 1e-5)


@pytest.mark.parametrize("stall", [0, None], ids=["no descent", "descent"])
def test_an_offset_in_a_sparse_matrix_moves_only_the_intercept(stall, monkeypatch):
    truncate_coordinate_descent(monkeypatch, stall)
    x, y = make_data("sparse", 200, 30)
    x[:, 0] = np.round(8 * y + np.arange(200) % 7)
    expected = hm.lasso(x, y)
    x[:, 0] += 1.7e9
    fit = hm.lasso(sparse.csc_array(x), y)
    assert_close(fit.cv()["error"], expected.cv()["error"], 1e-5)
    assert_close(fit.coef[1:], expected.coef[1:], 1e-6)


def test_a_large_sparse_matrix_is_never_made_dense():
    import tracemalloc

    random = np.random.default_rng(0)
    x = sparse.random_array((20_000, 5000), density=0.002, rng=random, format="csc")
    y = 10 * x[:, :3].sum(axis=1) + 0.1 * random.normal(size=20_000)
    hm.lasso(x[:50, :5], y[:50], penalty=0.01)
    tracemalloc.start()
    fit = hm.lasso(x, y, penalty=0.01)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 80e6  # a tenth of the dense matrix
    assert list(np.flatnonzero(fit.coef[1:])) == [0, 1, 2]


def test_a_factor_with_more_levels_than_rows_allow_equals_its_dummies():
    random = np.random.default_rng(0)
    g, h, x = np.arange(90) % 45, np.arange(90) % 71, random.normal(size=90)
    data = {"g": g, "h": h, "x": x, "y": x + (g == 3) * 5 + random.normal(size=90)}
    dummies = np.eye(45)[g][:, 1:]
    columns = np.column_stack([x, dummies, np.eye(71)[h][:, 1:], dummies * x[:, None]])
    fit = hm.elastic_net("y ~ x * factor(g) + factor(h)", data, mix=0.9)
    assert_close(fit.predict(), hm.elastic_net(columns, data["y"], mix=0.9).predict(), 1e-7)


def test_a_tall_factor_with_many_levels_equals_its_dummies():
    random = np.random.default_rng(0)
    g, x = np.arange(900) % 400, 1e6 + random.normal(size=900)
    y = x + 5 * (g % 9 == 0) + random.normal(size=900)
    fit = hm.lasso("y ~ x + factor(g)", {"g": g, "x": x, "y": y}, penalty=0.05)
    expected = hm.lasso(np.column_stack([x, np.eye(400)[g][:, 1:]]), y, penalty=0.05)
    assert_close(fit.coef[1:], expected.coef[1:], 1e-5)


def test_the_mix_search_shares_its_folds():
    x, y = make_data("correlated", 60, 10)
    fit = hm.elastic_net(x, y, seed=3)
    table = fit.cv().to_pandas()
    assert sorted(set(table.mix)) == [step / 100 for step in range(1, 100)]
    assert tuple(table.loc[table.error.idxmin(), ["mix", "penalty"]]) == (fit.mix, fit.penalty)
    for mix in (0.01, 0.37):
        expected = hm.elastic_net(x, y, mix=mix, seed=3).cv()
        assert_close(table[table.mix == mix][:100], expected[:100], 1e-6)
    assert any("cannot tell the mixes apart" in note for note in fit.notes)
    assert len(hm.elastic_net(x, y, penalty=0.1).cv()) == 99


def test_a_term_can_be_left_unpenalised():
    data = dataset("Prestige")
    fit = hm.lasso("prestige ~ type + income", data, penalty=1e3, penalty_factors={"type": 0})
    assert_close(fit.coef, [*hm.ols("prestige ~ type", data).coef, 0])


@pytest.mark.parametrize("columns", [10, 200])
def test_the_grid_grows_past_its_lower_edge(columns):
    x = make_data("plain", 100, columns)[0]
    noise = (1e-3 if columns == 10 else 1e-2) * np.random.default_rng(1).normal(size=100)
    fit = hm.lasso(x, x[:, :3] @ [1, 2, 3] + noise)
    penalties = fit.cv()["penalty"].to_numpy()
    assert penalties[-1] < fit.penalty < penalties[99]
    assert not fit.notes
    assert "smallest penalty" in hm.lasso(x, x[:, 0] + noise, penalties=[1, 0.1]).notes[0]


def test_one_predictor_is_soft_thresholded():
    sd = D["x"].std()
    assert_close(hm.lasso("y ~ x", D, penalty=0.5).coef[1], 107 / 84 - 0.5 / sd)
    assert 0 < hm.lasso("y ~ x", D).coef[1] <= 107 / 84


def test_a_fold_whose_training_rows_are_constant():
    data = {"x": D["x"], "z": [0, 0, 0, 0, 0, 0, 1, 2], "y": [1, 1, 1, 1, 1, 1, 5, 9]}
    fit = hm.lasso("y ~ x + z", data, folds=[0, 0, 1, 1, 2, 2, 3, 3])
    assert fit.cv()["error"].min() >= (4**2 + 8**2) / 8
    assert np.isfinite(fit.coef).all()


def test_only_one_constant_column_replaces_the_intercept():
    x, y = make_data("plain", 20, 200)
    x[:, :30] = 2
    fit = hm.lasso(x, y + 5, penalty=0.2, intercept=False)
    assert_close(fit.predict(), hm.lasso(x, y + 5, penalty=0.2).predict())


def test_prediction_intervals_cover():
    x, y = make_data("plain", 3000, 20)
    for penalty in ("min", 0.05):
        table = hm.lasso(x[:400], y[:400], penalty=penalty).intervals(x[400:])
        inside = (table["lower"].to_numpy() < y[400:]) & (y[400:] < table["upper"].to_numpy())
        assert 0.93 < inside.mean() < 0.97


@pytest.mark.skipif(get_worker_count() < 2, reason="needs a worker thread")
def test_interrupt_cancels_worker_threads():
    x, y = make_data("plain", 30, 100)
    started, ended = threading.Event(), []

    def work(item):
        if item == 0:
            started.wait()
            raise KeyboardInterrupt
        started.set()
        try:
            hm.elastic_net(x, y)
        except CancelledError:
            ended.append(item)

    with pytest.raises(KeyboardInterrupt):
        list(map_on_threads(work, [0, 1]))
    assert ended == [1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"penalty": -1}, "penalty must be a number of at least 0"),
        ({"penalty": "1sd"}, "Did you mean '1se'"),
        ({"mix": 1.5}, "from 0 to 1"),
        ({"penalties": [1, np.nan]}, "Each of penalties"),
        ({"penalty": 1, "penalties": [1]}, "either"),
        ({"penalty_factors": {"x11": 0}}, "Did you mean 'x1'"),
        ({"penalty_factors": [1, 1]}, "has 2 values"),
        ({"penalty_factors": [0] * 4}, "nothing is penalised"),
        ({"folds": 1}, "folds must be"),
        ({"alpha": 1}, "no option 'alpha'"),
    ],
)
def test_errors_name_the_cause(options, message):
    with pytest.raises(hm.HatmatrixError, match=message):
        hm.elastic_net("y ~ .", HALD, **options)


def test_infinity_in_a_sparse_matrix_is_located():
    x = np.eye(5)
    x[3, 1] = np.inf
    with pytest.raises(hm.HatmatrixError, match="'x2' is infinite in row 3"):
        hm.lasso(sparse.csr_array(x), np.arange(5.0))
