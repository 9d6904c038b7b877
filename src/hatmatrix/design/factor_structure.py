"""What a reference grid must know about the training rows: factor levels, and nesting."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from graphlib import CycleError, TopologicalSorter

import numpy as np

from hatmatrix.core.types import Ints
from hatmatrix.data.columns import convert_to_categorical, format_label
from hatmatrix.data.source import Categorical, Column
from hatmatrix.design.batch import Batch, build_batch, compute_variable_values
from hatmatrix.design.design import Design, Variable
from hatmatrix.design.model_frame import ModelFrame
from hatmatrix.errors import HatmatrixError
from hatmatrix.formula.parser import Call, Name, list_column_names, walk
from hatmatrix.formula.values import recode_labels

#: An input with more levels than this, used only inside expressions, is treated as an identifier.
MAX_RECORDED_LEVELS = 1000
_SCREENING_ROWS = 512
_LABEL_PRESERVING = ("factor", "relevel", "as.character", ".format_dates")

type _Cells = set[tuple[int, ...]]


@dataclass(frozen=True)
class Nest:
    """A factor nested in `parents`. Each cell is an observed (level, *parent levels)."""

    factor: str
    parents: tuple[str, ...]
    cells: tuple[tuple[str, ...], ...]


@dataclass(frozen=True)
class FactorStructure:
    """`levels` are those of the categorical inputs that appear only inside expressions, such as g
    in I(g == "a"). In `nests` a parent precedes the factors nested in it."""

    levels: dict[str, tuple[str, ...]] = field(default_factory=dict)
    nests: tuple[Nest, ...] = ()

    def __post_init__(self) -> None:
        pending = {nest.factor for nest in self.nests}
        for nest in self.nests:
            widths = {len(cell) - 1 for cell in nest.cells}
            if not nest.parents or pending & {*nest.parents} or widths != {len({*nest.parents})}:
                raise HatmatrixError(f"The nesting of factor {nest.factor!r} is inconsistent.")
            pending.discard(nest.factor)


def get_factor_input(variable: Variable) -> str | None:
    """The input whose values are the variable's levels, as in g, factor(g) or C(g, sum)."""
    node = variable.node
    while isinstance(node, Call) and node.function in _LABEL_PRESERVING:
        node = node.args[0]
    is_relabeled = any(
        isinstance(part, Call) and (len(part.args) > 2 or "labels" in dict(part.keywords))
        for part in walk(variable.node)
    )
    return node.name if variable.levels and isinstance(node, Name) and not is_relabeled else None


def learn_factor_structure(
    frame: ModelFrame, categorical: Sequence[str], binary: Mapping[str, Sequence[float]]
) -> FactorStructure:
    """`categorical` names the non-numeric inputs, and `binary` has the two values of each numeric
    input that takes no others. Most designs need no pass over the rows."""
    design = frame.design
    variables = {name: v for v in design.variables if (name := get_factor_input(v))}
    recorded = _collect_levels(frame, [name for name in categorical if name not in variables])
    variables |= {name: Variable(Name(name, name), levels) for name, levels in recorded.items()}
    levels = {name: tuple(map(format_label, values)) for name, values in binary.items()}
    levels |= {name: variable.levels or () for name, variable in variables.items()}

    def encode_factor(batch: Batch, name: str) -> Ints:
        if name not in variables:
            return np.asarray(batch.get_input(name) == binary[name][1], dtype=np.intp)
        node = variables[name].node
        values = compute_variable_values(
            variables[name], {n: batch.get_input(n) for n in list_column_names(node)}
        )
        return np.maximum(recode_labels(values, levels[name], "", kept=False), -1)

    return FactorStructure(recorded, _find_nests(frame, levels, encode_factor))


def _collect_levels(frame: ModelFrame, names: list[str]) -> dict[str, tuple[str, ...]]:
    def list_levels(column: Column) -> dict[str, None]:
        labels = convert_to_categorical(column)
        codes = np.unique(labels.codes[labels.codes >= 0])[: MAX_RECORDED_LEVELS + 1]
        return dict.fromkeys(labels.levels[code] for code in codes.tolist())

    def merge_levels(a: dict[str, None], b: dict[str, None]) -> dict[str, None]:
        return a if len(a) > MAX_RECORDED_LEVELS else a | b

    if not names:
        return {}
    observed = frame.reduce_blocks(
        lambda batch: [list_levels(batch.get_input(name)) for name in names],
        lambda a, b: list(map(merge_levels, a, b, strict=True)),
    )
    columns, recorded = frame.source.head().columns, {}
    for name, levels in zip(names, observed, strict=True):
        column = columns[name]
        declared = column.levels if isinstance(column, Categorical) and column.declared else ()
        if 0 < len(levels) <= min(MAX_RECORDED_LEVELS, frame.n - 1):
            order = dict.fromkeys([*declared, *sorted(levels)])
            recorded[name] = tuple(level for level in order if level in levels)
    return recorded


