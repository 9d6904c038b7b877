"""The inverse of the transform on a formula's left side, such as log(y)."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import special

from hatmatrix.core.types import Floats
from hatmatrix.design.transforms import Scaled
from hatmatrix.errors import HatmatrixError, check_choice
from hatmatrix.formula.evaluation import LearnedCall, evaluate_constant
from hatmatrix.formula.parser import Call, Name, Node, Sum, get_children, list_column_names
from hatmatrix.inference.box_cox import BoxCox

type Step = Callable[[Floats], Floats]

_INVERSES: dict[str, Step] = {
    "log": np.exp,
    "log2": np.exp2,
    "log10": lambda z: 10.0**z,
    "log1p": np.expm1,
    "sqrt": lambda z: np.maximum(z, 0) ** 2,
    "exp": lambda z: np.log(np.maximum(z, 0)),
    "asin": lambda z: np.sin(np.clip(z, -np.pi / 2, np.pi / 2)),
    "asinh": np.sinh,
    "qlogis": special.expit,
}


@dataclass(frozen=True)
class ResponseInverse:
    """The steps from the fitted scale back to that of the expression called `label`.

    A value outside the range of a transform is clamped to its limit, such as 0 or infinity.
    """

    label: str
    steps: tuple[Step, ...]

    @staticmethod
    def from_expression(response: Node | None) -> ResponseInverse:
        steps = []
        while response and (
            inverted := _invert_operation(response := _strip_parentheses(response))
        ):
            step, response = inverted
            steps.append(step)
        return ResponseInverse(response.text if response else "y", tuple(steps))

    def __call__(self, z: Floats) -> Floats:
        with np.errstate(all="ignore"):
            for step in self.steps:
                z = step(z)
        return z

    def compute_mean(self, z: Floats, sd: Floats | float) -> Floats:
        """The mean on the original scale, if the fitted scale has normal errors."""
        nodes, weights = np.polynomial.hermite_e.hermegauss(40)
        # The outer nodes have negligible weight, and a power transform may be infinite there.
        is_significant = weights > 1e-18
        pairs = zip(nodes[is_significant], weights[is_significant] / weights.sum(), strict=True)
        mean: Any = sum(weight * self(z + node * sd) for node, weight in pairs)
        if np.isinf(mean).any():
            raise HatmatrixError(f"{self.label} has no finite mean in this model. Use the median.")
        return mean

    def transform_intervals(self, table: dict[str, Any]) -> dict[str, Any]:
        """Transformed limits, with the standard error of the median by the delta method."""
        fitted, step = table["fitted"], 1e-3 * table["std_error"]
        bounds = self(table["lower"]), self(table["upper"])
        with np.errstate(invalid="ignore"):
            std_error = np.abs(self(fitted + step) - self(fitted - step)) / 2e-3
        limits = {"lower": np.minimum(*bounds), "upper": np.maximum(*bounds)}
        return table | {"fitted": self(fitted), "std_error": std_error, **limits}


def resolve_inverse(response: Node | None, scale: str | None) -> ResponseInverse:
    """Return the map from the fitted scale to `scale`, which is the identity by default."""
    if (
        scale is None
        or check_choice("scale", scale, ("fitted", "original", "response")) != "original"
    ):
        return ResponseInverse(response.text if response else "y", ())
    inverse = ResponseInverse.from_expression(response)
    if not inverse.steps and not isinstance(response, Name):
        raise HatmatrixError(
            f'scale="original" needs an invertible transform, not {inverse.label}.'
        )
    return inverse


def _strip_parentheses(node: Node) -> Node:
    is_wrapped = isinstance(node, Call) and node.function in ("I", "(")
    return _strip_parentheses(get_children(node)[0]) if is_wrapped else node


def _invert_operation(node: Node) -> tuple[Step, Node] | None:
    """Return the inverse of the outermost operation and its only non-constant operand."""
    operands = get_children(node)
    varying = [index for index, operand in enumerate(operands) if list_column_names(operand)]
    if len(varying) != 1:
        return None
    index, inner = varying[0], operands[varying[0]]
    constants = [0.0 if operand is inner else evaluate_constant(operand) for operand in operands]
    step: Step | None = None
    if isinstance(node, Sum):
        constant = np.dot(node.signs, constants)
        step = lambda z: node.signs[index] * (z - constant)  # noqa: E731
    elif isinstance(node, LearnedCall):
        basis = node.basis
        if isinstance(basis, BoxCox):
            step = basis.invert
        elif isinstance(basis, Scaled):
            step = lambda z: basis.centre + basis.scale * z  # noqa: E731
    elif isinstance(node, Call) and len(operands) == 1:
        step = _INVERSES.get(node.function)
    elif isinstance(node, Call) and len(operands) == 2:
        step = _invert_binary_operation(node.function, index, constants[1 - index])
    return None if step is None else (step, inner)


def _invert_binary_operation(function: str, index: int, constant: Any) -> Step | None:
    inverses: dict[tuple[str, int], Step] = {
        ("*", index): lambda z: z / constant,
        ("/", 0): lambda z: z * constant,
        ("/", 1): lambda z: abs(constant) / np.maximum(z * np.sign(constant), 0.0),
        ("^", 0): lambda z: np.maximum(z, 0.0) ** (1 / constant),
        ("log", 0): lambda z: constant**z,
    }
    return inverses.get((function, index))
