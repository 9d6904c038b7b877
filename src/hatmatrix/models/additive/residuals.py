"""Residual checks of an additive model, and the automatic choice of basis dimensions."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from hatmatrix.core.types import Floats
from hatmatrix.design.batch import Batch
from hatmatrix.design.model_frame import ModelFrame
from hatmatrix.design.smooths.model_matrix import ModelMatrix
from hatmatrix.design.smooths.smooth import Smooth
from hatmatrix.design.smooths.unique_points import Points
from hatmatrix.inference.basis_check import (
    LackOfFit,
    ResidualSummary,
    compute_bin_sums,
    compute_lack_of_fit,
    compute_serial_p_value,
    count_bins,
)
from hatmatrix.inference.residual_spectrum import count_spectral_bins, fit_error_model
from hatmatrix.models.additive.data_summary import get_response
from hatmatrix.models.additive.passes import BlockEvaluator, add_nested
from hatmatrix.models.additive.predictor import AdditivePredictor

#: The largest automatic basis dimension of a smooth of one variable, and of several.
MAX_CURVE_SIZE, MAX_SURFACE_SIZE = 160, 400
#: The level of the lack-of-fit test of a smooth, shared among the levels of its `by` factor.
LACK_OF_FIT_LEVEL = 0.02
_SERIAL_LEVEL = 0.001
# From this row count a pass costs more than a wider basis, so a curve's dimension is quadrupled.
_MIN_ROWS_TO_QUADRUPLE = 50_000

type PointSets = Mapping[tuple[str, ...], Points]


class ResidualChecks(NamedTuple):
    """The Pearson statistic, the lag-1 autocorrelation of the Pearson residuals in row order (0 if
    not significant, or if the rows are sorted by the response), and each term's lack of fit."""

    pearson: float
    autocorrelation: float
    lack_of_fit: list[LackOfFit]


def propose_basis_sizes(
    smooths: Sequence[Smooth], points: PointSets, row_count: int, coefficient_budget: int
) -> dict[int, tuple[int, ...]]:
    """Return the next basis dimensions of each smooth that can grow within `coefficient_budget`."""
    proposals = {}
    for index, smooth in enumerate(smooths):
        spec = smooth.spec
        # The meaning of `sp` and the edf under `fx=TRUE` both depend on the basis dimension.
        if spec.fixed or spec.smoothing or spec.is_random:
            continue
        if all(margin.size for margin in spec.margins):
            continue
        is_curve = len(spec.variables) == 1
        is_large = is_curve and row_count >= _MIN_ROWS_TO_QUADRUPLE and not smooth.by_levels
        factor = 4 if is_large else 2
        sizes = tuple(
            size if m.size else max(min(factor * size, _get_max_size(points[m.variables])), size)
            for m, size in zip(spec.margins, smooth.sizes, strict=True)
        )
        limit = MAX_CURVE_SIZE if is_curve else MAX_SURFACE_SIZE
        if (
            math.prod(sizes) <= limit
            and 0 < smooth.count_added_coefficients(sizes) <= coefficient_budget
        ):
            proposals[index] = sizes
    return proposals


def _get_max_size(points: Points) -> int:
    return len(points) if points.knots is None or len(points.knots) == 2 else 0


@dataclass(frozen=True)
class _Binning:
    """The bins of one smooth. `basis_sizes` and `distinct_counts` have an entry for each variable.

    Each grid maps variables to interior edges. The first is for the lack-of-fit test, and the last
    ones, one for each variable, are for the residual spectrum. For a curve one grid serves both.
    """

    smooth: Smooth
    basis_sizes: list[float]
    distinct_counts: list[int]
    grids: list[dict[str, Floats]]

    @classmethod
    def from_smooth(cls, smooth: Smooth, distinct_values: Mapping[str, Points]) -> _Binning:
        if smooth.spec.is_random:
            return cls(smooth, [], [], [])
        names, margins = smooth.spec.variables, smooth.spec.margins
        sizes = [
            size ** (1 / len(margin.variables))
            for size, margin in zip(smooth.sizes, margins, strict=True)
            for _ in margin.variables
        ]
        tested = dict(zip(names, count_bins(sizes), strict=True))
        # A subsample has fewer points than the variable has distinct values.
        distinct = [
            len(p) if p.exact is None else 1 << 62 for p in map(distinct_values.__getitem__, names)
        ]
        shapes = [tested] * (len(names) > 1) + [
            {name: count_spectral_bins(count, tested[name] if len(names) == 1 else 1)}
            for name, count in zip(names, distinct, strict=True)
        ]
        grids = [
            {
                name: distinct_values[name].quantiles(count + 1)[1:-1]
                for name, count in shape.items()
            }
            for shape in shapes
        ]
        return cls(smooth, sizes, distinct, grids)

    def compute_sums(self, batch: Batch, residuals: Floats, root_weights: Floats) -> list[Floats]:
        smooth, by_codes = self.smooth, None
        if smooth.spec.by and smooth.by_levels:
            by_codes = batch.extras[smooth.spec.by].codes
        elif smooth.spec.by:
            root_weights = root_weights * batch.extras[smooth.spec.by]
        return [
            compute_bin_sums(
                [batch.extras[name] for name in grid],
                list(grid.values()),
                by_codes,
                smooth.level_count,
                residuals,
                root_weights,
            )
            for grid in self.grids
        ]

    def check_term(
        self, sums: Sequence[Floats], edf: float, model: ResidualSummary, is_gaussian: bool
    ) -> LackOfFit:
        shape, level = count_bins(self.basis_sizes), LACK_OF_FIT_LEVEL / self.smooth.level_count
        test = compute_lack_of_fit(sums[0], shape, edf, model)
        if not test.p_value < level:
            return test
        is_curve = len(shape) == 1
        error_models = [
            fit_error_model(marginal, count, edf if is_curve else size, size, is_gaussian)
            for marginal, count, size in zip(
                sums[-len(shape) :], self.distinct_counts, self.basis_sizes, strict=True
            )
        ]
        if not (errors := max(filter(None, error_models), default=None)):
            return test
        # The marginal spectra of a surface do not show an interaction, so it is tested again.
        inflation = errors.variance_inflation
        if (
            not is_curve
            and compute_lack_of_fit(sums[0], shape, edf, model, inflation).p_value < level
        ):
            return test
        return test._replace(error_model=errors)


