"""The model matrix columns of each term, in R's order and coding."""

import functools
import itertools
import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from hatmatrix.core.design_block import CategoricalBlock
from hatmatrix.core.moments import PLAIN_TOLERANCE, PRODUCT_TOLERANCE
from hatmatrix.core.types import Floats, Ints
from hatmatrix.design.contrasts import list_contrast_labels
from hatmatrix.errors import HatmatrixError
from hatmatrix.formula.parser import Call, Name, walk
from hatmatrix.formula.terms import Formula, format_term_label

MAX_EXPANDED_COLUMNS = 1_000_000


class Shape(NamedTuple):
    """A variable's levels if it is a factor; its number of columns if it is a matrix."""

    levels: tuple[str, ...] | None = None
    width: int | None = None
    contrast: str | None = None


@dataclass(frozen=True)
class TermColumns:
    """A term's label, the indices of its variables, and its columns."""

    label: str
    variables: tuple[int, ...]
    columns: range
    #: The factors that have one column fewer than levels in this term.
    contrasted: frozenset[int] = frozenset()


# The operands of a numeric product: a variable's index, and a column index if it is a matrix.
type Product = tuple[tuple[int, int | None], ...]


@dataclass(frozen=True, eq=False)
class CodedTerm:
    """A term with factors. Each factor is (variable, level count, whether its first is dropped)."""

    factors: tuple[tuple[int, int, bool], ...]
    products: tuple[Product, ...]
    columns: tuple[Ints, ...]

    def build_blocks(self, values: list[Any]) -> list[CategoricalBlock]:
        variable, _, contrasted = self.factors[0]
        codes = values[variable] if contrasted else values[variable] + 1
        stride = self.factors[0][1] - contrasted
        for variable, count, contrasted in self.factors[1:]:
            level = values[variable] - contrasted
            codes = (codes + stride * level) * ((codes > 0) & (level >= 0))
            stride *= count - contrasted
        return [
            CategoricalBlock(columns, codes, multiply_columns(product, values) if product else None)
            for product, columns in zip(self.products, self.columns, strict=True)
        ]


def multiply_columns(product: Product, values: list[Any]) -> Floats:
    result: Any = None
    for variable, column in product:
        part = values[variable] if column is None else values[variable][:, column]
        result = part if result is None else np.multiply(result, part, dtype=np.float64)
    return result


@dataclass(eq=False)
class Layout:
    """`products` give the dense columns after the intercept; the response is dense too.

    `non_dense_variables` has the indices of the factors and of all variables of `coded` terms.
    `expanded` maps a factor with a contrast matrix to the index that its columns have in products;
    those indices follow the variables'.
    """

    names: list[str] = field(default_factory=list)
    terms: list[TermColumns] = field(default_factory=list)
    products: list[Product] = field(default_factory=list)
    coded: list[CodedTerm] = field(default_factory=list)
    non_dense_variables: set[int] = field(default_factory=set)
    expanded: dict[int, int] = field(default_factory=dict)
    dense_indices: Ints = field(init=False)
    tolerance: Floats = field(init=False)


