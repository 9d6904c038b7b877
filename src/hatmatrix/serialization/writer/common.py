"""Write the parts that every kind of model has."""

import re

import numpy as np

from hatmatrix.core.note import TEXT_NOTE, Note
from hatmatrix.core.types import Floats
from hatmatrix.design.design import Design
from hatmatrix.design.factor_structure import FactorStructure
from hatmatrix.errors import format_list
from hatmatrix.formula.parser import Literal, list_column_names, walk
from hatmatrix.inference.finding import Finding
from hatmatrix.models.fit import Fit
from hatmatrix.models.training_domain import TrainingDomain
from hatmatrix.serialization.matrices import encode_matrix
from hatmatrix.serialization.schema import model as schema
from hatmatrix.serialization.schema.design import InputRange
from hatmatrix.serialization.schema.predictor import LinearPredictor, NullSpace
from hatmatrix.serialization.schema.tuning import CrossValidation
from hatmatrix.solvers.least_squares import LeastSquaresSolution

GAUSSIAN_FAMILY = schema.Family("gaussian", "identity")


def write_row_counts(fit: Fit) -> schema.Statistics:
    return schema.Statistics(fit.n, fit.n_dropped, fit.training.is_weighted)


def write_diagnostics(fit: Fit) -> schema.Diagnostics:
    assert fit.training.stored is not None
    summary, findings = fit.training.stored, fit.training.stored.findings
    notes = [_write_note(note, findings) for note in summary.notes]
    return schema.Diagnostics(
        notes=notes + [_write_finding(finding) for finding in findings],
        domain=_write_domain(summary.domain, fit.design) if summary.domain else None,
        factor_structure=_write_factors(summary.factors, fit.n) if summary.factors else None,
        missing_values={
            name: schema.MissingValues(count, list(fit.training.missing_markers.get(name, ())))
            for name, count in fit.training.missing_counts.items()
        },
    )


def _write_factors(factors: FactorStructure, row_count: int) -> schema.FactorStructure:
    """An input with a level for most rows is an identifier, whose levels are left out."""
    return schema.FactorStructure(
        input_levels={
            name: list(levels)
            for name, levels in factors.levels.items()
            if 2 * len(levels) <= row_count
        },
        nested_factors=[
            schema.NestedFactor(
                nest.factor, list(nest.parents), [list(cell) for cell in nest.cells]
            )
            for nest in factors.nests
        ],
    )


def _write_note(note: Note, findings: tuple[Finding, ...]) -> schema.Note:
    if note.code == TEXT_NOTE:
        return schema.Note(
            TEXT_NOTE, {"text": _remove_row_labels(str(note.values["text"]), findings)}
        )
    return schema.Note(note.code, {name: v for name, v in note.values.items() if name != "rows"})


def _remove_row_labels(text: str, findings: tuple[Finding, ...]) -> str:
    """Replace each list of rows in the text of a format-1 note by their count."""
    labeled = [
        (format_list(finding.rows, 10), finding.count_rows())
        for finding in findings
        if finding.rows
    ]
    for labels, count in sorted(labeled, key=lambda pair: -len(pair[0])):
        pattern = rf"\brows? {re.escape(labels)}( and [\d,]+ more)?(?!\w)"
        text = re.sub(pattern, "one row" if count == 1 else f"{count:,} rows", text)
    return text


def _write_finding(finding: Finding) -> schema.Note:
    """The count of the finding's rows stands in for their labels and positions."""
    values = {
        "columns": list(finding.columns),
        "equations": list(finding.equations),
    }
    figures = finding.figures | ({"count": finding.count_rows()} if finding.rows else {})
    return schema.Note(finding.kind, {**figures, **{k: v for k, v in values.items() if v}})


def _write_domain(domain: TrainingDomain, design: Design) -> schema.TrainingDomain:
    return schema.TrainingDomain(
        input_ranges={
            name: InputRange(span.low, span.high, span.total, span.count, span.has_interior)
            for name, span in domain.spans.items()
        },
        reference_labels={
            name: _choose_reference_label(design, name, label)
            for name, label in domain.labels.items()
        },
        max_leverage=domain.leverage,
    )


def _choose_reference_label(design: Design, name: str, first_row_label: str) -> str:
    """A label that the input can take and that the design holds anyway, in place of a row's."""
    for variable in (*design.variables, *design.extras.values()):
        levels = variable.levels or ()
        if list_column_names(variable.node) == [name] and first_row_label in levels:
            return levels[0]
    nodes = (
        part
        for node in design.predictor_nodes
        if name in list_column_names(node)
        for part in walk(node)
    )
    values = (node.value for node in nodes if isinstance(node, Literal))
    return next((value for value in values if isinstance(value, str)), "1")


def write_linear_predictor(
    solution: LeastSquaresSolution, include_null_space: bool
) -> LinearPredictor:
    null_space = None
    if include_null_space and solution.aliased.any():
        null_space = NullSpace(
            aliased_columns=np.flatnonzero(solution.aliased).tolist(),
            basis=encode_matrix(solution.null_space),
            tolerances=solution.null_tolerance.tolist(),
        )
    return LinearPredictor(
        coefficients=solution.coef.tolist(),
        center=solution.shift.tolist(),
        centered_intercept=float(solution.shifted_coef[:1].sum()),
        null_space=null_space,
    )


def write_cross_validation(errors: Floats, std_errors: Floats) -> CrossValidation:
    return CrossValidation(errors.tolist(), std_errors.tolist())
