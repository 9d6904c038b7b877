"""The complete rows of a model frame, held in memory for repeated fits to subsets."""

import numbers
import operator
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from hatmatrix.analysis import fold_schemes
from hatmatrix.core.folds import FoldSplits
from hatmatrix.core.types import Floats, Ints
from hatmatrix.data.columns import concatenate_columns
from hatmatrix.data.memory import MemorySource
from hatmatrix.data.source import Chunk, Column
from hatmatrix.design.batch import Batch, ModelVariables
from hatmatrix.design.design import Design, list_input_names
from hatmatrix.design.frame_builder import WEIGHTS
from hatmatrix.design.model_frame import ModelFrame, copy_views
from hatmatrix.design.smooths.specification import RANDOM, split_smooths
from hatmatrix.errors import HatmatrixError
from hatmatrix.families.exponential import Distribution, Gaussian
from hatmatrix.formula.parser import Call, Node, build_name, format_expression
from hatmatrix.formula.terms import Formula, format_formula, format_term
from hatmatrix.models.generalized.response import build_family_frame

MAX_VALUES = 500_000_000
# The minimum number of distinct values of a smoothed term, and of rows per smooth.
_MIN_DISTINCT_VALUES, _MIN_ROWS_PER_SMOOTH = 7, 15
_MAX_SMOOTHS = 40
_INNER_FOLD_COUNT = 10
_GAUSSIAN = Gaussian()


@dataclass(frozen=True, eq=False)
class Dataset:
    """`linear_formula` has linear terms in place of smooths. `additive_formula` has smooths, or is
    None if no term qualifies. `positions` are the zero-based row indices in the input, and `folds`
    the group indices that `splits` refers to."""

    design: Design
    linear_formula: str
    additive_formula: str | None
    columns: dict[str, Column]
    units: dict[str, str]
    positions: Ints
    y: Floats
    folds: Ints
    splits: FoldSplits
    fold_scheme: fold_schemes.FoldScheme
    #: For forward folds, each row's time.
    times: Floats | None = None
    #: The `family`, `link` and `power` arguments. Empty for least squares.
    family_options: Mapping[str, Any] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.y)

    @property
    def has_groups(self) -> bool:
        """Whether the rows of a fold may be dependent."""
        return self.fold_scheme in ("grouped", "forward")

    @property
    def weights(self) -> Any:
        return self.columns.get(WEIGHTS)

    @property
    def options(self) -> dict[str, Any]:
        """The keyword arguments that every model needs in addition to a formula and `source`."""
        return {} if self.weights is None else {"weights": WEIGHTS}

    @property
    def source(self) -> MemorySource:
        return MemorySource(Chunk(self.columns, 0, len(self)), self.units)

    @property
    def indicator_count(self) -> int:
        """The number of design columns that come from factors."""
        return len(self.design.names) + 1 - len(self.design.layout.dense_indices)

    @property
    def test_row_counts(self) -> Floats:
        """The number of test rows in each fold."""
        group_count = 0 if self.splits.masks is None else self.splits.masks.shape[-1]
        return self.splits.sum_test_weights(
            np.bincount(self.folds, minlength=group_count).astype(float)
        )

    def assign_inner_folds(self, fold_count: int | None = None) -> Any:
        """Return a `folds` argument for tuning on these rows under the same scheme.

        It is the fold count if the scheme is random, or there are too few groups or times.
        """
        fold_count = fold_count or _INNER_FOLD_COUNT
        if self.fold_scheme == "stratified":
            return fold_schemes.assign_stratified_folds(self.y, fold_count, 0)
        if self.times is not None and len(np.unique(self.times)) > 2:
            periods, splits = fold_schemes.assign_forward_folds(self.times, fold_count)
            return fold_schemes.list_index_pairs(periods, splits)
        groups, codes = np.unique(self.folds, return_inverse=True)
        is_grouped = self.fold_scheme == "grouped" and len(groups) > 1
        return codes % fold_count if is_grouped else fold_count

    def select_rows(self, rows: Ints) -> Dataset:
        columns = {name: values[rows] for name, values in self.columns.items()}
        parts = {name: getattr(self, name)[rows] for name in ("positions", "y", "folds")}
        times = None if self.times is None else self.times[rows]
        return replace(self, columns=columns, times=times, **parts)

    def sample_rows(self, count: int, seed: int = 0) -> Dataset:
        """Return a random sample of `count` rows, or this dataset if it is no larger."""
        if len(self) <= count:
            return self
        return self.select_rows(
            np.sort(np.random.default_rng(seed).choice(len(self), count, False))
        )

    def build_frame(self) -> ModelFrame:
        """Return a model frame of these rows, with the design learned from all rows."""
        weights = None if self.weights is None else build_name(WEIGHTS)
        return ModelFrame(self.design, self.source, ModelVariables(self.design.response, weights))


