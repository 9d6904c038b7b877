"""The model matrix of an additive model: a sparse basis and a map to the model's coefficients.

Rows are evaluated only in the sparse basis. Centring, constraints and the removal of aliased
columns are linear maps, which are applied to the accumulated cross-products.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate

import numpy as np

from hatmatrix.core.banded import Band, pad_column_count
from hatmatrix.core.design_block import DesignBlock
from hatmatrix.core.moments import Moments
from hatmatrix.core.rank import invert_triangular
from hatmatrix.core.types import Floats, Ints, Mask
from hatmatrix.design.batch import Batch
from hatmatrix.design.model_frame import ModelFrame
from hatmatrix.design.smooths.coordinates import Coordinates, build_coordinates
from hatmatrix.design.smooths.smooth import Smooth

_MAX_WHITENED = 300


@dataclass(frozen=True, eq=False)
class ParametricTerms:
    """The parametric terms. (X - `shift`) @ `whitening` has orthogonal columns, so large means and
    collinearity do not degrade the cross-products. The `sparse` columns stay factor codes.
    """

    shift: Floats
    whitening: Floats
    sparse: Ints
    aliased: Mask
    #: Set only if columns are aliased, to report the dependency and to test estimability.
    moments: Moments | None = None

    @classmethod
    def from_frame(cls, frame: ModelFrame) -> ParametricTerms:
        layout, width = frame.design.layout, len(frame.design.names)
        if not layout.terms:
            return cls(np.zeros(width + 1), np.eye(width), np.arange(0), np.zeros(width, bool))
        moments = frame.compute_moments()
        dense = np.isin(np.arange(width), layout.dense_indices)
        # If x has a large mean, a per-level slope is nearly collinear with the level's indicator.
        dense |= width <= _MAX_WHITENED and any(term.products[0] for term in layout.coded)
        columns = np.flatnonzero(dense & ~moments.aliased)
        selected = moments.select(columns)
        shift, whitening = np.zeros(width + 1), np.zeros((width, len(columns)))
        shift[columns] = selected.shift[:-1]
        length = selected.cholesky_factor[0, 0] if moments.intercept else 1.0
        whitening[columns] = length * invert_triangular(selected.cholesky_factor[:-1, :-1])
        sparse, aliased = np.flatnonzero(~dense & ~moments.aliased), moments.aliased
        return cls(shift, whitening, sparse, aliased, moments if aliased.any() else None)

    def evaluate(self, batch: Batch, bands: Sequence[Band]) -> DesignBlock:
        """Return the whitened columns, the categorical ones, `bands` and a response of zeros."""
        count = self.whitening.shape[1]
        dense = np.zeros((count + 1, len(batch)))
        if batch.design.intercept and len(self.aliased) == 1:
            dense[0] = 1.0
        else:
            shifted = batch.subtract_shift(self.shift).dense[:, :-1]
            np.dot(self.whitening[batch.dense_columns[:-1]].T, shifted.T, out=dense[:-1])
        categoricals, start = [], count
        for categorical in batch.categoricals:
            if self.whitening[categorical.columns].any():
                values = 1.0 if categorical.values is None else categorical.values
                dense[:-1] += categorical.look_up_rows(self.whitening).T * values
            if len(self.sparse):
                categoricals.append(
                    replace(categorical, columns=start + np.arange(len(categorical.columns)))
                )
                start += len(categorical.columns)
        dense_columns = np.array([*range(count), start])
        return DesignBlock(dense.T, dense_columns, categoricals, start + 1).append_bands(bands)

    def locate_columns(self, slot_columns: Sequence[Ints]) -> tuple[Ints, int]:
        """Return each coefficient's index in the columns of `evaluate`, and the column count."""
        indices, start = np.zeros(len(self.aliased), dtype=np.intp), self.whitening.shape[1]
        for columns in slot_columns if len(self.sparse) else ():
            indices[columns] = start + np.arange(len(columns))
            start += len(columns)
        return np.concatenate([np.arange(self.whitening.shape[1]), indices[self.sparse]]), start

    @property
    def to_shifted(self) -> Floats:
        """The map from these coefficients to those of the design's columns minus `shift`."""
        return np.hstack([self.whitening, np.eye(len(self.aliased))[:, self.sparse]])

    @cached_property
    def to_original(self) -> Floats:
        """The map from these coefficients to those of the design's columns."""
        matrix = self.to_shifted
        matrix[:1] -= self.shift[:-1] @ matrix
        return matrix

    def from_original(self, coef: Floats) -> Floats:
        """Map the coefficients `coef` of the shifted columns to the whitened basis."""
        whitened = np.linalg.lstsq(self.whitening, coef, rcond=0.0)[0]
        return np.concatenate([whitened, coef[self.sparse]])


