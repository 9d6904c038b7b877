"""A design joined to its data: the rows that a model is fitted to."""

import copy
import functools
import itertools
import numbers
import operator
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import numpy as np

from hatmatrix.core.design_block import CategoricalBlock, DesignBlock
from hatmatrix.core.folds import FoldSplits
from hatmatrix.core.moments import (
    MAX_COLUMNS,
    GroupMoments,
    Moments,
    compute_group_moments,
    compute_moments,
)
from hatmatrix.core.types import Floats, Ints
from hatmatrix.data.source import Chunk, Source, SourceUnavailableError
from hatmatrix.data.values import Values
from hatmatrix.design.batch import Batch, ModelVariables, build_batch
from hatmatrix.design.block_size import choose_block_rows
from hatmatrix.design.design import Design
from hatmatrix.design.fold_assignment import (
    check_fold_memory,
    create_label_assigner,
    create_random_assigner,
    has_missing_values,
)
from hatmatrix.design.frequency import FREQUENCY, count_rows, sum_log_precisions
from hatmatrix.design.missing_values import count_missing_values
from hatmatrix.design.scan import scan_source
from hatmatrix.errors import HatmatrixError, check_count
from hatmatrix.runtime.memory_limit import CollectedArrays


class _ChunkRecord(NamedTuple):
    """What one chunk contained on a pass."""

    start: int
    used: int  # with frequencies, the number of copies
    dropped: int
    checksum: Floats | None
    missing_counts: dict[str, int] | None