def build_linear_frame(
    formula: Any, data: Any, distribution: Distribution = _GAUSSIAN, **options: Any
) -> tuple[ModelFrame, str | None]:
    """Return the frame with linear terms in place of smooths, and the formula if it had any."""
    smooth: list[Formula] = []

    def replace_smooths(parsed: Formula) -> tuple[Formula, Mapping[str, Node]]:
        parametric, extras, specs = split_smooths(parsed)
        if not specs:
            return parsed, {}
        smooth.append(parsed)
        terms = dict.fromkeys(parametric.terms)
        for spec in specs:
            nodes = [extras[name] for name in spec.variables]
            if spec.margins[0].kind != RANDOM:
                by = (extras[spec.by],) if spec.by else ()
                terms |= {term: None for node in nodes for term in ((node,), (node, *by))}
        sorted_terms = tuple(sorted(terms, key=len))
        return replace(
            parsed, text=_format_formula(parsed, sorted_terms), terms=sorted_terms
        ), extras

    frame = build_family_frame(formula, data, distribution, split=replace_smooths, **options)
    if not smooth:
        return frame, None
    return frame, _format_formula(
        replace(smooth[0], response=frame.design.response), smooth[0].terms
    )


def _format_formula(formula: Formula, terms: Any) -> str:
    assert formula.response
    term_texts = map(format_term, terms)
    return format_formula(
        format_expression(formula.response), term_texts, formula.intercept, formula.offsets
    )


def collect_dataset(
    frame: ModelFrame, additive_formula: str | None, folds: Any, seed: Any
) -> Dataset:
    design = frame.design
    assert design.response
    names = list_input_names((design.response, *design.predictor_nodes))
    if frame.n * len(names) > MAX_VALUES:
        raise HatmatrixError(
            f"The data has {frame.n:,} rows by {len(names):,} columns, and the limit for an "
            f"in-memory comparison is {MAX_VALUES:,} values. Pass a sample of the rows."
        )
    get_folds = frame.assign_groups(folds, seed)[1]

    def extract_columns(batch: Batch) -> list[tuple[dict[str, Any], dict[str, Any]]]:
        columns = {name: batch.get_input(name) for name in names}
        columns |= {} if batch.weights is None else {WEIGHTS: batch.weights}
        return [
            (
                columns,
                copy_views({"positions": batch.positions, "y": batch.y, "folds": get_folds(batch)}),
            )
        ]

    columns, rows = (
        {name: concatenate_columns([part[name] for part in parts]) for name in parts[0]}
        for parts in zip(*frame.reduce_blocks(extract_columns, operator.iadd), strict=True)
    )
    # A binomial response is written as the proportion that it was converted to.
    design = replace(design, extras={}, formula=replace(design.formula, response=design.response))
    linear_formula = _format_formula(design.formula, design.formula.terms)
    is_forward = fold_schemes.is_forward_in_time(rows["folds"], frame.splits)
    is_random = isinstance(folds, numbers.Real)
    dataset = Dataset(
        design,
        linear_formula,
        additive_formula,
        columns,
        design.units,
        **rows,
        fold_scheme="random" if is_random else "forward" if is_forward else "grouped",
        times=rows["positions"] if is_forward else None,
        splits=frame.splits,
    )
    return (
        dataset
        if additive_formula
        else replace(dataset, additive_formula=_build_additive_formula(dataset))
    )


def _build_additive_formula(dataset: Dataset) -> str | None:
    """Return the formula with a smooth of each numeric term whose input no other term uses."""
    design, formula = dataset.design, dataset.design.formula
    use_counts = Counter(name for term in formula.terms for name in list_input_names(term))
    candidates = [
        index
        for index, term in enumerate(design.terms[: 10 * _MAX_SMOOTHS])
        if len(term.variables) == len(term.columns) == 1
        and design.variables[term.variables[0]].levels is None
        and [use_counts[name] for name in list_input_names(formula.terms[index])] == [1]
    ]
    if not candidates:
        return None
    columns = [design.terms[index].columns[0] for index in candidates]
    dense_indices = np.searchsorted(design.layout.dense_indices, columns)
    values = (
        dataset.sample_rows(5000)
        .build_frame()
        .collect_arrays(lambda batch: {"x": batch.dense[:, dense_indices]})["x"]
    )
    distinct_counts = 1 + np.count_nonzero(np.diff(np.sort(values, axis=0), axis=0), axis=0)
    smooth = {
        index
        for index, count in zip(candidates, distinct_counts, strict=True)
        if count >= _MIN_DISTINCT_VALUES
    }
    if (
        not 0
        < len(smooth)
        <= min(_MAX_SMOOTHS, max(len(dataset) // _MIN_ROWS_PER_SMOOTH, len(dataset) >= 10))
    ):
        return None
    terms = [
        (Call(f"s({format_term(term)})", "s", term),) if index in smooth else term
        for index, term in enumerate(formula.terms)
    ]
    return _format_formula(formula, terms)
