"""A parser for R's formula grammar. Nothing in a formula is ever executed as code."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

lazy from rich.cells import cell_len

from hatmatrix.errors import HatmatrixError

MAX_CHARACTERS = 1_000_000
MAX_DEPTH = 60


class FormulaError(HatmatrixError):
    """A formula with invalid syntax or terms."""


@dataclass(frozen=True)
class Node:
    """`text` is the source text, which equality ignores: a cache key must include it separately."""

    text: str = field(compare=False)


@dataclass(frozen=True)
class Name(Node):
    name: str


@dataclass(frozen=True)
class Literal(Node):
    """`value` is a tuple only for the learned levels of a factor."""

    value: float | str | bool | tuple[str, ...] | None

    def __eq__(self, other: object) -> bool:
        """Unlike in Python, TRUE is not the literal 1."""
        if not isinstance(other, Literal):
            return NotImplemented
        is_logical = isinstance(self.value, bool)
        return self.value == other.value and is_logical == isinstance(other.value, bool)

    def __hash__(self) -> int:
        return hash(self.value)


@dataclass(frozen=True)
class Dot(Node):
    """All the other columns."""


@dataclass(frozen=True)
class Sum(Node):
    """A sequence of + and -, stored flat so that a long formula gives a shallow tree."""

    signs: tuple[int, ...]
    parts: tuple[Node, ...]


@dataclass(frozen=True)
class Call(Node):
    """A function or an operator. Parentheses are the function "("."""

    function: str
    args: tuple[Node, ...]
    keywords: tuple[tuple[str, Node], ...] = ()


def build_name(name: str) -> Name:
    return Name(name, name)


def get_children(node: Node) -> tuple[Node, ...]:
    if isinstance(node, Call):
        return node.args + tuple(value for _, value in node.keywords)
    return node.parts if isinstance(node, Sum) else ()


def walk(node: Node) -> Iterator[Node]:
    yield node
    for child in get_children(node):
        yield from walk(child)


def list_column_names(node: Node) -> list[str]:
    """Return the distinct column names in `node`."""
    if type(node) is Name:
        return [node.name]
    return list(dict.fromkeys(part.name for part in walk(node) if isinstance(part, Name)))


_TOKEN = re.compile(
    r"""\s*(?:
      (?P<number>(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?L?(?![\w.]))
    | (?P<name>(?:(?:splines|stats|mgcv|base)::)?(?:[^\W\d]|\.)[\w.\u0300-\u036f\u0900-\u0eff]*)
    | `(?P<quoted>(?:[^`]|``)+)`
    | (?P<text>"[^"]*"|'[^']*')
    | (?P<symbol>\*\*|%in%|%%|%/%|[<>=!]=|&&?|\|\|?|[-+*/:^~<>=!(),\[\]])
    | (?P<end>\Z)
    | (?P<invalid>\S)
    )""",
    re.VERBOSE,
)
# Full-width and typographic forms of the operators.
_FULL_WIDTH = str.maketrans("～∼˜＋－−＊／：＾（），＝", "~~~+--*/:^(),=")
_PRECEDENCE = {"~": 1, "|": 2, "&": 3, "+": 6, "-": 6, "*": 7, "/": 7, ":": 9, "^": 11}
_PRECEDENCE |= dict.fromkeys(("<", "<=", ">", ">=", "==", "!="), 5)
_PRECEDENCE |= dict.fromkeys(("%in%", "%%", "%/%"), 8)
_NOT_PRECEDENCE, _UNARY_PRECEDENCE = 4, 10
_ALIASES = {"**": "^", "&&": "&", "||": "|", "polym": "poly"}
_MISSING_NAMES = ("NA", "NA_real_", "NA_integer_", "NA_character_")
_CONSTANTS: dict[str, float | None] = {
    "TRUE": True,
    "True": True,
    "FALSE": False,
    "False": False,
    "NULL": None,
}
_CONSTANTS |= {"Inf": math.inf}


class _Token(NamedTuple):
    kind: str
    value: str
    begin: int
    end: int


class _Parser:
    def __init__(self, text: str) -> None:
        self.text, self.token_index = text, 0
        self.tokens = []
        for match in _TOKEN.finditer(text.translate(_FULL_WIDTH)):
            kind = str(match.lastgroup)
            value = text[slice(*match.span(kind))] if kind in ("quoted", "text") else match[kind]
            begin = match.start(kind) - (kind == "quoted")
            self.tokens.append(_Token(kind, value, begin, match.end()))

    def build_error(self, problem: str, token: _Token) -> FormulaError:
        start = max(0, token.begin - 60)
        excerpt = re.sub(r"\s", " ", self.text[start : token.begin + 30])
        caret = " " * cell_len(excerpt[: token.begin - start]) + "^"
        return FormulaError(f"{problem} at position {token.begin + 1}:\n  {excerpt}\n  {caret}")

    def build_unexpected_error(self, expected: str) -> FormulaError:
        token = self.tokens[self.token_index]
        actual = "the end" if token.kind == "end" else repr(token.value)
        error = self.build_error(f"Expected {expected} but found {actual}", token)
        if token.kind in ("name", "invalid", "number"):
            return FormulaError(f"{error}\nA name with spaces or symbols goes in `backticks`.")
        return error

    def peek_symbol(self, lookahead: int = 0) -> str:
        token = self.tokens[min(self.token_index + lookahead, len(self.tokens) - 1)]
        return _ALIASES.get(token.value, token.value) if token.kind == "symbol" else ""

    def accept_symbol(self, symbol: str) -> bool:
        matches = self.peek_symbol() == symbol
        self.token_index += matches
        return matches

    def expect_symbol(self, symbol: str) -> None:
        if not self.accept_symbol(symbol):
            raise self.build_unexpected_error(repr(symbol))

    def get_text_from(self, token: _Token) -> str:
        return self.text[token.begin : self.tokens[self.token_index - 1].end]

    def parse_expression(self, min_precedence: int, depth: int) -> Node:
        first = self.tokens[self.token_index]
        left = self.parse_operand(self.increment_depth(depth))
        while (precedence := _PRECEDENCE.get(operator := self.peek_symbol(), 0)) > min_precedence:
            depth = self.increment_depth(depth)
            if operator in "+-":
                signs, parts = [1], [left]
                while (sign := self.peek_symbol()) in ("+", "-"):
                    self.token_index += 1
                    signs.append(1 if sign == "+" else -1)
                    parts.append(self.parse_expression(precedence, depth))
                left = Sum(self.get_text_from(first), tuple(signs), tuple(parts))
            else:
                self.token_index += 1
                right = self.parse_expression(precedence - (operator == "^"), depth)
                left = Call(self.get_text_from(first), operator, (left, right))
        return left

    def increment_depth(self, depth: int) -> int:
        if depth >= 2 * MAX_DEPTH:
            problem = f"The nesting depth exceeds the limit of {MAX_DEPTH}"
            raise self.build_error(problem, self.tokens[self.token_index])
        return depth + 1

    def parse_operand(self, depth: int) -> Node:
        token, symbol = self.tokens[self.token_index], self.peek_symbol()
        if token.kind in ("end", "invalid") or symbol not in ("", "(", "[", "+", "-", "!", "~"):
            raise self.build_unexpected_error("a name or a number")
        self.token_index += 1
        if token.kind == "number":
            return _build_number(token.value)
        if token.kind == "text":
            return Literal(token.value, token.value[1:-1])
        if token.kind == "quoted":
            return build_name(token.value.replace("``", "`"))
        if token.kind == "name":
            return self.parse_name(token, depth)
        if symbol == "[":
            return self.parse_call("c", token, "]", depth)
        precedence = {"(": 1, "~": 1, "!": _NOT_PRECEDENCE}.get(symbol, _UNARY_PRECEDENCE)
        inner = self.parse_expression(precedence, depth + 1)
        if symbol == "(":
            self.expect_symbol(")")
        if symbol == "-" and inner.text.isdigit() and getattr(inner, "function", "") == ".integer":
            return _build_number("-" + inner.text)
        if symbol in "+-":
            return Sum(self.get_text_from(token), (1 if symbol == "+" else -1,), (inner,))
        return Call(self.get_text_from(token), symbol, (inner,))

    def parse_name(self, token: _Token, depth: int) -> Node:
        name = token.value
        if self.accept_symbol("("):
            name = name.rpartition("::")[2].removeprefix("np.")
            if name.startswith(".") or name == "NA":
                raise self.build_error(f"{name}() is not a function that can be used here", token)
            call = self.parse_call(_ALIASES.get(name, name), token, ")", depth)
            return _normalize_contrast(call) if name == "C" else call
        if name in _MISSING_NAMES:
            return Call(name, "NA", ())
        if name in _CONSTANTS:
            return Literal(name, _CONSTANTS[name])
        return Dot(name) if name == "." else build_name(name)

    def parse_call(self, function: str, first: _Token, closing: str, depth: int) -> Call:
        args: list[Node] = []
        keywords: dict[str, Node] = {}
        while not self.accept_symbol(closing):
            if (args or keywords) and not self.accept_symbol(","):
                raise self.build_unexpected_error(f"',' or {closing!r}")
            token = self.tokens[self.token_index]
            if token.kind == "name" and self.peek_symbol(1) == "=":
                if token.value in keywords:
                    raise self.build_error(f"{token.value!r} is given twice", token)
                self.token_index += 2
                keywords[token.value] = _resolve_logical_alias(self.parse_expression(1, depth + 1))
            else:
                args.append(self.parse_expression(1, depth + 1))
        return Call(self.get_text_from(first), function, tuple(args), tuple(keywords.items()))


