"""Parsing and validation of the `s()`, `te()` and `ti()` terms of a formula."""

import functools
import itertools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from hatmatrix.design.smooths.basis import KINDS
from hatmatrix.errors import HatmatrixError, check_choice, check_count, suggest_choice
from hatmatrix.formula.evaluation import evaluate_constant
from hatmatrix.formula.parser import Call, Literal, Node
from hatmatrix.formula.terms import Formula, format_term_label

FUNCTIONS = ("s", "te", "ti")
RANDOM = "re"
MAX_SIZE = 2_000
_OPTIONS = ("k", "bs", "by", "m", "d", "fx", "sp", "shape")
_UNSUPPORTED_MGCV_OPTIONS = ("id", "xt", "pc", "np", "mc")


@dataclass(frozen=True)
class Margin:
    """One marginal basis: `kind` is `bs`, `size` is `k` (None if omitted) and `order` is `m`."""

    variables: tuple[str, ...]
    kind: str
    size: int | None
    order: tuple[int, ...]


@dataclass(frozen=True)
class SmoothSpec:
    """A parsed smooth term. Its variables and `by` are keys of `Design.extras`."""

    function: str
    text: str
    margins: tuple[Margin, ...]
    by: str | None
    fixed: bool
    smoothing: tuple[float, ...] = ()
    shape: str | None = None

    @property
    def variables(self) -> tuple[str, ...]:
        return tuple(name for margin in self.margins for name in margin.variables)

    @property
    def is_random(self) -> bool:
        return self.margins[0].kind == RANDOM

    @property
    def label(self) -> str:
        return f"{self.function}({','.join(self.variables)})" + (f":{self.by}" if self.by else "")


def _is_smooth(node: Node) -> bool:
    return isinstance(node, Call) and node.function in FUNCTIONS


@functools.lru_cache(maxsize=128)
def split_smooths(
    formula: Formula, id_variables: tuple[str, ...] = ()
) -> tuple[Formula, Mapping[str, Node], tuple[SmoothSpec, ...]]:
    """Return the parametric formula, the expressions that the smooths read, and the smooths.

    The `id_variables`, and the variable of each `s(id, bs="re")`, are converted to factors.
    """
    parametric_terms, specs = [], {}
    extras: dict[str, Node] = {}
    for term in formula.terms:
        if not any(map(_is_smooth, term)):
            parametric_terms.append(term)
            continue
        if len(term) > 1 or not isinstance(call := term[0], Call):
            raise HatmatrixError(
                f"{format_term_label(term)}: a smooth cannot be part of an interaction. "
                "Write s(x, by=g) for a curve per level, or te(x, z) for a surface."
            )
        try:
            spec = _parse_smooth(call, extras)
        except HatmatrixError as error:
            raise HatmatrixError(f"{call.text}: {error}") from None
        if spec.label in specs:
            raise HatmatrixError(f"{spec.label} is in the formula twice.")
        specs[spec.label] = spec
    if formula.response in extras.values():
        raise HatmatrixError("The response is on both sides of the formula.")
    parametric = replace(formula, terms=tuple(parametric_terms))
    covariates = find_covariates(parametric, specs.values())
    for name in dict.fromkeys([*find_intercept_groups(specs.values()), *id_variables]):
        # A covariate stays numeric in the other terms, so its factor is a separate extra.
        key = get_group_key(name) if name in covariates else name
        extras[key] = Call(name, "factor", (extras[name],))
    return parametric, extras, tuple(specs.values())


def find_covariates(parametric: Formula, specs: Iterable[SmoothSpec]) -> set[str]:
    """Return the variables of the parametric terms and of the smooths other than random effects."""
    names = {variable.text for variable in parametric.variables}
    return names.union(*(spec.variables for spec in specs if not spec.is_random))


def find_intercept_groups(specs: Iterable[SmoothSpec]) -> list[str]:
    """Return the variable of each random effect that has only one."""
    return [spec.variables[0] for spec in specs if spec.is_random and len(spec.variables) == 1]


def get_group_key(variable: str) -> str:
    """Return the key of the extra that holds a covariate as a factor."""
    return f"({variable})"


