"""Constraints and hypotheses, as text such as "x1 = x2, x3 >= 0" or as (A, b)."""

import functools
import re
from dataclasses import dataclass
from typing import Any

import numpy as np

from hatmatrix.core.types import Floats, Mask
from hatmatrix.design.design import Design
from hatmatrix.errors import HatmatrixError, format_list, suggest_choice
from hatmatrix.formula.parser import Call, FormulaError, Literal, Name, Node, Sum, parse
from hatmatrix.reporting.numbers import format_linear_combination

_RELATION = re.compile(r"(<=|>=|==|=|<|>|≤|≥)")
_MAX_MAGNITUDE = 1e100


@dataclass(frozen=True, eq=False)
class Equations:
    """Rows of [A b] that mean A coef = b, or A coef >= b where `is_bound`."""

    system: Floats
    is_bound: Mask

    def texts(self, names: list[str]) -> list[str]:
        texts = []
        for row, is_bound in zip(self.system, self.is_bound, strict=True):
            used = np.flatnonzero(row[:-1])
            sign = -1 if len(used) and row[used[0]] < 0 else 1
            # Without the trailing space, the intercept would be formatted as a bare constant.
            left = format_linear_combination(
                sign * row[used], [f"{names[index]} " for index in used]
            ).replace("  ", " ")
            relation = "=" if not is_bound else ">=" if sign > 0 else "<="
            texts.append(f"{left.strip()} {relation} {sign * row[-1] + 0.0:.6g}")
        return texts


def read_hypothesis(hypothesis: Any, design: Design) -> Floats:
    """Return the rows [A b] of equalities."""
    equations = read_equations(hypothesis, design)
    if equations.is_bound.any():
        raise HatmatrixError("hypothesis must consist of equalities, such as x1 = x2.")
    return equations.system


def read_equations(equations: Any, design: Design) -> Equations:
    if isinstance(equations, Equations):
        return equations
    if (
        isinstance(equations, list | tuple)
        and equations
        and all(isinstance(g, str) for g in equations)
    ):
        equations = ", ".join(equations)
    parsed = (
        _parse_equations(equations, design)
        if isinstance(equations, str)
        else _convert_arrays(equations, design)
    )
    magnitudes = np.abs(parsed.system[parsed.system != 0])
    if not (is_valid := (magnitudes > 1 / _MAX_MAGNITUDE) & (magnitudes < _MAX_MAGNITUDE)).all():
        raise HatmatrixError(
            f"The equations contain {magnitudes[~is_valid][0]:g}, but accept only finite numbers "
            "with a magnitude of 0 or from 1e-100 to 1e100."
        )
    return parsed


def _convert_arrays(equations: Any, design: Design) -> Equations:
    try:
        left, right = equations if isinstance(equations, tuple | list) else ()
        matrix = np.atleast_2d(np.asarray(left, dtype=np.float64))
        system = np.column_stack([matrix, np.broadcast_to(np.ravel(right), len(matrix))])
        system = system.astype(np.float64)
    except TypeError, ValueError:
        raise HatmatrixError(
            f'Expected text such as "x1 = x2", or (A, b) with a number in b for each row of A, '
            f"but got an incompatible {type(equations).__name__}."
        ) from None
    if matrix.shape[1] != len(design.names):
        raise HatmatrixError(
            f"A has {matrix.shape[1]} columns, but needs one for each of the "
            f"{len(design.names)} coefficients: {format_list(design.names)}."
        )
    return Equations(system, np.zeros(len(system), dtype=bool))


