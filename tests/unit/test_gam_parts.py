"""Components of additive models, and the smoothing parameter optimiser."""

from functools import reduce

import numpy as np
import pytest

import hatmatrix as hm
from hatmatrix.core.banded import Band
from hatmatrix.core.binning import find_bin_indices
from hatmatrix.core.design_block import CategoricalBlock, DesignBlock
from hatmatrix.design.smooths import unique_points as points
from hatmatrix.models.additive import estimation
from hatmatrix.solvers.additive import multistart
from hatmatrix.solvers.additive.penalized import (
    Penalties,
    Problem,
    Solution,
    invert_penalized_gram,
)
from tests.support import assert_close, dataset


@pytest.mark.parametrize("count", [30, 200])  # with more rows, each start is summed apart
def test_banded_operations_match_the_dense_matrix(count):
    random = np.random.default_rng(1)
    sparse = Band.from_matrix(random.normal(size=(count, 3)), random.integers(4, size=count), 6)
    wide = Band.from_matrix(random.normal(size=(count, 5)))
    bands = [
        sparse.multiply_rowwise(wide),
        Band.from_codes(random.integers(7, size=count), 7),
        wide,
    ]
    edges = np.cumsum([6, *(band.columns for band in bands)])
    categoricals = [
        CategoricalBlock(np.array([1, 5]), random.integers(3, size=count)),
        CategoricalBlock(np.array([4, 2]), random.integers(3, size=count), random.random(count)),
    ]
    dense, weights = random.normal(size=(count, 3)), random.normal(size=count)
    spans = list(zip(bands, map(slice, edges, edges[1:], strict=False), strict=True))
    block = DesignBlock(
        dense, np.array([0, 3, edges[-1]]), categoricals, edges[-1] + 1, weights, bands=spans
    )
    matrix = block.to_dense()
    assert_close(matrix[:, 6:-1], np.hstack([band.to_dense() for band in bands]))
    assert_close(
        bands[0].to_dense(),
        (sparse.to_dense()[:, :, None] * wide.to_dense()[:, None]).reshape(count, -1),
    )
    coef = random.normal(size=(block.width - 1, 2))
    assert_close(block.compute_gram(), matrix.T * weights @ matrix)
    assert_close(block.dot(coef), matrix[:, :-1] @ coef)
    assert_close(block.take(weights > 0).dot(coef[:, 0]), matrix[weights > 0, :-1] @ coef[:, 0])
    assert_close(block.transposed_dot(dense), matrix.T @ dense)
    assert_close(block.compute_quadratic_forms(coef @ coef.T), block.compute_squared_norms(coef))
    assert_close(block.sum_by_group(categoricals[1]), matrix[:, [4, 2]].T @ matrix)


@pytest.mark.parametrize("known_scale", [True, False])
@pytest.mark.parametrize("method", ["reml", "gcv"])
def test_the_criterion_has_exact_derivatives(method, known_scale):
    random = np.random.default_rng(2)
    x, y = random.normal(size=(40, 8)), random.normal(size=40)
    model = x.T @ x, x.T @ y, y @ y, random.normal(size=8), 40
    weight_gradient = random.normal(size=8)
    diagonals = random.uniform(size=(3, 8)) * (np.arange(8) > [[1], [3], [5]])
    rho = random.normal(2, 1, size=3)
    problem = Problem(
        *model, Penalties(diagonals, slice(0, 0), rho), method, known_scale, 0.0, weight_gradient
    )
    baseline = Solution(problem, rho).criterion
    for j, step in enumerate(1e-5 * np.eye(3)):
        above, below = (Solution(problem, rho + sign * step).criterion for sign in (1, -1))
        assert_close(baseline.gradient[j], (above.value - below.value) / 2e-5, 1e-6)
        assert_close(baseline.hessian[j], (above.gradient - below.gradient) / 2e-5, 1e-6)


