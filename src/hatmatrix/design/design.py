"""A formula with its learned state, which maps any chunk to the same columns."""

import functools
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from hatmatrix.core.note import Note
from hatmatrix.core.types import Floats
from hatmatrix.data.columns import format_label
from hatmatrix.data.source import LOGICAL_LEVELS
from hatmatrix.design.contrasts import build_contrast_matrix
from hatmatrix.design.layout import Layout, Shape, TermColumns, build_layout
from hatmatrix.formula.parser import (
    Call,
    Literal,
    Name,
    Node,
    format_expression,
    get_children,
    list_column_names,
    walk,
)
from hatmatrix.formula.terms import Formula, format_formula, format_term
from hatmatrix.formula.values import parse_label


@dataclass(frozen=True, eq=False)
class Variable:
    """A learned expression: a factor if it has `levels`, a matrix if a `width`, else a vector."""

    node: Node
    levels: tuple[str, ...] | None = None
    width: int | None = None
    ordered: bool = False
    #: "sum", "helmert" or "poly", or None for treatment coding.
    contrast: str | None = None
    #: For an extra: an unknown level gets the code -2, without an error.
    allows_unseen: bool = field(default=False, metadata={"saved": False})

    @property
    def label(self) -> str:
        return self.node.text

    @property
    def contrast_matrix(self) -> Floats | None:
        """One row for each level and one column fewer, or None for treatment coding."""
        if self.contrast is None or not self.levels:
            return None
        return build_contrast_matrix(self.contrast, len(self.levels))

    def apply_contrast(self, level_weights: Floats) -> Floats:
        """Map weights of the levels, along the last axis, to the contrast-coded columns."""
        matrix = self.contrast_matrix
        return level_weights[..., 1:] if matrix is None else level_weights @ matrix


@dataclass(frozen=True, eq=False)
class Design:
    """`variables` match the formula's. `extras` are further predictors that have no columns
    in X, such as a smooth's. `units` has the unit of each date, time or duration column."""

    formula: Formula
    variables: tuple[Variable, ...]
    response: Node | None
    offsets: tuple[Node, ...] = ()
    extras: dict[str, Variable] = field(default_factory=dict)
    units: dict[str, str] = field(default_factory=dict)
    #: The decimal mark of the file that the model was fitted to.
    decimal: str | None = None

    @functools.cached_property
    def layout(self) -> Layout:
        return build_layout(
            self.formula, tuple(Shape(v.levels, v.width, v.contrast) for v in self.variables)
        )

    @property
    def intercept(self) -> bool:
        return self.formula.intercept

    @property
    def names(self) -> list[str]:
        """The columns of X, such as Intercept, x, g[b] and x:g[b]."""
        return self.layout.names

    @property
    def terms(self) -> list[TermColumns]:
        return self.layout.terms

    @property
    def tolerance(self) -> Floats:
        return self.layout.tolerance

    @functools.cached_property
    def predictor_nodes(self) -> tuple[Node, ...]:
        variables = (*self.variables, *self.extras.values())
        return (*(variable.node for variable in variables), *self.offsets)

    @functools.cached_property
    def inputs(self) -> tuple[str, ...]:
        """The columns of the data that a prediction needs."""
        return list_input_names(self.predictor_nodes)

    @functools.cached_property
    def text_inputs(self) -> dict[str, tuple[str, ...]]:
        """The inputs that a file's reader must not parse, with their labels, such as "001"."""
        variables = (*self.variables, *self.extras.values(), *map(Variable, self.offsets))
        inputs: dict[str, tuple[str, ...]] = {}
        for variable in variables:
            for name, labels in _find_text_inputs(variable.node, variable.levels or ()):
                inputs[name] = (*inputs.get(name, ()), *labels)
        return inputs

    @functools.cached_property
    def plain_inputs(self) -> dict[str, int] | None:
        """The index of each input, if the columns of X are the untransformed inputs."""
        nodes = [v.node for v in self.variables if v.levels is None and type(v.node) is Name]
        if len(nodes) < len(self.variables) or self.formula.terms != tuple((n,) for n in nodes):
            return None
        return {node.name: index for index, node in enumerate(nodes)}

    @property
    def names_with_response(self) -> list[str]:
        """The names of the columns of [X y]."""
        return [*self.names, self.response.text if self.response else "y"]

    @property
    def similar_levels(self) -> dict[str, list[str]]:
        """For each factor, the levels that differ only in case, width or padding, if any."""
        variables = (*self.variables, *self.extras.values())
        return {
            v.label: similar for v in variables if (similar := _find_similar_levels(v.levels or ()))
        }

    @property
    def notes(self) -> list[Note]:
        """Notes on units and on similar levels."""
        return [Note("common.unit", name=name, unit=unit) for name, unit in self.units.items()] + [
            Note("common.similar_levels", name=name, levels=map(repr, similar))
            for name, similar in self.similar_levels.items()
        ]

    def select_terms(self, kept: Sequence[int]) -> Design:
        """Return the design of the terms `kept`, with the same levels and bases."""
        terms = tuple(self.formula.terms[index] for index in kept)
        response = format_expression(self.response) if self.response else ""
        text = format_formula(response, map(format_term, terms), self.intercept, self.offsets)
        formula = replace(self.formula, text=text, terms=terms)
        learned = dict(zip(self.formula.variables, self.variables, strict=True))
        variables = tuple(learned[variable] for variable in formula.variables)
        return replace(self, formula=formula, variables=variables)


def _is_canonical(label: str) -> bool:
    """Return whether parsing `label` as a number or logical, and formatting that, restores it."""
    number = parse_label(label)
    is_integer = re.fullmatch(r"-?[1-9][0-9]*", label) is not None
    return (
        is_integer
        or label in LOGICAL_LEVELS
        or (number == number and format_label(number) == label)
    )


def _list_labels(node: Node) -> list[str]:
    values = [part.value for part in walk(node) if isinstance(part, Literal)]
    items = (item for value in values for item in (value if isinstance(value, tuple) else [value]))
    return [item for item in items if isinstance(item, str)]


def _find_text_inputs(node: Node, labels: Sequence[str]) -> Iterator[tuple[str, Sequence[str]]]:
    """Yield the columns under `node` that are matched with labels that are not canonical."""
    if isinstance(node, Name):
        yield from () if all(map(_is_canonical, labels)) else [(node.name, labels)]
        return
    function, parts = getattr(node, "function", None), get_children(node)
    if function == "factor" and isinstance(node, Call):
        levels = dict(node.keywords).get("levels") or next(iter(node.args[1:]), None)
        labels = labels if levels is None else _list_labels(levels)
    elif function in ("==", "!=", "%in%", ".equal_labels", ".in_labels"):
        labels = [
            label for part in parts if not list_column_names(part) for label in _list_labels(part)
        ]
    elif function == ".parse_dates":
        labels = ["1970-01-01"]
    elif function not in ("relevel", "I", "(", "as.character"):
        labels = ()
    for part in parts:
        yield from _find_text_inputs(part, labels)


def _find_similar_levels(levels: Sequence[str]) -> list[str]:
    groups: dict[str, list[str]] = {}
    for level in levels:
        key = unicodedata.normalize("NFKC", level).casefold().strip().rstrip(".")
        # Short codes, such as the genotypes Aa and aa, differ by case on purpose.
        groups.setdefault(key if len(key) > 2 else level.strip(), []).append(level)
    return [level for group in groups.values() if len(group) > 1 for level in group]


def list_input_names(nodes: Iterable[Node]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(name for node in nodes for name in list_column_names(node)))
