"""Validation of the arguments of `gam`, and their conversion to a model frame and smooth terms."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from hatmatrix.design.design import Design
from hatmatrix.design.frame_builder import build_model_frame
from hatmatrix.design.model_frame import ModelFrame
from hatmatrix.design.smooths.block_size import choose_block_rows
from hatmatrix.design.smooths.smooth import Smooth
from hatmatrix.design.smooths.specification import (
    SmoothSpec,
    find_covariates,
    find_intercept_groups,
    split_smooths,
)
from hatmatrix.design.smooths.unique_points import Points
from hatmatrix.errors import HatmatrixError, format_list, suggest_choice
from hatmatrix.families.family import Family
from hatmatrix.formula.parser import Call, Node
from hatmatrix.formula.terms import Formula
from hatmatrix.models.generalized.response import build_family_frame, remove_response

MAX_COEFFICIENTS = 6_000


def build_additive_frame(
    formula: Any, data: Any, family: Family, id_variables: tuple[str, ...] = (), **options: Any
) -> tuple[ModelFrame, tuple[SmoothSpec, ...]]:
    """Return the model frame and the smooth terms. The `id_variables` are read as factors."""
    specs: list[SmoothSpec] = []

    def split_formula(parsed: Formula) -> tuple[Formula, Mapping[str, Node]]:
        if not isinstance(formula, str):
            parsed = _build_smooth_formula(parsed, formula, data)
        parametric, extras, smooth_specs = split_smooths(parsed, id_variables)
        specs.extend(smooth_specs)
        return parametric, extras

    frame = build_family_frame(formula, data, family.distribution, split_formula, **options)
    if numeric_ids := _find_numeric_ids(frame.design, specs):
        return build_additive_frame(formula, data, family, numeric_ids, **options)
    block_rows = choose_block_rows(frame.design, specs, frame.source.row_count)
    return replace(frame, chunk_rows=block_rows), tuple(specs)


def _find_numeric_ids(design: Design, specs: Sequence[SmoothSpec]) -> tuple[str, ...]:
    """Return the grouping variable of each random slope term whose variables are all numeric:
    the only one that is not a covariate of another term."""
    ids = []
    for spec in specs:
        names = spec.variables
        if not spec.is_random or len(names) == 1:
            continue
        if any(design.extras[name].levels is not None for name in names):
            continue
        candidates = set(names) - find_covariates(design.formula, specs)
        if len(candidates) != 1 or not set(names).isdisjoint(find_intercept_groups(specs)):
            raise HatmatrixError(
                f"{spec.text}: {format_list(names)} are all numeric, so the grouping variable is "
                f"ambiguous. Convert it, as in factor({names[-1]})."
            )
        ids.append(candidates.pop())
    return tuple(ids)


def check_coefficient_count(parametric_count: int, smooths: Sequence[Smooth]) -> None:
    width = parametric_count + sum(smooth.coefficient_count for smooth in smooths)
    if width > MAX_COEFFICIENTS:
        widest = max(smooths, key=lambda smooth: smooth.coefficient_count, default=None)
        detail = f" ({widest.coefficient_count:,} from {widest.spec.text})" if widest else ""
        raise HatmatrixError(
            f"The model has {width:,} coefficients{detail}, and the limit for gam is "
            f"{MAX_COEFFICIENTS:,}."
        )
    for smooth in smooths:
        # A margin's sparse rows have a few more columns than it has coefficients.
        if (
            smooth.coefficient_count * math.prod(1 + 2 / k for k in smooth.sizes)
            > 2 * MAX_COEFFICIENTS
        ):
            raise HatmatrixError(f"{smooth.spec.text} has too many margins for so large a k.")


def _build_smooth_formula(parsed: Formula, matrix: Any, response: Any) -> Formula:
    """Return the formula for (X, y), with a smooth of each numeric column of 3 or more values."""
    frame = build_model_frame(
        matrix, response, split=lambda formula: (remove_response(formula), {})
    )
    source, terms = frame.source, []
    for term, variable in zip(parsed.terms, frame.design.variables, strict=True):
        name = variable.label
        column: Any = source.head().columns[name]
        is_smooth = variable.levels is None
        if is_smooth and source.resident_columns is not None:
            is_smooth = bool(((column > np.nanmin(column)) & (column < np.nanmax(column))).any())
        terms.append((Call(f"s({name})", "s", term),) if is_smooth else term)
    text = " + ".join(term[0].text for term in terms) or "1"
    return replace(parsed, text=f"y ~ {text}" + " - 1" * (not parsed.intercept), terms=tuple(terms))


def attach_knots(
    knots: Any, specs: Sequence[SmoothSpec], points: Mapping[tuple[str, ...], Points]
) -> dict[tuple[str, ...], Points]:
    """Validate `knots`, and return `points` with them attached."""
    points = dict(points)
    if knots is not None and not isinstance(knots, Mapping):
        raise HatmatrixError('knots maps a variable to positions, as in {"month": [0.5, 12.5]}.')
    margins = [margin for spec in specs for margin in spec.margins]
    splines = [m.variables[0] for m in margins if m.kind in ("cr", "cs", "cc", "ps")]
    for name, values in (knots or {}).items():
        if name not in splines:
            raise HatmatrixError(
                f"knots names {name!r}, which has no cr, cs, cc or ps smooth. "
                + suggest_choice(name, splines)
            )
        if any(name in m.variables and m.kind in ("tp", "ts") for m in margins):
            raise HatmatrixError(
                f"knots names {name!r}, which is also in a thin plate smooth, and those take no "
                "knots. Use te() or a cr basis there."
            )
        try:
            positions = np.unique(np.asarray(values, dtype=np.float64))
        except TypeError, ValueError:
            positions = np.zeros(0)
        if not 2 <= len(positions) == np.size(values) or not np.isfinite(positions).all():
            raise HatmatrixError(f"The knots of {name!r} must be two or more different numbers.")
        points[name,] = replace(points[name,], knots=positions)
    return points