def evaluate_rows(
    parametric: ParametricTerms, smooths: Sequence[Smooth], batch: Batch
) -> tuple[DesignBlock, list[list[Band]]]:
    """Return the sparse rows of a batch, and the marginal bases of each ti() term."""
    evaluated = [smooth.evaluate(batch.extras) for smooth in smooths]
    return parametric.evaluate(batch, [e[0] for e in evaluated]), [e[1] for e in evaluated]


@dataclass(frozen=True, eq=False)
class Term:
    """A smooth, or its copy for one level of `by`, in the sparse columns `column_start` to
    `column_stop`."""

    name: str
    smooth: int
    level: int | None
    column_start: int
    column_stop: int
    coordinates: Coordinates
    #: The number of null space columns that were dropped as aliased with earlier terms.
    aliased_count: int = 0

    @property
    def size(self) -> int:
        return self.coordinates.penalties.shape[1]

    @property
    def is_random(self) -> bool:
        return self.coordinates.natural is None

    @property
    def functions(self) -> Floats:
        """A column of coefficients for each function of the conventional basis."""
        return np.eye(self.size) if self.coordinates.natural is None else self.coordinates.natural

    def select_columns(self, kept: Mask) -> Term:
        mapping, natural, penalties = vars(self.coordinates).values()
        natural = None if natural is None else natural[kept]
        parameterization = Coordinates(mapping[..., kept], natural, penalties[:, kept])
        return replace(self, coordinates=parameterization, aliased_count=int((~kept).sum()))


