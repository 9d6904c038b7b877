"""The right side of a nonlinear formula, with its Jacobian by reverse-mode differentiation."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from hatmatrix.core.types import Floats
from hatmatrix.errors import HatmatrixError
from hatmatrix.formula.derivatives import compute_partial, is_differentiable
from hatmatrix.formula.evaluation import build_unknown_function_error, evaluate_number
from hatmatrix.formula.function_table import FUNCTIONS
from hatmatrix.formula.operators import COMPARISONS
from hatmatrix.formula.parser import (
    Call,
    Name,
    Node,
    Sum,
    get_children,
    list_column_names,
    replace_children,
)
from hatmatrix.formula.types import bind_arguments


class _Step(NamedTuple):
    """An operation whose children are the names `operands` of earlier results."""

    result: str
    node: Node
    operands: tuple[str, ...]
    source: Node


class _Tape(NamedTuple):
    steps: list[_Step]
    constants: dict[str, Any]
    #: Each distinct subexpression of the data alone, by the name of its value.
    features: dict[str, Node]
    output: str


@dataclass(frozen=True, eq=False)
class MeanFunction:
    """An `expression` in `parameters` and columns.

    Its largest subexpressions without a parameter are the `features`. A design evaluates them once
    per row, so they may use everything that a linear formula can, such as comparisons of labels.

    >>> from hatmatrix.formula.parser import parse
    >>> function = MeanFunction(parse("a * log(x)^b"), ("a", "b"))
    >>> [feature.text for feature in function.features]
    ['log(x)']
    >>> function.linearize(np.array([3.0, 2]), np.array([[1.0], [2]])).round(2)
    array([[ 1.  ,  0.  ,  3.  ],
           [ 4.  ,  8.32, 12.  ]])
    """

    expression: Node
    parameters: tuple[str, ...]

    @property
    def features(self) -> tuple[Node, ...]:
        return tuple(self._tape.features.values())

    @property
    def has_kinks(self) -> bool:
        functions = {getattr(step.node, "function", None) for step in self._tape.steps}
        return not functions.isdisjoint(("abs", "pmin", "pmax", "ifelse", *COMPARISONS))

    @cached_property
    def linear_indices(self) -> list[int]:
        """Parameters in which the function is jointly affine when the others are fixed."""
        linear: list[str] = []
        for name in self.parameters:
            if _compute_degree(self.expression, [*linear, name]) == 1:
                linear.append(name)
        return list(map(self.parameters.index, linear))

    @cached_property
    def _tape(self) -> _Tape:
        tape = _Tape([], {}, {}, "")
        results: dict[Node, str] = {Name(n, n): f"p{i}" for i, n in enumerate(self.parameters)}

        def record_node(node: Node) -> str:
            if node in results:
                return results[node]
            result = results[node] = f"v{len(results)}"
            if not (names := list_column_names(node)):
                tape.constants[result] = evaluate_number(node, {})
            elif set(names).isdisjoint(self.parameters):
                tape.features[result] = node
            else:
                node = _check_operation(node)
                operands = tuple(map(record_node, get_children(node)))
                parts = map(
                    Name, (child.text for child in get_children(node)), operands, strict=True
                )
                tape.steps.append(_Step(result, replace_children(node, [*parts]), operands, node))
            return result

        with np.errstate(all="ignore"):
            return tape._replace(output=record_node(self.expression))

    def _run_forward(self, parameters: Floats, features: Floats) -> dict[str, Any]:
        tape = self._tape
        values = tape.constants | dict(zip(tape.features, features.T, strict=False))
        values |= {f"p{index}": value for index, value in enumerate(parameters)}
        for step in tape.steps:
            values[step.result] = evaluate_number(step.node, values)
        return values

    @np.errstate(all="ignore")
    def evaluate(self, parameters: Floats, features: Floats) -> Floats:
        """Return the mean of each row. The first columns of `features` are the features' values."""
        return np.full(len(features), self._run_forward(parameters, features)[self._tape.output])

    @np.errstate(all="ignore")
    def linearize(self, parameters: Floats, features: Floats) -> Floats:
        """Return a column-major matrix of the Jacobian, followed by a column of the means."""
        values = self._run_forward(parameters, features)
        matrix = np.empty((len(features), len(parameters) + 1), order="F")
        matrix[:, -1] = values[self._tape.output]
        for multiply in (_multiply_quickly, _multiply_absorbing_zero):
            adjoints = self._run_backward(
                values, multiply, self._tape.constants | self._tape.features
            )
            for index in range(len(parameters)):
                matrix[:, index] = adjoints.get(f"p{index}", 0.0)
            if math.isfinite(matrix[:, :-1].sum()):
                break
        return matrix

    @np.errstate(all="ignore")
    def differentiate(self, parameters: Floats, features: Floats, directions: Floats) -> Floats:
        """Return the derivative of each row's mean as its features move along `directions`."""
        values, multiply = self._run_forward(parameters, features), _multiply_absorbing_zero
        adjoints = self._run_backward(values, multiply, self._tape.constants)
        pairs = zip(self._tape.features, directions.T, strict=True)
        return sum((multiply(adjoints.get(n, 0), d) for n, d in pairs), np.zeros(len(features)))

    @np.errstate(all="ignore")
    def find_undefined(self, parameters: Floats, features: Floats) -> Node | None:
        """Return the first subexpression that is not finite in a row whose mean is not finite."""
        rows = features[~np.isfinite(self.evaluate(parameters, features))][:1]
        values = self._run_forward(parameters, rows)
        steps = (step for step in self._tape.steps if not np.isfinite(values[step.result]).all())
        return next((step.source for step in steps), None) if len(rows) else None

    def _run_backward(
        self, values: dict[str, Any], multiply: Any, skipped: Collection[str]
    ) -> dict[str, Any]:
        """Return the derivative of the output in each parameter and feature that is not
        `skipped`."""
        tape = self._tape
        adjoints: dict[str, Any] = {tape.output: 1}
        for result, node, operands, _ in reversed(tape.steps):
            if result not in adjoints or not is_differentiable(node):
                continue
            adjoint, arguments = adjoints.pop(result), [values[name] for name in operands]
            for index, name in enumerate(operands):
                if name not in skipped:
                    term = multiply(
                        adjoint, compute_partial(node, index, values[result], arguments)
                    )
                    adjoints[name] = adjoints[name] + term if name in adjoints else term
        return adjoints


