"""Read the parts that several kinds of model have."""

import importlib.util
from typing import TypedDict

import numpy as np

from hatmatrix.core.moments import Moments
from hatmatrix.core.note import TEXT_NOTE, Note
from hatmatrix.core.rank import RankTolerance
from hatmatrix.core.types import Floats
from hatmatrix.design.design import Design
from hatmatrix.design.factor_structure import FactorStructure, Nest
from hatmatrix.inference.finding import Finding
from hatmatrix.models.training_domain import TrainingDomain, VariableRange
from hatmatrix.models.training_summary import StoredDiagnostics, TrainingSummary
from hatmatrix.reporting.localization import LANGUAGES, MessageCatalog
from hatmatrix.serialization.matrices import check, decode_square_matrix, decode_vector
from hatmatrix.serialization.reader.design import read_design
from hatmatrix.serialization.schema import model as schema
from hatmatrix.serialization.schema import tuning
from hatmatrix.serialization.schema.model import Model
from hatmatrix.serialization.schema.predictor import CrossProductFactor, LinearPredictor
from hatmatrix.solvers.cross_validation import CrossValidation


class FitFields(TypedDict):
    design: Design
    training: TrainingSummary


def require_type[T](name: str, value: object, expected: type[T]) -> T:
    if not isinstance(value, expected):
        raise ValueError(f"{name} is {type(value).__name__}, expected {expected.__name__}")
    return value


def require_value[T](name: str, value: T | None) -> T:
    if value is None:
        raise ValueError(f"{name} is missing")
    return value


def read_fit_fields(model: Model) -> FitFields:
    design, is_pandas = read_design(model.formula, model.design), model.design.table_library
    notes, domain = model.diagnostics.notes, model.diagnostics.domain
    missing = model.diagnostics.missing_values.items()
    stored = StoredDiagnostics(
        notes=tuple(_read_note(note) for note in notes if not _is_finding(note)),
        domain=_read_domain(domain, design) if domain else None,
        findings=tuple(_read_finding(note) for note in notes if _is_finding(note)),
        factors=_read_factors(model.diagnostics.factor_structure),
    )
    training = TrainingSummary(
        row_count=model.statistics.row_count,
        dropped_row_count=model.statistics.dropped_row_count,
        missing_counts={name: values.count for name, values in missing},
        missing_markers={name: tuple(values.markers) for name, values in missing if values.markers},
        is_weighted=model.statistics.weighted,
        is_pandas=is_pandas == "pandas" and importlib.util.find_spec("pandas") is not None,
        candidate_inputs=tuple(model.design.candidate_inputs),
        stored=stored,
    )
    return FitFields(design=design, training=training)


def _read_domain(saved: schema.TrainingDomain, design: Design) -> TrainingDomain:
    unused = (saved.input_ranges.keys() | saved.reference_labels.keys()) - set(design.inputs)
    check(not unused, f"diagnostics describe {min(unused, default='')!r}, which is not an input")
    spans = {
        name: VariableRange(
            low=span.minimum,
            high=span.maximum,
            total=span.total,
            count=span.count,
            has_interior=span.has_interior,
        )
        for name, span in saved.input_ranges.items()
    }
    return TrainingDomain(spans=spans, labels=saved.reference_labels, leverage=saved.max_leverage)


def _read_factors(saved: schema.FactorStructure | None) -> FactorStructure | None:
    if saved is None:
        return None
    return FactorStructure(
        levels={name: tuple(levels) for name, levels in saved.input_levels.items()},
        nests=tuple(
            Nest(
                factor=nest.factor, parents=tuple(nest.parents), cells=tuple(map(tuple, nest.cells))
            )
            for nest in saved.nested_factors
        ),
    )


def _is_finding(note: schema.Note) -> bool:
    return note.code != TEXT_NOTE and "." not in note.code


def _read_note(saved: schema.Note) -> Note:
    """A note is valid if the catalog can render it in every language."""
    note = Note(saved.code, **saved.values)
    if note.code == TEXT_NOTE:
        require_type("a note's text", note.values.get("text"), str)
    try:
        for language in LANGUAGES:
            MessageCatalog(language).format_note(note)
    except (LookupError, TypeError, ValueError, OverflowError) as error:
        raise ValueError(f"the note {note.code!r} has an unknown code or invalid values") from error
    return note


def _read_finding(note: schema.Note) -> Finding:
    lists = {name: tuple(v) for name, v in note.values.items() if isinstance(v, list)}
    return Finding(
        kind=note.code,
        columns=lists.get("columns", ()),
        figures={name: v for name, v in note.values.items() if isinstance(v, int | float)},
        rows=lists.get("rows", ()),
        positions=tuple(map(int, lists.get("positions", ()))),
        equations=lists.get("equations", ()),
    )


def read_coefficients(saved: LinearPredictor, column_count: int) -> tuple[Floats, Floats]:
    """The coefficients of the columns as they are, and of the centered columns."""
    coefficients = decode_vector("predictor.coefficients", saved.coefficients, column_count)
    centered = coefficients.copy()
    centered[:1] = saved.centered_intercept
    return coefficients, centered


def read_moments(saved: CrossProductFactor, center: list[float], model: Model) -> Moments:
    size, row_count = len(model.design.column_names) + 1, model.statistics.row_count
    moments = Moments(
        row_count=row_count,
        log_weight=model.statistics.log_weight_sum,
        intercept=model.design.intercept,
        shift=decode_vector("predictor.center", center, size),
        cholesky_factor=decode_square_matrix("cholesky", saved.cholesky, size),
        orthogonalizer=decode_square_matrix("gram_schmidt", saved.gram_schmidt, size),
        rank_tolerance=RankTolerance(
            rounding_error=decode_vector("rounding_errors", saved.rounding_errors, size),
            floor=decode_vector("rank_tolerances", saved.rank_tolerances, size),
        ),
    )
    check(moments.rank <= row_count, f"the rank {moments.rank} exceeds row_count {row_count}")
    check(moments.cholesky_factor[0, 0] or not moments.intercept, "the intercept has a zero pivot")
    check(not moments.shift[:1].any(), "the first column cannot be centered")
    squares = np.einsum("ij,ij->j", moments.cholesky_factor, moments.cholesky_factor)
    is_valid = np.isfinite(squares).all() and (squares[:-1] > 0)[~moments.aliased].all()
    check(is_valid, "a column of cholesky has a sum of squares outside the range of float64")
    return moments


def read_cross_validation(saved: tuning.CrossValidation, length: int) -> CrossValidation:
    return CrossValidation(
        error=decode_vector("cross_validation.errors", saved.errors, length),
        std_error=decode_vector("cross_validation.std_errors", saved.std_errors, length),
    )
