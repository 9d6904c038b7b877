"""Penalised GLMs against glmnet, groups against adelie, and partial least squares against pls."""

import numpy as np
import pandas as pd
import pytest
from scipy import sparse, special

import hatmatrix as hm
from hatmatrix.solvers.elastic_net import problems, proximal_newton
from tests.support import assert_close, reference

REFERENCE = reference("penalized_glm")
FAMILY_OPTIONS = {"gamma": {"link": "log"}, "tweedie": {"power": 1.5}}


def load_data(shape):
    return {name: np.array(values, float) for name, values in REFERENCE["data"][shape].items()}


def name_case(case):
    return "-".join(str(case[key]) for key in ("shape", "family", "mix") if key in case)


def simulate_binary(row_count, column_count, correlation=0.5):
    rng = np.random.default_rng(1)
    x = np.sqrt(1 - correlation) * rng.normal(size=(row_count, column_count))
    x += np.sqrt(correlation) * rng.normal(size=(row_count, 1))
    return x, rng.binomial(1, special.expit(2 * x[:, 0] - 2 * x[:, 1] + x[:, 2])).astype(float)


def compute_kkt_violation(x, y, path):
    """Return the largest violation in a logistic path, relative to the first lasso penalty."""
    residuals = y[:, None] - special.expit(path.coef[:, 0] + x @ path.coef[:, 1:].T)
    z, slopes = (x - x.mean(axis=0)) / x.std(axis=0), path.coef[:, 1:] * x.std(axis=0)
    l1, l2 = path.mix * path.penalties[:, None], (1 - path.mix) * path.penalties[:, None]
    gradients = residuals.T @ z / len(y) - l2 * slopes
    excess = np.abs(gradients - l1 * np.sign(slopes)) - l1 * (slopes == 0)
    return max(excess.max(), np.abs(residuals.mean(axis=0)).max()) / np.abs(y @ z / len(y)).max()


@pytest.mark.parametrize("case", REFERENCE["cases"], ids=name_case)
def test_path_and_cross_validation_match_glmnet(case):
    data, family = load_data(case["shape"]), case["family"]
    table = {f"x{j}": column for j, column in enumerate(data["x"].T)}
    formula = "y ~ " + " + ".join(table) + " + offset(o)" * case["has_options"]
    table |= {"y": data[family], "o": data["offset"]}
    options = {"family": family, "mix": case["mix"], **FAMILY_OPTIONS.get(family, {})}
    if case["has_options"]:
        options |= {"weights": data["weights"], "penalty_factors": {"x0": 0, "x1": 2}}
    search = {"penalties": case["penalties"], "folds": data["folds"], "penalty": "1se"}
    fit = hm.elastic_net(formula, table, **search, **options)

    np.testing.assert_allclose(fit.path.coef, case["coef"], atol=2e-6)
    assert_close(fit.cv()["error"], case["error"], 1e-5)
    assert_close(fit.cv()["std_error"], case["std_error"], 1e-4)
    assert_close(fit.penalty, case["one_se"])
    assert fit.optimality < 1e-6
    statistics, index = fit.statistics(), case["penalties"].index(case["one_se"])
    assert_close(statistics["deviance"], case["deviance"][index], 1e-6)
    assert_close(statistics["null_deviance"], case["null_deviance"], 1e-6)


@pytest.mark.parametrize("case", [c for c in REFERENCE["cases"] if c["mix"] == 1], ids=name_case)
def test_first_penalty_matches_glmnet(case):
    data, family = load_data(case["shape"]), case["family"]
    path = hm.penalty_path(data["x"], data[family], family=family, **FAMILY_OPTIONS.get(family, {}))
    assert_close(path.penalties[0], case["lambda_max"], 1e-7)
    assert path.nonzero[0] == 0 < path.nonzero[1]


@pytest.mark.parametrize("case", reference("group_lasso"), ids=name_case)
@pytest.mark.parametrize("convert", [np.asarray, sparse.csc_array])
def test_group_path_matches_adelie(case, convert):
    data, family = load_data(case["shape"]), case["family"]
    y = data["gamma"] / data["gamma"].std() if family == "gaussian" else data[family]
    order = np.random.default_rng(0).permutation(len(case["labels"]))
    x, groups = convert(data["x"][:, order]), np.array(case["labels"])[order]
    path = hm.penalty_path(x, y, family=family, groups=groups, penalties=case["penalties"])
    np.testing.assert_allclose(path.predict(x, scale="link").T, case["eta"], atol=2e-6)
    assert path.optimality < 1e-6


