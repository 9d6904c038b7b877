"""The robust covariance of any model, from its bread factor and blocks of scores."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from hatmatrix.core.design_block import BlockReducer
from hatmatrix.core.mapped_blocks import MappedBlocks
from hatmatrix.core.types import Floats
from hatmatrix.errors import HatmatrixError, check_choice, check_count
from hatmatrix.inference import sandwich
from hatmatrix.inference.scores import ScoreBlock

COVARIANCES = ("classical", "HC0", "HC1", "HC2", "HC3", "HAC")
_MAX_CLUSTER_VALUES = 50_000_000
# With fewer rows per coefficient the prewhitening filter overfits.
_MIN_PREWHITENING_RATIO = 2


class CovarianceUnavailableError(HatmatrixError):
    """The covariance of this model cannot be estimated from these clusters."""


@dataclass(frozen=True)
class CovarianceSpec:
    """The `covariance=` and `lags=` arguments, and the number of levels of each `cluster=` column.

    `default_cluster_kind` replaces "classical" if there are clusters. If `uses_min_cluster_count`,
    every term of a multi-way covariance has the factor G / (G - 1) of the smallest cluster count G,
    as in fixest, and otherwise that of its own count, as in R's sandwich.
    """

    kind: str = "classical"
    lags: int | None = None
    cluster_counts: tuple[int, ...] = ()
    default_cluster_kind: str = "HC1"
    uses_min_cluster_count: bool = False

    def __post_init__(self) -> None:
        check_choice("covariance", self.kind, COVARIANCES)
        if self.lags is not None and self.kind != "HAC":
            raise HatmatrixError(f'lags={self.lags!r} needs covariance="HAC", not "{self.kind}".')
        if self.cluster_counts and self.kind == "HAC":
            raise HatmatrixError('cluster goes with covariance="HC0" to "HC3", not with "HAC".')
        if min(self.cluster_counts, default=2) < 2:
            raise HatmatrixError("cluster has one value in the rows used, and needs at least two.")

    @property
    def is_robust(self) -> bool:
        return self.kind != "classical" or bool(self.cluster_counts)


@dataclass(frozen=True, eq=False, kw_only=True)
class EstimatingEquations:
    """`blocks` yields `ScoreBlock`s that share `bread_factor`. `sigma` is the scale of the errors.

    `parameter_count` is k in the small-sample factors n / (n - k) and (n - 1) / (n - k) of HC1: the
    rank, the effective degrees of freedom of a penalised fit, or a count with absorbed effects.
    `get_hac_direction` gives the combination of transformed scores that selects the lags of HAC;
    the default is their sum.
    """

    blocks: BlockReducer
    bread_factor: Floats
    row_count: int
    parameter_count: float
    sigma: float
    get_hac_direction: Callable[[], Floats] | None = None

    @property
    def df_residual(self) -> int:
        return round(self.row_count - self.parameter_count)


@dataclass(frozen=True, eq=False)
class RobustCovariance:
    """The covariance of the coefficients is F F' for F = `bread_factor @ covariance_factor`.

    `df` is that of t and F tests. `cluster_count` is the smallest of `multiway_counts`, if there
    are several. `is_clipped` is true if negative eigenvalues of a multi-way meat were set to 0.
    """

    kind: str
    covariance_factor: Floats
    df: int
    cluster_count: int = 0
    lag_count: int = 0
    prewhitened: bool = False
    multiway_counts: tuple[int, ...] = ()
    is_clipped: bool = False

    def describe(self) -> str:
        details = [self.kind]
        if self.cluster_count:
            counts = self.multiway_counts or (self.cluster_count,)
            details.append(" by ".join(f"{count:,}" for count in counts) + " clusters")
        details += [f"{self.lag_count} lags"] * (self.kind == "HAC")
        details += ["prewhitened"] * self.prewhitened
        details += ["negative eigenvalues set to 0"] * self.is_clipped
        return f"Robust standard errors ({', '.join(details)})"


def estimate_covariance(
    equations: EstimatingEquations, spec: CovarianceSpec
) -> RobustCovariance | None:
    """Return the covariance that `spec` requests, or None for the model-based covariance."""
    if not spec.is_robust:
        return None
    if spec.cluster_counts:
        return _estimate_cluster_covariance(equations, spec)
    if spec.kind == "HAC":
        return _estimate_hac_covariance(equations, spec.lags)
    meat = sandwich.compute_hc_meat(equations.blocks, spec.kind, equations.sigma)
    if spec.kind == "HC1":
        meat *= equations.row_count / (equations.row_count - equations.parameter_count)
    return RobustCovariance(spec.kind, sandwich.factor_meat(meat), equations.df_residual)


def _estimate_hac_covariance(equations: EstimatingEquations, lags: int | None) -> RobustCovariance:
    """Without `lags`, a VAR(1) prewhitens the scores and the data select the number of lags."""
    blocks, row_count, transition = equations.blocks, equations.row_count, None
    rank = equations.bread_factor.shape[1]
    if lags is None:
        if row_count >= _MIN_PREWHITENING_RATIO * rank:
            transition = sandwich.fit_prewhitening_filter(blocks)
        direction = equations.get_hac_direction() if equations.get_hac_direction else np.ones(rank)
        lags = sandwich.select_lag_count(blocks, row_count, direction, transition)
    else:
        lags = check_count("lags", lags, least=0, most=min(row_count - 1, sandwich.MAX_LAGS))
    factor = sandwich.factor_meat(sandwich.compute_hac_meat(blocks, lags, transition))
    if transition is not None:
        factor = np.linalg.solve(np.eye(rank) - transition.T, factor)
    return RobustCovariance("HAC", factor, equations.df_residual, 0, lags, transition is not None)


def _estimate_cluster_covariance(
    equations: EstimatingEquations, spec: CovarianceSpec
) -> RobustCovariance:
    """Several dimensions combine by inclusion-exclusion (Cameron, Gelbach and Miller, 2011)."""
    kind = spec.default_cluster_kind if spec.kind == "classical" else spec.kind
    counts, row_count, rank = (
        spec.cluster_counts,
        equations.row_count,
        len(equations.bread_factor.T),
    )
    max_count, min_count = min(math.prod(counts), row_count), min(counts)
    if kind in sandwich.LEVERAGE_POWERS and max_count * rank**2 > _MAX_CLUSTER_VALUES:
        raise CovarianceUnavailableError(
            f"{kind} needs a {rank} by {rank} matrix for each of {max_count:,} clusters, which "
            f'exceeds the limit of {_MAX_CLUSTER_VALUES:,} values. Use covariance="HC1".'
        )
    meat, is_multiway, is_clipped = np.zeros((rank, rank)), len(counts) > 1, False
    for is_included in itertools.islice(itertools.product((0, 1), repeat=len(counts)), 1, None):
        blocks, shape = equations.blocks, tuple(itertools.compress(counts, is_included))
        if len(shape) < len(counts):
            blocks = MappedBlocks(blocks, partial(_select_dimensions, counts, is_included))
        term, count = sandwich.compute_cluster_meat(
            blocks, kind, equations.bread_factor, equations.sigma, min(math.prod(shape), row_count)
        )
        if kind not in sandwich.LEVERAGE_POWERS:
            count = min_count if spec.uses_min_cluster_count else count
            term *= count / (count - 1)
        meat += term if len(shape) % 2 else -term
    if kind == "HC1":
        meat *= (row_count - 1) / (row_count - equations.parameter_count)
    if is_multiway:
        eigenvalues, eigenvectors = np.linalg.eigh(meat)
        if is_clipped := bool(eigenvalues.min(initial=0) < -1e-10 * eigenvalues.max(initial=0)):
            meat = (eigenvectors * np.maximum(eigenvalues, 0.0)) @ eigenvectors.T
    factor = sandwich.factor_meat(meat, equations.sigma)
    if not factor.size:
        raise CovarianceUnavailableError(
            "The clustered covariance has no positive variance, as when each cluster has "
            f"coefficients of its own ({min_count:,} clusters). Use another cluster column."
        )
    return RobustCovariance(
        kind, factor, min_count - 1, min_count, 0, False, counts * is_multiway, is_clipped
    )


def _select_dimensions(
    counts: tuple[int, ...], is_included: tuple[int, ...], block: ScoreBlock
) -> ScoreBlock:
    codes = tuple(itertools.compress(np.unravel_index(block.clusters, counts), is_included))
    clusters = np.ravel_multi_index(codes, tuple(itertools.compress(counts, is_included)))
    return ScoreBlock(block.bread_factor, block.rows, block.errors, np.asarray(clusters))