class _SerialSums(NamedTuple):
    """Mergeable sums over consecutive rows. `first` and `last` are (residual, response) pairs."""

    squares: float = 0.0
    product_sum: float = 0.0
    product_squares: float = 0.0
    has_increase: bool = False
    has_decrease: bool = False
    first: tuple[float, float] | None = None
    last: tuple[float, float] | None = None

    @classmethod
    def from_rows(cls, residuals: Floats, y: Floats) -> _SerialSums:
        if not len(y):
            return cls()
        products = residuals[1:] * residuals[:-1]
        return cls(
            float(residuals.dot(residuals)),
            float(products.sum()),
            float(products.dot(products)),
            bool((y[1:] > y[:-1]).any()),
            bool((y[1:] < y[:-1]).any()),
            (residuals[0], y[0]),
            (residuals[-1], y[-1]),
        )

    def merge(self, later: _SerialSums) -> _SerialSums:
        if self.last is None or later.first is None:
            return later if self.last is None else self
        product = self.last[0] * later.first[0]
        return _SerialSums(
            self.squares + later.squares,
            self.product_sum + later.product_sum + product,
            self.product_squares + later.product_squares + product * product,
            self.has_increase or later.has_increase or later.first[1] > self.last[1],
            self.has_decrease or later.has_decrease or later.first[1] < self.last[1],
            self.first,
            later.last,
        )

    @property
    def autocorrelation(self) -> float:
        p_value = compute_serial_p_value(self.product_sum, self.product_squares)
        is_significant = self.has_increase and self.has_decrease and p_value < _SERIAL_LEVEL
        return self.product_sum / self.squares if is_significant else 0.0


def check_residuals(
    frame: ModelFrame,
    predictor: AdditivePredictor,
    distinct_values: Mapping[str, Points],
    evaluate_batch: BlockEvaluator | None = None,
) -> ResidualChecks:
    """Run the residual checks in one pass. `evaluate_batch` may use cached bases."""
    matrix, link, distribution = predictor.matrix, predictor.link, predictor.family.distribution
    smooths, coef, is_gaussian = (
        matrix.smooths,
        predictor.basis_coef,
        distribution.name == "gaussian",
    )
    binnings = [_Binning.from_smooth(smooth, distinct_values) for smooth in smooths]
    evaluate = evaluate_batch or matrix.evaluate_batch

    def summarize(batch: Batch) -> tuple[_SerialSums, list[list[Floats]]]:
        with np.errstate(over="ignore"):  # fourth powers of the residuals may overflow
            y, prior_weights, offset = get_response(batch)
            mean = link.invert(eta := evaluate(batch).dot(coef) + offset)
            variance = np.maximum(distribution.compute_variance(mean), 1e-150)
            root_precision = np.sqrt(prior_weights / variance)
            residuals = root_precision * (y - mean)
            root_weights = root_precision * np.abs(next(link.differentiate(eta, mean)))
            sums = [binning.compute_sums(batch, residuals, root_weights) for binning in binnings]
            return _SerialSums.from_rows(residuals, y), sums

    serial, sums = frame.reduce_blocks(
        summarize, lambda a, b: (a[0].merge(b[0]), add_nested(a[1], b[1]))
    )
    model = ResidualSummary(
        serial.squares, frame.n, predictor.posterior.edf.sum(), distribution.has_fixed_dispersion
    )
    tests = []
    for term, edf in zip(matrix.terms, predictor.term_edf, strict=True):
        # Lack of fit of a main effect is not attributed to a ti() term that has a low edf.
        if term.is_random or (smooths[term.smooth].spec.function == "ti" and edf <= term.size / 4):
            tests.append(LackOfFit())
        else:
            term_sums = [grid_sums[term.level or 0] for grid_sums in sums[term.smooth]]
            tests.append(binnings[term.smooth].check_term(term_sums, edf, model, is_gaussian))
    return ResidualChecks(serial.squares, serial.autocorrelation, tests)


def find_undersized_smooths(matrix: ModelMatrix, checks: ResidualChecks) -> list[int]:
    """Return the indices of the smooths with significant lack of fit, largest excess first."""
    rejected = [
        (-test.excess, term.smooth)
        for term, test in zip(matrix.terms, checks.lack_of_fit, strict=True)
        if test.p_value * matrix.smooths[term.smooth].level_count < LACK_OF_FIT_LEVEL
        and not test.error_model
    ]
    return list(dict.fromkeys(index for _, index in sorted(rejected)))
