"""The least-squares component of a fit: moments, solution, covariance and residuals."""

import functools
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import numpy as np

from hatmatrix.core.design_block import BlockReducer, DesignBlock
from hatmatrix.core.mapped_blocks import MappedBlocks
from hatmatrix.core.moments import Moments
from hatmatrix.core.types import Floats, Mask
from hatmatrix.design.batch import Batch
from hatmatrix.design.clusters import encode_clusters
from hatmatrix.design.design import Design
from hatmatrix.design.frequency import FREQUENCY, MAX_COPIES, get_precisions, iterate_copies
from hatmatrix.design.model_frame import ModelFrame, concatenate_parts, copy_views, require_frame
from hatmatrix.errors import HatmatrixError
from hatmatrix.inference.covariance import RobustCovariance
from hatmatrix.inference.hypotheses import CoefficientEstimates
from hatmatrix.inference.influence import ResidualBlock
from hatmatrix.inference.selection import SelectionAdjustment
from hatmatrix.models.linear.equations import Equations
from hatmatrix.reporting.tables import Table
from hatmatrix.solvers.constrained import compute_column_norms
from hatmatrix.solvers.least_squares import LeastSquaresSolution, solve_moments
lazy from hatmatrix.inference.whitening import compute_whitened_moments


def build_residual_block(
    batch: Batch, solution: LeastSquaresSolution, weights: Floats | None
) -> ResidualBlock:
    shifted = batch.subtract_shift(solution.shift)
    rows = DesignBlock(
        shifted.dense, shifted.dense_columns, shifted.categoricals, shifted.width, weights
    )
    residual = rows.dot(np.append(-solution.shifted_coef, 1.0))
    errors = residual if weights is None else residual * np.sqrt(weights)
    ordinals = batch.first_ordinal + np.arange(len(batch))
    assert batch.y is not None
    return ResidualBlock(
        solution.shifted_covariance_factor,
        rows,
        errors,
        encode_clusters(batch, ordinals),
        solution=solution,
        fitted=batch.y - residual,
        residual=residual,
        positions=batch.positions,
        ordinals=ordinals,
    )


def map_residuals(
    frame: ModelFrame,
    solution: LeastSquaresSolution,
    get_weights: Callable[[Batch], Floats | None] = get_precisions,
) -> BlockReducer:
    """`get_weights` may be sent to other machines, so it must not reference the frame."""
    return MappedBlocks(
        frame, lambda batch: build_residual_block(batch, solution, get_weights(batch))
    )


class _CopiedResiduals(NamedTuple):
    """The residual blocks of a frame that has frequencies, with each row repeated."""

    frame: ModelFrame
    solution: LeastSquaresSolution

    def reduce_blocks(
        self, summarize: Callable[[Any], Any], merge: Callable[[Any, Any], Any]
    ) -> Any:
        solution = self.solution

        def summarize_copies(batch: Batch) -> Any:
            block = build_residual_block(batch, solution, get_precisions(batch))
            pieces = (
                replace(
                    block,
                    rows=block.rows.take(rows),
                    errors=block.errors[rows],
                    fitted=block.fitted[rows],
                    residual=block.residual[rows],
                    positions=block.positions[rows],
                    ordinals=ordinals,
                    clusters=block.clusters[..., rows],
                )
                for rows, ordinals in iterate_copies(batch)
            )
            return functools.reduce(merge, map(summarize, pieces))

        return self.frame.reduce_blocks(summarize_copies, merge)


class Whitener(Protocol):
    """Transforms the rows so that their errors are independent and of equal variance."""

    @property
    def mixes_rows(self) -> bool:
        """Whether each whitened row combines several rows of the data."""

    def whiten_residuals(
        self, frame: ModelFrame, solution: LeastSquaresSolution
    ) -> BlockReducer: ...

    def compute_log_weight(self, moments: Moments) -> float | None:
        """Return the log determinant of the precision matrix, or None if that is diagonal."""


