"""R's self-starting curves: their expressions, and candidates for their starting values."""

import itertools
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from hatmatrix.core.types import Floats
from hatmatrix.formula.parser import Call, Name, Node, get_children, parse, replace_children
from hatmatrix.formula.types import bind_arguments


class SelfStartingCurve(NamedTuple):
    """`list_candidates(x)` gives values of the `parameters`. Those of the linear ones are
    placeholders, which a least-squares fit replaces."""

    parameters: tuple[str, ...]
    expression: str
    list_candidates: Callable[[Floats], Iterable[tuple[float, ...]]]


def _list_sigmoids(x: Floats, signs: tuple[int, ...] = (1, -1)) -> Iterable[tuple[float, float]]:
    """Return midpoints and scales that cover the range of `x`, also if `x` is very skewed."""
    low, *inner, high = np.quantile(x, [0, 0.15, 0.3, 0.5, 0.7, 0.85, 1])
    width = high - low
    for midpoint in (low - width / 4, *inner, high + width / 4):
        for scale in (np.median(np.abs(x - midpoint)) / 5, width / 10, width / 3):
            yield from ((midpoint, sign * scale) for sign in signs)


def _list_distances(x: Floats) -> Floats:
    """Return a geometric sequence from below the smallest positive `x` to above the largest."""
    largest = x.max() if x.max() > 0 else 1.0
    return np.geomspace(x.min(initial=largest, where=x > 0) / 4, 30 * largest, 16)


def _list_michaelis_menten(x: Floats) -> Iterable[tuple[float, ...]]:
    # A negative K gives a convex curve, with its pole outside the data.
    constants = (*_list_distances(np.abs(x)), *-x.max() * np.array([1.2, 3, 10]), -x.min() / 2)
    return ((1, constant) for constant in constants)


def _list_gompertz(x: Floats) -> Iterable[tuple[float, ...]]:
    for (midpoint, scale), sign in itertools.product(_list_sigmoids(x), (1, -1)):
        yield 1, sign * np.exp(midpoint / scale), np.exp(-1 / scale)


CURVES = {
    "SSlogis": SelfStartingCurve(
        ("Asym", "xmid", "scal"),
        "Asym / (1 + exp((xmid - input) / scal))",
        lambda x: ((1, *sigmoid) for sigmoid in _list_sigmoids(x)),
    ),
    # Exchanging A and B and negating scal gives the same curve. As in R, scal is positive.
    "SSfpl": SelfStartingCurve(
        ("A", "B", "xmid", "scal"),
        "A + (B - A) / (1 + exp((xmid - input) / scal))",
        lambda x: ((0, 1, *sigmoid) for sigmoid in _list_sigmoids(x, (1,))),
    ),
    "SSmicmen": SelfStartingCurve(("Vm", "K"), "Vm * input / (K + input)", _list_michaelis_menten),
    "SSasymp": SelfStartingCurve(
        ("Asym", "R0", "lrc"),
        "Asym + (R0 - Asym) * exp(-exp(lrc) * input)",
        lambda x: ((1, 0, -np.log(distance)) for distance in _list_distances(x - x.min())),
    ),
    "SSgompertz": SelfStartingCurve(
        ("Asym", "b2", "b3"), "Asym * exp(-b2 * b3^input)", _list_gompertz
    ),
}


def bind_curve_arguments(node: Node) -> dict[str, Node] | None:
    """Return the input and then the parameters of a self-starting curve, or None for any other."""
    if not isinstance(node, Call) or node.function not in CURVES:
        return None
    names = ("input", *CURVES[node.function].parameters)
    bound = bind_arguments(node, *names, required=len(names))
    return {name: bound[name] for name in names}


def substitute_names(node: Node, values: dict[str, Node]) -> Node:
    """Replace the names in `values`, and each self-starting curve by its expression."""
    if isinstance(node, Name):
        return values.get(node.name, node)
    node = replace_children(node, [substitute_names(child, values) for child in get_children(node)])
    if (arguments := bind_curve_arguments(node)) is None:
        return node
    assert isinstance(node, Call)
    return substitute_names(parse(CURVES[node.function].expression), arguments)
