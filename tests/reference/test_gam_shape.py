"""Monotone smooths."""

import numpy as np
import pytest
from scipy.optimize import minimize

import hatmatrix as hm
from tests.support import assert_close

GRID = np.linspace(-0.2, 1.2, 20_001)
CURVES = {
    "step": lambda x: 2.0 * (x > 0.5),
    "sigmoid": lambda x: 2 / (1 + np.exp(-20 * (x - 0.5))),
    "sine": lambda x: x + np.sin(9 * x),
    "opposite": lambda x: -2 * x,
}


def simulate(curve, family, seed=0, row_count=400):
    rng = np.random.default_rng(seed)
    x, z = rng.random((2, row_count))
    eta = curve(x) + np.sin(5 * z)
    responses = {
        "gaussian": eta + 0.3 * rng.standard_normal(row_count),
        "binomial": 1.0 * (2 * eta - 2 > rng.logistic(size=row_count)),
        "negative_binomial": rng.poisson(rng.gamma(5, np.exp(eta) / 5)),
    }
    return {"x": x, "z": z, "y": responses[family], "g": rng.choice(["a", "b"], row_count)}


@pytest.mark.parametrize("family", ["gaussian", "binomial", "negative_binomial"])
@pytest.mark.parametrize("basis", ["cr", "ps"])
@pytest.mark.parametrize("curve", CURVES)
def test_smooth_is_monotone_on_a_fine_grid(curve, basis, family):
    data = simulate(CURVES[curve], family)
    fit = hm.gam(f"y ~ s(x, bs='{basis}', shape='increasing') + s(z)", data, family=family)
    assert fit.converged
    assert np.diff(fit.predict({"x": GRID, "z": 0.5}, scale="link")).min() > -1e-13


def test_decreasing_smooth_of_the_negated_response_is_the_mirror_image():
    data = simulate(CURVES["step"], "gaussian")
    fit = hm.gam("y ~ g + s(x, by=g, shape='increasing') + s(z)", data)
    mirrored = hm.gam("I(-y) ~ g + s(x, by=g, shape='decreasing') + s(z)", data)
    assert_close(mirrored.predict(), -fit.predict(), 1e-7)
    assert np.diff(fit.predict({"x": GRID, "z": 0.5, "g": "b"})).min() > -1e-13


@pytest.mark.parametrize("family", ["gaussian", "binomial"])
def test_a_monotone_free_fit_is_unchanged(family):
    data = simulate(lambda x: 2 * x + x * x, family)
    free = hm.gam("y ~ s(x) + s(z)", data, family=family)
    assert np.diff(free.predict({"x": GRID, "z": 0.5})).min() > 0
    fit = hm.gam("y ~ s(x, shape='increasing') + s(z)", data, family=family)
    np.testing.assert_array_equal(fit.predict(), free.predict())


def test_fit_matches_a_general_constrained_optimiser():
    data = simulate(CURVES["step"], "gaussian")
    fit = hm.gam("y ~ s(x, k=8, shape='increasing')", data)
    free = hm.gam("y ~ s(x, k=8)", data).predictor
    (term,), (smooth,), (coef, gram, ridge, *_) = (
        free.matrix.terms,
        free.matrix.smooths,
        free.posterior,
    )
    basis = smooth.evaluate({"x": GRID[::40]})[0].to_dense() @ term.coordinates.mapping
    hessian, differences = gram + np.diag(ridge), np.diff(basis, axis=0) * 100
    expected = minimize(
        lambda b: (b - coef) @ hessian @ (b - coef) / 100,
        coef,
        constraints={"type": "ineq", "fun": lambda b: differences @ b[1:]},
        tol=1e-12,
    ).x
    assert np.abs(coef - expected).max() > 0.1
    assert np.abs(fit.predict({"x": GRID[::40]}) - expected[0] - basis @ expected[1:]).max() < 0.02


def test_data_that_contradict_the_shape_get_a_note(tmp_path):
    fit = hm.gam("y ~ s(x, shape='increasing') + s(z)", simulate(CURVES["sine"], "gaussian"))
    assert len(fit.notes) == 1 and "may not be increasing" in fit.notes[0]
    fit.save(tmp_path / "fit.json")
    new = {"x": GRID[::100], "z": 0.5}
    assert_close(hm.load(tmp_path / "fit.json").predict(new), fit.predict(new))


@pytest.mark.parametrize(
    ("terms", "message"),
    [
        ("s(x, shape='convex')", "increasing"),
        ("s(x, bs='cc', shape='increasing')", "cubic basis"),
        ("te(x, z, shape='increasing')", "one variable"),
        ("x + s(x, shape='increasing')", "would not be monotone"),
    ],
)
def test_invalid_shapes_are_refused(terms, message):
    with pytest.raises(hm.HatmatrixError, match=message):
        hm.gam(f"y ~ {terms}", simulate(CURVES["step"], "gaussian"))
