"""Type rules for dates, times and durations. They rewrite mixed units to plain arithmetic."""

from collections.abc import Sequence

from hatmatrix.errors import HatmatrixError, check_choice
from hatmatrix.formula.evaluation import evaluate_constant
from hatmatrix.formula.parser import Call, Literal, Node, Sum, list_column_names
from hatmatrix.formula.times import (
    SECONDS_PER_DAY,
    count_seconds,
    format_naive_time,
    parse_timestamp,
)
from hatmatrix.formula.types import (
    DATE,
    LABEL_KINDS,
    NUMBER,
    TEMPORAL_KINDS,
    Kind,
    LoweringContext,
    Typed,
    ValueType,
    bind_arguments,
    build_call,
    build_literal,
)

_UNIT_SECONDS = {"secs": 1.0, "mins": 60.0, "hours": 3600.0, "days": 86400.0, "weeks": 604800.0}
_INSTANTS = (Kind.DATE, Kind.TIME)
_SECONDS, _DAYS = ValueType(Kind.DURATION), ValueType(Kind.DURATION, unit_seconds=SECONDS_PER_DAY)


def _rescale(node: Node, source_seconds: float, target_seconds: float) -> Node:
    if source_seconds == target_seconds:
        return node
    if source_seconds > target_seconds:
        return build_call(node, "*", node, build_literal(source_seconds / target_seconds))
    return build_call(node, "/", node, build_literal(target_seconds / source_seconds))


def _parse_constant(node: Node, target: ValueType) -> Node:
    """Replace a constant ISO 8601 string, or a list of them, by numbers of the type `target`."""

    def parse_item(text: object) -> Node:
        if text != text:
            return build_call(node, "NA")
        if (timestamp := parse_timestamp(str(text))) is None:
            raise HatmatrixError(f"{text!r} is not a date or time such as '2021-03-04 12:30:00'.")
        if target.kind is Kind.DATE:  # R ignores a time of day here
            days = count_seconds(timestamp.replace(tzinfo=None), None) // SECONDS_PER_DAY
            return Literal(node.text, days)
        if timestamp.tzinfo and target.zone is None:
            raise HatmatrixError(f"{text!r} has a UTC offset, but the times have no time zone.")
        return Literal(node.text, count_seconds(timestamp, target.zone))

    value = evaluate_constant(node)
    if isinstance(value, list):
        return build_call(node, "c", *map(parse_item, value))
    return parse_item(value)


def convert_temporal(value: Typed, target: ValueType) -> Typed:
    """Express `value` in the unit of `target`. A plain number is taken to be in that unit."""
    node, source = value.node, value.type
    if source.kind is Kind.TEXT and target.kind in _INSTANTS and not list_column_names(node):
        node = _parse_constant(node, target)
    elif source.kind is target.kind is Kind.DURATION:
        node = _rescale(node, source.unit_seconds, target.unit_seconds)
    elif source.kind is Kind.DATE and target.kind is Kind.TIME:
        if target.zone in (None, "UTC"):
            node = _rescale(node, SECONDS_PER_DAY, 1.0)
        else:
            node = build_call(node, ".midnight", node, build_literal(str(target.zone)))
    elif source.kind is target.kind is Kind.TIME:
        if (source.zone is None) != (target.zone is None):
            if source.zone is not None or list_column_names(node):
                raise HatmatrixError(
                    f"{node.text} cannot be combined with the other time: only one has a time zone."
                )
            seconds = evaluate_constant(
                node
            )  # a constant naive time is local to the other operand's zone
            texts = map(format_naive_time, seconds if isinstance(seconds, list) else [seconds])
            items = [_parse_constant(Literal(node.text, text), target) for text in texts]
            node = build_call(node, "c", *items) if isinstance(seconds, list) else items[0]
    elif source.kind not in (target.kind, Kind.NUMBER, Kind.LOGICAL):
        raise HatmatrixError(f"{node.text} has type {source.kind}, but a {target.kind} is needed.")
    return Typed(node, target)


