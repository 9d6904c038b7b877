"""Reference grids: the rows, and their averaging weights, behind each adjusted mean or slope.

A grid is defined on the data's columns. An input that is not set is averaged: a factor equally
over its levels (within its parents, if it is nested), and a numeric input is held at its mean.
"""

import itertools
import math
import operator
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from hatmatrix.core.types import Floats, Ints
from hatmatrix.data.columns import concatenate_columns, format_label
from hatmatrix.data.memory import TableSource
from hatmatrix.data.source import LOGICAL_LEVELS, Categorical, Column
from hatmatrix.data.units import convert_units
from hatmatrix.design.design import Design, Variable
from hatmatrix.design.factor_structure import FactorStructure, Nest, get_factor_input
from hatmatrix.errors import HatmatrixError, suggest_choice
from hatmatrix.formula.parser import list_column_names

MAX_VALUES = 50_000_000

type Settings = dict[str, list[Any]]


def check_grid_size(row_count: int, column_count: int) -> None:
    if row_count * column_count > MAX_VALUES:
        raise HatmatrixError(
            f"The reference grid needs {row_count:,} rows of {column_count:,} columns, which "
            f"exceeds the limit of {MAX_VALUES:,} values. Select fewer levels with at={{...}}."
        )


def check_settings(at: Any, known: Sequence[str]) -> Settings:
    """Return the option `at` with a list of values for each name."""
    if not isinstance(at, Mapping | None):
        raise HatmatrixError(f'at must map predictors to values, as in {{"x": 2}}, not {at!r}.')
    settings = {}
    for name, given in (at or {}).items():
        if name not in known:
            raise HatmatrixError(
                f"at names {name!r}, which is not free. {suggest_choice(name, known)}"
            )
        settings[name] = values = list(given) if np.ndim(given) else [given]
        if not values or any(value is None or value != value for value in values):
            raise HatmatrixError(f"at has a missing value for {name!r}.")
    return settings


@dataclass(frozen=True, eq=False)
class GridSpace:
    """The axes that a grid can have. `means` has the mean of each numeric input, and `binary` the
    values of those that take only two, which count as factors."""

    design: Design
    means: Mapping[str, float]
    binary: Mapping[str, Sequence[float]]
    structure: FactorStructure

    @property
    def variables(self) -> tuple[Variable, ...]:
        return (*self.design.variables, *self.design.extras.values())

    @cached_property
    def aliases(self) -> dict[str, str]:
        """The input behind each factor variable such as factor(dose), by the variable's label."""
        return {v.label: name for v in self.variables if (name := get_factor_input(v))}

    @cached_property
    def levels(self) -> Settings:
        """The levels of every factor: inputs, and expressions such as cut(x, 3) by their label."""
        levels = {
            name: list(values) for name, values in {**self.binary, **self.structure.levels}.items()
        }
        for variable in self.variables:
            if variable.levels:
                for name in (variable.label, self.aliases.get(variable.label, variable.label)):
                    levels[name] = list(variable.levels)
        return levels

    @cached_property
    def usage_counts(self) -> Counter[str]:
        """The number of variables and offsets that use each input."""
        return Counter(
            name for node in self.design.predictor_nodes for name in list_column_names(node)
        )

    def hold_at_mean(self, name: str) -> GridSpace:
        """The space in which the numeric input `name` is not a factor, even if it is binary."""
        return replace(self, binary={k: v for k, v in self.binary.items() if k != name})

    def cross_factors(self, names: Iterable[str]) -> GridSpace:
        """The space in which the factors `names` are not nested, so a grid has all their cells."""
        crossed = {self.aliases.get(name, name) for name in names}
        nests = tuple(nest for nest in self.structure.nests if nest.factor not in crossed)
        return replace(self, structure=replace(self.structure, nests=nests))

    def build_column(self, name: str, values: Sequence[Any]) -> Column:
        """Values of an input, or levels of it, in the type that expressions expect."""
        levels = tuple(self.levels.get(name, ()))
        if levels == LOGICAL_LEVELS or (levels and name not in self.means):
            return Categorical(encode_levels(name, values, levels), levels, declared=True)
        if name in self.means:
            values = [parse_level(value, name in self.design.units) for value in values]
            if all(type(value) in (int, float) for value in values):
                return np.array(values, dtype=np.float64)
        units = {name: self.design.units[name]} if name in self.design.units else {}
        source = convert_units(TableSource({name: values}).select([name]), units)
        return concatenate_columns(
            source.reduce(lambda c: [c.columns[name]], operator.add, len(values))
        )


