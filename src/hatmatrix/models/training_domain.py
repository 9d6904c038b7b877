"""The domain of the training data, which distinguishes interpolation from extrapolation."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from hatmatrix.core.types import Floats, Ints, Mask
from hatmatrix.data.source import Categorical, Chunk, MatrixColumns
from hatmatrix.design.batch import Batch
from hatmatrix.design.model_frame import ModelFrame

_MAX_LOOPED_INPUTS = 100


@dataclass(frozen=True)
class VariableRange:
    """A numeric input's range and unweighted sum, and whether it takes any value in between."""

    low: float
    high: float
    total: float
    count: int
    has_interior: bool

    @property
    def mean(self) -> float:
        return self.total / self.count


def _stack_inputs(batch: Batch, names: list[str]) -> Floats:
    """Return a matrix with one row for each input, to vectorize over many inputs."""
    columns = batch.chunk.columns
    if (
        isinstance(columns, MatrixColumns)
        and len(names) > _MAX_LOOPED_INPUTS
        and list(columns.column_indices) == names
    ):
        rows = columns.matrix if batch.kept_rows is None else columns.matrix[batch.kept_rows]
        return np.asarray(rows[:, list(columns.column_indices.values())].T, dtype=np.float64)
    stack = np.array([batch.get_input(name) for name in names], dtype=np.float64)
    return stack.reshape(len(names), len(batch))


class _DomainSummary(NamedTuple):
    """`TrainingDomain`, with the fields of `VariableRange` as arrays over the numeric inputs."""

    low: Floats
    high: Floats
    total: Floats
    value_count: Ints
    has_interior: Mask
    labels: dict[str, str]
    leverage: float

    @staticmethod
    def from_batch(
        batch: Batch, numeric_names: list[str], leverage: Floats | None
    ) -> _DomainSummary:
        x, labels = _stack_inputs(batch, numeric_names), {}
        low = np.fmin.reduce(x, axis=1, initial=np.inf)
        high = np.fmax.reduce(x, axis=1, initial=-np.inf)
        total, count = x.sum(axis=1), np.full(len(x), len(batch))
        if np.isnan(total).any():
            total, count = np.nansum(x, axis=1), (x == x).sum(axis=1)
        has_interior = ((x > low[:, None]) & (x < high[:, None])).any(axis=1)
        for name, column in batch.chunk.columns.items() if len(batch) else ():
            if isinstance(column, Categorical) and name in batch.design.inputs:
                first = column.codes[batch.positions[0] - batch.chunk.start]
                labels[name] = column.levels[first] if column.levels else ""
        max_leverage = 0.0 if leverage is None else float(leverage.max(initial=0.0))
        return _DomainSummary(low, high, total, count, has_interior, labels, max_leverage)

    def merge(self, other: _DomainSummary) -> _DomainSummary:
        low, high = np.minimum(self.low, other.low), np.maximum(self.high, other.high)
        bounds = np.array([self.low, self.high, other.low, other.high])
        return _DomainSummary(
            low,
            high,
            self.total + other.total,
            self.value_count + other.value_count,
            self.has_interior | other.has_interior | ((bounds > low) & (bounds < high)).any(axis=0),
            other.labels | self.labels,
            max(self.leverage, other.leverage),
        )


@dataclass(frozen=True, eq=False)
class TrainingDomain:
    """The range of each numeric input, the label that each other input has in the first row, and
    the largest leverage (before weighting)."""

    spans: dict[str, VariableRange]
    labels: dict[str, str]
    leverage: float

    @property
    def ranges(self) -> dict[str, tuple[float, float]]:
        return {name: (span.low, span.high) for name, span in self.spans.items()}

    @staticmethod
    def from_frame(
        frame: ModelFrame, compute_leverage: Callable[[Batch], Floats | None]
    ) -> TrainingDomain:
        numeric_names = _select_numeric(frame.source.head(), frame.design.inputs)
        summary = frame.reduce_blocks(
            lambda batch: _DomainSummary.from_batch(batch, numeric_names, compute_leverage(batch)),
            _DomainSummary.merge,
        )
        spans = zip(
            numeric_names,
            map(VariableRange, *(field.tolist() for field in summary[:5]), strict=False),
            strict=True,
        )
        return TrainingDomain(
            {name: span for name, span in spans if span.count}, summary.labels, summary.leverage
        )

    @cached_property
    def _limits(self) -> Floats:
        return np.array(list(self.ranges.values())).reshape(-1, 2)

    def find_extrapolated(self, batch: Batch, leverage: Floats | None) -> Mask:
        names, limits = _select_numeric(batch.chunk, self.spans), self._limits
        if len(names) < len(limits):  # The levels of factor(x) may be given as text.
            limits = limits[np.isin(list(self.spans), names)]
        x = _stack_inputs(batch, names)
        is_outside: Any = ((x < limits[:, :1]) | (x > limits[:, 1:])).any(axis=0)
        return (
            is_outside if leverage is None else is_outside | (leverage > self.leverage * (1 + 1e-6))
        )


def _select_numeric(chunk: Chunk, names: Iterable[str]) -> list[str]:
    categorical = {
        name for name, column in chunk.columns.items() if isinstance(column, Categorical)
    }
    return [name for name in names if name not in categorical]