def unify_temporal(values: Sequence[Typed]) -> list[Typed]:
    """Convert `values` to one type and unit, if any of them is a date, time or duration."""
    types = [value.type for value in values if value.kind in TEMPORAL_KINDS]
    if not types:
        return list(values)
    target = max(types, key=lambda type_: (type_.kind is Kind.TIME, type_.zone is not None))
    if target.kind is Kind.DURATION and len(set(types)) > 1:
        target = _SECONDS
    return [convert_temporal(value, target) for value in values]


def add_temporal(node: Node, left: Typed, sign: int, right: Typed) -> Typed:
    """Type `left + right` or `left - right`. Dates differ by days, and times by seconds."""
    kinds = (left.kind, right.kind)
    if left.kind in _INSTANTS and right.kind is Kind.DURATION:
        right, result = _convert_offset(right, left), left.type
    elif left.kind is Kind.DURATION and right.kind in _INSTANTS and sign > 0:
        left, result = _convert_offset(left, right), right.type
    elif all(kind in (*_INSTANTS, *LABEL_KINDS) for kind in kinds):
        if sign > 0:
            raise HatmatrixError(f"{node.text} adds two dates or times. Use as.numeric() on them.")
        left, right = unify_temporal([left, right])
        result = _DAYS if left.kind is Kind.DATE else _SECONDS
    else:
        is_negated_instant = sign < 0 and right.kind in _INSTANTS
        left, right = unify_temporal([left, right])
        result = NUMBER if is_negated_instant else left.type
    return Typed(Sum(node.text, (1, sign), (left.node, right.node)), result)


def _convert_offset(duration: Typed, instant: Typed) -> Typed:
    """Convert a duration to the unit of `instant`. As in R, a date moves by whole days."""
    if instant.kind is Kind.TIME:
        return convert_temporal(duration, _SECONDS)
    days = convert_temporal(duration, _DAYS).node
    return Typed(build_call(days, "round", days), _DAYS)


def convert_duration(value: Typed, units: Node) -> Typed:
    if value.kind is not Kind.DURATION:
        raise HatmatrixError(f"units= needs a duration, but {value.node.text} is a {value.kind}.")
    unit = check_choice("units", evaluate_constant(units), tuple(_UNIT_SECONDS))
    return convert_temporal(value, ValueType(Kind.DURATION, unit_seconds=_UNIT_SECONDS[unit]))


def lower_difftime(lowering: LoweringContext, node: Call) -> Typed:
    bound = bind_arguments(node, "time1", "time2", "tz", "units", required=2)
    if "units" not in bound or "tz" in bound:
        raise HatmatrixError(f"{node.text} needs units=, such as units='days', and takes no tz.")
    left, right = lowering.lower(bound["time1"]), lowering.lower(bound["time2"])
    if left.kind not in _INSTANTS and right.kind not in _INSTANTS:
        raise HatmatrixError(f"{node.text} needs dates or times.")
    return convert_duration(add_temporal(node, left, -1, right), bound["units"])


def lower_as_date(lowering: LoweringContext, node: Call) -> Typed:
    value = lowering.lower(bind_arguments(node, "x")["x"])
    if value.kind in LABEL_KINDS and list_column_names(value.node):
        return Typed(build_call(node, ".parse_dates", value.node), DATE)
    if value.kind is not Kind.TIME:
        return Typed(build_call(node, "(", convert_temporal(value, DATE).node), DATE)
    if value.type.zone not in (None, "UTC"):
        raise HatmatrixError(f"{node.text} does not support the time zone {value.type.zone!r}.")
    return Typed(build_call(node, "%/%", value.node, build_literal(SECONDS_PER_DAY)), DATE)


def lower_as_time(lowering: LoweringContext, node: Call) -> Typed:
    bound = bind_arguments(node, "x", "tz")
    value = lowering.lower(bound["x"])
    zone = str(evaluate_constant(bound["tz"])) or None if "tz" in bound else value.type.zone
    target = ValueType(Kind.TIME, zone=zone)
    if value.kind is Kind.DATE:  # as in R, a date becomes midnight UTC whatever tz is
        value = Typed(_rescale(value.node, SECONDS_PER_DAY, 1.0), target)
    return Typed(build_call(node, "(", convert_temporal(value, target).node), target)