def parse_level(value: Any, is_time: bool) -> Any:
    """The number or ISO date that a level of a numeric input denotes. Other values are kept."""
    if not isinstance(value, str):
        return value
    with suppress(ValueError):
        return float(LOGICAL_LEVELS.index(value) if value in LOGICAL_LEVELS else value)
    with suppress(ValueError):
        return np.datetime64(value).item() if is_time else value
    return value


def encode_levels(name: str, values: Sequence[Any], levels: Sequence[str]) -> Ints:
    indices = {level: index for index, level in enumerate(levels)}
    labels = [format_label(value) for value in values]
    for label in labels:
        if label not in indices:
            raise HatmatrixError(
                f"{name!r} has no level {label!r}. {suggest_choice(label, levels)}"
            )
    return np.array([indices[label] for label in labels], dtype=np.intp)


class GridRows(NamedTuple):
    """Row i adds `weights[i]` times its value to the average `groups[i]`, and estimate j of the
    grid is the average `group_of_estimate[j]`. `codes` index `ReferenceGrid.get_values(name)`.
    The weight is NaN where a nested factor has no level for the row's parents."""

    codes: dict[str, Ints]
    weights: Floats
    groups: Ints
    group_of_estimate: Ints

    def repeat(self, counts: Any) -> GridRows:
        """Each row split into `counts` rows that share its weight equally."""
        codes = {name: column.repeat(counts) for name, column in self.codes.items()}
        weights = (self.weights / counts).repeat(counts)
        return GridRows(codes, weights, self.groups.repeat(counts), self.group_of_estimate)


@dataclass(frozen=True, eq=False)
class ReferenceGrid:
    """One estimate for each entry of the `codes`, which index the `settings`. `nests` has each
    applicable nest with its cells as codes."""

    space: GridSpace
    settings: Settings
    codes: dict[str, Ints]
    nests: list[tuple[Nest, Ints]]
    estimate_count: int

    def get_values(self, name: str) -> list[Any]:
        if values := self.settings.get(name) or self.space.levels.get(name):
            return values
        if name not in self.space.means:
            raise HatmatrixError(f"The input {name!r} has no default value. Set it in at={{...}}.")
        return [self.space.means[name]]

    def get_factor_axis(self, variable: Variable) -> str | None:
        """The axis that gives a factor variable's level directly. None if the variable must be
        evaluated from its inputs."""
        space, label = self.space, variable.label
        if not variable.levels:
            return None
        if label in space.aliases or label in self.settings:
            return space.aliases.get(label, label)
        inputs = list_column_names(variable.node)
        unset = [name for name in inputs if name not in self.settings]
        if any(name not in space.levels and name not in space.means for name in unset):
            return label
        # A factor such as cut(x, 3) replaces its numeric inputs if nothing else uses them.
        is_exclusive = all(
            name in unset and name not in space.levels and space.usage_counts[name] == 1
            for name in inputs
        )
        is_condition = variable.levels == LOGICAL_LEVELS
        return label if is_exclusive and not is_condition else None

    def list_axes(self, variable: Variable) -> Sequence[str]:
        """The axes on which the variable's value depends."""
        axis = self.get_factor_axis(variable)
        return [axis] if axis else list_column_names(variable.node)

    def expand_rows(self, names: Iterable[str]) -> GridRows:
        """The weighted rows that average a function of only the axes `names`. An additive model
        is averaged term by term, so the full product of all levels is never formed."""
        required = dict.fromkeys(names)
        for nest, _ in reversed(self.nests):
            if nest.factor in required:
                required |= dict.fromkeys(nest.parents)
        keys, fixed = np.zeros(self.estimate_count, dtype=np.intp), required.keys() & self.codes
        if not fixed:
            first, inverse = keys[:1], keys
        elif len(fixed) == len(self.codes):
            first = inverse = np.arange(self.estimate_count)
        else:
            for name in fixed:
                keys = keys * len(self.settings[name]) + self.codes[name]
            _, first, inverse = np.unique(keys, return_index=True, return_inverse=True)
        codes = {name: self.codes[name][first] for name in required if name in self.codes}
        rows = GridRows(codes, np.ones(len(first)), np.arange(len(first)), inverse)
        nested = {nest.factor for nest, _ in self.nests}
        for name in required:
            if name not in rows.codes and name not in nested:
                count, previous = len(self.get_values(name)), len(rows.weights)
                check_grid_size(previous * count, len(required))
                rows = rows.repeat(count)
                rows.codes[name] = np.arange(previous * count) % count
        for nest, cells in self.nests:
            if nest.factor in required and nest.factor not in rows.codes:
                rows = self._expand_nest(rows, nest, cells)
        return rows

    def _expand_nest(self, rows: GridRows, nest: Nest, cells: Ints) -> GridRows:
        shape = [len(self.get_values(parent)) for parent in nest.parents]
        cell_keys = np.ravel_multi_index(tuple(cells[1:]), shape)
        order = np.argsort(cell_keys, kind="stable")
        row_keys = np.ravel_multi_index([rows.codes[parent] for parent in nest.parents], shape)
        starts = np.searchsorted(cell_keys[order], row_keys, "left")
        counts = np.searchsorted(cell_keys[order], row_keys, "right") - starts
        rows = rows._replace(weights=np.where(counts > 0, rows.weights, np.nan))
        counts = np.maximum(counts, 1)
        check_grid_size(int(counts.sum()), len(rows.codes) + 1)
        indices = np.arange(counts.sum()) + np.repeat(starts - (counts.cumsum() - counts), counts)
        rows = rows.repeat(counts)
        rows.codes[nest.factor] = np.append(cells[0][order], 0)[indices]
        return rows


