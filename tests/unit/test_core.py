"""Merging, submodels, rank decisions and double-double arithmetic, against exact arithmetic."""

import functools
import itertools
from fractions import Fraction

import numpy as np
import pytest

from hatmatrix.core import double_double
from hatmatrix.core.design_block import CategoricalBlock, DesignBlock
from hatmatrix.core.moments import compute_group_moments, compute_moments
from hatmatrix.core.rank import invert_triangular

SEEDS = range(8)
to_fractions = np.frompyfunc(Fraction, 1, 1)


class BlockList:
    def __init__(self, blocks):
        self.blocks = blocks

    def reduce_blocks(self, summarize, merge):
        return functools.reduce(merge, map(summarize, self.blocks))


def make_dense_block(matrix, weights=None):
    width = matrix.shape[1]
    return DesignBlock(matrix, np.arange(width), [], width, weights)


def make_matrix(random, row_count=60, predictor_count=4):
    """[1 X y] with unequal scales and offsets."""
    scales = 10.0 ** random.integers(-3, 4, predictor_count + 1)
    values = (random.normal(size=(row_count, predictor_count + 1)) + 100) * scales
    return np.column_stack([np.ones(row_count), values])


def make_categorical_block(random, row_count=300, level_count=150):
    """The columns are the intercept, x, a factor, the slopes of a second factor, and y."""
    dense = np.column_stack([np.ones(row_count), random.normal(size=(row_count, 2))])
    width = level_count + 6
    factor = CategoricalBlock(
        np.arange(2, level_count + 2), random.permutation(row_count) % (level_count + 1)
    )
    slopes = CategoricalBlock(
        np.arange(width - 4, width - 1), random.integers(0, 4, row_count), dense[:, 1].copy()
    )
    weights = random.uniform(0.5, 2, row_count)
    return DesignBlock(dense, np.array([0, 1, width - 1]), [factor, slopes], width, weights)


def split_block(block, edges):
    edges = [0, *edges, len(block)]
    return BlockList([block.take(slice(*pair)) for pair in itertools.pairwise(edges)])


def solve_exactly(matrix, weights=None):
    """The coefficients and residual sum of squares, by rational Gauss-Jordan elimination."""
    rows = to_fractions(matrix)
    gram = rows.T @ (rows if weights is None else rows * to_fractions(weights)[:, None])
    for pivot in range(len(gram) - 1):
        pivot_row = gram[pivot] / gram[pivot, pivot]
        gram = gram - np.outer(gram[:, pivot], pivot_row)
        gram[pivot] = pivot_row
    return gram[:-1, -1].astype(float), float(gram[-1, -1])


def assert_solves(moments, matrix, weights=None, tolerance=1e-10):
    coefficients, rss = solve_exactly(matrix, weights)
    np.testing.assert_allclose(-moments.orthogonalizer[:-1, -1], coefficients, rtol=tolerance)
    np.testing.assert_allclose(moments.rss, rss, rtol=tolerance)


@pytest.mark.parametrize("seed", SEEDS)
def test_merged_moments_do_not_depend_on_block_boundaries(seed):
    random = np.random.default_rng(seed)
    matrix, weights = make_matrix(random), random.uniform(0.1, 5, 60)
    edges = np.sort(random.integers(0, 61, 5))
    blocks = split_block(make_dense_block(matrix, weights), [0, *edges, edges[-1]])
    moments = compute_moments(blocks, True)
    assert moments.row_count == 60
    np.testing.assert_allclose(moments.means, np.average(matrix, 0, weights), rtol=1e-13)
    np.testing.assert_allclose(moments.log_weight, np.log(weights).sum(), rtol=1e-12)
    assert_solves(moments, matrix, weights)


@pytest.mark.parametrize("seed", SEEDS)
def test_select_equals_fit_to_selected_columns(seed):
    random = np.random.default_rng(seed)
    matrix = make_matrix(random)
    moments = compute_moments(BlockList([make_dense_block(matrix)]), True)
    predictors = random.permutation([1, 2, 3, 4])[:2].tolist()
    for columns in ([0, *predictors], predictors):
        assert_solves(moments.select(columns), matrix[:, [*columns, -1]], tolerance=1e-9)
    assert_solves(moments.select([0, 1], response=2), matrix[:, :3], tolerance=1e-9)


