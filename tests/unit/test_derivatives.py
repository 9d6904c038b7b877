"""Forward-mode derivatives against central differences and closed forms."""

import numpy as np
import pytest

from hatmatrix.formula.derivatives import differentiate_expression
from hatmatrix.formula.evaluation import evaluate_number
from hatmatrix.formula.function_table import FUNCTIONS
from hatmatrix.formula.parser import parse, walk
from hatmatrix.formula.types import Kind
from tests.support import assert_close

UNARY = """log log2 log10 log1p exp expm1 sqrt abs sign floor ceiling trunc round sin cos tan asin
acos atan sinh cosh tanh asinh atanh qlogis plogis as.numeric as.integer I"""
EXPRESSIONS = [f"{name}(x * z)" for name in UNARY.split()] + [
    "acosh(1 + x)",
    "-x + z - (x - 2 * x^3)",
    "z * x / (z + x)",
    "x^x + z^x + (x - 1)^2",
    "log(x, 3) + log(z, base=x + 1) + log(base=2, x)",
    "(5 * x) %% z + z %% x + x %/% 0.25",
    "ifelse(x > 0.5, sqrt(x - 0.5), x^2)",
    "pmin(x, z, 0.6) * pmax(x^2, 0.1)",
    "x * (x > 0.5 & z < 1)",
]


@pytest.mark.parametrize("name", ["x", "z"])
@pytest.mark.parametrize("text", EXPRESSIONS)
def test_derivative_matches_central_difference(text, name):
    node, columns = parse(text), {"x": np.array([0.21, 0.43, 0.83]), "z": np.array([0.9, 0.7, 0.4])}
    with np.errstate(all="ignore"):
        low, middle, high = (
            evaluate_number(node, columns | {name: columns[name] + step})
            for step in (-1e-6, 0, 1e-6)
        )
    value, derivative = differentiate_expression(node, columns, name)
    assert_close(value, middle, 1e-15)
    np.testing.assert_allclose(derivative, (high - low) / 2e-6, rtol=1e-7, atol=1e-8)


@pytest.mark.parametrize(
    ("text", "expected"),
    [("x^2", 0), ("x^1", 1), ("x^0", 0), ("abs(-x)", 1), ("pmin(x, 0)", 0), ("log(x - 1)", None)],
)
def test_derivative_at_zero(text, expected):
    result = differentiate_expression(parse(text), {"x": np.zeros(1)}, "x")
    assert_close(result.derivative, [expected])


def test_every_numeric_function_is_covered():
    """A function without a rule gets the derivative 0, which is right only for step functions."""
    tested = {
        node.function
        for text in EXPRESSIONS
        for node in walk(parse(text))
        if hasattr(node, "function")
    }
    numeric = {name for name, f in FUNCTIONS.items() if f.is_numeric and f.result is Kind.NUMBER}
    assert numeric - tested == {".round_scaled"}


def test_derivative_with_respect_to_a_scalar_parameter():
    x = np.array([1.0, 2.0])
    result = differentiate_expression(parse("a * x / (b + x)"), {"a": 3.0, "b": 2.0, "x": x}, "b")
    assert_close(result.derivative, -3 * x / (2 + x) ** 2, 1e-15)
