"""The data and options of the lasso and elastic net, checked and turned into a problem."""

from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
lazy from scipy import sparse as scipy_sparse

from hatmatrix.core.moments import MAX_COLUMNS
from hatmatrix.core.note import Note
from hatmatrix.core.types import Floats
from hatmatrix.data.frames import is_sparse
from hatmatrix.data.types import Folds, FormulaOrMatrix, TableLike
from hatmatrix.design.design import Design
from hatmatrix.design.model_frame import ModelFrame
from hatmatrix.errors import HatmatrixError
from hatmatrix.families.family import Family, get_family
from hatmatrix.models.family_errors import FamilyErrors
from hatmatrix.models.generalized.response import build_family_frame
from hatmatrix.models.shrinkage.penalty_options import Groups, PenaltyFactors, resolve_structure
from hatmatrix.models.shrinkage.predictor import GAUSSIAN, is_least_squares
from hatmatrix.models.shrinkage.sparse_rows import SparseRows
from hatmatrix.models.shrinkage.training_data import (
    compute_centered_moments,
    count_predictors,
    is_binary,
    load_rows,
    needs_rows,
)
from hatmatrix.models.training_summary import TrainingSummary, summarize_training
from hatmatrix.solvers.elastic_net.problems import GramSplits, RowSplits, Splits
lazy from hatmatrix.solvers.elastic_net.generalized import GeneralizedSplits

_MIN_CLASS_COUNT = 10
_MAX_SMALL_GRAM_WIDTH = 150  # up to this width the Gram matrix is faster even if n is smaller
_SWEEP_COST_PER_ROW = (
    60_000  # a path's sweeps over one sparse row, in the multiplications of a factor
)


@dataclass(frozen=True, eq=False)
class ElasticNetInput:
    """With a sparse X, `frame` covers y, the weights and the folds, and `sparse` is our copy."""

    design: Design
    frame: ModelFrame
    sparse: Any
    splits: Splits
    family: Family
    group_count: int
    notes: tuple[Note, ...]

    @property
    def errors(self) -> FamilyErrors:
        return FamilyErrors(self.frame.weighted, self.family.distribution)

    @property
    def is_wide(self) -> bool:
        """Whether the path should end early, before small penalties interpolate the rows.

        A square X does so only if it is too large to summarise, when that tail would take hours.
        """
        width = len(self.design.names) - self.design.intercept
        return width > self.frame.n or width == self.frame.n > MAX_COLUMNS

    @property
    def sparse_rows(self) -> SparseRows | None:
        return None if self.sparse is None else SparseRows(self.sparse, self.frame.design)

    def summarize_rows(self) -> TrainingSummary:
        training = summarize_training(self.frame)
        other_counts = dict(training.missing_counts)
        if self.sparse is None or not other_counts.pop("x1", 0):
            return training
        # The one predictor of `frame` stands for every column of X.
        entries = np.flatnonzero(np.isnan(self.sparse.data))
        numbers = Counter(self.sparse.indptr.searchsorted(entries, side="right").tolist())
        counts = Counter({f"x{number}": count for number, count in numbers.items()})
        counts.update(other_counts)
        return replace(training, missing_counts=dict(counts.most_common()))


def resolve_family(name: str, link: str | None, power: float | None) -> Family:
    if isinstance(name, str) and name.lower() == "negative_binomial":
        raise HatmatrixError(
            "family='negative_binomial' cannot be penalised. Use family='poisson', which estimates "
            "the same means."
        )
    return get_family(name, link, power=power)