def _resolve_logical_alias(node: Node) -> Node:
    """As the value of a keyword argument, T and F are always TRUE and FALSE."""
    if isinstance(node, Name) and node.name in ("T", "F"):
        return Literal(node.text, node.name == "T")
    return node


def _build_number(text: str) -> Node:
    """Return a numeric constant. An integer of 16 or more digits, such as an id, stays exact."""
    digits = text.rstrip("L")
    if re.fullmatch(r"-?[0-9]{16,20}", digits) and -(2**63) <= int(digits) < 2**64:
        return Call(text, ".integer", (Literal(text, digits),))
    return Literal(text, float(digits))


def _normalize_contrast(call: Call) -> Call:
    """Make the contrast in `C(g, sum)` a string. Without a contrast, `C` is `factor`."""
    options = [*call.args[1:], *(v for k, v in call.keywords if k in ("contr", "contrast", "base"))]
    if not options or (isinstance(options[0], Call) and options[0].function in ("c", ":", "seq")):
        return replace(call, function="factor")
    parts = [
        Literal(part.text, part.name) if part is options[0] and isinstance(part, Name) else part
        for part in get_children(call)
    ]
    return replace_children(call, parts)


def parse(text: str) -> Node:
    """Return the syntax tree of a formula or an expression.

    >>> parse("y ~ I(x**2)") == parse("y~I( x^2 )")
    True
    """
    if len(text) > MAX_CHARACTERS:
        raise FormulaError(
            f"The formula has {len(text):,} characters, over the limit of {MAX_CHARACTERS:,}."
        )
    parser = _Parser(text)
    node = parser.parse_expression(0, 0)
    if parser.tokens[parser.token_index].kind != "end":
        raise parser.build_unexpected_error("an operator such as '+'")
    return node


def format_expression(node: Node) -> str:
    """Return the source text of `node`, with backticks if it is a name that needs them."""
    if not isinstance(node, Name):
        return node.text
    token = _TOKEN.fullmatch(node.name)
    if (
        token
        and token["name"] == node.name
        and node.name not in (".", *_CONSTANTS, *_MISSING_NAMES)
    ):
        return node.name
    return "`" + node.name.replace("`", "``") + "`"


def replace_children[N: Node](node: N, parts: list[Node]) -> N:
    """Return `node` with its `children` replaced by `parts`."""
    if isinstance(node, Call):
        count = len(node.args)
        names = [name for name, _ in node.keywords]
        keywords = tuple(zip(names, parts[count:], strict=True))
        return replace(node, args=tuple(parts[:count]), keywords=keywords)
    return replace(node, parts=tuple(parts)) if isinstance(node, Sum) else node
