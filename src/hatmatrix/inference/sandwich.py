"""Streaming estimators of the meat of a sandwich covariance, from blocks of scores.

Each works in the coordinates of the bread factor, in which the classical covariance is sigma^2 I,
so ill-conditioned columns cause no loss of precision.
"""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
from scipy.linalg import lapack

from hatmatrix.core.design_block import BlockReducer, CategoricalBlock, DesignBlock
from hatmatrix.core.rank import compute_qr_factor
from hatmatrix.core.types import Floats, Ints
from hatmatrix.inference.scores import MAX_LEVERAGE, ScoreBlock
from hatmatrix.inference.windows import reduce_windows
from hatmatrix.runtime.threads import use_single_blas_thread

#: The power of 1 - leverage by which each estimator divides the errors.
LEVERAGE_POWERS = {"HC2": 0.5, "HC3": 1.0}
MAX_LAGS = 10_000
# Andrews and Monahan (1992) bound the spectral radius of the prewhitening filter by this.
_MAX_SPECTRAL_RADIUS = 0.97

type ClusterValues = tuple[Ints, Floats]


def factor_meat(meat: Floats, sigma: float = 0.0) -> Floats:
    """Return a pivoted Cholesky factor, without the pivots that are rounding error relative to
    the largest variance or to `sigma**2`."""
    tolerance = 1e-14 * meat.diagonal().max(initial=sigma**2)
    if not (meat.diagonal() > tolerance).any():
        return meat[:, :0]
    # SciPy has its own BLAS, whose threads would contend with NumPy's.
    with use_single_blas_thread() if len(meat) > 60 else nullcontext():
        lower, order, rank, _ = lapack.dpstrf(meat.T, tolerance, lower=1)
    return np.tril(lower[:, :rank])[order.argsort()]


def compute_hc_meat(blocks: BlockReducer, kind: str, sigma: float) -> Floats:
    """Return the meat of HC0, HC2 or HC3 (MacKinnon and White, 1985)."""

    def summarize_block(block: ScoreBlock) -> tuple[Floats, Floats | None]:
        errors = block.errors
        if kind in LEVERAGE_POWERS:
            # A row of leverage 1 has no information on its variance, so it gets the pooled one.
            adjusted = errors / block.one_minus_leverage ** LEVERAGE_POWERS[kind]
            errors = np.nan_to_num(adjusted, nan=sigma)
        categorical = block.rows.wide_categorical
        if categorical and len(categorical.columns) < block.rows.width - 1:
            return _compute_sparse_meat(block, categorical, block.apply_sqrt_weights(errors) ** 2)
        return sum(scores.T @ scores for _, scores in block.iterate_scores(errors)), None  # type: ignore[return-value]

    meat, basis = blocks.reduce_blocks(summarize_block, lambda a, b: (a[0] + b[0], a[1]))
    return meat if basis is None else basis.T @ meat @ basis


