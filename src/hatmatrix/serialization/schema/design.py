"""The part `design`: how the columns of a table become the columns of the model matrix."""

import math
from typing import Annotated, Literal

from msgspec import Meta, field

from hatmatrix.serialization.schema.base import Count, Finite, PositiveCount, Record, Vector

_MAX_COLUMN_COUNT, _MAX_NAME_CHARACTERS = 1_000_000, 2**28

type Contrast = Literal["sum", "helmert", "poly"]
type DecimalMark = Literal[".", ","]
type Degree = Annotated[int, Meta(ge=1, le=50)]
type Breaks = Annotated[list[Finite], Meta(min_length=2, max_length=2002)]


class RawPolynomial(Record, tag="raw_polynomial"):
    degree: Degree


class OrthogonalPolynomial(Record, tag="orthogonal_polynomial"):
    """The three-term recurrence in `x - center`. `norms` starts with that of the constant."""

    center: Finite
    recurrence: Annotated[list[Finite], Meta(min_length=1, max_length=50)]
    norms: Vector


class BSpline(Record, tag="b_spline"):
    """`knots` include the two boundary knots."""

    knots: Breaks
    degree: Degree
    intercept: bool


class NaturalSpline(Record, tag="natural_spline"):
    knots: Breaks
    intercept: bool


class TruncatedPowerSpline(Record, tag="truncated_power_spline"):
    knots: Annotated[list[Finite], Meta(max_length=2000)]
    degree: Degree


class Bins(Record, tag="bins"):
    breaks: Annotated[list[float], Meta(min_length=2)]
    labels: list[str]
    closed_right: bool
    include_lowest: bool


class Standardization(Record, tag="standardization"):
    center: Finite
    scale: Finite


class BoxCox(Record, tag="box_cox"):
    power: Finite
    unit: Finite


type Basis = (
    RawPolynomial
    | OrthogonalPolynomial
    | BSpline
    | NaturalSpline
    | TruncatedPowerSpline
    | Bins
    | Standardization
    | BoxCox
)


class Column(Record, tag="column"):
    text: str


class Constant(Record, tag="constant"):
    """One of the optional fields has the value. With none of them it is NULL."""

    text: str
    number: float | None = None
    string: str | None = None
    logical: bool | None = None
    labels: list[str] | None = None


class Sum(Record, tag="sum"):
    text: str
    operands: list[tuple[Literal[1, -1], Expression]]


class Call(Record, tag="call"):
    """An operator or a function of the formula language."""

    text: str
    function: str
    arguments: list[Expression]
    keywords: dict[str, Expression] = field(default_factory=dict)


class Transform(Record, tag="transform"):
    """A function whose parameters were estimated from the training data."""

    text: str
    function: str
    argument: Expression
    basis: Basis


#: The `text` of an expression is its label in output. It is never parsed.
type Expression = Column | Constant | Sum | Call | Transform


class Variable(Record):
    """A factor if it has `levels`, a matrix if it has a `column_count`, and otherwise a vector."""

    expression: Expression
    levels: Annotated[list[str], Meta(min_length=1)] | None = None
    column_count: Annotated[int, Meta(ge=1, le=_MAX_COLUMN_COUNT)] | None = None
    ordered: bool = False
    contrast: Contrast | None = None


class Design(Record):
    """A term lists indices into `variables`. `units` has the unit of each date or time input.

    After a selection of terms, `candidate_inputs` are the inputs of the full model.
    """

    column_names: list[str]
    intercept: bool
    variables: list[Variable]
    terms: list[Annotated[list[Count], Meta(min_length=1, max_length=1000)]]
    response: Expression | None = None
    offsets: list[Expression] = field(default_factory=list)
    smooth_variables: dict[str, Variable] = field(default_factory=dict)
    units: dict[str, str] = field(default_factory=dict)
    candidate_inputs: list[str] = field(default_factory=list)
    decimal_mark: DecimalMark | None = None
    table_library: Literal["polars", "pandas"] = "polars"


class InputRange(Record):
    """A numeric input in the training rows. `has_interior` is false if it has two values."""

    minimum: float
    maximum: float
    total: float
    count: PositiveCount
    has_interior: bool


def count_term_columns(design: Design) -> list[list[int]]:
    """The number of columns of each variable in each term. The first variable varies fastest.

    A factor has one column fewer than levels if the term without the factor is part of an earlier
    term. In a model without an intercept, the first factor has a column for every level.
    """
    terms_by_variable: dict[int, list[set[int]]] = {}
    counts, has_constant = [], design.intercept
    for term in design.terms:
        counts.append([design.variables[index].column_count or 1 for index in term])
        members = set(term)
        for axis, index in enumerate(term):
            if (levels := design.variables[index].levels) is not None:
                margin = members - {index}
                earlier = terms_by_variable.get(min(margin, default=-1), [])
                has_margin = not margin or any(margin <= other for other in earlier)
                counts[-1][axis], has_constant = len(levels) - (has_constant and has_margin), True
        for index in term:
            terms_by_variable.setdefault(index, []).append(members)
    return counts


def count_columns(design: Design) -> int:
    """The number of columns. A few interactions can imply very many, so it is limited."""
    name_lengths = [
        len(variable.expression.text) + max(map(len, variable.levels or [""]))
        for variable in design.variables
    ]
    total, character_count = int(design.intercept), 0
    for term, counts in zip(design.terms, count_term_columns(design), strict=True):
        total += math.prod(counts)
        character_count += math.prod(counts) * sum(name_lengths[index] for index in term)
    if total > _MAX_COLUMN_COUNT or character_count > _MAX_NAME_CHARACTERS:
        raise ValueError(f"design.terms imply over {_MAX_COLUMN_COUNT:,} columns, or huge names")
    return total
