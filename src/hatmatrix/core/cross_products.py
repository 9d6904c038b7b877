"""Mergeable cross-products of design blocks, from which moments are computed."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from hatmatrix.core import double_double
from hatmatrix.core.design_block import DesignBlock
from hatmatrix.core.types import Floats, Ints


@dataclass(slots=True)
class ChangeOfBasis:
    """Columns to replace by combinations of the unshifted columns that approximate residuals.

    Cancellation in a nearly dependent column then occurs row by row, before squaring.
    """

    shift: Floats
    columns: Ints
    combinations: Floats
    use_double_double: bool


@dataclass(slots=True)
class CrossProducts:
    """For each group of rows, the cross-products of the columns minus `shift`.

    `response_low_bits` extends the precision of each group's cross-products with the response. The
    cross-products of the columns in `diagonal_columns`, such as a factor's levels, are diagonal.
    `vector_products` has the products of further vectors with the unshifted columns.
    """

    counts: Ints
    log_weights: Floats
    shift: Floats
    grams: Floats
    response_low_bits: Floats | None = None
    diagonal_columns: range | None = None
    vector_products: Floats | None = None

    def merge(self, other: CrossProducts) -> CrossProducts:
        if not other.counts.any() or not self.counts.any():
            return self if self.counts.any() else other
        grams, shift_difference = self.grams + other.grams, other.shift - self.shift
        if shift_difference.any():
            # Adding a multiple of the intercept column moves the other block to `self.shift`.
            totals = other.grams[:, 0] + 0.5 * other.grams[:, 0, :1] * shift_difference
            shift_differences = np.broadcast_to(shift_difference, totals.shape)
            grams += np.stack([totals, shift_differences], axis=2) @ np.stack(
                [shift_differences, totals], axis=1
            )
        low = None
        if self.response_low_bits is not None and other.response_low_bits is not None:
            rounding_error = double_double.add_exactly(self.grams[:, -1], other.grams[:, -1])[1]
            low = self.response_low_bits + other.response_low_bits + rounding_error
        counts, log_weights = self.counts + other.counts, self.log_weights + other.log_weights
        products = None
        if self.vector_products is not None and other.vector_products is not None:
            products = self.vector_products + other.vector_products
        return CrossProducts(
            counts, log_weights, self.shift, grams, low, self.diagonal_columns, products
        )


def summarize_quadratic_model(
    block: DesignBlock,
    weights: Floats,
    score: Floats,
    deviance: float,
    vectors: Sequence[Floats] = (),
) -> CrossProducts:
    """Return the cross-products that define `deviance - 2 score'X d + d'X' diag(weights) X d`.

    They are those of least squares on the working response, but `weights` may have either sign.
    """
    gram, products = block.compute_weighted_products(weights, [score, *vectors])
    gram[-1, -1] = deviance
    counts, shift = np.array([len(block)]), np.zeros(block.width)
    return CrossProducts(counts, np.zeros(1), shift, gram[None], vector_products=products)


def compute_cross_products(
    block: DesignBlock,
    intercept: bool,
    change_of_basis: ChangeOfBasis | None = None,
    groups: Ints | None = None,
    group_count: int = 1,
    overwrite: bool = False,
) -> CrossProducts:
    """Compute the cross-products of one block, by group if `groups` gives an index per row.

    With `change_of_basis`, only products that involve its columns are summed; the others are 0.
    """
    if change_of_basis is None:
        shift, errors = estimate_center(block) if intercept else np.zeros(block.width), None
    else:
        shift, (replacements, errors) = (
            change_of_basis.shift,
            _compute_replacements(block, change_of_basis),
        )
    shifted_block, low = block.subtract_shift(shift, overwrite), None

    def compute_gram(part: DesignBlock, members: Ints | slice) -> Floats:
        if change_of_basis is None:
            return part.compute_gram(overwrite or part is not block)
        return _compute_replaced_gram(part, change_of_basis.columns, replacements[members])

    with np.errstate(over="ignore", invalid="ignore"):
        if groups is None:
            counts, grams = np.array([len(block)]), compute_gram(shifted_block, slice(None))[None]
        else:
            counts = np.bincount(groups, minlength=group_count)
            sorted_indices = np.argsort(
                groups.astype(np.min_scalar_type(group_count)), kind="stable"
            )
            grams = np.empty((group_count, block.width, block.width))
            for group, members in enumerate(np.split(sorted_indices, np.cumsum(counts)[:-1])):
                grams[group] = compute_gram(shifted_block.take(members), members)
    log_weights = np.zeros(group_count)
    if block.weights is not None:
        logs = np.log(block.weights)
        log_weights += logs.sum() if groups is None else np.bincount(groups, logs, group_count)
    if errors is not None and errors.shape[1] == block.width and groups is None:
        precise, low = _compute_response_products(replacements, errors, block.weights)
        grams[0, -1] = grams[0, :, -1] = precise
    return CrossProducts(
        counts, log_weights, shift, grams, low, _find_diagonal_columns(block, change_of_basis)
    )


def _find_diagonal_columns(
    block: DesignBlock, change_of_basis: ChangeOfBasis | None
) -> range | None:
    """Find the longest range of the wide categorical block's columns that are not replaced."""
    if (categorical := block.wide_categorical) is None:
        return None
    columns = (
        categorical.columns
        if change_of_basis is None
        else np.setdiff1d(categorical.columns, change_of_basis.columns)
    )
    run = max(np.split(columns, np.flatnonzero(np.diff(columns) != 1) + 1), key=len)
    return range(run[0], run[-1] + 1) if len(run) > block.width // 4 else None