def build_reference_grid(space: GridSpace, settings: Settings) -> ReferenceGrid:
    """Every combination of `settings` that the nesting allows, with the first varying fastest.

    The parents of a nested factor in `settings` are appended to them.
    """
    settings, nests = dict(settings), _select_nests(space, settings)
    for nest in reversed(nests):
        if nest.factor in settings:
            settings |= {name: space.levels[name] for name in nest.parents if name not in settings}
    encoded = [(nest, _encode_cells(nest, space.levels | settings)) for nest in nests]
    shape = [len(values) for values in settings.values()]
    check_grid_size(count := math.prod(shape), len(shape))
    columns = np.unravel_index(np.arange(count), shape, order="F") if shape else ()
    codes: dict[str, Ints] = dict(zip(settings, columns, strict=True))
    for nest, cells in encoded:
        if nest.factor in settings:
            members = (nest.factor, *nest.parents)
            is_cell = np.zeros([len(settings[name]) for name in members], dtype=bool)
            is_cell[tuple(cells)] = True
            is_kept = is_cell[tuple(codes[name] for name in members)]
            codes = {name: column[is_kept] for name, column in codes.items()}
            if not (count := int(is_kept.sum())):
                raise HatmatrixError(
                    f"{nest.factor!r} is nested in {', '.join(map(repr, nest.parents))}, and none "
                    "of the combinations in at={...} occurs in the data."
                )
    check_grid_size(count, len(space.design.names))
    return ReferenceGrid(space, settings, codes, encoded, count)


def _select_nests(space: GridSpace, settings: Settings) -> list[Nest]:
    """The nests whose members are all factors, set to nothing but their levels."""

    def is_factor(name: str) -> bool:
        labels = set(map(format_label, space.levels.get(name, ())))
        return bool(labels) and labels.issuperset(map(format_label, settings.get(name, ())))

    nests = space.structure.nests
    return [nest for nest in nests if all(map(is_factor, (nest.factor, *nest.parents)))]


def _encode_cells(nest: Nest, values: Settings) -> Ints:
    """The cells that lie within `values`, as a row of codes for each member of the nest."""
    indices: list[dict[str, list[int]]] = []
    for name in (nest.factor, *nest.parents):
        indices.append({})
        for index, value in enumerate(values[name]):
            indices[-1].setdefault(format_label(value), []).append(index)
    cells = [
        codes
        for cell in nest.cells
        for codes in itertools.product(*(i.get(c, ()) for i, c in zip(indices, cell, strict=True)))
    ]
    return np.array(cells, dtype=np.intp).reshape(-1, len(indices)).T