@functools.lru_cache(maxsize=64)
def build_layout(formula: Formula, shapes: tuple[Shape, ...]) -> Layout:
    variables = formula.variables
    indices = {variable: index for index, variable in enumerate(variables)}
    layout = Layout(["Intercept"] if formula.intercept else [])
    dense_at, tolerance = [0] * formula.intercept, [PLAIN_TOLERANCE] * formula.intercept
    previous_terms: dict[int, list[set[int]]] = {}
    constant_is_spanned = formula.intercept
    for term in formula.terms:
        members = tuple(indices[variable] for variable in term)
        first = len(layout.names)
        if len(term) == 1 and type(term[0]) is Name and shapes[members[0]] == (None, None, None):
            # Fast path: wide data has tens of thousands of plain numeric terms.
            previous_terms[members[0]] = [set(members)]
            is_reserved = formula.intercept and term[0].text == "Intercept"
            layout.names.append("`Intercept`" if is_reserved else term[0].text)
            layout.terms.append(TermColumns(term[0].text, members, range(first, first + 1)))
            layout.products.append(((members[0], None),))
            dense_at.append(first)
            tolerance.append(PLAIN_TOLERANCE)
            continue
        contrasted = {}
        for member in members:
            if shapes[member].levels is not None:
                contrasted[member] = constant_is_spanned and _has_margin(
                    members, member, previous_terms
                )
                constant_is_spanned = True
        for member in members:
            previous_terms.setdefault(member, []).append(set(members))
        labels = [
            _list_column_names(variables[m].text, shapes[m], contrasted.get(m, False))
            for m in members
        ]
        count = math.prod(map(len, labels))
        if first + count > MAX_EXPANDED_COLUMNS:
            raise HatmatrixError(
                f"{format_term_label(term)!r} has {count:,} columns, so the model exceeds "
                f"the limit of {MAX_EXPANDED_COLUMNS:,}."
            )
        layout.names += [":".join(parts) for parts in _list_combinations(labels)]
        reduced = frozenset(member for member in contrasted if contrasted[member])
        columns = range(first, first + count)
        layout.terms.append(TermColumns(format_term_label(term), members, columns, reduced))
        numeric = [member for member in members if member not in contrasted]
        column_choices: list[list[tuple[int, int | None]]] = []
        for member, names in zip(members, labels, strict=True):
            if member in reduced and shapes[member].contrast:
                del contrasted[member]
                index = layout.expanded.setdefault(member, len(shapes) + len(layout.expanded))
                column_choices.append([(index, column) for column in range(len(names))])
                layout.non_dense_variables.add(member)
            elif member in numeric:
                column_choices.append(
                    [(member, column) for column in _list_column_indices(shapes[member])]
                )
        if contrasted:
            layout.coded.append(
                _build_coded_term(
                    members, contrasted, labels, _list_combinations(column_choices), first
                )
            )
            layout.non_dense_variables.update(members)
        else:
            layout.products += _list_combinations(column_choices)
            dense_at += range(first, first + count)
        is_product = bool(numeric) and (len(members) > 1 or _has_power(term[0]))
        tolerance += [PRODUCT_TOLERANCE if is_product else PLAIN_TOLERANCE] * count
    layout.dense_indices = np.array([*dense_at, len(layout.names)], dtype=np.intp)
    layout.tolerance = np.array([*tolerance, 0.0])
    return layout


def _has_margin(
    members: tuple[int, ...], factor: int, previous_terms: dict[int, list[set[int]]]
) -> bool:
    """A factor is contrast-coded if the term without it is contained in a previous term."""
    margin = set(members) - {factor}
    return not margin or any(margin <= term for term in previous_terms.get(next(iter(margin)), ()))


def _has_power(variable: Any) -> bool:
    return not isinstance(variable, Name) and any(
        isinstance(node, Call) and node.function in ("^", "*", "poly") for node in walk(variable)
    )


def _list_column_indices(shape: Shape) -> Any:
    return [None] if shape.width is None else range(shape.width)


def _list_column_names(text: str, shape: Shape, contrasted: bool) -> list[str]:
    if shape.levels is not None:
        labels = list_contrast_labels(shape.contrast, shape.levels) if contrasted else shape.levels
        return [f"{text}[{label}]" for label in labels]
    if shape.width in (None, 1):
        return [text]
    return [f"{text}[{column + 1}]" for column in _list_column_indices(shape)]


def _list_combinations(choices: list[list[Any]]) -> list[tuple[Any, ...]]:
    """Return the Cartesian product of `choices`, with the first varying fastest."""
    return [combination[::-1] for combination in itertools.product(*choices[::-1])]


def _build_coded_term(
    members: tuple[int, ...],
    contrasted: dict[int, bool],
    labels: list[list[str]],
    products: list[Product],
    first: int,
) -> CodedTerm:
    sizes = [len(part) for part in labels]
    grid = np.arange(first, first + math.prod(sizes)).reshape(sizes, order="F")
    factor_axes = [axis for axis, member in enumerate(members) if member in contrasted]
    grid = np.moveaxis(grid, factor_axes, range(len(factor_axes)))
    columns = grid.reshape(-1, len(products), order="F").T
    factors = tuple(
        (members[axis], sizes[axis] + contrasted[members[axis]], contrasted[members[axis]])
        for axis in factor_axes
    )
    return CodedTerm(factors, tuple(products), tuple(map(np.ascontiguousarray, columns)))