def read_input(
    formula: FormulaOrMatrix,
    data: TableLike,
    folds: Folds | None = None,
    seed: int = 0,
    *,
    is_cross_validated: bool = True,
    family: Family = GAUSSIAN,
    penalty_factors: PenaltyFactors = None,
    groups: Groups = None,
    **frame_options: Any,
) -> ElasticNetInput:
    # A numeric vector needs no encoding, which would rebuild the design of a wide X.
    is_encoded = isinstance(data, np.ndarray) and data.ndim == 1 and data.dtype.kind in "fiu"
    options = {"distribution": (GAUSSIAN if is_encoded else family).distribution, **frame_options}
    sparse, notes = None, []
    if is_sparse(formula):
        sparse, missing_indicator = _copy_sparse_matrix(formula, frame_options["missing"])
        design = build_family_frame(np.broadcast_to(0.0, sparse.shape), data, **options).design
        frame = build_family_frame(missing_indicator[:, None], data, folds=folds, **options)
    else:
        frame = build_family_frame(formula, data, folds=folds, **options)
        design = frame.design
    count_predictors(frame)
    structure = resolve_structure(design, penalty_factors, groups)
    folds = folds if is_cross_validated else None
    splits: Splits
    # An orthonormal basis of dummies is dense, so groups gain nothing from sparsity.
    is_mostly_dummies = groups is None and 10 * len(design.layout.dense_indices) < len(design.names)
    width = len(structure.factors)
    if not is_least_squares(family):
        as_sparse = is_mostly_dummies and width > _MAX_SMALL_GRAM_WIDTH
        rows = load_rows(frame, folds, seed, sparse, as_sparse, family.distribution)
        _check_response_varies(design, family, rows.y)
        # Tall data is read by column many times over.
        is_tall = isinstance(rows.matrix, np.ndarray) and len(rows.y) > width
        matrix = np.asfortranarray(rows.matrix) if is_tall else rows.matrix
        splits = GeneralizedSplits(
            matrix, rows.y, rows.weights, rows.folds, structure, frame.splits, family, rows.offset
        )
        count = min(np.count_nonzero(rows.y), np.count_nonzero(1 - rows.y))
        if (
            folds is not None
            and is_binary(family.distribution, rows.y)
            and count < _MIN_CLASS_COUNT
        ):
            notes.append(Note("shrinkage.rare_class", count=count))
    elif sparse is not None or _prefers_rows(frame, width, is_mostly_dummies):
        rows = load_rows(frame, folds, seed, sparse, as_sparse=is_mostly_dummies)
        splits = RowSplits(rows.matrix, rows.y, rows.weights, rows.folds, structure, frame.splits)
    else:
        moments = compute_centered_moments(frame, folds, seed, refine=False)
        splits = GramSplits(moments.plain, structure, frame.splits)
    group_count = len(structure.groups.membership.edges) - 1 if structure.groups else 0
    return ElasticNetInput(design, frame, sparse, splits, family, group_count, tuple(notes))


def _check_response_varies(design: Design, family: Family, y: Floats) -> None:
    """Reject a constant response at the boundary of the family, whose intercept is infinite."""
    with np.errstate(all="ignore"):
        is_infinite = not np.ptp(y) and not np.isfinite(family.link.apply(y[:1])).all()
    if is_infinite and design.response:
        raise HatmatrixError(
            f"{design.response.text} is {y[0]:g} in every row, so the {family.distribution.name} "
            "family has no finite estimate."
        )


def _prefers_rows(frame: ModelFrame, width: int, is_mostly_dummies: bool) -> bool:
    rows = frame.source.row_count or np.inf
    is_sparse_faster = is_mostly_dummies and _SWEEP_COST_PER_ROW * rows < width**3
    return width > _MAX_SMALL_GRAM_WIDTH and (is_sparse_faster or needs_rows(frame))


def _copy_sparse_matrix(matrix: Any, missing: str) -> tuple[Any, Floats]:
    """The matrix by columns, and a vector that is NaN for the rows with a missing value."""
    if matrix.ndim != 2 or matrix.dtype.kind == "c" or not matrix.shape[1]:
        raise HatmatrixError(f"X must be a real matrix, not {matrix.dtype} {matrix.shape}.")
    copy = scipy_sparse.csc_array(matrix, dtype=np.float64, copy=True)
    copy.sum_duplicates()
    if max(copy.nnz, *copy.shape) < 2**31:  # shorter indices are faster to read
        copy.indices, copy.indptr = copy.indices.astype(np.int32), copy.indptr.astype(np.int32)
    is_invalid = ~np.isfinite(copy.data) if missing == "error" else np.isinf(copy.data)
    if len(entries := np.flatnonzero(is_invalid)):
        first = entries[np.argmin(copy.indices[entries])]
        problem = "missing" if np.isnan(copy.data[first]) else "infinite"
        column = np.searchsorted(copy.indptr, first, side="right")
        raise HatmatrixError(f"'x{column}' is {problem} in row {copy.indices[first]}.")
    missing_indicator = np.zeros(copy.shape[0])
    missing_indicator[copy.indices[np.isnan(copy.data)]] = np.nan
    return copy, missing_indicator