@dataclass(frozen=True, eq=False)
class ModelMatrix:
    """The coefficients are ordered as the parametric terms, then each of `terms`."""

    parametric: ParametricTerms
    parametric_columns: Ints
    smooths: tuple[Smooth, ...]
    terms: tuple[Term, ...]
    columns: int

    @classmethod
    def from_frame(
        cls,
        frame: ModelFrame,
        parametric: ParametricTerms,
        smooths: Sequence[Smooth],
        sums: Sequence[Sequence[Floats]],
        select: bool,
    ) -> ModelMatrix:
        categorical_columns = [
            columns for term in frame.design.layout.coded for columns in term.columns
        ]
        column_indices, column_offset = parametric.locate_columns(categorical_columns)
        terms = []
        for index, (smooth, smooth_sums) in enumerate(zip(smooths, sums, strict=True)):
            parameterization, label = (
                build_coordinates(smooth, smooth_sums, select),
                smooth.spec.label,
            )
            width = (
                len(parameterization.mapping)
                if parameterization.mapping.ndim == 2
                else pad_column_count(len(parameterization.mapping))
            )
            by = frame.design.extras.get(smooth.spec.by or "")
            for level in range(smooth.level_count) if smooth.by_levels else [None]:
                name = label if level is None else f"{label}[{smooth.by_levels[level]}]"
                # An ordered factor gives difference smooths, so its first level has no term.
                if not (level == 0 and by and by.ordered):
                    terms.append(
                        Term(
                            name,
                            index,
                            level,
                            column_offset,
                            column_offset + width,
                            parameterization,
                        )
                    )
                column_offset += width
        return cls(parametric, column_indices, tuple(smooths), tuple(terms), column_offset)

    def evaluate_batch(self, batch: Batch) -> DesignBlock:
        return evaluate_rows(self.parametric, self.smooths, batch)[0]

    @cached_property
    def spans(self) -> list[slice]:
        """The slice of each term's coefficients."""
        edges = list(
            accumulate((term.size for term in self.terms), initial=len(self.parametric_columns))
        )
        return [slice(*edges[i : i + 2]) for i in range(len(self.terms))]

    @property
    def size(self) -> int:
        return self.spans[-1].stop if self.terms else len(self.parametric_columns)

    @cached_property
    def penalties(self) -> Floats:
        """A row for each smoothing parameter, with the diagonal of its penalty."""
        rows = np.zeros((sum(len(term.coordinates.penalties) for term in self.terms), self.size))
        row_offset = 0
        for term, span in zip(self.terms, self.spans, strict=True):
            diagonals = term.coordinates.penalties
            rows[row_offset : row_offset + len(diagonals), span] = diagonals
            row_offset += len(diagonals)
        return rows

    @cached_property
    def levels(self) -> slice:
        """The coefficients of the largest random effect, whose cross-products are diagonal."""
        pairs = zip(self.terms, self.spans, strict=True)
        random = [span for term, span in pairs if term.is_random]
        return max(random, key=lambda span: span.stop - span.start, default=slice(0, 0))

    def compute_natural_diagonals(self, gram: Floats) -> tuple[Floats, Floats]:
        """Return the diagonals of the information and the penalties in the conventional bases."""
        information, penalties = [gram.diagonal()[:0]], [self.penalties[:, :0]]
        for term, span in zip(self.terms, self.spans, strict=True):
            if (natural := term.coordinates.natural) is None:
                information.append(gram.diagonal()[span])
                penalties.append(self.penalties[:, span])
            else:
                information.append(np.vecdot(gram[span, span].dot(natural).T, natural.T))
                penalties.append(self.penalties[:, span].dot(natural * natural))
        return np.concatenate(information), np.concatenate(penalties, axis=1)

    def select_columns(self, kept: Mask) -> ModelMatrix:
        terms = (
            term.select_columns(kept[span])
            for term, span in zip(self.terms, self.spans, strict=True)
        )
        return replace(self, terms=tuple(terms))

    def drop_terms(self, excluded: Collection[int]) -> tuple[ModelMatrix, Mask]:
        """Return the matrix without the terms at these indices, and the coefficients it keeps."""
        is_kept = np.ones(self.size, dtype=bool)
        for index in excluded:
            is_kept[self.spans[index]] = False
        kept_terms = [term for index, term in enumerate(self.terms) if index not in excluded]
        kept_smooths = sorted({term.smooth for term in kept_terms})
        removed = (s.column_count * (i not in kept_smooths) for i, s in enumerate(self.smooths))
        shifts = list(accumulate(removed, initial=0))
        terms = tuple(
            replace(
                term,
                smooth=kept_smooths.index(term.smooth),
                column_start=term.column_start - shifts[term.smooth],
                column_stop=term.column_stop - shifts[term.smooth],
            )
            for term in kept_terms
        )
        smooths = tuple(self.smooths[index] for index in kept_smooths)
        columns = self.columns - shifts[-1]
        return replace(self, smooths=smooths, terms=terms, columns=columns), is_kept

    def reduce_sums(self, sums: Floats) -> Floats:
        """Map the first axis of `sums` from the sparse columns to the model's columns."""
        parts = [sums[self.parametric_columns]]
        for term in self.terms:
            mapping, term_sums = (
                term.coordinates.mapping,
                sums[term.column_start : term.column_stop],
            )
            parts.append(
                mapping.T.dot(term_sums)
                if mapping.ndim == 2
                else term_sums[mapping.astype(np.intp)]
            )
        return np.concatenate(parts)

    def reduce_gram(self, gram: Floats) -> Floats:
        """Map both axes of the symmetric `gram` from the sparse columns to the model's columns."""
        return self.reduce_sums(self.reduce_sums(gram).T)

    def expand_coefficients(self, coef: Floats) -> Floats:
        """Map the first axis of `coef` from the model's columns to the sparse columns."""
        out = np.zeros((self.columns, *coef.shape[1:]))
        out[self.parametric_columns] = coef[: len(self.parametric_columns)]
        for term, span in zip(self.terms, self.spans, strict=True):
            if (mapping := term.coordinates.mapping).ndim == 2:
                out[term.column_start : term.column_stop] = mapping @ coef[span]
            else:
                out[term.column_start + mapping.astype(np.intp)] = coef[span]
        return out

    def map_to_design(self, coef: Floats) -> Floats:
        """Map the first axis of `coef` to the shifted design columns, then the smooths' bases."""
        parametric = self.parametric.to_shifted @ coef[: len(self.parametric_columns)]
        basis_start = self.columns - sum(smooth.column_count for smooth in self.smooths)
        return np.concatenate([parametric, self.expand_coefficients(coef)[basis_start:]])

    def expand_covariance(self, matrix: Floats) -> Floats:
        return self.expand_coefficients(self.expand_coefficients(matrix).T)