def test_schur_complement_matches_the_dense_inverse():
    random = np.random.default_rng(0)
    x = np.insert(np.eye(100)[random.integers(100, size=400)], [0, 100], random.random((400, 2)), 1)
    matrix = x.T @ x + 0.5 * np.eye(102)
    inverse, log_determinant = invert_penalized_gram(x.T @ x, np.full(102, 0.5), slice(1, 101))
    assert_close(inverse, np.linalg.inv(matrix))
    assert_close(log_determinant, np.linalg.slogdet(matrix)[1])


@pytest.mark.parametrize("width", [1, 2])
def test_thinned_points_do_not_depend_on_the_chunks(monkeypatch, width):
    monkeypatch.setattr(points, "MAX_POINTS", 100)
    values = np.random.default_rng(3).normal(size=(3000, width)).round(3 // width)

    def tally_values(rows, chunks):
        parts = [points.Tally.from_values(part) for part in np.array_split(rows, chunks)]
        return reduce(points.Tally.merge, parts).compute_points().values

    expected = tally_values(values, 1)
    assert 8 < len(expected) <= 25 + 2
    assert width > 1 or (expected.min(), expected.max()) == (values.min(), values.max())
    np.testing.assert_array_equal(tally_values(values[::-1], 70), expected)
    np.testing.assert_array_equal(tally_values(values[values[:, 0].argsort()], 13), expected)


@pytest.mark.parametrize(("width", "digits"), [(1, 0), (1, 4), (2, 1)])
def test_tied_points_are_counted(width, digits):
    values = np.random.default_rng(3).normal(0, 0.3, size=(100_000, width)).round(digits) + 0.0
    results = reduce(
        points.Tally.merge, map(points.Tally.from_values, np.split(values, [40_000, 90_000]))
    )
    distinct, counts = np.unique(values, axis=0, return_counts=True)
    np.testing.assert_array_equal(results.compute_points().values, distinct)
    np.testing.assert_array_equal(results.compute_points().counts, counts)


@pytest.mark.parametrize("count", [0, 3, 4, 18, 79, 80, 333])
def test_bin_indices_match_searchsorted(count):
    edges = np.sort(np.random.default_rng(count).normal(size=count).round(1))
    x = np.tile(np.arange(-400, 400) / 100, 400)
    np.testing.assert_array_equal(find_bin_indices(x, edges), np.searchsorted(edges, x))


@pytest.mark.parametrize("known_scale", [True, False])
def test_profiles_are_the_criterion_along_each_parameter(known_scale):
    random = np.random.default_rng(2)
    x, y = random.normal(size=(40, 8)), random.normal(size=40)
    model = x.T @ x, x.T @ y, y @ y, np.zeros(8), 40
    diagonals = random.uniform(size=(3, 8)) * (np.arange(8) > [[1], [3], [5]])
    rho = random.normal(2, 1, size=3)
    problem = Problem(*model, Penalties(diagonals, slice(0, 0), rho), "reml", known_scale, 0.0)
    baseline = Solution(problem, rho)
    solutions = [
        [Solution(problem, rho + move * one) for move in multistart._RHO_OFFSETS]
        for one in np.eye(3)
    ]
    expected = [
        [fit.criterion.value - baseline.criterion.value for fit in line] for line in solutions
    ]
    np.testing.assert_allclose(multistart.compute_profiles(baseline), expected, atol=1e-3)


def test_multistart_finds_the_global_minimum(monkeypatch):
    results, search = [], estimation.estimate_smoothing
    monkeypatch.setattr(
        estimation, "estimate_smoothing", lambda *args: results.append(search(*args)) or results[-1]
    )
    hm.gam("dis ~ te(zn, tax, k=4)", dataset("Boston"))
    best = results[0].solution
    problem, first = best.problem, best.problem.penalties.initial_rho
    grid = [first + np.array(move) - 15 for move in np.ndindex(35, 35)]
    assert best.criterion.value < min(Solution(problem, rho).criterion.value for rho in grid)
    assert best.criterion.value < problem.solve(first)[0].criterion.value - 20
