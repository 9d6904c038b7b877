import base64
import json

import numpy as np
import pandas as pd
import pytest
from sklearn.ensemble import RandomForestRegressor

import hatmatrix as hm
from hatmatrix.cli import main
from hatmatrix.models.forest import random_forest as forest_module
from tests.contract.test_saving import write_with_checksum
from tests.support import assert_close


def make_table(row_count=300):
    random = np.random.default_rng(0)
    x, noise = random.uniform(-1, 1, (2, row_count))
    g = random.choice(list("abc"), row_count)
    y = 4 * x + 2 * (g == "b") + random.normal(0, 0.3, row_count)
    return pd.DataFrame({"x": x, "noise": noise, "g": g, "y": y})


def test_predictions_and_out_of_bag_score_match_scikit_learn():
    random = np.random.default_rng(0)
    x = np.column_stack([np.arange(200.0), random.permutation(200)])
    y = np.sin(x[:, 0] / 30) + x[:, 1] / 100 + random.normal(0, 0.2, 200)
    options = {"min_samples_leaf": 8, "max_features": 0.5, "random_state": 0, "oob_score": True}
    expected = RandomForestRegressor(40, **options).fit(x, y)
    fit = hm.random_forest(x, y, trees=40, min_leaf_size=8)
    assert_close(fit.predict(x), expected.predict(x), 1e-6)
    assert_close(fit.statistics()["r_squared"], expected.oob_score_, 1e-6)


def test_importance_and_partial_dependence_recover_the_effects():
    data = make_table()
    fit = hm.random_forest("y ~ .", data, trees=30, column_fraction=1)
    importance = fit.compute_importance().set_index("term")["importance"]
    assert list(importance.index) == ["x", "g", "noise"]
    # Shuffling an additive term adds twice its variance to the mean squared error.
    assert list(importance) == pytest.approx([2 * 16 / 3, 2 * 8 / 9, 0], rel=0.2, abs=0.05)
    for name in ("g", "x"):
        curve = fit.compute_partial_dependence(name)
        expected = [fit.predict(data.assign(**{name: value})).mean() for value in curve["value"]]
        assert_close(curve["estimate"], expected)
    assert fit.plot("importance").axes[0].get_yticklabels()[0].get_text() == "x"


def test_binomial_forest_predicts_probabilities_and_loads_without_scikit_learn(
    tmp_path, monkeypatch
):
    data = make_table().assign(y=lambda rows: np.where(rows["y"] > 1, "yes", "no"))
    fit = hm.random_forest("y ~ .", data, family="binomial", trees=20)
    assert fit.statistics()["auc"] > 0.95
    assert 0 < fit.predict().min() < 0.1 < 0.9 < fit.predict().max() < 1
    assert set(fit.intervals(data)[["lower", "upper"]].to_numpy().ravel()) == {0, 1}
    fit.save(tmp_path / "model.json")
    monkeypatch.setattr(forest_module, "has_scikit_learn", lambda: False)
    loaded = hm.load(tmp_path / "model.json")
    assert np.array_equal(loaded.predict(data), fit.predict(data)) and str(loaded) == str(fit)
    with pytest.raises(hm.HatmatrixError, match="loaded model has no data"):
        loaded.compute_importance()
    with pytest.raises(hm.HatmatrixError, match="requires scikit-learn"):
        hm.random_forest("x ~ g", data)


@pytest.mark.parametrize(
    ("field", "value"),
    [
        *[("right_children", value) for value in (0, 1, -5, 10**9)],
        *[("columns", value) for value in (-2, 4)],
        *[("roots", value) for value in (-1, 10**9)],
    ],
)
def test_invalid_node_index_is_refused(tmp_path, field, value):
    hm.random_forest("y ~ .", make_table(30), trees=10).save(path := tmp_path / "model.json")
    document = json.loads(path.read_text())
    indices = np.frombuffer(base64.b64decode(document["predictor"][field]), "<i4").copy()
    indices[0] = value
    document["predictor"][field] = base64.b64encode(indices.tobytes()).decode()
    write_with_checksum(path, document)
    with pytest.raises(hm.HatmatrixError, match=f"predictor.{field}"):
        hm.load(path)


@pytest.mark.parametrize(
    "options", [{"trees": 1}, {"family": "poisson"}, {"column_fraction": 2}, {"min_leaf_size": 0}]
)
def test_invalid_option_is_named(options):
    with pytest.raises(hm.HatmatrixError, match=next(iter(options))):
        hm.random_forest("y ~ x", make_table(), **options)


def test_command_prints_importance(capsys):
    main(["random-forest", "examples/cars.csv", "dist ~ speed", "--trees=10", "--importance"])
    assert "speed" in capsys.readouterr().out.partition("Importance")[2]


def test_partial_dependence_keeps_dates():
    data = make_table(40).assign(day=pd.date_range("2024-01-01", periods=40))
    fit = hm.random_forest("y ~ day", data, trees=10)
    values = fit.compute_partial_dependence("day")["value"]
    assert (values.min(), values.max()) == (data["day"].min(), data["day"].max())
    assert fit.plot()._repr_png_().startswith(b"\x89PNG")


def test_compare_keeps_every_level_when_it_samples_rows(monkeypatch):
    monkeypatch.setattr("hatmatrix.analysis.candidate_models._MAX_FOREST_ROWS", 20)
    data = make_table().assign(g=[f"level {row // 10}" for row in range(300)])
    table = hm.compare("y ~ x + g", data, models=["random_forest"], folds=2)
    assert table["rmse"][0] < data["y"].std() and table["remark"][0] == ""
