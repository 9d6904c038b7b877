"""Predictions and slopes, with their Jacobians, averaged over a reference grid or over the data."""

import math
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from hatmatrix.core.design_block import DesignBlock
from hatmatrix.core.types import Floats, Ints
from hatmatrix.data.columns import convert_to_categorical, format_label
from hatmatrix.design.batch import Batch, compute_variable_values
from hatmatrix.design.design import Design, Variable, list_input_names
from hatmatrix.design.grid_matrix import average_design_matrix
from hatmatrix.design.model_frame import FREQUENCY, ModelFrame
from hatmatrix.design.reference_grid import GridSpace, ReferenceGrid, check_grid_size
from hatmatrix.design.tangent import build_complete_batch, differentiate_batch
from hatmatrix.errors import HatmatrixError
from hatmatrix.formula.parser import Name, build_name, list_column_names
from hatmatrix.formula.values import recode_labels
from hatmatrix.inference.hypotheses import CoefficientEstimates
from hatmatrix.inference.margins import Linearization
from hatmatrix.models.margin_scale import MarginScale
from hatmatrix.models.predictor import Predictor


class Scenario(NamedTuple):
    """Values that replace those of every row, and the inputs whose slopes are averaged under them.
    None in `slopes` stands for the prediction itself."""

    settings: Mapping[str, Any]
    slopes: Sequence[str | None] = (None,)


@dataclass(frozen=True, eq=False)
class _GroupSums:
    """Weighted sums of a batch by group. Each result has a row for each of `group_count` groups,
    which holds the Jacobian and then the `offset` of a `Linearization`."""

    predictor: Predictor
    scale: MarginScale | None
    batch: Batch
    weights: Floats
    groups: Ints | None
    group_count: int

    def sum_quantity(self, slope: str | None) -> Floats:
        predictor, batch = self.predictor, self.batch
        if slope is None:
            if self.scale is not None:
                return self._sum_block(self._jacobian, self._derivatives[1], self._derivatives[0])
            values = batch.offset if predictor.is_linear else predictor.compute_eta(batch)
            return self._sum_block(self._jacobian, 1.0, 0.0 if values is None else values)
        if self.scale is not None and slope in self._plain_columns:
            column = self._plain_columns[slope]
            sums = self._unit_slope_sums * get_estimates(predictor).solution.coef[column]
            sums[:, column] += self._unit_slope_sums[:, -1]
            return sums
        tangent = differentiate_batch(batch, slope)
        block = predictor.differentiate_jacobian(batch, tangent.block, tangent.extras)
        if self.scale is None and predictor.is_linear:
            return self._sum_block(block, 1.0, tangent.offset)
        slopes = predictor.differentiate_eta(block) + tangent.offset
        if self.scale is None:
            return self._sum_block(block, 1.0, slopes)
        _, first, second = self._derivatives
        sums = self._sum_block(block, first, first * slopes)
        return sums + self._sum_block(self._jacobian, second * slopes, 0.0)

    @cached_property
    def _jacobian(self) -> DesignBlock:
        return self.predictor.compute_jacobian(self.batch)

    @cached_property
    def _derivatives(self) -> tuple[Floats, Floats, Floats]:
        assert self.scale is not None
        return self.scale.evaluate(self.predictor.compute_eta(self.batch))

    @cached_property
    def _plain_columns(self) -> dict[str, int]:
        return _find_plain_columns(self.batch.design) if self.predictor.is_linear else {}

    @cached_property
    def _unit_slope_sums(self) -> Floats:
        """The sums for a slope of 1 on the link scale, which all plain columns share."""
        return self._sum_block(self._jacobian, self._derivatives[2], self._derivatives[1])

    @cached_property
    def _group_rows(self) -> list[tuple[int, Any]]:
        if self.groups is None:
            return [(0, slice(None))]
        order = np.argsort(self.groups, kind="stable")
        groups, starts = np.unique(self.groups[order], return_index=True)
        return list(zip(groups.tolist(), np.split(order, starts[1:]), strict=False))

    def _sum_block(self, block: DesignBlock, factors: Any, values: Any) -> Floats:
        sums = np.zeros((self.group_count, block.width))
        factors, values = (self.weights * factors)[:, None], self.weights * values
        for group, rows in self._group_rows:
            sums[group] = block.take(rows).transposed_dot(factors[rows])[:, 0]
            sums[group, -1] = values[rows].sum()
        return sums