def test_outlier_in_one_group_preserves_the_precision_of_other_groups():
    matrix = make_matrix(np.random.default_rng(0))
    groups = np.arange(60) % 3
    matrix[6, 1:] *= 1e9
    blocks = BlockList([make_dense_block(matrix)])
    grouped = compute_group_moments(blocks, True, 1e-10, lambda block: groups, 3, refine=False)
    assert_solves(grouped.merge_training(0), matrix[groups != 0], tolerance=1e-8)
    assert_solves(grouped.get_held_out(1), matrix[groups == 1], tolerance=1e-8)


@pytest.mark.parametrize("seed", SEEDS)
def test_rank_does_not_depend_on_units_or_offsets(seed):
    random = np.random.default_rng(seed)
    a, b, c, y = random.normal(size=(4, 50))
    columns = np.array([a, b, 1.8 * a - b, c, np.full(50, 3.0), c + 1e-6 * y**2, y]).T
    columns = (columns + random.choice([0, 1e3], 7)) * 10.0 ** random.integers(-6, 7, 7)
    block = make_dense_block(np.column_stack([np.ones(50), columns]))
    moments = compute_moments(split_block(block, [20]), True)
    assert np.flatnonzero(moments.aliased).tolist() == [3, 5]
    assert moments.rank == 5
    assert moments.select([0, 3, 2, 1]).aliased.tolist() == [False, False, False, True]


def test_refinement_solves_raw_polynomial_to_full_precision():
    age = np.arange(18.0, 81.0)
    y = np.random.default_rng(0).normal(size=len(age))
    matrix = np.column_stack([np.vander(age, 7, increasing=True), y])
    moments = compute_moments(split_block(make_dense_block(matrix), [30]), True, 1e-13)
    assert_solves(moments, matrix, tolerance=1e-12)


@pytest.mark.parametrize("seed", range(3))
def test_categorical_block_operations_equal_dense_operations(seed):
    random = np.random.default_rng(seed)
    block = make_categorical_block(random)
    matrix, right = block.to_dense(), random.normal(size=(block.width, 3))
    left = random.normal(size=(len(block), 2))
    assert np.count_nonzero(matrix[:, 2:-4], axis=1).max() == 1
    expected_gram = matrix.T @ (matrix * block.weights[:, None])
    np.testing.assert_allclose(block.compute_gram(), expected_gram, atol=1e-11)
    np.testing.assert_allclose(block.dot(right), matrix @ right, atol=1e-12)
    np.testing.assert_allclose(block.transposed_dot(left), matrix.T @ left, atol=1e-12)
    np.testing.assert_allclose(
        block.compute_squared_norms(right), ((matrix @ right) ** 2).sum(axis=1)
    )
    root = np.sqrt(block.weights)
    expected = np.linalg.lstsq(matrix[:, :-1] * root[:, None], matrix[:, -1] * root)[0]
    moments = compute_moments(split_block(block, [100, 250]), True)
    np.testing.assert_allclose(-moments.orthogonalizer[:-1, -1], expected, atol=1e-10)


@pytest.mark.parametrize("size", [0, 1, 48, 49, 130])
def test_triangular_inverse(size):
    upper = np.triu(np.random.default_rng(size).uniform(-0.1, 0.1, (size, size))) + np.eye(size)
    np.testing.assert_allclose(invert_triangular(upper) @ upper, np.eye(size), atol=1e-13)


@pytest.mark.parametrize("seed", SEEDS)
def test_error_free_sum_and_product_are_exact(seed):
    random = np.random.default_rng(seed)
    a, b = random.normal(size=(2, 50)) * 10.0 ** random.integers(-20, 20, (2, 50))
    total, product = double_double.add_exactly(a, b), double_double.multiply_exactly(a, b)
    assert (sum(map(to_fractions, total)) == to_fractions(a) + to_fractions(b)).all()
    assert (sum(map(to_fractions, product)) == to_fractions(a) * to_fractions(b)).all()


@pytest.mark.parametrize("seed", SEEDS)
def test_double_double_matrix_product_has_twice_the_precision(seed):
    random = np.random.default_rng(seed)
    scales = 10.0 ** random.integers(-8, 8, 30)
    a, b = random.normal(size=(5, 30)) * scales, random.normal(size=(30, 3)) / scales[:, None]
    actual = sum(map(to_fractions, double_double.multiply_matrices(a, b)))
    error = (actual - to_fractions(a) @ to_fractions(b)).astype(float)
    assert (np.abs(error) < 1e-27 * (np.abs(a) @ np.abs(b))).all()
