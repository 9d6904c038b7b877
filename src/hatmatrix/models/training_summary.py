"""What a fit knows about its training rows without reading them."""

from dataclasses import dataclass, field

from hatmatrix.core.note import Note
from hatmatrix.design.factor_structure import FactorStructure
from hatmatrix.design.missing_values import format_missing_counts
from hatmatrix.design.model_frame import ModelFrame
from hatmatrix.errors import format_list
from hatmatrix.inference.finding import Finding
from hatmatrix.models.training_domain import TrainingDomain


@dataclass(frozen=True, eq=False)
class StoredDiagnostics:
    """The results of passes over the rows, kept when a fit is detached from them.

    `domain` is None if the rows were already unavailable.
    """

    notes: tuple[Note, ...]
    domain: TrainingDomain | None
    findings: tuple[Finding, ...] = ()
    factors: FactorStructure | None = None


@dataclass(frozen=True, eq=False, kw_only=True)
class TrainingSummary:
    """`missing_counts` and `missing_markers` give, by column, the missing values in the dropped
    rows and the cell texts that marked them. After selection, `candidate_inputs` names the inputs
    of the full model in the order of a matrix. `stored` is None while the fit has its rows."""

    row_count: int
    dropped_row_count: int
    is_weighted: bool
    is_pandas: bool
    missing_counts: dict[str, int] = field(default_factory=dict)
    missing_markers: dict[str, tuple[str, ...]] = field(default_factory=dict)
    candidate_inputs: tuple[str, ...] = ()
    stored: StoredDiagnostics | None = None

    def describe_rows(self) -> str:
        text = f"{self.row_count:,} {'weighted ' * self.is_weighted}rows"
        if self.dropped_row_count:
            text += f", {self.dropped_row_count:,} dropped for missing values"
        columns = format_missing_counts(self.missing_counts, self.missing_markers)
        return f"{text}: {format_list(columns)}" if columns else text


def summarize_training(frame: ModelFrame) -> TrainingSummary:
    counts, source = frame.missing_counts, frame.source
    return TrainingSummary(
        row_count=frame.n,
        dropped_row_count=frame.n_dropped,
        is_weighted=frame.weighted,
        is_pandas=source.is_pandas,
        missing_counts=counts,
        missing_markers={n: texts for n in counts if (texts := source.get_missing_markers(n))},
    )