@dataclass(eq=False)
class ModelFrame:
    """Rows to map, reduce or materialize. `n` and `n_dropped` are known after the first pass."""

    design: Design
    source: Source
    variables: ModelVariables
    chunk_rows: int = 0
    #: The training and test sets of the groups that `assign_groups` assigns.
    splits: FoldSplits = field(default=FoldSplits(), kw_only=True)
    _transforms: tuple[Callable[[Any], DesignBlock], ...] = field(default=(), init=False)
    _records: list[_ChunkRecord] | None = field(default=None, init=False)
    _only_batch: Batch | None = field(default=None, init=False)

    def __post_init__(self) -> None:
        self.chunk_rows = self.chunk_rows or choose_block_rows(self.design, self.source)

    @property
    def n(self) -> int:
        return sum(record.used for record in self._load_records())

    @property
    def n_dropped(self) -> int:
        return sum(record.dropped for record in self._load_records())

    @property
    def missing_counts(self) -> dict[str, int]:
        """The number of missing values in the dropped rows by column, largest first."""
        return _sum_missing_counts(self._load_records())

    @property
    def weighted(self) -> bool:
        """Whether the rows have weights other than their frequencies."""
        weights, frequency = self.variables.weights, self.variables.auxiliary.get(FREQUENCY)
        return weights is not None and (frequency is None or weights != frequency.node)

    def reduce_blocks[S](self, summarize: Callable[[Batch], S], merge: Callable[[S, S], S]) -> S:
        """Summarize each block, and merge the summaries in row order.

        The functions may be sent to other machines, so they must not reference this frame.
        """
        for transform in reversed(self._transforms):
            summarize = functools.partial(_summarize_transformed, summarize, transform)
        if self._only_batch is not None:
            return summarize(self._only_batch)
        design, model_variables, is_snapshot = self.design, self.variables, self.source.is_snapshot
        first_ordinals = self._compute_first_ordinals() if self._records else {}
        first_batch: list[Batch] = []

        def visit_chunk(chunk: Chunk) -> tuple[S, list[_ChunkRecord]]:
            batch = build_batch(design, chunk, model_variables)
            batch.first_ordinal = first_ordinals.get(chunk.start, chunk.start)
            if is_snapshot and not chunk.start:
                first_batch.append(batch)
            else:
                batch.is_overwritable = True
            checksum = None if is_snapshot else batch.compute_checksum()
            missing_counts = (
                count_missing_values(batch, model_variables) if batch.dropped_count else None
            )
            record = _ChunkRecord(
                chunk.start, count_rows(batch), batch.dropped_count, checksum, missing_counts
            )
            return summarize(batch), [record]

        def merge_results(a: Any, b: Any) -> tuple[S, list[_ChunkRecord]]:
            a[1].extend(b[1])
            return merge(a[0], b[0]), a[1]

        summary, records = scan_source(self.source, visit_chunk, merge_results, self.chunk_rows)
        self._check_records(records)
        self._records = records
        if first_batch and len(records) == 1:
            self._only_batch = first_batch[0]
        return summary

    def map_blocks(self, transform: Callable[[Batch], DesignBlock]) -> Self:
        """Return a frame whose passes see `transform(block)` in place of each block.

        `transform` runs lazily on each pass. It must not modify its argument or reference this
        frame. `design`, `n` and `n_dropped` still describe the original blocks.
        """
        mapped = copy.copy(self)
        mapped._transforms += (transform,)
        return mapped

    def materialize_rows(self) -> DesignBlock:
        """Return all rows as one block, or raise an error if that would exceed the memory limit."""

        def extract_arrays(block: DesignBlock) -> tuple[CollectedArrays, DesignBlock]:
            arrays: dict[str, Any] = {"dense": block.dense, "weights": block.weights}
            for index, categorical in enumerate(block.categoricals):
                arrays |= {
                    f"codes {index}": categorical.codes,
                    f"values {index}": categorical.values,
                }
            present = {name: array for name, array in arrays.items() if array is not None}
            return CollectedArrays.from_arrays(copy_views(present), 2), DesignBlock.take(
                block, np.arange(0)
            )

        collected, layout = self.reduce_blocks(
            extract_arrays, lambda a, b: (a[0].merge(b[0]), a[1])
        )
        arrays = concatenate_parts(collected.parts)
        categoricals = [
            CategoricalBlock(
                categorical.columns, arrays[f"codes {index}"], arrays.get(f"values {index}")
            )
            for index, categorical in enumerate(layout.categoricals)
        ]
        return replace(
            layout, dense=arrays["dense"], categoricals=categoricals, weights=arrays.get("weights")
        )

    def collect_arrays(
        self, extract: Callable[[Batch], Mapping[str, Any]], copies: float = 6
    ) -> dict[str, Any]:
        """Concatenate the arrays that `extract` returns for each block.

        Raises an error if `copies` copies of the result would exceed the memory limit.
        """
        collected = self.reduce_blocks(
            lambda batch: CollectedArrays.from_arrays(copy_views(extract(batch)), copies),
            CollectedArrays.merge,
        )
        return concatenate_parts(collected.parts)

    def summarize_values(self, label: str, extract: Callable[[Batch], Floats]) -> Values:
        """Return statistics, over the rows used, of the array that `extract` gives for a block."""
        return Values(
            label, lambda f, merge: self.reduce_blocks(lambda batch: f(extract(batch)), merge)
        )

    def replace_design(self, design: Design) -> ModelFrame:
        """Return the same rows under a design that has a subset of the terms."""
        current = {f"({index})": variable for index, variable in enumerate(self.design.variables)}
        omitted = {name: v for name, v in current.items() if v not in design.variables}
        model_variables = replace(self.variables, auxiliary={**self.variables.auxiliary, **omitted})
        return ModelFrame(design, self.source, model_variables, splits=self.splits)

    def check_width(self) -> None:
        if len(self.design.names) > MAX_COLUMNS:
            widest = max(self.design.terms, key=lambda term: len(term.columns))
            detail = f" ({len(widest.columns):,} from {widest.label!r})" * (len(widest.columns) > 1)
            raise HatmatrixError(
                f"The model has {len(self.design.names):,} columns{detail}, and the limit for "
                f"least squares is {MAX_COLUMNS:,}. For wide data use ridge or lasso."
            )

    def compute_moments(self) -> Moments:
        self.check_width()
        moments = compute_moments(
            self,
            self.design.intercept,
            self.design.tolerance,
            names=self.design.names_with_response,
        )
        if FREQUENCY not in self.variables.auxiliary:
            return moments
        log_weight = self.reduce_blocks(sum_log_precisions, operator.add) if self.weighted else 0.0
        return replace(moments, row_count=self.n, log_weight=log_weight)

    def assign_groups(
        self, folds: Any, seed: Any, optimistic: bool = False
    ) -> tuple[int, Callable[[Batch], Ints]]:
        """Return the number of groups, and a function that gives the group of each row of a block.

        `splits` maps folds to these groups. For a count of folds, the group depends on the row's
        ordinal among the rows used, which takes a counting pass if rows may be dropped. If
        `optimistic`, only the first block in memory is checked for missing values.
        """
        seed = check_count("seed", seed, least=0)
        if not isinstance(folds, numbers.Real):
            return create_label_assigner(self.variables)
        count, row_count = check_count("folds", folds, least=2), self.source.row_count
        if row_count is None:
            needs_count = not optimistic
        else:
            chunk = self.source.head()
            needs_count = self.weighted or has_missing_values(
                chunk.slice_rows(0, self.chunk_rows) if optimistic else chunk
            )
        if needs_count or self._records:
            row_count = self.n
        if row_count is not None:
            count = min(count, max(row_count, 2))
        return count, create_random_assigner(count, seed)

    def compute_fold_moments(self, folds: Any, seed: Any, refine: bool = True) -> GroupMoments:
        """Compute the moments of each group that `assign_groups` assigns."""
        self.check_width()
        design = self.design
        if self._records is None and (row_count := self.source.row_count) is not None:
            # Each block produces a matrix per fold, which only a longer block amortizes.
            self.chunk_rows = max(self.chunk_rows, min(30 * len(design.names), row_count // 8))
        count, assign_groups = self.assign_groups(folds, seed, optimistic=True)
        was_counted = self._records is not None or not isinstance(folds, numbers.Real)
        check_fold_memory(count, len(design.names))
        groups = compute_group_moments(
            self,
            design.intercept,
            design.tolerance,
            assign_groups,
            count,
            refine,
            design.names_with_response,
        )
        is_misnumbered = any(itertools.starmap(operator.ne, self._compute_first_ordinals().items()))
        if not was_counted and (is_misnumbered or 2 <= self.n < count):
            return self.compute_fold_moments(folds, seed, refine)
        return groups

    def _load_records(self) -> list[_ChunkRecord]:
        if self._records is None:
            self.reduce_blocks(lambda batch: None, lambda a, b: None)
        return self._records or []

    def _compute_first_ordinals(self) -> dict[int, int]:
        """Map each chunk's start to the number of usable rows before it."""
        records = self._records or []
        counts = itertools.accumulate((record.used for record in records), initial=0)
        return {record.start: count for record, count in zip(records, counts, strict=False)}

    def _check_records(self, records: list[_ChunkRecord]) -> None:
        if self._records is not None and not _have_same_rows(self._records, records):
            raise SourceUnavailableError(
                "The data has changed since this model was fitted, and this result needs the "
                "rows again. Fit again, or fit to a copy."
            )
        if not any(record.used for record in records):
            dropped, cause = sum(record.dropped for record in records), ""
            if dropped:
                column = next(iter(_sum_missing_counts(records)), None)
                cause = f": {dropped:,} have a missing value"
                cause += "" if column is None else f", most often in {column!r}"
            if self.variables.weights is not None:
                cause += f"{', and any others' if dropped else ': any rows'} have weight 0"
            raise HatmatrixError(f"There are no rows to fit{cause}.")


def require_frame(frame: ModelFrame | None, purpose: str) -> ModelFrame:
    if frame is None:
        raise HatmatrixError(f"A loaded model has no data, which is needed for {purpose}.")
    return frame


def copy_views(arrays: Mapping[str, Any]) -> dict[str, Any]:
    """Copy each array that is a view, which would keep its whole block alive."""
    return {name: array if array.base is None else array.copy() for name, array in arrays.items()}


def concatenate_parts(parts: list[dict[str, Any]]) -> dict[str, Any]:
    """Concatenate the arrays of each name, and remove them from `parts`."""
    return {name: np.concatenate([part.pop(name) for part in parts]) for name in list(parts[0])}


def _summarize_transformed[S](
    summarize: Callable[[Any], S], transform: Callable[[Any], DesignBlock], block: DesignBlock
) -> S:
    return summarize(transform(block))


def _sum_missing_counts(records: list[_ChunkRecord]) -> dict[str, int]:
    if not (parts := [record.missing_counts for record in records if record.missing_counts]):
        return {}
    totals = parts[0] if len(parts) == 1 else functools.reduce(operator.iadd, map(Counter, parts))
    return dict(sorted(totals.items(), key=lambda item: (-item[1], item[0])))


def _have_same_rows(before: list[_ChunkRecord], after: list[_ChunkRecord]) -> bool:
    if [record[:3] for record in before] != [record[:3] for record in after]:
        return False
    if after[0].checksum is None:
        return True
    old, new = (np.array([record.checksum for record in records]) for records in (before, after))
    # A sum may round differently on another thread or machine.
    return bool((np.abs(new - old) <= 1e-14 * np.abs(old).max(axis=0)).all())
