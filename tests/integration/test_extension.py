"""A link and a loss written outside the library get robust standard errors and slopes."""

import numpy as np
import pytest
from scipy import optimize

import hatmatrix as hm
from hatmatrix.families.links import Link
from hatmatrix.families.loss import LossDerivatives
from tests.support import assert_close

RNG = np.random.default_rng(0)
X = RNG.normal(size=300)
MATRIX = np.c_[np.ones(300), X, X**2]


class LogLogLink(Link):
    name = "loglog"

    def apply(self, mean):
        return -np.log(-np.log(mean))

    def invert(self, eta):
        return np.exp(-np.exp(-eta))

    def differentiate(self, eta, mean):
        hazard = np.exp(-eta)
        yield mean * hazard
        yield mean * hazard * (hazard - 1)
        yield mean * hazard * ((hazard - 1) ** 2 - hazard)


class HuberLoss:
    def compute_derivatives(self, y, eta):
        residual = y - eta
        score = np.clip(residual, -1, 1)
        return LossDerivatives(score * (2 * residual - score), score, 1.0 * (score == residual))


def test_new_link_mirrors_cloglog(tmp_path):
    data = {"x": X, "y": RNG.uniform(size=300) < LogLogLink().invert(0.3 + 0.7 * X)}
    fit = hm.glm("y ~ x", data, family="binomial", link=LogLogLink(), covariance="HC3")
    mirror = hm.glm("!y ~ x", data, family="binomial", link="cloglog", covariance="HC3")
    assert_close(fit.coef, -mirror.coef, 1e-6)
    assert_close(fit.covariance(), mirror.covariance(), 1e-6)
    slopes, expected = (each.slopes("x", at={"x": [0, 1]}) for each in (fit, mirror))
    assert_close(slopes["estimate"], -expected["estimate"], 1e-6)
    assert_close(slopes["std_error"], expected["std_error"], 1e-6)
    with pytest.raises(hm.HatmatrixError, match="LogLogLink"):
        fit.save(tmp_path / "model.json")


def test_new_loss_has_the_sandwich_covariance():
    y, loss = MATRIX @ [1, 2, 0.5] + RNG.standard_t(2, 300), HuberLoss()
    fit = hm.fit_loss("y ~ x + I(x^2)", {"x": X, "y": y}, loss)
    root = optimize.root(
        lambda b: loss.compute_derivatives(y, MATRIX @ b).score @ MATRIX, [1, 2, 0]
    )
    _, score, weight, _ = loss.compute_derivatives(y, MATRIX @ root.x)
    influence = np.linalg.solve(MATRIX.T * weight @ MATRIX, MATRIX.T * score)
    assert_close(fit.coef, root.x, 1e-7)
    assert_close(fit.covariance(), influence @ influence.T, 1e-7)
    slope, gradient = fit.slopes("x", at={"x": 1}), np.array([0, 1, 2])
    assert_close(slope["estimate"], [gradient @ root.x], 1e-7)
    assert_close(slope["std_error"], [np.linalg.norm(gradient @ influence)], 1e-7)
    assert "HuberLoss" in str(fit)
    with pytest.raises(hm.HatmatrixError, match="confidence"):
        fit.intervals({"x": [0]})