def _multiply_quickly(a: Any, b: Any) -> Any:
    if isinstance(b, int | float) and b == 1:
        return a
    return b if isinstance(a, int) and a == 1 else a * b


def _multiply_absorbing_zero(a: Any, b: Any) -> Any:
    """0 times anything is 0, which is the limit for (x / c)^b at x = 0 and 1 / (1 + exp(800))."""
    return np.where((a == 0) | (b == 0), 0.0, a * b)


def _check_operation(node: Node) -> Node:
    """Return an operation on parameters with its arguments bound, or raise if it is not numeric."""
    if not isinstance(node, Call):
        return node
    if node.function == "ifelse":
        bound = bind_arguments(node, "test", "yes", "no", required=3)
        return Call(node.text, "ifelse", (bound["test"], bound["yes"], bound["no"]))
    if node.function not in FUNCTIONS:
        raise build_unknown_function_error(node)
    if node.function in ("c", ":", "seq", "factor", "relevel", "as.character", "%in%"):
        raise HatmatrixError(f"{node.text} cannot have a parameter as an argument.")
    return node


def _compute_degree(node: Node, names: Sequence[str]) -> float:
    """Return the degree of `node` as a polynomial in `names`, or infinity if it is not one."""
    if isinstance(node, Name):
        return float(node.name in names)
    degrees = [_compute_degree(child, names) for child in get_children(node)]
    function = getattr(node, "function", None)
    if function == "*":
        return sum(degrees)
    if isinstance(node, Sum) or function in ("(", "I") or (function == "/" and not degrees[1]):
        return max(degrees, default=0)
    return math.inf if any(degrees) else 0
