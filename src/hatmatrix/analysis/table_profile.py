"""What `analyze` reads from the table before it fits a model."""

import numbers
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from hatmatrix.analysis import column_roles as roles
from hatmatrix.analysis.input_table import InputTable, collect_table
from hatmatrix.analysis.model_spec import ModelSpec
from hatmatrix.core.note import Note
from hatmatrix.core.types import Floats
from hatmatrix.data.columns import convert_to_categorical
from hatmatrix.data.inputs import build_source
from hatmatrix.data.memory import append_arrays
from hatmatrix.design.clusters import build_cluster_labels
from hatmatrix.design.design import list_input_names
from hatmatrix.design.explicit_folds import group_rows_by_split, has_explicit_splits
from hatmatrix.design.frame_builder import build_model_frame, parse_source_formula, select_columns
from hatmatrix.errors import HatmatrixError, format_list
from hatmatrix.families.exponential import Binomial
from hatmatrix.formula.parser import Call, Name, format_expression, list_column_names, parse
from hatmatrix.formula.terms import Formula
from hatmatrix.models.generalized.response import build_family_frame

_FAMILIES = {
    "continuous": "gaussian",
    "binary": "binomial",
    "trials": "binomial",
    "proportion": "quasibinomial",
    "count": "poisson",
}
#: With more columns outside the formula than this, only those with an id or time name are read.
_MAX_UNUSED_COLUMNS = 30


@dataclass(frozen=True, eq=False)
class TableProfile:
    """`table` is in time order, and `y` is its response, with NaN where it is missing. `folds` is
    the user's argument, as a count, a column name or index pairs into `table`."""

    table: InputTable
    y: Floats
    spec: ModelSpec
    response_kind: str
    is_family_given: bool
    time: str | None
    #: Whether consecutive rows may be tested and treated as a series.
    has_row_order: bool
    #: The inputs that are ids, which the formula names explicitly.
    identifiers: tuple[str, ...]
    #: The number of missing values in each column that was removed for them.
    sparse_columns: dict[str, int]
    notes: tuple[Note, ...]
    folds: Any


def profile_table(
    formula: Any, data: Any, family: str, cluster: Any, time: Any, **options: Any
) -> TableProfile:
    """`options` are the `weights`, `folds` and `missing` of `analyze`."""
    folds, has_splits = options["folds"], has_explicit_splits(options["folds"])
    cluster_labels = {} if _is_keyword(cluster) else build_cluster_labels(cluster)
    row_options = cluster_labels | {
        "(weights)": options["weights"],
        "(time)": None if _is_keyword(time) else time,
        "(folds)": None if has_splits or isinstance(folds, numbers.Real) else folds,
    }
    row_options = {key: value for key, value in row_options.items() if value is not None}
    names = {key: value if isinstance(value, str) else key for key, value in row_options.items()}
    table, parsed, written = _read_table(formula, data, row_options, names)
    assert parsed.response
    response, kind, y = _read_response(table, parsed, names.get("(weights)"), family)
    inputs, fixed = list_input_names(parsed.variables), list_column_names(parsed.response)
    fixed += [*list_input_names(parsed.offsets), *names.values()]
    candidates = [name for name in table.columns if name not in fixed]
    notes, time_name = [], names.get("(time)")
    if _is_automatic(time):
        time_name = roles.find_time_column(table, candidates)
    identifiers = [n for n in inputs if n != time_name and roles.is_row_identifier(table, n, y)]
    identifiers = [] if len(identifiers) == len(inputs) else identifiers
    clusters = tuple(names[key] for key in cluster_labels)
    if _is_automatic(cluster):
        # A factor or random effect that the formula names already accounts for its groups.
        is_modelled = {n for n in written if table.get_numbers(n) is None} | set(
            list_input_names(v for v in parsed.variables if not isinstance(v, Name))
        )
        eligible = [n for n in candidates if n != time_name and n not in is_modelled]
        eligible = [n for n in eligible if n not in written or roles.has_role_name(n, "cluster")]
        eligible = [n for n in eligible if (n,) != inputs]
        found = roles.find_cluster_column(table, eligible, inputs, y)
        clusters = (found,) if found else ()
    if removed := [name for name in identifiers if name not in written]:
        notes.append(Note("report.identifiers_removed", columns=removed))
    identifiers += [n for n in inputs if n in clusters and n not in identifiers]
    removed = [name for name in identifiers if name not in written]
    if kept := tuple(n for n in identifiers if n in written and roles.has_role_name(n, "cluster")):
        notes.append(Note("report.identifiers_kept", columns=kept))
    if constant := [n for n in inputs if n not in written and roles.is_constant(table, n)]:
        notes.append(Note("report.constants_removed", columns=constant))
    removed += constant
    remaining = [name for name in inputs if name not in removed]
    sparse = {}
    if options["missing"] == "drop":
        removable = [name for name in remaining if name not in written]
        sparse = roles.find_sparse_columns(table, removable, [*fixed, *written])
        if len(sparse) == len(remaining):
            sparse = dict(list(sparse.items())[:-1])
    excluded = {*removed, *sparse}
    terms = tuple(term for term in parsed.terms if excluded.isdisjoint(list_input_names(term)))
    if not terms:
        raise HatmatrixError(
            "analyze requires a formula with at least one predictor; this one has no predictors."
        )
    order = _compute_time_order(table, time_name)
    if has_splits:
        groups, masks = group_rows_by_split(folds, table.source, y)
        groups = groups if order is None else groups[order]
        folds = [tuple(map(np.flatnonzero, pair)) for pair in masks[..., groups].swapaxes(0, 1)]
    if order is not None:
        table, y = table.select_rows(order), y[order]
    steps = np.diff(y[np.isfinite(y)])
    is_sorted_by_response = (steps >= 0).all() or (steps <= 0).all()
    family_name = _FAMILIES[kind] if family == "auto" else family
    spec = ModelSpec(
        replace(parsed, terms=terms), response, family_name, names.get("(weights)"), clusters
    )
    return TableProfile(
        table=table,
        y=y,
        spec=spec,
        response_kind=kind,
        is_family_given=family != "auto",
        time=time_name,
        has_row_order=bool(time_name) or (_is_automatic(time) and not is_sorted_by_response),
        identifiers=kept,
        sparse_columns=sparse,
        notes=tuple(notes),
        folds=names.get("(folds)", folds),
    )


