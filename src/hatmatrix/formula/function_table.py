"""The fixed table of functions that the evaluator can call.

Names that start with a dot are internal: only the parser, `lowering` and migrations generate them.
Saved models refer to all these names, so their meanings must not change.
"""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from hatmatrix.data.source import Categorical
from hatmatrix.errors import HatmatrixError
from hatmatrix.formula import factors, legacy, operators, times
from hatmatrix.formula.types import Kind
from hatmatrix.formula.values import build_logical, is_per_row

MAX_SEQUENCE_LENGTH = 100_000
MAX_POLYNOMIAL_COLUMNS = 10_000


class Function(NamedTuple):
    """`is_numeric` functions take float64 arguments, and apply to each item of a constant list."""

    implementation: Callable[..., Any]
    result: Kind = Kind.NUMBER
    is_numeric: bool = True


def _wrap_unary(function: np.ufunc) -> Function:
    """Accept exactly one argument: NumPy would use a second as the output array."""
    return Function(lambda x: function(x))


def _compute_log(x: Any, base: Any = None) -> Any:
    if base is not None and not np.ndim(base) and base in (2, 10):  # exact at powers of the base
        return np.log2(x) if base == 2 else np.log10(x)
    return np.log(x) if base is None else np.log(x) / np.log(base)


def _round_decimal(x: Any, digits: Any = 0) -> Any:
    """Return the nearer of the two neighbouring decimals in float64, or the even one in a tie."""
    scale = 10.0 ** math.floor(np.clip(digits, -300, 300) + 0.5)
    scaled = np.abs(x) * scale
    lower, upper = np.floor(scaled) / scale, np.ceil(scaled) / scale
    excess = (np.abs(x) - lower) - (upper - np.abs(x))
    rounded = np.where((excess > 0) | ((excess == 0) & (np.floor(scaled) % 2 == 1)), upper, lower)
    return np.where(scaled < 1e15, np.copysign(rounded, x), x)[()]


def _wrap_extreme(propagating: np.ufunc, skipping: np.ufunc) -> Function:
    return Function(
        lambda *xs, na_rm=False: functools.reduce(skipping if na_rm else propagating, xs)
    )


def _build_sequence(
    first: Any = 1.0, to: Any = None, by: Any = None, length_out: Any = None
) -> list[Any]:
    if any(map(is_per_row, (first, to, by, length_out))) or None not in (to, by, length_out):
        raise TypeError
    if length_out is None:
        by = (1.0 if to >= first else -1.0) if by is None else by
        count = np.floor((to - first) / by + 1e-10) + 1
    else:
        count = np.ceil(length_out)
    if not 0 < count <= MAX_SEQUENCE_LENGTH:
        raise ValueError
    if length_out is not None and to is not None:
        return list(np.linspace(first, to, int(count)))
    values = first + (1.0 if by is None else by) * np.arange(count)
    return list(values if to is None else values.clip(min(first, to), max(first, to)))


def _concatenate(*parts: Any) -> list[Any]:
    if any(isinstance(part, Categorical | np.ndarray) for part in parts):
        raise TypeError
    items = (item for part in parts for item in (part if isinstance(part, list) else [part]))
    return [item for item in items if item is not None]


def list_polynomial_powers(variable_count: int, degree: int) -> list[tuple[int, ...]]:
    """Return the powers in each column of a multivariate `poly`, the first varying fastest."""
    if (count := math.comb(variable_count + degree, degree) - 1) > MAX_POLYNOMIAL_COLUMNS:
        raise HatmatrixError(
            f"poly() has {count:,} columns, over the limit of {MAX_POLYNOMIAL_COLUMNS:,}."
        )
    powers: list[tuple[int, ...]] = [()]
    for _ in range(variable_count):
        pairs = itertools.product(range(degree + 1), powers)
        powers = [(*others, power) for power, others in pairs if sum(others) + power <= degree]
    return powers[1:]


