"""The 0.1.0 meaning of `==` and `round`, which the migration of format 1 refers to."""

from typing import Any

import numpy as np

from hatmatrix.data.source import Categorical
from hatmatrix.formula.operators import compare_labels, compare_values


def compare_equal_labels(left: Any, right: Any) -> Categorical:
    """Compare labels if either operand has any, so that TRUE differs from 1."""
    if isinstance(left, str | Categorical) or isinstance(right, str | Categorical):
        return compare_labels("==", left, right)
    return compare_values("==", np.float64(left), np.float64(right))


def round_scaled(x: Any, digits: Any = 0) -> Any:
    return np.round(x, int(np.clip(digits, -300, 300)))
