"""Generalised least squares: rows transformed to have uncorrelated errors of equal variance."""

import math
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np
lazy from scipy.linalg import solve_triangular

from hatmatrix.core import rank
from hatmatrix.core.design_block import BlockReducer, DesignBlock
from hatmatrix.core.mapped_blocks import MappedBlocks
from hatmatrix.core.moments import Moments, compute_moments
from hatmatrix.core.types import Floats
from hatmatrix.inference.influence import ResidualBlock
from hatmatrix.inference.windows import reduce_windows
from hatmatrix.solvers.least_squares import LeastSquaresSolution
from hatmatrix.solvers.scalar_minimization import (
    find_local_minima,
    refine_minima,
    select_candidate_minima,
)

_METADATA_COLUMNS = 5  # The columns appended to [X y], which are not whitened.


def _pack_block(block: ResidualBlock) -> Iterator[Floats]:
    metadata = block.fitted, block.residual, block.positions, block.ordinals, block.clusters
    for part, rows in block.iterate_parts():
        matrix = rows.to_dense()
        matrix = matrix if rows.weights is None else matrix * np.sqrt(rows.weights)[:, None]
        yield np.column_stack([matrix, *(column[part] for column in metadata)])


def _unpack_block(
    solution: LeastSquaresSolution, whitened: Floats, packed: Floats
) -> ResidualBlock:
    width = whitened.shape[1]
    fitted, residual = packed[:, width : width + 2].T
    errors = whitened @ np.append(-solution.shifted_coef, 1.0)
    rows, indices = DesignBlock(whitened, np.arange(width), [], width), packed[:, width + 2 :].T
    positions, ordinals, clusters = indices.astype(np.intp)
    return ResidualBlock(
        solution.shifted_covariance_factor, rows, errors, clusters, solution=solution,
        fitted=fitted, residual=residual, positions=positions, ordinals=ordinals,
    )  # fmt: skip


@dataclass(frozen=True, eq=False)
class Innovations:
    """Residual blocks with AR(1) errors, whitened by the Prais-Winsten transform."""

    blocks: BlockReducer
    solution: LeastSquaresSolution
    rho: float

    def reduce_blocks[Summary](
        self,
        summarize: Callable[[ResidualBlock], Summary],
        merge: Callable[[Summary, Summary], Summary],
    ) -> Summary:
        solution, rho = self.solution, self.rho

        def summarize_innovations(packed: Floats) -> Summary:
            rows = packed[:, :-_METADATA_COLUMNS]
            whitened = (rows[1:] - rho * rows[:-1]) / math.sqrt(1 - rho * rho)
            return summarize(_unpack_block(solution, whitened, packed[1:]))

        total, first, _ = reduce_windows(self.blocks, _pack_block, 1, summarize_innovations, merge)
        return merge(
            summarize(_unpack_block(solution, first[:, :-_METADATA_COLUMNS], first)), total
        )


@dataclass(frozen=True, eq=False)
class Decorrelated:
    """Residual blocks with the error covariance `lower @ lower.T`, whitened as a single block."""

    blocks: BlockReducer
    solution: LeastSquaresSolution
    lower: Floats

    def reduce_blocks[Summary](
        self,
        summarize: Callable[[ResidualBlock], Summary],
        merge: Callable[[Summary, Summary], Summary],
    ) -> Summary:
        packed = np.vstack(
            self.blocks.reduce_blocks(lambda block: list(_pack_block(block)), operator.iadd)
        )
        whitened = solve_triangular(self.lower, packed[:, :-_METADATA_COLUMNS], lower=True)
        return summarize(_unpack_block(self.solution, whitened, packed))


def compute_whitened_moments(
    blocks: BlockReducer, ols_moments: Moments, log_weight: float | None = None
) -> Moments:
    """Return the moments of whitened blocks, whose rows have the shift of `ols_moments`.

    `log_weight` is minus the log determinant of the errors' covariance, unless weights give it.
    The first column is no longer constant, so no centring is applied. It still represents the
    intercept, so the Cholesky factor has its usual interpretation.
    """
    whitened = compute_moments(MappedBlocks(blocks, lambda block: block.rows), intercept=False)
    before, after = (
        np.linalg.norm(moments.cholesky_factor, axis=0) for moments in (ols_moments, whitened)
    )
    norm_ratio = np.divide(after, before, out=np.ones(len(after)), where=before > 0)
    rank_tolerance = rank.RankTolerance(
        ols_moments.rank_tolerance.rounding_error * norm_ratio,
        ols_moments.rank_tolerance.floor * norm_ratio,
    )
    cholesky_factor, orthogonalizer = rank.triangularize(whitened.cholesky_factor, rank_tolerance)
    orthogonalizer[0] -= ols_moments.shift @ orthogonalizer
    log_weight = whitened.log_weight if log_weight is None else log_weight
    return replace(
        ols_moments,
        log_weight=log_weight,
        cholesky_factor=cholesky_factor,
        orthogonalizer=orthogonalizer,
        rank_tolerance=rank_tolerance,
    )


def compute_log_information(moments: Moments) -> float:
    """log det X'WX, the REML correction for the estimated coefficients."""
    return 2 * float(np.log(moments.cholesky_factor.diagonal()[:-1][~moments.aliased]).sum())


def estimate_rho(blocks: BlockReducer, row_count: int) -> float:
    """The REML estimate of the AR(1) correlation, from one pass over the least-squares
    residuals."""

    def iterate_orthonormal_rows(block: ResidualBlock) -> Iterator[Floats]:
        errors = block.errors / math.sqrt(block.solution.rss)
        for part, basis in block.iterate_scores():
            yield np.column_stack([basis, errors[part]])

    def compute_products(z: Floats) -> Floats:
        differences = np.diff(z, axis=0)
        return np.array([differences.T @ differences, differences.T @ z[:-1], z[:-1].T @ z[:-1]])

    (differences, cross, levels), first, _ = reduce_windows(
        blocks, iterate_orthonormal_rows, 1, compute_products
    )

    def compute_deviance(odds: float) -> float:
        one_minus_rho = 2 / (1 + odds)  # 1 - rho, without cancellation near a unit root
        innovation = one_minus_rho * (2 - one_minus_rho)
        gram = (
            differences + one_minus_rho * (cross + cross.T) + one_minus_rho**2 * levels
        ) / innovation + first.T @ first
        logs = 2 * np.log(np.linalg.cholesky(gram).diagonal())
        df = row_count - len(logs) + 1
        return df * logs[-1] + logs[:-1].sum() + (row_count - 1) * math.log(innovation)

    grid = np.geomspace(2e6, 2e-6, 61)
    scores = np.array([compute_deviance(odds) for odds in grid])
    odds = refine_minima(
        compute_deviance, grid, select_candidate_minima(scores, find_local_minima(scores)), 1e-6
    )
    # Comparing function values locates a minimum to half precision; a Newton step refines it.
    stencil = np.array([compute_deviance(odds * math.exp(4e-3 * k)) for k in range(-2, 3)])
    slope, curvature = stencil @ [1, -8, 0, 8, -1], stencil @ [-1, 16, -30, 16, -1]
    if curvature > abs(slope):
        odds *= math.exp(-4e-3 * slope / curvature)
    return 1 - 2 / (1 + odds)