def _multiply_polynomials(*bases: Any) -> Any:
    if any(np.ndim(basis) != 2 or basis.shape != bases[0].shape for basis in bases):
        raise TypeError
    powers = np.array(list_polynomial_powers(len(bases), bases[0].shape[1]))
    padded = (np.column_stack([np.ones(len(basis)), basis]) for basis in bases)
    return math.prod(
        basis[:, column_powers] for basis, column_powers in zip(padded, powers.T, strict=True)
    )


def _parse_integer(digits: str) -> Any:
    return np.array(int(digits), np.int64 if digits.startswith("-") else np.uint64)[()]


_SAME_NAME = "log2 log10 log1p exp expm1 sqrt abs sin cos tan sinh cosh tanh floor trunc sign"
_INVERSE_TRIGONOMETRIC = ("sin", "cos", "tan", "sinh", "cosh", "tanh")
_logical = functools.partial(Function, result=Kind.LOGICAL)
_generic = functools.partial(Function, is_numeric=False)

FUNCTIONS: dict[str, Function] = {
    **{name: _wrap_unary(getattr(np, name)) for name in _SAME_NAME.split()},
    **{f"a{name}": _wrap_unary(getattr(np, f"arc{name}")) for name in _INVERSE_TRIGONOMETRIC},
    "log": Function(_compute_log),
    "round": Function(_round_decimal),
    "ceiling": _wrap_unary(np.ceil),
    "qlogis": Function(lambda p: np.log(p / (1 - p))),
    "plogis": Function(lambda q: 1 / (1 + np.exp(-q))),
    "pmin": _wrap_extreme(np.minimum, np.fmin),
    "pmax": _wrap_extreme(np.maximum, np.fmax),
    "ifelse": Function(operators.select_numbers),
    "as.numeric": Function(lambda x: x),
    "as.integer": _wrap_unary(np.trunc),
    "*": Function(lambda a, b: a * b),
    "/": Function(lambda a, b: a / b),
    "^": Function(lambda a, b: a**b),
    "%%": Function(lambda a, b: a % b),
    "%/%": Function(lambda a, b: a // b),
    "!": _logical(lambda x: build_logical(x == 0, x != x)),
    "&": _logical(operators.logical_and),
    "|": _logical(operators.logical_or),
    "xor": _logical(operators.logical_xor),
    "as.logical": _logical(lambda x: build_logical(x != 0, x != x)),
    "NA": _logical(lambda: np.float64("nan")),
    **{
        name: _generic(functools.partial(operators.compare_values, name), Kind.LOGICAL)
        for name in operators.COMPARISONS
    },
    "%in%": _generic(operators.match_values, Kind.LOGICAL),
    "is.na": _generic(operators.detect_missing, Kind.LOGICAL),
    "I": _generic(lambda x: x),
    "(": _generic(lambda x: x),
    "c": _generic(_concatenate),
    ":": _generic(lambda first, to: _build_sequence(first, to)),
    "seq": _generic(_build_sequence),
    "as.character": _generic(factors.convert_to_text, Kind.TEXT),
    "factor": _generic(factors.build_factor, Kind.FACTOR),
    # `design.levels` moves the reference level first, after it has seen all levels.
    "relevel": _generic(lambda x, ref: factors.build_factor(x), Kind.FACTOR),
    ".codes": _generic(factors.get_factor_codes),
    ".interaction": _generic(factors.build_interaction, Kind.FACTOR),
    ".integer": _generic(_parse_integer),
    ".polym": _generic(_multiply_polynomials, Kind.MATRIX),
    ".select_text": _generic(operators.select_text, Kind.TEXT),
    ".parse_dates": _generic(times.parse_dates, Kind.DATE),
    ".format_dates": Function(times.format_dates, Kind.TEXT),
    ".midnight": _generic(times.convert_to_midnight),
    ".equal_labels": _generic(legacy.compare_equal_labels, Kind.LOGICAL),
    ".in_labels": _generic(operators.match_labels, Kind.LOGICAL),
    ".round_scaled": Function(legacy.round_scaled),
}