@functools.lru_cache(maxsize=16)
@np.errstate(all="ignore")
def _parse_equations(text: str, design: Design) -> Equations:
    substituted, placeholders = substitute_coefficient_names(text, design)
    rows, is_bound = [], []
    for clause in filter(str.strip, re.split(r"[,;\n，；]", substituted)):
        parts = _RELATION.split(clause)
        parts += ["=", "0"] * (len(parts) == 1)
        try:
            sides = [
                _evaluate_linear_form(parse(side), placeholders, design) for side in parts[::2]
            ]
            for left, relation, right in zip(sides, parts[1::2], sides[1:], strict=False):
                difference = right - left if relation[0] in "<≤" else left - right
                rows += list(difference)
                is_bound += [relation[0] != "="] * len(difference)
        except ValueError as error:
            if isinstance(error, HatmatrixError) and not isinstance(error, FormulaError):
                raise
            raise HatmatrixError(
                f'Cannot read {text!r} as linear equations such as "x1 = x2, x3 + 2*x4 = 1". '
                f"The coefficients are {format_list(design.names, 12)}."
            ) from None
    if not rows:
        raise HatmatrixError(f'{text!r} has no equation. Write one such as "x1 = x2".')
    system = np.array(rows)
    system[:, -1] *= -1
    return Equations(system, np.array(is_bound))


def substitute_coefficient_names(text: str, design: Design) -> tuple[str, dict[str, range]]:
    """Replace each name by an index in backticks, because names such as g[a, b] do not parse.

    Return the text and the columns of each placeholder. A term's name denotes all its columns.
    """
    columns_by_name = {term.label: term.columns for term in design.terms}
    columns_by_name |= {name: range(i, i + 1) for i, name in enumerate(design.names)}
    if "`Intercept`" in columns_by_name:  # A data column: only its backticks distinguish it.
        columns_by_name["(Intercept column)"] = columns_by_name.pop("`Intercept`")
        text = re.sub(r"(?<!:)`Intercept`(?![:\[])", "(Intercept column)", text)
    text = text.replace("`", "")
    compact_text = re.sub(r"\s", "", text)
    names = [name for name in columns_by_name if re.sub(r"[\s`]", "", name) in compact_text]
    names.sort(key=len, reverse=True)
    patterns = [r"\s*".join(map(re.escape, re.sub(r"[\s`]", "", name))) for name in names]
    index_by_name = {name.replace("`", ""): index for index, name in enumerate(names)}

    def format_placeholder(match: re.Match[str]) -> str:
        return f" `{index_by_name.get(match[0], (match.lastindex or 1) - 1)}` "

    if names:
        text = re.sub(
            rf"(?<![\w.])(?:({')|('.join(patterns)}))(?![\w.\[:])", format_placeholder, text
        )
    text = re.sub(r"(?<![\w.`])([\d.]+(?:[eE][-+]?\d+)?) +(?=`)", r"\1*", text)
    return text, {str(index): columns_by_name[name] for index, name in enumerate(names)}


def _evaluate_linear_form(node: Node, placeholders: dict[str, range], design: Design) -> Floats:
    """Return one row for each expression: the multiplier of each coefficient, then the constant."""
    width = len(design.names) + 1
    if isinstance(node, Name):
        if node.name not in placeholders:
            hint = suggest_choice(node.name, design.names)
            raise HatmatrixError(f"There is no coefficient {node.name!r}. {hint}")
        columns = placeholders[node.name]
        return np.eye(len(columns), width, columns.start)
    if isinstance(node, Literal) and isinstance(node.value, float):
        return np.append(np.zeros(width - 1), node.value)[None]
    if isinstance(node, Sum):
        parts = (_evaluate_linear_form(part, placeholders, design) for part in node.parts)
        return sum(sign * part for sign, part in zip(node.signs, parts, strict=True))  # type: ignore[return-value]
    if isinstance(node, Call) and node.function in ("(", "*", "/"):
        first, *rest = (_evaluate_linear_form(part, placeholders, design) for part in node.args)
        if not rest:
            return first
        if node.function == "*" and not first[:, :-1].any():
            return first[0, -1] * rest[0]
        if not rest[0][:, :-1].any():
            number = rest[0][0, -1]
            return first * number if node.function == "*" else first / (number or np.nan)
    raise ValueError