@pytest.mark.parametrize(("shape", "correlation"), [((200, 40), 0.999), ((40, 900), 0.5)], ids=str)
def test_group_path_meets_the_kkt_conditions(shape, correlation):
    x, y = simulate_binary(*shape, correlation)
    path = hm.penalty_path(x, y, groups=np.arange(shape[1]) // 4)
    blocks = (x - x.mean(axis=0)).reshape(len(y), -1, 4).transpose(1, 0, 2)
    bases, triangles = np.linalg.qr(blocks)
    gradients = bases.mT @ (y[:, None] - path.predict(x)) / np.sqrt(len(y))
    slopes = triangles @ path.coef[:, 1:].T.reshape(-1, 4, 100)
    norms, thresholds = np.linalg.norm(slopes, axis=1), 2 * path.penalties
    directions = slopes / np.where(norms, norms, 1)[:, None]
    excess = np.linalg.norm(gradients - thresholds * directions, axis=1) - thresholds * (norms == 0)
    assert excess.max() < 1e-6 * path.penalties[0]
    assert path.nonzero[0] == 0 < path.nonzero[1]


@pytest.mark.parametrize("family", ["gaussian", "poisson"])
def test_term_groups_do_not_depend_on_reference_levels(family):
    rng = np.random.default_rng(2)
    table = pd.DataFrame({"x": rng.normal(size=150), "z": rng.normal(size=150)})
    table["a"], table["b"] = rng.choice(list("pqr"), 150), rng.choice(list("uv"), 150)
    table["y"] = rng.poisson(np.exp(0.5 * table["x"] * (table["a"] == "q") + (table["b"] == "v")))
    relabeled = table.replace({"p": "w", "u": "x"})
    options = {"family": family, "groups": "terms", "penalties": [0.2, 0.05, 0.01]}
    formula = "y ~ a * b + x * a + ns(z, df=3)"
    first, second = (hm.lasso(formula, data, folds=3, **options) for data in (table, relabeled))
    assert_close(first.path.predict(), second.path.predict(), 1e-7)
    assert_close(first.cv()["error"], second.cv()["error"], 1e-5)
    is_spline = [name.startswith("ns(") for name in first.design.names]
    assert set(np.count_nonzero(first.path.coef[:, is_spline], axis=1)) == {0, 3}


def test_singleton_groups_give_the_elastic_net_and_duplicates_are_harmless():
    x, y = simulate_binary(60, 5)
    expected = hm.elastic_net(x, y, mix=0.5, penalty=0.05)
    assert_close(hm.elastic_net(x, y, mix=0.5, penalty=0.05, groups=range(5)).coef, expected.coef)
    padded = np.column_stack([x, 2 * x[:, 0], np.ones(60)])
    fit = hm.elastic_net(padded, y, mix=0.5, penalty=0.05, groups=list("abcdeab"))
    assert_close(fit.predict(), expected.predict())
    assert fit.coef[-1] == 0


@pytest.mark.parametrize(
    ("shape", "mix", "method"),
    [
        ((400, 30), 1, "gram"),
        ((60, 2000), 1, "gram"),
        ((40, 300), 0, "gram"),
        ((50, 120), 0.1, "dense rows"),
        ((80, 120), 1, "sparse rows"),
    ],
    ids=str,
)
def test_logistic_path_meets_the_kkt_conditions(monkeypatch, shape, mix, method):
    x, y = simulate_binary(*shape)
    if method != "gram":
        monkeypatch.setattr(proximal_newton, "_MAX_SPARSE_GRAM_WIDTH", 5)
        monkeypatch.setattr(problems, "_FACTOR_WIDTH", 20)
        monkeypatch.setattr(problems, "_MAX_FACTOR_WIDTH", 20)
    x = x * (x > 0.8) if method == "sparse rows" else x
    matrix = sparse.csc_array(x) if method == "sparse rows" else x
    penalties = None if method == "gram" else np.geomspace(0.1, 0.005, 10) / mix
    path = hm.penalty_path(matrix, y, family="binomial", mix=mix, penalties=penalties)
    assert compute_kkt_violation(x, y, path) < 1e-6


def test_separable_data_has_finite_solutions_unless_unpenalised():
    x, _ = simulate_binary(50, 4)
    y = 1.0 * (x[:, 0] > 0)
    fit = hm.lasso(x, y, family="binomial", folds=3)
    assert compute_kkt_violation(x, y, fit.path) < 1e-6
    assert np.array_equal(fit.predict() > 0.5, y)
    for options in ({"penalty": 0}, {"penalty": 0.1, "penalty_factors": {"x1": 0}}):
        with pytest.raises(hm.HatmatrixError, match="separate the response"):
            hm.lasso(x, y, family="binomial", **options)


@pytest.mark.parametrize("event_count", [1, 3])
def test_rare_class_is_stratified_and_noted(event_count):
    x, _ = simulate_binary(300, 4)
    y = np.zeros(300)
    y[np.argsort(x[:, 0])[-event_count:]] = 1
    fit = hm.lasso(x, y, family="binomial", folds=3, penalties=[0.02, 0.002])
    assert fit.cv()["error"].is_finite().all() and fit.optimality < 1e-6
    assert f"rarer class has only {event_count}" in fit.notes[0]
    if event_count == 3:  # with one event in each fold, the folds have the same null deviance
        null = hm.lasso(x, y, family="binomial", folds=3, penalties=[10, 9])
        assert null.cv()["std_error"].max() < 1e-12


@pytest.mark.parametrize(
    ("family", "link"), [("binomial", "probit"), ("poisson", None), ("gamma", None)]
)
def test_penalty_zero_equals_glm(family, link):
    data = load_data("tall")
    arguments, options = (data["x"], data[family]), {"family": family, "link": link}
    expected = hm.glm(*arguments, **options).coef
    assert_close(hm.lasso(*arguments, penalty=0, **options).coef, expected, 1e-6)
    assert_close(hm.ridge(*arguments, k=0, **options).coef, expected, 1e-6)


def test_binomial_responses_agree_and_survive_saving(tmp_path):
    x, y = simulate_binary(60, 3)
    table = {"a": x[:, 0], "b": x[:, 1], "y": y, "label": np.where(y, "yes", "no"), "no": 1 - y}
    expected = hm.elastic_net("y ~ a + b", table, family="binomial", mix=0, penalty=0.1)
    for response in ("label", "cbind(y, no)"):
        fit = hm.ridge(f"{response} ~ a + b", table, family="binomial", k=0.1)
        fit.save(tmp_path / "fit.json")
        loaded = hm.load(tmp_path / "fit.json")
        assert_close(loaded.predict(table), expected.predict())
        assert (loaded.k, loaded.family, repr(loaded)) == (0.1, "binomial", repr(fit))


@pytest.mark.parametrize(
    ("y", "options", "message"),
    [
        ([0, 0, 0, 0], {"family": "binomial"}, "0 in every row"),
        ([0, 1, 2, 1], {"family": "binomial"}, "between 0 and 1"),
        ([0, 1, -2, 1], {"family": "poisson"}, "0 or more"),
        ([0, 1, 2, 1], {"family": "negative_binomial"}, "cannot be penalised"),
        ([0, 1, 2, 1], {"groups": [1, 2, 3]}, "each of the 2 predictor columns"),
        ([0, 1, 2, 1], {"groups": [1, None]}, "none missing"),
        ([0, 1, 2, 1], {"groups": [1, 1], "penalty_factors": [1, 2]}, "must be equal"),
    ],
)
def test_invalid_input_is_rejected(y, options, message):
    with pytest.raises(hm.HatmatrixError, match=message):
        hm.lasso(np.array([[1.0, 2], [2, 1], [3, 5], [4, 3]]), y, penalty=0.1, **options)


@pytest.mark.parametrize("shape", ["tall", "wide"])
def test_pls_matches_plsr(shape):
    data, expected = load_data(shape), REFERENCE["pls"][shape]
    for count, fitted in enumerate(expected["fitted"], 1):
        assert_close(hm.pls(data["x"], data["gamma"], components=count).predict(), fitted)
    table = hm.pls(data["x"], data["gamma"], folds=data["folds"]).cv()
    assert_close(table["error"][:6], expected["error"])
    assert_close(table["variance_share"][:6], expected["variance"])


def test_pls_df_and_sampling_errors_match_numerical_derivatives():
    data = load_data("tall")
    x, y = data["x"][:20], data["gamma"][:20]
    fit = hm.pls(x, y, components=2, adjust_for_selection=False)
    perturbed = np.array([hm.pls(x, y + step, components=2).coef for step in 1e-7 * np.eye(20)])
    jacobian, statistics = (perturbed - fit.coef) / 1e-7, fit.statistics()
    assert_close(statistics["df_model"], ((x - x.mean(axis=0)) * jacobian[:, 1:]).sum(), 1e-5)
    expected = statistics["sigma"] * np.linalg.norm(jacobian, axis=0)
    assert_close(fit.coefficients()["std_error"], expected, 1e-5)


def test_infeasible_held_out_means_are_noted():
    x, _ = simulate_binary(40, 60, 0)
    y = np.random.default_rng(0).gamma(2, np.exp(x[:, 0]))
    fit = hm.lasso(x, y, family="gamma", folds=3, penalties=[20, 1, 0.05])
    assert np.isinf(fit.cv()["error"][-1]) and fit.penalty > 0.05
    assert any("outside the range of the family" in note for note in fit.notes)


def test_row_blocks_do_not_change_the_path(monkeypatch):
    x, y = simulate_binary(100, 5)
    options = {"family": "binomial", "weights": np.linspace(1, 2, 100), "penalties": [0.1, 0.01]}
    expected = hm.penalty_path(x, y, **options).coef
    monkeypatch.setattr(proximal_newton, "_BLOCK_ROWS", 30)
    assert_close(hm.penalty_path(x, y, **options).coef, expected, 1e-7)