@dataclass(frozen=True, eq=False, kw_only=True)
class LeastSquaresModel:
    """A solved weighted least-squares problem. For a model fitted by IRLS, `frame` yields the
    working response and weights at convergence, and `fixed_sigma` is any known dispersion's root.

    `active` marks the inequalities among the `constraints` that bind at the solution.
    """

    design: Design
    frame: ModelFrame | None
    moments: Moments
    solution: LeastSquaresSolution
    sandwich: RobustCovariance | None = None
    constraints: Equations | None = None
    active: Mask | None = None
    selection: SelectionAdjustment | None = None
    whitener: Whitener | None = None
    fixed_sigma: float | None = None

    @property
    def n(self) -> int:
        return self.moments.row_count

    @property
    def formula(self) -> str:
        return self.design.formula.text

    @property
    def mixes_rows(self) -> bool:
        return self.whitener is not None and self.whitener.mixes_rows

    @cached_property
    def estimates(self) -> CoefficientEstimates:
        df: float = self.n - self.solution.rank
        sigma, factor, pinned = math.sqrt(self.solution.rss / df) if df else math.nan, None, None
        if self.sandwich is not None:
            factor, df = self.sandwich.covariance_factor, self.sandwich.df
        if self.selection is not None:
            sigma, df = self.selection.sigma, self.selection.df
        if self.fixed_sigma is not None:
            is_clustered = self.sandwich is not None and self.sandwich.cluster_count
            sigma, df = self.fixed_sigma, df if is_clustered else math.inf
        if self.constraints is not None and self.active is not None:
            pinned = np.count_nonzero(self.constraints.system[self.active, :-1], axis=0) > 0
        norms = compute_column_norms(self.moments)
        return CoefficientEstimates(self.solution, norms, sigma, df, factor, pinned, self.selection)

    def get_frame(self, purpose: str) -> ModelFrame:
        return require_frame(self.frame, purpose)

    @property
    def has_too_many_copies(self) -> bool:
        """Whether the total frequency exceeds the limit for row-level results."""
        frame = self.frame
        if frame is None or FREQUENCY not in frame.variables.auxiliary:
            return False
        return self.n > MAX_COPIES + (frame.source.row_count or 0)

    def get_residuals(self, purpose: str, repeat: bool = True) -> BlockReducer:
        """Return the whitened rows as `ResidualBlock`s. Frequencies `repeat` each row."""
        frame = self.get_frame(purpose)
        if repeat and FREQUENCY in frame.variables.auxiliary:
            if self.has_too_many_copies:
                raise HatmatrixError(
                    f"The frequencies total {self.n:,} rows, and the limit for {purpose} is "
                    f"{MAX_COPIES:,} more than the data has."
                )
            return _CopiedResiduals(frame, self.solution)
        whiten = self.whitener.whiten_residuals if self.whitener else map_residuals
        return whiten(frame, self.solution)

    def collect_residuals(self, purpose: str, select: Callable[[ResidualBlock], Table]) -> Table:
        """Return a table with one row for each row of the data."""
        residuals = self.get_residuals(purpose, repeat=False)
        return concatenate_parts(
            residuals.reduce_blocks(lambda block: [copy_views(select(block))], operator.iadd)
        )

    def solve_moments(self, moments: Moments) -> LeastSquaresModel:
        """Return the model that follows from the moments of `frame` before whitening."""
        solution = self.solution if moments is self.moments else solve_moments(moments)
        model = replace(self, moments=moments, solution=solution, selection=None)
        if self.whitener is None:
            return model
        log_weight = self.whitener.compute_log_weight(moments)
        whitened = compute_whitened_moments(model.get_residuals("whitening"), moments, log_weight)
        return replace(model, moments=whitened, solution=solve_moments(whitened))

    def tabulate_observations(self) -> Table:
        row_count = self.n

        def tabulate_block(block: ResidualBlock) -> Table:
            table = {"row": block.positions, "fitted": block.fitted, "residual": block.residual}
            return table | block.compute_influence(row_count)

        return self.collect_residuals("observations", tabulate_block)

    def compute_dfbetas(self) -> Floats:
        row_count = self.n
        return self.collect_residuals(
            "dfbetas", lambda block: {"": block.compute_dfbetas(row_count)}
        )[""]

    def compute_press(self) -> float:
        return self.get_residuals("press").reduce_blocks(ResidualBlock.compute_press, operator.add)