def estimate_center(block: DesignBlock) -> Floats:
    """Return the medians of up to 15 rows, or zeros if every column is centred near zero."""
    shift = np.zeros(block.width)
    if row_count := len(block):
        sample = block.dense[:: -(-row_count // 15), 1:].copy()
        sample.sort(axis=0)
        median, trim_count = sample[len(sample) // 2], len(sample) // 8
        if (
            row_count < 1000
            or (np.abs(median) > sample[-1 - trim_count] - sample[trim_count]).any()
        ):
            shift[block.dense_columns[1:]] = median
    return shift


def _compute_replacements(
    block: DesignBlock, change_of_basis: ChangeOfBasis
) -> tuple[Floats, Floats | None]:
    """The replacement columns, and their rounding errors if the precision is double_double."""
    combinations = change_of_basis.combinations
    if not change_of_basis.use_double_double:
        return block.dot(combinations), None
    compact = block.densify_if_narrow() if len(change_of_basis.columns) == block.width else block
    is_involved = combinations[compact.dense_columns].any(axis=1)
    factors = combinations[compact.dense_columns[is_involved]]
    high, low = double_double.multiply_matrices(compact.dense[:, is_involved], factors)
    if (rounding_error := block.get_rounding_errors()) is not None:
        low += rounding_error @ combinations[block.dense_columns]
    for categorical in compact.categoricals:
        if combinations[categorical.columns].any():
            addend = categorical.look_up_rows(combinations)
            if categorical.values is not None:
                addend, error = double_double.multiply_exactly(addend, categorical.values[:, None])
                low += error
            high, error = double_double.add_exactly(high, addend)
            low += error
    return double_double.add_exactly(high, low)


def _compute_replaced_gram(block: DesignBlock, columns: Ints, replacements: Floats) -> Floats:
    weighted = replacements if block.weights is None else replacements * block.weights[:, None]
    if len(columns) == block.width:
        return replacements.T @ weighted
    products = block.transposed_dot(weighted)
    products[columns] = replacements.T @ weighted
    gram = np.zeros((block.width, block.width))
    gram[:, columns], gram[columns] = products, products.T
    return gram


def _compute_response_products(
    high: Floats, low: Floats, weights: Floats | None
) -> double_double.Pair:
    """Compute X'r in double-double precision, which determines the coefficients' last digits."""
    residual = high[:, -1], low[:, -1]
    if weights is not None:
        residual = double_double.multiply(residual, (weights, np.zeros_like(weights)))
    total, error = double_double.multiply_matrices(residual[0][None], high)
    total, error = double_double.add_exactly(
        total[0], error[0] + residual[1] @ high + residual[0] @ low
    )
    return total, error[None]
