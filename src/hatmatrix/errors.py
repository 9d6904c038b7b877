"""The library's exception and warning types, and validation of options."""

import functools
import math
import numbers
import re
import sys
import warnings
from collections.abc import Callable, Collection, Iterable
lazy import difflib

# C0 and C1 controls, line separators, bidirectional overrides, and code points that XML forbids.
_CONTROL_CHARACTERS = r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]"


def escape_control_characters(text: str, keep_newlines: bool = False) -> str:
    """Replace control characters by escape sequences, so that a terminal or parser sees text."""
    if text.isprintable():
        return text
    pattern = r"(?!\n)" * keep_newlines + _CONTROL_CHARACTERS
    return re.sub(pattern, lambda match: ascii(match[0])[1:-1], text)


class HatmatrixError(ValueError):
    """The input is invalid or has no correct result. The message names the cause."""

    def __str__(self) -> str:
        return escape_control_characters(super().__str__(), keep_newlines=True)


class UnknownOptionError(HatmatrixError, TypeError):
    """A keyword argument that the function does not accept."""


class HatmatrixWarning(UserWarning):
    """Part of a result is NaN or unreliable. The message identifies that part."""


def warn(message: str) -> None:
    """Issue a HatmatrixWarning that is attributed to the first stack frame outside the library."""
    frame, depth = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("hatmatrix."):
        frame, depth = frame.f_back, depth + 1
    warnings.warn(escape_control_characters(message), HatmatrixWarning, stacklevel=depth)


def format_list(items: Iterable[object], max_count: int = 8) -> str:
    """Join the first `max_count` items with commas, and append the count of the remainder."""
    texts = [str(item) for item in items]
    suffix = f" and {len(texts) - max_count:,} more" if len(texts) > max_count else ""
    return ", ".join(texts[:max_count]) + suffix


def suggest_choice(word: object, choices: Iterable[str]) -> str:
    """Return a sentence that suggests the closest choice, or lists the choices if none is close."""
    choices_by_casefold = {choice.casefold(): choice for choice in choices}
    nearest = difflib.get_close_matches(str(word).casefold(), choices_by_casefold, n=1)
    if nearest:
        return f"Did you mean {choices_by_casefold[nearest[0]]!r}?"
    return (
        f"Choose from: {format_list(choices_by_casefold.values(), 12)}."
        if choices_by_casefold
        else ""
    )


def check_choice(option: str, value: object, choices: Collection[str]) -> str:
    """Return `value`, or raise if it is not one of `choices`."""
    if isinstance(value, str) and value in choices:
        return value
    raise HatmatrixError(f"{option}={value!r} is not known. {suggest_choice(value, choices)}")


def check_count(option: str, value: object, least: int = 1, most: int | None = None) -> int:
    """Return `value` as an int, or raise if it is not an integer within the inclusive bounds."""
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        number = float(value)
        if number.is_integer() and number >= least and (most is None or number <= most):
            return int(number)
    bounds = f"of at least {least:,}" if most is None else f"from {least:,} to {most:,}"
    raise HatmatrixError(f"{option} must be a whole number {bounds}, not {value!r}.")


def check_number(option: str, value: object, least: float = 0.0, most: float = math.inf) -> float:
    """Return `value` as a float, or raise if it is not finite and within the inclusive bounds."""
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        number = float(value)
        if math.isfinite(number) and least <= number <= most:
            return number
    bounds = f"of at least {least:g}" if most == math.inf else f"from {least:g} to {most:g}"
    raise HatmatrixError(f"{option} must be a number {bounds}, not {value!r}.")


def check_level(level: object) -> float:
    """Return `level` as a float, or raise if it is not strictly between 0 and 1."""
    if isinstance(level, float | numbers.Real) and 0 < float(level) < 1:
        return float(level)
    raise HatmatrixError(f"level must lie between 0 and 1, such as 0.95, not {level!r}.")


def check_keywords[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """Raise UnknownOptionError, with a suggestion, for an unknown keyword argument.

    A model's first two arguments may also be named X and y.
    """
    code = function.__code__
    parameter_names = frozenset(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]) - {
        "self"
    }

    @functools.wraps(function)
    def call_checked(*args: P.args, **kwargs: P.kwargs) -> T:
        if "X" in kwargs and "formula" in parameter_names and not args:
            args = (kwargs.pop("X"), kwargs.pop("y", None))  # type: ignore[assignment]
        for name in kwargs:
            if name not in parameter_names:
                raise UnknownOptionError(
                    f"{function.__name__}() has no option {name!r}. "
                    + suggest_choice(name, sorted(parameter_names))
                )
        return function(*args, **kwargs)

    return call_checked
