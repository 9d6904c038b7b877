"""Additive models on edge cases and invalid input."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd
import pytest
from scipy.interpolate import CubicSpline

import hatmatrix as hm
from hatmatrix.design.smooths import Basis, thin_plate
from hatmatrix.design.smooths import unique_points as points
from hatmatrix.models.additive import arguments
from hatmatrix.solvers.additive import smoothing
from tests.support import assert_close

RANDOM = np.random.default_rng(0)
ROWS = 400
NOISE = RANDOM.normal(size=ROWS)
DATA = pd.DataFrame(
    {
        "x": RANDOM.uniform(size=ROWS),
        "z": RANDOM.uniform(size=ROWS),
        "g": RANDOM.choice(list("abc"), ROWS),
        "five": RANDOM.integers(5, size=ROWS),
        "id": RANDOM.integers(100, size=ROWS),
    }
).assign(y=lambda d: np.sin(6 * d.x) + 0.3 * NOISE)
DATA["event"], DATA["count"] = 1 * (DATA.y > NOISE[::-1]), RANDOM.poisson(np.exp(DATA.y))


def has_note(fit, text):
    return any(text in note for note in fit.notes)


def test_five_distinct_values_get_a_smaller_basis():
    data = DATA.assign(y=(DATA.five - 2.0) ** 4 + 0.01 * NOISE)
    fit = hm.gam("y ~ s(five)", data)
    assert fit.basis_check()["k"][0] == 5 and not fit.notes
    assert_close(fit.predict(), data.groupby("five").y.transform("mean"), 1e-3)
    assert has_note(hm.gam("y ~ s(five, k=10)", data), "uses k=5")


def test_two_distinct_values_give_a_straight_line():
    data = DATA.assign(two=DATA.five % 2)
    assert_close(hm.gam("y ~ s(two)", data).predict(), hm.ols("y ~ two", data).predict())


@pytest.mark.parametrize("shift", [100, 1e7])
def test_shifting_the_response_moves_only_the_intercept(shift):
    formula = "y ~ s(x) + te(z, five) + g"
    fit, shifted = hm.gam(formula, DATA), hm.gam(formula, DATA.assign(y=DATA.y + shift))
    np.testing.assert_allclose(shifted.coef - [shift, 0, 0], fit.coef, atol=1e-7)
    assert_close(shifted.smooths()["edf"], fit.smooths()["edf"], 1e-6)


@pytest.mark.parametrize(
    "terms", ["s(x)", "s(x, bs='tp')", "s(x, bs='ps')", "te(x, z)", "x * g + s(z)"]
)
def test_fit_is_invariant_to_predictor_units(terms):
    other = DATA.assign(x=1.7e9 + 365 * DATA.x, z=1e-12 * DATA.z)
    fit, scaled = hm.gam(f"y ~ {terms}", DATA), hm.gam(f"y ~ {terms}", other)
    np.testing.assert_allclose(scaled.predict(), fit.predict(), atol=1e-6)


def test_sigma_is_accurate_for_tiny_residuals():
    large_noise, small_noise = (
        hm.gam("y ~ s(x) + s(z)", DATA.assign(y=2 * DATA.x + size * NOISE)) for size in (1, 1e-8)
    )
    assert small_noise.statistics()["sigma"] == pytest.approx(
        1e-8 * large_noise.statistics()["sigma"], 1e-6
    )


@pytest.mark.parametrize(("y", "note"), [(3.3, "is constant"), (2 * DATA.x + 1, "is perfect")])
def test_p_values_are_nan_for_a_perfect_fit(y, note):
    fit = hm.gam("y ~ s(x)", DATA.assign(y=y))
    assert has_note(fit, note) and np.isnan(fit.smooths()["p_value"]).all()


def test_basis_grows_until_there_is_no_lack_of_fit():
    truth = np.sin(60 * DATA.x)
    data = DATA.assign(y=truth + 0.3 * NOISE)
    fit = hm.gam("y ~ s(x) + s(z)", data)
    assert fit.basis_check()["k"].tolist() == [40, 10] and not fit.notes
    assert np.std(fit.predict() - truth) < 0.15
    assert has_note(hm.gam("y ~ s(x, k=10)", data), "Try k=20")


def test_growing_bases_share_the_coefficient_budget():
    subset = DATA[:110].assign(y=lambda d: np.sin(25 * d.x) + np.sin(25 * d.z) + np.sin(d.id / 4))
    assert hm.gam("y ~ s(x) + s(z) + s(id)", subset).basis_check()["k"].sum() in range(31, 56)


def test_knots_of_many_distinct_values_are_their_quantiles():
    values = np.sort(np.random.default_rng(4).lognormal(size=100_000))
    distinct = points.Tally.from_values(values[:, None]).compute_points()
    assert len(distinct) < len(values) / 3 and (distinct.ends == values[[0, -1]]).all()
    for count in (3, 20, 160):
        assert_close(
            distinct.quantiles(count), np.quantile(values, np.linspace(0, 1, count)), 1e-12
        )
    ranks = np.searchsorted(values, distinct.quantiles(300))
    np.testing.assert_allclose(ranks, np.linspace(0, len(values) - 1, 300), atol=10)


def test_select_removes_a_term():
    # Each row is crossed with every z, so z has no effect.
    data = DATA[:80].drop(columns="z").merge(pd.DataFrame({"z": range(6)}), how="cross")
    assert hm.gam("y ~ s(x) + s(z)", data).smooths()["edf"][1] == pytest.approx(1, abs=0.01)
    assert hm.gam("y ~ s(x) + s(z)", data, select=True).smooths()["edf"][1] < 0.01


@pytest.mark.parametrize("kind", ["cs", "ts"])
def test_shrinkage_basis_removes_only_the_null_term(kind, tmp_path):
    data = DATA[:80].drop(columns="z").merge(pd.DataFrame({"z": range(6)}), how="cross")
    fit = hm.gam(f"y ~ s(x, bs='{kind}', k=10) + s(z, bs='{kind}')", data)
    assert fit.smooths()["edf"][1] < 0.01 and np.std(fit.predict() - np.sin(6 * data.x)) < 0.15
    fit.save(tmp_path / "fit.json")
    assert_close(hm.load(tmp_path / "fit.json").predict(data), fit.predict())


def test_a_thin_plate_on_many_rows_is_close_to_the_exact_one(monkeypatch, tmp_path):
    x, z, noise = np.random.default_rng(5).normal(size=(3, 13_000))
    data = {"x": x, "z": 3 * z, "y": np.sin(2 * x) * np.cos(z) + 0.05 * noise}
    monkeypatch.setattr(thin_plate, "MAX_CENTRES", 300)
    monkeypatch.setattr(thin_plate, "_ROWS_PER_CELL", 0.1)
    fit = hm.gam("y ~ s(x, z, k=20)", data)
    assert fit.predictor.matrix.smooths[0].bases[0].grid
    fit.save(tmp_path / "fit.json")
    assert_close(hm.load(tmp_path / "fit.json").predict(data), fit.predict())
    monkeypatch.setattr(thin_plate, "_MAX_CELLS", 0)
    exact = hm.gam("y ~ s(x, z, k=20)", data)
    assert np.abs(fit.predict() - exact.predict()).max() < 0.001 * data["y"].std()


def test_observations_are_independent_of_the_block_size(monkeypatch):
    data = DATA.assign(z=DATA.z.where((DATA.index > 150) | (DATA.five > 0)), w=DATA.five + 1.0)
    model = partial(
        hm.gam, "count ~ s(x) + s(z) + g + offset(y / 9)", family="poisson", weights="w"
    )
    expected = model(data).observations()
    monkeypatch.setattr(arguments, "choose_block_rows", lambda *_: 16)
    fit = model(data)
    assert fit.frame.chunk_rows == 16
    pd.testing.assert_frame_equal(fit.observations(), expected, atol=1e-7)


def test_dropped_rows_do_not_affect_the_knots():
    data = DATA.assign(y=DATA.y.where(DATA.x < 0.8), w=1.0 * (DATA.id < 70))
    model = partial(hm.gam, "y ~ s(x, k=6) + s(id, k=5) + s(sqrt(z), k=5)")
    assert_close(
        model(data, weights="w").predict(DATA), model(data.dropna().query("w > 0")).predict(DATA)
    )


def test_aliased_terms_are_reported():
    fit = hm.gam("y ~ x + s(x) + z + I(2 * z)", DATA)
    assert_close(fit.predict(), hm.gam("y ~ s(x) + z", DATA).predict(), 1e-4)
    assert np.isnan(fit.coef[3]) and has_note(fit, "I(2 * z)") and has_note(fit, "part of s(x)")


def test_concurvity_and_overdispersion_are_noted_only_when_present():
    assert not hm.gam("count ~ s(x) + s(z)", DATA, family="poisson").notes
    assert has_note(hm.gam("I(5 * count) ~ s(x)", DATA, family="poisson"), "times as much")
    concurve = DATA.assign(z=DATA.x**2 + 0.01 * NOISE[::-1])
    assert has_note(hm.gam("y ~ s(x) + s(z)", concurve), "could imitate")


def test_splines_are_natural_or_periodic_beyond_the_data():
    fit = hm.gam("y ~ s(x, k=6)", DATA)
    knots = np.quantile(DATA.x, np.linspace(0, 1, 6))
    interpolant = CubicSpline(knots, fit.predict({"x": knots}), bc_type="natural")
    assert_close(fit.predict(), interpolant(DATA.x))
    extrapolated = fit.intervals({"x": [knots[-1] + 0.5]})
    assert_close(extrapolated["fitted"], interpolant(knots[-1]) + 0.5 * interpolant(knots[-1], 1))
    assert extrapolated["extrapolated"].all()
    cyclic = hm.gam("y ~ s(x, bs='cc')", DATA, knots={"x": [0, 1]})
    assert_close(cyclic.predict({"x": [-0.75, 3.25]}), cyclic.predict({"x": [0.25, 0.25]}))


def test_effects_add_up_to_the_prediction():
    fit = hm.gam("y ~ s(x, by=g) + s(z, by=five) + s(id, bs='re') + g", DATA)
    row = {"x": 0.3, "z": 0.6, "five": 2, "id": 7, "g": "b"}
    parts = [
        fit.effects("s(x):g", at=row).set_index("g")["estimate"]["b"],
        2 * fit.effects("z", at=row)["estimate"][0],
        fit.effects("s(id, bs='re')").set_index("id")["estimate"]["7"],
    ]
    assert_close(fit.predict(pd.DataFrame([row])), [fit.coef[:2].sum() + sum(parts)])
    with pytest.raises(hm.HatmatrixError, match="'zz'"):
        fit.predict(pd.DataFrame([row | {"g": "zz"}]))
    with pytest.raises(hm.HatmatrixError, match=r"Did you mean 's\(id\)'"):
        fit.effects("s(idd)")


def test_effects_read_dates_and_transformed_columns_as_predict_does():
    data = DATA.assign(day=pd.Timestamp("2024-01-01") + pd.to_timedelta(900 * DATA.x, unit="D"))
    fit = hm.gam("y ~ s(day) + s(sin(pi*z))", data)
    parts = [fit.effects(term, at=data[:9])["estimate"] for term in fit.smooths()["term"]]
    assert_close(fit.coef[0] + sum(parts), fit.predict(data[:9]))
    grid = fit.effects("s(sin(pi*z))")
    assert_close(fit.effects("s(sin(pi*z))", at=grid)["estimate"], grid["estimate"])


def test_a_matrix_gets_a_smooth_of_each_numeric_column():
    fit = hm.gam(DATA[["x", "g", "event"]], DATA.y)
    assert_close(fit.predict(), hm.gam("y ~ s(x) + g + event", DATA).predict())


@pytest.mark.parametrize(
    ("formula", "family", "y", "term"),
    [
        ("y ~ x + z", "binomial", DATA.x > 0.5, "x"),
        ("y ~ s(x) + s(z)", "binomial", (DATA.x - 0.5).abs() > 0.2, "s(x)"),
        ("y ~ g + s(x)", "binomial", DATA.event * (DATA.g != "a"), "g"),
        ("y ~ g + s(x)", "poisson", DATA["count"] * (DATA.g != "b"), "g"),
    ],
)
def test_separation_is_reported(formula, family, y, term):
    fit = hm.gam(formula, DATA.assign(y=y), family=family)
    assert fit.notes[0].startswith(f"Separation: by {term},")
    assert not fit.statistics()["converged"]


@pytest.mark.parametrize("select", [False, True])
def test_separation_of_many_rows_is_reported(select):
    x = np.random.default_rng(1).random(5000)
    fit = hm.gam("y ~ s(x)", {"x": x, "y": abs(x - 0.5) > 0.2}, family="binomial", select=select)
    assert fit.notes[0].startswith("Separation: by s(x),")


def test_failure_to_converge_is_reported(monkeypatch):
    monkeypatch.setattr(smoothing, "_MAX_JOINT_ITERATIONS", 1)
    monkeypatch.setattr(smoothing, "_MAX_ITERATIONS", 1)
    fit = hm.gam("event ~ s(x, k=10)", DATA, family="binomial")
    assert "did not converge" in fit.notes[0] and not fit.statistics()["converged"]


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("y ~ s(g)", {}, "'g' is not numeric"),
        ("y ~ s(x):g", {}, "by=g"),
        ("y ~ s(x, kk=5)", {}, "Did you mean 'k'"),
        ("y ~ s(x, bs='crr')", {}, "Did you mean 'cr'"),
        ("y ~ s(x, z, bs='cr')", {}, "takes one variable"),
        ("y ~ te(x, z, sp=1)", {}, "has 2 penalties"),
        ("y ~ s(x, by=g, id=1)", {}, "not supported"),
        ("y ~ s(x, k=2)", {}, "k must be"),
        ("y ~ s(x) + s(x, k=5)", {}, "twice"),
        ("y ~ s(I(0 * x))", {}, "distinct values"),
        ("y ~ te(x, z, k=100)", {}, "limit"),
        ("y ~ s(x)", {"family": "poisson"}, "0 or more, but it is -.* in row \\d"),
        ("count ~ s(x)", {"family": "binomial"}, "between 0 and 1"),
        ("count ~ s(x)", {"family": "gamma"}, "above 0"),
        ("g ~ s(x)", {"family": "binomial"}, "takes two"),
        ("I(0 * count) ~ s(x)", {"family": "poisson"}, "0 in every row"),
        ("y ~ s(x)", {"family": "poison"}, "Did you mean 'poisson'"),
        ("y ~ s(x)", {"knots": {"z": [0, 1]}}, "knots names 'z'"),
        ("y ~ s(x)", {"knots": {"x": [0.2, 1]}}, "enclose the data"),
    ],
)
def test_invalid_input_is_rejected(formula, options, message):
    with pytest.raises(hm.HatmatrixError, match=message):
        hm.gam(formula, DATA, **options)


@dataclass(frozen=True)
class FourierBasis(Basis, name="fourier"):
    pairs: int

    @classmethod
    def construct(cls, points, size, order):
        return cls(size // 2)

    def evaluate(self, x):
        angles = 2 * np.pi * x * np.arange(1, self.pairs + 1)
        return np.hstack([np.ones_like(x), np.sin(angles), np.cos(angles)])

    def penalty_root(self):
        return np.diag(np.r_[0, np.tile(np.arange(1, self.pairs + 1) ** 2, 2)])[1:]


def test_custom_basis_can_be_registered():
    truth = np.sin(2 * np.pi * DATA.x) * (1 + (DATA.g == "b"))
    data = DATA.assign(y=truth + 0.1 * NOISE)
    fit = hm.gam("y ~ s(x, bs='fourier', by=g) + g", data)
    assert np.std(fit.predict() - truth) < 0.04 and (fit.smooths()["p_value"] < 1e-9).all()
    parametric_formula = "y ~ sin(2*pi*x) + cos(2*pi*x) + sin(4*pi*x) + cos(4*pi*x)"
    unpenalized = hm.gam("y ~ s(x, bs='fourier', k=5, fx=TRUE)", data)
    assert_close(unpenalized.predict(), hm.ols(parametric_formula, data).predict())


def test_transposed_basis_matrix_is_rejected(monkeypatch):
    monkeypatch.setattr(FourierBasis, "evaluate", lambda _, x: np.ones((5, len(x))))
    with pytest.raises(hm.HatmatrixError, match="a row for each row"):
        hm.gam("y ~ s(x, bs='fourier', k=5)", DATA)


def test_plots_have_a_panel_for_each_smooth(tmp_path):
    formula = "count ~ s(x, by=g) + g + te(x, z, five, k=3) + s(id, bs='re')"
    fit = hm.gam(formula, DATA, family="poisson")
    titles = [axes.get_title("left").split(", edf")[0] for axes in fit.plot().axes]
    assert titles[:5] == fit.smooths()["term"].tolist()
    curve = fit.detach_rows().plot().axes[0].lines[-1]
    assert_close(curve.get_ydata(), fit.effects("s(x):g[a]")["estimate"])
    figure = fit.plot("residuals")
    figure.savefig(tmp_path / "residuals.png")
    assert len(figure.axes) == 4
