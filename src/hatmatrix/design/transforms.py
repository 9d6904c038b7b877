"""Transforms that learn from the data, such as poly() and scale(), and their arguments."""

import inspect
from collections import ChainMap
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from hatmatrix.core.types import Floats
from hatmatrix.data.values import Values
from hatmatrix.design.polynomials import poly
from hatmatrix.design.splines import bs, cut, ns, tp
from hatmatrix.errors import HatmatrixError, format_list, suggest_choice
from hatmatrix.formula.evaluation import Basis, LearnedCall, evaluate_constant
from hatmatrix.formula.parser import Call, Literal, Node


@dataclass(frozen=True)
class Scaled:
    centre: float
    scale: float

    def __call__(self, x: Floats, derivative: int = 0) -> Floats:
        if derivative:
            return x * 0.0 + (derivative == 1) / self.scale
        return (x - self.centre) / self.scale


def scale(values: Values, center: bool | float = True, scale: bool | float = True) -> Scaled:
    centre = values.mean if center is True else float(center)
    if scale is not True:
        return Scaled(centre, float(scale) or 1.0)
    excess = (values.mean - centre) ** 2 * values.count / max(values.count - 1, 1)
    if not (standard_deviation := (values.variance + excess) ** 0.5):
        raise HatmatrixError(f"{values.label!r} is constant, so it cannot be scaled.")
    return Scaled(centre, standard_deviation)


SPLINE_TERMS: dict[str, Callable[..., Basis]] = {"bs": bs, "ns": ns, "cut": cut, "tp": tp}
#: Each takes the values of its first argument and constant options, and gives a Basis.
TRANSFORMS: dict[str, Callable[..., Basis]] = {"poly": poly, "scale": scale, **SPLINE_TERMS}


def _compute_quantiles(values: Values, probs: Any = (0, 0.25, 0.5, 0.75, 1)) -> Floats:
    probabilities = np.atleast_1d(np.asarray(probs, dtype=np.float64))
    if not ((probabilities >= 0) & (probabilities <= 1)).all():
        raise HatmatrixError(
            f"quantile() takes probs from 0 to 1, not {format_list(probabilities)}."
        )
    return values.compute_quantiles(probabilities)


_STATISTICS: dict[str, Callable[..., Any]] = {
    "mean": lambda values: values.mean,
    "sd": lambda values: values.variance**0.5,
    "var": lambda values: values.variance,
    "min": lambda values: values.range[0],
    "max": lambda values: values.range[1],
    "range": lambda values: values.range,
    "median": lambda values: values.compute_quantiles([0.5])[0],
    "quantile": _compute_quantiles,
}


LEARNED_FUNCTIONS = ChainMap(TRANSFORMS, _STATISTICS)


def learn_call(node: Call, values: Values) -> Node:
    """Bind a transform to the `values` of its first argument, or compute a statistic of them."""
    learned = call_with_options(LEARNED_FUNCTIONS[node.function], node, values)
    if node.function not in _STATISTICS:
        return LearnedCall(node.text, node.function, node.args[:1], basis=learned)
    numbers = tuple(Literal(node.text, float(value)) for value in np.atleast_1d(learned))
    return numbers[0] if len(numbers) == 1 else Call(node.text, "c", numbers)


@cache
def _list_option_names(function: Callable[..., Any]) -> list[str]:
    return list(inspect.signature(function).parameters)[1:]


def call_with_options(function: Callable[..., Any], node: Call, first: Any) -> Any:
    """Call a function on `first` and the node's other arguments, which must be constants.

    R's `Boundary.knots` is Python's `boundary_knots`, and a unique prefix of a name is accepted.
    """
    parameters = _list_option_names(function)
    options = {}
    for name, value in node.keywords:
        normalized = name.lower().replace(".", "_")
        matches = (
            [normalized]
            if normalized in parameters
            else [k for k in parameters if k.startswith(normalized)]
        )
        if len(matches) == 1:
            options[matches[0]] = evaluate_constant(value)
        elif normalized != "na_rm":
            raise HatmatrixError(
                f"{node.text} has no option {name!r}. {suggest_choice(name, parameters)}"
            )
    unnamed = [name for name in parameters if name not in options]
    if len(node.args) - 1 > len(unnamed):
        raise HatmatrixError(f"{node.text} has too many arguments.")
    options.update(zip(unnamed, map(evaluate_constant, node.args[1:]), strict=False))
    try:
        return function(first, **options)
    except HatmatrixError:
        raise
    except (TypeError, ValueError) as error:
        raise HatmatrixError(f"{node.text} has an option of the wrong type: {error}") from error
