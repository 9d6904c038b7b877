"""The static types of expressions, which are R's. Every type has missing values."""

from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple, Protocol

from hatmatrix.data.columns import DAYS, get_time_zone, is_time_unit
from hatmatrix.data.source import LOGICAL_LEVELS, Categorical, Column
from hatmatrix.errors import HatmatrixError
from hatmatrix.formula.parser import Call, Literal, Node


class Kind(StrEnum):
    NUMBER = "number"
    LOGICAL = "logical"
    TEXT = "text"
    FACTOR = "factor"
    DATE = "date"
    TIME = "time"
    DURATION = "duration"
    MATRIX = "matrix"


LABEL_KINDS = (Kind.TEXT, Kind.FACTOR)
TEMPORAL_KINDS = (Kind.DATE, Kind.TIME, Kind.DURATION)


class ValueType(NamedTuple):
    kind: Kind
    #: Factors: whether the levels are ordered, and whether levels that no row has are kept.
    ordered: bool = False
    keeps_unused: bool = False
    #: Factors: "sum", "helmert" or "poly", or None for treatment coding.
    contrast: str | None = None
    #: Times: the time zone, or None for naive times.
    zone: str | None = None
    #: Durations: the length of the unit.
    unit_seconds: float = 1.0


NUMBER, LOGICAL, TEXT = ValueType(Kind.NUMBER), ValueType(Kind.LOGICAL), ValueType(Kind.TEXT)
DATE = ValueType(Kind.DATE)


@dataclass(frozen=True, slots=True)
class Typed:
    """A lowered expression and its type."""

    node: Node
    type: ValueType

    @property
    def kind(self) -> Kind:
        return self.type.kind


def infer_column_type(column: Column, unit: str | None = None) -> ValueType:
    if isinstance(column, Categorical):
        if column.numeric or not column.declared:
            return NUMBER if column.numeric else TEXT
        if column.levels == LOGICAL_LEVELS and not column.ordered:
            return LOGICAL
        return ValueType(Kind.FACTOR, column.ordered, keeps_unused=True)
    if unit is None:
        return LOGICAL if column.dtype.kind == "b" else NUMBER
    if is_time_unit(unit):
        return ValueType(Kind.TIME, zone=get_time_zone(unit))
    return DATE if unit == DAYS else ValueType(Kind.DURATION)


def build_call(origin: Node, function: str, *args: Node, **keywords: Node) -> Call:
    """Return a generated call that keeps the source text of `origin`."""
    return Call(origin.text, function, args, tuple(keywords.items()))


def build_literal(value: float | str | bool | tuple[str, ...]) -> Literal:
    return Literal("levels" if isinstance(value, tuple) else repr(value), value)


def bind_arguments(node: Call, *names: str, required: int = 1) -> dict[str, Node]:
    """Match the arguments of `node` to the parameters `names`, by keyword and then by position."""
    bound = dict(node.keywords)
    remaining = [name for name in names if name not in bound]
    is_valid = bound.keys() <= set(names) and len(node.args) <= len(remaining)
    bound.update(zip(remaining, node.args, strict=False))
    if not is_valid or not bound.keys() >= set(names[:required]):
        raise HatmatrixError(f"{node.text} must have the arguments ({', '.join(names)}).")
    return bound


class LoweringContext(Protocol):
    """What a lowering rule needs of the pass over the expression `root`."""

    root: Node

    def lower(self, node: Node) -> Typed: ...

    def collect_levels(self, value: Typed) -> tuple[str, ...]: ...
