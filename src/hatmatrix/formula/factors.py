"""Run-time functions that build factors and read their codes."""

import functools
import itertools
import math
from typing import Any

import numpy as np

from hatmatrix.data.columns import format_label
from hatmatrix.data.source import Categorical
from hatmatrix.errors import HatmatrixError
from hatmatrix.formula.values import convert_to_labels, is_per_row, recode_labels

MAX_INTERACTION_LEVELS = 1_000_000


def _format_labels(values: Any) -> tuple[str, ...]:
    items = values if isinstance(values, list | tuple) else [values]
    if any(isinstance(item, Categorical | np.ndarray) or item != item for item in items):
        raise TypeError
    return tuple(map(format_label, items))


def build_factor(
    x: Any, levels: Any = None, labels: Any = None, name: str | None = None
) -> Categorical:
    """R's `factor`. If `name` is given, `levels` were learned from the expression of that name."""
    if not is_per_row(factor := convert_to_labels(x)):
        raise TypeError
    if levels is None:
        return factor
    if name is None:
        levels = tuple(dict.fromkeys(_format_labels(levels)))
        codes = recode_labels(factor, levels, "factor()'s levels leave out")
    else:
        codes = recode_labels(factor, levels, f"{name!r} has a level that the fit never saw,")
    if labels is None:
        return Categorical(codes, levels, declared=True)
    labels = _format_labels(labels)
    if len(labels) == 1 < len(levels):
        labels = tuple(f"{labels[0]}{index + 1}" for index in range(len(levels)))
    if len(labels) != len(levels):
        raise HatmatrixError(f"factor() has {len(labels)} labels for {len(levels)} levels.")
    distinct = tuple(dict.fromkeys(labels))  # levels with equal labels are merged
    return Categorical(
        recode_labels(Categorical(codes, labels), distinct, ""), distinct, declared=True
    )


def get_factor_codes(factor: Any) -> Any:
    """Return each row's level index, from 1. The levels of `factor` must be the learned ones."""
    codes = convert_to_labels(factor).codes
    return np.where(codes < 0, np.nan, codes + 1.0)


def convert_to_text(x: Any) -> Any:
    if isinstance(x, list):
        return [format_label(item) if item == item else item for item in x]
    labels = convert_to_labels(x)
    if is_per_row(labels):
        return Categorical(labels.codes, labels.levels)
    return labels.levels[labels.codes] if labels.codes >= 0 else np.float64("nan")


@functools.lru_cache(maxsize=4)
def _cross_levels(
    levels: tuple[tuple[str, ...], ...], separator: str, lexical: bool
) -> tuple[str, ...]:
    if (count := math.prod(map(len, levels))) > MAX_INTERACTION_LEVELS:
        raise HatmatrixError(
            f"interaction() has {count:,} levels, over the limit of {MAX_INTERACTION_LEVELS:,}."
        )
    step = 1 if lexical else -1
    crossed = tuple(separator.join(parts[::step]) for parts in itertools.product(*levels[::step]))
    if len(set(crossed)) < count:
        raise HatmatrixError(
            f"interaction() with sep={separator!r} gives two combinations the same label. "
            "Choose another sep."
        )
    return crossed


def build_interaction(*factors: Any, sep: str = ".", lexical: bool = False) -> Categorical:
    """R's `interaction` of factors on their learned levels. By default the first varies fastest."""
    parts = list(map(convert_to_labels, factors))
    levels = _cross_levels(tuple(part.levels for part in parts), str(sep), bool(lexical))
    codes: Any = 0
    for part in parts if lexical else parts[::-1]:
        codes = np.where((codes < 0) | (part.codes < 0), -1, codes * len(part.levels) + part.codes)
    return Categorical(codes, levels, declared=True)
