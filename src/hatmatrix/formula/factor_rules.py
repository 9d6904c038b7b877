"""Type rules for factors. They bind an expression to its complete levels where those matter."""

from dataclasses import replace
from typing import Any

from hatmatrix.data.columns import format_label
from hatmatrix.errors import HatmatrixError, suggest_choice
from hatmatrix.formula.evaluation import evaluate_constant
from hatmatrix.formula.parser import Call, Literal, Node, list_column_names
from hatmatrix.formula.types import (
    LABEL_KINDS,
    NUMBER,
    TEXT,
    Kind,
    LoweringContext,
    Typed,
    ValueType,
    bind_arguments,
    build_call,
    build_literal,
)

_CONTRASTS = ("treatment", "sum", "helmert", "poly", "sas")


def format_if_date(value: Typed) -> Typed:
    if value.kind is not Kind.DATE:
        return value
    return Typed(build_call(value.node, ".format_dates", value.node), TEXT)


def _lower_factor_input(lowering: LoweringContext, node: Node) -> Typed:
    """Lower the first argument of a factor function, with R's implicit `as.factor`."""
    value = format_if_date(lowering.lower(node))
    if value.kind is Kind.MATRIX or not list_column_names(value.node):
        raise HatmatrixError(f"{node.text} must give one value for each row to be a factor.")
    return value if value.kind is Kind.FACTOR else Typed(value.node, ValueType(Kind.FACTOR))


def _bind_levels(origin: Node, factor: Node, levels: tuple[str, ...], **keywords: Node) -> Call:
    name = build_literal(factor.text)
    return build_call(origin, "factor", factor, levels=build_literal(levels), name=name, **keywords)


def bind_codes(
    lowering: LoweringContext, value: Typed, levels: tuple[str, ...] | None = None
) -> Typed:
    """Return the index of each row's level, from 1."""
    bound = _bind_levels(value.node, value.node, levels or lowering.collect_levels(value))
    return Typed(build_call(value.node, ".codes", bound), NUMBER)


def find_level(node: Node, levels: tuple[str, ...], label: str) -> int:
    if label not in levels:
        hint = suggest_choice(label, levels)
        raise HatmatrixError(f"{node.text}: there is no level {label!r}. {hint}")
    return levels.index(label)


def rank_ordered(lowering: LoweringContext, node: Node, operands: list[Typed]) -> list[Typed]:
    """Replace the operands of `<`, `<=`, `>` or `>=` by their indices in an ordered factor."""
    factors = [operand for operand in operands if operand.kind is Kind.FACTOR]
    if not factors or not all(factor.type.ordered for factor in factors):
        raise HatmatrixError(
            f"{node.text}: text and unordered factors can be compared only with == or !=. "
            "Use ordered(x, levels=c(...)) or as.numeric(x)."
        )
    levels, *others = map(lowering.collect_levels, factors)
    if others and others != [levels]:
        raise HatmatrixError(f"{node.text} compares ordered factors with different levels.")

    def rank_operand(operand: Typed) -> Typed:
        if list_column_names(operand.node):
            return bind_codes(lowering, operand, levels)
        index = find_level(node, levels, format_label(evaluate_constant(operand.node)))
        return Typed(Literal(operand.node.text, index + 1.0), NUMBER)

    return list(map(rank_operand, operands))


def _read_flag(bound: dict[str, Node], name: str, default: bool = False) -> bool:
    value = evaluate_constant(bound[name]) if name in bound else default
    if not isinstance(value, bool):
        raise HatmatrixError(f"{name} must be TRUE or FALSE, not {bound[name].text}.")
    return value


def lower_factor(lowering: LoweringContext, node: Call) -> Typed:
    """Lower `factor`, `ordered`, `as.factor`, `as.ordered` and `droplevels`."""
    is_conversion = node.function not in ("factor", "ordered")
    parameters = () if is_conversion else ("levels", "labels", "exclude", "ordered", "name")
    bound = bind_arguments(node, "x", *parameters)
    if "exclude" in bound:
        raise HatmatrixError(f"{node.text}: exclude= is not supported.")
    value = _lower_factor_input(lowering, bound["x"])
    is_explicit = "ordered" in node.function or _read_flag(bound, "ordered")
    ordered = is_explicit or _read_flag(bound, "ordered", value.type.ordered)
    keeps_unused = node.function.startswith("as.") and value.type.keeps_unused
    inherited = value.type.contrast if ordered or node.function == "as.factor" else None
    result = ValueType(Kind.FACTOR, ordered, keeps_unused, "poly" if is_explicit else inherited)
    options = {
        name: format_if_date(lowering.lower(bound[name])).node
        for name in ("levels", "labels", "name")
        if name in bound and bound[name] != Literal("NULL", None)
    }
    if list(options) == ["labels"]:
        levels = lowering.collect_levels(Typed(value.node, result))
        return Typed(_bind_levels(node, value.node, levels, **options), result)
    result = result._replace(keeps_unused=keeps_unused or "levels" in options)
    return Typed(build_call(node, "factor", value.node, **options), result)


