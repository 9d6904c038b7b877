"""Comparisons and three-valued logic on run-time values."""

from typing import Any

import numpy as np

from hatmatrix.data.columns import format_label
from hatmatrix.data.source import Categorical
from hatmatrix.formula.parser import Literal
from hatmatrix.formula.values import build_logical, convert_to_labels, convert_to_numbers, is_text

COMPARISONS = {
    "<": np.less,
    "<=": np.less_equal,
    ">": np.greater,
    ">=": np.greater_equal,
    "==": np.equal,
    "!=": np.not_equal,
}
_OPERAND = Literal("An operand of a comparison", None)


def _get_dtype_kind(value: Any) -> str:
    return value.dtype.kind if isinstance(value, np.ndarray | np.generic) else ""


def _match_precision(value: Any, other: Any) -> Any:
    """Convert `value` to float64. A constant such as 0.1 is rounded like a float32 `other`."""
    number = convert_to_numbers(value, _OPERAND)
    if getattr(other, "dtype", None) == np.float32 and not number.ndim:
        rounded = np.float32(number)
        if format_label(rounded) == format_label(number):
            return np.float64(rounded)
    return number


def compare_values(operator: str, left: Any, right: Any) -> Categorical:
    if operator in ("==", "!=") and (is_text(left) or is_text(right)):
        return compare_labels(operator, left, right)
    if not {_get_dtype_kind(left), _get_dtype_kind(right)} <= {"i", "u"}:  # integers are exact
        left, right = _match_precision(left, right), _match_precision(right, left)
    return build_logical(COMPARISONS[operator](left, right), (left != left) | (right != right))


def _unify_levels(left: Any, right: Any) -> tuple[Any, Any, tuple[str, ...]]:
    """Return the codes of both values into the union of their levels, and that union."""
    indices: dict[str, int] = {}
    left, right = (
        np.array([*(indices.setdefault(level, len(indices)) for level in x.levels), -1])[x.codes]
        for x in (convert_to_labels(left), convert_to_labels(right))
    )
    return left, right, tuple(indices)


def compare_labels(operator: str, left: Any, right: Any) -> Categorical:
    left, right, _ = _unify_levels(left, right)
    return build_logical(COMPARISONS[operator](left, right), (left < 0) | (right < 0))


def match_labels(x: Any, table: Any) -> Categorical:
    """Return whether the label of each value is in `table`. A missing value stays missing."""
    labels = convert_to_labels(x)
    requested = set(map(format_label, table if isinstance(table, list) else [table]))
    is_member = np.array([*(level in requested for level in labels.levels), False])
    return build_logical(is_member[labels.codes], labels.codes < 0)


def match_values(x: Any, table: Any) -> Categorical:
    """R's `%in%`, which is never missing: a missing value matches only NA."""
    items = table if isinstance(table, list) else [table]
    if any(isinstance(item, Categorical | np.ndarray) for item in items):
        raise TypeError
    present = [item for item in items if item == item]
    exact_types = (str, np.integer) if _get_dtype_kind(x) in ("i", "u") else str
    if is_text(x) or any(isinstance(item, exact_types) for item in present):
        codes = match_labels(x, present).codes
        is_member, missing = codes == 1, codes < 0
    else:
        numbers = convert_to_numbers(x, _OPERAND)
        is_member = np.isin(numbers, [_match_precision(item, x) for item in present])
        missing = numbers != numbers
    return build_logical(is_member | (missing & (len(present) < len(items))), False)


def detect_missing(x: Any) -> Categorical:
    if isinstance(x, list) or np.ndim(getattr(x, "codes", x)) > 1:
        raise TypeError
    return build_logical(x.codes < 0 if isinstance(x, Categorical) else x != x, False)


def logical_and(left: Any, right: Any) -> Categorical:
    is_false = (left == 0) | (right == 0)
    return build_logical(~is_false, ~is_false & ((left != left) | (right != right)))


def logical_or(left: Any, right: Any) -> Categorical:
    is_true = (np.abs(left) > 0) | (np.abs(right) > 0)
    return build_logical(is_true, ~is_true & ((left != left) | (right != right)))


def logical_xor(x: Any, y: Any) -> Categorical:
    return build_logical((x != 0) != (y != 0), (x != x) | (y != y))


def select_numbers(test: Any, yes: Any, no: Any) -> Any:
    return np.where(test != test, np.nan, np.where(test != 0, yes, no))[()]


def select_text(test: Any, yes: Any, no: Any) -> Categorical:
    test = convert_to_numbers(test, _OPERAND)
    yes, no, levels = _unify_levels(yes, no)
    return Categorical(np.where(test != test, -1, np.where(test != 0, yes, no)), levels)
