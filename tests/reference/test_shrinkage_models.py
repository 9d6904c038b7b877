"""What must hold for ridge, PCR, the lasso and the elastic net alike."""

import functools
import io
import pickle

import numpy as np
import pytest

import hatmatrix as hm
from hatmatrix.design.frame_builder import build_model_frame
from hatmatrix.models.shrinkage.elastic_net_input import read_input
from hatmatrix.models.shrinkage.spectral import FoldScatters
from hatmatrix.solvers.elastic_net.path import solve_path
from hatmatrix.solvers.spectral import decompose_scatter
from tests.support import D, assert_close, dataset

HALD = dataset("cement")
MODELS = {
    "ridge": hm.ridge,
    "ridge loocv": functools.partial(hm.ridge, k="loocv"),
    "ridge cv": functools.partial(hm.ridge, k="cv"),
    "pcr": hm.pcr,
    "lasso": hm.lasso,
    "elastic net": functools.partial(hm.elastic_net, mix=[0.2, 0.7]),
}
each_model = pytest.mark.parametrize("model", MODELS.values(), ids=MODELS)
tall_and_wide = pytest.mark.parametrize("columns", [6, 170])


def make(columns, rows=40):
    random = np.random.default_rng(4)
    x = np.round(64 * (random.normal(size=(rows, columns)) + random.normal(size=(rows, 1)))) / 64
    return x, x[:, :3] @ [2, -1, 1] + 2 * random.normal(size=rows)


@each_model
def test_shifting_y_moves_only_the_intercept(model):
    moved = model("y ~ x + g", D | {"y": D["y"] + 1000})
    assert_close(moved.coef - [1000, 0, 0], model("y ~ x + g", D).coef, 1e-6)


@each_model
@tall_and_wide
def test_units_and_offsets_change_nothing(model, columns):
    x, y = make(columns)
    scale = np.r_[1, 1e12, 1e-6, np.ones(columns - 3)]
    moved = x * scale + np.r_[1.7e9, np.zeros(columns - 1)]
    fit, other = model(x, y), model(np.asfortranarray(moved), y * 1e-9)
    assert_close(other.coef[1:] * scale * 1e9, fit.coef[1:], 1e-5)
    np.testing.assert_allclose(other.predict(moved) * 1e9, fit.predict(x), atol=1e-5)


@each_model
@tall_and_wide
def test_unused_rows_and_float32_change_nothing(model, columns):
    x, y = make(columns)
    weights, given = np.arange(40.0) % 5, (x + 1e4).astype(np.float32)
    given[1, 2] = np.nan
    before, used = given.copy(), (weights > 0) & (np.arange(40) != 1)
    fit = model(given, y, weights=weights)
    assert (fit.n, fit.n_dropped) == (31, 1)
    assert_close(fit.coef, model(x[used] + 1e4, y[used], weights=7 * weights[used]).coef, 1e-6)
    np.testing.assert_array_equal(given, before)


@each_model
@tall_and_wide
def test_constants(model, columns):
    x, y = make(columns)
    fit = model(np.column_stack([x, np.full(40, 0.1)]), y)
    assert_close(fit.coef, [*model(x, y).coef, 0], 1e-6)
    assert f"x{columns + 1}" in fit.notes[0]
    flat = model(x, np.full(40, 0.1))
    assert_close(flat.coef, [0.1, *np.zeros(columns)])
    assert np.isnan(flat.statistics()["r_squared"])
    assert "is constant" in flat.notes[0]


@each_model
def test_offsets_factors_and_new_data(model):
    data = dataset("Prestige").dropna()
    fit = model("prestige ~ type * education + offset(women / 9)", data)
    same = model("I(prestige - women / 9) ~ type * education", data)
    assert_close(fit.predict(data[::-1]), (same.predict() + data.women / 9)[::-1], 1e-7)
    assert_close(pickle.loads(pickle.dumps(fit)).predict(), fit.predict())


@pytest.mark.parametrize("model", [*MODELS.values(), hm.penalty_path, hm.stepwise, hm.best_subsets])
def test_a_saved_model_prints_and_predicts(model, tmp_path):
    fit = model("y ~ .", HALD)
    fit.save(tmp_path / "model.json")
    loaded = hm.load(tmp_path / "model.json")
    assert repr(loaded) == repr(fit)
    assert_close(loaded.predict(HALD), fit.predict(HALD))
    if hasattr(fit, "rules"):
        assert loaded.rules().equals(fit.rules())


@each_model
def test_a_file_gives_the_same_fit(model):
    fit = model("Salary ~ .", "tests/data/Hitters.csv")
    assert_close(fit.coef, model("Salary ~ .", dataset("Hitters")).coef)


@pytest.mark.parametrize(
    "model",
    [
        functools.partial(hm.ridge, k=0),
        functools.partial(hm.lasso, penalty=0),
        functools.partial(hm.elastic_net, penalty=0, mix=0.3),
    ],
)
def test_no_penalty_is_least_squares(model):
    longley = dataset("longley").assign(again=lambda data: 1.8 * data.GNP + 32)
    assert_close(model("Employed ~ .", longley).coef, hm.ols("Employed ~ .", longley).coef, 1e-12)
    with pytest.raises(hm.HatmatrixError, match="no unique"):
        model(*make(70))


@pytest.mark.parametrize("shape", [(6, 40), (170, 40), (6, 4000)], ids=str)
@pytest.mark.parametrize("wild", ["x", "y"])
def test_a_wild_value_costs_the_other_folds_no_digits(wild, shape):
    x, y = make(*shape)
    folds = np.arange(len(y)) % 4
    rest = x[folds > 0], y[folds > 0]
    (x[:, 0] if wild == "x" else y)[0] = 999999999

    problem = read_input(x, y, folds).splits.build_fold_problem(0)[0]
    expected = hm.elastic_net(*rest, mix=0.5, penalty=0.1).coef
    assert_close(solve_path(problem, 0.5, np.array([0.1])).coef[0], expected)
    spectrum = decompose_scatter(
        FoldScatters(build_model_frame(x, y, folds=folds), folds, 0).compute_scatter(
            np.arange(4) > 0
        )
    )
    slopes = spectrum.axes @ spectrum.compute_component_coef(spectrum.compute_ridge_factors(0.1))
    assert_close(slopes, hm.ridge(*rest, k=0.1).coef[1:])


@pytest.mark.parametrize(
    ("model", "kind", "texts"),
    [
        (
            hm.ridge,
            None,
            ["$a_{", "gcv", "loocv", "trace", "rss", "vif", "hoerl-kennard", "hk1970"],
        ),
        (hm.pcr, None, ["Components", "chosen"]),
        (hm.lasso, None, ["Non-zero", "min", "1se"]),
        (hm.lasso, "path", ["Non-zero", "$a_{", "1se"]),
        (MODELS["elastic net"], "mix", ["Mix"]),
        (hm.penalty_path, None, ["Non-zero", "$a_{"]),
        (hm.best_subsets, None, ["BIC"]),
        (hm.stepwise, "steps", ["AIC"]),
    ],
)
def test_plots(model, kind, texts):
    from matplotlib.text import Text

    figure = model("y ~ .", HALD.rename(columns={"x1": "$a_{$"})).plot(kind)
    figure.savefig(io.BytesIO(), format="png", dpi=30)
    shown = " ".join(text.get_text() for text in figure.findobj(Text))
    assert [text for text in texts if text not in shown] == []