def _compute_sparse_meat(
    block: ScoreBlock, categorical: CategoricalBlock, weights: Floats
) -> tuple[Floats, Floats]:
    """Return the weighted Gram matrix of a few dense columns and an unexpanded many-level factor,
    and the matrix that maps those columns to the coordinates of the bread factor."""
    rows = block.rows
    projection, dense_basis, level_basis = categorical.split_orthogonally(block.bread_factor)
    columns, dense_count = np.arange(len(dense_basis) + len(level_basis)), len(dense_basis)
    gram = np.zeros((len(columns), len(columns)))
    part_size = max(rows.width**2 // dense_count, 10_000)
    for start in range(0, len(rows), part_size):
        part = slice(start, start + part_size)
        dense = rows.take(part).dot(projection)
        levels = replace(categorical[part], columns=columns[dense_count:])
        gram += DesignBlock(
            dense, columns[:dense_count], [levels], len(columns), weights[part]
        ).compute_gram()
    return gram, np.vstack([dense_basis, level_basis])


def compute_cluster_meat(
    blocks: BlockReducer, kind: str, bread_factor: Floats, sigma: float, max_cluster_count: int
) -> tuple[Floats, int]:
    """Return the cross-products of the clusters' score sums, and the number of clusters.

    HC2 and HC3 are the corrections of Bell and McCaffrey (2002).
    """
    rank = bread_factor.shape[1]
    if kind not in LEVERAGE_POWERS:
        sums = _reduce_by_cluster(blocks, _iterate_score_sums, max_cluster_count)
        scores = _transform_score_sums(sums, bread_factor, sigma)
        return scores.T @ scores, len(sums)
    grams = _reduce_by_cluster(blocks, _iterate_cluster_grams, max_cluster_count)
    grams = grams.reshape(len(grams), rank + 1, -1)
    leverages, eigenvectors = np.linalg.eigh(grams[:, :-1, :-1])
    # Along an eigenvector of leverage 1 the errors sum to 0 and need no correction. The Gram
    # matrices sum to I up to rounding, unless the bread is penalised.
    rounding_error = min(np.linalg.norm(grams[:, :-1, :-1].sum(axis=0) - np.eye(rank)), 1e-4)
    divisors = np.where(leverages < MAX_LEVERAGE - 10 * rounding_error, 1 - leverages, np.inf)
    rotated = np.einsum("gij,gi->gj", eigenvectors, grams[:, :-1, -1])
    scores = np.einsum("gij,gj->gi", eigenvectors, rotated / divisors ** LEVERAGE_POWERS[kind])
    return scores.T @ scores, len(grams)


def _transform_score_sums(sums: Floats, bread_factor: Floats, sigma: float) -> Floats:
    """Return `sums @ bread_factor`, or fewer rows with the same cross-products."""
    # Errors sum to 0 in each level, so the columns of a factor nested in the clusters are 0.
    norms = np.linalg.norm(sums, axis=0) * np.linalg.norm(bread_factor, axis=1)
    is_nonzero = norms > 1e-10 * sigma
    if 2 * is_nonzero.sum() < bread_factor.shape[1]:
        return compute_qr_factor(sums[:, is_nonzero]) @ bread_factor[is_nonzero]
    return sums @ bread_factor


def _reduce_by_cluster(
    blocks: BlockReducer,
    iterate_values: Callable[[ScoreBlock], Iterator[ClusterValues]],
    max_cluster_count: int,
) -> Floats:
    """Sum the values by cluster. Partial sums are combined only when they exceed three times the
    size of the result, so the cost does not grow with the number of clusters."""

    def combine_parts(parts: list[ClusterValues]) -> ClusterValues:
        codes, values = map(np.concatenate, zip(*parts, strict=True))
        width = values.shape[1]
        return _sum_by_cluster(codes, DesignBlock(values, np.arange(width), [], width), None)

    def merge_parts(parts: list[ClusterValues], later: list[ClusterValues]) -> list[ClusterValues]:
        parts += later
        is_small = sum(len(codes) for codes, _ in parts) <= 3 * max_cluster_count
        return parts if is_small else [combine_parts(parts)]

    parts = blocks.reduce_blocks(lambda block: list(iterate_values(block)), merge_parts)
    return (combine_parts(parts) if len(parts) > 1 else parts[0])[1]


def _sum_by_cluster(codes: Ints, rows: DesignBlock, multipliers: Floats | None) -> ClusterValues:
    if codes.max(initial=0) > 32 * len(codes):
        present, indices = np.unique(codes, return_inverse=True)
        indices += 1
    else:
        is_present = np.bincount(codes) > 0
        present, indices = is_present.nonzero()[0], is_present.cumsum()[codes]
    return present, rows.sum_by_group(CategoricalBlock(present, indices, multipliers))


def _iterate_score_sums(block: ScoreBlock) -> Iterator[ClusterValues]:
    multipliers = block.apply_sqrt_weights(block.errors)
    present, sums = _sum_by_cluster(block.clusters, block.rows, multipliers)
    yield present, sums[:, :-1]


def _iterate_cluster_grams(block: ScoreBlock) -> Iterator[ClusterValues]:
    """Yield each cluster's flattened Gram matrix of the transformed columns and the errors."""
    for part, basis in block.iterate_scores():
        order = np.argsort(block.clusters[part], kind="stable")
        present, starts = np.unique(block.clusters[part][order], return_index=True)
        rows = np.column_stack([basis, block.errors[part]])[order]
        grams = [cluster.T @ cluster for cluster in np.split(rows, starts)[1:]]
        yield present, np.reshape(grams, (len(present), rows.shape[1] ** 2))


def fit_prewhitening_filter(blocks: BlockReducer) -> Floats:
    """Return the transition matrix of a VAR(1) model of the scores."""
    gram, lagged_products = reduce_windows(
        blocks, _iterate_scores, 1, lambda u: np.array([u[:-1].T @ u[:-1], u[:-1].T @ u[1:]])
    ).total
    transition = np.linalg.pinv(gram, rcond=1e-12, hermitian=True) @ lagged_products
    spectral_radius = np.abs(np.linalg.eigvals(transition)).max(initial=0.0)
    return transition / max(1.0, spectral_radius / _MAX_SPECTRAL_RADIUS)


def select_lag_count(
    blocks: BlockReducer, row_count: int, direction: Floats, transition: Floats | None
) -> int:
    """Apply the rule of Newey and West (1994) to the filtered scores along `direction`."""
    order = int(transition is not None)
    max_lag = min(int((4 - order) * (row_count / 100) ** (2 / 9)), row_count - 2)
    lagged_direction = 0 * direction if transition is None else transition @ direction
    directions = np.column_stack([direction, lagged_direction])

    def sum_lagged_products(pairs: Floats, start: int) -> Floats:
        """For each lag, sum the products of the filtered series that end at `start` or later."""
        series = pairs[order:, 0] - pairs[: len(pairs) - order, 1]
        padded, later = np.append(np.zeros(max_lag), series), series[start:]
        return np.array(
            [later @ padded[max_lag + start - lag :][: len(later)] for lag in range(max_lag + 1)]
        )

    total, head, _ = reduce_windows(
        blocks,
        lambda block: (pairs for _, pairs in block.iterate_scores(block.errors, directions)),
        max_lag + order,
        lambda pairs: sum_lagged_products(pairs, max_lag),
    )
    autocovariances = total + sum_lagged_products(head, 0)
    variance = 2 * autocovariances.sum() - autocovariances[0]
    first_moment = 2 * np.arange(max_lag + 1) @ autocovariances
    bandwidth = 1.1447 * (row_count * (first_moment / variance) ** 2) ** (1 / 3) if variance else 0
    return int(min(bandwidth, row_count - 2, MAX_LAGS))


def _iterate_scores(block: ScoreBlock) -> Iterator[Floats]:
    return (scores for _, scores in block.iterate_scores(block.errors))


def compute_hac_meat(blocks: BlockReducer, lag_count: int, transition: Floats | None) -> Floats:
    """Return the estimate of Newey and West (1987) for the filtered scores. Bartlett weights on the
    autocovariances are equivalent to the cross-products of moving sums."""

    def accumulate_scores(scores: Floats) -> Floats:
        filtered = scores if transition is None else scores[1:] - scores[:-1] @ transition
        return np.cumsum(filtered, axis=0)

    def summarize_windows(scores: Floats) -> Floats:
        cumulative = accumulate_scores(scores)
        sums = cumulative[lag_count:].copy()
        sums[1:] -= cumulative[: max(len(sums) - 1, 0)]
        return sums.T @ sums

    max_lag = lag_count + (transition is not None)
    total, head, tail = reduce_windows(blocks, _iterate_scores, max_lag, summarize_windows)
    last = accumulate_scores(tail)
    partial_sums = np.vstack([accumulate_scores(head), last[-1:], last[-1:] - last[:-1]])
    return (total + partial_sums.T @ partial_sums) / (lag_count + 1)