def get_estimates(predictor: Predictor) -> CoefficientEstimates:
    estimates = predictor.get_estimates()
    assert estimates is not None
    return estimates


def _find_plain_columns(design: Design) -> dict[str, int]:
    """The column of each numeric input that is a term by itself and appears nowhere else."""
    others = [*design.offsets, *(variable.node for variable in design.extras.values())]
    columns = {}
    for term in design.terms:
        first, *rest = variables = [design.variables[index] for index in term.variables]
        if not rest and type(first.node) is Name and first.levels is None:
            columns[first.node.name] = term.columns.start
        else:
            others += [variable.node for variable in variables]
    excluded = set(list_input_names(others))
    return {name: column for name, column in columns.items() if name not in excluded}


def average_over_data(
    frame: ModelFrame,
    space: GridSpace,
    predictor: Predictor,
    scale: MarginScale,
    scenarios: Sequence[Scenario],
    by: Sequence[str],
) -> Linearization:
    """Average in one pass. The result has a row for each scenario, each of its slopes and each
    combination of the levels of the factors `by`, with `by[0]` varying fastest."""
    group_count = math.prod(len(space.levels[name]) for name in by)
    width = len(get_estimates(predictor).solution.coef)
    check_grid_size(group_count * sum(len(scenario.slopes) for scenario in scenarios), width)
    row_scale = None if scale.is_identity else scale

    def sum_batch(batch: Batch) -> Floats:
        weights = batch.extras.get(FREQUENCY, np.ones(len(batch)))
        groups = _encode_groups(space, batch, by) if by else None
        totals = weights.sum() if groups is None else np.bincount(groups, weights, group_count)
        parts = [np.broadcast_to(np.reshape(totals, (-1, 1)), (group_count, width + 1))]
        for settings, slopes in scenarios:
            rows = _substitute_inputs(space, batch, settings) if settings else batch
            sums = _GroupSums(predictor, row_scale, rows, weights, groups, group_count)
            parts += map(sums.sum_quantity, slopes)
        return np.array(parts)

    sums = frame.reduce_blocks(sum_batch, operator.add)
    averages = (sums[1:] / np.where(sums[0] > 0, sums[0], np.nan)).reshape(-1, width + 1)
    is_linear = scale.is_identity and predictor.is_linear
    return Linearization(averages[:, :-1], averages[:, -1], is_linear)


def _encode_groups(space: GridSpace, batch: Batch, by: Sequence[str]) -> Ints:
    variables = {space.aliases.get(v.label, v.label): v for v in space.variables if v.levels}
    groups = np.zeros(len(batch), dtype=np.intp)
    for name in reversed(by):
        levels = tuple(map(format_label, space.levels[name]))
        variable = variables.get(name, Variable(build_name(name), levels))
        columns = {key: batch.get_input(key) for key in list_column_names(variable.node)}
        labels = convert_to_categorical(compute_variable_values(variable, columns))
        if ((codes := recode_labels(labels, levels, "Unknown level")) < 0).any():
            raise HatmatrixError(f"by={name!r} has missing values in the rows used.")
        groups = groups * len(levels) + codes
    return groups


def _substitute_inputs(space: GridSpace, batch: Batch, settings: Mapping[str, Any]) -> Batch:
    """Set inputs, or factor expressions such as cut(x, 3), to one value in every row."""
    design, first_row = batch.design, np.zeros(len(batch), dtype=np.intp)
    columns = {name: batch.get_input(name) for name in design.inputs}
    columns |= {n: space.build_column(n, [value])[first_row] for n, value in settings.items()}
    if labels := settings.keys() - design.inputs:
        variables = (
            replace(v, node=Name(v.label, v.label)) if v.label in labels else v
            for v in design.variables
        )
        design = replace(design, variables=tuple(variables))
    return build_complete_batch(design, columns, len(batch))