def _parse_smooth(call: Call, extras: dict[str, Node]) -> SmoothSpec:
    """Validate one smooth term, and add the expressions that it reads to `extras`."""
    nodes = dict(call.keywords)
    for name in nodes.keys() - set(_OPTIONS):
        if name in _UNSUPPORTED_MGCV_OPTIONS:
            raise HatmatrixError(f"mgcv's option {name!r} is not supported. Remove it.")
        raise HatmatrixError(f"there is no option {name!r}. {suggest_choice(name, _OPTIONS)}")
    by = nodes.pop("by", None)
    options = {name: evaluate_constant(node) for name, node in nodes.items()}
    names = [node.text for node in call.args]
    if not names or len(set(names)) < len(names) or any(isinstance(n, Literal) for n in call.args):
        raise HatmatrixError("expected one or more distinct variables, then keyword options.")
    if not isinstance(fixed := options.get("fx", False), bool):
        raise HatmatrixError(f"fx must be TRUE or FALSE, not {nodes['fx'].text}.")
    smoothing = () if options.get("sp") is None else tuple(_to_list(options["sp"]))
    if not all(isinstance(value, float) for value in smoothing):
        raise HatmatrixError(f"sp must be numeric, not {nodes['sp'].text}.")
    if fixed and smoothing:
        raise HatmatrixError("sp cannot be combined with fx, which removes the penalty.")
    margins = _parse_margins(call.function, names, options)
    if (shape := options.get("shape")) is not None:
        check_choice("shape", shape, ("increasing", "decreasing"))
        is_cubic = margins[0].kind in ("cr", "cs", "ps") and margins[0].order[:1] in ((), (2,))
        if call.function != "s" or not is_cubic:
            raise HatmatrixError(
                f"shape={shape!r} needs s() of one variable with a cubic basis: 'cr', 'cs' or 'ps'."
            )
    extras.update(zip(names, call.args, strict=True))
    if by is not None:
        extras[by.text] = by
    return SmoothSpec(
        call.function, call.text, margins, by.text if by else None, fixed, smoothing, shape
    )


def _parse_margins(function: str, names: list[str], options: dict[str, Any]) -> tuple[Margin, ...]:
    dimensions = [len(names)] if function == "s" else [1] * len(names)
    if "d" in options:
        dimensions = [check_count("d", dimension) for dimension in _to_list(options["d"])]
        if sum(dimensions) != len(names) or (function == "s" and len(dimensions) > 1):
            raise HatmatrixError(
                f"d must partition the {len(names)} variables among the margins of te() or ti()."
            )
    count = len(dimensions)
    kinds, sizes = (_broadcast_option(name, options.get(name), count) for name in ("bs", "k"))
    m = options.get("m")
    orders = [m] if function == "s" else _broadcast_option("m", m, count)
    variables = iter(names)
    return tuple(
        _parse_margin(function, tuple(itertools.islice(variables, dimension)), *settings)
        for dimension, *settings in zip(dimensions, kinds, sizes, orders, strict=True)
    )


def _parse_margin(function: str, variables: tuple[str, ...], kind: Any, k: Any, m: Any) -> Margin:
    dimension = len(variables)
    order = () if m is None else tuple(check_count("m", value, 0, 6) for value in _to_list(m))
    if kind is None:
        # A cubic regression spline penalises the second derivative only.
        kind = "cr" if dimension == 1 and order in ((), (2,)) else "tp"
    check_choice("bs", kind, [*KINDS, RANDOM] if function == "s" else KINDS)
    has_size = k not in (None, -1)
    if kind == RANDOM:
        if order:
            raise HatmatrixError("m does not apply to a random effect. Remove it.")
        return Margin(variables, kind, check_count("k", k) if has_size else None, order)
    if dimension > 1 and not KINDS[kind].multivariate:
        raise HatmatrixError(f"bs={kind!r} takes one variable. Use te(), or s(x, z, bs='tp').")
    min_size = KINDS[kind].get_min_size(dimension, order)
    if min_size > MAX_SIZE // 2:
        raise HatmatrixError(f"{dimension} variables need a basis dimension above {MAX_SIZE // 2}.")
    size = check_count("k", k, min_size, MAX_SIZE) if has_size else None
    return Margin(variables, kind, size, order)


def _to_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _broadcast_option(option: str, value: Any, margin_count: int) -> list[Any]:
    values = _to_list(value)
    if len(values) not in (1, margin_count):
        raise HatmatrixError(
            f"{option} has {len(values)} values. It takes one, or one for each margin of te() "
            "or ti()."
        )
    return values * (margin_count // len(values))