def _move_level_first(lowering: LoweringContext, node: Call, value: Typed, reference: Any) -> Typed:
    """`reference` is a label, or an index from 1."""
    result = ValueType(Kind.FACTOR, keeps_unused=value.type.keeps_unused)
    if isinstance(reference, str) and node is lowering.root:
        # The pass that learns a variable's levels can do this, which saves a pass.
        return Typed(build_call(node, "relevel", value.node, build_literal(reference)), result)
    levels = lowering.collect_levels(value)
    if isinstance(reference, str):
        index = find_level(node, levels, reference)
    elif isinstance(reference, float) and reference in range(1, len(levels) + 1):
        index = int(reference) - 1
    else:
        raise HatmatrixError(
            f"{node.text}: a reference that is not in quotes is an index from 1 to {len(levels)}. "
            f"For a label, write {format_label(reference)!r}."
        )
    reordered = (levels[index], *levels[:index], *levels[index + 1 :])
    if node is lowering.root:
        return _move_level_first(lowering, node, value, reordered[0])
    return Typed(_bind_levels(node, value.node, reordered), result)


def lower_relevel(lowering: LoweringContext, node: Call) -> Typed:
    bound = bind_arguments(node, "x", "ref", required=2)
    reference = evaluate_constant(format_if_date(lowering.lower(bound["ref"])).node)
    reference = format_label(reference) if isinstance(reference, bool) else reference
    return _move_level_first(lowering, node, _lower_factor_input(lowering, bound["x"]), reference)


def _read_contrast(node: Call, specification: Node) -> tuple[str, dict[str, Node]]:
    """Return the name and options of a coding, in R's spelling or patsy's."""
    text = (
        specification.function
        if isinstance(specification, Call)
        else evaluate_constant(specification)
    )
    name = str(text).removeprefix("contr.").lower()
    if name not in _CONTRASTS:
        hint = suggest_choice(name, _CONTRASTS)
        raise HatmatrixError(f"{node.text}: the contrast {text!r} is unknown. {hint}")
    if not isinstance(specification, Call):
        return name, {}
    parameters: tuple[str, ...] = ("reference",) if text == "Treatment" else ()
    if text.startswith("contr."):
        parameters = ("n", "base") if name == "treatment" else ("n",)
    return name, bind_arguments(specification, *parameters, required=0)


def lower_contrast(lowering: LoweringContext, node: Call) -> Typed:
    """Lower `C(x, contrast)`. Treatment coding against another level only reorders the levels."""
    bound = bind_arguments(node, "object", "contr", "base", "levels", "contrast")
    name, options = _read_contrast(
        node, bound.get("contr") or bound.get("contrast") or build_literal("treatment")
    )
    options |= bound
    source = bound["object"]
    if "levels" in bound:
        source = build_call(source, "factor", source, levels=bound["levels"])
    value = _lower_factor_input(lowering, source)
    if "n" in options and evaluate_constant(options["n"]) != (
        count := len(lowering.collect_levels(value))
    ):
        raise HatmatrixError(f"{node.text}: n must be the level count, {count}.")
    if "base" in options and name != "treatment":
        raise HatmatrixError(f"{node.text}: base= applies only to treatment contrasts.")
    reference = None
    if name == "sas":
        reference = lowering.collect_levels(value)[-1]
    elif "base" in options:
        reference = evaluate_constant(options["base"])
    elif "reference" in options:
        reference = _resolve_patsy_reference(
            lowering, value, evaluate_constant(options["reference"])
        )
    if reference is not None:
        return _move_level_first(lowering, node, value, reference)
    contrast = None if name == "treatment" else name
    return Typed(build_call(node, "factor", value.node), value.type._replace(contrast=contrast))


def _resolve_patsy_reference(lowering: LoweringContext, value: Typed, reference: Any) -> str:
    """In patsy a number is a level if the factor has it, and otherwise an index from 0."""
    if isinstance(reference, float):
        levels = lowering.collect_levels(value)
        if format_label(reference) not in levels and reference in range(-len(levels), len(levels)):
            return levels[int(reference)]
    return format_label(reference)


def lower_interaction(lowering: LoweringContext, node: Call) -> Typed:
    bound = bind_arguments(replace(node, args=()), "drop", "sep", "lex.order", required=0)
    if not node.args:
        raise HatmatrixError(f"{node.text} needs at least one factor.")
    values = [_lower_factor_input(lowering, argument) for argument in node.args]
    factors = [_bind_levels(v.node, v.node, lowering.collect_levels(v)) for v in values]
    separator = build_literal(
        format_label(evaluate_constant(bound["sep"])) if "sep" in bound else "."
    )
    lexical = build_literal(_read_flag(bound, "lex.order"))
    call = build_call(node, ".interaction", *factors, sep=separator, lexical=lexical)
    return Typed(call, ValueType(Kind.FACTOR, keeps_unused=not _read_flag(bound, "drop")))


def lower_as_character(lowering: LoweringContext, node: Call) -> Typed:
    value = format_if_date(lowering.lower(bind_arguments(node, "x")["x"]))
    if value.kind not in (*LABEL_KINDS, Kind.NUMBER, Kind.LOGICAL):
        raise HatmatrixError(f"{node.text}: a {value.kind} cannot be converted to text.")
    return Typed(build_call(node, "as.character", value.node), TEXT)