def average_over_grid(
    grid: ReferenceGrid, predictor: Predictor, slope: str | None = None
) -> Linearization:
    """Average on the link scale. A linear predictor is averaged term by term."""
    design = grid.space.design
    if not predictor.is_linear:
        sums = _sum_grid_rows(grid, predictor, design.inputs, slope)
        if not np.isfinite(sums).all():
            raise HatmatrixError(
                "The model is undefined on the reference grid. Set other values with at={...}."
            )
        return Linearization(sums[:, :-1], sums[:, -1], False)
    jacobian, offset = average_design_matrix(grid, slope)
    if basis_width := len(get_estimates(predictor).solution.coef) - len(design.names):
        check_grid_size(grid.estimate_count, basis_width)
        jacobian = np.pad(jacobian, ((0, 0), (0, basis_width)))
    for columns, inputs in _list_basis_inputs(grid, predictor):
        if slope is None or slope in inputs:
            jacobian[:, columns] = _sum_grid_rows(grid, predictor, inputs, slope)[:, columns]
    return Linearization(jacobian, offset)


def _list_basis_inputs(
    grid: ReferenceGrid, predictor: Predictor
) -> list[tuple[slice, tuple[str, ...]]]:
    """The columns and inputs of each smooth. A random effect is 0 unless its factors are set."""
    extras = grid.space.design.extras
    return [
        (term.columns, list_input_names(extras[name].node for name in term.extras))
        for term in predictor.list_basis_terms()
        if grid.settings.keys() >= {*list_input_names(extras[n].node for n in term.random_factors)}
    ]


def _sum_grid_rows(
    grid: ReferenceGrid, predictor: Predictor, inputs: Sequence[str], slope: str | None
) -> Floats:
    """Only the axes `inputs` vary, so only the columns that depend on no others are valid."""
    space, rows = grid.space, grid.expand_rows(inputs)
    row_count, columns = len(rows.weights), {}
    for name in space.design.inputs:
        codes = rows.codes.get(name, np.zeros(row_count, dtype=np.intp))
        columns[name] = space.build_column(name, grid.get_values(name))[codes]
    batch = build_complete_batch(space.design, columns, row_count)
    sums = _GroupSums(predictor, None, batch, rows.weights, rows.groups, rows.groups[-1] + 1)
    return sums.sum_quantity(slope)[rows.group_of_estimate]


def average_scaled_slopes(
    grid: ReferenceGrid, predictor: Predictor, scale: MarginScale, slope: str
) -> Linearization:
    """Average the slopes on `scale` over the cells of the grid, as `emtrends` does."""
    if scale.is_identity:
        return average_over_grid(grid, predictor, slope)
    design, estimates = grid.space.design, get_estimates(predictor)
    axes = [axis for variable in design.variables for axis in grid.list_axes(variable)]
    axes += [name for _, inputs in _list_basis_inputs(grid, predictor) for name in inputs]
    rows = grid.expand_rows([*grid.settings, *axes])
    check_grid_size(len(rows.weights), len(estimates.solution.coef))
    settings = {name: grid.get_values(name) for name in rows.codes}
    cells = replace(grid, settings=settings, codes=rows.codes, estimate_count=len(rows.weights))
    means, slopes = (average_over_grid(cells, predictor, name) for name in (None, slope))
    _, first, second = scale.evaluate(means.estimate_values(estimates)[0])
    values = slopes.estimate_values(estimates)[0]
    jacobian = first[:, None] * slopes.jacobian + (second * values)[:, None] * means.jacobian
    weighted = np.column_stack([jacobian, first * values]) * rows.weights[:, None]
    sums = np.add.reduceat(weighted, np.unique(rows.groups, return_index=True)[1])
    return Linearization(sums[:, :-1], sums[:, -1], False).take(rows.group_of_estimate)
