"""A fit as a function of one predictor, with the others fixed: calibration and control."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from hatmatrix.core.types import Floats
from hatmatrix.data.columns import format_label
from hatmatrix.data.memory import TableSource
from hatmatrix.data.source import Chunk, Column
from hatmatrix.design.batch import Batch, ModelVariables, build_batch, find_non_finite
from hatmatrix.design.design import Design, list_input_names
from hatmatrix.design.factor_structure import get_factor_input
from hatmatrix.design.reference_grid import Settings, check_settings
from hatmatrix.errors import (
    HatmatrixError,
    check_choice,
    check_level,
    check_number,
    format_list,
    suggest_choice,
    warn,
)
from hatmatrix.families.exponential import Binomial, Distribution, Gaussian
from hatmatrix.formula.evaluation import evaluate
from hatmatrix.formula.parser import Node, list_column_names
from hatmatrix.inference.band_inversion import BandTrace
from hatmatrix.models.family_errors import FamilyErrors
from hatmatrix.models.fit_protocol import FitLike
from hatmatrix.reporting.numbers import format_number
from hatmatrix.reporting.tables import Table

_MAX_EXTERIOR_SOLUTIONS = 12


def get_factor_inputs(design: Design) -> dict[str, tuple[str, ...]]:
    """The inputs that are used as factors, with their levels."""
    variables = (*design.variables, *design.extras.values())
    return {name: v.levels or () for v in variables if (name := get_factor_input(v))}


def list_band_nodes(fit: FitLike) -> tuple[Node, ...]:
    """Return the expressions that a prediction interval needs."""
    return fit.design.predictor_nodes + fit.predictor.errors.input_nodes


def list_numeric_inputs(fit: FitLike) -> list[str]:
    factors = get_factor_inputs(fit.design)
    return [name for name in fit.domain.spans if name not in factors]


def get_distribution(fit: FitLike) -> Distribution:
    errors = fit.predictor.errors
    return errors.distribution if isinstance(errors, FamilyErrors) else Gaussian()


def format_setting(value: Any) -> str:
    """Format a level, or a value of `at`, for a label."""
    return label if len(label := format_label(value)) < 9 else format_number(value, 6)


def convert_columns(values: Mapping[str, Any]) -> dict[str, Column]:
    return TableSource(values).head().columns if values else {}


@dataclass(frozen=True, eq=False)
class Slice:
    """The fit as a function of the input `name`. `fixed` has one row of each other input."""

    fit: FitLike
    name: str
    fixed: dict[str, Column]

    def evaluate(self, x: Floats, compute: Callable[[Batch], Table]) -> Table:
        """Return the columns of `compute`, with NaN where a term such as log(x) is undefined."""
        design, first_row = self.fit.design, np.zeros(len(x), dtype=np.intp)
        columns = {name: column[first_row] for name, column in self.fixed.items()} | {self.name: x}
        with np.errstate(all="ignore"):
            is_undefined = [
                find_non_finite(evaluate(node, columns))
                for node in list_band_nodes(self.fit)
                if columns.keys() >= {*list_column_names(node)}
            ]
            rows = np.flatnonzero(~np.logical_or.reduce(is_undefined))
            chunk = Chunk({name: column[rows] for name, column in columns.items()}, 0, len(rows))
            defined = compute(build_batch(design, chunk, ModelVariables()))
        table = {name: np.full(len(x), np.nan) for name in defined}
        for name, values in defined.items():
            table[name][rows] = values
        return table

    def compute_band(
        self, x: Floats, kind: str, level: float, scale: str | None, weight: float | None = None
    ) -> Floats:
        predictor, inverse = self.fit.predictor, self.fit.get_response_inverse(scale)

        def compute_intervals(batch: Batch) -> Table:
            weights: Any = None
            if kind == "prediction":
                weights = predictor.errors.resolve_new_weights(batch.chunk.columns, weight)
            table = predictor.compute_intervals(
                batch, kind, level, 1.0 if weights is None else weights
            )
            table.pop("leverage", None)
            return inverse.transform_intervals(table) if inverse.steps else table

        table = self.evaluate(x, compute_intervals)
        return np.array([table["fitted"], table["lower"], table["upper"]])

    def find_extrapolated(self, limits: Floats) -> Any:
        """Return which rows of `limits` have a value outside the training domain."""
        fit, span = self.fit, self.fit.domain.spans[self.name]
        flags = self.evaluate(
            np.nan_to_num(limits, nan=span.low).clip(span.low, span.high).ravel(),
            lambda batch: {
                "flag": fit.domain.find_extrapolated(batch, fit.predictor.compute_leverage(batch))
            },
        )["flag"].reshape(limits.shape)
        return ((limits < span.low) | (limits > span.high) | (flags == 1)).any(axis=1)


def _build_slice(fit: FitLike, solve_for: str | None, at: Any) -> Slice:
    inputs = list_input_names(list_band_nodes(fit))
    settings = check_settings(at, [name for name in inputs if name != solve_for])
    free = [name for name in list_numeric_inputs(fit) if name not in settings]
    if not free or (solve_for is None and len(free) > 1):
        raise HatmatrixError(
            f"solve_for must name a numeric predictor. {suggest_choice('', free)}".strip()
        )
    name = check_choice("solve_for", free[0] if solve_for is None else solve_for, free)
    if missing := [other for other in inputs if other not in (name, *settings)]:
        raise HatmatrixError(f"Give the value of {format_list(missing)} in at={{...}}.")
    return Slice(fit, name, convert_columns(check_single_values(settings)))


def check_single_values(settings: Settings) -> Settings:
    for name, values in settings.items():
        if len(values) > 1:
            raise HatmatrixError(
                f"at takes one value for each predictor here, but {name!r} has {len(values)}."
            )
    return settings


def _invert_band(
    fit_slice: Slice,
    find_ranges: Callable[[BandTrace], list[Any]],
    level: float,
    scale: str | None,
    weight: float | None,
) -> Floats:
    """Return the rows of `find_ranges`, each of which ends with its two limits.

    A binomial fit is inverted for a probability, so it uses the confidence band.
    """
    fit, span = fit_slice.fit, fit_slice.fit.domain.spans[fit_slice.name]
    check_level(level)
    if weight is not None and not check_number("weights", weight):
        raise HatmatrixError(f"weights must be positive, not {weight!r}.")
    kind = "confidence" if isinstance(get_distribution(fit), Binomial) else "prediction"
    trace = BandTrace.from_band(
        lambda x: fit_slice.compute_band(x, kind, level, scale, weight),
        span.low,
        span.high,
        1e30 if fit.predictor.is_parametric else 10.0,
    )
    if np.isnan(trace.values[1]).all():
        raise HatmatrixError(f"The fit has no {kind} interval at these values.")
    rows = find_ranges(trace)
    overlapping = [row for row in rows if row[-1] >= span.low and row[-2] <= span.high]
    interior = [
        row for row in overlapping if len(row) == 2 or not (row[0] < span.low or row[0] > span.high)
    ]
    if len(rows) > len(interior) + _MAX_EXTERIOR_SOLUTIONS:
        warn("The fit repeats itself, so only the solutions in the data's range are given.")
        return np.array(interior)
    can_extrapolate = fit.predictor.is_parametric and not fit.predictor.may_have_poles
    return np.array(rows if can_extrapolate else overlapping or rows)


def compute_calibration(
    fit: FitLike, value: Any, solve_for: str | None, at: Any, *band_options: Any
) -> Table:
    target = check_number("value", value, -math.inf)
    if isinstance(get_distribution(fit), Binomial) and not 0 < target < 1:
        raise HatmatrixError(f"value must be a probability between 0 and 1, not {value!r}.")
    fit_slice = _build_slice(fit, solve_for, at)
    rows = _invert_band(fit_slice, lambda trace: trace.find_ranges_covering(target), *band_options)
    rows = rows.reshape(-1, 3)
    table = dict(zip(("estimate", "lower", "upper"), rows.T, strict=True))
    return table | {"extrapolated": fit_slice.find_extrapolated(rows[:, 1:])}


def compute_control_ranges(
    fit: FitLike, low: Any, high: Any, solve_for: str | None, at: Any, *band_options: Any
) -> Table:
    low = -math.inf if low in (None, -math.inf) else check_number("low", low, -math.inf)
    high = math.inf if high in (None, math.inf) else check_number("high", high, -math.inf)
    if low >= high:
        raise HatmatrixError(f"low must be below high, but they are {low:g} and {high:g}.")
    fit_slice = _build_slice(fit, solve_for, at)
    rows = _invert_band(fit_slice, lambda trace: trace.find_ranges_within(low, high), *band_options)
    rows = rows.reshape(-1, 2)
    is_extrapolated = fit_slice.find_extrapolated(rows)
    return {"lower": rows[:, 0], "upper": rows[:, 1], "extrapolated": is_extrapolated}
