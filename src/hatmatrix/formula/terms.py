"""The algebra of terms (Wilkinson and Rogers, 1973): expansion of a syntax tree to terms."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass

from hatmatrix.formula.parser import (
    Call,
    Dot,
    FormulaError,
    Literal,
    Node,
    Sum,
    build_name,
    format_expression,
    list_column_names,
    parse,
)

MAX_TERMS = 200_000

type Term = tuple[Node, ...]
type _Terms = dict[frozenset[int], None]


@dataclass(frozen=True, eq=False)
class Formula:
    """Terms in R's order. A term is the variables that it multiplies."""

    text: str
    response: Node | None
    intercept: bool
    terms: tuple[Term, ...]
    offsets: tuple[Node, ...] = ()
    #: Columns that the formula names only to remove them.
    removed: tuple[str, ...] = ()

    @functools.cached_property
    def variables(self) -> tuple[Node, ...]:
        return tuple(dict.fromkeys(variable for term in self.terms for variable in term))


def format_term_label(term: Iterable[Node]) -> str:
    return ":".join(variable.text for variable in term)


def format_formula(
    response: str, terms: Iterable[str], intercept: bool, offsets: Iterable[Node] = ()
) -> str:
    parts = [
        *["0"] * (not intercept),
        *terms,
        *(f"offset({format_expression(node)})" for node in offsets),
    ]
    return f"{response} ~ {' + '.join(parts) or 1}"


def format_term(term: Term) -> str:
    return ":".join(map(format_expression, term))


@functools.lru_cache(maxsize=128)
def parse_formula(text: str, columns: tuple[str, ...] = ()) -> Formula:
    """Parse and expand `text`. A dot stands for the `columns` that are not in the response.

    >>> [format_term_label(term) for term in parse_formula("y ~ (a + b + c)^2 - a:c").terms]
    ['a', 'b', 'c', 'a:b', 'b:c']
    """
    tree = parse(text)
    if not (isinstance(tree, Call) and tree.function == "~"):
        raise FormulaError(f"A formula needs a '~', as in 'y ~ x', and {text[:80]!r} has none.")
    response = tree.args[0] if len(tree.args) == 2 else None
    used = set(list_column_names(response)) if response else set()
    expansion = _Expansion([name for name in columns if name not in used])
    expanded = expansion.expand_terms(tree.args[-1], 1)
    variables = list(expansion.variable_indices)
    terms = [tuple(variables[i] for i in sorted(term)) for term in sorted(expanded, key=len)]
    if (response,) in terms:
        raise FormulaError(
            f"{format_term_label((tree.args[0],))!r} is on both sides of the formula."
        )
    unused = set(range(len(variables))).difference(*expanded)
    removed = tuple(
        name for number in sorted(unused) for name in list_column_names(variables[number])
    )
    offsets = tuple(expansion.offsets)
    return Formula(text, response, expansion.intercept, tuple(terms), offsets, removed)


class _Expansion:
    def __init__(self, dot_columns: list[str]) -> None:
        self.dot_columns = dot_columns
        self.variable_indices: dict[Node, int] = {}
        self.offsets: dict[Node, None] = {}
        self.intercept = True
        self.expansion_count = 0

    def register_variable(self, node: Node) -> frozenset[int]:
        return frozenset((self.variable_indices.setdefault(node, len(self.variable_indices)),))

    def check_term_limit(self, count: int) -> None:
        self.expansion_count += count
        if self.expansion_count > 5 * MAX_TERMS or count > MAX_TERMS:
            raise FormulaError(f"The formula exceeds the limit of {MAX_TERMS:,} terms.")

    def expand_terms(self, node: Node, sign: int) -> _Terms:
        if isinstance(node, Literal):
            if node.value not in (0, 1):
                raise FormulaError(
                    f"{node.text} is not a term. Put arithmetic inside I(), "
                    "and an unusual name in `backticks`."
                )
            self.intercept = (node.value == 1) == (sign == 1)
            return {}
        if isinstance(node, Dot):
            self.check_term_limit(len(self.dot_columns))
            return {self.register_variable(build_name(name)): None for name in self.dot_columns}
        if isinstance(node, Sum):
            return self.expand_sum(node, sign)
        if isinstance(node, Call):
            if node.function == "(":
                return self.expand_terms(node.args[0], sign)
            if node.function in ("*", ":", "/", "%in%"):
                left, right = (self.expand_terms(side, sign) for side in node.args)
                return self.expand_operator(node, left, right)
            if node.function == "^":
                return self.expand_power(node, self.expand_terms(node.args[0], sign))
            if node.function in ("~", "|"):
                raise FormulaError(f"{node.function!r} is not allowed in the term {node.text!r}.")
            if node.function == "offset":
                if sign < 0 or len(node.args) != 1 or node.keywords:
                    raise FormulaError(f"Write {node.text} as '+ offset(expression)'.")
                self.offsets[node.args[0]] = None
                return {}
        return {self.register_variable(node): None}

    def expand_sum(self, node: Sum, sign: int) -> _Terms:
        expanded: _Terms = {}
        for part_sign, part in zip(node.signs, node.parts, strict=True):
            terms = self.expand_terms(part, sign * part_sign)
            if part_sign > 0:
                expanded |= terms
            else:
                for term in terms:
                    expanded.pop(term, None)
        return expanded

    def cross_terms(self, left: Iterable[frozenset[int]], right: _Terms) -> _Terms:
        left_terms = list(left)
        self.check_term_limit(len(left_terms) * len(right))
        return {a | b: None for a in left_terms for b in right}

    def expand_operator(self, node: Call, left: _Terms, right: _Terms) -> _Terms:
        if not left or not right:
            raise FormulaError(f"{node.text!r} needs a variable on each side, or else I().")
        if node.function == ":":
            return self.cross_terms(left, right)
        if node.function == "*":
            return left | right | self.cross_terms(left, right)
        if node.function == "/":
            return left | self.cross_terms([frozenset().union(*left)], right)
        return self.cross_terms(left, {frozenset().union(*right): None})

    def expand_power(self, node: Call, base: _Terms) -> _Terms:
        exponent = node.args[1].value if isinstance(node.args[1], Literal) else None
        if not isinstance(exponent, float) or exponent < 1 or not exponent.is_integer():
            raise FormulaError(
                f"Among terms '^' takes a positive integer. For a power write I({node.text})."
            )
        expanded = base
        for _ in range(min(int(exponent), len(base)) - 1):
            expanded = self.cross_terms(base, expanded)
        return expanded
