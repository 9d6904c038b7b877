"""Run-time values of expressions, and conversions between their types.

A value is a `Column`, a scalar (float64, bool, str or None) or a list of scalars. The missing
scalar is NaN.
"""

import functools
import itertools
from typing import Any

import numpy as np

from hatmatrix.core.types import Floats
from hatmatrix.data.columns import MAX_EXACT_INTEGER, convert_to_categorical, format_label
from hatmatrix.data.source import LOGICAL_LEVELS, Categorical
from hatmatrix.errors import HatmatrixError, suggest_choice
from hatmatrix.formula.parser import Node

_UNKNOWN_CODE = -2
_LOGICAL_NUMBERS = {"FALSE": 0.0, "TRUE": 1.0}


class InvalidValueError(HatmatrixError):
    """An invalid value at index `row` of a chunk. The caller adds the row label."""

    def __init__(self, problem: str, row: int = 0, remedy: str = "") -> None:
        super().__init__(problem)
        self.problem, self.row, self.remedy = problem, row, remedy


def build_logical(truth: Any, missing: Any) -> Categorical:
    return Categorical(np.where(missing, -1, truth), LOGICAL_LEVELS, declared=True)


def is_logical(labels: Categorical) -> bool:
    """Return whether all levels are TRUE or FALSE. Reference grids pass such columns as text."""
    return len(labels.levels) <= 2 and all(level in LOGICAL_LEVELS for level in labels.levels)


def is_text(value: Any) -> bool:
    return isinstance(value, str) or (isinstance(value, Categorical) and not is_logical(value))


def is_per_row(value: Any) -> bool:
    return np.ndim(value.codes if isinstance(value, Categorical) else value) > 0


def convert_to_labels(value: Any) -> Categorical:
    """Convert a column to labels, or a scalar to labels with a zero-dimensional code."""
    if isinstance(value, Categorical):
        return value
    if value is None or isinstance(value, list | tuple) or np.ndim(value) > 1:
        raise TypeError
    if np.ndim(value):
        return convert_to_categorical(value)
    return Categorical(np.array(0 if value == value else -1), (format_label(value),))


def convert_to_numbers(value: Any, node: Node) -> Any:
    """Convert the value of `node` to float64. Logicals become 0 and 1, and labels are parsed."""
    if isinstance(value, Categorical):
        if is_logical(value):
            return np.array([*map(_LOGICAL_NUMBERS.get, value.levels), np.nan])[value.codes]
        numbers = parse_levels(value.levels)
        reject_levels(value, np.isnan(numbers), f"{node.text!r} must be numbers, but holds")
        return np.append(numbers, np.nan)[value.codes]
    if value is None or isinstance(value, str | list | tuple):
        raise HatmatrixError(f"{node.text} is not a number.")
    return np.asarray(value, dtype=np.float64)[()]


def reject_levels(labels: Categorical, invalid: Any, problem: str, remedy: str = "") -> None:
    """Raise `InvalidValueError` at the first row whose level is in the mask `invalid`."""
    if len(rows := np.flatnonzero(np.append(invalid, False)[labels.codes])):
        level = labels.levels[labels.codes.flat[rows[0]]]
        raise InvalidValueError(f"{problem} {level!r}", int(rows[0]), remedy)


def parse_label(label: str) -> float:
    """Return the number that `label` spells, or NaN."""
    try:
        return np.nan if "_" in label else float(label)
    except ValueError:
        return np.nan


def parse_levels(levels: tuple[str, ...]) -> Floats:
    return np.fromiter(map(parse_label, levels), np.float64, len(levels))


def _find_equivalent_label(label: str) -> str | None:
    """Return the label of the same number stored in another dtype.

    float32 0.1 is "0.1", or "0.100000001490116" after conversion to float64. An integer above
    2**53 is rounded in float64.
    """
    number = parse_label(label)
    if abs(number) >= MAX_EXACT_INTEGER:
        return format_label(number)
    if number != number or number.is_integer():
        return None
    narrow, wide = format_label(np.float32(number)), format_label(float(np.float32(number)))
    return {narrow: wide, wide: narrow}.get(label)


@functools.lru_cache(maxsize=4)
def _index_levels(levels: tuple[str, ...]) -> dict[Any, int]:
    return {level: index for index, level in enumerate(levels)}


@functools.lru_cache(maxsize=4)
def build_code_table(source: tuple[str, ...], target: tuple[str, ...]) -> Any:
    """Map each code of `source` (and -1) to its code in `target`, or to -2 if it has none."""
    indices = _index_levels(target)
    table = np.array([*map(indices.get, source, itertools.repeat(_UNKNOWN_CODE)), -1], np.intp)
    for code in np.flatnonzero(table == _UNKNOWN_CODE).tolist():
        table[code] = indices.get(_find_equivalent_label(source[code]), _UNKNOWN_CODE)
    return table


def recode_labels(
    labels: Categorical, levels: tuple[str, ...], problem: str, kept: Any = None
) -> Any:
    """Return codes into `levels`. An unknown label is an error in `kept` rows, and -2 in others."""
    if labels.levels == levels:
        return labels.codes.astype(np.intp, copy=False)
    table = build_code_table(labels.levels, levels)
    codes = table[labels.codes]
    if table.min() == _UNKNOWN_CODE:
        unknown = (codes == _UNKNOWN_CODE) & (True if kept is None else kept)
        if unknown.any():
            row = int(unknown.argmax())
            level = labels.levels[labels.codes.flat[row]]
            raise InvalidValueError(f"{problem} {level!r}", row, suggest_choice(level, levels))
    return codes