def _is_automatic(option: Any) -> bool:
    return isinstance(option, str) and option == "auto"


def _is_keyword(option: Any) -> bool:
    return option is None or (isinstance(option, str) and option in ("auto", "none"))


def _read_table(
    formula: Any, data: Any, row_options: dict[str, Any], names: dict[str, str]
) -> tuple[InputTable, Formula, tuple[str, ...]]:
    """Return the table, the formula, and the inputs that are named rather than implied by `.`."""
    arrays = {key: value for key, value in row_options.items() if not isinstance(value, str)}
    named = [name for key, name in names.items() if key not in arrays]
    if not isinstance(formula, str):
        labels = {key: name for key, name in names.items() if key not in arrays}
        frame = build_model_frame(formula, data, labels=labels, split=_remove_response)
        source, parsed = frame.source, frame.design.formula
        parsed = replace(parsed, response=frame.design.extras["(response)"].node)
        written = list_input_names(parsed.variables)
    else:
        source = build_source(data)
        reserved = set(named) - {names.get("(time)")}
        parsed = parse_source_formula(
            formula, source, tuple(name for name in source.names if name not in reserved)
        )
        mentioned = set(list_column_names(parse(formula)))
        written = tuple(n for n in list_input_names(parsed.variables) if n in mentioned)
    if parsed.response is None:
        raise HatmatrixError(f"The formula needs a response before '~', as in 'y {formula}'.")
    nodes = (parsed.response, *parsed.variables, *parsed.offsets)
    required = list(dict.fromkeys([*list_input_names(nodes), *named]))

    def collect_columns(columns: list[str]) -> InputTable:
        selected = select_columns(source, columns, "The data")
        return collect_table(
            append_arrays(selected, arrays) if arrays else selected, [*columns, *arrays]
        )

    unused = sorted(set(source.names) - set(required)) if isinstance(formula, str) else []
    if len(unused) > _MAX_UNUSED_COLUMNS:
        unused = [n for n in unused if any(roles.has_role_name(n, r) for r in ("cluster", "time"))]
    if unused:
        # A malformed column outside the formula must not stop the analysis.
        with suppress(HatmatrixError):
            return collect_columns([*required, *unused]), parsed, written
    return collect_columns(required), parsed, written


def _remove_response(formula: Formula) -> tuple[Formula, dict[str, Any]]:
    return replace(formula, response=None), {"(response)": formula.response}


def _read_response(
    table: InputTable, formula: Formula, weights: str | None, family: str
) -> tuple[str, str, Floats]:
    """Return the response's expression, its kind and its values."""
    node = formula.response
    assert node
    text, is_binary = format_expression(node), False
    if isinstance(node, Name):
        values = table.get_numbers(node.name)
        if values is None or len(roles.list_distinct_values(values)) == 2:
            column = convert_to_categorical(table.columns[node.name])
            levels = [column.levels[code] for code in np.unique(column.codes) if code >= 0]
            if len(levels) > 2 and not column.numeric:
                raise HatmatrixError(
                    f"The response {node.name!r} has the levels {format_list(levels)}, but analyze "
                    f"takes numbers or two levels. Name the event, as in "
                    f"({text} == {levels[0]!r}) ~ ."
                )
            is_binary = len(levels) == 2 and (values is None or family in ("auto", "binomial"))
            if is_binary and values is not None and levels != ["0", "1"]:
                text = f"({text} == {levels[1]})"
    has_trials = isinstance(node, Call) and node.function == "cbind"
    if is_binary or has_trials:
        frame = build_family_frame(f"{text} ~ 1", table.source, Binomial())
    else:
        frame = build_model_frame(f"{text} ~ 1", table.source)
    rows = frame.collect_arrays(lambda batch: {"index": batch.positions, "y": batch.y})
    y = np.full(len(table), np.nan)
    y[rows["index"]] = rows["y"]
    kind = (
        "trials" if has_trials else roles.classify_response(text, rows["y"], bool(formula.offsets))
    )
    trials = table.get_numbers(weights) if weights and kind == "proportion" else None
    if trials is not None and roles.is_integer(trials) and roles.is_integer((y * trials).round(6)):
        kind = "trials"
    return text, kind, y


def _compute_time_order(table: InputTable, name: str | None) -> Any:
    """Return the permutation that sorts the rows by time, or None if they are sorted."""
    if name is None:
        return None
    if (values := table.get_numbers(name)) is None:
        raise HatmatrixError(f"time={name!r} must hold dates, times or numbers, not labels.")
    is_sorted = (np.diff(values[np.isfinite(values)]) >= 0).all()
    return None if is_sorted else np.argsort(values, kind="stable")