def _find_formula_parents(design: Design, factors: Sequence[str]) -> dict[str, list[str]]:
    """For each factor, those that are in every term with it and also in a term without it."""
    terms: dict[str, set[int]] = {name: set() for name in factors}
    inputs = [
        [n for n in list_column_names(variable.node) if n in terms] for variable in design.variables
    ]
    for index, term in enumerate(design.terms):
        for name in itertools.chain.from_iterable(inputs[member] for member in term.variables):
            terms[name].add(index)
    repeated = [name for name in factors if len(terms[name]) > 1]
    parents = {n: [p for p in repeated if terms[n] < terms[p]] for n in factors if terms[n]}
    return {name: names for name, names in parents.items() if names}


def _find_nests(
    frame: ModelFrame,
    levels: Mapping[str, tuple[str, ...]],
    encode_factor: Callable[[Batch, str], Ints],
) -> tuple[Nest, ...]:
    """A factor is nested in another if the formula says so, as in g / site, or if each of its
    levels occurs with just one level of the other."""
    counts = {name: len(values) for name, values in levels.items()}
    finer = [name for name, count in counts.items() if count > 2]
    pairs = [
        (child, parent) for child in finer for parent in counts if counts[parent] < counts[child]
    ]
    if pairs and frame.n > _SCREENING_ROWS:
        head = build_batch(
            frame.design, frame.source.head().slice_rows(0, _SCREENING_ROWS), frame.variables
        )
        pairs = list(_summarize_cells(encode_factor, counts, pairs, [], head)[0])
    declared = _find_formula_parents(frame.design, list(levels))
    groups = [(child, *parents) for child, parents in declared.items()]
    if not pairs and not groups:
        return ()
    mappings, observed = frame.reduce_blocks(
        partial(_summarize_cells, encode_factor, counts, pairs, groups), _merge_cells
    )
    nests = {}
    for child in dict.fromkeys([*declared, *(child for child, _ in mappings)]):
        members = (child, *declared.get(child, ()))
        cells = observed.get(members) or {(code,) for code in range(counts[child])}
        determined = [p for c, p in mappings if c == child and p not in members]
        cells = {(*cell, *(int(mappings[child, p][cell[0]]) for p in determined)) for cell in cells}
        members = (*members, *determined)
        # Where the formula nests g in site but the data nest site in g, the data take precedence.
        kept = [index for index, name in enumerate(members) if (name, child) not in mappings]
        codes = sorted({tuple(cell[index] for index in kept) for cell in cells})
        names = [members[index] for index in kept]
        labels = tuple(
            tuple(levels[name][code] for name, code in zip(names, cell, strict=True))
            for cell in codes
            if min(cell) >= 0
        )
        if len(names) > 1 and labels:
            nests[child] = Nest(child, tuple(names[1:]), labels)
    try:
        order = tuple(
            TopologicalSorter({n: nest.parents for n, nest in nests.items()}).static_order()
        )
    except CycleError:
        return ()  # contradictory nesting: the factors are treated as crossed
    return tuple(nests[name] for name in order if name in nests)


type _CellSummary = tuple[dict[tuple[str, str], Ints], dict[tuple[str, ...], _Cells]]


def _summarize_cells(
    encode_factor: Callable[[Batch, str], Ints],
    counts: Mapping[str, int],
    pairs: Sequence[tuple[str, str]],
    groups: Sequence[tuple[str, ...]],
    batch: Batch,
) -> _CellSummary:
    """For each (child, parent) in `pairs` that is nested in this batch, the parent code of each
    child level, or -1 if it is absent; and the observed cells of each of `groups`."""
    names = {name for group in (*pairs, *groups) for name in group}
    with np.errstate(all="ignore"):
        codes = {name: encode_factor(batch, name) for name in names}
    mappings, cells = {}, {}
    for child, parent in pairs:
        mapping = np.full(counts[child] + 1, -1)
        mapping[codes[child]] = codes[parent]
        if (mapping[codes[child]] == codes[parent]).all():
            mappings[child, parent] = mapping
    for group in groups:
        columns = np.array([codes[name] for name in group])
        keys = np.ravel_multi_index(tuple(columns + 1), [counts[name] + 1 for name in group])
        cells[group] = set(map(tuple, columns.T[np.unique(keys, return_index=True)[1]].tolist()))
    return mappings, cells


def _merge_cells(a: _CellSummary, b: _CellSummary) -> _CellSummary:
    mappings = {
        pair: np.maximum(first, second)
        for pair, first in a[0].items()
        if (second := b[0].get(pair)) is not None
        and ((first == second) | (np.minimum(first, second) < 0)).all()
    }
    return mappings, {group: cells | b[1][group] for group, cells in a[1].items()}
