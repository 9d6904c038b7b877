"""The IRLS loop, with a minimal ridge solver over blocks in a list."""

import functools
from dataclasses import dataclass

import numpy as np
import pytest
from scipy import optimize

from hatmatrix.errors import HatmatrixError
from hatmatrix.families.family import get_family
from hatmatrix.solvers.irls import Observations, QuadraticSolution, WeightedPass, fit_irls

RNG = np.random.default_rng(0)
X = np.column_stack([np.ones(90), RNG.uniform(size=(90, 2))])
Y = RNG.gamma(3, (1 + 2 * X[:, 1]) / 3)


@dataclass
class Blocks:
    y: np.ndarray

    def reduce_blocks(self, summarize, merge):
        blocks = zip(np.split(X, 3), np.split(self.y, 3), strict=True)
        return functools.reduce(merge, map(summarize, blocks))


@dataclass
class RidgeSolver:
    penalty: float = 0.0

    def create_pass(self, coefficients):
        return WeightedPass(
            lambda block: Observations(block[0], block[1], block[0] @ coefficients),
            lambda rows, d: rows.design.T @ np.c_[rows.design * d.weight[:, None], d.score],
            np.add,
        )

    def solve_quadratic(self, totals, coefficients):
        gradient = totals.sums[:, -1] - self.penalty * coefficients
        step = np.linalg.solve(totals.sums[:, :-1] + self.penalty * np.eye(3), gradient)
        return QuadraticSolution(coefficients + step, step @ gradient)

    def compute_penalty(self, coefficients):
        return self.penalty * coefficients @ coefficients


def test_step_halving_reaches_penalized_minimum_from_distant_start():
    family = get_family("poisson")
    result = fit_irls(Blocks(Y), family, RidgeSolver(3.0), np.array([-9.0, 0, 0]))
    expected = optimize.root(lambda b: X.T @ (Y - np.exp(X @ b)) - 3 * b, np.zeros(3), tol=1e-13)
    assert result.converged
    np.testing.assert_allclose(result.coefficients, expected.x, rtol=1e-10)


@pytest.mark.parametrize("name", ["gaussian", "poisson", "gamma", "inverse_gaussian"])
def test_convergence_does_not_depend_on_response_units(name):
    family, start = get_family(name, "identity"), np.array([2.0, 0, 0])
    expected = fit_irls(Blocks(Y), family, RidgeSolver(), start)
    for unit in (1e-12, 1e12):
        result = fit_irls(Blocks(unit * Y), family, RidgeSolver(), unit * start)
        assert (result.converged, result.pass_count) == (True, expected.pass_count)
        np.testing.assert_allclose(result.coefficients / unit, expected.coefficients, rtol=1e-9)


def test_exact_fit_converges():
    expected = np.array([1.0, 2.0, -1.0])
    result = fit_irls(Blocks(np.exp(X @ expected)), get_family("poisson"), RidgeSolver(), X[0])
    assert result.converged
    np.testing.assert_allclose(result.coefficients, expected, rtol=1e-12)


def test_infeasible_start_needs_fallback():
    arguments = Blocks(Y), get_family("gamma", "identity"), RidgeSolver(), np.array([-5.0, 0, 0])
    assert fit_irls(*arguments, fallback=np.array([2.0, 0, 0])).converged
    with pytest.raises(HatmatrixError, match="not finite at the starting values"):
        fit_irls(*arguments)
